"""Run `zpp train` under two torchruns with a folder each, and take away one node and its folder.

The other must go on by itself from the last checkpoint, and export. Each node is lost once.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
from ports import reserved_port

STEPS, SAVE_EVERY, PATIENCE = 40, 5, 300


@contextlib.contextmanager
def node(folder: Path, port: int, *, hosts_the_meeting: bool) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=1:2"]
    command += ["--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
    command += [f"--rdzv-conf=is_host={int(hosts_the_meeting)}"]
    command += [str(Path(sys.executable).with_name("zpp")), "train", f"--output={folder}"]
    command += [f"--steps={STEPS}", f"--save-every={SAVE_EVERY}", "--batch-size=2", "--timeout=60"]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with (
        folder.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, env=environ, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            kill(process)


def kill(agent: subprocess.Popen) -> None:
    """With its ranks, which have sessions of their own."""
    if agent.poll() is None:
        agent.send_signal(signal.SIGSTOP)
        for children in Path(f"/proc/{agent.pid}/task").glob("*/children"):
            for child in children.read_text().split():
                os.kill(int(child), signal.SIGKILL)
        agent.kill()
        agent.wait()


def lose(lost: int, root: Path) -> None:
    """torchrun numbers the nodes of one host in the order in which they were started."""
    port = reserved_port()
    folders, left = [root / "first", root / "second"], 1 - lost
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(node(folder, port, hosts_the_meeting=number == left))
            for number, folder in enumerate(folders)
        ]
        deadline = time.monotonic() + PATIENCE
        while not all((folder / "checkpoints" / "zpp-000002").exists() for folder in folders):
            assert time.monotonic() < deadline, "the job has not saved twice"
            assert all(agent.poll() is None for agent in agents), "the job has ended"
            time.sleep(0.02)
        kill(agents[lost])
        shutil.rmtree(folders[lost])
        start, log = time.monotonic(), folders[left].with_suffix(".log")
        while not (resumed := re.search(r"Resumed at step (\d+)", log.read_text())):
            assert time.monotonic() < start + PATIENCE, "the job has not resumed"
            assert agents[left].poll() is None, "the job has ended"
            time.sleep(0.2)
        seconds = time.monotonic() - start
        assert agents[left].wait(PATIENCE) == 0
    assert "2 node(s)" in folders[0].with_suffix(".log").read_text()
    assert "1 node(s)" in log.read_text()
    assert 2 * SAVE_EVERY <= int(resumed[1]) < STEPS
    assert (folders[left] / "model.safetensors").exists()
    print(f"Node {lost} was lost; {seconds:.0f} s later node {left} went on from step {resumed[1]}")


if __name__ == "__main__":
    for number in map(int, sys.argv[1:] or "01"):
        with tempfile.TemporaryDirectory() as temporary:
            try:
                lose(number, Path(temporary))
            except BaseException:
                for path in sorted(Path(temporary).glob("*.log")):
                    print(f"{path.name}:\n{path.read_text()}")
                raise
