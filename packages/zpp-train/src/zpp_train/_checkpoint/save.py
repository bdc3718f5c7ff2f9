"""Writing a checkpoint, on all ranks together."""

import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zpp_core import Topology
from zpp_train._base.config import check_count, check_flag
from zpp_train._checkpoint import folder as folders
from zpp_train._checkpoint.background import saves_of, wait_for_folder
from zpp_train._checkpoint.format import (
    Checkpoint,
    rank_file,
    topology_of,
    write_manifest,
    write_tensors,
)
from zpp_train._checkpoint.snapshot import Snapshot
from zpp_train._hf import base_traits
from zpp_train._hf.tensor_files import Location
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.interface import STEP_COUNT
from zpp_train._runtime.optimizer import checked_pair

_logger = logging.getLogger("zpp")
# A network file system may take a moment to show another host's new folder.
_VISIBLE_WITHIN_SECONDS = 5


@waiting_for("every rank to call save() and write its file")
def save(
    folder: Location,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = None,
    include_frozen: bool = True,
    weights_only: bool = False,
    background: bool = False,
) -> Future[Path]:
    """Add a checkpoint to `folder`, which all nodes share. Every rank calls this, between steps.

    Args:
        extra: this rank's own state, such as a scheduler's `state_dict()` and the data position.
        keep: once the new checkpoint is whole, delete all but so many of the newest like it.
            None is deleted while a weight, a buffer or the last step's gradient is not finite.
        include_frozen: False leaves out frozen weights, as a LoRA run may.
        weights_only: leave out the optimizer's state.
        background: return as soon as the state has been copied to host memory.

    Returns:
        A future of the checkpoint's path, which is done unless `background` is set. A background
        save that fails raises there, and the next `save` then runs in the foreground. A failure
        that the program has not seen raises in `load` and `resume`, or makes it exit with status 1.

    Raises:
        ValueError: another job that is still running saves in `folder`.
    """
    optimizer = checked_pair(model, optimizer)
    prepared = optimizer._prepared
    saves, group = saves_of(prepared), prepared.groups.everyone
    prepared.pause()
    has_failed = saves.last_has_failed()
    with agreement(group) as facts:
        root, extra = folders.checked_path(folder), {} if extra is None else extra
        if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
            raise TypeError(f"extra is a {type(extra).__name__}; it must be a dict with str keys")
        check_count("keep", keep)
        flags = {"include_frozen": include_frozen, "weights_only": weights_only}
        for name, flag in (flags | {"background": background}).items():
            facts[name] = check_flag(name, flag)
        if prepared.has_gradients():
            raise ValueError(
                "this step has gradients, which a checkpoint does not hold; save after step()"
            )
        prepared.edits.check_weights()
        facts["keep"] = keep
        facts["whether the last save in the background failed"] = has_failed
        facts[STEP_COUNT] = prepared.outer and prepared.outer.steps
    prepared.settle()
    with agreement(group):
        snapshot = Snapshot(optimizer, extra, **flags)
    prepared.check_drift()
    wait_for_folder(root)
    saves.claims.take(root, group)
    partial = _begin(root, group)
    write = functools.partial(_write, snapshot, partial, keep, saves.damaged)
    # If the cause of a failure lasts, the job must not train on with nothing saved.
    if background and not has_failed:
        return saves.start(write, root, weights_only=weights_only)
    done: Future[Path] = Future()
    done.set_result(write(prepared.groups.for_saves))
    saves.note_foreground_save(weights_only=weights_only)
    return done


def _begin(root: Path, group: dist.ProcessGroup | None) -> Path:
    name = None
    with agreement(group):
        if dist.get_rank(group) == 0:
            name = folders.begin(root)
    partial = root / str(from_all_ranks(name, group)[0])
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not partial.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    try:
        with agreement(group):
            if not partial.exists():
                raise ValueError(
                    f"{root} is not the folder that rank 0 writes to; give every rank the same "
                    f"folder, on a file system that all nodes share"
                )
    except ValueError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    return partial


def _write(
    snapshot: Snapshot,
    partial: Path,
    keep: int | None,
    damaged: Set[Path],
    group: dist.ProcessGroup | None,
) -> Path:
    """See Note [Publishing]."""
    is_first, path = dist.get_rank(group) == 0, partial / rank_file(dist.get_rank(group))
    try:
        with agreement(group):
            try:
                is_ruined = snapshot.is_ruined()
                write_tensors(path, snapshot.tensors)
            finally:
                snapshot.tensors.clear()
            file = {"bytes": path.stat().st_size, "crc32": folders.checksum(path)}
        ruined, overflowed = zip(
            *from_all_ranks((is_ruined, snapshot.has_overflowed), group), strict=True
        )
        snapshot.body["diverged"] = any(ruined)
        if keep is not None and any(ruined + overflowed):
            keep = None
            if is_first:
                _logger.warning(
                    "save() keeps all older checkpoints, because a weight, a buffer or the last "
                    "gradient is not finite"
                )
        reports: list[Any] = [None] * dist.get_world_size(group)
        report = file, snapshot.index, snapshot.scalars, snapshot.progress, snapshot.left_out
        dist.gather_object(report, reports if is_first else None, group=group, group_dst=0)
        with agreement(group):
            if is_first:
                write_manifest(partial, _manifest(snapshot.body, reports))
                folders.publish(partial)
                if keep is not None:
                    _delete_old(folders.final_path(partial), keep, damaged)
    except OSError:
        if is_first:
            shutil.rmtree(partial, ignore_errors=True)  # The disk may be full.
        raise
    return folders.final_path(partial)


def _delete_old(newest: Path, keep: int, damaged: Set[Path]) -> None:
    """What the newest cannot replace is neither counted nor deleted."""
    kind, alike = Checkpoint(newest).kind, []
    for path in folders.published(newest.parent):
        with contextlib.suppress(ValueError, OSError):
            if path not in damaged and Checkpoint(path).kind == kind:
                alike.append(path)
    for path in alike[keep:]:
        folders.delete(path)


def _manifest(body: dict[str, Any], reports: Sequence[Any]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    # The ranks of each of these hold one set of masters and optimizer state.
    parts = topology_of(body) if "local_steps" in body else Topology(1, len(reports))
    firsts = (reports[parts.ranks_of(node)[0]] for node in range(parts.nodes))
    nodes = [progress | {"state": {}} for *_, progress, _ in firsts]
    for rank, (_, index, scalars, *_) in enumerate(reports):
        nodes[parts.node_of(rank)]["state"] |= scalars
        for key, (dtype, ranges) in index.items():
            pieces, offset = tensors.setdefault(key, {"dtype": dtype, "pieces": []})["pieces"], 0
            for start, stop in ranges:
                pieces += [[start, stop, rank, offset]] if start < stop else []
                offset += stop - start
    if body["optimizer"] is not None:
        body["optimizer"]["state"] = nodes[0]["state"]
    if "local_steps" in body:
        body["local_steps"]["nodes"] = nodes
    for name, traits in base_traits.joined(left_out for *_, left_out in reports).items():
        body["parameters"][name]["base"] = traits
    return body | {"tensors": tensors, "files": [file for file, *_ in reports]}
