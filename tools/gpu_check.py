"""Check zpp on this machine's GPUs in under ten minutes, and write a report for a bug.

The checks run one after another in jobs of real ranks. If one fails or passes its time limit, its
job is ended, and a new job goes on with the next.
"""

import argparse
import importlib
import itertools
import platform
import subprocess
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from gpu_check_job import Job, JobError
from gpu_check_ranks import BACK_ENDS, CHECKS, FAILING, PLANTED_ERROR, Check
from zpp_core import Topology
from zpp_train._cli import options

_ONE, _SEVERAL = Topology(1, 1), Topology(2, 2)
_SECONDS_TO_START, _SECONDS_TO_EXIT = 60, 30


class Report:
    """Each line goes to the terminal and the file at once, so an interrupted run keeps its part."""

    def __init__(self, path: Path) -> None:
        path.write_text("")
        self.path, self.counts = path, Counter[str]()
        self.started = self._last = time.monotonic()

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def add(self, verdict: str, name: str, text: str) -> None:
        self.counts[verdict] += 1
        before, self._last = self._last, time.monotonic()
        line, _, details = text.partition("\n")
        self.write(f"{verdict:<8}{name:<22}{self._last - before:4.0f} s  {line}")
        if details:
            self.write(textwrap.indent(details.rstrip(), " " * 8))


class Runner:
    def __init__(self, report: Report, seconds: float, is_small: bool) -> None:
        self._report, self._is_small = report, is_small
        self._deadline, self._several = report.started + seconds, _SEVERAL

    def run(self, checks: Sequence[Check]) -> None:
        for _, alike in itertools.groupby(checks, lambda each: (each.is_alone, each is FAILING)):
            pending = list(filter(self._has_modules, alike))
            while pending and time.monotonic() < self._deadline:
                topology = _ONE if pending[0].is_alone else self._several
                names = [check.name for check in pending]
                with Job(names, topology, torch.cuda.device_count(), self._is_small) as job:
                    self._follow(job, pending)
            for check in pending:
                self._report.add("NOT RUN", check.name, "the time for all checks is over")

    def _follow(self, job: Job, pending: list[Check]) -> None:
        """Takes from `pending` each check that `job` gets to."""
        allowance = _SECONDS_TO_START
        try:
            while pending:
                check = pending.pop(0)
                name, seconds, allowance = check.name, self._left(check.seconds + allowance), 0
                if check is FAILING:
                    self._report.add("ok", name, job.wait_for_failure(PLANTED_ERROR, seconds))
                    return
                is_well, text = job.next_outcome(seconds)
                self._report.add("ok" if is_well else "FAILED", name, text)
            name = "the ranks' exit"
            job.wait_for_success(self._left(_SECONDS_TO_EXIT))
        except JobError as error:
            self._report.add("FAILED", name, str(error))
            if name == BACK_ENDS.name:
                self._report.write("The remaining checks run on one rank.")
                self._several = _ONE

    def _left(self, seconds: float) -> float:
        return min(seconds, max(0, self._deadline - time.monotonic()))

    def _has_modules(self, check: Check) -> bool:
        try:
            for name in check.modules:
                importlib.import_module(name)
        except ImportError:
            self._report.add("skipped", check.name, f"it needs {' and '.join(check.modules)}")
            return False
        return True


def _setting() -> Iterator[str]:
    version = _output_of("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    yield f"zpp at {version}; Python {platform.python_version()} on {platform.platform()}"
    yield f"torch {torch.__version__}, CUDA {torch.version.cuda or 'not built in'}"
    if torch.cuda.is_available():
        gpu, count = torch.cuda.get_device_properties(0), torch.cuda.device_count()
        driver = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        size = f"{gpu.total_memory / 1e9:.0f} GB"
        yield f"{count} × {gpu.name} (sm_{gpu.major}{gpu.minor}, {size}), driver {driver}"
        yield f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}\n"


def _output_of(*command: str) -> str:
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        output = ""
    return output.partition("\n")[0] or "unknown"


def main() -> int:
    parser = argparse.ArgumentParser("gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run only the checks whose names have one of these")
    add("--report", type=Path, default="gpu-check.txt", help="(default: gpu-check.txt)")
    add("--seconds", type=options.positive, default=570, help="for all checks (default: 570)")
    add("--small", action="store_true", help="use small tensors, whose speeds mean nothing")
    arguments = parser.parse_args()
    for word in arguments.words:
        if not any(word in name for name in CHECKS):
            parser.error(f"no check has {word!r} in its name; they are: {'; '.join(CHECKS)}")
    words = arguments.words or [""]
    try:
        report = Report(arguments.report)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    for line in _setting():
        report.write(line)
    if torch.cuda.is_available():
        chosen = [check for name, check in CHECKS.items() if any(word in name for word in words)]
        Runner(report, arguments.seconds, arguments.small).run(chosen)
    else:
        advice = "check the driver" if torch.version.cuda else "install a CUDA build of torch"
        report.add("FAILED", "a GPU", f"torch finds none; {advice}")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in report.counts.items())
    report.write(f"\n{counts}, in {time.monotonic() - report.started:.0f} s")
    print(f"The report is in {report.path}")
    return int(not report.counts.keys() <= {"ok", "skipped"})


if __name__ == "__main__":
    sys.exit(main())
