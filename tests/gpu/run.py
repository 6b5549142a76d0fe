"""Tests and times Shardkeep on a GPU, within ten minutes and with no network.

It needs tests/, numpy, torch, Accelerate and transformers, and ends with a report in Markdown.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
PARTS = ["probe", "tests", "frameworks", "benchmark"]
LAUNCHES = ["1-nccl", "2-gloo", "2-nccl"]

# Each is read once, when torch is imported or CUDA starts.
ENVIRONMENT = {
    # Ranks are forked, which neither an OpenMP pool nor a started CUDA survives.
    "OMP_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "CUDA_MODULE_LOADING": "LAZY",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, nargs="?", help="default: the installed package")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--launch", nargs="+", choices=LAUNCHES, help="default: those that suit each part"
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "stand-in", "cuda"],
        default="cuda",
        help="the first two try this program itself, small and on Gloo",
    )
    parser.add_argument("--dir", default=".", help="on the file system that is to be measured")
    return parser.parse_args()


def run_from_wheel(arguments):
    options = ["--only", *arguments.only, "--device", arguments.device, "--dir", arguments.dir]
    options += ["--launch", *arguments.launch] if arguments.launch else []
    with tempfile.TemporaryDirectory() as unpacked, zipfile.ZipFile(arguments.wheel) as wheel:
        wheel.extractall(unpacked)
        # Without site's hooks, by which an editable install would hide the wheel.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([unpacked, *sys.path[1:]])}
        return subprocess.call([sys.executable, "-S", __file__, *options], env=environment)


def main():
    began, arguments = time.monotonic(), parse_arguments()
    if arguments.wheel:
        return run_from_wheel(arguments)
    os.environ.update(ENVIRONMENT)
    os.environ.pop("SHARDKEEP_CONFIG", None)
    sys.path += [str(TESTS / "python/support"), str(TESTS / "benchmarks")]
    import suite

    return suite.run(arguments.device, arguments.only, arguments.launch, arguments.dir, began)


if __name__ == "__main__":
    sys.exit(main())
