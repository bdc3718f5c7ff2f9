"""zpp's Trainer together with other subclasses of the original, and with `torch.compile`."""

import gc
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import ranks
import zpp_train
from loops import EXACT
from test_hugging_face import build, peft, transformers
from test_trainer import AUTO, logs, samples
from zpp_train import Config

pytest.importorskip("accelerate")


def arguments_of(folder, kind=transformers.TrainingArguments, **changes):
    return kind(str(folder), use_cpu=ranks.device().type == "cpu", report_to=[], **changes)


class SecondIsReference(transformers.Trainer):
    def __init__(self, model, ref_model=None, args=None, **options):
        self.ref_model = ref_model
        assert args.deepspeed_plugin is None  # TRL reads it this early.
        super().__init__(model=model, args=args, **options)


class MakesItsArguments(transformers.Trainer):
    def __init__(self, folder, /, *, network):
        super().__init__(network, arguments_of(folder, max_grad_norm=0.25))


def pass_arguments_on(folder):
    class Mine(zpp_train.Trainer, SecondIsReference):
        pass

    class Other(zpp_train.Trainer, MakesItsArguments):
        pass

    model, reference, args = nn.Linear(8, 8), nn.Linear(8, 8), arguments_of(folder)
    for trainer in (
        Mine(model=model, ref_model=reference, args=args),
        Mine(model, reference, args),
        Mine(model, reference, args=args),
    ):
        assert (trainer.model, trainer.ref_model) == (model, reference)
        assert trainer.args is args
    assert Mine(model, args=args).ref_model is None
    with_file = arguments_of(folder, zpp_train.TrainingArguments, deepspeed=AUTO, fp16=True)
    assert Mine(model, None, with_file)._config.precision == "fp16"
    trainer = Other(folder, network=model, zpp_config=Config(stage=2))
    trainer.save_model()
    assert trainer.optimizer.max_grad_norm == 0.25
    assert type(model.weight) is nn.Parameter


def predict_mixed_batches(folder, bases):
    """One rank has an image and the other only text, so they run different units."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**sizes, vocab_size=50),
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4),
        image_token_index=49,
        image_seq_length=1,
        pad_token_id=0,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    model = peft.get_peft_model(transformers.LlavaForConditionalGeneration(config), lora)
    data = [
        {"input_ids": torch.tensor([5, 6, 7])},
        {"input_ids": torch.tensor([49, 6, 7]), "pixel_values": torch.randn(3, 4, 4)},
    ]
    options = {"per_device_eval_batch_size": 1, "predict_with_generate": True}
    args = arguments_of(folder, transformers.Seq2SeqTrainingArguments, **options)
    trainer = type("Mine", (*bases, transformers.Seq2SeqTrainer), {})(model, args)
    return trainer.predict(data, max_length=5, pad_token_id=0).predictions.tolist()


def mixins(folder):
    gc.freeze()
    pass_arguments_on(folder)
    return [predict_mixed_batches(folder, bases) for bases in ((), (zpp_train.Trainer,))]


def test_a_second_base_gets_its_arguments_and_generates_from_mixed_batches(tmp_path):
    for plain, ours in ranks.run(1, 2, mixins, tmp_path):
        assert len(plain) == 2
        assert ours == plain


def train(folder, way, stage):
    """`way` is "stock" for the original Trainer, "argument" or "model"."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    model, options = build("llama"), {"zpp_config": Config(stage=stage, **EXACT)}
    changes = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "adam_epsilon": 1e-4}
    changes |= {"disable_tqdm": True, "save_steps": 1, "remove_unused_columns": False}
    if way == "argument":
        changes |= {"torch_compile": True, "torch_compile_backend": "eager"}
    elif way == "model":
        model = torch.compile(model, backend="eager")
    kind, options = (transformers.Trainer, {}) if way == "stock" else (zpp_train.Trainer, options)
    trainer = kind(model, arguments_of(folder, **changes), train_dataset=samples(32, 1), **options)
    trainer.train()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    history = logs(trainer)
    trainer.train(str(folder / "checkpoint-1"))
    trainer.save_model()
    dist.barrier()
    return graphs, history, load_file(folder / "model.safetensors")


def compiled(folder):
    gc.freeze()
    ways = ("stock", 0), ("model", 2), ("argument", 3)
    results = [train(folder / way, way, stage) for way, stage in ways]
    os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "True"
    with pytest.raises(ValueError, match=r"call compile\(\) on each block"):
        train(folder, "argument", 3)
    return results


def test_a_compiled_model_trains_resumes_and_saves_as_the_plain_one(tmp_path):
    (no_graphs, *plain), *others = ranks.run(1, 2, compiled, tmp_path, backend="gloo")[0]
    assert no_graphs == 0
    for graphs, *ours in others:
        assert graphs > 0
        assert_close(ours, plain, rtol=1e-5, atol=1e-5)
