// What a trainer does to its GPU, for stand_in.py. A call that waits returns false if it gave up.
#include <algorithm>
#include <thread>
#include <utility>

#include "gpu.h"

using namespace stand_in;

namespace {

struct Range {
  std::byte* data;
  std::uint64_t size;
};

}  // namespace

extern "C" {

void stand_in_configure(const Settings* settings) {
  const Call call;
  gpu().settings = *settings;
}

const Counts* stand_in_counts() { return &gpu().counts; }

void stand_in_flag_next_block(std::atomic<bool>* flag) {
  const Call call;
  gpu().blocked_flag = flag;
}

void stand_in_stall(bool is_stalled) { gpu().is_stalled = is_stalled; }

// Returns whether the capture that ends, if any, was spoiled.
bool stand_in_capture(bool is_capturing) {
  gpu().is_capturing = is_capturing;
  return gpu().is_capture_spoiled.exchange(false);
}

// A kernel whose results the host has computed already. Sets `is_done` when it has run.
bool stand_in_launch(void* stream, const Range* writes, std::uint64_t write_count,
                     const Range* reads, std::uint64_t read_count, bool* is_done) {
  Call call;
  Queue& queue = queue_of(stream);
  const bool is_early = std::any_of(reads, reads + read_count, [&](const Range& range) {
    return races(queue, {range.data, range.size});
  });
  Task task{.run = [is_done] { *is_done = true; }};
  for (const Range& range : std::span(writes, write_count)) {
    task.writes.emplace_back(range.data, range.size);
    if (is_early) poison(task.writes.back());
  }
  return call.launch(queue, std::move(task));
}

// `reached` lies in memory that the members share, and counts the collectives that the stream of
// each has come to. One that is queued behind a stuck one has not been reached.
bool stand_in_collective(void* stream, std::atomic<std::uint64_t>* reached, std::uint64_t members,
                         std::uint64_t member) {
  static std::map<const void*, std::uint64_t> queued;
  Call call;
  Queue& queue = queue_of(stream);
  const std::uint64_t number = ++queued[reached];
  const auto is_blocked = [=] {
    return std::any_of(reached, reached + members, [&](const auto& one) { return one < number; });
  };
  if (!call.launch(queue, {.is_blocked = is_blocked})) return false;
  ++gpu().counts.collectives;
  const auto is_behind = std::exchange(queue.is_last_collective_blocked, is_blocked);
  const auto reach = [=] {
    while (is_behind()) std::this_thread::sleep_for(kPoll);
    ++reached[member];
  };
  is_behind() ? std::thread(reach).detach() : reach();
  return true;
}

// One launch more than the queue has room for.
bool stand_in_fill_queue(void* stream) {
  Call call;
  for (std::uint64_t i = 0; i <= gpu().settings.queue_length; ++i) {
    if (!call.launch(queue_of(stream), {})) return false;
  }
  return true;
}

// As a copy to pageable memory does.
bool stand_in_wait_for_stream(void* stream) {
  Call call;
  return call.wait_for(queue_of(stream));
}

// As loading a kernel, freeing and pinning do.
bool stand_in_wait_for_device(void*) { return Call().wait_for_device(); }
}
