"""The config of a model that `zpp train --from-scratch` builds, and the model itself."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from zpp_train._base.files import read_json_object
from zpp_train._hf.initialization import matrices_on_meta

# Config keys that describe another model's files, and are dropped.
_OF_FILES = ("quantization_config", "transformers_version", "dtype", "torch_dtype", "_name_or_path")
_SPECIAL = ("bos", "eos", "pad")


def read_config(path: Path, transformers: Any, tokenizer: Any) -> tuple[Any, str]:
    """The config and its checksum.

    The tokenizer sets the special tokens, and by default the vocabulary's size.
    """
    given = {key: value for key, value in read_json_object(path).items() if key not in _OF_FILES}
    if "model_type" not in given:
        raise ValueError(f'{path} has no "model_type", such as "llama"')
    of_text = given["text_config"] if isinstance(given.get("text_config"), dict) else given
    of_text.setdefault("vocab_size", len(tokenizer))
    of_text.update({f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in _SPECIAL})
    if tokenizer.pad_token_id == tokenizer.eos_token_id:
        # Otherwise the end token's embedding would never be trained.
        of_text["pad_token_id"] = None
    text = json.dumps(given, sort_keys=True)
    # transformers accepts every form of config only from a file.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, "ascii")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config, hashlib.sha256(text.encode()).hexdigest()[:12]


def new_model(config: Any, transformers: Any, seed: int) -> Any:
    """Build the model with its matrices on the meta device."""
    torch.manual_seed(seed)
    with matrices_on_meta():
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
