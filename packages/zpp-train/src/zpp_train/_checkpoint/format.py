"""The files of one checkpoint. docs/checkpoint-format.md describes them."""

import errno
import io
import json
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zpp_core import Topology
from zpp_train._checkpoint.folder import checksum, is_checkpoint, published, sync

# The newest format. A checkpoint is written in the oldest one that can hold it.
FORMAT = 3
MANIFEST = "manifest.json"
RANK_STATE = "rank_state"
# With local steps, each node has written its own values of these.
_OF_EACH_NODE = ("masters/", "state/", "arrived/")
Ranges = list[tuple[int, int]]


class DamagedError(ValueError):
    """The files are not as they were written."""


def rank_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"the checkpoint has the dtype {name!r}, which this torch lacks")
    return dtype


def pack(value: object) -> Tensor:
    torch.save(value, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def unpack(data: Tensor) -> Any:
    """Only tensors and plain containers, so that no code runs."""
    return torch.load(io.BytesIO(data.numpy().tobytes()), "cpu", weights_only=True)


def write_tensors(
    path: Path, tensors: dict[str, Tensor], notes: Mapping[str, str] | None = None
) -> None:
    """Synced, and as readable as its folder."""
    # Imported here, so that everything else works on a machine without it.
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, path, {"format": "pt", **(notes or {})})
        path.chmod(path.parent.stat().st_mode & 0o666)
        sync(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {error}") from None


def write_manifest(folder: Path, body: Mapping[str, Any]) -> None:
    format = _format_of(body)
    whole = {"zpp_checkpoint": format, "crc32": _crc32(body, format), "body": body}
    (folder / MANIFEST).write_text(json.dumps(whole, separators=(",", ":")), "ascii")
    sync(folder / MANIFEST)


def topology_of(body: Mapping[str, Any]) -> Topology:
    """That of the job which saved. An imported checkpoint counts as one node's."""
    job = body["job"]
    sizes = job["ranks_per_node"] if "nodes" in job else job["ranks"]
    return Topology.of(sizes) if isinstance(sizes, list) else Topology(job.get("nodes", 1), sizes)


def newest_in(folder: Path) -> Path:
    """`folder` itself, if it is a checkpoint."""
    if folder.is_dir() and is_checkpoint(folder):
        return folder
    if not folder.is_dir() or not (found := published(folder)):
        inner = [path for path in folder.glob("*/") if next(path.glob(f"zpp-*/{MANIFEST}"), None)]
        hint = f"; try {inner[0]}" if inner else ""
        raise ValueError(f"there is no checkpoint in {folder}{hint}")
    return found[0]


class Checkpoint:
    """Opening one reads only its manifest. `verify` its files before using them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[int, Any] = {}
        with self._reading(MANIFEST):
            text = (path / MANIFEST).read_bytes()
        try:
            whole = json.loads(text)
            self.format = whole["zpp_checkpoint"]
            self.crc32, self.body = whole.get("crc32"), whole.get("body")
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._damaged(f"{MANIFEST} is cut or is no manifest") from None
        # If the checksum is that of a known format, a higher number is damage.
        expected = _format_of(self.body)
        is_known = self.crc32 == _crc32(self.body, expected)
        if type(self.format) is int and self.format > FORMAT and not is_known:
            raise ValueError(
                f"{path} has format {self.format}, and this zpp reads up to {FORMAT}; upgrade zpp"
            )
        if self.format != expected or not is_known:
            raise self._damaged(f"{MANIFEST} does not match its checksum")
        self.parameters: dict[str, Any] = self.body["parameters"]
        self.tensors: dict[str, Any] = self.body["tensors"]
        self.ranks = len(self.body["files"])
        self.local_steps: dict[str, Any] | None = self.body.get("local_steps")

    @property
    def kind(self) -> object:
        """Equal for checkpoints of which either can take the other's place."""
        shapes = {name: facts["shape"] for name, facts in self.parameters.items()}
        frozen = {name for name in self.parameters if self.weights_key(name) is None}
        return shapes, frozen, self.body["optimizer"] is None

    def verify(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            path, expected = self.path / rank_file(rank), self.body["files"][rank]
            with self._reading(path.name):
                size, crc32 = path.stat().st_size, checksum(path)
            if size != expected["bytes"]:
                raise self._damaged(f"{path.name} has {size} bytes instead of {expected['bytes']}")
            if crc32 != expected["crc32"]:
                raise self._damaged(f"{path.name} does not match its checksum")

    def open(self, key: str, ranges: Ranges) -> None:
        """Map the files that have these ranges now, so that reading them cannot fail later."""
        for start, stop, rank, _ in self.tensors[key]["pieces"]:
            if any(max(start, low) < min(stop, high) for low, high in ranges):
                self._file(rank)

    def read_into(self, out: Tensor, key: str, ranges: Ranges, node: int | None = None) -> Tensor:
        """Fill the flat `out` with these ranges of a flattened tensor, end to end.

        Where each node has saved its own values, they are those of `node`. With None, masters are
        what the nodes would agree on.
        """
        pieces, at = self.tensors[key]["pieces"], 0
        if self.local_steps and key.startswith(_OF_EACH_NODE):
            if node is None:
                return out.copy_(self._mean(len(out), key, ranges))
            ranks = topology_of(self.body).ranks_of(node)
            pieces = [piece for piece in pieces if piece[2] in ranks]
        for low, high in ranges:
            for start, stop, rank, offset in pieces:
                if (first := max(start, low)) < (last := min(stop, high)):
                    stored = slice(offset + first - start, offset + last - start)
                    part = out[at + first - low : at + last - low]
                    part.copy_(self._file(rank).get_slice(key)[stored])
            at += high - low
        return out

    def _mean(self, size: int, key: str, ranges: Ranges) -> Tensor:
        """Of masters, with what has arrived. In float64, equal values keep their bits."""
        nodes, total = self.body["job"]["nodes"], torch.zeros(size, dtype=torch.float64)
        shares = self.body["local_steps"].get("shares", [1] * nodes)
        for node, share in enumerate(shares):
            for part in (key, key.replace("masters/", "arrived/", 1)):
                values = self.read_into(torch.zeros(size, dtype=torch.float32), part, ranges, node)
                total.add_(values, alpha=share)
        return total.div_(sum(shares)).float()

    def weights_key(self, name: str) -> str | None:
        """Where a parameter's best values are."""
        return next((k for k in (f"masters/{name}", f"weights/{name}") if k in self.tensors), None)

    def whole(self, name: str) -> Tensor:
        key, shape = self.weights_key(name), self.parameters[name]["shape"]
        assert key is not None
        out = torch.empty(math.prod(shape), dtype=named_dtype(self.tensors[key]["dtype"]))
        return self.read_into(out, key, [(0, len(out))]).view(shape)

    def rank_state(self, rank: int) -> dict[str, Any]:
        try:
            return dict(unpack(self._file(rank).get_tensor(RANK_STATE)))
        except pickle.UnpicklingError:
            raise ValueError(
                f"{self.path / rank_file(rank)} holds objects that only their own code could load"
            ) from None

    def _file(self, rank: int) -> Any:
        from safetensors import SafetensorError, safe_open

        if rank not in self._files:
            try:
                self._files[rank] = safe_open(self.path / rank_file(rank), "pt")
            except (OSError, SafetensorError) as error:
                raise self._damaged(f"cannot open {rank_file(rank)} ({error})") from None
        return self._files[rank]

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Other errors, such as a lack of permission, say nothing of the checkpoint."""
        try:
            yield
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise self._damaged(f"{name} is missing") from None
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise self._damaged(f"{name} cannot be read ({error.strerror})") from None

    def _damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"{self.path} is damaged: {problem}")


def _format_of(body: object) -> int:
    if not isinstance(body, Mapping) or not isinstance(body.get("local_steps"), Mapping):
        return 1
    return 3 if "shares" in body["local_steps"] else 2


def _crc32(body: object, format: int) -> int:
    """It starts from another value in each format, and so covers the format's number too."""
    return zlib.crc32(json.dumps(body, separators=(",", ":")).encode(), format - 1)
