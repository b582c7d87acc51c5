"""Huge pages for large results on the host.

A fresh array takes a fault for each page that is first written, which can cost a fifth of a
convolution. NumPy asks Linux for huge pages itself; PyTorch does not.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable

from fuseplan.layout import round_up

HUGE_PAGE = 2 << 20
WORTHWHILE = 2 * HUGE_PAGE  # bytes; so many hold a whole page, wherever they start


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def prefer_huge(address: int, size: int) -> None:
    """For the whole huge pages within this memory. It is only advice, so a refusal is no error."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start, end = round_up(address, HUGE_PAGE), (address + size) // HUGE_PAGE * HUGE_PAGE
        _madvise()(start, end - start, mmap.MADV_HUGEPAGE)
