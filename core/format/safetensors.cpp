#include "format/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_map>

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

StoredPiece read_entry(std::string_view name, JsonCursor& json) {
  std::optional<std::string_view> dtype;
  std::optional<Shape> shape;
  std::optional<Shape> offsets;
  json.object([&](std::string_view key) {
    if (key == "dtype") {
      dtype = json.string();
    } else if (key == "shape" || key == "data_offsets") {
      (key == "shape" ? shape : offsets) = read_shape(json, name);
    } else {
      json.value();
    }
  });
  TensorInfo info =
      make_tensor_info(std::string(name), JsonCursor::required(dtype, "dtype"),
                       JsonCursor::required(std::move(shape), "shape"), SK_ERROR_DAMAGED);
  Shape sizes = in_elements(std::move(info.shape), info.dtype, info.name);
  StoredPiece piece{std::move(info.name), info.dtype, {Shape(sizes.size()), std::move(sizes)}};
  const Shape range = JsonCursor::required(std::move(offsets), "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != static_cast<std::int64_t>(piece.bytes())) {
    throw Error(SK_ERROR_DAMAGED, "the bytes of {} do not fit its shape", name);
  }
  piece.offset = range[0];
  return piece;
}

void read_sharding_info(std::string_view text, std::vector<StoredPiece>& pieces) {
  std::unordered_map<std::string_view, StoredPiece*> unplaced(pieces.size());
  for (StoredPiece& piece : pieces) unplaced.emplace(piece.name, &piece);
  JsonCursor json(text);
  json.object([&](std::string_view name) {
    const auto found = unplaced.extract(name);
    if (!found) return void(json.value());
    std::optional<Shape> offsets;
    json.object([&](std::string_view key) {
      key == "saved_offsets" ? void(offsets = read_shape(json, name)) : void(json.value());
    });
    StoredPiece& piece = *found.mapped();
    piece.box.offsets = in_elements(JsonCursor::required(std::move(offsets), "saved_offsets"),
                                    piece.dtype, piece.name);
    if (piece.box.offsets.size() == piece.box.sizes.size()) return;
    throw Error(SK_ERROR_DAMAGED, "the offsets of {} do not fit its shape", name);
  });
  json.end();
  if (unplaced.empty()) return;
  throw Error(SK_ERROR_DAMAGED, "it is malformed ({} has no offsets)", unplaced.begin()->first);
}

Header read_members(std::string_view text) {
  JsonCursor json(text);
  if (!json.is_at('{')) throw Error(SK_ERROR_DAMAGED, "its header is no JSON object");
  Header header;
  json.object([&](std::string_view key) {
    if (key != kMetadata) {
      header.pieces.push_back(read_entry(key, json));
    } else if (json.is_at('n')) {
      json.value();  // null
    } else {
      json.object([&](std::string_view inner) { header.metadata.emplace(inner, json.string()); });
    }
  });
  json.end();
  return header;
}

Header decode(std::string text, std::uint64_t data_begin, std::uint64_t file_bytes) {
  Header header = read_members(std::exchange(text, {}));
  if (const auto info = header.metadata.find(kShardingInfo); info != header.metadata.end()) {
    read_sharding_info(info->second, header.pieces);
  }
  std::ranges::sort(header.pieces, [](const StoredPiece& a, const StoredPiece& b) {
    return a.offset != b.offset ? a.offset < b.offset : a.bytes() < b.bytes();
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

void place_pieces(Header& header) {
  std::uint64_t next = 0;
  for (StoredPiece& piece : header.pieces) piece.offset = std::exchange(next, next + piece.bytes());
}

std::vector<const StoredPiece*> sort_by_name(const Header& header) {
  std::vector<const StoredPiece*> sorted;
  sorted.reserve(header.pieces.size());
  for (const StoredPiece& piece : header.pieces) sorted.push_back(&piece);
  std::ranges::sort(sorted, {}, &StoredPiece::name);
  return sorted;
}

// To an object that is being written.
void append_key(std::string& text, std::string_view key) {
  if (text.back() != '{') text += ',';
  append_quoted(text, key);
  text += ':';
}

std::string show_range(const StoredPiece& piece) {
  return fmt::format("[{},{}]", piece.offset, piece.offset + piece.bytes());
}

void append_type(std::string& text, const StoredPiece& piece) {
  append_quoted(text += R"("dtype":)", piece.dtype.name);
  append_shape(text += R"(,"shape":)", in_numbers(piece.box.sizes, piece.dtype));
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
  std::string text = "{";
  for (const StoredPiece* piece : sort_by_name(header)) {
    append_key(text, piece->name);
    append_shape(text += R"({"saved_offsets":)", in_numbers(piece->box.offsets, piece->dtype));
    text += '}';
  }
  header.metadata[kShardingInfo] = std::move(text += '}');
}

// With its keys sorted, as version 0.1 wrote them, so that files of that version can be linked.
std::string encode_header(Header& header, std::uint64_t alignment) {
  place_pieces(header);
  std::string text = "{";
  const auto append_pieces = [&](auto piece, auto end) {
    for (; piece != end; ++piece) {
      append_key(text, (*piece)->name);
      append_type(((text += R"({"data_offsets":)") += show_range(**piece)) += ',', **piece);
      text += '}';
    }
  };
  const std::vector<const StoredPiece*> sorted = sort_by_name(header);
  const auto later =
      std::ranges::lower_bound(sorted, std::string(kMetadata), {}, &StoredPiece::name);
  append_pieces(sorted.begin(), later);
  append_key(text, kMetadata);
  SortedJson metadata = header.metadata;
  metadata["format"] = "pt";
  text += metadata.dump();
  append_pieces(later, sorted.end());
  text += '}';
  return frame(header, text, alignment);
}

std::string encode_header_as_stock(Header& header) {
  constexpr std::array<std::string_view, 20> kOrder{
      "U64",     "I64",     "F64", "C64", "F32",         "U32",         "I32",
      "BF16",    "F16",     "U16", "I16", "F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0",
      "F8_E4M3", "F8_E5M2", "I8",  "U8",  "F4",          "BOOL"};
  std::ranges::sort(header.pieces, {}, [&](const StoredPiece& piece) {
    return std::pair(std::ranges::find(kOrder, piece.dtype.name), std::string_view(piece.name));
  });
  place_pieces(header);
  std::string text = fmt::format(R"({{"{}":{{"format":"pt"}})", kMetadata);
  for (const StoredPiece& piece : header.pieces) {
    append_key(text, piece.name);
    append_type(text += '{', piece);
    text += fmt::format(R"(,"data_offsets":{}}})", show_range(piece));
  }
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
  return decode(std::move(text), kLengthBytes + length, file.size());
}

}  // namespace shardkeep
