"""A progress bar, if standard error is a terminal."""

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_WIDTH = 30
_SECONDS_PER_FRAME = 0.2


@contextlib.contextmanager
def showing(label: str, fraction: Callable[[], float]) -> Iterator[None]:
    """`fraction` is called on another thread."""
    if not sys.stderr.isatty():
        yield
        return
    over = threading.Event()

    def draw() -> None:
        while True:
            done = min(fraction(), 1.0)
            sys.stderr.write(f"\r{label} [{'#' * int(done * _WIDTH):<{_WIDTH}}] {done:4.0%}")
            sys.stderr.flush()
            if over.wait(_SECONDS_PER_FRAME):
                return

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        sys.stderr.write("\r\x1b[K")
        sys.stderr.flush()


def each(label: str, items: Collection[Item], action: Callable[[Item], None]) -> None:
    done = 0
    with showing(label, lambda: done / max(len(items), 1)):
        for item in items:
            action(item)
            done += 1
