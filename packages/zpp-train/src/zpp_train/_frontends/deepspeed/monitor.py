"""DeepSpeed's TensorBoard, W&B and CSV monitors, with its folders and files."""

import csv
import importlib
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch.distributed as dist

from zpp_train._frontends.ds_config.building import warn
from zpp_train._frontends.ds_config.reader import DsConfig

# A tag, its value, and the step at which that stands.
Event = tuple[str, float, int]
_Writer = Callable[[Sequence[Event]], None]
_JOB_NAME = "DeepSpeedJobName"


class Monitor:
    """Only rank 0 writes."""

    def __init__(self, config: DsConfig) -> None:
        self.enabled = bool(config.monitors)
        self._writers: list[_Writer] = []
        for name, settings in config.monitors.items() if dist.get_rank() == 0 else ():
            try:
                self._writers.append(_OPENERS[name](**settings))
            except ImportError as error:  # As in earlier releases, the job trains without it.
                warn(config, f"{name} has no effect ({error}); run `pip install {name}`")
            except OSError as error:
                raise ValueError(f"{config.name}: {name} cannot write: {error}") from None

    def write_events(self, event_list: Iterable[Event]) -> None:
        events = [(tag, float(value), step) for tag, value, step in event_list]
        for write in self._writers:
            write(events)


def _tensorboard(output_path: str = "", job_name: str = _JOB_NAME) -> _Writer:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(_made(output_path, job_name)))

    def write(events: Sequence[Event]) -> None:
        for event in events:
            writer.add_scalar(*event)
        writer.flush()

    weakref.finalize(write, writer.close)
    return write


def _csv(output_path: str = "", job_name: str = _JOB_NAME) -> _Writer:
    folder = _made(output_path, job_name)

    def write(events: Sequence[Event]) -> None:
        for tag, value, step in events:
            path = folder / f"{tag.replace('/', '_').replace(' ', '_')}.csv"
            with path.open("a", encoding="utf-8", newline="") as file:
                header = [] if file.tell() else [("step", tag.rpartition("/")[2])]
                csv.writer(file).writerows([*header, (step, value)])

    return write


def _wandb(
    project: str = "deepspeed", group: str | None = None, team: str | None = None
) -> _Writer:
    run = importlib.import_module("wandb").init(project=project, group=group, entity=team)

    def write(events: Sequence[Event]) -> None:
        for tag, value, step in events:
            run.log({tag: value}, step=step)

    return write


def _made(output_path: str, job_name: str) -> Path:
    """Create and test the folder now, so that an unwritable one raises before the first step."""
    folder = Path(output_path, job_name).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder


_OPENERS: dict[str, Callable[..., _Writer]] = {
    "tensorboard": _tensorboard,
    "csv_monitor": _csv,
    "wandb": _wandb,
}
