#include "format/manifest.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <set>
#include <unordered_set>

#include "base/error.h"
#include "format/file_check.h"
#include "format/manifest_text.h"
#include "format/safetensors.h"

namespace shardkeep {
namespace {

// A longer file is not held in memory until its checksum is known to match.
constexpr std::uint64_t kTrustedBytes = 1 << 20;
constexpr std::size_t kMaxJointFiles = 4096;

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
  check_length(manifest.joint.size(), kMaxJointFiles, "joint", code);
  check_length(manifest.metrics.size(), kMaxMetrics, "metrics", code);
  std::unordered_set<std::string_view> names(manifest.files.size());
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
  for (const JointFile& file : manifest.joint) {
    const auto it = std::ranges::find(manifest.attached, file.path, &Attachment::path);
    if (it != manifest.attached.end() && it->is_regular() && it->bytes == file.bytes) continue;
    throw Error(code, "'{:.200}' is no attached file of {} bytes", file.path, file.bytes);
  }
  for (const auto& [name, value] : manifest.metrics) {
    if (!std::isfinite(value)) throw Error(code, "the metric '{}' is {}", name, value);
  }
}

void append_file(std::string& text, const FileRecord& file) {
  append_quoted(text += R"({"name":)", file.name);
  append_quoted(text += fmt::format(R"(,"bytes":{},"checksum":)", file.bytes), file.checksum);
  if (file.rank) text += fmt::format(R"(,"rank":{})", *file.rank);
  if (!file.chunks.empty()) {
    append_quoted(text += R"(,"chunks":)", file.chunks);
    (text += R"(,"header":)") +=
        Json{{"bytes", file.header_bytes}, {"checksum", file.header_checksum}}.dump();
  }
  text += '}';
}

FileRecord read_file(JsonCursor& json) {
  FileRecord file;
  std::optional<std::string_view> checksum;
  std::optional<std::int64_t> bytes;
  std::optional<Json> header;
  json.object([&](std::string_view key) {
    if (key == "name" || key == "chunks") {
      (key == "name" ? file.name : file.chunks) = json.string();
    } else if (key == "bytes") {
      bytes = json.count("a file's size", kMaxCount);
    } else if (key == "checksum") {
      checksum = json.string();
    } else if (key == "rank") {
      file.rank = json.count("a file's rank", INT32_MAX);
    } else if (Json given = json.value(); key == "header") {
      header = std::move(given);
    }
  });
  file.bytes = JsonCursor::required(bytes, "bytes");
  file.checksum = JsonCursor::required(checksum, "checksum");
  if (file.chunks.empty()) return file;
  const Json members = JsonCursor::required(std::move(header), "header");
  file.header_bytes = to_count(members.at("bytes"), "a header's size", kMaxHeaderBytes + 8);
  file.header_checksum = members.at("checksum");
  return file;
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

Json encode_joint_file(const JointFile& file) {
  Json ranges = Json::array();
  for (const auto& [tensor, begin, count, offset] : file.ranges) {
    ranges.push_back({tensor, begin, count, offset});
  }
  Json json{{"path", file.path}, {"bytes", file.bytes}, {"ranges", std::move(ranges)}};
  if (!file.chunks.empty()) json["chunks"] = file.chunks;
  return json;
}

JointFile decode_joint_file(const Json& json) {
  JointFile file{.path = json.at("path"), .chunks = json.value("chunks", "")};
  file.bytes = to_count(json.at("bytes"), "a file's size", kMaxCount);
  for (const Json& row : json.at("ranges")) {
    const auto count = [&](int at) { return to_count(row.at(at), "a range's extent", kMaxCount); };
    file.ranges.push_back({row.at(0), count(1), count(2), static_cast<std::uint64_t>(count(3))});
  }
  return file;
}

// The sequence orders those of one second.
Moment moment_in_format_1(const std::string& created, std::int64_t sequence) {
  constexpr std::int64_t kPerSecond = 1'000'000;
  std::tm time{};
  const bool is_known = ::strptime(created.c_str(), "%Y-%m-%dT%H:%M:%SZ", &time) != nullptr;
  const std::int64_t seconds =
      std::clamp<std::int64_t>(is_known ? ::timegm(&time) : 0, 0, kMaxCount / kPerSecond - 1);
  return {"", seconds * kPerSecond + std::min(sequence, kPerSecond - 1), sequence};
}

Moment decode_moment(const Json& json) {
  return {json.at("job"), to_count(json.at("clock"), "a clock", kMaxCount)};
}

void check_version(const Json& version) {
  if (!version.is_number_integer() || version < 1 || version > kFormatVersion) {
    throw Error(
        SK_ERROR_MISMATCH,
        "it is of format {:.20}, and this Shardkeep reads formats up to {}; upgrade Shardkeep",
        version.dump(), kFormatVersion);
  }
}

SaveRecord decode_save_record(const Json& json) {
  if (json.at("format") != "shardkeep") throw Error(SK_ERROR_DAMAGED, "it is of another format");
  check_version(json.at("version"));
  SaveRecord result;
  result.id = json.at("id");
  result.sequence = to_count(json.at("sequence"), "its sequence", kMaxCount);
  result.step = to_count(json.at("step"), "its step");
  result.ranks = static_cast<int>(to_count(json.at("ranks"), "its ranks", INT32_MAX));
  result.created = json.at("created");
  result.moment = json.contains("clock") ? decode_moment(json)
                                         : moment_in_format_1(result.created, result.sequence);
  if (json.contains("metrics")) result.metrics = json.at("metrics").get<Metrics>();
  return result;
}

// Reads the long tables into the manifest. Returns all members, with null for those.
Json read_tables(std::string_view text, Manifest& manifest) {
  Json others = Json::object();
  auto& members = others.get_ref<Json::object_t&>();
  // That map would look through its keys for each new one, and copy its members as it grows.
  std::vector<std::pair<std::string_view, Json>> found;
  JsonCursor json(text);
  json.object([&](std::string_view key) {
    Json& value = found.emplace_back(key, nullptr).second;
    if (key == "files") {
      json.array([&] {
        manifest.files.push_back(read_file(json));
        check_length(manifest.files.size(), kMaxListedFiles, "files", SK_ERROR_DAMAGED);
      });
    } else if (!read_index_member(json, key, manifest.index)) {
      value = json.value();
    }
    // A later format may have other tables.
    if (key == "version") check_version(value);
  });
  json.end();
  members.reserve(found.size());
  for (auto& [key, value] : found) members.emplace_back(key, std::move(value));
  return others;
}

Manifest decode_members(std::string_view text) {
  Manifest manifest;
  const Json json = read_tables(text, manifest);
  static_cast<SaveRecord&>(manifest) = decode_save_record(json);
  for (const char* table : {"tensors", "aliases", "values", "files"}) json.at(table);
  manifest.ancestry.add(manifest.moment);
  if (json.contains("follows")) {
    for (const Json& row : json.at("follows")) manifest.ancestry.add(decode_moment(row));
  }
  // Row by row, since a whole conversion would first make room for rows that may be nonsense.
  for (const Json& row : json.at("objects")) manifest.objects.push_back(row);
  for (const char* key : {"attached", "superseded"}) {
    if (json.contains(key))
      check_length(json.at(key).size(), kMaxListedFiles, key, SK_ERROR_DAMAGED);
  }
  if (json.contains("tilings")) {
    for (const Json& row : json.at("tilings")) {
      manifest.tilings.push_back(decode_tiling(row, manifest.index.tensors, manifest.ranks));
    }
  }
  if (json.contains("attached")) {
    for (const Json& row : json.at("attached")) manifest.attached.push_back(decode_attachment(row));
  }
  if (json.contains("joint")) {
    for (const Json& row : json.at("joint")) manifest.joint.push_back(decode_joint_file(row));
  }
  if (json.contains("superseded")) {
    for (const Json& row : json.at("superseded")) manifest.superseded.push_back(row);
  }
  check_rules(manifest, SK_ERROR_DAMAGED);
  return manifest;
}

ManifestHead head_of(const Manifest& manifest) {
  ManifestHead head{static_cast<const SaveRecord&>(manifest), manifest.bytes()};
  std::set<std::string_view> seen;
  for (const ObjectInfo& object : manifest.objects) {
    if (object.kind == SK_KIND_MODEL && seen.insert(object.strategy).second) {
      head.strategies.push_back(object.strategy);
    }
  }
  return head;
}

Json encode_head_members(const ManifestHead& head) {
  Json members = {{"format", "shardkeep"},
                  {"version", kFormatVersion},
                  {"id", head.id},
                  {"sequence", head.sequence},
                  {"step", head.step},
                  {"ranks", head.ranks},
                  {"created", head.created},
                  {"job", head.moment.job},
                  {"clock", head.moment.clock},
                  {"data_bytes", head.bytes},
                  {"strategies", head.strategies}};
  if (!head.metrics.empty()) members["metrics"] = head.metrics;
  return members;
}

// Nothing if they are not what a save writes, of which the whole manifest then says more.
std::optional<ManifestHead> decode_head_members(const Json& members) {
  try {
    ManifestHead head{decode_save_record(members)};
    head.bytes = members.at("data_bytes");
    head.strategies = members.at("strategies");
    if (is_id(head.id)) return head;
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return std::nullopt;
}

std::string print_other_members(const Manifest& manifest) {
  Json before = Json::object();
  for (const auto& [job, clock] : manifest.ancestry.clocks()) {
    if (job != manifest.moment.job) before["follows"].push_back({{"job", job}, {"clock", clock}});
  }
  before["objects"] = manifest.objects;
  Json after = Json::object();
  for (const Tiling& tiling : manifest.tilings) after["tilings"].push_back(encode_tiling(tiling));
  for (const Attachment& file : manifest.attached)
    after["attached"].push_back(encode_attachment(file));
  for (const JointFile& file : manifest.joint) after["joint"].push_back(encode_joint_file(file));
  if (!manifest.superseded.empty()) after["superseded"] = manifest.superseded;

  std::string text = print_members(before);
  append_index(text += ",\n", manifest.index);
  append_table(text += ",\n", "files", manifest.files,
               [&](const FileRecord& file) { append_file(text, file); });
  if (!after.empty()) (text += ",\n") += print_members(after);
  return text;
}

}  // namespace

std::uint64_t Manifest::bytes() const {
  std::uint64_t total = 0;
  for (const FileRecord& file : files) total += file.bytes;
  for (const JointFile& file : joint) total += file.bytes;
  return total;
}

std::uint64_t Manifest::all_bytes() const {
  std::uint64_t total = 0;
  for (const FileRecord& file : files) total += file.bytes;
  for (const Attachment& file : attached) total += file.bytes;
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
    check_rules(manifest, SK_ERROR_CALL);
    std::string text =
        print_manifest(encode_head_members(head_of(manifest)), print_other_members(manifest));
    if (text.size() > kMaxManifestBytes) {
      throw Error(SK_ERROR_CALL,
                  "it would have {} bytes; the limit is {}. Keep large state in tensors",
                  text.size(), kMaxManifestBytes);
    }
    // Its values' depth has been checked, and each takes two bytes at least.
    if (text.size() > 2 * kMaxJsonValues) check_json_limits(text, SK_ERROR_CALL);
    return text;
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_CALL, "{}: a name is not UTF-8 ({})", kManifestName, error.what());
  } catch (const Error& error) {
    throw error.within(kManifestName);
  }
}

Manifest decode_manifest(std::string_view text) {
  check_manifest_seal(text);
  try {
    return decode_members(text);
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_DAMAGED, "{}: it is malformed ({})", kManifestName, error.what());
  } catch (const Error& error) {
    throw error.within(kManifestName);
  }
}

Manifest read_manifest(Files& files, const Path& checkpoint, const char* name) {
  const auto input = open_listed(files, checkpoint, name);
  if (input->size() > kMaxManifestBytes) {
    throw Error(SK_ERROR_DAMAGED, "{} has {} bytes; the limit is {}", name, input->size(),
                kMaxManifestBytes);
  }
  if (input->size() > kTrustedBytes) check_manifest_seal(*input);
  std::string text(input->size(), '\0');
  input->read(0, text.data(), text.size());
  return decode_manifest(text);
}

ManifestHead read_manifest_head(Files& files, const Path& checkpoint, const FileStatus& status,
                                bool checks_all) {
  const auto input = open_if_regular(files, checkpoint / kManifestName, status);
  const std::optional<Json> members = input ? read_head_members(*input) : std::nullopt;
  std::optional<ManifestHead> head = members ? decode_head_members(*members) : std::nullopt;
  if (!head || input->size() > kMaxManifestBytes) return head_of(read_manifest(files, checkpoint));
  if (checks_all) check_manifest_seal(*input);
  return std::move(*head);
}

std::optional<Manifest> read_manifest_if_sound(Files& files, const Path& checkpoint,
                                               const char* name) {
  try {
    return read_manifest(files, checkpoint, name);
  } catch (const Error& error) {
    if (error.code() == SK_ERROR_IO) throw;
    return std::nullopt;
  }
}

}  // namespace shardkeep
