// The command line and its help.
#pragma once

#include <functional>

#include "cli/commands/commands.h"

namespace shardkeep {

// Fills the invocation, and returns what runs it. For --help and --version, that has nothing left
// to do. Throws an Error with SK_ERROR_CALL, and sets `json` even then.
std::function<int(const Invocation&)> parse_arguments(int argc, char** argv,
                                                      Invocation& invocation);

}  // namespace shardkeep
