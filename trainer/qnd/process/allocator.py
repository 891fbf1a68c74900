"""Has glibc keep the memory of one step's tensors for the next.

TensorFlow takes each CPU tensor from `malloc`. By default glibc hands blocks of megabytes back to
the kernel when they are freed, and the next step faults every page in again.
"""

import ctypes
import os
import platform

_MIB = 1024 * 1024
# By their numbers in malloc.h.
_SETTINGS = {
    -1: 256 * _MIB,  # M_TRIM_THRESHOLD: how much may lie free at a heap's end.
    -2: 64 * _MIB,  # M_TOP_PAD: a thread's whole heap, or an empty one would be unmapped.
    -3: 32 * _MIB,  # M_MMAP_THRESHOLD: the largest block to come from a heap. glibc's limit.
}
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """Does nothing with another C library, or where the user has tuned this one."""
    is_tuned = any(name in os.environ for name in _VARIABLES)
    if is_tuned or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", ""):
        return
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def release_freed_memory() -> None:
    """Before tensors that are too large to use any of it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
