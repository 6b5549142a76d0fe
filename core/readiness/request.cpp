#include "readiness/request.h"

namespace shardkeep {

void Request::make_ready(MarkPointer at) {
  move(Phase::kWaiting, Phase::kReady);
  mark = std::move(at);
}

void Request::note_all_ready() {
  if (phase_ == Phase::kReady) move(Phase::kReady, Phase::kAllReady);
}

void Request::begin_draft(std::string target, std::string directory) {
  move(Phase::kAllReady, Phase::kDrafting);
  path = std::move(target);
  draft = std::move(directory);
  if (!call) attach();
}

void Request::release() {
  move(phase_ == Phase::kAllAttached ? phase_ : Phase::kAllReady, Phase::kReleased);
}

void Request::finish(std::optional<Error> error) {
  if (!is_skipped) successor.reset();
  phase_ = Phase::kFinished;
  if (!error) furthest_ = phase_;
  outcome = std::move(error);
  inbox.clear();
  file_calls.clear();
  file_replies.clear();
}

std::optional<Message> Request::take(IsWanted is_wanted) {
  const auto found = std::ranges::find_if(inbox, is_wanted);
  if (found == inbox.end()) return std::nullopt;
  Message message = std::move(*found);
  inbox.erase(found);
  return message;
}

void Request::move(Phase from, Phase to) {
  if (phase_ != from) {
    throw Error(SK_ERROR_INTERNAL, "a request cannot go from phase {} to {}",
                static_cast<int>(phase_), static_cast<int>(to));
  }
  furthest_ = phase_ = to;
}

}  // namespace shardkeep
