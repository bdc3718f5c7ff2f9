import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
from zpp_comm import Groups, NodeExchange
from zpp_comm._torch_internals import world_timeout
from zpp_core import Partition, Topology, predict_traffic

SHAPES = [(67, 45), (7, 5), (3, 1000), (7,), (1,), (40, 64)]
BITS = {"exact": 32, "int8": 8, "int4": 4}


def values(tensor, seed):
    generator = torch.Generator().manual_seed(100 * seed + tensor)
    # Tensors of very different sizes show any block that spans two.
    result = torch.randn(math.prod(SHAPES[tensor]), generator=generator) * 100.0 ** (tensor % 2)
    return result.to(ranks.device())


class Job:
    def __init__(self, format, dtype=torch.float32):
        self.topology = Topology.from_env()
        self.partition = Partition(SHAPES, self.topology, bucket_elements=1024)
        groups = Groups(self.topology, ranks.device())
        self.exchange = NodeExchange(
            self.partition, groups, gradients=format, weights=format, dtype=dtype
        )
        self.copies = [self.shard(t, seed=99).to(dtype) for t in range(len(SHAPES))]
        for tensor, copy in enumerate(self.copies):
            self.exchange.track(tensor, copy)

    def shard(self, tensor, seed):
        return values(tensor, seed)[self.partition.shards[tensor]]

    def add(self, tensors):
        for tensor in tensors:
            self.exchange.add_gradient(tensor, self.shard(tensor, self.topology.node))

    def descend(self, rate):
        gradients = self.exchange.reduce()
        self.exchange.sum(torch.zeros(5))
        for master, gradient in zip(self.exchange.masters, gradients, strict=True):
            if gradient is not None:
                master.sub_(gradient, alpha=rate)
        self.exchange.publish()
        self.exchange.clear()


def descend_once(format):
    job = Job(format)
    job.add(random.Random(job.topology.node).sample(range(len(SHAPES)), len(SHAPES)))
    job.descend(rate=1)
    traffic = job.exchange.traffic
    # Further steps with zero gradients send what the first difference lost to rounding.
    for _ in range(6):
        for tensor, copy in enumerate(job.copies):
            job.exchange.add_gradient(tensor, torch.zeros_like(copy))
        job.descend(rate=1)
    bits = BITS[format]
    assert traffic == predict_traffic(job.partition, gradient_bits=bits, weight_bits=bits)
    return job.copies


@pytest.mark.parametrize(("format", "limit"), [("exact", 1e-6), ("int8", 0.008), ("int4", 0.14)])
@pytest.mark.parametrize(("nodes", "ranks_per_node"), [(1, 2), (2, 1), (3, 2)])
def test_copies_move_by_the_mean_gradient_and_bytes_are_as_predicted(
    nodes, ranks_per_node, format, limit
):
    results = ranks.run(nodes, ranks_per_node, descend_once, format)
    for rank, copies in enumerate(results):
        assert_close(copies, results[rank % ranks_per_node], rtol=0, atol=0)
    for tensor in range(len(SHAPES)):
        moved = values(tensor, 99) - torch.cat([r[tensor] for r in results[:ranks_per_node]])
        mean = sum(values(tensor, node) for node in range(nodes)) / nodes
        error = (moved - mean).norm() / mean.norm()
        if len(mean) < 1024:
            assert error < 1e-6
        else:
            assert (format != "exact") * limit / 4 <= error < limit


def overlap_with_surprises(overlap):
    job = Job("int4", torch.bfloat16)
    everything, node, sent = list(range(len(SHAPES))), job.topology.node, []
    steps = [
        everything,
        everything[::-1] if node else everything,
        [*everything, 0] if node else everything,  # late, on one node only
        [*everything, 0] if node else everything,  # by now it is expected
        [2] if node else [0, 2],
        everything,
    ]
    for step, tensors in enumerate(steps):
        if overlap:
            job.exchange.begin_last_backward()
        if step == 5 and node == 0:
            job.add(everything)
            job.exchange.clear()
        job.add(tensors)
        job.descend(rate=0.1)
        sent.append(job.exchange.traffic.gradient_bytes)
    return job.copies, [nbytes > sent[0] for nbytes in sent]


def test_overlap_changes_no_bit_and_resends_only_after_a_surprise():
    with_overlap, without = (ranks.run(2, 2, overlap_with_surprises, on) for on in (True, False))
    for (copies, resent), (expected, _) in zip(with_overlap, without, strict=True):
        assert_close(copies, expected, rtol=0, atol=0)
        assert resent == [False, False, True, False, False, True]


def end_several_last_backwards(overlap):
    job, sent = Job("exact"), []
    everything = range(len(SHAPES))
    # The last backwards of each step, and then what comes after them.
    steps = [([everything, [0, 2]], [2]), *[([everything], [0])] * 2]
    for backwards, late in steps:
        for tensors in backwards:
            if overlap:
                job.exchange.begin_last_backward()
            job.add(tensors)
            job.exchange.end_last_backward()
        job.add(late)
        job.descend(rate=0.1)
        sent.append(job.exchange.traffic.gradient_bytes)
    return job.copies, sent


def test_gradients_after_the_last_backward_count_and_are_then_waited_for():
    (copies, sent), (expected, once) = (
        ranks.run(2, 1, end_several_last_backwards, on)[0] for on in (True, False)
    )
    assert_close(copies, expected, rtol=0, atol=0)
    assert [nbytes > once[0] for nbytes in sent] == [False, True, False]


def poison_one_element(value):
    job = Job("int4")
    job.add(range(len(SHAPES)))
    if job.topology.rank == 3:
        gradient = torch.zeros_like(job.copies[0])
        gradient[0] = value  # owned by the other node
        job.exchange.add_gradient(0, gradient)
    return job.exchange.sum(torch.cat(job.exchange.reduce()).square().sum()).item()


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_non_finite_gradient_survives_quantization_and_reaches_every_rank(value):
    assert not any(map(math.isfinite, ranks.run(2, 2, poison_one_element, value)))


def check_groups(sizes):
    groups = Groups(Topology.of(sizes, dist.get_rank()), ranks.device())
    assert (groups.node.name(), groups.node_host.name()) == (dist.get_backend(), "gloo")
    for group in (groups.node, groups.cross, groups.link):
        assert group._get_backend(groups.device).options._timeout == ranks.TIMEOUT
    assert world_timeout(groups.device) == ranks.TIMEOUT
    strided = torch.arange(6, dtype=torch.int16).view(2, 3).t()
    assert torch.equal(groups.broadcast(strided + dist.get_rank()).cpu(), strided)
    assert groups.broadcast(torch.tensor(dist.get_rank() == 0)).item() is True


@pytest.mark.parametrize("sizes", [(2, 2), (1, 3)], ids=str)
def test_groups_inherit_the_timeout_and_broadcast_any_tensor(sizes):
    ranks.run(2, sizes, check_groups, sizes)


def misuse():
    groups, partition = Groups(Topology(1, 1), ranks.device()), Partition(SHAPES, Topology(1, 1))
    with pytest.raises(ValueError, match="does not describe rank 0 of 1"):
        Groups(Topology(2, 1))
    with pytest.raises(ValueError, match="gradients is 'int3'"):
        NodeExchange(partition, groups, gradients="int3")
    exchange = NodeExchange(partition, groups)
    with pytest.raises(ValueError, match="gradient has 2 elements"):
        exchange.add_gradient(0, torch.zeros(2))
    with pytest.raises(ValueError, match="must be contiguous"):
        exchange.track(0, torch.zeros(45, 67).t())
    with pytest.raises(RuntimeError, match="only 0 of 6 tensors are tracked"):
        exchange.reduce()


def test_misuse_is_refused():
    ranks.run(1, 1, misuse)
