"""The classes that a gathered parameter takes on, so that no edit is lost and no read crashes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from zpp_optim._torch_internals import without_subclasses

_NEEDING_NO_VALUES = {
    *("__get__", "__set__", "__hash__", "requires_grad_", "untyped_storage", "data_ptr"),
    *("dim", "size", "numel", "element_size", "is_floating_point", "__len__"),
}


class Whole(nn.Parameter):
    """A gathered parameter. An edit through `.data` bumps its version, so zpp notices the edit."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        vars(Tensor.__mro__[1])["data"].__set__(self, values)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Ignore `w.set_(w)`, which torch calls when PEFT parametrizes a weight in each forward."""
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)


class Freed(Whole):
    """A gathered parameter whose storage FSDP2 has freed. Reads raise, where torch might crash."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if func.__name__ not in _NEEDING_NO_VALUES or attribute in ("T", "mT", "H", "mH"):
            raise RuntimeError(
                "this parameter was gathered for a forward, and has been freed. In stage 3, keep a "
                "clone() of a weight that you need later, and take parameters from the model anew "
                "after each backward; or choose Config(stage=2)"
            )
        with without_subclasses():
            return func(*args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gathered parameter that zpp has freed>"
