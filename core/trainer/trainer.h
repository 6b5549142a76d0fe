// The trainer's callbacks, with core's types. Never call one with a lock held: in Python each
// waits for the interpreter's lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/text.h"
#include "protocol/counts.h"
#include "shardkeep/trainer.h"
#include "state/state.h"

struct sk_counts {
  shardkeep::Counts counts;
};

namespace shardkeep {

// One of the trainer's tokens, or null. Dropping the last copy calls the trainer back.
using Token = std::shared_ptr<const std::uint64_t>;

struct Description {
  State objects;
  Token memory;  // keeps the tensors alive
};

void log_to_standard_error(std::uint32_t level, const std::string& message);

// Thread-safe if the callbacks are.
class Trainer {
 public:
  explicit Trainer(const sk_trainer* table);

  int rank() const { return static_cast<int>(table_.rank); }
  int ranks() const { return static_cast<int>(table_.ranks); }

  // All ranks pass as many bytes.
  std::vector<std::string> all_gather(const std::string& mine) const;

  Token keep() const;
  Description describe(std::uint32_t parts, const Token& kept, const Names& objects,
                       const Names& sharded_objects = {}) const;

  // Throws if what it described has changed since.
  void confirm(const Description& copied) const;

  bool is_gated() const { return (table_.flags & SK_TRAINER_GATED) != 0; }
  bool describes_stepped() const { return (table_.flags & SK_TRAINER_STEPPED) != 0; }
  bool describes_fingerprints() const { return (table_.flags & SK_TRAINER_FINGERPRINTS) != 0; }
  // Of a trainer that is not gated.
  bool counts_collectives() const { return table_.count_collectives != nullptr; }
  Counts count_collectives() const;

  double collective_timeout_seconds() const { return table_.collective_timeout; }
  // Empty if the trainer does not tell.
  std::string locate() const;

  // On the trainer's thread. False if it leaves automatic saves to the keeper.
  bool save(bool is_trial) const;

  // On the trainer's thread, unless it is gated.
  Driver::Stream current_stream(const Device& device) const;

  // Throws an Error with SK_ERROR_INTERRUPTED if the trainer wants its wait to end.
  void check_interrupt() const;
  // Set whenever that throws.
  const std::shared_ptr<std::atomic<bool>> was_interrupted = std::make_shared<std::atomic<bool>>();

  void log(std::uint32_t level, const std::string& message) const;

 private:
  Token own(std::uint64_t token) const;

  const sk_trainer table_;
};

}  // namespace shardkeep
