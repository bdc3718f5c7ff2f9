"""A rank's safetensors file, streamed by zpp because the library handles only local paths."""

import functools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zpp_train._checkpoint.storage import Place, Url, storage

Block = bytes | bytearray | memoryview
# The most that is read or written in one call.
READ_BYTES = 16 << 20


def rank_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def write_rank_file(file: Place, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Write the file, and return its entry for the manifest."""
    # With the widest elements first, each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, values in ordered:
        header[key] = {"dtype": _stored_name(values.dtype), "shape": list(values.shape)}
        header[key]["data_offsets"] = [size, size := size + values.nbytes]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    crc32 = 0
    with storage(file).writing() as opened:
        head = memoryview(len(text).to_bytes(8, "little") + text)
        for data in (head, *(bytes_of(values) for _, values in ordered)):
            for at in range(0, len(data), READ_BYTES):
                opened.write(block := data[at : at + READ_BYTES])
                crc32 = zlib.crc32(block, crc32)
    return {"bytes": 8 + len(text) + size, "crc32": crc32}


def blocks_of(file: Place, size: int) -> Iterator[bytes]:
    for at in range(0, size, READ_BYTES):
        yield storage(file).read(at, min(at + READ_BYTES, size))


def checksum(blocks: Iterable[Block]) -> int:
    return functools.reduce(lambda total, block: zlib.crc32(block, total), blocks, 0)


def bytes_of(values: Tensor) -> memoryview:
    flat = values.detach().contiguous().as_strided((values.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


class MappedFile:
    """A memory-mapped rank file. Once it is open, reading it cannot fail."""

    def __init__(self, path: Path) -> None:
        # Imported here, so that the rest of zpp works without safetensors.
        from safetensors import SafetensorError, safe_open

        try:
            self._file: Any = safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(error) from None

    def length(self, key: str) -> int:
        return int(self._file.get_slice(key).get_shape()[0])

    def read(self, key: str, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        values: Tensor = self._file.get_slice(key)[start:stop]
        return values


class RemoteFile:
    """Each read asks the store for just those bytes."""

    def __init__(self, url: Url) -> None:
        self._storage = storage(url)
        self._first = 8 + int.from_bytes(self._storage.read(0, 8), "little")
        self._header = json.loads(self._storage.read(8, self._first))

    def length(self, key: str) -> int:
        return int(self._header[key]["shape"][0])

    def read(self, key: str, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        first = self._first + self._header[key]["data_offsets"][0]
        data = self._storage.read(first + start * dtype.itemsize, first + stop * dtype.itemsize)
        return torch.frombuffer(bytearray(data), dtype=dtype)


@functools.cache
def _stored_name(dtype: torch.dtype) -> str:
    from safetensors.torch import save

    example = save({"example": torch.empty(0, dtype=dtype, device="cpu")})
    return str(json.loads(example[8:])["example"]["dtype"])
