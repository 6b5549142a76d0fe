"""Where each weight lies in the tensors that DeepSpeed gives its inner optimizer."""

from typing import Any

import torch
import torch.distributed as dist

from shardkeep._engines.pieces import Shard, Slot, Stepped
from shardkeep.errors import RefusedError

Groups = list[list[Stepped]]


def stepped_by(outer: Any) -> Groups | None:
    """By parameter group. None if there is no optimizer, or it steps the weights themselves."""
    match type(outer).__name__:
        case "DeepSpeedZeroOptimizer":
            masters = outer.single_partition_of_fp32_groups
            return _partitions(outer, outer.bit16_groups, outer.bit16_groups_flat, masters)
        case "BF16_Optimizer":
            masters = outer.fp32_groups_flat_partition
            return _partitions(outer, outer.bf16_groups, outer.bf16_groups_flat, masters)
        case "DeepSpeedZeroOptimizer_Stage3":
            return _sub_groups(outer)
        case "FP16_Optimizer":
            groups = zip(
                outer.fp16_groups, outer.fp16_groups_flat, outer.fp32_groups_flat, strict=True
            )
            return [[_packed(*group, None)] for group in groups]
        case "FP16_UnfusedOptimizer":
            return [
                [
                    Stepped(m, id(w), is_master=m.dtype != w.dtype)
                    for w, m in zip(*pair, strict=True)
                ]
                for pair in zip(outer.fp16_groups, outer.fp32_groups, strict=True)
            ]
        case "NoneType" | "DummyOptim" | "DeepSpeedZeRoOffload":
            return None
    if hasattr(outer, "optimizer"):
        raise RefusedError(
            f"DeepSpeed's {type(outer).__name__} is not supported; use ZeRO, or train without "
            "DeepSpeed's wrapper"
        )
    return None


def zero3_slot(parameter: Any, offset: int) -> Slot:
    """Each rank has an equal run of each weight, and the last runs are padded."""
    run = parameter.ds_tensor.ds_numel
    begin = min(run * parameter.ds_process_group.rank(), parameter.ds_numel)
    shape = tuple(parameter.ds_shape)
    count = min(run, parameter.ds_numel - begin)
    return Slot(id(parameter), shape, offset, count, Shard(shape, flat_begin=begin))


def _sub_groups(outer: Any) -> Groups:
    groups: Groups = [[] for _ in outer.optimizer.param_groups]
    for index, weights in enumerate(outer.fp16_groups):
        master = outer.fp32_partitioned_groups_flat[index]
        slots, offset = [], 0
        for weight in weights:
            slots.append(zero3_slot(weight, offset))
            offset += weight.ds_tensor.ds_numel
        is_master = master.dtype != weights[0].ds_tensor.dtype
        stepped = Stepped(master, None, tuple(slots), offset, is_master)
        groups[outer.sub_group_to_group_id[index]].append(stepped)
    return groups


def _partitions(outer: Any, *by_group: Any) -> Groups:
    groups = []
    for weights, flat, master, ranks in zip(*by_group, outer.real_dp_process_group, strict=True):
        if dist.get_world_size(ranks) != dist.get_world_size():
            raise RefusedError(
                "DeepSpeed shards its optimizer over only some ranks, which is not supported; "
                "shard it over the whole world size"
            )
        groups.append([_packed(weights, flat, master, dist.get_rank(ranks))] if weights else [])
    return groups


def _packed(
    weights: list[torch.Tensor], flat: torch.Tensor, master: torch.Tensor, part: int | None
) -> Stepped:
    """`master` is that part of `flat`, or all of it. Their order there depends on many options."""
    size = master.numel()
    first = size * (part or 0)
    slots = []
    for weight in weights:
        shape, count = tuple(weight.shape), weight.numel()
        start = (weight.data_ptr() - flat.data_ptr()) // flat.element_size() if count else 0
        if weight.dtype != flat.dtype or not 0 <= start <= flat.numel() - count:
            raise RefusedError(
                "a weight has been cast or moved since deepspeed.initialize(); do that before "
                "the call"
            )
        begin, end = (min(max(at, first), first + size) for at in (start, start + count))
        shard = (
            None if part is None else Shard(shape, flat_begin=begin - start if end > begin else 0)
        )
        slots.append(Slot(id(weight), shape, begin - first, end - begin, shard))
    return Stepped(master, None, tuple(slots), size, master.dtype != flat.dtype)
