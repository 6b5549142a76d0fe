#include "bucket/store_plugin.h"

#include <mutex>

#include "base/given.h"
#include "base/thread.h"
#include "io/shared_library.h"

struct sk_entries {
  std::vector<shardkeep::Connection::Entry> all;
  bool is_faulty = false;
};

namespace shardkeep {
namespace {

void add_entry(sk_entries* entries, const sk_entry* given) noexcept {
  try {
    const sk_entry entry = read_given(given);
    entries->is_faulty |= entry.key == nullptr || (!entry.is_prefix && entry.version == nullptr);
    if (entries->is_faulty) return;
    entries->all.push_back(
        {entry.key, entry.is_prefix != 0
                        ? FileStatus{.is_directory = true}
                        : FileStatus{.size = entry.bytes, .version = entry.version}});
  } catch (...) {
    entries->is_faulty = true;
  }
}

sk_error* or_fault(sk_error* error, const sk_entries& entries, std::size_t least = 0) {
  if (error != nullptr || (!entries.is_faulty && entries.all.size() >= least)) return error;
  return create_error(SK_ERROR_PLUGIN, "the store gave no entry with a key and a version");
}

bool take_if(sk_error*& error, std::uint32_t code) {
  if (error == nullptr || error->code != code) return false;
  destroy_error(std::exchange(error, nullptr));
  return true;
}

}  // namespace

StorePlugin::StorePlugin(Files& files, Path from) : file(std::move(from)) {
  static constexpr sk_store_host kHost{sizeof kHost, SK_ABI_MINOR, create_error, add_entry};
  static std::mutex mutex;  // an entry point stores the host's table
  const std::lock_guard lock(mutex);
  using Entry = const sk_store* (*)(const sk_store_host*);
  const sk_store* table = reinterpret_cast<Entry>(find_entry(files, file, kStoreEntry))(&kHost);
  if (table == nullptr) throw Error(SK_ERROR_PLUGIN, "its entry point returned NULL");
  hooks = read_given(table);
  check_abi_minor(hooks.abi_minor);
  if (!(hooks.open && hooks.close && hooks.look_up && hooks.list && hooks.read && hooks.write &&
        hooks.remove && hooks.begin_upload && hooks.write_part && hooks.finish_upload &&
        hooks.end_upload)) {
    throw Error(SK_ERROR_PLUGIN, "its table lacks a hook that is not optional");
  }
  const Path example = fmt::format("{}://bucket", hooks.scheme != nullptr ? hooks.scheme : "");
  if (!is_url(example) || Url(example).scheme != hooks.scheme) {
    throw Error(SK_ERROR_PLUGIN, "its scheme must have two or more lower-case letters or digits");
  }
  if (hooks.summary == nullptr) hooks.summary = "";
}

StoreRegistry::StoreRegistry(Files& files, std::vector<Path> directories)
    : searched(plugin_directories(std::move(directories))) {
  for (const Path& directory : searched) {
    for (const Path& file : libraries_in(files, directory)) {
      if (!has_entry(files, file, kStoreEntry)) continue;
      try {
        StorePlugin plugin(files, file);
        const auto is_same = [&](const StorePlugin& earlier) {
          return std::string_view(earlier.hooks.scheme) == plugin.hooks.scheme;
        };
        if (std::ranges::none_of(plugins, is_same)) plugins.push_back(std::move(plugin));
      } catch (const std::exception& error) {
        problems.push_back(
            fmt::format("{} is not a usable store: {}", file.string(), error.what()));
      }
    }
  }
}

const StorePlugin& StoreRegistry::find(const Url& url) const {
  Names schemes;
  for (const StorePlugin& plugin : plugins) {
    if (plugin.hooks.scheme == url.scheme) return plugin;
    schemes.emplace_back(plugin.hooks.scheme);
  }
  throw Error(
      SK_ERROR_CALL,
      "{} is a URL, and Shardkeep has no store for '{}' (it has: {}{}). Add a plugin for it "
      "to strategy.plugin_dirs, or give a folder, such as one where the storage is mounted",
      url.path().string(), url.scheme, list_names(schemes),
      problems.empty() ? "" : "; " + list_names(problems));
}

Connection::Connection(const sk_store& hooks, const Url& url, double timeout_seconds,
                       std::function<bool()> is_hurried)
    : hooks_(hooks), origin_(url.origin()), is_hurried_(std::move(is_hurried)) {
  const auto ask = [](void* context) -> std::uint32_t {
    const auto& own = static_cast<Connection*>(context)->is_hurried_;
    return own && own() ? 1 : 0;
  };
  const sk_bucket_setup setup{sizeof setup, 0, url.bucket.c_str(), timeout_seconds, ask, this};
  sk_error* error = nullptr;
  // So that the threads which it starts take none of the trainer's signals.
  start_thread("shardkeep-store", [&] { error = hooks_.open(&setup, &bucket_); }).join();
  check(error, "reach", "");
}

void Connection::check(sk_error* error, const char* action, const std::string& key) const {
  try {
    throw_if_failed(error);
  } catch (const Error& cause) {
    throw Error(SK_ERROR_IO, "cannot {} {}: {}", action, path_of(key).string(), cause.what());
  }
}

std::optional<FileStatus> Connection::look_up(const std::string& key) {
  sk_entries found;
  check(or_fault(hooks_.look_up(bucket_, key.c_str(), &found), found), "look at", key);
  return found.all.empty() ? std::nullopt : std::optional(found.all[0].status);
}

std::vector<Connection::Entry> Connection::list(const std::string& prefix, bool recurses,
                                                std::uint64_t enough) {
  sk_entries found;
  sk_error* error = hooks_.list(bucket_, prefix.c_str(), recurses ? 1 : 0, enough, &found);
  check(or_fault(error, found), "list", prefix);
  return std::move(found.all);
}

void Connection::read(const Entry& object, std::uint64_t offset, void* data, std::size_t bytes) {
  sk_error* error =
      hooks_.read(bucket_, object.key.c_str(), object.status.version.c_str(), offset, data, bytes);
  if (take_if(error, SK_ERROR_ABSENT)) throw taken_away(path_of(object.key));
  check(error, "read", object.key);
}

std::optional<std::string> Connection::write(const std::string& key, std::string_view content,
                                             const char* expected) {
  sk_entries written;
  sk_error* error =
      hooks_.write(bucket_, key.c_str(), content.data(), content.size(), expected, &written);
  if (expected != nullptr && take_if(error, SK_ERROR_MISMATCH)) return std::nullopt;
  check(or_fault(error, written, 1), "write", key);
  return written.all[0].status.version;
}

void Connection::remove(const std::string& key) {
  check(hooks_.remove(bucket_, key.c_str()), "remove", key);
}

Connection::Upload Connection::begin_upload(const std::string& key) {
  sk_upload* upload = nullptr;
  check(hooks_.begin_upload(bucket_, key.c_str(), &upload), "write", key);
  return {upload, hooks_.end_upload};
}

void Connection::write_part(const Upload& upload, const std::string& key, std::uint64_t number,
                            std::uint64_t offset, std::span<const std::byte> part) {
  check(hooks_.write_part(upload.get(), number, offset, part.data(), part.size()), "write", key);
}

void Connection::finish_upload(const Upload& upload, const std::string& key) {
  check(hooks_.finish_upload(upload.get()), "write", key);
}

void Connection::abort_uploads(const std::string& prefix) {
  if (hooks_.abort_uploads == nullptr) return;
  check(hooks_.abort_uploads(bucket_, prefix.c_str()), "abort the uploads of", prefix);
}

bool Connection::copy(const Entry& from, const std::string& to) {
  if (hooks_.copy == nullptr) return false;
  const sk_entry source{sizeof source, 0, from.key.c_str(), from.status.size,
                        from.status.version.c_str()};
  sk_error* error = hooks_.copy(bucket_, &source, to.c_str());
  if (take_if(error, SK_ERROR_ABSENT)) throw taken_away(path_of(from.key));
  check(error, "write", to);
  return true;
}

}  // namespace shardkeep
