#pragma once

#include <pthread.h>

#include <chrono>
#include <csignal>
#include <future>
#include <memory>
#include <thread>
#include <utility>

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
