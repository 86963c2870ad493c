"""Sets each op's time in a step beside its *floor*: the longer of its bytes at the speed of a large
copy, and its arithmetic at the speed of a large product (the roofline model).

    python dev/floors.py --batch_size 64        # with any flags of --mode bench
"""

import math
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import cupy as cp
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

import kernels  # noqa: E402
import launch  # noqa: E402


def nbytes(x):
    if isinstance(x, kernels.Fp8):
        return nbytes((x.by_rows, x.by_columns))
    return sum(map(nbytes, x)) if isinstance(x, tuple) else getattr(x, "nbytes", 0)


def cost(op, args):
    """Its multiply-adds, and its bytes: None if it passes once over its arguments and results."""
    passes = 2 if op.endswith("backward") else 1
    match op.removesuffix("_backward"):
        case "matmul" | "matmul_fp8":
            return passes * math.prod(args.x.shape) * args.w.shape[-1], None
        case "swiglu" | "swiglu_fp8":
            rows = args.x if passes == 1 else args.dy
            return passes * 1.5 * rows.size * args.w_gate_up.shape[1], None
        case "experts":
            return passes * 2 * args.scores.size * args.w_up[0].size, None
        case "attention":
            keys = args.k.shape[1]
            if args.mask:  # those that a query sees, on average
                keys = np.diff(args.mask.ranges).clip(0).sum() / args.mask.shape[0]
            return passes * 2 * args.q.size * keys, None
        case "chunked_linear_loss" | "head_fp8":
            return 3 * args.x.size * args.table.shape[0], None
        case "embed" if passes == 1:
            return 0, 2 * args.ids.size * args.table[0].nbytes
        case "qk_norm_rope":
            _, _, v = kernels.split_heads(args.qkv, args.heads)  # which it leaves alone
            return 0, (1 + passes) * (args.qkv.nbytes - v.nbytes)
        case "muon_step":
            work = 0.0
            for w in args.weights.values():
                short, long = sorted(w.shape[-2:])
                work += w.size * short * (3 + 7 * short / long)
            return work, 5 * nbytes(tuple(args.weights.values()))
        case "adamw_step":
            return 0, 7 * nbytes(tuple(args.weights.values()))
    return 0, None


class CostWatcher(launch._OpWatcher):
    def __init__(self):
        super().__init__()
        self.costs = []

    def __call__(self, frame, what, result):
        marks = len(self.marks)
        super().__call__(frame, what, result)
        if len(self.marks) > marks and what == "call":
            self.begun = cost(frame.f_code.co_name, SimpleNamespace(**frame.f_locals))
            self.bytes_in = nbytes(tuple(frame.f_locals.values()))
        elif len(self.marks) > marks:
            work, moved = self.begun
            self.costs.append((frame.f_code.co_name, work, moved or self.bytes_in + nbytes(result)))


def milliseconds(op):
    """The mean of a hundred calls, after as many to warm the chip."""
    stream = cp.cuda.get_current_stream()
    events = []
    for _ in range(201):
        op()
        events.append(stream.record(cp.cuda.Event()))
    stream.synchronize()
    return cp.cuda.get_elapsed_time(events[100], events[200]) / 100


def profile(trainer, real=launch._TimedTrainer.profile):
    side = 8192
    x, y = kernels.for_products(cp.random.default_rng(0).standard_normal((2, side, side), "f"))
    wide = milliseconds(lambda: kernels.matmul(x, y)) / side**3
    if trainer.settings.fp8:
        a, b = kernels.to_fp8(x), kernels.to_fp8(y)
        narrow = milliseconds(lambda: kernels.fp8_product(a, b)) / side**3
    per_byte = milliseconds(lambda: x.data.copy_from_device_async(y.data, x.nbytes)) / 2 / x.nbytes

    times = real(trainer)
    steps = 4 * trainer.config.diff_blocks_num  # which `_called` has the calls of
    floors = Counter()
    for watcher in trainer._called:
        for op, work, moved in watcher.costs:
            floors[op] += max(moved * per_byte, work * (narrow if "fp8" in op else wide)) / steps
    return {f"{op} ({floors[op]:.2f})": ms for op, ms in times.items()}


if __name__ == "__main__":
    launch._OpWatcher = CostWatcher
    launch._TimedTrainer.profile = profile
    launch.main(["--mode", "bench", "--profile", *sys.argv[1:]])
