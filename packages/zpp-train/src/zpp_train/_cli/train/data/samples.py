"""What a row may hold: a text, a prompt with its completion, or a chat."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
KEYS = ("text", "messages", "prompt", "completion")
# Keys that other trainers pass to the chat template. zpp only reports them.
UNUSED_KEYS = ("system", "tools")
_SHAPES = 'either "text" or "messages", or "prompt" and "completion"'
_ANSWERING_ROLES = ("assistant", "model", "gpt", "bot")
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
Message = dict[str, Any]
# Where a row is, as in "line 3 of a.jsonl", and what it holds.
Row = tuple[str, object]


@dataclass(frozen=True)
class Text:
    """A text whose every token carries loss. `blocks` may stream a file, so read them only once."""

    place: str
    blocks: Iterable[str]


@dataclass(frozen=True)
class Completion:
    place: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    """`answers` are the indices of the messages that carry loss."""

    place: str
    messages: list[Message]
    answers: list[int]


Sample = Text | Completion | Chat


class Notes:
    """Counts oddities in the data that are no errors, but that the user should hear of."""

    def __init__(self) -> None:
        self._counts, self._first_places = Counter[str](), dict[str, str]()

    def add(self, what: str, place: str) -> None:
        self._counts[what] += 1
        self._first_places.setdefault(what, place)

    def lines(self) -> list[str]:
        return [
            f"{self._counts[what]:,} {what}; the first is {place}"
            for what, place in self._first_places.items()
        ]


def sample_of(record: object, place: str, notes: Notes) -> Sample:
    if not isinstance(record, dict):
        raise ValueError(f"{place} must be an object with {_SHAPES}")
    row = known_keys(record, KEYS, place)
    given = {key for key, value in row.items() if not _is_empty(value)}
    for key, value in known_keys(record, UNUSED_KEYS, place).items():
        if not _is_empty(value):
            notes.add(f'row(s) have "{key}", which is not trained on', place)
    if "messages" in given:
        return _chat(place, [], _messages(row, "messages", place), notes)
    if "text" in given or ("" in row.values() and not given):
        if {"prompt", "completion"} <= given:
            notes.add('row(s) give their "text", and not their "prompt" and "completion"', place)
        return Text(place, [_string(row, "text", place) if given else ""])
    if "completion" not in given or row.get("prompt") is None:
        found = [f"{key} (empty)" if _is_empty(value) else key for key, value in record.items()]
        raise ValueError(needed_columns(place, found))
    if isinstance(row["prompt"], list) or isinstance(row["completion"], list):
        prompt, completion = (_messages(row, key, place) for key in ("prompt", "completion"))
        return _chat(place, prompt, completion, notes)
    return Completion(place, _string(row, "prompt", place), _string(row, "completion", place))


def known_keys(record: Mapping[str, T], keys: Collection[str], place: str) -> dict[str, T]:
    """The values of `keys`, whatever their letter case and the spaces around them."""
    pairs = [(name, value) for key, value in record.items() if (name := _plain(key)) in keys]
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"{place} repeats a key in another letter case; keep one of them")
    return found


def needed_columns(place: str, found: Iterable[str]) -> str:
    return f"{place} must have {_SHAPES}, but has: {', '.join(found) or 'nothing'}"


def _is_empty(value: object) -> bool:
    """Whether `value` is a table's filler for an unused column. pandas writes NaN there."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _plain(key: str) -> str:
    return key.strip().lower()


def _string(row: Mapping[str, object], key: str, place: str) -> str:
    if not isinstance(value := row[key], str):
        raise ValueError(f'"{key}" on {place} must be a string, but is {value!r:.40}')
    return value


def _chat(place: str, prompt: list[Message], rest: list[Message], notes: Notes) -> Chat:
    answers = [
        at
        for at, message in enumerate(rest, start=len(prompt))
        if _plain(message["role"]) in _ANSWERING_ROLES and message.get("weight") != 0
    ]
    if not answers:
        notes.add('chat(s) have no message of the role "assistant", and teach nothing', place)
    if odd := [each["role"] for each in prompt + rest if each["role"] not in _USUAL_ROLES]:
        notes.add(
            'chat(s) have unusual roles, which the template gets in place of "user" or "assistant"',
            f"{place}, with {odd[0]!r:.40}",
        )
    return Chat(place, prompt + rest, answers)


def _messages(row: Mapping[str, object], key: str, place: str) -> list[Message]:
    messages = row[key]
    if isinstance(messages, str):  # as a CSV file has them
        try:
            json.dumps(messages := json.loads(messages), ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f'"{key}" on {place} must be a list of messages, or one in JSON, but: {error}'
            ) from None
    if not isinstance(messages, list) or not messages:
        raise ValueError(f'"{key}" on {place} must be a list of messages, but is {messages!r:.40}')
    return [
        _message(message, f'message {number} of "{key}" on {place}')
        for number, message in enumerate(messages, start=1)
    ]


def _message(message: object, place: str) -> Message:
    """Check a message, and keep its other keys for the chat template.

    Keys with None are dropped, since a table gives each message the keys of all.
    """
    given = message if isinstance(message, dict) else {}
    own = known_keys(given, ("role", "content"), place)
    others = {k: v for k, v in given.items() if v is not None and _plain(k) not in own}
    role, content = own.get("role"), own.get("content")
    if content is None and others.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(
            f'{place} must be an object with the strings "role" and "content", '
            f"but is {message!r:.80}"
        )
    return {"role": role, "content": content, **others}
