"""A new transformers model with the first values that it gives itself, but never all at once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from zpp_train._base.slots import substituted


def matrices_on_meta() -> AbstractContextManager[object]:
    """Build a model with its matrices on meta. Vectors and buffers keep what `__init__` gives."""

    def hook(module: nn.Module, name: str, parameter: Tensor | None) -> Any:
        if parameter is None or parameter.dim() < 2 or parameter.is_meta:
            return None
        return _on_meta(parameter)

    return register_module_parameter_registration_hook(hook)


def own_initialization(model: Any) -> Callable[[nn.Module], None]:
    """An `init` for `prepare`: the `_init_weights` of the innermost model around each module."""
    owners = dict(_owners(model, model))
    # transformers ties weights after it has initialized them, so its writes to these names are
    # lost. Meta stand-ins give the same effect here.
    paths = (name.rpartition(".") for name in model.all_tied_weights_keys)
    replaced = [(model.get_submodule(path), name) for path, _, name in paths]

    def init(module: nn.Module) -> None:
        slots: dict[Tensor, list[tuple[nn.Module, str]]] = {}
        for holder, name in replaced:
            slots.setdefault(getattr(holder, name), []).append((holder, name))
        with substituted(slots, {tensor: _on_meta(tensor) for tensor in slots}):
            owners[module]._init_weights(module)

    return init


def _on_meta(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


def _owners(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    owner = module if hasattr(type(module), "base_model_prefix") else owner
    yield module, owner
    for child in module.children():
        yield from _owners(child, owner)
