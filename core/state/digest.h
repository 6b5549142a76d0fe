// Telling whether state differs between ranks, or has changed since a mark.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "base/checksum.h"
#include "state/state.h"

namespace shardkeep {

// Adds their elements in row-major order, and calls `attend` now and then.
void add_views(Checksum& sum, const std::vector<View>& views, const std::function<void()>& attend);

// Gets each run of a packed tensor on the host, while that is still in the cache.
using OnHashed = std::function<void(std::span<const std::byte>)>;

// Of every name, shape and byte in the object, whatever its strides, or in what has that spread.
std::uint64_t digest(const Object& object, std::optional<std::uint32_t> spread = std::nullopt,
                     const OnHashed& on_hashed = nullptr);

// The same for each tensor, or else of a few bytes of it.
std::vector<std::uint64_t> digest_each(const std::vector<const Tensor*>& tensors, bool in_full);

// For each object with spans: a digest of its version and of a few bytes of each span. Cheap enough
// for every step, it catches a rewrite, but not a sparse edit that moves no version.
using Samples = std::map<std::string, std::uint64_t>;

// Samples that devices may have yet to take.
class Sampling {
 public:
  // On which stream a device samples. By default its own.
  using StreamOf = std::function<Driver::Stream(Device&)>;

  Sampling() = default;
  explicit Sampling(const State& state, const StreamOf& stream_of = nullptr);

  // Waits for the devices.
  Samples get() const;

 private:
  Samples of_host_;
  std::vector<std::pair<std::string, const std::uint64_t*>> of_devices_;
  Events taken_;
};

inline Samples take_samples(const State& state) { return Sampling(state).get(); }

// The like for each object's replicated tensors and values.
Samples sample_replicated(const State& state);

// Whether they are equal for every object that both have.
bool agree(const Samples& a, const Samples& b);

// Each object's sk_object.writes.
using Writes = std::map<std::string, std::uint64_t>;
Writes count_writes(const State& state);

}  // namespace shardkeep
