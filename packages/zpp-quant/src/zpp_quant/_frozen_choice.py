"""Which weights of a model become codes, and how each is stored. Only shapes are looked at."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from zpp_quant._formats import FORMATS
from zpp_quant._frozen_storage import Storage
from zpp_quant._scheme import scheme_for

DEFAULT_BLOCK_SIZE = 128
# Smaller weights save next to nothing, and shorter rows would be mostly scales.
_MIN_ELEMENTS = 1024
_MIN_COLUMNS = 32


class Choice(NamedTuple):
    """How a weight is stored, and how the first release stored it (`former`, or None if dense).

    A state dict of the first release still loads: the weight then switches to `former`.
    """

    storage: Storage
    former: Storage | None


def choose(
    model: nn.Module,
    format: str,
    block_size: int = DEFAULT_BLOCK_SIZE,
    embeddings: str | None = None,
) -> dict[Tensor, Choice]:
    """Choose the storage of each dense weight to quantize, in the order of the parameters."""
    for name in (format, embeddings or format):
        scheme_for(name, block_size, None, "nearest", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    lookups = (module for module in model.modules() if isinstance(module, nn.Embedding))
    tables: set[Tensor] = {weight for each in lookups for weight in each.parameters(recurse=False)}
    # The rounding of an output layer goes straight into the logits.
    sensitive = tables | set(_output_weights(model))
    of_sensitive = embeddings or (format if FORMATS[format].bits >= 8 else "int8")
    found = {}
    for weight in _candidates(model):
        shape, own = tuple(weight.shape), of_sensitive if weight in sensitive else format
        is_fitted = FORMATS[own].bits == 4 and block_size == DEFAULT_BLOCK_SIZE
        storage = Storage.fitted(own, shape) if is_fitted else Storage(own, block_size, shape)
        former = Storage((weight in tables and embeddings) or format, block_size, shape)
        found[weight] = Choice(storage, former if len(shape) == 2 else None)
    return found


def _candidates(model: nn.Module) -> list[Tensor]:
    """The weights to quantize. A tied weight stays dense unless all its layers can use codes."""
    is_usable: dict[Tensor, bool] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            is_good = _is_worth_it(weight) and _is_supported(module, name, weight)
            is_usable[weight] = is_usable.get(weight, True) and is_good
    return [weight for weight, is_good in is_usable.items() if is_good]


def _is_supported(layer: nn.Module, name: str, weight: Tensor) -> bool:
    kinds = type(layer).__mro__
    if weight.dim() == 3:
        has_experts = getattr(layer, "num_experts", None) == len(weight)
        return has_experts or any("Experts" in kind.__name__ for kind in kinds)
    if isinstance(layer, nn.Embedding):
        return name == "weight" and layer.max_norm is None  # which would rewrite rows
    is_conv1d = any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") for kind in kinds
    )
    return name == "weight" and (isinstance(layer, nn.Linear) or is_conv1d)


def _is_worth_it(weight: Tensor) -> bool:
    if weight.requires_grad or nn.parameter.is_lazy(weight) or not weight.is_floating_point():
        return False
    has_matrices = weight.dim() in (2, 3) and weight.shape[-2] > 1
    return has_matrices and weight.numel() >= _MIN_ELEMENTS and weight.shape[-1] >= _MIN_COLUMNS


def _output_weights(model: nn.Module) -> Iterator[Tensor]:
    """Hugging Face's models say which their output layer is."""
    if hasattr(type(model), "get_output_embeddings"):
        layer = model.get_output_embeddings()  # type: ignore[operator]
        yield from layer.parameters() if isinstance(layer, nn.Module) else ()
    else:
        for child in model.children():
            yield from _output_weights(child)
