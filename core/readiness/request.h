// One save, gather, export, load or roll call, as one rank sees it. Every rank takes part in every
// request.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/error.h"
#include "protocol/message.h"
#include "readiness/call.h"
#include "system/progress_bar.h"

namespace shardkeep {

// A request goes through these in order, and skips those that its kind has no use for.
enum class Phase {
  kWaiting,      // for this rank to pass the save point
  kReady,        // it has, and may not step
  kAllReady,     // every rank has
  kDrafting,     // this rank's hooks write in the draft
  kAttached,     // they have done so, or it is a peer
  kAllAttached,  // that holds on every rank
  kReleased,     // this rank's state is no longer needed
  kCopied,       // nor is any rank's
  kHandedOver,   // a load, to the trainer's thread
  kAbandoned,    // it has failed, and this rank's state is no longer needed
  kFinished
};

// This rank's call for a request. One that is made after the rank was ready only shares the result.
enum class OwnCall { kNotMade, kMade, kReturned };

// Guarded by the agent's mutex, apart from the constants.
class Request {
 public:
  Request(std::uint64_t id, Spec asked) : id(id), spec(std::move(asked)), path(spec.path) {}

  Phase phase() const { return phase_; }
  // Whether it has come that far, or further, before any failure ended it.
  bool has_reached(Phase phase) const { return furthest_ >= phase; }
  bool is_waiting() const { return phase_ == Phase::kWaiting && !failure; }
  bool may_read_state() const { return phase_ >= Phase::kReady && phase_ < Phase::kReleased; }
  bool is_finished() const { return phase_ == Phase::kFinished; }
  // Once a save is copied, rank 0 may be committing it while another of its threads is interrupted.
  bool can_be_given_up() const {
    return spec.kind != RequestKind::kSave || !has_reached(Phase::kCopied);
  }
  bool is_called() const { return own_call != OwnCall::kNotMade; }
  // Callers at one line hear the same. After a collective, a late call may be a retry.
  bool answers_with_failure(const Spec& late) const {
    return has_reached(Phase::kAllReady) && !goes_beyond(late.counts, spec.counts);
  }

  // The transitions. Those that do not end the request throw in a phase that they do not leave.
  void make_ready(MarkPointer at);
  // Has no effect later than kReady, so any decision may cause it.
  void note_all_ready();
  void begin_draft(std::string target, std::string directory);
  void attach() { move(Phase::kDrafting, Phase::kAttached); }
  void note_all_attached() { move(Phase::kAttached, Phase::kAllAttached); }
  void release();
  void note_all_copied() { move(Phase::kReleased, Phase::kCopied); }
  void hand_over() { move(Phase::kReleased, Phase::kHandedOver); }
  void abandon() { phase_ = std::max(phase_, Phase::kAbandoned); }
  void finish(std::optional<Error> error);

  // The first such message in the inbox, as with `&Message::is<RoundDecision>`.
  using IsWanted = bool (Message::*)() const;
  std::optional<Message> take(IsWanted is_wanted);

  const std::uint64_t id;
  const Spec spec;
  // For a save that drafts, these are constant from kDrafting on.
  std::string path;
  std::string draft;
  bool takes_orders = false;

  OwnCall own_call = OwnCall::kNotMade;
  std::vector<int> callers{spec.opener};  // as far as is known
  std::shared_ptr<Call> call;
  MarkPointer mark;
  Samples served;  // of the sharded state that this rank gave

  bool is_known_to_all = false;     // only of a lazy one, which may be in any phase here
  std::optional<WorkDone> work;     // this rank's, once it writes or receives
  std::optional<WorkDone> copying;  // until a save begins to write
  // Saves run in this order, which is the same on all ranks. One that all ranks call for gets its
  // place only when they have, since a rank may have another to make first.
  std::optional<std::uint64_t> place_in_line;

  // For a save through the local tier. One that is skipped is as safe as its successor: the next
  // that has committed there.
  bool is_committed_locally = false;
  bool is_skipped = false;
  std::shared_ptr<Request> successor;
  Stopwatch stopwatch;
  Counts floor;
  std::deque<Message> inbox;
  std::deque<Message> file_calls;
  std::deque<Message> file_replies;
  std::optional<Error> failure;  // tells the request's thread to give up
  std::optional<Error> verdict;  // the failure that reached the coordinator first
  std::optional<Error> outcome;  // of a finished request, unless it succeeded
  // In its place, for a save that is committed in spite of a failure, or may be.
  std::optional<Error> qualified_outcome;
  bool outcome_seen = false;

  std::thread thread;

 private:
  void move(Phase from, Phase to);

  Phase phase_ = Phase::kWaiting;
  Phase furthest_ = Phase::kWaiting;
};

using RequestPointer = std::shared_ptr<Request>;

}  // namespace shardkeep
