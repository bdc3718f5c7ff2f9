"""Tensor classes for `.grad` that raise where clipping would silently go wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zpp_optim._torch_internals import without_subclasses

_FIX = (
    "clip with max_grad_norm, which Config and MixedPrecisionOptimizer both take, or after "
    "prepare() with optimizer.clip_grad_norm_(limit)"
)
_CLIPPING = {
    *("norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"),
    *("clamp", "clamp_", "clip", "clip_", "_foreach_clamp_min_"),
}
# torch.compile calls these on each parameter's `.grad`, so `Absent` must allow them.
_DESCRIBING = {
    *("__get__", "data_ptr", "dim", "element_size", "numel", "size", "untyped_storage"),
    *("stride", "storage_offset", "is_conj", "is_neg", "is_inference", "_is_view"),
}
# These return the same gradient in another form, so the result stays guarded. Reading `.data`
# arrives as `__get__`.
_CONVERTING = {"__get__", "detach", "float", "double", "to", "view", "reshape", "flatten", "cat"}


class Unfinished(Tensor):
    """A real gradient that is still scaled, or not yet averaged. Norms and clamping raise."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        cls.check(func.__name__)
        with without_subclasses():
            result = func(*args, **kwargs or {})
        if func.__name__ in _CONVERTING and type(result) is Tensor:
            result.__class__ = cls
        return result

    @staticmethod
    def check(name: str) -> None:
        if name in _CLIPPING:
            raise RuntimeError(
                f"until step(), .grad is multiplied by the loss scale or not yet averaged over the "
                f"ranks; {_FIX}"
            )

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, which `torch.load` accepts."""
        return self.clone().detach().__reduce_ex__(protocol)


class Absent(Unfinished):
    """A placeholder for a gradient that zpp holds elsewhere, which raises when it is read.

    With None in `.grad`, clipping would silently do nothing.
    """

    @staticmethod
    def check(name: str) -> None:
        if name in ("requires_grad_", "zero_"):
            raise RuntimeError(
                "zpp keeps this gradient outside .grad, so it cannot be zeroed there; call "
                "zero_grad() without set_to_none=False"
            )
        if name not in _DESCRIBING:
            raise RuntimeError(
                f"zpp keeps this gradient outside .grad; {_FIX}. Discard gradients with "
                f"optimizer.zero_grad(). Remove any GradScaler: optimizer.backward scales the loss"
            )

    def __deepcopy__(self, memo: object) -> Any:
        return None

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that zpp holds>"


def absent_gradient(tensor: Tensor) -> Tensor:
    nan = torch.full((), torch.nan, dtype=tensor.dtype, device=tensor.device)
    absent = nan.expand(tensor.shape).data
    absent.__class__ = Absent
    return absent


def mark(gradient: Tensor | None) -> None:
    if type(gradient) is Tensor:
        gradient.__class__ = Unfinished


def take(parameter: Tensor) -> Tensor | None:
    """The real gradient in `.grad`, if there is one, as a plain tensor."""
    gradient = parameter.grad
    if type(gradient) is Unfinished:
        gradient.__class__ = Tensor  # type: ignore[assignment]
    return None if type(gradient) is Absent else gradient
