// `shardkeep inspect`. It reads manifests and headers, and no tensor.
#include <algorithm>

#include "cli/commands/commands.h"
#include "cli/sources/source.h"
#include "cli/sources/ungathered.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "state/patterns.h"
#include "store/catalog.h"

namespace shardkeep {
namespace {

// The same facts for both kinds of output.
struct Inspection {
  Json json = Json::object();
  Names heading;
  std::vector<std::vector<Names>> tables;
  Names warnings;

  void add_table(const char* member, Json entries, std::vector<Names> rows) {
    json[member] = std::move(entries);
    if (rows.size() > 1) tables.push_back(std::move(rows));
  }
};

struct Tally {
  std::size_t tensors = 0;
  std::uint64_t bytes = 0;
  std::uint64_t own_bytes = 0;
};

std::map<std::string, Tally, std::less<>> tally_objects(const Checkpoint& checkpoint,
                                                        Names& warnings) {
  const Manifest& manifest = checkpoint.manifest();
  std::map<std::string, Tally, std::less<>> tallies;
  for (const TensorInfo& info : manifest.index.tensors) {
    Tally& tally = tallies[std::string(object_of(info.name))];
    ++tally.tensors;
    tally.bytes += info.bytes();
  }
  for (const FileRecord& file : manifest.files) {
    if (!file.rank) continue;
    try {
      const Header header = read_header(*checkpoint.files().open(checkpoint.path() / file.name));
      for (const StoredPiece& piece : header.pieces) {
        tallies[std::string(object_of(key_of(piece.name)))].own_bytes += piece.bytes();
      }
    } catch (const Error& error) {
      warnings.push_back(fmt::format("{} is not counted: {}", file.name, error.what()));
    }
  }
  return tallies;
}

void add_objects(Inspection& report, const Checkpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest();
  auto tallies = tally_objects(checkpoint, report.warnings);
  Json entries = Json::array();
  std::vector<Names> rows{{"OBJECT", "KIND", "TYPE", "STRATEGY", "TENSORS", "SIZE", "NOTES"}};
  for (const ObjectInfo& object : manifest.objects) {
    const Tally& tally = tallies[object.name];
    Json& entry = entries.emplace_back(object);
    entry.update(
        {{"tensors", tally.tensors}, {"bytes", tally.bytes}, {"own_bytes", tally.own_bytes}});
    Names notes;
    if (std::string what = show_object(object.name); what[0] != '\'')
      notes.push_back(std::move(what));
    if (object.per_rank) notes.emplace_back("per rank");
    if (object.bound_to_layout) notes.emplace_back("needs the same world size");
    if (object.without_frozen) notes.emplace_back("without frozen weights");
    rows.push_back({object.name, entry.at("kind"), object.distributed_type, object.strategy,
                    std::to_string(tally.tensors), show_bytes(tally.bytes + tally.own_bytes),
                    notes.empty() ? "" : list_names(notes)});
  }
  report.add_table("objects", std::move(entries), std::move(rows));
}

void add_hook_files(Inspection& report, const Manifest& manifest) {
  Json entries = Json::array();
  std::vector<Names> rows{{"OTHER FILE", "SIZE"}};
  for (const Attachment& file : manifest.attached) {
    entries.push_back({{"path", file.path}, {"bytes", file.bytes}});
    rows.push_back({file.path, show_bytes(file.bytes)});
  }
  report.add_table("hook_files", std::move(entries), std::move(rows));
}

// The same device and inode.
bool is_same_file(const Path& one, const Path& other) {
  std::error_code ignored;
  return std::filesystem::equivalent(one, other, ignored);
}

void add_sharing(Inspection& report, const Path& path, const Manifest& manifest) {
  std::multimap<std::string_view, const FileRecord*> linked;  // by checksum
  std::uint64_t shared_bytes = 0;
  for (const FileRecord& file : manifest.files) {
    std::error_code error;
    if (std::filesystem::hard_link_count(path / file.name, error) < 2 || error) continue;
    linked.emplace(file.checksum, &file);
    shared_bytes += file.bytes;
  }
  report.json["shared_bytes"] = shared_bytes;
  report.heading.push_back(
      fmt::format("{} in {}, of which {} are hard links", show_bytes(manifest.bytes()),
                  show_count(manifest.files.size() + manifest.joint.size(), "data file"),
                  show_bytes(shared_bytes)));
  Json entries = Json::array();
  std::vector<Names> rows{{"SHARED WITH", "FILES", "SIZE"}};
  std::vector<Listing> siblings;
  if (!linked.empty()) siblings = Catalog(metered_files()).list(path.parent_path());
  for (const Listing& sibling : siblings) {
    if (sibling.problem || is_same_file(sibling.path, path)) continue;
    std::size_t count = 0;
    std::uint64_t bytes = 0;
    // It may have been pruned since it was listed.
    const auto theirs = read_manifest_if_sound(metered_files(), sibling.path);
    for (const FileRecord& file : theirs ? theirs->files : std::vector<FileRecord>()) {
      const auto [begin, end] = linked.equal_range(file.checksum);
      const auto is_it = [&](const auto& mine) {
        return is_same_file(path / mine.second->name, sibling.path / file.name);
      };
      if (std::none_of(begin, end, is_it)) continue;
      ++count;
      bytes += file.bytes;
    }
    if (count == 0) continue;
    entries.push_back({{"path", sibling.path.string()}, {"files", count}, {"bytes", bytes}});
    rows.push_back({sibling.path.filename(), std::to_string(count), show_bytes(bytes)});
  }
  report.add_table("shared_with", std::move(entries), std::move(rows));
}

void add_checkpoint(Inspection& report, const Checkpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest();
  report.json.update({{"format", "shardkeep"},
                      {"step", manifest.step},
                      {"ranks", manifest.ranks},
                      {"created", manifest.created},
                      {"metrics", manifest.metrics},
                      {"files", manifest.files.size() + manifest.joint.size()},
                      {"bytes", manifest.bytes()}});
  report.heading.push_back(fmt::format("step {}, saved {} by {}", manifest.step, manifest.created,
                                       show_count(manifest.ranks, "rank")));
  if (!manifest.metrics.empty()) report.heading.push_back(show_metrics(manifest.metrics));
  add_objects(report, checkpoint);
  add_hook_files(report, manifest);
  add_sharing(report, checkpoint.path(), manifest);
}

void add_weight_set(Inspection& report, const WeightSet& set) {
  report.json.update(
      {{"format", "safetensors"}, {"files", set.files.size()}, {"bytes", set.tensor_bytes()}});
  report.heading.push_back(fmt::format("{} in {}", show_bytes(set.tensor_bytes()),
                                       show_count(set.files.size(), "safetensors file")));
  for (std::string& found : find_ungathered(set)) report.warnings.push_back(std::move(found));
}

void add_tensors(Inspection& report, const Source& source, const Invocation& invocation) {
  const Index& index = source.index();
  const KeyPatterns patterns(invocation.keys);
  patterns.check_all_match(index, source.path().string());
  const std::string object = invocation.object ? source.choose_object(invocation.object) : "";
  const TensorsByName stored(index, SK_ERROR_DAMAGED);
  const auto shown = [&](const std::string& name) {
    return source.manifest() != nullptr ? name : std::string(key_of(name));
  };
  Json entries = Json::array();
  std::vector<Names> rows{{"TENSOR", "DTYPE", "SHAPE", "SIZE"}};
  const auto add = [&](const std::string& name) {
    if (!patterns.match(name) || (!object.empty() && object_of(name) != object)) return;
    const TensorInfo& info = *stored.find(name);
    const bool is_tied = info.name != name;
    Json& entry = entries.emplace_back(Json{{"name", shown(name)},
                                            {"dtype", info.dtype.name},
                                            {"shape", info.shape},
                                            {"bytes", is_tied ? 0 : info.bytes()}});
    if (is_tied) entry["tied_to"] = shown(info.name);
    rows.push_back({shown(name), std::string(info.dtype.name), show_shape(info.shape),
                    is_tied ? "tied to " + shown(info.name) : show_bytes(info.bytes())});
  };
  for (const TensorInfo& info : index.tensors) add(info.name);
  for (const Alias& alias : index.aliases) add(alias.name);
  report.add_table("tensors", std::move(entries), std::move(rows));
}

}  // namespace

int inspect_checkpoint(const Invocation& invocation) {
  Inspection report;
  const Source source(chosen_path(invocation), report.warnings);
  report.json["path"] = source.path().string();
  source.checkpoint() != nullptr ? add_checkpoint(report, *source.checkpoint())
                                 : add_weight_set(report, *source.weights());
  add_tensors(report, source, invocation);
  if (invocation.json) {
    report.json["warnings"] = report.warnings;
    print_json(report.json);
    return kExitGood;
  }
  print_warnings(report.warnings);
  print_line("{}", source.path().string());
  for (const std::string& line : report.heading) print_line("  {}", line);
  for (std::vector<Names>& table : report.tables) {
    print_line("");
    print_table(std::move(table));
  }
  return kExitGood;
}

}  // namespace shardkeep
