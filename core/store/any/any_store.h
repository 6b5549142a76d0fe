// The store for every path: a folder, a bucket that is mounted as one, or a URL.
#pragma once

#include "bucket/mounted_bucket.h"
#include "bucket/url_files.h"
#include "store/bucket/bucket_store.h"
#include "store/posix/posix_store.h"

namespace shardkeep {

// A mounted bucket is read as any folder is, and written as a bucket.
class AnyStore final : public Store, private Files {
 public:
  explicit AnyStore(std::function<UrlSettings()> find_settings,
                    FileSystem& local = posix_file_system(), Downloads::OnRead on_read = {})
      : local_(local), urls_(std::move(find_settings), std::move(on_read)) {}

  Files& files() override { return *this; }
  void hurry_if(const std::function<bool()>& is_hurried) override { urls_.hurry_if(is_hurried); }
  void check_path(const Path& path) override;
  std::optional<std::string> check_access(const Path& run, bool writes) override;
  Bucket* bucket_at(const Path& path) override { return to_write(path).bucket_at(path); }

  std::unique_ptr<Transaction> begin_as(const Path& target, const std::string& id) override {
    return to_write(target).begin_as(target, id);
  }
  std::unique_ptr<Transaction> begin_bundle(const Path& target) override;
  bool takes_bundle(const Path& target) override {
    return &to_write(target) != &without_renames_.store;
  }
  bool revoke(const FileSet& uncommitted) override {
    return to_write(uncommitted.directory).revoke(uncommitted);
  }
  void make_durable(const Path& checkpoint) override {
    to_read(checkpoint).make_durable(checkpoint);
  }
  void complete(const Listing& checkpoint) override;
  void remove(const Listing& checkpoint, bool takes_foreign_files) override {
    to_write(checkpoint.path.parent_path()).remove(checkpoint, takes_foreign_files);
  }
  void move(const Path& checkpoint, const Path& unused_path) override {
    to_write(unused_path).move(checkpoint, unused_path);
  }

  std::unique_ptr<Claim> claim(const Path& run) override { return to_write(run).claim(run); }
  std::optional<Claimant> find_claimant(const Path& run) override {
    return to_read(run).find_claimant(run);
  }
  void clear_leftovers(Catalog& catalog, const Path& run, const DeadJob& dead) override {
    to_write(run).clear_leftovers(catalog, run, dead);
  }

  std::unique_ptr<Files> snapshot(const Path& checkpoint, bool with_folders) override {
    return to_read(checkpoint).snapshot(checkpoint, with_folders);
  }
  Anchors anchor(const Path& checkpoint, std::span<InputFile* const> inputs) override {
    return to_read(checkpoint).anchor(checkpoint, inputs);
  }
  std::shared_ptr<void> lease(const Path& checkpoint) override {
    return to_read(checkpoint).lease(checkpoint);
  }
  std::optional<std::string> find_write_back(const Path& run) override {
    return to_read(run).find_write_back(run);
  }

 private:
  struct Mounted {
    Mounted(FileSystem& local, BucketMount mount) : bucket(local, mount) {}
    MountedBucket bucket;
    BucketStore store{bucket};
  };

  Store& to_read(const Path& path);
  Store& to_write(const Path& path);
  Files& at(const Path& path) { return to_read(path).files(); }

  std::optional<FileStatus> status(const Path& path) override { return at(path).status(path); }
  Names list(const Path& directory) override { return at(directory).list(directory); }
  Names list_folders(const Path& directory) override {
    return at(directory).list_folders(directory);
  }
  std::unique_ptr<InputFile> open(const Path& path) override { return at(path).open(path); }
  std::unique_ptr<InputFile> open_known(const Path& path, const FileStatus& known) override {
    return at(path).open_known(path, known);
  }
  std::unique_ptr<OutputFile> create_jointly(const Path& path) override {
    return posix_file_system().create_jointly(path);
  }
  std::unique_ptr<OutputFile> create(const Path& path) override { return at(path).create(path); }
  void create_directory(const Path& path) override { at(path).create_directory(path); }
  void remove(const Path& path) override { at(path).remove(path); }
  void sync_file(const Path& path) override { at(path).sync_file(path); }

  FileSystem& local_;
  PosixStore in_folders_{local_};
  UrlFiles urls_;
  BucketStore at_urls_{urls_};
  Mounted with_renames_{local_, {true}};
  Mounted without_renames_{local_, {false}};
};

}  // namespace shardkeep
