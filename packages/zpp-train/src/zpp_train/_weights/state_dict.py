"""A prepared model's weights, whole and dense."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zpp_optim._interruptions import Damage
from zpp_quant._frozen import Held, held_weights
from zpp_quant._frozen_storage import dense_name
from zpp_train._base.slots import find_slots, substituted
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import groups_of
from zpp_train._runtime.agreed_model import synchronize
from zpp_train._runtime.optimizer import checked_pair
from zpp_train._weights.gathering import whole_values


def full_state_dict(
    model: nn.Module, optimizer: Optimizer | None = None, *, include_frozen: bool = True
) -> dict[str, Tensor]:
    """Collect the state dict that `model` would have unprepared, with frozen codes decoded.

    Every rank must call this. With local steps, it first calls `optimizer.synchronize()`.

    Args:
        model: the model that `prepare` returned.
        optimizer: if it is given, trained parameters have the values of its fp32 masters.
        include_frozen: False leaves out frozen parameters, which leaves a LoRA model's adapters.

    Returns:
        The whole tensors in host memory on rank 0, and an empty dict on the other ranks.

    Raises:
        TypeError: `model` is not from `prepare`, or `optimizer` does not belong to it.
        ValueError: with local steps, this step has gradients.
        RuntimeError: another rank has ended or stalled, or an earlier step was interrupted.
    """
    return gather_state(model, optimizer, lambda _: include_frozen)


@waiting_for("every rank to ask for the whole state dict")
@torch.no_grad()
def gather_state(
    model: nn.Module, optimizer: Optimizer | None, wants_frozen: Callable[[str], bool]
) -> dict[str, Tensor]:
    if (groups := groups_of(model)) is None:
        raise TypeError(f"model is a {type(model).__name__} that prepare() has not returned")
    synchronize(model)
    is_first = groups.topology.rank == 0
    result: dict[str, Tensor] = {}
    gathered: dict[Tensor, Tensor | None] = {}
    if optimizer is not None:
        optimizer = checked_pair(model, optimizer)
        optimizer._interruptions.check(Damage.GRADIENTS)
        prepared = optimizer._prepared
        prepared.pause()
        for entry in prepared.entries():
            if entry.master is not None:
                masters = whole_values(entry, prepared.together)
                gathered[entry.parameter] = masters.cpu() if is_first else None
    holders = {held.parts[0]: held for held in held_weights(model)}
    scales = {held.parts[1] for held in holders.values()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter) and not (tensor.requires_grad or wants_frozen(name)):
            continue
        if tensor in scales:
            continue
        if tensor not in gathered:
            held = holders.get(tensor)
            gathered[tensor] = _decoded(held, is_first) if held else _kept(tensor, is_first)
        if (whole := gathered[tensor]) is not None:
            result[dense_name(name)] = whole
    return result


def cast_state(state: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    """Cast the floating tensors that `dtypes` names. Tied weights stay one tensor."""
    cast: dict[Tensor, Tensor] = {}
    for name, tensor in state.items():
        if name in dtypes and tensor.is_floating_point() and tensor not in cast:
            cast[tensor] = tensor.to(dtypes[name])
    return {name: cast.get(t, t) if name in dtypes else t for name, t in state.items()}


def _decoded(held: Held, is_wanted: bool) -> Tensor | None:
    with substituted(find_slots([held.layer]), {part: _whole(part) for part in held.parts}):
        return getattr(*held).clone().cpu() if is_wanted else None


def _kept(tensor: Tensor, is_wanted: bool) -> Tensor | None:
    whole = _whole(tensor)
    if not is_wanted:
        return None
    return whole.detach().to("cpu", copy=True) if isinstance(whole, Tensor) else whole


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
