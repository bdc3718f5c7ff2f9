"""What becomes of a save that fails in the background."""

import multiprocessing
import sys
from concurrent.futures import wait

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ranks
from commands import started
from loops import full_disk_on_the_last_rank
from zpp_train import load, prepare, resume, save
from zpp_train._checkpoint import exit_status


def job():
    model = nn.Linear(64, 64)
    return prepare(model, torch.optim.AdamW(model.parameters()))


def failed_save(folder, pair):
    with full_disk_on_the_last_rank():
        wait([future := save(folder, *pair, background=True)])
    return future


def fail_and_go_on(folder):
    pair = job()
    failed_save(folder, pair)
    assert list(exit_status.unnoticed.values()) == [folder]
    with full_disk_on_the_last_rank(), pytest.raises(OSError, match="rank 1: cannot write"):
        save(folder, *pair, background=True)
    assert save(folder, *pair, extra={"whole": True}, background=True).done()
    assert not exit_status.unnoticed
    assert resume(folder, *pair) == {"whole": True}

    failed_save(folder, pair)
    with pytest.raises(OSError, match="rank 1: cannot write"):
        load(folder, *pair)
    assert not exit_status.unnoticed

    save(folder, *pair, extra={"whole": True})
    future = failed_save(folder, pair)
    if dist.get_rank() == 0:
        assert isinstance(future.exception(), OSError)
    assert load(folder, *pair) == {"whole": True}
    assert not exit_status.unnoticed


def test_one_ranks_failure_reaches_all_and_the_next_save_really_saves(tmp_path):
    ranks.run(2, 1, fail_and_go_on, tmp_path)


def end_after_a_failure(folder, handling):
    future = failed_save(folder, pair := job())
    if handling == "result":
        with pytest.raises(OSError, match="cannot write"):
            future.result()
    elif handling == "save":
        save(folder, *pair, background=True)


@pytest.mark.parametrize(("handling", "status"), [(None, 1), ("result", 0), ("save", 0)])
def test_a_process_fails_unless_it_has_seen_the_failure_or_saved_again(handling, status, tmp_path):
    context = multiprocessing.get_context("forkserver")
    (process := context.Process(target=end_after_a_failure, args=(tmp_path, handling))).start()
    process.join()
    assert process.exitcode == status


# A plain script ends in another way than multiprocessing's children. This one is spared the
# seconds that importing torch takes.
SCRIPT = """
import atexit, concurrent.futures, sys, threading
from zpp_train._checkpoint import exit_status
atexit.register(print, "the hook ran")
(log := open(sys.argv[1] + "/log", "w")).write("flushed")
exit_status.watch(task := concurrent.futures.Future())
fail = lambda: (exit_status.unnoticed.update(key=sys.argv[1]), task.set_result(None))
threading.Timer(0.1, fail).start()
"""


def test_a_script_whose_last_save_fails_shuts_down_in_order_and_exits_with_1(tmp_path):
    with started(sys.executable, "-c", SCRIPT, str(tmp_path)) as process:
        output = process.communicate()[0]
    assert process.returncode == 1, output
    assert f"the last save in {tmp_path} failed" in output
    assert ("the hook ran" in output, (tmp_path / "log").read_text()) == (True, "flushed")


def save_less_after_a_failure(folder):
    failed_save(folder, pair := job())
    save(folder / "weights", *pair, weights_only=True)
    assert exit_status.unnoticed
    save(folder, *pair)
    assert not exit_status.unnoticed


def test_weights_alone_do_not_make_up_for_a_failed_checkpoint(tmp_path):
    ranks.run(1, 1, save_less_after_a_failure, tmp_path)
