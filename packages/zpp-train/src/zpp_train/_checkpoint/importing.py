"""From a checkpoint of DeepSpeed's ZeRO to one of zpp's. It is one process, with no model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from zpp_train._checkpoint import folder as folders
from zpp_train._checkpoint.format import (
    RANK_STATE,
    dtype_name,
    manifest_text,
    pack,
)
from zpp_train._checkpoint.imported import IMPORTED_FROM, OR, UNNAMED
from zpp_train._checkpoint.pickles import is_plain
from zpp_train._checkpoint.rank_files import rank_file, write_rank_file
from zpp_train._checkpoint.zero_checks import check_values
from zpp_train._checkpoint.zero_files import ModelFile, read_zero_files
from zpp_train._checkpoint.zero_partitions import Part, each_cut_evenly, parts_of_flat

_EXTRA_STATE = "_extra_state"
# DeepSpeed does not save the optimizer's class. Each key here is a setting or a state that only one
# class has.
_CLASSES = {
    "max_coeff": "Lamb",
    "exp_inf": "Adamax",
    "momentum_decay": "NAdam",
    "rho": "Adadelta",
    "lr_decay": "Adagrad",
    "centered": "RMSprop",
    "nesterov": "SGD",
}
_WEIGHTS_ONLY = "--weights-only imports the weights alone"


class Import:
    """The constructor reads and checks all files. `write` makes a zpp file for each saved rank.

    Attributes:
        left_out: the names of the script's own state that only its code could load.
        doubts: signs that the files are of several checkpoints, which may also be harmless.
    """

    def __init__(self, source: Path, *, weights_only: bool, include_frozen: bool) -> None:
        self._models, self._files = read_zero_files(source)
        self.doubts = check_values(self._models, self._files)
        self._model, self._weights_only = self._models[0], weights_only
        self.source = self._model.path.parent
        self._parameters: dict[str, Any] = {}
        self._index: dict[str, Any] = {}
        self._state: dict[str, Any] = {}
        self._views: list[dict[str, Tensor]] = [{} for _ in self._files]
        self._left_out: set[str] = set()
        for flat in range(len(self._model.flats)):
            self._add_trained(flat)
        self._add_others(include_frozen)
        self._optimizer = None if weights_only else self._described_optimizer()
        self._rank_states = [self._rank_state(model) for model in self._models]
        self.left_out = sorted(self._left_out)

    def write(self, output: Path) -> Path:
        """Write the checkpoint, and a file `latest` by which the DeepSpeed engine finds it."""
        folders.create(output)
        draft, files = folders.Draft.numbered(output, 1, folders.new_token()), []
        draft.begin()
        try:
            for rank, views in enumerate(self._views):
                tensors = views | {RANK_STATE: pack(self._rank_states[rank])}
                files.append(write_rank_file(draft.folder / rank_file(rank), tensors))
            draft.publish(manifest_text(self._manifest() | {"files": files}))
        finally:
            draft.discard()
        folders.write_file(output / "latest", draft.final.name.encode())
        return Path(draft.final)

    def _add(self, key: str, part: Part, values: Tensor) -> None:
        self._views[part.rank][key] = values[part.place]
        facts = self._index.setdefault(key, {"dtype": dtype_name(values.dtype), "pieces": []})
        facts["pieces"].append([part.start, part.stop, part.rank, 0])

    def _add_trained(self, flat: int) -> None:
        for name, shape in self._model.flats[flat].items():
            self._parameters[name] = _described(shape, self._files[0].groups[flat])
        for part in parts_of_flat(self._model, self._files, flat):
            file = self._files[part.rank]
            self._add(f"masters/{part.name}", part, masters := file.masters[flat])
            for key, value in () if self._weights_only else file.states[flat].items():
                state = self._state.setdefault(part.name, {})
                is_flat = isinstance(value, Tensor) and value.is_floating_point() and key != "step"
                if is_flat and value.dim() == 1 and len(value) >= len(masters):
                    self._add(f"state/{key}/{part.name}", part, value.detach())
                    state[key] = {"elements": True}
                elif isinstance(value, Tensor) and value.numel() == 1:
                    state[key] = {"tensor": value.tolist(), "dtype": dtype_name(value.dtype)}
                elif isinstance(value, int | float | str | None):
                    state[key] = {"value": value}
                else:
                    raise ValueError(
                        f"the optimizer's {key!r} in {file.path} is neither one number nor a float "
                        f"for each element, so it cannot be resharded; {_WEIGHTS_ONLY}"
                    )

    def _add_others(self, include_frozen: bool) -> None:
        """Add the frozen parameters, and the aliases of all tied ones."""
        model, is_stage_3 = self._model, self._files[0].is_stage_3
        firsts, buffers = _first_names(model, is_stage_3), _buffers(model)
        if is_stage_3:
            frozen = {
                name: (shape, [each.frozen[name][1] for each in self._models])
                for name, (shape, _) in model.frozen.items()
            }
        else:
            frozen = {
                firsts[name]: (
                    tensor.shape,
                    list(tensor.detach().flatten().chunk(len(self._files))),
                )
                for name, tensor in model.module.items()
                if name in firsts and name not in buffers and firsts[name] not in self._parameters
            }
        for name, (shape, shares) in frozen.items() if include_frozen else ():
            self._parameters[name] = _described(shape, None)
            for part in each_cut_evenly({name: shape}, len(self._files)):
                if len(shares[part.rank]) < part.stop - part.start:
                    raise ValueError(f"{self._models[part.rank].path} lacks a part of {name}")
                self._add(f"weights/{name}", part, shares[part.rank])
        for name, first in firsts.items():
            if name != first and first in self._parameters:
                self._parameters[first]["aliases"].append(name)

    def _described_optimizer(self) -> dict[str, Any]:
        file = self._files[0]
        if not is_plain(file.settings):
            raise ValueError(f"the groups in {file.path} hold objects with code; {_WEIGHTS_ONLY}")
        if any(group.get("bias_correction") is False for group in file.settings):
            raise ValueError(
                f"{file.path} is of an Adam without bias correction, which torch's always has; "
                f"{_WEIGHTS_ONLY}"
            )
        kind = _class_of(file.settings[0] | file.states[0])
        return {"class": kind, "loss_scaler": file.loss_scaler, "state": self._state}

    def _rank_state(self, model: ModelFile) -> dict[str, Any]:
        modules = {
            key.removesuffix(_EXTRA_STATE).removesuffix("."): value
            for key, value in model.module.items()
            if key.endswith(_EXTRA_STATE)
        }
        if not is_plain(modules):
            raise ValueError(f"only its own code could load a module's extra state in {model.path}")
        scheduler = self._plain({"lr_scheduler": model.scheduler}, "{}").get("lr_scheduler")
        settings = [] if self._weights_only else self._files[0].settings
        engine: dict[str, Any] = {
            **model.counters,
            "format": 1,
            "micro_steps": 0,  # DeepSpeed does not save them.
            "rates": [],
            "scheduler_class": None if scheduler is None else UNNAMED,
        }
        client_state = self._plain(model.client_state, "client_state[{!r}]")
        return {
            "buffers": {name: b.detach().clone() for name, b in _buffers(model).items()},
            "modules": modules,
            "param_groups": settings,
            "extra": {
                "engine": engine,
                "client_state": client_state,
                "lr_scheduler": scheduler or {},
            },
        }

    def _plain(self, values: Mapping[str, Any], label: str) -> dict[str, Any]:
        kept = {key: value for key, value in values.items() if is_plain((key, value))}
        self._left_out |= {label.format(key) for key in values if key not in kept}
        return kept

    def _manifest(self) -> dict[str, Any]:
        counters = self._model.counters
        views = (view for own in self._views for view in own.items())
        masters = (view for key, view in views if key.startswith("masters/"))
        return {
            "applied_steps": counters["global_steps"] - counters["skipped_steps"],
            "job": {IMPORTED_FROM: f"DeepSpeed {self._model.version}", "ranks": len(self._files)},
            "parameters": self._parameters,
            "optimizer": self._optimizer,
            "extra": sorted(self._rank_states[0]["extra"]),
            "hugging_face": {},
            "diverged": not all(master.amax() < torch.inf for master in masters),
            "tensors": self._index,
        }


def _described(shape: Size, group: int | None) -> dict[str, Any]:
    return {"shape": list(shape), "aliases": [], "group": group}


def _place(tensor: Tensor) -> object:
    """A key that tied tensors share. Empty tensors all have one address, so they go by identity."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)


def _tensors(model: ModelFile) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in model.module.items()
        if isinstance(value, Tensor) and not name.endswith(_EXTRA_STATE)
    }


def _buffers(model: ModelFile) -> dict[str, Tensor]:
    """The buffers under all their names, of which DeepSpeed may list only one."""
    tensors = _tensors(model)
    places = {_place(tensor) for name, tensor in tensors.items() if name in model.buffer_names}
    return {name: tensor for name, tensor in tensors.items() if _place(tensor) in places}


def _first_names(model: ModelFile, is_stage_3: bool) -> dict[str, str]:
    """For each name in the state dict, the first name of its tensor.

    Below stage 3 DeepSpeed finds ties by address, and so takes all empty parameters for one.
    """
    seen: dict[object, str] = {}
    firsts = {}
    for name, tensor in _tensors(model).items():
        first = model.ties.get(name, name) if is_stage_3 or tensor.numel() else name
        firsts[name] = seen.setdefault(_place(tensor), first)
    return firsts


def _class_of(known: Mapping[str, Any]) -> str:
    """Guess the optimizer's class from a group's settings and a parameter's state."""
    if found := next((name for key, name in _CLASSES.items() if key in known), None):
        return found
    if (is_decoupled := known.get("decoupled_weight_decay")) is not None:
        if "amsgrad" not in known:
            return "RAdam"
        return OR.join(("AdamW", "Adam") if is_decoupled else ("Adam",))
    is_adam = {"exp_avg", "exp_avg_sq"} <= known.keys() or "bias_correction" in known
    return OR.join(("AdamW", "Adam")) if is_adam else UNNAMED
