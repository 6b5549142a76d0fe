// A model's modules and parameters, as core wants them in order to choose the units.
#pragma once

#include <torch/nn/module.h>

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "shardkeep/libtorch/keeper.hpp"
#include "shardkeep/sharding.h"

namespace shardkeep::detail {

class Outline {
 public:
  struct Module {
    torch::nn::Module* module = nullptr;
    UnitBase* unit = nullptr;  // if it can be one
    std::size_t parent = 0;
    std::string class_name;
  };
  struct Parameter {
    std::string name;
    at::Tensor tensor;
    std::size_t module = 0;  // the innermost that holds every place of it
    bool keeps_dtype = false;
  };

  explicit Outline(torch::nn::Module& root);

  // Valid as long as this outline, until the next call.
  sk_model to_c(const ShardOptions& options);

  std::vector<Module> modules;
  std::vector<Parameter> parameters;

 private:
  void add(torch::nn::Module& module, const std::string& prefix, std::size_t parent);
  void widen(std::size_t& holder, std::size_t other) const;

  std::map<const void*, std::size_t> numbers_;  // of modules and of parameters
  std::vector<sk_module> c_modules_;
  std::vector<sk_parameter> c_parameters_;
  std::deque<c10::DimVector> c_shapes_;
};

}  // namespace shardkeep::detail
