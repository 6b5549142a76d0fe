#include "net/packet.h"

#include <algorithm>
#include <array>

namespace shardkeep {
namespace {

constexpr std::size_t kLeastLentBytes = 16 << 10;

// Before each message: those of its head and of its payload.
using Lengths = std::array<std::uint64_t, 2>;

void copy_to_frames(std::string_view bytes, Frames& frames) {
  for (std::size_t at = 0; at < bytes.size(); at += kFrameBytes) {
    frames.emplace_back(bytes.substr(at, kFrameBytes));
  }
}

// ZeroMQ lets go of the bytes on a thread of its own.
void lend_to_frames(const Payload& bytes, Frames& frames) {
  for (std::size_t at = 0; at < bytes->size(); at += kFrameBytes) {
    frames.emplace_back(
        const_cast<char*>(bytes->data() + at), std::min(kFrameBytes, bytes->size() - at),
        [](void*, void* owner) { delete static_cast<Payload*>(owner); }, new Payload(bytes));
  }
}

class FrameReader {
 public:
  explicit FrameReader(std::span<const zmq::message_t> frames) : frames_(frames) {
    for (const zmq::message_t& frame : frames) left_ += frame.size();
  }

  bool is_at_end() const { return left_ == 0; }

  std::string take(std::uint64_t count) {
    WireReader::require(count <= left_);
    left_ -= count;
    std::string bytes;
    bytes.reserve(count);
    while (bytes.size() < count) {
      if (rest_.empty()) rest_ = frames_[next_++].to_string_view();
      const std::string_view run = rest_.substr(0, count - bytes.size());
      bytes += run;
      rest_.remove_prefix(run.size());
    }
    return bytes;
  }

 private:
  const std::span<const zmq::message_t> frames_;
  std::size_t next_ = 0;
  std::string_view rest_;  // of the frame before that
  std::uint64_t left_ = 0;
};

}  // namespace

void encode_packet(std::span<const Message> messages, Frames& frames) {
  std::string copied;
  for (const Message& message : messages) {
    const std::string head = encode_head(message);
    const Lengths lengths{head.size(), message.bytes().size()};
    copied.append(reinterpret_cast<const char*>(lengths.data()), sizeof lengths) += head;
    if (message.bytes().size() < kLeastLentBytes) {
      copied += message.bytes();
    } else {
      copy_to_frames(std::exchange(copied, {}), frames);
      lend_to_frames(message.payload, frames);
    }
  }
  copy_to_frames(copied, frames);
}

std::vector<Message> decode_packet(std::span<const zmq::message_t> frames) {
  std::vector<Message> messages;
  for (FrameReader reader(frames); !reader.is_at_end();) {
    Lengths lengths{};
    reader.take(sizeof lengths).copy(reinterpret_cast<char*>(lengths.data()), sizeof lengths);
    messages.push_back(decode_head(reader.take(lengths[0])));
    messages.back().payload = make_payload(reader.take(lengths[1]));
  }
  return messages;
}

}  // namespace shardkeep
