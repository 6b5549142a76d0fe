#include "store/manifest.h"

#include <set>

#include "base/checksum.h"
#include "base/error.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kMaxManifestBytes = std::uint64_t{1} << 30;
constexpr std::int64_t kMaxCount = std::int64_t{1} << 53;  // exact in every JSON reader

// The first line, which holds the checksum of all bytes after it.
std::string seal(std::string_view rest) {
  Checksum sum;
  sum.add(rest);
  return fmt::format("{{\"checksum\": \"{}\",\n", sum.text());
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

void check_rules(const Manifest& manifest) {
  if (manifest.ranks < 1 || manifest.step < 0 || manifest.step > kMaxCount ||
      manifest.sequence < 1 || manifest.sequence > kMaxCount) {
    throw Error(SK_ERROR_DAMAGED, "its step, sequence or ranks is out of range");
  }
  std::set<std::string_view> names;
  for (const FileRecord& file : manifest.files) {
    if (!is_data_file_name(file.name) || !names.insert(file.name).second ||
        (file.rank && (*file.rank < 0 || *file.rank >= manifest.ranks))) {
      throw Error(SK_ERROR_DAMAGED, "it lists the impossible file '{}'", file.name);
    }
  }
}

Manifest from_members(const Json& json) {
  if (json.at("format") != "shardkeep") throw Error(SK_ERROR_DAMAGED, "it is of another format");
  if (json.at("version") != kFormatVersion) {
    throw Error(SK_ERROR_MISMATCH,
                "it is of format {}, and this Shardkeep reads format {}; upgrade Shardkeep",
                json.at("version").dump(), kFormatVersion);
  }
  Manifest manifest{json.at("id"),      json.at("sequence"), json.at("step"),   json.at("ranks"),
                    json.at("created"), json.at("objects"),  json.get<Index>(), json.at("files")};
  manifest.attached = json.value("attached", Names());
  check_rules(manifest);
  return manifest;
}

}  // namespace

void to_json(Json& json, const FileRecord& file) {
  json = {{"name", file.name}, {"bytes", file.bytes}, {"checksum", file.checksum}};
  if (file.rank) json["rank"] = *file.rank;
}

void from_json(const Json& json, FileRecord& file) {
  file = {json.at("name"), json.at("bytes"), json.at("checksum"), std::nullopt};
  if (json.contains("rank")) file.rank = json.at("rank").get<int>();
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
  Json members = {{"format", "shardkeep"},       {"version", kFormatVersion},
                  {"id", manifest.id},           {"sequence", manifest.sequence},
                  {"step", manifest.step},       {"ranks", manifest.ranks},
                  {"created", manifest.created}, {"objects", manifest.objects}};
  to_json(members, manifest.index);
  members["files"] = manifest.files;
  if (!manifest.attached.empty()) members["attached"] = manifest.attached;
  const std::string rest = print_members(members);
  if (rest.size() >= kMaxManifestBytes) {
    throw Error(SK_ERROR_CALL,
                "{} would have {} bytes; the limit is {}. Keep large state in tensors",
                kManifestName, rest.size(), kMaxManifestBytes);
  }
  return seal(rest) + rest;
}

Manifest decode_manifest(std::string_view text) {
  try {
    const Json json = parse_json(text, SK_ERROR_DAMAGED);
    if (!text.starts_with(seal(text.substr(text.find('\n') + 1)))) {
      const bool later = json.is_object() && json.value("version", Json(0)) > kFormatVersion;
      throw Error(SK_ERROR_DAMAGED, "it was altered: its checksum does not match{}",
                  later ? ", and it names a format version that this Shardkeep does not read" : "");
    }
    return from_members(json);
  } catch (const Json::exception& error) {
    throw Error(SK_ERROR_DAMAGED, "{}: it is malformed ({})", kManifestName, error.what());
  } catch (const Error& error) {
    throw error.within(kManifestName);
  }
}

Manifest read_manifest(FileSystem& files, const Path& checkpoint) {
  const Path path = checkpoint / kManifestName;
  if (!files.status(path)) throw Error(SK_ERROR_DAMAGED, "{} is missing", kManifestName);
  return decode_manifest(read_whole_file(files, path, kMaxManifestBytes));
}

std::string data_file_name(std::string_view id, int rank, std::string_view part) {
  return fmt::format("shardkeep-{}-{:05}-{}.safetensors", id, rank, part);
}

bool is_data_file_name(std::string_view name) {
  constexpr std::string_view kPrefix = "shardkeep-";
  constexpr std::string_view kSuffix = ".safetensors";
  if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) return false;
  name = name.substr(kPrefix.size(), name.size() - kPrefix.size() - kSuffix.size());
  return name.find_first_not_of("0123456789abcdef") == kIdDigits && name[kIdDigits] == '-' &&
         name.find_first_not_of("0123456789abcdefghijklmnopqrstuvwxyz-") == std::string_view::npos;
}

}  // namespace shardkeep
