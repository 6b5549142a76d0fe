#include "coordinator/watchdog.h"

#include <algorithm>
#include <utility>

namespace shardkeep {
namespace {

// Of the collectives' timeout.
constexpr double kStalledAt = 0.5;
constexpr double kNearTimeoutAt = 0.75;
// When a rank dies, the others often end with errors of their own in this time.
constexpr double kLossGraceSeconds = 1;

}  // namespace

Names Watchdog::watch(const JobStatus& status, double now, bool is_explained) {
  remember(status, now);
  if (is_explained) explained_at_ = now;
  Names warnings;
  if (has_news_of_loss(now) || (!has_reported_ && is_stalled(status, now))) {
    has_reported_ = true;
    warnings.push_back(fmt::format("training has not advanced for {:.0f} s; {}\n{}",
                                   still_seconds(now), diagnose(status).text, tabulate(status)));
  }
  if (has_warned_) return warnings;
  if (std::optional<std::string> warning = warn_of_collective_timeout(status, now)) {
    has_warned_ = true;
    warnings.push_back(std::move(*warning));
  }
  return warnings;
}

void Watchdog::remember(const JobStatus& status, double now) {
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    const auto& [heartbeat, lost] = status.ranks[rank];
    History& history = ranks_[rank];
    if (heartbeat.step != history.last.step || heartbeat.counts != history.last.counts) {
      moved_at_ = history.moved_at = now;
      has_reported_ = has_warned_ = false;
    }
    if (heartbeat.place != history.last.place && !history.last.place.empty()) ran_at_ = now;
    history.last = heartbeat;
    if (!lost) history.is_reported_lost = false;
    history.lost_at = lost ? history.lost_at.value_or(now) : std::optional<double>();
  }
}

bool Watchdog::has_news_of_loss(double now) {
  if (now - explained_at_ < kLossGraceSeconds) return false;
  bool has_news = false;
  for (History& history : ranks_) {
    if (!history.lost_at || now - *history.lost_at < kLossGraceSeconds) continue;
    if (!std::exchange(history.is_reported_lost, true)) has_news = true;
  }
  return has_news;
}

// Ranks that all run on without a collective, in an evaluation say, wait for nobody.
bool Watchdog::is_stalled(const JobStatus& status, double now) const {
  double limit = patience_.timeout_seconds;
  if (patience_.collective_seconds > 0) {
    limit = std::min(limit, kStalledAt * patience_.collective_seconds);
  }
  // A rank tells its place only after it has stood still for a moment, and later if it is blocked.
  limit = std::max(limit, 4 * kLookSeconds + kMuteSeconds);
  if (ranks_.size() == 1 || now - std::max(moved_at_, explained_at_) < limit) return false;
  return now - ran_at_ >= limit || !find_standoff(status).waiting.empty();
}

std::optional<std::string> Watchdog::warn_of_collective_timeout(const JobStatus& status,
                                                                double now) const {
  const double limit = kNearTimeoutAt * patience_.collective_seconds;
  const auto is_recent = [&](const History& history) { return now - history.moved_at < limit; };
  if (limit <= 0 || std::all_of(ranks_.begin(), ranks_.end(), is_recent)) return std::nullopt;
  auto [waiting, awaited] = find_standoff(status);
  std::erase_if(waiting, [&](int rank) { return is_recent(ranks_[rank]); });
  if (waiting.empty() || awaited.empty()) return std::nullopt;
  return fmt::format(
      "a collective on {} has waited {:.0f} s for {}, and the process group gives up after {:.0f} "
      "s. If that is only slow, raise the group's timeout",
      list_ranks(waiting), now - ranks_[waiting.front()].moved_at, describe_ranks(status, awaited),
      patience_.collective_seconds);
}

}  // namespace shardkeep
