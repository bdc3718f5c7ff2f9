"""The rows of CSV, Parquet and Arrow files."""

import csv
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from zpp_train._cli.train.data.samples import KEYS, UNUSED_KEYS, Row, known_keys, needed_columns
from zpp_train._cli.train.data.sources import File, library, reading
from zpp_train._cli.train.data.text import decoded, encoding_of, opened

_BATCH_ROWS, _BUFFER_BYTES = 256, 1 << 20
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES, _MOST_CELL_CHARACTERS = 20, 200_000_000
_READ = KEYS + UNUSED_KEYS


def parquet_rows(file: File) -> Iterator[Row]:
    """Stream the rows. `datasets` would load a whole row group, which is often the whole file."""
    from pyarrow.parquet import ParquetFile

    name = f"{file.name} as Parquet"
    with opened(file) as stream:
        with reading(name):
            table = ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            features = library().Features.from_arrow_schema(table.schema_arrow)
        columns = _columns(file, list(features))
        with reading(name):
            batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            yield from _numbered(file, map(features.decode_example, records))


def arrow_rows(file: File) -> Iterator[Row]:
    name = f"{file.name} as Arrow"
    with reading(name):
        dataset = library().IterableDataset.from_file(file.url)
    columns = _columns(file, dataset.column_names)
    with reading(name):
        yield from _numbered(file, _records(dataset.select_columns(columns)))


def csv_rows(file: File) -> Iterator[Row]:
    """Rows are numbered as in a spreadsheet. Every cell is a string, be it 007 or NA."""
    if (found := _header(file)) is None:
        return
    number, separator, header = found
    _check_quotes(file, number, separator)
    places = known_keys({name: at for at, name in enumerate(header)}, _READ, file.name)
    if repeated := [key for key, at in places.items() if header.count(header[at]) > 1]:
        raise ValueError(f'{file.name} has two columns "{repeated[0]}"; keep one of them')
    # pandas lets some rows with too many cells pass, so there is a spare column to catch them.
    names = [str(at) for at in range(len(header) + 1)]
    options = {"sep": separator, "skiprows": number, "encoding": encoding_of(file)}
    options |= {"names": names, "header": None, "index_col": False, "chunksize": _BATCH_ROWS}
    options |= {"na_filter": False, "skip_blank_lines": False}
    options["converters"] = dict.fromkeys(names, str)

    def too_many_cells(place: str) -> ValueError:
        return ValueError(
            f"{place} has more cells than the header's {len(header)}; "
            f"put a cell that holds {separator!r} in double quotes"
        )

    def records() -> Iterator[dict[str, Any]]:
        try:
            with reading(f"{file.name} as CSV"):
                yield from _records(_loaded_csv(file, options))
        # Reword pandas' error, which counts the spare column and calls rows lines.
        except ValueError as error:
            if row := re.search(r"Expected \d+ fields in line (\d+)", str(error)):
                raise too_many_cells(f"row {row[1]} of {file.name}") from None
            raise

    for place, cells in _numbered(file, records(), number + 1):
        if cells[names[-1]].strip():
            raise too_many_cells(place)
        if any(cell.strip() for cell in cells.values()):
            yield place, {key: _one_line_end(cells[names[at]]) for key, at in places.items()}


def _check_quotes(file: File, skipped: int, separator: str) -> None:
    """Check quotes and encoding before pandas reads the file.

    pandas would drop the quotation marks of `"To be" is a verb`, and not say where a bad byte is.
    """
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    lines, row = itertools.islice(decoded(file, by_line=True), skipped, None), skipped
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            row += 1
    except csv.Error as error:
        raise ValueError(
            f"row {row + 1} of {file.name} has a cell that starts with a double quote, and does "
            f"not end with one ({error}); put the cell in double quotes, and double those in it"
        ) from None


def _header(file: File) -> tuple[int, str, list[str]] | None:
    """The first row that names a column of ours: its number, its separator and its cells."""
    lines = list(itertools.islice(decoded(file, by_line=True), _MOST_TITLE_LINES))
    for (number, line), separator in itertools.product(enumerate(lines, start=1), _SEPARATORS):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(cell.strip().lower() in KEYS for cell in cells):
                return number, separator, cells
    if first := "".join(lines).strip().partition("\n")[0]:
        raise ValueError(
            f"{needed_columns(file.name, [first[:200]])}; to train on the file's raw text, "
            f"name it .txt"
        )
    return None


def _one_line_end(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _columns(file: File, names: Sequence[str]) -> list[str]:
    """The columns to read. Others, such as images, are skipped and cost nothing."""
    found = known_keys({name: name for name in names}, _READ, file.name)
    if found.keys().isdisjoint(KEYS):
        raise ValueError(needed_columns(file.name, names))
    return list(found.values())


def _loaded_csv(file: File, options: dict[str, Any]) -> Any:
    """`load_dataset` would take the path for a pattern, and report each call over the network."""
    listed = library().data_files
    files = listed.DataFilesDict(train=listed.DataFilesList([file.url], [()]))
    with tempfile.TemporaryDirectory() as scratch:
        return library().IterableDataset.from_csv(files, "train", cache_dir=scratch, **options)


def _records(dataset: Any) -> Iterator[dict[str, Any]]:
    for batch in dataset.iter(_BATCH_ROWS):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _numbered(
    file: File, records: Iterable[dict[str, Any]], first: int = 1
) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((f"row {n} of {file.name}", record) for n, record in enumerate(records, start=first))
