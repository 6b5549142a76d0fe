#include "store/export.h"

#include <algorithm>

#include "state/copy.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kScratchElements = 1 << 20;

std::vector<Header> divide(const ExportFolder& folder, std::uint64_t max_file_bytes) {
  // Where safetensors' own save_model notes the keys that it leaves out.
  std::vector<Header> headers{{.metadata = folder.ties}};
  std::uint64_t bytes = 0;
  for (const auto& [info, source] : folder.tensors) {
    StoredPiece piece{info.name, info.dtype, Box::whole(info.shape)};
    if (bytes > 0 && bytes + piece.bytes() > max_file_bytes) {
      headers.emplace_back();
      bytes = 0;
    }
    bytes += piece.bytes();
    headers.back().pieces.push_back(std::move(piece));
  }
  return headers;
}

}  // namespace

Export::Export(FileSystem& files, const Path& directory, const ExportPlan& plan,
               std::uint64_t max_file_bytes)
    : directory_(directory) {
  for (const ExportFolder& folder : plan) check_replaceable(files, directory, folder);
  // The folder that is loaded by default shows last.
  for (auto folder = plan.rbegin(); folder != plan.rend(); ++folder) {
    stage(*folder, folders_.emplace_back(files, directory, *folder), max_file_bytes);
  }
}

void Export::stage(const ExportFolder& folder, StagedFolder& staged, std::uint64_t max_file_bytes) {
  std::map<std::string_view, const std::string*> sources;
  for (const auto& [info, source] : folder.tensors) sources[info.name] = &source;
  std::vector<Header> headers = divide(folder, max_file_bytes);
  for (std::size_t i = 0; i < headers.size(); ++i) {
    std::vector<StoredPiece>& pieces = headers[i].pieces;
    std::stable_sort(pieces.begin(), pieces.end(),
                     [](const auto& a, const auto& b) { return a.dtype.bytes > b.dtype.bytes; });
    const std::string bytes = encode_header(headers[i]);
    OutputFile& output = *outputs_.emplace_back(staged.add_weights(pieces, headers.size()));
    output.write(0, bytes.data(), bytes.size());
    for (const StoredPiece& piece : pieces) {
      places_[*sources.at(piece.name)].push_back({&output, piece});
    }
  }
}

void Export::put(const std::string& source, const View& piece) {
  const auto places = places_.find(source);
  if (places == places_.end()) return;
  if (piece.device != nullptr) return put(source, OnHost(piece).view());
  if (piece.is_packed()) {
    for (const Place& place : places->second) write_packed(place, piece);
    return;
  }
  const std::int64_t volume = piece.box.volume();
  std::vector<std::byte> scratch(std::min(volume, kScratchElements) * piece.element_bytes);
  for (std::int64_t done = 0; done < volume; done += kScratchElements) {
    for (Box& box : cut_flat_range(piece.box, done, std::min(kScratchElements, volume - done))) {
      const View packed = View::packed(scratch.data(), std::move(box), piece.element_bytes);
      copy_shared(piece, packed);
      put(source, packed);
    }
  }
}

void Export::write_packed(const Place& place, const View& piece) {
  const Shape strides = row_major_strides(place.whole.box.sizes);
  if (View{nullptr, piece.box, strides, piece.element_bytes}.is_packed()) {
    const std::int64_t skipped = std::inner_product(strides.begin(), strides.end(),
                                                    piece.box.offsets.begin(), std::int64_t{0});
    return place.file->write(place.whole.offset + skipped * piece.element_bytes, piece.data,
                             piece.bytes());
  }
  // Not one run in the file, so take it slice by slice along its outermost long dimension.
  std::size_t along = 0;
  while (piece.box.sizes[along] == 1) ++along;
  Box slice = piece.box;
  slice.sizes[along] = 1;
  for (std::int64_t i = 0; i < piece.box.sizes[along]; ++i, ++slice.offsets[along]) {
    write_packed(place, piece.part(slice));
  }
}

Names Export::publish() {
  for (const auto& output : outputs_) output->finish();
  Names paths;
  for (StagedFolder& folder : folders_) {
    for (const Path& path : folder.publish()) paths.push_back(path.lexically_relative(directory_));
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

}  // namespace shardkeep
