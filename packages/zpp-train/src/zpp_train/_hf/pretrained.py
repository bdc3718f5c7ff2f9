"""Which stored tensor fills which of the model's."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zpp_train._hf import base_traits
from zpp_train._hf.adapters import ADAPTER_FILE, BASE_NOTE, check_adapters
from zpp_train._hf.from_files import as_loaded
from zpp_train._hf.rules import Rules
from zpp_train._hf.stored_names import base_model, spellings
from zpp_train._hf.tensor_files import Location, TensorRef, read_headers, read_note

_logger = logging.getLogger("zpp")
_FLOATS = ("F64", "F32", "F16", "BF16")
_SAMPLED_VALUES = 8


class Pretrained:
    """Reads the headers and checks them against `model`, whose tensors it does not change.

    Like `from_pretrained`, it tells the model how its files were named, for `save_pretrained`.

    Attributes:
        stored: where each of the model's tensors that the files have is.
    """

    def __init__(self, model: nn.Module, source: Location | Sequence[Location]) -> None:
        self._source = source
        several: Any = source if isinstance(source, list | tuple) else [source]
        self._headers = read_headers(several)
        self._model = model
        self.stored: dict[Tensor, TensorRef] = {}
        self._used: set[str] = set()
        check_adapters(model, {stored.path for stored in self._headers.values()})
        names = list(spellings(model))
        shapes = {name: tuple(tensor.shape) for tensor, each in names for name in each.all}
        rules = Rules.for_loading(base := base_model(model)[1])
        by_name = as_loaded(self._in_files(of_adapter=False), rules, shapes)
        matched = rules.matched()
        by_name |= as_loaded(self._in_files(of_adapter=True), rules, shapes)
        for tensor, each in names:
            if found := [by_name[name] for name in each.all if name in by_name]:
                self._match(each.name, tensor, found[0])
                for stored in found:  # An adapter overrules its base.
                    self._used.update(stored.stored_keys())
        # PEFT's trainable copy of a tied output layer is stored only under the other name.
        twins = {each.in_base: self.stored[t] for t, each in names if t in self.stored}
        for tensor, each in names:
            if tensor not in self.stored and each.in_base in twins:
                self._match(each.name, tensor, twins[each.in_base])
        for key, stored in self._headers.items():
            if stored.path.name == ADAPTER_FILE and key not in self._used:
                raise ValueError(
                    f"the model has no place for {key} of {stored.path}; build it from that "
                    f"adapter's config"
                )
        for path in {stored.path for stored in self._headers.values()}:
            if path.name == ADAPTER_FILE and dist.get_rank() == 0:
                _warn_of_another_base(path, by_name)
        if rules.transforms:
            base._weight_conversions = matched

    def _in_files(self, *, of_adapter: bool) -> dict[str, TensorRef]:
        headers = self._headers.items()
        return {key: s for key, s in headers if (s.path.name == ADAPTER_FILE) == of_adapter}

    def facts(self) -> Iterator[tuple[str, object]]:
        """Samples of the files, which ranks compare to notice different models before loading."""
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

    def _match(self, name: str, tensor: Tensor, stored: TensorRef) -> None:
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


def _warn_of_another_base(adapter: Path, by_name: Mapping[str, TensorRef]) -> None:
    """Only warn if the adapter was trained on another base, since the user has named both."""
    note = read_note(adapter, BASE_NOTE)
    reads = {
        name: by_name[key].read
        for name, facts in note.items()
        for key in facts.get("keys", ())
        if key in by_name
    }
    found = base_traits.as_trained(note, reads)
    base_traits.check(adapter.parent, note, "pretrained=", found, unless=None)


def _are_equal(first: TensorRef, second: TensorRef) -> bool:
    return first.dtype == second.dtype and torch.equal(first.read(), second.read())
