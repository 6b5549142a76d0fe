#include "ops/rounds/replica_rounds.h"

#include "agent/replica_check.h"

namespace shardkeep {
namespace {

struct KnownReport {
  std::uint64_t request = 0;  // that found its holders; 0 if it has other parts now
  bool is_on_gpu = false;
  SHARDKEEP_FIELDS(request, is_on_gpu)
};

// The request is 0 unless all have the same.
KnownReport combine_known(const std::vector<KnownReport>& reports) {
  KnownReport all = reports[0];
  for (const KnownReport& report : reports) {
    if (report.request != all.request) all.request = 0;
    all.is_on_gpu = all.is_on_gpu || report.is_on_gpu;
  }
  return all;
}

Balance add_up_balances(const std::vector<Balance>& balances) {
  Balance sum;
  for (const Balance& one : balances) sum = {sum.sharded + one.sharded, sum.local + one.local};
  return sum;
}

}  // namespace

void settle_replicas(Rounds& rounds, State& state, KnownHolders& known, bool compares) {
  Parts parts(state);
  const KnownReport own{known.keys == parts.keys() ? known.request : 0, !devices_of(state).empty()};
  const KnownReport all = rounds.decide(own, combine_known);
  const bool is_new = all.request == 0;
  if (is_new) known = {0, parts.keys(), rounds.decide(parts.keys(), find_holders)};
  parts.place(known.holders, rounds.rank());

  Balance sum;
  if (!known.holders.groups.empty()) {
    sum = rounds.decide(parts.weigh(compares && (is_new || !all.is_on_gpu)), add_up_balances);
  }
  if (compares && sum.sharded != 0) {
    rounds.decide(parts.digests(),
                  [](const auto& digests) { throw conflict_error(explain_conflict(digests)); });
  }
  parts.share_out_locals(sum.local == 0);
  known.request = rounds.id();
}

}  // namespace shardkeep
