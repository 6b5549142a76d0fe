#include "reading/checkpoint.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/thread.h"
#include "format/data_files.h"
#include "io/url.h"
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
  is_read_by_range_ = is_url(path_);
  for (const JointFile& file : manifest_.joint) {
    of_sums.insert(file.chunks);
    is_read_by_range_ = is_read_by_range_ && !file.chunks.empty();
  }
  for (const FileRecord& file : manifest_.files) {
    if (of_sums.contains(file.name)) continue;
    files_of_rank_[file.rank].push_back(&file);
    is_read_by_range_ = is_read_by_range_ && !file.chunks.empty();
  }
}

std::string Checkpoint::place_of(const Attachment& file) const {
  const std::string pending = pending_name(manifest_.id) + '/' + file.path;
  return find_listed(files(), path_, pending) ? pending : file.path;
}

const std::vector<FileRecord>& Checkpoint::joint_files() const {
  for (std::size_t i = joint_files_.size(); i < manifest_.joint.size(); ++i) {
    const Attachment& file =
        *std::ranges::find(manifest_.attached, manifest_.joint[i].path, &Attachment::path);
    joint_files_.push_back(
        {place_of(file), file.bytes, file.checksum, std::nullopt, manifest_.joint[i].chunks});
  }
  return joint_files_;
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
  // A joint file may not be in its place yet.
  for (std::size_t i = 0; i < joint_files_.size(); ++i) {
    auto of_it = all.extract(manifest_.joint[i].path);
    if (of_it) all[joint_files_[i].name] = std::move(of_it.mapped());
  }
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

  for (const FileRecord& file : joint_files()) needed.push_back(&file);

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
