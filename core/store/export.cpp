#include "store/export.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "state/copy.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kScratchElements = 1 << 20;
constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kNumberedFiles = "model-[0-9]*-of-[0-9]*.safetensors";
constexpr const char* kConfigFile = "config.json";

std::vector<Header> divide(const Index& index, std::uint64_t max_file_bytes) {
  std::vector<Header> headers(1);
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : index.tensors) {
    StoredPiece piece{std::string(key_of(tensor.name)), tensor.dtype, Box::whole(tensor.shape)};
    if (bytes > 0 && bytes + piece.bytes() > max_file_bytes) {
      headers.emplace_back();
      bytes = 0;
    }
    bytes += piece.bytes();
    headers.back().pieces.push_back(std::move(piece));
  }
  // Where safetensors' own save_model notes the names that it leaves out.
  for (const Alias& alias : index.aliases) {
    headers[0].metadata[std::string(key_of(alias.name))] = key_of(alias.target);
  }
  return headers;
}

}  // namespace

Export::Export(FileSystem& files, const Path& directory, const Index& index,
               std::uint64_t max_file_bytes)
    : files_(files), staging_(files, directory) {
  std::vector<Header> headers = divide(index, max_file_bytes);
  for (std::size_t i = 0; i < headers.size(); ++i) {
    std::vector<StoredPiece>& pieces = headers[i].pieces;
    std::stable_sort(pieces.begin(), pieces.end(),
                     [](const auto& a, const auto& b) { return a.dtype.bytes > b.dtype.bytes; });
    const std::string bytes = encode_header(headers[i]);
    names_.push_back(headers.size() == 1
                         ? kSingleFile
                         : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, headers.size()));
    outputs_.push_back(files.create(staging_.path() / names_.back()));
    outputs_.back()->write(0, bytes.data(), bytes.size());
    for (const StoredPiece& piece : pieces) places_.emplace(piece.name, Place{i, piece});
  }
}

void Export::put(const std::string& name, const View& piece) {
  const Place& place = places_.at(std::string(key_of(name)));
  if (piece.device != nullptr) return put(name, OnHost(piece).view());
  if (piece.is_packed()) return write_packed(place, piece);
  const std::int64_t volume = piece.box.volume();
  std::vector<std::byte> scratch(std::min(volume, kScratchElements) * piece.element_bytes);
  for (std::int64_t done = 0; done < volume; done += kScratchElements) {
    for (Box& box : cut_flat_range(piece.box, done, std::min(kScratchElements, volume - done))) {
      const View packed = View::packed(scratch.data(), std::move(box), piece.element_bytes);
      copy_shared(piece, packed);
      write_packed(place, packed);
    }
  }
}

void Export::write_packed(const Place& place, const View& piece) {
  const Shape strides = row_major_strides(place.whole.box.sizes);
  if (View{nullptr, piece.box, strides, piece.element_bytes}.is_packed()) {
    const std::int64_t skipped = std::inner_product(strides.begin(), strides.end(),
                                                    piece.box.offsets.begin(), std::int64_t{0});
    return outputs_[place.file]->write(place.whole.offset + skipped * piece.element_bytes,
                                       piece.data, piece.bytes());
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

void Export::publish(const std::string& config_json) {
  for (const auto& output : outputs_) output->finish();
  Names others;
  if (!config_json.empty()) {
    write_whole_file(files_, staging_.path() / kConfigFile, config_json);
    others.emplace_back(kConfigFile);
  }
  if (names_.size() == 1) {
    // Readers take the single file over an index, so the new weights are in force at once.
    staging_.publish(others, kSingleFile);
    return remove_earlier_weights(kSingleFile);
  }
  // The old index would name a mixture of old and new files, so it goes first.
  write_whole_file(files_, staging_.path() / kIndexFile, encode_index());
  others.insert(others.end(), names_.begin(), names_.end());
  remove_earlier_weights("");
  staging_.publish(others, kIndexFile);
}

std::string Export::encode_index() const {
  std::uint64_t total = 0;
  SortedJson index;
  for (const auto& [name, place] : places_) {
    index["weight_map"][name] = names_[place.file];
    total += place.whole.bytes();
  }
  index["metadata"]["total_size"] = total;
  return index.dump(2) + "\n";
}

void Export::remove_earlier_weights(const std::string& spared) {
  const Path& target = staging_.target();
  files_.remove(target / kIndexFile);
  for (const std::string& name : files_.list(target)) {
    const bool is_weights = name == kSingleFile || ::fnmatch(kNumberedFiles, name.c_str(), 0) == 0;
    if (is_weights && name != spared) files_.remove(target / name);
  }
}

}  // namespace shardkeep
