#include "export/uploaded_folder.h"

#include "export/export_names.h"
#include "export/ordered_output.h"
#include "io/file_copy.h"

namespace shardkeep {
namespace {

// Those that a reader starts from go first.
void remove_earlier(Bucket& bucket, const Path& target, std::string_view stem, const Names& kept) {
  Names names = bucket.list(target);
  std::erase_if(names, [&](const std::string& name) {
    return !is_exported_name(name, stem) || std::ranges::count(kept, name) > 0;
  });
  std::stable_partition(names.begin(), names.end(), is_loadable_name);
  for (const std::string& name : names) bucket.remove_file(target / name);
}

}  // namespace

std::unique_ptr<OutputFile> UploadedFolder::create(const std::string& name) {
  was_there_ = bucket_.status(target_ / name).has_value();
  return std::make_unique<OrderedOutput>(*uploads_.emplace_back(bucket_.create(target_ / name)));
}

std::vector<Path> UploadedFolder::publish() {
  const bool has_index = weights_.size() > 1;
  remove_earlier(bucket_, target_, stem_, weights_);
  // A single file is replaced in one step, so it can stay until then if the configs do.
  if (!has_index && was_there_ && changes_configs(bucket_, target_)) {
    bucket_.remove_file(target_ / weights_[0]);
  }
  std::vector<Path> paths;
  for (const auto& [name, text] : configs_) {
    write_whole_file(bucket_, paths.emplace_back(target_ / name), text);
  }
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    uploads_[i]->finish();
    paths.push_back(target_ / weights_[i]);
  }
  if (has_index) {
    const Path& index = paths.emplace_back(target_ / index_file_name(stem_));
    write_whole_file(bucket_, index, encode_index(weights_));
  }
  return paths;
}

void upload_folder(const Path& folder, Bucket& bucket, const Path& target) {
  FileSystem& local = posix_file_system();
  Names names = local.list(folder);
  for (const std::string_view stem : kWeightStems) {
    const auto has_it = [&](const std::string& name) { return is_exported_name(name, stem); };
    if (std::ranges::any_of(names, has_it)) remove_earlier(bucket, target, stem, {});
  }
  std::stable_partition(names.begin(), names.end(), std::not_fn(is_loadable_name));
  for (const std::string& name : names) {
    if (std::filesystem::is_directory(folder / name)) {
      upload_folder(folder / name, bucket, target / name);
    } else {
      copy_content(*local.open(folder / name), *bucket.create(target / name));
    }
  }
}

}  // namespace shardkeep
