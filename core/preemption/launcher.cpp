#include "preemption/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>

namespace shardkeep {
namespace {

constexpr int kMostAncestors = 8;
constexpr const char* kTimeoutVariable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";

// The script or module that a Python runs.
std::string program_of(const Names& words) {
  for (const std::string& word : words) {
    std::string name = std::filesystem::path(word).filename();
    if (!name.starts_with("python") && !word.starts_with('-')) return name;
  }
  return "";
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

std::optional<double> find_timeout(const Names& words) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    const Names parts = split_at(fold_name(words[i]), '=');
    if (parts.empty() || parts[0] != "__shutdown_timeout") continue;
    if (parts.size() > 1 || i + 1 < words.size()) {
      return parse_number(parts.size() > 1 ? parts[1] : words[i + 1]);
    }
  }
  const char* const variable = std::getenv(kTimeoutVariable);
  return variable != nullptr ? parse_number(variable) : std::nullopt;
}

}  // namespace

Launcher Launcher::find() {
  std::optional<Process> ancestor = find_process(::getppid());
  for (int depth = 0; ancestor && depth < kMostAncestors; ++depth) {
    const Names words = command_line_of(ancestor->id);
    const std::string program = program_of(words);
    ancestor = find_process(ancestor->parent);
    Launcher launcher;
    if (is_among(program, {"torchrun", "torch.distributed.run", "torch.distributed.launch"})) {
      launcher.kind_ = Kind::kTorchrun;
      launcher.patience_seconds_ = find_timeout(words);
    } else if (is_among(program, {"accelerate", "accelerate-launch", "accelerate.commands.launch",
                                  "accelerate.commands.accelerate_cli"})) {
      // For several processes it runs torchrun's code.
      const bool is_alone = std::getenv("TORCHELASTIC_RUN_ID") == nullptr;
      launcher.kind_ = is_alone ? Kind::kAccelerateAlone : Kind::kAccelerate;
      if (!is_alone) launcher.patience_seconds_ = find_timeout({});
    } else if (program == "deepspeed.launcher.launch") {
      launcher.kind_ = Kind::kDeepSpeed;
      const std::string above = ancestor ? program_of(command_line_of(ancestor->id)) : "";
      if (is_among(above, {"deepspeed", "ds", "deepspeed.launcher.runner"}))
        launcher.mortal_ = ancestor;
    } else {
      continue;
    }
    return launcher;
  }
  return {};
}

std::optional<std::string> Launcher::warning() const {
  if (kind_ == Kind::kUnknown || patience_seconds_) return std::nullopt;
  std::string habit =
      "`deepspeed` dies of SIGTERM at once, and Slurm or a container then ends its ranks";
  std::string cure = "Put";
  if (kind_ == Kind::kTorchrun) {
    habit = "torchrun kills its ranks 30 s after SIGTERM";
    cure = "Give it --shutdown-timeout=600 (from torch 2.12), or put";
  } else if (kind_ == Kind::kAccelerate) {
    habit = "`accelerate launch` kills its ranks 30 s after SIGTERM";
    cure = fmt::format("Set {}=600 (from torch 2.12), or put", kTimeoutVariable);
  } else if (kind_ == Kind::kAccelerateAlone) {
    habit = "`accelerate launch` kills a single process 5 s after SIGTERM";
    cure = "Run the script with python, or put";
  }
  return fmt::format(
      "checkpoint.save_on_signal needs time for a step and a save, but {}. {} `shardkeep "
      "supervise` "
      "before the launcher's command",
      habit, cure);
}

std::optional<std::string> Launcher::warn_once_of(double step_seconds) {
  if (!patience_seconds_ || step_seconds <= *patience_seconds_) return std::nullopt;
  return fmt::format(
      "a step takes longer than the {:g} s that the launcher waits after SIGTERM, so "
      "checkpoint.save_on_signal may not get to save. Raise --shutdown-timeout or {}",
      std::exchange(patience_seconds_, std::nullopt).value(), kTimeoutVariable);
}

bool Launcher::has_just_died() {
  if (!mortal_ || is_running(*mortal_)) return false;
  mortal_.reset();
  return true;
}

}  // namespace shardkeep
