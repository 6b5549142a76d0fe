#include "tracked/split_groups.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <sstream>
#include <vector>

#include "shardkeep/libtorch/error.hpp"

namespace shardkeep::detail {
namespace {

constexpr const char* kGroupParts = "/@groups/";

// The lists of keys, as Python's json.dumps() writes them.
std::string text_of_keys(const Json& settings) {
  std::vector<std::string> groups;
  for (const Json& group : settings.at("param_groups")) {
    std::vector<std::string> keys;
    for (const Json& key : group.at("params")) keys.push_back(key.dump(-1, ' ', true));
    groups.push_back("[" + c10::Join(", ", keys) + "]");
  }
  return "[" + c10::Join(", ", groups) + "]";
}

// zlib's CRC-32, followed by its Adler-32.
std::uint64_t checksums_of(const std::string& text) {
  std::uint32_t crc = ~0U;
  std::uint32_t low = 1;
  std::uint32_t high = 0;
  for (const unsigned char byte : text) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xedb88320U);
    low = (low + byte) % 65521;
    high = (high + low) % 65521;
  }
  return std::uint64_t{~crc} << 32 | high << 16 | low;
}

std::vector<const Json*> parts_of(const Offer& offer) {
  std::vector<const Json*> parts;
  for (const auto& [name, value] : offer.values) {
    if (name.starts_with(offer.name + kGroupParts) && !name.ends_with("/@dtypes")) {
      parts.push_back(&value);
    }
  }
  return parts;
}

// Python's learning rate may be a tensor, which has another name in each part.
Json::object_t options_of(const Json& group) {
  auto options = group.get<Json::object_t>();
  std::erase_if(options, [](const auto& option) {
    return option.first == "params" || option.second.contains("$tensor");
  });
  return options;
}

}  // namespace

std::string name_of_part(const std::string& optimizer, const Json& settings) {
  std::ostringstream name;
  name.imbue(std::locale::classic());
  name << optimizer << kGroupParts << std::hex << std::setfill('0') << std::setw(16)
       << checksums_of(text_of_keys(settings));
  return name.str();
}

Json fitted_settings(const Offer& offer, const Json& live, const std::set<std::string>* held) {
  std::vector<const Json*> parts = parts_of(offer);
  if (parts.empty() && held == nullptr) return offer.value(offer.name);
  if (parts.empty()) parts.push_back(&offer.value(offer.name));
  std::map<std::string, const Json*> unclaimed;  // each stored key's group
  for (const Json* part : parts) {
    for (const Json& group : part->at("param_groups")) {
      for (const Json& key : group.at("params")) unclaimed[key.get<std::string>()] = &group;
    }
  }
  const std::map<std::string, const Json*> homes = unclaimed;

  Json groups = Json::array();
  for (const Json& group : live.at("param_groups")) {
    const Json* source = nullptr;
    Json keys = Json::array();
    for (const auto& key : group.at("params").get<std::set<std::string>>()) {
      const auto home = homes.find(key);
      if (home == homes.end()) continue;
      if (source != nullptr && source != home->second &&
          options_of(*source) != options_of(*home->second)) {
        throw Error(c10::str("group ", groups.size(), " of '", offer.name,
                             "' has weights that were saved with different options, such as the "
                             "learning rate: ",
                             keys.back().get<std::string>(), ", ", key,
                             ". Group the weights as the saving job did"),
                    SK_ERROR_MISMATCH);
      }
      source = home->second;
      keys.push_back(key);
      unclaimed.erase(key);
    }
    // A group may have no weights on this rank.
    const Json& spare = parts[0]->at("param_groups");
    groups.push_back(source != nullptr ? *source
                                       : spare.at(std::min(groups.size(), spare.size() - 1)));
    groups.back()["params"] = std::move(keys);
  }
  // The check of the groups then names these.
  for (const auto& [key, group] : unclaimed) {
    if (!groups.empty() && (held == nullptr || held->contains(key))) {
      groups[0]["params"].push_back(key);
    }
  }
  Json fitted = *parts[0];
  fitted["param_groups"] = std::move(groups);
  return fitted;
}

}  // namespace shardkeep::detail
