"""Describing zpp's public surface, and finding what an earlier one had that today's refuses.

A surface maps each name to its facts. A name in brackets, such as `[engine]`, is an object that a
public function returns. Parameters are listed as Python writes them: `["x", "*", "seed=0"]`.
"""

import argparse
import dataclasses
import importlib
import inspect
import os
from importlib.metadata import entry_points
from unittest import mock

import torch
from torch import nn

import zpp_comm
import zpp_core
import zpp_optim
import zpp_quant
import zpp_train

MODULES = ("zpp_core", "zpp_quant", "zpp_comm", "zpp_optim", "zpp_train", "zpp_train.zero")
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__len__")


def zpp_command():
    (entry_point,) = entry_points(group="console_scripts", name="zpp")
    return entry_point.load()


def describe(earlier=()):
    """Call this on a job of one rank. Names of `earlier` count even if they are now inherited."""
    surface, owners, samples = {}, _returned_objects(), _samples()
    for path in MODULES:
        module = importlib.import_module(path)
        surface[path] = {"exports": sorted(module.__all__)}
        lazy = ["Trainer", "TrainingArguments"] if module is zpp_train else []
        for name in [*module.__all__, *lazy]:
            value = getattr(module, name)
            if inspect.isclass(value):
                owners[f"{path}.{name}"] = samples.get(value, value)
                surface[f"{path}.{name}"] = _constructor(value)
            elif callable(value):
                surface[f"{path}.{name}"] = {"parameters": parameters_of(value)}
    for path, owner in owners.items():
        kind = owner if inspect.isclass(owner) else type(owner)
        surface.setdefault(path, {})["bases"] = _public_bases(kind)
        names = {name.rpartition(".")[2] for name in earlier if name.rpartition(".")[0] == path}
        for name in names | _own_names(owner, kind):
            if facts := _member(owner, name):
                surface[f"{path}.{name}"] = facts
    surface |= flags_of("zpp", _zpp_parser())
    surface |= flags_of("[script]", zpp_train.add_config_arguments(argparse.ArgumentParser()))
    return dict(sorted(surface.items()))


def _samples():
    """Some attributes exist only on an instance."""
    topology = zpp_core.Topology(nodes=1, ranks_per_node=1)
    partition, groups = zpp_core.Partition([(32, 32)], topology), zpp_comm.Groups(topology)
    samples = (
        partition,
        groups,
        zpp_comm.NodeExchange(partition, groups, gradients="int8", weights="int8"),
        zpp_comm.WorldExchange(groups),
        zpp_optim.MixedPrecisionOptimizer(torch.optim.SGD(nn.Linear(2, 2).parameters())),
        handle := zpp_quant.all_reduce(torch.ones(32), "int8", async_op=True),
    )
    handle.wait()
    return {type(sample): sample for sample in samples}


def _returned_objects():
    model, ddp = nn.Linear(2, 2), nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    _, optimizer = zpp_train.prepare(model, torch.optim.SGD(model.parameters()))
    config = {"train_batch_size": 1, "optimizer": {"type": "SGD", "params": {"lr": 1}}}
    config["scheduler"] = {"type": "WarmupLR"}
    engine, _, _, scheduler = zpp_train.initialize(model=nn.Linear(2, 2), config=config)
    groups = zpp_comm.Groups(zpp_core.Topology(nodes=1, ranks_per_node=1))
    return {
        "[optimizer]": optimizer,
        "[traffic]": optimizer.traffic,
        "[engine]": engine,
        "[scheduler]": scheduler,
        "[unit]": zpp_comm.WorldExchange(groups).unit([torch.ones(32, 32)]),
        "[ddp hook]": zpp_quant.register_ddp_hook(ddp, "int8"),
    }


def _is_ours(value):
    return value.__module__.startswith("zpp_")


def _public_bases(kind):
    """With their packages, but not their modules, which may move."""
    exported = {name for path in MODULES for name in importlib.import_module(path).__all__}
    return sorted(
        f"{base.__module__.partition('.')[0]}.{base.__name__}"
        for base in kind.__mro__
        if base.__module__.startswith(("torch", "transformers"))
        or (_is_ours(base) and base.__name__ in exported)
    )


def _constructor(kind):
    if getattr(kind, "_is_protocol", False):
        return {"demands": sorted(_own_names(kind, kind))}
    has_foreign_fields = any(
        dataclasses.is_dataclass(base) and not _is_ours(base) for base in kind.__mro__
    )
    if has_foreign_fields or not _is_ours(kind.__init__):
        return {}
    return {"parameters": parameters_of(kind.__init__)[1:]}


def _own_names(owner, kind):
    names = set(dir(owner)) - set(dir(kind))
    for base in filter(_is_ours, kind.__mro__):
        names |= set(vars(base))
    if dataclasses.is_dataclass(kind) and all(map(_is_ours, kind.__mro__[:-1])):
        names |= {field.name for field in dataclasses.fields(kind)}
    return {name for name in names if not name.startswith("_") or name in _OPERATORS}


def _member(owner, name):
    if name in getattr(owner, "__dataclass_fields__", ()):
        return {"writable": not owner.__dataclass_params__.frozen}
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, property):
        return {"writable": value.fset is not None}
    if isinstance(value, staticmethod | classmethod):
        return {"parameters": parameters_of(getattr(owner, name)), "static": True}
    if inspect.isfunction(value) and inspect.isclass(owner):
        return {"parameters": parameters_of(value)[1:]}
    if not hasattr(owner, name):
        return None
    value = getattr(owner, name)
    return {"parameters": parameters_of(value)} if inspect.isroutine(value) else {"writable": True}


def parameters_of(function):
    words, before = [], None
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and before not in (
            each.KEYWORD_ONLY,
            each.VAR_POSITIONAL,
        ):
            words.append("*")
        if each.default is os.environ:  # Its repr is the whole environment.
            words.append(f"{each.name}=os.environ")
        else:
            words.append(str(each.replace(annotation=each.empty)))
        if each.kind == each.POSITIONAL_ONLY:
            words = [*(word for word in words if word != "/"), "/"]
        before = each.kind
    return words


class _Captured(BaseException):
    """Carries the parser out of the command, before the command does anything."""


def _zpp_parser():
    def capture(parser, *args, **kwargs):
        raise _Captured(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", capture):
        try:
            zpp_command()()
        except _Captured as captured:
            return captured.args[0]
    raise AssertionError("the zpp command parsed no arguments")


def flags_of(command, parser):
    """Positional arguments go by their number, since users never type their names."""
    surface, demands = {}, []
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, subparser in action.choices.items():
                surface |= flags_of(f"{command} {name}", subparser)
            continue
        names = action.option_strings or [f"#{positional.index(action) + 1}"]
        demands += names[:1] if action.required else []
        choices = None if action.choices is None else list(action.choices)
        for name in () if "--help" in names else names:
            facts = {"default": repr(action.default), "nargs": action.nargs, "choices": choices}
            surface[f"{command} {name}"] = facts
    return surface | {command: {"demands": demands}}


def breaks(earlier, today):
    """What a program that was written against `earlier` can no longer do."""
    found = [f"{name} is gone" for name in earlier if name not in today]
    for name in filter(today.__contains__, earlier):
        for key, old in earlier[name].items():
            new = today[name].get(key, "absent")
            if key not in today[name] or not _STILL_HOLDS[key](old, new):
                found.append(f"{name}: {key} went from {old} to {new}")
    return found


def _takes_the_same_calls(old, new):
    old_positions, old_keywords, old_defaults = _parse(old)
    new_positions, new_keywords, new_defaults = _parse(new)
    for before, now in zip(old_positions, new_positions, strict=False):
        is_renamed = before in old_keywords and before != now
        if is_renamed or (before == "*") != (now == "*"):
            return False
    # A parameter that has only a position may have a new name.
    names = dict(zip(old_positions, new_positions, strict=False))
    old_defaults = {names.get(name, name): default for name, default in old_defaults.items()}
    return (
        len(old_positions) <= len(new_positions)
        and old_keywords <= new_keywords
        and all(new_defaults.get(name) == value for name, value in old_defaults.items() if value)
        and all(value or name in old_defaults for name, value in new_defaults.items())
    )


def _parse(words):
    """The names by position, those usable as keywords, and each default's text or "" for none."""
    positions, keywords, defaults, has_position = [], set(), {}, True
    for word in words:
        name, _, default = word.partition("=")
        if name == "/":
            keywords.clear()
        elif name.startswith("**"):
            keywords.add("**")
        elif name.startswith("*"):
            positions += [] if name == "*" else ["*"]
            has_position = False
        else:
            positions += [name] if has_position else []
            keywords.add(name)
            defaults[name] = default
    return positions, keywords, defaults


_STILL_HOLDS = {
    "parameters": _takes_the_same_calls,
    "exports": lambda old, new: set(old) <= set(new),
    "bases": lambda old, new: set(old) <= set(new),
    # What users must supply: a protocol's members, or a command's required arguments.
    "demands": lambda old, new: set(new) <= set(old),
    "writable": lambda old, new: new or not old,
    "static": lambda old, new: new == old,
    "default": lambda old, new: new == old,
    "nargs": lambda old, new: new == old or (old, new) in ((None, "?"), (None, "+"), ("+", "*")),
    "choices": lambda old, new: new is None or (old is not None and set(old) <= set(new)),
}
