// Describing the state of a rank that calls.
#pragma once

#include "agent/agent.h"

namespace shardkeep {

// Those that only some requests ask for, of callers and peers alike.
std::uint32_t further_parts(const Trainer& trainer, const Spec& spec);

// On the trainer's thread, with `mark` its latest. Describes the objects as they are now, and adds
// to the spec what peers must know of that. Returns once the devices have that state. Throws if a
// save would be in mid-accumulation. A call `as_of_mark` takes what moves on between steps from the
// mark, so gradients that have gathered since will be computed again.
std::shared_ptr<Call> take_call(Agent& agent, const Mark& mark, const Names& objects, Spec& spec,
                                bool as_of_mark);

}  // namespace shardkeep
