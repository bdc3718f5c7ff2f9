"""What a saved state says about its optimizer, and whether another one can load it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from zpp_optim._combined import name_of
from zpp_optim._scalers import LossScaler

FORMAT = 1
# The fields that a saved layout must share with the optimizer's, each with its error's advice.
_LAYOUT = {
    "optimizer": "wrap the class that was saved",
    "group_sizes": "build the same parameter groups, and add any later ones before loading",
    "shapes": "build the model that was saved",
    "ranks": "load on as many ranks as saved it",
    "rank": "give each rank the state that it saved",
    "ranges": "train the same parameters, with the same stage, dtypes and bucket_elements",
}
_KEYS = ("state", "param_groups", "masters", "loss_scaler", "applied_steps", "layout")


def describe_layout(
    optimizer: Optimizer,
    shapes: Sequence[torch.Size],
    group: dist.ProcessGroup | None,
    ranges: list[list[list[int]]] | None,
) -> dict[str, Any]:
    return {
        "optimizer": name_of(optimizer),
        "group_sizes": [len(each["params"]) for each in optimizer.param_groups],
        "shapes": list(map(list, shapes)),
        "ranks": 1 if group is None else group.size(),
        "rank": 0 if group is None else group.rank(),
        "ranges": ranges,
    }


def check_saved(
    saved: object, layout: Mapping[str, Any], masters: Sequence[Tensor], scaler: LossScaler
) -> None:
    if not isinstance(saved, Mapping) or "zpp_format" not in saved:
        raise ValueError("this is not the state_dict() of a MixedPrecisionOptimizer")
    if saved["zpp_format"] != FORMAT:
        raise ValueError(
            f"this state has format {saved['zpp_format']!r}, and this zpp-optim reads format "
            f"{FORMAT}; upgrade it"
        )
    if missing := [key for key in _KEYS if key not in saved]:
        raise ValueError(f"this state is incomplete: it lacks {', '.join(missing)}")
    for key, fix in _LAYOUT.items():
        if (theirs := saved["layout"].get(key)) != layout[key]:
            raise ValueError(f"{_difference(key, theirs, layout[key])}; {fix}")
    shapes = [getattr(master, "shape", None) for master in saved["masters"]]
    if shapes != [master.shape for master in masters]:
        raise ValueError(f"the saved masters have other shapes; {_LAYOUT['ranges']}")
    if [len(group["params"]) for group in saved["param_groups"]] != layout["group_sizes"]:
        raise ValueError("this state is damaged: its param_groups do not match its layout")
    copy.copy(scaler).load_state_dict(saved["loss_scaler"])


def _difference(name: str, theirs: Any, ours: Any) -> str:
    if isinstance(theirs, list) and name != "group_sizes":
        for at, (saved, own) in enumerate(zip(theirs, ours, strict=False)):
            if saved != own:
                return f"{name}[{at}] is {saved!r} in the saved state but {own!r} here"
    return f"{name} is {theirs!r} in the saved state but {ours!r} here"
