// What a rank that calls brings to a request.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "keeper/progress.h"
#include "keeper/spec.h"
#include "keeper/stopwatch.h"

namespace shardkeep {

class Agent;

inline constexpr std::uint32_t kEveryPart =
    SK_PART_WATCH | SK_PART_STEADY | SK_PART_REPLICATED | SK_PART_MOVING;

struct Call {
  Stopwatch::Clock::time_point made_at = Stopwatch::Clock::now();
  Description state;
  Samples samples;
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

// SK_PART_FINGERPRINTS, if the request may leave tensors out.
std::uint32_t fingerprint_part(const Trainer& trainer, const Spec& spec);

// On the trainer's thread, with `mark` its latest. Describes the objects as they are now, and adds
// to the spec what peers must know of that. Returns once the devices have that state. Throws if a
// save would be in mid-accumulation. A call `as_of_mark` takes what moves on between steps from the
// mark, so gradients that have gathered since will be computed again.
std::shared_ptr<Call> take_call(Agent& agent, const Mark& mark, const Names& objects, Spec& spec,
                                bool as_of_mark);

}  // namespace shardkeep
