"""The defaults: one table for the command and for `Trainer`, one dial for the size."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, ROOT, ok, refused, run

import data
import launch
import mdlm

TEXT = f"{MICRO} --data text.txt"


def flags_of(*args):
    folder = Path(ok(*args)["checkpoint"]).parent
    return json.loads((folder / "run.json").read_text())["flags"]


def test_depth_is_one_dial_and_named_sizes_override_it():
    def sizes(*args, **changes):
        config = launch.new_model(*args, device="cpu", **changes).config
        return config.layers_per_block, config.dim, config.heads, config.kv_heads, config.mlp_dim

    assert sizes(depth=2) == sizes("tiny") == (2, 128, 2, 2, 352)
    assert sizes(depth=6) == sizes("small") == (6, 384, 6, 6, 1024)
    assert sizes("base", depth=4, heads=2) == (4, 256, 2, 2, 704)
    assert mdlm.sizes_at_depth(12)["mlp_dim"] == 2048
    done = run("--device cpu --data text.txt --depth 1 --mlp_dim 8 --total_steps 1 --batch_size 2")
    for phrase in (
        "width 64, 1 x 1",
        "1 heads of 64",
        "MLP 8",
        "length 64",
        "Muon 0.03, AdamW 0.003",
    ):
        assert phrase in done.stderr


def test_adamw_moves_the_noise_levels_matrices_by_64_over_the_width():
    model = launch.new_model(device="cpu", depth=4, layers_per_block=1, seq_len=8)
    before = mdlm.init_weights(model.config, 0, randomise=True)
    model.weights = {name: w.copy() for name, w in before.items()}
    trainer = launch.Trainer(model, total_steps=1, cooldown=1, weight_decay=0)
    trainer.step(np.arange(32).reshape(4, 8))
    moved = {name: np.abs(w - before[name]).max() / 0.003 for name, w in model.weights.items()}
    for name in "time1", "time2", "band0.ada":
        assert moved[name] == pytest.approx(1 / 4, rel=1e-3)
    for name in "embedding", "final_gain", "band0.ada_bias":
        assert moved[name] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("kind", ["", "--diff_blocks_num 2", "--checkpoint trained"])
def test_the_command_and_a_trainer_get_the_same_defaults(kind, trained):
    Path("trained").symlink_to(trained)
    flags = flags_of(TEXT, kind, "--checkpoint_dir a")
    config = launch.load("a", device="cpu").config
    fresh = launch.Model(config, mdlm.init_weights(config, 0), device="cpu")
    trainer = launch.Trainer(launch.load(trained) if "trained" in kind else fresh, total_steps=3)
    trainer.step(np.zeros((8, 16), int))
    assert vars(trainer.settings).items() <= flags.items()


def test_trained_weights_get_gentle_rates_unless_their_run_goes_on(trained):
    fresh = flags_of(TEXT)["muon_lr"]
    assert flags_of(TEXT, "--checkpoint", trained)["muon_lr"] < fresh / 10
    assert flags_of(TEXT, "--start_step 1 --checkpoint", trained)["muon_lr"] == fresh
    launch.new_model(device="cpu").save("untrained.safetensors")
    assert (
        launch.Trainer(launch.load("untrained.safetensors"), total_steps=9).settings.muon_lr
        == fresh
    )


def test_a_default_trainer_does_not_undo_the_model_in_the_clone():
    """Its own samples stand in for its text. Full rates would cost it 0.2 or more on them."""
    model = launch.load(ROOT / "examples/shakespeare.safetensors", device="cpu")
    rows = np.array(model.fill(np.full((48, 128), 257), steps=16, temperature=0.8, end=None))

    def loss():
        return mdlm.nelbo(mdlm.score_rows(model.weights, model.config, rows[40:].__getitem__, 8))[0]

    before = loss()
    trainer = launch.Trainer(model, total_steps=10)
    for some in np.split(rows[:40], 10):
        trainer.step(some)
    assert loss() < before + 0.03


def test_a_preset_has_one_number_of_steps():
    refused(
        "--device cpu --data text.txt --preset small --warmup_steps 3181", naming="--total_steps"
    )


def test_a_flag_that_a_checkpoint_lacks_gets_todays_default():
    file = ok(TEXT, "--checkpoint_dir a --cooldown 0.1 --bell 3 --seed 4")["checkpoint"]
    arrays, info = data.load_checkpoint(file)
    for name in "cooldown", "bell", "tilt":
        del info["flags"][name]
    data.save_checkpoint(file, arrays, info)
    Path("a/run.json").unlink()
    resumed = flags_of(TEXT, "--checkpoint_dir a --resume --total_steps 4")
    default = flags_of(TEXT)
    assert resumed["seed"] == 4 and all(
        resumed[x] == default[x] for x in ("cooldown", "bell", "tilt")
    )


def test_who_takes_which_weight():
    """test_gradcheck.py holds the optimizers to the tables. This holds the tables to the docs."""
    config = mdlm.Config(vocab_size=9, **mdlm.PRESETS["tiny"])
    weights = mdlm.select_band(mdlm.init_weights(config, 0), 0)
    muon, matrices, vectors = map(set, mdlm.optimizer_groups(config, weights))
    assert muon == {"q", "k", "v", "out", "gate", "up", "down"}
    assert matrices == {"embedding", "time1", "time2", "ada"}
    assert vectors == {"final_gain", "mix_gain", "qk_gain", "mlp_gain", "ada_bias"}
    assert mdlm.adamw_factors(config) == dict.fromkeys(["time1", "time2", "band0.ada"], 0.5)
