"""A program that was written against a release keeps working."""

import argparse
import json
import pickle

import pytest
from release_jobs import RELEASES
from release_surface import breaks, describe, flags_of, parameters_of

import ranks
import zpp_train


def test_a_release_is_pinned():
    assert RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_name_parameter_and_flag_of_a_release_is_still_accepted(release):
    earlier = json.loads((release / "surface.json").read_text("utf-8"))
    (today,) = ranks.run(1, 1, describe, earlier, backend="gloo")
    found = breaks(earlier, today)
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("module", "name"), [("_config", "Config"), ("_trainer.arguments", "TrainingArguments")]
)
def test_the_classes_that_pickles_of_8f0e0be_name_are_found(module, name):
    pytest.importorskip("transformers")
    assert pickle.loads(f"czpp_train.{module}\n{name}\n.".encode()) is getattr(zpp_train, name)


def function(parameters):
    return {"f": {"parameters": parameters_of(eval(f"lambda {parameters}: None"))}}


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("a, b=1, *, c=2", "a, b=1, d=0, *, e=0, c=2, **more", True),
        ("a, b=1, *, c=2", "a=0, b=1, c=2", True),
        ("a, /, b", "x, b", True),
        ("a, b=1", "a", False),
        ("a, b=1", "a, **more", False),
        ("a, b=1", "a, c=1", False),
        ("a, b", "b, a", False),
        ("a, b=1", "a, c=0, b=1", False),
        ("a, b=1", "a, b=2", False),
        ("a, b=1", "a, b", False),
        ("a, b=1", "a, *, b=1", False),
        ("a, b=1", "a, /, b=1", False),
        ("a", "a, b", False),
        ("a", "a, *, b", False),
        ("*, a", "*, b=0", False),
        ("a, *more", "a", False),
        ("a, *more", "a, b=0, *more", False),
        ("a, **more", "a", False),
    ],
)
def test_a_signature_may_only_grow(old, new, is_compatible):
    assert (not breaks(function(old), function(new))) == is_compatible


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"writable": True}, {"writable": False}),
        ({"writable": False}, {"parameters": []}),
        ({"exports": ["a"]}, {"exports": ["b"]}),
        ({"bases": ["torch.Module"]}, {"bases": []}),
        ({"demands": ["reduce"]}, {"demands": ["reduce", "sum"]}),
    ],
)
def test_a_name_must_stay_what_it_was(old, new):
    assert not breaks({"a": old}, {"a": old, "b": new})
    assert breaks({"a": old}, {"a": new})
    assert breaks({"a": old}, {"b": old}) == ["a is gone"]


def command(name="train", flag="--layout", other=None, **changes):
    parser = argparse.ArgumentParser()
    add = parser.add_subparsers().add_parser(name).add_argument
    add(flag, **{"choices": ["node", "world"], "default": "node"} | changes)
    if other:
        add(other)
    return flags_of("zpp", parser)


@pytest.mark.parametrize(
    ("changes", "is_compatible"),
    [
        ({"choices": ["ring", "node", "world"]}, True),
        ({"other": "--seed"}, True),
        ({"name": "fit"}, False),
        ({"flag": "--shape"}, False),
        ({"choices": ["node"]}, False),
        ({"default": "world"}, False),
        ({"nargs": 2}, False),
        ({"required": True}, False),
        ({"other": "text"}, False),
    ],
)
def test_a_command_may_only_grow(changes, is_compatible):
    assert (not breaks(command(), command(**changes))) == is_compatible
