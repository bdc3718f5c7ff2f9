"""The tensor that stands for a frozen layer's weight, and is decoded only when it is used.

A product with it keeps the codes for backward. A lookup decodes only its rows, and an index only
its experts. Any other function gets a decoded copy, which autograd may keep.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zpp_quant._frozen_product import Product, View, check_gathered, multiply
from zpp_quant._torch_internals import (
    as_plain_tensors,
    grouped_mm,
    tensor_without_data,
    tree_map_only,
)

READ_ONLY = (
    "this weight is held as codes, and a change to it would be lost; merge or edit after "
    "zpp_quant.dequantize_frozen, or in a plain model that has loaded zpp_train.full_state_dict"
)
_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "stride", "is_contiguous"),
    *("dtype", "element_size", "is_floating_point", "is_complex", "is_quantized"),
    *("device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_nested"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "_base"),
}
_ASSIGNMENTS = {
    *("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__ipow__"),
    *("__idiv__", "__itruediv__", "__ifloordiv__", "__imod__"),
}
# Grouped products need rows of whole 16 bytes.
_RANK_MULTIPLE = 8


class FrozenWeight(Tensor):
    """A weight that is held as codes. The product of two `factors`, if given, is added to it.

    That is how a LoRA adapter is added to experts.
    """

    _parts: tuple[Tensor, Tensor]
    _view: View
    _factors: tuple[Tensor, ...]

    @staticmethod
    def __new__(
        cls: type["FrozenWeight"],
        parts: tuple[Tensor, Tensor],
        view: View,
        factors: Iterable[Tensor] = (),
    ) -> "FrozenWeight":
        weight = tensor_without_data(cls, torch.Size(view.shape), view.dtype, parts[0].device)
        weight._parts, weight._view, weight._factors = parts, view, tuple(factors)
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a frozen {self._view.storage.format} weight of shape {self._view.shape}>"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _METADATA:
            with as_plain_tensors():
                return function(*args, **kwargs)
        stays_frozen = name == "requires_grad_" and [*args[1:], *kwargs.values()] == [False]
        if name in ("data", "detach") or stays_frozen:
            return FrozenWeight(args[0]._parts, args[0]._view, map(Tensor.detach, args[0]._factors))
        target = args[0] if args else next(iter(kwargs.values()), None)
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if (is_in_place and isinstance(target, cls)) or isinstance(kwargs.get("out"), cls):
            raise RuntimeError(READ_ONLY)
        if function in _SHORTCUTS and (result := _SHORTCUTS[function](*args, **kwargs)) is not None:
            return result
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, _decoded, (args, kwargs))
        return function(*args, **(kwargs or {}))

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Allow only `w.set_(w)`, which `register_parametrization` calls."""
        if kwargs or [each is self for each in args] != [True]:
            raise RuntimeError(READ_ONLY)
        return self


def _decoded(weight: FrozenWeight) -> Tensor:
    values = weight._view.decode(*weight._parts)
    return values + weight._factors[0] @ weight._factors[1] if weight._factors else values


def _transposed(weight: FrozenWeight) -> FrozenWeight:
    factors = (factor.mT for factor in reversed(weight._factors))
    return FrozenWeight(weight._parts, weight._view.transposed(), factors)


def _is_stack(weight: object) -> bool:
    return isinstance(weight, FrozenWeight) and len(weight._view.shape) == 3


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor | None:
    if not isinstance(weight, FrozenWeight) or FrozenWeight in (type(x), type(bias)):
        return None
    if _is_stack(weight) and (bias is not None or x.dim() != (3 if offsets is None else 2)):
        return None
    apply: Callable[..., Tensor] = Product.apply
    result = apply(x, bias, offsets, weight._view, *weight._parts)
    if not weight._factors:
        return result
    left, right = weight._factors
    missing = -left.shape[-1] % _RANK_MULTIPLE
    left = functional.pad(left, (0, missing)).contiguous()
    right = functional.pad(right, (0, 0, 0, missing)).contiguous()
    return result + multiply(multiply(x, left, offsets), right, offsets)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, FrozenWeight) or _is_stack(weight):
        return None
    return _product(input, _transposed(weight), bias)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: object) -> Tensor | None:
    return None if options else _product(mat1, mat2, input)


def _matmul(*args: Tensor, **options: object) -> Tensor | None:
    return None if options or len(args) != 2 else _product(args[0], args[1])


def _grouped(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, *others: object, **options: object
) -> Tensor | None:
    is_plain = all(each is None for each in (*others, *options.values()))
    return _product(input, mat2, None, offs) if is_plain and _is_stack(mat2) else None


def _baddbmm(*args: Any, alpha: float = 1, **options: object) -> Tensor | None:
    """PEFT adds an adapter to experts by `baddbmm`. Keep the factors: backward would save a sum."""
    if options or [type(each) is FrozenWeight for each in args] != [True, False, False]:
        return None
    weight, left, right = args
    if weight._factors or weight.shape != (*left.shape[:2], right.shape[-1]):
        return None
    return FrozenWeight(weight._parts, weight._view, (left, right * alpha))


def _transpose(weight: FrozenWeight, *dims: object, **options: object) -> Tensor | None:
    is_within = set(dims) in ({-2, -1}, {1, 2}) and not options
    return _transposed(weight) if _is_stack(weight) and is_within else None


def _index(weight: FrozenWeight, index: object) -> Tensor | None:
    is_numbers = type(index) is Tensor and index.dtype in (torch.int32, torch.int64)
    if not _is_stack(weight) or not (type(index) is int or is_numbers):
        return None
    chosen: Any = index
    if is_numbers and chosen.dim():
        check_gathered(weight._parts[0])
        codes, scales, *factors = (each[chosen] for each in (*weight._parts, *weight._factors))
        return _decoded(FrozenWeight((codes, scales), weight._view, factors))
    expert = range(len(weight))[int(chosen)]
    view = replace(weight._view, expert=expert)
    return FrozenWeight(weight._parts, view, (factor[expert] for factor in weight._factors))


def _embedding(
    input: Tensor, weight: Tensor, max_norm: float | None = None, **_: object
) -> Tensor | None:
    """Decode only the rows looked up. The ignored options concern only the weight's gradient."""
    if not isinstance(weight, FrozenWeight) or max_norm is not None:
        return None
    if len((view := weight._view).storage.shape) != 2:
        return None
    check_gathered(weight._parts[0])
    return view.storage.decode(*weight._parts, view.dtype, lambda p: functional.embedding(input, p))


_SHORTCUTS: dict[object, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm), _matmul),
    grouped_mm: _grouped,
    torch.baddbmm: _baddbmm,
    Tensor.transpose: _transpose,
    Tensor.__getitem__: _index,
    functional.embedding: _embedding,
}
