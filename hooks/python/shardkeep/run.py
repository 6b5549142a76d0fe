"""Runs a script, unedited, with shardkeep.patch() in force."""

import argparse
import os
import runpy
import sys

import shardkeep
from shardkeep._frameworks import adoption

__all__: list[str] = []


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m shardkeep.run",
        description=__doc__,
        epilog="On several ranks: torchrun --nproc-per-node 2 -m shardkeep.run train.py",
        usage="%(prog)s [-m] script [arguments ...]",
    )
    parser.add_argument("-m", action="store_true", help="the script is a module's name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name the script to run")
    script = options.command[0]
    if not options.m and not os.path.exists(script):
        parser.error(f"{script} does not exist")

    shardkeep.patch()
    adoption.patch_started_ranks()
    sys.argv = options.command
    if options.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _main()
