"""A switch that holds every packet for a while. Not every kernel has netem."""

import ctypes
import fcntl
import mmap
import os
import select
import struct
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

MTU = 65000
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_CLONE_NEWNET = 0x40000000
_SECONDS = struct.Struct("d")


@contextmanager
def relayed(namespaces: Sequence[str], interface: str) -> Iterator[str]:
    """Give each namespace `interface`, for the address x.x.x.(index + 1).

    Yields the path of the *dial*, a file through which any process can `set_delay`.
    """
    with ExitStack() as stack:
        dial = stack.enter_context(tempfile.NamedTemporaryFile(prefix="zpp-delay-"))
        dial.truncate(_SECONDS.size)
        delay = stack.enter_context(mmap.mmap(dial.fileno(), 0))
        ports: list[int] = []
        for namespace in namespaces:
            ports.append(_open_port(namespace, interface))
            stack.callback(os.close, ports[-1])
        done = threading.Event()
        thread = threading.Thread(target=_forward, args=(ports, delay, done), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)
        yield dial.name


def set_delay(dial: str, seconds: float) -> None:
    with Path(dial).open("r+b") as file:
        file.write(_SECONDS.pack(seconds))


def _open_port(namespace: str, interface: str) -> int:
    """Open a tun device in `namespace`, from a new thread, since `setns` moves its caller there."""
    results: list[int | OSError] = []

    def inside() -> None:
        try:
            with Path("/run/netns", namespace).open("rb") as home:
                if ctypes.CDLL(None, use_errno=True).setns(home.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "setns failed")
            port = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            fcntl.ioctl(
                port, _TUNSETIFF, struct.pack("16sH22x", interface.encode(), _TUN_WITHOUT_HEADER)
            )
            results.append(port)
        except OSError as error:
            results.append(error)

    thread = threading.Thread(target=inside)
    thread.start()
    thread.join()
    if isinstance(results[0], OSError):
        raise results[0]
    return results[0]


def _forward(ports: Sequence[int], delay: mmap.mmap, done: threading.Event) -> None:
    held: deque[tuple[float, int, bytes]] = deque()
    while not done.is_set():
        wait = max(0, held[0][0] - time.monotonic()) if held else 0.1
        for port in select.select(ports, [], [], wait)[0]:
            packet = os.read(port, MTU)
            if packet[0] >> 4 == 4 and 1 <= packet[19] <= len(ports):  # IPv4, to one of the nodes
                due = time.monotonic() + _SECONDS.unpack_from(delay)[0]
                held.append((due, ports[packet[19] - 1], packet))
        while held and held[0][0] <= time.monotonic():
            with suppress(OSError):  # That node's link is down.
                os.write(*held.popleft()[1:])
