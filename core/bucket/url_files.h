// The files at all URLs, through the store plugins.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "bucket/bucket.h"
#include "bucket/download.h"
#include "bucket/store_plugin.h"
#include "bucket/upload.h"

namespace shardkeep {

struct UrlSettings {
  std::vector<Path> plugin_dirs;
  double timeout_seconds = 0;
};

// A directory is there while any key begins with it.
class UrlFiles final : public Bucket {
 public:
  // The settings are asked for, and the plugins loaded, only once a URL is used.
  explicit UrlFiles(std::function<UrlSettings()> find_settings, Downloads::OnRead on_read = {})
      : find_settings_(std::move(find_settings)), downloads_(std::move(on_read)) {}

  // Before any URL is used.
  void hurry_if(std::function<bool()> is_hurried) {
    const std::lock_guard lock(mutex_);
    is_hurried_ = std::move(is_hurried);
  }
  // Throws if no plugin serves it, and makes no request.
  void check_scheme(const Url& url);
  // Tries them in that directory, once for each bucket. Throws if it cannot be written in.
  bool honours_conditions(const Path& directory);

  std::optional<FileStatus> status(const Path& path) override;
  Names list(const Path& directory) override { return list_names(directory, true); }
  Names list_folders(const Path& directory) override { return list_names(directory, false); }
  std::unique_ptr<InputFile> open(const Path& path) override;
  std::unique_ptr<InputFile> open_known(const Path& path, const FileStatus& status) override;
  std::unique_ptr<OutputFile> create(const Path& path) override { return create_sized(path, 0); }
  std::unique_ptr<OutputFile> create_sized(const Path& path, std::uint64_t bytes) override;
  void create_directory(const Path&) override {}
  void remove(const Path& path) override;
  void sync_file(const Path&) override {}

  Tree list_tree(const Path& directory) override { return list_files(directory, true); }
  Tree list_top(const Path& directory) override { return list_files(directory, false); }
  void remove_file(const Path& path) override;
  void copy(const Path& from, const Path& to) override;
  void abort_uploads(const Path& prefix) override;
  std::optional<Record> put_if(const Path& path, std::string content,
                               const std::optional<Record>& expected) override;

 private:
  Names list_names(const Path& directory, bool with_files);
  Tree list_files(const Path& directory, bool recurses);
  const StorePlugin& plugin_for(const Url& url);
  Connection& connect(const Url& url);

  const std::function<UrlSettings()> find_settings_;
  std::function<bool()> is_hurried_;
  std::mutex mutex_;
  UrlSettings settings_;
  std::optional<StoreRegistry> registry_;
  std::map<std::string, Connection> connections_;  // by origin
  std::map<std::string, bool> conditional_;        // likewise
  Downloads downloads_;
  Uploads uploads_;
};

}  // namespace shardkeep
