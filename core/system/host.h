#pragma once

#include <string>

namespace shardkeep {

std::string host_name();

// Equal for all processes under one running kernel, in containers too.
std::string boot_id();

}  // namespace shardkeep
