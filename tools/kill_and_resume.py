"""Kill jobs at random moments, and resume each to the bits of an unbroken run.

A job is `resumable.train` on two nodes of two ranks. Each kill is aimed at a random moment of one
phase on one rank, and the other ranks are killed once that one is dead.
"""

import argparse
import ctypes
import functools
import os
import random
import shutil
import signal
import struct
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.testing import assert_close

import zpp_train
from zpp_train._checkpoint import folder as folders
from zpp_train._checkpoint import save as saving
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._runtime.optimizer import PreparedOptimizer

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "testing"), str(ROOT / "packages" / "zpp-train" / "tests")]
import ranks  # noqa: E402
import resumable  # noqa: E402

LAYOUTS, FIRST_STEPS = ("node", "world"), (0, 3)
# The functions that each phase consists of. Where they nest, the later phase counts.
PHASES = {
    "start-up": [(resumable, "prepared")],
    "resume": [(zpp_train, "resume")],
    "a step": [
        (resumable, "loss_at"),
        (PreparedOptimizer, "backward"),
        (PreparedOptimizer, "step"),
    ],
    "a save": [(zpp_train, "save"), (saving, "write_checkpoint")],
    "pruning": [(folders, "delete")],
}


class Aim(NamedTuple):
    """So many seconds after that rank has begun a phase's call of this number."""

    rank: int
    phase: str
    call: int
    seconds: float


def kill_after(seconds: float) -> None:
    """The kernel's timer. A thread would need the GIL, and miss a phase of a millisecond."""
    library, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGKILL, 0).ljust(64, b"\0")
    delay = struct.pack("llll", 0, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    assert library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert library.timer_settime(timer, 0, delay, None) == 0


def disks_in(folder: Path, copies: int | None) -> list[Path]:
    """With `copies`, each node has its own."""
    return [folder / "first", folder / "second"] if copies else [folder, folder]


def train(folder: Path, layout: str, copies: int | None, stop: int = resumable.STEPS) -> tuple:
    ranks.patch(zpp_train, "save", functools.partial(zpp_train.save, copies=copies))
    return resumable.train(disks_in(folder, copies)[dist.get_rank() // 2], layout, stop)


def watched(
    folder: Path, layout: str, copies: int | None, aim: Aim | None = None
) -> dict[str, list[float]]:
    """Train, and return the seconds of each phase's calls. The victim notes its phase in a file."""
    seconds, active = defaultdict(list), []
    is_victim, log = aim is not None and aim.rank == dist.get_rank(), None

    def note() -> None:
        if log is not None:
            phase = max(active, key=list(PHASES).index, default="between phases")
            os.pwrite(log, phase.ljust(20).encode(), 0)

    def timed(phase: str, function):
        def run(*args, **kwargs):
            nonlocal log
            call = len(seconds[phase])
            seconds[phase].append(0.0)
            active.append(phase)
            if is_aimed_at := is_victim and (phase, call) == (aim.phase, aim.call):
                log = os.open(f"{folder}.phase", os.O_WRONLY | os.O_CREAT, 0o600)
            note()
            if is_aimed_at:
                kill_after(aim.seconds)
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[phase][call] = time.perf_counter() - start
                active.remove(phase)
                note()

        return run

    for phase, places in PHASES.items():
        for owner, name in places:
            ranks.patch(owner, name, timed(phase, getattr(owner, name)))
    train(folder, layout, copies)
    if is_victim:
        time.sleep(10)  # The kill is on its way.
    return dict(seconds)


class Job:
    """A layout, and the checkpoints that the job finds when it starts."""

    def __init__(
        self, folder: Path, layout: str, first: int, expected: list, copies: int | None
    ) -> None:
        self.layout, self.first, self._expected = layout, first, expected
        self._start, self._copies = folder / "start", copies
        self._start.mkdir(parents=True)
        ranks.run(2, 2, train, self._start, layout, copies, first)
        timing = shutil.copytree(self._start, folder / "timing")
        self._seconds = ranks.run(2, 2, watched, timing, layout, copies, fresh=True)

    def aim(self, phase: str, generator: random.Random) -> Aim:
        """Each moment of the phase is as likely as any other."""
        calls = [
            Aim(rank, phase, call, seconds)
            for rank, phases in enumerate(self._seconds)
            for call, seconds in enumerate(phases.get(phase, ()))
        ]
        (chosen,) = generator.choices(calls, [call.seconds for call in calls])
        return chosen._replace(seconds=chosen.seconds * generator.random())

    def kill_and_resume(self, folder: Path, aim: Aim) -> tuple[str, int]:
        """Returns the phase in which the kill fell, and the step from which the job went on."""
        shutil.copytree(self._start, folder)
        try:
            ranks.run(2, 2, watched, folder, self.layout, self._copies, aim, fresh=True)
        except AssertionError as error:
            if not any(sign in str(error) for sign in ("the process died", "LostRank", "gloo")):
                raise
        else:
            raise AssertionError("no rank was killed")
        phase, saved = Path(f"{folder}.phase").read_text().strip(), [0]
        disks = disks_in(folder, self._copies)
        for node, disk in enumerate(disks):
            # Those of its own ranks, if the other disk has no copy of them.
            files = range(2 * node, 2 * node + 2) if self._copies == 1 else range(4)
            for checkpoint in map(Checkpoint, folders.published(disk)):
                checkpoint.verify(files)
                saved.append(checkpoint.rank_state(files[0])["extra"]["step"])
        results = ranks.run(2, 2, train, folder, self.layout, self._copies)
        firsts, states = zip(*results, strict=True)
        assert set(firsts) == {max(saved)}, f"it went on from {firsts}, but had saved {saved}"
        assert max(saved) >= self.first, f"the checkpoint of step {self.first} was lost"
        assert_close(states, self._expected, rtol=0, atol=0)
        # A draft stays for as long as the other disk has its checkpoint.
        kept = {path.name for disk in disks for path in folders.published(disk)}
        drafts = {path.name.partition(".")[0] for path in folder.rglob("*.partial")}
        assert firsts[0] == resumable.STEPS or drafts <= (kept if self._copies else set())
        return phase, firsts[0]


def main(root: Path, kills: int, seed: int, copies: int | None) -> int:
    jobs = []
    for layout in LAYOUTS:
        expected = resumable.unbroken(root / layout, layout)
        jobs += [
            Job(root / f"{layout}-{first}", layout, first, expected, copies)
            for first in FIRST_STEPS
        ]
    generator, phases, firsts, failures = random.Random(seed), Counter(), Counter(), 0
    start = time.perf_counter()
    for number in range(kills):
        phase = list(PHASES)[number % len(PHASES)]
        candidates = [job for job in jobs if job.first or phase != "resume"]
        job = candidates[number // len(PHASES) % len(candidates)]
        aim = job.aim(phase, generator)
        label = f"{number + 1}: {job.layout} from step {job.first}, rank {aim.rank}"
        try:
            with tempfile.TemporaryDirectory(dir=root) as folder:
                phase, first = job.kill_and_resume(Path(folder, "checkpoints"), aim)
        except Exception:
            failures += 1
            print(f"{label} FAILED after {aim}\n{traceback.format_exc()}", flush=True)
            continue
        phases[phase] += 1
        firsts[first] += 1
        print(f"{label}, killed in {phase}, resumed at step {first}", flush=True)
    print(f"{kills - failures} of {kills} kills were resumed to the bits of an unbroken run")
    print(f"Kills by the phase that they fell in: {dict(phases)}")
    print(f"Restarts by the step that they went on from: {dict(sorted(firsts.items()))}")
    print(f"A kill and its restart took {(time.perf_counter() - start) / kills:.1f} s")
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--seed", type=int, default=0, help="of the moments (default: 0)")
    parser.add_argument("--copies", type=int, choices=(1, 2), help="gives each node its own disk")
    arguments = parser.parse_args()
    if arguments.kills < 1:
        parser.error(f"--kills is {arguments.kills}; it must be at least 1")
    with tempfile.TemporaryDirectory() as root, ranks.reused():
        sys.exit(main(Path(root), arguments.kills, arguments.seed, arguments.copies))
