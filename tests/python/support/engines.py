"""The job of training.py under FSDP1, DeepSpeed and FSDP2 on two-dimensional meshes.

An engine is named by words, such as "fsdp1 full_shard flat" or "deepspeed 2 bf16 offload".
"""

import functools
import logging
import os

import deepspeed
import peft
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep
import training
from ages import find, is_older
from training import Net, seeded

find("deepspeed.runtime.zero.muon.muon_optimizer:")  # or every rank would import it, for seconds
# Its shared-memory collectives would have to be compiled first.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.utils.logger.setLevel(logging.ERROR)

BATCH = 12  # divides among up to 4 ranks


class Wide(Net):
    """Tensor parallelism needs widths that divide."""

    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.first = nn.Linear(5, 10)
        self.second = nn.Linear(10, 5)
        self.head = nn.Linear(5, 1)


def with_lora():
    config = peft.LoraConfig(r=3, target_modules=["first", "second"], init_lora_weights=False)
    return peft.get_peft_model(Wide(), config)


def as_torchrun_would():
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    # With no GPU, offload cannot pin memory or wait for a stream, and DeepSpeed refuses fp16.
    torch.cpu.Stream.synchronize = lambda stream: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.get_accelerator().supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor.clone()


def ranks_for(engine):
    return 4 if {"hybrid_shard", "_hybrid_shard_zero2", "hsdp", "tp"} & set(engine.split()) else 3


def deepspeed_config(words):
    zero = {"stage": int(words[1]), "round_robin_gradients": "round_robin" in words}
    if "persistent" not in words:
        zero["stage3_param_persistence_threshold"] = 0
    if "sub_groups" in words:
        zero["sub_group_size"] = 10
    if "offload" in words:
        zero["offload_optimizer"] = {"device": "cpu"}
    if "offload" in words and words[1] == "3":
        zero["offload_param"] = {"device": "cpu"}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero | {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": "bf16" in words},
        "fp16": {"enabled": "fp16" in words, "initial_scale_power": 4, "hysteresis": 1},
    }
    if "fp32_grads" in words:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def _fsdp1(model, words):
    options = {"use_orig_params": "flat" not in words, "device_id": torch.device("cpu")}
    if "by_size" in words:
        options["auto_wrap_policy"] = functools.partial(
            size_based_auto_wrap_policy, min_num_params=20
        )
    elif "one_unit" not in words:
        options["auto_wrap_policy"] = ModuleWrapPolicy([nn.Linear])
    if "bf16" in words:
        options["mixed_precision"] = fsdp.MixedPrecision(*[torch.bfloat16] * 3)
    if "offload" in words:
        options["cpu_offload"] = fsdp.CPUOffload(offload_params=True)
    if "hybrid" in words[1]:
        options["device_mesh"] = init_device_mesh("cpu", (2, 2))
    strategy = fsdp.ShardingStrategy[words[1].upper()]
    return fsdp.FullyShardedDataParallel(model, sharding_strategy=strategy, **options)


def _fsdp2(model, words):
    if "tp" in words:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"first": ColwiseParallel(), "second": RowwiseParallel()}
        if is_older("torch", "2.8"):  # whose FSDP2 cuts rows again only if they divide evenly
            plan = {"second": RowwiseParallel(input_layouts=Replicate())}
        parallelize_module(model, mesh["tp"], plan)
        return training.wrap(model, "full_shard", mesh["dp"])
    if "hsdp" in words:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return training.wrap(model, "full_shard", mesh)
    return training.wrap(model, words[1])


class Job:
    def __init__(self, engine, make=Wide, seed=0, optimizer=torch.optim.AdamW, **config):
        self.words = words = engine.split()
        self.is_deepspeed = words[0] == "deepspeed"
        self.steps = 0
        self.bare = self.model = seeded(make, seed)
        if engine != "local":
            as_torchrun_would()
        if "checkpointing" in words:
            apply_activation_checkpointing(
                self.bare, check_fn=lambda one: isinstance(one, nn.Linear)
            )
        if words[0] in ("fsdp1", "fsdp2"):
            self.model = {"fsdp1": _fsdp1, "fsdp2": _fsdp2}[words[0]](self.bare, words)
        elif words[0] in ("ddp", "zero"):
            self.model = training.wrap(self.bare, "ddp")
        parameters = list(self.model.parameters())
        if "groups" in words:
            parameters = [{"params": parameters[:2]}, {"params": parameters[2:], "label": "rest"}]
        if words[0] == "zero":
            self.optimizer = training.make_optimizer(self.model, "zero", optimizer)
        else:
            self.optimizer = optimizer(parameters, lr=0.05)
        if self.is_deepspeed:
            self.model, self.optimizer, _, _ = deepspeed.initialize(
                model=self.bare, optimizer=self.optimizer, config=deepspeed_config(words) | config
            )
            assert self.model.zero_optimization_stage() == int(words[1])
        if "compile" in words and self.is_deepspeed:
            self.model.compile(backend="eager")
        elif "compile" in words:
            self.model = torch.compile(self.model, backend="eager")

    def keeper(self, config=None, **more):
        keeper = shardkeep.Keeper(config)
        keeper.track(model=self.model, optimizer=self.optimizer, **more)
        return keeper

    def inputs(self):
        x = torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(self.steps))
        if "tp" in self.words:
            x = x.chunk(2)[dist.get_rank() // 2]
        elif self.words != ["local"]:
            x = x.chunk(dist.get_world_size())[dist.get_rank()]
        narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return x.to(next((narrow[word] for word in self.words if word in narrow), x.dtype))

    def loss(self):
        x = self.inputs()
        return (self.model(x).float() - x.float().sum(1, keepdim=True)).square().mean()

    def step(self, scale=1.0):
        loss = self.loss()
        if self.is_deepspeed:
            self.model.backward(loss * scale)
            self.model.step()
        else:
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        self.steps += 1
        return loss.item()

    def train(self, steps):
        return [self.step() for _ in range(steps)]


@functools.cache
def twin(steps, make=Wide, primed=False):
    """The state of one process that trained on the joined batches."""
    job = Job("local", make)
    if primed:  # as DeepSpeed's 16-bit optimizer is without ZeRO, by a step of zero gradients
        (0 * job.loss()).backward()
        job.optimizer.step()
    job.train(steps)
    state = {f"model/{key}": tensor for key, tensor in job.model.state_dict().items()}
    for name, parameter in job.model.named_parameters():
        for key, tensor in job.optimizer.state.get(parameter, {}).items():
            state[f"optimizer/{name}/{key}"] = tensor
    return state


def at_full_precision(saved):
    """A checkpoint's tensors, with each master in its weight's place."""
    masters = {name: tensor for name, tensor in saved.items() if name.endswith("/@master")}
    rest = {name: tensor for name, tensor in saved.items() if name not in masters}
    return rest | {f"model/{name.split('/')[1]}": tensor for name, tensor in masters.items()}


def train_on_from(step, engine, **options):
    """Two steps after step 3. From 0 it saves there first, and from 3 it loads that."""
    job = Job(engine, seed=step, **options)
    torch.optim.lr_scheduler.ConstantLR(job.optimizer, 1)  # which wraps its step()
    with job.keeper() as keeper:
        job.steps = keeper.load()
        assert job.steps == step
        if not step:
            job.train(3)
            keeper.save()
        return job.train(2)
