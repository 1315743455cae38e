"""Tunes glibc's allocator, from which torch takes every tensor on a CPU."""

import ctypes
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3  # from malloc.h
_LARGEST_REUSED = 2**25  # bytes. glibc maps a larger block anew each time, and allows no higher threshold


def keep_freed_memory() -> None:
    """Keeps what a pass frees for the next one, in this whole process.

    By default glibc hands it back to the system, and the next pass spends up to a third of its time in page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MXFAST, 0)  # or the scraps beside aligned blocks would keep those from joining once they are free
