#include "cli/engine_config/translation.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kMaxDocumentBytes = 1 << 20;

}  // namespace

std::string Translation::to_toml() const {
  std::string toml = fmt::format("# Matches {}.\n[strategy]\n", engine);
  if (!why_auto.empty()) toml += fmt::format("# {}\n", why_auto);
  toml += fmt::format("name = \"{}\"\n", strategy);
  std::string own;
  // They are names of classes, so nothing in them needs an escape.
  if (!units.empty()) own += fmt::format("units = [\"{}\"]\n", fmt::join(units, "\", \""));
  if (unit_size) own += fmt::format("unit_size = {}\n", *unit_size);
  if (!compute.empty()) own += fmt::format("compute = \"{}\"\n", compute);
  if (!own.empty()) toml += "# Used only where Shardkeep shards the model itself:\n" + own;
  if (stage) toml += fmt::format("\n[strategy.options]\nstage = {}\n", *stage);
  return toml;
}

Document read_document(FileSystem& files, const Path& file, bool is_yaml) {
  const std::string text = read_whole_file(files, file, kMaxDocumentBytes);
  try {
    return is_yaml ? parse_yaml(text) : parse_hjson(text);
  } catch (const Error& error) {
    throw Error(error.code(), "{}, {}", file.string(), error.what());
  }
}

Translation translate_config(FileSystem& files, const Path& file, bool is_yaml, Names& warnings) {
  const Document document = read_document(files, file, is_yaml);
  const Entry root(document, file.string(), warnings);
  if (is_yaml || root["distributed_type"] || root["compute_environment"]) {
    return translate_accelerate(files, file, root, warnings);
  }
  for (const char* key : {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu",
                          "gradient_accumulation_steps"}) {
    if (root[key]) return translate_deepspeed(root, std::nullopt);
  }
  throw Error(SK_ERROR_CONFIG,
              "{} has neither Accelerate's distributed_type, nor DeepSpeed's zero_optimization or "
              "batch size",
              file.string());
}

}  // namespace shardkeep
