"""A prepared model's weights, whole and dense."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zpp_quant import FrozenLayer
from zpp_train._catalog import catalog
from zpp_train._failures import waiting_for
from zpp_train._gathering import whole_values
from zpp_train._optimizer import checked_pair
from zpp_train._slots import find_slots, substituted


@waiting_for("every rank to call full_state_dict()")
@torch.no_grad()
def full_state_dict(
    model: nn.Module, optimizer: Optimizer | None = None, *, include_frozen: bool = True
) -> dict[str, Tensor]:
    """The state dict that `model` would have unprepared, in rank 0's host memory.

    Every rank must call this, and the others get an empty dict. Frozen codes are decoded. Without
    `include_frozen`, frozen parameters are left out, which leaves a LoRA model's adapters. Given
    the `optimizer`, trained parameters have their fp32 masters' values.
    """
    if not isinstance(model, FSDPModule):
        raise TypeError(f"model is a {type(model).__name__} that prepare() has not returned")
    result: dict[str, Tensor] = {}
    gathered: dict[Tensor, Tensor | None] = {}
    if optimizer is not None:
        transport = checked_pair(model, optimizer)._layout
        transport.pause()
        for entry in catalog(transport.model):
            if entry.master is not None:
                masters = whole_values(entry, transport.model.groups.device)
                gathered[entry.parameter] = None if dist.get_rank() else masters.cpu()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter) and not (include_frozen or tensor.requires_grad):
            continue
        path, _, _ = name.rpartition(".")
        layer = _frozen_layer(model, path)
        if layer is not None and tensor is layer.weight_scales:
            continue
        is_codes = layer is not None and tensor is layer.weight_codes
        if tensor not in gathered:
            gathered[tensor] = _decoded(layer) if layer is not None and is_codes else _kept(tensor)
        if (whole := gathered[tensor]) is not None:
            result[f"{path}.weight".lstrip(".") if is_codes else name] = whole
    return result


def _frozen_layer(model: nn.Module, path: str) -> FrozenLayer | None:
    try:
        layer = model.get_submodule(path)
    except AttributeError:  # A state dict hook has renamed it.
        return None
    return layer if isinstance(layer, FrozenLayer) else None


def _decoded(layer: FrozenLayer) -> Tensor | None:
    wholes = {part: _whole(part) for part in (layer.weight_codes, layer.weight_scales)}
    with substituted(find_slots([layer]), wholes):
        return layer.weight.clone().cpu() if dist.get_rank() == 0 else None


def _kept(tensor: Tensor) -> Tensor | None:
    whole = _whole(tensor)
    if dist.get_rank():
        return None
    return whole.detach().to("cpu", copy=True) if isinstance(whole, Tensor) else whole


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
