// `shardkeep export`.
#include <algorithm>

#include "bucket/mounted_bucket.h"
#include "cli/commands/commands.h"
#include "cli/sources/source.h"
#include "cli/sources/tokenizer_files.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "format/file_check.h"
#include "io/file_copy.h"
#include "numbers/cast.h"
#include "state/patterns.h"
#include "state/precision.h"
#include "store/catalog.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPipelineAdapters = "pytorch_lora_weights.safetensors";

// Where the key's values start, the last first: a model's parts may each have one. In the text,
// since Python writes configs that are no JSON, with Infinity.
std::vector<std::size_t> find_values(const std::string& config, std::string_view key) {
  std::vector<std::size_t> places;
  for (auto at = config.find(key); at != std::string::npos; at = config.find(key, at + 1)) {
    const std::size_t value = config.find_first_not_of(": \t\r\n", at + key.size());
    if (value != std::string::npos) places.insert(places.begin(), value);
  }
  return places;
}

void set_config_dtype(std::string& config, const Precision& precision) {
  for (const std::string_view key : {R"("dtype")", R"("torch_dtype")"}) {
    for (const std::size_t value : find_values(config, key)) {
      for (const std::string_view old :
           {R"("bfloat16")", R"("float16")", R"("float32")", R"("float64")"}) {
        if (config.compare(value, old.size(), old) != 0) continue;
        config.replace(value + 1, old.size() - 2, precision.torch);
      }
    }
  }
}

void set_precision(ExportFolder& folder, const Precision& precision) {
  for (auto& [info, source] : folder.tensors) {
    if (is_castable(info.dtype)) info.dtype = *find_dtype(precision.dtype);
  }
  const auto config = folder.configs.find(kModelConfig);
  if (config == folder.configs.end()) return;
  for (const std::size_t value : find_values(config->second, R"("quantization_config")")) {
    if (config->second[value] != '{') continue;
    throw Error(SK_ERROR_CALL,
                "the model is quantized, and --dtype would also round its scales; export it "
                "without --dtype");
  }
  set_config_dtype(config->second, precision);
}

ExportPlan plan_for(const Source& source, const std::string& object, const Invocation& invocation,
                    Names& warnings) {
  Index own = source.index();
  std::erase_if(own.tensors, [&](const auto& one) { return object_of(one.name) != object; });
  std::erase_if(own.aliases, [&](const auto& one) { return object_of(one.name) != object; });
  KeyPatterns(invocation.keys).check_all_match(own, "'" + object + "'");
  if (!invocation.keys.empty()) return plan_plain_export(source.index(), object, invocation.keys);
  ExportPlan plan = plan_export(source.index(), object, invocation.submodule);
  if (!plan[0].configs.empty() || plan[0].stem == kLoraStem) return plan;
  warnings.push_back(
      fmt::format("'{}' has no config, so the export has only weights, under their stored keys. "
                  "Load them with load_state_dict",
                  object));
  if (source.manifest()->find_object(object)->without_frozen) {
    warnings.push_back(fmt::format(
        "the save left out any frozen weights of '{}', so load the export over the base model",
        object));
  }
  return plan;
}

void check_destination_folder(const Path& out, const ExportPlan& plan, Names& warnings) {
  Files& files = metered_files();
  const std::optional<FileStatus> status = files.status(out);
  if (status && !status->is_directory) {
    throw Error(SK_ERROR_CALL, "{} is a file; an export is a directory, so give another path",
                out.string());
  }
  if (const auto rivals = find_rival_files(files, out, plan))
    throw Error(SK_ERROR_CALL, "{}", *rivals);
  if (plan[0].configs.empty() && files.status(out / kModelConfig)) {
    warnings.push_back(
        fmt::format("{} stays, though it is not of this export; remove it if it is outdated",
                    (out / kModelConfig).string()));
  }
  if (!plan[0].configs.contains(kAdapterConfig)) return;
  for (const std::string& name : files.list(out)) {
    const auto is_it = [&](const ExportFolder& folder) { return folder.name == name; };
    if (is_numbered_name(name) || std::any_of(plan.begin(), plan.end(), is_it)) continue;
    if (!files.status(out / name / kAdapterConfig)) continue;
    warnings.push_back(fmt::format(
        "the adapter in {} stays, though it is not of this export; remove it if it is outdated",
        (out / name).string()));
  }
}

// Returns the tensors in which the cast made a number infinite.
Names copy_tensors(Source& source, const ExportPlan& plan, Export& output) {
  std::map<std::string, DType> dtypes;
  for (const ExportFolder& folder : plan) {
    for (const auto& [info, conversion] : folder.tensors) {
      for (const TensorInfo& stored : conversion.sources()) dtypes[stored.name] = info.dtype;
    }
  }
  std::set<std::string> names;
  std::vector<const TensorInfo*> tensors;
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : source.index().tensors) {
    if (!dtypes.contains(tensor.name)) continue;
    names.insert(tensor.name);
    bytes += tensors.emplace_back(&tensor)->bytes();
  }
  source.open(names);

  const Progress progress("exporting", bytes);
  std::vector<std::byte> stored(kRunElements * sizeof(double));
  std::vector<std::byte> cast(kRunElements * sizeof(float));
  Names overflowed;
  for (const TensorInfo* tensor : tensors) {
    const DType& dtype = dtypes.at(tensor->name);
    const std::int64_t volume = element_count(tensor->shape);
    std::int64_t overflows = 0;
    for (std::int64_t begin = 0; begin < volume; begin += kRunElements) {
      const std::int64_t count = std::min(kRunElements, volume - begin);
      std::byte* next = stored.data();
      source.read(*tensor, begin, count, next);
      if (dtype != tensor->dtype) {
        next = cast.data();
        overflows += cast_numbers(tensor->dtype, stored.data(), count, dtype, next);
      }
      for (const View& part :
           packed_views(next, Box::whole(tensor->shape), begin, count, dtype.bytes)) {
        output.put(tensor->name, part);
      }
    }
    if (overflows > 0) overflowed.push_back(tensor->name);
  }
  return overflowed;
}

Names find_other_models(const Manifest& manifest, const std::string& object) {
  Names others;
  for (const ObjectInfo& one : manifest.objects) {
    const bool is_model = one.kind == SK_KIND_MODEL && !one.name.starts_with('@');
    if (is_model && one.name != object) others.push_back(one.name);
  }
  return others;
}

// What the saving job knew that this export cannot do as the model's own code would.
void warn_of_caveat(const Index& index, const std::string& object, Names& warnings) {
  const auto value = std::ranges::find(index.values, export_value_name(object), &Value::name);
  const Json layout = value != index.values.end() ? parse_value(*value) : Json::object();
  if (layout.contains("caveat")) warnings.push_back(layout.at("caveat"));
}

// The hook of diffusers' scripts joins the adapters of several models, under a pipeline's names.
// An import has nothing else.
const Attachment* find_joined_adapters(const Source& source, const std::string& object,
                                       const Invocation& invocation) {
  const Manifest& manifest = *source.manifest();
  const auto file = std::ranges::find(manifest.attached, kPipelineAdapters, &Attachment::path);
  const bool has_options = invocation.object || invocation.dtype || !invocation.keys.empty() ||
                           !invocation.submodule.empty();
  if (has_options || file == manifest.attached.end() || !file->is_regular()) return nullptr;
  const bool has_layout =
      std::ranges::count(source.index().values, export_value_name(object), &Value::name) > 0;
  return has_layout && find_other_models(manifest, object).empty() ? nullptr : &*file;
}

int copy_joined_adapters(const Source& source, const Attachment& file, const Path& out, bool json) {
  const Checkpoint& checkpoint = *source.checkpoint();
  const ExpectedFile expected{checkpoint.place_of(file), file.bytes, file.checksum};
  if (const auto damage = find_damage(checkpoint.files(), source.path(), expected)) {
    throw Error(SK_ERROR_DAMAGED, "{}", *damage);
  }
  Bucket* const bucket = metered_store().bucket_at(out);
  MountedBucket replacing(posix_file_system(), {.renames_files = true});
  copy_content(*open_listed(checkpoint.files(), source.path(), expected.path),
               *(bucket != nullptr ? *bucket : replacing).create(out / file.path));
  source.check_unchanged();
  const std::int64_t step = source.manifest()->step;
  if (json) {
    print_json({{"path", out.string()},
                {"source", source.path().string()},
                {"step", step},
                {"files", Names{file.path}},
                {"bytes", file.bytes},
                {"warnings", Names()}});
  } else {
    print_line("exported the adapters that the hook of {} (step {}) saved to {}: {}; {}",
               source.path().string(), step, out.string(), show_bytes(file.bytes), file.path);
  }
  return kExitGood;
}

}  // namespace

int export_model(const Invocation& invocation) {
  const Precision* precision = find_precision(invocation.dtype.value_or(""));
  if (invocation.dtype && precision == nullptr) {
    throw Error(SK_ERROR_CALL, "--dtype must be bf16, fp16 or fp32, not '{}'", *invocation.dtype);
  }
  if (invocation.merges_adapter) {
    throw Error(SK_ERROR_CALL,
                "--merge-adapter takes torch and PEFT; install Shardkeep's Python package, and run "
                "its command: python -m shardkeep export");
  }
  const Path path = chosen_path(invocation);
  const Path out = absolute_path(invocation.second_path);
  if (is_safetensors_path(path)) {
    throw Error(SK_ERROR_CALL, "{} is not a checkpoint; `shardkeep import` makes one of it",
                path.string());
  }
  Names warnings;
  Source source(path, warnings);
  const std::string object = source.choose_object(invocation.object);
  if (const Attachment* file = find_joined_adapters(source, object, invocation)) {
    return copy_joined_adapters(source, *file, out, invocation.json);
  }
  if (const Names others = find_other_models(*source.manifest(), object);
      !invocation.object && !others.empty()) {
    warnings.push_back(fmt::format(
        "the checkpoint has further models ({}); export each with --object", list_names(others)));
  }
  if (invocation.keys.empty()) warn_of_caveat(source.index(), object, warnings);
  ExportPlan plan = plan_for(source, object, invocation, warnings);
  std::size_t tensors = 0;
  std::uint64_t bytes = 0;
  for (ExportFolder& folder : plan) {
    if (precision != nullptr) set_precision(folder, *precision);
    tensors += folder.tensors.size();
    for (const ExportedTensor& tensor : folder.tensors) bytes += tensor.info.bytes();
  }
  check_destination_folder(out, plan, warnings);
  std::map<Path, std::string> nested;
  if (!plan[0].configs.empty()) {
    for (auto& [name, text] : read_tokenizer_files(source, warnings)) {
      if (name.find('/') == std::string::npos) {
        plan[0].configs.emplace(name, std::move(text));
      } else {
        nested.emplace(out / name, std::move(text));
      }
    }
  }

  Bucket* const bucket = metered_store().bucket_at(out);
  Export output(posix_file_system(), out, plan, invocation.max_file_bytes, bucket);
  if (const Names overflowed = copy_tensors(source, plan, output); !overflowed.empty()) {
    warnings.push_back(
        fmt::format("numbers of {} are too large for that dtype, and became infinite; export with "
                    "a wider --dtype",
                    list_names(overflowed)));
  }
  source.check_unchanged();
  Names files = output.publish();
  for (const auto& [file, text] : nested) {
    if (bucket == nullptr) {
      create_directories(posix_file_system(), file.parent_path());
      posix_file_system().remove(file);
    }
    write_whole_file(bucket != nullptr ? *bucket : metered_files(), file, text);
    files.push_back(file.lexically_relative(out));
  }

  const std::int64_t step = source.manifest()->step;
  if (invocation.json) {
    print_json({{"path", out.string()},
                {"source", source.path().string()},
                {"step", step},
                {"object", object},
                {"files", files},
                {"tensors", tensors},
                {"bytes", bytes},
                {"warnings", warnings}});
  } else {
    print_warnings(warnings);
    print_line("exported '{}' of {} (step {}) to {}: {}, {}; {}", object, source.path().string(),
               step, out.string(), show_count(tensors, "tensor"), show_bytes(bytes),
               list_names(files, 4));
  }
  return kExitGood;
}

}  // namespace shardkeep
