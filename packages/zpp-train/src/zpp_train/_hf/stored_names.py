"""The names under which Hugging Face's libraries store a model's tensors."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from zpp_train._base.compiled import plain_name
from zpp_train._base.torch_internals import own_tensors
from zpp_train._hf.adapters import adapter_configs

# What PEFT puts into the names of the base model's tensors.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_IN_PEFT_MODEL = "base_model.model."
# What PEFT's files call the tensors of prompt tuning and of DoRA.
_IN_ADAPTER = (
    (re.compile(r"^prompt_encoder\.embedding\.weight$"), "prompt_embeddings"),
    (re.compile(r"(?<=\.lora_magnitude_vector)\.weight$"), ""),
)


class Spellings(NamedTuple):
    """One name of a tensor: in the model, in an adapter's file, and in the base model's files."""

    name: str
    in_adapter: str
    in_base: tuple[str, ...]

    @property
    def all(self) -> tuple[str, ...]:
        return self.name, plain_name(self.in_adapter), *self.in_base


def spellings(model: nn.Module) -> Iterator[tuple[Tensor, Spellings]]:
    """Each tensor with its names.

    A base model's files have no PEFT wrappers in their names, and may lack `base_model_prefix`.
    """
    outer, base = base_model(model)
    prefix = "" if base is None else f"{base.base_model_prefix}."
    adapter = re.escape(next(iter(adapter_configs(model)), "default"))
    for path, module in model.named_modules(remove_duplicate=False):
        for key, tensor in own_tensors(module).items():
            name = f"{path}.{key}".lstrip(".")
            inner = plain_name(_WRAPPERS.sub("", name).removeprefix(outer))
            in_adapter = re.sub(rf"(\.modules_to_save)?\.{adapter}(?=\.|$)", "", name)
            for pattern, replacement in _IN_ADAPTER:
                in_adapter = pattern.sub(replacement, in_adapter)
            if base is model and in_adapter != name:  # `add_adapter` saves as a `PeftModel` would.
                in_adapter = _IN_PEFT_MODEL + in_adapter
            yield (
                tensor,
                Spellings(name, in_adapter, (inner, inner.removeprefix(prefix), prefix + inner)),
            )


def base_model(model: nn.Module) -> tuple[str, Any]:
    """The name prefix of the outermost transformers model, and that model or None."""
    for path, module in model.named_modules():
        if hasattr(type(module), "base_model_prefix"):
            return f"{path}.".lstrip("."), module
    return _IN_PEFT_MODEL, None
