"""Libraries log where they save, and in a save hook that is a staging path which will not last."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def naming_the_checkpoint(staged: str) -> Iterator[None]:
    """Meanwhile, log records have the checkpoint's name in the place of that folder."""
    make_record = logging.getLogRecordFactory()

    def renamed(part: Any) -> Any:
        if isinstance(part, str | os.PathLike) and staged in str(part):
            return str(part).replace(staged, os.path.basename(staged))
        return part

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
