"""save_state's hooks, names and retention, and the rest of Accelerator's saving."""

import gc
import inspect
import json
import os
import pickle
import shutil
import weakref
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import shardkeep
from engines import with_lora
from frameworks import SHARDED, TYPES, Script, make_accelerator, numbered, twin
from ranks import Signal, cli, dawdle, error_of, logged, names_in, run, wait_for_request
from shardkeep.accelerate import Accelerator
from training import assert_near, assert_same, under


def note_gathers(script):
    """The keys of each gather from now on."""
    core, gathers = script.accelerator.keeper._core, []
    gather = core.gather
    core.gather = lambda name, keys: gathers.append(keys) or gather(name, keys)
    return gathers


def test_every_method_keeps_upstreams_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    shared = [name for name in vars(Accelerator) if name[0] != "_" and name != "keeper"]
    assert len(shared) > 10
    for name in ("__init__", *shared):
        assert parameters(getattr(Accelerator, name)) == parameters(
            getattr(accelerate.Accelerator, name)
        )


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


@pytest.mark.parametrize("kind", SHARDED)
def test_weights_are_gathered_only_as_far_as_a_hook_reads_them(kind):
    def rank_main(rank):
        script = Script(kind, with_lora)
        gathers, accelerator = note_gathers(script), script.accelerator
        script.train(1)

        def look(models, weights, folder):
            assert {key: t.shape for key, t in weights[0].items()} == shapes

        def save_adapters(models, weights, folder):
            if accelerator.is_main_process:
                save_file(
                    peft.get_peft_model_state_dict(models[0]), f"{folder}/adapters.safetensors"
                )
                weights.pop()

        accelerator.register_save_state_pre_hook(look)
        accelerator.save_state("whole")
        assert gathers == []
        accelerator.register_save_state_pre_hook(save_adapters)
        accelerator.save_state("adapters")
        assert [{"lora" in key for key in keys} for keys in gathers] == [{True}] * (rank == 0)

    expected = twin(1, with_lora)
    shapes = {key: tensor.shape for key, tensor in expected.state_dict().items()}
    run(2, rank_main)
    assert_near(
        load_file("adapters/adapters.safetensors"), peft.get_peft_model_state_dict(expected)
    )
    assert under("model", shardkeep.read("whole")).keys() == shapes.keys()
    assert sorted(under("model", shardkeep.read("adapters"))) == sorted(
        k for k in shapes if "lora" in k
    )


@pytest.mark.parametrize(
    "kind", ["ddp", "fsdp1 shard_grad_op", "fsdp2", "deepspeed 2", "deepspeed 3"]
)
def test_a_load_hook_takes_some_keys_and_the_trainable_weights_resume_exactly(kind):
    def unbroken(rank):
        script = Script(kind, with_lora)

        def hook(models, weights, folder):
            adapters = peft.get_peft_model_state_dict(models.pop(), weights[0])
            save_file(
                {key: t.half() for key, t in adapters.items()}, f"{folder}/{rank}.safetensors"
            )

        script.accelerator.register_save_state_pre_hook(hook)
        script.train(2)
        script.accelerator.save_state("out")
        return script.train(2)

    def resumed(rank):
        script = Script(kind, with_lora)

        def hook(models, folder):
            result = peft.set_peft_model_state_dict(models[0], load_file(f"{folder}/0.safetensors"))
            assert result.unexpected_keys == []
            assert not any("lora" in key for key in result.missing_keys)
            loaded = peft.get_peft_model_state_dict(models[0])
            assert_same(
                {k: t.half() for k, t in loaded.items()}, load_file(f"{folder}/0.safetensors")
            )

        script.accelerator.register_load_state_pre_hook(hook)
        script.accelerator.load_state("out")
        script.steps = 2
        return script.train(2)

    assert run(2, unbroken) == run(2, resumed)


def test_the_lowest_callers_pops_decide():
    def rank_main(rank):
        script = Script("fsdp2", with_lora)
        pop = script.accelerator.register_save_state_pre_hook
        pop(lambda models, weights, folder: weights.pop() if rank == 1 else None)
        script.accelerator.save_state("all")
        if rank > 0:
            script.accelerator.save_state("some")
        dist.barrier()

    run(3, rank_main)
    assert any("base_layer" in name for name in shardkeep.read("all"))
    assert not any("base_layer" in name for name in shardkeep.read("some"))


@pytest.mark.parametrize("others", ["return", "wait in a barrier", "write late"])
def test_a_hook_that_raises_commits_nothing(others):
    failed = Signal()

    def rank_main(rank):
        script = Script("fsdp1 full_shard", **numbered(total_limit=1))
        script.accelerator.save_state()
        script.train(1)

        def hook(models, weights, folder):
            if rank == 1:
                Path(folder, "half-written").touch()
                raise ZeroDivisionError("in the hook")
            if others == "wait in a barrier":
                dist.barrier()
            elif others == "write late":
                failed.wait()
                os.makedirs(f"{folder}/late", exist_ok=True)

        handle = script.accelerator.register_save_state_pre_hook(hook)
        if rank == 1:
            with pytest.raises(ZeroDivisionError):
                script.accelerator.save_state()
            failed.set()
            dist.barrier() if others == "wait in a barrier" else None
        else:
            message = error_of(script.accelerator.save_state)
            assert (
                "on rank 1: ZeroDivisionError: in the hook. checkpoint_0 is the newest" in message
            )
        dist.barrier()
        assert names_in("run/checkpoints") == ["checkpoint_0"]
        dist.barrier()
        handle.remove()
        return script.accelerator.save_state().name

    assert run(2, rank_main) == ["checkpoint_1"] * 2


def test_a_hooks_files_appear_with_the_checkpoint_and_replace_those_of_the_one_before():
    def rank_main(rank):
        script = Script("ddp")

        def hook(models, weights, folder):
            assert Path(folder).name == "out"
            assert Path("out").exists() == (script.steps > 0)
            Path(folder, f"step-{script.steps}").mkdir(exist_ok=True)
            Path(folder, f"step-{script.steps}", str(rank)).touch()
            dist.barrier()
            if rank == 0:
                Path(folder, "ranks").write_text(str(names_in(f"{folder}/step-{script.steps}")))

        script.accelerator.register_save_state_pre_hook(hook)
        script.accelerator.save_state("out")
        Path("out/notes").touch()
        script.train(1)
        script.accelerator.save_state("out")

    run(2, rank_main)
    assert [name for name in names_in("out") if "shardkeep" not in name] == [
        "notes",
        "ranks",
        "step-1",
    ]
    assert Path("out/ranks").read_text() == "['0', '1']"
    assert cli("verify", "out").returncode == 0


def test_a_hook_may_write_beside_its_folder_but_not_a_file_over_a_directory():
    def hook(models, weights, folder):
        Path(folder + "-lora.bin").touch()
        Path(folder, "samples").touch()

    def rank_main(rank):
        accelerator = Script("local").accelerator
        accelerator.register_save_state_pre_hook(hook)
        accelerator.save_state("new")
        Path("old/samples/mine").mkdir(parents=True)
        assert "a file in the place of" in error_of(accelerator.save_state, "old")

    run(1, rank_main)
    assert names_in(".") == ["new", "new-lora.bin", "old"]
    assert (names_in("old"), names_in("old/samples")) == (["samples"], ["mine"])


def test_a_hook_may_not_take_the_checkpoints_names_or_save_again():
    def rank_main(rank):
        accelerator = Script("local").accelerator
        with accelerator.register_save_state_pre_hook(
            lambda _, __, to: Path(to, "shardkeep.json").touch()
        ):
            assert "a hook wrote 'shardkeep.json'" in error_of(accelerator.save_state, "out")
        with accelerator.register_save_state_pre_hook(lambda *_: accelerator.keeper.save("inner")):
            assert "a save hook can read state, but not" in error_of(accelerator.save_state, "out")

    run(1, rank_main)
    assert names_in(".") == []


@pytest.mark.parametrize("first", ["gathers", "edits its own copy", "is late after a mark"])
def test_a_rank_that_does_something_else_first_still_joins_the_save_of_all(first):
    def rank_main(rank):
        script, runs = Script("fsdp2", **numbered()), []

        def hook(models, weights, folder):
            dist.barrier()
            runs.append(Path(folder, str(rank)).touch())

        script.accelerator.register_save_state_pre_hook(hook)
        script.train(1)
        script.accelerator.keeper.mark()
        if rank == 0:
            wait_for_request()
            dawdle()
            if first == "gathers":
                script.accelerator.get_state_dict(script.model)
            elif first == "edits its own copy":
                script.unwrapped().double()
        return script.accelerator.save_state().name, len(runs), logged

    assert run(2, rank_main) == [("checkpoint_0", 1, [])] * 2
    assert names_in("run/checkpoints/checkpoint_0")[:2] == ["0", "1"]


def test_a_rank_that_was_read_before_its_call_adds_its_files_under_the_same_number():
    def rank_main(rank):
        script = Script("fsdp2", **numbered())
        script.accelerator.register_save_state_pre_hook(
            lambda _, __, to: Path(to, str(rank)).touch()
        )
        if rank == 0:
            wait_for_request()
            script.accelerator.keeper.save("aside")
        name = script.accelerator.save_state().name
        assert rank == 1 or "so it is saved again as rank 0 has it" in logged[0]
        script.train(1)
        return name

    assert run(2, rank_main) == ["checkpoint_0"] * 2
    assert names_in("run/checkpoints") == ["checkpoint_0"]
    assert names_in("run/checkpoints/checkpoint_0")[:2] == ["0", "1"]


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


def test_no_load_hook_runs_on_a_damaged_checkpoint_and_the_automatic_load_passes_over_it():
    def save(rank):
        script = Script("fsdp2", **numbered())
        for _ in range(2):
            script.step()
            script.accelerator.save_state()

    def load(rank):
        accelerator, folders = Script("ddp", seed=1, **numbered()).accelerator, []
        accelerator.register_load_state_pre_hook(
            lambda _, folder: folders.append(Path(folder).name)
        )
        assert "is damaged" in error_of(accelerator.load_state, "run/checkpoints/checkpoint_1")
        accelerator.load_state()
        return folders, accelerator.save_state().name

    run(2, save)
    file = next(Path("run/checkpoints/checkpoint_1").glob("*data0*"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert run(2, load) == [(["checkpoint_0"], "checkpoint_2")] * 2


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
