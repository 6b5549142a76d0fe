#include "format/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "state/index.h"

namespace shardkeep {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr const char* kMetadata = "__metadata__";
constexpr const char* kShardingInfo = "DCP_SHARDING_INFO";

Shape in_numbers(Shape elements, const DType& dtype) {
  if (!elements.empty()) elements.back() *= dtype.packed;
  return elements;
}

Shape in_elements(Shape numbers, const DType& dtype, const std::string& name) {
  if (numbers.empty()) return numbers;
  if (numbers.back() % dtype.packed != 0) throw Error(SK_ERROR_DAMAGED, "{} splits a byte", name);
  numbers.back() /= dtype.packed;
  return numbers;
}

StoredPiece decode_piece(const std::string& name, const SortedJson& entry,
                         const SortedJson& sharding) {
  const TensorInfo info = make_tensor_info(name, entry.at("dtype").get<std::string>(),
                                           to_shape(entry.at("shape"), name), SK_ERROR_DAMAGED);
  StoredPiece piece{name, info.dtype, Box::whole(in_elements(info.shape, info.dtype, name))};
  if (!sharding.is_null()) {
    piece.box.offsets =
        in_elements(to_shape(sharding.at(name).at("saved_offsets"), name), info.dtype, name);
    if (piece.box.offsets.size() != info.shape.size()) {
      throw Error(SK_ERROR_DAMAGED, "the offsets of {} do not fit its shape", name);
    }
  }
  const Shape range = to_shape(entry.at("data_offsets"), name);
  if (range.size() != 2 || range[1] - range[0] != static_cast<std::int64_t>(piece.bytes())) {
    throw Error(SK_ERROR_DAMAGED, "the bytes of {} do not fit its shape", name);
  }
  piece.offset = range[0];
  return piece;
}

Header decode(const SortedJson& json, std::uint64_t data_begin, std::uint64_t file_bytes) {
  if (!json.is_object()) throw Error(SK_ERROR_DAMAGED, "its header is no JSON object");
  Header header;
  if (const auto found = json.find(kMetadata); found != json.end() && !found->is_null()) {
    header.metadata = found->get<Metadata>();
  }
  const auto info = header.metadata.find(kShardingInfo);
  const SortedJson sharding = info != header.metadata.end()
                                  ? parse_sorted_json(info->second, SK_ERROR_DAMAGED)
                                  : SortedJson();
  for (const auto& item : json.items()) {
    if (item.key() == kMetadata) continue;
    header.pieces.push_back(decode_piece(item.key(), item.value(), sharding));
  }
  std::sort(header.pieces.begin(), header.pieces.end(), [](const auto& a, const auto& b) {
    return std::pair(a.offset, a.bytes()) < std::pair(b.offset, b.bytes());
  });
  std::uint64_t next = data_begin;
  for (StoredPiece& piece : header.pieces) {
    if (piece.offset != next - data_begin || piece.bytes() > file_bytes - next) {
      throw Error(SK_ERROR_DAMAGED, "the bytes of {} are out of place", piece.name);
    }
    piece.offset = next;
    next += piece.bytes();
  }
  if (next != file_bytes) throw Error(SK_ERROR_DAMAGED, "it has bytes that belong to no tensor");
  return header;
}

void place_pieces(Header& header, const std::function<void(const StoredPiece&)>& visit) {
  std::uint64_t next = 0;
  for (StoredPiece& piece : header.pieces) {
    piece.offset = std::exchange(next, next + piece.bytes());
    visit(piece);
  }
}

template <typename AnyJson>
AnyJson describe(const StoredPiece& piece) {
  return {{"dtype", piece.dtype.name},
          {"shape", in_numbers(piece.box.sizes, piece.dtype)},
          {"data_offsets", {piece.offset, piece.offset + piece.bytes()}}};
}

// Puts the length before the text and spaces after it, and moves the pieces behind it.
std::string frame(Header& header, const std::string& text, std::uint64_t alignment) {
  std::string bytes = std::string(kLengthBytes, '\0') + text;
  bytes.resize((bytes.size() + alignment - 1) / alignment * alignment, ' ');
  const std::uint64_t length = bytes.size() - kLengthBytes;
  if (length > kMaxHeaderBytes) {
    throw Error(SK_ERROR_CALL,
                "a file's header would have {} bytes; the limit is {}. Keep large state in tensors",
                length, kMaxHeaderBytes);
  }
  check_json_limits(text, SK_ERROR_CALL);
  for (const auto& [key, value] : header.metadata) {
    if (value.starts_with("{\"")) check_json_limits(value, SK_ERROR_CALL);
  }
  std::memcpy(bytes.data(), &length, kLengthBytes);
  for (StoredPiece& piece : header.pieces) piece.offset += bytes.size();
  return bytes;
}

}  // namespace

void add_sharding_info(Header& header) {
  SortedJson sharding = SortedJson::object();
  for (const StoredPiece& piece : header.pieces) {
    sharding[piece.name]["saved_offsets"] = in_numbers(piece.box.offsets, piece.dtype);
  }
  header.metadata[kShardingInfo] = sharding.dump();
}

std::string encode_header(Header& header, std::uint64_t alignment) {
  SortedJson json = {{kMetadata, header.metadata}};
  json[kMetadata]["format"] = "pt";
  place_pieces(header,
               [&](const StoredPiece& piece) { json[piece.name] = describe<SortedJson>(piece); });
  return frame(header, json.dump(), alignment);
}

std::string encode_header_as_stock(Header& header) {
  constexpr std::array<std::string_view, 20> kOrder{
      "U64",     "I64",     "F64", "C64", "F32",         "U32",         "I32",
      "BF16",    "F16",     "U16", "I16", "F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0",
      "F8_E4M3", "F8_E5M2", "I8",  "U8",  "F4",          "BOOL"};
  std::ranges::sort(header.pieces, {}, [&](const StoredPiece& piece) {
    return std::pair(std::ranges::find(kOrder, piece.dtype.name), std::string_view(piece.name));
  });
  // By hand, since an object that keeps its order looks through all keys for each new one.
  std::string text = fmt::format(R"({{"{}":{{"format":"pt"}})", kMetadata);
  place_pieces(header, [&](const StoredPiece& piece) {
    text += fmt::format(",{}:{}", Json(piece.name).dump(), describe<Json>(piece).dump());
  });
  return frame(header, text + '}', kLengthBytes);
}

Header read_header(InputFile& file) {
  if (file.size() < kLengthBytes) throw Error(SK_ERROR_DAMAGED, "it is too short for a header");
  std::uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (length > std::min(kMaxHeaderBytes, file.size() - kLengthBytes)) {
    throw Error(SK_ERROR_DAMAGED, "its header claims {} bytes", length);
  }
  std::string text(length, '\0');
  file.read(kLengthBytes, text.data(), text.size());
  try {
    return decode(parse_sorted_json(text, SK_ERROR_DAMAGED), kLengthBytes + length, file.size());
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_DAMAGED, "its header is malformed ({})", error.what());
  }
}

}  // namespace shardkeep
