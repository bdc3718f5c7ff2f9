"""Deleting old checkpoints, once a new one is whole on all disks."""

import contextlib
from collections import defaultdict
from collections.abc import Set

import torch.distributed as dist

from zpp_train._checkpoint import folder as folders
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._checkpoint.rank_files import rank_file
from zpp_train._checkpoint.storage import Place, storage
from zpp_train._checkpoint.transfer import gathered
from zpp_train._job.agreement import agreement


def delete_old(
    newest: Place, keep: int, damaged: Set[Place], is_clerk: bool, group: dist.ProcessGroup | None
) -> None:
    """Keep the `keep` newest checkpoints of the same `kind` as `newest`, and delete older ones.

    Other kinds and `damaged` ones are neither counted nor deleted. The disks may have different
    histories, so a checkpoint counts only if together they have all its files.
    """
    alike: list[tuple[str, int, list[int]]] = []
    with agreement(group):
        kind = Checkpoint(newest).kind if is_clerk else None
        for path in folders.published(newest.parent) if is_clerk else ():
            with contextlib.suppress(ValueError, OSError):
                if path not in damaged and (saved := Checkpoint(path)).kind == kind:
                    files = storage(path).entries()
                    lacking = [rank for rank in range(saved.ranks) if rank_file(rank) not in files]
                    alike.append((path.name, saved.crc32, lacking))
    lacking_by_disk = defaultdict[tuple[str, int], list[set[int]]](list)
    for name, crc32, lacking in (each for found in gathered(alike, group) for each in found):
        lacking_by_disk[name, crc32].append(set(lacking))
    whole = (name for (name, _), sets in lacking_by_disk.items() if not set.intersection(*sets))
    oldest_kept = min(map(folders.number_of, folders.newest_first(whole)[:keep]), default=0)
    with agreement(group):
        for name, *_ in alike:
            if folders.number_of(name) < oldest_kept:
                folders.delete(newest.parent / name)
