// Bases for files and file systems that change a few operations of another.
#pragma once

#include "io/file_system.h"

namespace shardkeep {

class ForwardingInput : public InputFile {
 public:
  explicit ForwardingInput(std::shared_ptr<InputFile> inner) : inner_(std::move(inner)) {}

  std::uint64_t size() const override { return inner_->size(); }
  FileStamp stamp() const override { return inner_->stamp(); }
  bool outlasts_removal() const override { return inner_->outlasts_removal(); }
  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    inner_->read(offset, data, bytes);
  }
  void fetch(std::uint64_t offset, void* data, std::size_t bytes) override {
    inner_->fetch(offset, data, bytes);
  }
  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    inner_->scan(offset, bytes, visit);
  }
  bool link(const Path& name) override { return inner_->link(name); }

 private:
  const std::shared_ptr<InputFile> inner_;
};

class ForwardingFiles : public FileSystem {
 public:
  explicit ForwardingFiles(FileSystem& inner) : inner_(inner) {}

  std::optional<FileStatus> status(const Path& path) override { return inner_.status(path); }
  std::vector<std::string> list(const Path& path) override { return inner_.list(path); }
  std::unique_ptr<InputFile> open(const Path& path) override { return inner_.open(path); }
  std::unique_ptr<OutputFile> create(const Path& path) override { return inner_.create(path); }
  void create_directory(const Path& path) override { inner_.create_directory(path); }
  void rename(const Path& from, const Path& to) override { inner_.rename(from, to); }
  void remove(const Path& path) override { inner_.remove(path); }
  bool may_remove(const Path& path) override { return inner_.may_remove(path); }
  void sync_file(const Path& path) override { inner_.sync_file(path); }
  void sync_directory(const Path& path) override { inner_.sync_directory(path); }
  std::unique_ptr<FileLock> create_lock(const Path& path) override {
    return inner_.create_lock(path);
  }
  std::unique_ptr<FileLock> take_abandoned_lock(const Path& path) override {
    return inner_.take_abandoned_lock(path);
  }
  bool is_locked(const Path& path) override { return inner_.is_locked(path); }

 protected:
  FileSystem& inner() const { return inner_; }

 private:
  FileSystem& inner_;
};

}  // namespace shardkeep
