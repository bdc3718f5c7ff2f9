"""`python -m strict COMMAND...` runs a command whose Python processes all have the simulated GPU."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import strict

_HERE = Path(__file__).parent

strict.native.built()
with tempfile.TemporaryDirectory() as folder:
    paths = str(_HERE / "startup"), str(_HERE.parent), os.environ.get("PYTHONPATH")
    environ = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "ZPP_STRICT_RECORDS": folder}
    status = subprocess.run(sys.argv[1:], env=os.environ | environ).returncode
    jobs = defaultdict[object, dict[int, strict.Record]](dict)
    for path in Path(folder).iterdir():
        job, rank, record = pickle.loads(path.read_bytes())
        jobs[job][rank] = record
    for records in jobs.values():
        strict.check([records[rank] for rank in sorted(records)])
sys.exit(status)
