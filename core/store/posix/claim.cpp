#include "store/posix/claim.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <set>
#include <thread>

#include "base/error.h"
#include "io/posix_descriptor.h"
#include "system/host.h"
#include "system/process.h"

namespace shardkeep {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{100};
constexpr int kWatches = 50;
constexpr int kClaimFlags = O_NOFOLLOW | O_NONBLOCK;

// The directories that this process has claims on.
struct OwnClaims {
  std::mutex mutex;
  std::multiset<Path> directories;
};

OwnClaims& own_claims() {
  static auto* const all = new OwnClaims;  // a keeper may outlive the statics
  return *all;
}

// A POSIX lock, unlike flock's, is not passed on by fork.
struct flock whole_file() {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET};
}

// Opened anew each time, which makes NFS look past its cache.
std::string read_claim(const Path& path) {
  try {
    return read_whole_file(posix_file_system(), path, kMaxClaimBytes);
  } catch (const Error&) {
    return "";
  }
}

std::optional<ClaimRecord> read_record(const Path& path) {
  for (std::string text, last; (text = read_claim(path)) != last; last = text) {
    if (std::optional<ClaimRecord> record = decode_claim(text)) return record;
  }
  return std::nullopt;
}

bool keeps_changing(const Path& path, int watches = kWatches) {
  const std::string first = read_claim(path);
  for (int watch = 0; watch < watches; ++watch) {
    std::this_thread::sleep_for(kWatchInterval);
    const std::string now = read_claim(path);
    if (now != first) return !now.empty();
  }
  return false;
}

[[noreturn]] void refuse(const Path& path) { refuse_claim(path.parent_path(), read_record(path)); }

}  // namespace

ClaimFile::ClaimFile(Path directory)
    : directory_(std::move(directory)), path_(directory_ / kClaimName) {
  FileSystem& files = posix_file_system();
  for (Path missing = directory_; !files.status(missing); missing = missing.parent_path()) {
    made_.push_back(missing);
  }
  create_directories(files, directory_);
  try {
    while (!try_to_take()) ::close(std::exchange(file_, -1));
  } catch (...) {
    if (file_ >= 0) ::close(file_);
    throw;
  }
  beat(nullptr);
  const std::lock_guard lock(own_claims().mutex);
  own_claims().directories.insert(directory_);
}

ClaimFile::~ClaimFile() {
  if (is_intact()) ::unlink(path_.c_str());
  ::close(file_);
  for (const Path& directory : made_) ::rmdir(directory.c_str());
  const std::lock_guard lock(own_claims().mutex);
  own_claims().directories.extract(directory_);
}

bool ClaimFile::is_intact() const {
  struct stat mine {};
  struct stat named {};
  return ::fstat(file_, &mine) == 0 && ::stat(path_.c_str(), &named) == 0 &&
         mine.st_dev == named.st_dev && mine.st_ino == named.st_ino;
}

bool ClaimFile::try_to_take() {
  file_ = open_descriptor(path_, O_RDWR | O_CREAT | O_EXCL | kClaimFlags);
  const bool is_new = file_ >= 0;
  if (!is_new && errno != EEXIST) fail_to("write in", directory_);
  std::optional<ClaimRecord> before;
  if (!is_new) {
    before = read_record(path_);
    file_ = open_descriptor(path_, O_RDWR | kClaimFlags);
  }
  // As `cp -al` leaves it, in a copy of a live job's directory.
  std::error_code ignored;
  if (file_ >= 0 && before && before->directory != directory_.string() &&
      std::filesystem::hard_link_count(path_, ignored) > 1 && !before->directory.empty()) {
    remove_file();
    return false;
  }
  struct flock lock = whole_file();
  has_lock_ = file_ >= 0 && ::fcntl(file_, F_SETLK, &lock) == 0;
  const bool is_held = file_ >= 0 && !has_lock_ && (errno == EAGAIN || errno == EACCES);
  const bool is_local = before && before->is_of_this_kernel;
  // An NFS server keeps the locks of a host that has crashed, for minutes or until it is back.
  const bool may_be_down = before && !is_local && before->claimant.silent_seconds > kDownSeconds;
  if (is_held && !may_be_down) refuse(path_);
  if (is_new || (file_ >= 0 && is_local && before->claimant.process == ::getpid())) {
    return is_intact();
  }
  // A mount's locks may be those of one host only, so they vouch for no other.
  if (!(is_local && has_lock_) && keeps_changing(path_)) refuse(path_);
  predecessor_ = before ? before->identity : "";
  // With a new file, a job that was only frozen finds at its next save that it has lost its claim.
  remove_file();
  return false;
}

void ClaimFile::remove_file() const {
  if (::unlink(path_.c_str()) != 0 && errno != ENOENT) fail_to("write in", directory_);
}

void ClaimFile::beat(Json status) noexcept {
  try {
    // Closing any descriptor of the file drops the lock, as when the script copies the directory.
    struct flock lock = whole_file();
    if (has_lock_) ::fcntl(file_, F_SETLK, &lock);
    std::string text = encode_claim(directory_, false, ++beats_, std::move(status));
    // Rewritten in place, since names that come and go would trip a script that walks the
    // directory.
    text.resize(std::max<off_t>(std::ssize(text), ::lseek(file_, 0, SEEK_END)), ' ');
    if (::pwrite(file_, text.data(), text.size(), 0) < 0) return;
    // NFS would otherwise keep it on this host for half a minute.
    ::sync_file_range(file_, 0, 0, SYNC_FILE_RANGE_WRITE);
  } catch (const std::exception&) {
    return;
  }
}

std::optional<Claimant> find_claimant(const Path& directory) {
  // Closing the file would drop this process's lock.
  if (const std::lock_guard lock(own_claims().mutex);
      own_claims().directories.contains(directory)) {
    return Claimant{host_name(), ::getpid(), true};
  }
  const Path path = directory / kClaimName;
  std::optional<ClaimRecord> record = read_record(path);
  if (!record) return std::nullopt;
  const int file = open_descriptor(path, O_RDONLY | kClaimFlags);
  struct flock lock = whole_file();
  const bool has_locks = ::fcntl(file, F_GETLK, &lock) == 0;
  ::close(file);
  const bool is_held = has_locks && lock.l_type != F_UNLCK;
  const bool beats = !(has_locks && record->is_of_this_kernel) &&
                     keeps_changing(path, record->is_in_bucket ? 2 * kWatches : kWatches);
  if (beats) record->claimant.silent_seconds = 0;  // whatever the two hosts' clocks say
  record->claimant.is_alive = is_held || beats;
  return record->claimant;
}

}  // namespace shardkeep
