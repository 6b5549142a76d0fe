"""Each kind of failure has a class that a script can act on, on every rank."""

import importlib.metadata
import os
import signal
from pathlib import Path

import pytest
import torch

import shardkeep
from ranks import launch, run
from training import Job, Net


def kind_of(call, *args, **kwargs):
    with pytest.raises(shardkeep.Error) as raised:
        call(*args, **kwargs)
    return type(raised.value)


def test_a_load_tells_absent_from_damaged_from_unfitting():
    def save(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            job.train(1)
            keeper.save("whole")
            keeper.save("damaged")

    def load(rank):
        job = Job("full_shard")
        with job.keeper() as keeper:
            kinds = [kind_of(keeper.load, name) for name in ("absent", "damaged")]
            # Core finds the first, and the adapter the second, on one rank only.
            keeper.track(other=torch.nn.Linear(2, 2))
            kinds.append(kind_of(keeper.load, "whole"))
            if rank == 1:
                job.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
            kinds.append(kind_of(keeper.load, "whole", only=["model", "optimizer"]))
        return kinds

    run(2, save)
    victim = max(Path("damaged").glob("*.safetensors"), key=lambda file: file.stat().st_size)
    content = victim.read_bytes()
    victim.unlink()
    victim.write_bytes(content[:-1])
    expected = [shardkeep.NoCheckpointError, shardkeep.DamagedError, *[shardkeep.MismatchError] * 2]
    assert run(2, load) == [expected] * 2
    assert kind_of(shardkeep.read, "damaged") is shardkeep.DamagedError


def test_a_buffer_that_one_rank_lacks_does_not_pass_for_anothers_shard():
    def rank_main(rank):
        job = Job("full_shard")
        job.bare.register_buffer("scale", torch.ones(2))
        with job.keeper() as keeper:
            keeper.save("saved").wait()
            if rank == 1:
                del job.bare.scale
            with pytest.raises(shardkeep.MismatchError, match="Only in the checkpoint: scale"):
                keeper.load("saved")

    run(2, rank_main)


def test_mistakes_of_the_script_the_configuration_and_the_disk():
    Path("file").touch()
    assert kind_of(shardkeep.Keeper, {"checkpoint": {"kep": 1}}) is shardkeep.ConfigError
    Path("plugins").mkdir()
    Path("plugins/broken.so").touch()
    broken = {"strategy": {"name": "broken", "plugin_dirs": ["plugins"]}}
    assert kind_of(shardkeep.Keeper, broken) is shardkeep.PluginError
    with shardkeep.Keeper() as keeper:
        assert kind_of(keeper.track, model=object()) is shardkeep.RefusedError
        keeper.track(model=Net())
        assert kind_of(keeper.state_dict, "other") is shardkeep.RefusedError
        assert kind_of(lambda: keeper.save("file/below").wait()) is shardkeep.StorageError


def test_a_lost_rank():
    def rank_main(rank):
        job = Job("full_shard")
        keeper = job.keeper()
        job.train(1)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return kind_of(lambda: keeper.save().wait())

    assert launch(2, rank_main)[0].value is shardkeep.RankError


def test_the_version():
    assert shardkeep.__version__ == importlib.metadata.version("shardkeep")
