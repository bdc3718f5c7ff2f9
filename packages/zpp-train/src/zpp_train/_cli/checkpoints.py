"""`zpp export`, `zpp import` and `zpp inspect`."""

import argparse
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from zpp_train._base.config import DTYPES
from zpp_train._checkpoint.export import export
from zpp_train._checkpoint.folder import is_checkpoint, published
from zpp_train._checkpoint.format import Checkpoint, newest_in
from zpp_train._checkpoint.importing import Import
from zpp_train._cli.launch import UsageError


def start_export(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    with _as_usage_error():
        if arguments.base is not None and not arguments.merge:
            raise ValueError("--base needs --merge")
        check_output(arguments.output)
        saved = Checkpoint(newest_in(arguments.checkpoint))
        kind = export(
            saved,
            arguments.output,
            DTYPES[arguments.dtype],
            merge=arguments.merge,
            base=arguments.base,
            shard_bytes=arguments.shard_mb * 10**6,
        )
    print(f"Exported the {kind} of {saved.path} to {arguments.output}, in {arguments.dtype}")
    if _has_several_models(saved):
        print(f"It is the mean of the weights of its {saved.body['job']['nodes']} nodes.")
    return 0


def start_import(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    with _as_usage_error():
        check_output(arguments.output)
        found = Import(
            arguments.checkpoint,
            weights_only=arguments.weights_only,
            include_frozen=not arguments.exclude_frozen,
        )
        saved = Checkpoint(found.write(arguments.output))
    print(f"Imported {found.source} to {saved.path}")
    for label, text in _described(saved):
        print(f"  {label:<12}{text}")
    for name in found.left_out:
        print(f"  {'left out':<12}{name}, which only its own code could load")
    for doubt in found.doubts:
        print(f"  {'WARNING':<12}{doubt}")
    option = ", load_module_only=True" if arguments.weights_only else ""
    print(f"Load it with engine.load_checkpoint({str(arguments.output)!r}{option}), without a tag")
    return 0


def start_inspect(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    folder, status = arguments.checkpoint, 0
    with _as_usage_error():
        newest_in(folder)
        paths = [folder] if is_checkpoint(folder) else published(folder)
    for path in paths:
        print(path)
        try:
            saved = Checkpoint(path)
            for label, text in _described(saved):
                print(f"  {label:<12}{text}")
            saved.verify(range(saved.ranks))
            print(f"  {'verified':<12}every file matches its checksum")
        except (ValueError, OSError) as error:
            print(f"  {'ERROR':<12}{error}")
            status = 1
    return status


def check_output(folder: Path, own: str | None = None) -> None:
    """Now, and not after the work. Checkpoints in its subfolder `own` show an earlier run."""
    try:
        others = folder.exists() and any(path.name != own for path in folder.iterdir())
        if others and not (own and published(folder / own)):
            raise ValueError(f"{folder} is not empty; give a new or empty folder")
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None


def _described(saved: Checkpoint) -> Iterator[tuple[str, str]]:
    body, job = saved.body, saved.body["job"]
    size = sum(file["bytes"] for file in body["files"])
    yield "format", f"{saved.format}, {size:,} bytes in {saved.ranks} file(s)"
    # With local steps, each node has its own count and its own loss scale.
    nodes = saved.local_steps["nodes"] if saved.local_steps else [body | (body["optimizer"] or {})]
    taken = f"{saved.local_steps['steps']:,} taken, " if saved.local_steps else ""
    applied = _by_node([f"{node['applied_steps']:,}" for node in nodes])
    yield "steps", f"{taken}{applied} applied"
    yield "saved on", ", ".join(f"{key}={value}" for key, value in job.items())
    if _has_several_models(saved):
        yield "weights", f"each of {len(nodes)} nodes has its own; an export is their mean"
    elif saved.local_steps:
        yield "weights", "the same on all nodes"
    scales = {p["codes"]["scales"] for p in saved.parameters.values() if "codes" in p}
    counts = {"trained": 0, "frozen": 0, "frozen and left out": 0}
    for name, facts in saved.parameters.items():
        kind = "frozen" if saved.weights_key(name) else "frozen and left out"
        kind = kind if facts["group"] is None else "trained"
        counts[kind] += 0 if name in scales else math.prod(facts.get("codes", facts)["shape"])
    yield "parameters", ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    if (optimizer := body["optimizer"]) is None:
        yield "optimizer", "not saved"
    elif optimizer["loss_scaler"].get("scale"):
        loss_scale = _by_node([f"{node['loss_scaler']['scale']:g}" for node in nodes])
        yield "optimizer", f"{optimizer['class']}, loss scale {loss_scale}"
    else:
        yield "optimizer", optimizer["class"]
    yield "extra", ", ".join(body["extra"]) or "none"


def _has_several_models(saved: Checkpoint) -> bool:
    facts = saved.local_steps
    return facts is not None and not facts["is_agreed"] and len(facts["nodes"]) > 1


def _by_node(values: Sequence[str]) -> str:
    if len(set(values)) == 1:
        return values[0]
    return ", ".join(f"{value} (node {node})" for node, value in enumerate(values))


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise UsageError(error) from None
