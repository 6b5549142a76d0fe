#include "bucket/upload.h"

#include <future>
#include <list>

#include "base/thread.h"

namespace shardkeep {
namespace {

// With S3's number of parts, a file of unknown size may have 83 GB.
constexpr std::size_t kPartBytes = 8 << 20;
constexpr std::size_t kMostParts = 10'000;

bool has_ended(const std::future<void>& work) {
  return work.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

class Uploads::Output final : public OutputFile {
 public:
  Output(Uploads& owner, Connection& connection, std::string key, std::uint64_t bytes)
      : owner_(owner),
        connection_(connection),
        key_(std::move(key)),
        part_bytes_((bytes / (kMostParts * kPartBytes) + 1) * kPartBytes) {}
  ~Output() override {
    for (Part& part : parts_) part.thread.join();
  }
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;

  void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
    if (offset != sent_ + filled_)
      throw Error(SK_ERROR_INTERNAL, "{} is written out of order", key_);
    for (std::span rest(static_cast<const std::byte*>(data), bytes); !rest.empty();) {
      if (filled_ == part_bytes_) send_part();
      if (!buffer_) buffer_ = owner_.take_buffer(part_bytes_);
      const std::size_t count = std::min(rest.size(), part_bytes_ - filled_);
      copy_past_cache(buffer_.get() + filled_, rest.data(), count);
      filled_ += count;
      rest = rest.subspan(count);
    }
  }

  void finish() override {
    if (!upload_) {
      connection_.write(key_, {buffer_ ? reinterpret_cast<char*>(buffer_.get()) : "", filled_});
      if (buffer_) owner_.give_back(std::move(buffer_));
      return;
    }
    send_part();
    while (!parts_.empty()) await_oldest();
    connection_.finish_upload(upload_, key_);
  }

 private:
  struct Part {
    std::future<void> outcome;
    std::thread thread;
  };

  void send_part() {
    if (!upload_) upload_ = connection_.begin_upload(key_);
    // A slow one holds up no other, unless one has failed.
    while (!parts_.empty() && (has_ended(parts_.front().outcome) || has_failed_)) await_oldest();
    owner_.turns_.acquire();
    std::shared_ptr<std::byte> turn(buffer_.get(), [&owner = owner_, held = buffer_](auto) mutable {
      owner.give_back(std::move(held));
      owner.turns_.release();
    });
    buffer_.reset();
    std::packaged_task<void()> send(
        [this, turn = std::move(turn), at = sent_, bytes = filled_]() mutable {
          const std::shared_ptr<std::byte> data = std::move(turn);
          try {
            connection_.write_part(upload_, key_, at / part_bytes_, at, {data.get(), bytes});
          } catch (...) {
            has_failed_ = true;
            throw;
          }
        });
    // It joins the others only once it has a thread.
    std::list<Part> added(1);
    added.front().outcome = send.get_future();
    added.front().thread = start_thread("shardkeep-part", std::move(send));
    parts_.splice(parts_.end(), added);
    sent_ += std::exchange(filled_, 0);
  }

  void await_oldest() {
    Part part = std::move(parts_.front());
    parts_.pop_front();
    part.thread.join();
    part.outcome.get();
  }

  Uploads& owner_;
  Connection& connection_;
  const std::string key_;
  const std::size_t part_bytes_;
  Connection::Upload upload_{nullptr, nullptr};
  Blocks buffer_;
  std::size_t filled_ = 0;
  std::uint64_t sent_ = 0;
  std::list<Part> parts_;
  std::atomic<bool> has_failed_ = false;
};

std::unique_ptr<OutputFile> Uploads::create(Connection& connection, std::string key,
                                            std::uint64_t bytes) {
  return std::make_unique<Output>(*this, connection, std::move(key), bytes);
}

Blocks Uploads::take_buffer(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (buffers_.empty() || bytes > kPartBytes) return make_blocks(bytes);
  Blocks buffer = std::move(buffers_.back());
  buffers_.pop_back();
  return buffer;
}

void Uploads::give_back(Blocks buffer) {
  const std::lock_guard lock(mutex_);
  if (buffers_.size() <= kPartsUnderWay) buffers_.push_back(std::move(buffer));
}

}  // namespace shardkeep
