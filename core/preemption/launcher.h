// What the program that started a rank does when it gets SIGTERM. docs/reference/preemption.md has
// the table.
#pragma once

#include <optional>
#include <string>

#include "system/process.h"

namespace shardkeep {

class Launcher {
 public:
  // By the command lines of this process's ancestors. One that is not known does nothing.
  static Launcher find();

  // If it would not wait for a save: what it does, and the setting that cures that.
  std::optional<std::string> warning() const;
  // Likewise for one that was told to wait, but for less than this.
  std::optional<std::string> warn_once_of(double step_seconds);

  // True once, for a launcher that dies of a signal and passes nothing on.
  bool has_just_died();

 private:
  enum class Kind { kUnknown, kTorchrun, kAccelerate, kAccelerateAlone, kDeepSpeed };

  Kind kind_ = Kind::kUnknown;
  std::optional<double> patience_seconds_;  // if its user has set it
  std::optional<Process> mortal_;
};

}  // namespace shardkeep
