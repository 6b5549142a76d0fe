// Checksums of the chunks of data files, with which a reader verifies only the ranges that it
// needs. They are too many for the manifest, so each rank puts its own in a further data file.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/checksum.h"
#include "format/manifest.h"
#include "format/safetensors.h"

namespace shardkeep {

// A range costs a reader one more of these, on average. Their checksums add 0.05% to a checkpoint.
inline constexpr std::uint64_t kChunkBytes = 32 << 10;

using ChunkSums = std::vector<std::uint64_t>;

// Takes a data file from its start. Its first run has at least 8 bytes.
class ChunkSummer {
 public:
  explicit ChunkSummer(std::uint64_t file_bytes) : file_bytes_(file_bytes) {}

  void add(std::span<const std::byte> run);
  // Of the chunks that are whole so far. The file's last may be short.
  const ChunkSums& sums() const { return sums_; }
  bool is_between_chunks() const { return !chunk_; }
  void describe_header(FileRecord& file) const;

 private:
  const std::uint64_t file_bytes_;
  std::uint64_t position_ = 0;
  std::uint64_t header_bytes_ = 0;
  Checksum header_;
  std::optional<Checksum> chunk_;
  ChunkSums sums_;
};

// For the metadata of the file that has them, under the name of the file that they are of.
std::string encode_sums(const ChunkSums& sums);

struct FileOfSums {
  // `sums` has those texts.
  FileOfSums(std::string name, Metadata sums);

  std::string content;
  FileRecord record;
};

// Of the files that one file of sums can be for, whose header has a limit.
inline constexpr std::uint64_t kMostSummedBytes = kMaxHeaderBytes / 32 * kChunkBytes;

// For a file that several ranks have written. It also describes the header in `file`.
ChunkSums sum_chunks(InputFile& input, std::uint64_t offset, FileRecord& file);

// These throw an Error with SK_ERROR_DAMAGED that names the file.
ChunkSums decode_sums(const Metadata& metadata, const FileRecord& file);
// `bytes` begin at a chunk's start, and end at a chunk's end.
void check_chunks(const FileRecord& file, const ChunkSums& sums, std::uint64_t offset,
                  std::span<const std::byte> bytes);
// With one read, and verified. The file has chunks, or else is all header.
Header fetch_header(InputFile& input, const FileRecord& file);

}  // namespace shardkeep
