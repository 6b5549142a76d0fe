// What each rank is doing, and what that says of a job that does not advance.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fields.h"
#include "base/json.h"
#include "protocol/counts.h"

namespace shardkeep {

// How often a rank looks at its collectives and its place.
inline constexpr double kLookSeconds = 0.5;
// A look that the trainer has not answered in this time finds it blocked.
inline constexpr double kMuteSeconds = 2;

// A collective that a rank has reached.
struct GateWait {
  std::string collective;
  std::string group;
  std::int64_t count = 0;  // of the group's collectives, with this one

  auto operator<=>(const GateWait&) const = default;
  SHARDKEEP_FIELDS(collective, group, count)
};

// "barrier on group '0', which ranks 0, 2 have not reached".
std::string describe_wait(const GateWait& wait, const std::vector<int>& missing);

// What a rank tells of itself in each heartbeat.
struct Heartbeat {
  std::int64_t step = 0;
  std::string activity = "starting";
  bool busy = false;             // in a keeper call, so what it waits for has a deadline of its own
  Counts counts;                 // since its keeper was made
  std::string place;             // in its program, once it has stood still for a moment
  std::optional<GateWait> gate;  // the last

  std::int64_t collectives() const;
  bool operator==(const Heartbeat&) const = default;
  SHARDKEEP_FIELDS(step, activity, busy, counts, place, gate)
};

void to_json(Json& json, const Heartbeat& heartbeat);
void from_json(const Json& json, Heartbeat& heartbeat);

struct RankStatus {
  Heartbeat heartbeat;
  std::optional<std::string> lost;  // why it no longer answers

  bool operator==(const RankStatus&) const = default;
};

struct JobStatus {
  std::vector<RankStatus> ranks;
  double still_seconds = 0;  // since any rank made a step or entered a collective
};

// The form that `shardkeep status --json` prints.
void to_json(Json& json, const JobStatus& status);
// The same for a claim, which is written every second: one entry stands for ranks that are alike.
Json abridge(const JobStatus& status);
// Of either.
void from_json(const Json& json, JobStatus& status);

// "rank 4 left on an error (...)". `failure` is empty after a normal close.
std::string describe_departure(int rank, const std::string& failure);

// "rank 2 (at step 7, running its script at train.py:40)", for the first few.
std::string describe_ranks(const JobStatus& status, const std::vector<int>& ranks);

// Of the ranks that answer, those in a collective that another has not entered, and the rest.
struct CollectiveWait {
  std::vector<int> waiting;
  std::vector<int> awaited;
};
CollectiveWait find_standoff(const JobStatus& status);

struct Diagnosis {
  std::vector<int> odd;  // empty if no ranks stand out
  std::string text;
};
Diagnosis diagnose(const JobStatus& status);

struct SharedWait {
  GateWait gate;
  std::vector<int> waiting;
  std::vector<int> missing;
};
// Those that some member has not reached.
std::vector<SharedWait> find_gate_waits(const JobStatus& status);

// A line for each set of ranks that are alike, and then one for each gate that some wait at.
std::string tabulate(const JobStatus& status);

}  // namespace shardkeep
