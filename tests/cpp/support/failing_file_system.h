#pragma once

#include <atomic>

#include "base/error.h"
#include "io/file_system.h"

namespace shardkeep {

// The real file system, but its Nth change fails. If it `dies`, so does every later one, which
// leaves what a killed process would.
class FailingFileSystem final : public FileSystem {
 public:
  FailingFileSystem(int failing, bool dies) : failing_(failing), dies_(dies) {}

  bool has_failed() const { return changes_ > failing_; }

  std::optional<FileStatus> status(const Path& path) override { return real_.status(path); }
  std::vector<std::string> list(const Path& path) override { return real_.list(path); }
  std::unique_ptr<InputFile> open(const Path& path) override { return real_.open(path); }

  std::unique_ptr<OutputFile> create(const Path& path) override {
    return std::make_unique<Output>(*this, change().create(path));
  }
  void create_directory(const Path& path) override { change().create_directory(path); }
  void rename(const Path& from, const Path& to) override { change().rename(from, to); }
  void remove(const Path& path) override { change().remove(path); }
  void sync_file(const Path& path) override { change().sync_file(path); }
  void sync_directory(const Path& path) override { change().sync_directory(path); }
  std::unique_ptr<FileLock> create_lock(const Path& path) override {
    return change().create_lock(path);
  }
  std::unique_ptr<FileLock> take_abandoned_lock(const Path& path) override {
    return real_.take_abandoned_lock(path);
  }

 private:
  class Output final : public OutputFile {
   public:
    Output(FailingFileSystem& owner, std::unique_ptr<OutputFile> real)
        : owner_(owner), real_(std::move(real)) {}
    void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
      owner_.change();
      real_->write(offset, data, bytes);
    }
    void finish() override {
      owner_.change();
      real_->finish();
    }

   private:
    FailingFileSystem& owner_;
    std::unique_ptr<OutputFile> real_;
  };

  FileSystem& change() {
    const int number = changes_++;
    if (number == failing_ || (dies_ && number > failing_)) throw Error(SK_ERROR_IO, "injected");
    return real_;
  }

  FileSystem& real_ = posix_file_system();
  const int failing_;
  const bool dies_;
  std::atomic<int> changes_ = 0;
};

}  // namespace shardkeep
