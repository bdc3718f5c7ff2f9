"""Host memory that is used again, as a GPU's caching allocator does it.

malloc returns large blocks to the system, and faulting their pages in again costs more than the
copy that fills them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from zpp_comm._torch_internals import is_held_elsewhere

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
_SIZES_PER_DOUBLING_LOG2 = 3
_LEAST_BYTES = 128 << 10  # malloc keeps smaller blocks itself.


class Buffers:
    """A pool of host memory. A block is reused only when no tensor refers to it any more."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_host = device, device.type == "cpu"
        self._blocks: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self._is_host or (nbytes := math.prod(shape) * dtype.itemsize) < _LEAST_BYTES:
            return torch.empty(shape, dtype=dtype, device=self._device)
        step = 1 << max(0, nbytes.bit_length() - 1 - _SIZES_PER_DOUBLING_LOG2)
        blocks = self._blocks[size := nbytes + -nbytes % step]
        block = next((block for block in blocks if not is_held_elsewhere(block)), None)
        if block is None:
            blocks.append(block := _new_block(size))
        tensor: Any = torch.empty(0, dtype=dtype, device="cpu")
        return cast(Tensor, tensor.set_(block, 0, tuple(shape)))


def _new_block(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="cpu")
