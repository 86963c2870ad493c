"""Our attention and our fused head as PyTorch functions, on CUDA tensors in bfloat16, with no copy.

    out = attention(q, k, v)                       # (B, L, heads, E) each
    loss = head_loss(x, table, targets, weights)   # the weighted sum of the rows' cross-entropies

Run as a script, it holds both to autograd's gradients, and times them beside PyTorch's own.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import cupy as cp
import ml_dtypes
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# transformers imports a package named `kernels`, so our files must not be on the path.
CLONE = Path(__file__).resolve().parents[1]
if (CLONE / "mdlm.py").exists():
    sys.modules.setdefault("flat_mdlm", ModuleType("flat_mdlm")).__path__ = [str(CLONE)]
if TYPE_CHECKING:
    import kernels
else:
    from flat_mdlm import kernels

# ---- One memory, seen by both libraries. bfloat16 crosses over as int16 --------------------------


def to_cupy(x: Tensor) -> cp.ndarray:
    if x.dtype == torch.bfloat16:
        return cp.from_dlpack(x.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
    return cp.from_dlpack(x.detach())


def to_torch(x: cp.ndarray) -> Tensor:
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_dlpack(x.view(cp.int16)).view(torch.bfloat16)
    return torch.from_dlpack(x)


@contextlib.contextmanager
def beside(x: Tensor) -> Iterator[None]:
    """CuPy then works on x's GPU, on PyTorch's stream, and in PyTorch's pool of memory."""

    def allocate(size: int) -> cp.cuda.MemoryPointer:
        block = torch.empty(size, dtype=torch.uint8, device=x.device)
        memory = cp.cuda.UnownedMemory(block.data_ptr(), size, block, x.device.index)
        return cp.cuda.MemoryPointer(memory, 0)

    stream = cp.cuda.Stream.from_external(torch.cuda.current_stream(x.device))
    with cp.cuda.Device(x.device.index), stream, cp.cuda.using_allocator(allocate):
        yield


# ---- The two functions ---------------------------------------------------------------------------


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with beside(q):
            out, lse = map(to_torch, kernels.attention(to_cupy(q), to_cupy(k), to_cupy(v)))
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        tensors = dout.contiguous(), *ctx.saved_tensors  # the gradient of a sum has strides of 0
        with beside(dout):
            return tuple(map(to_torch, kernels.attention_backward(*map(to_cupy, tensors))))


class HeadLoss(torch.autograd.Function):
    """The op makes its gradients along with the losses, so the backward only has to scale them.
    x is (N, D) and the table (V, D). `weights`, (N,) in float32, get each row's loss as theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        with beside(x):
            results = kernels.chunked_linear_loss_backward(
                to_cupy(weights), to_cupy(x), to_cupy(table), to_cupy(targets), chunk=16_384
            )
            losses, dx, dtable = map(to_torch, results)
        ctx.save_for_backward(dx, dtable, losses)
        return losses @ weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dx, dtable, losses = ctx.saved_tensors
        return dloss * dx, dloss * dtable, None, dloss * losses


attention = Attention.apply
head_loss = HeadLoss.apply

# ---- Beside PyTorch's own, at the sizes of a `base` step -----------------------------------------


def their_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*by_head).transpose(1, 2)


def their_head_loss(x: Tensor, table: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, table).float(), targets, reduction="none") @ weights


def compare(name: str, ours: Callable, theirs: Callable, *inputs: Tensor) -> None:
    variables = [x for x in inputs if x.requires_grad]
    dout = torch.randn_like(ours(*inputs))

    def both_passes(function: Callable) -> tuple[Tensor, ...]:
        out = function(*inputs)
        return out.detach(), *torch.autograd.grad(out, variables, dout)

    def milliseconds(function: Callable) -> float:
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(10):
            both_passes(function)
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 10

    results = zip(both_passes(ours), both_passes(theirs), strict=True)
    errors = torch.stack([(a - b).float().norm() / b.float().norm() for a, b in results])
    assert errors.max() < 2**-6, f"{name} differs from PyTorch's by {errors}"
    times = f"ours {milliseconds(ours):.2f} ms, PyTorch's {milliseconds(theirs):.2f} ms"
    print(f"{name}, both passes: {times}, and they differ by {errors.max():.1e}")


def normal(*shape: int, scale: float = 1) -> Tensor:
    return (scale * torch.randn(shape, device="cuda")).bfloat16().requires_grad_()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    compare("attention", attention, their_attention, *(normal(64, 2048, 8, 64) for _ in "qkv"))
    N = 16_384
    targets = torch.randint(49_152, (N,), device="cuda")
    weights = torch.rand(N, device="cuda") / N
    table = normal(49_152, 512, scale=0.04)
    compare("head", head_loss, their_head_loss, normal(N, 512), table, targets, weights)
