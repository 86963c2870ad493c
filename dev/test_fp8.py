"""--fp8 as a setting of a run, on the twins. Its arithmetic is test_gradcheck.py's subject."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import MICRO, assert_same_tensors, ok, random_ids, refused

import data
import kernels
import launch
import mdlm
from test_gradcheck import squared_error

RUN = MICRO, "--data text.txt --total_steps 6 --checkpoint_interval 3"


def content(result):
    return Path(result["checkpoint"]).read_bytes()


def resumed(folder, *flags):
    Path(folder).mkdir()
    shutil.copy("whole/step_3.safetensors", folder)
    return ok("--device cpu --data text.txt --resume --checkpoint_dir", folder, *flags)


@pytest.mark.parametrize("first, then", [("--fp8", "--no-fp8"), ("", "--fp8")])
def test_a_resume_remembers_it_and_may_change_it(first, then):
    whole = ok(*RUN, first, "--checkpoint_dir whole")
    assert content(resumed("same")) == content(whole)
    changed = resumed("changed", then)
    assert data.load_checkpoint("changed")[1]["flags"]["fp8"] == (then == "--fp8")
    assert changed["val_nelbo"] != whole["val_nelbo"]
    assert changed["val_nelbo"] == pytest.approx(whole["val_nelbo"], abs=0.01)


@pytest.mark.parametrize("split", ["--nproc 2", "--nproc 2 --context_parallel 2"])
def test_ranks_agree_to_its_rounding(split):
    assert_same_tensors(ok(*RUN, "--fp8", split), ok(*RUN, "--fp8"), 0.25)


def test_what_has_no_fp8_form_is_refused():
    refused(*RUN, "--fp8 --experts 3", naming="--fp8 --experts")
    refused("--mode sample --checkpoint a --fp8", naming="--fp8 sample")
    refused("--mode eval --checkpoint a --no-fp8", naming="--no-fp8 eval")
    with pytest.raises(ValueError, match="`fp8`"):
        launch.Trainer(launch.new_model(device="cpu"), total_steps=1, fp8="no")
    with pytest.raises(ValueError, match="`experts`"):
        mdlm.for_fp8(launch.new_model(device="cpu", experts=2).weights)


@pytest.mark.parametrize("chip, dim, naming", [("86", 128, "no FP8"), ("90", 72, "16")])
def test_a_gpu_that_cannot_is_refused(chip, dim, naming, monkeypatch):
    model = launch.new_model(device="cpu", dim=dim)
    model.device = "cuda"
    cuda = SimpleNamespace(Device=lambda: SimpleNamespace(compute_capability=chip))
    monkeypatch.setattr(launch, "cp", SimpleNamespace(cuda=cuda), raising=False)
    with pytest.raises(ValueError, match=naming):
        launch.Trainer(model, total_steps=1, fp8=True)


def test_the_ops_name_what_they_cannot_take():
    x = np.ones((16, 16), np.float16)
    narrow = kernels.to_fp8(x)
    gradient = kernels.to_fp8(0 * x, is_gradient=True)
    assert (kernels.fp8_product(narrow, gradient) == 0).all()
    with pytest.raises(TypeError, match="to_fp8"):
        kernels.matmul_fp8(x, x)
    with pytest.raises(TypeError, match="to_fp8"):
        kernels.head_fp8_backward(x[0], x, x, np.arange(16), 16)
    for pair in (gradient, gradient), (kernels.matmul_fp8(x, narrow)[1], narrow):
        with pytest.raises(ValueError, match="by rows"):
            kernels.fp8_product(*pair)


def test_a_loss_of_ones_own_is_still_the_loss():
    rows = random_ids((4, 64))
    losses = []
    for fp8 in False, True:
        model = launch.new_model(device="cpu")
        losses.append(launch.Trainer(model, total_steps=1, loss=squared_error, fp8=fp8).step(rows))
    assert np.isclose(*losses)
