"""Adam's `step` counters must be where the kernel that runs after a load wants them.

The meta device stands in for a GPU: torch's rule of placement is asked where it would put the
counter of a parameter there.
"""

import copy

import pytest
import torch
from torch import nn
from torch.optim import AdamW, Optimizer

import ranks
import zpp_train
from zpp_optim import MixedPrecisionOptimizer


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def step(model, optimizer):
    optimizer.backward(model(torch.ones(2, 8, device=model[0].weight.device)).float().sum())
    optimizer.step()


def wrapped(_, saved_with, loaded_with, stage=0):
    def job(options):
        model = network().to(ranks.device())
        return model, MixedPrecisionOptimizer(AdamW(model.parameters(), **options), stage=stage)

    step(*(first := job(saved_with)))
    (second := job(loaded_with))[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    return lambda: step(*second)


def prepared(folder, config):
    def job():
        model = network()
        return zpp_train.prepare(model, AdamW(model.parameters()), zpp_train.Config(**config))

    step(*(first := job()))
    zpp_train.save(folder, *first)
    zpp_train.resume(folder, *(second := job()))
    return lambda: step(*second)


def engine(folder):
    def job():
        config = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": {}}}
        return zpp_train.initialize(model=network(), config=config)[0]

    def take_step(engine):
        engine.backward(engine(torch.ones(1, 8, device=engine.device)).sum())
        engine.step()

    take_step(first := job())
    first.save_checkpoint(folder)
    (second := job()).load_checkpoint(folder)
    return lambda: take_step(second)


class Scored(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def trainer(folder):
    def job(steps):
        options = {"max_steps": steps, "save_steps": 1, "optim": "adamw_torch", "report_to": []}
        options["use_cpu"] = ranks.device().type == "cpu"
        args = zpp_train.TrainingArguments(str(folder), **options)
        return zpp_train.Trainer(Scored(8, 8), args, train_dataset=[{"x": torch.ones(8)}] * 16)

    job(1).train()
    return lambda: job(2).train(resume_from_checkpoint=True)


def places_and_kernel(load, *args):
    """Where a GPU's counters would be, and whether the next step is fused."""
    rule, kernel = Optimizer._process_value_according_to_param_policy, torch._fused_adamw_
    places, calls = set(), []

    def asked_of_a_gpu(parameter, value, index, groups, key=None):
        if key == "step":
            place = rule(parameter.detach().to("meta"), value, index, groups, key)
            places.add("device" if place.is_meta else "host")
        return rule(parameter, value, index, groups, key)

    ranks.patch(Optimizer, rule.__name__, staticmethod(asked_of_a_gpu))
    go_on = load(*args)
    ranks.patch(torch, "_fused_adamw_", lambda *args, **more: calls.append(kernel(*args, **more)))
    go_on()
    return places, bool(calls)


@pytest.mark.parametrize(
    "way",
    [
        (wrapped, {}, {}),
        (wrapped, {"fused": False}, {}),
        (wrapped, {"foreach": True}, {}, 2),
        (prepared, {"precision": "fp32"}),
        (prepared, {"precision": "fp32", "stage": 2, "offload_optimizer": True}),
        (engine,),
        (trainer,),
    ],
    ids=lambda way: " ".join([way[0].__name__, *map(str, way[1:])]),
)
def test_a_resumed_step_is_fused_and_has_its_counters_on_the_device(way, tmp_path):
    if way[0] is trainer:
        pytest.importorskip("accelerate")
    assert ranks.run(1, 1, places_and_kernel, way[0], tmp_path, *way[1:]) == [({"device"}, True)]


def test_a_fused_state_does_not_overrule_the_choice_of_the_job_that_loads_it():
    found = ranks.run(1, 1, places_and_kernel, wrapped, None, {}, {"fused": False})
    assert found == [({"host"}, False)]
