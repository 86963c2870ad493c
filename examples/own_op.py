"""An op of your own, checked: its twin, its backward, and a Triton kernel. It needs no GPU.

The op is soft capping, y = cap * tanh(x / cap), which leaves a small x alone and keeps a large one
within the cap. Break any line of it, and see what the checks say.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import triton
import triton.language as tl

if TYPE_CHECKING or (Path(__file__).resolve().parents[1] / "mdlm.py").exists():  # in a clone
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import kernels, test_gradcheck
else:
    from flat_mdlm import kernels, test_gradcheck


def softcap_numpy(x: np.ndarray, cap: float) -> np.ndarray:
    return cap * np.tanh(x / cap)


def softcap_backward_numpy(dy: np.ndarray, x: np.ndarray, cap: float) -> np.ndarray:
    """tanh' = 1 - tanh^2, and the two caps cancel."""
    return dy * (1 - np.tanh(x / cap) ** 2)


@triton.jit
def softcap_kernel(xs: tl.tensor, ys: tl.tensor, size: int, cap: float, TILE: tl.constexpr) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    x = tl.load(xs + at, mask=at < size)
    tanh = 2 * tl.sigmoid(2 * x / cap) - 1
    tl.store(ys + at, cap * tanh, mask=at < size)


def softcap(x: kernels.Array, cap: float) -> kernels.Array:
    y = np.empty_like(x)  # given CuPy's array, NumPy hands this to CuPy
    tiles = triton.cdiv(x.size, 256)  # rounded up, for the last tile that is not full
    kernels.launch(softcap_kernel, [tiles], x, y, x.size, cap, TILE=256)
    return y


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    x = 5 * np.random.default_rng(0).normal(size=(7, 100))
    error = test_gradcheck.check(softcap_numpy, softcap_backward_numpy, x, 8.0)
    print(f"the backward agrees with central differences to {error:.0e}")
    error = test_gradcheck.check_kernel(softcap, softcap_numpy, x, 8.0)
    print(f"the kernel agrees with its twin to {error:.0e}")
