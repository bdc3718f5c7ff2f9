"""The one port on which a rank listens, and the way to another rank's.

A caller first sends a *knock* of fixed length: a group's name and its own rank there, or `FACTS`.
Anything else is dropped.
"""

import json
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress

from zpp_train._base.address import Address

CONNECT_SECONDS = 5.0
_KNOCK_BYTES = 64
_FACTS = "facts"
_MOST_FACT_BYTES = 1 << 26
# The most connections kept unclaimed. Such ones come from failed meetings, or from strangers.
_MOST_WAITING = 1024


class Door:
    """A rank's listening socket, bound only to the address from which it reaches `coordinator`.

    Attributes:
        facts: the node's model and config, which a refused node reads to name the difference.
    """

    def __init__(self, coordinator: Address) -> None:
        family, kind, _, _, target = socket.getaddrinfo(*coordinator, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # This only picks a route, and sends nothing.
            self._server = socket.create_server((probe.getsockname()[0], 0), family=family)
        self.address = Address(*self._server.getsockname()[:2])
        self.facts: Mapping[str, str] = {}
        self._waiting: dict[bytes, socket.socket] = {}
        self._news = threading.Condition()
        threading.Thread(target=self._serve, name="zpp-door", daemon=True).start()

    def admit(self, group: str, rank: int, seconds: float) -> socket.socket | None:
        knock = _knock(f"{group}/{rank}")
        with self._news:
            self._news.wait_for(lambda: knock in self._waiting, seconds)
            return self._waiting.pop(knock, None)

    def close(self) -> None:
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)  # which ends `accept`

    def _serve(self) -> None:
        with self._server, suppress(OSError):
            while True:
                connection, _ = self._server.accept()
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb", buffering=0) as stream:
            connection.settimeout(CONNECT_SECONDS)
            knock = b"".join(stream.read(1) or b"" for _ in range(_KNOCK_BYTES))
            if knock == _knock(_FACTS):
                connection.sendall(json.dumps(self.facts).encode())
            elif knock.startswith(b"zpp "):
                with self._news:
                    self._waiting[knock] = connection.dup()
                    if len(self._waiting) > _MOST_WAITING:
                        self._waiting.pop(next(iter(self._waiting))).close()
                    self._news.notify_all()


def visit(address: Address, group: str, rank: int) -> socket.socket | None:
    with suppress(OSError):
        return _call(address, f"{group}/{rank}")
    return None


def facts_at(address: Address) -> dict[str, str] | None:
    with suppress(OSError, ValueError, TypeError), _call(address, _FACTS) as connection:
        return dict(json.loads(connection.makefile("rb").read(_MOST_FACT_BYTES)))
    return None


def _call(address: Address, purpose: str) -> socket.socket:
    connection = socket.create_connection(address, CONNECT_SECONDS)
    connection.sendall(_knock(purpose))
    return connection


def _knock(purpose: str) -> bytes:
    return f"zpp {purpose}".encode().ljust(_KNOCK_BYTES)
