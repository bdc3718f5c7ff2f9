"""Whole processes that die, stall, lose their link, or are told to stop."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import pytest
from torch.distributed.distributed_c10d import _world

import models
import ranks
from commands import TORCHRUN, ZPP, members, needs_namespaces, output_of, started
from loops import Recipe, prepared
from ports import reserved_port
from zpp_train._cli.bench.network import INTERFACE, emulated_nodes

TIMEOUT = 8
SMALL = ("train", "--batch-size=1", "--precision=fp32")


def wait_for_a_checkpoint(folder, *processes):
    while not list(folder.glob("checkpoints/zpp-??????")):
        assert all(process.poll() is None for process in processes), processes[0].stdout.read()
        time.sleep(0.02)


def endings_after(failure, layout, folder):
    """For each rank that is left: its exit code, its last line, and the seconds that it took.

    It runs on gloo, since on NCCL torch's watchdog ends such a job with a message of its own.
    """
    with contextlib.ExitStack() as stack:
        nodes = stack.enter_context(emulated_nodes(2)) if failure == "cut" else None
        shared = [f"MASTER_PORT={reserved_port()}", "WORLD_SIZE=4", "LOCAL_WORLD_SIZE=2"]
        shared += ["OMP_NUM_THREADS=1", f"MASTER_ADDR={'10.0.0.1' if nodes else '127.0.0.1'}"]
        shared += [f"GLOO_SOCKET_IFNAME={INTERFACE}"] if nodes else []
        options = f"--layout={layout} --timeout={TIMEOUT} --steps=9999 --save-every=5".split()
        processes = []
        for rank in range(4):
            prefix = ["ip", "netns", "exec", nodes[rank // 2]] if nodes else []
            command = [*prefix, "env", *shared, f"RANK={rank}", ZPP, *SMALL, *options]
            processes.append(
                stack.enter_context(started(*command, "--output", folder, backend="gloo"))
            )
        wait_for_a_checkpoint(folder, *processes)
        time.sleep(0.1)
        if nodes:  # Packets vanish, and no rank is told.
            output_of(
                "ip", "-n", nodes[0].replace("node0", "switch"), "link", "set", "port1", "nomaster"
            )
        else:
            processes.pop().send_signal(signal.SIGKILL if failure == "killed" else signal.SIGSTOP)
        start, endings = time.monotonic(), []
        for process in processes:
            last_line = process.communicate(timeout=120)[0].strip().splitlines()[-1]
            endings.append((process.returncode, last_line, time.monotonic() - start))
        return endings


@pytest.mark.parametrize(
    ("failure", "layout"),
    [("killed", "world"), ("stalled", "node"), pytest.param("cut", "node", marks=needs_namespaces)],
)
def test_a_lost_rank_ends_the_others_with_what_they_waited_for(failure, layout, tmp_path):
    endings = endings_after(failure, layout, tmp_path)
    for rank, (code, line, _) in enumerate(endings):
        assert code == 1
        assert re.search(
            rf"(error: rank {rank}|rank {rank} stops, because .*) was waiting for ", line
        )
    assert any(f"more than {TIMEOUT} s" in line for _, line, _ in endings) == (failure != "killed")


def timeouts():
    config = {"timeout": 47, "hpz": 2}
    prepared(Recipe(models.Plain, layout="world", config=config))
    back_ends = [
        group._get_backend(kind) for group in _world.pg_map for kind in group._device_types
    ]
    return [each.options._timeout.total_seconds() for each in back_ends]


def test_one_timeout_reaches_every_group_and_the_one_that_was_there():
    for found in ranks.run(1, 4, timeouts):
        assert len(found) > 3
        assert set(found) == {47}


def parent(stat):
    with contextlib.suppress(OSError):
        return int(stat.read_text().rpartition(")")[2].split()[1])


def killed_under_torchrun(folder, options):
    torchrun = [*TORCHRUN, "--max-restarts=1", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={reserved_port()}"]
    with started(*torchrun, "--no-python", ZPP, *options, "--output", folder) as process:
        wait_for_a_checkpoint(folder, process)
        stats = [path for path in Path("/proc").glob("[0-9]*/stat") if parent(path) == process.pid]
        os.kill(int(stats[-1].parent.name), signal.SIGKILL)
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    return output


def test_zpp_train_ends_with_the_same_weights_after_sigterm_and_after_torchruns_restart(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(ranks, "default_backend", "gloo")  # It is about signals and processes.
    # At one window a batch, the usual held-out text would take longer than the training.
    (text := tmp_path / "text").write_text(" ".join(map(str, range(1000))))
    options = *SMALL, text, "--steps=40", "--save-every=7", "--nodes=2", "--ranks-per-node=1"
    output_of(ZPP, *options, "--output", tmp_path / "unbroken")
    expected = (tmp_path / "unbroken" / "model.safetensors").read_bytes()
    assert len(list((tmp_path / "unbroken" / "checkpoints").iterdir())) == 2

    with started(ZPP, *options, "--output", tmp_path / "stopped") as process:
        wait_for_a_checkpoint(tmp_path / "stopped", process)
        process.terminate()
        step = process.communicate()[0].partition("Stopped at step ")[2].partition(",")[0]
        assert (process.returncode, members(process)) == (128 + signal.SIGTERM, [])
    output = output_of(ZPP, *options, "--output", tmp_path / "stopped")
    assert f"Resumed at step {int(step)} " in output
    assert "Resumed at step" in killed_under_torchrun(tmp_path / "killed", options)
    for name in ("stopped", "killed"):
        assert (tmp_path / name / "model.safetensors").read_bytes() == expected
