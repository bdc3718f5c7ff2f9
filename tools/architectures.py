"""Tiny models of Hugging Face's architectures on 2×2 ranks, against one process.

Name some architectures, or none for all. It exits with 1 if a check fails.
"""

import argparse
import math
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import Tensor

import zpp_train
from architecture_models import ARCHITECTURES, batch, build, with_values
from zpp_train._checkpoint.export import export
from zpp_train._checkpoint.format import Checkpoint, newest_in

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
import ranks

NODES, RANKS_PER_NODE = 2, 2
RANKS = range(NODES * RANKS_PER_NODE)
# The batch of each step. In bf16 the first comes back, to show that its loss has fallen.
EXACT_STEPS, BF16_STEPS = (0, 1, 2), (0, 1, 0, 0)
EXACT = {"precision": "fp32", "weights": "exact", "gradients": "exact"}
# A loss's error is relative, and a tensor's is a share of the distance that training moved it.
LOSS_ERROR, WEIGHT_ERROR, BF16_LOSS_ERROR = 1e-5, 1e-4, 1e-3
COLUMNS = ("fp32, stage 3", "fp32, stage 2", "bf16", "saved")
State = dict[str, Tensor]


def quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")


def sgd(model: Any) -> torch.optim.Optimizer:
    """Adam would hide a gradient that is wrong by a factor."""
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01)


def train(name: str, settings: dict[str, Any], output: Path, source: Path | None) -> Any:
    """On each rank. Returns its losses, and on rank 0 the weights."""
    quiet()
    is_exact = settings.get("precision") == "fp32"
    dtype = torch.float32 if is_exact else torch.bfloat16
    with torch.device("meta" if source else "cpu"):
        model = (build if source else with_values)(name, dtype)
    inner = sgd(model) if is_exact else torch.optim.AdamW(model.parameters(), 2e-3)
    config = zpp_train.Config(accumulation_steps=1, **settings)
    model, optimizer = zpp_train.prepare(model, inner, config, pretrained=source)
    losses = []
    for step in EXACT_STEPS if is_exact else BF16_STEPS:
        optimizer.backward(loss := model(**batch(name, step, dist.get_rank(), dtype)).loss)
        optimizer.step()
        losses.append(loss.item())
    zpp_train.save(output / "checkpoints", model, optimizer, weights_only=True)
    state = zpp_train.full_state_dict(model, optimizer)
    if dist.get_rank() == 0:
        model.save_pretrained(output / "saved", state_dict=dict(state))
    return losses, state


class Study:
    """One architecture. Each check returns its cell of the table, or raises."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self._outputs: dict[Path, State] = {}
        self._plain = model = with_values(name)
        model.save_pretrained(folder / "start")
        self._start = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        optimizer, losses = sgd(model), []
        for step in EXACT_STEPS:
            each = torch.stack([model(**batch(name, step, r, torch.float32)).loss for r in RANKS])
            each.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(each.detach())
        self._losses = torch.stack(losses, 1)
        self._end = {key: tensor.clone() for key, tensor in model.state_dict().items()}

    def checks(self) -> tuple[Callable[[], str], ...]:
        """In the order of `COLUMNS`. Stage 3 starts on the meta device, and reads the files."""
        files = self._folder / "start"
        return lambda: self._exact(3, files), lambda: self._exact(2, None), self._bf16, self._saved

    def _run(self, settings: dict[str, Any], source: Path | None = None) -> tuple[Tensor, State]:
        output = Path(tempfile.mkdtemp(dir=self._folder))
        arguments = self._name, settings, output, source
        results = ranks.run(NODES, RANKS_PER_NODE, train, *arguments, backend="gloo")
        self._outputs[output] = state = results[0][1]
        return torch.tensor([losses for losses, _ in results]), state

    def _exact(self, stage: int, source: Path | None) -> str:
        losses, state = self._run(EXACT | {"stage": stage}, source)
        loss_error = (losses / self._losses - 1).abs().max()
        assert loss_error <= LOSS_ERROR, f"the losses are {losses}, and not {self._losses}"
        assert state.keys() == self._end.keys(), state.keys() ^ self._end.keys()
        errors = {key: self._error(key, tensor) for key, tensor in state.items()}
        wrong = {key: error for key, error in errors.items() if not error <= WEIGHT_ERROR}
        assert not wrong, f"these weights differ: {wrong}"
        return f"{loss_error:.0e}, {max(errors.values()):.0e}"

    def _error(self, key: str, tensor: Tensor) -> float:
        start, end = self._start[key].double(), self._end[key].double()
        # A weight that has hardly moved is still rounded in each step.
        floor = 1e-3 * start.norm() + 1e-9 * math.sqrt(start.numel())
        return float((tensor - end).norm() / ((end - start).norm() + floor))

    def _bf16(self) -> str:
        losses, _ = self._run({})
        plain = with_values(self._name, torch.bfloat16).bfloat16()
        batches = (batch(self._name, 0, rank, torch.bfloat16) for rank in RANKS)
        first = torch.tensor([plain(**inputs).loss.item() for inputs in batches])
        error = (losses[:, 0] / first - 1).abs().max()
        assert error <= BF16_LOSS_ERROR, f"the first losses are {losses[:, 0]}, and not {first}"
        assert (losses[:, -1] < losses[:, 0]).all(), f"a loss has not fallen: {losses}"
        mark = "*" if ARCHITECTURES[self._name].in_bf16 else ""
        return f"{error:.0e}, {losses[:, 0].mean():.2f} to {losses[:, -1].mean():.2f}{mark}"

    def _saved(self) -> str:
        """Both ways out of each run give the plain model's file, bit for bit."""
        assert self._outputs, "no run has ended"
        for output, state in self._outputs.items():
            self._plain.load_state_dict(state)
            self._plain.save_pretrained(output / "plain")
            saved = Checkpoint(newest_in(output / "checkpoints"))
            export(saved, output / "exported", torch.float32)
            expected = load_file(output / "plain" / "model.safetensors")
            for way in ("saved", "exported"):
                found = load_file(output / way / "model.safetensors")
                assert found.keys() == expected.keys(), (way, found.keys() ^ expected.keys())
                torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)
        return f"{len(expected)} ({len(expected.keys() - self._end.keys())} renamed)"


def row(*cells: str) -> None:
    widths = (20, 18, 13, 13, 22, 16)
    print("|", *(f"{cell:<{w}} |" for cell, w in zip(cells, widths, strict=True)), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    names = parser.parse_args().names or list(ARCHITECTURES)
    if unknown := [name for name in names if name not in ARCHITECTURES]:
        parser.error(f"there is no {unknown[0]}; the architectures are {', '.join(ARCHITECTURES)}")
    quiet()
    torch.set_num_threads(1)
    ranks.take_turns()
    print("fp32: the largest error of a loss, and of a tensor's update. bf16: the first loss's")
    print("error against model.bfloat16(), and its fall. saved: the tensors in the file.\n")
    row("architecture", "family", *COLUMNS)
    row(*["---"] * 6)
    failures: list[tuple[str, str]] = []
    with ranks.reused():
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                cells = []
                for column, check in zip(COLUMNS, Study(name, Path(folder)).checks(), strict=True):
                    try:
                        cells.append(check())
                    except Exception:
                        cells.append("FAILED")
                        failures.append((name, f"{column}:\n{traceback.format_exc()}"))
            row(name, ARCHITECTURES[name].family, *cells)
    for name in names:
        if settings := ARCHITECTURES[name].in_bf16:
            print(f"\n* In bf16, {name} needs {settings}")
    for name, text in failures:
        print(f"\n{name}, {text}", file=sys.stderr)
    print(f"\n{len(set(names) - dict(failures).keys())} of {len(set(names))} architectures pass")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
