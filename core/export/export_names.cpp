#include "export/export_names.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

namespace shardkeep {
namespace {

// With ksh's extensions, such as ?(optional) and +(repeated).
bool has_form(const std::string& name, const std::string& pattern) {
  return ::fnmatch(pattern.c_str(), name.c_str(), FNM_EXTMATCH) == 0;
}

}  // namespace

std::string single_file_name(std::string_view stem) {
  return fmt::format("{}{}", stem, kSafetensorsSuffix);
}

std::string index_file_name(std::string_view stem) {
  return single_file_name(stem) + ".index.json";
}

std::string numbered_file_name(std::string_view stem, std::size_t number, std::size_t count) {
  return single_file_name(fmt::format("{}-{:05}-of-{:05}", stem, number, count));
}

bool is_index_name(const std::string& name) { return has_form(name, "*.safetensors.*index.*json"); }

bool is_code_name(const std::string& name) { return has_form(name, "+([A-Za-z0-9_]).py"); }

bool is_numbered_file_name(const std::string& name) {
  return has_form(name, "*-+([0-9])-of-+([0-9])?(.*).safetensors");
}

bool is_exported_name(const std::string& name, std::string_view stem) {
  // The longer form has the id of an export that was under way.
  return name == single_file_name(stem) || name == index_file_name(stem) ||
         has_form(name, fmt::format("{}?(-shardkeep-+([0-9a-f]))-+([0-9])-of-+([0-9]).safetensors",
                                    stem));
}

bool is_loadable_name(const std::string& name) {
  const auto is_of = [&](std::string_view stem, std::string_view suffix) {
    return has_form(name, fmt::format("{}.{}?(.index.json)", stem, suffix));
  };
  return std::any_of(kWeightStems.begin(), kWeightStems.end(), [&](std::string_view stem) {
    return is_of(stem, "safetensors") || is_of(stem == kModelStem ? "pytorch_model" : stem, "bin");
  });
}

}  // namespace shardkeep
