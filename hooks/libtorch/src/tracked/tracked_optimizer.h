#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tracked/tracked.h"

namespace shardkeep::detail {

// Throws for a class that is not one of torch::optim's.
OptimizerFormat stock_format(const std::string& name, const torch::optim::Optimizer& optimizer);

// Each once.
std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

// Its state is keyed by parameter name.
class TrackedOptimizer : public Tracked {
 public:
  TrackedOptimizer(std::shared_ptr<torch::optim::Optimizer> optimizer, OptimizerFormat format);

  // Many loops clear their gradients only before the next backward.
  void note_used_gradients();

  Description describe(const Query& query) const override;
  Restoration prepare_load(const Offer& offer, const Objects& objects) override;

  const std::shared_ptr<torch::optim::Optimizer> optimizer;

 private:
  using Keys = std::map<const void*, std::string>;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  Keys find_keys(const Objects& objects) const;
  bool is_part_of_split(const Objects& objects) const;
  Fields state_of(const at::Tensor& parameter) const;
  bool has_unused_gradients() const;
  Json settings(const Keys& keys) const;
  // Adds its tensors, and returns its value.
  Json describe_state(Description& description, const std::string& name,
                      const at::Tensor& parameter) const;
  void restore_settings(Restoration& restoration, const Offer& offer, const Keys& keys,
                        const Json& stored);
  void restore_state(Restoration& restoration, const Offer& offer, const std::string& name,
                     const std::string& suffix, const at::Tensor& parameter);

  const OptimizerFormat format_;
  std::map<WeakTensor, std::int64_t> used_gradients_;  // with their versions
};

}  // namespace shardkeep::detail
