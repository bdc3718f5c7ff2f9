"""Finding checkpoints on the disks of a job, and verifying them there. All ranks call these.

Note [Reading]
Reading writes no probe, and trusts no earlier topology. Each rank says what it finds in its own
folder. Ranks whose files have the same stamps (inode, size and time) see the same files, and divide
the work of checking them. A checkpoint is whole if each of its files is good on some disk. A
manifest's checksum tells two checkpoints of one name apart. Disks have such pairs when their nodes
have trained without each other.
"""

import contextlib
import hashlib
import logging
from collections import defaultdict
from typing import NamedTuple

import torch.distributed as dist

from zpp_core import Topology
from zpp_train._checkpoint.folder import Listing, checkpoints_among, found_at, no_checkpoint
from zpp_train._checkpoint.format import MISSING, RANK_STATE, Checkpoint, DamagedError
from zpp_train._checkpoint.rank_files import rank_file
from zpp_train._checkpoint.storage import Place, storage
from zpp_train._checkpoint.transfer import gathered
from zpp_train._job.agreement import agreement

_logger = logging.getLogger("zpp")


class View(NamedTuple):
    """What one rank finds of a checkpoint. `crc32` is None if its manifest has a `problem`."""

    stamp: str
    files: list[str]
    crc32: int | None
    steps: int
    problem: str | None


class Holdings(NamedTuple):
    """For each of a checkpoint's files, the ranks that see a good copy, and its state's length."""

    holders: list[list[int]]
    state_bytes: list[int]


def listed(folder: Place, group: dist.ProcessGroup | None) -> list[Place]:
    """The checkpoints on any disk, newest first. This rank's own disk may lack some."""
    with agreement(group):
        own = Listing.of(folder)
    listings = [Listing(*each) for each in gathered(own, group)]
    newests = {each.names[0]: rank for rank, each in enumerate(listings) if each.names}
    if len(newests) > 1 and dist.get_rank(group) == 0:
        each = ", ".join(f"{name} on rank {rank}'s" for name, rank in newests.items())
        _logger.warning("the disks differ in their newest checkpoint in %s: %s", folder, each)
    with agreement(group):
        return checkpoints_among(listings, folder)


def newest(folder: Place, group: dist.ProcessGroup | None) -> Place:
    if not (found := listed(folder, group)):
        raise no_checkpoint(folder)
    return found[0]


def views_of(path: Place, group: dist.ProcessGroup | None) -> tuple[list[View], Checkpoint | None]:
    """Each rank's view, and the manifest that this rank has."""
    saved, entries, problem = None, {}, None
    with agreement(group):
        with contextlib.suppress(NotADirectoryError):
            entries = storage(found_at(path)).entries()
        try:
            saved = Checkpoint(path)
        except DamagedError as error:
            problem = str(error)
    stamp = hashlib.sha256(repr(sorted(entries.items())).encode()).hexdigest()[:16]
    crc32, steps = (saved.crc32, saved.steps) if saved else (None, 0)
    views = gathered(View(stamp, list(entries), crc32, steps, problem), group)
    return [View(*view) for view in views], saved


def versions(views: list[View], topology: Topology) -> list[int]:
    """For each distinct checkpoint of this name, a rank that has it. Most steps come first."""
    firsts = {view.crc32: rank for rank, view in reversed(list(enumerate(views)))}
    found = [rank for crc32, rank in firsts.items() if crc32 is not None]
    if not found:
        rank = next((rank for rank, view in enumerate(views) if view.files), 0)
        raise DamagedError(f"{views[rank].problem} on node {topology.node_of(rank)}")
    return sorted(found, key=lambda rank: (-views[rank].steps, rank))


def verified(
    saved: Checkpoint, views: list[View], topology: Topology, group: dist.ProcessGroup | None
) -> Holdings:
    """Check the files, and find the ranks that hold a good copy of each. See Note [Reading]."""
    by_stamp = defaultdict[str, list[int]](list)
    for rank, view in enumerate(views):
        if view.crc32 in (saved.crc32, None):
            by_stamp[view.stamp].append(rank)
    own, results = views[topology.rank], list[tuple[int, str | None, int]]()
    with agreement(group):
        if topology.rank in (sharers := by_stamp.get(own.stamp, [])):
            present = [file for file in range(saved.ranks) if rank_file(file) in own.files]
            for file in present[sharers.index(topology.rank) :: len(sharers)]:
                problem = saved.check(file, found_at(saved.path))
                results.append((file, problem, 0 if problem else saved.length(file, RANK_STATE)))
    holdings = Holdings([[] for _ in range(saved.ranks)], [0] * saved.ranks)
    problems = defaultdict[int, list[str]](list)
    for rank, theirs in enumerate(gathered(results, group)):
        for file, problem, state_bytes in theirs:
            if problem is None:
                holdings.holders[file].extend(by_stamp[views[rank].stamp])
                holdings.state_bytes[file] = state_bytes
            else:
                problems[file].append(f"{problem} on node {topology.node_of(rank)}")
    for file, holders in enumerate(holdings.holders):
        if not holders:
            raise saved.lost(file, problems[file] or [f"{MISSING} on every node"])
    notes = [f"{rank_file(file)} of {saved.path} {found[0]}" for file, found in problems.items()]
    for rank in (ranks[0] for ranks in by_stamp.values()):
        if views[rank].files and views[rank].problem:
            notes.append(f"{views[rank].problem} on node {topology.node_of(rank)}")
    for note in notes if topology.rank == 0 else ():
        _logger.warning("using another copy, because %s", note)
    return holdings


def check_shared(path: Place) -> None:
    """Raise a `DamagedError` unless a checkpoint that all ranks of the job see is whole."""
    as_one_node = Topology(1, dist.get_world_size(), dist.get_rank())
    views, saved = views_of(path, None)
    if problem := next(filter(None, (view.problem for view in views)), None):
        raise DamagedError(problem)
    assert saved is not None
    verified(saved, views, as_one_node, None)
