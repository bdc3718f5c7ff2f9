"""transformers' rules for how a model's tensors lie in its files.

Note [Rules]
A model's files may have other names than the model, and other tensors too: one for each expert,
say, where the model stacks them. transformers has a list of rules for each model. A renaming
changes names, and a converter makes some tensors from others. `from_pretrained` applies the rules
and remembers those that matched, and `save_pretrained` applies those backwards. An export has no
model, so a checkpoint notes each rule as its class and arguments.
"""

import importlib
import importlib.util
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from zpp_train._base.compiled import unwrapped

_logger = logging.getLogger("zpp")
_LIBRARY = "transformers.core_model_loading"
# Attributes that confine a rule to one submodel. They are set after the rule is constructed.
_SCOPE = ("scope_prefix", "base_model_prefix")


def library() -> Any:
    return importlib.import_module(_LIBRARY)


def has_rules(model: object) -> bool:
    """Whether `model` is from transformers 5 or newer. Older versions have no conversion rules."""
    ancestors = {ancestor.__module__ for ancestor in type(model).__mro__}
    return "transformers.modeling_utils" in ancestors and bool(importlib.util.find_spec(_LIBRARY))


@dataclass(frozen=True)
class Rules:
    """Each of `transforms` leads from the files to the model. See Note [Rules]."""

    transforms: list[Any]
    config: Any = None

    @classmethod
    def for_loading(cls, model: Any) -> "Rules":
        return cls(_mapping(model), model.config) if has_rules(model) else cls([])

    @classmethod
    def for_saving(cls, model: Any) -> "Rules":
        if (matched := getattr(model, "_weight_conversions", None)) is not None:
            return cls(matched, model.config)
        # Only loaded files show whether a prefix was added, so a new model gets no prefix rule.
        every = _mapping(model, add_legacy=False)
        return cls([rule for rule in every if type(rule).__name__ != "PrefixChange"], model.config)

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "Rules":
        """Rebuild the rules that a checkpoint noted, or warn and return none.

        An export without them is still complete, and `from_pretrained` reads it.
        """
        if not facts.get("rules"):
            return cls([])
        try:
            transformers, config = importlib.import_module("transformers"), facts["config"]
            known, kind = transformers.CONFIG_MAPPING, config.get("model_type")
            built = known[kind] if kind in known else transformers.PreTrainedConfig  # noqa: SIM401
            return cls([_built(note) for note in facts["rules"]], built.from_dict(dict(config)))
        except (ImportError, AttributeError, TypeError) as error:
            _logger.warning(
                "the tensors keep the names that they have in the model, since those of "
                "save_pretrained need the transformers that trained it (%s)",
                error,
            )
            return cls([])

    def notes(self) -> list[dict[str, Any]]:
        """The rules as JSON values, which `from_facts` reads back from `facts["rules"]`."""
        return [_noted(rule) for rule in self.transforms]

    def matched(self) -> list[Any]:
        return [rule for rule in self.transforms if getattr(rule, "_was_used", True)]

    def renamings(self) -> list[Any]:
        return [rule for rule in self.transforms if isinstance(rule, library().WeightRenaming)]

    def converters(self) -> list[Any]:
        return [rule for rule in self.transforms if isinstance(rule, library().WeightConverter)]

    def stand_in(self, get_parameter: Callable[[str], Tensor]) -> Any:
        """A fake model with only what transformers reads when it applies the rules."""
        return SimpleNamespace(
            config=self.config, get_parameter=get_parameter, _weight_conversions=self.transforms
        )


def _mapping(model: Any, **options: bool) -> list[Any]:
    module = importlib.import_module("transformers.conversion_mapping")
    with unwrapped(model):  # A rule's scope is the path of a submodel.
        return list(module.get_model_conversion_mapping(model, **options))


def _noted(value: Any) -> Any:
    """Turn a rule into JSON values.

    transformers keeps each argument in an attribute of its name.
    """
    if isinstance(value, list | tuple):
        return [_noted(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    note: dict[str, Any] = {"class": type(value).__name__}
    if type(value).__module__ == _LIBRARY:
        note["arguments"] = {
            name: _noted(getattr(value, f"_original_{name}", getattr(value, name, None)))
            for name in inspect.signature(type(value)).parameters
        }
    return note | {name: getattr(value, name) for name in _SCOPE if hasattr(value, name)}


def _built(note: Any) -> Any:
    if isinstance(note, list):
        return [_built(item) for item in note]
    if not isinstance(note, dict):
        return note
    kind = getattr(library(), note["class"])
    is_rule = issubclass(kind, library().WeightTransform | library().ConversionOps)
    if not (is_rule and "arguments" in note):
        raise TypeError(f"{note['class']} is none of its rules")
    value = kind(**{name: _built(argument) for name, argument in note["arguments"].items()})
    for name in note.keys() & _SCOPE:
        setattr(value, name, note[name])
    return value
