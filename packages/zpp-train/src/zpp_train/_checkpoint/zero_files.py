"""The files of a checkpoint that DeepSpeed saved with ZeRO, and what zpp needs of each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Size, Tensor

from zpp_train._checkpoint.pickles import read_pickle, saved_name

_MODEL, _OPTIMIZER = "mp_rank_00_model_states.pt", "mp_rank_00_optim_states.pt"
_PARALLEL = re.compile(r"(.*mp_rank_(?!00_)\d+_|layer_\d+|expp_rank_\d+).*_states\.pt")
_RANK = re.compile(r"zero_pp_rank_(\d+)_")
# The parts of the config that all ranks share. Others may hold a rank's own values.
_SECTIONS = ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler", "gradient_clipping")
# Any other key of a model's file is the script's `client_state`.
_OWN_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params
    frozen_param_fragments lr_scheduler data_sampler random_ltd sparse_tensor_module_names
    skipped_steps global_steps global_samples dp_world_size mp_world_size ds_config ds_version
    checkpoint_parallel_dimensions universal_checkpoint_info"""


class ModelFile:
    """A model file. Rank 0 saves one, or in stage 3 each rank, with empty parameters in `module`.

    Attributes:
        flats: for each of the optimizer's flat tensors, the shapes of its parameters in order.
        ties: for each further name of a tied parameter, the first.
        frozen: in stage 3, the shape of each frozen parameter, and this rank's part of it.
    """

    def __init__(self, path: Path) -> None:
        self.path, saved = path, _read_own(path)
        with _understanding(path):
            self.module = {_bare(name): value for name, value in saved["module"].items()}
            self.buffer_names = set(map(_bare, saved["buffer_names"]))
            if saved["param_shapes"] is None:
                raise ValueError(
                    f"{path} was saved without ZeRO or without an optimizer; load its 'module' "
                    f"into the model before initialize()"
                )
            self.flats = [
                {_bare(name): Size(shape) for name, shape in shapes.items()}
                for shapes in saved["param_shapes"]
            ]
            self.ties = {_bare(a): _bare(b) for a, b in (saved.get("shared_params") or {}).items()}
            self.frozen: dict[str, tuple[Size, Tensor]] = {
                _bare(name): (Size(shape), saved["frozen_param_fragments"][name].detach().flatten())
                for name, shape in (saved.get("frozen_param_shapes") or {}).items()
            }
            counters = ("global_steps", "skipped_steps", "global_samples")
            self.counters = {name: int(saved[name]) for name in counters}
            self.scheduler, self.version = saved["lr_scheduler"], str(saved["ds_version"])
            self.config = _shared_config(saved)
            self.client_state = {k: v for k, v in saved.items() if k not in _OWN_KEYS.split()}


class OptimizerFile:
    """One rank's part of each flat tensor. Stage 3 cuts a large group into several such tensors.

    Attributes:
        masters, states, groups: for each flat tensor, its values, its state and its group's number.
        settings: the options of each parameter group.
        gaps: for each flat tensor, the unused elements after each parameter, if there are any.
    """

    def __init__(self, path: Path) -> None:
        self.path, whole = path, _read_own(path)
        with _understanding(path):
            saved, self.config = whole["optimizer_state_dict"], _shared_config(whole)
            self.is_stage_3 = "fp32_flat_groups" in saved
            counts = saved["partition_count"]
            self.ranks, *others = map(int, set(counts) if isinstance(counts, list) else [counts])
            if others or saved.get("ds_zero_partition_groups"):
                raise ValueError(f"{path} was saved with expert parallelism, which zpp lacks")
            masters, inner = (
                (saved["fp32_flat_groups"], saved["optimizer_state_dict"])
                if self.is_stage_3
                else (saved["single_partition_of_fp32_groups"], saved["base_optimizer_state"])
            )
            self.masters: list[Tensor] = [master.detach().flatten() for master in masters]
            self.gaps: list[list[int]] | None = saved.get("param_alignment_paddings")
            # With `elastic_checkpoint`, DeepSpeed saves a list of states and no settings.
            if isinstance(inner, list):
                step = saved.get("base_optimizer_state_step")
                own = {} if step is None else {"step": step}
                groups = [{"params": [at], **own} for at in range(len(inner))]
                inner = {"state": dict(enumerate(inner)), "param_groups": groups}
            self._read_optimizer(inner["state"], inner["param_groups"])
            scaler = getattr(saved.get("loss_scaler"), "attributes", None) or {}
            self.loss_scaler = _scaler_state(scaler) if "cur_hysteresis" in scaler else {}

    def _read_optimizer(self, state: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
        self.settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        self.groups = [number for number, group in enumerate(groups) for _ in group["params"]]
        self.states: list[dict[str, Any]] = [
            # Apex counts steps for a whole group.
            ({"step": group["step"]} if "step" in group else {}) | state[at] if at in state else {}
            for group in groups
            for at in group["params"]
        ]

    def summary(self) -> object:
        """What is equal on all ranks of one checkpoint."""
        steps = [float(state.get("step", 0)) for state in self.states]
        return self.ranks, self.groups, steps, self.loss_scaler, list(map(sorted, self.states))


def read_zero_files(folder: Path) -> tuple[list[ModelFile], list[OptimizerFile]]:
    """Read every rank's files, from a tag's folder or from its parent, whose `latest` names it."""
    folder = _tag_in(folder)
    names = sorted(path.name for path in folder.iterdir())
    if parallel := next(filter(_PARALLEL.fullmatch, names), None):
        raise ValueError(
            f"{folder / parallel} is from tensor, pipeline or expert parallelism, which zpp lacks"
        )
    if "offloaded_tensors" in names:
        raise ValueError(f"{folder / 'offloaded_tensors'} is from NVMe offload, which zpp lacks")
    is_stage_3 = any(name.endswith(f"_{_MODEL}") for name in names)
    models = [ModelFile(folder / (f"zero_pp_rank_0_{_MODEL}" if is_stage_3 else _MODEL))]
    prefix = "bf16_" if any(name.startswith("bf16_zero_pp_rank_") for name in names) else ""
    optimizers = [first := OptimizerFile(folder / f"{prefix}zero_pp_rank_0_{_OPTIMIZER}")]
    _check_pair(models[0], first, is_stage_3, first.is_stage_3)
    for rank in range(1, first.ranks):
        optimizers.append(OptimizerFile(folder / f"{prefix}zero_pp_rank_{rank}_{_OPTIMIZER}"))
        _check_pair(first, optimizers[-1], first.summary(), optimizers[-1].summary())
        own = ModelFile(folder / f"zero_pp_rank_{rank}_{_MODEL}") if is_stage_3 else models[0]
        _check_pair(models[0], own, *((m.counters, m.flats, [*m.frozen]) for m in (models[0], own)))
        models.append(own)
    files: list[ModelFile | OptimizerFile] = [*models, *optimizers]
    for file in files:
        _check_pair(models[0], file, models[0].config, file.config)
    lengths = len(first.masters), len(first.groups), len(first.gaps or first.groups)
    _check_pair(models[0], first, (len(models[0].flats),) * 3, lengths)
    return models, optimizers


def _read_own(path: Path) -> Any:
    """Read a file, and raise if it was renamed from another rank's.

    Its contents do not say which rank saved it, but the file name that torch records in it does.
    """
    saved = read_pickle(path)
    ours, theirs = _RANK.search(path.name), _RANK.search(saved_name(path))
    if ours and theirs and ours[1] != theirs[1]:
        raise ValueError(
            f"{path} was saved by rank {theirs[1]}, and then copied or renamed; fetch the file "
            f"that rank {ours[1]} saved"
        )
    return saved


def _shared_config(saved: dict[str, Any]) -> object:
    config = saved.get("ds_config")  # It may be a file's path.
    return [_numbers(config.get(name)) for name in _SECTIONS] if isinstance(config, dict) else None


def _numbers(value: object) -> object:
    """Only the numbers of a config. Strings are dropped, since paths may differ between nodes."""
    if isinstance(value, dict):
        return {key: _numbers(each) for key, each in value.items()}
    return value if isinstance(value, int | float) else None


def _tag_in(folder: Path) -> Path:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; give the one that save_checkpoint() wrote")
    if any(folder.glob("*_states.pt")):
        return folder
    if (latest := folder / "latest").is_file():
        tag = folder / latest.read_text("utf-8", errors="replace").strip()
        if not any(tag.glob("*_states.pt")):
            raise ValueError(f"{latest} names {tag}, which has no checkpoint of DeepSpeed's")
        return tag
    hint = next((f"; try {path.parent}" for path in sorted(folder.glob("*/*_states.pt"))), "")
    raise ValueError(f"{folder} has no checkpoint of DeepSpeed's, and no file named latest{hint}")


def _check_pair(
    one: ModelFile | OptimizerFile, other: ModelFile | OptimizerFile, ours: object, theirs: object
) -> None:
    if ours != theirs:
        raise ValueError(f"{one.path} and {other.path.name} are from different checkpoints")


def _bare(name: str) -> str:
    """Drop `torch.compile`'s prefix, since zpp prepares the model inside that wrapper."""
    return name.removeprefix("_orig_mod.")


def _scaler_state(saved: dict[str, Any]) -> dict[str, Any]:
    return {
        "scale": float(saved["cur_scale"]),
        "clean_steps": int(saved["cur_iter"] - saved["last_overflow_iter"] - 1),
        "hysteresis_left": max(1, int(saved["cur_hysteresis"])),
    }


@contextmanager
def _understanding(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a file of DeepSpeed's ZeRO: {what}") from None
