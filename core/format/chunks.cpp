#include "format/chunks.h"

#include <charconv>
#include <cstring>

namespace shardkeep {
namespace {

constexpr std::size_t kSumDigits = 16;

Error alteration(const FileRecord& file) {
  return {SK_ERROR_DAMAGED, "{} was altered: its checksum does not match", file.name};
}

// A file of which only the start is at hand.
class FileStart final : public InputFile {
 public:
  FileStart(std::string_view start, std::uint64_t size) : start_(start), size_(size) {}

  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    if (offset + bytes > start_.size()) throw Error(SK_ERROR_DAMAGED, "its header is cut short");
    start_.copy(static_cast<char*>(data), bytes, offset);
  }
  bool link(const Path&) override { return false; }

 private:
  const std::string_view start_;
  const std::uint64_t size_;
};

}  // namespace

void ChunkSummer::add(std::span<const std::byte> run) {
  if (position_ == 0) {
    std::memcpy(&header_bytes_, run.data(), sizeof header_bytes_);
    header_bytes_ += sizeof header_bytes_;
  }
  if (position_ < header_bytes_) {
    header_.add(run.data(), std::min(run.size(), header_bytes_ - position_));
  }
  while (!run.empty()) {
    const std::size_t count = std::min(run.size(), kChunkBytes - position_ % kChunkBytes);
    if (!chunk_) chunk_.emplace();
    chunk_->add(run.data(), count);
    position_ += count;
    run = run.subspan(count);
    if (position_ % kChunkBytes != 0 && position_ != file_bytes_) continue;
    sums_.push_back(chunk_->value());
    chunk_.reset();
  }
}

void ChunkSummer::describe_header(FileRecord& file) const {
  file.header_bytes = header_bytes_;
  file.header_checksum = header_.text();
}

std::string encode_sums(const ChunkSums& sums) {
  return fmt::format("{:016x}", fmt::join(sums, ""));
}

FileOfSums::FileOfSums(std::string name, Metadata sums) {
  Header header{.metadata = std::move(sums)};
  add_sharding_info(header);
  content = encode_header(header);
  Checksum sum;
  sum.add(content);
  record = {std::move(name), content.size(), sum.text()};
}

ChunkSums sum_chunks(InputFile& input, std::uint64_t offset, FileRecord& file) {
  ChunkSummer summer(file.bytes);
  input.scan(offset, file.bytes, [&](std::span<const std::byte> run) { summer.add(run); });
  summer.describe_header(file);
  return summer.sums();
}

ChunkSums decode_sums(const Metadata& metadata, const FileRecord& file) {
  const auto found = metadata.find(file.name);
  const std::uint64_t count = (file.bytes + kChunkBytes - 1) / kChunkBytes;
  if (found == metadata.end() || found->second.size() != count * kSumDigits) {
    throw Error(SK_ERROR_DAMAGED, "{} lacks the checksums of {}", file.chunks, file.name);
  }
  ChunkSums sums(count);
  const char* digits = found->second.data();
  for (std::uint64_t& sum : sums) {
    std::from_chars(digits, digits + kSumDigits, sum, 16);
    digits += kSumDigits;
  }
  return sums;
}

void check_chunks(const FileRecord& file, const ChunkSums& sums, std::uint64_t offset,
                  std::span<const std::byte> bytes) {
  const std::string_view all(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  for (std::size_t at = 0; at < all.size(); at += kChunkBytes) {
    if (hash_of(all.substr(at, kChunkBytes)) != sums.at((offset + at) / kChunkBytes))
      throw alteration(file);
  }
}

Header fetch_header(InputFile& input, const FileRecord& file) {
  const bool is_all = file.chunks.empty();
  const std::uint64_t bytes = is_all ? file.bytes : file.header_bytes;
  if (bytes > std::min(input.size(), kMaxHeaderBytes + 8)) throw alteration(file);
  std::string text(bytes, '\0');
  input.fetch(0, text.data(), text.size());
  Checksum sum;
  sum.add(text);
  if (sum.text() != (is_all ? file.checksum : file.header_checksum)) throw alteration(file);
  try {
    FileStart start(text, file.bytes);
    return read_header(start);
  } catch (const Error& error) {
    throw error.within(file.name);
  }
}

}  // namespace shardkeep
