// Finding the checkpoints that a load could take, on whichever hosts they are.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ops/job/job.h"
#include "ops/rounds/rounds.h"

namespace shardkeep {

struct Candidate {
  std::string path;
  int lister = 0;      // the lowest rank that found it
  std::string damage;  // if set, the rest is unknown
  std::string id;
  std::int64_t clock = 0;
  std::string obstacle;   // why its hooks' files could not be put in place after a crash
  bool is_named = false;  // by the path that was given, which is then no run's directory
  SHARDKEEP_FIELDS(path, lister, damage, id, clock, obstacle, is_named)
};

// A rank's next candidate, or why it has had none.
struct CandidateOffer {
  std::optional<Candidate> candidate;
  std::optional<std::string> absence;
  SHARDKEEP_FIELDS(candidate, absence)
};

// All ranks make each call.
class Candidates {
 public:
  Candidates(Job& job, Rounds& rounds, const std::optional<Path>& path);

  // In the order in which to try them. Throws if a path was given and there is none at all.
  std::optional<Candidate> next();

  // What this rank has listed, if it is the one to look at its host's directory.
  const std::vector<Listing>& listings() const { return listings_; }

 private:
  CandidateOffer offer();

  Job& job_;
  Rounds& rounds_;
  std::optional<Path> located_;
  std::vector<Listing> listings_;
  std::size_t offered_ = 0;
  std::optional<std::string> absence_;  // why the path has none
  std::set<std::string> tried_;
};

}  // namespace shardkeep
