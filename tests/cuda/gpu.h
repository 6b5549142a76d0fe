// The one GPU of a process, as unhelpful as a real one may be.
//
// Its memory is the host's, and a stream moves only while some thread waits for it. A trainer
// computes on the host at once, and declares each write as a task. Until that task has run the
// bytes count as not written, so that work on another stream which touches them gets poison.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <vector>

namespace stand_in {

using Bytes = std::span<std::byte>;
using Clock = std::chrono::steady_clock;

inline constexpr std::chrono::microseconds kPoll{200};

struct Task {
  std::function<void()> run;
  std::function<bool()> is_blocked;
  std::vector<Bytes> writes;
};

struct Queue {
  std::deque<Task> tasks;
  std::uint64_t done = 0;
  std::function<bool()> is_last_collective_blocked = [] { return false; };

  std::uint64_t end() const { return done + tasks.size(); }
};

// As in stand_in.py.
struct Settings {
  std::uint64_t queue_length = 1024;
  std::uint64_t pinnable_bytes = UINT64_MAX;
  std::uint64_t has_one_queue = 0;  // as with CUDA_DEVICE_MAX_CONNECTIONS=1
  double patience_seconds = 50;     // after which a wait fails, as by NCCL's watchdog
};

// Likewise. They can be read while a call is held up.
struct Counts {
  std::atomic<std::uint64_t> round_trips;  // events that were waited for
  std::atomic<std::uint64_t> queries;
  std::atomic<std::uint64_t> kernels;
  std::atomic<std::uint64_t> downloads;
  std::atomic<std::uint64_t> uploads;
  std::atomic<std::uint64_t> collectives;
  std::atomic<std::uint64_t> pinned_bytes;
  std::atomic<std::uint64_t> blocked_threads;  // now, in a call that waits for the device
};

// One call of the driver. It holds the driver's lock, so all other threads' calls wait for it.
class Call {
 public:
  Call();

  // These return false if their patience has run out. Only `launch`, which waits while the queue
  // is full, lets other calls through meanwhile.
  bool launch(Queue& queue, Task task);
  bool wait_for(Queue& queue);
  bool wait_for_device();

 private:
  bool wait_until(const std::function<bool()>& condition, bool lets_others_through);

  std::unique_lock<std::mutex> lock_;
};

// Guarded by a Call, but for the atomics.
struct Gpu {
  Settings settings;
  Counts counts{};
  std::atomic<bool>* blocked_flag = nullptr;  // set by the next call that has to wait
  std::atomic<bool> is_stalled = false;
  std::atomic<bool> is_capturing = false;
  std::atomic<bool> is_capture_spoiled = false;

  std::mutex mutex;
  std::map<const void*, Queue> queues;
  std::vector<Bytes> pinned;
};

Gpu& gpu();

// These are for use within a Call. A null stream is the default one.
Queue& queue_of(const void* stream);
// Runs the queue up to that place, and returns false if it is blocked before.
bool advance(Queue& queue, std::uint64_t goal);
// Whether a task on another queue than this one has yet to write any of the bytes.
bool races(const Queue& queue, Bytes bytes);
bool is_pinned(Bytes bytes);

void poison(Bytes bytes);

}  // namespace stand_in
