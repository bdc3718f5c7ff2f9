"""zpp's share of `save_state` and `load_state`: a checkpoint for each optimizer, in a subfolder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zpp_train._checkpoint.background import saves_of
from zpp_train._checkpoint.disks import claim_shared
from zpp_train._checkpoint.fetching import opened
from zpp_train._checkpoint.folder import published
from zpp_train._checkpoint.format import Checkpoint, newest_in
from zpp_train._checkpoint.load import Loading, paused
from zpp_train._checkpoint.save import save
from zpp_train._frontends.accelerate.arguments import WHOLE_MODELS
from zpp_train._frontends.accelerate.bindings import Binding, HeldParameters
from zpp_train._job.agreement import agreement


def check_saving(bindings: Sequence[Binding]) -> None:
    """Raise now if the save would fail: Accelerate deletes old checkpoints before it writes."""
    for binding in bindings:
        binding.prepared.pause()
        with agreement():
            if binding.prepared.has_gradients():
                raise ValueError(
                    "this step has gradients, which above stage 0 a save cannot set aside; call "
                    "save_state() under `if accelerator.sync_gradients:`, after zero_grad()"
                )
            binding.adopt_edits()
        binding.compare_edits()


def save_all(folder: Path, bindings: Sequence[Binding], scaler: Any) -> None:
    for index, binding in enumerate(bindings):
        extra = {"is_held": isinstance(binding, HeldParameters)}
        if scaler is not None and binding.prepared.outer is not None:
            # Each node has its own scale, and Accelerate saves only rank 0's.
            extra["scaler"] = scaler.state_dict()
        own, claims = _own(folder, index), saves_of(binding.prepared).claims
        claim_shared(own, claims, "the Accelerator's save_state()")
        save(own, binding.model, binding.optimizer, extra=extra, keep=1)
        claims.release(own)  # Accelerate may delete the folder later.


def checked_loadings(folder: Path, bindings: Sequence[Binding]) -> list[Loading]:
    """Open and check each optimizer's checkpoint. Nothing changes until a `Loading` is run."""
    loadings = []
    for index, binding in enumerate(bindings):
        optimizer, _ = paused(binding.model, binding.optimizer)
        with agreement():
            if not published(own := _own(folder, index)):
                raise ValueError(
                    f"{own} has no checkpoint, so zpp's Accelerator did not finish a save_state() "
                    f"there; to start from the weights alone, load them into the model"
                )
            path = newest_in(own)
        saved = opened(path, binding.prepared.groups)
        with agreement():
            _check_config(saved, binding, folder)
        loadings.append(Loading(saved, optimizer, weights_only=False))
    return loadings


def _check_config(saved: Checkpoint, binding: Binding, folder: Path) -> None:
    """Raise unless the config leaves the same models to Accelerate, which numbers their files."""
    was_held, config = saved.rank_state(0)["extra"].get("is_held"), binding.prepared.config
    job = saved.body["job"]
    if was_held == isinstance(binding, HeldParameters) and job["frozen"] == config.frozen:
        return
    names = [key for key in ("stage", "precision", "frozen") if job[key] != getattr(config, key)]
    theirs = ", ".join(f"{name}={job[name]!r}" for name in names)
    ours = ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
    difference = f"{theirs}, and this job has {ours}" if names else "another zpp_config"
    weights = (
        f"the model's file in {folder}"
        if was_held
        else f"what `zpp export {saved.path} NEW_FOLDER` writes"
    )
    raise ValueError(
        f"{folder} was saved with {difference}. load_state() cannot change frozen, or go between "
        f"{WHOLE_MODELS} and any other or none. Give the zpp_config that it was saved with, or "
        f"start from the weights alone: load {weights} into the model before prepare()"
    )


def _own(folder: Path, index: int) -> Path:
    return folder / (f"optimizer_{index}" if index else "optimizer")
