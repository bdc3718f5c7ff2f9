"""What nodes tell each other through the coordinator, and the groups that follow from it.

Note [Meetings]
The coordinator gives all living nodes the same *view* about twice a second: the `Status` of each.
The nodes that train together are a *group*. To change it, they stop sending and say that they are
*ready*. Each node applies `conclude` to each view, so all find the same new group in the same view,
and none of them decides for the others. The coordinator keeps nothing that a restart would lose.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from zpp_train._base.address import Address


@dataclass(frozen=True)
class Status:
    """One node.

    Attributes:
        ports: one for each of its ranks, on `host`.
        digests: of the facts in which all nodes must agree, as far as it knows them yet.
        admitted: how many of `digests` have been found to match the job's.
        is_working: as in Note [Stalls], and False while it stays out of meetings.
        job: the name of the first group that its weights come from. Checkpoints keep it.
        group: the name of its latest group, and `generation` how many groups led to that.
        since: the step at which it last took another node's weights.
        samples: the number in one of its steps, if the script has given it.
        first_norm: the gradient norm of its first step.
        anchor: a step, and a checksum of its anchor then.
        ticket: new for each meeting, and empty unless it is ready.
        mates: the nodes of its group that have said that they are coming to the meeting.
        unreached: the nodes to which it could not connect in its latest group.
        wants_mean: whether it is in `synchronize`.
    """

    name: str
    host: str
    ports: list[int]
    digests: list[str] = field(default_factory=list)
    admitted: int = 0
    is_working: bool = True
    job: str = ""
    group: str = ""
    generation: int = 0
    steps: int = 0
    since: int = 0
    samples: int | None = None
    first_norm: float | None = None
    anchor: list[int] = field(default_factory=list)
    ticket: str = ""
    mates: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)
    wants_mean: bool = False

    @property
    def addresses(self) -> list[Address]:
        return [Address(self.host, port) for port in self.ports]

    def is_like(self, other: "Status") -> bool:
        return all(a == b for a, b in zip(self.digests, other.digests, strict=False))

    def is_mate_of(self, other: "Status") -> bool:
        return self.group == other.group != ""


@dataclass(frozen=True)
class Roster:
    """A group. Its nodes are in the order of their names, and all take the anchor of `lead`.

    `strangers` names the nodes that were refused, because they resumed another job's checkpoint.
    """

    nodes: list[Status]
    strangers: Collection[str] = ()

    @property
    def name(self) -> str:
        return hashlib.sha256(" ".join(n.ticket for n in self.nodes).encode()).hexdigest()[:24]

    @property
    def generation(self) -> int:
        return 1 + max(node.generation for node in self.nodes)

    @property
    def lead(self) -> Status:
        return min(self.nodes, key=_seniority)

    @property
    def wants_mean(self) -> bool:
        return any(node.wants_mean for node in self.nodes)

    @property
    def samples(self) -> list[int]:
        """Each node's samples in a step. Unless all nodes gave theirs, their numbers of ranks."""
        given = [node.samples for node in self.nodes if node.samples is not None]
        return given if len(given) == len(self.nodes) else [len(n.ports) for n in self.nodes]


def conclude(view: Sequence[Status]) -> Roster | None:
    """The new group of one job's nodes, or None while a node that belongs in it is on its way."""
    if not (ready := [node for node in view if node.ticket]):
        return None
    newest = max(node.generation for node in ready)
    groups = {node.group for node in ready if node.generation == newest}
    mates = {(name, node.group) for node in ready for name in node.mates}
    for node in (node for node in view if not node.ticket):
        is_coming = (node.name, node.group) in mates or _is_rival(node, newest, groups)
        # New nodes never start a job of their own beside one that has weights.
        if (is_coming and node.is_working) or newest == 0 < node.generation:
            return None
    first = min([node for node in ready if node.generation] or ready, key=_seniority)
    strangers = [node.name for node in ready if _is_stranger(node, first)]
    ready = [node for node in ready if node.name not in strangers]
    while apart := _apart(ready):
        ready.remove(max(ready, key=lambda node: (apart[node.name], _seniority(node))))
    return Roster(ready, strangers)


def calls_for_meeting(own: Status, view: Sequence[Status]) -> bool:
    """Whether a node waits to join the group of `own`, or a second group has formed."""
    return any(
        node.group != own.group if node.ticket else _is_rival(node, own.generation, {own.group})
        for node in view
        if node.is_working and node.name != own.name
    )


def senior(view: Sequence[Status], level: int) -> Status:
    """The node whose digest at `level` is the job's."""
    known = [node for node in view if len(node.digests) > level]
    return min(known, key=lambda node: (node.admitted <= level, -node.generation, node.name))


def _is_rival(node: Status, generation: int, groups: set[str]) -> bool:
    """Whether `node` is outside `groups`, and of at least this `generation`.

    Either it is new, as the nodes that ask are, or it trains in another group that is as recent.
    """
    return node.generation >= generation and (not node.group or node.group not in groups)


def _is_stranger(node: Status, first: Status) -> bool:
    """Whether `node` is new, and has resumed from another job than that of `first`.

    A node whose checkpoint names no job is refused only if it is ahead, and so would lead.
    """
    if node.generation:
        return False
    return node.job != first.job if node.job else node.steps > first.steps


def _seniority(node: Status) -> tuple[int, int, str]:
    return -node.steps, -node.generation, node.name


def _apart(nodes: Sequence[Status]) -> Counter[str]:
    """For each node, the number of others that it cannot exchange messages with."""
    pairs = combinations(nodes, 2)
    cut = ((a, b) for a, b in pairs if a.name in b.unreached or b.name in a.unreached)
    return Counter(node.name for pair in cut for node in pair)
