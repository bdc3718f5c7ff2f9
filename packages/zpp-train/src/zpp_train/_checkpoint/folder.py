"""A folder of numbered checkpoints, which only ever appear and vanish whole.

Note [Publishing]
A checkpoint begins as a *draft*, whose name ends in `.partial`, and its manifest is written last.
On a disk the draft is the folder of the files, and is then renamed. A store cannot rename, so there
the files have their final names, and the draft is an empty object beside their folder. An old
checkpoint becomes a draft again before it is deleted. So a crash leaves at worst a draft, which
the next save removes.

A crash can also fall between two disks' publishing. No disk publishes before all have all their
files, so a draft is read and kept for as long as another disk has a checkpoint of its name.
"""

import re
import uuid
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from zpp_train._checkpoint.storage import Place, Url, storage, sync

# Not plain "checkpoint-", which is the name of Hugging Face's.
_NAME = re.compile(r"zpp-(\d+)")
_DRAFT = re.compile(r"zpp-\d+\.\w+\.partial")
_RANK_FILE = re.compile(r"rank-.*\.safetensors")
LOCK_FILE, MANIFEST = ".zpp-lock", "manifest.json"


class Listing(NamedTuple):
    """What a place holds that was given as a checkpoint, or as a folder of them."""

    is_checkpoint: bool
    names: list[str]

    @classmethod
    def of(cls, place: Place) -> "Listing":
        """List `place`.

        A checkpoint is recognized even if it was renamed, or has lost its files.
        """
        try:
            entries = storage(place).entries()
        except NotADirectoryError:
            raise no_checkpoint(place) from None
        if MANIFEST in entries or any(map(_RANK_FILE.fullmatch, entries)):
            return cls(True, [])
        names = _published(place, entries)
        is_empty = not names and _NAME.fullmatch(place.name) is not None
        return cls(is_empty and place.name in storage(place.parent).entries(), names)


def checkpoints_among(listings: Sequence[Listing], place: Place) -> list[Place]:
    """The checkpoints that any disk has, newest first, as paths in `place`."""
    names = newest_first(name for listing in listings for name in listing.names)
    if not any(listing.is_checkpoint for listing in listings):
        if not names and _NAME.fullmatch(place.name):
            raise no_checkpoint(place)
        return [place / name for name in names]
    if names:
        raise ValueError(f"give {place} as a checkpoint for all nodes, or as their folder for all")
    return [place]


def no_checkpoint(folder: Place) -> ValueError:
    inner = folder.glob(f"*/zpp-*/{MANIFEST}") if isinstance(folder, Path) else ()
    hint = next((f"; try {path.parents[1]}" for path in inner), "")
    return ValueError(f"there is no checkpoint in {folder}{hint}")


def published(folder: Place) -> list[Place]:
    """The published checkpoints in `folder`, newest first."""
    return [folder / name for name in _published(folder, storage(folder).entries())]


def newest_first(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (number_of(name), name), reverse=True)


def number_of(name: str) -> int:
    return int(name.partition("-")[2])


def found_at(checkpoint: Place) -> Place:
    """The checkpoint's folder, or its draft's if this disk never published it."""
    if isinstance(checkpoint, Url) or checkpoint.exists() or not _NAME.fullmatch(checkpoint.name):
        return checkpoint
    return next(checkpoint.parent.glob(f"{checkpoint.name}.*.partial"), checkpoint)


def create(folder: Place) -> None:
    if MANIFEST in storage(folder).entries():
        raise ValueError(f"{folder} is itself a checkpoint; give the folder that holds them")
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)


class Draft:
    """A checkpoint that is being written or deleted. See Note [Publishing].

    Attributes:
        sign: the `.partial` folder, or in a store the empty `.partial` object.
        folder: where its files are.
        final: the checkpoint, once it is published.
    """

    def __init__(self, sign: Place) -> None:
        self.sign, self.final = sign, sign.parent / sign.name.partition(".")[0]
        self.folder = self.final if isinstance(sign, Url) else sign

    @classmethod
    def numbered(cls, folder: Place, number: int, token: str) -> "Draft":
        return cls(folder / f"zpp-{number:06}.{token}.partial")

    def begin(self) -> None:
        if isinstance(self.sign, Path):
            self.sign.mkdir()
        else:
            write_file(self.sign, b"")

    def publish(self, manifest: bytes) -> None:
        write_file(self.folder / MANIFEST, manifest)
        if isinstance(self.sign, Path):
            sync(self.sign)
            self.sign.rename(self.final)
            sync(self.sign.parent)
        else:
            storage(self.sign).remove()

    def discard(self) -> None:
        if isinstance(self.sign, Url) and MANIFEST not in storage(self.folder).entries():
            storage(self.folder).remove()
        storage(self.sign).remove()


def new_token() -> str:
    return uuid.uuid4().hex[:12]


def discard_drafts(folder: Place, published_anywhere: Container[str]) -> None:
    entries = storage(folder).entries()
    here = _published(folder, entries)
    for draft in _drafts(folder, entries):
        if draft.final.name in here or draft.final.name not in published_anywhere:
            draft.discard()


def delete(checkpoint: Place) -> None:
    draft = Draft(checkpoint.parent / f"{checkpoint.name}.{new_token()}.partial")
    if isinstance(checkpoint, Path):
        checkpoint.rename(draft.sign)
    else:
        draft.begin()
        storage(checkpoint / MANIFEST).remove()
    draft.discard()


def other_entries(folder: Place) -> list[str]:
    """The names in a folder that has no checkpoint, apart from the lock file."""
    return sorted(storage(folder).entries().keys() - {LOCK_FILE})


def write_file(file: Place, data: bytes) -> None:
    with storage(file).writing() as opened:
        opened.write(data)


def _drafts(folder: Place, entries: Iterable[str]) -> list[Draft]:
    return [Draft(folder / name) for name in entries if _DRAFT.fullmatch(name)]


def _published(folder: Place, entries: Iterable[str]) -> list[str]:
    unfinished = {
        draft.final.name
        for draft in _drafts(folder, entries)
        if draft.folder == draft.final and MANIFEST not in storage(draft.final).entries()
    }
    names = newest_first(n for n in entries if _NAME.fullmatch(n) and n not in unfinished)
    # Some stores list a deleted folder for a while. Only the two ends are checked, to save
    # requests: a failed save's folder is the newest, and those that `keep` deleted are the oldest.
    for end in (0, -1) if isinstance(folder, Url) else ():
        while names and not storage(folder / names[end]).entries():
            del names[end]
    return names
