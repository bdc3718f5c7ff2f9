"""Nodes that leave and join a running job. tools/faults.py throws a hundred faults at one."""

import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import commands
import models
import ranks
import zpp_train
from elastic_nodes import (
    ROUND,
    Cluster,
    Node,
    assert_agreed,
    coordinator,
    launcher,
    needs_torchft,
    took_every_step,
)
from ports import reserved_port
from zpp_train._elastic import member

pytestmark = needs_torchft


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path, f"127.0.0.1:{reserved_port()}")


@pytest.fixture
def start(cluster):
    with coordinator(cluster.address), launcher(cluster) as start:
        yield start


def listening_hosts():
    """Of this process's sockets, as the kernel writes them."""
    own = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = (Path(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
    return {r[1].partition(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own}


def undisturbed(cluster, name, first_rank, **settings):
    node = Node(cluster, name, first_rank, **settings)
    node.optimizer.set_batch_size(5 if dist.get_rank() + first_rank < 2 else 3)
    if node.optimizer._prepared.config.coordinator:
        node.start_with("a", "b")
        node.train_to(11)
        assert listening_hosts() == {"0100007F"}
        with socket.create_connection(node.outer.member._door.address) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n" * 10)
        if name == "a":  # Only one node saves, and so sends its messages in another order.
            zpp_train.save(cluster.folder / "saved", node.model, node.optimizer)
    node.train_to(2 * ROUND + 3)
    node.optimizer.synchronize()
    node.train_to(3 * ROUND)
    return node.finish()


def test_with_no_fault_the_job_has_the_bits_of_one_without_a_coordinator(cluster, start):
    nodes = start(2, undisturbed, "a", 0), start(1, undisturbed, "b", 2, stage=2)
    fixed = ranks.run(2, (2, 1), undisturbed, cluster, "", 0, coordinator=None, fresh=True)[0]
    assert_agreed(fixed, *(node.result() for node in nodes))
    assert not any("taken" in node.result().log for node in nodes)


def momentum_after_rounds(cluster):
    node = Node(cluster, "a")
    node.train_to(3 * ROUND)
    node.outer.settle()
    for tensor, followed in enumerate(node.outer._momenta):
        own = torch.cat([node.outer._momentum[piece.in_row] for piece in node.outer._owned(tensor)])
        assert own.abs().max() > 1e-3
        assert_close(followed, own, rtol=0, atol=1e-6)


def test_the_momentum_that_a_node_follows_is_the_owners(start):
    start(1, momentum_after_rounds).result()


def freezing_late(cluster):
    node = Node(cluster, "a", frozen="int8")
    node.model.blocks[0].requires_grad_(False)
    with pytest.raises(ValueError, match="freeze the weights before prepare"):
        zpp_train.quantize_frozen(node.model, node.optimizer)


def test_weights_cannot_become_codes_after_prepare(start):
    start(1, freezing_late).result()


def founder(cluster, name, first_rank, fault=None):
    node = Node(cluster, name, first_rank)
    node.start_with("a", "b", "c")
    node.train_to(ROUND + 3)
    if fault is not None:
        fault()
    node.train_until_with("ab")
    cluster.mark("alone")
    node.train_until_with("abd")
    return node.finish()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def late_comer(cluster):
    cluster.wait_for("alone")
    node = Node(cluster, "d", 4, seed=1, stage=2)
    node.train_until_with("abd")
    return node.finish()


def test_survivors_go_on_and_a_new_node_joins_them_at_the_end_of_a_round(start):
    a, b, c = start(2, founder, "a", 0), start(1, founder, "b", 2), start(1, founder, "c", 3, die)
    a, b, d = (node.result() for node in (a, b, start(3, late_comer)))
    assert "the process died" in str(c.exception())
    assert_agreed(a, b, d)
    assert took_every_step(a)
    assert took_every_step(b)
    assert "going on without c-" in a.log
    assert "bytes of weights from" in d.log
    assert d.taken[0] > 2 * ROUND


def stalling(cluster, name):
    node = Node(cluster, name, ord(name))
    node.start_with("a", "b")
    node.train_to(5)
    if name == "a":
        node.train_until_with("a")
        cluster.mark("alone")
    else:
        while dist.get_rank() == 1 and not cluster.has("alone"):
            time.sleep(0.5)
        while node.optimizer.steps < 3 * ROUND:
            node.step()
    node.train_until_with("ab")
    return node.finish()


def test_a_node_with_a_stalled_rank_is_left_behind_and_comes_back(start):
    a, b = (node.result() for node in [start(1, stalling, "a"), start(2, stalling, "b")])
    assert_agreed(a, b)
    assert took_every_step(a)
    assert not took_every_step(b)
    assert "has taken" in b.log


def without_coordinator(cluster, name):
    node = Node(cluster, name, ord(name))
    node.start_with("a", "b")
    node.train_to(3)
    cluster.mark(f"{name} has begun")
    cluster.wait_for("lost")
    node.train_to(2 * ROUND)
    node.optimizer.synchronize()
    cluster.mark(f"{name} has gone on")
    if name == "b":
        cluster.wait_for("a has gone on")
        die()
    node.train_until_with("a")
    return node.finish()


def test_a_lost_coordinator_costs_no_step(cluster):
    with launcher(cluster) as start:
        with coordinator(cluster.address):
            a, _ = [start(1, without_coordinator, name) for name in "ab"]
            cluster.wait_for("a has begun", "b has begun")
        cluster.mark("lost")
        cluster.wait_for("a has gone on", "b has gone on")
        with coordinator(cluster.address):
            assert took_every_step(a.result())
    assert "has taken" not in a.result().log


def out_of_step(cluster, name):
    node = Node(cluster, name, ord(name), seed=ord(name))
    node.start_with("a", "b")
    node.train_to(5)
    if name == "a":
        node.optimizer.synchronize()
    node.train_to(2 * ROUND)
    if name == "b":
        max(node.outer.anchors, key=len)[0] += 1
    while node.outer._roster.generation < 3:
        assert node.optimizer.steps < 500, node.log
        node.step()
        time.sleep(0.02)
    node.train_until_with("ab")
    return node.finish()


def test_nodes_that_start_synchronize_or_drift_apart_come_together(start):
    a, b = (node.result() for node in [start(1, out_of_step, name) for name in "ab"])
    assert_close(a.weights, b.weights, rtol=0, atol=0)
    assert "drifted" in a.log + b.log


class Frozen(models.Tied):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.register_buffer("projection", torch.randn(5))


class OtherLayer(Frozen):
    def __init__(self):
        super().__init__()
        self.blocks[1].norm.__class__ = type("OtherNorm", (torch.nn.LayerNorm,), {})


def host(cluster):
    node = Node(cluster, "z", model=Frozen)
    node.step()
    cluster.mark("running")
    node.train_until_with("az")
    return node.finish(), node.model.projection


MISFITS = [
    ({"local_steps": 4}, "Config.local_steps is 4 on this node but 8 on z-"),
    ({"model": models.Tied}, "parameter blocks.0.norm.weight is 'trainable .* but 'frozen"),
    ({"model": OtherLayer}, "the class of the layer blocks.1.norm is 'OtherNorm'"),
    ({"seed": 1}, "the checksum of the frozen blocks.0.up.weight is"),
]


def misfit(cluster, settings, cause):
    cluster.wait_for("running")
    with pytest.raises(ValueError, match=f"the job refuses this node: {cause}"):
        Node(cluster, "a", **{"model": Frozen} | settings).step()


def saving_another_job(cluster, address):
    node = Node(cluster, "a", model=Frozen, coordinator=address)
    node.step()
    node.outer.steps = 10**6
    zpp_train.save(cluster.folder / "other", node.model, node.optimizer)


def of_another_job(cluster):
    cluster.wait_for("running")
    node = Node(cluster, "a", model=Frozen)
    zpp_train.resume(cluster.folder / "other", node.model, node.optimizer)
    with pytest.raises(ValueError, match="at step 1000000 from a checkpoint of another job"):
        node.step()


def applicant(cluster):
    node = Node(cluster, "a", model=Frozen, stage=0)
    node.model.projection.zero_()
    node.train_until_with("az")
    return node.finish(), node.model.projection


def test_another_model_or_config_is_refused_by_name_and_the_job_goes_on(start):
    with coordinator(address := f"127.0.0.1:{reserved_port()}"):
        start(1, saving_another_job, address).result()
    job = start(2, host)
    for refused in [
        start(size, misfit, *each) for size, each in zip((2, 1, 1, 1), MISFITS, strict=True)
    ]:
        refused.result()
    start(1, of_another_job).result()
    (a, theirs), (z, ours) = start(2, applicant).result(), job.result()
    assert_agreed(z, a)
    assert took_every_step(z)
    assert torch.equal(ours, theirs)
    assert "both seem to read the same data" in a.log


def resuming(cluster, name, saves_at):
    folder = cluster.folder / f"disk {name}"
    node = Node(cluster, name, ord(name))
    if extra := zpp_train.resume(folder, node.model, node.optimizer):
        node.scheduler.load_state_dict(extra)
        assert node.optimizer.steps == saves_at
        node.name += " again"
        node.start_with("a again", "b again")
        node.train_until_with("ab")
    else:
        node.start_with("a", "b")
        node.train_to(saves_at)
        zpp_train.save(folder, node.model, node.optimizer, extra=node.scheduler.state_dict())
        node.train_to(3 * ROUND)
    return node.finish()


def test_a_job_resumes_from_the_newest_checkpoint_of_any_node(cluster):
    for sizes in [(1, 2), (2, 1)]:
        with coordinator(cluster.address), launcher(cluster) as start:
            nodes = start(sizes[0], resuming, "a", 5), start(sizes[1], resuming, "b", 19)
            a, b = (node.result() for node in nodes)
        assert_agreed(a, b)
    assert (a.taken[0], b.taken[0]) == (19, 20)


def bad_settings(cluster):
    ranks.patch(member, "_FIRST_CONTACT_SECONDS", 0.1)
    for settings, cause in [
        ({}, f"the coordinator at {cluster.address} has not answered .*zpp coordinate"),
        ({"ranks_per_node": 1}, "each node must be a job of its own"),
        ({"local_steps": None}, "set local_steps too"),
        ({"coordinator": "localhost"}, "must be HOST:PORT"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Node(cluster, "a", **settings)
    assert not [t for t in threading.enumerate() if t.name == "zpp-presence"]


def test_settings_that_cannot_work_are_refused_on_every_rank(cluster):
    ranks.run(1, 2, bad_settings, cluster, fresh=True)


def read_until(process, pattern):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if match := re.search(pattern, line):
            return match
    pytest.fail("".join(lines))


def test_zpp_train_joins_a_job_outlives_its_founder_and_resumes(cluster):
    def train(name, *options):
        usual = "--coordinator", cluster.address, "--local-steps=4", "--batch-size=1"
        output = cluster.folder / "text", "--output", cluster.folder / name
        return commands.started(commands.ZPP, "train", *usual, *output, *options, backend="gloo")

    (cluster.folder / "text").write_text(" ".join(map(str, range(1000))))  # It is soon evaluated.
    listen = commands.ZPP, "coordinate", "--listen", cluster.address
    with commands.started(*listen, backend="gloo") as server, train("a", "--steps=9999") as a:
        read_until(server, f"Coordinating at {cluster.address}")
        read_until(a, "step 0: this is")
        with train("b", "--steps=9999", "--seed=1", "--micro-batches=2", "--eval-every=6") as b:
            joined = int(read_until(b, r"step (\d+): this node was at step 0, and has taken")[1])
            read_until(b, "Held-out loss after step")
            a.terminate()
            read_until(a, "Stopped at step")
            read_until(b, "going on without")
            b.terminate()
            stopped = int(read_until(b, r"Stopped at step (\d+)")[1])
            assert (a.wait(), b.wait()) == (143, 143)
        assert stopped > joined > 0
        with train("b", f"--steps={stopped + 2}", "--seed=1") as b:
            read_until(b, f"Resumed at step {stopped}")
            read_until(b, "Saved the")
            assert b.wait() == 0
