// GPUs that do their work as late as they can: a stream moves only while an event on it is polled.
// The host faults if it touches their memory.
#pragma once

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>

#include "base/checksum.h"
#include "device/device.h"

namespace shardkeep {

// One for each rank of a job. They share a lock and an address space.
class LateGpus {
 public:
  struct Stream {
    struct Task {
      std::function<void()> run;  // null for a collective
    };
    std::deque<Task> tasks;
    std::uint64_t done = 0;
    std::uint64_t collectives_done = 0;
    std::atomic<std::uint64_t> collectives_queued = 0;
    std::atomic<bool> is_stalled = false;
  };

  explicit LateGpus(int ranks) : trainers_(ranks), own_(ranks) {
    static std::uint32_t last_number = 0;
    first_number_ = last_number + 1;
    for (Stream& own : own_) Device::provide(++last_number, std::make_unique<Gpu>(*this, own));
  }
  ~LateGpus() {
    EXPECT_TRUE(are_idle()) << "a copy has outlived its memory";
    Device::drain_abandoned_copies();  // or a later test would, when these are gone
    ::munmap(addresses_, kBytes);
  }
  LateGpus(const LateGpus&) = delete;
  LateGpus& operator=(const LateGpus&) = delete;

  std::uint32_t number(int rank) const { return first_number_ + rank; }
  Stream& trainers_stream(int rank) { return trainers_[rank]; }
  Stream& own_stream(int rank) { return own_[rank]; }
  // Holds up every call of the drivers, as a thread that waits for a device may.
  std::unique_lock<std::mutex> hold_up_calls() { return std::unique_lock(mutex_); }
  std::byte* allocate(std::size_t bytes) { return addresses_ + allocated_.fetch_add(bytes); }
  // For a task.
  std::byte* reach(const std::byte* address) { return &memory_[address - addresses_]; }

  void queue(Stream& stream, std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    stream.tasks.push_back({std::move(task)});
  }
  // Blocks its stream until all ranks have queued theirs.
  void queue_collective(int rank) {
    const std::lock_guard lock(mutex_);
    trainers_[rank].tasks.emplace_back();
    ++trainers_[rank].collectives_queued;
  }
  // As far as it is not blocked.
  void hurry(Stream& stream) {
    const std::lock_guard lock(mutex_);
    while (advance(stream)) continue;
  }
  bool are_idle() {
    const std::lock_guard lock(mutex_);
    return std::all_of(own_.begin(), own_.end(), [](auto& own) { return own.tasks.empty(); });
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{96} << 20;

  class Gpu final : public Driver {
   public:
    Gpu(LateGpus& all, LateGpus::Stream& own) : all_(all), own_(own) {}

    Stream own_stream() override { return &own_; }

    void pin(std::byte* memory, std::size_t bytes) override {
      std::array<char, 16> thread{};
      ::pthread_getname_np(::pthread_self(), thread.data(), thread.size());
      EXPECT_FALSE(std::string_view(thread.data()).starts_with("shardkeep-"))
          << "an agent would wait for the device";
      const std::lock_guard lock(all_.mutex_);
      all_.pinned_.emplace_back(memory, bytes);
    }

    std::unique_ptr<Event> record(Stream stream) override {
      const std::lock_guard lock(all_.mutex_);
      return std::make_unique<Reached>(all_, of(stream));
    }

    void download(Stream stream, std::byte* to, const std::byte* from, std::size_t size) override {
      all_.expect_pinned(to, size);
      all_.queue(of(stream), [=, this] { std::memcpy(to, all_.reach(from), size); });
    }

    void upload(Stream stream, std::byte* to, const std::byte* from, std::size_t size) override {
      all_.expect_pinned(from, size);
      all_.queue(of(stream), [=, this] { std::memcpy(all_.reach(to), from, size); });
    }

    void sample(Stream stream, std::span<const DeviceSpan> spans, std::uint64_t* digest) override {
      all_.expect_pinned(reinterpret_cast<std::byte*>(digest), sizeof *digest);
      all_.queue(of(stream), [this, digest, kept = std::vector(spans.begin(), spans.end())] {
        Checksum sum;
        for (const auto [data, size] : kept)
          sum.add(all_.reach(data), std::min(size, kSampleBytes));
        *digest = sum.value();
      });
    }

   private:
    static LateGpus::Stream& of(Stream stream) { return *static_cast<LateGpus::Stream*>(stream); }

    LateGpus& all_;
    LateGpus::Stream& own_;
  };

  class Reached final : public Driver::Event {
   public:
    Reached(LateGpus& all, Stream& stream)
        : all_(all), stream_(stream), goal_(stream.done + stream.tasks.size()) {}

    // Each look that finds it undone lets one task run.
    bool is_done() const override {
      const std::lock_guard lock(all_.mutex_);
      if (stream_.done >= goal_) return true;
      all_.advance(stream_);
      return false;
    }

   private:
    LateGpus& all_;
    Stream& stream_;
    const std::uint64_t goal_;
  };

  bool advance(Stream& stream) {
    if (stream.tasks.empty() || stream.is_stalled) return false;
    if (stream.tasks.front().run) {
      stream.tasks.front().run();
      pop(stream);
      return true;
    }
    for (const Stream& other : trainers_) {
      if (other.collectives_queued == other.collectives_done) return false;
    }
    for (Stream& other : trainers_) {
      while (other.tasks.front().run) advance(other);
      pop(other);
      ++other.collectives_done;
    }
    return true;
  }

  static void pop(Stream& stream) {
    stream.tasks.pop_front();
    ++stream.done;
  }

  void expect_pinned(const std::byte* data, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    EXPECT_TRUE(std::any_of(pinned_.begin(), pinned_.end(), [&](std::span<std::byte> range) {
      return range.data() <= data && data + bytes <= range.data() + range.size();
    }));
  }

  std::mutex mutex_;
  std::deque<Stream> trainers_;
  std::deque<Stream> own_;
  std::uint32_t first_number_ = 0;
  std::vector<std::span<std::byte>> pinned_;
  std::vector<std::byte> memory_ = std::vector<std::byte>(kBytes);
  std::byte* const addresses_ = static_cast<std::byte*>(
      ::mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::atomic<std::size_t> allocated_ = 0;
};

}  // namespace shardkeep
