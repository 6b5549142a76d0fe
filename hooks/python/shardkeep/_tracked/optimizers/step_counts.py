"""Some optimizers count steps in an int, which must not outdate a description at every step."""

import re
from typing import Any

from shardkeep._core.description import Description

# No name has a NUL in it.
_BLANK = re.compile(rb'"\\u0000(\d+)"')


def with_blanks(states: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    return [
        state | {"step": f"\0{index}"} if type(state.get("step")) is int else state
        for index, state in enumerate(states)
    ]


def fill_blanks(description: Description, states: list[dict[Any, Any]]) -> None:
    def count(blank: re.Match[bytes]) -> bytes:
        return b"%d" % states[int(blank[1])]["step"]

    description.values = [
        value._replace(json=_BLANK.sub(count, value.json)) for value in description.values
    ]
