#include "bucket/mounted_bucket.h"

#include <unistd.h>

#include <fstream>

#include "base/text.h"
#include "io/posix_descriptor.h"

namespace shardkeep {

// Under a name of its own until it is whole, unless it is new and could not be renamed.
class MountedBucket::Output final : public OutputFile {
 public:
  Output(MountedBucket& bucket, const Path& path)
      : bucket_(bucket),
        path_(path),
        written_(bucket.mount_.renames_files || bucket.status(path)
                     ? path.parent_path() / fmt::format("{}{}{}", kScratchPrefix,
                                                        random_token(kIdDigits), kDoomedSuffix)
                     : path),
        output_(bucket.files_.create(written_)) {}
  ~Output() override {
    output_.reset();
    FirstFailure ignored;
    if (!is_finished_) ignored.attempt([&] { bucket_.remove_file(written_); });
  }
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;

  void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
    output_->write(offset, data, bytes);
  }
  void finish() override {
    output_->finish();
    if (written_ != path_) bucket_.move(written_, path_);
    is_finished_ = true;
  }

 private:
  MountedBucket& bucket_;
  const Path path_;
  const Path written_;
  std::unique_ptr<OutputFile> output_;
  bool is_finished_ = false;
};

std::unique_ptr<OutputFile> MountedBucket::create(const Path& path) {
  create_directory(path.parent_path());
  return std::make_unique<Output>(*this, path);
}

Bucket::Tree MountedBucket::list_tree(const Path& directory) {
  Tree tree;
  for (const std::string& name : list(directory)) {
    const std::optional<FileStatus> found = status(directory / name);
    if (!found) continue;
    if (!found->is_directory || found->is_link) {
      tree[name] = *found;
      continue;
    }
    for (const auto& [path, inner] : list_tree(directory / name)) tree[Path(name) / path] = inner;
  }
  return tree;
}

void MountedBucket::tidy(const Path& directory) {
  for (const std::string& name : list(directory)) {
    const std::optional<FileStatus> found = status(directory / name);
    if (found && found->is_directory && !found->is_link) tidy(directory / name);
  }
  ::rmdir(directory.c_str());
}

void MountedBucket::move(const Path& from, const Path& to) {
  create_directory(to.parent_path());
  if (mount_.renames_files) {
    files_.rename(from, to);
    return files_.sync_directory(to.parent_path());
  }
  // Such a mount replaces the object when the file is closed.
  std::ofstream output(to, std::ios::binary);
  const auto input = open(from);
  input->scan(0, input->size(), [&](std::span<const std::byte> run) {
    output.write(reinterpret_cast<const char*>(run.data()), std::ssize(run));
  });
  output.close();
  if (!output) fail_to("write", to);
  remove_file(from);
}

}  // namespace shardkeep
