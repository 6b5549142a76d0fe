#include "device/watch.h"

#include <algorithm>
#include <string>
#include <utility>

namespace shardkeep {
namespace {

constexpr double kLongestGapSeconds = 0.5;

thread_local const DeviceWatch::Scope* innermost_scope = nullptr;

}  // namespace

DeviceWatch::Scope::Scope(DeviceWatch& watch, std::function<void()> check)
    : watch_(watch), check_(std::move(check)), outer_(std::exchange(innermost_scope, this)) {}

DeviceWatch::Scope::~Scope() { innermost_scope = outer_; }

DeviceWatch& DeviceWatch::current() {
  thread_local DeviceWatch own(kDefaultPatienceSeconds);
  return innermost_scope != nullptr ? innermost_scope->watch_ : own;
}

std::optional<Error> DeviceWatch::overdue() {
  const std::lock_guard lock(mutex_);
  std::optional<Error> innermost;
  for (DeviceWait* wait : waits_) {
    if (std::optional<Error> error = wait->overdue()) innermost = std::move(error);
  }
  return innermost;
}

DeviceWait::DeviceWait(std::string_view what, std::uint32_t device)
    : watch_(DeviceWatch::current()), what_(what), device_(device) {
  const std::lock_guard lock(watch_.mutex_);
  watch_.waits_.push_back(this);
}

DeviceWait::~DeviceWait() {
  const std::lock_guard lock(watch_.mutex_);
  std::erase(watch_.waits_, this);
}

void DeviceWait::check() {
  {
    const std::lock_guard lock(watch_.mutex_);
    if (const std::optional<Error> error = overdue()) throw Error(*error);
  }
  if (innermost_scope != nullptr && innermost_scope->check_) innermost_scope->check_();
}

std::optional<Error> DeviceWait::overdue() {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> gap = now - std::exchange(last_look_, now);
  seconds_ += std::min(gap.count(), kLongestGapSeconds);
  if (seconds_ <= watch_.patience_seconds_) return std::nullopt;
  return Error(SK_ERROR_RANKS,
               "waited {:g} s{} for {}. The GPU may be stuck in a collective that another rank has "
               "not reached. If it is only slow, raise control.timeout",
               watch_.patience_seconds_, device_ != 0 ? fmt::format(" on GPU {}", device_ - 1) : "",
               what_);
}

}  // namespace shardkeep
