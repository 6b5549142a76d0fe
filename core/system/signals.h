// The signals by which a scheduler announces the end of a job.
#pragma once

#include <csignal>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardkeep {

// By name, such as "SIGTERM".
const std::map<std::string, int>& preemption_signals();
std::string signal_name(int signal);

// From now on the signal is ignored unless `master` sent it, and then the process exits with 0.
void obey_only(int signal, pid_t master);

// Notes signals in place of their default action, for as long as it lives. A handler that the
// program had installed still runs, and a forked child behaves as if there were no catcher.
class SignalCatcher {
 public:
  explicit SignalCatcher(const std::vector<int>& signals);
  ~SignalCatcher();
  SignalCatcher(const SignalCatcher&) = delete;
  SignalCatcher& operator=(const SignalCatcher&) = delete;

  // One that has come since the last call.
  std::optional<int> take();

  // Keeps the handlers to the end of the process, whose exit status a further signal would replace.
  void outlive();

  // Lets a signal that was caught end the process after all, if it would have.
  static void give_back(int signal);

 private:
  std::map<int, std::uint32_t> seen_;
};

}  // namespace shardkeep
