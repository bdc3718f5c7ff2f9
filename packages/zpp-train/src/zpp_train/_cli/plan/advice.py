"""The lines of `zpp plan` that say which config to use. docs/choosing.md states the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from zpp_train._cli.figures import config_text, size_text
from zpp_train._cli.plan.costs import Cost, Job, zpp

# Each maps the name of a row in the table to the arguments of its `Config`.
LAYOUTS: dict[str, dict[str, Any]] = {
    "zpp, node": {},
    "zpp, world": {"layout": "world"},
    "zpp, world without hpZ": {"layout": "world", "hpz": False},
}
_STAGE_2 = "zpp, node in stage 2"
OWN_ROWS = {_STAGE_2: {"stage": 2}} | LAYOUTS
# Offload and local steps have costs that the plan cannot predict, so they must be this much faster.
_WORTHWHILE = 1.5
# An estimate from --tflops leaves out the host's work, which can hide a gain of fewer seconds.
_LEAST_ESTIMATED_GAIN = 0.1
# A simpler choice is named if its step takes at most so many times as long.
_AS_FAST = 1.05


@dataclass(frozen=True)
class Advice:
    """`limit` is the bytes that fit on a device, and `formats` are those of the frozen weights."""

    job: Job
    limit: float
    formats: dict[str, str]
    is_compute_measured: bool

    def lines(self, rows: Mapping[str, Cost], local_steps: int | None) -> Iterator[str]:
        start = f"Recommended{', with activation checkpointing' * self.job.checkpoints}:"
        offload = {"offload_optimizer": True}
        if self._is_frozen:
            offload["offload_parameters"] = True
        best, offloaded = self._fastest({}), self._fastest(offload)
        if best is not None:
            code = self._code(best)
            yield f"{start} {code}, the fastest that fits of zpp's with default formats."
            yield from self._simpler(rows, self._cost(best))
            if offloaded is not None and self._is_worthwhile(offloaded, best):
                best = offloaded
                yield f"A faster layout fits with offload: {self._offloaded(best)}"
        elif offloaded is not None:
            best = offloaded
            yield f"{start} more nodes, or {self._offloaded(best)}"
        else:
            yield self._nothing_fits()
            return
        if local_steps is None:
            return
        local = {"local_steps": local_steps}
        # If local steps need offload, they must also beat what offload alone would give.
        if self._is_worthwhile(local, best if self._fits(local) else offloaded or best):
            yield self._local(local, self._cost(best).seconds / self._cost(local).seconds)

    @property
    def _is_frozen(self) -> bool:
        return self.job.model.trained_parameters < self.job.model.parameters

    def _cost(self, chosen: dict[str, Any]) -> Cost:
        return zpp(self.job, chosen | self.formats)

    def _fits(self, chosen: dict[str, Any]) -> bool:
        return self._cost(chosen).memory_bytes <= self.limit

    def _fastest(self, more: dict[str, bool]) -> dict[str, Any] | None:
        fitting = filter(self._fits, (layout | more for layout in LAYOUTS.values()))
        return min(fitting, key=lambda chosen: self._cost(chosen).seconds, default=None)

    def _is_worthwhile(self, chosen: dict[str, Any], instead_of: dict[str, Any]) -> bool:
        new, old = self._cost(chosen).seconds, self._cost(instead_of).seconds
        is_certain = self.is_compute_measured or old - new >= _LEAST_ESTIMATED_GAIN
        return is_certain and old >= _WORTHWHILE * new

    def _simpler(self, rows: Mapping[str, Cost], best: Cost) -> Iterator[str]:
        as_good = {
            name
            for name, cost in rows.items()
            if cost.memory_bytes <= self.limit and cost.seconds <= _AS_FAST * best.seconds
        }
        if "HSDP" in as_good:
            yield "FSDP2's HSDP fits too and is about as fast, so this job may not need zpp."
        elif _STAGE_2 in as_good:
            code = self._code(OWN_ROWS[_STAGE_2])
            yield f"Stage 2 fits too, is about as fast and has fewer rules, so prefer {code}."

    def _offloaded(self, chosen: dict[str, Any]) -> str:
        cost = self._cost(chosen)
        return (
            f"{self._code(chosen)}, which leaves {size_text(cost.memory_bytes)} on each device, "
            f"and takes {cost.seconds:,.3f} s a step plus the time of the offload."
        )

    def _nothing_fits(self) -> str:
        least = min(self._cost(layout).peak.total_bytes for layout in LAYOUTS.values())
        if least > self.limit and self.job.moments:
            return "Nothing fits, on any number of nodes. Try fewer --tokens."
        if self._is_frozen:
            return "Nothing fits. Add nodes, or try fewer --tokens or a narrower --frozen."
        return "Nothing fits. Add nodes, or train adapters, with --lora --frozen int8."

    def _local(self, chosen: dict[str, Any], speed_up: float) -> str:
        gain = f"{speed_up:.1f} times as fast"
        if not self._fits(chosen):
            chosen = chosen | {"offload_optimizer": True}
            if not self._fits(chosen):
                reason = "each node holds all of the state"
                return f"Local steps would be {gain}, but do not fit: {reason}."
            size = size_text(self._cost(chosen).memory_bytes)
            gain += f", less the time of the offload, which leaves {size} on each device"
        return (
            f"This link calls for local steps: {self._code(chosen)} is {gain}.\n"
            f"They change the algorithm, and cost some loss, so compare a short run first."
        )

    def _code(self, chosen: dict[str, Any]) -> str:
        precision = {} if self.job.precision == "bf16" else {"precision": self.job.precision}
        batches = {"accumulation_steps": self.job.micro_batches}
        return config_text(chosen | self.formats | precision | batches)
