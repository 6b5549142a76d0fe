#include "ops/save/delivery.h"

#include "io/url.h"
#include "retention/retention.h"

namespace shardkeep {

namespace {

std::vector<Listing> list_beside(Job& job, const Path& target) {
  // Only this job saves numbered ones there.
  const bool trusts_memory = is_url(target) && is_numbered_name(target.filename().string());
  return job.catalog.list(target.parent_path(),
                          {.finds_lost_manifests = false, .trusts_memory = trusts_memory});
}

}  // namespace

bool can_see(Files& files, const Path& directory) {
  try {
    return files.status(directory).has_value();
  } catch (const Error&) {
    return false;
  }
}

Transaction& Delivery::begin(const Path& target) {
  if (transaction_) return *transaction_;
  // In a bucket these wait for the commit, since the trainer should not wait for a server.
  if (!is_url(target)) {
    claim_run_of(target);
    if (rounds_.spec().occasion != Occasion::kTrial) move_other_branch_away(target);
  }
  if (rounds_.spec().is_bundle) {
    transaction_ = job_.store->begin_bundle(target);
  } else {
    transaction_ =
        manifest.id.empty() ? job_.store->begin(target) : job_.store->begin_as(target, manifest.id);
  }
  // A bucket is listed during the upload. What comes there meanwhile is in doubt either way.
  if (is_url(target) && manifest.id.empty()) {
    listed_ahead_ =
        std::async(std::launch::async, [&job = job_, target] { return list_beside(job, target); });
  }
  return *transaction_;
}

// A job reaches the number of a checkpoint that was copied in without anybody's meaning to replace
// it.
void Delivery::move_other_branch_away(const Path& target) {
  const std::string name = target.filename();
  if (!is_numbered_name(name)) return;
  const std::optional<Listing> there =
      job_.catalog.look_at(target, {.finds_lost_manifests = false, .finds_bundles = false});
  if (!there || !job_.lineage.is_in_doubt(*there, job_.catalog)) return;
  const Path aside = target.parent_path() / fmt::format("other-{}-{:.8}", name, there->id);
  job_.store->move(target, aside);
  rounds_.trainer().log(SK_LOG_WARNING,
                        fmt::format("{} held a checkpoint of another run, which was moved to {}. "
                                    "Remove it if it is not needed",
                                    name, aside.string()));
}

void Delivery::claim_run_of(const Path& target) {
  const Path directory = target.parent_path();
  if (is_numbered_name(target.filename().string()) || directory == job_.config.checkpoint_dir) {
    job_.claim(directory, rounds_.trainer(), true);
  }
}

Destination Delivery::open(const Path& target) {
  const Transaction& transaction = begin(target);
  return {transaction.target(), transaction.files(), job_.latest()};
}

void Delivery::serve(std::vector<Path> directories, const Path& readable) {
  server_.reset();
  // Each rank reaches a bucket by itself.
  std::erase_if(directories, is_url);
  if (rounds_.ranks() == 1 || directories.empty()) return;
  server_ =
      rounds_.serve_files(job_.files, std::move(directories), is_url(readable) ? "" : readable);
}

Files& Delivery::files_of_rank_0() {
  if (!remote_) remote_ = rounds_.files_of(0);
  return *remote_;
}

DataOutput Delivery::output_to(const Destination& destination, int writer) {
  const Path& directory = destination.staging.directory;
  const bool has_one_writer = rounds_.spec().is_bundle && job_.config.writes_joint_files == false;
  writes_remotely_ = rounds_.rank() != 0 && !is_url(directory) &&
                     (has_one_writer || !can_see(job_.files, directory));
  return {writes_remotely_ ? files_of_rank_0() : job_.files, writer, destination.staging,
          destination.earlier, &job_.frozen_files};
}

bool Delivery::conclude(const WrittenFiles& written, const Destination& destination) {
  target_ = destination.target;
  const CommitOutcome outcome = decide_outcome(written, destination.staging);
  const std::string name = target_.filename();
  if (outcome.is_in_doubt) {
    rounds_.qualify_outcome(
        Error(SK_ERROR_IO,
              "{} may or may not have been saved: {}. If `shardkeep ls` shows it, it is whole.",
              name, outcome.flaw.value_or("")));
    return false;
  }
  const bool is_trial = rounds_.spec().occasion == Occasion::kTrial;
  if (!is_trial) job_.set_latest({target_, destination.staging.id});
  if (outcome.flaw) {
    rounds_.qualify_outcome(
        Error(SK_ERROR_IO,
              "{} was saved, but {}. Nothing was pruned for it. Check the disk, and save again",
              name, *outcome.flaw));
    return false;
  }
  report(target_, outcome.bytes);
  return true;
}

void Delivery::report(const std::string& place, std::uint64_t bytes) {
  const SaveReport timed = rounds_.stop_stopwatch(bytes);
  if (rounds_.rank() != rounds_.callers().front()) return;
  rounds_.trainer().log(SK_LOG_INFO,
                        fmt::format("{} {} (step {}): {}, blocked for {:.3f} s, {:.3f} s in all",
                                    rounds_.spec().occasion == Occasion::kTrial ? "tried" : "saved",
                                    place, rounds_.spec().step, show_bytes(timed.bytes),
                                    timed.blocked_seconds, timed.total_seconds));
}

CommitOutcome Delivery::decide_outcome(const WrittenFiles& written, const FileSet& staged) {
  try {
    return rounds_.conclude(written, [&](const auto& all) { return commit_checkpoint(all); });
  } catch (const Error& error) {
    if (rounds_.spec().occasion == Occasion::kTrial || !rounds_.lacks_last_decision()) throw;
    if (const Payload decision = rounds_.await_last_decision()) {
      return decode_payload<CommitOutcome>(decision);
    }
    if (!rounds_.lacks_last_decision()) throw;
    return learn_outcome(error, staged);
  }
}

// For a rank that has done its part, and will not hear from rank 0.
CommitOutcome Delivery::learn_outcome(const Error& cause, const FileSet& staged) {
  bool is_final = false;
  try {
    // Or a rank 0 that was only frozen would commit what this rank has reported as lost.
    // It cannot be kept from uploading what is on its own disk.
    const bool is_in_store = is_within(staged.directory, target_.parent_path());
    is_final =
        !writes_remotely_ && is_in_store && rounds_.has_lost_rank_0() && job_.store->revoke(staged);
    if (const std::optional<Listing> there = find_commit(job_.files, target_, staged.id)) {
      job_.store->make_durable(target_);
      rounds_.trainer().log(SK_LOG_WARNING, fmt::format("{} was saved, though {}",
                                                        target_.filename().string(), cause.what()));
      return {there->bytes};
    }
  } catch (const Error&) {
    is_final = false;
  }
  if (!is_final) {
    rounds_.qualify_outcome(
        Error(cause.code(),
              "{} may or may not have been saved: {}, after this rank had written its "
              "part. If `shardkeep ls` shows it, it is whole.",
              target_.filename().string(), cause.what()));
  }
  throw Error(cause);
}

CommitOutcome Delivery::commit_checkpoint(const std::vector<WrittenFiles>& written) {
  server_.reset();
  manifest.files.clear();
  for (const WrittenFiles& files : written) {
    manifest.files.insert(manifest.files.end(), files.begin(), files.end());
  }
  CommitOutcome outcome{manifest.bytes()};
  if (rounds_.spec().occasion == Occasion::kTrial) {
    may_lose_synced_files();
    transaction_.reset();
    return outcome;
  }
  // Another job may have taken over while this one was suspended.
  claim_run_of(target_);
  if (is_url(target_)) move_other_branch_away(target_);
  try {
    if (manifest.id.empty()) {
      std::optional<std::vector<Listing>> beside;
      FirstFailure is_tried_again;
      if (listed_ahead_.valid()) is_tried_again.attempt([&] { beside = listed_ahead_.get(); });
      if (!beside) beside = list_beside(job_, target_);
      manifest.id = transaction_->files().id;
      job_.lineage.place(manifest, target_.parent_path(), *beside);
    }
    transaction_->commit(manifest, is_repeat);
    outcome.bytes = manifest.bytes();  // a store may have added checksums
  } catch (...) {
    outcome.flaw = current_error().what();
    if (!transaction_->has_committed()) {
      if (!transaction_->may_yet_commit()) throw;
      outcome.is_in_doubt = true;
      return outcome;
    }
  }
  try {
    if (!outcome.flaw) prune_after_commit();
  } catch (...) {
    const std::string cause = current_error().what();
    // What follows the colon may have a temporary name, which differs at each try.
    if (job_.is_news(cause.substr(0, cause.find(": ")))) {
      rounds_.trainer().log(
          SK_LOG_WARNING,
          fmt::format("{} was saved, but older files remain: {}. Remove them yourself",
                      target_.filename().string(), cause));
    }
  }
  transaction_.reset();
  return outcome;
}

void Delivery::prune_after_commit() {
  transaction_->remove_replaced(manifest);
  transaction_.reset();
  const Spec& spec = rounds_.spec();
  if (spec.only_drains()) return;  // it does not know what the save itself was to spare
  Retention retention = job_.config.retention;
  retention.keeps_previous = may_lose_synced_files();
  if (!spec.spared.empty()) retention.spared = absolute_path(spec.spared);
  if (spec.keep > 0) {
    // A framework's own limit removes whole folders, and its scripts count on that.
    retention.newest = spec.keep;
    retention.takes_foreign_files = true;
  }
  prune(*job_.store, job_.catalog, target_, manifest.ancestry, retention,
        [&](const Listing& other) {
          if (!job_.is_news(other.id)) return;
          rounds_.trainer().log(
              SK_LOG_WARNING,
              fmt::format("{} (step {}) is not pruned, since it is of another run or branch than "
                          "this job. Remove it yourself if it is not needed",
                          other.path.string(), other.step));
        });
}

// Warns once for each such mount.
bool Delivery::may_lose_synced_files() {
  if (job_.config.trusts_fsync) return !*job_.config.trusts_fsync;
  const std::optional<std::string> mount = job_.store->find_write_back(target_.parent_path());
  if (mount && job_.is_news(*mount)) {
    rounds_.trainer().log(
        SK_LOG_WARNING,
        fmt::format("on the mount {}, fsync may return before the data has left this host, so the "
                    "newest checkpoint can be lost with the host. Pruning keeps the previous one "
                    "too, but a save over one name cannot. If the mount does write through, set "
                    "checkpoint.trust_fsync = true",
                    *mount));
  }
  return mount.has_value();
}

}  // namespace shardkeep
