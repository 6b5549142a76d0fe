"""shardkeep/lender.h and shardkeep/sharding.h, for ctypes."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int64, c_uint32, c_uint64, c_void_p

from shardkeep._ffi.abi import Object, Sized, declare, lib

MODULE_CHOSEN, MODULE_NO_FORWARD = 1, 2
PARAMETER_TRAINABLE, PARAMETER_KEEPS_DTYPE = 1, 2
MODEL_TRACKS_STRATEGY = 1
PLACEMENT_KEEPS_SHAPE, PLACEMENT_REPLICAS_DIFFER = 1, 2
FORWARD_RECORDS, FORWARD_INPUT_GRADIENTS = 1, 2
BACKWARD_SYNCHRONIZES, BACKWARD_OF_OLD_FORWARD, BACKWARD_IN_REVERSE = 1, 2, 4

_ERROR = _CONTEXT = _HANDLE = c_void_p


class Span(ctypes.Structure):
    _fields_ = (("buffer", c_uint64), ("offset", c_int64), ("count", c_int64))


_SPAN, _RESULT, _COUNTS = POINTER(Span), POINTER(c_uint64), POINTER(c_int64)
LENDER_CALLBACKS = {
    name: CFUNCTYPE(_ERROR, _CONTEXT, *arguments)
    for name, arguments in {
        "allocate": (c_char_p, c_int64, _RESULT),
        "set_resident": (c_uint64, c_uint32),
        "copy": (_SPAN, _SPAN),
        "split": (c_uint32, c_uint32, _RESULT),
        "all_reduce": (c_uint64, _SPAN, _RESULT),
        "all_gather": (c_uint64, _SPAN, _RESULT),
        "reduce_scatter": (c_uint64, _SPAN, _SPAN, _RESULT),
        "is_done": (c_uint64, POINTER(c_uint32)),
        "wait": (c_uint64,),
        "any": (c_void_p, c_uint64),
        "broadcast": (c_uint64, _SPAN, c_uint32, _RESULT),
        "reduce": (c_uint64, _SPAN, c_uint32, _RESULT),
        "all_gather_uneven": (c_uint64, _SPAN, _COUNTS, _RESULT),
        "all_to_all": (c_uint64, _SPAN, _COUNTS, _SPAN, _COUNTS, _RESULT),
        "scale": (_SPAN, c_double),
        "add": (_SPAN, _SPAN, c_double),
        "quantize": (_SPAN, _SPAN, _SPAN),
        "dequantize": (_SPAN, _SPAN, _SPAN),
        "locate": (_SPAN, POINTER(c_void_p), POINTER(c_uint32)),
    }.items()
}


class Lender(Sized):
    _fields_ = (("reserved", c_uint32), ("context", _CONTEXT), *LENDER_CALLBACKS.items())


class Module(Sized):
    _fields_ = (("flags", c_uint32), ("class_name", c_char_p), ("parent", c_uint64))


class Parameter(Sized):
    _fields_ = (
        ("flags", c_uint32),
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("elements", c_int64),
        ("module", c_uint64),
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("ndim", c_uint32),
        ("reserved", c_uint32),
    )


class Model(Sized):
    _fields_ = (
        ("flags", c_uint32),
        ("modules", POINTER(Module)),
        ("module_count", c_uint64),
        ("parameters", POINTER(Parameter)),
        ("parameter_count", c_uint64),
        ("unit_size", c_int64),
        ("compute_dtype", c_char_p),
    )


class Placement(Sized):
    _fields_ = (
        ("is_whole", c_uint32),
        ("unit", c_uint64),
        ("weights", Span),
        ("gradients", Span),
        ("masters", Span),
        ("master_gradients", Span),
        ("flat_begin", c_int64),
        ("replica", c_uint32),
        ("replicas", c_uint32),
        ("flags", c_uint32),
        ("averaged_ranks", c_uint32),
    )


class Activity(Sized):
    _fields_ = (
        ("in_backward", c_uint32),
        ("backwards", c_uint64),
        ("forwards", c_uint64),
        ("of_unit", c_uint64),
    )


declare(
    lib,
    {
        "sk_keeper_shard": (_ERROR, _HANDLE, POINTER(Model), POINTER(Lender), POINTER(_HANDLE)),
        "sk_sharding_destroy": (None, _HANDLE),
        "sk_sharding_type": (c_char_p, _HANDLE),
        "sk_sharding_placement": (POINTER(Placement), _HANDLE, c_uint64),
        "sk_sharding_begin_forward": (_ERROR, _HANDLE, c_uint64, c_uint32),
        "sk_sharding_end_forward": (_ERROR, _HANDLE, c_uint64),
        "sk_sharding_begin_backward": (_ERROR, _HANDLE, c_uint64, c_uint32),
        "sk_sharding_begin_gradient": (_ERROR, _HANDLE, c_uint64, POINTER(c_uint32)),
        "sk_sharding_end_gradient": (_ERROR, _HANDLE, c_uint64),
        "sk_sharding_end_backward": (_ERROR, _HANDLE, c_uint64),
        "sk_sharding_finish_backward": (_ERROR, _HANDLE, c_void_p),
        "sk_sharding_discard_gradient": (_ERROR, _HANDLE, c_uint64),
        "sk_sharding_is_accumulating": (c_uint32, _HANDLE),
        "sk_sharding_activity": (_ERROR, _HANDLE, c_uint64, POINTER(Activity)),
        "sk_sharding_begin_step": (_ERROR, _HANDLE),
        "sk_sharding_end_step": (_ERROR, _HANDLE),
        "sk_sharding_finish_step": (_ERROR, _HANDLE, POINTER(c_uint64), c_uint64),
        "sk_sharding_expect_steps": (_ERROR, _HANDLE, POINTER(c_uint64), c_uint64),
        "sk_sharding_has_state": (c_uint32, _HANDLE),
        "sk_sharding_describe_state": (_ERROR, _HANDLE, c_char_p, c_uint32, c_void_p),
        "sk_sharding_prepare_state": (_ERROR, _HANDLE, POINTER(Object), c_void_p),
        "sk_sharding_restore_state": (_ERROR, _HANDLE),
    },
)
