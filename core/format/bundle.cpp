#include "format/bundle.h"

#include "format/chunks.h"
#include "format/file_check.h"
#include "io/forwarding.h"

namespace shardkeep {
namespace {

// Writers then share no page of a cache, and may write past it.
constexpr std::uint64_t kMemberAlignment = 4096;

// It follows the header's length, since a header's keys are sorted.
constexpr std::string_view kBundleSign = R"({"__metadata__":{"format":"pt","shardkeep.bundle":)";
constexpr const char* kBundleKey = "shardkeep.bundle";
constexpr const char* kBundleReadme =
    "This file is a training checkpoint in Shardkeep's format: see `shardkeep inspect FILE`. Each "
    "tensor has the bytes of a file. shardkeep.json lists the others, which are safetensors.";

constexpr const char* kSumsPart = "sums";

struct BundleLayout {
  std::string header;
  std::vector<std::uint64_t> offsets;  // of the data files, and then of the manifest
};

Header list_members(std::span<const FileRecord> files, std::uint64_t manifest_bytes) {
  Header header{.metadata = {{kBundleKey, kBundleReadme}}};
  const auto add = [&](const std::string& name, std::uint64_t bytes) {
    const TensorInfo info =
        make_tensor_info(name, "U8", {static_cast<std::int64_t>(bytes)}, SK_ERROR_CALL);
    header.pieces.push_back({name, info.dtype, Box::whole(info.shape)});
  };
  for (const FileRecord& file : files) {
    add(file.name, file.bytes);
    // safetensors allows no gap.
    add(fmt::format("padding-{}", header.pieces.size() / 2), -file.bytes % kMemberAlignment);
  }
  add(kManifestName, manifest_bytes);
  return header;
}

// For the longest manifest and file of sums, whose sizes are not known while ranks write.
std::size_t find_room_for_header(std::span<const FileRecord> files) {
  std::vector<FileRecord> most(files.begin(), files.end());
  if (!most.empty() && part_in(most.back().name, 0) == kSumsPart) most.pop_back();
  const std::uint64_t with_most_padding = kMaxHeaderBytes / kMemberAlignment * kMemberAlignment + 1;
  most.push_back({data_file_name(std::string(kIdDigits, '0'), 0, kSumsPart), with_most_padding});
  Header longest = list_members(most, kMaxManifestBytes);
  return encode_header(longest).size();
}

BundleLayout lay_out_bundle(std::span<const FileRecord> files, std::uint64_t manifest_bytes) {
  Header header = list_members(files, manifest_bytes);
  const std::size_t room = find_room_for_header(files);
  BundleLayout layout{encode_header(header, room)};
  for (std::size_t i = 0; i < header.pieces.size(); i += 2) {
    layout.offsets.push_back(header.pieces[i].offset);
  }
  return layout;
}

class MemberInput final : public ForwardingInput {
 public:
  MemberInput(std::shared_ptr<InputFile> whole, const StoredPiece& member)
      : ForwardingInput(std::move(whole)), start_(member.offset), size_(member.bytes()) {}

  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    ForwardingInput::read(place_of(offset, bytes), data, bytes);
  }
  void fetch(std::uint64_t offset, void* data, std::size_t bytes) override {
    ForwardingInput::fetch(place_of(offset, bytes), data, bytes);
  }
  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    ForwardingInput::scan(place_of(offset, bytes), bytes, visit);
  }
  bool link(const Path&) override { return false; }

 private:
  std::uint64_t place_of(std::uint64_t offset, std::uint64_t bytes) const {
    if (offset <= size_ && bytes <= size_ - offset) return start_ + offset;
    throw Error(SK_ERROR_DAMAGED, "a file within it is too short");
  }

  const std::uint64_t start_;
  const std::uint64_t size_;
};

}  // namespace

std::vector<FileRecord> name_files(std::span<const DataFile> files, const std::string& id,
                                   int rank) {
  std::vector<FileRecord> records;
  for (const DataFile& file : files) {
    records.push_back({.name = data_file_name(id, rank, file.part),
                       .bytes = file.bytes,
                       .rank = file.own ? std::optional(rank) : std::nullopt});
  }
  return records;
}

std::vector<std::uint64_t> place_in_bundle(std::span<const FileRecord> files) {
  std::vector<std::uint64_t> offsets = lay_out_bundle(files, 0).offsets;
  offsets.pop_back();
  return offsets;
}

void move_into_bundle(std::span<DataFile> files, const Path& staging,
                      std::span<const std::uint64_t> places) {
  for (std::size_t i = 0; i < files.size(); ++i) {
    files[i].part = staging / kStagedBundleName;
    files[i].runs = {{places[i], files[i].bytes}};
  }
}

void finish_bundle(Files& files, const Path& path, const Manifest& manifest) {
  const std::string text = encode_manifest(manifest);
  const auto [header, offsets] = lay_out_bundle(manifest.files, text.size());
  if (const std::size_t count = manifest.files.size(); count > 0) {
    const std::uint64_t end = offsets[count - 1] + manifest.files.back().bytes;
    check_written_size(files, path, end);
  }
  const std::unique_ptr<OutputFile> output = files.create_jointly(path);
  output->write(offsets.back(), text.data(), text.size());
  output->write(0, header.data(), header.size());
  output->finish();
}

void add_sums_to_bundle(Files& files, const Path& path, Manifest& manifest) {
  if (manifest.files.empty() || manifest.bytes() > kMostSummedBytes) return;
  const std::vector<std::uint64_t> offsets = lay_out_bundle(manifest.files, 0).offsets;
  const std::string name = data_file_name(manifest.id, 0, kSumsPart);
  const std::unique_ptr<InputFile> input = files.open(path);
  Metadata sums;
  for (std::size_t i = 0; i < manifest.files.size(); ++i) {
    FileRecord& file = manifest.files[i];
    sums[file.name] = encode_sums(sum_chunks(*input, offsets[i], file));
    file.chunks = name;
  }
  const FileOfSums holder(name, std::move(sums));
  const std::unique_ptr<OutputFile> output = files.create_jointly(path);
  output->write(offsets.back(), holder.content.data(), holder.content.size());
  output->finish();
  manifest.files.push_back(holder.record);
}

bool is_bundle(Files& files, const Path& path, const FileStatus& status) {
  std::string start(kLengthBytes + kBundleSign.size(), '\0');
  if (status.is_directory || status.size < start.size()) return false;
  files.open_known(path, status)->fetch(0, start.data(), start.size());
  return start.ends_with(kBundleSign);
}

std::unique_ptr<Bundle> Bundle::find(Files& files, const Path& path) {
  const std::optional<FileStatus> status = files.status(path);
  if (!status || !is_bundle(files, path, *status)) return nullptr;
  return std::make_unique<Bundle>(files, path, *status);
}

Bundle::Bundle(Files& files, Path path, FileStatus status)
    : path_(std::move(path)), status_(std::move(status)), whole_(files.open_known(path_, status_)) {
  try {
    for (const StoredPiece& piece : read_header(*whole_).pieces) {
      members_.emplace(path_ / piece.name, piece);
    }
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED) throw;
    throw error.within(
        fmt::format("the file, of {} bytes, was cut short or altered", whole_->size()));
  }
}

std::optional<FileStatus> Bundle::status(const Path& path) {
  if (path == path_) return FileStatus{.is_directory = true};
  if (!members_.contains(path)) return std::nullopt;
  FileStatus member = status_;
  member.size = members_.at(path).bytes();
  return member;
}

Names Bundle::list(const Path& directory) {
  Names names;
  for (const auto& [path, member] : members_) {
    if (path.parent_path() == directory) names.push_back(member.name);
  }
  return names;
}

std::unique_ptr<InputFile> Bundle::open(const Path& path) {
  if (members_.contains(path)) return std::make_unique<MemberInput>(whole_, members_.at(path));
  throw Error(SK_ERROR_DAMAGED, "{} is missing", path.filename().string());
}

void Bundle::refuse_change() const {
  throw Error(SK_ERROR_INTERNAL, "nothing within {} can be changed", path_.string());
}

}  // namespace shardkeep
