"""Muon and AdamW, gradient clipping, and the learning-rate schedule, on NumPy or CuPy arrays.

Weights, gradients and state are dictionaries of arrays, and every step works in place.

    import numpy as np, optim
    weights = {"w": np.ones((4, 8))}
    state = optim.muon_state(weights)
    for step in range(500):
        grads = {"w": weights["w"] - np.eye(4, 8)}
        optim.muon_step(weights, grads, state, 0.02 * optim.schedule(step, 500, warmup=5))
    print(weights["w"].round(1))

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
_Matmul: TypeAlias = Callable[[_Array, _Array], _Array]  # for stacks: on a GPU, pass a fast one
_fused = functools.cache(lambda formula: import_module("cupy").fuse(formula))


def schedule(step: int, total: int, warmup: int, cooldown: float = 0.0) -> float:
    """The share of the full rate: a straight rise, then half a cosine down to a tenth.

    With a `cooldown` it stays level after the rise, and falls straight to zero over that last share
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


def clipping(flat: _Array, limit: float = 1.0, matmul: _Matmul = np.matmul) -> tuple[Any, Any]:
    """The norm of one flat array of all gradients, and the `scale` that keeps it within the limit.
    The steps below apply that as they read the gradients, which saves a pass over them."""
    norm = np.sqrt(matmul(flat[None, :], flat[:, None])[0])
    return norm, 1 / np.maximum(norm / limit, 1)


def _elementwise(formula: Callable[..., Any], *args: Any) -> Any:
    """formula(*args). On a GPU, CuPy makes one kernel of it, so each array is read only once."""
    return (formula if isinstance(args[0], np.ndarray) else _fused(formula))(*args)


def _check_shapes(weights: _Arrays, grads: _Arrays) -> None:
    for name, w in weights.items():
        if grads[name].shape != w.shape:  # it might broadcast, and pass for the whole gradient
            raise ValueError(f"{name} has shape {w.shape}, and its gradient {grads[name].shape}")


# ---- AdamW: each element moves by its mean gradient over its root-mean-square gradient -----------


def adamw_state(weights: _Arrays) -> _Arrays:
    """Each weight counts its own steps, since a step may train only some of them."""
    state = {}
    for name, w in weights.items():
        state[f"{name}.mean"], state[f"{name}.square"] = np.zeros_like(w), np.zeros_like(w)
        state[f"{name}.steps"] = np.zeros_like(w, shape=(1,))
    return state


def _adamw(w: _Array, grad: _Array, mean: _Array, square: _Array, *numbers: Any) -> None:
    scale, fill1, fill2, lr, decay = numbers
    mean += 0.1 * (scale * grad - mean)  # beta1 = 0.9
    square += 0.05 * (scale * grad * scale * grad - square)  # beta2 = 0.95
    w -= lr * (mean / fill1 / ((square / fill2) ** 0.5 + 1e-8) + decay * w)


def adamw_step(
    weights: _Arrays, grads: _Arrays, state: _Arrays, lr: Any, decay: float = 0.0, scale: Any = 1.0
) -> None:
    """Weights shrink by lr * decay (Loshchilov and Hutter, 2019). `scale` is from `clipping`."""
    _check_shapes(weights, grads)
    for name, w in weights.items():
        mean, square, steps = (state[f"{name}.{part}"] for part in ("mean", "square", "steps"))
        steps += 1
        fills = 1 - 0.9**steps, 1 - 0.95**steps  # the averages began at zero, and are this full
        _elementwise(_adamw, w, grads[name], mean, square, scale, *fills, lr, decay)


# ---- Muon: a matrix moves equally far along every direction that its gradient has ----------------
#
# A gradient U S V^T is mostly a few large singular values. Muon (Jordan et al., 2024) steps along
# U V^T instead, and gets there with no SVD. X X^T X is U S^3 V^T, so an odd polynomial of X keeps
# U and V, and is that same polynomial of each singular value s. Start with every s below 1. Each
# round multiplies a small s by 3.44, and throws a large one back towards 1. Five rounds give 485
# times, so all above 0.002 end between 0.68 and 1.21. That is near enough to 1 for a step.


def plain_newton_schulz(x: _Array) -> _Array:
    """For one matrix U S V^T, roughly U V^T."""
    x = x / (np.linalg.norm(x) + 1e-12)  # the Frobenius norm, which no singular value exceeds
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return x


def newton_schulz(x: _Array, matmul: _Matmul = np.matmul, gram: Any = None) -> _Array:
    """The same, faster, for a stack (matrices, rows, columns). `gram(x, z)` is a faster x @ z.mT,
    where that is symmetric. A GPU works in float16: as fast as bfloat16, with three more bits.

    A round is (a + b XX^T + c (XX^T)^2) X. For y = size * X, completing the square makes it P y,
    with P = (yy^T + shift)^2 + rest: three products, and no other pass over a matrix. That is the
    next X times size^5 / c. The next yy^T is P yy^T P, which needs no y. So a long y sits out some
    rounds, and then takes the product of their Ps. Rounding errors pile up meanwhile, so it sits
    out three rounds, and then two.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    size, gram = c ** ((1 - 5**-5) / 4), gram or (lambda x, z: matmul(x, z.mT))  # size ends at 1
    norms = np.linalg.norm(np.linalg.norm(x, axis=2), axis=1)  # in two goes, which suits a GPU
    y = np.empty_like(x, x.dtype if isinstance(x, np.ndarray) else np.float16, order="C")
    np.multiply(x, (size / (norms + 1e-12))[:, None, None], out=y)
    tall = x.shape[1] > x.shape[2]  # then the same from the right, where the square is smaller
    for rounds in [3, 2] if max(x.shape[1:]) >= 2 * min(x.shape[1:]) else [1] * 5:
        square, product = matmul(y.mT, y) if tall else gram(y, y), None
        for left in reversed(range(rounds)):
            root = square.copy() if left else square
            np.einsum("nii->ni", root)[...] += size**2 * b / (2 * c)  # shift, on the diagonals
            P = gram(root, root)  # these are all polynomials of yy^T, so any product is symmetric
            np.einsum("nii->ni", P)[...] += size**4 * (a / c - (b / (2 * c)) ** 2)  # rest
            product, size = P if product is None else gram(P, product), size**5 / c
            square = gram(gram(P, square), P) if left else None  # other orders round far worse
        y = matmul(y, product) if tall else matmul(product, y)
    return y


def muon_state(weights: _Arrays) -> _Arrays:
    """Its names differ from AdamW's, so one dictionary can hold both."""
    return {f"{name}.momentum": np.zeros_like(w, order="C") for name, w in weights.items()}


def _nesterov(momentum: _Array, grad: _Array, scale: Any, ahead: _Array) -> None:
    """Updates the running average. `ahead` is where that will be if this gradient comes again."""
    momentum += 0.05 * (scale * grad - momentum)
    ahead[...] = momentum + 0.05 * (scale * grad - momentum)


def _descend(w: _Array, direction: _Array, stretch: Any, lr: Any, decay: Any) -> None:
    w -= lr * (stretch * direction + decay * w)


def muon_step(
    weights: _Arrays, grads: _Arrays, state: _Arrays, lr: Any,
    decay: float = 0.0, scale: Any = 1.0, matmul: _Matmul = np.matmul, orthogonalise: Any = None,
) -> None:  # fmt: skip
    """The last two axes of a weight are a matrix (in, out), and any others stack such matrices.
    U V^T keeps a vector's length, which a widening matrix spreads thin. `stretch` makes up for it.
    `orthogonalise(stack)` may take the place of `newton_schulz`, say to share it out over GPUs.
    """
    _check_shapes(weights, grads)
    for fan_in, fan_out in dict.fromkeys(w.shape[-2:] for w in weights.values()):  # a stack of each
        names = [name for name, w in weights.items() if w.shape[-2:] == (fan_in, fan_out)]
        edges = np.cumsum([math.prod(weights[name].shape[:-2]) for name in names]).tolist()
        stack = np.empty_like(weights[names[0]], shape=(edges.pop(), fan_in, fan_out), order="C")
        for name, part in zip(names, np.split(stack, edges), strict=True):
            ahead = part.reshape(weights[name].shape)
            _elementwise(_nesterov, state[f"{name}.momentum"], grads[name], scale, ahead)
        directions = orthogonalise(stack) if orthogonalise else newton_schulz(stack, matmul)
        for name, part in zip(names, np.split(directions, edges), strict=True):
            w, stretch = weights[name], math.sqrt(max(1, fan_out / fan_in))
            _elementwise(_descend, w, part.reshape(w.shape), stretch, lr, decay)
