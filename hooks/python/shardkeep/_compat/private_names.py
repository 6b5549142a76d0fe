"""The private names of other libraries that Shardkeep uses, by feature and by module.

A name with a leading dot is an attribute of instances, which is looked for in the module's source.
Those that are replaced are in patching.py, and those that are only tried are not listed.
older_names.py says which features an older version lacks.
"""

PRIVATE_NAMES = {
    "tensors and modules": {
        "torch._C": """DisableTorchFunction DisableTorchFunctionSubclass DispatchKey
            _DisableAutocast _DisableTorchDispatch _autograd._get_sequence_nr
            _autograd._unsafe_set_version_counter _current_graph_task_id
            _disabled_torch_function_impl""",
        "torch._dynamo.eval_frame": "._torchdynamo_disable",
        "torch": """Tensor._backward_hooks Tensor._base Tensor._cdata Tensor._make_wrapper_subclass
            Tensor._neg_view Tensor._post_accumulate_grad_hooks Tensor._version
            autograd.Variable._execution_engine cuda._initialized""",
        "torch.nn.modules.module": """_WrappedHook Module._call_impl Module._compiled_call_impl
            Module._load_from_state_dict Module._save_to_state_dict ._buffers ._forward_hooks
            ._forward_pre_hooks ._load_state_dict_post_hooks ._load_state_dict_pre_hooks ._modules
            ._non_persistent_buffers_set ._parameters ._state_dict_hooks ._state_dict_pre_hooks""",
        "torch.optim.optimizer": "._optimizer_step_post_hooks ._optimizer_step_pre_hooks",
        "torch.utils._pytree": "tree_map_only",
        "torch.distributed.tensor._api": "._local_tensor ._spec",
        "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta",
        "torch.distributed.device_mesh": "DeviceMesh._get_root_mesh",
    },
    "skipped calls": {
        "torch._C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy set_code_exec_strategy"
    },
    "partial DTensors": {"torch.distributed.tensor._ops._math_ops": "_NormPartial"},
    "wrappers": {
        "torch._dynamo.eval_frame": "OptimizedModule ._orig_mod .dynamo_ctx",
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": """ActivationWrapper
            ._checkpoint_wrapped_module""",
    },
    "process groups": {
        "torch.distributed.distributed_c10d": """_world.pg_coalesce_state _world.pg_group_ranks
            _world.pg_names ProcessGroup._device_types ProcessGroup._get_backend""",
        "torch.distributed.algorithms.join": "._enable ._process_group",
        "torch.distributed": "_broadcast_coalesced _functional_collectives",
        "torch._C": """_dispatch_get_all_op_names _dispatch_keyset_full_after
            _distributed_c10d.Backend._get_sequence_number_for_group""",
    },
    "DataLoader": {
        "torch.utils.data._utils.signal_handling": "_set_worker_signal_handlers",
        "torch.utils.data._utils.worker": "_worker_loop",
        "torch.utils.data.dataloader": "._dataset_fetcher ._iterator",
    },
    "DDP": {
        "torch.nn.parallel.distributed": "._comm_hooks ._use_python_reducer",
        "torch.distributed": "Reducer._get_zeros_like_grad_buckets",
    },
    "FSDP1": {
        "torch.distributed.fsdp._flat_param": """FlatParamHandle._use_sharded_views ._fqns
            ._full_param_padded ._full_prec_full_param_padded ._local_shard
            ._mp_shard ._param_extensions ._param_infos ._params ._prefetched ._shapes
            ._shard_param_infos ._sharded_size ._sharding_strategy ._shared_param_infos
            ._strides ._offload_params ._use_orig_params
            FlatParamHandle._use_sharded_grad_views FlatParamHandle._use_unsharded_grad_views""",
        "torch.distributed.fsdp._common_utils": "._fsdp_flattened",
        "torch.distributed.fsdp._init_utils": """._buffer_name_to_orig_dtype ._handle
            ._inter_node_pg""",
        "torch.distributed.fsdp.fully_sharded_data_parallel": "._fsdp_wrapped_module",
    },
    "FSDP2": {
        "torch.distributed.fsdp": "FSDPModule._get_fsdp_state",
        "torch.distributed.fsdp._fully_shard._fsdp_param_group": ".post_forward_mesh_info",
        "torch.distributed.fsdp._fully_shard._fsdp_param": """._module_info ._sharded_param_data
            ._unsharded_param .unsharded_accumulated_grad""",
    },
    "FSDP2's outermost unit": {
        "torch.distributed.fsdp._fully_shard._fsdp_state": "._auto_reshard_after_forward"
    },
    "ZeroRedundancyOptimizer": {
        "torch.distributed.optim.zero_redundancy_optimizer": """._overlap_with_ddp
            ZeroRedundancyOptimizer._sync_param_groups""",
    },
    "DeepSpeed": {
        "deepspeed.runtime.zero.partition_parameters": """.ds_id .ds_numel .ds_process_group
            .ds_secondary_tensor .ds_shape .ds_status .ds_tensor""",
        "deepspeed.utils.mixed_precision_linkage": "._hp_mapping",
    },
    "Accelerator": {
        "accelerate.accelerator": """Accelerator._prepare_one ._custom_objects ._dataloaders
            ._load_model_state_pre_hook ._models ._optimizers ._original_forward
            ._save_model_state_pre_hook ._schedulers""",
        "accelerate.data_loader": "._drop_last",
        "accelerate.state": "AcceleratorState._shared_state",
    },
    "from_pretrained": {
        "transformers.conversion_mapping": "get_model_conversion_mapping",
        "transformers.core_model_loading": "convert_and_load_state_dict_in_model",
        "transformers.modeling_utils": """LoadStateDictConfig ._is_hf_initialized
            PreTrainedModel._adjust_missing_and_unexpected_keys""",
    },
    "from_pretrained's renaming": {
        "transformers.modeling_utils": """._keys_to_ignore_on_load_unexpected ._tied_weights_keys
            PreTrainedModel._fix_state_dict_keys_on_save
            PreTrainedModel._get_key_renaming_mapping"""
    },
    "DCP's stagers": {"torch.distributed.checkpoint.staging": "._config"},
    "pipelines": {"torch.distributed.pipelining.schedules": "._has_backward ._stage ._stages"},
    "Trainer": {
        "transformers.trainer": """Trainer._determine_best_metric Trainer._get_output_dir
            ._eval_dataloaders
            Trainer._load_best_model Trainer._load_from_checkpoint Trainer._load_rng_state
            Trainer._maybe_log_save_evaluate
            Trainer._push_from_checkpoint Trainer._save Trainer._save_checkpoint
            Trainer._save_optimizer_and_scheduler Trainer._save_rng_state Trainer._save_scaler""",
    },
    "Trainer's epochs": {
        "transformers.trainer": """Trainer._finalize_training Trainer._get_dataloader
            Trainer._prepare_for_training Trainer._run_epoch"""
    },
    "Trainer's undivided loop": {
        "transformers.trainer": """Trainer._inner_training_loop Trainer._load_callback_state
            Trainer._load_optimizer_and_scheduler"""
    },
}

PRIVATE_NAMES["Lightning's metrics"] = {
    "torchmetrics.metric": "._computed ._defaults ._update_count"
}
# Lightning is published under two names.
for _package in ("lightning.pytorch", "pytorch_lightning"):
    PRIVATE_NAMES[_package] = {
        f"{_package}.trainer.trainer": "Trainer._run ._checkpoint_connector ._logger_connector",
        f"{_package}.trainer.connectors.checkpoint_connector": """._ckpt_path ._loaded_checkpoint
            _pl_migrate_checkpoint""",
        f"{_package}.trainer.connectors.logger_connector.logger_connector": """._callback_metrics
            ._first_loop_iter""",
        f"{_package}.trainer.connectors.logger_connector.result": """._should .has_reset
            .cumulated_batch_size""",
        f"{_package}.loops.fit_loop": """RestartStage.RESTARTED_MID_EPOCH _set_sampler_epoch
            _FitLoop.on_iteration_done ._combined_loader ._data_fetcher
            ._last_train_dl_reload_epoch ._restart_stage""",
        f"{_package}.trainer.connectors.signal_connector": "_SignalConnector._register_signal",
        f"{_package}.loops.loop": "._restarting",
        f"{_package}.core.module": "._current_fx_name LightningModule._on_before_batch_transfer",
        f"{_package}.loops.training_epoch_loop": """._results ._skip_next_val
            _TrainingEpochLoop._num_ready_batches_reached _TrainingEpochLoop._build_kwargs
            call._call_strategy_hook""",
        f"{_package}.loops.evaluation_loop": "._last_val_dl_reload_epoch",
        f"{_package}.utilities.combined_loader": "._consumed ._flattened ._iterator",
    }
for _package in ("lightning.fabric", "lightning_fabric"):
    PRIVATE_NAMES[_package] = {
        f"{_package}.wrappers": """_set_sampler_epoch _unwrap_objects ._dataloader ._device
            ._num_iter_calls""",
        "torch.serialization": "_get_restore_location",
    }
