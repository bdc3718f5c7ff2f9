"""Making sure that a unit returns no weights, which FSDP2 is about to free."""

import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from zpp_train._base.torch_internals import map_tensors, tree_leaves


def without_aliases(output: object, weights: Iterable[Tensor]) -> object:
    """`output`, with a copy in the place of each tensor that has the memory of one of `weights`."""
    storages = {weight.untyped_storage() for weight in weights}

    def is_alias(tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in storages

    if not any(map(is_alias, _tensors(output))):
        return output
    return map_tensors(lambda tensor: tensor.clone() if is_alias(tensor) else tensor, output)


def _tensors(tree: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])
