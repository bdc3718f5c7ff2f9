"""What PEFT's adapters mean for loading and saving."""

import json
from pathlib import Path
from typing import Any

from torch import nn

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PROMPT_ENCODER = "prompt_encoder."
# The key, in the metadata of an exported adapter, of what is known of its base.
BASE_NOTE = "zpp_base_1"
# These settings change what an adapter computes, without changing the shape of any tensor.
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern", "use_dora")


def adapter_configs(model: nn.Module) -> dict[str, Any]:
    configs: object = next(
        (m.peft_config for m in model.modules() if hasattr(m, "peft_config")), {}
    )
    return configs if isinstance(configs, dict) else {}


def check_adapters(model: nn.Module, files: set[Path]) -> None:
    """Refuse what would load without complaint, and then compute something else."""
    configs = adapter_configs(model)
    if any(getattr(config, "layer_replication", None) for config in configs.values()):
        raise ValueError("layer_replication renumbers layers, so it needs a model with its values")
    for path in (path.with_name(ADAPTER_CONFIG) for path in files if path.name == ADAPTER_FILE):
        if len(configs) != 1:
            raise ValueError(
                f"{path.parent} holds an adapter, but the model has {len(configs)}; build it with "
                f"get_peft_model and that adapter's config"
            )
        (config,) = configs.values()
        try:
            saved = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        for name in _SCALING:
            if name in saved and saved[name] != (ours := getattr(config, name, None)):
                raise ValueError(
                    f"{name} is {ours!r} in the model but {saved[name]!r} in {path}; build the "
                    f"model from that config"
                )
