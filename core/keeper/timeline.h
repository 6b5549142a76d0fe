// Events on the trainer's streams, which tell the agent when a GPU has the state of a save point.
#pragma once

#include <deque>
#include <mutex>
#include <set>

#include "device/device.h"
#include "keeper/trainer.h"

namespace shardkeep {

// Thread-safe. It does nothing for a trainer with no GPU.
class Timeline {
 public:
  explicit Timeline(const Trainer& trainer) : trainer_(trainer) {}

  void add_devices_of(const State& state);

  // On the trainer's thread: events after all that it has queued.
  Events record();

  // Those that follow no collective beyond `floor`, which counts from `baseline`. Later ones may
  // be stuck until the save is over.
  Events events_within(const Counts& baseline, const Counts& floor) const;

 private:
  struct Point {
    Counts counts;
    Events events;
  };

  std::set<Device*> devices() const;

  const Trainer& trainer_;
  mutable std::mutex mutex_;
  std::set<Device*> devices_;
  std::deque<Point> points_;  // that the devices had not reached when the last was added
};

}  // namespace shardkeep
