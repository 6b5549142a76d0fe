// Putting an export in a directory that may hold an earlier one, a checkpoint, or a user's files.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "export/export_plan.h"
#include "staging/staging.h"

namespace shardkeep {

// Says so if the directory has files that a library could load in place of the export, or with it.
// They are of another kind than it writes, so they are not its to remove.
std::optional<std::string> find_rival_files(Files& files, const Path& directory,
                                            const ExportPlan& plan);

// Throws an Error with SK_ERROR_CALL if it would replace a directory, or a file of a checkpoint.
void check_replaceable(Files& files, const Path& directory, const ExportFolder& folder);

// The files of one folder, until they replace those of the earlier export.
class PendingFolder {
 public:
  explicit PendingFolder(const ExportFolder& folder)
      : stem_(folder.stem), configs_(folder.configs) {}
  virtual ~PendingFolder() = default;

  // The next of `count` files, which takes its bytes in any order.
  std::unique_ptr<OutputFile> add_weights(const std::vector<StoredPiece>& pieces,
                                          std::size_t count);
  // The weights' files are finished.
  virtual std::vector<Path> publish() = 0;

 protected:
  virtual std::unique_ptr<OutputFile> create(const std::string& name) = 0;
  std::string encode_index(const Names& weights) const;
  bool changes_configs(Files& files, const Path& target) const;

  const std::string stem_;
  const std::map<std::string, std::string> configs_;
  Names weights_;

 private:
  std::map<std::string, std::size_t> file_of_key_;
  std::uint64_t tensor_bytes_ = 0;
};

Path place_of(const Path& directory, const ExportFolder& folder);

// After a failure or a crash, what loads is the whole earlier export or the whole new one. Only a
// crash may leave neither, and only if the configs differ, or if numbered files keep their names
// where there are no hard links.
class StagedFolder final : public PendingFolder {
 public:
  StagedFolder(FileSystem& files, const Path& directory, const ExportFolder& folder);

  std::vector<Path> publish() override;

 private:
  std::unique_ptr<OutputFile> create(const std::string& name) override {
    return files_.create(staging_.path() / name);
  }
  Names find_earlier() const;
  bool bridge();
  void replace_earlier(const Names& others, const std::string& record);

  FileSystem& files_;
  Staging staging_;
};

}  // namespace shardkeep
