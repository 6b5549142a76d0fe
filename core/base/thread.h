#pragma once

#include <pthread.h>

#include <csignal>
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

}  // namespace shardkeep
