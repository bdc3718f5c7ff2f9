"""Text and JSON Lines files, and windows of their tokens."""

import codecs
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from zpp_train._cli.gpt import CONTEXT

_HELD_OUT_SHARE = 10
_MIN_BYTES = _HELD_OUT_SHARE * (CONTEXT + 1)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Document:
    """A text, or the messages of a chat."""

    line: int
    content: str | list[dict[str, str]]


def read_documents(path: Path | None) -> list[Document]:
    """The lines of a JSON Lines file, a whole text file, or Python's language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return [Document(1, "\n".join(dict.fromkeys(topics.values())))]
    text = _decode(path)
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return [Document(1, text)]
    lines = enumerate(text.split("\n"), start=1)
    return [_parse(line, number, path) for number, line in lines if line.strip()]


def read_text(path: Path | None) -> bytes:
    """For the demo, whose tokens are bytes."""
    texts = []
    for document in read_documents(path):
        if not isinstance(document.content, str):
            raise ValueError(f'line {document.line} of {path} has "messages", which need --model')
        texts.append(document.content)
    data = "\n".join(texts).encode()
    if len(data) < _MIN_BYTES:
        raise ValueError(f"{path} has {len(data)} bytes; at least {_MIN_BYTES} are needed")
    return data


def _decode(path: Path) -> str:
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
    return text


def _parse(line: str, number: int, path: Path) -> Document:
    place = f"line {number} of {path}"
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()  # An escape may be half a character.
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place} is not valid JSON ({error.msg}, column {error.colno}); JSON Lines has one "
            f"whole object on each line"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None
    if not isinstance(record, dict) or (record.get("text") is None) == (
        record.get("messages") is None
    ):
        raise ValueError(f'{place} must be an object with either "text" or "messages"')
    if record.get("text") is not None:
        if not isinstance(record["text"], str):
            raise ValueError(f'"text" on {place} must be a string')
        return Document(number, record["text"])
    messages = record["messages"]
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError(
            f'"messages" on {place} must be a list of objects with the strings "role" and "content"'
        )
    return Document(number, messages)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


class Corpus:
    """Nine tenths of the tokens to train on, and the last tenth held out.

    A window is `context` tokens and the one after them.
    """

    def __init__(self, tokens: Tensor, context: int, seed: int) -> None:
        if len(tokens) < (needed := _HELD_OUT_SHARE * (context + 1)):
            raise ValueError(
                f"the text has {len(tokens)} tokens, but a --context of {context} needs {needed}"
            )
        self.context, self._tokens = context, tokens
        cut = len(tokens) - len(tokens) // _HELD_OUT_SHARE
        self._training = tokens[:cut].unfold(0, context + 1, 1)
        self._held_out = tokens[cut:].unfold(0, context + 1, context)
        self.generator = torch.Generator().manual_seed(seed)

    @classmethod
    def of_bytes(cls, data: bytes, context: int, seed: int) -> "Corpus":
        return cls(torch.frombuffer(bytearray(data), dtype=torch.uint8), context, seed)

    def __len__(self) -> int:
        return len(self._tokens)

    def checksum(self) -> str:
        return hashlib.sha256(self._tokens.numpy().data).hexdigest()[:12]

    def sample(self, count: int) -> Tensor:
        starts = torch.randint(len(self._training), (count,), generator=self.generator)
        return self._training[starts].long()

    def held_out(self, at_most: int) -> Tensor:
        """Windows that do not overlap, spread over the held-out text."""
        return self._held_out[:: -(-len(self._held_out) // at_most)].long()
