// What a trainer does to its GPU, for stand_in.py. A call that waits returns false if it gave up.
#include <algorithm>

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

void stand_in_stall(bool all, bool copies) {
  gpu().is_stalled = all;
  gpu().are_copies_stalled = copies;
}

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

// `queued` lies in memory that the members share, and counts the collectives of each.
bool stand_in_collective(void* stream, std::atomic<std::uint64_t>* queued, std::uint64_t members,
                         std::uint64_t member) {
  Call call;
  const auto is_blocked = [=, number = queued[member] + 1] {
    return std::any_of(queued, queued + members, [&](const auto& one) { return one < number; });
  };
  if (!call.launch(queue_of(stream), {.is_blocked = is_blocked})) return false;
  ++queued[member];
  ++gpu().counts.collectives;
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
