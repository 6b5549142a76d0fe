// shardkeep.json, the commit record of a checkpoint. docs/reference/format.md is its specification.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "format/descent.h"
#include "format/names.h"
#include "format/tilings.h"
#include "io/files.h"
#include "state/index.h"

namespace shardkeep {

// Each earlier one is read as it is, since later ones have only added members and tags for values.
inline constexpr std::int64_t kFormatVersion = 2;

inline constexpr std::uint64_t kMaxManifestBytes = std::uint64_t{1} << 30;
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 53;      // exact in every JSON reader
inline constexpr std::size_t kMaxListedFiles = std::size_t{1} << 20;  // of each kind
inline constexpr std::size_t kMaxMetrics = 4096;

struct FileRecord {
  std::string name;
  std::uint64_t bytes = 0;
  std::string checksum;
  std::optional<int> rank;  // set if the file has that rank's own state
  // So that a reader can verify a part of it: see chunks.h. All three, or none.
  std::string chunks;  // the data file that has the checksums of its chunks
  std::uint64_t header_bytes = 0;
  std::string header_checksum;
  SHARDKEEP_FIELDS(name, bytes, checksum, rank, chunks, header_bytes, header_checksum)
};

// Something that a hook wrote.
struct Attachment {
  std::string path;  // relative to the checkpoint
  std::uint64_t bytes = 0;
  std::string checksum;  // empty for a symbolic link, a special file or an empty directory

  bool is_regular() const { return !checksum.empty(); }
};

// An attached file of weights that is also their only store. All ranks have written it.
struct JointFile {
  // Elements of a tensor in row-major order, and where in the file they start.
  struct Range {
    std::string tensor;
    std::int64_t begin = 0;
    std::int64_t count = 0;
    std::uint64_t offset = 0;
    SHARDKEEP_FIELDS(tensor, begin, count, offset)
  };

  std::string path;
  std::uint64_t bytes = 0;
  std::vector<Range> ranges;
  std::string chunks;  // as of a FileRecord
  SHARDKEEP_FIELDS(path, bytes, ranges, chunks)
};

using Metrics = std::map<std::string, double>;

// Which save a checkpoint is of.
struct SaveRecord {
  std::string id;
  std::int64_t sequence = 0;
  std::int64_t step = 0;
  int ranks = 1;
  std::string created;
  Moment moment;
  Metrics metrics;
};

struct Manifest : SaveRecord {
  std::vector<ObjectInfo> objects;
  Index index;  // whose values are compact
  std::vector<FileRecord> files;
  std::vector<Tiling> tilings;  // none, or for every tensor with elements in those files
  std::vector<Attachment> attached;
  std::vector<JointFile> joint;
  // Attachments of the checkpoint that this one replaced, which go when its own are put in place.
  Names superseded;
  Ancestry ancestry;  // with its own moment

  // Of the data files, and of the joint ones.
  std::uint64_t bytes() const;
  // With the other attached files.
  std::uint64_t all_bytes() const;
  // Null if there is none.
  const ObjectInfo* find_object(std::string_view name) const;
};

// What a listing needs. A manifest starts with it, under a checksum of its own.
struct ManifestHead : SaveRecord {
  std::uint64_t bytes = 0;
  Names strategies;  // of its models
};

// Throws an Error with SK_ERROR_CALL rather than write what could not be read.
std::string encode_manifest(const Manifest& manifest);

// Throws an Error with SK_ERROR_DAMAGED, or SK_ERROR_MISMATCH for a later format.
Manifest decode_manifest(std::string_view text);
Manifest read_manifest(Files& files, const Path& checkpoint, const char* name = kManifestName);

// Throws likewise. Unless it `checks_all`, damage after the head may go unseen.
ManifestHead read_manifest_head(Files& files, const Path& checkpoint, const FileStatus& status,
                                bool checks_all);

// Nothing if it is missing, damaged or of a later format. Throws if it could not be read.
std::optional<Manifest> read_manifest_if_sound(Files& files, const Path& checkpoint,
                                               const char* name = kManifestName);

}  // namespace shardkeep
