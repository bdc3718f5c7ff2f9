"""Reading a ds_config.json, so that every key is used, listed as idle, or refused."""

import contextlib
import difflib
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zpp_train._base.files import read_json_object
from zpp_train._frontends.ds_config import keys, values

Source = str | os.PathLike[str] | Mapping[str, Any]
_REMARKS = ("_", "//", "#", "$", "comment")
# How alike an unknown key must be to count as a typo. A typo of a used key is refused, and one of a
# tuning key is ignored. Ignoring wrongly is worse, so it needs the closer match.
_LIKE_A_USED_KEY, _LIKE_A_TUNING_KEY = 0.65, 0.8


@dataclass
class DsConfig:
    """
    Attributes:
        values: by the keys of `keys.USED`, with their types.
        monitors: the settings of each enabled monitor. They may differ between ranks, as a name
            with the time in it does, so they are not among the values.
        auto: the keys whose value is "auto", which are not in `values`.
        idle: the keys that have no effect, as they were written.
        notes: for each key as it was written, how it was understood.
    """

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    monitors: dict[str, dict[str, str]] = field(default_factory=dict)
    auto: set[str] = field(default_factory=set)
    idle: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)

    def section(self, prefix: str) -> dict[str, Any]:
        found = ((key.removeprefix(f"{prefix}."), key) for key in self.values)
        return {short: self.values[key] for short, key in found if short != key}


def read(source: Source) -> DsConfig:
    if isinstance(source, Mapping):
        name, tree = "the config", source
    elif isinstance(source, str | os.PathLike):
        name, tree = os.fspath(source), read_json_object(Path(source).expanduser())
    else:
        raise TypeError(f"config is a {type(source).__name__}; it must be a path or a dict")
    reading = _Reading(DsConfig(name))
    reading.visit_section("", "", tree)
    reading.check_types()
    if problems := reading.problems:
        raise ValueError(f"{name}:{' ' if len(problems) == 1 else chr(10)}" + "\n".join(problems))
    config = reading.config
    for monitor in keys.MONITORS:
        settings = {key: config.values.pop(f"{monitor}.{key}") for key in config.section(monitor)}
        if settings.pop("enabled", False):
            config.monitors[monitor] = settings
    return config


class _Reading:
    def __init__(self, config: DsConfig) -> None:
        self.config = config
        self.problems: list[str] = []
        self._spellings: dict[str, str] = {}
        self._unread: set[str] = set()

    def visit_section(self, path: str, written: str, section: Mapping[Any, Any]) -> None:
        for key, value in section.items():
            name = str(key).strip().lower()
            inner = f"{path}.{name}" if path else keys.RENAMED.get(name, name)
            self._visit(inner, f"{written}.{key}" if path else str(key), value)

    def check_types(self) -> None:
        given, notes = self.config.values, self.config.notes.values()
        if not self.problems and notes and all(note == "no effect: unknown" for note in notes):
            self.problems.append(
                f"none of its keys ({', '.join(self.config.idle[:3])}) is DeepSpeed's; give the "
                f"ds_config itself"
            )
        for part in ("optimizer", "scheduler"):
            keys_there = (key for key in (*given, *self.config.auto) if key.startswith(f"{part}."))
            # The type is refused, so errors in its params are only noise.
            if f"{part}.type" in self._unread:
                self.problems = [p for p in self.problems if f"{part}.params." not in p.lower()]
            elif any(keys_there) and f"{part}.type" not in given:
                self.problems.append(f"{part}.type must name the {part}")
        if kind := given.get("scheduler.type"):
            for key in self.config.section("scheduler.params").keys() - keys.SCHEDULERS[kind]:
                self.problems.append(
                    f"scheduler.params.{key} is nothing to {kind}, which takes "
                    f"{', '.join(keys.SCHEDULERS[kind])}"
                )
        if given.get("bf16.enabled") and given.get("fp16.enabled"):
            self.problems.append("bf16.enabled and fp16.enabled are both true; choose one")

    def _visit(self, path: str, written: str, value: Any) -> None:
        is_auto = value is None or (isinstance(value, str) and value.strip().lower() == "auto")
        if path in keys.MONITORS and isinstance(value, Mapping) and value:
            self.visit_section(path, written, value)
        elif path in keys.TUNING:
            self._pass_over(written, "tuning")
        elif path in keys.LACKING:
            harmless, nearest = keys.LACKING[path]
            if is_auto or _is_harmless(value, harmless):
                self._pass_over(written, "not switched on")
            else:
                self.problems.append(f"zpp lacks {written} ({reprlib.repr(value)}); {nearest}")
        elif path in keys.USED and is_auto:
            if not (value is None and path.startswith("zpp.")):
                self.config.auto.add(path)
            self.config.notes[written] = "the caller's value, or else the default"
        elif is_auto and (path in keys.SECTIONS or path in keys.OLD_OFFLOAD):
            self.config.notes[written] = "the defaults"
        elif path in keys.USED:
            self._set(path, written, value, keys.USED[path][0])
        elif path in keys.OLD_OFFLOAD:
            self._set(keys.OLD_OFFLOAD[path], written, value, _device_of_flag)
        elif path in keys.SECTIONS and isinstance(value, Mapping):
            self.visit_section(path, written, value)
            if not value:
                self._pass_over(written, "empty")
        elif path == keys.ZERO:
            self._set(f"{path}.stage", written, value, _stage_of_flag)
        elif path in keys.SECTIONS:
            self.problems.append(f"{written} is {reprlib.repr(value)}; it must be an object")
        else:
            self._visit_unknown(path, written)

    def _set(self, path: str, written: str, value: Any, parse: values.Parser) -> None:
        try:
            parsed = parse(value)
        except ValueError as wanted:
            self._unread.add(path)
            nearest = keys.NEAREST.get(value.strip().lower()) if isinstance(value, str) else None
            advice = f"zpp lacks that, and the nearest is {nearest}" if nearest else None
            self.problems.append(
                f"{written} is {reprlib.repr(value)}; {advice or f'it must be {wanted}'}"
            )
            return
        first = self._spellings.setdefault(path, written)
        if self.config.values.setdefault(path, parsed) != parsed:
            self.problems.append(f"{first} and {written} are one setting, and disagree; keep one")
        meaning = f"{parsed} ({keys.USED[path][1]})"
        self.config.notes[written] = meaning if written.lower() == path else f"{path} = {meaning}"

    def _visit_unknown(self, path: str, written: str) -> None:
        section, _, name = path.rpartition(".")
        if name.startswith(_REMARKS):
            self.config.notes[written] = "a remark"
            return
        if section in keys.MONITORS:
            self._pass_over(written, f"{section} takes {', '.join(keys.MONITORS[section])}")
            return
        everything = sorted(keys.KNOWN | keys.SECTIONS)
        beside = {k.rpartition(".")[2]: k for k in everything if k.rpartition(".")[0] == section}
        homes = [key for key in everything if key.rpartition(".")[2] == name]
        name = name[:100]  # Comparing takes quadratic time.
        like = next(iter(difflib.get_close_matches(name, beside, 1, _LIKE_A_USED_KEY)), None)
        if homes and set(homes) <= keys.TUNING:
            self._pass_over(written, "tuning")
        elif homes:
            places = " or ".join(home for home in homes if home not in keys.TUNING)
            self.problems.append(f"{written} is in the wrong place; did you mean {places}?")
        elif like and beside[like] not in keys.TUNING:
            self.problems.append(f"{written} is unknown; did you mean {beside[like]}?")
        elif like and difflib.get_close_matches(name, [like], 1, _LIKE_A_TUNING_KEY):
            self._pass_over(written, f"tuning, if it means {like}")
        elif section:
            used = ", ".join(short for short, key in beside.items() if key in keys.USED)
            self.problems.append(f"{written} is unknown" + (used and f"; {section} takes {used}"))
        else:  # DeepSpeed lets a script keep keys of its own here.
            self._pass_over(written, "unknown")

    def _pass_over(self, written: str, reason: str) -> None:
        self.config.idle.append(written)
        self.config.notes[written] = f"no effect: {reason}"


def _is_harmless(value: Any, harmless: object) -> bool:
    if isinstance(value, Mapping):
        switches = [on for key, on in value.items() if str(key).lower() == "enabled"]
        if not switches:
            return not value
        value = "false" if str(switches[0]).lower() == "auto" else switches[0]
    with contextlib.suppress(ValueError):
        value = values.flag(value)
    return bool(harmless == (value.strip().lower() if isinstance(value, str) else value))


def _device_of_flag(value: Any) -> str:
    return "cpu" if values.flag(value) else "none"


def _stage_of_flag(value: Any) -> int:
    try:
        return int(values.flag(value))
    except ValueError:
        raise ValueError('an object, such as {"stage": 3}') from None
