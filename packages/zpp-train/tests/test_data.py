"""The data of `zpp train`: files of each kind, answers, the cache, packing and the order."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import signal
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ranks
from memory import scratch_bytes
from zpp_train._cli.train.data import (
    NextTokenLoss,
    byte_corpus,
    cache,
    find_source,
    loading,
    patience,
    patiently,
    rows,
    sources,
    token_corpus,
    tokenizing,
)
from zpp_train._cli.train.data.corpus import IGNORED, shuffled
from zpp_train._cli.train.data.packing import Piece, packed
from zpp_train._cli.train.data.samples import Chat, Completion, Notes, Text
from zpp_train._cli.train.data.sources import language_reference
from zpp_train._job import joining

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

PROSE = language_reference()[:30_000]
TEXTS = ["Größe zählt — 大小", 'two, "quoted"\nlines; 😀', "007", "NA", "2020-01-01", " padded "]
TURNS = "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
CHAT_ML = TURNS + "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
VOCABULARY = 400


def chat(*contents):
    roles = "user", "assistant"
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)]


def trained_tokenizer(*, marks_words=False):
    """As GPT-2's, or as Llama 2's, which puts a token and a space before each text."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unknown>"))
    steps = tokenizers.pre_tokenizers
    if marks_words:
        inner.pre_tokenizer = steps.Metaspace(prepend_scheme="first", split=False)
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            "<start> $A", special_tokens=[("<start>", 0)]
        )
    else:
        inner.pre_tokenizer = steps.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = [] if marks_words else steps.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<start>", "<end>", "<unknown>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    inner.train_from_iterator([*PROSE.splitlines(keepends=True), "a" * 999], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=CHAT_ML
    )


@pytest.fixture(scope="module")
def tokenizer():
    return trained_tokenizer()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZPP_CACHE", str(tmp_path / "cache"))


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_csv(table, **options):
    csv.writer(text := io.StringIO(), **options).writerows(table)
    return text.getvalue()


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def as_zip(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return file.getvalue()


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path):
    samples = (s for file in find_source(path).training for s in rows.samples_in(file, Notes()))
    return ["".join(each.blocks) if isinstance(each, Text) else each for each in samples]


RECORDS = [{"id": at, "text": text} for at, text in enumerate(TEXTS)]
LINES, TABLE = json_lines(RECORDS), [("id", "text"), *enumerate(TEXTS)]
ODD_EXTRAS = [{"text": t, "x": x} for t, x in zip(TEXTS, [1, "a", [], {}, None, [1]], strict=True)]
FILES = {
    "a.jsonl": LINES,
    "[odd] *name.JSONL": json_lines(ODD_EXTRAS),
    "windows.ndjson": LINES.replace("\n", "\r\n").encode("utf-16"),
    "typed.jsonl": "\ufeff// mine\n\n"
    + LINES.replace("}\n", ",}, # one\n").replace("text", "Text"),
    "list.json": json.dumps(RECORDS, indent=2),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.zip": as_zip(**{"b/a.jsonl": LINES, "README.md": "Not data."}),
    "[a].csv": as_csv(TABLE),
    "excel.csv": as_csv([["A title"], [], ("", " Text"), *TABLE[1:], ("", "")], delimiter=";"),
    "a.tsv": as_csv(TABLE, delimiter="\t").replace('"\nl', '"\r\nl').encode("utf-16"),
    "a.csv.bz2": bz2.compress(as_csv(TABLE).encode("utf-8-sig")),
    "a.parquet": as_parquet(RECORDS),
    "a.parquet.gzip": as_parquet(RECORDS),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_texts(name, tmp_path):
    assert read(saved(tmp_path / name, FILES[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_windows_text_file_is_one_text(encoding, tmp_path):
    text = "\n".join(TEXTS) * 2000
    data = text.replace("\n", "\r\n").encode(encoding)
    assert read(saved(tmp_path / "a", data)) == [text]
    assert read(saved(tmp_path / "a.gz", gzip.compress(data))) == [text]


def test_chats_and_completions_read_alike_from_each_kind_of_file(tmp_path):
    messages, empty = chat("Why?", "Because."), dict.fromkeys(("messages", "prompt", "completion"))
    messages[0]["name"] = "Kim"
    records = [
        {"messages": messages, "prompt": "Why?"},
        {"prompt": "6 × 7 = ", "completion": "042"},
    ]
    table = [empty, (json.dumps(messages), "Why?", ""), ("", *records[1].values())]
    for name, content, places in [
        ("a.jsonl", json_lines(records), ("line 1", "line 2")),
        ("a.csv", as_csv(table), ("row 2", "row 3")),
        ("a.parquet", as_parquet([empty | record for record in records]), ("row 1", "row 2")),
    ]:
        first, second = (f"{place} of {tmp_path / name}" for place in places)
        expected = [Chat(first, messages, [1]), Completion(second, "6 × 7 = ", "042")]
        assert read(saved(tmp_path / name, content)) == expected


BAD_FILES = {
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "cannot read .*ended before"),
    "cut.parquet": (as_parquet(RECORDS)[:-20], "cannot read .* as Parquet: .*magic bytes"),
    "null.parquet": (as_parquet([*RECORDS, {"id": 9}]), r"row 7 of .* but has: text \(empty\)"),
    "other.parquet": (as_parquet([{"body": "a", "id": 1}]), "but has: body, id"),
    "other.csv": ("body,id\na,1\n", "but has: body,id; .* name it .txt"),
    "twice.csv": ("text,text\na,b\n", 'two columns "text"'),
    "comma.csv": ("text\n" + "a\n" * 256 + "b, c, d\n", "row 258 of .* more cells than"),
    "spare.csv": ("text\na\nb, c\n", "row 3 of .* more cells than the header's 1"),
    "short.csv": ("prompt,completion\na,b\nc\n", r"row 3 of .* completion \(empty\)"),
    "open.csv": ('text\na\n"b\nc\n', "row 3 of .* does not end with one"),
    "raw.tsv": ('id\ttext\n1\t"To be" is a verb\n', "row 2 of .* does not end with one"),
    "latin.csv": (b"text\na\nGr\xf6\xdfe\n", "byte 0xf6 on line 3"),
    "number.json": ('[{"text": "a"},\n{"text": 5}]', "item 2 of .* must be a string, but is 5"),
    "role.jsonl": (json_lines([{"messages": [*chat("a"), {}]}]), "message 2 of .* line 1 of"),
    "half.jsonl": (
        json_lines([{"prompt": chat("a"), "completion": "b"}]),
        '"completion" on line 1',
    ),
    "asks.jsonl": (json_lines([{"messages": chat("a")}] * 9), "too few .* 9 chat.* no message of"),
    "sheet.xlsx": (as_zip(**{"xl/a.xml": "<a/>"}), "an archive with no file of .txt"),
    "a.tar.gz": (gzip.compress(bytes(999)), "tar archive; unpack it"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_place_and_the_cause(name, tokenizer, tmp_path):
    content, message = BAD_FILES[name]
    with pytest.raises(ValueError, match=message) as error:
        token_corpus(saved(tmp_path / name, content), tokenizer, 8, 0, VOCABULARY)
    assert str(tmp_path / name) in str(error.value)
    assert not list((tmp_path / "cache").glob("*.draft"))


def test_a_json_list_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LIST_CHARACTERS", 99)
    with pytest.raises(ValueError, match=r"99 characters at most; save it as JSON Lines"):
        read(saved(tmp_path / "a.json", json.dumps(RECORDS)))


def with_loss(corpus, windows, tokenizer):
    """For each piece, the text of its targets, with a … for each run that carries no loss."""
    found = []
    for window, targets in zip(windows, corpus.batch(windows).targets, strict=True):
        for piece in targets[: window.tokens].split([piece.length for piece in window.pieces]):
            texts = ("…" if id == IGNORED else tokenizer.decode(id) for id in piece.tolist())
            found.append(re.sub("…+", "…", "".join(texts)))
    return found


def test_a_folder_gives_its_splits_and_subsets(tokenizer, tmp_path):
    folder = tmp_path / "set"
    for name in ("train-1", "train-2", "validation", "test"):
        saved(folder / f"{name}.jsonl", json_lines([{"prompt": "A\n", "completion": name}]))
    corpus = token_corpus(folder, tokenizer, 64, 0, VOCABULARY)
    assert with_loss(corpus, corpus.take(1), tokenizer) == ["…train-1<end>", "…train-2<end>"]
    assert with_loss(corpus, corpus.held_out(9), tokenizer) == ["…validation<end>"]
    assert "1 of other kinds or splits left out, such as test.jsonl" in corpus.notes[0]

    saved(tmp_path / "unnamed" / "test.jsonl", LINES)
    with pytest.raises(
        ValueError, match=r"test\.jsonl is of the split test, and a\.jsonl is of no"
    ):
        find_source(saved(tmp_path / "unnamed" / "a.jsonl", LINES).parent)

    subsets = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in ("test", "train-2")]
    saved(folder / "README.md", f"---\nconfigs: {json.dumps(subsets)}\n---\n")
    assert [sample.completion for sample in read(tmp_path / "set:train-2")] == ["train-2"]
    with pytest.raises(ValueError, match=r"pick one among .*train-2"):
        find_source(folder)


def test_a_saved_dataset_is_read(tmp_path):
    sources.library().Dataset.from_list(RECORDS).save_to_disk(tmp_path / "set")
    assert read(tmp_path / "set") == TEXTS


THINKS = (
    "{% for m in messages %}<start>{{ m.role }}\n"
    "{{ '<think/>' if loop.last and loop.index is even }}"
    "{{ m.content | trim }}{{ m.tool_calls or '' }}<end>\n{% endfor %}"
    "{{ '<start>assistant\n' if add_generation_prompt else '<end>' }}"
)
MARKED = CHAT_ML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
DATED = CHAT_ML.replace("{{ m.content", '{{ strftime_now("%d %b %Y") + m.content')
PLAIN = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
UNWANTED = {"role": "assistant", "content": "no", "weight": 0}
CALL = {"role": "assistant", "tool_calls": ["f"]}


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (CHAT_ML, {"messages": chat("user", "user", "assistant", "")}, "…user<end>…<end>"),
        (MARKED, {"messages": chat("a", "b<end>c", "d")}, "…b<end>c<end>"),
        (THINKS, {"messages": chat("a", " b ", "b", "b")}, "…b<end>…<think/>b<end>"),
        (THINKS, {"messages": [*chat("a"), CALL, *chat("b")]}, "…['f']<end>"),
        (DATED, {"messages": chat("a", "b")}, "…01 Jan 2025b<end>"),
        (PLAIN, {"messages": chat("a", "b", "c", "d")}, "…b\n…d\n"),
        (CHAT_ML, {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}, "…d<end>"),
        (CHAT_ML, {"messages": [*chat("a"), UNWANTED, *chat("b", "c")]}, "…c<end>"),
        (
            CHAT_ML.replace("m.content", "m.content | upper"),
            {"messages": chat("q", "b")},
            "…B<end>",
        ),
        (None, {"prompt": "A\n", "completion": "b", "messages": [], "text": torch.nan}, "…b<end>"),
        (None, {"prompt": "What is it? It is ", "completion": "the name"}, "… the name<end>"),
    ],
    ids=[
        *("unmarked", "marked", "last turn", "tool", "date", "plain", "turns"),
        *("no weight", "changed", "empty cells", "completion"),
    ],
)
def test_only_answers_and_their_ends_carry_loss(
    template, record, expected, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    path = saved(tmp_path / "a.jsonl", json_lines([record] * 2))
    corpus = token_corpus(path, tokenizer, 128, 0, VOCABULARY)
    assert with_loss(corpus, corpus.take(1), tokenizer) == [expected]


def test_what_does_not_reach_the_model_as_meant_is_reported(tokenizer, tmp_path, monkeypatch):
    messages = [{"role": "human", "content": "Why?"}, *chat("", "Because.")[1:]]
    path = saved(tmp_path / "a.parquet", as_parquet([{"messages": messages, "system": "Hi"}] * 2))
    system, roles = token_corpus(path, tokenizer, 64, 0, VOCABULARY).notes
    assert system.startswith('2 row(s) have "system", which is not trained on')
    assert re.match(r"2 chat.* unusual roles.* row 1 of .*, with 'human'", roles)
    monkeypatch.setattr(tokenizer, "chat_template", TURNS.replace("s %", "s if m.role < 'h' %"))
    with pytest.raises(ValueError, match=r"leaves out message 1 of row 1 .* role is 'human'"):
        token_corpus(path, tokenizer, 64, 0, VOCABULARY)


def test_a_tokenizer_without_offsets_finds_the_answers_too(tmp_path):
    tokenizer = transformers.ByT5Tokenizer(chat_template=CHAT_ML.replace("<end>", "</s>"))
    path = saved(tmp_path / "a.jsonl", json_lines([{"messages": chat("a", "bc", "d", "e")}] * 2))
    corpus = token_corpus(path, tokenizer, 128, 0, VOCABULARY)
    assert with_loss(corpus, corpus.take(1), tokenizer) == ["…bc</s>…e</s>"]


@pytest.mark.parametrize("marks_words", [False, True])
def test_a_text_in_parts_has_the_tokens_of_the_whole(marks_words, tmp_path, monkeypatch):
    """So the checksum is the one that release 8f0e0be saved."""
    monkeypatch.setattr(tokenizing, "_PART_CHARACTERS", 700)
    tokenizer, text = trained_tokenizer(marks_words=marks_words), PROSE + "大小😀" * 400 + PROSE
    whole = torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id], dtype=torch.int32)
    corpus = token_corpus(saved(tmp_path / "a.txt", text), tokenizer, 64, 0, VOCABULARY)
    assert corpus.checksum() == hashlib.sha256(whole.numpy()).hexdigest()[:12]


def test_a_word_longer_than_a_part_loses_no_character(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizing, "_PART_CHARACTERS", 701)
    parts = tokenizing.Tokenizing(tokenizer).tokens([Text("", ["a" * 5003])])
    assert tokenizer.decode([id for part in parts for id in part.ids]) == "a" * 5003 + "<end>"


def test_memory_does_not_grow_with_a_file_of_one_line(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 1)
    line = PROSE.replace("\n", " ")

    def peak(copies):
        path = saved(tmp_path / f"{copies}.txt", line * copies)
        return scratch_bytes(lambda: token_corpus(path, tokenizer, 64, 0, VOCABULARY))

    assert -peak(4) + peak(24) < 5 * 20 * len(line)  # At once, it would need 150 for each byte.


def test_the_cache_is_filled_once_and_again_only_if_damaged_or_out_of_date(tmp_path, monkeypatch):
    calls, write = [], loading._write_bytes
    monkeypatch.setattr(loading, "_write_bytes", lambda *args: calls.append(0) or write(*args))
    path = saved(tmp_path / "a.txt", PROSE)
    with ThreadPoolExecutor(4) as jobs:
        (checksum,) = set(jobs.map(lambda _: byte_corpus(path, 8, 0).checksum(), range(4)))
    assert (checksum, len(calls)) == (hashlib.sha256(PROSE.encode()).hexdigest()[:12], 1)
    os.truncate(next((tmp_path / "cache").glob("*/bytes.bin")), 99)
    assert (len(byte_corpus(path, 8, 0)), len(calls)) == (len(PROSE.encode()), 2)
    assert byte_corpus(saved(path, PROSE[::-1]), 8, 0).checksum() != checksum
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    byte_corpus(path, 8, 0)
    assert len(calls) == 4


def test_another_chat_template_gets_other_tokens(tokenizer, tmp_path, monkeypatch):
    path = saved(tmp_path / "a.jsonl", json_lines([{"messages": chat("a", "b")}] * 2))
    before = token_corpus(path, tokenizer, 64, 0, VOCABULARY).checksum()
    monkeypatch.setattr(tokenizer, "chat_template", PLAIN)
    assert token_corpus(path, tokenizer, 64, 0, VOCABULARY).checksum() != before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_job_that_waits_for_a_killed_one_takes_over_and_leaves_no_draft(tmp_path):
    def write(folder, dies=False):
        (folder / "a.bin").write_bytes(b"1" if dies else b"22")
        if dies:
            os.write(signalled, b".")
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    started, signalled = os.pipe()
    if not (child := os.fork()):
        try:
            cache.cached("a", 0, lambda folder: write(folder, dies=True))
        finally:
            os._exit(1)
    os.close(signalled)
    assert os.read(started, 1) == b"."
    entry = cache.cached("a", 0, write)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert (entry.folder / "a.bin").read_bytes() == b"22"
    assert [path for path in (tmp_path / "cache").iterdir() if path.is_dir()] == [entry.folder]
    os.close(started)


def outlast_the_timeout_and_then_fail():
    def endless_or_failing():
        while dist.get_rank() == 0:
            patience.stop_if_needless()
            time.sleep(0.01)
        raise ValueError("a bad row")

    dist.barrier()
    joining.join(timeout=2)
    assert patiently(lambda: time.sleep(3 * dist.get_rank()) or "done") == "done"
    with pytest.raises(ValueError, match="rank 1: a bad row"):
        patiently(endless_or_failing)
    assert "zpp-data" not in [thread.name for thread in threading.enumerate()]


def test_work_may_outlast_the_timeout_and_ends_when_another_rank_fails():
    ranks.run(2, 1, outlast_the_timeout_and_then_fail, backend="gloo")


@given(st.lists(st.integers(1, 16)))
def test_packing_keeps_each_piece_and_leaves_at_most_one_window_half_empty(lengths):
    pieces = [Piece(at, length, 1) for at, length in enumerate(lengths)]
    windows = packed(pieces, 16)
    assert sorted(piece for window in windows for piece in window) == pieces
    sizes = [sum(piece.length for piece in window) for window in windows]
    assert max(sizes, default=0) <= 16
    assert sum(size <= 8 for size in sizes) <= 1


@settings(max_examples=12)
@given(st.integers(1, 300), st.text(max_size=3))
def test_shuffling_is_a_permutation(count, key):
    assert sorted(shuffled(at, count, key) for at in range(count)) == list(range(count))


@pytest.mark.parametrize("context", [16, 4096])
def test_it_says_when_the_windows_are_mostly_padding(context, tokenizer, tmp_path):
    path = saved(tmp_path / "a.jsonl", json_lines([{"text": PROSE[:40]}] * 10))
    corpus = token_corpus(path, tokenizer, context, 0, VOCABULARY)
    is_padded = 2 * corpus.take(1)[0].tokens < context
    assert any("mostly padding" in note for note in corpus.notes) == is_padded == (context > 16)


def test_each_answer_comes_once_in_a_pass_and_a_position_resumes(tokenizer, tmp_path):
    records = [{"prompt": PROSE[:n] + "\n", "completion": PROSE[n : 3 * n]} for n in range(9, 60)]
    path = saved(tmp_path / "a.jsonl", json_lines(records))
    corpus, resumed, reseeded = (
        token_corpus(path, tokenizer, 32, s, VOCABULARY) for s in (0, 0, 1)
    )
    assert "samples are longer than --context 32" in corpus.notes[0]
    first, second = corpus.take(corpus._training), corpus.take(corpus._training)
    assert sorted(first) == sorted(second)
    assert first != second
    assert first != reseeded.take(len(first))
    targets = corpus.batch(first + corpus.held_out(999)).targets
    assert sorted(targets[targets != IGNORED].tolist()) == sorted(corpus._tokens[corpus._counted])
    resumed.seek(corpus.position())
    assert resumed.take(3) + resumed.take(2) == corpus.take(5)
    with pytest.raises(ValueError, match="other samples, answers or splits"):
        token_corpus(path, tokenizer, 33, 0, VOCABULARY).seek(corpus.position())


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = {**SIZES, "intermediate_size": 32, "num_key_value_heads": 1}


def test_weights_that_hide_a_leak_do_not_pass_for_a_model_that_packs(tokenizer, tmp_path):
    options = LLAMA | {"layer_types": ["conv", "full_attention"], "vocab_size": VOCABULARY}
    model = transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**options))
    for name, parameter in model.named_parameters():
        if "out_proj" in name:
            torch.nn.init.zeros_(parameter)
    corpus = token_corpus(saved(tmp_path / "a.txt", PROSE.encode()), tokenizer, 16, 0, VOCABULARY)
    assert not NextTokenLoss(model).can_pack(corpus.batch(corpus.take(1)))


@pytest.mark.parametrize(
    ("architecture", "options", "can_pack"),
    [
        ("llama", LLAMA, True),
        ("gpt2", SIZES, True),  # learned positions
        ("mixtral", LLAMA | {"sliding_window": 4}, True),
        ("lfm2", LLAMA | {"layer_types": ["conv", "full_attention"]}, False),
        ("bloom", SIZES, False),  # no positions
    ],
)
def test_packed_samples_give_the_loss_and_gradients_of_separate_ones(
    architecture, options, can_pack, tokenizer, tmp_path
):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, vocab_size=VOCABULARY, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    records = [{"prompt": PROSE[n : 2 * n], "completion": PROSE[:n]} for n in range(3, 30, 3)]
    path = saved(tmp_path / "a.jsonl", json_lines(records))
    corpus, loss = token_corpus(path, tokenizer, 64, 0, VOCABULARY), NextTokenLoss(model)
    batch = corpus.batch(corpus.take(corpus._training) + corpus.held_out(9))
    assert len(batch) < len(records) - 2
    assert loss.can_pack(batch) == can_pack

    total, counted = 0, 0
    for record in records:
        encoded = tokenizer(record["prompt"] + record["completion"] + "<end>", return_tensors="pt")
        labels = encoded.input_ids.clone()
        labels[:, : encoded.char_to_token(len(record["prompt"]))] = IGNORED
        count = (labels[:, 1:] != IGNORED).sum()
        total, counted = (
            total + count * model(encoded.input_ids, labels=labels).loss,
            counted + count,
        )
    ours, theirs = loss(batch), total / counted
    assert_close(ours, theirs)
    gradients = (torch.autograd.grad(each, model.parameters()) for each in (ours, theirs))
    assert_close(*gradients, rtol=1e-4, atol=1e-6)
