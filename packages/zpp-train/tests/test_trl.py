"""TRL's trainers through zpp's, against the same trainers under DDP on the same ranks."""

import gc
import importlib.util
import math
import os
import sys
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

import ranks
import strict
import zpp_train
from loops import EXACT, weights
from test_hugging_face import peft, transformers
from zpp_train import Config

# Only the ranks import it, which takes seconds.
needs_trl = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="trl is not installed")
pytestmark = needs_trl

ARGUMENTS = {
    **{"report_to": [], "disable_tqdm": True, "logging_steps": 1, "bf16": False, "max_steps": 2},
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"},
    **{"learning_rate": 0.01, "adam_epsilon": 1e-3, "pad_to_multiple_of": None},
}
SAMPLING = {"num_generations": 2, "max_completion_length": 4, "per_device_eval_batch_size": 2}
LORA = {"r": 4, "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"]}
WORDS = ["<pad>", "<eos>", *"abcdefghij"]


@dataclass(frozen=True)
class Case:
    """`model` is "folder", "object", or "adapter" for a PEFT model that is partly trained."""

    kind: str
    model: str = "folder"
    lora: dict | None = None
    has_reference: bool = False
    has_uneven_rollouts: bool = False
    changes: dict = field(default_factory=dict)


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
CASES = {
    "sft": Case("SFT", changes=EVALUATED),
    "sft, lora": Case("SFT", "object", LORA, changes={"loss_type": "dft"}),
    "dpo, made reference, synced": Case("DPO", changes=SYNCED),
    "dpo, given reference": Case("DPO", "object", has_reference=True, changes=EVALUATED),
    "dpo, precomputed": Case("DPO", changes={"precompute_ref_log_probs": True}),
    "dpo, lora": Case("DPO", lora=LORA | {"modules_to_save": ["model.norm"]}),
    "dpo, reference adapter": Case("DPO", "adapter"),
    "grpo, made reference, synced": Case("GRPO", changes=SAMPLING | SYNCED | {"beta": 0.5}),
    "grpo, lora": Case("GRPO", lora=LORA, changes=SAMPLING | EVALUATED | {"beta": 0.5}),
    "grpo, uneven rollouts": Case("GRPO", "object", has_uneven_rollouts=True, changes=SAMPLING),
}


def write_inputs(folder):
    """The model's folder. Its tokenizer has few words, so that completions end at any length."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **{"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None},
        **{"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2},
        **{"num_hidden_layers": 2, "initializer_range": 0.2},
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def dataset(kind, folder):
    """On disk, since that is where the ranks share precomputed log-probabilities."""
    import datasets

    def texts(seed):
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randint(2, len(WORDS), (16, 4), generator=generator)
        return ["".join(f" {WORDS[at]}" for at in row[: 1 + row[0] % 4]) for row in rows]

    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"]}.get(kind, [])
    if dist.get_rank() == 0:
        columns = {name: texts(seed) for seed, name in enumerate(["prompt", *answers])}
        datasets.Dataset.from_dict(columns).save_to_disk(folder)
    dist.barrier()
    return datasets.load_from_disk(folder)


def reward(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def uneven_rollouts(prompts, trainer):
    """Rank 1 takes more turns, as it might after calling a tool."""
    ids = trainer.processing_class(prompts, padding=True, padding_side="left", return_tensors="pt")
    ids = tokens = ids.input_ids.to(ranks.device())
    trainer.model.eval()
    for _ in range(1 + dist.get_rank()):
        tokens = trainer.model.generate(tokens, max_new_tokens=2, do_sample=True)
    trainer.model.train()
    completions = tokens[:, ids.shape[1] :].tolist()
    return {"prompt_ids": ids.tolist(), "completion_ids": completions, "logprobs": None}


def trainer_of(base, folder, case, config, **changes):
    """Plain TRL if `config` is "stock". Arguments go by position, which differs between kinds."""
    import trl

    torch.manual_seed(0)
    kind, model = getattr(trl, f"{case.kind}Trainer"), str(base)
    if case.model != "folder":
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if case.model == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA, init_lora_weights=False))
    reference = None
    if case.has_reference:
        reference = transformers.AutoModelForCausalLM.from_pretrained(base)
        reference.lm_head.weight.data.mul_(0.5)
    second = {"SFT": [], "DPO": [reference], "GRPO": [reward]}[case.kind]
    args = getattr(trl, f"{case.kind}Config")(
        str(folder), use_cpu=ranks.device().type == "cpu", **ARGUMENTS | case.changes | changes
    )
    data = dataset(case.kind, folder / "data")
    options = {"train_dataset": data, "peft_config": case.lora and peft.LoraConfig(**case.lora)}
    if args.do_eval:
        options["eval_dataset"] = data.select(range(4))
    if case.has_uneven_rollouts:
        options["rollout_func"] = uneven_rollouts
    if config != "stock":
        kind, options["zpp_config"] = type("Mine", (zpp_train.Trainer, kind), {}), config
    return kind(model, *second, args, **options)


def logs(trainer):
    timed = ("time", "second", "flos")
    return [
        {key: float(value) for key, value in log.items() if not any(w in key for w in timed)}
        for log in trainer.state.log_history
    ]


def outcome(trainer, folder):
    trainer.train()
    assert trainer.model.is_activation_checkpointing
    trainer.save_model(folder / "result")
    dist.barrier()
    files = (folder / "result").rglob("*.safetensors")
    return logs(trainer), {str(path.relative_to(folder)): load_file(path) for path in files}


def compare(base, folder, name):
    results = {}
    for way in ("stock", 2, 3):
        config = way if way == "stock" else Config(stage=way, **EXACT)
        place = folder / name / str(way)
        results[way] = outcome(trainer_of(base, place, CASES[name], config), place)
    return results


def in_bf16(base, folder):
    changes = {"bf16": True, "max_steps": 1}
    losses = []
    for name in ("dpo, made reference, synced", "dpo, precomputed"):
        trainer = trainer_of(base, folder / name, CASES[name], None, **changes)
        losses.append(trainer.train().training_loss)
    return losses


def resumed(base, folder):
    histories = []
    for run, checkpoint in (("first", None), ("second", str(folder / "first/checkpoint-1"))):
        changes = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "no"}
        trainer = trainer_of(base, folder / run, CASES["grpo, lora"], None, **changes)
        trainer.train(checkpoint)
        histories.append({key: logs(trainer)[1][key] for key in ("loss", "grad_norm", "reward")})
    return histories


def synced_under_local_steps(base, folder):
    """Each rank is a node, and the reference becomes a copy of the model."""
    config = Config(precision="fp32", local_steps=8, ranks_per_node=1)
    case = CASES["dpo, made reference, synced"]
    trainer = trainer_of(base, folder, case, config, ref_model_mixup_alpha=1.0)
    trainer.train()
    return weights(trainer.ref_model), weights(trainer.model)


REFUSED = {
    "use_vllm": (Config(), "needs whole weights on each rank"),
    "use_transformers_continuous_batching": (Config(), "needs whole weights on each rank"),
    "activation_offloading": (Config(), "needs whole weights on each rank"),
    "cast_lm_head_to_fp32": (Config(stage=2), "keeps the head in bf16"),
    "sync_ref_model": (Config(frozen="int8"), "codes of Config.frozen"),
}


def refusals(base, folder):
    messages = {}
    for name, (config, _) in REFUSED.items():
        case = Case("SFT") if name == "activation_offloading" else Case("GRPO", changes=SAMPLING)
        with pytest.raises(ValueError, match=name) as caught:
            trainer_of(base, folder / name, case, config, **{name: True})
        messages[name] = str(caught.value)
    return messages


def import_trl():
    os.environ["USE_HUB_KERNELS"] = "NO"  # On a GPU, from_pretrained would download some.
    importlib.import_module("trl.trainer.grpo_trainer")
    if strict.is_installed():  # Triton and cuBLAS's mixed dtypes need a real GPU.
        for name in ("_TRITON_AVAILABLE", "_MM_OUT_DTYPE"):
            ranks.patch(sys.modules["trl.kernels.chunked_logprob"], name, False)
    gc.freeze()  # Each train() starts with a collection.


def everything(base, folder):
    import_trl()
    results = {name: compare(base, folder, name) for name in CASES}
    others = (in_bf16, resumed, synced_under_local_steps, refusals)
    return results | {each: each(base, folder / each.__name__) for each in others}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    base, folder = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("runs")
    write_inputs(base)
    return ranks.run(1, 2, everything, base, folder)


def test_trl_gives_its_own_logs_and_files_in_stages_2_and_3(results):
    for each in results:
        for name in CASES:
            history, files = plain = each[name]["stock"]
            assert files
            assert [log["grad_norm"] > 0 for log in history if "grad_norm" in log] == [True] * 2
            for stage in (2, 3):
                where = f"{name}, stage {stage}: {{}}".format
                assert_close(each[name][stage], plain, rtol=1e-4, atol=1e-5, msg=where)


def test_in_bf16_the_reference_starts_equal_to_the_model(results):
    assert results[0][in_bf16] == pytest.approx([math.log(2)] * 2, abs=1e-6)


def test_a_resumed_grpo_run_samples_and_trains_as_the_unbroken_one(results):
    unbroken, resumed_run = results[0][resumed]
    assert_close(resumed_run, unbroken, rtol=0, atol=0)


def test_with_local_steps_every_reference_gets_the_agreed_model(results):
    _, model = results[0][synced_under_local_steps]
    for each in results:
        assert_close(each[synced_under_local_steps], (model, model), rtol=0, atol=0)


def test_options_that_cannot_work_are_refused_on_all_ranks(results):
    for each in results:
        for name, (_, cause) in REFUSED.items():
            assert cause in each[refusals][name]
