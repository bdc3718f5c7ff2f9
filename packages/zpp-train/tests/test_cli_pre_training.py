"""`zpp train --from-scratch`, and its held-out losses, best checkpoint, log and settings."""

import contextlib
import io
import json
import math
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
import zpp_train
from zpp_comm import Groups
from zpp_train._checkpoint.folder import published
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._cli import main
from zpp_train._cli.train import command, held_out, log, plot, progress, settings

transformers = pytest.importorskip("transformers")
load_file = pytest.importorskip("safetensors.torch").load_file

WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(62))]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": SIZES | {"intermediate_size": 64, "attention_dropout": 0.1, "num_hidden_layers": 1},
    # It scales some matrices from their parent module.
    "gpt2": SIZES,
    # Its output layer is tied to an embedding with a row of zeros.
    "gemma": SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16},
    # Only the constructor of its activation gives that its values.
    "apertus": SIZES | {"intermediate_size": 64},
    "mixtral": SIZES | {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4},
}
CONFIGS["mixtral"] |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LOCAL = "--optimizer=muon --lr=2e-2 --local-steps=8 --steps=12 --warmup=2 --decay=4"
EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    import tokenizers

    root = tmp_path_factory.mktemp("pre-training")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<pad>"
    ).save_pretrained(root / "tokenizer")
    (root / "text.txt").write_text(" ".join(WORDS[2:13] * 16))
    for name, config in CONFIGS.items():
        (root / f"{name}.json").write_text(json.dumps(config | {"model_type": name}), "utf-8-sig")
    return root


def new(root, name):
    model = f"--model={root / name}.json --tokenizer={root / 'tokenizer'} --from-scratch"
    return f"{root / 'text.txt'} {model} --context=8 --precision=fp32"


def train(options, output, *, ended_after=None, losses=None):
    """`ended_after` is a step after which all ranks drop the run. `losses` fake held-out ones."""
    real_check, real_may_save = held_out.Watch.check, progress.Progress.may_save

    def check(watch, steps, *, whole=False):
        loss = real_check(watch, steps, whole=whole)
        return losses[steps] if losses and whole else loss

    def may_save(self, steps):
        if steps - 1 == ended_after:
            self._optimizer._prepared.settle()
            progress.saves_of(self._optimizer._prepared).finish()
            raise KeyboardInterrupt
        return real_may_save(self, steps)

    arguments, code = main.parse(["train", *options.split(), f"--output={output}"]), None
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(text := io.StringIO()),
        contextlib.redirect_stderr(text),
        contextlib.suppress(KeyboardInterrupt),
    ):
        patch.setattr(log, "draw", lambda *_: None)
        patch.setattr(held_out.Watch, "check", check)
        patch.setattr(progress.Progress, "may_save", may_save)
        code = arguments.run_rank(arguments)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    dist.barrier()
    return code, text.getvalue()


def rows_of(output):
    lines = (output / "logs" / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def run_all(root):
    llama = f"{new(root, 'llama')} {LOCAL}"
    watched = f"{llama} --eval-every=3 --save-every=5 --activation-checkpointing"
    runs = {"plain": train(llama, root / "plain"), "unbroken": train(watched, root / "unbroken")}
    runs["ended"] = train(watched, root / "resumed", ended_after=9)
    if dist.get_rank() == 0:
        shutil.copytree(root / "resumed", root / "ended")
    dist.barrier()
    again = f"--settings={root / 'resumed' / 'zpp-settings.json'}"
    runs["refused"] = train(f"{again} --model={root / 'gemma.json'}", root / "resumed")
    runs["resumed"] = train(again, root / "resumed")
    runs["finished"] = train(again, root / "resumed")
    return runs


@pytest.fixture(scope="module")
def runs(root):
    return ranks.run(2, (2, 1), run_all, root)[0]


def test_evaluations_checkpointed_activations_and_a_resume_change_no_bit(runs, root):
    assert [code for code, _ in runs.values()] == [0, 0, None, 2, 0, 0], runs
    assert "Resumed at step 5" in runs["resumed"][1]
    assert "checksum is" in runs["refused"][1]
    plain = load_file(root / "plain" / "model.safetensors")
    for name in ("unbroken", "resumed"):
        assert_close(load_file(root / name / "model.safetensors"), plain, **EXACTLY)
    assert not (root / "plain" / "best").exists()


def test_the_best_checkpoint_has_the_model_that_was_evaluated_in_mid_round(runs, root):
    (path,) = published(root / "ended" / "best")
    extra = Checkpoint(path).rank_state(0)["extra"]
    rows = rows_of(root / "ended")
    logged = {row["step"]: row["held_out_loss"] for row in rows if "held_out_loss" in row}
    assert list(logged) == [0, 3, 6, 9]
    assert (extra["steps"], extra["held_out_loss"]) == (9, min(logged.values()))
    arguments = main.parse(["export", str(root / "ended" / "best"), str(root / "best")])
    assert arguments.start(arguments, []) == 0
    corpus = command.pre_training(main.parse(["train", *new(root, "llama").split()])).corpus
    batch = corpus.batch(corpus.held_out(32))
    logits = transformers.AutoModelForCausalLM.from_pretrained(root / "best")(batch.inputs).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
    assert loss.item() == pytest.approx(logged[9], abs=1e-5)
    assert rows_of(root / "resumed")[-1]["held_out_loss"] < logged[9] < 0.9 * logged[0]


def test_a_resumed_run_has_each_line_of_an_unbroken_one_once(runs, root):
    unbroken, resumed = rows_of(root / "unbroken"), rows_of(root / "resumed")
    assert [row["step"] for row in resumed] == list(range(13))
    for name in ("loss", "norm", "lr", "bytes", "held_out_loss"):
        assert [row.get(name) for row in resumed] == [row.get(name) for row in unbroken]
    assert resumed[:6] == rows_of(root / "ended")[:6]
    assert all(row["tokens_per_second"] > 0 <= row["wait_seconds"] for row in resumed[1:])
    plain = rows_of(root / "plain")
    assert sum(row["bytes"] for row in plain[1:]) > 0
    cosine = [0.55 + 0.45 * math.cos(math.pi * step / 4) for step in range(4)]
    assert [row["lr"] / 2e-2 for row in plain[1:]] == pytest.approx([0.5, *[1] * 7, *cosine])
    assert "12/12 " in runs["resumed"][1]
    assert f"loss {resumed[-1]['loss']:.3f}, norm {resumed[-1]['norm']:.2f}, " in runs["resumed"][1]

    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    found = events.EventAccumulator(str(root / "resumed" / "logs"), purge_orphaned_data=False)
    for name in ("loss", "held_out_loss"):
        expected = [(row["step"], pytest.approx(row[name])) for row in resumed if name in row]
        assert [(each.step, each.value) for each in found.Reload().Scalars(name)] == expected


def lose_the_first_disk(root):
    options = f"{new(root, 'gpt2')} --layout=world --steps=7 --save-every=2 --eval-every=1"
    losses, rank = dict(enumerate([9, 5, 4, 2, 3, 4, 3, 4])), dist.get_rank()
    train(options, root / f"disk {rank}", ended_after=3, losses=losses)
    # The best checkpoint is ahead of the one to resume, and step 3 is now taken with less luck.
    return train(options, root / ("new disk", "disk 1")[rank], losses=losses | {3: 2.5})


def test_the_best_checkpoint_and_the_log_outlast_pruning_a_resume_and_a_lost_disk(root):
    code, output = ranks.run(2, 1, lose_the_first_disk, root)[0]
    assert (code, "Resumed at step 2" in output) == (0, True), output
    assert "The lowest held-out loss was 2.0000, after step 3" in output
    (path,) = published(root / "disk 1" / "best")
    assert Checkpoint(path).verify(range(2)) == []
    assert Checkpoint(path).steps == 3
    rows = rows_of(root / "new disk")
    assert [row["step"] for row in rows] == list(range(8))
    assert rows[:3] == rows_of(root / "disk 0")[:3]


def first_weights(root, names, differs=False):
    """With the bytes that were broadcast between nodes, and a loss in training."""
    results, broadcast = {}, Groups.broadcast

    def counted(groups, tensor):
        crossed.append(tensor.nbytes * (groups.topology.nodes > 1))
        return broadcast(groups, tensor)

    ranks.patch(Groups, "broadcast", counted)
    if differs and dist.get_rank():  # as another kind of GPU would
        ranks.patch(torch, "manual_seed", lambda _: torch.random.manual_seed(7))
    for name in names:
        crossed, arguments = [], main.parse(["train", *new(root, name).split()])
        job = command.prepared(arguments, ranks.device())
        job.optimizer._prepared.check_drift()
        batch = job.task.corpus.batch(job.task.corpus.take(2)).to(ranks.device())
        loss = job.task.loss(batch).item()
        state = zpp_train.full_state_dict(job.task.model, job.optimizer)
        results[name] = dict(state), sum(crossed), job.task.model.config, batch.to("cpu"), loss
    return results


def test_new_weights_follow_the_architecture_on_any_topology_and_do_not_cross_the_link(root):
    names = "gpt2", "gemma", "apertus", "mixtral"
    found = ranks.run(2, (2, 1), first_weights, root, names, backend="gloo")[0]
    other = ranks.run(2, 1, first_weights, root, names[:2], differs=True, backend="gloo")[0]
    for name, (state, crossed, config, *_) in found.items():
        assert (config.vocab_size, config.pad_token_id, config.eos_token_id) == (64, 0, 1)
        torch.manual_seed(0)
        plain = transformers.AutoModelForCausalLM.from_config(config)
        for key, expected in plain.state_dict().items():
            if expected.dim() < 2:
                assert_close(state[key], expected, **EXACTLY)
            else:
                assert torch.equal(state[key].any(-1), expected.any(-1)), key
                assert state[key].std() == pytest.approx(expected.std(), rel=0.25), key
        matrices = sum(p.nbytes for p in plain.parameters() if p.dim() > 1)
        assert crossed < matrices / 20
        if name in other:
            assert_close(other[name][0], state, **EXACTLY)
            assert other[name][1] > matrices
    plain.load_state_dict(state)  # Mixtral's loss has its routers' imbalance.
    batch, loss = found["mixtral"][3:]
    labels = {"labels": batch.inputs, "shift_labels": batch.targets}
    assert loss == pytest.approx(plain(batch.inputs, **labels).loss.item(), abs=1e-5)


def test_a_url_gets_the_log_and_missing_libraries_are_named(tmp_path, monkeypatch, caplog):
    for name in ("matplotlib.figure", "tensorboard.compat.proto.event_pb2"):
        monkeypatch.setitem(sys.modules, name, None)
    kept = log.Log(main.options.place(f"file://{tmp_path}/logs"))
    kept.open('{"step": 1, "time": 0, "loss": 2.0}\n')
    kept.note(2, loss=math.inf)
    assert kept.text() == (tmp_path / "logs" / "metrics.jsonl").read_text()
    kept.note(3, loss=1.0)
    kept.finish("byte")
    assert [row["loss"] for row in rows_of(tmp_path)] == [2.0, None, 1.0]
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["metrics.jsonl"]
    assert "pip install tensorboard" in caplog.text
    assert "pip install matplotlib" in caplog.text


def test_the_plot_is_drawn(runs, root):
    image = pytest.importorskip("matplotlib.image")
    plot.draw(rows_of(root / "resumed"), "token", root / "plot.png")
    colours = image.imread(root / "plot.png")[..., :3]
    assert (abs(colours - (1, 0.5, 0.05)).sum(-1) < 0.02).sum() > 500  # the held-out loss


def test_flags_win_over_a_file_and_the_saved_settings_give_the_same_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").touch()
    text = """// mine
        {"text": "a.txt", "steps": 1e3, "Batch_Size": [8, 4], "model": "some/name", "lora": true,
         "lr": "1e-3", "seed": 5, "local-steps": 4, "frozen": null, "output": "memory://run",}"""
    (tmp_path / "a.json").write_text(text, "utf-16")
    arguments = main.parse(["train", "--settings=a.json", "--seed=0"])
    flags = "--steps=1000 --batch-size=8,4 --model=some/name --lora --lr=1e-3 --local-steps=4"
    expected = vars(main.parse(["train", "a.txt", *flags.split(), "--output=memory://run"]))
    (tmp_path / "b.json").write_text(settings.as_text(arguments))
    again = main.parse(["train", "--settings=b.json"])
    assert again.text == tmp_path / "a.txt"
    for name in expected.keys() - {"settings", "start", "run_rank"}:
        assert getattr(arguments, name) == expected[name]
        assert name == "text" or getattr(again, name) == expected[name]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"step": 5}', 'the key "step", which is no option; did you mean "steps"?'),
        ('{"steps": 0.5}', "'0.5' is not a whole number"),
        ('{"steps": true}', "true is no number and no string"),
        ('{"lora": "no"}', '"no" is not true or false'),
        ('{"layout": "ring"}', "'ring' is not one of node, world"),
        ('{"lora_rank": 1, "lora-rank": 2}', "keep one of them"),
        ('{"zpp-settings": 2}', "has version 2"),
        ("steps: 5", "is not valid JSON"),
        ('{"lora": true}', "--lora: it needs --model"),
        ('{"model": "m", "lora": true, "from-scratch": true}', "--from-scratch has none"),
        ('{"decay": 201}', "--decay: 201 is more than the 200 --steps"),
    ],
)
def test_bad_settings_are_named(text, message, tmp_path, capsys):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main.parse(["train", f"--settings={tmp_path / 'a.json'}"])
    assert message in capsys.readouterr().err.splitlines()[-1]
