"""Compiling the simulated GPU's C++ against the installed torch, once for each version of both."""

import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

_SOURCES = Path(__file__).with_name("csrc")


@functools.cache
def built() -> Path:
    """The library. The first call compiles it, which takes about half a minute."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = Path(tempfile.gettempdir(), f"zpp-strict-{os.getuid()}")
    library = folder / f"{digest.hexdigest()[:16]}.so"
    folder.mkdir(mode=0o700, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(partial := library.with_suffix(".partial"))
            partial.rename(library)
    return library


def _compile(output: Path) -> None:
    home = Path(torch.__file__).parent
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC", "-Wall"]
    command += ["-isystem", home / "include", _SOURCES / "library.cpp", "-o", output]
    command += [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the simulated GPU does not compile:\n{result.stderr}")
