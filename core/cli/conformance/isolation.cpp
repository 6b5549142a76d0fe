#include "cli/conformance/isolation.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <memory>
#include <optional>
#include <thread>

namespace shardkeep::conformance {
namespace {

// Its last byte is never written, so it can be read whenever its writer has died.
using Text = std::array<char, 4096>;

// Memory that the child shares with its parent.
struct ChildReport {
  Text trail{};
  Text detail{};
  Outcome outcome = Outcome::kFailed;
  std::optional<Ending> ending;
};

ChildReport* child_slate = nullptr;
thread_local std::string thread_trail;

void put(Text& text, const std::string& value) {
  text.at(value.copy(text.data(), text.size() - 1)) = '\0';
}

std::string after_trail(const std::string& trail, const std::string& reason) {
  return trail.empty() ? reason : trail + ": " + reason;
}

[[noreturn]] void run_child(const std::function<Verdict()>& check, ChildReport* child_report) {
  child_slate = child_report;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
  try {
    end_check(check(), Ending::kJudged);
  } catch (...) {
    fail_check(current_error().what());
  }
}

// Its status, or nothing if it had to be killed.
std::optional<int> wait_for_child(pid_t child, double timeout_seconds) {
  const auto start = std::chrono::steady_clock::now();
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (waited.count() > timeout_seconds) {
      ::kill(child, SIGKILL);
      ::waitpid(child, &status, 0);
      return std::nullopt;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return status;
}

std::string describe_death(int status) {
  if (!WIFSIGNALED(status)) {
    return fmt::format("it ended the process with status {}", WEXITSTATUS(status));
  }
  return fmt::format("it crashed with signal {} ({})", WTERMSIG(status),
                     ::strsignal(WTERMSIG(status)));
}

Error start_failure() {
  return {SK_ERROR_INTERNAL, "cannot start a process for a check: {}", std::strerror(errno)};
}

}  // namespace

IsolatedRun run_isolated(const std::function<Verdict()>& check, double timeout_seconds) {
  void* shared = ::mmap(nullptr, sizeof(ChildReport), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw start_failure();
  const auto unmap = [](ChildReport* child_report) { ::munmap(child_report, sizeof(ChildReport)); };
  const std::unique_ptr<ChildReport, decltype(unmap)> child_report(new (shared) ChildReport, unmap);

  // The child would print what is buffered a second time.
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child < 0) throw start_failure();
  if (child == 0) run_child(check, child_report.get());

  const std::optional<int> status = wait_for_child(child, timeout_seconds);
  if (child_report->ending)
    return {{child_report->outcome, child_report->detail.data()}, *child_report->ending};
  const std::string reason = status
                                 ? describe_death(*status)
                                 : fmt::format("it had not returned after {} s", timeout_seconds);
  return {{Outcome::kFailed, after_trail(child_report->trail.data(), reason)},
          status ? Ending::kJudged : Ending::kTimedOut};
}

Activity::Activity(const std::string& label) : outer_length_(thread_trail.size()) {
  thread_trail += (thread_trail.empty() ? "" : ", ") + label;
  resume();
}

Activity::~Activity() {
  if (std::uncaught_exceptions() > exceptions_before_) return;
  thread_trail.erase(outer_length_);
  resume();
}

const std::string& Activity::trail() { return thread_trail; }

void Activity::resume() { put(child_slate->trail, thread_trail); }

void end_check(const Verdict& verdict, Ending ending) {
  put(child_slate->detail, verdict.detail);
  child_slate->outcome = verdict.outcome;
  child_slate->ending = ending;
  std::fflush(nullptr);
  ::_exit(0);
}

void fail_check(const std::string& reason) {
  end_check({Outcome::kFailed, after_trail(thread_trail, reason)}, Ending::kJudged);
}

}  // namespace shardkeep::conformance
