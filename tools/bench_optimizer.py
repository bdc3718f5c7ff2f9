"""Time unscaling, the overflow check and clipping on many small tensors, against two peers.

"check and clip" is those passes alone. "step" adds all else that a step does but the update, which
is a no-op for every contender. "backward" shows what a contender's hooks cost.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from zpp_optim import MixedPrecisionOptimizer, StaticLossScaler, _inner, _optimizer

SCALE, MAX_NORM = 1024.0, 1.0
PASSES = "check and clip"


class Contender(torch.optim.Optimizer):
    """As an optimizer, it only keeps one gradient, so that the results can be compared."""

    def __init__(self, values: torch.Tensor) -> None:
        self.parameters = [nn.Parameter(row.clone()) for row in values]
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.synchronize = torch.get_device_module(values.device).synchronize
        super().__init__(self.parameters, {})

    def step(self) -> None:
        self.seen = self.param_groups[0]["params"][-1].grad

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        self.synchronize()
        start = time.perf_counter()
        yield
        self.synchronize()
        self.seconds[name].append(time.perf_counter() - start)


def per_tensor_loop(own: Contender) -> tuple[Callable, Callable]:
    def step() -> float:
        with own.timed(PASSES):
            assert all(p.grad.isfinite().all() for p in own.parameters)
            norm = sum(p.grad.norm().item() ** 2 for p in own.parameters) ** 0.5 / SCALE
            factor = min(1, MAX_NORM / (norm + 1e-6)) / SCALE
            for parameter in own.parameters:
                parameter.grad.mul_(factor)
        own.step()
        own.zero_grad()
        return norm

    return lambda loss: (loss * SCALE).backward(), step


def grad_scaler(own: Contender) -> tuple[Callable, Callable]:
    scaler = torch.amp.GradScaler(own.parameters[0].device.type, init_scale=SCALE)

    def step() -> float:
        with own.timed(PASSES):
            scaler.unscale_(own)
            norm = nn.utils.clip_grad_norm_(own.parameters, MAX_NORM, foreach=True)
        scaler.step(own)
        scaler.update(SCALE)
        own.zero_grad()
        return norm.item()

    return lambda loss: scaler.scale(loss).backward(), step


def zpp(own: Contender) -> tuple[Callable, Callable]:
    scaler = StaticLossScaler(SCALE)
    optimizer = MixedPrecisionOptimizer(own, max_grad_norm=MAX_NORM, loss_scaler=scaler)

    def step() -> float:
        optimizer.step()
        own.seconds[PASSES].append(own.seconds["measure"].pop() + own.seconds["multiply"].pop())
        return optimizer.grad_norm

    return optimizer.backward, step


def compare(tensors: int, elements: int, device: str, repeats: int) -> None:
    """The contenders take turns, so that a noisy host affects them alike."""
    values = torch.randn(tensors, elements, device=device)
    contenders = {build: Contender(values) for build in (per_tensor_loop, grad_scaler, zpp)}
    runs, ours = [(own, *build(own)) for build, own in contenders.items()], contenders[zpp]
    with (
        mock.patch.object(_optimizer, "measure", ours.timed("measure")(_optimizer.measure)),
        mock.patch.object(_inner, "multiply", ours.timed("multiply")(_inner.multiply)),
    ):
        for own, backward, step in runs * repeats:
            loss = sum(p.dot(row) for p, row in zip(own.parameters, values, strict=True))
            with own.timed("backward"):
                backward(loss)
            with own.timed("step"):
                norm = step()
            torch.testing.assert_close(norm, values.double().norm().item(), rtol=1e-4, atol=0)
            torch.testing.assert_close(own.seen, values[-1] * MAX_NORM / norm)
    print(f"{tensors} fp32 tensors of {elements} elements: median ms, and times zpp's")
    for build, own in contenders.items():
        cells = []
        for name in (PASSES, "step", "backward"):
            median, zpps = (statistics.median(each.seconds[name]) for each in (own, ours))
            cells.append(f"{name} {1e3 * median:5.1f} ({median / zpps:4.2f})")
        print(f"  {build.__name__:<16}", *cells, sep="  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--elements", type=int, nargs="+", default=[64, 1024, 4096])
    parser.add_argument("--repeats", type=int, default=51)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for elements in arguments.elements:
        compare(arguments.tensors, elements, arguments.device, arguments.repeats)
