// The frame around a manifest's members: its two checksums, and its lines.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "io/files.h"

namespace shardkeep {

// Without the braces around them.
std::string print_members(const Json& members);
// `rest` has the members after the head, in that form.
std::string print_manifest(const Json& head, std::string rest);

// Throw an Error with SK_ERROR_DAMAGED unless the first line has the checksum of all that follows.
void check_manifest_seal(std::string_view text);
void check_manifest_seal(InputFile& input);

// The members of the head, from the first few KiB of the file. Nothing if it has no head there, or
// if that or the file's length is not as it was written.
std::optional<Json> read_head_members(InputFile& input);

}  // namespace shardkeep
