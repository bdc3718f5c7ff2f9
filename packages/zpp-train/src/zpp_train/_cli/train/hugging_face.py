"""A causal language model from Hugging Face, as a task."""

import argparse
import hashlib
import importlib
import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from zpp_train._cli.train.data import NextTokenLoss, token_corpus
from zpp_train._cli.train.task import Task
from zpp_train._hf.tensor_files import HF_EXTRA, locate, read_headers
from zpp_train._loading.loader import NEW_ADAPTERS

_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
_DEFAULT_CONTEXT = 128


def download(name: str) -> Path:
    folder = locate(name, _FILES)
    if not (folder / "config.json").is_file():
        raise ValueError(f"{name} has no config.json; give a folder that save_pretrained wrote")
    return folder


def fine_tuning(arguments: argparse.Namespace) -> Task:
    transformers = _imported("transformers")
    folder = download(arguments.model)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{arguments.model} is no usable causal language model: {reason}"
        ) from None
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_masked and not getattr(config, "is_decoder", False)):
        raise ValueError(f"{arguments.model} is a {config.model_type}, not a causal language model")
    model.name_or_path = model.config.name_or_path = arguments.model
    context = _context(arguments.context, getattr(config, "max_position_embeddings", None))
    vocabulary = model.get_input_embeddings().num_embeddings
    corpus = token_corpus(arguments.text, tokenizer, context, arguments.seed, vocabulary)
    # What is trained is fp32, which suits any --precision, whatever the files hold.
    model = _with_lora(model, arguments.lora_rank) if arguments.lora else model.float()
    loss, save, checksum = NextTokenLoss(model), tokenizer.save_pretrained, _checksum(folder)
    return Task(arguments.model, model, loss, corpus, "token", 32, folder, save, checksum)


def _checksum(folder: Path) -> str:
    """Of each tensor's first row."""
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
    logging.getLogger("zpp").addFilter(lambda record: record.msg != NEW_ADAPTERS)  # as intended
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it, and says so.
        return peft.get_peft_model(model, config)
