"""Local steps through the engine, the Trainer and the Accelerator, against `prepare` itself."""

import copy
import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

import ranks
import test_engine
import zpp_train
from example_runs import fresh_accelerate
from loops import EXACT, loss_at, weights
from models import Place, Plain, Tied
from test_accelerator import adamw, error_of, maker, network, state_of
from test_hugging_face import build, transformers, with_lora
from test_trainer import logs, samples, trainer_of
from zpp_optim import DynamicLossScaler
from zpp_train import Config, full_state_dict, prepare

LOCAL = {"local_steps": 4, "outer_lr": 0.9, "outer_momentum": 0.5}
SAME = {"rtol": 0, "atol": 0}


@contextmanager
def collectives_of_all_ranks():
    """Yields a function that counts them."""
    names = "all_reduce all_gather all_gather_into_tensor all_gather_single broadcast barrier"
    with ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in names.split()
            if hasattr(dist, name)
        ]

        def is_of_all(call):
            given = (*call.args, *call.kwargs.values())
            groups = [each for each in given if isinstance(each, dist.ProcessGroup)]
            return all(group.size() == dist.get_world_size() for group in groups)

        yield lambda: sum(is_of_all(call) for spy in spies for call in spy.call_args_list)


def fp16_engine(seed=0, **own):
    config = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    config |= {"zero_optimization": {"stage": 3}, "zpp": LOCAL | own, "train_batch_size": 12}
    return test_engine.started(config, seed)


def factor_at(step):
    return math.inf if (step, dist.get_rank()) == (1, dist.get_world_size() - 1) else 1


def engine_with_an_overflow(folder):
    def train(engine, steps):
        for step in steps:
            test_engine.micro_step(engine, step, 0, factor_at(step))

    engine, warnings = fp16_engine(), test_engine.warnings()
    train(engine, range(3))
    engine.save_checkpoint(folder)
    with collectives_of_all_ranks() as count:
        train(engine, range(3, 6))
        assert count() == 0
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (
        (1, 128) if dist.get_rank() > 1 else (0, 256)
    )
    own = weights(engine.module)
    engine.eval().eval()
    assert sum("an evaluation sees only" in each for each in warnings()) == (dist.get_rank() == 0)
    engine.save_16bit_model(folder)

    torch.manual_seed(0)
    model, scaler = Plain(), DynamicLossScaler(256, hysteresis=1)
    config = Config(precision="fp16", loss_scaler=scaler, max_grad_norm=0.5, **LOCAL)
    inner = torch.optim.AdamW(model.parameters(), eps=1e-4, weight_decay=0.1)
    model, optimizer = prepare(model, inner, config)
    for step, rate in enumerate([*test_engine.RATES, 0.01]):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.backward(loss_at(model, Place(step, 0, dist.get_rank())) * factor_at(step))
        optimizer.step()
    assert_close(own, weights(model), **SAME)
    agreed = full_state_dict(model)
    if dist.get_rank() == 0:
        assert_close(torch.load(folder / "pytorch_model.bin"), agreed, **SAME)

    again = fp16_engine(seed=1)
    again.load_checkpoint(folder)
    train(again, range(3, 6))
    assert_close(weights(again.module), own, **SAME)

    on_one_node = fp16_engine(seed=1, ranks_per_node=4)
    on_one_node.load_checkpoint(folder)
    train(on_one_node, [3])
    assert (on_one_node.global_steps, on_one_node.was_step_applied()) == (4, True)
    assert on_one_node.get_lr() == [pytest.approx(test_engine.RATES[4])]
    return own["stem.weight"]


def test_an_engine_whose_one_node_overflows_equals_prepare_and_resumes(tmp_path):
    first, _, last, _ = ranks.run(2, 2, engine_with_an_overflow, tmp_path)
    assert last.isfinite().all()
    assert not torch.equal(first, last)


def trainer_with_lora(folder):
    def lora():
        torch.manual_seed(0)
        return with_lora(build("llama"))

    def started(**changes):
        args = zpp_train.TrainingArguments(
            str(folder),
            use_cpu=ranks.device().type == "cpu",
            **{"report_to": [], "disable_tqdm": True, "max_steps": 5, "max_grad_norm": 0.5},
            **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
            **{"learning_rate": 0.01, "adam_epsilon": 1e-4, "lr_scheduler_type": "constant"},
            **{"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "logging_steps": 3},
        )
        data = {"train_dataset": samples(80, 1), "eval_dataset": samples(7, 2)}
        config = Config(**EXACT, **LOCAL, stage=2, **changes)
        return zpp_train.Trainer(lora(), args, **data, zpp_config=config)

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            counts.append(count())

        def on_evaluate(self, *_, model, **__):
            evaluated.append(weights(model))

    trainer, batches, counts, evaluated = started(), [], [], []
    trainer.add_callback(Watcher())
    step = trainer.training_step
    trainer.training_step = lambda *call: batches.append(dict(call[1])) or step(*call)
    with collectives_of_all_ranks() as count:
        trainer.train()
    assert counts[0] == counts[2] < counts[3] == counts[4]

    model, config = lora(), Config(**EXACT, **LOCAL, stage=2, max_grad_norm=0.5)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    inner = torch.optim.AdamW(trained, lr=0.01, eps=1e-4, weight_decay=0)
    (model, optimizer), expected, node = prepare(model, inner, config), [], dist.get_rank() // 2
    for at in range(5):
        own, labels = batches[2 * at : 2 * at + 2], [None] * 4
        dist.all_gather_object(labels, sum(int((b["labels"][:, 1:] >= 0).sum()) for b in own))
        for batch in own:
            mean = sum(labels[2 * node : 2 * node + 2]) / 2
            optimizer.backward(model(**batch, num_items_in_batch=mean).loss)
        optimizer.step()
        if at in (2, 4):
            optimizer.synchronize()
            expected.append(weights(model))
    assert_close(evaluated[0], expected[0], rtol=1e-5, atol=1e-5)
    assert_close(weights(trainer.model), expected[1], rtol=1e-5, atol=1e-5)

    resumed = started()
    resumed.train(str(folder / "checkpoint-3"))
    assert_close(weights(resumed.model), weights(trainer.model), **SAME)
    elsewhere = started(ranks_per_node=1)
    assert elsewhere.train(str(folder / "checkpoint-3")).global_step == 5
    return logs(trainer), weights(trainer.model), weights(elsewhere.model)


def test_the_trainer_with_lora_equals_prepare_and_resumes(tmp_path):
    first, *others = ranks.run(2, 2, trainer_with_lora, tmp_path)
    assert_close(others, [first] * 3, **SAME)


def trainer_with_one_bad_node(folder):
    def started(name, bad_steps, **options):
        trainer = trainer_of(folder / name, Config(**EXACT, **LOCAL), **options)
        compute_loss = trainer.compute_loss

        def spoiled(model, inputs, **kwargs):
            loss = compute_loss(model, inputs, **kwargs)
            is_bad = model.training and dist.get_rank() and trainer.state.global_step in bad_steps
            return loss * math.inf if is_bad else loss

        trainer.compute_loss = spoiled
        return trainer

    trainer = started("once", [1], max_steps=4, load_best_model_at_end=True, greater_is_better=True)
    trainer.train()
    losses = [log["eval_loss"] for log in logs(trainer) if "eval_loss" in log]
    assert trainer.evaluate()["eval_loss"] == max(losses) > min(losses)
    unsaved = started("unsaved", [], max_steps=2, eval_strategy="no", save_strategy="no")
    unsaved.train()

    diverging = started("always", range(2, 30), max_steps=30, eval_strategy="no", logging_steps=5)
    with pytest.raises(RuntimeError, match="finite since step 2"):
        diverging.train()
    return logs(trainer), weights(unsaved.model), diverging.state.global_step


def test_the_trainers_nodes_decide_alike_when_one_has_no_finite_gradient(tmp_path):
    first, second = ranks.run(2, 1, trainer_with_one_bad_node, tmp_path)
    assert_close(first, second, **SAME)
    assert (first[0][1]["grad_norm"], first[2]) == (math.inf, 12)
    assert [path.parent.name for path in tmp_path.glob("always/*/zpp-*")] == ["checkpoint-2"]


def accelerator_beside_prepare(folder, stage):
    def tied(seed):
        torch.manual_seed(seed)
        return Tied()

    def loss_of(model, step):
        return loss_at(model, Place(step, 0, dist.get_rank())) * factor_at(step)

    config = Config(**EXACT, **LOCAL, stage=stage)
    with fresh_accelerate():
        accelerator = maker(zpp_train.Accelerator)(zpp_config=config)
        model = tied(0 if stage == 3 else 1)
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        if stage < 3:
            model.load_state_dict(tied(0).state_dict())
        for step in range(6):
            with collectives_of_all_ranks() as count:
                accelerator.backward(loss_of(model, step))
                optimizer.step()
                assert count() == 0 or step == 0
            assert not accelerator.optimizer_step_was_skipped
        own, warnings = weights(model), test_engine.warnings()
        accelerator.unwrap_model(model)
        assert len(warnings()) == (dist.get_rank() == 0)
        accelerator.save_model(model, folder)
        agreed = weights(model)
    model, optimizer = prepare(model := tied(0), adamw(model.parameters()), config)
    for step in range(6):
        optimizer.backward(loss_of(model, step))
        optimizer.step()
    assert_close(own, weights(model), rtol=1e-5, atol=1e-5)
    optimizer.synchronize()
    assert_close(agreed, weights(model), rtol=1e-5, atol=1e-5)
    if dist.get_rank() == 0:
        assert torch.equal(
            load_file(folder / "model.safetensors")["stem.bias"], agreed["stem.bias"]
        )


def accelerator_resumed(folder):
    """Only one node's `GradScaler` has backed off when the state is saved."""
    results = []
    for resumes in (False, True):
        with fresh_accelerate():
            config = Config(stage=0, precision="fp32", **LOCAL)
            accelerator = maker(zpp_train.Accelerator)(zpp_config=config)
            accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, 256)
            model = network(torch.nn.BatchNorm1d(160))
            model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
            if resumes:
                accelerator.load_state(folder)
            for step in range(3 * resumes, 6):
                generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
                x = torch.randn(3, 8, generator=generator).to(accelerator.device)
                accelerator.backward(error_of(model, x).mean() * factor_at(step))
                optimizer.step()
                if step == 2:
                    accelerator.save_state(folder)
            own = copy.deepcopy(weights(model))
            results.append((own, accelerator.scaler.get_scale(), state_of(accelerator, model)))
    assert_close(*results, **SAME)
    return results[0][1:]


def with_the_accelerator(folder):
    for stage in (0, 3):
        accelerator_beside_prepare(folder / str(stage), stage)
    return accelerator_resumed(folder / "state")


def test_the_accelerator_equals_prepare_and_resumes(tmp_path):
    (first_scale, first), (second_scale, second) = ranks.run(2, 1, with_the_accelerator, tmp_path)
    assert (first_scale, second_scale) == (256, 128)
    assert_close(first, second, **SAME)


def with_a_coordinator(folder):
    config = Config(**LOCAL, coordinator="127.0.0.1:1")
    with pytest.raises(ValueError, match=r"the Trainer cannot take Config\.coordinator"):
        trainer_of(folder, config)
    with fresh_accelerate(), pytest.raises(ValueError, match="the Accelerator cannot take"):
        maker(zpp_train.Accelerator)(zpp_config=config)


def test_front_ends_that_deal_out_the_data_refuse_a_coordinator(tmp_path):
    ranks.run(1, 1, with_a_coordinator, tmp_path)
