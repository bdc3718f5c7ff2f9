"""Writing values into a message of bytes, and summing such messages over a group."""

import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._transfer import Meter, Transfer, others
from zpp_quant import QuantizedTensor, quantize

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class Encoding:
    """A format, or "exact", with the options of `zpp_quant.quantize`.

    A message is the values themselves, or else their codes, zeros up to a multiple of four bytes,
    and their scales.
    """

    format: str = "exact"
    block_size: int = 128
    rotate: bool | None = None
    rounding: str = "nearest"
    seed: int | None = None

    @property
    def is_exact(self) -> bool:
        return self.format == "exact"

    @property
    def rotates(self) -> bool:
        return self.rotate or always_rotates("format", self.format)

    def for_stream(self, stream: int) -> "Encoding":
        """Each stream has its own signs and noise, so that summed errors do not line up."""
        # With no seed, noise is drawn afresh anyway.
        if not (self.rotates if self.rounding == "nearest" else self.seed is not None):
            return self
        seed = ((self.seed or 0) * _ODD_MULTIPLIER + stream + 1) % (1 << 64)
        return Encoding(self.format, self.block_size, self.rotate, self.rounding, seed)

    def code_bytes(self, size: int) -> int:
        return -(-size * _bits(self.format) // 8)

    def message_bytes(self, size: int, dtype: torch.dtype) -> int:
        if self.is_exact:
            return size * dtype.itemsize
        return -(-self.code_bytes(size) // 4) * 4 + 4 * -(-size // self.block_size)

    def parts(self, messages: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The codes and scales of one message, or of each row of several."""
        codes = self.code_bytes(size)
        return messages[..., :codes], messages[..., codes + -codes % 4 :].view(torch.float32)

    def quantized(self, codes: Tensor, scales: Tensor, size: int) -> QuantizedTensor:
        return QuantizedTensor(
            codes,
            scales,
            format=self.format,
            shape=(*codes.shape[:-1], size),
            block_size=self.block_size,
            rotate=self.rotate,
            seed=(self.seed or 0) if self.rotates else 0,
        )

    def encode(self, values: Tensor, codes: Tensor, scales: Tensor) -> None:
        quantize(values, **vars(self), out=self.quantized(codes, scales, values.numel()))

    def write(self, message: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        if self.is_exact:
            message.view(dtype).copy_(values)
            return
        codes, scales = self.parts(message, values.numel())
        if gap := -codes.numel() % 4:
            message[len(codes) : len(codes) + gap].zero_()
        self.encode(values, codes, scales)

    def add(self, message: Tensor, total: Tensor, dtype: torch.dtype) -> None:
        if self.is_exact:
            total.add_(message.view(dtype))
        else:
            self.quantized(*self.parts(message, total.numel()), total.numel()).add_to(total)


class Scatter:
    """Sends row r of `rows` to rank r, where `add_to` sums what has come, in rank order.

    Exact rows travel as `dtype`. Each message has a stream of its own.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        rows: Tensor,
        encoding: Encoding,
        dtype: torch.dtype,
        allocate: Allocate,
        meter: Meter,
    ) -> None:
        rank, size, peers = group.rank(), group.size(), others(group)
        shape = len(peers), encoding.message_bytes(rows.shape[1], dtype)
        outgoing, incoming = (allocate(shape, torch.uint8).unbind() for _ in range(2))
        for message, peer in zip(outgoing, peers, strict=True):
            encoding.for_stream(rank * size + peer).write(message, rows[peer], dtype)
        self.transfer = Transfer(group, outgoing, incoming, meter, "gradient")
        encodings = (encoding.for_stream(peer * size + rank) for peer in peers)
        self._incoming, self._dtype = list(zip(encodings, incoming, strict=True)), dtype

    def add_to(self, total: Tensor) -> None:
        self.transfer.wait()
        for encoding, message in self._incoming:
            encoding.add(message, total, self._dtype)
        self._incoming.clear()


def always_rotates(name: str, format: str, block_size: int = 128) -> bool:
    """Raises, naming the setting, unless `format` is one of zpp-quant's or "exact"."""
    if format == "exact":
        return False
    is_hashable = isinstance(format, str) and type(block_size) is int
    try:
        return (_sample if is_hashable else _sample.__wrapped__)(format, block_size).rotate
    except ValueError as error:
        raise ValueError(f"{name} is {format!r}, which is not exact, and {error}") from None


@functools.cache
def _sample(format: str, block_size: int) -> QuantizedTensor:
    return QuantizedTensor.empty((8,), format, block_size, device="meta")


@functools.cache
def _bits(format: str) -> int:
    return len(_sample(format, 128).codes)
