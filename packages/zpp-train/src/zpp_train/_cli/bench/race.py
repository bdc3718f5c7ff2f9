"""How many steps each contender takes to reach one held-out loss. The link does not change that."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_train._cli.bench.contenders import Contender

_EVALUATIONS = 16
# A contender gives up after this many times the steps that the first contender took.
PATIENCE = 2

# Returns an iterator over each step's micro-batches on this rank. Every call gives the same data.
Data = Callable[[], Iterator[list[Tensor]]]


@dataclass(frozen=True)
class Race:
    """`curves` have each contender's held-out loss by step. The first one ends at `goal`."""

    goal: float
    curves: dict[str, dict[int, float]]

    def steps(self, name: str) -> float | None:
        """The step at which the contender's interpolated loss first reaches the goal, or None."""
        for (start, before), (stop, after) in pairwise(self.curves[name].items()):
            if after <= self.goal:
                is_falling = before > self.goal
                share = (before - self.goal) / (before - after) if is_falling else 0
                return start + share * (stop - start)
        return None


def run(entrants: Mapping[str, Contender], data: Data, held_out: Tensor, steps: int) -> Race:
    """Train the untrained `entrants` until each has the loss that the first has after `steps`."""
    (name, first), *others = entrants.items()
    stops = sorted({-(-steps * at // _EVALUATIONS) for at in range(PATIENCE * _EVALUATIONS + 1)})
    curve = dict(_train(first, data(), held_out, [stop for stop in stops if stop <= steps]))
    race = Race(curve[steps], {name: curve})
    for name, contender in others:
        race.curves[name] = {}
        for step, loss in _train(contender, data(), held_out, stops):
            race.curves[name][step] = loss
            if step and loss <= race.goal:
                break
    return race


def _train(
    contender: Contender, data: Iterator[list[Tensor]], held_out: Tensor, stops: list[int]
) -> Iterator[tuple[int, float]]:
    for done, stop in pairwise([0, *stops]):
        for _ in range(stop - done):
            contender.step(next(data))
        with contender.one_model(), torch.no_grad():
            loss = contender.model(held_out).float()
        dist.all_reduce(loss)
        yield stop, loss.item() / dist.get_world_size()
