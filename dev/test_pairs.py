"""Pairs of a prompt and a response, likelihoods, and the examples that are built on them. The
bound itself is checked by enumeration in test_gradcheck.py."""

import json
import math
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import (
    MICRO,
    ROOT,
    assert_same_tensors,
    finish,
    metrics,
    ok,
    refused,
    run,
    start,
    tensors,
    wait_for,
    write_pairs,
)

import data
import launch
import mdlm
import test_gradcheck as checks

PAIRS = MICRO.replace("--seq_len 16", "--data pairs.jsonl")


def records(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def example(name, *args, **options):
    return run(*args, program=[sys.executable, str(ROOT / "examples" / name)], **options)


@pytest.fixture(scope="session")
def capitals(tmp_path_factory):
    """A model that has learnt to write a word in capitals."""
    folder = tmp_path_factory.mktemp("capitals")
    write_pairs(folder / "pairs.jsonl", 3000)
    sizes = "--dim 32 --head_dim 16 --mlp_dim 32 --batch_size 16 --adamw_lr 0.01 --total_steps 900"
    ok(PAIRS, sizes, "--eval_interval 900 --checkpoint_dir run", cwd=folder)
    return folder / "run"


def test_a_task_is_learnt_scored_and_answered(capitals):
    words = write_pairs("new.jsonl", 50, seed=1)
    flags = "--device cpu --checkpoint", capitals
    answers = ok(*flags, "--mode sample --prompts new.jsonl --temperature 0 --order confidence")
    right = [answer == word.upper() for answer, word in zip(answers["answers"], words, strict=True)]
    assert np.mean(right) >= 0.9 and {len(ids) for ids in answers["ids"]} == {16}
    scored = ok(*flags, "--mode eval --data new.jsonl --split all --nproc 2")
    assert (scored["pairs"], scored["exact_match"]) == (50, np.mean(right))
    assert scored["tokens"] == sum(len(word) + 1 for word in words) and scored["val_nelbo"] < 0.2
    with open("new.jsonl", "a") as file:
        print(json.dumps({"prompt": "a" * 20, "response": "A"}), file=file)
    longer = ok(*flags, "--mode eval --data new.jsonl --split all")
    assert (longer["left_out"], longer["exact_match"]) == (1, sum(right) / 51)
    records("wrong.jsonl", [{"prompt": word, "completion": word} for word in words * 20])
    hot = ok(*flags, "--mode eval --data wrong.jsonl --temperature 9 --span 2")
    assert (
        hot["pairs"] % 20 == 0 < hot["pairs"] <= 200
        and hot["exact_match"] == 0
        and hot["val_nelbo"] > 3
    )


def test_prompts_with_no_mark_of_their_own_get_the_end_token(capitals):
    ok("--mode export --out a.safetensors --checkpoint", capitals)
    model = launch.load("a.safetensors", device="cpu")
    whole, begun = model.write(["abc", "abc[MASK]B"], temperature=0, order="confidence")
    assert model.marks_prompts and whole.ids[:8] == begun.ids[:8] == [*b"abc", 256, *b"ABC", 256]
    assert (whole.text, whole.answer, begun.text) == ("abcABC", "ABC", "abcABC")
    right, wrong = model.log_likelihood(["abc"] * 2, ["ABC", "ABB"])
    assert right > -1 and wrong < -3
    records("marked.jsonl", [{"prompt": f"{n}=", "response": "A"} for n in range(30)])
    flags = "--data marked.jsonl --total_steps 1 --checkpoint_dir b --checkpoint", capitals
    assert not launch.load(ok(*flags)["checkpoint"]).marks_prompts


def test_the_logged_loss_and_the_validation_have_one_unit():
    """A model that hardly moves, on rows that are mostly ends."""
    records("pairs.jsonl", [{"prompt": f"{n:03}=", "response": "x" * (n % 9)} for n in range(999)])
    flags = (
        "--seq_len 32 --batch_size 64 --total_steps 20 --log_interval 1 --muon_lr 0 --adamw_lr 0"
    )
    result = ok(PAIRS, flags, "--checkpoint_dir a")
    assert np.mean([x["loss"] for x in metrics("a")]) == pytest.approx(
        result["val_nelbo"], rel=0.05
    )
    assert result["val_nelbo"] > 3 * math.log(257)


def test_evaluation_says_what_it_scores_and_ranks_change_no_answer(capitals):
    flags = "--mode eval --checkpoint", capitals, "--data", capitals.parent / "pairs.jsonl"
    done = run(*flags, "--temperature 2 --num_samples 2 --json")
    result = json.loads(done.stdout)
    assert f"val, {result['pairs']} of 3,000 pairs. --split all takes everything" in done.stderr
    again = ok(*flags, "--temperature 2 --num_samples 2 --nproc 3")
    assert 0 < result["exact_match"] == again["exact_match"] < 1


def test_a_row_is_a_prompt_a_response_and_ends():
    rows = [{"q": "a", "more": "", "r": "bc"}, {"q": "d", "more": "e", "r": ""}] * 5
    records("pairs/train.jsonl", [row | {"text": "unused"} for row in rows[:9]])
    records("pairs/val.jsonl", [{"q": "z", "r": "z"}])
    how = data.Reading(prompt_field="q,more", response_field="r")
    corpus = data.open_corpus("pairs", how=how)
    pairs = data.Pairs(corpus.train, corpus.tokenizer, 6, block_size=2)
    assert (len(pairs), corpus.longest_pair) == (9, 5)
    epochs = [zip(*pairs.take(range(9 * n, 9 * n + 9)), strict=True) for n in range(2)]
    for epoch in epochs:
        seen = sorted((row.tolist(), given.tolist()) for row, given in epoch)
        assert seen[:5] == [([*b"abc", 256, 256, 256], [1, 0, 0, 0, 1, 1])] * 5
        assert seen[5:] == [([*b"d\n\ne", 256, 256], [1, 1, 1, 1, 0, 0])] * 4


@pytest.mark.parametrize("kind", ["--diff_blocks_num 2", "--block_size 4"])
def test_any_split_and_a_resume_give_the_same_run(kind):
    write_pairs("pairs.jsonl", 30)
    flags = PAIRS, kind, "--batch_size 12 --total_steps 6 --checkpoint_interval 3"
    whole = ok(*flags, "--checkpoint_dir a")
    assert_same_tensors(ok(*flags, "--nproc 3 --micro_batch_size 3"), whole, 1e-4)
    want = tensors(whole)
    Path(whole["checkpoint"]).unlink()
    got = tensors(ok("--device cpu --data pairs.jsonl --checkpoint_dir a --resume"))
    assert all((got[name] == x).all() for name, x in want.items())


def test_pairs_go_on_from_a_model_of_text_which_is_watched(trained):
    pytest.importorskip("tensorboardX")
    records("pairs.jsonl", [{"prompt": "x" * 9, "response": "y" * n} for n in range(9)][::-1] * 3)
    flags = "--device cpu --data pairs.jsonl --total_steps 4 --eval_interval 2 --batch_size 2"
    done = run(flags, "--prompt xx --tensorboard --checkpoint_dir a --checkpoint", trained)
    assert "6 of 27 pairs do not fit in 16 tokens, and are left out" in done.stderr, done.stderr
    assert "the first 1 band(s) get no rows" in done.stderr
    assert [line["sample"][:2] for line in metrics("a")] == ["xx", "xx"]
    (events,) = Path("a").glob("events*")
    assert events.read_bytes().count(b"val_nelbo") == events.read_bytes().count(b"sample") == 2


def test_tensorboard_is_as_current_as_the_metrics():
    pytest.importorskip("tensorboardX")
    job = start(MICRO, "--data text.txt --total_steps 99999 --tensorboard --checkpoint_dir a")
    wait_for(lambda: Path("a/metrics.jsonl").exists() and len(metrics("a")) > 2)
    job.kill()
    finish(job)
    (events,) = Path("a").glob("events*")
    assert events.read_bytes().count(b"grad_norm") >= len(metrics("a"))


def test_every_set_of_k_free_places_is_masked_equally_often():
    config, given = checks.sized(diff_blocks_num=1), np.tile(np.arange(6) < 2, (600, 1))
    batches = (mdlm.micro_batches(config, 0 * given, 0, 0, n, given=given) for n in range(20))
    masks = np.concatenate([batch.tokens == config.mask_id for (batch,) in batches])
    sets, counts = np.unique(masks, axis=0, return_counts=True)
    wanted = np.array([len(masks) / 4 / math.comb(4, k) for k in sets.sum(1)])
    assert len(sets) == 15 and not sets[:, :2].any()
    assert (np.abs(counts - wanted) < 4 * np.sqrt(wanted)).all()
    assert (masks[:600] != masks[600:1200]).any(1).mean() > 0.8


def test_bad_pairs():
    pair = {"prompt": "a", "response": "b"}
    records("half.jsonl", [pair, {"prompt": "a"}])
    records("mixed.jsonl", [pair, {"text": "a"}])
    records("folder/a.jsonl", [pair] * 20)
    Path("folder/b.txt").write_text("Text.")
    records("long.jsonl", [{"prompt": f"{n:98}=", "response": "b"} for n in range(20)])
    records("few.jsonl", [pair] * 3)
    records("empty.jsonl", [])
    for name, naming in {
        "half.jsonl": ["half.jsonl, line 2", "'response'", "['prompt']"],
        "mixed.jsonl": ["line 2", "mixes pairs with text"],
        "folder": ["b.txt", "mixes pairs with text"],
        "long.jsonl": ["20 of 20 pairs do not fit", "--seq_len, up to 101"],
        "few.jsonl": ["too little to hold some out"],
        "empty.jsonl": ["empty.jsonl is empty"],
    }.items():
        refused(PAIRS, "--data", name, naming=naming)
    refused("--mode prepare --data few.jsonl", naming=["pairs need no"])
    assert not Path("runs").exists() and not Path("shards").exists()


@pytest.mark.parametrize("kind", [{}, {"diff_blocks_num": 1, "block_size": 2}])
def test_one_unknown_token_takes_one_pass_and_is_exact(kind, monkeypatch):
    config, passes, forward = checks.sized(**kind), [], mdlm.forward
    weights = mdlm.init_weights(config, 0, randomise=True)
    weights["embedding"] *= 20
    rows, given = [[1, 2, last] for last in range(6)], [[True, True, False]] * 6
    monkeypatch.setattr(mdlm, "forward", lambda *a: passes.append(len(a[2])) or forward(*a))
    logp = mdlm.log_likelihood(weights, config, rows, given)
    assert np.exp(logp).sum() == pytest.approx(1, abs=1e-5) and logp.std() > 0.1
    assert passes == [6]
    assert mdlm.log_likelihood(weights, config, rows[:1], [[True] * 3]).tolist() == [0]
    with pytest.raises(ValueError, match="seq_len"):
        mdlm.log_likelihood(weights, config, [[1] * 7], [[False] * 7])


def test_sudokus_rules():
    sudoku, rng = runpy.run_path(str(ROOT / "examples/sudoku.py")), np.random.default_rng(0)
    puzzle = sudoku["fresh_puzzle"](6, rng)
    (solution,) = sudoku["solutions"](puzzle, rng)
    assert np.count_nonzero(puzzle) == 14 and sudoku["is_solved"](solution, puzzle)
    fewest = sudoku["fresh_puzzle"](6, rng, clues=1)
    assert np.count_nonzero(fewest) < 14 and len(list(sudoku["solutions"](fewest, rng))) == 1
    latin = (np.arange(6)[:, None] + np.arange(6)).ravel() % 6 + 1  # with wrong boxes
    assert not sudoku["is_solved"](latin, 0 * latin)
    assert not sudoku["is_solved"](solution % 6 + 1, puzzle)
    grids = sudoku["solved_grids"](6, 500, rng)
    assert all(sudoku["is_solved"](grid, 0 * grid) for grid in grids)
    assert len(np.unique(grids, axis=0)) > 495


def test_sudoku_trains_once_and_reads_puzzles():
    solved = "123456456123231564564231312645645312"
    Path("p.txt").write_text(f"{solved}\n\n{'.' * 35}1\n")
    flags = "--checkpoint_dir a --json --puzzles p.txt"
    first, second = example("sudoku.py", flags, "--steps 2"), example("sudoku.py", flags)
    assert first.stdout == second.stdout and "NELBO" not in second.stderr, first.stderr
    orders = ["left_to_right" if name == "fronts" else name for name in mdlm.ORDERS]
    assert json.loads(first.stdout)["solved"] == dict.fromkeys(orders, 0.5)
    assert json.loads(example("sudoku.py", flags, "--best_of 2").stdout)["solved"]["best_of"] == 0.5
    assert "holds a run of 2 --steps" in example("sudoku.py", flags, "--steps 3").stderr
    Path("p.txt").write_text(f"{solved}\n{solved[:-1]}7")
    done = example("sudoku.py", flags)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "line 2" in done.stderr


TASKS = {
    "choose": "multiple_choice\ndoc_to_choice: choices\ndoc_to_target: 1\ntarget_delimiter: ''",
    "write": "generate_until\ndoc_to_target: response\ngeneration_kwargs: {until: [G]}\n"
    "metric_list: [{metric: exact_match}]",
    "read": "loglikelihood_rolling\ndoc_to_target: long\nmetric_list: [{metric: bits_per_byte}]",
}


def test_the_evaluation_harness(capitals):
    pytest.importorskip("lm_eval")
    rows = [{"prompt": x, "response": x.upper(), "long": 9 * x} for x in write_pairs("w", 10, 1)]
    choices = ({"choices": [row["prompt"], row["response"], "F" * 6]} for row in rows)
    records("tasks/rows.jsonl", map(dict.__or__, rows, choices))
    source = "dataset_path: json\ndataset_kwargs: {data_files: {test: tasks/rows.jsonl}}"
    for name, kind in TASKS.items():
        common = f"task: {name}\n{source}\ntest_split: test\ndoc_to_text: prompt"
        Path(f"tasks/{name}.yaml").write_text(f"{common}\noutput_type: {kind}\n")
    flags = f"--model flat-mdlm --model_args checkpoint={capitals},samples=16 --output_path out"
    tasks = "--tasks", [",".join(f"tasks/{name}.yaml" for name in TASKS)]
    done = example("harness.py", flags, *tasks, env={"HF_HOME": "hf", "HF_DATASETS_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    results = json.loads(next(Path("out").rglob("results*.json")).read_text())["results"]
    assert results["choose"]["acc,none"] == 1 and results["write"]["exact_match,none"] >= 0.9
    assert 1 < results["read"]["bits_per_byte,none"] < math.inf


def test_the_harness_scores_joins_draws_repeats_and_takes_chats(harness, trained, tokenizer_file):
    def requests(*args):
        return [SimpleNamespace(args=args)] * 6

    model = harness(trained, samples=2, device="cpu", trust_remote_code=True)
    for options, kinds in ({"temperature": 9}, 6), ({"temperature": 9, "do_sample": False}, 1):
        answers = model.generate_until(requests("Line", options | {"max_gen_toks": 8}))
        assert len(set(answers)) == kinds
    (answer,) = model.generate_until(requests("Line", {"max_new_tokens": 3, "until": "#"})[:1])
    assert len(answer) == 3
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    begun = model.apply_chat_template(turns, add_generation_prompt=False)
    assert model.context_ids(begun) == [*b"user:\na\nassistant:\nb"]

    file = ok(MICRO, "--data text.txt --tokenizer", tokenizer_file)["checkpoint"]
    model = harness(file, samples=2, device="cpu")
    assert model.split("a th", "e") == (model.encode("a"), model.encode(" the"))
    assert model.loglikelihood(requests("a th", "e"))[0][0] < -1
