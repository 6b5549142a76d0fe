// Downloads the ranges that a reader is going to need, in parallel, and verifies their chunks.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "format/chunks.h"
#include "system/memory.h"

namespace shardkeep {

// For one thread. Its errors are those of the reads, and damage.
class Fetcher {
 public:
  struct Source {
    const FileRecord* file;
    std::unique_ptr<InputFile> input;
    ChunkSums sums;
    std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;  // starts and ends, sorted
  };
  // The most memory that it may use, and where that comes from.
  struct Room {
    std::size_t bytes;
    std::function<Blocks(std::size_t bytes)> take = make_blocks;
  };
  // Called now and then during a wait, with the bytes that have come and are to come. It may throw.
  using OnWait = std::function<void(std::uint64_t fetched, std::uint64_t of)>;

  // If all ranges fit in `room`, it returns once they are verified. Otherwise it keeps that far
  // ahead of the reads, which should then come in the order of the sources and their ranges.
  Fetcher(std::vector<Source> sources, const Room& room, OnWait on_wait);
  ~Fetcher() { stop(); }
  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  bool holds_all() const { return total_ == ring_bytes_; }
  // Of which only those ranges can be read.
  std::unique_ptr<InputFile> open(const FileRecord& file);

 private:
  class Input;
  struct Segment {
    std::size_t source;
    std::uint64_t offset;
    std::uint64_t size;
    std::uint64_t start = 0;  // in the ring, counting all its rounds
    bool is_verified = false;
  };

  void cut(std::size_t source);
  void lay_out_ring(const Room& room);
  std::byte* memory_of(const Segment& segment) const;
  void fetch(const Segment& segment, std::byte* bytes) const;
  void work();
  void wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition);
  // From that offset to the end of its segment, until the next call.
  std::span<const std::byte> take(std::size_t source, std::uint64_t offset);
  void stop();

  const std::vector<Source> sources_;
  const OnWait on_wait_;
  const std::uint64_t segment_bytes_;
  std::uint64_t total_ = 0;
  std::uint64_t ring_bytes_ = 0;
  Blocks ring_;
  Blocks refetched_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Segment> segments_;
  std::size_t next_ = 0;    // to fetch
  std::size_t passed_ = 0;  // those before it are dropped
  std::uint64_t fetched_ = 0;
  bool is_stopped_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace shardkeep
