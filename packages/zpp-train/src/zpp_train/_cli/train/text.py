"""Text and JSON Lines files, and windows of their tokens."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zpp_train._base.files import parse_json, read_unicode
from zpp_train._cli.train.gpt import CONTEXT

_HELD_OUT_SHARE = 10
_MIN_BYTES = _HELD_OUT_SHARE * (CONTEXT + 1)
# Every rank holds all of the text.
_MAX_BYTES = 1_000_000_000
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ("text", "messages", "role", "content")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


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
    text = read_unicode(path, _MAX_BYTES)
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return [Document(1, text)]
    lines = enumerate(text.split("\n"), start=1)
    records = ((number, _parsed(line, number, path)) for number, line in lines if line.strip())
    return [_document(record, number, path) for number, record in records if record is not None]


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


def _parsed(line: str, number: int, path: Path) -> Any:
    record = None
    with suppress(ValueError, RecursionError):
        record = json.loads(line, object_pairs_hook=_without_repeats)
    if record is None:
        # The slower reader of configs passes over comments, and says what else is wrong.
        try:
            record = parse_json(line, path, number)
        except ValueError as error:
            raise ValueError(f"{error}; JSON Lines has one whole object on each line") from None
    if _ESCAPED_SURROGATE.search(line):
        try:
            json.dumps(record, ensure_ascii=False).encode()  # It may be half of a character.
        except ValueError as error:
            raise ValueError(f"line {number} of {path} is not valid JSON: {error}") from None
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return record


def _document(record: Any, number: int, path: Path) -> Document:
    place = f"line {number} of {path}"
    record = _lower_keys(record, place)
    if not isinstance(record, dict) or (record.get("text") is None) == (
        record.get("messages") is None
    ):
        raise ValueError(f'{place} must be an object with either "text" or "messages"')
    if record.get("text") is not None:
        if not isinstance(record["text"], str):
            raise ValueError(f'"text" on {place} must be a string')
        return Document(number, record["text"])
    messages = record["messages"]
    if isinstance(messages, list):
        messages = [_lower_keys(message, place) for message in messages]
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError(
            f'"messages" on {place} must be a list of objects with the strings "role" and "content"'
        )
    return Document(number, messages)


def _lower_keys(record: object, place: str) -> Any:
    """Only the keys that we read. A chat template may know others."""
    if not isinstance(record, dict):
        return record
    lowered = {key.lower() if key.lower() in _KEYS else key: v for key, v in record.items()}
    if len(lowered) < len(record):
        raise ValueError(f"{place} repeats a key in another letter case; keep one of them")
    return lowered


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
