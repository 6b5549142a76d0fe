// A checkpoint's files, kept open so that a live job cannot take them from under a reader.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "base/error.h"
#include "store/store.h"

namespace shardkeep {

// Repeats `attempt` while it throws taken_away. After a minute and several attempts, it throws an
// Error with SK_ERROR_IO.
void retry_if_taken_away(const std::function<void()>& attempt);
// Within that, on its thread: whether an earlier attempt has lost its checkpoint.
bool has_been_overtaken();

// A file that is held opens as it was then, or throws taken_away. Thread-safe while no more are
// held.
class HeldFiles final : public Files {
 public:
  HeldFiles(Files& files, Path checkpoint) : inner_(files), checkpoint_(std::move(checkpoint)) {}

  // Before so many more are held, which keep their descriptors as far as there are any.
  void make_room(std::size_t count);
  // False if the file cannot be opened, of which a later use says more.
  bool hold(const std::string& path);
  void anchor(Store& store);
  // In place of that: those of the one file within which they all lie.
  void keep(Store::Anchors anchors) { anchors_ = std::move(anchors); }
  // Whether some have no descriptor, or could not be anchored.
  bool may_be_lost() const { return lacks_descriptors_ || !anchors_; }

  // For each file, a hash of its name and one that is equal for readers that hold the same file.
  using Stamps = std::vector<std::pair<std::uint64_t, std::uint64_t>>;
  Stamps stamps() const;
  // Throws taken_away if any has been written to. One that is only lost spoils no earlier read.
  void check_unchanged() const;
  // Throws taken_away if any can no longer be read, and another Error if there are too few
  // descriptors to open those that have none.
  void check_present() const;

  std::optional<FileStatus> status(const Path& path) override;
  std::unique_ptr<InputFile> open(const Path& path) override;
  std::vector<std::string> list(const Path& path) override { return inner_.list(path); }
  std::unique_ptr<OutputFile> create(const Path& path) override { return inner_.create(path); }
  void create_directory(const Path& path) override { inner_.create_directory(path); }
  void remove(const Path& path) override { inner_.remove(path); }
  void sync_file(const Path& path) override { inner_.sync_file(path); }

 private:
  struct Held {
    FileStamp stamp{};
    std::shared_ptr<InputFile> input;  // null if there was no descriptor for it
  };
  class Input;

  std::shared_ptr<InputFile> reach(const Path& path, const Held& held) const;
  std::shared_ptr<InputFile> unchanged(const Path& path, const Held& held) const;

  Files& inner_;
  const Path checkpoint_;
  std::int64_t spare_descriptors_ = 0;
  bool lacks_descriptors_ = false;
  // Outlives the files, or NFS would keep their names in it.
  Store::Anchors anchors_ = nullptr;
  std::map<Path, FileStatus> statuses_;
  std::map<Path, Held> held_;
};

}  // namespace shardkeep
