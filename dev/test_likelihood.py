"""Fronts, the exact likelihood of a sampler, and going on in other blocks."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, ok, refused, write_pairs

import launch
import mdlm
import test_gradcheck as checks

KINDS = [{"diff_blocks_num": 1}, {}, {"diff_blocks_num": 1, "block_size": 3}]


def sampler(**sizes):
    """With three ids, and weights that make a token depend on the others."""
    config = checks.sized(vocab_size=4, **sizes)
    weights = checks.stirred(mdlm.init_weights(config, 0))
    return mdlm.Sampler({name: 2 * w for name, w in weights.items()}, config)


def passes(holes, model=None, **how):
    """The places that each pass fills."""
    model = model or sampler(seq_len=48, diff_blocks_num=1)
    canvas = np.where(holes, 3, 0)[None]
    stages = [canvas, *mdlm.generate(model.weights, model.config, canvas, mdlm.Sampling(**how))]
    filled = [np.flatnonzero(a != b).tolist() for a, b in itertools.pairwise(stages)]
    return [places for places in filled if places]


def test_fronts_write_equal_stretches_from_their_left():
    after_two = np.arange(14) >= 2
    fronts = [[2, 6, 10], [3, 7, 11], [4, 8, 12], [5, 9, 13]]
    assert passes(after_two, steps=4) == passes(after_two, steps=4, order="fronts") == fronts
    assert passes(after_two, order="fronts") == [[place] for place in range(2, 14)]
    assert passes([1, 0, 1, 1, 0, 0, 1, 1], steps=2) == [[0, 3, 7], [2, 6]]
    in_halves = [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert passes([1] * 8, steps=4, span=4) == in_halves
    assert (
        passes([1] * 8, sampler(seq_len=8, diff_blocks_num=1, block_size=4), steps=4) == in_halves
    )


def test_fronts_are_the_default_only_for_fewer_steps_than_holes_and_on_text():
    assert passes([1] * 9) == passes([1] * 9, steps=9) == passes([1] * 9, order="random")
    assert passes([1] * 9) != passes([1] * 9, order="fronts")
    model = launch.new_model("tiny", device="cpu", seq_len=16)
    model.weights |= mdlm.init_weights(model.config, 0, randomise=True)
    canvases = [[257] * 3, [257] * 16]

    def written(**how):
        return [ids.tolist() for ids in model.fill(canvases, steps=3, temperature=0.01, **how)]

    assert written() == [written(order="random")[0], written(order="fronts")[1]]
    assert written()[1] != written(order="random")[1]
    model.pairs = True
    assert written() == written(order="random")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [None, "random", "fronts", "margin", "entropy"])
@pytest.mark.parametrize("steps", [1, 2, 3, None])
def test_the_likelihoods_add_up_and_say_how_often_a_text_is_written(kind, order, steps):
    """The canvas ends inside a block, whose rest the sampler also fills. Each sample has an order
    and noise of its own, so its chances are added up over the samples."""
    model, canvas = sampler(**kind), [3, 1, 3, 3, 3]
    texts = [[a, 1, *rest] for a, *rest in itertools.product(range(3), repeat=4)]
    how = mdlm.Sampling(order=order, steps=steps, seed=5)
    chances = []
    for number in range(60 if order in (None, "random") or "block_size" in kind else 1):
        log_p = model.log_likelihood([canvas] * 81, texts, how, [number] * 81, batch_size=81)
        assert np.exp(log_p).sum() == pytest.approx(1, abs=1e-5)
        chances.append(np.exp(log_p))

    count = 3000
    written = np.array(model.complete([canvas] * count, how, batch_size=count))
    counts = np.bincount(np.delete(written, 1, axis=1) @ [27, 9, 3, 1], minlength=81)
    expected = count * np.mean(chances, 0)
    variance = expected + count**2 * np.var(chances, 0) / len(chances)
    assert ((counts - expected) ** 2 / (variance + 1)).sum() < 125  # 80 degrees of freedom: 99.9%


def test_a_random_orders_likelihood_is_that_of_the_order_that_it_drew():
    model, text = sampler(diff_blocks_num=1), np.array([2, 0, 1, 1, 0, 2])
    canvas, want = np.full(6, 3), 0
    for places in passes([1] * 6, model, order="random", steps=3, seed=7):
        logits = mdlm.logits(model.weights, model.config, canvas[None])[0, places]
        want += np.log(np.exp(logits) / np.exp(logits).sum(1)[:, None])[[0, 1], text[places]].sum()
        canvas[places] = text[places]
    how = mdlm.Sampling(order="random", steps=3, seed=7)
    assert model.log_likelihood([[3] * 6], [text], how, [0])[0] == pytest.approx(want, rel=1e-5)


def test_with_blocks_of_one_the_exact_figure_is_the_nelbo():
    flags = "--data text.txt --checkpoint_dir a"
    ok(MICRO, flags, "--block_size 1 --total_steps 30")
    model = launch.load("a")
    pairs = ["Line", "Li"], [" 12: the", "ne"]
    assert model.log_likelihood(*pairs, steps=2) == pytest.approx(model.log_likelihood(*pairs))
    Path("val.txt").write_text("The quick fox.. ")
    result = ok("--mode eval --checkpoint a --data val.txt --order fronts")
    exact = -model.log_likelihood("", "The quick fox.. ", order="random")[0] / 16
    assert result["exact_nll"] == pytest.approx(exact, rel=1e-5)


def test_evaluation_replays_256_rows_on_any_ranks_and_knows_its_error(trained):
    evaluate = "--mode eval --split all --data text.txt --checkpoint", trained
    assert "exact_nll" not in ok(*evaluate)
    one, two = ok(*evaluate, "--steps 4"), ok(*evaluate, "--steps 4 --nproc 2 --batch_size 7")
    assert two["exact_nll"] == pytest.approx(one["exact_nll"], rel=1e-6)

    model = launch.load(trained)
    corpus = launch.data.open_corpus("text.txt")
    rows = launch.data.Rows(corpus.train + corpus.val, 16, 258, seed=0).take(range(256))
    real, nats = rows != 257, np.zeros(256)
    known = np.full_like(rows, 257)
    for step in range(4):
        logits = model.logits(known)[:, step::4].astype(float)
        targets = (rows * real)[:, step::4, None]
        losses = np.log(np.exp(logits).sum(2)) - np.take_along_axis(logits, targets, 2)[..., 0]
        nats += (losses * real[:, step::4]).sum(1)
        known[:, step::4] = rows[:, step::4]
    assert one["exact_nll"] == pytest.approx(nats.sum() / real.sum(), rel=1e-3)
    assert one["exact_stderr"] == pytest.approx(nats.std() / 16 / math.sqrt(256), rel=0.15)
    assert one["perplexity"] == pytest.approx(math.exp(one["val_nelbo"]))


def test_an_order_that_goes_by_the_draw_has_no_likelihood(trained):
    evaluate = "--mode eval --data text.txt --checkpoint", trained
    refused(*evaluate, "--order confidence", naming="--order exact")
    refused(*evaluate, "--threshold 0.9 --steps 4", naming="--threshold")
    with pytest.raises(ValueError, match="no exact likelihood"):
        launch.load(trained).log_likelihood("a", "bc", order="confidence")


@pytest.mark.parametrize("kind", [*KINDS, {"window": 1, "conv_width": 2}, {"experts": 3}])
def test_rows_of_any_lengths_get_the_bounds_that_each_gets_alone(kind):
    model, rng = sampler(seq_len=12, **kind), np.random.default_rng(0)
    rows = [rng.integers(3, size=length) for length in rng.integers(3, 13, size=20)]
    given = [np.arange(len(row)) < rng.integers(len(row)) for row in rows]

    def bounds(rows, given):
        return mdlm.log_likelihood(model.weights, model.config, rows, given, samples=40)

    alone = [bounds([row], [known])[0] for row, known in zip(rows, given, strict=True)]
    assert bounds(rows, given) == pytest.approx(alone, rel=1e-5)


def test_training_alone_may_go_on_in_other_blocks(trained):
    ok(MICRO, "--data text.txt --total_steps 20 --checkpoint_dir 0")
    for before, size in ("0", 4), ("4", 2), ("2", 0):
        folder = size or "none"
        flags = f"--checkpoint {before} --block_size {size} --checkpoint_dir {folder}"
        ok("--device cpu --data text.txt --total_steps 2 --muon_lr 1e-9 --adamw_lr 0", flags)
        old, new = launch.load(before), launch.load(str(folder))
        assert new.config.block_size == size and new.write("Line", length=9)[0].answer
        assert all(np.allclose(new.weights[x], w, atol=1e-6) for x, w in old.weights.items())
    refused("--resume --checkpoint_dir 4 --block_size 2", naming="--block_size")
    refused("--mode sample --checkpoint 4 --block_size 2", naming="--block_size")
    refused("--data text.txt --block_size 4 --checkpoint", trained, naming="--diff_blocks_num")
    with pytest.raises(ValueError, match="block_size"):
        launch.load("4", block_size=2)


def test_exact_match_counts_each_sample_against_its_own_response():
    """Half of the held-out responses are changed, so that exactly the others are right."""
    write_pairs("all.jsonl", 3000)
    flags = "--device cpu --preset tiny --dim 32 --mlp_dim 64 --head_dim 16 --total_steps 500"
    ok(flags, "--data all.jsonl --checkpoint_dir a")
    words = list(map("".join, itertools.product("abcdef", repeat=3)))[::9]
    model = launch.load("a")
    answers = [x.answer for x in model.write(words, order="confidence", temperature=0)]
    assert len(set(answers)) > 20
    pairs = zip(words, answers, itertools.cycle(["", "", "X"]))
    lines = [f'{{"prompt": "{x}", "response": "{y}{wrong}"}}\n' for x, y, wrong in pairs]
    Path("test.jsonl").write_text("".join(lines))
    for more in "", "--num_samples 2", "--num_samples 3 --nproc 2 --batch_size 5":
        result = ok("--mode eval --checkpoint a --data test.jsonl --split all", more)
        assert result["exact_match"] == pytest.approx(2 / 3)
