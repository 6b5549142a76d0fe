// Tells core what autograd does with a model. The model's units own it.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "sharding/lender.h"
#include "sharding/outline.h"
#include "sharding/sharded_parameter.h"

namespace shardkeep::detail {

// Null for a tensor that no strategy has placed. Any thread may ask.
std::shared_ptr<ShardedParameter> find_sharded(const at::Tensor& parameter);
std::set<std::shared_ptr<ShardedModel>> owners_of(const std::vector<at::Tensor>& parameters);
// The same, each with the indices of its own among them.
std::map<std::shared_ptr<ShardedModel>, std::vector<std::uint64_t>> by_owner(
    const std::vector<at::Tensor>& parameters);
// What this rank holds of any parameter.
Piece piece_of(const at::Tensor& parameter);

class ShardedModel : public std::enable_shared_from_this<ShardedModel> {
 public:
  // All ranks.
  static void shard(sk_keeper* keeper, std::shared_ptr<World> world,
                    const std::shared_ptr<torch::nn::Module>& root, const ShardOptions& options);

  explicit ShardedModel(std::shared_ptr<World> world) : lender_(std::move(world)) {}
  ~ShardedModel();
  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;

  const Group& group() const { return lender_.world().group(); }
  sk_sharding* handle() const { return handle_.get(); }
  bool is_whole() const { return is_whole_; }
  std::string distributed_type() const { return sk_sharding_type(handle_.get()); }
  bool is_accumulating() const { return sk_sharding_is_accumulating(handle_.get()) != 0; }

  // The second follows also if the first throws. Both may swap the tensors for others.
  void before_forward(std::uint64_t unit, const Tensors& inputs);
  void after_forward(std::uint64_t unit, const Tensors& outputs);
  // Gives up a backward that has thrown, if there is one.
  void recover();
  void discard_gradient(const ShardedParameter& parameter);
  void begin_step();
  void finish_step(const std::vector<std::uint64_t>& indices);
  void note_new_masters();

  bool synchronizes = true;

 private:
  static void refuse_part_of_another(const Outline& outline);
  void place(Outline& outline);
  void watch_gradient(std::size_t index);
  sk_activity activity(std::uint64_t unit) const;
  void begin_pass(const Tensors& inputs);
  bool watch_inputs(std::uint64_t unit, const Tensors& inputs);
  void watch_output(std::uint64_t unit, const at::Tensor& output);
  void before_backward(std::uint64_t unit, std::uint64_t made_after);
  void on_gradient(std::size_t index);
  void finish_backward();
  void end_backward(std::uint8_t* used);
  void share_buffers() const;

  Lender lender_;
  std::unique_ptr<sk_sharding, void (*)(sk_sharding*)> handle_{nullptr, sk_sharding_destroy};
  std::weak_ptr<torch::nn::Module> root_;
  std::deque<ShardedParameter> parameters_;
  std::map<std::uint64_t, std::vector<ShardedParameter*>> units_;
  std::optional<at::ScalarType> narrow_dtype_;
  bool is_whole_ = true;
  bool is_filled_ = true;
  bool replicas_differ_ = false;
};

}  // namespace shardkeep::detail
