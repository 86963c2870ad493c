"""The speed yardstick: the reference model's training step in well-tuned PyTorch.

bf16 compute on float32 master weights, torch.compile over the whole stack, cuDNN attention,
fused QKV and gate/up products, the vocabulary projected for masked rows only, gradient
clipping, batched Muon and fused AdamW. A step is timed whole, from masking to the update.

    python dev/torch_baseline.py --batch_size 64 --seq_len 2048
    python dev/torch_baseline.py --fp8          # the large products in FP8
    python dev/torch_baseline.py --device cpu   # `tiny`, eager and in float32

It takes the model's flags of launch.py. The noise bands take turns, as in training. They share
one stack of weights here, which takes the same time. The last line printed is JSON.
"""

import argparse
import json
import math
import statistics
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
SIZES = "dim heads head_dim mlp_dim layers_per_block diff_blocks_num".split()
DEFAULTS = {  # those sizes, and then the vocabulary, the batch and the length
    "cuda": [512, 8, 64, 1408, 6, 3, 49152, 64, 2048],
    "cpu": [128, 2, 64, 352, 2, 1, 258, 32, 64],
}
parser.add_argument("--device", choices=DEFAULTS, default="cuda")
names = [*SIZES, "vocab_size", "batch_size", "seq_len"]
for name in names:
    parser.add_argument(f"--{name}", type=int)
parser.add_argument("--kv_heads", type=int, help="default: as many as --heads")
parser.add_argument("--steps", type=int, default=21, help="timed steps, three to a round")
parser.add_argument("--compile", help="a torch.compile mode, or 'off'")
parser.add_argument("--fp8", action="store_true", help="FP8 operands in the large products")
parser.add_argument("--profile", action="store_true", help="print the time of each kernel")
ON_GPU = parser.parse_args().device == "cuda"  # which decides the other defaults
parser.set_defaults(**dict(zip(names, DEFAULTS["cuda" if ON_GPU else "cpu"], strict=True)))
parser.set_defaults(compile="default" if ON_GPU else "off")
args = parser.parse_args()
D, HEADS, HEAD_DIM, HIDDEN, LAYERS, BANDS = (getattr(args, name) for name in SIZES)
VOCAB, ROUND = args.vocab_size, math.lcm(3, BANDS)
NARROW = torch.bfloat16 if ON_GPU else torch.float32


def init(kv_heads, device):
    def normal(*shape):
        return torch.randn(*shape, device=device) / math.sqrt(shape[-1])

    def ones(n):
        return torch.ones(n, device=device)

    weights = {"emb": normal(VOCAB, D), "t1": normal(D, D), "t2": normal(D, D), "norm": ones(D)}
    for i in range(LAYERS):
        weights |= {
            f"{i}.ada": normal(6 * D, D) * 0.1,
            f"{i}.ada_bias": ones(6 * D) * 0.1,
            f"{i}.norm1": ones(D),
            f"{i}.norm2": ones(D),
            f"{i}.q_norm": ones(HEAD_DIM),
            f"{i}.k_norm": ones(HEAD_DIM),
            f"{i}.qkv": normal((HEADS + 2 * kv_heads) * HEAD_DIM, D),
            f"{i}.out": normal(D, HEADS * HEAD_DIM),
            f"{i}.gate_up": normal(2 * HIDDEN, D),
            f"{i}.down": normal(D, HIDDEN),
        }
    return {name: w.requires_grad_() for name, w in weights.items()}


def rms_norm(x, gain):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(NARROW)


def linear(x, w):
    return F.linear(x.to(NARROW), w.to(NARROW))


def to_fp8(x, dtype, bound=None):
    """One scale for the tensor, from its largest element or from a known bound on that."""
    peak = x.abs().max() if bound is None else bound
    scale = peak.float().clamp(min=1e-12) / torch.finfo(dtype).max
    return (x.float() * scale.reciprocal()).to(dtype), scale


def product(a, b, a_scale, b_scale, fast=False):
    """a @ b.T. Both must be dense along the sum."""
    a, b = a.contiguous(), b.contiguous()
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=NARROW, use_fast_accum=fast)


class Fp8Linear(torch.autograd.Function):
    """e4m3 for activations and weights, e5m2 for gradients, and fast sums in the forward."""

    @staticmethod
    def forward(ctx, x, w, dy_bound):
        x, x_scale = to_fp8(x, torch.float8_e4m3fn)
        w, w_scale = to_fp8(w, torch.float8_e4m3fn)
        ctx.save_for_backward(x, x_scale, w, w_scale, dy_bound)
        return product(x, w, x_scale, w_scale, fast=True)

    @staticmethod
    def backward(ctx, dy):
        x, x_scale, w, w_scale, dy_bound = ctx.saved_tensors
        dy, dy_scale = to_fp8(dy, torch.float8_e5m2, dy_bound)
        return product(dy, w.T, dy_scale, w_scale), product(dy.T, x.T, dy_scale, x_scale), None


def large_linear(x, w):
    if not args.fp8:
        return linear(x, w)
    return Fp8Linear.apply(x.to(NARROW).flatten(0, 1), w, None).unflatten(0, x.shape[:2])


def trunk(w, x, t, cos, sin):
    batch, length, _ = x.shape
    angles = t[:, None] * 10000 ** (-torch.arange(D // 2, device=x.device) / (D // 2))
    cond = linear(F.silu(linear(torch.cat([angles.cos(), angles.sin()], -1), w["t1"])), w["t2"])
    for i in range(LAYERS):
        mod = (linear(cond, w[f"{i}.ada"]) + w[f"{i}.ada_bias"])[:, None]
        shift1, scale1, gate1, shift2, scale2, gate2 = mod.chunk(6, -1)
        h = rms_norm(x, w[f"{i}.norm1"]) * (1 + scale1) + shift1
        qkv = large_linear(h, w[f"{i}.qkv"]).view(batch, length, -1, HEAD_DIM)
        kv_heads = (qkv.shape[2] - HEADS) // 2
        q, k, v = qkv.split([HEADS, kv_heads, kv_heads], 2)
        q = rope(rms_norm(q, w[f"{i}.q_norm"]), cos, sin)
        k = rope(rms_norm(k, w[f"{i}.k_norm"]), cos, sin)
        h = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), enable_gqa=kv_heads < HEADS
        )
        h = large_linear(h.transpose(1, 2).reshape(batch, length, D), w[f"{i}.out"])
        x = (x + gate1 * h).to(NARROW)
        h = rms_norm(x, w[f"{i}.norm2"]) * (1 + scale2) + shift2
        gate, up = large_linear(h, w[f"{i}.gate_up"]).chunk(2, -1)
        x = (x + gate2 * large_linear(F.silu(gate) * up, w[f"{i}.down"])).to(NARROW)
    return rms_norm(x, w["norm"]).to(NARROW)


def head_loss(hidden, emb, targets, weights):
    logits = Fp8Linear.apply(hidden, emb, weights.max()) if args.fp8 else linear(hidden, emb)
    nll = F.cross_entropy(logits.float(), targets, reduction="none")
    return (nll * weights).sum()


def muon(params, grads, momenta, lr):
    grads = torch.stack(grads)
    momenta.lerp_(grads, 0.05)
    x = grads.lerp(momenta, 0.95).to(NARROW)
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    for param, update in zip(params, x.mT if tall else x, strict=True):
        param.mul_(1 - lr * 0.01).sub_(lr * update)


def main():
    def compiled(fn):
        return fn if args.compile == "off" else torch.compile(fn, mode=args.compile, dynamic=False)

    began = time.perf_counter()
    device, batch, length = args.device, args.batch_size, args.seq_len
    w = init(args.kv_heads or HEADS, device)
    groups = [[w[f"{i}.{n}"] for i in range(LAYERS)] for n in ("qkv", "out", "gate_up", "down")]
    momenta = [torch.zeros_like(torch.stack(group)).detach() for group in groups]
    on_muon = {id(p) for group in groups for p in group}
    adamw = torch.optim.AdamW([p for p in w.values() if id(p) not in on_muon], 3e-4, fused=True)
    freqs = 50000 ** (-torch.arange(0, HEAD_DIM, 2, device=device) / HEAD_DIM)
    angles = (torch.arange(length, device=device)[:, None] * freqs)[:, None]
    cos, sin = angles.cos(), angles.sin()
    run_trunk, run_head, run_muon = compiled(trunk), compiled(head_loss), compiled(muon)

    # Stratified mask counts fix the number of masked rows in each band: static shapes, no sync.
    counts = []
    for band in range(BANDS):
        t = (band + (torch.arange(batch, device=device) + 0.5) / batch) / BANDS
        k = (t * length).round().long().clamp(min=1)
        counts.append((t, k, int(k.sum()) // 128 * 128))

    def step(band):
        t, k, rows = counts[band]
        tokens = torch.randint(VOCAB - 1, (batch, length), device=device)
        masked = torch.rand(batch, length, device=device).argsort(-1) < k[:, None]
        at = torch.nonzero_static(masked.flatten(), size=rows)[:, 0]
        x = (F.embedding(torch.where(masked, VOCAB - 1, tokens), w["emb"]) * D**0.5).to(NARROW)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if ON_GPU else SDPBackend.FLASH_ATTENTION):
            hidden = run_trunk(w, x, t, cos, sin).flatten(0, 1).index_select(0, at)
        loss = run_head(hidden, w["emb"], tokens.flatten()[at], 1 / (k[at // length] * batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 1.0)
        adamw.step()
        with torch.no_grad():
            for group, momentum in zip(groups, momenta, strict=True):
                run_muon(group, [p.grad for p in group], momentum, 6e-4)
        for p in w.values():
            p.grad = None
        return loss.detach()

    def timed_round():
        getattr(torch, device).synchronize()
        start = time.perf_counter()
        losses = [step(n % BANDS) for n in range(ROUND)]
        getattr(torch, device).synchronize()
        seconds = (time.perf_counter() - start) / ROUND
        assert all(loss.isfinite() for loss in losses)
        return seconds

    timed_round()
    startup = time.perf_counter() - began
    timed_round()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    times = [timed_round() for _ in range(-(-args.steps // ROUND))]
    if args.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            timed_round()
        for event in sorted(trace.key_averages(), key=lambda e: -e.device_time_total)[:28]:
            print(f"{event.device_time_total / 1e3 / ROUND:7.2f} ms/step  {event.key[:90]}")
    median = statistics.median(times)
    report = vars(args) | {
        "gpu": torch.cuda.get_device_name() if ON_GPU else None,
        "torch": torch.__version__,
        "step_ms": round(median * 1e3, 2),
        "step_ms_range": [round(min(times) * 1e3, 2), round(max(times) * 1e3, 2)],
        "tokens_per_s": round(batch * length / median),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2) if ON_GPU else None,
        "startup_s": round(startup, 1),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
