"""Keeps freed memory in the process.

By default glibc maps a large buffer anew for each use, and the page faults take longer than
distilgpt2's gradient does.
"""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8
NEVER = -1


def reuse_freed_memory() -> None:
    """Call this before JAX starts its threads. It does nothing without glibc."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_ARENA_MAX, 1)  # Only the main arena can hold a large buffer.
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, NEVER)
