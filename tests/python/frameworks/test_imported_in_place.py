"""Scripts that can name no other folder, as diffusers' cannot, resume from its import."""

import shlex

import accelerate

from frameworks import Script
from ranks import cli, error_of, run


def test_the_same_path_works_once_the_errors_command_has_run():
    def stock(rank):
        script = Script("ddp", make=accelerate.Accelerator)
        script.step()
        script.accelerator.save_state("out/checkpoint-1")

    def resume(rank):
        script = Script("fsdp2")
        script.accelerator.load_state("out/checkpoint-1")
        return script.accelerator.keeper.step

    run(2, stock)
    message = run(2, lambda rank: error_of(resume, rank))[0]
    assert cli(*shlex.split(message.partition(": shardkeep ")[2])).returncode == 0
    assert run(2, resume) == [1, 1]
