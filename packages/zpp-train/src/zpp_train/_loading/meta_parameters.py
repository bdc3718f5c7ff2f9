"""Replacing parameters by ones on the meta device, which have no memory to shard or convert."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zpp_quant import FrozenLayer
from zpp_quant._frozen import install, serve_peft
from zpp_quant._frozen_choice import Choice, choose
from zpp_train._base.config import Config
from zpp_train._base.slots import Slot, find_slots, put


class Coded(NamedTuple):
    """A rank's rows of a frozen weight: their codes and their scales."""

    choice: Choice
    parts: tuple[Tensor, Tensor]


def frozen_choices(model: nn.Module, config: Config) -> dict[Tensor, Choice]:
    """The dense weights that `config` wants as codes, and how each is stored."""
    if config.frozen is None:
        return {}
    return choose(model, config.frozen, embeddings=config.frozen_embeddings)


def settle_frozen_layers(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move each `FrozenLayer`'s empty buffer, whose dtype sets the dtype that it decodes to."""
    for module in model.modules():
        if isinstance(module, FrozenLayer):
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point() and not buffer.numel():
                    setattr(module, name, buffer.to(device, dtype))


def install_meta_parameters(
    model: nn.Module, shards: Mapping[Tensor, Tensor | Coded], dtype: torch.dtype
) -> dict[Slot, Tensor]:
    """Replace the keys of `shards`, and return the shard that belongs in each of their slots.

    A weight whose shard is coded becomes two parameters of a `FrozenLayer`.
    """
    slots, result = find_slots(model.modules()), {}

    def replace(places: list[Slot], whole: Tensor, shard: Tensor) -> None:
        # Always floats, because torch 2.11 cannot shard integers. The shard brings its own dtype.
        empty = torch.empty(whole.shape, dtype=dtype, device="meta")
        put(places, nn.Parameter(empty, whole.requires_grad))
        result.update(dict.fromkeys(places, shard))

    for original, shard in shards.items():
        if isinstance(shard, Tensor):
            replace(slots[original], original, shard)
            continue
        storage = shard.choice.storage
        install(slots[original], shard.choice, wholes := storage.zeros("meta"), dtype)
        for at, (whole, part) in enumerate(zip(wholes, shard.parts, strict=True)):
            places = [(layer, storage.names(name)[at]) for layer, name in slots[original]]
            replace(places, whole, part)
    serve_peft(model)
    return result
