// The header of a safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "io/files.h"
#include "state/state.h"

namespace shardkeep {

inline constexpr std::uint64_t kLengthBytes = 8;               // before the header's text
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the safetensors package's limit

struct StoredPiece {
  std::string name;
  DType dtype;
  Box box;
  std::uint64_t offset = 0;  // from the start of the file

  std::uint64_t bytes() const { return static_cast<std::uint64_t>(box.volume() * dtype.bytes); }
};

using Metadata = std::map<std::string, std::string>;

struct Header {
  std::vector<StoredPiece> pieces;  // each name once, in the order of their bytes
  Metadata metadata;
};

// Says where each piece lies in its global tensor, in the form that PyTorch reads.
void add_sharding_info(Header& header);

// Returns all bytes before the first piece, and sets the pieces' offsets. They are padded to a
// multiple of `alignment`.
std::string encode_header(Header& header, std::uint64_t alignment = 4096);

// The same, byte for byte as the safetensors library would have it. That also orders the pieces.
std::string encode_header_as_stock(Header& header);

// Checks the whole header against the file's size. Throws an Error with SK_ERROR_DAMAGED.
Header read_header(InputFile& file);

}  // namespace shardkeep
