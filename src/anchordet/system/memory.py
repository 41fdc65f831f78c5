"""glibc allocator tuning for CPU training and inference."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from returning each large freed tensor to the kernel, since the page faults on reuse are slow.

    The setting is irreversible, so call this only in processes that anchordet started.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 1 << 28)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
