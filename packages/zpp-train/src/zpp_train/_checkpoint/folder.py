"""A folder of numbered checkpoints, which only ever appear and vanish whole.

Note [Publishing]
A checkpoint is written and synced under a name that ends in `.partial`, and then renamed. An old
one gets such a name again before it is deleted. So a crash leaves at worst a `.partial` folder,
which nothing reads and the next save removes.
"""

import os
import re
import shutil
import uuid
import zlib
from pathlib import Path

# Not plain "checkpoint-", which is the name of Hugging Face's.
_NAME = re.compile(r"zpp-(\d+)")
_PARTIAL = re.compile(r"zpp-\d+\.\w+\.partial")
LOCK_FILE = ".zpp-lock"


def checked_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder is {folder!r}; it must be a path")
    if re.match(r"\w{2,}://", os.fspath(folder)):
        raise ValueError(f"folder is {folder!r}; it must be a path on a mounted file system")
    return Path(folder).expanduser().absolute()


def is_checkpoint(path: Path) -> bool:
    """Even one that has been renamed, or has lost files, or is named like one and absent."""
    has_files = (path / "manifest.json").exists() or any(path.glob("rank-*.safetensors"))
    return has_files or (bool(_NAME.fullmatch(path.name)) and not published(path))


def published(folder: Path) -> list[Path]:
    """Newest first."""
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    numbered = [(int(match[1]), name) for name in names if (match := _NAME.fullmatch(name))]
    return [folder / name for _, name in sorted(numbered, reverse=True)]


def create(folder: Path) -> None:
    if (folder / "manifest.json").exists():
        raise ValueError(f"{folder} is itself a checkpoint; give the folder that holds them")
    folder.mkdir(parents=True, exist_ok=True)


def begin(folder: Path) -> str:
    """Make an empty partial checkpoint. A rank that finds its new name shares `folder`."""
    for path in folder.iterdir():
        if _PARTIAL.fullmatch(path.name):
            _remove(path)
    newest = next((int(path.name.partition("-")[2]) for path in published(folder)), 0)
    partial = _partial(folder / f"zpp-{newest + 1:06}")
    partial.mkdir()
    return partial.name


def final_path(partial: Path) -> Path:
    return partial.with_name(partial.name.partition(".")[0])


def publish(partial: Path) -> None:
    sync(partial)
    partial.rename(final_path(partial))
    sync(partial.parent)


def delete(checkpoint: Path) -> None:
    _remove(checkpoint.rename(_partial(checkpoint)))


def foreign_entries(folder: Path) -> list[str]:
    """What is neither a checkpoint nor the remains of one."""
    names = {path.name for path in folder.iterdir()} - {LOCK_FILE} if folder.exists() else set()
    return sorted(name for name in names if not (_NAME.fullmatch(name) or _PARTIAL.fullmatch(name)))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.{uuid.uuid4().hex[:12]}.partial")
