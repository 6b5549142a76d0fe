#include "format/data_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

namespace shardkeep {
namespace {

struct Bin {
  std::vector<const OutgoingPiece*> pieces;
  std::uint64_t bytes = 0;
};

// A file has one box of a name, so a tensor's second piece goes in a later file than its first.
std::vector<Bin> fill_bins(const std::vector<OutgoingPiece>& pieces, bool frozen) {
  std::vector<Bin> bins;
  std::unordered_map<std::string_view, std::size_t> next_bin_of;
  for (const OutgoingPiece& piece : pieces) {
    if (piece.frozen != frozen) continue;
    std::size_t& bin = next_bin_of[piece.name];
    while (bin < bins.size() && bins[bin].bytes >= kTargetFileBytes) ++bin;
    if (bin == bins.size()) bins.emplace_back();
    bins[bin].pieces.push_back(&piece);
    bins[bin].bytes += static_cast<std::uint64_t>(piece.view.bytes());
    ++bin;
  }
  return bins;
}

DataFile make_file(const std::vector<OutgoingPiece>& pieces, Bin bin, std::string part,
                   Metadata metadata = {}) {
  // Widest first keeps every element aligned, with no gaps, which safetensors forbids. Every rank
  // reads the scalars, such as counts of steps, so they lie together and take one request.
  std::ranges::stable_sort(bin.pieces, std::greater(), [](const OutgoingPiece* piece) {
    return std::pair(piece->dtype.bytes, piece->view.box.volume() == 1);
  });
  DataFile file{.part = std::move(part)};
  Header header{.metadata = std::move(metadata)};
  header.pieces.reserve(bin.pieces.size());
  file.views.reserve(bin.pieces.size());
  for (const OutgoingPiece* piece : bin.pieces) {
    header.pieces.push_back({piece->name, piece->dtype, piece->view.box});
    file.views.push_back(piece->view);
    file.sources.push_back(piece - pieces.data());
  }
  add_sharding_info(header);
  file.header = encode_header(header);
  file.bytes = file.header.size() + bin.bytes;
  return file;
}

// For a box of a tensor whose first element would lie at `origin`.
void add_runs(Box box, const Shape& strides, std::int64_t origin, std::int64_t width,
              std::vector<FileRun>& runs) {
  if (View{nullptr, box, strides, width}.is_packed()) {
    const std::int64_t first =
        std::inner_product(strides.begin(), strides.end(), box.offsets.begin(), std::int64_t{0});
    runs.push_back({static_cast<std::uint64_t>(origin + first * width),
                    static_cast<std::uint64_t>(box.volume() * width)});
    return;
  }
  std::size_t along = 0;
  while (box.sizes[along] == 1) ++along;
  for (std::int64_t left = std::exchange(box.sizes[along], 1); left > 0; --left) {
    add_runs(box, strides, origin, width, runs);
    ++box.offsets[along];
  }
}

}  // namespace

DataFile lay_out_joint(const JointFile& file, std::string header, const PiecesByName& pieces) {
  DataFile own{.part = file.path, .header = std::move(header)};
  if (!own.header.empty()) own.runs.push_back({0, own.header.size()});
  for (const JointFile::Range& range : file.ranges) {
    for (auto [piece, end] = pieces.equal_range(range.tensor); piece != end; ++piece) {
      const auto& [tensor, view] = piece->second;
      const std::int64_t width = view.element_bytes;
      const std::int64_t origin = static_cast<std::int64_t>(range.offset) - range.begin * width;
      for (const StoredPiece& stored : pieces_in(file, range, *tensor)) {
        const Box shared = intersect(stored.box, view.box);
        if (shared.volume() == 0) continue;
        own.views.push_back(view.part(shared));
        add_runs(shared, row_major_strides(tensor->shape), origin, width, own.runs);
      }
    }
  }
  for (const FileRun& run : own.runs) own.bytes += run.bytes;
  return own;
}

std::vector<StoredPiece> pieces_in(const JointFile& file, const JointFile::Range& range,
                                   const TensorInfo& tensor) {
  if (range.begin + range.count > element_count(tensor.shape) ||
      range.offset + range.count * tensor.dtype.bytes > file.bytes) {
    throw Error(SK_ERROR_DAMAGED, "{} has an impossible range of {}", file.path, tensor.name);
  }
  std::vector<StoredPiece> pieces;
  std::uint64_t offset = range.offset;
  for (Box& box : cut_flat_range(Box::whole(tensor.shape), range.begin, range.count)) {
    offset +=
        pieces.emplace_back(StoredPiece{tensor.name, tensor.dtype, std::move(box), offset}).bytes();
  }
  return pieces;
}

std::vector<DataFile> lay_out_shared(const std::vector<OutgoingPiece>& pieces) {
  std::vector<DataFile> files;
  for (const bool frozen : {false, true}) {
    int number = 0;
    for (Bin& bin : fill_bins(pieces, frozen)) {
      files.push_back(make_file(pieces, std::move(bin),
                                fmt::format("{}{}", frozen ? kFrozenPart : "data", number++)));
    }
  }
  return files;
}

std::vector<DataFile> lay_out_own(const State& objects, int rank) {
  Index index;
  std::vector<OutgoingPiece> pieces;
  for (const Object& object : objects) {
    index.add(object);
    for (const Tensor& tensor : object.tensors) {
      pieces.push_back(
          {own_prefix(rank) + tensor.info.name, tensor.info.dtype, whole_view(tensor)});
    }
  }
  std::vector<Bin> bins = fill_bins(pieces, false);
  if (bins.empty() && !index.values.empty()) bins.emplace_back();

  std::vector<DataFile> files;
  for (Bin& bin : bins) {
    Metadata metadata;
    if (files.empty()) {
      index.compact_values();
      std::string& text = metadata[kOwnIndexKey] = "{";
      append_index(text, index);
      text += '}';
    }
    files.push_back(
        make_file(pieces, std::move(bin), fmt::format("own{}", files.size()), metadata));
    files.back().own = true;
  }
  return files;
}

std::string own_prefix(int rank) { return fmt::format("@{}/", rank); }

View whole_view(const Tensor& tensor) {
  if (!tensor.views.empty()) return tensor.views.front();
  return View::packed(nullptr, Box::whole(tensor.info.shape), tensor.info.dtype.bytes);
}

}  // namespace shardkeep
