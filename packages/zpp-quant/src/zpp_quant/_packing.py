"""The stored form: a header, scales and codes in one run of bytes. docs/formats.md defines it."""

import struct
import zlib

import torch
from torch import Tensor

from zpp_quant._checks import VALUE_DTYPES, check_dense, check_storage
from zpp_quant._scheme import Scheme

_MAGIC = b"ZPPQ"
_VERSION = 1
# Every version starts with the magic and the version.
_FIXED = struct.Struct("<4sHH16sQIBB2x")
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 16
# A length that no buffer can have, at which `_count` stops multiplying.
_TOO_MANY = 1 << 63


def pack(
    scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype, codes: Tensor, scales: Tensor
) -> Tensor:
    header = _FIXED.pack(
        _MAGIC,
        _VERSION,
        len(shape),
        scheme.format.encode("ascii"),
        scheme.seed,
        scheme.block_size,
        VALUE_DTYPES.index(dtype),
        scheme.rotate,
    ) + struct.pack(f"<{len(shape)}Q", *shape)
    header = header.ljust(_header_bytes(len(shape)) - _CHECKSUM.size, b"\0")
    header += _CHECKSUM.pack(zlib.crc32(header))
    scale_bytes = scales.detach().as_strided((scales.numel(),), (1,)).view(torch.uint8)
    gap = codes.new_zeros(-scales.nbytes % _ALIGNMENT)
    return torch.cat((codes.new_tensor(list(header)), scale_bytes, gap, codes.view(-1)))


def unpack(buffer: Tensor) -> tuple[Scheme, tuple[int, ...], torch.dtype, Tensor, Tensor]:
    check_dense("buffer", buffer, (torch.uint8,))
    check_storage("buffer", buffer)
    if buffer.is_meta:
        raise ValueError("buffer is on the meta device, so its header cannot be read")
    if buffer.ndim != 1:
        raise ValueError(f"buffer has shape {tuple(buffer.shape)}; it must have one dimension")
    scheme, shape, dtype = _read_header(buffer)
    codes_shape, scales_shape = scheme.codes_shape(shape), scheme.scales_shape(shape)
    scales_start = _header_bytes(len(shape))
    scales_stop = scales_start + 4 * _count(scales_shape)
    codes_start = scales_stop + -scales_stop % _ALIGNMENT
    size = codes_start + _count(codes_shape)
    _check_length(buffer, size)
    if len(buffer) > size:
        raise ValueError(f"the buffer has {len(buffer) - size} bytes after the packed tensor's end")
    if not buffer.is_contiguous() or buffer.data_ptr() % 4 or buffer.storage_offset() % 4:
        buffer = buffer.clone(memory_format=torch.contiguous_format)
    try:
        # The shape may overflow torch's sizes, even where the smaller shape of its codes does not.
        torch.empty(shape, device="meta")
        scales = buffer[scales_start:scales_stop].view(torch.float32).view(scales_shape)
        return scheme, shape, dtype, buffer[codes_start:].view(codes_shape), scales
    # With one size of 0, a shape of other huge sizes passes the check of the length.
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError("the buffer's header is damaged: no tensor can have its shape") from error


def _count(shape: tuple[int, ...]) -> int:
    """The elements, up to `_TOO_MANY`. The exact product of many huge sizes takes seconds."""
    count = 1
    for size in shape:
        count = min(count * size, _TOO_MANY)
    return count


def _read_header(buffer: Tensor) -> tuple[Scheme, tuple[int, ...], torch.dtype]:
    start = bytes(buffer[: _FIXED.size].tolist())
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise ValueError("the buffer is not a packed QuantizedTensor: it does not start with ZPPQ")
    _check_length(buffer, _FIXED.size)
    _, version, ndim, format, seed, block_size, dtype, rotate = _FIXED.unpack(start)
    if version != _VERSION:
        raise ValueError(
            f"the buffer has format version {version}, and this zpp-quant reads version "
            f"{_VERSION}: it is damaged, or from a newer release"
        )
    _check_length(buffer, _header_bytes(ndim))
    header = bytes(buffer[: _header_bytes(ndim)].tolist())
    if _CHECKSUM.pack(zlib.crc32(header[: -_CHECKSUM.size])) != header[-_CHECKSUM.size :]:
        raise ValueError("the buffer's header is damaged: its checksum does not match")
    try:
        scheme = Scheme(format.rstrip(b"\0").decode("ascii"), block_size, bool(rotate), seed)
        return scheme, struct.unpack_from(f"<{ndim}Q", header, _FIXED.size), VALUE_DTYPES[dtype]
    except (ValueError, IndexError) as error:
        raise ValueError(f"the buffer may be from a newer release of zpp-quant: {error}") from error


def _header_bytes(ndim: int) -> int:
    size = _FIXED.size + 8 * ndim + _CHECKSUM.size
    return size + -size % _ALIGNMENT


def _check_length(buffer: Tensor, needed: int) -> None:
    if len(buffer) < needed:
        amount = needed if needed < _TOO_MANY else "more than any buffer has"
        raise ValueError(f"the buffer is cut short: it has {len(buffer)} bytes, and needs {amount}")
