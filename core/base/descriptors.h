// How many more files this process may open.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {

// The most that a save or a load has open beside the files that a load holds.
inline constexpr std::int64_t kWorkingDescriptors = 12;

// Returns how many are free. The usual soft limit of 1,024 suits no large job, so for more than a
// few it is raised as far as they need and the hard limit allows.
std::int64_t make_room_for_descriptors(std::int64_t count);

// Likewise, but throws an Error with SK_ERROR_IO if too few are.
void require_descriptors(std::int64_t count, std::string_view purpose);

// As strerror, but says what to do about EMFILE.
std::string describe_errno(int code);

}  // namespace shardkeep
