"""This process's memory."""

import ctypes
import re
import sys
from pathlib import Path

import psutil

from hookscope.core.errors import HookscopeError

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def release_freed() -> None:
    """glibc keeps freed tensors' pages in a heap that fragments, which can double the peak. Others do not."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)  # type: ignore[union-attr]


def keep_freed() -> None:
    """Have glibc reuse freed tensors' pages. Else it gives them back at once, and each block faults them in again.

    It keeps up to twice the largest allocation that it has seen freed, if that was under 32 MiB. So show it one.
    """
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc.restype = ctypes.c_void_p  # type: ignore[union-attr]
        _LIBC.free(ctypes.c_void_p(_LIBC.malloc(31 << 20)))  # type: ignore[union-attr]


class Heap:
    """Watches a loop whose steps need alike. A heap that has settled reuses its pages, so releasing them only costs."""

    def __init__(self) -> None:
        keep_freed()
        self._process = psutil.Process()
        self._needed: int | None = None  # resident bytes, one step after a release

    def after_step(self, slack_bytes: int) -> None:
        resident = self._process.memory_info().rss
        if self._needed is None:
            self._needed = resident
        elif resident > self._needed + slack_bytes:
            release_freed()
            self._needed = None


def peak_resident() -> int:
    """Bytes."""
    if sys.platform == "linux":  # getrusage would count the parent process too
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def require_room(size: int, what: str, remedy: str) -> None:
    """Refuse a result of `size` bytes that this machine's memory cannot hold. `what` names it, in the plural."""
    if size > (free := psutil.virtual_memory().available):
        raise HookscopeError(f"{what} take {format_bytes(size)}, and {format_bytes(free)} are free. {remedy}")


def format_bytes(size: float) -> str:
    power = min(4, max(int(size).bit_length() - 1, 0) // 10)
    return f"{size / 1024**power:,.{2 if power > 2 else 1}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
