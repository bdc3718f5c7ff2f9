"""Several optimizers in one, and optimizers that need their tensors whole."""

import logging
from dataclasses import replace
from unittest import TestCase

import bitsandbytes
import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
import transformers.optimization
from torch import nn
from torch.testing import assert_close

import models
import ranks
from loops import (
    EXACT,
    Recipe,
    adamw,
    each_with_zpp,
    loss_at,
    muon_and_adamw,
    prepared,
    take_step,
    with_plain_torch,
)
from models import Place
from zpp_core import predict_traffic
from zpp_optim._reach import needed_whole
from zpp_train import Config, full_state_dict, gathered, prepare, resume, save


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.01, eps=(1e-4, 1e-3))


def hugging_face_adafactor(model):
    options = {"relative_step": False, "beta1": 0.9, "eps": (1e-8, 1e-3)}
    return transformers.optimization.Adafactor(model.parameters(), lr=0.01, **options)


def lamb(model):
    return pytorch_optimizer.Lamb(model.parameters(), lr=0.01, eps=1e-4)


def adamw_in_8_bits(model):
    return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=0.01, eps=1e-4, min_8bit_size=1500)


class Odd(models.BlockInLastMicroBatch):
    """It has a scalar, a matrix of fewer rows than there are ranks, and an unused block."""

    def __init__(self):
        super().__init__()
        self.scalar, self.row = nn.Parameter(torch.ones(())), nn.Parameter(torch.randn(1, 40))
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.stem.bias.requires_grad_(False)

    def call(self, block, x, place):
        return block(x * self.scalar + self.row)


class SameBatch(Odd):
    """Muon rounds to bf16, and 8-bit state to its codes, so a sum's last bit can move an element.

    Here every rank has the same batch, and the mean of 2 or 4 equal gradients has their bits.
    """

    def forward(self, x, place):
        place = place._replace(rank=0)
        return super().forward(models.batch(place, x.device), place)


WAYS = [
    ("node", 3, {}),
    ("world", 3, {}),
    ("node", 2, {"offload_optimizer": True}),
    ("node", 0, {}),
]


def assert_equals_one_process(nodes, size, recipe, ways, backend="default", tolerance=1e-5):
    recipes = [
        replace(recipe, layout=layout, config=EXACT | {"stage": stage} | more)
        for layout, stage, more in ways
    ]
    actual = list(
        zip(*ranks.run(nodes, size, each_with_zpp, recipes, backend=backend), strict=True)
    )
    expected = with_plain_torch(recipe, nodes * size)
    assert_close(actual, [expected] * len(ways), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("build", "nodes", "size", "ways"),
    [
        (adafactor, 2, 2, WAYS),
        (adafactor, 3, 1, WAYS[2:3]),
        (hugging_face_adafactor, 1, 3, WAYS[:1]),
        (lamb, 2, 1, WAYS[:2]),
    ],
)
def test_an_optimizer_of_whole_tensors_equals_one_process(build, nodes, size, ways):
    assert_equals_one_process(nodes, size, Recipe(Odd, build, steps=3), ways)


@pytest.mark.parametrize(
    ("build", "backend"), [(muon_and_adamw, "default"), (adamw_in_8_bits, "gloo")]
)
def test_an_optimizer_that_rounds_equals_one_process(build, backend):
    """bitsandbytes has its own CUDA kernels, which the simulated GPU cannot run."""
    recipe = Recipe(SameBatch, build, steps=3, micro_batches=1, max_grad_norm=None)
    assert_equals_one_process(2, 2, recipe, WAYS[2:3], backend)


def test_muon_on_different_batches_equals_one_process_up_to_its_own_rounding():
    assert_equals_one_process(2, 2, Recipe(Odd, muon_and_adamw, steps=3), WAYS[:1], tolerance=2e-3)


def two_more_steps(folder, layout, stage, build):
    config = EXACT | {"stage": stage}
    recipe = Recipe(SameBatch, build, 0, 1, None, layout=layout, config=config)
    model, optimizer = prepared(recipe)
    first = (resume(folder, model, optimizer) or {"step": 0})["step"]
    for step in range(first, first + 2):
        take_step(model, optimizer, step)
        optimizer.param_groups[0]["lr"] *= 0.9
    save(folder, model, optimizer, extra={"step": first + 2})
    return full_state_dict(model), optimizer.weight_norm()


def madgrad_and_adamw(model):
    """MADGRAD keeps its count of steps in `state`, under a name."""
    first, rest = (each.param_groups[0]["params"] for each in muon_and_adamw(model))
    return [pytorch_optimizer.MADGRAD(first, eps=1e-3), torch.optim.AdamW(rest, eps=1e-4)]


@pytest.mark.parametrize(
    "build", [muon_and_adamw, adafactor, lamb, adamw_in_8_bits, madgrad_and_adamw]
)
def test_the_state_of_whole_tensors_resumes_on_other_topologies(build, tmp_path):
    backend = "gloo" if build is adamw_in_8_bits else "default"
    for nodes, size, *rest in [(2, 2, "node", 3), (1, 1, "node", 0), (2, 1, "world", 3)]:
        actual = ranks.run(nodes, size, two_more_steps, tmp_path, *rest, build, backend=backend)
    torch.manual_seed(0)
    built = build(model := SameBatch())
    optimizers = built if isinstance(built, list) else [built]
    for step in range(6):
        loss_at(model, Place(step, 0, 0)).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        optimizers[0].param_groups[0]["lr"] *= 0.9
    norm = nn.utils.get_total_norm(p for p in model.parameters() if p.requires_grad).item()
    assert_close(actual[0], (model.state_dict(), norm), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "is_whole"), [("AdamP", True), ("SGDP", True), ("StableAdamW", True), ("Lion", False)]
)
def test_only_an_optimizer_that_never_reads_across_a_tensor_gets_flat_ranges(name, is_whole):
    """AdamP projects an update only if it is nearly orthogonal to the weights."""
    optimizer = getattr(pytorch_optimizer, name)(nn.Linear(3, 3).parameters())
    assert len(needed_whole(optimizer)) == 2 * is_whole


def warnings_of_a_schedule_free_optimizer():
    model = models.Plain()
    with TestCase().assertLogs("zpp", logging.WARNING) as logs:
        prepare(model, pytorch_optimizer.ScheduleFreeAdamW(model.parameters()))
    return logs.output


def test_an_optimizer_that_would_swap_weights_for_evaluation_is_warned_of():
    ((warning,),) = ranks.run(1, 1, warnings_of_a_schedule_free_optimizer)
    assert "ScheduleFreeAdamW.eval() cannot change the weights" in warning


class Deep(models.Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(models.Block(128) for _ in range(4))

    def route(self, place):
        return range(4)


def bytes_of_a_step(build, formats):
    torch.manual_seed(0)
    model = Deep()
    model, optimizer = prepare(model, build(model), Config(**formats))
    take_step(model, optimizer, 0)
    optimizer._prepared.check_drift()
    return optimizer.traffic, optimizer._runtime.layout.partition


def both_optimizers(formats):
    return [bytes_of_a_step(build, formats) for build in (muon_and_adamw, adamw)]


@pytest.mark.parametrize(
    ("nodes", "size", "format", "bits"), [(2, 2, "int4", 4), (4, 1, "rot2", 2)]
)
def test_muon_sends_what_is_predicted_and_no_more_than_adamw(nodes, size, format, bits):
    by_rank = ranks.run(nodes, size, both_optimizers, {"weights": format, "gradients": format})
    for (traffic, partition), _ in by_rank:
        assert traffic == predict_traffic(partition, gradient_bits=bits, weight_bits=bits)
    with_muon, with_adamw = (sum(own[at][0].total_bytes for own in by_rank) for at in (0, 1))
    assert with_muon <= with_adamw


def bytes_in_world():
    with TestCase().assertLogs("zpp", logging.INFO) as logs:
        logging.getLogger("zpp").info("Only rank 0 warns.")
        counted = [traffic for traffic, _ in both_optimizers({"layout": "world"})]
    sent = [traffic.gradient_bytes + traffic.weight_bytes for traffic in counted]
    return sent[0] - sent[1], logs.output


def test_the_world_layout_counts_the_bytes_of_whole_tensors_and_warns_of_them():
    (first, log), _, (second, _), _ = ranks.run(2, 2, bytes_in_world)
    # Half of each matrix is on the other node, and crosses three times in fp32.
    assert first + second == 3 * 4 * 8 * 128 * 40 // 2
    assert sum("needs whole tensors" in line for line in log) == 1


def edit_and_schedule():
    torch.manual_seed(0)
    model = models.Plain()
    muon, rest = muon_and_adamw(model)
    halving = torch.optim.lr_scheduler.ExponentialLR(muon, 0.5)
    model, optimizer = prepare(model, (muon, rest), Config(**EXACT))
    optimizer.tie_scheduler(halving)
    take_step(model, optimizer, 0)
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.01]
    assert len(optimizer.state) == len(muon.state) + len(rest.state) > 0
    with pytest.raises(RuntimeError, match=r"call step\(\) on the optimizer that zpp returned"):
        rest.step()
    with gathered(model, optimizer), torch.no_grad():
        model.blocks[0].up.weight.fill_(3)
    take_step(model, optimizer, 1)
    return full_state_dict(model).get("blocks.0.up.weight")


def test_each_optimizer_keeps_its_scheduler_and_an_edit_reaches_a_whole_master():
    weight = ranks.run(2, 2, edit_and_schedule)[0]
    assert 0 < (weight - 3).abs().max() < 0.02


def state_dtypes_with_an_override():
    model = models.Tied()
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), min_8bit_size=1000)
    try:
        optimizer.mng.register_module_override(model.embedding, "weight", {"optim_bits": 32})
        model, prepared = prepare(model, optimizer, Config(**EXACT))
        take_step(model, prepared, 0)
    finally:
        optimizer.mng.initialize()
    return {tuple(master.shape): state["state1"].dtype for master, state in prepared.state.items()}


def test_a_setting_of_bitsandbytes_for_one_parameter_is_kept():
    first, second = ranks.run(1, 2, state_dtypes_with_an_override, backend="gloo")
    dtypes = first | second
    assert (dtypes[33, 40], dtypes[53, 40]) == (torch.float32, torch.uint8)


def clipping_lamb(model):
    return pytorch_optimizer.Lamb(model.parameters(), pre_norm=True)


class Gathering(torch.optim.SGD):
    def step(self):
        super().step()
        dist.all_reduce(self.param_groups[0]["params"][0].data, dist.ReduceOp.MAX)


class Assigning(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - parameter.grad


def twice(model):
    return [torch.optim.SGD(model.parameters()), torch.optim.AdamW(model.head.parameters())]


MISTAKES = [
    (clipping_lamb, "Lamb does not .* set Config.max_grad_norm"),
    (lambda model: torch.optim.SparseAdam(model.parameters()), "SparseAdam does not update"),
    (lambda model: Gathering(model.parameters()), "Gathering does .* sends messages itself"),
    (lambda model: Assigning(model.parameters()), "Assigning does .* assigns to .data"),
    (lambda model: pytorch_optimizer.Prodigy(model.parameters()), "Prodigy does not update"),
    (lambda model: pytorch_optimizer.DAdaptLion(model.parameters()), "DAdaptLion does not update"),
    (twice, r"SGD \+ AdamW lists a parameter twice"),
    (lambda model: [], "the list of optimizers is empty"),
    (lambda model: [adamw(model), None], "optimizer is a NoneType"),
    (lambda model: muon_and_adamw(model)[::-1], r"'Muon \+ AdamW' on rank 0 but 'AdamW \+ Muon'"),
]


def make_each_mistake():
    for mistake, message in MISTAKES:
        model = models.Plain()
        with pytest.raises((TypeError, ValueError), match=message):
            prepare(model, (mistake if dist.get_rank() else muon_and_adamw)(model))


def test_optimizers_that_cannot_be_right_are_refused_by_name_on_all_ranks():
    ranks.run(2, 1, make_each_mistake)
