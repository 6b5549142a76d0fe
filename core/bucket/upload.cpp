#include "bucket/upload.h"

#include <condition_variable>
#include <list>

#include "base/thread.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

// With S3's 10,000 parts, a file may have 83 GB.
constexpr std::size_t kPartBytes = 8 << 20;
constexpr std::size_t kPartsUnderWay = 10;

class Upload final : public OutputFile {
 public:
  Upload(Connection& connection, std::string key) : connection_(connection), key_(std::move(key)) {}
  ~Upload() override {
    for (Part& part : parts_) part.thread.join();
  }
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;

  void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
    if (offset != sent_ + filled_)
      throw Error(SK_ERROR_INTERNAL, "{} is written out of order", key_);
    for (std::span rest(static_cast<const std::byte*>(data), bytes); !rest.empty();) {
      if (filled_ == kPartBytes) send_part();
      if (!buffer_) buffer_ = make_blocks(kPartBytes);
      const std::size_t count = std::min(rest.size(), kPartBytes - filled_);
      std::copy_n(rest.data(), count, buffer_.get() + filled_);
      filled_ += count;
      rest = rest.subspan(count);
    }
  }

  void finish() override {
    if (upload_) {
      send_part();
      while (!parts_.empty()) take_back_part();
      connection_.finish_upload(upload_, key_);
    } else {
      connection_.write(key_, {buffer_ ? reinterpret_cast<char*>(buffer_.get()) : "", filled_});
    }
    buffer_.reset();
  }

 private:
  struct Part {
    Blocks buffer;
    std::thread thread;
    bool has_ended = false;
    std::exception_ptr failure;
  };

  void send_part() {
    if (!upload_) upload_ = connection_.begin_upload(key_);
    Blocks spare = parts_.size() == kPartsUnderWay ? take_back_part() : nullptr;
    // It joins the others only once it has a thread.
    std::list<Part> added(1);
    Part& part = added.front();
    part.buffer = std::exchange(buffer_, std::move(spare));
    part.thread = start_thread("shardkeep-part", [this, &part, at = sent_, bytes = filled_] {
      try {
        connection_.write_part(upload_, key_, at / kPartBytes, at, {part.buffer.get(), bytes});
      } catch (...) {
        part.failure = std::current_exception();
      }
      const std::lock_guard lock(mutex_);
      part.has_ended = true;
      ended_.notify_one();
    });
    parts_.splice(parts_.end(), added);
    sent_ += std::exchange(filled_, 0);
  }

  // Whichever ends first, so that a slow one holds up no other.
  Blocks take_back_part() {
    std::unique_lock lock(mutex_);
    auto found = parts_.end();
    ended_.wait(lock, [&] {
      return (found = std::ranges::find(parts_, true, &Part::has_ended)) != parts_.end();
    });
    lock.unlock();
    Part part = std::move(*found);
    parts_.erase(found);
    part.thread.join();
    if (part.failure) std::rethrow_exception(part.failure);
    return std::move(part.buffer);
  }

  Connection& connection_;
  const std::string key_;
  Connection::Upload upload_{nullptr, nullptr};
  Blocks buffer_;
  std::size_t filled_ = 0;
  std::uint64_t sent_ = 0;
  std::list<Part> parts_;
  std::mutex mutex_;
  std::condition_variable ended_;
};

}  // namespace

std::unique_ptr<OutputFile> make_upload(Connection& connection, std::string key) {
  return std::make_unique<Upload>(connection, std::move(key));
}

}  // namespace shardkeep
