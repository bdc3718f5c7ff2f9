"""The plot that `zpp train` draws of its log."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_PANELS = {
    "norm": "gradient norm",
    "tokens_per_second": "tokens a second",
    "bytes": "bytes that left the node",
    "wait_seconds": "seconds waited for the link",
}
_MOST_MEANS = 50


def draw(rows: Sequence[Mapping[str, Any]], token_name: str, path: Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure((11, 7))
    figure.subplots_adjust(0.07, 0.07, 0.98, 0.95, wspace=0.15, hspace=0.45)
    names = list(_PANELS)
    panels = figure.subplot_mosaic([["loss"] * 2, ["loss"] * 2, names[:2], names[2:]])
    for name, title in ({"loss": f"loss, in nats per {token_name}"} | _PANELS).items():
        axes, points = panels[name], _points(rows, name)
        parts = np.array_split(points, _MOST_MEANS)
        means = np.reshape([part.mean(axis=0) for part in parts if len(part)], (-1, 2))
        axes.plot(*points.T, color="C0", alpha=0.25, linewidth=0.7)
        axes.plot(*means.T, color="C0", label="training")
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set(ylim=(None if name == "loss" else 0, None))
        axes.grid(alpha=0.3)
    panels["loss"].plot(*_points(rows, "held_out_loss").T, "o-", color="C1", label="held out")
    panels["loss"].legend(loc="upper right")
    figure.supxlabel("step", fontsize="medium")
    figure.savefig(path)


def _points(rows: Sequence[Mapping[str, Any]], name: str) -> Any:
    found = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
    return np.reshape(found, (-1, 2))
