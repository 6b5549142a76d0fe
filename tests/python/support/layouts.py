"""Tiny models of transformers under tensor, expert and pipeline parallelism."""

import types

import torch
import torch.distributed as dist
import transformers
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ages import averaged, find, is_older, needs
from engines import as_torchrun_would
from training import seeded

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}
MICROBATCHES = 4

_APPLY_PLAN = "transformers.distributed.tensor_parallel:apply_tensor_parallelism"
apply_plan, needs_sharding_at_load = find(_APPLY_PLAN), needs(_APPLY_PLAN)

# Imported before the forks.
_ = transformers.LlamaForCausalLM, transformers.Qwen3MoeForCausalLM, transformers.AutoModel
transformers.logging.disable_progress_bar()


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))


def qwen_moe(**options):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = transformers.Qwen3MoeConfig(**{"head_dim": 4} | SIZES | experts | options)
    return transformers.Qwen3MoeForCausalLM(config)


def sizes_in(layout):
    """Of "pp2 tp2 fsdp2", say."""
    return {word[:-1]: int(word[-1]) for word in layout.split()}


def ranks_for(layout):
    sizes = sizes_in(layout)
    return sizes.get("pp", 1) * sizes.get("fsdp", 1) * sizes.get("tp", 1) * sizes.get("dp", 1)


def sharded_at_load(folder, layout, **options):
    as_torchrun_would()
    names = {"dp": "dp_replicate_size"}
    sizes = {names.get(name, f"{name}_size"): size for name, size in sizes_in(layout).items()}
    config = transformers.distributed.DistributedConfig(**sizes | options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def tokens(step):
    return torch.randint(32, (MICROBATCHES, 6), generator=torch.Generator().manual_seed(step))


def loss_of(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _forward_of_stage(model, inputs):
    given = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
    return model.lm_head(model.model(**given).last_hidden_state)


class Passing(torch.nn.Identity):
    def forward(self, hidden, *_, **__):
        return hidden


class PassingLayer(Passing):
    def forward(self, hidden, *_, **__):
        return (hidden,) if is_older("transformers", "4.54") else hidden


def cut_to_stage(model, index, count):
    """As scripts do it by hand: the other stages' modules become identities."""
    layers = model.model.layers
    for number in range(len(layers)):
        if number * count // len(layers) != index:
            layers[number] = PassingLayer()
    if index > 0:
        model.model.embed_tokens = Passing()
    if index < count - 1:
        model.model.norm, model.lm_head = Passing(), Passing()
    model.forward = types.MethodType(_forward_of_stage, model)
    return model


def cut_tensors(model, mesh, part):
    """Those with `part` in their names. With an older transformers, the MLPs', by torch's means."""
    if apply_plan:
        plan = {key: style for key, style in model.tp_plan.items() if part in key}
        return apply_plan(model, mesh, model._expand_parallel_plan(plan))
    styles = dict.fromkeys(("gate_proj", "up_proj"), ColwiseParallel()) | {
        "down_proj": RowwiseParallel()
    }
    for module in model.modules():
        if hasattr(module, "down_proj"):
            parallelize_module(module, mesh, styles)


class Parallel:
    """All data-parallel ranks get the same batch, so that one process is their twin."""

    def __init__(self, make, layout, folder):
        """`folder` has a model of that kind, with other weights."""
        sizes, self.schedule = sizes_in(layout), None
        if "pp" in sizes or (sizes and not apply_plan):
            self._shard_by_hand(seeded(make, 1), sizes)
        else:
            self.model = sharded_at_load(folder, layout) if sizes else seeded(make, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, eps=1e-3, foreach=False)

    def _shard_by_hand(self, model, sizes):
        names = "pp", "fsdp", "tp"
        mesh = init_device_mesh("cpu", [sizes.get(one, 1) for one in names], mesh_dim_names=names)
        index, count = mesh["pp"].get_local_rank(), sizes.get("pp", 1)
        self.model = cut_to_stage(model, index, count) if count > 1 else model
        if "tp" in sizes:
            # transformers sums the gradients of a head's norm again for each microbatch.
            cut = "mlp" if hasattr(model.config, "num_experts") else "layers"
            cut_tensors(model, mesh["tp"], cut)
        if "fsdp" in sizes:
            fully_shard(model, mesh=mesh["fsdp"])
        if count == 1:
            return
        stage = pipelining.PipelineStage(model, index, count, "cpu", group=mesh["pp"].get_group())
        self.schedule = pipelining.Schedule1F1B(
            stage, MICROBATCHES, averaged(loss_of, MICROBATCHES)
        )
        self.is_first, self.is_last = stage.is_first, stage.is_last

    def step(self, number):
        batch = tokens(number)
        if self.schedule:
            self.schedule.step(*[batch] * self.is_first, target=batch if self.is_last else None)
        else:
            loss_of(self.model(batch).logits, batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def whole_state(self):
        """On all ranks, by torch's own collectives, and under the names of a checkpoint."""
        state = {}
        for key, weight in self.model.named_parameters():
            moments = {f"optimizer/{key}/{k}": t for k, t in self.optimizer.state[weight].items()}
            state |= {f"model/{key}": weight} | moments
        own = {name: whole(tensor).detach().clone() for name, tensor in state.items()}
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        return {name: tensor for one in everyone for name, tensor in one.items()}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
