#include "bucket/url_files.h"

#include <set>

#include "base/thread.h"
#include "format/names.h"
#include "io/file_system.h"

namespace shardkeep {
namespace {

std::string prefix_of(const Url& url) { return url.key.empty() ? "" : url.key + '/'; }

bool obeys_conditions(Connection& connection, const std::string& key, const std::string& first) {
  if (connection.write(key, "2", "")) return false;
  // The write may have been made, and its answer lost.
  connection.write(key, "3", first.c_str());
  const std::optional<FileStatus> now = connection.look_up(key);
  return now && now->version != first && !connection.write(key, "4", first.c_str());
}

// Some servers ignore conditions, and some refuse them, but then every time.
bool try_conditions(Connection& connection, const std::string& key) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    const std::string first = connection.write(key, "1").value();
    try {
      return obeys_conditions(connection, key, first);
    } catch (const Error&) {
      connection.look_up(key);  // or else the fault was not with the condition
    }
  }
  return false;
}

}  // namespace

const StorePlugin& UrlFiles::plugin_for(const Url& url) {
  if (!registry_) {
    settings_ = find_settings_();
    registry_.emplace(posix_file_system(), settings_.plugin_dirs);
  }
  return registry_->find(url);
}

void UrlFiles::check_scheme(const Url& url) {
  const std::lock_guard lock(mutex_);
  plugin_for(url);
}

Connection& UrlFiles::connect(const Url& url) {
  const std::lock_guard lock(mutex_);
  const sk_store& hooks = plugin_for(url).hooks;
  return connections_.try_emplace(url.origin(), hooks, url, settings_.timeout_seconds, is_hurried_)
      .first->second;
}

bool UrlFiles::honours_conditions(const Path& directory) {
  const Url url(directory);
  std::unique_lock lock(mutex_);
  if (conditional_.contains(url.origin())) return conditional_.at(url.origin());
  lock.unlock();
  const std::string key = fmt::format("{}{}{}{}", prefix_of(url), kScratchPrefix,
                                      random_token(kIdDigits), kDoomedSuffix);
  bool honours = false;
  FirstFailure failure;
  failure.attempt([&] { honours = try_conditions(connect(url), key); });
  failure.attempt([&] { connect(url).remove(key); });
  failure.raise();
  lock.lock();
  return conditional_[url.origin()] = honours;
}

std::optional<FileStatus> UrlFiles::status(const Path& path) {
  const Url url(path);
  Connection& connection = connect(url);
  const std::string name = path.filename();
  // Each guess that is right spares a request.
  const bool is_file = is_reserved_name(name) && !is_pending_name(name);
  const auto as_directory = [&]() -> std::optional<FileStatus> {
    const bool has_keys = !connection.list(prefix_of(url), false, 1).empty();
    return has_keys || url.key.empty() ? std::optional(FileStatus{true}) : std::nullopt;
  };
  if (url.key.empty()) return as_directory();
  if (is_file || path.has_extension()) {
    std::optional<FileStatus> object = connection.look_up(url.key);
    return object || is_file ? object : as_directory();
  }
  std::optional<FileStatus> directory = as_directory();
  return directory ? directory : connection.look_up(url.key);
}

std::vector<std::string> UrlFiles::list_names(const Path& directory, bool with_files) {
  const Url url(directory);
  const std::string prefix = prefix_of(url);
  std::set<std::string> names;
  for (const auto& [key, status] : connect(url).list(prefix, false)) {
    const std::string rest = key.substr(prefix.size());
    const std::size_t slash = rest.find('/');
    if (with_files || slash != std::string::npos || may_name_a_bundle(rest))
      names.insert(rest.substr(0, slash));
  }
  // Consoles make an empty object for a folder, and no path can spell the other two.
  for (const char* name : {"", ".", ".."}) names.erase(name);
  return {names.begin(), names.end()};
}

Bucket::Tree UrlFiles::list_files(const Path& directory, bool recurses) {
  const Url url(directory);
  const std::string prefix = prefix_of(url);
  Tree tree;
  for (const auto& [key, status] : connect(url).list(prefix, recurses)) {
    const std::string rest = key.substr(prefix.size());
    const std::string framed = '/' + rest + '/';
    const auto has = [&](const char* text) { return framed.find(text) != std::string::npos; };
    if (!has("//") && !has("/./") && !has("/../")) tree[rest] = status;
  }
  return tree;
}

std::unique_ptr<InputFile> UrlFiles::open(const Path& path) {
  const Url url(path);
  const std::optional<FileStatus> found = connect(url).look_up(url.key);
  if (!found) throw Error(SK_ERROR_IO, "cannot open {}: there is no such object", path.string());
  return open_known(path, *found);
}

std::unique_ptr<InputFile> UrlFiles::open_known(const Path& path, const FileStatus& status) {
  const Url url(path);
  return downloads_.open(connect(url), {url.key, status});
}

std::unique_ptr<OutputFile> UrlFiles::create_sized(const Path& path, std::uint64_t bytes) {
  const Url url(path);
  return uploads_.create(connect(url), url.key, bytes);
}

void UrlFiles::remove_file(const Path& path) {
  const Url url(path);
  connect(url).remove(url.key);
}

void UrlFiles::remove(const Path& path) {
  std::vector<Path> files{path};
  for (const auto& [name, status] : list_tree(path)) files.push_back(path / name);
  share_out(files, std::min(files.size(), kParallelRequests) - 1,
            [&](const Path& file) { remove_file(file); });
}

void UrlFiles::copy(const Path& from, const Path& to) {
  if (!open(from)->link(to)) Bucket::copy(from, to);
}

void UrlFiles::abort_uploads(const Path& prefix) {
  const Url url(prefix);
  connect(url).abort_uploads(url.key);
}

std::optional<Bucket::Record> UrlFiles::put_if(const Path& path, std::string content,
                                               const std::optional<Record>& expected) {
  if (!honours_conditions(path.parent_path())) {
    return Bucket::put_if(path, std::move(content), expected);
  }
  const Url url(path);
  const char* condition = expected ? expected->version.c_str() : "";
  if (auto version = connect(url).write(url.key, content, condition)) {
    return Record{std::move(content), std::move(*version)};
  }
  // A retry fails against its own first try, if the answer to that was lost.
  std::optional<Record> now = get(path, content.size() + 1);
  return now && now->content == content ? now : std::nullopt;
}

}  // namespace shardkeep
