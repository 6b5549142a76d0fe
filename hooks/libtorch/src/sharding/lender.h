// Lends a strategy memory, and c10d's collectives.
#pragma once

#include <c10/core/Event.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "shardkeep/libtorch/world.hpp"
#include "shardkeep/sharding.h"

namespace shardkeep::detail {

// These wait for their result.
void broadcast_from_first(const Group& group, const at::Tensor& tensor);
void all_reduce_now(const Group& group, const at::Tensor& tensor, const c10d::ReduceOp& operation);

at::Tensor bytes_of(const at::Tensor& contiguous);

class Lender {
 public:
  explicit Lender(std::shared_ptr<World> world) : world_(std::move(world)) {}
  ~Lender();
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;

  sk_lender table();
  World& world() const { return *world_; }

  // With a version counter of its own, so that a gather is no change to autograd. On the CPU it
  // keeps its buffer mapped, so a stale view of a freed one reads zeros and cannot segfault.
  at::Tensor view(const sk_span& span) const;
  // Likewise, and also of a buffer that is freed.
  at::Tensor shaped(const sk_span& span, at::IntArrayRef shape);
  // Has autograd refuse the weight while its buffer is freed, as if it had been changed.
  void guard(const sk_span& span, const at::Tensor& weight);
  // The program gets views of these as gradients. So freeing one of their buffers leaves its memory
  // to those, until they are cleared, and it then takes up new memory. Not if it has weights too.
  void hand_over_gradients(const std::vector<sk_placement>& placements);
  // Whether the tensor lies in the span's buffer.
  bool has(const sk_span& span, const at::Tensor& tensor) const;
  bool frees_weights() const { return frees_weights_; }

  // All ranks. Makes the groups that the strategy has asked for. Not at once, since a model that is
  // built unit by unit would make hundreds that it never uses.
  void connect();

 private:
  struct Buffer {
    at::Tensor memory;
    std::vector<at::Tensor> guarded;
    bool is_freed = false;
    std::optional<std::int64_t> handed_count;
  };

  struct Work {
    std::vector<c10::intrusive_ptr<c10d::Work>> parts;
    std::function<void()> then;
  };

  void allocate(const char* dtype, std::int64_t count, std::uint64_t* buffer);
  void set_resident(std::uint64_t buffer, std::uint32_t resident);
  void copy(const sk_span* to, const sk_span* from);
  void split(std::uint32_t size, std::uint32_t stride, std::uint64_t* group);
  void all_reduce(std::uint64_t group, const sk_span* summed, std::uint64_t* work);
  void all_gather(std::uint64_t group, const sk_span* whole, std::uint64_t* work);
  void reduce_scatter(std::uint64_t group, const sk_span* part, const sk_span* whole,
                      std::uint64_t* work);
  void is_done(std::uint64_t work, std::uint32_t* done);
  void wait(std::uint64_t work);
  void any(std::uint8_t* flags, std::uint64_t count);
  void broadcast(std::uint64_t group, const sk_span* span, std::uint32_t root, std::uint64_t* work);
  void reduce(std::uint64_t group, const sk_span* summed, std::uint32_t root, std::uint64_t* work);
  void all_gather_uneven(std::uint64_t group, const sk_span* whole, const std::int64_t* counts,
                         std::uint64_t* work);
  void all_to_all(std::uint64_t group, const sk_span* to, const std::int64_t* to_counts,
                  const sk_span* from, const std::int64_t* from_counts, std::uint64_t* work);
  void scale(const sk_span* span, double factor);
  void add(const sk_span* to, const sk_span* from, double factor);
  void quantize(const sk_span* codes, const sk_span* scales, const sk_span* from);
  void dequantize(const sk_span* to, const sk_span* codes, const sk_span* scales);
  void locate(const sk_span* span, void** data, std::uint32_t* device);
  at::Tensor make_memory(at::ScalarType dtype, std::int64_t count) const;
  void keep_pace(const sk_span& reduced);
  const Group& group_at(std::uint64_t group);
  Work& start(std::uint64_t* number);

  const std::shared_ptr<World> world_;
  std::vector<Buffer> buffers_;
  bool frees_weights_ = false;
  std::vector<std::pair<int, int>> shapes_;  // of the groups: size and stride
  std::optional<int> set_;
  std::vector<Group> groups_;
  std::optional<c10::Event> last_reduction_;
  std::uint64_t last_reduced_ = 0;  // a buffer
  std::map<std::uint64_t, Work> works_;
  std::uint64_t works_started_ = 0;
};

}  // namespace shardkeep::detail
