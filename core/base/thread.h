#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace shardkeep {

// Starts a thread that takes no signals, so that they reach the trainer's handlers promptly and
// interrupt none of our system calls. The name, of at most 15 characters, shows in debuggers.
template <typename Action>
std::thread start_thread(const char* name, Action action) {
  return std::thread([name, action = std::move(action)]() mutable {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    action();
  });
}

// Calls `action` with each item, on this thread and on as many of `helpers` more as can be started.
// Throws the first exception, once all have ended.
template <typename Item, typename Action>
void share_out(const std::vector<Item>& items, std::size_t helpers, const Action& action) {
  std::atomic<std::size_t> next = 0;
  std::exception_ptr failure;
  std::once_flag has_failed;
  const auto work = [&] {
    try {
      for (std::size_t at = next++; at < items.size(); at = next++) action(items[at]);
    } catch (...) {
      next = items.size();
      std::call_once(has_failed, [&] { failure = std::current_exception(); });
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(helpers);
  try {
    while (threads.size() < helpers) threads.push_back(start_thread("shardkeep-share", work));
  } catch (const std::system_error&) {
    // Fewer will do.
  }
  work();
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

// Destroys a thing whose end takes file operations, but leaves that to a thread if it is slow: on a
// file system that hangs, the error would otherwise never be reported. The thing must own all that
// its destructor uses.
inline void dispose_of(std::shared_ptr<void> thing) noexcept {
  constexpr std::chrono::seconds kPatience{10};
  try {
    std::packaged_task<void()> task([thing = std::move(thing)]() mutable { thing.reset(); });
    const std::future<void> done = task.get_future();
    std::thread thread = start_thread("shardkeep-clean", std::move(task));
    done.wait_for(kPatience) == std::future_status::ready ? thread.join() : thread.detach();
  } catch (const std::exception&) {
    return;  // there was no thread, so it has been destroyed on this one
  }
}

}  // namespace shardkeep
