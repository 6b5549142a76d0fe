// How many more files this process may open.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {

// The most that a save or a load has open beside the files that a load holds.
inline constexpr std::int64_t kWorkingDescriptors = 12;

// Raises the soft limit if they need that, as far as the hard one allows. Returns how many are
// free.
std::int64_t make_room_for_descriptors(std::int64_t count);

// Throws an Error with SK_ERROR_IO if too few are free. It makes room only for a large job, which
// the usual limit of 1,024 does not suit: a program that lacks a few has a leak.
void require_descriptors(std::int64_t count, std::string_view purpose);

// As strerror, but says what to do about EMFILE.
std::string describe_errno(int code);

}  // namespace shardkeep
