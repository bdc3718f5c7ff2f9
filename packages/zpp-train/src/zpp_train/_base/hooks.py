"""Hooks that do not keep their owner alive, and hooks that the compiler leaves alone."""

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Hook = TypeVar("Hook", bound=Callable[..., object])


def never_compiled(hook: Hook) -> Hook:
    """Keep `hook` out of `torch.compile`, which breaks its graph around the call."""
    reason = "zpp gathers and frees weights here; compile without fullgraph, or choose stage 2"
    wrapped: Hook = torch.compiler.disable(hook, reason=reason)
    return wrapped


def weakly(method: Callable[..., None], *arguments: object) -> Callable[[Tensor], None]:
    """A hook that calls `method(*arguments, tensor)` for as long as the method's object lives.

    A tensor holds its hooks in C++, where Python's garbage collector cannot see a cycle.
    """
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor) -> None:
        if (alive := reference()) is not None:
            alive(*arguments, tensor)

    return hook
