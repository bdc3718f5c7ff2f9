"""Updated weights, on their way from the owner's masters to every node's copy.

Note [Differences]
A quantized message holds the difference between the masters and the copy, not the weights. Every
node, the owner too, adds the same decoded difference, so the copies stay bit-identical. What
rounding lost remains in the difference, and is sent with the next step.
"""

from collections import deque
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor

from zpp_comm._link import BUCKETS_IN_FLIGHT, Link, Pending, wait
from zpp_core import Bucket, Partition
from zpp_quant import QuantizedTensor, quantize

# A row for each node.
_Messages = Tensor | QuantizedTensor


class Publication:
    """Messages are on `device`. Masters and copies may be there or on the host."""

    def __init__(
        self,
        partition: Partition,
        link: Link,
        format: str,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._partition, self._link = partition, link
        self._format, self._dtype, self._device = format, dtype, device
        self._node, self._nodes = partition.topology.node, partition.topology.nodes
        self._buckets = list(partition.buckets)
        self._left_out: Set[int] = set()

    def leave_out(self, tensors: Set[int]) -> None:
        """These never change again, and have no copy."""
        self._left_out = tensors
        self._buckets = [bucket for bucket in self._buckets if not tensors >= set(bucket.tensors)]

    def run(self, masters: Tensor, copies: Mapping[int, Tensor], changed: Sequence[bool]) -> None:
        """Bring the `changed` tensors of `copies` up to date with every node's row of masters."""
        in_flight: deque[tuple[Bucket, _Messages, Pending]] = deque()
        for bucket in self._buckets:
            messages = self._write(bucket, masters[bucket.in_row], copies)
            in_flight.append((bucket, messages, self._link.gather("weight_bytes", messages)))
            if len(in_flight) == BUCKETS_IN_FLIGHT:
                _read(*in_flight.popleft(), copies, changed)
        while in_flight:
            _read(*in_flight.popleft(), copies, changed)

    def _write(self, bucket: Bucket, masters: Tensor, copies: Mapping[int, Tensor]) -> _Messages:
        shape, block_size = (self._nodes, bucket.chunk_size), self._partition.block_size
        if self._format != "exact" and not bucket.exact:
            codes = QuantizedTensor.empty(shape, self._format, block_size, device=self._device)
            difference = self._difference(bucket, masters, copies)
            quantize(difference, self._format, block_size, out=codes[self._node])
            return codes
        if self._nodes == 1:
            return masters[None]
        # Small tensors travel in fp32, and other exact ones in the dtype of the copy.
        dtype = torch.float32 if bucket.exact else self._dtype
        values = torch.empty(shape, dtype=dtype, device=self._device)
        values[self._node].copy_(masters)
        return values

    def _difference(self, bucket: Bucket, masters: Tensor, copies: Mapping[int, Tensor]) -> Tensor:
        # The masters' padding is zero, so it has no say in any scale.
        difference = masters.to(self._device, copy=True)
        for piece in bucket.pieces:
            if piece.node == self._node:
                part = difference.narrow(0, piece.row_start - bucket.row_start, piece.size)
                if piece.tensor in self._left_out:
                    part.zero_()
                else:
                    part.sub_(copies[piece.tensor][piece.in_shard].to(self._device))
        return difference


def _read(
    bucket: Bucket,
    messages: _Messages,
    pending: Pending,
    copies: Mapping[int, Tensor],
    changed: Sequence[bool],
) -> None:
    wait(pending)
    rows = list(messages)
    for piece in bucket.pieces:
        if changed[piece.tensor]:
            start = piece.row_start - bucket.row_start
            part = rows[piece.node][start : start + piece.size]
            copy = copies[piece.tensor][piece.in_shard]
            if isinstance(part, QuantizedTensor):
                part.add_to(updated := copy.to(part.device))
                copy.copy_(updated)  # which does nothing if they are one tensor
            else:
                copy.copy_(part)
