/* For a trainer in C or CUDA with a communicator of its own: lends a strategy memory on the GPU,
 * and NCCL's collectives on side streams. Calls come one at a time, with that GPU current.
 */
#ifndef SHARDKEEP_NCCL_H
#define SHARDKEEP_NCCL_H

#include <nccl.h>

#include "shardkeep/sharding.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sk_nccl sk_nccl;

/* Borrows both. `stream` is the one that the trainer queues its work on. One serves one model. */
sk_error* sk_nccl_create(ncclComm_t communicator, cudaStream_t stream, sk_nccl** nccl);
/* All ranks, after the keeper and the sharding are destroyed. */
void sk_nccl_destroy(sk_nccl* nccl);

/* What sk_trainer.all_gather must do. */
sk_error* sk_nccl_all_gather(sk_nccl* nccl, const void* mine, uint64_t bytes, void* all);

/* For a trainer that sets SK_TRAINER_GATED, without which a save by only some ranks can deadlock.
 * All ranks, between sk_keeper_create and sk_keeper_shard: from now on every collective that is
 * lent goes through the keeper's gates, and fails after `seconds` at one. The communicator's ranks
 * must be the keeper's. `name` tells it from the keeper's other groups. The trainer's own
 * collectives need gates too: see shardkeep/gate.h. */
sk_error* sk_nccl_use_gates(sk_nccl* nccl, sk_keeper* keeper, const char* name, double seconds);

/* For sk_keeper_shard. Its buffers may be F64, F32, F16, BF16 or I8. */
const sk_lender* sk_nccl_lender(const sk_nccl* nccl);

/* Where a placement's span is on the GPU. A buffer moves each time that it becomes resident, so ask
 * again in each forward and backward. NULL while it is freed. */
void* sk_nccl_address(const sk_nccl* nccl, const sk_span* span);

#ifdef __cplusplus
}
#endif

#endif
