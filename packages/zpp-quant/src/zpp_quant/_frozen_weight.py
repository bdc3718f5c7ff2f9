"""The tensor that stands for a frozen layer's weight, and is decoded only when it is used.

A product with it keeps the codes for backward and decodes them again there. A lookup decodes only
its rows. Any other function gets a decoded copy, which autograd may keep.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zpp_quant._checks import VALUE_DTYPES
from zpp_quant._scheme import Scheme
from zpp_quant._tensor import QuantizedTensor
from zpp_quant._torch_internals import as_plain_tensors, tensor_without_data, tree_map_only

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


class FrozenWeight(Tensor):
    _parts: tuple[Tensor, Tensor]
    _layout: "_Layout"

    @staticmethod
    def __new__(
        cls: type["FrozenWeight"],
        codes: Tensor,
        scales: Tensor,
        scheme: Scheme,
        shape: torch.Size,
        dtype: torch.dtype,
    ) -> "FrozenWeight":
        weight = tensor_without_data(cls, shape, dtype, codes.device)
        weight._parts, weight._layout = (codes, scales), _Layout(scheme, shape[1], dtype)
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a frozen {self._layout.scheme.format} weight of shape {tuple(self.shape)}>"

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
            return args[0]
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
        args, kwargs = tree_map_only(cls, lambda w: w._layout.decode(*w._parts), (args, kwargs))
        return function(*args, **(kwargs or {}))


class _Layout:
    def __init__(self, scheme: Scheme, columns: int, dtype: torch.dtype) -> None:
        self.scheme, self.columns, self.dtype = scheme, columns, dtype

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        if hasattr(codes, "placements"):
            raise RuntimeError(
                "this frozen weight is sharded; it can be read only while its unit's forward runs"
            )
        rounded = QuantizedTensor(
            codes,
            scales.view(torch.float32),
            format=self.scheme.format,
            shape=(*codes.shape[:-1], self.columns),
            block_size=self.scheme.block_size,
        )
        is_native = self.dtype in VALUE_DTYPES
        return rounded.dequantize(self.dtype if is_native else torch.float32).to(self.dtype)


class _Product(torch.autograd.Function):
    """`x @ weight + bias`, or with the weight `transposed`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        codes: Tensor,
        scales: Tensor,
        layout: _Layout,
        transposed: bool,
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.layout, ctx.transposed = layout, transposed
        weight = layout.decode(codes, scales)
        # Not a view of the flat product, which a caller could then not change in place.
        return functional.linear(x, weight if transposed else weight.t(), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = None
        if ctx.needs_input_grad[0]:
            weight = ctx.layout.decode(*ctx.saved_tensors).to(gradient.dtype)  # under autocast
            of_x = gradient @ (weight if ctx.transposed else weight.t())
        # Autograd sums the bias's gradient down to its shape.
        return of_x, gradient if ctx.needs_input_grad[1] else None, None, None, None, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
    if not isinstance(weight, FrozenWeight) or FrozenWeight in (type(x), type(bias)):
        return None
    apply: Callable[..., Tensor] = _Product.apply
    return apply(x, bias, *weight._parts, weight._layout, transposed)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight, bias, transposed=True)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: object) -> Tensor | None:
    return None if options else _product(mat1, mat2, input, transposed=False)


def _embedding(
    input: Tensor, weight: Tensor, max_norm: float | None = None, **_: object
) -> Tensor | None:
    """The other options concern only the weight's gradient."""
    if not isinstance(weight, FrozenWeight) or max_norm is not None:
        return None
    if hasattr(weight._parts[0], "placements"):
        return None
    return weight._layout.decode(*(functional.embedding(input, part) for part in weight._parts))


_SHORTCUTS: dict[object, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.embedding: _embedding,
}
