#include "store/bucket/bucket_claim.h"

#include <thread>

#include "io/url.h"
#include "system/process.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;

std::optional<ClaimRecord> holder_of(const std::optional<Bucket::Record>& record) {
  return record ? decode_claim(record->content) : std::nullopt;
}

bool is_of_this_process(const std::optional<Bucket::Record>& record) {
  const std::optional<ClaimRecord> holder = holder_of(record);
  return holder && holder->identity == process_identity();
}

// Leaves in `record` what is there last.
bool is_of_live_job(Bucket& bucket, const Path& path, std::optional<Bucket::Record>& record) {
  constexpr std::chrono::milliseconds kPause{500};
  const std::optional<ClaimRecord> holder = holder_of(record);
  if (!holder || find_whereabouts(holder->identity) == Whereabouts::kEnded ||
      holder->claimant.silent_seconds > kDownSeconds) {
    return false;
  }
  const std::string first = record.value().content;
  const auto deadline = Clock::now() + std::chrono::duration<double>(3 * kBucketBeatSeconds);
  while (record && record->content == first && Clock::now() < deadline) {
    std::this_thread::sleep_for(kPause);
    record = bucket.get(path, kMaxClaimBytes);
  }
  return record && record->content != first;
}

}  // namespace

BucketClaim::BucketClaim(Bucket& bucket, Path directory)
    : bucket_(bucket),
      directory_(std::move(directory)),
      path_(directory_ / kClaimName),
      made_directory_(!is_url(directory_) && !bucket.status(directory_)) {
  do {
    record_ = bucket_.get(path_, kMaxClaimBytes);
    if (!record_ || is_of_this_process(record_)) continue;
    if (is_of_live_job(bucket_, path_, record_)) refuse_claim(directory_, holder_of(record_));
    if (record_) predecessor_ = holder_of(record_).value_or(ClaimRecord()).identity;
  } while (!write(nullptr));
}

BucketClaim::~BucketClaim() {
  try {
    if (is_intact()) bucket_.remove_file(path_);
    if (made_directory_) bucket_.tidy(directory_);
  } catch (...) {
    return;  // the next job finds it silent
  }
}

bool BucketClaim::is_intact() const {
  const std::optional<FileStatus> now = bucket_.status(path_);
  if (now && record_ && !now->version.empty() && now->version == record_->version) return true;
  return now && is_of_this_process(bucket_.get(path_, kMaxClaimBytes));
}

bool BucketClaim::write(Json status) {
  std::optional<Bucket::Record> written =
      bucket_.put_if(path_, encode_claim(directory_, true, ++beats_, std::move(status)), record_);
  if (written) record_ = written;
  return written.has_value();
}

void BucketClaim::beat(Json status) noexcept {
  if (Clock::now() < next_beat_) return;
  next_beat_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                  std::chrono::duration<double>(kBucketBeatSeconds - 0.5));
  try {
    if (write(std::move(status))) return;
    // Another keeper of this process has it too.
    std::optional<Bucket::Record> now = bucket_.get(path_, kMaxClaimBytes);
    if (is_of_this_process(now)) record_ = std::move(now);
  } catch (...) {
    return;
  }
}

std::optional<Claimant> find_claimant_in(Bucket& bucket, const Path& directory) {
  const Path path = directory / kClaimName;
  std::optional<Bucket::Record> record = bucket.get(path, kMaxClaimBytes);
  const bool is_alive = is_of_this_process(record) || is_of_live_job(bucket, path, record);
  std::optional<ClaimRecord> holder = holder_of(record);
  if (!holder) return std::nullopt;
  holder->claimant.is_alive = is_alive;
  if (is_alive) holder->claimant.silent_seconds = 0;  // whatever the two hosts' clocks say
  return holder->claimant;
}

}  // namespace shardkeep
