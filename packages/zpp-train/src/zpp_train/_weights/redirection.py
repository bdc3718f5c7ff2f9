"""Parameters that act, for a while, as other tensors, whoever holds a reference to them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from zpp_train._base.torch_internals import tree_map_only


@contextmanager
def redirected(targets: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Inside the block, operations on each key of `targets` act on its value instead.

    This swaps the keys' classes, since `torch.utils.swap_tensors` cannot swap a DTensor with a
    plain tensor.
    """
    classes = {holder: type(holder) for holder in targets}
    stand_ins = {kind: _redirecting(kind, targets) for kind in set(classes.values())}
    try:
        for holder, kind in classes.items():
            holder.__class__ = stand_ins[kind]
        yield
    finally:
        for holder, kind in classes.items():
            holder.__class__ = kind


def _redirecting(base: Any, targets: Mapping[Tensor, Tensor]) -> Any:
    class Gathered(base):  # type: ignore[misc]
        __slots__ = ()

        @classmethod
        def __torch_function__(
            cls, func: Any, _: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            args, kwargs = tree_map_only(Tensor, lambda t: targets.get(t, t), (args, kwargs or {}))
            return func(*args, **kwargs)

        def __deepcopy__(self, memo: Any) -> Tensor:
            return copy.deepcopy(targets[self], memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return targets[self].__reduce_ex__(protocol)

        def __repr__(self) -> str:
            return repr(targets[self])

    return Gathered
