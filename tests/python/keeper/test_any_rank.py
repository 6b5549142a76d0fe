"""Promise 1: any rank may save, and it neither issues a collective nor changes training."""

import random
import time

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

import shardkeep
from ranks import logged, names_in, run
from training import STRATEGIES, Job, assert_near, assert_same, stitch, twin, under

pytestmark = pytest.mark.races

RANKS = 3
CALLERS = {"first": [0], "last": [RANKS - 1], "all": range(RANKS)}
# With 4 strategies, 3 sets of callers and 2 kinds of snapshot, this makes 360 saves.
STEPS = 15


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
@pytest.mark.parametrize("callers", CALLERS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_save_is_exact_wherever_the_others_are(strategy, callers, snapshot):
    """After a third of the steps they are in a barrier, after the last at the end of their script,
    and after the others in the next forward."""

    def script(rank):
        unsaved = Job(strategy).train(STEPS)
        delays = random.Random(f"{strategy} {callers} {snapshot} {rank}")
        job = Job(strategy)
        losses, held, gathered = [], [], []
        config = {"strategy": {"name": strategy}, "checkpoint": {"snapshot": snapshot}}
        with job.keeper(config) as keeper:
            for step in range(1, STEPS + 1):
                losses.append(job.step())
                held.append(job.held())
                time.sleep(delays.choice([0, 0, 0.002, 0.02]))
                if rank in CALLERS[callers]:
                    before = collectives()
                    if step % 2:
                        gathered.append(keeper.state_dict("model"))
                    keeper.save()
                    if not step % 2:
                        time.sleep(delays.choice([0, 0.01]))
                        gathered.append(keeper.state_dict("model"))
                    assert collectives() == before
                time.sleep(delays.choice([0, 0, 0.01]))
                if step % 3 == 1:
                    dist.barrier()
        assert losses == unsaved
        assert logged == []
        return held, gathered

    results = run(RANKS, script)
    assert names_in() == sorted(f"checkpoint-{step}" for step in range(1, STEPS + 1))
    for index in range(STEPS):
        truth = stitch([held[index] for held, _ in results])
        assert_near(truth, twin(index + 1))
        assert_same(shardkeep.read(f"checkpoints/checkpoint-{index + 1}"), truth)
        for rank in CALLERS[callers]:
            assert_same(results[rank][1][index], under("model", truth))


@pytest.mark.parametrize("callers", CALLERS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_export_and_the_optimizers_state_dict(strategy, callers):
    def script(rank):
        job = Job(strategy)
        with job.keeper() as keeper:
            job.train(2)
            held, state = job.held(), None
            if rank in CALLERS[callers]:
                assert (keeper.export("model", "out") / "model.safetensors").exists()
                state = keeper.state_dict("optimizer")
            job.step()
        return held, state

    results = run(RANKS, script)
    truth = stitch([held for held, _ in results])
    assert names_in("out") == ["model.safetensors"]
    assert_same(load_file("out/model.safetensors"), under("model", truth))
    for rank in CALLERS[callers]:
        state = results[rank][1]
        flat = {f"{p}/{key}": t for p, one in state["state"].items() for key, t in one.items()}
        assert_same(flat, under("optimizer", truth))
        assert state["param_groups"][0]["params"] == list(under("model", truth))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_save_before_the_first_step(strategy):
    def script(rank):
        job = Job(strategy)
        with job.keeper() as keeper:
            if rank == 1:
                assert keeper.save().wait().name == "checkpoint-0"
            job.step()

    run(2, script)
    assert_same(shardkeep.read("checkpoints/checkpoint-0"), twin(0))


def test_a_save_leaves_gathered_weights_gathered():
    """Resharding on the caller alone would make it alone gather in the next forward."""

    def script(rank):
        job = Job("shard_grad_op")
        with job.keeper() as keeper:
            job.step()
            job.loss()
            if rank == 0:
                keeper.save()
            job.step()
            return job.held()

    assert_near(stitch(run(2, script)), twin(2))
    assert_near(shardkeep.read("checkpoints/checkpoint-1"), twin(1))
