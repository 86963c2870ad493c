"""Prompts of any lengths in one batch, limits on what is drawn, and the best of several."""

from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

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


def as_lists(rows):
    return [ids.tolist() for ids in rows]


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
    for i in range(0, 16, 3):
        (alone,) = mdlm.complete(weights, config, [canvases()[i]], how, numbers=[i])
        assert alone.tolist() == together[i].tolist()


def test_equal_prompts_get_their_own_noise_unless_their_numbers_are_equal():
    weights, config = model()
    six = [[1, *[MASK] * 9]] * 6
    filled = as_lists(mdlm.complete(weights, config, six, batch_size=4))
    assert len(set(map(tuple, filled))) == 6
    assert filled == [*mdlm.generate(weights, config, six)][-1].tolist()
    assert as_lists(mdlm.complete(weights, config, six, numbers=[4] * 6)) == [filled[4]] * 6


KINDS = {
    "plain": {},
    "windowed": {"window": 3, "global_tokens": 1},
    "banded": {"diff_blocks_num": 3},
    "blocks": {"block_size": 4},
    "windowed blocks": {"block_size": 4, "window": 5},
}


def random_case(kind, seed, best_of, longest=20):
    """Five canvases with holes anywhere, in a model whose rows have 12 tokens."""
    rng = np.random.default_rng([seed, best_of])
    weights, config = model(seq_len=12, **KINDS[kind])
    rows = []
    for length in rng.integers(2, longest + 1, size=5):
        inner = np.where(rng.random(length - 2) < 0.7, MASK, rng.integers(MASK, size=length - 2))
        rows.append([int(rng.integers(MASK)), *inner.tolist(), MASK])
    options = [{"steps": 3}, {"span": 3}, {"end": 3, "end_bias": 2}, {"order": "margin"}]
    options.append({"speculate": 2} if config.block_size or seed % 2 else {"guidance": 1})
    options.append({"no_cache": True})
    how = {name: x for option in options if rng.random() < 0.4 for name, x in option.items()}
    return weights, config, rows, mdlm.Sampling(seed=seed, best_of=best_of, **how)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("best_of", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_rows_neighbours_and_padding_never_matter(kind, best_of, seed):
    weights, config, rows, how = random_case(kind, seed, best_of)
    alone = [mdlm.complete(weights, config, [x], how, numbers=[i])[0] for i, x in enumerate(rows)]
    for size in 2, 64:
        together = mdlm.complete(weights, config, rows, how, batch_size=size)
        assert as_lists(together) == as_lists(alone)


def plain_pseudo_likelihood(weights, config, canvas, answer, end):
    """One hole at a time, with the rest of its group hidden too. In a block model that is only the
    rest in its own block, since earlier blocks are whole again by then."""
    holes = np.flatnonzero(np.equal(canvas, MASK))
    stops = [hole for hole in holes if answer[hole] == end and set(canvas[hole:]) == {MASK}]
    holes = holes[holes <= min(stops, default=len(canvas))]  # the text ends there
    size = config.block_size or config.seq_len
    total = 0
    for n, hole in enumerate(holes):
        group = holes[n % 8 :: 8]
        hidden = answer.copy()
        hidden[group[group // size == hole // size]] = MASK
        logits = mdlm.logits(weights, config, hidden[None])[0, hole]
        total += np.log(kernels.softmax(logits)[answer[hole]])
    return total


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_the_best_has_the_highest_pseudo_likelihood_of_its_own_holes(kind, seed, monkeypatch):
    """The rest of a last block is there when a row is alone too, so this takes a plain twin."""
    weights, config, rows, how = random_case(kind, seed, best_of=3, longest=12)
    assert any(len(row) % 4 for row in rows), "all are whole blocks"
    candidates = defaultdict(list)

    def watched(sampler, batch, filled, *rest, real=mdlm._pseudo_likelihoods):
        scores = real(sampler, batch, filled, *rest)
        assert len(filled) <= 7
        for ids, length, seen, answer, score in zip(*batch[:3], filled, scores, strict=True):
            canvas = ids[:length]
            want = plain_pseudo_likelihood(weights, config, canvas, answer[seen], how.end)
            assert score == pytest.approx(want, rel=1e-4)
            candidates[tuple(canvas)].append((want, answer[:length].tolist()))
        return scores

    monkeypatch.setattr(mdlm, "_pseudo_likelihoods", watched)
    best = mdlm.complete(weights, config, rows, how, batch_size=7)
    plain = mdlm.complete(weights, config, rows, replace(how, best_of=1))
    for row, winner, first in zip(rows, best, plain, strict=True):
        tried = candidates[tuple(row)]
        assert len(tried) == 3 and tried[0][1] == first.tolist()
        assert winner.tolist() == max(tried)[1]
    assert as_lists(best) != as_lists(plain)


@pytest.mark.parametrize("best_of", [1, 3])
def test_progress_counts_canvases_and_the_trace_shows_the_first(best_of):
    weights, config = model()
    rows, how = canvases(4), mdlm.Sampling(best_of=best_of)
    for size in 2, 64:
        done, seen = [], []
        mdlm.complete(
            weights, config, rows, how, batch_size=size, progress=done.append, trace=seen.append
        )
        assert sum(done) == 16
        assert as_lists(seen) == [x[0].tolist() for x in mdlm.generate(weights, config, rows[:1])]


class Replays:
    """A stand-in for `kernels.Graphs`. It runs every pass anew, and checks what a graph relies on:
    that the state's arrays are those of the recording."""

    def __init__(self):
        self.recorded = {}
        self.replays = 0

    @property
    def recordings(self):
        return len(self.recorded)

    def replay(self, step, plan, *arrays):
        state = step.__self__
        held = [*vars(state).values(), *(x for w in state.bands for x in w.values())]
        baked = [x.ctypes.data for x in held if isinstance(x, np.ndarray)], state.is_forced
        key = step, plan, *((x.shape, x.dtype) for x in arrays)
        self.replays += key in self.recorded
        assert self.recorded.setdefault(key, baked) == baked
        step(plan, *arrays)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("best_of", [1, 3])
def test_the_gpus_way_through_the_host_code_gives_the_same_tokens(kind, best_of, monkeypatch):
    """With spare rows, round widths, several passes for a look, and states that are used again."""
    weights, config, rows, how = random_case(kind, 4, best_of)
    hows = how, mdlm.Sampling(end=3), replace(how, seed=5)
    wanted = [as_lists(mdlm.complete(weights, config, rows, how)) for how in hows]
    not_numpy = SimpleNamespace(**vars(np))
    monkeypatch.setattr(kernels, "array_module", lambda x: not_numpy)
    monkeypatch.setattr(kernels, "Graphs", Replays)
    sampler = mdlm.Sampler(weights, config)
    assert [as_lists(sampler.complete(rows, how)) for how in hows] == wanted
    assert sampler._graphs.replays


def test_a_sampler_reads_its_weights_anew_in_each_call():
    weights, config = model()
    sampler = mdlm.Sampler(weights, config)
    first = as_lists(sampler.complete(canvases(4)))
    sampler.weights = weights | {"embedding": -weights["embedding"]}
    other = as_lists(sampler.complete(canvases(4)))
    assert first != other == as_lists(mdlm.complete(sampler.weights, config, canvases(4)))
    sampler.weights["embedding"] *= -1
    assert as_lists(sampler.complete(canvases(4))) == first


@pytest.mark.parametrize("order", mdlm.ORDERS)
@pytest.mark.parametrize("temperature", [0, 1, 1e9])
def test_no_forbidden_token_is_drawn(order, temperature):
    how = mdlm.Sampling(order=order, temperature=temperature, allowed=[4, 7], top_k=5, guidance=2)
    filled = mdlm.complete(*model(), canvases(4), how)
    assert {token for ids in filled for token in ids[-4:]} <= {4, 7}


def first_draws(weights, config, **how):
    """How often each token fills a lone hole, and the hole's logits."""
    row = [1, 2, MASK]
    filled = mdlm.complete(weights, config, [row] * 4000, mdlm.Sampling(**how), batch_size=4000)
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


def test_the_best_of_eight_halves_a_half_trained_models_wrong_answers():
    write_pairs("pairs.jsonl", 2000)
    sizes = "--dim 32 --head_dim 16 --mlp_dim 32 --batch_size 16 --adamw_lr 0.01 --total_steps 90"
    file = ok(MICRO, sizes, "--seq_len 12 --data pairs.jsonl")["checkpoint"]
    score = "--mode eval --device cpu --data pairs.jsonl --checkpoint", file
    one, eight = (ok(*score, how)["exact_match"] for how in ("--temperature 1", "--best_of 8"))
    assert 0.2 < one < 0.9 and 1 - eight <= (1 - one) / 2, (one, eight)


def test_the_block_cache_rotates_by_the_models_own_theta():
    weights, config = model(block_size=4, rope_theta=3.0)
    cached, plain = (
        mdlm.complete(weights, config, canvases(), mdlm.Sampling(no_cache=x)) for x in (False, True)
    )
    assert [ids.tolist() for ids in cached] == [ids.tolist() for ids in plain]


def test_fill_gives_each_canvas_its_own_noise():
    weights, config = model()
    filled = launch.Model(config, weights, device="cpu").fill([[MASK] * 9] * 3)
    assert np.array_equal(filled, list(mdlm.generate(weights, config, np.full((3, 9), MASK)))[-1])
