"""How many windows each node takes in a micro-batch, which `--balance` finds by timing."""

import argparse
import logging
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from zpp_core import Topology
from zpp_train._cli.train.data import Batch, Corpus
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.optimizer import PreparedOptimizer

T = TypeVar("T")
_logger = logging.getLogger("zpp")
_LEAST_TIMED_STEPS = 4
# New sizes are adopted only if they promise at most this fraction of the present step's time, so
# that noise does not move them.
_WORTHWHILE = 0.95
# Activations grow with the batch, so a node takes at most so many times what it was given.
_MOST_GROWTH = 2


class Step(NamedTuple):
    """This rank's micro-batches, each with the factor for its mean loss, and the job's tokens."""

    micro_batches: list[tuple[Batch, float]]
    tokens: int


class Batches:
    """All ranks draw the same windows, and deal them out in turn to those that have room.

    Attributes:
        sizes: for each node, the windows in the micro-batch of one of its ranks.
        given: the same, as `--batch-size` has them.
    """

    def __init__(self, arguments: argparse.Namespace, topology: Topology) -> None:
        option, self._micro_batches = arguments.batch_size, arguments.micro_batches
        # Only a warning, since the same command must still resume after the job has lost its other
        # nodes.
        if arguments.balance and topology.nodes == 1 and topology.rank == 0:
            _logger.warning("--balance has nothing to move, since the job has one node")
        with agreement() as facts:
            each = facts["--batch-size, as a list"] = None if isinstance(option, int) else option
            if each and len(each) != topology.nodes:
                raise ValueError(
                    f"--batch-size has {len(each)} numbers, but the job has {topology.nodes} "
                    f"node(s); give one number, or one for each node"
                )
        self._topology, self._trains_alone = topology, bool(arguments.local_steps)
        by_node = self._by_node(option if isinstance(option, int) else option[topology.node])
        for node, sizes in enumerate(by_node):
            if len(set(sizes)) > 1:
                raise ValueError(f"the ranks of node {node} have {sizes} as --batch-size; give one")
        self.given = self.sizes = tuple(sizes[0] for sizes in by_node)
        self._deal()
        self._started, self._busy_seconds = 0.0, list[float]()

    @property
    def own_size(self) -> int:
        return self.sizes[self._topology.node]

    @property
    def windows(self) -> int:
        """In a micro-batch of the whole job."""
        return _total(self.sizes, self._topology.sizes)

    @property
    def option(self) -> str:
        return f"--batch-size {','.join(map(str, self.sizes))}"

    def draw(self, corpus: Corpus) -> Step:
        """Draw a step's micro-batches, with factors that weigh all tokens with loss equally.

        A rank knows the windows of all, so it needs no message to count their tokens. The optimizer
        weighs each rank by its share of the windows, which the factors undo.
        """
        drawn = [corpus.take(self.windows) for _ in range(self._micro_batches)]
        counted = sum(windows[at].counted for windows in drawn for at in self._joint_places)
        own = [corpus.batch([windows[at] for at in self._own_places]) for windows in drawn]
        joint = len(self._joint_places)
        weighted = [(batch, batch.counted * joint / (counted * len(batch))) for batch in own]
        return Step(weighted, sum(window.tokens for windows in drawn for window in windows))

    def weigh(self, optimizer: PreparedOptimizer) -> None:
        """Have each window count alike in the mean over nodes."""
        optimizer.set_batch_size(self._micro_batches * self.own_size)

    def begin_step(self) -> None:
        self._started = time.perf_counter()

    def end_step(self, optimizer: PreparedOptimizer) -> None:
        """Record the step's time, less its waits for the link. The device must have finished."""
        traffic = optimizer.traffic
        waited = traffic.gradient_wait_seconds + traffic.weight_wait_seconds
        self._busy_seconds.append(time.perf_counter() - self._started - waited)

    @waiting_for("the other nodes' times")
    def balance(self) -> bool:
        """All ranks call it after the same step. Says whether the sizes have changed."""
        if len(self._busy_seconds) < _LEAST_TIMED_STEPS:
            return False
        # Take each node's least time: a rank's time still includes waiting for peers in its node
        # that wait for the link.
        seconds = [min(own) for own in self._by_node(statistics.median(self._busy_seconds))]
        self._busy_seconds.clear()
        before, ranks = self.sizes, self._topology.sizes
        self.sizes = balanced(before, seconds, self.given, ranks)
        self._deal()
        return self.sizes != before

    def _deal(self) -> None:
        """`_joint_places` are the windows whose gradients go into the same step as this rank's."""
        topology = self._topology
        self._own_places = own_places(self.sizes, topology)
        self._joint_places = [
            place
            for place, rank in enumerate(_takers(self.sizes, topology))
            if not self._trains_alone or topology.node_of(rank) == topology.node
        ]

    def _by_node(self, value: T) -> list[list[T]]:
        by_rank, topology = from_all_ranks(value), self._topology
        return [[by_rank[at] for at in topology.ranks_of(node)] for node in range(topology.nodes)]


def own_places(sizes: Sequence[int], topology: Topology) -> list[int]:
    """The indices of this rank's windows among those of the whole job."""
    return [place for place, rank in enumerate(_takers(sizes, topology)) if rank == topology.rank]


def _takers(sizes: Sequence[int], topology: Topology) -> list[int]:
    by_rank = [sizes[topology.node_of(rank)] for rank in range(topology.world_size)]
    return [r for turn in range(max(sizes)) for r, size in enumerate(by_rank) if size > turn]


def balanced(
    sizes: tuple[int, ...], seconds: Sequence[float], given: Sequence[int], ranks: Sequence[int]
) -> tuple[int, ...]:
    """New batch sizes by node, from the `seconds` that steps of `sizes` took.

    The total stays near that of `given`. A step's time is assumed to be proportional to its size.
    Where it is not, the next round corrects that.
    """
    nodes, found = range(len(sizes)), [1] * len(sizes)
    missing = _total(given, ranks) - sum(ranks)
    while takers := [n for n in nodes if found[n] < _MOST_GROWTH * given[n]]:
        node = min(takers, key=lambda n: seconds[n] * (found[n] + 1) / sizes[n])
        if 2 * missing < ranks[node]:
            break
        found[node], missing = found[node] + 1, missing - ranks[node]
    slowest = max(seconds[n] * found[n] / sizes[n] for n in nodes)
    return tuple(found) if slowest <= _WORTHWHILE * max(seconds) else sizes


def _total(sizes: Sequence[int], ranks: Sequence[int]) -> int:
    return sum(size * count for size, count in zip(sizes, ranks, strict=True))
