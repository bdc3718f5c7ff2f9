"""Running the scripts of examples/ on the ranks of `ranks.run`, and comparing their two forms."""

import contextlib
import difflib
import io
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

import ranks
from zpp_train._base import config

EXAMPLES = Path(__file__).parent.parent / "examples"


def forms(name: str) -> tuple[Path, Path]:
    """The plain script, and the one for zpp."""
    return EXAMPLES / "plain" / f"{name}.py", EXAMPLES / f"{name}.py"


def changed_lines(name: str) -> int:
    """The lines that the zpp form removes or those that it adds, whichever are more."""
    lines = difflib.ndiff(*(path.read_text("utf-8").splitlines() for path in forms(name)))
    signs = [line[0] for line in lines]
    return max(signs.count("-"), signs.count("+"))


def printed(path: Path, *arguments: object) -> str:
    """What the script prints on this rank, with exact wire formats in the place of "auto".

    The rank has its process group already, and keeps it for the next script.
    """
    ranks.patch(config, "_wire_format", lambda *_: "exact")
    ranks.patch(dist, "init_process_group", lambda *_, **__: None)
    ranks.patch(dist, "destroy_process_group", lambda *_: None)
    ranks.patch(sys, "argv", [str(path), *map(str, arguments)])
    os.environ["OMP_NUM_THREADS"] = "1"  # As under torchrun. Accelerate would choose a number.
    with fresh_accelerate(), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()


@contextlib.contextmanager
def fresh_accelerate() -> Iterator[None]:
    """Accelerate keeps the settings of a process's first `Accelerator`, unless it is reset."""
    try:
        yield
    finally:
        if (state := sys.modules.get("accelerate.state")) is not None:
            state.AcceleratorState._reset_state(reset_partial_state=True)
            state.GradientState._reset_state()
