#include "reading/file_index.h"

namespace shardkeep {

FileIndex::FileIndex(const Manifest& manifest)
    : manifest_(manifest), tilings_(manifest.index.tensors.size()) {
  for (const Tiling& tiling : manifest.tilings) {
    for (const std::uint32_t tensor : tiling.tensors) tilings_[tensor] = &tiling;
  }
  for (const FileRecord& file : manifest.files) {
    const auto writer = file.rank ? std::nullopt : split_data_file_name(file.name);
    if (writer) files_.emplace_hint(files_.end(), *writer, &file);
  }
}

void FileIndex::find(const TensorInfo& tensor, const Box& box, FileRecords& files) const {
  const Tiling* tiling = tilings_[&tensor - manifest_.index.tensors.data()];
  if (tiling == nullptr) return;
  for (const PieceRun& run : tiling->runs) {
    auto [piece, end] = run.find(box);
    // Pieces of one rank are in one file.
    if (run.rank_step == 0) end = std::min(end, piece + 1);
    for (; piece < end; ++piece) {
      const int rank = static_cast<int>(run.rank + piece * run.rank_step);
      const auto file = files_.find({rank, run.part});
      if (file == files_.end()) {
        throw Error(SK_ERROR_DAMAGED, "for {}, no file {} of rank {} is listed", tensor.name,
                    run.part, rank);
      }
      files.insert(file->second);
    }
  }
}

}  // namespace shardkeep
