#include "protocol/message.h"

#include "base/error.h"

namespace shardkeep {

std::string encode_head(const Message& message) {
  return pack(Json::array({message.type, message.request, message.fields}));
}

Message decode_head(std::string_view bytes) {
  Json head = unpack(bytes);
  if (!head.is_array() || head.size() != 3 || !head[0].is_number_unsigned() ||
      head[0].get<std::uint64_t>() > static_cast<std::uint64_t>(MessageType::kMissingRanks) ||
      !head[1].is_number_unsigned() || !head[2].is_object()) {
    throw Error(SK_ERROR_RANKS, "it has no type, request and fields");
  }
  return {head[0], head[1], std::move(head[2])};
}

}  // namespace shardkeep
