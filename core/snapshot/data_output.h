// One rank's data files on their way into a store, and their records for the manifest.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <map>
#include <optional>
#include <span>

#include "format/chunks.h"
#include "snapshot/linking_output.h"
#include "store/store.h"

namespace shardkeep {

// A frozen file that this job has written or loaded.
struct KnownFile {
  FileStamp stamp{};
  std::string checksum;
  ChunkSums sums;  // in a bucket, where its bytes would take as long to compare as to upload
};
using KnownFiles = std::map<std::string, KnownFile>;  // by name

// In a bucket the files get checksums by chunk.
class DataOutput {
 public:
  // Files that equal those of `earlier` are linked, or in a bucket copied by the server if they are
  // `known`. `finish` replaces that by the new ones.
  DataOutput(Files& files, int rank, FileSet target, std::optional<FileSet> earlier = std::nullopt,
             KnownFiles* known = nullptr);

  // Joint files lie in a draft, which need not be in the store.
  Files& joint_files() const { return *joint_files_; }
  void write_jointly_to(Files& files) { joint_files_ = &files; }
  const FileSet& target() const { return target_; }

  // One file after another. A long call tells `on_progress` as it goes.
  void begin(
      const std::string& part, bool is_own, std::uint64_t bytes,
      std::function<void()> on_progress = [] {});
  void append(std::span<const std::byte> run);
  // Returns its checksum.
  std::string end();

  // For a folder. That of the earlier file, if it is known, has that size and seems untouched.
  std::string recall_checksum(const std::string& part, std::uint64_t bytes) const;
  // In place of those three: takes the earlier file if its bytes have that checksum. If they do
  // not, it is known no longer.
  bool reuse(const std::string& part, std::uint64_t bytes, const std::string& checksum,
             const std::function<void()>& on_progress);
  Path earlier_path(const std::string& part) const;

  // The files are then durable.
  std::vector<FileRecord> finish();

 private:
  LinkingOutput::Matches compare_with(const std::string& earlier_name);
  std::unique_ptr<InputFile> open_earlier(const std::string& part) const;
  void write_sums();
  void await_endings(std::size_t most_left);

  Files* files_;
  Files* joint_files_ = files_;
  int rank_;
  FileSet target_;
  std::optional<FileSet> earlier_;
  KnownFiles* known_;

  std::vector<FileRecord> records_;
  KnownFiles now_known_;
  Metadata unwritten_sums_;
  std::size_t unwritten_bytes_ = 0;
  int files_of_sums_ = 0;

  struct Current {
    bool is_frozen = false;
    Checksum sum;
    std::optional<ChunkSummer> chunks;
    std::optional<LinkingOutput> output;
  };
  std::unique_ptr<Current> current_;
  // In a bucket a file ends while the next begins, or the line would be idle in between.
  std::deque<std::future<void>> endings_;
};

}  // namespace shardkeep
