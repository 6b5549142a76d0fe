#include "ops/save/save.h"

#include <algorithm>

#include "io/file_copy.h"
#include "ops/plans/plans.h"
#include "ops/rounds/replica_rounds.h"

namespace shardkeep {
namespace {

void add_outgoing(const PlannedObject& planned, std::vector<OutgoingPiece>& outgoing) {
  for (const HeldPiece& piece : planned.pieces) {
    const Tensor& tensor = *piece.tensor;
    outgoing.push_back({tensor.info.name, tensor.info.dtype, piece.view, tensor.frozen});
  }
  // No plan has a piece of an empty tensor, but other readers learn of it only from a file.
  for (const Tensor& tensor : planned.object->tensors) {
    if (tensor.info.bytes() > 0 || tensor.replica != 0) continue;
    outgoing.push_back({tensor.info.name, tensor.info.dtype, whole_view(tensor), tensor.frozen});
  }
}

// Its aliases go when the spreads are chosen.
Object without_frozen(Object object) {
  std::erase_if(object.tensors, [](const Tensor& tensor) { return tensor.frozen; });
  return object;
}

// A final fsync can take this long on a busy disk that is sound.
constexpr double kLeastWritePatienceSeconds = 60;

bool can_see(Files& files, const Path& directory) {
  try {
    return files.status(directory).has_value();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void Save::run() {
  // One save at a time bounds the memory, orders the commits, and gives this one the last to link
  // from.
  rounds_.wait_in_line();
  if (is_passed_over()) return;
  if (rounds_.spec().drafts) draft();
  FileSet target;
  Changes changes;
  {
    // 1. Roles: who writes what, and where.
    const Description state = rounds_.own_state(rounds_.mark().objects);
    const SaveSetup setup =
        rounds_.decide(summarize(state.objects), [&](auto all) { return stage(std::move(all)); });
    target_ = setup.target;
    for (const std::string& warning : setup.roles.warnings) {
      if (rounds_.call() == nullptr) break;
      rounds_.trainer().log(SK_LOG_WARNING,
                            fmt::format("{}: {}", target_.filename().string(), warning));
    }
    target = setup.staging;
    if (own_draft_ || (rounds_.rank() != 0 && !can_see(job_.files, target.directory))) {
      remote_ = rounds_.files_of(0);
    }

    // 2. Copy this rank's pieces into the pool.
    std::vector<DataFile> files = plan(state.objects, setup);
    Pool& pool = devices_of(state.objects).empty() ? job_.pool : job_.pinned_pool;
    writer_.emplace(remote_ ? *remote_ : job_.files, pool, std::move(files), rounds_.rank(), target,
                    setup.earlier,
                    std::max(job_.config.timeout_seconds, kLeastWritePatienceSeconds));
    writer_->copy([&] { attend(); });
    changes = rounds_.report_changes(state.objects);
    rounds_.trainer().confirm(state);
  }
  rounds_.release();

  // 3. Agree that the pieces cover every tensor once. Then the callers return.
  agree_on_plans(changes);
  rounds_.advance(&Request::note_all_copied);

  // 4. Write, and commit.
  const CommitOutcome outcome = conclude(write(), target);
  const bool is_trial = rounds_.spec().occasion == Occasion::kTrial;
  if (!is_trial) job_.set_latest({target_, target.id});
  if (outcome.flaw) {
    return rounds_.qualify_outcome(
        Error(SK_ERROR_IO,
              "{} was saved, but {}. Nothing was pruned for it. Check the disk, and save again",
              target_.filename().string(), *outcome.flaw));
  }
  const SaveReport report = rounds_.stop_stopwatch(outcome.bytes);
  if (rounds_.rank() != rounds_.callers().front()) return;
  rounds_.trainer().log(
      SK_LOG_INFO,
      fmt::format("{} {} (step {}): {}, blocked for {:.3f} s, {:.3f} s in all",
                  is_trial ? "tried" : "saved", target_.string(), rounds_.spec().step,
                  show_bytes(report.bytes), report.blocked_seconds, report.total_seconds));
}

bool Save::is_passed_over() {
  if (rounds_.spec().occasion != Occasion::kDue) return false;
  const std::optional<Path> path = rounds_.decide(
      rounds_.call()->has_other_model, [&](const std::vector<bool>& all) -> std::optional<Path> {
        // The script's own save of this step is no worse, and may have the files of hooks.
        if (is_made_already()) return job_.last_committed.second;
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
  const auto& [position, path] = job_.last_committed;
  const bool is_there =
      absolute_path(spec.path) == (spec.is_numbered() ? path.parent_path() : path);
  return position == spec.position && is_there && job_.catalog.look_at(path);
}

void Save::draft() {
  const DraftPaths paths = rounds_.decide(Nothing(), [&](const auto&) {
    Transaction& transaction = begin(choose_target());
    return DraftPaths{transaction.target(), transaction.make_draft()};
  });
  target_ = paths.target;
  Path own = draft_ = paths.draft;
  if (rounds_.call() != nullptr && rounds_.rank() != 0 && !can_see(job_.files, draft_)) {
    own_draft_.emplace(posix_file_system(), std::filesystem::temp_directory_path());
    own = own_draft_->path() / draft_.parent_path().filename() / draft_.filename();
    create_directories(posix_file_system(), own);
  }
  rounds_.await_attachments(target_, own);
}

Transaction& Save::begin(const Path& target) {
  if (transaction_) return *transaction_;
  claim_run_of(target);
  if (rounds_.spec().occasion != Occasion::kTrial) move_other_branch_away(target);
  transaction_ = job_.store->begin(target);
  return *transaction_;
}

// A job reaches the number of a checkpoint that was copied in without anybody's meaning to replace
// it.
void Save::move_other_branch_away(const Path& target) {
  const std::string name = target.filename();
  if (!is_numbered_name(name)) return;
  const std::optional<Listing> there =
      job_.catalog.look_at(target, {.finds_lost_manifests = false});
  if (!there || !job_.lineage.is_in_doubt(*there, job_.catalog)) return;
  const Path aside = target.parent_path() / fmt::format("other-{}-{:.8}", name, there->id);
  job_.store->move(target, aside);
  rounds_.trainer().log(SK_LOG_WARNING,
                        fmt::format("{} held a checkpoint of another run, which was moved to {}. "
                                    "Remove it if it is not needed",
                                    name, aside.string()));
}

void Save::claim_run_of(const Path& target) {
  const Path directory = target.parent_path();
  if (is_numbered_name(target.filename().string()) || directory == job_.config.checkpoint_dir) {
    job_.claim(directory, rounds_.trainer(), true);
  }
}

Path Save::choose_target() {
  const Spec& spec = rounds_.spec();
  auto& [last_id, target] = job_.last_drafted;
  is_repeat_ = spec.repeats != 0 && spec.repeats == last_id;
  const Path path = absolute_path(spec.path);
  if (!spec.is_numbered()) {
    target = path;
  } else if (!is_repeat_) {
    const std::int64_t number =
        std::max(spec.least_number, next_checkpoint_number(job_.files, path));
    target = path / fmt::format("checkpoint_{}", number);
  }
  last_id = rounds_.id();
  return target;
}

StateReport Save::summarize(const State& state) const {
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
                    object.has(SK_OBJECT_WITHOUT_FROZEN)};
    summary.left_out = object.has(SK_OBJECT_LEFT_OUT);
    summary.frozen_changed = object.has(SK_OBJECT_FROZEN_CHANGED);
    if (const auto& shapes = rounds_.mark().trainable_shapes) {
      summary.trainable_shapes = shapes->at(object.name);
    }
    summary.is_split = object.has(SK_OBJECT_SPLIT);
    if (rounds_.ranks() > 1 && !summary.is_split)
      summary.local_digest = digest(object.only({SK_SPREAD_LOCAL}));
    if (call == nullptr) continue;
    summary.moved = call->moved.contains(object.name);
    if (summary.moved) summary.local_digest_at_mark = call->moved.at(object.name);
    if (rounds_.callers().size() > 1) {
      summary.replicated_digest = digest(object.only({SK_SPREAD_REPLICATED}));
    }
  }
  return {std::move(summaries), rounds_.metrics(), has_replicas_to_find(state)};
}

SaveSetup Save::stage(std::vector<StateReport> reports) {
  std::vector<std::vector<Summary>> summaries;
  for (StateReport& report : reports) {
    summaries.push_back(std::move(report.objects));
    manifest_.metrics.merge(report.metrics);
  }
  Roles roles = assign_roles(summaries, rounds_.callers());
  const std::string& metric = job_.config.retention.metric;
  if (!metric.empty() && !manifest_.metrics.empty() && !manifest_.metrics.contains(metric)) {
    roles.warnings.push_back(
        fmt::format("it has metrics, but no finite '{}', so it cannot be kept as one of the best. "
                    "Check the spelling of checkpoint.metric",
                    metric));
  }
  manifest_.step = rounds_.spec().step;
  manifest_.ranks = rounds_.ranks();
  for (const Role& role : roles.objects) manifest_.objects.push_back(role.info);
  lacks_an_optimizer_ = std::any_of(summaries[0].begin(), summaries[0].end(), [&](const auto& one) {
    return one.info.kind == SK_KIND_OPTIMIZER && manifest_.find_object(one.info.name) == nullptr;
  });

  const Transaction& transaction = begin(absolute_path(target_));
  const FileSet staging = transaction.files();
  const std::optional<FileSet> latest = job_.latest();
  if (rounds_.ranks() > 1) {
    server_ =
        rounds_.serve_files(job_.files, staging.directory, latest ? latest->directory : Path());
  }
  return {std::move(roles), transaction.target(), staging, latest,
          std::ranges::any_of(reports, &StateReport::finds_replicas)};
}

std::vector<DataFile> Save::plan(const State& state, const SaveSetup& setup) {
  State saved;
  std::vector<const Role*> roles;
  for (const Object& object : state) {
    const auto role = std::ranges::find(setup.roles.objects, object.name,
                                        [](const Role& one) { return one.info.name; });
    if (role == setup.roles.objects.end()) continue;
    roles.push_back(&*role);
    saved.push_back(role->info.without_frozen ? without_frozen(object) : object);
  }
  if (setup.finds_replicas)
    settle_replicas(rounds_, saved, job_.holders, job_.config.checks_replicas);

  State own;
  std::vector<OutgoingPiece> outgoing;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    const Object& object = saved[i];
    Share share = take_share(object, *roles[i], rounds_.rank());
    own.push_back(std::move(share.own));
    shares_.push_back(std::move(share.shared));
    const Strategy& strategy = job_.dispatcher.choose(object);
    plan_.push_back({&shares_.back(), strategy.name(), strategy.plan_save(shares_.back())});
    add_outgoing(plan_.back(), outgoing);
  }
  plan_digest_ = digest(plan_);
  auto& [known_digest, headers] = job_.last_headers;
  if (std::exchange(known_digest, plan_digest_) != plan_digest_) headers.clear();
  std::vector<DataFile> files = lay_out_shared(outgoing, headers);
  for (std::size_t i = headers.size(); i < files.size(); ++i) headers.push_back(files[i].header);
  for (DataFile& file : lay_out_own(own, rounds_.rank())) files.push_back(std::move(file));
  return files;
}

// Whole plans are sent only if some rank's is not that of the last save.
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
  if (!rounds_.decide(CopyReport{changes, cache.report(plan_, plan_digest_)}, are_all_cached)) {
    rounds_.decide(report_plan(plan_), [&](const auto& all) {
      // First, since ranks that disagree on a shape say more than that they have changed it.
      cache.replace(merge_plans(all));
      check_changes(all_changes);
    });
  }
  cache.agree(rounds_.id(), plan_, plan_digest_);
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
  if (own_draft_) {
    const Path parent = draft_.parent_path();
    add_tree(posix_file_system(), own_draft_->path() / parent.filename(), *remote_, parent);
  }
  attend();
  return files;
}

}  // namespace shardkeep
