"""Ports for servers that other processes will start."""

import socket

_held: list[socket.socket] = []


def reserved_port() -> int:
    """A loopback port that Linux gives to nobody who asks for any port, while this process lives.

    A port that was merely free a moment ago often goes to one of gloo's many sockets before its
    server has imported torch. So a socket stays bound to it, without listening. The server can
    still listen there, because both set SO_REUSEADDR.
    """
    _held.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
