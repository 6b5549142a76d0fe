// The checks of a store plugin. docs/reference/store-api.md describes each.
#pragma once

#include <vector>

#include "cli/conformance/conformance.h"

namespace shardkeep::conformance {

std::vector<Check> checks_of_a_store();
// Removes all under the subject's URL. A check that fails ends its process, and so cannot.
Verdict clear_store(const PluginUnderTest& subject);

}  // namespace shardkeep::conformance
