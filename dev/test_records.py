"""Sheets, JSON and folders as people save them: each gives the clean file's pairs, or a message."""

import json
import os
from pathlib import Path

import pytest
from conftest import MICRO, PROSE, ok, refused, run, shared_file, tensors, write_pairs
from test_reading import tokens, write

import data

SUMS = [(f"{n}+{n}=", str(2 * n)) for n in range(20)]
WANTED = [token for a, b in SUMS for token in [256, *a.encode(), 257, *b.encode()]][1:]


def pairs(path, **how):
    """The ids of all pairs, with the end between the two splits put back."""
    return [*tokens(path, "train", **how), 256, *tokens(path, "val", **how)]


def table(header, row):
    return header + "".join(row.format(*pair) for pair in SUMS)


def objects(prompt="prompt", response="response", **more):
    return [{prompt: a, response: b, **more} for a, b in SUMS]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_the_sample_records(trained):
    folder = shared_file("records")
    clean = pairs(folder / "clean.jsonl")
    same = "blank_rows.csv semicolons.csv header.csv title.csv wrapped.json array.jsonl"
    for name in [*same.split(), "numbers.jsonl", "with_readme"]:
        assert pairs(folder / name) == clean, name
    listed = {"prompt_field": "instruction,input", "response_field": "output"}
    assert pairs(folder / "no_input.jsonl", **listed) == clean

    chats = [pairs(folder / name) for name in ("chat.jsonl", "chat_sides.jsonl", "sharegpt.json")]
    assert chats[0] == chats[1] == chats[2]
    assert chats[0][:26] == [*b"user:\n16+20=\nassistant:\n", 257, ord("3")]

    def counts(name, **how):
        parts = tokens(folder / name, "train", **how), tokens(folder / name, "val", **how)
        return [ids.count(257) for ids in parts]

    assert counts("clean.jsonl") == counts("molecules.csv", response_field="smiles") == [36, 4]
    assert (counts("named"), counts("named", held_out="test")) == ([25, 9], [25, 6])
    refused(MICRO, "--data latin1", naming=["pairs.csv, line 2"], cwd=folder)
    refused(MICRO, "--data quotes.tsv", naming=["line 5"], cwd=folder)
    model = "--device cpu --checkpoint", trained
    assert ok(*model, "--mode eval --data", folder / "named/testing.jsonl")["pairs"] == 6
    assert len(ok(*model, "--mode sample --length 2 --prompts", folder / "prompts.txt")["ids"]) == 2


SPELLINGS = {
    "bom.csv": table("\ufeffPROMPT ; Response\r\n", "{};{}\r\n;\r\n"),
    "excel.csv": table("sep=;\nid;prompt;response;;\n", "1;{};{};;\n") + "2;;;;\n",
    "tabs.csv": table("Sums, doubled\n\nprompt\tresponse\n", "{}\t{}\n"),
    "commas.tsv": table("response,prompt\n", '"{1}","{0}"\n'),
    "exact.csv": table("Prompt,prompt,completion\n", "wrong,{},{}\n"),
    "tenth.csv": table("A title\n" * 9 + "prompt,response\n", "{},{}\n") + " , \n",
    "quoted_title.csv": table('"Sums" by me\nprompt,response\n', "{},{}\n"),
    "unused.jsonl": lines(objects(text=None, messages=None)),
    "one_line.json": json.dumps({"rows": objects(), "tags": ["a"]}),
    "wrapped.jsonl": json.dumps({"data": objects()}, indent=1),
    "array.ndjson": "\n" + json.dumps(objects("Prompt", "Completion ")),
    "nulls.jsonl": lines([*objects(), {"prompt": None, "response": float("nan")}, {}]),
    "numbers.json": table("", '{{"prompt": "{}", "response": {}}}\n\n'),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_alone_and_beside_a_readme(name):
    write(f"in/{name}", SPELLINGS[name])
    write("in/ReadMe.md", PROSE)
    write("in/LICENSE.txt", PROSE)
    assert pairs(f"in/{name}") == pairs("in") == WANTED


def test_a_number_is_spelt_as_the_file_has_it():
    write("a.jsonl", '{"text": 1.50}\n{"text": 1e3}\n{"text": 0}\n')
    assert tokens("a.jsonl") == [*b"1.50", 256, *b"1e3", 256, *b"0"]


def test_only_the_wanted_columns_of_parquet_are_read():
    arrow = pytest.importorskip("pyarrow")
    beyond_python = arrow.array([2**62] * 20, arrow.timestamp("us"))
    columns = {"Prompt": [a for a, _ in SUMS], "response": [int(b) for _, b in SUMS]}
    content = arrow.table(columns | {"when": beyond_python})
    pytest.importorskip("pyarrow.parquet").write_table(content, "a.parquet")
    assert pairs("a.parquet") == WANTED


@pytest.mark.parametrize(
    "name, content, naming",
    [
        ("a.csv", b"prompt,response,response\na,b,c\n", r"\['response', 'response'\]"),
        ("a.csv", b"Prompt,PROMPT,response\na,b,c\n", r"\['Prompt', 'PROMPT'\]"),
        ("a.csv", "Prompt;Response\na;b\n".encode("utf-16"), "a.csv, line 1: .* UTF-8"),
        ("a.json", b'[{"prompt": "caf\xe9", "response": "b"}]', "a.json, line 1: .* UTF-8"),
        ("a.tsv", b'prompt\tresponse\na\t"b\nc\td"\n', "line 2 opens a quote"),
        ("a.tsv", b'prompt\tresponse\na\tb\n"Hi," he said\td\n', "line 3 has a stray quote"),
        ("a.jsonl", b'{"prompt": "a", "response": null}\n', "line 1 has no text in .*'response'"),
        ("a.tsv", b'prompt\tresponse\tnote\na\t"b\nc\td"\n', "line 2 opens a quote"),
        ("a.csv", b"question,answer\na,b\n", r"only \['question', 'answer'\]"),
        ("a.txt.zst", b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00a", "too long a window"),
    ],
    ids=range(10),
)
def test_data_that_cannot_be_read_is_never_skipped(name, content, naming):
    pytest.importorskip("pyarrow")
    write("in/README.md", PROSE)
    Path("in", name).write_bytes(content)
    with pytest.raises(data.InputError, match=naming):
        tokens("in")


def test_a_spreadsheets_quoted_lines_stay_one_field():
    write("a.tsv", 'id\ttext\n1\t"if x:\n\treturn ""y"""\n2\t"a\nb"\n')
    assert tokens("a.tsv") == [*b'if x:\n\treturn "y"', 256, *b"a\nb"]


def test_common_words_name_splits_only_in_a_data_files_own_name():
    names = "sums_training.txt Dev-1.txt testing.txt dev/a.txt testing.md device.txt".split()
    for letter, name in zip("abcdef", names, strict=True):
        write(f"in/{name}", letter * 9)
    found = tokens("in", "train"), tokens("in", "val"), tokens("in", "val", held_out="test")
    assert [bytes(sorted(set(ids) - {256})) for ids in found] == [b"adef", b"b", b"c"]


def test_an_argument_that_does_nothing_is_reported():
    write("pairs.jsonl", lines(objects()))

    def said(path, **how):
        return data.open_corpus(path, how=data.Reading(**how)).source

    assert "`text_field` has no effect" in said("text.txt", text_field="body")
    assert "'\\\\n' never occurs" in said("text.txt", separator="\\n")
    assert "field 'inptu'" in said("pairs.jsonl", prompt_field="prompt,inptu")
    assert said("text.txt", separator="\n") == "text.txt"
    with pytest.raises(data.InputError, match="mixes lone responses with pairs"):
        write("pairs.jsonl", lines([*objects(), {"response": "a"}]))
        said("pairs.jsonl", response_field="response")


def test_pairs_that_do_not_fit_are_counted_and_another_length_is_reported():
    write("pairs.jsonl", lines([*objects(), {"prompt": "x" * 30, "response": "y"}] * 2))
    model = "--device cpu --checkpoint", ok(MICRO, "--data pairs.jsonl")["checkpoint"]
    scored = ok(*model, "--mode eval --data pairs.jsonl")
    assert (scored["pairs"], scored["left_out"]) == (3, 1)
    assert "learnt pairs at --seq_len 16" in run(*model, "--mode sample --seq_len 8").stderr


def test_pairs_are_shuffled_anew_each_epoch_and_fit_by_default():
    write("pairs.jsonl", lines(objects()))
    corpus = data.open_corpus("pairs.jsonl")
    rows = data.Pairs(corpus.train, corpus.tokenizer)
    first, second = rows.which(range(18)), rows.which(range(18, 36))
    assert first != second and sorted(first) == sorted(second) == list(range(18))
    assert rows.take([0])[0].shape == rows.questions(iter([0]), 257).shape == (1, 9)


def test_a_run_goes_on_with_new_data_and_its_optimizers_state():
    write_pairs("pairs.jsonl", 30)
    flags = MICRO, "--data pairs.jsonl --total_steps 6 --checkpoint_interval 3 --checkpoint_dir a"
    os.remove(ok(*flags)["checkpoint"])
    write_pairs("pairs.jsonl", 40, seed=1)
    refused(*flags, "--resume", naming="--new_data")
    result = ok(*flags, "--resume --new_data")
    assert tensors(result)["embedding.steps"] == 6
    assert ok(*flags, "--resume --total_steps 7")["step"] == 7  # the new data is now its own
