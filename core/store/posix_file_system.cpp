#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "store/file_system.h"

namespace shardkeep {
namespace {

constexpr int kRemovalPasses = 8;
constexpr mode_t kFileMode = 0666;
constexpr mode_t kDirectoryMode = 0777;

[[noreturn]] void fail(const char* action, const Path& path, int code = errno) {
  throw Error(SK_ERROR_IO, "cannot {} {}: {}", action, path.string(),
              std::generic_category().message(code));
}

bool is_absent(int code) { return code == ENOENT || code == ENOTDIR; }

class Descriptor {
 public:
  Descriptor(const Path& path, int flags)
      : number_(static_cast<int>(
            TEMP_FAILURE_RETRY(::open(path.c_str(), flags | O_CLOEXEC, kFileMode)))) {}
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }
  bool close() { return ::close(std::exchange(number_, -1)) == 0; }

  bool is_named(const Path& path) const {
    struct stat mine {};
    struct stat named {};
    return ::fstat(number_, &mine) == 0 && ::stat(path.c_str(), &named) == 0 &&
           mine.st_dev == named.st_dev && mine.st_ino == named.st_ino;
  }

 private:
  int number_;
};

class PosixInput final : public InputFile {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit PosixInput(Path path) : path_(std::move(path)), file_(path_, O_RDONLY | O_NONBLOCK) {
    struct stat info {};
    if (!file_.is_open() || ::fstat(file_.number(), &info) != 0) fail("open", path_);
    if (!S_ISREG(info.st_mode)) throw Error(SK_ERROR_IO, "{} is not a file", path_.string());
    size_ = static_cast<std::uint64_t>(info.st_size);
  }

  std::uint64_t size() const override { return size_; }

  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    for (std::size_t done = 0; done < bytes;) {
      const auto got = TEMP_FAILURE_RETRY(::pread(file_.number(), static_cast<char*>(data) + done,
                                                  bytes - done, static_cast<off_t>(offset + done)));
      if (got < 0) fail("read", path_);
      if (got == 0) throw Error(SK_ERROR_IO, "{} ended early while it was read", path_.string());
      done += static_cast<std::size_t>(got);
    }
  }

  bool link(const Path& name) override {
    if (::link(path_.c_str(), name.c_str()) != 0) return false;
    if (file_.is_named(name)) return true;
    if (::unlink(name.c_str()) != 0) fail("remove", name);
    return false;
  }

 private:
  Path path_;
  Descriptor file_;
  std::uint64_t size_ = 0;
};

class PosixOutput final : public OutputFile {
 public:
  explicit PosixOutput(Path path)
      : path_(std::move(path)), file_(path_, O_WRONLY | O_CREAT | O_EXCL) {
    if (!file_.is_open()) fail("create", path_);
  }

  void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
    for (std::size_t done = 0; done < bytes;) {
      const auto put =
          TEMP_FAILURE_RETRY(::pwrite(file_.number(), static_cast<const char*>(data) + done,
                                      bytes - done, static_cast<off_t>(offset + done)));
      if (put < 0) fail("write", path_);
      done += static_cast<std::size_t>(put);
    }
  }

  void finish() override {
    if (::fsync(file_.number()) != 0 || !file_.close()) fail("write", path_);
  }

 private:
  Path path_;
  Descriptor file_;
};

class PosixLock final : public FileLock {
 public:
  PosixLock(const Path& path, int flags) : file(path, O_RDWR | flags) {}
  // Closing is not enough while a forked worker has the descriptor too.
  ~PosixLock() override {
    if (file.is_open()) ::flock(file.number(), LOCK_UN);
  }

  Descriptor file;
};

class PosixFileSystem final : public FileSystem {
 public:
  std::optional<FileStatus> status(const Path& path) override {
    struct stat info {};
    const bool found = ::lstat(path.c_str(), &info) == 0;
    const bool is_link = found && S_ISLNK(info.st_mode);
    if (!found || (is_link && ::stat(path.c_str(), &info) != 0)) {
      if (is_absent(errno)) return std::nullopt;
      fail("look at", path);
    }
    return FileStatus{S_ISDIR(info.st_mode), is_link, static_cast<std::uint64_t>(info.st_size),
                      info.st_ino, info.st_ctim.tv_sec * 1'000'000'000 + info.st_ctim.tv_nsec};
  }

  std::vector<std::string> list(const Path& directory) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && error.value() != ENOENT) fail("list", directory, error.value());
    std::sort(names.begin(), names.end());
    return names;
  }

  std::unique_ptr<InputFile> open(const Path& path) override {
    return std::make_unique<PosixInput>(path);
  }

  std::unique_ptr<OutputFile> create(const Path& path) override {
    return std::make_unique<PosixOutput>(path);
  }

  void create_directory(const Path& path) override {
    if (::mkdir(path.c_str(), kDirectoryMode) != 0 && errno != EEXIST) fail("create", path);
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail("move into place", to);
  }

  void remove(const Path& path) override {
    std::error_code error;
    // Another rank may still be creating a file in the tree, or be removing it too.
    for (int pass = 0; pass < kRemovalPasses; ++pass) {
      std::filesystem::remove_all(path, error);
      if (error != std::errc::directory_not_empty && error.value() != ENOENT) break;
    }
    if (error && status(path)) fail("remove", path, error.value());
  }

  void sync_file(const Path& path) override {
    // Opening a named pipe would otherwise wait for a writer.
    const Descriptor file(path, O_RDONLY | O_NONBLOCK);
    if (!file.is_open() || ::fsync(file.number()) != 0) fail("sync", path);
  }

  void sync_directory(const Path& path) override {
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
    // EINVAL: a network or FUSE file system whose directories need no sync.
    if (!directory.is_open() || (::fsync(directory.number()) != 0 && errno != EINVAL)) {
      fail("sync", path);
    }
  }

  std::unique_ptr<FileLock> create_lock(const Path& path) override {
    while (true) {
      auto lock = std::make_unique<PosixLock>(path, O_CREAT);
      if (!lock->file.is_open()) fail("write in", path.parent_path());
      const bool held = TEMP_FAILURE_RETRY(::flock(lock->file.number(), LOCK_EX)) == 0;
      // Another job may have taken it for abandoned, and removed it, before we held it.
      if (!held || lock->file.is_named(path)) return lock;
    }
  }

  std::unique_ptr<FileLock> take_abandoned_lock(const Path& path) override {
    auto lock = std::make_unique<PosixLock>(path, 0);
    const bool held = lock->file.is_open() && ::flock(lock->file.number(), LOCK_EX | LOCK_NB) == 0;
    return held && lock->file.is_named(path) ? std::move(lock) : nullptr;
  }
};

}  // namespace

FileSystem& posix_file_system() {
  // Never destroyed: a keeper's threads may still run while the process exits.
  static auto* const instance = new PosixFileSystem;
  return *instance;
}

}  // namespace shardkeep
