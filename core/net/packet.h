// Several messages as one of ZeroMQ's. Each frame costs an encryption, and each packet a wakeup.
#pragma once

#include <span>
#include <vector>
#include <zmq.hpp>

#include "protocol/message.h"

namespace shardkeep {

// ZeroMQ takes in a whole frame before it knows who sent it, so frames are small.
inline constexpr std::size_t kFrameBytes = 256 << 10;

using Frames = std::vector<zmq::message_t>;

// Adds to `frames`. A large payload is lent to them.
void encode_packet(std::span<const Message> messages, Frames& frames);
// Throws on frames that are no packet.
std::vector<Message> decode_packet(std::span<const zmq::message_t> frames);

}  // namespace shardkeep
