"""What must be left alone, on seeded random cases: by a step, all other bands; and by a resume, all
flags that it does not name."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, ok, random_ids, shard

import data
import launch
import mdlm
import test_gradcheck as checks


@pytest.mark.parametrize("options", [{}, {"experts": 3}, {"conv_width": 2}])
@pytest.mark.parametrize("muon_lr", [0, 0.02])
@pytest.mark.parametrize("bands", [2, 12])
def test_a_step_changes_its_own_band_and_the_shared_weights_alone(bands, muon_lr, options):
    """Of twelve bands, one's name is the start of another's: band1 and band10."""
    config = checks.sized(seq_len=24, diff_blocks_num=bands, layers_per_block=1, **options)
    model = launch.Model(config, mdlm.init_weights(config, 0, randomise=True), device="cpu")
    trainer = launch.Trainer(model, total_steps=2 * bands, muon_lr=muon_lr)
    batches = np.random.default_rng(bands).integers(config.mask_id, size=(2 * bands, 4, 24))

    def snapshot():
        return {name: x.tobytes() for name, x in (model.weights | trainer.state).items()}

    for step, rows in enumerate(batches):
        before = snapshot()
        trainer.step(rows)
        changed = {name for name, x in snapshot().items() if x != before[name]}
        owners = {name.partition(".")[0] for name in changed}
        assert owners == {f"band{step % bands}", "embedding", "time1", "time2", "final_gain"}, step


def write_data(seed):
    """The same files with other content for each seed. None reads right without its flags."""
    words = [f"no. {number}" for number in random_ids(99, vocab=1000, seed=seed)]
    records = ({"body": x * 3, "ask": x, "tell": x[::-1]} for x in words)
    Path("records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("parted.txt").write_text("\n===\n".join(words))
    shard("wide/a.bin", random_ids(999, seed=seed), "<u4")


DATA_FLAGS = [
    ["--data records.jsonl", "--text_field body"],
    ["--data records.jsonl", "--prompt_field ask", "--response_field tell"],
    ["--data parted.txt", "--separator ==="],
    ["--data wide", "--token_dtype uint32", "--vocab_size 51"],
]
OTHER_FLAGS = ["--seed 5", "--bell 3", "--cooldown 0.5", "--micro_batch_size 3", "--log_interval 1"]


@pytest.mark.parametrize("has_changed", [False, True])
@pytest.mark.parametrize("seed", range(len(DATA_FLAGS)))
def test_a_resume_that_repeats_some_flags_is_the_one_that_repeats_all(seed, has_changed):
    """With --new_data, whether or not the files have changed. Another --data would start the
    flags that read it afresh, so the short resume names none."""
    rng = random.Random(seed)
    path, *reading = DATA_FLAGS[seed]
    others = [*reading, *rng.sample(OTHER_FLAGS, 3)]
    everything = MICRO, path, *others, "--checkpoint_interval 2"
    write_data(seed)
    Path(ok(*everything, "--checkpoint_dir all")["checkpoint"]).unlink()
    shutil.copytree("all", "some")
    if has_changed:
        write_data(seed + 1)

    resume = "--device cpu --resume --new_data --checkpoint_dir"
    want = ok(*everything, resume, "all")
    got = ok(*rng.sample(others, 2), resume, "some")
    assert data.read_run("some")["said"] == data.read_run("all")["said"] | {
        "checkpoint_dir": "some"
    }
    assert Path(got["checkpoint"]).read_bytes() == Path(want["checkpoint"]).read_bytes()
