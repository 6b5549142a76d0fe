"""The `shardkeep` command, which is a native program except where it needs torch."""

import os
import sys

from shardkeep._ffi.native import native_file
from shardkeep._importers import command
from shardkeep._merging import command as merging


def main() -> None:
    if request := command.parse(sys.argv[1:]):
        sys.exit(command.run(request))
    if merging.is_asked(sys.argv[1:]):
        sys.exit(merging.run(sys.argv[1:]))
    os.execv(native_file("bin/shardkeep"), ["shardkeep", *sys.argv[1:]])


if __name__ == "__main__":
    main()
