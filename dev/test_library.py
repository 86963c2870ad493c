"""`load`, `new_model`, `Model` and `Trainer`, and the examples that are built on them."""

import re
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, ROOT, metrics, ok, refused, run, tensors, write_pairs
from threadpoolctl import threadpool_info, threadpool_limits

import data
import kernels
import launch
import mdlm
import optim
import test_gradcheck as checks

SIZES = dict(dim=16, heads=2, head_dim=8, mlp_dim=24, layers_per_block=2, seq_len=16)


def small_model(**changes):
    """With its gates open, so that every weight has a gradient."""
    model = launch.new_model("tiny", device="cpu", **SIZES | changes)
    for name, w in mdlm.init_weights(model.config, 0, randomise=True).items():
        model.weights[name][...] = w
    return model


def snapshot(model):
    return {name: w.tobytes() for name, w in model.weights.items()}


@pytest.mark.parametrize("kind", ["", "--block_size 4", "--data pairs.jsonl"])
def test_write_gives_what_the_command_gives(kind):
    write_pairs("pairs.jsonl", 30)
    file = ok(MICRO, "--data text.txt", kind)["checkpoint"]
    Path("prompts.txt").write_text("ab\nc[MASK*2]def\nabcdef\n")
    flags = "--prompts prompts.txt --num_samples 2 --seed 5 --order margin --top_k 9"
    want = ok("--mode sample --device cpu --checkpoint", file, flags)
    prompts = ["ab", "c[MASK*2]def", "abcdef"]
    model = launch.load(file, device="cpu")
    got = model.write(prompts, num_samples=2, seed=5, order="margin", top_k=9)
    assert [list(column) for column in zip(*got, strict=True)] == [
        want[key] for key in ("texts", "answers", "ids")
    ]


@pytest.mark.parametrize(
    "flags, settings",
    [
        ("--diff_blocks_num 3", {}),
        ("--tilt 2 --micro_batch_size 3", {"tilt": 2, "micro_batch_size": 3}),
        ("--bell 3 --cooldown 0.5 --threads 3", {"bell": 3, "cooldown": 0.5, "threads": 3}),
    ],
)
def test_a_loop_of_steps_is_the_run(flags, settings):
    want = tensors(ok(MICRO, "--preset small --data text.txt --total_steps 6", flags))
    bands = 3 if "blocks" in flags else 1
    model = launch.new_model("small", device="cpu", diff_blocks_num=bands, **SIZES)
    rows = data.Rows(data.open_corpus("text.txt").train, 16, 258, seed=0)
    trainer = launch.Trainer(model, total_steps=6, **settings)
    for step in range(6):
        trainer.step(rows.take(range(8 * step, 8 * step + 8)))
    assert snapshot(model) == {name: want[name].tobytes() for name in model.weights}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_step_is_the_librarys_functions_in_turn(threads):
    model = small_model()
    model.weights["embedding"] *= 20  # so that the gradient is long enough to be clipped
    config = model.config
    w = {name: x.copy() for name, x in mdlm.select_band(model.weights, 0).items()}
    state = optim.adamw_state(w)
    settings = dict(muon_lr=0, adamw_lr=0.01, weight_decay=0, bell=9, cooldown=0.5, warmup_steps=2)
    trainer = launch.Trainer(model, total_steps=6, threads=threads, **settings)
    for step, rows in enumerate(np.random.default_rng(0).integers(256, size=(6, 8, 16))):
        (batch,) = mdlm.micro_batches(config, rows, 0, 0, step, bell=9)
        loss, grads = checks.model_grads(config, w, batch)
        norm, scale = optim.clipping(np.concatenate([grad.ravel() for grad in grads.values()]))
        optim.adamw_step(w, grads, state, 0.01 * optim.schedule(step, 6, 2, 0.5), scale=scale)
        assert float(trainer.step(rows)) == pytest.approx(loss, rel=1e-5) and norm > 1
    checks.within(1e-4, "mean", trainer.state["final_gain.mean"], state["final_gain.mean"])
    checks.within(1e-5, "weights", model.weights["final_gain"], w["final_gain"])


def test_the_bell_is_for_text_and_gives_way_to_a_tilt():
    def noise(*flags):
        stored = data.load_checkpoint(ok(MICRO, "--data text.txt", *flags)["checkpoint"])[1][
            "flags"
        ]
        return stored["bell"], stored["tilt"]

    write_pairs("pairs.jsonl", 30)
    assert (
        noise("--checkpoint_dir a")
        == noise("--checkpoint_dir a --resume --total_steps 4")
        == (16, 0)
    )
    assert noise("--checkpoint_dir a --resume --total_steps 5 --tilt 1") == (1, 1)
    assert noise("--checkpoint_dir a --resume --total_steps 6 --bell 3") == (3, 0)
    assert noise("--data pairs.jsonl") == noise("--bell 1") == (1, 0.5)


def test_the_tilt_weighs_the_gradient_of_a_run():
    """A first step has the weights of `new_model`, so the library alone can give its gradient."""
    ok(MICRO, "--data text.txt --total_steps 1 --tilt 2 --checkpoint_dir a")
    config = launch.load("a", device="cpu").config
    rows = data.Rows(data.open_corpus("text.txt").train, 16, 258, seed=0).take(range(8))
    w = mdlm.select_band(mdlm.init_weights(config, 0), 0)
    norms = {}
    for tilt in 0, 2:
        (batch,) = mdlm.micro_batches(config, rows, 0, 0, 0, tilt=tilt)
        grads = checks.model_grads(config, w, batch)[1]
        norms[tilt] = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
    assert metrics("a")[0]["grad_norm"] == pytest.approx(norms[2], rel=1e-5)
    assert norms[0] != pytest.approx(norms[2], rel=0.05)


@pytest.mark.parametrize("loss", [kernels.cross_entropy, checks.squared_error])
def test_row_weights_and_a_loss_of_ones_own_pass_central_differences(loss):
    config = checks.sized(diff_blocks_num=1, layers_per_block=1)
    weights = {name: w.astype(float) for name, w in mdlm.init_weights(config, 0, True).items()}
    weights["embedding"] *= 20
    rows = np.arange(18).reshape(3, 6) % 5
    given = np.arange(6) < np.array([[0], [1], [3]])
    row_weights = np.array([2.0, -1.5, 0.25])
    model = launch.Model(config, weights, device="cpu")
    still = dict(muon_lr=0, adamw_lr=0, tilt=0, cooldown=0)
    trainer = launch.Trainer(model, total_steps=1, loss=loss, **still)
    reported = float(trainer.step(rows, given, row_weights))

    w = mdlm.select_band(weights, 0)
    mix = mdlm.make_mix(config, w)
    each_row = list(mdlm.micro_batches(config, rows, 0, 0, 0, given=given, micro_batch_size=1))

    def losses():
        return np.array([mdlm.loss_terms(w, config, x, mix, loss=loss).sum() for x in each_row])

    free = (~given).sum(1)  # over which a row's loss is a mean
    assert reported == pytest.approx(3 * losses() @ free / free.sum(), rel=1e-6)
    for name, x in w.items():
        slopes = checks.differences(lambda: row_weights * losses(), x)
        checks.within(1e-6, name, trainer.grads[name], slopes)


@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize("rows", [1, 7])
def test_threads_give_one_threads_gradient_and_repeat(threads, rows):
    def stepped(threads):
        model = small_model(experts=3)
        trainer = launch.Trainer(model, total_steps=1, threads=threads, micro_batch_size=5)
        loss = float(trainer.step(np.arange(16 * rows).reshape(rows, 16)))
        return loss, trainer.grads, snapshot(model)

    want_loss, want, _ = stepped(1)
    loss, got, weights = stepped(threads)
    assert loss == pytest.approx(want_loss, rel=1e-6) and weights == stepped(threads)[2]
    for name in want.keys() - {"router_bias"}:
        checks.within(1e-5, name, got[name], want[name])


def test_the_cores_are_used_where_they_pay(monkeypatch):
    monkeypatch.setattr(launch, "_cores", lambda: 64)
    for model, rows, want in (launch.new_model(device="cpu"), 32, 8), (small_model(), 8, 1):
        trainer = launch.Trainer(model, total_steps=1)
        trainer.step(np.zeros((rows, model.config.seq_len), int))
        assert trainer._threads == want
    refused(MICRO, "--threads 2 --nproc 2", naming="--threads")


def test_one_thread_is_one_thread_in_the_products_too(monkeypatch):
    seen = []
    monkeypatch.setattr(optim, "adamw_step", lambda *_: seen.extend(threadpool_info()))
    with threadpool_limits(2):
        launch.Trainer(small_model(), total_steps=1, threads=1).step(ROWS)
    assert {pool["num_threads"] for pool in seen if pool["user_api"] == "blas"} == {1}


def test_a_model_that_is_sampled_between_steps_uses_its_newest_weights():
    model = small_model()
    trainer = launch.Trainer(model, total_steps=3, adamw_lr=0.3)
    seen = []
    for _ in range(3):
        trainer.step(np.arange(64).reshape(4, 16))
        model.save("now.safetensors")
        seen.append(model.write("a", length=9, temperature=0))
        fresh = launch.load("now.safetensors", device="cpu")
        assert seen[-1] == fresh.write("a", length=9, temperature=0)
    assert seen[0] != seen[2]


def test_logits_are_the_lessons_and_give_the_likelihood():
    model = small_model(diff_blocks_num=2, seq_len=4)
    tokens = np.array([[97, 98, 99, 257], [257, 257, 257, 5]])
    logits = model.logits(tokens)
    assert (logits.shape, logits.dtype) == ((2, 4, 257), np.float32)
    for row, band, t in (0, 1, 0.25), (1, 0, 0.75):
        w = mdlm.select_band(model.weights, band)
        states, _ = mdlm.plain_forward(w, model.config, tokens[[row]], np.array([t]))
        checks.within(1e-5, "logits", logits[row], states[0] @ w["embedding"][:-1].T)
    want = np.log(kernels.softmax(logits[0, 3]))[[100, 101]]
    assert model.log_likelihood(["abc"] * 2, ["d", "e"]) == pytest.approx(want, abs=1e-5)


ROWS = np.zeros((2, 16), int)
BAD = {
    "preset": lambda model, step: launch.new_model("huge"),
    "device": lambda model, step: launch.new_model(device="tpu"),
    "dim": lambda model, step: launch.new_model(dim=-2),
    "qk_norm": lambda model, step: launch.new_model(qk_norm="no"),
    "loss": lambda model, step: launch.Trainer(
        model, total_steps=1, loss=lambda x, _: (x[:, 0], None)
    ).step(ROWS),
    "depth": lambda model, step: launch.new_model(depth=0),
    "name": lambda model, step: launch.load("nowhere"),
    "prompts": lambda model, step: model.write([1]),
    "length": lambda model, step: model.write("a", length=-1),
    "num_samples": lambda model, step: model.write("a", num_samples=0),
    "batch_size": lambda model, step: model.fill([[257]], batch_size=1.5),
    "threshold": lambda model, step: model.write("a", threshold=-1),
    "order": lambda model, step: model.write("a", order="best"),
    "allowed": lambda model, step: model.write("a", allowed=[]),
    "canvases": lambda model, step: model.fill([[1, 999]]),
    "tokens": lambda model, step: model.logits([1, 2]),
    "responses": lambda model, step: model.log_likelihood(["a", "b"], ["c"]),
    "samples": lambda model, step: model.log_likelihood("a", "b", samples=0),
    "dtype": lambda model, step: model.save("a.safetensors", dtype="int8"),
    "total_steps": lambda model, step: launch.Trainer(model, total_steps=0),
    "muon_lr": lambda model, step: launch.Trainer(model, total_steps=1, muon_lr=float("nan")),
    "cooldown": lambda model, step: launch.Trainer(model, total_steps=1, cooldown=2),
    "lr": lambda model, step: launch.Trainer(model, total_steps=1, lr=1),
    "rows": lambda model, step: step([[1, 2], [3]]),
    "given": lambda model, step: step(ROWS, np.ones((2, 3), bool)),
    "row_weights": lambda model, step: step(ROWS, row_weights=[1, np.inf]),
    "masked": lambda model, step: step(ROWS, given=ROWS == 0, masked=ROWS == 0),
    "file": lambda model, step: model.save("text.txt"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument_is_named_and_changes_nothing(name):
    model = small_model()
    trainer = launch.Trainer(model, total_steps=5)
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"`{name}`") as error:
        BAD[name](model, trainer.step)
    assert "--" not in str(error.value)
    assert snapshot(model) == before and trainer.steps_taken == 0
    assert [file.name for file in Path().iterdir()] == ["text.txt"]


def nan_gradient(logits, targets):
    loss, dlogits = kernels.cross_entropy(logits, targets)
    return loss, dlogits * np.nan


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("loss, weight", [(nan_gradient, 1), (kernels.cross_entropy, 1e39)])
def test_a_gradient_that_is_not_finite_moves_nothing(loss, weight):
    model = small_model(experts=2)
    trainer = launch.Trainer(model, total_steps=5, loss=loss)
    before = snapshot(model)
    with pytest.raises(ValueError, match="not finite"):
        trainer.step(ROWS, row_weights=None if weight == 1 else [1, weight])
    assert snapshot(model) == before and not any(x.any() for x in trainer.state.values())


def test_masks_of_ones_own_give_the_lessons_gradient():
    model = small_model()
    w = {name: x.astype(float) for name, x in mdlm.select_band(model.weights, 0).items()}
    rows = np.random.default_rng(0).integers(258, size=(5, 16))
    masked = mdlm.plain_mask(rows, np.random.default_rng(0))
    masked[3] = False
    want_loss, want = mdlm.plain_loss_and_grads(w, model.config, rows, masked)
    trainer = launch.Trainer(model, total_steps=1, micro_batch_size=2, bell=1)  # which has a tilt
    assert float(trainer.step(rows, masked=masked)) == pytest.approx(want_loss, rel=1e-6)
    for name, grad in want.items():
        checks.within(1e-5, name, trainer.grads[name], grad)
    for other in {"diff_blocks_num": 2}, {"block_size": 4}:
        with pytest.raises(ValueError, match="one band and no blocks"):
            launch.Trainer(small_model(**other), total_steps=1).step(rows, masked=masked)


@pytest.mark.parametrize("halfway", [0, 3])
@pytest.mark.parametrize("settings", [{"seed": 5, "bell": 3}, {"muon_lr": 0}])
def test_a_loop_goes_on_through_save_and_restore(settings, halfway):
    steps = np.random.default_rng(0).integers(256, size=(6, 4, 16))
    first = launch.Trainer(small_model(diff_blocks_num=2), total_steps=6, **settings)
    for rows in steps[:halfway]:
        first.save("half.safetensors")  # which the next one replaces
        first.step(rows)
    first.save("half.safetensors")
    second = launch.Trainer(launch.load("half.safetensors", device="cpu"), total_steps=6)
    second.restore("half.safetensors")
    for rows in steps[second.steps_taken :]:
        assert float(first.step(rows)) == float(second.step(rows))
    assert snapshot(first.model) == snapshot(second.model) and second.steps_taken == 6
    with pytest.raises(ValueError, match="diff_blocks_num"):
        launch.Trainer(small_model(), total_steps=6).restore("half.safetensors")


def test_a_save_replaces_only_its_own_kind_of_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = small_model()
    trainer = launch.Trainer(model, total_steps=1)
    for _ in range(2):
        model.save("~/model.safetensors")
        trainer.save("~/checkpoint.safetensors")
    for save, other in (model.save, "checkpoint"), (trainer.save, "model"):
        file = Path(f"home/{other}.safetensors")
        before = file.read_bytes()
        with pytest.raises(ValueError, match="exists"):
            save(file)
        assert file.read_bytes() == before
    with pytest.raises(ValueError, match="no optimizer"):
        trainer.restore("~/model.safetensors")
    assert not Path("~").exists()


@pytest.mark.parametrize(
    "row, given, is_pairs",
    [
        ("ab=cd$$", "1110000", True),
        ("abcde$$", "0000000", True),
        ("a$=c$$$", "1110001", True),  # a chat's prompt has ends, and later blocks are given
        ("ab=cdef", "1110000", False),
        ("ab=c$ef", "1110000", False),
        ("ab=c$e$", "1110000", False),
        ("ab=cd$$", "1010000", False),
    ],
)
def test_a_model_knows_when_it_has_learnt_pairs(row, given, is_pairs):
    model = small_model()
    ids = [256 if letter == "$" else ord(letter) for letter in row]
    trainer = launch.Trainer(model, total_steps=2)
    trainer.step([ids] * 2, [list(map(int, given))] * 2)
    trainer.step([[97, 98, 256]], [[1, 0, 0]])  # the first step has decided
    assert model.pairs == is_pairs


def test_new_weights_are_the_only_weights():
    model, other = small_model(), launch.new_model("tiny", device="cpu", seed=9, **SIZES)
    other.weights["embedding"] *= 50
    before = model.write("a", length=9)
    model.weights = other.weights
    assert before != model.write("a", length=9) == other.write("a", length=9)


def test_equal_prompts_get_noise_of_their_own():
    samples = small_model().write(["a"] * 3, length=9, num_samples=2)
    assert len({tuple(sample.ids) for sample in samples}) == 6


def test_a_negative_number_in_any_spelling_is_a_value(trained):
    flags = "--mode sample --length 4 --checkpoint", trained, "--end_bias"
    assert ok(*flags, "-1e9")["ids"] == ok(*flags, "-1000000000")["ids"]


def test_the_library_is_silent(capfd):
    handlers = [signal.getsignal(number) for number in signal.Signals]
    model = small_model()
    launch.Trainer(model, total_steps=1).step(ROWS)
    model.write("a", length=3)
    assert capfd.readouterr() == ("", "")
    assert handlers == [signal.getsignal(number) for number in signal.Signals]


def test_an_export_in_bfloat16_is_half_the_size_and_loads_from_its_folder(trained):
    Path("half").mkdir()
    ok("--mode export --out whole.safetensors --checkpoint", trained)
    ok("--mode export --out half/model.safetensors --dtype bfloat16 --checkpoint", trained)
    sizes = [Path(name).stat().st_size for name in ("whole.safetensors", "half/model.safetensors")]
    assert sizes[1] < 0.53 * sizes[0]
    whole, half = (launch.load(name, device="cpu") for name in ("whole.safetensors", "half"))
    for name, w in whole.weights.items():
        assert half.weights[name].dtype == np.float32
        assert half.weights[name] == pytest.approx(w, rel=2**-8)


def example(name, *args):
    done = run(*args, program=[sys.executable, str(ROOT / "examples" / name)])
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_remasking_takes_tokens_back_and_leaves_no_hole(trained, monkeypatch):
    remask = runpy.run_path(str(ROOT / "examples/remask.py"))["remask"]
    model = launch.load(trained, device="cpu")
    seen = []
    monkeypatch.setattr(model, "logits", lambda x, real=model.logits: seen.append(x[0]) or real(x))
    for rate in 0, 0.2:
        seen.clear()
        ids = remask(model, [*b"Li", *[257] * 14], 30, rate, np.random.default_rng(0))
        holes = np.array(seen) == 257
        assert (holes[1:] & ~holes[:-1]).any() == (rate > 0) and not holes[:, :2].any()
        assert 257 not in ids
    assert example("remask.py", trained, "--prompt Line --steps 9").startswith("Line")


def test_a_reward_is_learnt():
    before, after = map(float, re.findall(r"new prompts, \w+: (\S+)", example("reinforce.py")))
    assert after >= 2 * before > 0.1


@pytest.mark.parametrize("name", ["lesson.py", "remask.py", "reinforce.py", "sudoku.py"])
def test_an_example_has_help(name):
    assert example(name, "--help").startswith("usage: ")


def test_the_model_in_the_clone_writes_and_is_not_too_large():
    file = ROOT / "examples/shakespeare.safetensors"
    (sample,) = launch.load(file, device="cpu").write("ROMEO:", length=90)
    words = re.findall("[a-z]+", sample.answer)
    common = "the and to of my is that you not in me with be it for his thou he your have".split()
    assert set(words) & set(common) and file.stat().st_size <= 4e6
