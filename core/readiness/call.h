// What a rank that calls brings to a request.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "protocol/spec.h"
#include "readiness/stopwatch.h"
#include "trainer/progress.h"

namespace shardkeep {

inline constexpr std::uint32_t kEveryPart =
    SK_PART_WATCH | SK_PART_STEADY | SK_PART_REPLICATED | SK_PART_MOVING;

struct Call {
  Stopwatch::Clock::time_point made_at = Stopwatch::Clock::now();
  Description state;
  Samples samples;
  Samples replicated;
  Counts counts;  // since the baseline
  // The objects whose moving state is no longer the mark's, each with the digest that its local
  // state had there.
  std::map<std::string, std::uint64_t> moved;
  bool has_other_model = false;  // than at the step whose save is due
  sk_receiver receiver{};
  // Of an export. Another caller's host may spell the directory differently.
  std::string directory;
  std::string config_json;
  std::uint64_t max_file_bytes = 0;

  // How it was joined. A late call only shares the result.
  bool is_late = false;
  std::string warning;
  std::uint64_t repeats = 0;  // for the spec, if it opens a request
};

}  // namespace shardkeep
