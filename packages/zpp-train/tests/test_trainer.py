"""zpp's Trainer against the original under DDP, and the recipe for Accelerate."""

import math
import re
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

import ranks
import zpp_train
from loops import EXACT, weights
from test_hugging_face import build, peft, transformers, with_lora
from zpp_train import Config
from zpp_train._base.torch_internals import default_timeout

pytest.importorskip("accelerate")

ARGUMENTS = {
    **{"report_to": [], "disable_tqdm": True, "logging_steps": 1},
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2},
    **{"learning_rate": 0.01, "adam_epsilon": 1e-4, "weight_decay": 0.1, "warmup_steps": 1},
    **{"max_grad_norm": 0.5, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2},
}


def samples(count, seed):
    """With uneven numbers of labels."""
    rows = torch.randint(3, 67, (count, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row.masked_fill(row > 50, -100)} for row in rows]


def trainer_of(folder, config, *, kind="llama", lora=False, **changes):
    """The original Trainer if `config` is "stock". An epoch ends with a short step."""
    torch.manual_seed(0)
    model = with_lora(build(kind), lora_dropout=0.1) if lora else build(kind)
    home, options = (transformers, {}) if config == "stock" else (zpp_train, {"zpp_config": config})
    use_cpu = ranks.device().type == "cpu"
    args = home.TrainingArguments(str(folder), use_cpu=use_cpu, **ARGUMENTS | changes)
    data = {"train_dataset": samples(10 * dist.get_world_size(), 1), "eval_dataset": samples(7, 2)}
    return home.Trainer(model, args, **data, **options)


def logs(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [{key: log[key] for key in keys if key in log} for log in trainer.state.log_history]


def train(folder, config, options):
    trainer = trainer_of(folder, config, **options)
    # The original leaves out DDP if it has evaluated before it trains.
    first = (trainer_of(folder, config, **options) if config == "stock" else trainer).evaluate()
    first = first["eval_loss"]
    trainer.train()
    assert (config == "stock") == hasattr(trainer.model_wrapped, "reducer")
    trainer.save_model()
    predictions = torch.tensor(trainer.predict(samples(5, 3)).predictions)
    return first, logs(trainer), weights(trainer.model), predictions


@pytest.mark.parametrize(
    ("shape", "layout", "options"),
    [
        ((2, 2), "node", {}),
        ((2, 1), "world", {"label_smoothing_factor": 0.1, "activation_checkpointing": True}),
        ((1, 2), "node", {"lora": True, "load_best_model_at_end": True, "greater_is_better": True}),
    ],
    ids=["node", "world", "lora"],
)
def test_exact_training_matches_the_original_under_ddp(shape, layout, options, tmp_path):
    ours = ranks.run(*shape, train, tmp_path / "ours", Config(layout=layout, **EXACT), options)
    theirs = ranks.run(*shape, train, tmp_path / "theirs", "stock", options)
    assert sum("grad_norm" in log for log in theirs[0][1]) == 6
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    name = "adapter_model.safetensors" if "lora" in options else "model.safetensors"
    for folder in (".", "checkpoint-4"):
        files = (load_file(tmp_path / side / folder / name) for side in ("ours", "theirs"))
        assert_close(*files, rtol=1e-5, atol=1e-5)


def resume(folder, options):
    unbroken = trainer_of(folder, None, **options)
    unbroken.train()
    assert 0 < unbroken.optimizer.traffic.total_bytes < unbroken.model.num_parameters()
    dist.barrier()
    if dist.get_rank() == 0:
        damaged = folder / "checkpoint-6/zpp-000001/rank-00001.safetensors"
        damaged.write_bytes(damaged.read_bytes()[:-1])
        (folder / "checkpoint-4/trainer_state.json").unlink()
    dist.barrier()
    resumed = trainer_of(folder, None, **options)
    resumed.train(resume_from_checkpoint=True)
    assert resumed._initial_global_step == 2
    assert_close(logs(resumed), logs(unbroken), rtol=0, atol=0)
    assert_close(weights(resumed.model), weights(unbroken.model), rtol=0, atol=0)
    if "lora" in options:
        other = trainer_of(folder, None, **options)
        other.model.get_input_embeddings().weight.neg_()
        with pytest.raises(ValueError, match="was trained on another base"):
            other.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("options", [{"bf16": True}, {"lora": True}], ids=["bf16", "lora"])
def test_a_resumed_quantized_run_is_bit_identical(options, tmp_path):
    ranks.run(2, 1, resume, tmp_path, options)


AUTO = {
    "fp16": {"enabled": "auto", "initial_scale_power": 8, "hysteresis": 1},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
    "zero_optimization": {"stage": 3},
    **dict.fromkeys(("train_batch_size", "gradient_clipping"), "auto"),
}


def with_a_ds_config(folder):
    for message, config, changes in (
        ("but TrainingArguments' max_grad_norm is 0.5", AUTO | {"gradient_clipping": 2}, {}),
        ("set it in TrainingArguments alone", Config(max_grad_norm=2), {}),
        ("has bf16, but Config.precision is fp32", Config(**EXACT), {"bf16": True}),
        ("cannot use TrainingArguments.auto_find", None, {"auto_find_batch_size": True}),
        ("both given", Config(), {"deepspeed": AUTO}),
    ):
        with pytest.raises(ValueError, match=message):
            trainer_of(folder, config, **changes)
    options = {"save_only_model": True, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = trainer_of(folder, None, deepspeed=AUTO, fp16=True, **options)
    compute_loss = trainer.compute_loss

    def overflowing(model, inputs, **kwargs):
        loss = compute_loss(model, inputs, **kwargs)
        return loss * torch.inf if model.training and trainer.state.global_step == 3 else loss

    trainer.compute_loss = overflowing
    with pytest.raises(ValueError, match="no state of zpp's Trainer"):
        trainer.train(str(folder))
    trainer.train()
    optimizer = trainer.optimizer
    assert (optimizer.max_grad_norm, optimizer.loss_scale) == (0.5, 128)
    assert optimizer.param_groups[0]["weight_decay"] == 0.1
    rates = [log["learning_rate"] for log in logs(trainer) if "learning_rate" in log]
    assert rates == pytest.approx([0, 0, 0.01, 0.01, 0.01, 0.0075])
    losses = [log["eval_loss"] for log in logs(trainer) if "eval_loss" in log]
    assert trainer.evaluate()["eval_loss"] == max(losses) > min(losses)


def test_training_arguments_fill_auto_and_an_overflow_holds_the_schedule(tmp_path):
    ranks.run(2, 1, with_a_ds_config, tmp_path)


class Sampler(transformers.TrainerCallback):
    def __init__(self):
        self.samples = []

    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            self.samples.append(model.generate(torch.tensor([[5, 6]]), max_new_tokens=3))


def sample_on_rank_0(folder, config, changes):
    trainer = trainer_of(folder, config, max_steps=3, save_strategy="no", **changes)
    trainer.add_callback(sampler := Sampler())
    trainer.train()
    if dist.get_rank() == 0:
        trainer.model.save_pretrained(folder / "alone")
    return sampler.samples, logs(trainer)


def test_below_stage_3_one_rank_generates_in_a_callback_and_saves_alone(tmp_path):
    automatic = dict.fromkeys(("train_batch_size", "gradient_clipping"), "auto")
    changes = {"deepspeed": automatic | {"zero_optimization": {"stage": 2}}}
    ours = ranks.run(1, 2, sample_on_rank_0, tmp_path / "ours", None, changes)
    theirs = ranks.run(1, 2, sample_on_rank_0, tmp_path / "theirs", "stock", {})
    assert [len(samples) for samples, _ in ours] == [3, 0]
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    files = (load_file(tmp_path / side / "alone/model.safetensors") for side in ("ours", "theirs"))
    assert_close(*files, rtol=1e-5, atol=1e-5)


def misuse(folder):
    trainer = trainer_of(folder, None, ddp_timeout=50)
    trainer.evaluate()
    assert default_timeout().total_seconds() == 50
    for name in ("learning_rate", "max_grad_norm"):
        with mock.patch.object(trainer.args, name, 3), pytest.raises(ValueError, match=name):
            trainer.train()
    with pytest.raises(RuntimeError, match=r"call trainer\.save_model"):
        trainer.model.save_pretrained(folder)
    with TestCase().assertLogs("zpp") as logged:
        trainer.model.state_dict()
    assert "only this rank's shards" in logged.output[0]
    with pytest.raises(ValueError, match="another Trainer"):
        zpp_train.Trainer(trainer.model, trainer.args, eval_dataset=samples(2, 0)).evaluate()
    args = zpp_train.TrainingArguments(str(folder), use_cpu=True, deepspeed=AUTO)
    with pytest.raises(ValueError, match="import Trainer from zpp_train too"):
        transformers.Trainer(build("llama"), args)
    ours, theirs = trainer_of(folder, None), trainer_of(folder, "stock")
    ours.model.requires_grad_(False)
    assert ours.evaluate()["eval_loss"] == theirs.evaluate()["eval_loss"]


def test_what_would_be_ignored_raises_and_a_frozen_model_evaluates(tmp_path):
    ranks.run(1, 2, misuse, tmp_path)


def resize_and_save(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    model.resize_token_embeddings(70, mean_resizing=False)
    args = transformers.TrainingArguments(str(folder), use_cpu=True, report_to=[])
    zpp_train.Trainer(with_lora(model), args).save_model()
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(build("llama"), config)
    prompt = model.get_prompt_embedding_to_save("default")
    zpp_train.Trainer(model, args, zpp_config=Config()).save_model(folder / "prompt")
    zpp_train.Trainer(build("llama"), args, zpp_config=Config()).save_model(folder / "dense")
    return prompt


def test_resized_embeddings_prompts_and_the_dtype_are_saved_as_from_a_plain_model(tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    prompt, _ = ranks.run(1, 2, resize_and_save, tmp_path)
    saved = load_file(tmp_path / peft.utils.SAFETENSORS_WEIGHTS_NAME)
    assert saved["base_model.model.model.embed_tokens.weight"].shape == (70, 32)
    saved = load_file(tmp_path / "prompt" / peft.utils.SAFETENSORS_WEIGHTS_NAME)
    assert_close(saved, {"prompt_embeddings": prompt}, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "dense").dtype == torch.float32


def follow_the_recipe(code):
    exec(code, names := {})
    return weights(names["model"]), names["data"], names["mean_loss"]


def test_the_recipe_for_accelerate_equals_one_process():
    page = (Path(__file__).parents[3] / "docs/hugging-face.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (code,) = (block for block in blocks if "from accelerate import Accelerator" in block)
    exact = code.replace("zpp_train.Config(", f"zpp_train.Config(**{EXACT}, ")
    (actual, data, loss), (_, _, others_loss) = ranks.run(2, 1, follow_the_recipe, exact)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for rows in data.split(32):
        (model(rows) - rows).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
    assert_close(actual, weights(model), rtol=1e-5, atol=1e-5)
    assert loss == others_loss


def diverge(folder, in_weights, steps):
    options = {"eval_strategy": "no", "max_steps": steps, "save_total_limit": 1}
    trainer = trainer_of(folder, Config(stage=0, **EXACT), **options)

    class Poison(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            if state.global_step == 3 and in_weights:
                optimizer.param_groups[0]["lr"] = math.inf
            elif state.global_step == 2 and not in_weights:
                model.lm_head.register_forward_hook(lambda *call: call[2] * math.nan)

    trainer.add_callback(Poison())
    with pytest.raises((RuntimeError, ValueError), match="training has diverged"):
        trainer.train()
    return trainer.state.global_step


@pytest.mark.parametrize(
    ("in_weights", "steps", "last"), [(False, 30, 12), (False, 5, 5), (True, 30, 4)]
)
def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(in_weights, steps, last, tmp_path):
    assert ranks.run(2, 1, diverge, tmp_path, in_weights, steps) == [last] * 2
    assert [path.parent.name for path in tmp_path.glob("*/zpp-*")] == ["checkpoint-2"]
    kept = load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    assert all(weight.isfinite().all() for weight in kept.values())
