"""`zpp export`, `zpp import` and `zpp inspect`."""

import argparse
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from zpp_train._base.config import DTYPES
from zpp_train._checkpoint.export import export, local_folder
from zpp_train._checkpoint.folder import Listing, checkpoints_among, no_checkpoint, published
from zpp_train._checkpoint.format import Checkpoint, DamagedError
from zpp_train._checkpoint.importing import Import
from zpp_train._checkpoint.storage import Place, checked_path, storage
from zpp_train._cli.launch import UsageError


def start_export(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    with _as_usage_error():
        if arguments.base is not None and not arguments.merge:
            raise ValueError("--base needs --merge")
        check_output(arguments.output)
        saved, *others = _versions(_on_all_disks(arguments.checkpoint)[0])
        if others:
            raise ValueError(
                f"{saved.path} and {others[0].path} are different checkpoints; give the folders "
                f"of only one"
            )
        with local_folder(arguments.output) as output:
            kind = export(
                saved,
                output,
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
        checked_path(arguments.output, "zpp import")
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
    with _as_usage_error():
        found = _on_all_disks(arguments.checkpoint)
    labels = set()
    for paths in found:
        for label, text in _inspected(paths):
            print(f"  {label:<12}{text}" if label else text)
            labels.add(label)
    return int("ERROR" in labels)


def check_output(folder: Place, own: str | None = None) -> None:
    """Raise before any work unless `folder` is writable, and is empty or an earlier run's.

    An earlier run's has checkpoints in the subfolder `own`.
    """
    try:
        others = storage(folder).entries().keys() - {own}
        if others and not (own and published(folder / own)):
            raise ValueError(f"{folder} is not empty; give a new or empty folder")
        if isinstance(folder, Path):
            existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror or error}") from None


def _on_all_disks(folders: Sequence[Place]) -> list[tuple[Place, ...]]:
    """Each checkpoint, newest first, as it would be named in each of the folders."""
    listings = [Listing.of(folder) for folder in folders]
    for folder, listing in zip(folders, listings, strict=True):
        if not any(listing) and not (any(map(any, listings)) and storage(folder).entries()):
            raise no_checkpoint(folder)
    return list(zip(*(checkpoints_among(listings, folder) for folder in folders), strict=True))


def _versions(paths: Sequence[Place]) -> list[Checkpoint]:
    """The distinct checkpoints at `paths`. Nodes that trained apart may have reused a name."""
    by_checksum: dict[int, list[Place]] = {}
    unknown: dict[Place, DamagedError] = {}
    for path in paths:
        try:
            by_checksum.setdefault(Checkpoint(path).crc32, []).append(path)
        except DamagedError as error:
            unknown[path] = error
    if not by_checksum:
        raise next(iter(unknown.values()))
    return [Checkpoint(*own, *unknown) for own in by_checksum.values()]


def _inspected(paths: Sequence[Place]) -> Iterator[tuple[str, str]]:
    """The (label, text) lines of the report. The line with a checkpoint's name has no label."""
    try:
        versions = _versions(paths)
    except (ValueError, OSError) as error:
        yield from (("", str(paths[0])), ("ERROR", str(error)))
        return
    for saved in versions:
        yield "", str(saved.path)
        try:
            yield from _described(saved)
            bad_copies = saved.verify(range(saved.ranks))
        except (ValueError, OSError) as error:
            yield "ERROR", str(error)
        else:
            yield from (("ERROR", f"{problem}; another copy is good") for problem in bad_copies)
            yield "verified", f"{'a copy of ' * bool(bad_copies)}every file matches its checksum"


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
    if disks := body.get("disks"):
        hosts = ", ".join(disks["hosts"][nodes[0]] for nodes in disks["nodes"])
        yield "disks", f"{len(disks['nodes'])} ({hosts}), and each file on {saved.copies} of them"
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
