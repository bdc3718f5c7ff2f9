"""Nodes that are each a job of their own, with a coordinator on the loopback."""

import contextlib
import importlib.util
import logging
import logging.handlers
import multiprocessing
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import models
import ranks
from loops import SMALL, adamw, loss_at, weights
from models import Place
from zpp_train import Config
from zpp_train._base.address import Address
from zpp_train._elastic import lighthouse
from zpp_train._runtime.prepare import prepare_with

needs_torchft = pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="needs torchft")
ROUND, DECAY = 8, 0.99


@dataclass
class Cluster:
    """Nodes leave marks in `folder`, for which others wait."""

    folder: Path
    address: str
    settings: dict = field(default_factory=dict)

    def mark(self, name):
        (self.folder / name).touch()

    def has(self, name):
        return (self.folder / name).exists()

    def wait_for(self, *names):
        """Busily, so that it is no stall."""
        deadline = time.monotonic() + 100
        while not all(map(self.has, names)):
            assert time.monotonic() < deadline, f"{names} never came"
            assert not self.has("failed")
            sum(range(50_000))
            time.sleep(0.02)


def _coordinate(address):
    server = lighthouse.serve(Address.parse("address", address))
    signal.pause()
    server.shutdown()


@contextlib.contextmanager
def coordinator(address):
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_coordinate, args=(address,), daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def launcher(cluster):
    """Yields a function that starts a node, and returns a future of its first rank's result."""

    def run(size, function, *args, **kwargs):
        try:
            return ranks.run(1, size, function, cluster, *args, fresh=True, **kwargs)[0]
        except AssertionError as error:
            if "the process died" not in str(error):
                print(error)
                cluster.mark("failed")
            raise

    with ThreadPoolExecutor(8) as threads:
        yield lambda *args, **kwargs: threads.submit(run, *args, **kwargs)


class Node:
    """On a rank. Its batches are those of the ranks from `first_rank` on."""

    def __init__(self, cluster, name, first_rank=0, *, seed=0, model=models.Tied, **settings):
        self.cluster, self.name, self.first_rank = cluster, name, first_rank
        ranks.patch(socket, "gethostname", lambda: name)
        self._log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("zpp").addHandler(self._log)
        logging.getLogger("zpp.nodes").setLevel(logging.INFO)
        torch.manual_seed(seed)
        self.model = model()
        usual = {"precision": "fp32", "local_steps": ROUND, "coordinator": cluster.address}
        config = Config(**usual | {"drift_check_steps": 3} | cluster.settings | settings)
        _, self.optimizer = prepare_with(self.model, adamw(self.model), config, SMALL)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, DECAY)
        self.optimizer.tie_scheduler(self.scheduler)
        self.outer, self.taken = self.optimizer._prepared.outer, []

    def start_with(self, *names):
        self.cluster.mark(self.name)
        self.cluster.wait_for(*names)

    def step(self):
        place = Place(self.optimizer.steps, 0, self.first_rank + dist.get_rank())
        self.optimizer.backward(loss_at(self.model, place))
        self.optimizer.step()
        self.taken.append(self.optimizer.steps)

    def train_to(self, steps):
        while self.optimizer.steps < steps:
            self.step()

    def train_until_with(self, names):
        """And then to the end of the second round after the one in which that group began."""
        deadline = time.monotonic() + 100
        while self.group != names:
            assert time.monotonic() < deadline, self.log
            assert not self.cluster.has("failed"), self.log
            self.step()
            time.sleep(0.02)
        self.train_to((self.outer._start // ROUND + 3) * ROUND)

    @property
    def group(self):
        nodes = self.outer._roster.nodes if self.outer._roster else ()
        return "".join(node.name.partition("-")[0] for node in nodes)

    @property
    def log(self):
        return "\n".join(record.getMessage() for record in self._log.buffer)

    def finish(self):
        self.optimizer.synchronize()
        result = Result(weights(self.model), self.taken, self.scheduler.last_epoch, self.log)
        if self.optimizer._prepared.config.coordinator:
            self.outer.member.close()  # as at the end of a process
        return result


@dataclass
class Result:
    weights: dict
    taken: list
    scheduled: int
    log: str


def assert_agreed(first, *others):
    for other in others:
        torch.testing.assert_close(other.weights, first.weights, rtol=0, atol=0)
    for each in (first, *others):
        assert each.scheduled == each.taken[-1] == first.taken[-1]
        assert "drifted" not in each.log


def took_every_step(result):
    return result.taken == list(range(1, len(result.taken) + 1))
