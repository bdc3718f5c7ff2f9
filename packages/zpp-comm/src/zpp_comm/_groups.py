"""The process groups of a topology."""

import contextlib
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm import _node
from zpp_comm._buffers import Buffers
from zpp_comm._chunks import CHUNK_ELEMENTS
from zpp_comm._link import over_link, relays
from zpp_comm._route import Hops, Route
from zpp_comm._torch_internals import all_gather_single, world_timeout
from zpp_comm._transfer import Meter
from zpp_core import Topology


class Groups:
    """This rank's process groups. Every rank of the job must build this together.

    Args:
        topology: the nodes, seen from this rank.
        device: the device of the tensors that will be sent.
        within: a process group that `topology` describes, and that no message leaves. Each rank of
            the job then passes the group of its own part.
        chunk_elements: the least size of the messages into which a two-hop collective cuts a flat
            tensor, so that its hops overlap.

    Attributes:
        node (dist.ProcessGroup): the ranks of this node.
        node_host (dist.ProcessGroup): the same ranks, for CPU tensors.
        cross (dist.ProcessGroup): the ranks with this local rank, one on each node that has so
            many.
        link (dist.ProcessGroup): every rank that holds some of the same rows on another node. It is
            `cross` if the nodes are equal, and otherwise all ranks.

    Raises:
        ValueError: `topology` has another rank or size than the group, or `chunk_elements` is below
            1.
    """

    _cross_backend: str | None = None

    def __init__(
        self,
        topology: Topology,
        device: torch.device | str = "cpu",
        *,
        within: dist.ProcessGroup | None = None,
        chunk_elements: int | None = None,
    ) -> None:
        self._chunk_elements = CHUNK_ELEMENTS if chunk_elements is None else chunk_elements
        if type(self._chunk_elements) is not int or self._chunk_elements < 1:
            raise ValueError(f"chunk_elements is {chunk_elements!r}; it must be at least 1")
        rank, size = dist.get_rank(within), dist.get_world_size(within)
        if (topology.rank, topology.world_size) != (rank, size):
            raise ValueError(f"{topology} does not describe rank {rank} of {size}")
        self._within, self._made = within, list[dist.ProcessGroup]()
        self.topology = topology
        self.device = torch.device(device)
        nodes = [topology.ranks_of(node) for node in range(topology.nodes)]
        self.node = self._mine_of(nodes)
        self.node_host = self.node if self.device.type == "cpu" else self._mine_of(nodes, "gloo")
        columns = [[at for at in column if at is not None] for column in zip_longest(*nodes)]
        self.cross = self._mine_of(columns, self._cross_backend)
        self.link = self._mine_of([range(size)]) if topology.unequal else self.cross
        self._buffers = Buffers(self.device)
        self._connect()

    def close(self) -> None:
        """Destroy the process groups that this has made. With NCCL, all ranks call it together."""
        while self._made:
            # A script that has destroyed the default group has destroyed these with it.
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(self._made.pop())
        # A group keeps its sockets for as long as anything refers to it.
        for name in ("node", "node_host", "cross", "link"):
            vars(self).pop(name, None)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate a buffer. On a CPU, its memory is kept for the next one of its size.

        Args:
            shape: the buffer's shape.
            dtype: the buffer's dtype.

        Returns:
            An uninitialized tensor on the groups' device.
        """
        return self._buffers.empty(shape, dtype)

    def gather_in_node(self, whole: Tensor, mine: Tensor) -> None:
        """Gather over the ranks of this node, which all call this.

        Args:
            whole: a flat tensor that receives every rank's `mine`, in rank order.
            mine: this rank's values, which may be its part of `whole`.
        """
        _node.gather(whole, mine, self.node)

    def mean_in_node(self, mine: Tensor, whole: Tensor) -> None:
        """Average in fp32 over the ranks of this node, which all call this.

        Args:
            mine: receives this rank's part of the mean.
            whole: this rank's flat values, with one part for each rank of the node.
        """
        _node.mean(mine, whole, self.node, self.empty)

    def _by_node(self, mine: Tensor, op: dist.ReduceOp.RedOpType, meter: Meter) -> Tensor:
        """Reduce the few values of `mine` inside each node, and return a row for every node."""
        topology = self.topology
        if topology.ranks_per_node > 1:
            dist.all_reduce(mine, op, group=self.node)
        rows = self.empty((topology.nodes, len(mine)), mine.dtype)
        rows[topology.node] = mine
        messages, (listeners, speakers) = rows.view(torch.uint8), relays(topology)
        outgoing = dict.fromkeys(listeners, own := messages[topology.node])
        incoming = {rank: messages[node] for node, rank in speakers.items()}
        node_bytes = own.nbytes * (topology.world_size - topology.ranks_per_node)
        over_link(self, outgoing, incoming, meter, "control", node_bytes).wait()
        return rows

    def _connect(self) -> None:
        self._open(*dict.fromkeys((self.node, self.cross, self.link)))

    def _open(self, *groups: dist.ProcessGroup, in_pairs: bool = True) -> None:
        """Run tiny collectives, so that NCCL connects the ranks of `groups` now.

        NCCL otherwise connects on first use, with memory that torch's cache may have taken by then.
        Each kind of collective has its own connections, and `in_pairs` adds those of an all-to-all.
        """
        for group in groups:
            if self.device.type != "cpu" and group.size() > 1:
                numbers = torch.zeros(group.size(), device=self.device)
                dist.all_reduce(numbers, group=group)
                all_gather_single(numbers, numbers[group.rank(), None], group)
                if in_pairs:
                    dist.all_to_all_single(torch.empty_like(numbers), numbers, group=group)

    def _route(self, size: int | None = None, *, reuses_memory: bool = False) -> Route:
        """A route among all ranks, among `size` consecutive ranks, or with True among this node's.

        A `size` may need new process groups, so all ranks must make that call together.
        """
        allocate = self.empty if reuses_memory else self._fresh
        return Route(Hops(*self._hops(size), allocate), self._chunk_elements)

    def _fresh(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _hops(self, size: int | None) -> tuple[Topology, dist.ProcessGroup, dist.ProcessGroup]:
        topology, in_node = self.topology, self.topology.ranks_per_node
        if size is True or set(topology.sizes) == {size}:
            return Topology(1, in_node, topology.local_rank), self.link, self.node
        if size is None or size == topology.world_size:
            return topology, self.link, self.node
        ranks, place = torch.arange(topology.world_size), topology.rank % size
        if size <= in_node:
            self._open(node := self._mine_of(ranks.view(-1, size)))
            return Topology(1, size, place), self.link, node
        columns = ranks.view(-1, size // in_node, in_node).transpose(1, 2)
        self._open(cross := self._mine_of(columns.flatten(0, 1)))
        return Topology(size // in_node, in_node, place), cross, self.node

    def _mine_of(
        self, rows: Tensor | Sequence[Sequence[int]], backend: str | None = None
    ) -> dist.ProcessGroup:
        """A new group for each row of ranks. It returns the one that has this rank."""
        members = rows.tolist() if isinstance(rows, Tensor) else list(map(list, rows))
        if self._within is not None:  # torch makes each group on all ranks of the job.
            in_job = dist.get_process_group_ranks(self._within)
            ours = [[in_job[rank] for rank in row] for row in members]
            parts: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(parts, ours)
            members = sorted(map(list, {tuple(row) for part in parts for row in part}))
        group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(
            members, timeout=world_timeout(self.device), backend=backend
        )[0]
        self._made.append(group)
        return group

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Send rank 0's tensor to all ranks, which all call this. It reaches each node once.

        Args:
            tensor: a tensor with the same shape and dtype on all ranks.

        Returns:
            Rank 0's values, in a new contiguous tensor on the groups' device.
        """
        result = tensor.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
        if result.numel():
            # As bytes, because gloo refuses several dtypes.
            data = result.as_strided((result.numel(),), (1,)).view(torch.uint8)
            if self.topology.nodes > 1 and self.topology.local_rank == 0:
                dist.broadcast(data, group=self.cross, group_src=0)
            if self.topology.ranks_per_node > 1:
                dist.broadcast(data, group=self.node, group_src=0)
        return result
