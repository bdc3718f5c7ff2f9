"""Hooks on tensors that do not keep their owner alive."""

import weakref
from collections.abc import Callable

from torch import Tensor


def weakly(method: Callable[..., None], *arguments: object) -> Callable[[Tensor], None]:
    """A hook that calls `method(*arguments, tensor)` for as long as the method's object lives.

    A tensor holds its hooks in C++, where Python's garbage collector cannot see a cycle.
    """
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor) -> None:
        if (alive := reference()) is not None:
            alive(*arguments, tensor)

    return hook
