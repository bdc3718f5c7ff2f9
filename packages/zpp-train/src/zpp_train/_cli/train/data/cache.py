"""Folders of arrays that are made once on each disk, and that all ranks then map into memory.

A folder is written under another name and renamed when it is whole, so a killed job leaves nothing
that is taken for a result. A lock, which the kernel frees when its holder dies, makes the other
ranks and jobs wait instead of repeating the work.
"""

import hashlib
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from zpp_train._cli.train.data.patience import stop_if_needless

# Raise this whenever the same input would give other files.
VERSION = 1
_VARIABLE = "ZPP_CACHE"
_MANIFEST = "manifest.json"
_POLL_SECONDS = 0.2
Facts = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: Facts

    def array(self, name: str, dtype: Any) -> NDArray[Any]:
        return np.memmap(self.folder / name, dtype, mode="r").view(np.ndarray)


def cached(kind: str, key: object, write: Callable[[Path], Facts]) -> Entry:
    """`write` fills an empty folder. `key` is JSON, and holds all that the result depends on."""
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    folder = _root() / f"{kind}-v{VERSION}-{digest}"
    try:
        if (entry := _whole(folder)) is None:
            with _locked(folder):
                entry = _whole(folder) or _made(folder, write)
    except OSError as error:
        raise ValueError(
            f"cannot write the cache of tokens in {folder.parent}: {error.strerror or error}; "
            f"set {_VARIABLE} to a folder that has room"
        ) from None
    return entry


def _root() -> Path:
    if given := os.environ.get(_VARIABLE):
        return Path(given).expanduser()
    with suppress(OSError, RuntimeError):  # A container may have no home, or a read-only one.
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zpp")
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    (root := Path(tempfile.gettempdir(), f"zpp-cache-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise ValueError(f"{root} is another user's; set {_VARIABLE} to a folder of your own")
    return root


def _whole(folder: Path) -> Entry | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] == VERSION and manifest["bytes"] == _sizes(folder):
            return Entry(folder, manifest["facts"])
    return None


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("*.bin")}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{folder}.lock", timeout=_POLL_SECONDS)
    while not lock.is_locked:
        stop_if_needless()
        with suppress(Timeout):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _made(folder: Path, write: Callable[[Path], Facts]) -> Entry:
    # Some shared file systems lock only within a host, so each host has a draft of its own.
    draft = folder.with_name(f"{folder.name}.{socket.gethostname()}.draft")
    for damaged in (folder, draft):
        shutil.rmtree(damaged, ignore_errors=True)
    draft.mkdir()
    try:
        facts = write(draft)
        manifest = {"version": VERSION, "bytes": _sizes(draft), "facts": facts}
        (draft / _MANIFEST).write_text(json.dumps(manifest), "utf-8")
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        try:
            draft.rename(folder)
        except OSError:
            if _whole(folder) is None:  # Otherwise another host was faster.
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Entry(folder, facts)
