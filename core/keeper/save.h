// One rank's part in a save, after all ranks have arrived.
#pragma once

#include <deque>
#include <optional>

#include "keeper/conversation.h"
#include "keeper/job.h"
#include "keeper/roles.h"
#include "store/manifest.h"
#include "store/staging.h"

namespace shardkeep {

// Destroying it stops the writing and, on rank 0, removes what was not committed.
class Save {
 public:
  Save(Job& job, Conversation& talk) : job_(job), talk_(talk) {}

  void run();

 private:
  void draft();
  Path choose_target();
  Json summarize(const State& state) const;
  Json stage(const std::vector<Json>& summaries);
  std::vector<DataFile> plan(const State& state, const std::vector<Role>& roles);
  void agree_on_plans(const Json& changes);
  Json commit_checkpoint(const std::vector<Json>& written);

  Job& job_;
  Conversation& talk_;
  Path target_ = talk_.spec().path;
  std::optional<Staging> staging_;  // on rank 0
  Manifest manifest_;               // on rank 0
  bool is_repeat_ = false;          // on rank 0: for a caller that came too late for the last save
  std::deque<Object> shares_;
  std::vector<PlannedObject> plan_;  // of `shares_`
  std::uint64_t plan_digest_ = 0;
  std::optional<Writer> writer_;
};

}  // namespace shardkeep
