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
read the twins, whose names end in `_numpy`. The lesson in mdlm.py is built from the public ones.

A Triton kernel is a function that runs once for each point of a grid. One run, a *program*, asks
where it is (`tl.program_id`), loads a tile of each input into the chip, computes on whole tiles
as NumPy would, and stores a tile. A tile's sides are powers of two, so a mask cuts off what hangs
over an edge. Memory is slow and arithmetic is fast: each kernel here exists to save trips to
memory. No two programs add to one address, so every result repeats bit for bit.

The plumbing is at the end of the file, and need not be read: `_launch(kernel, grid, *arguments)`
starts a kernel, `_empty` allocates, and `_strided` and `_tiled` describe an array to a kernel.

Shapes:  B sequences   L tokens in each   N rows   D model width   F MLP width   V vocabulary
         H query heads   G key/value heads   E elements in a head
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import gc
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

if find_spec("cupy"):
    import cupy as cp
    import ml_dtypes  # for bfloat16
    from cupy import empty as _empty
if find_spec("triton"):
    import triton
    import triton.language as tl
    from triton import jit as _jit
    from triton.language import tensor as _Pointer  # the address of an array's first element
    from triton.language import tensor as _Tile  # a small array inside the chip
    from triton.language import tensor_descriptor as _Tiled  # an array and a tile shape: _tiled
    from triton.tools.tensor_descriptor import TensorDescriptor as _Descriptor
else:
    _jit = staticmethod  # which leaves a function as it is: the kernels are only there to be read

Array: TypeAlias = Any  # a NumPy or a CuPy array

_EPS = 1e-6  # keeps the norm of a zero vector away from zero
_LOG2_E = math.log2(math.e)  # the chip has exp2, and exp(x) = exp2(x * log2(e))
_SAFE = 50.0  # exp(x) for |x| below this can be summed and multiplied within float32's range


def array_module(x: Array) -> Any:
    """`numpy` or `cupy`, whichever x belongs to."""
    return cp if _on_gpu(x) else np


def for_products(x: Array) -> Array:
    """x in the type that large products take: bfloat16 on a GPU, and unchanged on a CPU."""
    if not _on_gpu(x):
        return x
    rows = x.reshape(-1, math.gcd(x.size, 1024))  # our copy converts faster than CuPy's `astype`
    narrow = embed(rows, cp.arange(len(rows)), out=_empty(rows.shape, ml_dtypes.bfloat16))
    return narrow.reshape(x.shape)


def to_host(x: Array) -> np.ndarray:
    """x as a NumPy array. This waits for the GPU."""
    return x.get() if _on_gpu(x) else x


def _on_gpu(x: Array) -> bool:
    return not isinstance(x, (np.ndarray, np.generic))


def _sizes(pattern: str, *arrays: Array) -> list[int]:
    """Check shapes against a pattern such as "ND 2F", and return the letters' sizes: [N, D, F]."""
    sizes = {"2": 2}
    for letters, x in zip(pattern.split(), arrays, strict=True):
        if x is None:  # an optional array
            continue
        if tuple(map(sizes.setdefault, letters, x.shape)) != x.shape or x.ndim != len(letters):
            raise ValueError(f"expected shapes {pattern}, got {list(map(np.shape, arrays))}")
    return list(sizes.values())[1:]


def _flat(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _cdiv(a: Any, b: int) -> Any:
    """a / b, rounded up: how many tiles of b cover a."""
    return -(-a // b)


# ---- Matrix product: y = x @ w -------------------------------------------------------------------


def matmul(x: Array, w: Array, wide: bool = False, add_to: Array | None = None) -> Array:
    """x @ w, for one matrix w or a stack of them. cuBLAS does it on a GPU, with float32 sums.

    `wide` returns those sums as they are, and `add_to` adds the product to an array in place. On a
    GPU, float32 inputs are rounded to 11 bits (TF32), where bfloat16 has 8.
    """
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


# ---- Embedding: y[n] = table[ids[n]] -------------------------------------------------------------


def _embed_numpy(table: Array, ids: Array) -> Array:
    """An id outside the table gives a row of zeros, which is how callers pad."""
    inside = (ids >= 0) & (ids < len(table))
    return np.where(inside[..., None], table[ids * inside], 0)


def embed_backward_numpy(dy: Array, ids: Array, vocab: int) -> Array:
    """A row of the table collects the gradient of every place that it was copied to."""
    inside = (ids >= 0) & (ids < vocab)
    dtable = np.zeros((vocab, dy.shape[-1]), dy.dtype)
    np.add.at(dtable, ids[inside], dy[inside])
    return dtable


def _row_tile(width: int, elements: int = 4096) -> tuple[int, int]:
    """Rows and columns of a tile that holds whole rows, and about this many elements."""
    cols = triton.next_power_of_2(width)
    return max(1, elements // cols), cols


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
    tile = tl.load(table + source * table_stride + col, inside, other=0.0)
    tl.store(y + row * y_stride + col, tile, (row < N) & (col < D))


def embed(table: Array, ids: Array, out: Array | None = None) -> Array:
    """`out` (N, D) takes the result. It and the table may be columns of wider arrays."""
    empty = _empty if _on_gpu(table) else np.empty
    y = empty((*ids.shape, table.shape[1]), table.dtype) if out is None else out
    if not _on_gpu(table):
        y[...] = _embed_numpy(table, ids)
        return y
    V, D, N = _sizes("VD ND N", table, _flat(y), ids.ravel())
    rows, cols = _row_tile(D)
    arrays = *_strided(table), *_strided(_flat(y)), ids
    _launch(_embed_kernel, [_cdiv(N, rows)], *arrays, N, V, D, rows, cols)
    return y


@_jit
def _load(address: _Tile, mask: _Tile) -> _Tile:
    """A tile in float32, with zeros where the mask is false. Kernels can call such helpers."""
    return tl.load(address, mask, other=0.0).to(tl.float32)


# Backward, many rows add to one. Sorted by id, the rows of each id form a run, and one program can
# sum it. But half of a diffusion model's input is one id, the [MASK] token, and that one run would
# keep the whole chip waiting. So a first launch sums every PIECE sorted rows, and a long run is
# summed from those pieces.
@_jit
def _sum_rows(
    x: _Pointer, order: _Pointer, start: int, stop: int,
    D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> _Tile:  # fmt: skip
    """Adds up x[order[start:stop]], or x[start:stop] if there is no order, into ROWS rows."""
    col = tl.arange(0, COLS)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(start, stop, ROWS):
        at = first + tl.arange(0, ROWS)[:, None]
        row = at if order is None else tl.load(order + at, at < stop, other=0)
        total += tl.load(x + row.to(tl.int64) * D + col, (at < stop) & (col < D), other=0.0)
    return total


@_jit
def _embed_backward_kernel(
    dy: _Pointer, order: _Pointer, runs: _Pointer, sums: _Pointer, pieces: _Pointer,
    PIECE: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    run, col = tl.num_programs(0) - 1 - tl.program_id(0), tl.arange(0, COLS)  # [MASK] goes first
    start, stop = tl.load(runs + run), tl.load(runs + run + 1)
    first, last = tl.cdiv(start, PIECE), stop // PIECE  # the pieces that lie wholly in this run
    edge = stop if pieces is None else tl.minimum(first * PIECE, stop)
    total = _sum_rows(dy, order, start, edge, D, ROWS, COLS)
    if pieces is not None and first <= last:
        total += _sum_rows(pieces, None, first, last, D, ROWS, COLS)
        total += _sum_rows(dy, order, last * PIECE, stop, D, ROWS, COLS)
    at, used = sums + run.to(tl.int64) * D + col, (start < stop) & (col < D)
    tl.store(at, tl.load(at, used) + tl.sum(total, 0), used)


def embed_backward(dy: Array, ids: Array, dtable: Array, order: Array | None = None) -> Array:
    """Adds to dtable. `order` is the argsort of the flattened ids, if the caller has it: a CUDA
    graph cannot record CuPy's sort."""
    order = ids.ravel().argsort() if order is None else order
    N, D, V = _sizes("ND N N VD", _flat(dy), ids.ravel(), order, dtable)
    if not _on_gpu(dy):
        return np.add(dtable, embed_backward_numpy(dy, ids, V), out=dtable)
    runs = cp.searchsorted(ids.ravel()[order], cp.arange(V + 1, dtype=ids.dtype))  # their edges
    pieces, tile = cp.zeros((_cdiv(N, 128), D), np.float32), (128, D, *_row_tile(D, 2048))
    even = np.minimum(cp.arange(0, N + 128, 128), N)
    _launch(_embed_backward_kernel, [len(pieces)], dy, order, even, pieces, None, *tile)
    _launch(_embed_backward_kernel, [V], dy, order, runs, dtable, pieces, *tile)
    return dtable


# ---- Gated residual, then RMSNorm with AdaLN modulation ------------------------------------------
#
#     x = x + gate * branch                          ends one branch of a residual network
#     h = x / rms(x) * gain * (1 + scale) + shift    begins the next
#
# x is (B, L, D), and rms(x) is the root of the mean square of a token's D numbers (Zhang and
# Sennrich, 2019). gain, (D,), is a weight. gate, scale and shift are (B, D), and tell of the noise.


def _rms(x: Array, eps: float) -> Array:
    return np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps)


def _rmsnorm_backward_numpy(dy: Array, x: Array, eps: float) -> Array:
    """For y = x / rms(x). Stretching x leaves y alone, so dx is dy with its component along x
    removed, over rms(x)."""
    y = x / (rms := _rms(x, eps))
    return (dy - y * (np.vecdot(dy, y)[..., None] / x.shape[-1])) / rms


def adaln_numpy(x: Array, gain: Array, scale: Any, shift: Any, eps: float = _EPS) -> Array:
    """The second line alone. Here scale and shift are (B, 1, D), or numbers."""
    return x / _rms(x, eps) * (gain * (1 + scale)) + shift


def adaln_backward_numpy(dh: Array, x: Array, gain: Array, scale: Any, eps: float = _EPS) -> Any:
    """Returns the gradients of x and gain, and those of scale and shift as (B, D). Whatever was
    broadcast over tokens has its gradient summed over them."""
    dfactor = (dh * x / _rms(x, eps)).sum(1, keepdims=True)  # for the factor gain * (1 + scale)
    dx = _rmsnorm_backward_numpy(dh * (gain * (1 + scale)), x, eps)
    return dx, (dfactor * (1 + scale)).sum((0, 1)), dfactor[:, 0] * gain, dh.sum(1)


# The twin passes over the activations seven times. The kernel reads two arrays and writes two.
@_jit
def _adaln_norm_kernel(
    x_in: _Pointer, branch: _Pointer, gate: _Pointer, gain: _Pointer, scale: _Pointer,
    shift: _Pointer, x_out: _Pointer, h: _Pointer,
    L: int, D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    seq, col = tl.program_id(1).to(tl.int64), tl.arange(0, COLS)[None, :]
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    at, inside, mod = (seq * L + token) * D + col, (token < L) & (col < D), seq * D + col
    x = _load(x_in + at, inside) + _load(gate + mod, col < D) * _load(branch + at, inside)
    unit = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + EPS)
    factor = _load(gain + col, col < D) * (1 + _load(scale + mod, col < D))
    tl.store(x_out + at, x, inside)
    tl.store(h + at, unit * factor + _load(shift + mod, col < D), inside)


def adaln_norm(
    x: Array, branch: Array, gate: Array, gain: Array, scale: Array, shift: Array, eps: float = _EPS
) -> tuple[Array, Array]:
    """Returns the new x, and h."""
    inputs = x, branch, gate, gain, scale, shift
    B, L, D = _sizes("BLD BLD BD D BD BD", *inputs)
    if not _on_gpu(x):
        x = x + gate[:, None] * branch
        return x, adaln_numpy(x, gain, scale[:, None], shift[:, None], eps)
    x_out, h = _empty(x.shape, x.dtype), _empty(x.shape, x.dtype)
    rows, cols = _row_tile(D, 2048)
    _launch(_adaln_norm_kernel, [_cdiv(L, rows), B], *inputs, x_out, h, L, D, rows, cols, eps)
    return x_out, h


def _sum_parts(parts: Array) -> Array:
    """A weight's gradient is a sum over all tokens, which crosses programs. So each program stores
    its own part. This is parts.sum(0), as a product: CuPy's sum is several times slower."""
    ones = cp.ones((1, len(parts)), np.float32)
    return matmul(ones, parts.reshape(len(parts), -1)).reshape(parts.shape[1:])


# One pass, where the twin makes over a dozen. A program walks over SPAN tokens, ROWS at a time.
@_jit
def _adaln_norm_backward_kernel(
    dx_out: _Pointer, dh_out: _Pointer, x_out: _Pointer, branch: _Pointer, gates: _Pointer,
    gains: _Pointer, scales: _Pointer, dx_in: _Pointer, dbranch: _Pointer, parts: _Pointer,
    L: int, D: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:  # fmt: skip
    span, seq, col = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, COLS)[None, :]
    gate, gain = _load(gates + seq * D + col, col < D), _load(gains + col, col < D)
    scale = _load(scales + seq * D + col, col < D)
    dgate = tl.zeros((ROWS, COLS), tl.float32)
    dfactor, dshift = dgate, dgate
    for first in tl.range(0, SPAN, ROWS, num_stages=3):  # loads run ahead of the arithmetic
        token = span * SPAN + first + tl.arange(0, ROWS)[:, None]
        at, inside = (seq * L + token) * D + col, (token < L) & (col < D)
        x, y = _load(x_out + at, inside), _load(branch + at, inside)
        dx, dh = _load(dx_out + at, inside), _load(dh_out + at, inside)
        inv_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + EPS)
        unit, dunit = x * inv_rms, dh * (gain * (1 + scale))
        dx += inv_rms * (dunit - unit * (tl.sum(dunit * unit, 1, keep_dims=True) / D))
        tl.store(dx_in + at, dx, inside)
        tl.store(dbranch + at, dx * gate, inside)
        dgate, dfactor, dshift = dgate + dx * y, dfactor + dh * unit, dshift + dh
    part = parts + (span * 4 * tl.num_programs(1) + seq) * D + col  # parts is (spans, 4, B, D)
    step, dfactor = tl.num_programs(1) * D, tl.sum(dfactor, 0, keep_dims=True)
    tl.store(part, tl.sum(dgate, 0, keep_dims=True), col < D)
    tl.store(part + step, dfactor * (1 + scale), col < D)
    tl.store(part + 2 * step, dfactor * gain, col < D)
    tl.store(part + 3 * step, tl.sum(dshift, 0, keep_dims=True), col < D)


def adaln_norm_backward(
    dx: Array, dh: Array, x: Array, branch: Array, gate: Array, gain: Array, scale: Array,
    eps: float = _EPS,
) -> tuple[Array, ...]:  # fmt: skip
    """x is the forward's result. Returns the gradients of x, branch, gate, gain, scale, shift."""
    inputs = dx, dh, x, branch, gate, gain, scale
    B, L, D = _sizes("BLD BLD BLD BLD BD D BD", *inputs)
    if not _on_gpu(x):
        dx_by_h, *dmodulation = adaln_backward_numpy(dh, x, gain, scale[:, None], eps)
        dx = dx + dx_by_h  # x went two ways: on down the network, and into h
        return dx, dx * gate[:, None], (dx * branch).sum(1), *dmodulation
    dx, dbranch = _empty(x.shape, x.dtype), _empty(x.shape, x.dtype)
    span = 64 if B * L > 32_768 else 16  # long spans store fewer parts; short ones fill the chip
    parts = _empty((_cdiv(L, span), 4, B, D), np.float32)
    tile = span, *_row_tile(max(D, 64), 1024), eps
    _launch(_adaln_norm_backward_kernel, [len(parts), B], *inputs, dx, dbranch, parts, L, D, *tile)
    dgate, dgain, dscale, dshift = _sum_parts(parts)
    return dx, dbranch, dgate, _sum_parts(dgain), dscale, dshift


# ---- SwiGLU: y = (silu(x @ Wgate) * (x @ Wup)) @ Wdown -------------------------------------------
#
# The transformer's MLP (Shazeer, 2020). x is (..., D), w_gate_up (D, 2F) and w_down (F, D).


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
    dact, dw_down = matmul_backward(dy, silu(gate) * up, w_down)
    dgate_up = np.concatenate([silu_backward(dact * up, gate), dact * silu(gate)], axis=-1)
    return *matmul_backward(dgate_up, x, w_gate_up), dw_down


# Kernels that multiply matrices take `_Tiled` arrays: the chip's copy engine fetches a tile by its
# corner, pads it with zeros past an edge, and works ahead of the arithmetic. The best tile depends
# on the chip. A table, unlike a search at run time, makes every run sum in the same order.
_TILES: dict[str, Any] = {  # rows, columns, step along the sum, warps of 32 threads, tiles ahead
    #                    H100                  width 1024, heads 128  any chip with 99 KiB
    "swiglu":           [(128, 64, 32, 4, 4),  (128, 128, 64, 8, 4), (128, 64, 32, 4, 3)],
    "swiglu_backward":  [(128, 128, 64, 8, 3), None,                 (128, 64, 32, 4, 3)],
    "attention":        [(128, 0, 64, 4, 3),   (128, 0, 64, 4, 2),   (64, 0, 64, 4, 2)],
    "attention_dq":     [(128, 0, 64, 4, 3),   (128, 0, 64, 8, 3),   (64, 0, 32, 4, 3)],
    "attention_dkv":    [(64, 0, 64, 4, 3),    (64, 0, 64, 4, 2),    (64, 0, 32, 4, 3)],
    "masked":           [(64, 0, 64, 4, 3),    (64, 0, 64, 4, 2),    (64, 0, 64, 4, 2)],
    "logits":           [(128, 128, 64, 4, 3), (256, 128, 64, 8, 3), (128, 128, 32, 4, 3)],
    "gram":             [(128, 128, 64, 4, 3), None,                 (128, 128, 32, 4, 3)],
    "grouped":          [(128, 128, 64, 4, 3), None,                 (128, 128, 32, 4, 3)],
    "grouped_decode":   [(16, 64, 128, 4, 4),  None,                 (16, 64, 64, 4, 3)],
    "grouped_dw":       [(128, 128, 64, 4, 4), None,                 (128, 128, 32, 4, 3)],
}  # fmt: skip


def _tile(kernel: str, large: bool = False) -> tuple[int, int, int, dict[str, int]]:
    """Attention's tiles are one head wide, and "masked" is for all three of its kernels."""
    rows, cols, step, warps, stages = _TILES[kernel][large if _chip() == 90 else 2]
    return rows, cols, step, {"num_warps": warps, "num_stages": stages}


@_jit
def _fast_sigmoid(x: _Tile, LOG2_E: tl.constexpr = _LOG2_E) -> _Tile:
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))  # rsqrt is one instruction, and a division is many
    return root * root


# The twin writes gate, up, silu(gate) and act = silu(gate) * up. The kernel works on the products'
# tiles before they leave the chip, and writes gate and act. The backward can do without `up`:
#     d act / d gate = act * silu'(gate) / silu(gate) = act * (1 / gate + 1 - sigmoid(gate))
@_jit
def _swiglu_kernel(
    x: _Tiled, w_gate: _Tiled, w_up: _Tiled, gates: _Tiled, acts: _Tiled, D: int
) -> None:
    row, col = tl.program_id(1) * acts.block_shape[0], tl.program_id(0) * acts.block_shape[1]
    gate, up = tl.full(acts.block_shape, 0, tl.float32), tl.full(acts.block_shape, 0, tl.float32)
    for depth in range(0, D, x.block_shape[1]):
        tile = x.load([row, depth])
        gate = tl.dot(tile, w_gate.load([depth, col]), gate)
        up = tl.dot(tile, w_up.load([depth, col]), up)
    gate = tl.where(tl.abs(gate) < 1e-15, 1e-15, gate)  # so that act / gate is never 0 / 0
    gates.store([row, col], gate.to(gates.dtype))
    acts.store([row, col], (gate * _fast_sigmoid(gate) * up).to(acts.dtype))


def swiglu(x: Array, w_gate_up: Array, w_down: Array) -> tuple[Array, tuple[Array, Array]]:
    """w_gate_up is Wgate and Wup side by side. Returns y, and what the backward wants."""
    N, D, F = _sizes("ND DF DF FD", x, *np.split(w_gate_up, 2, axis=1), w_down)
    if not _on_gpu(x):
        return swiglu_numpy(x, w_gate_up, w_down)
    gate, act = _empty((N, F), x.dtype), _empty((N, F), x.dtype)
    rows, cols, step, options = _tile("swiglu", D >= 1024)
    weights = _tiled(step, cols, w_gate_up[:, :F], w_gate_up[:, F:])
    arrays = *_tiled(rows, step, x), *weights, *_tiled(rows, cols, gate, act)
    _launch(_swiglu_kernel, [_cdiv(F, cols), _cdiv(N, rows)], *arrays, D, **options)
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
    N: int, D: int, F: tl.constexpr,
) -> None:  # fmt: skip
    first, left = tl.program_id(1) * dy.block_shape[0], tl.program_id(0) * w_down.block_shape[0]
    dact = _product(dy, w_down, first, left, D).to(dy.dtype)
    row, col = tl.arange(0, dy.block_shape[0])[:, None], left + tl.arange(0, dact.shape[1])[None, :]
    start, inside = first.to(tl.int64) * F, (row < N - first) & (col < F)
    gate = _load(gates + start + (row * F + col), inside)
    act = _load(acts + start + (row * F + col), inside)
    sigmoid, inv_size = _fast_sigmoid(gate), tl.rsqrt(gate * gate)  # gate * inv_size^2 = 1 / gate
    out = dgate_up + 2 * start + (row * 2 * F + col)
    tl.store(out + F, dact * gate * sigmoid, inside)
    tl.store(out, dact * act * (gate * inv_size * inv_size + 1 - sigmoid), inside)


def swiglu_backward(
    dy: Array,
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    saved: tuple[Array, Array],
    add_to: tuple[Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Returns the gradients of x, w_gate_up and w_down. `add_to` is a pair of arrays that the last
    two are summed into, as in `matmul_backward`."""
    N, D, F = _sizes("ND ND FD NF NF", dy, x, w_down, *saved)
    gate_up_sum, down_sum = add_to or (None, None)
    _sizes("DW DW FD FD", w_gate_up, gate_up_sum, w_down, down_sum)
    if not _on_gpu(x):
        dx, dw_gate_up, dw_down = swiglu_backward_numpy(dy, x, w_gate_up, w_down, saved)
        return dx, _added(dw_gate_up, gate_up_sum), _added(dw_down, down_sum)
    gate, act = saved
    dgate_up = _empty((N, 2 * F), x.dtype)
    rows, cols, step, options = _tile("swiglu_backward")
    arrays = *_tiled(rows, step, dy), *_tiled(cols, step, w_down), gate, act, dgate_up
    _launch(_swiglu_backward_kernel, [_cdiv(F, cols), _cdiv(N, rows)], *arrays, N, D, F, **options)
    dx, dw_gate_up = matmul_backward(dgate_up, x, w_gate_up, gate_up_sum)
    return dx, dw_gate_up, matmul(act.T, dy, wide=True, add_to=down_sum)


# ---- QK-norm and RoPE: q, k = rotate(q / rms(q) * gain), rotate(k / rms(k) * gain) ---------------
#
# RoPE (Su et al., 2021) turns elements i and i + E/2 of a head, as a point in a plane, by an angle
# proportional to the token's position. A dot product sees only the angle between its two vectors,
# so q at position m and k at n give a score that depends on m - n. Each plane has its own rate.
# qkv is (B, L, H + 2G, E): the heads of q, k and v side by side. gains is (2, E), for q and for k.
# With None for the gains, there is no norm either.


def rope_table(positions: Array, head_dim: int, theta: float = 50_000.0) -> Array:
    """The cosines, then the sines, of each position's E/2 angles: (L, E)."""
    angles = positions[:, None] * theta ** (-np.arange(0, head_dim, 2) / head_dim)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def _rope_numpy(x: Array, rope: Array) -> Array:
    """x is (B, L, heads, E), and `rope` is the table."""
    half = x.shape[-1] // 2
    a, b, cos, sin = x[..., :half], x[..., half:], rope[:, None, :half], rope[:, None, half:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def split_heads(qkv: Array, heads: int) -> list[Array]:
    """Views of q, k and v."""
    return np.split(qkv, [heads, (qkv.shape[2] + heads) // 2], axis=2)


def qk_norm_rope_numpy(qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS) -> Any:
    q, k, v = split_heads(qkv, heads)
    if gains is not None:
        q, k = q / _rms(q, eps) * gains[0], k / _rms(k, eps) * gains[1]
    return _rope_numpy(q, rope), _rope_numpy(k, rope), v


def qk_norm_rope_backward_numpy(
    dqkv: Array, qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS
) -> tuple[Array, Array]:
    """Back through the rotation, the gain and the norm. v went through untouched. The transpose of
    a rotation is the rotation back: the same cosines, and minus the sines."""
    q, k, _ = split_heads(qkv, heads)
    dq, dk, dv = split_heads(dqkv, heads)
    back = rope * np.array([1, -1], rope.dtype).repeat(rope.shape[1] // 2)
    dq, dk, dgains = _rope_numpy(dq, back), _rope_numpy(dk, back), None
    if gains is not None:
        dgains = np.stack([_flat(d * x / _rms(x, eps)).sum(0) for d, x in ((dq, q), (dk, k))])
        dq = _rmsnorm_backward_numpy(dq * gains[0], q, eps)
        dk = _rmsnorm_backward_numpy(dk * gains[1], k, eps)
    return np.concatenate([dq, dk, dv], axis=2), dgains


# The twin makes a dozen passes, and the kernel one read and one write. A program takes ROWS tokens
# through all query heads, or all key heads, so it loads their angles once. It holds a head as two
# halves, a and b.
@_jit
def _halves(address: _Tile, inside: _Tile, E: tl.constexpr) -> tuple[_Tile, _Tile]:
    return _load(address, inside), _load(address + E // 2, inside)


@_jit
def _qk_norm_rope_kernel(
    qkv: _Pointer, gains: _Pointer, rope: _Pointer, qk: _Pointer, N: int, L: int,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    keys, col, inside = tl.program_id(1), tl.arange(0, E // 2)[None, :], row < N  # keys is 0 or 1
    cos, sin = _halves(rope + row % L * E + col, inside, E)
    if gains is not None:  # which is settled when the kernel is compiled
        gain_a, gain_b = _halves(gains + keys * E + col, col < E, E)
    for head in range(keys * H, H + keys * G):
        a, b = _halves(qkv + (row * (H + 2 * G) + head) * E + col, inside, E)
        if gains is not None:
            inv_rms = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / E + EPS)
            a, b = a * inv_rms * gain_a, b * inv_rms * gain_b
        out = qk + (row * (H + G) + head) * E + col
        tl.store(out, a * cos - b * sin, inside)
        tl.store(out + E // 2, b * cos + a * sin, inside)


def _head_size(size: int) -> int:
    if size not in (16, 32, 64, 128):
        raise ValueError(f"the kernels take heads of size 16, 32, 64 or 128, not {size}")
    return size


def qk_norm_rope(qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS) -> Any:
    """Returns q (B, L, H, E), and k and v (B, L, G, E)."""
    q, _, v = split_heads(qkv, heads)
    B, L, H, E, G = _sizes("BLHE BLGE LE 2E", q, v, rope, gains)
    if not _on_gpu(qkv):
        return qk_norm_rope_numpy(qkv, gains, rope, heads, eps)
    qk, rows = _empty((B, L, H + G, E), qkv.dtype), 2048 // _head_size(E)
    grid = [_cdiv(B * L, rows), 2]
    _launch(_qk_norm_rope_kernel, grid, qkv, gains, rope, qk, B * L, L, H, G, E, rows, eps)
    return qk[:, :, :H], qk[:, :, H:], v


# The same walk. It recomputes the norms, which is cheaper than to have stored them.
@_jit
def _qk_norm_rope_backward_kernel(
    dqkv: _Pointer, qkv: _Pointer, gains: _Pointer, rope: _Pointer, parts: _Pointer, N: int, L: int,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    keys, col, inside = tl.program_id(1), tl.arange(0, E // 2)[None, :], row < N
    cos, sin = _halves(rope + row % L * E + col, inside, E)
    if gains is not None:
        gain_a, gain_b = _halves(gains + keys * E + col, col < E, E)
    dgain_a, dgain_b = tl.zeros((ROWS, E // 2), tl.float32), tl.zeros((ROWS, E // 2), tl.float32)
    for head in range(keys * H, H + keys * G):
        at = (row * (H + 2 * G) + head) * E + col
        da, db = _halves(dqkv + at, inside, E)
        da, db = da * cos + db * sin, db * cos - da * sin
        if gains is not None:
            a, b = _halves(qkv + at, inside, E)
            inv_rms = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / E + EPS)
            a, b = a * inv_rms, b * inv_rms
            dgain_a, dgain_b = dgain_a + da * a, dgain_b + db * b
            da, db = da * gain_a, db * gain_b
            along = tl.sum(da * a + db * b, 1, keep_dims=True) / E
            da, db = inv_rms * (da - a * along), inv_rms * (db - b * along)
        tl.store(dqkv + at, da, inside)
        tl.store(dqkv + at + E // 2, db, inside)
    part = parts + (tl.program_id(0) * 2 + keys) * E + col
    tl.store(part, tl.sum(dgain_a, 0, keep_dims=True))
    tl.store(part + E // 2, tl.sum(dgain_b, 0, keep_dims=True))


def qk_norm_rope_backward(
    dqkv: Array, qkv: Array, gains: Array, rope: Array, heads: int, eps: float = _EPS
) -> tuple[Array, Array]:
    """Returns the gradients of qkv and gains. On a GPU the first overwrites dqkv."""
    B, L, all_heads, E = _sizes("BLAE BLAE LE 2E", dqkv, qkv, rope, gains)
    if not _on_gpu(qkv):
        return qk_norm_rope_backward_numpy(dqkv, qkv, gains, rope, heads, eps)
    rows = 2048 // _head_size(E)
    parts = _empty((_cdiv(B * L, rows), 2, E), np.float32)
    sizes = B * L, L, heads, (all_heads - heads) // 2, E, rows, eps
    _launch(_qk_norm_rope_backward_kernel, [len(parts), 2], dqkv, qkv, gains, rope, parts, *sizes)
    return dqkv, None if gains is None else _sum_parts(parts)


# ---- Attention: out = softmax(q @ k.T / sqrt(E)) @ v ---------------------------------------------
#
# Each token's query is scored against every token's key. softmax(s) = exp(s) / sum(exp(s)) makes
# probabilities p of the scores, and the output is the mean of the values under p. A head is one of
# H copies of all this (Vaswani et al., 2017). q is (B, L, H, E), k and v are (B, L, G, E), and
# query head h reads key/value head h // (H / G) (Ainslie et al., 2023).


def softmax(x: Array) -> Array:
    exp = np.exp(x - x.max(-1, keepdims=True))  # a shift changes nothing, and keeps exp in range
    return exp / exp.sum(-1, keepdims=True)


def _by_head(heads: int, *arrays: Array) -> list[Array]:
    """From (B, L, H or G, E) to (B, H, L, E)."""
    return [x.swapaxes(1, 2).repeat(heads // x.shape[2], axis=1) for x in arrays]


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
    dk = (dscores.mT @ q).reshape(B, G, -1, keys, E).sum(2)  # over the heads that shared it
    dv = (p.mT @ dout).reshape(B, G, -1, keys, E).sum(2)
    return [d.swapaxes(1, 2) for d in (dscores @ k, dk, dv)]


# FlashAttention (Dao et al., 2022): the L x L scores never reach memory. A program holds a tile of
# queries, walks over the keys, sums exp(score) and exp(score) * v, and divides at the end. In p's
# place it keeps lse, (B, H, L), the logarithm of that divisor: any p is then exp(score - lse).
#
# To keep exp in range it can subtract the largest score so far, and shrink both sums whenever that
# peak rises. That is a fifth of the work, and normalised heads rarely need it. So it walks without
# the peak first, and again with it only if a sum came out too large or too small to trust.
#
# On a first reading, take `owners` as 0, 1, 2... and `mask` as None: see "Masks for attention".
# Then `_hide` returns the scores as they are, and `_steps` and `_corner` walk over every tile.
# SHARING is H / G, SCALE is 1 / sqrt(E), and RAGGED says that the last tile of keys is not full.
@_jit
def _get(x: _Tiled, seq: int, head: int, token: int) -> _Tile:
    return x.load([seq, head, token, 0]).reshape(x.block_shape[2], x.block_shape[3])


@_jit
def _put(x: _Tiled, seq: int, head: int, token: int, tile: _Tile) -> None:
    x.store([seq, head, token, 0], tile.to(x.dtype).reshape(x.block_shape))


@_jit
def _scores(q: _Tile, k: _Tile, key: int, keys: int, RAGGED: tl.constexpr) -> _Tile:
    """q @ k.T for the tile of keys that starts at `key`. Its padding gets minus infinity."""
    scores = tl.dot(q, k.T)
    if RAGGED:
        scores = tl.where(key + tl.arange(0, k.shape[0])[None, :] < keys, scores, -float("inf"))
    return scores


@_jit
def _walk_keys(
    q: _Tile, ks: _Tiled, vs: _Tiled, seq: int, group: int, keys: int, mask: _Pointer,
    SCALE: tl.constexpr, RAGGED: tl.constexpr, TRACK_PEAK: tl.constexpr,
) -> tuple[_Tile, _Tile]:  # fmt: skip
    """Returns the output and lse of a tile of queries. Scores and lse are in powers of two."""
    out, total = tl.zeros(q.shape, tl.float32), tl.zeros((q.shape[0],), tl.float32)
    peak = total - 1e30 if TRACK_PEAK else total
    begin, end = _steps(mask, tl.cdiv(keys, ks.block_shape[2]))
    for step in range(begin, end):
        key = _corner(mask, step, step * ks.block_shape[2])
        scores = _hide(mask, step, _scores(q, _get(ks, seq, group, key), key, keys, RAGGED)) * SCALE
        if TRACK_PEAK:
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shrink, peak = tl.exp2(peak - new_peak), new_peak
            out, total, scores = out * shrink[:, None], total * shrink, scores - peak[:, None]
        p = tl.exp2(scores)
        total += tl.sum(p, 1)
        out = tl.dot(p.to(q.dtype), _get(vs, seq, group, key), out)
    return out / tl.where(total == 0, 1.0, total)[:, None], peak + tl.log2(total)


@_jit
def _attention_kernel(
    qs: _Tiled, outs: _Tiled, ks: _Tiled, vs: _Tiled, lses: _Pointer, owners: _Pointer,
    lengths: _Pointer, mask: _Pointer, L: int, keys: int, SHARING: tl.constexpr,
    SCALE: tl.constexpr, RAGGED: tl.constexpr,
    SAFE: tl.constexpr = _SAFE, LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    query, head, seq = tl.program_id(0) * qs.block_shape[2], tl.program_id(1), tl.program_id(2)
    q, group = _get(qs, seq, head, query), head // SHARING
    owner = seq if owners is None else tl.load(owners + seq)
    if lengths is not None:
        keys = tl.minimum(tl.load(lengths + owner), keys)
    out, lse = _walk_keys(q, ks, vs, owner, group, keys, mask, SCALE * LOG2_E, RAGGED, False)
    if tl.max(tl.abs(lse)) > SAFE * LOG2_E:
        out, lse = _walk_keys(q, ks, vs, owner, group, keys, mask, SCALE * LOG2_E, RAGGED, True)
    _put(outs, seq, head, query, out)
    row = query + tl.arange(0, qs.block_shape[2])
    tl.store(lses + (seq.to(tl.int64) * tl.num_programs(1) + head) * L + row, lse / LOG2_E, row < L)


def _tiled_heads(tokens: int, *arrays: Array) -> list[Any]:
    """(B, L, heads, E) arrays, cut into tiles of `tokens` tokens of one head."""
    return _tiled(tokens, _head_size(arrays[0].shape[3]), *(x.swapaxes(1, 2) for x in arrays))


def _sharing(q: Array, k: Array, owners: Array | None, mask: Mask | None) -> int:
    """How many query heads share a key/value head."""
    if q.shape[2] % k.shape[2] or (len(k) if owners is None else len(owners)) != len(q):
        raise ValueError(f"queries {q.shape} cannot share keys {k.shape}")
    if mask and (mask.shape != (q.shape[1], k.shape[1]) or owners is not None):
        raise ValueError(f"a mask of {mask.shape} does not fit {q.shape} and {k.shape}")
    return q.shape[2] // k.shape[2]


def attention(
    q: Array,
    k: Array,
    v: Array,
    owners: Array | None = None,
    mask: Mask | None = None,
    lengths: Array | None = None,
) -> tuple[Array, Array]:
    """Returns out (B, L, H, E) and lse (B, H, L). There may be more or fewer keys than queries.

    `lengths`, int32, says how many keys of each sequence of k are real. The rest are padding, which
    must be finite, and which no query sees. It has no backward. A query that sees no key gets 0.
    """
    B, L, H, E, _, keys, _ = _sizes("BLHE OKGE OKGE O", q, k, v, lengths)
    sharing = _sharing(q, k, owners, mask)
    if not _on_gpu(q):
        if owners is not None:
            k, v = k[owners], v[owners]
            lengths = None if lengths is None else lengths[owners]
        return _masked_attention_numpy(q, k, v, mask, lengths)
    out, lse = _empty(q.shape, q.dtype), _empty((B, H, L), np.float32)
    rows, _, step, options = _tile("masked" if mask else "attention", E > 64)
    arrays = *_tiled_heads(rows, q, out), *_tiled_heads(step, k, v), lse, owners, lengths
    ragged = keys % step > 0 or lengths is not None
    sizes = mask and mask.by_query, L, keys, sharing, E**-0.5, ragged
    _launch(_attention_kernel, [_cdiv(L, rows), H, B], *arrays, *sizes, **options)
    return out, lse


# dq sums over keys, and dk and dv sum over queries. So there are two kernels, each holding the side
# that it sums into and walking over the other. Both recompute p. The first leaves the second each
# query's lse and delta in `notes`, (B, H, 2, L).
@_jit
def _attention_dq_kernel(
    qs: _Tiled, douts: _Tiled, outs: _Tiled, dqs: _Tiled, ks: _Tiled, vs: _Tiled, notes: _Tiled,
    lses: _Pointer, owners: _Pointer, mask: _Pointer, L: int, keys: int, SHARING: tl.constexpr,
    SCALE: tl.constexpr, RAGGED: tl.constexpr, LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    query, head, seq = tl.program_id(0) * qs.block_shape[2], tl.program_id(1), tl.program_id(2)
    q, dout = _get(qs, seq, head, query), _get(douts, seq, head, query)
    row = query + tl.arange(0, qs.block_shape[2])
    lse = _load(lses + (seq.to(tl.int64) * tl.num_programs(1) + head) * L + row, row < L) * LOG2_E
    lse = tl.where(lse == -float("inf"), 0.0, lse)  # a query that sees no key
    delta = tl.sum(dout.to(tl.float32) * _get(outs, seq, head, query).to(tl.float32), 1)
    notes.store([seq, head, 0, query], lse.reshape(notes.block_shape))
    notes.store([seq, head, 1, query], delta.reshape(notes.block_shape))
    dq, owner, group = tl.zeros(q.shape, tl.float32), tl.load(owners + seq), head // SHARING
    begin, end = _steps(mask, tl.cdiv(keys, ks.block_shape[2]))
    for step in range(begin, end):
        key = _corner(mask, step, step * ks.block_shape[2])
        k, v = _get(ks, owner, group, key), _get(vs, owner, group, key)
        scores = _hide(mask, step, _scores(q, k, key, keys, RAGGED))
        p = tl.exp2(scores * (SCALE * LOG2_E) - lse[:, None])
        dscores = p * (tl.dot(dout, v.T) - delta[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq)
    _put(dqs, seq, head, query, dq * SCALE)


@_jit
def _attention_dkv_kernel(
    ks: _Tiled, vs: _Tiled, dks: _Tiled, dvs: _Tiled, qs: _Tiled, douts: _Tiled, notes: _Tiled,
    runs: _Pointer, mask: _Pointer, L: int, SHARING: tl.constexpr, SCALE: tl.constexpr,
    LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    key, group, owner = tl.program_id(0) * ks.block_shape[2], tl.program_id(1), tl.program_id(2)
    k, v = _get(ks, owner, group, key), _get(vs, owner, group, key)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    first, last = tl.load(runs + owner).to(tl.int32), tl.load(runs + owner + 1).to(tl.int32)
    begin, end = _steps(mask, (last - first) * tl.cdiv(L, qs.block_shape[2]))
    for member in range(SHARING):
        seq, head, query = first, group * SHARING + member, 0
        for step in range(begin, end):
            query = _corner(mask, step, query)
            q, dout = _get(qs, seq, head, query), _get(douts, seq, head, query)  # padding is zero
            scores = _hide(mask, step, tl.dot(k, q.T), TURNED=True) * (SCALE * LOG2_E)
            p = tl.exp2(scores - notes.load([seq, head, 0, query]).reshape(1, q.shape[0]))
            dp = tl.dot(v, dout.T)  # each note is loaded late, which frees registers
            dscores = p * (dp - notes.load([seq, head, 1, query]).reshape(1, q.shape[0]))
            dv = tl.dot(p.to(k.dtype), dout, dv)
            dk = tl.dot(dscores.to(k.dtype), q, dk)
            if mask is None:  # on to the next tile, or the next sequence of queries
                more = query + q.shape[0] < L
                seq, query = tl.where(more, seq, seq + 1), tl.where(more, query + q.shape[0], 0)
    _put(dks, owner, group, key, dk * SCALE)
    _put(dvs, owner, group, key, dv)


def attention_backward(
    dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array,
    owners: Array | None = None, mask: Mask | None = None, into: tuple[Array, ...] | None = None,
) -> tuple[Array, ...]:  # fmt: skip
    """Returns dq, dk and dv. `into` names three arrays to take them, such as views of one."""
    dq, dk, dv = into or [_empty(x.shape, x.dtype) if _on_gpu(x) else x.copy() for x in (q, k, v)]
    pattern = "BLHE BLHE BLHE BLHE OKGE OKGE OKGE OKGE BHL"
    B, L, H, E, all_owners, keys, G = _sizes(pattern, dout, q, out, dq, k, v, dk, dv, lse)
    sharing = _sharing(q, k, owners, mask)
    owners = array_module(q).arange(B, dtype=np.int32) if owners is None else owners
    if not _on_gpu(q):
        grads = _masked_attention_backward_numpy(dout, q, k, v, out, lse, owners, mask)
        dq[...], dk[...], dv[...] = grads
        return dq, dk, dv
    notes = _empty((B, H, 2, _cdiv(L, 32) * 32), np.float32)
    rows, _, step, options = _tile("masked" if mask else "attention_dq", E > 64)
    own, walked = _tiled_heads(rows, q, dout, out, dq), _tiled_heads(step, k, v)
    sizes = L, keys, sharing, E**-0.5, keys % step > 0
    args = *_tiled(1, rows, notes), lse, owners, mask and mask.by_query, *sizes
    _launch(_attention_dq_kernel, [_cdiv(L, rows), H, B], *own, *walked, *args, **options)
    rows, _, step, options = _tile("masked" if mask else "attention_dkv", E > 64)
    own, walked = _tiled_heads(rows, k, v, dk, dv), _tiled_heads(step, q, dout)
    runs = cp.searchsorted(owners, cp.arange(all_owners + 1, dtype=owners.dtype))  # of each owner
    args = *_tiled(1, step, notes), runs, mask and mask.by_key, L, sharing, E**-0.5
    _launch(_attention_dkv_kernel, [_cdiv(keys, rows), G, len(k)], *own, *walked, *args, **options)
    return dq, dk, dv


# ---- Cross-entropy: loss[n] = -log softmax(logits[n])[targets[n]] --------------------------------


def _logsumexp(x: Array) -> Array:
    peak = x.max(-1)
    return peak + np.log(_exp_minus(x, peak).sum(-1).clip(1))  # clipped for a row of -inf


def _exp_minus(x: Array, base: Array) -> Array:
    """exp(x - base) for each row's base. A row that is all minus infinity gives zeros."""
    return np.exp(x - np.maximum(base, np.finfo(x.dtype).min)[..., None])


def _cross_entropy_numpy(logits: Array, targets: Array) -> Array:
    known = (targets >= 0) & (targets < logits.shape[1])  # any other target's loss is NaN
    own = np.where(known, logits[np.arange(len(logits)), targets * known], np.nan)
    return _logsumexp(logits) - own  # (N,)


def _cross_entropy_backward_numpy(dloss: Array, logits: Array, targets: Array) -> Array:
    """The gradient of logsumexp is the softmax, and the target's own logit adds -1."""
    one_hot = targets[:, None] == np.arange(logits.shape[1])
    return (softmax(logits) - one_hot) * dloss[:, None]


# The twins pass over the logits a dozen times. Here a program reads its row once for the loss,
# keeping a running peak as attention does, and once more, from the cache, for the gradient.
@_jit
def _cross_entropy_kernel(
    logits: _Pointer, stride: int, targets: _Pointer, losses: _Pointer, dlosses: _Pointer,
    dlogits: _Pointer, V: int, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, peak, total = tl.program_id(0).to(tl.int64), -1e30, 0.0
    logits, target = logits + row * stride, tl.load(targets + row)
    for first in range(0, V, COLS):
        col = first + tl.arange(0, COLS)
        x = tl.load(logits + col, col < V, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        peak, total = new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
    own = tl.load(logits + target, (target >= 0) & (target < V), other=float("nan"))
    tl.store(losses + row, peak - own.to(tl.float32) + tl.log(total))
    if dlosses is not None:
        for first in range(0, V, COLS):
            col = first + tl.arange(0, COLS)
            error = tl.exp(_load(logits + col, col < V) - peak) / total - (col == target)
            tl.store(dlogits + row * V + col, error * tl.load(dlosses + row), col < V)


def _cross_entropy(logits: Array, targets: Array, dloss: Array | None) -> tuple[Array, Array]:
    """The losses and, if there is a dloss, the gradient of the logits."""
    N, V = _sizes("NV N N", logits, targets, dloss)
    if not _on_gpu(logits):
        dlogits = None if dloss is None else _cross_entropy_backward_numpy(dloss, logits, targets)
        return _cross_entropy_numpy(logits, targets), dlogits
    loss, cols = _empty((N,), np.float32), min(triton.next_power_of_2(V), 4096)
    dlogits = None if dloss is None else _empty((N, V), logits.dtype)
    _launch(_cross_entropy_kernel, [N], *_strided(logits), targets, loss, dloss, dlogits, V, cols)
    return loss, dlogits


def cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Returns each row's loss (N,), and that loss's gradient by the row's logits (N, V). No target
    means "ignore": one outside 0..V-1 has a loss of NaN. Give such a row target 0 and no weight."""
    return _cross_entropy(logits, targets, np.ones_like(logits, np.float32, shape=len(logits)))


# ---- The head: loss[n] = cross_entropy(x[n] @ table.T, targets[n]), or any other loss ------------


def head_numpy(x: Array, table: Array, targets: Array) -> Array:
    """From x (N, D), the table (V, D) and targets (N,) to the losses (N,)."""
    return _cross_entropy_numpy(x @ table.T, targets)


def head_backward_numpy(dloss: Array, x: Array, table: Array, targets: Array) -> tuple[Array, ...]:
    """Returns the gradients of x and of the table."""
    dlogits = _cross_entropy_backward_numpy(dloss, x @ table.T, targets)
    return dlogits @ table, dlogits.T @ x


# All N x V logits are too many to keep, so the op takes a chunk of rows at a time. The loss comes
# last, so dloss, each row's weight, is known beforehand, and the backward can follow at once:
#
#     losses, error = loss(x @ table.T, targets)        error is d losses / d logits
#     dx = dloss[:, None] * (error @ table)
#     dtable += error.T @ (dloss[:, None] * x)

_Loss: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]  # a function like cross_entropy


def _padded(table: Array) -> Array:
    """With rows of zeros up to a multiple of 64: cuBLAS is fast on round sizes."""
    return embed(table, cp.arange(_cdiv(len(table), 64) * 64)) if _on_gpu(table) else table


# The logits are the largest array of a step, and a softmax would read and write them all again.
# But softmax - onehot = (exp(logits) - total * onehot) / total. So the product stores exp(logits)
# and sums it on the way out, one element a row is corrected, and the division by total is left to
# the small arrays that multiply this one. A tile whose exp would leave the safe range subtracts
# its peak first, and only the rows where that happened are passed over a second time.
@_jit
def _exp_logits_kernel(
    x: _Tiled, table: _Tiled, exps: _Tiled, peaks: _Pointer, totals: _Pointer,
    N: int, V: int, D: int, PATCH: tl.constexpr,
    SAFE: tl.constexpr = _SAFE, LOG2_E: tl.constexpr = _LOG2_E,
) -> None:  # fmt: skip
    tile, row = tl.program_id(1), tl.program_id(0)
    tile, row = tl.swizzle2d(tile, row, tl.num_programs(1), tl.num_programs(0), PATCH)
    row, col = row * exps.block_shape[0], tile * exps.block_shape[1]
    logits = _product(x, table, row, col, D)
    if col + exps.block_shape[1] > V:
        cols = col + tl.arange(0, exps.block_shape[1])[None, :]
        logits = tl.where(cols < V, logits, -float("inf"))
    peak = tl.max(logits, 1)
    peak = tl.where(tl.abs(peak) < SAFE, 0.0, peak)
    exp = tl.exp2(logits * LOG2_E - (peak * LOG2_E)[:, None])
    exps.store([row, col], exp.to(exps.dtype))
    rows = row + tl.arange(0, exps.block_shape[0])
    tl.store(peaks + tile * N + rows, peak, rows < N)  # (tiles, N)
    tl.store(totals + tile * N + rows, tl.sum(exp, 1), rows < N)


@_jit
def _softmax_error_kernel(
    x: _Pointer, table: _Pointer, targets: _Pointer, exps: _Pointer, peaks: _Pointer,
    totals: _Pointer, losses: _Pointer, inv_totals: _Pointer, N: int, V: int, tiles: int,
    D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Joins the tiles' totals, stores the loss, and subtracts the total at the target."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col, exps = tl.arange(0, COLS)[None, :], exps + row * tl.cdiv(V, 64) * 64
    target = tl.load(targets + row, row < N, other=0).to(tl.int64)
    known = (row < N) & (target >= 0) & (target < V)
    own = _load(table + target * D + col, known & (col < D))
    logit = tl.sum(_load(x + row * D + col, known & (col < D)) * own, 1, keep_dims=True)

    tile = tl.minimum(col, tiles - 1) * N + tl.minimum(row, N - 1)
    tile_peaks = tl.load(peaks + tile)
    peak = tl.max(tile_peaks, 1, keep_dims=True)
    shares = _load(totals + tile, col < tiles) * tl.exp(tile_peaks - peak)
    total = tl.sum(shares, 1, keep_dims=True)
    if tl.max(peak - tile_peaks) > 0:  # bring all of a row's tiles to its one peak
        for i in range(tiles):
            cols = i * WIDTH + tl.arange(0, WIDTH)[None, :]
            shrink, inside = tl.exp(_load(peaks + i * N + row, row < N) - peak), known & (cols < V)
            tl.store(exps + cols, _load(exps + cols, inside) * shrink, inside)
        tl.debug_barrier()  # the store below must come after those
    total = tl.where(known, total, float("nan"))  # a target outside the table has no loss
    tl.store(exps + target, tl.exp(logit - peak) - total, known)
    tl.store(losses + row, peak - logit + tl.log(total), row < N)
    tl.store(inv_totals + row, 1 / total, row < N)


def _softmax_error(x: Array, table: Array, targets: Array) -> tuple[Array, Array, Array]:
    """The cross-entropy's losses and error, and the factor 1 / total that its rows still lack."""
    N, D, V = _sizes("ND VD N", x, table, targets)
    rows, width, step, options = _tile("logits", D >= 1024)
    tiles = _cdiv(V, width)
    error = _empty((N, _cdiv(V, 64) * 64), x.dtype)  # as wide as the padded table
    parts = _empty((tiles, N), np.float32), _empty((tiles, N), np.float32)
    arrays = *_tiled(rows, step, x), *_tiled(width, step, table), *_tiled(rows, width, error)
    sizes = N, V, D, 16 if D >= 1024 else 1  # a wide x overflows the cache: read it once a patch
    _launch(_exp_logits_kernel, [_cdiv(N, rows), tiles], *arrays, *parts, *sizes, **options)
    loss, inv_total = _empty((N,), np.float32), _empty((N,), np.float32)
    rows, cols = _row_tile(max(D, tiles, 128))
    arrays = x, table, targets, error, *parts, loss, inv_total
    _launch(_softmax_error_kernel, [_cdiv(N, rows)], *arrays, N, V, tiles, D, width, rows, cols)
    return loss, error, inv_total


def _chunks(x: Array, targets: Array, size: int) -> list[slice]:
    if size < 1 or len(x) != len(targets):
        raise ValueError(f"cannot cut {len(x)} rows and {len(targets)} targets into {size}s")
    size = min(size, len(x) // max(1, _cdiv(len(x), size)) // 128 * 128 + 128)  # about equal ones
    return [slice(start, start + size) for start in range(0, len(x), size)]


def chunked_linear_loss_backward(
    dloss: Array, x: Array, table: Array, targets: Array, chunk: int, loss: _Loss = cross_entropy
) -> tuple[Array, Array, Array]:
    """Returns the losses, and the gradients of x and table, with at most `chunk` rows of logits in
    memory at a time."""
    _, _, V = _sizes("N ND VD", dloss, x, table)
    sums = np.promote_types(x.dtype, np.float32)
    padded, losses, dx = _padded(table), np.empty_like(dloss, sums), np.empty_like(x, order="C")
    dtable = np.zeros_like(padded, sums, order="C")
    for part in _chunks(x, targets, chunk):
        if loss is cross_entropy and _on_gpu(x):
            losses[part], error, factor = _softmax_error(x[part], table, targets[part])
            factor *= dloss[part]
        else:
            logits = matmul(x[part], padded.T, wide=True)[:, :V]
            own, dlogits = loss(logits, targets[part])
            _sizes("NV N NV", logits, own, dlogits)
            error, factor = np.zeros_like(x, shape=(len(logits), len(padded))), dloss[part]
            losses[part], error[:, :V] = own, dlogits
            del logits, dlogits
        scaled = functools.partial(np.multiply, factor[:, None], casting="unsafe")
        scaled(matmul(error, padded), out=dx[part])
        matmul(error.T, scaled(x[part], out=np.empty_like(x[part])), add_to=dtable)
        del error  # before the next chunk's is made
    return losses, dx, dtable[:V]


# ==== The first reading ends here. Below are the ops for evaluation, sampling and the extensions. =

# ---- The Gram matrix x @ x.T, or any x @ z.T that is known to be symmetric, for Muon -------------
#
# Only the tiles on and below the diagonal are computed, and each is stored twice: half of a plain
# product's work. The matrices of a stack are read as one tall matrix.


@_jit
def _gram_kernel(x: _Tiled, z: _Tiled, y: _Tiled, N: int, D: int) -> None:
    row, col = tl.program_id(1) * x.block_shape[0], tl.program_id(0) * x.block_shape[0]
    if col <= row:
        n = tl.program_id(2)
        tile = _product(x, z, n * N + row, n * N + col, D).to(y.dtype)
        y.store([n, row, col], tile.reshape(y.block_shape))
        if col < row:
            y.store([n, col, row], tile.T.reshape(y.block_shape))


def gram(x: Array, z: Array) -> Array:
    """From two stacks (X, N, D) to (X, N, N). That the result is symmetric is not checked."""
    X, N, D = _sizes("XND XND", x, z)
    if not _on_gpu(x):
        return x @ z.mT
    y, (side, _, step, options) = _empty((X, N, N), x.dtype), _tile("gram")
    arrays = *_tiled(side, step, _flat(x), _flat(z)), *_tiled(side, side, y)
    _launch(_gram_kernel, [_cdiv(N, side), _cdiv(N, side), X], *arrays, N, D, **options)
    return y


# ---- Selective log-softmax: logp[n] = log softmax(logits[n])[targets[n]] -------------------------
#
# It is minus the cross-entropy, whose kernel writes no table of probabilities unless it is asked.


def selective_log_softmax(logits: Array, targets: Array) -> Array:
    """From (N, V) and (N,) to (N,)."""
    return -_cross_entropy(logits, targets, None)[0]


def selective_log_softmax_backward(dlogp: Array, logits: Array, targets: Array) -> Array:
    """The logits' gradient, for a loss that is built on logp, such as a policy gradient's."""
    return _cross_entropy(logits, targets, -dlogp)[1]


def chunked_linear_loss(
    x: Array, table: Array, targets: Array, chunk: int, loss: _Loss = cross_entropy
) -> Array:
    """The head's losses without their gradients. The logits are float32, so half of `chunk` rows
    fit in the memory that training used."""
    _, _, V = _sizes("ND VD", x, table)
    padded, parts = _padded(table), _chunks(x, targets, _cdiv(chunk, 2))
    score: Any = functools.partial(_cross_entropy, dloss=None) if loss is cross_entropy else loss
    losses = [score(matmul(x[at], padded.T, wide=True)[:, :V], targets[at])[0] for at in parts]
    return np.concatenate(losses)


# ---- Radix select: the places of the k largest numbers of each row, without sorting --------------


def _radix_select_numpy(x: Array, k: Array, most: int) -> Array:
    ranks = np.lexsort((-x, ~np.isnan(x))).argsort(1)  # 0 for the largest of each row
    places = np.argsort(ranks >= k[:, None], kind="stable")[:, :most]  # those below k first
    return np.where(np.arange(most) < k[:, None], places, -1).astype(np.int32)


# The twin sorts. But a float's bits can be made an unsigned key that orders as the float does.
# Count the keys by their top byte, and the counts tell the top byte of the k-th largest. Among all
# that have it, go on to the next byte. With the whole k-th key known, a last pass picks the answer.
#
# Counting is dear, so the kernel thins the row first: deal it into k or more heaps, and the k-th
# largest number is at least the smallest of their tops. One program takes a row.
@_jit
def _radix_key(x: _Pointer, place: _Tile, inside: _Tile) -> _Tile:
    value = _load(x + place, inside)
    bits = value.to(tl.uint32, bitcast=True)
    key = tl.where(value < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)
    return tl.where(inside, tl.where(value != value, 0xFFFFFFFF, key), 0)


@_jit
def _append(places: _Pointer, count: int, place: _Tile, keep: _Tile) -> int:
    tl.store(places + count + tl.cumsum(keep.to(tl.int32)) - 1, place, keep)
    return count + tl.sum(keep.to(tl.int32))


@_jit
def _radix_select_kernel(
    x: _Pointer, stride: int, ks: _Pointer, scratch: _Pointer, picks: _Pointer,
    size: int, most: int, HEAPS: tl.constexpr, COLS: tl.constexpr, STRETCH: tl.constexpr,
) -> None:  # fmt: skip
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, COLS)
    x, survivors, picks = x + row * stride, scratch + row * size, picks + row * most
    tops, count = tl.zeros((COLS,), tl.uint32), 0
    for first in tl.range(0, size if most <= HEAPS else 0, COLS, loop_unroll_factor=4):
        tops = tl.maximum(tops, _radix_key(x, first + cols, first + cols < size))
    floor = tl.min(tl.max(tops.reshape(COLS // HEAPS, HEAPS), 0))
    for first in range(0, size, STRETCH):
        at = first + tl.arange(0, STRETCH)
        count = _append(survivors, count, at, (at < size) & (_radix_key(x, at, at < size) >= floor))
    tl.debug_barrier()  # all threads have written their survivors

    need, prefix = tl.load(ks + row), tl.zeros((), tl.uint32)
    for level in range(4):
        counts = tl.zeros((256,), tl.int32)
        for first in range(0, count, COLS):
            exists = first + cols < count
            key = _radix_key(x, tl.load(survivors + first + cols, exists), exists) >> 24 - 8 * level
            counts += tl.histogram((key & 255).to(tl.int32), 256, exists & (key >> 8 == prefix))
        byte = tl.sum((tl.cumsum(counts, reverse=True) >= need).to(tl.int32)) - 1
        need -= tl.sum(tl.where(tl.arange(0, 256) > byte, counts, 0))
        prefix = prefix << 8 | byte.to(tl.uint32)

    filled = 0  # with all above the k-th largest key, and the first `need` that equal it
    for first in range(0, count, COLS):
        place = tl.load(survivors + first + cols, first + cols < count)
        key = _radix_key(x, place, first + cols < count)
        tied = (key == prefix).to(tl.int32)
        keep = tl.where(tied > 0, tl.cumsum(tied) <= need, key > prefix)
        filled, need = _append(picks, filled, place, keep), need - tl.sum(tied)
    for first in range(filled, most, COLS):
        tl.store(picks + first + cols, -1, first + cols < most)


def radix_select(x: Array, k: Any, wide: bool | None = None, most: int | None = None) -> Array:
    """Places in ascending order, (N, largest k), padded with -1. `k` is a number, or an array with
    one for each row. If that is on the GPU, `most` is the largest that it can hold. A tie goes to
    the lower place, -0 equals +0, and NaN is above infinity.

    A `wide` block has 1,024 threads and a narrow one 128. They give the same result.
    """
    N, size = _sizes("NV", x)
    least, most = (int(np.min(k)), int(np.max(k))) if most is None else (0, most)
    if least < 0 or most > size or x.dtype.kind in "iub" or (_on_gpu(x) and x.itemsize > 4):
        raise ValueError(f"cannot pick {least} to {most} of {size} {x.dtype} numbers")
    ks = array_module(x).empty(N, np.int32)
    ks[...] = k if np.isscalar(k) else array_module(x).asarray(k)
    if not _on_gpu(x):
        return _radix_select_numpy(x, ks, most)
    wide = size >= 8192 and N <= 256 if wide is None else wide  # as measured on an H100
    scratch, picks = _empty((N, size), np.int32), _empty((N, most), np.int32)
    warps, cols, stretch = (32, 2048, 16_384) if wide else (4, 512, 512)
    sizes = size, most, min(triton.next_power_of_2(max(most, 32)), cols), cols, stretch
    _launch(_radix_select_kernel, [N], *_strided(x), ks, scratch, picks, *sizes, num_warps=warps)
    return picks


# ---- Drawing a token: the largest of logit + Gumbel noise is a draw from the softmax -------------
#
# The noise is a function of a row's key and the token's id, so a draw depends on no other. It is
# float64, since float32 would starve unlikely tokens. A row with a NaN gives -1.


def scramble(*numbers: Any) -> Array:
    """64 random-looking bits that depend on these uint64 arrays alone: SplitMix64's mixing."""
    x: Any = 0
    for number in numbers:
        x = (x ^ number) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        x ^= x >> np.uint64(31)
    return x


def _draw_numpy(logits: Array, keys: Array, temperature: float, top_p: float) -> Array:
    logits = logits.astype(np.float64)
    if top_p < 1:  # keep the fewest that have this much probability together
        falling = -np.sort(-logits, axis=1)
        last = (softmax(falling / temperature).cumsum(1)[:, :-1] < top_p).sum(1, keepdims=True)
        logits[logits < np.take_along_axis(falling, last, 1)] = -np.inf
    bits = scramble(keys[:, None], np.arange(logits.shape[1], dtype=np.uint64)) >> np.uint64(12)
    best = (logits - temperature * np.log(-np.log((bits + 0.5) / 2.0**52))).argmax(1)
    return np.where(np.isnan(logits).any(1), -1, best).astype(np.int32)


@_jit
def _scramble_once(x: _Tile) -> _Tile:
    x += 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


# The twin sorts for top_p, which a CUDA graph cannot record. The kernel draws, and adds up what is
# likelier than the winner. If that is top_p already, it draws again among those, by the same noise.
@_jit
def _draw_kernel(
    logits: _Pointer, stride: int, keys: _Pointer, tokens: _Pointer, V: int,
    temperature: float, top_p: float, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, COLS)
    logits, key = logits + row * stride, _scramble_once(tl.load(keys + row))
    own, again = tl.full((), -float("inf"), tl.float32), row >= 0
    while again:
        best, winner = tl.full((), -float("inf"), tl.float64), 0
        for first in range(0, V, COLS):
            col = first + cols
            x = tl.load(logits + col, col < V, other=-float("inf")).to(tl.float32)
            bits = (_scramble_once(key ^ col.to(tl.uint64)) >> 12).to(tl.float64)
            noisy = x - temperature * tl.log(-tl.log((bits + 0.5) / 2.0**52))
            noisy = tl.where(x != x, float("inf"), tl.where(x > own, noisy, -float("inf")))
            top, place = tl.max(noisy, 0, return_indices=True)
            best, winner = tl.maximum(best, top), tl.where(top > best, first + place, winner)
        own, likelier, total = tl.load(logits + winner).to(tl.float32), 0.0, 0.0
        for first in range(0, tl.where(top_p < 1, V, 0), COLS):
            x = tl.load(logits + first + cols, first + cols < V, other=-float("inf")).to(tl.float32)
            p = tl.exp((x - own) / temperature)
            likelier, total = likelier + tl.sum(tl.where(x > own, p, 0.0)), total + tl.sum(p)
        again = (likelier > 0) & (likelier >= top_p * total)
        tl.store(tokens + row, tl.where(own == own, winner, -1))


def draw(
    logits: Array, keys: Array, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1
) -> Array:
    """From logits (N, V) and uint64 keys (N,) to tokens (N,). Temperature 0 is greedy."""
    N, V = _sizes("NV N", logits, keys)
    top_p = top_p if temperature > 1e-30 else 1  # or the division could overflow
    if top_k and top_k < V:
        best = array_module(logits).arange(N)[:, None], radix_select(logits, top_k)
        kept, logits = logits[best], np.full_like(logits, -np.inf)
        logits[best] = kept
    if not _on_gpu(logits):
        return _draw_numpy(logits, keys, temperature, top_p)
    tokens, cols = _empty((N,), np.int32), min(triton.next_power_of_2(V), 2048)
    args = *_strided(logits), keys, tokens, V, float(temperature), float(top_p), cols
    _launch(_draw_kernel, [N], *args, num_warps=16)
    return tokens


# ---- Masks for attention -------------------------------------------------------------------------
#
# Each query sees two ranges of keys. That is enough for a window with global tokens, and for block
# diffusion. The kernels also get a list, for each tile of 64 queries, of the tiles of 64 keys that
# it meets. A tile that is not listed costs nothing, and one that is wholly seen needs no test.
#
# With `owners`, an ascending list, q[s] reads k[owners[s]]. So a sequence of keys can serve any
# number of short sequences of queries.


class Mask(NamedTuple):
    """`by_query` and `by_key` are for the kernels: an int32 array, packed as `_pack` says."""

    shape: tuple[int, int]  # queries, keys
    ranges: np.ndarray
    tiles: Any
    by_query: Array
    by_key: Array


def make_mask(ranges: np.ndarray, keys: int, like: Array, tiles: Any = None) -> Mask:
    """ranges is (queries, 2, 2): query i sees start <= j < stop for each such pair in ranges[i].
    If `tiles` is given, a tile of queries t sees only the tiles of keys in tiles[t] as well.
    The mask is made on the device of the array `like`."""
    ranges, meetings = np.asarray(ranges).clip(0, keys), []
    for own in range(_cdiv(len(ranges), 64)):
        spans = ranges[64 * own : 64 * own + 64]
        used = spans[spans[..., 0] < spans[..., 1]]
        edges = np.zeros(_cdiv(keys, 64) + 1, int)
        np.add.at(edges, used[:, 0] // 64, 1)
        np.add.at(edges, _cdiv(used[:, 1], 64), -1)
        met = np.flatnonzero(edges.cumsum())
        met = met if tiles is None else np.intersect1d(met, tiles[own]).astype(int)
        whole = (spans[..., :1] <= 64 * met) & (64 * met + 64 <= spans[..., 1:])  # (64, 2, met)
        meetings.append(np.stack([0 * met + own, met, ~whole.any(1).all(0)], axis=1))
    pairs, xp = np.concatenate(meetings), array_module(like)
    by_query = _pack(pairs, len(meetings), ranges)
    by_key = _pack(pairs[:, [1, 0, 2]], _cdiv(keys, 64), ranges)
    return Mask((len(ranges), keys), ranges, tiles, xp.asarray(by_query), xp.asarray(by_key))


def _pack(pairs: np.ndarray, count: int, ranges: np.ndarray) -> np.ndarray:
    """From rows of (own tile, other tile, needs a test), one array: where each own tile's list
    begins, then the lists as 2 * other + test, and then the ranges, where the last list ends."""
    own, other, test = pairs[np.argsort(pairs[:, 0], kind="stable")].T
    starts = count + 1 + np.searchsorted(own, np.arange(count + 1))
    padded = np.pad(ranges.reshape(-1, 4), ((0, -len(ranges) % 64), (0, 0)))
    return np.concatenate([starts, 2 * other + test, padded.ravel()]).astype(np.int32)


def _scores_numpy(q: Array, k: Array, mask: Mask | None) -> Array:
    q, k = _by_head(q.shape[2], q, k)
    scores, key = q @ k.mT / math.sqrt(q.shape[-1]), np.arange(k.shape[2])
    if mask is None:
        return scores
    seen: Array = ((mask.ranges[..., :1] <= key) & (key < mask.ranges[..., 1:])).any(1)
    for own, listed in enumerate(() if mask.tiles is None else mask.tiles):
        seen[64 * own : 64 * own + 64] &= np.isin(key // 64, listed)
    return np.where(seen, scores, -np.inf)


def _masked_attention_numpy(
    q: Array, k: Array, v: Array, mask: Mask | None, lengths: Array | None = None
) -> tuple[Array, Array]:
    scores = _scores_numpy(q, k, mask)
    if lengths is not None:
        real = np.arange(k.shape[1]) < lengths[:, None]  # (B, keys)
        scores = np.where(real[:, None, None], scores, -np.inf)
    lse = _logsumexp(scores)
    return (_exp_minus(scores, lse) @ _by_head(q.shape[2], v)[0]).swapaxes(1, 2), lse


def _masked_attention_backward_numpy(
    dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, owners: Array, mask: Any
) -> list[Array]:
    """The plain backward, with p made anew. An owner collects its queries' dk and dv."""
    p = _exp_minus(_scores_numpy(q, k[owners], mask), lse)
    dq, *dkv = attention_backward_numpy(dout, q, k[owners], v[owners], out, p)
    return [dq, *(np.stack([d[owners == b].sum(0) for b in range(len(k))]) for d in dkv)]


@_jit
def _steps(mask: _Pointer, every: int) -> tuple[int, int]:
    """The steps of this program's walk: its list, or with no mask every tile."""
    begin = 0 if mask is None else tl.load(mask + tl.program_id(0))
    end = every if mask is None else tl.load(mask + tl.program_id(0) + 1)
    return begin, end


@_jit
def _corner(mask: _Pointer, step: int, unmasked: int) -> int:
    return unmasked if mask is None else tl.load(mask + step) // 2 * 64


@_jit
def _hide(mask: _Pointer, step: int, scores: _Tile, TURNED: tl.constexpr = False) -> _Tile:
    """scores is (queries, keys), or (keys, queries) if TURNED."""
    if mask is not None:
        entry = tl.load(mask + step)
        if entry % 2 == 1:
            own = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
            other = entry // 2 * 64 + tl.arange(0, 64)[None, :]
            key = own if TURNED else other
            spans = mask + tl.load(mask + tl.num_programs(0)) + 4 * (other if TURNED else own)
            seen = (tl.load(spans) <= key) & (key < tl.load(spans + 1))
            seen |= (tl.load(spans + 2) <= key) & (key < tl.load(spans + 3))
            scores = tl.where(seen, scores, -float("inf"))
    return scores


# ---- Merging attention over parts of the keys ----------------------------------------------------
#
# A part's share of the whole softmax is exp(its lse - the whole lse). A part in which a query sees
# no key has output 0 and lse minus infinity. Split decoding and ring attention both end this way.


def _merge_attention_numpy(outs: Array, lses: Array) -> tuple[Array, Array]:
    lse = _logsumexp(np.moveaxis(lses, 0, -1))
    return np.einsum("bhlp,pblhe->blhe", _exp_minus(np.moveaxis(lses, 0, -1), lse), outs), lse


# The twin writes out the shares. The kernel reads each part once, with attention's running peak.
@_jit
def _merge_attention_kernel(
    outs: _Pointer, lses: _Pointer, merged: _Pointer, merged_lse: _Pointer,
    P: int, N: int, L: int, H: int, E: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # through (B, L, H)
    col, at = tl.arange(0, E)[None, :], (row // (L * H) * H + row % H) * L + row // H % L
    out, total = tl.zeros((ROWS, E), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    peak, first = total - 1e30, tl.zeros((), tl.int64)
    for _ in range(P):
        lse = _load(lses + first + at, row < N)
        new_peak = tl.maximum(peak, lse)
        shrink, share = tl.exp(peak - new_peak), tl.exp(lse - new_peak)
        out = out * shrink + share * _load(outs + (first + row) * E + col, row < N)
        total, peak, first = total * shrink + share, new_peak, first + N
    tl.store(merged + row * E + col, out / tl.where(total == 0, 1.0, total), row < N)
    tl.store(merged_lse + at, peak + tl.log(total), row < N)


def merge_attention(outs: Array, lses: Array) -> tuple[Array, Array]:
    """From P parts, (P, B, L, H, E) and (P, B, H, L), to the whole out and lse."""
    P, B, L, H, E = _sizes("PBLHE PBHL", outs, lses)
    if not _on_gpu(outs):
        return _merge_attention_numpy(outs, lses)
    out, lse = _empty((B, L, H, E), outs.dtype), _empty((B, H, L), np.float32)
    N, rows = B * L * H, 1024 // _head_size(E)
    _launch(_merge_attention_kernel, [_cdiv(N, rows)], outs, lses, out, lse, P, N, L, H, E, rows)
    return out, lse


# ---- Decode attention: a few new queries against many cached keys --------------------------------
#
# The cache is `pages`, (pages, page size, 2G, E), with the heads of k and then of v. Key j of
# sequence b is in page table[b, j // page size]. Query i sees spans[i, 0] <= j < spans[i, 1]. The
# queries come straight from their product: the op rotates them, after a norm if there is a gain.


def _decode_attention_numpy(
    q: Array, gain: Array, rope: Array, pages: Array, table: Array, spans: Array, eps: float
) -> Array:
    first, last = spans.min(), spans.max()  # pages outside these may be anybody's
    k, v = np.split(pages[table].reshape(len(q), -1, *pages.shape[2:])[:, first:last], 2, axis=2)
    mask = make_mask(np.stack([spans - first] * 2, axis=1), last - first, q)
    q = q if gain is None else q / _rms(q, eps) * gain
    return _masked_attention_numpy(_rope_numpy(q, rope), k, v, mask)[0]


# The twin copies the pages out, and the kernel reads them where they lie. So few queries would
# leave most of the chip idle, so programs split the keys between them too.
@_jit
def _decode_attention_kernel(
    qs: _Pointer, stride: int, gain: _Pointer, rope: _Pointer, pages: _Pointer, tables: _Pointer,
    spans: _Pointer, outs: _Pointer, lses: _Pointer, L: int, WIDTH: int, PAGE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    seq, head, split = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H, tl.program_id(2)
    row, col = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, E)[None, :]
    at, partner, half = qs + (seq * L + row) * stride + head * E, col ^ (E // 2), col % (E // 2)
    q, turned = _load(at + col, row < L), _load(at + partner, row < L)
    if gain is not None:
        inv_rms = tl.rsqrt(tl.sum(q * q, 1, keep_dims=True) / E + EPS)
        q, turned = q * inv_rms * tl.load(gain + col), turned * inv_rms * tl.load(gain + partner)
    cos, sin = _halves(rope + row * E + half, row < L, E)
    q = (q * cos + tl.where(col < E // 2, -turned, turned) * sin) * E**-0.5
    q, limits = q.to(pages.dtype.element_ty), spans + 2 * tl.minimum(row, L - 1)
    start, stop = tl.load(limits), tl.load(limits + 1)

    first, last = tl.min(start), tl.max(stop)
    share = tl.cdiv(last - first, 64 * tl.num_programs(2)) * 64
    out, total = tl.zeros((16, E), tl.float32), tl.zeros((16, 1), tl.float32)
    peak = total - 1e30
    for corner in range(first + split * share, tl.minimum(first + split * share + share, last), 64):
        key = corner + tl.arange(0, 64)
        page = tl.load(tables + seq * WIDTH + key // PAGE, key < last, other=0).to(tl.int64)
        slot = (((page * PAGE + key % PAGE) * 2 * G + head // (H // G)) * E)[:, None] + col
        k = tl.load(pages + slot, key[:, None] < last, other=0.0)
        v = tl.load(pages + slot + G * E, key[:, None] < last, other=0.0)
        seen = (start <= key[None, :]) & (key[None, :] < stop)
        scores = tl.where(seen, tl.dot(q, k.T), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shrink, p, peak = tl.exp(peak - new_peak), tl.exp(scores - new_peak), new_peak
        out = tl.dot(p.to(v.dtype), v, out * shrink)
        total = total * shrink + tl.sum(p, 1, keep_dims=True)
    part = split * (tl.num_programs(0) // H) + seq
    out /= tl.where(total == 0, 1.0, total)
    tl.store(outs + ((part * L + row) * H + head) * E + col, out, row < L)
    tl.store(lses + (part * H + head) * L + row, peak + tl.log(total), row < L)


def decode_attention(
    q: Array, gain: Array, rope: Array, pages: Array, table: Array, spans: Array, eps: float = _EPS
) -> Array:
    """Returns out (B, L, H, E). q may be the first heads of a wider array."""
    inputs = q, gain, rope, pages, table, spans
    B, L, H, E, _, page, both, width, _ = _sizes("BLHE E LE PSAE BW LT", *inputs)
    if both % 2 or H % (both // 2) or pages.dtype != q.dtype:
        raise ValueError(f"{q.dtype} queries {q.shape} cannot read {pages.dtype} {pages.shape}")
    if not _on_gpu(q):
        return _decode_attention_numpy(*inputs, eps)
    splits = min(_cdiv(width * page, 128), _cdiv(1024, B * H), 16)
    outs, lses = _empty((splits, *q.shape), q.dtype), _empty((splits, B, H, L), np.float32)
    arrays = *_strided(q.reshape(B * L, H * E)), gain, rope, pages, table, spans, outs, lses
    sizes = L, width, page, H, both // 2, _head_size(E), eps
    _launch(_decode_attention_kernel, [B * H, _cdiv(L, 16), splits], *arrays, *sizes)
    return merge_attention(outs, lses)[0]


# ---- Depthwise causal convolution: y[l] = bias + sum_i taps[i] * x[l - i] ------------------------
#
# x is (B, L, D), and zero before its first token. taps is (W, D), and each of the D channels keeps
# to itself. The bias, (D,), and a SiLU at the end are optional.


def _delayed(x: Array, lag: int) -> Array:
    """y[l] = x[l - lag], with zeros past either end."""
    source = np.arange(x.shape[1])[:, None] - lag
    return np.where((source >= 0) & (source < x.shape[1]), np.roll(x, lag, axis=1), 0)


def _causal_conv_numpy(x: Array, taps: Array, bias: Array | None, with_silu: bool) -> Array:
    y = sum(tap * _delayed(x, lag) for lag, tap in enumerate(taps)) + (0 if bias is None else bias)
    return silu(y) if with_silu else y


def _causal_conv_backward_numpy(dy: Array, x: Array, taps: Array) -> tuple[Array, Array, Array]:
    """From before the SiLU. x[l] went to y[l + i] through taps[i], so it and that tap each get
    dy[l + i] times the other."""
    later = np.stack([_delayed(dy, -lag) for lag in range(len(taps))])  # (W, B, L, D)
    return (later * taps[:, None, None]).sum(0), (later * x).sum((1, 2)), dy.sum((0, 1))


# The twins copy x once for each tap. The kernel's W loads overlap, so all but one hit the cache.
# The backward is the same convolution, of dy and with a STEP of -1, so that it looks ahead. Given
# the forward's input as `other`, the kernel also leaves its parts of the sums for taps and bias.
@_jit
def _causal_conv_kernel(
    x: _Pointer, taps: _Pointer, out: _Pointer, bias: _Pointer, other: _Pointer, parts: _Pointer,
    SILU: tl.constexpr, STEP: tl.constexpr, L: int, D: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    span, seq = tl.program_id(0) // tl.cdiv(D, 64), tl.program_id(1).to(tl.int64)
    token = span * 32 + tl.arange(0, 32)[:, None]
    col = tl.program_id(0) % tl.cdiv(D, 64) * 64 + tl.arange(0, 64)[None, :]
    at, inside = (seq * L + token) * D + col, (token < L) & (col < D)
    y, part = tl.zeros((32, 64), tl.float32), (seq * tl.cdiv(L, 32) + span) * (W + 1) * D + col
    for lag in tl.static_range(W):
        source = token - STEP * lag
        tile = _load(x + at - STEP * lag * D, inside & (source >= 0) & (source < L))
        y += _load(taps + lag * D + col, col < D) * tile
        if parts is not None:
            dtap = tl.sum(tile * _load(other + at, inside), 0, keep_dims=True)
            tl.store(parts + part + lag * D, dtap, col < D)
    if parts is not None:
        tl.store(parts + part + W * D, tl.sum(_load(x + at, inside), 0, keep_dims=True), col < D)
    if bias is not None:
        y += _load(bias + col, col < D)
    if SILU:  # given dy as `other`, it takes that back through the SiLU instead
        s = _fast_sigmoid(y)
        y = y * s if other is None else _load(other + at, inside) * s * (1 + y - y * s)
    tl.store(out + at, y, inside)


def _launch_conv(x: Array, taps: Array, *args: Any, warps: int = 4) -> Array:
    (B, L, D), y = x.shape, _empty(x.shape, x.dtype)
    grid = [_cdiv(L, 32) * _cdiv(D, 64), B]
    _launch(_causal_conv_kernel, grid, x, taps, y, *args, L, D, len(taps), num_warps=warps)
    return y


def causal_conv(x: Array, taps: Array, bias: Array | None = None, with_silu: bool = False) -> Array:
    """taps[0] weighs a token itself. There may be up to four."""
    if not 1 <= _sizes("BLD WD D", x, taps, bias)[3] <= 4:
        raise ValueError(f"the convolution takes 1 to 4 taps, not {len(taps)}")
    if not _on_gpu(x):
        return _causal_conv_numpy(x, taps, bias, with_silu)
    return _launch_conv(x, taps, bias, None, None, with_silu, 1)


def causal_conv_backward(
    dy: Array, x: Array, taps: Array, bias: Array | None = None, with_silu: bool = False
) -> tuple[Array, Array, Array]:
    """Returns the gradients of x, taps and bias."""
    B, L, D, W = _sizes("BLD BLD WD D", dy, x, taps, bias)
    if not _on_gpu(x):
        dy = silu_backward(dy, _causal_conv_numpy(x, taps, bias, False)) if with_silu else dy
        return _causal_conv_backward_numpy(dy, x, taps)
    dy = _launch_conv(x, taps, bias, dy, None, True, 1) if with_silu else dy
    parts = _empty((B * _cdiv(L, 32), W + 1, D), np.float32)
    dx, sums = _launch_conv(dy, taps, None, x, parts, False, -1, warps=1), _sum_parts(parts)
    return dx, sums[:W], sums[W]


# ---- Grouped product: y[n] = x[n] @ w[the group of row n] ----------------------------------------
#
# w is (X, D, F), a matrix for each of X groups. The rows come sorted by group, and group e stops at
# row ends[e]. Rows after the last group give zeros. With `relu2`, the result is relu(y)^2.


def _grouped_matmul_numpy(x: Array, w: Array, ends: Array, relu2: bool) -> Array:
    *groups, rest = np.split(x, ends)
    y = np.concatenate([*map(np.matmul, groups, w), rest @ np.zeros_like(w[0])])
    return np.maximum(y, 0) ** 2 if relu2 else y


def _grouped_matmul_backward_numpy(
    dy: Array, x: Array, w: Array, ends: Array, after_relu2: bool
) -> tuple[Array, Array]:
    """`matmul_backward` for each group. If x = relu(z)^2, its slope 2 relu(z) is 2 sqrt(x)."""
    dx = _grouped_matmul_numpy(dy, w.mT, ends, relu2=False)
    dw = np.stack([a.T @ b for a, b in zip(np.split(x, ends), np.split(dy, ends), strict=True)])
    return dx * 2 * np.sqrt(x) if after_relu2 else dx, dw[:-1]


# The twin loops over the groups. Here one launch serves all, and the host never learns their sizes.
# It starts as many programs as any sizes could need, and each works out from `ends` whose tile it
# is. A tile holds rows of one group only. Every sum runs over D from first to last, 16 terms at a
# time, whatever the tile's shape. So a row gets the same bits in any batch.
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
    tile, left = tl.program_id(0) // tl.cdiv(F, COLS), tl.program_id(0) % tl.cdiv(F, COLS) * COLS
    starts, stops = _group_edges(ends, tl.arange(0, GROUPS), X, N)
    tiles = tl.cdiv(stops - starts, ROWS)
    earlier = tl.cumsum(tiles) <= tile  # the groups whose tiles all come before this one
    group = tl.sum(earlier.to(tl.int32))
    start, stop = _group_edges(ends, group, X, N)
    first = start + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
    if first >= stop:
        return
    y = tl.zeros((ROWS, COLS), tl.float32)
    for depth in range(0, D, x.block_shape[1]):
        if OUT_IN:
            weights = w.load([group, left, depth]).reshape(COLS, x.block_shape[1]).T
        else:
            weights = w.load([group, depth, left]).reshape(x.block_shape[1], COLS)
        y = tl.dot(x.load([first, depth]), weights, y)
    if RELU2:
        y = tl.where(y < 0, 0.0, y * y)
    y = y.to(out.dtype.element_ty)
    row, col = tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :]
    corner, inside = first.to(tl.int64) * F, (row < stop - first) & (col < F)
    if acts is not None:
        y = y * (2 * tl.sqrt(_load(acts + corner + (row * F + col), inside)))
    tl.store(out + corner + (row * F + col), y, inside)


def _launch_grouped(
    x: Array, w: Array, ends: Array, relu2: bool, wide: bool, decode: bool | None, acts: Any = None
) -> Array:
    N, D, X, F = _sizes("ND XDF", x, w)
    out_in = w.strides[2] != w.itemsize
    decode = N <= 16 * X if decode is None else decode
    rows, cols, step, options = _tile("grouped_decode" if decode else "grouped")
    weights = _tiled(cols, step, w.mT) if out_in else _tiled(step, cols, w)
    y = _empty((N, F), np.float32 if wide else x.dtype)
    grid = [min(N, N // rows + X + 1) * _cdiv(F, cols)]
    sizes = N, D, F, X, triton.next_power_of_2(X + 1), rows, cols, out_in, relu2
    args = *_tiled(rows, step, x), *weights, ends, acts, y, *sizes
    _launch(_grouped_matmul_kernel, grid, *args, **options)
    return y


def grouped_matmul(
    x: Array, w: Array, ends: Array,
    relu2: bool = False, wide: bool = False, decode: bool | None = None,
) -> Array:  # fmt: skip
    """For weights that are stored (X, out, in), pass the view `w.mT`: nothing is copied.

    `wide` gives float32. The `decode` form has tiles of 16 rows, and the other of 128. They give
    the same bits, and by default the number of rows picks one.
    """
    _sizes("ND XDF X", x, w, ends)
    if not _on_gpu(x):
        return _grouped_matmul_numpy(x, w, ends, relu2)
    return _launch_grouped(x, w, ends, relu2, wide, decode)


# dw sums over a group's rows, and one group may have them all. So several programs share each run.
@_jit
def _grouped_dw_kernel(
    x: _Tiled, dy: _Tiled, ends: _Pointer, parts: _Pointer,
    N: int, D: tl.constexpr, F: tl.constexpr, X: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) // tl.cdiv(F, dy.block_shape[1]) * x.block_shape[1]
    left = tl.program_id(0) % tl.cdiv(F, dy.block_shape[1]) * dy.block_shape[1]
    part, group, step = tl.program_id(1), tl.program_id(2), x.block_shape[0]
    start, stop = _group_edges(ends, group, X, N)
    last = stop - (stop - start) % step
    total = tl.full((x.block_shape[1], dy.block_shape[1]), 0, tl.float32)
    for row in range(start + part * step, last, tl.num_programs(1) * step):
        total = tl.dot(x.load([row, top]).T, dy.load([row, left]), total)
    if (part == 0) & (last < stop):  # these tiles reach into the next group
        own = last + tl.arange(0, x.block_shape[0])[:, None] < stop
        a, b = tl.where(own, x.load([last, top]), 0.0), tl.where(own, dy.load([last, left]), 0.0)
        total = tl.dot(a.to(x.dtype).T, b.to(x.dtype), total)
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
    dx = _launch_grouped(dy, w.mT, ends, False, False, None, acts=x if after_relu2 else None)
    rows, cols, step, options = _tile("grouped_dw")
    parts = _empty((min(_cdiv(N, 4096 * X), 4), X, D, F), np.float32)
    grid = [_cdiv(D, rows) * _cdiv(F, cols), len(parts), X]
    args = *_tiled(step, rows, x), *_tiled(step, cols, dy), ends, parts, N, D, F, X
    _launch(_grouped_dw_kernel, grid, *args, **options)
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
    merit = np.fmin(np.maximum(scores + bias, -3e38), np.inf)  # NaN becomes infinity
    ids, bests = array_module(logits).arange(X), []
    for _ in range(k):  # a CUDA graph could not record a sort
        bests.append(merit.argmax(1))
        merit = np.where(ids == bests[-1][:, None], -np.inf, merit)
    chosen = np.stack(bests, axis=1).astype(np.int32)
    return np.take_along_axis(scores, chosen, 1), chosen


def route_backward(dscores: Array, scores: Array, chosen: Array, experts: int) -> Array:
    """A small change of the logits changes no choice, so only the chosen sigmoids have a slope."""
    _sizes("NK NK NK", dscores, scores, chosen)
    one_hot = chosen.T[..., None] == array_module(chosen).arange(experts, dtype=np.int32)
    return sum(one_hot * (dscores * scores * (1 - scores)).T[..., None])  # over the K choices


# ---- Experts: y[n] = sum_j scores[n, j] * relu(x[n] @ w_up[e])^2 @ w_down[e], e = chosen[n, j] ---
#
# Copy each token once for each of its choices, with the copies sorted by expert. Then come two
# grouped products, and each token adds up its copies. `slots` (N, K) says where those are. A choice
# outside the experts gets slot -1 and adds nothing, which is how callers pad.


def _sort_by_expert(chosen: Array, X: int) -> tuple[Array, Array, Array]:
    """Returns the slots, each slot's token, and `ends`. With an expert to a row of the table of who
    chose whom, a running count through that table numbers the copies."""
    xp = array_module(chosen)
    chose = chosen.ravel() == xp.arange(X, dtype=np.int32)[:, None]  # (X, N * K)
    count = chose.cumsum(dtype=np.int32).reshape(X, -1)
    slots = (count * chose).sum(0, dtype=np.int32).reshape(chosen.shape) - 1
    tokens = xp.full(slots.size + 1, -1, np.int32)  # the spare last element takes the -1s
    tokens[slots] = xp.arange(len(slots), dtype=np.int32)[:, None]
    return slots, tokens[:-1], count[:, -1].copy()


# The twins write all (N, K, D) gathered numbers, and the kernel uses each as it arrives. The
# backward is the same walk, so given `dcopies` it reads dy from `ys` and does that instead.
@_jit
def _combine_kernel(
    copies: _Pointer, slots: _Pointer, scores: _Pointer, ys: _Pointer, dcopies: _Pointer,
    dscores: _Pointer, N: int, K: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    ys, whole = ys + row * D + col, (row < N) & (col < D)
    y = tl.zeros((ROWS, COLS), tl.float32) if dcopies is None else _load(ys, whole)
    for j in tl.static_range(K):
        slot = tl.load(slots + row * K + j, row < N, other=-1).to(tl.int64)
        at, inside = slot * D + col, (slot >= 0) & (col < D)
        copy, score = _load(copies + at, inside), _load(scores + row * K + j, row < N)
        if dcopies is None:
            y = tl.fma(score, copy, y)
        else:
            tl.store(dscores + row * K + j, tl.sum(y * copy, 1, keep_dims=True), row < N)
            tl.store(dcopies + at, y * score, inside)
    if dcopies is None:
        tl.store(ys, y, whole)


def _combine(copies: Array, slots: Array, scores: Array) -> Array:
    if not _on_gpu(copies):
        return (scores[..., None] * _embed_numpy(copies, slots)).sum(1)
    N, K, _, D = _sizes("NK CD", slots, copies)
    y, tile = _empty((N, D), copies.dtype), _row_tile(D, 2048)
    args = copies, slots, scores, y, None, None, N, K, D, *tile
    _launch(_combine_kernel, [_cdiv(N, tile[0])], *args)
    return y


def experts(
    x: Array, scores: Array, chosen: Array, w_up: Array, w_down: Array,
    wide: bool = False, decode: bool | None = None,
) -> tuple[Array, Array, Any]:  # fmt: skip
    """Returns y, the number of tokens that each expert got, and what the backward wants. The
    weights, `wide` and `decode` are as in `grouped_matmul`."""
    *_, X, _ = _sizes("ND NK NK XDF XFD", x, scores, chosen, w_up, w_down)
    slots, tokens, ends = _sort_by_expert(chosen, X)
    copies = embed(x, tokens)  # (N * K, D)
    act = grouped_matmul(copies, w_up, ends, relu2=True, decode=decode)  # (N * K, F)
    outs = grouped_matmul(act, w_down, ends, wide=wide, decode=decode)  # (N * K, D)
    load = np.concatenate([ends[:1], ends[1:] - ends[:-1]])
    return _combine(outs, slots, scores), load, (slots, ends, copies, act, outs)


def experts_backward(
    dy: Array, scores: Array, w_up: Array, w_down: Array, saved: Any
) -> tuple[Array, Array, Array, Array]:
    """Returns the gradients of x, scores, w_up and w_down. The backward of copying a token is to
    add up its copies' gradients, which is `_combine` with scores of one."""
    slots, ends, copies, act, outs = saved
    N, D, K, _ = _sizes("ND NK NK CD", dy, scores, slots, outs)
    if not _on_gpu(dy):  # a copy gets its token's dy times its score, and a score gets dy . copy
        douts = embed_backward_numpy(scores[..., None] * dy[:, None], slots, len(outs))
        dscores = (dy[:, None] * _embed_numpy(outs, slots)).sum(2)
    else:
        douts, dscores = _empty(outs.shape, ml_dtypes.bfloat16), _empty((N, K), np.float32)
        arrays, (rows, cols) = (outs, slots, scores, dy, douts, dscores), _row_tile(D, 2048)
        _launch(_combine_kernel, [_cdiv(N, rows)], *arrays, N, K, D, rows, cols)
    dup, dw_down = grouped_matmul_backward(douts, act, w_down, ends, after_relu2=True)
    dcopies, dw_up = grouped_matmul_backward(dup, copies, w_up, ends)
    return _combine(dcopies, slots, np.ones_like(scores)), dscores, dw_up, dw_down


# ---- Triton, cuBLAS and CUDA graphs on CuPy's arrays ---------------------------------------------


def _chip() -> int:
    """The compute capability: 90 for an H100."""
    return int(cp.cuda.Device().compute_capability)


def _pointer(x: Array) -> Any:
    """All that Triton asks of an array."""
    return SimpleNamespace(data_ptr=lambda: x.data.ptr, dtype=x.dtype)


def _strided(x: Array) -> tuple[Any, int]:
    """A matrix as a pointer, and the distance from one row to the next."""
    if x.strides[1] != x.itemsize and x.shape[1] > 1:
        raise ValueError(f"rows must be dense, and the strides are {x.strides}")
    return _pointer(x), x.strides[0] // x.itemsize


def _tiled(rows: int, cols: int, *arrays: Array) -> list[Any]:
    """Triton's tensor descriptors, for tiles of rows x cols in the last two axes."""
    descriptors = []
    for x in arrays:
        base, strides = _pointer(x), [stride // x.itemsize for stride in x.strides]
        if x.dtype not in (ml_dtypes.bfloat16, np.float16) and rows > 1:
            raise ValueError(f"products on a GPU take bfloat16, not {x.dtype}")
        if base.data_ptr() % 16 or strides[-1] != 1 or any(s % 8 or s < 0 for s in strides[:-1]):
            raise ValueError(f"rows must be dense and start at multiples of 8, not {strides}")
        block = [1] * (x.ndim - 2) + [rows, cols]
        descriptors.append(_Descriptor(base, list(x.shape), strides, block))
    return descriptors


@functools.cache
def _driver() -> Any:
    """Triton asks PyTorch for the device and the stream. This driver asks CuPy."""
    from triton.backends.nvidia import driver

    class CupyDriver(driver.CudaDriver):
        def __init__(self) -> None:
            self.utils, self.launcher_cls = driver.CudaUtils(), driver.CudaLauncher
            self.get_current_device = cp.cuda.runtime.getDevice
            self.get_current_stream = lambda device: cp.cuda.get_current_stream().ptr
            self.get_device_capability = lambda device: divmod(_chip(), 10)

    return CupyDriver()


def _launch(kernel: Any, grid: list[int], *args: Any, **options: int) -> None:
    if any(hasattr(x, "flags") and not x.flags.c_contiguous for x in args):
        raise ValueError(f"{kernel.__name__} takes contiguous arrays: pass a copy of the view")
    drivers = triton.runtime.driver
    previous = drivers._active  # put back afterwards, for a process that also runs PyTorch
    drivers.set_active(_driver())
    try:
        kernel[tuple(grid)](*(_pointer(x) if hasattr(x, "flags") else x for x in args), **options)
    finally:
        drivers.set_active(previous)


@functools.cache
def _cublas(device: int) -> Callable[..., None]:
    """Calls into cuBLAS on a handle of our own. CuPy's cannot be recorded in a graph."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library, handle = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path), ctypes.c_void_p()
    workspace, size = cp.cuda.Memory(32 << 20), ctypes.c_size_t(32 << 20)

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"cuBLAS failed with status {status}")

    def call(name: str, *args: Any) -> None:
        check(library.cublasSetStream_v2(handle, ctypes.c_void_p(cp.cuda.get_current_stream().ptr)))
        check(library.cublasSetWorkspace_v2(handle, ctypes.c_void_p(workspace.ptr), size))
        check(getattr(library, name)(handle, *args))

    check(library.cublasCreate_v2(ctypes.byref(handle)))
    check(library.cublasSetMathMode(handle, 16))  # partial sums stay in float32 too
    return call


def _cublas_matrix(x: Array) -> tuple[bool, tuple[Any, ...]]:
    """Whether x is stored transposed, and its address, type, row stride and stack stride. The last
    is 0 for a single matrix, which then serves a whole stack."""
    kinds = {"float32": 0, "float16": 2, "bfloat16": 14}
    (rows, cols), (down, across) = x.shape[-2:], (s // x.itemsize for s in x.strides[-2:])
    plain = (across == 1 or cols == 1) and (down >= cols or rows == 1)
    transposed = (down == 1 or rows == 1) and across >= rows
    if x.dtype.name not in kinds or x.ndim > 3 or not (plain or transposed):
        raise ValueError(f"cuBLAS cannot take {x.dtype} of shape {x.shape}, strides {x.strides}")
    lead = max(down, cols) if plain else across
    stack = ctypes.c_longlong(x.strides[0] // x.itemsize if x.shape[:-2] > (1,) else 0)
    return not plain, (ctypes.c_void_p(x.data.ptr), kinds[x.dtype.name], lead, stack)


def _cublas_matmul(x: Array, w: Array, wide: bool, add_to: Array | None) -> Array:
    """cuBLAS stores columns where we store rows, so it is asked for y.T = w.T @ x.T."""
    stack = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    shape = (*stack, x.shape[-2], w.shape[-1])
    y = _empty(shape, np.float32 if wide else x.dtype) if add_to is None else add_to
    (flip_w, w_args), (flip_x, x_args), (flip_y, y_args) = map(_cublas_matrix, (w, x, y))
    if x.shape[-1] != w.shape[-2] or y.shape != shape or flip_y or x.dtype != w.dtype:
        raise ValueError(f"cannot multiply {x.dtype} {x.shape} by {w.dtype} {w.shape}")
    one, keep = (ctypes.byref(ctypes.c_float(value)) for value in (1, add_to is not None))
    float32_sums, default_algorithm = 77 if x.dtype == np.float32 else 68, -1  # 77 allows TF32
    _cublas(x.device.id)(
        "cublasGemmStridedBatchedEx", flip_w, flip_x, shape[-1], shape[-2], x.shape[-1],
        one, *w_args, *x_args, keep, *y_args, math.prod(stack), float32_sums, default_algorithm,
    )  # fmt: skip
    return y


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
    inputs: tuple[object, ...]  # the graph reads its arguments from these arrays,
    result: object  # and writes into the arrays in this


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
        args = tuple(cp.asarray(x) if isinstance(x, np.ndarray) else x for x in args)
        if key not in self._recordings:
            self._recordings[key] = self._record(function, args)
        recording = self._recordings[key]
        for recorded, new in zip(recording.inputs, args, strict=True):
            if isinstance(recorded, cp.ndarray) and new is not recorded:
                recorded[...] = new
        recording.graph.launch()
        return recording.result

    def _record(self, function: Callable[..., object], args: tuple[object, ...]) -> _Recording:
        stream = cp.cuda.get_current_stream()
        if stream.ptr == 0:
            stream = self._spare_stream
        with stream, self.scratch(), _garbage_collector_paused():
            stream.begin_capture()
            try:
                result = function(*args)
            finally:
                graph = stream.end_capture()
        return _Recording(graph, args, result)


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
