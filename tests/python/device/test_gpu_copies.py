"""What Shardkeep asks of a GPU's driver, by the stand-in's counts."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
import stand_in
from native import needs_stand_in
from ranks import Signal, error_of, run, wait_until
from training import Box, Job, assert_same, seeded, under

pytestmark = needs_stand_in

MIB = 1 << 20


class Crumbs(nn.Module):
    """Small tensors, some transposed, and between them one that is too large to be batched."""

    def __init__(self, count, transposed):
        super().__init__()
        tensors = [torch.randn(4, 3).to(torch.half if i % 3 else torch.float) for i in range(count)]
        if transposed:
            tensors[::2] = [tensor.t() for tensor in tensors[::2]]
        tensors.insert(count // 2, torch.randn(4, 300_000))
        self.weights = nn.ParameterList(nn.Parameter(one, False) for one in tensors)

    def forward(self):
        pass


@pytest.mark.parametrize("is_sharded", [False, True])
def test_round_trips_do_not_grow_with_the_number_of_tensors(is_sharded):
    def make(count, seed=0):
        return seeded(lambda: Crumbs(count, transposed=not is_sharded), seed)

    def round_trips(count, rank):
        model, other = make(count), make(count, seed=1)
        for one in (model, other) if is_sharded else ():
            fully_shard(one, mesh=init_device_mesh("cpu", (2,)))
        trips = {}

        def counted(name, *arguments):
            before = stand_in.counts().round_trips
            result = getattr(keeper, name)(*arguments)
            trips[name] = stand_in.counts().round_trips - before
            return result

        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            counted("save", f"saved-{count}").wait()
            assert_same(counted("state_dict", "model"), make(count).state_dict())
            counted("export", "model", f"exported-{count}")
        with shardkeep.Keeper() as keeper:
            keeper.track(model=other)
            counted("load", f"saved-{count}")
            assert_same(keeper.state_dict("model"), make(count).state_dict())
        return trips

    def script(rank):
        few, many = (round_trips(count, rank) for count in (4, 200))
        for name in few:
            # A call that comes after its rank was read is served a second time.
            assert 0 < many[name] <= 2 * few[name] + 5, name

    run(2, script, place=stand_in.gpus())
    expected = make(200).state_dict()
    assert_same(under("model", shardkeep.read("saved-200")), expected)
    assert_same(load_file("exported-200/model.safetensors"), expected)


def test_more_small_tensors_than_fit_a_batch_and_views_with_gaps_arrive():
    def make(seed):
        torch.manual_seed(seed)
        wide = torch.randn(6, 8)
        tensors = {f"t{i}": torch.randn(300, 1000).t() for i in range(16)}
        return nn.ParameterDict(tensors | {"left": wide[:, :3], "right": wide[:, 4:]}), wide

    def script(_):
        (model, _), (other, wide) = make(0), make(1)
        gap = wide[:, 3].clone()
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            keeper.save("out")
        with shardkeep.Keeper() as keeper:
            keeper.track(model=other)
            keeper.load("out")
        assert_same(other.state_dict(), model.state_dict())
        assert wide[:, 3].equal(gap)

    run(1, script, place=stand_in.gpus())


def pinned_to_save(mebibytes, config=None):
    state = torch.arange(mebibytes * MIB // 8)
    with shardkeep.Keeper(config) as keeper:
        keeper.track(box=Box(state=state))
        keeper.save("out")
    assert shardkeep.read("out")["box/state"].equal(state)
    return stand_in.counts().pinned_bytes / MIB


def test_the_default_pool_pins_what_the_state_takes():
    (pinned,) = run(1, lambda _: pinned_to_save(64), place=stand_in.gpus())
    assert 64 < pinned <= 64 + 28  # with the blocks for headers, and those of the device itself


def test_the_default_pool_makes_do_with_what_can_be_pinned_and_one_that_is_set_does_not():
    def script(_):
        assert "pool_mib" in error_of(pinned_to_save, 64, {"checkpoint": {"pool_mib": 64}})
        return pinned_to_save(64)

    (pinned,) = run(1, script, place=stand_in.gpus(pinnable_mib=40))
    assert 20 < pinned <= 40


def test_reading_a_rank_does_not_spoil_the_graph_that_it_is_capturing():
    is_capturing = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.step()
            keeper.mark()
            if rank == 0:
                is_capturing.wait()
                keeper.save("out").wait()
                return
            with stand_in.stalled(), stand_in.capturing():
                before = stand_in.counts().queries
                is_capturing.set()
                wait_until(lambda: stand_in.counts().queries > before)

    run(2, script, place=stand_in.gpus())
