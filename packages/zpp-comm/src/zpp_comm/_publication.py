"""Updated weights, on their way from the owner's masters to every node's copy.

Note [Differences]
A quantized message holds the difference between the masters and the copy, not the weights. Every
node, the owner too, adds the same decoded difference, so the copies stay bit-identical. What
rounding lost remains in the difference, and is sent with the next step.
"""

from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor

from zpp_comm._link import Link, wait
from zpp_core import Bucket, Partition
from zpp_quant import QuantizedTensor, quantize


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
        nodes = partition.topology.nodes

        def messages(bucket: Bucket) -> Tensor | QuantizedTensor | None:
            shape = (nodes, bucket.chunk_size)
            if format != "exact" and not bucket.exact:
                return QuantizedTensor.empty(shape, format, partition.block_size, device=device)
            # Small tensors travel in fp32, and other exact ones in the dtype of the copy.
            wire_dtype = torch.float32 if bucket.exact else dtype
            return None if nodes == 1 else torch.empty(shape, dtype=wire_dtype, device=device)

        self._buckets = [(bucket, messages(bucket)) for bucket in partition.buckets]
        self._left_out: Set[int] = set()
        sizes = [rows.shape[1] for _, rows in self._buckets if isinstance(rows, QuantizedTensor)]
        self._scratch = torch.empty(max(sizes, default=0), dtype=torch.float32, device=device)

    def leave_out(self, tensors: Set[int]) -> None:
        """These never change again, and have no copy."""
        self._left_out = tensors
        self._buckets = [pair for pair in self._buckets if not tensors >= set(pair[0].tensors)]

    def run(self, masters: Tensor, copies: Mapping[int, Tensor], changed: Sequence[bool]) -> None:
        """Bring the `changed` tensors of `copies` up to date with every node's row of masters."""
        in_flight = []
        for bucket, messages in self._buckets:
            if isinstance(messages, QuantizedTensor):
                difference = self._difference(bucket, masters, copies)
                quantize(difference, messages.format, messages.block_size, out=messages[self._node])
            elif messages is not None:
                messages[self._node] = masters[bucket.in_row]
            in_flight.append(
                None if messages is None else self._link.gather("weight_bytes", messages)
            )
        for (bucket, messages), pending in zip(self._buckets, in_flight, strict=True):
            wait(pending)
            rows = [masters[bucket.in_row]] if messages is None else list(messages)
            for piece in bucket.pieces:
                if changed[piece.tensor]:
                    start = piece.row_start - bucket.row_start
                    part = rows[piece.node][start : start + piece.size]
                    copy = copies[piece.tensor][piece.in_shard]
                    if isinstance(part, QuantizedTensor):
                        part.add_to(copy)
                    else:
                        copy.copy_(part)

    def _difference(self, bucket: Bucket, masters: Tensor, copies: Mapping[int, Tensor]) -> Tensor:
        # The masters' padding is zero, so it has no say in any scale.
        difference = self._scratch[: bucket.chunk_size].copy_(masters[bucket.in_row])
        for piece in bucket.pieces:
            if piece.node == self._node:
                part = difference.narrow(0, piece.row_start - bucket.row_start, piece.size)
                if piece.tensor in self._left_out:
                    part.zero_()
                else:
                    part.sub_(copies[piece.tensor][piece.in_shard])
        return difference
