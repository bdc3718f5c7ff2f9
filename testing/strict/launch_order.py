"""NCCL's rule that all ranks launch their work in one order, over all of their groups.

A launch occupies its GPU until its peers have launched theirs. If one rank starts A and then B, and
another B and then A, both may wait for ever, and so may any longer ring of ranks.
"""

import graphlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Message(NamedTuple):
    """A collective, or a message between two ranks of a group. One launch may have several.

    `kind` is "pair" for a send or receive, "part" for one message of an all-to-all of lists, and
    otherwise the collective's name. A collective has -1 as its `source` and `target`.
    """

    launch: int
    group: str
    kind: str
    source: int
    target: int
    nbytes: int

    @classmethod
    def parse(cls, line: str) -> "Message":
        launch, group, kind, *numbers = line.split()
        return cls(int(launch), group, kind, *map(int, numbers))


# A rank, and the number of one of its launches.
_Launch = tuple[int, int]


def check_order(by_rank: Sequence[Sequence[Message]]) -> None:
    """Raise an AssertionError if launches that meet differ, or if no order suits all ranks."""
    meetings = defaultdict[object, list[tuple[int, Message]]](list)
    for rank, messages in enumerate(by_rank):
        counts = Counter[object]()
        for message in messages:
            channel = message.group, message.kind == "pair", message.source, message.target
            counts[channel] += 1
            meetings[channel, counts[channel]].append((rank, message))

    parents: dict[_Launch, _Launch] = {}

    def root(launch: _Launch) -> _Launch:
        while launch in parents:
            launch = parents[launch]
        return launch

    for (first, ours), *rest in meetings.values():
        for rank, theirs in rest:
            assert ours[1:] == theirs[1:], f"rank {first}'s {ours} meets rank {rank}'s {theirs}"
            if (one := root((first, ours.launch))) != (other := root((rank, theirs.launch))):
                parents[other] = one

    order, names = graphlib.TopologicalSorter[_Launch](), {}
    for rank, messages in enumerate(by_rank):
        launches = {message.launch: message for message in reversed(messages)}
        for number, message in launches.items():
            names[rank, number] = f"{message.kind} on group {message.group}"
        for earlier, later in itertools.pairwise(sorted(launches)):
            order.add(root((rank, later)), root((rank, earlier)))
    try:
        order.prepare()
    except graphlib.CycleError as error:
        ring = ", then ".join(f"{names[each]} (launch {each[1]})" for each in error.args[1])
        raise AssertionError(f"the ranks' launches have no common order: {ring}") from None
