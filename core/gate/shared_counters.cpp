// System V's segments, since they need no file and no room in a container's small /dev/shm, can be
// found by a number, and go away with the last process that has them.
#include "gate/shared_counters.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <filesystem>
#include <span>

#include "base/error.h"

namespace shardkeep {
namespace {

// Only those in use take memory.
constexpr std::uint32_t kMostCounters = 1 << 16;

[[noreturn]] void refuse_to_share() {
  throw Error(SK_ERROR_INTERNAL,
              "the ranks of this host cannot share memory (System V): {}. Run them as one user in "
              "one IPC namespace",
              std::strerror(errno));
}

// Null if the segment is gone.
void* attach(int segment, std::size_t bytes) {
  void* memory = ::shmat(segment, nullptr, 0);
  if (reinterpret_cast<std::intptr_t>(memory) == -1) {
    if (errno == EINVAL || errno == EIDRM) return nullptr;
    refuse_to_share();
  }
  // A DataLoader's worker must not keep a dead rank's segments alive.
  ::madvise(memory, bytes, MADV_DONTFORK);
  return memory;
}

void* create_segment(int& segment, std::size_t bytes) {
  segment = ::shmget(IPC_PRIVATE, bytes, SHM_NORESERVE | 0600);
  if (segment < 0) refuse_to_share();
  void* memory = attach(segment, bytes);
  // Linux lets others attach it all the same.
  ::shmctl(segment, IPC_RMID, nullptr);
  return memory;
}

}  // namespace

struct SharedCounters::Row {
  std::atomic<std::uint32_t> used;
  std::atomic<bool> is_away;
  std::atomic<std::uint32_t> wakings;
  std::atomic<std::uint32_t> sleepers;
  std::atomic<std::int64_t> asked_at;
  std::array<SharedCounter, kMostCounters> all;

  std::span<SharedCounter> counters() { return {all.data(), used}; }

  SharedCounter* find(std::uint64_t group) {
    const std::span<SharedCounter> known = counters();
    const auto found = std::find_if(known.rbegin(), known.rend(),
                                    [&](const SharedCounter& one) { return one.group == group; });
    return found == known.rend() ? nullptr : &*found;
  }

  // Twice, until both agree: a mixture of two instants could show a wait that never was.
  std::vector<Counter> read() {
    std::vector<Counter> last;
    while (true) {
      std::vector<Counter> now;
      for (const SharedCounter& one : counters()) {
        now.push_back(
            {one.group, one.count, one.members, one.by_trainer, one.receiver, one.is_waiting});
      }
      const auto agree = [](const Counter& a, const Counter& b) {
        return a.count == b.count && a.by_trainer == b.by_trainer;
      };
      if (std::equal(now.begin(), now.end(), last.begin(), last.end(), agree)) return now;
      last = std::move(now);
    }
  }
};

void SharedCounters::Detach::operator()(void* memory) const { ::shmdt(memory); }

std::string SharedCounters::host_identity() {
  std::error_code without_namespaces;
  return fmt::format(
      "{} {}", std::filesystem::read_symlink("/proc/self/ns/ipc", without_namespaces).string(),
      ::geteuid());
}

SharedCounters::SharedCounters(int rank) : rank_(rank) {
  rows_[rank].reset(static_cast<Row*>(create_segment(address_.counters, sizeof(Row))));
  // No other process attaches this one, so it lasts exactly as long as its rank.
  sign_of_life_.reset(create_segment(address_.sign_of_life, 1));
}

SharedCounters::~SharedCounters() = default;

void SharedCounters::connect(const std::map<int, CountersAddress>& ranks) {
  for (const auto& [rank, address] : ranks) {
    if (rank == rank_) continue;
    signs_of_life_.push_back(address.sign_of_life);
    if (void* row = attach(address.counters, sizeof(Row)))
      rows_[rank].reset(static_cast<Row*>(row));
  }
}

SharedCounter& SharedCounters::add(std::uint64_t group, Members members, int receiver) {
  Row& row = own();
  if (row.used == kMostCounters) {
    throw Error(SK_ERROR_CALL,
                "rank {} has used more than {} process groups and partners; make each group once, "
                "and use it again",
                rank_, kMostCounters);
  }
  SharedCounter& counter = row.all[row.used];
  counter.group = group;
  counter.members = members;
  counter.receiver = receiver;
  ++row.used;
  return counter;
}

SharedCounter* SharedCounters::find(int rank, std::uint64_t group) const {
  return rows_.at(rank)->find(group);
}

void SharedCounters::set_away(bool is_away) {
  if (own().is_away.exchange(is_away) != is_away) wake();
}

void SharedCounters::leave() {
  sign_of_life_.reset();
  wake();
}

bool SharedCounters::has_lost_a_rank() const {
  return std::any_of(signs_of_life_.begin(), signs_of_life_.end(), [](int segment) {
    shmid_ds status{};
    return ::shmctl(segment, IPC_STAT, &status) != 0;
  });
}

std::map<int, RankCounters> SharedCounters::read_all() const {
  std::map<int, RankCounters> all;
  for (const auto& [rank, row] : rows_) all[rank] = {rank, row->is_away, row->read()};
  return all;
}

void SharedCounters::permit(int rank, std::uint64_t group, std::int64_t count) {
  for (const auto& [owner, row] : rows_) {
    SharedCounter* counter = rank < 0 || rank == owner ? row->find(group) : nullptr;
    if (counter == nullptr) continue;
    std::int64_t before = counter->permitted;
    while (before < count && !counter->permitted.compare_exchange_weak(before, count)) continue;
  }
}

bool SharedCounters::take_turn_to_ask(std::chrono::microseconds interval) {
  using namespace std::chrono;
  const std::int64_t now = floor<microseconds>(steady_clock::now().time_since_epoch()).count();
  std::int64_t last = first().asked_at;
  return std::abs(now - last) >= interval.count() &&
         first().asked_at.compare_exchange_strong(last, now);
}

std::uint32_t SharedCounters::ticket() const { return first().wakings; }

void SharedCounters::sleep(std::uint32_t ticket, std::chrono::microseconds at_most) {
  const timespec pause{0, std::chrono::nanoseconds(at_most).count()};
  ++first().sleepers;
  ::syscall(SYS_futex, &first().wakings, FUTEX_WAIT, ticket, &pause);
  --first().sleepers;
}

void SharedCounters::wake() {
  ++first().wakings;
  if (first().sleepers > 0) ::syscall(SYS_futex, &first().wakings, FUTEX_WAKE, INT_MAX);
}

}  // namespace shardkeep
