#include "reading/checkpoint.h"

#include <algorithm>

#include "base/error.h"
#include "format/data_files.h"
#include "format/file_check.h"
#include "state/copy.h"
#include "state/coverage.h"

namespace shardkeep {
namespace {

constexpr std::size_t kMaxOpenFiles = 8;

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

}  // namespace

Checkpoint::Checkpoint(Files& files, Path path)
    : files_(files), path_(std::move(path)), manifest_(read_manifest(files, path_)) {
  files_of_rank_.try_emplace(std::nullopt);
  for (const FileRecord& file : manifest_.files) files_of_rank_[file.rank].push_back(&file);
}

std::unique_ptr<Checkpoint> Checkpoint::hold(Store& store, const Path& path, bool anchors) {
  Files& files = store.files();
  const std::optional<FileStatus> before = files.status(path / kManifestName);
  std::unique_ptr<Checkpoint> checkpoint;
  try {
    checkpoint = std::make_unique<Checkpoint>(files, path);
  } catch (const Error&) {
    const bool is_gone = !before && !Catalog(files).look_at(path);
    if (is_gone || files.status(path / kManifestName) != before) throw taken_away(path);
    throw;
  }
  checkpoint->arrived_ns_ = before.value_or(FileStatus()).changed_ns;
  checkpoint->hold_files();
  // Otherwise a file that is missing, or has a hook's name, would say nothing of this checkpoint.
  if (!checkpoint->is_current()) throw taken_away(path);
  if (anchors) checkpoint->held_->anchor(store);
  return checkpoint;
}

void Checkpoint::hold_files() {
  held_ = std::make_unique<HeldFiles>(files_, path_,
                                      manifest_.files.size() + manifest_.attached.size() + 1);
  held_->hold(kManifestName);
  for (const FileRecord& file : manifest_.files) held_->hold(file.name);
  // In the order in which a commit moves them.
  for (const Attachment& file : manifest_.attached) {
    if (!file.is_regular() || held_->hold(pending_name(manifest_.id) + '/' + file.path)) continue;
    held_->hold(file.path);
  }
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

Names Checkpoint::check_files(int share, int shares, const OnChunk& on_chunk) const {
  Names problems = check_share(manifest_.files, share, shares, [&](const FileRecord& file) {
    return find_damage(files(), path_, {file.name, file.bytes, file.checksum}, on_chunk);
  });
  if (!problems.empty()) check_unchanged();
  return problems;
}

Names Checkpoint::check_attachments(int share, int shares, const OnChunk& on_chunk) const {
  const auto check = [&](const Attachment& file) -> std::optional<std::string> {
    if (!file.is_regular()) return std::nullopt;
    return find_damage(files(), path_, {place_of(file), file.bytes, file.checksum}, on_chunk);
  };
  Names problems = check_share(manifest_.attached, share, shares, check);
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
  for (const FileRecord* record : records->second) {
    const FileRecord& file = *record;
    try {
      Header header = read_header(*files().open(path_ / file.name));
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
  Part whole = read_part(std::nullopt);
  if (rank) {
    Part own = read_part(rank);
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

InputFile& Checkpoint::input(const FileRecord& file) {
  if (!inputs_.contains(&file)) {
    if (inputs_.size() >= kMaxOpenFiles) inputs_.clear();
    inputs_.emplace(&file, files().open(path_ / file.name));
  }
  return *inputs_.at(&file);
}

}  // namespace shardkeep
