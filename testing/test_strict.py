"""Strict mode catches a planted fault of each kind, and lets the same code pass once mended."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ranks
import strict


def ones(*shape):
    return torch.ones(shape, device="cuda")


def launch_in_two_groups(is_faulty):
    other = dist.new_group()
    groups = (other, None) if is_faulty and dist.get_rank() else (None, other)
    for work in [dist.all_reduce(ones(1), group=group, async_op=True) for group in groups]:
        work.wait()


def launch_in_a_ring(is_faulty):
    """No two ranks share two groups, so only the order of the whole job shows the cycle."""
    pairs, rank = [dist.new_group([at, (at + 1) % 3]) for at in range(3)], dist.get_rank()
    mine = [rank, (rank - 1) % 3]
    order = mine if is_faulty else sorted(mine)
    for work in [dist.all_reduce(ones(1), group=pairs[at], async_op=True) for at in order]:
        work.wait()


def trade(tag=0, size=4):
    peer = 1 - dist.get_rank()
    pairs = (dist.irecv, ones(size)), (dist.isend, ones(4))
    for work in dist.batch_isend_irecv([dist.P2POp(*pair, peer, tag=tag) for pair in pairs]):
        work.wait()


def use_a_tag(is_faulty):
    trade(tag=7 * is_faulty)


def receive_into_a_larger_buffer(is_faulty):
    trade(size=4 + is_faulty)


def send_outside_a_batch(is_faulty):
    dist.isend(ones(4), 1 - dist.get_rank()) if is_faulty else trade()


def reduce_a_host_tensor(is_faulty):
    dist.all_reduce(torch.ones(1) if is_faulty else ones(1))


def mix_devices(is_faulty):
    ones(3) + (torch.ones(3) if is_faulty else torch.ones(()))


def use_another_ranks_gpu(is_faulty):
    ones(3) + torch.ones(3, device="cuda:5" if is_faulty else "cuda")


def keep_adams_counter_on_the_host(is_faulty):
    (weight := ones(3).requires_grad_()).grad = ones(3)
    optimizer = torch.optim.AdamW([weight], fused=not is_faulty)
    optimizer.step()
    optimizer.param_groups[0].update(fused=True)
    optimizer.step()


def read_on_another_stream(is_faulty):
    x, side = ones(3), torch.cuda.Stream()
    if not is_faulty:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    torch.cuda.synchronize()


def free_what_another_stream_reads(is_faulty):
    x, side = ones(3), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if not is_faulty:
        x.record_stream(side)
    del x
    ones(3)


def read_before_the_collectives_wait(is_faulty):
    work = dist.all_reduce(x := ones(3), async_op=True)
    if not is_faulty:
        work.wait()
    x.sum()


def read_a_download_too_early(is_faulty):
    pinned = torch.zeros(3, pin_memory=True).copy_(ones(3), non_blocking=True)
    if not is_faulty:
        torch.cuda.synchronize()
    assert pinned.sum() == 3, "it has not arrived"


def change_an_upload_too_early(is_faulty):
    ones(3).copy_(pinned := torch.zeros(3, pin_memory=True), non_blocking=True)
    if not is_faulty:
        torch.cuda.synchronize()
    pinned.add_(1)


@pytest.mark.parametrize(
    ("size", "function", "message"),
    [
        (2, launch_in_two_groups, "no common order"),
        (3, launch_in_a_ring, "no common order"),
        (2, use_a_tag, "NCCL ignores tags"),
        (2, receive_into_a_larger_buffer, "meets rank 1's"),
        (2, send_outside_a_batch, "outside batch_isend_irecv"),
        (1, reduce_a_host_tensor, "No backend type associated with device type cpu"),
        (1, mix_devices, "on the same device"),
        (1, use_another_ranks_gpu, "cuda:0 and cuda:5"),
        (1, keep_adams_counter_on_the_host, "on the same device"),
        (1, read_on_another_stream, "race between streams"),
        (1, free_what_another_stream_reads, "freed without record_stream"),
        (1, read_before_the_collectives_wait, "has not waited for allreduce"),
        (1, read_a_download_too_early, "it has not arrived"),
        (1, change_an_upload_too_early, "race with the host"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_caught(size, function, message):
    ranks.run(1, size, function, False, backend="strict")
    with pytest.raises(AssertionError, match=message):
        ranks.run(1, size, function, True, backend="strict")


def recompute_dropout():
    (x := ones(64)).requires_grad_()
    output = checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_activation_checkpointing_restores_the_devices_generator():
    ranks.run(1, 1, recompute_dropout, backend="strict")


def count_waits():
    counts = []
    for action in (
        lambda x: x.add(1),
        lambda x: torch.empty(3, pin_memory=True).copy_(x, non_blocking=True),
        dist.all_reduce,
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1], device="cuda"),
    ):
        with strict.host_waits() as waits:
            action(ones(3))
        counts.append(len(waits))
    return counts


def test_the_hosts_waits_for_the_device_are_counted():
    assert ranks.run(1, 1, count_waits, backend="strict") == [[0, 0, 0, 1, 1, 1, 1]]
