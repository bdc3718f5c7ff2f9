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
    """Only a shared mapping has a file name, and its file keeps what was written."""
    if storage.filename is not None:
        _advise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


def page_out_if_borrowed(tensor: Tensor) -> None:
    """One mapping holds a whole file's tensors, so freeing one of them frees nothing."""
    if sys.platform == "linux" and (storage := tensor.untyped_storage()) in borrowed:
        before = storage.data_ptr() % mmap.PAGESIZE
        _advise(storage.data_ptr() - before, storage.nbytes() + before, _MADV_PAGEOUT)


def _advise(address: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
