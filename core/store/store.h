// Where checkpoints are kept. Saving, loading and pruning know no more of it than this, and
// tests/cpp/store/contract_test.cpp holds every implementation to it.
//
// A save begins a transaction, all ranks write or reuse their files, and rank 0 commits. To list
// checkpoints (Catalog) and to read ranges of them (Checkpoint) takes only `files`.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/json.h"
#include "bucket/bucket.h"
#include "format/manifest.h"
#include "io/file_system.h"
#include "store/catalog.h"
#include "store/claim_record.h"

namespace shardkeep {

// A directory with data files, and the id in their names.
struct FileSet {
  Path directory;
  std::string id;
  SHARDKEEP_FIELDS(directory, id)
};

// The identity of a process that is known to have died, on whichever host.
using DeadJob = std::optional<std::string>;

// One save, on rank 0. Until it commits, readers find at its target what was there before.
// Destroying it removes what it has not committed.
class Transaction {
 public:
  virtual ~Transaction() = default;

  virtual const Path& target() const = 0;
  // Where all ranks write their files. The id becomes the checkpoint's.
  virtual FileSet files() const = 0;
  // Makes a local folder with the target's name, in which hooks may write files to commit.
  virtual Path make_draft() = 0;

  // The listed files are durable. Fills in the manifest's attachments, adds the README, and
  // replaces any checkpoint at the target, of which it takes what `inherit` says. A failure leaves
  // the old one or the new.
  virtual void commit(Manifest& manifest, bool adds) = 0;
  // After `commit` has thrown: whether it is the new one.
  virtual bool has_committed() = 0;
  // If it is not: whether a request that got no answer may still make it so.
  virtual bool may_yet_commit() const { return false; }
  // After `commit` has returned: removes the files of the checkpoint that was replaced.
  virtual void remove_replaced(const Manifest& manifest) = 0;
};

// A live job's hold on a run's directory, for one thread at a time. Claims of one process do not
// exclude each other, and a forked worker that outlives its rank holds none.
class Claim {
 public:
  // A claim is renewed this often. Where no lock tells, that is how others know that its job lives.
  static constexpr double kBeatSeconds = 1;

  virtual ~Claim() = default;
  virtual const Path& directory() const = 0;
  // False once the script has removed it.
  virtual bool is_intact() const = 0;
  // The job that died with the claim, if one did.
  virtual const DeadJob& predecessor() const = 0;
  // Never fails: a full disk is for saves to report.
  virtual void beat(Json status) noexcept = 0;
};

// Thread-safe.
class Store {
 public:
  virtual ~Store() = default;

  virtual Files& files() = 0;

  // Throws if it cannot reach any path of that kind. It looks at no file.
  virtual void check_path(const Path& path) { check_local_path(path); }
  // Throws if a job could not read there, or write. Gives a warning if the place is unsafe.
  virtual std::optional<std::string> check_access(const Path& /*run*/, bool /*writes*/) {
    return std::nullopt;
  }
  // Null unless files there must be written as a bucket's are.
  virtual Bucket* bucket_at(const Path&) { return nullptr; }

  std::unique_ptr<Transaction> begin(const Path& target) {
    return begin_as(target, random_token(kIdDigits));
  }
  // For a checkpoint that has its id already.
  virtual std::unique_ptr<Transaction> begin_as(const Path& target, const std::string& id) = 0;
  // For one that is a bundle, which the ranks write as kStagedBundleName in a local directory.
  virtual std::unique_ptr<Transaction> begin_bundle(const Path& target) = 0;
  // Whether a file there can be whole or absent, as a bundle must.
  virtual bool takes_bundle(const Path& /*target*/) { return true; }
  // For a rank that has lost rank 0. From now on that transaction cannot commit,
  // unless the result is false: then its commit is under way.
  virtual bool revoke(const FileSet& uncommitted) = 0;
  // Likewise, for one that has: rank 0 may have died before that was durable.
  virtual void make_durable(const Path& checkpoint) = 0;
  // Puts in place the attachments of a save that died just after its commit point.
  virtual void complete(const Listing& checkpoint) = 0;

  // The checkpoint is whole or absent at every moment, even after a crash. Unless it
  // `takes_foreign_files`, what others added to its directory stays.
  virtual void remove(const Listing& checkpoint, bool takes_foreign_files) = 0;
  virtual void move(const Path& checkpoint, const Path& unused_path) = 0;

  // Throws an Error with SK_ERROR_CALL if another live job has the directory, and with SK_ERROR_IO
  // if it cannot be written in.
  virtual std::unique_ptr<Claim> claim(const Path& run) = 0;
  // Nothing if no job has claimed it. May take some seconds to tell whether the job lives.
  virtual std::optional<Claimant> find_claimant(const Path& run) = 0;
  // Finishes or removes what dead saves and prunings have left in it.
  virtual void clear_leftovers(Catalog& catalog, const Path& run, const DeadJob& dead) = 0;

  // Before any use: while this holds, requests to a server that does not answer are given up.
  virtual void hurry_if(const std::function<bool()>& /*is_hurried*/) {}
  // Where that saves requests: the checkpoint's files as they are now, from one listing.
  virtual std::unique_ptr<Files> snapshot(const Path& /*checkpoint*/, bool /*with_folders*/) {
    return nullptr;
  }
  // Keeps these files readable on all hosts for as long as the result lives. Nothing if it cannot.
  using Anchors = std::optional<std::shared_ptr<void>>;
  virtual Anchors anchor(const Path& /*checkpoint*/, std::span<InputFile* const>) {
    return nullptr;
  }
  // Where that cannot be: asks a live job to leave its files for as long as the result lives.
  virtual std::shared_ptr<void> lease(const Path& /*checkpoint*/) { return nullptr; }
  // The mount, if what is durable there may yet be lost with this host.
  virtual std::optional<std::string> find_write_back(const Path& /*run*/) { return std::nullopt; }
};

// What a checkpoint takes from the one that it replaces: the metrics that it lacks, if the step is
// the same, and if it `adds`, the attachments too.
void inherit(const Manifest& old, Manifest& manifest, bool adds);

}  // namespace shardkeep
