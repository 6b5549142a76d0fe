// shardkeep/gate.h: checks arguments, and turns exceptions into errors.
#include <cstddef>

#include "api/handles.h"
#include "shardkeep/gate.h"

using namespace shardkeep;

sk_error* sk_keeper_gate(sk_keeper* keeper, const char* group, const uint32_t* members,
                         uint64_t member_count, sk_gate** gate) {
  return catch_errors([&] {
    required(gate, "gate");
    Collectives& collectives = (*required(keeper, "keeper"))->collectives();
    Gate::Group& found = collectives.gate().group(
        required(group, "group"), {required(members, "members"), members + member_count});
    const std::lock_guard lock(keeper->mutex);
    *gate = &keeper->gates.try_emplace(&found, sk_gate{*keeper, found}).first->second;
  });
}

sk_error* sk_gate_reach(sk_gate* gate, const char* collective, uint32_t* is_open) {
  return catch_errors([&] {
    required(is_open, "is_open");
    Collectives& collectives = required(gate, "gate")->keeper->collectives();
    *is_open = collectives.reach(gate->group, required(collective, "collective")) ? 1 : 0;
  });
}

sk_error* sk_gate_wait(sk_gate* gate, double seconds, uint32_t* is_open) {
  return catch_errors([&] {
    Collectives& collectives = required(gate, "gate")->keeper->collectives();
    const bool has_opened = collectives.wait(gate->group, seconds);
    if (is_open != nullptr) {
      *is_open = has_opened ? 1 : 0;
    } else if (!has_opened) {
      throw collectives.timeout_error(gate->group, seconds);
    }
  });
}

void sk_gate_withdraw(sk_gate* gate) {
  if (!gate->keeper.is_forked()) gate->keeper->collectives().gate().withdraw(gate->group);
}

void sk_gate_bypass(sk_gate* gate, uint32_t reason) {
  if (gate->process == fork_depth()) gate->counter.raise(reason == SK_BYPASS_BACKGROUND);
}

sk_gate_counts* sk_gate_own_counts(sk_gate* gate) {
  static_assert(offsetof(SharedCounter, by_trainer) - offsetof(SharedCounter, count) ==
                offsetof(sk_gate_counts, by_trainer));
  return reinterpret_cast<sk_gate_counts*>(&gate->counter.count);
}

sk_error* sk_keeper_note_transfer(sk_keeper* keeper, int32_t sender, int32_t receiver,
                                  uint32_t is_background) {
  return catch_errors([&] {
    (*required(keeper, "keeper"))
        ->collectives()
        .gate()
        .note_transfer(sender, receiver, is_background != 0);
  });
}
