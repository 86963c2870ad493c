"""`kernels.rehearse`, with Triton's real compiler and a stand-in for the GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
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
    gpu = SimpleNamespace(device=object(), built=[], ran=[], recorder=None)

    def record(function, args, inputs):
        gpu.recorder = threading.current_thread()
        function(*args)
        gpu.recorder = None

    def run(kernel, *_):
        if threading.current_thread() is not gpu.recorder:  # whose launches only go into a graph
            gpu.ran.append(kernel.name)

    def build(kernel):
        assert threading.current_thread() is not threading.main_thread()
        gpu.built.append(kernel.name)

    gpu.graphs = SimpleNamespace(_record=record)
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    on_the_gpu = {
        "_init_handles": build,
        "launch_metadata": lambda *_: None,
        "run": run,
    }
    with without_a_gpu(90, ml_dtypes.bfloat16, cp=mock.Mock(), _driver=lambda: driver):
        with mock.patch.multiple(CompiledKernel, **on_the_gpu):
            yield gpu


def test_each_kernel_is_built_once_and_by_another_thread(gpu):
    kernels.rehearse(gpu.graphs, work)
    assert sorted(gpu.built) == KERNELS
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError):
        work()
    assert gpu.ran == 2 * KERNELS


@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_is_rehearsed(gpu, is_masked):
    """A hook can only hand on a kernel whose arguments are plain values."""
    q = np.zeros((1, 128, 1, 16), ml_dtypes.bfloat16)
    with mock.patch.object(kernels, "cp", np):
        ranges = np.tile([[0, 70], [0, 0]], (128, 1, 1))
        mask = kernels.make_mask(ranges, 128, q) if is_masked else None

    def attend():
        kernels.attention_backward(q, q, q, q, *kernels.attention(q, q, q, mask=mask), mask=mask)

    kernels.rehearse(gpu.graphs, attend)
    assert len(gpu.built) == 3 and all(("masked" in name) == is_masked for name in gpu.built)
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError):
        attend()
    assert sorted(gpu.ran) == sorted(gpu.built)


def test_ranks_share_the_kernels_out(gpu):
    for rank in range(3):
        gpu.device = object()
        kernels.rehearse(gpu.graphs, work, rank=rank, size=3)
        assert gpu.built == KERNELS[: rank + 1]
    work()  # with the others' kernels too
    assert gpu.ran == 2 * KERNELS


def test_another_threads_launches_still_run(gpu):
    kernels.rehearse(gpu.graphs, lambda: ThreadPoolExecutor().submit(work).result())
    assert gpu.ran == 2 * KERNELS


@pytest.mark.parametrize("error", [OSError("no gcc"), SystemError("AST recursion depth mismatch")])
def test_a_kernel_whose_build_fails_is_left_to_its_launch(gpu, error):
    with mock.patch.object(triton.JITFunction, "preload", side_effect=error) as build:
        kernels.rehearse(gpu.graphs, work)
    assert build.call_count == len(KERNELS) and not gpu.built
    work()
    assert gpu.ran == 2 * KERNELS
