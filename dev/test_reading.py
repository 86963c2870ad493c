"""Records, splits, separators and tokenizers: the data that people have."""

import csv
import gzip
import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, PROSE, finish, ok, refused, run, shard, shared_file, start, wait_for

import data

TEXTS = [f'Story {n}, "naïve" 日本語\tand a\nsecond line 🦊' for n in range(40)] + ["x" * 200_000]
TOKENS = [token for text in TEXTS for token in [256, *text.encode()]][1:]


def tokens(path, part=None, tokenizer=None, held_out="val", **how):
    corpus = data.open_corpus(str(path), tokenizer, how=data.Reading(**how), held_out=held_out)
    shards = getattr(corpus, part) if part else corpus.train + corpus.val
    return np.concatenate([one.tokens() for one in shards]).tolist()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content, "utf-8")


@pytest.mark.parametrize("packing", ["", ".gz", ".zst"])
@pytest.mark.parametrize(
    "name", "a.txt a.jsonl a.ndjson a.json all.json a.csv a.tsv a.parquet".split()
)
def test_one_corpus_in_every_format(name, packing):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records, how = [{"id": n, "body": text} for n, text in enumerate(TEXTS)], {"text_field": "body"}
    if name == "a.txt":
        write(name, "\n@@\n".join(TEXTS))
        how = {"separator": "@@"}
    elif name == "a.parquet":
        parquet.write_table(arrow.Table.from_pylist(records), name, row_group_size=7)
    elif name.endswith("sv"):
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            table = csv.DictWriter(file, records[0], delimiter="," if "csv" in name else "\t")
            table.writeheader(), table.writerows(records)
    else:
        lines = "\n".join(map(json.dumps, records))
        write(name, json.dumps(records, indent=1) if name == "all.json" else lines)
    pack = {"": bytes, ".gz": gzip.compress, ".zst": lambda x: arrow.compress(x, "zstd", True)}
    Path("in").mkdir()
    (file := Path("in", name + packing)).write_bytes(pack[packing](Path(name).read_bytes()))
    data.prepare("in", data.Tokenizer(), "out", how=data.Reading(**how))
    assert tokens(file, **how) == tokens("in", **how) == tokens("out") == TOKENS
    if packing:
        os.truncate(file, file.stat().st_size - 9)
        with pytest.raises(data.InputError, match=file.name):
            tokens(file, **how)


def test_the_sample_inputs():
    folder = shared_file("inputs")
    clean = tokens(folder / "clean.jsonl")
    assert len(clean) == 2760 and len(tokens(folder / "clean.jsonl", "train")) == 2484
    assert tokens(folder / "lines.json") == tokens(folder / "lines.json.gz") == clean
    assert tokens(folder / "array.json", text_field="content") == clean
    assert tokens(folder / "stories.txt", separator="<|endoftext|>") == clean
    wide = data.open_corpus(str(folder / "ids64.bin"), token_dtype="int64")
    assert wide.train[0].size + wide.val[0].size == 2760
    parts = [("train", None, "val"), ("val", None, "val"), ("val", None, "test")]
    assert [len(tokens(folder / "splits", *part)) for part in parts] == [1825, 572, 361]
    for flags, naming in {
        "array.json": "'text' 'content'",
        "utf16.txt": "UTF-8",
        "bad_byte.jsonl": "line 12:",
        "half_pair.jsonl": "line 7 surrogate",
        "deep.jsonl": "line 3",
        "ids64.bin": "--token_dtype int64",
        "gpt2.bin --tokenizer bytes": "GPT-2's 258",
    }.items():
        refused(MICRO, "--data", flags, naming=naming, cwd=folder)


@pytest.mark.parametrize(
    "name, content, naming",
    [
        ("a.txt", b"a\n" * 200_000 + b"b\xff", "line 200001: the byte 0xff"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1: the byte 0x00"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83e"}', "line 2: .* half of a surrogate pair"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 99_999, "line 2 is not JSON"),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', r"record 2: .*\['body'\]"),
        ("a.json", b'[{"text": "a"}, {"te', "a.json is not JSON"),
        ("a.csv", b"id,text\n1,one\n2,two, unquoted\n", "line 3 has more fields"),
        ("a.csv", b'id,text\n1,one\n2,"never closed\n', "a.csv is cut short"),
    ],
    ids=range(8),
)
def test_a_fault_is_named_with_its_place(name, content, naming):
    Path("in").mkdir()
    Path("in", name).write_bytes(content)
    with pytest.raises(data.InputError, match=naming):
        tokens("in")


def test_a_programs_settings_change_no_corpus():
    write("code/main.py", PROSE), write("code/package.json", '{\n "name": "x"\n}')
    write("code/tsconfig.json", "// no JSON"), write("code/sizes.csv", "a,b\n1,2\n")
    assert tokens("code") == list(PROSE.encode())
    assert "1 files, skipping 3" in data.open_corpus("code").source


def test_a_folder_that_cannot_be_read_is_an_error(monkeypatch):
    def scan(path, real=os.listdir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    write("in/a.txt", PROSE), write("in/closed/b.txt", PROSE)
    monkeypatch.setattr(os, "listdir", scan)
    with pytest.raises(data.InputError, match="in/closed"):
        tokens("in")


@pytest.mark.parametrize("separator", ["@@", "\n\n", "a\nb"])
def test_a_separator_is_found_across_pieces(separator, monkeypatch):
    monkeypatch.setattr(data, "_PIECE", 5)
    rng = np.random.default_rng(0)
    for _ in range(50):
        text = "x" + "".join(rng.choice([separator, "\n", "word", "long" * 4], 30)) + "x"
        write("a.txt", text)
        parts = [part.strip("\n").encode() for part in text.split(separator)]
        wanted = [token for part in parts if part for token in [256, *part]][1:]
        assert tokens("a.txt", separator=separator) == wanted


def test_an_end_token_in_the_text_gets_one_hint():
    write("a.txt", f"{PROSE}<|endoftext|>\n" * 3)
    assert run(MICRO, "--data a.txt").stderr.count("--separator") == 1
    refused(MICRO, "--separator x --data", shard("a.bin", range(99)), naming="separator")


def test_a_text_field_may_have_a_comma_in_its_name():
    Path("folder").mkdir()
    Path("folder/a.csv").write_text('"title, body"\nSome.\n')
    (shard,) = data.open_corpus("folder", how=data.Reading("title, body")).train
    assert shard.tokens().tolist() == [*b"Some."]


def test_named_splits(trained):
    names = "train.txt x/valid-1.txt test/a.txt train.py test_x.py val.md latest.txt".split()
    for letter, name in zip("abcdefg", names, strict=True):
        write(f"in/{name}", letter * 50)

    def letters(path, *args):
        return "".join(sorted({chr(token) for token in tokens(path, *args) if token < 256}))

    ok("--mode prepare --data in --out out")
    for path in ("in", "out"):
        assert [letters(path, "train"), letters(path, "val")] == ["adg", "bf"]
        assert letters(path, "val", None, "test") == "ce"
    told = run(MICRO, "--data in").stderr
    assert "val.md held out" in told and "test/a.txt kept for --split test" in told
    assert ok("--mode eval --split test --data in --checkpoint", trained)["tokens"] == 101
    for name in "train.txt", "train.py":  # without these, only the names of texts count
        Path("in", name).unlink()
    assert [letters("in", "train"), letters("in", "val")] == ["efg", "b"]
    Path("in/test/a.txt").unlink()
    refused("--mode eval --split test --data in --checkpoint", trained, naming="test")


def test_prepare_keeps_the_shells_folder_and_leaves_nothing_after_a_signal():
    Path("here").mkdir()
    inode = Path("here").stat().st_ino
    write("many.jsonl", '{"text": "a"}\n' * 1_000_000)
    job = start("--mode prepare --data ../many.jsonl --out .", cwd="here")
    wait_for(lambda: list(Path("here").glob(".partial*/*")))
    job.terminate()
    assert finish(job).returncode == 128 + signal.SIGTERM and not os.listdir("here")
    ok("--mode prepare --data ../text.txt --out .", cwd="here")
    assert Path("here").stat().st_ino == inode and os.listdir("here") == ["tokens_000000.bin"]


def test_more_shards_than_open_files():
    for number in range(300):
        shard(f"s/{number}.bin", range(40))

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    ok(MICRO, "--data s --vocab_size 51 --total_steps 40", preexec_fn=few_files)


# ---- Tokenizers ----------------------------------------------------------------------------------


def edited(file, **changes):
    write("model/tokenizer.json", json.dumps(json.loads(Path(file).read_text()) | changes))
    return "model"


def test_the_end_is_the_models_own_and_what_was_stored_keeps_its_id(tokenizer_file):
    (usual,) = json.loads(Path(tokenizer_file).read_text())["added_tokens"]
    special = [usual | {"id": 261 + n, "content": x} for n, x in enumerate(["</s>", "<a>", "<b>"])]
    folder = edited(tokenizer_file, added_tokens=special)  # <|endoftext|> is now an ordinary token
    tokenizer = data.load_tokenizer(folder)
    assert (tokenizer.end, data.stored_tokenizer({"tokenizer": tokenizer.spec}).end) == (261, 260)
    write("model/config.json", '{"eos_token_id": 2}')  # a default that nobody changed: it spells #
    assert data.load_tokenizer(folder).end == 261
    write("model/config.json", '{"eos_token_id": [262, 261]}')
    assert data.load_tokenizer(folder).end == 262
    write("model/tokenizer_config.json", '{"eos_token": {"content": "<b>"}}')
    ok("--mode prepare --data text.txt --out s --tokenizer", folder)
    arrays, info = data.load_checkpoint(file := ok(MICRO, "--data s")["checkpoint"])
    assert info["end"] == data.open_corpus("s").tokenizer.end == 263

    with open("s/tokens_000000.bin", "r+b") as old:  # as format 1 first was
        old.seek(20), old.write(bytes(8))
    assert data.open_corpus("s", data.load_tokenizer(folder)).tokenizer.end == 260
    data.save_checkpoint(file, arrays, {key: x for key, x in info.items() if key != "end"})
    later = ok(MICRO, "--data text.txt --checkpoint", file, "--tokenizer", folder)
    assert data.load_checkpoint(later["checkpoint"])[1]["end"] == 260


def test_a_unigram_model_never_finds_the_end_in_text(tokenizer_file):
    (usual,) = json.loads(Path(tokenizer_file).read_text())["added_tokens"]
    pieces = [["</s>", 0.0], ["<unk>", 0.0], *([letter, -3.0] for letter in "</s>a")]
    model = {"type": "Unigram", "unk_id": 1, "vocab": pieces}
    changes = {"pre_tokenizer": None, "decoder": None, "model": model}
    end = usual | {"id": 0, "content": "</s>"}
    tokenizer = data.load_tokenizer(edited(tokenizer_file, **changes, added_tokens=[end]))
    assert tokenizer.encode("a</s>a").tolist() == [6, 2, 3, 4, 5, 6]


def test_dropout_is_off(tokenizer_file):
    model = json.loads(Path(tokenizer_file).read_text())["model"] | {"dropout": 0.5}
    noisy = data.load_tokenizer(edited(tokenizer_file, model=model))
    assert (
        noisy.encode(PROSE).tolist() == data.load_tokenizer(tokenizer_file).encode(PROSE).tolist()
    )


def test_bytes_are_the_sources_where_a_tokenizer_loses_some(tokenizer_file):
    drop = {"type": "Replace", "pattern": {"String": "quick "}, "content": ""}
    tokenizer = data.load_tokenizer(edited(tokenizer_file, normalizer=drop))
    assert "not survive" in data.prepare("text.txt", tokenizer, "s")[1]
    for corpus in (data.open_corpus("text.txt", tokenizer), data.open_corpus("s")):
        size = len(PROSE.encode())
        assert corpus.count_bytes(corpus.train + corpus.val) == pytest.approx(size, rel=1e-3)
        assert corpus.count_bytes(corpus.val) == pytest.approx(size / 10, rel=0.02)
    assert "survive" not in data.open_corpus("text.txt", data.load_tokenizer(tokenizer_file)).source


def test_a_missing_package_is_not_taken_for_a_damaged_file(tokenizer_file, monkeypatch):
    stored = data.load_tokenizer(tokenizer_file).stored()
    monkeypatch.setattr(data, "find_spec", lambda name: None)
    with pytest.raises(data.MissingExtra, match="^this needs tokenizers"):
        data.load_tokenizer(tokenizer_file)
    with pytest.raises(data.MissingExtra, match="^this needs tokenizers"):
        data.stored_tokenizer(stored)
