"""A Hugging Face model as `zpp train` would prepare it, but whole and on the meta device."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zpp_quant._frozen import install, serve_peft
from zpp_train._base.config import DTYPES, Config
from zpp_train._base.slots import find_slots, like, put
from zpp_train._base.units import find_units
from zpp_train._cli.plan.peak import Moment
from zpp_train._cli.plan.shapes import Model, Unit
from zpp_train._cli.plan.trace import trace
from zpp_train._cli.train.data import NextTokenLoss
from zpp_train._cli.train.hugging_face import (
    _checkpoint_activations,
    _context,
    _imported,
    _with_lora,
)
from zpp_train._loading.meta_parameters import frozen_choices, settle_frozen_layers


class MetaModel:
    """`values` are those of a config.json. Without `lora_rank`, all parameters are trained."""

    def __init__(
        self, values: Mapping[str, Any], name: str, config: Config, lora_rank: int | None
    ) -> None:
        model = _built(values, name)
        self._config, idle = model.config.get_text_config(), _idle_parameters(model)
        self._model = model = _with_lora(model, lora_rank) if lora_rank else model
        parameters = sum(parameter.numel() for parameter in model.parameters())
        _as_prepared(model, config)
        *blocks, own = find_units(model, None).items()
        self._units = dict([own, *blocks])
        first, *others = map(_unit, self._units.values())
        self.shapes = Model(first, others, parameters, idle)

    def windows(self, tokens: int, context: int | None) -> tuple[int, int]:
        """How many windows hold `tokens`, and their length. By default they are the longest."""
        limit = getattr(self._config, "max_position_embeddings", None)
        if context is None:
            count = math.ceil(tokens / limit) if limit and limit > 0 else 1
            return count, tokens // count
        if tokens % context:
            raise ValueError(f"--tokens is {tokens}; it must be a multiple of --context")
        return tokens // context, _context(context, limit)

    def trace(self, windows: tuple[int, int], *, checkpoints: bool, on_gpu: bool) -> list[Moment]:
        model = self._model.train()
        if checkpoints:
            _checkpoint_activations(model)

        def loss() -> Tensor:
            """Pack two samples in each window, since the mask between them takes memory too."""
            tokens, of_model = torch.ones(windows, dtype=torch.int64), NextTokenLoss(model)
            positions = (torch.arange(windows[1]) % math.ceil(windows[1] / 2)).expand(windows)
            packing = {"position_ids": positions} if of_model._takes_positions else {}
            return of_model._sum(tokens, tokens, **packing)

        return trace(self._units, loss, on_gpu=on_gpu)


def _built(values: Mapping[str, Any], name: str) -> Any:
    transformers = _imported("transformers")
    try:
        # transformers accepts every form of config only from a file.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(values), "ascii")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is no usable causal language model: {reason}") from None
    return model


def _as_prepared(model: nn.Module, config: Config) -> None:
    slots, dtype = find_slots(model.modules()), DTYPES[config.precision]
    choices = frozen_choices(model, config)
    for parameter in list(model.parameters()):
        if parameter.is_floating_point():
            put(slots[parameter], like(parameter, parameter.detach().to("meta", dtype)))
    for weight, choice in choices.items():
        install(slots[weight], choice, choice.storage.zeros("meta"), dtype)
    serve_peft(model)
    settle_frozen_layers(model, torch.device("meta"), dtype)


def _unit(parameters: Sequence[Tensor]) -> Unit:
    unit = Unit([])
    for parameter in parameters:
        shape = tuple(parameter.shape) or (1,)
        if parameter.is_floating_point():
            (unit.trained if parameter.requires_grad else unit.frozen).append(shape)
        else:
            unit.codes.append((shape[0], math.prod(shape[1:]) * parameter.itemsize))
    return unit


def _idle_parameters(model: Any) -> int:
    """The parameters of the experts that a token skips.

    A layer's experts are in one module, stacked along dimension 0 or as a list.
    """
    chosen = [getattr(model.config.get_text_config(), "num_experts_per_tok", None)]
    chosen += [getattr(module, "top_k", None) for module in model.modules()]
    if (used := next((each for each in chosen if isinstance(each, int)), None)) is None:
        return 0
    idle = 0
    for name, module in model.named_modules():
        stacked = [p for p in module.parameters(recurse=False) if p.dim() == 3]
        if stacked and hasattr(module, "num_experts"):
            experts = len(stacked[0])
        elif name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            experts = len(module)
        else:
            continue
        idle += sum(p.numel() for p in module.parameters()) * max(0, experts - used) // experts
    return idle
