"""Ranks are reused, and no call can tell."""

import logging
import os
import random
import socket
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ranks
from zpp_train._base.torch_internals import default_timeout, set_default_timeout


@pytest.fixture(autouse=True)
def _own_pool():
    with ranks.reused():
        yield


def pids(**options):
    return set(ranks.run(1, 2, os.getpid, **options))


def look():
    logger = logging.getLogger("zpp")
    return {
        "process": os.getpid(),
        "environment": os.environ.get("ZPP_LEFT_BEHIND"),
        "folder": os.getcwd(),  # noqa: PTH109
        "random numbers": (torch.rand(1).item(), random.random()),
        "logging": (logger.level, len(logger.handlers)),
        "warnings": [action for action, *_ in warnings.filters],
        "torch": (torch.get_default_dtype(), torch.is_grad_enabled()),
        "groups": (dist.get_pg_count(), default_timeout()),
        "host": socket.gethostname(),
    }


def make_a_mess(folder):
    os.environ["ZPP_LEFT_BEHIND"] = "1"
    os.chdir(folder)
    torch.manual_seed(1)
    random.seed(1)
    logging.getLogger("zpp").addHandler(logging.NullHandler())
    logging.getLogger("zpp").setLevel(logging.DEBUG)
    warnings.filterwarnings("error", "left behind")
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    dist.new_group()
    set_default_timeout(timedelta(seconds=7))
    ranks.patch(socket, "gethostname", lambda: "patched")


def test_a_call_sees_nothing_of_the_one_before(tmp_path):
    before = ranks.run(1, 1, look)
    ranks.run(1, 1, make_a_mess, tmp_path)
    assert ranks.run(1, 1, look) == before


def gather_a_sum():
    mesh = init_device_mesh(ranks.device().type, (dist.get_world_size(),))
    shard = DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
    assert (shard + shard).device_mesh is mesh
    assert (shard + shard).full_tensor().tolist() == [2, 2]
    return os.getpid()


def test_dtensors_get_no_mesh_of_an_earlier_call():
    assert set(ranks.run(1, 2, gather_a_sum)) == set(ranks.run(1, 2, gather_a_sum))


def fail_on_rank_1():
    assert dist.get_rank() == 0, "as asked"


def test_a_failure_ends_all_of_its_ranks():
    before = pids()
    with pytest.raises(AssertionError, match=r"(?s)rank 1 failed.*as asked"):
        ranks.run(1, 2, fail_on_rank_1)
    assert not pids() & before


def leave_a_thread():
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()


def leave_tf32_on():
    torch.backends.cuda.matmul.allow_tf32 = True


@pytest.mark.parametrize("leave", [leave_a_thread, leave_tf32_on])
def test_ranks_that_cannot_be_reset_are_replaced(leave):
    before = pids()
    ranks.run(1, 2, leave)
    assert not pids() & before


@pytest.mark.parametrize("options", [{"fresh": True}, {"backend": None}], ids=str)
def test_fresh_ranks_serve_one_call(options):
    kept = pids()
    assert not pids(**options) & kept
    assert pids() == kept
