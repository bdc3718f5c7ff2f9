"""Giving a GPU to all Python processes of a command: the machine's, or else the simulated one."""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import strict

_HERE = Path(__file__).parent


@contextmanager
def with_gpus() -> Iterator[dict[str, str]]:
    """Yield the variables to add. Afterwards, raise if one of the jobs has broken a rule."""
    paths = str(_HERE / "startup"), str(_HERE.parent), os.environ.get("PYTHONPATH")
    environ = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if torch.cuda.is_available():
        yield environ
        return
    strict.native.built()
    with tempfile.TemporaryDirectory() as folder:
        yield environ | {"ZPP_STRICT_RECORDS": folder}
        jobs = defaultdict[object, dict[int, strict.Record]](dict)
        for path in Path(folder).glob("*.record"):
            job, rank, record = pickle.loads(path.read_bytes())
            jobs[job][rank] = record
    for records in jobs.values():
        strict.check([records[rank] for rank in sorted(records)])
