import ctypes

_libc = ctypes.CDLL(None)


def trim() -> None:
    """Gives freed memory back, which glibc would otherwise keep."""
    _libc.malloc_trim(0)
