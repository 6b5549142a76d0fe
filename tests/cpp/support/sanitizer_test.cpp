// How the sanitizers are set up, and that they report faults that are planted in core's code.
#include <dlfcn.h>
#include <zmq.h>

#include <atomic>

#include "base/checksum.h"
#include "base/thread.h"
#include "shardkeep/box.hpp"
#include "support/support.h"

extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "halt_on_error=1";
}

// libzmq is not instrumented, so the atomics of its queues are invisible. This ignores only the
// calls of memcpy and the like that it and its cipher make. `race:libzmq` would also hide a race of
// ours under any of its frames.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "called_from_lib:libzmq.so\ncalled_from_lib:libsodium.so\n";
}

extern "C" [[gnu::visibility("default")]] const char* __ubsan_default_options() {
  return "print_stacktrace=1";
}

#ifdef SHARDKEEP_SANITIZES_THREADS
#include <sanitizer/tsan_interface.h>

// Stands in for libzmq's, to tell TSan the one order that our code needs from those queues: lending
// a buffer comes before libzmq's call to free it.
int zmq_msg_init_data(zmq_msg_t* message, void* data, size_t size, zmq_free_fn* give_back,
                      void* hint) {
  struct Loan {
    zmq_free_fn* give_back;
    void* hint;
  };
  static const auto real =
      reinterpret_cast<decltype(&zmq_msg_init_data)>(::dlsym(RTLD_NEXT, "zmq_msg_init_data"));
  const auto end_loan = [](void* lent, void* opaque) {
    __tsan_acquire(opaque);
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(opaque));
    if (loan->give_back != nullptr) loan->give_back(lent, loan->hint);
  };
  auto* loan = new Loan{give_back, hint};
  __tsan_release(loan);
  return real(message, data, size, end_loan, loan);
}
#endif

namespace shardkeep {
namespace {

TEST(SanitizerDeathTest, ReportsARace) {
  if (kSanitizer != "thread") GTEST_SKIP();
  const auto race = [] {
    Checksum sum;
    // Relaxed, so that it orders the two without synchronizing them.
    std::atomic<bool> is_added = false;
    std::thread other = start_thread("racer", [&] {
      sum.add("one");
      is_added.store(true, std::memory_order_relaxed);
    });
    while (!is_added.load(std::memory_order_relaxed)) std::this_thread::yield();
    sum.add("two");
    other.join();
  };
  EXPECT_DEATH(race(), "data race");
}

TEST(SanitizerDeathTest, ReportsAnOverrunAndAnOverflow) {
  if (kSanitizer != "address") GTEST_SKIP();
  EXPECT_DEATH(Checksum().add(std::vector<char>(8).data(), 9), "heap-buffer-overflow");
  EXPECT_DEATH(row_major_strides({1, INT64_MAX, 2}), "signed integer overflow");
}

}  // namespace
}  // namespace shardkeep
