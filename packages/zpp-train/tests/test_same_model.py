"""A prepared model computes what the plain one does: arguments, buffers, penalties and teachers."""

import copy
import dataclasses
import itertools
import logging.handlers

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranks
import zpp_train
from loops import (
    EXACT,
    Recipe,
    assert_each_equals_one_process,
    sgd,
    weights,
    with_plain_torch,
    with_zpp,
)
from models import WIDTH, Block, Plain, error
from zpp_train import Config, prepare

both_kinds = pytest.mark.parametrize("stage", [2, 3])


def ready(model, stage, **config):
    settings = Config(stage=stage, **EXACT | config)
    trained = [p for p in model.parameters() if p.requires_grad]
    return prepare(model, torch.optim.SGD(trained, lr=0.1), settings)


@dataclasses.dataclass
class Notes:
    seen: list


class Recording(Block):
    def forward(self, x, angles, extras, *, notes):
        notes.seen.append((x, angles, extras))
        extras["losses"].append(super().forward(x * angles.cos().to(x.dtype)).square().mean())
        return x + extras["losses"][-1]


class Passing(Plain):
    block = Recording

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(WIDTH))
        self.stem = nn.utils.parametrizations.spectral_norm(self.stem)

    def forward(self, x, steps, state):
        x, extras, notes = self.stem(x + self.table), {"losses": []}, Notes([])
        angles = steps + torch.arange(2008, 2048, dtype=torch.float32, device=x.device)
        for block in self.blocks:
            given, x = (x, angles, extras), block(x, angles, extras, notes=notes)
            assert all(a is b for a, b in zip(notes.seen[-1], given, strict=True))
        state["calls"].append(len(extras["losses"]))
        state["last"] = x.detach()
        return x.float()


def passes_objects(stage):
    torch.manual_seed(0)
    plain, device = Passing().eval(), ranks.device()
    model, optimizer = ready(copy.deepcopy(plain), stage, precision="bf16")
    x, steps = torch.randn(3, WIDTH, device=device), torch.full((), 1001.0, device=device)
    expected = plain.to(device).bfloat16()(x.bfloat16(), steps, {"calls": []})
    output = model(x.bfloat16(), steps, {"calls": []})
    assert_close(output, expected, rtol=0, atol=0)
    optimizer.backward(output.sum())
    optimizer.step()

    # Here all arguments are cast, so the model gets a copy of the state.
    state = {"calls": (calls := []), "last": x, "kept": x}
    model(x, steps, state)
    assert state["calls"] is calls
    assert (calls, state["last"].dtype) == ([3], torch.bfloat16)
    assert state["kept"] is x


@both_kinds
def test_blocks_get_the_very_objects_and_buffers_follow_the_precision(stage):
    ranks.run(1, 2, passes_objects, stage)


class Fp32Positions(Plain):
    def call(self, block, x, place):
        return block(x + torch.ones(WIDTH, dtype=torch.float32, device=x.device))


def keeps_working():
    transformers = pytest.importorskip("transformers")
    model, _ = ready(Fp32Positions(), 3, precision="bf16")
    assert model(torch.randn(3, WIDTH), None).isfinite()

    logging.getLogger("zpp").addHandler(log := logging.handlers.BufferingHandler(9))
    for value in (255.3, 1001.0):
        ready(Plain(), 2, precision="bf16")[0](torch.full((WIDTH,), value), None)
        assert ["more than 0.5" in record.msg for record in log.buffer] == [True] * (value > 256)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    llama = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    assert ready(llama, 2, precision="bf16")[0].rotary_emb.inv_freq.dtype == torch.float32

    half = Plain().bfloat16()
    half.register_buffer("table", torch.ones(3))
    assert ready(half, 2, precision="bf16")[0].table.dtype == torch.float32


def test_fp32_activations_and_deliberate_fp32_buffers_work_in_bf16():
    ranks.run(1, 1, keeps_working)


class InPlaceBlock(Block):
    def forward(self, x):
        return super().forward(x.relu_())


class EditsItsInput(Plain):
    block = InPlaceBlock


class FeatureOfAnInnerLayer(Plain):
    """The loss uses no unit's output."""

    def forward(self, x, place):
        features = []
        with self.blocks[1 + place.rank % 2].down.register_forward_hook(
            lambda module, args, output: features.append(output)
        ):
            super().forward(x, place)
        return error(features[0])


class GradientPenalty(Plain):
    def forward(self, x, place):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(score := super().forward(x, place), x, create_graph=True)
        return score + 100 * self.head(slope).square().sum()


class CheckpointedPenalty(GradientPenalty):
    def route(self, place):
        return [0, 1, 0] if place.rank else [2, 1]

    def call(self, block, x, place):
        return checkpoint(block, x, use_reentrant=False)


@pytest.mark.parametrize(
    "model", [EditsItsInput, FeatureOfAnInnerLayer, GradientPenalty, CheckpointedPenalty]
)
def test_a_plain_backward_of_it_equals_one_process(model):
    recipe = Recipe(model, sgd, steps=2, plain_backward=True)
    assert_each_equals_one_process(1, 2, recipe, [("node", 3), ("node", 2)])


def test_a_penalty_trains_in_a_new_process_on_gpus():
    """Only there do autograd's threads give their nodes numbers of about the same size."""
    recipe = Recipe(GradientPenalty, sgd, steps=3, plain_backward=True)
    found = ranks.run(1, 2, with_zpp, recipe, backend="nccl", fresh=True)
    assert_close(found, with_plain_torch(recipe, 2), rtol=1e-5, atol=1e-5)


def on_the_input(model, x, whole):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x, None), x, create_graph=True)
    with whole():  # It frees all weights.
        pass
    return 100 * slope.square().sum() + model(2 * x, None)


def on_the_weights(model, x, whole):
    return model(x, None) + 0.1 * sum(p.square().sum() for p in model.parameters())


def on_gathered_weights(model, x, whole):
    with whole():
        term = (x @ model.blocks[1].up.weight.T).square().mean() + model.head.bias.square().sum()
    return model(x, None) + term


def penalized(penalty, stage=None):
    torch.manual_seed(0)
    model, batches = Plain(), torch.randn(2, 3, WIDTH).to(ranks.device())
    if stage is None:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    else:
        model, optimizer = ready(model, stage)
        batches = batches[dist.get_rank(), None]

    def whole():
        return torch.enable_grad() if stage is None else zpp_train.gathered(model, optimizer)

    for _ in range(2):
        (sum(penalty(model, x, whole) for x in batches) / len(batches)).backward()
        optimizer.step()
        model.zero_grad()
    return weights(model)


@pytest.mark.parametrize(
    ("penalty", "stage"),
    [*itertools.product([on_the_input, on_gathered_weights], [2, 3]), (on_the_weights, 2)],
)
def test_a_penalty_trains_as_in_one_process(penalty, stage):
    assert_close(ranks.run(1, 2, penalized, penalty, stage), [penalized(penalty)] * 2)


def only_some_inputs(stage=None):
    torch.manual_seed(0)
    model, x = Plain(), torch.randn(3, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if stage is not None:
        model, optimizer = ready(model, stage)
    loss = model(x, None)
    returned = torch.autograd.grad(loss, list(model.blocks[0].parameters()), retain_graph=True)
    loss.backward(inputs=[*model.blocks[1].parameters(), model.head.bias])
    optimizer.step()
    return returned, weights(model)


def test_the_parameters_can_be_the_inputs_of_a_backward():
    assert_close(ranks.run(1, 2, only_some_inputs, 3), [only_some_inputs()] * 2)


def tries_what_shards_cannot_do():
    model, x = Plain(), torch.ones(2, WIDTH, device=ranks.device())
    old, given = list(model.parameters()), {"head.bias": x[0, :7]}
    model, _ = ready(model, 3)
    for message, call in {
        "was replaced by prepare": lambda: model(x, None).backward(inputs=old),
        "outside their unit's call.*gathered": lambda: on_the_weights(model, x, None).backward(),
        "torch.func": lambda: torch.vmap(lambda row: model(row, None))(x),
        "head.bias has been replaced": lambda: torch.func.functional_call(model, given, (x, None)),
        "without set_to_none": lambda: (model(x, None).backward(), model.zero_grad(False)),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


def test_what_shards_cannot_do_raises_and_names_the_fix():
    ranks.run(1, 2, tries_what_shards_cannot_do)


class Pair(nn.Module):
    def __init__(self, follow):
        super().__init__()
        self.follow, self.student = follow, Plain()
        self.teacher = Plain().requires_grad_(False)

    def update(self):
        for old, new in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            if self.follow == "assigned":
                old.data = 0.5 * old.data + 0.5 * new.data
            else:
                old.data.mul_(0.5).add_(new.data, alpha=0.5)

    def forward(self, x):
        if self.follow == "in forward":
            self.update()
        return self.student(x, None) * self.teacher(x, None)


def taught(follow, stage=None):
    torch.manual_seed(0)
    model, x = Pair(follow), torch.randn(3, WIDTH)
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.1)
    if stage is not None:
        model, optimizer = prepare(model, optimizer, Config(stage=stage, **EXACT))
    try:
        for _ in range(2):
            model(x).backward()
            optimizer.step()
            optimizer.zero_grad()
            if follow != "in forward":
                model.update()
    except RuntimeError as refusal:
        return str(refusal)
    return weights(model)


def each_taught(ways):
    return [taught(*way) for way in ways]


def test_a_teacher_follows_its_student_or_the_edit_is_refused():
    ways = [("in place", 3), ("in place", 2), ("assigned", 2), ("in forward", 2)]
    for *works, assigned, in_forward in ranks.run(
        1, 2, each_taught, [*ways, ("assigned", 3), ("in forward", 3)]
    ):
        assert_close(works, [taught(follow) for follow, _ in ways])
        assert "the .data of teacher.stem.weight was assigned" in assigned
        assert "teacher.stem.weight was edited" in in_forward


def averages_engines():
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD"}}
    models = [nn.Linear(8, 8, bias=False) for _ in range(3)]
    for value, model in enumerate(models):
        nn.init.constant_(model.weight, value)
    engines = [
        zpp_train.initialize(model=model, config=config | {"zero_optimization": {"stage": stage}})
        for model, stage in zip(models[1:], (2, 3), strict=True)
    ]
    models[0].to(engines[0][0].device)
    with zpp_train.zero.GatheredParameters([m.weight for m in models], modifier_rank=0):
        if dist.get_rank() == 0:
            models[0].weight.data.copy_(models[1].weight + models[2].weight)
    return models[0].weight.mean().item()


def test_one_block_gathers_the_parameters_of_engines_and_of_a_plain_copy():
    assert ranks.run(1, 2, averages_engines) == [3, 3]


def by_its_parts(stage=None):
    torch.manual_seed(0)
    model, batches = Plain(), torch.randn(2, 3, WIDTH).to(ranks.device())
    optimizer, own = torch.optim.SGD(model.parameters(), lr=0.1), range(2)
    if stage is not None:
        (model, optimizer), own = ready(model, stage), [dist.get_rank()]
    for _ in range(2):
        with torch.no_grad():
            target = model.head(model.blocks[2](batches[0]))
        outputs = [model.head(model.blocks[rank](model.stem(batches[rank]))) for rank in own]
        (sum(model.forward(batches[rank], None) for rank in own) / len(own)).backward()
        (sum(error(output - target) for output in outputs) / len(own)).backward()
        optimizer.step()
        model.zero_grad()
    return weights(model)


def test_its_modules_can_be_called_on_their_own():
    assert_close(ranks.run(1, 2, by_its_parts, 3), [by_its_parts()] * 2)


class Keeps(Block):
    def forward(self, x):
        self.kept = [self.up.weight]
        return super().forward(x)


class ReachesIn(Plain):
    block = Keeps

    def call(self, block, x, place):
        return block.down(block.up(x)) if place else block(x) + block.kept[0].sum()


def reaches_into_a_unit():
    model, _ = ready(ReachesIn(), 3)
    with pytest.raises(RuntimeError, match=r"has been freed.*clone"):
        model(torch.ones(WIDTH), False)
    model, _ = ready(ReachesIn(), 3)
    with pytest.raises(RuntimeError, match=r"Give prepare.. units="):
        model(torch.ones(WIDTH), True)


def test_using_a_units_weights_outside_its_call_raises_and_names_the_fix():
    ranks.run(1, 2, reaches_into_a_unit)


def goes_back_through_an_old_forward():
    model, optimizer = ready(Plain(), 3)
    old = model(torch.ones(WIDTH), None)
    model(torch.ones(WIDTH), None).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="before the last change of the weights"):
        old.backward()


def test_a_backward_through_a_forward_from_before_the_step_is_refused():
    ranks.run(1, 2, goes_back_through_an_old_forward)


def most_gathered_blocks(reentrant):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Block() for _ in range(5)))
    model, _ = ready(model, 3)
    x, counts = torch.ones(WIDTH, device=ranks.device(), requires_grad=True), []
    blocks, y = list(model)[1:], model[0](x)
    for block in blocks:
        y.register_hook(
            lambda _: counts.append(sum(isinstance(b.up.weight, DTensor) for b in blocks))
        )
        y = block(y) if reentrant is None else checkpoint(block, y, use_reentrant=reentrant)
    if reentrant is None:
        torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.sum().backward()
    return len(blocks) - min(counts)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_frees_each_block_before_it_enters_the_next(reentrant):
    assert ranks.run(1, 2, most_gathered_blocks, reentrant) == [0, 0]


def lora_on_parameters(stage=None):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=[], target_parameters=["up.weight"], r=2)
    model, x = peft.get_peft_model(Plain(), lora), torch.randn(3, WIDTH)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    if stage is not None:
        model, optimizer = ready(model, stage)
    for _ in range(2):
        model(x, None).backward()
        optimizer.step()
        model.zero_grad()
    return weights(model)


def test_lora_on_bare_parameters_as_of_experts_trains():
    assert_close(ranks.run(1, 2, lora_on_parameters, 3), [lora_on_parameters()] * 2)
