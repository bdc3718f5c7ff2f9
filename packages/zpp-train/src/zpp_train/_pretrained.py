"""Which stored tensor fills which of the model's."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zpp_train._safetensors import Source, Stored, read_headers
from zpp_train._torch_internals import own_tensors

_logger = logging.getLogger("zpp")
# What PEFT puts into the names of the base model's tensors.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_ADAPTER_NAME = re.compile(r"(?:(\.lora_\w+)|\.modules_to_save)\.default\b")
_FLOATS = ("F64", "F32", "F16", "BF16")
_SAMPLED_VALUES = 8


class Pretrained:
    """Reads the headers and checks them against `model`, which it does not change.

    Attributes:
        stored: where each of the model's tensors that the files have is.
    """

    def __init__(self, model: nn.Module, source: Source | Sequence[Source]) -> None:
        self._source = source
        several: Any = source if isinstance(source, list | tuple) else [source]
        self._headers = read_headers(several)
        self._model = model
        self.stored: dict[Tensor, Stored] = {}
        self._used: set[str] = set()
        spellings = list(_spellings(model))
        for tensor, names in spellings:
            if key := next((name for name in names if name in self._headers), None):
                self._match(names[0], tensor, self._headers[key])
        # PEFT's trainable copy of a tied output layer is stored only under the other name.
        twins = {
            name: self.stored[t] for t, names in spellings if t in self.stored for name in names
        }
        for tensor, names in spellings:
            if tensor not in self.stored and names[2] in twins:
                self._match(names[0], tensor, twins[names[2]])

    def facts(self) -> Iterator[tuple[str, object]]:
        """Enough to notice nodes with different models, before any of them has read much."""
        for key, stored in self._headers.items():
            if key in self._used:
                sample = stored.read(slice(0, 1)).flatten()[:_SAMPLED_VALUES].tolist()
                yield f"the start of {key} in the files", (stored.dtype, stored.shape, sample)

    def warn_of_unused(self) -> None:
        ignored = [
            pattern
            for module in self._model.modules()
            for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        ]
        unused = sorted(
            key
            for key in self._headers.keys() - self._used
            if not any(re.search(pattern, key) for pattern in ignored)
        )
        if unused and dist.get_rank() == 0:
            _logger.warning(
                "the model has no place for %d tensor(s) of %s, such as %s",
                *(len(unused), self._source, ", ".join(unused[:3])),
            )

    def _match(self, name: str, tensor: Tensor, stored: Stored) -> None:
        if stored.shape != tuple(tensor.shape):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but {stored.key} in {stored.path} has "
                f"{stored.shape}; build the model from the config that belongs to these files"
            )
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() != (
            stored.dtype in _FLOATS
        ):
            raise ValueError(
                f"{name} is {tensor.dtype}, but {stored.key} in {stored.path} is {stored.dtype}; "
                f"give files that another library has not quantized"
            )
        first = self.stored.setdefault(tensor, stored)
        if first != stored and not _are_equal(first, stored):
            raise ValueError(
                f"{first.key} and {stored.key} differ in the files, but the model ties them; "
                f"build it without the tie"
            )
        self._used.add(stored.key)


def _are_equal(first: Stored, second: Stored) -> bool:
    return first.dtype == second.dtype and torch.equal(first.read(), second.read())


def _spellings(model: nn.Module) -> Iterator[tuple[Tensor, list[str]]]:
    """For each name of each tensor: that name, as in an adapter's file, as in a base's, and others.

    Hugging Face stores names without the wrappers around its model, with or without its
    `base_model_prefix`.
    """
    modules: Mapping[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    outer, prefix = next(
        (
            (f"{path}.".lstrip("."), f"{module.base_model_prefix}.")
            for path, module in modules.items()
            if hasattr(type(module), "base_model_prefix")
        ),
        ("base_model.model.", ""),
    )
    for path, module in modules.items():
        for key, tensor in own_tensors(module).items():
            name = f"{path}.{key}".lstrip(".")
            inner = _WRAPPERS.sub("", name).removeprefix(outer)
            names = [inner, inner.removeprefix(prefix), prefix + inner]
            old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
            names += [each.replace(*pair) for each in names for pair in old.items()]
            yield tensor, [name, _ADAPTER_NAME.sub(r"\1", name), *names]
