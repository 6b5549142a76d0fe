// The shardkeep.toml that matches the configuration of Accelerate or DeepSpeed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/engine_config/document.h"
#include "config/config.h"

namespace shardkeep {

struct Translation {
  std::string format;  // "accelerate" or "deepspeed"
  std::string engine;  // in words
  std::string strategy{kAutoStrategy};
  std::string why_auto;
  std::optional<std::int64_t> stage;
  // These count only where Shardkeep shards the model itself.
  Names units;
  std::optional<std::int64_t> unit_size;
  std::string compute;

  std::string to_toml() const;
};

// For a YAML or a JSON file. Throws an Error with SK_ERROR_CONFIG for one that cannot be read, or
// that sets what Shardkeep would refuse in the job.
Translation translate_config(FileSystem& files, const Path& file, bool is_yaml, Names& warnings);

// The parts of that.
Document read_document(FileSystem& files, const Path& file, bool is_yaml);
Translation translate_accelerate(FileSystem& files, const Path& file, const Entry& root,
                                 Names& warnings);
// `auto_stage` is what the framework puts in place of a stage that is "auto", if that is known.
Translation translate_deepspeed(const Entry& root, std::optional<std::int64_t> auto_stage);
Translation translate_zero_stage(std::int64_t stage);
std::int64_t read_zero_stage(const Entry& stage);
void refuse_nvme(const Entry& device);

}  // namespace shardkeep
