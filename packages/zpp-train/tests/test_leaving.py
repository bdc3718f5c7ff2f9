"""One rank's error ends a job whose back end, like NCCL, would not notice."""

import json
import re
import sys
from pathlib import Path

import pytest

from commands import output_of, two_torchruns

SCRIPT = str(Path(__file__).with_name("leaving_job.py"))
RAISING = ["raise", "raise-own", "raise-own-finally", "raise-own-atexit", "raise-gloo"]
EXITING = ["exit", "exit-own", "exit-gloo"]
FAILED = r"zpp: rank 0 stops, because rank 1 on \S+ failed: ValueError: .*a bad batch"


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """For each scenario, each rank's status and log."""
    folder, scenarios = tmp_path_factory.mktemp("leaving"), [*RAISING, *EXITING, "done", "done-own"]
    output_of("env", "OMP_NUM_THREADS=1", sys.executable, SCRIPT, folder, *scenarios)
    statuses = json.loads((folder / "statuses").read_text())

    def ending(name):
        lines = (folder / name).read_text().splitlines()
        return statuses[name], "\n".join(line for line in lines if not line.startswith("[Gloo]"))

    return {each: [ending(f"{each} {rank}") for rank in range(2)] for each in scenarios}


@pytest.mark.parametrize("scenario", RAISING)
def test_an_exception_ends_every_rank_and_comes_first_in_each_log(scenario, endings):
    (first_status, first_log), (status, log) = endings[scenario]
    assert (first_status, status) == (1, 1)
    assert re.match(FAILED, first_log)
    assert "Traceback" in log.splitlines()[0]
    assert "a bad batch" in log.splitlines()[-1]


@pytest.mark.parametrize("scenario", EXITING)
def test_sys_exit_ends_the_ranks_that_wait_for_that_one(scenario, endings):
    (first_status, first_log), (status, _) = endings[scenario]
    assert (first_status, status) == (1, 3)
    assert re.match(r"zpp: rank 0 stops, because rank 1 on \S+ exited", first_log)


@pytest.mark.parametrize("scenario", ["done", "done-own"])
def test_a_rank_with_work_of_its_own_outlasts_the_others(scenario, endings):
    assert endings[scenario] == [(0, "rank 0 has finished its own work"), (0, "")]


def test_an_exception_ends_the_torchrun_of_another_node():
    command = sys.executable, SCRIPT, "", "raise"
    (first, first_status), (second, status) = two_torchruns(command, command)
    assert (first_status, status) == (1, 1)
    assert re.search(FAILED, first.partition("Traceback")[0])
    assert "a bad batch" in second.partition("ChildFailedError")[0]


def test_notices_from_before_a_restart_do_not_count():
    import torch.distributed as dist

    from zpp_train._job.notices import Board, Notice

    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    assert Board(store, has_new_keys=True).post("failed", Notice("before"))
    reader, writer = (Board(store, has_new_keys=False) for _ in range(2))
    assert reader.first("failed") is None
    assert [writer.post("failed", Notice(text)) for text in ("now", "later")] == [True, False]
    assert reader.first("failed") == Notice("now")
