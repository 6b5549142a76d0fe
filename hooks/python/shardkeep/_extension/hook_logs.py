"""Libraries say where they save, and in a save hook that is a staging path which will not last."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def naming_the_checkpoint(staged: str) -> Iterator[None]:
    """Meanwhile, log records have the checkpoint's name in the place of that folder."""
    make_record = logging.getLogRecordFactory()

    renamed = functools.partial(_renamed, staged)

    def make_renamed_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if not record.args:  # or the name would be read as a format
            record.msg = renamed(record.msg)
        elif isinstance(record.args, tuple):
            record.args = tuple(map(renamed, record.args))
        return record

    logging.setLogRecordFactory(make_renamed_record)
    try:
        yield
    finally:
        if logging.getLogRecordFactory() is make_renamed_record:
            logging.setLogRecordFactory(make_record)


def name_the_checkpoint_in(exception: BaseException | None, staged: str) -> None:
    """Likewise in an exception and those that led to it, which a traceback shows."""
    seen = set()
    while exception is not None and id(exception) not in seen:
        seen.add(id(exception))
        exception.args = tuple(_renamed(staged, part) for part in exception.args)
        for name in ("filename", "filename2") if isinstance(exception, OSError) else ():
            if path := getattr(exception, name):
                setattr(exception, name, _renamed(staged, path))
        exception = exception.__cause__ or exception.__context__


def _renamed(staged: str, part: Any) -> Any:
    if isinstance(part, str | os.PathLike) and staged in str(part):
        return str(part).replace(staged, os.path.basename(staged))
    return part
