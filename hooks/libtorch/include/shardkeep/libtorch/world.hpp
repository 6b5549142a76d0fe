// A job's ranks, and their c10d groups.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace shardkeep {

class Keeper;

namespace detail {
class Gates;
class Lender;
class ShardedModel;
}  // namespace detail

using Group = c10::intrusive_ptr<c10d::Backend>;
using Store = c10::intrusive_ptr<c10d::Store>;

// Over the interfaces in GLOO_SOCKET_IFNAME, or else that of the host's name.
Group make_gloo_group(const Store& store, int rank, int ranks);

class World {
 public:
  using MakeGroup = std::function<Group(const Store& store, int rank, int ranks)>;

  // The ranks that torchrun's variables describe, or this process alone if there are none. The
  // first call joins them, and later ones give the same world.
  static std::shared_ptr<World> from_environment(const MakeGroup& make_group = make_gloo_group,
                                                 at::Device device = at::kCPU);

  // All ranks. `device` is the one that this rank trains on, and whose tensors the groups carry.
  World(Store store, int rank, int ranks, MakeGroup make_group = make_gloo_group,
        at::Device device = at::kCPU);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  at::Device device() const { return device_; }

  // All ranks. The collectives of a world's groups stop at its keepers' gates, so make your own on
  // this group or on one from `split`.
  const Group& group() const { return all_; }

  // All ranks, in one order: this rank's group of `size` ranks that are `stride` apart. Calls with
  // the same arguments give the same group.
  Group split(int size, int stride, const std::string& purpose);

  // By group. Any thread may ask, also while another is in a collective.
  std::map<std::string, std::uint64_t> count_collectives() const;

 private:
  friend class Keeper;
  friend class detail::Lender;
  friend class detail::ShardedModel;

  // Throws if the ranks do not divide so.
  void check_split(int size, int stride) const;

  const Store store_;
  const int rank_;
  const int ranks_;
  const MakeGroup make_group_;
  const at::Device device_;
  const std::shared_ptr<detail::Gates> gates_;
  Group all_;
  mutable std::mutex mutex_;
  std::map<std::string, Group> groups_;
};

}  // namespace shardkeep
