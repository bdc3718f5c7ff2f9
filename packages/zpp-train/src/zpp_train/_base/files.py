"""Reading text and JSON files that people edit, with their varied encodings and comments."""

import json
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 1_000_000
MAX_NESTING = 32


def read_unicode(path: Path, max_bytes: int) -> str:
    """Read UTF-8, UTF-16 or UTF-32 text, drop a byte-order mark, and end all lines with \\n."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file; give a UTF-8 text file")
        if (size := path.stat().st_size) > max_bytes:
            raise ValueError(f"{path} has {size:,} bytes; the limit is {max_bytes:,}")
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not UTF-8 (byte {error.object[error.start]:#04x} on line {line}); "
            f"save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not text; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty; give a file with some text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_unicode(path, MAX_CONFIG_BYTES), path)
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold one JSON object, in braces")
    return value


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """One JSON value, with comments and trailing commas. Nothing but comments gives None."""
    # Training needs no config file, so it must work where hjson is not installed.
    from hjson.decoder import HjsonDecodeError, getNext

    try:
        first, start = getNext(text, 0)
        if not first:
            return None
        value, end = _value_at(text, start)
        if value is None:
            raise _Refused(start, "must be an object, not null")
        extra, end = getNext(text, end + text.startswith(",", end))
        if extra:
            raise json.JSONDecodeError("Extra data", text, end)
        return value
    except _Refused as error:
        position, what = error.args
    except (json.JSONDecodeError, HjsonDecodeError) as error:
        position = error.pos
        what = f"is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
    except IndexError:  # hjson has looked for the end of a comment beyond the end of the text.
        position, what = text.rfind("/*"), "opens a comment that is never closed"
    except ValueError as error:  # A number has thousands of digits.
        position, what = 0, f"starts JSON that cannot be read: {error}"
    line = first_line + text.count("\n", 0, position)
    raise ValueError(f"line {line} of {path} {what}")


class _Refused(Exception):
    """Holds a position in the text, and what is wrong there."""


def _value_at(text: str, start: int, depth: int = 1) -> tuple[Any, int]:
    """The value, and the position of the next thing that is no comment.

    hjson, with which DeepSpeed reads its configs, reads the objects, lists and comments, and `json`
    reads the values in them. `hjson.loads` would take a typo such as `True,` and the rest of its
    line for a string, and would not say where a key is repeated.
    """
    from hjson.decoder import JSONArray, JSONObject, getNext

    starts: list[int] = []

    def member(text: str, at: int) -> tuple[Any, int]:
        starts.append(at)
        value, end = _value_at(text, at, depth + 1)
        if not text.startswith((",", "]", "}"), end):
            raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
        return value, end

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {}
        for (key, value), at in zip(pairs, starts, strict=True):
            if key in found:
                raise _Refused(at, f'repeats the key "{key}"; keep one of them')
            found[key] = value
        return found

    if not text.startswith(("{", "["), start):
        value, end = json.JSONDecoder().raw_decode(text, start)
    elif depth > MAX_NESTING:
        raise _Refused(start, f"is nested more than {MAX_NESTING} levels deep")
    elif text[start] == "[":
        value, end = JSONArray((text, start + 1), member)
    else:
        value, end = JSONObject((text, start + 1), None, True, member, None, as_dict)
    return value, getNext(text, end)[1]
