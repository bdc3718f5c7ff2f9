"""Scripts give the same results with zpp's Accelerator as with the original under DDP."""

import copy
import functools
import math
import os
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import ranks
import strict
import zpp_train
from example_runs import fresh_accelerate
from loops import EXACT
from test_hugging_face import build
from zpp_train import Config
from zpp_train._base import config as config_module

accelerate = pytest.importorskip("accelerate")


def maker(kind, **fixed):
    os.environ["OMP_NUM_THREADS"] = "1"  # Accelerate would otherwise choose a number.
    return functools.partial(kind, cpu=ranks.device().type == "cpu", **fixed)


def network(*middle):
    """Each rank starts from other weights."""
    return nn.Sequential(nn.Linear(8, 160), *middle, nn.Tanh(), nn.Linear(160, 8))


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


def loader(count, **options):
    rows = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return DataLoader(rows, batch_size=3, **options)


def error_of(model, x):
    return (model(x) - x.roll(1, 1)).square().mean(1)


def state_of(accelerator, model):
    state = accelerator.get_state_dict(model)
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


class Tracker(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        super().__init__()
        self.logged = []

    def log(self, values, step):
        self.logged.append((step, values))


def epochs(make, folder, precision="no", has_norm=True, evaluates_alone=True, dtype=torch.float32):
    """Each epoch has five batches, and so ends with a short step."""
    tracker = Tracker()
    accelerator = make(gradient_accumulation_steps=2, mixed_precision=precision, log_with=tracker)
    accelerator.init_trackers("test")
    model = network(*[nn.BatchNorm1d(160)] * has_norm).to(dtype)
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    scheduler, training, optimizer, model, held_out = accelerator.prepare(
        scheduler, loader(58, shuffle=True), optimizer, model, loader(17)
    )
    seen = []
    for epoch in range(2):
        model.train()
        for x in training:
            with accelerator.accumulate(model):
                accelerator.backward(loss := error_of(model, x.to(dtype)).mean())
                seen += [accelerator.gather(loss.detach()), accelerator.sync_gradients]
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).to(dtype))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen.append(scheduler.get_last_lr())
        model.eval()
        with torch.no_grad():
            errors = [
                accelerator.gather_for_metrics(error_of(model, x.to(dtype))) for x in held_out
            ]
            if evaluates_alone and accelerator.is_main_process:
                seen.append(accelerator.unwrap_model(model)(x.to(dtype)))
        assert len(torch.cat(errors)) == 17
        accelerator.log({"error": torch.cat(errors).cpu()}, step=epoch)
    accelerator.save_model(model, folder)
    accelerator.wait_for_everyone()
    return seen, tracker.logged, load_file(folder / "model.safetensors")


def gan(make, folder):
    """Things are prepared one by one, and the teacher has no optimizer."""
    accelerator = make()
    artist, critic, teacher = network(), network(), network()
    own, critics = (accelerator.prepare(adamw(each.parameters())) for each in (artist, critic))
    artist, teacher = accelerator.prepare(artist, teacher)
    critic = accelerator.prepare_model(critic)
    average, seen = copy.deepcopy(accelerator.unwrap_model(artist)), []
    accelerator.register_save_state_pre_hook(lambda _, weights, __: seen.append(len(weights)))
    accelerator.register_load_state_pre_hook(lambda models, _: seen.append(len(models)))
    for step, x in enumerate(accelerator.prepare(loader(48))):
        if step == 3:
            accelerator.load_state(folder)
        critic.requires_grad_(True)
        critics.zero_grad()
        accelerator.backward((critic(artist(x).detach()) - critic(x)).mean())
        accelerator.clip_grad_value_(critic.parameters(), 0.02)
        critics.step()
        for parameter in critic.parameters():
            parameter.data.clamp_(-0.2, 0.2)
        critic.requires_grad_(step == 1)
        own.zero_grad()
        with torch.no_grad():
            target = teacher(x)
        made = artist(x)
        accelerator.backward(loss := (made - target).square().mean() - critic(made).mean())
        own.step()
        for mean, parameter in zip(average.parameters(), artist.parameters(), strict=True):
            mean.data.lerp_(parameter.data, 0.5)
        seen.append(loss.detach())
        if step < 2:  # The critic is frozen the first time, and has gradients the second.
            accelerator.save_state(folder)
    return seen, [state_of(accelerator, each) for each in (artist, critic, teacher, average)]


def crossed_pairs(make, folder):
    """One optimizer has parts of two models, and one model has two optimizers."""
    accelerator = make()
    first, second = network(), network()
    second[0].weight.requires_grad = False
    wide = adamw(chain(first.parameters(), second[0].parameters()))
    narrow = torch.optim.SGD(second[2].parameters(), lr=0.1, momentum=0.9)
    first, second = accelerator.prepare(first, second)
    wide, narrow = accelerator.prepare(wide, narrow)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(wide, 5, 0.5))
    start, seen = state_of(accelerator, first), []
    for step, x in enumerate(accelerator.prepare(loader(48))):
        if step == 2:
            accelerator.unwrap_model(first).load_state_dict(start)
        accelerator.backward(error_of(second, first(x)).mean())
        seen.append(
            accelerator.clip_grad_norm_(chain(first.parameters(), second.parameters()), 0.3)
        )
        wide.step(), narrow.step(), scheduler.step()
        first.zero_grad(), second.zero_grad()
    return seen, state_of(accelerator, first), state_of(accelerator, second)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = network(), nn.Linear(8, 8)

    def forward(self, x, branches):
        return self.always(self.sometimes(x) if branches else x)


def by_hand(make, folder):
    """Accumulation without `accumulate`, and zeros that keep an unused branch moving."""
    unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator, model = make(kwargs_handlers=[unused]), Branches()
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    seen = []
    for step, x in enumerate(accelerator.prepare(loader(36))):
        with accelerator.no_sync(model):
            accelerator.backward(model(x, step == 0).square().mean())
            seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.2))
        for shift in range(2):
            accelerator.backward((model(x, step == 0) - shift).square().mean())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return seen, state_of(accelerator, model)


def overflowing(make, folder):
    """On CPUs, Accelerate runs "fp16" in fp32."""
    scaling = accelerate.GradScalerKwargs(init_scale=2.0**8, growth_interval=2)
    accelerator, model = make(mixed_precision="fp16", kwargs_handlers=[scaling]), network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    seen, skips = [], []
    for step, x in enumerate(accelerator.prepare(loader(60))):
        is_bad = step == 1 and accelerator.is_last_process and accelerator.scaler is not None
        accelerator.backward(error_of(model, x).mean() * (1e6 if is_bad else 1))
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        skips.append(accelerator.optimizer_step_was_skipped)
        seen += [norm.nan_to_num(math.inf, math.inf), scheduler.get_last_lr()]
        seen += [accelerator.scaler.get_scale()] if accelerator.scaler else []
    assert skips == [False, accelerator.scaler is not None, False, False, False]
    return seen, state_of(accelerator, model)


def hugging_face(make, folder):
    accelerator, model = make(), build("llama")
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    rows = torch.randint(3, 67, (24, 9), generator=torch.Generator().manual_seed(0))
    for ids in accelerator.prepare(DataLoader(rows, batch_size=3)):
        accelerator.backward(model(ids, labels=ids).loss)
        optimizer.step(), optimizer.zero_grad()
    plain, is_main = accelerator.unwrap_model(model), accelerator.is_main_process
    text = plain.eval().generate(ids, max_new_tokens=2, do_sample=False) if is_main else None
    plain.save_pretrained(folder, is_main_process=is_main, save_function=accelerator.save)
    accelerator.wait_for_everyone()
    return text, load_file(folder / "model.safetensors")


SHARDED = {"has_norm": False, "evaluates_alone": False}
# By name: the script, its options, zpp's Config, and the tolerance.
SCRIPTS = {
    "epochs": (epochs, {}, None, 2e-4),
    "autocast": (epochs, {"precision": "bf16", "has_norm": False}, None, 2e-3),
    "bf16 weights": (epochs, {"dtype": torch.bfloat16, "has_norm": False}, None, 3e-2),
    "stage 2": (epochs, {"has_norm": False}, Config(stage=2, **EXACT), 2e-5),
    "stage 3": (epochs, SHARDED, Config(**EXACT), 2e-5),
    "gan": (gan, {}, None, 2e-5),
    "crossed pairs": (crossed_pairs, {}, None, 2e-5),
    "by hand": (by_hand, {}, None, 2e-5),
    "overflowing": (overflowing, {}, None, 1e-3),
    "hugging face": (hugging_face, {}, None, 2e-5),
}


def under_both(folder):
    ranks.patch(config_module, "_wire_format", lambda *_: "exact")
    results = {}
    for name, (script, options, config, _) in SCRIPTS.items():
        makers = maker(zpp_train.Accelerator, zpp_config=config), maker(accelerate.Accelerator)
        for side, make in enumerate(makers):
            torch.manual_seed(dist.get_rank())
            with fresh_accelerate():
                results[name, side] = script(make, folder / f"{name} {side}", **options)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.run(2, 2, under_both, tmp_path_factory.mktemp("scripts"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_the_originals_results(name, results):
    tolerance = SCRIPTS[name][-1]
    for found in results:
        assert_close(found[name, 0], found[name, 1], rtol=tolerance, atol=tolerance)


def messages_in_backwards():
    with fresh_accelerate():
        accelerator, model = zpp_train.Accelerator(gradient_accumulation_steps=2), network()
        model, optimizer, data = accelerator.prepare(model, adamw(model.parameters()), loader(30))
        has_sent = []
        for x in data:
            with accelerator.accumulate(model):
                with strict.messages() as messages:
                    accelerator.backward(error_of(model, x).mean())
                has_sent.append(bool(messages))
                optimizer.step(), optimizer.zero_grad()
    return has_sent


def test_gradients_leave_in_the_last_backward_of_a_step_and_in_no_other():
    """The first step only learns which gradients to expect."""
    for has_sent in ranks.run(2, 1, messages_in_backwards, backend="strict"):
        assert has_sent[2:] == [False, True, True]


class Count:
    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def resumable(folder, config, precision, *, resumes):
    """In the default wire formats, where a node's weights are not its masters."""
    naming = {"automatic_checkpoint_naming": True, "total_limit": 1}
    project = accelerate.utils.ProjectConfiguration(str(folder), **naming)
    options = {"zpp_config": config, "mixed_precision": precision, "project_config": project}
    accelerator, count = maker(zpp_train.Accelerator)(**options), Count()
    model = network(nn.Dropout(0.2))
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = loader(30, generator=torch.Generator())  # Or starting it would draw from dropout's.
    model, optimizer, scheduler, data = accelerator.prepare(model, optimizer, scheduler, data)
    accelerator.register_for_checkpointing(count)
    if resumes:
        accelerator.load_state()
    losses = []
    for x in accelerator.skip_first_batches(data, count.steps):
        accelerator.backward(loss := error_of(model, x).mean() / 8)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        losses.append(loss.item())
        count.steps += 1
        if count.steps <= 2:
            accelerator.save_state()
    assert optimizer.zpp_optimizer.traffic.gradient_bytes > 0
    return losses, state_of(accelerator, model)


def unbroken_and_resumed(folder, config, precision):
    runs = []
    for resumes in (False, True):
        torch.manual_seed(resumes)
        with fresh_accelerate():
            runs.append(resumable(folder, config, precision, resumes=resumes))
    return runs


@pytest.mark.parametrize(
    ("config", "precision"), [(None, "no"), (Config(precision="fp16"), "fp16")], ids=["0", "3"]
)
@pytest.mark.usefixtures("each_backend")
def test_a_loaded_state_goes_on_to_the_same_bits(config, precision, tmp_path):
    for unbroken, resumed in ranks.run(2, 1, unbroken_and_resumed, tmp_path, config, precision):
        assert len(resumed[0]) == 3
        assert_close(resumed, (unbroken[0][2:], unbroken[1]), rtol=0, atol=0)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_1"]


def load_under_other_configs(folder):
    configs = {
        "default": None,
        "stage 2": Config(stage=2, precision="fp32"),
        "stage 3": Config(precision="fp32"),
        "bf16": Config(stage=1),
    }

    def started(name):
        accelerator = maker(zpp_train.Accelerator)(zpp_config=configs[name])
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].weight = model[0].weight
        model, optimizer, _ = accelerator.prepare(model, adamw(model.parameters()), network())
        return accelerator, optimizer.zpp_optimizer

    def masters(optimizer):
        return zpp_train.full_state_dict(optimizer._prepared.model, optimizer)

    saved = {}
    for name in ("default", "stage 3"):
        with fresh_accelerate():
            accelerator, optimizer = started(name)
            accelerator.save_state(folder / name)
            saved[name] = masters(optimizer)
    for name, source, other, message in [
        ("stage 2", "default", "stage 3", "with stage=3, and this job has stage=2.*zpp export"),
        ("bf16", "stage 3", "default", "precision='fp32', and this job has .*'bf16'.*model's file"),
    ]:
        with fresh_accelerate():
            accelerator, optimizer = started(name)
            with pytest.raises(ValueError, match=message):
                accelerator.load_state(folder / other)
            accelerator.load_state(folder / source)
            assert_close(masters(optimizer), saved[source], rtol=0, atol=0)


def test_a_state_loads_under_another_config_or_names_the_setting(tmp_path):
    ranks.run(2, 1, load_under_other_configs, tmp_path)


def refuse_arguments():
    utils = accelerate.utils
    on_each_node = utils.ProjectConfiguration(save_on_each_node=True)
    hook = utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.FP16)
    for options, message in [
        ({"fsdp_plugin": object()}, "cannot use fsdp_plugin"),
        ({"mixed_precision": "fp8"}, "mixed_precision is 'fp8'"),
        ({"zpp_config": {}}, "zpp_config is a dict"),
        ({"zpp_config": Config(accumulation_steps=3)}, "gradient_accumulation_steps is 1"),
        ({"zpp_config": Config(), "mixed_precision": "fp16"}, "Config.precision is bf16"),
        ({"project_config": on_each_node}, "save_on_each_node"),
        ({"kwargs_handlers": [hook]}, "comm_hook"),
    ]:
        with fresh_accelerate(), pytest.raises((TypeError, ValueError), match=message):
            maker(zpp_train.Accelerator)(**options)
    with fresh_accelerate():
        accelerator = maker(zpp_train.Accelerator)(zpp_config=Config())
        first, second = network(), network()
        with pytest.raises(ValueError, match="one model for each optimizer"):
            accelerator.prepare(first, second, adamw([*first.parameters(), *second.parameters()]))
        with pytest.raises(NotImplementedError, match="a hook would not get it"):
            accelerator.register_save_state_pre_hook(print)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    with pytest.raises(ValueError, match="cannot use ACCELERATE_USE_DEEPSPEED"):
        zpp_train.Accelerator()


def test_arguments_that_cannot_work_are_refused():
    ranks.run(2, 1, refuse_arguments)


def refuse_habits(folder):
    with fresh_accelerate():
        accelerator = maker(zpp_train.Accelerator)()
        model, x = accelerator.prepare(network()), torch.ones(2, 8, device=accelerator.device)
        model[0].bias.requires_grad = False

        def backward():
            accelerator.backward(model(x).sum())

        def refuses(message, call, *args, **kwargs):
            with pytest.raises((RuntimeError, ValueError), match=message):
                call(*args, **kwargs)

        refuses("pass the optimizer to accelerator.prepare", backward)
        refuses("0.weight from one rank's gradient", adamw(model.parameters()).step)
        optimizer = accelerator.prepare(adamw(model.parameters()))
        refuses("another prepared optimizer", accelerator.prepare, adamw([model[0].weight]))
        refuses("save_state", optimizer.state_dict)
        refuses("needs DDP", accelerator.join_uneven_inputs, [model])
        refuses("did not finish a save_state", accelerator.load_state, folder)

        backward()
        clip = accelerator.clip_grad_norm_
        refuses("leaves out 2.bias", clip, [model[0].weight, model[2].weight], 1.0)
        refuses("2-norm only", clip, model.parameters(), 1.0, norm_type=1)
        refuses("not yet averaged", nn.utils.clip_grad_norm_, model.parameters(), 1.0)
        accelerator.clip_grad_value_(model.parameters(), 1.0)
        refuses("before clip_grad_value_", clip, model.parameters(), 1.0)
        optimizer.step()

        model[2].bias.data += accelerator.process_index
        backward()
        refuses("in different ways", optimizer.step)
        model[0].bias.requires_grad = True
        backward()
        refuses("was frozen in accelerator.prepare", optimizer.step)
        accelerator.prepare(adamw([torch.zeros(1, requires_grad=True)]))
        refuses("that no prepared model has", backward)


def test_habits_that_cannot_work_name_the_cause(tmp_path):
    ranks.run(2, 1, refuse_habits, tmp_path)
