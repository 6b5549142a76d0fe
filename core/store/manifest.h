// shardkeep.json, the commit record of a checkpoint. docs/format.md is its specification.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "state/index.h"
#include "store/file_system.h"

namespace shardkeep {

inline constexpr const char* kManifestName = "shardkeep.json";
inline constexpr std::int64_t kFormatVersion = 1;
inline constexpr std::size_t kIdDigits = 16;

struct FileRecord {
  std::string name;
  std::uint64_t bytes = 0;
  std::string checksum;
  std::optional<int> rank;  // set if the file has that rank's own state
};

void to_json(Json& json, const FileRecord& file);
void from_json(const Json& json, FileRecord& file);

struct Manifest {
  std::string id;
  std::int64_t sequence = 0;
  std::int64_t step = 0;
  int ranks = 1;
  std::string created;
  std::vector<ObjectInfo> objects;
  Index index;
  std::vector<FileRecord> files;
  Names attached;  // relative paths

  std::uint64_t bytes() const;
  // Null if there is none.
  const ObjectInfo* find_object(std::string_view name) const;
};

std::string encode_manifest(const Manifest& manifest);

// Throws an Error with SK_ERROR_DAMAGED, or SK_ERROR_MISMATCH for a later format.
Manifest decode_manifest(std::string_view text);
Manifest read_manifest(FileSystem& files, const Path& checkpoint);

// The id makes the name unique, so that a new checkpoint's files can lie beside an old one's.
std::string data_file_name(std::string_view id, int rank, std::string_view part);
bool is_data_file_name(std::string_view name);

}  // namespace shardkeep
