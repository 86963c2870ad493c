"""A masked diffusion language model: the lesson, the same made fast, and the extensions.

The model is shown a text in which some tokens are replaced by a mask, and guesses them, looking
both ways. Trained on every amount of masking, from one token to all, it can write: start from
masks alone, and fill them in one by one. Masks are the noise, and that undoing is the diffusion.

    import numpy as np, mdlm
    sizes = mdlm.Sizes(258, 9, 32, heads=2, kv_heads=2, head_dim=16, mlp_dim=96, layers_per_block=2)
    rng = np.random.default_rng(0)
    weights = mdlm.plain_weights(sizes, rng)
    rows = rng.integers(256, size=(4, sizes.seq_len))
    print(mdlm.plain_loss_and_grads(weights, sizes, rows, mdlm.plain_mask(rows, rng))[0])
    print(mdlm.plain_sample(weights, sizes, [72, 105] + [sizes.mask_id] * 6, seed=0))

The lesson is the whole method in NumPy: the sizes, the objective, the sampler, the network that
both call, and its weights. To try an idea, edit the lesson alone, check every gradient with
`python test_gradcheck.py lesson`, and train it with `python launch.py --plain`, on GPUs too.

Each function is followed by its backward: the same lines read upward, with dx, the gradient of the
loss with respect to x, in the place of x. `saved` is what a forward keeps for its backward. Three
rules make every backward. A factor of a product gets the product's gradient times the other
factors. What was used twice gets the sum of two gradients. What was broadcast over an axis has its
gradient summed over that axis. Single ops are derived in kernels.py, which must be beside this.

The rest of the core is what a trainer calls: bands and options; the same model made fast, one
saving a section; the noise of a step; the validation loss; `sample`; and the presets. Below the
core's line, unless this copy was cut there, are the extensions, which it lists.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING or not __package__:
    import kernels
else:  # installed, or copied into a package
    from . import kernels

Array: TypeAlias = Any  # NumPy's, or on a GPU CuPy's. Functions such as `np.stack` take either
Weights: TypeAlias = dict[str, Array]
_Saved: TypeAlias = tuple[Array, ...]


@dataclass(frozen=True)
class Sizes:
    vocab_size: int  # V ids, the last of which is the mask
    seq_len: int  # L tokens in a row. A batch has B rows
    dim: int  # D numbers for each token: the width
    heads: int  # H heads of attention's queries,
    kv_heads: int  # G of its keys and values,
    head_dim: int  # and E numbers in each head
    mlp_dim: int  # F, the MLP's width
    layers_per_block: int  # the layers. "Block" is the name that stored files have for the stack

    @property
    def mask_id(self) -> int:
        return self.vocab_size - 1


# ---- The objective -------------------------------------------------------------------------------
#
# A network reads a row in which k tokens are masked, and is told the *noise level* t = k / L. It
# guesses at each mask, and pays a cross-entropy: -log of the probability that it gave the true
# token. The log is the natural one, so the unit is the *nat*, 1.44 bits. Why is this a language
# model? Reveal the L tokens of a text one by one, and -log p(text | that order) is the sum of L
# cross-entropies: one while L tokens are masked, one while L - 1 are, and so on. In a random order,
# the k still masked are a random k, and the next is a random one of them. So, averaged over orders,
#
#     the sum / L = the mean over k in 1..L of: the mean cross-entropy of k random masked tokens
#
# The sampler picks an order at random, so p(text) is the mean of p(text | order). The log of a mean
# is at least the mean of the logs. So this loss, the negative evidence lower bound or NELBO, is at
# least -log p(text) / L (Uria et al., 2014).
#
# MDLM (Sahoo et al., 2024) draws t uniformly, masks each token with chance t, and divides the sum
# of the losses by t L. That is the same objective. Over all t, a given set of k masks weighs
#
#     the integral from 0 to 1 of t^k (1 - t)^(L - k) / (t L) dt  =  1/L * 1/C(L, k) * 1/k
#
# which is the chance of that k here, times the chance of that set, times the 1/k of the mean.
# The trainer reports this bound, but draws its own masks: see "The noise of a step", far below.


def plain_mask(rows: Array, rng: np.random.Generator) -> Array:
    """True at k random places of each row, with k uniform on 1..L."""
    L = rows.shape[1]
    return np.stack([rng.permutation(L) < rng.integers(1, L + 1) for _ in rows])


def plain_losses(
    weights: Weights, sizes: Sizes, rows: Array, masked: Array
) -> tuple[Array, _Saved]:
    """Each row's mean cross-entropy over its masks, (B,). Every reported loss is made of these."""
    k = masked.sum(1)
    noisy = np.where(masked, np.int32(sizes.mask_id), rows)
    states, saved = plain_forward(weights, sizes, noisy, t=k / rows.shape[1])
    x = states.reshape(rows.size, -1)
    real = rows != sizes.mask_id  # a short text's padding counts in k if chosen, and costs nothing
    targets = (rows * real).ravel()
    costs = kernels.head_numpy(x, _head_table(weights), targets)  # -log softmax(logits)[target]
    shares = (masked * real / k.clip(1)[:, None]).astype(x.dtype)  # each token's weight: 1/k or 0
    return (shares * costs.reshape(rows.shape)).sum(1), (saved, x, targets, shares)


def plain_loss_and_grads(
    weights: Weights, sizes: Sizes, rows: Array, masked: Array
) -> tuple[Array, Weights]:
    """What training descends: the mean over the rows."""
    losses, (saved, x, targets, shares) = plain_losses(weights, sizes, rows, masked)
    dcosts = shares.ravel() / len(rows)
    dx, dtable = kernels.head_backward_numpy(dcosts, x, _head_table(weights), targets)
    grads = plain_backward(dx.reshape(*rows.shape, -1), weights, sizes, saved)
    grads["embedding"][:-1] += dtable  # the embedding's second use
    return losses.mean(), grads


def _head_table(weights: Weights) -> Array:
    """The network gives each place a *state* of D numbers, and a token's *logit* is the state's dot
    product with that token's row of this table. It is the embedding. So the network answers in the
    terms that it reads, and one table learns from both (Press and Wolf, 2017)."""
    return weights["embedding"][:-1]  # a mask is no answer


# ---- Sampling: start from masks, and reveal them one by one in a random order --------------------


def plain_sample(weights: Weights, sizes: Sizes, canvas: Sequence[int], seed: int) -> Array:
    """Fills the masks, or *holes*, of one row. Its other tokens stay: a prompt, an ending, or both.

    Add to each logit -log(-log(u)), with u uniform on 0..1, and the largest sum is a draw from the
    softmax of the logits. That is the Gumbel-max trick."""
    xp = kernels.array_module(weights["embedding"])  # NumPy, or CuPy on a GPU
    tokens = xp.array(canvas)
    rng = np.random.default_rng(seed)
    for place in rng.permutation(np.flatnonzero(np.equal(canvas, sizes.mask_id))):
        t = (tokens == sizes.mask_id).mean(keepdims=True)
        states, _ = plain_forward(weights, sizes, tokens[None], t)
        logits = kernels.to_host(_head_table(weights) @ states[0, place])
        tokens[place] = np.argmax(logits + rng.gumbel(size=len(logits)))
    return kernels.to_host(tokens)


# ---- The network: a transformer that looks both ways, and is told the noise level ----------------
#
# How to guess depends on how much is missing. So t becomes a vector c, which steers each branch of
# a layer: x += gate * branch(x / rms(x) * gain * (1 + scale) + shift). This is AdaLN (Peebles and
# Xie, 2023). It reaches every token in every layer, at almost no cost. A branch's gate starts at
# zero, so a new layer does nothing, and a deep stack is as easy to start as a shallow one.


def plain_forward(weights: Weights, sizes: Sizes, tokens: Array, t: Array) -> tuple[Array, _Saved]:
    """From tokens (B, L) and noise levels (B,) to each token's final state (B, L, D)."""
    x = weights["embedding"][tokens] * math.sqrt(sizes.dim)  # its numbers start out small
    c, timed = _time_embedding(weights, t.astype(x.dtype))
    layers = []
    for index in range(sizes.layers_per_block):
        w = {name: weights[name][index] for name in _layer_table(sizes)}
        x, saved = _plain_layer(w, sizes, x, c)
        layers.append((w, saved))
    return kernels.adaln_numpy(x, weights["final_gain"], 0, 0), (tokens, timed, layers, x)


def plain_backward(dstates: Array, weights: Weights, sizes: Sizes, saved: _Saved) -> Weights:
    tokens, timed, layers, x = saved
    dx, dgain, _, _ = kernels.adaln_backward_numpy(dstates, x, weights["final_gain"], 0)
    dc = 0
    dws = []
    for w, layer in reversed(layers):
        dx, dc_here, dw = _plain_layer_backward(dx, w, layer)
        dws.append(dw)
        dc = dc + dc_here  # every layer used c
    dtable = np.zeros_like(weights["embedding"])  # each id's row collects its tokens' dx
    kernels.embed_backward(dx * math.sqrt(sizes.dim), tokens, dtable)
    grads = {name: np.stack([dw[name] for dw in reversed(dws)]) for name in dws[0]}
    grads |= _time_embedding_backward(dc, weights, timed)
    return grads | {"embedding": dtable, "final_gain": dgain}


def _plain_layer(w: Weights, sizes: Sizes, x0: Array, c: Array) -> tuple[Array, _Saved]:
    mod = c @ w["ada"] + w["ada_bias"]  # (6, B, D), the same for all tokens of a row
    shift1, scale1, gate1, shift2, scale2, gate2 = mod[:, :, None]
    h1 = kernels.adaln_numpy(x0, w["mix_gain"], scale1, shift1)  # (B, L, D), as is all below
    y1, attended = _attend(w, sizes, h1)
    x1 = x0 + gate1 * y1
    h2 = kernels.adaln_numpy(x1, w["mlp_gain"], scale2, shift2)
    y2, inner = kernels.swiglu_numpy(h2, w["gate_up"], w["down"])  # an MLP, on each token alone
    x2 = x1 + gate2 * y2
    return x2, (c, mod, x0, y1, attended, x1, h2, y2, inner)


def _plain_layer_backward(dx2: Array, w: Weights, saved: _Saved) -> tuple[Array, Array, Weights]:
    """Returns the gradients of x0, of c, and of the layer's weights."""
    c, mod, x0, y1, attended, x1, h2, y2, inner = saved
    _, scale1, gate1, _, scale2, gate2 = mod[:, :, None]
    dy2, dgate2 = dx2 * gate2, (dx2 * y2).sum(1)
    dh2, dgate_up, ddown = kernels.swiglu_backward_numpy(dy2, h2, w["gate_up"], w["down"], inner)
    dx, dmlp_gain, dscale2, dshift2 = kernels.adaln_backward_numpy(dh2, x1, w["mlp_gain"], scale2)
    dx1 = dx2 + dx  # x1 was used twice: in the branch, and in the sum that skips it
    dy1, dgate1 = dx1 * gate1, (dx1 * y1).sum(1)
    dh1, dw = _attend_backward(dy1, w, attended)
    dx, dmix_gain, dscale1, dshift1 = kernels.adaln_backward_numpy(dh1, x0, w["mix_gain"], scale1)
    dx0 = dx1 + dx
    dmod = np.stack([dshift1, dscale1, dgate1, dshift2, dscale2, dgate2])
    dc = (dmod @ w["ada"].mT).sum(0)  # c was used in six products
    dw |= {"gate_up": dgate_up, "down": ddown, "mlp_gain": dmlp_gain, "mix_gain": dmix_gain}
    return dx0, dc, dw | {"ada": c.T @ dmod, "ada_bias": dmod.sum(1, keepdims=True)}


def _attend(w: Weights, sizes: Sizes, h: Array) -> tuple[Array, _Saved]:
    """Each head's q and k are scaled to a fixed size, so that no score can run away (QK-norm).
    Attention knows no order, so they are also rotated by angles that grow with the position. Then
    q . k, which sees only the angle between the two, depends on their distance (RoPE)."""
    B, L, _ = h.shape
    rope = kernels.rope_table(kernels.array_module(h).arange(L), sizes.head_dim).astype(h.dtype)
    qkv = (h @ w["qkv"]).reshape(B, L, -1, sizes.head_dim)
    q, k, v = kernels.qk_norm_rope_numpy(qkv, w["qk_gain"], rope, sizes.heads)
    heads, p = kernels.attention_numpy(q, k, v)  # softmax(q . k / sqrt(E)) @ v: (B, L, H, E)
    return heads.reshape(B, L, -1) @ w["out"], (h, rope, qkv, q, k, v, heads, p)


def _attend_backward(dy: Array, w: Weights, saved: _Saved) -> tuple[Array, Weights]:
    h, rope, qkv, q, k, v, heads, p = saved
    B, L, H, _ = q.shape
    dheads, dout = kernels.matmul_backward(dy, heads.reshape(B, L, -1), w["out"])
    dq, dk, dv = kernels.attention_backward_numpy(dheads.reshape(q.shape), q, k, v, heads, p)
    dqkv = np.concatenate([dq, dk, dv], axis=2)
    dqkv, dgain = kernels.qk_norm_rope_backward_numpy(dqkv, qkv, w["qk_gain"], rope, H)
    dh, dmatrix = kernels.matmul_backward(dqkv.reshape(B, L, -1), h, w["qkv"])
    return dh, {"out": dout, "qk_gain": dgain, "qkv": dmatrix}


def _time_embedding(w: Weights, t: Array) -> tuple[Array, _Saved]:
    """From t (B,) to c (B, D), by a small MLP on the cosines and sines of t times rates from 1 down
    to 1/10,000. No angle passes one radian, so these are smooth: nearly 1, and nearly the angle."""
    xp = kernels.array_module(t)
    half = len(w["time1"]) // 2
    angles = t[:, None] * 10_000.0 ** (xp.arange(half, dtype=t.dtype) / -half)
    waves = xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)
    hidden = kernels.matmul(waves, w["time1"])
    return kernels.matmul(kernels.silu(hidden), w["time2"]), (waves, hidden)


def _time_embedding_backward(dc: Array, w: Weights, saved: _Saved) -> Weights:
    waves, hidden = saved
    dact, dtime2 = kernels.matmul_backward(dc, kernels.silu(hidden), w["time2"])
    dhidden = kernels.silu_backward(dact, hidden)
    return {"time1": kernels.matmul(waves.T, dhidden), "time2": dtime2}


# ---- The weights: a flat dictionary of arrays ----------------------------------------------------
#
# To add a weight, add a row to one of these tables. A matrix is (in, out). It starts with a spread
# of 1 / sqrt(in), which keeps a vector's size.


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    mean: float  # of its random start,
    spread: float  # and the standard deviation
    optimizer: str  # see `optimizer_groups`


_Table: TypeAlias = dict[str, _Weight]


def _shared_table(sizes: Sizes) -> _Table:
    V, D = sizes.vocab_size, sizes.dim
    return {
        "embedding":  _Weight((V, D), 0, 0.02,    "adamw"),
        "time1":      _Weight((D, D), 0, D**-0.5, "adamw, slow"),
        "time2":      _Weight((D, D), 0, D**-0.5, "adamw, slow"),
        "final_gain": _Weight((D,),   1, 0,       "adamw, no decay"),
    }  # fmt: skip


def _layer_table(sizes: Sizes) -> _Table:
    D, E, F = sizes.dim, sizes.head_dim, sizes.mlp_dim
    H, G = sizes.heads, sizes.kv_heads
    return {
        # From the noise level to a shift, a scale and a gate for each of the two branches.
        "ada":      _Weight((6, D, D),            0, 0,               "adamw, slow"),
        "ada_bias": _Weight((6, 1, D),            0, 0,               "adamw, no decay"),
        # Attention, which mixes tokens. qkv is Wq, Wk and Wv side by side.
        "mix_gain": _Weight((D,),                 1, 0,               "adamw, no decay"),
        "qkv":      _Weight((D, (H + 2 * G) * E), 0, D**-0.5,         "muon"),
        "qk_gain":  _Weight((2, E),               1, 0,               "adamw, no decay"),
        "out":      _Weight((H * E, D),           0, (H * E) ** -0.5, "muon"),
        # The MLP. gate_up is its first two matrices side by side: SwiGLU's own gate, and its input.
        "mlp_gain": _Weight((D,),                 1, 0,               "adamw, no decay"),
        "gate_up":  _Weight((D, 2 * F),           0, D**-0.5,         "muon"),
        "down":     _Weight((F, D),               0, F**-0.5,         "muon"),
    }  # fmt: skip


def plain_weights(sizes: Sizes, rng: np.random.Generator) -> Weights:
    """A name such as "qkv" is a stack: the qkv of each layer."""
    layers = _drawn(_layer_table(sizes), rng, sizes.layers_per_block)
    return _drawn(_shared_table(sizes), rng) | layers


def _drawn(table: _Table, rng: np.random.Generator, *stack: int) -> Weights:
    return {
        name: w.mean + w.spread * rng.standard_normal(stack + w.shape, np.float32)
        for name, w in table.items()
    }


# ==== The lesson ends here. Next are its bands and options, and then the same model made fast. ====

import functools
from collections.abc import Callable
from dataclasses import MISSING, Field, field, fields
from numbers import Integral, Real

from numpy.typing import ArrayLike, DTypeLike

# ---- Settings: each is declared once, with its help and its limits -------------------------------


class SettingError(ValueError):
    """An argument that is refused. The message names it."""


def _require(holds: object, message: str) -> None:
    if not holds:
        raise SettingError(message)


def setting(about: str, default: object = MISSING, **limits: object) -> Any:
    """A field of a dataclass, with its help and its limits: `least` and `most`, or `choices`."""
    return field(default=default, metadata={"about": about, "least": 1, "most": 2**31} | limits)


def checked(declared: Field, value: Any) -> Any:
    """A setting's value in Python's own type, unless it is outside the setting's limits."""
    wrong = f"`{declared.name}` is {value!r}: give"
    limits = declared.metadata
    kind = str(declared.type).removesuffix(" | None")
    if value is None and declared.default is None:
        return None
    if kind == "bool":
        _require(isinstance(value, bool | np.bool_), f"{wrong} True or False")
        return bool(value)
    if kind in ("int", "float"):
        least, most = limits["least"], limits["most"]
        fits = isinstance(value, Integral if kind == "int" else Real) and type(value) is not bool
        _require(fits and least <= value <= most, f"{wrong} a number from {least:,} to {most:,}")
        return int(value) if kind == "int" else float(value)
    _require(kind != "str" or isinstance(value, str), f"{wrong} a text")
    if "choices" in limits:
        _require(value in list(limits["choices"]), f"{wrong} one of {', '.join(limits['choices'])}")
    return value


@dataclass(frozen=True, kw_only=True)
class Checked:
    """A dataclass whose fields are settings, and are held to their limits."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, checked(declared, getattr(self, declared.name)))


@dataclass(frozen=True, kw_only=True)
class Config(Checked, Sizes):
    """The lesson's sizes, with their limits, and what the lesson does without."""

    vocab_size: int = setting("V ids, the last of which is the mask", least=3, most=2**20)
    seq_len: int = setting("L tokens in a row", most=2**20)
    dim: int = setting("the width: D numbers for each token", most=2**16)
    heads: int = setting("H heads of queries", most=1024)
    kv_heads: int = setting("G heads of keys and values, each shared by H / G", most=1024)
    head_dim: int = setting("E numbers in a head", most=1024)
    mlp_dim: int = setting("F, the MLP's width", most=2**20)
    layers_per_block: int = setting("layers in a band", most=1024)
    diff_blocks_num: int = setting("bands of noise, each with its own layers", most=1024)

    # The rest are options. A core that is cut out has only the last four, and refuses the others.
    window: int = setting("tokens in sight to each side, or 0 for all", 0, least=0)
    global_tokens: int = setting("first tokens that see and are seen by all", 0, least=0)
    block_size: int = setting("write from the left in such blocks, with a cache", 0, least=0)
    conv_width: int = setting("taps of a convolution before attention, 2 to 4", 0, least=0)
    experts: int = setting("experts in the place of each MLP", 0, least=0, most=1024)
    experts_per_token: int = setting("experts that a token goes through", 2)
    rope_theta: float = setting("the base of RoPE's rates", 50_000.0, most=1e30)
    norm_eps: float = setting("added to a norm's mean square", 1e-6, least=1e-30)
    qk_norm: bool = setting("normalise the queries and the keys", True)
    scale_embedding: bool = setting("multiply the embedding by the root of D", True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.seq_len >= self.diff_blocks_num, "`seq_len` is less than the bands: raise it")
        _require(self.heads % self.kv_heads == 0, f"`kv_heads` must divide the {self.heads} heads")
        _require(self.dim % 2 == self.head_dim % 2 == 0, "`dim` and `head_dim` must be even")
        _band_table(self)  # in which each extension checks its own options


def options(config: Config) -> list[str]:
    """Those that are not at their defaults."""
    return [name for name, value in vars(config).items() if value != getattr(Config, name, value)]


def _check_ids(config: Config, ids: Array) -> None:
    _require(((0 <= ids) & (ids <= config.mask_id)).all(), f"ids must be 0 to {config.mask_id}")


# ---- Bands: a stack of layers for each range of noise --------------------------------------------
#
# Guessing from nearly nothing and filling the last gaps are different skills. So t's range can be
# cut into *bands*, band 0 the most masked, each with its own layers. A row passes through one band
# only, so a model can store more layers than a step runs. The preset `base` has three, to match the
# package cupydiff. But one band learnt better in our runs, and all other presets have one.

# For an option of `Config`, what it needs and how it changes a layer. Each extension adds its row.
_EXTENSIONS: dict[str, Callable[[Config, _Table], _Table]] = {}


@functools.lru_cache(16)
def _band_table(config: Config) -> _Table:
    table = _layer_table(config)
    for option in filter(_EXTENSIONS.get, options(config)):
        table = _EXTENSIONS[option](config, table)
    return table


@functools.lru_cache(16)
def _whole_table(config: Config) -> _Table:
    """A name such as "band1.qkv" is a stack of the qkv of each layer of band 1."""
    table = _shared_table(config)
    for band in range(config.diff_blocks_num):
        for name, w in _band_table(config).items():
            table[f"band{band}.{name}"] = w._replace(shape=(config.layers_per_block, *w.shape))
    return table


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    return {name: w.shape for name, w in _whole_table(config).items()}


def init_weights(config: Config, seed: int, randomise: bool = False) -> Weights:
    """Tests `randomise` the ones and the zeros a little, since those can hide a wrong gradient."""
    table = dict(_whole_table(config))
    for name, w in table.items():
        if randomise and not w.spread:
            is_matrix = len(w.shape) > 2 and w.shape[-2] == config.dim
            table[name] = w._replace(spread=0.2 * config.dim**-0.5 if is_matrix else 0.2)
    return _drawn(table, np.random.default_rng(seed))


def select_band(weights: Weights, band: int) -> Weights:
    """The weights that one band uses, not copied, under the lesson's names."""
    prefix = f"band{band}."
    _require(prefix + "qkv" in weights, f"these weights have no band {band}")
    return {n.removeprefix(prefix): w for n, w in weights.items() if "." not in n or prefix in n}


# ==== The fast path: the lesson again, on the fused ops of kernels.py =============================
#
# Each section is one saving, and the results are the lesson's to rounding.

# ---- Large products take bfloat16: half the bytes, and twice the speed ---------------------------

_LARGE = {"embedding", "qkv", "out", "gate_up", "down"}  # all weights are stored in float32


def for_products(weights: Weights) -> Weights:
    """The weights with the large matrices in bfloat16, if they are on a GPU."""
    large = [name for name in weights if name.rpartition(".")[2] in _LARGE]
    return weights | {name: kernels.for_products(weights[name]) for name in large}


# ---- Only masked tokens are scored, so the last layer skips the rest: up to half its work --------
#
# Rows have different numbers of masks, and arrays are rectangles. So each row's masks are cut into
# groups of W, and the S groups of a batch pass through that layer as short sequences. The other
# layers want all tokens: there `_pick` and `_for_groups` return their input, and (S, W) is (B, L).
#
#     two rows of L = 8      . ░ . ░ ░ ░ . ░      ░ . . . . . ░ .       `hide`, below, makes these:
#     places, with W = 4     [1 3 4 5] [7 -1 -1 -1]    [8 14 -1 -1]     counted through all rows
#     owners                     0          0               1
#     scored                  0 1 2 3   4               8 9             counted through `places`


class Wanted(NamedTuple):
    """Some tokens of a batch. The default is all of them."""

    places: Array | None = None  # (S, W) row * L + position, each at most once; -1 picks zeros
    owners: Array | None = None  # (S,) each group's row, ascending; None for one group a row


def _by_token(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], -1)


def _pick(x: Array, places: Array | None) -> Array:
    """These tokens of x (B, L, ...), or all of them for None."""
    if places is None:
        return x
    return kernels.embed(_by_token(x), places).reshape(*places.shape, *x.shape[2:])


def _pick_backward(dy: Array, places: Array | None, x: Array, out: Array | None = None) -> Array:
    """No token was picked twice, so putting them back is a pick too, by the inverse list."""
    if places is None:
        return dy
    xp = kernels.array_module(dy)
    inverse = xp.full(math.prod(x.shape[:2]) + 1, -1, np.int32)  # the spare last one takes the -1s
    inverse[places.ravel()] = xp.arange(places.size, dtype=np.int32)
    out = xp.empty(x.shape, x.dtype) if out is None else out
    kernels.embed(dy.reshape(places.size, -1), inverse[:-1], _by_token(out))
    return out


def _for_groups(x: Array, owners: Array | None) -> Array:
    """From (n, B, D) to (n, S, D): a group gets its owner's."""
    return x if owners is None else x.take(owners, axis=1)


def _for_groups_backward(dy: list[Array], owners: Array | None, B: int) -> Array:
    """A row collects the gradients of its groups."""
    if owners is None:
        return dy
    owns = kernels.array_module(owners).arange(B, dtype=np.int32)[:, None] == owners  # (B, S)
    return kernels.matmul(owns.astype(dy[0].dtype), np.stack(dy))


# ---- Gradients are written where they will be read, which saves copies of them -------------------
#
# From here on, a backward adds its weights' gradients to `grads`, so that a large batch can go
# through a slice at a time. The largest are added inside the product that makes them (`add_to`).
#
# Attention, the MLP and the head are handed to the network, as a `Mix`. That is the seam through
# which an extension changes the model.


class Part(NamedTuple):
    """A function and its backward. What the one saves for the other is their own business."""

    forward: Callable[..., tuple[Array, Any]]
    backward: Callable[..., Any]


class Mix(NamedTuple):
    """The two branches of a layer, and the head. A branch is called as `_mlp` and its backward are.
    Attention is the only place where tokens meet, and so the only one that knows of positions."""

    attention: Part
    mlp: Part
    head: Callable[..., tuple[Array, Array]]


def _mlp(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
    y, inner = kernels.swiglu(_by_token(h), w["gate_up"], w["down"])
    return y.reshape(h.shape), (_by_token(h), inner)


def _mlp_backward(dy: Array, w: Weights, grads: Weights, wanted: Wanted, saved: _Saved) -> Array:
    h, inner = saved
    sums = grads["gate_up"], grads["down"]
    dh, _, _ = kernels.swiglu_backward(_by_token(dy), h, w["gate_up"], w["down"], inner, sums)
    return dh.reshape(dy.shape)


_MLP = Part(_mlp, _mlp_backward)
_PRODUCT = Part(lambda x, w: (kernels.matmul(x, w), x), kernels.matmul_backward)  # it saves x
_ALL_TO_ALL = Part(kernels.attention, kernels.attention_backward)


def _attention(config: Config, rope: Array, op: Part, product: Part) -> Part:
    """`_attend` and its backward, around an `op` like `_ALL_TO_ALL`. It reads all tokens of h, and
    gives y at the wanted ones."""
    H, E = config.heads, config.head_dim

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
        B, L, _ = h.shape
        qkv, h = product.forward(h, w["qkv"])
        qkv = qkv.reshape(B, L, -1, E)
        q, k, v = kernels.qk_norm_rope(qkv, w.get("qk_gain"), rope[:L], H, config.norm_eps)
        q = _pick(q, wanted.places)
        out, lse = op.forward(q, k, v, wanted.owners)
        y, heads = product.forward(out.reshape(len(q), -1, H * E), w["out"])
        return y, (h, qkv, q, k, v, out, lse, heads)

    def backward(dy: Array, w: Weights, grads: Weights, wanted: Wanted, saved: _Saved) -> Array:
        h, qkv, q, k, v, out, lse, heads = saved
        B, L = qkv.shape[:2]
        dout, _ = product.backward(dy, heads, w["out"], add_to=grads["out"])

        dqkv = np.empty_like(qkv)
        dq, dk, dv = kernels.split_heads(dqkv, H)  # views: the next lines fill dqkv through them
        dpicked = dq if wanted.places is None else np.empty_like(q)
        op.backward(dout.reshape(q.shape), q, k, v, out, lse, wanted.owners, into=(dpicked, dk, dv))
        _pick_backward(dpicked, wanted.places, qkv, out=dq)

        gains = w.get("qk_gain")
        dqkv, dgains = kernels.qk_norm_rope_backward(dqkv, qkv, gains, rope[:L], H, config.norm_eps)
        if gains is not None:
            grads["qk_gain"] += dgains
        dh, _ = product.backward(dqkv.reshape(B, L, -1), h, w["qkv"], add_to=grads["qkv"])
        return dh

    return Part(forward, backward)


def _rope(config: Config, weights: Weights, positions: np.ndarray) -> Array:
    """The table of angles, on the weights' device."""
    like = weights["final_gain"]
    table = kernels.rope_table(positions, config.head_dim, config.rope_theta)
    return kernels.array_module(like).asarray(table.astype(like.dtype))


def full_mix(config: Config, weights: Weights) -> Mix:
    """The lesson's: every token sees every token, in rows of up to `seq_len`."""
    lacking = set(options(config)) - {"rope_theta", "norm_eps", "qk_norm", "scale_embedding"}
    _require(not lacking, f"the core has no {sorted(lacking)}: use the whole file's `make_mix`")
    rope = _rope(config, weights, np.arange(config.seq_len))
    return Mix(_attention(config, rope, _ALL_TO_ALL, _PRODUCT), _MLP, _head_backward)


# ---- An addition and the norm after it are one op, which saves a pass over x ---------------------
#
# So x goes from layer to layer as a sum that is still to be done.


class _Sum(NamedTuple):
    """x + gate * y."""

    x: Array
    y: Array
    gate: Array


def _add_and_norm(
    terms: _Sum, gain: Array, scale: Array, shift: Array, config: Config
) -> tuple[Array, Array, _Saved]:
    """Returns the sum, its norm, and the last arguments of `kernels.adaln_norm_backward`."""
    x, h = kernels.adaln_norm(terms.x, terms.y, terms.gate, gain, scale, shift, config.norm_eps)
    return x, h, (x, terms.y, terms.gate, gain, scale, config.norm_eps)


def _layer(
    w: Weights, config: Config, terms: _Sum, mod: Array, mix: Mix, wanted: Wanted
) -> tuple[_Sum, _Saved]:
    """`_plain_layer`, with its `mod` made already."""
    shift1, scale1 = mod[:2]
    gate1, shift2, scale2, gate2 = _for_groups(mod[2:], wanted.owners)
    x, h, norm1 = _add_and_norm(terms, w["mix_gain"], scale1, shift1, config)  # (B, L, D)
    y, attended = mix.attention.forward(w, h, wanted)  # (S, W, D) from here on
    terms = _Sum(_pick(x, wanted.places), y, gate1)
    x, h, norm2 = _add_and_norm(terms, w["mlp_gain"], scale2, shift2, config)
    y, inner = mix.mlp.forward(w, h, wanted)
    return _Sum(x, y, gate2), (wanted, norm1, attended, norm2, inner)


def _layer_backward(
    dterms: _Sum, w: Weights, grads: Weights, mix: Mix, saved: _Saved
) -> tuple[_Sum, Array]:
    """Returns the gradients of the incoming terms, and of `mod`."""
    wanted, norm1, attended, norm2, inner = saved
    dx, dy, dgate2 = dterms
    dh = mix.mlp.backward(dy, w, grads, wanted, inner)
    dx, dy, dgate1, dgain, dscale2, dshift2 = kernels.adaln_norm_backward(dx, dh, *norm2)
    grads["mlp_gain"] += dgain
    dh = mix.attention.backward(dy, w, grads, wanted, attended)
    dx = _pick_backward(dx, wanted.places, dh)
    dx, dy, dgate, dgain, dscale1, dshift1 = kernels.adaln_norm_backward(dx, dh, *norm1)
    grads["mix_gain"] += dgain
    by_row = _for_groups_backward([dgate1, dshift2, dscale2, dgate2], wanted.owners, len(dx))
    return _Sum(dx, dy, dgate), np.stack([dshift1, dscale1, *by_row])


def _layer_weights(config: Config, weights: Weights, index: int) -> Weights:
    return {name: weights[name][index] for name in _band_table(config)}


def forward(
    weights: Weights,
    config: Config,
    tokens: Array,
    t: Array,
    mix: Mix,
    wanted: Wanted | None = None,
    saved: list[_Saved] | None = None,
) -> Array:
    """`plain_forward`. With `wanted` the result is those tokens' states, (S, W, D). A list passed
    as `saved` gets what `backward` needs."""
    if isinstance(tokens, np.ndarray):  # a look at a GPU's ids would wait for it
        _check_ids(config, tokens)
    c, timed = _time_embedding(weights, t)
    mods = kernels.matmul(c, weights["ada"].reshape(-1, config.dim, config.dim))  # of all layers
    mods = mods.reshape(-1, 6, *c.shape) + weights["ada_bias"]
    y = kernels.embed(weights["embedding"], tokens)
    factor = math.sqrt(config.dim) if config.scale_embedding else 1
    terms = _Sum(np.zeros_like(y), y, np.full_like(c, factor))  # x = 0 + factor * the embedding
    for index, mod in enumerate(mods):
        w = _layer_weights(config, weights, index)
        is_last = index == config.layers_per_block - 1
        here = wanted if wanted and is_last else Wanted()
        terms, layer = _layer(w, config, terms, mod, mix, here)
        if saved is not None:
            saved.append(layer)
    zero = np.zeros_like(terms.gate)  # the last norm has no scale or shift
    _, states, final_norm = _add_and_norm(terms, weights["final_gain"], zero, zero, config)
    if saved is not None:
        saved.append((c, timed, final_norm))
    return states


def _check_grads(weights: Weights, grads: Weights) -> None:
    wrong = [name for name, w in weights.items() if name in grads and grads[name].shape != w.shape]
    _require(not wrong, f"the gradients of {wrong} do not have their weights' shapes")


def backward(
    dstates: Array,
    weights: Weights,
    grads: Weights,
    config: Config,
    tokens: Array,
    mix: Mix,
    saved: list[_Saved],
    order: Array | None = None,
    layer_done: Callable[[int], object] | None = None,
) -> None:
    """Adds to `grads`, and empties `saved`. `order` is as in `kernels.embed_backward`.
    `layer_done` is told of each layer whose gradients are complete, so they can be sent off."""
    _check_grads(weights, grads)
    c, timed, final_norm = saved.pop()
    dsum = np.zeros_like(dstates)  # only the norm of the last sum was used
    dx, dy, dgate, dgain, _, _ = kernels.adaln_norm_backward(dsum, dstates, *final_norm)
    grads["final_gain"] += dgain
    dterms = _Sum(dx, dy, dgate)
    del dsum, dx, dy  # so that their memory is free as soon as `dterms` moves on

    dc = np.zeros_like(c)
    for index in reversed(range(config.layers_per_block)):
        w = _layer_weights(config, weights, index)
        dw = _layer_weights(config, grads, index)
        dterms, dmod = _layer_backward(dterms, w, dw, mix, saved.pop())
        dc += kernels.matmul(dmod, w["ada"].mT).sum(0)
        kernels.matmul(c.T, dmod, add_to=dw["ada"])
        dw["ada_bias"] += dmod.sum(1, keepdims=True)
        if layer_done:
            layer_done(index)

    for name, grad in _time_embedding_backward(dc, weights, timed).items():
        grads[name] += grad
    kernels.embed_backward(dterms.y, tokens, grads["embedding"], order)


# ---- Only masked tokens get logits, a chunk at a time: they would be a step's largest array ------


class Batch(NamedTuple):
    """Noisy rows, and the M masks at which they are scored. Lists of places are padded with -1."""

    tokens: Array  # (B, L)
    t: Array  # (B,) the fraction of each row that is masked
    order: Array  # (B * L,) all places, sorted by token
    places: Array  # (S, W) the masks, and
    owners: Array  # (S,) their rows: see `Wanted`
    scored: Array  # (M,) the indices into `places` that are not padding
    targets: Array  # (M,) what they hide
    shares: Array  # (M,) the weight of each in the gradient,
    loss_shares: Array  # (M,) and in the loss that is reported


CHUNK = 16_384  # rows of logits at a time


def _head_backward(
    x: Array, weights: Weights, grads: Weights, batch: Batch, chunk: int, loss: kernels.Loss | None
) -> tuple[Array, Array]:
    """With its forward: from the masks' states (M, D) to their losses, and the gradient of x."""
    table, dtable = weights["embedding"][:-1], grads["embedding"][:-1]
    losses, dx, _ = kernels.chunked_linear_loss_backward(
        batch.shares, x, table, batch.targets, chunk, loss, add_to=dtable
    )
    return losses, dx


def loss_and_grads(
    weights: Weights,
    grads: Weights,
    config: Config,
    batch: Batch,
    mix: Mix,
    chunk: int = CHUNK,
    layer_done: Callable[[int], object] | None = None,
    loss: kernels.Loss | None = None,
) -> Array:
    """`plain_loss_and_grads`: returns the loss, and adds its gradients to `grads`."""
    _check_grads(weights, grads)
    saved: list[_Saved] = []
    wanted = Wanted(batch.places, batch.owners)
    states = forward(weights, config, batch.tokens, batch.t, mix, wanted, saved)
    losses, dx = mix.head(_pick(states, batch.scored), weights, grads, batch, chunk, loss)
    dstates = _pick_backward(dx, batch.scored, states)
    del states, dx  # the backward can use their memory
    backward(dstates, weights, grads, config, batch.tokens, mix, saved, batch.order, layer_done)
    return (losses * batch.loss_shares).sum()


# ---- The noise of a step: `plain_mask`, with less chance in it -----------------------------------
#
# A row that is nearly all masks cannot be guessed, and one with nearly none gives little to learn
# from. So the masked fraction x is drawn from a bell (Hong et al., 2026): Beta(a, a), whose density
# is x^(a - 1) (1 - x)^(a - 1) times a constant. `bell` is that a. At 1 it is the lesson's draw.
#
# Independent draws would clump, and make the loss noisier than it need be. So cut 0..1 into as many
# slices of equal chance as the step has rows, and let each row draw uniformly within one of them:
#
#     0 |            |      |   |  |  |   |      |            | 1      stratified sampling
#          row 0       row 4  2   6  7  3    5       row 1
#
# Rows come in mirrored *couples*, one as far from the top as the other from the bottom. So every
# couple masks the same number of tokens: L + 1, with one band. GPUs that get whole couples then
# have equal work, and the same shapes in every step.
#
# The reported loss weights each row by its slice's width. That undoes the bell (importance
# sampling), so it is still the bound, or with several bands this band's part of it. The gradient
# gets no such weight, and keeps the bell.
#
# All this is a function of the seed, the step and the row's number. So it does not matter how a
# step is split over GPUs, and a run needs no state to go on from any step.


class Noise(NamedTuple):
    """What is to be hidden in some rows, and how much each place counts: see `Batch`."""

    masked: np.ndarray  # (B, L)
    t: np.ndarray  # (B,)
    shares: np.ndarray  # (B, L)
    loss_shares: np.ndarray  # (B, L)


def _band_of(config: Config, masked: Array, length: Array) -> Array:
    """The band for rows of `length` tokens, `masked` of which are masks."""
    return (length - masked) * config.diff_blocks_num // length


def _counts_in(config: Config, band: int) -> np.ndarray:
    """Every k that belongs to this band, ascending."""
    counts = np.arange(1, config.seq_len + 1)
    return counts[_band_of(config, counts, config.seq_len) == band]


def _step_rng(seed: int, step: int) -> np.random.Generator:
    """The number after a seed keeps its uses apart: 1 for a step's counts, 2 for the order of the
    rows, 3 for a row's places, and 4 and 5 for the validation's counts and places."""
    return np.random.default_rng([seed, 1, step])


@functools.lru_cache(16)
def _bell_edges(bell: float, slices: int) -> np.ndarray:
    """Where to cut 0..1. Nine tenths of the chance follow a Beta(bell, bell). The last tenth is
    flat, which keeps every noise level trained, and every weight at 10 or less."""
    grid = np.linspace(0, 1, 4097)
    x = (grid[:-1] + grid[1:]) / 2
    chances = 0.9 * kernels.softmax((bell - 1) * np.log(x * (1 - x))) + 0.1 / len(x)
    return np.interp(np.linspace(0, 1, slices + 1), np.append(0, chances.cumsum()), grid)


def _draw(rng: np.random.Generator, count: int, bell: float) -> tuple[np.ndarray, np.ndarray]:
    """`count` fractions between 0 and 1, couple by couple, and their weights, whose mean is 1."""
    edges = _bell_edges(bell, count)
    # A couple's first takes a slice of the lower half. The middle slice is for an odd one out.
    slices = np.append(rng.permutation(count // 2), count // 2)
    widths = np.diff(edges)[slices]
    firsts = edges[slices] + rng.random() * widths  # all are equally far into their slices
    seconds = 1 - firsts  # the bell is symmetric, so these lie in slices of the same widths
    fractions = np.stack([firsts, seconds], axis=1).ravel().clip(max=1 - 1e-15)
    return fractions[:count], count * widths.repeat(2)[:count]


def _keys(seeds: ArrayLike, length: int) -> np.ndarray:
    """A random number for each place of each row, by hashing. A row's seed may be several words."""
    words = np.array(seeds, np.uint64)
    words = words.reshape(len(words), -1).T[:, :, None]
    return kernels.scramble(*words, np.arange(length, dtype=np.uint64))


def _lowest(keys: np.ndarray, counts: ArrayLike) -> np.ndarray:
    """True at the lowest keys of each row, as many as its count. All masks are chosen here."""
    k = np.asarray(counts, int)[..., None]
    return (keys <= np.take_along_axis(np.sort(keys), k - 1, axis=-1)) & (k > 0)


def plain_noise(masked: np.ndarray, batch_size: int) -> Noise:
    """The lesson's objective: the mean over a row's masks, and then over all rows of the step."""
    k = masked.sum(1)
    shares = masked / (k.clip(1)[:, None] * batch_size)
    return Noise(masked, k / masked.shape[1], shares, shares)


class Step(NamedTuple):
    """All that a step's noise depends on."""

    seed: int
    number: int
    band: int
    batch_size: int  # its rows, on all GPUs together
    bell: float


def _row_keys(step: Step, numbers: np.ndarray, length: int) -> np.ndarray:
    return _keys([(step.seed, 3, step.number, number) for number in numbers], length)


def text_noise(config: Config, step: Step, numbers: np.ndarray) -> Noise:
    """For the step's rows of these numbers."""
    fractions, importance = _draw(_step_rng(step.seed, step.number), step.batch_size, step.bell)
    choices = _counts_in(config, step.band)
    counts = choices[(fractions[numbers] * len(choices)).astype(int)]  # k for each row
    masked = _lowest(_row_keys(step, numbers, config.seq_len), counts)
    noise = plain_noise(masked, step.batch_size)
    return noise._replace(loss_shares=noise.shares * importance[numbers, None])


def hide(config: Config, rows: np.ndarray, noise: Noise, dtype: DTypeLike = np.float32) -> Batch:
    """Hides the tokens, and does the bookkeeping that lets a GPU skip the rest, on the CPU. Lists
    are padded to round lengths, so that the same shapes come again."""
    _check_ids(config, rows)
    masked = noise.masked
    tokens = np.where(masked, config.mask_id, rows.astype(np.int32))
    narrow = tokens.astype(np.min_scalar_type(config.mask_id))  # NumPy sorts 16 bits much faster
    places, owners = _grouped(masked)
    real = rows[masked] != config.mask_id  # and not a short row's padding
    padding = 0, 128 - len(real) % 128
    return Batch(
        tokens=tokens,
        t=noise.t.astype(dtype),
        order=narrow.ravel().argsort(kind="stable").astype(np.int32),
        places=places,
        owners=owners,
        scored=np.pad(np.flatnonzero(places >= 0), padding, constant_values=-1).astype(np.int32),
        targets=np.pad(rows[masked] * real, padding).astype(np.int32),
        shares=np.pad(noise.shares[masked] * real, padding).astype(dtype),
        loss_shares=np.pad(noise.loss_shares[masked] * real, padding).astype(dtype),
    )


def _grouped(masked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's masks cut into groups of W, and the groups' owners."""
    B, L = masked.shape
    W = min(128, math.ceil(L / 2))
    counts = masked.sum(1)
    groups = np.maximum(1, (counts + W - 1) // W)
    # With W = 4, a couple's 10 masks may need 3 groups (4 + 6), or 4 (5 + 5). So that the shapes
    # recur, it always gets the most that it could need. Its second row owns the spare one.
    firsts, seconds = slice(0, -1, 2), slice(1, None, 2)
    most = (counts[firsts] + counts[seconds] + 2 * (W - 1)) // W
    groups[seconds] = np.maximum(groups[seconds], most - groups[firsts])

    padding = groups * W - counts
    padding_before = padding.cumsum() - padding
    slots = np.arange(counts.sum()) + padding_before.repeat(counts)
    places = np.full(groups.sum() * W, -1, np.int32)
    places[slots] = np.flatnonzero(masked)
    return places.reshape(-1, W), np.arange(B, dtype=np.int32).repeat(groups)


# ---- The validation loss: the bound itself, with no bell and no backward -------------------------
#
# k climbs evenly from 1 to L through the rows that are scored, so they pass through all bands.


def loss_terms(
    weights: Weights,
    config: Config,
    batch: Batch,
    mix: Mix,
    chunk: int = CHUNK,
    loss: kernels.Loss | None = None,
) -> Array:
    """The terms (M,) whose sum is the loss."""
    wanted = Wanted(batch.places, batch.owners)
    x = _pick(forward(weights, config, batch.tokens, batch.t, mix, wanted), batch.scored)
    losses = kernels.chunked_linear_loss(x, weights["embedding"][:-1], batch.targets, chunk, loss)
    return losses * batch.loss_shares


def _rows_of_terms(batch: Batch) -> np.ndarray:
    return batch.owners.repeat(batch.places.shape[1])[batch.scored]


def _climbing(numbers: np.ndarray, count: Array, seed: int, length: int) -> tuple[Array, Array]:
    """For these of `count` rows: the fraction to mask, and the keys of their places."""
    fractions = (numbers + np.random.default_rng([seed, 4]).random()) / count
    return fractions, _keys([(seed, 5, number) for number in numbers.tolist()], length)


def score_text(
    weights: Weights,
    config: Config,
    rows: np.ndarray,
    numbers: np.ndarray,
    count: int,
    seed: int,
    plain: bool = False,
) -> np.ndarray:
    """For these of `count` rows, (2, B): an estimate of -log p(row), and the number of its real
    tokens. `weights` has all bands. With `plain`, it is the lesson that finds the losses."""
    L = config.seq_len
    fractions, keys = _climbing(numbers, count, seed, L)
    masked = _lowest(keys, np.ceil(fractions * L))
    bands = _band_of(config, masked.sum(1).clip(1), L)
    xp = kernels.array_module(weights["embedding"])
    losses = np.zeros(len(rows))
    for band in np.unique(bands).tolist():
        some = bands == band
        w = select_band(weights, band)
        if plain:
            found, _ = plain_losses(w, config, xp.asarray(rows[some]), xp.asarray(masked[some]))
            losses[some] = kernels.to_host(found)
        else:
            batch = hide(config, rows[some], plain_noise(masked[some], batch_size=1))
            on_device = Batch(*map(xp.asarray, batch))
            terms = loss_terms(for_products(w), config, on_device, full_mix(config, w))
            losses[some] = np.bincount(_rows_of_terms(batch), kernels.to_host(terms), some.sum())
    return np.stack([L * losses, (rows != config.mask_id).sum(1)])


def score_part(
    score: Callable[[np.ndarray], np.ndarray], count: int, size: int, part: slice
) -> np.ndarray:
    """(2, count): `score(numbers)` for one rank's `part` of the rows, `size` at a time. The other
    rows get zeros, so that the ranks' results add up."""
    scores = np.zeros((2, count))
    for numbers in _dealt(np.arange(count)[part], size):
        scores[:, numbers] = score(numbers)
    return scores


def _dealt(numbers: np.ndarray, most: int) -> list[np.ndarray]:
    """In groups of `most` or fewer. Each takes rows from all over, and so about as many masks."""
    count = math.ceil(len(numbers) / most)
    return [numbers[first::count] for first in range(count)]


def nelbo(scores: np.ndarray) -> tuple[float, float]:
    """From all rows' scores: nats for each real token, and the standard error. Neighbouring rows
    have nearly the same k, so the noise shows in how much they differ."""
    nats, real = scores
    mean = nats.sum() / real.sum()
    variance_of_sum = (np.diff(nats - mean * real) ** 2).sum() / 2
    return float(mean), math.sqrt(variance_of_sum) / int(real.sum())


# ---- Sampling ------------------------------------------------------------------------------------


def sample(weights: Weights, config: Config, canvas: Sequence[int], seed: int) -> np.ndarray:
    """`plain_sample`, for a row of up to `seq_len` tokens. `weights` has all bands."""
    _check_ids(config, np.array(canvas))
    tokens = np.array(canvas, np.int32)
    rng = np.random.default_rng(seed)
    mix = full_mix(config, weights)
    narrow = for_products(weights)
    graphs = None if isinstance(weights["embedding"], np.ndarray) else kernels.Graphs()

    def guess(band: int, tokens: Array, t: Array, place: Array) -> Array:
        w = select_band(narrow, band)
        x = _pick(forward(w, config, tokens, t, mix), place)
        return kernels.matmul(x, w["embedding"][:-1].T, wide=True)[0]

    for place in rng.permutation(np.flatnonzero(tokens == config.mask_id)):
        k = int((tokens == config.mask_id).sum())
        t = np.full(1, k / len(tokens), np.float32)
        args = _band_of(config, k, len(tokens)), tokens[None], t, np.full(1, place, np.int32)
        logits = kernels.to_host(graphs.replay(guess, *args) if graphs else guess(*args))
        if np.isnan(logits).any():
            raise FloatingPointError("the model's logits are not finite")
        tokens[place] = np.argmax(logits + rng.gumbel(size=len(logits)))  # a draw from the softmax
    return tokens


# ---- For a trainer: the presets, and which optimizer takes which weight --------------------------


def sizes_at_depth(depth: int) -> dict[str, Any]:
    """One dial for a model's size. 12 is that of the MDLM paper."""
    return {
        "diff_blocks_num": 1,
        "layers_per_block": depth,
        "dim": 64 * depth,
        "heads": depth,
        "kv_heads": depth,
        "head_dim": 64,
        "mlp_dim": 32 * math.ceil(64 * depth * 8 / 3 / 32),
    }


_THREE_BANDS = {"diff_blocks_num": 3, "layers_per_block": 6, "mlp_dim": 1408}  # as cupydiff has it
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": sizes_at_depth(2) | {"seq_len": 64},
    "small": sizes_at_depth(6) | {"seq_len": 256},
    "base": sizes_at_depth(8) | _THREE_BANDS | {"seq_len": 2048},
}


def optimizer_groups(config: Config, weights: Weights) -> tuple[Weights, Weights, Weights]:
    """Parts weights, or their gradients, into Muon's matrices, AdamW's matrices, and the vectors
    that AdamW does not decay."""
    hidden: Weights = {}
    matrices: Weights = {}
    vectors: Weights = {}
    takers = {"muon": hidden, "adamw": matrices, "adamw, slow": matrices, "none": {}}
    takers["adamw, no decay"] = vectors
    table = _shared_table(config) | _band_table(config)
    for name, w in weights.items():
        optimizer = table[name.rpartition(".")[2]].optimizer  # a name may have a band, or none
        _require(optimizer in takers, f"{name} has {optimizer!r}: give one of {list(takers)}")
        takers[optimizer] |= _apart(config, name, w) if optimizer == "muon" else {name: w}
    return hidden, matrices, vectors


def _apart(config: Config, name: str, w: Array) -> Weights:
    """Muon must see each matrix alone, so those that are stored side by side become views."""
    if name.endswith("qkv"):
        keys_start = config.heads * config.head_dim
        values_start = keys_start + config.kv_heads * config.head_dim
        q, k, v = np.split(w, [keys_start, values_start], axis=-1)
        band = name.removesuffix("qkv")
        return {band + "q": q, band + "k": k, band + "v": v}
    if name.endswith("gate_up"):
        gate, up = np.split(w, 2, axis=-1)
        band = name.removesuffix("gate_up")
        return {band + "gate": gate, band + "up": up}
    return {name: w}


def adamw_factors(config: Config) -> dict[str, float]:
    """The weights that get only a part of AdamW's rate. AdamW moves every element by about its
    rate, and a product adds D of those up. time1, time2 and ada are three such products in a row,
    so at the embedding's rate a wide model's AdaLN would swing wildly. Theirs falls as 1 / D."""
    slow = [name for name, w in _whole_table(config).items() if w.optimizer == "adamw, slow"]
    return dict.fromkeys(slow, min(1, 64 / config.dim))


# ==== The core ends here. Below are the extensions, each through a seam of the core's. ============
#
#     Pairs, blocks, the tilt and the ring       change a step's `Noise`, before `hide`
#     Scoring, likelihoods and logits            for any config
#     Windows, blocks, the ring, the convolution  are other ops and wrappers in `Mix.attention`
#     Experts                                    are another `Mix.mlp`
#     FP8                                        is another product, MLP and head
#     The full sampler                           calls `forward`
#     Importers                                  make weights from other programs'

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace


def _without(table: _Table, unwanted: str) -> _Table:
    return {name: weight for name, weight in table.items() if name != unwanted}


_EXTENSIONS["qk_norm"] = lambda config, table: _without(table, "qk_gain")

# ---- Any noise: pairs and blocks, the tilt, and the ring's part of a row -------------------------
#
# A *pair* is a prompt and its response, in one row. The prompt is `given`: never masked, and never
# scored. With a `block_size`, each block of a row has a k of its own. A plain row is one block.


def _in_blocks(config: Config, x: np.ndarray) -> np.ndarray:
    """From (B, L) to (B, blocks, size)."""
    return x.reshape(len(x), -1, config.block_size or x.shape[1])


def _block_noise(config: Config, keys: np.ndarray, given: np.ndarray, counts: np.ndarray) -> Noise:
    """Masks so many free places of each block. A block's part of the row's loss is its part of
    the free places, and its masks share that equally."""
    last = np.iinfo(np.uint64).max
    masked = _lowest(_in_blocks(config, np.where(given, last, keys)), counts)
    n = _in_blocks(config, ~given).sum(2)
    parts = n / (n.sum(1, keepdims=True) * counts).clip(1)
    shares = (masked * parts[:, :, None]).reshape(given.shape)
    return Noise(masked.reshape(given.shape), counts.sum(1) / given.shape[1], shares, shares)


def _times(config: Config, shares: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """With a factor for each block, (B, blocks), or for each row, (B, 1)."""
    return (_in_blocks(config, shares) * factors[:, :, None]).reshape(shares.shape)


def _pair_or_block_noise(
    config: Config, step: Step, numbers: np.ndarray, given: np.ndarray, is_pairs: bool
) -> Noise:
    """`text_noise`, with a fraction for each block, and for rows with given tokens.

    With k uniform on 1..n, n times a row's loss bounds -log p(the rest | given). Only m of those k
    lie in this band. So take one of the m, and make up for the choice by bands * m / n."""
    n = _in_blocks(config, ~given).sum(2)
    cells = np.arange(step.batch_size * n.shape[1]).reshape(step.batch_size, -1)
    rng = _step_rng(step.seed, step.number)
    fractions, importance = _draw(rng, cells.size, step.bell)
    # Text is shuffled within rows, so that two rows keep whole couples. Pairs' shapes vary anyway.
    cells = rng.permuted(cells, axis=None if is_pairs else 1)[numbers]

    choices = _counts_in(config, step.band)
    m = np.searchsorted(choices, n, side="right")
    counts = np.where(m > 0, choices[(fractions[cells] * m).astype(int)], 0)
    noise = _block_noise(config, _row_keys(step, numbers, config.seq_len), given, counts)
    make_up = config.diff_blocks_num * m.sum(1, keepdims=True) / n.sum(1, keepdims=True).clip(1)
    shares = noise.shares * make_up / step.batch_size
    return noise._replace(shares=shares, loss_shares=_times(config, shares, importance[cells]))


def _tilted(config: Config, noise: Noise, given: np.ndarray, tilt: float) -> Noise:
    """Loss weighting, the bell's rival: few masks give a noisy gradient, so it is weighted by
    (2 * the masked fraction)^tilt. The reported loss is not."""
    fraction = _in_blocks(config, noise.masked).sum(2) / _in_blocks(config, ~given).sum(2).clip(1)
    return noise._replace(shares=_times(config, noise.shares, (2 * fraction) ** tilt))


def _hide_any(config: Config, rows: np.ndarray, noise: Noise) -> Batch:
    """`hide`. A block model is also shown the clean row, and has one t: see its section below."""
    if config.block_size:
        masked, shares, loss_shares = (
            np.hstack([x, np.zeros_like(x)])
            for x in (noise.masked, noise.shares, noise.loss_shares)
        )
        noise = Noise(masked, np.ones(len(rows)), shares, loss_shares)
        rows = np.hstack([rows, rows])
    return hide(config, rows, noise)


def _rounded_up(batch: Batch) -> Batch:
    """Where the number of masks varies, more padding lets a GPU replay what it has recorded. Spare
    groups are spread out, up to a multiple of an eighth of the most that there can be."""
    S, W = batch.places.shape
    spare = -S % (1 + batch.tokens.size // (8 * W))
    before = np.linspace(0, S, spare, endpoint=False, dtype=int)  # each joins that group's row
    places = np.insert(batch.places, before, -1, axis=0)

    more = 0, -len(batch.scored) % (128 * (1 + batch.tokens.size // 2048))
    scored = np.pad(batch.scored, more, constant_values=-1)
    scored[scored >= 0] = np.flatnonzero(places >= 0)
    return batch._replace(
        places=places,
        owners=np.insert(batch.owners, before, batch.owners[before]),
        scored=scored,
        targets=np.pad(batch.targets, more),
        shares=np.pad(batch.shares, more),
        loss_shares=np.pad(batch.loss_shares, more),
    )


class Ring(NamedTuple):
    """This rank holds the `rank`-th of `size` equal parts of each row. `shift(x)` sends x to the
    next rank of the ring, and returns what the one before has sent."""

    rank: int
    size: int
    shift: Callable[[Array], Array]


def _own_part(ring: Ring | None, length: int) -> slice:
    if ring is None:
        return slice(length)
    part = length // ring.size
    return slice(part * ring.rank, part * (ring.rank + 1))


def micro_batches(
    config: Config,
    rows: np.ndarray,
    band: int,
    seed: int,
    step: int,
    *,
    micro_batch_size: int | None = None,
    first: int = 0,
    batch_size: int | None = None,
    ring: Ring | None = None,
    given: np.ndarray | None = None,
    tilt: float = 0.0,
    row_weights: np.ndarray | None = None,
    bell: float = 1.0,
    masked: np.ndarray | None = None,
    loss_weights: np.ndarray | None = None,
) -> Iterator[Batch]:
    """A step's batches for any config, a few rows at a time. The rows may be those from `first` on
    of a step's `batch_size`. `masked` takes the draw's place. A row's gradient is multiplied by its
    one of `row_weights`, and its reported loss by its one of `loss_weights`."""
    _require(rows.shape[1] == config.seq_len, "rows must be `seq_len` long: pad with the mask id")
    _require(0 < bell < math.inf, "`bell` must be above 0")
    B = len(rows)
    whole = Step(seed, step, band, batch_size or B, bell)
    is_pairs = given is not None
    known = np.zeros(rows.shape, bool) if given is None else given
    mine = _own_part(ring, config.seq_len)
    size = micro_batch_size or B
    for start in range(0, B, size):
        part = np.arange(start, min(start + size, B))
        if masked is not None:
            noise = plain_noise(masked[part], whole.batch_size)
        elif is_pairs or config.block_size:
            noise = _pair_or_block_noise(config, whole, first + part, known[part], is_pairs)
        else:
            noise = text_noise(config, whole, first + part)

        if tilt:
            noise = _tilted(config, noise, known[part], tilt)
        if row_weights is not None:
            noise = noise._replace(shares=noise.shares * row_weights[part, None])
        if loss_weights is not None:
            noise = noise._replace(loss_shares=noise.loss_shares * loss_weights[part, None])
        noise = Noise(*(x if x.ndim == 1 else x[:, mine] for x in noise))
        batch = _hide_any(config, rows[part, mine], noise)
        yield _rounded_up(batch) if is_pairs or masked is not None else batch


# ---- Scoring, likelihoods and logits, for any config ---------------------------------------------

_Taken: TypeAlias = np.ndarray | tuple[np.ndarray, np.ndarray]  # rows, or rows and `given`


class Scorer:
    """`score_text` for any config. Of (rows, given), it estimates -log p(the rest | given).

    It starts `size` rows at a time, and waits for the GPU only when all are started, so the CPU
    masks some while the GPU scores others. Small batches want `graphs` too, as a step does."""

    def __init__(
        self,
        weights: Weights,
        config: Config,
        size: int,
        chunk: int = CHUNK,
        graphs: kernels.Graphs | None = None,
    ) -> None:
        self.config = config
        self.size = size
        self.graphs = graphs
        self.xp = kernels.array_module(weights["embedding"])
        self.positions = functools.cache(functools.partial(_positions, config, weights))

        def terms(band: int, length: int, lengths: Array, *batch: Array) -> Array:
            mix = _mix(config, self.positions(length, config.block_size > 0), lengths)
            w = for_products(select_band(weights, band))
            return loss_terms(w, config, Batch(*batch), mix, chunk)

        self._terms = terms

    def __call__(
        self,
        taken: _Taken,
        numbers: np.ndarray,
        count: int | np.ndarray,
        seed: int,
        lengths: np.ndarray | None = None,
    ) -> np.ndarray:
        """With `lengths` (B,), the rest of each row is given, and is padding that no token sees."""
        config = self.config
        rows, given = taken if isinstance(taken, tuple) else (taken, np.zeros(taken.shape, bool))
        B, L = rows.shape
        _require(L == config.seq_len or rows is not taken, "rows must be `seq_len` long: pad them")
        self.positions(L, config.block_size > 0)  # a graph could not record their making
        n = _in_blocks(config, ~given).sum(2)
        fractions, keys = _climbing(numbers, count, seed, L)
        counts = np.ceil(fractions[:, None] * n).astype(int)
        k = counts.sum(1)
        real = L if lengths is None else lengths
        bands = _band_of(config, k.clip(1), real)

        started = []
        for band in np.unique(bands).tolist():
            for some in _dealt(np.flatnonzero(bands == band), self.size):
                noise = _block_noise(config, keys[some], given[some], counts[some])
                batch = _hide_any(config, rows[some], noise._replace(t=(k / real)[some]))
                if self.graphs:
                    batch = _rounded_up(batch)
                    terms = self.graphs.replay(self._terms, band, L, None, *batch).copy()
                else:
                    padded = None if lengths is None else self.xp.asarray(lengths[some], np.int32)
                    terms = self._terms(band, L, padded, *map(self.xp.asarray, batch))
                started.append((some[_rows_of_terms(batch)], terms))
        losses = sum(np.bincount(owners, kernels.to_host(terms), B) for owners, terms in started)
        return np.stack([n.sum(1) * losses, (~given & (rows != config.mask_id)).sum(1)])


def score_rows(
    weights: Weights,
    config: Config,
    take: Callable[[np.ndarray], _Taken],
    count: int,
    *,
    seed: int = 0,
    micro_batch_size: int = 8,
    chunk: int = CHUNK,
    part: slice = slice(None),
) -> np.ndarray:
    """A `Scorer`'s results for all rows 0..count, which `take(numbers)` gives: see `score_part`."""
    scorer = Scorer(weights, config, micro_batch_size, chunk)

    def score(numbers: np.ndarray) -> np.ndarray:
        return scorer(take(numbers), numbers, count, seed)

    return score_part(score, count, 8 * micro_batch_size, part)


def log_likelihood(
    weights: Weights,
    config: Config,
    rows: Iterable[ArrayLike],
    given: Iterable[ArrayLike],
    *,
    samples: int = 128,
    seed: int = 0,
) -> np.ndarray:
    """For each row, an estimate of the lower bound on log p(the rest | given), in nats. Rows may
    have any lengths up to `seq_len`. One unknown token needs one pass, and is exact."""
    _require(samples > 0, "`samples` must be 1 or more")
    pairs = [(np.asarray(x), np.asarray(y, bool)) for x, y in zip(rows, given, strict=True)]
    fits = all(x.ndim == 1 and x.shape == y.shape and len(x) <= config.seq_len for x, y in pairs)
    _require(fits, "`rows` and `given` must both be (B, `seq_len` at most)")
    tokens = 4096 if isinstance(weights["embedding"], np.ndarray) else 65_536  # at a time

    # Neighbours in length go together, each as `samples` copies, and padded to the longest.
    waiting = sorted(range(len(pairs)), key=lambda i: -len(pairs[i][0]))
    bounds = np.zeros(len(pairs))
    while waiting:
        L = len(pairs[waiting[0]][0])
        L += -L % (config.block_size or 1)
        group = waiting[: max(1, tokens // (L * samples))]
        del waiting[: len(group)]
        ids = np.full((len(group), L), config.mask_id)
        known = np.ones(ids.shape, bool)
        lengths = np.array([len(pairs[i][0]) for i in group])
        for place, i in enumerate(group):
            ids[place, : lengths[place]], known[place, : lengths[place]] = pairs[i]

        counts = np.where(_in_blocks(config, ~known).sum(2).max(1) > 1, samples, 1)
        owners, numbers = np.nonzero(np.arange(samples) < counts[:, None])
        real = None if config.block_size else lengths[owners]  # a block sees no later one anyway
        scorer = Scorer(weights, config, 1 + tokens // L, chunk=4096)
        nats, _ = scorer((ids[owners], known[owners]), numbers, counts[owners], seed, real)
        bounds[group] = -np.bincount(owners, nats) / counts
    return bounds


def logits(weights: Weights, config: Config, tokens: np.ndarray) -> np.ndarray:
    """From ids (B, L), some of them masks, to logits (B, L, V - 1) on the host. Each row is at its
    own t and band. In a block model a token sees its own block and the earlier ones."""
    _check_ids(config, tokens)
    B, L = tokens.shape
    xp = kernels.array_module(weights["embedding"])
    mix = _mix(config, _positions(config, weights, L))
    bands = _band_of(config, (tokens == config.mask_id).sum(1).clip(1), L)
    result = np.empty((B, L, config.mask_id), np.float32)
    for band in np.unique(bands).tolist():
        w = for_products(select_band(weights, band))
        for some in _dealt(np.flatnonzero(bands == band), math.ceil(4096 / L)):
            ids = xp.asarray(tokens[some], np.int32)
            states = forward(w, config, ids, _noise_levels(config, w, ids), mix)
            result[some] = kernels.to_host(kernels.matmul(states, w["embedding"][:-1].T, wide=True))
    return result


def _noise_levels(config: Config, w: Weights, tokens: Array, lengths: Array = None) -> Array:
    """t for rows that are being filled in: the masked fraction of each row's real tokens."""
    dtype = w["final_gain"].dtype
    if config.block_size:
        return np.ones_like(tokens, dtype, shape=len(tokens))
    masks = (tokens == config.mask_id).sum(1, dtype=dtype)
    return masks / (tokens.shape[1] if lengths is None else lengths.astype(dtype))


# ---- Windows and blocks: the same attention, with a mask -----------------------------------------
#
# With a `window` W, i sees j if |i - j| <= W, or if either is one of the first `global_tokens`.
#
# A bidirectional model can cache nothing, since each new token changes all the others. With a
# `block_size`, text is written block by block from the left, by diffusion within each block, and
# finished blocks never change (Arriola et al., 2025). It trains on [noisy | clean] copies of a
# row, at the same positions: a noisy token sees its own block and the clean blocks before it, and a
# clean token the clean blocks up to its own. t is constant, since a cache must not depend on it.
#
#                     keys:  noisy    clean         each cell is a block of queries
#                            0 1 2    0 1 2         and a block of keys
#      queries:  noisy 0     x . .    . . .
#                      1     . x .    x . .
#                      2     . . x    x x .
#                clean 0     . . .    x . .
#                      1     . . .    x x .
#                      2     . . .    x x x


def _check_sight(config: Config, table: _Table) -> _Table:
    """These options have no weights."""
    if config.block_size:
        uneven = f"`block_size` {config.block_size} must divide `seq_len` {config.seq_len}"
        _require(config.seq_len % config.block_size == 0, uneven)
        _require(config.diff_blocks_num == 1, "`block_size` has one t, and so `diff_blocks_num` 1")
        _require(not config.global_tokens, "`global_tokens` would let `block_size` see ahead")
        _require(not config.conv_width, "`conv_width` would cross the edges of `block_size`")
    _require(config.window or not config.global_tokens, "`global_tokens` needs a `window`")
    return table


_EXTENSIONS.update(block_size=_check_sight, global_tokens=_check_sight)


def _spans(config: Config, positions: np.ndarray, length: int) -> np.ndarray:
    """The (start, stop) of the keys that each position sees, leaving global tokens aside."""
    start = np.zeros_like(positions)
    stop = np.full_like(positions, length)
    if config.block_size:
        stop = (positions // config.block_size + 1) * config.block_size
        start = np.maximum(start, stop - config.seq_len)  # no further back than in training
    if config.window:
        start = np.maximum(start, positions - config.window)
        stop = np.minimum(stop, positions + config.window + 1)
    return np.stack([start, stop], axis=1)


def _key_ranges(config: Config, length: int, doubled: bool = False) -> np.ndarray:
    """Two ranges of keys for each token of a row, or of its [noisy | clean] copies if `doubled`."""
    positions = np.arange(length)
    spans = _spans(config, positions, length)
    if doubled:
        block_start = positions[:, None] // config.block_size * config.block_size
        own_block = np.maximum(spans, block_start)
        earlier_blocks = length + np.minimum(spans, block_start)
        noisy = np.stack([own_block, earlier_blocks], axis=1)
        clean = np.stack([length + spans, np.zeros_like(spans)], axis=1)
        return np.concatenate([noisy, clean])
    spans[: config.global_tokens] = 0, length
    global_keys = np.broadcast_to([0, config.global_tokens], spans.shape)
    return np.stack([spans, global_keys], axis=1)


def _whole_rows(attention: Part) -> Part:
    """For attention that must run on all tokens: pick the wanted ones afterwards."""

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
        y, inner = attention.forward(w, h, Wanted())
        return _pick(y, wanted.places), (h, inner)

    def backward(dy: Array, w: Weights, grads: Weights, wanted: Wanted, saved: _Saved) -> Array:
        h, inner = saved
        return attention.backward(_pick_backward(dy, wanted.places, h), w, grads, Wanted(), inner)

    return Part(forward, backward)


class _Positions(NamedTuple):
    """What attention must know about rows of one length. It is made on the host, once."""

    rope: Array
    mask: kernels.Mask | None


def _positions(config: Config, weights: Weights, length: int, doubled: bool = False) -> _Positions:
    rope = _rope(config, weights, np.tile(np.arange(length), 2 if doubled else 1))
    if not (config.window or config.block_size):
        return _Positions(rope, None)
    ranges = _key_ranges(config, length, doubled)
    return _Positions(rope, kernels.make_mask(ranges, len(rope), rope))


def _mix(config: Config, positions: _Positions, lengths: Array = None) -> Mix:
    """With `lengths` (B,), the rest of each row is padding that no token sees. For sampling."""
    op = Part(
        functools.partial(kernels.attention, mask=positions.mask, lengths=lengths),
        functools.partial(kernels.attention_backward, mask=positions.mask),
    )
    attention = _attention(config, positions.rope, op, _ANY_PRODUCT)
    if positions.mask:
        attention = _whole_rows(attention)
    return _around(config, _with_conv(attention) if config.conv_width else attention)


def _around(config: Config, attention: Part) -> Mix:
    """With the MLP and the head for this config, whether its weights are in FP8 or not."""
    return Mix(attention, _experts(config) if config.experts else _ANY_MLP, _any_head_backward)


def make_mix(config: Config, weights: Weights, ring: Ring | None = None) -> Mix:
    """`full_mix` for any config: the mix for the batches that `micro_batches` makes."""
    if ring:
        return _ring_mix(config, weights, ring)
    return _mix(config, _positions(config, weights, config.seq_len, config.block_size > 0))


# ---- Ring attention (Liu et al., 2023): another op, for rows split over several ranks ------------
#
# A rank keeps its own queries while the keys and values go round, and merges what each shard gives.
# With the merged lse, the ordinary backward is right for each shard alone. A shard's gradients
# travel with it, and one more hop brings them home.


class _Hops(NamedTuple):
    shift: Callable[[Array], Array]
    masks: list[kernels.Mask | None]  # masks[n] is for the shard that is here after n hops


def _shards(hops: _Hops, k: Array, v: Array) -> Iterator[tuple[Array, Array, kernels.Mask | None]]:
    shard = np.concatenate([k, v], axis=2)
    for hop, mask in enumerate(hops.masks):
        if hop > 0:
            shard = hops.shift(shard)
        keys, values = np.split(shard, 2, axis=2)
        yield keys, values, mask


def _ring_attention(hops: _Hops, q: Array, k: Array, v: Array, owners: None) -> tuple[Array, Array]:
    parts = (kernels.attention(q, keys, values, mask=m) for keys, values, m in _shards(hops, k, v))
    out, lse = next(parts)
    for part, part_lse in parts:
        out, lse = kernels.merge_attention(np.stack([out, part]), np.stack([lse, part_lse]))
    return out, lse


def _ring_attention_backward(hops: _Hops, *inputs: Array, into: Sequence[Array]) -> None:
    """Its inputs are those of `kernels.attention_backward`."""
    dout, q, k, v, out, lse, _ = inputs
    dq = np.zeros_like(q, lse.dtype)  # the sums are in float32
    dshard = 0
    for keys, values, mask in _shards(hops, k, v):
        dq_here, dk, dv = kernels.attention_backward(dout, q, keys, values, out, lse, mask=mask)
        dq += dq_here
        dshard = hops.shift(dshard + np.concatenate([dk, dv], axis=2).astype(lse.dtype))
    dk, dv = np.split(dshard, 2, axis=2)
    for target, grad in zip(into, [dq, dk, dv], strict=True):
        target[...] = grad


def _ring_mix(config: Config, weights: Weights, ring: Ring) -> Mix:
    L = config.seq_len
    _require(L % ring.size == 0, f"`context_parallel` must divide `seq_len` {L}")
    _require(not config.block_size, "`context_parallel` cannot split a `block_size`")
    _require(not config.conv_width, "`context_parallel` cannot split a `conv_width`")
    part = L // ring.size
    mine = _own_part(ring, L)
    rope = _rope(config, weights, np.arange(L)[mine])
    ranges = _key_ranges(config, L)[mine]
    hops = _Hops(ring.shift, [])
    for hop in range(ring.size):
        first_key = (ring.rank - hop) % ring.size * part
        mask = kernels.make_mask(ranges - first_key, part, rope) if config.window else None
        hops.masks.append(mask)
    op = Part(
        functools.partial(_ring_attention, hops), functools.partial(_ring_attention_backward, hops)
    )
    return _around(config, _whole_rows(_attention(config, rope, op, _ANY_PRODUCT)))


# ---- The convolution wraps attention: first h += sum_i taps[i] * h[position - i] -----------------


def _with_taps(config: Config, table: _Table) -> _Table:
    _require(config.conv_width in (2, 3, 4), "`conv_width` must be 2, 3 or 4")
    return table | {"taps": _Weight((config.conv_width, config.dim), 0, 0, "adamw, no decay")}


_EXTENSIONS["conv_width"] = _with_taps


def _with_conv(attention: Part) -> Part:
    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
        taps = w["taps"].copy()
        taps[0] += 1  # which adds h itself
        y, inner = attention.forward(w, kernels.causal_conv(h, taps), wanted)
        return y, (h, taps, inner)

    def backward(dy: Array, w: Weights, grads: Weights, wanted: Wanted, saved: _Saved) -> Array:
        h, taps, inner = saved
        dh = attention.backward(dy, w, grads, wanted, inner)
        dh, dtaps, _ = kernels.causal_conv_backward(dh, h, taps)
        grads["taps"] += dtaps
        return dh

    return Part(forward, backward)


# ---- Experts, as `Mix.mlp`, balanced with no loss (Wang et al., 2024) ----------------------------
#
# A router scores the experts for each token, and the token goes through the best few. Left alone,
# it would keep to its first favourites. So each expert has a bias, which takes part in the choice
# only, and which `balance_experts` moves against the expert's load. The loss has no slope along
# that bias. Its place among the gradients counts the load instead, which is then summed over
# micro-batches and ranks with the rest.


def _with_experts(config: Config, table: _Table) -> _Table:
    """An expert has two matrices where the MLP has three, so this width costs about the same."""
    X, D, K = config.experts, config.dim, config.experts_per_token
    _require(K <= X, f"`experts_per_token` is {K}, more than `experts`: lower it")
    F = 8 * math.ceil(1.5 * config.mlp_dim / K / 8)
    return _without(table, "gate_up") | {
        "router":      _Weight((D, X),    0, D**-0.5, "adamw"),
        "router_bias": _Weight((X,),      0, 0,       "none"),
        "up":          _Weight((X, D, F), 0, D**-0.5, "muon"),
        "down":        _Weight((X, F, D), 0, F**-0.5, "muon"),
    }  # fmt: skip


_EXTENSIONS["experts"] = _with_experts
_LARGE.update(["router", "up"])


def _experts(config: Config) -> Part:
    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
        rows = _by_token(h)
        logits = kernels.matmul(rows, w["router"], wide=True)  # (N, X)
        scores, chosen = kernels.route(logits, w["router_bias"], config.experts_per_token)
        if wanted.places is not None:  # padding is no load: its amount depends on the split
            chosen = np.where(wanted.places.reshape(-1, 1) >= 0, chosen, -1)
        y, load, inner = kernels.experts(rows, scores, chosen, w["up"], w["down"])
        return y.reshape(h.shape), (rows, scores, chosen, load, inner)

    return Part(forward, _experts_backward)


def _experts_backward(
    dy: Array, w: Weights, grads: Weights, wanted: Wanted, saved: _Saved
) -> Array:
    rows, scores, chosen, load, inner = saved
    dh, dscores, dup, ddown = kernels.experts_backward(
        _by_token(dy), scores, w["up"], w["down"], inner
    )
    dlogits = kernels.route_backward(dscores, scores, chosen, len(load)).astype(rows.dtype)
    kernels.matmul(dlogits, w["router"].T, add_to=dh)
    kernels.matmul(rows.T, dlogits, wide=True, add_to=grads["router"])
    grads["up"] += dup
    grads["down"] += ddown
    grads["router_bias"] += load.astype(scores.dtype)
    return dh.reshape(dy.shape)


def balance_experts(weights: Weights, grads: Weights, rate: float = 1e-3) -> Array:
    """Call this once a step, before anything else reads `grads`, where it leaves the bias's true
    gradient: zero. Returns each expert's load over its layer's mean, (layers, experts)."""
    load = grads["router_bias"]
    relative = load * load.shape[1] / load.sum(1, keepdims=True).clip(1)
    weights["router_bias"] -= rate * np.sign(relative - 1)
    load.fill(0)
    return relative


# ---- FP8: the product, the MLP and the head with 8-bit operands ----------------------------------
#
# kernels.py explains the formats and the scales. As with a GPU's arrays, the type picks the path:
# a weight that is an `Fp8` has its three products in FP8, one forward and two backward. The stored
# weights, the gradients' sums and attention itself stay as they are.

_IN_FP8 = {"qkv", "out", "gate_up", "down"}


def for_fp8(weights: Weights) -> Weights:
    """`for_products` for `loss_and_grads` in FP8. The layers of a band share each matrix's scale.
    The embedding stays as it is for looking up tokens. The cross-entropy's head takes a copy,
    and a head with any other loss does without FP8."""
    large = [name for name in weights if name.rpartition(".")[2] in _IN_FP8]
    _require(all(weights[name].ndim == 3 for name in large), "`fp8` has no form for `experts`")
    narrow = for_products({name: w for name, w in weights.items() if name not in large})
    narrow["fp8_table"] = kernels.to_fp8(narrow["embedding"][:-1])
    return narrow | {name: kernels.to_fp8(weights[name]) for name in large}


def _any_product(x: Array, w: Array) -> tuple[Array, Array]:
    return kernels.matmul_fp8(x, w) if isinstance(w, kernels.Fp8) else _PRODUCT.forward(x, w)


def _any_product_backward(dy: Array, x: Array, w: Array, add_to: Array) -> tuple[Array, Array]:
    backward = kernels.matmul_fp8_backward if isinstance(w, kernels.Fp8) else _PRODUCT.backward
    return backward(dy, x, w, add_to)


def _any_mlp(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
    if not isinstance(w["down"], kernels.Fp8):
        return _mlp(w, h, wanted)
    y, inner = kernels.swiglu_fp8(_by_token(h), w["gate_up"], w["down"])
    return y.reshape(h.shape), (inner,)


def _any_mlp_backward(
    dy: Array, w: Weights, grads: Weights, wanted: Wanted, saved: _Saved
) -> Array:
    if not isinstance(w["down"], kernels.Fp8):
        return _mlp_backward(dy, w, grads, wanted, saved)
    sums = grads["gate_up"], grads["down"]
    dh, _, _ = kernels.swiglu_fp8_backward(_by_token(dy), w["gate_up"], w["down"], saved[0], sums)
    return dh.reshape(dy.shape)


def _any_head_backward(
    x: Array, weights: Weights, grads: Weights, batch: Batch, chunk: int, loss: kernels.Loss | None
) -> tuple[Array, Array]:
    if "fp8_table" not in weights or loss:
        return _head_backward(x, weights, grads, batch, chunk, loss)
    losses, dx, _ = kernels.head_fp8_backward(
        batch.shares, x, weights["fp8_table"], batch.targets, chunk, grads["embedding"][:-1]
    )
    return losses, dx


_ANY_PRODUCT = Part(_any_product, _any_product_backward)
_ANY_MLP = Part(_any_mlp, _any_mlp_backward)


# ==== The sampler with all its options ============================================================
#
# Guess at the holes, score the guesses, keep the best, and look again. This adds `complete` and
# `generate`, which meet the core at `forward`, and hand it a `Mix`. From the bottom up:
#
#     _State     holds a batch, and makes one pass over it                      on the device
#     _passes    decides which rows take the next pass, on which places         on the host
#     Sampler    sorts canvases into batches, and keeps what the next call can use
#     _best_of   has the sampler write several candidates, and picks one
#
# All that a pass needs lives on the device, so a GPU replays it as one CUDA graph. The noise
# depends on the seed, the sample's number and the position alone, so no row affects another.

# ---- What can be asked for -----------------------------------------------------------------------
#
# This adds `Sampling`, whose fields are the command's flags. Its seam is `ORDERS`: add a row there.


def _margin(logits: Array, tokens: Array) -> Array:
    """How far the likeliest token is ahead of the next (Kim et al., 2025)."""
    p = kernels.softmax(logits)
    is_likeliest = kernels.array_module(p).arange(p.shape[1]) == p.argmax(1)[:, None]
    return p.max(1) - (p * ~is_likeliest).max(1)


def _certainty(logits: Array, tokens: Array) -> Array:
    """Minus the entropy."""
    p = kernels.softmax(logits)
    return (p * np.log(p + 1e-30)).sum(1)


# An order scores holes by their logits (N, V) and their drawn tokens (N,). The highest go first.
ORDERS: dict[Any, Callable[[Array, Array], Array] | None] = {
    "random": None,  # these two need no look at the model: see `_fronts`
    "fronts": None,
    "confidence": kernels.selective_log_softmax,
    "margin": _margin,
    "entropy": _certainty,
}


@dataclass(frozen=True, kw_only=True)
class Sampling(Checked):
    """By default one hole is filled a step, in a random order: the model's own distribution. With
    fewer `steps` than holes, the default order is fronts."""

    seed: int = setting("of the noise", 0, least=0, most=2**64 - 1)
    steps: int | None = setting("passes through the model (default: one a hole)", None)
    order: str | None = setting(
        "of the holes (default: random; fronts with --steps; eval confidence)", None, choices=ORDERS
    )
    threshold: float | None = setting("fill all holes this sure at once", None, least=1e-9, most=1)
    temperature: float = setting("0 is greedy (default: 1; eval 0)", 1.0, least=0)
    top_k: int | None = setting("draw from the k likeliest tokens (default: all)", None)
    top_p: float = setting("draw from this much probability", 1.0, least=1e-9, most=1)
    speculate: int = setting("steps to draft ahead of each pass", 0, least=0, most=1024)
    no_cache: bool = setting("recompute a block model's past in every pass", False)
    guidance: float = setting("how far to push towards the prompt", 0.0, least=0)
    span: int | None = setting("fill this many holes from the left at a time (default: all)", None)
    end_bias: float = setting("added to the end token's logit", 0.0, least=-(2**31))
    best_of: int = setting("write N, and keep the best by pseudo-likelihood", 1, most=2**20)
    candidates: int | None = setting("draw only ids below this, in a padded vocabulary", None)
    end: int | None = setting("stop at this token, which the holes left become too", None, least=0)
    allowed: Iterable[int] | None = setting("draw only these ids", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.allowed is not None:  # a tuple can be hashed
            ids = np.array(list(self.allowed) if isinstance(self.allowed, Iterable) else [])
            are_ids = ids.ndim == 1 and ids.dtype.kind in "iu" and ids.min() >= 0
            _require(are_ids, "`allowed` allows nothing, or is no list of ids")
            object.__setattr__(self, "allowed", tuple(np.unique(ids).tolist()))
        _require(self.order == "confidence" or not self.threshold, "`threshold` is by confidence")
        _require(not (self.guidance and self.speculate), "`guidance` takes no `speculate`")
        _require(self.end is not None or not self.end_bias, "`end_bias` needs an `end` token")
        is_random = self.temperature > 0 or self.order in (None, "random")
        all_alike = f"`best_of` has nothing to choose from at `temperature` 0 by {self.order}"
        _require(is_random or self.best_of == 1, all_alike)


def _logit_bias(config: Config, how: Sampling) -> np.ndarray:
    """`allowed` and `end_bias` are one vector that is added to the logits."""
    bias = np.zeros(config.mask_id, np.float32)
    if how.allowed:
        _require(max(how.allowed) < len(bias), f"`allowed` must hold ids below {len(bias)}")
        bias[:] = -np.inf
        bias[list(how.allowed)] = 0
    if how.end is not None and how.end_bias:
        _require(how.end < len(bias), f"`end` must be an id below {len(bias)}")
        bias[how.end] += how.end_bias
    bias = bias[: how.candidates]
    _require(np.isfinite(bias).any(), "`allowed` allows nothing that can be drawn")
    return bias


# ---- On the device: one pass ---------------------------------------------------------------------
#
# This adds the step of `sample` for many rows and holes at once, with guidance and speculation. It
# calls `forward`, and asks through `Wanted` for only the holes that it may fill. A graph records
# all of `step`, so nothing in it may sort, or bring a number to the host.


class _Canvases(NamedTuple):
    """A batch on the host. A block model's rows are made whole blocks, with more holes. Then rows
    of different lengths are padded on the right, with id 0."""

    ids: np.ndarray  # (B, W)
    lengths: np.ndarray  # (B,) of the canvases as they were given
    real: np.ndarray  # (B, W) False for the padding, which the model does not see
    keys: np.ndarray  # (B, W) the noise of each place
    traced: np.ndarray  # (B,) True for the row that a trace shows, if it is among these


def _after_the_prompt(ids: np.ndarray, real: np.ndarray, mask_id: int) -> np.ndarray:
    """The holes that no given token follows. An end token there ends the text."""
    given = real & (ids != mask_id)
    return real & (given[:, ::-1].cumsum(1)[:, ::-1] == 0)


class _View(NamedTuple):
    """What the state knows about some of its places: (rows, width) each, in int32."""

    canvas: Array
    steps_left: Array  # for a hole that *waits* to be filled now, the steps that are left. Else 0
    rank: Array  # in an order that needs no look at the model: the highest goes first
    stop: Array  # the end token where that would end the text, and else no token
    given: Array  # 1 for the prompt's tokens
    real: Array  # 0 for padding
    at: Array  # the place's offset in the state: row * W + position


class _Plan(NamedTuple):
    """The sizes of a pass. A GPU records a graph for each plan."""

    width: int  # places that the model sees of each row
    most: int = 1  # holes that a row may fill, unless they pass a threshold
    asked: int = 1  # holes that the model is asked about
    drafts: int = 0  # steps to speculate ahead
    bands: tuple[int, ...] = (0,)  # a second one is for guidance's pass without the prompt
    padded: bool = False  # whether a row may end before `width`


class _State:
    """A batch of canvases on the device, and one spare row, whose copies pad a pass to a number of
    rows that recurs. Its arrays stay where they are, so its graphs work for batch after batch."""

    def __init__(
        self, weights: Weights, config: Config, how: Sampling, B: int, W: int, pages: int
    ) -> None:
        self.bands = [select_band(weights, band) for band in range(config.diff_blocks_num)]
        self.config = config
        self.how = how
        self.xp = xp = kernels.array_module(weights["embedding"])
        bias = _logit_bias(config, how)
        self.bias = xp.asarray(bias) if bias.any() else None
        self.positions: dict[int, _Positions] = {}  # by a pass's width
        page = config.block_size, 2 * config.kv_heads, config.head_dim  # the keys, then the values
        like = self.bands[0]["qkv"]
        self.pages = np.zeros_like(like, shape=(config.layers_per_block, pages, *page))

        shape = B + 1, W
        self.planes = xp.zeros((len(_View._fields), *shape), np.int32)  # one gather makes a view
        self.whole = _View(*self.planes)
        self.keys = xp.zeros(shape, np.uint64)
        self.tokens = xp.zeros(shape, np.int32)  # the last guesses, where a later step needs them,
        self.scores = xp.zeros(shape, np.float32)  # and how the order scored them
        self.draft_counts = xp.zeros(2, int)  # how many were made, and how many accepted
        self.is_forced = False

    def load(self, batch: _Canvases, forced: np.ndarray | None) -> None:
        """`forced` tokens (B, W), unless they are masks, are taken in the place of draws. `scores`
        then keeps the log-probability that each had in the pass that filled its hole."""
        spare_row = (0, 1), (0, 0)
        canvas = np.pad(batch.ids, spare_row)
        real = np.pad(batch.real, spare_row, constant_values=True)
        given = real & (canvas != self.config.mask_id)
        stop = np.full(canvas.shape, -2)
        if self.how.end is not None:
            stop[_after_the_prompt(canvas, real, self.config.mask_id)] = self.how.end
        zeros = np.zeros_like(canvas)  # each stage sets its steps and its ranks
        at = np.arange(canvas.size).reshape(canvas.shape)
        whole = _View(canvas, zeros, zeros, stop, given, real, at)
        self.planes[...] = self.xp.asarray(np.array(whole, np.int32))
        self.keys[:-1] = self.xp.asarray(batch.keys)
        for array in self.tokens, self.scores, self.draft_counts, self.pages:
            array.fill(0)
        self.is_forced = forced is not None
        if self.is_forced:
            self.tokens[:-1] = self.xp.asarray(forced)

    def step(self, plan: _Plan, offsets: Array, *paging: Array) -> None:
        """One pass, on `plan.width` places from each of the `offsets` (rows, 1)."""
        places = offsets + self.xp.arange(plan.width)
        view = _View(*self.planes.reshape(len(self.planes), -1).take(places, axis=1))
        if self.how.speculate:
            view = self._speculate(view, plan, paging)
        else:
            view = self._keep(view, *self._guess(view, plan, paging), plan.most)
        self.whole.canvas.ravel()[view.at] = view.canvas
        self.whole.steps_left.ravel()[view.at] = view.steps_left

    def _guess(self, view: _View, plan: _Plan, paging: Sequence[Array]) -> tuple[Array, Array]:
        """A token and a score for each row's next holes, laid out like the view."""
        config, how, canvas = self.config, self.how, view.canvas
        tokens = np.zeros_like(canvas)
        scores = view.rank.astype(np.float32)
        if plan.asked == plan.width:
            places = self.xp.arange(canvas.size, dtype=np.int32).reshape(canvas.shape)
        else:
            places = kernels.radix_select(scores * (view.steps_left > 0), plan.asked)
            places += self.xp.arange(0, canvas.size, plan.width, np.int32)[:, None]
        lengths = view.real.sum(1, dtype=np.int32) if plan.padded else None
        if paging:
            mix = _cached_mix(config, self.pages, *paging)
        else:
            mix = _mix(config, self.positions[plan.width], lengths)

        def model(ids: Array, band: int) -> Array:
            w = self.bands[band]
            t = _noise_levels(config, w, ids, lengths)
            return _by_token(forward(w, config, ids, t, mix, Wanted(places)))

        x = model(canvas, plan.bands[0])
        if how.guidance:  # logits are linear in x, so x can be pushed instead
            no_prompt = np.where(view.given > 0, config.mask_id, canvas)
            away = x.astype(np.float32) - model(no_prompt, plan.bands[1]).astype(np.float32)
            x = (x + how.guidance * away).astype(x.dtype)

        table = self.bands[0]["embedding"][:-1][: how.candidates]
        order = ORDERS.get(how.order)
        chunk = max(1, 2**24 // len(table))  # rows of logits at a time
        for start in range(0, len(x), chunk):
            part = places.ravel()[start : start + chunk]
            logits = kernels.matmul(x[start : start + chunk], table.T, wide=True)
            if self.bias is not None:
                logits += self.bias
            at = view.at.take(part)
            new = kernels.draw(logits, self.keys.take(at), how.temperature, how.top_k, how.top_p)
            if self.is_forced:
                forced = self.tokens.take(at)
                new = np.where(forced == config.mask_id, new, forced)
                log_p = kernels.selective_log_softmax(logits, new)
                waits = view.steps_left.take(part)
                self.scores.ravel()[at] = np.where(waits, log_p, self.scores.take(at))
            tokens.ravel()[part] = new
            if order:  # minus infinity is kept for places that do not wait
                scores.ravel()[part] = np.maximum(order(logits, new), -1e38)
        return tokens, scores

    def _keep(self, view: _View, tokens: Array, scores: Array, most: int) -> _View:
        """Fills each row's best holes: as many as spread those that wait over the steps left."""
        rows, width = tokens.shape
        waiting = view.steps_left > 0
        if most == 1:  # the usual case, in fewer ops
            due = waiting.any(1)
        else:
            due = (waiting.sum(1) - 1) // np.maximum(view.steps_left.max(1), 1) + 1  # rounded up
        scores = np.where(waiting, scores, np.float32(-np.inf))
        picks = kernels.radix_select(scores, due, most=most)

        chosen = self.xp.zeros((rows, 1 + width), bool)  # a spare first column takes the -1s
        row_starts = self.xp.arange(1, chosen.size, 1 + width)[:, None]
        chosen.ravel()[row_starts + picks] = picks >= 0
        chosen = chosen[:, 1:]
        if self.how.threshold:
            chosen |= scores >= math.log(self.how.threshold)

        view = view._replace(canvas=np.where(chosen, tokens, view.canvas))
        done = chosen if self.how.end is None else chosen | self._ended(view)
        return view._replace(steps_left=np.where(done, 0, view.steps_left - waiting))

    def _ended(self, view: _View) -> Array:
        """Whether each row has an end token before its first hole: (rows, 1)."""
        first_hole = view.at[:, :1] + (view.canvas == self.config.mask_id).argmax(1)[:, None]
        return ((view.canvas == view.stop) & (view.at < first_hole)).any(1, keepdims=True)

    def _speculate(self, view: _View, plan: _Plan, paging: Sequence[Array]) -> _View:
        """Speculative decoding, with the model as its own draft. The noise is fixed, so the last
        pass's guesses are a good guess at the next ones. Take some steps on those, and put all the
        drafted canvases through one pass. Wherever a true step arrives at a drafted canvas, in the
        same band, its next pass is done already.

            drafted from old guesses    now  ->  A  ->  B          one pass guesses at all three
            true steps                  now  ->  A  ->  C          two steps for that pass
        """
        rows = len(view.at)
        tokens = self.tokens.take(view.at)
        scores = self.scores.take(view.at)
        chain = [view]
        for _ in range(plan.drafts):
            chain.append(self._keep(chain[-1], tokens, scores, plan.most))
        planes = self.xp.empty((len(view), len(chain), rows, plan.width), np.int32)
        for n, draft in enumerate(chain):  # a graph cannot record a `stack` of over eight arrays
            planes[:, n] = np.stack(draft)
        stacked = _View(*planes.reshape(len(view), -1, plan.width))
        new_tokens, new_scores = self._guess(stacked, plan, paging)
        holes = (stacked.canvas == self.config.mask_id).sum(1)
        bands = _band_of(self.config, holes, stacked.real.sum(1))

        on_track = True
        for n, draft in enumerate(chain):
            own = slice(n * rows, (n + 1) * rows)
            unfinished = draft.steps_left.any(1)
            arrived = (draft.canvas == view.canvas).all(1) & (bands[own] == bands[:rows])
            on_track &= unfinished & arrived
            if n > 0:
                self.draft_counts += np.stack([unfinished, on_track]).sum(1)
            accept = functools.partial(np.where, on_track[:, None])  # the first, or else the second
            tokens = accept(new_tokens[own], tokens)
            scores = accept(new_scores[own], scores)
            after = self._keep(draft, tokens, scores, plan.most)
            view = view._replace(
                canvas=accept(after.canvas, view.canvas),
                steps_left=accept(after.steps_left, view.steps_left),
            )
        self.tokens.ravel()[view.at] = tokens
        self.scores.ravel()[view.at] = scores
        return view

    def look(self) -> tuple[np.ndarray, np.ndarray]:
        """All that the host learns of each row: how many holes wait, and whether it has ended."""
        view = self.whole
        report = [(view.steps_left > 0).sum(1), self._ended(view)[:, 0], view.canvas.min(1)]
        stacked = np.stack([x.astype(int) for x in report])
        waiting, ended, least_id = kernels.to_host(stacked)[:, :-1]
        if least_id.min() < 0:  # which is how `kernels.draw` reports a NaN
            raise FloatingPointError("the model's logits are not finite")
        return waiting, ended > 0

    def fetch(self) -> np.ndarray:
        """The canvases, with an end in each hole of a row that has ended."""
        view = self.whole
        after_the_end = self._ended(view) & (view.canvas == self.config.mask_id)
        return kernels.to_host(np.where(after_the_end, view.stop, view.canvas))[:-1]


# ---- A block model's KV cache, as another `Mix.attention` ----------------------------------------
#
# The keys and values of finished blocks never change, so they are kept: a *page* for each block, as
# in paged attention. Every pass over a block writes its page, so one more pass when the block is
# finished leaves the true ones there. A row's pages are a ring buffer: a block that has gone out of
# sight gives its page to a new one. The rows' common beginning is stored once.


def _page_table(config: Config, ids: np.ndarray) -> np.ndarray:
    """The page of each block, (B + 1, blocks). The last page is the spare row's."""
    size = config.block_size
    B, W = ids.shape
    is_common = (ids == ids[0]).all(0) & (ids[0] != config.mask_id)
    in_sight = min(config.window or config.seq_len, config.seq_len - size)  # earlier tokens
    per_row = math.ceil(in_sight / size) + 1
    blocks = np.arange(W // size)
    owners = np.where(blocks < is_common.argmin() // size, 0, np.arange(B + 1)[:, None])
    slots = owners * per_row + blocks % per_row
    slots[B] = B * per_row
    _, table = np.unique(slots, return_inverse=True)  # numbers them with no gaps
    return table.reshape(slots.shape).astype(np.int32)


def _paging(
    config: Config, table: np.ndarray, rows: np.ndarray, block: int, drafts: int, dtype: DTypeLike
) -> list[np.ndarray]:
    """What `_cached_mix` must know for a pass over this block of these rows, followed by their
    drafts. Each draft writes a page of its own, after those of the table."""
    seen = np.tile(table[rows], (1 + drafts, 1))
    seen[len(rows) :, block] = table[-1, 0] + 1 + np.arange(len(rows) * drafts)
    positions = block * config.block_size + np.arange(config.block_size)
    rope = kernels.rope_table(positions, config.head_dim, config.rope_theta)
    spans = _spans(config, positions, 0)
    return [rope.astype(dtype), seen, seen[:, block], spans.astype(np.int32)]


def _cached_mix(
    config: Config,
    all_pages: Array,
    rope: Array,  # (block_size, E)
    table: Array,  # (rows, blocks) the page of each block
    fresh: Array,  # (rows,) the page that this pass writes
    spans: Array,  # (block_size, 2) the keys that each place sees
) -> Mix:
    """For one pass: the layers call it in order, and each takes the next set of pages."""
    layers = iter(all_pages)

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, None]:
        B, L, _ = h.shape
        qkv = kernels.matmul(h, w["qkv"]).reshape(B, L, -1, config.head_dim)
        _, k, v = kernels.qk_norm_rope(qkv, w.get("qk_gain"), rope, config.heads, config.norm_eps)
        pages = next(layers)
        pages[fresh] = np.concatenate([k, v], axis=2)
        raw_q = qkv[:, :, : config.heads]  # the op norms and rotates the queries itself
        gain = w["qk_gain"][0] if config.qk_norm else None
        out = kernels.decode_attention(raw_q, gain, rope, pages, table, spans, config.norm_eps)
        out = _pick(out.reshape(B, L, -1), wanted.places)
        return kernels.matmul(out, w["out"]), None

    def refuse(*_: object) -> None:
        raise SettingError("the cache is for sampling: it has no backward")

    return _around(config, Part(forward, refuse))


# ---- On the host: which pass comes next ----------------------------------------------------------
#
# This adds long canvases, blocks, spans and bands, which `step` knows only by its plan and offsets.
# Holes are filled in *stages*, each before any later one: those of one window, block or span.


def _next_stage(
    config: Config, how: Sampling, batch: _Canvases, todo: np.ndarray
) -> tuple[np.ndarray, int, np.ndarray]:
    """Where the model's view of each row starts, how wide it is, and the stage's holes (B, W)."""
    B, W = todo.shape
    first_hole = np.where(todo.any(1), todo.argmax(1), W - 1)
    if config.block_size:  # all rows go block by block together
        stop = (first_hole.min() // config.block_size + 1) * config.block_size
        width = int(stop) if how.no_cache else config.block_size
        starts = np.full(B, stop - width)
    else:  # a long canvas is seen through a window that is centred on the next hole
        width = min(W, config.seq_len)
        starts = (first_hole - config.seq_len // 2).clip(0, (batch.lengths - width).clip(0))
    now = todo & (np.arange(W) < starts[:, None] + width)
    if how.span:
        spans = ((batch.ids == config.mask_id).cumsum(1) - 1) // how.span
        now &= spans == np.take_along_axis(spans, first_hole[:, None], 1)
    return starts, width, now


def _fronts(holes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The step in which each hole is filled. Holes of one step are drawn as if they had nothing to
    do with each other. That costs little if they are far apart, and each has a known neighbour. So
    cut the holes into stretches, and write all of those at once, each from its left:

        12 holes in 4 steps     T o ░ ░ ░ ░ ░ ░ ░ ░ ░ ░ ░ ░
                                    0 1 2 3 0 1 2 3 0 1 2 3
    """
    return (holes.cumsum(1) - 1) % steps[:, None].clip(1)


def _round_up(count: int) -> int:
    """To a power of two, so that shapes recur."""
    return 1 << int(count - 1).bit_length()


def _passes(
    state: _State,
    batch: _Canvases,
    table: np.ndarray | None,
    graphs: kernels.Graphs | None,
    tally: Counter[str],
) -> Iterator[_State]:
    """Fills the state's holes, and yields it after each pass. `table` is the cache's, if any."""
    config, how, w = state.config, state.how, state.bands[0]
    B, W = batch.ids.shape

    def run(plan: _Plan, rows: np.ndarray, starts: np.ndarray) -> None:
        tally["forward_passes"] += len(plan.bands)
        tally["forward_tokens"] += len(plan.bands) * len(rows) * (1 + plan.drafts) * plan.width
        if graphs:  # add copies of the spare row
            rows = np.append(rows, np.full(min(B, _round_up(len(rows))) - len(rows), B))
        offsets = rows * W + np.append(starts, 0)[rows]
        arrays = [offsets[:, None]]
        if table is not None:
            block = starts[0] // plan.width
            arrays += _paging(config, table, rows, block, plan.drafts, w["final_gain"].dtype)
        elif plan.width not in state.positions:
            state.positions[plan.width] = _positions(config, w, plan.width)
        if graphs:
            graphs.replay(state.step, plan, *arrays)
        else:
            state.step(plan, *arrays)

    # Looking at a GPU's state waits for it. So where the host knows the next passes, it sends off
    # several.
    sends_ahead = graphs and config.diff_blocks_num == 1 and not (how.threshold or how.speculate)
    todo = batch.ids == config.mask_id
    given = batch.real & ~todo
    steps_left = np.full(B, how.steps or W)
    in_fronts = how.order == "fronts" if how.order else steps_left[:, None] < todo.sum(1)[:, None]
    shuffled = batch.keys.argsort(1).argsort(1)
    cached = 0  # blocks
    while todo.any():
        starts, width, now = _next_stage(config, how, batch, todo)

        # A pass with no hole to fill leaves a finished block's keys and values: one row a page.
        while table is not None and cached * width < starts[0]:
            rows = np.flatnonzero(todo.any(1))
            _, firsts = np.unique(table[rows, cached], return_index=True)
            run(_Plan(width), rows[firsts], np.full(B, cached * width))
            cached += 1

        # The stage gets the same fraction of each row's steps as it has of the holes.
        waiting = now.sum(1)
        steps = (steps_left * waiting // todo.sum(1).clip(1)).clip(1, waiting)
        steps_left -= steps
        todo &= ~now
        state.whole.steps_left[:-1] = state.xp.asarray(now * steps[:, None])
        turns = np.where(in_fronts, _fronts(now, steps), shuffled)
        state.whole.rank[:-1] = state.xp.asarray(W - turns)
        most = math.ceil((waiting / steps.clip(1)).max())

        # A row's band follows from the masks in its view: those that wait, and those that stay.
        in_view = starts[:, None] + np.arange(width)
        staying = [todo, todo | given] if how.guidance else [todo]
        stay = np.stack([np.take_along_axis(x, in_view, 1).sum(1) for x in staying], axis=1)
        lengths = batch.real[:, :width].sum(1, keepdims=True)
        padded = not config.block_size and bool(lengths.min() < width)

        drafts = 0  # the first pass has no earlier guesses to draft from
        while waiting.any():
            bands = _band_of(config, waiting[:, None] + stay, lengths)
            band = min(bands[waiting > 0].tolist())  # the most masked rows go first
            rows = np.flatnonzero((waiting > 0) & (bands == band).all(1))
            asked = waiting.max() if ORDERS.get(how.order) else most * (1 + how.speculate)
            plan = _Plan(width, most, min(_round_up(asked), width), drafts, tuple(band), padded)
            for _ in range(np.clip(waiting.max() // most, 1, 32) if sends_ahead else 1):
                run(plan, rows, starts)
                yield state
            waiting, ended = state.look()
            todo[ended] = False
            drafts = how.speculate

    if how.speculate:
        made, accepted = state.draft_counts.tolist()
        tally.update(drafts=made, accepted=accepted)
    if table is not None:  # less the spare row's page
        tally["cache_pages"] = max(tally["cache_pages"], state.pages.shape[1] - 1)


# ---- Many canvases, of any lengths ---------------------------------------------------------------
#
# This adds what callers use: `Sampler`, and `complete` and `generate` for a single call. They pad
# canvases into batches, and hand each to `_passes`.

_Trace: TypeAlias = Callable[[np.ndarray], object] | None


class Sampler:
    """`complete`, for many calls. On a GPU it keeps its graphs and its bfloat16 weights, within a
    bound. It reads `weights` anew in each call, so they may change between two."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self.weights = weights
        self.config = config
        self._sources: Weights = {}  # the arrays that `_narrow` was made from
        self._narrow: Weights = {}
        self._states: dict[object, _State] = {}
        self._graphs: kernels.Graphs | None = None

    def complete(
        self,
        canvases: Sequence[ArrayLike],
        how: Sampling | None = None,
        *,
        numbers: Sequence[int] | None = None,
        batch_size: int = 64,
        tally: Counter[str] | None = None,
        progress: Callable[[int], object] = int,
        trace: _Trace = None,
    ) -> list[np.ndarray]:
        """Fills canvases of any lengths, `batch_size` at a time. Canvas i gets the noise of sample
        `numbers[i]`, by default i. `tally` counts the work, `progress` is told how many canvases
        each batch has finished, and `trace` sees the first after each pass."""
        how = how or Sampling()
        tally = Counter() if tally is None else tally
        _require(batch_size >= 1, "`batch_size` must be 1 or more")
        rows = [np.array(canvas) for canvas in canvases]
        numbers = range(len(rows)) if numbers is None else numbers
        for indices in self._in_batches(rows, max(1, batch_size // how.best_of)):
            batch = self._batch(rows, numbers, indices, how)
            if how.best_of > 1:
                filled = _best_of(self, batch, how, batch_size, tally, trace)
            else:
                filled = self._fill(batch, how, tally, trace)
            for i, ids in zip(indices, filled, strict=True):
                rows[i] = ids[: len(rows[i])].copy()
            progress(len(indices))
        return rows

    def log_likelihood(
        self,
        canvases: Sequence[ArrayLike],
        texts: Sequence[ArrayLike],
        how: Sampling,
        numbers: Sequence[int],
        batch_size: int = 64,
    ) -> np.ndarray:
        """Exactly, the log of the chance that `complete` makes each canvas into its text (Turok et
        al., 2026). It takes the sampler's own passes, reveals the true tokens where that would
        draw, and adds up their log-probabilities. A random order is the one that this seed draws.

        That is at temperature 1, and with no stop at an end token."""
        one_path = "the `order` confidence, or a `threshold`, goes by the token that was drawn"
        _require(how.order != "confidence", f"{one_path}, and has no exact likelihood")
        how = Sampling(seed=how.seed, order=how.order, steps=how.steps, candidates=how.candidates)
        rows = [np.array(canvas) for canvas in canvases]
        wholes = [np.array(text) for text in texts]
        totals = np.zeros(len(rows))
        for indices in self._in_batches(rows, batch_size):
            batch, filled = (self._batch(x, numbers, indices, how) for x in (rows, wholes))
            totals[indices] = self._replay(batch, filled.ids, how, Counter())
        return totals

    def _replay(
        self, batch: _Canvases, filled: np.ndarray, how: Sampling, tally: Counter[str]
    ) -> np.ndarray:
        """log p of filling the batch so. A mask in `filled` is drawn, and does not count."""
        *_, state = self._start(batch, how, tally, forced=filled)
        return kernels.to_host(state.scores)[:-1].sum(1, float, where=batch.ids != filled)

    def _in_batches(self, rows: list[np.ndarray], size: int) -> list[list[int]]:
        """The indices of the rows that have holes. Neighbours in length share a batch, so little is
        padding. The longest go first, and the others then fit in the memory that those used."""
        self._refresh()
        unfinished = [i for i, row in enumerate(rows) if self.config.mask_id in row]
        unfinished.sort(key=lambda i: -len(rows[i]))
        return [unfinished[start : start + size] for start in range(0, len(unfinished), size)]

    def _refresh(self) -> None:
        """Graphs hold addresses, so new values must go into the old arrays."""
        narrow = for_products(self.weights)
        if all(self._sources.get(name) is w for name, w in self.weights.items()):
            for name, w in narrow.items():
                if w is not self.weights[name]:
                    self._narrow[name][...] = w
        else:
            self._sources = dict(self.weights)
            self._narrow = narrow
            self._forget()

    def _forget(self) -> None:
        """Drops the graphs, together with the states that they read."""
        on_gpu = kernels.array_module(self.weights["embedding"]) is not np
        self._graphs = kernels.Graphs() if on_gpu else None
        self._states.clear()

    def _batch(
        self,
        canvases: list[np.ndarray],
        numbers: Sequence[int],
        indices: Sequence[int],
        how: Sampling,
    ) -> _Canvases:
        """Pads the canvases at these indices, and gives each the noise of its number."""
        config = self.config
        rows = [canvases[i] for i in indices]
        size = config.block_size or 1
        lengths = np.array([len(row) for row in rows])
        in_whole_blocks = lengths + -lengths % size
        W = int(in_whole_blocks.max())
        if self._graphs and in_whole_blocks.min() < W:  # with a few round widths, graphs recur
            rounded = W + -W % math.lcm(32, size)
            W = min(rounded, config.seq_len) if W <= config.seq_len else rounded
        real = np.arange(W) < in_whole_blocks[:, None]
        ids = np.where(real, config.mask_id, 0)
        for padded, row in zip(ids, rows, strict=True):
            _check_ids(config, row)
            padded[: len(row)] = row
            if how.guidance:
                can_guide = (row != config.mask_id).any() and not config.block_size
                _require(can_guide, "`guidance` needs a prompt, and no `block_size`")
        keys = _keys([(how.seed, numbers[i]) for i in indices], W)
        return _Canvases(ids, lengths, real, keys, traced=np.equal(indices, 0))

    def _start(
        self, batch: _Canvases, how: Sampling, tally: Counter[str], forced: np.ndarray | None = None
    ) -> Iterator[_State]:
        """Loads the batch, into the state of an earlier one like it if that is kept, and returns
        its passes."""
        B, W = batch.ids.shape
        table = None
        pages = 0
        if self.config.block_size and not how.no_cache:
            table = _page_table(self.config, batch.ids)
            pages = int(table.max()) + 1 + B * how.speculate

        # Only graphs make a state worth keeping, and the two limits bound the memory.
        key = B, W, pages, forced is None, ORDERS.get(how.order), replace(how, seed=0, best_of=1)
        is_full = len(self._states) >= 24 and key not in self._states
        if not self._graphs or is_full or self._graphs.recordings > 512:
            self._forget()
        if key not in self._states:
            self._states[key] = _State(self._narrow, self.config, how, B, W, pages)
        state = self._states[key]
        state.load(batch, forced)
        return _passes(state, batch, table, self._graphs, tally)

    def _fill(
        self, batch: _Canvases, how: Sampling, tally: Counter[str], trace: _Trace
    ) -> np.ndarray:
        """The finished rows, (B, W)."""
        row = batch.traced.argmax()
        for state in self._start(batch, how, tally):
            if trace and batch.traced[row]:
                trace(state.fetch()[row, : batch.lengths[row]])
        return state.fetch()


def complete(
    weights: Weights,
    config: Config,
    canvases: Sequence[ArrayLike],
    how: Sampling | None = None,
    **options: Any,
) -> list[np.ndarray]:
    """`Sampler.complete`, with its options, for a single call. `weights` has all bands."""
    return Sampler(weights, config).complete(canvases, how, **options)


def generate(
    weights: Weights,
    config: Config,
    canvas: np.ndarray,
    how: Sampling | None = None,
    tally: Counter[str] | None = None,
) -> Iterator[np.ndarray]:
    """Yields the canvas (B, length) after each pass, until no mask is left. Row i is sample number
    i."""
    how = how or Sampling()
    canvas = np.asarray(canvas)
    _require(canvas.ndim == 2, "a `canvas` is (rows, length)")
    _require(how.best_of == 1, "`best_of` has no single canvas to show: use `complete`")
    B, length = canvas.shape
    if config.mask_id not in canvas:
        yield canvas.astype(np.int32)
        return
    sampler = Sampler(weights, config)
    sampler._refresh()
    batch = sampler._batch(list(canvas), range(B), range(B), how)
    for state in sampler._start(batch, how, Counter() if tally is None else tally):
        yield state.fetch()[:, :length]


# ---- The best of several, by pseudo-likelihood ---------------------------------------------------
#
# This adds `best_of`, above the sampler. A candidate is the same canvas with other noise, and it is
# scored by `Sampler._replay`.


def _best_of(
    sampler: Sampler,
    batch: _Canvases,
    how: Sampling,
    batch_size: int,
    tally: Counter[str],
    trace: _Trace,
) -> np.ndarray:
    """`Sampler._fill`, with the best of `how.best_of` candidates for each row. The first candidate
    is the plain sample, which is the one that `trace` sees, and which wins a tie."""
    B = len(batch.ids)
    jobs = np.arange(how.best_of * B, dtype=np.uint64)
    answers = []
    scores = []
    for start in range(0, len(jobs), batch_size):
        owners, candidates = np.divmod(jobs[start : start + batch_size], how.best_of)
        ids, lengths, real, keys, traced = (x[owners] for x in batch)
        is_first = candidates == 0
        keys = np.where(is_first[:, None], keys, kernels.scramble(keys, candidates[:, None]))
        copies = _Canvases(ids, lengths, real, keys, traced & is_first)
        filled = sampler._fill(copies, how, tally, trace)
        answers.append(filled)
        scores.append(_pseudo_likelihoods(sampler, copies, filled, how, tally))
    winners = np.concatenate(scores).reshape(B, -1).argmax(1)
    return np.concatenate(answers)[np.arange(B) * how.best_of + winners]


def _pseudo_likelihoods(
    sampler: Sampler, batch: _Canvases, filled: np.ndarray, how: Sampling, tally: Counter[str]
) -> np.ndarray:
    """A model that looks both ways can check each token of a finished answer against all the
    others. Deal the written places round into eight groups, hide one group at a time, and add up
    the log-probabilities of the hidden tokens.

    To score a group is to replay one step that fills it. So windows, bands and blocks need no code
    of their own."""
    mask = sampler.config.mask_id
    own = np.arange(filled.shape[1]) < batch.lengths[:, None]  # without the rest of a last block
    written = own & (batch.ids == mask)
    ends = (filled == how.end) & _after_the_prompt(batch.ids, batch.real, mask)
    written &= ends.cumsum(1) == ends  # what follows the first end is no part of the text
    groups = (written.cumsum(1) - 1) % 8
    in_one_step = Sampling(steps=1, no_cache=how.no_cache)
    total = np.zeros(len(filled))
    for group in np.unique(groups[written]):
        check = batch._replace(ids=np.where(written & (groups == group), mask, filled))
        total += sampler._replay(check, filled, in_one_step, tally)
    return total


# ==== Other programs' weights =====================================================================
#
# This adds `from_cupydiff` and `from_llama`. They need no seam: each returns a `Config`, and
# weights under the names and in the shapes that `weight_shapes` gives.


def _stacked(
    tensors: Weights, prefixes: list[str], names: dict[str, str], config: Config
) -> Weights:
    """A band, from each layer's prefix and their names for our weights. Several go side by side.
    It takes them out of `tensors`."""
    table = _band_table(config)
    band = {}
    for ours, theirs in names.items():
        if ours not in table:
            continue
        layers = [[tensors.pop(prefix + name) for name in theirs.split()] for prefix in prefixes]
        band[ours] = np.array([np.concatenate(parts, axis=-1) for parts in layers], np.float32)
        if ours in ("qk_gain", "ada_bias"):  # which they store flat
            band[ours] = band[ours].reshape(-1, *table[ours].shape)
    return band


def _refuse_the_rest(tensors: Weights, unused: str) -> None:
    """A tensor that is left over, and not known as `unused`, is a part that we would leave out."""
    for name in tensors:
        _require(re.search(unused, name), f"it has the tensor {name}, which our model lacks")


_CUPYDIFF_SHARED = {
    "embedding": "token_emb",
    "time1": "t_w1",
    "time2": "t_w2",
    "final_gain": "final_norm",
}
_CUPYDIFF_LAYER = {
    "ada": "adaln_w",
    "ada_bias": "adaln_b",
    "mix_gain": "rms_norm1",
    "mlp_gain": "rms_norm2",
    "qkv": "attn.q_proj attn.k_proj attn.v_proj",
    "qk_gain": "attn.q_norm attn.k_norm",
    "out": "attn.o_proj",
    "gate_up": "mlp.w_gate mlp.w_up",
    "down": "mlp.w_down",
}


def from_cupydiff(tensors: Weights, seq_len: int = 2048) -> tuple[Config, Weights]:
    """The same model under other names, with no config: the shapes give it. Its two edit heads
    are left out. A missing tensor raises KeyError."""
    tensors = dict(tensors)
    V, D = tensors["token_emb"].shape
    first = "blocks.0.layer_0."
    E = len(tensors[first + "attn.q_norm"])
    places = re.findall(r"^blocks\.(\d+)\.layer_(\d+)\.", "\n".join(tensors), re.MULTILINE)
    config = Config(
        vocab_size=V,
        seq_len=seq_len,
        dim=D,
        heads=tensors[first + "attn.q_proj"].shape[-1] // E,
        kv_heads=tensors[first + "attn.k_proj"].shape[-1] // E,
        head_dim=E,
        mlp_dim=len(tensors[first + "mlp.w_down"]),
        diff_blocks_num=1 + max(int(band) for band, _ in places),
        layers_per_block=1 + max(int(layer) for _, layer in places),
    )
    weights = {ours: tensors.pop(x).astype(np.float32) for ours, x in _CUPYDIFF_SHARED.items()}
    for band in range(config.diff_blocks_num):
        prefixes = [f"blocks.{band}.layer_{i}." for i in range(config.layers_per_block)]
        w = _stacked(tensors, prefixes, _CUPYDIFF_LAYER, config)
        w["ada"] = w["ada"].reshape(-1, D, 6, D).swapaxes(1, 2).copy()  # theirs is (D, 6D)
        weights |= {f"band{band}.{name}": stack for name, stack in w.items()}
    _refuse_the_rest(tensors, "^(del|ins)_head$")
    return config, weights


_LLAMA_SETTINGS: dict[str, list[object]] = {  # the values that we compute. None is absence
    "model_type": ["llama", "qwen3"],
    "tie_word_embeddings": [True],
    "hidden_act": [None, "silu"],
    "rope_type": [None, "default"],
    "partial_rotary_factor": [None, 1],
    "attention_bias": [None, False],
    "mlp_bias": [None, False],
    "use_sliding_window": [None, False],
    "rope_scaling": [None, False],
    "rope_interleaved": [None, False],
    "quantization_config": [None, False],
}
_LLAMA_LAYER = {
    "mix_gain": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "qk_gain": "self_attn.q_norm self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_gain": "post_attention_layernorm",
    "gate_up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
}


def check_llama(settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses a config.json that describes something which we would compute differently. Returns
    its settings, with those of `rope_parameters` among them."""
    rope = settings.get("rope_parameters") or {}
    _require(isinstance(rope, dict), "rope_parameters is no object")
    settings = settings | rope
    if "type" in rope and not rope.get("rope_type"):  # the older name
        settings["rope_type"] = rope["type"]
    for name, values in _LLAMA_SETTINGS.items():
        found = settings.get(name)
        computed = " or ".join(str(value) for value in values if value is not None)
        _require(found in values, f"{name} is {found}, and we compute {computed}")
    return settings


def from_llama(
    tensors: Weights, settings: dict[str, Any], seq_len: int = 2048
) -> tuple[Config, Weights]:
    """Our layer is Llama's with a gate on each branch. Those start open, and t changes nothing yet.
    `settings` is config.json. The mask is one more id. A missing tensor raises KeyError."""
    settings = check_llama(settings)
    theirs = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in tensors.items()}
    tied = "embed_tokens" if "embed_tokens" in theirs else "lm_head"  # either name may be saved
    table = theirs[tied].astype(np.float32)
    _require(np.array_equal(theirs.get("lm_head", table), table), "lm_head is not the embedding")
    V, D = table.shape
    H = settings["num_attention_heads"]
    is_qwen3 = settings["model_type"] == "qwen3"
    config = Config(
        vocab_size=V + 1,
        seq_len=seq_len,
        dim=D,
        heads=H,
        kv_heads=settings.get("num_key_value_heads") or H,
        head_dim=settings.get("head_dim") or (128 if is_qwen3 else D // H),
        mlp_dim=settings["intermediate_size"],
        diff_blocks_num=1,
        layers_per_block=settings["num_hidden_layers"],
        rope_theta=settings.get("rope_theta", 10_000.0),
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        qk_norm=is_qwen3,
        scale_embedding=False,
    )
    layers = config.layers_per_block
    transposed = {name: x.T for name, x in theirs.items()}  # their matrices are (out, in)
    band = _stacked(transposed, [f"layers.{i}." for i in range(layers)], _LLAMA_LAYER, config)
    _refuse_the_rest(transposed, "^(embed_tokens|lm_head|norm)$|inv_freq$")
    band["ada"] = np.zeros((layers, 6, D, D), np.float32)
    band["ada_bias"] = np.zeros((layers, 6, 1, D), np.float32)
    band["ada_bias"][:, [2, 5]] = 1  # the two branches' gates
    time1, time2 = np.random.default_rng(0).standard_normal((2, D, D), np.float32) / math.sqrt(D)
    shared = {
        "embedding": np.vstack([table, table.mean(0)]),
        "time1": time1,
        "time2": time2,
        "final_gain": theirs["norm"].astype(np.float32),
    }
    return config, shared | {f"band0.{name}": band[name] for name in _band_table(config)}
