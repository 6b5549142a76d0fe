#include "keeper/keeper.h"

#include <algorithm>
#include <cmath>

#include "agent/bootstrap.h"
#include "base/thread.h"
#include "io/url.h"
#include "keeper/serve.h"
#include "system/descriptors.h"
#include "system/threads.h"

namespace shardkeep {

Keeper::Entered::Entered(Keeper& keeper, bool only_reads)
    : keeper_(keeper), deadlines_(keeper.agent_->trainers_watch(), [&keeper] {
        keeper.trainer().check_interrupt();
      }) {
  if (keeper.attaching_ && !only_reads) {
    throw Error(SK_ERROR_CALL, "a save hook can read state, but not track, step, save or load it");
  }
  if (keeper.entered_.exchange(true)) {
    throw Error(SK_ERROR_CALL,
                "the keeper was called from within another of its calls, or from two threads at "
                "once. A signal handler should only set a flag that the training loop reads");
  }
  if (!keeper.closed_) return;
  keeper.entered_ = false;
  throw Error(SK_ERROR_CALL,
              "the keeper is closed; make this call before close() or the end of the with block");
}

Keeper::Entered::~Entered() {
  keeper_.agent_->change([](Board& board) { board.activity.leave_call(); });
  keeper_.entered_ = false;
}

Keeper::Keeper(const std::shared_ptr<Store>& store, const std::function<Config()>& read_config,
               const Trainer& trainer)
    : agent_(std::make_shared<Agent>(trainer)), hurry_(std::make_shared<Hurry>(trainer)) {
  store->hurry_if([hurry = hurry_] { return hurry->is_on(); });
  Config config;
  std::optional<Error> failure;
  try {
    // ZeroMQ aborts, or hangs, without them.
    const int for_coordinator =
        trainer.rank() == 0
            ? kSocketDescriptors + std::min(trainer.ranks(), kMostConnectionsAtFirst)
            : 0;
    require_descriptors(kSocketDescriptors + for_coordinator + kWorkingDescriptors, "a keeper");
    require_threads_for_a_keeper();
    config = read_config();
    store->check_path(config.checkpoint_dir);
    job_ = std::make_shared<Job>(store, config, trainer.rank(), trainer.ranks());
  } catch (...) {
    failure = current_error();
  }
  JobSetup terms = agree_on_terms(trainer, config, failure);
  config_ = config;
  replica_check_.emplace(*agent_, config.checks_replicas);
  job_->config.checkpoint_dir = terms.checkpoint_dir;
  if (!terms.local_dir.empty())
    job_->tier.emplace(terms.local_dir, terms.checkpoint_dir, trainer.rank());
  job_->home = terms.home;
  job_->ranks_on_host = terms.ranks_on_host.size();
  job_->hosts = terms.hosts;
  if (terms.listener && trainer.rank() != 0) {
    relay_ = std::make_unique<RelayThread>(std::move(terms.listener), terms.ranks_on_host);
  } else if (terms.listener) {
    coordinator_ = std::make_shared<CoordinatorThread>(
        std::move(terms.listener), terms.gate_hosts, terms.relays,
        Patience{config.timeout_seconds, trainer.collective_timeout_seconds()});
    job_->claims = std::make_shared<Claims>(store, coordinator_);
    job_->lineage.note_start(terms.checkpoint_dir);
  }

  try {
    agent_->connect(terms, config,
                    [this](const RequestPointer& request) { serve(job_, *agent_, request); });
  } catch (...) {
    leave(current_error().what());
    throw;
  }
}

Keeper::~Keeper() {
  if (!closed_) leave("its keeper was destroyed without being closed");
}

std::unique_ptr<Sharding> Keeper::shard(const sk_model& model, const sk_lender& lender) {
  const Entered entered(*this);
  ShardingSetup setup{.rank = trainer().rank(),
                      .hosts = job_->hosts,
                      .tracks_strategy = (model.flags & SK_MODEL_TRACKS_STRATEGY) != 0,
                      .on_silent_step = replica_check_->doubter(),
                      .on_equal_masters = replica_check_->sampler()};
  return std::make_unique<Sharding>(job_->dispatcher.choose_to_shard(),
                                    choose_units(model, job_->config), lender, std::move(setup));
}

void Keeper::track(const Names& objects) {
  const Entered entered(*this);
  const Hurry::Scope interruptible(*hurry_);
  wait_until_unread();
  Names names = tracked_names();
  for (const std::string& name : objects) {
    if (std::count(names.begin(), names.end(), name) == 0) names.push_back(name);
  }
  // All that a save would refuse is refused now, not hours into the run.
  Description state = trainer().describe(kEveryPart, trainer().keep(), names);
  job_->dispatcher.check_agreement(state.objects);
  agent_->timeline().add_devices_of(state.objects);
  job_->pin_for(state.objects, {SK_SPREAD_SHARDED, SK_SPREAD_LOCAL, SK_SPREAD_PRIVATE});
  State tracked;
  Names optimizers;
  const Samples now = digest_trainable_shapes(state.objects);
  for (Object& object : state.objects) {
    for (const Value& value : object.values) parse_value(value);
    job_->dispatcher.choose(object).plan_save(
        object.take({SK_SPREAD_REPLICATED, SK_SPREAD_SHARDED, SK_SPREAD_LOCAL}));
    tracked.push_back(object.only({}));
    if (object.kind == SK_KIND_OPTIMIZER) optimizers.push_back(object.name);
  }
  check_access(!optimizers.empty());
  for (const std::string& name : objects) {
    if (std::erase(not_loaded_, name) == 0) continue;
    trainer().log(SK_LOG_WARNING, fmt::format("'{}' is tracked only now, so the last load left out "
                                              "its saved state. Track it before the load",
                                              name));
  }
  if (job_->config.checks_replicas) {
    Samples shapes = trainable_shapes_ ? *trainable_shapes_ : Samples();
    // Another model may have changed on this rank alone since all tracked it.
    for (const std::string& name : objects) shapes[name] = now.contains(name) ? now.at(name) : 0;
    trainable_shapes_ = std::make_shared<const Samples>(std::move(shapes));
  }
  State added = tracked;
  std::erase_if(added,
                [&](const Object& one) { return std::ranges::count(objects, one.name) == 0; });
  replica_check_->compare_names(added);
  replica_check_->note_tracked(optimizers);
  Mark mark = make_mark(names);
  if (!optimizers.empty()) catch_signals();
  tracked_ = std::move(tracked);
  agent_->change([&](Board& board) { return board.progress.track(optimizers, std::move(mark)); });
  std::error_code ignored;
  // Scripts take the directory's being there for a sign to resume, so only a step may make it.
  const Path& run = job_->config.checkpoint_dir;
  if (!optimizers.empty() && (is_url(run) || std::filesystem::exists(run, ignored))) {
    claim_named_directory();
  }
}

// A job without an optimizer may only be allowed to read.
void Keeper::check_access(bool writes) {
  if (checked_writing_ >= writes) return;
  const std::optional<std::string> warning =
      job_->store->check_access(job_->config.checkpoint_dir, writes);
  if (warning && trainer().rank() == 0) trainer().log(SK_LOG_WARNING, *warning);
  if (writes && job_->tier) job_->tier->check_access();
  checked_writing_ = writes;
}

bool Keeper::is_split(const std::string& model) const {
  return agent_->inspect([&](const Board& board) { return board.splits.names.contains(model); });
}

// A job without an optimizer may only evaluate another's checkpoints, and one that names no
// directory may never use the default. The other ranks do not wait here, so this cannot refuse.
void Keeper::claim_named_directory() {
  if (!job_->claims || !job_->config.names_checkpoint_dir ||
      std::exchange(has_tried_to_claim_, true))
    return;
  try {
    job_->claim(job_->config.checkpoint_dir, trainer());
  } catch (const Error& error) {
    trainer().log(SK_LOG_WARNING, error.within("this job may neither resume nor save").what());
  }
}

void Keeper::fence(const std::optional<std::string>& optimizer) {
  const auto begins_loop = [&](const Board& board) {
    return board.progress.begins_loop(*optimizer);
  };
  if (optimizer && config_.automatic.is_on() && agent_->inspect(begins_loop))
    save_if_due(SK_PLACE_BETWEEN_STEPS, true);
  const Entered entered(*this);
  agent_->timeline().record();
  agent_->change([](Board& board) { board.activity = {.at_fence = true}; });
  // With no gate, a host that ran ahead of its gradients would begin a step while a caller is still
  // at the last.
  if (trainer().ranks() > 1 && !trainer().is_gated()) agent_->wait_for_devices();
  for (const Object& object : tracked_) {
    if (object.name == optimizer && object.kind == SK_KIND_OPTIMIZER) {
      replica_check_->before_step(object);
    }
  }
  // A request that arrives at the last moment is either served or finds the step begun.
  const auto pass = [&](Board& board) { return board.pass_fence(optimizer); };
  while (!agent_->change(pass)) wait_until_unread();
}

void Keeper::end_step(const std::string& optimizer) {
  const Entered entered(*this);
  Mark mark = make_mark(tracked_names());
  mark.baseline = collectives().baseline();
  bool is_due = false;
  agent_->change([&](Board& board) {
    const std::int64_t before = board.progress.step();
    Progress::Dropped dropped = board.progress.end_step(optimizer, std::move(mark));
    if (board.progress.step() != before) {
      board.schedule.note_step(board.progress.step());
      board.metrics.clear();
    }
    is_due = board.schedule.is_step_due();
    return dropped;
  });
  if (is_due) model_when_due_ = sample_first_model();
  claim_named_directory();
}

void Keeper::mark() {
  {
    const Entered entered(*this);
    Mark mark = make_mark(tracked_names());
    mark.counts = collectives().count();
    agent_->change([&](Board& board) { return board.progress.add_explicit_mark(std::move(mark)); });
  }
  save_if_due(SK_PLACE_BETWEEN_STEPS);
}

void Keeper::set_metric(const std::string& name, double value) {
  const Entered entered(*this, true);
  try {
    Json(name).dump();
  } catch (const Json::exception&) {
    throw Error(SK_ERROR_CALL, "the name of a metric must be UTF-8");
  }
  agent_->change([&](Board& board) {
    board.metrics.erase(name);
    if (std::isfinite(value)) board.metrics[name] = value;
  });
}

std::int64_t Keeper::step() const {
  return agent_->inspect([](const Board& board) { return board.progress.step(); });
}

void Keeper::set_steps(const std::string& optimizer, std::int64_t steps) {
  const Entered entered(*this);
  if (steps < 0 || steps > kMaxCount)
    throw Error(SK_ERROR_CALL, "there is no step {}; give a count from 0", steps);
  agent_->inspect([&](const Board& board) { board.progress.check_tracked(optimizer); });
  wait_until_unread();
  note_load({.steps = {{optimizer, steps}}});
}

void Keeper::note_load(const Load::Result& result) {
  replica_check_->restart();
  Mark mark = make_mark(tracked_names());
  mark.baseline = collectives().baseline();
  agent_->change([&](Board& board) {
    board.activity.leave_call();
    board.schedule.note_load();
    board.metrics.clear();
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
    if (job_->tier && trainer().rank() == 0) drain_again_if_failed();
    agent_->wait_to_close();
  } catch (...) {
    const Error cause = current_error();
    leave(cause.code() == SK_ERROR_INTERRUPTED ? "it was interrupted while closing" : cause.what());
    throw;
  }
  if (const auto newest = job_->tier ? job_->tier->newest() : std::nullopt;
      newest && !job_->tier->undelivered()) {
    forget_failed_drain(*newest);
    job_->tier->retire();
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
  throw Error(SK_ERROR_CALL, "'{}' is not tracked (tracked: {}); pass it to track() first", object,
              list_names(names));
}

Mark Keeper::make_mark(Names objects) {
  Mark mark{.objects = std::move(objects), .kept = trainer().keep()};
  const Description watched = trainer().describe(SK_PART_WATCH, nullptr, mark.objects);
  agent_->timeline().add_devices_of(watched.objects);
  job_->pin_for(watched.objects, {});
  job_->leave_room_for_kept(watched.objects);
  mark.samples =
      Sampling(watched.objects, [&](Device& device) { return trainer().current_stream(device); });
  mark.reached = agent_->timeline().record_mark();
  mark.writes = count_writes(watched.objects);
  mark.trainable_shapes = trainable_shapes_;
  mark.equal_masters = replica_check_->recent_samples();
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

// Looks at the first `count` of this rank's saves.
void Keeper::throw_unseen_failure(std::size_t count) {
  std::optional<Error> unseen;
  agent_->change([&](Board&) {
    std::vector<RequestPointer> pending;
    for (std::size_t i = 0; i < own_saves_.size(); ++i) {
      const Request& save = *own_saves_[i];
      if (i >= count || !save.is_finished()) {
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
  if (!failure.empty()) hurry_->begin_for_good();
  agent_->leave(failure);
  if (job_->claims) dispose_of(std::move(job_->claims));
  found_ = {};
  replica_check_.reset();  // so that a model which trains on no longer calls the trainer back
  if (coordinator_) coordinator_->wait_for_farewell();
  coordinator_.reset();
  if (relay_) relay_->wait_for_farewell();
  relay_.reset();
  job_.reset();
}

}  // namespace shardkeep
