"""Nodes emulated on one host: a network namespace each, joined by a bridge in one more."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from zpp_train._cli.bench import relay
from zpp_train._cli.launch import UsageError, uninterrupted

INTERFACE = "zpp0"
MAX_NODES = 250
# Just above the largest offloaded packet. More would let a link save up speed while it is idle.
_BURST_BYTES = 72 * 1024
# Deep enough that the link delays packets and never drops them.
_QUEUE_BYTES = 32 * 1024 * 1024


@contextmanager
def emulated_nodes(count: int) -> Iterator[list[str]]:
    """Yield the nodes' namespaces. Nothing touches the host's own network."""
    with _namespaces(count) as (switch, nodes):
        _run(f"ip -n {switch} link add name switch up type bridge")
        for node, name in enumerate(nodes):
            _run(f"ip -n {name} link add {INTERFACE} type veth peer name port{node} netns {switch}")
            _run(f"ip -n {switch} link set dev port{node} master switch up")
        _bring_up(nodes)
        yield nodes


@contextmanager
def delayed_nodes(count: int) -> Iterator[tuple[list[str], str]]:
    """As `emulated_nodes`, but through a delaying relay. Also yield `relay.set_delay`'s file."""
    with _namespaces(count) as (_, nodes), ExitStack() as stack:
        try:
            dial = stack.enter_context(relay.relayed(nodes, INTERFACE))
        except OSError as error:
            raise UsageError(f"a delay needs /dev/net/tun ({error})") from None
        _bring_up(nodes, f"mtu {relay.MTU}")
        yield nodes, dial


@contextmanager
def _namespaces(count: int) -> Iterator[tuple[str, list[str]]]:
    if sys.platform != "linux" or os.geteuid() != 0:
        raise UsageError("emulating nodes needs root on Linux, to create network namespaces")
    if not (shutil.which("ip") and shutil.which("tc")):
        raise UsageError("emulating nodes needs the ip and tc commands; install iproute2")
    switch = f"zpp-{os.getpid()}-switch"
    nodes = [f"zpp-{os.getpid()}-node{node}" for node in range(count)]
    try:
        for name in (switch, *nodes):
            _run(f"ip netns add {name}")
        # Fail now, and not in the middle of a run, if the kernel cannot throttle.
        _run(f"ip netns exec {switch} tc qdisc add dev lo root {_token_bucket(1)}")
        yield switch, nodes
    finally:
        with uninterrupted():
            for name in (*nodes, switch):
                subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


def _bring_up(nodes: list[str], options: str = "") -> None:
    for node, name in enumerate(nodes):
        _run(f"ip -n {name} address add 10.0.0.{node + 1}/24 dev {INTERFACE}")
        _run(f"ip -n {name} link set dev {INTERFACE} up {options}")
        _run(f"ip -n {name} link set dev lo up")


def throttle(mbit: float | None) -> None:
    """Limit what leaves the node that this process is in, or with None lift the limit."""
    if mbit is None:  # This fails if there is no limit.
        subprocess.run(["tc", "qdisc", "delete", "dev", INTERFACE, "root"], capture_output=True)
    else:
        _run(f"tc qdisc replace dev {INTERFACE} root {_token_bucket(mbit)}")


def sent_bytes() -> int:
    """The kernel's count of bytes that have left the node that this process is in."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    counters = {name.strip(): rest for name, _, rest in (line.partition(":") for line in lines)}
    return int(counters[INTERFACE].split()[8])


def _token_bucket(mbit: float) -> str:
    return f"tbf rate {round(mbit * 1000)}kbit burst {_BURST_BYTES} limit {_QUEUE_BYTES}"


def _run(command: str) -> None:
    result = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if result.returncode:
        raise UsageError(
            f"`{command}` failed ({result.stderr.strip()}); emulating nodes needs a kernel with "
            f"veth, bridge and tbf, and in a container also NET_ADMIN and SYS_ADMIN"
        )
