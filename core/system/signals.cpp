#include "system/signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <mutex>
#include <utility>

namespace shardkeep {
namespace {

struct Disposition {
  std::atomic<std::uint32_t> arrivals;
  std::atomic<pid_t> owner;
  struct sigaction previous;
  int catchers;
};

std::mutex dispositions_mutex;
std::array<Disposition, NSIG> dispositions{};

bool has_handler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void on_signal(int signal, siginfo_t* info, void* context) {
  Disposition& disposition = dispositions[signal];
  const struct sigaction& previous = disposition.previous;
  if (disposition.owner == ::getpid()) {
    ++disposition.arrivals;
  } else {
    SignalCatcher::give_back(signal);
  }
  if (!has_handler(previous)) return;
  (previous.sa_flags & SA_SIGINFO) != 0 ? previous.sa_sigaction(signal, info, context)
                                        : previous.sa_handler(signal);
}

bool is_caught(int signal) {
  struct sigaction current {};
  ::sigaction(signal, nullptr, &current);
  return current.sa_sigaction == on_signal;
}

}  // namespace

const std::map<std::string, int>& preemption_signals() {
  // Never destroyed: a keeper's threads may still run while the process exits.
  static const auto* const signals = new std::map<std::string, int>{{"SIGHUP", SIGHUP},
                                                                    {"SIGTERM", SIGTERM},
                                                                    {"SIGUSR1", SIGUSR1},
                                                                    {"SIGUSR2", SIGUSR2},
                                                                    {"SIGXCPU", SIGXCPU}};
  return *signals;
}

std::string signal_name(int signal) {
  for (const auto& [name, number] : preemption_signals()) {
    if (number == signal) return name;
  }
  return "signal " + std::to_string(signal);
}

void obey_only(int signal, pid_t master) {
  static std::atomic<pid_t> obeyed;
  obeyed = master;
  struct sigaction action {};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int, siginfo_t* info, void*) {
    if (info->si_pid == obeyed) ::_exit(0);
  };
  ::sigaction(signal, &action, nullptr);
}

SignalCatcher::SignalCatcher(const std::vector<int>& signals) {
  const std::lock_guard lock(dispositions_mutex);
  for (const int signal : signals) {
    Disposition& disposition = dispositions.at(signal);
    if (!seen_.try_emplace(signal, disposition.arrivals).second) continue;
    ++disposition.catchers;
    disposition.owner = ::getpid();
    if (is_caught(signal)) continue;
    ::sigaction(signal, nullptr, &disposition.previous);
    struct sigaction action = disposition.previous;
    action.sa_sigaction = on_signal;
    action.sa_flags =
        SA_SIGINFO | (has_handler(disposition.previous) ? action.sa_flags : SA_RESTART);
    ::sigaction(signal, &action, nullptr);
  }
}

SignalCatcher::~SignalCatcher() {
  const std::lock_guard lock(dispositions_mutex);
  for (const auto& [signal, seen] : seen_) {
    Disposition& disposition = dispositions[signal];
    if (--disposition.catchers > 0 || !is_caught(signal)) continue;
    ::sigaction(signal, &disposition.previous, nullptr);
  }
}

std::optional<int> SignalCatcher::take() {
  for (auto& [signal, seen] : seen_) {
    const std::uint32_t arrivals = dispositions[signal].arrivals;
    if (std::exchange(seen, arrivals) != arrivals) return signal;
  }
  return std::nullopt;
}

void SignalCatcher::outlive() {
  const std::lock_guard lock(dispositions_mutex);
  for (const auto& [signal, seen] : seen_) ++dispositions[signal].catchers;
}

void SignalCatcher::give_back(int signal) {
  const struct sigaction& previous = dispositions[signal].previous;
  if (previous.sa_handler != SIG_DFL) return;
  ::sigaction(signal, &previous, nullptr);
  ::kill(::getpid(), signal);
}

}  // namespace shardkeep
