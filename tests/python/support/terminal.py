"""What a user would see on a terminal."""

import contextlib
import os
import pty
import select
import time

from ranks import DEADLINE

ERASE = "\r\x1b[K"


class Terminal:
    def __init__(self):
        self._screen, self.descriptor = pty.openpty()
        self.shown = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Reads the rest, so all other processes that have it must have ended."""
        os.close(self.descriptor)
        with contextlib.suppress(OSError):  # the end of a terminal
            while self._read(DEADLINE):
                pass
        os.close(self._screen)

    def wait_for(self, text):
        end = time.monotonic() + DEADLINE
        while text not in self.shown:
            assert self._read(max(end - time.monotonic(), 0)), self.shown

    def _read(self, seconds):
        is_ready = select.select([self._screen], [], [], seconds)[0]
        text = os.read(self._screen, 4096).decode() if is_ready else ""
        self.shown += text
        return text
