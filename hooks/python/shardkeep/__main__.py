"""The `shardkeep` command, which is a native program except where it needs torch."""

import os
import sys

from shardkeep import _doctor
from shardkeep._ffi.native import native_file
from shardkeep._importers import command
from shardkeep._merging import command as merging


def main() -> None:
    arguments = sys.argv[1:]
    if request := command.parse(arguments):
        if (further := command.hand_over(request)) is None:
            sys.exit(command.run(request))
        arguments[1:1] = further
    if arguments[:1] == ["doctor"] and not {"-h", "--help"} & set(arguments):
        arguments[1:1] = _doctor.hand_over()
    if merging.is_asked(arguments):
        sys.exit(merging.run(arguments))
    os.execv(native_file("bin/shardkeep"), ["shardkeep", *arguments])


if __name__ == "__main__":
    main()
