"""Settings shared by the tests of all packages."""

import contextlib
import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

import ranks

os.environ["HF_HUB_OFFLINE"] = "1"  # No test needs the Hub, but bitsandbytes would ask it.
_cache = tempfile.TemporaryDirectory(prefix="zpp-cache-")
os.environ["ZPP_CACHE"] = _cache.name
ranks.take_turns()  # The commands that tests start have ranks too.

settings.register_profile(
    "zpp",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("zpp")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["nccl", "gloo"],
        default="nccl",
        help="what joins the ranks: nccl on GPUs, which are simulated if need be, or gloo on CPUs",
    )
    parser.addoption(
        "--fresh-ranks",
        action="store_true",
        help="start new ranks for every call, to see whether a test depends on an earlier one",
    )


def pytest_configure(config):
    ranks.default_backend = config.getoption("backend")


def pytest_collection_finish():
    # Otherwise each full collection would visit all objects of torch and transformers.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _reused_ranks(pytestconfig):
    with contextlib.nullcontext() if pytestconfig.getoption("fresh_ranks") else ranks.reused():
        yield


@pytest.fixture(params=["nccl", "gloo"])
def each_backend(request, monkeypatch):
    """For tests of the code in which GPUs and CPUs take different branches."""
    monkeypatch.setattr(ranks, "default_backend", request.param)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
