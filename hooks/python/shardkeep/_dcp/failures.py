"""Errors that scripts catch as DCP's."""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from shardkeep.errors import Error


class _AsInDcp(CheckpointException):
    def __init__(self, error: Error) -> None:
        self.args = error.args
        self._error = error

    @property
    def failures(self) -> dict[int, Any]:
        rank = dist.get_rank() if dist.is_initialized() else 0
        return {rank: (self._error, traceback.extract_tb(self._error.__traceback__))}

    def __str__(self) -> str:
        return str(self._error)

    def __reduce__(self) -> Any:
        return also_of_dcp, (self._error,)


def also_of_dcp(error: Error) -> BaseException:
    kind: type = type(error)
    return _class_for(kind)(error)


@contextlib.contextmanager
def raising_as_dcp() -> Iterator[None]:
    try:
        yield
    except Error as error:
        # Such a script has no keeper.
        error.args = (str(error).replace("with keeper.load(only=[...])", "of the state dict"),)
        raise also_of_dcp(error).with_traceback(error.__traceback__) from error.__cause__


@functools.cache
def _class_for(kind: type) -> type[_AsInDcp]:
    return type(kind.__name__, (_AsInDcp, kind), {"__module__": kind.__module__})
