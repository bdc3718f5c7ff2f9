"""Stored tensors, in the names and shapes that `from_pretrained` gives them. See Note [Rules]."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zpp_train._hf.rules import Rules, library
from zpp_train._hf.tensor_files import TensorRef


def as_loaded(
    headers: Mapping[str, TensorRef], rules: Rules, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, TensorRef]:
    """A rule applies only if it leads to a name in `shapes`, the model's. No values are read."""
    if not rules.transforms:
        return dict(headers)
    renamings, converters = rules.renamings(), rules.converters()
    model = rules.stand_in(lambda name: torch.empty(shapes[name], device="meta"))
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    kept: dict[str, TensorRef] = {}
    changed: dict[str, TensorRef] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(headers, key=library().dot_natural_key):  # Expert 10 follows expert 9.
        name, pattern = library().rename_source_key(key, renamings, converters)
        if name not in shapes:
            kept[key] = headers[key]
        elif pattern is None:
            changed[name] = headers[key]
        else:
            conversion = conversions.setdefault(name, _Conversion(name, by_pattern[pattern], model))
            conversion.sources.setdefault(pattern, []).append(headers[key])
    # Cache the last conversion, since the loader reads each tensor in many consecutive pieces.
    latest = functools.lru_cache(maxsize=1)(lambda conversion: conversion.run(TensorRef.read))
    for conversion in conversions.values():
        first = conversion.parts()[0]
        for name, shape in conversion.shapes().items():
            header = first.path, first.key, shape, first.dtype
            changed[name] = _Converted(*header, name, conversion, latest)
    return kept | changed


class _Conversion:
    """One use of a converter. `name` is that of its first result."""

    def __init__(self, name: str, converter: Any, model: Any) -> None:
        self._name, self._converter, self._model = name, converter, model
        self.sources: dict[str, list[TensorRef]] = {}

    def parts(self) -> list[TensorRef]:
        return [part for parts in self.sources.values() for part in parts]

    def is_stack(self) -> bool:
        """Whether row i of the result comes from the i-th tensor of each source, as experts do."""
        first, *others = ((type(op).__name__, op) for op in self._converter.operations)
        joins_columns = all(kind == "Concatenate" and op.dim > 0 for kind, op in others)
        return first[0] == "MergeModulelist" and first[1].dim == 0 and joins_columns

    def shapes(self) -> dict[str, tuple[int, ...]]:
        try:
            results = self.run(lambda part: torch.empty(part.shape, device="meta"))
        except Exception as error:
            first = self.parts()[0]
            raise ValueError(
                f"transformers cannot make {self._name} from {first.key} and the like in "
                f"{first.path.parent} ({error}); give all the files that belong to this model"
            ) from None
        return {name: tuple(result.shape) for name, result in results.items()}

    def run(
        self, read: Callable[[TensorRef], Tensor], chosen: slice | None = None
    ) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for pattern, parts in self.sources.items():
            for part in parts[chosen or slice(None)]:
                converter.add_tensor(self._name, part.key, pattern, read(part))
        results = converter.convert(self._name, model=self._model, config=self._model.config)
        return {name: r[0] if isinstance(r, list) else r for name, r in results.items()}


@dataclass(frozen=True)
class _Converted(TensorRef):
    """A tensor converted from stored ones. `path`, `key` and `dtype` are the first source's."""

    name: str
    conversion: _Conversion
    results_of: Callable[[_Conversion], dict[str, Tensor]]

    def stored_keys(self) -> list[str]:
        return [part.key for part in self.conversion.parts()]

    def read(self, rows: slice | None = None) -> Tensor:
        if self.conversion.is_stack():
            return self.conversion.run(TensorRef.read, rows)[self.name]
        whole = self.results_of(self.conversion)[self.name]
        return whole if rows is None or not self.shape else whole[rows]
