"""Sheets, JSON and folders as people save them: each gives the clean file's pairs, or a message."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, PROSE, ok, refused, run, shared_file, tensors, write_pairs
from test_reading import tokens, write

import data

SUMS = [(f"{n}+{n}=", str(2 * n)) for n in range(20)]
WANTED = sorted(SUMS)


def sides(shards, tokenizer):
    """The prompt and the response of each pair, as ids."""
    if not shards:
        return []
    rows = data.Pairs(shards, tokenizer)
    found = zip(rows.which(range(len(rows))), rows.take(range(len(rows)))[0].tolist(), strict=True)
    return [
        (row[: rows.prompts[n]], row[rows.prompts[n] :][: rows.answers[n] - 1])
        for n, row in sorted(found)
    ]


def texts(shards, tokenizer=None):
    tokenizer = tokenizer or data.Tokenizer()
    return [tuple(map(tokenizer.decode, pair)) for pair in sides(shards, tokenizer)]


def pairs(path, **how):
    corpus = data.open_corpus(str(path), how=data.Reading(**how))
    return sorted(texts(corpus.train + corpus.val))


def table(header, row):
    return header + "".join(row.format(*pair) for pair in SUMS)


def objects(prompt="prompt", response="response", **more):
    return [{prompt: a, response: b, **more} for a, b in SUMS]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_the_sample_records(trained):
    folder = shared_file("records")
    clean = pairs(folder / "clean.jsonl")
    assert len(clean) == 40
    same = "blank_rows.csv semicolons.csv header.csv title.csv wrapped.json array.jsonl"
    for name in [*same.split(), "numbers.jsonl", "with_readme"]:
        assert pairs(folder / name) == clean, name
    listed = {"prompt_field": "instruction,input", "response_field": "output"}
    assert pairs(folder / "no_input.jsonl", **listed) == clean

    chats = [pairs(folder / name) for name in ("chat.jsonl", "chat_sides.jsonl", "sharegpt.json")]
    assert chats[0] == chats[1] == chats[2]
    assert ("user:\n16+20=\nassistant:\n", "36") in chats[0]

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
    "spaces.csv": table("prompt, response\n", '{}, "{}"\n'),
    "quoted_spaces.csv": table('"id"; "prompt"; "response"\n', '1; "{}"; {}\n'),
    "trailing.csv": table("prompt,response\n", "{},{},, \n"),
    "trailing.tsv": table("prompt\tresponse\n", "{}\t{}\t\n"),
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
        ("a.jsonl", b'{"prompt": "a", "response": null}\n', "no field 'response' with a value"),
        ("a.tsv", b'prompt\tresponse\tnote\na\t"b\nc\td"\n', "line 2 opens a quote"),
        ("a.csv", b"id,response\n1,b\n", "no field 'prompt'"),
        ("a.csv", b"question,answer\na,b\n", r"only \['question', 'answer'\]"),
        ("a.txt.zst", b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00a", "too long a window"),
    ],
    ids=range(11),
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


def test_a_space_after_a_comma_is_kept_unless_the_header_has_one():
    write("a.csv", table("prompt,response\n", "{}, {}\n"))
    assert pairs("a.csv") == sorted((a, f" {b}") for a, b in SUMS)


@pytest.mark.parametrize(
    "more", [{"prompt": "a", "response": "b"}, {"Prompt": "a"}, {"messages": [{"role": "user"}]}]
)
def test_a_text_beside_a_pair_or_a_chat_needs_a_choice(more):
    write("in/a.json", json.dumps([{"text": "t", **more}] * 3))
    write("in/b.txt", "t")
    for path in "in", "in/a.json":
        with pytest.raises(data.InputError, match="record 1: .*`text_field`.*`prompt_field`"):
            tokens(path)
    assert tokens("in/a.json", text_field="text") == [116, 256, 116, 256, 116]
    assert pairs("in/a.json", prompt_field="text", response_field="text") == [("t", "t")] * 3


def test_the_command_lets_either_flag_choose():
    write("a.csv", table("text,prompt,response\n", "Some text.,{},{}\n"))
    refused(MICRO, "--data a.csv", naming="--text_field --prompt_field")
    for flag, has_pairs in ("--text_field text", False), ("--prompt_field prompt", True):
        file = ok(MICRO, "--data a.csv", flag)["checkpoint"]
        assert data.read_info(file)["pairs"] == has_pairs


def test_empty_answers_are_counted():
    write("a.csv", table("prompt,response\n", "{},{}\n") + "a=,\nb=,\n")
    assert "2 of the answers are empty" in data.open_corpus("a.csv").source


@pytest.mark.parametrize(
    "name, content, line",
    [
        ("a.csv", "id,prompt\n1,a\n2,\n3,c\n", 3),
        ("a.tsv", "prompt\tid\na\t1\n \t2\n", 3),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ""}\n', 2),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}\n', 2),
    ],
)
def test_a_missing_prompt_is_refused_since_answers_would_not_line_up(name, content, line):
    write(name, content)
    for field in None, "prompt":
        with pytest.raises(data.InputError, match=f"{name}, line {line}: "):
            data.read_prompts(name, field)


def test_prompts_that_do_not_end_alike_need_a_mark():
    def corpus_of(records):
        write("a.jsonl", lines(records))
        return data.open_corpus("a.jsonl")

    assert not corpus_of(objects()).needs_mark and not data.open_corpus("text.txt").needs_mark
    assert corpus_of({"prompt": "", "response": b} for _, b in SUMS).needs_mark
    assert not corpus_of({"system": "", "prompt": b, "response": a} for a, b in SUMS).needs_mark
    corpus = corpus_of([{"prompt": "ab", "response": "c"}, {"prompt": "d", "response": ""}])
    assert corpus.needs_mark and corpus.longest_pair == 4

    both = corpus.train + corpus.val
    marked = data.Pairs(both, corpus.tokenizer, marked=True)
    rows, given = marked.take(range(2))
    assert sorted(zip(rows.tolist(), given.tolist(), strict=True)) == [
        ([97, 98, 256, 99, 256], [1, 1, 1, 0, 0]),
        ([100, 256, 256, 256, 256], [1, 1, 0, 0, 0]),
    ]
    assert (marked.questions(range(2), 257) == np.where(given, rows, 257)).all()
    assert [data.Pairs(both, corpus.tokenizer, 4, marked=x).left_out for x in (0, 1)] == [0, 1]


def test_the_sample_sheets_to_tune_on():
    folder = shared_file("tuning")
    assert len(pairs(folder / "trailing.csv")) == len(pairs(folder / "spaces.csv")) == 20
    assert ("3=", "it is, 3") in pairs(folder / "spaces.csv")
    assert "5 of the answers are empty" in data.open_corpus(f"{folder}/unanswered.csv").source
    refused(MICRO, "--data stray_array", naming="labels.npy a.txt", cwd=folder)
    refused(MICRO, "--data text_and_pair.csv", naming="--text_field --prompt_field", cwd=folder)
    with pytest.raises(data.InputError, match="line 3"):
        data.read_prompts(f"{folder}/prompts.csv")


def test_an_argument_that_does_nothing_is_reported():
    write("pairs.jsonl", lines(objects()))

    def said(path, **how):
        return data.open_corpus(path, how=data.Reading(**how)).source

    assert "field 'body' is never read" in said("text.txt", text_field="body")
    assert "'\\\\n' never occurs" in said("text.txt", separator="\\n")
    assert "field 'inptu'" in said("pairs.jsonl", prompt_field="prompt,inptu")
    assert said("text.txt", separator="\n") == "text.txt"
    with pytest.raises(data.InputError, match="mixes pairs with lone responses"):
        write("pairs.jsonl", lines([*objects(), {"response": "a"}]))
        said("pairs.jsonl", response_field="response")


def test_pairs_that_do_not_fit_are_counted_and_another_length_is_reported():
    write("pairs.jsonl", lines([*objects(), {"prompt": "x" * 30 + "=", "response": "y"}]))
    model = "--device cpu --checkpoint", ok(MICRO, "--data pairs.jsonl")["checkpoint"]
    scored = ok(*model, "--mode eval --data pairs.jsonl --split all")
    assert (scored["pairs"], scored["left_out"]) == (20, 1)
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
