#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "io/file_system.h"
#include "io/posix_descriptor.h"
#include "io/posix_locks.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

constexpr int kRemovalPasses = 8;
constexpr mode_t kDirectoryMode = 0777;
constexpr std::uint64_t kLeastMappedBytes = 256 << 10;
constexpr std::uint64_t kWindowBytes = 16 << 20;
constexpr std::uint64_t kFlushBytes = 16 << 20;
constexpr std::uint64_t kDirectAlignment = 4096;

bool is_absent(int code) { return code == ENOENT || code == ENOTDIR; }

bool is_on_local_disk(const Descriptor& file) {
  const std::uint32_t type = file.file_system_type();
  return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC;
}

std::int64_t nanoseconds(const timespec& time) {
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Part of a file, mapped and read in. Reading it in now gives an error where a later fault would
// give SIGBUS. That is left only for a file that is cut short during the visit.
class Window {
 public:
  // Only a file's owner is told truly which of its pages are cached.
  Window(const Descriptor& file, bool is_owner, std::uint64_t offset, std::size_t bytes)
      : lead_(offset % ::getpagesize()),
        length_(lead_ + bytes),
        start_(::mmap(nullptr, length_, PROT_READ, MAP_SHARED, file.number(),
                      static_cast<off_t>(offset - lead_))),
        is_ready_(start_ != MAP_FAILED && ((is_owner && is_cached()) || read_in())) {}
  ~Window() {
    if (start_ != MAP_FAILED) ::munmap(start_, length_);
  }
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  bool is_ready() const { return is_ready_; }
  std::span<const std::byte> bytes() const {
    return {static_cast<const std::byte*>(start_) + lead_, length_ - lead_};
  }

 private:
  // It walks every page, which takes as long as hashing them. Huge ones make that, the read itself
  // and the pass that follows quicker.
  bool read_in() const {
    ::madvise(start_, length_, MADV_HUGEPAGE);
    return ::madvise(start_, length_, MADV_POPULATE_READ) == 0;
  }

  bool is_cached() const {
    std::vector<unsigned char> pages((length_ - 1) / ::getpagesize() + 1);
    return ::mincore(start_, length_, pages.data()) == 0 &&
           std::all_of(pages.begin(), pages.end(), [](unsigned char page) { return page & 1; });
  }

  const std::size_t lead_;
  const std::size_t length_;
  void* const start_;
  const bool is_ready_;
};

class PosixInput final : public InputFile {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit PosixInput(Path path) : path_(std::move(path)), file_(path_, O_RDONLY | O_NONBLOCK) {
    struct stat info {};
    if (!file_.is_open() || ::fstat(file_.number(), &info) != 0) fail_to("open", path_);
    if (!S_ISREG(info.st_mode)) throw Error(SK_ERROR_IO, "{} is not a file", path_.string());
    size_ = static_cast<std::uint64_t>(info.st_size);
    owner_ = info.st_uid;
  }

  std::uint64_t size() const override { return size_; }

  FileStamp stamp() const override {
    struct stat info {};
    ::fstat(file_.number(), &info);
    return {static_cast<std::uint64_t>(info.st_size), info.st_ino,
            static_cast<std::uint64_t>(nanoseconds(info.st_mtim))};
  }

  bool outlasts_removal() const override {
    const auto type = file_.file_system_type();
    return type != NFS_SUPER_MAGIC && type != FUSE_SUPER_MAGIC;
  }

  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    for (std::size_t done = 0; done < bytes;) {
      const auto got = TEMP_FAILURE_RETRY(::pread(file_.number(), static_cast<char*>(data) + done,
                                                  bytes - done, static_cast<off_t>(offset + done)));
      if (got < 0) fail_to("read", path_);
      if (got == 0)
        throw Error(SK_ERROR_IO,
                    "{} ended early while it was read; copy it again if it is cut short",
                    path_.string());
      done += static_cast<std::size_t>(got);
    }
  }

  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    const std::uint64_t end = offset + bytes;
    // Over a network a mapped page can be withdrawn at any time.
    while (end - offset >= kLeastMappedBytes && end <= size_ && is_on_local_disk(file_)) {
      const Window window(file_, owner_ == ::geteuid(), offset,
                          std::min(kWindowBytes, end - offset));
      if (!window.is_ready()) break;  // a read will do, or say what is wrong
      visit(window.bytes());
      offset += window.bytes().size();
    }
    InputFile::scan(offset, end - offset, visit);
  }

  bool link(const Path& name) override {
    if (::link(path_.c_str(), name.c_str()) != 0) return false;
    if (file_.is_named(name)) return true;
    if (::unlink(name.c_str()) != 0) fail_to("remove", name);
    return false;
  }

 private:
  Path path_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  uid_t owner_ = 0;
};

class PosixOutput final : public OutputFile {
 public:
  // With O_CREAT among the flags it starts empty. Otherwise it is cut after the last write.
  PosixOutput(Path path, int flags)
      : path_(std::move(path)), file_(path_, O_WRONLY | flags), is_new_((flags & O_CREAT) != 0) {
    if (!file_.is_open()) fail_to("create", path_);
    // Over a network each direct write would wait for a round trip.
    may_be_direct_ = is_on_local_disk(file_);
  }

  void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
    for (std::size_t done = 0; done < bytes;) {
      const char* rest = static_cast<const char*>(data) + done;
      const std::uint64_t bits = std::bit_cast<std::uintptr_t>(rest) | (offset + done) | bytes;
      set_direct(may_be_direct_ && bytes >= kBlockBytes && bits % kDirectAlignment == 0);
      const auto put = TEMP_FAILURE_RETRY(
          ::pwrite(file_.number(), rest, bytes - done, static_cast<off_t>(offset + done)));
      if (put >= 0) {
        done += static_cast<std::size_t>(put);
      } else if (is_direct_ && (errno == EINVAL || errno == EFAULT)) {
        may_be_direct_ = false;  // with this disk's sectors, or from this memory
      } else {
        fail_to("write", path_);
      }
    }
    end_ = offset + bytes;
    if (!is_direct_ && (unflushed_ += bytes) >= kFlushBytes) flush();
  }

  void finish() override {
    const bool is_cut = is_new_ || ::ftruncate(file_.number(), static_cast<off_t>(end_)) == 0;
    if (!is_cut || ::fsync(file_.number()) != 0 || !file_.close()) fail_to("write", path_);
  }

 private:
  // Waits for the last flush and starts the next. Otherwise all of a slow file system's time would
  // go into one fsync, which could not be told from one that hangs.
  void flush() {
    unflushed_ = 0;
    constexpr unsigned kFlags = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE;
    if (::sync_file_range(file_.number(), 0, 0, kFlags) == 0) return;
    // The fsync would not report it again.
    if (errno != ENOSYS && errno != EINVAL && errno != EOPNOTSUPP && errno != EPERM) {
      fail_to("write", path_);
    }
  }

  // A direct write costs the trainer's cores no copy, and evicts none of its data from the cache.
  void set_direct(bool wanted) {
    if (wanted == is_direct_) return;
    if (::fcntl(file_.number(), F_SETFL, wanted ? O_DIRECT : 0) == 0) is_direct_ = wanted;
  }

  Path path_;
  Descriptor file_;
  const bool is_new_;
  std::uint64_t end_ = 0;
  bool may_be_direct_ = false;
  bool is_direct_ = false;
  std::uint64_t unflushed_ = 0;
};

class PosixFileSystem final : public FileSystem {
 public:
  std::optional<FileStatus> status(const Path& path) override {
    struct stat info {};
    const bool found = ::lstat(path.c_str(), &info) == 0;
    const bool is_link = found && S_ISLNK(info.st_mode);
    if (!found || (is_link && ::stat(path.c_str(), &info) != 0)) {
      if (is_absent(errno)) return std::nullopt;
      fail_to("look at", path);
    }
    return FileStatus{S_ISDIR(info.st_mode),
                      is_link,
                      static_cast<std::uint64_t>(info.st_size),
                      info.st_ino,
                      nanoseconds(info.st_ctim),
                      nanoseconds(info.st_mtim)};
  }

  std::vector<std::string> list(const Path& directory) override {
    std::vector<std::string> names;
    const std::unique_ptr<DIR, int (*)(DIR*)> entries(::opendir(directory.c_str()), ::closedir);
    while (entries) {
      errno = 0;
      const dirent* entry = ::readdir(entries.get());
      if (entry == nullptr) break;
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
    if (errno != 0 && errno != ENOENT) fail_to("list", directory);
    std::sort(names.begin(), names.end());
    return names;
  }

  std::unique_ptr<InputFile> open(const Path& path) override {
    return std::make_unique<PosixInput>(path);
  }

  std::unique_ptr<OutputFile> create(const Path& path) override {
    return std::make_unique<PosixOutput>(path, O_CREAT | O_EXCL);
  }

  std::unique_ptr<OutputFile> create_jointly(const Path& path) override {
    return std::make_unique<PosixOutput>(path, O_CREAT | O_NOFOLLOW);
  }

  void create_directory(const Path& path) override {
    if (::mkdir(path.c_str(), kDirectoryMode) != 0 && errno != EEXIST) fail_to("create", path);
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_to("move into place", to);
  }

  void remove(const Path& path) override {
    if (::unlink(path.c_str()) == 0) return;  // which needs no descriptor
    std::error_code error;
    // Another rank may still be creating a file in the tree, or be removing it too.
    for (int pass = 0; pass < kRemovalPasses; ++pass) {
      std::filesystem::remove_all(path, error);
      if (error.value() != ENOTEMPTY && error.value() != ENOENT) break;
    }
    if (error && status(path)) fail_to("remove", path, error.value());
  }

  bool may_remove(const Path& path) override {
    constexpr std::uint64_t kFixed = STATX_ATTR_IMMUTABLE | STATX_ATTR_APPEND;
    const Path directory = path.parent_path();
    if (::eaccess(directory.c_str(), W_OK | X_OK) != 0) return is_absent(errno);
    struct statx own {};
    struct statx above {};
    ::statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, &own);
    ::statx(AT_FDCWD, directory.c_str(), 0, STATX_BASIC_STATS, &above);
    const uid_t user = ::geteuid();
    const bool is_anothers = user != 0 && user != own.stx_uid && user != above.stx_uid;
    return (own.stx_attributes & (kFixed | STATX_ATTR_MOUNT_ROOT)) == 0 &&
           (above.stx_attributes & kFixed) == 0 &&
           !(is_anothers && (above.stx_mode & S_ISVTX) != 0);
  }

  void sync_file(const Path& path) override {
    // Opening a named pipe would otherwise wait for a writer.
    const Descriptor file(path, O_RDONLY | O_NONBLOCK);
    if (!file.is_open() || ::fsync(file.number()) != 0) fail_to("sync", path);
  }

  void sync_directory(const Path& path) override {
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
    // EINVAL: a network or FUSE file system whose directories need no sync.
    if (!directory.is_open() || (::fsync(directory.number()) != 0 && errno != EINVAL)) {
      fail_to("sync", path);
    }
  }

  std::unique_ptr<FileLock> create_lock(const Path& path) override {
    return create_posix_lock(path);
  }

  std::unique_ptr<FileLock> take_abandoned_lock(const Path& path) override {
    return take_abandoned_posix_lock(path);
  }

  bool is_locked(const Path& path) override { return is_posix_locked(path); }
};

}  // namespace

std::unique_ptr<OutputFile> write_over(const Path& path) {
  return std::make_unique<PosixOutput>(path, O_NOFOLLOW);
}

FileSystem& posix_file_system() {
  // Never destroyed: a keeper's threads may still run while the process exits.
  static auto* const instance = new PosixFileSystem;
  return *instance;
}

}  // namespace shardkeep
