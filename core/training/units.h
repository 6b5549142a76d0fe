// Dividing a model into units, and packing each unit's parameters into flat tensors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "config/config.h"
#include "shardkeep/box.hpp"
#include "shardkeep/sharding.h"

namespace shardkeep {

// What a strategy knows as a unit: the parameters of one module that are alike in their dtypes and
// in being trainable, end to end.
struct Flat {
  std::size_t block = 0;
  bool trainable = false;
  std::string master_dtype;
  std::string compute_dtype;
  std::int64_t elements = 0;
  std::vector<std::size_t> parameters;
};

// What the trainer knows as a unit: a module, with the parameters in it that are in no inner one.
struct Block {
  std::size_t module = 0;
  bool encloses = false;  // other blocks
  std::vector<std::size_t> flats;
};

struct PackedParameter {
  std::string name;
  std::size_t flat = 0;
  std::int64_t offset = 0;
  std::int64_t elements = 0;
  Shape shape;
};

// Blocks and flats are in the order of the modules, so the root's come first.
struct Units {
  std::vector<Block> blocks;
  std::vector<Flat> flats;
  std::vector<PackedParameter> parameters;
};

// Whether it is one of the dtypes to compute in.
bool is_float(std::string_view dtype);

Units choose_units(const sk_model& model, const Config& config);

}  // namespace shardkeep
