#include "export/export.h"

#include <algorithm>

#include "export/uploaded_folder.h"
#include "state/copy.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kScratchElements = 1 << 20;

}  // namespace

Export::Export(FileSystem& files, const Path& directory, const ExportPlan& plan,
               std::uint64_t max_file_bytes, Bucket* bucket)
    : directory_(directory) {
  Files& there = bucket != nullptr ? static_cast<Files&>(*bucket) : files;
  for (const ExportFolder& folder : plan) check_replaceable(there, directory, folder);
  // The folder that is loaded by default shows last.
  for (auto folder = plan.rbegin(); folder != plan.rend(); ++folder) {
    if (bucket != nullptr) {
      folders_.push_back(std::make_unique<UploadedFolder>(*bucket, directory, *folder));
    } else {
      folders_.push_back(std::make_unique<StagedFolder>(files, directory, *folder));
    }
    stage(*folder, *folders_.back(), max_file_bytes);
  }
}

void Export::stage(const ExportFolder& folder, PendingFolder& staged,
                   std::uint64_t max_file_bytes) {
  std::map<std::string_view, const Conversion*> sources;
  for (const auto& [info, source] : folder.tensors) sources[info.name] = &source;
  std::vector<Header> headers = divide(folder, max_file_bytes);
  for (std::size_t i = 0; i < headers.size(); ++i) {
    const std::vector<StoredPiece>& pieces = headers[i].pieces;
    const std::string bytes = encode_header(headers[i]);
    OutputFile& output = *outputs_.emplace_back(staged.add_weights(pieces, headers.size()));
    output.write(0, bytes.data(), bytes.size());
    for (const StoredPiece& piece : pieces) {
      const Conversion& source = *sources.at(piece.name);
      if (source.is_stored()) {
        places_[source.info.name].push_back({&output, piece});
      } else if (piece.bytes() > 0) {
        plan_conversion({&output, piece}, source);
      }
    }
  }
}

void Export::plan_conversion(const Place& place, const Conversion& conversion) {
  Converted& converted = converted_.emplace_back(Converted{place, conversion});
  for (const TensorInfo& source : conversion.sources()) {
    Held& held = held_[source.name];
    held.shape = source.shape;
    held.missing = element_count(source.shape);
    held.users.push_back(&converted);
    ++held.unfinished;
    converted.awaited += held.missing > 0 ? 1 : 0;
  }
}

void Export::hold(Held& held, const View& piece) {
  if (piece.box.volume() == 0) return;
  // Pages that no piece has reached take no memory.
  if (!held.elements) {
    held.elements = std::make_unique_for_overwrite<std::byte[]>(held.missing * piece.element_bytes);
  }
  copy_shared(OnHost(piece).view(),
              View::packed(held.elements.get(), Box::whole(held.shape), piece.element_bytes));
  held.missing -= piece.box.volume();
  if (held.missing > 0) return;
  for (Converted* user : held.users) {
    if (--user->awaited == 0) write_converted(*user);
  }
}

void Export::write_converted(const Converted& converted) {
  const auto& [file, whole] = converted.place;
  const std::int64_t width = whole.dtype.bytes;
  const std::vector<std::byte> elements = convert(
      converted.conversion, width,
      [&](const TensorInfo& stored, std::int64_t begin, std::int64_t count, std::byte* packed) {
        std::copy_n(held_.at(stored.name).elements.get() + begin * width, count * width, packed);
      });
  file->write(whole.offset, elements.data(), elements.size());
  for (const TensorInfo& source : converted.conversion.sources()) {
    Held& held = held_.at(source.name);
    if (--held.unfinished == 0) held.elements.reset();
  }
}

void Export::put(const std::string& source, const View& piece) {
  if (const auto held = held_.find(source); held != held_.end()) hold(held->second, piece);
  if (const auto places = places_.find(source); places != places_.end()) {
    write(places->second, piece);
  }
}

void Export::write(const std::vector<Place>& places, const View& piece) {
  if (piece.device != nullptr) return write(places, OnHost(piece).view());
  if (piece.is_packed()) {
    for (const Place& place : places) write_packed(place, piece);
    return;
  }
  const std::int64_t volume = piece.box.volume();
  std::vector<std::byte> scratch(std::min(volume, kScratchElements) * piece.element_bytes);
  for (std::int64_t done = 0; done < volume; done += kScratchElements) {
    for (Box& box : cut_flat_range(piece.box, done, std::min(kScratchElements, volume - done))) {
      const View packed = View::packed(scratch.data(), std::move(box), piece.element_bytes);
      copy_shared(piece, packed);
      write(places, packed);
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
  for (const auto& folder : folders_) {
    for (const Path& path : folder->publish()) paths.push_back(path.lexically_relative(directory_));
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

}  // namespace shardkeep
