"""The random streams that a loader draws from in this process. None stands for another iterable."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardkeep._frameworks.data import generators, loaders
from shardkeep.extend import RandomStates

State = dict[str, Any]

process = RandomStates(RandomStates.GLOBAL)


def read_generators(loader: Any) -> State:
    return {} if loader is None else loaders.generators_of(loader).state_dict()


def set_generators(loader: Any, states: State) -> None:
    if loader is not None:
        generators.make_missing(loaders.parts_of(loader), states)
        loaders.generators_of(loader).load_state_dict(states)


def read_streams(loader: Any) -> State:
    return {"generators": read_generators(loader), "process": process.state_dict()}


def set_streams(loader: Any, streams: State) -> None:
    """Those that it has."""
    set_generators(loader, streams.get("generators", {}))
    process.load_state_dict(streams["process"] or {})


@contextlib.contextmanager
def keeping_those_of_the_process() -> Iterator[None]:
    now = process.state_dict()
    try:
        yield
    finally:
        process.load_state_dict(now)
