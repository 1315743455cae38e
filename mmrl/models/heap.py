"""Tunes how the process holds memory when a model runs on a CPU. Both settings last as long as the process."""

import ctypes
import os
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3  # from malloc.h
_LARGEST_REUSED = 2**25  # bytes. glibc maps a larger block anew each time, and allows no higher threshold
_KERNELS = 256  # more than a pass uses, since each of its layers goes through them all in turn


def limit_kernel_caches() -> None:
    """Bounds oneDNN's and torch's caches of kernels, which they size at the first product in 16 bits.

    Each shape takes about half a megabyte, most passes have new ones, and by default 1,024 are kept.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KERNELS))


def keep_freed_memory() -> None:
    """Keeps what a pass frees for the next one.

    By default glibc hands it back to the system, and the next pass spends up to a third of its time in page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MXFAST, 0)  # or the scraps beside aligned blocks would keep those from joining once they are free
