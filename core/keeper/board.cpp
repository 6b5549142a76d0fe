#include "keeper/board.h"

#include <algorithm>

namespace shardkeep {
namespace {

bool is_waiting(const Request& request) { return !request.ready && !request.failure; }

// A late caller can share a result that is on disk, but not tensors that were sent to others.
bool takes_late_callers(const Request& request) {
  return request.spec.kind == RequestKind::kSave || request.spec.kind == RequestKind::kExport;
}

}  // namespace

RequestPointer Board::find(std::uint64_t id) const {
  for (const RequestPointer& request : requests_) {
    if (request->id == id) return request;
  }
  return nullptr;
}

RequestPointer Board::add(std::uint64_t id, Spec spec) {
  last_id_ = id;
  return requests_.emplace_back(std::make_shared<Request>(id, std::move(spec)));
}

RequestPointer Board::join(const Spec& spec, const std::shared_ptr<Call>& call) {
  for (const RequestPointer& request : requests_) {
    if (request->called || !request->spec.joins(spec)) continue;
    if (is_waiting(*request)) {
      request->call = call;
      request->mark = progress.latest_mark();
      request->ready = true;
    } else if (!takes_late_callers(*request)) {
      continue;
    }
    request->called = true;
    return request;
  }
  return nullptr;
}

void Board::update() {
  for (const RequestPointer& pointer : requests_) {
    Request& request = *pointer;
    if (!is_waiting(request)) continue;
    const Spec& spec = request.spec;
    const Standing standing = progress.standing(spec.position);
    if (standing == Standing::kLevel) {
      if (has_passed(request)) make_ready(request);
    } else if (spec.kind == RequestKind::kLoad) {
      // It will not call, which the request goes on to say.
      request.ready = standing == Standing::kAhead || presence.closing;
    } else if (standing == Standing::kAhead) {
      request.failure = Error(
          SK_ERROR_RANKS,
          "rank {} has begun an optimizer step that the caller, at step {}, has not, so its state "
          "is gone. Call after the last optimizer's step, or on all ranks",
          rank_, spec.step);
    } else if (presence.closing) {
      request.failure = Error(SK_ERROR_RANKS, "rank {} ended at step {}, before the caller's {}",
                              rank_, progress.step(), spec.step);
    }
  }
}

bool Board::has_passed(const Request& request) const {
  if (presence.at_fence || presence.closing) return true;
  if (request.spec.kind == RequestKind::kLoad) return false;
  if (request.spec.at_explicit_mark && progress.latest_mark()->index >= request.spec.mark_index) {
    return true;
  }
  if (!presence.blocked) return false;
  // Serving keeps calls from waiting on each other. But once this call needs nothing more from
  // other trainers, a later request is likely one that this rank is about to make itself.
  const RequestPointer& own = presence.own;
  return !own || request.id < own->id || !(own->all_ready || own->failure);
}

void Board::make_ready(Request& request) const {
  request.mark = progress.mark_for(request.spec.mark_index);
  request.ready = request.mark || request.spec.kind == RequestKind::kLoad;
  if (request.ready) return;
  request.failure = Error(SK_ERROR_RANKS,
                          "rank {} has made several marks since the caller's last. Call mark() "
                          "once a step, or make the call on all ranks",
                          rank_);
}

bool Board::depends_on_collectives(const Request& request) const {
  return is_waiting(request) && !request.floor.empty() &&
         progress.standing(request.spec.position) == Standing::kLevel;
}

void Board::consider_collectives(Request& request, const MarkPointer& mark, const Counts& counts) {
  if (!depends_on_collectives(request) || mark != progress.latest_mark()) return;
  for (const auto& [group, count] : mark->since_baseline(counts)) {
    const auto floor = request.floor.find(group);
    if (floor != request.floor.end() && count > floor->second) return make_ready(request);
  }
}

bool Board::is_being_read() const {
  return std::any_of(requests_.begin(), requests_.end(), [](const RequestPointer& request) {
    return request->ready && !request->released;
  });
}

std::vector<RequestPointer> Board::take_spent() {
  const auto is_kept = [&](const RequestPointer& request) {
    return !request->finished || (!request->called && takes_late_callers(*request) &&
                                  progress.standing(request->spec.position) != Standing::kAhead);
  };
  const auto spent = std::stable_partition(requests_.begin(), requests_.end(), is_kept);
  std::vector<RequestPointer> taken(spent, requests_.end());
  requests_.erase(spent, requests_.end());
  return taken;
}

}  // namespace shardkeep
