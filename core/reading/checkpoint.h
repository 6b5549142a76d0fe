// Reading a committed checkpoint.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "format/file_check.h"
#include "format/manifest.h"
#include "format/safetensors.h"
#include "io/files.h"
#include "reading/held_files.h"
#include "reading/tensor_source.h"

namespace shardkeep {

// Damage throws an Error with SK_ERROR_DAMAGED that names the file.
class Checkpoint final : public TensorSource {
 public:
  // Reads the manifest only.
  Checkpoint(Files& files, const Path& path)
      : Checkpoint(files, path, read_manifest(files, path)) {}

  // For a reader beside a live job: also opens every file, so that what is verified is what is
  // read. This and all later calls may throw taken_away. One reader of several `anchors` the files.
  static std::unique_ptr<Checkpoint> hold(Store& store, const Path& path, bool anchors = true);

  // Whether the path still has this checkpoint.
  bool is_current() const;
  // Equal for readers that hold the same files.
  std::uint64_t stamp() const { return held_ ? held_->stamp() ^ arrived_ns_ : 0; }
  bool may_be_lost() const override { return held_ && held_->may_be_lost(); }
  void check_unchanged() const override;
  void check_present() const override;

  // Through which its files are read.
  Files& files() const { return held_ ? *held_ : files_; }
  // Relative to the checkpoint. While it is pending, its place may have that of the one before.
  std::string place_of(const Attachment& file) const;

  // As data files, in the order of the manifest's `joint`, each under the name of its place.
  const std::vector<FileRecord>& joint_files() const;

  const Path& path() const override { return path_; }
  const Manifest& manifest() const { return manifest_; }

  // Whether it is in a bucket and has checksums by chunk. Then `open` and `read`
  // verify what they read, and `check_sizes` stands in for the other checks.
  bool is_read_by_range() const { return is_read_by_range_; }
  // After `expect`.
  bool is_fetched_whole() const { return fetcher_ && fetcher_->holds_all(); }
  Names check_sizes(bool with_attachments) const;
  // Of files that have chunks.
  std::vector<ChunkSums> fetch_sums(const std::vector<const FileRecord*>& files);

  // Checks the sizes and checksums of one of `shares` equal shares of the data files, calling
  // `on_chunk` as it goes. Returns what is wrong with each bad file.
  Names check_files(int share, int shares, const OnChunk& on_chunk = {}) const;

  // Likewise for the other regular files that hooks wrote, be they in place or still pending.
  Names check_attachments(int share, int shares, const OnChunk& on_chunk = {}) const;

  // Checks every byte, and that the pieces cover every tensor. Returns what is wrong.
  Names verify();

  // Reads the headers and checks the coverage. With a rank, its own state is added to the index:
  // in place of shared state of the same names if `prefer_own`.
  void open(std::optional<int> rank, bool prefer_own);

  // The rest is for an open checkpoint.
  // As check_files, for those that the reads touch, and for that rank's own, which have values.
  Names check_files_of(const std::vector<WantedBox>& reads, std::optional<int> rank) const;
  const Index& index() const override { return index_; }
  const TensorInfo* find(const std::string& name) const override { return by_name_->find(name); }
  void read(const TensorInfo& tensor, const View& destination) override;
  std::vector<WantedBox> expect(std::vector<WantedBox> reads, const Fetcher::Room& room,
                                const Fetcher::OnWait& on_wait) override;

 private:
  struct Located {
    const FileRecord* file;
    StoredPiece piece;
  };
  struct Part {
    Index index;
    std::map<std::string, std::vector<Located>> pieces;
  };

  Checkpoint(Files& files, Path path, Manifest manifest);

  static std::unique_ptr<Checkpoint> hold_bundle(Store& store, const Path& path, bool anchors);
  bool hold_files();
  std::vector<FileRecord> all_data_files() const;
  Names check_share_of(const std::vector<FileRecord>& records, int share, int shares,
                       const OnChunk& on_chunk) const;
  std::vector<Header> read_headers(const std::vector<const FileRecord*>& records) const;
  Part read_part(std::optional<int> rank) const;
  InputFile& input(const FileRecord& file);
  std::unique_ptr<InputFile> open_input(const FileRecord& file);

  Files& files_;
  const Path path_;
  const Manifest manifest_;
  bool is_read_by_range_ = false;
  std::shared_ptr<void> lease_;
  std::unique_ptr<Files> snapshot_;
  std::unique_ptr<HeldFiles> held_;
  std::uint64_t arrived_ns_ = 0;  // the one time that no copy keeps
  std::map<std::optional<int>, std::vector<const FileRecord*>> files_of_rank_;

  mutable std::vector<FileRecord> joint_files_;

  Index index_;
  std::optional<TensorsByName> by_name_;
  std::map<std::string, std::vector<Located>> pieces_;
  std::optional<Fetcher> fetcher_;
  std::map<const FileRecord*, ChunkSums> sums_;  // that have been fetched
  std::map<const FileRecord*, std::unique_ptr<InputFile>> inputs_;
};

}  // namespace shardkeep
