"""The `shardkeep` command, which is a native program except where it must read pickles."""

import os
import sys

from shardkeep._importers import command
from shardkeep._native import native_file


def main() -> None:
    if request := command.parse(sys.argv[1:]):
        sys.exit(command.run(request))
    os.execv(native_file("bin/shardkeep"), ["shardkeep", *sys.argv[1:]])


if __name__ == "__main__":
    main()
