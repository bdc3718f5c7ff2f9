"""An engine's checkpoints: one of `zpp_train.save` under each tag, and DeepSpeed's `latest`."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from zpp_train._checkpoint.background import saves_of
from zpp_train._checkpoint.fetching import opened
from zpp_train._checkpoint.finding import listed
from zpp_train._checkpoint.folder import Listing, no_checkpoint
from zpp_train._checkpoint.format import Checkpoint, write_tensors
from zpp_train._checkpoint.imported import UNNAMED
from zpp_train._checkpoint.load import Loading, paused
from zpp_train._checkpoint.save import save
from zpp_train._checkpoint.storage import Place, checked_path, sync
from zpp_train._checkpoint.transfer import gathered
from zpp_train._hf.tensor_files import Location
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._weights.state_dict import cast_state, full_state_dict

if TYPE_CHECKING:
    from zpp_train._frontends.deepspeed.engine import Engine

_logger = logging.getLogger("zpp")
_FORMAT = 1
_COUNTERS = ("global_steps", "skipped_steps", "global_samples", "micro_steps")


@waiting_for("every rank to call save_checkpoint()")
def save_checkpoint(
    engine: "Engine",
    folder: Location,
    tag: object,
    client_state: Mapping[str, Any],
    is_latest: bool,
    excludes_frozen: bool,
) -> None:
    engine.optimizer._prepared.pause()
    with agreement() as facts:
        root = checked_path(folder, "an engine")
        facts.update(tag=_checked_tag(tag), save_latest=is_latest)
        scheduler = engine.lr_scheduler
        own = {name: getattr(engine, name) for name in _COUNTERS} | {
            "format": _FORMAT,
            "rates": engine.get_lr(),
            "scheduler_class": _name_of(scheduler),
        }
        extra = {"engine": own, "client_state": dict(client_state)}
        extra["lr_scheduler"] = {} if scheduler is None else scheduler.state_dict()
    pair = engine.module, engine.optimizer
    saves = saves_of(engine.optimizer._prepared)
    disks = saves.claim(root)  # Claim the parent folder, since all tags share its file `latest`.
    save(root / str(tag), *pair, extra=extra, keep=1, include_frozen=not excludes_frozen)
    saves.claims.release(root / str(tag))
    with agreement():
        if is_latest and disks.is_clerk:
            _replace(root / "latest", lambda path: path.write_text(str(tag), "utf-8"))


@waiting_for("every rank to call load_checkpoint()")
def load_checkpoint(
    engine: "Engine",
    folder: Location,
    tag: object,
    *,
    optimizer: bool,
    scheduler: bool,
    counters: bool,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    prepared, group = paused(engine.module, engine.optimizer)
    scheduler = scheduler and engine.lr_scheduler is not None
    with agreement() as facts:
        root = checked_path(folder, "an engine")
        facts["the tag"] = tag
        facts["what is loaded"] = optimizer, scheduler, counters
        file = root / "latest"
        latest = file.read_text("utf-8").strip() if file.is_file() else None
    # Each disk has its own `latest`, and a new node's disk has none.
    latests = sorted({each for each in gathered(latest, group) if each is not None})
    if tag is None and len(latests) > 1:
        raise ValueError(
            f"the file latest in {root} names {latests[0]} on one node's disk and {latests[1]} on "
            f"another's; give tag= to choose"
        )
    if tag is None and not latests:
        if dist.get_rank() == 0:
            hint = _advice_without_latest(root)
            _logger.warning("%s has no file named latest, so nothing is loaded%s", root, hint)
        return None, None
    own = root / _checked_tag(latests[0] if tag is None else tag)
    with agreement():
        if _is_deepspeeds(own):
            raise ValueError(_advice_to_import(own))
    if not (paths := listed(own, group)):
        if latests and root / latests[0] != own:
            raise ValueError(
                f"there is no checkpoint in {own}; leave out the tag to load {latests[0]}, which "
                f"the file latest names"
            )
        raise no_checkpoint(own)
    saved, rates = opened(paths[0], prepared._prepared.groups), engine.get_lr()
    with agreement():
        _check_engine(saved, engine, optimizer, scheduler, counters)
    extra = Loading(saved, prepared, weights_only=not optimizer).run()
    for name in _COUNTERS if counters else ():
        setattr(engine, name, extra["engine"][name])
    if scheduler:
        engine.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        rates = extra["engine"]["rates"]
    # The rates follow the scheduler: the saved ones if it was loaded, or else the present ones.
    if engine.lr_scheduler is not None:
        for settings, rate in zip(engine.optimizer.param_groups, rates, strict=False):
            settings["lr"] = rate
    return str(saved.path), extra.get("client_state", {})


@waiting_for("every rank to call save_16bit_model()")
def save_weights(engine: "Engine", folder: Location, name: str, excludes_frozen: bool) -> None:
    model = engine.optimizer._prepared.model  # without the wrapper of torch.compile
    state = full_state_dict(model, engine.optimizer, include_frozen=not excludes_frozen)
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    state = cast_state(state, dict.fromkeys(names, engine.optimizer._prepared.dtype))

    def write(path: Path) -> None:
        if name.endswith(".safetensors"):  # safetensors refuses tensors that share memory.
            write_tensors(path, {key: tensor.contiguous().clone() for key, tensor in state.items()})
        else:
            torch.save(state, path)

    with agreement():
        root = checked_path(folder, "an engine")
        if dist.get_rank() == 0:
            root.mkdir(parents=True, exist_ok=True)
            _replace(root / name, write)


def _advice_without_latest(root: Path) -> str:
    if _is_deepspeeds(root):
        return f"; {_advice_to_import(root)}"
    if _is_zpps(root):
        return f"; to load it, call load_checkpoint({str(root.parent)!r}, tag={root.name!r})"
    folders = sorted(path for path in root.glob("*/") if os.access(path, os.R_OK | os.X_OK))
    if tags := [path.name for path in folders if _is_zpps(path)]:
        return f"; give tag= to load one of {', '.join(tags[:5])}"
    return next((f"; {_advice_to_import(path)}" for path in folders if _is_deepspeeds(path)), "")


def _advice_to_import(folder: Path) -> str:
    return f"{folder} was saved by DeepSpeed; run `zpp import {folder} NEW_FOLDER`, and load that"


def _is_deepspeeds(folder: Path) -> bool:
    return any(folder.glob("*_model_states.pt"))


def _is_zpps(folder: Path) -> bool:
    return folder.is_dir() and any(Listing.of(folder))


def _check_engine(
    saved: Checkpoint, engine: "Engine", optimizer: bool, scheduler: bool, counters: bool
) -> None:
    extra = saved.rank_state(0)["extra"]
    path, own = saved.path, extra.get("engine")
    if own is None and counters:
        raise ValueError(f"{path} was not saved by an engine; set load_module_only=True")
    if optimizer and saved.body["optimizer"] is None:
        raise ValueError(f"{path} has no optimizer state; set load_module_only=True")
    if own is not None and own["format"] > _FORMAT:
        raise ValueError(f"{path} has engine format {own['format']}; upgrade zpp-train")
    if scheduler and own["scheduler_class"] == UNNAMED:
        _check_scheduler_state(path, extra["lr_scheduler"], engine.lr_scheduler)
    elif scheduler and own["scheduler_class"] != (ours := _name_of(engine.lr_scheduler)):
        raise ValueError(
            f"the scheduler is {own['scheduler_class']} in {path}, but {ours} here; set "
            f"load_lr_scheduler_states=False"
        )


def _check_scheduler_state(path: Place, saved: Mapping[str, Any], scheduler: Any) -> None:
    """An imported state must have the scheduler's keys, and lists for as many groups."""
    for key, value in scheduler.state_dict().items():
        fits = key in saved and (key != "base_lrs" or len(saved[key]) == len(value))
        if not (fits or key.startswith("_")):
            raise ValueError(
                f"the scheduler in {path} has no {key} that fits this {_name_of(scheduler)}; build "
                f"the one that was saved, or set load_lr_scheduler_states=False"
            )


def _name_of(scheduler: Any) -> str | None:
    return None if scheduler is None else getattr(scheduler, "name", type(scheduler).__name__)


def _checked_tag(tag: object) -> str:
    text = str(tag)
    if not text.strip() or text == "latest" or Path(text).is_absolute() or ".." in Path(text).parts:
        raise ValueError(f"tag is {tag!r}; it must be a name for a subfolder, other than 'latest'")
    return text


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    """Replace `path` atomically, so that a crash leaves the old file or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        write(partial)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)
