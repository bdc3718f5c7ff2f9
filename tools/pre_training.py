"""`zpp train --from-scratch` against plain transformers: `values`, `training` and `memory`.

Name some of these studies, or none for all. It exits with 1 if a check fails.
"""

import contextlib
import copy
import io
import json
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from architecture_models import ARCHITECTURES
from architectures import quiet
from zpp_train._base.units import find_units
from zpp_train._cli.main import parse
from zpp_train._cli.train import command, from_scratch, hugging_face
from zpp_train._hf.initialization import own_initialization
from zpp_train._loading.initialization import Initialization
from zpp_train._loading.loader import WeightLoader

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
import memory
import ranks

# Those of these that an architecture's config has make it small.
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "decoder_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
SMALL |= dict.fromkeys(("intermediate_size", "ffn_dim", "decoder_ffn_dim"), 64)
SMALL |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32)
SMALL |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
SMALL |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "pad_token_id": 0}
SMALL |= {
    "vocab_size": 300,
    "vocab_size_per_layer_input": 300,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOST_ELEMENTS = 20_000_000
# Only its constructor fills its matrices, and zpp refuses it.
REFUSED = {"openai-gpt"}
CAUSAL = {name: each.settings for name, each in ARCHITECTURES.items() if each.auto == "CausalLM"}
CAUSAL["gemma3"] = ARCHITECTURES["gemma3"].settings  # It has a config inside its config.
CAUSAL["cohere"] = CAUSAL["cohere"] | {"logit_scale": 1.0}  # Its 1/16 needs many more steps.
LARGE = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 2816}
LARGE |= {"num_hidden_layers": 12, "num_attention_heads": 16}
WORDS = ["<pad>", "<start>", "<end>", *(f"w{number}" for number in range(64))]


def small_model(name: str) -> Any:
    """With its values, or None if `SMALL` gives no valid and small model."""
    with contextlib.suppress(Exception):
        default = transformers.AutoConfig.for_model(name)
        known = (k for k in SMALL if not isinstance(getattr(type(default), k, None), property))
        settings = CAUSAL.get(name) or {key: SMALL[key] for key in known if hasattr(default, key)}
        config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if sum(t.numel() for t in (*empty.parameters(), *empty.buffers())) <= MOST_ELEMENTS:
            return config, transformers.AutoModelForCausalLM.from_config(config).float()
    return None


def are_alike(ours: Tensor, plain: Tensor) -> bool:
    """Equal, or if both are random, as near as six standard errors, with the same rows of zeros."""
    if torch.equal(ours, plain):
        return True
    ours, plain = ours.double(), plain.double()
    if ours.dim() > 1 and not torch.equal(ours.any(-1), plain.any(-1)):
        return False
    if ours.numel() < 64:  # These say too little of their distribution.
        return bool(ours.std() > 0 and plain.std() > 0)
    error = 6 * plain.std() * math.sqrt(2 / plain.numel())
    return bool(abs(ours.mean() - plain.mean()) <= error and abs(ours.std() - plain.std()) <= error)


def values(folder: Path) -> bool:
    """Every tensor's first values, in one process, for all causal architectures."""
    torch.manual_seed(1)
    alike, failures, not_built = [], {}, []
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if (small := small_model(name)) is None:
            not_built.append(name)
            continue
        model = from_scratch.new_model(copy.deepcopy(small[0]), transformers, seed=0)
        ours, plain = (dict((*m.named_parameters(), *m.named_buffers())) for m in (model, small[1]))
        units, missing = find_units(model, None), {t for t in ours.values() if t.is_meta}
        made = Initialization(model, units, missing, own_initialization(model))
        try:
            filled = {k: v for u in units for k, v in made.run(u, torch.device("cpu")).items()}
        except ValueError as error:
            failures[name] = str(error)
            continue
        if wrong := [k for k, t in ours.items() if not are_alike(filled.get(t, t), plain[k])]:
            failures[name] = f"these differ: {', '.join(wrong)}"
        else:
            alike.append(name)
    print(f"{len(alike)} architectures start as in plain transformers")
    print(f"{len(not_built)} were not built small: {', '.join(not_built)}")
    for name, text in failures.items():
        print(f"{name}: {text}")
    return failures.keys() <= REFUSED


def write_inputs(folder: Path, config: dict[str, Any]) -> list[str]:
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder / "tokenizer")
    lines = (json.dumps({"text": " ".join(WORDS[3 : 9 + n % 5])}) for n in range(100))
    (folder / "text.jsonl").write_text("\n".join(lines), "utf-8")
    (folder / "model.json").write_text(json.dumps(config), "utf-8")
    model = f"--model={folder}/model.json", f"--tokenizer={folder}/tokenizer", "--from-scratch"
    return ["train", f"{folder}/text.jsonl", *model, "--context=16"]


def train(argv: list[str]) -> tuple[int, str]:
    quiet()
    sys.modules["matplotlib.figure"] = None  # The plot would take most of the time.
    arguments = parse(argv)
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        return arguments.run_rank(arguments), output.getvalue()


def training(folder: Path) -> bool:
    """With Muon, local steps and activation checkpointing, on 2×2 ranks."""
    options = "--optimizer=muon --lr=2e-2 --local-steps=4 --activation-checkpointing --steps=12"
    failed = []
    with ranks.reused():
        for name, settings in CAUSAL.items():
            argv = write_inputs(folder, settings | {"model_type": name})
            argv += [*options.split(), "--eval-every=6", f"--output={folder / name}"]
            try:
                code, output = ranks.run(2, 2, train, argv, backend="gloo")[0]
                assert code == 0, output
                before, *_, after = map(float, re.findall(r"Held-out loss.*: (\S+) nats", output))
                model = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
                tokens = torch.arange(3, 9)[None]
                plain = model(tokens, labels=tokens).loss.item()
                print(f"{name:<14}{before:.2f} to {after:.2f}; plain transformers has {plain:.2f}")
                assert max(after, plain) < 0.8 * before
            except Exception as error:
                failed.append(name)
                print(f"{name} FAILED: {error}")
    print(f"{len(CAUSAL) - len(failed)} of {len(CAUSAL)} architectures train")
    return not failed


def peak_while_building(argv: list[str], *, is_whole: bool) -> tuple[int, int, int]:
    """The model's bytes in fp32, and this rank's growth: until it has its shards, and in all."""
    quiet()
    arguments, load, when_loaded = parse(argv), WeightLoader.load, []
    command.pre_training(arguments)  # for its imports

    def noted(*args: Any) -> None:
        load(*args)
        when_loaded.append(max(samples))

    ranks.patch(WeightLoader, "load", noted)
    if is_whole:
        ranks.patch(from_scratch, "matrices_on_meta", contextlib.nullcontext)
        ranks.patch(hugging_face, "Seeded", lambda _: None)
    with memory.memory_samples() as samples:
        job = command.prepared(arguments, torch.device("cpu"))
    return 4 * job.parameters, when_loaded[0] - samples[0], max(samples) - samples[0]


def peak_memory(folder: Path) -> bool:
    """From before the model is built until `prepare` has returned, in bf16 on 2×2 ranks."""
    argv = [*write_inputs(folder, LARGE), "--layout=world", "--precision=bf16"]
    for label, is_whole in (("built whole", True), ("unit by unit", False)):
        results = ranks.run(2, 2, peak_while_building, argv, is_whole=is_whole, backend="gloo")
        whole, loading, in_all = (max(each) / 1e6 for each in zip(*results, strict=True))
        print(f"{label}: {loading:.0f} MB until sharded, {in_all:.0f} in all; model {whole:.0f}")
    return in_all < whole


def main() -> int:
    studies = {"values": values, "training": training, "memory": peak_memory}
    if unknown := set(sys.argv[1:]) - studies.keys():
        sys.exit(f"there is no study {min(unknown)}; the studies are {', '.join(studies)}")
    quiet()
    torch.set_num_threads(1)
    ranks.take_turns()
    passed = []
    for name in sys.argv[1:] or studies:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(studies[name](Path(folder)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
