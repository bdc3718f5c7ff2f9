"""Held-out loss of each wire format against exact training, through the real distributed code.

Each run's result is a file in --folder, so the same command goes on where it was stopped.
"""

import argparse
import json
import math
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch.optim.lr_scheduler import LambdaLR

import convergence_tasks as tasks
from zpp_train import Config, prepare

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "testing"))
import ranks  # noqa: E402

NODES = 2  # of one rank each
VARIANTS: dict[str, dict[str, Any]] = {
    "exact": {"weights": "exact", "gradients": "exact"},
    "node": {},
    "rot2": {"weights": "rot2", "gradients": "rot2"},
    "rot1": {"weights": "rot1", "gradients": "rot1"},
    "world": {"layout": "world"},
}
# The most bits per parameter on two nodes, and the largest mean change against exact.
TARGETS = {"node": (4.4, 0.001), "rot2": (2.4, 0.0025), "rot1": (1.35, 0.006)}


@dataclass(frozen=True)
class Study:
    """`batch` is a step's examples, over both nodes."""

    build: tasks.Builder
    steps: int
    batch: int
    evaluations: int = 1


STUDIES = {
    "gpt": Study(tasks.gpt, 600, 16, evaluations=6),
    "pretrained": Study(tasks.pretrained, 20, 4),
    "convolutional": Study(tasks.convolutional, 400, 16),
    "sparse-embeddings": Study(tasks.sparse_embeddings, 400, 512),
    "regression": Study(tasks.regression, 600, 256),
}
# For each variant and seed, the held-out loss by step.
Curves = dict[str, list[dict[int, float]]]


def train(study: Study, variant: str, seed: int) -> dict[str, Any]:
    """The recipe of `zpp train`: clipped AdamW, with a warm-up under a cosine."""
    torch.manual_seed(seed)
    task, rank, steps = study.build(), dist.get_rank(), study.steps
    parameters = sum(parameter.numel() for parameter in task.model.parameters())
    config = Config(
        precision=task.precision, accumulation_steps=1, max_grad_norm=1.0, **VARIANTS[variant]
    )
    adamw = torch.optim.AdamW(task.model.parameters(), task.lr, betas=(0.9, 0.95))
    model, optimizer = prepare(task.model, adamw, config)

    def rate(step: int) -> float:
        left = (1 + math.cos(math.pi * step / steps)) / 2
        return min(1, (step + 1) / (0.1 * steps)) * (task.last_rate + (1 - task.last_rate) * left)

    optimizer.tie_scheduler(LambdaLR(optimizer, rate))
    torch.manual_seed(seed * NODES + rank)  # for dropout
    batches, curve = task.training[: steps * study.batch].unflatten(0, (steps, study.batch)), {}
    for step, batch in enumerate(batches, 1):
        optimizer.backward(model.train()(batch[rank::NODES]))
        optimizer.step()
        if step % (steps // study.evaluations) == 0:
            with torch.no_grad():
                loss = model.eval()(task.held_out[rank::NODES]) / NODES
            dist.all_reduce(loss)
            curve[step] = float(loss)
    return {"curve": curve, "bits": 8 * optimizer.traffic.total_bytes / parameters}


def run_study(name: str, seeds: int, folder: Path) -> tuple[Curves, dict[str, float]]:
    """With the bits per parameter that each variant sends in a step."""
    study, bits = STUDIES[name], {}
    curves: Curves = {variant: [] for variant in VARIANTS}
    for seed in range(seeds):
        for variant in VARIANTS:
            if not (path := folder / f"{name}-{variant}-{seed}.json").exists():
                result = ranks.run(NODES, 1, train, study, variant, seed, patience=None)[0]
                path.with_suffix(".part").write_text(json.dumps(result))
                path.with_suffix(".part").replace(path)
            result = json.loads(path.read_text())
            curves[variant].append({int(step): loss for step, loss in result["curve"].items()})
            bits[variant] = result["bits"]
            print(
                f"{name}, {variant}, seed {seed}: {curves[variant][-1][study.steps]:.5g}",
                flush=True,
            )
    return curves, bits


def changes(curves: Curves, variant: str, step: int) -> list[float]:
    pairs = zip(curves[variant], curves["exact"], strict=True)
    return [own[step] / exact[step] - 1 for own, exact in pairs]


def report(name: str, curves: Curves, bits: dict[str, float]) -> None:
    study = STUDIES[name]
    print(f"\n{name}: bits; held-out loss; its change, mean ± deviation; each seed's")
    for variant, runs in curves.items():
        each = changes(curves, variant, study.steps)
        loss, change = statistics.mean(run[study.steps] for run in runs), statistics.mean(each)
        spread = f" ± {statistics.stdev(each):.2%}" if len(each) > 1 else ""
        most_bits, most_change = TARGETS.get(variant, (math.inf, math.inf))
        is_met = change <= most_change and bits[variant] <= most_bits
        seeds = ", ".join(f"{own:+.2%}" for own in each)
        figures = f"{bits[variant]:5.2f}  {loss:.5g}  {change:+.2%}{spread}  ({seeds})"
        print(f"  {variant:<7}{figures}{'' if is_met else '  misses its target'}")


def plot(path: Path, curves: Curves) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps = sorted(curves["exact"][0])[1:]
    for variant, runs in curves.items():
        means = [statistics.mean(run[step] for run in runs) for step in steps]
        (line,) = losses.plot(steps, means, label=variant, lw=1.2)
        percent = [[100 * change for change in changes(curves, variant, step)] for step in steps]
        gaps.plot(steps, list(map(statistics.mean, percent)), color=line.get_color())
        band = (list(map(end, percent)) for end in (min, max))
        gaps.fill_between(steps, *band, color=line.get_color(), alpha=0.15, lw=0)
    losses.set(xlabel="step", ylabel="nats per byte", title="Held-out loss on two nodes")
    gaps.set(xlabel="step", ylabel="%", title=f"Against exact: mean and range of {len(runs)} seeds")
    losses.legend()
    for axes in (losses, gaps):
        axes.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    add("--seeds", type=int, default=5)
    add("--folder", type=Path, default=ROOT / ".nox" / "convergence-runs")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    options.folder.mkdir(parents=True, exist_ok=True)
    results = {name: run_study(name, options.seeds, options.folder) for name in options.only}
    if "gpt" in results:
        plot(options.folder / "loss.svg", results["gpt"][0])
    print(f"\nResults and the plot are in {options.folder}; remove it after changing zpp.")
    for name, result in results.items():
        report(name, *result)


if __name__ == "__main__":
    main()
