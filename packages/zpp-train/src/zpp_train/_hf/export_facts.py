"""What an export must know of a transformers or PEFT model. It is noted when the model is saved."""

import contextlib
import importlib
import json
from typing import Any

import torch
from torch import nn

from zpp_quant._frozen_storage import dense_name
from zpp_train._hf.adapters import adapter_configs
from zpp_train._hf.rules import Rules, has_rules
from zpp_train._hf.stored_names import base_model, spellings


def describe(model: nn.Module) -> dict[str, Any]:
    base, facts = base_model(model)[1], dict[str, Any]()
    adapters = adapter_configs(model)
    if base is not None and (base is model or adapters):
        facts["config"] = json.loads(base.config.to_json_string(use_diff=True))
        facts["config"]["architectures"] = [type(base).__name__.removeprefix("FSDP")]
        if (generation := getattr(base, "generation_config", None)) is not None:
            facts["generation_config"] = json.loads(generation.to_json_string(use_diff=True))
        if has_rules(base):
            facts["rules"] = Rules.for_saving(base).notes()
            facts["unsaved"] = sorted(base._keys_to_ignore_on_save or ())
            facts["tied"] = _tied_names(base)
    if adapters:
        facts["adapters"] = len(adapters)
        ((adapter, config), *_) = adapters.items()
        text = json.dumps(config.to_dict(), default=_plain)
        facts["adapter_config"] = json.loads(text) | {"inference_mode": True}
        facts["names"] = {
            each.name: {"adapter": each.in_adapter, "base": list(each.in_base)}
            for _, each in spellings(model)
        }
        facts["lora"] = {
            path: {"scaling": float(m.scaling[adapter]), "adapter": adapter}
            | {"transposed": bool(getattr(m, "fan_in_fan_out", False))}
            for path, m in dict[str, Any](model.named_modules()).items()
            if hasattr(m, "lora_A") and adapter in m.scaling
        }
    return facts


def _tied_names(base: Any) -> list[str]:
    """The names that `save_pretrained` leaves out, because they are tied to one that it writes."""
    tokens = {parameter: torch.empty(1, device="cpu") for parameter in base.parameters()}
    state = {
        dense_name(each.in_base[0]): tokens[tensor]
        for tensor, each in spellings(base)
        if tensor in tokens
    }
    modeling = importlib.import_module("transformers.modeling_utils")
    # transformers raises on ties that the model does not declare. The export then has every name.
    with contextlib.suppress(RuntimeError):
        kept = modeling.remove_tied_weights_from_state_dict(dict(state), base)
        return sorted(state.keys() - kept.keys())
    return []


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
