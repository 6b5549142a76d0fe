// Whole tensors from a path that a user gave: a checkpoint, a run, or Hugging Face's safetensors.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "export/export_plan.h"
#include "pretrained/weight_set.h"
#include "reading/checkpoint.h"

namespace shardkeep {

bool is_folder(const Path& path);

inline constexpr const char* kDefaultObject = "model";

// How many elements are read at once, of up to 8 bytes each.
inline constexpr std::int64_t kRunElements = 1 << 20;

// The directory itself if it has safetensors files, and those in it that do. None for a checkpoint,
// and of a run only itself, where Trainer leaves the final model.
std::vector<Path> find_weight_folders(const Path& directory);

// Whether the path stands for safetensors files, and not for a checkpoint.
bool is_safetensors_path(const Path& path);

// A WeightSet's tensors are those of one model, kDefaultObject.
class Source {
 public:
  // Reads the manifest, or the headers of a WeightSet. In a run it takes the newest checkpoint, and
  // warns of any whose manifest cannot be read.
  Source(const Path& path, Names& warnings);

  const Path& path() const { return checkpoint_ ? checkpoint_->path() : weights_->path; }
  // The first two are null, or else the third.
  const Checkpoint* checkpoint() const { return checkpoint_.get(); }
  const Manifest* manifest() const { return checkpoint_ ? &checkpoint_->manifest() : nullptr; }
  const WeightSet* weights() const { return weights_.get(); }
  const Index& index() const { return checkpoint_ ? checkpoint_->manifest().index : index_; }

  // The one that is named, or else the model. Throws an Error with SK_ERROR_CALL if there is none.
  std::string choose_object(const std::optional<std::string>& named) const;

  // A tensor of a checkpoint that `open` and `read` take as they do a stored one.
  const TensorInfo& add_converted(const ExportedTensor& tensor);

  // Verifies the files of a checkpoint that have these tensors, which may then be read.
  void open(std::set<std::string> tensors);

  // `count` elements in row-major order, from `begin` on.
  void read(const TensorInfo& tensor, std::int64_t begin, std::int64_t count, std::byte* packed);
  // After the last read. Like all of the above, it may throw taken_away.
  void check_unchanged() const;

 private:
  void explaining_damage(const std::function<void()>& work) const;

  std::unique_ptr<Checkpoint> checkpoint_;
  std::map<std::string, ExportedTensor> converted_;
  std::pair<std::string, std::vector<std::byte>> last_converted_;

  std::unique_ptr<WeightSet> weights_;
  Index index_;
  std::map<std::string, const WeightSet::Tensor*> places_;
  std::size_t open_file_ = 0;
  std::unique_ptr<InputFile> input_;
};

}  // namespace shardkeep
