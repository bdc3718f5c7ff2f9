"""Making sure that nothing reads a unit's weights while FSDP2 has freed them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zpp_train._base.torch_internals import (
    is_differentiable_view,
    map_tensors,
    tree_leaves,
    tree_map_only,
)


def without_aliases(output: object, weights: Iterable[Tensor]) -> object:
    """`output`, with a copy in the place of each tensor that has the memory of one of `weights`."""
    storages = {weight.untyped_storage() for weight in weights}

    def is_alias(tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in storages

    if not any(map(is_alias, _tensors(output))):
        return output
    return map_tensors(lambda tensor: tensor.clone() if is_alias(tensor) else tensor, output)


def protect_output(unit: Any, args: object, kwargs: object, output: object) -> object:
    """A forward hook, which must run before FSDP2's.

    FSDP2 gathers for backward from a hook on the output tensors. Two kinds of output defeat that.
    """
    if not torch.is_grad_enabled():
        return None
    tensors = _differentiable(output)
    if not tensors:
        # The result may have left by another way, such as an attribute: keep the weights.
        if _differentiable((args, kwargs, list(unit.parameters()))):
            unit.set_reshard_after_forward(False, recurse=False)
            unit.set_reshard_after_backward(False, recurse=False)
        return None
    if any(map(is_differentiable_view, tensors)):
        # Changing a view in place, as ReLU(inplace=True) does, would drop the hook.
        return tree_map_only(
            Tensor, lambda t: t.clone() if is_differentiable_view(t) else t, output
        )
    return None


def _tensors(tree: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])


def _differentiable(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]
