"""`zpp doctor`, on healthy jobs and on jobs with a planted fault."""

import contextlib
import io
import os
import re
import threading

import pytest
import torch
import torch.distributed as dist

import ranks
import zpp_train
from commands import ZPP, needs_namespaces, output_of, started
from zpp_comm import NodeExchange
from zpp_quant import _backends, _cuda
from zpp_train._cli import main
from zpp_train._cli.bench.network import INTERFACE, emulated_nodes
from zpp_train._cli.doctor import command
from zpp_train._cli.doctor.back_ends import NoConnectionError, _Trial
from zpp_train._cli.doctor.training import after_resuming
from zpp_train._job import joining, leaving


def doctor(*options):
    """This rank's status and output."""

    def abandon(_, line):
        print(line)
        raise SystemExit(1)

    ranks.patch(leaving, "abandon", abandon)
    ranks.patch(command, "_MOST_BYTES", 1 << 18)
    arguments = main.parse(["doctor", *map(str, options)])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = arguments.start(arguments, options)
        except SystemExit as ending:
            status = ending.code
    return status, output.getvalue()


def test_alone_it_names_versions_and_kernels():
    output = output_of(ZPP, "doctor")
    assert re.search(rf"torch +{re.escape(torch.__version__)}", output)
    assert re.search(r"kernels +\w+ kernels for int4, int8 match the reference", output)


def test_in_a_job_it_measures_both_links_trains_and_leaves_no_file(tmp_path):
    (status, output), *others = ranks.run(2, 2, doctor, "--train", tmp_path)
    assert (status, others) == (0, [(0, "")] * 3), output
    assert "2 node(s) of 2 rank(s)" in output
    assert len(re.findall(r"(inside a node|between nodes) +[1-9][\d,]* Mbit/s", output)) == 2
    assert len(re.findall("(node|world), (exact|default|resumed) +differs from", output)) == 6
    assert list(tmp_path.iterdir()) == []


def with_no_gloo_on_the_last_node(*options):
    """The default group has started, as NCCL does where only gloo has the wrong interface."""
    if dist.get_rank():
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    return doctor("--timeout=9999", *options)


def test_gloo_is_tried_between_nodes_that_nccl_connects():
    for status, output in ranks.run(
        2, 1, with_no_gloo_on_the_last_node, backend="nccl", fresh=True
    ):
        assert status == 1
        assert re.search(r"gloo does not connect the ranks \(rank 1 on .*absent0", output)
        assert "set GLOO_SOCKET_IFNAME to the interface that reaches the other nodes" in output


@needs_namespaces
def test_gloo_on_the_loopback_address_ends_both_nodes_with_the_fix():
    shared = "MASTER_ADDR=10.0.0.1", "MASTER_PORT=29500", "WORLD_SIZE=2"
    with emulated_nodes(2) as nodes, contextlib.ExitStack() as stack:
        processes = []
        for rank, node in enumerate(nodes):
            prefix = "ip", "netns", "exec", node, "env", *shared, f"RANK={rank}"
            processes.append(stack.enter_context(started(*prefix, ZPP, "doctor", "--timeout=9999")))
        for process in processes:
            output = process.communicate()[0]
            assert process.returncode == 1
            assert "zpp doctor: error: gloo does not connect the ranks" in output
            assert re.search(f"has GLOO_SOCKET_IFNAME=lo, and the interfaces .*{INTERFACE}", output)


def meeting(backend):
    store = dist.group.WORLD.get_group_store()
    return joining.Meeting(store, dist.get_rank(), dist.get_world_size(), backend, ranks.device())


def refusals():
    with pytest.raises(NoConnectionError, match=r"finds a GPU on \S+, but none on"):
        _Trial(meeting(["nccl", "gloo"][dist.get_rank()]), 60)
    silence = threading.Event()
    with pytest.raises(NoConnectionError, match=r"no answer .* set NCCL_SOCKET_IFNAME"):
        _Trial(meeting("nccl"), 0.1).run("nccl", silence.wait if dist.get_rank() else lambda: None)
    silence.set()


def test_a_node_without_its_gpu_and_a_silent_back_end_are_named_on_all_ranks():
    ranks.run(2, 1, refusals)


def with_no_kernels_on_the_last_rank():
    if dist.get_rank():
        ranks.patch(_cuda, "unavailable", lambda _: "NVRTC did not load")
    _backends._backend.cache_clear()
    return doctor()


def test_a_gpu_that_would_run_the_reference_fails_the_check():
    found = ranks.run(1, 2, with_no_kernels_on_the_last_rank, backend="nccl", fresh=True)
    (first, output), (second, _) = found
    assert (first, second) == (1, 1)
    assert re.search("but on rank 1: FAILED: .*much slower: NVRTC did not load", output)
    assert re.search("result +FAILED: kernels", output)


def with_a_driver(path):
    ranks.patch(command, "_NVIDIA_DRIVER", path)
    on_purpose = doctor()
    del os.environ["CUDA_VISIBLE_DEVICES"]
    return on_purpose, doctor()


def test_a_gpu_that_torch_cannot_use_fails_the_check_unless_it_is_hidden(tmp_path):
    [((on_purpose, _), (status, output))] = ranks.run(1, 1, with_a_driver, tmp_path, backend="gloo")
    assert (on_purpose, status) == (0, 1)
    assert re.search("device +FAILED: CPU.*NVIDIA's driver", output)


def with_faults(folder):
    """One node's gradients get lost, and a resume loses the moments."""
    add, load = NodeExchange.add_gradient, zpp_train.load

    def lossy(exchange, tensor, gradient, **options):
        add(exchange, tensor, gradient * dist.get_rank(), **options)

    ranks.patch(NodeExchange, "add_gradient", lossy)
    ranks.patch(zpp_train, "resume", lambda *args: load(*args, weights_only=True))
    return doctor("--train", folder)


def test_wrong_gradients_and_a_wrong_resume_fail_the_check(tmp_path):
    (first, output), (second, _) = ranks.run(2, 1, with_faults, tmp_path)
    assert (first, second) == (1, 1)
    assert len(re.findall("(node|world), (exact|default|resumed) +FAILED", output)) == 6, output


def with_a_folder_of_its_own(folders):
    return after_resuming(zpp_train.Config(), folders[dist.get_rank()])


def test_nodes_with_their_own_folders_resume_and_leave_them_empty(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("node") for _ in range(2)]
    assert ranks.run(2, 1, with_a_folder_of_its_own, folders)[0].is_well
    assert [list(folder.iterdir()) for folder in folders] == [[], []]


def name_a_missing_folder(folder):
    with pytest.raises(command.UsageError, match="no folder on this node"):
        doctor("--train", folder / "typo" if dist.get_rank() else folder)


def test_a_missing_folder_is_refused_on_all_ranks_before_any_training(tmp_path):
    ranks.run(2, 1, name_a_missing_folder, tmp_path)
