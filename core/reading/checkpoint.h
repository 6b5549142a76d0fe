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
#include "reading/file_index.h"
#include "reading/held_files.h"
#include "reading/piece_table.h"
#include "reading/tensor_source.h"

namespace shardkeep {

// Damage throws an Error with SK_ERROR_DAMAGED that names the file.
class Checkpoint final : public TensorSource {
 public:
  // Reads the manifest only.
  Checkpoint(Files& files, const Path& path)
      : Checkpoint(files, path, read_manifest(files, path)) {}

  // Of the data files, or of their headers. In a large job a rank needs few of them.
  enum class Extent { kAll, kAsNeeded };

  // For a reader beside a live job: also opens its files, so that what is verified is what is
  // read. This and all later calls may throw taken_away. One reader of several `anchors` the files.
  static std::unique_ptr<Checkpoint> hold(Store& store, const Path& path, bool anchors = true,
                                          Extent extent = Extent::kAll);
  // From now on.
  void hold_all();

  // Whether the path still has this checkpoint.
  bool is_current() const;
  // Equal for readers that began by holding the same files.
  std::uint64_t stamp() const { return stamp_ ^ arrived_ns_; }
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
  Names check_files(int share, int shares, const OnChunk& on_chunk = {});

  // Likewise for the other regular files that hooks wrote, be they in place or still pending.
  Names check_attachments(int share, int shares, const OnChunk& on_chunk = {});

  // Checks every byte, and that the pieces cover every tensor. Returns what is wrong.
  Names verify();

  // Reads the headers and checks the coverage. With a rank, its own state is added to the index:
  // in place of shared state of the same names if `prefer_own`. To read as needed, `expect` first.
  void open(std::optional<int> rank, bool prefer_own, Extent extent = Extent::kAll);

  // The rest is for an open checkpoint.
  // As check_files, for those that the reads touch, and for that rank's own, which have values.
  Names check_files_of(const std::vector<WantedBox>& reads, std::optional<int> rank);
  const Index& index() const override { return index_; }
  const TensorInfo* find(const std::string& name) const override { return by_name_->find(name); }
  HeldFiles::Stamps hold_files_of(const std::vector<WantedBox>& reads) override;
  void read(const TensorInfo& tensor, const View& destination) override;
  std::vector<WantedBox> expect(std::vector<WantedBox> reads, const Fetcher::Room& room,
                                const Fetcher::OnWait& on_wait) override;

 private:
  Checkpoint(Files& files, Path path, Manifest manifest);

  static std::unique_ptr<Checkpoint> hold_bundle(Store& store, const Path& path, bool anchors);
  bool hold_files(Extent extent = Extent::kAll);
  bool hold_rest();
  void hold_attachment(const std::string& path);
  void hold_each(const FileRecords& files);
  std::vector<FileRecord> all_data_files() const;
  Names check_share_of(const std::vector<FileRecord>& records, int share, int shares,
                       const OnChunk& on_chunk, bool are_attached = false);
  std::vector<const FileRecord*> own_files(int rank) const;
  void add_headers(const std::vector<const FileRecord*>& records, PieceTable& table) const;
  std::vector<Header> read_headers(const std::vector<const FileRecord*>& records) const;
  std::unique_ptr<PieceTable> read_shared(Extent extent) const;
  // Also fills the index, which the result borrows.
  std::unique_ptr<PieceTable> read_own(int rank, Index& index) const;
  void check_tilings(const PieceTable& shared) const;
  // With the tensor as that table has it.
  std::pair<const PieceTable*, const TensorInfo*> table_of(const TensorInfo& tensor) const;
  FileRecords find_files(const std::vector<WantedBox>& reads) const;
  void read_headers_of(const std::vector<WantedBox>& reads);
  // Calls `visit` with the file, the piece and the box that each piece shares with it.
  template <typename Visit>
  void for_pieces_in(const TensorInfo& tensor, const Box& box, const Visit& visit) const;
  InputFile& input(const FileRecord& file);
  std::unique_ptr<InputFile> open_input(const FileRecord& file);

  Files& files_;
  const Path path_;
  const Manifest manifest_;
  bool is_read_by_range_ = false;
  std::shared_ptr<void> lease_;
  std::unique_ptr<Files> snapshot_;
  std::unique_ptr<HeldFiles> held_;
  bool holds_all_ = false;
  std::uint64_t stamp_ = 0;
  std::uint64_t arrived_ns_ = 0;  // the one time that no copy keeps
  std::map<std::optional<int>, std::vector<const FileRecord*>> files_of_rank_;

  mutable std::vector<FileRecord> joint_files_;

  Index index_;
  std::optional<TensorsByName> by_name_;
  Index own_index_;
  bool prefers_own_ = false;
  std::unique_ptr<PieceTable> shared_;
  std::unique_ptr<PieceTable> own_;
  std::optional<FileIndex> file_index_;  // if headers are read as needed
  FileRecords with_headers_read_;
  std::optional<Fetcher> fetcher_;
  std::map<const FileRecord*, ChunkSums> sums_;  // that have been fetched
  std::map<const FileRecord*, std::unique_ptr<InputFile>> inputs_;
};

}  // namespace shardkeep
