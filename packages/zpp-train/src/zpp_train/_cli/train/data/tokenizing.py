"""Turning samples into tokens, in memory that does not grow with a file.

Note [Seams]
A tokenizer needs some 150 bytes for each character that it is given, so a long text goes in parts.
Each part is given the characters before it, whose tokens are then dropped, so that it is not taken
for the start of a text. A part ends where the characters after it change none of its tokens. The
result is that of the whole text at once, unless a single word is longer than `_MARGIN`.
"""

import hashlib
import json
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from zpp_train._cli.train.data.answers import Span, shared_length, written
from zpp_train._cli.train.data.samples import Chat, Completion, Sample, Text

_PART_CHARACTERS = 1 << 14
# The tokenizer spreads the parts of a batch over the cores.
_BATCH_CHARACTERS, _BATCH_PARTS = 1 << 19, 1024
_MARGIN, _MOST_SEAMS_TRIED = 256, 64


class Tokens(NamedTuple):
    """A sample or a part of one. `counted` has a byte for each token: 1 if it carries loss."""

    place: str
    ids: list[int]
    counted: bytes
    is_last: bool
    characters: int


class _Part(NamedTuple):
    """`before` is what precedes `text` in its sample. Without `answers`, all carries loss."""

    sample: Sample
    text: str
    answers: list[Span] | None = None
    before: str = ""
    is_last: bool = True


class Tokenizing:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = set(tokenizer.added_tokens_decoder)
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # The special tokens that the tokenizer puts around a text.
        probe = tokenizer("a", return_special_tokens_mask=True)
        opening = shared_length(probe.special_tokens_mask, [1] * len(probe.input_ids))
        self._opening = probe.input_ids[:opening]
        self._closing = probe.input_ids[opening + len(self._ids("a")) :]

    def key(self) -> object:
        with tempfile.TemporaryDirectory() as folder:
            self._tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            files = {path.name: path.read_bytes() for path in paths}
        # Blank out `is_local`, which says only where the tokenizer was loaded from.
        settings = json.loads(files.pop("tokenizer_config.json")) | {"is_local": None}
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        return version("transformers"), sorted(settings.items()), digests

    def tokens(self, samples: Iterable[Sample]) -> Iterator[Tokens]:
        batch, characters = list[_Part](), 0
        for part in (part for sample in samples for part in self._parts(sample)):
            batch.append(part)
            characters += len(part.text)
            if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PARTS:
                yield from self._encoded(batch)
                batch, characters = [], 0
        if batch:
            yield from self._encoded(batch)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _parts(self, sample: Sample) -> Iterator[_Part]:
        if isinstance(sample, Chat):
            yield _Part(sample, *written(sample, self._tokenizer))
        elif isinstance(sample, Completion):
            text = sample.prompt + sample.completion
            yield _Part(sample, text, [(len(sample.prompt), len(text))])
        else:
            before = text = ""
            for block in sample.blocks:
                text, start = text + block, 0
                while len(text) - start > _PART_CHARACTERS + _MARGIN:
                    end = self._seam(text, start + _PART_CHARACTERS)
                    yield _Part(sample, text[start:end], before=before, is_last=False)
                    before, start = text[end - _MARGIN : end], end
                text = text[start:]
            yield _Part(sample, text, before=before)

    def _seam(self, text: str, near: int) -> int:
        """See Note [Seams]. Most tokenizers start a token at a space, so those are tried first."""
        places = range(near, near - _MOST_SEAMS_TRIED, -1)
        for at in sorted(places, key=lambda at: text[at] != " " or text[at - 1].isspace()):
            left = self._ids(text[at - _MARGIN : at])
            if self._ids(text[at - _MARGIN : at + _MARGIN])[: len(left)] == left:
                return at
        return near

    def _encoded(self, parts: Sequence[_Part]) -> Iterator[Tokens]:
        texts = [part.before + part.text for part in parts]
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        try:
            batch = self._tokenizer(texts, add_special_tokens=False, verbose=False, **options)
        except Exception as error:
            if len(parts) == 1:
                raise ValueError(f"{parts[0].sample.place} cannot be tokenized: {error}") from None
            yield from (tokens for part in parts for tokens in self._encoded([part]))
            return
        for at, (part, ids) in enumerate(zip(parts, batch.input_ids, strict=True)):
            if part.before:
                known = self._ids(part.before)
                ids = ids[len(known) :] if ids[: len(known)] == known else self._ids(part.text)
            if part.answers is None:
                counted = b"\1" * len(ids)
            else:
                counted = self._counted(part, ids, batch.encodings and batch.encodings[at].offsets)
            if not isinstance(part.sample, Chat):  # A template brings its own special tokens.
                ids, counted = self._framed(part, ids, counted)
            yield Tokens(part.sample.place, ids, counted, part.is_last, _characters(part))

    def _framed(self, part: _Part, ids: list[int], counted: bytes) -> tuple[list[int], bytes]:
        opening, closing = [] if part.before else self._opening, []
        if part.is_last:
            ends_already = (opening + ids[-1:] + self._closing)[-1:] == self._end
            closing = self._closing + ([] if ends_already else self._end)
        return opening + ids + closing, bytes(len(opening)) + counted + b"\1" * len(closing)

    def _counted(self, part: _Part, ids: list[int], offsets: Sequence[Span] | None) -> bytes:
        """A token that is partly in an answer carries loss."""
        counted = bytearray(len(ids))
        for start, end in part.answers or ():
            if offsets:
                first = bisect_right(offsets, start, key=lambda span: span[1])
                stop = bisect_left(offsets, end, key=lambda span: span[0])
            else:  # Tokenizers that are written in Python give no offsets.
                first = shared_length(ids, self._ids(part.text[:start]))
                stop = min(len(self._ids(part.text[:end])), len(ids))
            stop = self._end_of_turn(ids, stop)
            counted[first:stop] = b"\1" * (stop - first)
        return bytes(counted)

    def _end_of_turn(self, ids: list[int], at: int) -> int:
        """Extend an answer over the white space and special token that teach the model to stop."""
        while at < len(ids):
            if ids[at] in self._added and self._tokenizer.decode(ids[at]).strip():
                return at + 1
            if self._tokenizer.decode(ids[at]).strip():
                break
            at += 1
        return at


def _characters(part: _Part) -> int:
    return len(part.text) if isinstance(part.sample, Text) else characters_of(part.sample)


def characters_of(sample: Sample) -> int:
    """For the progress bar. It uses up the blocks of a text."""
    if isinstance(sample, Chat):
        return sum(len(message["content"]) for message in sample.messages)
    if isinstance(sample, Completion):
        return len(sample.prompt) + len(sample.completion)
    return sum(map(len, sample.blocks))
