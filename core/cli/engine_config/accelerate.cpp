// The file of `accelerate config`, as `accelerate launch` 1.16 reads it, with the keys of earlier
// versions.
#include <algorithm>
#include <array>
#include <cctype>

#include "cli/engine_config/translation.h"

namespace shardkeep {
namespace {

constexpr std::string_view kAccelerateKeys =
    "additional_args base_job_name command_file commands compute_environment debug "
    "deepspeed_config distributed_type downcast_bf16 dynamo_backend dynamo_config "
    "ec2_instance_type enable_cpu_affinity fp16 fp8_config fsdp_config gpu_ids iam_role_name "
    "image_uri ipex_config machine_rank main_process_ip main_process_port main_training_function "
    "megatron_lm_config mixed_precision mpirun_config num_machines num_processes "
    "parallelism_config profile py_version pytorch_version rdzv_backend region "
    "sagemaker_inputs_file sagemaker_metrics_file same_network tpu_env tpu_name tpu_use_cluster "
    "tpu_use_sudo tpu_vm tpu_zone transformers_version use_cpu";

constexpr std::string_view kFsdpPrefix = "fsdp_";
constexpr std::string_view kFsdpKeys =
    "fsdp_activation_checkpointing fsdp_activation_checkpointing_offload fsdp_auto_wrap_policy "
    "fsdp_backward_prefetch fsdp_backward_prefetch_policy fsdp_cpu_ram_efficient_loading "
    "fsdp_forward_prefetch fsdp_ignored_modules fsdp_min_num_params fsdp_offload_params "
    "fsdp_reshard_after_forward fsdp_sharding_strategy fsdp_state_dict_type "
    "fsdp_sync_module_states fsdp_transformer_layer_cls_to_wrap fsdp_use_orig_params fsdp_version";

constexpr std::string_view kDeepSpeedPluginKeys =
    "deepspeed_config_file deepspeed_exclusion_filter deepspeed_hostfile "
    "deepspeed_inclusion_filter deepspeed_moe_layer_cls_names deepspeed_multinode_launcher "
    "gradient_accumulation_steps gradient_clipping offload_optimizer_device "
    "offload_optimizer_nvme_path offload_param_device offload_param_nvme_path zero3_init_flag "
    "zero3_save_16bit_model zero_stage";

constexpr std::int64_t kDefaultZeroStage = 2;
constexpr std::int64_t kMostCounted = std::int64_t{1} << 53;

struct FsdpSharding {
  const char* name;
  const char* strategy;
};

// Early versions number them, from 1.
constexpr std::array<FsdpSharding, 5> kFsdpShardings{{{"FULL_SHARD", "full_shard"},
                                                      {"SHARD_GRAD_OP", "shard_grad_op"},
                                                      {"NO_SHARD", "ddp"},
                                                      {"HYBRID_SHARD", "full_shard"},
                                                      {"HYBRID_SHARD_ZERO2", "shard_grad_op"}}};

const FsdpSharding& read_sharding(const Entry& entry) {
  const std::string word = entry.word();
  for (std::size_t i = 0; i < kFsdpShardings.size(); ++i) {
    const std::string name = fold_name(kFsdpShardings[i].name);
    if (word == name || word == '_' + name || word == std::to_string(i + 1)) {
      return kFsdpShardings[i];
    }
  }
  entry.refuse("FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD, HYBRID_SHARD_ZERO2 or 1 to 5");
}

Entry fsdp_entry(const Entry& fsdp, std::string_view key) {
  const Entry prefixed = fsdp[fmt::format("{}{}", kFsdpPrefix, key)];
  return prefixed || !fsdp[key] ? prefixed : fsdp[key];
}

void leave_to_engine(Translation& translation, std::string_view reason) {
  translation.strategy = kAutoStrategy;
  translation.why_auto = reason;
}

Translation translate_fsdp1(const Entry& named, const Entry& reshard) {
  const FsdpSharding& sharding = named ? read_sharding(named) : kFsdpShardings[0];
  Translation translation{.engine = fmt::format("FSDP1 with {}", sharding.name),
                          .strategy = sharding.strategy};
  if (!reshard) return translation;
  const std::optional<bool> reshards = reshard.as_boolean();
  const FsdpSharding& meant = reshards ? kFsdpShardings[*reshards ? 0 : 1] : read_sharding(reshard);
  if (translation.strategy == meant.strategy || (named && reshards)) return translation;
  reshard.warn(
      fmt::format("is ignored under FSDP1, where Accelerate 1.16 runs {}; to get {}, set "
                  "fsdp_sharding_strategy to it",
                  sharding.name, meant.name));
  if (named) return translation;
  translation.engine = "FSDP1";
  leave_to_engine(translation, "The file asks for one sharding, and Accelerate may run another.");
  return translation;
}

Translation translate_fsdp2(const Entry& named, const Entry& reshard) {
  const bool reshards = !reshard || reshard.boolean();
  const char* strategy = reshards ? "full_shard" : "shard_grad_op";
  if (named && read_sharding(named).strategy != std::string_view(strategy)) {
    named.warn("is ignored under FSDP2, where fsdp_reshard_after_forward decides");
  }
  return {.engine = reshards ? "FSDP2" : "FSDP2 without resharding", .strategy = strategy};
}

bool is_class_name(const std::string& name) {
  return !name.empty() && std::all_of(name.begin(), name.end(), [](unsigned char letter) {
    return letter == '_' || letter > 0x7f || std::isalnum(letter) != 0;
  });
}

void read_wrapping(const Entry& fsdp, Translation& translation) {
  const Entry policy = fsdp_entry(fsdp, "auto_wrap_policy");
  if (policy.word() == "transformer_based_wrap") {
    const Entry classes = fsdp_entry(fsdp, "transformer_layer_cls_to_wrap");
    translation.units = classes.names();
    if (!std::all_of(translation.units.begin(), translation.units.end(), is_class_name)) {
      classes.refuse("names of classes, with commas between them");
    }
  } else if (policy.word() == "size_based_wrap") {
    const Entry size = fsdp_entry(fsdp, "min_num_params");
    if (!size) return;
    translation.unit_size = std::max<std::int64_t>(size.integer(0, kMostCounted, "a count"), 1);
  } else if (policy && policy.word() != "no_wrap") {
    policy.refuse("TRANSFORMER_BASED_WRAP, SIZE_BASED_WRAP or NO_WRAP");
  }
}

Translation translate_fsdp(const Entry& root) {
  const Entry fsdp = root["fsdp_config"];
  fsdp.warn_of_unknown_keys(kFsdpKeys, kFsdpPrefix);
  const Entry version = fsdp_entry(fsdp, "version");
  const auto translate =
      version && version.integer(1, 2, "1 or 2") == 2 ? translate_fsdp2 : translate_fsdp1;
  Translation translation =
      translate(fsdp_entry(fsdp, "sharding_strategy"), fsdp_entry(fsdp, "reshard_after_forward"));
  read_wrapping(fsdp, translation);
  const Entry mesh = root["parallelism_config"];
  if (root["num_processes"].word() == "1" ||
      mesh["parallelism_config_dp_shard_size"].word() == "1") {
    leave_to_engine(translation, "Over one process, FSDP shards nothing.");
  }
  return translation;
}

// Accelerate takes the path from the working directory.
Path find_deepspeed_file(FileSystem& files, const Path& beside, const Entry& entry) {
  Path given = entry.text();
  if (entry.text().find('\0') != std::string::npos) entry.refuse("a path");
  if (files.status(given)) return given;
  if (!files.status(beside / given)) entry.refuse("a file that exists");
  entry.warn("was found beside this file, but Accelerate looks in the working directory");
  return beside / given;
}

Translation translate_plugin(FileSystem& files, const Path& file, const Entry& plugin,
                             Names& warnings) {
  plugin.warn_of_unknown_keys(kDeepSpeedPluginKeys);
  refuse_nvme(plugin["offload_optimizer_device"]);
  refuse_nvme(plugin["offload_param_device"]);
  const Entry stage = plugin["zero_stage"];
  const std::int64_t own_stage =
      stage && !stage.is_auto() ? read_zero_stage(stage) : kDefaultZeroStage;
  const Entry named = plugin["deepspeed_config_file"];
  if (named.word().empty() || named.word() == "none") return translate_zero_stage(own_stage);
  if (stage) stage.warn("is beside deepspeed_config_file, which Accelerate refuses");
  const Path path = find_deepspeed_file(files, file.parent_path(), named);
  const Document document = read_document(files, path, false);
  return translate_deepspeed(Entry(document, path.string(), warnings), own_stage);
}

std::string read_precision(const Entry& root) {
  const Entry precision = root["mixed_precision"];
  if (!precision) return root["fp16"].boolean() ? "fp16" : "";
  std::string word = precision.word();
  if (word == "bf16" || word == "fp16") return word;
  if (word != "fp8" && word != "none" && precision.as_boolean() != false) {
    precision.refuse("no, fp16, bf16 or fp8");
  }
  return "";
}

}  // namespace

Translation translate_accelerate(FileSystem& files, const Path& file, const Entry& root,
                                 Names& warnings) {
  root.warn_of_unknown_keys(kAccelerateKeys);
  const Entry type = root["distributed_type"];
  Translation translation;
  if (type.word() == "fsdp") {
    translation = translate_fsdp(root);
  } else if (type.word() == "deepspeed") {
    translation = translate_plugin(files, file, root["deepspeed_config"], warnings);
  } else if (type.word() == "multi_gpu" || type.word() == "multi_cpu" || type.word() == "no") {
    translation.engine = type.word() == "no" ? "one process" : "DDP";
    leave_to_engine(translation, "A strategy that is named here trains the model in place of DDP.");
  } else {
    type.refuse("one that Shardkeep supports: NO, MULTI_CPU, MULTI_GPU, FSDP or DEEPSPEED");
  }
  translation.format = "accelerate";
  if (translation.compute.empty()) translation.compute = read_precision(root);
  return translation;
}

}  // namespace shardkeep
