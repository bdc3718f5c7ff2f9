"""Random faults in a job of three nodes that leave and join, against an unbroken run.

It fails if the job hangs, a node ends by itself, two nodes of a group have different anchors, or
the final loss is over 2% worse than that of an unbroken run on as many tokens. Those include the
tokens whose work the faults have destroyed. The nodes are network namespaces, so it needs root.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from faults_node import WINDOWS
from zpp_train._cli.bench.network import INTERFACE, emulated_nodes

SIZES, COORDINATOR = (2, 1, 1), "10.0.0.4:29510"
STEPS_APART, QUIET_STEPS = 48, 400
# A step takes at least so long, or the job would run far ahead while a new process imports torch.
PACE_SECONDS = 0.08
HANG_SECONDS = 120
_ports = count(29600)


class Job:
    """Processes that are started, signalled and ended together, with their lines of JSON."""

    def __init__(self, namespace: str, command: Sequence[object], ranks: int, log: Path) -> None:
        environ = os.environ | {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(next(_ports))}
        environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        self.log, self._path, self.lines = log, log.with_suffix(".jsonl"), list[dict[str, Any]]()
        with self._path.open("w") as out, log.open("w") as errors:
            self.processes = [
                subprocess.Popen(
                    ["ip", "netns", "exec", namespace, *map(str, command)],
                    env=environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdout=out,
                    stderr=errors,
                )
                for rank in range(ranks)
            ]
        self._read, self.is_killed = 0, False

    def poll(self) -> bool:
        """Read its new lines, and say whether it still runs."""
        codes = [process.poll() for process in self.processes]
        if any(codes) and not self.is_killed:
            sys.exit(f"A process has ended with {codes}; see {self.log}")
        with self._path.open("rb") as file:
            file.seek(self._read)
            whole = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, whole))
        self.lines += [json.loads(line) for line in whole if line.startswith(b"{")]
        return None in codes

    @property
    def steps(self) -> int:
        return next((line["steps"] for line in reversed(self.lines) if "steps" in line), 0)

    def kill(self) -> None:
        self.is_killed = True
        for process in self.processes:
            process.kill()
            process.wait()


class Cluster:
    """The last namespace is the coordinator's. A fault that lasts leaves its repair in `_due`."""

    def __init__(self, namespaces: list[str], options: argparse.Namespace) -> None:
        self._namespaces, self._options = namespaces, options
        self.steps = options.faults * STEPS_APART + 2 * QUIET_STEPS
        self.random, self.jobs = random.Random(options.seed), list[Job]()
        self.faults, self.outages = Counter[str](), list[tuple[float, float]]()
        self._due: dict[int, tuple[float, Callable[[], object]]] = {}
        self.nodes: dict[int, Job] = {}
        for node in range(len(namespaces)):
            self._start(node)

    def run(self) -> None:
        furthest, since = 0, time.monotonic()
        while sum(job.poll() for job in self._trainers()):
            for node, (at, repair) in list(self._due.items()):
                if time.monotonic() > at:
                    del self._due[node]
                    repair()
            if (steps := max(job.steps for job in self._trainers())) > furthest:
                furthest, since = steps, time.monotonic()
                done = self.faults.total()
                if done < self._options.faults and steps >= QUIET_STEPS + done * STEPS_APART:
                    self._throw(steps)
                for node in self._dead() if done == self._options.faults else ():
                    self._start(node)
            elif time.monotonic() - since > HANG_SECONDS:
                sys.exit(f"The job hangs at step {furthest}; see {self._options.folder}")
            time.sleep(0.02)

    def _throw(self, steps: int) -> None:
        """One node that has the job's weights is always spared."""
        free = [n for n in range(len(SIZES)) if n not in self._due and not self.nodes[n].is_killed]
        sound = [node for node in free if self.nodes[node].steps > steps - 8]
        spared = self.random.choice(sound) if sound else None
        victims = [node for node in free if node != spared] if sound else []
        kinds = ["join"] * 4 * len(self._dead()) + ["coordinator"] * (len(SIZES) not in self._due)
        kinds += ["kill", "kill", "stop", "hang", "cut", "cut pair"] * len(victims)
        if not kinds:
            return
        kind, seconds = self.random.choice(kinds), self.random.uniform(1, 9)
        node = self.random.choice(self._dead() if kind == "join" else victims or [0])
        node = len(SIZES) if kind == "coordinator" else node
        job, rank = self.nodes[node], self.random.choice(self.nodes[node].processes)
        if kind == "hang" and not job.lines:  # It has no handler yet.
            kind = "stop"
        repair: Callable[[], object] | None = None
        if kind == "join":
            self._start(node)
        elif kind == "kill":
            job.kill()
        elif kind == "coordinator":
            job.kill()
            self.outages.append((time.time(), time.time() + seconds + 8))
            repair = lambda: self._start(node)  # noqa: E731
        elif kind in ("stop", "hang"):
            signals = {"stop": ("SIGSTOP", "SIGCONT"), "hang": ("SIGUSR1", "SIGUSR2")}[kind]
            rank.send_signal(signal.Signals[signals[0]])
            repair = lambda: rank.send_signal(signal.Signals[signals[1]])  # noqa: E731
        else:
            other = "" if kind == "cut" else f"10.0.0.{spared + 1}"
            self._drop(node, other, "add")
            repair = lambda: self._drop(node, other, "delete")  # noqa: E731
        if repair is not None:
            self._due[node] = time.monotonic() + seconds, repair
        self.faults[kind] += 1
        print(
            f"{time.strftime('%X')} {self.faults.total()}. step {steps}: {kind}, node {node}",
            flush=True,
        )

    def _drop(self, node: int, address: str, verb: str) -> None:
        """What the node sends to `address`, or to anyone, then vanishes with no error."""
        others = [f"10.0.0.{other + 1}" for other in range(len(self._namespaces)) if other != node]
        for each in [address] if address else others:
            entry = f"{each} lladdr 02:00:00:00:00:99 dev {INTERFACE}"
            command = f"ip -n {self._namespaces[node]} neighbour {verb.replace('add', 'replace')}"
            subprocess.check_call(f"{command} {entry}".split())

    def _start(self, node: int) -> None:
        log = self._options.folder / f"{len(self.jobs):03}-node{node}.log"
        if node == len(SIZES):
            zpp = Path(sys.executable).with_name("zpp")
            command, ranks = [zpp, "coordinate", "--listen", COORDINATOR], 1
        else:
            command, ranks = trainer(self.steps, self._options.seed), SIZES[node]
            command += ["--coordinator", COORDINATOR, "--pace", PACE_SECONDS]
        self.nodes[node] = Job(self._namespaces[node], command, ranks, log)
        self.jobs.append(self.nodes[node])

    def _trainers(self) -> list[Job]:
        return [self.nodes[node] for node in range(len(SIZES))]

    def _dead(self) -> list[int]:
        return [node for node in range(len(SIZES)) if self.nodes[node].is_killed]


def trainer(steps: int, seed: int) -> list[object]:
    script = Path(__file__).with_name("faults_node.py")
    return [sys.executable, script, "--steps", steps, "--seed", seed]


def problems_of(cluster: Cluster, unbroken: Callable[[int], float]) -> list[str]:
    for job in cluster.jobs:
        job.poll()
    lines = sorted((line for job in cluster.jobs for line in job.lines), key=lambda x: x["time"])
    steps, ends = [x for x in lines if "steps" in x], [x for x in lines if "loss" in x]
    anchors, firsts = defaultdict(list), dict[int, float]()
    for line in steps:
        firsts.setdefault(line["steps"], line["time"])
        if line["anchor"][:1] == [line["steps"]]:
            anchors[line["group"], line["steps"]].append(line["anchor"][1])
    pauses = [(a, b) for a, b in pairwise(sorted(firsts.values())) if b - a > 1]
    usual = [b - a for a, b in pauses if not any(a < end and at < b for at, end in cluster.outages)]
    windows = sum(line["windows"] for line in steps)
    equal_steps = round(windows / WINDOWS / sum(SIZES))
    loss, baseline = ends[0]["loss"], unbroken(equal_steps)
    print(f"\n{cluster.faults.total()} faults in {cluster.steps} steps: {dict(cluster.faults)}")
    groups, compared = {x["group"] for x in steps}, sum(len(x) > 1 for x in anchors.values())
    print(f"{len(groups)} groups, {compared} comparisons of anchors")
    print(
        f"{len(usual)} pauses of over a second with the coordinator up: median "
        f"{statistics.median(usual or [0]):.1f} s, longest {max(usual, default=0):.1f} s, "
        f"{sum(each > 10 for each in usual)} over 10 s. "
        f"Longest of all: {max((b - a for a, b in pauses), default=0):.1f} s"
    )
    print(f"Loss {loss:.4f}, {loss / baseline - 1:+.1%} against {equal_steps} unbroken steps")
    checks = {
        "some faults were not thrown": cluster.faults.total() == cluster._options.faults,
        "anchors differ in a group": all(len(set(each)) == 1 for each in anchors.values()),
        "the nodes end with different weights": [x["weights"] for x in ends]
        == [ends[0]["weights"]] * len(SIZES),
        "the loss is over 2% worse": loss < 1.02 * baseline,
    }
    return [problem for problem, holds in checks.items() if not holds]


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--folder", type=Path, default=Path(__file__).parents[1] / ".nox" / "faults-logs"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with emulated_nodes(len(SIZES) + 1) as namespaces, contextlib.ExitStack() as stack:
        cluster = Cluster(namespaces, options)
        stack.callback(lambda: [job.kill() for job in cluster.jobs])
        cluster.run()

        def unbroken(steps: int) -> float:
            command = [*trainer(steps, options.seed), "--sizes", *SIZES]
            job = Job(namespaces[0], command, sum(SIZES), options.folder / "unbroken.log")
            stack.callback(job.kill)
            while job.poll():
                time.sleep(0.5)
            return float(job.lines[-1]["loss"])

        return "; ".join(problems_of(cluster, unbroken)) or None


if __name__ == "__main__":
    sys.exit(main())
