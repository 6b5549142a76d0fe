"""save_state's hooks, names and retention, and the rest of Accelerator's saving."""

import logging
import os
import traceback
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import shardkeep
from engines import with_lora
from frameworks import SHARDED, Script, make_accelerator, numbered, twin
from ranks import Signal, cli, dawdle, error_of, logged, names_in, run, wait_for_request
from training import assert_near, assert_same, under


def note_gathers(script):
    """The keys of each gather from now on."""
    core, gathers = script.accelerator.keeper._core, []
    gather = core.gather
    core.gather = lambda name, keys: gathers.append(keys) or gather(name, keys)
    return gathers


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
    entered, failed = Signal(), Signal()

    def rank_main(rank):
        script = Script("fsdp1 full_shard", **numbered(total_limit=1))
        script.accelerator.save_state()
        script.train(1)

        def hook(models, weights, folder):
            if rank == 1:
                Path(folder, "half-written").touch()
                entered.wait()  # a rank that hears of the failure first runs no hook
                raise ZeroDivisionError("in the hook")
            entered.set()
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
        assert "a file of the same name as" in error_of(accelerator.save_state, "old")

    run(1, rank_main)
    assert names_in(".") == ["new", "new-lora.bin", "old"]
    assert (names_in("old"), names_in("old/samples")) == (["samples"], ["mine"])


def test_a_hook_may_not_take_the_checkpoints_names_or_save_again():
    def rank_main(rank):
        accelerator = Script("local").accelerator
        with accelerator.register_save_state_pre_hook(
            lambda _, __, to: Path(to, "shardkeep.json").touch()
        ):
            assert "the script wrote 'shardkeep.json'" in error_of(accelerator.save_state, "out")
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


def test_what_a_hook_logs_or_raises_has_no_staging_path():
    def hook(_, __, folder):
        logging.getLogger("shardkeep").warning("weights saved in %s", Path(folder, "unet"))
        logging.getLogger("shardkeep").warning(f"config saved in {folder}/100%.json")
        Path(folder, "missing/file").touch()

    def rank_main(rank):
        accelerator = make_accelerator("ddp")
        accelerator.prepare(torch.nn.Linear(2, 2))
        accelerator.register_save_state_pre_hook(hook if rank == 0 else lambda *_: None)
        with pytest.raises(shardkeep.Error) as raised:
            accelerator.save_state("run/best")
        assert "_shardkeep-" not in "".join(traceback.format_exception(raised.value))
        return str(raised.value), logged[:2]

    (first, lines), (second, _) = run(2, rank_main)
    assert lines == ["weights saved in best/unet", "config saved in best/100%.json"]
    assert all(f"'{Path.cwd()}/run/best/missing/file'" in error for error in (first, second))
