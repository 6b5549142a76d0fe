// The checks. Each runs in a process of its own, and may also fail by throwing or by fail_check.
#pragma once

#include "cli/conformance/candidate.h"

namespace shardkeep::conformance {

inline Verdict no_step_hooks() { return {Outcome::kSkipped, "it only saves and loads"}; }

// Enough for two syncs of a strategy that makes one in 50 steps, with a prime in the middle.
inline constexpr int kStepsOfLongRun = 106;

// entry_checks.cpp
Verdict check_loading(const Candidate& candidate);
Verdict check_exports(const Candidate& candidate);
Verdict check_exports_of(const Path& file, const char* entry, const char* builder);
Verdict check_creation(const Candidate& candidate);
Verdict check_options(const Candidate& candidate);

// plan_checks.cpp
Verdict check_coverage(const Candidate& candidate);
Verdict check_uneven_shards(const Candidate& candidate);
Verdict check_empty_shards(const Candidate& candidate);
Verdict check_determinism(const Candidate& candidate);
Verdict check_reshard(const Candidate& candidate);

// training_checks.cpp
Verdict check_gradients(const Candidate& candidate);
Verdict check_accumulation(const Candidate& candidate);
Verdict check_skipped_units(const Candidate& candidate);
Verdict check_repeated_units(const Candidate& candidate);
Verdict check_evaluation(const Candidate& candidate);
Verdict check_narrow_compute(const Candidate& candidate);
Verdict check_hosts(const Candidate& candidate);
Verdict check_tolerance(const Candidate& candidate);
Verdict check_replicas(const Candidate& candidate);

// resume_checks.cpp
Verdict check_resume(const Candidate& candidate);
Verdict check_own_state(const Candidate& candidate);

}  // namespace shardkeep::conformance
