"""Whether the values in DeepSpeed's files are those of one checkpoint, which no file says."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from zpp_train._checkpoint.zero_files import ModelFile, OptimizerFile
from zpp_train._checkpoint.zero_partitions import Part, parts_of_flat

_SAMPLES = 4


def check_values(models: Sequence[ModelFile], files: Sequence[OptimizerFile]) -> list[str]:
    """Raise if the files contradict each other. Returns doubts that may be harmless."""
    masters: list[list[tuple[Part, Tensor]]] = [[] for _ in files]
    for flat in range(len(models[0].flats)):
        for part in parts_of_flat(models[0], files, flat):
            masters[part.rank].append((part, files[part.rank].masters[flat][part.place]))
    if not files[0].is_stage_3:
        for file, own in zip(files, masters, strict=True):
            _check_weights(models[0], file, own)
        return []
    _check_distinct({f.path: [v for _, v in own] for f, own in zip(files, masters, strict=True)})
    _check_distinct({m.path: [share for _, share in m.frozen.values()] for m in models})
    return _compare_steps(models[0], files[0])


def _check_weights(
    model: ModelFile, file: OptimizerFile, masters: Sequence[tuple[Part, Tensor]]
) -> None:
    """Raise if most weights in the model's file are not the rounded masters.

    Below stage 3 they match, except for those that a script has edited.
    """
    elements: Counter[bool] = Counter()
    for part, values in masters:
        weights = model.module.get(part.name)
        if isinstance(weights, Tensor) and weights.numel() >= part.stop:
            rounded, limits = weights.detach().flatten(), torch.finfo(weights.dtype)
            pair = rounded[part.start : part.stop], values.to(weights.dtype)
            elements[torch.allclose(*pair, limits.eps, limits.tiny, equal_nan=True)] += len(values)
    if elements[False] > elements[True]:
        raise ValueError(
            f"the weights in {model.path} are not the masters in {file.path.name}, so they are "
            f"from different checkpoints or ranks, or the script changed most weights between its "
            f"last step and the save"
        )


def _check_distinct(shares: dict[Path, list[Tensor]]) -> None:
    """Raise if two ranks have equal shards, unless those are constant, as in a new norm layer."""
    seen: dict[object, Path] = {}
    for path, own in shares.items():
        first = seen.setdefault(tuple(tuple(each[:_SAMPLES].tolist()) for each in own), path)
        is_equal = first != path and all(map(torch.equal, own, shares[first]))
        if is_equal and any((each != each[:1]).any() for each in own):
            raise ValueError(
                f"{path} has the same weights as {first.name}, so one is a copy of the other; "
                f"fetch each rank's own file"
            )


def _compare_steps(model: ModelFile, file: OptimizerFile) -> list[str]:
    """Compare the optimizer's step count with the engine's.

    It may be lower after a reset, or one higher if a dummy step created the optimizer's state.
    """
    applied = model.counters["global_steps"] - model.counters["skipped_steps"]
    steps = max((int(state["step"]) for state in file.states if "step" in state), default=applied)
    counts = f"{model.path} counts {applied} steps and {file.path.name} counts {steps}"
    if steps > applied + 1:
        raise ValueError(f"{counts}, so they are from different checkpoints")
    doubt = f"{counts}; unless the optimizer was reset, they are from different checkpoints"
    return [doubt] if steps < applied else []
