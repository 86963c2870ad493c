"""Long text: windows, block diffusion and its cache, speculation, and the ring."""

import dataclasses
import itertools
import math
import weakref
from collections import Counter

import numpy as np
import pytest
from conftest import MICRO, assert_same_tensors, ok, random_ids, refused, shard

import kernels
import mdlm
import test_gradcheck as checks

TEXT = f"{MICRO} --data text.txt"


def seen(config, length, doubled=False):
    ranges = mdlm._key_ranges(config, length, doubled)
    mask = kernels.make_mask(ranges, len(ranges), ranges)
    return kernels._scores_numpy(*np.zeros((2, 1, len(ranges), 1, 1)), mask)[0, 0] == 0


@pytest.mark.parametrize("window, first", [(1, 0), (3, 2), (40, 5)])
def test_a_window_is_its_definition(window, first):
    i, j = np.indices((20, 20))
    wanted = (abs(i - j) <= window) | (i < first) | (j < first)
    assert (seen(checks.sized(window=window, global_tokens=first), 20) == wanted).all()


@pytest.mark.parametrize("window", [0, 2, 6])
def test_the_block_mask_is_its_definition(window):
    (clean_i, clean_j), (i, j) = np.divmod(np.indices((40, 40)), 20)
    from_noisy = np.where(clean_j, j // 4 < i // 4, j // 4 == i // 4)
    wanted = np.where(clean_i, clean_j & (j // 4 <= i // 4), from_noisy)
    wanted &= abs(i - j) <= (window or 20)
    config = checks.sized(seq_len=20, diff_blocks_num=1, block_size=4, window=window)
    assert (seen(config, 20, True) == wanted).all()


def test_one_list_of_tiles_does_not_pass_for_every_tile_of_queries():
    ranges = np.tile([[0, 192], [0, 0]], (192, 1, 1))
    mask = kernels.make_mask(ranges, 192, ranges, tiles=[[0], [1], [2]])
    assert mask.by_query[:7].tolist() == [4, 5, 6, 7, 0, 2, 4]
    with pytest.raises(IndexError):
        kernels.make_mask(ranges, 192, ranges, tiles=[[0]])


def test_a_window_lists_only_the_tiles_that_it_meets():
    config = checks.sized(window=512)
    mask = kernels.make_mask(mdlm._key_ranges(config, 16_384), 16_384, np.zeros(1))
    assert np.diff(mask.by_query[:257]).max() == np.diff(mask.by_key[:257]).max() == 17


def block_model(**sizes):
    config = checks.sized(**{"seq_len": 12, "block_size": 3, "diff_blocks_num": 1} | sizes)
    return config, checks.model_case(config, 0)[0]


def test_a_clean_token_reaches_later_blocks_only():
    config, weights = block_model()
    tokens = random_ids((1, 24), 6)

    def states(tokens):
        return mdlm.forward(weights, config, tokens, np.ones(1), mdlm.make_mix(config, weights))

    for place in range(12):
        changed = tokens.copy()
        changed[0, 12 + place] = (tokens[0, 12 + place] + 1) % 6
        moved = (states(changed) != states(tokens))[0, :12].any(1)
        assert moved.tolist() == [other // 3 > place // 3 for other in range(12)]


def test_blocks_learn_uniform_noise_to_its_entropy_and_no_further():
    shard("noise.bin", random_ids(400_000, vocab=16))
    flags = "--vocab_size 40 --total_steps 300 --batch_size 32 --block_size 4 --adamw_lr 0.01"
    result = ok(MICRO, "--data noise.bin", flags)
    assert -3 * result["val_stderr"] < result["val_nelbo"] - math.log(16) < 0.01


def test_blocks_learn_a_text():
    flags = "--block_size 4 --total_steps 600 --adamw_lr 0.02"
    assert ok(TEXT, flags)["val_nelbo"] < 1.5  # the bytes' frequencies alone give 3.5


def generate(config, weights, canvas, cached, **how):
    """The ids, and the tally."""
    how, tally = mdlm.Sampling(no_cache=not cached, **how), Counter()
    shared = mdlm.weight_shapes(config)
    weights = {name if name in shared else f"band0.{name}": w for name, w in weights.items()}
    *_, ids = mdlm.generate(weights, config, canvas, how, tally=tally)
    return ids.tolist(), tally


@pytest.mark.parametrize("window", [0, 2, 7])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"steps": 12},
        {"order": "confidence", "threshold": 0.3},
        {"order": "margin", "span": 3, "end": 2},
        {"order": "entropy", "steps": 20, "end": 1},
    ],
)
def test_cached_uncached_and_speculative_samples_are_the_same(window, temperature, how):
    """Three times the training length, with a prompt that ends inside a block, and an infill."""
    model = block_model(window=window, block_size=4)
    canvas = [[1, 2, 3, 4, 5, *[6] * 20, 0, *[6] * 10]] * 3
    results = [
        generate(*model, canvas, cached, temperature=temperature, speculate=drafts, **how)
        for cached, drafts in itertools.product([False, True], [0, 2])
    ]
    assert all(ids == results[0][0] for ids, _ in results)
    plain, drafted = (tally["forward_passes"] for _, tally in results[2:])
    assert drafted < plain or how, "drafts saved no pass"


def test_the_sampler_sees_what_training_does(monkeypatch):
    config, weights = block_model(window=4)
    clean, noisy = random_ids((1, 12), 6), np.full((1, 12), 6)
    mix, tokens = mdlm.make_mix(config, weights), np.hstack([noisy, clean])
    wanted = mdlm.forward(weights, config, tokens, np.ones(1), mix)[:, 9:12]
    states, real = [], mdlm.forward
    monkeypatch.setattr(mdlm, "forward", lambda *args: states.append(real(*args)) or states[-1])
    generate(config, weights, np.hstack([clean[:, :9], noisy[:, :3]]), True, steps=1)
    checks.within(1e-12, "states", states[-1], wanted)


def test_samples_share_a_prompt_and_a_window_stops_growing():
    prompted = [[1] * 90 + [6] * 6] * 8
    assert generate(*block_model(seq_len=96), prompted, True)[1]["cache_pages"] == 30 + 8 * 2
    windowed = block_model(seq_len=96, window=6)
    used = [generate(*windowed, [[6] * n] * 2, True)[1]["cache_pages"] for n in (12, 24, 96)]
    assert used == [2 * 3] * 3


@pytest.mark.parametrize("kind", ["--block_size 4", "--diff_blocks_num 3 --window 3"])
def test_sampling_from_the_command_line(kind):
    checkpoint = ok(TEXT, kind, "--total_steps 100")["checkpoint"]
    flags = "--mode sample --device cpu --prompt Lin --length 34 --checkpoint", checkpoint
    plain, fast = ok(*flags), ok(*flags, "--speculate 3")
    assert plain["ids"] == fast["ids"] and len(plain["ids"][0]) == 37
    assert fast["forward_passes"] < plain["forward_passes"] and fast["accepted"] <= fast["drafts"]
    if "--block_size" in kind:
        slow = ok(*flags, "--no_cache")
        assert slow["ids"] == plain["ids"] and slow["forward_tokens"] > 3 * plain["forward_tokens"]
    else:
        refused(*flags, "--no_cache", naming="--block_size")
    evaluate = "--mode eval --device cpu --data text.txt --checkpoint", checkpoint
    assert ok(*evaluate)["val_nelbo"] == pytest.approx(ok(*evaluate, "--nproc 2")["val_nelbo"])


@pytest.mark.parametrize("ring, ranks", [(2, 2), (4, 4), (2, 4)])
def test_a_ring_takes_one_ranks_steps(ring, ranks):
    flags = TEXT, "--long_context_from 0.6 --micro_batch_size 3"
    assert_same_tensors(ok(*flags, f"--nproc {ranks} --context_parallel {ring}"), ok(*flags), 1e-4)


def test_a_rank_holds_two_shards_at_most():
    shards, most = [], []

    def shift(x):
        received = x.copy()
        shards.extend([weakref.ref(received)] + [weakref.ref(x)] * (not shards))
        most.append(sum(shard() is not None for shard in shards))
        return received

    mdlm._ring_attention(mdlm._Hops(shift, [None] * 6), *np.ones((3, 1, 4, 2, 2)), None)
    assert most == [2] * 5


EXTENSIONS = {
    "--window": {"window": 2},
    "--global_tokens": {"window": 1, "global_tokens": 1},
    "--block_size": {"block_size": 2},
    "--diff_blocks_num": {"diff_blocks_num": 2},
    "--context_parallel": {"context_parallel": 2, "nproc": 2},
    "--conv_width": {"conv_width": 3},
    "--experts": {"experts": 3},
}
NOT_WITH_BLOCKS = "--global_tokens", "--diff_blocks_num", "--context_parallel", "--conv_width"
REFUSED = [{"--conv_width", "--context_parallel"}, *({"--block_size", x} for x in NOT_WITH_BLOCKS)]


@pytest.mark.parametrize("first, second", list(itertools.combinations(EXTENSIONS, 2)))
def test_every_pair_works_or_is_refused(first, second):
    sizes = EXTENSIONS[first] | EXTENSIONS[second]
    flags = " ".join(f"--{name} {value}" for name, value in sizes.items())
    if {first, second} in REFUSED:
        return refused(TEXT, flags, naming=f"{first} {second}")
    assert ok(TEXT, flags)["val_nelbo"] < math.log(257) + 0.1
    ring, _ = sizes.pop("context_parallel", 0), sizes.pop("nproc", 0)
    small = {"dim": 4, "heads": 2, "kv_heads": 1, "mlp_dim": 2, "diff_blocks_num": 1}
    config = dataclasses.replace(checks.SMALLEST, **small | sizes)
    assert list(checks.check_model(0, config)) and (
        not ring or list(checks.check_ring(config, ring))
    )


@pytest.mark.parametrize(
    "flags, naming",
    [
        ("--block_size 5", "--block_size --seq_len"),
        ("--context_parallel 3 --nproc 3", "--context_parallel --seq_len"),
        ("--context_parallel 2", "--context_parallel"),
        ("--global_tokens 2", "--window"),
    ],
)
def test_what_does_not_divide_is_refused(flags, naming):
    refused(TEXT, flags, naming=naming)
