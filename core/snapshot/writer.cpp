#include "snapshot/writer.h"

#include <algorithm>

#include "base/error.h"
#include "base/thread.h"
#include "snapshot/unchanged.h"
#include "state/batches.h"
#include "state/copy.h"

namespace shardkeep {
namespace {

constexpr std::chrono::milliseconds kCheckInterval{50};
constexpr std::string_view kSnapshotCopy = "the copy of its tensors to the host";

Error abandonment() { return {SK_ERROR_INTERRUPTED, "the save was abandoned"}; }

View view_of_bytes(const std::string& bytes) {
  return View::packed(reinterpret_cast<std::byte*>(const_cast<char*>(bytes.data())),
                      Box::whole({static_cast<std::int64_t>(bytes.size())}), 1);
}

// A device copies only runs of bytes, so these are packed on the host.
bool is_strided_on_device(const View& view) { return view.device != nullptr && !view.is_packed(); }

std::vector<const View*> strided_views_on_devices(const std::vector<DataFile>& files) {
  std::vector<const View*> views;
  for (const DataFile& file : files) {
    for (const View& view : file.views) {
      if (is_strided_on_device(view) && file.known_checksum.empty()) views.push_back(&view);
    }
  }
  return views;
}

}  // namespace

Writer::Writer(Pool& pool, std::vector<DataFile> data, DataOutput output, double patience_seconds)
    : pool_(pool),
      data_(std::move(data)),
      output_(std::move(output)),
      patience_seconds_(patience_seconds),
      watch_(DeviceWatch::current().patience_seconds()),
      thread_(start_thread("shardkeep-write", [this] { run(); })) {}

Writer::~Writer() {
  {
    const std::lock_guard lock(mutex_);
    abandoned_ = true;
    queue_.clear();  // for the next save, even if the thread is stuck in a write
  }
  changed_.notify_all();
  thread_.join();
}

void Writer::copy(const Check& check, EarlyCopy early) {
  early.keep_for(data_);
  if (pool_.is_pinned()) Device::drain_abandoned_copies();
  BatchedReader strided(strided_views_on_devices(data_));
  Chunk chunk;  // outlives the downloads into it
  try {
    for (const DataFile& file : data_) {
      if (!file.known_checksum.empty()) {
        copied_bytes_ += file.bytes;
        continue;
      }
      Filling filling{file.part, early, chunk};
      copy_view(view_of_bytes(file.header), filling, check);
      for (const View& view : file.views) {
        copy_view(is_strided_on_device(view) ? OnHost(strided.next()).view() : view, filling,
                  check);
      }
      if (chunk.block) push(chunk);
    }
  } catch (...) {
    FirstFailure less_telling;
    less_telling.attempt([&] { finish_downloads(); });
    throw;
  }
  finish_downloads();
  // From here on the trainer runs, and a call of the driver could be held up by one of its own.
  const std::lock_guard lock(mutex_);
  for (Chunk& queued : queue_) queued.filled.clear();
}

void Writer::copy_files(Files& files, const std::vector<Path>& sources, const Check& check) {
  start_writing();
  for (std::size_t i = 0; i < data_.size(); ++i) {
    const std::unique_ptr<InputFile> input = files.open(sources.at(i));
    for (std::uint64_t at = 0; at < data_[i].bytes; at += kBlockBytes) {
      Chunk chunk{take_block(check), std::min(kBlockBytes, data_[i].bytes - at)};
      input->read(at, chunk.block.get(), chunk.bytes);
      push(chunk);
    }
  }
}

std::vector<FileRecord> Writer::finish(const Check& check) {
  start_writing();
  while (true) {
    check();
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kCheckInterval, [&] { return written_ || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    if (written_) return *written_;
    check_progress();
  }
}

std::vector<FileRecord> Writer::with_joint_checksums(std::vector<FileRecord> records) const {
  for (std::size_t i = 0; i < records.size(); ++i) records[i].checksum = joint_.at(i).checksum();
  return records;
}

WorkDone Writer::written() const {
  WorkDone work{.bytes = written_bytes_};
  for (const DataFile& file : data_) work.of += file.bytes;
  return work;
}

// After a wait of one interval.
void Writer::check_progress() {
  if (const std::optional<Error> error = watch_.overdue()) throw Error(*error);
  idle_seconds_ += std::chrono::duration<double>(kCheckInterval).count();
  if (has_moved_.exchange(false)) idle_seconds_ = 0;
  if (idle_seconds_ <= patience_seconds_) return;
  throw Error(SK_ERROR_IO,
              "writing in {} has made no progress for {:.0f} s, with {}% done. If the file system "
              "is only slow, raise control.timeout",
              output_.target().directory.parent_path().string(), idle_seconds_,
              written().percent());
}

// A file's layout aligns every element, so none straddles two blocks.
void Writer::copy_view(const View& view, Filling& file, const Check& check) {
  auto& [part, early, chunk, offset] = file;
  const bool is_packed = view.is_packed();
  const std::int64_t volume = view.box.volume();
  for (std::int64_t done = 0; done < volume;) {
    if (!chunk.block) chunk = {early.take_block(part, offset), 0};
    if (!chunk.block) chunk = {take_block(check), 0};
    const auto room = static_cast<std::int64_t>(kBlockBytes - chunk.bytes);
    const std::int64_t count = std::min(volume - done, room / view.element_bytes);
    const auto bytes = static_cast<std::size_t>(count * view.element_bytes);
    std::byte* to = chunk.block.get() + chunk.bytes;
    if (view.device != nullptr) {
      Driver& driver = (*devices_.insert(view.device).first)->driver();
      driver.download(driver.own_stream(), to, view.data + done * view.element_bytes, bytes);
    } else if (is_packed) {
      const std::byte* from = view.data + done * view.element_bytes;
      if (!early.has(part, offset, {from, bytes})) copy_past_cache(to, from, bytes);
    } else {
      read_elements(view, done, count, to);
    }
    chunk.bytes += bytes;
    offset += bytes;
    done += count;
    if (chunk.bytes == kBlockBytes) push(chunk);
  }
}

Events Writer::record_downloads() const {
  Events events;
  for (Device* device : devices_) events.push_back(device->record().front());
  return events;
}

// Only the deadline ends this wait, since the trainer may free its tensors afterwards.
void Writer::finish_downloads() {
  const DeviceWatch::Scope scope(DeviceWatch::current(), nullptr);
  FirstFailure failure;
  for (Device* device : devices_) failure.attempt([&] { device->finish_copies(kSnapshotCopy); });
  failure.raise();
}

void Writer::start_writing() {
  const std::lock_guard lock(mutex_);
  may_write_ = true;
  changed_.notify_all();
}

Pool::Block Writer::take_block(const Check& check) {
  for (std::chrono::milliseconds patience{0};; patience = kCheckInterval) {
    check();
    if (Pool::Block block = pool_.take(patience)) return block;
    start_writing();
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (patience.count() > 0) check_progress();
  }
}

void Writer::push(Chunk& chunk) {
  chunk.filled = record_downloads();
  copied_bytes_ += chunk.bytes;
  const std::lock_guard lock(mutex_);
  queue_.push_back(std::exchange(chunk, {}));
  if (may_write_) changed_.notify_all();
}

std::unique_lock<std::mutex> Writer::wait_until(const std::function<bool()>& condition) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return abandoned_ || condition(); });
  if (abandoned_) throw abandonment();
  return lock;
}

Writer::Chunk Writer::pop() {
  std::unique_lock lock = wait_until([&] { return may_write_ && !queue_.empty(); });
  Chunk chunk = std::move(queue_.front());
  queue_.pop_front();
  lock.unlock();
  wait_until_done(chunk.filled, kSnapshotCopy);
  return chunk;
}

template <typename Output>
void Writer::pass_on(std::uint64_t bytes, Output& output) {
  for (std::uint64_t done = 0; done < bytes;) {
    const Chunk chunk = pop();
    output.append({chunk.block.get(), chunk.bytes});
    done += chunk.bytes;
    written_bytes_ += chunk.bytes;
    has_moved_ = true;
  }
}

void Writer::write_file(const DataFile& file) {
  if (!file.known_checksum.empty()) {
    wait_until([&] { return may_write_; });
    deliver_unchanged(file, output_, [this] {
      has_moved_ = true;
      wait_until([] { return true; });
    });
    written_bytes_ += file.bytes;
  } else if (file.runs.empty()) {
    output_.begin(file.part, file.own, file.bytes, [this] { has_moved_ = true; });
    pass_on(file.bytes, output_);
    output_.end();
  } else {
    JointOutput& joint = joint_.emplace_back(output_.joint_files(), file.part, file.runs);
    pass_on(file.bytes, joint);
    joint.finish();
  }
  has_moved_ = true;
}

void Writer::run() {
  std::vector<FileRecord> records;
  std::exception_ptr failure;
  const DeviceWatch::Scope scope(watch_, [this] {
    has_moved_ = true;  // the file system is not to blame
    const std::lock_guard lock(mutex_);
    if (abandoned_) throw abandonment();
  });
  try {
    for (const DataFile& file : data_) write_file(file);
    records = output_.finish();
  } catch (...) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  written_ = std::move(records);
  changed_.notify_all();
}

}  // namespace shardkeep
