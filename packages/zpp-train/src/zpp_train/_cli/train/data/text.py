"""Opening a file through `datasets`, which undoes its compression, and decoding it in blocks."""

import functools
import io
import json
import re
from collections.abc import Iterator
from typing import IO

from zpp_train._cli.train.data.sources import KINDS, File, library, reading

_BLOCK_CHARACTERS = 1 << 16
# Python's "surrogateescape" decodes a bad byte as this plus its value.
_ESCAPED = 0xDC00
_BAD_BYTE = re.compile("[\udc80-\udcff]")


def unpacked(file: File) -> list[File]:
    """The file without its compression, or the files in a zip archive."""
    manager = library().StreamingDownloadManager()
    if re.search(r"\.(tar|tgz)(\.\w+)?$", file.name.lower()) and file.kind is None:
        raise ValueError(f"{file.name} is a tar archive; unpack it, and give the folder")
    with reading(file.name):
        # In a name such as a.parquet.gzip, the suffix is the columns' codec, so do not extract it.
        url = file.url if is_parquet(file) else manager.extract(file.url)
        if not url.startswith("zip://"):
            return [File(file.name, url)]
        members = [
            File(f"{file.name}/{each.removeprefix('zip://').partition('::')[0]}", each)
            for each in manager.iter_files(url)
        ]
    if not (known := [member for member in members if member.kind is not None]):
        raise ValueError(f"{file.name} is an archive with no file of {', '.join(KINDS)}")
    return known


def is_parquet(file: File) -> bool:
    return _head(file).startswith(b"PAR1\x15")


def encoding_of(file: File) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    with reading(file.name):
        return json.detect_encoding(_head(file))


def decoded(file: File, *, by_line: bool = False) -> Iterator[str]:
    """Blocks of bounded size, or else lines. All line ends become \\n."""
    line = 1
    for text in _unchecked(file, encoding_of(file), by_line):
        if not text.isascii() and (bad := _BAD_BYTE.search(text)):
            line += text.count("\n", 0, bad.start())
            raise ValueError(
                f"{file.name} is not UTF-8 (byte {ord(bad[0]) - _ESCAPED:#04x} on line {line}); "
                f"save it as UTF-8"
            )
        if (at := text.find("\0")) >= 0:
            line += text.count("\n", 0, at)
            raise ValueError(f"{file.name} holds NUL bytes on line {line}, so it is not text")
        line += text.count("\n")
        yield text


def _unchecked(file: File, encoding: str, by_line: bool) -> Iterator[str]:
    with reading(file.name), io.TextIOWrapper(opened(file), encoding, "surrogateescape") as stream:
        yield from (
            stream if by_line else iter(functools.partial(stream.read, _BLOCK_CHARACTERS), "")
        )


def _head(file: File) -> bytes:
    with opened(file) as stream:
        return stream.read(8)


def opened(file: File) -> IO[bytes]:
    stream: IO[bytes] = library().utils.file_utils.xopen(file.url, "rb")
    return stream
