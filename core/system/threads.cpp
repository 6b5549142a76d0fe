#include "system/threads.h"

#include <sched.h>

#include <mutex>
#include <vector>

#include "base/error.h"
#include "base/thread.h"

namespace shardkeep {

void require_threads_for_a_keeper() {
  constexpr std::size_t kThreads = 10;
  std::mutex held;
  std::unique_lock lock(held);
  std::vector<std::thread> threads;
  std::string cause;
  try {
    while (threads.size() < kThreads) {
      threads.push_back(start_thread("shardkeep-try", [&] { const std::lock_guard wait(held); }));
    }
  } catch (const std::system_error& error) {
    cause = error.what();
  }
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
  if (cause.empty()) return;
  throw Error(SK_ERROR_IO,
              "a keeper needs {} threads, and this process could start only {} ({}); raise the "
              "limit on processes (ulimit -u)",
              kThreads, threads.size(), cause);
}

void run_in_background() {
  const sched_param none{};
  ::sched_setscheduler(0, SCHED_BATCH, &none);
  ::sched_yield();
}

}  // namespace shardkeep
