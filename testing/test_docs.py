import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/*.md"))]


def example(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def run_alone(folder):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    os.chdir(folder)
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.parametrize(
    "page", list(filter(example, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_of_a_page_run_as_one_script(page, tmp_path):
    (tmp_path / "example.py").write_text(example(page), "utf-8")
    # Starting Python takes longer than an example does, so most run in a fork.
    needs_own_process = page == PAGES[0] or "multiprocessing" in example(page)
    if not (needs_own_process or torch.cuda.is_available()):
        ranks.run(1, 1, run_alone, tmp_path, backend=None)
        return
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environ, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
