"""What only a GPU would show: NCCL's order, its connections, held memory and the host's waits.

`ranks.run` checks the order of launches after every call in strict mode.
"""

import functools

import pytest
import torch
import torch.distributed as dist

import models
import ranks
import strict
import zpp_train
from loops import Recipe, both_layouts, loss_at, prepared, take_step
from models import Deep, Place

run = functools.partial(ranks.run, backend="strict")


def warmed_up(depth, layout, config):
    """The forwards and backwards of the next step, and its end."""
    # CUDA stages small copies at once, even from memory that is not pinned.
    model = Deep(depth, hidden=4000 if config.get("offload_parameters") else 53)
    config = zpp_train.Config(layout=layout, accumulation_steps=2, max_grad_norm=1, **config)
    model, optimizer = zpp_train.prepare(model, torch.optim.AdamW(model.parameters()), config)
    for step in range(2):
        take_step(model, optimizer, step, 2)
    inputs = models.batch(Place(2, 0, dist.get_rank()), "cuda")

    def passes():
        for _ in range(2):
            optimizer.backward(model(inputs, None))

    return passes, optimizer.step


def held_bytes(layout):
    """What torch's cache cannot hand out again, although no tensor uses it."""
    held = []
    for depth in (2, 6):
        passes, _ = warmed_up(
            depth, layout, {"hpz": False} if layout == "world" else {"overlap": False}
        )
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        passes()
        held.append(torch.cuda.max_memory_reserved() - torch.cuda.max_memory_allocated())
    return held


@both_layouts
def test_memory_does_not_grow_with_the_units_that_the_host_runs_ahead(layout):
    for shallow, deep in run(2, 2, held_bytes, layout):
        assert deep <= shallow


def waits_in_a_step(layout, config):
    found = []
    for depth in (2, 4):
        passes, step = warmed_up(depth, layout, config)
        with strict.host_waits() as waits:
            passes()
            if not config.get("offload_optimizer"):  # That step runs on the host.
                step()
        found.append(waits)
    return found


OFFLOAD = {"offload_optimizer": True}


@pytest.mark.parametrize(
    ("layout", "nodes", "config"),
    [
        ("node", 2, {}),
        ("node", 2, {"stage": 1, "weights": "rot2"}),
        ("world", 2, {}),
        ("world", 2, OFFLOAD),
        ("world", 2, OFFLOAD | {"offload_parameters": True}),
        ("node", 1, OFFLOAD),
        ("node", 2, OFFLOAD),
        ("node", 2, OFFLOAD | {"offload_parameters": True, "overlap": False}),
    ],
    ids=str,
)
def test_the_host_waits_for_the_device_no_more_often_in_a_deeper_model(layout, nodes, config):
    for shallow, deep in run(nodes, 2, waits_in_a_step, layout, config):
        assert deep == shallow


def connections(messages):
    """NCCL connects pairs of ranks apart from the rings that most collectives use."""
    in_pairs = ("pair", "part", "alltoall", "gather", "scatter")
    return {(message.group, message.kind.startswith(in_pairs)) for message in messages}


def use_everything(layout, config, folder):
    with strict.messages() as early:
        model, optimizer = prepared(Recipe(models.TinyParameters, layout=layout, config=config))
    groups = dist.get_pg_count()
    with strict.messages() as late:
        for step in range(2):
            take_step(model, optimizer, step, 2)
            zpp_train.save(folder, model, optimizer, background=bool(step)).result()
        zpp_train.resume(folder, model, optimizer)
        zpp_train.full_state_dict(model)
    assert connections(late) - connections(early) == set()
    assert dist.get_pg_count() == groups


@pytest.mark.parametrize(
    ("layout", "shape", "config"),
    [
        ("node", (2, 2), {}),
        ("node", (2, 1), {"stage": 1}),
        ("world", (2, 2), {}),
        ("world", (1, 4), {"hpz": 2}),
    ],
    ids=str,
)
def test_prepare_makes_every_connection(layout, shape, config, tmp_path):
    run(*shape, use_everything, layout, config, tmp_path)


class SkippedByTheMiddleRanks(models.Plain):
    def route(self, place):
        return [0, 2] if place.step % 2 and place.rank in (1, 2) else [0, 1, 2]


class SkippedByOneNode(models.Plain):
    def route(self, place):
        return [0, 2] if place.step % 2 and place.rank > 1 else [0, 1, 2]


def skip_a_block(model, optimizer, step):
    optimizer.backward(loss_at(model, Place(step, 0, dist.get_rank())))


def average_the_loss_before_the_step(model, optimizer, step):
    optimizer.backward(loss := loss_at(model, Place(step, 0, dist.get_rank())))
    dist.all_reduce(loss.detach())


def penalize_shards_on_the_middle_ranks(model, optimizer, step):
    loss = loss_at(model, Place(step, 0, dist.get_rank()))
    if dist.get_rank() in (1, 2):
        loss = loss + model.blocks[2].down.weight.to_local().square().sum()
    optimizer.backward(loss)


def run_out_of_data_on_the_middle_ranks(model, optimizer, step):
    if step < 2 or dist.get_rank() not in (1, 2):
        optimizer.backward(loss_at(model, Place(step, 0, dist.get_rank())))


def train_unevenly(model, stage, work):
    model, optimizer = prepared(Recipe(model, micro_batches=1, config={"stage": stage}))
    for step in range(4):
        work(model, optimizer, step)
        optimizer.step()


@pytest.mark.parametrize(
    ("model", "stage", "work"),
    [
        (SkippedByTheMiddleRanks, 3, skip_a_block),
        (SkippedByTheMiddleRanks, 2, skip_a_block),
        (SkippedByOneNode, 3, average_the_loss_before_the_step),
        (models.Plain, 3, penalize_shards_on_the_middle_ranks),
        (models.Plain, 3, run_out_of_data_on_the_middle_ranks),
        (models.Plain, 2, run_out_of_data_on_the_middle_ranks),
    ],
)
def test_ranks_that_do_different_work_launch_in_one_order(model, stage, work):
    run(2, 2, train_unevenly, model, stage, work)


def launches_before_the_first_block(overlap):
    model, optimizer = prepared(Recipe(models.Plain, layout="world", config={"overlap": overlap}))
    take_step(model, optimizer, 0, 2)
    counts = [len(torch.ops.strict.launches())]
    hook = lambda *_: counts.append(len(torch.ops.strict.launches()))  # noqa: E731
    model.blocks[0].up.register_forward_pre_hook(hook)
    take_step(model, optimizer, 1, 2)
    return counts[1] - counts[0]


def test_world_fetches_the_next_block_ahead_on_gpus_too():
    ahead, in_turn = (run(2, 2, launches_before_the_first_block, on)[0] for on in (None, False))
    assert ahead > in_turn


def post_for_a_block():
    from faked_block import Block, PostedMessages, faked_job

    counts = []
    with faked_job():
        for block in (Block(hpz=True), Block(hpz=False)):
            with PostedMessages() as posted:
                block.everything()
            counts.append(posted.counts.total())
    return counts


def test_a_block_of_world_posts_few_messages_on_sixteen_ranks():
    assert ranks.run(1, 1, post_for_a_block, backend=None) == [[7, 9]]
