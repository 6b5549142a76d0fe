// Checkpoints in the directories of a POSIX file system, where a rename is the commit point.
#pragma once

#include "io/file_system.h"
#include "store/store.h"

namespace shardkeep {

class PosixStore final : public Store {
 public:
  explicit PosixStore(FileSystem& files = posix_file_system()) : files_(files) {}

  Files& files() override { return files_; }
  std::unique_ptr<Transaction> begin_as(const Path& target, const std::string& id) override;
  std::unique_ptr<Transaction> begin_bundle(const Path& target) override;
  bool revoke(const FileSet& uncommitted) override;
  void make_durable(const Path& checkpoint) override;
  void complete(const Listing& checkpoint) override;
  void remove(const Listing& checkpoint, bool takes_foreign_files) override;
  void move(const Path& checkpoint, const Path& unused_path) override;
  std::unique_ptr<Claim> claim(const Path& run) override;
  std::optional<Claimant> find_claimant(const Path& run) override;
  void clear_leftovers(Catalog& catalog, const Path& run, const DeadJob& dead) override;
  Anchors anchor(const Path& checkpoint, std::span<InputFile* const> inputs) override;
  std::optional<std::string> find_write_back(const Path& run) override;

 private:
  FileSystem& files_;
};

}  // namespace shardkeep
