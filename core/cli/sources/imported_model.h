// Hugging Face's safetensors as a model in a checkpoint. docs/reference/import.md has the rules,
// which the Python half follows too.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "export/export_plan.h"
#include "format/manifest.h"
#include "pretrained/pretrained.h"
#include "snapshot/data_output.h"
#include "store/store.h"

namespace shardkeep {

// Borrows the set, which is sound.
class ImportedModel {
 public:
  // Reads the configs beside the set. `sources` are as for Pretrained::convert, or null.
  ImportedModel(const WeightSet& set, std::string object, const Json& sources);

  bool is_adapter() const { return is_adapter_; }
  bool has_config(const std::string& name) const { return folder_.configs.contains(name); }

  // Writes the data files, and adds them and the model's entries to the manifest.
  void write(const FileSet& staging, Manifest& manifest);

 private:
  void read_configs();
  void write_file(DataOutput& output, const std::string& part, std::vector<TensorInfo> tensors);
  void add_notes(Index& index) const;
  std::string name_of(const std::string& key) const { return object_ + '/' + key; }
  const std::string& bare_key(const std::string& name) const {
    return bare_keys_.at(std::string(key_of(name)));
  }

  const WeightSet& set_;
  const std::string object_;
  Pretrained weights_;
  std::map<std::string, std::string> bare_keys_;
  ExportFolder folder_;
  bool is_adapter_ = false;
  std::map<std::tuple<std::string_view, Shape, std::uint64_t>, Names> keys_by_content_;
};

}  // namespace shardkeep
