/* Preloaded, it gives the folder $MOUNT the rules of mountpoint-s3: no rename, no link, and writes
 * only in order. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_mounted(const char* path) {
  const char* mount = getenv("MOUNT");
  return mount != NULL && strncmp(path, mount, strlen(mount)) == 0;
}

static int refuse(int code) {
  errno = code;
  return -1;
}

int rename(const char* from, const char* to) {
  return is_mounted(to) ? refuse(ENOSYS) : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int link(const char* from, const char* to) {
  return is_mounted(to) ? refuse(EPERM) : linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  char name[64];
  char path[PATH_MAX] = "";
  snprintf(name, sizeof name, "/proc/self/fd/%d", file);
  if (readlink(name, path, sizeof path - 1) > 0 && is_mounted(path) &&
      lseek(file, 0, SEEK_END) != offset) {
    return refuse(EINVAL);
  }
  return syscall(SYS_pwrite64, file, data, bytes, offset);
}
