#include "store/lineage.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <chrono>
#include <ctime>

#include "format/bundle.h"

namespace shardkeep {
namespace {

// The checkpoints of a job that is forgotten are only kept longer.
constexpr std::size_t kMostJobs = 1024;

Ancestry latest_jobs_of(const Ancestry& ancestry) {
  std::vector<Moment> moments;
  for (const auto& [job, clock] : ancestry.clocks()) moments.push_back({job, clock});
  std::ranges::sort(moments, std::greater(), &Moment::clock);
  moments.resize(std::min(moments.size(), kMostJobs));
  Ancestry latest;
  for (const Moment& moment : moments) latest.add(moment);
  return latest;
}

bool was_there(const Names& sorted, const Listing& listing) {
  return std::ranges::binary_search(sorted, listing.path.filename().string());
}

std::optional<Manifest> read_listed_manifest(Files& files, const Path& checkpoint) {
  if (auto manifest = read_manifest_if_sound(files, checkpoint)) return manifest;
  const std::unique_ptr<Bundle> bundle = Bundle::find(files, checkpoint);
  return bundle ? read_manifest_if_sound(*bundle, checkpoint) : std::nullopt;
}

}  // namespace

void Lineage::note_start(const Path& directory) {
  const std::lock_guard lock(mutex_);
  if (!starts_afresh_ || met_.contains(directory) || names_at_start_.contains(directory)) return;
  try {
    names_at_start_[directory] = files_.list(directory);
  } catch (const Error&) {
    return;  // a save there says what is wrong
  }
}

void Lineage::add(const Manifest& manifest) {
  const std::lock_guard lock(mutex_);
  ancestry_.add(manifest.ancestry);
  sequence_ = std::max(sequence_, manifest.sequence);
}

void Lineage::note_resume() {
  const std::lock_guard lock(mutex_);
  starts_afresh_ = false;
  rolled_back_to_.reset();
}

void Lineage::note_rollback(const Manifest& manifest, const Path& directory,
                            const std::vector<Listing>& beside) {
  const std::lock_guard lock(mutex_);
  starts_afresh_ = false;
  rolled_back_to_ = manifest.moment;
  met_.clear();
  at_rollback_ = {directory, beside};
}

void Lineage::meet(const Path& directory, const std::vector<Listing>& listings) {
  if (met_.contains(directory)) return;
  if (!names_at_start_.contains(directory)) {
    Names& names = names_at_start_[directory];
    for (const Listing& listing : listings) names.push_back(listing.path.filename());
    std::ranges::sort(names);
  }
  for (const Listing& listing : directory == at_rollback_.first ? at_rollback_.second : listings) {
    if (listing.problem || ancestry_.has(listing.moment)) continue;
    if (starts_afresh_) {
      if (was_there(names_at_start_.at(directory), listing)) ancestry_.add(listing.moment);
    } else if (rolled_back_to_ && listing.moment.clock > rolled_back_to_->clock) {
      const std::optional<Manifest> other = read_listed_manifest(files_, listing.path);
      if (other && other->id == listing.id && other->ancestry.has(*rolled_back_to_)) {
        ancestry_.add(other->ancestry);
      }
    }
  }
  met_.insert(directory);
}

bool Lineage::is_in_doubt(const Listing& checkpoint, Catalog& catalog) {
  const std::lock_guard lock(mutex_);
  if (checkpoint.problem || ancestry_.has(checkpoint.moment)) return false;
  const Path directory = checkpoint.path.parent_path();
  meet(directory, catalog.list(directory, {.finds_lost_manifests = false}));
  // A fork that is pointed at an earlier attempt's directory is meant to save over that.
  const bool is_fork = rolled_back_to_ && directory != at_rollback_.first;
  if (is_fork && was_there(names_at_start_.at(directory), checkpoint)) return false;
  return !ancestry_.has(checkpoint.moment) && !catalog.is_known_damaged(checkpoint.id);
}

void Lineage::commit(Transaction& transaction, Catalog& catalog, Manifest& manifest, bool adds) {
  manifest.id = transaction.files().id;
  const Path directory = transaction.target().parent_path();
  place(manifest, directory, catalog.list(directory, {.finds_lost_manifests = false}));
  transaction.commit(manifest, adds);
}

void Lineage::place(Manifest& manifest, const Path& directory, const std::vector<Listing>& beside) {
  const std::lock_guard lock(mutex_);
  meet(directory, beside);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  std::int64_t clock = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  std::int64_t sequence = sequence_ + 1;
  for (const auto& [job, known] : ancestry_.clocks()) clock = std::max(clock, known + 1);
  for (const Listing& listing : beside) {
    clock = std::max(clock, listing.moment.clock + 1);
    sequence = std::max(sequence, listing.sequence + 1);
  }
  manifest.created = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)));
  manifest.sequence = std::min(sequence, kMaxCount);
  manifest.moment = {job_, std::min(clock, kMaxCount)};
  ancestry_.add(manifest.moment);
  manifest.ancestry = latest_jobs_of(ancestry_);
}

std::optional<std::string> explain_doubt(const Path& taken, const Manifest& manifest,
                                         const std::vector<Listing>& listings) {
  Names others;
  for (const Listing& listing : listings) {
    const bool is_older = !listing.problem && listing.moment.clock <= manifest.moment.clock;
    if (!is_older || manifest.ancestry.has(listing.moment)) continue;
    others.push_back(fmt::format("{} (step {})", listing.path.filename().string(), listing.step));
  }
  if (others.empty()) return std::nullopt;
  return fmt::format(
      "{} (step {}) is taken since it was saved last, but it is of another run or branch than {}. "
      "To take another, name it; to end this warning, move the others away",
      taken.string(), manifest.step, list_names(others, 4));
}

}  // namespace shardkeep
