"""Which parts of dimension 0 can be taken or joined without quantizing again.

With two or more dimensions, any rows can. With one, blocks run along dimension 0, so cuts must fall
between blocks.
"""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

import torch
from torch import Tensor

from zpp_quant._checks import check_dense
from zpp_quant._scheme import Scheme

Rows = SupportsIndex | slice | Sequence[int] | Tensor
_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)


def as_index(rows: Rows) -> int | slice | Tensor:
    """`rows` as something that indexes dimension 0 and no other."""
    if isinstance(rows, slice) or type(rows) is int:
        return rows
    if isinstance(rows, range | list) or getattr(rows, "ndim", 0) > 0:
        rows = torch.as_tensor(rows, dtype=None if len(rows) else torch.int64)  # type: ignore[arg-type]
    if isinstance(rows, Tensor):
        check_dense("rows", rows, _INDEX_DTYPES)
        if rows.dtype == torch.bool and rows.ndim != 1:
            raise IndexError(f"a mask of rows must have one dimension, not {rows.ndim}")
        return rows
    if isinstance(rows, bool) or not hasattr(type(rows), "__index__"):
        raise TypeError(
            "only dimension 0 of a QuantizedTensor can be indexed: by an integer, a slice, a list "
            f"or a tensor, not by a {type(rows).__name__}"
        )
    return operator.index(rows)  # type: ignore[arg-type]


def block_range(scheme: Scheme, size: int, index: int | slice | Tensor) -> tuple[int, int]:
    """The start and stop of a slice of a one-dimensional tensor."""
    start, stop, step = index.indices(size) if isinstance(index, slice) else (0, 0, 0)
    if step == 1 and stop <= start:
        return 0, 0
    if step == 1 and scheme.rotate and (start, stop) != (0, size):
        raise IndexError(
            "a rotated one-dimensional tensor cannot be sliced, because its signs depend on the "
            "position; quantize it with two dimensions"
        )
    if step != 1 or start % scheme.block_size:
        raise IndexError(
            "a one-dimensional tensor has no rows: it takes only a slice with no step that starts "
            f"at a multiple of its block size, {scheme.block_size}"
        )
    return start, stop


def check_joinable(scheme: Scheme, shapes: Sequence[tuple[int, ...]]) -> None:
    if any(len(shape) == 0 or shape[1:] != shapes[0][1:] for shape in shapes):
        raise ValueError(
            f"the shapes are {[tuple(shape) for shape in shapes]}; they must have a dimension 0 "
            "and differ in no other"
        )
    if len(shapes[0]) > 1:
        return
    sizes = [shape[0] for shape in shapes if shape[0]]
    if any(scheme.rotate or size % scheme.block_size for size in sizes[:-1]):
        raise ValueError(
            "one-dimensional tensors can be joined only if they are not rotated, and all but the "
            f"last are whole blocks of {scheme.block_size}"
        )
