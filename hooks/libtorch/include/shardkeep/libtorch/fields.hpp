// Naming the variables of a C++ object, which is all that it takes to save and to load it.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace shardkeep {

// A load fills a tensor in place if it has the stored shape and dtype, and otherwise replaces it.
using Field = std::variant<bool*, int*, unsigned*, std::int64_t*, float*, double*, std::string*,
                           at::Tensor*, std::optional<std::int64_t>*, std::optional<std::string>*,
                           std::tuple<double, double>*, std::vector<std::int64_t>*,
                           std::vector<double>*, std::vector<at::Tensor>*, std::deque<at::Tensor>*,
                           std::optional<std::vector<at::Tensor>>*>;
using Fields = std::map<std::string, Field>;

// How to save one class of optimizer. With Python's names for the class and the fields, its
// checkpoints resume there too.
struct OptimizerFormat {
  template <typename Options, typename State>
  static OptimizerFormat of(std::string name, Fields (*of_options)(Options&),
                            Fields (*of_state)(State&)) {
    return {std::move(name),
            [=](auto& options) { return of_options(dynamic_cast<Options&>(options)); },
            [=](auto& state) { return of_state(dynamic_cast<State&>(state)); },
            [] { return std::make_unique<State>(); }};
  }

  std::string name;
  std::function<Fields(torch::optim::OptimizerOptions&)> options;
  std::function<Fields(torch::optim::OptimizerParamState&)> state;
  std::function<std::unique_ptr<torch::optim::OptimizerParamState>()> make_state;
  // Whether it may step slices of the weights. Its state is then integers, and tensors with a
  // number for each element. If not, it must step each weight without regard to the others, or have
  // the strategy ddp.
  bool is_elementwise = true;
};

}  // namespace shardkeep
