#include "training/layouts.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/error.h"
#include "shardkeep/abi.hpp"

namespace shardkeep {
namespace {

sk_span part_of(const sk_span& span, std::int64_t offset, std::int64_t count) {
  return span.buffer == 0 ? sk_span{} : sk_span{span.buffer, span.offset + offset, count};
}

void repack(const sk_layout& layout, Flat& flat, std::vector<PackedParameter>& parameters) {
  std::vector<PackedParameter*> in_order;
  for (const std::size_t i : flat.parameters) {
    parameters[i].offset = layout.offsets[in_order.size()];
    in_order.push_back(&parameters[i]);
  }
  std::ranges::sort(in_order, {}, [](auto* one) { return std::pair(one->offset, one->elements); });
  flat.elements = 0;
  for (const PackedParameter* one : in_order) {
    if (one->offset < flat.elements || one->offset > layout.weights.count - one->elements) {
      throw Error(SK_ERROR_PLUGIN,
                  "its layout puts {} over another parameter or outside the weights; mend the "
                  "plugin's lay_out",
                  one->name);
    }
    flat.elements = one->offset + one->elements;
  }
}

void check_spans(const sk_layout& layout, const Flat& flat) {
  const bool has_weights = layout.weights.buffer != 0 && layout.masters.buffer != 0 &&
                           layout.weights.count >= flat.elements && layout.begin >= 0 &&
                           layout.masters.count >= 0;
  const bool has_gradients = layout.gradients.buffer != 0 && layout.master_gradients.buffer != 0 &&
                             layout.gradients.count >= flat.elements &&
                             layout.master_gradients.count == layout.masters.count;
  if (has_weights && (has_gradients || !flat.trainable)) return;
  throw Error(
      SK_ERROR_PLUGIN,
      "its layout of a unit of {} elements has a missing or short span; mend the plugin's lay_out",
      flat.elements);
}

// Leaves the flag only where there is something to differ, and returns the ranks of one replica.
int settle_differing_replicas(const Units& units, std::vector<sk_layout>& layouts,
                              const std::vector<std::uint8_t>& are_cut, int rank, int ranks) {
  std::set<std::pair<std::uint32_t, std::uint32_t>> places;
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    sk_layout& layout = layouts[i];
    const bool is_declared = (layout.flags & SK_LAYOUT_REPLICAS_DIFFER) != 0;
    if (is_declared && are_cut[i] == 0) {
      layout.replica = rank;
      layout.replicas = ranks;
    }
    const bool differs = is_declared && layout.replicas > 1 && units.flats[i].trainable;
    if (!differs) layout.flags &= ~SK_LAYOUT_REPLICAS_DIFFER;
    if (!units.flats[i].trainable) continue;
    places.insert(differs ? std::pair(layout.replica, layout.replicas) : std::pair(0U, 1U));
  }
  if (places.empty()) return ranks;
  const auto [replica, replicas] = *places.begin();
  if (places.size() == 1 && replica < replicas && ranks % replicas == 0) {
    return ranks / static_cast<int>(replicas);
  }
  throw Error(SK_ERROR_PLUGIN,
              "its layouts must let replicas differ in all trainable units or none, with one "
              "number of replicas that divides the ranks; mend the plugin's lay_out");
}

}  // namespace

UnitDescriptions::UnitDescriptions(const Units& units) : parameters_(units.flats.size()) {
  for (const Flat& flat : units.flats) {
    std::vector<sk_unit_parameter>& parameters = parameters_[units_.size()];
    for (const std::size_t i : flat.parameters) {
      const PackedParameter& one = units.parameters[i];
      parameters.push_back({sizeof(sk_unit_parameter), static_cast<std::uint32_t>(one.shape.size()),
                            one.name.c_str(), one.shape.data(), one.offset, one.elements});
    }
    const std::uint32_t flags = (flat.trainable ? SK_UNIT_TRAINABLE : 0) |
                                (units.blocks[flat.block].encloses ? SK_UNIT_ENCLOSES : 0);
    units_.push_back({sizeof(sk_unit), flags, flat.elements, flat.master_dtype.c_str(),
                      flat.compute_dtype.c_str(), parameters.data(), parameters.size()});
  }
}

void adopt_layout(const sk_layout& layout, std::size_t flat, Units& units) {
  if (layout.offsets != nullptr) repack(layout, units.flats[flat], units.parameters);
  check_spans(layout, units.flats[flat]);
  for (const double tolerance : {layout.weight_tolerance, layout.gradient_tolerance}) {
    if (tolerance >= 0 && tolerance < 1) continue;
    throw Error(SK_ERROR_PLUGIN,
                "its layout has a tolerance of {}, which is not from 0 to below 1; mend the "
                "plugin's lay_out",
                tolerance);
  }
  if ((layout.flags & SK_LAYOUT_WHOLE_PARAMETERS) == 0) return;
  for (const std::size_t i : units.flats[flat].parameters) {
    const PackedParameter& one = units.parameters[i];
    const std::int64_t count = part_in_run(one, layout.begin, layout.masters.count).second;
    if (count == 0 || count == one.elements) continue;
    throw Error(SK_ERROR_PLUGIN,
                "its layout promises whole parameters, but cuts {}; mend the plugin's lay_out",
                one.name);
  }
}

std::pair<std::int64_t, std::int64_t> part_in_run(const PackedParameter& parameter,
                                                  std::int64_t begin, std::int64_t count) {
  const auto within = [&](std::int64_t at) {
    return std::clamp<std::int64_t>(at - begin, 0, count);
  };
  const std::int64_t first = within(parameter.offset);
  return {first, within(parameter.offset + parameter.elements) - first};
}

std::vector<sk_span> find_padding(const Units& units, std::size_t flat, const sk_span& gradients) {
  std::set<std::pair<std::int64_t, std::int64_t>> runs{{gradients.count, 0}};
  for (const std::size_t i : units.flats[flat].parameters) {
    runs.emplace(units.parameters[i].offset, units.parameters[i].elements);
  }
  std::vector<sk_span> padding;
  std::int64_t end = 0;
  for (const auto& [offset, elements] : runs) {
    if (offset > end) padding.push_back(part_of(gradients, end, offset - end));
    end = offset + elements;
  }
  return padding;
}

std::vector<sk_placement> place_parameters(const Units& units, std::vector<sk_layout> layouts,
                                           const std::vector<std::uint8_t>& are_cut, int rank,
                                           int ranks) {
  const int averaged_ranks = settle_differing_replicas(units, layouts, are_cut, rank, ranks);
  std::vector<sk_placement> placements;
  for (const PackedParameter& one : units.parameters) {
    const sk_layout& layout = layouts[one.flat];
    const bool is_whole = are_cut[one.flat] == 0;
    const bool keeps_shape = is_whole || (layout.flags & SK_LAYOUT_WHOLE_PARAMETERS) != 0;
    const bool differs = (layout.flags & SK_LAYOUT_REPLICAS_DIFFER) != 0;
    const auto [first, count] = part_in_run(one, layout.begin, layout.masters.count);
    auto& placement = placements.emplace_back(make_sized<sk_placement>());
    placement.is_whole = is_whole ? 1 : 0;
    placement.unit = units.blocks[units.flats[one.flat].block].module;
    placement.weights = part_of(layout.weights, one.offset, one.elements);
    placement.gradients = part_of(layout.gradients, one.offset, one.elements);
    placement.masters = part_of(layout.masters, first, count);
    placement.master_gradients = part_of(layout.master_gradients, first, count);
    placement.flat_begin = count > 0 ? layout.begin + first - one.offset : 0;
    placement.replica = layout.replica;
    placement.replicas = layout.replicas;
    placement.flags =
        (keeps_shape ? SK_PLACEMENT_KEEPS_SHAPE : 0) | (differs ? SK_PLACEMENT_REPLICAS_DIFFER : 0);
    placement.averaged_ranks = averaged_ranks;
  }
  return placements;
}

}  // namespace shardkeep
