"""Finding out what an optimizer of an unknown class reads, by letting a copy take a few steps."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zpp_optim._torch_internals import Watching, holds_hooks, leaves

_SHAPE = (96, 64)
_RANGES = (1000, 5144)
_STEPS = 8


class Reach(Enum):
    """What the update of one element depends on."""

    ELEMENT = auto()
    # The optimizer read across the tensor without changing the result, but other gradients may take
    # another branch.
    PERHAPS_TENSOR = auto()
    TENSOR = auto()
    MODEL = auto()


def tried_reach(optimizer: Optimizer, group: dict[str, Any]) -> Reach:
    """Compare a matrix trained alone, beside another matrix, and cut into flat ranges.

    The optimizer's errors propagate.
    """
    samples = _samples()
    if not group["params"][0].is_meta:
        samples = samples.to(group["params"][0].device)
    matrices, across = samples.view(-1, *_SHAPE), list[bool]()

    def note(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if any(each.numel() > 1 for each in inputs):
            shapes = [each.shape for each in inputs if each.numel() > 1]
            across.append(any(shape != _SHAPE for shape in (*shapes, *(t.shape for t in outputs))))

    alone, shared = _trial(optimizer, group, [[matrix] for matrix in matrices], note)

    def agrees(result: Tensor, tolerance: float) -> bool:
        return bool((result[: len(alone)] - alone).norm() < tolerance * (alone - samples[0]).norm())

    # The other matrix grows from step to step, since Adam would undo a factor that stayed the same.
    pairs = [[matrix, matrix.flip(0) * 2**step] for step, matrix in enumerate(matrices)]
    beside, shared_beside = _trial(optimizer, group, pairs)
    # A value of the whole group, such as Prodigy's rate, may take many steps to have an effect.
    if not agrees(beside, 1e-4) or shared != shared_beside:
        return Reach.MODEL
    with contextlib.suppress(Exception):  # The optimizer may accept only matrices.
        if agrees(_trial(optimizer, group, [row.split(_RANGES) for row in samples])[0], 1e-3):
            return Reach.PERHAPS_TENSOR if any(across) else Reach.ELEMENT
    return Reach.TENSOR


def _samples() -> Tensor:
    """The weights, and then each step's gradient."""
    samples = torch.randn(1 + _STEPS, sum(_RANGES), generator=torch.Generator().manual_seed(0))
    # Gradients that point one way and grow trigger code that adapts a rate or clips an update.
    samples[2:] += samples[1]
    samples[1:] *= torch.linspace(1, 4, _STEPS)[:, None]
    # Uneven gradients and weights, so that a norm or a mean over a range differs from the whole's.
    samples[1:] *= torch.linspace(0.1, 3, samples.shape[1])
    samples[0] *= torch.linspace(0.3, 0.01, samples.shape[1])
    return samples


def _trial(
    optimizer: Optimizer,
    group: dict[str, Any],
    samples: Sequence[Sequence[Tensor]],
    note: Callable[[Sequence[Tensor], Sequence[Tensor]], None] = lambda *_: None,
) -> tuple[Tensor, str]:
    """Train the weights `samples[0]` with a copy of `optimizer`, on `samples[1:]` as gradients.

    Returns the weights, and the repr of the optimizer's numbers that belong to no parameter. `note`
    sees each operation of the steps.
    """
    weights = [tensor.clone() for tensor in samples[0]]
    addresses = [weight.data_ptr() for weight in weights]
    # A warm-up may have set the rate to zero, which would hide any difference.
    trial = _copy(optimizer, group | {"params": weights, "lr": 0.01})
    for gradients in samples[1:]:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        with Watching(note):
            trial.step()
        if addresses != [weight.data_ptr() for weight in weights]:
            raise RuntimeError("it assigns to .data, and zpp sees only an update in place")
    kept = [value for key, value in trial.param_groups[0].items() if key != "params"]
    kept += [value for key, value in trial.state.items() if not isinstance(key, Tensor)]
    values = (each.tolist() if isinstance(each, Tensor) else each for each in leaves(kept))
    numbers = repr([each for each in values if isinstance(each, float | list)])
    return torch.cat([weight.flatten() for weight in weights]), numbers


def _copy(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """A copy of `optimizer` with only `group`, and no state or hooks."""
    own = {key: v if key == "params" else copy.deepcopy(v) for key, v in group.items()}
    stand_ins = {id(optimizer.param_groups): [own], id(optimizer.state): defaultdict(dict)}
    # Do not copy bitsandbytes' process-wide managers, which may hold any model's modules.
    stand_ins |= {id(v): v for k, v in vars(optimizer).items() if k in ("mng", "page_mng")}
    trial = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if holds_hooks(key):
            setattr(trial, key, type(value)())
        elif key != "step":  # a scheduler's wrapper, bound to the original
            setattr(trial, key, copy.deepcopy(value, stand_ins))
    return trial
