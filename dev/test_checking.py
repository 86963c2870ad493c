"""The checks that a learner runs on an op of their own, and the refusals of the ops."""

import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, run

import data
import kernels
import mdlm
import optim
import test_gradcheck as checks


def product(x, gain, power):
    return x**power * gain, x.sum()


def product_backward(dy, dsum, x, gain, power):
    return dy * power * x ** (power - 1) * gain + dsum, (dy * x**power).sum(0)


def test_check_names_any_element_that_is_off_by_a_thousandth():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4, 5)).astype(np.float32), rng.normal(size=5), 3
    assert checks.check(product, product_backward, *inputs) < 1e-7
    for which, name in enumerate(["x", "gain"]):
        for at in np.ndindex(inputs[which].shape):

            def wrong(*args, which=which, at=at):
                grads = product_backward(*args)
                grads[which][at] *= 1.001
                return grads

            with pytest.raises(AssertionError, match=re.escape(f"({name}), at element {at}, is")):
                checks.check(product, wrong, *inputs)


def test_check_passes_a_sharp_curve_and_a_gradient_that_is_truly_zero():
    assert checks.check(np.log, np.divide, np.array([1e-3, 1, 2])) < 1e-6

    def backward(dy, x, shift):
        p = kernels.softmax(x)
        return p * (dy - p @ dy), np.zeros(1)

    assert (
        checks.check(lambda x, b: kernels.softmax(x + b), backward, np.eye(3)[0], np.ones(1)) < 1e-6
    )


@pytest.mark.parametrize(
    "forward, backward, naming",
    [
        (np.sin, lambda dy, x: (dy * np.cos(x), dy), "2 gradients for 1"),
        (np.sin, lambda dy, x: dy[:1], "shape"),
        (np.sin, lambda dy, x: dy * np.nan, "is nan"),
        (np.zeros_like, lambda dy, x: 0 * dy, "no input moves"),
        (lambda x: x.astype("f"), lambda dy, x: dy, "float64"),
    ],
)
def test_check_cannot_be_passed_idly(forward, backward, naming):
    with pytest.raises(AssertionError, match=naming):
        checks.check(forward, backward, np.arange(3.0))


@pytest.mark.parametrize(
    "right, wrong, naming",
    [
        ("", "", "the kernel agrees"),
        ("triton.cdiv(x.size, 256)", "x.size // 256", "at element (5, 12), is nan"),
        ("tanh, mask=at < size", "tanh", "wrote outside"),
        ("tanh, mask=at < size)", "tanh); ZEROS", "wrote outside"),
        ("kernels.launch(softcap_kernel,", "y = softcap_numpy(x, cap); (", "launched no kernel"),
    ],
)
def test_check_kernel_from_a_users_own_script(right, wrong, naming):
    pytest.importorskip("triton")
    source = (ROOT / "examples/own_op.py").read_text().replace("from flat_mdlm import", "import")
    assert right in source
    source = source.replace(right, wrong).replace("TILE=256)", "256)")
    if "ZEROS" in wrong:  # an output that is not made empty
        source = source.replace("; ZEROS", "").replace("np.empty_like(x)", "x * 0")
    Path("mine.py").write_text(source)
    done = run("mine.py", program=[sys.executable], env={"PYTHONPATH": str(ROOT)})
    assert naming in (done.stderr if right else done.stdout), done.stderr


def test_checks_are_picked_by_name():
    program = [sys.executable, str(ROOT / "test_gradcheck.py")]
    done = run("gradients SwiGLU", program=program)  # which is in swiglu_fp8 too
    assert done.returncode == 0 and done.stdout.endswith("2 passed, 0 failed, 0 skipped\n")
    done = run("swiglu swiglue", program=program)
    assert (done.returncode, done.stdout) == (2, "") and "'swiglue'" in done.stderr


@pytest.mark.parametrize("op", checks.OPS, ids=lambda op: op.name)
def test_an_op_says_that_a_list_is_no_array(op):
    name = {"head with its own loss": "chunked_linear_loss"}.get(op.name, op.name.split()[-1])
    for function in filter(None, (getattr(kernels, name + x, None) for x in ("", "_backward"))):
        parameters = inspect.signature(function).parameters.values()
        lists = [[[1.0]] * 2 for x in parameters if x.default is x.empty]
        with pytest.raises(TypeError, match="NumPy's or CuPy's arrays, not list"):
            function(*lists)


def test_cublas_is_never_handed_a_size_that_it_would_cut(monkeypatch):
    about = dict(data=SimpleNamespace(ptr=16), itemsize=4, dtype=np.dtype("f"), ndim=2)
    for shape, strides in ((1, 2**32 + 5), (4, 4)), ((2, 2), (2**33, 4)):
        with pytest.raises(ValueError, match="below 2"):
            kernels._cublas_matrix(SimpleNamespace(shape=shape, strides=strides, **about))


def test_a_weight_must_name_a_known_optimizer(monkeypatch):
    config = mdlm.Config(vocab_size=9, **mdlm.PRESETS["tiny"])
    monkeypatch.setattr(mdlm, "_shared_table", lambda _: {"new": mdlm._Weight((4,), 1, 0, "sgd")})
    with pytest.raises(ValueError, match="new has 'sgd'.*muon"):
        mdlm.optimizer_groups(config, {"new": np.ones(4)})


def test_the_bytes_ids_can_hold_the_mask():
    ids = data.Tokenizer().encode("ab")
    assert np.where([True, False], 257, ids).tolist() == [257, 98]


def test_the_terms_of_a_tilted_batch_are_the_bounds():
    weights, _ = checks.model_case(checks.SMALLEST, 0)
    mix = mdlm.make_mix(checks.SMALLEST, weights)
    terms = []
    for tilt in 0, 2:
        (batch,) = mdlm.micro_batches(checks.SMALLEST, np.eye(6, dtype=int), 0, 0, 0, tilt=tilt)
        terms.append(mdlm.loss_terms(weights, checks.SMALLEST, batch, mix).tolist())
    assert terms[0] == terms[1]


def test_muon_multiplies_in_the_order_that_rounds_least():
    """In float16, as on a GPU, and for a gradient of nearly one rank, which suffers most."""
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(2, 64, 256)), False)
    x = u / np.arange(1, 65) ** 2 @ vt
    rounded = optim.newton_schulz(x, lambda a, b: (a @ b).astype(np.float16).astype(float))
    exact = optim.newton_schulz(x)
    assert np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)
