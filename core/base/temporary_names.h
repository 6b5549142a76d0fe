// The names under which unfinished work lies. Users never chose them, so no message shows them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardkeep {

// Scripts parse every name that starts with "checkpoint", so what is temporary starts with this.
inline constexpr std::string_view kScratchPrefix = "_shardkeep-";
// Ends the name of a scratch directory or a checkpoint that is being removed.
inline constexpr const char* kDoomedSuffix = ".old";
// In a save's staging, it holds the folder that hooks write in.
inline constexpr std::string_view kDraftParent = "_shardkeep-draft";

inline constexpr std::size_t kIdDigits = 16;
bool is_id(std::string_view text);

// A hook's file gets the path that it would have had after the commit, and any other staged file
// becomes "<temporary file>". A doomed directory keeps its name, since a user may have to remove
// it.
std::string hide_temporary_names(std::string message);

}  // namespace shardkeep
