"""Summing messages over a group. zpp-quant's `Encoding` says how their values are written."""

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._transfer import Meter, Transfer, others
from zpp_quant._wire import Encoding as Encoding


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
            encoding.read(message, total, self._dtype, add=True)
        self._incoming.clear()


def always_rotates(name: str, format: str, block_size: int = 128) -> bool:
    """Raises, naming the setting, unless `format` is one of zpp-quant's or "exact"."""
    if format == "exact":
        return False
    encoding = Encoding(format, block_size)
    encoding.check(name)
    return encoding.rotates
