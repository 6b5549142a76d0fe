#include "reading/checkpoint.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/thread.h"
#include "format/bundle.h"
#include "format/data_files.h"
#include "format/file_check.h"
#include "io/url.h"
#include "reading/shares.h"
#include "reading/verified_input.h"
#include "state/copy.h"

namespace shardkeep {
namespace {

constexpr std::size_t kMaxOpenFiles = 8;
// All headers and the checksums of all chunks then add little to a rank's share of a checkpoint in
// a bucket, and need not wait for its plan.
constexpr int kMostRanksForAllSums = 16;

Index decode_own_index(const std::string& text) {
  try {
    Index index;
    JsonCursor json(text);
    json.object([&](std::string_view key) {
      if (!read_index_member(json, key, index)) json.value();
    });
    json.end();
    return index;
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_DAMAGED, "its {} is malformed ({})", kOwnIndexKey, error.what());
  }
}

void check_whole(const PieceTable& table) {
  for (const TensorInfo& tensor : table.index().tensors)
    table.check_coverage(tensor, Box::whole(tensor.shape));
}

void for_each_at_once(std::size_t count, const std::function<void(std::size_t)>& action) {
  std::vector<std::size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  share_out(numbers, std::clamp<std::size_t>(count, 1, kParallelRequests) - 1, action);
}

}  // namespace

Checkpoint::Checkpoint(Files& files, Path path, Manifest manifest)
    : files_(files), path_(std::move(path)), manifest_(std::move(manifest)) {
  files_of_rank_.try_emplace(std::nullopt);
  std::set<std::string_view> of_sums;
  for (const FileRecord& file : manifest_.files) of_sums.insert(file.chunks);
  is_read_by_range_ = is_url(path_) && manifest_.joint.empty();
  for (const FileRecord& file : manifest_.files) {
    if (of_sums.contains(file.name)) continue;
    files_of_rank_[file.rank].push_back(&file);
    is_read_by_range_ = is_read_by_range_ && !file.chunks.empty();
  }
}

std::unique_ptr<Checkpoint> Checkpoint::hold(Store& store, const Path& path, bool anchors,
                                             Extent extent) {
  Files& files = store.files();
  // It costs two requests, so a reader that is quick enough takes none.
  std::shared_ptr<void> lease = anchors && has_been_overtaken() ? store.lease(path) : nullptr;
  // In a bucket, one request then tells of all its files.
  std::unique_ptr<Files> listed = is_url(path) ? store.snapshot(path, false) : nullptr;
  Files& first = listed ? *listed : files;
  const std::optional<FileStatus> before = first.status(path / kManifestName);
  std::unique_ptr<Checkpoint> checkpoint = before ? nullptr : hold_bundle(store, path, anchors);
  if (checkpoint) return checkpoint;
  try {
    checkpoint.reset(new Checkpoint(files, path, read_manifest(first, path)));
  } catch (const Error&) {
    const bool is_gone = !before && !Catalog(files).look_at(path);
    if (is_gone || files.status(path / kManifestName) != before) throw taken_away(path);
    throw;
  }
  checkpoint->arrived_ns_ = before.value_or(FileStatus()).changed_ns;
  checkpoint->lease_ = std::move(lease);
  checkpoint->snapshot_ = std::move(listed);
  // Data files have its id in their names, so they cannot be another's.
  if (checkpoint->snapshot_ && checkpoint->manifest_.attached.empty() && checkpoint->hold_files()) {
    return checkpoint;
  }
  checkpoint->held_.reset();
  checkpoint->snapshot_ = store.snapshot(path, true);
  checkpoint->hold_files(is_url(path) ? Extent::kAll : extent);
  // Otherwise a file that is missing, or has a hook's name, would say nothing of this checkpoint.
  if (!checkpoint->is_current()) throw taken_away(path);
  if (!anchors) return checkpoint;
  if (!checkpoint->holds_all_ && !checkpoint->held_->open(path / kManifestName)->outlasts_removal())
    checkpoint->hold_all();
  checkpoint->held_->anchor(store);
  return checkpoint;
}

// Null if that is none.
std::unique_ptr<Checkpoint> Checkpoint::hold_bundle(Store& store, const Path& path, bool anchors) {
  std::unique_ptr<Bundle> bundle = Bundle::find(store.files(), path);
  if (!bundle) return nullptr;
  std::unique_ptr<Checkpoint> checkpoint(
      new Checkpoint(store.files(), path, read_manifest(*bundle, path)));
  checkpoint->arrived_ns_ = bundle->status(path / kManifestName).value_or(FileStatus()).changed_ns;
  const std::array whole{&bundle->whole()};
  checkpoint->snapshot_ = std::move(bundle);
  checkpoint->hold_files();
  if (anchors) checkpoint->held_->keep(store.anchor(path, whole));
  return checkpoint;
}

// Returns whether it has found every data file that it has looked for.
bool Checkpoint::hold_files(Extent extent) {
  held_ = std::make_unique<HeldFiles>(snapshot_ ? *snapshot_ : files_, path_);
  held_->make_room(manifest_.joint.size() + 1);
  held_->hold(kManifestName);
  // These have pieces of every rank.
  for (const JointFile& file : manifest_.joint) hold_attachment(file.path);
  const bool has_all = extent == Extent::kAsNeeded || hold_rest();
  Checksum sum;
  for (const auto& [name, stamp] : held_->stamps()) sum.add(&stamp, sizeof stamp);
  stamp_ = sum.value();
  return has_all;
}

bool Checkpoint::hold_rest() {
  holds_all_ = true;
  held_->make_room(manifest_.files.size() + manifest_.attached.size());
  bool has_all = true;
  for (const FileRecord& file : manifest_.files) has_all = held_->hold(file.name) && has_all;
  for (const Attachment& file : manifest_.attached) {
    if (file.is_regular()) hold_attachment(file.path);
  }
  return has_all;
}

// In the order in which a commit moves it.
void Checkpoint::hold_attachment(const std::string& path) {
  if (!held_->hold(pending_name(manifest_.id) + '/' + path)) held_->hold(path);
}

void Checkpoint::hold_all() {
  if (!held_ || holds_all_) return;
  hold_rest();
  if (!is_current()) throw taken_away(path_);
}

// Some rank has verified them.
void Checkpoint::hold_each(const FileRecords& files) {
  if (!held_ || holds_all_) return;
  held_->make_room(files.size());
  for (const FileRecord* file : files) {
    if (held_->hold(file->name)) continue;
    if (files_.status(path_ / file->name)) files_.open(path_ / file->name);  // which says why
    throw taken_away(path_);
  }
}

HeldFiles::Stamps Checkpoint::hold_files_of(const std::vector<WantedBox>& reads) {
  if (!held_ || is_url(path_)) return {};
  hold_each(find_files(reads));
  HeldFiles::Stamps stamps = held_->stamps();
  for (auto& [name, its] : stamps) name ^= stamp();  // another copy has other files
  return stamps;
}

bool Checkpoint::is_current() const { return find_commit(files_, path_, manifest_.id).has_value(); }

void Checkpoint::check_unchanged() const {
  if (held_) held_->check_unchanged();
}

void Checkpoint::check_present() const {
  if (held_) held_->check_present();
}

std::string Checkpoint::place_of(const Attachment& file) const {
  const std::string pending = pending_name(manifest_.id) + '/' + file.path;
  return find_listed(files(), path_, pending) ? pending : file.path;
}

const std::vector<FileRecord>& Checkpoint::joint_files() const {
  for (std::size_t i = joint_files_.size(); i < manifest_.joint.size(); ++i) {
    const Attachment& file =
        *std::ranges::find(manifest_.attached, manifest_.joint[i].path, &Attachment::path);
    joint_files_.push_back({place_of(file), file.bytes, file.checksum});
  }
  return joint_files_;
}

std::vector<FileRecord> Checkpoint::all_data_files() const {
  std::vector<FileRecord> records = manifest_.files;
  std::ranges::copy(joint_files(), std::back_inserter(records));
  return records;
}

Names Checkpoint::check_sizes(bool with_attachments) const {
  Names problems;
  const auto check = [&](const std::string& name, std::uint64_t bytes) {
    if (auto problem = find_wrong_size(files(), path_, name, bytes)) problems.push_back(*problem);
  };
  for (const FileRecord& file : all_data_files()) check(file.name, file.bytes);
  for (const Attachment& file : manifest_.attached) {
    if (with_attachments && file.is_regular()) check(place_of(file), file.bytes);
  }
  return problems;
}

std::vector<ChunkSums> Checkpoint::fetch_sums(const std::vector<const FileRecord*>& files) {
  std::set<std::string_view> names;
  for (const FileRecord* file : files) {
    if (!sums_.contains(file)) names.insert(file->chunks);
  }
  std::vector<const FileRecord*> holders;
  for (const FileRecord& file : manifest_.files) {
    if (names.contains(file.name)) holders.push_back(&file);
  }
  Metadata all;
  for (Header& header : read_headers(holders)) all.merge(header.metadata);
  std::vector<ChunkSums> sums;
  sums.reserve(files.size());
  for (const FileRecord* file : files) {
    if (!sums_.contains(file)) sums_[file] = decode_sums(all, *file);
    sums.push_back(sums_.at(file));
  }
  return sums;
}

std::vector<Header> Checkpoint::read_headers(const std::vector<const FileRecord*>& records) const {
  std::vector<Header> headers(records.size());
  if (is_read_by_range_) {
    for_each_at_once(records.size(), [&](std::size_t i) {
      headers[i] = fetch_header(*files().open(path_ / records[i]->name), *records[i]);
    });
    return headers;
  }
  for (std::size_t i = 0; i < records.size(); ++i) {
    try {
      headers[i] = read_header(*files().open(path_ / records[i]->name));
    } catch (const Error& error) {
      throw error.within(records[i]->name);
    }
  }
  return headers;
}

Names Checkpoint::check_files(int share, int shares, const OnChunk& on_chunk) {
  return check_share_of(all_data_files(), share, shares, on_chunk);
}

Names Checkpoint::check_files_of(const std::vector<WantedBox>& reads, std::optional<int> rank) {
  read_headers_of(reads);
  std::set<std::string_view> touched;
  for (const auto& [tensor, destination] : reads) {
    for_pieces_in(*tensor, destination.box, [&](const FileRecord& file, const auto&, const auto&) {
      touched.insert(file.name);
    });
  }
  std::vector<FileRecord> records = all_data_files();
  std::erase_if(records, [&](const FileRecord& file) {
    return !touched.contains(file.name) && !(rank && file.rank == rank);
  });
  return check_share_of(records, 0, 1, {});
}

Names Checkpoint::check_attachments(int share, int shares, const OnChunk& on_chunk) {
  std::vector<FileRecord> others;
  for (const Attachment& file : manifest_.attached) {
    if (!file.is_regular() || std::ranges::count(manifest_.joint, file.path, &JointFile::path) > 0)
      continue;
    others.push_back({file.path, file.bytes, file.checksum});
  }
  return check_share_of(others, share, shares, on_chunk, true);
}

Names Checkpoint::check_share_of(const std::vector<FileRecord>& records, int share, int shares,
                                 const OnChunk& on_chunk, bool are_attached) {
  const std::vector<int> dealt = deal_files(records, manifest_.ranks, shares);
  std::vector<FileRecord> own;
  for (std::size_t i = 0; i < records.size(); ++i) {
    if (dealt[i] == share) own.push_back(records[i]);
  }
  const bool holds_more = held_ && !holds_all_ && !own.empty();
  if (holds_more) held_->make_room(own.size());
  for (FileRecord& file : own) {
    if (holds_more) are_attached ? hold_attachment(file.name) : void(held_->hold(file.name));
    if (are_attached) file.name = place_of({file.name});
  }
  Names problems;
  for (const FileRecord& file : own) {
    auto problem = find_damage(files(), path_, {file.name, file.bytes, file.checksum}, on_chunk);
    if (problem) problems.push_back(std::move(*problem));
  }
  if (problems.empty()) return problems;
  check_unchanged();
  if (holds_more && !is_current()) throw taken_away(path_);
  return problems;
}

Names Checkpoint::verify() {
  Names problems = check_files(0, 1);
  const bool has_sound_data = problems.empty();
  for (std::string& problem : check_attachments(0, 1)) problems.push_back(std::move(problem));
  if (!has_sound_data) return problems;
  for (const auto& [rank, files] : files_of_rank_) {
    try {
      Index index;
      rank ? void(read_own(*rank, index)) : check_tilings(*read_shared(Extent::kAll));
    } catch (const Error& error) {
      if (error.code() != SK_ERROR_DAMAGED) throw;
      problems.emplace_back(error.what());
    }
  }
  return problems;
}

void Checkpoint::check_tilings(const PieceTable& shared) const {
  if (manifest_.tilings.empty()) return;
  const FileIndex index(manifest_);
  for (const TensorInfo& tensor : manifest_.index.tensors) {
    for (const auto& [file, piece] : shared.pieces_of(tensor)) {
      FileRecords found;
      index.find(tensor, piece.box, found);
      if (found.contains(file) || piece.bytes() == 0 || !is_data_file_name(file->name)) continue;
      throw Error(SK_ERROR_DAMAGED, "the tilings do not say that {} has a piece of {}", file->name,
                  tensor.name);
    }
  }
}

std::unique_ptr<PieceTable> Checkpoint::read_shared(Extent extent) const {
  auto table = std::make_unique<PieceTable>(manifest_.index);
  for (std::size_t i = 0; i < manifest_.joint.size(); ++i) {
    const JointFile& file = manifest_.joint[i];
    for (const JointFile::Range& range : file.ranges) {
      const TensorInfo* tensor = table->find(range.tensor);
      if (tensor == nullptr || tensor->name != range.tensor) {
        throw Error(SK_ERROR_DAMAGED, "{} has {}, which is not declared", file.path, range.tensor);
      }
      for (StoredPiece& piece : pieces_in(file, range, *tensor))
        table->add(joint_files()[i], std::move(piece));
    }
  }
  if (extent == Extent::kAsNeeded) return table;
  add_headers(files_of_rank_.at(std::nullopt), *table);
  check_whole(*table);
  return table;
}

void Checkpoint::add_headers(const std::vector<const FileRecord*>& records,
                             PieceTable& table) const {
  std::vector<Header> headers = read_headers(records);
  for (std::size_t i = 0; i < headers.size(); ++i) {
    for (StoredPiece& piece : std::exchange(headers[i], {}).pieces)
      table.add(*records[i], std::move(piece));
  }
}

std::unique_ptr<PieceTable> Checkpoint::read_own(int rank, Index& index) const {
  const std::vector<const FileRecord*> records = own_files(rank);
  std::vector<Header> headers = read_headers(records);
  index = {};
  for (std::size_t i = 0; i < headers.size(); ++i) {
    try {
      const auto text = headers[i].metadata.find(kOwnIndexKey);
      if (text != headers[i].metadata.end()) index = decode_own_index(text->second);
    } catch (const Error& error) {
      throw error.within(records[i]->name);
    }
  }
  auto table = std::make_unique<PieceTable>(index);
  const std::string prefix = own_prefix(rank);
  for (std::size_t i = 0; i < headers.size(); ++i) {
    for (StoredPiece& piece : headers[i].pieces) {
      if (piece.name.starts_with(prefix)) piece.name.erase(0, prefix.size());
      table->add(*records[i], std::move(piece));
    }
  }
  check_whole(*table);
  return table;
}

std::vector<const FileRecord*> Checkpoint::own_files(int rank) const {
  const auto records = files_of_rank_.find(rank);
  return records != files_of_rank_.end() ? records->second : std::vector<const FileRecord*>();
}

void Checkpoint::open(std::optional<int> rank, bool prefer_own, Extent extent) {
  const bool fetches_all = rank && is_read_by_range_ && manifest_.ranks <= kMostRanksForAllSums;
  if (manifest_.tilings.empty() || fetches_all) extent = Extent::kAll;
  std::vector<const FileRecord*> needed =
      rank ? own_files(*rank) : std::vector<const FileRecord*>();
  if (extent == Extent::kAll)
    std::ranges::copy(files_of_rank_.at(std::nullopt), std::back_inserter(needed));
  hold_each({needed.begin(), needed.end()});

  own_.reset();
  std::vector<std::function<void()>> reads{[&] { shared_ = read_shared(extent); }};
  if (rank) reads.emplace_back([&] { own_ = read_own(*rank, own_index_); });
  if (fetches_all) reads.emplace_back([&] { fetch_sums(needed); });
  share_out(reads, is_read_by_range_ ? reads.size() - 1 : 0, [](const auto& read) { read(); });
  prefers_own_ = prefer_own;
  with_headers_read_.clear();
  file_index_.reset();
  if (extent == Extent::kAsNeeded) file_index_.emplace(manifest_);
  index_ = manifest_.index;
  if (own_) index_.merge(own_index_, prefer_own);
  by_name_.emplace(index_, SK_ERROR_DAMAGED);
}

std::pair<const PieceTable*, const TensorInfo*> Checkpoint::table_of(
    const TensorInfo& tensor) const {
  const TensorInfo* own = own_ ? own_->find(tensor.name) : nullptr;
  const TensorInfo* shared = own != nullptr && prefers_own_ ? nullptr : shared_->find(tensor.name);
  if (own == nullptr && shared == nullptr)
    throw Error(SK_ERROR_INTERNAL, "it has no {}", tensor.name);
  return shared != nullptr ? std::pair(shared_.get(), shared) : std::pair(own_.get(), own);
}

template <typename Visit>
void Checkpoint::for_pieces_in(const TensorInfo& tensor, const Box& box, const Visit& visit) const {
  const auto [table, stored] = table_of(tensor);
  for (const auto& [file, piece] : table->pieces_of(*stored)) {
    const Box shared = intersect(piece.box, box);
    if (shared.volume() > 0) visit(*file, piece, shared);
  }
}

// Of those that `open` has left out.
FileRecords Checkpoint::find_files(const std::vector<WantedBox>& reads) const {
  FileRecords files;
  for (const auto& [tensor, destination] :
       file_index_ ? std::span(reads) : std::span<const WantedBox>()) {
    const auto [table, stored] = table_of(*tensor);
    if (table == shared_.get()) file_index_->find(*stored, destination.box, files);
  }
  return files;
}

void Checkpoint::read_headers_of(const std::vector<WantedBox>& reads) {
  if (!file_index_) return;
  const FileRecords needed = find_files(reads);
  hold_each(needed);
  std::vector<const FileRecord*> unread;
  std::ranges::copy_if(needed, std::back_inserter(unread), [&](const FileRecord* file) {
    return with_headers_read_.insert(file).second;
  });
  add_headers(unread, *shared_);
  for (const auto& [tensor, destination] : reads) {
    const auto [table, stored] = table_of(*tensor);
    table->check_coverage(*stored, destination.box);
  }
}

void Checkpoint::read(const TensorInfo& tensor, const View& destination) {
  if (destination.device != nullptr) {
    return fill_view(destination, [&](const View& part) { read(tensor, part); });
  }
  for_pieces_in(tensor, destination.box,
                [&](const FileRecord& file, const StoredPiece& piece, const Box& shared) {
                  read_piece(input(file), piece, destination.part(shared));
                });
}

std::vector<WantedBox> Checkpoint::expect(std::vector<WantedBox> reads, const Fetcher::Room& room,
                                          const Fetcher::OnWait& on_wait) {
  read_headers_of(reads);
  if (!is_read_by_range_) return reads;
  using Range = std::pair<std::uint64_t, std::uint64_t>;
  std::map<const FileRecord*, std::multimap<Range, WantedBox>> by_file;
  for (const WantedBox& read : reads) {
    for_pieces_in(*read.tensor, read.destination.box,
                  [&](const FileRecord& file, const StoredPiece& piece, const Box& shared) {
                    by_file[&file].emplace(range_of(piece, shared),
                                           WantedBox{read.tensor, read.destination.part(shared)});
                  });
  }
  std::vector<const FileRecord*> needed;
  needed.reserve(by_file.size());
  for (const auto& [file, boxes] : by_file) needed.push_back(file);
  std::vector<ChunkSums> sums = fetch_sums(needed);
  std::vector<Fetcher::Source> sources;
  reads.clear();
  for (const auto& [file, boxes] : by_file) {
    sources.push_back({file, files().open(path_ / file->name), std::move(sums[sources.size()])});
    for (const auto& [range, box] : boxes) {
      sources.back().ranges.push_back(range);
      reads.push_back(box);
    }
  }
  inputs_.clear();
  fetcher_.emplace(std::move(sources), room, on_wait);
  return reads;
}

InputFile& Checkpoint::input(const FileRecord& file) {
  if (!inputs_.contains(&file)) {
    if (inputs_.size() >= kMaxOpenFiles) inputs_.clear();
    inputs_.emplace(&file, open_input(file));
  }
  return *inputs_.at(&file);
}

std::unique_ptr<InputFile> Checkpoint::open_input(const FileRecord& file) {
  if (fetcher_) return fetcher_->open(file);
  std::unique_ptr<InputFile> input = files().open(path_ / file.name);
  if (!is_read_by_range_) return input;
  fetch_sums({&file});
  return verify_reads(std::move(input), file, sums_.at(&file));
}

}  // namespace shardkeep
