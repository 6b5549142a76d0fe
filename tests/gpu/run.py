"""Runs the GPU tests and the save benchmark from a wheel, with only torch and numpy."""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
LAUNCHES = {"1-nccl": (1, "nccl"), "2-gloo": (2, "gloo"), "2-nccl": (2, "nccl")}
PARTS = {
    "tests": [TESTS / "gpu/checks.py"],
    "benchmark": [
        *(TESTS / "benchmarks/saves.py", "--only", "training", "rest"),
        *("--batch", "16", "1024", "--rounds", "3"),
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--launch", nargs="+", choices=LAUNCHES, default=list(LAUNCHES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    arguments = parser.parse_args()
    failed = []
    with tempfile.TemporaryDirectory() as unpacked, zipfile.ZipFile(arguments.wheel) as wheel:
        wheel.extractall(unpacked)
        for part in arguments.only:
            for launch in arguments.launch:
                print(f"## {part}, {launch}\n", flush=True)
                ranks, backend = LAUNCHES[launch]
                options = f"--device {arguments.device} --backend {backend} --ranks {ranks}".split()
                # Without site's hooks, by which an editable install would hide the wheel.
                path = os.pathsep.join([unpacked, *sys.path[1:]])
                command = [sys.executable, "-S", *PARTS[part], *options]
                if subprocess.run(
                    command, env=os.environ | {"PYTHONPATH": path}, check=False
                ).returncode:
                    failed.append(f"{part}, {launch}")
    return f"failed: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
