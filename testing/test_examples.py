"""The loops in examples/ print the same numbers with zpp as without it."""

import re

import pytest
from torch.testing import assert_close

import ranks
from example_runs import EXAMPLES, changed_lines, forms, printed


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.rglob("*.py")}))
def test_the_zpp_form_differs_in_at_most_three_lines(name):
    assert 1 <= changed_lines(name) <= 3
    assert ["zpp" in path.read_text("utf-8") for path in forms(name)] == [False, True]


def numbers_of_both(name, arguments):
    outputs = [printed(path, *arguments) for path in forms(name)]
    return [[float(each) for each in re.findall(r"\d+\.\d+", output)] for output in outputs]


@pytest.mark.parametrize(
    ("name", "arguments", "count"),
    [("ddp_loop", ["--steps=6", "--eval-every=3"], 14), ("accelerate_loop", ["--epochs=3"], 6)],
)
def test_the_zpp_form_gives_the_plain_forms_losses(name, arguments, count):
    if "accelerate" in name:
        pytest.importorskip("accelerate")
    plain, ours = ranks.run(2, 2, numbers_of_both, name, arguments)[0]
    assert len(plain) == count
    assert_close(ours, plain, rtol=1e-5, atol=1e-5)
