"""A rank that has waited long says for what and for whom, and goes on waiting."""

import gc
import json
import logging
import os
import re
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ranks
from zpp_optim._inner import InnerOptimizer
from zpp_train import Config, prepare
from zpp_train._job import lookout
from zpp_train._job.failures import waiting_for
from zpp_train._job.roll_call import RollCall
from zpp_train._job.whereabouts import by_place

HERE = r"at \S+test_long_waits.py:\d+"


class Log(logging.Handler):
    """Each rank's warnings are in a file, where the ranks that keep it waiting can read them."""

    def __init__(self, folder):
        super().__init__(logging.WARNING)
        self.folder, self.rank, self.case = folder, int(os.environ["RANK"]), None
        logging.getLogger("zpp").addHandler(self)
        ranks.patch(lookout, "_PATIENCE_SECONDS", 1.2)
        ranks.patch(lookout, "_POLL_SECONDS", 0.05)
        ranks.patch(lookout, "_SECONDS_TO_ANSWER", 30)

    def emit(self, record):
        with (self.folder / f"{self.case} {self.rank}").open("a") as file:
            print(record.getMessage(), file=file)

    def until_warned(self, *waiting):
        for _ in range(2000):
            if all(first_warning(self.folder, self.case, rank) for rank in waiting):
                return
            time.sleep(0.02)
        raise AssertionError(f"ranks {waiting} have not all warned in the case {self.case}")


def first_warning(folder, case, rank):
    """On a busy host, ranks also warn of each other before one has reached `until_warned`."""
    path = folder / f"{case} {rank}"
    lines = path.read_text().splitlines() if path.exists() else []
    wanted = "in until_warned()" if case.startswith("own ") else ""
    return next((line for line in lines if wanted in line), None)


def pair(stage):
    model = torch.nn.Linear(8, 8)
    return prepare(model, torch.optim.SGD(model.parameters()), Config(stage=stage))


def backward(model, optimizer):
    optimizer.backward(model(torch.ones(8, device=ranks.device())).sum())


def keep_waiting(folder):
    log, (model, optimizer) = Log(folder), pair(stage=2)
    own_group = dist.new_group([0, 1], backend="gloo")

    def begin(case):
        backward(model, optimizer)
        dist.barrier()  # On a busy host, a roll call could otherwise find a rank in its backward.
        log.case = case

    begin("own code")
    if log.rank == 3:
        log.until_warned(0, 1, 2)
    optimizer.step()
    dist.barrier()

    begin("own collective")
    if log.rank == 0:
        log.until_warned(1, 2, 3)
    if log.rank < 2:
        dist.all_reduce(torch.ones(1), group=own_group)
    optimizer.step()
    dist.barrier()

    original = InnerOptimizer.step

    def late_step(*args):
        if log.rank == 0:  # As a GPU's host does when it needs a result.
            log.until_warned(0)
        original(*args)

    ranks.patch(InnerOptimizer, "step", late_step)
    begin("anywhere in the step")
    optimizer.step()
    return model.weight.detach()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waits")
    weights = ranks.run(2, 2, keep_waiting, folder)
    assert all(torch.equal(each, weights[0]) for each in weights)
    return folder


def test_it_names_the_rank_that_is_in_the_scripts_own_code(logs):
    start = r"has waited \d+ s for {}, and goes on waiting. Not there: "
    absent = rf"rank 3: in until_warned\(\), {HERE}"
    neighbours = start.format(r"the ranks that share its shards to call step\(\)")
    assert re.match(f"rank 2 {neighbours}{absent}", first_warning(logs, "own code", 2))
    for rank in range(2):
        found = first_warning(logs, "own code", rank)
        assert re.match(f"rank {rank} {start.format('.+')}{absent}$", found)


def test_it_names_the_scripts_own_collective_on_both_sides(logs):
    absent = rf"Not there: rank 0: in until_warned\(\), {HERE}"
    collective = r"torch.distributed.all_reduce\(\)"
    assert re.search(f"for {collective}, .*{absent}", first_warning(logs, "own collective", 1))
    assert "ranks 2-3: waiting for the" in first_warning(logs, "own collective", 1)
    found = first_warning(logs, "own collective", 2)
    assert re.search(f"{absent}; rank 1: in {collective}, {HERE}", found)


def test_a_wait_at_any_line_of_the_step_is_reported(logs):
    found = first_warning(logs, "anywhere in the step", 0)
    assert re.search(r"for the other ranks to end this step, .* rank 0: in _step_once\(\)", found)


def work_and_stall(folder):
    log, kept = Log(folder), pair(stage=0)
    log.case = "work"
    with waiting_for("long work"):
        for _ in range(25):
            time.sleep(0.03)
            with waiting_for("a part of it"):
                time.sleep(0.03)
        dist.barrier()

    log.case = "cut off"
    is_mended, answer = threading.Event(), RollCall.answer
    ranks.patch(RollCall, "answer", lambda roll: is_mended.wait() and answer(roll))
    ranks.patch(lookout, "_SECONDS_TO_ANSWER", 0.1)
    ranks.patch(lookout, "_SECONDS_FOR_THE_STORE", 0.1)
    with waiting_for("a message"):
        log.until_warned(0, 1)
    is_mended.set()

    ranks.patch(lookout, "_SECONDS_FOR_THE_STORE", 30)
    dist.destroy_process_group()
    del kept
    gc.collect()
    return [thread.name for thread in threading.enumerate()]


def test_long_work_is_no_wait_and_a_silent_store_does_not_silence_the_rank(tmp_path):
    assert ranks.run(2, 1, work_and_stall, tmp_path, backend="gloo") == [["MainThread"]] * 2
    assert not list(tmp_path.glob("work *"))
    assert "store does not answer" in first_warning(tmp_path, "cut off", 0)


def join_late(folder, port):
    """As under torchrun, whose own process has the store."""
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    log = Log(folder)
    log.case = "late"
    ranks.patch(lookout, "_SECONDS_TO_ANSWER", 2)
    assert threading.active_count() == 1
    store = dist.TCPStore("127.0.0.1", port)
    store.set(f"started {log.rank}", "")
    store.wait([f"started {rank}" for rank in range(3)])  # Processes can start seconds apart.
    if log.rank == 1:
        log.until_warned(0, 2)
    model, optimizer = pair(stage=0)
    backward(model, optimizer)
    optimizer.step()


def test_it_names_the_rank_that_has_not_joined_the_job(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks.run(3, 1, join_late, tmp_path, store.port, backend=None)
    for rank in (0, 2):
        found = first_warning(tmp_path, "late", rank)
        assert re.search(r"to join the job, .* Not there: rank 1: no answer \([^;]+$", found)


def ask_during_another_roll_call():
    """Rank 2 never answers, so the roll call of rank 0 is still open when rank 1 starts its own."""
    store = dist.HashStore()
    ranks.patch(lookout, "_PATIENCE_SECONDS", 0.1)
    ranks.patch(lookout, "_POLL_SECONDS", 0.05)
    ranks.patch(lookout, "_SECONDS_TO_ANSWER", 600)
    with waiting_for("a message"):
        lookout.start(0, 3, store)
        store.wait(["zpp/roll/1"])
        RollCall(store, 1).ask(unless_within_seconds=-1)
        for _ in range(1000):
            if len(answers := store.get("zpp/roll/2").splitlines()) == 2:
                break
            time.sleep(0.02)
    return [json.loads(line)[0] for line in answers]


def test_a_rank_answers_others_while_it_waits_for_answers_itself():
    assert ranks.run(1, 1, ask_during_another_roll_call, backend=None) == [[1, 0]]


def test_many_ranks_take_one_short_line():
    places = dict.fromkeys([1, 2, 3, 6, *range(8, 900)], "here") | {4: "there"}
    assert by_place(places) == "ranks 1-3, 6, 8-899: here; rank 4: there"
    scattered = by_place({rank: f"at line {rank}" for rank in range(900)})
    assert scattered.endswith("rank 5: at line 5; ranks 6-899: elsewhere")
