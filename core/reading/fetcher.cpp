#include "reading/fetcher.h"

#include <algorithm>
#include <cstring>

#include "base/thread.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kLeastSegmentBytes = 8 << 20;
constexpr std::uint64_t kLeastRoom = 4 * kLeastSegmentBytes;
constexpr std::size_t kFetchingThreads = 16;

// Larger requests cost the server less, but each thread needs one, and room for it.
std::uint64_t choose_segment_bytes(const std::vector<Fetcher::Source>& sources,
                                   std::uint64_t room) {
  constexpr std::uint64_t kMostMultiple = 8;
  std::uint64_t wanted = 0;
  for (const Fetcher::Source& source : sources) {
    for (const auto& [first, last] : source.ranges) wanted += last - first;
  }
  const std::uint64_t least_wave = kFetchingThreads * kLeastSegmentBytes;
  const std::uint64_t multiple =
      std::min((wanted + least_wave - 1) / least_wave, room / least_wave);
  return std::clamp<std::uint64_t>(multiple, 1, kMostMultiple) * kLeastSegmentBytes;
}

}  // namespace

class Fetcher::Input final : public InputFile {
 public:
  Input(Fetcher& fetcher, std::size_t source) : fetcher_(fetcher), source_(source) {}

  std::uint64_t size() const override { return fetcher_.sources_[source_].file->bytes; }
  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    scan(offset, bytes, [&](auto run) { data = ::mempcpy(data, run.data(), run.size()); });
  }
  // A run ends at a chunk's end, which splits no element.
  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    for (const std::uint64_t end = offset + bytes; offset < end;) {
      const std::span<const std::byte> rest = fetcher_.take(source_, offset);
      const std::uint64_t count = std::min(end - offset, rest.size());
      visit(rest.first(count));
      offset += count;
    }
  }
  bool link(const Path&) override { return false; }

 private:
  Fetcher& fetcher_;
  const std::size_t source_;
};

Fetcher::Fetcher(std::vector<Source> sources, const Room& room, OnWait on_wait)
    : sources_(std::move(sources)),
      on_wait_(std::move(on_wait)),
      segment_bytes_(choose_segment_bytes(sources_, room.bytes)) {
  for (std::size_t source = 0; source < sources_.size(); ++source) cut(source);
  lay_out_ring(room);
  try {
    while (threads_.size() < std::min(kFetchingThreads, segments_.size())) {
      threads_.push_back(start_thread("shardkeep-fetch", [this] { work(); }));
    }
    std::unique_lock lock(mutex_);
    if (holds_all()) wait(lock, [&] { return fetched_ == total_; });
  } catch (...) {
    stop();
    throw;
  }
}

void Fetcher::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

// At multiples of the size of an upload's parts, since a server reads whole blocks of those.
void Fetcher::cut(std::size_t source) {
  std::uint64_t covered = 0;
  for (const auto& [first, last] : sources_[source].ranges) {
    const std::uint64_t end = std::min((last + kChunkBytes - 1) / kChunkBytes * kChunkBytes,
                                       sources_[source].file->bytes);
    for (covered = std::max(covered, first / kChunkBytes * kChunkBytes); covered < end;) {
      const bool goes_on = !segments_.empty() && segments_.back().source == source &&
                           segments_.back().offset + segments_.back().size == covered &&
                           covered % segment_bytes_ != 0;
      Segment& segment =
          goes_on ? segments_.back() : segments_.emplace_back(Segment{source, covered, 0});
      const std::uint64_t more = std::min(end - covered, segment_bytes_ - covered % segment_bytes_);
      segment.size += more;
      covered += more;
      total_ += more;
    }
  }
}

// No segment lies across its end.
void Fetcher::lay_out_ring(const Room& room) {
  ring_bytes_ = std::min(total_, std::max(room.bytes, kLeastRoom));
  ring_ = room.take(ring_bytes_);
  std::uint64_t end = 0;
  for (Segment& segment : segments_) {
    const std::uint64_t left = ring_bytes_ - end % ring_bytes_;
    segment.start = segment.size <= left ? end : end + left;
    end = segment.start + segment.size;
  }
}

std::byte* Fetcher::memory_of(const Segment& segment) const {
  return ring_.get() + segment.start % ring_bytes_;
}

void Fetcher::fetch(const Segment& segment, std::byte* bytes) const {
  const Source& source = sources_[segment.source];
  source.input->fetch(segment.offset, bytes, segment.size);
  check_chunks(*source.file, source.sums, segment.offset, {bytes, segment.size});
}

void Fetcher::work() {
  std::unique_lock lock(mutex_);
  const auto is_over = [&] { return is_stopped_ || failure_ || next_ == segments_.size(); };
  const auto has_room = [&] {
    return segments_[next_].start + segments_[next_].size <= segments_[passed_].start + ring_bytes_;
  };
  while (true) {
    changed_.wait(lock, [&] { return is_over() || has_room(); });
    if (is_over()) return;
    Segment& segment = segments_[next_++];
    lock.unlock();
    try {
      fetch(segment, memory_of(segment));
      lock.lock();
      segment.is_verified = true;
      fetched_ += segment.size;
    } catch (...) {
      lock.lock();
      if (!failure_) failure_ = std::current_exception();
    }
    changed_.notify_all();
  }
}

void Fetcher::wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition) {
  constexpr std::chrono::milliseconds kInterval{50};
  for (auto due = std::chrono::steady_clock::now(); !condition(); due += kInterval) {
    if (failure_) std::rethrow_exception(failure_);
    if (changed_.wait_until(lock, due + kInterval, [&] { return condition() || failure_; }))
      continue;
    const std::uint64_t fetched = fetched_;
    lock.unlock();
    on_wait_(fetched, total_);
    lock.lock();
  }
}

std::span<const std::byte> Fetcher::take(std::size_t source, std::uint64_t offset) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::partition_point(segments_, [&](const Segment& one) {
    return std::pair(one.source, one.offset + one.size) <= std::pair(source, offset);
  });
  if (found == segments_.end() || found->source != source || found->offset > offset) {
    throw Error(SK_ERROR_INTERNAL, "a range of {} was not fetched", sources_[source].file->name);
  }
  const auto place = static_cast<std::size_t>(found - segments_.begin());
  const auto rest_in = [&](const std::byte* bytes) {
    return std::span(bytes, found->size).subspan(offset - found->offset);
  };
  // Two boxes of one piece may interleave.
  if (place < passed_) {
    lock.unlock();
    refetched_ = make_blocks(found->size);
    fetch(*found, refetched_.get());
    return rest_in(refetched_.get());
  }
  while (total_ > ring_bytes_ && passed_ < place) {
    wait(lock, [&] { return segments_[passed_].is_verified; });
    ++passed_;
    changed_.notify_all();
  }
  wait(lock, [&] { return found->is_verified; });
  return rest_in(memory_of(*found));
}

std::unique_ptr<InputFile> Fetcher::open(const FileRecord& file) {
  return std::make_unique<Input>(
      *this, std::ranges::find(sources_, &file, &Source::file) - sources_.begin());
}

}  // namespace shardkeep
