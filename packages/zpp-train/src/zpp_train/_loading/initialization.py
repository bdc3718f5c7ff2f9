"""Values for the tensors on the meta device that no file has, made one unit at a time."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zpp_train._base.slots import find_slots, substituted
from zpp_train._base.torch_internals import edit_stamp, own_tensors, unsaved_buffers
from zpp_train._hf.adapters import adapter_configs

Init = Callable[[nn.Module], object]
_Recipe = tuple[Callable[[], object], set[Tensor]]


@dataclass(frozen=True)
class Seeded:
    """An `init` that gives the same values wherever it runs, so that each node may run it."""

    init: Init

    def __call__(self, module: nn.Module) -> object:
        return self.init(module)


class Initialization:
    """Finds what will fill each of `missing`, and lists the rest in `unfilled`.

    The model is left unchanged.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Collection[nn.Module],
        missing: Collection[Tensor],
        init: Init | None,
    ) -> None:
        if init is not None and not callable(init):
            raise TypeError(f"init is {init!r}; it must be a function that takes a module")
        self._init = init
        self._slots = find_slots(model.modules())
        everything = (*model.named_parameters(), *model.named_buffers())
        self._names = {tensor: name for name, tensor in everything if tensor in missing}
        seen: set[nn.Module] = set()
        self._modules = {unit: list(_children_first(unit, units, seen)) for unit in units}
        self._buffers = dict(_hugging_face_buffers(model, missing))
        self._adapters = list(_lora_adapters(model, missing))
        self.has_adapters = bool(self._adapters)
        recipes = (*self._buffers.values(), *(recipe for _, recipe in self._adapters))
        known = {tensor for _, tensors in recipes for tensor in tensors}
        self.unfilled = [name for tensor, name in self._names.items() if tensor not in known]
        self._tensors: dict[nn.Module, list[Tensor]] = {}
        taken: set[Tensor] = set()
        for unit, modules in self._modules.items():
            self._tensors[unit] = [
                t for t in find_slots(modules) if t in missing and t not in taken
            ]
            taken.update(self._tensors[unit])

    def tensors(self, unit: nn.Module) -> list[Tensor]:
        return self._tensors[unit]

    def run(self, unit: nn.Module, device: torch.device) -> dict[Tensor, Tensor]:
        """The values of `tensors(unit)`."""
        modules, blanks = self._modules[unit], {t: _blank(t, device) for t in self._tensors[unit]}
        elsewhere = {t: edit_stamp(t) for t in self._names if t not in blanks}
        with substituted(self._slots, blanks), torch.no_grad():
            stamps = {tensor: edit_stamp(self._current(tensor)) for tensor in blanks}
            wanted = {*elsewhere, *map(self._current, blanks)}
            for module in modules:
                if module in self._buffers:
                    self._buffers[module][0]()
            for module in modules if self._init else ():
                if not wanted.isdisjoint((*module.parameters(), *module.buffers())):
                    self._call_init(module)
            for module, (reset, _) in self._adapters:
                if module in modules:
                    reset()
            values = {tensor: self._result(tensor, stamps[tensor]) for tensor in blanks}
        for tensor, stamp in elsewhere.items():
            if edit_stamp(tensor) != stamp:
                raise ValueError(
                    f"init wrote to {self._names[tensor]} when called on a module outside that "
                    f"tensor's unit, and that would be lost; set it when init gets its own module"
                )
        return values

    def _call_init(self, module: nn.Module) -> None:
        assert self._init is not None
        try:
            self._init(module)
        except Exception as error:
            raise ValueError(f"init raised {error!r} on a {type(module).__name__}") from error

    def _current(self, tensor: Tensor) -> Tensor:
        module, name = self._slots[tensor][0]
        return own_tensors(module)[name]

    def _result(self, tensor: Tensor, stamp: object) -> Tensor:
        value, name = self._current(tensor), self._names[tensor]
        if value.shape != tensor.shape:
            raise ValueError(f"init changed the shape of {name} to {tuple(value.shape)}")
        can_be_nan = value.is_floating_point() or value.is_complex()
        if value.is_meta or (value.isnan().any() if can_be_nan else edit_stamp(value) == stamp):
            raise ValueError(
                f"{name} was left without values; give prepare() an init that fills it"
            )
        return value.detach().to(tensor.dtype)


def _blank(tensor: Tensor, device: torch.device) -> Tensor:
    fill = torch.nan if tensor.is_floating_point() or tensor.is_complex() else 0
    return torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)


def _children_first(
    module: nn.Module, units: Collection[nn.Module], seen: set[nn.Module]
) -> Iterator[nn.Module]:
    """The order of `Module.apply`, without the inner units."""
    seen.add(module)
    for child in module.children():
        if child not in units and child not in seen:
            yield from _children_first(child, units, seen)
    yield module


def _hugging_face_buffers(
    module: nn.Module,
    missing: Collection[Tensor],
    init: Init | None = None,
    unsaved: frozenset[Tensor] = frozenset(),
) -> Iterator[tuple[nn.Module, _Recipe]]:
    """Recipes for tensors that files never hold, such as rotary frequencies or Marian's sines.

    The model's `_init_weights` computes them.
    """
    if hasattr(type(module), "base_model_prefix"):
        init = getattr(module, "_init_weights", init)
        names = getattr(module, "_keys_to_ignore_on_save", None) or ()
        unsaved |= {parameter for name, parameter in module.named_parameters() if name in names}
    own = (*unsaved_buffers(module), *unsaved.intersection(module.parameters(recurse=False)))
    buffers = {tensor for tensor in own if tensor in missing}
    if init and buffers and all(parameter.is_meta for parameter in module.parameters()):
        yield module, (functools.partial(init, module), buffers)
    for child in module.children():
        yield from _hugging_face_buffers(child, missing, init, unsaved)


def _lora_adapters(
    model: nn.Module, missing: Collection[Tensor]
) -> Iterator[tuple[nn.Module, _Recipe]]:
    """Recipes for new LoRA adapters, which lose their values when PEFT moves them to meta."""
    configs = adapter_configs(model)
    for module in model.modules():
        reset = getattr(type(module), "reset_lora_parameters", None)
        for adapter, config in configs.items() if reset else ():
            # The other values of `init_lora_weights` read the base weights.
            if (method := getattr(config, "init_lora_weights", None)) in (True, "gaussian"):
                parts = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")
                own: set[Tensor] = {
                    parameter
                    for name, parameter in module.named_parameters()
                    if name.split(".")[:2] in ([part, adapter] for part in parts)
                }
                if reset and own and all(parameter in missing for parameter in own):
                    yield module, (functools.partial(reset, module, adapter, method), own)
