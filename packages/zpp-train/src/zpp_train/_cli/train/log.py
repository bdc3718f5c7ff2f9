"""The figures of each step of `zpp train`, as JSON Lines and for TensorBoard.

Note [The log]
Each checkpoint holds the lines up to its step, and a run begins by writing its files anew from
those. So a step that is taken again has one line, and a lost disk loses none.
"""

import importlib
import json
import logging
import math
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from zpp_train._checkpoint.folder import write_file
from zpp_train._checkpoint.storage import Place, storage
from zpp_train._cli.train.plot import draw

METRICS, PLOT = "metrics.jsonl", "plot.png"
_EVENTS = "events.out.tfevents."
_OPTIONAL = f"Note: the log is in {METRICS}. To get %s too, run `pip install %s` (%s)."
_logger = logging.getLogger("zpp")


class Log:
    """See Note [The log]. Without a `folder`, as on all ranks but the first, it keeps nothing.

    After `open`, file errors are only warnings, since one rank must not end the job by itself.
    """

    def __init__(self, folder: Place | None) -> None:
        self._folder, self._stack = folder, ExitStack()
        self._lines: list[str] = []
        self._row: dict[str, Any] = {}
        self._files: _Files | None = None

    def open(self, earlier: str) -> None:
        """Start the files with `earlier`, the `text` of the checkpoint that the run resumes."""
        if self._folder is None:
            return
        self._lines = earlier.splitlines(keepends=True)
        # A run that has no step left may still add to its last line.
        self._row = json.loads(self._lines.pop()) if self._lines else {}
        self._files = _Files(self._folder, self._stack)
        self._files.add(self._lines)

    def note(self, step: int, **figures: float) -> None:
        """A step may be noted several times before `flush`."""
        if self._row.get("step") != step:
            self.flush()
        self._row |= {"step": step, "time": round(time.time(), 3)}
        self._row |= {name: x if math.isfinite(x) else None for name, x in figures.items()}

    def flush(self) -> None:
        row, self._row = self._row, {}
        if row and self._folder is not None:
            self._lines.append(json.dumps(row) + "\n")
            with self._or_warning():
                if self._files is not None:
                    self._files.add(self._lines[-1:])

    def text(self) -> str:
        """The whole log, for a checkpoint. If the folder is a URL, the files are uploaded too."""
        self.flush()
        with self._or_warning():
            if self._files is not None:
                self._files.upload()
        return "".join(self._lines)

    def finish(self, token_name: str) -> None:
        """Draw the plot, and `close`."""
        self.flush()
        with self._or_warning():
            if self._files is not None:
                try:
                    draw([*map(json.loads, self._lines)], token_name, self._files.local / PLOT)
                except ImportError as error:
                    _logger.warning(_OPTIONAL, PLOT, "matplotlib", error)
                self._files.upload()
        self.close()

    def close(self) -> None:
        self._files = None
        with suppress(OSError):
            self._stack.close()

    @contextmanager
    def _or_warning(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _logger.warning(
                "%s gets no more lines (%s); the checkpoints still do, and the same command "
                "writes them all again",
                *(self._folder, error),
            )
            self.close()


class _Files:
    """A store cannot append, so the files of a URL grow in a temporary folder."""

    def __init__(self, folder: Place, stack: ExitStack) -> None:
        self._folder = folder
        for name in storage(folder).entries():
            if name.startswith(_EVENTS) or name == PLOT:
                storage(folder / name).remove()
        self.local = Path(
            folder if isinstance(folder, Path) else stack.enter_context(TemporaryDirectory())
        )
        self.local.mkdir(exist_ok=True)
        self._opened: list[BinaryIO] = [stack.enter_context((self.local / METRICS).open("wb"))]
        try:
            self._event = importlib.import_module("tensorboard.compat.proto.event_pb2").Event
            records = importlib.import_module("tensorboard.summary.writer.record_writer")
        except ImportError as error:
            self._records = None
            _logger.warning(_OPTIONAL, "TensorBoard's file", "tensorboard", error)
        else:
            # Use a new name: a running TensorBoard does not reread a file that it knows.
            path = self.local / f"{_EVENTS}{int(time.time())}.{uuid.uuid4().hex[:8]}"
            self._opened.append(stack.enter_context(path.open("wb")))
            self._records = records.RecordWriter(self._opened[-1])
            first = self._event(wall_time=time.time(), file_version="brain.Event:2")
            self._records.write(first.SerializeToString())

    def add(self, lines: Sequence[str]) -> None:
        for line in lines:
            self._opened[0].write(line.encode())
            if self._records is not None:
                row = json.loads(line)
                event = self._event(step=row.pop("step"), wall_time=row.pop("time"))
                for tag, value in row.items():
                    number = math.nan if value is None else value
                    event.summary.value.add(tag=tag, simple_value=number)
                self._records.write(event.SerializeToString())
        for file in self._opened:
            file.flush()

    def upload(self) -> None:
        for path in () if isinstance(self._folder, Path) else self.local.iterdir():
            write_file(self._folder / path.name, path.read_bytes())
