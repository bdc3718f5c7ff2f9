"""Overlap changes when things happen, and never a bit of the result."""

import random
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
from loops import Recipe, both_layouts, loss_at, prepared, sgd, take_step, weights
from models import Place
from zpp_comm import _buffers, _transfer
from zpp_train import Config, full_state_dict
from zpp_train._base.torch_internals import local


class LateTransfer:
    """Nothing arrives before `wait`, and what is being sent must not change until then."""

    def __init__(self, start, pause, group, outgoing, incoming, in_node):
        self.outgoing, self.incoming, self.pause = outgoing, incoming, pause
        self.sent, self.received = ([m.clone() for m in side] for side in (outgoing, incoming))
        for message in incoming:
            message.view(torch.uint8).fill_(255)
        pause()
        self.works = start(group, self.sent, self.received, in_node)

    def wait(self):
        for work in self.works:
            work.wait()
        self.pause()
        for now, before in zip(self.outgoing, self.sent, strict=True):
            assert torch.equal(now.view(torch.uint8), before.view(torch.uint8))
        for message, values in zip(self.incoming, self.received, strict=True):
            message.copy_(values)


def delay_every_hand_over():
    """Buffers also come full of NaNs."""
    start, empty, dice = _transfer._start, _buffers.Buffers.empty, random.Random(dist.get_rank())

    def pause():
        time.sleep(dice.choice((0, 0, 0, 0.001, 0.003)))

    def poisoned(*args):
        (buffer := empty(*args)).view(-1).view(torch.uint8).fill_(255)
        return buffer

    ranks.patch(_transfer, "_start", lambda *a, **k: [LateTransfer(start, pause, *a, **k)])
    ranks.patch(_buffers, "_LEAST_BYTES", 1)
    ranks.patch(_buffers.Buffers, "empty", poisoned)


def run(recipe):
    """Reading the weights between steps would wait for them, so only losses show them."""
    model, optimizer = prepared(recipe)
    history = []
    for step in range(recipe.steps):
        for micro_batch in range(recipe.micro_batches):
            loss = loss_at(model, Place(step, micro_batch, dist.get_rank()))
            optimizer.backward(loss)
            history.append(loss.item())
        optimizer.step()
        history.append(optimizer.grad_norm)
    return history, weights(model)


def without_and_with_overlap(recipes):
    plain = [run(replace(each, config=each.config | {"overlap": False})) for each in recipes]
    delay_every_hand_over()
    assert_close([run(recipe) for recipe in recipes], plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layout", "shape", "model", "config"),
    [
        ("node", (2, 2), models.CheckpointedReentrant, {}),
        ("node", (2, 2), models.TinyParameters, {"weights": "exact"}),
        ("node", (3, 1), models.Tied, {"weights": "rot1", "gradients": "rot2", "stage": 2}),
        ("world", (2, 2), models.Checkpointed, {}),
        ("world", (5, 1), models.Plain, {}),
        ("node", (2, 2), models.CheckpointedReentrant, {"stage": 2}),
        ("node", (2, 2), models.BranchesInsideBlocks, {"stage": 0}),
        ("world", (2, 1), models.PartlyFrozen, {"hpz": False}),
    ],
)
def test_with_delays_overlap_changes_no_bit(layout, shape, model, config):
    recipe = Recipe(model, steps=3, layout=layout, config=config)
    ranks.run(*shape, without_and_with_overlap, [recipe], backend="gloo")


def in_flight_at_each_block(layout, overlap, stage=3):
    """The kinds of message that are on their way as block 0 starts its forward and backward."""
    open_transfers, seen = {}, {}
    start, wait = _transfer.Transfer.__init__, _transfer.Transfer.wait

    def started(transfer, group, outgoing, incoming, meter=None, kind="", **options):
        open_transfers[transfer] = kind
        start(transfer, group, outgoing, incoming, meter, kind, **options)

    def note(moment):
        seen[moment] = set(open_transfers.values())

    def after_forward(module, inputs, output):
        note("forward")
        output.register_hook(lambda _: note("backward"))

    ranks.patch(_transfer.Transfer, "__init__", started)
    ranks.patch(
        _transfer.Transfer,
        "wait",
        lambda transfer: (open_transfers.pop(transfer, None), wait(transfer)),
    )
    config = {"overlap": overlap, "stage": stage}
    model, optimizer = prepared(Recipe(models.Plain, micro_batches=1, layout=layout, config=config))
    model.blocks[0].up.register_forward_hook(after_forward)
    for step in range(2):
        take_step(model, optimizer, step)
    return seen


@both_layouts
def test_weights_travel_during_the_forward_and_gradients_during_backward(layout):
    on, off = (ranks.run(2, 1, in_flight_at_each_block, layout, o) for o in (None, False))
    assert on == [{"forward": {"weight"}, "backward": {"gradient"}}] * 2
    assert off == [{"forward": set(), "backward": set()}] * 2


@pytest.mark.parametrize("stage", [0, 2])
def test_gradients_of_whole_parameters_travel_during_backward(stage):
    for seen in ranks.run(2, 2, in_flight_at_each_block, "node", None, stage):
        assert seen == {"forward": set(), "backward": {"gradient"}}


def is_pending(optimizer):
    return bool(optimizer._runtime.parameters._pending._pending)


def reads_after_a_step(overlap):
    model, optimizer = prepared(Recipe(models.Plain, micro_batches=1, config={"overlap": overlap}))
    weight, results = model.blocks[2].up.weight, []
    reads = (
        lambda: weight.to_local(),
        lambda: weight.full_tensor(),
        lambda: weight.data.to_local(),
        lambda: (2 * weight).to_local(),
        lambda: torch._foreach_mul([weight], 2)[0].to_local(),
        lambda: model.state_dict()["blocks.2.up.weight"].to_local(),
        lambda: full_state_dict(model).get("blocks.2.up.weight", torch.zeros(())),
    )
    for step, read in enumerate(2 * reads):
        take_step(model, optimizer, step)
        assert weight.device == ranks.device()
        assert is_pending(optimizer) == overlap
        with torch.set_grad_enabled(step < len(reads)):
            results.append(read().detach().clone())
    return results


def test_whoever_reads_a_parameter_after_the_step_finds_the_new_weights():
    assert_close(*(ranks.run(2, 1, reads_after_a_step, o) for o in (True, False)), rtol=0, atol=0)


def keep_a_view():
    for take in (
        lambda model: model.state_dict()["blocks.2.up.weight"],
        lambda model: model.blocks[2].up.weight.data,
        lambda model: model.blocks[2].up.weight.to_local(),
        torch.no_grad()(lambda model: model.blocks[2].up.weight.to_local()),
    ):
        model, optimizer = prepared(Recipe(models.Plain, micro_batches=1, config={}))
        view = take(model) if dist.get_rank() else None
        take_step(model, optimizer, 0)
        if dist.get_rank():
            assert torch.equal(local(view).clone(), local(model.blocks[2].up.weight))
        del view
        take_step(model, optimizer, 1)
        assert is_pending(optimizer)


def test_a_view_from_before_the_step_never_lags():
    ranks.run(2, 1, keep_a_view)


def edit_while_weights_arrive():
    for name in ("three", "scalar"):
        model, optimizer = prepared(Recipe(models.TinyParameters, micro_batches=1, config={}))
        take_step(model, optimizer, 0)
        if dist.get_rank():
            model.get_parameter(name).data.mul_(2)
        with pytest.raises(RuntimeError, match=f"{name} was changed after prepare"):
            take_step(model, optimizer, 1)


def test_an_edit_while_weights_arrive_raises_on_all_ranks():
    ranks.run(2, 1, edit_while_weights_arrive)


def profile_short_windows():
    model, optimizer = prepared(Recipe(models.Plain, micro_batches=1, config={}))
    schedule, windows = torch.profiler.schedule(wait=1, warmup=1, active=1), []
    with torch.profiler.profile(schedule=schedule, on_trace_ready=windows.append) as profile:
        for step in range(18):
            take_step(model, optimizer, step)
            profile.step()
    return len(windows)


def test_a_profile_may_end_while_weights_arrive():
    assert ranks.run(2, 1, profile_short_windows) == [6, 6]


def steady_steps(layout):
    model, optimizer = prepared(Recipe(models.Plain, sgd, layout=layout, config={}))
    made, storage = [], torch.UntypedStorage
    ranks.patch(_buffers, "_LEAST_BYTES", 1)
    ranks.patch(_buffers, "_new_block", lambda size: made.append(size) or storage(size))
    for step in range(3):
        take_step(model, optimizer, step, 2)
    count = len(made)
    with torch.profiler.profile() as profile:
        take_step(model, optimizer, 3, 1)
    take_step(model, optimizer, 4, 2)
    assert len(made) == count > 0
    names = {event.name for event in profile.events() if event.name.startswith("zpp::")}
    phases = "lockstep gather_unit reduce_unit exchange_gradients global_norm send_weights"
    assert names == {
        f"zpp::{p}" for p in (phases + " receive_weights" * (layout == "node")).split()
    }


@both_layouts
def test_a_steady_step_makes_no_buffer_and_names_its_phases(layout):
    ranks.run(2, 2, steady_steps, layout, backend="gloo")


def waits(layout):
    model, optimizer = prepared(Recipe(models.Plain, micro_batches=1, layout=layout, config={}))
    for step in range(2):
        take_step(model, optimizer, step)
    traffic = optimizer.traffic
    found = (getattr(traffic, f"{kind}_wait_seconds") for kind in ("gradient", "weight", "control"))
    assert all(seconds > 0 for seconds in found)


@both_layouts
def test_traffic_has_the_wait_for_each_kind_of_message(layout):
    ranks.run(2, 1, waits, layout)


def test_overlap_must_be_a_flag():
    with pytest.raises(ValueError, match="overlap is 'yes'"):
        Config(overlap="yes")
