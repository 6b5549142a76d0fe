// One rank's part in a save through the local tier: it commits there, and is then copied to the
// run's directory, unless a later one has come by the time that it is its turn.
#pragma once

#include "ops/save/delivery.h"

namespace shardkeep {

// Destroying it removes the local copy, unless that is the newest.
class Drain {
 public:
  // Whether this save goes through the tier.
  static bool is_for(const Job& job, const Spec& spec);

  Drain(Job& job, Rounds& rounds, Delivery& delivery)
      : job_(job), tier_(job.tier.value()), rounds_(rounds), delivery_(delivery) {}
  ~Drain();
  Drain(const Drain&) = delete;
  Drain& operator=(const Drain&) = delete;

  // On rank 0. Later calls give the same.
  Destination open(const Path& target);
  Path make_draft(const Path& target) { return tier_.make_draft(open(target).staging); }

  // All ranks, in this order.
  DataOutput output_to(const Destination& local);
  void commit_locally(const WrittenFiles& written);
  void deliver(const FilesByWriter& written);

  // In place of all that, for a request about a left-over copy.
  void take_over();

 private:
  // Returns its size if it is to stay in the tier.
  std::optional<std::uint64_t> commit_on_rank_0(const std::vector<WrittenFiles>& written);
  std::optional<Destination> open_unless_skipped();
  WrittenFiles copy_files(int writer, const WrittenFiles& written, const Destination& far);

  Job& job_;
  LocalTier& tier_;
  Rounds& rounds_;
  Delivery& delivery_;
  Destination local_;
  std::optional<std::uint64_t> bytes_that_stay_;
  bool is_first_ = false;        // of the job, on rank 0
  bool may_be_skipped_ = false;  // on rank 0
  Pool pool_{8 * kBlockBytes};   // the job's is for the saves that go on meanwhile
  std::optional<Writer> writer_;
};

}  // namespace shardkeep
