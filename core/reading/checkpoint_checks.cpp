// Verifying a checkpoint's files against its manifest.
#include <algorithm>

#include "format/data_files.h"
#include "format/file_check.h"
#include "reading/checkpoint.h"
#include "reading/shares.h"

namespace shardkeep {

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

Names Checkpoint::check_files(int share, int shares, const OnChunk& on_chunk) {
  return check_share_of(all_data_files(), share, shares, on_chunk);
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

}  // namespace shardkeep
