"""The lesson as a newcomer meets it, and the library's refusals. Its gradients are checked in
test_gradcheck.py."""

import ast
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, run

import kernels
import mdlm
import optim
import test_gradcheck as checks


def test_the_example_learns_and_prints_samples():
    done = run("100", program=[sys.executable, str(ROOT / "examples/lesson.py")])
    losses = list(map(float, re.findall(r"(\S+) nats", done.stdout)))
    assert len(losses) == 10 and losses[-1] < losses[0] - 1, done.stderr
    assert re.fullmatch(r".def .*\(self\):.", done.stdout.splitlines()[-1])


@pytest.mark.parametrize("file", sorted((ROOT / "examples").glob("*.py")), ids=lambda f: f.name)
def test_examples_use_public_names_only(file):
    nodes = [x for x in ast.walk(ast.parse(file.read_text())) if isinstance(x, ast.Attribute)]
    assert nodes and not [node.attr for node in nodes if re.match("_[a-z]", node.attr, re.I)]


def test_the_lesson_samples_as_the_fast_path_does():
    lesson, config = checks.lesson_alone(), checks.sized(vocab_size=30, diff_blocks_num=1)
    weights, canvas = mdlm.init_weights(config, 0, randomise=True), [3, 29, 29, 29, 29, 5]
    weights["embedding"] *= 20
    w = mdlm.select_band(weights, 0)
    plain = [lesson.plain_sample(w, config, canvas, seed).tolist() for seed in range(9)]
    assert plain == [mdlm.sample(weights, config, canvas, seed).tolist() for seed in range(9)]
    assert len(set(map(str, plain))) > 1


def test_the_lesson_is_short_and_has_nothing_but_the_method():
    source = (ROOT / "mdlm.py").read_text("utf-8").partition("# ==== The lesson ends")[0]
    assert len(source.splitlines()) < 360
    code = ast.unparse(ast.parse(source).body[1:])
    assert re.findall(r"band|Config|_require|setting|option", code) == []


def test_the_readme_has_the_three_sizes():
    files = [
        (ROOT / f"{x}.py").read_text("utf-8") for x in "mdlm kernels optim data launch".split()
    ]
    lesson = files[0].partition("# ==== The lesson ends")[0].count("\n")
    core = sum(source.partition("# ==== The core ends")[0].count("\n") for source in files)
    said = re.findall(r"\| ([\d,]+) \| [TA]", (ROOT / "README.md").read_text("utf-8"))
    sizes = lesson, core, sum(source.count("\n") for source in files)
    assert [int(x.replace(",", "")) for x in said] == pytest.approx(sizes, rel=0.02)


def test_the_lessons_masks_are_uniform():
    masked = mdlm.plain_mask(np.zeros((8000, 4)), np.random.default_rng(0))
    assert np.bincount(masked.sum(1)) / 8000 == pytest.approx([0, *[0.25] * 4], abs=0.02)
    assert masked.mean(0) == pytest.approx(0.625, abs=0.02)


@pytest.mark.parametrize("kind", [{}, {"block_size": 2}])
def test_all_masks_are_chosen_in_one_place(kind, monkeypatch):
    config, rows = checks.sized(diff_blocks_num=1, **kind), np.zeros((2, 6), int)
    weights = mdlm.init_weights(config, 0)
    monkeypatch.setattr(mdlm, "_lowest", lambda keys, counts: sys.exit("an idea"))
    for attempt in [
        lambda: next(mdlm.micro_batches(config, rows, 0, 0, 0)),
        lambda: next(mdlm.micro_batches(config, rows, 0, 0, 0, given=rows > 0)),
        lambda: mdlm.score_rows(weights, config, rows.__getitem__, 2),
        lambda: mdlm.score_text(weights, config, rows, np.arange(2), 2, 0),
    ]:
        with pytest.raises(SystemExit):
            attempt()


@pytest.mark.parametrize("bad", [-1, 7, 2**32])
def test_an_id_outside_the_vocabulary_is_refused(bad):
    config = checks.sized(diff_blocks_num=1)
    weights, rows = mdlm.init_weights(config, 0), np.array([[0, 1, bad, 6, 2, 3]])
    w = mdlm.select_band(weights, 0)
    for attempt in [
        lambda: mdlm.forward(w, config, rows, np.ones(1), mdlm.full_mix(config, w)),
        lambda: mdlm.hide(config, rows, mdlm.plain_noise(rows == bad, 1)),
        lambda: mdlm.score_rows(weights, config, rows.__getitem__, 1),
        lambda: mdlm.score_text(weights, config, rows, np.arange(1), 1, 0),
        lambda: mdlm.sample(weights, config, rows[0], 0),
        lambda: next(mdlm.generate(weights, config, rows)),
    ]:
        with pytest.raises(ValueError, match="ids must be 0 to 6"):
            attempt()


def test_a_gradient_that_only_broadcasts_is_refused_and_nothing_moves():
    weights = {"a": np.ones((2, 4, 3)), "b": np.ones((4, 3))}
    state = optim.muon_state(weights) | optim.adamw_state(weights)
    for step in (optim.adamw_step, optim.muon_step):
        with pytest.raises(ValueError, match=r"b has shape \(4, 3\)"):
            step(weights, {"a": weights["a"], "b": np.ones(3)}, state, 0.1)
    assert (weights["a"] == 1).all() and not any(x.any() for x in state.values())
    w, batch = checks.model_case(checks.SMALLEST, 0)
    grads = {name: np.zeros_like(x) for name, x in w.items()} | {"final_gain": np.zeros((2, 6))}
    with pytest.raises(ValueError, match="final_gain"):
        mdlm.loss_and_grads(w, grads, checks.SMALLEST, batch, mdlm.full_mix(checks.SMALLEST, w))
    assert not grads["embedding"].any()


@pytest.mark.parametrize("matrices, stride", [((), 0), ((1,), 0), ((3,), 20)])
def test_cublas_is_told_to_stay_on_a_single_matrix(matrices, stride):
    x = np.zeros((*matrices, 4, 5), np.float32)
    about = {name: getattr(x, name) for name in "shape strides itemsize dtype ndim".split()}
    _, (*_, stack) = kernels._cublas_matrix(SimpleNamespace(data=SimpleNamespace(ptr=16), **about))
    assert stack.value == stride


def test_a_part_that_is_asked_for_and_cannot_run_fails():
    if checks.has_gpu():
        pytest.skip("the commands have Triton here")
    done = run("limits", program=[sys.executable, str(ROOT / "test_gradcheck.py")])
    assert done.returncode == 1 and "nothing of limits" in done.stderr
