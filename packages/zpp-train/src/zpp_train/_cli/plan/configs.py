"""The Hugging Face config that `--model` names, or one for `--parameters`."""

import importlib
import math
import re
from pathlib import Path
from typing import Any

from zpp_train._base.files import read_json_object

_MAX_LAYERS = 10_000


def read_config(source: str) -> tuple[dict[str, Any], Path]:
    """From a config.json, its folder, or a name on the Hub."""
    config = read_json_object(path := _config_file(source))
    for key in ("num_hidden_layers", "n_layer"):
        if isinstance(layers := config.get(key), int) and layers > _MAX_LAYERS:
            raise ValueError(f"{path} has {layers} layers; the limit is {_MAX_LAYERS}")
    return config, path


def llama_of(parameters: int) -> dict[str, Any]:
    """A config with the proportions of Llama 3 70B, whose MLP width is fitted to `parameters`."""
    ideal = (parameters * 100 / 13) ** (1 / 3)
    step = 2 ** max(3, round(math.log2(ideal)) - 3)
    width = step * max(1, round(ideal / step))
    head = min(128, step)
    heads, vocabulary = width // head, min(128_256, 16 * width, parameters // (8 * width))
    key_heads = math.gcd(heads, 8)
    in_blocks, attention = parameters - 2 * vocabulary * width, 2 * (heads + key_heads) * head
    layers = max(1, round(in_blocks / (width * (attention + 10.5 * width))))
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": max(1, round((in_blocks / (layers * width) - attention) / 3)),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2**20,
    }


def _config_file(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists() or path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        return path / "config.json" if path.is_dir() else path
    try:
        return Path(
            importlib.import_module("huggingface_hub").hf_hub_download(source, "config.json")
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{source} is no file or folder, and its config.json could not be fetched from the "
            f"Hub: {reason}"
        ) from None
