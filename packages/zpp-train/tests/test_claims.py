"""One folder of checkpoints, and more than one job."""

import errno
import gc
import io
import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from unittest import TestCase

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ranks
import zpp_train
from zpp_train import load, prepare, resume, save
from zpp_train._checkpoint import claims, writing
from zpp_train._checkpoint import save as saving
from zpp_train._cli import main

REFUSED = "another job that is still running saves in"


def job():
    model = nn.Linear(8, 8)
    return prepare(model, torch.optim.AdamW(model.parameters()))


def save_and_wait(folder, is_local, connection):
    """Its forked child, like a DataLoader's worker, lives until the test closes the connection."""
    claims.is_local = lambda _: is_local
    save(folder, *(_pair := job()), extra={"job": "first"})
    if os.fork() == 0:
        connection.send("saved")
    connection.poll(None)
    os._exit(0)


@contextmanager
def live_job(folder, is_local=True):
    """It is killed at the end, and yields the connection that keeps its child alive."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    (process := context.Process(target=save_and_wait, args=(folder, is_local, theirs))).start()
    theirs.close()
    try:
        assert ours.recv() == "saved"
        yield ours
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()


def be_refused(folder, is_local):
    ranks.patch(claims, "is_local", lambda _: is_local)
    pair = job()
    for read in (load, resume):
        assert read(folder, *pair) == {"job": "first"}
    for background in (False, True):
        with pytest.raises(ValueError, match=REFUSED):
            save(folder, *pair, keep=1, background=background)
    model = nn.Linear(8, 8)
    settings = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
    engine = zpp_train.initialize(model=model, config=settings)[0]
    with pytest.raises(ValueError, match=REFUSED):
        engine.save_checkpoint(folder)


def restart(folder, is_local):
    ranks.patch(claims, "is_local", lambda _: is_local)
    pair = job()
    assert resume(folder, *pair) == {"job": "first"}
    save(folder, *pair, keep=1)


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "network"])
def test_a_live_job_keeps_out_writers_alone_and_a_killed_one_nobody(is_local, tmp_path):
    folder = tmp_path / "checkpoints"
    with live_job(folder, is_local) as child:
        (folder / "zpp-000002.abc.partial").mkdir()
        before = sorted(folder.rglob("*"))
        ranks.run(2, 1, be_refused, folder, is_local)
        for argv in (["inspect", str(folder)], ["export", str(folder), str(tmp_path / "out")]):
            assert (arguments := main.parse(argv)).start(arguments, argv) == 0
        assert sorted(folder.rglob("*")) == before
    with child:
        ranks.run(2, 1, restart, folder, is_local)
    assert {path.name for path in folder.iterdir()} - {".zpp-lock"} == {"zpp-000002"}
    assert (folder / ".zpp-lock").exists() != is_local


def start_a_trainer(folder):
    model, settings = nn.Linear(8, 8), {"use_cpu": True, "report_to": []}
    args = zpp_train.TrainingArguments(str(folder), **settings)
    with pytest.raises(ValueError, match=REFUSED):
        zpp_train.Trainer(model, args, train_dataset=[{}]).train()


def test_a_trainer_is_refused_before_its_first_step(tmp_path):
    pytest.importorskip("accelerate")
    with live_job(tmp_path):
        ranks.run(1, 1, start_a_trainer, tmp_path)


def start_the_command(output):
    ranks.patch(saving, "_begin", None)  # It must not get as far as a save.
    arguments = main.parse(["train", "--steps=1", f"--output={output}"])
    with redirect_stderr(io.StringIO()) as errors:
        return arguments.run_rank(arguments), errors.getvalue()


def test_zpp_train_is_refused_before_its_first_step(tmp_path):
    with live_job(tmp_path / "checkpoints"):
        code, errors = ranks.run(1, 1, start_the_command, tmp_path)[0]
    assert code == 2
    assert REFUSED in errors


def is_claimed(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        claims.fcntl.flock(descriptor, claims.fcntl.LOCK_EX | claims.fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def share_a_folder(folder):
    ranks.patch(claims, "is_local", lambda _: True)
    write, go_on = writing.write_rank_file, threading.Event()
    ranks.patch(writing, "write_rank_file", lambda *args: go_on.wait(30) and write(*args))
    first, second = job(), job()
    assert resume(folder, *second) is None
    future = save(folder, *first, background=True)
    threading.Timer(0.1, go_on.set).start()
    assert save(folder / ".." / folder.name, *second).result().name == "zpp-000002"
    assert future.result().is_dir()
    del first
    gc.collect()
    assert is_claimed(folder)
    del second
    gc.collect()
    assert not is_claimed(folder)

    ranks.patch(claims, "_MOST_FOLDERS", 2)
    third = job()
    for each in (folder, folder / "a", folder, folder / "b"):
        save(each, *third)
    assert [is_claimed(folder / name) for name in ("", "a", "b")] == [True, False, True]


def test_the_models_of_one_process_share_a_claim_that_ends_with_them(tmp_path):
    ranks.run(1, 1, share_a_folder, tmp_path)


def resume_too_early(folder):
    resume(folder, *(pair := job()))
    dist.barrier()
    if dist.get_rank() == 0:  # Another job saves, and ends.
        Path(f"{folder}.other/zpp-000001").rename(folder / "zpp-000001")
    with pytest.raises(ValueError, match=r"another job has saved .*zpp-000001 since"):
        save(folder, *pair, keep=1)
    assert resume(folder, *pair) == {"job": "other"}
    save(folder, *pair, keep=1)


def save_once(folder):
    save(folder, *job(), extra={"job": "other"})


def test_a_job_does_not_bury_what_another_saved_after_its_resume(tmp_path):
    (folder := tmp_path / "checkpoints").mkdir()
    ranks.run(2, 1, save_once, f"{folder}.other")
    ranks.run(2, 1, resume_too_early, folder)


def save_without_locks(folder):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    ranks.patch(claims.fcntl, "flock", refuse)
    pair = job()
    with TestCase().assertLogs("zpp") as logged:
        for _ in range(2):
            assert save(folder, *pair).result().is_dir()
    (line,) = logged.output
    assert "cannot be locked (No locks available)" in line


def test_a_file_system_without_locks_saves_with_one_warning(tmp_path):
    ranks.run(1, 1, save_without_locks, tmp_path)
