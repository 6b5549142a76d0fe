"""The saves that the configuration asks for: every N steps or minutes, and the trial."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import engines
import shardkeep
from frameworks import Script, numbered
from loops import Loop, after
from ranks import Signal, dawdle, error_of, logged, manifest_of, names_in, run
from trainers import losses_of, make_trainer, untied_gpt
from training import Ema, Job, assert_near, assert_same, stitch, twin, under


def every(steps, **more):
    return {"checkpoint": {"every_steps": steps} | more}


def configure(text):
    Path("shardkeep.toml").write_text(f"[checkpoint]\n{text}\n")


@pytest.mark.parametrize(
    "engine",
    ["ddp", "zero", "fsdp1 full_shard", "fsdp2 shard_grad_op", "deepspeed 2 fp16", "deepspeed 3"],
)
def test_a_save_as_the_next_step_begins_resumes_exactly(engine):
    def script(rank, source):
        torch.manual_seed(rank + 10 * bool(source))
        options = {"gradient_accumulation_steps": 2} if "deepspeed" in engine else {}
        job = engines.Job(engine, lambda: engines.Wide(0.3), bool(source), **options)
        batches = options.get("gradient_accumulation_steps", 1)
        with job.keeper(None if source else every(2)) as keeper:
            job.steps = batches * keeper.load(source)
            losses = job.train(5 * batches - job.steps)
        assert logged == []
        return losses[-3 * batches :]

    unbroken = run(2, lambda rank: script(rank, None))
    assert names_in() == ["checkpoint-2", "checkpoint-4"]
    assert run(2, lambda rank: script(rank, "checkpoints/checkpoint-2")) == unbroken


@pytest.mark.parametrize("marks", [False, True])
@pytest.mark.parametrize("snapshot", ["copy", "lazy"])
def test_each_due_step_is_saved_with_what_followed_its_update(marks, snapshot):
    def script(rank):
        job, helds = Job("full_shard"), []
        ema = Ema(job.model)
        with job.keeper(every(2, snapshot=snapshot), ema=ema) as keeper:
            for _ in range(4):
                job.step()
                if rank == 1:
                    dawdle()
                ema.update()
                helds.append(job.held() | ema.held())
                if marks:
                    keeper.mark()
        return helds

    helds = list(zip(*run(2, script), strict=True))
    assert names_in() == ["checkpoint-2", "checkpoint-4"]
    for step in (2, 4):
        assert_same(shardkeep.read(f"checkpoints/checkpoint-{step}"), stitch(helds[step - 1]))


def test_the_last_step_is_not_saved_once_the_script_has_changed_the_model():
    job = Job("local")

    def script(rank):
        with job.keeper(every(1)):
            job.train(2)
            job.bare.first.weight.data.zero_()
        return logged

    assert "step 2 was due to be saved, but no step followed" in run(1, script)[0][0]
    assert names_in() == ["checkpoint-1"]


def test_with_two_optimizers_the_save_comes_before_whichever_steps_first():
    def script(rank):
        critic, job = Job("ddp", seed=1), Job("ddp")
        with job.keeper(every(2), critic=critic.model, its_optimizer=critic.optimizer):
            for _ in range(3):
                critic.step()
                job.step()

    run(2, script)
    steps = {t.item() for name, t in shardkeep.read("checkpoints").items() if name.endswith("step")}
    assert steps == {2}


@pytest.mark.races
@pytest.mark.parametrize("path", [None, "elsewhere"])
def test_one_ranks_own_calls_before_the_mark_do_not_wait_behind_the_automatic_save(path):
    marking = Signal()

    def script(rank):
        job = Job("full_shard")
        with job.keeper(every(1)) as keeper:
            job.step()
            if rank == 0:
                marking.wait()
                dawdle()
                keeper.set_metrics(loss=1)
                keeper.state_dict("model")
                keeper.save(path).wait()
            marking.set()
            keeper.mark()

    run(2, script)
    assert_near(shardkeep.read("checkpoints/checkpoint-1"), twin(1))
    assert manifest_of("checkpoints/checkpoint-1")["sequence"] == 1


def test_ranks_that_differ_in_their_marks_or_settings_are_told():
    def script(rank):
        job = Job("ddp")
        different = error_of(job.keeper, every(1 + rank))
        with job.keeper(every(1)) as keeper:
            job.step()
            message = error_of(keeper.mark) if rank == 0 else None
            dist.barrier()
            if rank == 1:
                with pytest.raises(shardkeep.Error):
                    keeper.mark()
        return different, message

    (different, message), _ = run(2, script)
    assert "rank 0 and rank 1 differ in their automatic saves" in different
    assert "rank 1 went on without it. Call mark() at the same line on all ranks" in message


def test_every_so_many_minutes_all_ranks_save_one_step():
    def script(rank):
        job, done = Job("full_shard"), torch.zeros(1)
        job.optimizer.param_groups[0]["lr"] = 0
        with job.keeper({"checkpoint": {"every_minutes": 0.005}}):
            while not done:
                job.step()
                done += len(list(Path().glob("checkpoints/checkpoint*"))) >= 2
                dist.all_reduce(done)
        return job.steps

    assert run(2, script)[0] > len(names_in())
    for name in names_in():
        saved = shardkeep.read(f"checkpoints/{name}")
        assert f"checkpoint-{saved['optimizer/head.bias/step'].int()}" == name


def test_a_trial_leaves_nothing_and_prunes_nothing():
    for config in ({}, {"trial_save": True, "keep": 1}):
        job = Job("local")
        with job.keeper({"checkpoint": config}) as keeper:
            job.steps = keeper.load()
            for _ in range(2):
                job.step()
                if not config:
                    keeper.save()
    assert sorted(os.listdir("checkpoints")) == ["checkpoint-1", "checkpoint-2"]
    assert_same(stitch([job.held()]), twin(4))


def test_a_trial_finds_a_bad_path_after_the_first_step():
    def script(rank):
        job = Job("ddp")
        with job.keeper({"checkpoint": {"trial_save": True, "dir": "file/run"}}):
            return error_of(job.train, 9), job.steps

    Path("file").touch()
    for message, steps in run(2, script):
        assert message.startswith("the trial checkpoint was not saved")
        assert ("file is not a directory" in message, steps) == (True, 1)


def test_a_trial_runs_accelerates_hooks_and_takes_no_number():
    def script(rank, hook):
        script = Script("fsdp2", **numbered())
        script.accelerator.register_save_state_pre_hook(hook)
        try:
            script.train(3)
        except shardkeep.Error as error:
            return str(error), script.steps
        return script.accelerator.save_state().name

    configure("trial_save = true")
    for message, steps in run(2, lambda rank: script(rank, lambda *_: 1 / rank)):
        assert ("ZeroDivisionError" in message, steps) == (True, 1)
    assert run(2, lambda rank: script(rank, lambda *_: None)) == ["checkpoint_0"] * 2
    assert names_in("run/checkpoints") == ["checkpoint_0"]


@pytest.mark.parametrize("kind", ["fsdp1 full_shard", "deepspeed 3"])
def test_accelerate_saves_before_the_next_batch_so_a_scripts_own_counters_are_right(kind):
    def unbroken(rank):
        loop = Loop(kind, 0)
        loop.accelerator.register_save_state_pre_hook(lambda *given: Path(given[2], "a").touch())
        seen = loop.run_to(14)
        loop.accelerator.end_training()
        assert logged == []
        return seen

    def resumed(rank):
        loop = Loop(kind, 1)
        loop.accelerator.load_state("checkpoints/checkpoint-7")
        assert loop.count.state == {"steps": 7, "epoch": 1, "batches": 4}
        return loop.run_to(14)

    configure("every_steps = 7")
    expected = after(7, run(2, unbroken))
    assert [path.parent.name for path in sorted(Path().glob("checkpoints/*/a"))] == [
        "checkpoint-14",
        "checkpoint-7",
    ]
    configure("")
    assert run(2, resumed) == expected


def test_accelerate_saves_an_epochs_last_step_after_the_script_has_ended_the_epoch():
    def script(rank, source):
        loop = Loop("ddp", int(bool(source)))
        if source:
            loop.accelerator.load_state(source)
            assert loop.count.state == {"steps": 5, "epoch": 1, "batches": 0}
        return loop.run_to(8)

    configure("every_steps = 5")
    expected = after(5, run(2, lambda rank: script(rank, None)))
    assert run(2, lambda rank: script(rank, "checkpoints/checkpoint-5")) == expected


@pytest.mark.parametrize("ends", [True, False])
def test_the_last_step_is_saved_with_every_ranks_hooks(ends):
    def main(rank):
        script = Script("ddp")
        script.accelerator.register_save_state_pre_hook(
            lambda *given: (Path(given[2], str(rank)).touch(), dist.barrier())
        )
        script.train(2)
        if ends:
            script.accelerator.end_training()

    configure("every_steps = 2")
    run(2, lambda rank: (main(rank), gc.collect()))
    assert names_in("checkpoints/checkpoint-2")[:2] == ["0", "1"]


def test_a_thread_that_fetches_the_batches_makes_no_save():
    def script(rank):
        loop = Loop("local", 0)
        batches = iter(loop.loader)
        loop.accelerator.register_save_state_pre_hook(
            lambda *_: savers.append(threading.get_ident())
        )
        with ThreadPoolExecutor(1) as pool:
            loop.run_to(3, (pool.submit(next, batches).result() for _ in range(9)))
        assert savers == [threading.get_ident()]

    savers = []
    configure("every_steps = 2")
    run(1, script)
    assert names_in() == ["checkpoint-2"]


@pytest.mark.parametrize("own_saves", ["no", "steps"])
def test_a_trainer_that_gets_a_signal_in_its_last_step_saves_it_whole_and_ends_as_usual(own_saves):
    class Preempt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                os.kill(os.getpid(), signal.SIGTERM)

    configure("save_on_signal = true")
    options = {"save_strategy": own_saves, "save_only_model": True, "callbacks": [Preempt()]}
    assert run(1, lambda rank: make_trainer("local", **options).train().global_step) == [3]
    assert under("optimizer", shardkeep.read("run/checkpoint-3"))


def test_a_preempted_trainer_saves_its_own_kind_of_checkpoint_and_resumes_exactly():
    class Preempt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if (state.global_step, dist.get_rank()) == (2, 1):
                os.kill(os.getpid(), signal.SIGTERM)

        def on_save(self, args, state, control, **_):
            Path(f"on_save-{state.global_step}").touch()

    def script(rank, callbacks=None, resume=False):
        options = {"max_steps": 5, "save_strategy": "no", "callbacks": callbacks}
        trainer = make_trainer("fsdp2", model=lambda: untied_gpt(0.2), **options)
        try:
            trainer.train(resume_from_checkpoint=resume)
        except shardkeep.Preempted:
            return trainer.state.global_step
        return losses_of(trainer)

    unbroken = run(2, script)
    configure("save_on_signal = true\ntrial_save = true")
    step, same = run(2, lambda rank: script(rank, [Preempt()]))
    assert step == same
    assert names_in("run") == [f"checkpoint-{step}"]
    assert [path.name for path in Path().glob("on_save*")] == [f"on_save-{step}"]
    assert run(2, lambda rank: script(rank, resume=True)) == unbroken
