"""What differs from rank to rank: buffers, modules' extra state, and the random generators."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's persistent buffers, by their names in its state dict."""
    buffers, state = set(model.buffers()), model.state_dict(keep_vars=True)
    return {name: t for name, t in state.items() if isinstance(t, Tensor) and t in buffers}


def stateful_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def model_state(model: nn.Module) -> dict[str, Any]:
    return {
        "buffers": {name: b.detach().to("cpu", copy=True) for name, b in buffers_of(model).items()},
        "modules": {name: m.get_extra_state() for name, m in stateful_modules(model).items()},
    }


def set_model_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    for name, buffer in buffers_of(model).items():
        buffer.copy_(state["buffers"][name])
    for name, module in stateful_modules(model).items():
        module.set_extra_state(state["modules"][name])


def random_state(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "cpu": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
