"""Updated weights, on their way from the owner's masters to every node's copy.

Buckets fill in the order of backward, so they are published in reverse: what a forward needs first
arrives first.
"""

import weakref
from collections import deque
from collections.abc import Collection, Iterable, Sequence, Set

from zpp_comm._reduction import BUCKETS_IN_FLIGHT
from zpp_comm._transfer import drain
from zpp_comm._weight_messages import Sent, WeightMessages
from zpp_core import Partition


class Publication:
    def __init__(self, partition: Partition, messages: WeightMessages) -> None:
        self._messages, self._is_alone = messages, partition.topology.nodes == 1
        self.buckets = dict(reversed(list(enumerate(partition.buckets))))
        self._unsent: deque[int] = deque()
        self._unread: deque[Sent] = deque()
        self._updated: set[int] = set()
        self._changed: Sequence[bool] = ()
        self._step, self._holds_all = 0, False
        weakref.finalize(self, drain, self._unread)

    @property
    def is_complete(self) -> bool:
        return not (self._unsent or self._unread)

    def leave_out(self, tensors: Set[int]) -> None:
        """Stop sending the buckets that have only `tensors`, which never change again."""
        self.buckets = {at: b for at, b in self.buckets.items() if not tensors >= set(b.tensors)}

    def begin(self, changed: Sequence[bool], step: int, *, holds_all: bool) -> None:
        """Without `holds_all`, the oldest messages are read to make room for new ones."""
        self._unsent, self._changed, self._holds_all = deque(self.buckets), changed, holds_all
        self._updated = {tensor for tensor, is_changed in enumerate(changed) if not is_changed}
        self._step = step

    def send(self, updated: Iterable[int]) -> None:
        """Mark the tensors `updated`, and send, in order, the buckets whose masters all are."""
        self._updated.update(updated)
        while self._unsent and self._updated.issuperset(self.buckets[self._unsent[0]].tensors):
            if not self._holds_all and len(self._unread) == BUCKETS_IN_FLIGHT:
                self._read_oldest()
            sent = self._messages.send(self._unsent.popleft(), self._changed, self._step)
            self._unread.append(sent)
            if self._is_alone:  # A lone node has nothing to wait for.
                self._read_oldest()

    def receive(self, tensors: Collection[int] | None = None) -> None:
        """Bring the copies of `tensors`, by default all, up to date with what has been sent."""
        count, wanted = len(self._unread), set(tensors or ())
        while (
            tensors is not None
            and count
            and wanted.isdisjoint(self._unread[count - 1].bucket.tensors)
        ):
            count -= 1
        for _ in range(count):
            self._read_oldest()

    def _read_oldest(self) -> None:
        self._unread[0].transfer.wait()
        self._messages.read(self._unread.popleft())
