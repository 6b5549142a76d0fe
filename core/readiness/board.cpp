#include "readiness/board.h"

#include <algorithm>

namespace shardkeep {
namespace {

// Enough for any rank that is merely late, in a job that never steps.
constexpr std::uint64_t kRequestsRemembered = 64;

// A late caller can share a result that is on disk, but not tensors that were sent to others.
bool takes_late_callers(const Request& request) {
  return request.spec.kind == RequestKind::kSave || request.spec.kind == RequestKind::kExport;
}

bool awaits_others_attachments(const RequestPointer& request) {
  return request->phase() == Phase::kAttached && !request->failure;
}

// For a save with hooks and for a roll call it matters who calls, and a rank that waits in `own`
// may be about to. Where two such calls would wait for each other the lower rank's goes first,
// since that is the one to do things alone.
bool should_wait_for_rank_in(const RequestPointer& own, const Spec& other) {
  if (!other.depends_on_callers()) return false;
  if (!own) return true;
  if (own->spec.is_in_turn()) return false;
  const RequestKind kind = own->spec.kind;
  if (kind == RequestKind::kGather || kind == RequestKind::kExport) return true;
  // Saves run in order, so one cannot wait for another.
  if (kind == RequestKind::kLoad || (kind == RequestKind::kSave && other.drafts)) return false;
  return own->spec.opener < other.opener;
}

}  // namespace

RequestPointer Board::find(std::uint64_t id) const {
  for (const RequestPointer& request : requests_) {
    if (request->id == id) return request;
  }
  return nullptr;
}

void Board::begin_call(const Spec& spec, std::shared_ptr<Call> call) {
  activity.blocked = !spec.lazy;
  unjoined_ = UnjoinedCall{spec, std::move(call)};
  try_to_join();
}

std::optional<OpenRequest> Board::ask_to_open() {
  if (!unjoined_ || std::exchange(unjoined_->asked_after, last_id_) == last_id_)
    return std::nullopt;
  OpenRequest open{last_id_, unjoined_->spec};
  open.spec.repeats = unjoined_->call->repeats;
  return open;
}

void Board::try_to_join() {
  if (!unjoined_) return;
  activity.own = join(unjoined_->spec, unjoined_->call);
  if (activity.own) unjoined_.reset();
}

bool Board::may_return(const Spec& spec, const Request& request, Phase awaited) const {
  const bool is_there = request.has_reached(awaited) || request.is_finished() ||
                        (spec.returns_once_known() && request.is_known_to_all);
  const bool copies_later = spec.lazy || awaited == Phase::kAllAttached;
  // What this rank serves meanwhile must be copied too before its trainer may do anything.
  return is_there && (copies_later || !is_being_read());
}

bool Board::pass_fence(const std::optional<std::string>& optimizer) {
  if (is_being_read()) return false;
  activity.at_fence = false;
  if (optimizer) progress.begin_step(*optimizer);
  return true;
}

RequestPointer Board::add(std::uint64_t id, Spec spec) {
  last_id_ = id;
  RequestPointer request = std::make_shared<Request>(id, std::move(spec));
  if (!request->spec.is_in_turn()) request->place_in_line = ++places_in_line_;
  if (request->spec.kind == RequestKind::kSave) schedule.note_save();
  requests_.push_back(request);
  try_to_join();
  return request;
}

void Board::receive(const Message& message) {
  const RequestPointer request = find(message.request);
  if (!request || request->is_finished()) return;
  message.visit([&](const RequestKnown&) { request->is_known_to_all = true; },
                [&](const CollectiveFloor& floor) { request->floor = floor.counts; },
                [&](const RoundDecision&) {
                  request->note_all_ready();
                  if (!request->place_in_line) request->place_in_line = ++places_in_line_;
                  request->inbox.push_back(message);
                },
                [&](const Failure& failure) {
                  request->verdict = failure.error();
                  if (!request->failure) request->failure = request->verdict;
                },
                [&](const FileCall&) { request->file_calls.push_back(message); },
                [&](const FileReply&) { request->file_replies.push_back(message); },
                [&](const auto&) { request->inbox.push_back(message); });
}

RequestPointer Board::join(const Spec& spec, const std::shared_ptr<Call>& call) {
  for (const RequestPointer& request : requests_) {
    if (request->is_called() || !request->spec.joins(spec)) continue;
    if (request->is_waiting()) {
      request->call = call;
      request->make_ready(progress.latest_mark());
    }
    request->own_call = OwnCall::kMade;
    request->stopwatch.start(call->made_at);
    call->is_late = request->call != call;
    if (!call->is_late || can_share(*request, spec, *call)) return request;
    if (!spec.drafts || request->failure || goes_beyond(spec.counts, request->spec.counts))
      continue;
    call->repeats = request->id;
    call->warning = fmt::format(
        "rank {} called after rank {}'s save had copied its state, so it is saved again as rank {} "
        "has it, with the files of both. To save once, call on one rank, or on all at the same "
        "line",
        rank_, request->callers.front(), rank_);
  }
  return nullptr;
}

bool Board::can_share(const Request& request, const Spec& spec, Call& call) const {
  const Spec& first = request.spec;
  if (!takes_late_callers(request) || first.drafts || first.is_in_turn() ||
      spec.mark_index > first.mark_index) {
    return false;
  }
  if (request.failure) return request.answers_with_failure(spec);
  if (!agree(call.samples, request.served)) return false;
  const bool is_same =
      call.moved.empty() && std::includes(first.replicated.begin(), first.replicated.end(),
                                          spec.replicated.begin(), spec.replicated.end());
  if (is_same) return true;
  // After a collective this is a later place in the program, where all ranks may have new weights.
  if (goes_beyond(spec.counts, first.counts)) return false;
  const int lowest = request.callers.front();
  call.warning = fmt::format(
      "rank {} called after rank {}'s save had copied its state, and has other state now; the "
      "state of rank {} is saved, so a resume may not be exact. Save on all ranks at the same line",
      rank_, lowest, std::min(rank_, lowest));
  return rank_ > lowest;
}

void Board::fail_unfinished(const Error& error) {
  for (const RequestPointer& request : requests_) {
    if (!request->is_finished() && !request->failure) request->failure = error;
  }
}

void Board::update() {
  for (const RequestPointer& request : requests_) {
    if (activity.at_fence && request->may_read_state()) {
      request->stopwatch.hold();
    } else if (request->own_call == OwnCall::kReturned) {
      request->stopwatch.let_go();
    }
  }
  for (const RequestPointer& pointer : requests_) {
    Request& request = *pointer;
    if (!request.is_waiting()) continue;
    const Spec& spec = request.spec;
    const Standing standing = progress.standing(spec.position);
    if (spec.occasion == Occasion::kRetry) {
      request.make_ready(progress.latest_mark());  // it reads no state
    } else if (standing == Standing::kLevel) {
      if (has_passed(request)) make_ready(request);
    } else if (spec.kind == RequestKind::kLoad) {
      // It will not call, which the request goes on to say.
      if (standing == Standing::kAhead || activity.closing) request.make_ready(nullptr);
    } else if (standing == Standing::kAhead && spec.lacks_gate) {
      request.failure = refuse_lone_call({rank_});
    } else if (standing == Standing::kAhead) {
      request.failure = Error(SK_ERROR_RANKS,
                              "rank {} has begun an optimizer step that the calling rank, at step "
                              "{}, has not, so its state is gone. Call after the last optimizer's "
                              "step, and have all ranks make as many steps",
                              rank_, spec.step);
    } else if (activity.done_training) {
      request.failure = Error(SK_ERROR_RANKS,
                              "rank {} ended at step {}, before the calling rank's {}. Have all "
                              "ranks make as many steps",
                              rank_, progress.step(), spec.step);
    }
  }
}

bool Board::has_passed(const Request& request) const {
  if (activity.at_fence || activity.closing) return true;
  if (request.spec.needs_all_callers()) return false;
  if (activity.done_training) return true;
  if (request.spec.at_explicit_mark && progress.latest_mark()->index >= request.spec.mark_index) {
    return true;
  }
  if (!activity.blocked) return false;
  // The hooks that hold this rank up may make calls of their own.
  if (request.spec.from_hook &&
      std::any_of(requests_.begin(), requests_.end(), awaits_others_attachments)) {
    return true;
  }
  if (should_wait_for_rank_in(activity.own, request.spec)) return false;
  // Serving keeps calls from waiting on each other. But once this call needs nothing more from
  // other trainers, a later request is likely one that this rank is about to make itself.
  const RequestPointer& own = activity.own;
  return !own || request.id < own->id || !(own->has_reached(Phase::kAllReady) || own->failure);
}

void Board::make_ready(Request& request) const {
  MarkPointer mark = progress.mark_for(request.spec.mark_index);
  if (mark || request.spec.kind == RequestKind::kLoad) return request.make_ready(std::move(mark));
  request.failure = Error(SK_ERROR_RANKS,
                          "rank {} has called mark() more often than the calling rank. Call mark() "
                          "once a step, or make the call on all ranks",
                          rank_);
}

bool Board::depends_on_collectives(const Request& request) const {
  return request.is_waiting() && !request.floor.empty() &&
         progress.standing(request.spec.position) == Standing::kLevel;
}

void Board::consider_collectives(Request& request, const MarkPointer& mark, const Counts& counts,
                                 Counts openers_new_groups) {
  if (!depends_on_collectives(request) || mark != progress.latest_mark()) return;
  Counts floor = request.floor;
  for (const auto& [group, count] : request.spec.counts) openers_new_groups.erase(group);
  // Over the count that another peer in such a group has reported.
  for (const auto& [group, count] : openers_new_groups) floor[group] = count;
  if (goes_beyond(counts_since(mark->baseline, counts), floor)) make_ready(request);
}

bool Board::is_being_read() const {
  const bool saves_wait = is_drafting();
  return std::any_of(requests_.begin(), requests_.end(), [&](const RequestPointer& request) {
    const bool waits = saves_wait && request->spec.kind == RequestKind::kSave;
    return request->may_read_state() && !waits;
  });
}

bool Board::is_drafting() const {
  return std::any_of(requests_.begin(), requests_.end(), [](const RequestPointer& request) {
    return request->phase() == Phase::kDrafting;
  });
}

std::vector<std::thread> Board::take_spent() {
  std::vector<std::thread> threads;
  for (const RequestPointer& request : requests_) {
    if (request->is_finished() && request->thread.joinable())
      threads.push_back(std::move(request->thread));
  }
  std::erase_if(requests_, [&](const RequestPointer& request) {
    return request->is_finished() &&
           (request->is_called() || !takes_late_callers(*request) ||
            request->id + kRequestsRemembered < last_id_ ||
            progress.standing(request->spec.position) == Standing::kAhead);
  });
  return threads;
}

}  // namespace shardkeep
