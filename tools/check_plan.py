"""Compare `zpp plan` with `zpp bench` on 2×2 and 4×1. Exits with 1 on a miss. Needs root."""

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


def zpp(*argv: object) -> str:
    return subprocess.run(
        [ZPP, *map(str, argv)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def check(nodes: int, ranks_per_node: int, file: Path) -> bool:
    shape = "--nodes", nodes, "--ranks-per-node", ranks_per_node
    zpp("bench", *shape, "--steps=6", "--json", file, "--only", "node", "world", "fsdp2")
    report = json.loads(file.read_text())
    free = {each["contender"]: each for each in report["results"] if each["mbit"] is None}
    slow = {each["contender"]: each for each in report["results"] if each["mbit"]}
    mbit, compute = slow["HSDP"]["mbit"], free["zpp, node"]["median_seconds"]
    job = "--parameters", report["parameters"], "--link-mbit", mbit, "--compute-seconds", compute
    plan, is_close = zpp("plan", *shape, *job, "--backend=gloo"), True
    print(f"{nodes}×{ranks_per_node} at {mbit} Mbit/s, with {compute:.3f} s of compute:")
    for name, row in ROWS.items():
        bits, seconds = map(float, re.findall(rf"^{row}  .* (\S+) +(\S+)$", plan, re.M)[0])
        sent = 8 * statistics.mean(slow[name]["sent_bytes"]) / report["parameters"]
        errors = bits / sent - 1, seconds / slow[name]["median_seconds"] - 1
        is_close &= abs(errors[0]) <= 0.05 and abs(errors[1]) <= 0.25
        print(f"  {row:<12} bytes {errors[0]:+.1%}  step time {errors[1]:+.1%}", flush=True)
    return is_close


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = [check(*shape, Path(folder, "bench.json")) for shape in ((2, 2), (4, 1))]
    sys.exit(not all(results))
