#include "keeper/timeline.h"

namespace shardkeep {

void Timeline::add_devices_of(const State& state) {
  std::set<Device*> found = devices_of(state);
  const std::lock_guard lock(mutex_);
  devices_.merge(found);
}

Events Timeline::record() {
  Events events;
  for (Device* device : devices()) {
    events.push_back(device->driver().record(trainer_.current_stream(*device)));
  }
  // Without counts there is no telling which are stuck, and a peer is read at its mark.
  if (events.empty() || !trainer_.counts_collectives()) return events;
  Counts counts = trainer_.count_collectives();
  const std::lock_guard lock(mutex_);
  while (!points_.empty() && are_done(points_.front().events)) points_.pop_front();
  points_.push_back({std::move(counts), events});
  return events;
}

Events Timeline::events_within(const Counts& baseline, const Counts& floor) const {
  const std::lock_guard lock(mutex_);
  Events within;
  for (const auto& [counts, events] : points_) {
    if (goes_beyond(counts_since(baseline, counts), floor)) break;
    within.insert(within.end(), events.begin(), events.end());
  }
  return within;
}

std::set<Device*> Timeline::devices() const {
  const std::lock_guard lock(mutex_);
  return devices_;
}

}  // namespace shardkeep
