"""What `zpp bench` measured, as text, as JSON and as a plot."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import torch

from zpp_core import Topology
from zpp_train._cli.bench.contenders import HSDP, PEERS
from zpp_train._cli.bench.race import Race
from zpp_train._cli.figures import bits_text

_FORMAT = 1
_NAME_WIDTH = 29


@dataclass(frozen=True)
class Link:
    """`mbit` is None with no throttle. The delay is each way."""

    mbit: float | None = None
    delay_ms: float = 0


@dataclass
class Samples:
    """For each burst of steps: a step's mean time, and its bytes from the busiest node."""

    seconds: list[float] = field(default_factory=list)
    sent_bytes: list[int] = field(default_factory=list)
    counted_bytes: list[int] = field(default_factory=list)

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


Results = dict[Link, dict[str, Samples]]


def text(results: Results, parameters: int, race: Race | None) -> str:
    free, lines = results[Link()], list[str]()
    for link, by_name in results.items():
        title = "Unthrottled" if link.mbit is None else f"Throttled to {link.mbit:g} Mbit/s"
        title += f", with {link.delay_ms:g} ms of delay each way" if link.delay_ms else ""
        if link != Link() and HSDP in by_name:
            slowdown = by_name[HSDP].median_seconds / free[HSDP].median_seconds
            title += f", where HSDP's step is {slowdown:.1f} times as long"
        rows = {name: _figures(results, link, name, parameters, race) for name in by_name}
        labels = list(next(iter(rows.values())))
        table = {"": dict(zip(labels, labels, strict=True)), **rows}
        widths = {label: max(len(row[label]) for row in table.values()) for label in labels}
        lines += "", title
        for name, figures in table.items():
            cells = (f"   {figures[label]:>{widths[label]}}" for label in labels)
            lines.append(name.ljust(_NAME_WIDTH) + "".join(cells))
        for name, peer in PEERS.items():
            if name in by_name and peer in by_name:
                lines.append(f"Against {peer}, {name} is {_speed(by_name[name], by_name[peer])}")
    lines.append("")
    if race is not None:
        lines.append(f"Steps to a held-out loss of {race.goal:.3f}")
        for name, curve in race.curves.items():
            last = f"not reached; {curve[max(curve)]:.3f} after {max(curve)}"
            steps = race.steps(name)
            lines.append(f"{name:<{_NAME_WIDTH}}   {last if steps is None else round(steps)}")
        lines.append("")
    for name, samples in free.items():
        if any(samples.counted_bytes):
            runs = [by_name[name] for by_name in results.values()]
            gap = max(abs(sum(run.sent_bytes) / sum(run.counted_bytes) - 1) for run in runs)
            bits = bits_text(statistics.mean(samples.counted_bytes), parameters)
            lines.append(
                f"Own counter of {name}: {bits} bits per parameter, within {gap:.1%} of the "
                f"kernel's"
            )
    return "\n".join(lines)


def _speed(own: Samples, peer: Samples) -> str:
    """The median and the range of the ratios of bursts that ran one after the other."""
    ratios = [theirs / ours for ours, theirs in zip(own.seconds, peer.seconds, strict=False)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one burst"
    return f"{statistics.median(ratios):.2f}x ({spread})"


def _figures(
    results: Results, link: Link, name: str, parameters: int, race: Race | None
) -> dict[str, str]:
    """One row of a link's table, by the labels of its columns."""
    seconds = results[link][name].median_seconds
    figures = {
        "bits/parameter": bits_text(statistics.mean(results[link][name].sent_bytes), parameters),
        "step (ms)": f"{1000 * seconds:.0f}",
    }
    if HSDP in results[link]:
        figures["against HSDP"] = _speed(results[link][name], results[link][HSDP])
    if link != Link():
        figures["of its full speed"] = f"{results[Link()][name].median_seconds / seconds:.0%}"
    if link.delay_ms:
        lost_ms = 1000 * (seconds - results[Link(link.mbit)][name].median_seconds)
        figures["round trips lost"] = f"{lost_ms / (2 * link.delay_ms):.1f}"
    if race is not None:
        steps = race.steps(name)
        figures["to the loss (s)"] = "not reached" if steps is None else f"{steps * seconds:.0f}"
    return figures


def write_json(
    path: Path, results: Results, parameters: int, options: argparse.Namespace, race: Race | None
) -> None:
    settings = ("nodes", "ranks_per_node", "layers", "micro_batches", "steps")
    report = {
        "format": _FORMAT,
        "host": {
            "machine": platform.machine(),
            "cores": os.cpu_count(),
            "torch": torch.__version__,
        },
        "parameters": parameters,
        **{name: getattr(options, name) for name in settings},
        "results": [
            {"contender": name, "median_seconds": samples.median_seconds}
            | dataclasses.asdict(link)
            | dataclasses.asdict(samples)
            for link, by_name in results.items()
            for name, samples in by_name.items()
        ],
        **({} if race is None else {"held_out": dataclasses.asdict(race)}),
    }
    path.write_text(json.dumps(report, indent=1) + "\n", "utf-8")


def plot(path: Path, results: Results, parameters: int, topology: Topology) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure((7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    speeds = sorted(link.mbit for link in results if link.mbit and not link.delay_ms)
    places = [*speeds, 3 * speeds[-1]]  # The last stands for no throttle.
    for name in results[Link()]:
        seconds = [results[Link(mbit)][name].median_seconds for mbit in (*speeds, None)]
        axes.plot(places, seconds, "o-" if name.startswith("zpp") else "s--", label=name, ms=4)
    axes.set(xscale="log", yscale="log", xlabel="link (Mbit/s)", ylabel="step (s)")
    axes.set_xticks(places, [*(f"{mbit:.0f}" for mbit in speeds), "no limit"])
    axes.xaxis.minorticks_off()
    axes.yaxis.set_major_locator(
        importlib.import_module("matplotlib.ticker").LogLocator(subs=(1, 2, 3, 5))
    )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_title(
        f"{parameters / 1e6:.1f}M parameters on {topology.nodes} emulated nodes of "
        f"{topology.ranks_per_node} CPU rank(s)"
    )
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    with importlib.import_module("matplotlib").rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
