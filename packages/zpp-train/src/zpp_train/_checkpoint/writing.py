"""Writing a snapshot to its disks, on all ranks together. See Note [Publishing]."""

import contextlib
import logging
import zlib
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any, BinaryIO

import torch.distributed as dist

from zpp_core import Topology
from zpp_train._checkpoint import folder as folders
from zpp_train._checkpoint.disks import Disks, wait_until_visible
from zpp_train._checkpoint.folder import Draft
from zpp_train._checkpoint.format import manifest_text, topology_of
from zpp_train._checkpoint.keeping import delete_old
from zpp_train._checkpoint.rank_files import blocks_of, rank_file, write_rank_file
from zpp_train._checkpoint.snapshot import Snapshot
from zpp_train._checkpoint.storage import Place, storage
from zpp_train._checkpoint.transfer import Stream, exchange, gathered, passed_on
from zpp_train._hf import base_traits
from zpp_train._job.agreement import agreement

_logger = logging.getLogger("zpp")


def write_checkpoint(
    snapshot: Snapshot,
    draft: Draft,
    disks: Disks,
    copies: int,
    keep: int | None,
    damaged: Set[Place],
    group: dist.ProcessGroup,
) -> Place:
    is_first = group.rank() == 0
    try:
        with agreement(group):
            try:
                is_ruined = snapshot.is_ruined()
                if isinstance(draft.folder, Path):
                    wait_until_visible(draft.folder)
                file = write_rank_file(draft.folder / rank_file(group.rank()), snapshot.tensors)
            finally:
                snapshot.tensors.clear()
        own = file, is_ruined, snapshot.has_overflowed
        files, ruined, overflowed = zip(*gathered(own, group), strict=True)
        snapshot.body["diverged"] = any(ruined)
        if len(disks.nodes) > 1:
            snapshot.body["disks"] = disks.described(copies)
            _copy(draft, disks, copies, files, group)
        reports: list[Any] = [None] * group.size()
        report = file, snapshot.index, snapshot.scalars, snapshot.progress, snapshot.left_out
        dist.gather_object(report, reports if is_first else None, group=group, group_dst=0)
        with agreement(group):
            manifest = manifest_text(_manifest(snapshot.body, reports)) if is_first else b""
        if len(disks.nodes) > 1:
            manifest += passed_on(manifest, disks.clerks[1:] if is_first else [], group)
        with agreement(group):
            if disks.is_clerk:
                draft.publish(manifest)
    except OSError:
        if disks.is_clerk:
            _withdraw(draft)
        raise
    if keep is not None and not any(ruined + overflowed):
        delete_old(draft.final, keep, damaged, disks.is_clerk, group)
    elif keep is not None and is_first:
        _logger.warning(
            "save() keeps all older checkpoints, because a weight, a batch norm's variance or the "
            "last gradient is not finite"
        )
    return draft.final


def _copy(
    draft: Draft,
    disks: Disks,
    copies: int,
    files: Sequence[dict[str, int]],
    group: dist.ProcessGroup,
) -> None:
    """Each rank reads its file back, and sends it to a rank on each of the next disks."""
    rank, size = group.rank(), files[group.rank()]["bytes"]
    own, receivers = draft.folder / rank_file(rank), disks.receivers_of(rank, copies)
    opened: dict[int, BinaryIO] = {}
    checksums: dict[int, int] = {}

    def receive(sender: int, block: bytearray) -> None:
        file = draft.folder / rank_file(sender)
        if sender not in opened:
            opened[sender] = stack.enter_context(storage(file).writing())
        try:
            opened[sender].write(block)
        except Exception as error:
            raise OSError(f"cannot write {file}: {error}") from None
        checksums[sender] = zlib.crc32(block, checksums.get(sender, 0))

    stack = contextlib.ExitStack()
    try:
        exchange({to: Stream(size, blocks_of(own, size)) for to in receivers}, receive, group)
        with agreement(group), stack:
            for sender, crc32 in checksums.items():
                if crc32 != files[sender]["crc32"]:
                    raise OSError(f"the copy of {rank_file(sender)} differs from what was saved")
    finally:
        with contextlib.suppress(OSError):
            stack.close()
    if receivers and rank == 0:
        sent = len(receivers) * sum(file["bytes"] for file in files)
        _logger.info("sent %d bytes of %s to other nodes", sent, draft.final)


def _withdraw(draft: Draft) -> None:
    """Remove a failed save, even if it is published here: another disk may have failed."""
    with contextlib.suppress(OSError):
        if draft.final in folders.published(draft.final.parent):
            folders.delete(draft.final)
        draft.discard()


def _manifest(body: dict[str, Any], reports: Sequence[Any]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    # Each node of `parts` holds one set of masters and optimizer state. Without local steps, the
    # whole job holds one.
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
