// One model's weights as Hugging Face's libraries write them: a safetensors file, or an index and
// its files.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/text.h"
#include "format/safetensors.h"

namespace shardkeep {

struct WeightSet {
  struct Tensor {
    std::size_t file;
    StoredPiece piece;
  };

  // Reads the headers. What is damaged goes into `problems`.
  WeightSet(Files& from, Path file_or_index);

  // Throws an Error with SK_ERROR_DAMAGED if there are problems.
  void require_sound() const;
  std::uint64_t tensor_bytes() const;

  Path path;
  std::vector<Path> files;
  std::vector<Tensor> tensors;  // in the order of their bytes
  Metadata ties;                // for each key that its writer left out, the one that it kept
  Names problems;
  Names warnings;

 private:
  void read_file(Files& from, const Path& file);
  void read_index(Files& from);
};

// What a directory has of them.
struct WeightFolder {
  WeightFolder(Files& files, const Path& directory);

  std::vector<Path> sets;
  Names strays;   // numbered files that no index lists
  Names doubled;  // single files that have an index of the same name beside them
  bool has_index = false;
};

bool is_weight_set_name(const std::string& name);

// The set that the path names, or the one that from_pretrained() would take from the directory.
// Throws if there is none, or a choice to make.
Path choose_weight_set(Files& files, const Path& path);

}  // namespace shardkeep
