"""Compare `zpp plan` with `zpp bench` on 2×2 and 4×1. Exits with 1 on a miss. Needs root.

Local steps run alone, on a link so slow that they wait for it.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ZPP = str(Path(sys.executable).with_name("zpp"))
# The plan's name for each of the bench's contenders.
ROWS = {
    "zpp, node": "zpp, node",
    "zpp, world": "zpp, world",
    "HSDP": "HSDP",
    "FSDP2, fully sharded": "ZeRO-3",
}
LOCAL = "zpp, 32 local steps"


def zpp(*argv: object) -> str:
    return subprocess.run(
        [ZPP, *map(str, argv)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def check(nodes: int, ranks_per_node: int, file: Path, options: str, rows: dict[str, str]) -> bool:
    """The unthrottled step of the first of `rows` is taken as the compute."""
    shape = "--nodes", nodes, "--ranks-per-node", ranks_per_node
    zpp("bench", *shape, "--steps=6", "--json", file, *options.split())
    report = json.loads(file.read_text())
    free = {each["contender"]: each for each in report["results"] if each["mbit"] is None}
    slow = {each["contender"]: each for each in report["results"] if each["mbit"]}
    mbit, compute = slow[first := next(iter(rows))]["mbit"], free[first]["median_seconds"]
    job = "--parameters", report["parameters"], "--link-mbit", mbit, "--compute-seconds", compute
    plan, is_close = zpp("plan", *shape, *job, "--backend=gloo", "--local-steps=32"), True
    print(f"{nodes}×{ranks_per_node} at {mbit} Mbit/s, with {compute:.3f} s of compute:")
    for name, row in rows.items():
        bits, seconds = map(float, re.findall(rf"^{row}  .* (\S+) +(\S+)$", plan, re.M)[0])
        sent = 8 * statistics.mean(slow[name]["sent_bytes"]) / report["parameters"]
        errors = bits / sent - 1, seconds / slow[name]["median_seconds"] - 1
        is_close &= abs(errors[0]) <= 0.05 and abs(errors[1]) <= 0.25
        print(f"  {row:<20} bytes {errors[0]:+.1%}  step time {errors[1]:+.1%}", flush=True)
    return is_close


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        file, shapes = Path(folder, "bench.json"), ((2, 2), (4, 1))
        results = [check(*shape, file, "--only node world fsdp2", ROWS) for shape in shapes]
        results.append(check(4, 1, file, "--only local --no-hsdp --link-mbit 1", {LOCAL: LOCAL}))
    sys.exit(not all(results))
