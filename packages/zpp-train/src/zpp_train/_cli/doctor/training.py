"""Training a small model on all ranks, and judging the result. tools/gpu_check.sh uses these too.

Every rank calls a check, and all get the same outcome.
"""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import zpp_train
from zpp_quant import FrozenLayer
from zpp_train._base.config import Config
from zpp_train._cli.doctor.model import Network, rows_of
from zpp_train._job import joining
from zpp_train._job.agreement import agreement, from_all_ranks

_STEPS, MICRO_BATCHES, _TOKENS = 4, 2, 16
# fp16 skips steps until it has found its loss scale.
_MOST_TRIES = 40
_MAX_GRAD_NORM = 0.5
# The largest difference that passes, as a share of what training has changed.
_EXACT_LIMIT, _ROUNDED_LIMIT, _QUANTIZED_LIMIT, _RESUMED_LIMIT = 0.001, 0.05, 0.2, 0.05


class Outcome(NamedTuple):
    is_well: bool
    text: str


class Run:
    """A prepared model. Every step has the same batch."""

    def __init__(self, model: Network, config: Config, tokens: int = _TOKENS) -> None:
        config = dataclasses.replace(
            config, accumulation_steps=MICRO_BATCHES, max_grad_norm=_MAX_GRAD_NORM
        )
        self.model, self.optimizer = zpp_train.prepare(model, _adamw(model), config)
        self._rows = rows_of(dist.get_rank(), MICRO_BATCHES, tokens).to(joining.join())

    def _backward(self) -> float:
        """Returns this rank's loss."""
        losses = []
        for row in self._rows.split(1):
            self.optimizer.backward(loss := self.model(row) / MICRO_BATCHES)
            losses.append(loss.detach())
        return float(sum(losses))

    def train(self, steps: int) -> list[float]:
        """Returns this rank's loss in each of `steps` applied steps."""
        losses: list[float] = []
        for _ in range(_MOST_TRIES):
            loss = self._backward()
            self.optimizer.step()
            losses += [loss] if self.optimizer.step_applied else []
            if len(losses) == steps:
                return losses
        raise ValueError(f"the gradients were not finite in {_MOST_TRIES - len(losses)} steps")

    def masters(self) -> dict[str, Tensor]:
        return zpp_train.full_state_dict(self.model, self.optimizer, include_frozen=False)


def against_one_process(config: Config) -> Outcome:
    """Compare zpp with one process of plain fp32 PyTorch. `config.frozen` selects LoRA."""
    run = Run(_network(config), config)
    if config.frozen and not any(isinstance(each, FrozenLayer) for each in run.model.modules()):
        return Outcome(False, f"no frozen layer is stored as {config.frozen}")
    losses = torch.tensor(from_all_ranks(run.train(_STEPS))).mean(0)
    masters, differences = run.masters(), None
    if dist.get_rank() == 0:
        expected_losses, expected = _train_alone(_network(config))
        fall = expected_losses[0] - expected_losses[-1]
        differences = {"the loss": float((losses - expected_losses).abs().max() / fall)}
        differences |= _differences(masters, expected, _network(config))
    return _judged(differences, _limit(config), "one process")


def after_resuming(config: Config, folder: Path) -> Outcome:
    """The checkpoints go to a temporary folder in `folder`, which nodes may share or not."""
    with _temporary(folder) as checkpoints:
        unbroken = Run(_network(config), config)
        for background in (False, True):
            unbroken.train(1)
            saved = zpp_train.save(
                checkpoints, unbroken.model, unbroken.optimizer, background=background, copies=1
            )
        unbroken.train(_STEPS - 2)
        saved.result()
        expected = unbroken.masters()
        resumed = Run(_network(config), config)
        zpp_train.resume(checkpoints, resumed.model, resumed.optimizer)
    resumed.train(_STEPS - 2)
    masters, differences = resumed.masters(), None
    if dist.get_rank() == 0:
        differences = _differences(masters, expected, _network(config))
    return _judged(differences, _RESUMED_LIMIT, "the unbroken run")


def _network(config: Config) -> Network:
    return Network(adapters=config.frozen is not None)


def _adamw(model: nn.Module) -> torch.optim.AdamW:
    # With the usual eps, Adam would hide a gradient's wrong size, and magnify rounding near zero.
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.01, weight_decay=0)


def _train_alone(model: Network) -> tuple[Tensor, dict[str, Tensor]]:
    ranks = range(dist.get_world_size())
    rows = torch.cat([rows_of(rank, MICRO_BATCHES, _TOKENS) for rank in ranks])
    optimizer, losses = _adamw(model), []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        (loss := model(rows)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), model.state_dict()


@torch.no_grad()
def _differences(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], untrained: Network
) -> dict[str, float]:
    return {
        name: float((found[name] - expected[name]).norm() / (expected[name] - start).norm())
        for name, start in untrained.named_parameters()
        if start.requires_grad
    }


def _limit(config: Config) -> float:
    if config.frozen or (config.weights, config.gradients) != ("exact", "exact"):
        return _QUANTIZED_LIMIT
    return _EXACT_LIMIT if config.precision == "fp32" else _ROUNDED_LIMIT


def _judged(differences: dict[str, float] | None, limit: float, other: str) -> Outcome:
    """Only rank 0 has the `differences`."""
    by_name = from_all_ranks(differences)[0]
    assert by_name is not None
    # argmax takes NaN for the largest.
    worst = list(by_name)[int(torch.tensor(list(by_name.values())).argmax())]
    is_well = by_name[worst] <= limit
    text = f"differs from {other} by {by_name[worst]:.2g} of the change (limit {limit:g})"
    return Outcome(is_well, text if is_well else f"{worst} {text}")


@contextmanager
def _temporary(folder: Path) -> Iterator[Path]:
    made = None
    with agreement():
        if dist.get_rank() == 0:
            made = tempfile.mkdtemp(prefix="zpp-doctor-", dir=folder)
    own = folder / Path(str(from_all_ranks(made)[0])).name
    try:
        yield own
        from_all_ranks(None)  # Others may still be reading.
    finally:
        shutil.rmtree(own, ignore_errors=True)
