"""Accelerator's saving calls, and the life of its keeper."""

import gc
import inspect
import json
import pickle
import shutil
import weakref
from pathlib import Path

import accelerate
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardkeep
from ages import is_older
from engines import with_lora
from frameworks import TYPES, Script, make_accelerator, numbered, twin
from ranks import error_of, logged, names_in, run
from shardkeep.accelerate import Accelerator
from training import assert_near, assert_same, under


def test_every_method_keeps_upstreams_signature():
    def parameters(function):
        # Scripts written for 0.1 count on bare names, which upstream's default for it would end.
        return [
            (p.name, p.kind, p.name != "keep_torch_compile" and p.default)
            for p in inspect.signature(function).parameters.values()
        ]

    shared = [name for name in vars(Accelerator) if name[0] != "_" and name != "keeper"]
    assert len(shared) > 10
    for name in ("__init__", *shared):
        ours, stock = (parameters(getattr(k, name)) for k in (Accelerator, accelerate.Accelerator))
        if is_older("accelerate", "1.8"):
            ours = [one for one in ours if one[0] != "load_kwargs"]
        assert ours == stock


@pytest.mark.parametrize(
    "kind", [*TYPES, "fsdp1 full_shard flat compile", "fsdp2 compile", "ddp compile"]
)
def test_each_saving_call_works_from_the_last_rank_and_from_all(kind):
    def rank_main(rank):
        script, states = Script(kind), []
        accelerator = script.accelerator
        accelerator.register_save_state_pre_hook(
            lambda models, weights, folder: save_file(weights[0], f"{folder}/{rank}.safetensors")
        )
        for who in ("last", "all"):
            script.step()
            if who == "all" or rank == 2:
                assert accelerator.save_state(who) == Path(who).resolve()
                assert len(list(Path(who).glob("?.safetensors"))) == (3 if who == "all" else 1)
                states.append(
                    {k: t.clone() for k, t in accelerator.get_state_dict(script.model).items()}
                )
                accelerator.save_model(script.model, f"{who}-small", max_shard_size=200)
                accelerator.save_model(script.unwrapped(), f"{who}-bin", safe_serialization=False)
        assert logged == []
        return states

    states = run(3, rank_main)
    for step, who in enumerate(["last", "all"], 1):
        saved = under("model", shardkeep.read(who))
        assert_near(saved, twin(step).state_dict())
        assert_same(load_file(f"{who}/2.safetensors"), saved)
        assert_same(states[2][step - 1], saved)
        assert_same(torch.load(f"{who}-bin/pytorch_model.bin"), saved)
        index = json.loads(Path(f"{who}-small/model.safetensors.index.json").read_text())[
            "weight_map"
        ]
        assert len(set(index.values())) > 1
        assert_same(
            {key: load_file(f"{who}-small/{file}")[key] for key, file in index.items()}, saved
        )
    assert_same(states[0][0], states[2][1])


@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_an_asynchronous_save_at_every_step_is_whole_by_the_end_of_training(snapshot):
    Path("shardkeep.toml").write_text(
        f'[checkpoint]\nasynchronous = true\nsnapshot = "{snapshot}"\n'
    )

    def rank_main(rank):
        script = Script("deepspeed 3", **numbered())
        script.accelerator.register_save_state_pre_hook(lambda _, __, to: Path(to, "mine").touch())
        waits = []
        for _ in range(6):
            script.step()
            if rank == 0:
                waits.append(script.accelerator.save_state().exists())
        script.accelerator.end_training()
        assert rank == 1 or len(list(Path("run/checkpoints").glob("checkpoint_?/mine"))) == 6
        return waits

    assert not all(run(2, rank_main)[0])
    for number in range(6):
        saved = shardkeep.read(f"run/checkpoints/checkpoint_{number}")
        assert_near(under("model", saved), twin(number + 1).state_dict())


def test_a_script_may_remove_its_older_checkpoints_itself():
    def rank_main(rank):
        script = Script("fsdp2", with_lora)
        for _ in range(3):
            script.step()
            if rank == 0:
                for name in names_in("."):
                    shutil.rmtree(f"checkpoint-{int(name.split('-')[1])}")
                script.accelerator.save_state(f"checkpoint-{script.steps}")

    run(2, rank_main)
    assert names_in(".") == ["checkpoint-3"]
    assert_near(under("model", shardkeep.read("checkpoint-3")), twin(3, with_lora).state_dict())


def test_loading_nothing_raises_what_scripts_catch():
    def rank_main(rank):
        accelerator = Script("ddp", **numbered()).accelerator
        with pytest.raises(FileNotFoundError, match="does not exist"):
            accelerator.load_state()
        with pytest.raises(ValueError, match="elsewhere does not exist"):
            accelerator.load_state("elsewhere")

    run(2, rank_main)


def test_free_memory_lets_go_of_the_models_and_the_next_ones_are_tracked():
    def rank_main(rank):
        script = Script("fsdp2")
        accelerator, first = script.accelerator, script.accelerator.keeper
        script.train(1)
        accelerator.free_memory()
        assert "the keeper is closed" in error_of(first.save)
        script = Script(None, with_lora)
        accelerator.prepare(script.model, script.optimizer)
        if rank == 1:
            accelerator.save_state("out")
        accelerator.free_memory()

    run(2, rank_main)
    assert_same(under("model", shardkeep.read("out")), twin(0, with_lora).state_dict())


@pytest.mark.parametrize(("kind", "ranks"), [("local", 1), ("ddp", 2)])
def test_the_models_of_a_dropped_accelerator_are_freed(kind, ranks):
    def rank_main(rank):
        script = Script(kind)
        script.train(1)
        script.accelerator.save_state("out")
        weight = weakref.ref(next(script.model.parameters()))
        del script
        gc.collect()
        # With several ranks, not before it is known that all have dropped theirs.
        if ranks > 1:
            Script(kind)
        gc.collect()
        assert weight() is None

    run(ranks, rank_main)


def test_a_model_that_zero_3_prepares_for_inference_alone_is_saved():
    def rank_main(rank):
        accelerator = make_accelerator("deepspeed 3")
        model = accelerator.prepare(Script(None).model)
        accelerator.save_model(model, "out")
        Path("file").touch()
        assert "file is not a directory" in error_of(accelerator.save_model, model, "file")

    run(2, rank_main)
    assert_same(load_file("out/model.safetensors"), twin(0).state_dict())


def test_an_accelerator_that_prepares_nothing_needs_no_other_rank():
    def rank_main(rank):
        make_accelerator("ddp")
        if rank == 0:
            accelerator = pickle.loads(pickle.dumps(Accelerator(cpu=True)))
            assert len(accelerator.prepare(torch.utils.data.DataLoader(range(4)))) == 2

    run(2, rank_main)
