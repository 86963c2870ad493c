"""From each textbook kernel to the tuned one, a change at a time, at the shapes of a `base` step.
The comments in kernels.py quote these times, or their ratios. Needs a GPU.

    python dev/kernel_steps.py
"""

import sys
from pathlib import Path

import cupy as cp
import triton
import triton.language as tl

sys.path.insert(0, str(Path(__file__).parent.parent))

import kernels as K  # noqa: E402


def normal(*shape, scale=1.0):
    return K.for_products(scale * cp.random.standard_normal(shape, "f"))


def report(name, function, want):
    got, want = function().astype("f"), want.astype("f")
    assert cp.linalg.norm(got - want) < 0.01 * cp.linalg.norm(want), name
    del got, want
    stream = cp.cuda.get_current_stream()
    events = []
    for _ in range(401):  # a card slows down under a load, so only the later half counts
        function()
        events.append(stream.record(cp.cuda.Event()))
    stream.synchronize()
    print(
        f"{name:60}{cp.cuda.get_elapsed_time(events[200], events[400]) / 200:6.2f} ms", flush=True
    )


@triton.jit
def product_kernel(x, w, y, N, D, F, T: tl.constexpr, STEP: tl.constexpr, TILED: tl.constexpr):
    top = tl.program_id(1) * T
    left = tl.program_id(0) * T
    row = top.to(tl.int64) + tl.arange(0, T)[:, None]
    col = left + tl.arange(0, T)[None, :]
    total = tl.zeros((T, T), tl.float32)
    for first in range(0, D, STEP):
        if TILED:
            total += tl.dot(x.load([top, first]), w.load([first, left]))
        else:
            depth = first + tl.arange(0, STEP).to(tl.int64)
            across = depth[None, :]
            down = depth[:, None]
            x_tile = tl.load(x + row * D + across, (row < N) & (across < D), other=0.0)
            w_tile = tl.load(w + down * F + col, (down < D) & (col < F), other=0.0)
            total += tl.dot(x_tile, w_tile)
    if TILED:
        y.store([top, left], total.to(y.dtype))
    else:
        tl.store(y + row * F + col, total, (row < N) & (col < F))


@triton.jit
def gating_kernel(gate_up, act, F: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    col = tl.arange(0, 2048)
    gate = tl.load(gate_up + row * 2 * F + col, col < F).to(tl.float32)
    up = tl.load(gate_up + row * 2 * F + F + col, col < F)
    tl.store(act + row * F + col, gate * tl.sigmoid(gate) * up, col < F)


def products(N=131_072, D=512, F=1408):
    x = normal(N, D)
    w = normal(D, 2 * F, scale=D**-0.5)

    def gated(gate_up):
        act = cp.empty((N, F), x.dtype)
        K.launch(gating_kernel, [N], gate_up, act, F)
        return act

    def changed(T, tiled):
        y = cp.empty((N, 2 * F), x.dtype)
        arrays = (K._tiled(x, T, 64), K._tiled(w, 64, T), K._tiled(y, T, T)) if tiled else (x, w, y)
        K.launch(product_kernel, [2 * F // T, N // T], *arrays, N, D, 2 * F, T, 64, tiled)
        return gated(y)

    def fused():
        gate, act = cp.empty((2, N, F), x.dtype)
        rows, cols, step, options = K._tile("swiglu")
        inputs = K._tiled(x, rows, step), *(K._tiled(y, step, cols) for y in cp.hsplit(w, 2))
        outputs = K._tiled(gate, rows, cols), K._tiled(act, rows, cols)
        grid = [N // rows, F // cols]
        K.launch(K._swiglu_kernel, grid, *inputs, *outputs, D, K._patch(D), **options)
        return act

    want = K.matmul(x, w)
    report("the product alone: textbook_matmul", lambda: K.textbook_matmul(x, w), want)
    report("the product alone: cuBLAS", lambda: K.matmul(x, w), want)
    want = gated(want)
    report("with silu(gate) * up: cuBLAS", lambda: gated(K.matmul(x, w)), want)
    report("with silu(gate) * up: textbook", lambda: gated(K.textbook_matmul(x, w)), want)
    report("  programs that start together share their rows", lambda: changed(64, False), want)
    report("  tiles of 128 x 128", lambda: changed(128, False), want)
    report("  tensor descriptors", lambda: changed(128, True), want)
    report("  fused: the tuned kernel", fused, want)


@triton.jit
def attention_kernel(
    qs, outs, ks, vs, L, H,
    E: tl.constexpr, T: tl.constexpr, MASKED: tl.constexpr, TILED: tl.constexpr,
):  # fmt: skip
    top = tl.program_id(0) * T
    query = top + tl.arange(0, T)[:, None]
    head = tl.program_id(1)
    seq = tl.program_id(2)
    token_0 = (seq.to(tl.int64) * L * H + head) * E + tl.arange(0, E)[None, :]
    if TILED:
        q = K._get(qs, seq, head, top)
    else:
        q = tl.load(qs + token_0 + query * H * E, query < L, other=0.0)
    peak = tl.full((T, 1), -float("inf"), tl.float32)
    total = tl.zeros((T, 1), tl.float32)
    mixed = tl.zeros((T, E), tl.float32)
    for first in range(0, L, 64):
        key = first + tl.arange(0, 64)[:, None]
        if TILED:
            k = K._get(ks, seq, head, first)
            v = K._get(vs, seq, head, first)
        else:
            k = tl.load(ks + token_0 + key * H * E, key < L, other=0.0)
            v = tl.load(vs + token_0 + key * H * E, key < L, other=0.0)
        scores = tl.dot(q, k.T) * (E**-0.5 * 1.4426950408889634)
        if MASKED:
            scores = tl.where(key.T < L, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shrink = tl.exp2(peak - new_peak)
        exps = tl.exp2(scores - new_peak)
        total = total * shrink + tl.sum(exps, 1, keep_dims=True)
        mixed = mixed * shrink + tl.dot(exps.to(v.dtype), v)
        peak = new_peak
    if TILED:
        K._put(outs, seq, head, top, mixed / total)
    else:
        tl.store(outs + token_0 + query * H * E, mixed / total, query < L)


def attention(B=64, L=2048, H=8, E=64):
    q, k, v = (normal(B, L, H, E) for _ in "qkv")

    def changed(T, masked, tiled):
        out = cp.empty_like(q)
        arrays = K._by_tokens(T, q, out) + K._by_tokens(64, k, v) if tiled else (q, out, k, v)
        K.launch(attention_kernel, [L // T, H, B], *arrays, L, H, E, T, masked, tiled)
        return out

    want, _ = K.attention(q, k, v)
    report("textbook_attention", lambda: K.textbook_attention(q, k, v), want)
    report("  exp2, with one scale", lambda: changed(64, True, False), want)
    report("  no test of the scores in full tiles", lambda: changed(64, False, False), want)
    report("  tensor descriptors", lambda: changed(64, False, True), want)
    report("  128 queries to a program", lambda: changed(128, False, True), want)
    report("  no peak: the tuned kernel", lambda: K.attention(q, k, v)[0], want)


if __name__ == "__main__":
    products()
    attention()
