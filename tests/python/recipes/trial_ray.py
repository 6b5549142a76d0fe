"""samples/ray_train.py on a local cluster. test_recipes.py runs this.

The workers cannot import this file, so what they run is a local function, which is sent whole.
"""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

from manual import check_page
from native import ROOT
from ranks import cli, names_in

# Ray reads these as it is imported. The second keeps it from looking for the host's own address.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ["PYTHONPATH"] = str(ROOT / "samples")
sys.path.insert(0, str(ROOT / "samples"))

import ray

import ray_train

STEPS = 40
KEPT = 20, 30, 40


@pytest.fixture(scope="module", autouse=True)
def _home():
    """Even with no dashboard and no statistics, Ray asks the clouds' metadata servers where it
    runs, unless this file tells it. The path is short enough for its sockets."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        yield


def fit(loop, directory, workers, steps):
    """As a new job, on a new cluster."""
    with ray.init("local", num_cpus=workers, include_dashboard=False, _node_ip_address="127.0.0.1"):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        return ray_train.fit(loop, Path(directory), workers, steps)


def losses_in(result):
    return {metrics["step"]: metrics["loss"] for _, metrics in result.best_checkpoints}


def assert_keeps_the_newest(result):
    folders = [name for name in names_in("run") if Path("run", name).is_dir()]
    assert folders == [f"checkpoint-{step}" for step in KEPT]
    assert Path(result.checkpoint.path).samefile(f"run/checkpoint-{STEPS}")
    assert cli("verify", result.checkpoint.path).returncode == 0


@pytest.fixture(scope="module")
def stock(_home, tmp_path_factory):
    """The losses of an unbroken run, without Shardkeep."""

    def loop(config):
        model, optimizer = ray_train.build()
        return [ray_train.train_one_step(model, optimizer, step) for step in range(config["steps"])]

    losses = fit(loop, tmp_path_factory.mktemp("stock"), 2, STEPS).return_value
    return {step: losses[step - 1] for step in KEPT}


@pytest.mark.parametrize(
    ("victim", "fatal_step"), [(1, 25), (0, 30)], ids=["in training", "before the report"]
)
def test_ray_restarts_a_killed_worker_from_the_last_checkpoint(stock, victim, fatal_step):
    log = Path("steps").resolve()
    log.touch()

    def loop(config):
        is_first_attempt = not log.read_text()
        train_one_step, report = ray_train.train_one_step, ray_train.report

        def die_if(step):
            if is_first_attempt and (dist.get_rank(), step) == (victim, fatal_step):
                os.kill(os.getpid(), signal.SIGKILL)

        def logged_step(model, optimizer, step):
            if step == 25:
                ray.train.get_all_reported_checkpoints()  # waits until Ray knows of step 20
                dist.barrier()
            die_if(step)
            loss = train_one_step(model, optimizer, step)
            if dist.get_rank() == 0:
                with log.open("a") as file:
                    print(step, file=file)
            return loss

        def late_report(metrics, saving):
            if saving and metrics["step"] == fatal_step:
                saving.wait()  # so the next attempt has to save over it
                die_if(fatal_step)
            report(metrics, saving)

        ray_train.train_one_step, ray_train.report = logged_step, late_report
        ray_train.train(config)

    result = fit(loop, "run", 2, STEPS)
    assert list(map(int, log.read_text().split())) == [*range(fatal_step), *range(20, STEPS)]
    assert losses_in(result) == stock
    assert_keeps_the_newest(result)


def test_a_new_job_goes_on_with_more_workers(stock):
    def loop(config):
        assert Path(ray.train.get_checkpoint().path).name == "checkpoint-20"
        ray_train.train(config)

    fit(ray_train.train, "run", 2, 20)
    result = fit(loop, "run", 3, STEPS)
    assert losses_in(result) == pytest.approx(stock, rel=1e-4)
    assert_keeps_the_newest(result)


def test_the_guide():
    shutil.copy(ROOT / "samples/ray_train.py", ".")
    check_page("docs/recipes/ray.md")
