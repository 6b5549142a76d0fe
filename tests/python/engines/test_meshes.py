"""DTensors on any mesh, with any placements."""

import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep
from ages import is_older
from ranks import IS_SOAK, error_of, manifest_of, run
from training import assert_same, under

NAMES = ["pp", "ep", "dp", "tp", "anything"]
MESHES = {
    2: [(2,), (1, 2)],
    3: [(3,)],
    4: [(4,), (2, 2), (2, 1, 2)],
    6: [(2, 3), (3, 2)],
    8: [(2, 2, 2)],
}

CUTS_STRIPS = not is_older("torch", "2.11")  # whether distribute_tensor() does


def values_for(seed):
    chosen, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = (
        [chosen.choice([1, 2, 5, 8, 12, 24]) for _ in range(chosen.randint(1, 3))]
        for _ in range(12)
    )
    return {f"w{i}": torch.randn(shape, generator=generator) for i, shape in enumerate(shapes)}


def random_layout(seed, ranks):
    """Gives a function that distributes a tensor, in a new way at each call."""
    chosen = random.Random(seed)
    shape = chosen.choice(MESHES[ranks])
    names = chosen.sample(NAMES, len(shape))
    order = torch.arange(ranks).view(shape[::-1]).permute(*reversed(range(len(shape))))
    order = order if chosen.random() < 0.5 else torch.arange(ranks).view(shape)
    root = DeviceMesh("cpu", order, mesh_dim_names=names)
    meshes = [root, root, *(root[name] for name in names), DeviceMesh("cpu", [0, ranks - 1])]

    def distribute(whole):
        mesh = chosen.choice(meshes)
        placements = []
        for _ in range(mesh.ndim):
            dim, kind = chosen.randrange(whole.dim()), chosen.random()
            # Uneven strips mean one thing to FSDP2, and another to distribute_tensor().
            is_even = whole.shape[dim] % (2 * mesh.size()) == 0
            is_first = not any(isinstance(one, _StridedShard) for one in placements)
            if kind < 0.3 and is_even and is_first and CUTS_STRIPS:
                placements.append(_StridedShard(dim, split_factor=2))
            else:
                placements.append(Shard(dim) if kind < 0.7 else Replicate())
        return distribute_tensor(
            whole, mesh, placements, **({"src_data_rank": None} if CUTS_STRIPS else {})
        )

    return distribute


def hop(seed, layout_seed, ranks, step):
    def script(rank):
        values = values_for(seed)
        # The same layout twice, for the values that a load must give.
        for_live, for_expected = (random_layout(layout_seed, ranks) for _ in range(2))
        model = nn.ParameterDict(
            {k: for_live(t if step == 0 else t * 0) for k, t in values.items()}
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=1.0, foreach=False)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            assert keeper.load() == step
            for key, value in values.items():
                expected, weight = for_expected(value), model[key]
                assert torch.equal(weight.to_local(), expected.to_local()), weight.placements
                if step:
                    moment = optimizer.state[weight]["momentum_buffer"]
                    assert torch.equal(moment.to_local(), expected.to_local()), weight.placements
                weight.grad = expected * (step == 0)
            optimizer.step()
            optimizer.zero_grad()
            if rank == layout_seed % ranks:
                keeper.save().wait()
            dist.barrier()

    run(ranks, script)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(12 if IS_SOAK else 2))
def test_random_meshes_and_placements_round_trip(seed):
    chosen, values = random.Random(seed), values_for(seed)
    for step in range(3):
        hop(seed, chosen.randrange(10**6), chosen.choice(list(MESHES)), step)
        saved = shardkeep.read("checkpoints")
        assert_same(under("model", saved), values)
        assert_same(
            under("optimizer", saved), {f"{k}/momentum_buffer": t for k, t in values.items()}
        )


def test_replicas_along_different_dimensions_share_the_writing_and_write_once():
    whole = torch.arange(64 * 1024.0).view(64, 1024)

    def script(rank):
        mesh = dist.init_device_mesh("cpu", (2, 2))
        places = {"a": [Replicate(), Shard(0)], "b": [Shard(0), Replicate()]}
        model = nn.ParameterDict({k: distribute_tensor(whole, mesh, p) for k, p in places.items()})
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            keeper.save("saved").wait()

    run(4, script)
    assert_same(shardkeep.read("saved"), {"model/a": whole, "model/b": whole})
    sizes = [one["bytes"] for one in manifest_of("saved")["files"] if "rank" not in one]
    assert sizes == [whole.nbytes // 2 + 4096] * 4


def test_experts_on_submeshes_are_saved_under_their_own_names():
    def script(rank):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "fsdp"))
        number = mesh["ep"].get_local_rank()
        expert = distribute_tensor(torch.full((5, 3), number + 1.0), mesh["fsdp"], [Shard(0)])
        model = nn.ParameterDict({"router": torch.ones(2), f"expert{number}": expert})
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            state = keeper.state_dict("model") if rank == 3 else None
            dist.barrier()
        return state

    experts = {f"expert{n}": torch.full((5, 3), n + 1.0) for n in range(2)}
    assert_same(run(4, script)[3], experts | {"router": torch.ones(2)})


@pytest.mark.parametrize("checks", [True, False])
def test_replicas_that_differ_in_one_element_commit_nothing_unless_that_is_allowed(checks):
    def script(rank):
        mesh = dist.init_device_mesh("cpu", (2, 2))
        local = torch.zeros(50, 70)
        weight = DTensor.from_local(local, mesh, [Replicate(), Shard(0)])
        with shardkeep.Keeper({"checkpoint": {"check_replicas": checks}}) as keeper:
            keeper.track(model=nn.ParameterDict({"w": weight}))
            keeper.save("first").wait()
            local[7, 9] = rank == 3
            keeper.mark()
            return error_of(keeper.save, "second") if checks else keeper.save("second").wait()

    for outcome in run(4, script):
        text = "rank 1 and rank 3 both hold model/w at [50, 0], with different values"
        assert (text in str(outcome)) == checks
    assert Path("second").exists() != checks
