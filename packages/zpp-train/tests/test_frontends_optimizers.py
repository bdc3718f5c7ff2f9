"""Several optimizers, and ones that need whole tensors, through each front end."""

import warnings

import bitsandbytes
import pytest
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import ExponentialLR
from torch.testing import assert_close

import ranks
import zpp_train
from example_runs import fresh_accelerate
from loops import EXACT, loss_at, muon_and_adamw, weights
from models import Place, Plain
from test_accelerator import maker
from test_hugging_face import build
from test_trainer import logs, samples, trainer_of
from zpp_train import Config, prepare

STEPS = 3


def plain():
    torch.manual_seed(0)
    return Plain()


def loss_of(model, step):
    return loss_at(model, Place(step, 0, dist.get_rank()))


def as_deepspeed_splits(model):
    matrices, others = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    muon = torch.optim.Muon(matrices, lr=0.02, weight_decay=0)
    return [muon, torch.optim.AdamW(others, 0.01, (0.9, 0.95), 1e-4, weight_decay=0)]


def with_prepare(build_optimizers):
    model = plain()
    model, optimizer = prepare(model, build_optimizers(model), Config(**EXACT, max_grad_norm=1))
    optimizer.tie_scheduler(ExponentialLR(optimizer, 0.5))
    for step in range(STEPS):
        optimizer.backward(loss_of(model, step))
        optimizer.step()
    return weights(model)


def with_an_engine(build_optimizers, config):
    model = plain()
    engine, *_ = zpp_train.initialize(
        model=model,
        optimizer=build_optimizers(model),
        lr_scheduler=lambda optimizer: ExponentialLR(optimizer, 0.5),
        config={"zero_optimization": {"stage": 2}} | config,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler")
        for step in range(STEPS):
            engine.backward(loss_of(engine, step))
            engine.step()
    return weights(model)


def accelerated(stage):
    accelerator, model = (
        maker(zpp_train.Accelerator)(zpp_config=Config(**EXACT, stage=stage)),
        plain(),
    )
    optimizers = muon_and_adamw(model)
    schedulers = [ExponentialLR(each, 0.5) for each in optimizers]
    model, *optimizers = accelerator.prepare(model, *optimizers)
    return accelerator, model, list(zip(optimizers, schedulers, strict=True))


def with_an_accelerator(stage, folder):
    for steps in (range(1), range(1, STEPS)):
        with fresh_accelerate():
            accelerator, model, pairs = accelerated(stage)
            if steps.start:
                accelerator.load_state(folder)
            for step in steps:
                accelerator.backward(loss_of(model, step))
                accelerator.clip_grad_norm_(model.parameters(), 1)
                for optimizer, scheduler in reversed(pairs) if step else pairs:
                    optimizer.step(), optimizer.zero_grad(), scheduler.step()
            accelerator.save_state(folder)
    return weights(model)


def clipped_by_value(stage):
    """Muon would make up for any limit but zero."""
    with fresh_accelerate():
        accelerator, model, pairs = accelerated(stage)
        accelerator.backward(loss_of(model, 0))
        accelerator.clip_grad_value_(model.parameters(), 0)
        for optimizer, _ in pairs:
            optimizer.step()
    expected = plain().blocks[0].up.weight.detach() * (1 - 0.02 * 0.1)
    assert_close(weights(model)["blocks.0.up.weight"], expected)


def refuse_separate_steps():
    with fresh_accelerate():
        accelerator, model, ((muon, _), (adamw, scheduler)) = accelerated(3)
        accelerator.backward(loss_of(model, 0))
        muon.step()
        for call in (muon.step, lambda: accelerator.clip_grad_norm_(model.parameters(), 1)):
            with pytest.raises(RuntimeError, match=r"step\(\) of this model's AdamW is missing"):
                call()
        scheduler.step()
        with pytest.raises(RuntimeError, match="the rate of this AdamW was changed"):
            adamw.step()


def in_loops(folder):
    expected = with_prepare(muon_and_adamw)
    assert_close(with_an_engine(muon_and_adamw, {}), expected, rtol=0, atol=0)
    assert_close(with_an_accelerator(3, folder / "3"), expected, rtol=0, atol=0)
    # Two norms are joined here, and bf16 in Muon magnifies the other rounding.
    assert_close(with_an_accelerator(0, folder / "0"), expected, rtol=0, atol=3e-4)
    config = {"optimizer": {"type": "Muon", "params": {"adam_lr": 0.01, "eps": 1e-4}}}
    actual = with_an_engine(lambda _: None, config)
    assert_close(actual, with_prepare(as_deepspeed_splits), rtol=0, atol=0)
    clipped_by_value(0), clipped_by_value(3), refuse_separate_steps()


def test_muon_and_adamw_through_the_engine_and_the_accelerator_equal_prepare(tmp_path):
    ranks.run(1, 2, in_loops, tmp_path)


def by_name(folder, name):
    options = {"optim": name, "max_steps": 3, "eval_strategy": "no"}
    results = []
    for run, config, checkpoint in (
        ("theirs", "stock", None),
        ("ours", Config(**EXACT), None),
        ("again", Config(**EXACT), str(folder / "ours/checkpoint-2")),
    ):
        try:
            (trainer := trainer_of(folder / run, config, **options)).train(checkpoint)
        finally:  # The Trainer registers its embeddings there, for the whole process.
            bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()
        results.append((logs(trainer), weights(trainer.model)))
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert_close(results[2], results[1], rtol=0, atol=0)


def with_a_list_or_a_file(folder):
    def started(optimizers, config, **changes):
        torch.manual_seed(0)
        model, use_cpu = build("llama"), ranks.device().type == "cpu"
        options = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "max_steps": 3}
        args = zpp_train.TrainingArguments(str(folder), use_cpu=use_cpu, **options, **changes)
        given = {"optimizers": optimizers(model), "zpp_config": config}
        return zpp_train.Trainer(model, args, train_dataset=samples(48, 1), **given)

    def both(model):
        hidden = [p for p in model.model.layers.parameters() if p.dim() == 2]
        rest = [p for p in model.parameters() if all(p is not each for each in hidden)]
        muon = torch.optim.Muon(hidden, lr=0.02, weight_decay=0)
        return [muon, torch.optim.AdamW(rest, 0.01, (0.9, 0.95), 1e-10, weight_decay=0)]

    with pytest.raises(TypeError, match="give several optimizers as a list"):
        started(both, None)
    file = {"scheduler": {"type": "WarmupDecayLR"}}
    listed = started(lambda model: (both(model), None), {}, lr_scheduler_type="constant")
    listed.train()
    muon = {"optimizer": {"type": "Muon", "params": {"muon_lr": 0.02}}}
    options = {"learning_rate": 0.01, "lr_scheduler_type": "constant"}
    from_file = started(lambda _: (None, None), muon, **options)
    from_file.train()
    assert_close(weights(from_file.model), weights(listed.model), rtol=0, atol=0)
    assert all(member.state for member in listed.optimizer._inner.optimizer.members)
    scheduled = started(lambda _: (None, None), muon | file, **options)
    scheduled.create_optimizer_and_scheduler(4)
    scheduled.lr_scheduler.step(2)
    assert scheduled.lr_scheduler.get_last_lr() == [0.02, 0.01]


def in_the_trainer(folder):
    for name in ("adafactor", "adamw_8bit"):
        by_name(folder / name, name)
    with_a_list_or_a_file(folder)


def test_the_trainer_takes_a_list_a_files_muon_adafactor_and_8_bit_adamw(tmp_path):
    """bitsandbytes has its own CUDA kernels, which the simulated GPU cannot run."""
    ranks.run(2, 1, in_the_trainer, tmp_path, backend="gloo")
