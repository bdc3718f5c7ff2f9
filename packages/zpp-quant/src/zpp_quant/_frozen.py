"""Layers whose frozen weights are held as codes.

Codes and scales are ordinary frozen parameters of integers, so whatever moves, shards or saves
parameters does the same with them, and no cast of the model rounds them.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from zpp_quant._checks import VALUE_DTYPES, check_dense
from zpp_quant._frozen_choice import Choice, choose
from zpp_quant._frozen_product import View
from zpp_quant._frozen_weight import READ_ONLY, FrozenWeight
from zpp_quant._torch_internals import replace_parameters

Slot = tuple[nn.Module, str]


class FrozenLayer(nn.Module):
    """What `quantize_frozen` mixes into a layer's class. The layer's own `forward` still runs.

    Use it with `isinstance`, and do not build one. Assigning to a weight that is held as codes
    raises a RuntimeError.
    """

    _dense_class: type[nn.Module]
    # By the name of the weight. Only a layer of experts has others than "weight".
    _choices: dict[str, Choice]
    # The weights that are buffers for the moment. See `_lend`.
    _lent: set[str]
    # An empty buffer, which follows casts of the model.
    _weight_like: Tensor

    @property
    def weight(self) -> Tensor:
        """A read-only tensor that is decoded whenever it is used."""
        weight: Tensor = self.__getattr__("weight")
        return weight

    @property
    def weight_codes(self) -> Tensor:
        """The frozen parameter that holds the weight's codes."""
        return Held(self, "weight").parts[0]

    @property
    def weight_scales(self) -> Tensor:
        """The frozen parameter that holds the weight's scales."""
        return Held(self, "weight").parts[1]

    def __getattr__(self, name: str) -> Any:
        if not self._holds(name):
            return super().__getattr__(name)
        held = Held(self, name)
        return FrozenWeight(held.parts, View(held.choice.storage, self._weight_like.dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        if self._holds(name):
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """As `torch.nn.Module.extra_repr`, with the formats of the frozen weights added."""
        formats = "+".join(sorted({choice.storage.format for choice in self._choices.values()}))
        return f"{super().extra_repr()}, frozen={formats or None}".lstrip(", ")

    def _holds(self, name: str) -> bool:
        return name in vars(self).get("_choices", ()) and name not in self._lent

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        for held in [Held(self, name) for name in self._choices]:
            former, is_whole = held.choice.former, type(held.parts[0]) is nn.Parameter
            key = prefix + (former.names(held.name)[0] if former else held.name)
            if key in state and former != held.choice.storage and is_whole:
                _take_former(held)
        super()._load_from_state_dict(state, prefix, *others)


class Held(NamedTuple):
    """One weight of a layer."""

    layer: FrozenLayer
    name: str

    @property
    def choice(self) -> Choice:
        if self.name not in self.layer._choices:
            raise AttributeError(f"this {type(self.layer).__name__} has no codes of {self.name}")
        return self.layer._choices[self.name]

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        """Its codes and scales."""
        codes, scales = (getattr(self.layer, key) for key in self.choice.storage.names(self.name))
        return codes, scales

    def replace_by(self, weight: nn.Parameter) -> None:
        """Replace the codes and scales by the dense `weight`. The layer keeps its class."""
        names = self.layer._choices.pop(self.name).storage.names(self.name)
        replace_parameters(self.layer, names, {self.name: weight})


def held_weights(model: nn.Module) -> Iterator[Held]:
    """Yield each weight that is held as codes. A tied weight comes once for each of its layers."""
    for layer in model.modules():
        if isinstance(layer, FrozenLayer):
            yield from [Held(layer, name) for name in layer._choices]


def quantize_frozen(
    model: nn.Module,
    format: str,
    block_size: int = 128,
    *,
    embeddings: str | None = None,
    dry_run: bool = False,
) -> list[str]:
    """Hold the frozen weights of linear, `Conv1D`, embedding and expert layers as codes, in place.

    Weights that are codes already are left alone, so a second call finds only those frozen since.

    Args:
        model: a model that has not been sharded.
        format: the name of a format, such as "nf4".
        block_size: the values for each 32 bits of scales. At the default, formats of four bits
            spend those bits on four fitted scales. With any other, all are as from `quantize`.
        embeddings: the format of embeddings and of a Hugging Face model's output layer. By default
            it is int8, unless `format` has eight bits or more.
        dry_run: whether to find the weights and change nothing.

    Returns:
        The name that each such weight had, once if it is tied.

    Raises:
        TypeError: `model` is not a module, or a weight is not a plain fp32, bf16 or fp16 parameter.
        ValueError: a format or `block_size` is invalid.
    """
    found = choose(model, format, block_size, embeddings)
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p in found}
    result = list(names.values())
    if dry_run:
        return result
    for weight, name in names.items():
        if type(weight) is not nn.Parameter:
            raise TypeError(
                f"{name} is a {type(weight).__name__}; it must be a plain Parameter, so quantize "
                f"before sharding, or use zpp_train.quantize_frozen on a prepared model"
            )
        check_dense(name, weight, VALUE_DTYPES)
    slots: dict[Tensor, list[Slot]] = {weight: [] for weight in found}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.get(weight, []).append((module, name))
    del names
    while slots:  # Each dense weight is let go before the next is read.
        weight, places = slots.popitem()
        choice = found.pop(weight)
        install(places, choice, choice.storage.quantize(weight), weight.dtype)
    serve_peft(model)
    return result


def dequantize_frozen(model: nn.Module) -> None:
    """Turn every `FrozenLayer` back into its plain class, with decoded weights, still frozen.

    Args:
        model: the model to change in place.

    Raises:
        TypeError: such a layer is sharded.
    """
    layers = {name: m for name, m in model.named_modules() if isinstance(m, FrozenLayer)}
    for name, layer in layers.items():
        is_whole = all(type(held.parts[0]) is nn.Parameter for held in held_weights(layer))
        if not is_whole or "_dense_class" not in vars(type(layer)):
            raise TypeError(f"{name} is sharded; load zpp_train.full_state_dict into a plain model")
    dense: dict[Tensor, nn.Parameter] = {}
    for held in held_weights(model):
        if (codes := held.parts[0]) not in dense:
            dense[codes] = nn.Parameter(getattr(*held).clone(), requires_grad=False)
        held.replace_by(dense[codes])
    for layer in layers.values():
        del layer._weight_like, layer._choices, layer._lent
        layer.__class__ = layer._dense_class  # type: ignore[assignment]


def install(
    slots: Sequence[Slot], choice: Choice, parts: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Put codes and scales in the place of the dense weight in `slots`."""
    parameters = [nn.Parameter(part, requires_grad=False) for part in parts]
    # Not on meta: `_weight_like` is not in the state dict, so no loader would replace it.
    device = "cpu" if parts[0].is_meta else parts[0].device
    for layer, name in slots:
        stored = dict(zip(choice.storage.names(name), parameters, strict=True))
        replace_parameters(layer, (name,), stored)
        if not isinstance(layer, FrozenLayer):
            like = torch.empty(0, dtype=dtype, device=device)
            layer.register_buffer("_weight_like", like, persistent=False)
            vars(layer).update(_choices={}, _lent=set())
            layer.__class__ = _frozen_class(cast(type, type(layer)))
        cast(FrozenLayer, layer)._choices[name] = choice


def serve_peft(model: nn.Module) -> None:
    """Let PEFT's `target_parameters`, by which it adapts experts, reach weights that are codes."""
    for wrapper in model.modules():
        if _wrapped(wrapper):
            wrapper.register_forward_pre_hook(_lend)
            wrapper.register_forward_hook(_take_back, always_call=True)


def _wrapped(wrapper: Any) -> Held | None:
    if "parameter_name" in vars(wrapper) and hasattr(wrapper, "get_base_layer"):
        layer = wrapper.get_base_layer()
        if isinstance(layer, FrozenLayer) and wrapper.parameter_name in layer._choices:
            return Held(layer, wrapper.parameter_name)
    return None


def _lend(wrapper: nn.Module, _: object) -> None:
    """Register the weight as a buffer for one forward, so that PEFT can parametrize it."""
    if (held := _wrapped(wrapper)) and held.name not in held.layer._lent:
        weight = getattr(*held)
        held.layer._lent.add(held.name)
        held.layer.register_buffer(held.name, weight)


def _take_back(wrapper: nn.Module, *_: object) -> None:
    if (held := _wrapped(wrapper)) and held.name in held.layer._lent:
        delattr(*held)
        held.layer._lent.remove(held.name)


def _take_former(held: Held) -> None:
    """Switch to the first release's storage, so that its state dict loads. Ties are kept."""
    (storage, former), (codes, scales) = held.choice, held.parts
    if former is None:
        like = held.layer._weight_like
        zeros = torch.zeros(storage.shape, dtype=like.dtype, device=codes.device)
        held.replace_by(nn.Parameter(zeros, requires_grad=False))
        return
    codes.data, scales.data = former.zeros(codes.device)
    stored = dict(zip(former.names(held.name), held.parts, strict=True))
    replace_parameters(held.layer, storage.names(held.name), stored)  # type: ignore[arg-type]
    held.layer._choices[held.name] = Choice(former, former)


@functools.cache
def _frozen_class(dense: type) -> type[nn.Module]:
    return type(dense.__name__, (FrozenLayer, dense), {"_dense_class": dense})
