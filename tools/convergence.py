"""Held-out loss of each wire format against exact training, through the real distributed code.

Each run's result is a file in --folder, so the same command goes on where it was stopped.
"""

import argparse
import dataclasses
import hashlib
import json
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

from zpp_core import Topology
from zpp_train import Config, prepare
from zpp_train._cli.main import parse
from zpp_train._cli.train.command import _rate, evaluate
from zpp_train._cli.train.hugging_face import download, fine_tuning
from zpp_train._cli.train.task import demo
from zpp_train._cli.train.text import read_text

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "testing"))
import ranks  # noqa: E402

MODEL = "distilbert/distilgpt2"
VARIANTS: dict[str, dict[str, Any]] = {
    "exact": {"weights": "exact", "gradients": "exact"},
    "world": {"layout": "world"},
    "node": {},
    "rot2": {"weights": "rot2", "gradients": "rot2"},
    "rot1": {"weights": "rot1", "gradients": "rot1"},
}
# Of the mean change against exact. rot1 has none.
LIMITS = {"world": 0.003, "node": 0.003, "rot2": 0.005}


@dataclass(frozen=True)
class Study:
    """Each node is one rank. `windows` are a step's, over all of them."""

    nodes: int
    variants: tuple[str, ...]
    model: str | None = None
    windows: int = 16
    evaluations: int = 6


STUDIES = {
    "two-nodes": Study(2, tuple(VARIANTS)),
    "four-nodes": Study(4, ("exact", "node", "rot2")),
    "distilgpt2": Study(2, ("exact", "node", "rot2"), MODEL, windows=4, evaluations=2),
}
# For each variant and seed, the held-out loss by step.
Curves = dict[str, list[dict[int, float]]]


def train(study: Study, variant: str, seed: int, steps: int, text: Path | None) -> dict[int, float]:
    """The recipe of `zpp train`, with evaluations on the way."""
    argv = ["train", *([str(text)] if text else []), f"--seed={seed}"]
    arguments = parse([*argv, f"--model={study.model}"] if study.model else argv)
    task, topology = (fine_tuning if study.model else demo)(arguments), Topology.from_env()
    precision = "fp32" if study.model else "bf16"
    config = Config(
        precision=precision, accumulation_steps=1, max_grad_norm=1.0, **VARIANTS[variant]
    )
    adamw = torch.optim.AdamW(task.model.parameters(), arguments.lr, betas=(0.9, 0.95))
    _, optimizer = prepare(task.model, adamw, config, pretrained=task.pretrained)
    optimizer.tie_scheduler(LambdaLR(optimizer, lambda step: _rate(step, steps)))
    torch.manual_seed(seed * study.nodes + dist.get_rank())  # for dropout
    marks = {steps * (at + 1) // study.evaluations for at in range(study.evaluations)}
    curve = {}
    for step in range(steps + 1):
        if step:
            task.model.train()
            batch = task.corpus.sample(study.windows)[topology.rank :: study.nodes]
            optimizer.backward(task.loss(batch))
            optimizer.step()
        if step in marks or not step:
            curve[step] = evaluate(task, optimizer, study.windows, topology, torch.device("cpu"))
    return curve


def run_study(name: str, options: argparse.Namespace) -> Curves:
    study, text = STUDIES[name], options.text
    seeds, steps = (1, options.model_steps) if study.model else (options.seeds, options.steps)
    if study.model:
        download(study.model)
    recipe = repr((dataclasses.replace(study, variants=()), steps)).encode()
    digest = hashlib.sha256(recipe + read_text(text)).hexdigest()[:10]
    curves: Curves = {variant: [] for variant in study.variants}
    for seed in range(seeds):
        for variant in study.variants:
            path = options.folder / f"{name}-{variant}-{seed}-{digest}.json"
            if not path.exists():
                curve = ranks.run(
                    study.nodes, 1, train, study, variant, seed, steps, text, patience=None
                )[0]
                path.with_suffix(".part").write_text(json.dumps(curve))
                path.with_suffix(".part").replace(path)
            curve = {int(step): loss for step, loss in json.loads(path.read_text()).items()}
            curves[variant].append(curve)
            print(f"{name}, {variant}, seed {seed}: {curve[0]:.4f} to {curve[steps]:.4f}")
    return curves


def changes(curves: Curves, variant: str, step: int) -> list[float]:
    pairs = zip(curves[variant], curves["exact"], strict=True)
    return [own[step] / exact[step] - 1 for own, exact in pairs]


def report(name: str, curves: Curves) -> bool:
    """Says whether all variants are within their limits."""
    last, holds = max(curves["exact"][0]), True
    print(f"\n{name}: held-out loss after {last} steps; its change, mean ± deviation; each seed's")
    for variant, runs in curves.items():
        each, loss = changes(curves, variant, last), statistics.mean(run[last] for run in runs)
        spread = f" ± {statistics.stdev(each):.2%}" if len(each) > 1 else ""
        is_within = statistics.mean(each) <= LIMITS.get(variant, float("inf"))
        holds &= is_within
        seeds = ", ".join(f"{change:+.2%}" for change in each)
        figures = f"{loss:.4f}  {statistics.mean(each):+.2%}{spread}  ({seeds})"
        print(f"  {variant:<7}{figures}{'' if is_within else '  beyond its limit'}")
    return holds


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, nargs="?", help="(default: Python's language reference)")
    add("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    add("--seeds", type=int, default=3)
    add("--steps", type=int, default=600, help="of the small GPT")
    add("--model-steps", type=int, default=30, help="of distilgpt2")
    add("--folder", type=Path, default=ROOT / ".nox" / "convergence-runs")
    options = parser.parse_args()
    if min(options.seeds, options.steps, options.model_steps) < 1:
        parser.error("--seeds, --steps and --model-steps must be at least 1")
    try:
        read_text(options.text)
    except ValueError as error:
        parser.error(str(error))
    options.folder.mkdir(parents=True, exist_ok=True)
    results = {name: run_study(name, options) for name in options.only}
    if "two-nodes" in results:
        plot(options.folder / "loss.svg", results["two-nodes"])
    print(f"\nResults and the plot are in {options.folder}; remove it after changing zpp.")
    verdicts = [report(name, curves) for name, curves in results.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
