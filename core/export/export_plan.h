// Which tensors an export has, under which keys, and with which configs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/text.h"
#include "export/export_names.h"
#include "format/safetensors.h"
#include "state/conversion.h"
#include "state/index.h"

namespace shardkeep {

// The key of the value by which an object says how its library lays it out.
// docs/reference/format.md has its members.
inline constexpr std::string_view kExportKey = "@export";
std::string export_value_name(const std::string& object);

struct ExportedTensor {
  TensorInfo info;    // named by its key in the file
  Conversion source;  // of tensors in the index, and never of aliases
};

// What one call of from_pretrained() reads.
struct ExportFolder {
  std::string name;  // empty for the export's own directory
  std::string stem{kModelStem};
  std::map<std::string, std::string> configs;  // text by file name
  std::vector<ExportedTensor> tensors;
  Metadata ties;      // for each key that is left out, the one that has its tensor
  Metadata metadata;  // what else its library reads from the weights' header
};

// The export's own directory comes first.
using ExportPlan = std::vector<ExportFolder>;

// The object's tensors that match, under their own keys, and tied ones once.
ExportPlan plan_plain_export(const Index& index, const std::string& object, const Names& patterns);

// As the object's value says, or a plain one if it has none. Throws an Error with SK_ERROR_MISMATCH
// if the index lacks a tensor that the folder needs. `submodule` is a path such as "text.encoder".
ExportPlan plan_export(const Index& index, const std::string& object,
                       const std::string& submodule = "");

// One for each file, with the widest types first.
std::vector<Header> divide(const ExportFolder& folder, std::uint64_t max_file_bytes);

// The text of the file that tells which of the weights' files has each key.
std::string encode_index(const std::map<std::string, std::size_t>& file_of_key, const Names& files,
                         std::uint64_t tensor_bytes);

// The value for an object whose tensors are just those of the folder.
Value describe_export(const std::string& object, const ExportFolder& folder);

}  // namespace shardkeep
