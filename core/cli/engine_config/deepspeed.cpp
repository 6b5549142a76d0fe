// DeepSpeed's configuration, as of its version 0.20, with the keys of earlier ones.
#include "cli/engine_config/translation.h"

namespace shardkeep {
namespace {

constexpr std::string_view kDeepSpeedKeys =
    "activation_checkpointing aio allgather_size amp autotuning bf16 bfloat16 checkpoint comet "
    "comms_logger communication_data_type compile compression_training csv_monitor "
    "curriculum_learning data_efficiency data_types dataloader_drop_last datastates_ckpt "
    "disable_allgather disable_python_gc dump_state eigenvalue elasticity expert_parallel "
    "flops_profiler fp16 fp32_allreduce gradient_accumulation_steps gradient_allreduce_op "
    "gradient_clipping gradient_predivide_factor graph_harvesting hybrid_engine log_level "
    "managed_gradient_accumulation memory_breakdown nebula optimizer pipeline prescale_gradients "
    "progressive_layer_drop quantization scheduler seq_parallel_communication_data_type "
    "sequence_parallel_size sparse_attention sparse_gradients steps_per_print tensor_parallel "
    "tensorboard timers torch_autocast train_batch_size train_micro_batch_size_per_gpu "
    "use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb "
    "weight_quantization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "
    "zero_optimization";

constexpr std::string_view kZeroKeys =
    "allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients cpu_offload "
    "cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory elastic_checkpoint "
    "enable_sanity_checks ignore_unused_parameters leaf_module legacy_stage1 "
    "load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear "
    "mics_hierarchical_params_gather mics_shard_size offload_optimizer offload_param overlap_comm "
    "override_module_apply parameter_alignment pipeline_loading_checkpoint reduce_bucket_size "
    "reduce_scatter reflow retain_gpu_grad_partition_until_step round_robin_gradients "
    "save_muon_momentum_buffer_in_memory stage stage3_allgather_sequential "
    "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
    "stage3_max_live_parameters stage3_max_reuse_distance stage3_model_persistence_threshold "
    "stage3_module_granularity_threshold stage3_param_persistence_threshold "
    "stage3_prefetch_bucket_size stage3_use_all_reduce_for_fetch_params sub_group_size "
    "use_multi_rank_bucket_allreduce zenflow zero_hpz_partition_size zero_quantized_gradients "
    "zero_quantized_nontrainable_weights zero_quantized_weights zeropp_loco_param";

bool is_switched_on(const Entry& entry) { return !entry.is_auto() && entry.boolean(); }

void refuse_feature(const Entry& entry, std::string_view feature) {
  entry.fail(fmt::format("asks for {}, which Shardkeep does not support", feature));
}

void refuse_zero_features(const Entry& zero) {
  refuse_nvme(zero["offload_optimizer"]["device"]);
  refuse_nvme(zero["offload_param"]["device"]);
  const Entry ratio = zero["offload_optimizer"]["ratio"];
  if (ratio && !ratio.is_auto() && ratio.number() < 1) {
    refuse_feature(ratio, "partial optimizer offload");
  }
  if (zero["zenflow"]) refuse_feature(zero["zenflow"], "ZenFlow");
  const Entry quantized = zero["zero_quantized_nontrainable_weights"];
  if (is_switched_on(quantized)) refuse_feature(quantized, "quantized weights");
}

void refuse_parallelism(const Entry& size, std::string_view feature) {
  if (size && !size.is_auto() && size.number() > 1) refuse_feature(size, feature);
}

}  // namespace

void refuse_nvme(const Entry& device) {
  if (device.word() == "nvme") refuse_feature(device, "offload to NVMe");
}

std::int64_t read_zero_stage(const Entry& stage) { return stage.integer(0, 3, "0, 1, 2 or 3"); }

Translation translate_zero_stage(std::int64_t stage) {
  if (stage == 0) return {"deepspeed", "DeepSpeed without ZeRO", "ddp"};
  return {"deepspeed", fmt::format("DeepSpeed's ZeRO stage {}", stage), "zero", "", stage};
}

Translation translate_deepspeed(const Entry& root, std::optional<std::int64_t> auto_stage) {
  root.warn_of_unknown_keys(kDeepSpeedKeys);
  refuse_parallelism(root["tensor_parallel"]["autotp_size"], "tensor parallelism");
  refuse_parallelism(root["expert_parallel"]["autoep_size"], "expert parallelism");
  if (root["pipeline"]) root["pipeline"].warn("is for a PipelineModule, which is not supported");

  const Entry zero = root["zero_optimization"];
  std::optional<std::int64_t> stage = 0;
  if (zero.is_map()) {
    zero.warn_of_unknown_keys(kZeroKeys, "stage3_");
    refuse_zero_features(zero);
    if (zero["stage"])
      stage = zero["stage"].is_auto() ? auto_stage : read_zero_stage(zero["stage"]);
  } else if (zero.boolean()) {
    stage = 1;
  }
  Translation translation =
      stage ? translate_zero_stage(*stage)
            : Translation{.format = "deepspeed",
                          .engine = "DeepSpeed",
                          .why_auto = "The framework chooses the stage, and the strategy follows."};
  if (is_switched_on(root["fp16"]["enabled"])) translation.compute = "fp16";
  if (is_switched_on(root["bf16"]["enabled"]) || is_switched_on(root["bfloat16"]["enabled"])) {
    translation.compute = "bf16";
  }
  return translation;
}

}  // namespace shardkeep
