// `shardkeep supervise`: hands a scheduler's signal to the ranks, past the launcher, so that no
// launcher's patience runs out and none of their exit statuses hides the outcome.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>

#include "base/descriptors.h"
#include "base/signals.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "preemption/supervision.h"
#include "shardkeep/trainer.h"

namespace shardkeep {
namespace {

// As a shell has them.
constexpr int kExitNotRun = 127;
constexpr int kExitBySignal = 128;
constexpr timespec kLookInterval{0, 200'000'000};
// A launcher that outlives its stopped ranks by this much is starting them again.
constexpr std::chrono::seconds kLauncherPatience{2};

bool is_users(int signal) { return signal == SIGUSR1 || signal == SIGUSR2; }

class NewsFile {
 public:
  NewsFile() {
    const int file = ::mkstemp(path_.data());
    if (file < 0) throw Error(SK_ERROR_IO, "cannot create {}: {}", path_, describe_errno(errno));
    ::close(file);
  }
  ~NewsFile() { ::unlink(path_.c_str()); }
  NewsFile(const NewsFile&) = delete;
  NewsFile& operator=(const NewsFile&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "shardkeep-supervisor-XXXXXX";
};

pid_t start_launcher(Names command, const NewsFile& news, const sigset_t& mask) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  ::setenv(kSupervisorVariable, news.path().c_str(), 1);
  const pid_t child = ::fork();
  if (child < 0) throw Error(SK_ERROR_IO, "cannot start {}: {}", command[0], describe_errno(errno));
  if (child > 0) return child;
  // Some schedulers signal every process of a job, and launchers die of these.
  std::signal(SIGUSR1, SIG_IGN);
  std::signal(SIGUSR2, SIG_IGN);
  ::sigprocmask(SIG_SETMASK, &mask, nullptr);
  ::execvp(words[0], words.data());
  print_complaint(fmt::format("cannot run {}: {}", command[0], describe_errno(errno)));
  ::_exit(kExitNotRun);
}

// With no rank to take it there is nothing to save, and the job ends as it would have.
void relay(int signal, const std::vector<RankNews>& ranks, pid_t launcher) {
  bool is_taken = false;
  for (const RankNews& rank : ranks) {
    if (std::ranges::count(rank.signals, signal) == 0 || !is_running(rank.process)) continue;
    is_taken = ::kill(rank.process.id, signal) == 0 || is_taken;
  }
  if (!is_taken) ::kill(launcher, is_users(signal) ? SIGTERM : signal);
}

bool has_stopped(const std::vector<RankNews>& ranks) {
  return std::ranges::any_of(ranks, &RankNews::has_stopped);
}

bool has_exited_after_stop(const std::vector<RankNews>& ranks) {
  return has_stopped(ranks) && std::ranges::none_of(ranks, [](const RankNews& rank) {
           return rank.has_stopped && is_running(rank.process);
         });
}

}  // namespace

int supervise_launcher(const Invocation& invocation) {
  if (invocation.command.empty()) {
    throw Error(SK_ERROR_CALL, "name the command to run; see `shardkeep supervise --help`");
  }
  sigset_t awaited;
  sigset_t before;
  sigemptyset(&awaited);
  for (const auto& [name, signal] : preemption_signals()) sigaddset(&awaited, signal);
  for (const int signal : {SIGINT, SIGCHLD}) sigaddset(&awaited, signal);
  ::sigprocmask(SIG_BLOCK, &awaited, &before);
  const NewsFile news;
  const pid_t launcher = start_launcher(invocation.command, news, before);

  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline;
  int status = 0;
  while (::waitpid(launcher, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = ::sigtimedwait(&awaited, &info, &kLookInterval);
    const std::vector<RankNews> ranks = read_rank_news(news.path());
    // A terminal has sent its Ctrl-C to the launcher too.
    const bool is_typed = signal == SIGINT && info.si_code == SI_KERNEL;
    if (signal > 0 && signal != SIGCHLD && !is_typed) relay(signal, ranks, launcher);
    if (deadline == Clock::time_point()) {
      if (has_exited_after_stop(ranks)) deadline = Clock::now() + kLauncherPatience;
    } else if (Clock::now() > deadline) {
      ::kill(launcher, SIGTERM);
      deadline = Clock::time_point::max();
    }
  }
  if (has_stopped(read_rank_news(news.path()))) return SK_EXIT_PREEMPTED;
  return WIFSIGNALED(status) ? kExitBySignal + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace shardkeep
