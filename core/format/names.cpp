#include "format/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "state/own_replicas.h"

namespace shardkeep {
namespace {

constexpr std::string_view kCommittedPrefix = "shardkeep-";
constexpr std::string_view kDataSuffix = ".safetensors";
constexpr std::string_view kPendingSuffix = "-attached";

// What follows "shardkeep-<id>". Empty for any other name.
std::string_view after_id(std::string_view name) {
  if (!name.starts_with(kCommittedPrefix)) return {};
  name.remove_prefix(kCommittedPrefix.size());
  return is_id(name.substr(0, kIdDigits)) ? name.substr(kIdDigits) : std::string_view();
}

}  // namespace

bool is_scratch_name(std::string_view name) { return name.starts_with(kScratchPrefix); }

std::string data_file_name(std::string_view id, int rank, std::string_view part) {
  return fmt::format("{}{}-{:05}-{}{}", kCommittedPrefix, id, rank, part, kDataSuffix);
}

std::optional<std::pair<int, std::string_view>> split_data_file_name(std::string_view name) {
  if (!is_data_file_name(name)) return std::nullopt;
  const char* const end = name.data() + name.size() - kDataSuffix.size();
  int rank = -1;
  const char* dash = std::from_chars(after_id(name).data() + 1, end, rank).ptr;
  if (rank < 0 || *dash != '-') return std::nullopt;
  return std::pair(rank, std::string_view(dash + 1, end));
}

std::string part_in(std::string_view name, int rank) {
  const auto split = split_data_file_name(name);
  return std::string(split && split->first == rank ? split->second : "");
}

bool is_data_file_name(std::string_view name) {
  const std::string_view rest = after_id(name);
  return name.size() <= kMaxNameBytes && rest.starts_with('-') && rest.ends_with(kDataSuffix) &&
         std::all_of(rest.begin(), rest.end() - kDataSuffix.size(), [](char c) {
           return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || c == '-';
         });
}

std::string pending_name(std::string_view id) {
  return fmt::format("{}{}{}", kCommittedPrefix, id, kPendingSuffix);
}

bool is_pending_name(std::string_view name) { return after_id(name) == kPendingSuffix; }

std::string id_in(std::string_view name) {
  if (!is_data_file_name(name) && !is_pending_name(name)) return "";
  return std::string(name.substr(kCommittedPrefix.size(), kIdDigits));
}

std::string marker_name(std::string_view id) {
  return fmt::format("{}{}.json", kScratchPrefix, id);
}

bool is_reserved_name(std::string_view name) {
  return name == kManifestName || name == kReadmeName || is_scratch_name(name) ||
         is_data_file_name(name) || is_pending_name(name);
}

bool may_name_a_bundle(std::string_view name) {
  return name.ends_with(".ckpt") || name.ends_with(".pt") || name.ends_with(".pth");
}

std::string show_object(std::string_view name) {
  if (name == "@random") return "the RNG state";
  if (name == "@lightning_rank") return "the RNG state and the epoch's metrics";
  if (const std::string_view model = model_of_strategy_state(name); !model.empty()) {
    return fmt::format("the state of the strategy of '{}'", model);
  }
  if (name == "@data") return "the dataloader's batches";
  return fmt::format("'{}'", name.substr(name.starts_with('@') ? 1 : 0));
}

bool is_attachment_path(std::string_view path) {
  if (path.size() > kMaxAttachmentPathBytes || path.find('\0') != std::string_view::npos ||
      is_reserved_name(path.substr(0, path.find('/')))) {
    return false;
  }
  for (std::size_t depth = 0; depth < kMaxAttachmentDepth; ++depth) {
    const std::string_view name = path.substr(0, path.find('/'));
    if (name.empty() || name == "." || name == ".." || name.size() > kMaxNameBytes) return false;
    if (name.size() == path.size()) return true;
    path.remove_prefix(name.size() + 1);
  }
  return false;
}

}  // namespace shardkeep
