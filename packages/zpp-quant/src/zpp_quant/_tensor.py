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

    Args:
        codes: the packed codes of each row, as contiguous uint8.
        scales: the scales of each row, as contiguous fp32.
        shape: the shape of the decoded tensor.
        format: the name of a format, such as "int4".
        block_size: the number of values that share a scale, a power of two from 32 to 4096.
        dtype: the dtype to decode to by default.
        rotate: whether the codes are of rotated values. By default only the rot formats' are.
        seed: the seed of the rotation's signs.

    Raises:
        TypeError: `codes`, `scales` or `dtype` is of the wrong kind or dtype.
        ValueError: an option is invalid, or `codes` or `scales` does not fit `shape`.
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
        """Allocate codes and scales, for use as `out=`.

        Args:
            shape: the shape of the decoded tensor.
            format: the name of a format, such as "int4".
            block_size: the number of values that share a scale, a power of two from 32 to 4096.
            dtype: the dtype to decode to by default.
            rotate: whether the codes are of rotated values. By default only the rot formats' are.
            seed: the seed of the rotation's signs.
            device: where to allocate, by default on torch's default device.

        Returns:
            A tensor whose codes and scales are uninitialized.

        Raises:
            TypeError: `dtype` is not fp32, bf16 or fp16.
            ValueError: the shape or an option is invalid.
        """
        scheme, shape = _checked(format, shape, dtype, block_size, rotate, seed)
        return uninitialized(scheme, shape, dtype, device)

    @property
    def codes(self) -> Tensor:
        """The packed codes of each row, as uint8."""
        return self._codes

    @property
    def scales(self) -> Tensor:
        """The fp32 scale of each block of each row."""
        return self._scales

    @property
    def shape(self) -> torch.Size:
        """The shape of the decoded tensor."""
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `dequantize` returns by default."""
        return self._own_dtype if self._base is None else self._base._own_dtype

    @property
    def device(self) -> torch.device:
        """The device of the codes and scales."""
        return self._codes.device

    @property
    def format(self) -> str:
        """The name of the codes' format."""
        return self._scheme.format

    @property
    def block_size(self) -> int:
        """The number of values that share a scale."""
        return self._scheme.block_size

    @property
    def rotate(self) -> bool:
        """Whether the values were rotated before they were rounded."""
        return self._scheme.rotate

    @property
    def seed(self) -> int:
        """The seed of the rotation's signs; 0 if there is no rotation."""
        return self._scheme.seed

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and scales together."""
        return self._codes.numel() + 4 * self._scales.numel()

    def dequantize(
        self,
        dtype: torch.dtype | None = None,
        *,
        rows: Rows | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Decode the values.

        Args:
            dtype: fp32, bf16 or fp16. By default it is that of `out`, or else the original one.
            rows: an index of dimension 0. The result is then that of `dequantize()[rows]`, at the
                cost of those rows alone.
            out: a contiguous tensor to overwrite, with the result's shape and device.

        Returns:
            `out`, or else a new tensor.

        Raises:
            TypeError: `dtype`, `rows` or `out` is of the wrong kind or dtype.
            ValueError: `out` does not fit, or requires grad.
            IndexError: this tensor cannot be indexed by `rows`.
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
        """Add the decoded values to `out` in one pass. The sum is taken in fp32.

        Args:
            out: a contiguous tensor of fp32, bf16 or fp16, with this shape and device.

        Returns:
            `out`.

        Raises:
            TypeError: `out` is of the wrong kind or dtype.
            ValueError: `out` does not fit, or requires grad.
        """
        return self._decode(out, add=True)

    def to(
        self, device: torch.device | str | int, *, non_blocking: bool = False
    ) -> QuantizedTensor:
        """As `torch.Tensor.to`, but only for a device. A dtype raises a TypeError."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; for another dtype, call dequantize(dtype)")
        codes, scales = (
            t.to(device, non_blocking=non_blocking) for t in (self._codes, self._scales)
        )
        return self if codes is self._codes else self._like(self._shape, codes, scales)

    def pack(self) -> Tensor:
        """Serialize this tensor, in a versioned form that later releases will read.

        Returns:
            A new flat uint8 tensor with the settings, the scales and the codes.
        """
        check_parts(self._scheme, self._shape, self._codes, self._scales)
        return _packing.pack(self._scheme, self._shape, self.dtype, self._codes, self._scales)

    @staticmethod
    def unpack(buffer: Tensor) -> QuantizedTensor:
        """Read what `pack` has written.

        Args:
            buffer: a flat uint8 tensor.

        Returns:
            The tensor. It shares the memory of `buffer` if that is aligned and contiguous.

        Raises:
            TypeError: `buffer` is not a uint8 tensor.
            ValueError: `buffer` has a damaged header or the wrong length, or is from a newer
                release.
        """
        # A view, so that it cannot get a seed that the buffer's header lacks.
        whole = _assemble(*_packing.unpack(buffer))
        return whole._view(whole.shape, whole.codes, whole.scales)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[QuantizedTensor, ...]:
        """As `torch.Tensor.split`, but any `dim` other than 0 raises a ValueError."""
        return self._slices(self._positions(dim).split(split_size))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[QuantizedTensor, ...]:
        """As `torch.Tensor.chunk`, but any `dim` other than 0 raises a ValueError."""
        return self._slices(self._positions(dim).chunk(chunks))

    @staticmethod
    def cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
        """Join along dimension 0. `torch.cat` does the same, except under `torch.compile`.

        Args:
            tensors: tensors with the same settings, dtype and device.
            dim: must name dimension 0.

        Returns:
            A new tensor with copies of their codes and scales.

        Raises:
            TypeError: one of them is not a `QuantizedTensor`.
            ValueError: there are none, their settings or shapes do not fit, or `dim` is another.
        """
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
        """Select along dimension 0.

        Args:
            rows: an integer, a slice, or a list or tensor of indices or of booleans.

        Returns:
            A view for an integer or a slice with no step, and otherwise a copy.

        Raises:
            TypeError: `rows` is another kind of index.
            IndexError: a row does not exist, or a one-dimensional tensor is rotated or is not
                sliced between blocks.
        """
        index, size, scheme = as_index(rows), self.__len__(), self._scheme
        if len(self._shape) == 1:
            start, stop = block_range(scheme, size, index)
            codes = self._codes[scheme.code_bytes(start) : scheme.code_bytes(stop)]
            scales = self._scales[scheme.blocks(start) : scheme.blocks(stop)]
            return self._view((stop - start,), codes, scales)
        if isinstance(index, Tensor) and index.ndim == 0:
            # Add a dimension, since torch would read a 0-d index on the host, and so wait for the
            # GPU.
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
        """Record how freshly written codes were made, since a stale seed would decode to noise."""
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
    """Build a tensor from parts that are known to fit. Checks would double the cost of a slice."""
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
