"""Which optimizers give the same result on flat ranges as on whole parameters."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from zpp_optim._torch_internals import holds_hooks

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
_NOT_ELEMENTWISE = (optim.Adafactor, optim.LBFGS, optim.Muon, optim.SparseAdam)
_TRIAL_SHAPE = (96, 64)
_TRIAL_RANGES = (1000, 5144)
_TRIAL_STEPS = 3


def check_elementwise(optimizer: optim.Optimizer) -> None:
    """Classes from outside torch are tried: a copy takes a few steps on a small matrix, whole and
    cut into ranges, and the results must agree.
    """
    name = type(optimizer).__name__
    if type(optimizer) in ELEMENTWISE:
        return
    refusal = (
        f"{name} is not an elementwise optimizer of dense tensors, so it cannot update flat ranges "
        f"of master weights; use one such as AdamW or SGD"
    )
    if isinstance(optimizer, _NOT_ELEMENTWISE):
        raise TypeError(refusal)
    for group in optimizer.param_groups:
        try:
            agrees = not group["params"] or _ranges_agree(optimizer, group)
        except Exception as error:
            raise TypeError(f"{refusal} (a trial step raised {error!r})") from error
        if not agrees:
            raise TypeError(refusal)


def _ranges_agree(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(1 + _TRIAL_STEPS, sum(_TRIAL_RANGES), generator=generator)
    # Uneven gradients and weights, so that a norm or a mean over a range differs from the whole's.
    samples[1:] *= torch.linspace(0.1, 3, samples.shape[1])
    samples[0] *= torch.linspace(0.3, 0.01, samples.shape[1])
    if not group["params"][0].is_meta:
        samples = samples.to(group["params"][0].device)
    whole = _trial(optimizer, group, [[row.view(_TRIAL_SHAPE)] for row in samples])
    ranges = _trial(optimizer, group, [row.split(_TRIAL_RANGES) for row in samples])
    return bool((whole - ranges).norm() < 1e-3 * (whole - samples[0]).norm())


def _trial(
    optimizer: optim.Optimizer, group: dict[str, Any], samples: Sequence[Sequence[Tensor]]
) -> Tensor:
    """The weights `samples[0]` after a copy of `optimizer` has seen the others as gradients."""
    weights = [tensor.clone() for tensor in samples[0]]
    # A warm-up may have set the rate to zero, which would hide any difference.
    groups = [group | {"params": weights, "lr": 0.01}]
    stand_ins = {id(optimizer.param_groups): groups, id(optimizer.state): defaultdict(dict)}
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
    return torch.cat([weight.flatten() for weight in weights])
