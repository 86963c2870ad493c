"""`kernels.rehearse`, with Triton's real compiler and a stand-in for the GPU."""

from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import kernels
from test_gradcheck import without_a_gpu

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import CompiledKernel  # noqa: E402

GRAPHS = SimpleNamespace(_record=lambda function, args, inputs: function(*args))
KERNELS = ["_embed_kernel", "_squares_kernel", "_sum_parts_kernel"]


def work():
    x = np.zeros((4, 64), ml_dtypes.bfloat16)
    for _ in range(2):
        kernels.embed(x, np.arange(8))
        kernels.squared_norm(x)


@pytest.fixture
def gpu():
    """Notes which kernels are built, and which are run. Triton keeps its kernels by device, so a
    new `device` is as good as a new process."""
    gpu = SimpleNamespace(device=object(), built=[], ran=[])
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    on_the_gpu = {
        "_init_handles": lambda kernel: gpu.built.append(kernel.name),
        "launch_metadata": lambda *_: None,
        "run": property(lambda kernel: lambda *_: gpu.ran.append(kernel.name)),
    }
    with without_a_gpu(90, ml_dtypes.bfloat16, cp=mock.Mock(), _driver=lambda: driver):
        with mock.patch.multiple(CompiledKernel, **on_the_gpu):
            yield gpu


def test_each_kernel_is_built_once_and_none_runs(gpu):
    kernels.rehearse(GRAPHS, work)
    assert sorted(gpu.built) == KERNELS and not gpu.ran
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError):
        work()
    assert gpu.ran == 2 * KERNELS


def test_ranks_share_the_kernels_out(gpu):
    for rank in range(3):
        gpu.device = object()
        kernels.rehearse(GRAPHS, work, rank=rank, size=3)
        assert gpu.built == KERNELS[: rank + 1]
    work()  # with the others' kernels too
    assert gpu.ran == 2 * KERNELS


def test_a_failed_build_is_raised_and_later_launches_run(gpu):
    no_compiler = mock.patch.object(CompiledKernel, "_init_handles", side_effect=OSError("no gcc"))
    with no_compiler, pytest.raises(OSError, match="no gcc"):
        kernels.rehearse(GRAPHS, work)
    gpu.device = object()
    work()
    assert gpu.ran == 2 * KERNELS
