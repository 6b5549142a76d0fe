"""An engine and a framework that Shardkeep does not know, taught through shardkeep.extend."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardkeep
from native import ROOT
from ranks import logged, run
from shardkeep import extend
from training import Job, Net, assert_near, batch, make_optimizer, seeded, stitch, twin, under


def sliced_job(seed=0):
    sys.path.append(str(ROOT / "samples"))
    job = Job("local", seed=seed)
    importlib.import_module("sliced_engine").slice_layers(job.model)
    job.strategy, job.optimizer = "sliced", make_optimizer(job.model, "sliced")
    return job


def test_the_sample_is_short():
    assert len((ROOT / "samples/sliced_engine.py").read_text().splitlines()) < 100


@pytest.mark.parametrize(("ranks", "engine"), [(3, "sliced"), (2, "full_shard"), (1, "local")])
def test_one_rank_saves_under_a_new_engine_and_any_layout_resumes(ranks, engine):
    def save(rank):
        job = sliced_job()
        with job.keeper() as keeper:
            job.train(2)
            if rank == 1:
                keeper.save("second")
            job.train(1)
        assert logged == []

    def resume(rank):
        job = sliced_job(seed=1) if engine == "sliced" else Job(engine, seed=1)
        with job.keeper() as keeper:
            job.steps = keeper.load("second")
            job.train(2)
            keeper.save("fourth")

    run(2, save)
    assert_near(shardkeep.read("second"), twin(2))
    run(ranks, resume)
    assert_near(shardkeep.read("fourth"), twin(4))


def test_one_rank_runs_a_whole_copy_under_a_new_engine():
    def rank_main(rank):
        job = sliced_job()
        with job.keeper() as keeper:
            job.train(2)
            output = keeper.gather("model")(batch(9)).detach() if rank == 0 else None
            job.train(1)
        return output

    expected = Net()
    expected.load_state_dict(under("model", twin(2)))
    assert_near(run(2, rank_main)[0], expected(batch(9)).detach())


def test_the_engine_is_refused_until_it_is_registered():
    def rank_main(rank):
        job = sliced_job()
        shardkeep._engines.registry.ENGINES.pop(0)
        with pytest.raises(shardkeep.Error, match="not the same on all ranks"), job.keeper():
            job.train(1)

    run(2, rank_main)


def test_an_engine_changes_no_copy_of_a_model_that_it_does_not_hold():
    def rank_main(rank):
        class Absent(extend.Engine):
            mark, packages = "absent", ("__main__",)

        with pytest.raises(shardkeep.RefusedError, match="a module of its own"):
            extend.register_engine(Absent)
        Absent.packages = (__name__,)
        extend.register_engine(Absent)
        model = seeded()
        model.register_forward_hook(lambda _, __, output: output * 100)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            assert torch.equal(keeper.gather("model")(batch(0)), model(batch(0)))

    run(1, rank_main)


def test_a_hook_that_omits_an_unknown_object_is_refused():
    integration = extend.Integration(print)
    integration.track({"model": Net()})
    with pytest.raises(shardkeep.RefusedError, match="'modle', which is not tracked"):
        integration.save(lambda *_: {"modle": extend.Omit.EVERYTHING})
    integration.keeper.close()


def test_a_registered_wrapper_adds_nothing_to_names():
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

    def rank_main(rank):
        extend.register_wrapper(Wrapper, "inner")
        with shardkeep.Keeper() as keeper:
            keeper.track(model=Wrapper(seeded()))
            return list(keeper.state_dict("model"))

    assert run(1, rank_main) == [list(Net().state_dict())]


def test_a_new_framework_saves_with_files_of_its_own_when_asked_and_when_due():
    def rank_main(rank):
        def write(folder, callers):
            if callers.is_lowest:
                Path(folder, "note").write_text(f"{rank} {callers.are_all}")
            return {"optimizer": extend.Omit.EVERYTHING} if not callers.are_all else None

        job = Job("full_shard")
        config = {"checkpoint": {"every_steps": 2}}
        integration = extend.Integration(lambda _: integration.save(write), config)
        integration.track({"model": job.model, "optimizer": job.optimizer})
        for step in (1, 2):
            job.step()
            if (step, rank) == (1, 1):
                integration.save(write, "alone")
            dist.barrier()
            integration.save_if_due()
        found = integration.find(None, "note")
        integration.keeper.close()
        return found, job.held()

    results = run(2, rank_main)
    assert Path("alone/note").read_text() == "1 False"
    assert_near(
        shardkeep.read("alone"), {k: v for k, v in twin(1).items() if k.startswith("model")}
    )
    assert (results[0][0] / "note").read_text() == "0 True"
    assert_near(shardkeep.read(results[0][0]), stitch([held for _, held in results]))


def test_our_own_adapters_use_no_private_member_of_what_they_import():
    """import-linter sees to the imports."""
    package = ROOT / "hooks/python/shardkeep"
    adapters = [package / f"{name}.py" for name in ("accelerate", "diffusers", "transformers")]
    adapters += package.glob("_frameworks/**/*.py")

    def private_attributes(files, *, are_own):
        return {
            node.attr
            for file in files
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.Attribute) and node.attr.startswith("_")
            if (getattr(node.value, "id", None) == "self") == are_own
        }

    ours = private_attributes(
        [package / "keeper.py", *package.glob("_extension/*.py")], are_own=True
    )
    theirs = private_attributes(adapters, are_own=True)
    assert "_tracking" in ours
    assert not (ours - theirs) & private_attributes(adapters, are_own=False)
