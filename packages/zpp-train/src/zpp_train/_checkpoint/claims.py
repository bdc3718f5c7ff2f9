"""Keeping a second job out of a folder of checkpoints.

Note [Claims]
One rank takes an exclusive `flock` before a job first writes to a folder. The kernel drops the lock
with the process, so a dead job leaves nothing to clean up. Readers take no lock. All models of a
process share one lock for a folder, and a forked child, which may outlive the job, closes its copy.
A URL has no lock, so there each save looks for checkpoints that are not this job's.
"""

import contextlib
import fcntl
import logging
import os
import weakref
from collections.abc import Container
from pathlib import Path

import torch.distributed as dist

from zpp_train._checkpoint.folder import LOCK_FILE, create, published
from zpp_train._checkpoint.storage import Place, Url
from zpp_train._job.agreement import agreement

_logger = logging.getLogger("zpp")
# A job that saves each step in a new folder must not run out of descriptors.
_MOST_FOLDERS = 32
# On these file systems the folder itself is locked. Others get a lock file, since NFS shows other
# hosts only the lock of a regular file.
_LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


class Claims:
    """The folders that one writer has claimed, until it is collected. See Note [Claims]."""

    def __init__(self) -> None:
        self._locks: dict[Place, _Lock | None] = {}
        self._known: dict[Place, set[str]] = {}
        _writers.add(self)

    def take(
        self, folder: Place, group: dist.ProcessGroup | None = None, by: Container[int] = (0,)
    ) -> None:
        """Create `folder` and claim it, or raise on all ranks of `group`, which all call this."""
        with agreement(group):
            if dist.get_rank(group) in by:
                self._take(folder.resolve())

    def release(self, folder: Place) -> None:
        self._locks.pop(folder.resolve(), None)

    def note_resume(self, folder: Place, found: list[Place]) -> None:
        """Remember the checkpoints `found`, so that a save raises if another job has added one."""
        self._known[folder.resolve()] = {path.name for path in found}

    def note_save(self, checkpoint: Place) -> None:
        self._known.get(checkpoint.parent.resolve(), set()).add(checkpoint.name)

    def forget_resume(self, folder: Place) -> None:
        self._known.pop(folder.resolve(), None)

    def _take(self, folder: Place) -> None:
        create(folder)
        lock = None if isinstance(folder, Url) else self._locked(folder)
        found = [path.name for path in published(folder)]
        if new := [name for name in found if name not in self._known.get(folder, found)]:
            raise ValueError(
                f"another job has saved {folder / new[0]} since this one resumed or saved; start "
                f"this job again to go on from there, or give it a folder of its own"
            )
        for writer in _writers:
            writer.forget_resume(folder)
        if isinstance(folder, Url):
            self._known[folder] = set(found)
        self._locks.pop(folder, None)
        self._locks = dict([*self._locks.items(), (folder, lock)][-_MOST_FOLDERS:])

    def _locked(self, folder: Path) -> "_Lock | None":
        try:
            lock = _lock(folder)
        except BlockingIOError:
            raise ValueError(
                f"another job that is still running saves in {folder}; end it, or give this job "
                f"a folder of its own"
            ) from None
        except OSError as error:
            lock = None
            if not os.access(folder, os.W_OK):
                raise OSError(f"cannot write to {folder}: {error.strerror}") from None
            if folder not in self._locks:
                _logger.warning(
                    "%s cannot be locked (%s), so nothing keeps a second job from saving there",
                    *(folder, error.strerror),
                )
        return lock


class _Lock:
    """An open descriptor, which is closed when no writer refers to it."""

    def __init__(self, descriptor: int) -> None:
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False  # A save may still run while Python exits.


_writers = weakref.WeakSet[Claims]()
# The locks by device and inode, since a folder has many names, and may be deleted and made again.
_held = weakref.WeakValueDictionary[tuple[int, int], _Lock]()


def _lock(folder: Path) -> _Lock:
    if is_local(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    else:
        descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT)
        with contextlib.suppress(OSError):  # Whoever may write to the folder may lock it next.
            os.fchmod(descriptor, folder.stat().st_mode & 0o666)
    new, status = _Lock(descriptor), os.fstat(descriptor)
    if (held := _held.get(key := (status.st_dev, status.st_ino))) is not None:
        return held
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    _held[key] = new
    return new


def is_local(folder: Path) -> bool:
    try:
        lines = os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines()
    except OSError:
        return False
    kinds = {Path(f[1].replace(r"\040", " ")): f[2] for f in (line.split(" ") for line in lines)}
    mounts = (kinds[path] for path in (folder, *folder.parents) if path in kinds)
    return next(mounts, None) in _LOCAL_FILE_SYSTEMS


def _close_inherited() -> None:
    for lock in list(_held.values()):
        lock.close()
    _held.clear()


os.register_at_fork(after_in_child=_close_inherited)
