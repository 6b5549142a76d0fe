"""One run of cpp/train_gpt that changes its strategy, its ranks and its language as it goes."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import gpt
import shardkeep

BATCH = 24


def say(text: str) -> None:
    print(f"\n{text}", flush=True)


def train_in_cpp(program: Path, strategy: str, ranks: int, steps: int) -> None:
    Path("shardkeep.toml").write_text(f'[strategy]\nname = "{strategy}"\nunits = ["Block"]\n')
    torchrun = f"-m torch.distributed.run --standalone --nproc-per-node {ranks} --no-python"
    launcher = [sys.executable, *torchrun.split()] if ranks > 1 else []
    subprocess.run([*launcher, str(program), "../text.txt", str(steps)], check=True)


def train_in_python(steps: int) -> None:
    model = gpt.GPT()
    optimizer = torch.optim.AdamW(model.parameters())
    with shardkeep.Keeper({}) as keeper:
        keeper.track(model=model, optimizer=optimizer)
        for step in range(keeper.load() + 1, steps + 1):
            loss = model(gpt.batch(step, BATCH))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        print(f"  step {steps}: loss {loss.item():.3f}")
        keeper.save()


def final_loss() -> float:
    model = gpt.GPT()
    with shardkeep.Keeper({}) as keeper:
        keeper.track(model=model)
        keeper.load(only=["model"])
    return float(model(gpt.batch(0, BATCH)).item())


def enter(folder: Path) -> None:
    folder.mkdir()
    os.chdir(folder)


def demonstrate(program: Path, folder: Path, leg: int) -> None:
    (folder / "text.txt").write_bytes(gpt.TEXT)
    enter(folder / "changing")
    legs = [("ddp", 2), ("zero", 3), None, ("shard_grad_op", 2), ("full_shard", 2)]
    for number, layout in enumerate(legs, 1):
        if layout is None:
            say(f"{number}. Python goes on from there, in one process.")
            train_in_python(number * leg)
        else:
            say(f'{number}. C++ on {layout[1]} ranks, with name = "{layout[0]}" in shardkeep.toml.')
            train_in_cpp(program, *layout, number * leg)
    say("$ shardkeep ls")
    subprocess.run([sys.executable, "-m", "shardkeep", "ls"], check=True)
    changing = final_loss()

    say("The same steps in one C++ process, unbroken.")
    enter(folder / "unbroken")
    train_in_cpp(program, "ddp", 1, len(legs) * leg)
    unbroken = final_loss()
    say(f"On a new batch the two runs' losses are {changing:.5f} and {unbroken:.5f}.")
    if abs(changing - unbroken) > 1e-3:
        sys.exit("They should differ by rounding alone.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built train_gpt")
    parser.add_argument("--leg", type=int, default=20, help="the steps between changes")
    arguments = parser.parse_args()
    os.environ.pop("SHARDKEEP_CONFIG", None)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory(prefix="shardkeep-demo-") as folder:
        demonstrate(arguments.program.resolve(), Path(folder), arguments.leg)


if __name__ == "__main__":
    main()
