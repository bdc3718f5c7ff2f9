"""Text and JSON as people save them."""

import json
import re
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 1_000_000
MAX_NESTING = 32
_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\\n]++|\\.)*+"?)|(?P<comment>(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z))'
    r'|[{}\[\],:]|[^\s"{}\[\],:/#]+|\S'
)


def read_unicode(path: Path, max_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32, with no byte-order mark and with \\n for every line end."""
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
    """JSON with comments and trailing commas. Nothing but comments gives None."""

    def problem(position: int, what: str) -> ValueError:
        line = first_line + text.count("\n", 0, position)
        return ValueError(f"line {line} of {path} {what}")

    blanks: list[tuple[int, int]] = []
    scopes: list[set[str]] = []
    last, last_at, ends_value = "", 0, False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if match["comment"]:
            if token.startswith("/*") and not token.endswith("*/", 2):
                raise problem(match.start(), "opens a comment that is never closed")
            blanks.append(match.span())
            continue
        if token in ("{", "["):
            scopes.append(set())
            if len(scopes) > MAX_NESTING:
                raise problem(match.start(), f"is nested more than {MAX_NESTING} levels deep")
        elif token in ("}", "]"):
            del scopes[-1:]
            blanks += [(last_at, last_at + 1)] if last == "," and ends_value else []
        elif token == ":" and scopes and last.startswith('"'):
            if (key := _unescaped(last)) in scopes[-1]:
                raise problem(last_at, f"repeats the key {last}; keep one of them")
            scopes[-1].add(key)
        ends_value = last not in ("", "{", "[", ",", ":")
        last, last_at = token, match.start()
    if last == "," and ends_value:
        blanks.append((last_at, last_at + 1))
    if last == "null" and not text[:last_at].strip():
        raise problem(last_at, "must be an object, not null")
    try:
        return json.loads(_blanked(text, blanks)) if last else None
    except json.JSONDecodeError as error:
        what = f"is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
        raise problem(error.pos, what) from None
    except ValueError as error:  # a number with thousands of digits
        raise problem(0, f"starts JSON that cannot be read: {error}") from None


def _unescaped(string: str) -> str:
    try:
        return str(json.loads(string)) if "\\" in string else string[1:-1]
    except ValueError:  # The parser will say where.
        return string


def _blanked(text: str, spans: list[tuple[int, int]]) -> str:
    """Spaces keep every other character on its line and column."""
    parts: list[str] = []
    at = 0
    for start, stop in sorted(spans):
        parts += text[at:start], re.sub(r"[^\n]", " ", text[start:stop])
        at = stop
    return "".join(parts) + text[at:]
