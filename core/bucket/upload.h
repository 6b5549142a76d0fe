#pragma once

#include <memory>
#include <string>

#include "bucket/store_plugin.h"

namespace shardkeep {

// It takes its bytes in order, and has several parts under way, in at most 88 MiB. The connection
// outlives it.
std::unique_ptr<OutputFile> make_upload(Connection& connection, std::string key);

}  // namespace shardkeep
