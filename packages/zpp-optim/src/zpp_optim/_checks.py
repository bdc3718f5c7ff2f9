"""What an optimizer and its parameters must be, and the facts that sharded ranks must share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_optim._combined import members_of, name_of
from zpp_optim._inner import is_wrapped
from zpp_optim._reach import check_elementwise

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Groups = Iterable[dict[str, Any]]


def check_optimizer(optimizer: Optimizer) -> None:
    """Check that an optimizer can be moved onto flat ranges of master weights, as sharding needs.

    Args:
        optimizer: a new optimizer, which is not changed.

    Raises:
        TypeError: it is not an elementwise torch optimizer of real, dense tensors.
        ValueError: it has taken a step, is wrapped already, or lists a parameter twice.
    """
    check_unused(optimizer)
    check_elementwise(optimizer)


def check_unused(optimizer: Optimizer) -> None:
    name = name_of(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {name}; it must be a torch.optim.Optimizer")
    if any(map(is_wrapped, members_of(optimizer))):
        raise ValueError(f"this {name} already works on master weights; create a new optimizer")
    if any(map(_has_stepped, optimizer.state.values())):
        raise ValueError(
            f"this {name} holds state from earlier steps; create a new optimizer, and load any "
            f"saved state after wrapping it. A class that fills its state when it is built cannot "
            f"be wrapped"
        )
    parameters = parameters_of(optimizer.param_groups)
    if len(set(parameters)) < len(parameters):
        raise ValueError(f"this {name} lists a parameter twice; list each once, tied ones too")
    if any(parameter.is_complex() for parameter in parameters):
        raise TypeError(f"this {name} holds a complex parameter; masters are real")


def check_parameters(parameters: Sequence[Tensor], *, sharded: bool) -> None:
    """Raise unless this package's own transports can handle `parameters`."""
    if not parameters:
        raise ValueError("the optimizer has no parameters")
    for parameter in parameters:
        if type(parameter) not in (Tensor, nn.Parameter) or parameter.is_meta:
            kind = "tensor on the meta device" if parameter.is_meta else type(parameter).__name__
            raise TypeError(
                f"a parameter is a {kind}; it must be a plain tensor with its values. To shard "
                f"the weights too, use zpp_train.prepare on the plain model"
            )
        allowed = _DTYPES[:-1] if sharded else _DTYPES
        if parameter.requires_grad and parameter.dtype not in allowed:
            raise TypeError(
                f"a parameter is {parameter.dtype}; it must be {' or '.join(map(str, allowed))}"
            )
        if sharded and parameter.device != parameters[0].device:
            raise ValueError(
                f"parameters are on {parameters[0].device} and {parameter.device}; stages 1 and 2 "
                f"need them on one device"
            )


def parameters_of(groups: Groups) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def has_fp16(parameters: Iterable[Tensor]) -> bool:
    """Frozen parameters count too, because backward passes through them in fp16."""
    return any(parameter.dtype == torch.float16 for parameter in parameters)


def describe(groups: Groups, first: int = 0) -> Iterator[tuple[str, object]]:
    for number, group in enumerate(groups, first):
        for at, parameter in enumerate(group["params"]):
            facts = parameter.dtype, tuple(parameter.shape), parameter.requires_grad
            yield f"(dtype, shape, requires_grad) of parameter {at} in group {number}", facts
        for key, value in group.items():
            # Other objects may print an address, which differs between ranks that agree.
            if isinstance(value, int | float | str | None) or key == "betas":
                yield f"{key} of group {number}", value


def _has_stepped(state: dict[str, Any]) -> bool:
    if "step" in state:
        return bool(state["step"] != 0)
    return any(isinstance(value, Tensor) for value in state.values())
