"""One optimizer step of the `node` layout, as the network sees it."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._groups import Groups
from zpp_comm._messages import always_rotates
from zpp_comm._publication import Publication
from zpp_comm._reduction import Reduction
from zpp_comm._transfer import Meter
from zpp_comm._weight_messages import WeightMessages
from zpp_core import Partition, Piece, Traffic


class NodeExchange:
    """Averages gradients over nodes into fp32 masters' owners, and publishes their updates.

    Tensors are known by their index in `partition`. `track` each once. A step is then any number of
    `add_gradient` calls, `reduce`, an update of `masters` in place, `publish` and `clear`. All
    ranks need the same settings, and call `reduce`, `sum`, `publish` and `untrack` together.

    Args:
        partition: says which node owns which part of each tensor.
        groups: the process groups of the partition's topology.
        gradients: the format in which gradients are sent, or "exact".
        weights: the format in which weight differences are sent, or "exact".
        dtype: the dtype of the copies, which are the shards that the model computes with.
        offload: whether the masters stay in host memory, and on a single node their gradients too.

    Attributes:
        masters (list[Tensor]): the flat fp32 part of each tensor that this rank updates.
        defers (bool): while it is set, `publish` only sends, and a copy is out of date until its
            `receive`.

    Raises:
        ValueError: a format or `dtype` is invalid, or `groups` has another topology.
    """

    def __init__(
        self,
        partition: Partition,
        groups: Groups,
        *,
        gradients: str = "int4",
        weights: str = "int4",
        dtype: torch.dtype = torch.float32,
        offload: bool = False,
    ) -> None:
        always_rotates("gradients", gradients, partition.block_size)
        always_rotates("weights", weights, partition.block_size)
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype is {dtype}; it must be torch.float32, bfloat16 or float16")
        if partition.topology != groups.topology:
            raise ValueError(f"the partition has {partition.topology}, not {groups.topology}")
        self._partition = partition
        self._groups = groups
        self._dtype, self.defers = dtype, False
        self._meter = Meter()
        home = torch.device("cpu") if offload else groups.device
        # Gradients that will be sent stay where they can be quantized and sent from.
        gradient_home = home if groups.topology.nodes == 1 else groups.device
        self._reduction = Reduction(partition, groups, self._meter, gradients, gradient_home)
        self._row = torch.zeros(partition.row_size, dtype=torch.float32, device=home)
        self._owned: list[list[Piece]] = [[] for _ in partition.shapes]
        for bucket in partition.buckets:
            for piece in bucket.pieces:
                if piece.node == partition.topology.node:
                    self._owned[piece.tensor].append(piece)
        self._large = {t for b in partition.buckets if not b.exact for t in b.tensors}
        self.masters = self._split(self._row)
        self._gradients = self._split(self._reduction.own_row)
        self._copies: dict[int, Tensor] = {}
        messages = WeightMessages(
            partition, groups, self._meter, weights, dtype, self._row, self._copies
        )
        self._publication = Publication(partition, messages)
        self._is_publishing = False
        self._untracked: set[int] = set()
        self._used = [False] * len(partition.shapes)
        self._sent: Any = Counter()
        self._may_overlap = False

    @property
    def traffic(self) -> Traffic:
        """The bytes and waits of the step that has the latest `reduce`, and of the calls since."""
        return Traffic(**self._sent)

    @property
    def applied_steps(self) -> int:
        """The count of `publish` calls, which seeds the rotations. A resumed run sets it."""
        return self._reduction.applied_steps

    @applied_steps.setter
    def applied_steps(self, count: int) -> None:
        self._reduction.applied_steps = count

    @property
    def shares(self) -> tuple[float, ...]:
        """Each node's weight in the mean, by default its fraction of the ranks.

        All ranks set the same, between steps. Anything but one positive number for each node raises
        a ValueError.
        """
        return self._reduction.shares

    @shares.setter
    def shares(self, shares: Sequence[float]) -> None:
        nodes = self._partition.topology.nodes
        if len(shares) != nodes or not all(0 < share < math.inf for share in shares):
            raise ValueError(f"shares is {shares}; it must be {nodes} positive number(s)")
        self._reduction.shares = tuple(shares)

    def ranges(self, tensor: int) -> list[tuple[int, int]]:
        """Find where this rank's master lies in its tensor.

        Args:
            tensor: the tensor's index in the partition.

        Returns:
            The start and stop of each part of the master, in the whole flattened tensor.
        """
        first = self._partition.shards[tensor].start
        return [(first + p.in_shard.start, first + p.in_shard.stop) for p in self._owned[tensor]]

    def track(self, tensor: int, copy: Tensor, values: Tensor | None = None) -> None:
        """Keep this rank's shard of a tensor up to date from now on.

        Args:
            tensor: the tensor's index in the partition.
            copy: the shard, which `publish` changes in place.
            values: what the master starts from, by default `copy`.

        Raises:
            IndexError: the partition has no such tensor.
            ValueError: a size is not the shard's, or `copy` is strided or has the wrong dtype.
        """
        values = copy if values is None else values
        self._check_size(tensor, "copy", copy)
        self._check_size(tensor, "values", values)
        allowed = {self._dtype} if tensor in self._large else {self._dtype, torch.float32}
        if copy.dtype not in allowed or not copy.is_contiguous():
            raise ValueError(f"the copy of tensor {tensor} must be contiguous {self._dtype}")
        self._copies[tensor] = copy.detach().view(-1)
        for piece in self._owned[tensor]:
            self._row[piece.in_row] = values.detach().reshape(-1)[piece.in_shard]

    def untrack(self, tensors: Collection[int]) -> None:
        """Clear all gradients, and never update some tensors again.

        Args:
            tensors: their indices. A bucket that has no other tensors is no longer sent.
        """
        self.receive()
        if self._largest([self._reduction.has_begun])[0]:
            # Nodes may have sent different numbers of buckets, so all send the rest to pair them
            # up.
            self._reduction.finish([0] * len(self._reduction.flush()))
        self.clear()
        self._copies.update(dict.fromkeys(tensors, self._row[:0]))
        self._untracked.update(tensors)
        self._reduction.leave_out(self._untracked)
        self._publication.leave_out(self._untracked)

    def add_gradient(self, tensor: int, gradient: Tensor, *, used: bool = True) -> None:
        """Add to this node's gradient of a shard.

        Args:
            tensor: the tensor's index in the partition.
            gradient: the values to add, as many as the shard has.
            used: whether this rank used the tensor. One that no rank used is left alone.

        Raises:
            IndexError: the partition has no such tensor.
            ValueError: the size is not the shard's, or the tensor is no longer tracked.
        """
        self._check_size(tensor, "gradient", gradient)
        if tensor in self._untracked:
            raise ValueError(f"tensor {tensor} is no longer tracked, so it takes no gradient")
        self._used[tensor] |= used
        self._reduction.add(tensor, gradient.detach().reshape(-1))

    def begin_last_backward(self) -> None:
        """Let buckets leave as they fill, without waiting for `reduce`."""
        self._reduction.begin_last_backward()

    def end_last_backward(self) -> None:
        """Send what other nodes may have sent by now, so later collectives keep their order."""
        self._reduction.end_last_backward(may_be_stale=self._may_overlap)

    def reduce(self) -> list[Tensor | None]:
        """Average the gradients over the nodes.

        Returns:
            The gradient of each of `masters`, or None where no rank used the tensor.

        Raises:
            RuntimeError: `track` has not been called for every tensor.
        """
        count = len(self._used)
        if len(self._copies) < count:
            raise RuntimeError(f"only {len(self._copies)} of {count} tensors are tracked")
        self.receive()
        marks = self._reduction.flush(may_be_stale=self._may_overlap)
        *flags, has_forecast = self._largest([*self._used, *marks, self._reduction.has_forecast])
        self._used, self._may_overlap = list(map(bool, flags[:count])), bool(has_forecast)
        self._reduction.finish(flags[count:])
        self._sent = Counter()
        self._count()
        return [g if used else None for g, used in zip(self._gradients, self._used, strict=True)]

    def sum(self, values: Tensor) -> Tensor:
        """Add up a few values over all ranks.

        Args:
            values: this rank's values.

        Returns:
            The sums, in float64 and bit-identical on each rank.
        """
        mine = values.to(self._groups.device, torch.float64, copy=True).reshape(-1)
        total = self._groups._by_node(mine, dist.ReduceOp.SUM, self._meter).sum(0)
        self._count()
        return total.view(values.shape)

    def update_order(self) -> list[int]:
        """Say in which order to update the masters, so that the first can leave early.

        Returns:
            The indices of all tensors, in the order in which their masters are sent.
        """
        buckets = self._publication.buckets.values()
        in_buckets = (tensor for bucket in buckets for tensor in reversed(bucket.tensors))
        return list(dict.fromkeys((*in_buckets, *range(len(self._used)))))

    def updated(self, tensors: Iterable[int]) -> None:
        """Let some masters leave while others are still updated. `publish` must follow.

        Args:
            tensors: the indices of the masters that have their new values.
        """
        if not self._is_publishing:
            self._is_publishing = True
            self.receive()
            self._publication.begin(self._used, self.applied_steps, holds_all=self.defers)
        self._publication.send(tensors)

    def publish(self) -> None:
        """Bring every node's copies up to date with the masters."""
        self.updated(range(len(self._used)))
        self._is_publishing = False
        if not self.defers:
            self.receive()
        self.applied_steps += 1
        self._count()

    def receive(self, tensors: Collection[int] | None = None) -> bool:
        """Update copies with what `publish` has sent.

        It needs nothing more of the other ranks, so each calls it when it likes.

        Args:
            tensors: the indices of the copies to update, by default all.

        Returns:
            Whether all copies are up to date now.
        """
        self._publication.receive(tensors)
        return self._publication.is_complete

    def clear(self) -> None:
        """Forget this rank's gradients."""
        self._reduction.clear()
        self._used = [False] * len(self._used)

    def _mark_changed(self, tensors: Iterable[int]) -> None:
        """Have the next `publish` send `tensors` too, though they had no gradient."""
        for tensor in tensors:
            self._used[tensor] = True

    def _count(self) -> None:
        self._sent.update(self._meter.take())

    def _largest(self, flags: Sequence[int]) -> list[int]:
        mine = torch.tensor(flags, dtype=torch.uint8, device=self._groups.device)
        return self._groups._by_node(mine, dist.ReduceOp.MAX, self._meter).amax(dim=0).tolist()

    def _split(self, row: Tensor) -> list[Tensor]:
        return [
            row[pieces[0].row_start : pieces[-1].in_row.stop] if pieces else row[:0]
            for pieces in self._owned
        ]

    def _check_size(self, tensor: int, name: str, values: Tensor) -> None:
        if not 0 <= tensor < len(self._owned):
            raise IndexError(f"there is no tensor {tensor} in a partition of {len(self._owned)}")
        shard = self._partition.shards[tensor]
        if values.numel() != shard.stop - shard.start:
            raise ValueError(
                f"{name} has {values.numel()} elements, "
                f"but this rank's shard of tensor {tensor} has {shard.stop - shard.start}"
            )
