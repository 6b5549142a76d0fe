#include "base/temporary_names.h"

#include <algorithm>

namespace shardkeep {
namespace {

// Where the path that goes on at `from` ends, or only that one name of it.
std::size_t end_of_path(const std::string& message, std::size_t from, bool one_name = false) {
  return std::min(message.find_first_of(one_name ? " :,;')/" : " :,;')", from), message.size());
}

}  // namespace

bool is_id(std::string_view text) {
  return text.size() == kIdDigits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string hide_temporary_names(std::string message) {
  const std::string draft = '/' + std::string(kDraftParent) + '/';
  for (std::size_t at = 0; (at = message.find(kScratchPrefix, at)) != std::string::npos; ++at) {
    const std::string_view rest = std::string_view(message).substr(at + kScratchPrefix.size());
    if (!is_id(rest.substr(0, kIdDigits))) continue;
    const std::string_view after = rest.substr(kIdDigits);
    const std::size_t end = message.size() - after.size();
    if (after.starts_with(kDoomedSuffix)) continue;
    if (!after.starts_with(draft)) {
      message.replace(at, end_of_path(message, end) - at, "<temporary file>");
      continue;
    }
    // Staging lies in the checkpoint's folder if that exists, and its name then comes twice.
    const std::size_t name = end + draft.size();
    const std::string inside =
        '/' + message.substr(name, end_of_path(message, name, true) - name) + '/';
    if (std::string_view(message).substr(0, at).ends_with(inside)) at -= inside.size() - 1;
    message.erase(at, name - at);
  }
  return message;
}

}  // namespace shardkeep
