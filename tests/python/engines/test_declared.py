"""Sharding by hand, as in Megatron: plain tensors that are declared to be boxes of global ones."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep
from ages import needs
from ranks import error_of, logged, run
from shardkeep import Box, declare_shard
from training import assert_same, resume_and_shrink, seeded, under

EXPERTS = 4
WHOLE = {
    "column": torch.randn(8, 3, generator=(_generator := torch.Generator().manual_seed(0))),
    "row": torch.randn(3, 8, generator=_generator),
    "gate_up": torch.randn(16, 3, generator=_generator),
    "norm": torch.randn(3, generator=_generator),
    "stacked": torch.randn(EXPERTS, 2, 3, generator=_generator),
    **{f"experts.{n}.weight": torch.randn(2, 3, generator=_generator) for n in range(EXPERTS)},
}


class Layer(nn.Module):
    """One of `parts`. Its experts are numbered from 0. With one part, it declares nothing."""

    def __init__(self, part=0, parts=1, scale=1.0, stacks=True):
        super().__init__()
        whole = {key: value * scale for key, value in WHOLE.items()}
        width, count = 8 // parts, EXPERTS // parts
        own, first = slice(part * width, (part + 1) * width), part * count
        self.column = nn.Parameter(whole["column"][own].clone())
        self.row = nn.Parameter(whole["row"][:, own].clone())
        self.gate_up = nn.Parameter(torch.cat([half[own] for half in whole["gate_up"].chunk(2)]))
        self.norm = nn.Parameter(whole["norm"])
        self.experts = nn.ModuleList(nn.Linear(3, 2, bias=False) for _ in range(count))
        for number, expert in enumerate(self.experts):
            expert.weight.data = whole[f"experts.{first + number}.weight"]
        if parts == 1:
            self.stacked = nn.Parameter(whole["stacked"]) if stacks else None
            return
        declare_shard(self.column, (8, 3), (own.start, 0))
        declare_shard(self.row, (3, 8), (0, own.start))
        halves = (Box((8 * i + own.start, 0), (width, 3), (i * width, 0)) for i in range(2))
        declare_shard(self.gate_up, (16, 3), *halves)
        self.slices = nn.ParameterList(
            one.clone() for one in whole["stacked"][first:][: count * stacks]
        )
        for number, expert in enumerate(self.experts):
            declare_shard(expert.weight, name=f"experts.{first + number}.weight")
        for number, one in enumerate(self.slices):
            declare_shard(one, (EXPERTS, 2, 3), (first + number, 0, 0), name="stacked")


def train(parts, steps, saver=0, cuts_further=False):
    """Each element's gradient depends on that element alone, so all layouts agree in every bit."""

    def script(rank):
        model = Layer(rank % parts, parts, scale=0.0 if Path("checkpoints").exists() else 1.0)
        if cuts_further:
            fully_shard(
                model,
                mesh=dist.init_device_mesh("cpu", (2, parts), mesh_dim_names=("dp", "tp"))["dp"],
            )
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for _ in range(keeper.load(), steps):
                sum(one.square().sum() for one in model.parameters()).backward()
                optimizer.step(), optimizer.zero_grad()
            if rank == saver:
                keeper.save().wait()
                assert_same(
                    keeper.state_dict("model"), under("model", shardkeep.read("checkpoints"))
                )
            dist.barrier()
        assert not [one for one in logged if "keep the world size" not in one]

    return script


def twin(steps):
    model = Layer()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)
    for _ in range(steps):
        sum(one.square().sum() for one in model.parameters()).backward()
        optimizer.step(), optimizer.zero_grad()
    state = {f"model/{key}": one.detach() for key, one in model.named_parameters()}
    for key, weight in model.named_parameters():
        state |= {f"optimizer/{key}/{name}": t for name, t in optimizer.state[weight].items()}
    return state


def test_weights_and_moments_follow_their_boxes_to_any_layout():
    for steps, (ranks, parts) in enumerate([(2, 2), (4, 4), (1, 1), (4, 2), (2, 2)], 1):
        run(ranks, train(parts, steps, saver=ranks - 1))
        torch.testing.assert_close(shardkeep.read("checkpoints"), twin(steps), rtol=1e-6, atol=0)


def test_fsdp2_may_cut_declared_weights_further():
    for steps, (ranks, parts) in enumerate([(4, 2), (1, 1), (4, 2), (4, 4)], 1):
        run(ranks, train(parts, steps, cuts_further=ranks == 2 * parts))
        torch.testing.assert_close(shardkeep.read("checkpoints"), twin(steps), rtol=1e-6, atol=0)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_deep_copy_of_a_declared_model_or_a_stage_is_saved_whole(is_wrapped):
    def copy_of(model):
        return torch.optim.swa_utils.AveragedModel(model) if is_wrapped else copy.deepcopy(model)

    def script(rank):
        model, part = Layer(rank, 2), nn.Sequential(seeded(lambda: nn.Linear(2, 2), rank))
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, part=shardkeep.stage(part, {"0": str(rank)}))
            keeper.track(of_model=copy_of(model), of_part=copy_of(part))
            if rank == 1:
                keeper.save().wait()
            dist.barrier()

    run(2, script)
    saved = shardkeep.read("checkpoints")
    for name in ("model", "part"):
        copied = {k.removeprefix("module."): one for k, one in under(f"of_{name}", saved).items()}
        copied.pop("n_averaged", None)
        assert_same(copied, under(name, saved))


def test_a_declared_buffer_stays_so_when_the_script_replaces_it():
    def script(rank):
        model = nn.Module()
        model.register_buffer("count", declare_shard(torch.zeros(2), (4,), (2 * rank,)))
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            model.count = model.count + rank + 1
            keeper.mark()
            if rank == 0:
                keeper.save().wait()
            dist.barrier()

    run(2, script)
    assert shardkeep.read("checkpoints")["model/count"].tolist() == [1, 1, 2, 2]


def test_a_whole_copy_has_every_expert_unless_no_class_has_the_global_tensors():
    def script(rank):
        with shardkeep.Keeper() as keeper:
            keeper.track(plain=Layer(rank, 2, stacks=False), stacking=Layer(rank, 2))
            return keeper.gather("plain").state_dict(), error_of(keeper.gather, "stacking")

    for state, error in run(2, script):
        assert_same(state, {key: one for key, one in WHOLE.items() if key != "stacked"})
        assert "load into it what state_dict() gathers" in error


@needs("torch.distributed.checkpoint:CheckpointableTensor")
def test_a_checkpointable_tensor_with_padding_is_saved_as_dcp_saves_it():
    def padded(rank, fill):
        tensor = torch.full((6, 3), -1.0)
        tensor[1:5] = WHOLE["column"][4 * rank :][:4] * fill
        tensor.global_shape, tensor.global_offsets = (8, 3), ((4 * rank, 0),)
        tensor.local_offsets, tensor.local_sizes = ((1, 0),), ((4, 3),)
        assert isinstance(tensor, dcp.CheckpointableTensor)
        return tensor

    class Holder:
        def __init__(self, tensor):
            self.tensor = tensor

        def state_dict(self):
            return {"table": self.tensor}

        def load_state_dict(self, state):
            self.tensor.copy_(state["table"])

    def script(rank):
        holder, model = Holder(padded(rank, 1)), nn.Module()
        model.register_buffer("table", padded(rank, 1))
        dcp.save(holder.state_dict(), checkpoint_id="dcp")
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, holder=holder)
            if rank == 0:
                keeper.save("saved").wait()
            dist.barrier()
            holder.tensor[1:5], model.table[1:5] = 0, 0
            keeper.load("saved")
        assert torch.equal(holder.tensor, padded(rank, 1))
        assert torch.equal(model.table, padded(rank, 1))

    run(2, script)
    theirs = {"table": torch.empty(8, 3)}
    dcp.load(theirs, checkpoint_id="dcp", no_dist=True)
    assert_same(
        shardkeep.read("saved"), dict.fromkeys(("model/table", "holder/table"), theirs["table"])
    )


@pytest.mark.parametrize(
    ("second_offset", "words"),
    [
        (5, ["leave a gap", "at [0, 0] from rank 0", "at [5, 0] from rank 1"]),
        (3, ["overlap", "at [0, 0] from rank 0", "at [3, 0] from rank 1"]),
        (0, ["rank 0 and rank 1 both hold model/weight at [0, 0], with different values"]),
    ],
)
def test_boxes_that_do_not_fit_together_commit_nothing(second_offset, words):
    def script(rank):
        model = nn.Linear(3, 4, bias=False)
        model.weight.data.fill_(rank)
        declare_shard(model.weight, (9, 3), (rank * second_offset, 0))
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            return error_of(keeper.save, "saved")

    for error in run(2, script):
        assert all(one in error for one in ("model/weight", *words)), error
    assert not Path("saved").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (((8, 3), (5, 0)), "outside its global shape, [8, 3]"),
        (((8, 3), (-1, 0)), "outside its global shape"),
        (((8, 3), (4,)), "a number for each global dimension"),
        (((8, 3), Box((0, 0), (4, 3), (1, 0))), "outside its local shape, [4, 3]"),
        (((8, 3), Box((0, 0), (2, 3), (0, 0)), Box((4, 0), (2, 3), (1, 0))), "overlap in its own"),
        (((8, 3), 4, 0), "lists of integers"),
        (((8.0, 3), (4, 0)), "lists of integers"),
    ],
)
def test_an_impossible_declaration_is_refused_at_once(arguments, words):
    assert words in error_of(declare_shard, torch.empty(4, 3), *arguments)


def test_padding_is_zero_in_the_memory_that_a_load_makes():
    def script(rank):
        torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
        for device in ("cpu", "meta"):
            model = nn.Embedding(5, 3, device=device)
            declare_shard(model.weight, (6, 3), Box((3 * rank, 0), (3, 3), (0, 0)))
            optimizer = torch.optim.AdamW(model.parameters())
            with shardkeep.Keeper() as keeper:
                keeper.track(model=model, optimizer=optimizer)
                if keeper.load() == 0:
                    model.weight.sum().backward()
                    optimizer.step(), optimizer.zero_grad()
                    keeper.save().wait()
        state = optimizer.state[model.weight]
        for tensor in (model.weight, state["exp_avg"], state["exp_avg_sq"]):
            assert tensor[:3].all()
            assert tensor[3:].eq(0).all()

    run(2, script)


def test_a_renamed_expert_takes_its_buffers_and_its_factored_state_to_any_layout():
    def script(last):
        is_fresh = not Path("checkpoints").exists()

        def rank_main(rank):
            model, count = nn.Module(), 4 // dist.get_world_size()
            numbers = range(rank * count, (rank + 1) * count)
            model.experts = nn.ModuleList(seeded(lambda: nn.Linear(3, 2), n) for n in numbers)
            for number, expert in zip(numbers, model.experts, strict=True):
                expert.register_buffer("scale", torch.tensor(number * is_fresh))
                declare_shard(expert.weight, name=f"experts.{number}.weight")
            optimizer = torch.optim.Adafactor(model.parameters())
            resume_and_shrink(model, optimizer, last)

        return rank_main

    for last, ranks in enumerate([2, 1, 4], 1):
        run(ranks, script(last))
    resumed = shardkeep.read("checkpoints")
    Path("checkpoints").rename("resumed")
    run(1, script(3))
    assert_same(resumed, shardkeep.read("checkpoints"))
    assert resumed["model/experts.3.scale"] == 3
