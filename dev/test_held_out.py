"""What is named as held out is never trained on, and what was trained on is never scored."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, PROSE, ok, refused, run, shared_file
from test_reading import write
from test_records import SUMS, lines, objects, texts

import data

NAMES = {
    "train": "train data part-3 latest/x interval contest_1 device/a trainingSet".split(),
    "val": "val Valid-1 x/validation/a Dev/a eval evaluation_2 heldout HoldOut myVal".split(),
    "test": "test testing x/TEST/a testset sums.test a_test_0".split(),
}


def info_of(corpus):
    """What a checkpoint that has learnt this corpus says of it."""
    assert set(corpus.stored()) <= set(data.CORPUS_KEYS)
    return json.loads(json.dumps(corpus.stored() | {"pairs": corpus.longest_pair > 0}))


def scored(path, learnt, held_out="val"):
    return data.open_corpus(str(path), held_out=held_out, scoring=True, learnt=learnt)


def items(shards, kind):
    """The pairs, or the characters, each of which the text has only once."""
    if kind != "text":
        return set(texts(shards))
    return {x for shard in shards for x in data.Tokenizer().decode(shard.tokens())} - {"\ufffd"}


def random_records(rng, kind, letters):
    prompts = rng.choice([1, 3, 12, 200])
    for _ in range(rng.randint(1, 40)):
        prompt, response = f"{rng.randrange(prompts)}=", str(rng.randrange(rng.choice([2, 99])))
        if kind == "text":
            yield {"text": next(letters) + next(letters)}
        elif kind == "pairs":
            yield {"prompt": prompt * (rng.random() < 0.9), "response": response}
        else:
            turns = [prompt, response, "More.", str(rng.randrange(3))][: rng.choice([2, 4])]
            roles = ["user", "assistant"] * 2
            yield {"messages": [{"role": roles[n], "content": x} for n, x in enumerate(turns)]}


@pytest.mark.parametrize("kind", ["text", "pairs", "chats"])
def test_nothing_is_both_trained_on_and_scored_for_any_names_and_repeats(kind):
    """A run trains on a folder or a file. Then it is scored on that, and on each of its files."""
    checked = 0
    for seed in range(100):
        rng = random.Random(seed)
        letters = map(chr, range(0x4E00, 0x9000))
        shutil.rmtree("in", ignore_errors=True)
        splits = {}
        for split in ["train", *rng.choices(list(NAMES), k=rng.randint(0, 3))]:
            file = f"in/{rng.choice(NAMES[split])}.jsonl"
            write(file, lines(random_records(rng, kind, letters)))
            splits[file] = split
        path = rng.choice(["in", "in", *splits])
        corpus = data.open_corpus(path)
        trained = items(corpus.train, kind)
        assert trained and not trained & items(corpus.val, kind), seed

        def content(file):
            whole = data.open_corpus(file)
            return items(whole.train + whole.val, kind)

        if path == "in":
            allowed = set().union(*(content(x) for x in splits if splits[x] == "train"))
            assert kind == "text" or trained <= allowed, seed
            held = set().union(*(content(x) for x in splits if splits[x] != "train"))
            assert kind != "text" or not trained & held, seed

        learnt = info_of(corpus)
        assert items(scored(path, learnt).val, kind) == items(corpus.val, kind), seed
        asked = [(file, "val") for file in splits if path == "in" and splits[file] != "train"]
        asked += [(file, "val") for file in splits if path in ("in", file)]
        asked += [("in", "test")] * (path == "in" and "test" in splits.values())
        for other, held_out in asked:
            val = items(scored(other, learnt, held_out).val, kind)
            assert not trained & val, (seed, other)
            checked += bool(val)
    assert checked > 100


@pytest.mark.parametrize("split", NAMES)
def test_each_word_counts_with_no_train_beside_it(split):
    for name in NAMES[split]:
        shutil.rmtree("in", ignore_errors=True)
        write("in/a.txt", "a" * 50), write(f"in/{name}.txt", "b" * 50), write(f"in/{name}.py", "c")
        corpus = data.open_corpus("in", held_out="test" if split == "test" else "val")
        if split == "train":
            assert "b" in items(corpus.train, "text"), name
        else:
            assert items(corpus.train, "text") == {"a", "c"}, name
            assert items(corpus.val, "text") == {"b"}, name


def test_a_folder_of_held_out_files_keeps_its_name_when_prepared():
    write("in/eval.txt", PROSE)
    data.prepare("in", data.Tokenizer(), "out")
    assert not data.open_corpus("in").train and not data.open_corpus("out").train


def test_a_lone_test_file_is_scored_whole_unless_it_was_trained_on():
    write("test.jsonl", lines(objects()))
    write("other.jsonl", lines({"prompt": f"{n}=", "response": "a"} for n in range(20)))
    own, other = (ok(MICRO, "--data", x)["checkpoint"] for x in ("test.jsonl", "other.jsonl"))
    flags = "--mode eval --device cpu --data test.jsonl --checkpoint"
    assert ok(flags, other)["pairs"] == 20
    assert ok(flags, own)["pairs"] == ok(flags, own, "--split test")["pairs"] == 2
    ok("--mode export --out own.safetensors --checkpoint", own)
    assert ok(flags, "own.safetensors")["pairs"] == 2


def test_a_file_that_was_trained_on_among_others_has_nothing_held_out():
    write("in/train.txt", PROSE), write("in/val.txt", PROSE.upper())
    flags = "--mode eval --device cpu --checkpoint", ok(MICRO, "--data in")["checkpoint"]
    shutil.copy("in/train.txt", "test.txt")
    for name in "in/train.txt", "test.txt":
        refused(*flags, "--data", name, naming=[name, "--split all"])
    assert ok(*flags, "--data test.txt --split all")["tokens"] == len(PROSE.encode())


def split_of(records, **options):
    write("a.jsonl", lines(records))
    corpus = data.open_corpus("a.jsonl", **options)
    return texts(corpus.train), texts(corpus.val)


def test_a_tenth_of_the_prompts_is_held_out_in_any_order():
    records = [{"prompt": f"{n % 50}=", "response": str(n)} for n in range(200)]
    train, val = split_of(records)
    assert len(val) == 20 and len({x for x, _ in val}) == 5 and len({x for x, _ in train}) == 45
    assert sorted(split_of(records[::-1])[1]) == sorted(val)
    assert [len(split_of(records[:count])[1]) for count in (1, 2, 9, 19, 20)] == [0, 1, 1, 1, 2]


@pytest.mark.parametrize("prompts", [[""], ["Write."], ["Verse:", "Prose:"]])
def test_with_too_few_prompts_the_responses_decide(prompts):
    train, val = split_of({"prompt": x, "response": str(n)} for n in range(30) for x in prompts)
    assert len({x for _, x in val}) == 3 and len({x for _, x in train}) == 27
    assert {x for x, _ in train} == set(prompts)


def test_at_most_16_million_tokens_of_pairs_are_held_out():
    pairs = np.zeros(1000, data._PAIR)
    pairs["by_prompt"] = np.arange(1000)[::-1]
    pairs["answer"] = 999_999
    assert np.flatnonzero(data._hashed_tenth(pairs, False)).tolist() == list(range(984, 1000))


def test_a_pair_in_two_named_splits_leaves_the_held_out_one():
    records = objects()
    write("in/a.jsonl", lines(records[:15]))
    write("in/dev.jsonl", lines([*records[12:], records[0] | {"response": "other"}]))
    corpus = data.open_corpus("in")
    assert texts(corpus.train) == SUMS[:15] and texts(corpus.val) == [*SUMS[15:], ("0+0=", "other")]
    assert "3 pairs are trained on" in corpus.source
    alone = scored("in/dev.jsonl", info_of(corpus))
    assert texts(alone.val) == texts(corpus.val) and texts(alone.train) == SUMS[12:15]


def chat(*said, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(said)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def test_a_split_by_an_older_rule_is_never_scored():
    old = {"pairs": True, "data": 1288092750}  # as a release wrote it that cut off the last tenth
    train, val = split_of(objects(), learnt=old)
    assert sorted(train) == sorted(SUMS) and not val
    again = data.open_corpus("a.jsonl", learnt=old)
    assert again.fingerprint() == old["data"] and not again.is_same
    assert not scored("a.jsonl", old).val and not scored("a.jsonl", info_of(again)).val

    hashed = split_of(objects())
    for learnt in {"pairs": False, "data": 1}, {"pairs": True}, old | {"hashed": True}:
        assert split_of(objects(), learnt=learnt, scoring=True) == hashed

    assert split_of(chat(f"{n}?", "yes") for n in range(20))[1]
    now = info_of(data.open_corpus("a.jsonl"))
    assert scored("a.jsonl", now).val
    by_first_turns = {name: now[name] for name in ("data", "trained_on", "pairs")}
    assert not scored("a.jsonl", by_first_turns | {"hashed": True}).val


@pytest.mark.parametrize("seed", range(30))
def test_any_set_of_distinct_chats_holds_out_about_a_tenth(seed):
    """They differ in any of their parts, and share the others, which have a few values or one."""
    rng = random.Random(seed)
    kinds = [rng.choice([1, 1, 2, 5, 40]) for _ in range(5)]
    kinds[rng.randrange(5)] = 10**6
    chats = {tuple(f"x{rng.randrange(count)}" for count in kinds) for _ in range(500)}
    train, val = split_of(chat(*said, system=system) for system, *said in sorted(chats))
    held = {x for x in val if x[0].count("user:") == 2}
    kept = {x for x in train if x[0].count("user:") == 2}
    assert len(held) + len(kept) == len(chats) and 0.06 < len(held) / len(chats) < 0.11


def test_both_answers_to_one_question_are_learnt():
    train, val = split_of(chat("Even?", ("yes", "no")[n % 2], system=str(n)) for n in range(200))
    answers = [answer for _, answer in train]
    assert len(val) == 20 and min(answers.count("yes"), answers.count("no")) > 80


@pytest.mark.parametrize("more", [{}, {"prompt": "b"}])
def test_a_response_beside_a_chat_is_its_last_turn(more):
    said = ["q", "a"] if more else ["q", "a", "b"]
    (last,) = split_of([chat(*said) | more | {"response": "LAST"}])[0][-1:]
    assert last == ("user:\nq\nassistant:\na\nuser:\nb\nassistant:\n", "LAST")


def test_a_long_chat_takes_the_memory_of_what_is_kept():
    write("a.jsonl", lines([chat(*["x" * 20] * 400), *(chat(f"{n}?", "ok") for n in range(50))]))
    corpus = data.open_corpus("a.jsonl", longest=128)
    assert sum(shard.size for shard in corpus.train + corpus.val) < 2_000
    whole = data.open_corpus("a.jsonl")
    assert corpus.fingerprint() == whole.fingerprint() and whole.longest_pair > 10_000
    some, all_ = (data.Pairs(x.train + x.val, x.tokenizer, 128) for x in (corpus, whole))
    assert some.left_out == all_.left_out == 198
    assert (some.take(range(52))[0] == all_.take(range(52))[0]).all()


@pytest.mark.parametrize("kind", ["md", "py"])
def test_beside_a_train_the_names_count_for_source_files_too(kind):
    for name, letter in {"train/test_a": "a", "val/b": "b", "test/c": "c"}.items():
        write(f"in/{name}.{kind}", letter * 50)
    corpus = data.open_corpus("in")
    assert (items(corpus.train, "text"), items(corpus.val, "text")) == ({"a"}, {"b"})


def test_a_copy_of_a_training_file_is_no_validation():
    write("in/train.txt", PROSE), write("in/val.txt", PROSE)
    refused(MICRO, "--data in", naming="train.txt val.txt")


@pytest.mark.parametrize("how", ["--resume --new_data --checkpoint_dir a", "--checkpoint a"])
def test_what_was_trained_on_is_remembered_whatever_comes_after(how):
    write("in/z.txt", PROSE[:2000]), write("other.txt", PROSE.upper())
    ok(MICRO, "--data in --checkpoint_dir a")
    write("in/a.txt", PROSE.title())  # now the last tenth is most of z.txt
    done = run(MICRO, "--data in --total_steps 4 --json", how)
    assert json.loads(done.stdout)["val_nelbo"] is None and "with val in its name" in done.stderr
    later = ok(MICRO, "--data other.txt --total_steps 5", how)
    assert later["val_nelbo"] > 0
    refused("--mode eval --data in/z.txt --checkpoint", later["checkpoint"], naming="--split all")


def test_a_runs_folder_is_no_data():
    ok(MICRO, "--data . --checkpoint_dir runs/a")
    assert ok("--device cpu --resume --total_steps 4 --checkpoint_dir runs/a")["step"] == 4


def test_the_sample_splits_to_tune_on():
    folder = shared_file("tuning")
    names = "with_eval with_val test.jsonl repeats.jsonl sorted.csv".split()
    named, text, lone, repeats, ordered = (data.open_corpus(f"{folder}/{x}") for x in names)
    assert (len(texts(named.train)), len(texts(named.val))) == (30, 10)
    assert (text.train[0].size, text.val[0].size) == (4000, 1000)
    assert texts(scored(folder / "test.jsonl", info_of(lone)).val) == texts(lone.val) != []
    assert repeats.val and not dict(texts(repeats.train)).keys() & dict(texts(repeats.val))
    assert len({answer for _, answer in texts(ordered.train)}) == 12


def test_a_chats_split_ignores_the_order_of_its_keys_and_keys_that_the_model_never_sees():
    held_out = []
    for more, sort_keys in ({}, False), ({}, True), ({"id": 7}, False):
        chats = (
            [{"role": "user", "content": f"{n}?"} | more, {"role": "assistant", "content": "Yes"}]
            for n in range(99)
        )
        lines = [json.dumps({"messages": chat}, sort_keys=sort_keys) + "\n" for chat in chats]
        Path("chats.jsonl").write_text("".join(lines))
        (shard,) = data.open_corpus("chats.jsonl").val
        held_out.append(shard.tokens().tolist())
    assert held_out[0] == held_out[1] == held_out[2]
