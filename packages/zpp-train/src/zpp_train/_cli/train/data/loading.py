"""A corpus from the cache, which is filled first if it lacks that data."""

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from zpp_train._cli.train.data.cache import Facts, cached
from zpp_train._cli.train.data.corpus import ByteCorpus, PackedCorpus
from zpp_train._cli.train.data.packing import HELD_OUT_SHARE, INDEX, write_windows
from zpp_train._cli.train.data.patience import stop_if_needless
from zpp_train._cli.train.data.rows import samples_in
from zpp_train._cli.train.data.samples import Notes, Sample, Text
from zpp_train._cli.train.data.sources import File, Source, find_source, language_reference, library
from zpp_train._cli.train.data.tokenizing import Tokenizing, characters_of

_SECONDS_BEFORE_A_BAR = 2


def byte_corpus(path: Path | None, context: int, seed: int) -> ByteCorpus:
    """The texts' bytes, with a line end between them. A held-out split is not read."""
    source = find_source(path)
    if path is None:
        data = language_reference().encode()
        checksum = hashlib.sha256(data).hexdigest()[:12]
        return ByteCorpus(np.frombuffer(data, np.uint8), context, seed, checksum, [])
    entry = cached("bytes", source.key(), lambda folder: _write_bytes(folder, source))
    if (size := entry.facts["bytes"]) < (needed := HELD_OUT_SHARE * (context + 1)):
        raise ValueError(f"{source.name} has {size} bytes; at least {needed} are needed")
    notes = [*source.notes, *entry.facts["notes"]]
    if source.held_out:
        notes.append("The small GPT does not read that split, and holds out the last tenth")
    data_file = entry.array("bytes.bin", np.uint8)
    return ByteCorpus(data_file, context, seed, entry.facts["checksum"], notes)


def token_corpus(
    path: Path | None, tokenizer: Any, context: int, seed: int, vocabulary: int
) -> PackedCorpus:
    """`vocabulary` is the number of tokens for which the model has an embedding."""
    source, tokenizing = find_source(path), Tokenizing(tokenizer)
    key = source.key(), tokenizing.key()
    tokens = cached("tokens", key, lambda folder: _write_tokens(folder, source, tokenizing))
    largest, place = tokens.facts["largest"]
    if largest >= vocabulary:
        raise ValueError(
            f"the tokenizer gives tokens that its model lacks: {largest} for {place}, "
            f"but the model has {vocabulary}"
        )
    key = tokens.folder.name, context
    windows = cached("windows", key, lambda folder: write_windows(folder, tokens, context))
    notes = [*source.notes, *tokens.facts["notes"]]
    if not (windows.facts["training windows"] and windows.facts["held-out windows"]):
        raise ValueError(
            f"{source.name} has too few tokens that carry loss to train on some and hold out "
            f"others; give two samples with answers, or a text longer than --context {context}"
            + "".join(f". {note}" for note in tokens.facts["notes"])
        )
    if tokens.facts["has answers"] and (long := windows.facts["long samples"]):
        notes.append(
            f"{long:,} of {tokens.facts['samples']:,} samples are longer than --context {context}, "
            f"and are cut into pieces that do not see each other"
        )
    if 2 * tokens.facts["tokens"] < windows.facts["training windows"] * context:
        notes.append(
            f"The windows are mostly padding, since --context is {context} and the data has only "
            f"{tokens.facts['tokens']:,} tokens. A smaller --context saves time and memory"
        )
    return PackedCorpus(tokens, windows, context, seed, notes)


def _write_bytes(folder: Path, source: Source) -> Facts:
    notes, digest, is_blank = Notes(), hashlib.sha256(), True
    library()  # Import `datasets` first, so that the import's time does not bring up the bar.
    with (folder / "bytes.bin").open("wb") as file, _bar("Reading", None) as advance:
        for number, sample in enumerate(_samples(source.training, notes)):
            if not isinstance(sample, Text):
                raise ValueError(f"{sample.place} has a prompt or messages, which need --model")
            for block in itertools.chain(["\n"] if number else [], sample.blocks):
                file.write(data := block.encode())
                digest.update(data)
                is_blank = is_blank and not block.strip()
                advance(len(block))
        if is_blank:
            raise _empty(source)
        return {"bytes": file.tell(), "checksum": digest.hexdigest()[:12], "notes": notes.lines()}


def _write_tokens(folder: Path, source: Source, tokenizing: Tokenizing) -> Facts:
    """tokens.bin has all samples end to end, counted.bin says which of the tokens carry loss, and
    samples.bin where each sample ends.
    """
    characters, facts = _checked(source)
    digest, count, largest = hashlib.sha256(), 0, (-1, "")
    splits = {"training tokens": _training(source), "tokens": _samples(source.held_out)}
    with ExitStack() as stack:
        tokens_file, counted_file, samples_file = (
            stack.enter_context((folder / f"{name}.bin").open("wb"))
            for name in ("tokens", "counted", "samples")
        )
        advance = stack.enter_context(_bar("Tokenizing", characters))
        for name, samples in splits.items():
            for part in tokenizing.tokens(samples):
                tokens_file.write(data := np.array(part.ids, "<i4").tobytes())
                counted_file.write(part.counted)
                digest.update(data)
                count += len(part.ids)
                if part.is_last:
                    samples_file.write(INDEX.pack(count))
                if (highest := max(part.ids, default=-1)) > largest[0]:
                    largest = highest, part.place
                advance(part.characters)
            facts[name] = count
    return facts | {"checksum": digest.hexdigest()[:12], "largest": largest}


def _checked(source: Source) -> tuple[int, Facts]:
    """Check and count all samples. Reading is quick, so a bad row shows before tokenizing."""
    notes, characters, count, has_answers = Notes(), 0, 0, False
    if source.training:
        library()  # Import `datasets` first, so that the import's time does not bring up the bar.
    with _bar("Checking", None) as advance:
        for sample in itertools.chain(_training(source, notes), _samples(source.held_out, notes)):
            sizes = map(len, sample.blocks) if isinstance(sample, Text) else [characters_of(sample)]
            for size in sizes:
                characters += size
                advance(size)
            count, has_answers = count + 1, has_answers or not isinstance(sample, Text)
    if not characters:
        raise _empty(source)
    return characters, {"samples": count, "has answers": has_answers, "notes": notes.lines()}


def _empty(source: Source) -> ValueError:
    return ValueError(f"{source.name} is empty; give a file with some text")


def _training(source: Source, notes: Notes | None = None) -> Iterable[Sample]:
    if source.training:
        return _samples(source.training, notes)
    return [Text(source.name, [language_reference()])]


def _samples(files: Sequence[File], notes: Notes | None = None) -> Iterator[Sample]:
    for file in files:
        yield from samples_in(file, notes or Notes())


@contextmanager
def _bar(what: str, characters: int | None) -> Iterator[Callable[[int], None]]:
    def advance(count: int) -> None:
        stop_if_needless()
        bar.update(count)

    with tqdm(
        desc=what,
        total=characters,
        unit=" characters",
        unit_scale=True,
        delay=_SECONDS_BEFORE_A_BAR,
        mininterval=0.2 if sys.stderr.isatty() else 5,
    ) as bar:
        yield advance
