"""A model's safetensors files, in a folder or on the Hub, read a few rows at a time."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from zpp_train._hf.adapters import ADAPTER_CONFIG, ADAPTER_FILE

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_WEIGHTS = ["model*.safetensors", _INDEX, ADAPTER_FILE, ADAPTER_CONFIG]
HF_EXTRA = "install zpp's hf extra, with `pip install '.[hf]'` in a clone"

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class TensorRef:
    """One tensor of a file. `dtype` is safetensors' name for it."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def stored_keys(self) -> list[str]:
        return [self.key]

    def read(self, rows: slice | None = None) -> Tensor:
        """The file is mapped only while the result lives, so its pages do not pile up."""
        with _opened(self.path) as file:
            whole = rows is None or not self.shape or 0 in self.shape
            values: Tensor = file.get_tensor(self.key) if whole else file.get_slice(self.key)[rows]
        # Older files do not align their data.
        return values.clone() if values.data_ptr() % values.element_size() else values


def read_headers(sources: Sequence[Location]) -> dict[str, TensorRef]:
    found: dict[str, TensorRef] = {}
    for path in (path for source in sources for path in _files(locate(source, _WEIGHTS))):
        with _opened(path) as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                if key in found:
                    raise ValueError(
                        f"{key} is in both {found[key].path} and {path}; give only one "
                        f"model's files"
                    )
                part = file.get_slice(key)
                found[key] = TensorRef(path, key, tuple(part.get_shape()), part.get_dtype())
    return found


def read_note(path: Path, key: str) -> dict[str, Any]:
    """A JSON object in a file's metadata, or an empty one."""
    with _opened(path) as file:
        text = (file.metadata() or {}).get(key, "{}")
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged: {key} in its metadata is no JSON object") from None


def locate(source: Location, patterns: list[str]) -> Path:
    """A path as it is, or the folder into which the Hub's matching files have been downloaded."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"pretrained is a {type(source).__name__}; it must be a name or a path")
    path = Path(source).expanduser()
    if source and path.exists():
        return path
    if not isinstance(source, str) or source[:1] in ("", ".", "/", "~") or source.count("/") > 1:
        raise ValueError(f"there is no folder {os.fspath(source)!r}")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ValueError(f"{source!r} is no folder; to download it, {HF_EXTRA}") from None
    try:
        return Path(snapshot_download(source, allow_patterns=patterns))
    except Exception as error:
        raise ValueError(
            f"{source!r} is no folder, and the Hugging Face Hub gave no model of that name "
            f"({type(error).__name__}); check the name, the network, and HF_TOKEN if it is private"
        ) from error


def _files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if (folder / _SINGLE).exists():  # as transformers does, which may leave an old index behind
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        if files := sorted(folder.glob("*.safetensors")):
            return files
        raise ValueError(f"{folder} has no .safetensors file, and other formats are not read")
    try:
        names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        files = [folder / name for name in names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / _INDEX} is not an index of weights: {error!r}") from None
    for name, path in zip(names, files, strict=True):
        if path.name != name or not path.is_file():
            raise ValueError(f"{_INDEX} lists {name}, which is missing from {folder}")
    return files


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Imported here, so that the rest of zpp works without safetensors.
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {path}, which may be cut or damaged: {error}") from None
