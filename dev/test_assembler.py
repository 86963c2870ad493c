"""Which of Triton's assemblers builds the kernels for Blackwell. It needs no GPU."""

import json
import sys
from pathlib import Path

import pytest
from conftest import ROOT, finish, start

triton = pytest.importorskip("triton")

WHEEL = Path(triton.__file__).parent / "backends/nvidia/bin"
VARIABLE = "TRITON_PTXAS_BLACKWELL_PATH"

# A process of its own, since the choice lasts. Its arguments are the version that the driver
# reports, and a folder that takes the place of the wheel's.
START = f"""
import json, os, re, sys
from types import SimpleNamespace
from unittest import mock
import ml_dtypes, numpy as np, triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

sys.path.insert(0, {str(ROOT)!r})
knobs = triton.knobs.nvidia
vars(type(knobs))["ptxas_blackwell"].default_path = sys.argv[2] + "/ptxas-blackwell"
environment = dict(os.environ)
import kernels
assert os.environ == environment and not vars(knobs), "the import changed a setting"

kernels.cp = mock.Mock()
kernels.cp.cuda.runtime.driverGetVersion.return_value = int(sys.argv[1])
with mock.patch.object(driver, "CudaUtils"):  # which would load the driver's library
    kernels._driver()
"""
BUILD = """
def build(kernel, grid, *args, **named):
    args = [kernels._pointer(x) if isinstance(x, np.ndarray) else x for x in args]
    cubin = kernel.run(*args, grid=grid, warmup=True, **named).asm["cubin"]
    releases.append(re.search(rb"Cuda compilation tools, release ([0-9.]+)", cubin)[1].decode())

releases = []
kernels.launch = build
kernels.ml_dtypes = ml_dtypes
kernels._empty = np.empty
kernels._on_gpu = lambda x: True
kernels._pointer = lambda x: SimpleNamespace(data_ptr=lambda: x.ctypes.data, dtype=x.dtype)
for chip in 100, 120:
    kernels._chip = lambda: chip
    triton.runtime.driver.set_active(SimpleNamespace(
        get_current_device=lambda: chip,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
    ))
    x = np.zeros((2, 128, 64), ml_dtypes.bfloat16)
    kernels.embed(x[0], np.arange(8))
    kernels.gram(x, x)
print(json.dumps(releases))
"""


@pytest.fixture(autouse=True)
def no_choice_of_the_users(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


def printed(code, driver, folder, **env):
    python = [sys.executable, "-E", "-c"]  # without the PYTHONPATH that hides Triton from commands
    done = finish(start([code, driver, folder], program=python, env=env))
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def assembler(name, release):
    """A program that only tells its version."""
    file = Path(name).resolve()
    file.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\n")
    file.chmod(0o755)
    return file


@pytest.mark.parametrize(
    "driver, for_blackwell, is_set, wanted",
    [
        (12_080, "13.3", False, "ptxas"),
        (13_000, "13.3", False, "ptxas-blackwell"),
        (12_080, "12.9", False, "ptxas-blackwell"),  # as in Triton 3.6
        (12_080, "13.3", True, "own"),
    ],
)
def test_the_assembler_suits_the_driver_unless_the_user_chose(
    driver, for_blackwell, is_set, wanted
):
    assembler("ptxas", "12.9")
    assembler("ptxas-blackwell", for_blackwell)
    env = {VARIABLE: str(assembler("own", "13.1"))} if is_set else {}
    chosen = printed(START + "print(knobs.ptxas_blackwell.path)", driver, Path.cwd(), **env)
    assert Path(chosen) == Path(wanted).resolve()


def test_a_cuda_12_driver_gets_kernels_from_a_cuda_12_assembler():
    if not triton.knobs.NvidiaTool.from_path(str(WHEEL / "ptxas")).version.startswith("12."):
        pytest.skip("needs a Triton below 3.9, as `.[cuda]` takes")
    releases = json.loads(printed(START + BUILD, 12_080, WHEEL))
    assert [release[:3] for release in releases] == ["12."] * 4
