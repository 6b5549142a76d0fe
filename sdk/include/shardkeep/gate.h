/* The gate, which makes a call by only some ranks safe on GPUs. Since ABI 1.1.
 *
 * There a collective is only queued. A rank that ran on past one which a saving rank has yet to
 * reach would soon wait for its device, and hold up the thread that is to read its state. So a
 * trainer that sets SK_TRAINER_GATED tells its keeper of every collective before it queues it:
 *
 *   sk_gate_reach(gate, "all_reduce", &is_open);
 *   if (!is_open) sk_gate_wait(gate, timeout, NULL);
 *   ncclAllReduce(...);
 *
 * Any thread may call these functions, also within another call of the keeper. They do nothing
 * once the keeper is closed, and a gate lasts until its keeper is destroyed.
 */
#ifndef SHARDKEEP_GATE_H
#define SHARDKEEP_GATE_H

#include "shardkeep/trainer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sk_gate sk_gate;

/* The gate of one group, by a name that all members give it. Ask for it as soon as the group
 * exists. `members` are ranks of the keeper, this one among them. If the name starts with @,
 * the gate holds even with control.gate = false. */
SK_EXPORT sk_error* sk_keeper_gate(sk_keeper* keeper, const char* group, const uint32_t* members,
                                   uint64_t member_count, sk_gate** gate);

/* Counts a collective, and does not wait. With several keepers, reach the gates of all before
 * waiting at any. */
SK_EXPORT sk_error* sk_gate_reach(sk_gate* gate, const char* collective, uint32_t* is_open);

/* Waits until every member has reached it too, or must not be waited for: because it has left, or
 * because it waits for this rank. After `seconds` that is an error, which names the collective and
 * the missing ranks; or, unless `is_open` is NULL, no error and a 0 there. */
SK_EXPORT sk_error* sk_gate_wait(sk_gate* gate, double seconds, uint32_t* is_open);

/* Takes back a collective that was reached and will not be queued, as after a failed wait. */
SK_EXPORT void sk_gate_withdraw(sk_gate* gate);

enum {
  /* No rank saves between the group's last collective and this one, as within a backward. */
  SK_BYPASS_WITHIN_PASS = 0,
  /* It comes from a thread that does not train. */
  SK_BYPASS_BACKGROUND = 1
};

/* In place of sk_gate_reach, for a collective that need not be held. */
SK_EXPORT void sk_gate_bypass(sk_gate* gate, uint32_t reason);

/* What sk_gate_bypass changes, for a trainer to which that call costs too much. Within a pass it
 * may instead add 1 to `all` and store the sum in `by_trainer`, each atomically, unless it is in a
 * forked child. The address lasts as long as the gate. */
typedef struct sk_gate_counts {
  int64_t all;
  int64_t by_trainer;
} sk_gate_counts;
SK_EXPORT sk_gate_counts* sk_gate_own_counts(sk_gate* gate);

/* Before each send and receive, so that no gate holds a rank for one that waits for it there. One
 * of the two is this rank, and a negative sender stands for any. `is_background` is for a thread
 * that does not train. */
SK_EXPORT sk_error* sk_keeper_note_transfer(sk_keeper* keeper, int32_t sender, int32_t receiver,
                                            uint32_t is_background);

#ifdef __cplusplus
}
#endif

#endif
