// The names that Shardkeep gives to files, and those that a manifest may list.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardkeep {

inline constexpr const char* kManifestName = "shardkeep.json";

// In a directory without a manifest, it says that the data files there are no damaged checkpoint.
// It is empty while a first one is moved in, and is the old manifest while one is pruned.
inline constexpr const char* kTombstoneName = "_shardkeep-absent.json";

inline constexpr const char* kCommitLockName = "_shardkeep-commit.lock";

// Scripts parse every name that starts with "checkpoint", so what is temporary starts with this.
inline constexpr std::string_view kScratchPrefix = "_shardkeep-";
bool is_scratch_name(std::string_view name);
// Ends the name of a scratch directory or a checkpoint that is being removed.
inline constexpr const char* kDoomedSuffix = ".old";

inline constexpr std::size_t kIdDigits = 16;
bool is_id(std::string_view text);

// The id makes the name unique, so that a new checkpoint's files can lie beside an old one's.
std::string data_file_name(std::string_view id, int rank, std::string_view part);
bool is_data_file_name(std::string_view name);

// The directory in a checkpoint where its attachments wait, from before the commit point until they
// are in place.
std::string pending_name(std::string_view id);
bool is_pending_name(std::string_view name);

// Any of the above.
bool is_reserved_name(std::string_view name);

inline constexpr std::size_t kMaxNameBytes = 255;
inline constexpr std::size_t kMaxAttachmentPathBytes = 2048;
inline constexpr std::size_t kMaxAttachmentDepth = 64;

// Relative, in its one spelling, with no "..", within the limits, and not under a reserved name.
bool is_attachment_path(std::string_view path);

}  // namespace shardkeep
