"""Measuring this process's memory, on Linux."""

import ctypes
import gc
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor


def own_bytes() -> int:
    """Without the pages of mapped files, which all ranks share and the kernel can drop."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])


@contextmanager
def memory_samples(measure: Callable[[], int] = own_bytes) -> Iterator[list[int]]:
    # Otherwise what was freed earlier would be reused, and hide the growth.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [measure()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(measure())

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    done.set()
    samples.append(measure())


def tensor_bytes() -> int:
    """The memory of all tensors that this process can still reach."""
    gc.collect()
    sizes = {}
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
        for tensor in (*tensors, *(t.grad for t in tensors if t.is_leaf and t.grad is not None)):
            if not (isinstance(tensor, DTensor) or tensor.is_meta):
                storage = tensor.untyped_storage()
                sizes[storage._cdata] = storage.nbytes()
    return sum(sizes.values())


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field_{index}", ctypes.c_size_t) for index in range(10)]


def allocated_bytes() -> int:
    """What malloc has handed out. Unlike `own_bytes`, it falls as soon as something is freed."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    info = mallinfo2()
    mapped, in_heaps = info.field_4, info.field_7
    return mapped + in_heaps


def scratch_bytes(action: Callable[[], object]) -> int:
    """The most that `action` had allocated at once, also inside torch's own kernels."""
    with memory_samples(allocated_bytes) as samples:
        action()
    return max(samples) - samples[0]
