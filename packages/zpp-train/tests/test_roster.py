"""The groups that follow from a view of the coordinator's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zpp_train._base.address import Address
from zpp_train._elastic.roster import Status, calls_for_meeting, conclude, senior


def node(name, **fields):
    return Status(name, "127.0.0.1", [1], **fields)


def member(name, generation=1, **fields):
    usual = {"group": f"group {generation}", "generation": generation, "steps": 10 * generation}
    return node(name, **usual | fields)


def names(view):
    return (roster := conclude(view)) and "".join(each.name for each in roster.nodes)


READY = {"ticket": "t"}


@pytest.mark.parametrize(
    ("view", "group"),
    [
        pytest.param([node("a", **READY), node("b")], None, id="founders wait for each other"),
        pytest.param([node("a", **READY), node("b", is_working=False)], "a", id="unless it hangs"),
        pytest.param([node("a", **READY), member("b")], None, id="a new node waits for the job"),
        pytest.param(
            [node("a", **READY), member("b", is_working=False)], None, id="even for a stalled one"
        ),
        pytest.param([member("a", **READY), node("b")], "a", id="the job waits for no new node"),
        pytest.param([member("a", **READY), member("b")], "a", id="nor for a silent mate"),
        *(
            pytest.param(
                [member("a", **READY, job="x"), node("b", **READY, job=job, steps=steps)],
                group,
                id=f"a checkpoint of job {job!r} at step {steps}",
            )
            for job, steps, group in [
                *(("x", 99, "ab"), ("y", 99, "a"), ("", 99, "a")),
                *(("x", 5, "ab"), ("y", 5, "a"), ("", 5, "ab")),
            ]
        ),
        pytest.param([member("a", **READY, mates=["b"]), member("b")], None, id="a mate is coming"),
        pytest.param([member("a", **READY), member("b", 2)], None, id="one that was left behind"),
        pytest.param([member("a", 2, **READY), member("b"), node("c", **READY)], "ac", id="stale"),
        pytest.param(
            [node("a", **READY, unreached=["b"]), member("b", **READY)], "b", id="the junior yields"
        ),
        pytest.param(
            [member("a", **READY, unreached=["b", "c"]), member("b", **READY), node("c", **READY)],
            "bc",
            id="the one that reaches nobody yields",
        ),
    ],
)
def test_a_meeting_ends_when_all_that_belong_in_it_are_there(view, group):
    assert names(view) == group


@given(st.lists(st.sets(st.sampled_from("abcde")), min_size=5, max_size=5))
def test_no_group_has_two_nodes_that_cannot_reach_each_other(unreached):
    pairs = zip("abcde", unreached, strict=True)
    roster = conclude([node(n, **READY, unreached=sorted(cut - {n})) for n, cut in pairs])
    assert roster.nodes
    assert not any(a.name in b.unreached for a in roster.nodes for b in roster.nodes)


def test_of_two_groups_at_least_one_goes_to_the_other():
    own, twin, newer = member("a"), member("b", group="other"), member("c", 2)
    assert calls_for_meeting(own, [own, twin])
    assert calls_for_meeting(own, [own, newer])
    assert not calls_for_meeting(newer, [own, newer, member("d", 2), node("e")])


def test_the_job_is_that_of_the_node_that_was_admitted_first():
    early, late = node("z", digests=["1"], admitted=1), node("a", digests=["2"])
    assert senior([late, early], 0) is early


@pytest.mark.parametrize("text", ["host:29510", "10.0.0.1:1", "[::1]:65535"])
def test_an_address_is_written_as_it_was_read(text):
    assert str(Address.parse("it", text)) == text


@pytest.mark.parametrize("text", ["host", ":1", "h:0", "h:65536", "http://h:1", "h:1/", "u@h:1", 5])
def test_anything_else_is_no_address(text):
    with pytest.raises(ValueError, match="must be HOST:PORT"):
        Address.parse("it", text)
