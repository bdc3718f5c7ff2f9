"""The options of `zpp train` as a JSON file: reading one, and writing those that a run uses."""

import argparse
import difflib
import json
from pathlib import Path

from zpp_train._base.files import read_json_object
from zpp_train._cli.train import flags

_VERSION_KEY, _VERSION = "zpp-settings", 1


def take_as_defaults(path: Path, command: argparse.ArgumentParser) -> None:
    """Make the file's values the defaults, so that flags win. They pass the flags' checks."""
    try:
        command.set_defaults(**_read(path.expanduser(), _actions(command)))
    except ValueError as error:
        command.error(f"argument --settings: {error}")


def as_text(arguments: argparse.Namespace, **found: object) -> str:
    """The options as a file for `--settings`, with absolute paths.

    `found` has the defaults that only the running job knows.
    """
    flags.add_to(command := argparse.ArgumentParser())
    values = vars(arguments) | found
    kept: dict[str, object] = {_VERSION_KEY: _VERSION}
    for key, action in _actions(command).items():
        needed = flags.NEEDS.get(action.dest)
        if (value := values[action.dest]) is None or value is False:
            continue
        if needed is None or values[needed]:
            is_name = action.type is None and isinstance(value, str) and not action.choices
            kept[key] = _plain(value, may_be_path=is_name or isinstance(value, Path))
    return json.dumps(kept, indent=2) + "\n"


def _actions(command: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {
        action.dest.replace("_", "-"): action
        for action in command._actions
        if action.dest not in ("help", "settings")
    }


def _read(path: Path, actions: dict[str, argparse.Action]) -> dict[str, object]:
    values, keys = dict[str, object](), dict[str, str]()
    for key, value in read_json_object(path).items():
        name = key.lower().replace("_", "-").removeprefix("--")
        if keys.setdefault(name, key) != key:
            raise ValueError(f'{path} has both "{keys[name]}" and "{key}"; keep one of them')
        if name == _VERSION_KEY:
            if value != _VERSION:
                raise ValueError(f"{path} has version {value!r}, but this zpp reads {_VERSION}")
        elif name not in actions:
            close = difflib.get_close_matches(name, actions, 1)
            hint = f'did you mean "{close[0]}"?' if close else "`zpp train --help` lists them"
            raise ValueError(f'{path} has the key "{key}", which is no option; {hint}')
        elif value is not None:
            try:
                values[actions[name].dest] = _checked(value, actions[name])
            except argparse.ArgumentTypeError as error:
                raise ValueError(f'"{key}" in {path}: {error}') from None
    return values


def _checked(value: object, action: argparse.Action) -> object:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"{json.dumps(value)} is not true or false")
        return value
    if isinstance(value, list) and value and all(type(each) is int for each in value):
        value = ",".join(map(str, value))
    if type(value) not in (str, int, float):
        raise argparse.ArgumentTypeError(f"{json.dumps(value)} is no number and no string")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if action.choices is not None and text not in action.choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(action.choices)}")
    text = str(Path.home()) + text[1:] if text.startswith("~/") else text  # as a shell would
    return action.type(text) if callable(action.type) else text


def _plain(value: object, *, may_be_path: bool) -> object:
    """`value` for JSON. A name that is an existing path, perhaps with `:SUBSET`, turns absolute."""
    if may_be_path and any(Path(p).exists() for p in (str(value), str(value).partition(":")[0])):
        return str(Path(str(value)).absolute())
    return value if type(value) in (bool, int, float, tuple) else str(value)
