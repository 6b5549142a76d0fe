"""The C ABI in ctypes, and how errors cross it."""
