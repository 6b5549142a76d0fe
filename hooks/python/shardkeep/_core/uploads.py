"""For other libraries' saving code, which knows no URL."""

import contextlib
import functools
import os
import queue
import tempfile
import threading
from collections.abc import Iterator

from shardkeep._ffi.abi import lib, path_to_c
from shardkeep._ffi.calls import check
from shardkeep._ffi.urls import is_url


@contextlib.contextmanager
def local_folder(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives a folder for code that can write only local files, though `path` may be a URL.

    Args:
        path: Where the files belong. For a URL, they are uploaded when the block ends.

    Raises:
        StorageError: The bucket cannot be written.

    Example:
        with local_folder("s3://bucket/final") as folder:
            tokenizer.save_pretrained(folder)
    """
    if not is_url(path):
        yield os.fspath(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield folder
        _upload(path_to_c(folder), path_to_c(path))


def _upload(folder: bytes, url: bytes) -> None:
    """On a thread, so that a Ctrl-C need not wait for a silent server."""
    outcome: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    upload = functools.partial(lib.sk_upload_folder, folder, url)
    threading.Thread(target=lambda: outcome.put(upload()), daemon=True).start()
    check(outcome.get())
