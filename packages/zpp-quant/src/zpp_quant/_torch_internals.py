"""The private torch names that this package relies on."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

T = TypeVar("T", bound=Tensor)

tree_map_only = _pytree.tree_map_only
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# What `functional.grouped_mm` calls, and so what a tensor subclass sees.
grouped_mm = torch._grouped_mm


def current_raw_stream(index: int) -> int:
    """The handle of a GPU's current stream. `torch.cuda.current_stream` takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(index)


def divides_by_active_ranks(ddp: Any) -> bool:
    """Whether a DDP model is under `join(divide_by_initial_world_size=False)`."""
    return bool(ddp._join_config.enable and not getattr(ddp, "_divide_by_initial_world_size", True))


def tensor_without_data(
    kind: type[T], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> T:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def replace_parameters(
    module: nn.Module, old: Sequence[str], new: Mapping[str, nn.Parameter]
) -> None:
    """Put `new` in the place of `old`, because the order of parameters matters to their users."""
    before = dict(module._parameters)
    module._parameters.clear()
    for name, parameter in before.items():
        module._parameters.update(new if name in old else {name: parameter})
