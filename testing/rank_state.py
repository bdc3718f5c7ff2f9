"""What one test could leave in a rank's process for the next. `ranks.py` runs on top of this.

What tests commonly change is put back. Anything else that `traces` sees ends the process.
"""

import gc
import itertools
import logging
import os
import random
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _collective_utils, _redistribute, debug


@contextmanager
def restored() -> Iterator[ExitStack]:
    """Undo the body's changes, and run the callbacks that it adds to the yielded stack."""
    with ExitStack() as undo:
        undo.callback(_forget_groups)
        undo.enter_context(mock.patch.dict(os.environ))
        undo.enter_context(warnings.catch_warnings())
        undo.callback(os.chdir, Path.cwd())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_available():
            undo.callback(torch.cuda.manual_seed_all, 0)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(logging.disable, logging.root.manager.disable)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            undo.callback(signal.signal, number, signal.getsignal(number))
        for logger in (logging.root, logging.getLogger("zpp")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "handlers", list(logger.handlers))
            undo.callback(setattr, logger, "filters", list(logger.filters))
            undo.callback(setattr, logger, "propagate", logger.propagate)
        yield undo


def traces() -> dict[str, object]:
    """The state that `restored` does not put back. A rank is reused only while this is the same."""
    accelerate = sys.modules.get("accelerate.state")
    backends = torch.backends
    return {
        "threads": threading.active_count(),
        "open files and sockets": len(list(Path("/dev/fd").iterdir())),
        "device meshes": sum(type(each) is DeviceMesh for each in gc.get_objects()),
        "file size limit": resource.getrlimit(resource.RLIMIT_FSIZE),
        "accelerate's singletons": bool(accelerate and accelerate.PartialState._shared_state),
        "torch's threads": torch.get_num_threads(),
        "default device": torch.get_default_device(),
        "tf32": (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "anomaly detection": torch.is_anomaly_enabled(),
    }


def _forget_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Meshes of the same ranks compare equal, so DTensor's caches would hand the next test a mesh
    # whose groups are gone.
    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    FakeTensorMode.cache_clear()  # It remembers which GPU was the current one.
    gc.collect()
    # On GPUs, a model's groups wait for the next `prepare` of the same ranks.
    if (groups := sys.modules.get("zpp_train._job.groups")) is not None:
        groups._numbers = itertools.count()
        while groups._abandoned:
            groups._abandoned.popitem()[1].close()
