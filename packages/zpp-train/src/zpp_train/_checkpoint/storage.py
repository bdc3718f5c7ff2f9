"""Where files are kept: on a mounted disk, or behind a URL."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol


class Url(str):
    """A URL with the few operations of a `Path` that touch no file."""

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.rpartition("/")[0])

    def resolve(self) -> "Url":
        return self


Place = Path | Url


class Storage(Protocol):
    """One file or folder, which need not exist. Whatever goes wrong is an `OSError`."""

    def entries(self) -> dict[str, object]:
        """A folder's names, each with a stamp that a copy on another disk would not have."""

    def size(self) -> int: ...

    def read(self, start: int, stop: int) -> bytes: ...

    def writing(self) -> AbstractContextManager[BinaryIO]:
        """The file is durable once the block has ended."""

    def remove(self) -> None:
        """Delete the file, or the folder with all that is in it."""


def storage(place: Place) -> Storage:
    return _Remote(place) if isinstance(place, Url) else _Mounted(place)


def checked_place(folder: object) -> Place:
    if not isinstance(folder, str | os.PathLike) or not (text := os.fspath(folder)):
        raise TypeError(f"folder is {folder!r}; it must be a path or a URL")
    if re.match(r"\w[\w+.:-]+://", text):
        storage(url := Url(re.sub(r"(?<=[^:/])/+$", "", text)))
        return url
    if re.match(r"\w{2,}:/", text):
        raise ValueError(f"folder is {folder!r}; give a URL as a str, since a Path drops a slash")
    return Path(text).expanduser().absolute()


def checked_path(folder: object, user: str) -> Path:
    if isinstance(folder, str) and "://" in folder:
        raise ValueError(f"{folder} is a URL, and {user} needs a folder on a mounted file system")
    return Path(checked_place(folder))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Mounted:
    def __init__(self, path: Path) -> None:
        self._path = path

    def entries(self) -> dict[str, object]:
        found: dict[str, object] = {}
        with contextlib.suppress(FileNotFoundError):
            for path in self._path.iterdir():
                found[path.name] = None
                with contextlib.suppress(OSError):
                    status = path.stat()
                    found[path.name] = status.st_ino, status.st_size, status.st_ctime_ns
        return found

    def size(self) -> int:
        with self._path.open("rb") as file:
            return file.seek(0, os.SEEK_END)

    def read(self, start: int, stop: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """The file gets its folder's read and write permissions."""
        try:
            with self._path.open("wb") as file:
                yield file
            self._path.chmod(self._path.parent.stat().st_mode & 0o666)
            sync(self._path)
        except OSError as error:
            # With no errno, the error is about another file and already names it.
            if error.errno is None:
                raise
            raise OSError(f"cannot write {self._path}: {error.strerror}") from None

    def remove(self) -> None:
        if self._path.is_dir() and not self._path.is_symlink():
            shutil.rmtree(self._path, ignore_errors=True)
        else:
            self._path.unlink(missing_ok=True)


class _Remote:
    def __init__(self, url: Url) -> None:
        self._url = url
        try:
            from fsspec.core import url_to_fs

            self._system, self._path = url_to_fs(str(url))
        except (ImportError, ValueError) as error:
            hint = "; `pip install '.[s3]'` in a clone of zpp does" if url.startswith("s3") else ""
            raise ValueError(f"fsspec cannot open {url}: {error}{hint}") from None

    def entries(self) -> dict[str, object]:
        found: list[dict[str, Any]] = []
        with contextlib.suppress(FileNotFoundError), self._doing("list"):
            found = self._system.ls(self._path, detail=True)
        # Some stores keep an object for the folder itself.
        inner = (each for each in found if each["name"].strip("/") != self._path.strip("/"))
        return {Url(each["name"].rstrip("/")).name: (self._url, each) for each in inner}

    def size(self) -> int:
        with self._doing("read"):
            return int(self._system.size(self._path))

    def read(self, start: int, stop: int) -> bytes:
        with self._doing("read"):
            data = self._system.cat_file(self._path, start=start, end=stop) if start < stop else b""
            if len(data) != stop - start:
                raise OSError(f"{len(data)} of {stop - start} bytes have arrived")
        return bytes(data)

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        with self._doing("write"):
            try:
                file = self._system.open(self._path, "wb")
            except FileNotFoundError:  # This file system has real folders, unlike an object store.
                self._system.makedirs(self._path.rpartition("/")[0], exist_ok=True)
                file = self._system.open(self._path, "wb")
            with file:
                yield file

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._doing("delete"):
            self._system.rm(self._path, recursive=True)

    @contextmanager
    def _doing(self, verb: str) -> Iterator[None]:
        """Turn the client's errors into an `OSError` with no errno, so never taken for damage."""
        self._system.invalidate_cache()  # Other ranks write here too.
        try:
            yield
        except Exception as error:
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(f"cannot {verb} {self._url}: {str(error) or repr(error)}") from error
