#include "keeper/keeper.h"

#include <algorithm>

#include "keeper/bootstrap.h"
#include "keeper/load.h"
#include "keeper/serve.h"

namespace shardkeep {

// Spans one call by the trainer.
class Keeper::Entered {
 public:
  explicit Entered(Keeper& keeper) : keeper_(keeper) {
    if (keeper.entered_.exchange(true)) {
      throw Error(SK_ERROR_CALL,
                  "the keeper was called from within another of its calls, or from two threads at "
                  "once. A signal handler should only set a flag that the training loop reads");
    }
    if (!keeper.closed_) return;
    keeper.entered_ = false;
    throw Error(SK_ERROR_CALL, "the keeper is closed");
  }
  ~Entered() {
    keeper_.agent_->change([](Board& board) { board.presence.leave_call(); });
    keeper_.entered_ = false;
  }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

 private:
  Keeper& keeper_;
};

Keeper::Keeper(FileSystem& files, const std::function<Config()>& read_config,
               const Trainer& trainer)
    : agent_(std::make_shared<Agent>(trainer)) {
  Config config;
  Address address;
  std::optional<Error> failure;
  try {
    config = read_config();
    job_ = std::make_unique<Job>(files, config, trainer.rank(), trainer.ranks());
    if (trainer.rank() == 0) {
      address = Address::make_local();
      hub_ = std::make_unique<Hub>(address, trainer.ranks(), config.timeout_seconds);
    }
  } catch (...) {
    failure = current_error();
  }
  const Terms terms = agree_on_terms(trainer, config, address, failure);
  job_->config.checkpoint_dir = terms.checkpoint_dir;

  try {
    agent_->connect(terms.address, config.timeout_seconds,
                    [this](const RequestPointer& request) { serve(*job_, *agent_, request); });
  } catch (...) {
    leave(current_error().what());
    throw;
  }
}

Keeper::~Keeper() {
  if (!closed_) leave("its keeper was destroyed without being closed");
}

void Keeper::track(const Names& objects) {
  const Entered entered(*this);
  wait_until_unread();
  Names names = tracked_names();
  for (const std::string& name : objects) {
    if (std::count(names.begin(), names.end(), name) == 0) names.push_back(name);
  }
  // All that a save would refuse is refused now, not hours into the run.
  const Description state = trainer().describe(kEveryPart, trainer().keep(), names);
  job_->dispatcher.check_agreement(state.objects);
  State tracked;
  Names optimizers;
  for (const Object& object : state.objects) {
    job_->dispatcher.choose(object).plan_save(
        object.only({SK_SPREAD_REPLICATED, SK_SPREAD_SHARDED, SK_SPREAD_LOCAL}));
    for (const Value& value : object.values) parse_value(value);
    tracked.push_back(object.only({}));
    if (object.kind == SK_KIND_OPTIMIZER) optimizers.push_back(object.name);
  }
  for (const std::string& name : objects) {
    if (std::erase(not_loaded_, name) == 0) continue;
    trainer().log(
        SK_LOG_WARNING,
        fmt::format("'{}' is tracked only now, so the last load left out its saved state", name));
  }
  Mark mark = make_mark(names);
  tracked_ = std::move(tracked);
  agent_->change([&](Board& board) { return board.progress.track(optimizers, std::move(mark)); });
}

void Keeper::fence(const std::optional<std::string>& optimizer) {
  const Entered entered(*this);
  agent_->change([](Board& board) { board.presence = {.at_fence = true}; });
  // A request that arrives at the last moment is either served or finds the step begun.
  const auto pass = [&](Board& board) {
    if (board.is_being_read()) return false;
    board.presence.at_fence = false;
    if (optimizer) board.progress.begin_step(*optimizer);
    return true;
  };
  while (!agent_->change(pass)) wait_until_unread();
}

void Keeper::end_step(const std::string& optimizer) {
  const Entered entered(*this);
  Mark mark = make_mark(tracked_names());
  mark.baseline = trainer().count_collectives();
  agent_->change([&](Board& board) { return board.progress.end_step(optimizer, std::move(mark)); });
}

void Keeper::mark() {
  const Entered entered(*this);
  Mark mark = make_mark(tracked_names());
  mark.counts = trainer().count_collectives();
  agent_->change([&](Board& board) { return board.progress.add_explicit_mark(std::move(mark)); });
}

std::int64_t Keeper::step() const {
  return agent_->inspect([](const Board& board) { return board.progress.step(); });
}

Saving Keeper::save(const std::optional<Path>& path) {
  const Entered entered(*this);
  const Path target =
      path ? *path : job_->config.checkpoint_dir / fmt::format("checkpoint-{}", step());
  Spec spec{.kind = RequestKind::kSave, .path = absolute_path(target), .lazy = job_->config.lazy};
  std::shared_ptr<Call> call = prepare_call(spec, tracked_names());
  if (!path) warn_if_step_is_stuck(spec, *call);
  const RequestPointer request =
      make_call(spec, std::move(call), spec.lazy ? &Request::armed : &Request::copied);
  // A failure after the copy is for whoever waits, however soon it comes.
  if (!spec.lazy && !agent_->inspect([&](const Board&) { return request->copied; })) {
    throw_if_it_failed(*agent_, *request);
  }
  own_saves_.push_back(request);
  throw_unseen_failure(own_saves_.size() - 1);
  return {agent_, request};
}

void Keeper::gather(const std::string& object, const Names& patterns, const sk_receiver& receiver) {
  const Entered entered(*this);
  check_tracked(object);
  Spec spec{.kind = RequestKind::kGather, .object = object, .patterns = patterns};
  std::shared_ptr<Call> call = prepare_call(spec, {object});
  call->receiver = receiver;
  throw_if_it_failed(*agent_, *make_call(spec, std::move(call), &Request::finished));
}

void Keeper::export_to(const std::string& object, const Names& patterns, const Path& directory,
                       const std::string& config_json) {
  const Entered entered(*this);
  check_tracked(object);
  Spec spec{RequestKind::kExport, absolute_path(directory), object, patterns};
  std::shared_ptr<Call> call = prepare_call(spec, {object});
  call->config_json = config_json;
  throw_if_it_failed(*agent_, *make_call(spec, std::move(call), &Request::finished));
}

void Keeper::load(const std::optional<Path>& path, const std::optional<Names>& only,
                  const sk_receiver& receiver) {
  const Entered entered(*this);
  for (const std::string& name : only.value_or(Names())) check_tracked(name);
  const std::optional<Path> source = path ? std::optional(absolute_path(*path)) : std::nullopt;
  Spec spec{.kind = RequestKind::kLoad};
  std::shared_ptr<Call> call = prepare_call(spec, {});
  const RequestPointer request = make_call(spec, std::move(call), &Request::handed_over);
  throw_if_it_failed(*agent_, *request);

  Conversation talk(*agent_, request, true);
  Load load(*job_, talk, tracked_, receiver);
  Load::Result result;
  try {
    result = load.run(source, only);
  } catch (...) {
    const Error cause = talk.fail(current_error());
    talk.finish(cause);
    if (!load.has_overwritten()) throw explain_failure(*job_, spec, cause);
    throw cause.within("the load failed midway, so the tracked objects are partly overwritten");
  }
  talk.finish(std::nullopt);
  not_loaded_ = result.untracked;
  Mark mark = make_mark(tracked_names());
  mark.baseline = trainer().count_collectives();
  agent_->change([&](Board& board) {
    board.presence.leave_call();
    const std::int64_t step = result.step.value_or(board.progress.step());
    return board.progress.loaded(result.steps, step, std::move(mark));
  });
}

void Keeper::begin_close() { agent_->end_training(); }

void Keeper::close(const std::optional<std::string>& failure) {
  if (closed_) return;
  const Entered entered(*this);
  if (failure) return leave(failure->empty() ? "no reason given" : *failure);
  try {
    agent_->wait_to_close();
  } catch (...) {
    leave("it was interrupted while closing");
    throw;
  }
  leave("");
  throw_unseen_failure(own_saves_.size());
}

Names Keeper::tracked_names() const {
  Names names;
  for (const Object& object : tracked_) names.push_back(object.name);
  return names;
}

void Keeper::check_tracked(const std::string& object) const {
  Names names = tracked_names();
  if (std::count(names.begin(), names.end(), object) > 0) return;
  std::erase_if(names, [](const std::string& name) { return name.starts_with('@'); });
  throw Error(SK_ERROR_CALL, "'{}' is not tracked (tracked: {})", object, list_names(names));
}

Mark Keeper::make_mark(Names objects) const {
  Mark mark{.objects = std::move(objects), .kept = trainer().keep()};
  const Description watched = trainer().describe(SK_PART_WATCH, nullptr, mark.objects);
  mark.samples = take_samples(watched.objects);
  mark.writes = count_writes(watched.objects);
  return mark;
}

void Keeper::wait_until_unread() {
  try {
    agent_->wait([](const Board& board) { return !board.is_being_read(); });
  } catch (...) {
    agent_->stop_reading(current_error());
    throw;
  }
}

// Completes the spec with where this rank is.
std::shared_ptr<Call> Keeper::prepare_call(Spec& spec, const Names& objects) {
  bool stepping = false;
  const MarkPointer mark = agent_->inspect([&](const Board& board) {
    spec.position = board.progress.position();
    spec.step = board.progress.step();
    stepping = board.progress.is_stepping();
    return board.progress.latest_mark();
  });
  try {
    if (tracked_.empty()) throw Error(SK_ERROR_CALL, "nothing is tracked; call track first");
    if (stepping && spec.kind != RequestKind::kLoad) {
      throw Error(SK_ERROR_CALL,
                  "an optimizer step has begun and not ended, so the state may be half updated");
    }
    return take_call(trainer(), *mark, objects, spec);
  } catch (const Error& error) {
    throw explain_failure(*job_, spec, error);
  }
}

// New weights under the same step mean that some optimizer steps without being tracked.
void Keeper::warn_if_step_is_stuck(const Spec& spec, const Call& call) {
  Samples weights;
  for (const Object& object : call.state.objects) {
    if (object.kind != SK_KIND_MODEL) continue;
    const auto sharded = call.samples.find(object.name);
    weights[object.name] =
        spec.replicated.at(object.name) ^ (sharded != call.samples.end() ? sharded->second : 0);
  }
  const auto before = std::exchange(last_unnamed_, {{spec.position.loads, spec.step}, weights});
  if (before.first != last_unnamed_.first || agree(before.second, weights)) return;
  trainer().log(
      SK_LOG_WARNING,
      fmt::format("{} is saved over, with other weights: the step has not advanced, "
                  "since only step() of the first tracked optimizer counts. Track the one "
                  "that steps under that name, or give save a path",
                  spec.title()));
}

// Returns once the request has the `awaited` flag or is finished.
RequestPointer Keeper::make_call(const Spec& spec, std::shared_ptr<Call> call,
                                 bool Request::*awaited) {
  RequestPointer request;
  try {
    request = agent_->call(spec, call);
    if (!call->warning.empty()) {
      trainer().log(SK_LOG_WARNING,
                    fmt::format("{}: {}", spec.title(), std::exchange(call->warning, "")));
    }
    if (!call->is_late) call.reset();
    agent_->wait([&](const Board& board) {
      const bool there =
          (*request).*awaited || request->finished || (spec.lazy && request->all_ready);
      // What this rank serves meanwhile must be copied too before its trainer may do anything.
      return there && (spec.lazy || !board.is_being_read());
    });
  } catch (...) {
    const Error cause = current_error();
    if (request) agent_->give_up(*request, cause);
    throw explain_failure(*job_, spec, cause);
  }
  // The failure of a request that it had no part in is no answer to a late call, which may be a
  // retry that came before the news.
  const bool failed = agent_->inspect([&](const Board&) { return request->outcome.has_value(); });
  return call && failed ? make_call(spec, std::move(call), awaited) : request;
}

// Looks at the first `count` of this rank's saves.
void Keeper::throw_unseen_failure(std::size_t count) {
  std::optional<Error> unseen;
  agent_->change([&](Board&) {
    std::vector<RequestPointer> pending;
    for (std::size_t i = 0; i < own_saves_.size(); ++i) {
      const Request& save = *own_saves_[i];
      if (i >= count || !save.finished) {
        pending.push_back(own_saves_[i]);
      } else if (save.outcome && !save.outcome_seen && !unseen) {
        unseen = save.outcome;
      }
    }
    own_saves_ = std::move(pending);
  });
  if (unseen) throw unseen->within("an earlier save failed");
}

void Keeper::leave(const std::string& failure) {
  closed_ = true;
  agent_->leave(failure);
  if (hub_) hub_->wait_for_farewell();
  hub_.reset();
  job_.reset();
}

}  // namespace shardkeep
