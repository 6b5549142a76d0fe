"""Preemption under real launchers. In the long form, the step outlasts the patience of each."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import shardkeep
import slurm
from ranks import DEADLINE, IS_SOAK, cli, names_in, wait_until
from sandbox import isolated

JOB = Path(__file__).parents[1] / "support" / "launched_job.py"
MANUAL = Path(__file__).parents[3] / "docs/guides/cluster.md"
STEP_SECONDS = 35 if IS_SOAK else 2
ACCELERATE = "accelerate launch --num_machines=1 --mixed_precision=no --dynamo_backend=no"
LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}",
    "accelerate": ACCELERATE + " --multi_gpu --num_processes=2 --main_process_port={port}",
    "accelerate alone": ACCELERATE + " --cpu --num_processes=1",
    "deepspeed": "deepspeed -H hosts --no_ssh_check --master_addr=127.0.0.1 --master_port={port}",
}
slow = pytest.mark.variant
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="slurmd sets groups, which takes root")
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("STEP_SECONDS", str(STEP_SECONDS))
    Path("hosts").write_text("localhost slots=2\n")
    Path("train.py").symlink_to(JOB)


def command_of(launcher, option=""):
    return f"{LAUNCHERS[launcher].format(port=slurm.free_port())} {option} train.py"


def preempt(command, number=signal.SIGTERM):
    """Signals it in the long step. Returns its exit status, and all that the job printed."""
    with subprocess.Popen(
        shlex.split(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            wait_until(lambda: Path("in-long-step").exists() or process.poll(), 3 * DEADLINE)
        finally:
            process.send_signal(number)
        output = process.communicate(timeout=3 * DEADLINE)[0]  # until the ranks have ended too
    return process.returncode, output


def assert_saved(output):
    assert names_in() == ["checkpoint-3"], output
    assert shardkeep.read("checkpoints")["model/weight"].item() == 3
    assert "save_on_signal needs time" not in output


@pytest.mark.soak
@pytest.mark.parametrize(
    ("launcher", "option", "number"),
    [
        ("torchrun", "", signal.SIGTERM),
        pytest.param("accelerate", "", signal.SIGUSR1, marks=slow),
        pytest.param("accelerate alone", "", signal.SIGTERM, marks=slow),
        pytest.param("deepspeed", "", signal.SIGTERM, marks=slow),
    ],
)
def test_a_supervised_job_saves_and_its_status_says_so(launcher, option, number):
    status, output = preempt(f"shardkeep supervise {command_of(launcher, option)}", number)
    assert status == 75, output
    assert_saved(output)
    assert not Path("final").exists()


@slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_setting_that_the_warning_names_makes_the_launcher_wait(launcher):
    if launcher == "torchrun":
        command = command_of(launcher, "--shutdown-timeout=600")
    else:
        command = f"env TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 {command_of(launcher)}"
    assert_saved(preempt(command)[1])


@slow
@pytest.mark.parametrize(
    ("launcher", "cure", "patience"),
    [
        ("torchrun", "Give it --shutdown-timeout", 30),
        ("accelerate", "Set TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30),
        ("accelerate alone", "Run the script with python", 5),
        ("deepspeed", "Put `shardkeep supervise`", float("inf")),  # its ranks see it die
    ],
)
def test_a_launcher_that_would_not_wait_is_told_of_at_the_start(launcher, cure, patience):
    _, output = preempt(command_of(launcher))
    assert output.count(cure) == 1, output
    assert names_in() == (["checkpoint-3"] if patience > STEP_SECONDS else [])


@slow
def test_a_step_that_is_longer_than_the_wait_that_was_set_is_told_of(monkeypatch):
    monkeypatch.setenv("LAST_STEP", "4")
    monkeypatch.setenv("STEP_SECONDS", "3")
    command = shlex.split(command_of("torchrun", "--shutdown-timeout 1"))
    output = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=True)
    assert output.stderr.count("a step takes longer than the 1 s") == 1


@slow
def test_a_launcher_that_starts_the_stopped_job_again_is_ended():
    status, output = preempt(f"shardkeep supervise {command_of('torchrun', '--max-restarts=99')}")
    assert (status, "checkpoint-3" in names_in()) == (75, True), output
    assert output.count("so the job stops") <= 2


def test_under_slurm_a_launcher_cannot_cut_a_ranks_save_or_its_clearing_up_short(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    Path("rank.py").write_text(
        "import os, runpy, time\n"
        "try:\n    runpy.run_path('train.py', run_name='__main__')\n"
        "finally:\n"
        "    time.sleep(0.5)\n"
        "    state = open(f'/proc/{os.getppid()}/stat').read().rpartition(')')[2].split()[0]\n"
        "    open('launcher', 'w').write(state)\n"
    )
    status, output = preempt("shardkeep supervise sh -c 'python rank.py; exit 1'")
    assert (status, Path("launcher").read_text()) == (75, "T"), output


def test_a_warning_that_comes_early_is_kept_and_the_command_runs_to_its_end():
    stages = "touch in-long-step; python train.py; sleep 0.5; touch copied"
    status, output = preempt(f"shardkeep supervise sh -c '{stages}'", signal.SIGUSR1)
    assert (status, Path("copied").exists(), Path("final").exists()) == (75, True, False), output


def test_with_no_rank_to_save_the_command_gets_the_signal_and_gives_the_status():
    status, _ = preempt("shardkeep supervise sh -c 'touch in-long-step; exec sleep 60'")
    assert status == 128 + signal.SIGTERM
    assert cli("supervise", "--", "sh", "-c", "exit 3", "--json", "--help").returncode == 3
    missing = cli("supervise", "no such $program")
    assert (missing.returncode, "cannot run no such $program" in missing.stderr) == (127, True)
    assert cli("supervise").returncode == 2


@slow
@needs_root
@pytest.mark.parametrize(
    ("launcher", "setting", "warning"),
    [
        ("torchrun", "--shutdown-timeout=600", None),
        ("accelerate", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600", None),
        ("accelerate alone", "", "Run the script with python"),
        ("deepspeed", "", "Put `shardkeep supervise`"),
    ],
)
def test_under_srun_a_bare_launcher_waits_or_is_told_of(launcher, setting, warning):
    is_option = setting.startswith("--")
    command = command_of(launcher, setting) if is_option else f"{setting} {command_of(launcher)}"
    Path("train.sbatch").write_text(f"#!/bin/bash\nsrun env {command}\n")

    def story():
        with slurm.running("linuxproc"):
            job = slurm.output_of("sbatch", "--parsable", "-o", "log", "train.sbatch")
            wait_until(Path("in-long-step").exists, 2 * DEADLINE)
            said_at_the_start = Path("log").read_text()
            slurm.output_of("scancel", "--signal=TERM", job)
            wait_until(lambda: not slurm.output_of("squeue", "-h"), 2 * DEADLINE)
        if warning:
            assert said_at_the_start.count(warning) == 1, said_at_the_start
        else:
            assert_saved(Path("log").read_text())

    isolated(story, 6 * DEADLINE)


@slow
@needs_root
@pytest.mark.parametrize(
    ("launcher", "tracking", "sent"),
    [
        (None, "linuxproc", "USR1"),
        ("accelerate", "pgid", "USR1"),
        ("accelerate alone", "linuxproc", "USR1"),
        ("deepspeed", "pgid", "USR1"),
        (None, "linuxproc", "TERM"),
        ("accelerate", "pgid", "TERM"),
        ("accelerate alone", "linuxproc", "TERM"),
        ("deepspeed", "linuxproc", "TERM"),
    ],
)
def test_the_manuals_batch_script_saves_and_is_requeued(launcher, tracking, sent, monkeypatch):
    script = re.search(r"```bash\n(#!/bin/bash\n.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    script = re.sub("#SBATCH --gpus.*\n", "", script).replace("-per-node=gpu", "-per-node=2")
    if launcher:
        script = re.sub(r"torchrun .*?train.py", command_of(launcher), script, flags=re.DOTALL)
    Path("train.sbatch").write_text(script)
    monkeypatch.setenv("LAST_STEP", "5")

    def story():
        with slurm.running(tracking):
            job = slurm.output_of("sbatch", "--parsable", "--nodes=1", "-o", "log", "train.sbatch")

            def is_in(state):
                return f"JobState={state}" in slurm.output_of("scontrol", "show", "job", job)

            wait_until(Path("in-long-step").exists, 2 * DEADLINE)
            slurm.output_of("scancel", f"--signal={sent}", job)  # as --signal or preemption
            wait_until(lambda: is_in("PENDING"), 2 * DEADLINE)
            assert_saved(Path("log").read_text())
            # In place of two minutes. Slurm refuses a start in the second of the last end.
            slurm.output_of("scontrol", "update", f"job={job}", "StartTime=now+3")
            wait_until(lambda: is_in("COMPLETED"), 4 * DEADLINE)

    isolated(story, 9 * DEADLINE)
    assert shardkeep.read("final")["model/weight"].item() == 5
