"""A causal language model from Hugging Face, as a task."""

import argparse
import hashlib
import importlib
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zpp_train._cli.train import from_scratch
from zpp_train._cli.train.data import NextTokenLoss, token_corpus
from zpp_train._cli.train.task import Task
from zpp_train._hf.initialization import own_initialization
from zpp_train._hf.tensor_files import HF_EXTRA, locate, read_headers
from zpp_train._loading.initialization import Seeded
from zpp_train._loading.loader import NEW_ADAPTERS

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_DEFAULT_CONTEXT = 128


def download(name: str, *, weights: bool = True) -> Path:
    folder = locate(name, _SMALL_FILES + ["model*.safetensors"] * weights)
    if not (folder / "config.json").is_file():
        raise ValueError(f"{name} has no config.json; give a folder that save_pretrained wrote")
    return folder


def find_files(arguments: argparse.Namespace) -> tuple[Path, Path]:
    """The model's config, and the folder of its tokenizer."""
    config = Path(arguments.model).expanduser()
    if not (arguments.from_scratch and config.is_file()):
        config = download(arguments.model, weights=not arguments.from_scratch) / "config.json"
    if arguments.tokenizer is None:
        return config, config.parent
    return config, locate(arguments.tokenizer, _SMALL_FILES)


def fine_tuning(arguments: argparse.Namespace) -> Task:
    transformers, folder = _imported("transformers"), download(arguments.model)
    with _blaming(f"{arguments.model} is no usable causal language model"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = _tokenizer(folder)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    task = _task(arguments, model, config, tokenizer)
    return replace(task, pretrained=folder, base_checksum=_checksum(folder))


def pre_training(arguments: argparse.Namespace) -> Task:
    transformers, (config_file, folder) = _imported("transformers"), find_files(arguments)
    with _blaming(f"--tokenizer must name a tokenizer, and {folder} has none"):
        tokenizer = _tokenizer(folder)
    with _blaming(f"{arguments.model} is no usable causal language model"):
        config, checksum = from_scratch.read_config(config_file, transformers, tokenizer)
        model = from_scratch.new_model(config, transformers, arguments.seed)
    task, init = _task(arguments, model, config, tokenizer), Seeded(own_initialization(model))
    return replace(task, name=f"a new {config.model_type}", base_checksum=checksum, init=init)


def _task(arguments: argparse.Namespace, model: Any, config: Any, tokenizer: Any) -> Task:
    transformers, name = _imported("transformers"), arguments.model
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_masked and not getattr(config, "is_decoder", False)):
        raise ValueError(f"{name} is a {config.model_type}, not a causal language model")
    model.name_or_path = model.config.name_or_path = name
    # Without gradients, "auto" may copy an expert for each token, which takes more memory than a
    # training step.
    if getattr(model.config, "_experts_implementation", None) == "auto":
        model.set_experts_implementation("grouped_mm")
    if arguments.activation_checkpointing:
        _checkpoint_activations(model)
    context = _context(arguments.context, getattr(config, "max_position_embeddings", None))
    vocabulary = model.get_input_embeddings().num_embeddings
    corpus = token_corpus(arguments.text, tokenizer, context, arguments.seed, vocabulary)
    # Trained weights start in fp32, which suits any --precision, whatever the files hold.
    model = _with_lora(model, arguments.lora_rank) if arguments.lora else model.float()
    loss, save = NextTokenLoss(model), tokenizer.save_pretrained
    return Task(
        name, model, loss, corpus, "token", 32, save_tokenizer=save, try_model=loss.can_pack
    )


def _tokenizer(folder: Path) -> Any:
    auto = _imported("transformers").AutoTokenizer
    tokenizer = auto.from_pretrained(folder, trust_remote_code=False)
    # For a folder with only a config, transformers makes up an empty tokenizer.
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise ValueError("the tokenizer's vocabulary is empty")
    return tokenizer


@contextmanager
def _blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = textwrap.shorten(str(error).strip().partition("\n\n")[0], 300)
        raise ValueError(f"{problem}: {reason}") from None


def _checkpoint_activations(model: Any) -> None:
    """Early transformers 5 has only `gradient_checkpointing_enable`, and later ones warn of it."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def _checksum(folder: Path) -> str:
    """A checksum of the first row of each stored tensor."""
    rows = (stored.read(slice(0, 1)) for _, stored in sorted(read_headers([folder]).items()))
    data = b"".join(row.flatten().view(torch.uint8).numpy().tobytes() for row in rows)
    return hashlib.sha256(data).hexdigest()[:12]


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"this needs {name}; {HF_EXTRA}") from None


def _context(given: int | None, limit: int | None) -> int:
    if given is None:
        return min(_DEFAULT_CONTEXT, limit or _DEFAULT_CONTEXT)
    if limit and given > limit:
        raise ValueError(f"--context is {given}, but the model takes at most {limit} tokens")
    return given


def _with_lora(model: Any, rank: int) -> Any:
    peft = _imported("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", r=rank, lora_alpha=2 * rank
    )
    # New adapters are intended here, so drop that warning.
    logging.getLogger("zpp").addFilter(lambda record: record.msg != NEW_ADAPTERS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it, and says so.
        return peft.get_peft_model(model, config)
