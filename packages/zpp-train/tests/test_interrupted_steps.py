"""A step or a backward that raises gives the right update afterwards, or an error."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
from loops import EXACT, Recipe, each_way, loss_at, prepared, sgd, take_step, weights
from models import Place, Plain
from zpp_comm import NodeExchange
from zpp_optim import _inner, _interruptions
from zpp_optim._parallel import ModelParallel
from zpp_train import full_state_dict, initialize, load, save
from zpp_train._parameters.bundles import Bundle

EXACTLY = {"rtol": 0, "atol": 0}
DISCARD, LOAD, RESTART = r"call optimizer\.zero_grad", "load a checkpoint", "start it again"
# What is left to do after a failure in each phase, for one rank and for several.
PHASES = {
    "finishing gradients": (DISCARD, RESTART),
    "reducing": (DISCARD, RESTART),
    "the local norm": (DISCARD, DISCARD),
    "the global norm": (DISCARD, RESTART),
    "clipping": (DISCARD, DISCARD),
    "the first update": (LOAD, LOAD),
    "a later update": (LOAD, LOAD),
    "sending": (LOAD, RESTART),
    "receiving": (LOAD, RESTART),
}


class OneBlock(Plain):
    def __init__(self):
        super().__init__()
        del self.blocks[1:]

    def route(self, place):
        return [0]


@contextlib.contextmanager
def failing(owner, name, call=1, error=torch.OutOfMemoryError):
    """That call of the function raises once it has done its work, and so must the block."""
    real, calls = getattr(owner, name), []

    def fail(*args, **kwargs):
        result = real(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            raise error("injected")
        return result

    with mock.patch.object(owner, name, fail), pytest.raises(error, match="injected"):
        yield


def failing_in(phase, optimizer, **options):
    parameters, inner = optimizer._runtime.parameters, optimizer._inner.optimizer
    optimizer._bucket_elements = 256  # The update then has several parts on a single node too.
    place = {
        "finishing gradients": (parameters, "finish_gradients"),
        "reducing": (NodeExchange, "reduce"),
        "the local norm": (ModelParallel, "sum_of_squares"),
        "the global norm": (NodeExchange, "sum"),
        "clipping": (_inner, "multiply"),
        "the first update": (inner, "step"),
        # The nodes have then sent different numbers of buckets.
        "a later update": (inner, "step", 2 + optimizer._runtime.groups.topology.node),
        "sending": (NodeExchange, "updated"),
        "receiving": (parameters, "take_update"),
    }
    return failing(*place[phase], **options)


def backward(model, optimizer, step):
    optimizer.backward(loss_at(model, Place(step, 0, dist.get_rank())))


def fail_in_each_phase(layout, stage, folder):
    recipe = Recipe(
        OneBlock, micro_batches=1, layout=layout, config={"precision": "fp32", "stage": stage}
    )
    model, optimizer = prepared(recipe)
    take_step(model, optimizer, 0)
    saved = save(folder, model, optimizer).result()
    take_step(model, optimizer, 1)
    expected = weights(model)
    load(folder, model, optimizer)
    for number, (phase, advices) in enumerate(PHASES.items()):
        advice = advices[dist.get_world_size() > 1]
        pair = prepared(recipe) if advice == RESTART else (model, optimizer)
        backward(*pair, 9)
        error = KeyboardInterrupt if number % 2 else torch.OutOfMemoryError
        with failing_in(phase, pair[1], error=error):
            pair[1].step()
        assert not pair[1].step_applied
        refused = [pair[1].step, lambda pair=pair: backward(*pair, 1)]
        if advice != DISCARD:
            refused += [pair[1].zero_grad, lambda pair=pair: save(folder, *pair, keep=1)]
            refused += [lambda pair=pair: full_state_dict(*pair)]
        if advice == RESTART:
            refused += [lambda pair=pair: load(folder, *pair)]
        for call in refused:
            with pytest.raises(RuntimeError, match=f"interrupted .{error.__name__}.*{advice}"):
                call()
        if advice != RESTART:
            optimizer.zero_grad() if advice == DISCARD else load(folder, model, optimizer)
            take_step(model, optimizer, 1)
            assert_close(weights(model), expected, **EXACTLY)
            load(folder, model, optimizer)
    assert list(folder.glob("zpp-*")) == [saved]


@pytest.mark.parametrize(
    ("shape", "layout", "stage"),
    [
        ((1, 1), "node", 3),
        ((1, 1), "node", 0),
        ((2, 1), "node", 3),
        ((2, 1), "world", 3),
        ((2, 1), "node", 2),
        ((1, 2), "node", 0),
    ],
    ids=str,
)
def test_after_a_failure_in_any_phase_only_the_right_recovery_works(shape, layout, stage, tmp_path):
    ranks.run(*shape, fail_in_each_phase, layout, stage, tmp_path)


def fail_on_one_rank(layout, stage, folder):
    ranks.patch(_interruptions, "_PATIENCE_SECONDS", 0.01)
    model, optimizer = prepared(Recipe(Plain, layout=layout, config=EXACT | {"stage": stage}))
    backward(model, optimizer, 0)
    if dist.get_rank() == 0:
        optimizer.step()
        return optimizer.grad_norm
    with failing_in("the local norm", optimizer):
        optimizer.step()
    with pytest.raises(RuntimeError, match=DISCARD):
        optimizer.step()
    for call in (
        optimizer.zero_grad,
        optimizer.weight_norm,
        lambda: save(folder, model, optimizer),
        lambda: load(folder, model, optimizer),
    ):
        with pytest.raises(RuntimeError, match=RESTART):
            call()
    with pytest.raises(RuntimeError, match=RESTART if stage == 3 else DISCARD):
        backward(model, optimizer, 1)
    # Rank 0 still waits for this very message, so none of those calls has sent another.
    return optimizer._runtime.sum(torch.tensor([math.inf, 0, 1, 0], dtype=torch.float64))[0].item()


@each_way
def test_a_rank_that_failed_alone_sends_nothing_more(layout, stage, tmp_path):
    assert ranks.run(1, 2, fail_on_one_rank, layout, stage, tmp_path) == [math.inf] * 2


def fail_outside_the_step():
    model, optimizer = prepared(Recipe(Plain, micro_batches=1))
    take_step(model, optimizer, 0)
    with failing(NodeExchange, "receive"):
        loss_at(model, Place(1, 0, 0))
    with pytest.raises(RuntimeError, match=RESTART):
        loss_at(model, Place(1, 0, 0))
    for stage in (2, 3):
        model, optimizer = prepared(Recipe(Plain, config=EXACT | {"stage": stage}))
        with failing(Bundle, "pack"):
            backward(model, optimizer, 0)
        with pytest.raises(RuntimeError, match=RESTART):
            optimizer.zero_grad()


def test_a_failure_among_the_messages_of_a_forward_or_backward_counts_too():
    ranks.run(2, 2, fail_outside_the_step)


def backward_twice(model, run, rank):
    """On odd ranks, a first backward raises in the middle of the model."""

    def fail_in_backward(module, inputs, output):
        output.register_hook(mock.Mock(side_effect=torch.OutOfMemoryError))

    if rank % 2:
        with model.blocks[1].up.register_forward_hook(fail_in_backward):
            loss = loss_at(model, Place(1, 0, rank))
        with pytest.raises(torch.OutOfMemoryError):
            run(loss)
    run(loss_at(model, Place(1, 0, rank)))


def repeat_a_backward(layout, stage):
    config = EXACT | {"stage": stage}
    model, optimizer = prepared(Recipe(Plain, sgd, 1, 1, None, layout=layout, config=config))
    take_step(model, optimizer, 0)
    backward_twice(model, optimizer.backward, dist.get_rank())
    optimizer.step()
    return weights(model)


@each_way
def test_a_repeated_backward_adds_to_what_the_first_left_as_in_plain_torch(layout, stage):
    torch.manual_seed(0)
    optimizer = sgd(model := Plain())
    for rank in range(4):
        (loss_at(model, Place(0, 0, rank)) / 4).backward()
    optimizer.step()
    optimizer.zero_grad()
    for rank in range(4):
        backward_twice(model, lambda loss: (loss / 4).backward(), rank)
    optimizer.step()
    found = ranks.run(2, 2, repeat_a_backward, layout, stage)
    assert_close(found, [weights(model)] * 4, rtol=1e-5, atol=1e-5)


def fail_in_the_engine(folder):
    def accumulate(engine, step):
        for micro_batch in range(2):
            if micro_batch:
                engine.step()
            engine.backward(loss_at(engine, Place(step, micro_batch, dist.get_rank())))

    def outcome():
        return weights(engine.module), engine.global_steps, engine.global_samples

    config = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
    config["optimizer"] = {"type": "Adam", "params": {"lr": 0.01}}
    engine = initialize(model=Plain(), config=config)[0]
    engine.save_checkpoint(folder)
    accumulate(engine, 0)
    engine.step()
    expected = outcome()
    for phase, advice in [(None, None), ("clipping", DISCARD), ("a later update", LOAD)]:
        engine.load_checkpoint(folder)
        accumulate(engine, 9 if phase else 0)
        harmless = failing(engine.optimizer, "_adopt_edits")
        with failing_in(phase, engine.optimizer) if phase else harmless:
            engine.step()
        if phase:
            with pytest.raises(RuntimeError, match=advice):
                engine.step()
            if advice == LOAD:
                with pytest.raises(RuntimeError, match=advice):
                    engine.save_checkpoint(folder)
            engine.zero_grad() if advice == DISCARD else engine.load_checkpoint(folder)
            accumulate(engine, 0)
        engine.step()
        assert_close(outcome(), expected, **EXACTLY)


def test_the_engines_step_is_repeated_and_not_taken_for_a_new_micro_batch(tmp_path):
    ranks.run(2, 1, fail_in_the_engine, tmp_path)
