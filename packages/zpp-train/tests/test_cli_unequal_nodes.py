"""The `zpp` command on nodes that differ in their ranks, their batch sizes or their speed."""

import contextlib
import dataclasses
import io
import itertools
import re
import signal
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ranks
from test_doctor import doctor
from test_plan import rows, run
from zpp_core import Topology, predict_memory, predict_world_traffic
from zpp_train._cli import main
from zpp_train._cli.launch import UsageError
from zpp_train._cli.plan.shapes import of_count
from zpp_train._cli.train import batches, command, task

load_file = pytest.importorskip("safetensors.torch").load_file


def train(options, folder=None, signalled_step=None, seconds_a_window=0):
    """The code, the output, and the windows of each micro-batch. Only those move the clock."""
    taken = []

    def demo(arguments):
        real = task.demo(arguments)

        def loss(batch):
            if real.model.training:
                taken.append(batch.joined().cpu())
                if len(taken) == signalled_step:
                    signal.raise_signal(signal.SIGTERM)
            return real.loss(batch)

        return dataclasses.replace(real, loss=loss, held_out_windows=7)

    clock = SimpleNamespace(perf_counter=lambda: seconds_a_window * sum(map(len, taken)))
    options = f"train --precision=fp32 --weights=exact --gradients=exact {options}".split()
    arguments = main.parse(options + [f"--output={folder}"] * bool(folder))
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
    ):
        patch.setattr(task, "_WIDTH", 32)
        patch.setattr(command, "demo", demo)
        patch.setattr(batches, "time", clock)
        code = arguments.run_rank(arguments)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return code, output.getvalue(), taken


def held_out_loss(output):
    return float(re.search(r"Held-out loss: ([\d.]+)", output)[1])


def with_sizes_of_their_own(root):
    own = "--steps=3 --batch-size=" + ("1" if dist.get_rank() < 2 else "4")
    assert train(own, root / "resumed", signalled_step=1)[0] == 128 + signal.SIGTERM
    refused = [
        train(options) for options in ("--batch-size=1,2,3", f"--batch-size={1 + dist.get_rank()}")
    ]
    resumed = train("--steps=3 --batch-size=1,4 --layout=world", root / "resumed")
    return resumed, refused


def test_nodes_with_their_own_batch_sizes_train_and_resume_as_one_process_would(tmp_path):
    (code, output, _), refused = ranks.run(2, (2, 1), with_sizes_of_their_own, tmp_path)[0]
    [(_, expected, _)] = ranks.run(1, 1, train, "--steps=3 --batch-size=6", tmp_path / "alone")
    assert code == 0, output
    for text in ("2 node(s) of 2+1 rank(s)", "--batch-size 1,4", "Resumed at step 2"):
        assert text in output
    assert held_out_loss(output) == pytest.approx(held_out_loss(expected), abs=2e-4)
    ours, theirs = (
        load_file(tmp_path / name / "model.safetensors") for name in ("resumed", "alone")
    )
    assert_close(ours["blocks.0.up.weight"], theirs["blocks.0.up.weight"], rtol=0, atol=1e-5)
    assert [each[0] for each in refused] == [2, 2]
    assert "--batch-size has 3 numbers, but the job has 2 node(s)" in refused[0][1]
    assert "the ranks of node 0 have [1, 2] as --batch-size" in refused[1][1]


def with_a_slow_node():
    options = "--steps=9 --local-steps=4 --batch-size=3 --balance"
    return train(options, seconds_a_window=1000 * (1 + dist.get_rank()))


def test_balancing_moves_windows_to_the_faster_node_and_uses_each_once():
    (code, output, fast), (_, _, slow) = ranks.run(2, 1, with_a_slow_node)
    assert code == 0, output
    assert re.findall("After step .*", output) == ["After step 4, the nodes have --batch-size 4,2"]
    assert [[*map(len, own)] for own in (fast, slow)] == [[3] * 4 + [n] * 5 for n in (4, 2)]
    corpus = task.demo(main.parse(["train"])).corpus
    for pair in zip(fast, slow, strict=True):
        expected = corpus.batch(corpus.take(6)).joined()
        assert sorted(torch.cat(pair).tolist()) == sorted(expected.tolist())


def test_a_command_with_balance_still_runs_on_one_node():
    [(code, output, _)] = ranks.run(1, 1, with_a_slow_node)
    assert (code, "After step" in output) == (0, False), output


nodes = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 9), st.floats(0.1, 9)), min_size=2)


@given(nodes.filter(lambda found: len(found) < 6))
def test_balanced_sizes_keep_the_total_are_no_slower_and_deal_out_every_window(nodes):
    counts, sizes, seconds = zip(*nodes, strict=True)
    found = batches.balanced(sizes, seconds, sizes, counts)
    before, after = (sum(map(int.__mul__, counts, each)) for each in (sizes, found))
    assert abs(after - before) <= max(counts) / 2
    for size, new, taken in zip(sizes, found, seconds, strict=True):
        assert 1 <= new <= 2 * size
        assert taken * (new / size) <= max(seconds)
    places = [batches.own_places(found, Topology.of(counts, rank)) for rank in range(sum(counts))]
    assert sorted(itertools.chain(*places)) == list(range(after))


def test_the_plan_shows_the_busiest_node_and_the_fullest_rank_in_any_order(capsys):
    outputs = []
    for sizes in ("4,1,2", "2,4,1"):
        run("plan", "--parameters=1e9", "--ranks-per-node", sizes)
        outputs.append(capsys.readouterr().out)
    assert "3 node(s) of 4+1+2 rank(s)" in outputs[0]
    first, second = map(rows, outputs)
    assert_close(first, second, rtol=0.01, atol=0)
    assert "HSDP" not in first
    shapes = of_count(10**9).shapes
    sent = predict_world_traffic(shapes, Topology.of((4, 1, 2))).total_bytes
    assert first["zpp, world"][1] == pytest.approx(8 * sent / 1e9, abs=0.01)
    lone = predict_memory(shapes, Topology.of((4, 1, 2), 4), accumulation_steps=1).device_bytes
    assert 0 < float(re.search(r"zpp, node +([\d.]+) GB", outputs[0])[1]) - lone / 1e9 < 1
    with pytest.raises(UsageError, match="--nodes is 3, but --ranks-per-node has 2 numbers"):
        run("plan", "--parameters=1e9", "--nodes=3", "--ranks-per-node=4,2")


def test_the_doctor_measures_both_links_of_unequal_nodes():
    (status, output), *others = ranks.run(2, (1, 2), doctor)
    assert (status, others) == (0, [(0, "")] * 2), output
    assert "zpp plan --nodes 2 --ranks-per-node 1,2 " in output
    assert len(re.findall(r"(inside a node|between nodes) +[1-9][\d,]* Mbit/s", output)) == 2
