"""Choosing the modules whose parameters are gathered and freed together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from zpp_train._base.torch_internals import uncompiled

UnitSpec = Iterable[nn.Module | type[nn.Module]]


def find_units(model: nn.Module, given: UnitSpec | None) -> dict[nn.Module, list[Tensor]]:
    """Each unit with its own parameters: inner units before outer ones, and the model last.

    FSDP2 cannot share a parameter between units. Automatically chosen blocks that share one are
    left to the enclosing unit; for `given` ones it is an error. For a compiled block, the unit is
    its `torch.compile` wrapper.
    """
    chosen = set(_automatic(model) if given is None else _given(model, given)) - {model}
    while True:
        owners: defaultdict[Tensor, dict[nn.Module, str]] = defaultdict(dict)
        order: dict[nn.Module, None] = {}
        _assign(model, "", model, chosen, owners, order)
        shared = next((paths for paths in owners.values() if len(paths) > 1), None)
        if shared is None:
            break
        if given is not None:
            raise ValueError(
                f"{' and '.join(shared.values())} are one tied parameter in different units; "
                f"choose units that hold all of its uses, or none of them"
            )
        chosen -= set(shared)
    units: dict[nn.Module, list[Tensor]] = {unit: [] for unit in (*order, model)}
    for parameter, (owner,) in owners.items():
        units[owner].append(parameter)
    return {unit: own for unit, own in units.items() if own or unit is model}


def _assign(
    module: nn.Module,
    prefix: str,
    owner: nn.Module,
    chosen: set[nn.Module],
    owners: defaultdict[Tensor, dict[nn.Module, str]],
    order: dict[nn.Module, None],
) -> None:
    """Follow every path to every parameter, and note the innermost unit on it."""
    owner = module if module in chosen else owner
    for name, parameter in module.named_parameters(recurse=False):
        owners[parameter].setdefault(owner, prefix + name)
    for name, child in module.named_children():
        _assign(child, f"{prefix}{name}.", owner, chosen, owners, order)
    if module in chosen:
        order[module] = None


def _automatic(model: nn.Module) -> list[nn.Module]:
    names = {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}
    return list(_named(model, names)) or list(_repeated(model))


def _named(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in uncompiled(module).children():
        if type(uncompiled(child)).__name__ in names and can_be_unit(child):
            yield child
        else:
            yield from _named(child, names)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a container beside others of their class."""
    module = uncompiled(module)
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    counts = Counter(type(uncompiled(child)) for child in module.children())
    for child in module.children():
        if is_container and counts[type(uncompiled(child))] > 1 and can_be_unit(child):
            yield child
        else:
            yield from _repeated(child)


def _given(model: nn.Module, given: UnitSpec) -> Iterator[nn.Module]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"units is {given!r}; it must be a list of modules or module classes")
    # Each module's outermost `torch.compile` wrapper, or the module itself.
    modules: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        modules.setdefault(uncompiled(module), module)
    for entry in given:
        if isinstance(entry, type):
            name, matches = entry.__name__, [m for m in modules if isinstance(m, entry)]
        elif isinstance(entry, nn.Module):
            inner = uncompiled(entry)
            name, matches = type(inner).__name__, [inner] if inner in modules else []
        else:
            raise TypeError(f"units holds {entry!r}; it must hold modules or module classes")
        if not matches:
            raise ValueError(f"units holds a {name} that is not in the model")
        if not all(map(can_be_unit, matches)):
            raise ValueError(f"units holds a {name}, which has no forward(); list its children")
        yield from (modules[match] for match in matches)


def can_be_unit(module: nn.Module) -> bool:
    """Parameters are gathered when their unit is called, so it must be callable."""
    return type(uncompiled(module)).forward is not nn.Module.forward


def name_after(subclass: type, original: type) -> None:
    """Name `subclass` like `original`: FSDP2 subclasses each unit, and libraries go by the name.

    transformers, for one, would take the model for custom code, and save it under other names.
    """
    for attribute in ("__module__", "__name__", "__qualname__"):
        setattr(subclass, attribute, getattr(original, attribute))
