// A file system in memory that promises no more than POSIX and NFS do:
// - A file's bytes are durable once it is synced. Until then a loss of power may keep any part.
// - A new or removed name is durable once its directory is synced. Until then a loss of power keeps
//   any of the changes, in no order but that of the changes to one name.
// - A rename is atomic, and durable once the directory that it leads to is synced.
// - Removing a tree is one operation for each name in it.
// - Any operation may fail, also after it has made its change.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "io/file_system.h"

namespace shardkeep {

// What is in the cache and on the medium at one moment.
class DiskImage {
 public:
  // What may be left after a loss of power: nothing that is unsynced; everything; every name but no
  // bytes; each change alone; all but each; and `mixtures` random ones with torn files.
  std::vector<DiskImage> after_power_loss(int mixtures, std::mt19937_64& random) const;
  DiskImage all_synced() const;

  // The same for two images with the same files, of which nothing is unsynced.
  std::size_t fingerprint() const { return fingerprint(0); }

 private:
  friend class SimulatedDisk;
  using Bytes = std::shared_ptr<const std::string>;
  using Name = std::pair<int, std::string>;  // in the directory with that inode

  struct Inode {
    bool is_directory = false;
    Bytes bytes;
    Bytes synced_bytes;
    std::int64_t changed = 0;
  };
  struct Change {
    std::optional<Name> from;
    std::optional<Name> to;
    int inode = 0;

    bool shares_a_name_with(const Change& other) const;
    void apply(std::map<Name, int>& names) const;
  };

  void change(const Change& change);
  // Returns whether there was anything to do.
  bool sync(int inode, bool only_pretend);
  void add_predecessors(std::vector<bool>& chosen) const;
  DiskImage keeping(std::vector<bool> changes,
                    const std::function<Bytes(const Inode&)>& left) const;
  std::size_t fingerprint(int inode) const;

  std::vector<Inode> inodes_{{.is_directory = true}};
  std::map<Name, int> names_;
  std::map<Name, int> synced_names_;
  std::vector<Change> unsynced_;
};

struct DiskFaults {
  bool has_links = true;
  bool has_locks = true;
  int failing_operation = -1;
  bool fails_after_change = false;
  int ignored_sync = -1;
};

// One process's use of an image: it starts with no lock held.
class SimulatedDisk final : public FileSystem {
 public:
  explicit SimulatedDisk(DiskImage image = {}, DiskFaults faults = {})
      : image_(std::move(image)), faults_(faults) {}

  // The image that killing the process would leave.
  const DiskImage& image() const { return image_; }
  // Called with it after each operation that changes it.
  std::function<void(const DiskImage&)> on_change;

  // For each operation so far, whether it was one that changes something.
  const std::vector<bool>& operations() const { return operations_; }
  // For each sync so far, its path, or nothing if it found nothing unsynced.
  const std::vector<std::optional<Path>>& syncs() const { return syncs_; }

  void replace_bytes(const Path& path, std::string bytes);

  std::optional<FileStatus> status(const Path& path) override;
  std::vector<std::string> list(const Path& directory) override;
  std::unique_ptr<InputFile> open(const Path& path) override;
  std::unique_ptr<OutputFile> create(const Path& path) override;
  std::unique_ptr<OutputFile> create_jointly(const Path& path) override;
  void create_directory(const Path& path) override;
  void rename(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  void sync_file(const Path& path) override;
  void sync_directory(const Path& path) override { sync_file(path); }
  std::unique_ptr<FileLock> create_lock(const Path& path) override;
  std::unique_ptr<FileLock> take_abandoned_lock(const Path& path) override;

 private:
  class Input;
  class Output;
  class Lock;

  void look(const Path& path, const std::function<void()>& action);
  void alter(const Path& path, const std::function<void()>& action);
  std::optional<int> find(const Path& path) const;
  int existing(const Path& path) const;
  DiskImage::Name name_of(const Path& path) const;
  std::vector<std::string> names_in(int inode) const;
  int add(const Path& path, bool is_directory);
  void set_bytes(int inode, std::string bytes);
  void sync(const Path& path, int inode);

  std::recursive_mutex mutex_;
  DiskImage image_;
  const DiskFaults faults_;
  std::set<int> locked_;
  std::vector<bool> operations_;
  std::vector<std::optional<Path>> syncs_;
};

}  // namespace shardkeep
