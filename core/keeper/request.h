// One save, gather, export or load, as one rank sees it. Every rank takes part in every request.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "base/error.h"
#include "control/message.h"
#include "keeper/progress.h"

namespace shardkeep {

enum class RequestKind { kSave, kGather, kExport, kLoad };

// What the first caller tells all ranks.
struct Spec {
  RequestKind kind = RequestKind::kSave;
  std::string path;
  std::string object;
  Names patterns;

  Position position;
  std::int64_t step = 0;
  std::int64_t mark_index = 0;
  // The save point is an explicit mark, so a peer at that mark is ready.
  bool at_explicit_mark = false;
  Names sharded_objects;
  bool lazy = false;

  // Whether two ranks' calls ask for the same thing.
  bool joins(const Spec& other) const;
  // "checkpoint-400", "state_dict('model')", ...
  std::string title() const;
  // What a late rank has not done: "reach the save point at step 400".
  std::string goal() const;
};

void to_json(Json& json, const Spec& spec);
void from_json(const Json& json, Spec& spec);

// What a calling rank brings, taken on the trainer's thread.
struct Call {
  Description state;
  Counts counts;  // since the baseline
  Names moved;    // objects whose moving state is no longer the mark's
  sk_receiver receiver{};
  std::string config_json;
};

// Guarded by the agent's mutex, apart from the constants.
struct Request {
  Request(std::uint64_t id, Spec spec) : id(id), spec(std::move(spec)) {}

  const std::uint64_t id;
  const Spec spec;

  // This rank has made the call. If that was after it was ready, it shares the result only.
  bool called = false;
  std::shared_ptr<Call> call;
  MarkPointer mark;

  bool ready = false;     // this rank is at or past the save point, and may not step
  bool released = false;  // this rank's state is no longer needed
  bool armed = false;     // every rank knows of the request
  bool all_ready = false;
  bool copied = false;  // every rank's state is copied
  bool writing = false;
  bool handed_over = false;  // a load, to the trainer's thread
  bool finished = false;

  Counts floor;
  std::deque<Message> inbox;
  std::optional<Error> failure;  // tells the request's thread to give up
  std::optional<Error> outcome;  // of a finished request, unless it succeeded
  bool outcome_seen = false;

  std::thread thread;
};

using RequestPointer = std::shared_ptr<Request>;

}  // namespace shardkeep
