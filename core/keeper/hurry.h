// Whether anybody still wants to wait for a server that does not answer.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "trainer/trainer.h"

namespace shardkeep {

// Thread-safe.
class Hurry {
 public:
  // For a call in which the trainer's own thread uses the store. An interrupt in any other leaves
  // the saves that are under way alone.
  class Scope {
   public:
    explicit Scope(Hurry& hurry) : hurry_(hurry) {
      *hurry_.trainer_.was_interrupted = false;
      hurry_.caller_ = std::this_thread::get_id();
    }
    ~Scope() { hurry_.caller_ = std::thread::id(); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Hurry& hurry_;
  };

  explicit Hurry(Trainer trainer) : trainer_(std::move(trainer)) {}

  void begin_for_good() { is_for_good_ = true; }

  bool is_on() const {
    const std::thread::id caller = caller_;
    if (caller == std::this_thread::get_id() && !*trainer_.was_interrupted) {
      FirstFailure is_noted;
      is_noted.attempt([&] { trainer_.check_interrupt(); });
    }
    return is_for_good_ || (caller != std::thread::id() && *trainer_.was_interrupted);
  }

 private:
  const Trainer trainer_;
  std::atomic<std::thread::id> caller_;
  std::atomic<bool> is_for_good_ = false;
};

}  // namespace shardkeep
