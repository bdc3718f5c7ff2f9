"""`initialize` and its engine."""

import argparse
import copy
import logging
import math
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
import zpp_train
from loops import loss_at, weights
from models import Place, Plain, batch
from zpp_train import full_state_dict, initialize, zero

CONFIG = {
    "train_batch_size": 24,
    "train_micro_batch_size_per_gpu": 3,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": 0.002, "warmup_num_steps": 4, "warmup_type": "linear"},
    },
}
RATES = [0.002, 0.002, 0.004, 0.006, 0.008]
STAGE_3 = {"zero_optimization": {"stage": 3}}


def started(changes=None, seed=0, **options):
    torch.manual_seed(seed)
    return initialize(model=Plain(), config=CONFIG | (changes or {}), **options)[0]


def micro_step(engine, step, micro_batch, factor=1):
    loss = loss_at(engine, Place(step, micro_batch, dist.get_rank()))
    engine.backward(loss * factor)
    engine.step()


def take_steps(engine, steps):
    for step in steps:
        for micro_batch in range(engine.gradient_accumulation_steps()):
            micro_step(engine, step, micro_batch)


def warnings():
    logging.getLogger("zpp").addHandler(handler := BufferingHandler(100))
    return lambda: [record.getMessage() for record in handler.buffer]


def train(stage):
    engine, history = started({"zero_optimization": {"stage": stage}}, seed=dist.get_rank()), []
    assert engine.get_global_grad_norm() is None
    for step in range(4):
        engine.set_train_batch_size(24 if step < 2 else 36)
        count = engine.gradient_accumulation_steps()
        for micro_batch in range(count):
            assert engine.is_gradient_accumulation_boundary() == (micro_batch == count - 1)
            loss = loss_at(engine, Place(step, micro_batch, dist.get_rank()))
            engine.backward(loss / 4, retain_graph=True)
            assert engine.backward(loss * 0.75).item() == pytest.approx(0.75 * loss.item() / count)
            engine.step()
            assert engine.was_step_applied() == (micro_batch == count - 1)
        assert engine.get_lr() == [pytest.approx(RATES[step + 1])]
        history.append((engine.get_global_grad_norm(), weights(engine.module)))
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (4, 10, 120)
    assert engine.head is engine.module.head
    assert not engine.eval().module.training
    return history


@pytest.mark.parametrize("stage", [0, 3])
def test_an_engine_equals_one_process(stage):
    torch.manual_seed(0)
    model, expected = Plain(), []
    adamw = torch.optim.AdamW(model.parameters(), eps=1e-4, weight_decay=0.1)
    for step, count in enumerate((2, 2, 3, 3)):
        for place in (Place(step, at, rank) for at in range(count) for rank in range(4)):
            (loss_at(model, place) / count / 4).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        adamw.param_groups[0]["lr"] = RATES[step]
        adamw.step()
        adamw.zero_grad()
        expected.append((norm, weights(model)))
    assert_close(ranks.run(2, 2, train, stage), [expected] * 4, rtol=1e-5, atol=1e-5)


def overflow_and_resume(folder):
    changes = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    changes["zpp"] = {"layout": "node"}
    engine = started(changes)
    assert engine.load_checkpoint(folder) == (None, None)
    take_steps(engine, range(2))
    for micro_batch in range(4):
        micro_step(engine, 2, micro_batch, math.inf if dist.get_rank() else 1)
    assert (engine.global_steps, engine.skipped_steps, engine.was_step_applied()) == (3, 1, False)
    assert (engine.get_lr(), engine.optimizer.loss_scale) == ([pytest.approx(RATES[2])], 128)
    engine.save_checkpoint(folder, client_state={"epoch": dist.get_rank()})
    saved = full_state_dict(engine.module, engine.optimizer)
    take_steps(engine, (3, 4))
    engine.save_checkpoint(folder, "side", save_latest=False)

    again = started(changes, seed=1)
    path, state = again.load_checkpoint(folder)
    assert ("global_step3" in path, state) == (True, {"epoch": dist.get_rank()})
    take_steps(again, (3, 4))
    assert_close(weights(again.module), weights(engine.module), rtol=0, atol=0)
    assert (again.global_steps, again.skipped_steps, again.get_lr()) == (5, 1, engine.get_lr())

    other = started({"scheduler": None}, seed=2)
    other.load_checkpoint(folder, "global_step3", load_module_only=True)
    assert_close(full_state_dict(other.module, other.optimizer), saved, rtol=0, atol=0)
    assert (other.global_steps, other.get_lr()) == (0, [0.01])
    other.lr_scheduler = torch.optim.lr_scheduler.StepLR(other.optimizer, 1)
    with pytest.raises(ValueError, match=r"WarmupLR in .* but StepLR here"):
        other.load_checkpoint(folder)
    with pytest.raises(ValueError, match="absent"):
        other.load_checkpoint(folder, "absent")
    with pytest.raises(ValueError, match="the ranks disagree: tag"):
        other.save_checkpoint(folder, dist.get_rank())

    engine.save_16bit_model(folder)
    engine.save_16bit_model(folder, "model.safetensors")
    return full_state_dict(engine.module, engine.optimizer)


def test_an_overflow_skips_the_scheduler_and_a_checkpoint_resumes_bit_for_bit(tmp_path):
    from safetensors.torch import load_file

    masters = ranks.run(2, 1, overflow_and_resume, tmp_path)[0]
    expected = {name: tensor.half() for name, tensor in masters.items()}
    assert_close(torch.load(tmp_path / "pytorch_model.bin"), expected, rtol=0, atol=0)
    assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)


def callers_objects(folder):
    said, parser = warnings(), zpp_train.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(folder / "a.json")])
    engine, optimizer, loader, scheduler = initialize(
        args,
        Plain().bfloat16(),
        lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        training_data=list(range(13)),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    assert engine.bfloat16_enabled()
    take_steps(engine, range(2))
    assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.125]
    engine.module.state_dict()
    return [samples.tolist() for samples in loader], said()


def test_the_callers_objects_win_and_idle_keys_are_listed_once(tmp_path):
    (tmp_path / "a.json").write_text(
        """{"train_batch_size": 6, "dataloader_drop_last": true, "bf16": {"enabled": "auto"},
        "steps_per_print": 1, "optimizer": {"type": "Adam"}, "aio": {},
        "zero_optimization": {"stage": 3}}"""
    )
    (first, said), (second, others_said) = ranks.run(2, 1, callers_objects, tmp_path)
    assert [len(samples) for samples in first + second] == [3] * 4
    assert len({sample for samples in first + second for sample in samples}) == 12
    assert said[0].endswith("these keys have no effect: steps_per_print, aio")
    assert "its optimizer has no effect" in said[1]
    assert said[2:] == others_said
    assert "only this rank's shards" in said[2]


def misuse():
    model, rank = Plain(), dist.get_rank()
    before = weights(model)
    for message, options in (
        ("needs config=", {}),
        ("rank 1: .*gradient_cliping", {"config": CONFIG | [{}, {"gradient_cliping": 1}][rank]}),
        ("disagree: train_batch_size", {"config": CONFIG | {"train_batch_size": 6 + 6 * rank}}),
        ("has no optimizer.*such as a teacher", {"config": {}}),
        ("takes no mpu", {"config": CONFIG, "mpu": object()}),
        ("both given", {"config": CONFIG, "config_params": {}}),
        ("needs a value", {"config": CONFIG | {"scheduler": {"type": "WarmupDecayLR"}}}),
    ):
        with pytest.raises(ValueError, match=message):
            initialize(model=model, **options)
    assert_close(weights(model), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"requires grad.*such as a teacher"):
        initialize(model=model.requires_grad_(False), config=CONFIG)

    engine = started()
    with pytest.raises(ValueError, match="lacks DeepCompile's schedule and compiled autograd"):
        engine.compile(compiled_autograd_enabled=True)
    micro_step(engine, 0, 0)
    with pytest.raises(RuntimeError, match="has gradients already"):
        engine.set_train_batch_size(6)
    with pytest.raises(ValueError, match="a multiple of 6"):
        engine.set_train_batch_size(7)
    engine.optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="between the micro-batches"):
        micro_step(engine, 0, 1)
    loss_at(engine, Place(0, 0, rank)).backward()
    with pytest.raises(RuntimeError, match=r"call engine\.backward"):
        engine.step()
    engine.zero_grad()
    engine.set_gradient_accumulation_boundary(True)
    micro_step(engine, 0, 0)
    assert engine.global_steps == 1


def test_misuse_raises_on_all_ranks():
    ranks.run(2, 1, misuse)


def compiled(way, stage, folder):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    torch.manual_seed(0)
    options = {"backend": counting, "fullgraph": stage < 3}
    model = torch.compile(Plain(), **options) if way == "model" else Plain()
    engine = initialize(model=model, config=CONFIG | {"zero_optimization": {"stage": stage}})[0]
    if way == "method":
        engine.compile(options.pop("backend"), options)
    engine = torch.compile(engine, **options) if way == "engine" else engine
    for step in range(8):
        engine.backward(engine(batch(Place(step, 0, dist.get_rank())), None))
        engine.step()
    assert any("linear" in code for code in graphs) == (way is not None)
    assert (engine.global_steps, engine.is_compiled) == (2, way == "method")
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    engine.save_16bit_model(folder)
    return torch.load(folder / "pytorch_model.bin")


def compiled_in_each_way(folder):
    ways = [(None, 3), ("method", 3), ("engine", 3), ("model", 2)]
    return [compiled(way, stage, folder / f"{way}-{stage}") for way, stage in ways]


def test_a_compiled_engine_trains_and_saves_as_an_eager_one(tmp_path):
    eager, *others = ranks.run(2, 1, compiled_in_each_way, tmp_path, backend="gloo")[0]
    assert_close(others, [eager] * 3)


def build_and_gather():
    rank, config = dist.get_rank(), CONFIG | STAGE_3
    with zero.Init(config_dict_or_path={"bf16": {"enabled": True}}):
        assert Plain().stem.weight.dtype == torch.bfloat16
    with zero.Init(dtype=torch.float32):
        model = Plain()
    with pytest.raises(ValueError, match=r"zero\.Init built the model in torch\.float32"):
        initialize(model=model, config=config | {"bf16": {"enabled": True}})
    with zero.GatheredParameters(model.head.bias, modifier_rank=1):
        model.head.bias.data.fill_(rank)
    config["zero_optimization"] = {"stage": 3, "zero_quantized_nontrainable_weights": True}
    engine = initialize(model=model, config=config)[0]

    engine(batch(Place(0, 0, 0)), None)  # which leaves the model's own parameters gathered
    copies = {}
    for name, parameter in list(model.named_parameters()):
        with zero.GatheredParameters([parameter]):
            copies[name] = copy.deepcopy(parameter.data.cpu())
    assert_close(copies, weights(model), rtol=0, atol=0)
    assert copies["head.bias"].tolist() == [1] * 7

    weight = model.blocks[0].up.weight
    with zero.GatheredParameters(model.blocks[0].parameters(), modifier_rank=2), torch.no_grad():
        torch.nn.init.constant_(weight, rank)
        model.blocks[0].up.bias.data = torch.full((53,), 1.0 + rank)
    with pytest.raises(ValueError, match="give a modifier_rank"), zero.GatheredParameters(weight):
        weight.data.mul_(1 if rank else 5)
    micro_step(engine, 0, 0)
    with zero.GatheredParameters(weight):
        assert weight.eq(2).all()
        assert weight.shape == (53, 40)
    micro_step(engine, 0, 1)
    assert (weights(model)["blocks.0.up.bias"] - 3).abs().max() < 0.01

    model.stem.requires_grad_(False)
    assert engine.quantize_nontrainable_params() == ["stem.weight"]
    assert engine.quantize_nontrainable_params() == []
    take_steps(engine, [1])
    assert engine.was_step_applied()


def test_the_counterparts_of_zero():
    ranks.run(2, 2, build_and_gather)
