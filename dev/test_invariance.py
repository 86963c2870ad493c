"""What must never matter, on seeded random cases: the split of a step, the threads, and a row's
neighbours. test_batching.py has the sampler's, and test_shapes.py the kernels'."""

import numpy as np
import pytest
from conftest import MICRO, metrics, ok, write_pairs

import launch
import mdlm
import test_gradcheck as checks

KINDS = [
    {"diff_blocks_num": 1},
    {"diff_blocks_num": 3},
    {"diff_blocks_num": 1, "block_size": 3},
    {"diff_blocks_num": 2, "window": 2, "conv_width": 2},
    {"diff_blocks_num": 1, "experts": 3},
]


def random_case(seed):
    """A model in float64, rows of which some are short, and half the time their given prompts."""
    rng = np.random.default_rng(seed)
    config = checks.sized(seq_len=12, **KINDS[seed % len(KINDS)])
    weights = {name: w.astype(float) for name, w in mdlm.init_weights(config, seed, True).items()}
    weights["embedding"] *= 20
    rows = rng.integers(config.mask_id, size=(rng.integers(3, 12), 12))
    rows[rng.random(len(rows)) < 0.3, -4:] = config.mask_id
    given = np.arange(12) < rng.integers(4, size=(len(rows), 1)) if rng.random() < 0.5 else None
    return rng, config, weights, rows, given


def part_of(x, part):
    return None if x is None else x[part]


@pytest.mark.parametrize("seed", range(30))
def test_no_split_changes_the_loss_or_the_gradient(seed):
    rng, config, weights, rows, given = random_case(seed)
    band = rng.integers(config.diff_blocks_num)
    how = {"bell": rng.choice([1, 5]), "tilt": rng.choice([0, 0.5]), "batch_size": len(rows)}
    row_weights, loss_weights = rng.normal(size=(2, len(rows)))

    def step(edges, size):
        results = []
        for part in map(slice, edges, edges[1:]):
            own = {"row_weights": row_weights[part], "loss_weights": loss_weights[part]}
            own |= {"first": part.start, "given": part_of(given, part), "micro_batch_size": size}
            for batch in mdlm.micro_batches(config, rows[part], band, seed, 7, **how, **own):
                loss, grads = checks.model_grads(config, mdlm.select_band(weights, band), batch)
                results.append(np.concatenate([[loss], *(grad.ravel() for grad in grads.values())]))
        return sum(results)

    whole = step([0, len(rows)], None)
    split = step([0, rng.integers(1, len(rows)), len(rows)], rng.integers(1, 4))
    assert split[0] == pytest.approx(whole[0], rel=1e-5)
    checks.within(1e-5, "the gradient", split[1:], whole[1:])


@pytest.mark.parametrize("seed", range(10))
def test_no_threads_change_a_step_whatever_came_before(seed):
    """The steps have more rows and fewer, so that a thread's buffer may be left over."""
    rng, config, weights, rows, given = random_case(seed)
    still = {
        "total_steps": 9,
        "muon_lr": 1e-30,
        "adamw_lr": 0,
        "micro_batch_size": rng.integers(2, 9),
    }
    models = [
        launch.Model(config, {n: w.copy() for n, w in weights.items()}, device="cpu") for _ in "ab"
    ]
    one = launch.Trainer(models[0], threads=1, **still)
    many = launch.Trainer(models[1], threads=rng.integers(3, 7), **still)
    for count in len(rows), 2, 1, 3, len(rows):
        step = rows[:count], part_of(given, slice(count))
        assert float(many.step(*step)) == pytest.approx(float(one.step(*step)), rel=1e-5)
        checks.within(1e-5, "the gradient", many._sums.flat, one._sums.flat)


@pytest.mark.parametrize("seed", range(15))
def test_a_rows_score_and_logits_are_its_own(seed):
    rng, config, weights, rows, given = random_case(seed)

    def scores(**how):
        def take(numbers):
            return rows[numbers] if given is None else (rows[numbers], given[numbers])

        return mdlm.score_rows(weights, config, take, len(rows), seed=seed, **how)

    alone = scores(micro_batch_size=1)
    assert scores(micro_batch_size=99) == pytest.approx(alone, rel=1e-5)
    assert sum(scores(part=slice(rank, None, 3)) for rank in range(3)) == pytest.approx(alone, 1e-5)
    tokens = np.where(rng.random(rows.shape) < rng.random((len(rows), 1)), config.mask_id, rows)
    each = [mdlm.logits(weights, config, row[None])[0] for row in tokens]
    checks.within(1e-5, "logits", mdlm.logits(weights, config, tokens), each)


@pytest.mark.parametrize(
    "kind, split",
    [
        ("--data text.txt", "--nproc 3 --micro_batch_size 3"),
        ("--data text.txt --block_size 4", "--nproc 2"),
        ("--data pairs.jsonl --bell 4", "--nproc 3"),
        ("--data pairs.jsonl", "--nproc 4 --context_parallel 2"),
    ],
)
def test_no_ranks_change_a_logged_figure(kind, split):
    write_pairs("pairs.jsonl", 90)
    flags = MICRO, kind, "--batch_size 12 --log_interval 1 --checkpoint_dir"
    ok(*flags, "a")
    ok(*flags, "b", split)
    for one, many in zip(metrics("a"), metrics("b"), strict=True):
        for key in one.keys() - {"tokens_per_s", "seconds"}:
            assert many[key] == pytest.approx(one[key], rel=1e-4), key
