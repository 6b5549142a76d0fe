// The last round of a save. Whatever fails in it, what each rank reports is what the disk has.
#include "ops/save/save.h"
#include "retention/retention.h"

namespace shardkeep {

CommitOutcome Save::conclude(const WrittenFiles& written, const FileSet& staged) {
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
CommitOutcome Save::learn_outcome(const Error& cause, const FileSet& staged) {
  bool is_final = false;
  try {
    // Or a rank 0 that was only frozen would commit what this rank has reported as lost.
    if (!remote_ && rounds_.has_lost_rank_0()) {
      job_.store->revoke(staged);
      is_final = true;
    }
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

CommitOutcome Save::commit_checkpoint(const std::vector<WrittenFiles>& written) {
  server_.reset();
  for (const WrittenFiles& files : written) {
    manifest_.files.insert(manifest_.files.end(), files.begin(), files.end());
  }
  CommitOutcome outcome{manifest_.bytes()};
  if (rounds_.spec().occasion == Occasion::kTrial) {
    may_lose_synced_files();
    transaction_.reset();
    return outcome;
  }
  manifest_.index = job_.plans.index();
  // Another job may have taken over while this one was suspended.
  claim_run_of(target_);
  try {
    job_.lineage.commit(*transaction_, job_.catalog, manifest_, is_repeat_);
  } catch (...) {
    const Error error = current_error();
    if (!transaction_->has_committed()) throw;
    outcome.flaw = error.what();
  }
  job_.last_committed = {rounds_.spec().position, lacks_an_optimizer_ ? Path() : target_};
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

void Save::prune_after_commit() {
  transaction_->remove_replaced(manifest_);
  transaction_.reset();
  const Spec& spec = rounds_.spec();
  Retention retention = job_.config.retention;
  retention.keeps_previous = may_lose_synced_files();
  if (!spec.spared.empty()) retention.spared = absolute_path(spec.spared);
  if (spec.keep > 0) {
    // A framework's own limit removes whole folders, and its scripts count on that.
    retention.newest = spec.keep;
    retention.takes_foreign_files = true;
  }
  prune(*job_.store, job_.catalog, target_, manifest_.ancestry, retention,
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
bool Save::may_lose_synced_files() {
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
