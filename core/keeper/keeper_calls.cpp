#include "agent/take_call.h"
#include "io/url.h"
#include "keeper/keeper.h"
#include "keeper/serve.h"
#include "staging/staging.h"

namespace shardkeep {

Saving Keeper::save(const SaveOptions& options) {
  const Entered entered(*this);
  found_.checkpoint.reset();
  found_.id_read_by_hooks.clear();
  const Config& config = job_->config;
  Spec spec{.kind = RequestKind::kSave,
            .drafts = options.attach != nullptr,
            .is_bundle = options.is_bundle,
            .least_number = options.least_number,
            .lazy = config.lazy && !options.attach,
            .ends_job = unasked_.ends_job,
            .keep = options.keep,
            .occasion = unasked_.occasion,
            .least_timeout_seconds = unasked_.least_timeout_seconds};
  if (options.spared) spec.spared = job_->locate(*options.spared);
  const Path unnamed = spec.is_numbered()
                           ? config.checkpoint_dir
                           : config.checkpoint_dir / fmt::format("checkpoint-{}", step());
  spec.path = job_->locate(options.path.value_or(unnamed));
  spec.spelled_path = job_->home.spell(options.path.value_or(unnamed));
  if (!spec.is_numbered() && absolute_path(spec.path) == config.checkpoint_dir) {
    trainer().log(SK_LOG_WARNING,
                  fmt::format("{} is checkpoint.dir itself, so load() without a path will not find "
                              "this checkpoint. Save to a folder in it",
                              spec.path));
  }
  std::shared_ptr<Call> call = prepare_call(spec, tracked_names());
  call->has_other_model = unasked_.has_other_model;
  if (!options.path && !spec.is_numbered()) warn_if_step_is_stuck(spec, *call);

  const Phase awaited = spec.lazy ? Phase::kAllReady : Phase::kCopied;
  RequestPointer request;
  if (spec.drafts) {
    const Call first{.moved = call->moved};
    request = make_call(spec, std::move(call), Phase::kDrafting);
    throw_if_it_failed(*agent_, *request);
    // A save that is due ends here if the script has just made it.
    if (agent_->inspect([&](const Board&) { return request->phase() == Phase::kDrafting; })) {
      attach(options, spec, request, first);
    }
    await(spec, *request, config.lazy ? Phase::kAllAttached : Phase::kCopied);
  } else {
    request = make_call(spec, std::move(call), awaited);
  }
  // A failure after the copy is for whoever waits, however soon it comes.
  if (!spec.returns_once_known() &&
      !agent_->inspect([&](const Board&) { return request->has_reached(awaited); })) {
    throw_if_it_failed(*agent_, *request);
  }
  own_saves_.push_back(request);
  Saving saving(agent_, request);
  if (unasked_.is_awaited) {
    saving.wait();
  } else if (options.awaited && !config.asynchronous) {
    // A script may go on to use the folder, unless that is in a bucket.
    is_url(spec.path) ? saving.wait_locally() : saving.wait();
  }
  agent_->change([&](Board&) { request->own_call = OwnCall::kReturned; });
  // An earlier failure has been logged, and must not keep the job from stopping in good order.
  if (!unasked_.is_awaited) throw_unseen_failure(own_saves_.size() - 1);
  return saving;
}

void Keeper::attach(const SaveOptions& options, const Spec& spec, const RequestPointer& request,
                    const Call& first) {
  const TrainerActivity in_call = agent_->change([](Board& board) {
    TrainerActivity before = board.activity;
    board.activity.leave_call();
    return before;
  });
  std::shared_ptr<Call> call;
  std::optional<Error> failure;
  attaching_ = true;
  entered_ = false;
  try {
    options.attach(request->draft, request->callers, request->takes_orders);
    // Hooks may change the state and draw random numbers. A peer does neither, so it is no more
    // out of date than it was.
    Spec now = spec;
    call = prepare_call(now, tracked_names());
    call->moved = first.moved;
  } catch (...) {
    failure = current_error();
  }
  entered_ = true;
  attaching_ = false;

  const bool goes_on = agent_->change([&](Board& board) {
    board.activity = in_call;
    if (failure || request->failure) return false;
    std::swap(request->call, call);
    request->attach();
    return true;
  });
  if (goes_on) return;
  agent_->give_up(*request, failure.value_or(Error(SK_ERROR_RANKS, "another rank failed")));
  // A hook that outlived the save may have made its directory again.
  Staging::discard_draft(posix_file_system(), request->draft);
  throw_if_it_failed(*agent_, *request);
}

void Keeper::gather(const Selection& selection, const sk_receiver& receiver) {
  const Entered entered(*this, true);
  check_tracked(selection.object);
  Spec spec{RequestKind::kGather, "", selection.object, selection.patterns};
  std::shared_ptr<Call> call = prepare_call(spec, {selection.object});
  call->receiver = receiver;
  throw_if_it_failed(*agent_, *make_call(spec, std::move(call), Phase::kFinished));
}

void Keeper::export_to(const Selection& selection, const Path& directory,
                       const std::string& config_json) {
  const Entered entered(*this, true);
  check_tracked(selection.object);
  job_->store->check_path(directory);
  std::optional<Hurry::Scope> interruptible;
  if (is_url(directory)) interruptible.emplace(*hurry_);
  Spec spec{RequestKind::kExport, absolute_path(directory), selection.object, selection.patterns};
  spec.spelled_path = job_->home.spell(directory);
  std::shared_ptr<Call> call = prepare_call(spec, {selection.object});
  call->directory = spec.path;
  call->config_json = config_json;
  call->max_file_bytes = selection.max_file_bytes;
  throw_if_it_failed(*agent_, *make_call(spec, std::move(call), Phase::kFinished));
}

std::vector<int> Keeper::call_roll(const std::string& topic) {
  const Entered entered(*this, true);
  Spec spec{.kind = RequestKind::kRollCall, .object = topic};
  std::shared_ptr<Call> call = prepare_call(spec, {});
  const RequestPointer request = make_call(spec, std::move(call), Phase::kFinished);
  throw_if_it_failed(*agent_, *request);
  return request->callers;
}

// A roll call with a path, in which rank 0 claims it.
void Keeper::claim(const std::optional<Path>& directory) {
  const Entered entered(*this);
  const Hurry::Scope interruptible(*hurry_);
  const Path path = job_->locate(directory.value_or(job_->config.checkpoint_dir));
  job_->store->check_access(path, true);
  Spec spec{.kind = RequestKind::kRollCall, .path = path, .object = "taking the run's directory"};
  std::shared_ptr<Call> call = prepare_call(spec, {});
  throw_if_it_failed(*agent_, *make_call(spec, std::move(call), Phase::kFinished));
}

void Keeper::remove(const Path& checkpoint) {
  const Entered entered(*this);
  const Hurry::Scope interruptible(*hurry_);
  const Path path = absolute_path(job_->locate(checkpoint));
  job_->store->check_path(path);
  if (const std::optional<Listing> there = job_->catalog.look_at(path)) {
    job_->store->remove(*there, true);
  }
}

bool Keeper::takes_bundle(const Path& path) {
  const Entered entered(*this);
  return job_->store->takes_bundle(absolute_path(job_->locate(path)));
}

const Path& Keeper::find(const std::optional<Path>& path, const std::string& needed) {
  const Entered entered(*this);
  const Path source = found_.original_of(path.value_or(job_->config.checkpoint_dir));
  job_->store->check_path(source);
  converse_to_load([&](Load& load) { found_ = load.find(source, needed); }, {});
  return found_.local();
}

void Keeper::load(const std::optional<Path>& path, const std::optional<Names>& only,
                  const sk_receiver& receiver) {
  const Entered entered(*this);
  for (const std::string& name : only.value_or(Names())) check_tracked(name);
  const std::optional<Path> source = path ? std::optional(found_.original_of(*path)) : std::nullopt;
  if (source) job_->store->check_path(*source);
  Load::Result result;
  converse_to_load([&](Load& load) { result = load.run(source, only, found_); }, receiver);
  not_loaded_ = result.untracked;
  note_load(result);
  for (const FileSet& copy : result.left_over) {
    const RequestPointer request = begin_drain(copy, Occasion::kLeftOver);
    // The failure of an older one is only logged, since the job does not depend on it.
    if (&copy == &result.left_over.back()) own_saves_.push_back(request);
  }
}

RequestPointer Keeper::begin_drain(const FileSet& copy, Occasion occasion) {
  Spec spec{.path = job_->config.checkpoint_dir / copy.directory.filename(),
            .object = copy.id,
            .occasion = occasion};
  std::shared_ptr<Call> call = prepare_call(spec, {});
  RequestPointer request = make_call(spec, std::move(call), Phase::kCopied);
  agent_->change([&](Board& board) {
    request->own_call = OwnCall::kReturned;
    board.activity.leave_call();
  });
  return request;
}

// While the job runs, a later save makes up for a copy that has not reached the run's directory.
void Keeper::drain_again_if_failed() {
  agent_->end_training();
  agent_->wait([](const Board& board) {
    return std::ranges::none_of(board.requests(), [](const RequestPointer& one) {
      return one->spec.kind == RequestKind::kSave && !one->is_finished();
    });
  });
  if (const std::optional<FileSet> copy = job_->tier->undelivered()) {
    own_saves_.push_back(begin_drain(*copy, Occasion::kRetry));
  }
}

// The first failure has been logged, and that copy has arrived since.
void Keeper::forget_failed_drain(const FileSet& delivered) {
  agent_->change([&](Board&) {
    for (const RequestPointer& save : own_saves_) {
      const bool is_its = Path(save->path).filename() == delivered.directory.filename();
      if (is_its && save->is_committed_locally) save->outcome.reset();
    }
  });
}

void Keeper::converse_to_load(const std::function<void(Load&)>& part, const sk_receiver& receiver) {
  Spec spec{.kind = RequestKind::kLoad};
  std::shared_ptr<Call> call = prepare_call(spec, {});
  const RequestPointer request = make_call(spec, std::move(call), Phase::kHandedOver);
  throw_if_it_failed(*agent_, *request);

  Rounds rounds(*agent_, request, true);
  const DeviceWatch::Scope deadlines(agent_->trainers_watch(), [&] { rounds.check(); });
  const Hurry::Scope interruptible(*hurry_);
  Load load(*job_, rounds, tracked_, receiver);
  try {
    part(load);
  } catch (...) {
    const Error cause = rounds.fail(current_error());
    rounds.finish(cause);
    if (!load.has_overwritten()) throw explain_failure(*job_, spec, cause);
    // A script that is told of no checkpoint, or of one that does not fit, would train on from the
    // half-loaded state.
    const bool seems_harmless =
        cause.code() == SK_ERROR_ABSENT || cause.code() == SK_ERROR_MISMATCH;
    const Error error(seems_harmless ? std::uint32_t{SK_ERROR_IO} : cause.code(),
                      "the load failed midway, so the tracked objects are partly overwritten: {}",
                      cause.what());
    // The trainer may raise an exception of its own in its place.
    if (cause.code() == SK_ERROR_INTERRUPTED || cause.code() == SK_ERROR_TRAINER) {
      trainer().log(SK_LOG_WARNING, error.what());
    }
    throw Error(error);
  }
  rounds.finish(std::nullopt);
}

// Completes the spec with where this rank is.
std::shared_ptr<Call> Keeper::prepare_call(Spec& spec, const Names& objects) {
  spec.from_hook = attaching_;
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
                  "an optimizer step has begun and not ended, so the state may be half updated. "
                  "Make this call after the step, or load a checkpoint if the step has failed");
    }
    std::shared_ptr<Call> call = take_call(*agent_, *mark, objects, spec, unasked_.as_of_mark);
    if (spec.kind == RequestKind::kSave) {
      job_->pin_for(call->state.objects,
                    {SK_SPREAD_REPLICATED, SK_SPREAD_SHARDED, SK_SPREAD_LOCAL, SK_SPREAD_PRIVATE});
    }
    return call;
  } catch (const Error& error) {
    // The save whose hooks have just run explains its own failure.
    if (attaching_ && spec.kind == RequestKind::kSave) throw;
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

// Returns once the request has reached `awaited` or is finished.
RequestPointer Keeper::make_call(const Spec& spec, std::shared_ptr<Call> call, Phase awaited) {
  RequestPointer request;
  try {
    request = agent_->call(spec, call);
  } catch (...) {
    throw explain_failure(*job_, spec, current_error());
  }
  if (!call->is_late) call.reset();
  await(spec, *request, awaited);
  // A retry may have joined before the news of the failure came.
  const bool is_unanswered = agent_->inspect(
      [&](const Board&) { return request->outcome && !request->answers_with_failure(spec); });
  return call && is_unanswered ? make_call(spec, std::move(call), awaited) : request;
}

void Keeper::await(const Spec& spec, Request& request, Phase awaited) {
  try {
    agent_->wait([&](const Board& board) { return board.may_return(spec, request, awaited); });
  } catch (...) {
    const Error cause = current_error();
    agent_->give_up(request, cause);
    // A save may have been too far on to stop.
    const bool has_failed = agent_->inspect([&](const Board&) {
      return spec.kind != RequestKind::kSave || (request.outcome && !request.qualified_outcome);
    });
    throw has_failed ? explain_failure(*job_, spec, cause) : cause;
  }
}

}  // namespace shardkeep
