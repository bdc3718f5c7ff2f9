"""Trying each back end between all ranks. They agree on the result through the store alone."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zpp_train._job import joining
from zpp_train._job.agreement import from_all_ranks

_POLL_SECONDS = 0.05
# The store may end with the first rank that leaves, so each stays until all have read the verdict.
_SECONDS_TO_BE_HEARD = 3.0
_MOST_HOSTS, _LONGEST_CAUSE = 8, 400
_CONNECTED = "connected"
_ADVICE = {
    "gloo": "Every job uses gloo, also beside NCCL, and by default gloo takes the address that the "
    "host's name resolves to",
    "nccl": "NCCL_DEBUG=INFO shows the interface that NCCL takes, and why it fails",
}


class NoConnectionError(Exception):
    """Raised on all ranks. A thread may be stuck in the back end, so the process must end."""


def join_and_try(seconds: float) -> tuple[torch.device, list[str]]:
    """Join the job, and return this rank's device and the back ends that have been tried."""
    if dist.is_initialized():
        device, world = joining.join(), dist.distributed_c10d._get_default_group()
        store, backend = world.get_group_store(), "nccl" if device.type == "cuda" else "gloo"
        meeting = joining.Meeting(store, world.rank(), world.size(), backend, device)
    else:
        meeting = joining.meet()
    trial = _Trial(meeting, seconds)
    # Try gloo before the default group starts, which on CPUs would wait for half an hour if gloo
    # cannot connect.
    trial.run("gloo", lambda: _use_gloo(meeting, trial.store, seconds))
    if not dist.is_initialized():
        joining.start(meeting)
    if meeting.backend == "nccl":
        trial.run("nccl", lambda: _use_nccl(meeting.device))
    return joining.join(seconds), list(dict.fromkeys((meeting.backend, "gloo")))


class _Trial:
    def __init__(self, meeting: joining.Meeting, seconds: float) -> None:
        self._rank, self._size, self._seconds = meeting.rank, meeting.world_size, seconds
        number = meeting.store.add(f"zpp/doctor/{self._rank}", 1)
        self.store = _under(f"zpp/trial/{number}", meeting.store)
        # A separate connection, since the trial may block the store's own for long.
        self._board = self.store.clone()
        self._board.set(f"host/{self._rank}", json.dumps(_this_host(meeting.backend)))
        keys = [f"host/{rank}" for rank in range(self._size)]
        self._hosts = [json.loads(each) for each in self._board.multi_get(keys)]
        by_backend = {host["backend"]: host["name"] for host in self._hosts}
        if len(by_backend) > 1:
            self._wait_for_readers("hosts")
            raise NoConnectionError(
                f"torch finds a GPU on {by_backend['nccl']}, but none on {by_backend['gloo']}. "
                f"Check the driver, the build of torch and CUDA_VISIBLE_DEVICES there"
            )

    def run(self, backend: str, use: Callable[[], None]) -> None:
        """The first failure on any rank ends the wait on all."""
        outcome, deadline = _in_a_thread(use), time.monotonic() + self._seconds
        while not self._board.check([backend]):
            if wait([outcome], _POLL_SECONDS).done:
                if (error := outcome.exception()) is not None:
                    self._fail(backend, " ".join(str(error).split())[:_LONGEST_CAUSE])
                elif self._board.add(f"{backend}/passed", 1) == self._size:
                    self._board.compare_set(backend, "", _CONNECTED)
                outcome = Future()
            elif time.monotonic() > deadline:
                self._fail(backend, f"no answer from all ranks within {self._seconds:g} s")
        if (verdict := self._board.get(backend).decode()) != _CONNECTED:
            self._wait_for_readers(backend)
            raise NoConnectionError(self._explained(backend, verdict))

    def _fail(self, backend: str, cause: str) -> None:
        place = f"rank {self._rank} on {self._hosts[self._rank]['name']}"
        self._board.compare_set(backend, "", f"{place}: {cause}")

    def _wait_for_readers(self, topic: str) -> None:
        key, deadline = f"{topic}/readers", time.monotonic() + _SECONDS_TO_BE_HEARD
        with suppress(dist.DistError):
            readers = self._board.add(key, 1)
            while readers < self._size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                readers = self._board.add(key, 0)

    def _explained(self, backend: str, cause: str) -> str:
        hosts = dict.fromkeys(
            f"\n  {host['name']} has {host[backend]}, and the interfaces {host['interfaces']}"
            for host in self._hosts
        )
        return (
            f"{backend} does not connect the ranks ({cause}). {_ADVICE[backend]}. On every node, "
            f"set {_variable(backend)} to the interface that reaches the other nodes, and open all "
            f"TCP ports to them.{''.join(list(hosts)[:_MOST_HOSTS])}"
        )


def _use_gloo(meeting: joining.Meeting, store: Any, seconds: float) -> None:
    # gloo gets twice the time, so that the trial's timeout, with its better message, comes first.
    place = meeting.rank, meeting.world_size, timedelta(seconds=2 * seconds)
    group: Any = dist.ProcessGroupGloo(_under("gloo-group", store), *place)
    group.allreduce([torch.ones(1)]).wait()


def _use_nccl(device: torch.device) -> None:
    torch.cuda.set_device(device)  # The current device is set for each thread.
    from_all_ranks(None)


def _in_a_thread(call: Callable[[], None]) -> Future[None]:
    """Unlike an executor's, this thread does not keep the process alive."""
    outcome = Future[None]()

    def run() -> None:
        try:
            call()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, name="zpp-doctor", daemon=True).start()
    return outcome


def _this_host(backend: str) -> dict[str, str]:
    name, interfaces = socket.gethostname(), ", ".join(each for _, each in socket.if_nameindex())
    host = {"name": name, "backend": backend, "interfaces": interfaces}
    for each in _ADVICE:
        value = os.environ.get(_variable(each))
        host[each] = f"{_variable(each)}={value}" if value else f"no {_variable(each)}"
    if not os.environ.get(_variable("gloo")):
        try:
            host["gloo"] += f", a name that resolves to {socket.gethostbyname(name)}"
        except OSError:
            host["gloo"] += ", a name that does not resolve"
    return host


def _variable(backend: str) -> str:
    return f"{backend.upper()}_SOCKET_IFNAME"


def _under(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
