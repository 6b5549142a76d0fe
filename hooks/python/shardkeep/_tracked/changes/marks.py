"""What core is told of an object at every step."""

import ctypes
from collections.abc import Callable

from shardkeep._compat import words
from shardkeep._core.description import head_to_c
from shardkeep._core.spans import Spans
from shardkeep._ffi.abi import Kind, lib
from shardkeep._ffi.calls import check
from shardkeep._ffi.crossings import direct
from shardkeep._tracked.changes.watch import Watch

_add = direct(lib.sk_state_add, keeps_lock=True)


class Marks:
    """Holds no tensor, so spans must be the object's own, which outlive the making of a mark."""

    __slots__ = ("_address", "_columns", "_recount", "_root", "result")

    def __init__(self, name: str, kind: Kind) -> None:
        self.result = head_to_c(name, kind)
        self._address = ctypes.addressof(self.result)
        self._columns: object = None
        self._root = 0
        self._recount: Callable[[], int] = int

    def send(self, state: int, spans: Spans | None = None) -> None:
        if spans:
            spans.fill(self.result)
        elif self._columns:
            self.result.span_count = self.result.version = self.result.writes = 0
        self._columns, self._root = spans and spans.columns, 0
        if error := _add(state, self._address):
            check(error)

    def expect_same(self, root: object, of_root: words.Remembered, watch: Watch) -> None:
        """The spans just sent were the steady watch's, and `root` decides its holders."""
        self._recount, self._root = watch.recounter(of_root, self.result), id(root)

    def expect_change(self) -> None:
        self._root = 0

    def repeat(self, state: int, root: object) -> bool:
        """Sends the last spans with new versions, if all is as expected. It takes no walk."""
        if id(root) != self._root or not self._recount():
            return False
        if error := _add(state, self._address):
            check(error)
        return True
