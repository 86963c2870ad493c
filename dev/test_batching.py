"""Prompts of any lengths in one batch, limits on what is drawn, and the best of several."""

from collections import Counter

import numpy as np
import pytest
from conftest import MICRO, ok, refused, write_pairs

import kernels
import launch
import mdlm
import test_gradcheck as checks

MASK = 29


def model(**kind):
    config = checks.sized(**dict(vocab_size=30, seq_len=32, dim=8, diff_blocks_num=1) | kind)
    weights = mdlm.init_weights(config, 0, randomise=True)
    weights["embedding"] *= 20
    return weights, config


def canvases(holes=16):
    rng = np.random.default_rng(0)
    return [[*rng.integers(MASK, size=n), *[MASK] * holes] for n in rng.permutation(16) + 1]


@pytest.mark.parametrize(
    "kind, how, most",
    [
        ({}, {}, 16),
        ({}, {"order": "entropy", "steps": 5, "end": 3}, 16),
        ({"window": 3, "global_tokens": 2}, {"order": "margin"}, 16),
        ({"conv_width": 3}, {"span": 5}, 16),
        ({}, {"guidance": 1.5}, 32),
        ({}, {"speculate": 2}, 16),
        ({"diff_blocks_num": 3}, {"guidance": 1}, 999),
        ({"seq_len": 20}, {}, 999),
        ({"block_size": 4}, {"speculate": 2}, 999),
        ({"block_size": 4, "window": 5}, {"no_cache": True, "steps": 8}, 999),
    ],
)
def test_each_prompt_gets_the_tokens_that_it_gets_alone(kind, how, most):
    weights, config = model(**kind)
    how = mdlm.Sampling(**how)
    tally = Counter()
    together = mdlm.complete(weights, config, canvases(), how, tally=tally)
    assert tally["forward_passes"] <= most
    for canvas, ids in list(zip(canvases(), together, strict=True))[::3]:
        assert mdlm.complete(weights, config, [canvas], how)[0].tolist() == ids.tolist()


@pytest.mark.parametrize("order", mdlm.ORDERS)
@pytest.mark.parametrize("temperature", [0, 1, 1e9])
def test_no_forbidden_token_is_drawn(order, temperature):
    how = mdlm.Sampling(order=order, temperature=temperature, allowed=[4, 7], top_k=5, guidance=2)
    filled = mdlm.complete(*model(), canvases(4), how, numbers=range(16))
    assert {token for ids in filled for token in ids[-4:]} <= {4, 7}


def first_draws(weights, config, **how):
    """How often each token fills a lone hole, and the hole's logits."""
    row = [1, 2, MASK]
    filled = mdlm.complete(
        weights, config, [row] * 4000, mdlm.Sampling(**how), numbers=range(4000), batch_size=4000
    )
    shares = np.bincount(np.array(filled)[:, 2], minlength=MASK) / 4000
    return shares, mdlm.logits(weights, config, np.array([row]))[0, 2]


def test_the_end_bias_and_the_temperature_and_top_p_shape_the_draws():
    shares, logits = first_draws(*model(), end=5, end_bias=3, temperature=2)
    logits[5] += 3
    assert shares == pytest.approx(kernels.softmax(logits / 2), abs=0.02)

    shares, logits = first_draws(*model(), temperature=0.5, top_p=0.7)
    p = kernels.softmax(logits / 0.5)
    p *= [p[p > own].sum() < 0.7 for own in p]
    assert shares == pytest.approx(p / p.sum(), abs=0.025) and not shares[p == 0].any()


def test_the_flags_reach_the_sampler(trained):
    sample = (
        "--mode sample --device cpu --prompt L --length 15 --num_samples 9 --checkpoint",
        trained,
    )
    assert set("".join(ok(*sample, "--allow 0123")["answers"])) <= set("0123")
    assert set(ok(*sample, "--end_bias 99")["answers"]) == {""}
    greedy = ok(*sample, "--temperature 0")["ids"]
    assert ok(*sample, "--top_p 1e-6")["ids"] == greedy != ok(*sample, "--top_p 0.9")["ids"]
    assert ok(*sample, "--temperature 1e-6")["ids"] == greedy != ok(*sample)["ids"]
    refused(*sample, ["--allow", ""], naming="--allow")
    refused(*sample, "--best_of 2 --temperature 0 --order margin", naming="--best_of")


@pytest.mark.parametrize("kind", [{}, {"diff_blocks_num": 2}, {"block_size": 4}])
def test_the_best_is_the_least_doubted_whatever_the_batch(kind, monkeypatch):
    weights, config = model(**kind)
    canvas = [1, 2, *[MASK] * 10]
    tried = []

    def watched(sampler, batch, rows, filled, *rest, real=mdlm.Sampler._doubts):
        doubts = real(sampler, batch, rows, filled, *rest)
        assert len(filled) <= 2
        tried.extend(zip(doubts, filled.tolist(), strict=True))
        return doubts

    how = mdlm.Sampling(best_of=5)
    (at_once,) = mdlm.complete(weights, config, [canvas], how)
    monkeypatch.setattr(mdlm.Sampler, "_doubts", watched)
    (best,) = mdlm.complete(weights, config, [canvas], how, batch_size=2)
    assert best.tolist() == at_once.tolist() == min(tried)[1] and len(set(map(str, tried))) == 5
    assert tried[0][1] == mdlm.complete(weights, config, [canvas])[0].tolist()
    if config.block_size:  # whose earlier blocks are whole again when it reaches a later one
        return
    want = 0
    for group in range(8):
        places = np.arange(2 + group, 12, 8)
        hidden = np.where(np.isin(np.arange(12), places), MASK, best)
        logits = mdlm.logits(weights, config, hidden[None])[0, places]
        want -= kernels.selective_log_softmax(logits, best[places]).sum()
    assert min(tried)[0] == pytest.approx(want, rel=1e-5)


def test_the_best_of_eight_halves_a_half_trained_models_wrong_answers():
    write_pairs("pairs.jsonl", 2000)
    sizes = "--dim 32 --head_dim 16 --mlp_dim 32 --batch_size 16 --adamw_lr 0.01 --total_steps 120"
    file = ok(MICRO, sizes, "--seq_len 12 --data pairs.jsonl")["checkpoint"]
    score = "--mode eval --device cpu --data pairs.jsonl --checkpoint", file
    one, eight = (ok(*score, how)["exact_match"] for how in ("--temperature 1", "--best_of 8"))
    assert 0.2 < one < 0.9 and 1 - eight <= (1 - one) / 2, (one, eight)


def test_the_block_cache_turns_by_the_models_own_theta():
    weights, config = model(block_size=4, rope_theta=3.0)
    cached, plain = (
        mdlm.complete(weights, config, canvases(), mdlm.Sampling(no_cache=x)) for x in (False, True)
    )
    assert [ids.tolist() for ids in cached] == [ids.tolist() for ids in plain]


def test_a_call_written_for_either_release_works():
    weights, config = model()
    canvas = np.array([[1, MASK, MASK]])
    want = list(mdlm.generate(weights, config, canvas))[-1]

    def returning(function, band, tokens, places):
        return function(band, tokens, places)

    def discarding(function, *args):
        function(*args)

    for call in returning, discarding:
        assert (list(mdlm.generate(weights, config, canvas, call=call))[-1] == want).all()


def test_fill_gives_each_canvas_its_own_noise():
    weights, config = model()
    filled = launch.Model(config, weights, device="cpu").fill([[MASK] * 9] * 3)
    assert np.array_equal(filled, list(mdlm.generate(weights, config, np.full((3, 9), MASK)))[-1])
