// An export to a bucket, where nothing can be renamed.
#pragma once

#include "bucket/bucket.h"
#include "export/export_target.h"

namespace shardkeep {

// Until `publish` the earlier export is untouched. A failure within that may leave neither, but
// never a mixture that loads.
class UploadedFolder final : public PendingFolder {
 public:
  UploadedFolder(Bucket& bucket, const Path& directory, const ExportFolder& folder)
      : PendingFolder(folder), bucket_(bucket), target_(place_of(directory, folder)) {}

  std::vector<Path> publish() override;

 private:
  std::unique_ptr<OutputFile> create(const std::string& name) override;

  Bucket& bucket_;
  const Path target_;
  bool was_there_ = false;                            // the last of `weights_`
  std::vector<std::unique_ptr<OutputFile>> uploads_;  // of `weights_`
};

// For what a library's own code has saved in a local folder. It replaces an earlier export
// likewise.
void upload_folder(const Path& folder, Bucket& bucket, const Path& target);

}  // namespace shardkeep
