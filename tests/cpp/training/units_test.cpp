// How a model is divided into units.
#include "training/units.h"

#include "support/support.h"

namespace shardkeep {
namespace {

// A root with an embedding, and two blocks that each have a bias, a weight and a frozen weight.
Units units_of_two_blocks(const Config& config) {
  const std::array<sk_module, 3> modules{{{sizeof(sk_module), 0, "Net", 0},
                                          {sizeof(sk_module), 0, "Block", 0},
                                          {sizeof(sk_module), 0, "Block", 0}}};
  constexpr std::uint32_t kSize = sizeof(sk_parameter);
  std::vector<sk_parameter> parameters{{kSize, SK_PARAMETER_TRAINABLE, "embed", "BF16", 50, 0}};
  for (const std::uint64_t block : {1, 2}) {
    parameters.push_back({kSize, SK_PARAMETER_TRAINABLE, "bias", "BF16", 3, block});
    parameters.push_back({kSize, SK_PARAMETER_TRAINABLE, "weight", "BF16", 300, block});
    parameters.push_back({kSize, 0, "frozen", "BF16", 7, block});
  }
  return choose_units(
      {sizeof(sk_model), 0, modules.data(), modules.size(), parameters.data(), parameters.size()},
      config);
}

TEST(Units, AModuleIsOneByItsClassOrItsSize) {
  EXPECT_EQ(units_of_two_blocks({}).blocks.size(), 1);
  EXPECT_EQ(units_of_two_blocks({.units = {"Block"}}).blocks.size(), 3);
  EXPECT_EQ(units_of_two_blocks({.unit_size = 310}).blocks.size(), 3);
  EXPECT_EQ(units_of_two_blocks({.unit_size = 311}).blocks.size(), 1);
  EXPECT_THROW(units_of_two_blocks({.units = {"Layer"}}), Error);
}

TEST(Units, TrainedWeightsGetWideMastersAndLargeOnesAreAligned) {
  const Units units = units_of_two_blocks({.units = {"Block"}});
  const PackedParameter& weight = units.parameters.at(2);
  EXPECT_EQ(weight.offset, 16);
  EXPECT_EQ(units.flats.at(weight.flat).elements, 316);
  EXPECT_EQ(units.flats.at(weight.flat).master_dtype, "F32");
  EXPECT_EQ(units.flats.at(units.parameters.at(3).flat).master_dtype, "BF16");
}

}  // namespace
}  // namespace shardkeep
