// The traces that FSDP and ZeRO stage 3 leave in a state dict that was saved without gathering. The
// model is not at hand, so only names and shapes can tell.
#include <algorithm>
#include <array>

#include "cli/sources/ungathered.h"
#include "cli/terminal/output.h"

namespace shardkeep {
namespace {

// How the names of modules end whose weight has two dimensions or more.
constexpr std::array kMatrixModules{"c_attn", "c_fc",         "conv",       "conv1",   "conv2",
                                    "dense",  "embed_tokens", "embeddings", "fc1",     "fc2",
                                    "linear", "lora_a",       "lora_b",     "lm_head", "proj",
                                    "to_k",   "to_q",         "to_v",       "wpe",     "wte"};

bool names_a_matrix(std::string_view module_path) {
  if (module_path.ends_with(".default"))
    module_path = module_path.substr(0, module_path.rfind('.'));
  const std::string module = fold_name(module_path.substr(module_path.rfind('.') + 1));
  const bool is_norm = module.find("norm") != std::string::npos || module.starts_with("ln_");
  return !is_norm && std::any_of(kMatrixModules.begin(), kMatrixModules.end(),
                                 [&](const char* end) { return module.ends_with(end); });
}

bool is_flattened(const StoredPiece& piece, const std::map<std::string_view, Shape>& shapes) {
  constexpr std::string_view kWeight = ".weight";
  const std::string& key = piece.name;
  if (key.ends_with("flat_param")) return true;
  if (piece.box.sizes.size() != 1 || !key.ends_with(kWeight)) return false;
  const std::string module = key.substr(0, key.size() - kWeight.size());
  // A norm's bias is as long as its weight.
  const auto bias = shapes.find(module + ".bias");
  return names_a_matrix(module) || (bias != shapes.end() && bias->second != piece.box.sizes);
}

}  // namespace

Names find_ungathered(const WeightSet& set) {
  std::map<std::string_view, Shape> shapes;
  for (const auto& [file, piece] : set.tensors) shapes[piece.name] = piece.box.sizes;
  Names empty;
  Names flat;
  for (const auto& [file, piece] : set.tensors) {
    const bool is_empty = piece.box.volume() == 0;
    if (!is_empty && !is_flattened(piece, shapes)) continue;
    (is_empty ? empty : flat).push_back(piece.name + ' ' + show_shape(piece.box.sizes));
  }
  Names findings;
  const auto note = [&](const Names& found, const char* kind, const char* engines) {
    if (found.empty()) return;
    findings.push_back(
        fmt::format("it has {}, as {} when a model is saved without gathering it: {}",
                    show_count(found.size(), kind), engines, list_names(found, 4)));
  };
  note(empty, "empty tensor", "ZeRO stage 3 and FSDP leave");
  note(flat, "flat weight", "FSDP leaves");
  return findings;
}

}  // namespace shardkeep
