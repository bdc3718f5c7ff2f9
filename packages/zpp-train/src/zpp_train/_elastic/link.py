"""A connection to one rank of another node.

Note [Links]
gloo cannot call off a wait, and cannot tell a slow peer from a silent one, so these messages have
plain sockets. A frame is a label, a length and that many bytes, which are only ever copied into a
tensor whose size the receiver knows. Labels let each node post its messages in an order of its own.

One thread writes, so sending never waits, and another reads all that comes. An idle link carries
pings for as long as its rank is working. A wait fails only when its own message can no longer come.
"""

import queue
import select
import socket
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from zpp_train._elastic.pulse import Pulse

SILENT_SECONDS = 4.0
_PING_SECONDS, _TICK_SECONDS = 1.0, 0.25
_HEADER = struct.Struct("<qQ")
# Labels from 0 up are the caller's. LEAVING announces a meeting, and ENDING that the rank is gone
# for good.
_PING, _LEAVING, _ENDING = -1, -2, -3


class Broken(RuntimeError):
    """The group cannot go on as it is."""


class Link:
    """See Note [Links]. Without a `connection` it is closed from the start.

    Attributes:
        fellows: the links to all ranks of the same node. If one falls silent, the others may go on
            pinging while they wait for it, so a wait then cuts them all.
        is_closed: whether nothing more will come.
        has_left: whether the other rank has said that it goes to a meeting.
    """

    def __init__(self, connection: socket.socket | None, pulse: Pulse) -> None:
        self._connection, self._pulse = connection, pulse
        self._outbox = queue.SimpleQueue[tuple[int, bytes]]()
        self._inbox = defaultdict[int, deque[bytearray]](deque)
        self._news = threading.Condition()
        self.is_closed, self.has_left, self._silence = connection is None, False, 0.0
        self.fellows: Sequence[Link] = [self]
        if connection is not None:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for job in (self._write, self._read):
                # Each thread has and closes its own duplicate, so no socket is closed while in use.
                own = connection.dup()
                threading.Thread(target=job, args=(own,), name="zpp-link", daemon=True).start()

    def send(self, label: int, data: bytes) -> None:
        self._outbox.put((label, data))

    def peek(self, label: int) -> bytearray | None:
        """The next message with this label, if it has come."""
        with self._news:
            return self._inbox[label][0] if label in self._inbox else None

    def receive(self, label: int, is_futile: Callable[[], bool] = bool) -> bytearray:
        while not (label in self._inbox or self.is_closed or is_futile()):
            self._wait(lambda: label in self._inbox)
        with self._news:
            if label not in self._inbox:
                raise Broken("a node has left")
            data = self._inbox[label].popleft()
            if not self._inbox[label]:
                del self._inbox[label]
            return data

    def stop_sending(self, *, for_good: bool) -> None:
        """Close this direction after the queued messages. The other direction stays open."""
        self.send(_ENDING if for_good else _LEAVING, b"")

    def wait_until_closed(self) -> None:
        while not self.is_closed:
            self._wait(bool)

    def cut(self) -> None:
        """End both threads, and with them the socket."""
        self.stop_sending(for_good=True)
        if self._connection is not None:
            with suppress(OSError), closing(self._connection):
                self._connection.shutdown(socket.SHUT_RDWR)
        with self._news:
            self.is_closed = True
            self._news.notify_all()

    def _wait(self, is_done: Callable[[], bool]) -> None:
        """Wait one tick at most, after cutting all links to the peer's node if one is silent."""
        if any(link._silence >= SILENT_SECONDS for link in self.fellows):
            for link in self.fellows:
                link.cut()
        with self._pulse.waiting(), self._news:
            self._news.wait_for(lambda: self.is_closed or is_done(), _TICK_SECONDS)

    def _write(self, own: socket.socket) -> None:
        with suppress(OSError), own:
            label = _PING
            while label not in (_LEAVING, _ENDING):
                try:
                    label, data = self._outbox.get(timeout=_PING_SECONDS)
                except queue.Empty:
                    label, data = _PING, b""
                if label != _PING or self._pulse.is_working():
                    own.sendall(_HEADER.pack(label, len(data)), socket.MSG_MORE if data else 0)
                    own.sendall(data)
            own.shutdown(socket.SHUT_WR)

    def _read(self, connection: socket.socket) -> None:
        label = _PING
        with suppress(OSError, EOFError, MemoryError, OverflowError), connection:
            while True:
                label, size = _HEADER.unpack(self._take(connection, _HEADER.size))
                data = self._take(connection, size)
                with self._news:
                    self.has_left |= label == _LEAVING
                    if label >= 0:
                        self._inbox[label].append(data)
                        self._news.notify_all()
                # Reply in kind: the ending rank waits for that, to know that all its messages have
                # arrived.
                if label == _ENDING:
                    self.stop_sending(for_good=True)
        with self._news:
            self.is_closed = True
            self._news.notify_all()
        # The connection ended with no farewell, so the peer has died.
        if label not in (_LEAVING, _ENDING):
            # Give the messages of its node's other ranks time to arrive, before all their links are
            # cut.
            time.sleep(_PING_SECONDS)
            self._silence = SILENT_SECONDS

    def _take(self, connection: socket.socket, size: int) -> bytearray:
        """Read `size` bytes. Silence counts only while this rank works, so all nodes may pause."""
        rest, poll = memoryview(data := bytearray(size)), select.poll()
        poll.register(connection, select.POLLIN)
        while rest:
            if not poll.poll(1000 * _TICK_SECONDS):
                self._silence += _TICK_SECONDS * self._pulse.is_working()
            elif count := connection.recv_into(rest):
                rest, self._silence = rest[count:], 0.0
            else:
                raise EOFError
        return data
