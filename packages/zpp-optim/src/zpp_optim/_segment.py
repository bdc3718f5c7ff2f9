"""Parameters of one dtype, laid end to end and shared out over a group in buckets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_core import Bucket, Partition, Piece, Topology
from zpp_optim._monitor import adopt

# Waits for a collective, and copies the received data to its destination.
Finish = Callable[[], None]


class Segment:
    """The masters and gradients of `parameters`, sharded with one `Partition` node for each rank.

    Attributes:
        buckets: the keys of the parameters in each bucket.
    """

    def __init__(
        self, parameters: Mapping[int, Tensor], group: dist.ProcessGroup, bucket_elements: int
    ) -> None:
        self._group, self._keys = group, list(parameters)
        self._parameters = list(parameters.values())
        topology = Topology(group.size(), 1, group.rank())
        shapes = [parameter.shape for parameter in self._parameters]
        partition = Partition(shapes, topology, block_size=1, bucket_elements=bucket_elements)
        self._buckets = partition.buckets
        self.buckets = [{self._keys[t] for t in bucket.tensors} for bucket in self._buckets]
        self._pieces: dict[int, list[tuple[int, Piece]]] = {key: [] for key in parameters}
        for number, bucket in enumerate(self._buckets):
            for piece in bucket.pieces:
                self._pieces[self._keys[piece.tensor]].append((number, piece))
        self._masters = self._parameters[0].new_zeros(partition.row_size, dtype=torch.float32)
        self._gradients = torch.zeros_like(self._masters)
        self._staged: dict[int, Tensor] = {}
        self.masters, self.gradients = self._views(self._masters), self._views(self._gradients)
        for key, parameter in parameters.items():
            for piece in self.owned(key):
                self._masters[piece.in_row] = parameter.detach().reshape(-1)[piece.in_shard]

    def owned(self, key: int) -> list[Piece]:
        return [piece for _, piece in self._pieces[key] if piece.node == self._group.rank()]

    def adopt(self, key: int, parameter: Tensor) -> None:
        for piece in self.owned(key):
            adopt(self._masters[piece.in_row], parameter.detach().reshape(-1)[piece.in_shard])

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    def stage(self, key: int, gradient: Tensor) -> None:
        """Add this rank's gradient of a parameter to the buckets in which it will leave."""
        flat = gradient.to_dense().reshape(-1)
        for number, piece in self._pieces[key]:
            if number not in self._staged:
                self._staged[number] = self._rows(number).zero_()
            _part(self._staged[number], self._buckets[number], piece).add_(flat[piece.in_shard])

    def send_gradients(self, number: int) -> Finish:
        """Send a bucket's gradients in their own dtype. Their owners take the mean in fp32."""
        outgoing = self._staged.pop(number, None)
        outgoing = self._rows(number).zero_() if outgoing is None else outgoing
        incoming = torch.empty_like(outgoing)
        work = dist.all_to_all_single(incoming, outgoing, group=self._group, async_op=True)

        def finish() -> None:
            work.wait()
            total = self._gradients[self._buckets[number].in_row]
            total.add_(incoming.sum(0, dtype=torch.float32), alpha=1 / len(incoming))

        return finish

    def send_weights(self, number: int) -> Finish:
        bucket, rows = self._buckets[number], self._rows(number)
        mine = self._masters[bucket.in_row].to(rows.dtype)
        work = dist.all_gather(list(rows), mine, group=self._group, async_op=True)

        def finish() -> None:
            work.wait()
            for piece in bucket.pieces:
                with flat_view(self._parameters[piece.tensor]) as weights:
                    weights[piece.in_shard] = _part(rows, bucket, piece)

        return finish

    def clear(self) -> None:
        self._staged.clear()
        self._gradients.zero_()

    def _rows(self, number: int) -> Tensor:
        return self._parameters[0].new_empty(self._group.size(), self._buckets[number].chunk_size)

    def _views(self, row: Tensor) -> dict[int, Tensor]:
        """What a rank owns of one parameter is contiguous in its row."""
        owned = {key: self.owned(key) for key in self._keys}
        return {
            key: row.narrow(0, min((p.row_start for p in own), default=0), sum(p.size for p in own))
            for key, own in owned.items()
        }


@contextmanager
def flat_view(parameter: Tensor) -> Iterator[Tensor]:
    """A writable flat view of `parameter`. A non-contiguous one is copied, and written back."""
    dense = parameter.detach().contiguous()
    yield dense.view(-1)
    if not parameter.is_contiguous():
        parameter.detach().copy_(dense)


def _part(rows: Tensor, bucket: Bucket, piece: Piece) -> Tensor:
    return rows[piece.node].narrow(0, piece.row_start - bucket.row_start, piece.size)
