// The names under which Hugging Face's libraries look for a model's files.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace shardkeep {

// What the names of the weight files start with: for transformers, diffusers and PEFT, and for
// diffusers' adapters.
inline constexpr std::string_view kModelStem = "model";
inline constexpr std::string_view kAdapterStem = "adapter_model";
inline constexpr std::string_view kLoraStem = "pytorch_lora_weights";
inline constexpr std::array<std::string_view, 4> kWeightStems{kModelStem, "diffusion_pytorch_model",
                                                              kAdapterStem, kLoraStem};

// Their readers know no index, so they are never split.
inline bool is_adapter_stem(std::string_view stem) {
  return stem == kAdapterStem || stem == kLoraStem;
}

inline constexpr const char* kModelConfig = "config.json";
inline constexpr const char* kGenerationConfig = "generation_config.json";
inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr std::array<std::string_view, 3> kConfigNames{kModelConfig, kGenerationConfig,
                                                              kAdapterConfig};

inline constexpr std::string_view kSafetensorsSuffix = ".safetensors";

std::string single_file_name(std::string_view stem);
std::string index_file_name(std::string_view stem);
// `number` counts from 1.
std::string numbered_file_name(std::string_view stem, std::size_t number, std::size_t count);

// Also a variant's, such as model.safetensors.index.fp16.json.
bool is_index_name(const std::string& name);

// Of a Python module, as a model has that needs trust_remote_code.
bool is_code_name(const std::string& name);

// One of several files, as "-00001-of-00002" says.
bool is_numbered_file_name(const std::string& name);

// Whether an export with this stem may have given the name to a file of weights or to their index.
bool is_exported_name(const std::string& name, std::string_view stem);

// Whether from_pretrained() may start from a file of this name, be it a pickle. A variant's is
// loaded only by a call that names it, and so does not count.
bool is_loadable_name(const std::string& name);

}  // namespace shardkeep
