"""The ops of a diffusion transformer, each as a NumPy twin and as Triton kernels.

The twin says what an op computes, in the plainest way. The kernels compute the same on a GPU, in
bfloat16 with float32 sums. The type of the arrays picks the path: NumPy or CuPy.

    import numpy as np, kernels
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 100, 4, 64))
    out, lse = kernels.attention(q, k, v)
    dq, dk, dv = kernels.attention_backward(np.ones_like(out), q, k, v, out, lse)
    print(out.shape, dq.shape)

Every op reads in the same order: the twin, the twin's backward, the kernels, and the public
functions that pick between them. A backward takes dy, the gradient of the loss with respect to the
op's output y, and returns the gradients with respect to its inputs. For the mathematics alone,
read the twins, whose names end in `_numpy`. The lesson in mdlm.py is built from those twins.

A Triton kernel is a function that runs once for each point of a grid. One run, a *program*, asks
where it is (`tl.program_id`), loads a *tile* of each input into the chip, computes on whole tiles
as NumPy would, and stores a tile. A tile's sides are powers of two, so a mask cuts off what hangs
over an edge. Memory is slow and arithmetic is fast: each kernel here exists to save trips to
memory. No two programs add to one address, so every result repeats bit for bit.

To learn kernels, read three first: `_embed_kernel`, `_textbook_matmul_kernel` and
`_textbook_attention_kernel`. What starts them comes last, and can wait:
`launch(kernel, grid, ...)` starts a kernel, `_empty` allocates, and `_sizes` checks shapes.

The sections of the core:
    The model's ops     embedding, matrix product, AdaLN, SwiGLU, QK-norm and RoPE, attention,
                        cross-entropy, the head
    The step's ops      the Gram matrix, norms, random bits
    What starts them    checks, launches, cuBLAS, CUDA graphs

Shapes:  B sequences   L tokens in each   N rows   D model width   F MLP width   V vocabulary
         H query heads   G key/value heads   E elements in a head
"""

# Below the core, unless this copy was cut there: cross-entropy of logits, radix select, drawing a
# token, masks, merging attention, decode attention, convolution, experts, FP8, FP4, streams, and
# compiling side by side.

from __future__ import annotations

import bisect
import ctypes
import functools
import gc
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

_HAS_CUPY = find_spec("cupy") is not None
_HAS_TRITON = find_spec("triton") is not None
if _HAS_CUPY:
    import cupy as cp
    import ml_dtypes  # for bfloat16
    from cupy import empty as _empty
if _HAS_TRITON:
    import triton
    import triton.language as tl
    from triton.language import tensor as _Pointer  # the address of an array's first element
    from triton.language import tensor as _Tile  # a small array inside the chip
    from triton.language import tensor_descriptor as _Tiled  # an array and a tile shape: _tiled
    from triton.language import tuple as _Walk  # for attention with a mask
    from triton.tools.tensor_descriptor import TensorDescriptor as _Descriptor

Array: TypeAlias = Any  # a NumPy or a CuPy array
_Function = TypeVar("_Function")

_EPS = 1e-6  # keeps the norm of a zero vector away from zero
_LOG2_E = math.log2(math.e)  # the chip has exp2, and exp(x) = exp2(x * log2(e))
_SAFE = 50.0  # exp(x) for |x| below this can be summed and multiplied within float32's range


def _jit(function: _Function) -> _Function:
    """Has Triton compile a function. Without Triton, the kernels are only there to be read."""
    return triton.jit(function) if _HAS_TRITON else function


def _on_gpu(x: Array) -> bool:
    if isinstance(x, (np.ndarray, np.generic)):
        return False
    if _HAS_CUPY and isinstance(x, cp.ndarray):
        return True
    remedy = "convert it with numpy.asarray or cupy.asarray"
    raise TypeError(f"the ops take NumPy's or CuPy's arrays, not {type(x).__name__}: {remedy}")


def array_module(x: Array) -> ModuleType:
    """`numpy` or `cupy`, whichever x belongs to."""
    return cp if _on_gpu(x) else np


def to_host(x: Array) -> np.ndarray:
    """x as a NumPy array. This waits for the GPU."""
    return x.get() if _on_gpu(x) else x


_stop_hooks: list[Callable[[Array], Array]] = []  # where a gradient check puts its own


def stop_gradient(x: Array) -> Array:
    """x, marked as a constant: your backward sends no gradient through it. While a check in
    test_gradcheck.py moves an input, this returns what it did before, so the slopes agree."""
    return _stop_hooks[-1](x) if _stop_hooks else x


def _empty_like(x: Array) -> Array:
    return _empty(x.shape, x.dtype)


def _flat(x: Array) -> Array:
    """From (..., D) to (N, D)."""
    _check_types(x)
    return x.reshape(-1, x.shape[-1])


def _cdiv(a: int, b: int) -> int:
    """a / b, rounded up: how many tiles of b cover a."""
    return (a + b - 1) // b


# ---- Embedding: y[n] = table[ids[n]] -------------------------------------------------------------


def _embed_numpy(table: Array, ids: Array) -> Array:
    """An id outside the table gives a row of zeros, which is how callers pad."""
    inside = (ids >= 0) & (ids < len(table))
    y = table.take(ids * inside, axis=0)
    y[~inside] = 0
    return y


def embed_backward_numpy(dy: Array, ids: Array, vocab: int) -> Array:
    """A row of the table collects the gradient of every place that it was copied to."""
    inside = (ids >= 0) & (ids < vocab)
    dtable = np.zeros((vocab, dy.shape[-1]), dy.dtype)
    np.add.at(dtable, ids[inside], dy[inside])
    return dtable


# A first kernel. The twin gathers the rows and then passes over them again for the zeros. Here each
# program copies ROWS rows, once. A pointer plus a tile of offsets is a tile of addresses, and a
# stride is the distance from one row to the next. A `tl.constexpr` is fixed when the kernel is
# compiled. Offsets into a large array are int64, since it can pass 2^31 elements.
@_jit
def _embed_kernel(
    table: _Pointer, table_stride: int, y: _Pointer, y_stride: int, ids: _Pointer,
    N: int, V: int, D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # (ROWS, 1)
    col = tl.arange(0, COLS)[None, :]  # (1, COLS)
    source = tl.load(ids + row, mask=row < N, other=-1).to(tl.int64)
    inside = (source >= 0) & (source < V) & (col < D)
    tile = tl.load(table + source * table_stride + col, mask=inside, other=0.0)
    tl.store(y + row * y_stride + col, tile, mask=(row < N) & (col < D))


def _row_tile(width: int, elements: int = 4096) -> tuple[int, int]:
    """Rows and columns of a tile that holds whole rows, and about this many elements."""
    cols = triton.next_power_of_2(width)
    return max(1, elements // cols), cols


def embed(table: Array, ids: Array, out: Array | None = None) -> Array:
    """`out` (N, D) takes the result. It and the table may be columns of wider arrays."""
    _check_types(table, ids)
    if out is None:
        empty = _empty if _on_gpu(table) else np.empty
        out = empty((*ids.shape, table.shape[1]), table.dtype)
    y = _flat(out)
    V, D, N = _sizes("VD ND N", table, y, ids.ravel())
    if not _on_gpu(table):
        out[...] = _embed_numpy(table, ids).reshape(out.shape)
        return out
    rows, cols = _row_tile(D)
    launch(_embed_kernel, [_cdiv(N, rows)], *_view(table), *_view(y), ids, N, V, D, rows, cols)
    return out


def for_products(x: Array) -> Array:
    """x in the type that large products take: bfloat16 on a GPU, and unchanged on a CPU."""
    if not _on_gpu(x):
        return x
    rows = x.reshape(-1, math.gcd(x.size, 1024))  # our copy converts faster than CuPy's `astype`
    narrow = embed(rows, cp.arange(len(rows)), out=_empty(rows.shape, ml_dtypes.bfloat16))
    return narrow.reshape(x.shape)


@_jit
def _load(address: _Tile, mask: _Tile) -> _Tile:
    """A tile in float32, with zeros where the mask is false. Kernels can call such helpers."""
    return tl.load(address, mask, other=0.0).to(tl.float32)


@_jit
def _own_rows(ROWS: tl.constexpr) -> _Tile:
    """The first line of `_embed_kernel`, with which many others begin too: (ROWS, 1)."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


# Backward, many rows add to one. Sorted by id, the rows of each id form a *run*, and one program
# can sum it. But half of a diffusion model's input is one id, the mask, and that one run would keep
# the whole chip waiting. So a first kernel sums every *piece* of 128 sorted rows. The second takes
# the pieces that lie wholly inside its run, and single rows only at the two ends:
#
#     sorted rows     a a b b | b m m m | m m m m | m m m m | m m          (with pieces of four)
#     the run of m                -----   =======   =======   ---
#                                 rows     piece     piece    rows
@_jit
def _sum_rows(
    x: _Pointer, order: _Pointer, start: int, stop: int, col: _Tile, D: int, ROWS: tl.constexpr
) -> _Tile:
    """Adds up these columns of x[order[start:stop]], or of x[start:stop] if there is no order."""
    total = tl.zeros((ROWS, col.shape[0]), tl.float32)
    for first in tl.range(start, stop, ROWS, num_stages=3):  # loads run three iterations ahead
        at = first + tl.arange(0, ROWS)[:, None]
        row = at if order is None else tl.load(order + at, at < stop, other=0)
        total += _load(x + row.to(tl.int64) * D + col, (at < stop) & (col < D))
    return tl.sum(total, 0)


@_jit
def _embed_pieces_kernel(
    dy: _Pointer, order: _Pointer, pieces: _Pointer,
    N: int, D: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    piece = tl.program_id(0)
    col = tl.arange(0, COLS)
    start = piece * PIECE
    total = _sum_rows(dy, order, start, tl.minimum(start + PIECE, N), col, D, ROWS)
    tl.store(pieces + piece.to(tl.int64) * D + col, total, col < D)


@_jit
def _embed_backward_kernel(
    dy: _Pointer, order: _Pointer, pieces: _Pointer, runs: _Pointer, dtable: _Pointer,
    D: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.num_programs(0) - 1 - tl.program_id(0)  # the mask, the last id, should start first
    start = tl.load(runs + token)
    stop = tl.load(runs + token + 1)
    first_piece = tl.cdiv(start, PIECE)
    stop_piece = stop // PIECE
    col = tl.arange(0, COLS)
    total = _sum_rows(dy, order, start, tl.minimum(first_piece * PIECE, stop), col, D, ROWS)
    if first_piece <= stop_piece:  # or else the whole run lay inside one piece, and is done
        total += _sum_rows(pieces, None, first_piece, stop_piece, col, D, ROWS)
        total += _sum_rows(dy, order, stop_piece * PIECE, stop, col, D, ROWS)

    address = dtable + token.to(tl.int64) * D + col
    used = (start < stop) & (col < D)
    tl.store(address, tl.load(address, used) + total, used)


def _runs(ascending: Array, count: int) -> Array:
    """The value v fills ascending[runs[v] : runs[v + 1]]."""
    return cp.searchsorted(ascending, cp.arange(count + 1, dtype=ascending.dtype))


def embed_backward(dy: Array, ids: Array, dtable: Array, order: Array | None = None) -> Array:
    """Adds to dtable. `order` is the argsort of the flattened ids, if the caller has it: a CUDA
    graph cannot record CuPy's sort."""
    _check_types(ids)
    order = ids.ravel().argsort() if order is None else order
    N, D, V = _sizes("ND N N VD", _flat(dy), ids.ravel(), order, dtable)
    if not _on_gpu(dy):
        dtable += embed_backward_numpy(dy, ids, V)
        return dtable
    piece = 128
    rows, cols = _row_tile(D, 2048)
    pieces = _empty((_cdiv(N, piece), D), np.float32)
    launch(_embed_pieces_kernel, [len(pieces)], dy, order, pieces, N, D, piece, rows, cols)
    runs = _runs(ids.ravel()[order], V)
    launch(_embed_backward_kernel, [V], dy, order, pieces, runs, dtable, D, piece, rows, cols)
    return dtable


# ---- Matrix product: y = x @ w -------------------------------------------------------------------


def matmul(x: Array, w: Array, wide: bool = False, add_to: Array | None = None) -> Array:
    """x @ w, for one matrix w or a stack of them. cuBLAS does it on a GPU, with float32 sums.

    `wide` returns those sums as they are, and `add_to` adds the product to an array in place. On a
    GPU, float32 inputs are rounded to 11 bits (TF32), where bfloat16 has 8.
    """
    _check_types(x, w)
    if w.ndim == 2 and x.ndim > 2 and add_to is None:
        return matmul(_flat(x), w, wide).reshape(*x.shape[:-1], -1)
    if _on_gpu(x):
        return _cublas_matmul(x, w, wide, add_to)
    return _added(x @ w, add_to)


def _added(y: Array, add_to: Array | None) -> Array:
    if add_to is None:
        return y
    add_to += y
    return add_to


def matmul_backward(
    dy: Array, x: Array, w: Array, add_to: Array | None = None
) -> tuple[Array, Array]:
    """y[n, j] = sum_i x[n, i] w[i, j]. Each factor's gradient is dy times the other factor,
    summed over the index that it lacks: j for dx, and n for dw. w is one matrix.

    With `add_to`, dw is summed into that array inside the product, and that array is returned.
    """
    _sizes("NF ND DF DF", _flat(dy), _flat(x), w, add_to)
    dx = matmul(dy, w.T)
    dw = matmul(_flat(x).T, _flat(dy), wide=True, add_to=add_to)
    return dx, dw


# What does cuBLAS do? Nearly every large kernel below is this one at heart, so here it is plainly.
#
# An element of y needs a row of x and a column of w. Fetched anew for each element, that is 2NDF
# numbers from memory for NDF multiply-adds, and an H100 does over two hundred of those in the time
# that it fetches one number. But neighbours need the same rows and columns. So a program takes a
# T x T tile of y, and walks along the sum:
#
#             x (N, D)                 w (D, F)               y (N, F)
#       +-----+-----+-----+        +-----+-----+          +-----+-----+
#       |     |     |     |        |     |  1  |          |     |     |
#       +-----+-----+-----+        +-----+-----+          +-----+-----+
#       |  1  |  2  |  3  |   @    |     |  2  |    =     |     |  Y  |    Y = x1 @ w1
#       +-----+-----+-----+        +-----+-----+          +-----+-----+      + x2 @ w2
#                                  |     |  3  |                             + x3 @ w3
#                                  +-----+-----+
#
# Each number that it fetches is now used in T multiply-adds, so the fetches fall to 2NDF / T. For
# (131,072 x 512) @ (512 x 2816) in bfloat16, T = 64 cuts 756 GB to 12, and the chip's cache
# catches most of those. Y stays in the chip, in float32, and is written once.
@_jit
def _textbook_matmul_kernel(
    x: _Pointer, w: _Pointer, y: _Pointer, N: int, D: int, F: int, T: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * T + tl.arange(0, T)[:, None]  # (T, 1)
    col = tl.program_id(1) * T + tl.arange(0, T)[None, :]  # (1, T)
    total = tl.zeros((T, T), tl.float32)
    for first in range(0, D, T):
        depth = first + tl.arange(0, T).to(tl.int64)
        across = depth[None, :]
        down = depth[:, None]
        x_tile = tl.load(x + row * D + across, mask=(row < N) & (across < D), other=0.0)
        w_tile = tl.load(w + down * F + col, mask=(down < D) & (col < F), other=0.0)
        total += tl.dot(x_tile, w_tile)  # on the tensor cores, the chip's units for small products
    tl.store(y + row * F + col, total, mask=(row < N) & (col < F))


def textbook_matmul(x: Array, w: Array) -> Array:
    """x (N, D) @ w (D, F). It is there to be read and timed: the model uses `matmul`."""
    N, D, F = _sizes("ND DF", x, w)
    if not _on_gpu(x):
        return x @ w
    y = _empty((N, F), x.dtype)
    launch(_textbook_matmul_kernel, [_cdiv(N, 64), _cdiv(F, 64)], x, w, y, N, D, F, T=64)
    return y


# ---- Gated residual, then RMSNorm with AdaLN modulation ------------------------------------------
#
#     x = x + gate * branch                          ends one branch of a residual network
#     h = x / rms(x) * gain * (1 + scale) + shift    begins the next
#
# x is (B, L, D), and rms(x) is the root of the mean square of a token's D numbers (Zhang and
# Sennrich, 2019). gain, (D,), is a weight. gate, scale and shift are (B, D), and tell of the noise.


def _mean_product(x: Array, y: Array) -> Array:
    """(x * y).mean(-1, keepdims=True), in one pass."""
    return np.einsum("...d,...d", x, y)[..., None] / x.shape[-1]


def _rms(x: Array, eps: float) -> Array:
    return np.sqrt(_mean_product(x, x) + eps)


def _rmsnorm_backward_numpy(dy: Array, x: Array, rms: Array) -> Array:
    """For y = x / rms(x). Stretching x leaves y alone, so dx is dy with its component along x
    removed, over rms(x)."""
    y = x / rms
    return (dy - y * _mean_product(dy, y)) / rms


def adaln_numpy(x: Array, gain: Array, scale: Array, shift: Array, eps: float = _EPS) -> Array:
    """The second line alone. Here scale and shift are (B, 1, D), or numbers."""
    return x / _rms(x, eps) * (gain * (1 + scale)) + shift


def adaln_backward_numpy(
    dh: Array, x: Array, gain: Array, scale: Array, eps: float = _EPS
) -> tuple[Array, Array, Array, Array]:
    """Returns the gradients of x and gain, and those of scale and shift as (B, D). Whatever was
    broadcast over tokens has its gradient summed over them."""
    rms = _rms(x, eps)
    dfactor = (dh * x / rms).sum(1, keepdims=True)  # for the factor gain * (1 + scale)
    dx = _rmsnorm_backward_numpy(dh * (gain * (1 + scale)), x, rms)
    dgain = (dfactor * (1 + scale)).sum((0, 1))
    dscale = dfactor[:, 0] * gain
    dshift = dh.sum(1)
    return dx, dgain, dscale, dshift


@_jit
def _inv_rms(x: _Tile, D: tl.constexpr, EPS: tl.constexpr) -> _Tile:
    """1 / `_rms`, of rows that have D numbers and then zeros."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + EPS)


# The twin passes over the activations seven times. The kernel reads two arrays and writes two.
@_jit
def _adaln_norm_kernel(
    xs: _Pointer, branches: _Pointer, gates: _Pointer, gain: _Pointer, scales: _Pointer,
    shifts: _Pointer, sums: _Pointer, hs: _Pointer,
    L: int, D: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    seq = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    at = (seq * L + token) * D + col  # in a (B, L, D) array
    at_seq = seq * D + col  # in a (B, D) array
    inside = (token < L) & (col < D)

    x = _load(xs + at, inside) + _load(gates + at_seq, col < D) * _load(branches + at, inside)
    unit = x * _inv_rms(x, D, EPS)
    factor = _load(gain + col, col < D) * (1 + _load(scales + at_seq, col < D))
    tl.store(sums + at, x, inside)
    tl.store(hs + at, unit * factor + _load(shifts + at_seq, col < D), inside)


def adaln_norm(
    x: Array, branch: Array, gate: Array, gain: Array, scale: Array, shift: Array, eps: float = _EPS
) -> tuple[Array, Array]:
    """Returns the new x, and h."""
    B, L, D = _sizes("BLD BLD BD D BD BD", x, branch, gate, gain, scale, shift)
    if not _on_gpu(x):
        x = x + gate[:, None] * branch
        return x, adaln_numpy(x, gain, scale[:, None], shift[:, None], eps)
    new_x = _empty_like(x)
    h = _empty_like(x)
    rows, cols = _row_tile(D, 2048)
    launch(
        _adaln_norm_kernel, [_cdiv(L, rows), B],
        x, branch, gate, gain, scale, shift, new_x, h, L, D, eps, rows, cols,
    )  # fmt: skip
    return new_x, h


# A weight's gradient is a sum over all tokens, which crosses programs. If they all added to one
# address, the order of the sum, and so its rounding, would change from run to run. So each program
# stores its own *part*, and this kernel adds up the parts.
@_jit
def _sum_parts_kernel(
    parts: _Pointer, sums: _Pointer, N: int, D: int, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    col = tl.program_id(0).to(tl.int64) * COLS + tl.arange(0, COLS)
    tl.store(sums + col, _sum_rows(parts, None, 0, N, col, D, ROWS), col < D)


def _sum_parts(parts: Array) -> Array:
    """parts.sum(0), at which CuPy is several times slower."""
    sums = _empty(parts.shape[1:], np.float32)
    D = sums.size
    rows, cols = (4, 512) if D > 8192 else (256, 8)  # enough programs to fill the chip
    launch(_sum_parts_kernel, [_cdiv(D, cols)], parts, sums, len(parts), D, rows, cols)
    return sums


@_jit
def _back_through_rms(dunit: _Tile, unit: _Tile, inv_rms: _Tile, D: tl.constexpr) -> _Tile:
    """`_rmsnorm_backward_numpy`, for unit = x * inv_rms."""
    along = tl.sum(dunit * unit, 1, keep_dims=True) / D
    return inv_rms * (dunit - unit * along)


# One pass, where the twin makes over a dozen. A program walks over SPAN tokens, ROWS at a time.
@_jit
def _adaln_norm_backward_kernel(
    dsums: _Pointer, dhs: _Pointer, sums: _Pointer, branches: _Pointer, gates: _Pointer,
    gains: _Pointer, scales: _Pointer, dxs: _Pointer, dbranches: _Pointer, parts: _Pointer,
    L: int, D: tl.constexpr, EPS: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    span = tl.program_id(0)
    seq = tl.program_id(1).to(tl.int64)
    col = tl.arange(0, COLS)[None, :]
    gate = _load(gates + seq * D + col, col < D)
    gain = _load(gains + col, col < D)
    scale = _load(scales + seq * D + col, col < D)

    dgate = tl.zeros((ROWS, COLS), tl.float32)
    dfactor = tl.zeros((ROWS, COLS), tl.float32)
    dshift = tl.zeros((ROWS, COLS), tl.float32)
    for first in tl.range(0, SPAN, ROWS, num_stages=3):
        token = span * SPAN + first + tl.arange(0, ROWS)[:, None]
        at = (seq * L + token) * D + col
        inside = (token < L) & (col < D)
        x = _load(sums + at, inside)
        branch = _load(branches + at, inside)
        dx = _load(dsums + at, inside)
        dh = _load(dhs + at, inside)

        inv_rms = _inv_rms(x, D, EPS)
        unit = x * inv_rms
        dx += _back_through_rms(dh * (gain * (1 + scale)), unit, inv_rms, D)
        tl.store(dxs + at, dx, inside)
        tl.store(dbranches + at, dx * gate, inside)
        dgate += dx * branch
        dfactor += dh * unit
        dshift += dh

    # parts is (spans, 4, B, D), for the gradients of gate, gain, scale and shift.
    plane = tl.num_programs(1) * D
    part = parts + span.to(tl.int64) * 4 * plane + seq * D + col
    dfactor_sum = tl.sum(dfactor, 0, keep_dims=True)
    tl.store(part, tl.sum(dgate, 0, keep_dims=True), col < D)
    tl.store(part + plane, dfactor_sum * (1 + scale), col < D)
    tl.store(part + 2 * plane, dfactor_sum * gain, col < D)
    tl.store(part + 3 * plane, tl.sum(dshift, 0, keep_dims=True), col < D)


def adaln_norm_backward(
    dx: Array,
    dh: Array,
    x: Array,
    branch: Array,
    gate: Array,
    gain: Array,
    scale: Array,
    eps: float = _EPS,
) -> tuple[Array, ...]:
    """x is the forward's result. Returns the gradients of x, branch, gate, gain, scale, shift."""
    B, L, D = _sizes("BLD BLD BLD BLD BD D BD", dx, dh, x, branch, gate, gain, scale)
    if not _on_gpu(x):
        dx_by_h, dgain, dscale, dshift = adaln_backward_numpy(dh, x, gain, scale[:, None], eps)
        dx = dx + dx_by_h  # x went two ways: on down the network, and into h
        return dx, dx * gate[:, None], (dx * branch).sum(1), dgain, dscale, dshift
    is_small = x.size <= 1 << 24  # long spans store fewer parts, and short ones fill the chip
    span = 16 if is_small else 64
    warps = 2 if is_small and D <= 512 else 4
    rows, cols = _row_tile(max(D, 64), 256 * warps)
    dx_before = _empty_like(x)
    dbranch = _empty_like(x)
    parts = _empty((_cdiv(L, span), 4, B, D), np.float32)
    launch(
        _adaln_norm_backward_kernel, [len(parts), B],
        dx, dh, x, branch, gate, gain, scale, dx_before, dbranch, parts,
        L, D, eps, span, rows, cols, num_warps=warps,
    )  # fmt: skip
    dgate, dgain_by_seq, dscale, dshift = _sum_parts(parts)
    return dx_before, dbranch, dgate, _sum_parts(dgain_by_seq), dscale, dshift


# ---- SwiGLU: y = (silu(x @ Wgate) * (x @ Wup)) @ Wdown -------------------------------------------
#
# The transformer's MLP (Shazeer, 2020). x is (..., D), w_gate_up (D, 2F) and w_down (F, D). In this
# section the *gate* is x @ Wgate, and not the one at the end of a branch.


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)  # 1 / (1 + exp(-x)), without its overflow


def silu(x: Array) -> Array:
    """A smooth max(x, 0)."""
    return x * _sigmoid(x)


def silu_backward(dy: Array, x: Array) -> Array:
    """The product rule, with sigmoid' = sigmoid * (1 - sigmoid)."""
    sigmoid = _sigmoid(x)
    return dy * sigmoid * (1 + x * (1 - sigmoid))


def swiglu_numpy(x: Array, w_gate_up: Array, w_down: Array) -> tuple[Array, tuple[Array, Array]]:
    gate, up = np.split(x @ w_gate_up, 2, axis=-1)  # (..., F) each
    return (silu(gate) * up) @ w_down, (gate, up)


def swiglu_backward_numpy(
    dy: Array, x: Array, w_gate_up: Array, w_down: Array, saved: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    """Back through w_down, then by the product rule through silu(gate) * up, then w_gate_up."""
    gate, up = saved
    sigmoid = _sigmoid(gate)
    opening = gate * sigmoid  # silu(gate)
    dact, dw_down = matmul_backward(dy, opening * up, w_down)
    dgate = dact * up * sigmoid * (1 + gate * (1 - sigmoid))  # as in `silu_backward`
    dup = dact * opening
    dx, dw_gate_up = matmul_backward(np.concatenate([dgate, dup], axis=-1), x, w_gate_up)
    return dx, dw_gate_up, dw_down


# The kernel is the textbook product with four changes. Beside each is the time of the two first
# products and silu(gate) * up, for 131,072 rows of `base` on an H100 (python dev/kernel_steps.py).
#
#     2.56 ms   `textbook_matmul`, and a second kernel for silu(gate) * up. With cuBLAS, 0.96
#     1.54      Programs start in order. If that order goes along y's rows (`_own_corner`), those
#               that run together share their rows of x, which then come from the cache.
#     1.22      Larger tiles fetch less, for as long as the sums fit in the *registers*: the few
#               hundred numbers that each thread holds in the chip, and can use at no cost.
#     1.06      A *tensor descriptor* (`_Tiled`) takes the place of a tile of addresses and a mask.
#               The chip's copy engine fetches a tile by its corner, and pads it with zeros.
#     0.78      *Fusion*: a program makes the same tile of both products, and finishes them before
#               they leave the chip. So they are never read back, and `up` is never written.
#
# The best tile depends on the chip. A table, unlike a search at run time (autotuning), makes every
# run sum in the same order. An entry is a tile's rows and columns, its step along the sum, the
# *warps* (groups of 32 threads that share a program's work) and the *stages* (tiles that are on
# their way at once). Attention's tiles are one head wide, and have 0 for their columns.
_TILES = {
    #                   any chip with 99 KiB  H100                   width 1024, or heads of 128
    "swiglu":          [(128, 64, 32, 4, 3),  (128, 64, 32, 4, 4),   (128, 128, 64, 8, 4)],
    "swiglu_backward": [(128, 64, 32, 4, 3),  (128, 128, 64, 8, 3)],
    "attention":       [(64, 0, 64, 4, 2),    (128, 0, 64, 4, 3),    (128, 0, 64, 4, 2)],
    "attention_dq":    [(64, 0, 32, 4, 3),    (128, 0, 64, 4, 3),    (128, 0, 64, 8, 3)],
    "attention_dkv":   [(64, 0, 32, 4, 3),    (64, 0, 64, 4, 3),     (64, 0, 64, 4, 2)],
    "logits":          [(128, 128, 32, 4, 3), (128, 128, 64, 4, 3),  (256, 128, 64, 8, 3)],
    "gram":            [(128, 128, 32, 4, 3), (128, 128, 64, 4, 3)],
}  # fmt: skip


def _tile(kernel: str, large: bool = False) -> tuple[int, int, int, dict[str, int]]:
    """The rows, columns and step of a kernel's tile on this chip, and its options for `launch`."""
    on_h100 = 2 if large else 1
    rows, cols, step, warps, stages = _TILES[kernel][on_h100 if _chip() == 90 else 0]
    return rows, cols, step, {"num_warps": warps, "num_stages": stages}


@_jit
def _fast_sigmoid(x: _Tile, LOG2_E: tl.constexpr = _LOG2_E) -> _Tile:
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))  # rsqrt is one instruction, and a division is many
    return root * root


# A wide model's w does not fit in the cache, and programs that went along whole rows would fetch it
# again and again. So they take a *patch* of tiles across, go down all rows, and then take the next.
@_jit
def _own_corner(rows: int, cols: int, patch: int) -> tuple[_Tile, _Tile]:
    """The top and the left of this program's tile. The grid is [tiles down, tiles across]."""
    across, down = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), patch
    )
    return down * rows, across * cols


def _patch(D: int) -> int:
    """So many of the large tiles read 16 MiB of SwiGLU's w_gate_up, a third of an H100's cache."""
    return _cdiv(32_768, D)


# It writes gate and act = silu(gate) * up. The backward can do without `up`:
#
#     d act / d gate = act * silu'(gate) / silu(gate) = act * (1 / gate + 1 - sigmoid(gate))
@_jit
def _swiglu_kernel(
    x: _Tiled, w_gate: _Tiled, w_up: _Tiled, gates: _Tiled, acts: _Tiled,
    D: int, PATCH: tl.constexpr,
) -> None:  # fmt: skip
    row, col = _own_corner(acts.block_shape[0], acts.block_shape[1], PATCH)
    gate = tl.full(acts.block_shape, 0, tl.float32)
    up = tl.full(acts.block_shape, 0, tl.float32)
    for depth in range(0, D, x.block_shape[1]):
        x_tile = x.load([row, depth])
        gate = tl.dot(x_tile, w_gate.load([depth, col]), gate)  # a third argument is added
        up = tl.dot(x_tile, w_up.load([depth, col]), up)
    gate = tl.where(tl.abs(gate) < 1e-15, 1e-15, gate)  # so that act / gate is never 0 / 0
    gates.store([row, col], gate.to(gates.dtype))
    acts.store([row, col], (gate * _fast_sigmoid(gate) * up).to(acts.dtype))


def swiglu(x: Array, w_gate_up: Array, w_down: Array) -> tuple[Array, tuple[Array, Array]]:
    """w_gate_up is Wgate and Wup side by side. Returns y, and what the backward wants."""
    _check_types(w_gate_up)
    w_gate, w_up = np.split(w_gate_up, 2, axis=1)
    N, D, F = _sizes("ND DF DF FD", x, w_gate, w_up, w_down)
    if not _on_gpu(x):
        return swiglu_numpy(x, w_gate_up, w_down)
    gate = _empty((N, F), x.dtype)
    act = _empty((N, F), x.dtype)
    rows, cols, step, options = _tile("swiglu", large=D >= 1024)
    launch(
        _swiglu_kernel, [_cdiv(N, rows), _cdiv(F, cols)],
        _tiled(x, rows, step), _tiled(w_gate, step, cols), _tiled(w_up, step, cols),
        _tiled(gate, rows, cols), _tiled(act, rows, cols), D, _patch(D), **options,
    )  # fmt: skip
    return matmul(act, w_down), (gate, act)


@_jit
def _product(a: _Tiled, b: _Tiled, row: int, col: int, D: int) -> _Tile:
    """The tile of a @ b.T whose corner is (row, col)."""
    total = tl.full((a.block_shape[0], b.block_shape[0]), 0, tl.float32)
    for depth in range(0, D, a.block_shape[1]):
        total = tl.dot(a.load([row, depth]), b.load([col, depth]).T, total)
    return total


# Likewise dact = dy @ w_down.T never reaches memory.
@_jit
def _swiglu_backward_kernel(
    dy: _Tiled, w_down: _Tiled, gates: _Pointer, acts: _Pointer, dgate_up: _Pointer,
    N: int, D: int, F: tl.constexpr, PATCH: tl.constexpr,
) -> None:  # fmt: skip
    top, left = _own_corner(dy.block_shape[0], w_down.block_shape[0], PATCH)
    dact = _product(dy, w_down, top, left, D).to(dy.dtype)

    # Two programs fit on one of the chip's processors only while each needs few registers. So the
    # tile is finished one half at a time, and only its start gets an offset of 64 bits.
    halves = tl.split(dact.reshape(dact.shape[0], 2, dact.shape[1] // 2).permute(0, 2, 1))
    for half in tl.static_range(2):
        dact = halves[half]
        start = top.to(tl.int64) * F
        row = tl.arange(0, dact.shape[0])[:, None]
        col = left + half * dact.shape[1] + tl.arange(0, dact.shape[1])[None, :]
        inside = (row < N - top) & (col < F)
        gate = _load(gates + start + (row * F + col), inside)
        act = _load(acts + start + (row * F + col), inside)

        sigmoid = _fast_sigmoid(gate)
        inv_size = tl.rsqrt(gate * gate)
        inv_gate = gate * inv_size * inv_size  # with no division
        dgate = dgate_up + 2 * start + (row * 2 * F + col)
        dup = dgate + F
        tl.store(dup, dact * gate * sigmoid, inside)
        tl.store(dgate, dact * act * (inv_gate + 1 - sigmoid), inside)


def swiglu_backward(
    dy: Array,
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    saved: tuple[Array, Array],
    add_to: tuple[Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Returns the gradients of x, w_gate_up and w_down. The last two are summed into the two
    arrays of `add_to`, if it is given, as in `matmul_backward`."""
    N, D, F = _sizes("ND ND FD NF NF", dy, x, w_down, *saved)
    gate_up_sum, down_sum = add_to or (None, None)
    _sizes("DW DW FD FD", w_gate_up, gate_up_sum, w_down, down_sum)
    if not _on_gpu(x):
        dx, dw_gate_up, dw_down = swiglu_backward_numpy(dy, x, w_gate_up, w_down, saved)
        return dx, _added(dw_gate_up, gate_up_sum), _added(dw_down, down_sum)
    gate, act = saved
    dgate_up = _empty((N, 2 * F), x.dtype)
    rows, cols, step, options = _tile("swiglu_backward")
    launch(
        _swiglu_backward_kernel, [_cdiv(N, rows), _cdiv(F, cols)],
        _tiled(dy, rows, step), _tiled(w_down, cols, step), gate, act, dgate_up,
        N, D, F, _patch(D), **options,
    )  # fmt: skip
    dx, dw_gate_up = matmul_backward(dgate_up, x, w_gate_up, gate_up_sum)
    return dx, dw_gate_up, matmul(act.T, dy, wide=True, add_to=down_sum)


# ---- QK-norm and RoPE: q, k = rotate(q / rms(q) * gain), rotate(k / rms(k) * gain) ---------------
#
# RoPE (Su et al., 2021) rotates elements i and i + E/2 of a head, as a point in a plane, by an
# angle proportional to the token's position. Each plane has its own rate. A dot product sees only
# the angle between two vectors, so q at position m and k at n give a score that depends on m - n.
# qkv is (B, L, H + 2G, E): the heads of q, k and v side by side. gains is (2, E), for q and for k.
# With None for the gains, there is no norm either.


def rope_table(positions: Array, head_dim: int, theta: float = 50_000.0) -> Array:
    """The cosines, then the sines, of each position's E/2 angles: (L, E)."""
    planes = array_module(positions).arange(0, head_dim, 2)
    angles = positions[:, None] * theta ** (-planes / head_dim)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def _rope_numpy(x: Array, rope: Array) -> Array:
    """x is (B, L, heads, E), and `rope` is the table. A head's halves a and b become
    a * cos - b * sin, and b * cos + a * sin."""
    cos, sin = np.split(rope[:, None].repeat(x.shape[2], axis=1), 2, axis=-1)
    partners = np.roll(x, x.shape[-1] // 2, axis=-1)  # b, then a
    return x * np.concatenate([cos, cos], axis=-1) + partners * np.concatenate([-sin, sin], axis=-1)


def _rope_backward_numpy(dy: Array, rope: Array) -> Array:
    """The transpose of a rotation is the rotation back: the same cosines, and minus the sines."""
    cos, sin = np.split(rope, 2, axis=-1)
    return _rope_numpy(dy, np.concatenate([cos, -sin], axis=-1))


def split_heads(qkv: Array, heads: int) -> list[Array]:
    """Views of q, k and v."""
    _check_types(qkv)
    kv_heads = (qkv.shape[2] - heads) // 2
    return [qkv[:, :, :heads], qkv[:, :, heads : heads + kv_heads], qkv[:, :, heads + kv_heads :]]


def qk_norm_rope_numpy(
    qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS
) -> tuple[Array, Array, Array]:
    q, k, v = split_heads(qkv, heads)
    if gains is not None:
        q = q / _rms(q, eps) * gains[0]
        k = k / _rms(k, eps) * gains[1]
    return _rope_numpy(q, rope), _rope_numpy(k, rope), v


def qk_norm_rope_backward_numpy(
    dqkv: Array, qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS
) -> tuple[Array, Array]:
    """Back through the rotation, the gain and the norm. v went through untouched."""
    q, k, _ = split_heads(qkv, heads)
    dq, dk, dv = split_heads(dqkv, heads)
    dq = _rope_backward_numpy(dq, rope)
    dk = _rope_backward_numpy(dk, rope)
    dgains = None
    if gains is not None:
        q_rms = _rms(q, eps)
        k_rms = _rms(k, eps)
        dgains = np.stack([_flat(dq * q / q_rms).sum(0), _flat(dk * k / k_rms).sum(0)])
        dq = _rmsnorm_backward_numpy(dq * gains[0], q, q_rms)
        dk = _rmsnorm_backward_numpy(dk * gains[1], k, k_rms)
    return np.concatenate([dq, dk, dv], axis=2), dgains


@_jit
def _angles(rope: _Tile, inside: _Tile, E: tl.constexpr) -> tuple[_Tile, _Tile]:
    """From the addresses of some rows of the table to the twin's two factors, (ROWS, E) each."""
    cos_sin = _load(rope + tl.arange(0, E)[None, :], inside)
    sin_cos = _partners(cos_sin)
    is_a = tl.arange(0, E)[None, :] < E // 2
    return tl.where(is_a, cos_sin, sin_cos), tl.where(is_a, -sin_cos, cos_sin)


@_jit
def _partners(x: _Tile) -> _Tile:
    """The twin's `np.roll`: it swaps the halves of each row."""
    return tl.flip(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1).reshape(x.shape)


# The twin makes a dozen passes, and the kernel one read and one write. A program takes ROWS tokens
# through all query heads, or all key heads, so it loads their angles once.
@_jit
def _qk_norm_rope_kernel(
    qkv: _Pointer, gains: _Pointer, rope: _Pointer, qk: _Pointer, N: int, L: int,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = _own_rows(ROWS)
    side = tl.program_id(1)  # 0 takes the heads 0..H, the queries. 1 takes H..H + G, the keys
    col = tl.arange(0, E)[None, :]
    cos, sin = _angles(rope + row % L * E, row < N, E)
    if gains is not None:  # which is settled when the kernel is compiled
        gain = _load(gains + side * E + col, row < N)

    for head in tl.range(side * H, H + side * G, num_stages=3):
        x = _load(qkv + (row * (H + 2 * G) + head) * E + col, row < N)
        if gains is not None:
            x *= _inv_rms(x, E, EPS) * gain
        y = x * cos + _partners(x) * sin
        tl.store(qk + (row * (H + G) + head) * E + col, y, row < N)


def _head_size(size: int) -> int:
    if size not in (16, 32, 64, 128):
        raise ValueError(f"the kernels take heads of size 16, 32, 64 or 128, not {size}")
    return size


def qk_norm_rope(
    qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS
) -> tuple[Array, Array, Array]:
    """Returns q (B, L, H, E), and k and v (B, L, G, E)."""
    q, k, v = split_heads(qkv, heads)
    B, L, H, E, G = _sizes("BLHE BLGE BLGE LE 2E", q, k, v, rope, gains)
    if not _on_gpu(qkv):
        return qk_norm_rope_numpy(qkv, gains, rope, heads, eps)
    qk = _empty((B, L, H + G, E), qkv.dtype)
    N = B * L
    rows = 2048 // _head_size(E)
    launch(
        _qk_norm_rope_kernel, [_cdiv(N, rows), 2],
        qkv, gains, rope, qk, N, L, H, G, E, eps, rows,
    )  # fmt: skip
    return qk[:, :, :H], qk[:, :, H:], v


# The same walk. It recomputes the norms, which is cheaper than to have stored them.
@_jit
def _qk_norm_rope_backward_kernel(
    dqkv: _Pointer, qkv: _Pointer, gains: _Pointer, rope: _Pointer, parts: _Pointer, N: int, L: int,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = _own_rows(ROWS)
    side = tl.program_id(1)
    col = tl.arange(0, E)[None, :]
    cos, sin = _angles(rope + row % L * E, row < N, E)
    if gains is not None:
        gain = _load(gains + side * E + col, row < N)

    dgain = tl.zeros((ROWS, E), tl.float32)
    for head in tl.range(side * H, H + side * G, num_stages=3):
        at = (row * (H + 2 * G) + head) * E + col
        dy = _load(dqkv + at, row < N)
        dx = dy * cos - _partners(dy) * sin
        if gains is not None:
            x = _load(qkv + at, row < N)
            inv_rms = _inv_rms(x, E, EPS)
            unit = x * inv_rms
            dgain += dx * unit
            dx = _back_through_rms(dx * gain, unit, inv_rms, E)
        tl.store(dqkv + at, dx, row < N)
    tl.store(parts + (tl.program_id(0) * 2 + side) * E + col, tl.sum(dgain, 0, keep_dims=True))


def qk_norm_rope_backward(
    dqkv: Array, qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS
) -> tuple[Array, Array]:
    """Returns the gradients of qkv and gains. On a GPU the first overwrites dqkv."""
    B, L, all_heads, E = _sizes("BLAE BLAE LE 2E", dqkv, qkv, rope, gains)
    if not _on_gpu(qkv):
        return qk_norm_rope_backward_numpy(dqkv, qkv, gains, rope, heads, eps)
    N = B * L
    G = (all_heads - heads) // 2
    rows = 2048 // _head_size(E)
    parts = _empty((_cdiv(N, rows), 2, E), np.float32)
    launch(
        _qk_norm_rope_backward_kernel, [len(parts), 2],
        dqkv, qkv, gains, rope, parts, N, L, heads, G, E, eps, rows,
    )  # fmt: skip
    return dqkv, None if gains is None else _sum_parts(parts)


# ---- Attention: out = softmax(q @ k.T / sqrt(E)) @ v ---------------------------------------------
#
# Each token's query is scored against every token's key. softmax(s) = exp(s) / sum(exp(s)) makes
# probabilities p of the scores, and the output is the mean of the values under p. A head is one of
# H copies of all this (Vaswani et al., 2017). q is (B, L, H, E), k and v are (B, L, G, E), and
# query head h reads key/value head h // (H / G): grouped-query attention (Ainslie et al., 2023).


def softmax(x: Array) -> Array:
    exp = np.exp(x - x.max(-1, keepdims=True))  # a shift changes nothing, and keeps exp in range
    return exp / exp.sum(-1, keepdims=True)


def _by_head(heads: int, *arrays: Array) -> list[Array]:
    """From (B, L, H or G, E) to (B, H, L, E)."""
    repeated = [x if x.shape[2] == heads else x.repeat(heads // x.shape[2], axis=2) for x in arrays]
    return [x.swapaxes(1, 2) for x in repeated]


def attention_numpy(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """Returns out (B, L, H, E), and p (B, H, L, L) for the backward."""
    q, k, v = _by_head(q.shape[2], q, k, v)
    p = softmax(q @ k.mT / math.sqrt(q.shape[-1]))
    return (p @ v).swapaxes(1, 2), p


def attention_backward_numpy(
    dout: Array, q: Array, k: Array, v: Array, out: Array, p: Array
) -> list[Array]:
    """out = p @ v gives dv = p.T @ dout and dp = dout @ v.T. Raising score i takes probability
    from the whole row: p[j] moves by p[j] * ((i == j) - p[i]). So dscores = p * (dp - sum(p * dp)),
    and that sum, delta, is also dout . out. Last, dq = dscores @ k and dk = dscores.T @ q."""
    B, keys, G, E = k.shape
    dout, q, k, v, out = _by_head(q.shape[2], dout, q, k, v, out)
    delta = (dout * out).sum(-1, keepdims=True)
    dscores = p * (dout @ v.mT - delta) / math.sqrt(E)
    dq = dscores @ k
    dk = (dscores.mT @ q).reshape(B, G, -1, keys, E).sum(2)  # over the heads that shared it
    dv = (p.mT @ dout).reshape(B, G, -1, keys, E).sum(2)
    return [grad.swapaxes(1, 2) for grad in (dq, dk, dv)]


# FlashAttention (Dao et al., 2022). For each head the twin writes L x L scores, reads them, writes
# p, and reads that: 4 L^2 numbers, beside the 4 L E of q, k, v and out. At L = 2048 and E = 64 that
# is 32 MiB in bfloat16, against 1 MiB. The kernel saves the 32: no score ever leaves the chip.
#
#                   keys and values, a tile at a time ->
#                  +-----+-----+-----+
#        queries   |  1  |  2  |  3  |   one program: its q stays in the chip, and k and v pass by
#                  +-----+-----+-----+
#                  |     |     |     |   another program
#                  +-----+-----+-----+
#
# But a softmax seems to need a query's whole row of scores s before it can give any p. The way out
# is the *online softmax* (Milakov and Gimelshein, 2018). For any number m,
#
#     out = mixed / total        mixed = sum_j exp(s_j - m) v_j        total = sum_j exp(s_j - m)
#
# since exp(-m) cancels. These are plain sums, which can grow a tile at a time. m is only there to
# keep exp in range, so let it be the *peak*, the largest score so far. When a new tile raises it to
# m', every term so far should have been exp(s_j - m') = exp(s_j - m) * exp(m - m'). That factor is
# the same for all of them, so one multiplication mends a sum:
#
#     m'     = max(m, the tile's largest s)
#     total' = total * exp(m - m') + sum over the tile of exp(s_j - m')
#     mixed' = mixed * exp(m - m') + sum over the tile of exp(s_j - m') v_j
@_jit
def _textbook_attention_kernel(
    qs: _Pointer, ks: _Pointer, vs: _Pointer, outs: _Pointer,
    L: int, H: int, E: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0) * T + tl.arange(0, T)[:, None]  # (T, 1)
    head = tl.program_id(1)
    seq = tl.program_id(2).to(tl.int64)
    token_0 = (seq * L * H + head) * E + tl.arange(0, E)[None, :]  # (1, E): this head's elements
    stride = H * E  # from one token to the next
    q = tl.load(qs + token_0 + query * stride, mask=query < L, other=0.0)  # (T, E)

    peak = tl.full((T, 1), -float("inf"), tl.float32)
    total = tl.zeros((T, 1), tl.float32)
    mixed = tl.zeros((T, E), tl.float32)
    for first in range(0, L, T):
        key = first + tl.arange(0, T)[:, None]
        k = tl.load(ks + token_0 + key * stride, mask=key < L, other=0.0)  # (T, E)
        v = tl.load(vs + token_0 + key * stride, mask=key < L, other=0.0)
        scores = tl.dot(q, k.T) * E**-0.5  # (T queries, T keys)
        scores = tl.where(key.T < L, scores, -float("inf"))  # keys past the end get no weight

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shrink = tl.exp(peak - new_peak)
        exps = tl.exp(scores - new_peak)
        total = total * shrink + tl.sum(exps, 1, keep_dims=True)
        mixed = mixed * shrink + tl.dot(exps.to(v.dtype), v)
        peak = new_peak
    tl.store(outs + token_0 + query * stride, mixed / total, mask=query < L)


def textbook_attention(q: Array, k: Array, v: Array) -> Array:
    """All are (B, L, H, E). It is there to be read and timed: the model uses `attention`."""
    B, L, H, E = _sizes("BLHE BLHE BLHE", q, k, v)
    if not _on_gpu(q):
        return attention_numpy(q, k, v)[0]
    out = _empty_like(q)
    grid = [_cdiv(L, 64), H, B]
    launch(_textbook_attention_kernel, grid, q, k, v, out, L, H, _head_size(E), T=64)
    return out


# ---- Attention, tuned ----------------------------------------------------------------------------
#
# The kernel is the textbook one with four changes. Beside each is the time that is left, for 64
# rows of `base` on an H100 (python dev/kernel_steps.py).
#
#     100%    `textbook_attention`
#      88     Scores are in powers of two. The chip has exp2, and log2(e) joins 1 / sqrt(E).
#      82     Keys are tested against the end only if the last tile is not full.
#      80     Tensor descriptors, as in SwiGLU.
#      68     No peak. Any m will do, and with normalised heads m = 0 nearly always stays in range.
#             A program walks again, with the peak, only if a total is too large or too small to
#             trust. It also takes 128 queries, which would gain nothing with the peak.
#
# Other tiles are no faster, on Triton 3.6 or 3.8. Nor is Triton's `warp_specialize`, which gives
# loading and arithmetic warps of their own: where it compiles, it is a fifth slower or more.
#
# For the backward it also keeps lse = m + log(total), the log-sum-exp of each query's scores. From
# that one number, any p is exp(score - lse).
#
# `attention` also has three options, which plain MDLM leaves at None. A kernel is compiled without
# the lines for an option that is None, so a first reading can skip them too.
#
#     owners    ascending numbers: q[s] reads k[owners[s]], so short queries can share long keys
#     lengths   how many keys of each sequence are real
#     mask      which keys each query sees. `make_mask`, below the core, makes one. Its own
#               kernels call these with a `walk`: the tiles to visit, and the scores to hide

_Mask: TypeAlias = Any


def _logsumexp(x: Array) -> Array:
    peak = x.max(-1)
    return peak + np.log(_exp_minus(x, peak).sum(-1).clip(1))  # clipped for a row of -inf


def _exp_minus(x: Array, base: Array) -> Array:
    """exp(x - base) for each row's base. A row that is all minus infinity gives zeros."""
    return np.exp(x - np.maximum(base, np.finfo(x.dtype).min)[..., None])


def _scores_numpy(q: Array, k: Array, mask: _Mask) -> Array:
    """(B, H, queries, keys), with minus infinity where the mask hides a key."""
    q, k = _by_head(q.shape[2], q, k)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores if mask is None else np.where(mask.seen(), scores, -np.inf)


def _of_owners(x: Array, owners: Array | None) -> Array:
    return x if owners is None else x[owners]


def _tuned_attention_numpy(
    q: Array, k: Array, v: Array, owners: Array | None, mask: _Mask, lengths: Array | None
) -> tuple[Array, Array]:
    """`attention_numpy` with the options. It returns lse in the place of p."""
    scores = _scores_numpy(q, _of_owners(k, owners), mask)
    if lengths is not None:
        is_real = np.arange(k.shape[1]) < _of_owners(lengths, owners).reshape(-1, 1, 1, 1)
        scores = np.where(is_real, scores, -np.inf)
    lse = _logsumexp(scores)
    p = _exp_minus(scores, lse)
    (v,) = _by_head(q.shape[2], _of_owners(v, owners))
    return (p @ v).swapaxes(1, 2), lse


def _tuned_attention_backward_numpy(
    dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array,
    owners: Array | None, mask: _Mask,
) -> list[Array]:  # fmt: skip
    """Makes p again from lse, for the plain backward."""
    keys = _of_owners(k, owners)
    p = _exp_minus(_scores_numpy(q, keys, mask), lse)
    dq, dk, dv = attention_backward_numpy(dout, q, keys, _of_owners(v, owners), out, p)
    if owners is not None:  # an owner collects from all the sequences that read it
        dk = np.stack([dk[owners == owner].sum(0) for owner in range(len(k))])
        dv = np.stack([dv[owners == owner].sum(0) for owner in range(len(k))])
    return [dq, dk, dv]


@_jit
def _get(x: _Tiled, seq: int, head: int, token: int) -> _Tile:
    """The tile of one head that starts at this token: (tokens, E)."""
    return x.load([seq, head, token, 0]).reshape(x.block_shape[2], x.block_shape[3])


@_jit
def _put(x: _Tiled, seq: int, head: int, token: int, tile: _Tile) -> None:
    x.store([seq, head, token, 0], tile.to(x.dtype).reshape(x.block_shape))


@_jit
def _scores(q: _Tile, k: _Tile, key: int, keys: int, RAGGED: tl.constexpr) -> _Tile:
    """q @ k.T for the tile of keys that starts at `key`. If RAGGED, a tile may not be full."""
    scores = tl.dot(q, k.T)
    if RAGGED:
        scores = tl.where(key + tl.arange(0, k.shape[0])[None, :] < keys, scores, -float("inf"))
    return scores


@_jit
def _walk_keys(
    q: _Tile, ks: _Tiled, vs: _Tiled, seq: int, group: int, keys: int, walk: _Walk,
    SCALE: tl.constexpr, RAGGED: tl.constexpr, TRACK_PEAK: tl.constexpr,
) -> tuple[_Tile, _Tile]:  # fmt: skip
    """Returns the output and lse of a tile of queries. Scores and lse are in powers of two."""
    peak = tl.full((q.shape[0],), -1e30 if TRACK_PEAK else 0.0, tl.float32)
    total = tl.zeros((q.shape[0],), tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for step in range(tl.cdiv(keys, ks.block_shape[2]) if walk is None else walk.steps):
        key = step * ks.block_shape[2] if walk is None else walk.corner(walk, step)
        scores = _scores(q, _get(ks, seq, group, key), key, keys, RAGGED)
        scores = scores if walk is None else walk.hide(walk, step, scores)
        scores *= SCALE
        if TRACK_PEAK:
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shrink = tl.exp2(peak - new_peak)
            mixed *= shrink[:, None]
            total *= shrink
            peak = new_peak
            scores -= peak[:, None]
        exps = tl.exp2(scores)
        total += tl.sum(exps, 1)
        mixed = tl.dot(exps.to(q.dtype), _get(vs, seq, group, key), mixed)
    divisor = tl.where(total == 0, 1.0, total)  # a query that sees no key gets 0
    return mixed / divisor[:, None], peak + tl.log2(total)


@_jit
def _attention_kernel(
    qs: _Tiled, outs: _Tiled, ks: _Tiled, vs: _Tiled, lses: _Pointer,
    owners: _Pointer, lengths: _Pointer, L: int, keys: int,
    SHARING: tl.constexpr, SCALE: tl.constexpr, RAGGED: tl.constexpr, walk: _Walk = None,
    SAFE: tl.constexpr = _SAFE, LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    query = tl.program_id(0) * qs.block_shape[2]
    head = tl.program_id(1)
    seq = tl.program_id(2)
    q = _get(qs, seq, head, query)
    group = head // SHARING  # the head of k and v
    owner = seq if owners is None else tl.load(owners + seq)  # and their sequence
    if lengths is not None:
        keys = tl.minimum(tl.load(lengths + owner), keys)

    out, lse = _walk_keys(q, ks, vs, owner, group, keys, walk, SCALE * LOG2_E, RAGGED, False)
    if tl.max(tl.abs(lse)) > SAFE * LOG2_E:  # then once more, with the peak
        out, lse = _walk_keys(q, ks, vs, owner, group, keys, walk, SCALE * LOG2_E, RAGGED, True)
    _put(outs, seq, head, query, out)
    row = query + tl.arange(0, qs.block_shape[2])
    tl.store(lses + (seq.to(tl.int64) * tl.num_programs(1) + head) * L + row, lse / LOG2_E, row < L)


def _by_tokens(tokens: int, *arrays: Array) -> list[_Descriptor]:
    """Each (B, L, heads, E) array, cut into tiles of `tokens` tokens of one head."""
    return [_tiled(x.swapaxes(1, 2), tokens, _head_size(x.shape[3])) for x in arrays]


def _check_sharing(q: Array, k: Array, owners: Array | None, mask: _Mask) -> None:
    sequences = len(k) if owners is None else len(owners)
    if q.shape[2] % k.shape[2] or sequences != len(q):
        raise ValueError(f"queries {q.shape} cannot share keys {k.shape}")
    if mask and (mask.shape != (q.shape[1], k.shape[1]) or owners is not None):
        raise ValueError(f"a mask of {mask.shape} does not fit {q.shape} and {k.shape}")


def attention(
    q: Array,
    k: Array,
    v: Array,
    owners: Array | None = None,
    mask: _Mask = None,
    lengths: Array | None = None,
) -> tuple[Array, Array]:
    """Returns out (B, L, H, E) and lse (B, H, L). There may be more or fewer keys than queries.

    `lengths`, int32, says how many keys of each sequence of k are real. The rest are padding, which
    must be finite, and which no query sees. It has no backward. A query that sees no key gets 0.
    """
    B, L, H, E, _, keys, G = _sizes("BLHE OKGE OKGE O", q, k, v, lengths)
    _check_sharing(q, k, owners, mask)
    if not _on_gpu(q):
        return _tuned_attention_numpy(q, k, v, owners, mask, lengths)
    out = _empty_like(q)
    lse = _empty((B, H, L), np.float32)
    rows, _, step, options = _tile("masked" if mask else "attention", large=E > 64)
    start = mask.launch if mask else launch
    start(
        _attention_kernel, [_cdiv(L, rows), H, B],
        *_by_tokens(rows, q, out), *_by_tokens(step, k, v), lse, owners, lengths, L, keys,
        SHARING=H // G, SCALE=E**-0.5, RAGGED=keys % step > 0 or lengths is not None, **options,
    )  # fmt: skip
    return out, lse


# The backward needs p, which was never stored. But a tile of it costs one product, and the twin's
# other lines then hold tile by tile. For a tile of queries i and a tile of keys j:
#
#     p_ij       = exp(q_i @ k_j.T / sqrt(E) - lse_i)
#     dscores_ij = p_ij * (dout_i @ v_j.T - delta_i)            delta_i = sum(dout_i * out_i)
#
#     dq_i = sum_j dscores_ij   @ k_j / sqrt(E)                 along a row of tiles
#     dk_j = sum_i dscores_ij.T @ q_i / sqrt(E)                 down a column
#     dv_j = sum_i p_ij.T @ dout_i                              down a column
#
# delta is the one sum over a whole row, and it needs no walk, since `out` has done it. One kernel
# could make all three, in five products, but its programs would have to add to each other's dq, in
# no fixed order. So there are two kernels, and seven products. One holds a tile of queries and
# walks along the row. The other holds a tile of keys and walks down the column. The first leaves
# the second each query's lse, in powers of two, and its delta in `notes`, (B, H, 2, L).
@_jit
def _attention_dq_kernel(
    qs: _Tiled, outs: _Tiled, douts: _Tiled, dqs: _Tiled, ks: _Tiled, vs: _Tiled, notes: _Tiled,
    lses: _Pointer, owners: _Pointer, L: int, keys: int,
    SHARING: tl.constexpr, SCALE: tl.constexpr, RAGGED: tl.constexpr, walk: _Walk = None,
    LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    query = tl.program_id(0) * qs.block_shape[2]
    head = tl.program_id(1)
    seq = tl.program_id(2)
    q = _get(qs, seq, head, query)
    dout = _get(douts, seq, head, query)

    row = query + tl.arange(0, qs.block_shape[2])
    lse = _load(lses + (seq.to(tl.int64) * tl.num_programs(1) + head) * L + row, row < L) * LOG2_E
    lse = tl.where(lse == -float("inf"), 0.0, lse)  # a query that sees no key
    delta = tl.sum(dout.to(tl.float32) * _get(outs, seq, head, query).to(tl.float32), 1)
    notes.store([seq, head, 0, query], lse.reshape(notes.block_shape))
    notes.store([seq, head, 1, query], delta.reshape(notes.block_shape))

    dq = tl.zeros(q.shape, tl.float32)
    owner = seq if owners is None else tl.load(owners + seq)
    group = head // SHARING
    for step in range(tl.cdiv(keys, ks.block_shape[2]) if walk is None else walk.steps):
        key = step * ks.block_shape[2] if walk is None else walk.corner(walk, step)
        k = _get(ks, owner, group, key)
        v = _get(vs, owner, group, key)
        scores = _scores(q, k, key, keys, RAGGED)
        scores = scores if walk is None else walk.hide(walk, step, scores)
        p = tl.exp2(scores * (SCALE * LOG2_E) - lse[:, None])
        dscores = p * (tl.dot(dout, v.T) - delta[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq)
    _put(dqs, seq, head, query, dq * SCALE)


# Here p and dscores are made transposed, (keys, queries), which is how the products want them.
@_jit
def _attention_dkv_kernel(
    ks: _Tiled, vs: _Tiled, dks: _Tiled, dvs: _Tiled, qs: _Tiled, douts: _Tiled, notes: _Tiled,
    runs: _Pointer, L: int, SHARING: tl.constexpr, SCALE: tl.constexpr, walk: _Walk = None,
    LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    key = tl.program_id(0) * ks.block_shape[2]
    group = tl.program_id(1)
    owner = tl.program_id(2)
    k = _get(ks, owner, group, key)
    v = _get(vs, owner, group, key)
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(k.shape, tl.float32)

    # These keys were read by SHARING heads, of the sequences of queries first..stop.
    first = owner if runs is None else tl.load(runs + owner).to(tl.int32)
    stop = owner + 1 if runs is None else tl.load(runs + owner + 1).to(tl.int32)
    steps = (stop - first) * tl.cdiv(L, qs.block_shape[2]) if walk is None else walk.steps
    for head in range(group * SHARING, (group + 1) * SHARING):
        seq = first
        query = 0
        for step in range(steps):
            query = query if walk is None else walk.corner(walk, step)
            q = _get(qs, seq, head, query)
            dout = _get(douts, seq, head, query)  # zero past the end, so such queries add nothing
            scores = tl.dot(k, q.T)
            scores = scores if walk is None else walk.hide(walk, step, scores, TRANSPOSED=True)
            scores *= SCALE * LOG2_E
            lse = notes.load([seq, head, 0, query]).reshape(1, q.shape[0])
            p = tl.exp2(scores - lse)
            dp = tl.dot(v, dout.T)
            delta = notes.load([seq, head, 1, query]).reshape(1, q.shape[0])  # late, for registers
            dscores = p * (dp - delta)
            dv = tl.dot(p.to(k.dtype), dout, dv)
            dk = tl.dot(dscores.to(k.dtype), q, dk)
            if walk is None:  # on to the next tile, or to the next sequence
                has_more = query + q.shape[0] < L
                seq = tl.where(has_more, seq, seq + 1)
                query = tl.where(has_more, query + q.shape[0], 0)
    _put(dks, owner, group, key, dk * SCALE)
    _put(dvs, owner, group, key, dv)


def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    owners: Array | None = None,
    mask: _Mask = None,
    into: tuple[Array, ...] | None = None,
) -> tuple[Array, ...]:
    """Returns dq, dk and dv. `into` names three arrays to take them, such as views of one."""
    B, L, H, E, _, keys, G = _sizes("BLHE BLHE BLHE OKGE OKGE BHL", dout, q, out, k, v, lse)
    _check_sharing(q, k, owners, mask)
    empty = _empty if _on_gpu(q) else np.empty
    dq, dk, dv = into or [empty(x.shape, x.dtype) for x in (q, k, v)]
    _sizes("BLHE BLHE OKGE OKGE OKGE", q, dq, k, dk, dv)
    if not _on_gpu(q):
        grads = _tuned_attention_backward_numpy(dout, q, k, v, out, lse, owners, mask)
        dq[...], dk[...], dv[...] = grads
        return dq, dk, dv

    start = mask.launch if mask else launch
    notes = _empty((B, H, 2, _cdiv(L, 32) * 32), np.float32)
    rows, _, step, options = _tile("masked" if mask else "attention_dq", large=E > 64)
    start(
        _attention_dq_kernel, [_cdiv(L, rows), H, B],
        *_by_tokens(rows, q, out, dout, dq), *_by_tokens(step, k, v), _descriptor(notes, 1, rows),
        lse, owners, L, keys,
        SHARING=H // G, SCALE=E**-0.5, RAGGED=keys % step > 0, **options,
    )  # fmt: skip
    rows, _, step, options = _tile("masked" if mask else "attention_dkv", large=E > 64)
    runs = None if owners is None else _runs(owners, len(k))
    start(
        _attention_dkv_kernel, [_cdiv(keys, rows), G, len(k)],
        *_by_tokens(rows, k, v, dk, dv), *_by_tokens(step, q, dout), _descriptor(notes, 1, step),
        runs, L, SHARING=H // G, SCALE=E**-0.5, **options,
    )  # fmt: skip
    return dq, dk, dv


# ---- Cross-entropy: loss[n] = -log softmax(logits[n])[targets[n]] --------------------------------


def _cross_entropy_numpy(logits: Array, targets: Array) -> Array:
    known = (targets >= 0) & (targets < logits.shape[1])  # any other target's loss is NaN
    own = np.take_along_axis(logits, (targets * known)[:, None], axis=1)[:, 0]
    return _logsumexp(logits) - np.where(known, own, np.nan)  # (N,)


def _cross_entropy_backward_numpy(dloss: Array, logits: Array, targets: Array) -> Array:
    """The gradient of logsumexp is the softmax, and the target's own logit adds -1."""
    one_hot = targets[:, None] == array_module(logits).arange(logits.shape[1])
    return (softmax(logits) - one_hot) * dloss[:, None]


def _softmax_error_numpy(logits: Array, targets: Array) -> tuple[Array, Array]:
    ones = np.ones(len(logits), logits.dtype)
    error = _cross_entropy_backward_numpy(ones, logits, targets)
    return _cross_entropy_numpy(logits, targets), error


# ---- The head: loss[n] = cross_entropy(x[n] @ table.T, targets[n]), or any other loss ------------


def head_numpy(x: Array, table: Array, targets: Array) -> Array:
    """From x (N, D), the table (V, D) and targets (N,) to the losses (N,)."""
    return _cross_entropy_numpy(x @ table.T, targets)


def head_backward_numpy(dloss: Array, x: Array, table: Array, targets: Array) -> tuple[Array, ...]:
    """Returns the gradients of x and of the table."""
    dlogits = _cross_entropy_backward_numpy(dloss, x @ table.T, targets)
    return dlogits @ table, dlogits.T @ x


# The logits would be the largest array of a step: 65,536 x 49,152 in `base`, 6 GiB in bfloat16. Two
# ideas tame them.
#
# First, *chunks*. The loss comes last, so dloss, each row's weight, is known beforehand, and the
# backward can follow the forward at once. A chunk of rows is done with before the next is begun:
#
#     losses, error = loss(x @ table.T, targets)        error is d losses / d logits
#     dx      = dloss[:, None] * (error @ table)
#     dtable += error.T @ (dloss[:, None] * x)
#
# Second, *no softmax pass*, which would read and write all the logits again. With total, the sum of
# a row's exp(logits), the cross-entropy's error is
#
#     softmax(logits) - onehot = (exp(logits) - total * onehot) / total
#
# So the product's kernel stores exp(logits), and sums each tile on the way out. A second kernel
# adds up those sums, and subtracts total from the one element of each row that is its target. The
# division is one number a row, like dloss, so it joins dloss on the small arrays x and dx.
#
# A tile whose exp would leave the safe range subtracts its peak first. Only the rows where that
# happened are passed over a second time, to bring all their tiles to one peak.

# Any other `loss` is a function from logits (N, V) and targets (N,) to the losses and the error.
Loss: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]


@_jit
def _logits(x: _Tiled, table: _Tiled, top: int, left: int, V: int, D: int) -> _Tile:
    """A tile of x @ table.T, with minus infinity past the vocabulary's end."""
    logits = _product(x, table, top, left, D)
    if left + table.block_shape[0] > V:
        col = left + tl.arange(0, table.block_shape[0])[None, :]
        logits = tl.where(col < V, logits, -float("inf"))
    return logits


@_jit
def _exp_logits_kernel(
    x: _Tiled, table: _Tiled, exps: _Tiled, peaks: _Pointer, totals: _Pointer,
    N: int, V: int, D: int, PATCH: tl.constexpr,
    SAFE: tl.constexpr = _SAFE, LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    top, left = _own_corner(exps.block_shape[0], exps.block_shape[1], PATCH)
    tile = left // exps.block_shape[1]
    logits = _logits(x, table, top, left, V, D)

    peak = tl.max(logits, 1)
    peak = tl.where(tl.abs(peak) < SAFE, 0.0, peak)
    exp = tl.exp2(logits * LOG2_E - (peak * LOG2_E)[:, None])
    exps.store([top, left], exp.to(exps.dtype))
    row = top + tl.arange(0, exps.block_shape[0])
    tl.store(peaks + tile * N + row, peak, row < N)  # (tiles, N)
    tl.store(totals + tile * N + row, tl.sum(exp, 1), row < N)


@_jit
def _softmax_error_kernel(
    x: _Pointer, table: _Pointer, targets: _Pointer, all_exps: _Pointer, peaks: _Pointer,
    totals: _Pointer, losses: _Pointer, inv_totals: _Pointer, N: int, V: int, tiles: int,
    D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = _own_rows(ROWS)
    col = tl.arange(0, COLS)[None, :]  # through x's D columns, and then through the tiles
    exps = all_exps + row * tl.cdiv(V, 64) * 64

    # The target's logit is made anew, in float32: the stored exp has only 8 bits.
    target = tl.load(targets + row, row < N, other=0).to(tl.int64)
    known = (row < N) & (target >= 0) & (target < V)
    own = _load(table + target * D + col, known & (col < D))
    logit = tl.sum(_load(x + row * D + col, known & (col < D)) * own, 1, keep_dims=True)

    at = tl.minimum(col, tiles - 1) * N + tl.minimum(row, N - 1)
    tile_peaks = tl.load(peaks + at)
    peak = tl.max(tile_peaks, 1, keep_dims=True)
    parts = _load(totals + at, col < tiles) * tl.exp(tile_peaks - peak)
    total = tl.sum(parts, 1, keep_dims=True)
    if tl.max(peak - tile_peaks) > 0:  # bring all of a row's tiles to its one peak
        for tile in range(tiles):
            ids = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
            shrink = tl.exp(_load(peaks + tile * N + row, row < N) - peak)
            inside = known & (ids < V)
            tl.store(exps + ids, _load(exps + ids, inside) * shrink, inside)
        tl.debug_barrier()  # the store below must come after those

    total = tl.where(known, total, float("nan"))  # a target outside the table has no loss
    tl.store(exps + target, tl.exp(logit - peak) - total, known)
    tl.store(losses + row, peak - logit + tl.log(total), row < N)
    tl.store(inv_totals + row, 1 / total, row < N)


def _softmax_error(x: Array, table: Array, targets: Array) -> tuple[Array, Array, Array]:
    """The cross-entropy's losses and error, and the factor 1 / total that its rows still lack."""
    N, D, V = _sizes("ND VD N", x, table, targets)
    rows, width, step, options = _tile("logits", large=D >= 1024)
    tiles = _cdiv(V, width)
    error = _empty((N, _cdiv(V, 64) * 64), x.dtype)  # as wide as the padded table
    peaks = _empty((tiles, N), np.float32)
    totals = _empty_like(peaks)
    patch = 16 if D >= 1024 else 1  # a narrow x fits in the cache whole
    launch(
        _exp_logits_kernel, [_cdiv(N, rows), tiles],
        _tiled(x, rows, step), _tiled(table, width, step), _tiled(error, rows, width),
        peaks, totals, N, V, D, PATCH=patch, **options,
    )  # fmt: skip
    loss = _empty((N,), np.float32)
    inv_total = _empty_like(loss)
    rows, cols = _row_tile(max(D, tiles, 128))
    launch(
        _softmax_error_kernel, [_cdiv(N, rows)],
        x, table, targets, error, peaks, totals, loss, inv_total, N, V, tiles, D, width, rows, cols,
    )  # fmt: skip
    return loss, error, inv_total


def _error(x: Array, table: Array, targets: Array, loss: Loss | None) -> tuple[Array, ...]:
    """`_softmax_error`, on any device and for any loss."""
    if loss is None and _on_gpu(x):
        return _softmax_error(x, table, targets)
    padded = _padded(table)
    logits = matmul(x, padded.T, wide=True)[:, : len(table)]
    losses, dlogits = (loss or _softmax_error_numpy)(logits, targets)
    if losses is None or dlogits is None:
        raise ValueError("`loss` must return each row's loss, and its gradient by the logits")
    _sizes("NV N NV", logits, losses, dlogits)
    error = np.zeros_like(x, shape=(len(x), len(padded)))
    error[:, : len(table)] = dlogits
    return losses, error, 1


def _padded(table: Array) -> Array:
    """With rows of zeros up to a multiple of 64: cuBLAS is fast on round sizes."""
    return embed(table, cp.arange(_cdiv(len(table), 64) * 64)) if _on_gpu(table) else table


def _chunks(x: Array, targets: Array, most: int) -> list[slice]:
    """About equal ones, so that the last is not a few rows that leave the chip idle."""
    if most < 1 or len(x) != len(targets):
        raise ValueError(f"cannot cut {len(x)} rows and {len(targets)} targets into {most}s")
    even = len(x) // max(1, _cdiv(len(x), most))
    size = min(most, (even // 128 + 1) * 128)
    return [slice(start, start + size) for start in range(0, len(x), size)]


def chunked_linear_loss(
    x: Array, table: Array, targets: Array, chunk: int, loss: Loss | None = None
) -> Array:
    """The head's losses without their gradients, `chunk` rows at a time."""
    _sizes("ND VD", x, table)
    parts = _chunks(x, targets, chunk)
    if loss is None and not _on_gpu(x):
        return np.concatenate([head_numpy(x[part], table, targets[part]) for part in parts])
    return np.concatenate([_error(x[part], table, targets[part], loss)[0] for part in parts])


def chunked_linear_loss_backward(
    dloss: Array,
    x: Array,
    table: Array,
    targets: Array,
    chunk: int,
    loss: Loss | None = None,
    add_to: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Returns the losses, and the gradients of x and table, with at most `chunk` rows of logits in
    memory at a time. The table's gradient is summed into `add_to`, if there is one."""
    _, _, V = _sizes("N ND VD VD", dloss, x, table, add_to)
    wide = np.promote_types(x.dtype, np.float32)
    padded = _padded(table)
    losses = np.empty_like(dloss, wide)
    dx = np.empty_like(x, order="C")
    dtable = np.zeros_like(table, wide, order="C") if add_to is None else add_to
    round_part = slice(0, V - V % 64)  # for cuBLAS, as in `_padded`. The last ids go by themselves
    for part in _chunks(x, targets, chunk):
        losses[part], error, factor = _error(x[part], table, targets[part], loss)
        factor = factor * dloss[part]
        _scale_rows(matmul(error, padded), factor, out=dx[part])
        scaled_x = _scale_rows(x[part], factor, out=np.empty_like(dx[part]))
        for ids in round_part, slice(round_part.stop, V):
            if ids.start < ids.stop:
                matmul(error.T[ids], scaled_x, add_to=dtable[ids])
        del error, scaled_x  # before the next chunk's are made
    return losses, dx, dtable


# ---- The Gram matrix x @ x.T, or any x @ z.T that is known to be symmetric, for Muon -------------
#
# Only the tiles on and below the diagonal are computed, and each is stored twice: half of a plain
# product's work. The matrices of a stack are read as one tall matrix.


@_jit
def _gram_kernel(x: _Tiled, z: _Tiled, y: _Tiled, N: int, D: int) -> None:
    col = tl.program_id(0) * x.block_shape[0]
    row = tl.program_id(1) * x.block_shape[0]
    matrix = tl.program_id(2)
    if col <= row:
        tile = _product(x, z, matrix * N + row, matrix * N + col, D).to(y.dtype)
        y.store([matrix, row, col], tile.reshape(y.block_shape))
        if col < row:
            y.store([matrix, col, row], tile.T.reshape(y.block_shape))


def gram(x: Array, z: Array) -> Array:
    """From two stacks (X, N, D) to (X, N, N). That the result is symmetric is not checked."""
    X, N, D = _sizes("XND XND", x, z)
    if not _on_gpu(x):
        return x @ z.mT
    y = _empty((X, N, N), x.dtype)
    side, _, step, options = _tile("gram")
    launch(
        _gram_kernel, [_cdiv(N, side), _cdiv(N, side), X],
        _tiled(_flat(x), side, step), _tiled(_flat(z), side, step), _tiled(y, side, side),
        N, D, **options,
    )  # fmt: skip
    return y


# ---- Norms: the gradient's, for clipping, and each matrix's, for Muon ----------------------------


@_jit
def _squares_kernel(x: _Pointer, parts: _Pointer, size: tl.int64, COLS: tl.constexpr) -> None:
    row = tl.program_id(1)
    col = tl.program_id(0).to(tl.int64) * COLS + tl.arange(0, COLS)
    tile = _load(x + row * size + col, col < size)
    tl.store(parts + tl.program_id(0) * tl.num_programs(1) + row, tl.sum(tile * tile))


def squared_norm(x: Array) -> Array:
    """From (N,) to (1,), or (X, N) to (X,). As a product, cuBLAS would take no N from 2^31 on."""
    x = _flat(x)
    if not _on_gpu(x):
        return np.vecdot(x, x)
    X, N = x.shape
    parts = _empty((_cdiv(N, 8192), X), np.float32)
    launch(_squares_kernel, parts.shape, x, parts, N, COLS=8192, num_warps=8)
    return _sum_parts(parts)


# CuPy's kernels give each thread one number, and cannot keep the memory busy. This gives it 16.
@_jit
def _scale_rows_kernel(
    x: _Pointer, factors: _Pointer, y: _Pointer, D: int, COLS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(D, COLS)
    col = tl.program_id(0) % tl.cdiv(D, COLS) * COLS + tl.arange(0, COLS)
    tl.store(y + row * D + col, tl.load(factors + row) * _load(x + row * D + col, col < D), col < D)


def _scale_rows(x: Array, factors: Array, out: Array) -> Array:
    """out[n] = factors[n] * x[n], in out's type."""
    N, D = _sizes("ND N ND", x, factors, out)
    if not _on_gpu(x):
        return np.multiply(factors[:, None], x, out=out)
    launch(_scale_rows_kernel, [N * _cdiv(D, 2048)], x, factors, out, D, COLS=2048)
    return out


def normalise(stack: Array, norm: float) -> Array:
    """Scales each matrix to this Frobenius norm. On a GPU the result is float16."""
    X, _, _ = _sizes("XND", stack)
    rows = stack.ravel().reshape(X, -1)
    factors = norm / (np.sqrt(squared_norm(rows)) + 1e-12)
    out = np.empty_like(rows, np.float16 if _on_gpu(rows) else None)
    return _scale_rows(rows, factors, out).reshape(stack.shape)


# ---- Random bits, as a pure function of some numbers ---------------------------------------------
#
# A generator has a state, so what it draws depends on all that it drew before. These bits depend on
# their arguments alone, such as a seed and a place: any rank gets the same, in any order.


def scramble(*numbers: Array) -> Array:
    """64 random-looking bits that depend on these uint64 arrays alone: SplitMix64's mixing."""
    x: Array = 0
    for number in numbers:
        x = (x ^ number) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        x ^= x >> np.uint64(31)
    return x


# ---- Checks of types and shapes ------------------------------------------------------------------


def _check_types(*arrays: Array) -> None:
    for x in arrays:
        _on_gpu(x)  # which refuses anything but an array


def _sizes(pattern: str, *arrays: Array | None) -> list[int]:
    """Checks shapes against a pattern such as "ND 2F", and returns the letters' sizes: [N, D, F].
    None, for an optional array, fits any."""
    sizes = {"2": 2}
    for letters, x in zip(pattern.split(), arrays, strict=True):
        if x is None:
            continue
        _check_types(x)
        expected = tuple(map(sizes.setdefault, letters, x.shape))  # a new letter takes this size
        if x.ndim != len(letters) or x.shape != expected:
            shapes = [getattr(array, "shape", None) for array in arrays]
            raise ValueError(f"expected shapes {pattern}, got {shapes}")
    return list(sizes.values())[1:]


# ---- Launches: Triton on CuPy's arrays -----------------------------------------------------------


def _chip() -> int:
    """The compute capability: 90 for an H100."""
    return int(cp.cuda.Device().compute_capability)


def _pointer(x: Array) -> SimpleNamespace:
    """All that Triton asks of an array."""
    return SimpleNamespace(data_ptr=lambda: x.data.ptr, dtype=x.dtype)


def _view(x: Array) -> tuple[SimpleNamespace, int]:
    """A matrix whose rows may lie apart, as two of a kernel's arguments: a pointer and a stride."""
    if x.strides[1] != x.itemsize and x.shape[1] > 1:
        raise ValueError(f"rows must be dense, and the strides are {x.strides}")
    return _pointer(x), _stride(x)


def _stride(x: Array) -> int:
    return x.strides[0] // x.itemsize


def _descriptor(x: Array, rows: int, cols: int) -> _Descriptor:
    """Triton's tensor descriptor, for tiles of rows x cols in the last two axes."""
    base = _pointer(x)
    strides = [stride // x.itemsize for stride in x.strides]
    aligned = base.data_ptr() % 16 == 0 and all(s >= 0 and s % 8 == 0 for s in strides[:-1])
    if strides[-1] != 1 or not aligned:
        raise ValueError(f"rows must be dense and start at multiples of 8, not {strides}")
    return _Descriptor(base, list(x.shape), strides, [1] * (x.ndim - 2) + [rows, cols])


def _tiled(x: Array, rows: int, cols: int) -> _Descriptor:
    """The descriptor of a product's factor or result."""
    if x.dtype not in (ml_dtypes.bfloat16, np.float16):
        raise ValueError(f"products on a GPU take bfloat16, not {x.dtype}")
    return _descriptor(x, rows, cols)


def _choose_assembler() -> None:
    """From 3.7 on, Triton builds for Blackwell with CUDA 13's assembler, whose kernels a CUDA 12
    driver refuses. The `ptxas` beside it in Triton's wheel is CUDA 12.9's, and knows Blackwell."""
    if cp.cuda.runtime.driverGetVersion() >= 13_000 or "TRITON_PTXAS_BLACKWELL_PATH" in os.environ:
        return
    assembler = triton.knobs.nvidia.ptxas_blackwell
    if not assembler.version.startswith("12."):
        triton.knobs.nvidia.ptxas_blackwell = str(Path(assembler.path).with_name("ptxas"))


@functools.cache
def _driver() -> object:
    """Triton asks PyTorch for the device and the stream. This driver asks CuPy."""
    from triton.backends.nvidia import driver

    class CupyDriver(driver.CudaDriver):
        def __init__(self) -> None:
            self.utils = driver.CudaUtils()
            self.launcher_cls = driver.CudaLauncher
            self.get_current_device = cp.cuda.runtime.getDevice
            self.get_current_stream = lambda device: cp.cuda.get_current_stream().ptr
            self.get_device_capability = lambda device: divmod(_chip(), 10)

    _choose_assembler()  # once, before the first kernel is built
    return CupyDriver()


@contextmanager
def _driving() -> Iterator[None]:
    drivers = triton.runtime.driver
    previous = drivers._active  # put back afterwards, for a process that also runs PyTorch
    drivers.set_active(_driver())
    try:
        yield
    finally:
        drivers.set_active(previous)


def launch(kernel: triton.JITFunction, grid: Sequence[int], *args: object, **named: object) -> None:
    """Runs a Triton kernel on CuPy's current stream, with a program for each point of the grid.
    A contiguous CuPy array goes in as a pointer. `named` may also set `num_warps` or `num_stages`.
    """

    def for_triton(x: Array) -> object:
        if isinstance(x, np.generic):
            return x.item()
        if not hasattr(x, "flags"):  # it is no array
            return x
        if not _on_gpu(x):
            raise TypeError(f"{kernel.__name__} takes CuPy's arrays: convert with cupy.asarray")
        if not x.flags.c_contiguous:
            raise ValueError(f"{kernel.__name__} takes contiguous arrays: pass a copy of the view")
        return _pointer(x)

    args = tuple(map(for_triton, args))
    named = {name: for_triton(x) for name, x in named.items()}
    with _driving():
        kernel[tuple(grid)](*args, **named)


# ---- cuBLAS, for the plain products --------------------------------------------------------------

# The numbers by which cuBLAS's header names types and modes.
_CUDA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_SUMS_IN_FLOAT32 = 68
_SUMS_IN_FLOAT32_OF_TF32 = 77
_PARTIAL_SUMS_IN_FLOAT32 = 16
_DEFAULT_ALGORITHM = -1
_WORKSPACE = ctypes.c_size_t(32 << 20)


class _Cublas:
    """Calls into cuBLAS on a handle of our own. CuPy's cannot be recorded in a graph."""

    def __init__(self) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self.handle = ctypes.c_void_p()
        self.call("cublasCreate_v2", ctypes.byref(self.handle))
        self.call("cublasSetMathMode", self.handle, _PARTIAL_SUMS_IN_FLOAT32)

    def call(self, name: str, *args: object) -> None:
        status = getattr(self._library, name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with status {status}")

    def gemm(self, *args: object) -> None:
        stream = ctypes.c_void_p(cp.cuda.get_current_stream().ptr)
        scratch = cp.cuda.alloc(_WORKSPACE.value)  # from this stream's pool, so no other has it
        self.call("cublasSetStream_v2", self.handle, stream)
        self.call("cublasSetWorkspace_v2", self.handle, ctypes.c_void_p(scratch.ptr), _WORKSPACE)
        self.call("cublasGemmStridedBatchedEx", self.handle, *args)


@functools.cache
def _cublas(device: int) -> _Cublas:
    return _Cublas()


class _Operand(NamedTuple):
    """The four arguments by which cuBLAS knows a matrix, or a stack of them."""

    address: ctypes.c_void_p
    kind: int
    row_stride: int
    stack_stride: ctypes.c_longlong  # 0 for a single matrix, which is then used for a whole stack


def _cublas_matrix(x: Array) -> tuple[bool, _Operand]:
    """Whether x is stored transposed, and how to find it."""
    rows, cols = x.shape[-2:]
    down, across = (stride // x.itemsize for stride in x.strides[-2:])
    is_plain = (across == 1 or cols == 1) and (down >= cols or rows == 1)
    is_transposed = (down == 1 or rows == 1) and across >= rows
    if x.dtype.name not in _CUDA_TYPES or x.ndim > 3 or not (is_plain or is_transposed):
        raise ValueError(f"cuBLAS cannot take {x.dtype} of shape {x.shape}, strides {x.strides}")
    row_stride = max(down, cols) if is_plain else across
    if max(row_stride, *x.shape) >= 2**31:  # ctypes would silently drop the upper bits
        raise ValueError(f"cuBLAS takes sizes below 2^31, not {x.shape} with strides {x.strides}")
    is_stack = x.ndim == 3 and x.shape[0] > 1
    stack_stride = ctypes.c_longlong(_stride(x) if is_stack else 0)
    address = ctypes.c_void_p(x.data.ptr)
    return not is_plain, _Operand(address, _CUDA_TYPES[x.dtype.name], row_stride, stack_stride)


def _cublas_matmul(x: Array, w: Array, wide: bool, add_to: Array | None) -> Array:
    """cuBLAS stores columns where we store rows, so it is asked for y.T = w.T @ x.T."""
    stack = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    N, D = x.shape[-2:]
    F = w.shape[-1]
    y = _empty((*stack, N, F), np.float32 if wide else x.dtype) if add_to is None else add_to
    flip_x, x_operand = _cublas_matrix(x)
    flip_w, w_operand = _cublas_matrix(w)
    flip_y, y_operand = _cublas_matrix(y)
    if w.shape[-2] != D or y.shape != (*stack, N, F) or flip_y or x.dtype != w.dtype:
        raise ValueError(f"cannot multiply {x.dtype} {x.shape} by {w.dtype} {w.shape}")
    alpha = ctypes.byref(ctypes.c_float(1))  # y = alpha * the product + beta * y
    beta = ctypes.byref(ctypes.c_float(0 if add_to is None else 1))
    sums = _SUMS_IN_FLOAT32_OF_TF32 if x.dtype == np.float32 else _SUMS_IN_FLOAT32
    _cublas(x.device.id).gemm(
        flip_w, flip_x, F, N, D, alpha, *w_operand, *x_operand, beta, *y_operand,
        math.prod(stack), sums, _DEFAULT_ALGORITHM,
    )  # fmt: skip
    return y


# ---- CUDA graphs: a step's launches, recorded once and replayed ----------------------------------


class _Pool:
    """GPU memory that stays at its addresses for as long as the pool lives, and is then freed.

    CuPy's pool cuts blocks into arrays, and reuses them. But one that is dropped never lets go of
    its free pieces. So it is only told the blocks' addresses. The blocks themselves belong to this
    object, and to the arrays that lie in them.
    """

    def __init__(self) -> None:
        blocks: list[cp.cuda.Memory] = []  # in order of address, which is int(block)

        def new_block(size: int) -> cp.cuda.MemoryPointer:
            block = cp.cuda.Memory(size)
            bisect.insort(blocks, block, key=int)
            return _borrowed(block.ptr, size, block.device_id, owner=None)

        self.blocks = blocks
        self._pieces = cp.cuda.MemoryPool(new_block)

    def malloc(self, size: int) -> cp.cuda.MemoryPointer:
        piece = self._pieces.malloc(size)
        if size == 0:
            return piece
        block = self.blocks[bisect.bisect(self.blocks, piece.ptr, key=int) - 1]
        return _borrowed(piece.ptr, size, block.device_id, owner=(piece, block))


def _borrowed(address: int, size: int, device: int, owner: object) -> cp.cuda.MemoryPointer:
    """A pointer that frees nothing, and keeps `owner` alive."""
    return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(address, size, owner, device), 0)


class _Recording(NamedTuple):
    graph: cp.cuda.Graph
    inputs: Array  # the graph reads its arguments from these bytes,
    result: object  # and writes into the arrays in this


def _as_bytes(args: Sequence[object]) -> np.ndarray:
    """The NumPy arrays among these, in one: a copy to the GPU costs about the same at any size."""
    arrays = [x for x in args if isinstance(x, np.ndarray)]
    content = bytearray().join(x.tobytes().ljust(_aligned(x.nbytes)) for x in arrays)
    return np.frombuffer(content, np.uint8)


def _from_bytes(content: Array, args: Sequence[object]) -> Iterator[object]:
    """The arguments again, with a view of `content` in the place of each NumPy array."""
    start = 0
    for x in args:
        if isinstance(x, np.ndarray):
            yield cp.ndarray(x.shape, x.dtype, content.data + start)
            start += _aligned(x.nbytes)
        else:
            yield x


def _aligned(size: int) -> int:
    return _cdiv(size, 256) * 256


class Graphs:
    """Records the launches of a function once, as a CUDA graph, and replays them in one go.

    Python needs longer to launch a small kernel than the GPU needs to run it. A recording holds
    addresses, so the functions work in a pool of memory that is kept until `clear`, or until this
    object is dropped. They share it: a result is good until the next call.
    """

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool = _Pool()
        self._spare_stream = cp.cuda.Stream(non_blocking=True)  # the default one cannot record
        _cublas(cp.cuda.runtime.getDevice())  # a handle cannot be made during a recording

    @property
    def nbytes(self) -> int:
        """The size of the pool."""
        return sum(block.size for block in self._pool.blocks)

    @property
    def recordings(self) -> int:
        """How many there are."""
        return len(self._recordings)

    def clear(self) -> None:
        """Forgets every recording, and frees the pool. A result that is still held stays good."""
        self._recordings.clear()
        self._pool = _Pool()

    def scratch(self) -> AbstractContextManager[None]:
        """A context that lends the pool to code that runs between replays."""
        return cp.cuda.using_allocator(self._pool.malloc)

    def replay(self, function: Callable[..., Any], *args: Any) -> Any:
        """function(*args), with NumPy arrays copied to the GPU. Other shapes, or other values of
        the remaining arguments, get a recording of their own."""
        key = function, *((x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in args)
        inputs = cp.asarray(_as_bytes(args))
        if key in self._recordings:
            self._recordings[key].inputs[...] = inputs
        else:
            self._recordings[key] = self._record(function, args, inputs)
        self._recordings[key].graph.launch()
        return self._recordings[key].result

    def _record(
        self, function: Callable[..., object], args: Sequence[object], inputs: Array
    ) -> _Recording:
        stream = cp.cuda.get_current_stream()
        if stream.ptr == 0:
            stream = self._spare_stream
        with stream, self.scratch(), _garbage_collector_paused():
            stream.begin_capture()
            try:
                result = function(*_from_bytes(inputs, args))
            except BaseException:
                with suppress(cp.cuda.runtime.CUDARuntimeError):  # that a branch was never joined
                    stream.end_capture()
                raise
            return _Recording(stream.end_capture(), inputs, result)


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """It might free a dropped pool. That waits for the GPU, which a recording must not do."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


# ==== The core ends here. Below are the ops for the full sampler and for the extensions. ==========

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module

from numpy.typing import ArrayLike

# ---- The cross-entropy of logits that exist already, and selective log-softmax -------------------
#
# The head never writes its logits out. This adds a kernel for whoever has them: a loss of your own,
# which goes into the head as `loss=`, and the sampler, which wants a drawn token's log-probability.


@_jit
def _load_logits(logits: _Pointer, col: _Tile, V: int) -> _Tile:
    """Part of a row. Past its end is minus infinity, which has no probability."""
    return tl.load(logits + col, col < V, other=-float("inf")).to(tl.float32)


# The twins pass over the logits a dozen times. Here a program reads its row once for the loss, by
# the online softmax, and if there is a dloss once more, from the cache, for the gradient.
@_jit
def _cross_entropy_kernel(
    all_logits: _Pointer, stride: int, targets: _Pointer, losses: _Pointer,
    dlosses: _Pointer, dlogits: _Pointer, V: int, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits = all_logits + row * stride
    target = tl.load(targets + row)
    peak = -1e30
    total = 0.0
    for first in range(0, V, COLS):
        x = _load_logits(logits, first + tl.arange(0, COLS), V)
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    own = tl.load(logits + target, (target >= 0) & (target < V), other=float("nan"))
    tl.store(losses + row, peak - own.to(tl.float32) + tl.log(total))

    if dlosses is not None:
        for first in range(0, V, COLS):
            col = first + tl.arange(0, COLS)
            p = tl.exp(_load_logits(logits, col, V) - peak) / total
            error = p - (col == target)
            tl.store(dlogits + row * V + col, error * tl.load(dlosses + row), col < V)


def _cross_entropy(logits: Array, targets: Array, dloss: Array | None) -> tuple[Array, Array]:
    """The losses and, if there is a dloss, the gradient of the logits."""
    N, V = _sizes("NV N N", logits, targets, dloss)
    if not _on_gpu(logits):
        dlogits = None if dloss is None else _cross_entropy_backward_numpy(dloss, logits, targets)
        return _cross_entropy_numpy(logits, targets), dlogits
    loss = _empty((N,), np.float32)
    dlogits = None if dloss is None else _empty((N, V), logits.dtype)
    cols = min(triton.next_power_of_2(V), 4096)
    launch(_cross_entropy_kernel, [N], *_view(logits), targets, loss, dloss, dlogits, V, cols)
    return loss, dlogits


def cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Returns each row's loss (N,), and that loss's gradient by the row's logits (N, V). No target
    means "ignore": one outside 0..V-1 has a loss of NaN. Give such a row target 0 and no weight."""
    return _cross_entropy(logits, targets, array_module(logits).ones(len(logits), np.float32))


def selective_log_softmax(logits: Array, targets: Array) -> Array:
    """logp[n] = log softmax(logits[n])[targets[n]], with no table of probabilities written."""
    losses, _ = _cross_entropy(logits, targets, None)
    return -losses


def selective_log_softmax_backward(dlogp: Array, logits: Array, targets: Array) -> Array:
    """The logits' gradient, for a loss that is built on logp, such as a policy gradient's."""
    _check_types(dlogp)
    _, dlogits = _cross_entropy(logits, targets, -dlogp)
    return dlogits


# ---- Radix select: the places of the k largest numbers of each row, without sorting --------------
#
# This adds `radix_select`, which the full sampler calls: a CUDA graph cannot record CuPy's sort.


def _radix_select_numpy(x: Array, k: Array, most: int) -> Array:
    ranks = np.lexsort((-x, ~np.isnan(x))).argsort(1)  # 0 for the largest of each row
    places = np.argsort(ranks >= k[:, None], kind="stable")[:, :most]  # those below k first
    return np.where(np.arange(most) < k[:, None], places, -1).astype(np.int32)


# The twin sorts. But a float's bits can be made an unsigned *key* that orders as the float does.
# Count the keys by their top byte, and the counts tell the top byte of the k-th largest. Among
# those that begin so, count by the next byte, and so on. With k = 3, and digits for bytes:
#
#     keys                   prefix   need
#     72  15  79  91  75              3       counts by first digit: one 9 is in, and then come 7s
#     72      79      75     7        2       counts of the 7s by second digit: 79 is in, then 75
#                     75     75       1       the answer: all above 75, and the first that equals it
#
# Counting is dear, so a program first thins its row to a short list of places. Deal the row into k
# or more piles, and the k-th largest number is at least the smallest of their tops.
@_jit
def _radix_key(x: _Pointer, place: _Tile, inside: _Tile) -> _Tile:
    value = _load(x + place, inside)
    bits = value.to(tl.uint32, bitcast=True)
    key = tl.where(value < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)  # negatives order backwards
    key = tl.where(value != value, 0xFFFFFFFF, key)  # NaN
    return tl.where(inside, key, 0)  # which is below every number's


@_jit
def _append(places: _Pointer, count: int, place: _Tile, keep: _Tile) -> int:
    """Adds the places that are kept to a list, and returns its new length."""
    tl.store(places + count + tl.cumsum(keep.to(tl.int32)) - 1, place, keep)
    return count + tl.sum(keep.to(tl.int32))


@_jit
def _thin(
    x: _Pointer, places: _Pointer, size: int, most: int, PILES: tl.constexpr, COLS: tl.constexpr
) -> int:
    """Lists the places that may be among the `most` largest, and returns how many they are."""
    tops = tl.zeros((COLS,), tl.uint32)
    for first in range(0, size if most <= PILES else 0, COLS):  # with too few piles, all pass
        place = first + tl.arange(0, COLS)
        tops = tl.maximum(tops, _radix_key(x, place, place < size))
    floor = tl.min(tl.max(tops.reshape(COLS // PILES, PILES), 0))

    count = 0
    for first in range(0, size, COLS):
        place = first + tl.arange(0, COLS)
        passes = (place < size) & (_radix_key(x, place, place < size) >= floor)
        count = _append(places, count, place, passes)
    return count


@_jit
def _listed(x: _Pointer, places: _Pointer, at: _Tile, count: int) -> tuple[_Tile, _Tile]:
    """Some places of the list, and their keys."""
    place = tl.load(places + at, at < count, other=0)
    return place, _radix_key(x, place, at < count)


@_jit
def _radix_select_kernel(
    xs: _Pointer, stride: int, ks: _Pointer, lists: _Pointer, all_picks: _Pointer,
    size: int, most: int, PILES: tl.constexpr, COLS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x = xs + row * stride
    places = lists + row * size
    count = _thin(x, places, size, most, PILES, COLS)
    tl.debug_barrier()  # the list is written

    k = tl.load(ks + row)
    prefix = tl.zeros((), tl.uint32)  # the bytes of the k-th key that are known,
    need = k  # and how many of the keys that begin with those are wanted
    for shift in range(24, -8, -8):
        counts = tl.zeros((256,), tl.int32)
        for first in range(0, count, THREADS):
            place, key = _listed(x, places, first + tl.arange(0, THREADS), count)
            begins_so = key >> shift >> 8 == prefix
            counts += tl.histogram((key >> shift & 255).to(tl.int32), 256, begins_so)
        byte = tl.sum((tl.cumsum(counts, reverse=True) >= need).to(tl.int32)) - 1
        prefix = prefix << 8 | byte.to(tl.uint32)
        need -= tl.sum(tl.where(tl.arange(0, 256) > byte, counts, 0))

    picks = all_picks + row * most
    filled = 0
    for first in range(0, count, THREADS):
        place, key = _listed(x, places, first + tl.arange(0, THREADS), count)
        ties = (key == prefix).to(tl.int32)
        keep = (key > prefix) | (key == prefix) & (tl.cumsum(ties) <= need)
        filled = _append(picks, filled, place, keep)
        need -= tl.sum(ties)
    for first in range(k, most, THREADS):
        slot = first + tl.arange(0, THREADS)
        tl.store(picks + slot, -1, slot < most)


def radix_select(
    x: Array, k: int | Array, wide: bool | None = None, most: int | None = None
) -> Array:
    """Places in ascending order, (N, largest k), padded with -1. `k` is a number, or an array with
    one for each row. If that is on the GPU, `most` is the largest that it can hold. A tie goes to
    the lower place, -0 equals +0, and NaN is above infinity.

    A `wide` program has 1,024 threads and a narrow one 128. They give the same result.
    """
    N, size = _sizes("NV", x)
    least = 0
    if most is None:
        least = int(np.min(k))
        most = int(np.max(k))
    has_keys = x.dtype.kind not in "iub" and not (_on_gpu(x) and x.itemsize > 4)
    if least < 0 or most > size or not has_keys:
        raise ValueError(f"cannot pick {least} to {most} of {size} {x.dtype} numbers")
    xp = array_module(x)
    ks = xp.empty(N, np.int32)
    ks[...] = k if np.isscalar(k) else xp.asarray(k)
    if not _on_gpu(x):
        return _radix_select_numpy(x, ks, most)

    if wide is None:
        wide = size >= 8192 and N < 256  # too few long rows to fill the chip with narrow programs
    threads = 1024 if wide else 128
    cols = 8 * threads
    piles = min(triton.next_power_of_2(max(most, 32)), cols)
    lists = _empty((N, size), np.int32)
    picks = _empty((N, most), np.int32)
    launch(
        _radix_select_kernel, [N],
        *_view(x), ks, lists, picks, size, most, piles, cols, threads, num_warps=threads // 32,
    )  # fmt: skip
    return picks


# ---- Drawing a token: the largest of logit + Gumbel noise is a draw from the softmax -------------
#
# The noise is a function of a row's key and the token's id, so a draw depends on no other. It is
# float64, since float32 would starve unlikely tokens. A row with a NaN gives -1.
#
# This adds `draw`, which the full sampler calls. Its noise is the core's `scramble`.


def _draw_numpy(logits: Array, keys: Array, temperature: float, top_p: float) -> Array:
    logits = logits.astype(np.float64)
    if top_p < 1:  # nucleus sampling: keep the fewest that have this much probability together
        falling = -np.sort(-logits, axis=1)
        so_far = softmax(falling / temperature).cumsum(1)
        last = (so_far[:, :-1] < top_p).sum(1, keepdims=True)
        logits[logits < np.take_along_axis(falling, last, 1)] = -np.inf
    bits = scramble(keys[:, None], np.arange(logits.shape[1], dtype=np.uint64)) >> np.uint64(12)
    uniform = (bits + 0.5) / 2.0**52
    best = (logits - temperature * np.log(-np.log(uniform))).argmax(1)
    return np.where(np.isnan(logits).any(1), -1, best).astype(np.int32)


@_jit
def _scramble_once(x: _Tile) -> _Tile:
    x += 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


@_jit
def _gumbel_max(
    logits: _Pointer, key: _Tile, floor: _Tile, V: int, temperature: float, COLS: tl.constexpr
) -> int:
    """A draw among the tokens whose logits are above the floor. A NaN always wins."""
    best = tl.full((), -float("inf"), tl.float64)
    winner = 0
    for first in range(0, V, COLS):
        col = first + tl.arange(0, COLS)
        x = _load_logits(logits, col, V)
        bits = (_scramble_once(key ^ col.to(tl.uint64)) >> 12).to(tl.float64)
        noisy = x - temperature * tl.log(-tl.log((bits + 0.5) / 2.0**52))
        noisy = tl.where(x > floor, noisy, -float("inf"))
        noisy = tl.where(x != x, float("inf"), noisy)
        top, place = tl.max(noisy, 0, return_indices=True)
        winner = tl.where(top > best, first + place, winner)
        best = tl.maximum(best, top)
    return winner


# The twin sorts for top_p, which a CUDA graph cannot record. The kernel uses rejection instead: it
# draws, and adds up what is likelier than the winner. If that is top_p already, the winner is
# outside the nucleus, and it draws again among those likelier tokens, by the same noise.
@_jit
def _draw_kernel(
    all_logits: _Pointer, stride: int, keys: _Pointer, tokens: _Pointer, V: int,
    temperature: float, top_p: float, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits = all_logits + row * stride
    key = _scramble_once(tl.load(keys + row))
    own = tl.full((), -float("inf"), tl.float32)  # the last winner's logit
    again = tl.full((), True, tl.int1)
    while again:
        winner = _gumbel_max(logits, key, own, V, temperature, COLS)
        own = tl.load(logits + winner).to(tl.float32)
        tl.store(tokens + row, tl.where(own == own, winner, -1))

        likelier = 0.0
        total = 0.0
        for first in range(0, tl.where(top_p < 1, V, 0), COLS):
            x = _load_logits(logits, first + tl.arange(0, COLS), V)
            p = tl.exp((x - own) / temperature)
            likelier += tl.sum(tl.where(x > own, p, 0.0))
            total += tl.sum(p)
        again = (likelier > 0) & (likelier >= top_p * total)


def _only_top(logits: Array, k: int) -> Array:
    """Minus infinity in the place of all but each row's k largest."""
    rows = array_module(logits).arange(len(logits))[:, None]
    best = radix_select(logits, k)
    kept = np.full_like(logits, -np.inf)
    kept[rows, best] = logits[rows, best]
    return kept


def draw(
    logits: Array, keys: Array, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1
) -> Array:
    """From logits (N, V) and uint64 keys (N,) to tokens (N,). Temperature 0 is greedy."""
    N, V = _sizes("NV N", logits, keys)
    top_p = top_p if temperature > 1e-30 else 1  # or the division could overflow
    if top_k and top_k < V:
        logits = _only_top(logits, top_k)
    if not _on_gpu(logits):
        return _draw_numpy(logits, keys, temperature, top_p)
    tokens = _empty((N,), np.int32)
    cols = min(triton.next_power_of_2(V), 2048)
    launch(
        _draw_kernel, [N],
        *_view(logits), keys, tokens, V, float(temperature), float(top_p), cols, num_warps=16,
    )  # fmt: skip
    return tokens


# ---- Masks for attention -------------------------------------------------------------------------
#
# Each query sees two ranges of keys. That is enough for a window with global tokens, and for block
# diffusion. The kernels also get a list, for each tile of 64 queries, of the tiles of 64 keys that
# it meets: block-sparse attention. A tile that is not listed costs nothing, and one that is wholly
# seen needs no test.
#
#                    tiles of keys ->
#                   +---+---+---+---+
#      tiles of     | # | / |   |   |       #  wholly seen
#      queries      +---+---+---+---+       /  partly seen: each score is tested
#                   | / | # | / |   |          not listed
#                   +---+---+---+---+
#
# This adds `make_mask`, and three kernels that call the core's with a `walk` over those lists.

_TILES["masked"] = [(64, 0, 64, 4, 2), (64, 0, 64, 4, 3), (64, 0, 64, 4, 2)]  # all three kernels


class _List(NamedTuple):
    """A program's walk. It holds functions, which Triton can pass on, but not assign or return."""

    mask: _Pointer
    entries: _Pointer
    steps: int
    corner: Callable[..., int]
    hide: Callable[..., _Tile]


@_jit
def _own_list(mask: _Pointer) -> tuple[_Pointer, int]:
    """Its entries, and their number."""
    begin = tl.load(mask + tl.program_id(0))
    end = tl.load(mask + tl.program_id(0) + 1)
    return mask + begin, end - begin


@_jit
def _corner(walk: _List, step: int) -> int:
    """The first token of this step's tile."""
    return tl.load(walk.entries + step) // 2 * 64


@_jit
def _hide(walk: _List, step: int, scores: _Tile, TRANSPOSED: tl.constexpr = False) -> _Tile:
    """scores is (queries, keys), or (keys, queries) if TRANSPOSED."""
    entry = tl.load(walk.entries + step)
    if entry % 2 == 1:
        own = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
        other = entry // 2 * 64 + tl.arange(0, 64)[None, :]
        query = other if TRANSPOSED else own
        key = own if TRANSPOSED else other
        spans = walk.mask + tl.load(walk.mask + tl.num_programs(0)) + 4 * query
        seen = (tl.load(spans) <= key) & (key < tl.load(spans + 1))
        seen |= (tl.load(spans + 2) <= key) & (key < tl.load(spans + 3))
        scores = tl.where(seen, scores, -float("inf"))
    return scores


@_jit
def _masked_attention_kernel(
    mask: _Pointer, qs: _Tiled, outs: _Tiled, ks: _Tiled, vs: _Tiled, lses: _Pointer,
    owners: _Pointer, lengths: _Pointer, L: int, keys: int,
    SHARING: tl.constexpr, SCALE: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    _attention_kernel(
        qs, outs, ks, vs, lses, owners, lengths, L, keys, SHARING, SCALE, RAGGED,
        _List(mask, *_own_list(mask), _corner, _hide),
    )  # fmt: skip


@_jit
def _masked_attention_dq_kernel(
    mask: _Pointer, qs: _Tiled, outs: _Tiled, douts: _Tiled, dqs: _Tiled, ks: _Tiled, vs: _Tiled,
    notes: _Tiled, lses: _Pointer, owners: _Pointer, L: int, keys: int,
    SHARING: tl.constexpr, SCALE: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    _attention_dq_kernel(
        qs, outs, douts, dqs, ks, vs, notes, lses, owners, L, keys, SHARING, SCALE, RAGGED,
        _List(mask, *_own_list(mask), _corner, _hide),
    )  # fmt: skip


@_jit
def _masked_attention_dkv_kernel(
    mask: _Pointer, ks: _Tiled, vs: _Tiled, dks: _Tiled, dvs: _Tiled, qs: _Tiled, douts: _Tiled,
    notes: _Tiled, runs: _Pointer, L: int, SHARING: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    _attention_dkv_kernel(
        ks, vs, dks, dvs, qs, douts, notes, runs, L, SHARING, SCALE,
        _List(mask, *_own_list(mask), _corner, _hide),
    )  # fmt: skip


class Mask(NamedTuple):
    """A query sees two ranges of keys. The kernels get a list for each program, of the tiles that
    it meets. An entry is 2 * that tile's number, plus 1 if some of its scores are hidden:

    [where each list begins, and where the last ends] [the lists] [the ranges]
    """

    shape: tuple[int, int]  # queries, keys
    ranges: np.ndarray  # (queries, 2, 2): a start and a stop, twice
    seen: Callable[[], np.ndarray]  # for the twin: whether each query sees each key
    by_query: Array  # that int32 array, for programs that each hold a tile of queries
    by_key: Array  # and for those that each hold a tile of keys

    def launch(self, kernel: Any, grid: Sequence[int], *args: object, **named: object) -> None:
        """Launches the masked form of one of the core's three kernels."""
        masked, lists = {
            _attention_kernel: (_masked_attention_kernel, self.by_query),
            _attention_dq_kernel: (_masked_attention_dq_kernel, self.by_query),
            _attention_dkv_kernel: (_masked_attention_dkv_kernel, self.by_key),
        }[kernel]
        launch(masked, grid, lists, *args, **named)


def make_mask(
    ranges: np.ndarray, keys: int, like: Array, tiles: Sequence[ArrayLike] | None = None
) -> Mask:
    """ranges is (queries, 2, 2): query i sees start <= j < stop for both ranges in ranges[i].
    If `tiles` is given, a tile of queries t sees only the tiles of keys in tiles[t] as well.
    The mask is made on the device of the array `like`."""
    ranges = np.asarray(ranges).clip(0, keys)
    padded = np.pad(ranges, ((0, -len(ranges) % 64), (0, 0), (0, 0)), "edge")
    starts, stops = np.split(padded.reshape(-1, 64, 2, 2), 2, axis=3)

    # The picture above, as two arrays. A tile of queries meets the keys from a range's lowest start
    # to its highest stop, and wholly sees those from its highest start to its lowest stop.
    left = np.arange(0, keys, 64)
    met = ((starts.min(1) < left + 64) & (left < stops.max(1))).any(1)
    wholly_seen = ((starts.max(1) <= left) & (left + 64 <= stops.min(1))).any(1)
    if tiles is not None:
        met &= [np.isin(left // 64, tiles[own]) for own in range(len(met))]

    xp = array_module(like)
    by_query = xp.asarray(_pack(met, wholly_seen, padded))
    by_key = xp.asarray(_pack(met.T, wholly_seen.T, padded))
    seen = functools.partial(_seen_numpy, ranges, keys, tiles)
    return Mask((len(ranges), keys), ranges, seen, by_query, by_key)


def _seen_numpy(ranges: np.ndarray, keys: int, tiles: Sequence[ArrayLike] | None) -> np.ndarray:
    key = np.arange(keys)
    starts, stops = np.split(ranges, 2, axis=2)
    seen: Array = ((starts <= key) & (key < stops)).any(1)  # (queries, keys)
    if tiles is not None:
        for own, listed in enumerate(tiles):
            seen[64 * own : 64 * own + 64] &= np.isin(key // 64, listed)
    return seen


def _pack(met: np.ndarray, wholly_seen: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """`Mask.by_query` or `Mask.by_key`, with a list for each row of `met`."""
    own, other = np.nonzero(met)
    begins = len(met) + 1 + np.append(0, met.sum(1).cumsum())
    entries = 2 * other + ~wholly_seen[own, other]
    return np.concatenate([begins, entries, ranges.ravel()]).astype(np.int32)


# ---- Merging attention over parts of the keys ----------------------------------------------------
#
# A part's weight in the whole softmax is exp(its lse - the whole lse). A part in which a query sees
# no key has output 0 and lse minus infinity. Split decoding and ring attention both end this way.
#
# This adds `merge_attention`, which takes the lse that the core's `attention` returns.


def _merge_attention_numpy(outs: Array, lses: Array) -> tuple[Array, Array]:
    lses = np.moveaxis(lses, 0, -1)  # (B, H, L, P)
    lse = _logsumexp(lses)
    return np.einsum("bhlp,pblhe->blhe", _exp_minus(lses, lse), outs), lse


# The twin writes out the weights. The kernel reads each part once, in an online softmax.
@_jit
def _merge_attention_kernel(
    outs: _Pointer, lses: _Pointer, merged: _Pointer, merged_lse: _Pointer,
    P: int, N: int, L: int, H: int, E: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = _own_rows(ROWS)  # through (B, L, H)
    col = tl.arange(0, E)[None, :]
    seq = row // (L * H)
    token = row // H % L
    head = row % H
    at = (seq * H + head) * L + token  # in (B, H, L)

    peak = tl.full((ROWS, 1), -1e30, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    mixed = tl.zeros((ROWS, E), tl.float32)
    first = tl.zeros((), tl.int64)  # row of this part
    for _ in range(P):
        lse = _load(lses + first + at, row < N)
        new_peak = tl.maximum(peak, lse)
        shrink = tl.exp(peak - new_peak)
        weight = tl.exp(lse - new_peak)
        mixed = mixed * shrink + weight * _load(outs + (first + row) * E + col, row < N)
        total = total * shrink + weight
        peak = new_peak
        first += N
    tl.store(merged + row * E + col, mixed / tl.where(total == 0, 1.0, total), row < N)
    tl.store(merged_lse + at, peak + tl.log(total), row < N)


def merge_attention(outs: Array, lses: Array) -> tuple[Array, Array]:
    """From P parts, (P, B, L, H, E) and (P, B, H, L), to the whole out and lse."""
    P, B, L, H, E = _sizes("PBLHE PBHL", outs, lses)
    if not _on_gpu(outs):
        return _merge_attention_numpy(outs, lses)
    out = _empty((B, L, H, E), outs.dtype)
    lse = _empty((B, H, L), np.float32)
    N = B * L * H
    rows = 1024 // _head_size(E)
    launch(_merge_attention_kernel, [_cdiv(N, rows)], outs, lses, out, lse, P, N, L, H, E, rows)
    return out, lse


# ---- Decode attention: a few new queries against a paged KV cache --------------------------------
#
# The cache is `pages`, (pages, page size, 2G, E), with the heads of k and then of v. Key j of
# sequence b is in page table[b, j // page size]. Query i sees spans[i, 0] <= j < spans[i, 1]. The
# queries come straight from their product: the op rotates them, after a norm if there is a gain.
#
# This adds `decode_attention`, which takes `attention`'s place when a block model samples.


def _decode_attention_numpy(
    q: Array, gain: Array, rope: Array, pages: Array, table: Array, spans: Array, eps: float
) -> Array:
    first = spans.min()  # pages outside first..stop may be anybody's
    stop = spans.max()
    cached = pages[table].reshape(len(q), -1, *pages.shape[2:])
    k, v = np.split(cached[:, first:stop], 2, axis=2)
    mask = make_mask(np.stack([spans - first] * 2, axis=1), stop - first, q)
    if gain is not None:
        q = q / _rms(q, eps) * gain
    out, _ = _tuned_attention_numpy(_rope_numpy(q, rope), k, v, None, mask, None)
    return out


# The twin copies the pages out, and the kernel reads them where they lie. So few queries would
# leave most of the chip idle, so programs split the keys between them too (split-K, also called
# flash decoding), and `merge_attention` joins their results.
@_jit
def _decode_attention_kernel(
    qs: _Pointer, stride: int, gain: _Pointer, rope: _Pointer, pages: _Pointer, tables: _Pointer,
    spans: _Pointer, outs: _Pointer, lses: _Pointer, L: int, WIDTH: int, PAGE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    seq = (tl.program_id(0) // H).to(tl.int64)
    head = tl.program_id(0) % H
    row = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    split = tl.program_id(2)
    col = tl.arange(0, E)[None, :]
    q = _load(qs + (seq * L + row) * stride + head * E + col, row < L)
    cos, sin = _angles(rope + row * E, row < L, E)
    if gain is not None:
        q *= _inv_rms(q, E, EPS) * tl.load(gain + col)
    q = q * cos + _partners(q) * sin
    q = (q * E**-0.5).to(pages.dtype.element_ty)

    # Each query sees the keys start..stop. This program takes its stretch of all that any sees.
    span = spans + 2 * tl.minimum(row, L - 1)
    start = tl.load(span)
    stop = tl.load(span + 1)
    first = tl.min(start)
    last = tl.max(stop)
    stretch = tl.cdiv(last - first, 64 * tl.num_programs(2)) * 64
    own_first = first + split * stretch

    peak = tl.full((16, 1), -1e30, tl.float32)
    total = tl.zeros((16, 1), tl.float32)
    mixed = tl.zeros((16, E), tl.float32)
    for corner in range(own_first, tl.minimum(own_first + stretch, last), 64):
        key = corner + tl.arange(0, 64)
        page = tl.load(tables + seq * WIDTH + key // PAGE, key < last, other=0).to(tl.int64)
        slot = page * PAGE + key % PAGE
        at = ((slot * 2 * G + head // (H // G)) * E)[:, None] + col
        k = tl.load(pages + at, key[:, None] < last, other=0.0)
        v = tl.load(pages + at + G * E, key[:, None] < last, other=0.0)
        seen = (start <= key[None, :]) & (key[None, :] < stop)
        scores = tl.where(seen, tl.dot(q, k.T), -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shrink = tl.exp(peak - new_peak)
        exps = tl.exp(scores - new_peak)
        mixed = tl.dot(exps.to(v.dtype), v, mixed * shrink)
        total = total * shrink + tl.sum(exps, 1, keep_dims=True)
        peak = new_peak

    part = split * (tl.num_programs(0) // H) + seq  # in (splits, B)
    out = mixed / tl.where(total == 0, 1.0, total)
    tl.store(outs + ((part * L + row) * H + head) * E + col, out, row < L)
    tl.store(lses + (part * H + head) * L + row, peak + tl.log(total), row < L)


def decode_attention(
    q: Array, gain: Array, rope: Array, pages: Array, table: Array, spans: Array, eps: float = _EPS
) -> Array:
    """Returns out (B, L, H, E). q may be the first heads of a wider array."""
    B, L, H, E = _sizes("BLHE E LE", q, gain, rope)
    _sizes("BLHE PSAE BW L2", q, pages, table, spans)
    _, page_size, kv_heads, _ = pages.shape
    G = kv_heads // 2
    if kv_heads % 2 or H % G or pages.dtype != q.dtype:
        raise ValueError(f"{q.dtype} queries {q.shape} cannot read {pages.dtype} {pages.shape}")
    if not _on_gpu(q):
        return _decode_attention_numpy(q, gain, rope, pages, table, spans, eps)
    width = table.shape[1]
    splits = min(_cdiv(width * page_size, 128), _cdiv(1024, B * H), 16)
    outs = _empty((splits, B, L, H, E), q.dtype)
    lses = _empty((splits, B, H, L), np.float32)
    launch(
        _decode_attention_kernel, [B * H, _cdiv(L, 16), splits],
        *_view(q.reshape(B * L, H * E)), gain, rope, pages, table, spans, outs, lses,
        L, width, page_size, H, G, _head_size(E), eps,
    )  # fmt: skip
    out, _ = merge_attention(outs, lses)
    return out


# ---- Depthwise causal convolution: y[l] = bias + sum_i taps[i] * x[l - i] ------------------------
#
# x is (B, L, D), and zero before its first token. taps is (W, D), and each of the D channels keeps
# to itself. The bias, (D,), and a SiLU at the end are optional.
#
# This adds `causal_conv`, which a model may wrap around its attention. No op of the core calls it.


def _delayed(x: Array, lag: int) -> Array:
    """y[l] = x[l - lag], with zeros past either end."""
    source = np.arange(x.shape[1])[:, None] - lag
    return np.where((source >= 0) & (source < x.shape[1]), np.roll(x, lag, axis=1), 0)


def _causal_conv_numpy(x: Array, taps: Array, bias: Array | None) -> Array:
    y = sum(tap * _delayed(x, lag) for lag, tap in enumerate(taps))
    return y if bias is None else y + bias


def _causal_conv_backward_numpy(dy: Array, x: Array, taps: Array) -> tuple[Array, Array, Array]:
    """From before the SiLU. x[l] went to y[l + i] through taps[i], so it and that tap each get
    dy[l + i] times the other."""
    later = np.stack([_delayed(dy, -lag) for lag in range(len(taps))])  # (W, B, L, D)
    dx = (later * taps[:, None, None]).sum(0)
    dtaps = (later * x).sum((1, 2))
    return dx, dtaps, dy.sum((0, 1))


# The twin copies x once for each tap. The kernel's W loads overlap, so all but one hit the cache.
@_jit
def _conv_tile(L: int, D: int) -> tuple[_Tile, _Tile, _Tile, _Tile]:
    """This program's 32 tokens and 64 channels, their offsets, and which of those are inside."""
    col = tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]
    token = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None]
    seq = tl.program_id(2).to(tl.int64)
    return token, col, (seq * L + token) * D + col, (token < L) & (col < D)


def _conv_grid(x: Array) -> list[int]:
    B, L, D = x.shape
    return [_cdiv(D, 64), _cdiv(L, 32), B]


# The SiLU's input is never stored. So with a `dout`, this makes it again, and goes back through it.
@_jit
def _causal_conv_kernel(
    x: _Pointer, taps: _Pointer, bias: _Pointer, out: _Pointer,
    L: int, D: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr, dout: _Pointer = None,
) -> None:  # fmt: skip
    token, col, at, inside = _conv_tile(L, D)
    y = tl.zeros(at.shape, tl.float32)
    for lag in tl.static_range(W):
        y += _load(taps + lag * D + col, col < D) * _load(x + at - lag * D, inside & (token >= lag))
    if bias is not None:
        y += _load(bias + col, col < D)
    if dout is not None:
        sigmoid = _fast_sigmoid(y)
        y = _load(dout + at, inside) * sigmoid * (1 + y * (1 - sigmoid))
    elif SILU:
        y *= _fast_sigmoid(y)
    tl.store(out + at, y, inside)


def causal_conv(x: Array, taps: Array, bias: Array | None = None, with_silu: bool = False) -> Array:
    """taps[0] weighs a token itself. There may be up to four."""
    _, L, D, W = _sizes("BLD WD D", x, taps, bias)
    if not 1 <= W <= 4:
        raise ValueError(f"the convolution takes 1 to 4 taps, not {W}")
    if not _on_gpu(x):
        y = _causal_conv_numpy(x, taps, bias)
        return silu(y) if with_silu else y
    y = _empty_like(x)
    launch(_causal_conv_kernel, _conv_grid(x), x, taps, bias, y, L, D, W, with_silu)
    return y


# The same tiles, with W loads of dy. Each program stores its part of the sums over all tokens. It
# is one warp, whose threads add up a tile without waiting for others.
@_jit
def _causal_conv_backward_kernel(
    dy: _Pointer, xs: _Pointer, taps: _Pointer, dxs: _Pointer, parts: _Pointer,
    L: int, D: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    token, col, at, inside = _conv_tile(L, D)
    tile = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    part = parts + tile * (W + 1) * D + col  # the taps', and then the bias's
    x = _load(xs + at, inside)
    dx = tl.zeros(at.shape, tl.float32)
    for lag in tl.static_range(W):
        later = _load(dy + at + lag * D, inside & (token + lag < L))
        dx += later * _load(taps + lag * D + col, col < D)
        tl.store(part + lag * D, tl.sum(later * x, 0, keep_dims=True), col < D)
    tl.store(part + W * D, tl.sum(_load(dy + at, inside), 0, keep_dims=True), col < D)
    tl.store(dxs + at, dx, inside)


def causal_conv_backward(
    dy: Array, x: Array, taps: Array, bias: Array | None = None, with_silu: bool = False
) -> tuple[Array, Array, Array]:
    """Returns the gradients of x, taps and bias."""
    B, L, D, W = _sizes("BLD BLD WD D", dy, x, taps, bias)
    if not _on_gpu(x):
        if with_silu:
            dy = silu_backward(dy, _causal_conv_numpy(x, taps, bias))
        return _causal_conv_backward_numpy(dy, x, taps)
    if with_silu:
        dout = dy
        dy = _empty_like(x)
        launch(_causal_conv_kernel, _conv_grid(x), x, taps, bias, dy, L, D, W, with_silu, dout)
    dx = _empty_like(x)
    parts = _empty((B * _cdiv(L, 32), W + 1, D), np.float32)
    launch(
        _causal_conv_backward_kernel, _conv_grid(x), dy, x, taps, dx, parts, L, D, W, num_warps=1
    )
    sums = _sum_parts(parts)
    return dx, sums[:W], sums[W]


# ---- Grouped product: y[n] = x[n] @ w[the group of row n] ----------------------------------------
#
# w is (X, D, F), a matrix for each of X groups. The rows come sorted by group, and group e stops at
# row ends[e]. Rows after the last group give zeros. With `relu2`, the result is relu(y)^2.
#
# This and the next two sections add the ops of an MLP of experts, which takes `swiglu`'s place.

_TILES["grouped"] = [(128, 128, 32, 4, 3), (128, 128, 64, 4, 3)]
_TILES["grouped_decode"] = [(16, 64, 64, 4, 3), (16, 64, 128, 4, 4)]
_TILES["grouped_dw"] = [(128, 128, 32, 4, 3), (128, 128, 64, 4, 4)]


def _grouped_matmul_numpy(x: Array, w: Array, ends: Array, relu2: bool) -> Array:
    *groups, rest = np.split(x, ends)
    products = [rows @ matrix for rows, matrix in zip(groups, w, strict=True)]
    y = np.concatenate([*products, rest @ np.zeros_like(w[0])])
    return np.maximum(y, 0) ** 2 if relu2 else y


def _grouped_matmul_backward_numpy(
    dy: Array, x: Array, w: Array, ends: Array, after_relu2: bool
) -> tuple[Array, Array]:
    """`matmul_backward` for each group. If x = relu(z)^2, its slope 2 relu(z) is 2 sqrt(x)."""
    dx = _grouped_matmul_numpy(dy, w.mT, ends, relu2=False)
    if after_relu2:
        dx = dx * 2 * np.sqrt(x)
    groups = zip(np.split(x, ends)[:-1], np.split(dy, ends)[:-1], strict=True)
    return dx, np.stack([rows.T @ drows for rows, drows in groups])


# The twin loops over the groups. Here one launch does all, and the host never learns their sizes.
# It starts as many programs as any sizes could need, and each works out from `ends` whose tile it
# is. A tile holds rows of one group only. Every sum runs over D from first to last, 16 terms at a
# time, whatever the tile's shape. So a row gets the same bits in any batch.
#
#     rows      | group 0           | group 1 | group 2     |
#     tiles     [   0   ][   1   ][ 2 ][  3  ][   4   ][ 5 ]      programs 6 and on have no work
@_jit
def _group_edges(ends: _Pointer, group: _Tile, X: int, N: int) -> tuple[_Tile, _Tile]:
    """A group's first row, and the row after its last. Group X is the rows that are left."""
    start = tl.load(ends + group - 1, (group > 0) & (group <= X), other=tl.where(group > 0, N, 0))
    start = tl.minimum(tl.maximum(start, 0), N).to(tl.int32)
    stop = tl.minimum(tl.load(ends + group, group < X, other=N), N).to(tl.int32)
    return start, tl.maximum(stop, start)


@_jit
def _grouped_matmul_kernel(
    x: _Tiled, w: _Tiled, ends: _Pointer, acts: _Pointer, out: _Pointer, N: int, D: int,
    F: tl.constexpr, X: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    OUT_IN: tl.constexpr, RELU2: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0) // tl.cdiv(F, COLS)
    left = tl.program_id(0) % tl.cdiv(F, COLS) * COLS
    starts, stops = _group_edges(ends, tl.arange(0, GROUPS), X, N)
    tiles = tl.cdiv(stops - starts, ROWS)
    earlier = tl.cumsum(tiles) <= tile  # the groups whose tiles all come before this one
    group = tl.sum(earlier.to(tl.int32))
    start, stop = _group_edges(ends, group, X, N)
    top = start + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
    if top >= stop:
        return

    y = tl.zeros((ROWS, COLS), tl.float32)
    for depth in range(0, D, x.block_shape[1]):
        if OUT_IN:  # the matrices are stored transposed
            weights = w.load([group, left, depth]).reshape(COLS, x.block_shape[1]).T
        else:
            weights = w.load([group, depth, left]).reshape(x.block_shape[1], COLS)
        y = tl.dot(x.load([top, depth]), weights, y)
    if RELU2:
        y = tl.where(y < 0, 0.0, y * y)
    y = y.to(out.dtype.element_ty)

    row = tl.arange(0, ROWS)[:, None]
    col = left + tl.arange(0, COLS)[None, :]
    corner = top.to(tl.int64) * F
    inside = (row < stop - top) & (col < F)
    if acts is not None:  # times the slope of the relu2 that made these
        y = y * (2 * tl.sqrt(_load(acts + corner + (row * F + col), inside)))
    tl.store(out + corner + (row * F + col), y, inside)


def _launch_grouped(
    x: Array,
    w: Array,
    ends: Array,
    *,
    relu2: bool = False,
    wide: bool = False,
    decode: bool | None = None,
    acts: Array | None = None,
) -> Array:
    N, D, X, F = _sizes("ND XDF", x, w)
    out_in = w.strides[2] != w.itemsize
    if decode is None:
        decode = N <= 16 * X
    rows, cols, step, options = _tile("grouped_decode" if decode else "grouped")
    most_tiles = min(N, N // rows + X + 1)  # each group may have one that is not full
    y = _empty((N, F), np.float32 if wide else x.dtype)
    w_tiles = _tiled(w.mT, cols, step) if out_in else _tiled(w, step, cols)
    launch(
        _grouped_matmul_kernel, [most_tiles * _cdiv(F, cols)],
        _tiled(x, rows, step), w_tiles, ends, acts, y, N, D, F, X, triton.next_power_of_2(X + 1),
        ROWS=rows, COLS=cols, OUT_IN=out_in, RELU2=relu2, **options,
    )  # fmt: skip
    return y


def grouped_matmul(
    x: Array,
    w: Array,
    ends: Array,
    relu2: bool = False,
    wide: bool = False,
    decode: bool | None = None,
) -> Array:
    """For weights that are stored (X, out, in), pass the view `w.mT`: nothing is copied.

    `wide` gives float32. The `decode` form has tiles of 16 rows, and the other of 128. They give
    the same bits, and by default the number of rows picks one.
    """
    _sizes("ND XDF X", x, w, ends)
    if not _on_gpu(x):
        return _grouped_matmul_numpy(x, w, ends, relu2)
    return _launch_grouped(x, w, ends, relu2=relu2, wide=wide, decode=decode)


# dw sums over a group's rows, and one group may have them all. So several programs deal out
# those rows, and each stores a part (split-K).
@_jit
def _grouped_dw_kernel(
    x: _Tiled, dy: _Tiled, ends: _Pointer, parts: _Pointer,
    N: int, D: tl.constexpr, F: tl.constexpr, X: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) // tl.cdiv(F, dy.block_shape[1]) * x.block_shape[1]
    left = tl.program_id(0) % tl.cdiv(F, dy.block_shape[1]) * dy.block_shape[1]
    part = tl.program_id(1)
    group = tl.program_id(2)
    step = x.block_shape[0]
    start, stop = _group_edges(ends, group, X, N)
    last = stop - (stop - start) % step  # where the full tiles end

    total = tl.full((x.block_shape[1], dy.block_shape[1]), 0, tl.float32)
    for row in range(start + part * step, last, tl.num_programs(1) * step):
        total = tl.dot(x.load([row, top]).T, dy.load([row, left]), total)
    if (part == 0) & (last < stop):  # this tile reaches into the next group
        own = last + tl.arange(0, x.block_shape[0])[:, None] < stop
        x_tile = tl.where(own, x.load([last, top]), 0.0).to(x.dtype)
        dy_tile = tl.where(own, dy.load([last, left]), 0.0).to(x.dtype)
        total = tl.dot(x_tile.T, dy_tile, total)

    row = top + tl.arange(0, x.block_shape[1])[:, None]
    col = left + tl.arange(0, dy.block_shape[1])[None, :]
    matrix = parts + (part * X + group).to(tl.int64) * D * F
    tl.store(matrix + (row * F + col), total, (row < D) & (col < F))


def grouped_matmul_backward(
    dy: Array, x: Array, w: Array, ends: Array, after_relu2: bool = False
) -> tuple[Array, Array]:
    """Returns the gradients of x and w. dy is from before any relu2. `after_relu2` says that x came
    out of one, and takes dx back through that too: it is then the dy of the product before."""
    N, F, D, X = _sizes("NF ND XDF X", dy, x, w, ends)
    if not _on_gpu(x):
        return _grouped_matmul_backward_numpy(dy, x, w, ends, after_relu2)
    dx = _launch_grouped(dy, w.mT, ends, acts=x if after_relu2 else None)
    rows, cols, step, options = _tile("grouped_dw")
    splits = min(_cdiv(N, 4096 * X), 4)
    parts = _empty((splits, X, D, F), np.float32)
    launch(
        _grouped_dw_kernel, [_cdiv(D, rows) * _cdiv(F, cols), splits, X],
        _tiled(x, step, rows), _tiled(dy, step, cols), ends, parts, N, D, F, X, **options,
    )  # fmt: skip
    return dx, _sum_parts(parts)


# ---- Routing: each token chooses the K of X experts with the highest sigmoid(logit) + bias -------
#
# The bias only chooses. A chosen expert's score, the weight of its output, is the sigmoid alone.
# Experts come best first, a tie goes to the lower one, and NaN is the best, so that it shows.


def route(logits: Array, bias: Array, k: int) -> tuple[Array, Array]:
    """Returns the scores and the chosen experts, (N, K) each. So few numbers need no kernel."""
    _, X = _sizes("NX X", logits, bias)
    if not 1 <= k <= X:
        raise ValueError(f"a token cannot choose {k} of {X} experts")
    scores = _sigmoid(logits.astype(np.promote_types(logits.dtype, np.float32)))
    merit = np.maximum(scores + bias, -3e38)  # minus infinity is kept for those that are taken
    merit = np.fmin(merit, np.inf)  # NaN becomes infinity
    ids = array_module(logits).arange(X)
    chosen = np.empty_like(merit, np.int32, "C", shape=(len(merit), k))
    for n in range(k):  # a CUDA graph could record no sort, and no `stack` of over eight arrays
        chosen[:, n] = merit.argmax(1)
        merit = np.where(ids == chosen[:, n, None], -np.inf, merit)
    return np.take_along_axis(scores, chosen, 1), chosen


def route_backward(dscores: Array, scores: Array, chosen: Array, experts: int) -> Array:
    """A small change of the logits changes no choice, so only the chosen sigmoids have a slope."""
    _sizes("NK NK NK", dscores, scores, chosen)
    dchosen = dscores * scores * (1 - scores)  # (N, K)
    one_hot = chosen.T[..., None] == array_module(chosen).arange(experts, dtype=np.int32)
    return sum(one_hot * dchosen.T[..., None])  # from (K, N, X), over the K choices


# ---- Experts: y[n] = sum_j scores[n, j] * relu(x[n] @ w_up[e])^2 @ w_down[e], e = chosen[n, j] ---
#
# Copy each token once for each of its choices, with the copies sorted by expert. Then come two
# grouped products, and each token adds up its copies. `slots` (N, K) says where those are. A choice
# outside the experts gets slot -1 and adds nothing, which is how callers pad.


def _sort_by_expert(chosen: Array, X: int) -> tuple[Array, Array, Array]:
    """Returns the slots, each slot's token, and `ends`. It is a counting sort: with an expert to a
    row of the table of who chose whom, a running count through that table numbers the copies."""
    xp = array_module(chosen)
    chose = chosen.ravel() == xp.arange(X, dtype=np.int32)[:, None]  # (X, N * K)
    count = chose.cumsum(dtype=np.int32).reshape(X, -1)
    slots = (count * chose).sum(0, dtype=np.int32).reshape(chosen.shape) - 1
    tokens = xp.full(slots.size + 1, -1, np.int32)  # the spare last element takes the -1s
    tokens[slots] = xp.arange(len(slots), dtype=np.int32)[:, None]
    return slots, tokens[:-1], count[:, -1].copy()


def _combine_numpy(copies: Array, slots: Array, scores: Array) -> Array:
    return (scores[..., None] * _embed_numpy(copies, slots)).sum(1)


def _combine_backward_numpy(
    dy: Array, copies: Array, slots: Array, scores: Array
) -> tuple[Array, Array]:
    """A copy gets its token's dy times its score, and a score gets dy . copy."""
    dcopies = embed_backward_numpy(scores[..., None] * dy[:, None], slots, len(copies))
    dscores = (dy[:, None] * _embed_numpy(copies, slots)).sum(2)
    return dcopies, dscores


# The twins write all (N, K, D) gathered numbers, and the kernels use each as it arrives.
@_jit
def _combine_kernel(
    copies: _Pointer, slots: _Pointer, scores: _Pointer, ys: _Pointer,
    N: int, K: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = _own_rows(ROWS)
    col = tl.arange(0, COLS)[None, :]
    y = tl.zeros((ROWS, COLS), tl.float32)
    for j in tl.static_range(K):
        slot = tl.load(slots + row * K + j, row < N, other=-1).to(tl.int64)
        copy = _load(copies + slot * D + col, (slot >= 0) & (col < D))
        y = tl.fma(_load(scores + row * K + j, row < N), copy, y)
    tl.store(ys + row * D + col, y, (row < N) & (col < D))


def _combine(copies: Array, slots: Array, scores: Array) -> Array:
    N, K, _, D = _sizes("NK CD", slots, copies)
    if not _on_gpu(copies):
        return _combine_numpy(copies, slots, scores)
    y = _empty((N, D), copies.dtype)
    rows, cols = _row_tile(D, 2048)
    launch(_combine_kernel, [_cdiv(N, rows)], copies, slots, scores, y, N, K, D, rows, cols)
    return y


@_jit
def _combine_backward_kernel(
    dys: _Pointer, copies: _Pointer, slots: _Pointer, scores: _Pointer,
    dcopies: _Pointer, dscores: _Pointer,
    N: int, K: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = _own_rows(ROWS)
    col = tl.arange(0, COLS)[None, :]
    dy = _load(dys + row * D + col, (row < N) & (col < D))
    for j in tl.static_range(K):
        slot = tl.load(slots + row * K + j, row < N, other=-1).to(tl.int64)
        inside = (slot >= 0) & (col < D)
        copy = _load(copies + slot * D + col, inside)
        score = _load(scores + row * K + j, row < N)
        tl.store(dscores + row * K + j, tl.sum(dy * copy, 1, keep_dims=True), row < N)
        tl.store(dcopies + slot * D + col, dy * score, inside)


def _combine_backward(dy: Array, copies: Array, slots: Array, scores: Array) -> tuple[Array, Array]:
    N, D, K, _ = _sizes("ND NK NK CD", dy, scores, slots, copies)
    if not _on_gpu(dy):
        return _combine_backward_numpy(dy, copies, slots, scores)
    dcopies = _empty(copies.shape, ml_dtypes.bfloat16)
    dscores = _empty((N, K), np.float32)
    rows, cols = _row_tile(D, 2048)
    launch(
        _combine_backward_kernel, [_cdiv(N, rows)],
        dy, copies, slots, scores, dcopies, dscores, N, K, D, rows, cols,
    )  # fmt: skip
    return dcopies, dscores


class _ExpertsSaved(NamedTuple):
    slots: Array  # (N, K)
    ends: Array  # (X,)
    copies: Array  # (N * K, D)
    act: Array  # (N * K, F)
    outs: Array  # (N * K, D)


def experts(
    x: Array,
    scores: Array,
    chosen: Array,
    w_up: Array,
    w_down: Array,
    wide: bool = False,
    decode: bool | None = None,
) -> tuple[Array, Array, _ExpertsSaved]:
    """Returns y, the number of tokens that each expert got, and what the backward wants. The
    weights, `wide` and `decode` are as in `grouped_matmul`."""
    _sizes("ND NK NK XDF XFD", x, scores, chosen, w_up, w_down)
    slots, tokens, ends = _sort_by_expert(chosen, len(w_up))
    copies = embed(x, tokens)
    act = grouped_matmul(copies, w_up, ends, relu2=True, decode=decode)
    outs = grouped_matmul(act, w_down, ends, wide=wide, decode=decode)
    load = np.concatenate([ends[:1], ends[1:] - ends[:-1]])
    return _combine(outs, slots, scores), load, _ExpertsSaved(slots, ends, copies, act, outs)


def experts_backward(
    dy: Array, scores: Array, w_up: Array, w_down: Array, saved: _ExpertsSaved
) -> tuple[Array, Array, Array, Array]:
    """Returns the gradients of x, scores, w_up and w_down. The backward of copying a token is to
    add up its copies' gradients, which is `_combine` with scores of one."""
    _check_types(dy)
    slots, ends, copies, act, outs = saved
    douts, dscores = _combine_backward(dy, outs, slots, scores)
    dup, dw_down = grouped_matmul_backward(douts, act, w_down, ends, after_relu2=True)
    dcopies, dw_up = grouped_matmul_backward(dup, copies, w_up, ends)
    dx = _combine(dcopies, slots, np.ones_like(scores))
    return dx, dscores, dw_up, dw_down


# ---- FP8: products of 8-bit numbers, at up to twice bfloat16's speed -----------------------------
#
#              sign  exponent  mantissa   rounds by up to   full precision from   largest
#     e4m3       1       4         3           1 / 16              2^-6               448
#     e5m2       1       5         2           1 / 8               2^-14           57,344
#
# So between 4 and 8, e4m3 has 4, 4.5, 5 and so on, and rounds 5.3 to 5.5. e5m2 has 4, 5, 6 and 7.
# The errors of a long sum's terms mostly cancel, which is why a product can bear them. Activations
# and weights take e4m3. Gradients vary far more in size, and take e5m2 (Micikevicius et al., 2022).
#
# Neither range is wide, so an array is stored as 8-bit *codes* times one *scale*. Ours is a power
# of two, which changes no mantissa. So any scale gives the same numbers, for as long as none
# overflows and none sinks to the bottom of the range.
#
# The usual scale comes from the array's *peak*, its largest size. But the peak is known only once
# the whole array has been made and written, and then a cast must read it again. So we guess, as the
# attention kernel does. The kernel that makes an array runs three times:
#
#     1. On the first 256 rows, only to find their peak. Its codes are overwritten.
#     2. On all rows, with a scale that leaves room above that peak. It notes the true one.
#     3. With a scale for the true peak. If the guess held, as it nearly always does, this run
#        returns at once.
#
# This and the next two sections add ops that take the places of `matmul`, `swiglu` and the head's
# backward. They use the core's handle of cuBLAS, and add two rows to `_CUDA_TYPES`.


class _Kind(NamedTuple):
    name: str  # in ml_dtypes
    largest: float
    aim: float  # a true peak is scaled to between this and twice this


_E4M3 = _Kind("float8_e4m3fn", 448.0, 128.0)
_E5M2 = _Kind("float8_e5m2", 57_344.0, 16_384.0)
_AIM_OF_A_GUESS = 8.0  # so e4m3 is precise from 512 times less to 28 times more
_FIRST_ROWS = 256
_LEAST_SCALE = 2.0**-126  # whose inverse still is a float32


@dataclass(frozen=True)
class Fp8:
    """An array (..., D), seen as (N, D). An FP8 product wants the terms of each sum side by side in
    memory, and a backward sums along the other axis than the forward. So the codes are kept in both
    orders. One that no product will read is None.

    On a GPU they are bytes, in rows that zeros pad to a multiple of 16. A twin keeps floats.
    """

    shape: tuple[int, ...]
    kind: _Kind
    scale: Array  # (1,)
    by_rows: Array  # (N, D)
    by_columns: Array  # (D, N)

    @property
    def T(self) -> Fp8:
        transposed = self.shape[-1], math.prod(self.shape[:-1])
        return Fp8(transposed, self.kind, self.scale, self.by_columns, self.by_rows)

    def __getitem__(self, index: int) -> Fp8:
        """One matrix of a stack."""
        count, height, _ = self.shape
        top = range(count)[index] * height
        rows = slice(top, top + height)
        by_columns = self.by_columns[:, rows]
        return Fp8(self.shape[1:], self.kind, self.scale, self.by_rows[rows], by_columns)


def _scale_for(x: Array, aim: float) -> Array:
    """The power of two that puts x's peak between aim and 2 * aim."""
    mantissa, exponent = np.frexp(np.abs(x).max(keepdims=True).ravel())
    one = np.ceil(mantissa)  # from 0.5..1. But 0, infinity and NaN stay as they are
    power_of_two = np.ldexp(one, exponent - 1)
    return np.maximum(power_of_two / aim, _LEAST_SCALE)


def _small_float(name: str) -> np.dtype:
    """One of the types that NumPy lacks. Importing them takes a while, so it waits until now."""
    return getattr(import_module("ml_dtypes"), name)


def _round_numpy(x: Array, kind: _Kind) -> Array:
    return x.astype(_small_float(kind.name)).astype(x.dtype)


def _to_fp8_numpy(x: Array, kind: _Kind) -> Fp8:
    rows = _flat(x).astype(np.promote_types(x.dtype, np.float32), copy=False)
    scale = _scale_for(rows[:_FIRST_ROWS], _AIM_OF_A_GUESS)
    guess_holds = np.abs(rows).max() < scale * kind.largest  # which no NaN is
    if not guess_holds:
        scale = _scale_for(rows, kind.aim)
    codes = _round_numpy(rows / scale, kind)
    return Fp8(x.shape, kind, scale, codes, codes.T)


# Each run leaves the next a *note* of two numbers: its scale, and the peak that it found.
@_jit
def _next_scale(
    before: _Pointer, note: _Pointer, aim: float, limit: float, LEAST: tl.constexpr = _LEAST_SCALE
) -> tuple[_Tile, _Tile]:
    """Whether the run before kept its codes below the limit, and the scale to go on with."""
    old_scale = tl.load(before)
    peak = tl.load(before + 1)
    is_done = peak < old_scale * limit
    exponent_alone = peak.to(tl.int32, bitcast=True) & 0x7F800000
    power_of_two = exponent_alone.to(tl.float32, bitcast=True)
    scale = tl.where(is_done, old_scale, tl.maximum(power_of_two / aim, LEAST))
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(note, scale)
    return is_done, scale


@_jit
def _size_bits(tile: _Tile) -> _Tile:
    """Without the sign, a float's bits order as its size does, and a NaN's are the largest."""
    return tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@_jit
def _note_peak(note: _Pointer, bits: _Tile) -> None:
    """Here programs do share an address. But a maximum, unlike a sum, is the same in any order."""
    tl.atomic_max(note.to(tl.pointer_type(tl.int32)) + 1, tl.max(bits), sem="relaxed")


def _three_runs(
    kernel: triton.JITFunction, shape: tuple[int, int], kind: _Kind, *args: object, **named: object
) -> Array:
    """Has a kernel make codes of this shape, and returns their scale. `args` are its first."""
    N, D = shape
    notes = cp.zeros((4, 4), np.float32)  # the first stays blank. cuBLAS wants rows of 16 bytes

    def run(number: int, rows: int, aim: float, limit: float = 0.0, tiles: int = 1) -> None:
        """It returns at once if the run before kept its codes below the limit: never, for 0."""
        launch(
            kernel, [_cdiv(D, 128), _cdiv(rows, 64 * tiles)],
            *args, notes[number - 1], notes[number], aim, limit, tiles, **named, num_warps=8,
        )  # fmt: skip

    run(1, min(N, _FIRST_ROWS), _AIM_OF_A_GUESS)
    run(2, N, _AIM_OF_A_GUESS)
    # Even a program that returns at once takes time. So start few, each with many tiles to make.
    run(3, N, kind.aim, limit=kind.largest, tiles=32)
    return notes[3, :1]


def _empty_codes(rows: int, cols: int) -> Array:
    return _empty((rows, _cdiv(cols, 16) * 16), np.uint8)


def _codes(x: Array, kind: _Kind) -> SimpleNamespace:
    """An array of bytes, as the FP8 numbers that it holds."""
    return SimpleNamespace(data_ptr=_pointer(x).data_ptr, dtype=np.dtype(kind.name))


def _tiled_codes(x: Array, kind: _Kind, rows: int, cols: int) -> _Descriptor:
    """`_tiled`, for an array of bytes."""
    tiles = _descriptor(x, rows, cols)
    tiles.base = _codes(x, kind)
    return tiles


@_jit
def _own_tile(iteration: int) -> tuple[_Tile, _Tile]:
    """The programs' tiles of 64 x 128 lie side by side, and each iteration moves them all down."""
    down = iteration * tl.num_programs(1) + tl.program_id(1)
    row = down.to(tl.int64) * 64 + tl.arange(0, 64)[:, None]
    col = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)[None, :]
    return row, col


# A store rounds to its pointer's type. Adding zero only changes -0 to 0, but it makes this a second
# cast. Where one cast feeds stores in both orders, CUDA 12's assembler gives wrong bytes.
@_jit
def _store_by_columns(
    by_columns: _Pointer, x: _Tile, row: _Tile, col: _Tile, padded: int, D: int
) -> None:
    tl.store(by_columns + col * padded + row, x + 0.0, (row < padded) & (col < D))


@_jit
def _to_fp8_kernel(
    xs: _Pointer, stride: int, by_rows: _Pointer, by_columns: _Pointer, N: int, padded: int, D: int,
    before: _Pointer, note: _Pointer, aim: float, limit: float, TILES: tl.constexpr,
    IS_GATE_UP: tl.constexpr = False,
) -> None:  # fmt: skip
    is_done, scale = _next_scale(before, note, aim, limit)
    if is_done:
        return
    for iteration in range(TILES):
        row, col = _own_tile(iteration)
        inside = (row < N) & (col < D)
        at = xs + row * stride + col
        x = _load(at, inside)
        if IS_GATE_UP:  # for the next section: cast silu(gate) * up
            x = x * tl.sigmoid(x) * _load(at + D, inside)
        scaled = x * (1 / scale)
        tl.store(by_rows + row * D + col, scaled, inside)
        if by_columns is not None:
            _store_by_columns(by_columns, scaled, row, col, padded, D)
        _note_peak(note, _size_bits(x))


def to_fp8(x: Array, is_gradient: bool = False) -> Fp8:
    """From (..., D) to e4m3, or to e5m2 for a gradient. On a GPU, 16 must divide D."""
    kind = _E5M2 if is_gradient else _E4M3
    if not _on_gpu(x):
        return _to_fp8_numpy(x, kind)
    matrix = _flat(x)
    N, D = matrix.shape
    _check_fp8(D)
    by_rows = _empty_codes(N, D)
    by_columns = _empty_codes(D, N)
    scale = _three_runs(
        _to_fp8_kernel, (N, D), kind,
        *_view(matrix), _codes(by_rows, kind), _codes(by_columns, kind), N, by_columns.shape[1], D,
    )  # fmt: skip
    return Fp8(x.shape, kind, scale, by_rows, by_columns)


def _check_fp8(width: int) -> None:
    if _chip() < 89:
        raise ValueError("this GPU has no FP8")
    if width % 16:
        raise ValueError(f"FP8 takes widths that are multiples of 16, not {width}")


def _check_operands(*operands: Fp8) -> None:
    if not all(isinstance(x, Fp8) for x in operands):
        raise TypeError("an FP8 product takes what `to_fp8` returns")


# FP8 products are in cuBLASLt, which cuBLAS brings along. These are its header's numbers.
_CUDA_TYPES["float8_e4m3fn"] = 28
_CUDA_TYPES["float8_e5m2"] = 29
_TRANSPOSE_A = 3
_SCALE_OF_A = 17
_SCALE_OF_B = 18
_FAST_SUMS = 25


def _cublas_fp8_gemm(x: Fp8, w: Fp8, y: Array, beta: float) -> None:
    """y = x @ w + beta * y. cuBLASLt takes small objects that describe the product and each matrix,
    and that must be destroyed again."""
    cublas = _cublas(y.device.id)
    with ExitStack() as made:

        def describe(what: str, *args: object) -> ctypes.c_void_p:
            descriptor = ctypes.c_void_p()
            cublas.call(f"cublasLt{what}Create", ctypes.byref(descriptor), *args)
            made.callback(cublas.call, f"cublasLt{what}Destroy", descriptor)
            return descriptor

        def matrix(array: Array, kind: int) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
            rows, cols = array.shape
            sizes = map(ctypes.c_int64, [cols, rows, max(cols, _stride(array))])
            return ctypes.c_void_p(array.data.ptr), describe("MatrixLayout", kind, *sizes)

        # Fast sums keep about 14 bits, which is plenty for a few terms that end in bfloat16. Longer
        # ones gain no time, and are 1% off at 2,048 terms that do not cancel.
        is_short = x.shape[-1] <= 512 and y.dtype != np.float32
        product = describe("MatmulDesc", _SUMS_IN_FLOAT32, _CUDA_TYPES["float32"])
        for name, value in (
            (_TRANSPOSE_A, ctypes.c_int(1)),
            (_SCALE_OF_A, ctypes.c_void_p(w.scale.data.ptr)),
            (_SCALE_OF_B, ctypes.c_void_p(x.scale.data.ptr)),
            (_FAST_SUMS, ctypes.c_int8(is_short)),
        ):
            size = ctypes.c_size_t(ctypes.sizeof(value))
            cublas.call("cublasLtMatmulDescSetAttribute", product, name, ctypes.byref(value), size)
        scratch = cp.cuda.alloc(_WORKSPACE.value)
        result = matrix(y, _CUDA_TYPES[y.dtype.name])
        cublas.call(
            "cublasLtMatmul",
            cublas.handle,
            product,
            ctypes.byref(ctypes.c_float(1)),
            *matrix(w.by_columns, _CUDA_TYPES[w.kind.name]),
            *matrix(x.by_rows, _CUDA_TYPES[x.kind.name]),
            ctypes.byref(ctypes.c_float(beta)),
            *result,  # to be read,
            *result,  # and to be written
            None,  # it picks the algorithm
            ctypes.c_void_p(scratch.ptr),
            _WORKSPACE,
            ctypes.c_void_p(cp.cuda.get_current_stream().ptr),
        )


def _cublas_fp8_matmul(x: Fp8, w: Fp8, wide: bool, add_to: Array | None) -> Array:
    N, _, F = _sizes("ND FD NF", x.by_rows, w.by_columns, add_to)
    _check_fp8(F)
    if add_to is None:
        y = _empty((N, F), np.float32 if wide else ml_dtypes.bfloat16)
    else:
        y = add_to
        is_transposed, _ = _cublas_matrix(y)
        if is_transposed:
            raise ValueError(f"the rows of `add_to` must be dense, and its strides are {y.strides}")
    _cublas_fp8_gemm(x, w, y, beta=0 if add_to is None else 1)
    return y


def fp8_product(x: Fp8, w: Fp8, wide: bool = False, add_to: Array | None = None) -> Array:
    """x @ w, as `matmul` gives it."""
    _check_operands(x, w)
    if x.by_rows is None or w.by_columns is None or x.kind == w.kind == _E5M2:
        raise ValueError(
            "an FP8 product takes x by rows and w by columns, and one gradient at most"
        )
    if x.shape[-1] != math.prod(w.shape[:-1]):
        raise ValueError(f"cannot multiply {x.shape} by {w.shape}")
    if _on_gpu(x.scale):
        y = _cublas_fp8_matmul(x, w, wide, add_to)
    else:
        y = _added((x.by_rows * x.scale) @ (w.by_columns * w.scale).T, add_to)
    return y.reshape(*x.shape[:-1], -1)


def matmul_fp8(x: Array, w: Fp8) -> tuple[Array, Fp8]:
    """Returns x @ w, and what the backward wants of x: half the bytes that bfloat16 would keep."""
    narrow = to_fp8(x)
    return fp8_product(narrow, w), replace(narrow, by_rows=None)


def matmul_fp8_backward(
    dy: Array, x: Fp8, w: Fp8, add_to: Array | None = None
) -> tuple[Array, Array]:
    """`matmul_backward`. Rounding has no useful slope, so it is passed over as if it were not
    there: the *straight-through estimator*."""
    return _fp8_product_backward(to_fp8(dy, is_gradient=True), x, w, add_to)


def _fp8_product_backward(dy: Fp8, x: Fp8, w: Fp8, add_to: Array | None) -> tuple[Array, Array]:
    return fp8_product(dy, w.T), fp8_product(x.T, dy, wide=True, add_to=add_to)


# ---- SwiGLU in FP8 -------------------------------------------------------------------------------
#
# act, and the gradients of gate and up, are half of all that a layer casts. Their kernels cast them
# on the way out, so that they never exist in bfloat16. The backward wants act by columns, and makes
# it again. Unlike bfloat16's, these kernels gain nothing by holding the products too.


class _SwigluFp8Saved(NamedTuple):
    x: Fp8
    gate_up: Array  # (N, 2F)
    act_scale: Array


def _act_fp8_numpy(gate_up: Array) -> Fp8:
    gate, up = np.split(gate_up, 2, axis=1)
    return to_fp8(silu(gate) * up)


def _act_fp8_backward_numpy(dact: Array, gate_up: Array) -> Fp8:
    gate, up = np.split(gate_up, 2, axis=1)
    dgate = silu_backward(dact * up, gate)
    dup = dact * silu(gate)
    return to_fp8(np.concatenate([dgate, dup], axis=1), is_gradient=True)


def _act_fp8(gate_up: Array) -> Fp8:
    if not _on_gpu(gate_up):
        return _act_fp8_numpy(gate_up)
    N = len(gate_up)
    F = gate_up.shape[1] // 2
    _check_fp8(F)
    by_rows = _empty_codes(N, F)
    scale = _three_runs(
        _to_fp8_kernel, (N, F), _E4M3,
        *_view(gate_up), _codes(by_rows, _E4M3), None, N, N, F, IS_GATE_UP=True,
    )  # fmt: skip
    return Fp8((N, F), _E4M3, scale, by_rows, by_columns=None)


def swiglu_fp8(x: Array, w_gate_up: Fp8, w_down: Fp8) -> tuple[Array, _SwigluFp8Saved]:
    """`swiglu` for x (N, D), with weights from `to_fp8`."""
    _sizes("ND", x)
    gate_up, kept = matmul_fp8(x, w_gate_up)
    act = _act_fp8(gate_up)
    return fp8_product(act, w_down), _SwigluFp8Saved(kept, gate_up, act.scale)


@_jit
def _act_fp8_backward_kernel(
    dacts: _Pointer, gate_up: _Pointer, act_columns: _Pointer, act_scale: _Pointer,
    by_rows: _Pointer, by_columns: _Pointer, N: int, padded: int, F: int,
    before: _Pointer, note: _Pointer, aim: float, limit: float, TILES: tl.constexpr,
) -> None:  # fmt: skip
    is_done, scale = _next_scale(before, note, aim, limit)
    if is_done:
        return
    for iteration in range(TILES):
        row, col = _own_tile(iteration)
        inside = (row < N) & (col < F)
        at = row * 2 * F + col  # of the gate. Its up is F further on
        dact = _load(dacts + row * F + col, inside)
        gate = _load(gate_up + at, inside)
        up = _load(gate_up + at + F, inside)

        sigmoid = tl.sigmoid(gate)
        opening = gate * sigmoid
        act = opening * up
        dgate = dact * up * sigmoid * (1 + gate * (1 - sigmoid))
        dup = dact * opening
        _note_peak(note, tl.maximum(_size_bits(dgate), _size_bits(dup)))

        inverse = 1 / scale
        tl.store(by_rows + at, dgate * inverse, inside)
        tl.store(by_rows + at + F, dup * inverse, inside)
        _store_by_columns(by_columns, dgate * inverse, row, col, padded, F)
        _store_by_columns(by_columns, dup * inverse, row, col + F, padded, 2 * F)
        _store_by_columns(act_columns, act * (1 / tl.load(act_scale)), row, col, padded, F)


def _act_fp8_backward(dact: Array, saved: _SwigluFp8Saved) -> tuple[Fp8, Fp8]:
    """Returns act, and the gradient of gate_up."""
    N, F = _sizes("NF NF", dact, np.split(saved.gate_up, 2, axis=1)[0])
    if not _on_gpu(dact):
        return _act_fp8_numpy(saved.gate_up), _act_fp8_backward_numpy(dact, saved.gate_up)
    act = Fp8((N, F), _E4M3, saved.act_scale, by_rows=None, by_columns=_empty_codes(F, N))
    by_rows = _empty_codes(N, 2 * F)
    by_columns = _empty_codes(2 * F, N)
    scale = _three_runs(
        _act_fp8_backward_kernel, (N, F), _E5M2,
        dact, saved.gate_up, _codes(act.by_columns, _E4M3), act.scale,
        _codes(by_rows, _E5M2), _codes(by_columns, _E5M2), N, by_columns.shape[1], F,
    )  # fmt: skip
    return act, Fp8((N, 2 * F), _E5M2, scale, by_rows, by_columns)


def swiglu_fp8_backward(
    dy: Array,
    w_gate_up: Fp8,
    w_down: Fp8,
    saved: _SwigluFp8Saved,
    add_to: tuple[Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """`swiglu_backward`: returns the gradients of x, w_gate_up and w_down."""
    gate_up_sum, down_sum = add_to or (None, None)
    narrow = to_fp8(dy, is_gradient=True)
    act, dgate_up = _act_fp8_backward(fp8_product(narrow, w_down.T), saved)
    dw_down = fp8_product(act.T, narrow, wide=True, add_to=down_sum)
    dx, dw_gate_up = _fp8_product_backward(dgate_up, saved.x, w_gate_up, gate_up_sum)
    return dx, dw_gate_up, dw_down


# ---- The head in FP8 -----------------------------------------------------------------------------
#
# bfloat16's head stores exp(logits), and divides by their total later. FP8 has no range for that:
# what it stores must be the logits' gradient itself, dloss * (softmax - onehot). So the logits are
# made twice, first for their log-sum-exp alone. Four products in FP8 still beat three in bfloat16.
# No guess is needed here, since the largest dloss bounds that gradient.


def _head_error_fp8_numpy(
    dloss: Array, x: Fp8, table: Fp8, targets: Array, scale: Array
) -> tuple[Array, Fp8]:
    logits = fp8_product(x, table.T)
    codes = _round_numpy(_cross_entropy_backward_numpy(dloss, logits, targets) / scale, _E5M2)
    return _cross_entropy_numpy(logits, targets), Fp8(logits.shape, _E5M2, scale, codes, codes.T)


# The online softmax. SPLITS programs share a row's vocabulary. `factor` takes a product of codes to
# a logit in powers of two.
@_jit
def _head_lse_fp8_kernel(
    x: _Tiled, table: _Tiled, factors: _Pointer, lses: _Pointer, N: int, V: int, D: int,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    split = tl.program_id(0)
    top = tl.program_id(1) * x.block_shape[0]
    factor = tl.load(factors)
    peak = tl.full((x.block_shape[0],), -1e30, tl.float32)
    total = tl.full((x.block_shape[0],), 0, tl.float32)
    for left in range(split * table.block_shape[0], V, SPLITS * table.block_shape[0]):
        logits = _logits(x, table, top, left, V, D)
        new_peak = tl.maximum(peak, tl.max(logits, 1) * factor)
        exps = tl.exp2(logits * factor - new_peak[:, None])
        total = total * tl.exp2(peak - new_peak) + tl.sum(exps, 1)
        peak = new_peak
    row = top + tl.arange(0, x.block_shape[0])
    tl.store(lses + split * N + row, peak + tl.log2(total), row < N)


@_jit
def _head_error_fp8_kernel(
    x: _Tiled, table: _Tiled, factors: _Pointer, lses: _Pointer, targets: _Pointer,
    dlosses: _Pointer, losses: _Pointer, by_rows: _Tiled, by_columns: _Tiled,
    N: int, V: int, D: int, PATCH: tl.constexpr, CAST_TWICE: tl.constexpr,
    LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    top, left = _own_corner(x.block_shape[0], table.block_shape[0], PATCH)
    row = top + tl.arange(0, x.block_shape[0])
    lse = _load(lses + row, row < N)
    dloss = _load(dlosses + row, row < N)  # over the scale
    target = tl.load(targets + row, row < N, other=-1)
    is_here = (left <= target) & (target < tl.minimum(left + table.block_shape[0], V))
    has_a_target = tl.max(is_here.to(tl.int32)) > 0
    factor = tl.load(factors)

    log_p = _logits(x, table, top, left, V, D) * factor - lse[:, None]
    if has_a_target:  # as few tiles have
        is_target = (target - left)[:, None] == tl.arange(0, table.block_shape[0])[None, :]
        tl.store(losses + row, tl.sum(tl.where(is_target, log_p, 0.0), 1) / -LOG2_E, is_here)
        error = tl.exp2(log_p) - is_target
    else:
        error = tl.exp2(log_p)
    error *= dloss[:, None]
    by_rows.store([top, left], error.to(by_rows.dtype))
    if CAST_TWICE:  # see `_store_by_columns`. For an H100, these two stores compile safely
        error += 0.0
    by_columns.store([left, top], error.to(by_columns.dtype).T)


_SPLITS = 16


def _head_error_fp8(
    dloss: Array, x: Fp8, table: Fp8, targets: Array, scale: Array
) -> tuple[Array, Fp8]:
    """The losses, and the gradient of the logits at this scale."""
    N, D, V = _sizes("ND VD N N", x.by_rows, table.by_rows, dloss, targets)
    if not _on_gpu(dloss):
        return _head_error_fp8_numpy(dloss, x, table, targets, scale)
    # Two tiny scales could make 0, which times the minus infinity past the table's end is NaN.
    factors = np.maximum(x.scale * table.scale, _LEAST_SCALE) * _LOG2_E

    rows, cols, step, options = _tile("logits")
    step *= 2  # the same bytes hold twice the numbers
    x_tiles = _tiled_codes(x.by_rows, x.kind, rows, step)
    table_tiles = _tiled_codes(table.by_rows, table.kind, cols, step)

    parts = _empty((_SPLITS, N), np.float32)
    launch(
        _head_lse_fp8_kernel, [_SPLITS, _cdiv(N, rows)],
        x_tiles, table_tiles, factors, parts, N, V, D, _SPLITS, **options,
    )  # fmt: skip
    lses = _logsumexp(parts.T / _LOG2_E) * _LOG2_E  # so few numbers need no kernel of ours

    losses = np.full_like(lses, np.nan)  # a target outside the table has no loss
    error = Fp8((N, V), _E5M2, scale, _empty_codes(N, V), _empty_codes(V, N))
    by_rows = _tiled_codes(error.by_rows, _E5M2, rows, cols)
    by_columns = _tiled_codes(error.by_columns, _E5M2, cols, rows)
    launch(
        _head_error_fp8_kernel, [_cdiv(N, rows), _cdiv(V, cols)],
        x_tiles, table_tiles, factors, lses, targets, dloss / scale, losses, by_rows, by_columns,
        N, V, D, PATCH=16 if D >= 1024 else 1, CAST_TWICE=_chip() != 90, **options,
    )  # fmt: skip
    return losses, error


def head_fp8_backward(
    dloss: Array, x: Array, table: Fp8, targets: Array, chunk: int, add_to: Array | None = None
) -> tuple[Array, Array, Array]:
    """`chunked_linear_loss_backward` for the cross-entropy, with a table from `to_fp8`. The
    table's gradient is summed into `add_to`, if there is one."""
    _sizes("N ND", dloss, x)
    _check_operands(table)
    wide = np.promote_types(x.dtype, np.float32)
    losses = np.empty_like(dloss, wide)
    dx = np.empty_like(x, order="C")
    dtable = np.zeros_like(x, wide, order="C", shape=table.shape) if add_to is None else add_to
    scale = _scale_for(dloss, _E5M2.aim)
    for part in _chunks(x, targets, chunk):
        narrow = to_fp8(x[part])
        losses[part], error = _head_error_fp8(dloss[part], narrow, table, targets[part], scale)
        dx[part] = fp8_product(error, table)
        fp8_product(error.T, narrow, add_to=dtable)
        del error  # before the next chunk's is made
    return losses, dx, dtable


# ---- FP4: numbers of four bits, and their product. The model does not use it ---------------------
#
# A sign, two bits of exponent and one of mantissa (e2m1) give eight sizes: 0, 0.5, 1, 1.5, 2, 3, 4
# and 6. That is far too narrow a range for a matrix, so every 32 numbers of a row share a *scale*,
# a power of two. This is the Open Compute Project's MXFP4, which Blackwell's tensor cores multiply
# as it is.
#
#     codes    (N, D / 2)    a byte has two numbers, the first in its low half: 8 * sign + size
#     scales   (N, D / 32)   a byte s means 2^(s - 127), and 255 for a block that is not finite
#
# The scale puts a block's largest number between 4 and 8. Each is rounded to the nearest size, and
# a tie goes to the even code.
#
# This adds `to_fp4` and `matmul_fp4`, for programs of your own. They need only the core's `launch`.


def _to_fp4_numpy(x: Array) -> tuple[Array, Array]:
    blocks = x.reshape(len(x), -1, 32).astype(np.float64)
    largest = np.abs(blocks).max(2)
    is_finite = np.isfinite(largest)
    _, exponent = np.frexp(np.where(is_finite, largest, 0).clip(2.0**-125))  # 4 is 0.5 * 2^3
    scaled = np.where(is_finite[..., None], blocks, 0) / 2.0 ** (exponent[..., None] - 3)
    scaled = scaled.clip(-6, 6) + 0.0  # adding zero makes -0 into 0
    codes = scaled.astype(_small_float("float4_e2m1fn")).view(np.uint8).reshape(len(x), -1)
    scales = np.where(is_finite, exponent - 3 + 127, 255)
    return codes[:, ::2] + 16 * codes[:, 1::2], scales.astype(np.uint8)


def _from_fp4_numpy(codes: Array, scales: Array) -> Array:
    halves = np.stack([codes % 16, codes // 16], axis=2).reshape(len(codes), -1)
    numbers = halves.view(_small_float("float4_e2m1fn")).astype(np.float64)
    return numbers * np.where(scales == 255, np.nan, 2.0 ** (scales - 127.0)).repeat(32, axis=1)


# A float32's bits are a sign, 8 bits of exponent plus 127, and 23 of mantissa. So a scale is read
# off the largest number's bits, and its inverse is written as bits.
@_jit
def _to_fp4_kernel(
    xs: _Pointer, codes: _Pointer, scales: _Pointer, blocks: int, ROWS: tl.constexpr
) -> None:
    block = _own_rows(ROWS)
    x = _load(xs + block * 32 + tl.arange(0, 32)[None, :], block < blocks)
    exponent = tl.max((x.to(tl.int32, bitcast=True) >> 23) & 255, 1, keep_dims=True)
    is_finite = exponent < 255
    scale = tl.maximum(exponent - 2, 0)
    inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)
    scaled = tl.where(is_finite, x * inverse, 0.0)

    size = tl.abs(scaled)
    code = tl.where(scaled < 0, 8, 0)  # and one more for each midpoint that it has passed
    code += (size > 0.25).to(tl.int32) + (size > 1.25) + (size > 2.5) + (size > 5.0)
    code += (size >= 0.75).to(tl.int32) + (size >= 1.75) + (size >= 3.5)
    first, second = tl.split(code.reshape(ROWS, 16, 2))
    tl.store(codes + block * 16 + tl.arange(0, 16)[None, :], first + 16 * second, block < blocks)
    tl.store(scales + block, tl.where(is_finite, scale, 255), block < blocks)


def to_fp4(x: Array) -> tuple[Array, Array]:
    """From (N, D) to the codes and the scales. 32 must divide D."""
    N, D = _sizes("ND", x)
    if D % 32:
        raise ValueError(f"FP4 takes rows in blocks of 32, not of {D} numbers")
    if not _on_gpu(x):
        return _to_fp4_numpy(x)
    codes = _empty((N, D // 2), np.uint8)
    scales = _empty((N, D // 32), np.uint8)
    launch(_to_fp4_kernel, [_cdiv(scales.size, 128)], x, codes, scales, scales.size, ROWS=128)
    return codes, scales


# The textbook product, with `tl.dot_scaled`. A chip with no FP4 unpacks each tile to bfloat16.
@_jit
def _fp4_tile(
    array: _Pointer, row: _Tile, rows: int, step: int, width: int, COLS: tl.constexpr
) -> _Tile:
    """These rows of a (rows, width) array, and its columns of this step."""
    col = step * COLS + tl.arange(0, COLS)[None, :]
    return tl.load(array + row * width + col, (row < rows) & (col < width), other=0)


@_jit
def _matmul_fp4_kernel(
    x_codes: _Pointer, x_scales: _Pointer, w_codes: _Pointer, w_scales: _Pointer, y: _Pointer,
    N: int, D: tl.constexpr, F: int, T: tl.constexpr,
) -> None:  # fmt: skip
    top, left = _own_corner(T, T, patch=16)
    x_row = top.to(tl.int64) + tl.arange(0, T)[:, None]
    w_row = left.to(tl.int64) + tl.arange(0, T)[:, None]
    total = tl.zeros((T, T), tl.float32)
    for step in range(tl.cdiv(D, T)):
        x = _fp4_tile(x_codes, x_row, N, step, D // 2, T // 2)
        w = _fp4_tile(w_codes, w_row, F, step, D // 2, T // 2)
        x_scale = _fp4_tile(x_scales, x_row, N, step, D // 32, T // 32)
        w_scale = _fp4_tile(w_scales, w_row, F, step, D // 32, T // 32)
        total = tl.dot_scaled(x, x_scale, "e2m1", w.T, w_scale, "e2m1", total)
    tl.store(y + x_row * F + w_row.T, total, (x_row < N) & (w_row.T < F))


def matmul_fp4(x_codes: Array, x_scales: Array, w_codes: Array, w_scales: Array) -> Array:
    """x (N, D) times w (F, D) transposed, in float32. Both are as `to_fp4` gives them."""
    N, width, blocks, F = _sizes("NC NS FC FS", x_codes, x_scales, w_codes, w_scales)
    are_bytes = all(x.dtype == np.uint8 for x in (x_codes, x_scales, w_codes, w_scales))
    if width != 16 * blocks or not are_bytes:
        raise ValueError("FP4 takes uint8 arrays, with one scale for every 16 bytes of codes")
    if not _on_gpu(x_codes):
        y = _from_fp4_numpy(x_codes, x_scales) @ _from_fp4_numpy(w_codes, w_scales).T
        return y.astype(np.float32)
    y = _empty((N, F), np.float32)
    launch(
        _matmul_fp4_kernel, [_cdiv(N, 128), _cdiv(F, 128)],
        x_codes, x_scales, w_codes, w_scales, y, N, 2 * width, F, T=128, num_warps=8, num_stages=2,
    )  # fmt: skip
    return y


# ---- Streams: kernels side by side ---------------------------------------------------------------
#
# This adds `Streams`. No op knows of it: each launches on CuPy's current stream, which it sets.


class Streams:
    """Kernels on different *streams* may run at once, and a graph records them as branches. That
    pays for kernels which are too small to fill the chip."""

    def __init__(self, count: int) -> None:
        self._streams = [cp.cuda.Stream(non_blocking=True) for _ in range(count)]
        # A task is kept until it is waited for, so that the arrays which it holds are not reused.
        self._started: list[tuple[cp.cuda.Event, Callable[[], object]]] = []

    def start(self, task: Callable[[], object], lane: int = 0) -> None:
        """Its kernels come after all that has been launched, and beside what is launched next.
        The tasks of one lane run in order, so a later one may read what an earlier one writes. A
        task must hold the arrays that it uses, as a closure or a partial does."""
        self.wait(but=len(self._streams) - 1)  # which bounds the memory that is held
        stream = self._streams[lane % len(self._streams)]
        stream.wait_event(cp.cuda.get_current_stream().record())
        with stream:
            task()
        self._started.append((stream.record(), task))

    def wait(self, but: int = 0) -> None:
        """What is launched next comes after all tasks, `but` so many of the newest."""
        while len(self._started) > but:
            finished, _ = self._started.pop(0)
            cp.cuda.get_current_stream().wait_event(finished)


# ---- Compiling side by side ----------------------------------------------------------------------
#
# Triton compiles a kernel at its first launch, and Python waits: a second or so each, one after
# another. But nothing runs while a graph is being recorded, so no launch needs the one before it.
# A *rehearsal* is a recording that is thrown away. It skips each kernel that is not there yet, and
# hands it to a thread. Meanwhile Python goes on, and has CuPy compile its own small kernels.
#
# This adds `rehearse`. Its seam is Triton's: a hook that is called in the place of a compilation.


def rehearse(
    graphs: Graphs, function: Callable[..., object], *args: object, rank: int = 0, size: int = 1
) -> None:
    """Compiles the kernels of `graphs.replay(function, *args)`, and runs none. Of `size` processes,
    each compiles its part, and later finds the others' in Triton's cache on the disk.

    A kernel that a thread fails to build is left to its first launch, which builds it or raises.
    Before Python 3.11.8, parsing in several threads at once can fail by chance."""
    caller = threading.current_thread()
    missing: set[str] = set()

    def build(kernel: triton.JITFunction, variant: str) -> None:
        kernel.preload(variant)[1, 1, 1]  # to name a grid also builds its launcher, which is C

    def skips(
        fn: triton.runtime.jit.JitFunctionInfo,
        compile: triton.knobs.JITHookCompileInfo,
        **_: object,
    ) -> bool:
        """The hook, which Triton calls with these names. True drops the compilation and launch."""
        if threading.current_thread() is not caller:  # it is a build, or none of our business
            return False
        variant = compile["specialization_data"]  # the kernel's name, types and constants
        if variant not in missing and len(missing) % size == rank:
            threads.submit(build, fn.jit_function, variant)
        missing.add(variant)
        return True

    knobs = triton.knobs.runtime
    threads = ThreadPoolExecutor(initializer=cp.cuda.Device().use)
    with _driving(), knobs.scope(), threads:
        knobs.jit_cache_hook = skips
        graphs._record(function, args, cp.asarray(_as_bytes(args)))
