"""Which ranks share a node."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate


@dataclass(frozen=True)
class Topology:
    """Nodes of consecutive ranks, seen from one rank. `of` makes nodes of different sizes.

    Attributes:
        nodes: the number of nodes.
        ranks_per_node: the number of ranks on this rank's node.
        rank: this rank's number in the job.
        unequal: the size of each node if they differ, as `of` sets it, and otherwise empty.

    Raises:
        ValueError: a count is below 1, `rank` is outside the job, or `unequal` does not fit the
            rest.
    """

    nodes: int
    ranks_per_node: int
    rank: int = 0
    unequal: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check_count("nodes", self.nodes)
        _check_count("ranks_per_node", self.ranks_per_node)
        if type(self.rank) is not int or not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank is {self.rank!r}; it must be from 0 to {self.world_size - 1}")
        if self.unequal and (
            len(set(self.unequal)) == 1
            or (len(self.unequal), self.unequal[self.node]) != (self.nodes, self.ranks_per_node)
        ):
            raise ValueError(f"unequal is {self.unequal!r}; build such nodes with Topology.of")

    @classmethod
    def of(cls, sizes: Sequence[int], rank: int = 0) -> "Topology":
        """Describe nodes that may have different sizes.

        Args:
            sizes: the number of ranks on each node.
            rank: this rank's number in the job.

        Returns:
            Those nodes, seen from `rank`.

        Raises:
            ValueError: there is no node, a size is below 1, or `rank` is outside the job.
        """
        _check_count("the number of nodes", len(sizes))
        for node, size in enumerate(sizes):
            _check_count(f"the size of node {node}", size)
        if len(set(sizes)) == 1:
            return cls(len(sizes), sizes[0], rank)
        own = min(bisect_right(list(accumulate(sizes)), rank), len(sizes) - 1)
        return cls(len(sizes), sizes[own], rank, tuple(sizes))

    @classmethod
    def from_env(
        cls, ranks_per_node: int | None = None, environ: Mapping[str, str] = os.environ
    ) -> "Topology":
        """Describe equal nodes from torchrun's environment variables.

        Args:
            ranks_per_node: overrides LOCAL_WORLD_SIZE.
            environ: the variables to read.

        Returns:
            This rank's topology. Without WORLD_SIZE it is a job of one rank.

        Raises:
            ValueError: a variable is missing or invalid, or the ranks cannot form equal nodes.
        """
        world_size = _read(environ, "WORLD_SIZE") if "WORLD_SIZE" in environ else 1
        _check_count("WORLD_SIZE", world_size)
        rank = _read(environ, "RANK") if world_size > 1 else 0
        source = "ranks_per_node"
        if ranks_per_node is None:
            source = "LOCAL_WORLD_SIZE"
            ranks_per_node = _read(environ, source) if world_size > 1 else 1
        _check_count(source, ranks_per_node)
        nodes = environ.get("GROUP_WORLD_SIZE") if source == "LOCAL_WORLD_SIZE" else None
        if world_size % ranks_per_node or nodes not in (None, str(world_size // ranks_per_node)):
            raise ValueError(
                f"a job of {world_size} rank(s) cannot form {f'{nodes} ' if nodes else ''}nodes of "
                f"{ranks_per_node} ({source}); give a ranks_per_node that divides {world_size}, or "
                f"the size of each node, as in Topology.of"
            )
        return cls(world_size // ranks_per_node, ranks_per_node, rank)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of ranks on each node."""
        return self.unequal or (self.ranks_per_node,) * self.nodes

    @property
    def shares(self) -> tuple[float, ...]:
        """Each node's fraction of the ranks."""
        return tuple(size / self.world_size for size in self.sizes)

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    @property
    def world_size(self) -> int:
        """The number of ranks on all nodes."""
        return self._firsts[-1]

    @property
    def node(self) -> int:
        """The number of this rank's node."""
        return self.node_of(self.rank)

    @property
    def local_rank(self) -> int:
        """This rank's number inside its node."""
        return self.rank - self._firsts[self.node]

    def node_of(self, rank: int) -> int:
        """Find a rank's node.

        Args:
            rank: a rank of the job.

        Returns:
            The number of its node.
        """
        return bisect_right(self._firsts, rank) - 1

    def ranks_of(self, node: int) -> range:
        """List a node's ranks.

        Args:
            node: the number of a node.

        Returns:
            The numbers that its ranks have in the job.
        """
        return range(self._firsts[node], self._firsts[node + 1])

    def check_group_size(self, name: str, size: int) -> None:
        """Check that the job can be cut into groups of consecutive ranks.

        Args:
            name: the setting's name, for the error's message.
            size: the number of ranks in a group.

        Raises:
            ValueError: such groups are neither equal parts of a node, nor equal sets of whole
                nodes.
        """
        _check_count(name, size)
        in_node = self.ranks_per_node
        if self.unequal:
            if size != self.world_size and any(each % size for each in self.unequal):
                raise ValueError(
                    f"{name} is {size}; with nodes of {'+'.join(map(str, self.unequal))} ranks it "
                    f"must divide the size of every node, or be True for one group on each node"
                )
        elif self.world_size % size or (in_node % size and size % in_node):
            raise ValueError(
                f"{name} is {size}; with {self.nodes} node(s) of {in_node} rank(s) it must divide "
                f"{in_node}, or be a multiple of {in_node} that divides {self.world_size}"
            )


def launched_sizes(by_rank: Sequence[str | None], other_way: str) -> list[int]:
    """The size of each node, from every rank's LOCAL_WORLD_SIZE.

    `other_way` is an alternative to torchrun, for the error's advice.
    """
    sizes: list[int] = []
    texts = list(map(str, by_rank))
    while (first := sum(sizes)) < len(texts):
        size = int(texts[first]) if texts[first].isdecimal() else 0
        if not size or texts[first : first + size].count(texts[first]) < size:
            raise ValueError(
                f"the ranks have {', '.join(texts)} as LOCAL_WORLD_SIZE, so they cannot form "
                f"nodes; start the job with torchrun, {other_way}"
            )
        sizes.append(size)
    return sizes


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a whole number of at least 1")


def _read(environ: Mapping[str, str], name: str) -> int:
    if name not in environ:
        raise ValueError(f"WORLD_SIZE is set but {name} is not; start the job with torchrun")
    try:
        return int(environ[name])
    except ValueError:
        raise ValueError(f"{name} is {environ[name]!r}; it must be a whole number") from None
