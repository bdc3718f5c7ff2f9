"""Replacing parameters by ones on the meta device, which have no memory to shard or convert."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from zpp_quant import FrozenLayer, QuantizedTensor, quantize_frozen
from zpp_train._base.config import Config
from zpp_train._base.slots import Slot, find_slots, put


def frozen_formats(model: nn.Module, config: Config) -> dict[Tensor, str]:
    """The dense weights that `config` wants as codes, and the format of each."""
    if config.frozen is None:
        return {}
    embeddings = {
        weight
        for module in model.modules()
        if isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
    }
    weights = map(model.get_parameter, quantize_frozen(model, config.frozen, dry_run=True))
    of_embeddings = config.frozen_embeddings or config.frozen
    return {weight: of_embeddings if weight in embeddings else config.frozen for weight in weights}


def stored_parts(model: nn.Module, config: Config) -> dict[Tensor, list[Tensor]]:
    """For each weight that becomes codes, meta tensors like the parameters that replace it.

    Each of those is sharded along dimension 0, as any parameter is. `model` does not change, and
    may be on the meta device.
    """
    found = {}
    for weight, format in frozen_formats(model, config).items():
        rounded = QuantizedTensor.empty(weight.shape, format, device="meta")
        found[weight] = [rounded.codes, rounded.scales]
    return found


def settle_frozen_layers(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """A `FrozenLayer` decodes to the dtype of its one empty buffer."""
    for module in model.modules():
        if isinstance(module, FrozenLayer):
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point() and not buffer.numel():
                    setattr(module, name, buffer.to(device, dtype))


def install_meta_parameters(
    model: nn.Module, shards: Mapping[Tensor, Tensor | QuantizedTensor], dtype: torch.dtype
) -> dict[Slot, Tensor]:
    """Replace the keys of `shards`, and return the shard that belongs in each of their slots.

    A weight whose shard is quantized becomes two parameters of a `FrozenLayer`.
    """
    slots, result = find_slots(model.modules()), {}

    def install(places: list[Slot], whole: Tensor, shard: Tensor | None = None) -> None:
        # Always floats, because torch 2.11 cannot shard integers. The shard brings its own dtype.
        empty = torch.empty(whole.shape, dtype=dtype, device="meta")
        put(places, nn.Parameter(empty, whole.requires_grad))
        result.update({} if shard is None else dict.fromkeys(places, shard))

    for original, shard in shards.items():
        if isinstance(shard, Tensor):
            install(slots[original], original, shard)
            continue
        install(slots[original], original)
        layers = nn.ModuleList(module for module, _ in slots[original])
        quantize_frozen(layers, shard.format)
        layer, places = layers[0], find_slots(layers)
        assert isinstance(layer, FrozenLayer)
        install(places[layer.weight_codes], layer.weight_codes, shard.codes)
        install(places[layer.weight_scales], layer.weight_scales, shard.scales.view(torch.int32))
    return result
