"""Text and shards are read right or refused, and rows come as promised."""

import ast
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, PROSE, ROOT, metrics, ok, random_ids, refused, shard

import data


def all_tokens(path, **options):
    corpus = data.open_corpus(str(path), **options)
    return np.concatenate([part.tokens() for part in corpus.train + corpus.val]).tolist()


def test_one_stream_in_every_layout_gives_one_loss():
    ids = np.frombuffer(PROSE.encode(), np.uint8)
    np.save("real.npy", ids.astype(np.int32))
    ok("--mode prepare --data text.txt --out prepared")
    sources = [
        ["text.txt"],
        ["prepared"],
        ["real.npy"],
        [shard("nanogpt.bin", ids)],
        [shard("olmo.npy", ids)],
        [shard("gpt2.bin", ids, header=(20240520, 1, len(ids)))],
        [shard("llama/deep/below.bin", ids, "<u4", (20240801, 7, len(ids))).parent.parent],
        [shard("torch.bin", ids, "<i8"), "--token_dtype", "int64"],
        [shard("megatron.bin", ids, "<i4"), "--token_dtype", "int32"],
    ]
    for number, source in enumerate(sources):
        ok(MICRO, f"--vocab_size 258 --checkpoint_dir run{number} --data", source)
    ends = [metrics(f"run{number}")[-1] for number in range(len(sources))]
    assert len({(end["loss"], end["val_nelbo"]) for end in ends}) == 1


def test_a_header_gives_the_vocabulary():
    shard("gpt2.bin", [1] * 99, header=(20240520, 1, 99))
    shard("llama.bin", [1] * 99, "<u4", (20240801, 7, 99))
    shard("bare.bin", [1] * 99)
    sizes = [data.open_corpus(f"{name}.bin").vocab_size for name in ("gpt2", "llama", "bare")]
    assert sizes == [50_258, 128_257, 49_152]


IDS = random_ids(999)
BROKEN = {
    "wide.bin": (lambda f: shard(f, IDS, "<u4"), "--token_dtype"),
    "widest.bin": (lambda f: shard(f, IDS, "<i8"), "--token_dtype int64"),
    "nanogpt.npy": (lambda f: np.save(f, IDS + 50_000), "--vocab_size 50258"),
    "wider.bin": (lambda f: shard(f, IDS * 2500, "<u4"), "--token_dtype"),
    "cut.bin": (lambda f: shard(f, IDS, header=(20240520, 1, 1000)), "short"),
    "odd.bin": (lambda f: f.write_bytes(b"abc" * 333), "short"),
    "none.bin": (lambda f: f.touch(), "empty"),
    "eval.bin": (lambda f: shard(f, IDS, header=(20240522, 1, 999)), "evaluation"),
    "state.bin": (lambda f: shard(f, IDS, header=(20240527, 1, 999)), "optimizer"),
    "later.bin": (lambda f: shard(f, IDS, header=(0x4D4C444D, 2, 999)), "version 2"),
    "lfs.bin": (lambda f: f.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
    "lfs.txt": (lambda f: f.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
    "table.parquet": (lambda f: f.write_bytes(b"PAR1"), "damaged"),
    "cut.npy": (lambda f: (np.save(f, IDS), f.write_bytes(f.read_bytes()[:-8])), "short"),
    "real.npy": (lambda f: np.save(f, IDS / 2), "integers"),
    "minus.npy": (lambda f: np.save(f, IDS - 1), "-1"),
    "pickle.npy": (lambda f: np.save(f, np.array([{}])), "damaged"),
    "utf16.txt": (lambda f: f.write_text(PROSE, "utf-16"), "UTF-8"),
    "latin.txt": (lambda f: f.write_text("naïve " * 99, "latin-1"), "UTF-8"),
    "body.jsonl": (lambda f: f.write_text('{"text": "a"}\n{"body": "b"}\n'), "line 2"),
    "torn.jsonl": (lambda f: f.write_text('{"text": "a"}\n\n{"text": "b'), "line 3"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named(name):
    Path("folder").mkdir()
    BROKEN[name][0](Path("folder", name))
    refused(MICRO, "--data folder", naming=f"{name} {BROKEN[name][1]}")


def test_a_byte_order_mark_and_windows_line_ends_change_nothing():
    Path("windows.txt").write_text(PROSE, "utf-8-sig", newline="\r\n")
    assert all_tokens("windows.txt") == list(PROSE.encode())


def test_documents_are_parted_by_an_end_token():
    files = {"a.md": "A", "b/c.py": "C", "b/empty.txt": "", "d.png": "no", ".git/e.txt": "no"}
    files["f.jsonl"] = '{"text": "F\\n"}\n\n{"id": 1, "text": "G"}\n'
    for name, text in files.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(text)
    Path("docs/b/loop").symlink_to("..")
    assert all_tokens("docs") == [65, 256, 67, 256, 70, 10, 256, 71]
    assert "4 files, skipping 1 such as d.png" in data.open_corpus("docs").source
    refused("--mode prepare --data /dev/stdin", naming="regular", stdin=subprocess.PIPE)


def test_only_the_word_marks_a_shard():
    held_out = "val val_01 x/validation/y fineweb-valid3 eval myDev Held-Out"
    instructions = "sft_1 x/smoltalk2 SmolTalk openmathinstruct/z"
    for name in f"{held_out} {instructions} interval medieval msft latest test".split():
        shard(f"instruct/val/{name}.bin", [*IDS, *name.encode()])  # the folders above do not count
    corpus = data.open_corpus("instruct/val")
    for shards, names in [
        (corpus.train, "interval medieval msft latest"),
        (corpus.instruct, instructions),
        (corpus.val, held_out),
    ]:
        assert {x.name for x in shards} == {f"instruct/val/{name}.bin" for name in names.split()}


@pytest.mark.parametrize(
    "names, is_read",
    [
        ("labels.npy a.txt", False),
        ("x/weights.bin y.bin a.jsonl", False),
        ("table.npy main.py", False),
        ("0.bin README.md LICENSE.txt meta.json", True),
        ("0.bin 1.bin tokenize.py", True),
        ("train.bin val.bin input.txt prepare.py", True),  # as nanoGPT leaves it
    ],
)
def test_an_array_beside_text_is_not_taken_for_the_data(names, is_read):
    for name in names.split():
        file = shard(f"in/{name}", [*IDS, *name.encode()])
        if file.suffix not in (".bin", ".npy"):
            file.write_text('{"text": "a"}' if file.suffix == ".jsonl" else "{}")
    if is_read:
        assert not data.open_corpus("in").is_text
    else:
        with pytest.raises(data.InputError, match=f"(bin|npy) or in/{names.split()[-1]}"):
            data.open_corpus("in")


def test_the_last_tenth_is_held_out():
    shard("s/a.bin", range(950)), shard("s/b.bin", range(950, 1000))
    assert [part.size for part in data.open_corpus("s").val] == [50, 50]
    assert all_tokens("s") == list(range(1000))


@pytest.mark.parametrize("shards", [1, 3, 300])
def test_an_epoch_sees_each_token_once(shards):
    for number, ids in enumerate(np.array_split(np.arange(3001), shards)):
        shard(f"s/{number:03}.bin", ids)
    shard("s/val.bin", [5])
    rows = data.Rows(data.open_corpus("s").train, 7, 4000, seed=0)
    epochs = [rows.take(range(e * len(rows), (e + 1) * len(rows))) for e in range(3)]
    for epoch in epochs:
        assert sorted(epoch[epoch != 3999]) == list(range(3001))
        assert abs(np.corrcoef(np.arange(len(rows)), epoch[:, 0])[0, 1]) < 0.2, "not shuffled"
    assert len({frozenset(epoch[:, 0]) for epoch in epochs}) > 1, "the rows' edges never move"


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_the_curriculum(ranks):
    shard("s/web.bin", range(40_000)), shard("s/sft.bin", range(40_000, 44_000))
    shard("s/val.bin", [5])
    plan = data.Curriculum(data.open_corpus("s"), 2, 50_000, 0, 240, 85, 0.08, long_from_step=75)
    steps = [np.concatenate([plan.take(s, r, ranks) for r in range(ranks)]) for s in range(85)]
    assert all((rows == plan.take(step)).all() for step, rows in enumerate(steps))
    assert [rows.shape for rows in steps] == [(240, 2)] * 75 + [(120, 4)] * 10
    share = np.array([(rows >= 40_000).mean() for rows in steps])
    wanted = np.interp(np.arange(85) + 0.5, [25, 65], [0, 0.08])
    assert not share[:25].any() and np.abs(share - wanted).max() <= 1 / 120
    assert len({(rows[:, 0] >= 40_000).argmax() % 2 for rows in steps[75:]}) == 2
    assert abs(share.mean() - wanted.mean()) < 2e-4
    assert len(np.unique(np.concatenate(steps, None))) == 85 * 480, "ranks or steps share rows"


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_sees_each_token_once_wherever_the_long_stage_begins(seed):
    """Some corpora have instruction shards, and some are drawn in windows, as the Hub's are."""
    rng = np.random.default_rng(seed)
    edges = np.append(0, rng.integers(300, 900, size=rng.integers(1, 7)).cumsum())
    for start, stop in zip(edges, edges[1:], strict=False):
        shard(f"s/{start}.bin", range(start, stop))
    shard("s/val.bin", [5])
    if seed % 2:
        shard("s/sft.bin", range(9_000, 9_400))
    corpus = data.open_corpus("s")
    if seed % 3 == 0:
        for part in corpus.train, corpus.instruct:
            part[:] = (data._HubShard(x.name, x.read, x.start, x.stop, x.stamp) for x in part)
    steps = edges[-1] // 8
    plan = data.Curriculum(corpus, 3, 9_999, seed, 4, steps, 0.5, rng.integers(steps // 2))
    ids = np.concatenate([plan.take(step) for step in range(steps + 300)], None)
    for wanted in range(edges[-1]), range(9_000, 9_400) if seed % 2 else []:
        assert sorted(ids[np.isin(ids, wanted)][: len(wanted)]) == list(wanted)


def test_a_tokenizer_travels_from_the_text_to_the_sample(tokenizer_file):
    made = ok("--mode prepare --data text.txt --out s --tokenizer", tokenizer_file)
    direct = ok(MICRO, "--data text.txt --tokenizer", tokenizer_file)
    refused("--mode prepare --data text.txt --out s", naming="--out")
    refused(MICRO, "--data s --tokenizer bytes", naming="another tokenizer")
    Path(tokenizer_file).unlink()
    result = ok(MICRO, "--data s")
    assert result["val_nelbo"] == direct["val_nelbo"] and made["vocab_size"] == 262
    assert data.open_corpus("s").tokenizer.decode(all_tokens("s")) == PROSE
    Path("s/tokenizer.json").unlink()
    sample = ok("--mode sample --length 1 --checkpoint", result["checkpoint"], "--prompt the")
    assert sample["ids"][0][0] == 257 and sample["texts"][0].startswith("the")


def test_text_that_spells_a_special_token_stays_text(tokenizer_file):
    tokenizer = data.load_tokenizer(tokenizer_file)
    ids = tokenizer.encode("a<|endoftext|>b")
    assert tokenizer.end == 260 not in ids and tokenizer.decode(ids) == "a<|endoftext|>b"
    Path("list.json").write_text("[]")
    refused(MICRO, "--tokenizer list.json", naming="list.json")
    refused(MICRO, "--tokenizer absent.json", naming="absent.json")


def test_bytes_are_counted_exactly(tokenizer_file):
    text = "🦊日" * 100_000  # long enough to be decoded in pieces
    for tokenizer in map(data.load_tokenizer, ("bytes", tokenizer_file)):
        ids = np.append(tokenizer.encode(text), tokenizer.end)
        corpus = data.open_corpus("text.txt", tokenizer)
        whole = data.Shard("ids", lambda start, stop, ids=ids: ids[start:stop], 0, len(ids), 0)
        assert corpus.count_bytes([whole]) == len(text.encode())


def test_prepare_cuts_shards_and_leaves_nothing_after_a_failure():
    Path("docs.jsonl").write_text("".join(json.dumps({"text": PROSE}) + "\n" for _ in range(5)))
    data.prepare("docs.jsonl", data.Tokenizer(), "s", shard_size=30_000)
    assert len(list(Path("s").iterdir())) == 3 and all_tokens("s") == all_tokens("docs.jsonl")
    Path("docs.jsonl").write_text('{"text": "fine"}\nbroken')
    refused("--mode prepare --data docs.jsonl --out new/s", naming="line 2")
    assert not any(Path("new").iterdir())


def measured(code):
    """Runs code that sets `figure`, in a process of its own. Returns that, and the memory in MB:
    what the process holds apart from mapped files, and its peak with them."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    script = f"""import sys, time; sys.path.insert(0, {str(ROOT)!r}); began = time.time()
import data
{code}
status = dict(line.split(":") for line in open("/proc/self/status"))
print(figure, *(int(status[key].split()[0]) / 1e3 for key in ("RssAnon", "VmHWM")))"""
    figures = list(map(float, subprocess.check_output([sys.executable, "-c", script]).split()))
    print(figures)
    return figures


BATCHES = "plan = data.Curriculum(data.open_corpus('s'), 2048, 49152, 0, 512, 85000, 0.08, 75000)\n"


@pytest.mark.parametrize("files, gigabytes", [(1, 20), (1, 200), (100, 2)])
def test_huge_shards_open_at_once(files, gigabytes):
    for number in range(files):
        with shard(f"s/{number}.bin", IDS).open("r+b") as sparse:
            sparse.truncate(gigabytes * 10**9)
    seconds, own, _ = measured(BATCHES + "plan.take(0); figure = time.time() - began")
    assert seconds < 5 and own < 300


def test_rows_are_copies():
    """A map of a file that has shrunk would end the process with SIGBUS."""
    ids = random_ids(3_000_000)
    shard("s/train.bin", ids, "<i8"), shard("s/val.bin", ids[:99], "<i8")
    (train,) = data.open_corpus("s", token_dtype="int64").train
    assert (train.read(5, len(ids) - 7) == ids[5:-7]).all()
    row = train.read(2_000_000, 2_002_048)
    with open("s/train.bin", "r+b") as file:
        file.truncate(800)
    assert (row == ids[2_000_000:2_002_048]).all()
    for stop in (101, len(ids)):
        with pytest.raises(data.InputError, match="train.bin has shrunk"):
            train.read(0, stop)


@pytest.mark.parametrize("stray", [-1, 50, 2**32 + 1])
def test_each_row_is_checked_for_ids_outside_the_vocabulary(stray):
    shard("a.bin", [1, 49, stray, 0] * 9, "<i8")
    rows = data.Rows(data.open_corpus("a.bin", token_dtype="int64").train, 8, 50, seed=0)
    with pytest.raises(data.InputError, match=f"a.bin holds the id {stray}:"):
        rows.take(range(len(rows)))


def test_the_loader_feeds_eight_gpus():
    for number in range(4):
        shard(f"s/{number}.bin", random_ids(10_000_000))
    timed = "began = time.process_time(); figure = sum(plan.take(step).size for step in range(30))"
    code = f"{BATCHES}{timed} / (time.process_time() - began)"
    assert any(measured(code)[0] > 30e6 for _ in range(3))  # other tests may slow this core down


def test_short_records_take_little_more_memory_than_their_tokens():
    def peak(count):
        Path("many.jsonl").write_text('{"text": "A short one."}\n' * count)
        return measured("figure = data.open_corpus('many.jsonl').train[0].size")[2]

    assert peak(200_000) - peak(1) < 3 * (200_000 * 13 * 2 / 1e6)


def test_prepare_streams():
    def peak(megabytes):
        with open("big.txt", "w") as file:
            file.writelines("x" * 999 + "\n" for _ in range(megabytes * 1000))
        tokens, _, memory = measured("figure = data.prepare('big.txt', data.Tokenizer(), 's')[0]")
        assert tokens == megabytes * 10**6
        for file in [Path("big.txt"), *Path("s").iterdir()]:
            file.unlink()
        return memory

    assert peak(500) < 1.2 * peak(50)


def test_pairs_take_time_and_memory_as_their_tokens_do():
    def cost(count):
        lines = (f'{{"prompt": "{n}+{n}=", "response": "{2 * n}"}}\n' for n in range(count))
        Path("many.jsonl").write_text("".join(lines))
        code = "began = time.process_time(); corpus = data.open_corpus('many.jsonl')\n"
        code += "data.Pairs(corpus.train, corpus.tokenizer); figure = time.process_time() - began"
        seconds, _, peak = measured(code)
        return seconds, peak

    (_, least), (short, _), (long, peak) = map(cost, (10, 10_000, 80_000))
    assert long < 20 * short and peak - least < 80_000 * 500 / 1e6


def test_a_canvas_that_is_a_list_stops_at_its_end():
    for canvas in [97, 256, 98, 256, 99], np.array([97, 256, 98, 256, 99]):
        assert data.to_text(canvas, data.Tokenizer(), 257) == "a"
        assert data.to_text(canvas, data.Tokenizer(), 257, given=2) == "ab"


# ---- The core ------------------------------------------------------------------------------------


def core_source():
    top, line, _ = (ROOT / "data.py").read_text("utf-8").partition("# ==== The core ends here")
    assert line
    return top


def test_the_headers_example_runs_on_the_core_alone():
    Path("data.py").write_text(core_source(), "utf-8")
    header = ast.get_docstring(ast.parse(core_source()))
    example = textwrap.dedent(re.search(r"^    import .*\n(    .*\n)+", header, re.M)[0])
    check = "\nassert not hasattr(data, 'open_corpus')\ndata.save_checkpoint('a', {}, {})"
    alone = subprocess.check_output([sys.executable, "-E", "-c", example + check], text=True)
    Path("data.py").write_text((ROOT / "data.py").read_text("utf-8"), "utf-8")
    whole = subprocess.check_output([sys.executable, "-E", "-c", example], text=True)
    assert alone == whole and len(alone) > 30 and data.load_checkpoint("a") == ({}, {"format": 1})


def test_nothing_below_the_line_rebinds_a_name_of_the_cores():
    def names(statements):
        for x in statements:
            if isinstance(x, ast.FunctionDef | ast.ClassDef):
                yield x.name
            elif isinstance(x, ast.Import | ast.ImportFrom):
                yield from (alias.name for alias in x.names)
            else:
                stored = (y for y in ast.walk(x) if isinstance(y, ast.Name))
                yield from (y.id for y in stored if isinstance(y.ctx, ast.Store))

    core = ast.parse(core_source()).body
    rest = ast.parse((ROOT / "data.py").read_text("utf-8")).body[len(core) :]
    assert "Rows" in set(names(core)) and not set(names(core)) & set(names(rest))


@pytest.mark.parametrize(
    "path", [None, "text.txt", "windows", "test.md", "one/val.bin", "plain", "named", "tested", "~"]
)
def test_the_core_opens_what_the_command_does(path, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("named").resolve()))
    Path("windows").write_text(PROSE, "utf-8-sig", newline="\r\n")
    Path("test.md").write_text(PROSE * 30, "utf-8")
    names = "one/val plain/b plain/a plain/c named/x named/Dev_1 named/test tested/a tested/test_0"
    for seed, name in enumerate(names.split()):
        shard(f"{name}.bin", random_ids(999 * 3 ** (seed % 5), seed=seed))
    Path("named/README.md").write_text("Shards.")
    plain, full = data.open_plain(path), data.open_corpus(path)
    assert (plain.fingerprint(), plain.vocab_size) == (full.fingerprint(), full.vocab_size)
    assert type(plain.tokenizer) is type(full.tokenizer)
    for ours, theirs in (plain.train, full.train), (plain.val, full.val):
        assert [x.tokens().tobytes() for x in ours] == [x.tokens().tobytes() for x in theirs]
    steps = data.Curriculum(full, 16, full.vocab_size, 3, 8, 100, 0.08, 100)
    rows = data.Rows(plain.train, 16, plain.vocab_size, 3)
    assert (rows.take(range(56, 64)) == steps.take(7)).all()


NOT_PLAIN = {
    "llm.bin": lambda f: shard(f, IDS, header=(20240520, 1, 999)),
    "ours.bin": lambda f: shard(f, IDS, header=(0x4D4C444D, 1, 999, 258)),
    "numpy.bin": lambda f: (np.save("x.npy", IDS.astype("<u2")), Path("x.npy").rename(f)),
    "a.npy": lambda f: np.save(f, IDS),
    "a.jsonl": lambda f: f.write_text('{"text": "a"}\n' * 99),
    **{name: BROKEN[name][0] for name in "wide.bin widest.bin odd.bin none.bin lfs.bin".split()},
}


@pytest.mark.parametrize("name", NOT_PLAIN)
def test_the_core_refuses_what_it_cannot_read_alone_or_among_shards(name):
    shard("in/0.bin", IDS)
    NOT_PLAIN[name](Path("in", name))
    for path in "in", f"in/{name}":
        with pytest.raises(data.InputError, match=name):
            data.open_plain(path)


def test_the_core_refuses_records_folders_of_text_and_instructions():
    for name in "a.csv A.TSV a.json a.txt.gz texts/a.txt code/a.py".split():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("text\nSome.\n")
    for name in "mixed/web mixed/sft_0 deep/0 deep/val/0 held/val".split():
        shard(f"{name}.bin", IDS)
    for name in "utf16.txt", "latin.txt", "lfs.txt":
        BROKEN[name][0](Path(name))
    paths = (
        "a.csv A.TSV a.json a.txt.gz texts code mixed deep held utf16.txt latin.txt lfs.txt gone"
    )
    for path in paths.split():
        with pytest.raises(data.InputError, match=f"^{path}[^\n]*$"):
            data.open_plain(path)
