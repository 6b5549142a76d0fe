// Hugging Face's safetensors as one model to load from.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "pretrained/weight_set.h"
#include "reading/tensor_source.h"
#include "state/conversion.h"

namespace shardkeep {

// Whether the path is a file of weights or their index, or has a model's weights under their usual
// names and neither is a checkpoint nor has any.
bool is_pretrained(Files& files, const Path& path);
// As a run's directory may have too, beside its checkpoints.
bool has_model_files(Files& files, const Path& directory);

// The set is sound. Its keys become names of `object`.
class Pretrained final : public TensorSource {
 public:
  Pretrained(WeightSet set, std::string object, Files& files);

  // From now on it has these tensors in place of the stored ones. `sources` is JSON, with a list of
  // each one's key and source.
  void convert(const Json& sources);

  const Path& path() const override { return set_.path; }
  const Index& index() const override { return index_; }
  const TensorInfo* find(const std::string& name) const override { return by_name_->find(name); }
  void read(const TensorInfo& tensor, const View& destination) override;
  // Takes its value "@sources", its dtypes, and those of its ties whose tensors are equal here.
  void suit(Object& destination) override;

 private:
  void read_stored(const TensorInfo& stored, const View& destination);
  bool are_equal(const TensorInfo& one, const TensorInfo& other);

  const WeightSet set_;
  const std::string object_;
  Files& files_;
  std::map<std::string, const WeightSet::Tensor*> stored_;
  std::map<std::string, Conversion> sources_;
  Index index_;
  std::optional<TensorsByName> by_name_;
  std::size_t open_file_ = 0;
  std::unique_ptr<InputFile> input_;
};

}  // namespace shardkeep
