#include "io/posix_locks.h"

#include <sys/file.h>

#include <array>

#include "io/posix_descriptor.h"
#include "system/process.h"

namespace shardkeep {
namespace {

class PosixLock final : public FileLock {
 public:
  enum class State { kOurs, kAnothers, kUnsupported };

  explicit PosixLock(const Path& path, int flags = 0) : file(path, O_RDWR | O_NONBLOCK | flags) {}
  // Closing is not enough while a forked worker has the descriptor too.
  ~PosixLock() override {
    if (file.is_open()) ::flock(file.number(), LOCK_UN);
  }

  State take() const {
    if (TEMP_FAILURE_RETRY(::flock(file.number(), LOCK_EX | LOCK_NB)) == 0) return State::kOurs;
    return errno == EWOULDBLOCK ? State::kAnothers : State::kUnsupported;
  }

  std::string holder() const {
    std::array<char, 256> text{};
    return ::pread(file.number(), text.data(), text.size() - 1, 0) > 0 ? text.data() : "";
  }

  Descriptor file;
};

// A full disk leaves the file empty, as a loss of power may.
void sign(const PosixLock& lock) {
  const std::string identity = process_identity();
  if (::write(lock.file.number(), identity.data(), identity.size()) < 0) return;
  // Closing a copy makes NFS send it.
  ::close(::fcntl(lock.file.number(), F_DUPFD_CLOEXEC, 0));
}

}  // namespace

std::unique_ptr<FileLock> create_posix_lock(const Path& path) {
  auto lock = std::make_unique<PosixLock>(path, O_CREAT | O_EXCL);
  if (!lock->file.is_open() && errno != EEXIST) fail_to("write in", path.parent_path());
  // Another job may take it for abandoned, and remove it, until it is signed.
  if (!lock->file.is_open() || lock->take() == PosixLock::State::kAnothers) return nullptr;
  sign(*lock);
  return lock->file.is_named(path) ? std::move(lock) : nullptr;
}

std::unique_ptr<FileLock> take_abandoned_posix_lock(const Path& path) {
  auto lock = std::make_unique<PosixLock>(path);
  if (!lock->file.is_open()) return nullptr;
  const PosixLock::State state = lock->take();
  if (state == PosixLock::State::kAnothers || !lock->file.is_named(path)) return nullptr;
  const std::string holder = lock->holder();
  const Whereabouts where = holder.empty() ? Whereabouts::kThisHost : find_whereabouts(holder);
  if (where == Whereabouts::kEnded) return lock;
  // Some mounts grant every lock, so ours must be seen to keep others out.
  return where == Whereabouts::kThisHost && is_posix_locked(path) ? std::move(lock) : nullptr;
}

bool is_posix_locked(const Path& path) {
  return PosixLock(path).take() == PosixLock::State::kAnothers;
}

}  // namespace shardkeep
