"""How load(), ls and verify slow down as a run keeps more checkpoints."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import shardkeep
from shardkeep._ffi.native import native_file

COMMAND = Path(sys.executable).with_name("shardkeep")


def median_seconds(action, rounds=7):
    return statistics.median(action() for _ in range(rounds))


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def run_command(*words):
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def measure(directory, model, optimizer):
    def load():
        with shardkeep.Keeper({"checkpoint": {"dir": directory}}) as keeper:
            keeper.track(model=model, optimizer=optimizer)
            return timed(keeper.load)

    figures = {"load()": median_seconds(load)}
    for label, program in (("", COMMAND), (", without Python", native_file("bin/shardkeep"))):
        for name in ("ls", "verify"):
            words = program, name, directory
            figures[name + label] = median_seconds(lambda: timed(run_command, *words))  # noqa: B023
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=2000)
    parser.add_argument("--layers", type=int, default=150)
    options = parser.parse_args()
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(options.layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        with shardkeep.Keeper({"checkpoint": {"dir": folder}}) as keeper:
            keeper.track(model=model, optimizer=optimizer)
            model(torch.randn(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            first = keeper.save().wait()
        one = measure(folder, model, optimizer)
        for number in range(2, options.checkpoints + 1):
            copy = shutil.copytree(first, f"{folder}/checkpoint-{number}", copy_function=os.link)
            Path(copy, "shardkeep.json").unlink()
            shutil.copy(first / "shardkeep.json", copy)
        many = measure(folder, model, optimizer)
    print(f"| call | 1 checkpoint | {options.checkpoints:,} | ratio |\n|---|---|---|---|")
    for name, seconds in one.items():
        cells = (
            f"{1000 * seconds:.0f} ms",
            f"{1000 * many[name]:.0f} ms",
            f"{many[name] / seconds:.1f}",
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
