// A GPU that holds some of the trainer's tensors. docs/gpu.md says how its work is ordered.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "device/driver.h"

namespace shardkeep {

using Events = std::vector<std::shared_ptr<const Driver::Event>>;

bool are_done(const Events& events);
// `check` is called now and then, and throws to end the wait.
void wait_until_done(const Events& events, const std::function<void()>& check = nullptr);

// Thread-safe, and never destroyed.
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

  // These return once the bytes have arrived, and wait for no stream of the trainer's.
  void read(std::byte* to, const std::byte* from, std::size_t bytes);
  void scan(const std::byte* from, std::size_t bytes,
            const std::function<void(std::span<const std::byte> run)>& visit);
  // `fill` gets each run of pinned memory that goes to `to`, and its offset there.
  void write(std::byte* to, std::size_t bytes,
             const std::function<void(std::byte* run, std::size_t offset, std::size_t size)>& fill);

  // Queues a sampling, and returns where its digest will be. That lasts for 250,000 more.
  const std::uint64_t* sample(Driver::Stream stream, std::span<const DeviceSpan> spans);

  // Pinned blocks for a pool, which hands them back for the next one. For the trainer's thread.
  std::vector<std::byte*> lend_blocks(std::size_t count);
  void take_back(const std::vector<std::byte*>& blocks);

 private:
  std::byte* map_pinned(std::size_t bytes);

  const std::uint32_t number_;
  const std::unique_ptr<Driver> driver_;
  std::mutex transit_mutex_;
  std::byte* const transit_;
  std::uint64_t* const digests_;
  std::atomic<std::size_t> samplings_ = 0;
  std::mutex spare_mutex_;
  std::vector<std::byte*> spare_blocks_;
};

}  // namespace shardkeep
