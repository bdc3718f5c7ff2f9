"""The samples of a file of any kind.

Text and JSON come from the stream that `datasets` opens, but not from its loaders. Its text loader
holds a whole line, which may be the whole file. Its JSON loader names no line in an error, cannot
read UTF-16, takes strings for dates, and fails on an extra key that first comes late in the file.
"""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from zpp_train._base.files import parse_json
from zpp_train._cli.train.data import tables
from zpp_train._cli.train.data.samples import Notes, Row, Sample, Text, sample_of
from zpp_train._cli.train.data.sources import File, reading
from zpp_train._cli.train.data.text import decoded, is_parquet, unpacked

# A list in JSON is parsed at once, in several times its size.
MAX_LIST_CHARACTERS = 200_000_000
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def samples_in(file: File, notes: Notes) -> Iterator[Sample]:
    readers = {"JSON": _json_rows, "CSV": tables.csv_rows}
    readers |= {"Parquet": tables.parquet_rows, "Arrow": tables.arrow_rows}
    for part in unpacked(file):
        with reading(part.name):
            kind = "Parquet" if is_parquet(part) else part.kind
        if kind in readers:
            yield from (sample_of(record, place, notes) for place, record in readers[kind](part))
        else:
            yield Text(part.name, decoded(part))


def _json_rows(file: File) -> Iterator[Row]:
    if next(filter(None, map(str.lstrip, decoded(file))), "").startswith("["):
        return _list_rows(file)
    return _line_rows(file)


def _line_rows(file: File) -> Iterator[Row]:
    for number, line in enumerate(decoded(file, by_line=True), start=1):
        try:
            record = _parsed(line.removesuffix("\n"), file, number) if line.strip() else None
        except ValueError as error:
            raise ValueError(f"{error}; JSON Lines has one whole object on each line") from None
        if record is not None:
            place = f"line {number} of {file.name}"
            yield place, _encodable(record, place) if _ESCAPED_SURROGATE.search(line) else record


def _list_rows(file: File) -> Iterator[Row]:
    sizes = itertools.accumulate(map(len, decoded(file)))
    if any(size > MAX_LIST_CHARACTERS for size in sizes):
        raise ValueError(
            f"{file.name} is one JSON list, which may have {MAX_LIST_CHARACTERS:,} characters at "
            f"most; save it as JSON Lines or Parquet"
        )
    for number, record in enumerate(_parsed("".join(decoded(file)), file, 1), start=1):
        place = f"item {number} of {file.name}"
        yield place, _encodable(record, place)


def _parsed(text: str, file: File, line: int) -> Any:
    with suppress(ValueError, RecursionError):
        if (value := json.loads(text, object_pairs_hook=_without_repeats)) is not None:
            return value
    # The slower reader of configs passes over comments, and says what else is wrong.
    return parse_json(text, Path(file.name), line)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return record


def _encodable(record: object, place: str) -> object:
    """Refuse a record with a lone surrogate, which a JSON escape can produce."""
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None
    return record
