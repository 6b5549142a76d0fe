// `shardkeep import`, for safetensors. The Python package takes the other formats before they get
// here.
#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "cli/commands/commands.h"
#include "cli/sources/imported_model.h"
#include "cli/sources/source.h"
#include "cli/sources/ungathered.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "format/file_check.h"
#include "io/url.h"
#include "store/lineage.h"
#include "strategy/dispatcher.h"

namespace shardkeep {
namespace {

// In a folder, these show that its safetensors are only a part of what was saved.
constexpr std::array kTrainingStateFiles{"trainer_state.json",
                                         "optimizer*.bin",
                                         "optimizer.pt",
                                         "optimizer_[0-9]*",
                                         "scheduler*.bin",
                                         "scheduler.pt",
                                         "rng_state*.pth",
                                         "random_states_*.pkl",
                                         "custom_checkpoint_*.pkl",
                                         "pytorch_model_fsdp*",
                                         "*_model_states.pt",
                                         "*_optim_states.pt",
                                         ".metadata",
                                         "*.distcp"};
constexpr std::array kPickleSuffixes{".bin", ".pt", ".pth", ".ckpt"};

bool has_pickles_to_import(const Path& source) {
  if (!is_folder(source)) {
    return std::count(kPickleSuffixes.begin(), kPickleSuffixes.end(), source.extension()) > 0;
  }
  const Names names = metered_files().list(source);
  const auto has = [&](const char* pattern) {
    return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
      return ::fnmatch(pattern, name.c_str(), 0) == 0;
    });
  };
  return std::any_of(kTrainingStateFiles.begin(), kTrainingStateFiles.end(), has) ||
         (has("latest") && !is_folder(source / "latest")) ||
         (has("pytorch_model.bin*") && !has("*.safetensors"));
}

void check_source(const Path& source) {
  if (!metered_files().status(source)) {
    throw Error(SK_ERROR_CALL, "{} does not exist", source.string());
  }
  if (Catalog(metered_files()).look_at(source)) {
    throw Error(SK_ERROR_CALL, "{} is a Shardkeep checkpoint already; load it as it is",
                source.string());
  }
  if (is_url(source) && has_pickles_to_import(source)) {
    throw Error(SK_ERROR_MISMATCH,
                "{} has pickles, which are read only from a folder; download it first",
                source.string());
  }
  if (has_pickles_to_import(source)) {
    throw Error(SK_ERROR_MISMATCH,
                "{} has pickles, which take torch to read; install Shardkeep's Python package, and "
                "run its command: python -m shardkeep import",
                source.string());
  }
  if (!is_folder(source) && !is_weight_set_name(source.filename())) {
    throw Error(SK_ERROR_MISMATCH,
                "{} is of no known format: its name ends in none of .safetensors, "
                ".safetensors.index.json, {}. Give such a file, or the folder of a checkpoint",
                source.string(), fmt::join(kPickleSuffixes, ", "));
  }
}

void check_out(const Path& out, const Path& source) {
  if (is_within(out, source) || is_within(source, out)) {
    throw Error(SK_ERROR_CALL, "{} overlaps the source, {}; choose a folder beside it",
                out.string(), source.string());
  }
  const std::optional<FileStatus> status = metered_files().status(out);
  if (!status) return;
  const Names names = status->is_directory ? metered_files().list(out) : Names();
  if (status->is_directory && std::all_of(names.begin(), names.end(), is_scratch_name)) return;
  throw Error(SK_ERROR_CALL, "{} exists and is not an empty folder; remove it or choose another",
              out.string());
}

Names find_left_out(const Path& folder, const WeightSet& set, const ImportedModel& model) {
  const std::set<Path> read(set.files.begin(), set.files.end());
  Names names = metered_files().list(folder);
  std::erase_if(names, [&](const std::string& name) {
    return name.starts_with('.') || model.has_config(name) || folder / name == set.path ||
           read.contains(folder / name);
  });
  return names;
}

Names find_import_warnings(const Path& source, const WeightSet& set, const ImportedModel& model,
                           const std::string& object) {
  Names warnings = set.warnings;
  for (std::string& found : find_ungathered(set)) warnings.push_back(std::move(found));
  if (is_numbered_file_name(set.path.filename())) {
    warnings.emplace_back("the source is one of several files; to get all, import their folder");
  }
  if (model.is_adapter()) {
    warnings.push_back(
        fmt::format("the source lacks the frozen weights of '{}'; a load leaves them as they are, "
                    "so have the script load its base model first",
                    object));
  }
  const Names left_out = source == set.path ? Names() : find_left_out(source, set, model);
  if (!left_out.empty()) warnings.push_back("left out: " + list_names(left_out, 20));
  return warnings;
}

}  // namespace

int import_safetensors(const Invocation& invocation) {
  Files& files = metered_files();
  const std::string name = invocation.object.value_or(kDefaultObject);
  if (name.empty() || name.starts_with('@') || name.find('/') != std::string::npos) {
    throw Error(SK_ERROR_CALL, "'{}' cannot name an object: use no '/' and no leading '@'", name);
  }
  const Path source = chosen_path(invocation);
  const Path out = absolute_path(invocation.second_path);
  check_source(source);
  check_out(out, source);
  const WeightSet set(files, choose_weight_set(files, source));
  set.require_sound();
  const Json conversion =
      invocation.sources
          ? parse_json(read_whole_file(files, *invocation.sources, kMaxManifestBytes),
                       SK_ERROR_CALL)
          : Json::object();
  ImportedModel model(set, name, conversion.value("sources", Json()));
  Names warnings = conversion.value("warnings", Names());
  std::ranges::move(find_import_warnings(source, set, model, name), std::back_inserter(warnings));

  const Object object{.name = name, .kind = SK_KIND_MODEL, .distributed_type = "local"};
  Manifest manifest{{.step = invocation.step}};
  manifest.objects.push_back(
      {.name = name,
       .kind = object.kind,
       .distributed_type = object.distributed_type,
       .strategy = Dispatcher(posix_file_system(), Config(), 0, 1).choose(object).name(),
       .without_frozen = model.is_adapter()});
  const std::unique_ptr<Transaction> transaction = metered_store().begin(out);
  model.write(transaction->files(), manifest);
  Catalog catalog(files);
  Lineage(files).commit(*transaction, catalog, manifest);
  transaction->remove_replaced(manifest);

  const std::size_t tensors = manifest.index.tensors.size();
  if (invocation.json) {
    print_json({{"path", out.string()},
                {"source", source.string()},
                {"format", "safetensors"},
                {"step", manifest.step},
                {"objects", Names{name}},
                {"tensors", tensors},
                {"bytes", manifest.bytes()},
                {"warnings", warnings}});
  } else {
    print_warnings(warnings);
    print_line("imported {} (safetensors) as {}: step {}, {}; {}, {}", source.string(),
               out.string(), manifest.step, name, show_count(tensors, "tensor"),
               show_bytes(manifest.bytes()));
  }
  return kExitGood;
}

}  // namespace shardkeep
