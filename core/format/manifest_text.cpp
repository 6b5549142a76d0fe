#include "format/manifest_text.h"

#include <algorithm>
#include <charconv>

#include "base/checksum.h"
#include "format/manifest.h"

namespace shardkeep {
namespace {

constexpr std::size_t kSealBytes = 38;
constexpr std::size_t kTailBytes = 2;
constexpr std::uint64_t kHeadBytes = 4096;
constexpr std::string_view kHeadKey = "\"head\": ";

// The first line, which holds the checksum of all bytes after it.
std::string seal(const Checksum& of_rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n", of_rest.text());
}

// The line that follows the head.
std::string seal_head(std::string_view head, std::uint64_t bytes_after) {
  Checksum sum;
  sum.add(head);
  return fmt::format(R"({}{{"checksum":"{}","bytes_after":{}}},{})", kHeadKey, sum.text(),
                     bytes_after, '\n');
}

bool names_a_later_format(std::string_view start) {
  constexpr std::string_view kKey = "\"version\": ";
  const std::size_t at = start.find(kKey);
  std::int64_t version = 0;
  if (at != std::string_view::npos) {
    std::from_chars(start.data() + at + kKey.size(), start.data() + start.size(), version);
  }
  return version > kFormatVersion;
}

void check_seal(std::string_view start, std::string_view tail, const Checksum& of_rest) {
  if (start.starts_with(seal(of_rest))) return;
  if (tail.find('}') == std::string_view::npos) {
    throw Error(SK_ERROR_DAMAGED, "{}: not valid JSON (its end is missing or altered)",
                kManifestName);
  }
  throw Error(SK_ERROR_DAMAGED, "{}: it was altered: its checksum does not match{}", kManifestName,
              names_a_later_format(start)
                  ? ", and it names a format version that this Shardkeep does not read"
                  : "");
}

std::string read_start(InputFile& input) {
  std::string start(std::min(kHeadBytes, input.size()), '\0');
  input.read(0, start.data(), start.size());
  return start;
}

}  // namespace

std::string print_members(const Json& members) {
  std::string text;
  for (const auto& member : members.items()) {
    if (!text.empty()) text += ",\n";
    if (member.value().is_array()) {
      append_table(text, member.key(), member.value(),
                   [&](const Json& row) { text += row.dump(); });
    } else {
      text += fmt::format("\"{}\": {}", member.key(), member.value().dump());
    }
  }
  return text;
}

std::string print_manifest(const Json& head, std::string rest) {
  std::string first = print_members(head) + ",\n";
  rest += "}\n";
  first += seal_head(first, rest.size());
  Checksum sum;
  sum.add(first);
  sum.add(rest);
  rest.insert(0, seal(sum) + first);
  return rest;
}

void check_manifest_seal(std::string_view text) {
  Checksum sum;
  sum.add(text.substr(std::min(kSealBytes, text.size())));
  check_seal(text.substr(0, kHeadBytes),
             text.substr(text.size() - std::min(kTailBytes, text.size())), sum);
}

void check_manifest_seal(InputFile& input) {
  const std::string start = read_start(input);
  if (start.size() == input.size()) return check_manifest_seal(start);
  std::string tail(kTailBytes, '\0');
  input.read(input.size() - tail.size(), tail.data(), tail.size());
  Checksum sum;
  input.scan(kSealBytes, input.size() - kSealBytes,
             [&](std::span<const std::byte> run) { sum.add(run.data(), run.size()); });
  check_seal(start, tail, sum);
}

std::optional<Json> read_head_members(InputFile& input) {
  std::string start = read_start(input);
  const std::size_t end = start.find(fmt::format(",\n{}", kHeadKey), kSealBytes);
  const std::size_t line_end = end == std::string::npos ? end : start.find('\n', end + 2);
  if (line_end == std::string::npos) return std::nullopt;
  const std::string_view text = start;
  const std::string_view head = text.substr(kSealBytes, end + 2 - kSealBytes);
  if (!text.substr(end + 2).starts_with(seal_head(head, input.size() - line_end - 1))) {
    return std::nullopt;
  }
  start[kSealBytes - 1] = '{';
  start[end] = '}';
  // It is too short to pass a limit.
  return Json::parse(text.substr(kSealBytes - 1, end + 2 - kSealBytes), nullptr, false);
}

}  // namespace shardkeep
