#pragma once

#include <memory>
#include <string>
#include <thread>

#include "agent/agent.h"

namespace shardkeep {

// A caller's handle on a save. Thread-safe, and may outlive its keeper.
class Saving {
 public:
  // Made on the trainer's thread.
  Saving(std::shared_ptr<Agent> agent, RequestPointer request)
      : agent_(std::move(agent)), request_(std::move(request)) {}

  const std::string& own_path() const { return request_->path; }
  // That of the save that has taken its place, if it was skipped. Valid as long as this handle.
  const std::string& path() const;
  bool done() const;
  void wait() const;
  // Only for its commit in the local tier, if it goes through that.
  void wait_locally() const;
  // Nothing unless it is committed.
  std::optional<SaveReport> report() const;

 private:
  void wait_for(const RequestPointer& request, bool locally) const;
  // The save that stands for it so far. Under the lock.
  RequestPointer last_in_line() const;

  std::shared_ptr<Agent> agent_;
  RequestPointer request_;
  std::thread::id trainer_thread_ = std::this_thread::get_id();
};

// Throws a finished request's error, which from then on counts as reported.
void throw_if_it_failed(Agent& agent, Request& request);

}  // namespace shardkeep
