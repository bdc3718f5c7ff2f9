"""A training run that has every kind of state, and can stop and go on at any step."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
import zpp_train
from loops import Recipe, loss_at, prepared, weights
from models import Place
from zpp_optim import DynamicLossScaler
from zpp_train._checkpoint.background import saves_of

STEPS, OVERFLOW_STEP = 6, 1
LOSSY = {"precision": "fp16", "loss_scaler": DynamicLossScaler(512, window=2, hysteresis=1)}


class Stateful(models.Tied):
    def __init__(self):
        super().__init__()
        self.norm, self.scalar = nn.BatchNorm1d(4), nn.Parameter(torch.ones(()))
        self.blocks[1].down.requires_grad_(False)
        self.never = nn.Linear(3, 3)

    def call(self, block, x, place):
        noise = 0.01 * (random.random() + np.random.rand())
        return block(nn.functional.dropout(self.norm(x) * self.scalar + noise, 0.1))


def train(folder, layout, stop=STEPS, around_save=lambda step, save: save()):
    """Resume from `folder`, save after each step, and return where it began and all the state."""
    random.seed(dist.get_rank())
    np.random.seed(dist.get_rank())
    recipe = Recipe(Stateful, micro_batches=1, layout=layout, config=LOSSY | {"frozen": "int8"})
    model, optimizer = prepared(recipe)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    optimizer.tie_scheduler(scheduler)
    first = 0
    if (extra := zpp_train.resume(folder, model, optimizer)) is not None:
        first = extra["step"]
        scheduler.load_state_dict(extra["scheduler"])
        assert extra["rank"] == dist.get_rank()
    for step in range(first, stop):
        loss = loss_at(model, Place(step, 0, dist.get_rank()))
        optimizer.backward(loss * (torch.inf if step == OVERFLOW_STEP else 1))
        optimizer.step()
        extra = {"step": step + 1, "scheduler": scheduler.state_dict(), "rank": dist.get_rank()}
        options = {"extra": extra, "keep": 2, "background": step % 3 == 1}
        around_save(step, lambda: zpp_train.save(folder, model, optimizer, **options))  # noqa: B023
    saves_of(optimizer._prepared).finish()
    groups = [group["params"] for group in optimizer.param_groups]
    state = [[(m, optimizer.state.get(m, {})) for m in masters] for masters in groups]
    return first, (weights(model), list(model.buffers()), state, optimizer.loss_scale)


def _train_until_killed(folder, layout, victim, step_of_kill, in_save, fraction):
    """The kill comes after `fraction` of the time that the last save, or the last step, took."""
    saves, times = [], [time.perf_counter()]
    seconds = {}

    def kill():
        Path(f"{folder}.killed").write_text("in a save" if saves else "between saves")
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(step, kind):
        if (dist.get_rank(), step, in_save) == (victim, step_of_kill, kind == "save"):
            threading.Timer(fraction * seconds.get(kind, 0.02), kill).start()

    def around_save(step, save):
        start = time.perf_counter()
        seconds["step"] = start - times[-1] if step else 0.05
        saves.append(step)
        arm(step, "save")
        save().add_done_callback(lambda _: saves.remove(step))
        times.append(time.perf_counter())
        seconds["save"] = max(seconds.get("save", 0), times[-1] - start)
        arm(step, "step")

    train(folder, layout, around_save=around_save)
    time.sleep(60)  # The kill is on its way.


def kill_and_restart(folder, layout, seed, in_save, expected):
    """Returns where the kill fell, and the step from which the restart went on."""
    generator = random.Random(seed)
    moment = generator.randrange(4), generator.randrange(STEPS - 1), in_save, generator.random()
    try:
        ranks.run(2, 2, _train_until_killed, folder, layout, *moment, fresh=True)
    except AssertionError:
        place = Path(f"{folder}.killed").read_text()
    firsts, states = zip(*ranks.run(2, 2, train, folder, layout), strict=True)
    assert_close(states, expected, rtol=0, atol=0)
    # Only the save that was running, and one in the background before it, may be lost.
    assert firsts[0] >= moment[1] - 1
    assert not list(Path(folder).glob("*.partial")) or firsts[0] == STEPS
    return place, firsts[0]


def unbroken(folder, layout):
    return [state for _, state in ranks.run(2, 2, train, folder, layout)]
