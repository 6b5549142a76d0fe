// What the parts of posix_file_system() share.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/error.h"
#include "io/file_system.h"
#include "system/descriptors.h"

namespace shardkeep {

inline const char* advice_on(int code) {
  switch (code) {
    case ENOSPC:
    case EDQUOT:
      return "; make room there, or use another directory";
    case EACCES:
    case EPERM:
    case EROFS:
      return "; give this user access, or use another directory";
    case EFBIG:
      return "; raise the limit on a file's size (ulimit -f), or use another file system";
    case EIO:
    case ESTALE:
      return "; check the disk or the mount, and try again";
    default:
      return "";
  }
}

[[noreturn]] inline void fail_to(const char* action, const Path& path, int code = errno) {
  throw Error(SK_ERROR_IO, "cannot {} {}: {}{}", action, path.string(), describe_errno(code),
              advice_on(code));
}

// With O_NONBLOCK it waits for no pipe's writer. It does wait for the recall of a lease, such as an
// NFS server holds for a client.
inline int open_descriptor(const Path& path, int flags) {
  constexpr mode_t kMode = 0666;
  const auto attempt = [&](int how) {
    return static_cast<int>(TEMP_FAILURE_RETRY(::open(path.c_str(), how | O_CLOEXEC, kMode)));
  };
  const int number = attempt(flags);
  return number < 0 && errno == EWOULDBLOCK ? attempt(flags & ~O_NONBLOCK) : number;
}

class Descriptor {
 public:
  Descriptor(const Path& path, int flags) : number_(open_descriptor(path, flags)) {}
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }
  bool close() { return ::close(std::exchange(number_, -1)) == 0; }

  // As in linux/magic.h.
  std::uint32_t file_system_type() const {
    struct statfs system {};
    ::fstatfs(number_, &system);
    return static_cast<std::uint32_t>(system.f_type);
  }

  bool is_named(const Path& path) const {
    struct stat mine {};
    struct stat named {};
    return ::fstat(number_, &mine) == 0 && ::stat(path.c_str(), &named) == 0 &&
           mine.st_dev == named.st_dev && mine.st_ino == named.st_ino;
  }

 private:
  int number_;
};

}  // namespace shardkeep
