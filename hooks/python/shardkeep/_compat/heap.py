import ctypes

_libc = ctypes.CDLL(None)


def trim() -> None:
    """Gives freed memory back, which glibc would otherwise keep."""
    _libc.malloc_trim(0)


class _Usage(ctypes.Structure):
    """struct mallinfo, whose ninth member has the bytes that are free."""

    _fields_ = (("members", ctypes.c_uint * 10),)


_usage = ctypes.CFUNCTYPE(_Usage)(("mallinfo", _libc))
_MOST_UNMAPPED_BYTES = 32 << 20  # glibc maps anything larger by itself


def has_room_for(size: int) -> bool:
    """Whether an allocation is likely to get memory that was freed, and so is still resident."""
    return size <= _MOST_UNMAPPED_BYTES and _usage().members[8] > 2 * size


# How many bytes may be read at an address that malloc or `new` gave.
size_of = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("malloc_usable_size", _libc))
