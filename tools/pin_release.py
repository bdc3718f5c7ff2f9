"""Record the installed release's public surface and stored files, for testing/release.

Run it once for a release, with an interpreter that has that release installed:
`python tools/pin_release.py COMMIT`.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

TESTING = Path(__file__).resolve().parent.parent / "testing"
sys.path[:0] = [str(TESTING), str(TESTING / "release")]

import release_jobs as jobs  # noqa: E402
import release_surface  # noqa: E402

import ranks  # noqa: E402


def write_json(path, entries):
    """One line for each name."""
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def write_files(folder):
    expected, stepped = {}, {}
    for name, (nodes, ranks_per_node, settings) in jobs.CHECKPOINTS.items():
        path = folder / name
        expected[name] = ranks.run(nodes, ranks_per_node, jobs.write_checkpoint, path, settings)
        (found,) = ranks.run(1, 1, jobs.step_from_checkpoint, path, {})
        expected[f"{name} in fp32"], stepped[name] = found
    path = folder / "engine"
    expected["engine"] = ranks.run(1, 1, jobs.write_engine, path)
    found = ranks.run(1, 2, jobs.step_from_engine, path, 2)[0]
    expected["engine, stepped"], stepped["engine"] = found
    torch.save(stepped, folder / "stepped.pt")
    for stage, size in ((0, 1), (2, 2)):
        expected[f"optimizer-{stage}"] = ranks.run(1, size, jobs.write_optimizer, folder, stage)[0]
    for format in jobs.FROZEN_FORMATS:
        expected[f"frozen-{format}"] = jobs.write_frozen(folder, format)
    return expected | {"quantized": jobs.write_quantized(folder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release's, which names its folder")
    folder = jobs.PINNED / parser.parse_args().commit
    if folder.exists():
        parser.error(f"{folder} exists, and a release is pinned only once; name a new one")
    folder.mkdir(parents=True)
    write_json(folder / "surface.json", ranks.run(1, 1, release_surface.describe)[0])
    write_json(folder / "expected.json", write_files(folder))


if __name__ == "__main__":
    main()
