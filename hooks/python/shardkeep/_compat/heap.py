import ctypes

_libc = ctypes.CDLL(None)


def trim() -> None:
    """Gives freed memory back, which glibc would otherwise keep."""
    _libc.malloc_trim(0)


# How many bytes may be read at an address that malloc or `new` gave.
size_of = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("malloc_usable_size", _libc))
