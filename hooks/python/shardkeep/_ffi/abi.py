"""shardkeep/trainer.h and gate.h, for ctypes."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum, IntFlag
from importlib.metadata import version
from typing import Any, ClassVar

from shardkeep._ffi.native import native_file
from shardkeep.errors import Error, RefusedError

ERROR_CALL = 1
ERROR_CONFIG = 2
ERROR_PLUGIN = 3
ERROR_DAMAGED = 4
ERROR_MISMATCH = 5
ERROR_IO = 6
ERROR_RANKS = 7
ERROR_INTERRUPTED = 8
ERROR_TRAINER = 9
ERROR_PREEMPTED = 11
ERROR_ABSENT = 12
TENSOR_FROZEN = 1
TENSOR_FLAT = 2
TENSOR_FIND_REPLICAS = 4
TENSOR_REPLICAS_DIFFER = 8
SAVE_NUMBERED = 1
SAVE_AWAITED = 2
SAVE_ONE_FILE = 4
TRAINER_GATED = 1
TRAINER_STEPPED = 2
TRAINER_FINGERPRINTS = 4
RECEIVER_READS_PART = 1
SETTING_SAVES_UNASKED = 1
SETTING_LAZY = 2
SETTING_JOINT_FILES = 4
SETTING_REREAD_STREAMS = 8
CALLERS_MAY_ORDER = 1
ORDER_START = "Shardkeep writes these weights after the save hook.\n"
BYPASS_WITHIN_PASS = 0
BYPASS_BACKGROUND = 1


class Kind(IntEnum):
    OTHER = 0
    MODEL = 1
    OPTIMIZER = 2


class Spread(IntEnum):
    REPLICATED = 0
    SHARDED = 1
    LOCAL = 2
    PRIVATE = 3


class Flag(IntFlag):
    ACCUMULATING = 1
    SHARDED = 2
    PER_RANK = 4
    BOUND_TO_LAYOUT = 8
    UNWRAPPED = 16
    LEFT_OUT = 32
    WITHOUT_FROZEN = 64
    FROZEN_CHANGED = 128
    SPLIT = 256


class Part(IntFlag):
    WATCH = 1
    STEADY = 2
    REPLICATED = 4
    MOVING = 8
    STEPPED = 16
    FINGERPRINTS = 32
    OUTLINE = 64


class Moment(IntEnum):
    """Where a framework's loop stands when it offers to save.

    Example:
        integration.save_if_due(Moment.AFTER_LAST_STEP)
    """

    BETWEEN_STEPS = 0
    """At the end of a loop body."""
    AFTER_LAST_STEP = 1
    """At the end of the last one, where a signal gives a save but no stop."""
    AT_END = 2
    """Some time after that, where only `checkpoint.every_steps` counts."""


class Repair(IntFlag):
    DROP_GATHERED = 1
    COPY_TO_MASTERS = 2


class Sized(ctypes.Structure):
    _fields_: ClassVar[Sequence[Any]] = (("struct_size", c_uint32),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class Tensor(Sized):
    _fields_ = (
        ("flags", c_uint32),
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("alias_of", c_char_p),
        ("spread", c_uint32),
        ("ndim", c_uint32),
        ("shape", POINTER(c_int64)),
        ("offsets", POINTER(c_int64)),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("flat_begin", c_int64),
        ("flat_count", c_int64),
        ("replica", c_uint32),
        ("replicas", c_uint32),
        ("data", c_void_p),
        ("device", c_uint32),
        ("holders", c_uint32),
    )


class Value(Sized):
    _fields_ = (("spread", c_uint32), ("name", c_char_p), ("json", c_char_p))


class Object(Sized):
    _fields_ = (
        ("kind", c_uint32),
        ("name", c_char_p),
        ("distributed_type", c_char_p),
        ("layout", c_char_p),
        ("flags", c_uint32),
        ("reserved", c_uint32),
        ("tensors", POINTER(Tensor)),
        ("tensor_count", c_uint64),
        ("values", POINTER(Value)),
        ("value_count", c_uint64),
        ("span_addresses", c_void_p),
        ("span_bytes", c_void_p),
        ("span_count", c_uint64),
        ("version", c_uint64),
        ("writes", c_uint64),
        ("span_devices", c_void_p),
        ("kept_bytes", c_uint64),
        ("names_hash", c_uint64),
    )


class Query(Sized):
    _fields_ = (
        ("parts", c_uint32),
        ("kept", c_uint64),
        ("objects", POINTER(c_char_p)),
        ("object_count", c_uint64),
        ("sharded_objects", POINTER(c_char_p)),
        ("sharded_object_count", c_uint64),
    )


class Contents(Sized):
    _fields_ = (
        ("ranks", c_uint32),
        ("step", c_int64),
        ("source_rank", c_uint32),
        ("object_count", c_uint32),
        ("objects", POINTER(Object)),
        ("id", c_char_p),
    )


class Callers(Sized):
    _fields_ = (
        ("count", c_uint32),
        ("lowest", c_uint32),
        ("reserved", c_uint32),
        ("flags", c_uint64),
    )


_ERROR = _CONTEXT = _HANDLE = c_void_p

AllGather = CFUNCTYPE(_ERROR, _CONTEXT, c_void_p, c_uint64, c_void_p)
Keep = CFUNCTYPE(_ERROR, _CONTEXT, POINTER(c_uint64))
Describe = CFUNCTYPE(_ERROR, _CONTEXT, POINTER(Query), _HANDLE, POINTER(c_uint64))
Release = CFUNCTYPE(None, _CONTEXT, c_uint64)
Confirm = CFUNCTYPE(_ERROR, _CONTEXT, c_uint64)
Interrupted = CFUNCTYPE(c_uint32, _CONTEXT)
Log = CFUNCTYPE(None, _CONTEXT, c_uint32, c_char_p)
CurrentStream = CFUNCTYPE(_ERROR, _CONTEXT, c_uint32, POINTER(c_void_p))
Locate = CFUNCTYPE(_ERROR, _CONTEXT, c_void_p, c_uint64)
Save = CFUNCTYPE(_ERROR, _CONTEXT, c_uint32)
Prepare = CFUNCTYPE(_ERROR, _CONTEXT, POINTER(Contents), _HANDLE)
Finish = CFUNCTYPE(_ERROR, _CONTEXT, c_char_p, c_uint32)
BeginAgain = CFUNCTYPE(_ERROR, _CONTEXT)
Attach = CFUNCTYPE(_ERROR, _CONTEXT, c_char_p, POINTER(Callers))


class Trainer(Sized):
    _fields_ = (
        ("rank", c_uint32),
        ("ranks", c_uint32),
        ("reserved", c_uint32),
        ("context", _CONTEXT),
        ("all_gather", AllGather),
        ("keep", Keep),
        ("describe", Describe),
        ("release", Release),
        ("count_collectives", c_void_p),
        ("interrupted", Interrupted),
        ("log", Log),
        ("current_stream", CurrentStream),
        ("locate", Locate),
        ("save", Save),
        ("collective_timeout", c_double),
        ("flags", c_uint64),
        ("confirm", Confirm),
    )


class Receiver(Sized):
    _fields_ = (
        ("reserved", c_uint32),
        ("context", _CONTEXT),
        ("prepare", Prepare),
        ("finish", Finish),
        ("begin_again", BeginAgain),
        ("flags", c_uint64),
        ("interrupted", Interrupted),
    )


class Config(Sized):
    _fields_ = (("reserved", c_uint32), ("path", c_char_p), ("json", c_char_p))


class Settings(Sized):
    _fields_ = (("flags", c_uint32), ("pool_bytes", c_uint64))


class Selection(Sized):
    _fields_ = (
        ("pattern_count", c_uint32),
        ("object", c_char_p),
        ("patterns", POINTER(c_char_p)),
        ("max_file_bytes", c_uint64),
    )


class SaveOptions(Sized):
    _fields_ = (
        ("flags", c_uint32),
        ("path", c_char_p),
        ("least_number", c_int64),
        ("keep", c_int64),
        ("spared", c_char_p),
        ("context", _CONTEXT),
        ("attach", Attach),
    )


class SaveReport(Sized):
    _fields_ = (
        ("reserved", c_uint32),
        ("bytes", c_uint64),
        ("blocked_seconds", c_double),
        ("total_seconds", c_double),
    )


_NAMES = POINTER(c_char_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "sk_version": (c_char_p,),
    "sk_error_create": (_ERROR, c_uint32, c_char_p),
    "sk_error_code": (c_uint32, _ERROR),
    "sk_error_message": (c_char_p, _ERROR),
    "sk_error_destroy": (None, _ERROR),
    "sk_state_add": (_ERROR, _HANDLE, POINTER(Object)),
    "sk_keeper_create": (_ERROR, POINTER(Config), POINTER(Trainer), POINTER(_HANDLE)),
    "sk_keeper_strategy": (c_char_p, _HANDLE),
    "sk_keeper_track": (_ERROR, _HANDLE, _NAMES, c_uint64),
    "sk_keeper_fence": (_ERROR, _HANDLE, c_char_p),
    "sk_keeper_end_step": (_ERROR, _HANDLE, c_char_p),
    "sk_keeper_gate": (_ERROR, _HANDLE, c_char_p, POINTER(c_uint32), c_uint64, POINTER(_HANDLE)),
    "sk_keeper_note_transfer": (_ERROR, _HANDLE, c_int32, c_int32, c_uint32),
    "sk_gate_reach": (_ERROR, _HANDLE, c_char_p, POINTER(c_uint32)),
    "sk_gate_wait": (_ERROR, _HANDLE, c_double, POINTER(c_uint32)),
    "sk_gate_withdraw": (None, _HANDLE),
    "sk_gate_own_counts": (c_void_p, c_void_p),
    "sk_keeper_mark": (_ERROR, _HANDLE),
    "sk_keeper_save_if_due": (_ERROR, _HANDLE, c_uint32),
    "sk_keeper_is_due": (c_uint32, _HANDLE),
    "sk_keeper_is_split": (c_uint32, _HANDLE, c_char_p),
    "sk_keeper_claim": (_ERROR, _HANDLE, c_char_p),
    "sk_keeper_takes_one_file": (_ERROR, _HANDLE, c_char_p, POINTER(c_uint32)),
    "sk_keeper_remove": (_ERROR, _HANDLE, c_char_p),
    "sk_shelter_process": (None, c_uint64, c_int64),
    "sk_keeper_signals": (c_uint64, _HANDLE),
    "sk_keeper_settings": (None, _HANDLE, POINTER(Settings)),
    "sk_keeper_set_metric": (_ERROR, _HANDLE, c_char_p, c_double),
    "sk_keeper_step": (_ERROR, _HANDLE, POINTER(c_int64)),
    "sk_keeper_set_steps": (_ERROR, _HANDLE, c_char_p, c_int64),
    "sk_keeper_save": (_ERROR, _HANDLE, c_char_p, POINTER(_HANDLE)),
    "sk_keeper_save_with": (_ERROR, _HANDLE, POINTER(SaveOptions), POINTER(_HANDLE)),
    "sk_keeper_call_roll": (_ERROR, _HANDLE, c_char_p, POINTER(Callers)),
    "sk_keeper_find": (_ERROR, _HANDLE, c_char_p, c_char_p, POINTER(c_char_p)),
    "sk_keeper_gather": (_ERROR, _HANDLE, POINTER(Selection), POINTER(Receiver)),
    "sk_keeper_export": (_ERROR, _HANDLE, POINTER(Selection), c_char_p, c_char_p),
    "sk_keeper_load": (_ERROR, _HANDLE, c_char_p, _NAMES, c_uint64, POINTER(Receiver)),
    "sk_keeper_wait_until_unneeded": (_ERROR, _HANDLE),
    "sk_keeper_begin_close": (_ERROR, _HANDLE),
    "sk_keeper_close": (_ERROR, _HANDLE, c_char_p),
    "sk_keeper_destroy": (None, _HANDLE),
    "sk_saving_path": (c_char_p, _HANDLE),
    "sk_saving_done": (c_uint32, _HANDLE),
    "sk_saving_wait": (_ERROR, _HANDLE),
    "sk_saving_wait_locally": (_ERROR, _HANDLE),
    "sk_upload_folder": (_ERROR, c_char_p, c_char_p),
    "sk_saving_report": (c_uint32, _HANDLE, POINTER(SaveReport)),
    "sk_saving_destroy": (None, _HANDLE),
    "sk_read": (_ERROR, c_char_p, c_int64, POINTER(Receiver)),
}


def declare(library: ctypes.CDLL, signatures: dict[str, tuple[Any, ...]]) -> None:
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments


def _load_library() -> ctypes.CDLL:
    path = native_file("lib/libshardkeep.so")
    library = ctypes.CDLL(str(path))
    declare(library, _SIGNATURES)
    built, wanted = library.sk_version().decode(), version("shardkeep")
    if built != wanted:
        raise Error(f"{path} is version {built} but the package is {wanted}; install it again")
    return library


lib = _load_library()


def to_c(text: str | os.PathLike[str]) -> bytes:
    """A name or a path as a C string, which would silently end at a NUL."""
    if isinstance(text, str):
        encoded = text.encode("utf-8", _ESCAPE)
    elif isinstance(text, os.PathLike):
        encoded = os.fsencode(text)
    else:
        raise RefusedError(f"expected a string or a path, not {text!r}")
    if 0 in encoded:
        raise RefusedError(f"{text!r} has a NUL character in it; choose a name without one")
    return encoded


def path_to_c(path: str | os.PathLike[str]) -> bytes:
    return os.path.expanduser(to_c(path))


def from_c(text: bytes) -> str:
    return text.decode(errors=_ESCAPE)


def array_of(item_type: Any, items: Sequence[Any]) -> Any:
    return (item_type * len(items))(*items)


def names_to_c(names: Sequence[str]) -> Any:
    return array_of(c_char_p, [to_c(name) for name in names])


_ESCAPE = "surrogateescape"
