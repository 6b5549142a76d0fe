#include "protocol/message.h"

#include "base/json.h"

namespace shardkeep {

std::string encode_head(const Message& message) {
  return pack(Json::array({message.content, message.request}));
}

Message decode_head(std::string_view bytes) {
  const Json head = unpack(bytes);
  return {head.at(0).get<Message::Content>(), head.at(1)};
}

}  // namespace shardkeep
