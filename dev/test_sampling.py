"""The sampler, on models that are known exactly and from the command line."""

import json
import math
import os
import pty
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import MICRO, finish, ok, random_ids, refused, run, start

import data
import kernels
import launch
import mdlm
import test_gradcheck as checks

# ---- The sampler, with denoisers that are known exactly ------------------------------------------


def last(denoise, vocab, canvas, seq_len=64, bands=1, tally=None, **how):
    """The real sampler, with denoise(tokens, places), or with (..., band, t), for the logits."""
    config = checks.sized(vocab_size=vocab + 1, seq_len=seq_len, diff_blocks_num=bands)
    weights = {f"band{band}.qkv": np.array(band) for band in range(bands)}
    weights |= {"embedding": np.eye(vocab + 1, vocab), "final_gain": np.ones(1)}

    def forward(w, config, tokens, t, mix, wanted):
        told = (w["qkv"], t) if denoise.__code__.co_argcount == 4 else ()
        return denoise(tokens, wanted.places % tokens.shape[1], *told)

    with mock.patch.object(mdlm, "forward", forward):
        return [*mdlm.generate(weights, config, canvas, mdlm.Sampling(**how), tally=tally)][-1]


JOINT = np.random.default_rng(0).dirichlet(np.ones(27) * 2).reshape(3, 3, 3)


def oracle(tokens, places):
    allowed = np.vstack([np.eye(3), np.ones(3)])[tokens]  # id 3 is the mask
    given = np.einsum("ijk,bi,bj,bk->bijk", JOINT, *allowed.swapaxes(0, 1))
    marginals = np.stack([given.sum((2, 3)), given.sum((1, 3)), given.sum((1, 2))], axis=1)
    return np.log(np.take_along_axis(marginals, places[..., None], 1) + 1e-300)


def chi_squared(ids, joint):
    counts = np.bincount(np.ravel_multi_index(ids.T, joint.shape), minlength=joint.size)
    expected = len(ids) * joint.ravel() / joint.sum()
    return ((counts - expected) ** 2 / expected).sum()


def test_the_default_sampler_draws_from_the_joint_distribution():
    """54.1 and 26.1 are the 99.9th percentiles for 26 and 8 degrees of freedom."""
    blank = [[3, 3, 3]] * 20_000
    assert chi_squared(last(oracle, 3, blank), JOINT) < 54.1
    assert chi_squared(last(oracle, 3, [[3, 1, 3]] * 20_000)[:, ::2], JOINT[:, 1]) < 26.1
    for biased in ({"steps": 1}, {"order": "confidence"}, {"temperature": 0.8}):
        assert chi_squared(last(oracle, 3, blank, **biased), JOINT) > 100


def test_a_long_tail_keeps_its_share():
    logits = np.log(np.append(0.9, np.full(49_999, 0.1 / 49_999))).astype(np.float32)
    keys = kernels.scramble(np.arange(3000, dtype=np.uint64)).reshape(-1, 50)
    drawn = [kernels.draw(np.tile(logits, (50, 1)), part) for part in keys]
    assert abs(np.count_nonzero(drawn) / 3000 - 0.1) < 3.3 * math.sqrt(0.09 / 3000)


@pytest.mark.parametrize(
    "how, wanted",
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 9}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.1}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_temperature_top_k_and_top_p(how, wanted):
    def denoise(tokens, places):
        return np.log([1, 4, 2, 3]) * np.ones((*places.shape, 1))

    shares = np.bincount(last(denoise, 4, [[4]] * 20_000, **how)[:, 0], minlength=4) / 20_000
    assert shares == pytest.approx(np.divide(wanted, sum(wanted)), abs=0.012)
    assert ((shares > 0) == (np.array(wanted) > 0)).all()


def test_confidence_goes_first_and_a_threshold_takes_all_that_is_sure():
    seen = []

    def denoise(tokens, places):
        seen.append((tokens[0] == 2).nonzero()[0].tolist())
        return np.stack([np.array([1.0, 5, 2, 6, 0.5])[places], 0 * places], -1)

    last(denoise, 2, [[2] * 5], order="confidence", temperature=0)
    assert seen == [[0, 1, 2, 3, 4], [0, 1, 2, 4], [0, 2, 4], [0, 4], [4]]
    seen.clear()
    last(denoise, 2, [[2] * 5], order="confidence", temperature=0, threshold=0.85)
    assert seen == [[0, 1, 2, 3, 4], [0, 4], [4]]


@pytest.mark.parametrize("order", mdlm.ORDERS)
@pytest.mark.parametrize("steps", [1, 2, 7, 29, 1000, None])
@pytest.mark.parametrize("seq_len", [1, 8, 64])
def test_any_holes_any_steps_any_length(order, steps, seq_len):
    canvas, passes = np.where(random_ids(50, 5) < 3, 9, random_ids(50, 9, seed=1)), []

    def denoise(tokens, places):
        passes.append(tokens.shape[1])
        return np.sin(tokens.sum(1)[:, None, None] + places[..., None] * np.arange(9))

    ids = last(denoise, 9, [canvas] * 3, seq_len, order=order, steps=steps)
    assert (ids[:, canvas != 9] == canvas[canvas != 9]).all() and 9 not in ids
    assert max(passes) <= seq_len
    if seq_len >= 50:
        assert len(passes) == min(steps or 50, (canvas == 9).sum())
    assert (last(denoise, 9, [canvas], seq_len, order=order, steps=steps) == ids[0]).all()
    assert (ids[0] != ids[1]).any()


def test_each_row_goes_to_its_own_band():
    seen = set()

    def denoise(tokens, places, band, t):
        seen.update(zip((tokens == 2).sum(1), (6 * t).round(4), [int(band)] * 9, strict=False))
        return np.zeros((*places.shape, 2))

    last(denoise, 2, 2 * (np.arange(6) < np.array([[6], [1], [4], [5]])), bands=3)
    assert seen == {(k, k, (6 - k) // 2) for k in range(1, 7)}


CRAFTED = 2 * np.random.default_rng(1).normal(size=(12, 5))
NAIVE = {
    "confidence": max,
    "margin": lambda p: sorted(p)[-1] - sorted(p)[-2],
    "entropy": lambda p: sum(x * math.log(x) for x in p),
}


def order_of_filling(canvas, **how):
    seen = []

    def denoise(tokens, places):
        seen.append(set(np.flatnonzero(tokens[0] == 5).tolist()))
        return CRAFTED[places]

    last(denoise, 5, [canvas], **how)
    return [sorted(before - after) for before, after in zip(seen, [*seen[1:], set()], strict=True)]


def test_each_order_is_its_naive_code():
    p, orders = np.exp(CRAFTED) / np.exp(CRAFTED).sum(1, keepdims=True), set()
    for name, score in NAIVE.items():
        wanted = [[place] for place in sorted(range(12), key=lambda place: -score(p[place]))]
        assert order_of_filling([5] * 12, order=name, temperature=0) == wanted
        if name != "confidence":  # which scores the token that was drawn
            assert order_of_filling([5] * 12, order=name, temperature=3, top_k=2) == wanted
        orders.add(str(wanted))
    assert len(orders) == 3


def test_an_order_of_ones_own(monkeypatch):
    monkeypatch.setitem(mdlm.ORDERS, "mine", lambda logits, tokens: logits[:, 0])
    wanted = np.argsort(-CRAFTED[:, :1], axis=0).tolist()
    assert order_of_filling([5] * 12, order="mine") == wanted


def test_spans_go_from_the_left_and_share_the_steps():
    steps = order_of_filling([5, 5, 0, *[5] * 8], span=4, steps=5)
    assert [len(step) for step in steps] == [2] * 5
    spans = [sorted(sum(steps[i : i + 2], [])) for i in (0, 2, 4)]
    assert spans == [[0, 1, 3, 4], [5, 6, 7, 8], [9, 10]]
    assert order_of_filling([5] * 6, span=1, order="margin") == [[place] for place in range(6)]


@pytest.mark.parametrize("w", [0, 0.5, 3])
def test_guidance_is_its_naive_code(w):
    def denoise(tokens, places, band, t):
        mood = tokens @ np.arange(8) + band + 7 * t
        return np.sin(mood[:, None, None] + CRAFTED[places] * 9)

    def logits(tokens):
        k = (tokens == 5).sum()
        return denoise(tokens[None], np.arange(8)[None], (8 - k) * 2 // 8, np.array([k / 8]))[0]

    canvas = np.array([1, 2, 5, 5, 5, 3, 5, 5])
    tokens, tally = canvas.copy(), Counter()
    while 5 in tokens:
        c, u = logits(tokens), logits(np.where(canvas == 5, tokens, 5))
        p = np.exp(u + (1 + w) * (c - u))
        p /= p.sum(1, keepdims=True)
        place = max(np.flatnonzero(tokens == 5), key=lambda place: NAIVE["margin"](p[place]))
        tokens[place] = p[place].argmax()
    how = {"guidance": w, "order": "margin", "temperature": 0}
    assert (last(denoise, 5, [canvas], bands=2, tally=tally, **how) == tokens).all()
    assert tally["forward_passes"] == (10 if w else 5)


def test_a_row_that_has_ended_costs_no_more_passes():
    def denoise(tokens, places):
        return np.sin(tokens.sum(1)[:, None, None] + places[..., None] * np.arange(4))

    canvas, work, less = [[0, 4, 1, *[4] * 30]] * 20, Counter(), Counter()
    whole, early = last(denoise, 4, canvas, tally=work), last(denoise, 4, canvas, tally=less, end=0)
    for full, short in zip(whole.tolist(), early.tolist(), strict=True):
        stop = full.index(0, 3) + 1
        assert short[:stop] == full[:stop]
        assert all(x in (0, y) for x, y in zip(short, full, strict=True))
    assert less["forward_tokens"] < 0.9 * work["forward_tokens"]
    ids = last(denoise, 4, canvas[:1], tally=(tally := Counter()), end=0, span=1)[0].tolist()
    assert tally["forward_passes"] == ids.index(0, 3) - 1 and not any(ids[ids.index(0, 3) :])


@pytest.mark.parametrize("kind", [{}, {"block_size": 3, "diff_blocks_num": 1}])
@pytest.mark.parametrize("how", [{}, {"order": "entropy", "steps": 7, "span": 4}, {"speculate": 2}])
def test_rows_may_differ_in_their_holes_and_their_length(kind, how):
    config, rng = checks.sized(vocab_size=12, seq_len=12, **kind), np.random.default_rng(0)
    weights, how = mdlm.init_weights(config, 0, randomise=True), mdlm.Sampling(end=3, **how)
    weights["embedding"] *= 20
    canvases = [np.where(rng.random(n) < 0.7, 11, rng.integers(11, size=n)) for n in [9, 29] * 5]
    alone = [[*mdlm.generate(weights, config, [canvas], how)][-1][0] for canvas in canvases]
    for size in (2, 64):
        together = mdlm.complete(weights, config, canvases, how, numbers=[0] * 10, batch_size=size)
        assert [ids.tolist() for ids in together] == [ids.tolist() for ids in alone]


def test_a_model_that_is_not_finite_is_reported():
    for order in mdlm.ORDERS:
        with pytest.raises(FloatingPointError):
            last(lambda tokens, places: CRAFTED[places] * np.nan, 5, [[5, 5]], order=order)


def test_the_plain_sampler_is_the_full_ones_twin():
    """Dealt the full sampler's noise, the plain one must give its tokens, through all bands."""
    config = checks.sized(vocab_size=30, seq_len=24)
    weights, canvas = mdlm.init_weights(config, 0, randomise=True), [3, *[29] * 20, 5]
    weights["embedding"] *= 50
    keys = kernels.scramble(np.full((1, 1), 7, np.uint64), *np.indices((1, 22), np.uint64))[0]

    class Noise(np.random.Generator):
        def permutation(self, holes):
            self.order = holes[keys[holes].argsort()].tolist()
            return list(self.order)

        def gumbel(self, size):
            bits = kernels.scramble(keys[[self.order.pop(0)]], np.arange(size, dtype=np.uint64))
            return -np.log(-np.log(((bits >> np.uint64(12)) + 0.5) / 2.0**52))

    *_, ids = mdlm.generate(weights, config, np.array([canvas]), mdlm.Sampling(seed=7))
    assert mdlm.sample(weights, config, canvas, Noise(np.random.PCG64(0))).tolist() == list(ids[0])
    assert len(set(ids[0])) > 4
    first, again, other = (mdlm.sample(weights, config, canvas, s).tolist() for s in (0, 0, 1))
    assert first == again != other and 29 not in first and (first[0], first[-1]) == (3, 5)


# ---- --mode sample -------------------------------------------------------------------------------

SAMPLE = "--mode sample --device cpu --checkpoint"


def rigged(trained, favourite, vocab_size=258):
    """A checkpoint that gives one id a huge logit everywhere."""
    arrays, info = data.load_checkpoint(trained)
    arrays = {name: x * ("ada" not in name) for name, x in arrays.items()}
    arrays["embedding"] = np.ones((vocab_size, 16), np.float32)
    arrays["embedding"][favourite] *= 50
    info["config"]["vocab_size"] = vocab_size
    data.save_checkpoint(Path("rigged.safetensors"), arrays, info)
    return "rigged.safetensors"


def test_infilling(trained):
    flags = SAMPLE, trained, "--num_samples 3 --length 2 --prompt", ["the [MASK*5] b[MASK]own"]
    result = ok(*flags)
    for ids in result["ids"]:
        assert len(ids) == 17 and bytes(ids[:4] + ids[9:11] + ids[12:15]) == b"the  bown"
    assert (result["forward_passes"], result["forward_tokens"]) == (8, 8 * 3 * 16)
    assert ok(*flags)["ids"] == result["ids"] and ok(*flags, "--seed 1")["ids"] != result["ids"]
    assert ok(*flags, "--num_samples 1")["ids"] == result["ids"][:1]


def test_each_sampling_flag_is_the_librarys_argument_and_changes_the_result(trained):
    hows = {"steps": 3, "threshold": 0.2, "temperature": 0, "top_k": 2, "top_p": 0.5, "span": 3}
    hows = [{}, {"guidance": 2}, *({name: x} for name, x in hows.items())]
    hows += [{"order": order} for order in mdlm.ORDERS if order != "random"]
    model, results = launch.load(trained), set()
    for how in hows:
        flags = [f"--{name}={x}" for name, x in how.items()]
        got = ok(
            "--mode sample --prompt L --length 15 --num_samples 3 --checkpoint", trained, flags
        )
        assert got["ids"] == [x.ids for x in model.write("L", length=15, num_samples=3, **how)]
        results.add(str(got["ids"]))
    assert len(results) == len(hows)


def test_the_mask_and_padding_ids_are_never_drawn(trained):
    assert max(ok(SAMPLE, rigged(trained, 257))["ids"][0]) < 257
    assert max(ok(SAMPLE, rigged(trained, 280, vocab_size=300))["ids"][0]) < 257


def test_text_stops_at_the_end_of_a_document(trained):
    result = ok(SAMPLE, rigged(trained, 256), "--prompt a[MASK]b --length 2")
    assert result["ids"] == [[97, 256, 98, 256, 256]] and result["texts"] == ["ab"]


def test_a_character_that_the_output_cannot_hold_is_shown_as_an_escape(trained):
    done = run(SAMPLE, trained, "--prompt 日 --length 1", env={"PYTHONIOENCODING": "ascii"})
    assert done.stdout.startswith("\\u65e5"), done.stderr


def test_a_trace_in_a_pipe_has_a_line_a_step_and_no_control_characters(trained):
    done = run(SAMPLE, rigged(trained, 27), "--length 4 --trace")
    assert [line.count("░") for line in done.stderr.splitlines()] == [3, 2, 1, 0]
    assert done.stdout == "\\x1b" * 4 + "\n" and "\x1b" not in done.stderr


def test_a_trace_on_a_terminal_redraws_in_place(trained):
    ours, theirs = pty.openpty()
    assert finish(start(SAMPLE, rigged(trained, 7), "--length 4 --trace", stderr=theirs)).stdout
    shown = os.read(ours, 9999).decode()
    assert shown.count("\x1b[A") == 3 and "\a" not in shown and "\\x07" * 4 in shown


@pytest.mark.parametrize(
    "flags, naming",
    [
        ("--threshold 0.5 --order random", "--threshold"),
        ("--temperature 0 --top_k 3", "--top_k"),
        ("--top_p 1.5", "--top_p"),
        ("--prompt abc --length 0", "--length"),
        ("--prompt [MASK*999999999]", "holes"),
        ("--dim 32", "--dim"),
        ("--guidance 1", "--guidance prompt"),
        ("--guidance 1 --prompt a --speculate 2", "--guidance --speculate"),
        ("--prompts absent.txt", "absent.txt"),
        ("--prompts text.txt --prompt a", "--prompts"),
        ("--prompts text.txt --prompt_field a", "--prompt_field"),
        ("--nproc 2", "--nproc"),
    ],
)
def test_bad_sampling_flags(trained, flags, naming):
    refused(SAMPLE, trained, flags, naming=naming)


def test_a_file_of_prompts_gives_each_its_own_answers_in_order(trained):
    prompts = ["Line 1", "the [MASK*5] b", "", "fox,", "a prompt that is longer than a row"]
    Path("p.txt").write_text("\n".join(prompts) + "\n")
    Path("p.jsonl").write_text("".join(json.dumps({"q": x}) + "\n" for x in prompts if x))
    flags = SAMPLE, trained, "--num_samples 2"
    whole = ok(*flags, "--prompts p.txt")
    prompts.remove("")  # a blank is no prompt
    for n, prompt in enumerate(prompts):  # samples are numbered through the file
        alone = ok(*flags, "--num_samples 8 --prompt", [prompt])["ids"]
        assert whole["ids"][2 * n : 2 * n + 2] == alone[2 * n : 2 * n + 2]
    assert whole["texts"][0] == "Line 1" + whole["answers"][0] and whole["answers"][2] == ""
    from_records = ok(*flags, "--prompts p.jsonl --prompt_field q --batch_size 3")["ids"]
    assert from_records == whole["ids"] and from_records[-2] != from_records[-1]


def test_holes_beside_spaces(tokenizer_file):
    words, spec = data.load_tokenizer(tokenizer_file), json.loads(Path(tokenizer_file).read_text())
    spec["pre_tokenizer"]["add_prefix_space"] = True
    Path("eager.json").write_text(json.dumps(spec))
    eager, the, space = data.load_tokenizer("eager.json"), 257, words.encode(" ")[0]
    assert data.to_canvas("the [MASK] the ", words, 261) == [the, 261, the + 1, space]
    assert data.to_canvas("the [MASK]the", eager, 261) == [the + 1, 261, the]
    assert data.to_canvas("a [MASK]", data.Tokenizer(), 257) == [97, 32, 257]
    checkpoint = ok(MICRO, "--data text.txt --tokenizer", tokenizer_file)["checkpoint"]
    ids = ok(SAMPLE, checkpoint, "--length 1 --prompt", ["the "])["ids"][0]
    assert len(ids) == 2 and ids[0] == the
