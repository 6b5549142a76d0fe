#include "store/manifest.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "base/checksum.h"
#include "base/error.h"
#include "store/file_check.h"

namespace shardkeep {
namespace {

constexpr std::size_t kSealBytes = 38;
constexpr std::size_t kTailBytes = 2;
// A longer file is not held in memory until its checksum is known to match.
constexpr std::uint64_t kHeadBytes = 1 << 20;

// The first line, which holds the checksum of all bytes after it.
std::string seal(const Checksum& of_rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n", of_rest.text());
}

bool names_a_later_format(std::string_view head) {
  constexpr std::string_view kKey = "\"version\": ";
  const std::size_t at = head.find(kKey);
  std::int64_t version = 0;
  if (at != std::string_view::npos) {
    std::from_chars(head.data() + at + kKey.size(), head.data() + head.size(), version);
  }
  return version > kFormatVersion;
}

void check_seal(std::string_view head, std::string_view tail, const Checksum& of_rest) {
  if (head.starts_with(seal(of_rest))) return;
  if (tail.find('}') == std::string_view::npos) {
    throw Error(SK_ERROR_DAMAGED, "{}: not valid JSON (its end is missing or altered)",
                kManifestName);
  }
  throw Error(SK_ERROR_DAMAGED, "{}: it was altered: its checksum does not match{}", kManifestName,
              names_a_later_format(head)
                  ? ", and it names a format version that this Shardkeep does not read"
                  : "");
}

void check_seal_in_passing(InputFile& input) {
  std::string head(kHeadBytes, '\0');
  std::string tail(kTailBytes, '\0');
  input.read(0, head.data(), head.size());
  input.read(input.size() - tail.size(), tail.data(), tail.size());
  Checksum sum;
  input.scan(kSealBytes, input.size() - kSealBytes,
             [&](std::span<const std::byte> run) { sum.add(run.data(), run.size()); });
  check_seal(head, tail, sum);
}

// One table row to a line, so that grep and diff are of use.
std::string print_members(const Json& members) {
  std::string text;
  for (const auto& member : members.items()) {
    text += fmt::format("{}\"{}\": ", text.empty() ? "" : ",\n", member.key());
    if (!member.value().is_array() || member.value().empty()) {
      text += member.value().dump();
      continue;
    }
    const char* separator = "[\n  ";
    for (const Json& row : member.value()) text += std::exchange(separator, ",\n  ") + row.dump();
    text += "\n]";
  }
  return text + "}\n";
}

void check_length(std::size_t length, std::size_t most, const char* what, std::uint32_t code) {
  if (length > most) throw Error(code, "'{}' has {} entries; the limit is {}", what, length, most);
}

void check_rules(const Manifest& manifest, std::uint32_t code) {
  if (!is_id(manifest.id)) throw Error(code, "it has the impossible id '{:.200}'", manifest.id);
  if (manifest.ranks < 1 || manifest.step < 0 || manifest.step > kMaxCount ||
      manifest.sequence < 1 || manifest.sequence > kMaxCount) {
    throw Error(code, "its step, sequence or ranks is out of range");
  }
  check_length(manifest.files.size(), kMaxListedFiles, "files", code);
  check_length(manifest.attached.size(), kMaxListedFiles, "attached", code);
  check_length(manifest.superseded.size(), kMaxListedFiles, "superseded", code);
  check_length(manifest.metrics.size(), kMaxMetrics, "metrics", code);
  std::set<std::string_view> names;
  const auto admit = [&](const std::string& name, bool is_possible) {
    if (is_possible && names.insert(name).second) return;
    throw Error(code, "it lists the impossible file '{:.200}'", name);
  };
  for (const FileRecord& file : manifest.files) {
    admit(file.name, is_data_file_name(file.name) && file.rank.value_or(0) >= 0 &&
                         file.rank.value_or(0) < manifest.ranks);
  }
  for (const Attachment& file : manifest.attached) admit(file.path, is_attachment_path(file.path));
  for (const std::string& path : manifest.superseded) admit(path, is_attachment_path(path));
  for (const auto& [name, value] : manifest.metrics) {
    if (!std::isfinite(value)) throw Error(code, "the metric '{}' is {}", name, value);
  }
}

Json encode_attachment(const Attachment& file) {
  if (!file.is_regular()) return {{"path", file.path}};
  return {{"path", file.path}, {"bytes", file.bytes}, {"checksum", file.checksum}};
}

Attachment decode_attachment(const Json& json) {
  Attachment file{json.at("path")};
  if (!json.contains("checksum")) return file;
  file.bytes = to_count(json.at("bytes"), "a file's size", kMaxCount);
  file.checksum = json.at("checksum");
  return file;
}

Manifest from_members(const Json& json) {
  if (json.at("format") != "shardkeep") throw Error(SK_ERROR_DAMAGED, "it is of another format");
  const Json& version = json.at("version");
  if (!version.is_number_integer() || version < 1 || version > kFormatVersion) {
    throw Error(
        SK_ERROR_MISMATCH,
        "it is of format {:.20}, and this Shardkeep reads formats up to {}; upgrade Shardkeep",
        version.dump(), kFormatVersion);
  }
  Manifest manifest;
  manifest.id = json.at("id");
  manifest.sequence = to_count(json.at("sequence"), "its sequence");
  manifest.step = to_count(json.at("step"), "its step");
  manifest.ranks = static_cast<int>(to_count(json.at("ranks"), "its ranks", INT32_MAX));
  manifest.created = json.at("created");
  // Row by row, since a whole conversion would first make room for rows that may be nonsense.
  for (const Json& row : json.at("objects")) manifest.objects.push_back(row);
  from_json(json, manifest.index);
  for (const char* key : {"files", "attached", "superseded"}) {
    if (json.contains(key))
      check_length(json.at(key).size(), kMaxListedFiles, key, SK_ERROR_DAMAGED);
  }
  for (const Json& row : json.at("files")) manifest.files.push_back(row);
  if (json.contains("attached")) {
    for (const Json& row : json.at("attached")) manifest.attached.push_back(decode_attachment(row));
  }
  if (json.contains("superseded")) {
    for (const Json& row : json.at("superseded")) manifest.superseded.push_back(row);
  }
  if (json.contains("metrics")) manifest.metrics = json.at("metrics").get<Metrics>();
  check_rules(manifest, SK_ERROR_DAMAGED);
  return manifest;
}

Json to_members(const Manifest& manifest) {
  check_rules(manifest, SK_ERROR_CALL);
  Json members = {{"format", "shardkeep"},      {"version", kFormatVersion},
                  {"id", manifest.id},          {"sequence", manifest.sequence},
                  {"step", manifest.step},      {"ranks", manifest.ranks},
                  {"created", manifest.created}};
  if (!manifest.metrics.empty()) members["metrics"] = manifest.metrics;
  members["objects"] = manifest.objects;
  to_json(members, manifest.index);
  members["files"] = manifest.files;
  for (const Attachment& file : manifest.attached) {
    members["attached"].push_back(encode_attachment(file));
  }
  if (!manifest.superseded.empty()) members["superseded"] = manifest.superseded;
  return members;
}

}  // namespace

void to_json(Json& json, const FileRecord& file) {
  json = {{"name", file.name}, {"bytes", file.bytes}, {"checksum", file.checksum}};
  if (file.rank) json["rank"] = *file.rank;
}

void from_json(const Json& json, FileRecord& file) {
  file.name = json.at("name");
  file.bytes = to_count(json.at("bytes"), "a file's size", kMaxCount);
  file.checksum = json.at("checksum");
  file.rank.reset();
  if (json.contains("rank")) file.rank = to_count(json.at("rank"), "a file's rank", INT32_MAX);
}

std::uint64_t Manifest::bytes() const {
  std::uint64_t total = 0;
  for (const FileRecord& file : files) total += file.bytes;
  return total;
}

const ObjectInfo* Manifest::find_object(std::string_view name) const {
  for (const ObjectInfo& object : objects) {
    if (object.name == name) return &object;
  }
  return nullptr;
}

std::string encode_manifest(const Manifest& manifest) {
  try {
    const std::string rest = print_members(to_members(manifest));
    Checksum sum;
    sum.add(rest);
    std::string text = seal(sum) + rest;
    if (text.size() > kMaxManifestBytes) {
      throw Error(SK_ERROR_CALL,
                  "it would have {} bytes; the limit is {}. Keep large state in tensors",
                  text.size(), kMaxManifestBytes);
    }
    check_json_limits(text, SK_ERROR_CALL);
    return text;
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_CALL, "{}: a name is not UTF-8 ({})", kManifestName, error.what());
  } catch (const Error& error) {
    throw error.within(kManifestName);
  }
}

Manifest decode_manifest(std::string_view text) {
  Checksum sum;
  sum.add(text.substr(std::min(kSealBytes, text.size())));
  check_seal(text.substr(0, kHeadBytes),
             text.substr(text.size() - std::min(kTailBytes, text.size())), sum);
  try {
    return from_members(parse_json(text, SK_ERROR_DAMAGED));
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_DAMAGED, "{}: it is malformed ({})", kManifestName, error.what());
  } catch (const Error& error) {
    throw error.within(kManifestName);
  }
}

Manifest read_manifest(FileSystem& files, const Path& checkpoint, const char* name) {
  const auto input = open_listed(files, checkpoint, name);
  if (input->size() > kMaxManifestBytes) {
    throw Error(SK_ERROR_DAMAGED, "{} has {} bytes; the limit is {}", name, input->size(),
                kMaxManifestBytes);
  }
  if (input->size() > kHeadBytes) check_seal_in_passing(*input);
  std::string text(input->size(), '\0');
  input->read(0, text.data(), text.size());
  return decode_manifest(text);
}

std::optional<Manifest> read_manifest_if_sound(FileSystem& files, const Path& checkpoint,
                                               const char* name) {
  try {
    return read_manifest(files, checkpoint, name);
  } catch (const Error& error) {
    if (error.code() == SK_ERROR_IO) throw;
    return std::nullopt;
  }
}

}  // namespace shardkeep
