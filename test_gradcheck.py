"""The evidence that the mathematics is right, and a lesson in checking a backward pass.

    python test_gradcheck.py             # all that this machine can run
    python test_gradcheck.py gradients   # or some parts: gradients maths training contract limits
    python test_gradcheck.py swiglu      # or the checks that have a word in their names
    python test_gradcheck.py lesson      # those that an edit of mdlm.py's lesson must still pass

The sections of the core:
    How to check   a gradient and a kernel: read these two first. Then their helpers
    The ops        a row of `OPS` for each, from which most checks are made
    gradients      Every backward against central differences, for every element of every input
    maths          The objective is the bound that it claims, and the optimizers are their formulas
    training       A whole run is a plain loop on the lesson, and reports what that loop finds
    contract       Every kernel against its twin: on a GPU, or else in Triton's interpreter
    limits         Every kernel compiles for six chips and fits them. It needs Triton, but no GPU
    Running it all

`check` and `check_kernel` take an op of your own too:

    import numpy as np, test_gradcheck
    x = np.linspace(-2, 2, 9)
    print(test_gradcheck.check(np.sin, lambda dy, x: dy * np.cos(x), x))

A check that cannot fail proves nothing, so each part also plants faults that it must catch. A new
op in kernels.py needs one row in `OPS`, and the run fails until it has one.

Below the core's line, unless this copy was cut there, are the checks of the rest, which it lists.
"""

import ast
import contextlib
import functools
import gc
import inspect
import itertools
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import SkipTest, mock

import ml_dtypes
import numpy as np

if __package__:
    from . import data, kernels as K, launch, mdlm, optim  # noqa: I001
else:
    import data, kernels as K, launch, mdlm, optim  # noqa: E401, I001

# ---- How to check a gradient ---------------------------------------------------------------------
#
# A gradient says how the loss moves when one element does. So move the element, by +h and by -h,
# and look: (f(x + h) - f(x - h)) / 2h is the slope, with an error of order h^2 from the curve and
# of order 1e-16 / h from rounding. In float64, h = 1e-5 leaves about ten good digits.


def differences(loss, x, h=1e-5):
    """The slope of loss() along each element of x. The loss may come as terms that are yet to be
    summed. Those that did not move then cancel exactly, and add no rounding."""
    loss = with_stops_held(loss)
    slopes = np.empty_like(x)
    for at in np.ndindex(x.shape):
        value = x[at]
        x[at] = value + h
        above = loss()
        x[at] = value - h
        below = loss()
        x[at] = value
        slopes[at] = np.sum(above - below) / (2 * h)
    return slopes


def with_stops_held(loss):
    """A backward treats what went through `kernels.stop_gradient` as a constant. So note those
    values now, and hand the same ones out whenever the loss is found again."""
    noted = []

    def note(x):
        noted.append(np.copy(x))
        return x

    def loss_with(hook):
        K._stop_hooks.append(hook)
        try:
            return loss()
        finally:
            K._stop_hooks.pop()

    def held():
        values = iter(noted)
        return loss_with(lambda _: next(values).copy())

    loss_with(note)
    return held


def check(forward, backward, *inputs):
    """Holds a backward to its forward's slopes. Raises AssertionError, or returns the worst error.

    `forward(*inputs)` returns an array or a tuple. `backward(*output_gradients, *inputs)` returns a
    gradient for each float array among the inputs. Both get float64, and should keep to it.

    An op has many outputs. Weighting them at random makes one loss of them, and those weights are
    then the outputs' gradients. Weights of one would hide errors that cancel in a sum.
    """
    inputs = [np.array(x, np.float64) if is_float(x) else x for x in inputs]

    def outputs():
        return [y for y in as_list(forward(*copies(inputs))) if is_float(y)]

    rng = np.random.default_rng(1)
    douts = [rng.normal(size=y.shape) for y in outputs()]
    require(douts, "the forward returns no float array")
    require(all(y.dtype == float for y in outputs()), "the forward must keep its inputs' float64")

    def loss():
        return np.concatenate([np.ravel(y * dy) for y, dy in zip(outputs(), douts, strict=True)])

    places = [place for place, x in enumerate(inputs) if is_float(x)]
    grads = as_list(backward(*copies(douts), *copies(inputs)))
    require(len(grads) == len(places) > 0, f"{len(grads)} gradients for {len(places)} float inputs")

    # Twice the h has four times the error from the curve. That lets us take the error out, and it
    # shows how far the slopes can be trusted.
    fine = [differences(loss, inputs[place]) for place in places]
    coarse = [differences(loss, inputs[place], h=2e-5) for place in places]
    largest = max(np.abs(slopes).max() for slopes in fine)
    require(largest != 0, "no input moves the output, so any dead backward would pass")
    errors = []
    for place, grad, near, far in zip(places, grads, fine, coarse, strict=True):
        slopes = (4 * near - far) / 3
        # Each element is held to its own size. A small one could not be, for the difference's
        # error, so sizes have a floor. That error is large at a kink, so the floor has a limit.
        floor = np.clip(1e7 * np.abs(near - far).max(), 1e-5 * largest, largest)
        name = f"the gradient of {name_of(forward, place)}"
        errors.append(compare(name, grad, slopes, np.abs(slopes) + floor, bound=1e-6))
    return max(errors)


def compare(name, got, want, sizes, bound):
    """The worst error, as a fraction of `sizes`. One that is over the bound is named."""
    require(np.shape(got) == want.shape, f"{name} has shape {np.shape(got)}, not {want.shape}")
    got = np.asarray(got, np.float64)
    with np.errstate(all="ignore"):
        errors = np.where(got == want, 0, np.abs(got - want) / sizes)
    at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))  # a NaN is the largest
    found = f"{name}, at element {at}, is {got[at]:.9g} and should be {want[at]:.9g}"
    require(errors[at] <= bound, found)
    return float(errors[at])


def check_silu():
    """The whole method, on the smallest op."""
    x = np.random.default_rng(0).normal(size=9)
    yield "x", x.size, check(K.silu, K.silu_backward, x)


def check_stop_gradient():
    """y = x * x, with no gradient through the second x."""
    x = np.random.default_rng(0).normal(size=9)
    yield "x", x.size, check(lambda x: x * K.stop_gradient(x), lambda dy, x: dy * x, x)


# ---- How to check a kernel -----------------------------------------------------------------------
#
# Once a twin is known to be right, a kernel need only agree with it. But a kernel has ways of its
# own to go wrong, and most are at the edges. It may leave an element unwritten, where old memory
# can happen to hold the right number. So each new array starts out as NaN. Or it may write past the
# end. So each lies between two guard bands, which must come back untouched. `Device` does both.


def check_kernel(kernel_op, twin, *inputs, bound=None):
    """Holds an op that calls `kernels.launch` to its twin: on a GPU, or else in Triton's
    interpreter. Raises AssertionError, or returns the worst error, as a fraction of the output's
    largest element. Give it sizes that are no multiples of the tile's.

    The inputs are NumPy arrays. Those in float64 reach the kernel as float32, and so do bfloat16
    and float16 in the interpreter. The default `bound` follows from the narrowest type.
    """
    device = Device()
    inputs = [in_kernel_type(x) if is_float(x) else x for x in inputs]
    if bound is None:
        is_narrow = any(is_float(x) and x.itemsize < 4 for x in inputs)
        bound = BFLOAT16_BOUND if is_narrow else FLOAT32_BOUND

    with device.running(), device.guarding_a_users_arrays():
        results = as_list(kernel_op(*map(device.copy, inputs)))
        results = [device.get(y) for y in results]
    require(device.launched, "the op launched no kernel: it must call kernels.launch")
    wanted = as_list(twin(*(x.astype(np.float64) if is_float(x) else x for x in copies(inputs))))
    require(len(results) == len(wanted), f"{len(results)} outputs, and the twin has {len(wanted)}")
    errors = []
    for number, (got, want) in enumerate(zip(results, map(np.asarray, wanted), strict=True)):
        allowed = bound if is_float(want) else 0
        size = np.abs(want[np.isfinite(want)]).max(initial=0)
        if got.shape == want.shape:  # a NaN is right where the twin has one too
            got, want = np.where(np.isnan(got) & np.isnan(want), 0, [got, want])
        errors.append(compare(f"output {number}", got, want, size, allowed))
    return max(errors)


# ---- Their helpers -------------------------------------------------------------------------------
#
# A *check* is a generator of rows for the table that is printed. It fails by raising.


def require(holds, message):
    """An `assert` that `python -O` cannot turn off."""
    if not holds:
        raise AssertionError(message)


def is_float(x):
    return isinstance(getattr(x, "dtype", None), np.dtype) and x.dtype.kind not in "iub"


def as_list(results):
    return list(results) if isinstance(results, (tuple, list)) else [results]


def copies(values):
    """For an op that works in place."""
    return [x.copy() if isinstance(x, np.ndarray) else x for x in values]


def name_of(function, place):
    """Such as "input 1 (gain)", if the function says what it calls that argument."""
    names = []
    with contextlib.suppress(ValueError, TypeError):  # a built-in may have no signature
        parameters = inspect.signature(function).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return f"input {place} ({names[place]})" if place < len(names) else f"input {place}"


def in_kernel_type(x):
    return x if has_gpu() and x.itemsize < 4 else x.astype(np.float32)


def within(bound, name, got, want):
    """One row of the table: what, how many elements, and the worst error as a fraction of the
    tensor's largest element."""
    want = np.asarray(want, np.float64)
    assert want.any(), "the reference is all zero, so it would pass a dead gradient"
    return name, want.size, compare(name, got, want, np.abs(want).max(), bound)


def summary(name, rows):
    return name, sum(row[1] for row in rows), max(row[2] for row in rows)


def caught(rows_of, *args):
    """A planted fault: the check has to fail."""
    try:
        list(rows_of(*args))
    except AssertionError as error:
        return [(f"caught: {str(error).splitlines()[0][:45]}", 0, 0.0)]
    raise AssertionError("the planted fault went unnoticed")


# ---- The ops: for each, its inputs, a backward in the form of `check`'s, and a row of `OPS` ------


class Op(NamedTuple):
    """`forward` maps the inputs to a tuple of outputs. `backward` takes the outputs' gradients and
    then the inputs, and returns a gradient for each float input. Cases give the letters' sizes."""

    name: str
    inputs: Callable  # (draw, **sizes) -> {name: array}
    forward: Callable
    backward: Callable | None
    kernels: str  # the kernels that those two launch
    cases: str  # the first is the gradient check's; then size one, tile edges and odd sizes
    long: tuple = ()  # for sums: a case, and {input: axis} along which to repeat it
    huge: tuple = ()  # the same, and the elements a repeat adds to the largest array
    shipped: tuple = ()  # cases to compile: the widths of `base`, and those that get large tiles
    views: str = ""  # inputs whose rows may lie apart
    tiled: bool = False  # whether its tiles depend on the chip

    # The rest are for ops below the core.
    coarse: bool = False  # whether the outputs' gradients are whole numbers
    smooth: Callable = contextlib.nullcontext  # a context in which it has slopes
    hides_keys: bool = False  # whose values the twin multiplies by zero, and the kernel skips
    oldest_chip: int = 80

    def make(self, case, seed=0):
        rng = np.random.default_rng(seed)
        draw = SimpleNamespace(normal=lambda *shape: rng.normal(size=shape), ids=rng.integers)
        sizes = {name: int(size) for name, size in (word.split("=") for word in case.split())}
        return self.inputs(draw, **sizes)

    def each_case(self):
        return [case.strip() for case in self.cases.split("|")]


CONSTANTS = {"rope"}  # float inputs that have no gradient


def variables(inputs):
    return [name for name, x in inputs.items() if is_float(x) and name not in CONSTANTS]


def upstream(op, inputs):
    """A random gradient for each float output. An op lists those before any others."""
    rng = np.random.default_rng(1)
    outputs = op.forward(*inputs.values())
    douts = [rng.normal(size=y.shape) for y in outputs if op.backward and is_float(y)]
    return [dy.round() for dy in douts] if op.coarse else douts


def check_op(op, case=None):
    """Holds an op's backward to central differences, with a row of the table for each input."""
    inputs = op.make(case or op.each_case()[0])
    douts = upstream(op, inputs)

    def loss():
        outputs = filter(is_float, op.forward(*inputs.values()))
        return sum((y * dy).sum() for y, dy in zip(outputs, douts, strict=True))

    with op.smooth():
        grads = op.backward(*douts, *inputs.values())
        for name, grad in zip(variables(inputs), grads, strict=True):
            yield within(1e-6, name, grad, differences(loss, inputs[name]))


def embed_inputs(draw, N, V, D, masks=50):
    ids = np.where(draw.ids(100, size=N) < masks, V - 1, draw.ids(-1, V, N))
    return {"table": draw.normal(V, D), "ids": np.append(ids[1:], V - 1).astype(np.int32)}


def embed_backward(dy, table, ids):
    return [K.embed_backward(dy, ids, np.zeros_like(table, np.promote_types(dy.dtype, "f")))]


def adaln_inputs(draw, B, L, D, eps=6):
    shapes = dict(x=(B, L, D), branch=(B, L, D), gate=(B, D), gain=(D,), scale=(B, D), shift=(B, D))
    return {name: draw.normal(*shape) for name, shape in shapes.items()} | {"eps": 10.0**-eps}


def adaln_backward(dx, dh, x, branch, gate, gain, scale, shift, eps):
    x, _ = K.adaln_norm(x, branch, gate, gain, scale, shift, eps)
    return K.adaln_norm_backward(dx, dh, x, branch, gate, gain, scale, eps)


def swiglu_inputs(draw, N, D, F, shut=0):
    w_gate_up = draw.normal(D, 2 * F) / D**0.5
    w_gate_up[:, :shut] = 0  # gates of exactly zero, which the kernel's backward divides by
    return {"x": draw.normal(N, D), "w_gate_up": w_gate_up, "w_down": draw.normal(F, D) / F**0.5}


def swiglu_backward(dy, *inputs):
    return K.swiglu_backward(dy, *inputs, K.swiglu(*inputs)[1])


def rope_inputs(draw, B, L, H, G, E, eps=6, norm=1):
    qkv = draw.normal(B, L, H + 2 * G, E)
    rope = K.rope_table(np.arange(L) * 7, E)
    gains = draw.normal(2, E) if norm else None
    return {"qkv": qkv, "gains": gains, "rope": rope, "heads": H, "eps": 10.0**-eps}


def rope_backward(dq, dk, dv, *inputs):
    grads = K.qk_norm_rope_backward(np.concatenate([dq, dk, dv], axis=2), *inputs)
    return [grad for grad in grads if grad is not None]


def attention_inputs(draw, B, L, H, G, E, keys=0, offset=0, groups=0):
    q = draw.normal(groups or B, L, H, E)
    k, v = draw.normal(2, B, keys or L, G, E)
    owners = np.sort(draw.ids(B, size=groups)).astype(np.int32) if groups else None
    if offset:  # moves every score by this much: too far for exp without the running peak
        q[..., 0] = offset * E**0.5
        k[..., 0] = 1
    return {"q": q, "k": k, "v": v, "owners": owners}


def only(names, inputs):
    return {name: inputs[name] for name in names}


def head_inputs(draw, N, V, D, chunk, spread=1, offset=0):
    targets = np.append([V - 1, 0], draw.ids(V, size=N))[:N].astype(np.int32)
    table = draw.normal(V, D) * spread / D**0.5  # a wide spread takes exp out of its safe range
    x = draw.normal(N, D)
    if offset:  # moves every logit by this much
        x[:, 0] = offset
        table[:, 0] = 1
    return {"x": x, "table": table, "targets": targets, "chunk": chunk}


def head_forward(x, *rest):
    """Training and evaluation each have their own way to the same losses."""
    unused = np.ones_like(x, np.promote_types(x.dtype, "f"), shape=len(x))
    return K.chunked_linear_loss_backward(unused, x, *rest)[0], K.chunked_linear_loss(x, *rest)


def squared_error(logits, targets):
    """A user's own loss: the squared distance from the target's one-hot row."""
    miss = logits - (targets[:, None] == K.array_module(logits).arange(logits.shape[1]))
    return (miss * miss).sum(1) / 2, miss


OPS = [
    Op(
        "matmul",
        lambda draw, N, D, F: {"x": draw.normal(N, D), "w": draw.normal(D, F)},
        lambda x, w: (K.matmul(x, w),),
        lambda dy, x, w: K.matmul_backward(dy, x, w),
        kernels="",
        cases="N=5 D=3 F=7 | N=1 D=1 F=1 | N=1 D=8 F=3 | N=9 D=1 F=4 | N=129 D=64 F=1",
        long=("N=64 D=64 F=72", {"x": 0}),
        huge=("N=67 D=64 F=32768", {"x": 0}, 67 * 32768),
        views="dout0 x w",
    ),
    Op(
        "textbook_matmul",
        lambda draw, N, D, F: {"x": draw.normal(N, D), "w": draw.normal(D, F)},
        lambda x, w: (K.textbook_matmul(x, w),),
        None,
        kernels="textbook_matmul",
        cases="N=5 D=3 F=7 | N=1 D=1 F=1 | N=128 D=128 F=64 | N=131 D=70 F=65",
        long=("N=64 D=4096 F=72", {"x": 0}),
        huge=("N=67 D=64 F=32768", {"x": 0}, 67 * 32768),
        shipped=("N=64 D=512 F=1408",),
    ),
    Op(
        "embed",
        embed_inputs,
        lambda table, ids: (K.embed(table, ids),),
        embed_backward,
        kernels="embed embed_pieces embed_backward",
        cases="N=11 V=5 D=3 | N=1 V=1 D=1 | N=256 V=3 D=64 masks=100 | N=1001 V=37 D=100",
        long=("N=64 V=300 D=64", {"ids": 0}),
        huge=("N=67 V=300 D=2048", {"ids": 0}, 67 * 2048),
        shipped=("N=64 V=64 D=512",),
        views="table",
    ),
    Op(
        "adaln_norm",
        adaln_inputs,
        lambda *inputs: K.adaln_norm(*inputs),
        adaln_backward,
        kernels="adaln_norm adaln_norm_backward sum_parts",
        cases="B=2 L=3 D=5 | B=1 L=1 D=8 | B=2 L=64 D=128 eps=0 | B=3 L=65 D=100",
        long=("B=1 L=64 D=128", {"x": 1, "branch": 1}),
        huge=("B=2 L=67 D=512", {"x": 1, "branch": 1}, 2 * 67 * 512),
        shipped=("B=2 L=64 D=512",),
    ),
    Op(
        "swiglu",
        swiglu_inputs,
        lambda *inputs: K.swiglu(*inputs)[:1],
        swiglu_backward,
        kernels="swiglu swiglu_backward",
        cases="N=5 D=3 F=7 | N=1 D=8 F=8 | N=128 D=64 F=128 shut=9 | N=9 D=1024 F=136"
        "| N=131 D=72 F=136",
        long=("N=64 D=64 F=128", {"x": 0}),
        huge=("N=67 D=64 F=32768", {"x": 0}, 67 * 32768),
        shipped=("N=64 D=512 F=1408", "N=64 D=1024 F=1408"),
        views="dout0 x w_gate_up w_down",
        tiled=True,
    ),
    Op(
        "qk_norm_rope",
        rope_inputs,
        lambda *inputs: K.qk_norm_rope(*inputs),
        rope_backward,
        kernels="qk_norm_rope qk_norm_rope_backward sum_parts",
        cases="B=2 L=3 H=4 G=2 E=6 | B=1 L=1 H=1 G=1 E=16 | B=2 L=32 H=2 G=2 E=64"
        "| B=3 L=23 H=3 G=1 E=32 eps=0 | B=2 L=9 H=3 G=1 E=64 norm=0 | B=1 L=17 H=4 G=2 E=128",
        long=("B=1 L=64 H=2 G=2 E=64", {"qkv": 0}),
        huge=("B=1 L=67 H=4 G=2 E=128", {"qkv": 0}, 67 * 6 * 128),
        shipped=("B=2 L=64 H=8 G=8 E=64",),
    ),
    Op(
        "textbook_attention",
        lambda draw, H, **sizes: only("qkv", attention_inputs(draw, H=H, G=H, **sizes)),
        lambda q, k, v: (K.textbook_attention(q, k, v),),
        None,
        kernels="textbook_attention",
        cases="B=1 L=5 H=2 E=3 | B=1 L=1 H=1 E=16 | B=1 L=128 H=1 E=128"
        "| B=1 L=150 H=1 E=64 offset=100 | B=1 L=150 H=1 E=64 offset=-100 | B=2 L=67 H=2 E=32",
        long=("B=1 L=64 H=2 E=64", {"q": 1, "k": 1, "v": 1}),
        huge=("B=3 L=67 H=8 E=64", {"q": 0, "k": 0, "v": 0}, 3 * 67 * 8 * 64),
        shipped=("B=2 L=128 H=8 E=64",),
    ),
    Op(
        "attention",
        attention_inputs,
        lambda *inputs: K.attention(*inputs)[:1],
        lambda dout, *args: K.attention_backward(dout, *args[:3], *K.attention(*args), args[3]),
        kernels="attention attention_dq attention_dkv",
        cases="B=2 L=5 H=4 G=2 E=3 keys=7 groups=3 | B=1 L=1 H=1 G=1 E=16 keys=9"
        "| B=1 L=256 H=2 G=2 E=64 | B=1 L=129 H=3 G=1 E=32 keys=31 | B=1 L=97 H=2 G=1 E=128"
        "| B=1 L=150 H=1 G=1 E=64 offset=100 | B=1 L=150 H=1 G=1 E=64 offset=-100"
        "| B=4 L=128 H=2 G=1 E=64 groups=3 | B=2 L=67 H=4 G=2 E=64 groups=5",
        long=("B=1 L=64 H=2 G=2 E=64", {"q": 1, "k": 1, "v": 1}),
        huge=("B=3 L=67 H=8 G=8 E=64", {"q": 0, "k": 0, "v": 0}, 3 * 67 * 8 * 64),
        shipped=("B=2 L=128 H=8 G=8 E=64", "B=2 L=100 H=4 G=2 E=128"),
        views="dout0 q k v",
        tiled=True,
    ),
    Op(
        "chunked_linear_loss",
        head_inputs,
        head_forward,
        lambda d0, d1, *inputs: K.chunked_linear_loss_backward(d0 + d1, *inputs)[1:],
        kernels="exp_logits softmax_error embed scale_rows",
        cases="N=7 V=5 D=3 chunk=3 | N=1 V=2 D=8 chunk=1 | N=128 V=256 D=64 chunk=128"
        "| N=40 V=300 D=64 chunk=40 spread=30 | N=3 V=50257 D=8 chunk=3"
        "| N=9 V=300 D=1024 chunk=9 | N=131 V=257 D=72 chunk=100",
        long=("N=64 V=1000 D=64 chunk=16384", {"x": 0, "targets": 0}),
        huge=("N=67 V=50257 D=64 chunk=65536", {"x": 0, "targets": 0}, 67 * 50257),
        shipped=("N=16 V=49151 D=512 chunk=16", "N=16 V=4095 D=1024 chunk=16"),
        tiled=True,
    ),
    Op(
        "head with its own loss",
        lambda draw, **sizes: head_inputs(draw, **sizes) | {"loss": squared_error},
        head_forward,
        lambda d0, d1, *inputs: K.chunked_linear_loss_backward(d0 + d1, *inputs)[1:],
        kernels="embed scale_rows",
        cases="N=7 V=5 D=3 chunk=3 | N=1 V=2 D=8 chunk=1 | N=131 V=257 D=72 chunk=100",
        long=("N=64 V=1000 D=64 chunk=16384", {"x": 0, "targets": 0}),
        huge=("N=67 V=50257 D=64 chunk=16384", {"x": 0, "targets": 0}, 67 * 50257),
    ),
    Op(
        "gram",
        lambda draw, X, N, D: {"x": draw.normal(X, N, D)},
        lambda x: (K.gram(x, x + x),),
        None,
        kernels="gram",
        cases="X=1 N=2 D=3 | X=1 N=8 D=8 | X=2 N=256 D=64 | X=3 N=72 D=264 | X=2 N=136 D=72",
        long=("X=1 N=64 D=512", {"x": 0}),
        huge=("X=1 N=1024 D=8", {"x": 0}, 1024 * 1024),
        shipped=("X=2 N=512 D=512",),
        tiled=True,
    ),
    Op(
        "squared_norm",
        lambda draw, N, X=0: {"x": draw.normal(X, N) if X else draw.normal(N)},
        lambda x: (K.squared_norm(x),),
        None,
        kernels="squares sum_parts",
        cases="N=5 | N=1 | N=8192 | N=20001 X=3 | N=20001",
        long=("N=9000", {"x": 0}),
        huge=("N=9001", {"x": 0}, 9001),
        shipped=("N=16384",),
    ),
    Op(
        "scale_rows",
        lambda draw, N, D: {"x": draw.normal(N, D), "factors": draw.normal(N)},
        lambda x, factors: (K._scale_rows(x, factors, K.array_module(x).empty_like(x)),),
        None,
        kernels="scale_rows",
        cases="N=2 D=3 | N=1 D=1 | N=2 D=2048 | N=3 D=4101",
        long=("N=3 D=512", {"x": 0, "factors": 0}),
        huge=("N=3 D=9001", {"x": 0, "factors": 0}, 3 * 9001),
        shipped=("N=2 D=512",),
    ),
]


def op_named(name):
    return next(op for op in OPS if op.name == name)


# ---- gradients: each op's, and the whole model's -------------------------------------------------

SMALLEST = mdlm.Config(
    vocab_size=7, seq_len=6, dim=6, heads=4, kv_heads=2, head_dim=4, mlp_dim=5,
    diff_blocks_num=3, layers_per_block=2,
)  # fmt: skip


def sized(**sizes):
    return mdlm.Config(**vars(SMALLEST) | sizes)


def some_weights(config, band, randomise=True):
    """One band's, in float64."""
    weights = mdlm.select_band(mdlm.init_weights(config, 0, randomise), band)
    weights = {name: w.astype(np.float64) for name, w in weights.items()}
    for w in weights.values():
        if len(w) == config.vocab_size:  # a table of ids
            w *= 50 / config.dim**0.5  # which gives logits of about one
    return weights


def some_rows(config, count):
    """The last is short."""
    rows = np.random.default_rng(0).integers(config.mask_id, size=(count, config.seq_len))
    rows[-1, -2:] = config.mask_id
    return rows


def some_noise(config, band, batch_size, bell=4, number=0):
    """That of a whole step."""
    step = mdlm.Step(seed=0, number=number, band=band, batch_size=batch_size, bell=bell)
    return mdlm.text_noise(config, step, np.arange(batch_size))


def text_case(config, band):
    """Weights, and a batch of three rows."""
    batch = mdlm.hide(config, some_rows(config, 3), some_noise(config, band, 3), float)
    return some_weights(config, band), batch


def plain_batch(config, rows, masked):
    """With the lesson's objective."""
    return mdlm.hide(config, rows, mdlm.plain_noise(masked, len(rows)), float)


def loss_and_grads(config, weights, batch, make_mix=mdlm.full_mix, narrow=mdlm.for_products):
    grads = {name: np.zeros_like(w) for name, w in weights.items()}
    mix = make_mix(config, weights)
    return mdlm.loss_and_grads(narrow(weights), grads, config, batch, mix, 100), grads


def check_slopes(config, weights, batch, make_mix=mdlm.full_mix, narrow=mdlm.for_products):
    """The reported loss weights its terms by `loss_shares`. The gradients are the slopes of the
    same sum with `shares`."""
    loss, grads = loss_and_grads(config, weights, batch, make_mix, narrow)
    mix = make_mix(config, weights)
    yield within(1e-12, "loss", loss, mdlm.loss_terms(weights, config, batch, mix).sum())
    as_trained = batch._replace(loss_shares=batch.shares)

    def forward_only():
        return mdlm.loss_terms(weights, config, as_trained, mix).sum()

    for name in variables(weights):
        yield within(1e-6, name, grads[name], differences(forward_only, weights[name]))


def check_text_model(band, config=SMALLEST):
    yield from check_slopes(config, *text_case(config, band))


def lesson_alone():
    """mdlm.py with everything below the lesson deleted."""
    source, found, _ = Path(mdlm.__file__).read_text("utf-8").partition("# ==== The lesson ends")
    assert found, "mdlm.py has lost the line that ends the lesson"
    names = {"__package__": mdlm.__package__, "__name__": mdlm.__name__}
    exec(source, names)
    return SimpleNamespace(**names)


def stirred(weights):
    """In float64, and all far from their start: a one or a zero can hide a wrong gradient."""
    rng = np.random.default_rng(0)
    return {
        name: w + rng.normal(size=w.shape) * 0.5 / max(w.shape[-2:]) ** 0.5
        for name, w in weights.items()
    }


def lesson_case(config, lesson):
    """Its own sizes and weights, whichever those are."""
    sizes = lesson.Sizes(*(getattr(config, name) for name in lesson.Sizes.__annotations__))
    return stirred(lesson.plain_weights(sizes, np.random.default_rng(0))), sizes


def check_lesson(config, lesson=None):
    lesson = lesson or lesson_alone()
    weights, sizes = lesson_case(config, lesson)
    batch = some_rows(config, 3), some_noise(config, 0, 3).masked
    both = functools.partial(lesson.plain_loss_and_grads, weights, sizes, *batch)
    grads = both()[1]
    odd = sorted(grads.keys() ^ weights.keys())
    require(not odd, f"each weight needs one gradient, and these do not match: {odd}")
    for name, w in weights.items():
        slopes = differences(lambda: both()[0], w)
        require(slopes.any(), f"the loss does not depend on {name}")
        yield within(1e-6, f"the gradient of {name}", grads[name], slopes)


def first_logits(sample, canvas, mask_id):
    """The logits that a sampler draws its first hole from, less token 0's. It takes the largest of
    logit + noise. So deal it the noise, and search for the lead at which token 0 just wins."""
    hole = canvas.index(mask_id)

    def wins(token, lead):
        noise = np.where(np.arange(mask_id) == token, 0, -np.inf)
        noise[0] = lead
        dealt = SimpleNamespace(permutation=lambda holes: holes, gumbel=lambda size: noise)
        with mock.patch("numpy.random.default_rng", return_value=dealt):
            return sample(canvas, 0)[hole] == token

    logits = np.zeros(mask_id)
    for token in range(1, mask_id):
        for step in 64 * 0.5 ** np.arange(30):
            logits[token] += step if wins(token, logits[token]) else -step
    return logits


def check_sampler(lesson=None):
    """The sampler must guess as the loss has taught it. Rows that differ only in what one mask
    hides have the same input, so their losses differ by that mask's logits alone, over k."""
    lesson = lesson or lesson_alone()
    weights, sizes = lesson_case(SMALLEST, lesson)
    mask = sizes.mask_id
    canvas = [3, mask, 1, mask, 5]
    rows = np.array([[3, token, 1, 0, 5] for token in range(mask)])
    masked = np.tile(np.equal(canvas, mask), (mask, 1))
    losses, _ = lesson.plain_losses(weights, sizes, rows, masked)
    got = first_logits(functools.partial(lesson.plain_sample, weights, sizes), canvas, mask)
    yield within(1e-5, "the sampler's logits, beside the loss's", got, 2 * (losses[0] - losses))


def with_a_slip_in_the_sampler():
    lesson = lesson_alone()
    right = lesson.plain_sample
    lesson.plain_sample = lambda w, *rest: right({name: 1.001 * w[name] for name in w}, *rest)
    yield from check_sampler(lesson)


def check_fast_is_plain():
    for bands, kv_heads in itertools.product([1, 3], [2, 4]):
        config = sized(seq_len=19, diff_blocks_num=bands, kv_heads=kv_heads)
        rows = []
        for band in range(bands):
            weights = some_weights(config, band)
            clean = some_rows(config, 3)
            masked = some_noise(config, band, 3).masked
            loss, want = mdlm.plain_loss_and_grads(weights, config, clean, masked)
            fast_loss, got = loss_and_grads(config, weights, plain_batch(config, clean, masked))
            rows += [within(1e-10, "the fast path's loss", fast_loss, loss)]
            for name in weights:
                rows += [within(1e-10, f"the fast gradient of {name}", got[name], want[name])]
        yield summary(f"{bands} band(s), 4 heads on {kv_heads}", rows)


def check_new_model():
    """Its branches' gates are shut, so its layers do nothing: a token's state is the same in any
    row, and at any noise level. This is why the checks stir the weights."""
    weights = mdlm.select_band(mdlm.init_weights(SMALLEST, 0), 0)
    tokens = np.array([[0, 1, 2, 3, 4, 5], [0, 6, 6, 6, 6, 6]])
    states, _ = mdlm.plain_forward(weights, SMALLEST, tokens, np.array([0.1, 0.9]))
    yield within(1e-6, "the layers are shut", states[0, 0], states[1, 0])


def defined(module):
    """The name and first line of every function in a module, nested ones too."""
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text("utf-8")))
    return {(node.name, node.lineno) for node in nodes if isinstance(node, ast.FunctionDef)}


WATCHED = [lambda: list(check_fast_is_plain())]  # quick runs that reach each backward of the model


def check_nothing_unchecked(but=None):
    """Watch which functions the cases call. The contract checks each row's `kernels`."""
    ops = [op for op in OPS if op.name != but]
    called = set()
    sys.setprofile(lambda at, *_: called.add((at.f_code.co_name, at.f_code.co_firstlineno)))
    try:
        for op in (op for op in ops if op.backward):
            inputs = op.make(op.each_case()[0])
            op.backward(*upstream(op, inputs), *inputs.values())
        for run_model in WATCHED:
            run_model()
    finally:
        sys.setprofile(None)
    functions = defined(K) | defined(mdlm)
    kernels = {name for name, _ in functions if name.endswith("_kernel")}
    backwards = {f for f in functions if "backward" in f[0] and f[0] not in kernels}
    listed = {f"_{name}_kernel" for op in ops for name in op.kernels.split()}
    missing = {name for name, _ in backwards - called} | kernels - listed
    assert not missing, f"no case for {sorted(missing)}"
    yield "backward functions", len(backwards), 0.0
    yield "kernels", len(kernels), 0.0


GRADIENTS = [  # a check's name, its function, and that function's arguments
    ("the lesson, grouped heads", check_lesson, SMALLEST),
    ("the lesson, plain heads", check_lesson, sized(heads=2, layers_per_block=3)),
    ("the lesson, its sampler", check_sampler),
    ("planted: a slip in the sampler", caught, with_a_slip_in_the_sampler),
    ("the fast path is the plain one", check_fast_is_plain),
    *((f"model, band {band}", check_text_model, band) for band in range(3)),
    ("model, new", check_new_model),
    ("nothing unchecked", check_nothing_unchecked),
]


def gradients():
    op = op_named("swiglu")

    def one_element_off(*args):
        grads = op.backward(*args)
        grads[1][2, 3] += 1e-5 * np.abs(grads[1]).max()
        return grads

    dead = op._replace(
        forward=lambda x, *_: (0 * x,), backward=lambda _, *inputs: [0 * x for x in inputs]
    )
    return [
        ("silu", check_silu),
        ("stop_gradient", check_stop_gradient),
        *((op.name, check_op, op) for op in OPS if op.backward),
        *GRADIENTS,
        ("planted: one element off", caught, check_op, op._replace(backward=one_element_off)),
        ("planted: a dead op", caught, check_op, dead),
        ("planted: a row left out", caught, check_nothing_unchecked, "embed"),
    ]


# ---- maths: the objective, and the optimizers ----------------------------------------------------


class Dealt:
    """A generator whose draws are chosen, so that a check can go through all of them. `permuted`
    rotates by `shift`. Over all shifts, each element is equally often in each place, as it is over
    all shuffles."""

    def __init__(self, number, shift=0):
        self.number = number
        self.shift = shift

    def random(self):
        return self.number

    def permutation(self, n):
        return np.arange(n)

    def permuted(self, x, axis):
        return np.roll(x, self.shift, axis)


def dealing(number, shift=0):
    return mock.patch("numpy.random.default_rng", return_value=Dealt(number, shift))


def with_keys(keys):
    """Gives every row these keys, and so masks its places in a chosen order."""
    row = np.array(keys, np.uint64)
    return mock.patch.object(mdlm, "_keys", lambda seeds, length: np.tile(row, (len(seeds), 1)))


def all_draws(bell, slices, longest):
    """A step's counts rest on one uniform number, and change only where a fraction passes some
    j / m. So one number between each two such edges stands for all, and a sum over these is exact.
    Yields those numbers, and their chances."""
    passes = np.concatenate([np.arange(m + 1) / m for m in range(1, longest + 1)])
    cuts = mdlm._bell_edges(bell, slices)
    edges = (passes[:, None] - cuts[:-1]) / np.diff(cuts)
    for low, high in itertools.pairwise(np.unique(edges.clip(0, 1))):
        if high - low > 1e-13:  # or else they are one edge, rounded in two ways
            yield (low + high) / 2, high - low


def check_every_k(bell):
    """Whatever the bell draws, each k's chance times its weight in the loss is the same. The
    gradient keeps the bell. And a couple always masks the same number of tokens."""
    rows = []
    most_uneven = 0
    for L, bands, B in itertools.product([3, 7, 12], [1, 3], [1, 2, 3, 4, 7, 16]):
        config = sized(seq_len=L, diff_blocks_num=bands)
        for band in range(bands):
            ks = [k for k in range(1, L + 1) if (L - k) * bands // L == band]
            loss, gradient = np.zeros((2, L + 1))  # each k's share
            for number, chance in all_draws(bell, B, len(ks)):
                with dealing(number):
                    noise = some_noise(config, band, B, bell)
                counts = noise.masked.sum(1)
                assert set(counts[:-1:2] + counts[1::2]) <= {ks[0] + ks[-1]}, counts
                np.add.at(loss, counts, chance * noise.loss_shares.sum(1))
                np.add.at(gradient, counts, chance * noise.shares.sum(1))
            even = np.isin(np.arange(L + 1), ks) / len(ks)
            rows.append(within(1e-11, f"L={L}, band {band} of {bands}, B={B}", loss, even))
            most_uneven = max(most_uneven, abs(gradient - even).max())
    assert most_uneven < 1e-11 if bell == 1 else most_uneven > 0.01, "the gradient's shares"
    yield summary("each k's share of the loss", rows)


def check_bell_weights():
    """However few its rows, a step on text reports the true loss of a model that knows nothing."""
    config = sized(seq_len=256, diff_blocks_num=1)
    for B in 1, 2, 7, 64:
        batch = mdlm.hide(config, np.zeros((B, 256), int), some_noise(config, 0, B, bell=16))
        yield within(1e-6, f"all shares of {B} rows", batch.loss_shares.sum(dtype=float), 1)
    near_half = (abs(batch.t - 0.5) < 0.15).mean()  # where Beta(16, 16) has 0.92
    assert abs(near_half - (0.9 * 0.92 + 0.1 * 0.3)) < 2 / 64


def check_shapes_recur():
    """Which is what couples are for: a GPU replays one graph."""
    config = sized(seq_len=300, diff_blocks_num=1)
    rows = some_rows(config, 4)
    batches = [mdlm.hide(config, rows, some_noise(config, 0, 4, number=n)) for n in range(50)]
    assert len({tuple(x.shape for x in batch) for batch in batches}) == 1
    yield "the same shapes in every step", len(batches), 0.0


def check_every_order():
    """Keys are hashes, which cannot be gone through. So count: along rows, steps and seeds alike,
    each order of four places must come 500 times, to within five standard deviations."""
    many = np.arange(24 * 500)
    step = mdlm.Step(seed=0, number=0, band=0, batch_size=len(many), bell=1)
    along = {
        "rows": mdlm._row_keys(step, many, 4),
        "steps": np.vstack([mdlm._row_keys(step._replace(number=n), [0], 4) for n in many]),
        "seeds": np.vstack([mdlm._row_keys(step._replace(seed=n), [0], 4) for n in many]),
        "rows of a validation": mdlm._climbing(many, len(many), 0, 4)[1],
    }
    for name, keys in along.items():
        _, counts = np.unique(keys.argsort(1), axis=0, return_counts=True)
        yield within(5 / 500**0.5, f"along {name}", counts, np.full(24, 500))


def check_bound_is_tight(text):
    """Give the real objective a denoiser that knows a joint distribution, and average over every k
    and every order of the places. The result must be -log p(text). Id 3 pads a short row."""
    L = len(text)
    config = sized(vocab_size=4, seq_len=len(text), dim=4)
    real = sum(token != 3 for token in text)
    joint = np.random.default_rng(0).dirichlet(np.ones(3**real)).reshape((3,) * real)

    def oracle(weights, config, tokens, t, mix, wanted):
        given = joint
        states = np.zeros((1, L, 4))
        for place, token in enumerate(tokens[0, :real]):
            if token != 3:
                given = given * (np.indices(joint.shape)[place] == token)
        for place in range(real):
            marginal = np.moveaxis(given, place, 0).reshape(3, -1).sum(1)
            states[0, place, :3] = np.log(marginal + 1e-99)
        return states[0, wanted.places]

    weights = mdlm.init_weights(config, 0) | {"embedding": np.eye(4)}
    rows = np.array([text])
    trained = []
    scored = []
    for k, keys in itertools.product(range(1, L + 1), itertools.permutations(range(L))):
        batch = plain_batch(config, rows, mdlm._lowest(np.array([keys]), [k]))
        with mock.patch.object(mdlm, "forward", oracle), with_keys(keys):
            trained.append(L * mdlm.loss_terms(weights, config, batch, None).sum())
            scored.append(mdlm.score_text(weights, config, rows, np.array([k - 1]), L, seed=0))
    want = -np.log(joint[text[:real]])
    yield within(1e-12, f"NELBO of {text}", np.mean(trained), want)
    nats_a_token, _ = mdlm.nelbo(np.hstack(scored))
    yield within(1e-6, "its validation loss, with float32 shares", nats_a_token, want / real)


def check_zero_logits():
    for vocab in (258, 50_258):
        config = sized(vocab_size=vocab)
        weights = {name: 0 * w for name, w in some_weights(config, 0).items()}
        masked = np.arange(6) < np.array([[1], [6], [3]])
        batch = plain_batch(config, np.arange(18).reshape(3, 6), masked)
        loss, _ = loss_and_grads(config, weights, batch)
        yield within(1e-15, f"ln({vocab} - 1)", loss, math.log(vocab - 1))


def check_nothing_to_score():
    rows = np.full((2, 6), SMALLEST.mask_id)
    batch = plain_batch(SMALLEST, rows, np.arange(6) < np.array([[2], [5]]))
    loss, grads = loss_and_grads(SMALLEST, some_weights(SMALLEST, 0), batch)
    assert loss == 0 and not any(grad.any() for grad in grads.values())
    yield "zero loss and gradients", len(grads), 0.0


def add_up(name, parts, whole):
    """Each is a loss and its gradients. Compare the gradients themselves: Muon and AdamW would hide
    a wrong scale."""
    rows = [within(1e-12, "loss", sum(loss for loss, _ in parts), whole[0])]
    for key, want in whole[1].items():
        rows.append(within(1e-12, key, sum(grads[key] for _, grads in parts), want))
    return summary(name, rows)


def check_any_split():
    weights = some_weights(SMALLEST, 1)
    rows = np.random.default_rng(0).integers(7, size=(7, 6))
    step = mdlm.Step(seed=0, number=0, band=1, batch_size=7, bell=4)

    def part(start, stop):
        noise = mdlm.text_noise(SMALLEST, step, np.arange(start, stop))
        batch = mdlm.hide(SMALLEST, rows[start:stop], noise, float)
        return loss_and_grads(SMALLEST, weights, batch)

    yield add_up("7 rows as 1 + 3 + 3", [part(0, 1), part(1, 4), part(4, 7)], part(0, 7))


def check_positions():
    """Differences would pass a model that had no positions. So here is RoPE in complex numbers. The
    model must notice when two other tokens swap places, and not when all positions move on."""
    x = np.random.default_rng(0).normal(size=(1, 9, 3, 8))
    q, _, _ = K.qk_norm_rope(x, np.ones((2, 8)), K.rope_table(np.arange(9), 8), 1)
    unit = x[0, :, 0] / np.sqrt((x[0, :, 0] ** 2).mean(1, keepdims=True) + 1e-6)
    angles = np.arange(9)[:, None] * 50_000.0 ** (-np.arange(4) / 4)
    rotated = (unit[:, :4] + 1j * unit[:, 4:]) * np.exp(1j * angles)
    yield within(1e-12, "the rotation", q[0, :, 0], np.hstack([rotated.real, rotated.imag]))

    tokens = np.array([[0, 1, 2, 3, 4, 5], [0, 2, 1, 3, 4, 5]])
    t = np.ones(2)
    weights = some_weights(SMALLEST, 0)
    lesson = mdlm.plain_forward(weights, SMALLEST, tokens, t)[0]
    assert np.abs(lesson[0, 0] - lesson[1, 0]).max() > 1e-4, "the model cannot tell an order"
    rope = K.rope_table(np.arange(6) + 77, SMALLEST.head_dim)
    attention = mdlm._attention(SMALLEST, rope, mdlm._ALL_TO_ALL, mdlm._PRODUCT)
    shifted = mdlm.full_mix(SMALLEST, weights)._replace(attention=attention)
    yield within(1e-10, "77 places on", mdlm.forward(weights, SMALLEST, tokens, t, shifted), lesson)


def without_positions(rows_of):
    real = K.rope_table
    with mock.patch.object(K, "rope_table", lambda positions, *rest: real(0 * positions, *rest)):
        yield from rows_of()


def quintic_by_svd(x):
    u, s, vt = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt


def like_a_gradient(rows, cols):
    """Two matrices with singular values of 1, 1/2, 1/3... Rounding hurts the small ones most."""
    u, s, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(2, rows, cols)), False)
    return u / np.arange(1, s.shape[1] + 1) @ vt


def check_newton_schulz():
    rng = np.random.default_rng(0)
    for shape in [(8, 24), (24, 8), (8, 12), (12, 8), (1, 5)]:
        x = rng.normal(size=(3, *shape))
        got = optim.newton_schulz(x)
        yield within(1e-9, f"{shape} against an SVD", got, [quintic_by_svd(m) for m in x])
        yield within(1e-9, f"{shape}, plain", optim.plain_newton_schulz(x[0]), got[0])
        with_ours = optim.newton_schulz(x, K.matmul, K.gram, K.normalise)
        yield within(1e-9, f"{shape}, on kernels.py's ops", with_ours, got)
        by_columns = optim.newton_schulz(x, lambda a, b: np.asfortranarray(a @ b))
        yield within(1e-9, f"{shape}, products in another order", by_columns, got)
        assert (abs(np.linalg.svd(got, compute_uv=False) - 0.945) < 0.265).all()
    for x in (np.zeros((8, 8)), rng.normal(size=(4, 9)) * 1e-20, np.ones((9, 4))):
        assert abs(optim.newton_schulz(x[None].astype(np.float32))).max() < 1.21
    yield "finite for zero, 1e-20, rank one", 3, 0.0
    x = like_a_gradient(136, 1032)
    got = optim.newton_schulz(x, lambda a, b: (a @ b).astype(np.float16).astype(float))
    yield within(BFLOAT16_BOUND, "products rounded to float16", got, optim.newton_schulz(x))


def check_optimizers(put=np.array, get=np.array, bounds=(1e-9, 1e-9)):
    """Five steps beside the formulas as they are usually written. Compare how far a weight went."""
    rng = np.random.default_rng(0)
    lr = 0.02
    decay = 0.1
    start = {"wide": rng.normal(size=(2, 16, 48)), "tall": rng.normal(size=(48, 16))}
    start["twin"] = rng.normal(size=(48, 16))
    muon, adamw = ({name: put(w) for name, w in start.items()} for _ in range(2))
    state = optim.muon_state(muon) | optim.adamw_state(adamw)
    history = [{n: rng.normal(size=w.shape) for n, w in start.items()} for _ in range(5)]
    orthogonalise = functools.partial(optim.newton_schulz, matmul=K.matmul)
    for n, grads in enumerate(history, 1):
        grads = {name: put(n * grad) for name, grad in grads.items()}  # for the scale to undo
        optim.muon_step(muon, grads, state, lr, decay, 1 / n, orthogonalise)
        optim.adamw_step(adamw, grads, state, lr, decay, 1 / n, factors={"twin": 0.25})
    for name, w in start.items():
        by_muon = w
        by_adamw = w
        buffer = 0
        m = 0
        v = 0
        for n, grad in enumerate((grads[name] for grads in history), 1):
            buffer = 0.95 * buffer + grad
            m = 0.9 * m + 0.1 * grad
            v = 0.95 * v + 0.05 * grad**2
            ahead = (grad + 0.95 * buffer).reshape(-1, *w.shape[-2:])
            update = np.reshape([quintic_by_svd(x) for x in ahead], w.shape)
            by_muon = by_muon * (1 - lr * decay) - lr * update * (3**0.5 if name == "wide" else 1)
            update = m / (1 - 0.9**n) / (np.sqrt(v / (1 - 0.95**n)) + 1e-8)
            rate = lr / 4 if name == "twin" else lr
            by_adamw = by_adamw * (1 - rate * decay) - rate * update
        yield within(bounds[0], f"Muon, {name}", get(muon[name]) - w, by_muon - w)
        yield within(bounds[1], f"AdamW, {name}", get(adamw[name]) - w, by_adamw - w)


def check_clip_and_schedule():
    yield within(1e-15, "too long", optim.clipping(np.array([3.0, 4.0])), [[5], [0.2]])
    yield within(1e-15, "short enough", optim.clipping(np.array([0.3, 0.4])), [[0.5], [1]])
    yield within(1e-15, "no limit", optim.clipping(np.array([3.0, 4.0]), np.inf), [[5], [1]])
    rates = [optim.schedule(step, 100, 4, cooldown=0.5) for step in (0, 3, 50, 75, 99, 100)]
    yield within(1e-15, "with a cooldown", rates, [0.25, 1, 1, 0.5, 0.02, 0])
    rates = [optim.schedule(step, 105, warmup=4) for step in (0, 3, 4, 54, 104, 200)]
    yield within(1e-15, "schedule", rates, [0.25, 1, 1, 0.55, 0.1, 0.1])


def check_who_takes_what():
    """Each element goes to the optimizer that its table names, and to no other. Muon must get the
    matrices that are stored side by side one by one: none of those is wider than the heads."""
    weights = {name: np.zeros(shape) for name, shape in mdlm.weight_shapes(SMALLEST).items()}
    groups = mdlm.optimizer_groups(SMALLEST, weights)
    for mark, group in zip([1, 10, 100], groups, strict=True):
        for w in group.values():
            w += mark
    marks = {"muon": 1, "adamw": 10, "adamw, slow": 10, "adamw, no decay": 100}
    for name, declared in mdlm._whole_table(SMALLEST).items():
        require((weights[name] == marks[declared.optimizer]).all(), f"{name} goes astray")
    E = SMALLEST.head_dim
    widths = {SMALLEST.dim, SMALLEST.mlp_dim, SMALLEST.heads * E, SMALLEST.kv_heads * E}
    assert {w.shape[-1] for w in groups[0].values()} == widths
    yield "each weight has one", len(weights), 0.0


def check_start():
    """Weights are drawn as their tables say, from the seed. A matrix keeps a vector's size."""
    config = sized(vocab_size=99, dim=64, head_dim=32, mlp_dim=80)
    weights, others = (mdlm.init_weights(config, seed) for seed in (0, 1))
    for name, declared in mdlm._whole_table(config).items():
        w = weights[name]
        require(abs(w.mean() - declared.mean) <= 0.1 * declared.spread, f"the mean of {name}")
        require(abs(w.std() - declared.spread) <= 0.1 * declared.spread, f"the spread of {name}")
        require((w != others[name]).any() == (declared.spread > 0), f"{name} ignores the seed")
        if declared.spread and len(w) != config.vocab_size:
            yield within(0.1, f"{name} keeps a size", np.square(w).sum(-2).mean(), 1)
        elif not declared.spread:
            require(declared.mean in (0, 1), f"{name} starts neither shut nor open")


def check_standard_error():
    """Rows of any lengths, whose losses drift slowly, with a noise of known size."""
    rng = np.random.default_rng(0)
    real = rng.integers(1, 9, size=40_000)
    nats = real * np.linspace(3, 3.1, len(real)) + 0.5 * rng.normal(size=len(real))
    mean, error = mdlm.nelbo(np.stack([nats, real]))
    yield within(1e-12, "the mean", mean, nats.sum() / real.sum())
    yield within(0.02, "its error", error, 0.5 * len(real) ** 0.5 / real.sum())


def sample_by_hand(weights, config, canvas, seed):
    """`plain_sample`, with each hole in the band of its own t."""
    tokens = np.array(canvas)
    rng = np.random.default_rng(seed)
    for place in rng.permutation(np.flatnonzero(tokens == config.mask_id)):
        holes = tokens == config.mask_id
        w = mdlm.select_band(weights, (~holes).sum() * config.diff_blocks_num // len(tokens))
        states, _ = mdlm.plain_forward(w, config, tokens[None], holes.mean(keepdims=True))
        logits = mdlm._head_table(w) @ states[0, place]
        tokens[place] = np.argmax(logits + rng.gumbel(size=len(logits)))
    return tokens


def check_sample(bands):
    """On a canvas that is far shorter than a row, with weights that make t count."""
    config = sized(vocab_size=30, seq_len=40, diff_blocks_num=bands)
    weights = {name: 3 * w for name, w in stirred(mdlm.init_weights(config, 0)).items()}
    canvas = [3, 29, 29, 29, 29, 29, 5]
    want = [sample_by_hand(weights, config, canvas, seed) for seed in range(30)]
    got = [mdlm.sample(weights, config, canvas, seed) for seed in range(30)]
    yield within(0, "the samples of 30 seeds", got, want)
    if bands == 1:
        w = mdlm.select_band(weights, 0)
        got = [mdlm.plain_sample(w, config, canvas, seed) for seed in range(30)]
        yield within(0, "those of plain_sample", got, want)


def check_width_rule(**options):
    """AdamW's first step moves each element by its rate. A slow one gets 64 / width of that."""
    lr = 0.01
    for dim, share in (32, 1), (64, 1), (128, 1 / 2), (320, 1 / 5):
        config = sized(dim=dim, diff_blocks_num=2, layers_per_block=1, **options)
        weights = {name: np.zeros(shape) for name, shape in mdlm.weight_shapes(config).items()}
        _, matrices, vectors = mdlm.optimizer_groups(config, weights)
        moved = matrices | vectors
        grads = {name: np.full_like(w, -3) for name, w in moved.items()}
        factors = mdlm.adamw_factors(config)
        optim.adamw_step(moved, grads, optim.adamw_state(moved), lr, factors=factors)

        slow = {n for n, w in mdlm._whole_table(config).items() if w.optimizer == "adamw, slow"}
        assert slow and slow <= moved.keys() and factors.keys() <= moved.keys()
        rows = []
        for name, w in moved.items():
            rate = lr * share if name in slow else lr
            rows.append(within(1e-8, name, w, np.full_like(w, rate)))
        yield summary(f"width {dim}", rows)


MATHS = [
    *((f"mask counts, bell {bell}", check_every_k, bell) for bell in (1, 0.5, 4)),
    ("bell, weights", check_bell_weights),
    ("couples", check_shapes_recur),
    ("mask places", check_every_order),
    ("bound, true conditionals", check_bound_is_tight, (2, 0, 1, 1)),
    ("bound, short row", check_bound_is_tight, (2, 0, 1, 3, 3)),
    ("zero logits", check_zero_logits),
    ("nothing to score", check_nothing_to_score),
    ("any split of a batch", check_any_split),
    ("positions", check_positions),
    ("planted: no positions", caught, without_positions, check_positions),
    ("Newton-Schulz", check_newton_schulz),
    ("optimizers", check_optimizers),
    ("clipping and schedule", check_clip_and_schedule),
    ("optimizer of each weight", check_who_takes_what),
    ("width rule", check_width_rule),
    ("start of each weight", check_start),
    ("standard error", check_standard_error),
    *((f"sample, {bands} band(s)", check_sample, bands) for bands in (1, 3)),
]


def maths():
    return MATHS


# ---- training: a whole run, against a plain loop -------------------------------------------------
#
# Each part can be right, and the run wrong: a rate that misses its schedule, or a gradient that
# misses its clipping. So run the core's command, and do all that again by hand, in float64.

TEXT = "".join(f"{n} + {n} = {2 * n}, naïvely\n" for n in range(30))
RUN = "--preset tiny --seq_len 12 --dim 72 --heads 2 --head_dim 4 --mlp_dim 8 --total_steps 40"
RUN += " --batch_size 6 --micro_batch_size 2 --seed 3 --log_interval 1 --device cpu"
RUN += " --eval_interval 25 --checkpoint_interval 15"


def train_by_hand(weights, sums, config, recipe, rows):
    """Moves the weights, and yields what each step should log. For each array that an optimizer
    moves, `sums` gets the number of its next step, and its two running averages."""
    B = recipe["batch_size"]
    for step in range(recipe["total_steps"]):
        band = step % config.diff_blocks_num
        w = mdlm.select_band(weights, band)
        clean = rows.take(range(step * B, (step + 1) * B))
        noise = mdlm.text_noise(config, mdlm.Step(3, step, band, B, recipe["bell"]), np.arange(B))
        losses, _ = mdlm.plain_losses(w, config, clean, noise.masked)
        bound = losses @ noise.loss_shares.sum(1) / (clean != config.mask_id).mean()
        _, grads = mdlm.plain_loss_and_grads(w, config, clean, noise.masked)
        norm = math.sqrt(sum(np.square(grad).sum() for grad in grads.values()))
        left = (recipe["total_steps"] - step) / recipe["total_steps"]
        factor = min(1, (step + 1) / recipe["warmup_steps"], left / recipe["cooldown"])

        groups = mdlm.optimizer_groups(config, w), mdlm.optimizer_groups(config, grads)
        for kind, group, group_grads in zip(["muon", "matrix", "vector"], *groups, strict=True):
            for name, x in group.items():
                own = name if name in weights else f"band{band}.{name}"
                grad = group_grads[name] / max(norm, 1)
                n, mean, square = sums.get(own, (1, 0, 0))
                beta = 0.95 if kind == "muon" else 0.9
                mean = beta * mean + (1 - beta) * grad
                square = 0.95 * square + 0.05 * grad**2
                sums[own] = n + 1, mean, square
                if kind == "muon":
                    rate = recipe["muon_lr"]
                    ahead = beta * mean + (1 - beta) * grad
                    move = np.array([optim.plain_newton_schulz(m) for m in ahead])
                    move *= max(1, x.shape[-1] / x.shape[-2]) ** 0.5
                else:
                    rate = recipe["adamw_lr"] * mdlm.adamw_factors(config).get(own, 1)
                    move = mean / (1 - 0.9**n) / (np.sqrt(square / (1 - 0.95**n)) + 1e-8)
                x -= (
                    factor * rate * (move + (0 if kind == "vector" else recipe["weight_decay"]) * x)
                )
        yield {"loss": bound, "grad_norm": norm, "lr": factor, "tokens": (step + 1) * clean.size}


def validate_by_hand(weights, config, rows):
    """Row i of n has about (i + 1/2) / n of its tokens masked. Returns the bound and its error."""
    n, L = rows.shape
    fractions, keys = mdlm._climbing(np.arange(n), n, 3, L)
    require((np.floor(fractions * n) == np.arange(n)).all(), "k does not climb evenly")
    nats = []
    for row, row_keys, k in zip(rows, keys, np.ceil(fractions * L).astype(int), strict=True):
        w = mdlm.select_band(weights, (L - k) * config.diff_blocks_num // L)
        masked = row_keys.argsort().argsort() < k
        nats.append(L * mdlm.plain_losses(w, config, row[None], masked[None])[0][0])
    return mdlm.nelbo(np.stack([nats, (rows != config.mask_id).sum(1)]))


def check_run(flags):
    need("a system that can fork", os.name == "posix" or "nproc" not in flags)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text.txt").write_text(TEXT, "utf-8")
        program = f"import {launch.__name__} as launch; launch.plain_main()"
        words = f"{RUN} {flags} --data text.txt --checkpoint_dir .".split()
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-c", program, *words]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")
        require(done.returncode == 0, done.stderr)
        arrays, info = data.read_checkpoint(folder / "step_40.safetensors")
        lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
        saved = [file.stem for file in data.checkpoints(folder)]

    require(saved == ["step_40", "step_30", "step_15"], f"it saved {saved}")
    validated = re.findall(r"step (\d+): validation", done.stderr)
    require(validated == ["25", "40"], f"it validated after the steps {validated}")
    config = mdlm.Config(**info["config"])
    ids = np.array(list(TEXT.encode()))
    parts = np.split(ids, [len(ids) - len(ids) // 10])  # the last tenth is held out
    train, held_out = (data.Rows([as_shard(x)], config.seq_len, 258, seed=3) for x in parts)
    start = mdlm.init_weights(config, seed=3)
    weights = {name: w.astype(float) for name, w in start.items()}
    sums = {}
    steps = list(train_by_hand(weights, sums, config, launch.recipe(config, "cpu", 40, 6), train))
    require(max(step["grad_norm"] for step in steps) > 1, "no step is clipped")
    for key in steps[0]:
        yield within(1e-3, f"each step's {key}", [x[key] for x in lines], [x[key] for x in steps])
    for name, w in start.items():
        error = np.linalg.norm(arrays[name] - weights[name]) / np.linalg.norm(weights[name] - w)
        require(error < 2e-3, f"{name} is off by {error:.2g} of the way that it should have moved")
        yield name, w.size, error
    for name, (_, mean, _) in sums.items():  # or a resume would take other steps
        stored = arrays.get(f"{name}.momentum", arrays.get(f"{name}.mean", 0))
        error = np.linalg.norm(stored - mean) / np.linalg.norm(mean)
        require(error < 2e-3, f"the stored average of {name}'s gradients is off by {error:.2g}")

    trained = {name: arrays[name].astype(float) for name in start}
    bound, error = validate_by_hand(trained, config, held_out.take(range(64 * 6)))
    yield within(1e-5, "val_nelbo", lines[-1]["val_nelbo"], bound)
    yield within(1e-4, "val_stderr", lines[-1]["val_stderr"], error)
    sample = sample_by_hand(trained, config, [config.mask_id] * config.seq_len, seed=3)
    text = launch._printable(bytes(sample[sample < 256].tolist()).decode(errors="replace"))
    require(done.stderr.endswith(f"A sample:\n{text}\n"), f"the sample is not {text!r}")
    yield "the sample", len(sample), 0.0


def as_shard(ids):
    return data.Shard("ids", lambda i, j: ids[i:j], 0, len(ids), stamp=0)


def check_rows():
    """An epoch has each token once, in stretches of its shard. No two epochs are alike, of one
    seed or of two, and later ones are cut at other places."""
    shards = [as_shard(np.arange(0, 203)), as_shard(np.arange(203, 300))]
    orders = set()
    starts = set()
    for seed, epoch in itertools.product(range(3), range(3)):
        rows = data.Rows(shards, length=8, vocab_size=301, seed=seed)
        require(len(rows) == 26 + 13, f"an epoch has {len(rows)} rows")
        ids = rows.take(range(epoch * len(rows), (epoch + 1) * len(rows)))
        require(sorted(ids[ids < 300]) == list(range(300)), "a token is lost or repeated")
        jumps = (np.diff(ids) != 1) & (ids[:, 1:] < 300)
        require(jumps.sum() <= (2 if epoch else 0), "a row is no stretch of its shard")
        require(abs(np.corrcoef(ids[:, 0], range(len(ids)))[0, 1]) < 0.6, "the rows are in order")
        orders.add(ids[:, 0].argsort().tobytes())
        starts.add(ids[:, 0].min())
    require(len(orders) == 9 and len(starts) > 2, "two epochs are alike")
    yield "nine epochs", 9 * 300, 0.0


def training():
    return [
        ("a run with two bands", check_run, "--diff_blocks_num 2"),
        ("a run on two ranks", check_run, "--nproc 2"),
        ("a run with --plain", check_run, "--plain"),
        ("a run with --plain, on two ranks", check_run, "--plain --nproc 2"),
        ("the rows of a run", check_rows),
    ]


# ---- contract: each kernel against its twin, through four gates ----------------------------------
#
# Results are compared with the float64 twin on the same rounded inputs. Rounding to bfloat16 moves
# a number by up to 2^-8 of itself, and no op rounds more than four times on the way to a result.
# The interpreter cannot do bfloat16. It runs in float32, where long sums set the bound.

BFLOAT16_BOUND = 4 * 2.0**-8
FLOAT32_BOUND = 1024 * 2.0**-24
GUARD = 256
WIDE = {"gate", "gain", "gains", "scale", "shift", "rope"}  # inputs that are float32

# Tables for what only ops below the core need.
STAND_INS = {}  # more names for `without_a_gpu` to replace: {name: a function of `narrow` first}
MENDS = []  # more patches for `start_interpreter`: functions of Triton's module
NAN_AT = {}  # {input: an element that the op reads}, where it does not read all
ROW_COUNTS = set()  # inputs that count rows, and so grow when a case is repeated


@functools.cache
def has_gpu():
    return bool(find_spec("triton") and find_spec("cupy") and K.cp.cuda.is_available())


def need(what, present):
    if not present:
        raise SkipTest(f"needs {what}")


def product_on_cpu(x, w, wide, add_to):
    """In the place of cuBLAS."""
    y = x.astype(np.float32) @ w.astype(np.float32)
    if add_to is None:
        return y.astype(np.float32 if wide else x.dtype)
    return np.add(add_to, y, out=add_to)


def without_a_gpu(chip, narrow, **more):
    """Sends NumPy arrays down the GPU path of kernels.py, with `narrow` standing for bfloat16."""
    stand_ins = {
        "cp": np,
        "_empty": np.empty,
        "ml_dtypes": SimpleNamespace(bfloat16=narrow),
        "_on_gpu": lambda x: True,
        "_chip": lambda: chip,
        "_driver": lambda: None,
        "_pointer": lambda x: SimpleNamespace(data_ptr=lambda: x.ctypes.data, dtype=x.dtype),
        "_cublas_matmul": product_on_cpu,
    }
    stand_ins |= {name: functools.partial(stand_in, narrow) for name, stand_in in STAND_INS.items()}
    return mock.patch.multiple(K, create=True, **stand_ins | more)


@functools.cache
def start_interpreter():
    """From here on, this process interprets every kernel, whenever it was defined. The interpreter
    expects PyTorch's tensors, and a NumPy before 2.4, so it needs some patches."""
    from triton.runtime import JITFunction, interpreter

    interpreted = functools.cache(interpreter.InterpretedFunction)
    patched_modules = set()

    def run(kernel, *args, **options):
        return interpreted(kernel.fn).run(*args, **options)

    def call_helper(helper, *args, **options):
        if helper.fn.__module__ not in patched_modules:  # once is enough, and much faster
            patched_modules.add(helper.fn.__module__)
            interpreter._patch_lang(helper.fn)
        return interpreted(helper.fn).rewrite()(*args, **options)

    def as_method(helper, tile, _):
        return helper if tile is None else functools.partial(helper, tile)  # such as x.sum()

    JITFunction.run = run
    JITFunction.__get__ = as_method
    JITFunction.__call__ = call_helper
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None

    def patch_index_too(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index_too
    builder = interpreter.interpreter_builder

    def binary_op(*args, real=builder.binary_op):
        """It gives a comparison its operands' type, and 3.9 then refuses that as a mask."""
        result = real(*args)
        result.dtype = K.tl.int1 if result.data.dtype == bool else result.dtype
        return result

    def reduce(self, tiles, real=interpreter.ReduceOps.generic_reduce):
        """`tl.flip` is made of a reduction by xor, which it would do element by element."""
        if self.combine_fn is not K.tl.standard._xor_combine:
            return real(self, tiles)
        (tile,) = tiles
        bits = np.bitwise_xor.reduce(tile.handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(bits, tile.dtype)

    builder.binary_op = binary_op
    interpreter.ReduceOps.generic_reduce = reduce
    for mend in MENDS:
        mend(interpreter)

    # It would also spend most of its time on a table of types, on tests for overflow whose results
    # it then drops, and on its garbage.
    any_type = interpreter._get_np_dtype
    scalar_type = functools.cache(any_type)
    interpreter._get_np_dtype = lambda t: (
        any_type(t) if t.scalar.is_ptr() else scalar_type(t.scalar)
    )
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    gc.set_threshold(100_000)


class Device:
    """Runs kernels with every array between two guard bands, and every output full of NaN."""

    def __init__(self, chip=90):
        need("Triton", find_spec("triton"))
        self.xp = K.cp if has_gpu() else np
        self.narrow = ml_dtypes.bfloat16 if has_gpu() else np.float32
        self.bound = BFLOAT16_BOUND if has_gpu() else FLOAT32_BOUND
        self.chip = chip
        self.guards = []
        self.launched = set()

    def empty(self, shape, dtype):
        memory = self.xp.ndarray(math.prod(shape) + 2 * GUARD, dtype)
        memory.view(np.uint8).fill(255)  # NaN in any float type
        self.guards += [memory[:GUARD], memory[-GUARD:]]
        return memory[GUARD:-GUARD].reshape(shape)

    def round(self, name, x):
        """x in the type that it has on the device."""
        return x.astype(np.float32 if name in WIDE or x.ndim < 2 else self.narrow)

    def put(self, name, x):
        if not isinstance(x, np.ndarray):
            return x
        return self.copy(self.round(name, x) if is_float(x) else x)

    def copy(self, x):
        if not isinstance(x, (np.ndarray, self.xp.ndarray)):
            return x
        array = self.empty(x.shape, x.dtype)
        array[...] = self.xp.asarray(x)
        return array

    @contextlib.contextmanager
    def guarding_a_users_arrays(self):
        """They come from NumPy or CuPy. The empty ones are filled with NaN, and a kernel works on
        guarded copies of all."""

        def launch(kernel, grid, *args, real=K.launch, **named):
            arrays = [x for x in (*args, *named.values()) if isinstance(x, self.xp.ndarray)]
            arrays = [x for x in arrays if x.flags.c_contiguous]  # `launch` refuses the others
            guarded = {id(x): self.copy(x) for x in arrays}
            named = {name: guarded.get(id(x), x) for name, x in named.items()}
            real(kernel, grid, *(guarded.get(id(x), x) for x in args), **named)
            for x in arrays:
                x[...] = guarded[id(x)]

        def empty(shape, dtype=float, order="C"):
            return self.empty(np.ravel(shape).astype(int).tolist(), dtype)

        def empty_like(x, dtype=None, order="K", shape=None):
            return empty(x.shape if shape is None else shape, dtype or x.dtype)

        with mock.patch.multiple(self.xp, empty=empty, empty_like=empty_like):
            with mock.patch.object(K, "launch", launch):
                yield

    def get(self, x):
        return (x.get() if hasattr(x, "get") else np.asarray(x)).astype(np.float64)

    @contextlib.contextmanager
    def running(self):
        def launch(kernel, *args, real=K.launch, **options):
            self.launched.add(kernel.__name__)
            real(kernel, *args, **options)

        with contextlib.ExitStack() as stack:
            if not has_gpu():
                start_interpreter()
                stack.enter_context(without_a_gpu(self.chip, self.narrow))
                stack.enter_context(warnings.catch_warnings(action="ignore"))  # of NaNs
            elif self.chip != 90:  # the tiles of the other chips, on this one
                stack.enter_context(mock.patch.object(K, "_tile", other_tiles))
            stack.enter_context(mock.patch.multiple(K, _empty=self.empty, launch=launch))
            yield
        intact = all(self.get(guard.view(np.uint8)).min() == 255 for guard in self.guards)
        self.guards.clear()
        require(intact, "a kernel wrote outside its array")

    def case(self, op, case):
        """Inputs and upstream gradients in float64, at values that the device can hold."""
        inputs = op.make(case)
        args = {f"dout{i}": dy for i, dy in enumerate(upstream(op, inputs))} | inputs
        return {n: self.round(n, x).astype(float) if is_float(x) else x for n, x in args.items()}

    def run(self, op, args, change=lambda name, x: x, get=None):
        with self.running():
            results = both_ways(op, {n: change(n, self.put(n, x)) for n, x in args.items()})
            return {name: (get or self.get)(y) for name, y in results.items()}

    def loss_and_grads(self, config, weights, batch, make_mix, narrow=mdlm.for_products):
        def put(x):
            return self.xp.asarray(x.astype(np.float32) if is_float(x) else x)

        with self.running():
            weights = {name: put(w) for name, w in weights.items()}
            batch = mdlm.Batch(*map(put, batch))
            loss, grads = loss_and_grads(config, weights, batch, make_mix, narrow)
        return self.get(loss), {name: self.get(grad) for name, grad in grads.items()}


def other_tiles(kernel, large=False, tile=K._tile):
    with mock.patch.object(K, "_chip", lambda: 120):
        return tile(kernel, large)


def both_ways(op, args):
    """The op's outputs and gradients, by name."""
    inputs = {name: x for name, x in args.items() if not name.startswith("dout")}
    outputs = {f"out{i}": y for i, y in enumerate(op.forward(*inputs.values()))}
    if op.backward:
        grads = zip(variables(inputs), op.backward(*args.values()), strict=True)
        outputs |= {f"d{name}": grad for name, grad in grads}
    return outputs


def agree(bound, name, got, want):
    """Integers must be exact."""
    rows = []
    for key, y in want.items():
        rows.append(within(bound if is_float(y) else 0, f"{key} at {name}", got[key], y))
    return summary(name, rows)


def floats(args):
    return [name for name, x in args.items() if is_float(x)]


def gate_non_finite(op):
    """A NaN in any input spoils exactly the results that it spoils in the twin."""
    device = Device()
    args = device.case(op, op.each_case()[-1])
    clean = device.run(op, args)
    for name in floats(args):
        spoilt = args | {name: args[name].copy()}
        spoilt[name].flat[NAN_AT.get(name, 2 * args[name].size // 3 - 1)] = np.nan
        got = device.run(op, spoilt)
        want = both_ways(op, spoilt)
        for key, y in want.items():
            if not is_float(y):
                agrees = got[key] == y
            elif op.hides_keys:  # so the twin may spoil more
                agrees = np.isfinite(got[key]) | ~np.isfinite(y)
            else:
                agrees = np.isfinite(got[key]) == np.isfinite(y)
            assert agrees.all(), f"a NaN in {name} spoils other parts of {key}"
        assert any((got[key] != clean[key]).any() for key in got), f"a NaN in {name} vanished"
    yield "a NaN in each input", len(floats(args)), 0.0


def gate_repeat(op):
    """Also on the long case, where a GPU has many programs that could race."""
    need("a GPU: the interpreter has one thread, so nothing can race", has_gpu())
    device = Device()
    runs = [(device.case(op, op.each_case()[-1]), lambda name, x: x)]
    runs.append((device.case(op, op.long[0]), repeater(op, op.long, 64)))
    for args, change in runs:
        first = device.run(op, args, change)
        second = device.run(op, args, change)
        assert all(first[key].tobytes() == second[key].tobytes() for key in first), "bits differ"
    yield "the same bits twice", sum(y.size for y in first.values()), 0.0


def gate_shapes(op, chip=90):
    device = Device(chip)
    for case in op.each_case()[1:]:
        args = device.case(op, case)
        want = both_ways(op, args)
        yield agree(device.bound, case, device.run(op, args), want)
    assert device.launched == {f"_{name}_kernel" for name in op.kernels.split()}, device.launched

    def every_other(axis, target, name, x):
        if name != target:
            return x
        return x.repeat(2, axis)[(slice(None),) * (axis % x.ndim) + (slice(0, None, 2),)]

    if chip != 90:  # strides do not depend on the tiles
        return
    # To refuse a stride is right too. But what the model itself passes as a view must be taken.
    for name, axis in itertools.product(floats(args), (0, -1)):
        try:
            got = device.run(op, args, functools.partial(every_other, axis, name))
        except ValueError as error:
            assert axis or name not in op.views.split(), f"strided {name} is refused"
            assert re.search("contiguous|dense|strides", str(error)), f"not a refusal: {error}"
        else:
            yield agree(device.bound, f"strided {name}, axis {axis}", got, want)


def repeater(op, spec, times):
    """Repeats a case along the axes in `spec`, and its upstream gradients with it."""
    axes = dict(spec[1])
    inputs = op.make(spec[0])
    twice = [np.concatenate([x, x], axes[n]) if n in axes else x for n, x in inputs.items()]
    for i, (y, y2) in enumerate(zip(op.forward(*inputs.values()), op.forward(*twice), strict=True)):
        axes[f"dout{i}"] = int(np.argmax(np.subtract(y2.shape, y.shape)))

    def repeat(name, x):
        if name not in axes:
            return x * times if name in ROW_COUNTS else x
        return np.tile(x, [times if axis == axes[name] else 1 for axis in range(x.ndim)])

    return repeat


def gate_sums(op, spec, times):
    """A small case repeated n times has a known answer at any size: a result for each row repeats,
    and a sum over rows grows n-fold. Equal terms are also the worst for rounding: they never
    cancel. The rows of the head's table that are nobody's target get the smallest gradients."""
    need("a GPU", has_gpu())
    device = Device()
    args = device.case(op, spec[0])
    small = both_ways(op, args)
    for n in times:
        results = device.run(op, args, repeater(op, spec, n), lambda y: y)
        got = {}
        want = {}
        for key, y in small.items():
            result = results.pop(key)
            last = tuple(slice(-size, None) for size in y.shape)
            got[key] = device.get(result[last])
            want[key] = y * (n if result.size == y.size else 1)
        if {"table", "targets"} <= set(args):
            unused = np.setdiff1d(np.arange(len(args["table"])), args["targets"])
            got["unused"] = got["dtable"][unused]
            want["unused"] = want["dtable"][unused]
        yield agree(device.bound, f"{n} x ({spec[0]})", got, want)


def gate_huge(ops):
    """One at a time, since each takes tens of gigabytes."""
    need("a GPU of 60 GB", has_gpu() and K.cp.cuda.Device().mem_info[1] > 60e9)
    for op in ops:
        for _, *figures in gate_sums(op, op.huge, [2**31 // op.huge[2] + 2]):
            yield op.name, *figures
        K.cp.get_default_memory_pool().free_all_blocks()


def with_ragged_tiles(**options):
    return sized(vocab_size=258, seq_len=70, dim=72, head_dim=32, mlp_dim=136, **options)


def check_on_kernels(config, weights, batch, make_mix=mdlm.full_mix):
    """Two layers chain some twenty ops, so the bound is that of four."""
    device = Device()
    loss, want = loss_and_grads(config, weights, batch, make_mix)
    got_loss, got = device.loss_and_grads(config, weights, batch, make_mix)
    yield within(device.bound / 4, "loss", got_loss, loss)
    for name in want:
        yield within(4 * device.bound, name, got[name], want[name])


def check_text_on_kernels(band):
    config = with_ragged_tiles()
    yield from check_on_kernels(config, *text_case(config, band))


def check_stacks():
    """A stack of one matrix is used for a whole longer stack, on either side."""
    x, w = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)
    need("a GPU", has_gpu())
    for a, b in [(x[:1], w), (x, w[:1]), (x[0], w), (x, w)]:
        got = K.matmul(K.cp.asarray(a), K.cp.asarray(b)).get()
        yield within(BFLOAT16_BOUND, f"{a.shape} @ {b.shape}", got, a @ b)


def check_optimizers_on_gpu():
    need("a GPU", has_gpu())
    put = functools.partial(K.cp.asarray, dtype=np.float32)
    yield from check_optimizers(put, K.cp.asnumpy, (BFLOAT16_BOUND, FLOAT32_BOUND))
    flat = np.random.default_rng(0).normal(size=1_000_003)
    norm = optim.clipping(put(flat), squared_norm=K.squared_norm)[0].get()
    yield within(FLOAT32_BOUND, "norm", norm, [np.linalg.norm(flat)])
    for x in (np.zeros((8, 8)), np.eye(8, 16) * 1e-20, np.ones((16, 8))):
        assert abs(optim.newton_schulz(put(x[None]), K.matmul).get()).max() < 1.21
    even = [np.random.default_rng(0).normal(size=(2, *x)) for x in [(136, 1032), (1032, 136)]]
    for x in even + [like_a_gradient(*shape) for shape in [(136, 1032), (1032, 136), (264, 136)]]:
        got = optim.newton_schulz(put(x), K.matmul, K.gram, K.normalise).get()
        yield within(BFLOAT16_BOUND, f"Newton-Schulz, {x.shape}", got, optim.newton_schulz(x))


def planted_faults():
    """Wrong ops for the gates: the embedding, with one fault each."""
    op = op_named("embed")
    calls = itertools.count()

    def plant(forward=op.forward, backward=op.backward):
        return op._replace(forward=forward, backward=backward)

    def on_kernels(fault, right):
        return lambda *args: (fault if K._on_gpu(args[0]) else right)(*args)

    def forward(fault):
        return plant(forward=on_kernels(lambda *args: (fault(*args),), op.forward))

    def launch(extra_rows, table, ids):
        V, D = table.shape
        y = K._empty((len(ids), D), table.dtype)
        N = len(ids) + extra_rows
        rows, cols = K._row_tile(D)
        K.launch(K._embed_kernel, [K._cdiv(N, rows)], table, D, y, D, ids, N, V, D, rows, cols)
        return y

    def one_hot(table, ids):
        return K.matmul((ids[:, None] == K.cp.arange(len(table))).astype(table.dtype), table)

    def loses_nan(table, ids):
        return K.embed(np.where(table == table, table, 0), ids)

    def dense(x):
        return x if x.flags.c_contiguous else x.base.ravel()[: x.size].reshape(x.shape)

    def only_dense(table, ids):
        if not table.flags.c_contiguous:
            raise ValueError("rows must be dense")
        return K.embed(table, ids)

    def narrow_sums(dy, table, ids):
        total = K.cp.zeros_like(table)
        for rows in K._chunks(dy, ids, 64):
            total += op.backward(dy[rows], table, ids[rows])[0].astype(total.dtype)
        return (total,)

    def narrow_offsets(table, ids):
        return K.embed(table, np.where(K.cp.arange(len(ids)) * table.shape[1] < 2**31, ids, -1))

    narrow = plant(backward=on_kernels(narrow_sums, op.backward))
    return [
        ("a NaN leaks", gate_non_finite, forward(one_hot)),
        ("a NaN is lost", gate_non_finite, forward(loses_nan)),
        ("a write past the end", gate_non_finite, forward(functools.partial(launch, 1))),
        ("a row unwritten", gate_non_finite, forward(functools.partial(launch, -1))),
        ("runs differ", gate_repeat, forward(lambda *a: K.embed(*a) * (1 + next(calls) / 64))),
        ("odd sizes", gate_shapes, forward(lambda table, ids: launch(-(len(ids) % 2), table, ids))),
        ("strides ignored", gate_shapes, forward(lambda table, ids: K.embed(dense(table), ids))),
        ("all strides refused", gate_shapes, forward(only_dense)),
        ("bfloat16 sums", gate_sums, narrow, op.long, [1024]),
        ("32-bit offsets", gate_huge, [forward(narrow_offsets)]),
    ]


CONTRACT = [
    *((f"model on kernels, band {band}", check_text_on_kernels, band) for band in range(3)),
    ("matmul, stacks", check_stacks),
    ("optimizers on the GPU", check_optimizers_on_gpu),
]


def contract():
    *planted, offsets = planted_faults()
    case = "N=1001 V=37 D=100 masks=100"
    all_masks = op_named("embed")._replace(cases=case, long=(case, {"ids": 0}))

    def huge():
        yield from gate_huge(OPS)
        yield from caught(*offsets[1:])

    return [
        ("4 sums, past 2^31", huge),
        *((f"1 non-finite, {op.name}", gate_non_finite, op) for op in OPS),
        *((f"2 repeat, {op.name}", gate_repeat, op) for op in OPS),
        ("2 repeat, all masks", gate_repeat, all_masks),
        *((f"3 shapes, {op.name}", gate_shapes, op) for op in OPS),
        *((f"3 small tiles, {op.name}", gate_shapes, op, 120) for op in OPS if op.tiled),
        *((f"4 sums, {op.name}", gate_sums, op, op.long, [1, 32, 1024]) for op in OPS),
        *CONTRACT,
        *((f"planted: {name}", caught, *gate) for name, *gate in planted),
    ]


# ---- limits: the fifth gate, which compiles each kernel for each chip ----------------------------

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
MATRIX_INSTRUCTION = {90: "wgmma", 100: "tcgen05"}

# Tables for what only ops below the core need.
FEW_ROWS = {}  # {kernel: whether a launch, by its named arguments, has tiles of under 64 rows}
PTX_RULES = []  # more to assert: functions of the chip, a kernel's name and its assembly


def gate_limits(chip, ops):
    need("Triton", find_spec("triton"))
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: chip,  # Triton keeps kernels by device: one for each chip
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
    )
    triton.runtime.driver.set_active(driver)
    shared = {}
    ops = [op for op in ops if chip >= op.oldest_chip]

    def as_argument(x):
        return K._pointer(x) if isinstance(x, np.ndarray) else x

    def compile_only(kernel, grid, *args, **named):
        named = {name: as_argument(x) for name, x in named.items()}
        binary = kernel.run(*map(as_argument, args), grid=grid, warmup=True, **named)
        name = kernel.__name__
        shared[name] = max(shared.get(name, 0), binary.metadata.shared)
        assert f".target sm_{chip}" in binary.asm["ptx"], f"{name} is for another chip"
        assert shared[name] <= SHARED_MEMORY[chip], f"{name} needs {shared[name]} bytes"
        wanted = MATRIX_INSTRUCTION.get(chip, "mma.sync")
        if name in FEW_ROWS and FEW_ROWS[name](named):
            wanted = "mma.sync"  # the larger instructions need tiles of 64 rows
        for rule in PTX_RULES:
            rule(chip, name, binary.asm["ptx"])
        assert "tt.dot" not in binary.asm["ttir"] or wanted in binary.asm["ptx"], f"no {wanted}"

    for op in ops:
        for case in op.shipped:
            device = SimpleNamespace(narrow=ml_dtypes.bfloat16)
            inputs = op.make(case)
            args = {f"dout{i}": dy for i, dy in enumerate(upstream(op, inputs))} | inputs
            args = {n: Device.round(device, n, x) if is_float(x) else x for n, x in args.items()}
            compiling = without_a_gpu(chip, device.narrow, launch=compile_only)
            with compiling, np.errstate(all="ignore"):
                both_ways(op, args)
    assert set(shared) == {f"_{name}_kernel" for op in ops for name in op.kernels.split()}
    name = max(shared, key=shared.get)
    yield f"most: {shared[name]:,} bytes, {name}", len(shared), 0.0


def with_tiles(tile, chip):
    with mock.patch.dict(K._TILES, swiglu=[tile] * 3):
        yield from gate_limits(chip, [op_named("swiglu")])


LIMITS = [
    ("planted: a tile too large", caught, with_tiles, (128, 128, 64, 8, 4), 120),
    ("planted: too few warps", caught, with_tiles, (64, 32, 64, 2, 2), 90),
]


def limits():
    return [*((f"5 limits, sm_{chip}", gate_limits, chip, OPS) for chip in SHARED_MEMORY), *LIMITS]


# ---- Running it all ------------------------------------------------------------------------------

PARTS = {part.__name__: part for part in (gradients, maths, training, contract, limits)}


def attempt(part, index):
    name, rows_of, *args = PARTS[part]()[index]
    try:
        rows = list(rows_of(*args))
    except SkipTest as reason:
        return "skipped", f"{name:37}skipped: {reason}"
    except Exception:  # reported and counted, so that one failure does not hide the others
        return "failed", f"{name:37}FAILED\n{traceback.format_exc()}"
    lines = [f"{name:37}{what:54}{count or '':>9}{error:10.1e}" for what, count, error in rows]
    return "passed", "\n".join(line.replace("   0.0e+00", "") for line in lines)


def picked(part, words=()):
    """The numbers of a part's checks that have one of these words in their names, or of all."""
    names = [name.lower() for name, *_ in PARTS[part]()]
    return [n for n, name in enumerate(names) if any(x.lower() in name for x in words or [""])]


def run(part, words=()):
    """In fresh processes, since one that has interpreted a kernel can compile none."""
    numbers = picked(part, words)
    if not numbers:
        return []
    print(f"\n{part:37}{'input':54}{'elements':>9}{'error':>10}")
    workers = min(os.cpu_count(), 12)
    outcomes = []
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0", OPENBLAS_NUM_THREADS="1"),
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        for outcome, text in pool.map(attempt, itertools.repeat(part), numbers):
            print(text, flush=True)
            outcomes.append(outcome)
    return outcomes


def assert_passes(part):
    outcomes = run(part)
    assert "failed" not in outcomes
    need("Triton", "passed" in outcomes)


def test_gradients():
    assert_passes("gradients")


def test_maths():
    assert_passes("maths")


def test_training():
    assert_passes("training")


def test_contract():
    assert_passes("contract")


def test_limits():
    assert_passes("limits")


def main(arguments):
    """Returns the exit status."""
    parts = [word for word in arguments if word in PARTS]
    words = [word for word in arguments if word not in PARTS]
    for word in words:
        if not any(picked(part, [word]) for part in parts or PARTS):
            usage = f"python test_gradcheck.py [{' '.join(PARTS)}] [words of a check's name]"
            print(f"no check has {word!r} in its name. Usage: {usage}", file=sys.stderr)
            return 2

    by_part = {part: run(part, words) for part in parts or PARTS}
    outcomes = sum(by_part.values(), [])
    print("\n" + ", ".join(f"{outcomes.count(x)} {x}" for x in ("passed", "failed", "skipped")))
    idle = [part for part in parts if set(by_part[part]) == {"skipped"}]
    if idle or set(outcomes) == {"skipped"}:
        needs = 'it needs a GPU, or pip install ".[test]"'
        print(f"nothing of {' or '.join(idle or words)} can run here: {needs}", file=sys.stderr)
        return 1
    return 1 if "failed" in outcomes else 0


# ==== The core ends here. Below are the checks of the rest, which add rows to its tables. =========
#
#     The full sampler's ops       a log-probability, selecting and drawing
#     Attention's other ops        masks, padding, merging and decoding
#     The model with any config    `make_mix` and `micro_batches`, with each option
#     Pairs, blocks and the tilt   their noise still gives the bound
#     The ring                     its ranks add up to the whole
#     The convolution and experts
#     FP8, and FP4

import queue
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

# ---- The full sampler's ops ----------------------------------------------------------------------
#
# This adds three rows to `OPS`, and holds `radix_select` to a sort.


def select_inputs(draw, N, V, ties=0, wide=0, most=0):
    scores = draw.normal(N, V)
    k = [most or V, 0, *draw.ids(1, most or V, N).tolist()][:N]
    if ties:
        awkward = np.array([-np.inf, -1, -1e-42, -0.0, 0.0, 1e-42, 1, np.inf, np.nan, -np.nan])
        scores = awkward[draw.ids(10, size=(N, V))]
        k = [V * 3 // 5, V // 10, V - 1][:N]
    return {"scores": scores, "k": k, "wide": bool(wide)}


def draw_inputs(draw, N, V, heat=10, k=0, p=100, ties=0):
    """The temperature is in tenths, and top_p in hundredths."""
    scores = draw.ids(5, size=(N, V)).astype(float) if ties else 3 * draw.normal(N, V)
    keys = draw.ids(2**64, size=N, dtype=np.uint64)
    return {"scores": scores, "keys": keys, "heat": heat / 10, "top_k": k, "top_p": p / 100}


def check_select_is_a_sort():
    for case in op_named("radix_select").each_case():
        scores, k, _ = op_named("radix_select").make(case).values()
        for dtype in (np.float32, np.float64):
            all_picks = K.radix_select(scores.astype(dtype), k)
            for row, picks, n in zip(scores, all_picks, k, strict=True):
                ranked = np.lexsort((-np.where(np.isnan(row), 0, row), ~np.isnan(row)))
                assert picks.tolist() == sorted(ranked[:n]) + [-1] * (max(k) - n), case
    yield "the picks of a stable sort", sum(k), 0.0


def logits_inputs(draw, N, V, spread=1, offset=0):
    logits = draw.normal(N, V) * spread + offset
    return {"logits": logits, "targets": head_inputs(draw, N, V, 1, 1)["targets"]}


def cross_entropy_backward(dloss, *inputs):
    dlogits = K.cross_entropy(*inputs)[1]
    dlogits *= dloss[:, None].astype(dlogits.dtype)
    return (dlogits,)


CROSS_ENTROPY = Op(
    "cross_entropy",
    logits_inputs,
    lambda *inputs: K.cross_entropy(*inputs)[:1],
    cross_entropy_backward,
    kernels="cross_entropy",
    cases="N=3 V=7 | N=1 V=2 | N=2 V=4096 | N=5 V=300 spread=60 | N=3 V=50257 | N=9 V=257",
    long=("N=64 V=257", {"logits": 0, "targets": 0}),
    huge=("N=67 V=50257", {"logits": 0, "targets": 0}, 67 * 50257),
    shipped=("N=2 V=49151",),
    views="logits",
)
SAMPLER_OPS = [
    CROSS_ENTROPY,
    CROSS_ENTROPY._replace(
        name="selective_log_softmax",
        forward=lambda *inputs: (K.selective_log_softmax(*inputs),),
        backward=lambda *args: (K.selective_log_softmax_backward(*args),),
    ),
    Op(
        "radix_select",
        select_inputs,
        lambda scores, k, wide: (K.radix_select(scores, np.resize(k, len(scores)), wide),),
        None,
        kernels="radix_select",
        cases="N=2 V=5 | N=1 V=2 | N=2 V=1024 | N=3 V=2500 ties=1 | N=2 V=9000 ties=1 wide=1"
        "| N=3 V=8192 wide=1 most=512 | N=4 V=3000 most=40 | N=5 V=301",
        long=("N=64 V=300", {"scores": 0}),
        huge=("N=67 V=50257 most=50", {"scores": 0}, 67 * 50257),
        shipped=("N=2 V=2048", "N=2 V=2048 wide=1"),
        views="scores",
    ),
    Op(
        "draw",
        draw_inputs,
        lambda *inputs: (K.draw(*inputs),),
        None,
        kernels="draw radix_select",
        cases="N=4 V=5 | N=9 V=2 | N=3 V=2048 heat=0 ties=1 | N=2 V=9000 heat=7 | N=5 V=99 k=1"
        "| N=9 V=300 p=50 ties=1 | N=6 V=3000 heat=30 p=5 | N=9 V=257 k=40 p=70",
        long=("N=64 V=300 p=90", {"scores": 0, "keys": 0}),
        huge=("N=67 V=50257", {"scores": 0, "keys": 0}, 67 * 50257),
        shipped=("N=2 V=257", "N=2 V=2048 k=1"),
        views="scores",
    ),
]
OPS.extend(SAMPLER_OPS)
WIDE.add("scores")
MATHS.append(("radix_select", check_select_is_a_sort))

# ---- Attention's other ops -----------------------------------------------------------------------
#
# This adds four rows to `OPS`: attention with a mask and with padding, merging, and decoding.


def masked_inputs(draw, B, L, H, G, E, keys=0, tiles=0, **kind):
    """A window or blocks as the model makes them. Or else ranges at random, some of them empty."""
    inputs = attention_inputs(draw, B, L, H, G, E, keys, kind.pop("offset", 0))
    ranges = draw.ids(-9, (keys or L) + 9, (L, 2, 2))
    if kind:
        doubled = "block_size" in kind
        length = L // 2 if doubled else L
        config = sized(seq_len=length, diff_blocks_num=1, **kind)
        ranges = mdlm._key_ranges(config, length, doubled)
    listed = [draw.ids(4, size=2) for _ in range(0, L, 64)] if tiles else None
    return only("qkv", inputs) | {"pattern": (ranges, listed)}


def masked_both_ways(dout, q, k, v, pattern):
    mask = K.make_mask(pattern[0], k.shape[1], q, pattern[1])
    out, lse = K.attention(q, k, v, mask=mask)
    return (out,) if dout is None else K.attention_backward(dout, q, k, v, out, lse, mask=mask)


def padded_inputs(draw, B, L, H, G, E, keys=0, groups=0, offset=0, window=0):
    """Sequences that end early, are whole, are empty, and end at a tile's edge."""
    inputs = attention_inputs(draw, B, L, H, G, E, keys, offset, groups)
    keys = keys or L
    lengths = np.resize([keys // 3 + 1, keys, 0, min(keys, 64)], B).astype(np.int32)
    return inputs | {"window": window, "lengths": lengths}


def padded_forward(q, k, v, owners, window, lengths):
    ranges = np.arange(q.shape[1])[:, None, None] + np.array([[-window, window + 1], [0, 0]])
    mask = K.make_mask(ranges, k.shape[1], q) if window else None
    return K.attention(q, k, v, owners, mask, lengths)[:1]


def merge_inputs(draw, P, B, L, H, E):
    lses = 30 * draw.normal(P, B, H, L)
    lses[1:][draw.ids(3, size=lses[1:].shape) == 0] = -np.inf
    return {"outs": draw.normal(P, B, L, H, E), "lses": lses}


def decode_inputs(draw, B, L, H, G, E, page, keys, eps=6, norm=1):
    width = -(-keys // page)
    stop = keys - draw.ids(min(keys, 9), size=L)
    table = np.append(draw.ids(2 * width, size=B * width - 1), 0).reshape(B, width)
    spans = np.stack([draw.ids(stop // 3 + 1), stop], axis=1).astype(np.int32)
    arrays = {"query": draw.normal(B, L, H, E), "q_gain": 1 + draw.normal(E) / 4 if norm else None}
    arrays |= {"rope": K.rope_table(np.arange(L) + keys, E)}
    arrays |= {"pages": draw.normal(2 * width, page, 2 * G, E), "table": table.astype(np.int32)}
    return arrays | {"spans": spans, "eps": 10.0**-eps}


ATTENTION_OPS = [
    Op(
        "masked attention",
        masked_inputs,
        lambda *inputs: masked_both_ways(None, *inputs),
        masked_both_ways,
        kernels="masked_attention masked_attention_dq masked_attention_dkv",
        cases="B=1 L=9 H=2 G=1 E=3 keys=7 | B=1 L=1 H=1 G=1 E=16 keys=30 window=9 global_tokens=20"
        "| B=1 L=256 H=2 G=2 E=64 window=130 | B=1 L=300 H=2 G=1 E=32 window=5 global_tokens=3"
        "| B=1 L=300 H=1 G=1 E=64 block_size=5 | B=1 L=256 H=1 G=1 E=128 block_size=16 window=40"
        "| B=1 L=200 H=1 G=1 E=64 window=70 offset=100 | B=1 L=200 H=1 G=1 E=64 keys=250 tiles=1"
        "| B=2 L=67 H=4 G=2 E=64 keys=131",
        long=("B=1 L=64 H=2 G=2 E=64 window=9", {"q": 0, "k": 0, "v": 0}),
        huge=("B=3 L=67 H=8 G=8 E=64 window=9", {"q": 0, "k": 0, "v": 0}, 3 * 67 * 8 * 64),
        shipped=("B=2 L=128 H=8 G=8 E=64 window=9", "B=2 L=100 H=4 G=2 E=128 window=9"),
        views="dout0 q k v",
        tiled=True,
        hides_keys=True,
    ),
    Op(
        "padded attention",
        padded_inputs,
        padded_forward,
        None,
        kernels="attention masked_attention",
        cases="B=2 L=5 H=2 G=1 E=3 | B=1 L=1 H=1 G=1 E=16 | B=4 L=128 H=1 G=1 E=64"
        "| B=4 L=9 H=2 G=1 E=128 keys=150 groups=7 | B=2 L=150 H=1 G=1 E=64 offset=100"
        "| B=4 L=150 H=1 G=1 E=32 window=9 | B=3 L=67 H=2 G=2 E=64",
        long=("B=2 L=64 H=2 G=2 E=64", {"q": 0, "k": 0, "v": 0, "lengths": 0}),
        huge=("B=3 L=67 H=8 G=8 E=64", {"q": 0, "k": 0, "v": 0, "lengths": 0}, 3 * 67 * 8 * 64),
        shipped=("B=2 L=128 H=8 G=8 E=64", "B=2 L=100 H=4 G=2 E=128 window=9"),
        tiled=True,
        hides_keys=True,
    ),
    Op(
        "merge_attention",
        merge_inputs,
        lambda outs, lses: K.merge_attention(outs, lses),
        None,
        kernels="merge_attention",
        cases="P=2 B=1 L=3 H=2 E=4 | P=1 B=1 L=1 H=1 E=16 | P=2 B=1 L=8 H=2 E=128"
        "| P=5 B=2 L=7 H=3 E=64",
        long=("P=2 B=1 L=64 H=2 E=64", {"outs": 1, "lses": 1}),
        huge=("P=2 B=1 L=67 H=8 E=128", {"outs": 1, "lses": 1}, 67 * 8 * 128),
        shipped=("P=2 B=2 L=16 H=8 E=64",),
    ),
    Op(
        "decode_attention",
        decode_inputs,
        lambda *inputs: (K.decode_attention(*inputs),),
        None,
        kernels="decode_attention merge_attention",
        cases="B=1 L=2 H=2 G=1 E=4 page=2 keys=5 | B=1 L=1 H=1 G=1 E=16 page=1 keys=1"
        "| B=2 L=16 H=2 G=2 E=64 page=16 keys=256 eps=0"
        "| B=1 L=1 H=2 G=1 E=128 page=64 keys=900 norm=0"
        "| B=2 L=19 H=4 G=2 E=32 page=5 keys=301",
        long=("B=1 L=64 H=2 G=1 E=64 page=16 keys=4096", {"query": 0, "table": 0}),
        huge=("B=1 L=67 H=8 G=8 E=128 page=8 keys=99", {"query": 0, "table": 0}, 67 * 8 * 128),
        shipped=("B=2 L=16 H=4 G=2 E=128 page=16 keys=512",),
        hides_keys=True,
    ),
]
OPS.extend(ATTENTION_OPS)
WIDE.add("lses")
NAN_AT["pages"] = 0
FEW_ROWS["_decode_attention_kernel"] = lambda named: True

# ---- The model with any config -------------------------------------------------------------------
#
# This adds the core's checks of the model for each option, through `make_mix` and `micro_batches`.
# On text, those must be the core's own.


def in_float64(batch):
    return mdlm.Batch(*(x.astype(float) if is_float(x) else x for x in batch))


def one_batch(config, rows, band, bell=4, **options):
    (batch,) = mdlm.micro_batches(config, rows, band, seed=0, step=0, bell=bell, **options)
    return in_float64(batch)


def model_case(config, band, batch_size=3, ring=None):
    """`text_case` for any config."""
    batch = one_batch(config, some_rows(config, batch_size), band, ring=ring)
    return some_weights(config, band), batch


def model_grads(config, weights, batch, ring=None, narrow=mdlm.for_products):
    """`loss_and_grads` for any config."""
    make_mix = functools.partial(mdlm.make_mix, ring=ring)
    return loss_and_grads(config, weights, batch, make_mix, narrow)


def some_pairs():
    """Rows, and their prompts of 0, 1 and 3 tokens."""
    return np.arange(18).reshape(3, 6) % 5, np.arange(6) < np.array([[0], [1], [3]])


def without_rounding():
    """FP8's steps have no useful slope. Its backward is the gradient of the op with no rounding."""
    return mock.patch.object(K, "_round_numpy", lambda x, kind: x)


def check_model(band, config=SMALLEST, pairs=False, narrow=mdlm.for_products):
    weights, batch = model_case(config, band)
    if pairs:
        rows, given = some_pairs()
        batch = one_batch(config, rows, band, given=given)
    with without_rounding():
        yield from check_slopes(config, weights, batch, mdlm.make_mix, narrow)


def check_model_kernels(options):
    config = with_ragged_tiles(**options)
    weights, batch = model_case(config, 0)
    if config.experts:  # so far apart that no rounding changes a choice
        weights["router_bias"] += 2 * np.arange(config.experts)
    yield from check_on_kernels(config, weights, batch, mdlm.make_mix)


def check_text_is_the_cores(config):
    """Bit for bit: the batch, the gradients and the validation's scores."""
    rows = some_rows(config, 7)
    for band in range(config.diff_blocks_num):
        (batch,) = mdlm.micro_batches(config, rows, band, seed=0, step=5, bell=4)
        cores = mdlm.hide(config, rows, some_noise(config, band, 7, number=5))
        assert all(map(np.array_equal, batch, cores)), "the batches differ"
        weights = some_weights(config, band)
        _, got = model_grads(config, weights, batch)
        _, want = loss_and_grads(config, weights, batch)
        yield summary(f"band {band}", [within(0, name, got[name], want[name]) for name in want])

    weights = mdlm.init_weights(config, 0, randomise=True)
    got = mdlm.score_rows(weights, config, rows.__getitem__, 7, seed=3)
    want = mdlm.score_text(weights, config, rows, np.arange(7), 7, seed=3)
    yield within(0, "score_rows is score_text", got, want)


def check_micro_batches_add_up(config, pairs=False):
    """`check_any_split`, over ranks and over micro-batches."""
    band = config.diff_blocks_num // 2
    weights = some_weights(config, band)
    rows = np.random.default_rng(0).integers(7, size=(7, 6))
    given = np.arange(6) < np.arange(7)[:, None] % 4

    def parts(start, stop, size):
        where = dict(first=start, batch_size=7, micro_batch_size=size)
        prompts = given[start:stop] if pairs else None
        batches = mdlm.micro_batches(
            config, rows[start:stop], band, 0, 0, bell=4, given=prompts, **where
        )
        return [model_grads(config, weights, in_float64(batch)) for batch in batches]

    (whole,) = parts(0, 7, size=7)
    yield add_up("7 rows as 1 + 3 + 3", parts(0, 1, size=1) + parts(1, 7, size=3), whole)


LLAMA = {"rope_theta": 30.0, "norm_eps": 0.1, "qk_norm": False, "scale_embedding": False}
BLOCKS = {"block_size": 10, "diff_blocks_num": 1}
MODELS = {  # each option of `Config` must be on in one of these
    "Llama's settings": sized(**LLAMA),
    "experts and conv": sized(experts=3, conv_width=3),
    "one expert a token": sized(experts=2, experts_per_token=1, layers_per_block=1),
    "short rows": sized(seq_len=3, diff_blocks_num=1, conv_width=4),
    "window": sized(window=1, global_tokens=1),
    "blocks": sized(diff_blocks_num=1, block_size=2),
    "window and blocks": sized(diff_blocks_num=1, block_size=3, window=1),
}


def check_every_option(models):
    options = {name for name in vars(SMALLEST) if hasattr(mdlm.Config, name)}  # have a default
    missing = options - {name for config in models for name in mdlm.options(config)}
    assert not missing, f"no model case for {sorted(missing)}"
    yield "options of Config", len(options), 0.0


ON_KERNELS = {
    "window": {"window": 9, "global_tokens": 2},
    "blocks": {"block_size": 7, "diff_blocks_num": 1},
    "experts": {"experts": 3, "conv_width": 4},
    "Llama's settings": LLAMA,
}
GRADIENTS.extend((f"model, {name}", check_model, 0, config) for name, config in MODELS.items())
GRADIENTS.append(("nothing unchecked", check_every_option, MODELS.values()))
GRADIENTS.append(("planted: an option left out", caught, check_every_option, [MODELS["window"]]))
MATHS.append(("text, as in the core", check_text_is_the_cores, SMALLEST))
MATHS.append(("text, as in the core, Llama's", check_text_is_the_cores, sized(**LLAMA)))
MATHS.append(("any split, micro-batches", check_micro_batches_add_up, SMALLEST))
CONTRACT.extend((f"model on kernels, {n}", check_model_kernels, x) for n, x in ON_KERNELS.items())

# ---- Pairs, blocks and the tilt ------------------------------------------------------------------
#
# This adds to `MATHS`. Each changes a step's noise, and the reported loss must still be the bound.


def check_every_k_in_blocks(config, pairs=False):
    """`check_every_k` at each block's position, and for pairs in each row too, since their rows
    differ. A row with n free places has n (block, k)s, and over all bands each must get 1 / n."""
    L = config.seq_len
    size = config.block_size or L
    blocks = L // size
    bands = config.diff_blocks_num
    for bell, B in itertools.product([1, 0.5, 4], [1, 2, 3, 5]):
        prompts = np.resize([1, 0, 4, 2] if pairs else 0, B)
        given = np.arange(L) < prompts[:, None]
        options = {"bell": bell, "given": given if pairs else None}
        shifts = range(B * blocks if pairs else blocks)  # as many as a shuffle has places
        draws = all_draws(bell, B * blocks, size)
        loss, gradient = np.zeros((2, B, blocks, size + 1))  # each k's share
        for (number, chance), shift, band in itertools.product(draws, shifts, range(bands)):
            with dealing(number, shift):
                batch = one_batch(config, np.zeros((B, L), int), band, **options)
            masked = (batch.tokens[:, :L] == config.mask_id).reshape(B, blocks, size)
            row, block, _ = np.nonzero(masked)
            at = row, block, masked.sum(2)[row, block]
            weight = chance / len(shifts) / bands
            np.add.at(loss, at, weight * batch.loss_shares[: len(row)])
            np.add.at(gradient, at, weight * batch.shares[: len(row)])
            by_row = masked.sum((1, 2))
            assert pairs or set(by_row[:-1:2] + by_row[1::2]) <= {L + blocks}, "a couple's masks"

        n = (~given).reshape(B, blocks, size).sum(2, keepdims=True)
        k = np.arange(size + 1)
        even = ((1 <= k) & (k <= n)) / n.sum(1, keepdims=True) / B
        if not pairs:  # rows of text are alike, so only their sum counts
            loss, gradient, even = loss.sum(0), gradient.sum(0), even.sum(0)
        yield within(1e-6, f"each k's share of the loss, bell {bell}, {B} rows", loss, even)
        keeps_the_bell = bell != 1 and min(B * blocks, size) > 2  # two halves hide any bell
        uneven = abs(gradient - even).max() / even.max()
        assert uneven > 0.05 if keeps_the_bell else uneven < 1e-6, "the gradient's shares"


def exact_bound(weights, config, row, given):
    """-log p(the rest | given) in every order of revealing, block by block, and their mean."""
    L = len(row)
    size = config.block_size or len(row)
    total = 0
    mix = mdlm._mix(config, mdlm._positions(config, weights, L))  # blocks have no clean copy here
    for start in range(0, L, size):
        orders = list(itertools.permutations(start + np.flatnonzero(~given[start : start + size])))
        for order in orders:
            for done, place in enumerate(order):
                tokens = row.copy()
                k = len(order) - done
                tokens[list(order[done:])] = config.mask_id
                w = mdlm.select_band(weights, (L - k) * config.diff_blocks_num // L)
                t = np.array([1.0 if config.block_size else k / L])
                x = mdlm.forward(w, config, tokens[None], t, mix)[:, place]
                total += K.head_numpy(x, w["embedding"][:-1], row[[place]])[0] / len(orders)
    return total


def check_bound_given(config):
    """Deal training and `log_likelihood` every draw that they could make. Float32 shares and noise
    levels set the bound."""
    weights = {name: w.astype(float) for name, w in mdlm.init_weights(config, 0, True).items()}
    weights["embedding"] *= 20
    row = np.array([3, 1, 4, 1, 5, 2])
    given = np.array([1, 0, 1, 0, 0, 1], bool)
    L = 6
    want = exact_bound(weights, config, row, given)
    mix = mdlm.make_mix(config, weights)
    trained = []
    scored = []
    numbers = (np.arange(6) + 0.5) / 6  # as even over 1, 2 or 3 choices as all numbers are
    shifts = range(L // (config.block_size or L))
    for places, number, shift in itertools.product(
        itertools.permutations([1, 3, 4]), numbers, shifts
    ):
        with dealing(number, shift), with_keys(np.argsort([0, 2, 5, *places])):
            scored.append(mdlm.log_likelihood(weights, config, [row], [given], samples=2)[0])
            for band in range(config.diff_blocks_num):
                (batch,) = mdlm.micro_batches(config, row[None], band, 0, 0, given=given[None])
                assert (batch.tokens[0, :L] == row)[given].all(), "a given token is masked"
                assert not np.isin(batch.places, np.flatnonzero(given)).any(), "or scored"
                w = mdlm.select_band(weights, band)
                trained.append(3 * mdlm.loss_terms(w, config, batch, mix).sum())
    yield within(1e-6, "n times the training loss", np.mean(trained), want)
    yield within(1e-6, "minus log_likelihood", -np.mean(scored), want)


def check_tilt(config):
    """It weights each mask's gradient by its block's masked share, and leaves the loss alone."""
    weights = some_weights(config, 0)
    rows, given = some_pairs()
    (plain,) = mdlm.micro_batches(config, rows, 0, 0, 1, given=given)
    (tilted,) = mdlm.micro_batches(config, rows, 0, 0, 1, given=given, tilt=0.5)
    size = config.block_size or 6
    masked = (plain.tokens[:, :6] == config.mask_id).reshape(3, -1, size)
    s = masked.sum(2, keepdims=True) / (~given).reshape(masked.shape).sum(2, keepdims=True).clip(1)
    shares = plain.shares.copy()
    shares[: masked.sum()] *= np.sqrt(2 * s * masked)[masked]
    loss, grads = model_grads(config, weights, tilted)
    want = model_grads(config, weights, plain._replace(shares=shares))[1]
    yield within(1e-12, "the loss", loss, model_grads(config, weights, plain)[0])
    yield summary("the gradients", [within(1e-6, name, grads[name], want[name]) for name in want])


ONE_BAND = sized(diff_blocks_num=1)
TWO_BLOCKS = sized(diff_blocks_num=1, block_size=3)
NOISE_CHECKS = [
    ("mask counts, two blocks", check_every_k_in_blocks, TWO_BLOCKS),
    ("mask counts, three blocks", check_every_k_in_blocks, MODELS["blocks"]),
    ("mask counts, pairs", check_every_k_in_blocks, ONE_BAND, True),
    ("mask counts, pairs in two bands", check_every_k_in_blocks, sized(diff_blocks_num=2), True),
    ("mask counts, pairs in blocks", check_every_k_in_blocks, TWO_BLOCKS, True),
    ("bound given, one band", check_bound_given, ONE_BAND),
    ("bound given, three bands", check_bound_given, SMALLEST),
    ("bound given, blocks", check_bound_given, TWO_BLOCKS),
    ("tilt", check_tilt, ONE_BAND),
    ("tilt, blocks", check_tilt, TWO_BLOCKS),
    ("any split, pairs", check_micro_batches_add_up, SMALLEST, True),
    ("any split, blocks", check_micro_batches_add_up, TWO_BLOCKS),
]
MATHS.extend(NOISE_CHECKS)
GRADIENTS.append(("model, pairs", check_model, 1, SMALLEST, True))
GRADIENTS.append(("model, pairs in blocks", check_model, 0, MODELS["blocks"], True))

# ---- The ring ------------------------------------------------------------------------------------
#
# This adds to `GRADIENTS`: its backward is held to the whole row's, which is checked above.


def check_ring(config, size):
    """Threads stand in for ranks. Their losses and gradients must add up to the whole row's."""
    mail = [queue.Queue() for _ in range(size)]

    def rank(r):
        def shift(x):
            mail[(r + 1) % size].put(x)
            return mail[r].get(timeout=20)

        ring = mdlm.Ring(r, size, shift)
        return model_grads(config, *model_case(config, 0, ring=ring), ring)

    with ThreadPoolExecutor(size) as pool:
        others = pool.map(rank, range(1, size))
        parts = [rank(0), *others]
    whole = model_grads(config, *model_case(config, 0))
    yield add_up(f"{size} ranks, window {config.window}", parts, whole)


GRADIENTS.append(("model, ring", check_ring, SMALLEST, 2))
GRADIENTS.append(("model, ring", check_ring, MODELS["window"], 3))
WATCHED.append(lambda: list(check_ring(SMALLEST, 2)))

# ---- The convolution and experts -----------------------------------------------------------------
#
# This adds four rows to `OPS`, and checks the experts' load and who trains their weights.


def conv_inputs(draw, B, L, D, W, plain=0):
    inputs = {"x": draw.normal(B, L, D), "taps": draw.normal(W, D)}
    return inputs | {"bias": None if plain else draw.normal(D), "with_silu": not plain}


def conv_backward(dy, x, taps, bias, with_silu):
    dx, dtaps, dbias = K.causal_conv_backward(dy, x, taps, bias, with_silu)
    return (dx, dtaps) if bias is None else (dx, dtaps, dbias)


def grouped_inputs(draw, N, X, D, F, left=0):
    """The first group is empty, if there are several. `left` rows belong to no group."""
    cuts = np.sort(draw.ids(N - left + 1, size=X))
    ends = np.array([0, *cuts[1:-1], N - left] if X > 1 else [N - left])
    return {"x": draw.normal(N, D), "w": draw.normal(X, D, F), "ends": ends.astype(np.int32)}


def route_inputs(draw, N, X, K):
    return {"router_logits": draw.normal(N, X), "router_bias": draw.normal(X) / 9, "k": K}


def route_backward(dscores, logits, bias, k):
    scores, chosen = K.route(logits, bias, k)
    return (K.route_backward(dscores, scores, chosen, len(bias)),)


def experts_inputs(draw, N, X, K, D, F, used=0, padding=0, out_in=0, wide=0, decode=0):
    """Only the last `used` experts get tokens."""
    chosen = X - 1 - draw.ids(used or X, size=(N, K)).astype(np.int32)
    chosen[1 : 1 + padding] = -1
    inputs = {"x": draw.normal(N, D), "scores": draw.normal(N, K), "chosen": chosen}
    up = draw.normal(X, D, F) / D**0.5
    down = draw.normal(X, F, D) / F**0.5
    up, down = (w.mT.copy() if out_in else w for w in (up, down))
    return inputs | {"w_up": up, "w_down": down, "how": (out_in, bool(wide), bool(decode))}


def experts_both_ways(dy, x, scores, chosen, w_up, w_down, how):
    out_in, wide, decode = how
    weights = [w.mT if out_in else w for w in (w_up, w_down)]
    y, _, saved = K.experts(x, scores, chosen, *weights, wide, decode)
    if dy is None:
        return (y,)
    dx, dscores, *dweights = K.experts_backward(dy, scores, *weights, saved)
    return dx, dscores, *(dw.mT if out_in else dw for dw in dweights)


EXPERT_OPS = [
    Op(
        "causal_conv",
        conv_inputs,
        lambda *inputs: (K.causal_conv(*inputs),),
        conv_backward,
        kernels="causal_conv causal_conv_backward sum_parts",
        cases="B=2 L=6 D=3 W=4 | B=1 L=1 D=1 W=2 | B=3 L=2 D=8 W=4 | B=2 L=128 D=128 W=4 plain=1"
        "| B=1 L=9 D=600 W=1 plain=1 | B=2 L=133 D=130 W=3",
        long=("B=1 L=64 D=128 W=4", {"x": 0}),
        huge=("B=1 L=67 D=1024 W=4", {"x": 0}, 67 * 1024),
        shipped=("B=2 L=64 D=512 W=4",),
    ),
    Op(
        "grouped_matmul",
        grouped_inputs,
        lambda *inputs: (K.grouped_matmul(*inputs),),
        lambda *args: K.grouped_matmul_backward(*args),
        kernels="grouped_matmul grouped_dw sum_parts",
        cases="N=7 X=4 D=3 F=2 left=1 | N=1 X=1 D=8 F=8 | N=256 X=2 D=64 F=128"
        "| N=40 X=9 D=16 F=8 | N=301 X=4 D=72 F=136 left=9",
        long=("N=64 X=1 D=64 F=72", {"x": 0}),
        huge=("N=67 X=1 D=64 F=32768", {"x": 0}, 67 * 32768),
        views="dout0 x w",
        tiled=True,
    ),
    Op(
        "route",
        route_inputs,
        lambda *inputs: K.route(*inputs),
        route_backward,
        kernels="",
        cases="N=4 X=5 K=2 | N=9 X=2 K=2 | N=128 X=8 K=1 | N=9 X=300 K=8 | N=131 X=5 K=3",
        long=("N=64 X=8 K=2", {"router_logits": 0}),
        huge=("N=67 X=1024 K=2", {"router_logits": 0}, 67 * 1024),
        shipped=("N=64 X=8 K=2",),
    ),
    Op(
        "experts",
        experts_inputs,
        lambda *inputs: experts_both_ways(None, *inputs),
        experts_both_ways,
        kernels="embed grouped_matmul grouped_dw sum_parts combine combine_backward",
        cases="N=5 X=3 K=2 D=3 F=4 padding=1 | N=1 X=1 K=1 D=8 F=8 decode=1"
        "| N=128 X=4 K=1 D=64 F=128 used=1 | N=17 X=5 K=2 D=72 F=40 decode=1 out_in=1 wide=1"
        "| N=70 X=3 K=3 D=16 F=136 out_in=1 | N=131 X=5 K=2 D=72 F=136 used=4 padding=9",
        long=("N=64 X=4 K=2 D=64 F=72", {"x": 0, "scores": 0, "chosen": 0}),
        huge=("N=67 X=3 K=2 D=2048 F=64", {"x": 0, "scores": 0, "chosen": 0}, 2 * 67 * 2048),
        shipped=("N=128 X=8 K=2 D=512 F=1056", "N=16 X=8 K=2 D=512 F=1056 decode=1 wide=1"),
        tiled=True,
    ),
]
OPS.extend(EXPERT_OPS)
CONSTANTS.add("router_bias")  # see `check_load`
WIDE.update(["taps", "router_logits"])
ROW_COUNTS.add("ends")
FEW_ROWS["_grouped_matmul_kernel"] = lambda named: named["ROWS"] == 16


def check_load(config):
    """Every token counts once for each of its experts, and in the last layer only the masks do."""
    weights, batch = model_case(config, 0)
    grads = model_grads(config, weights, batch)[1]
    before = weights["router_bias"].copy()
    load = grads["router_bias"].copy()
    tokens = [batch.tokens.size, (batch.places >= 0).sum()]
    assert load.sum(1).tolist() == [config.experts_per_token * n for n in tokens], load
    mean = load.mean(1, keepdims=True)
    yield within(1e-15, "load over the mean", mdlm.balance_experts(weights, grads), load / mean)
    yield within(1e-9, "bias", weights["router_bias"] - before, 1e-3 * np.sign(mean - load))
    assert not grads["router_bias"].any()


def check_who_takes_experts(config):
    muon, matrices, vectors = mdlm.optimizer_groups(config, some_weights(config, 0))
    assert (muon["up"].shape, muon["down"].shape) == ((2, 3, 6, 8), (2, 3, 8, 6))
    assert "router" in matrices and "taps" in vectors and "router_bias" not in vectors
    yield "each expert is a matrix for Muon", len(muon | matrices | vectors), 0.0


def check_rows_alone():
    """Given its routing, a row's bits depend on nothing else. The interpreter's products are
    NumPy's, which promise no such thing."""
    need("a GPU", has_gpu())
    device = Device()
    inputs = op_named("experts").make("N=4096 X=8 K=2 D=512 F=1064")
    x, scores, chosen, *weights = (device.put(name, x) for name, x in [*inputs.items()][:5])
    layouts = weights, [w.mT.copy().mT for w in weights]
    for wide in (False, True):
        whole = K.experts(x, scores, chosen, *weights, wide)[0].get()
        parts = [slice(0, 4096), slice(2040, 2057), *(slice(n, n + 1) for n in (0, 2050, 4095))]
        for part, layout, decode in itertools.product(parts, layouts, (False, True)):
            y = K.experts(x[part], scores[part], chosen[part], *layout, wide, decode)[0]
            assert y.get().tobytes() == whole[part].tobytes(), f"{part}, decode={decode}"
        yield f"1, 17 and 4,096 rows, 2 forms, 2 layouts, {whole.dtype}", whole.size, 0.0


WITH_EXPERTS = sized(experts=3, conv_width=2)
EXPERT_GRADIENTS = [
    ("experts, one empty", check_op, op_named("experts"), "N=5 X=3 K=2 D=3 F=4 used=2"),
    ("experts, all on one", check_op, op_named("experts"), "N=5 X=3 K=1 D=3 F=4 used=1"),
    ("causal_conv, short rows", check_op, op_named("causal_conv"), "B=2 L=2 D=3 W=4"),
    ("model, load", check_load, sized(experts=3)),
]
GRADIENTS.extend(EXPERT_GRADIENTS)
WATCHED.append(lambda: list(check_load(WITH_EXPERTS)))
MATHS.append(("any split, with experts", check_micro_batches_add_up, WITH_EXPERTS))
MATHS.append(("optimizer of each weight, experts", check_who_takes_experts, WITH_EXPERTS))
MATHS.append(("width rule, experts", lambda: check_width_rule(experts=3, conv_width=2)))
CONTRACT.append(("experts, a row alone", check_rows_alone))

# ---- FP8 -----------------------------------------------------------------------------------------
#
# This adds three rows to `OPS`, holds the model in FP8 to the one in float64, and teaches the
# interpreter and the fifth gate about 8-bit numbers.


def fp8_inputs(draw, N, D, F, late=0, size=0, lone=None):
    """The last row is 2^late times the rest, which no guess foresees. Row `lone` has one negative
    number that is far larger than any other. All are times 2^size."""
    x = draw.normal(N, D)
    x[-1] *= 2.0**late
    if lone is not None:
        x[lone, 0] = -3 * 2.0**9
    return {"x": x * 2.0**size, "w": draw.normal(D, F)}


def fp8_backward(dy, x, w):
    narrow = K.to_fp8(w)
    return K.matmul_fp8_backward(dy, K.matmul_fp8(x, narrow)[1], narrow)


def swiglu_fp8_inputs(draw, N, D, F, shut=0, late=0):
    """Next to a midpoint, an error in a sum's last bit becomes a whole step of FP8. With numbers as
    coarse as these the sums are exact, so the kernels and the twin round the same act."""
    x = draw.ids(-2, 3, (N, D)).astype(float)
    x[-1] *= 2.0**late
    unit = 2.0 ** -round(math.log2(4 * D) / 2)
    w_gate_up = draw.ids(-2, 3, (D, 2 * F)) * unit
    w_gate_up[:, :shut] = 0
    return {"x": x, "w_gate_up": w_gate_up, "w_down": draw.ids(-2, 3, (F, D)) * unit}


def swiglu_fp8_both_ways(dy, x, *weights):
    weights = [K.to_fp8(w) for w in weights]
    y, saved = K.swiglu_fp8(x, *weights)
    return (y,) if dy is None else K.swiglu_fp8_backward(dy, *weights, saved)


def head_fp8_inputs(draw, N, V, D, chunk, spread=1):
    """As coarse, for the same reason."""
    inputs = head_inputs(draw, N, V, D, chunk)
    table = draw.ids(-2, 3, (V, D)) * spread * 2.0 ** -round(math.log2(4 * D) / 2)
    return inputs | {"x": draw.ids(-2, 3, (N, D)).astype(float), "table": table}


def head_fp8(dloss, x, table, *rest):
    if dloss is None:
        dloss = np.ones_like(x, np.promote_types(x.dtype, "f"), shape=len(x))
    return K.head_fp8_backward(dloss, x, K.to_fp8(table), *rest)


FP8_OPS = [
    Op(
        "matmul_fp8",
        fp8_inputs,
        lambda x, w: K.matmul_fp8(x, K.to_fp8(w))[:1],
        fp8_backward,
        kernels="to_fp8",
        cases="N=5 D=3 F=7 | N=1 D=16 F=16 | N=256 D=128 F=128 | N=2200 D=16 F=32 late=9"
        "| N=300 D=16 F=16 lone=-1 | N=9 D=16 F=16 size=-70 | N=9 D=16 F=16 size=70"
        "| N=131 D=80 F=144",
        long=("N=64 D=64 F=80", {"x": 0}),
        huge=("N=67 D=64 F=32768", {"x": 0}, 67 * 32768),
    ),
    Op(
        "swiglu_fp8",
        swiglu_fp8_inputs,
        lambda *inputs: swiglu_fp8_both_ways(None, *inputs),
        swiglu_fp8_both_ways,
        kernels="to_fp8 act_fp8_backward",
        cases="N=5 D=3 F=7 | N=1 D=16 F=16 | N=128 D=128 F=128 shut=9 | N=9 D=1024 F=144"
        "| N=300 D=16 F=32 late=14 | N=131 D=80 F=144",
        long=("N=64 D=64 F=128", {"x": 0}),
        huge=("N=67 D=64 F=32768", {"x": 0}, 67 * 32768),
        coarse=True,
        shipped=("N=64 D=512 F=1408", "N=64 D=1024 F=1408"),
    ),
    Op(
        "head_fp8",
        head_fp8_inputs,
        lambda *inputs: head_fp8(None, *inputs)[:1],
        lambda *args: head_fp8(*args)[1:],
        kernels="to_fp8 head_lse_fp8 head_error_fp8",
        cases="N=7 V=5 D=3 chunk=3 | N=1 V=2 D=16 chunk=1 | N=128 V=256 D=128 chunk=128"
        "| N=40 V=300 D=64 chunk=40 spread=32 | N=3 V=4500 D=16 chunk=3"
        "| N=9 V=300 D=1024 chunk=9 | N=131 V=257 D=80 chunk=100",
        long=("N=64 V=1000 D=64 chunk=16384", {"x": 0, "targets": 0}),
        huge=("N=67 V=50257 D=64 chunk=65536", {"x": 0, "targets": 0}, 67 * 50257),
        shipped=("N=16 V=4095 D=512 chunk=16", "N=16 V=4095 D=1024 chunk=16"),
        tiled=True,
    ),
]
OPS.extend(op._replace(smooth=without_rounding, oldest_chip=89) for op in FP8_OPS)


def check_fp8_keeps_its_precision():
    """Wherever the peak lies, and whatever its size and sign, nothing overflows, and a number that
    is no more than 256 times smaller is rounded as the format promises."""
    peaks = ["late=0", "late=3", "late=9", "late=30", "lone=0", "lone=-1"]
    for peak, size, is_gradient in itertools.product(peaks, [-90, 0, 90], [False, True]):
        x = op_named("matmul_fp8").make(f"N=300 D=16 F=1 {peak} size={size}")["x"]
        narrow = K.to_fp8(x.astype(np.float32), is_gradient)
        sizes = np.maximum(np.abs(x), np.abs(x).max() / 256)
        compare("x", narrow.by_rows * narrow.scale, x, sizes, 1 / 8 if is_gradient else 1 / 16)
    yield "36 arrays", x.size, 0.0


def with_norms_times(factor, weights):
    """Each branch's input is that much larger."""
    changed = {name: weights[name] * factor for name in ("mix_gain", "mlp_gain")}
    for name in "ada", "ada_bias":
        changed[name] = weights[name].copy()
        changed[name][:, [0, 3]] *= factor  # the shifts
    return weights | changed


def hard_cases(config):
    """Names, and weights and batches that stretch FP8's range."""
    weights = some_weights(config, 0)
    # FP8's error depends on the masks, so these are not left to the trainer's draw.
    keys = [np.random.default_rng(row).permutation(config.seq_len).argsort() for row in range(3)]
    masked = mdlm._lowest(np.array(keys), [72, 95, 84])
    batch = one_batch(config, some_rows(config, 3), 0, masked=masked)
    yield "usual", weights, batch
    yield "zero gates", some_weights(config, 0, randomise=False), batch
    yield "tiny activations", with_norms_times(1e-6, weights), batch
    huge = with_norms_times(1e6, weights)
    yield "huge activations", huge | {name: huge[name] / 1e6 for name in ("out", "gate_up")}, batch
    yield "huge branches", huge, batch
    rows = np.random.default_rng(0).integers(config.mask_id, size=(3, config.seq_len))
    yield "all masks", weights, one_batch(config, rows, 0, masked=np.ones(rows.shape, bool))


def check_fp8_is_near(on_kernels=False, kind=None):
    """A cast moves a number by 3% or 5% on average, and a gradient has passed a dozen, whose
    errors add as squares do: a fifth of its norm at most. Huge branches need only stay finite. They
    make a kink of the SiLU, and the error then swings from 0.3 to 0.6 with any range."""
    device = Device() if on_kernels else None
    config = sized(vocab_size=258, seq_len=100, dim=80, head_dim=32, mlp_dim=144, **kind or {})
    is_slow = on_kernels and not has_gpu()  # the interpreter takes the first case only
    for case, weights, batch in itertools.islice(hard_cases(config), 1 if is_slow else None):
        loss, want = model_grads(config, weights, batch)
        if device:
            got_loss, got = device.loss_and_grads(
                config, weights, batch, mdlm.make_mix, mdlm.for_fp8
            )
        else:
            got_loss, got = model_grads(config, weights, batch, narrow=mdlm.for_fp8)
        rows = [within(1e-2, "loss", got_loss, loss)]
        for name, grad in want.items():
            is_idle = case == "all masks" and name == "qk_gain"  # all values are alike, so it is 0
            size = np.linalg.norm(want["mix_gain"] if is_idle else grad)
            error = np.linalg.norm(got[name] - grad) / max(size, 1e-300)
            assert error < (np.inf if case == "huge branches" else 0.2), f"{case}: {name}, {error}"
            rows.append((name, grad.size, error))
        yield summary(case, rows)


def decoded(x):
    """The numbers that a kernel's `Fp8` stands for."""
    return x.by_rows.view(x.kind.name).astype(np.float32) * x.scale


def fp8_product_on_cpu(narrow, x, w, wide, add_to):
    y = product_on_cpu(decoded(x), decoded(w.T).T, wide, add_to)
    return y if wide else y.astype(narrow)


def mend_fp8_casts(interpreter):
    def convert(x, source, target, rounding):
        """Its own cast to FP8 neither carries nor saturates, and its way back loses NaN."""
        kinds = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
        if source.name in kinds:
            return x.view(kinds[source.name]).astype(interpreter._get_np_dtype(target))
        largest = float(ml_dtypes.finfo(kinds[target.name]).max)
        return x.clip(-largest, largest).astype(kinds[target.name])

    interpreter._convert_float = convert


def has_a_shared_cast(ptx):
    """CUDA 12's assembler folds the packing of two pairs of FP8 codes into their cast. Any other
    reader of such a pair then gets garbage, which only a GPU would show."""
    uses = Counter(re.findall(r"%rs\d+", ptx))
    pairs = set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\S*\s+(%rs\d+)", ptx))
    lists = re.findall(r"\{(%rs\d+(?:, %rs\d+)+)\}", ptx)
    packed = [names.split(", ") for names in lists]
    return any(uses[pair] > 2 for pair in pairs.intersection(itertools.chain(*packed)))


def no_shared_cast(chip, name, ptx):
    assert not has_a_shared_cast(ptx), f"{name} would give wrong FP8 codes"


def check_shared_cast_is_seen():
    need("Triton", find_spec("triton"))  # as does the gate that this is a control for
    once = """cvt.rn.satfinite.e4m3x2.f32 %rs1, %r52, %r51;
              cvt.rn.satfinite.e4m3x2.f32 %rs2, %r54, %r53;
              mov.b32 %r9, {%rs1, %rs2};"""
    assert not has_a_shared_cast(once)
    assert has_a_shared_cast(once + "st.shared.b8 [%r149], %rs1;")
    yield "caught: a second reader", 0, 0.0


STAND_INS["_cublas_fp8_matmul"] = fp8_product_on_cpu
MENDS.append(mend_fp8_casts)
PTX_RULES.append(no_shared_cast)
GRADIENTS.append(("model, fp8", check_model, 0, SMALLEST, False, mdlm.for_fp8))
WATCHED.append(lambda: model_grads(SMALLEST, *model_case(SMALLEST, 0), narrow=mdlm.for_fp8))
MATHS.append(("to_fp8", check_fp8_keeps_its_precision))
MATHS.append(("fp8 beside float64", check_fp8_is_near))
MATHS.append(("fp8 beside float64, blocks", check_fp8_is_near, False, BLOCKS))
MATHS.append(("fp8 beside float64, conv", check_fp8_is_near, False, {"conv_width": 2}))
CONTRACT.append(("model on kernels, fp8", check_fp8_is_near, True))
LIMITS.append(("planted: a shared cast", check_shared_cast_is_seen))

# ---- FP4 -----------------------------------------------------------------------------------------
#
# This adds two rows to `OPS`, and holds the format to its standard.


def fp4_inputs(draw, N, D, ties=0):
    """Blocks of very different sizes, the last of them all zeros."""
    x = draw.ids(-31, 32, (N, D // 32, 32)) / 4 if ties else draw.normal(N, D // 32, 32)
    x *= 2.0 ** draw.ids(-60, 60, (N, D // 32, 1))
    x[1:][-1:, -1] = 0
    return {"x": x.reshape(N, D)}


FP4_OPS = [
    Op(
        "to_fp4",
        fp4_inputs,
        lambda x: K.to_fp4(x),
        None,
        kernels="to_fp4",
        cases="N=2 D=32 | N=1 D=32 | N=16 D=256 ties=1 | N=131 D=96",
        long=("N=64 D=64", {"x": 0}),
        huge=("N=67 D=2048", {"x": 0}, 67 * 2048),
        shipped=("N=64 D=512",),
    ),
    Op(
        "matmul_fp4",
        lambda draw, N, D, F: {"x": draw.normal(N, D), "w": draw.normal(F, D)},
        lambda x, w: (K.matmul_fp4(*K.to_fp4(x), *K.to_fp4(w)),),
        None,
        kernels="to_fp4 matmul_fp4",
        cases="N=2 D=32 F=3 | N=1 D=32 F=1 | N=128 D=256 F=128 | N=131 D=160 F=129",
        long=("N=64 D=4096 F=72", {"x": 0}),
        huge=("N=67 D=64 F=32768", {"x": 0}, 67 * 32768),
        shipped=("N=128 D=512 F=128",),
    ),
]
OPS.extend(FP4_OPS)


def check_fp4_is_the_standards():
    """Each number goes to the nearest of the eight sizes, and a tie to the even code."""
    x = op_named("to_fp4").make("N=64 D=256 ties=1")["x"]
    codes, scales = K.to_fp4(x)
    scale = scales.view(ml_dtypes.float8_e8m0fnu).astype(float).repeat(32, axis=1)
    largest = np.abs(x / scale).reshape(-1, 32).max(1)
    assert ((4 <= largest) & (largest < 8) | (largest == 0)).all()
    halves = np.stack([codes & 15, codes >> 4], axis=2).reshape(x.shape)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    even_first = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = even_first[np.abs(np.abs(x / scale)[..., None] - sizes[even_first]).argmin(2)]
    want = np.sign(x) * sizes[nearest]
    yield within(0, "the codes", halves, 8 * (x < 0) + nearest)
    yield within(0, "and back", K._from_fp4_numpy(codes, scales) / scale, want)


def mend_fp4_products(interpreter):
    def dot_of_fp4(x, x_scales, x_format, w, w_scales, w_format, total):
        """3.6 cannot interpret `dot_scaled`. So here only the rest of that kernel is checked."""
        x = K._from_fp4_numpy(x.handle.data, x_scales.handle.data)
        w = K._from_fp4_numpy(w.handle.data.T, w_scales.handle.data)
        y = (total.handle.data + x @ w.T).astype(np.float32)
        return K.tl.tensor(interpreter.TensorHandle(y, K.tl.float32), total.type)

    K.tl.dot_scaled = dot_of_fp4


def uses_the_chips_fp4(chip, name, ptx):
    if "matmul_fp4" in name and chip >= 100:
        assert "block_scale" in ptx, f"{name} does not use the chip's FP4"


MENDS.append(mend_fp4_products)
PTX_RULES.append(uses_the_chips_fp4)
MATHS.append(("to_fp4", check_fp4_is_the_standards))

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
