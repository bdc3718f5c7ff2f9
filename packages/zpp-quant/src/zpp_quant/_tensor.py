"""Codes and scales, and the way back to values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zpp_quant import _ops, _packing
from zpp_quant._checks import VALUE_DTYPES, check_buffer, check_dense, check_dtype, check_parts
from zpp_quant._native import allocate
from zpp_quant._rows import Rows, as_index, block_range, check_joinable
from zpp_quant._scheme import Scheme, always_rotates


class QuantizedTensor:
    """A tensor of `shape` and `dtype`, held as uint8 codes and one fp32 scale per block.

    Blocks run along the last dimension and never span two rows, so indexing, `chunk`, `split` and
    `cat` work along dimension 0. The constructor copies nothing: `codes` and `scales` may be
    views of a larger buffer.
    """

    __module__ = "zpp_quant"  # The name that pickles store.

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        *,
        format: str,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        block_size: int = 128,
        rotate: bool | None = None,
        seed: int = 0,
    ) -> None:
        scheme, shape = _checked(format, shape, dtype, block_size, rotate, seed)
        check_parts(scheme, shape, codes, scales)
        self._hold(scheme, shape, dtype, codes, scales)

    def _hold(
        self,
        scheme: Scheme,
        shape: Sequence[int],
        dtype: torch.dtype,
        codes: Tensor,
        scales: Tensor,
    ) -> None:
        self._own_scheme, self._shape, self._own_dtype = scheme, torch.Size(shape), dtype
        self._codes, self._scales = codes, scales
        # A slice shares its base's codes, so it must also follow when they get another seed.
        self._base: QuantizedTensor | None = None

    @staticmethod
    def empty(
        shape: Sequence[int],
        format: str,
        block_size: int = 128,
        *,
        dtype: torch.dtype = torch.float32,
        rotate: bool | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
    ) -> QuantizedTensor:
        """Uninitialized codes and scales, for use as `out=`."""
        scheme, shape = _checked(format, shape, dtype, block_size, rotate, seed)
        return uninitialized(scheme, shape, dtype, device)

    @property
    def codes(self) -> Tensor:
        return self._codes

    @property
    def scales(self) -> Tensor:
        return self._scales

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        return self._own_dtype if self._base is None else self._base._own_dtype

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def format(self) -> str:
        return self._scheme.format

    @property
    def block_size(self) -> int:
        return self._scheme.block_size

    @property
    def rotate(self) -> bool:
        return self._scheme.rotate

    @property
    def seed(self) -> int:
        """The seed of the rotation's signs; 0 if there is no rotation."""
        return self._scheme.seed

    @property
    def nbytes(self) -> int:
        return self._codes.numel() + 4 * self._scales.numel()

    def dequantize(
        self,
        dtype: torch.dtype | None = None,
        *,
        rows: Rows | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Decode into `out`, or into a new tensor of `dtype` (by default the original one).

        With `rows`, the result is that of `dequantize()[rows]`, at the cost of those rows alone.
        """
        if rows is not None:
            return self[rows].dequantize(dtype, out=out)
        if dtype is not None:
            check_dtype("dtype", dtype, VALUE_DTYPES)
        if out is None:
            out = allocate(self._shape, self.dtype if dtype is None else dtype, self.device)
        elif dtype is not None:
            check_dense("out", out, (dtype,))
        return self._decode(out, add=False)

    def add_to(self, out: Tensor) -> Tensor:
        """Add the decoded values to `out` in one pass. The sum is taken in fp32."""
        return self._decode(out, add=True)

    def to(
        self, device: torch.device | str | int, *, non_blocking: bool = False
    ) -> QuantizedTensor:
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; for another dtype, call dequantize(dtype)")
        codes, scales = (
            t.to(device, non_blocking=non_blocking) for t in (self._codes, self._scales)
        )
        return self if codes is self._codes else self._like(self._shape, codes, scales)

    def pack(self) -> Tensor:
        """Everything in one new uint8 tensor, in a versioned form that later releases will read."""
        check_parts(self._scheme, self._shape, self._codes, self._scales)
        return _packing.pack(self._scheme, self._shape, self.dtype, self._codes, self._scales)

    @staticmethod
    def unpack(buffer: Tensor) -> QuantizedTensor:
        """The inverse of `pack`. The result shares the memory of an aligned, contiguous buffer."""
        # A view, so that it cannot get a seed that the buffer's header lacks.
        whole = _assemble(*_packing.unpack(buffer))
        return whole._view(whole.shape, whole.codes, whole.scales)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[QuantizedTensor, ...]:
        return self._slices(self._positions(dim).split(split_size))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[QuantizedTensor, ...]:
        return self._slices(self._positions(dim).chunk(chunks))

    @staticmethod
    def cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
        """Join along dimension 0. `torch.cat` does the same, except under `torch.compile`."""
        if not tensors:
            raise ValueError("there are no tensors to join")
        first = tensors[0]
        for each in tensors:
            if not isinstance(each, QuantizedTensor):
                raise TypeError(f"a {type(each).__name__} cannot be joined to a QuantizedTensor")
            for name in ("format", "block_size", "rotate", "seed", "dtype", "device"):
                if getattr(each, name) != getattr(first, name):
                    raise ValueError(
                        f"one tensor has {name} {getattr(first, name)} and another "
                        f"{getattr(each, name)}; they must be the same"
                    )
        check_joinable(first._scheme, [each.shape for each in tensors])
        _check_dim(dim, len(first.shape))
        return first._like(
            (sum(each.shape[0] for each in tensors), *first.shape[1:]),
            torch.cat([each.codes for each in tensors]),
            torch.cat([each.scales for each in tensors]),
        )

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a QuantizedTensor with no dimensions has no rows")
        return self._shape[0]

    def __iter__(self) -> Iterator[QuantizedTensor]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Rows) -> QuantizedTensor:
        """An integer, or a slice with no step, gives a view. Other indices give a copy."""
        index, size, scheme = as_index(rows), self.__len__(), self._scheme
        if len(self._shape) == 1:
            start, stop = block_range(scheme, size, index)
            codes = self._codes[scheme.code_bytes(start) : scheme.code_bytes(stop)]
            scales = self._scales[scheme.blocks(start) : scheme.blocks(stop)]
            return self._view((stop - start,), codes, scales)
        if isinstance(index, Tensor) and index.ndim == 0:
            # As an index, its value would be read on the host.
            rows_of_one = self[index.unsqueeze(0)]
            return self._like(self._shape[1:], rows_of_one.codes[0], rows_of_one.scales[0])
        codes, scales = self._codes[index], self._scales[index]
        shape = (*codes.shape[:-1], self._shape[-1])
        if isinstance(index, Tensor):
            return self._like(shape, codes.contiguous(), scales.contiguous())
        if isinstance(index, slice) and index.step not in (None, 1):
            return self._like(shape, codes.clone().contiguous(), scales.clone().contiguous())
        return self._view(shape, codes, scales)

    def __repr__(self) -> str:
        rotation = f", rotate=True, seed={self.seed}" if self.rotate else ""
        return (
            f"QuantizedTensor(format={self.format!r}, shape={tuple(self._shape)}, "
            f"dtype={self.dtype}, block_size={self.block_size}{rotation}, device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Tensor]:
        """Pickles, too, hold the versioned form."""
        return {"packed": self.pack()}

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        self._hold(*_packing.unpack(state["packed"]))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.cat, torch.concat):
            return QuantizedTensor.cat(*args, **(kwargs or {}))
        if function is torch.chunk:
            return QuantizedTensor.chunk(*args, **(kwargs or {}))
        if function is torch.split:
            return QuantizedTensor.split(*args, **(kwargs or {}))
        raise TypeError(f"{function.__name__} does not take a QuantizedTensor; dequantize it first")

    @property
    def _scheme(self) -> Scheme:
        return self._own_scheme if self._base is None else self._base._own_scheme

    def _describe(self, scheme: Scheme, dtype: torch.dtype) -> None:
        """These belong to the codes, and change with them: a stale seed would decode to noise."""
        self._own_scheme, self._own_dtype = scheme, dtype

    def _decode(self, out: Tensor, *, add: bool) -> Tensor:
        check_buffer("out", out, VALUE_DTYPES, self._shape, self._codes.device)
        _ops.decode(self._scheme, out, self._codes, self._scales, add)
        return out

    def _like(self, shape: Sequence[int], codes: Tensor, scales: Tensor) -> QuantizedTensor:
        return _assemble(self._scheme, shape, self.dtype, codes, scales)

    def _view(self, shape: Sequence[int], codes: Tensor, scales: Tensor) -> QuantizedTensor:
        view = self._like(shape, codes, scales)
        view._base = self if self._base is None else self._base
        return view

    def _positions(self, dim: int) -> Tensor:
        """A stand-in for dimension 0, on which torch works out the sizes of parts."""
        _check_dim(dim, len(self._shape))
        return torch.empty(self.__len__(), 0, device="cpu")

    def _slices(self, parts: Sequence[Tensor]) -> tuple[QuantizedTensor, ...]:
        slices, start = [], 0
        for part in parts:
            slices.append(self[start : start + part.shape[0]])
            start += part.shape[0]
        return tuple(slices)


def uninitialized(
    scheme: Scheme, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None
) -> QuantizedTensor:
    codes = allocate(scheme.codes_shape(shape), torch.uint8, device)
    scales = allocate(scheme.scales_shape(shape), torch.float32, device)
    return _assemble(scheme, shape, dtype, codes, scales)


def _assemble(
    scheme: Scheme, shape: Sequence[int], dtype: torch.dtype, codes: Tensor, scales: Tensor
) -> QuantizedTensor:
    """From parts that are known to fit. Checking them again would double the cost of a slice."""
    tensor = object.__new__(QuantizedTensor)
    tensor._hold(scheme, shape, dtype, codes, scales)
    return tensor


def _check_dim(dim: int, ndim: int) -> None:
    if dim not in (0, -ndim):
        raise ValueError(f"dim is {dim}; a QuantizedTensor is split and joined only along 0")


def _checked(
    format: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    block_size: int,
    rotate: bool | None,
    seed: int,
) -> tuple[Scheme, torch.Size]:
    check_dtype("dtype", dtype, VALUE_DTYPES)
    shape = torch.Size(shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"shape is {tuple(shape)}; no size may be negative")
    rotate = always_rotates(format) if rotate is None else rotate
    return Scheme(format, block_size, rotate, seed), shape
