"""What a tensor must be before native code sees its address.

All but `check_memory` and `check_storage` look at metadata alone, so they also run while tracing.
"""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from zpp_quant._scheme import Scheme

# In the order of csrc/problem.h and of the packed form.
VALUE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _hides_layout() -> bool:
    """Whether to skip checks of layout and contiguity, which Dynamo forbids in a traced backward.

    The operators repeat those checks when they run.
    """
    return torch.compiler.is_dynamo_compiling()


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; it must be {' or '.join(map(str, allowed))}")


def check_dense(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype] | None) -> None:
    """With `dtypes` of None, any dtype is allowed."""
    # Subclasses with that method, such as DTensor, hold their data in other tensors.
    if not isinstance(tensor, Tensor) or hasattr(type(tensor), "__tensor_flatten__"):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain torch.Tensor")
    if not _hides_layout() and (tensor.layout != torch.strided or tensor.is_nested):
        raise TypeError(f"{name} is sparse or nested; it must be dense")
    if dtypes is not None:
        check_dtype(name, tensor.dtype, dtypes)


def check_buffer(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int],
    device: torch.device,
) -> None:
    # The usual case in one expression, since a step of training comes here hundreds of times.
    if (
        not _hides_layout()
        and type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.requires_grad)
        and (tensor.shape, tensor.device) == (shape, device)
        and tensor.dtype in dtypes
        and tensor.is_contiguous()
    ):
        return
    check_dense(name, tensor, dtypes)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have {tuple(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device}")
    if not _hides_layout() and not tensor.is_contiguous():
        raise ValueError(f"{name} is a strided view; it must be contiguous")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad; detach it or use torch.no_grad()")


def check_parts(scheme: Scheme, shape: Sequence[int], codes: Tensor, scales: Tensor) -> None:
    if not isinstance(codes, Tensor):
        check_dense("codes", codes, (torch.uint8,))
    check_buffer("codes", codes, (torch.uint8,), scheme.codes_shape(shape), codes.device)
    check_buffer("scales", scales, (torch.float32,), scheme.scales_shape(shape), codes.device)


def check_storage(name: str, tensor: Tensor) -> None:
    # FSDP2 frees a parameter by shrinking its storage, and leaves the shape as it was.
    needed = tensor.storage_offset() + (tensor.numel() if tensor.is_contiguous() else 1)
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed * tensor.element_size():
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but its memory was freed")


def check_memory(**tensors: Tensor) -> None:
    """Raise unless these contiguous tensors have their storage, are aligned, and do not overlap."""
    spans = []
    for name, tensor in tensors.items():
        check_storage(name, tensor)
        start = tensor.data_ptr()
        if start % tensor.element_size():
            raise ValueError(f"{name} is not aligned to its element size; clone it")
        spans.append((name, start, start + tensor.nbytes))
    for (first, start, stop), (second, other_start, other_stop) in combinations(spans, 2):
        if start < other_stop and other_start < stop:
            raise ValueError(f"{first} and {second} share memory; they must be apart")
