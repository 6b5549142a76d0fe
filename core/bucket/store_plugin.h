// Finding store plugins, and calling one for a bucket.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "io/url.h"
#include "shardkeep/store.h"

namespace shardkeep {

struct StorePlugin {
  // Runs the code of the file. Throws if it is no usable store.
  StorePlugin(Files& files, Path from);

  Path file;
  sk_store hooks{};
};

struct StoreRegistry {
  // As for strategies: the first of a scheme hides those in later directories.
  StoreRegistry(Files& files, std::vector<Path> directories);

  // Throws an Error with SK_ERROR_CALL if there is none.
  const StorePlugin& find(const Url& url) const;

  std::vector<Path> searched;
  std::vector<StorePlugin> plugins;
  Names problems;
};

// An open bucket. Its errors name the URL. Thread-safe.
class Connection {
 public:
  struct Entry {
    std::string key;
    FileStatus status;
  };
  using Upload = std::unique_ptr<sk_upload, void (*)(sk_upload*)>;

  Connection(const sk_store& hooks, const Url& url, double timeout_seconds,
             std::function<bool()> is_hurried = nullptr);
  ~Connection() { hooks_.close(bucket_); }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  Path path_of(const std::string& key) const { return origin_ + '/' + key; }

  std::optional<FileStatus> look_up(const std::string& key);
  std::vector<Entry> list(const std::string& prefix, bool recurses, std::uint64_t enough = 0);
  // Throws taken_away if it no longer has that version.
  void read(const Entry& object, std::uint64_t offset, void* data, std::size_t bytes);
  // Gives the new version, or nothing if the object was not as `expected`.
  std::optional<std::string> write(const std::string& key, std::string_view content,
                                   const char* expected = nullptr);
  void remove(const std::string& key);

  Upload begin_upload(const std::string& key);
  void write_part(const Upload& upload, const std::string& key, std::uint64_t number,
                  std::uint64_t offset, std::span<const std::byte> part);
  void finish_upload(const Upload& upload, const std::string& key);
  void abort_uploads(const std::string& prefix);
  // False if the store has no such hook.
  bool copy(const Entry& from, const std::string& to);

 private:
  void check(sk_error* error, const char* action, const std::string& key) const;

  const sk_store hooks_;
  const std::string origin_;
  const std::function<bool()> is_hurried_;
  sk_bucket* bucket_ = nullptr;
};

}  // namespace shardkeep
