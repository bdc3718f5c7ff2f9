"""Held-out loss and bytes of local steps, against synchronous steps and torchft's DiLoCo.

Each run's result is a file in --folder, so the same command goes on where it was stopped. The runs
have a network namespace of their own, with only a loopback.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

import convergence_tasks as tasks
from local_steps_runs import Study, Variant, train
from zpp_train._cli.train.hugging_face import download

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "testing"))
import ranks  # noqa: E402


def both_ways(format: str) -> dict[str, str]:
    return {"weights": format, "gradients": format}


LOCAL = {"local_steps": 32}
VARIANTS = {
    "AdamW": Variant("AdamW", both_ways("exact")),
    "Muon": Variant("Muon", both_ways("exact")),
    "AdamW, 32 local steps": Variant("AdamW", LOCAL),
    "Muon, 32 local steps": Variant("Muon", LOCAL),
    "AdamW, 32 local steps, 4 nodes": Variant("AdamW", LOCAL, nodes=4),
    "Muon, 32 local steps, 4 nodes": Variant("Muon", LOCAL, nodes=4),
    "torchft, outer 0.8 and 0.6": Variant("AdamW", LOCAL, torchft=(0.8, 0.6)),
    "Muon, 128 local steps": Variant("Muon", {"local_steps": 128}),
    "Muon, 64 local steps, rot1": Variant("Muon", {"local_steps": 64} | both_ways("rot1")),
    "torchft, outer 0.7 and 0.9": Variant("AdamW", LOCAL, torchft=(0.7, 0.9)),
    "AdamW, world": Variant("AdamW", {"layout": "world", "stage": 3}),
    "AdamW, node": Variant("AdamW"),
    "Muon, node": Variant("Muon"),
    "AdamW, rot2": Variant("AdamW", both_ways("rot2")),
    "AdamW, rot1": Variant("AdamW", both_ways("rot1")),
}
FINE_TUNING = ["AdamW", "AdamW, 32 local steps"]
# Each with the variants that it runs.
STUDIES = {
    "small": (Study(functools.partial(tasks.gpt, 64), 1280, 16, 12e-3), list(VARIANTS)),
    "large": (Study(tasks.gpt, 1280, 16, 6e-3), list(VARIANTS)[:8]),
    "whole": (
        Study(functools.partial(tasks.small_pretrained, lora=False), 256, 4, 2e-5),
        FINE_TUNING,
    ),
    "lora": (
        Study(functools.partial(tasks.small_pretrained, lora=True), 256, 4, 4e-4),
        FINE_TUNING,
    ),
}
# These are side figures, or have all their seeds on the other model.
ONE_SEED = {
    "small": list(VARIANTS)[8:],
    "large": ("torchft, outer 0.8 and 0.6", "Muon, 128 local steps"),
}
# For each variant, each seed's loss and bits.
Results = dict[str, list[dict[str, float]]]


def run(folder: Path, study: str, name: str, lr: float, seed: int) -> dict[str, float]:
    if not (path := folder / f"{study}, {name}, lr {lr:g}, seed {seed}.json").exists():
        variant, recipe = VARIANTS[name], STUDIES[study][0]
        result = ranks.run(
            variant.nodes, 1, train, recipe, variant, lr, seed, backend="gloo", patience=None
        )[0]
        path.with_suffix(".part").write_text(json.dumps(result))
        path.with_suffix(".part").replace(path)
        print(f"{path.stem}: {result['loss']:.4f} at {result['bits']:.3g} bits", flush=True)
    return dict(json.loads(path.read_text()))


@functools.cache
def best_rate(folder: Path, study: str, optimizer: str) -> float:
    """Of synchronous exact steps on the first seed: half of it and twice it are both worse."""
    lr, best = 0.0, STUDIES[study][0].lr
    while best != lr:
        lr = best
        rates = lr, lr / 2, lr * 2
        best = min(rates, key=lambda rate: run(folder, study, optimizer, rate, 0)["loss"])
    return lr


def run_study(folder: Path, study: str, seeds: int) -> Results:
    """Every variant takes the rate that is best for its synchronous baseline."""
    results: Results = defaultdict(list)
    for seed in range(seeds):
        for name in STUDIES[study][1]:
            if seed == 0 or name not in ONE_SEED.get(study, ()):
                lr = best_rate(folder, study, VARIANTS[name].optimizer)
                results[name].append(run(folder, study, name, lr, seed) | {"lr": lr})
    return results


def mean(results: Results, name: str, key: str) -> float:
    return statistics.mean(each[key] for each in results[name])


def changes(results: Results, name: str, baseline: str) -> list[float]:
    pairs = zip(results[name], results[baseline], strict=False)
    return [own["loss"] / theirs["loss"] - 1 for own, theirs in pairs]


def report(study: str, results: Results) -> None:
    baselines = [name for name in ("AdamW", "Muon") if name in results]
    print(f"\n{study}: rate; bits; loss; mean ± deviation against {' and '.join(baselines)}")
    for name, runs in results.items():
        line = f"  {name:<32}{runs[0]['lr']:<8g}{mean(results, name, 'bits'):7.3f}"
        line += f"  {mean(results, name, 'loss'):.4f}"
        for baseline in baselines:
            each = changes(results, name, baseline)
            spread = f" ± {statistics.stdev(each):.1%}" if len(each) > 1 else ""
            line += f"  {statistics.mean(each):+.1%}{spread}"
        print(line)


def plot(path: Path, results: Results) -> None:
    """The variants on two nodes."""
    figure = Figure((9, 4.6), layout="constrained")
    axes, colors = figure.subplots(), {"AdamW": "C0", "Muon": "C1", "torchft": "C7"}
    for name in (name for name in results if VARIANTS[name].nodes == 2):
        kind, _, mode = name.partition(", ")
        percent = [100 * change for change in changes(results, name, "AdamW")]
        point = mean(results, name, "bits"), statistics.mean(percent)
        spread = [[point[1] - min(percent)], [max(percent) - point[1]]]
        label = None if kind in axes.get_legend_handles_labels()[1] else kind
        axes.errorbar(*point, spread, fmt="o", color=colors[kind], label=label, lw=1)
        axes.annotate(
            mode or "exact", point, (0, 7), textcoords="offset points", size=8, ha="center"
        )
    axes.set(xscale="log", xlabel="bits per parameter that leave a node in a step")
    axes.set(ylabel="held-out loss against synchronous AdamW, %", xmargin=0.1, ymargin=0.1)
    axes.set_title("A small GPT on two nodes, at equal tokens; a bar is the range of the seeds")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    add("--seeds", type=int, default=3)
    add("--folder", type=Path, default=ROOT / ".nox" / "local-runs")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not os.environ.get("ZPP_OWN_NETWORK"):
        if {"whole", "lora"} & set(options.only):
            download(tasks.SMALL_PRETRAINED)
        alone = "unshare", "--map-root-user", "--net", sys.executable, *sys.argv
        return subprocess.call(
            alone,
            env=os.environ | {"ZPP_OWN_NETWORK": "1", "HF_HUB_OFFLINE": "1", "RUST_LOG": "error"},
        )
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    options.folder.mkdir(parents=True, exist_ok=True)
    results = {name: run_study(options.folder, name, options.seeds) for name in options.only}
    if "small" in results:
        plot(options.folder / "loss-and-bytes.svg", results["small"])
    print(f"\nResults and the plot are in {options.folder}; remove it after changing zpp.")
    for name, result in results.items():
        report(name, result)
    return 0


if __name__ == "__main__":
    sys.exit(main())
