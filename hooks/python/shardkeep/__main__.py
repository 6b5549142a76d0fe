"""The `shardkeep` command, which is a native program."""

import os
import sys

from shardkeep._native import native_file


def main() -> None:
    os.execv(native_file("bin/shardkeep"), ["shardkeep", *sys.argv[1:]])


if __name__ == "__main__":
    main()
