"""What a tensor must be before native code sees its address."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

VALUE_DTYPES = (torch.float32, torch.bfloat16)


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; it must be {' or '.join(map(str, allowed))}")


def check_dense(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain torch.Tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be dense")
    check_dtype(name, tensor.dtype, dtypes)
    # FSDP2 frees a parameter by shrinking its storage, and leaves the shape as it was.
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but its memory was freed")


def check_buffer(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int],
    device: torch.device,
) -> None:
    check_dense(name, tensor, dtypes)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have {tuple(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device}")
    if not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError(f"{name} is a strided view; it must be contiguous")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad; detach it or use torch.no_grad()")


def check_disjoint(**tensors: Tensor) -> None:
    spans = [
        (name, tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        for name, tensor in tensors.items()
        if tensor.numel() and not tensor.is_meta
    ]
    for (first, start, stop), (second, other_start, other_stop) in combinations(spans, 2):
        if start < other_stop and other_start < stop:
            raise ValueError(f"{first} and {second} share memory; they must be apart")
