"""tests/gpu/run.py, without a GPU: all of its cases, its deadlines and its verdicts."""

import ctypes
import os
import runpy
import sys
import time
from unittest import mock

import pytest
import torch.distributed as dist

import frameworks  # noqa: F401 (imports, before the forks, what the ranks would)
from ages import needs, since
from native import ROOT, needs_stand_in
from shardkeep._gate import gate

sys.path += [str(ROOT / "tests/gpu"), str(ROOT / "tests/benchmarks")]

import probe
import report
import suite
from devices import Cpu, StandIn
from launcher import Case, Launch, run_cases

TWO_RANKS = Launch(2, "gloo")
NO_GPU = {"a side stream", "a CUDA graph"}
NO_DRIVER = {"pageable copy", "kernel load", "full queue", "free", "the refusal"}


def run_program(*options):
    """In this process, which has imported torch and the frameworks already."""
    with mock.patch.dict(os.environ), mock.patch.object(sys, "argv", ["run.py", *options]):
        return runpy.run_path(str(ROOT / "tests/gpu/run.py"))["main"]()


def results_of(*cases, device=None, seconds=120):
    return list(run_cases(cases, device or Cpu(), ".", time.monotonic() + seconds))


@pytest.mark.parametrize(
    ("device", "skipped"),
    [("cpu", NO_GPU | NO_DRIVER), pytest.param("stand-in", NO_GPU, marks=needs_stand_in)],
    ids=["cpu", "stand-in"],
)
@needs("torch.distributed.checkpoint.staging:DefaultStager")
def test_every_case_passes_and_what_needs_a_gpu_is_skipped_by_name(device, skipped, capsys):
    failure = run_program("--device", device)
    printed = capsys.readouterr().out
    assert failure is None, printed
    lines = printed.partition("## Report")[2].splitlines()
    outcomes = [line.strip("| ").split(" | ")[-1] for line in lines if "| 2-gloo |" in line]
    assert len(outcomes) == 25  # HSDP has four ranks
    listed = [one.partition("skipped: ")[2] for one in outcomes]
    assert {name for names in listed if names for name in names.split(", ")} == skipped
    assert "with no GPU" in lines[2]
    assert sum(" rounds | m" in line for line in lines) == 2


def hang_with_the_gil_held(_):
    if dist.get_rank() == 0:
        ctypes.PyDLL(None).sleep(3600)
    dist.barrier()


@since("torch", "2.11", "names for the threads of Gloo")
def test_a_hang_gives_the_stacks_of_every_rank_and_the_next_case_runs():
    hung, following = results_of(
        Case("hangs", hang_with_the_gil_held, TWO_RANKS, 2),
        Case("follows", lambda _: dist.get_world_size(), TWO_RANKS, 60),
    )
    assert hung.outcome == "HUNG"
    _, first, second = hung.detail.split("--- rank ")
    assert "in hang_with_the_gil_held" in first
    assert "in hang_with_the_gil_held" in second
    assert "in barrier" in second
    assert "gloo" in second.partition("All threads:")[2]
    assert (following.outcome, following.value) == ("passed", 2)


def test_an_error_or_a_death_fails_a_case_at_once_although_another_rank_waits():
    def on_rank_1(action):
        return lambda _: action() if dist.get_rank() == 1 else time.sleep(3600)

    raised, died = results_of(
        Case("raises", on_rank_1(lambda: 1 / 0), TWO_RANKS, 60),
        Case("dies", on_rank_1(lambda: os._exit(7)), TWO_RANKS, 60),
    )
    assert (raised.outcome, died.outcome) == ("FAILED", "FAILED")
    assert "ZeroDivisionError" in raised.detail
    assert "rank 1: died with exit code 7" in died.detail


def test_a_part_ends_with_its_budget_and_the_next_part_runs(monkeypatch, capsys):
    def cases_of(part, *_):
        work = (lambda _: time.sleep(3600)) if part == "probe" else (lambda _: None)
        return [Case(f"{part} {number}", work, TWO_RANKS, 3600) for number in range(2)]

    monkeypatch.setattr(suite, "cases_of", cases_of)
    monkeypatch.setitem(suite.BUDGETS, "probe", 0.5)
    failure = run_program("--device", "cpu", "--only", "probe", "tests")
    assert failure == "2 of 4 cases did not pass."
    printed = capsys.readouterr().out
    assert printed.count("| 2-gloo | CUT OFF |") == printed.count("| 2-gloo | passed |") == 2


@pytest.mark.variant
@needs_stand_in
def test_the_probe_hangs_in_its_hazard_if_the_gate_holds_no_one(monkeypatch):
    monkeypatch.setattr(gate, "wait", lambda *_: None)
    (result,) = results_of(probe.cases(TWO_RANKS)[0], device=StandIn())
    assert result.outcome == "HUNG"
    assert "in run_into" in result.detail.partition("--- rank 1")[2]


@pytest.mark.parametrize(
    ("added", "verdict"),
    [
        ([0.003, 0.004, 0.005], "met"),
        ([0.019, 0.020, 0.021], "missed"),
        ([0.0, 0.0, 0.045], "missed, but within the noise"),
        ([-0.01, 0.005, 0.02], "met, but within the noise"),
    ],
)
def test_a_lazy_save_is_judged_by_the_mean_over_all_steps_that_it_overlaps(added, verdict):
    assert report.judge_lazy({"added": added, "steps": [20] * 3, "step": [0.1] * 3})[1] == verdict


def test_a_copy_is_judged_beside_the_pinned_one():
    verdicts = [report.judge_copy({"blocked": [s], "pinned copy": [0.1]})[1] for s in (0.12, 0.13)]
    assert verdicts == ["met", "missed"]
