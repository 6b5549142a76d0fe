#include "ops/save/save.h"

#include <algorithm>

#include "agent/replica_check.h"
#include "io/file_copy.h"
#include "ops/rounds/plan_rounds.h"
#include "ops/rounds/replica_rounds.h"
#include "ops/save/bundling.h"
#include "snapshot/unchanged.h"
#include "state/own_replicas.h"
#include "system/threads.h"

namespace shardkeep {

void Save::run() {
  if (rounds_.spec().only_drains()) {
    return drain_.emplace(job_, rounds_, delivery_).take_over();
  }
  // The same message has woken the trainer, which would otherwise wait for a slice of the copy.
  if (rounds_.spec().lazy) run_in_background();
  // One save at a time bounds the memory, orders the commits, and gives this one the last to link
  // from.
  if (Drain::is_for(job_, rounds_.spec())) drain_.emplace(job_, rounds_, delivery_);
  rounds_.wait_in_line(drain_ ? job_.config.local_copies - 1 : 0);
  if (is_passed_over()) return;
  if (rounds_.spec().drafts) draft();
  Destination destination;
  Changes changes;
  {
    // 1. Roles: who writes what, and where.
    Description state = rounds_.own_state(rounds_.mark().objects);
    Pool& pool = devices_of(state.objects).empty() ? job_.pool : job_.pinned_pool;
    const bool hashes = rounds_.call() != nullptr && rounds_.callers().size() > 1;
    EarlyCopy early(hashes ? std::exchange(job_.copy_pattern, {}) : CopyPattern(), pool);
    const SaveSetup setup = rounds_.decide(summarize(state.objects, early), [&](auto all) {
      return stage(std::move(all), state.objects);
    });
    destination = setup.destination;
    target_ = destination.target;
    for (const std::string& warning : setup.roles.warnings) {
      if (rounds_.call() == nullptr) break;
      rounds_.trainer().log(SK_LOG_WARNING,
                            fmt::format("{}: {}", target_.filename().string(), warning));
    }

    // 2. Copy this rank's pieces into the pool.
    const State watched = watched_for_edits(state.objects);
    std::vector<DataFile> files = plan(state.objects, setup);
    if (rounds_.spec().is_bundle) bundled_ = share_bundle(rounds_, destination.staging, files);
    DataOutput output =
        drain_ ? drain_->output_to(destination) : delivery_.output_to(destination, rounds_.rank());
    if (has_joint_files_) {
      const bool sees_draft = can_see(job_.files, setup.joint.draft);
      output.write_jointly_to(sees_draft ? job_.files : delivery_.files_of_rank_0());
    }
    find_unchanged(files, output, pool, [&] { rounds_.check(); });
    if (hashes && !pool.is_pinned()) job_.copy_pattern = CopyPattern(files);
    writer_.emplace(pool, std::move(files), std::move(output), job_.write_patience_seconds());
    writer_->copy([&] { attend(); }, std::move(early));
    changes = rounds_.report_changes(state.objects);
    rounds_.trainer().confirm(state);
    warn_of_edits(watched);
  }
  rounds_.release();

  // 3. Agree that the pieces cover every tensor once. Then the callers return.
  agree_on_plans(changes);
  rounds_.advance(&Request::note_all_copied);

  // 4. Write, and commit.
  commit(destination);
}

// A lazy caller's script runs during the copy, and no span watches what is replicated.
State Save::watched_for_edits(const State& state) const {
  State watched;
  if (rounds_.call() == nullptr || !job_.config.lazy) return watched;
  for (const Object& object : state) watched.push_back(object.only({SK_SPREAD_REPLICATED}));
  return watched;
}

// Not an error, since a forward may make a change that it would make again, as with max_norm.
void Save::warn_of_edits(const State& watched) const {
  for (const auto& [object, sample] : sample_replicated(watched)) {
    if (sample == rounds_.call()->replicated.at(object)) continue;
    rounds_.trainer().log(
        SK_LOG_WARNING,
        fmt::format("{}: '{}' changed during the lazy copy, so a resume may not be exact. Leave it "
                    "alone until the next step, or set checkpoint.snapshot = \"copy\"",
                    target_.filename().string(), object));
  }
}

void Save::commit(const Destination& destination) {
  if (rounds_.rank() == 0) {
    delivery_.manifest.index = job_.plans.merged().index;
    delivery_.manifest.tilings = job_.plans.merged().tilings;
  }
  const WrittenFiles written = write();
  if (rounds_.spec().occasion != Occasion::kTrial) {
    job_.last_saved = {rounds_.spec().position, lacks_an_optimizer_ ? Path() : target_,
                       destination.staging.id};
  }
  if (!drain_) {
    delivery_.conclude(written, destination);
    return;
  }
  drain_->commit_locally(written);
  drain_->deliver({{rounds_.rank(), written}});
}

bool Save::is_passed_over() {
  if (rounds_.spec().occasion != Occasion::kDue) return false;
  const std::optional<Path> path = rounds_.decide(
      rounds_.call()->has_other_model, [&](const std::vector<bool>& all) -> std::optional<Path> {
        // The script's own save of this step is no worse, and may have the files of hooks.
        if (is_made_already()) return job_.last_saved.path;
        if (std::count(all.begin(), all.end(), true) == 0) return std::nullopt;
        rounds_.trainer().log(
            SK_LOG_WARNING,
            fmt::format(
                "step {} was due to be saved, but no step followed and the script has since "
                "changed the model. Call mark() at the end of the loop body",
                rounds_.spec().step));
        return rounds_.spec().path;
      });
  if (!path) return false;
  rounds_.set_path(*path);
  rounds_.release();
  rounds_.conclude();
  rounds_.advance(&Request::note_all_copied);
  return true;
}

bool Save::is_made_already() const {
  const Spec& spec = rounds_.spec();
  const auto& [position, path, id] = job_.last_saved;
  const bool is_there =
      absolute_path(spec.path) == (spec.is_numbered() ? path.parent_path() : path);
  return position == spec.position && is_there && find_commit(job_.files, path, id);
}

void Save::draft() {
  const DraftPaths paths = rounds_.decide(Nothing(), [&](const auto&) {
    const Path target = choose_target();
    takes_orders_ = rounds_.call() != nullptr && job_.config.writes_joint_files.value_or(true) &&
                    job_.config.verifies_hook_files && !rounds_.spec().is_bundle;
    return DraftPaths{target,
                      drain_ ? drain_->make_draft(target) : delivery_.begin(target).make_draft()};
  });
  target_ = paths.target;
  Path own = draft_ = paths.draft;
  if (rounds_.call() != nullptr && rounds_.rank() != 0 && !can_see(job_.files, draft_)) {
    own_draft_.emplace(posix_file_system(), std::filesystem::temp_directory_path());
    own = own_draft_->path() / draft_.parent_path().filename() / draft_.filename();
    create_directories(posix_file_system(), own);
  }
  rounds_.await_attachments(target_, own, takes_orders_);
}

Path Save::choose_target() {
  const Spec& spec = rounds_.spec();
  auto& [last_id, target] = job_.last_drafted;
  delivery_.is_repeat = spec.repeats != 0 && spec.repeats == last_id;
  const Path path = absolute_path(spec.path);
  if (!spec.is_numbered()) {
    target = path;
  } else if (!delivery_.is_repeat) {
    const std::int64_t number =
        std::max(spec.least_number, next_checkpoint_number(job_.files, path));
    target = path / fmt::format("checkpoint_{}", number);
  }
  last_id = rounds_.id();
  return target;
}

StateReport Save::summarize(const State& state, EarlyCopy& early) const {
  const Call* call = rounds_.call();
  const auto& steps = rounds_.spec().position.steps;
  std::vector<Summary> summaries;
  for (const Object& object : state) {
    Summary& summary = summaries.emplace_back();
    summary.info = {object.name,
                    object.kind,
                    object.distributed_type,
                    job_.dispatcher.choose(object).name(),
                    steps.contains(object.name) ? steps.at(object.name) : 0,
                    object.has(SK_OBJECT_PER_RANK),
                    object.has(SK_OBJECT_BOUND_TO_LAYOUT),
                    object.has(SK_OBJECT_WITHOUT_FROZEN),
                    !model_of_strategy_state(object.name).empty() && !object.layout.empty()};
    summary.left_out = object.has(SK_OBJECT_LEFT_OUT);
    summary.frozen_changed = object.has(SK_OBJECT_FROZEN_CHANGED);
    if (const auto& shapes = rounds_.mark().trainable_shapes) {
      summary.trainable_shapes = shapes->at(object.name);
    }
    summary.is_split = object.has(SK_OBJECT_SPLIT);
    if (rounds_.ranks() > 1 && !summary.is_split)
      summary.local_digest = digest(object, SK_SPREAD_LOCAL);
    if (call == nullptr) continue;
    summary.moved = call->moved.contains(object.name);
    if (summary.moved) summary.local_digest_at_mark = call->moved.at(object.name);
    if (rounds_.callers().size() > 1) {
      summary.replicated_digest =
          digest(object, SK_SPREAD_REPLICATED, [&](auto run) { early.offer(run); });
    }
  }
  Samples equal_masters;
  for (const Sampling& one : rounds_.mark().equal_masters) equal_masters.merge(one.get());
  return {std::move(summaries), rounds_.metrics(), has_replicas_to_find(state),
          std::move(equal_masters)};
}

SaveSetup Save::stage(std::vector<StateReport> reports, const State& state) {
  Manifest& manifest = delivery_.manifest;
  std::vector<std::vector<Summary>> summaries;
  std::vector<Samples> equal_masters;
  for (StateReport& report : reports) {
    equal_masters.push_back(std::move(report.equal_masters));
    summaries.push_back(std::move(report.objects));
    manifest.metrics.merge(report.metrics);
  }
  check_equal_masters(equal_masters);
  Roles roles = assign_roles(summaries, rounds_.callers());
  const std::string& metric = job_.config.retention.metric;
  if (!metric.empty() && !manifest.metrics.empty() && !manifest.metrics.contains(metric)) {
    roles.warnings.push_back(
        fmt::format("it has metrics, but no finite '{}', so it cannot be kept as one of the best. "
                    "Check the spelling of checkpoint.metric",
                    metric));
  }
  if (takes_orders_)
    manifest.joint = orders_.emplace(job_.files, draft_, state, roles).for_manifest();
  manifest.step = rounds_.spec().step;
  manifest.ranks = rounds_.ranks();
  for (const Role& role : roles.objects) manifest.objects.push_back(role.info);
  lacks_an_optimizer_ = std::any_of(summaries[0].begin(), summaries[0].end(), [&](const auto& one) {
    return one.info.kind == SK_KIND_OPTIMIZER && manifest.find_object(one.info.name) == nullptr;
  });

  const Path target = absolute_path(target_);
  const Destination destination = drain_ ? drain_->open(target) : delivery_.open(target);
  std::vector<Path> written_by_others;
  if (!drain_) written_by_others.push_back(destination.staging.directory);
  if (!draft_.empty()) written_by_others.push_back(draft_.parent_path());
  delivery_.serve(written_by_others, destination.earlier.value_or(FileSet()).directory);
  return {std::move(roles), destination, std::ranges::any_of(reports, &StateReport::finds_replicas),
          orders_ ? orders_->plan() : JointPlan()};
}

// Takes the tensors and values out of the state.
std::vector<DataFile> Save::plan(State& state, const SaveSetup& setup) {
  State saved;
  std::vector<const Role*> roles;
  for (Object& object : state) {
    const auto role = std::ranges::find(setup.roles.objects, object.name,
                                        [](const Role& one) { return one.info.name; });
    if (role == setup.roles.objects.end()) continue;
    roles.push_back(&*role);
    if (role->info.without_frozen) std::erase_if(object.tensors, std::mem_fn(&Tensor::frozen));
    saved.push_back(
        object.take({SK_SPREAD_REPLICATED, SK_SPREAD_SHARDED, SK_SPREAD_LOCAL, SK_SPREAD_PRIVATE}));
  }
  if (setup.finds_replicas)
    settle_replicas(rounds_, saved, job_.holders, job_.config.checks_replicas);

  State own;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    const Strategy& strategy = job_.dispatcher.choose(saved[i]);
    Share share = take_share(std::move(saved[i]), *roles[i], rounds_.rank());
    own.push_back(std::move(share.own));
    shares_.push_back(std::move(share.shared));
    plan_.push_back({&shares_.back(), strategy.name(), strategy.plan_save(shares_.back())});
  }
  plan_digest_ = digest(plan_) ^ hash_of(to_wire(setup.joint.complete));
  std::vector<DataFile> files = job_.file_plan.lay_out(plan_, setup.joint.complete, plan_digest_);
  for (DataFile& file : lay_out_own(own, rounds_.rank())) files.push_back(std::move(file));
  has_joint_files_ = !setup.joint.files.empty();
  std::ranges::move(plan_joint_files(setup.joint), std::back_inserter(files));
  return files;
}

std::vector<DataFile> Save::plan_joint_files(const JointPlan& joint) const {
  if (joint.files.empty()) return {};
  PiecesByName pieces;
  for (const PlannedObject& planned : plan_) {
    for (const HeldPiece& piece : planned.pieces) {
      pieces.emplace(piece.tensor->info.name, std::pair(&piece.tensor->info, piece.view));
    }
  }
  std::vector<DataFile> files;
  for (const JointFile& file : joint.files) {
    DataFile own = lay_out_joint(file, orders_ ? orders_->header_of(file) : "", pieces);
    own.part = joint.draft / file.path;
    if (!own.runs.empty()) files.push_back(std::move(own));
  }
  return files;
}

// Plans are merged only if some rank's is not that of the last save.
void Save::agree_on_plans(const Changes& changes) {
  PlanCache& cache = job_.plans;
  std::vector<Changes> all_changes;
  const auto are_all_cached = [&](const std::vector<CopyReport>& reports) {
    std::vector<std::optional<CachedPlan>> plans;
    for (const CopyReport& report : reports) {
      all_changes.push_back(report.changes);
      plans.push_back(report.plan);
    }
    if (!cache.update(plans)) return false;
    check_changes(all_changes);
    return true;
  };
  bool gives_values = cache.gives_values();
  if (!rounds_.decide(CopyReport{changes, cache.report(plan_, plan_digest_)}, are_all_cached)) {
    // Only now, since ranks that disagree on a shape say more than that they have changed it.
    const auto keep = [&](MergedPlans merged) {
      cache.replace(std::move(merged));
      check_changes(all_changes);
    };
    gives_values = decide_on_plans(rounds_, OwnPlan(plan_, job_.file_plan.parts()), keep).second;
  }
  cache.agree(rounds_.id(), plan_, plan_digest_, gives_values);
}

void Save::attend() {
  const WorkDone written = writer_->written();
  const WorkDone copied = writer_->copied();
  const bool is_copying = written.bytes == 0 && copied.bytes < copied.of;
  rounds_.report_work(written, is_copying ? std::optional(copied) : std::nullopt);
  rounds_.check();
}

WrittenFiles Save::write() {
  WrittenFiles files = writer_->finish([&] { attend(); });
  if (bundled_) files = writer_->with_joint_checksums(*bundled_);
  if (own_draft_) {
    const Path parent = draft_.parent_path();
    add_tree(posix_file_system(), own_draft_->path() / parent.filename(),
             delivery_.files_of_rank_0(), parent);
  }
  if (orders_) orders_->write_indexes(job_.files);
  if ((has_joint_files_ || bundled_) && job_.ranks_on_host < rounds_.ranks()) {
    rounds_.decide();
    for (const JointOutput& joint : writer_->joint_outputs()) joint.check_kept([&] { attend(); });
  }
  attend();
  return files;
}

}  // namespace shardkeep
