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
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING or not __package__:
    import kernels
else:  # installed, or copied into a package
    from . import kernels

Array: TypeAlias = Any
Weights: TypeAlias = dict[str, Array]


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
        """Checks that the sizes fit together. They are filled in below the lesson: `_check`."""

    @property
    def mask_id(self) -> int:
        return self.vocab_size - 1


def _options(config: Config) -> list[str]:
    return [name for name, value in vars(config).items() if value != getattr(Config, name, value)]


def _layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The weights of one layer. Matrices are (in, out)."""
    D, F, H, G, E = config.dim, config.mlp_dim, config.heads, config.kv_heads, config.head_dim
    shapes = {
        "ada": (6, D, D),  # from the noise level to two shifts, two scales and two gates
        "ada_bias": (6, 1, D),
        "mix_gain": (D,),  # for the norm before attention, which mixes tokens
        "qkv": (D, (H + 2 * G) * E),  # Wq, Wk and Wv side by side
        "qk_gain": (2, E),
        "out": (H * E, D),
        "mlp_gain": (D,),
        "gate_up": (D, 2 * F),  # the MLP's first two matrices side by side
        "down": (F, D),
    }
    return _extended_shapes(config, shapes) if _options(config) else shapes


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """All weights. "band1.qkv" stacks the qkv of every layer of band 1 along a first axis."""
    V, D = config.vocab_size, config.dim
    shared = {"embedding": (V, D), "time1": (D, D), "time2": (D, D), "final_gain": (D,)}
    return shared | {
        f"band{band}.{name}": (config.layers_per_block, *shape)
        for band in range(config.diff_blocks_num)
        for name, shape in _layer_shapes(config).items()
    }


def init_weights(config: Config, seed: int, randomise: bool = False) -> Weights:
    """Gains start at one, and `ada` and its bias at zero. Tests `randomise` those a little."""
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in weight_shapes(config).items():
        w = weights[name] = rng.standard_normal(shape, np.float32)
        if name == "embedding":
            w *= 0.02
        elif name.endswith(("gain", "bias", "taps")):
            w[...] = name.endswith("gain") + w * (0.2 * randomise)
        else:
            size = 0.2 * randomise if name.endswith("ada") else 1.0
            w *= size / math.sqrt(shape[-2])  # which keeps a vector's size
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


def _time_embedding(w: Weights, t: Array) -> tuple[Array, Any]:
    """From t (B,) to c (B, D): cos and sin of t at many scales, through a small MLP."""
    xp, half = kernels.array_module(t), len(w["time1"]) // 2  # xp is NumPy, or CuPy on a GPU
    angles = t[:, None] * 10_000.0 ** (xp.arange(half, dtype=t.dtype) / -half)
    waves = xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)
    hidden = kernels.matmul(waves, w["time1"])
    return kernels.matmul(kernels.silu(hidden), w["time2"]), (waves, hidden)


def _time_embedding_backward(dc: Array, w: Weights, saved: Any) -> Weights:
    waves, hidden = saved
    dact, dtime2 = kernels.matmul_backward(dc, kernels.silu(hidden), w["time2"])
    return {"time1": kernels.matmul(waves.T, kernels.silu_backward(dact, hidden)), "time2": dtime2}


def _attend(w: Weights, config: Config, h: Array) -> tuple[Array, Any]:
    """Attention knows no order. So q and k are turned by angles that grow with the position, and
    q . k, which sees only the angle between the two, then depends on their distance (RoPE)."""
    B, L, _ = h.shape
    rope = kernels.rope_table(np.arange(L), config.head_dim).astype(h.dtype)
    qkv = (h @ w["qkv"]).reshape(B, L, -1, config.head_dim)
    q, k, v = kernels.qk_norm_rope_numpy(qkv, w["qk_gain"], rope, config.heads)
    heads, p = kernels.attention_numpy(q, k, v)  # softmax(q . k / sqrt(E)) @ v: (B, L, H, E)
    return heads.reshape(B, L, -1) @ w["out"], (h, rope, qkv, q, k, v, heads, p)


def _attend_backward(dy: Array, w: Weights, saved: Any) -> tuple[Array, Weights]:
    h, rope, qkv, q, k, v, heads, p = saved
    B, L, H, _ = q.shape
    dheads, dout = kernels.matmul_backward(dy, heads.reshape(B, L, -1), w["out"])
    dq, dk, dv = kernels.attention_backward_numpy(dheads.reshape(q.shape), q, k, v, heads, p)
    dqkv = np.concatenate([dq, dk, dv], axis=2)
    dqkv, dgain = kernels.qk_norm_rope_backward_numpy(dqkv, qkv, w["qk_gain"], rope, H)
    dh, dmatrix = kernels.matmul_backward(dqkv.reshape(B, L, -1), h, w["qkv"])
    return dh, {"out": dout, "qk_gain": dgain, "qkv": dmatrix}


def _plain_layer(w: Weights, config: Config, x0: Array, c: Array) -> tuple[Array, Any]:
    mod = c @ w["ada"] + w["ada_bias"]  # (6, B, D), the same for all tokens of a row
    shift1, scale1, gate1, shift2, scale2, gate2 = mod[:, :, None]
    h1 = kernels.adaln_numpy(x0, w["mix_gain"], scale1, shift1)  # (B, L, D), as is all below
    y1, attended = _attend(w, config, h1)
    x1 = x0 + gate1 * y1
    h2 = kernels.adaln_numpy(x1, w["mlp_gain"], scale2, shift2)
    y2, inner = kernels.swiglu_numpy(h2, w["gate_up"], w["down"])  # an MLP, on each token alone
    x2 = x1 + gate2 * y2
    return x2, (c, mod, x0, y1, attended, x1, h2, y2, inner)


def _plain_layer_backward(dx2: Array, w: Weights, saved: Any) -> tuple[Array, Array, Weights]:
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


def plain_forward(weights: Weights, config: Config, tokens: Array, t: Array) -> tuple[Array, Any]:
    """From tokens (B, L) and noise levels (B,) to each token's final state (B, L, D)."""
    _require(not _options(config), f"the lesson has no {_options(config)}: use `forward`")
    _check_ids(config, tokens)
    x = weights["embedding"][tokens] * math.sqrt(config.dim)  # the table is small, for the logits
    c, timed = _time_embedding(weights, t.astype(x.dtype))
    layers = []
    for index in range(config.layers_per_block):
        w = {name: weights[name][index] for name in _layer_shapes(config)}
        x, saved = _plain_layer(w, config, x, c)
        layers.append((w, saved))
    return kernels.adaln_numpy(x, weights["final_gain"], 0, 0), (tokens, timed, layers, x)


def plain_backward(dstates: Array, weights: Weights, config: Config, saved: Any) -> Weights:
    tokens, timed, layers, x = saved
    dx, dgain, _, _ = kernels.adaln_backward_numpy(dstates, x, weights["final_gain"], 0)
    dc, dws = 0, []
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


def plain_mask(rows: Array, rng: np.random.Generator) -> Array:
    """True at k random places of each row, with k uniform on 1..L."""
    L = rows.shape[1]
    return np.stack([rng.permutation(L) < rng.integers(1, L + 1) for _ in rows])


def plain_loss_and_grads(weights: Weights, config: Config, rows: Array, masked: Array) -> Any:
    """A token's logit is the state's dot product with that token's embedding. So the network
    answers in the terms that it reads, and one table learns from both (Press and Wolf, 2017)."""
    _check_ids(config, rows)
    k = masked.sum(1)
    noisy = np.where(masked, np.int32(config.mask_id), rows)
    states, saved = plain_forward(weights, config, noisy, t=k / rows.shape[1])
    x, table = states.reshape(rows.size, -1), weights["embedding"][:-1]  # a mask is no answer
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
    tokens, rng = np.array(canvas), np.random.default_rng(seed)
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


def for_products(weights: Weights) -> Weights:
    """The weights with the large matrices in bfloat16, if they are on a GPU."""
    large = "embedding", "qkv", "out", "up", "down", "router"
    return {n: kernels.for_products(w) if n.endswith(large) else w for n, w in weights.items()}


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
    """The only place where tokens meet, and so the only one that knows about positions."""

    forward: Callable[..., tuple[Array, Any]]  # w, h, wanted -> y at those tokens, saved
    backward: Any  # dy, w, wanted, saved -> dh, dw


def _rope(config: Config, weights: Weights, positions: np.ndarray) -> Array:
    """The table of angles, on the weights' device."""
    table = kernels.rope_table(positions, config.head_dim, config.rope_theta)
    return kernels.array_module(like := weights["final_gain"]).asarray(table.astype(like.dtype))


def full_mix(config: Config, weights: Weights) -> Mix:
    """Attention in which every token sees every token, for rows of up to `seq_len` tokens."""
    extended = config.window or config.block_size or config.conv_width
    _require(not extended, "this config has an extension that plain attention lacks: use make_mix")
    return _attention_mix(config, _rope(config, weights, np.arange(config.seq_len)))


def _attention_mix(config: Config, rope: Array, ops: Any = None, **more: Any) -> Mix:
    """Extensions pass `more` arguments for attention's two `ops`, or two ops of their own."""
    H, E = config.heads, config.head_dim
    attention, attention_backward = ops or (kernels.attention, kernels.attention_backward)

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, Any]:
        B, L, _ = h.shape
        qkv = kernels.matmul(h, w["qkv"]).reshape(B, L, -1, E)  # (B, L, H + 2G, E)
        rotation = w.get("qk_gain"), rope[:L], H, config.norm_eps
        q, k, v = kernels.qk_norm_rope(qkv, *rotation)
        q = _pick(q, wanted.places)
        out, lse = attention(q, k, v, wanted.owners, **more)
        y = kernels.matmul(out.reshape(len(q), -1, H * E), w["out"])
        return y, (h, qkv, rotation, q, k, v, out, lse)

    def backward(dy: Array, w: Weights, wanted: Wanted, saved: Any) -> tuple[Array, Weights]:
        h, qkv, rotation, q, k, v, out, lse = saved
        B, L, _ = h.shape
        dw, dqkv, owners = {}, np.empty_like(qkv), wanted.owners
        dq, dk, dv = kernels.split_heads(dqkv, H)  # views: the next lines fill dqkv through them
        dout, dw["out"] = kernels.matmul_backward(dy, out.reshape(len(q), -1, H * E), w["out"])
        into = dq if wanted.places is None else np.empty_like(q), dk, dv
        attention_backward(dout.reshape(q.shape), q, k, v, out, lse, owners, into=into, **more)
        _pick_backward(into[0], wanted.places, h, out=dq)
        dqkv, dw["qk_gain"] = kernels.qk_norm_rope_backward(dqkv, qkv, *rotation)
        dh, dw["qkv"] = kernels.matmul_backward(dqkv.reshape(B, L, -1), h, w["qkv"])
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


def _add_and_norm(stream: _Stream, gain: Array, scale: Array, shift: Array, config: Config) -> Any:
    """Returns the sum, its norm, and the arguments of `kernels.adaln_norm_backward`."""
    x, h = kernels.adaln_norm(*stream, gain, scale, shift, config.norm_eps)
    return x, h, (x, stream.y, stream.gate, gain, scale, config.norm_eps)


def _mlp(w: Weights, h: Array) -> tuple[Array, Any]:
    y, inner = kernels.swiglu(_by_token(h), w["gate_up"], w["down"])
    return y.reshape(h.shape), (_by_token(h), w["gate_up"], w["down"], inner)


def _mlp_backward(dy: Array, w: Weights, saved: Any) -> tuple[Array, Weights]:
    dh, dgate_up, ddown = kernels.swiglu_backward(_by_token(dy), *saved)
    return dh.reshape(dy.shape), {"gate_up": dgate_up, "down": ddown}


def _layer(
    w: Weights, config: Config, stream: _Stream, mod: Array, mix: Mix, wanted: Wanted
) -> tuple[_Stream, Any]:
    shift1, scale1 = mod[:2]
    gate1, shift2, scale2, gate2 = _for_groups(mod[2:], wanted.owners)
    x, h, norm1 = _add_and_norm(stream, w["mix_gain"], scale1, shift1, config)  # (B, L, D)
    y, mixed = mix.forward(w, h, wanted)  # (S, W, D) from here on
    stream = _Stream(_pick(x, wanted.places), y, gate1)
    x, h, norm2 = _add_and_norm(stream, w["mlp_gain"], scale2, shift2, config)
    y, inner = _experts(w, config, h, wanted) if config.experts else _mlp(w, h)
    return _Stream(x, y, gate2), (wanted, norm1, mixed, norm2, inner)


def _layer_backward(
    dstream: _Stream, w: Weights, config: Config, c: Array, mix: Mix, saved: Any
) -> tuple[_Stream, Array, Weights]:
    """Returns the gradients of the incoming stream, of c, and of the layer's weights."""
    wanted, norm1, mixed, norm2, inner = saved
    dx, dy, dgate2 = dstream
    dh, dw = (_experts_backward if config.experts else _mlp_backward)(dy, w, inner)
    dx, dy, dgate1, dw["mlp_gain"], dscale2, dshift2 = kernels.adaln_norm_backward(dx, dh, *norm2)
    dh, dw_mix = mix.backward(dy, w, wanted, mixed)
    dx = _pick_backward(dx, wanted.places, dh)
    dx, dy, dgate, dw["mix_gain"], dscale1, dshift1 = kernels.adaln_norm_backward(dx, dh, *norm1)
    dlate = _for_groups_backward([dgate1, dshift2, dscale2, dgate2], wanted.owners, len(c))
    dmod = np.stack([dshift1, dscale1, *dlate])
    dw["ada"], dw["ada_bias"] = kernels.matmul(c.T, dmod), dmod.sum(1, keepdims=True)
    return _Stream(dx, dy, dgate), kernels.matmul(dmod, w["ada"].mT).sum(0), dw | dw_mix


# ---- Gradients add up in place, so a large batch can go through a slice at a time ----------------


def _layer_weights(config: Config, weights: Weights, index: int) -> Weights:
    return {name: weights[name][index] for name in _layer_shapes(config)}


def forward(
    weights: Weights, config: Config, tokens: Array, t: Array, mix: Mix,
    wanted: Wanted | None = None, saved: list[Any] | None = None,
) -> Array:  # fmt: skip
    """`plain_forward`. With `wanted` the result is those tokens' states, (S, W, D). A list passed
    as `saved` gets what `backward` needs."""
    if isinstance(tokens, np.ndarray):  # a look at a GPU's ids would wait for it
        _check_ids(config, tokens)
    keep = (lambda _: None) if saved is None else saved.append
    c, timed = _time_embedding(weights, t)
    mods = kernels.matmul(c, weights["ada"].reshape(-1, config.dim, config.dim))  # of all layers
    mods = mods.reshape(-1, 6, *c.shape) + weights["ada_bias"]
    y = kernels.embed(weights["embedding"], tokens)
    factor = math.sqrt(config.dim) if config.scale_embedding else 1
    stream = _Stream(np.zeros_like(y), y, np.full_like(c, factor))
    for index, mod in enumerate(mods):
        w, last = _layer_weights(config, weights, index), index == config.layers_per_block - 1
        stream, layer = _layer(w, config, stream, mod, mix, wanted if wanted and last else Wanted())
        keep(layer)
    zero = np.zeros_like(stream.gate)  # the last norm has no scale or shift
    _, states, norm = _add_and_norm(stream, weights["final_gain"], zero, zero, config)
    keep((c, timed, norm))
    return states


def _check_grads(weights: Weights, grads: Weights) -> None:
    wrong = [name for name, w in weights.items() if name in grads and grads[name].shape != w.shape]
    _require(not wrong, f"the gradients of {wrong} do not have their weights' shapes")


def backward(
    dstates: Array, weights: Weights, grads: Weights, config: Config, tokens: Array, mix: Mix,
    saved: list[Any], order: Array | None = None, layer_done: Callable[[int], Any] | None = None,
) -> None:  # fmt: skip
    """Adds to `grads`, and empties `saved`. `order` is as in `kernels.embed_backward`.
    `layer_done` is told of each layer whose gradients are complete, so they can be sent off."""
    _check_grads(weights, grads)
    c, timed, norm = saved.pop()
    dx, dy, dgate, dgain, _, _ = kernels.adaln_norm_backward(np.zeros_like(dstates), dstates, *norm)
    dstream, dc = _Stream(dx, dy, dgate), 0
    for index in reversed(range(config.layers_per_block)):
        w = _layer_weights(config, weights, index)
        dstream, dc_here, dw = _layer_backward(dstream, w, config, c, mix, saved.pop())
        dc = dc + dc_here
        for name, grad in _layer_weights(config, grads, index).items():
            grad += dw[name]
        if layer_done:
            layer_done(index)
    kernels.embed_backward(dstream.y, tokens, grads["embedding"], order)
    grads["final_gain"] += dgain
    for name, grad in _time_embedding_backward(dc, weights, timed).items():
        grads[name] += grad


# ---- Spreading k evenly saves noise, and gives every step the same shapes ------------------------


def _band_of(config: Config, masked: Any, length: int) -> Any:
    """The band for rows of `length` tokens, `masked` of which are masks."""
    return (length - masked) * config.diff_blocks_num // length


def mask_counts(config: Config, band: int, batch_size: int, seed: int, step: int) -> Array:
    """k for each row of a step. Each is uniform over the band, and together they cover it evenly.

    Rows come in pairs, one as far from the band's top as the other from its bottom. So every pair
    masks the same number of tokens, and GPUs that share a batch have equal work.
    """
    counts = np.arange(1, config.seq_len + 1)
    counts = counts[_band_of(config, counts, config.seq_len) == band]
    rng, n = np.random.default_rng([seed, 1, step]), len(counts)  # 1 names this use of the seed
    pairs = np.append(rng.permutation(batch_size // 2), batch_size // 2)  # an odd row comes last
    picks = (pairs * n + rng.integers(n)) // batch_size  # evenly spaced, from a random start
    return np.stack([counts[picks], counts[::-1][picks]], axis=1).ravel()[:batch_size]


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
    config: Config, rows: Array, counts: Array, seeds: Sequence[Any], batch_size: Any,
    dtype: Any = np.float32, ring: "Ring | None" = None, given: Array = None, tilt: float = 0.0,
    row_weights: Array | None = None,
) -> Batch:  # fmt: skip
    """Masks counts[i] tokens of rows[i], at places drawn from seeds[i], and never a `given` one.
    All training and all evaluation get their masks here, on the CPU.

    Each row's loss is divided by `batch_size`, so the losses of a step's slices add up. A row is
    one block, except in block diffusion, where `counts` has a k for each. Few masks give a noisy
    gradient, so `tilt` weights it by (2 * the masked share)^tilt. The loss stays the bound.
    """
    B, L = rows.shape
    blocks = np.arange(L).reshape(-1, config.block_size or L)
    if given is None:
        order = np.stack([np.random.default_rng(seed).permuted(blocks, axis=1) for seed in seeds])
    else:  # pairs come in many short rows, and a generator for each would hold up a GPU
        keys = np.array(seeds, np.uint64).reshape(B, -1).T[..., None, None]
        order = blocks[:, :1] + kernels.scramble(*keys, blocks.astype(np.uint64)).argsort(2)
    in_order = np.arange(B)[:, None, None], order
    free = np.ones(order.shape, bool) if given is None else ~given[in_order]
    k, n = np.reshape(counts, (B, -1, 1)).astype(int), free.sum(2, keepdims=True)  # (B, blocks, 1)
    masked = np.zeros((B, L), bool)
    masked[in_order] = free & (free.cumsum(2) <= k)
    shares = n / (n.sum(1, keepdims=True) * k).clip(1) / np.reshape(batch_size, (-1, 1, 1))
    shares = np.stack([shares, shares * (2 * k / n.clip(1)) ** tilt]) if tilt else shares
    if row_weights is not None:
        loss_shares, gradient_shares = shares if tilt else (shares, shares)
        shares = np.stack([loss_shares, gradient_shares * np.reshape(row_weights, (B, 1, 1))])
    shares = shares[..., 0].astype(dtype).repeat(blocks.shape[1], axis=-1)
    t, part = np.ones(B) if config.block_size else k.ravel() / L, _own_part(ring, L)
    return _batch(config, rows[:, part], masked[:, part], shares[..., part], t, given is not None)


def _batch(config: Config, rows: Array, masked: Array, shares: Array, t: Array, vary: Any) -> Batch:
    """Hides the tokens, and does the bookkeeping that lets a GPU skip the rest. Lengths are rounded
    up, so that it can replay what it recorded: further, if the numbers of masks `vary`."""
    _check_ids(config, rows)
    tokens, targets = np.where(masked, config.mask_id, rows.astype(np.int32)), rows[masked]
    real, shares = targets != config.mask_id, shares.reshape(-1, rows.size).compress(masked.flat, 1)
    if config.block_size:  # which is also shown the clean row
        tokens, masked = np.hstack([tokens, rows]), np.hstack([masked, np.zeros_like(masked)])
    places, owners = _grouped(masked, vary)
    narrow = tokens.astype(np.min_scalar_type(config.mask_id))  # NumPy sorts 16 bits much faster
    grain = 128 * (1 + vary * rows.size // 2048)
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


def _grouped(masked: Array, vary: bool) -> tuple[Array, Array]:
    """Each row's places cut into groups of W, and the groups' owners. Two rows in turn get as many
    groups as any two with their total could need, so that the shapes are the same in every step."""
    counts, W = masked.sum(1), min(128, -(-masked.shape[1] // 2))
    groups = np.maximum(1, -(-counts // W))
    if vary:  # then spare groups are dealt round, up to a multiple of an eighth of all
        spare = -groups.sum() % (1 + masked.size // (8 * W))
        groups += np.bincount(np.arange(spare) % len(groups), minlength=len(groups))
    else:
        most = (counts[:-1:2] + counts[1::2] + 2 * W - 2) // W
        groups[1::2] = np.maximum(groups[1::2], most - groups[:-1:2])
    padding = groups * W - counts
    places = np.full(groups.sum() * W, -1, np.int32)
    slots = np.arange(counts.sum()) + (padding.cumsum() - padding).repeat(counts)
    places[slots] = np.flatnonzero(masked)
    return places.reshape(-1, W), np.arange(len(masked), dtype=np.int32).repeat(groups)


# ---- Only masked tokens get logits, a chunk at a time: they would be a step's largest array ------


def loss_and_grads(
    weights: Weights, grads: Weights, config: Config, batch: Batch, mix: Mix,
    chunk: int = 16_384, layer_done: Callable[[int], Any] | None = None,
    loss: Callable[..., Any] = kernels.cross_entropy,
) -> Array:  # fmt: skip
    """`plain_loss_and_grads`: returns the loss, and adds its gradients to `grads`."""
    _check_grads(weights, grads)
    saved: list[Any] = []
    wanted = Wanted(batch.places, batch.owners)
    states = forward(weights, config, batch.tokens, batch.t, mix, wanted, saved)
    x = _pick(states, batch.scored)  # (M, D)
    shares, table = batch.shares.reshape(-1, len(x)), weights["embedding"][:-1]
    head = kernels.chunked_linear_loss_backward
    losses, dx, dtable = head(shares[-1], x, table, batch.targets, chunk, loss)
    grads["embedding"][:-1] += dtable
    dstates = _pick_backward(dx, batch.scored, states)
    del states, x, dx, dtable  # the backward can use their memory
    backward(dstates, weights, grads, config, batch.tokens, mix, saved, batch.order, layer_done)
    return (losses * shares[0]).sum()


def sample(weights: Weights, config: Config, canvas: Sequence[int], seed: int) -> np.ndarray:
    """`plain_sample`, for a row of up to `seq_len` tokens. `weights` has all bands."""
    _check_ids(config, np.array(canvas))
    tokens, L, rng = np.array(canvas, np.int32), len(canvas), np.random.default_rng(seed)
    xp, mix = kernels.array_module(weights["embedding"]), full_mix(config, weights)
    for place in rng.permutation(np.flatnonzero(tokens == config.mask_id)):
        k = int((tokens == config.mask_id).sum())
        w = for_products(select_band(weights, _band_of(config, k, L)))
        x = forward(w, config, xp.asarray(tokens[None]), xp.full(1, k / L, "f"), mix)[:, place]
        logits = kernels.to_host(kernels.matmul(x, w["embedding"][:-1].T, wide=True))[0]
        if np.isnan(logits).any():
            raise FloatingPointError("the model's logits are not finite")
        tokens[place] = np.argmax(logits + rng.gumbel(size=len(logits)))  # a draw from the softmax
    return tokens


# ==== The extensions, and what a training program needs besides ===================================

# ---- For a trainer: sizes, a check of the options, the optimizers' shares, and batches -----------

PRESETS: dict[str, dict[str, Any]] = {
    "tiny":  dict(seq_len=64,   dim=128, heads=2, kv_heads=2, head_dim=64, mlp_dim=352,
                  diff_blocks_num=1, layers_per_block=2),
    "small": dict(seq_len=256,  dim=384, heads=6, kv_heads=6, head_dim=64, mlp_dim=1024,
                  diff_blocks_num=1, layers_per_block=6),
    "base":  dict(seq_len=2048, dim=512, heads=8, kv_heads=8, head_dim=64, mlp_dim=1408,
                  diff_blocks_num=3, layers_per_block=6),
}  # fmt: skip
_LEAST = {"vocab_size": 3, "norm_eps": 1e-30, "qk_norm": False, "scale_embedding": False}


def _check(c: Config) -> None:
    for name, size in vars(c).items():
        least = _LEAST.get(name, int(getattr(Config, name, None) != 0))
        _require(least <= size < math.inf, f"`{name}` is {size}: make it {least} or more")
    _require(c.seq_len >= c.diff_blocks_num, "`seq_len` leaves one of the bands empty: raise it")
    _require(c.heads % c.kv_heads == 0, f"`kv_heads` must divide the {c.heads} heads")
    _require(c.dim % 2 == c.head_dim % 2 == 0, "`dim` and `head_dim` must be even")
    block, k = c.block_size, c.experts_per_token
    _require(c.window or not c.global_tokens, "`global_tokens` needs a `window`")
    _require(c.conv_width in (0, 2, 3, 4), "`conv_width` must be 2, 3 or 4")
    _require(not 0 < c.experts < k, f"`experts_per_token` is {k}, more than `experts`: lower it")
    if block:
        _require(c.seq_len % block == 0, f"`block_size` {block} must divide `seq_len` {c.seq_len}")
        _require(c.diff_blocks_num == 1, "`block_size` has one t, and so `diff_blocks_num` 1")
        _require(not c.global_tokens, "`global_tokens` would let `block_size` see ahead")
        _require(not c.conv_width, "`conv_width` would cross the edges of `block_size`")


Config.__post_init__ = _check  # type: ignore[method-assign, assignment]


def optimizer_groups(config: Config, weights: Weights) -> tuple[Weights, Weights, Weights]:
    """Parts a band's weights, or gradients, into Muon's matrices, AdamW's matrices, and vectors.
    Muon must see each matrix alone, so those that are stored side by side come as separate views.
    The experts' bias is in no group: `balance_experts` moves it."""
    rest, edges = dict(weights), np.cumsum([config.heads, config.kv_heads]) * config.head_dim
    rest["q"], rest["k"], rest["v"] = np.split(rest.pop("qkv"), edges.tolist(), axis=-1)
    rest.pop("router_bias", None)
    if not config.experts:
        rest["gate"], rest["up"] = np.split(rest.pop("gate_up"), 2, axis=-1)
    hidden = {name: rest.pop(name) for name in "q k v out gate up down".split() if name in rest}
    vectors = {n: rest.pop(n) for n in list(rest) if n.endswith(("gain", "bias", "taps"))}
    return hidden, rest, vectors


class Ring(NamedTuple):
    """This rank holds the `rank`-th of `size` equal parts of each row. `shift(x)` sends x to the
    next rank of the ring, and returns what the one before has sent."""

    rank: int
    size: int
    shift: Callable[[Array], Array]


def _own_part(ring: Ring | None, length: int) -> slice:
    rank, size, _ = ring or (0, 1, None)
    return slice(length // size * rank, length // size * (rank + 1))


def micro_batches(
    config: Config, rows: np.ndarray, band: int, seed: int, step: int, *,
    micro_batch_size: int | None = None, first: int = 0, batch_size: int | None = None,
    ring: Ring | None = None, given: np.ndarray | None = None, tilt: float = 0.0,
    row_weights: np.ndarray | None = None,
) -> Iterator[Batch]:  # fmt: skip
    """`mask_counts` and `corrupt` for any config, a few rows at a time. The rows may be those from
    `first` on of a step's `batch_size`: a row's noise depends on its number, and on no split."""
    _require(rows.shape[1] == config.seq_len, "rows must be `seq_len` long: pad with the mask id")
    size, total = micro_batch_size or len(rows), batch_size or len(rows)
    mine, divisors = slice(first, first + len(rows)), np.full(len(rows), total)
    if given is not None:
        # With k uniform on 1..n, n times a row's loss bounds -log p(the rest | given). Only m of
        # those k lie in this band. So take one of the m, and a scale that makes up for the choice.
        rng, n = np.random.default_rng([seed, 1, step]), _unknown(config, given)
        fractions = ((rng.permutation(total) + rng.random()) / total)[mine]  # spread over 0..1
        ks = np.arange(1, config.seq_len + 1)
        m = np.searchsorted(ks := ks[_band_of(config, ks, len(ks)) == band], n, side="right")
        counts = ks[(fractions[:, None] * m).astype(int)] * (m > 0)
        divisors = divisors * n.sum(1).clip(1) / (config.diff_blocks_num * m.sum(1).clip(1))
    elif config.block_size:
        counts = _block_counts(config, total, [seed, 1, step])[mine]
    else:
        counts = mask_counts(config, band, total, seed, step)[mine]
    kind = np.uint32 if max(seed, step) < 2**32 else object  # NumPy is quicker to seed from uint32
    seeds: Any = np.array([(seed, 3, step, first + row) for row in range(len(rows))], kind)
    for part in np.split(np.arange(len(rows)), range(size, len(rows), size)):
        noise = counts[part], seeds[part], divisors[part]
        known = None if given is None else given[part]
        own = None if row_weights is None else np.asarray(row_weights)[part]
        yield corrupt(
            config, rows[part], *noise, ring=ring, given=known, tilt=tilt, row_weights=own
        )


def _unknown(config: Config, given: np.ndarray) -> np.ndarray:
    """n, the number of places that are not given, in each block of each row."""
    return (~given).reshape(len(given), -1, config.block_size or given.shape[1]).sum(2)


# ---- Evaluation ----------------------------------------------------------------------------------


def loss_terms(
    weights: Weights,
    config: Config,
    batch: Batch,
    mix: Mix,
    chunk: int = 16_384,
    loss: Callable[..., Any] = kernels.cross_entropy,
) -> Array:
    """The terms of the loss, laid out like `batch.shares`, with no backward."""
    wanted = Wanted(batch.places, batch.owners)
    x = _pick(forward(weights, config, batch.tokens, batch.t, mix, wanted), batch.scored)
    table = weights["embedding"][:-1]
    return (
        kernels.chunked_linear_loss(x, table, batch.targets, chunk, loss)
        * batch.shares.reshape(-1, len(x))[0]
    )


def score_rows(
    weights: Weights, config: Config, take: Callable[[np.ndarray], Any], count: int, *,
    seed: int = 0, micro_batch_size: int = 8, chunk: int = 16_384, part: slice = slice(None),
    call: Callable[..., Array] | None = None,
) -> np.ndarray:  # fmt: skip
    """For rows 0..count, which `take(numbers)` gives: an estimate of -log p(row), and the number of
    real tokens, as (2, count). With (rows, given) from `take`, it is of -log p(the rest | given).

    k climbs evenly from 1 to n through the rows, so `weights` has all bands. Rows outside this
    rank's `part` get zeros, so the ranks' results add up. `call(function, *args)` runs a pass."""
    call, scores, mine = call or operator.call, np.zeros((2, count)), np.arange(count)[part]
    mixes = functools.cache(lambda L: _mix(config, weights, L, doubled=config.block_size > 0))
    start = functools.cache(lambda n: np.random.default_rng([seed, 4]).integers(max(n, 1)))

    def losses(mix: Mix, band: int, *arrays: Array) -> Array:
        batch = Batch(*map(kernels.array_module(weights["embedding"]).asarray, arrays))
        return loss_terms(for_products(select_band(weights, band)), config, batch, mix, chunk)

    for numbers in (mine[i : i + micro_batch_size] for i in range(0, len(mine), micro_batch_size)):
        is_text = not isinstance(taken := take(numbers), tuple)
        rows, given = (taken, np.zeros(taken.shape, bool)) if is_text else taken
        L, n = rows.shape[1], _unknown(config, given)
        _require(L == config.seq_len or not is_text, "rows must be `seq_len` long: pad with masks")
        counts = np.minimum(n, 1 + (numbers[:, None] * n + np.vectorize(start)(n)) // count)
        if config.block_size and is_text:  # each block has a k of its own
            counts = np.concatenate([_block_counts(config, 1, [seed, 5, j, 1]) for j in numbers])
        bands = _band_of(config, counts.sum(1).clip(1), L)
        for band in np.unique(bands).tolist():
            some = bands == band
            seeds, known = [(seed, 5, j) for j in numbers[some]], None if is_text else given[some]
            batch = corrupt(config, rows[some], counts[some], seeds, 1, given=known)
            terms = kernels.to_host(call(losses, mixes(L), band, *batch))
            owners = batch.owners[batch.scored.clip(0) // batch.places.shape[1]]
            scores[0, numbers[some]] = n[some].sum(1) * np.bincount(owners, terms, some.sum())
        scores[1, numbers] = (~given & (rows != config.mask_id)).sum(1)
    return scores


def log_likelihood(
    weights: Weights, config: Config, rows: Any, given: Any, *, samples: int = 128, seed: int = 0
) -> np.ndarray:
    """For each of the rows (B, L), an estimate of the lower bound on log p(the rest | given), in
    nats. L is `seq_len` at most. One unknown token needs one pass, and is exact."""
    rows, given, results = np.asarray(rows), np.asarray(given, bool), []
    fits = rows.ndim == 2 and rows.shape == given.shape and rows.shape[1] <= config.seq_len
    _require(fits and samples > 0, "rows and `given` must both be (B, `seq_len` at most)")
    spare = (0, 0), (0, -rows.shape[1] % (config.block_size or 1))  # to whole blocks
    rows = np.pad(rows.astype(int), spare, constant_values=config.mask_id)
    for row, known in zip(rows, np.pad(given, spare, constant_values=True), strict=True):
        count = samples if _unknown(config, known[None]).max() > 1 else 1

        def take(numbers: np.ndarray, both: Any = (row, known)) -> Any:
            return tuple(np.tile(x, (len(numbers), 1)) for x in both)

        sizes: Any = {"micro_batch_size": 1 + 4096 // len(row), "chunk": 2048}
        results.append(-score_rows(weights, config, take, count, seed=seed, **sizes)[0].mean())
    return np.array(results)


def nelbo(scores: np.ndarray) -> tuple[float, float]:
    """From `score_rows`: nats for each real token, and the standard error. Neighbouring rows have
    nearly the same k, so the noise shows in how much they differ."""
    nats, real = scores
    mean = nats.sum() / real.sum()
    return float(mean), math.sqrt((np.diff(nats - mean * real) ** 2).sum() / 2) / int(real.sum())


# ---- Windows and block diffusion -----------------------------------------------------------------
#
# With a `window` W, i sees j if |i - j| <= W, or if either is one of the first `global_tokens`.
#
# A bidirectional model can cache nothing, since each new token changes all the others. With a
# `block_size`, text is written block by block from the left, by diffusion within each block, and
# finished blocks never change (Arriola et al., 2025). It trains on [noisy | clean] copies of a
# row, at the same positions: a noisy token sees its own block and the clean blocks before it, and a
# clean token the clean blocks up to its own. t is constant, since a cache must not depend on it.


def _spans(config: Config, positions: np.ndarray, length: int) -> np.ndarray:
    """The (start, stop) of the keys that each position sees, leaving global tokens aside."""
    start, stop = 0 * positions, 0 * positions + length
    if config.block_size:  # and no further back than in training
        stop = (positions // config.block_size + 1) * config.block_size
        start = np.maximum(start, stop - config.seq_len)
    if config.window:
        start = np.maximum(start, positions - config.window)
        stop = np.minimum(stop, positions + config.window + 1)
    return np.stack([start, stop], axis=1)


def _key_ranges(config: Config, length: int, doubled: bool = False) -> np.ndarray:
    """Two ranges of keys for each token of a row, or of its [noisy | clean] copies if `doubled`."""
    positions = np.arange(length)
    spans, nothing = _spans(config, positions, length), np.zeros((length, 2), int)
    if doubled:
        edge = positions[:, None] // config.block_size * config.block_size
        noisy = np.stack([np.maximum(spans, edge), length + np.minimum(spans, edge)], axis=1)
        return np.concatenate([noisy, np.stack([length + spans, nothing], axis=1)])
    spans[: config.global_tokens] = 0, length
    return np.stack([spans, nothing + [0, config.global_tokens]], axis=1)


def _whole_rows(mix: Mix) -> Mix:
    """For a mix that must run on all tokens: pick the wanted ones afterwards."""

    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, Any]:
        y, saved = mix.forward(w, h, Wanted())
        return _pick(y, wanted.places), (h, saved)

    def backward(dy: Array, w: Weights, wanted: Wanted, saved: Any) -> tuple[Array, Weights]:
        return mix.backward(_pick_backward(dy, wanted.places, saved[0]), w, Wanted(), saved[1])

    return Mix(forward, backward)


def _mix(config: Config, weights: Weights, length: int, doubled: bool = False) -> Mix:
    rope = _rope(config, weights, np.tile(np.arange(length), 1 + doubled))
    if config.window or config.block_size:
        mask = kernels.make_mask(_key_ranges(config, length, doubled), len(rope), rope)
        mix = _whole_rows(_attention_mix(config, rope, mask=mask))
    else:
        mix = _attention_mix(config, rope)
    return _with_conv(mix) if config.conv_width else mix


def _block_counts(config: Config, batch_size: int, seed: Any) -> np.ndarray:
    """k for each block of each row, uniform on 1..block_size. A pair masks a fixed number."""
    shape = -(-batch_size // 2), config.seq_len // config.block_size
    counts = 1 + np.random.default_rng(seed).integers(config.block_size, size=shape)
    return np.stack([counts, config.block_size + 1 - counts], 1).reshape(-1, shape[1])[:batch_size]


# ---- Ring attention (Liu et al., 2023): each row is split over several ranks ---------------------
#
# A rank keeps its own queries while the keys and values go round, and merges what each shard gives.
# With the merged lse, the ordinary backward is right for each shard alone. A shard's gradients
# travel with it, and one more hop brings them home. masks[hop] is for the shard that is here after
# that hop.


def _shards(k: Array, v: Array, shift: Callable[[Array], Array]) -> Iterator[list[Array]]:
    shard = np.concatenate([k, v], axis=2)
    while True:
        yield np.split(shard, 2, axis=2)
        shard = shift(shard)


def _ring_attention(q: Array, k: Array, v: Array, _: None, masks: list[Any], shift: Any) -> Any:
    shards = zip(masks, _shards(k, v, shift), strict=False)
    parts = (kernels.attention(q, keys, values, mask=mask) for mask, (keys, values) in shards)
    whole = next(parts)
    for part in parts:
        whole = kernels.merge_attention(*map(np.stack, zip(whole, part, strict=True)))
    return whole


def _ring_attention_backward(*args: Any, into: Any, masks: list[Any], shift: Any) -> None:
    dout, q, k, v, out, lse, _ = args
    dq, dshard = np.zeros_like(q, lse.dtype), 0  # both are summed in float32
    for mask, (keys, values) in zip(masks, _shards(k, v, shift), strict=False):
        dq_here, *dkv = kernels.attention_backward(dout, q, keys, values, out, lse, mask=mask)
        dq += dq_here
        dshard = shift(dshard + np.concatenate(dkv, axis=2).astype(lse.dtype))
    for target, grad in zip(into, [dq, *np.split(dshard, 2, axis=2)], strict=True):
        target[...] = grad


def make_mix(config: Config, weights: Weights, ring: Ring | None = None) -> Mix:
    """`full_mix` for any config: the mix for the batches that `micro_batches` makes."""
    if not ring:
        return _mix(config, weights, config.seq_len, doubled=config.block_size > 0)
    L, share, own = config.seq_len, config.seq_len // ring.size, _own_part(ring, config.seq_len)
    _require(L % ring.size == 0, "a ring's size must divide `seq_len`")
    _require(not (config.block_size or config.conv_width), "a ring takes no blocks or convolution")
    rope, ranges = _rope(config, weights, np.arange(L)[own]), _key_ranges(config, L)[own]
    firsts = [(ring.rank - hop) % ring.size * share for hop in range(ring.size)]
    masks = [kernels.make_mask(ranges - x, share, rope) if config.window else None for x in firsts]
    ops = _ring_attention, _ring_attention_backward
    return _whole_rows(_attention_mix(config, rope, ops, masks=masks, shift=ring.shift))


# ---- The convolution: h += sum_i taps[i] * h[position - i], before attention ---------------------


def _with_conv(mix: Mix) -> Mix:
    def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, Any]:
        taps = w["taps"].copy()
        taps[0] += 1  # which adds h itself
        y, saved = mix.forward(w, kernels.causal_conv(h, taps), wanted)
        return y, (h, taps, saved)

    def backward(dy: Array, w: Weights, wanted: Wanted, saved: Any) -> tuple[Array, Weights]:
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


def _extended_shapes(config: Config, plain: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """An expert has two matrices where the MLP has three, so this width costs about the same."""
    D, X, shapes = config.dim, config.experts, dict(plain)
    if not config.qk_norm:
        del shapes["qk_gain"]
    if config.conv_width:
        shapes["taps"] = config.conv_width, D
    if config.experts:
        F = 8 * math.ceil(1.5 * config.mlp_dim / config.experts_per_token / 8)
        shapes |= {"router": (D, X), "router_bias": (X,), "up": (X, D, F), "down": (X, F, D)}
        del shapes["gate_up"]
    return shapes


def _experts(w: Weights, config: Config, h: Array, wanted: Wanted) -> tuple[Array, Any]:
    rows = _by_token(h)
    logits = kernels.matmul(rows, w["router"], wide=True)  # (N, X)
    scores, chosen = kernels.route(logits, w["router_bias"], config.experts_per_token)
    if wanted.places is not None:  # padding is no load: its amount depends on how a batch is split
        chosen = np.where(wanted.places.reshape(-1, 1) >= 0, chosen, -1)
    y, load, saved = kernels.experts(rows, scores, chosen, w["up"], w["down"])
    return y.reshape(h.shape), (rows, scores, chosen, load, (w["up"], w["down"], saved))


def _experts_backward(dy: Array, w: Weights, saved: Any) -> tuple[Array, Weights]:
    rows, scores, chosen, load, inner = saved
    dh, dscores, dup, ddown = kernels.experts_backward(_by_token(dy), scores, *inner)
    dlogits = kernels.route_backward(dscores, scores, chosen, len(load)).astype(rows.dtype)
    kernels.matmul(dlogits, w["router"].T, add_to=dh)
    dw = {"router": kernels.matmul(rows.T, dlogits, wide=True), "up": dup, "down": ddown}
    return dh.reshape(dy.shape), dw | {"router_bias": load.astype(scores.dtype)}


def balance_experts(weights: Weights, grads: Weights, rate: float = 1e-3) -> Array:
    """Call this once a step, before anything else reads `grads`, where it leaves the bias's true
    gradient: zero. Returns each expert's load over its layer's mean, (layers, experts)."""
    load = grads["router_bias"]
    relative = load * load.shape[1] / load.sum(1, keepdims=True).clip(1)
    weights["router_bias"] -= rate * np.sign(relative - 1)
    load.fill(0)
    return relative


# ---- The sampler with all its options ------------------------------------------------------------
#
# Guess at the holes, score the guesses, keep the best, and look again: that is `_Sampler.step`. All
# that it needs lives on the weights' device, so a GPU replays it as one graph. The noise depends on
# the seed, the sample's number and the position alone, so no row depends on the others.


def _margin(logits: Array, tokens: Array) -> Array:
    """How far the likeliest token is ahead of the next (Kim et al., 2025)."""
    p, ids = kernels.softmax(logits), kernels.array_module(logits).arange(logits.shape[1])
    return p.max(1) - (p * (ids != p.argmax(1)[:, None])).max(1)


def _certainty(logits: Array, tokens: Array) -> Array:
    """Minus the entropy."""
    p = kernels.softmax(logits)
    return (p * np.log(p + 1e-30)).sum(1)


# An order scores holes by their logits (N, V) and their drawn tokens (N,). The highest go first.
ORDERS: dict[str, Any] = {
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
    speculate: int = 0  # the same tokens in fewer passes: see `_Sampler.speculate`
    no_cache: bool = False  # a block model recomputes its past in every pass
    candidates: int | None = None  # draw only ids below this, if the vocabulary has padding
    guidance: float = 0.0  # push away from what is guessed with the given tokens hidden
    span: int | None = None  # fill this many holes from the left before any other (LLaDA)
    end: int | None = None  # stop at this token. The holes that are left then become it too

    def __post_init__(self) -> None:
        _require(self.order in ORDERS, f"`order` must be one of {', '.join(ORDERS)}")
        _require(0 < self.top_p <= 1, "`top_p` must be above 0, and 1 at most")
        _require(self.order == "confidence" or not self.threshold, "`threshold` is by confidence")
        _require(not (self.guidance and self.speculate), "`guidance` takes no `speculate`")
        for name in "temperature speculate guidance steps top_k candidates span".split():
            value, least = getattr(self, name), int(getattr(Sampling, name) is None)
            _require(value is None or value >= least, f"`{name}` must be {least} or more")


class _View(NamedTuple):
    """What the sampler knows of each place that the model sees: (rows, width) each."""

    canvas: Array
    clock: Array  # for a hole that is to be filled now, the steps that are left. Else 0
    turn: Array  # falls along the random order
    stop: Array  # the end token where that would end the text, and else no token
    given: Array
    at: Array  # where the place is on the board


class _Sampler:
    """A batch of canvases. Its `board` holds a `_View` of all places, and of a spare row that pads
    a batch to a size that recurs."""

    def __init__(self, weights: Weights, config: Config, canvas: Array, how: Sampling, keys: Array):
        self.config, self.how, self.xp = config, how, kernels.array_module(weights["embedding"])
        self.bands = [for_products(select_band(weights, b)) for b in range(config.diff_blocks_num)]
        canvas, keys = (np.pad(x, ((0, 1), (0, 0))) for x in (canvas, keys))
        given, at = canvas != config.mask_id, np.arange(canvas.size).reshape(canvas.shape)
        after = given[:, ::-1].cumsum(1)[:, ::-1] == 0  # the last given token
        stop = np.where(after & (how.end is not None), how.end or 0, -2)
        turn = canvas.shape[1] - keys.argsort(1).argsort(1)
        self.board = self.xp.asarray(np.array([canvas, 0 * at, turn, stop, given, at], np.int32))
        self.keys, self.drafts = self.xp.asarray(keys), self.xp.zeros(2, int)  # made, and accepted
        self.guesses = self.xp.zeros((2, canvas.size), np.float32)  # the last pass's

    def step(self, size: tuple[int, ...], mix: Any, corners: Array, *paging: Array) -> None:
        """One pass, on `width` places from each corner. A row fills `most` holes, bar a threshold.
        The model is asked about `asked` of them."""
        width, most, asked, drafts, *bands = size
        board = self.board.reshape(len(self.board), -1)
        view = _View(*board.take(corners + self.xp.arange(width), axis=1))
        guess = functools.partial(self.guess, asked, bands, mix(*paging) if paging else mix)
        if self.how.speculate:
            view = self.speculate(view, guess, most, drafts)
        else:
            view = self.keep(view, *guess(view), most)
        board[0][view.at], board[1][view.at] = view.canvas, view.clock

    def guess(self, asked: int, bands: list[int], mix: Mix, view: _View) -> tuple[Array, Array]:
        """A token and a score for each row's next holes, laid out like the canvas."""
        how, shape, scores = self.how, view.canvas.shape, view.turn.astype(np.float32)
        places = kernels.radix_select(scores * (view.clock > 0), asked)
        places += self.xp.arange(0, view.canvas.size, shape[1], np.int32)[:, None]
        x = self.states(bands[0], view.canvas, places, mix)
        if how.guidance:  # logits are linear in the states, so these can be pushed instead
            blind = np.where(view.given > 0, self.config.mask_id, view.canvas)
            away = x.astype("f") - self.states(bands[1], blind, places, mix).astype("f")
            x = (x + how.guidance * away).astype(x.dtype)
        table, drawn = self.bands[0]["embedding"][:-1][: how.candidates], np.zeros_like(view.canvas)
        for start in range(0, len(x), chunk := max(1, 2**24 // len(table))):
            part = places.ravel()[start : start + chunk]
            logits = kernels.matmul(x[start : start + chunk], table.T, wide=True)
            keys = self.keys.take(view.at.take(part))
            tokens = kernels.draw(logits, keys, how.temperature, how.top_k, how.top_p)
            drawn.ravel()[part] = tokens
            if order := ORDERS[how.order]:
                scores.ravel()[part] = np.maximum(order(logits, tokens), -1e38)
        return drawn, scores

    def states(self, band: int, tokens: Array, places: Array, mix: Mix) -> Array:
        wide = self.bands[0]["final_gain"].dtype
        t = (tokens == self.config.mask_id).sum(1, dtype=wide) / tokens.shape[1]
        t = np.ones_like(t) if self.config.block_size else t
        return _by_token(forward(self.bands[band], self.config, tokens, t, mix, Wanted(places)))

    def keep(self, view: _View, drawn: Array, scores: Array, most: int) -> _View:
        """Fills each row's best holes: as many as spread those that wait over the steps left."""
        waiting, (rows, width) = view.clock > 0, view.canvas.shape
        due = (waiting.sum(1) - 1) // np.maximum(view.clock.max(1), 1) + 1
        scores = np.where(waiting, scores, np.float32(-np.inf))
        picks = kernels.radix_select(scores, due, most=most)
        chosen = self.xp.zeros((rows, 1 + width), bool)  # the first column takes the -1s
        chosen.ravel()[picks + self.xp.arange(1, chosen.size, 1 + width)[:, None]] = picks >= 0
        chosen = chosen[:, 1:]
        if self.how.threshold:
            chosen |= scores >= math.log(self.how.threshold)
        view = view._replace(canvas=np.where(chosen, drawn, view.canvas))
        return view._replace(clock=(view.clock - 1) * (waiting > (chosen | self.ended(view))))

    def ended(self, view: _View) -> Array:
        """Whether each row has an end before its first hole: (rows, 1)."""
        hole = view.at[:, :1] + (view.canvas == self.config.mask_id).argmax(1)[:, None]
        return ((view.canvas == view.stop) & (view.at < hole)).any(1, keepdims=True)

    def speculate(self, view: _View, guess: Any, most: int, drafts: int) -> _View:
        """The noise is fixed, so the last pass's guesses are a good guess at the next ones. Take
        `drafts` steps on them, and put all those canvases through one pass. Wherever a true step
        arrives at a drafted canvas, in the same band, its next pass is done already."""
        chain, last = [view], self.guesses.take(view.at, axis=1)
        for _ in range(drafts):
            chain.append(self.keep(chain[-1], last[0].astype(np.int32), last[1], most))
        drawn, scores = guess(_View(*map(np.concatenate, zip(*chain, strict=True))))
        holes = [(draft.canvas == self.config.mask_id).sum(1) for draft in chain]
        bands, on_track = _band_of(self.config, np.stack(holes), view.at.shape[1]), True
        for n, draft in enumerate(chain):
            part, unfinished = slice(n * len(view.at), (n + 1) * len(view.at)), draft.clock.any(1)
            on_track &= unfinished & (draft.canvas == view.canvas).all(1) & (bands[n] == bands[0])
            after, rows = self.keep(draft, drawn[part], scores[part], most), on_track[:, None]
            view = _View(*(np.where(rows, new, old) for new, old in zip(after, view, strict=True)))
            last = np.where(rows, np.stack([drawn[part].astype("f"), scores[part]]), last)
            self.drafts += np.stack([unfinished, on_track]).sum(1) * (n > 0)
        self.guesses[0][view.at], self.guesses[1][view.at] = last
        return view

    def look(self) -> np.ndarray:
        """All that the host learns of each row: how many holes wait, and whether it has ended."""
        view = _View(*self.board[:, :-1])
        report = [(view.clock > 0).sum(1), self.ended(view)[:, 0], view.canvas.min(1)]
        waiting, ended, least = kernels.to_host(np.stack([x.astype(int) for x in report]))
        if least.min() < 0:
            raise FloatingPointError("the model's logits are not finite")
        return np.array([waiting, ended])

    def canvas(self) -> np.ndarray:
        view = _View(*self.board[:, :-1])
        over = self.ended(view) & (view.canvas == self.config.mask_id)
        return kernels.to_host(np.where(over, view.stop, view.canvas))


class _Cache:
    """The keys and values of a block model, a page for each block. Every pass over a block writes
    its page, so one more pass when it is finished leaves the true ones there. A row goes round as
    many pages as are in sight. All rows share their common beginning. Drafts get spare pages."""

    def __init__(self, config: Config, weights: Weights, canvas: np.ndarray, drafts: int) -> None:
        self.config, self.done, size = config, 0, config.block_size
        own = (canvas != canvas[0]).any(0) | (canvas[0] == config.mask_id)
        self.shared, blocks = own.argmax() // size, np.arange(canvas.shape[1] // size)
        turn = math.ceil(min(config.window or config.seq_len, config.seq_len - size) / size) + 1
        names = np.arange(len(canvas))[:, None] * (blocks >= self.shared) * turn + blocks % turn
        table = np.unique(names, return_inverse=True)[1].reshape(names.shape)
        self.used = int(table.max()) + 1
        self.table = np.pad(table, ((0, 1), (0, 0)), constant_values=self.used)  # the spare row's
        shape = self.used + 1 + len(canvas) * drafts, size, 2 * config.kv_heads, config.head_dim
        self.pages = np.zeros_like(weights["qkv"], shape=(config.layers_per_block, *shape))

    def paging(self, rows: np.ndarray, block: int, drafts: int) -> list[np.ndarray]:
        """The arguments of `mix`, for a pass over this block of these rows and their drafts."""
        table, size = np.tile(self.table[rows], (1 + drafts, 1)), self.config.block_size
        table[len(rows) :, block] = self.used + 1 + np.arange(len(rows) * drafts)
        positions = block * size + np.arange(size)
        indices = table, table[:, block], _spans(self.config, positions, 0)
        rope = kernels.rope_table(positions, self.config.head_dim, self.config.rope_theta)
        wide = np.promote_types(self.pages.dtype, np.float32)
        return [rope.astype(wide), *(x.astype(np.int32) for x in indices)]

    def mix(self, rope: Array, table: Array, fresh: Array, spans: Array) -> Mix:
        layers, H, eps = iter(self.pages), self.config.heads, self.config.norm_eps

        def forward(w: Weights, h: Array, wanted: Wanted) -> tuple[Array, None]:
            qkv = kernels.matmul(h, w["qkv"]).reshape(*h.shape[:2], -1, self.config.head_dim)
            _, k, v = kernels.qk_norm_rope(qkv, w.get("qk_gain"), rope, H, eps)
            pages = next(layers)
            pages[fresh] = np.concatenate([k, v], axis=2)
            raw_q, q_gain = qkv[:, :, :H], w.get("qk_gain", [None])[0]
            out = kernels.decode_attention(raw_q, q_gain, rope, pages, table, spans, eps)
            out = _pick(out.reshape(*h.shape[:2], -1), wanted.places)
            return kernels.matmul(out, w["out"]), None

        return Mix(forward, None)


def _stages(config: Config, how: Sampling, todo: np.ndarray) -> Iterator[Any]:
    """Takes the holes out of `todo`, a window, a block or a span at a time. Yields where each row's
    view starts, its width, and a clock: each of those holes gets the stage's share of the steps."""
    length, size = todo.shape[1], config.block_size
    spans = (todo.cumsum(1) - 1) // (how.span or length)
    steps = np.full(len(todo), how.steps or length)
    while todo.any():
        first = np.where(todo.any(1), todo.argmax(1), length - 1)
        if size:  # all rows go block by block together
            stop = (first.min() // size + 1) * size
            width = stop if how.no_cache else size
            starts = np.full(len(todo), stop - width)
        else:  # a long canvas is seen through a window that is centred on the next hole
            width = min(length, config.seq_len)
            starts = (first - config.seq_len // 2).clip(0, length - width)
        now = todo & (np.arange(length) < starts[:, None] + width)
        now &= spans == np.take_along_axis(spans, first[:, None], 1)
        share = (steps * now.sum(1) // todo.sum(1).clip(1)).clip(1, now.sum(1))
        steps -= share
        todo &= ~now
        yield starts, int(width), now * share[:, None]


def _passes(
    weights: Weights, config: Config, canvas: Any, how: Sampling, numbers: Any, call: Any,
    tally: Counter[str],
) -> Iterator[Callable[[], np.ndarray]]:  # fmt: skip
    """The host's side: which rows take the next step, and in which band. After each pass it yields
    a function that fetches the canvas."""
    _check_ids(config, canvas := np.asarray(canvas))
    B, length = canvas.shape
    spare = -length % (config.block_size or 1)  # a last block is filled whole, and cut
    canvas = np.pad(canvas.astype(int), ((0, 0), (0, spare)), constant_values=config.mask_id)
    given, todo = canvas != config.mask_id, canvas == config.mask_id
    guided = given.any(1).all() and not config.block_size
    _require(guided or not how.guidance, "`guidance` needs a prompt, and no `block_size`")
    keys = [np.array(x, np.uint64, ndmin=2) for x in (how.seed, numbers, range(length + spare))]
    sampler = _Sampler(weights, config, canvas, how, kernels.scramble(keys[0], keys[1].T, keys[2]))
    on_gpu, cached = sampler.xp is not np, config.block_size and not how.no_cache
    run = call or (kernels.Graphs().replay if on_gpu else operator.call)
    cache = _Cache(config, sampler.bands[0], canvas, how.speculate) if cached else None
    mixes = functools.lru_cache(1)(lambda width: _mix(config, weights, width))
    # A GPU takes several steps between two looks, where the host knows what those steps will be.
    blind = on_gpu and config.diff_blocks_num == 1 and not (how.threshold or how.speculate)

    def step(rows: np.ndarray, starts: np.ndarray, *size: int) -> None:
        width, _, _, drafts, *bands = size
        tally.update(forward_passes=len(bands))
        tally.update(forward_tokens=len(bands) * len(rows) * (1 + drafts) * width)
        padding = np.full(min(B, _round_up(len(rows))) - len(rows) if on_gpu else 0, B)
        corners = np.append(rows * canvas.shape[1] + starts[rows], padding * canvas.shape[1])
        paging = cache.paging(np.append(rows, padding), starts[0] // width, drafts) if cache else []
        run(sampler.step, size, cache.mix if cache else mixes(width), corners[:, None], *paging)

    for starts, width, clock in _stages(config, how, todo):
        while cache and cache.done * width < starts[0]:  # finished blocks go through once more
            rows = np.flatnonzero(todo.any(1) | clock.any(1))
            rows = rows[:1] if cache.done < cache.shared else rows
            step(rows, np.full(B, cache.done * width), width, 1, 1, 0, 0)
            cache.done += 1
        sampler.board[1, :-1] = sampler.xp.asarray(clock)
        waiting, drafts, seen = (clock > 0).sum(1), 0, starts[:, None] + np.arange(width)
        most = int((-(-waiting // clock.max(1).clip(1))).max())
        masks = [np.take_along_axis(x, seen, 1).sum(1) for x in (todo, todo | given)]  # that stay
        while waiting.any():
            bands = _band_of(config, waiting + masks[: 1 + bool(how.guidance)], width).T
            band = min(bands[waiting > 0].tolist())
            rows = np.flatnonzero((waiting > 0) & (bands == band).all(1))
            asked = waiting.max() if ORDERS[how.order] else most * (1 + how.speculate)
            for _ in range(np.clip(waiting.max() // most, 1, 32) if blind else 1):
                step(rows, starts, width, most, min(_round_up(asked), width), drafts, *band)
                yield lambda: sampler.canvas()[:, :length]
            (waiting, ended), drafts = sampler.look(), how.speculate
            todo[ended > 0] = False
    if how.speculate:
        tally.update(dict(zip(["drafts", "accepted"], sampler.drafts.tolist(), strict=True)))
    if cache:
        tally["cache_pages"] = max(tally["cache_pages"], cache.used + B * how.speculate)


def _round_up(count: int) -> int:
    """To a power of two, so that shapes recur."""
    return 1 << int(count - 1).bit_length()


def generate(
    weights: Weights, config: Config, canvas: np.ndarray, how: Sampling | None = None,
    call: Callable[..., Array] | None = None, tally: Counter[str] | None = None,
) -> Iterator[np.ndarray]:  # fmt: skip
    """Yields the canvas (B, length) after each pass, until no mask is left. It may be of any
    length. `weights` has all bands, `tally` counts the work, and `call` is as in `score_rows`."""
    _require(np.ndim(canvas) == 2, "a canvas is (rows, length)")
    args = how or Sampling(), range(len(canvas)), call, Counter[str]() if tally is None else tally
    passes = (fetch() for fetch in _passes(weights, config, canvas, *args))
    yield from passes if np.equal(canvas, config.mask_id).any() else [np.array(canvas, np.int32)]


class Sampler:
    """`complete`, for many calls."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self.weights = weights
        self.config = config

    def complete(
        self, canvases: Sequence[Any], how: Sampling | None = None, **options: Any
    ) -> list[np.ndarray]:
        return complete(self.weights, self.config, canvases, how, **options)


def logits(weights: Weights, config: Config, tokens: np.ndarray) -> np.ndarray:
    """From ids (B, L) to logits (B, L, V - 1). Each row is at its own t and band."""
    xp = kernels.array_module(weights["embedding"])
    L = tokens.shape[1]
    mix = _mix(config, weights, L)
    result = []
    for row in tokens:
        k = int((row == config.mask_id).sum())
        w = for_products(select_band(weights, _band_of(config, max(k, 1), L)))
        t = xp.full(1, 1 if config.block_size else k / L, np.float32)
        x = forward(w, config, xp.asarray(row[None], np.int32), t, mix)[0]
        result.append(kernels.to_host(kernels.matmul(x, w["embedding"][:-1].T, wide=True)))
    return np.array(result, np.float32)


def complete(
    weights: Weights, config: Config, canvases: Sequence[Any], how: Sampling | None = None, *,
    numbers: Sequence[int] | None = None, batch_size: int = 64, tally: Counter[str] | None = None,
    progress: Callable[[int], Any] = int, trace: Callable[[np.ndarray], Any] | None = None,
) -> list[np.ndarray]:  # fmt: skip
    """Fills canvases of any lengths, in batches of equal length, and fetches only the results. Each
    gets the noise of sample `numbers[i]`, by default 0. `trace` sees the first after each pass."""
    results, work = list(map(np.array, canvases)), Counter[str]() if tally is None else tally
    for length in dict.fromkeys(map(len, results)):
        alike = [i for i, ids in enumerate(results) if len(ids) == length and config.mask_id in ids]
        for batch in (alike[i : i + batch_size] for i in range(0, len(alike), batch_size)):
            args = [results[i] for i in batch], how or Sampling()
            noise = [0 if numbers is None else numbers[i] for i in batch]
            for fetch in _passes(weights, config, *args, noise, None, work):
                if trace and batch[0] == 0:
                    trace(fetch()[0])
            for i, ids in zip(batch, fetch(), strict=True):
                results[i] = ids
            progress(len(batch))
    return results


# ---- Other programs' weights ---------------------------------------------------------------------

_LLAMA: dict[str, list[Any]] = {  # in a config.json, the values that we compute. None is absence
    "model_type": ["llama", "qwen3"],
    "tie_word_embeddings": [True],
    "hidden_act": [None, "silu"],
    "rope_type": [None, "default"],
    "partial_rotary_factor": [None, 1],
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_sliding_window"], [None, False]),
    **dict.fromkeys(["rope_scaling", "rope_interleaved", "quantization_config"], [None, False]),
}


def _stacked(tensors: Weights, prefixes: list[str], names: dict[str, str], config: Config) -> Any:
    """A band, from each layer's prefix and their names for our weights. Several go side by side."""
    shapes, band = _layer_shapes(config), {}
    for ours in names.keys() & shapes.keys():
        layers = ([tensors[x + name] for name in names[ours].split()] for x in prefixes)
        band[ours] = np.array([np.concatenate(parts, axis=-1) for parts in layers], np.float32)
        if ours.endswith(("qk_gain", "ada_bias")):
            band[ours] = band[ours].reshape(-1, *shapes[ours])
    return band


def from_cupydiff(tensors: Weights, seq_len: int = 2048) -> tuple[Config, Weights]:
    """The same model under other names, with no config: the shapes give it. Its two edit heads
    are left out. A missing tensor raises KeyError."""
    places = [name.replace("layer_", "").split(".") for name in tensors if ".layer_" in name]
    (V, D), first = tensors["token_emb"].shape, "blocks.0.layer_0."
    E, F = len(tensors[first + "attn.q_norm"]), len(tensors[first + "mlp.w_down"])
    H, G = (tensors[f"{first}attn.{x}_proj"].shape[-1] // E for x in "qk")
    bands, layers = (1 + max(int(place[i]) for place in places) for i in (1, 2))
    sizes = dict(vocab_size=V, seq_len=seq_len, dim=D, heads=H, kv_heads=G, head_dim=E, mlp_dim=F)
    config = Config(**sizes, diff_blocks_num=bands, layers_per_block=layers)
    shared = dict(embedding="token_emb", time1="t_w1", time2="t_w2", final_gain="final_norm")
    weights = {ours: tensors[theirs].astype(np.float32) for ours, theirs in shared.items()}
    names = dict(ada="adaln_w", ada_bias="adaln_b", mix_gain="rms_norm1", mlp_gain="rms_norm2")
    names |= dict(qkv="attn.q_proj attn.k_proj attn.v_proj", qk_gain="attn.q_norm attn.k_norm")
    names |= dict(out="attn.o_proj", gate_up="mlp.w_gate mlp.w_up", down="mlp.w_down")
    for band in range(bands):
        w = _stacked(tensors, [f"blocks.{band}.layer_{i}." for i in range(layers)], names, config)
        w["ada"] = w["ada"].reshape(layers, D, 6, D).swapaxes(1, 2).copy()
        weights |= {f"band{band}.{name}": w[name] for name in names}
    return config, weights


def from_llama(tensors: Weights, settings: Any, seq_len: int = 2048) -> tuple[Config, Weights]:
    """Our layer is Llama's with gates, so they start open, and t changes nothing yet. `settings` is
    config.json. The mask is one more id. A missing tensor raises KeyError."""
    s = settings | (settings.get("rope_parameters") or {})
    for name, values in _LLAMA.items():
        _require(s.get(name) in values, f"{name} is {s.get(name)}, and we compute {values[-1]}")
    theirs = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in tensors.items()}
    table = theirs["embed_tokens"].astype(np.float32)
    _require(np.array_equal(theirs.get("lm_head", table), table), "lm_head is not the embedding")
    _require(not any(name.endswith(".bias") for name in theirs), "it has a bias, and we have none")
    D, H, layers = table.shape[1], s["num_attention_heads"], s["num_hidden_layers"]
    config = Config(
        vocab_size=len(table) + 1, seq_len=seq_len, dim=D, mlp_dim=s["intermediate_size"], heads=H,
        kv_heads=s.get("num_key_value_heads") or H, head_dim=s.get("head_dim") or D // H,
        diff_blocks_num=1, layers_per_block=layers, rope_theta=s.get("rope_theta", 10_000.0),
        norm_eps=s.get("rms_norm_eps", 1e-6), qk_norm=s["model_type"] == "qwen3",
        scale_embedding=False,
    )  # fmt: skip
    names = dict(mix_gain="input_layernorm", mlp_gain="post_attention_layernorm")
    names |= dict(qkv="self_attn.q_proj self_attn.k_proj self_attn.v_proj", out="self_attn.o_proj")
    names |= dict(qk_gain="self_attn.q_norm self_attn.k_norm", down="mlp.down_proj")
    names |= dict(gate_up="mlp.gate_proj mlp.up_proj")
    turned = {name: x.T for name, x in theirs.items()}  # their matrices are (out, in)
    w = _stacked(turned, [f"layers.{i}." for i in range(min(layers, len(theirs)))], names, config)
    w["ada"], w["ada_bias"] = (np.zeros((layers, 6, rows, D), np.float32) for rows in (D, 1))
    w["ada_bias"][:, [2, 5]] = 1
    time1, time2 = np.random.default_rng(0).standard_normal((2, D, D), np.float32) / math.sqrt(D)
    shared = dict(embedding=np.vstack([table, table.mean(0)]), time1=time1, time2=time2)
    shared["final_gain"] = theirs["norm"].astype(np.float32)
    return config, shared | {f"band0.{name}": w[name] for name in _layer_shapes(config)}
