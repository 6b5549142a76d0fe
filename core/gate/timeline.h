// Events on the trainer's streams, which tell the agent when a GPU has the state of a save point.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "protocol/counts.h"
#include "state/state.h"

namespace shardkeep {

// Thread-safe. It does nothing for a trainer with no GPU.
class Timeline {
 public:
  struct Source {
    std::function<Driver::Stream(const Device&)> current_stream;
    // Null if nothing counts them. There is then no telling which events are stuck.
    std::function<Counts()> count_collectives;
    bool streams_last = false;
  };

  explicit Timeline(Source source) : source_(std::move(source)) {}

  void add_devices_of(const State& state);
  bool has_devices() const;

  // Events after all that the trainer has queued: on the current stream, which at a collective may
  // be one for communication alone, and on that of the last mark.
  Events record();
  Events record_mark();
  // For a thread of the agent's: after what the trainer's callbacks have queued on it.
  Events record_own_work(const State& state) const;

  // Those that follow no collective beyond `floor`, which counts from `baseline`. Later ones may
  // be stuck until the save is over.
  Events events_within(const Counts& baseline, const Counts& floor) const;
  // The counts since `baseline` at which there are events, in their order.
  std::vector<Counts> places(const Counts& baseline) const;

 private:
  struct Point {
    Counts counts;
    Events events;
  };

  const Source source_;
  std::mutex adding_;  // held while the driver is asked, which may block, so readers do not take it
  mutable std::mutex mutex_;
  std::map<Device*, std::optional<Driver::Stream>> devices_;  // with the last mark's stream
  // When the last was added, the devices had passed none but the first.
  std::deque<Point> points_;
};

// The collectives that all ranks can finish while a caller stands still. Each rank gives its
// places, and last its present counts. Without a gate a rank runs on past a collective that is
// stuck, and what it queues behind that, on any group, is stuck too.
Counts find_common_floor(std::vector<std::vector<Counts>> ranks);

}  // namespace shardkeep
