"""A model's process groups: on a part of the job, and gone with the model."""

import contextlib
import gc
import logging
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
from loops import (
    EXACT,
    SMALL,
    Recipe,
    each_way,
    loss_at,
    prepared,
    sgd,
    take_step,
    with_plain_torch,
)
from models import Place
from zpp_train import Config, full_state_dict, gathered, load, save
from zpp_train._job import groups
from zpp_train._runtime.prepare import prepare_with

needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")


def is_autograds(task):
    """Torch starts these threads once, in a process's first backward."""
    with contextlib.suppress(OSError):
        return (task / "comm").read_text().startswith("pt_autograd")


def files_and_threads(at_most=None):
    """A thread takes a moment to end."""
    for _ in range(200):
        gc.collect()
        files, tasks = (list(Path("/proc/self", each).iterdir()) for each in ("fd", "task"))
        counts = [len(files), sum(not is_autograds(task) for task in tasks)]
        if at_most is None or all(now <= most for now, most in zip(counts, at_most, strict=True)):
            break
        time.sleep(0.01)
    return counts


def use_a_model(layout, stage, folder):
    model, optimizer = prepared(Recipe(models.Plain, layout=layout, config={"stage": stage}))
    take_step(model, optimizer, 0, 2)
    full_state_dict(model)
    save(folder, model, optimizer, background=True).result()
    take_step(model, optimizer, 1, 2)
    return model


def use_and_drop(layout, stage, folder):
    before = files_and_threads()
    model = use_a_model(layout, stage, folder)
    during = files_and_threads()
    assert all(now > then for now, then in zip(during, before, strict=True))
    loss_at(model, Place(0, 0, 0))  # It needs no optimizer for that.
    dist.barrier()
    del model
    assert files_and_threads(at_most=before) == before


@needs_proc
@each_way
def test_a_collected_model_leaves_no_socket_or_thread(layout, stage, tmp_path):
    ranks.run(2, 2, use_and_drop, layout, stage, tmp_path, fresh=True, backend="gloo")


def keep_a_state_dict():
    state = prepared(Recipe(models.Plain))[0].state_dict()
    gc.collect()
    return state["head.weight"].full_tensor()


def test_a_shard_that_outlives_its_model_can_still_be_gathered():
    torch.manual_seed(0)
    assert_close(ranks.run(1, 2, keep_a_state_dict), [models.Plain().head.weight] * 2)


def drop_at_different_times():
    """All ranks must destroy NCCL's groups together."""
    recipe = Recipe(models.Plain, config={"stage": 2})
    first = prepared(recipe)
    own = groups.groups_of(first[0])
    if dist.get_rank() == 0:
        del first
    gc.collect()
    kept = [prepared(recipe)]
    assert own.node.size() == 2
    first = None
    gc.collect()
    kept.append(prepared(recipe))
    assert not hasattr(own, "node")


def test_groups_that_cannot_close_alone_do_so_once_all_ranks_have_dropped_the_model():
    ranks.run(1, 2, drop_at_different_times, backend="strict")


def train_in_parts(layout, stage, ranks_per_node, folder):
    """Even ranks train one model and odd ranks another, for a different number of steps."""
    group = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], timeout=ranks.TIMEOUT)[0]
    part, rank = dist.get_rank() % 2, group.rank()
    torch.manual_seed(rank)
    model = (models.Tied, models.TinyParameters)[part]()
    config = Config(layout=layout, stage=stage, ranks_per_node=ranks_per_node, **EXACT)
    model, optimizer = prepare_with(model, sgd(model), config, SMALL, group=group)
    for step in range(1 + part):
        optimizer.backward(loss_at(model, Place(step, 0, rank)))
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.8
        save(folder / str(part), model, optimizer)
        with gathered(model, optimizer):
            for parameter in model.parameters() if rank else ():
                parameter.data.zero_()
        load(folder / str(part), model, optimizer)
    return full_state_dict(model)


@pytest.mark.parametrize(
    ("layout", "stage", "ranks_per_node"), [("node", 3, 2), ("world", 3, 1), ("node", 2, 1)]
)
def test_each_part_of_a_job_trains_saves_and_loads_alone(layout, stage, ranks_per_node, tmp_path):
    states = ranks.run(1, 4, train_in_parts, layout, stage, ranks_per_node, tmp_path)
    for part, model in enumerate((models.Tied, models.TinyParameters)):
        recipe = Recipe(model, sgd, steps=1 + part, micro_batches=1, max_grad_norm=None)
        assert_close(states[part], with_plain_torch(recipe, 2)[0][-1]["weights"])
    assert states[2:] == [{}, {}]


def logged(**config):
    lines, logger = [], logging.getLogger("zpp")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    layout = config.pop("layout")
    prepared(Recipe(models.PartlyFrozen, layout=layout, config=config))
    return lines


@pytest.mark.parametrize("backend", ["gloo", "strict"])
def test_rank_zero_logs_what_was_chosen(backend):
    lines, *others = ranks.run(2, 1, logged, layout="world", frozen="nf4", backend=backend)
    device, kernels = "cpu", []
    if backend == "strict":
        device = "cuda"
        kernels = ["kernels: CUDA kernels for int4, int8, nf4 match the reference"]
    assert lines == [
        *kernels,
        f"stage 3 in bf16, on 2 node(s) of 1 {device} rank(s)",
        "layout: world, with weights as int8, gradients as int4, an hpZ copy on every node",
        "units: 3 × Block, the model itself",
        "buckets: 5 of at most 1,024 elements, 1 of them for small tensors, which stay exact",
        "frozen: 3 layer(s) as nf4",
    ]
    assert others == [[]]


def test_settings_that_whole_parameters_have_no_use_for_say_so():
    lines = ranks.run(2, 1, logged, layout="world", stage=2, hpz=2, overlap=True)[0]
    assert "layout: node, with weights as int8 and gradients as int4" in lines
    assert "Config.layout='world' runs as 'node' below stage 3, where nothing is gathered" in lines
    assert "units: 3 × Block, the model itself; their parameters stay whole" in lines
    assert [line.split()[0] for line in lines[-2:]] == ["Config.hpz", "Config.overlap=True"]
