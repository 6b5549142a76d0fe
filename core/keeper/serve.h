// A request's own thread, on callers and peers alike.
#pragma once

#include "agent/agent.h"
#include "ops/job/job.h"

namespace shardkeep {

// Finishes the request, except for a load in which all ranks have arrived: that is handed to the
// trainer's thread.
void serve(const std::shared_ptr<Job>& job, Agent& agent, const RequestPointer& request) noexcept;

// The error as users see it: what did not happen, why, and what they still have.
Error explain_failure(const Job& job, const Spec& spec, const Error& cause);

}  // namespace shardkeep
