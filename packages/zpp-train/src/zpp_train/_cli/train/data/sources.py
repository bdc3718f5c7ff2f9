"""The files that a path or the name of a dataset stands for."""

import functools
import glob
import hashlib
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zpp_train._cli.train.data.patience import stop_if_needless

KINDS = {".txt": "text", ".csv": "CSV", ".tsv": "CSV", ".parquet": "Parquet", ".arrow": "Arrow"}
KINDS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HELD_OUT_SPLITS = ("validation", "valid", "dev", "test", "test_sft")
_TRAINING_SPLITS = ("train", "train_sft")


@dataclass(frozen=True)
class File:
    """`name` is for messages, and its suffix gives the kind. `url` is what `datasets` opens."""

    name: str
    url: str

    @property
    def kind(self) -> str | None:
        suffixes = Path(self.name.lower()).suffixes[-2:]  # The last may be a compression's.
        return next((KINDS[each] for each in reversed(suffixes) if each in KINDS), None)


@dataclass(frozen=True)
class Source:
    """The data to train on. With no files, that is Python's language reference."""

    name: str
    training: tuple[File, ...] = ()
    held_out: tuple[File, ...] = ()
    notes: tuple[str, ...] = ()

    def key(self) -> object:
        """The cache key. It hashes all files, which takes far less time than tokenizing them."""
        if not self.training:
            return hashlib.sha256(language_reference().encode()).hexdigest()
        splits = self.training, self.held_out
        return [[(file.name, _digest(file)) for file in files] for files in splits]


def language_reference() -> str:
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))


@functools.cache
def library() -> Any:
    """`datasets`, which takes seconds to import."""
    try:
        import datasets
    except ImportError:
        raise ValueError("reading a file needs datasets; run pip install datasets") from None
    # `datasets` logs each error that it also raises.
    datasets.logging.set_verbosity(logging.CRITICAL)
    # It would warn of any README.md.
    logging.getLogger("huggingface_hub.repocard").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    datasets.config.USE_PARQUET_EXPORT = False  # This would query another server needlessly.
    return datasets


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any error of a library that reads `name` into a ValueError that names the file."""
    try:
        yield
    except Exception as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:400]
        raise ValueError(f"cannot read {name}: {reason or type(error).__name__}") from None


def find_source(path: Path | None) -> Source:
    """A dataset on the Hub is downloaded. A folder or a dataset may be followed by `:SUBSET`."""
    if path is None:
        return Source("Python's language reference")
    given = str(path)
    with reading(given):
        if path.is_file():
            return Source(given, (File(given, str(path.absolute())),))
        name, _, subset = (given, "", "") if path.exists() else given.partition(":")
        if Path(name).is_dir():
            return _dataset(given, str(Path(name).absolute()), subset)
        could_be_file = File(name, name).kind is not None or Path(name).parent.is_dir()
        if could_be_file or not _HUB_NAME.fullmatch(name):
            path.stat()
            raise ValueError("it is neither a regular file nor a folder")
    with reading(f"{given}, which is no file or folder, from the Hugging Face Hub"):
        return _dataset(given, name, subset)


def _dataset(given: str, name: str, subset: str) -> Source:
    """`datasets` says which files make up each split."""
    if (is_local := Path(name).is_absolute()) and glob.escape(name) != name:
        raise ValueError("datasets takes * ? and [ in a folder's path for a pattern; rename it")
    with tempfile.TemporaryDirectory() as scratch:
        builder = library().load_dataset_builder(name, subset or None, cache_dir=scratch)
    splits = {str(split): list(urls) for split, urls in builder.config.data_files.items()}
    training = next((split for split in _TRAINING_SPLITS if split in splits), None)
    if training is None and len(splits) > 1:
        raise ValueError(f"its splits are {', '.join(splits)}; give the files of one of them")
    training = training or next(iter(splits))
    held_out = next((s for s in _HELD_OUT_SPLITS if s in splits and s != training), None)

    def files(split: str | None) -> tuple[File, ...]:
        urls = [] if split is None else splits[split]
        paths = urls if is_local or not urls else library().DownloadManager().download(urls)
        found = tuple(File(url, str(path)) for url, path in zip(urls, paths, strict=True))
        for file in found:
            if file.kind is None and not file.name.endswith(".zip"):
                raise ValueError(f"it holds {file.name}, but only {', '.join(KINDS)} are read")
        return found

    training_files, held_out_files = files(training), files(held_out)
    note = f"{given}: {len(training_files):,} file(s) to train on"
    note += f", {len(held_out_files):,} of the split {held_out} held out" if held_out else ""
    used = [file.url for file in training_files + held_out_files]
    if is_local and (unused := _unused(Path(name).resolve(), used)):
        if training not in _TRAINING_SPLITS:
            raise ValueError(
                f"by its name, {Path(used[0]).name} is of the split {training}, and {unused[0]} is "
                f'of none; put "train" in the names of the files to train on'
            )
        note += f", and {len(unused):,} of other kinds or splits left out, such as {unused[0]}"
    return Source(given, training_files, held_out_files, (note,))


def _unused(folder: Path, used: list[str]) -> list[Path]:
    """The data files that `datasets` left out: it takes one kind of file, and splits by name."""
    paths = {path for path in folder.rglob("[!.]*") if path.is_file()} - set(map(Path, used))
    names = sorted(path.relative_to(folder) for path in paths)
    descriptions = *library().data_files.FILES_TO_IGNORE, "state.json"
    return [name for name in names if File(name.name, "").kind and name.name not in descriptions]


def _digest(file: File) -> str:
    stop_if_needless()
    with reading(file.name), Path(file.url).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
