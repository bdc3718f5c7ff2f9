"""A function in the shape that FSDP2's `set_custom_all_gather` and its sibling ask for."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate

# It takes the output, the input, FSDP2's group, and the ReduceOp, which is None in a gather.
Run = Callable[[Tensor, Tensor, dist.ProcessGroup, object], None]


class CustomCollective:
    """Calls `run`, which blocks until the output is filled. `empty` allocates FSDP2's buffers."""

    def __init__(self, run: Run, empty: Allocate | None = None) -> None:
        self._run, self._empty = run, empty

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._empty is None:
            return torch.empty(size, dtype=dtype, device=device)
        return self._empty(size, dtype)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: object = None,
        async_op: bool = False,
    ) -> None:
        self._run(output_tensor, input_tensor, group, op)
