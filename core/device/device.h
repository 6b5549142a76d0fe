// A GPU that holds some of the trainer's tensors. docs/reference/gpu.md says how its work is
// ordered.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "device/driver.h"
#include "device/watch.h"

namespace shardkeep {

using Events = std::vector<std::shared_ptr<const Driver::Event>>;

bool are_done(const Events& events);
// Under this thread's DeviceWatch, whose error says that it waited for `what`.
void wait_until_done(const Events& events, std::string_view what);

// Null if this Shardkeep was built without it. Throws an Error with the reason if it cannot load.
OpenDriver* load_cuda_module();

// Thread-safe, and never destroyed. Its waits and its driver's calls are under the DeviceWatch of
// the thread that makes them.
class Device {
 public:
  static constexpr std::size_t kTransitBytes = std::size_t{8} << 20;

  // By its number in sk_tensor; null for the host. The first call loads the CUDA module and pins
  // memory, so it belongs on the trainer's thread.
  static Device* find(std::uint32_t number);
  // Has `find` give a device with this driver instead.
  static void provide(std::uint32_t number, std::unique_ptr<Driver> driver);

  Device(std::uint32_t number, std::unique_ptr<Driver> driver);

  std::uint32_t number() const { return number_; }
  Driver& driver() const { return *driver_; }
  // For what has been queued on its own stream.
  Events record() const { return {driver_->record(driver_->own_stream())}; }

  // Waits for its own stream. If that fails, copies may stay queued, which nothing can take back.
  void finish_copies(std::string_view what);
  // Waits for those, on every device. Call it before the host writes to a pinned block.
  static void drain_abandoned_copies();

  // These return once the bytes have arrived, and wait for no stream of the trainer's.
  void read(std::byte* to, const std::byte* from, std::size_t bytes);
  void scan(const std::byte* from, std::size_t bytes,
            const std::function<void(std::span<const std::byte> run)>& visit);
  // `fill` gets each run of pinned memory that goes to `to`, and its offset there.
  void write(std::byte* to, std::size_t bytes,
             const std::function<void(std::byte* run, std::size_t offset, std::size_t size)>& fill);
  // In one round trip. The spans lie end to end on the host, in at most kTransitBytes.
  void read_batch(std::span<const DeviceSpan> from, std::byte* to);
  void write_batch(std::span<const DeviceSpan> to, const std::byte* from);

  // Queues a sampling, and returns where its digest will be. That lasts for 250,000 more.
  const std::uint64_t* sample(Driver::Stream stream, std::span<const DeviceSpan> spans);

  // Pinned blocks for a pool, which hands them back for the next one. For the trainer's thread.
  std::vector<std::byte*> lend_blocks(std::size_t count);
  void take_back(const std::vector<std::byte*>& blocks);

 private:
  std::byte* map_pinned(std::size_t bytes);
  void drain();
  std::unique_lock<std::mutex> take_transit();

  const std::uint32_t number_;
  const std::unique_ptr<Driver> driver_;
  std::atomic<std::uint64_t> abandonments_ = 0;
  std::atomic<std::uint64_t> drained_abandonments_ = 0;
  std::mutex transit_mutex_;
  std::byte* const transit_;
  std::uint64_t* const digests_;
  std::atomic<std::size_t> samplings_ = 0;
  std::mutex spare_mutex_;
  std::vector<std::byte*> spare_blocks_;
};

}  // namespace shardkeep
