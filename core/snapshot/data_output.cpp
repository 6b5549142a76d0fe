#include "snapshot/data_output.h"

#include "format/data_files.h"
#include "io/url.h"

namespace shardkeep {
namespace {

// A reader fetches such a file whole.
constexpr std::size_t kMostBytesOfSums = 4 << 20;
constexpr std::size_t kMostEndings = 2;

}  // namespace

DataOutput::DataOutput(Files& files, int rank, FileSet target, std::optional<FileSet> earlier,
                       KnownFiles* known)
    : files_(&files), rank_(rank), target_(std::move(target)), known_(known) {
  if (earlier && have_same_origin(earlier->directory, target_.directory)) {
    earlier_ = std::move(earlier);
  }
}

void DataOutput::begin(const std::string& part, bool is_own, std::uint64_t bytes,
                       std::function<void()> on_progress) {
  FileRecord& record =
      records_.emplace_back(FileRecord{data_file_name(target_.id, rank_, part), bytes});
  current_ = std::make_unique<Current>();
  current_->is_frozen = part.starts_with(kFrozenPart);
  std::optional<Path> earlier;
  if (is_own) {
    // Not linked: it is small, and damage to a shared one would cost both checkpoints.
    record.rank = rank_;
  } else if (earlier_) {
    earlier = earlier_->directory / data_file_name(earlier_->id, rank_, part);
  }
  LinkingOutput::Matches matches;
  if (is_url(target_.directory)) {
    current_->chunks.emplace(bytes);
    if (earlier) matches = compare_with(earlier->filename());
    if (!matches) earlier.reset();
  }
  current_->output.emplace(*files_, target_.directory / record.name, bytes, earlier,
                           std::move(on_progress), std::move(matches));
}

LinkingOutput::Matches DataOutput::compare_with(const std::string& earlier_name) {
  if (known_ == nullptr || !known_->contains(earlier_name)) return nullptr;
  return [&known = known_->at(earlier_name), &chunks = current_->chunks.value(),
          compared = std::ptrdiff_t{0}](const InputFile& earlier) mutable {
    const ChunkSums& sums = chunks.sums();
    const std::ptrdiff_t first = std::exchange(compared, std::ssize(sums));
    return chunks.is_between_chunks() && earlier.stamp() == known.stamp &&
           std::equal(sums.begin() + first, sums.end(), known.sums.begin() + first);
  };
}

void DataOutput::append(std::span<const std::byte> run) {
  current_->sum.add(run.data(), run.size());
  if (current_->chunks) current_->chunks->add(run);
  current_->output.value().append(run.data(), run.size());
}

void DataOutput::end() {
  std::unique_ptr<Current> file = std::move(current_);
  FileRecord& record = records_.back();
  record.checksum = file->sum.text();
  if (!file->chunks) return file->output.value().finish();
  file->chunks->describe_header(record);
  record.chunks = data_file_name(target_.id, rank_, fmt::format("chunks{}", files_of_sums_));
  unwritten_bytes_ += (unwritten_sums_[record.name] = encode_sums(file->chunks->sums())).size();
  if (file->is_frozen) now_known_[record.name].sums = file->chunks->sums();
  await_endings(kMostEndings - 1);
  endings_.push_back(
      std::async(std::launch::async, [file = std::move(file)] { file->output.value().finish(); }));
  if (unwritten_bytes_ >= kMostBytesOfSums) write_sums();
}

void DataOutput::await_endings(std::size_t most_left) {
  while (endings_.size() > most_left) {
    std::future<void> oldest = std::move(endings_.front());
    endings_.pop_front();
    oldest.get();
  }
}

void DataOutput::write_sums() {
  Header header{.metadata = std::exchange(unwritten_sums_, {})};
  add_sharding_info(header);
  const std::string content = encode_header(header);
  Checksum sum;
  sum.add(content);
  records_.push_back({records_.back().chunks, content.size(), sum.text()});
  write_whole_file(*files_, target_.directory / records_.back().name, content);
  unwritten_bytes_ = 0;
  ++files_of_sums_;
}

std::vector<FileRecord> DataOutput::finish() {
  if (!unwritten_sums_.empty()) write_sums();
  await_endings(0);
  for (auto& [name, file] : now_known_)
    file.stamp = files_->open(target_.directory / name)->stamp();
  if (known_ != nullptr) *known_ = std::move(now_known_);
  return std::move(records_);
}

}  // namespace shardkeep
