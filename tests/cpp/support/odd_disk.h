#pragma once

#include <functional>

#include "base/error.h"
#include "io/file_system.h"

namespace shardkeep {

// The real file system, except that one directory may be out of sight or on another, and writes and
// renames may be held up.
class OddDisk final : public FileSystem {
 public:
  Path hidden;
  Path mount_point;
  FileSystem* mounted = nullptr;
  std::function<void()> before_write = [] {};
  std::function<void()> before_rename = [] {};

  std::optional<FileStatus> status(const Path& path) override {
    return is_hidden(path) ? std::nullopt : at(path).status(path);
  }
  std::vector<std::string> list(const Path& path) override {
    return is_hidden(path) ? std::vector<std::string>() : at(path).list(path);
  }
  std::unique_ptr<InputFile> open(const Path& path) override { return at(path).open(path); }
  std::unique_ptr<OutputFile> create(const Path& path) override {
    if (&at(path) == mounted) return mounted->create(path);
    return std::make_unique<Output>(before_write, at(path).create(path));
  }
  void create_directory(const Path& path) override { at(path).create_directory(path); }
  void rename(const Path& from, const Path& to) override {
    before_rename();
    at(to).rename(from, to);
  }
  void remove(const Path& path) override { at(path).remove(path); }
  void sync_file(const Path& path) override { at(path).sync_file(path); }
  void sync_directory(const Path& path) override { at(path).sync_directory(path); }
  std::unique_ptr<FileLock> create_lock(const Path& path) override {
    return at(path).create_lock(path);
  }
  std::unique_ptr<FileLock> take_abandoned_lock(const Path& path) override {
    return at(path).take_abandoned_lock(path);
  }

 private:
  class Output final : public OutputFile {
   public:
    Output(const std::function<void()>& before_write, std::unique_ptr<OutputFile> real)
        : before_write_(before_write), real_(std::move(real)) {}
    void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
      before_write_();
      real_->write(offset, data, bytes);
    }
    void finish() override {}  // so that no test depends on the speed of a real sync

   private:
    const std::function<void()>& before_write_;
    std::unique_ptr<OutputFile> real_;
  };

  bool is_hidden(const Path& path) const {
    return !hidden.empty() && path.string().starts_with(hidden.string());
  }
  FileSystem& at(const Path& path) const {
    if (is_hidden(path)) throw Error(SK_ERROR_IO, "{} is out of sight", path.string());
    return mounted != nullptr && is_within(path, mount_point) ? *mounted : real_;
  }

  FileSystem& real_ = posix_file_system();
};

}  // namespace shardkeep
