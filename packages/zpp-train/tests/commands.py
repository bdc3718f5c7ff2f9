"""Running the installed `zpp` command."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ranks
from ports import reserved_port
from strict.processes import with_gpus

ZPP = str(Path(sys.executable).with_name("zpp"))
TORCHRUN = sys.executable, "-m", "torch.distributed.run"  # A borrowed torch has no scripts.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def can_emulate_nodes():
    return (
        shutil.which("ip")
        and shutil.which("tc")
        and os.geteuid() == 0
        and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0
    )


needs_namespaces = pytest.mark.skipif(not can_emulate_nodes(), reason="needs root and iproute2")


@contextlib.contextmanager
def started(*command, backend=None):
    """A command in a session of its own, as in a terminal, which is emptied afterwards.

    It sees GPUs if `backend`, by default that of `ranks.run`, is "nccl".
    """
    on_gpus = (backend or ranks.default_backend) == "nccl"
    devices = with_gpus() if on_gpus else contextlib.nullcontext({"CUDA_VISIBLE_DEVICES": ""})
    with (
        devices as environ,
        subprocess.Popen(
            command,
            env=os.environ | _LOOPBACK | environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell's background job, as pytest may be, ignores Ctrl-C, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(*command, backend=None):
    with started(*command, backend=backend) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def two_torchruns(*commands, backend=None):
    """The output and the status of each, as two nodes of one rank."""
    torchrun = [*TORCHRUN, "--no-python", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={reserved_port()}"]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(*torchrun, f"--node-rank={node}", *command, backend=backend)
            )
            for node, command in enumerate(commands)
        ]
        return [(node.communicate(timeout=200)[0], node.returncode) for node in nodes]


def members(process):
    """The living processes of a command's session."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, session, *_ = path.read_text().rpartition(")")[2].split()
            if int(session) == process.pid and state != "Z":
                found.append(int(path.parent.name))
    return found
