"""`zpp train` on packed chats: on any topology, from a release's output, and from the Hub.

Release 8f0e0be wrote train-8f0e0be/output, with the options of `RELEASED`. Never change it.
"""

import contextlib
import hashlib
import http.server
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from tqdm import tqdm

import ranks
from zpp_core import Topology
from zpp_train._cli import main
from zpp_train._cli.train import batches
from zpp_train._cli.train.data import token_corpus

transformers = pytest.importorskip("transformers")

FOLDER = Path(__file__).with_name("train-8f0e0be")
RELEASED = "--context=16 --lr=1e-2 --steps=2 --precision=fp32"
EXACT = "--context=16 --lr=1e-2 --steps=5 --weights=exact --gradients=exact --precision=fp32"


def train(model, output, options, signalled_step=None):
    ranks.patch(tqdm, "monitor_interval", 0)  # Its thread would keep the rank from being reused.
    steps, draw = [], batches.Batches.draw

    def counted_draw(*arguments):
        steps.append(None)
        if len(steps) == signalled_step:
            signal.raise_signal(signal.SIGTERM)
        return draw(*arguments)

    argv = "train", FOLDER / "data.jsonl", "--model", model, "--output", output, *options.split()
    arguments = main.parse([*map(str, argv)])
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(printed),
    ):
        patch.setattr(batches.Batches, "draw", counted_draw)
        code = arguments.run_rank(arguments)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return code, printed.getvalue()


def held_out_loss(output):
    return float(re.search(r"Held-out loss: ([\d.]+)", output)[1])


@pytest.mark.parametrize("can_pack", [True, False])
def test_a_run_that_moves_to_other_nodes_ends_as_one_process_does(can_pack, tmp_path):
    """Its answers have 2 to 13 tokens, and its five steps take more than one pass."""
    model = shutil.copytree(FOLDER / "model", tmp_path / "model")
    if not can_pack:
        torch.manual_seed(0)
        config = transformers.MptConfig(vocab_size=16, d_model=8, n_heads=1, n_layers=1)
        transformers.MptForCausalLM(config).save_pretrained(model)
    moved, alone = tmp_path / "moved", tmp_path / "alone"
    options = f"{EXACT} --batch-size=1 --micro-batches=2 --layout=world"
    code, output = ranks.run(2, 2, train, model, moved, options, signalled_step=2)[0]
    assert code == 128 + signal.SIGTERM, output
    code, output = ranks.run(2, (2, 1), train, model, moved, f"{EXACT} --batch-size=3,2")[0]
    assert (code, "Resumed at step" in output) == (0, True), output
    [(_, expected)] = ranks.run(1, 1, train, model, alone, f"{EXACT} --batch-size=8")
    assert held_out_loss(output) == pytest.approx(held_out_loss(expected), abs=2e-4)
    weights = (load_file(folder / "model.safetensors") for folder in (moved, alone))
    assert_close(*weights, rtol=0, atol=2e-5)


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path):
    """After the stop, a window with several samples comes to one rank, and the other has none."""
    options, folders = f"{EXACT} --batch-size=1 --micro-batches=2", (tmp_path / "a", tmp_path / "b")
    for folder, step in ((folders[0], None), (folders[1], 1), (folders[1], None)):
        code, output = ranks.run(1, 2, train, FOLDER / "model", folder, options, step)[0]
        assert code == (128 + signal.SIGTERM if step else 0), output
    assert_close(*(load_file(each / "model.safetensors") for each in folders), rtol=0, atol=0)


def test_the_saved_settings_resume_a_run_that_left_the_context_open(tmp_path):
    options = EXACT.removeprefix("--context=16 ")
    [(code, output)] = ranks.run(1, 1, train, FOLDER / "model", tmp_path, options)
    assert code == 0, output
    options = f"--settings={tmp_path / 'zpp-settings.json'}"
    [(code, output)] = ranks.run(1, 1, train, FOLDER / "model", tmp_path, options)
    assert (code, "Resumed at step 5" in output) == (0, True), output


def shares_of_tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "model")
    corpus = token_corpus(FOLDER / "data.jsonl", tokenizer, 16, 0, len(tokenizer))
    options = SimpleNamespace(batch_size=(1, 3), micro_batches=2, balance=False, local_steps=4)
    step = batches.Batches(options, Topology.from_env()).draw(corpus)
    return [(batch.counted, factor) for batch, factor in step.micro_batches]


def test_with_local_steps_the_tokens_of_each_node_count_alike():
    results = ranks.run(2, 2, shares_of_tokens)
    for node in (results[0] + results[1], results[2] + results[3]):
        counted, factors = zip(*node, strict=True)
        assert len(set(counted)) > 1
        assert [factor / 2 for factor in factors] == pytest.approx(
            [n / sum(counted) for n in counted]
        )


def test_the_output_of_the_release_resumes(tmp_path):
    folder = shutil.copytree(FOLDER / "output", tmp_path / "output")
    code, output = ranks.run(2, 1, train, FOLDER / "model", folder, f"{RELEASED} --steps=2")[0]
    assert code == 0, output
    assert_close(*(load_file(each / "model.safetensors") for each in (folder, FOLDER / "output")))
    code, later = ranks.run(2, 1, train, FOLDER / "model", folder, f"{RELEASED} --steps=9")[0]
    assert (code, "Resumed at step 2" in later) == (0, True), later
    assert "The checkpoint's run drew windows at random" in later
    assert held_out_loss(later) < held_out_loss(output)


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the Hub as it takes to read the dataset me/set."""

    COMMIT = "0" * 40
    FILES = {"train.jsonl": b'{"text": "a"}\n', "validation.jsonl": b'{"text": "b"}\n'}  # noqa: RUF012

    def do_GET(self):
        path, status = urlsplit(self.path).path, 200
        listed = [{"type": "file", "path": name, "size": 14, "oid": name} for name in self.FILES]
        if "/me/set" not in path:
            body, status = "RepoNotFound", 404
        elif path.endswith(("/set", "/revision/main", f"/revision/{self.COMMIT}")):
            body = json.dumps({"id": "me/set", "sha": self.COMMIT}).encode()
        elif path.endswith(f"/tree/{self.COMMIT}"):
            body = json.dumps(listed).encode()
        elif (body := self.FILES.get(path.rpartition("/")[2])) is None:
            body, status = "EntryNotFound", 404
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", body)
            body = b""
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


READ_TWO_NAMES = """
import pathlib, sys
from zpp_train._cli.train.data import byte_corpus, find_source, rows, samples
byte_corpus(None, 8, 0)
assert "datasets" not in sys.modules
source = find_source(pathlib.Path("me/set"))
for file in source.training + source.held_out:
    print(*(text.blocks for text in rows.samples_in(file, samples.Notes())))
find_source(pathlib.Path("me/other"))
"""


def test_a_name_is_downloaded_from_the_hub_and_the_demo_needs_no_datasets(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        environ = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        environ |= {"HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        try:
            command = sys.executable, "-c", READ_TWO_NAMES
            done = subprocess.run(command, env=environ, capture_output=True, text=True)
        finally:
            server.shutdown()
    assert done.stdout == "['a']\n['b']\n", done.stderr
    assert re.search("me/other, which is no file or folder, .* doesn't exist", done.stderr)
