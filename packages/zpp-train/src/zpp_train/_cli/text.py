"""The demo's text, as windows of bytes."""

import codecs
from pathlib import Path

import torch
from torch import Tensor

from zpp_train._cli.gpt import CONTEXT

_WINDOW = CONTEXT + 1
_HELD_OUT_SHARE = 10
_MIN_BYTES = _HELD_OUT_SHARE * _WINDOW


def read_text(path: Path | None) -> bytes:
    """The bytes of a UTF-8 file, or of the language reference that comes with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values())).encode()
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file; give a UTF-8 text file")
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        line = data.count(b"\n", 0, error.start) + 1
        cause = "it is UTF-16" if is_utf16 else f"byte {data[error.start]:#04x} on line {line}"
        raise ValueError(f"{path} is not UTF-8 ({cause}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} is empty; give a file with some text")
    data = text.encode()
    if len(data) < _MIN_BYTES:
        raise ValueError(f"{path} has {len(data)} bytes; at least {_MIN_BYTES} are needed")
    return data


class Corpus:
    """The first nine tenths of a text to train on, and the last tenth held out."""

    def __init__(self, data: bytes, seed: int) -> None:
        tokens = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        cut = len(tokens) - len(tokens) // _HELD_OUT_SHARE
        self._training = tokens[:cut].unfold(0, _WINDOW, 1)
        self._held_out = tokens[cut:].unfold(0, _WINDOW, CONTEXT)
        self._generator = torch.Generator().manual_seed(seed)

    def sample(self, count: int) -> Tensor:
        starts = torch.randint(len(self._training), (count,), generator=self._generator)
        return self._training[starts].long()

    def held_out(self, at_most: int) -> Tensor:
        """Windows that do not overlap, spread over the held-out text."""
        return self._held_out[:: -(-len(self._held_out) // at_most)].long()
