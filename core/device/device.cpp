#include "device/device.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <thread>

#include "base/error.h"
#include "system/installation.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

constexpr std::chrono::microseconds kPoll{20};
constexpr std::chrono::milliseconds kWatchInterval{20};
constexpr std::size_t kDigests = kBlockBytes / sizeof(std::uint64_t);

struct Devices {
  std::mutex mutex;
  std::map<std::uint32_t, Device*> by_number;
};

Devices& devices() {
  static auto* const all = new Devices;  // a keeper's threads may still run while the process exits
  return *all;
}

// Shows each call to the thread's watch.
class WatchedDriver final : public Driver {
 public:
  WatchedDriver(std::uint32_t number, std::unique_ptr<Driver> inner)
      : number_(number), inner_(std::move(inner)) {}

  Stream own_stream() override { return inner_->own_stream(); }

  void pin(std::byte* memory, std::size_t bytes) override {
    const DeviceWait wait("CUDA to pin memory", number_);
    inner_->pin(memory, bytes);
  }

  std::unique_ptr<Event> record(Stream stream) override {
    const DeviceWait wait("CUDA to record an event", number_);
    std::unique_ptr<Event> event = inner_->record(stream);
    event->device = number_;
    return event;
  }

  void download(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) override {
    const DeviceWait wait("CUDA to start a copy to the host", number_);
    inner_->download(stream, to, from, bytes);
  }

  void upload(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) override {
    const DeviceWait wait("CUDA to start a copy from the host", number_);
    inner_->upload(stream, to, from, bytes);
  }

  void sample(Stream stream, std::span<const DeviceSpan> spans, std::uint64_t* digest) override {
    const DeviceWait wait("CUDA to launch the check for changed tensors", number_);
    inner_->sample(stream, spans, digest);
  }

 private:
  const std::uint32_t number_;
  const std::unique_ptr<Driver> inner_;
};

// The driver's own waits have no deadline, and could not be ended if a rank were lost.
template <typename Condition>
void poll_until(std::string_view what, std::uint32_t device, const Condition& condition) {
  using Clock = std::chrono::steady_clock;
  DeviceWait wait(what, device);
  for (Clock::time_point checked = Clock::now(); !condition();) {
    if (Clock::now() - checked > kWatchInterval) {
      wait.check();
      checked = Clock::now();
    }
    std::this_thread::sleep_for(kPoll);
  }
}

std::unique_ptr<Driver> open_cuda(int ordinal) {
  OpenDriver* const open = load_cuda_module();
  if (open == nullptr) {
    throw Error(SK_ERROR_CALL,
                "a tensor is on a GPU, but this Shardkeep was built without the CUDA toolkit; "
                "build it again with nvcc in PATH");
  }
  return std::unique_ptr<Driver>(open(ordinal));
}

}  // namespace

OpenDriver* load_cuda_module() {
  const std::filesystem::path module = installed_tree() / SHARDKEEP_CUDA_MODULE;
  if (!std::filesystem::exists(module)) return nullptr;
  void* library = ::dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = library != nullptr ? ::dlsym(library, kOpenDriver) : nullptr;
  if (open == nullptr) {
    throw Error(SK_ERROR_CALL,
                "the CUDA module cannot be loaded: {}; for tensors on a GPU, check that NVIDIA's "
                "driver is installed, and that the container has it",
                ::dlerror());
  }
  return reinterpret_cast<OpenDriver*>(open);
}

bool are_done(const Events& events) {
  return std::all_of(events.begin(), events.end(), [](const auto& event) {
    const DeviceWait wait("CUDA to say whether its work is done", event->device);
    return event->is_done();
  });
}

void wait_until_done(const Events& events, std::string_view what) {
  for (const auto& event : events)
    poll_until(what, event->device, [&] { return event->is_done(); });
}

Device* Device::find(std::uint32_t number) {
  if (number == 0) return nullptr;
  const std::lock_guard lock(devices().mutex);
  Device*& device = devices().by_number[number];
  if (device == nullptr) device = new Device(number, open_cuda(static_cast<int>(number - 1)));
  return device;
}

void Device::provide(std::uint32_t number, std::unique_ptr<Driver> driver) {
  const std::lock_guard lock(devices().mutex);
  devices().by_number[number] = new Device(number, std::move(driver));
}

Device::Device(std::uint32_t number, std::unique_ptr<Driver> driver)
    : number_(number),
      driver_(std::make_unique<WatchedDriver>(number, std::move(driver))),
      transit_(map_pinned(kTransitBytes)),
      digests_(reinterpret_cast<std::uint64_t*>(map_pinned(kBlockBytes))) {
  // A kernel is loaded when it first runs, which waits for the device.
  sample(driver_->own_stream(), {});
  wait_until_done(record(), "a first kernel to run");
}

void Device::finish_copies(std::string_view what) {
  try {
    wait_until_done(record(), what);
  } catch (...) {
    ++abandonments_;
    throw;
  }
}

void Device::drain_abandoned_copies() {
  std::unique_lock lock(devices().mutex);
  const std::map<std::uint32_t, Device*> all = devices().by_number;
  lock.unlock();
  for (const auto& [number, device] : all) {
    if (device != nullptr) device->drain();
  }
}

void Device::drain() {
  const std::uint64_t abandonments = abandonments_;
  if (abandonments == drained_abandonments_) return;
  wait_until_done(record(), "copies that an earlier failure has left behind");
  drained_abandonments_ = abandonments;
}

std::unique_lock<std::mutex> Device::take_transit() {
  std::unique_lock lock(transit_mutex_, std::defer_lock);
  poll_until("another thread's copy", number_, [&] { return lock.try_lock(); });
  drain();
  return lock;
}

void Device::read(std::byte* to, const std::byte* from, std::size_t bytes) {
  scan(from, bytes, [&](std::span<const std::byte> run) { to = std::ranges::copy(run, to).out; });
}

void Device::scan(const std::byte* from, std::size_t bytes,
                  const std::function<void(std::span<const std::byte>)>& visit) {
  const std::unique_lock lock = take_transit();
  for (std::size_t done = 0; done < bytes; done += kTransitBytes) {
    const std::size_t size = std::min(kTransitBytes, bytes - done);
    driver_->download(driver_->own_stream(), transit_, from + done, size);
    finish_copies("a copy to the host");
    visit({transit_, size});
  }
}

void Device::write(std::byte* to, std::size_t bytes,
                   const std::function<void(std::byte*, std::size_t, std::size_t)>& fill) {
  const std::unique_lock lock = take_transit();
  for (std::size_t done = 0; done < bytes; done += kTransitBytes) {
    const std::size_t size = std::min(kTransitBytes, bytes - done);
    fill(transit_, done, size);
    driver_->upload(driver_->own_stream(), to + done, transit_, size);
    finish_copies("a copy from the host");
  }
}

void Device::read_batch(std::span<const DeviceSpan> from, std::byte* to) {
  const std::unique_lock lock = take_transit();
  std::size_t done = 0;
  for (const auto& [data, bytes] : from) {
    if (bytes > 0) driver_->download(driver_->own_stream(), transit_ + done, data, bytes);
    done += bytes;
  }
  finish_copies("a copy to the host");
  std::copy_n(transit_, done, to);
}

void Device::write_batch(std::span<const DeviceSpan> to, const std::byte* from) {
  const std::unique_lock lock = take_transit();
  std::size_t done = 0;
  for (const auto& [data, bytes] : to) {
    if (bytes == 0) continue;
    std::copy_n(from + done, bytes, transit_ + done);
    driver_->upload(driver_->own_stream(), const_cast<std::byte*>(data), transit_ + done, bytes);
    done += bytes;
  }
  finish_copies("a copy from the host");
}

const std::uint64_t* Device::sample(Driver::Stream stream, std::span<const DeviceSpan> spans) {
  std::uint64_t* digest = digests_ + samplings_++ % kDigests;
  driver_->sample(stream, spans, digest);
  return digest;
}

std::vector<std::byte*> Device::lend_blocks(std::size_t count) {
  const std::lock_guard lock(spare_mutex_);
  if (const std::size_t missing = count - std::min(count, spare_blocks_.size())) {
    std::byte* memory = map_pinned(missing * kBlockBytes);
    for (std::size_t i = 0; i < missing; ++i) spare_blocks_.push_back(memory + i * kBlockBytes);
  }
  std::vector<std::byte*> lent(spare_blocks_.end() - std::ptrdiff_t(count), spare_blocks_.end());
  spare_blocks_.resize(spare_blocks_.size() - count);
  return lent;
}

void Device::take_back(const std::vector<std::byte*>& blocks) {
  const std::lock_guard lock(spare_mutex_);
  spare_blocks_.insert(spare_blocks_.end(), blocks.begin(), blocks.end());
}

std::byte* Device::map_pinned(std::size_t bytes) {
  std::byte* memory = map_blocks(bytes);
  try {
    driver_->pin(memory, bytes);
  } catch (...) {
    unmap_blocks(memory, bytes);
    throw current_error().within(
        fmt::format("cannot pin {} MiB for snapshots; lower checkpoint.pool_mib", bytes >> 20));
  }
  return memory;
}

}  // namespace shardkeep
