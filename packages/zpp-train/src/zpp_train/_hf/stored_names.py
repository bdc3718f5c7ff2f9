"""The names under which Hugging Face's libraries store a model's tensors."""

import importlib
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from zpp_train._base.torch_internals import own_tensors
from zpp_train._hf.adapters import adapter_configs

# What PEFT puts into the names of the base model's tensors.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


class Spellings(NamedTuple):
    """One name of a tensor: in the model, in an adapter's file, and in the base model's files."""

    name: str
    in_adapter: str
    in_base: tuple[str, ...]

    @property
    def all(self) -> tuple[str, ...]:
        return self.name, self.in_adapter, *self.in_base


def spellings(model: nn.Module) -> Iterator[tuple[Tensor, Spellings]]:
    """A base is stored without the wrappers around it, with or without its `base_model_prefix`."""
    outer, base = base_model(model)
    prefix = "" if base is None else f"{base.base_model_prefix}."
    adapter = re.escape(next(iter(adapter_configs(model)), "default"))
    for path, module in model.named_modules(remove_duplicate=False):
        for key, tensor in own_tensors(module).items():
            name = f"{path}.{key}".lstrip(".")
            inner = _WRAPPERS.sub("", name).removeprefix(outer)
            in_adapter = re.sub(rf"(\.modules_to_save)?\.{adapter}(?=\.|$)", "", name)
            yield (
                tensor,
                Spellings(name, in_adapter, (inner, inner.removeprefix(prefix), prefix + inner)),
            )


def renamed_keys(model: nn.Module, keys: Collection[str]) -> Iterator[tuple[str, str, bool]]:
    """Each key that transformers would change, its new name, and whether its values change too."""
    if (base := base_model(model)[1]) is None:
        return
    try:
        loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
    except ImportError:  # Before version 5, it changed next to nothing.
        return
    rules = mapping.get_model_conversion_mapping(base)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    for key in sorted(keys):
        name, converter = loading.rename_source_key(key, renamings, converters)
        if name != key or converter is not None:
            yield key, name, converter is not None


def base_model(model: nn.Module) -> tuple[str, Any]:
    """The outermost transformers model, if any, and the start of its tensors' names."""
    for path, module in model.named_modules():
        if hasattr(type(module), "base_model_prefix"):
            return f"{path}.".lstrip("."), module
    return "base_model.model.", None
