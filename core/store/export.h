// Whole tensors in Hugging Face's layout: model.safetensors, or numbered files and their index.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "state/index.h"
#include "store/safetensors.h"
#include "store/staging.h"

namespace shardkeep {

inline constexpr std::uint64_t kMaxExportFileBytes = 5'000'000'000;

// Takes pieces in any order and writes each straight to its place, so no tensor is ever whole in
// memory. Nothing shows in the directory before `publish`.
class Export {
 public:
  // Names lose their object's. Tied tensors are stored once.
  Export(FileSystem& files, const Path& directory, const Index& index,
         std::uint64_t max_file_bytes = kMaxExportFileBytes);

  void put(const std::string& name, const View& piece);

  // Also removes the weight files of an earlier export. An empty `config_json` is not written.
  void publish(const std::string& config_json);

 private:
  struct Place {
    std::size_t file;
    StoredPiece whole;
  };

  void write_packed(const Place& place, const View& piece);
  std::string encode_index() const;
  void remove_earlier_weights(const std::string& spared);

  FileSystem& files_;
  Staging staging_;
  Names names_;
  std::vector<std::unique_ptr<OutputFile>> outputs_;
  std::map<std::string, Place, std::less<>> places_;
};

}  // namespace shardkeep
