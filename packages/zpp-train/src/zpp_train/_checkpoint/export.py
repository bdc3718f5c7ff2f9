"""From a checkpoint to files that plain PyTorch, transformers and PEFT open. It is one process."""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zpp_train._base.compiled import plain_name
from zpp_train._checkpoint.contents import (
    adapter,
    base_note,
    lacking,
    merged,
    whole_model,
)
from zpp_train._checkpoint.format import Checkpoint, dtype_name, write_tensors
from zpp_train._checkpoint.storage import Place, storage, sync
from zpp_train._hf.adapters import ADAPTER_CONFIG, ADAPTER_FILE, BASE_NOTE, PROMPT_ENCODER
from zpp_train._hf.rules import Rules
from zpp_train._hf.to_files import as_saved

SHARD_BYTES = 2_000_000_000
_STAGING = "export.partial"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export(
    saved: Checkpoint,
    output: Path,
    dtype: torch.dtype,
    *,
    merge: bool = False,
    base: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> str:
    """Replace any earlier export in `output`, and say what was written."""
    facts = saved.body["hugging_face"]
    if merge and "adapters" not in facts:
        raise ValueError(f"{saved.path} has no adapter to merge")
    saved.verify(range(saved.ranks))
    configs = {f"{key}.json": facts[key] for key in ("generation_config", "config") if key in facts}
    are_still_tied = True
    if merge:
        kind, (contents, are_still_tied) = "merged model", merged(saved, base)
        if not are_still_tied and "config" in facts:
            configs["config.json"] = configs["config.json"] | {"tie_word_embeddings": False}
    elif "adapters" in facts:
        kind, contents = "adapter", adapter(saved)
        configs = {ADAPTER_CONFIG: facts["adapter_config"]}
        if any(name.startswith(PROMPT_ENCODER) for name in contents):
            raise ValueError(
                f"PEFT stores what the prompt encoder of {saved.path} computes, and an export runs "
                f"no model; load the checkpoint below stage 3, and call save_pretrained"
            )
    else:
        kind, contents = "model", whole_model(saved)
    if missing := lacking(contents):
        raise ValueError(f"{saved.path} was saved with include_frozen=False, so lacks {missing[0]}")
    contents = {plain_name(name): read for name, read in contents.items()}
    if "config.json" in configs:
        configs["config.json"] = configs["config.json"] | {"dtype": dtype_name(dtype)}

    staging = output / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        if kind == "adapter":
            tensors = {name: _cast(read(), dtype) for name, read in contents.items()}
            write_tensors(
                staging / ADAPTER_FILE, tensors, {BASE_NOTE: json.dumps(base_note(saved))}
            )
        else:
            unsaved = {
                *facts.get("unsaved", ()),
                *(facts.get("tied", ()) if are_still_tied else ()),
            }
            contents = {name: read for name, read in contents.items() if name not in unsaved}
            _write_shards(staging, as_saved(contents, Rules.from_facts(facts)), dtype, shard_bytes)
        for name, config in configs.items():
            _write_json(staging / name, config)
        _move_in(staging, output)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return kind


@contextmanager
def local_folder(output: Place) -> Iterator[Path]:
    """A local folder to export to. For a URL, its files are uploaded at the end, the JSON last."""
    if isinstance(output, Path):
        yield output
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        for path in sorted(files, key=lambda path: path.suffix == ".json"):
            target = storage(output / path.relative_to(folder).as_posix())
            with path.open("rb") as source, target.writing() as file:
                shutil.copyfileobj(source, file)


def open_model(saved: Checkpoint) -> None:
    """Open every range that an export will read."""
    for name, facts in saved.parameters.items():
        if (key := saved.weights_key(name)) is not None:
            saved.open(key, [(0, math.prod(facts["shape"]))])


def _write_shards(
    folder: Path, contents: Iterable[tuple[str, Tensor]], dtype: torch.dtype, limit: int
) -> None:
    shards: list[list[str]] = []
    tensors: dict[str, Tensor] = {}
    held = total = 0

    def flush() -> None:
        write_tensors(folder / str(len(shards)), tensors)
        shards.append(list(tensors))
        tensors.clear()

    for name, values in contents:
        tensor = _cast(values, dtype)
        if tensors and held + tensor.nbytes > limit:
            flush()
            held = 0
        tensors[name] = tensor
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    _write_json(folder / "model.safetensors.index.json", index)


def _move_in(staging: Path, output: Path) -> None:
    """Old weights go first and the index comes last, so that no mixture of two exports opens."""
    for old in output.iterdir():
        if _WEIGHT_FILE.fullmatch(old.name):
            old.unlink()
    for new in sorted(staging.iterdir(), key=lambda path: path.suffix == ".json"):
        new.replace(output / new.name)
    sync(output)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since safetensors refuses tied weights that share their memory."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")
    sync(path)
