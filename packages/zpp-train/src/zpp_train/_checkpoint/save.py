"""`save`: all that comes before the writing, which may go on in the background."""

import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zpp_train._base.config import check_count, check_flag
from zpp_train._checkpoint import folder as folders
from zpp_train._checkpoint.background import Saves, saves_of, wait_for_folder
from zpp_train._checkpoint.disks import Disks
from zpp_train._checkpoint.snapshot import Snapshot
from zpp_train._checkpoint.storage import Place, checked_place
from zpp_train._checkpoint.transfer import gathered
from zpp_train._checkpoint.writing import write_checkpoint
from zpp_train._hf.tensor_files import Location
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.interface import STEP_COUNT
from zpp_train._runtime.optimizer import checked_pair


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
    copies: int | None = None,
) -> Future[Place]:
    """Add a checkpoint to `folder`. Every rank calls this, between steps.

    Args:
        folder: one that all nodes share, one on each node's own disk, or a URL for fsspec.
        model: the model that `prepare` returned.
        optimizer: the optimizer that `prepare` returned with it.
        extra: this rank's own state, such as a scheduler's `state_dict()` and the data position.
        keep: once the new checkpoint is whole, delete all but so many of the newest like it.
            None is deleted while the last step's gradient is not finite, or a trained weight or a
            batch norm's variance is NaN or +inf.
        include_frozen: False leaves out frozen weights, as a LoRA run may.
        weights_only: leave out the optimizer's state.
        background: return as soon as the state has been copied to host memory.
        copies: where nodes have their own disks, the number of disks that get each file. With 2,
            a file crosses the link once, and any one disk may be lost. The default is one.

    Returns:
        A future of the checkpoint's path or URL, which is done unless `background` is set. A
        background save that fails raises there, and the next `save` then runs in the foreground.
        A failure that the program has not seen raises in `load` and `resume`, or makes it exit
        with status 1.

    Raises:
        TypeError: `model` and `optimizer` are not a pair from `prepare`, or `folder` or `extra` is
            of the wrong kind.
        ValueError: this step has gradients, an option is invalid or differs between ranks, or
            another job that is still running saves in `folder`.
        OSError: a file cannot be written.
        RuntimeError: another rank has ended or stalled, or an earlier step was interrupted.
    """
    optimizer = checked_pair(model, optimizer)
    prepared = optimizer._prepared
    saves, group = saves_of(prepared), prepared.groups.everyone
    prepared.pause_at_checkpoint()
    has_failed = saves.last_has_failed()
    with agreement(group) as facts:
        root, extra = checked_place(folder), {} if extra is None else extra
        if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
            raise TypeError(f"extra is a {type(extra).__name__}; it must be a dict with str keys")
        check_count("keep", keep)
        check_count("copies", copies)
        flags = {"include_frozen": include_frozen, "weights_only": weights_only}
        for name, flag in (flags | {"background": background}).items():
            facts[name] = check_flag(name, flag)
        if prepared.has_gradients():
            raise ValueError(
                "this step has gradients, which a checkpoint does not hold; save after step()"
            )
        prepared.edits.check_weights()
        facts.update(keep=keep, copies=copies)
        facts["whether the last save in the background failed"] = has_failed
        facts[STEP_COUNT] = prepared.outer and prepared.outer.steps
    prepared.settle()
    with agreement(group):
        snapshot = Snapshot(optimizer, extra, **flags)
    prepared.check_drift()
    wait_for_folder(root)
    disks = saves.claim(root)
    _warn_of_copies(saves, copies, len(disks.nodes))
    draft = _begin(root, disks, group)
    saves.claims.note_save(draft.final)
    write = functools.partial(
        write_checkpoint, snapshot, draft, disks, copies or 1, keep, saves.damaged
    )
    # After a failure, save in the foreground: if the cause lasts, this call raises, and the job
    # does not train on with nothing saved.
    if background and not has_failed:
        return saves.start(write, root, weights_only=weights_only)
    done: Future[Place] = Future()
    done.set_result(write(prepared.groups.for_saves))
    saves.note_foreground_save(weights_only=weights_only)
    return done


def _warn_of_copies(saves: Saves, copies: int | None, disks: int) -> None:
    """Too few disks are no error, since a job that has lost a node must go on saving."""
    if copies is None and disks > 1:
        saves.warn_once(
            f"the nodes save on {disks} separate disks, so a checkpoint needs them all; with "
            f"zpp_train.save(..., copies=2) it survives the loss of one"
        )
    elif copies is not None and copies > disks:
        where = "all ranks save in one folder" if disks == 1 else f"the nodes have {disks} disks"
        saves.warn_once(f"copies is {copies}, but {where}, so each file is kept {disks} time(s)")


def _begin(root: Place, disks: Disks, group: dist.ProcessGroup | None) -> folders.Draft:
    """Begin a draft numbered above every checkpoint on any disk, so all agree on the newest."""
    with agreement(group):
        own = [path.name for path in folders.published(root)] if disks.is_clerk else []
    names = {name for each in gathered(own, group) for name in each}
    number = max(map(folders.number_of, names), default=0) + 1
    draft = folders.Draft.numbered(root, number, disks.token)
    with agreement(group):
        if disks.is_clerk:
            folders.discard_drafts(root, names)
            draft.begin()
    return draft
