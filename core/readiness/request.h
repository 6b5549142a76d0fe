// One save, gather, export, load or roll call, as one rank sees it. Every rank takes part in every
// request.
#pragma once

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

namespace shardkeep {

// Guarded by the agent's mutex, apart from the constants.
struct Request {
  Request(std::uint64_t id, Spec asked) : id(id), spec(std::move(asked)), path(spec.path) {}

  const std::uint64_t id;
  const Spec spec;
  // For a save that drafts, these two are constant once it is `staged`.
  std::string path;
  std::string draft;

  // This rank has made the call. If that was after it was ready, it shares the result only.
  bool called = false;
  bool has_returned = false;
  std::vector<int> callers{spec.opener};  // as far as is known
  std::shared_ptr<Call> call;
  MarkPointer mark;
  Samples served;  // of the sharded state that this rank gave

  bool ready = false;     // this rank is at or past the save point, and may not step
  bool released = false;  // this rank's state is no longer needed
  bool armed = false;     // every rank knows of the request
  bool all_ready = false;
  bool staged = false;    // its callers may write in the draft
  bool attached = false;  // this rank has done so, or is a peer
  bool all_attached = false;
  bool copied = false;                 // every rank's state is copied
  std::optional<int> written_percent;  // once it writes
  bool handed_over = false;            // a load, to the trainer's thread
  bool finished = false;

  // Saves run in this order, which is the same on all ranks. One that all ranks call for gets its
  // place only when they have, since a rank may have another to make first.
  std::optional<std::uint64_t> place_in_line;

  Stopwatch stopwatch;
  Counts floor;
  std::deque<Message> inbox;
  std::deque<Message> file_messages;
  std::optional<Error> failure;  // tells the request's thread to give up
  std::optional<Error> verdict;  // the failure that reached the coordinator first
  std::optional<Error> outcome;  // of a finished request, unless it succeeded
  // In its place, for a save that is committed in spite of a failure, or may be.
  std::optional<Error> qualified_outcome;
  bool outcome_seen = false;

  std::thread thread;
};

using RequestPointer = std::shared_ptr<Request>;

}  // namespace shardkeep
