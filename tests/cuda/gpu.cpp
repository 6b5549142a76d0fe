#include "gpu.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace stand_in {
namespace {

bool overlap(Bytes a, Bytes b) {
  return std::max(a.data(), b.data()) < std::min(a.data() + a.size(), b.data() + b.size());
}

}  // namespace

Gpu& gpu() {
  static auto* const one = new Gpu;  // threads may call the driver while the process exits
  return *one;
}

Call::Call() : lock_(gpu().mutex) {}

bool Call::launch(Queue& queue, Task task) {
  const auto has_room = [&] {
    return queue.tasks.size() < gpu().settings.queue_length || advance(queue, queue.done + 1);
  };
  if (!wait_until(has_room, true)) return false;
  queue.tasks.push_back(std::move(task));
  return true;
}

bool Call::wait_for(Queue& queue) {
  return wait_until([&] { return advance(queue, queue.end()); }, false);
}

bool Call::wait_for_device() {
  return std::ranges::all_of(gpu().queues, [&](auto& entry) { return wait_for(entry.second); });
}

bool Call::wait_until(const std::function<bool()>& condition, bool lets_others_through) {
  if (condition()) return true;
  const auto deadline =
      Clock::now() + std::chrono::duration<double>(gpu().settings.patience_seconds);
  ++gpu().counts.blocked_threads;
  if (auto* flag = std::exchange(gpu().blocked_flag, nullptr)) *flag = true;
  bool holds = false;
  while (!holds && Clock::now() < deadline) {
    if (lets_others_through) lock_.unlock();
    std::this_thread::sleep_for(kPoll);
    if (lets_others_through) lock_.lock();
    holds = condition();
  }
  --gpu().counts.blocked_threads;
  return holds;
}

Queue& queue_of(const void* stream) {
  return gpu().queues[gpu().settings.has_one_queue != 0 ? nullptr : stream];
}

bool advance(Queue& queue, std::uint64_t goal) {
  for (; queue.done < goal; ++queue.done) {
    const Task& task = queue.tasks.front();
    if (gpu().is_stalled || (task.is_blocked && task.is_blocked())) return false;
    if (task.run) task.run();
    queue.tasks.pop_front();
  }
  return true;
}

bool races(const Queue& queue, Bytes bytes) {
  for (const auto& [stream, other] : gpu().queues) {
    if (&other == &queue) continue;
    for (const Task& task : other.tasks) {
      if (std::ranges::any_of(task.writes, [&](Bytes one) { return overlap(one, bytes); })) {
        return true;
      }
    }
  }
  return false;
}

// A real copy may not straddle two registrations either.
bool is_pinned(Bytes bytes) {
  return std::ranges::any_of(gpu().pinned, [&](Bytes range) {
    return range.data() <= bytes.data() &&
           bytes.data() + bytes.size() <= range.data() + range.size();
  });
}

void poison(Bytes bytes) { std::ranges::fill(bytes, std::byte{0x5a}); }

}  // namespace stand_in
