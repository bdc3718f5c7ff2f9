"""Products with a frozen weight, which keep its codes for backward and decode them again there."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zpp_quant._frozen_storage import Storage
from zpp_quant._torch_internals import grouped_mm

# A matrix with more elements, such as an output layer, is decoded in parts of this size. A GPU
# needs larger parts to stay busy.
_DECODED_ELEMENTS_ON_CPU, _DECODED_ELEMENTS = 1 << 22, 1 << 27


@dataclass(frozen=True)
class View:
    """A view of a stored weight: all of it or one `expert`, and perhaps transposed."""

    storage: Storage
    dtype: torch.dtype
    expert: int | None = None
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, columns = self.storage.shape[self.expert is not None :]
        return (*leading, columns, rows) if self.is_transposed else (*leading, rows, columns)

    def transposed(self) -> "View":
        return replace(self, is_transposed=not self.is_transposed)

    def decode(self, codes: Tensor, scales: Tensor, rows: slice = slice(None)) -> Tensor:
        """`rows` are counted before the transpose."""
        check_gathered(codes)
        if self.expert is not None:
            codes, scales = codes[self.expert], scales[self.expert]
        values = self.storage.decode(codes, scales, self.dtype, lambda part: part[rows])
        return values.mT if self.is_transposed else values


def check_gathered(codes: Tensor) -> None:
    if hasattr(codes, "placements"):
        raise RuntimeError(
            "this frozen weight is sharded; it can be read only while its unit's forward runs"
        )


class Product(torch.autograd.Function):
    """`x @ weight + bias`. With `offsets`, each expert takes its own rows of `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        view: View,
        *parts: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(offsets, *parts)
        ctx.view = view
        # Detached, because autograd forbids in-place changes to a view that a custom function
        # returns.
        return _product(x, bias, offsets, view, *parts).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = None
        if ctx.needs_input_grad[0]:
            offsets, *parts = ctx.saved_tensors
            view = replace(ctx.view.transposed(), dtype=gradient.dtype)  # under autocast
            of_x = _product(gradient, None, offsets, view, *parts)
        # Autograd sums the bias's gradient down to its shape.
        return of_x, gradient if ctx.needs_input_grad[1] else None, None, None, None, None


def multiply(x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
    return x @ weight if offsets is None else grouped_mm(x.contiguous(), weight, offsets)


def _product(
    x: Tensor, bias: Tensor | None, offsets: Tensor | None, view: View, *parts: Tensor
) -> Tensor:
    codes, scales = parts
    if len(view.shape) == 3:
        return multiply(x, view.decode(codes, scales), offsets)
    rows, columns = view.storage.shape[-2:]
    step = max(1, (_DECODED_ELEMENTS_ON_CPU if x.is_cpu else _DECODED_ELEMENTS) // columns)
    # An `x` of the wrong shape also goes this way, to get torch's own error.
    if rows <= step or x.shape[-1] != view.shape[0]:
        return functional.linear(x, view.decode(codes, scales).mT, bias)
    result: Any = None
    for at in (slice(start, start + step) for start in range(0, rows, step)):
        if view.is_transposed:  # The stored rows are the outputs.
            part = x @ view.decode(codes, scales, at)
            result = part.new_empty(*x.shape[:-1], rows) if result is None else result
            result[..., at] = part
        else:
            part = x[..., at] @ view.decode(codes, scales, at)
            wide = torch.promote_types(part.dtype, torch.float32)
            result = part.to(wide) if result is None else result.add_(part)
    total: Tensor = result if bias is None else result.add_(bias)
    return total.to(part.dtype)
