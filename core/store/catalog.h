// The checkpoints in a run's directory.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "format/manifest.h"
#include "io/files.h"

namespace shardkeep {

// Known from the manifest alone; the data files are not looked at.
struct Listing : ManifestHead {
  Path path;
  std::optional<Error> problem;  // if set, the head is unknown
};

// How much is read of each directory. A run may have thousands, and others' beside them.
struct ListOptions {
  bool finds_lost_manifests = true;  // for which it lists those that have none
  bool finds_bundles = true;         // for which it looks into files
  bool checks_whole_manifests = false;
  // A name that it has read before takes no request, though another may since have saved over it.
  bool trusts_memory = false;
};

// "checkpoint-400" or "checkpoint_400".
bool is_numbered_name(std::string_view name);

// One more than the highest N of any checkpoint_N in the directory, whoever wrote it.
std::int64_t next_checkpoint_number(Files& files, const Path& directory);

// Remembers the manifests that it has read, so a long run does not read them all at every save.
// A live job may commit and prune while it looks. Thread-safe.
class Catalog {
 public:
  explicit Catalog(Files& files) : files_(files) {}

  // Nothing if no checkpoint was ever committed there.
  std::optional<Listing> look_at(const Path& checkpoint, ListOptions list_options = {});

  // Those with a problem, then the others, newest first.
  std::vector<Listing> list(const Path& directory, ListOptions list_options = {});
  // Whether that would give any.
  bool has_any(const Path& directory);

  // The checkpoint at a path that a user gave, or those of the run there. Throws if there is none.
  std::vector<Listing> resolve(const Path& path);

  // What a load found by reading the data files.
  void note_damaged(const std::string& id);
  void forget_damage(const std::string& id);
  bool is_known_damaged(const std::string& id);

 private:
  struct Known {
    FileStatus status;
    bool is_checked_whole = false;
    ManifestHead head;
  };

  std::optional<Listing> look_at_folder(const Path& checkpoint, ListOptions list_options);
  std::optional<Listing> look_at_file(const Path& checkpoint, const FileStatus& status,
                                      ListOptions list_options);
  // `status` is that of the file with its manifest.
  Listing recall_or_read(const Path& checkpoint, const FileStatus& status, bool whole,
                         const std::function<ManifestHead()>& read);
  std::optional<Listing> look_once(const Path& checkpoint,
                                   const std::optional<FileStatus>& manifest,
                                   ListOptions list_options);
  std::vector<Listing> collect(const Path& directory, ListOptions list_options, bool wants_all);

  Files& files_;
  std::mutex mutex_;
  // By directory, and by name in it.
  std::map<std::string, std::unordered_map<std::string, Known>> known_;
  std::set<std::string> damaged_;
};

// The head of the checkpoint there, if it is that of the save with this id.
std::optional<Listing> find_commit(Files& files, const Path& target, const std::string& id);

}  // namespace shardkeep
