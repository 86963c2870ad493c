"""Muon and AdamW, gradient clipping, and the learning-rate schedule, on NumPy or CuPy arrays.

Weights, gradients and state are dictionaries of arrays, and every step works in place.

    import numpy as np, optim
    weights = {"w": np.ones((4, 8))}
    state = optim.muon_state(weights)
    for step in range(500):
        grads = {"w": weights["w"] - np.eye(4, 8)}
        optim.muon_step(weights, grads, state, 0.02 * optim.schedule(step, 500, warmup=5))
    print(weights["w"].round(1))

The sections are the schedule and clipping, AdamW, and Muon: plainly, and then with two speed-ups.

A rate may be a number or an array with no axes. As an array it can change between two replays of
a CUDA graph, and nothing here waits for the GPU.
"""

import functools
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = Any  # a NumPy or a CuPy array
_Arrays: TypeAlias = dict[str, _Array]
_Number: TypeAlias = float | _Array  # an array with one element, if it is on the GPU
_Matmul: TypeAlias = Callable[[_Array, _Array], _Array]  # for stacks: on a GPU, pass a fast one


def schedule(step: int, total: int, warmup: int, cooldown: float = 0.0) -> float:
    """The factor on the full rate: a straight rise, then half a cosine down to a tenth.

    With a `cooldown` it stays level after the rise, and falls straight to zero over that last part
    of the run. Zero comes just after the last step, so that every step learns.
    """
    if not 0 <= cooldown <= 1:
        raise ValueError(f"`cooldown` must be from 0 to 1, not {cooldown}")
    rise = (step + 1) / warmup if step < warmup else 1.0
    if cooldown > 0:
        fall = max(0, total - step) / (cooldown * max(1, total))
        return min(rise, fall)
    if step < warmup:
        return rise
    progress = min(1, (step - warmup) / max(1, total - 1 - warmup))
    return 0.55 + 0.45 * math.cos(math.pi * progress)


def clipping(
    flat: _Array,
    limit: float = 1.0,
    squared_norm: Callable[[_Array], _Array] = lambda x: (x @ x)[None],
) -> tuple[_Array, _Array]:
    """The norm of one flat array of all gradients, and the `scale` that keeps it within the limit.
    The steps below apply that as they read the gradients, which saves a pass over them.
    Another `squared_norm` may be faster."""
    norm = np.sqrt(squared_norm(flat))
    return norm, 1 / np.maximum(norm / limit, 1)


def _elementwise(formula: Callable[..., None], *args: _Number) -> None:
    """formula(*args). On a GPU, CuPy makes one kernel of it, so each array is read only once."""
    on_cpu = isinstance(args[0], np.ndarray)
    (formula if on_cpu else _fused(formula))(*args)


@functools.cache
def _fused(formula: Callable[..., None]) -> Callable[..., None]:
    return import_module("cupy").fuse(formula)


def _check_shapes(weights: _Arrays, grads: _Arrays) -> None:
    for name, w in weights.items():
        if grads[name].shape != w.shape:  # it might broadcast, and pass for the whole gradient
            raise ValueError(f"{name} has shape {w.shape}, and its gradient {grads[name].shape}")


# ---- AdamW: each element moves by its mean gradient over its root-mean-square gradient -----------


def adamw_state(weights: _Arrays) -> _Arrays:
    """Each weight counts its own steps, since a step may train only some of them."""
    state = {}
    for name, w in weights.items():
        state[f"{name}.mean"] = np.zeros_like(w)
        state[f"{name}.square"] = np.zeros_like(w)
        state[f"{name}.steps"] = np.zeros_like(w, shape=(1,))
    return state


def _adamw(
    w: _Array,
    grad: _Array,
    mean: _Array,
    square: _Array,
    mean_fill: _Array,  # bias correction
    square_fill: _Array,
    scale: _Number,
    lr: _Number,
    decay: float,
) -> None:
    mean += 0.1 * (scale * grad - mean)  # beta1 = 0.9
    square += 0.05 * (scale * grad * scale * grad - square)  # beta2 = 0.95
    direction = mean / mean_fill / ((square / square_fill) ** 0.5 + 1e-8)
    w -= lr * (direction + decay * w)


def adamw_step(
    weights: _Arrays,
    grads: _Arrays,
    state: _Arrays,
    lr: _Number,
    decay: float = 0.0,
    scale: _Number = 1.0,
    factors: dict[str, float] | None = None,
) -> None:
    """Weights shrink by lr * decay (Loshchilov and Hutter, 2019). `scale` is from `clipping`.
    `factors` multiply the rates of the weights that they name."""
    _check_shapes(weights, grads)
    for name, w in weights.items():
        mean = state[f"{name}.mean"]
        square = state[f"{name}.square"]
        steps = state[f"{name}.steps"]
        steps += 1
        fills = 1 - 0.9**steps, 1 - 0.95**steps  # the averages began at 0, and are now this full
        rate = lr * factors[name] if factors and name in factors else lr
        _elementwise(_adamw, w, grads[name], mean, square, *fills, scale, rate, decay)


# ---- Muon: a matrix moves equally far along every direction that its gradient has ----------------
#
# A gradient U S V^T is mostly a few large singular values. Muon (Jordan et al., 2024) steps along
# U V^T instead, and gets there with no SVD. X X^T X is U S^3 V^T, so an odd polynomial of X keeps
# U and V, and is that same polynomial of each singular value s. Start with every s below 1. Each
# round multiplies a small s by 3.44, and throws a large one back towards 1. Five rounds give 485
# times, so all above 0.002 end between 0.68 and 1.21. That is near enough to 1 for a step.


_A = 3.4445
_B = -4.7750
_C = 2.0315


def plain_newton_schulz(x: _Array) -> _Array:
    """For one matrix U S V^T, roughly U V^T."""
    x = x / (np.linalg.norm(x) + 1e-12)  # the Frobenius norm, which no singular value exceeds
    for _ in range(5):
        gram = x @ x.T
        x = _A * x + _B * gram @ x + _C * gram @ gram @ x
    return x


# Two speed-ups follow, with the same result. A first reading can go on at `muon_state`.
#
# The first speed-up: no sums of matrices. Each is a pass over memory, and on a GPU costs about what
# a product does. With G = X X^T, complete the square:
#
#     A + B G + C G^2  =  C ((G + B / 2C)^2 + A / C - (B / 2C)^2)
#
# Adding a number to a matrix touches only its diagonal. The factor C would be one more pass, so it
# is left out, and we keep track of how far off we are: y = scale * X. For that y, with G = y y^T,
#
#     P = (G + scale^2 B / 2C)^2 + scale^4 (A / C - (B / 2C)^2)
#
# and P y is the next X times scale^5 / C. So choose the scales backward from the last, which is 1.
# With n rounds to go, that gives C to the power of 1/5 + 1/25 + ... + 1/5^n.


def _scale_before(round_number: int) -> float:
    return _C ** ((1 - 5.0 ** (round_number - 5)) / 4)


def _diagonals(stack: _Array) -> _Array:
    return np.einsum("nii->ni", stack)  # a view


def _round_matrix(G: _Array, round_number: int, gram: _Matmul) -> _Array:
    """P, for a stack. G's diagonals are shifted in place and put back, which saves a copy of G."""
    scale = _scale_before(round_number)
    kept = _diagonals(G).copy()
    _diagonals(G)[...] += scale**2 * _B / (2 * _C)
    P = gram(G, G)
    _diagonals(G)[...] = kept
    _diagonals(P)[...] += scale**4 * (_A / _C - (_B / (2 * _C)) ** 2)
    return P


# The second speed-up: fewer products with y. G and P are small and square, and only the products
# with y are large. But the next G is (P y)(P y)^T = P G P, which needs no y. So several rounds can
# run on the small matrices alone, and y then takes the product of their Ps. All of these are
# polynomials of the first G, so they commute, and any product of two is symmetric.


def _rounds_matrix(G: _Array, rounds: list[int], gram: _Matmul) -> _Array:
    """The product of these rounds' Ps."""
    product = None
    for number in rounds:
        P = _round_matrix(G, number, gram)
        product = P if product is None else gram(P, product)
        if number != rounds[-1]:
            G = gram(gram(P, G), P)  # equal on paper, (P P) G rounds far worse
    return product


def _normalise(x: _Array, norm: float) -> _Array:
    norms = np.linalg.norm(np.linalg.norm(x, axis=2), axis=1)  # in two goes, which suits a GPU
    dtype = x.dtype if isinstance(x, np.ndarray) else np.float16  # three more bits than bfloat16
    return (x * (norm / (norms + 1e-12))[:, None, None]).astype(dtype, order="C")


def newton_schulz(
    x: _Array,
    matmul: _Matmul = np.matmul,
    gram: _Matmul | None = None,
    normalise: Callable[[_Array, float], _Array] = _normalise,
) -> _Array:
    """`plain_newton_schulz` with both speed-ups, for a stack (matrices, rows, columns). kernels.py
    has faster functions to pass. Its `gram(x, z)` is x @ z.mT, where that is symmetric."""
    gram = gram or (lambda x, z: matmul(x, z.mT))
    y = normalise(x, _scale_before(0))

    # Rounding errors pile up in the rounds without y, so G is made anew from y once on the way.
    _, rows, columns = x.shape
    is_long = max(rows, columns) >= 2 * min(rows, columns)
    for rounds in [[0, 1, 2], [3, 4]] if is_long else [[0], [1], [2], [3], [4]]:
        if rows > columns:  # the same from the right, where G is smaller
            y = matmul(y, _rounds_matrix(matmul(y.mT, y), rounds, gram))
        else:
            y = matmul(_rounds_matrix(gram(y, y), rounds, gram), y)
    return y


def muon_state(weights: _Arrays) -> _Arrays:
    """Its names differ from AdamW's, so one dictionary can hold both."""
    return {f"{name}.momentum": np.zeros_like(w, order="C") for name, w in weights.items()}


def _nesterov(momentum: _Array, grad: _Array, scale: _Number, ahead: _Array) -> None:
    """Updates the running average. `ahead` is where that will be if this gradient comes again."""
    momentum += 0.05 * (scale * grad - momentum)
    ahead[...] = momentum + 0.05 * (scale * grad - momentum)


def _descend(w: _Array, direction: _Array, stretch: float, lr: _Number, decay: float) -> None:
    w -= lr * (stretch * direction + decay * w)


def _views(stack: _Array, weights: _Arrays) -> _Arrays:
    """Each weight's part of a stack that has all their matrices, one after another."""
    views = {}
    start = 0
    for name, w in weights.items():
        stop = start + math.prod(w.shape[:-2])
        views[name] = stack[start:stop].reshape(w.shape)
        start = stop
    return views


def muon_step(
    weights: _Arrays,
    grads: _Arrays,
    state: _Arrays,
    lr: _Number,
    decay: float = 0.0,
    scale: _Number = 1.0,
    orthogonalise: Callable[[_Array], _Array] = newton_schulz,
) -> None:
    """The last two axes of a weight are a matrix (in, out), and any others stack such matrices.
    Another `orthogonalise` can bring faster products, or deal the stack out over GPUs."""
    _check_shapes(weights, grads)
    by_shape: dict[tuple[int, int], _Arrays] = {}  # matrices of one shape go as one stack
    for name, w in weights.items():
        by_shape.setdefault(w.shape[-2:], {})[name] = w

    for (fan_in, fan_out), alike in by_shape.items():
        count = sum(math.prod(w.shape[:-2]) for w in alike.values())
        stack = np.empty_like(next(iter(alike.values())), shape=(count, fan_in, fan_out), order="C")
        for name, ahead in _views(stack, alike).items():
            _elementwise(_nesterov, state[f"{name}.momentum"], grads[name], scale, ahead)

        directions = orthogonalise(stack)

        # U V^T keeps a vector's length, so with more outputs each is smaller. Make up for that.
        stretch = math.sqrt(max(1, fan_out / fan_in))
        for name, direction in _views(directions, alike).items():
            _elementwise(_descend, alike[name], direction, stretch, lr, decay)
