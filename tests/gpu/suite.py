"""Which cases run on which ranks, and for how long."""

import functools
import importlib
import importlib.metadata
import time
import warnings

import torch
import torch._dynamo  # or every rank would, for seconds, when it makes an optimizer

import benchmark
import checks
import probe
import report
from devices import DEVICES
from launcher import Case, Launch, run_cases

# From the program's start. The rest of ten minutes is for stacks, and for ending the ranks.
TOTAL_SECONDS = 570
# The benchmark also gets what the others leave.
BUDGETS = {"probe": 120, "tests": 130, "frameworks": 90, "benchmark": TOTAL_SECONDS}
MOST_BENCHMARK_SECONDS = 300
FRAMEWORK_SECONDS = 60


def launches_for(part, device, chosen):
    if chosen is None and device.type == "cpu":
        chosen = ["2-gloo"]
    elif chosen is None:
        # Ranks that share a card take turns on it, and their times would say little.
        timed = "2-nccl" if torch.cuda.device_count() > 1 else "1-nccl"
        usual = {"tests": ["2-nccl", "1-nccl", "2-gloo"], "benchmark": [timed]}
        chosen = usual.get(part, ["2-nccl"])
    pairs = (name.split("-") for name in chosen)
    launches = (Launch(int(n), "gloo" if device.type == "cpu" else kind) for n, kind in pairs)
    return list(dict.fromkeys(launches))


def check_framework(name, engine, device):
    getattr(importlib.import_module("framework_checks"), name)(engine, device)


def framework_cases(launch):
    checks = {"Accelerator": "accelerator_resumes", "Trainer": "trainer_resumes"}
    return [
        Case(
            f"{framework} under {engine}",
            functools.partial(check_framework, check, engine),
            launch,
            FRAMEWORK_SECONDS,
        )
        for framework, check in checks.items()
        for engine in ("FSDP2", "DDP")
        if launch.ranks > 1
    ]


def cases_of(part, launches, seconds):
    make = {
        "probe": probe.cases,
        "tests": checks.cases,
        "frameworks": framework_cases,
        "benchmark": functools.partial(
            benchmark.cases, seconds=min(seconds, MOST_BENCHMARK_SECONDS) / len(launches)
        ),
    }[part]
    return [case for launch in launches for case in make(launch)]


def run_part(part, device, chosen, directory, last_end):
    now = time.monotonic()
    seconds = max(min(BUDGETS[part], last_end - now), 0)
    print(f"## {part}, in at most {seconds:.0f} s\n", flush=True)
    cases = cases_of(part, launches_for(part, device, chosen), seconds)
    results = []
    for result in run_cases(cases, device, directory, now + seconds):
        name = f"{result.case.name}, on {result.case.launch}"
        print(f"{name}: {report.outcome_of(result)} ({result.seconds:.1f} s)", flush=True)
        if result.detail:
            print(result.detail, flush=True)
        results.append(result)
    print(flush=True)
    return results


def describe_device(device, directory, end):
    """In a rank, since this process must not start CUDA."""
    case = Case("the device", lambda device: device.describe(), Launch(1, "gloo"), 10)
    (result,) = run_cases([case], device, directory, end)
    return result


def describe_software():
    versions = []
    for package in ("shardkeep", "torch", "accelerate", "transformers"):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    return ", ".join(versions)


def print_report(hardware, results, began):
    print(f"## Report\n\nOn {hardware}. {describe_software()}.", end=" ")
    print(f"It took {time.monotonic() - began:.0f} s.\n\n{report.outcomes(results)}")
    timed = results.get("benchmark", [])
    for launch in dict.fromkeys(result.case.launch for result in timed):
        passed = (one for one in timed if one.case.launch == launch and one.outcome == "passed")
        print(report.timings(launch, {result.case.name: result.value for result in passed}))


def run(device_name, parts, chosen, directory, began):
    """Returns what went wrong, or None. A missed target is only reported."""
    warnings.simplefilter("ignore")
    device, end = DEVICES[device_name](), began + TOTAL_SECONDS
    hardware = describe_device(device, directory, end)
    if hardware.outcome != "passed":
        return f"{hardware.detail}\nThe device does not work. Without a GPU, give --device cpu."
    if device.type == "cpu" and {"probe", "frameworks"} & set(parts):
        importlib.import_module("framework_checks")
    results = {
        part: run_part(part, device, chosen, directory, end) for part in BUDGETS if part in parts
    }
    print_report(hardware.value, results, began)
    everything = [result for own in results.values() for result in own]
    if not everything:
        return "No case runs on those ranks."
    failures = sum(result.outcome != "passed" for result in everything)
    return f"{failures} of {len(everything)} cases did not pass." if failures else None
