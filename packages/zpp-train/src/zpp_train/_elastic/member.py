"""A node as a member of a job: being admitted, and meeting the others.

All ranks of the node call the methods together. Only the first talks to the coordinator.
"""

import hashlib
import json
import logging
import math
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn

from zpp_optim._agreement import first_difference
from zpp_train._base.address import Address
from zpp_train._elastic import lighthouse
from zpp_train._elastic.door import Door, facts_at
from zpp_train._elastic.mesh import Mesh
from zpp_train._elastic.presence import Presence
from zpp_train._elastic.pulse import Pulse
from zpp_train._elastic.roster import Roster, Status, calls_for_meeting
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.groups import ModelGroups

T = TypeVar("T")
_logger = logging.getLogger("zpp.nodes")
_FIRST_CONTACT_SECONDS = 60.0
_POLL_SECONDS, _REPORT_SECONDS = 0.5, 30.0
# A node that is left out of a group stays away so long, and twice as long each further time.
_ABSENCE_SECONDS, _LONGEST_ABSENCE_SECONDS = 5.0, 300.0
# A node that has never been in a group gives up after being left out so many times.
_MOST_ABSENCES = 3


class Member:
    """This node in the job. The constructor raises on all ranks unless `facts` match the job's."""

    def __init__(
        self,
        coordinator: str,
        groups: ModelGroups,
        model: nn.Module,
        facts: Mapping[str, object],
        timeout: float | None,
    ) -> None:
        self._coordinator, self._groups = Address.parse("coordinator", coordinator), groups
        self.pulse, self._absences, self._has_trained = Pulse(), 0, False
        # Weak, since the model holds this object and must stay collectable.
        self._model = weakref.ref(model)
        self._presence: Presence | None = None
        self._meshes: list[Mesh] = []  # the latest, if there has been one
        with agreement(groups.node_host):
            lighthouse.load()
            try:
                self._door = Door(self._coordinator)
            except OSError as error:
                raise ValueError(
                    f"there is no way to the coordinator at {coordinator}: {error}"
                ) from None
        own = f"{socket.gethostname()}-{uuid.uuid4().hex[:4]}", self._door.address
        names, addresses = zip(*self.from_ranks(own), strict=True)
        self.name: str = names[0]
        status = Status(self.name, addresses[0].host, [address.port for address in addresses])
        if groups.topology.rank == 0:
            self._presence = Presence(self._coordinator, status, self.pulse)
        # The finalizer also runs when the process ends.
        self.close = weakref.finalize(self, _close, self._door, self._presence, self._meshes)
        self.admit(facts, timeout or _FIRST_CONTACT_SECONDS)

    def buffers(self) -> list[Tensor]:
        return [] if (model := self._model()) is None else list(model.buffers())

    def from_ranks(self, value: T) -> list[T]:
        with self.pulse.waiting():  # Another rank may be waiting for other nodes.
            return from_all_ranks(value, self._groups.node_host)

    def highest(self, number: int) -> int:
        """The largest `number` among the node's ranks. It is quick enough for every step."""
        with self.pulse.waiting():
            return max(self._groups.from_node(number))

    def admit(self, facts: Mapping[str, object], seconds: float = math.inf) -> None:
        """Add facts in which all nodes must agree."""
        texts = {name: repr(value) for name, value in facts.items()}
        self._door.facts = {**self._door.facts, **texts}
        digest = hashlib.sha256(json.dumps(list(texts.items())).encode()).hexdigest()[:16]
        if self._presence is not None:
            self._presence.update(digests=[*self._presence.status.digests, digest])
        deadline = time.monotonic() + seconds
        silence = (
            f"the coordinator at {self._coordinator} has not answered for {seconds:g} s; start it "
            f"with 'zpp coordinate --listen {self._coordinator}'"
        )

        def verdict(presence: Presence) -> str | None:
            if not presence.wait_for_admission(_POLL_SECONDS):
                return None if time.monotonic() < deadline else silence
            if isinstance(other := presence.refusal, Status):
                return f"the job refuses this node: {_difference(texts, other)}"
            return "" if other is None else f"the job refuses this node: {other}"

        if problem := self._from_first(verdict, "to be admitted"):
            self._give_up(problem, ValueError)

    def tell(self, **fields: Any) -> None:
        """Change the node's `Status`. It is the first rank's call that counts."""
        if self._presence is not None:
            self._presence.update(**fields)

    def is_called(self) -> bool:
        """On the first rank: whether other nodes are waiting to join this one's group."""
        presence = self._presence
        return presence is not None and calls_for_meeting(presence.status, presence.view)

    def has_drifted(self) -> bool:
        """On the first rank: whether a node of the group has another anchor at the same step."""
        if self._presence is None or not (own := self._presence.status).anchor:
            return False
        mates = (node for node in self._presence.view if node.group == own.group)
        return any(n.anchor[:1] == own.anchor[:1] and n.anchor != own.anchor for n in mates)

    def leave(self) -> None:
        """Stop sending to the group. A rank may call this alone, and more than once."""
        for mesh in self._meshes:
            mesh.stop_sending()

    def meet(self, **fields: Any) -> Mesh:
        """Wait for a new group. Its mesh may be broken already."""
        self.leave()
        found = self.from_ranks(self._meshes[0].close() if self._meshes else (set(), set()))
        mates = set.intersection(*(left for left, _ in found))
        unreached = sorted(set.union(*(names for _, names in found)))
        fields |= {"anchor": [], "mates": sorted(mates), "unreached": unreached}
        while True:
            if self._presence is not None:
                self._presence.stays_out = False
                self._presence.get_ready(**fields)
            roster, furthest = self._from_first(_outcome, "for the other nodes to meet")
            # Cut the old links only now, when all nodes have read what this one sent.
            while self._meshes:
                self._meshes.pop().cut()
            if self.name in (names := [node.name for node in roster.nodes]):
                break
            if self.name in roster.strangers:
                self._give_up(
                    f"the job refuses this node: it has resumed at step {fields['steps']} from a "
                    f"checkpoint of another job than that of {roster.lead.name}, at step "
                    f"{roster.lead.steps}. To join, start it without the checkpoint; to go on from "
                    f"that, stop the other nodes and start this one first",
                    ValueError,
                )
            self._stay_away(roster)
            fields |= {"mates": [], "unreached": []}
        if furthest and not roster.lead.steps:
            self._give_up(
                f"the job's nodes have left at step {furthest}, before this one got their weights; "
                f"the job has ended, or must be resumed from a checkpoint"
            )
        place = names.index(self.name), self._groups.topology.rank
        self._meshes.append(Mesh(roster, *place, self._door, self.pulse))
        return self._meshes[0]

    def note_success(self) -> None:
        """The group that `meet` returned has begun to train."""
        self._absences, self._has_trained = 0, True

    def _give_up(self, problem: str, kind: type[Exception] = ConnectionError) -> NoReturn:
        self.close()
        raise kind(problem)

    def _stay_away(self, roster: Roster) -> None:
        hosts = ", ".join(sorted({node.host for node in roster.nodes}))
        problem = (
            f"this node, at {self._door.address.host}, cannot exchange messages with all nodes at "
            f"{hosts}; give each an address of the coordinator that the others can reach too, and "
            f"open their TCP ports to each other"
        )
        self._absences += 1
        if self._absences == _MOST_ABSENCES and not self._has_trained:
            self._give_up(problem)
        seconds = min(_ABSENCE_SECONDS * 2 ** (self._absences - 1), _LONGEST_ABSENCE_SECONDS)
        if self._presence is not None:
            _logger.warning("%s. It tries again in %d s", problem, seconds)
        time.sleep(seconds)

    def _from_first(self, ask: Callable[[Presence], T | None], purpose: str) -> T:
        """Poll `ask` on the node's first rank, and return its answer on all ranks.

        Each poll is short, so that no collective times out and ends a healthy node.
        """
        started, due = time.monotonic(), _REPORT_SECONDS
        while True:
            own = None if self._presence is None else ask(self._presence)
            if (answer := self.from_ranks(own)[0]) is not None:
                return answer
            if self._presence is not None and (age := time.monotonic() - started) > due:
                due, cause = (
                    2 * due,
                    "" if self._presence.has_contact else ", which does not answer",
                )
                _logger.warning(
                    "this node has waited %d s %s, at the coordinator %s%s",
                    *(age, purpose, self._coordinator, cause),
                )


def _close(door: Door, presence: Presence | None, meshes: list[Mesh]) -> None:
    """Close the links, once the other nodes have received all that this rank sent."""
    for mesh in meshes:
        mesh.stop_sending(for_good=True)
        # Garbage collection can run this on a link's own thread, which must not wait for that link.
        if not threading.current_thread().daemon:
            mesh.close()
        mesh.cut()
    door.close()
    if presence is not None:
        presence.close()


def _outcome(presence: Presence) -> tuple[Roster, int] | None:
    roster = presence.wait_for_roster(_POLL_SECONDS)
    return None if roster is None else (roster, presence.furthest)


def _difference(own: dict[str, str], other: Status) -> str:
    if (theirs := facts_at(other.addresses[0])) is None:
        return f"its model or config is not that of {other.name}, which it cannot reach to ask"
    found = first_difference({"this node": own, other.name: theirs})
    return found or f"{other.name} has the same parameters in another order"
