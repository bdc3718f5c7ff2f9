"""A node's standing with the coordinator. Its first rank keeps it, on two threads."""

import dataclasses
import logging
import threading
import time
import uuid
from typing import Any

from zpp_train._base.address import Address
from zpp_train._elastic import lighthouse
from zpp_train._elastic.pulse import Pulse
from zpp_train._elastic.roster import Roster, Status, conclude, senior

_logger = logging.getLogger("zpp.nodes")
_VIEW_SECONDS, _HEARTBEAT_SECONDS = 0.5, 1.0
# After a restart of the coordinator, its views lack the nodes that have not found it again.
_SETTLING_SECONDS = 3.0


class Presence:
    """See Note [Meetings].

    Attributes:
        status: what is sent for the next view, apart from `is_working`, which is set on sending.
        view: the latest, without other jobs' nodes. It is empty after a failed request, a view that
            lacks this node, or a meeting.
        has_contact: whether the coordinator answers.
        refusal: the job's node whose facts differ from this one's, or what else is wrong.
        furthest: the most steps that any node of the job has had.
    """

    def __init__(self, coordinator: Address, status: Status, pulse: Pulse) -> None:
        self.coordinator, self.status, self._pulse = coordinator, status, pulse
        self.view: list[Status] = []
        self.refusal: Status | str | None = None
        self.has_contact, self.furthest, self.stays_out = False, 0, False
        self._roster: Roster | None = None
        self._trusted_from = 0.0
        self._news, self._is_over = threading.Condition(), threading.Event()
        self._threads = [
            threading.Thread(target=job, name="zpp-presence", daemon=True)
            for job in (self._beat, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    def update(self, **fields: Any) -> None:
        with self._news:
            self.status = dataclasses.replace(self.status, **fields)

    def wait_for_admission(self, seconds: float) -> bool:
        """Whether all of `status.digests` have been judged. `refusal` then has the verdict."""
        with self._news:
            self._news.notify_all()
            return self._news.wait_for(self._is_judged, seconds)

    def get_ready(self, **fields: Any) -> None:
        with self._news:
            self.update(ticket=uuid.uuid4().hex, **fields)
            self._news.notify_all()

    def wait_for_roster(self, seconds: float) -> Roster | None:
        """The outcome of the meeting, which may leave this node out."""
        with self._news:
            self._news.wait_for(lambda: self._roster, seconds)
            roster, self._roster = self._roster, None
            return roster

    def close(self) -> None:
        """Join the threads: one that returns from torchft during shutdown may abort the process."""
        self._is_over.set()
        with self._news:
            self._news.notify_all()
        for thread in self._threads:
            # The finalizer that calls `close` can run on any thread.
            if thread is not threading.current_thread():
                thread.join()

    def _is_judged(self) -> bool:
        return self.refusal is not None or self.status.admitted == len(self.status.digests)

    def _beat(self) -> None:
        client, is_lost = lighthouse.Client(self.coordinator, self.status.name), False
        while not self._is_over.wait(_HEARTBEAT_SECONDS):
            try:
                client.heartbeat()
            except ConnectionError:
                if self.has_contact:
                    is_lost = True
                    _logger.warning(
                        "the coordinator at %s does not answer. Training goes on, but no node can "
                        "leave or join until it is back",
                        self.coordinator,
                    )
                self.has_contact = False
            else:
                if is_lost:
                    _logger.warning("the coordinator at %s is back", self.coordinator)
                self.has_contact, is_lost = True, False

    def _watch(self) -> None:
        client = lighthouse.Client(self.coordinator, self.status.name)
        while not self._is_over.is_set() and self.refusal is None:
            is_working = self._pulse.is_working() and not self.stays_out
            sent = dataclasses.replace(before := self.status, is_working=is_working)
            if time.monotonic() < self._trusted_from:
                sent = dataclasses.replace(sent, ticket="")
            try:
                view = client.view(sent)
            except ConnectionError:
                view = []
            except lighthouse.OtherVersionError as error:
                view, self.refusal = [], str(error)
            with self._news:
                self.view = []
                if sent in view:
                    self._take(sent, view)
                else:
                    self._trusted_from = float("inf") if self.status.admitted else 0.0
                self._news.notify_all()
                is_urgent = (self.status.ticket, self.status.digests) != (
                    before.ticket,
                    before.digests,
                )
                if not (is_urgent or self._is_over.is_set()):
                    self._news.wait(_VIEW_SECONDS)

    def _take(self, sent: Status, view: list[Status]) -> None:
        """Act on a view. This runs on the watching thread, so the next status shows the result."""
        self._trusted_from = min(self._trusted_from, time.monotonic() + _SETTLING_SECONDS)
        if (level := sent.admitted) < len(sent.digests):
            rivals = [node for node in view if node.digests[:level] == sent.digests[:level]]
            if (first := senior(rivals, level)).digests[level] == sent.digests[level]:
                self.update(admitted=level + 1)
                self.furthest = max(self.furthest, first.steps if first.generation else 0)
            else:
                self.refusal = first
            return
        self.view = [node for node in view if node.is_like(sent) and node.admitted]
        self.furthest = max(self.furthest, *(n.steps for n in self.view if n.generation), 0)
        if sent.ticket and (roster := conclude(self.view)):
            self._roster, self.view = roster, []
            self.update(ticket="", mates=[], unreached=[], wants_mean=False)
            if sent in roster.nodes:
                self.update(group=roster.name, generation=roster.generation)
            else:
                self.stays_out = True
