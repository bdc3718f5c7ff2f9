"""The places in a model that hold each tensor. A tied tensor has several."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from zpp_train._base.torch_internals import own_tensors, set_tensor

Slot = tuple[nn.Module, str]


def find_slots(modules: Iterable[nn.Module]) -> dict[Tensor, list[Slot]]:
    """The slots of each parameter and buffer that `modules` hold directly, not in children."""
    slots: dict[Tensor, list[Slot]] = {}
    for module in modules:
        for name, tensor in own_tensors(module).items():
            slots.setdefault(tensor, []).append((module, name))
    return slots


def put(slots: Iterable[Slot], tensor: Tensor) -> None:
    for module, name in slots:
        set_tensor(module, name, tensor)


def like(original: Tensor, values: Tensor) -> Tensor:
    """`values` as a parameter if `original` is one."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(values, original.requires_grad)
    return values


@contextmanager
def substituted(
    slots: Mapping[Tensor, list[Slot]], values: Mapping[Tensor, Tensor]
) -> Iterator[None]:
    """Inside the block, each tensor that is a key of `values` is replaced by its value."""
    try:
        for original, value in values.items():
            put(slots[original], like(original, value))
        yield
    finally:
        for original in values:
            put(slots[original], original)
