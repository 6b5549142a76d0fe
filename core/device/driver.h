// What core needs of one GPU. The CUDA module implements it, and so does the tests' device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace shardkeep {

// Bytes in a device's memory.
struct DeviceSpan {
  const std::byte* data;
  std::uint64_t bytes;
};

// Of a span, this many at its start, in its middle and at its end make a sample.
inline constexpr std::uint64_t kSampleBytes = 32;
// As many as fit in the arguments of one kernel.
inline constexpr std::size_t kSpansPerSample = 240;

// Thread-safe. A failure throws a std::exception. Only `pin` may wait for the device, but any call
// can be held up by another thread's that does.
class Driver {
 public:
  using Stream = void*;

  class Event {
   public:
    virtual ~Event() = default;  // never blocks, so that any thread may drop one under a lock
    virtual bool is_done() const = 0;

    std::uint32_t device = 0;  // its number, which core fills in
  };

  virtual ~Driver() = default;

  // One that never waits for another.
  virtual Stream own_stream() = 0;
  // For good: unpinning would wait for the device too.
  virtual void pin(std::byte* memory, std::size_t bytes) = 0;

  // These queue their work. The host's memory must be pinned.
  virtual std::unique_ptr<Event> record(Stream stream) = 0;
  virtual void download(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  virtual void upload(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  // A digest of the spans' samples, in their order.
  virtual void sample(Stream stream, std::span<const DeviceSpan> spans, std::uint64_t* digest) = 0;
};

// The module's one export. It ships with core, so it is no part of the ABI.
using OpenDriver = Driver*(int ordinal);
inline constexpr const char* kOpenDriver = "shardkeep_open_driver";

}  // namespace shardkeep
