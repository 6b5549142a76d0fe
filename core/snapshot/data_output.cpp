#include "snapshot/data_output.h"

#include "format/data_files.h"
#include "format/file_check.h"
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
    earlier = earlier_path(part);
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
  if (known_ == nullptr || !known_->contains(earlier_name) || known_->at(earlier_name).sums.empty())
    return nullptr;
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

std::string DataOutput::end() {
  std::unique_ptr<Current> file = std::move(current_);
  FileRecord& record = records_.back();
  record.checksum = file->sum.text();
  std::string checksum = record.checksum;
  if (file->is_frozen && known_ != nullptr) now_known_[record.name].checksum = checksum;
  if (!file->chunks) {
    file->output.value().finish();
    return checksum;
  }
  file->chunks->describe_header(record);
  record.chunks = data_file_name(target_.id, rank_, fmt::format("chunks{}", files_of_sums_));
  unwritten_bytes_ += (unwritten_sums_[record.name] = encode_sums(file->chunks->sums())).size();
  if (file->is_frozen) now_known_[record.name].sums = file->chunks->sums();
  await_endings(kMostEndings - 1);
  endings_.push_back(
      std::async(std::launch::async, [file = std::move(file)] { file->output.value().finish(); }));
  if (unwritten_bytes_ >= kMostBytesOfSums) write_sums();
  return checksum;
}

Path DataOutput::earlier_path(const std::string& part) const {
  return earlier_.value().directory / data_file_name(earlier_->id, rank_, part);
}

// Null if it is gone. A link to a symbolic link would leave the new checkpoint's bytes outside it.
std::unique_ptr<InputFile> DataOutput::open_earlier(const std::string& part) const {
  std::unique_ptr<InputFile> input;
  FirstFailure costs_only_a_write;
  costs_only_a_write.attempt([&] {
    const std::optional<FileStatus> status = files_->status(earlier_path(part));
    if (status && !status->is_link) input = files_->open_known(earlier_path(part), *status);
  });
  return input;
}

std::string DataOutput::recall_checksum(const std::string& part, std::uint64_t bytes) const {
  if (known_ == nullptr || !earlier_ || is_url(target_.directory)) return "";
  const auto known = known_->find(earlier_path(part).filename());
  const std::unique_ptr<InputFile> input = known != known_->end() ? open_earlier(part) : nullptr;
  return input && input->size() == bytes && input->stamp() == known->second.stamp
             ? known->second.checksum
             : "";
}

bool DataOutput::reuse(const std::string& part, std::uint64_t bytes, const std::string& checksum,
                       const std::function<void()>& on_progress) {
  const FileRecord record{data_file_name(target_.id, rank_, part), bytes, checksum};
  const Path path = target_.directory / record.name;
  const std::unique_ptr<InputFile> input = open_earlier(part);
  bool is_whole = false;
  try {
    is_whole = input && input->size() == bytes &&
               checksum_of(*input, [&](std::uint64_t) { on_progress(); }) == checksum;
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_IO) throw;
  }
  if (!is_whole) {
    known_->erase(earlier_path(part).filename());
    return false;
  }
  if (!input->link(path)) {
    files_->remove(path);  // NFS can report a failure for a link that it made
    begin(part, false, bytes, on_progress);
    input->scan(0, bytes, [&](std::span<const std::byte> run) {
      append(run);
      on_progress();
    });
    if (end() == checksum) return true;
    throw Error(SK_ERROR_IO, "{} has changed since it was written; check that disk",
                earlier_path(part).string());
  }
  files_->sync_file(path);
  records_.push_back(record);
  now_known_[record.name].checksum = checksum;
  return true;
}

void DataOutput::await_endings(std::size_t most_left) {
  while (endings_.size() > most_left) {
    std::future<void> oldest = std::move(endings_.front());
    endings_.pop_front();
    oldest.get();
  }
}

void DataOutput::write_sums() {
  const FileOfSums file(records_.back().chunks, std::exchange(unwritten_sums_, {}));
  records_.push_back(file.record);
  write_whole_file(*files_, target_.directory / file.record.name, file.content);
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
