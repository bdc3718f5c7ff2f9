"""`python -m strict COMMAND...` gives all Python processes of a command a GPU."""

import os
import subprocess
import sys

from strict.processes import with_gpus

with with_gpus() as environ:
    status = subprocess.run(sys.argv[1:], env=os.environ | environ).returncode
sys.exit(status)
