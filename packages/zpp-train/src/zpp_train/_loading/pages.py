"""Giving the pages of mapped files back to the kernel. No value changes."""

import ctypes
import mmap
import sys
import weakref

from torch import Tensor, UntypedStorage

_MADV_PAGEOUT = 21  # Linux has it since 5.4, and Python has no name for it.
# Memory of parameters that zero.Init found mapped from a model's own files.
borrowed: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()


def unmap(storage: UntypedStorage) -> None:
    """Drop the resident pages of a shared file mapping. The file keeps what was written.

    Only shared mappings have a `filename`.
    """
    if storage.filename is not None:
        _advise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


def page_out_if_borrowed(tensor: Tensor) -> None:
    """Evict a mapped tensor's pages. Freeing it would not, since one mapping holds a whole file."""
    if sys.platform == "linux" and (storage := tensor.untyped_storage()) in borrowed:
        before = storage.data_ptr() % mmap.PAGESIZE
        _advise(storage.data_ptr() - before, storage.nbytes() + before, _MADV_PAGEOUT)


def _advise(address: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
