"""How much of the model an optimizer reads to update one element, and so how it can be sharded.

Classes from outside torch are tried: a copy takes a few steps on small matrices, which it holds
together, alone and in flat ranges, and the results are compared.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, optim

from zpp_optim._combined import members_of
from zpp_optim._torch_internals import WithoutMessages, holds_hooks

ELEMENTWISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
TENSORWISE = (optim.Adafactor, optim.Muon)
_TRIAL_SHAPE = (96, 64)
_TRIAL_RANGES = (1000, 5144)
_TRIAL_STEPS = 3


class _Reach(IntEnum):
    ELEMENT = 0
    TENSOR = 1
    MODEL = 2


def check_elementwise(optimizer: optim.Optimizer) -> None:
    refusal = (
        f"{type(optimizer).__name__} is not an elementwise optimizer of dense tensors, so it "
        f"cannot update flat ranges of master weights; use one such as AdamW or SGD"
    )
    for group in optimizer.param_groups:
        if _reach(optimizer, group, refusal) is not _Reach.ELEMENT:
            raise TypeError(refusal)


def needed_whole(optimizer: optim.Optimizer) -> set[Tensor]:
    """The parameters that cannot be updated in flat ranges. Raises if one cannot be alone."""
    found: set[Tensor] = set()
    for member in members_of(optimizer):
        refusal = (
            f"{type(member).__name__} does not update each parameter from its own dense gradient "
            f"alone, so its state cannot be sharded. If it clips by the global norm, turn that off "
            f"and set Config.max_grad_norm; or else use one such as AdamW, Muon or Adafactor"
        )
        for group in member.param_groups:
            if (reach := _reach(member, group, refusal)) is _Reach.MODEL:
                raise TypeError(refusal)
            found.update(group["params"] if reach is _Reach.TENSOR else ())
    return found


def _reach(optimizer: optim.Optimizer, group: dict[str, Any], refusal: str) -> _Reach:
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        return _Reach.MODEL
    if type(optimizer) in ELEMENTWISE or not group["params"]:
        return _Reach.ELEMENT
    if type(optimizer) in TENSORWISE:
        return _Reach.TENSOR
    try:
        with WithoutMessages():
            return _tried(optimizer, group)
    except Exception as error:
        raise TypeError(f"{refusal} (a trial step raised {error!r})") from error


def _tried(optimizer: optim.Optimizer, group: dict[str, Any]) -> _Reach:
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(1 + _TRIAL_STEPS, sum(_TRIAL_RANGES), generator=generator)
    # Uneven gradients and weights, so that a norm or a mean over a range differs from the whole's.
    samples[1:] *= torch.linspace(0.1, 3, samples.shape[1])
    samples[0] *= torch.linspace(0.3, 0.01, samples.shape[1])
    if not group["params"][0].is_meta:
        samples = samples.to(group["params"][0].device)
    matrices = samples.view(-1, *_TRIAL_SHAPE)
    alone = _trial(optimizer, group, [[matrix] for matrix in matrices])

    def agrees(result: Tensor) -> bool:
        return bool((result - alone).norm() < 1e-3 * (alone - samples[0]).norm())

    # The other matrix grows from step to step, since Adam would undo a factor that stayed the same.
    pairs = [[matrix, matrix.flip(0) * 4**step] for step, matrix in enumerate(matrices)]
    if not agrees(_trial(optimizer, group, pairs)[: len(alone)]):
        return _Reach.MODEL
    if not isinstance(optimizer, TENSORWISE):
        with contextlib.suppress(Exception):  # It may take only matrices.
            if agrees(_trial(optimizer, group, [row.split(_TRIAL_RANGES) for row in samples])):
                return _Reach.ELEMENT
    return _Reach.TENSOR


def _trial(
    optimizer: optim.Optimizer, group: dict[str, Any], samples: Sequence[Sequence[Tensor]]
) -> Tensor:
    """The weights `samples[0]` after a copy of `optimizer` has seen the others as gradients."""
    weights = [tensor.clone() for tensor in samples[0]]
    addresses = [weight.data_ptr() for weight in weights]
    # A warm-up may have set the rate to zero, which would hide any difference.
    groups = [group | {"params": weights, "lr": 0.01}]
    stand_ins = {id(optimizer.param_groups): groups, id(optimizer.state): defaultdict(dict)}
    # bitsandbytes has these once in the process, and they hold the modules of any model.
    stand_ins |= {id(v): v for k, v in vars(optimizer).items() if k in ("mng", "page_mng")}
    trial = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if holds_hooks(key):
            setattr(trial, key, type(value)())
        elif key != "step":  # a scheduler's wrapper, bound to the original
            setattr(trial, key, copy.deepcopy(value, stand_ins))
    for gradients in samples[1:]:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        trial.step()
        if addresses != [weight.data_ptr() for weight in weights]:
            raise RuntimeError("it assigns to .data, and zpp sees only an update in place")
    return torch.cat([weight.flatten() for weight in weights])
