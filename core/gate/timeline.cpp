#include "gate/timeline.h"

namespace shardkeep {

void Timeline::add_devices_of(const State& state) {
  const std::set<Device*> found = devices_of(state);
  const std::lock_guard lock(mutex_);
  for (Device* device : found) devices_.try_emplace(device);
}

bool Timeline::has_devices() const {
  const std::lock_guard lock(mutex_);
  return !devices_.empty();
}

Events Timeline::record() {
  std::unique_lock lock(mutex_);
  const auto devices = devices_;
  lock.unlock();
  Events events;
  for (const auto& [device, of_mark] : devices) {
    Driver::Stream current = source_.current_stream(*device);
    events.push_back(device->driver().record(current));
    if (of_mark && *of_mark != current) events.push_back(device->driver().record(*of_mark));
  }
  if (events.empty() || !source_.count_collectives) return events;
  Point point{source_.count_collectives(), events};
  const std::lock_guard adding(adding_);
  std::size_t passed = 0;
  while (passed + 1 < points_.size() && are_done(points_[passed + 1].events)) ++passed;
  lock.lock();
  points_.erase(points_.begin(), points_.begin() + static_cast<std::ptrdiff_t>(passed));
  points_.push_back(std::move(point));
  return events;
}

Events Timeline::record_mark() {
  Events events = record();
  if (!source_.streams_last) return events;
  std::unique_lock lock(mutex_);
  auto devices = devices_;
  lock.unlock();
  for (auto& [device, of_mark] : devices) of_mark = source_.current_stream(*device);
  lock.lock();
  for (const auto& [device, of_mark] : devices) devices_[device] = of_mark;
  return events;
}

Events Timeline::record_own_work(const State& state) const {
  Events events;
  for (Device* device : devices_of(state)) {
    events.push_back(device->driver().record(source_.current_stream(*device)));
  }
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

std::vector<Counts> Timeline::places(const Counts& baseline) const {
  const std::lock_guard lock(mutex_);
  std::vector<Counts> places;
  for (const Point& point : points_) places.push_back(counts_since(baseline, point.counts));
  return places;
}

Counts find_common_floor(std::vector<std::vector<Counts>> ranks) {
  Counts floor;
  for (bool has_sunk = true; has_sunk;) {
    has_sunk = false;
    for (std::vector<Counts>& places : ranks) {
      while (places.size() > 1 && goes_beyond(places.back(), floor)) places.pop_back();
      has_sunk = lower_floor(floor, places.back()) || has_sunk;
    }
  }
  return floor;
}

}  // namespace shardkeep
