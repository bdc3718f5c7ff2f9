"""Checkpoints on nodes that do not share a folder, and behind a URL."""

import contextlib
import functools
import io
import itertools
import os
import re
import shutil
import threading
from unittest import TestCase, mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import ranks
import resumable
import zpp_train
from loops import EXACT
from zpp_train import Config, full_state_dict, load, prepare, resume, save
from zpp_train._checkpoint import disks as probing
from zpp_train._checkpoint import folder as folders
from zpp_train._checkpoint import transfer, writing
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._cli import main
from zpp_train._cli.launch import UsageError

EXACTLY = {"rtol": 0, "atol": 0}


def mine(disks):
    """`disks` has a folder for each node, and all nodes have as many ranks."""
    return disks[dist.get_rank() * len(disks) // dist.get_world_size()]


def once(action, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def names(folder):
    dist.barrier()
    found = sorted(path.name for path in folder.iterdir() if path.name != ".zpp-lock")
    dist.barrier()
    return found


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def zpp(*argv):
    arguments = main.parse(argv := [str(word) for word in argv])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return arguments.start(arguments, argv), output.getvalue()


def job(width=64, **config):
    torch.manual_seed(0)
    model = nn.Linear(width, width)
    return prepare(model, torch.optim.AdamW(model.parameters()), Config(**config))


def step(model, optimizer):
    inputs = torch.full((model.in_features,), dist.get_rank() + 1.0, device=ranks.device())
    optimizer.backward(model(inputs).float().square().mean())
    optimizer.step()


@contextlib.contextmanager
def counting_bytes():
    """Those that this rank sends, by receiver."""
    sent, send = [0] * dist.get_world_size(), dist.isend

    def counted(tensor, *args, group_dst=None, **kwargs):
        if group_dst is not None:
            sent[group_dst] += tensor.nbytes
        return send(tensor, *args, group_dst=group_dst, **kwargs)

    with mock.patch.object(transfer.dist, "isend", counted):
        yield sent


def train_on(disks, copies, stop=resumable.STEPS):
    ranks.patch(zpp_train, "save", functools.partial(save, copies=copies))
    ranks.patch(transfer, "BLOCK_BYTES", 1001)  # It cuts elements, and needs several meetings.
    return resumable.train(mine(disks), "node", stop)


def test_a_run_on_two_disks_resumes_swapped_and_from_one_alone_to_the_same_bits(tmp_path):
    expected = [(4, state) for state in resumable.unbroken(tmp_path / "unbroken", "node")]
    a, b, c, d, new = (tmp_path / name for name in ("a", "b", "c", "d", "new"))
    ranks.run(2, 2, train_on, [a, b], 1, 4)
    files = [sorted(path.name[:10] for path in (disk / "zpp-000004").iterdir()) for disk in (a, b)]
    assert files == [["manifest.j", f"rank-0000{n}", f"rank-0000{n + 1}"] for n in (0, 2)]
    assert_close(ranks.run(2, 2, train_on, [b, a], 1), expected, **EXACTLY)

    ranks.run(2, 2, train_on, [c, d], 2, 4)
    shutil.rmtree(c)
    assert_close(ranks.run(2, 2, train_on, [new, d], 2), expected, **EXACTLY)
    for disk in (new, d):
        assert sorted(path.name for path in disk.glob("zpp-*")) == ["zpp-000005", "zpp-000006"]
        Checkpoint(disk / "zpp-000006").verify(range(4))


def save_on(disks, copies, **config):
    step(*(pair := job(**config)))
    with counting_bytes() as sent:
        path = save(mine(disks), *pair, copies=copies, extra={"rank": dist.get_rank()}).result()
    pair[1].synchronize()
    return sent, full_state_dict(*pair), path


def resume_on(disks, **config):
    pair = job(**config)
    with counting_bytes() as sent:
        extra = resume(mine(disks), *pair)
    return sent, full_state_dict(*pair), extra


def test_with_two_copies_any_disk_may_be_lost_where_some_nodes_share_one(tmp_path):
    a, b, c = disks = [tmp_path / name for name in "abc"]
    (tmp_path / "link").symlink_to(a)
    a.mkdir()
    sent, (weights, *_), _ = zip(
        *ranks.run(4, 1, save_on, [a, b, tmp_path / "link", c], 2), strict=True
    )
    saved = Checkpoint(a / "zpp-000001")
    assert (saved.format, saved.body["disks"]["nodes"]) == (1, [[0, 2], [1], [3]])
    assert sum(map(sum, sent)) == sum(f["bytes"] for f in saved.body["files"]) + 2 * len(saved.text)
    for lost in disks:
        left = [disk for disk in disks if disk != lost]
        assert_close(ranks.run(2, 1, resume_on, left)[0][1], weights, **EXACTLY)

    assert zpp("export", b, c, tmp_path / "out")[0] == 0
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), weights, **EXACTLY)
    status, output = zpp("inspect", *disks)
    assert (status, "each file on 2 of them" in output) == (0, True)
    status, output = zpp("inspect", c)
    assert status == 1
    assert re.search(r"rank-00000.safetensors is missing; node 0 \(.* a copy to node 1 ", output)
    flip(a / "zpp-000001" / "rank-00000.safetensors")
    status, output = zpp("inspect", *disks)
    assert (status, "another copy is good" in output) == (1, True)
    with pytest.raises(UsageError, match=r"there is no checkpoint in .*typo"):
        zpp("inspect", a, tmp_path / "typo")


def test_a_new_node_gets_only_its_ranges_and_each_of_them_once(tmp_path):
    config = {"width": 256, "stage": 1, "precision": "bf16"}
    ranks.run(2, 2, save_on, [tmp_path], None, **config)
    results = ranks.run(2, 2, resume_on, [tmp_path, tmp_path / "new"], **config)
    assert [extra for *_, extra in results] == [{"rank": rank} for rank in range(4)]
    crossed = sum(sum(sent[2:]) for sent, *_ in results[:2])
    saved = Checkpoint(tmp_path / "zpp-000001")
    # Half of the masters and moments, the weights once, and for each rank the states and manifest.
    tensors = 257 * 256 * (12 // 2 + 2)
    states = sum(saved.length(rank, "rank_state") for rank in (0, 2, 3))
    assert crossed == tensors + states + 2 * len(saved.text)


def test_local_steps_on_own_disks_give_fewer_nodes_their_mean(tmp_path):
    disks = [tmp_path / name for name in "abc"]
    agreed = ranks.run(3, 1, save_on, disks, 2, local_steps=4, **EXACT)[0][1]
    loaded = ranks.run(2, 1, resume_on, disks[1:], **EXACT)[0][1]
    assert_close(loaded, agreed, rtol=0, atol=1e-6)


def test_unequal_nodes_count_by_their_shares_in_the_mean_and_resume_swapped(tmp_path):
    a, b, local = tmp_path / "a", tmp_path / "b", EXACT | {"local_steps": 4}
    agreed = ranks.run(2, (2, 1), save_on, [a, a, b], 2, **local)[0][1]
    saved = Checkpoint(b / "zpp-000001")
    assert (saved.format, saved.body["job"]["ranks_per_node"]) == (3, [2, 1])
    assert_close(saved.whole("weight"), agreed["weight"], rtol=0, atol=1e-6)
    loaded = ranks.run(2, (1, 2), resume_on, [b, tmp_path / "new", tmp_path / "new"], **EXACT)[0][1]
    assert_close(loaded, agreed, rtol=0, atol=1e-6)


def meet_damage(a, b):
    pair, own = job(), mine([a, b])
    for number in (1, 2):
        save(own, *pair, copies=number, extra={"number": number})
    once(flip, b / "zpp-000002" / "rank-00001.safetensors")
    once(flip, a / "zpp-000002" / "manifest.json")
    with logged_on_rank_0("using another copy, because rank-00001.* checksum on node 1"):
        assert resume(own, *pair) == {"number": 2}
    once(os.remove, a / "zpp-000002" / "rank-00001.safetensors")
    error = r"rank-00001.safetensors does not match its checksum on node 1; node 1 \(.*\) saved it"
    with pytest.raises(ValueError, match=error):
        load(own, *pair)
    assert resume(own, *pair) == {"number": 1}
    once(shutil.rmtree, b)
    with pytest.raises(ValueError, match="has no whole checkpoint"):
        resume(own, *pair)
    with pytest.raises(ValueError, match=r"rank-00001.* missing on every node; node 1 .* no other"):
        load(own / "zpp-000001", *pair)


@contextlib.contextmanager
def logged_on_rank_0(pattern):
    if dist.get_rank():
        yield
        return
    with TestCase().assertLogs("zpp") as logged:
        yield
    assert len([line for line in logged.output if re.search(pattern, line)]) == 1, logged.output


def test_damage_is_named_after_the_other_copy_and_older_checkpoints_were_tried(tmp_path):
    ranks.run(2, 1, meet_damage, tmp_path / "a", tmp_path / "b")


def fail_while_saving(a, b):
    pair, own, is_last = job(), mine([a, b]), dist.get_rank() == 1
    with logged_on_rank_0("2 separate disks, so a checkpoint needs them all"):
        save(own, *pair, extra={"number": 1})
    # As after a crash between the two nodes' publishing.
    once(os.rename, b / "zpp-000001", b / "zpp-000001.abc.partial")
    assert resume(own, *pair) == {"number": 1}

    def refuse(*_):
        raise OSError("the disk is full")

    for owner, name in ((writing, "storage"), (folders.Draft, "publish")):
        failing = mock.patch.object(owner, name, refuse) if is_last else contextlib.nullcontext()
        with failing, pytest.raises(OSError, match="rank 1: the disk is full"):
            save(own, *pair, copies=2, keep=1)
        assert (names(a), names(b)) == (["zpp-000001"], ["zpp-000001.abc.partial"])
    assert resume(own, *pair) == {"number": 1}

    go_on, exchange = threading.Event(), writing.exchange
    with mock.patch.object(writing, "exchange", lambda *args: go_on.wait(30) and exchange(*args)):
        future = save(own, *pair, copies=2, keep=1, background=True)
        step(*pair)
        assert "zpp-000001" in names(a)
        go_on.set()
        future.result()
    with logged_on_rank_0("copies is 3, but the nodes have 2 disks"):
        for _ in range(2):
            save(own, *pair, copies=3, keep=1)
    assert names(a) == names(b) == ["zpp-000004"]


def test_no_failure_between_two_disks_costs_the_checkpoint_before(tmp_path):
    ranks.run(2, 1, fail_while_saving, tmp_path / "a", tmp_path / "b")


def save_on_a_slow_file_system(folder):
    exists, looks = probing._exists, itertools.count()
    ranks.patch(probing, "is_local", lambda _: False)
    ranks.patch(probing, "_exists", lambda place: next(looks) > 1 and exists(place))
    return save(folder, *job()).result()


def test_a_shared_folder_that_shows_new_files_late_is_still_one_disk(tmp_path):
    path = ranks.run(2, 1, save_on_a_slow_file_system, tmp_path)[0]
    assert "disks" not in Checkpoint(path).body


def train_alone(folder, steps_between_saves):
    pair = job()
    for steps in steps_between_saves:
        for _ in range(steps):
            step(*pair)
        save(folder, *pair, extra={"from": folder.name})


def join_histories(a, b):
    pair, own = job(), mine([a, b])
    with pytest.raises(ValueError, match=r"different checkpoints .* 3 steps on node 1, .* 2 steps"):
        load(own, *pair)
    with logged_on_rank_0("different checkpoints"):
        assert resume(own, *pair) == {"from": "b"}
    once(flip, b / "zpp-000002" / "rank-00000.safetensors")
    assert resume(own, *pair) == {"from": "a"}
    # Another disk has the rest of this one, so it does not count as kept.
    once(shutil.copytree, b / "zpp-000001", b / "zpp-000007")
    once(os.remove, b / "zpp-000007" / "rank-00000.safetensors")
    with pytest.raises(ValueError, match=r"rank 1: another job has saved .*zpp-000007"):
        save(own, *pair)
    warning = "disks differ .* zpp-000002 on rank 0's, zpp-000007 on rank 1's"
    with logged_on_rank_0(warning), pytest.raises(ValueError, match="zpp-000007 is damaged"):
        load(own, *pair)
    save(own, *pair, keep=2, copies=2)
    assert names(a) == ["zpp-000002", "zpp-000008"]
    assert names(b) == ["zpp-000002", "zpp-000007", "zpp-000008"]


def test_disks_with_different_histories_are_never_mixed(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    ranks.run(1, 1, train_alone, a, (1, 1))
    ranks.run(1, 1, train_alone, b, (1, 2))
    with pytest.raises(UsageError, match="are different checkpoints"):
        zpp("export", a, b, tmp_path / "out")
    ranks.run(2, 1, join_histories, a, b)


def use_a_url(folder):
    url, pair = folder.as_uri(), job()
    # As after a crash in the first save.
    once(os.makedirs, folder / "zpp-000001")
    for name in ("zpp-000001/rank-00007.safetensors", "zpp-000001.abc.partial"):
        once((folder / name).touch)
    once(os.mkdir, folder / "zpp-000002")  # Some stores list a folder that has been deleted.
    assert resume(url, *pair) is None
    with logged_on_rank_0("copies is 2, but all ranks save in one folder"):
        for number in (1, 2, 3):
            step(*pair)
            saved = save(f"{url}/", *pair, extra={"number": number}, keep=2, copies=2).result()
    assert (saved, names(folder)) == (f"{url}/zpp-000003", ["zpp-000002", "zpp-000003"])
    assert "disks" not in Checkpoint(folder / "zpp-000003").body
    weights = full_state_dict(*pair)
    step(*pair)
    assert load(saved, *pair) == {"number": 3}
    assert_close(full_state_dict(*pair), weights, **EXACTLY)
    once(shutil.copytree, folder / "zpp-000003", folder / "zpp-000004")
    once(os.remove, folder / "zpp-000004" / "manifest.json")
    assert resume(url, *pair) == {"number": 3}
    once(os.rename, folder / "zpp-000004", folder / "zpp-000005")
    with pytest.raises(ValueError, match=r"another job has saved file:.*zpp-000005"):
        save(url, *pair)
    with pytest.raises(ValueError, match="give a URL as a str"):
        save(type(folder)(url), *pair)
    return weights


def test_a_url_holds_the_same_files_as_a_folder(tmp_path):
    weights = ranks.run(2, 2, use_a_url, tmp_path / "run")[0]
    url = (tmp_path / "run").as_uri()
    assert zpp("export", f"{url}/zpp-000003", (tmp_path / "out").as_uri())[0] == 0
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), weights, **EXACTLY)
    status, output = zpp("inspect", url)
    assert (status, output.count("verified"), "manifest.json is missing" in output) == (1, 2, True)


def use_an_engine(a, b, new):
    settings = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
    settings["checkpoint"] = {"use_node_local_storage": True}
    engine = zpp_train.initialize(model=nn.Linear(8, 8), config=settings)[0]
    engine.save_checkpoint(mine([a, b]), "first", {"epoch": 3})
    assert engine.load_checkpoint(mine([b, a]))[1] == {"epoch": 3}
    with pytest.raises(ValueError, match=r"rank-00000.safetensors is missing on every node"):
        engine.load_checkpoint(mine([new, b]))
    once((b / "latest").write_text, "second")
    with pytest.raises(ValueError, match=r"names first on one node's disk and second on .* tag="):
        engine.load_checkpoint(mine([a, b]))
    with pytest.raises(ValueError, match="is a URL, and an engine needs a folder"):
        engine.save_checkpoint(a.as_uri())


def test_an_engine_saves_on_each_nodes_disk(tmp_path):
    ranks.run(2, 1, use_an_engine, tmp_path / "a", tmp_path / "b", tmp_path / "new")


def use_hugging_face(disks):
    model, settings = nn.Linear(8, 8), {"use_cpu": True, "report_to": []}
    args = zpp_train.TrainingArguments(str(mine(disks)), **settings)
    with pytest.raises(ValueError, match="the Trainer needs the same folder on every rank"):
        zpp_train.Trainer(model, args, train_dataset=[{}]).train()
    accelerator = zpp_train.Accelerator(cpu=True)
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(ValueError, match=r"save_state\(\) needs the same folder on every rank"):
        accelerator.save_state(mine(disks))


def test_the_trainer_and_the_accelerator_refuse_separate_disks_by_name(tmp_path):
    pytest.importorskip("accelerate")
    ranks.run(2, 1, use_hugging_face, [tmp_path / "a", tmp_path / "b"], backend="gloo")


def run_the_command(outputs, *options):
    argv = ["train", "--batch-size=1", "--precision=fp32", f"--output={mine(outputs)}", *options]
    arguments = main.parse(argv)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert arguments.run_rank(arguments) == 0
    return output.getvalue()


def test_zpp_train_exports_from_three_disks_and_goes_on_without_one(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    output = ranks.run(3, 1, run_the_command, [a, b, c], "--steps=2", "--save-every=1")[0]
    assert re.search(r"has ([\d,]+) bytes, .* on 2 of 3 disks, so a save sends \1 bytes", output)
    assert zpp("export", b / "checkpoints", c / "checkpoints", tmp_path / "out")[0] == 0
    exported = (load_file(folder / "model.safetensors") for folder in (a, tmp_path / "out"))
    assert_close(*exported, **EXACTLY)
    assert "Resumed at step 2" in ranks.run(2, 1, run_the_command, [c, b], "--steps=3")[0]
    assert (c / "model.safetensors").exists()
