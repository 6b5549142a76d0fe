"""Where the package keeps what CMake built."""

import ctypes
from pathlib import Path

import shardkeep
from shardkeep.errors import Error


def native_file(relative: str) -> Path:
    # An editable install has two homes: the sources, and the built files.
    candidates = [Path(home, "native", relative) for home in shardkeep.__path__]
    for candidate in candidates:
        if candidate.exists():
            return candidate
    raise Error(f"{candidates[0]} is missing; install shardkeep with pip, which builds it")


helpers = ctypes.PyDLL(str(native_file("lib/shardkeep/python.so")))  # hooks/python/native
