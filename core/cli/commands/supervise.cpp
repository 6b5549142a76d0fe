// `shardkeep supervise`: hands a scheduler's signal to the ranks, past the launcher, so that no
// launcher's patience runs out and none of their exit statuses hides the outcome.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <optional>
#include <set>
#include <span>

#include "cli/commands/commands.h"
#include "cli/terminal/output.h"
#include "preemption/supervision.h"
#include "shardkeep/trainer.h"
#include "system/descriptors.h"
#include "system/signals.h"

namespace shardkeep {
namespace {

// As a shell has them.
constexpr int kExitNotRun = 127;
constexpr int kExitBySignal = 128;
constexpr timespec kLookInterval{0, 200'000'000};

// A rank may need its launcher in order to end, as for its store.
constexpr std::chrono::seconds kClearingUp{30};

using Clock = std::chrono::steady_clock;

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

// Keeps a signal for ranks that listen only later, as after the job's start or between two keepers.
class Relay {
 public:
  explicit Relay(pid_t launcher) : launcher_(launcher) {}

  bool has_stopped() const { return std::ranges::any_of(news_, &RankNews::has_stopped); }

  void hear(std::vector<RankNews> news) {
    const bool had_stopped = has_stopped();
    const std::size_t known = std::exchange(news_, std::move(news)).size();
    for (const RankNews& rank : std::span(news_).subspan(std::min(known, news_.size()))) {
      const auto is_it = [&](const RankNews& other) { return other.process.id == rank.process.id; };
      // The launcher has taken the stop for a failure, and started the job again.
      const bool is_restart =
          had_stopped && std::none_of(news_.begin(), news_.begin() + known, is_it);
      if (is_restart && !std::exchange(has_ended_launcher_, true)) ::kill(launcher_, SIGTERM);
      if (signal_) send(*signal_, rank);
    }
  }

  // With no rank to take it there is nothing to save, so one that ends a job does so as it would
  // have.
  void pass_on(int signal) {
    bool is_taken = is_users(signal);
    for (const RankNews& rank : news_) is_taken = send(signal, rank) || is_taken;
    if (is_taken) {
      signal_ = signal;
      if (!is_users(signal) && std::getenv("SLURM_STEP_ID") != nullptr) suspend_launchers();
    } else {
      resume_launchers();
      ::kill(launcher_, signal);
    }
  }

  // Whether a rank that has had the signal is still saving, or clearing up after that.
  bool is_ending() {
    const auto is_alive = [](const RankNews& rank) { return is_running(rank.process); };
    if (!has_stopped()) cleared_up_by_ = Clock::now() + kClearingUp;
    return signal_ && std::ranges::any_of(news_, is_alive) && Clock::now() < cleared_up_by_;
  }

  void resume_launchers() {
    for (const pid_t launcher : std::exchange(suspended_, {})) ::kill(launcher, SIGCONT);
  }

 private:
  // Slurm signals every process of a step, and a launcher would kill the ranks within seconds.
  void suspend_launchers() {
    for (const RankNews& rank : news_) {
      std::vector<pid_t> above;
      std::optional<Process> process =
          is_running(rank.process) ? find_process(rank.process.id) : std::nullopt;
      for (; process && process->parent != ::getpid(); process = find_process(process->parent)) {
        above.push_back(process->parent);
      }
      if (process) suspended_.insert(above.begin(), above.end());
    }
    for (const RankNews& rank : news_) suspended_.erase(rank.process.id);
    for (const pid_t launcher : suspended_) ::kill(launcher, SIGSTOP);
  }

  static bool send(int signal, const RankNews& rank) {
    return std::ranges::count(rank.signals, signal) > 0 && is_running(rank.process) &&
           ::kill(rank.process.id, signal) == 0;
  }

  const pid_t launcher_;
  std::vector<RankNews> news_;
  std::optional<int> signal_;
  std::set<pid_t> suspended_;
  Clock::time_point cleared_up_by_;
  bool has_ended_launcher_ = false;
};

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
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // ranks stay below it if their launcher dies
  const NewsFile news;
  const pid_t launcher = start_launcher(invocation.command, news, before);

  Relay relay(launcher);
  std::optional<int> status;
  while (true) {
    int of_child = 0;
    while (const pid_t child = std::max(::waitpid(-1, &of_child, WNOHANG), 0)) {
      if (child == launcher) status = of_child;
    }
    siginfo_t info{};
    const int signal = ::sigtimedwait(&awaited, &info, &kLookInterval);
    relay.hear(read_rank_news(news.path()));
    // A terminal has sent its Ctrl-C to the launcher too.
    const bool is_typed = signal == SIGINT && info.si_code == SI_KERNEL;
    if (signal > 0 && signal != SIGCHLD && !is_typed) relay.pass_on(signal);
    if (relay.is_ending()) continue;
    relay.resume_launchers();
    if (status) break;
  }
  if (std::ranges::any_of(read_rank_news(news.path()), &RankNews::has_stopped))
    return SK_EXIT_PREEMPTED;
  return WIFSIGNALED(*status) ? kExitBySignal + WTERMSIG(*status) : WEXITSTATUS(*status);
}

}  // namespace shardkeep
