"""Our ops beside other libraries', at the shapes of a `base` step. Needs a GPU, torch and Liger.

    python dev/peers.py              # or some of: attention window head muon select grouped conv

Both sides get the same numbers, and their results are compared before anything is timed.
"""

import functools
import math
import statistics
import sys
from pathlib import Path

import cupy as cp
import ml_dtypes
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parent.parent))

import kernels  # noqa: E402
import mdlm  # noqa: E402
import optim  # noqa: E402


def normal(*shape, scale=1.0, dtype=torch.bfloat16):
    """The same random numbers as a torch tensor and as a CuPy array."""
    x = (torch.randn(*shape, device="cuda") * scale).to(dtype)
    ours = cp.from_dlpack(x.float()).astype("f" if dtype == torch.float32 else ml_dtypes.bfloat16)
    return x.requires_grad_(), ours


def assert_close(ours, theirs, bound=0.02):
    ours, theirs = torch.from_dlpack(ours.astype("f")), theirs.detach().float()
    assert (ours - theirs).norm() <= bound * theirs.norm()


def milliseconds(function, calls):
    """Of each call, on the GPU. A pause is queued first, so that launching is not timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
    torch.cuda._sleep(30_000_000 + 200_000 * calls)
    events[0].record()
    for event in events[1:]:
        function()
        event.record()
    torch.cuda.synchronize()
    return list(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def report(name, **sides):
    """A card slows down under a load, as in a step. So the sides alternate, for up to half a second
    each, and only the later half of those calls counts."""
    times = {side: [] for side in sides}
    for _ in range(3):
        for side, function in sides.items():
            once = milliseconds(function, 2)[-1]
            calls = min(400, math.ceil(500 / once))
            times[side] += milliseconds(function, calls)[calls // 2 :]
    medians = [f"{side} {statistics.median(ms):.3f} ms" for side, ms in times.items()]
    print(f"{name:40}" + "  ".join(medians), flush=True)


def attention():
    attention_of(64, 2048, 8, 64)
    attention_of(16, 2048, 16, 128)


def attention_of(*shape):
    theirs, (q, k, v, dout) = zip(*(normal(*shape) for _ in range(4)), strict=True)
    *qkv, upstream = (x.transpose(1, 2) for x in theirs)

    def cudnn():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*qkv)

    y, saved = cudnn(), kernels.attention(q, k, v)
    sides = {
        "ours": lambda: kernels.attention_backward(dout, q, k, v, *saved),
        "cuDNN": lambda: torch.autograd.grad(y, qkv, upstream, retain_graph=True),
    }
    for ours, wanted in zip([saved[0], *sides["ours"]()], [y, *sides["cuDNN"]()], strict=True):
        assert_close(ours, wanted.transpose(1, 2))
    report(f"heads of {shape[-1]}, forward", ours=lambda: kernels.attention(q, k, v), cuDNN=cudnn)
    report(f"heads of {shape[-1]}, backward", **sides)


def window(length=16_384, reach=512):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    theirs, (q, k, v, dout) = zip(*(normal(8, length, 8, 64) for _ in range(4)), strict=True)
    *qkv, upstream = (x.transpose(1, 2) for x in theirs)
    config = mdlm.Config(vocab_size=258, **mdlm.PRESETS["base"], window=reach)
    mask = kernels.make_mask(mdlm._key_ranges(config, length), length, q)
    blocks = create_block_mask(lambda b, h, i, j: (i - j).abs() <= reach, 1, 1, length, length)
    compiled = torch.compile(flex_attention)

    def ours(mask):
        saved = kernels.attention(q, k, v, mask=mask)
        return saved[0], *kernels.attention_backward(dout, q, k, v, *saved, mask=mask)

    def flex():
        y = compiled(*qkv, block_mask=blocks)
        return y, *torch.autograd.grad(y, qkv, upstream)

    for got, wanted in zip(ours(mask), flex(), strict=True):
        assert_close(got, wanted.transpose(1, 2))
    report("window, both passes", ours=lambda: ours(mask), Flex=flex, full=lambda: ours(None))


def head():
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    (x, our_x), (table, our_table) = normal(65_536, 512), normal(49_152, 512, scale=0.04)
    targets = torch.randint(49_152, (65_536,), device="cuda")
    compiled = torch.compile(lambda x, table: F.cross_entropy(F.linear(x, table).float(), targets))
    args = cp.full(65_536, 1 / 65_536, "f"), our_x, our_table, cp.from_dlpack(targets), 16_384

    def liger(x, table):
        return LigerFusedLinearCrossEntropyFunction.apply(x, table, targets)[0]

    sides = {
        "ours": lambda: kernels.chunked_linear_loss_backward(*args)[1:],
        "compiled": lambda: torch.autograd.grad(compiled(x, table), (x, table)),
        "Liger": lambda: torch.autograd.grad(liger(x, table), (x, table)),
    }
    for ours, wanted in zip(sides["ours"](), sides["compiled"](), strict=True):
        assert_close(ours, wanted)
    report("head and loss, both passes", **sides)


def muon():
    shapes = [(512, 512)] * 4 + [(512, 1408)] * 2 + [(1408, 512)]
    params, weights, grads = [], {}, {}
    for name, shape in enumerate(shapes):
        stack, grads[str(name)] = normal(6, *shape, dtype=torch.float32)
        weights[str(name)] = cp.zeros_like(grads[str(name)])
        for grad in stack.detach():
            params.append(torch.zeros(shape[::-1], device="cuda", requires_grad=True))
            params[-1].grad = grad.T.contiguous()
    state, theirs = optim.muon_state(weights), torch.optim.Muon(params, 0.01, weight_decay=0)

    def orthogonalise(stack):
        return optim.newton_schulz(stack, kernels.matmul, kernels.gram, kernels.normalise)

    def ours():
        optim.muon_step(weights, grads, state, 0.01, orthogonalise=orthogonalise)

    ours(), theirs.step()
    assert_close(weights["4"][0], params[24].T, 0.05)
    replay = functools.partial(kernels.Graphs().replay, ours)  # as a step does
    report("Muon, one stack", ours=replay, torch=theirs.step)


def select(shapes=((64, 2048, 128), (4, 131_072, 512), (2048, 49_152, 50))):
    for rows, size, k in shapes:
        theirs, x = normal(rows, size, dtype=torch.float32)
        theirs = theirs.detach()
        sides = {
            name: lambda x=x, k=k, wide=wide: kernels.radix_select(x, k, wide)
            for name, wide in {"ours": None, "narrow": False, "wide": True}.items()
        }
        for side in sides.values():
            picked = cp.sort(cp.take_along_axis(x, side(), 1))[:, ::-1]
            assert_close(picked, theirs.topk(k).values, 0)
        sides["torch"] = lambda x=theirs, k=k: x.topk(k)
        sides["unsorted"] = lambda x=theirs, k=k: x.topk(k, sorted=False)
        report(f"top {k} of {rows} x {size}", **sides)


def grouped(rows=262_144):
    (x, our_x), (w, our_w) = normal(rows, 512), normal(8, 512, 1408, scale=0.04)
    x, w = x.detach(), w.detach()
    stored = {"(in, out)": (w, our_w), "(out, in)": (w.mT.contiguous().mT, our_w.mT.copy().mT)}
    ends = torch.randint(8, (rows,), device="cuda").bincount().cumsum(0).int()
    our_ends = cp.from_dlpack(ends)
    for layout, (w, our_w) in stored.items():
        sides = {
            "ours": functools.partial(kernels.grouped_matmul, our_x, our_w, our_ends),
            "torch": functools.partial(torch._grouped_mm, x, w, ends),
        }
        assert_close(sides["ours"](), sides["torch"]())
        report(f"grouped product, {layout}", **sides)


def conv():
    """The forward moves the bytes of one copy, and the backward of one and a half."""
    (x, our_x), (dy, our_dy) = normal(64, 2048, 512), normal(64, 2048, 512)
    (taps, our_taps), (bias, our_bias) = (
        normal(*s, dtype=torch.float32) for s in [(4, 512), [512]]
    )
    y = F.conv1d(F.pad(x.float().mT, (3, 0)), taps.flip(0).T[:, None], bias, groups=512).mT
    assert_close(kernels.causal_conv(our_x, our_taps, our_bias, True), F.silu(y))
    wanted = torch.autograd.grad(y, (x, taps, bias), dy.float())
    for pair in zip(kernels.causal_conv_backward(our_dy, our_x, our_taps), wanted, strict=True):
        assert_close(*pair)
    report(
        "convolution",
        copy=functools.partial(torch.empty_like(x).copy_, x.detach()),
        plain=lambda: kernels.causal_conv(our_x, our_taps),
        bias_silu=lambda: kernels.causal_conv(our_x, our_taps, our_bias, True),
        backward=lambda: kernels.causal_conv_backward(our_dy, our_x, our_taps),
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name in sys.argv[1:] or "attention window head muon select grouped conv".split():
        globals()[name]()
