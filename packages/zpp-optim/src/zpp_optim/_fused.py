"""Passes over many tensors in few kernels. None of them makes the host wait for a GPU."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from zpp_optim._torch_internals import by_device_and_dtype, flatten, foreach_multiply, foreach_norm

# Large enough to repay a call, and small enough that its copy in float64 stays in a core's cache.
_ELEMENTS_PER_THREAD = 1 << 16
_GPU_CHUNK_ELEMENTS = 1 << 22


def sum_of_squares(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """The sum in float64, where fp32 squares cannot overflow. It is finite if all values are."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for alike in _by_kind(tensors):
        if alike[0].is_cuda:
            parts = torch.stack(foreach_norm(alike, 2, dtype=torch.float64)).square()
        else:
            # On the CPU, foreach_norm is a loop that first copies each whole tensor to float64.
            room = alike[0].new_empty(_chunk_elements(alike[0]), dtype=torch.float64)
            wide = (room[: len(chunk)].copy_(chunk) for chunk in _chunks(alike))
            parts = torch.stack([chunk.dot(chunk) for chunk in wide])
        total += parts.sum().to(device)
    return total


def count_zeros(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    total = torch.full((), sum(t.numel() for t in tensors), dtype=torch.float64, device=device)
    for alike in _by_kind(tensors):
        total -= torch.stack([chunk.count_nonzero() for chunk in _chunks(alike)]).sum().to(device)
    return total


def multiply(tensors: Iterable[Tensor], factor: float) -> None:
    for alike in _by_kind(tensors) if factor != 1 else ():
        if alike[0].is_cpu and alike[0].element_size() >= 4:
            # Given a Python number, torch would convert it to a tensor again for every input.
            foreach_multiply(alike, alike[0].new_tensor(factor))
        else:
            foreach_multiply(alike, factor)


def runs(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Consecutive items that together stay within `limit`, or one item that is larger."""
    start = total = 0
    for at, size in enumerate(sizes):
        if total and total + size > limit:
            yield slice(start, at)
            start, total = at, 0
        total += size
    if start < len(sizes):
        yield slice(start, len(sizes))


def _by_kind(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """A foreach kernel takes dense tensors of one device and dtype, and on a GPU no empty one."""
    for alike in by_device_and_dtype(
        [t.coalesce().values() if t.is_sparse else t for t in tensors]
    ):
        if kept := alike if alike[0].is_cpu else [tensor for tensor in alike if tensor.numel()]:
            yield kept


def _chunk_elements(like: Tensor) -> int:
    return _GPU_CHUNK_ELEMENTS if like.is_cuda else _ELEMENTS_PER_THREAD * torch.get_num_threads()


def _chunks(tensors: list[Tensor]) -> Iterator[Tensor]:
    """All values in flat runs of bounded size: small tensors joined, and large ones cut."""
    limit = _chunk_elements(tensors[0])
    for run in runs(list(map(Tensor.numel, tensors)), limit):
        flat = flatten(tensors[run])
        yield from flat.split(limit) if len(flat) > limit else (flat,)
