// One rank's requests, and the rules for when it may be read for each.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "format/manifest.h"
#include "readiness/request.h"
#include "readiness/schedule.h"
#include "trainer/progress.h"

namespace shardkeep {

// What the trainer's thread is doing, as far as it decides readiness.
struct TrainerActivity {
  bool at_fence = false;
  bool done_training = false;  // its process group is being destroyed, or it is closing
  bool closing = false;
  // In a call that waits for other ranks' trainers. That call's request, once it has one.
  bool blocked = false;
  RequestPointer own;

  void leave_call() { *this = {.done_training = done_training, .closing = closing}; }
};

// Plain state with no thread, lock or socket, guarded by the agent's mutex. Call `update` after
// any change.
class Board {
 public:
  explicit Board(int rank) : rank_(rank) {}

  Progress progress;
  TrainerActivity activity;
  Schedule schedule;
  Metrics metrics;  // of this step
  SplitModels splits;

  const std::vector<RequestPointer>& requests() const { return requests_; }
  // Null if it is forgotten.
  RequestPointer find(std::uint64_t id) const;

  // Makes this rank a caller of the request that `spec` asks for, which is then `activity.own`.
  // Until there is one, post what `ask_to_open` gives after each change.
  void begin_call(const Spec& spec, std::shared_ptr<Call> call);
  std::optional<OpenRequest> ask_to_open();
  void drop_unjoined_call() { unjoined_.reset(); }
  // Whether a call that needs its request to get to `awaited` may return.
  bool may_return(const Spec& spec, const Request& request, Phase awaited) const;

  // Begins the step, if one is named, unless a request may still read this rank.
  bool pass_fence(const std::optional<std::string>& optimizer);

  // From the coordinator: a new request, and what else it says of one.
  RequestPointer add(std::uint64_t id, Spec spec);
  void receive(const Message& message);

  void fail_unfinished(const Error& error);

  // Makes requests ready, and fails those that this rank can never serve.
  void update();

  // Whether only this rank's collectives can tell if it has passed the save point.
  bool depends_on_collectives(const Request& request) const;
  // `counts` were read after `mark` was the latest. The last are zeros for what ready ranks lack.
  void consider_collectives(Request& request, const MarkPointer& mark, const Counts& counts,
                            Counts openers_new_groups);

  // Whether a request may still read this rank's state. While it is drafting, no save does yet.
  bool is_being_read() const;
  bool is_drafting() const;

  // Returns the threads of finished requests, and forgets those that no call can join any more.
  std::vector<std::thread> take_spent();

 private:
  struct UnjoinedCall {
    Spec spec;
    std::shared_ptr<Call> call;
    std::optional<std::uint64_t> asked_after;  // the latest request at the time
  };

  void try_to_join();
  // Joins the first request that `spec` asks for and this rank has not called, or returns null. One
  // for which it has been read already counts only if reading it now would give the same.
  RequestPointer join(const Spec& spec, const std::shared_ptr<Call>& call);
  bool has_passed(const Request& request) const;
  bool can_share(const Request& request, const Spec& spec, Call& call) const;
  void make_ready(Request& request) const;

  const int rank_;
  std::uint64_t last_id_ = 0;
  std::uint64_t places_in_line_ = 0;
  std::vector<RequestPointer> requests_;
  std::optional<UnjoinedCall> unjoined_;
};

}  // namespace shardkeep
