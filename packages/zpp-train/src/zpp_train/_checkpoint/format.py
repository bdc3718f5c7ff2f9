"""The files of one checkpoint. docs/formats.md describes them."""

import errno
import io
import json
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zpp_core import Topology
from zpp_train._checkpoint.folder import (
    MANIFEST,
    Listing,
    checkpoints_among,
    found_at,
    no_checkpoint,
)
from zpp_train._checkpoint.rank_files import MappedFile, RemoteFile, blocks_of, checksum, rank_file
from zpp_train._checkpoint.storage import Place, Url, storage, sync

# The newest format. A checkpoint is written in the oldest one that can hold it.
FORMAT = 3
MISSING = "is missing"
RANK_STATE = "rank_state"
# With local steps, each node has written its own values under these key prefixes.
_OF_EACH_NODE = ("masters/", "state/", "arrived/")
Ranges = list[tuple[int, int]]


class DamagedError(ValueError):
    """The files are not as they were written."""


class Part(NamedTuple):
    """Elements of the tensor with this key in that rank's file."""

    rank: int
    key: str
    start: int
    stop: int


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
    """Write a safetensors file, sync it, and give it the folder's read and write permissions."""
    # Imported here, so that the rest of zpp works without safetensors.
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, path, {"format": "pt", **(notes or {})})
        path.chmod(path.parent.stat().st_mode & 0o666)
        sync(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {error}") from None


def manifest_text(body: Mapping[str, Any]) -> bytes:
    format = _format_of(body)
    whole = {"zpp_checkpoint": format, "crc32": _crc32(body, format), "body": body}
    return json.dumps(whole, separators=(",", ":")).encode("ascii")


def topology_of(body: Mapping[str, Any]) -> Topology:
    """The topology of the job that saved. An imported checkpoint counts as one node's."""
    job = body["job"]
    sizes = job["ranks_per_node"] if "nodes" in job else job["ranks"]
    return Topology.of(sizes) if isinstance(sizes, list) else Topology(job.get("nodes", 1), sizes)


def newest_in(folder: Place) -> Place:
    """The newest checkpoint in `folder`, or `folder` itself if it is a checkpoint."""
    if not (found := checkpoints_among([Listing.of(folder)], folder)):
        raise no_checkpoint(folder)
    return found[0]


class Checkpoint:
    """Opening one reads only its manifest. `verify` its files before using them.

    `others` are its folders on other disks, and `text` is its manifest if that is at hand.
    """

    def __init__(self, path: Place, *others: Place, text: bytes | None = None) -> None:
        self.path, self._others = path, others
        self._folders: dict[int, Place] = {}
        self._files: dict[int, MappedFile | RemoteFile] = {}
        try:
            manifest = storage(found_at(path) / MANIFEST)
            self.text = manifest.read(0, manifest.size()) if text is None else text
        except OSError as error:
            raise self._damaged(f"{MANIFEST} {_as_damage(error)}") from None
        try:
            whole = json.loads(self.text)
            self.format = whole["zpp_checkpoint"]
            self.crc32, self.body = whole.get("crc32"), whole.get("body")
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._damaged(f"{MANIFEST} is cut or is no manifest") from None
        # The checksum covers the format's number. If it fits a known format, a higher number means
        # damage, and not a newer zpp.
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
        self.steps = self.local_steps["steps"] if self.local_steps else self.body["applied_steps"]
        self.copies: int = self.body.get("disks", {}).get("copies", 1)

    @property
    def kind(self) -> object:
        """A key that is equal for checkpoints that can replace each other, as `keep` needs."""
        shapes = {name: facts["shape"] for name, facts in self.parameters.items()}
        frozen = {name for name in self.parameters if self.weights_key(name) is None}
        return shapes, frozen, self.body["optimizer"] is None

    def verify(self, ranks: Iterable[int]) -> list[str]:
        """Find a good copy of each of these files. Returns what is wrong with other copies."""
        folders, notes = [found_at(path) for path in (self.path, *self._others)], []
        for rank in ranks:
            problems = {folder: self.check(rank, folder) for folder in folders}
            found = [
                f"{problem} in {folder}" if self._others else problem
                for folder, problem in problems.items()
                if problem not in (None, MISSING)
            ]
            if None not in problems.values():
                raise self.lost(rank, found or [MISSING])
            notes += [f"{rank_file(rank)} {problem}" for problem in found]
        return notes

    def check(self, rank: int, folder: Place) -> str | None:
        """What is wrong with that rank's file in `folder`. If nothing is, it is read from there."""
        file, expected = folder / rank_file(rank), self.body["files"][rank]
        try:
            if (size := storage(file).size()) != expected["bytes"]:
                return f"has {size} bytes instead of {expected['bytes']}"
            if checksum(blocks_of(file, size)) != expected["crc32"]:
                return "does not match its checksum"
        except OSError as error:
            return _as_damage(error)
        self._folders.setdefault(rank, folder)
        return None

    def lost(self, rank: int, problems: Iterable[str]) -> DamagedError:
        """The error for a file of which no copy is good. It says where copies were written."""
        node, disks = topology_of(self.body).node_of(rank), self.body.get("disks")
        origin = f"node {node} saved it"
        if disks is not None:
            nodes, hosts = disks["nodes"], disks["hosts"]
            own = next(disk for disk, sharers in enumerate(nodes) if node in sharers)
            others = (nodes[(own + step) % len(nodes)][0] for step in range(1, self.copies))
            copies = " and ".join(f"node {other} ({hosts[other]})" for other in others)
            origin = f"node {node} ({hosts[node]}) saved it on its own disk, "
            origin += f"and sent a copy to {copies}" if copies else "with no other copy"
        return self._damaged(f"{rank_file(rank)} {' and '.join(problems)}; {origin}")

    def open(self, key: str, ranges: Ranges, node: int | None = None) -> None:
        """Open the files for a later `read_into` of these ranges, so that the read cannot fail."""
        if self._is_of_each_node(key) and node is None:
            for each in range(self.body["job"]["nodes"]):
                for addend in _addends(key):
                    self.open(addend, ranges, each)
            return
        for part, _ in self._parts(key, ranges, node):
            self._open(part)

    def read_into(self, out: Tensor, key: str, ranges: Ranges, node: int | None = None) -> Tensor:
        """Fill the flat `out` with these ranges of a flattened tensor, end to end.

        Where each node has saved its own values, they are those of `node`. With None, masters are
        the nodes' weighted mean.
        """
        if self._is_of_each_node(key) and node is None:
            return out.copy_(self._mean(len(out), key, ranges))
        for part, at in self._parts(key, ranges, node):
            out[at : at + part.stop - part.start].copy_(self._read(part))
        return out

    def _is_of_each_node(self, key: str) -> bool:
        return self.local_steps is not None and key.startswith(_OF_EACH_NODE)

    def _parts(self, key: str, ranges: Ranges, node: int | None) -> Iterator[tuple[Part, int]]:
        """The stored parts that cover `ranges`, each with its offset in the output."""
        pieces, at = self.tensors[key]["pieces"], 0
        if node is not None and self._is_of_each_node(key):
            ranks = topology_of(self.body).ranks_of(node)
            pieces = [piece for piece in pieces if piece[2] in ranks]
        for low, high in ranges:
            for start, stop, rank, offset in pieces:
                if (first := max(start, low)) < (last := min(stop, high)):
                    stored = offset + first - start, offset + last - start
                    yield Part(rank, key, *stored), at + first - low
            at += high - low

    def _mean(self, size: int, key: str, ranges: Ranges) -> Tensor:
        """The weighted mean over nodes of the masters plus their `arrived/` updates.

        It is summed in float64, so that values which all nodes share keep their bits.
        """
        nodes, total = self.body["job"]["nodes"], torch.zeros(size, dtype=torch.float64)
        shares = self.body["local_steps"].get("shares", [1] * nodes)
        for node, share in enumerate(shares):
            for part in _addends(key):
                values = self.read_into(torch.zeros(size, dtype=torch.float32), part, ranges, node)
                total.add_(values, alpha=share)
        return total.div_(sum(shares)).float()

    def weights_key(self, name: str) -> str | None:
        """The key of a parameter's masters, or else of its weights, or None if it was left out."""
        return next((k for k in (f"masters/{name}", f"weights/{name}") if k in self.tensors), None)

    def whole(self, name: str) -> Tensor:
        key, shape = self.weights_key(name), self.parameters[name]["shape"]
        assert key is not None
        out = torch.empty(math.prod(shape), dtype=named_dtype(self.tensors[key]["dtype"]))
        return self.read_into(out, key, [(0, len(out))]).view(shape)

    def rank_state(self, rank: int) -> dict[str, Any]:
        try:
            return dict(
                unpack(self._read(Part(rank, RANK_STATE, 0, self.length(rank, RANK_STATE))))
            )
        except pickle.UnpicklingError:
            raise ValueError(
                f"{self.path / rank_file(rank)} holds objects that only their own code could load"
            ) from None

    def length(self, rank: int, key: str) -> int:
        return self._file(rank).length(key)

    def _open(self, part: Part) -> None:
        self._file(part.rank)

    def _read(self, part: Part) -> Tensor:
        return self._file(part.rank).read(part.key, part.start, part.stop, self._dtype(part))

    def _dtype(self, part: Part) -> torch.dtype:
        return named_dtype("uint8" if part.key == RANK_STATE else self.tensors[part.key]["dtype"])

    def _file(self, rank: int) -> MappedFile | RemoteFile:
        if rank not in self._files:
            file = self._folders.get(rank, self.path) / rank_file(rank)
            try:
                self._files[rank] = RemoteFile(file) if isinstance(file, Url) else MappedFile(file)
            except (FileNotFoundError, ValueError) as error:
                raise self._damaged(f"cannot open {rank_file(rank)} ({error})") from None
        return self._files[rank]

    def _damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"{self.path} is damaged: {problem}")


def _as_damage(error: OSError) -> str:
    """Describe `error` as damage, or re-raise one that is not, such as a denied permission."""
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return MISSING
    if error.errno != errno.EIO:
        raise error
    return f"cannot be read ({error.strerror})"


def _addends(masters: str) -> tuple[str, str]:
    return masters, masters.replace("masters/", "arrived/", 1)


def _format_of(body: object) -> int:
    if not isinstance(body, Mapping) or not isinstance(body.get("local_steps"), Mapping):
        return 1
    return 3 if "shares" in body["local_steps"] else 2


def _crc32(body: object, format: int) -> int:
    """Each format starts the CRC from another value, so the checksum covers the format's number."""
    return zlib.crc32(json.dumps(body, separators=(",", ":")).encode(), format - 1)
