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
#include "reading/verified_input.h"
#include "state/copy.h"
#include "state/coverage.h"

namespace shardkeep {
namespace {

constexpr std::size_t kMaxOpenFiles = 8;
// The checksums of all chunks then add under 1% to a rank's share, and need not wait for its plan.
constexpr int kMostRanksForAllSums = 16;

Index decode_own_index(const std::string& text) {
  try {
    return parse_json(text, SK_ERROR_DAMAGED).get<Index>();
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_DAMAGED, "its {} is malformed ({})", kOwnIndexKey, error.what());
  }
}

// Deals the largest files first, each to the share that has the fewest bytes.
template <typename Record, typename Check>
Names check_share(const std::vector<Record>& records, int share, int shares, const Check& check) {
  std::vector<const Record*> by_size;
  by_size.reserve(records.size());
  for (const Record& file : records) by_size.push_back(&file);
  std::stable_sort(by_size.begin(), by_size.end(),
                   [](const auto* a, const auto* b) { return a->bytes > b->bytes; });
  Names problems;
  std::vector<std::uint64_t> loads(static_cast<std::size_t>(shares));
  for (const Record* file : by_size) {
    const auto lightest = std::min_element(loads.begin(), loads.end());
    *lightest += file->bytes;
    if (lightest - loads.begin() != share) continue;
    if (auto problem = check(*file)) problems.push_back(std::move(*problem));
  }
  return problems;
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

std::unique_ptr<Checkpoint> Checkpoint::hold(Store& store, const Path& path, bool anchors) {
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
  checkpoint->hold_files();
  // Otherwise a file that is missing, or has a hook's name, would say nothing of this checkpoint.
  if (!checkpoint->is_current()) throw taken_away(path);
  if (anchors) checkpoint->held_->anchor(store);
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

// Returns whether it has found every data file.
bool Checkpoint::hold_files() {
  held_ = std::make_unique<HeldFiles>(snapshot_ ? *snapshot_ : files_, path_,
                                      manifest_.files.size() + manifest_.attached.size() + 1);
  held_->hold(kManifestName);
  bool has_all = true;
  for (const FileRecord& file : manifest_.files) has_all = held_->hold(file.name) && has_all;
  // In the order in which a commit moves them.
  for (const Attachment& file : manifest_.attached) {
    if (!file.is_regular() || held_->hold(pending_name(manifest_.id) + '/' + file.path)) continue;
    held_->hold(file.path);
  }
  return has_all;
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

Names Checkpoint::check_files(int share, int shares, const OnChunk& on_chunk) const {
  return check_share_of(all_data_files(), share, shares, on_chunk);
}

Names Checkpoint::check_files_of(const std::vector<WantedBox>& reads,
                                 std::optional<int> rank) const {
  std::set<std::string_view> touched;
  for (const auto& [tensor, destination] : reads) {
    for (const auto& [file, piece] : pieces_.at(tensor->name)) {
      if (intersect(piece.box, destination.box).volume() > 0) touched.insert(file->name);
    }
  }
  std::vector<FileRecord> records = all_data_files();
  std::erase_if(records, [&](const FileRecord& file) {
    return !touched.contains(file.name) && !(rank && file.rank == rank);
  });
  return check_share_of(records, 0, 1, {});
}

Names Checkpoint::check_share_of(const std::vector<FileRecord>& records, int share, int shares,
                                 const OnChunk& on_chunk) const {
  Names problems = check_share(records, share, shares, [&](const FileRecord& file) {
    return find_damage(files(), path_, {file.name, file.bytes, file.checksum}, on_chunk);
  });
  if (!problems.empty()) check_unchanged();
  return problems;
}

Names Checkpoint::check_attachments(int share, int shares, const OnChunk& on_chunk) const {
  std::vector<Attachment> others = manifest_.attached;
  std::erase_if(others, [&](const Attachment& file) {
    return !file.is_regular() ||
           std::ranges::count(manifest_.joint, file.path, &JointFile::path) > 0;
  });
  const auto check = [&](const Attachment& file) {
    return find_damage(files(), path_, {place_of(file), file.bytes, file.checksum}, on_chunk);
  };
  Names problems = check_share(others, share, shares, check);
  if (!problems.empty()) check_unchanged();
  return problems;
}

Names Checkpoint::verify() {
  Names problems = check_files(0, 1);
  const bool has_sound_data = problems.empty();
  for (std::string& problem : check_attachments(0, 1)) problems.push_back(std::move(problem));
  if (!has_sound_data) return problems;
  for (const auto& [rank, files] : files_of_rank_) {
    try {
      read_part(rank);
    } catch (const Error& error) {
      if (error.code() != SK_ERROR_DAMAGED) throw;
      problems.emplace_back(error.what());
    }
  }
  return problems;
}

Checkpoint::Part Checkpoint::read_part(std::optional<int> rank) const {
  Part part;
  if (!rank) part.index = manifest_.index;
  const std::string prefix = rank ? own_prefix(*rank) : "";
  const auto records = files_of_rank_.find(rank);
  if (records == files_of_rank_.end()) return part;
  std::vector<Header> headers = read_headers(records->second);
  for (std::size_t i = 0; i < headers.size(); ++i) {
    const FileRecord& file = *records->second[i];
    Header header = std::move(headers[i]);
    try {
      if (rank && header.metadata.contains(kOwnIndexKey)) {
        part.index = decode_own_index(header.metadata[kOwnIndexKey]);
      }
      for (StoredPiece& piece : header.pieces) {
        if (piece.name.starts_with(prefix)) piece.name.erase(0, prefix.size());
        part.pieces[piece.name].push_back({&file, piece});
      }
    } catch (const Error& error) {
      throw error.within(file.name);
    }
  }

  const TensorsByName declared(part.index, SK_ERROR_DAMAGED);
  for (std::size_t i = 0; !rank && i < manifest_.joint.size(); ++i) {
    const JointFile& file = manifest_.joint[i];
    for (const JointFile::Range& range : file.ranges) {
      const TensorInfo* tensor = declared.find(range.tensor);
      if (tensor == nullptr) {
        throw Error(SK_ERROR_DAMAGED, "{} has {}, which is not declared", file.path, range.tensor);
      }
      for (StoredPiece& piece : pieces_in(file, range, *tensor)) {
        part.pieces[range.tensor].push_back({&joint_files()[i], std::move(piece)});
      }
    }
  }
  for (const auto& [name, pieces] : part.pieces) {
    const TensorInfo* tensor = declared.find(name);
    for (const Located& located : pieces) {
      if (tensor != nullptr && tensor->name == name && tensor->dtype == located.piece.dtype)
        continue;
      throw Error(SK_ERROR_DAMAGED, "{} has {} as {}, which is not declared", located.file->name,
                  name, located.piece.dtype.name);
    }
  }
  for (const TensorInfo& tensor : part.index.tensors) {
    std::vector<OwnedBox> boxes;
    for (const Located& located : part.pieces[tensor.name]) {
      boxes.push_back({located.piece.box, located.file->name});
    }
    if (auto fault = find_coverage_fault(tensor.shape, element_count(tensor.shape), boxes)) {
      throw Error(SK_ERROR_DAMAGED, "for {}, {}", tensor.name, *fault);
    }
  }
  return part;
}

void Checkpoint::open(std::optional<int> rank, bool prefer_own) {
  Part whole;
  Part own;
  std::vector<std::function<void()>> reads{[&] { whole = read_part(std::nullopt); }};
  if (rank) reads.emplace_back([&] { own = read_part(rank); });
  if (rank && is_read_by_range_ && manifest_.ranks <= kMostRanksForAllSums) {
    reads.emplace_back([&] {
      std::vector<const FileRecord*> all = files_of_rank_.at(std::nullopt);
      if (const auto its = files_of_rank_.find(rank); its != files_of_rank_.end()) {
        all.insert(all.end(), its->second.begin(), its->second.end());
      }
      fetch_sums(all);
    });
  }
  share_out(reads, is_read_by_range_ ? reads.size() - 1 : 0, [](const auto& read) { read(); });
  if (rank) {
    whole.index.merge(own.index, prefer_own);
    if (prefer_own) std::swap(whole.pieces, own.pieces);
    whole.pieces.merge(own.pieces);
  }
  index_ = std::move(whole.index);
  pieces_ = std::move(whole.pieces);
  by_name_.emplace(index_, SK_ERROR_DAMAGED);
}

void Checkpoint::read(const TensorInfo& tensor, const View& destination) {
  if (destination.device != nullptr) {
    return fill_view(destination, [&](const View& part) { read(tensor, part); });
  }
  for (const Located& source : pieces_.at(tensor.name)) {
    const Box shared = intersect(source.piece.box, destination.box);
    if (shared.volume() > 0)
      read_piece(input(*source.file), source.piece, destination.part(shared));
  }
}

std::vector<WantedBox> Checkpoint::expect(std::vector<WantedBox> reads, const Fetcher::Room& room,
                                          const Fetcher::OnWait& on_wait) {
  if (!is_read_by_range_) return reads;
  using Range = std::pair<std::uint64_t, std::uint64_t>;
  std::map<const FileRecord*, std::multimap<Range, WantedBox>> by_file;
  for (const auto& [tensor, destination] : reads) {
    for (const auto& [file, piece] : pieces_.at(tensor->name)) {
      const Box shared = intersect(piece.box, destination.box);
      if (shared.volume() == 0) continue;
      by_file[file].emplace(range_of(piece, shared), WantedBox{tensor, destination.part(shared)});
    }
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
