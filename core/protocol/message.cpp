#include "protocol/message.h"

namespace shardkeep {

std::string encode_head(const Message& message) {
  return to_wire(std::tie(message.content, message.request, message.ranks));
}

Message decode_head(std::string_view bytes) {
  Message message;
  std::tie(message.content, message.request, message.ranks) =
      from_wire<std::tuple<Message::Content, std::uint64_t, RankSet>>(bytes);
  return message;
}

}  // namespace shardkeep
