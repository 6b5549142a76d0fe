"""Two types in the signature of `async_save`, which an older torch does not have."""

import enum
from typing import TYPE_CHECKING

from torch.distributed.checkpoint import state_dict_saver

__all__ = ["AsyncCheckpointerType", "AsyncSaveResponse"]

if TYPE_CHECKING or hasattr(state_dict_saver, "AsyncCheckpointerType"):
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
else:
    AsyncCheckpointerType = enum.Enum("AsyncCheckpointerType", {"THREAD": "thread"})

if TYPE_CHECKING or hasattr(state_dict_saver, "AsyncSaveResponse"):
    from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse
else:
    AsyncSaveResponse = None  # nor has it the stager that asks for one
