"""Updated weights, on their way from the owner's masters to every node's copy.

Note [Differences]
A quantized message holds the difference between the masters and the copy, not the weights. Every
node, the owner too, adds the same decoded difference, so the copies stay bit-identical. What
rounding lost remains in the difference, and is sent with the next step.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from zpp_comm._link import Link, wait
from zpp_comm._wire import ExactWire, QuantizedWire, wires_for
from zpp_core import Bucket, Partition


class Publication:
    def __init__(
        self,
        partition: Partition,
        link: Link,
        format: str,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._partition = partition
        self._link = link
        self._node = partition.topology.node
        self._wires = wires_for(partition, format, dtype, rotate=False)
        nodes = partition.topology.nodes
        self._messages = [
            None
            if nodes == 1 and isinstance(wire, ExactWire)
            else torch.empty(nodes, wire.nbytes, dtype=torch.uint8, device=device)
            for wire in self._wires
        ]
        largest = max((w.size for w in self._wires if isinstance(w, QuantizedWire)), default=0)
        self._scratch = torch.empty(largest, dtype=torch.float32, device=device)

    def run(self, masters: Tensor, copies: Mapping[int, Tensor], changed: Sequence[bool]) -> None:
        """Bring the `changed` tensors of `copies` up to date with every node's row of masters."""
        buckets = list(zip(self._partition.buckets, self._wires, self._messages, strict=True))
        in_flight = []
        for bucket, wire, messages in buckets:
            work = None
            if messages is not None:
                values = masters[bucket.in_row]
                if isinstance(wire, QuantizedWire):
                    values = self._difference(bucket, masters, copies)
                wire.write(messages[self._node], values)
                work = self._link.gather("weight_bytes", messages)
            in_flight.append(work)
        for (bucket, wire, messages), work in zip(buckets, in_flight, strict=True):
            wait(work)
            for piece in bucket.pieces:
                if not changed[piece.tensor]:
                    continue
                copy, start = (
                    copies[piece.tensor][piece.in_shard],
                    piece.row_start - bucket.row_start,
                )
                if messages is None:
                    copy.copy_(masters[piece.in_row])
                elif isinstance(wire, QuantizedWire):
                    wire.add_to(copy, messages[piece.node], start=start)
                else:
                    copy.copy_(wire.values(messages[piece.node]).narrow(0, start, piece.size))

    def _difference(self, bucket: Bucket, masters: Tensor, copies: Mapping[int, Tensor]) -> Tensor:
        # The masters' padding is zero, so it has no say in any scale.
        difference = self._scratch[: bucket.chunk_size].copy_(masters[bucket.in_row])
        for piece in bucket.pieces:
            if piece.node == self._node:
                part = difference.narrow(0, piece.row_start - bucket.row_start, piece.size)
                part.sub_(copies[piece.tensor][piece.in_shard])
        return difference
