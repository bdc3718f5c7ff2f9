"""A model and its names without the wrappers that `torch.compile` puts around modules."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from zpp_train._base.torch_internals import uncompiled

_WRAPPED = re.compile(r"(?<![^.])_orig_mod\.")


def plain_name(name: str) -> str:
    """The name that a tensor would have if nothing were compiled."""
    return _WRAPPED.sub("", name)


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Inside the block, each compiled submodule replaces its `torch.compile` wrapper."""
    wrappers = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if uncompiled(parent) is parent and uncompiled(child) is not child
    ]
    try:
        for parent, name, wrapper in wrappers:
            parent.register_module(name, uncompiled(wrapper))
        yield
    finally:
        for parent, name, wrapper in wrappers:
            parent.register_module(name, wrapper)
