/* A store to start from. The bucket flat://NAME is the folder NAME in the working directory, and
 * each object is a file there, with a tab in its name for each slash in its key. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <shardkeep/store.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

struct sk_bucket {
  int folder;
};

typedef struct {
  char text[PATH_MAX];
} Text;

/* The file has no name until it is whole, so a killed process leaves nothing to abort. */
struct sk_upload {
  sk_bucket* bucket;
  int file;
  Text key;
};

static const sk_store_host* host;

static sk_error* failure(void) { return host->create_error(SK_ERROR_IO, strerror(errno)); }

static Text replaced(const char* text, char old, char by) {
  Text result;
  snprintf(result.text, sizeof result.text, "%s", text);
  for (char* at = result.text; (at = strchr(at, old)) != NULL;) *at = by;
  return result;
}

static Text name_of(const char* key) { return replaced(key, '/', '\t'); }

static Text version_of(const struct stat* info) {
  Text version;
  snprintf(version.text, sizeof version.text, "%lu-%ld.%ld", (unsigned long)info->st_ino,
           (long)info->st_mtim.tv_sec, (long)info->st_mtim.tv_nsec);
  return version;
}

static void add_object(sk_entries* entries, const char* key, const struct stat* info) {
  const Text version = version_of(info);
  const sk_entry entry = {sizeof entry, 0, key, (uint64_t)info->st_size, version.text};
  host->add_entry(entries, &entry);
}

static sk_error* open_bucket(const sk_bucket_setup* setup, sk_bucket** bucket) {
  const int folder = open(setup->name, O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return failure();
  *bucket = malloc(sizeof **bucket);
  (*bucket)->folder = folder;
  return NULL;
}

static void close_bucket(sk_bucket* bucket) {
  close(bucket->folder);
  free(bucket);
}

static sk_error* look_up(sk_bucket* bucket, const char* key, sk_entries* found) {
  const Text name = name_of(key);
  struct stat info;
  if (fstatat(bucket->folder, name.text, &info, 0) != 0) return errno == ENOENT ? NULL : failure();
  add_object(found, key, &info);
  return NULL;
}

static sk_error* list(sk_bucket* bucket, const char* prefix, uint32_t recurses, uint64_t enough,
                      sk_entries* found) {
  DIR* files = fdopendir(openat(bucket->folder, ".", O_DIRECTORY | O_CLOEXEC));
  sk_error* error = NULL;
  (void)enough;
  if (files == NULL) return failure();
  for (const struct dirent* file; error == NULL && (file = readdir(files)) != NULL;) {
    Text key = replaced(file->d_name, '\t', '/');
    if (file->d_type == DT_DIR || key.text[0] == '/') continue;
    if (strncmp(key.text, prefix, strlen(prefix)) != 0) continue;
    char* slash = recurses ? NULL : strchr(key.text + strlen(prefix), '/');
    if (slash == NULL) {
      error = look_up(bucket, key.text, found);
    } else {
      const sk_entry entry = {sizeof entry, 1, key.text, 0, NULL};
      slash[1] = '\0';
      host->add_entry(found, &entry);
    }
  }
  closedir(files);
  return error;
}

static sk_error* read_range(sk_bucket* bucket, const char* key, const char* version,
                            uint64_t offset, void* data, uint64_t bytes) {
  const Text name = name_of(key);
  const int file = openat(bucket->folder, name.text, O_RDONLY | O_CLOEXEC);
  struct stat info = {0};
  sk_error* error = NULL;
  if (file < 0 && errno != ENOENT) return failure();
  if (file >= 0) fstat(file, &info);
  const Text now = version_of(&info);
  if (strcmp(now.text, version) != 0) {
    error = host->create_error(SK_ERROR_ABSENT, "it has changed");
  } else if (pread(file, data, bytes, (off_t)offset) != (ssize_t)bytes) {
    error = failure();
  }
  if (file >= 0) close(file);
  return error;
}

static sk_error* remove_object(sk_bucket* bucket, const char* key) {
  const Text name = name_of(key);
  return unlinkat(bucket->folder, name.text, 0) == 0 || errno == ENOENT ? NULL : failure();
}

static sk_error* begin_upload(sk_bucket* bucket, const char* key, sk_upload** upload) {
  const int file = openat(bucket->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (file < 0) return failure();
  *upload = malloc(sizeof **upload);
  **upload = (sk_upload){bucket, file, name_of(key)};
  return NULL;
}

static sk_error* write_part(sk_upload* upload, uint64_t number, uint64_t offset, const void* data,
                            uint64_t bytes) {
  (void)number;
  return pwrite(upload->file, data, bytes, (off_t)offset) == (ssize_t)bytes ? NULL : failure();
}

/* Under a lock, so that the condition still holds when the file takes its place. */
static sk_error* publish(sk_upload* upload, const char* expected) {
  const int folder = openat(upload->bucket->folder, ".", O_DIRECTORY | O_CLOEXEC);
  const char* staged = "\tnew"; /* no key begins with a slash */
  struct stat info;
  Text path;
  sk_error* error = NULL;
  if (folder < 0) return failure();
  flock(folder, LOCK_EX);
  const Text now = fstatat(folder, upload->key.text, &info, 0) ? (Text){""} : version_of(&info);
  snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", upload->file);
  unlinkat(folder, staged, 0);
  if (expected != NULL && strcmp(expected, now.text) != 0) {
    error = host->create_error(SK_ERROR_MISMATCH, "it has changed");
  } else if (fsync(upload->file) ||
             linkat(AT_FDCWD, path.text, folder, staged, AT_SYMLINK_FOLLOW) ||
             renameat(folder, staged, folder, upload->key.text) || fsync(folder)) {
    error = failure();
  }
  flock(folder, LOCK_UN);
  close(folder);
  return error;
}

static sk_error* finish_upload(sk_upload* upload) { return publish(upload, NULL); }

static void end_upload(sk_upload* upload) {
  close(upload->file);
  free(upload);
}

static sk_error* write_object(sk_bucket* bucket, const char* key, const void* data, uint64_t bytes,
                              const char* expected, sk_entries* written) {
  sk_upload* upload = NULL;
  struct stat info;
  sk_error* error = begin_upload(bucket, key, &upload);
  if (upload == NULL) return error;
  error = write_part(upload, 0, 0, data, bytes);
  if (error == NULL) error = publish(upload, expected);
  if (error == NULL && fstat(upload->file, &info) == 0) add_object(written, key, &info);
  end_upload(upload);
  return error;
}

const sk_store* shardkeep_store_v1(const sk_store_host* given) {
  static const sk_store store = {
      .struct_size = sizeof store,
      .abi_minor = SK_ABI_MINOR,
      .scheme = "flat",
      .summary = "objects as the files of one folder",
      .open = open_bucket,
      .close = close_bucket,
      .look_up = look_up,
      .list = list,
      .read = read_range,
      .write = write_object,
      .remove = remove_object,
      .begin_upload = begin_upload,
      .write_part = write_part,
      .finish_upload = finish_upload,
      .end_upload = end_upload,
  };
  host = given;
  return &store;
}
