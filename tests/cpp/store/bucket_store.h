// A store in memory with only what an object store has: whole objects under flat keys, with no
// rename, link, lock or directory. It keeps the seam honest.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "staging/scratch.h"
#include "store/posix/attachments.h"
#include "store/store.h"

namespace shardkeep {

class Bucket final : public Files {
 public:
  std::optional<FileStatus> status(const Path& path) override {
    if (const std::optional<Stored> object = find(path)) {
      return FileStatus{.size = object->bytes->size(), .inode = object->version};
    }
    return list(path).empty() ? std::nullopt : std::optional(FileStatus{.is_directory = true});
  }
  Names list(const Path& directory) override {
    const std::lock_guard lock(mutex_);
    std::set<std::string> names;
    for (const auto& [key, object] : objects_) {
      if (key != directory && is_within(key, directory)) {
        names.insert(*key.lexically_relative(directory).begin());
      }
    }
    return {names.begin(), names.end()};
  }
  std::unique_ptr<InputFile> open(const Path& path) override {
    const std::optional<Stored> object = find(path);
    if (!object) throw Error(SK_ERROR_IO, "there is no key {}", path.string());
    return std::make_unique<Download>(*this, *object);
  }
  std::unique_ptr<OutputFile> create(const Path& path) override {
    return std::make_unique<Upload>(*this, path);
  }
  void remove(const Path& path) override {
    const std::lock_guard lock(mutex_);
    std::erase_if(objects_, [&](const auto& entry) { return is_within(entry.first, path); });
  }
  void create_directory(const Path&) override {}
  void sync_file(const Path&) override {}

 private:
  struct Stored {
    std::shared_ptr<const std::string> bytes;
    std::uint64_t version = 0;
  };

  struct Download final : InputFile {
    Download(Bucket& bucket, Stored object) : bucket(bucket), object(std::move(object)) {}
    std::uint64_t size() const override { return object.bytes->size(); }
    FileStamp stamp() const override { return {size(), object.version}; }
    void read(std::uint64_t offset, void* data, std::size_t bytes) override {
      if (offset + bytes > size()) throw Error(SK_ERROR_IO, "the range is not satisfiable");
      object.bytes->copy(static_cast<char*>(data), bytes, offset);
    }
    bool link(const Path& name) override {
      bucket.put(name, object.bytes);
      return true;
    }
    Bucket& bucket;
    const Stored object;
  };

  struct Upload final : OutputFile {
    Upload(Bucket& bucket, Path key) : bucket(bucket), key(std::move(key)) {}
    void write(std::uint64_t offset, const void* data, std::size_t size) override {
      if (offset != bytes.size()) throw Error(SK_ERROR_IO, "parts must come in order");
      bytes.append(static_cast<const char*>(data), size);
    }
    void finish() override { bucket.put(key, std::make_shared<const std::string>(bytes)); }
    Bucket& bucket;
    const Path key;
    std::string bytes;
  };

  std::optional<Stored> find(const Path& key) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(key);
    return found != objects_.end() ? std::optional(found->second) : std::nullopt;
  }
  void put(const Path& key, std::shared_ptr<const std::string> bytes) {
    const std::lock_guard lock(mutex_);
    objects_[key] = {std::move(bytes), ++versions_};
  }

  std::mutex mutex_;
  std::map<Path, Stored> objects_;
  std::uint64_t versions_ = 0;
};

class BucketStore final : public Store {
 public:
  Files& files() override { return bucket_; }
  std::unique_ptr<Transaction> begin(const Path& target) override {
    return std::make_unique<Upload>(*this, target);
  }
  void revoke(const FileSet& uncommitted) override { bucket_.remove(uncommitted.directory); }
  // An object is durable, and in its place, once it is there.
  void make_durable(const Path&) override {}
  void complete(const Listing&) override {}

  void remove(const Listing& checkpoint, bool takes_foreign_files) override {
    if (takes_foreign_files) return bucket_.remove(checkpoint.path);
    const Manifest manifest = read_manifest(bucket_, checkpoint.path);
    bucket_.remove(checkpoint.path / kManifestName);
    for (const std::string& key : keys_of(manifest)) bucket_.remove(checkpoint.path / key);
  }
  void move(const Path& checkpoint, const Path& unused_path) override {
    copy(checkpoint, unused_path, keys_of(read_manifest(bucket_, checkpoint)));
    bucket_.remove(checkpoint);
  }
  std::unique_ptr<Claim> claim(const Path& run) override { return std::make_unique<Lease>(run); }
  bool is_claimed(const Path&) override { return false; }
  void clear_leftovers(Catalog&, const Path&, const DeadJob&) override {}

 private:
  // Only one process can reach this bucket, so there is no other job to keep out or clear up after.
  struct Lease final : Claim {
    explicit Lease(Path run) : run(std::move(run)) {}
    const Path& directory() const override { return run; }
    bool is_intact() const override { return true; }
    const DeadJob& predecessor() const override { return none; }
    void beat(Json) noexcept override {}
    const Path run;
    const DeadJob none;
  };

  class Upload final : public Transaction {
   public:
    Upload(BucketStore& store, Path target) : store_(store), target_(std::move(target)) {
      write_whole_file(store_.bucket_, files().directory / "begun", "");
    }
    ~Upload() override { store_.bucket_.remove(files().directory); }

    const Path& target() const override { return target_; }
    FileSet files() const override {
      return {target_.parent_path() / local_.path().filename(), local_.id()};
    }
    Path make_draft() override {
      create_directories(posix_file_system(), draft_);
      return draft_;
    }
    void commit(Manifest& manifest, bool adds) override {
      Bucket& bucket = store_.bucket_;
      const Path staged = files().directory;
      if (!bucket.status(staged / "begun")) throw Error(SK_ERROR_IO, "it was revoked");
      for (const FileRecord& file : manifest.files) bucket.open(staged / file.name);
      FileSystem& local = posix_file_system();
      if (local.status(draft_)) manifest.attached = seal_attachments(local, draft_);
      for (const Attachment& file : manifest.attached) {
        write_whole_file(bucket, staged / file.path,
                         read_whole_file(local, draft_ / file.path, file.bytes));
      }
      const Names keys = keys_of(manifest);
      old_ = read_manifest_if_sound(bucket, target_);
      if (old_) inherit(*old_, manifest, adds);
      write_whole_file(bucket, staged / kReadmeName, kReadmeText);
      write_whole_file(bucket, staged / kManifestName, encode_manifest(manifest));
      store_.copy(staged, target_, keys);
    }
    bool has_committed() override {
      return find_commit(store_.bucket_, target_, local_.id()).has_value();
    }
    void remove_replaced(const Manifest& manifest) override {
      const Names kept = keys_of(manifest);
      for (const std::string& key : old_ ? keys_of(*old_) : Names()) {
        if (std::ranges::count(kept, key) == 0) store_.bucket_.remove(target_ / key);
      }
    }

   private:
    BucketStore& store_;
    const Path target_;
    const Scratch local_{posix_file_system(), std::filesystem::temp_directory_path()};
    const Path draft_ = local_.path() / target_.filename();
    std::optional<Manifest> old_;
  };

  // The manifest is last.
  static Names keys_of(const Manifest& manifest) {
    Names keys = paths_of(manifest.attached);
    for (const FileRecord& file : manifest.files) keys.push_back(file.name);
    keys.insert(keys.end(), {kReadmeName, kManifestName});
    return keys;
  }
  void copy(const Path& from, const Path& to, const Names& keys) {
    for (const std::string& key : keys) bucket_.open(from / key)->link(to / key);
  }

  Bucket bucket_;
};

}  // namespace shardkeep
