"""Layers whose frozen weight is held as codes.

Codes and scales are ordinary frozen parameters, so whatever moves, shards or saves parameters does
the same with them. Scales are kept as int32 bit patterns, which no cast of the model rounds.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn

from zpp_quant._checks import VALUE_DTYPES, check_dense
from zpp_quant._frozen_weight import READ_ONLY, FrozenWeight
from zpp_quant._quantize import quantize
from zpp_quant._scheme import Scheme, scheme_for
from zpp_quant._tensor import QuantizedTensor, uninitialized
from zpp_quant._torch_internals import replace_parameters

# Smaller weights save next to nothing, and shorter rows would be mostly scales.
_MIN_ELEMENTS = 1024
_MIN_COLUMNS = 32
_STORED_VERSION = 1


class FrozenLayer(nn.Module):
    """What `quantize_frozen` mixes into a layer's class. The layer's own `forward` still runs."""

    _dense_class: type[nn.Module]
    _weight_scheme: Scheme
    _weight_shape: torch.Size
    # An empty buffer, which follows casts of the model.
    _weight_like: Tensor

    @property
    def weight(self) -> Tensor:
        """A read-only tensor that is decoded whenever it is used."""
        codes, scales = self.weight_codes, self.weight_scales
        dtype = self._weight_like.dtype
        return FrozenWeight(codes, scales, self._weight_scheme, self._weight_shape, dtype)

    @property
    def weight_codes(self) -> Tensor:
        codes: Tensor = getattr(self, _stored_names(self._weight_scheme)[0])
        return codes

    @property
    def weight_scales(self) -> Tensor:
        scales: Tensor = getattr(self, _stored_names(self._weight_scheme)[1])
        return scales

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, frozen={self._weight_scheme.format}".lstrip(", ")


def quantize_frozen(
    model: nn.Module, format: str, block_size: int = 128, *, dry_run: bool = False
) -> list[str]:
    """Hold the frozen weights of linear, `Conv1D` and embedding layers as codes, in place.

    Returns the name that each such weight had, once if it is tied. Weights that are codes already
    are left alone, so a second call finds only those frozen since. `dry_run` changes nothing.
    """
    scheme = scheme_for(format, block_size, None, "nearest", None)
    found = _find(model)
    names = [name for name, _ in found.values()]
    if dry_run:
        return names
    for weight, (name, _) in found.items():
        if type(weight) is not nn.Parameter:
            raise TypeError(
                f"{name} is a {type(weight).__name__}; it must be a plain Parameter, so quantize "
                f"before sharding, or use zpp_train.quantize_frozen on a prepared model"
            )
        check_dense(name, weight, VALUE_DTYPES)
    while found:  # Each dense weight is let go before the next is read.
        weight, (_, layers) = found.popitem()
        if weight.is_meta:
            rounded = uninitialized(scheme, weight.shape, weight.dtype, "meta")
        else:
            rounded = quantize(weight, format, block_size)
        _install(layers, rounded, scheme)
    return names


def dequantize_frozen(model: nn.Module) -> None:
    """Turn every `FrozenLayer` back into its plain class, with the decoded weight, still frozen."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, FrozenLayer)}
    for name, layer in layers.items():
        if type(layer.weight_codes) is not nn.Parameter or "_dense_class" not in vars(type(layer)):
            raise TypeError(f"{name} is sharded; load zpp_train.full_state_dict into a plain model")
    dense: dict[Tensor, nn.Parameter] = {}
    for layer in layers.values():
        if layer.weight_codes not in dense:
            dense[layer.weight_codes] = nn.Parameter(layer.weight.clone(), requires_grad=False)
        weight = dense[layer.weight_codes]
        replace_parameters(layer, _stored_names(layer._weight_scheme), {"weight": weight})
        del layer._weight_like, layer._weight_scheme, layer._weight_shape
        layer.__class__ = layer._dense_class  # type: ignore[assignment]


def _find(model: nn.Module) -> dict[Tensor, tuple[str, list[nn.Module]]]:
    """Each weight to quantize, with its first name and its layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    found: dict[Tensor, tuple[str, list[nn.Module]]] = {}
    used_otherwise = set()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if name == "weight" and _is_supported(module) and _is_worth_it(parameter):
                found.setdefault(parameter, (f"{path}.weight".lstrip("."), []))[1].append(module)
            else:
                used_otherwise.add(parameter)
    return {weight: place for weight, place in found.items() if weight not in used_otherwise}


def _is_supported(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Embedding):
        return layer.max_norm is None  # which would rewrite rows
    return isinstance(layer, nn.Linear) or any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(layer).__mro__
    )


def _is_worth_it(weight: Tensor) -> bool:
    if weight.requires_grad or nn.parameter.is_lazy(weight) or not weight.is_floating_point():
        return False
    is_matrix = weight.dim() == 2 and len(weight) > 1
    return is_matrix and weight.numel() >= _MIN_ELEMENTS and weight.shape[1] >= _MIN_COLUMNS


def _install(layers: list[nn.Module], rounded: QuantizedTensor, scheme: Scheme) -> None:
    parts = rounded.codes, rounded.scales.view(torch.int32)
    stored = {
        name: nn.Parameter(part, requires_grad=False)
        for name, part in zip(_stored_names(scheme), parts, strict=True)
    }
    device = "cpu" if rounded.codes.is_meta else rounded.device  # no loader would fill it
    for layer in layers:
        replace_parameters(layer, ("weight",), stored)
        like = torch.empty(0, dtype=rounded.dtype, device=device)
        layer.register_buffer("_weight_like", like, persistent=False)
        vars(layer).update(_weight_scheme=scheme, _weight_shape=rounded.shape)
        layer.__class__ = _frozen_class(cast(type, type(layer)))


def _stored_names(scheme: Scheme) -> tuple[str, str]:
    """They carry the format and a version, so that a state dict never loads into another."""
    suffix = f"{scheme.format}_v{_STORED_VERSION}"
    return f"weight_codes_{suffix}", f"weight_scales_{suffix}"


@functools.cache
def _frozen_class(dense: type) -> type[nn.Module]:
    return type(dense.__name__, (FrozenLayer, dense), {"_dense_class": dense})
