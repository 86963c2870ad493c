"""A masked diffusion language model: the lesson, the same made fast, and the extensions.

The model is shown a text in which some tokens are replaced by a mask, and guesses them, looking
both ways. Trained on every amount of masking, from one token to all, it can write: start from
masks alone, and fill them in one by one. Masks are the noise, and that undoing is the diffusion.

    import numpy as np, mdlm
    config = mdlm.Config(vocab_size=258, **mdlm.PRESETS["tiny"])
    weights = mdlm.select_band(mdlm.init_weights(config, seed=0), band=0)
    rng = np.random.default_rng(0)
    rows = rng.integers(256, size=(4, config.seq_len))
    print(mdlm.plain_loss_and_grads(weights, config, rows, mdlm.plain_mask(rows, rng))[0])
    print(mdlm.plain_sample(weights, config, [72, 105] + [config.mask_id] * 6, seed=0))

The lesson is the weights, the network, the objective and the sampler, in NumPy, on B rows of L
tokens. Each function is followed by its backward: the same lines read upward, with dx, the gradient
of the loss with respect to x, in the place of x. `saved` is what a forward keeps for its backward.
Three rules make every backward. A factor of a product gets the product's gradient times the other
factors. What was used twice gets the sum of two gradients. What was broadcast over an axis has its
gradient summed over that axis. Single ops are derived in kernels.py, which must be beside this.
"""

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

if TYPE_CHECKING or not __package__:
    import kernels
else:  # installed, or copied into a package
    from . import kernels

Array: TypeAlias = Any  # a NumPy or a CuPy array
Weights: TypeAlias = dict[str, Array]
_Saved: TypeAlias = tuple[Array, ...]


class SettingError(ValueError):
    """An argument that is refused. The message names it."""


def _require(holds: object, message: str) -> None:
    if not holds:
        raise SettingError(message)


# ---- The model's size, and its weights -----------------------------------------------------------
#
# The *noise level* t is the share of a row that is masked. Guessing from nearly nothing and filling
# the last gaps are different skills, so t's range can be cut into *bands*, band 0 the most masked,
# each with its own layers. A row passes through one band only. For the lesson, think of just one.


@dataclass(frozen=True, kw_only=True)
class Config:
    vocab_size: int  # V ids. The last one is the mask
    seq_len: int  # L tokens in a row
    dim: int  # D numbers for each token
    heads: int  # H heads of queries,
    kv_heads: int  # G of keys and of values, each shared by H / G of those,
    head_dim: int  # and E numbers in each
    mlp_dim: int  # F
    diff_blocks_num: int  # bands, which these two names call blocks
    layers_per_block: int  # layers in each band
    window: int = 0  # the rest are options, which the lesson leaves as they are
    global_tokens: int = 0
    block_size: int = 0
    conv_width: int = 0
    experts: int = 0
    experts_per_token: int = 2
    rope_theta: float = 50_000.0
    norm_eps: float = 1e-6
    qk_norm: bool = True
    scale_embedding: bool = True

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if not hasattr(Config, name):  # it has no default, so it is no option
                least = 3 if name == "vocab_size" else 1
                _require(least <= size < math.inf, f"`{name}` is {size}: make it {least} or more")
        _require(self.seq_len >= self.diff_blocks_num, "`seq_len` is less than the bands: raise it")
        _require(self.heads % self.kv_heads == 0, f"`kv_heads` must divide the {self.heads} heads")
        _require(self.dim % 2 == self.head_dim % 2 == 0, "`dim` and `head_dim` must be even")
        if _options(self):
            _check_options(self)

    @property
    def mask_id(self) -> int:
        return self.vocab_size - 1


def _options(config: Config) -> list[str]:
    """Those that are not at their defaults."""
    return [name for name, value in vars(config).items() if value != getattr(Config, name, value)]


@dataclass(frozen=True)
class _Weight:
    """All that there is to say about a weight. To add one to the model, add a row below."""

    shape: str  # in the letters of `Config`, with A for H + 2G. A matrix is (in, out)
    start: Literal["random", "small", "ones", "zeros", "zero matrix"]  # see `init_weights`
    optimizer: Literal["muon", "adamw", "adamw, no decay", "none"]  # see optim.py
    precision: Literal["bfloat16", "float32"]  # in a GPU's products. It is stored in float32

    def __post_init__(self) -> None:
        for field in "start", "optimizer", "precision":
            choices = get_args(_Weight.__annotations__[field])
            _require(getattr(self, field) in choices, f"a weight's {field} is one of {choices}")


_SHARED = {
    "embedding":  _Weight("V D",   "small",       "adamw",           "bfloat16"),
    "time1":      _Weight("D D",   "random",      "adamw",           "float32"),
    "time2":      _Weight("D D",   "random",      "adamw",           "float32"),
    "final_gain": _Weight("D",     "ones",        "adamw, no decay", "float32"),
}  # fmt: skip
_LAYER = {
    # From the noise level to two shifts, two scales and two gates.
    "ada":        _Weight("6 D D", "zero matrix", "adamw",           "float32"),
    "ada_bias":   _Weight("6 1 D", "zeros",       "adamw, no decay", "float32"),
    # Attention, which mixes tokens. qkv is Wq, Wk and Wv side by side.
    "mix_gain":   _Weight("D",     "ones",        "adamw, no decay", "float32"),
    "qkv":        _Weight("D AE",  "random",      "muon",            "bfloat16"),
    "qk_gain":    _Weight("2 E",   "ones",        "adamw, no decay", "float32"),
    "out":        _Weight("HE D",  "random",      "muon",            "bfloat16"),
    # The MLP. gate_up is its first two matrices side by side.
    "mlp_gain":   _Weight("D",     "ones",        "adamw, no decay", "float32"),
    "gate_up":    _Weight("D 2F",  "random",      "muon",            "bfloat16"),
    "down":       _Weight("F D",   "random",      "muon",            "bfloat16"),
}  # fmt: skip


def _layer_table(config: Config) -> dict[str, _Weight]:
    return _extended_table(config) if _options(config) else _LAYER


def _shape(config: Config, weight: _Weight) -> tuple[int, ...]:
    H, G = config.heads, config.kv_heads
    sizes = {"V": config.vocab_size, "D": config.dim, "E": config.head_dim, "F": config.mlp_dim}
    sizes |= {"H": H, "G": G, "A": H + 2 * G}
    axes = [re.findall(r"\d+|\D", axis) for axis in weight.shape.split()]  # "2F" is 2 times F
    return tuple(math.prod(sizes.get(factor) or int(factor) for factor in axis) for axis in axes)


def _declared(config: Config) -> Iterator[tuple[str, tuple[int, ...], _Weight]]:
    """Every weight, with its shape. "band1.qkv" is a stack of the qkv of each layer of band 1."""
    for name, weight in _SHARED.items():
        yield name, _shape(config, weight), weight
    for band in range(config.diff_blocks_num):
        for name, weight in _layer_table(config).items():
            yield f"band{band}.{name}", (config.layers_per_block, *_shape(config, weight)), weight


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape, _ in _declared(config)}


def init_weights(config: Config, seed: int, randomise: bool = False) -> Weights:
    """Tests `randomise` the ones and the zeros a little, since those can hide a wrong gradient."""
    rng = np.random.default_rng(seed)
    jitter = 0.2 if randomise else 0.0
    weights = {}
    for name, shape, weight in _declared(config):
        w = rng.standard_normal(shape, np.float32)
        match weight.start:
            case "random":
                w *= 1 / math.sqrt(shape[-2])  # which keeps a vector's size
            case "small":
                w *= 0.02
            case "ones":
                w = 1 + jitter * w
            case "zeros":
                w = 0 + jitter * w
            case "zero matrix":
                w *= jitter / math.sqrt(shape[-2])
        weights[name] = w
    return weights


def select_band(weights: Weights, band: int) -> Weights:
    """The weights that one band uses, not copied, under names without a band."""
    prefix = f"band{band}."
    _require(prefix + "qkv" in weights, f"these weights have no band {band}")
    return {n.removeprefix(prefix): w for n, w in weights.items() if "." not in n or prefix in n}


# ---- The network: a transformer that looks both ways, and is told the noise level ----------------
#
# How to guess depends on how much is missing. So t becomes a vector c, which steers each branch of
# a layer: x += gate * branch(x / rms(x) * gain * (1 + scale) + shift). This is AdaLN (Peebles and
# Xie, 2023). It reaches every token in every layer, at almost no cost. The gates start at zero, so
# a new layer does nothing, and a deep stack is as easy to start as a shallow one.


def _time_embedding(w: Weights, t: Array) -> tuple[Array, _Saved]:
    """From t (B,) to c (B, D): cos and sin of t at many scales, through a small MLP."""
    xp = kernels.array_module(t)  # NumPy, or CuPy on a GPU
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


def _attend(w: Weights, config: Config, h: Array) -> tuple[Array, _Saved]:
    """Attention knows no order. So q and k are turned by angles that grow with the position, and
    q . k, which sees only the angle between the two, then depends on their distance (RoPE)."""
    B, L, _ = h.shape
    rope = kernels.rope_table(np.arange(L), config.head_dim).astype(h.dtype)
    qkv = (h @ w["qkv"]).reshape(B, L, -1, config.head_dim)
    q, k, v = kernels.qk_norm_rope_numpy(qkv, w["qk_gain"], rope, config.heads)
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


def _plain_layer(w: Weights, config: Config, x0: Array, c: Array) -> tuple[Array, _Saved]:
    mod = c @ w["ada"] + w["ada_bias"]  # (6, B, D), the same for all tokens of a row
    shift1, scale1, gate1, shift2, scale2, gate2 = mod[:, :, None]
    h1 = kernels.adaln_numpy(x0, w["mix_gain"], scale1, shift1)  # (B, L, D), as is all below
    y1, attended = _attend(w, config, h1)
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


def plain_forward(
    weights: Weights, config: Config, tokens: Array, t: Array
) -> tuple[Array, _Saved]:
    """From tokens (B, L) and noise levels (B,) to each token's final state (B, L, D)."""
    _require(not _options(config), f"the lesson has no {_options(config)}: use `forward`")
    _check_ids(config, tokens)
    x = weights["embedding"][tokens] * math.sqrt(config.dim)  # the table is small, for the logits
    c, timed = _time_embedding(weights, t.astype(x.dtype))
    layers = []
    for index in range(config.layers_per_block):
        w = {name: weights[name][index] for name in _LAYER}
        x, saved = _plain_layer(w, config, x, c)
        layers.append((w, saved))
    return kernels.adaln_numpy(x, weights["final_gain"], 0, 0), (tokens, timed, layers, x)


def plain_backward(dstates: Array, weights: Weights, config: Config, saved: _Saved) -> Weights:
    tokens, timed, layers, x = saved
    dx, dgain, _, _ = kernels.adaln_backward_numpy(dstates, x, weights["final_gain"], 0)
    dc = 0
    dws = []
    for w, layer in reversed(layers):
        dx, dc_here, dw = _plain_layer_backward(dx, w, layer)
        dws.append(dw)
        dc = dc + dc_here  # every layer used c
    dtable = kernels.embed_backward_numpy(dx * math.sqrt(config.dim), tokens, config.vocab_size)
    grads = {name: np.stack([dw[name] for dw in reversed(dws)]) for name in dws[0]}
    grads |= _time_embedding_backward(dc, weights, timed)
    return grads | {"embedding": dtable, "final_gain": dgain}


def _check_ids(config: Config, ids: Array) -> None:
    _require(((0 <= ids) & (ids <= config.mask_id)).all(), f"ids must be 0 to {config.mask_id}")


# ---- The objective -------------------------------------------------------------------------------
#
# Reveal the L tokens of a text one by one, and -log p(text | that order) is the sum of L
# cross-entropies: one while L tokens are masked, one while L - 1 are, and so on. In a random order,
# the k still masked are a random k, and the next is a random one of them. So, averaged over orders,
#
#     the sum / L = the mean over k in 1..L of: the mean cross-entropy of k random masked tokens
#
# The sampler picks an order at random, so p(text) is the mean of p(text | order). The log of a mean
# is at least the mean of the logs. So this loss, the negative evidence lower bound or NELBO, is at
# least -log p(text) / L (Uria et al., 2014). MDLM (Sahoo et al., 2024) masks each token with chance
# t, and divides the losses by t. Averaged over t, any k masks then weigh 1/k each, as here.
#
# The trainer reports this bound. It learns sooner by departing from it in one way: it spends more
# of its gradient on rows that are about half masked (`bell` and `tilt`, below the lesson).


def plain_mask(rows: Array, rng: np.random.Generator) -> Array:
    """True at k random places of each row, with k uniform on 1..L."""
    L = rows.shape[1]
    return np.stack([rng.permutation(L) < rng.integers(1, L + 1) for _ in rows])


def plain_loss_and_grads(
    weights: Weights, config: Config, rows: Array, masked: Array
) -> tuple[float, Weights]:
    """A token's logit is the state's dot product with that token's embedding. So the network
    answers in the terms that it reads, and one table learns from both (Press and Wolf, 2017)."""
    _check_ids(config, rows)
    k = masked.sum(1)
    noisy = np.where(masked, np.int32(config.mask_id), rows)
    states, saved = plain_forward(weights, config, noisy, t=k / rows.shape[1])
    x = states.reshape(rows.size, -1)
    table = weights["embedding"][:-1]  # a mask is no answer
    real = rows != config.mask_id  # a short text's padding counts in k if chosen, and costs nothing
    targets = np.where(real, rows, 0).ravel()
    shares = (masked * real / k.clip(1)[:, None] / len(rows)).astype(x.dtype).ravel()
    losses = kernels.head_numpy(x, table, targets)  # -log softmax(x @ table.T)[target], each token
    loss = (shares * losses).sum()  # each row's sum over its k, averaged over the rows

    dx, dtable = kernels.head_backward_numpy(shares, x, table, targets)
    grads = plain_backward(dx.reshape(states.shape), weights, config, saved)
    grads["embedding"][:-1] += dtable  # the embedding's second use
    return loss, grads


# ---- Sampling: start from masks, and reveal them one by one in a random order --------------------


def plain_sample(weights: Weights, config: Config, canvas: Sequence[int], seed: int) -> Array:
    """Fills the masks of one row. Its other tokens stay: a prompt, an ending, or both."""
    _require(config.diff_blocks_num == 1, "each band serves only its own t: use `sample`")
    tokens = np.array(canvas)
    rng = np.random.default_rng(seed)
    for place in rng.permutation(np.flatnonzero(tokens == config.mask_id)):
        t = (tokens == config.mask_id).mean(keepdims=True)
        states, _ = plain_forward(weights, config, tokens[None], t)
        logits = weights["embedding"][:-1] @ states[0, place]
        tokens[place] = np.argmax(logits + rng.gumbel(size=len(logits)))  # Gumbel-max: by softmax
    return tokens


# ==== The lesson ends here. Next is the same, faster, on NumPy or CuPy arrays. ====================
#
# Each section is one saving, and the results are the lesson's to rounding. The ops are now the
# fused ones of kernels.py. Given a CuPy array, a function such as `np.zeros_like` hands it to CuPy.

# ---- Large products take bfloat16: half the bytes, and twice the speed ---------------------------


def _declaration(name: str) -> _Weight | None:
    """By a name with or without its band. None is for an array that is no part of the model."""
    name = name.rpartition(".")[2]
    return _SHARED.get(name) or _LAYER.get(name) or _OPTIONAL.get(name)


def for_products(weights: Weights) -> Weights:
    """The weights with the large matrices in bfloat16, if they are on a GPU."""
    narrow = dict(weights)
    for name, w in weights.items():
        declared = _declaration(name)
        if declared and declared.precision == "bfloat16":
            narrow[name] = kernels.for_products(w)
    return narrow


def _linear(x: Array, w: Array) -> tuple[Array, Array]:
    """x @ w, and what the backward wants of x. Weights from `for_fp8` are an extension."""
    if isinstance(w, kernels.Fp8):
        return kernels.matmul_fp8(x, w)
    return kernels.matmul(x, w), x


def _linear_backward(dy: Array, saved: Array, w: Array) -> tuple[Array, Array]:
    if isinstance(w, kernels.Fp8):
        return kernels.matmul_fp8_backward(dy, saved, w)
    return kernels.matmul_backward(dy, saved, w)


# ---- Only masked tokens are scored, so the last layer skips the rest: half its work --------------
#
# Rows have different numbers of masks, and arrays are rectangles. So each row's masks are cut into
# groups of W, and the S groups of a batch pass through that layer as short sequences. The other
# layers want all tokens: there `_pick` and `_for_groups` return their input, and (S, W) is (B, L).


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


# ---- Attention's gradients are written where they will be read, which saves a copy of them -------


class Mix(NamedTuple):
    """The only place where tokens meet, and so the only one that knows about positions. What a mix
    saves is its own business."""

    forward: Callable[..., tuple[Array, Any]]  # w, h, wanted -> y at those tokens, saved
    backward: Callable[..., tuple[Array, Weights]]  # dy, w, wanted, saved -> dh, dw


def _rope(config: Config, weights: Weights, positions: np.ndarray) -> Array:
    """The table of angles, on the weights' device."""
    like = weights["final_gain"]
    table = kernels.rope_table(positions, config.head_dim, config.rope_theta)
    return kernels.array_module(like).asarray(table.astype(like.dtype))


def full_mix(config: Config, weights: Weights) -> Mix:
    """Attention in which every token sees every token, for rows of up to `seq_len` tokens."""
    extended = config.window or config.block_size or config.conv_width
    _require(not extended, "this config has an extension that plain attention lacks: use make_mix")
    return _attention_mix(config, _rope(config, weights, np.arange(config.seq_len)))


def _project(w: Weights, config: Config, h: Array, rope: Array) -> tuple[Array, ...]:
    """Attention's first half. Returns what to keep of h, the product (B, L, H + 2G, E), and
    q, k and v from that."""
    B, L, _ = h.shape
    qkv, kept = _linear(h, w["qkv"])
    qkv = qkv.reshape(B, L, -1, config.head_dim)
    q, k, v = kernels.qk_norm_rope(qkv, w.get("qk_gain"), rope[:L], config.heads, config.norm_eps)
    return kept, qkv, q, k, v


def _attention_mix(
    config: Config,
    rope: Array,
    attention: Callable[..., tuple[Array, Array]] = kernels.attention,
    attention_backward: Callable[..., object] = kernels.attention_backward,
) -> Mix:
    """`_attend` and its backward. An extension brings its own pair of ops."""
    H, E = config.heads, config.head_dim

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
        kept, qkv, q, k, v = _project(w, config, h, rope)
        q = _pick(q, wanted.places)
        out, lse = attention(q, k, v, wanted.owners)
        y, heads = _linear(out.reshape(len(q), -1, H * E), w["out"])
        return y, (kept, qkv, q, k, v, out, lse, heads)

    def backward(dy: Array, w: Weights, wanted: Wanted, saved: _Saved) -> tuple[Array, Weights]:
        kept, qkv, q, k, v, out, lse, heads = saved
        B, L = qkv.shape[:2]
        dw = {}
        dout, dw["out"] = _linear_backward(dy, heads, w["out"])
        dout = dout.reshape(q.shape)

        dqkv = np.empty_like(qkv)
        dq, dk, dv = kernels.split_heads(dqkv, H)  # views: the next lines fill dqkv through them
        dpicked = dq if wanted.places is None else np.empty_like(q)
        attention_backward(dout, q, k, v, out, lse, wanted.owners, into=(dpicked, dk, dv))
        _pick_backward(dpicked, wanted.places, qkv, out=dq)

        dqkv, dw["qk_gain"] = kernels.qk_norm_rope_backward(
            dqkv, qkv, w.get("qk_gain"), rope[:L], H, config.norm_eps
        )
        dh, dw["qkv"] = _linear_backward(dqkv.reshape(B, L, -1), kept, w["qkv"])
        return dh, dw

    return Mix(forward, backward)


# ---- An addition and the norm after it are one op, which saves a pass over x ---------------------
#
# So x goes from layer to layer as a sum that is still to be done.


class _Stream(NamedTuple):
    """Stands for x + gate * y."""

    x: Array
    y: Array
    gate: Array


class _NormSaved(NamedTuple):
    """The arguments of `kernels.adaln_norm_backward`, after the two gradients."""

    x: Array
    branch: Array
    gate: Array
    gain: Array
    scale: Array
    eps: float


def _add_and_norm(
    stream: _Stream, gain: Array, scale: Array, shift: Array, config: Config
) -> tuple[Array, Array, _NormSaved]:
    """Returns the sum, and its norm."""
    x, h = kernels.adaln_norm(stream.x, stream.y, stream.gate, gain, scale, shift, config.norm_eps)
    return x, h, _NormSaved(x, stream.y, stream.gate, gain, scale, config.norm_eps)


# ---- Gradients add up in place, so a large batch can go through a slice at a time ----------------
#
# From here on, a backward adds its weights' gradients to `grads`. The largest are added inside the
# product that makes them (`add_to`), which saves writing them out and reading them back.


def _mlp(w: Weights, h: Array) -> tuple[Array, _Saved]:
    if isinstance(w["down"], kernels.Fp8):
        return _fp8_mlp(w, h)
    y, inner = kernels.swiglu(_by_token(h), w["gate_up"], w["down"])
    return y.reshape(h.shape), (_by_token(h), inner)


def _mlp_backward(
    dy: Array, w: Weights, grads: Weights, saved: _Saved, streams: kernels.Streams | None
) -> Array:
    if isinstance(w["down"], kernels.Fp8):
        return _fp8_mlp_backward(dy, w, grads, saved)
    h, inner = saved
    sums = grads["gate_up"], grads["down"]
    dh, _, _ = kernels.swiglu_backward(
        _by_token(dy), h, w["gate_up"], w["down"], inner, sums, streams
    )
    return dh.reshape(dy.shape)


class _LayerSaved(NamedTuple):
    wanted: Wanted
    mix_norm: _NormSaved
    mix: object
    mlp_norm: _NormSaved
    mlp: _Saved


def _layer(
    w: Weights, config: Config, stream: _Stream, mod: Array, mix: Mix, wanted: Wanted
) -> tuple[_Stream, _LayerSaved]:
    """`_plain_layer`, with its `mod` made already."""
    shift1, scale1 = mod[:2]
    gate1, shift2, scale2, gate2 = _for_groups(mod[2:], wanted.owners)
    x, h, mix_norm = _add_and_norm(stream, w["mix_gain"], scale1, shift1, config)  # (B, L, D)
    y, mixed = mix.forward(w, h, wanted)  # (S, W, D) from here on
    stream = _Stream(_pick(x, wanted.places), y, gate1)
    x, h, mlp_norm = _add_and_norm(stream, w["mlp_gain"], scale2, shift2, config)
    y, inner = _experts(w, config, h, wanted) if config.experts else _mlp(w, h)
    return _Stream(x, y, gate2), _LayerSaved(wanted, mix_norm, mixed, mlp_norm, inner)


class _Loose(NamedTuple):
    """The small gradients of a layer, which the layer before it does not wait for."""

    dmod: list[Array]  # in the order of `mod`. The last four are by group
    dw: Weights
    owners: Array | None


def _layer_backward(
    dstream: _Stream,
    w: Weights,
    grads: Weights,
    config: Config,
    mix: Mix,
    saved: _LayerSaved,
    streams: kernels.Streams | None,
) -> tuple[_Stream, _Loose]:
    """Returns the gradient of the incoming stream, and what is left for `_loose_ends_backward`.
    What it starts on `streams` is read only there, or after the whole backward."""
    wanted = saved.wanted
    dx, dy, dgate2 = dstream
    if config.experts:
        dh = _experts_backward(dy, w, grads, saved.mlp)
    else:
        dh = _mlp_backward(dy, w, grads, saved.mlp, streams)
    dx, dy, dgate1, dmlp_gain, dscale2, dshift2 = kernels.adaln_norm_backward(
        dx, dh, *saved.mlp_norm, streams
    )
    dh, dw = mix.backward(dy, w, wanted, saved.mix)
    dx = _pick_backward(dx, wanted.places, dh)
    dx, dy, dgate, dmix_gain, dscale1, dshift1 = kernels.adaln_norm_backward(
        dx, dh, *saved.mix_norm, streams
    )
    dmod = [dshift1, dscale1, dgate1, dshift2, dscale2, dgate2]
    dw = dw | {"mlp_gain": dmlp_gain, "mix_gain": dmix_gain}
    return _Stream(dx, dy, dgate), _Loose(dmod, dw, wanted.owners)


def _loose_ends_backward(loose: _Loose, w: Weights, grads: Weights, c: Array, dc: Array) -> None:
    """Adds to `grads` and to dc. These are twenty ops on tiny arrays, so a GPU can run them on
    another stream, beside the next layer's large ones."""
    dmod = np.stack([*loose.dmod[:2], *_for_groups_backward(loose.dmod[2:], loose.owners, len(c))])
    dc += kernels.matmul(dmod, w["ada"].mT).sum(0)
    kernels.matmul(c.T, dmod, add_to=grads["ada"])
    dw = loose.dw | {"ada_bias": dmod.sum(1, keepdims=True)}
    for name in grads.keys() - _SUMMED_INSIDE:
        grads[name] += dw[name]


_SUMMED_INSIDE = {"ada", "gate_up", "up", "down", "router", "router_bias"}  # and so not in `dw`


def _layer_weights(config: Config, weights: Weights, index: int) -> Weights:
    return {name: weights[name][index] for name in _layer_table(config)}


class _EndsSaved(NamedTuple):
    """What is saved from before the first layer, and after the last."""

    c: Array
    time_embedding: _Saved
    final_norm: _NormSaved


def forward(
    weights: Weights,
    config: Config,
    tokens: Array,
    t: Array,
    mix: Mix,
    wanted: Wanted | None = None,
    saved: list[_LayerSaved | _EndsSaved] | None = None,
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
    stream = _Stream(np.zeros_like(y), y, np.full_like(c, factor))
    for index, mod in enumerate(mods):
        w = _layer_weights(config, weights, index)
        is_last = index == config.layers_per_block - 1
        here = wanted if wanted and is_last else Wanted()
        stream, layer = _layer(w, config, stream, mod, mix, here)
        if saved is not None:
            saved.append(layer)
    zero = np.zeros_like(stream.gate)  # the last norm has no scale or shift
    _, states, final_norm = _add_and_norm(stream, weights["final_gain"], zero, zero, config)
    if saved is not None:
        saved.append(_EndsSaved(c, timed, final_norm))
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
    saved: list[_LayerSaved | _EndsSaved],
    order: Array | None = None,
    layer_done: Callable[[int], object] | None = None,
    streams: kernels.Streams | None = None,
) -> None:
    """Adds to `grads`, and empties `saved`. `order` is as in `kernels.embed_backward`.
    `layer_done` is told of each layer whose gradients are complete, so they can be sent off.
    With a GPU's `streams`, the sums that no layer waits for run in turn on their first lane."""
    _check_grads(weights, grads)
    ends = saved.pop()
    assert isinstance(ends, _EndsSaved)
    dsum = np.zeros_like(dstates)  # only the norm of the last sum was used
    dx, dy, dgate, dgain, _, _ = kernels.adaln_norm_backward(dsum, dstates, *ends.final_norm)
    dstream = _Stream(dx, dy, dgate)
    del dsum, dx, dy  # so that their memory is free as soon as `dstream` moves on
    dc = np.zeros_like(ends.c)
    aside = streams.start if streams else operator.call

    def finish_layer(index: int, loose: _Loose, w: Weights, dw: Weights) -> None:
        _loose_ends_backward(loose, w, dw, ends.c, dc)
        if layer_done:
            layer_done(index)

    def finish_shared() -> None:
        grads["final_gain"] += dgain
        for name, grad in _time_embedding_backward(dc, weights, ends.time_embedding).items():
            grads[name] += grad

    for index in reversed(range(config.layers_per_block)):
        w = _layer_weights(config, weights, index)
        dw = _layer_weights(config, grads, index)
        layer = saved.pop()
        assert isinstance(layer, _LayerSaved)
        dstream, loose = _layer_backward(dstream, w, dw, config, mix, layer, streams)
        aside(functools.partial(finish_layer, index, loose, w, dw))
    aside(finish_shared)
    kernels.embed_backward(dstream.y, tokens, grads["embedding"], order)
    if streams:
        streams.wait()


# ---- Spreading k evenly saves noise, and gives every step the same shapes ------------------------
#
# Independent draws of k would clump, and make the loss noisier than it need be. So a step's rows
# take evenly spaced values from one random start: stratified sampling.

_Seed: TypeAlias = int | Sequence[int] | np.ndarray | np.random.Generator


def _band_of(config: Config, masked: Array, length: Array) -> Array:
    """The band for rows of `length` tokens, `masked` of which are masks."""
    return (length - masked) * config.diff_blocks_num // length


def _counts_in(config: Config, band: int) -> np.ndarray:
    """Every k that belongs to this band, ascending."""
    counts = np.arange(1, config.seq_len + 1)
    return counts[_band_of(config, counts, config.seq_len) == band]


def _step_rng(seed: int, step: int) -> np.random.Generator:
    return np.random.default_rng([seed, 1, step])  # 1 names this use of the seed


def _strata(rng: np.random.Generator, batch_size: int) -> np.ndarray:
    """For each pair of rows, which of `batch_size` equal slices of the range its first row takes.
    These are the lower half. An odd row comes last, and takes the middle slice."""
    return np.append(rng.permutation(batch_size // 2), batch_size // 2)


def _in_pairs(firsts: np.ndarray, seconds: np.ndarray, batch_size: int) -> np.ndarray:
    """One of `firsts`, then one of `seconds`, and so on."""
    return np.stack([firsts, seconds], axis=1).reshape(-1, *firsts.shape[1:])[:batch_size]


def mask_counts(config: Config, band: int, batch_size: int, seed: int, step: int) -> Array:
    """k for each row of a step. Each is uniform over the band, and together they cover it evenly.

    Rows come in pairs, one as far from the band's top as the other from its bottom. So every pair
    masks the same number of tokens, and GPUs that share a batch have equal work.
    """
    counts = _counts_in(config, band)
    rng = _step_rng(seed, step)
    picks = (_strata(rng, batch_size) * len(counts) + rng.integers(len(counts))) // batch_size
    return _in_pairs(counts[picks], counts[::-1][picks], batch_size)


class Batch(NamedTuple):
    """Noisy rows, and the M masks at which they are scored. Lists of places are padded with -1."""

    tokens: Array  # (B, L)
    t: Array  # (B,) the share of each row that is masked
    order: Array  # (B * L,) all places, sorted by token
    places: Array  # (S, W) the masks, and
    owners: Array  # (S,) their rows: see `Wanted`
    scored: Array  # (M,) the indices into `places` that are not padding
    targets: Array  # (M,) what they hide
    shares: Array  # (M,) the weight of each in the loss. A second row may give the gradient's


def corrupt(
    config: Config,
    rows: Array,
    counts: Array,
    seeds: Sequence[_Seed] | np.ndarray,
    batch_size: ArrayLike,
    dtype: DTypeLike = np.float32,
    ring: "Ring | None" = None,
    given: Array = None,
    tilt: float = 0.0,
    *,
    row_weights: Array | None = None,
    loss_weights: Array | None = None,
) -> Batch:
    """Masks counts[i] tokens of rows[i], at places drawn from seeds[i], and never a `given` one.
    All training and all evaluation get their masks here, on the CPU.

    Each row's loss is divided by `batch_size`, so the losses of a step's slices add up. That may
    be a divisor for each row. A row is one block, except in block diffusion, where `counts` has a
    k for each.

    The gradient and the reported loss can be weighted apart. Few masks give a noisy gradient, so
    `tilt` weights it by (2 * the masked share)^tilt, and `row_weights` by a number for each row.
    `loss_weights`, one for each k, are for the loss alone.
    """
    B, L = rows.shape
    size = config.block_size or L
    is_pairs = given is not None
    free = ~given if is_pairs else np.ones((B, L), bool)
    free = free.reshape(B, -1, size)  # (B, blocks, size)
    k = np.reshape(counts, (B, -1)).astype(int)  # (B, blocks)
    n = free.sum(2)
    shuffled = _shuffled_places(seeds, free.shape, is_pairs)
    masked = _first_free(shuffled, free, k)

    # A block's part of the row's loss is its part of the free places. Its masks share that equally.
    shares = n / (n.sum(1, keepdims=True) * k).clip(1) / np.reshape(batch_size, (-1, 1))
    for_loss = for_gradient = shares
    if tilt:
        for_gradient = for_gradient * (2 * k / n.clip(1)) ** tilt
    if row_weights is not None:
        for_gradient = for_gradient * np.reshape(row_weights, (B, 1))
    if loss_weights is not None:
        for_loss = for_loss * np.reshape(loss_weights, (B, -1))
    shares = np.stack([shares] if for_loss is for_gradient else [for_loss, for_gradient])
    shares = shares.astype(dtype).repeat(size, axis=2)  # (1 or 2, B, L)

    t = np.ones(B) if config.block_size else k[:, 0] / L
    mine = _own_part(ring, L)
    return _batch(config, rows[:, mine], masked[:, mine], shares[:, :, mine], t, is_pairs)


def _shuffled_places(
    seeds: Sequence[_Seed] | np.ndarray, shape: tuple[int, ...], is_pairs: bool
) -> np.ndarray:
    """For each block of each row, its places in a random order: (B, blocks, size)."""
    B, blocks, size = shape
    places = np.arange(blocks * size).reshape(blocks, size)
    if not is_pairs:
        return np.stack([np.random.default_rng(seed).permuted(places, axis=1) for seed in seeds])
    # Pairs come in many short rows, and a generator for each would hold up a GPU. Sort by a hash.
    words = np.array(seeds, np.uint64).reshape(B, -1).T[:, :, None, None]
    return places[:, :1] + kernels.scramble(*words, places.astype(np.uint64)).argsort(2)


def _first_free(order: np.ndarray, free: np.ndarray, k: np.ndarray) -> np.ndarray:
    """True at the first k free places of each block, taken in this order: (B, L)."""
    B = len(order)
    row = np.arange(B)[:, None, None]
    free_in_order = free.reshape(B, -1)[row, order]
    masked = np.zeros((B, order[0].size), bool)
    masked[row, order] = free_in_order & (free_in_order.cumsum(2) <= k[:, :, None])
    return masked


def _batch(
    config: Config, rows: Array, masked: Array, shares: Array, t: Array, counts_vary: bool
) -> Batch:
    """Hides the tokens, and does the bookkeeping that lets a GPU skip the rest. Lengths are rounded
    up, so that it can replay what it recorded: further, if the numbers of masks vary."""
    _check_ids(config, rows)
    tokens = np.where(masked, config.mask_id, rows.astype(np.int32))
    targets = rows[masked]
    real = targets != config.mask_id  # and not a short row's padding
    shares = shares.reshape(-1, rows.size).compress(masked.flat, axis=1)
    if config.block_size:  # which is also shown the clean row
        tokens = np.hstack([tokens, rows])
        masked = np.hstack([masked, np.zeros_like(masked)])
    places, owners = _grouped(masked, counts_vary)

    narrow = tokens.astype(np.min_scalar_type(config.mask_id))  # NumPy sorts 16 bits much faster
    grain = 128 * (1 + rows.size // 2048) if counts_vary else 128
    padding = 0, grain - len(targets) % grain
    return Batch(
        tokens=tokens.astype(np.int32),
        t=t.astype(shares.dtype),
        order=narrow.ravel().argsort(kind="stable").astype(np.int32),
        places=places,
        owners=owners,
        scored=np.pad(np.flatnonzero(places >= 0), padding, constant_values=-1).astype(np.int32),
        targets=np.pad(targets * real, padding).astype(np.int32),
        shares=np.pad(shares * real, [(0, 0), padding]).squeeze(),
    )


def _grouped(masked: Array, counts_vary: bool) -> tuple[Array, Array]:
    """Each row's masks cut into groups of W, and the groups' owners. Spare groups are added, so
    that the same shapes come again."""
    B, L = masked.shape
    W = min(128, math.ceil(L / 2))
    counts = masked.sum(1)
    groups = np.maximum(1, (counts + W - 1) // W)
    if counts_vary:  # deal them round, up to a multiple of an eighth of the most that there can be
        spare = -groups.sum() % (1 + masked.size // (8 * W))
        groups += np.bincount(np.arange(spare) % B, minlength=B)
    else:  # a pair of rows gets as many as any two rows with its total could need
        most = (counts[:-1:2] + counts[1::2] + 2 * (W - 1)) // W
        groups[1::2] = np.maximum(groups[1::2], most - groups[:-1:2])
    padding = groups * W - counts
    padding_before = padding.cumsum() - padding
    slots = np.arange(counts.sum()) + padding_before.repeat(counts)
    places = np.full(groups.sum() * W, -1, np.int32)
    places[slots] = np.flatnonzero(masked)
    return places.reshape(-1, W), np.arange(B, dtype=np.int32).repeat(groups)


# ---- Only masked tokens get logits, a chunk at a time: they would be a step's largest array ------

_Loss: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]  # like `kernels.cross_entropy`


def loss_and_grads(
    weights: Weights,
    grads: Weights,
    config: Config,
    batch: Batch,
    mix: Mix,
    chunk: int = 16_384,
    layer_done: Callable[[int], object] | None = None,
    loss: _Loss = kernels.cross_entropy,
    streams: kernels.Streams | None = None,
) -> Array:
    """`plain_loss_and_grads`: returns the loss, and adds its gradients to `grads`."""
    _check_grads(weights, grads)
    saved: list[_LayerSaved | _EndsSaved] = []
    wanted = Wanted(batch.places, batch.owners)
    states = forward(weights, config, batch.tokens, batch.t, mix, wanted, saved)
    x = _pick(states, batch.scored)  # (M, D)
    shares = batch.shares.reshape(-1, len(x))  # first the loss's, and last the gradient's
    if "fp8_table" in weights and loss is kernels.cross_entropy:  # see `for_fp8`
        losses, dx, dtable = kernels.head_fp8_backward(
            shares[-1], x, weights["fp8_table"], batch.targets, chunk, grads["embedding"][:-1]
        )
    else:
        losses, dx, dtable = kernels.chunked_linear_loss_backward(
            shares[-1], x, weights["embedding"][:-1], batch.targets, chunk, loss
        )
        grads["embedding"][:-1] += dtable
    dstates = _pick_backward(dx, batch.scored, states)
    del states, x, dx, dtable  # the backward can use their memory
    backward(
        dstates, weights, grads, config, batch.tokens, mix, saved, batch.order, layer_done, streams
    )
    return (losses * shares[0]).sum()


def sample(weights: Weights, config: Config, canvas: Sequence[int], seed: int) -> np.ndarray:
    """`plain_sample`, for a row of up to `seq_len` tokens. `weights` has all bands."""
    _check_ids(config, np.array(canvas))
    tokens = np.array(canvas, np.int32)
    rng = np.random.default_rng(seed)
    xp = kernels.array_module(weights["embedding"])
    mix = full_mix(config, weights)
    for place in rng.permutation(np.flatnonzero(tokens == config.mask_id)):
        k = int((tokens == config.mask_id).sum())
        w = for_products(select_band(weights, _band_of(config, k, len(tokens))))
        t = xp.full(1, k / len(tokens), np.float32)
        x = forward(w, config, xp.asarray(tokens[None]), t, mix)[:, place]
        logits = kernels.to_host(kernels.matmul(x, w["embedding"][:-1].T, wide=True))[0]
        if np.isnan(logits).any():
            raise FloatingPointError("the model's logits are not finite")
        tokens[place] = np.argmax(logits + rng.gumbel(size=len(logits)))  # a draw from the softmax
    return tokens


# ==== The extensions, and what a training program needs besides ===================================

# ---- For a trainer: sizes, the options' checks and weights, and the optimizers' shares -----------

PRESETS: dict[str, dict[str, Any]] = {
    "tiny":  dict(seq_len=64,   dim=128, heads=2, kv_heads=2, head_dim=64, mlp_dim=352,
                  diff_blocks_num=1, layers_per_block=2),
    "small": dict(seq_len=256,  dim=384, heads=6, kv_heads=6, head_dim=64, mlp_dim=1024,
                  diff_blocks_num=1, layers_per_block=6),
    "base":  dict(seq_len=2048, dim=512, heads=8, kv_heads=8, head_dim=64, mlp_dim=1408,
                  diff_blocks_num=3, layers_per_block=6),
}  # fmt: skip


def _check_options(config: Config) -> None:
    lowest = {"experts_per_token": 1, "rope_theta": 1, "norm_eps": 1e-30}
    for name in _options(config):
        value = getattr(config, name)
        least = lowest.get(name, 0)
        _require(least <= value < math.inf, f"`{name}` is {value}: make it {least} or more")
    _require(config.window or not config.global_tokens, "`global_tokens` needs a `window`")
    _require(config.conv_width in (0, 2, 3, 4), "`conv_width` must be 2, 3 or 4")
    too_many = f"`experts_per_token` is {config.experts_per_token}, more than `experts`: lower it"
    _require(not 0 < config.experts < config.experts_per_token, too_many)
    if config.block_size:
        uneven = f"`block_size` {config.block_size} must divide `seq_len` {config.seq_len}"
        _require(config.seq_len % config.block_size == 0, uneven)
        _require(config.diff_blocks_num == 1, "`block_size` has one t, and so `diff_blocks_num` 1")
        _require(not config.global_tokens, "`global_tokens` would let `block_size` see ahead")
        _require(not config.conv_width, "`conv_width` would cross the edges of `block_size`")


_OPTIONAL = {  # in each layer. `_extended_table` fills in the sizes
    "taps":        _Weight("{taps} D",  "zeros",  "adamw, no decay", "float32"),
    "router":      _Weight("D {X}",     "random", "adamw",           "bfloat16"),
    "router_bias": _Weight("{X}",       "zeros",  "none",            "float32"),
    "up":          _Weight("{X} D {F}", "random", "muon",            "bfloat16"),
    "down":        _Weight("{X} {F} D", "random", "muon",            "bfloat16"),
}  # fmt: skip


@functools.lru_cache(16)
def _extended_table(config: Config) -> dict[str, _Weight]:
    table = dict(_LAYER)
    added = []
    if not config.qk_norm:
        del table["qk_gain"]
    if config.conv_width:
        added += ["taps"]
    if config.experts:
        added += ["router", "router_bias", "up", "down"]
        del table["gate_up"]
    # An expert has two matrices where the MLP has three, so this width costs about the same.
    width = 8 * math.ceil(1.5 * config.mlp_dim / config.experts_per_token / 8)
    for name in added:
        shape = _OPTIONAL[name].shape.format(taps=config.conv_width, X=config.experts, F=width)
        table[name] = replace(_OPTIONAL[name], shape=shape)
    return table


def optimizer_groups(config: Config, weights: Weights) -> tuple[Weights, Weights, Weights]:
    """Parts a band's weights, or gradients, into Muon's matrices, AdamW's matrices, and the vectors
    that AdamW does not decay. The experts' bias is in no group: `balance_experts` moves it."""
    groups: dict[str, Weights] = {"muon": {}, "adamw": {}, "adamw, no decay": {}, "none": {}}
    for name, w in weights.items():
        declared = _declaration(name)
        if declared:
            groups[declared.optimizer] |= _apart(config, name, w)
        else:  # an array of the caller's, beside the model
            groups["adamw, no decay" if name.endswith(("gain", "bias")) else "adamw"][name] = w
    return groups["muon"], groups["adamw"], groups["adamw, no decay"]


def _apart(config: Config, name: str, w: Array) -> Weights:
    """Muon must see each matrix alone, so those that are stored side by side become views."""
    if name == "qkv":
        keys_start = config.heads * config.head_dim
        values_start = keys_start + config.kv_heads * config.head_dim
        return dict(zip("qkv", np.split(w, [keys_start, values_start], axis=-1), strict=True))
    if name == "gate_up":
        return dict(zip(["gate", "up"], np.split(w, 2, axis=-1), strict=True))
    return {name: w}


# ---- For a trainer: a step's rows as batches -----------------------------------------------------
#
# Text, blocks and pairs each have their own way to draw k. All three draw for the whole step, and
# a rank then takes its slice, so no row's noise depends on how a step is split.
#
# A row that is nearly all masks cannot be guessed, and one with nearly none gives little to learn
# from. So `bell` draws more rows from the middle (Hong et al., 2026). If a k comes with chance q
# where the even draw gives it 1 / n, its loss times 1 / (n q) has the even draw's mean: importance
# sampling. The reported loss gets that weight, and stays the bound. The gradient does not.


class Ring(NamedTuple):
    """This rank holds the `rank`-th of `size` equal parts of each row. `shift(x)` sends x to the
    next rank of the ring, and returns what the one before has sent."""

    rank: int
    size: int
    shift: Callable[[Array], Array]


def _own_part(ring: Ring | None, length: int) -> slice:
    if ring is None:
        return slice(length)
    share = length // ring.size
    return slice(share * ring.rank, share * (ring.rank + 1))


class _Draw(NamedTuple):
    counts: np.ndarray  # (B,), or (B, blocks)
    loss_weights: np.ndarray | None = None  # the same


@functools.lru_cache(4096)
def _bell_chances(n: int, bell: float) -> np.ndarray:
    """Of each of n counts: nine tenths by a Beta(bell, bell), and a tenth evenly. That tenth keeps
    every noise level trained, and every weight at 10 or less."""
    share = (np.arange(n) + 0.5) / n
    log_density = (bell - 1) * np.log(share * share[::-1])
    return 0.9 * kernels.softmax(log_density) + 0.1 / n


def _from_bell(fractions: np.ndarray, n: int, bell: float) -> tuple[np.ndarray, np.ndarray]:
    """From numbers that are uniform on 0..1 to picks among n, and the picks' weights."""
    chances = _bell_chances(n, bell)
    picks = np.searchsorted(chances.cumsum()[:-1], fractions, side="right")
    return picks, 1 / (n * chances[picks])


def _bell_edges(n: int, bell: float, slices: int) -> np.ndarray:
    """Where to cut 0..n so that all slices have the same chance: the bell's quantiles."""
    chance_below = np.append(0, _bell_chances(n, bell).cumsum())
    return np.interp(np.linspace(0, 1, slices + 1), chance_below, np.arange(n + 1))


def _draw_for_text(
    config: Config, band: int, batch_size: int, seed: int, step: int, bell: float
) -> _Draw:
    """Each row takes a slice of the counts that has an equal share of the bell, and draws evenly
    within it. Its weight is then the slice's width, so a step's weights always have a mean of 1."""
    if bell == 1:
        return _Draw(mask_counts(config, band, batch_size, seed, step))
    counts = _counts_in(config, band)
    rng = _step_rng(seed, step)
    edges = _bell_edges(len(counts), bell, batch_size)
    strata = _strata(rng, batch_size)
    widths = np.diff(edges)[strata]
    picks = (edges[strata] + rng.random() * widths).astype(int).clip(max=len(counts) - 1)
    weights = widths * batch_size / len(counts)
    mirrored = _in_pairs(counts[picks], counts[::-1][picks], batch_size)  # a bell is symmetric
    return _Draw(mirrored, _in_pairs(weights, weights, batch_size))


def _draw_for_blocks(config: Config, batch_size: int, seed: _Seed, bell: float = 1) -> _Draw:
    """k for each block of each row, on 1..block_size. A pair of rows masks a fixed number."""
    size = config.block_size
    rng = np.random.default_rng(seed)
    shape = math.ceil(batch_size / 2), config.seq_len // size
    if bell == 1:
        picks = rng.integers(size, size=shape)
        return _Draw(_in_pairs(1 + picks, size - picks, batch_size))
    picks, weights = _from_bell(rng.random(shape), size, bell)
    mirrored = _in_pairs(1 + picks, size - picks, batch_size)
    return _Draw(mirrored, _in_pairs(weights, weights, batch_size))


def _unknown(config: Config, given: np.ndarray) -> np.ndarray:
    """n, the number of places that are not given, in each block of each row."""
    return (~given).reshape(len(given), -1, config.block_size or given.shape[1]).sum(2)


def _draw_for_pairs(
    config: Config,
    band: int,
    given: np.ndarray,
    fractions: np.ndarray,
    batch_size: int,
    bell: float,
) -> tuple[_Draw, np.ndarray]:
    """With k uniform on 1..n, n times a row's loss bounds -log p(the rest | given). Only m of those
    k lie in this band. So take one of the m, and divide the row's loss by n / (bands * m), which
    makes up for the choice. Returns each row's divisor too, with the batch's size in it."""
    counts = _counts_in(config, band)
    n = _unknown(config, given)
    m = np.searchsorted(counts, n, side="right")  # (B, blocks)
    fractions = np.broadcast_to(fractions[:, None], m.shape)
    picks = (fractions * m).astype(int)
    weights = None
    if bell != 1:
        weights = np.ones(m.shape)
        for choices in np.unique(m[m > 0]).tolist():
            alike = m == choices
            picks[alike], weights[alike] = _from_bell(fractions[alike], choices, bell)
    divisors = batch_size * n.sum(1).clip(1) / (config.diff_blocks_num * m.sum(1).clip(1))
    return _Draw(np.where(m > 0, counts[picks], 0), weights), divisors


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
) -> Iterator[Batch]:
    """`mask_counts` and `corrupt` for any config, a few rows at a time. The rows may be those from
    `first` on of a step's `batch_size`: a row's noise depends on its number, and on no split."""
    _require(rows.shape[1] == config.seq_len, "rows must be `seq_len` long: pad with the mask id")
    _require(0 < bell < math.inf, "`bell` must be above 0")
    B = len(rows)
    total = batch_size or B
    mine = slice(first, first + B)
    if given is not None:
        rng = _step_rng(seed, step)
        fractions = (rng.permutation(total) + rng.random()) / total  # spread evenly over 0..1
        draw, divisors = _draw_for_pairs(config, band, given, fractions[mine], total, bell)
    else:
        divisors = np.full(B, total)
        if config.block_size:
            draw = _draw_for_blocks(config, total, _step_rng(seed, step), bell)
        else:
            draw = _draw_for_text(config, band, total, seed, step, bell)
        draw = _Draw(draw.counts[mine], _rows_of(draw.loss_weights, mine))

    kind = np.uint32 if max(seed, step) < 2**32 else object  # NumPy is quicker to seed from uint32
    seeds = np.array([(seed, 3, step, first + row) for row in range(B)], kind)
    size = micro_batch_size or B
    for start in range(0, B, size):
        part = slice(start, start + size)
        yield corrupt(
            config,
            rows[part],
            draw.counts[part],
            seeds[part],
            divisors[part],
            ring=ring,
            given=_rows_of(given, part),
            tilt=tilt,
            row_weights=_rows_of(row_weights, part),
            loss_weights=_rows_of(draw.loss_weights, part),
        )


def _rows_of(optional: np.ndarray | None, part: slice | np.ndarray) -> np.ndarray | None:
    return None if optional is None else optional[part]


# ---- Evaluation ----------------------------------------------------------------------------------

_Take: TypeAlias = Callable[[np.ndarray], np.ndarray | tuple[np.ndarray, np.ndarray]]
_Call: TypeAlias = Callable[..., Array]  # call(function, *args) gives function(*args)


def loss_terms(
    weights: Weights,
    config: Config,
    batch: Batch,
    mix: Mix,
    chunk: int = 16_384,
    loss: _Loss = kernels.cross_entropy,
) -> Array:
    """The terms (M,) whose sum is the loss, with no backward."""
    wanted = Wanted(batch.places, batch.owners)
    x = _pick(forward(weights, config, batch.tokens, batch.t, mix, wanted), batch.scored)
    losses = kernels.chunked_linear_loss(x, weights["embedding"][:-1], batch.targets, chunk, loss)
    return losses * batch.shares.reshape(-1, len(x))[0]


def score_rows(
    weights: Weights,
    config: Config,
    take: _Take,
    count: int,
    *,
    seed: int = 0,
    micro_batch_size: int = 8,
    chunk: int = 16_384,
    part: slice = slice(None),
    call: _Call | None = None,
) -> np.ndarray:
    """For rows 0..count, which `take(numbers)` gives: an estimate of -log p(row), and the number of
    real tokens, as (2, count). With (rows, given) from `take`, it is of -log p(the rest | given).

    k climbs evenly from 1 to n through the rows, so `weights` has all bands. Rows outside this
    rank's `part` get zeros, so the ranks' results add up. `call(function, *args)` runs a pass."""
    call = call or operator.call
    xp = kernels.array_module(weights["embedding"])

    @functools.cache
    def mix_for(length: int) -> Mix:
        return _mix(config, _positions(config, weights, length, doubled=config.block_size > 0))

    @functools.cache
    def random_start(n: int) -> int:
        return int(np.random.default_rng([seed, 4]).integers(max(n, 1)))

    def terms_of(mix: Mix, band: int, *arrays: Array) -> Array:
        batch = Batch(*map(xp.asarray, arrays))
        return loss_terms(for_products(select_band(weights, band)), config, batch, mix, chunk)

    nats, real_tokens = scores = np.zeros((2, count))
    mine = np.arange(count)[part]
    # The most masked rows go first, so that the rest fit in the GPU memory that those have used.
    for start in reversed(range(0, len(mine), micro_batch_size)):
        numbers = mine[start : start + micro_batch_size]
        taken = take(numbers)
        rows, given = taken if isinstance(taken, tuple) else (taken, None)
        L = rows.shape[1]
        _require(L == config.seq_len or given is not None, "rows must be `seq_len` long: pad them")
        known = np.zeros(rows.shape, bool) if given is None else given
        n = _unknown(config, known)
        real_tokens[numbers] = (~known & (rows != config.mask_id)).sum(1)

        if config.block_size and given is None:  # each block has a k of its own
            draws = [_draw_for_blocks(config, 1, [seed, 5, number, 1]) for number in numbers]
            counts = np.concatenate([draw.counts for draw in draws])
        else:
            climbing = (numbers[:, None] * n + np.vectorize(random_start)(n)) // count
            counts = np.minimum(n, 1 + climbing)
        bands = _band_of(config, counts.sum(1).clip(1), L)
        for band in np.unique(bands).tolist():
            some = bands == band
            seeds = [(seed, 5, number) for number in numbers[some]]
            batch = corrupt(config, rows[some], counts[some], seeds, 1, given=_rows_of(given, some))
            terms = kernels.to_host(call(terms_of, mix_for(L), band, *batch))
            owners = batch.owners[batch.scored.clip(0) // batch.places.shape[1]]  # of the terms
            nats[numbers[some]] = n[some].sum(1) * np.bincount(owners, terms, some.sum())
    return scores


def log_likelihood(
    weights: Weights,
    config: Config,
    rows: ArrayLike,
    given: ArrayLike,
    *,
    samples: int = 128,
    seed: int = 0,
) -> np.ndarray:
    """For each of the rows (B, L), an estimate of the lower bound on log p(the rest | given), in
    nats. L is `seq_len` at most. One unknown token needs one pass, and is exact."""
    rows = np.asarray(rows).astype(int)
    given = np.asarray(given, bool)
    fits = rows.ndim == 2 and rows.shape == given.shape and rows.shape[1] <= config.seq_len
    _require(fits, "`rows` and `given` must both be (B, `seq_len` at most)")
    _require(samples > 0, "`samples` must be 1 or more")
    to_whole_blocks = (0, 0), (0, -rows.shape[1] % (config.block_size or 1))
    rows = np.pad(rows, to_whole_blocks, constant_values=config.mask_id)
    given = np.pad(given, to_whole_blocks, constant_values=True)

    def bound(row: np.ndarray, known: np.ndarray) -> float:
        def copies(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.tile(row, (len(numbers), 1)), np.tile(known, (len(numbers), 1))

        count = samples if _unknown(config, known[None]).max() > 1 else 1
        at_a_time = 1 + 4096 // len(row)
        nats, _ = score_rows(
            weights, config, copies, count, seed=seed, micro_batch_size=at_a_time, chunk=2048
        )
        return -nats.mean()

    return np.array([bound(row, known) for row, known in zip(rows, given, strict=True)])


def nelbo(scores: np.ndarray) -> tuple[float, float]:
    """From `score_rows`: nats for each real token, and the standard error. Neighbouring rows have
    nearly the same k, so the noise shows in how much they differ."""
    nats, real = scores
    mean = nats.sum() / real.sum()
    variance_of_sum = (np.diff(nats - mean * real) ** 2).sum() / 2
    return float(mean), math.sqrt(variance_of_sum) / int(real.sum())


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
        rows = np.flatnonzero(bands == band)
        at_a_time = math.ceil(4096 / L)
        for some in np.split(rows, range(at_a_time, len(rows), at_a_time)):
            ids = xp.asarray(tokens[some], np.int32)
            states = forward(w, config, ids, _noise_levels(config, w, ids), mix)
            result[some] = kernels.to_host(kernels.matmul(states, w["embedding"][:-1].T, wide=True))
    return result


def _noise_levels(config: Config, w: Weights, tokens: Array, lengths: Array = None) -> Array:
    """t for rows that are being filled in: the masked share of each row's real tokens."""
    dtype = w["final_gain"].dtype
    if config.block_size:
        return np.ones_like(tokens, dtype, shape=len(tokens))
    masks = (tokens == config.mask_id).sum(1, dtype=dtype)
    return masks / (tokens.shape[1] if lengths is None else lengths.astype(dtype))


# ---- FP8: the large products with 8-bit operands -------------------------------------------------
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


def _fp8_mlp(w: Weights, h: Array) -> tuple[Array, _Saved]:
    y, inner = kernels.swiglu_fp8(_by_token(h), w["gate_up"], w["down"])
    return y.reshape(h.shape), (inner,)


def _fp8_mlp_backward(dy: Array, w: Weights, grads: Weights, saved: _Saved) -> Array:
    (inner,) = saved
    sums = grads["gate_up"], grads["down"]
    dh, _, _ = kernels.swiglu_fp8_backward(_by_token(dy), w["gate_up"], w["down"], inner, sums)
    return dh.reshape(dy.shape)


# ---- Windows and block diffusion -----------------------------------------------------------------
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


def _whole_rows(mix: Mix) -> Mix:
    """For a mix that must run on all tokens: pick the wanted ones afterwards."""

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
        y, inner = mix.forward(w, h, Wanted())
        return _pick(y, wanted.places), (h, inner)

    def backward(dy: Array, w: Weights, wanted: Wanted, saved: _Saved) -> tuple[Array, Weights]:
        h, inner = saved
        return mix.backward(_pick_backward(dy, wanted.places, h), w, Wanted(), inner)

    return Mix(forward, backward)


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
    attention = functools.partial(kernels.attention, mask=positions.mask, lengths=lengths)
    attention_backward = functools.partial(kernels.attention_backward, mask=positions.mask)
    mix = _attention_mix(config, positions.rope, attention, attention_backward)
    if positions.mask:
        mix = _whole_rows(mix)
    return _with_conv(mix) if config.conv_width else mix


def make_mix(config: Config, weights: Weights, ring: Ring | None = None) -> Mix:
    """`full_mix` for any config: the mix for the batches that `micro_batches` makes."""
    if ring:
        return _ring_mix(config, weights, ring)
    return _mix(config, _positions(config, weights, config.seq_len, config.block_size > 0))


# ---- Ring attention (Liu et al., 2023): each row is split over several ranks ---------------------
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
    _require(L % ring.size == 0, "a ring's size must divide `seq_len`")
    _require(not (config.block_size or config.conv_width), "a ring takes no blocks or convolution")
    share = L // ring.size
    mine = _own_part(ring, L)
    rope = _rope(config, weights, np.arange(L)[mine])
    ranges = _key_ranges(config, L)[mine]
    hops = _Hops(ring.shift, [])
    for hop in range(ring.size):
        first_key = (ring.rank - hop) % ring.size * share
        mask = kernels.make_mask(ranges - first_key, share, rope) if config.window else None
        hops.masks.append(mask)
    attention = functools.partial(_ring_attention, hops)
    attention_backward = functools.partial(_ring_attention_backward, hops)
    return _whole_rows(_attention_mix(config, rope, attention, attention_backward))


# ---- The convolution: h += sum_i taps[i] * h[position - i], before attention ---------------------


def _with_conv(mix: Mix) -> Mix:
    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
        taps = w["taps"].copy()
        taps[0] += 1  # which adds h itself
        y, inner = mix.forward(w, kernels.causal_conv(h, taps), wanted)
        return y, (h, taps, inner)

    def backward(dy: Array, w: Weights, wanted: Wanted, saved: _Saved) -> tuple[Array, Weights]:
        h, taps, inner = saved
        dh, dw = mix.backward(dy, w, wanted, inner)
        dh, dw["taps"], _ = kernels.causal_conv_backward(dh, h, taps)
        return dh, dw

    return Mix(forward, backward)


# ---- Experts, in the MLP's place, balanced with no loss (Wang et al., 2024) ----------------------
#
# A router scores the experts for each token, and the token goes through the best few. Left alone,
# it would keep to its first favourites. So each expert has a bias, which takes part in the choice
# only, and which `balance_experts` moves against the expert's load. The loss has no slope along
# that bias. Its place among the gradients counts the load instead, which is then summed over
# micro-batches and ranks with the rest.


def _experts(w: Weights, config: Config, h: Array, wanted: Wanted) -> tuple[Array, _Saved]:
    rows = _by_token(h)
    logits = kernels.matmul(rows, w["router"], wide=True)  # (N, X)
    scores, chosen = kernels.route(logits, w["router_bias"], config.experts_per_token)
    if wanted.places is not None:  # padding is no load: its amount depends on how a batch is split
        chosen = np.where(wanted.places.reshape(-1, 1) >= 0, chosen, -1)
    y, load, inner = kernels.experts(rows, scores, chosen, w["up"], w["down"])
    return y.reshape(h.shape), (rows, scores, chosen, load, inner)


def _experts_backward(dy: Array, w: Weights, grads: Weights, saved: _Saved) -> Array:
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


# ==== The sampler with all its options ============================================================
#
# Guess at the holes, score the guesses, keep the best, and look again. It has three parts:
#
#     Sampler   sorts canvases into batches, and picks among candidates         on the host
#     _Passes   decides which rows take the next pass, on which places          on the host
#     _Board    holds a batch, and makes one pass over it                       on the device
#
# All that a pass needs lives on the device, so a GPU replays it as one CUDA graph. The noise
# depends on the seed, the sample's number and the position alone, so no row affects another.

# ---- What can be asked for -----------------------------------------------------------------------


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
ORDERS: dict[str, Callable[[Array, Array], Array] | None] = {
    "random": None,  # which needs no look at the model
    "confidence": kernels.selective_log_softmax,
    "margin": _margin,
    "entropy": _certainty,
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """By default one hole is filled a step, in a random order: the model's own distribution."""

    seed: int = 0
    steps: int | None = None  # fewer steps fill several holes at once, each blind to the others
    order: str = "random"  # a key of ORDERS
    threshold: float | None = None  # by confidence, also fill all that are at least this likely
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    speculate: int = 0  # the same tokens in fewer passes: see `_Board._speculate`
    no_cache: bool = False  # a block model recomputes its past in every pass
    candidates: int | None = None  # draw only ids below this, if the vocabulary has padding
    guidance: float = 0.0  # push away from what is guessed with the given tokens hidden
    span: int | None = None  # fill this many holes from the left before any other (LLaDA)
    end: int | None = None  # stop at this token. The holes that are left then become it too
    allowed: Iterable[int] | None = None  # draw only these ids
    end_bias: float = 0.0  # added to the end token's logit: below zero for longer answers
    best_of: int = 1  # write this many, and keep the least doubted: see `Sampler._doubts`

    def __post_init__(self) -> None:
        for name, (kind, least) in _SAMPLING_NUMBERS.items():
            value = getattr(self, name)
            if value is not None or getattr(Sampling, name) is not None:
                object.__setattr__(self, name, _number(name, value, kind, least))
        if self.allowed is not None:  # a tuple can be hashed
            _require(isinstance(self.allowed, Iterable), "`allowed` must be a list of ids")
            ids = {_number("allowed", token, int, 0) for token in self.allowed}
            _require(ids, "`allowed` allows nothing")
            object.__setattr__(self, "allowed", tuple(sorted(ids)))
        _require(self.order in list(ORDERS), f"`order` must be one of {', '.join(ORDERS)}")
        _require(self.no_cache in (False, True), "`no_cache` must be true or false")
        _require(0 < self.top_p <= 1, "`top_p` must be above 0, and 1 at most")
        _require(self.order == "confidence" or not self.threshold, "`threshold` is by confidence")
        _require(not (self.guidance and self.speculate), "`guidance` takes no `speculate`")
        _require(self.end is not None or not self.end_bias, "`end_bias` needs an `end` token")
        is_random = self.temperature > 0 or self.order == "random"
        all_alike = f"`best_of` has nothing to choose from at `temperature` 0 by {self.order}"
        _require(is_random or self.best_of == 1, all_alike)


_SAMPLING_NUMBERS: dict[str, tuple[type, float]] = {  # the type, and the least value
    **dict.fromkeys(["seed", "speculate", "end"], (int, 0)),
    **dict.fromkeys(["steps", "top_k", "candidates", "span", "best_of"], (int, 1)),
    **dict.fromkeys(["threshold", "temperature", "top_p", "guidance"], (float, 0)),
    "end_bias": (float, -(2**31)),
}


def _number(name: str, value: Any, kind: type, least: float) -> float:
    fits = isinstance(value, Real) and least <= float(value) and value < 2**64
    what = "a whole number" if kind is int else "a number"
    wrong = f"`{name}` is {value!r}: give {what} from {least:,} to 2^64"
    _require(fits and (kind is float or value == int(value)), wrong)
    return kind(value)


def _logit_bias(config: Config, how: Sampling) -> np.ndarray | None:
    """`allowed` and `end_bias` are one vector that is added to the logits."""
    if how.allowed is None and not how.end_bias:
        return None
    bias = np.zeros(config.mask_id, np.float32)
    if how.allowed is not None:
        allowed = list(how.allowed)
        _require(max(allowed) < config.mask_id, f"`allowed` must hold ids below {config.mask_id}")
        bias[:] = -np.inf
        bias[allowed] = 0
    if how.end is not None and how.end_bias:
        _require(how.end < config.mask_id, f"`end` must be an id below {config.mask_id}")
        bias[how.end] += how.end_bias
    bias = bias[: how.candidates]
    _require(np.isfinite(bias).any(), "`allowed` allows nothing that can be drawn")
    return bias


# ---- On the device: one pass ---------------------------------------------------------------------


class _Canvases(NamedTuple):
    """A batch on the host. Rows of different lengths are padded on the right, with id 0."""

    ids: np.ndarray  # (B, W)
    lengths: np.ndarray  # (B,)
    keys: np.ndarray  # (B, W) the noise of each place
    forced: np.ndarray | None = None  # (B, W) tokens to take in the place of draws

    @property
    def real(self) -> np.ndarray:
        return np.arange(self.ids.shape[1]) < self.lengths[:, None]


class _View(NamedTuple):
    """What a board knows about some of its places: (rows, width) each, in int32."""

    canvas: Array
    clock: Array  # for a hole that is to be filled now, the steps that are left. Else 0
    turn: Array  # the place's rank in the random order: the highest goes first
    stop: Array  # the end token where that would end the text, and else no token
    given: Array  # 1 for the prompt's tokens
    real: Array  # 0 for padding
    at: Array  # where the place is on the board


class _Guesses(NamedTuple):
    """Laid out like a view."""

    tokens: Array
    scores: Array  # by which the order ranks them


class _Plan(NamedTuple):
    """The sizes of a pass. A GPU records a graph for each plan."""

    width: int  # places that the model sees of each row
    most: int = 1  # holes that a row may fill, unless they pass a threshold
    asked: int = 1  # holes that the model is asked about
    drafts: int = 0  # steps to speculate ahead
    bands: tuple[int, ...] = (0,)  # a second one is for guidance's pass without the prompt
    padded: bool = False  # whether a row may end before `width`


class _Board:
    """A batch of canvases on the device, and one spare row, whose copies pad a pass to a number of
    rows that recurs. Its arrays stay where they are, so its graphs serve batch after batch."""

    def __init__(
        self,
        bands: list[Weights],
        config: Config,
        how: Sampling,
        shape: tuple[int, ...],
        pages: int,
    ) -> None:
        self.bands = bands
        self.config = config
        self.how = how
        self.xp = xp = kernels.array_module(bands[0]["embedding"])
        bias = _logit_bias(config, how)
        self.bias = None if bias is None else xp.asarray(bias)
        self.positions: dict[int, _Positions] = {}  # by a pass's width
        self.pages = _empty_pages(config, bands[0], pages) if pages else None
        self.call: _Call | None = None  # a caller's way to run the model

        shape = shape[0] + 1, shape[1]
        self._planes = xp.zeros((len(_View._fields), *shape), np.int32)  # one gather makes a view
        self.whole = _View(*self._planes)
        self.keys = xp.zeros(shape, np.uint64)
        self.forced: Array | None = None
        self.last = _Guesses(xp.zeros(shape, np.int32), xp.zeros(shape, np.float32))
        self.draft_counts = xp.zeros(2, int)  # how many were made, and how many accepted

    def load(self, batch: _Canvases) -> None:
        spare_row = (0, 1), (0, 0)
        canvas = np.pad(batch.ids, spare_row)
        keys = np.pad(batch.keys, spare_row)
        real = np.pad(batch.real, spare_row, constant_values=True)
        given = real & (canvas != self.config.mask_id)
        after_the_prompt = given[:, ::-1].cumsum(1)[:, ::-1] == 0
        stop = np.full(canvas.shape, -2)
        if self.how.end is not None:
            stop[after_the_prompt & real] = self.how.end
        whole = _View(
            canvas=canvas,
            clock=np.zeros_like(canvas),
            turn=canvas.shape[1] - keys.argsort(1).argsort(1),
            stop=stop,
            given=given,
            real=real,
            at=np.arange(canvas.size).reshape(canvas.shape),
        )
        self._planes[...] = self.xp.asarray(np.array(whole, np.int32))
        self.keys[...] = self.xp.asarray(keys)
        if batch.forced is not None:
            if self.forced is None:
                self.forced = np.zeros_like(self.whole.canvas)
            self.forced[:-1] = self.xp.asarray(batch.forced)
        for array in *self.last, self.draft_counts, self.pages:
            if array is not None:
                array.fill(0)

    def step(self, plan: _Plan, corners: Array, *paging: Array) -> None:
        """One pass, on `plan.width` places from each of the `corners` (rows, 1)."""
        places = corners + self.xp.arange(plan.width)
        view = _View(*self._planes.reshape(len(self._planes), -1).take(places, axis=1))
        if self.how.speculate:
            view = self._speculate(view, plan, paging)
        else:
            guesses = self._guess(view, plan, paging)
            if self.forced is not None:  # then the scores are what the caller is after
                earlier = self.last.scores.take(view.at)
                self.last.scores.ravel()[view.at] = np.where(view.clock, guesses.scores, earlier)
            view = self._keep(view, guesses, plan.most)
        self.whole.canvas.ravel()[view.at] = view.canvas
        self.whole.clock.ravel()[view.at] = view.clock

    def _guess(self, view: _View, plan: _Plan, paging: Sequence[Array]) -> _Guesses:
        """A token and a score for each row's next holes."""
        how = self.how
        guesses = _Guesses(np.zeros_like(view.canvas), view.turn.astype(np.float32))
        if plan.asked == plan.width:
            places = self.xp.arange(view.canvas.size, dtype=np.int32).reshape(view.canvas.shape)
        else:
            places = kernels.radix_select(guesses.scores * (view.clock > 0), plan.asked)
            places += self.xp.arange(0, view.canvas.size, plan.width, np.int32)[:, None]

        run = self._states_by_call if self.call else self._states
        lengths = view.real.sum(1, dtype=np.int32) if plan.padded else None
        x = run(plan.bands[0], view.canvas, places, *paging, lengths=lengths)
        if how.guidance:  # logits are linear in the states, so these can be pushed instead
            no_prompt = np.where(view.given > 0, self.config.mask_id, view.canvas)
            blind = run(plan.bands[1], no_prompt, places, lengths=lengths)
            away = x.astype(np.float32) - blind.astype(np.float32)
            x = (x + how.guidance * away).astype(x.dtype)

        table = self.bands[0]["embedding"][:-1][: how.candidates]
        order = ORDERS[how.order]
        chunk = max(1, 2**24 // len(table))  # rows of logits at a time
        for start in range(0, len(x), chunk):
            part = places.ravel()[start : start + chunk]
            logits = kernels.matmul(x[start : start + chunk], table.T, wide=True)
            if self.bias is not None:
                logits += self.bias
            tokens = self._draw(logits, view.at.take(part))
            guesses.tokens.ravel()[part] = tokens
            if order:  # minus infinity is kept for places that do not wait
                guesses.scores.ravel()[part] = np.maximum(order(logits, tokens), -1e38)
        return guesses

    def _draw(self, logits: Array, at: Array) -> Array:
        if self.forced is not None:
            return self.forced.take(at)
        how = self.how
        return kernels.draw(logits, self.keys.take(at), how.temperature, how.top_k, how.top_p)

    def _states(
        self, band: int, tokens: Array, places: Array, *paging: Array, lengths: Array = None
    ) -> Array:
        """The model's final states at these places."""
        w = self.bands[band]
        if paging:
            mix = _cached_mix(self.config, self.pages, _Paging(*paging))
        else:
            mix = _mix(self.config, self.positions[tokens.shape[1]], lengths)
        t = _noise_levels(self.config, w, tokens, lengths)
        return _by_token(forward(w, self.config, tokens, t, mix, Wanted(places)))

    def _states_by_call(self, band: int, *arrays: Array, lengths: None) -> Array:
        """`generate` lets its caller run the model: on NumPy arrays, and as often as it likes."""
        assert self.call
        returned = self.call(self._states_from_host, band, *map(kernels.to_host, arrays))
        return self._newest_states if returned is None else returned

    def _states_from_host(self, band: int, *arrays: Array) -> Array:
        self._newest_states = self._states(band, *map(self.xp.asarray, arrays))
        return self._newest_states

    def _keep(self, view: _View, guesses: _Guesses, most: int) -> _View:
        """Fills each row's best holes: as many as spread those that wait over the steps left."""
        rows, width = view.canvas.shape
        waiting = view.clock > 0
        if most == 1:  # the usual case, in fewer ops
            due = waiting.any(1)
        else:
            steps_left = np.maximum(view.clock.max(1), 1)
            due = (waiting.sum(1) - 1) // steps_left + 1  # rounded up
        scores = np.where(waiting, guesses.scores, np.float32(-np.inf))
        picks = kernels.radix_select(scores, due, most=most)

        chosen = self.xp.zeros((rows, 1 + width), bool)  # a spare first column takes the -1s
        row_starts = self.xp.arange(1, chosen.size, 1 + width)[:, None]
        chosen.ravel()[row_starts + picks] = picks >= 0
        chosen = chosen[:, 1:]
        if self.how.threshold:
            chosen |= scores >= math.log(self.how.threshold)

        view = view._replace(canvas=np.where(chosen, guesses.tokens, view.canvas))
        done = chosen if self.how.end is None else chosen | self._ended(view)
        return view._replace(clock=np.where(done, 0, view.clock - waiting))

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
        last = _Guesses(self.last.tokens.take(view.at), self.last.scores.take(view.at))
        chain = [view]
        for _ in range(plan.drafts):
            chain.append(self._keep(chain[-1], last, plan.most))
        stacked = _View(*(np.concatenate(arrays) for arrays in zip(*chain, strict=True)))
        fresh = self._guess(stacked, plan, paging)
        holes = (stacked.canvas == self.config.mask_id).sum(1)
        bands = _band_of(self.config, holes, stacked.real.sum(1)).reshape(-1, rows)

        on_track = True
        for n, draft in enumerate(chain):
            unfinished = draft.clock.any(1)
            on_track &= unfinished & (draft.canvas == view.canvas).all(1) & (bands[n] == bands[0])
            if n > 0:
                self.draft_counts += np.stack([unfinished, on_track]).sum(1)
            guesses = _Guesses(*(x[n * rows : (n + 1) * rows] for x in fresh))
            after = self._keep(draft, guesses, plan.most)
            accept = functools.partial(np.where, on_track[:, None])  # the first, or else the second
            view = view._replace(
                canvas=accept(after.canvas, view.canvas), clock=accept(after.clock, view.clock)
            )
            last = _Guesses(
                accept(guesses.tokens, last.tokens), accept(guesses.scores, last.scores)
            )
        self.last.tokens.ravel()[view.at] = last.tokens
        self.last.scores.ravel()[view.at] = last.scores
        return view

    def look(self) -> tuple[np.ndarray, np.ndarray]:
        """All that the host learns of each row: how many holes wait, and whether it has ended."""
        view = _View(*self._planes[:, :-1])
        report = [(view.clock > 0).sum(1), self._ended(view)[:, 0], view.canvas.min(1)]
        waiting, ended, least_id = kernels.to_host(np.stack([x.astype(int) for x in report]))
        if least_id.min() < 0:  # which is how `kernels.draw` reports a NaN
            raise FloatingPointError("the model's logits are not finite")
        return waiting, ended > 0

    def fetch(self) -> np.ndarray:
        """The canvases, with an end in each hole of a row that has ended."""
        view = _View(*self._planes[:, :-1])
        after_the_end = self._ended(view) & (view.canvas == self.config.mask_id)
        return kernels.to_host(np.where(after_the_end, view.stop, view.canvas))


# ---- A block model's KV cache --------------------------------------------------------------------
#
# The keys and values of finished blocks never change, so they are kept: a *page* for each block, as
# in paged attention. Every pass over a block writes its page, so one more pass when the block is
# finished leaves the true ones there. A row's pages are a ring buffer: a block that has gone out of
# sight gives its page to a new one. The rows' common beginning is stored once.


def _empty_pages(config: Config, w: Weights, count: int) -> Array:
    page = config.block_size, 2 * config.kv_heads, config.head_dim  # the keys, then the values
    return np.zeros_like(w["qkv"], shape=(config.layers_per_block, count, *page))


class _Paging(NamedTuple):
    """What a pass over one block must know."""

    rope: Array  # (block_size, E)
    table: Array  # (rows, blocks) the page of each block
    fresh: Array  # (rows,) the page that this pass writes
    spans: Array  # (block_size, 2) the keys that each place sees


class _PageTable:
    """On the host. After the rows' pages comes one for the spare row, and one for each draft."""

    def __init__(self, config: Config, canvas: np.ndarray, drafts: int) -> None:
        self.config = config
        size = config.block_size
        B, W = canvas.shape
        is_common = (canvas == canvas[0]).all(0) & (canvas[0] != config.mask_id)
        self.common_blocks = is_common.argmin() // size

        in_sight = min(config.window or config.seq_len, config.seq_len - size)  # earlier tokens
        per_row = math.ceil(in_sight / size) + 1
        blocks = np.arange(W // size)
        owners = np.where(blocks < self.common_blocks, 0, np.arange(B)[:, None])
        slots = owners * per_row + blocks % per_row
        used, table = np.unique(slots, return_inverse=True)  # numbers them with no gaps
        self.used = len(used)
        self.count = self.used + 1 + B * drafts
        self._table = np.pad(table.reshape(B, -1), ((0, 1), (0, 0)), constant_values=self.used)

    def paging(self, rows: np.ndarray, block: int, drafts: int, dtype: DTypeLike) -> _Paging:
        """For a pass over this block of these rows, followed by their drafts."""
        config = self.config
        table = np.tile(self._table[rows], (1 + drafts, 1)).astype(np.int32)
        table[len(rows) :, block] = self.used + 1 + np.arange(len(rows) * drafts)
        positions = block * config.block_size + np.arange(config.block_size)
        rope = kernels.rope_table(positions, config.head_dim, config.rope_theta)
        spans = _spans(config, positions, 0).astype(np.int32)
        return _Paging(rope.astype(dtype), table, table[:, block].copy(), spans)


def _cached_mix(config: Config, all_pages: Array, paging: _Paging) -> Mix:
    """For one pass: the layers call it in turn, and each takes the next set of pages."""
    layers = iter(all_pages)

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, None]:
        _, qkv, _, k, v = _project(w, config, h, paging.rope)
        pages = next(layers)
        pages[paging.fresh] = np.concatenate([k, v], axis=2)
        raw_q = qkv[:, :, : config.heads]  # the op norms and turns the queries itself
        gain = w["qk_gain"][0] if config.qk_norm else None
        out = kernels.decode_attention(
            raw_q, gain, paging.rope, pages, paging.table, paging.spans, config.norm_eps
        )
        out = _pick(out.reshape(*h.shape[:2], -1), wanted.places)
        return kernels.matmul(out, w["out"]), None

    def refuse(*_: object) -> tuple[Array, Weights]:
        raise SettingError("the cache is for sampling: it has no backward")

    return Mix(forward, refuse)


# ---- On the host: which pass comes next ----------------------------------------------------------


class _Stage(NamedTuple):
    """Holes that are filled before any later ones: those of one window, block or span."""

    starts: np.ndarray  # (B,) where the model's view of each row begins
    width: int
    clock: np.ndarray  # (B, W) at each of those holes, the stage's share of the row's steps
    later: np.ndarray  # (B, W) the holes that are left for later stages


def _next_stage(
    config: Config, how: Sampling, batch: _Canvases, todo: np.ndarray, steps_left: np.ndarray
) -> _Stage:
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
    holes = now.sum(1)
    steps = (steps_left * holes // todo.sum(1).clip(1)).clip(1, holes)
    return _Stage(starts, width, now * steps[:, None], later=todo & ~now)


def _round_up(count: int) -> int:
    """To a power of two, so that shapes recur."""
    return 1 << int(count - 1).bit_length()


@dataclass
class _Passes:
    """Iterating over this fills a board, a pass at a time."""

    board: _Board
    batch: _Canvases
    table: _PageTable | None
    graphs: kernels.Graphs | None
    tally: Counter[str]

    def __iter__(self) -> Iterator[None]:
        config, how = self.board.config, self.board.how
        B, W = self.batch.ids.shape
        todo = self.batch.ids == config.mask_id
        steps_left = np.full(B, min(how.steps or W, W * W))
        cached = 0  # blocks
        while todo.any():
            stage = _next_stage(config, how, self.batch, todo, steps_left)
            steps_left -= stage.clock.max(1)
            while self.table and cached * config.block_size < stage.starts[0]:
                self._cache_block(cached, np.flatnonzero(todo.any(1)), self.table)
                cached += 1
            yield from self._fill(stage)
            todo = stage.later
        if how.speculate:
            made, accepted = self.board.draft_counts.tolist()
            self.tally.update(drafts=made, accepted=accepted)
        if self.table:
            self.tally["cache_pages"] = max(self.tally["cache_pages"], self.table.count - 1)

    def _cache_block(self, block: int, rows: np.ndarray, table: _PageTable) -> None:
        """A pass with no hole to fill, which leaves a finished block's keys and values."""
        size = self.board.config.block_size
        if block < table.common_blocks:
            rows = rows[:1]
        self._run(_Plan(width=size), rows, np.full(len(self.batch.ids), block * size))

    def _fill(self, stage: _Stage) -> Iterator[None]:
        """Rows that have ended lose their holes in `stage.later`."""
        board = self.board
        config, how = board.config, board.how
        board.whole.clock[:-1] = board.xp.asarray(stage.clock)
        waiting = (stage.clock > 0).sum(1)
        most = math.ceil((waiting / stage.clock.max(1).clip(1)).max())

        # A row's band follows from the masks in its view: those that wait, and those that stay.
        in_view = stage.starts[:, None] + np.arange(stage.width)
        staying = [stage.later]
        if how.guidance:
            staying.append(stage.later | self.batch.real & (self.batch.ids != config.mask_id))
        stay = np.stack([np.take_along_axis(x, in_view, 1).sum(1) for x in staying], axis=1)
        lengths = np.minimum(self.batch.lengths, stage.width)
        padded = not config.block_size and bool(lengths.min() < stage.width)

        # Looking at a GPU's board waits for it. So where the host knows the next passes, it sends
        # off several. The first pass has no earlier guesses to draft from.
        is_foreseen = config.diff_blocks_num == 1 and not (how.threshold or how.speculate)
        drafts = 0
        while waiting.any():
            bands = _band_of(config, waiting[:, None] + stay, lengths[:, None])
            band = min(bands[waiting > 0].tolist())  # the most masked rows go first
            rows = np.flatnonzero((waiting > 0) & (bands == band).all(1))
            asked = waiting.max() if ORDERS[how.order] else most * (1 + how.speculate)
            asked = min(_round_up(asked), stage.width)
            plan = _Plan(stage.width, most, asked, drafts, tuple(band), padded)
            passes = np.clip(waiting.max() // most, 1, 32) if self.graphs and is_foreseen else 1
            for _ in range(passes):
                self._run(plan, rows, stage.starts)
                yield
            waiting, ended = board.look()
            stage.later[ended] = False
            drafts = how.speculate

    def _run(self, plan: _Plan, rows: np.ndarray, starts: np.ndarray) -> None:
        board = self.board
        B, W = self.batch.ids.shape
        self.tally["forward_passes"] += len(plan.bands)
        self.tally["forward_tokens"] += len(plan.bands) * len(rows) * (1 + plan.drafts) * plan.width
        corners = rows * W + starts[rows]
        if self.graphs:
            spare = np.full(min(B, _round_up(len(rows))) - len(rows), B)
            rows = np.append(rows, spare)
            corners = np.append(corners, spare * W)

        arrays = [corners[:, None]]
        if self.table:
            dtype = board.bands[0]["final_gain"].dtype
            arrays += self.table.paging(rows, starts[0] // plan.width, plan.drafts, dtype)
        elif plan.width not in board.positions:
            board.positions[plan.width] = _positions(board.config, board.bands[0], plan.width)
        if self.graphs:
            self.graphs.replay(board.step, plan, *arrays)
        else:
            board.step(plan, *map(board.xp.asarray, arrays))


# ---- Many canvases, of any lengths ---------------------------------------------------------------


class _Job(NamedTuple):
    canvas: int  # its index
    candidate: int


class Sampler:
    """`complete`, for many calls. On a GPU it keeps its graphs and its bfloat16 weights, within a
    bound. It reads `weights` anew in each call, so they may change between two."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self.weights = weights
        self.config = config
        self._sources: Weights = {}  # the arrays that `_narrow` was made from
        self._narrow: Weights = {}
        self._boards: dict[object, _Board] = {}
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
        trace: Callable[[np.ndarray], object] | None = None,
    ) -> list[np.ndarray]:
        how = how or Sampling()
        tally = Counter() if tally is None else tally
        _require(batch_size >= 1, "`batch_size` must be 1 or more")
        originals = [np.array(canvas) for canvas in canvases]
        results = list(originals)
        least_doubt = np.full(len(originals), np.inf)
        self._refresh()

        # Neighbours in length share a batch, so little is padding. The longest go first, and the
        # others then fit in the memory that those have used.
        unfinished = [i for i, ids in enumerate(originals) if self.config.mask_id in ids]
        unfinished.sort(key=lambda i: -len(originals[i]))
        all_jobs = (_Job(i, candidate) for i in unfinished for candidate in range(how.best_of))
        for _ in range(math.ceil(len(unfinished) * how.best_of / batch_size)):
            jobs = list(itertools.islice(all_jobs, batch_size))
            rows = [originals[job.canvas] for job in jobs]
            noise = [0 if numbers is None else numbers[job.canvas] for job in jobs]
            batch = self._batch(rows, how, noise, [job.candidate for job in jobs])
            passes = self._passes(batch, how, tally)
            watched = jobs.index(_Job(0, 0)) if trace and _Job(0, 0) in jobs else None
            for _ in passes:
                if trace and watched is not None:
                    trace(passes.board.fetch()[watched, : len(originals[0])])
            filled = passes.board.fetch()

            doubts = np.zeros(len(jobs))
            if how.best_of > 1:
                doubts = self._doubts(batch, rows, filled, how, tally)
            for job, row, ids, doubt in zip(jobs, rows, filled, doubts, strict=True):
                if job.candidate == 0 or doubt < least_doubt[job.canvas]:
                    least_doubt[job.canvas] = doubt
                    results[job.canvas] = ids[: len(row)].copy()
            progress(sum(job.candidate == how.best_of - 1 for job in jobs))
        return results

    def _doubts(
        self,
        batch: _Canvases,
        rows: list[np.ndarray],
        filled: np.ndarray,
        how: Sampling,
        tally: Counter[str],
    ) -> np.ndarray:
        """A model that looks both ways can check each token of a finished answer against all the
        others. Deal the written places round into eight groups, hide one group at a time, and add
        up the cross-entropies of the hidden tokens.

        To score a group is to fill it in one step, with the draws forced: a token's confidence is
        then minus its cross-entropy. So windows, bands and blocks need no code of their own."""
        mask = self.config.mask_id
        own_lengths = np.array([len(row) for row in rows])  # without the filling of a last block
        written = (batch.ids == mask) & (np.arange(filled.shape[1]) < own_lengths[:, None])
        groups = (written.cumsum(1) - 1) % 8
        in_one_step = Sampling(steps=1, order="confidence", no_cache=how.no_cache)
        doubts = np.zeros(len(filled))
        for group in np.unique(groups[written]):
            hidden = written & (groups == group)
            check = batch._replace(ids=np.where(hidden, mask, filled), forced=filled)
            passes = self._passes(check, in_one_step, tally)
            for _ in passes:
                pass
            doubts -= kernels.to_host(passes.board.last.scores)[:-1].sum(1, float, where=hidden)
        return doubts

    def _refresh(self) -> None:
        """Graphs hold addresses, so new values must go into the old arrays."""
        narrow = for_products(self.weights)
        same_arrays = all(self._sources.get(name) is w for name, w in self.weights.items())
        if same_arrays:
            for name, w in narrow.items():
                if w is not self.weights[name]:
                    self._narrow[name][...] = w
            return
        self._sources = dict(self.weights)
        self._narrow = narrow
        self._boards.clear()
        on_gpu = kernels.array_module(self.weights["embedding"]) is not np
        self._graphs = kernels.Graphs() if on_gpu else None

    def _batch(
        self, rows: list[np.ndarray], how: Sampling, numbers: Sequence[int], candidates: list[int]
    ) -> _Canvases:
        config = self.config
        size = config.block_size or 1
        lengths = np.array([math.ceil(len(row) / size) * size for row in rows])  # whole blocks
        W = int(lengths.max())
        if self._graphs and lengths.min() < W:  # a few round widths let graphs serve again
            grain = math.lcm(32, size)
            rounded = math.ceil(W / grain) * grain
            W = min(rounded, config.seq_len) if W <= config.seq_len else rounded
        ids = np.zeros((len(rows), W), int)
        for padded, row, length in zip(ids, rows, lengths, strict=True):
            _check_ids(config, row)
            can_guide = (row != config.mask_id).any() and not config.block_size
            _require(
                can_guide or not how.guidance, "`guidance` needs a prompt, and no `block_size`"
            )
            padded[:length] = config.mask_id
            padded[: len(row)] = row

        seed = np.full((1, 1), how.seed, np.uint64)
        number = np.array(numbers, np.uint64)[:, None]
        candidate = np.array(candidates, np.uint64)[:, None]
        keys = kernels.scramble(seed, number, np.arange(W, dtype=np.uint64))
        if candidate.any():  # the first candidate is the plain sample
            keys = np.where(candidate > 0, kernels.scramble(keys, candidate), keys)
        return _Canvases(ids, lengths, keys)

    def _passes(self, batch: _Canvases, how: Sampling, tally: Counter[str]) -> _Passes:
        """Loads the batch, onto the board of an earlier batch like it if there is one."""
        config = self.config
        table = None
        if config.block_size and not how.no_cache:
            table = _PageTable(config, batch.ids, how.speculate)
        pages = table.count if table else 0
        settings = [value for name, value in vars(how).items() if name not in ("seed", "best_of")]
        key = batch.ids.shape, pages, batch.forced is None, ORDERS[how.order], *settings

        if not self._graphs:
            self._boards.clear()  # only graphs make one worth keeping
        elif self._graphs.recordings > 512 or (len(self._boards) >= 24 and key not in self._boards):
            self._boards.clear()  # which bounds the memory
            self._graphs.clear()
        if key not in self._boards:
            bands = [select_band(self._narrow, band) for band in range(config.diff_blocks_num)]
            self._boards[key] = _Board(bands, config, how, batch.ids.shape, pages)
        self._boards[key].load(batch)
        return _Passes(self._boards[key], batch, table, self._graphs, tally)


def complete(
    weights: Weights,
    config: Config,
    canvases: Sequence[ArrayLike],
    how: Sampling | None = None,
    *,
    numbers: Sequence[int] | None = None,
    batch_size: int = 64,
    tally: Counter[str] | None = None,
    progress: Callable[[int], object] = int,
    trace: Callable[[np.ndarray], object] | None = None,
) -> list[np.ndarray]:
    """Fills canvases of any lengths, `batch_size` at a time. Canvas i gets the noise of sample
    `numbers[i]`, by default 0. `weights` has all bands. `tally` counts the work, `progress` is told
    how many canvases each batch has finished, and `trace` sees the first after each pass."""
    return Sampler(weights, config).complete(
        canvases,
        how,
        numbers=numbers,
        batch_size=batch_size,
        tally=tally,
        progress=progress,
        trace=trace,
    )


def generate(
    weights: Weights,
    config: Config,
    canvas: np.ndarray,
    how: Sampling | None = None,
    call: _Call | None = None,
    tally: Counter[str] | None = None,
) -> Iterator[np.ndarray]:
    """Yields the canvas (B, length) after each pass, until no mask is left. Row i is sample number
    i. With a `call`, each run of the model is `call(function, band, tokens, places, ...)`."""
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
    batch = sampler._batch(list(canvas), how, range(B), candidates=[0] * B)
    passes = sampler._passes(batch, how, Counter() if tally is None else tally)
    if call:
        passes.board.call = call
        passes.graphs = None
    for _ in passes:
        yield passes.board.fetch()[:, :length]


# ==== Other programs' weights =====================================================================


def _stacked(
    tensors: Weights, prefixes: list[str], names: dict[str, str], config: Config
) -> Weights:
    """A band, from each layer's prefix and their names for our weights. Several go side by side."""
    table = _layer_table(config)
    band = {}
    for ours, theirs in names.items():
        if ours not in table:
            continue
        layers = [[tensors[prefix + name] for name in theirs.split()] for prefix in prefixes]
        band[ours] = np.array([np.concatenate(parts, axis=-1) for parts in layers], np.float32)
        if ours in ("qk_gain", "ada_bias"):  # which they store flat
            band[ours] = band[ours].reshape(-1, *_shape(config, table[ours]))
    return band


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
    weights = {ours: tensors[name].astype(np.float32) for ours, name in _CUPYDIFF_SHARED.items()}
    for band in range(config.diff_blocks_num):
        prefixes = [f"blocks.{band}.layer_{i}." for i in range(config.layers_per_block)]
        w = _stacked(tensors, prefixes, _CUPYDIFF_LAYER, config)
        w["ada"] = w["ada"].reshape(-1, D, 6, D).swapaxes(1, 2).copy()  # theirs is (D, 6D)
        weights |= {f"band{band}.{name}": stack for name, stack in w.items()}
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
        _require(found in values, f"{name} is {found}, and we compute {values[-1]}")
    return settings


def from_llama(
    tensors: Weights, settings: dict[str, Any], seq_len: int = 2048
) -> tuple[Config, Weights]:
    """Our layer is Llama's with gates, so they start open, and t changes nothing yet. `settings` is
    config.json. The mask is one more id. A missing tensor raises KeyError."""
    settings = check_llama(settings)
    theirs = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in tensors.items()}
    table = theirs["embed_tokens"].astype(np.float32)
    _require(np.array_equal(theirs.get("lm_head", table), table), "lm_head is not the embedding")
    _require(not any(name.endswith(".bias") for name in theirs), "it has a bias, and we have none")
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
    layers = min(config.layers_per_block, len(theirs))  # a wild number then fails at once
    turned = {name: x.T for name, x in theirs.items()}  # their matrices are (out, in)
    band = _stacked(turned, [f"layers.{i}." for i in range(layers)], _LLAMA_LAYER, config)
    band["ada"] = np.zeros((layers, 6, D, D), np.float32)
    band["ada_bias"] = np.zeros((layers, 6, 1, D), np.float32)
    band["ada_bias"][:, [2, 5]] = 1  # the two gates
    time1, time2 = np.random.default_rng(0).standard_normal((2, D, D), np.float32) / math.sqrt(D)
    shared = {
        "embedding": np.vstack([table, table.mean(0)]),
        "time1": time1,
        "time2": time2,
        "final_gain": theirs["norm"].astype(np.float32),
    }
    return config, shared | {f"band0.{name}": band[name] for name in _layer_table(config)}
