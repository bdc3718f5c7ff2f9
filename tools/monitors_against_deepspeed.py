"""Log one job with the real DeepSpeed's monitors and with zpp's. Exits with 1 if they differ.

It needs tensorboard and wandb, which runs offline.
"""

import csv
import importlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "testing"), str(ROOT / "packages/zpp-train/tests")]
import ranks  # noqa: E402
from zero_runs import Net, Run, train  # noqa: E402

MONITORS = {
    "csv_monitor": {"enabled": True, "output_path": "csv"},
    "tensorboard": {"enabled": True, "output_path": "events", "job_name": "job"},
    "wandb": {"enabled": True, "group": "a-group", "team": "a-team"},
}
# By monitor, place and tag, the value at each step.
Logged = dict[tuple[str, ...], dict[int, float]]


def job(library: str, folder: Path) -> None:
    os.chdir(folder)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_META="true")
    os.environ.update({f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_")})
    module: Any = importlib.import_module(library)
    if library == "deepspeed":
        logging.getLogger("DeepSpeed").setLevel(logging.CRITICAL)
        module.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
        module.get_accelerator().is_fp16_supported = lambda: True
    torch.manual_seed(0)
    run = Run(2, {"stage": 2}, "fp16", more=MONITORS | {"gradient_accumulation_steps": 2})
    train(module.initialize(**run.arguments(Net()))[0], range(12))
    importlib.import_module("wandb").teardown()


def read_wandb(path: Path) -> Logged:
    from wandb.proto.wandb_internal_pb2 import Record

    # After a header come records, each behind its checksum, length and kind. One block has them.
    data, at, records = path.read_bytes(), 7, []
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        records.append(Record.FromString(data[at + 7 : at + 7 + size]))
        at += 7 + size
    run = next(record.run for record in records if record.HasField("run"))
    found: Logged = {}
    for history in (record.history for record in records if record.HasField("history")):
        for item in history.item:
            if (tag := item.key or "/".join(item.nested_key)).startswith("Train"):
                place = f"{run.entity}/{run.project}/{run.run_group}"
                series = found.setdefault(("wandb", place, tag), {})
                series[history.step.num] = float(json.loads(item.value_json))
    return found


def logged(library: str) -> Logged:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as temporary:
        ranks.run(1, 2, job, library, folder := Path(temporary))
        (run,) = folder.glob("wandb/offline-run-*/*.wandb")
        found = read_wandb(run)
        for path in folder.glob("csv/**/*.csv"):
            (_, tag), *rows = csv.reader(path.read_text().splitlines())
            series = {int(step): float(value) for step, value in rows}
            found["csv_monitor", str(path.relative_to(folder)), tag] = series
        events = EventAccumulator(str(folder / "events/job")).Reload()
        for tag in events.Tags()["scalars"]:
            found["tensorboard", "events/job", tag] = {e.step: e.value for e in events.Scalars(tag)}
    return found


def main() -> None:
    theirs, ours = logged("deepspeed"), logged("zpp_train")
    for key, series in sorted(ours.items()):
        print(*key, {step: round(value, 4) for step, value in series.items()})
    assert len(theirs) == 9, "DeepSpeed logs three tags to each monitor"
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=0)
    print("All equal DeepSpeed's.")


if __name__ == "__main__":
    main()
