"""Times the sampler once its kernels are compiled, beside its model alone. It takes the flags of
`--mode sample`. With `--torch`, an exported model also goes through examples/pytorch_model.py.

python dev/time_sampler.py --checkpoint runs/a --length 256 --num_samples 64
"""

import dataclasses
import runpy
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import kernels  # noqa: E402
import launch  # noqa: E402
import mdlm  # noqa: E402


def seconds(function):
    """The median of three calls, after one to warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return np.median(times[1:])


def model_alone(model, rows, length):
    """Milliseconds for a pass that asks about one place of each row, replayed back to back."""
    config = dataclasses.replace(model.config, seq_len=length)
    xp = kernels.array_module(model.weights["embedding"])
    w = mdlm.for_products(mdlm.select_band(model.weights, 0))
    mix = mdlm.make_mix(config, model.weights)
    tokens = xp.asarray(np.random.default_rng(0).integers(256, size=(rows, length), dtype="i"))
    t = xp.ones(rows, "f")
    wanted = mdlm.Wanted(xp.arange(rows, dtype="i")[:, None] * length)
    call = kernels.Graphs().replay if model.device == "cuda" else lambda function: function()

    def forward():
        return mdlm.forward(w, config, tokens, t, mix, wanted)

    return 5 * seconds(lambda: kernels.to_host([call(forward) for _ in range(200)][-1]))


def in_pytorch(file, rows, length):
    import torch

    example = runpy.run_path(str(ROOT / "examples/pytorch_model.py"))
    model = example["load"](file).cuda()
    blank = torch.full((rows, length), model.mask_id, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        return seconds(lambda: example["sample"](model, blank).cpu())


def main(flags):
    run = launch._parse(["--mode", "sample", *(flag for flag in flags if flag != "--torch")])
    ranks = launch._Ranks()
    run = dataclasses.replace(run, device=launch._take_device(run, ranks, 0))
    model, _ = launch._load(run, ranks)
    how = launch._sampling_flags(model, run, {})
    canvases = [launch._Canvas([model.config.mask_id] * run.length, run.length)]
    tokens = run.num_samples * run.length

    report = dict(launch._write(model, run, ranks, canvases, how, 64)[1])
    taken = seconds(lambda: launch._write(model, run, ranks, canvases, how, 64))
    report |= {"seconds": round(float(taken), 4), "tokens_per_s": round(tokens / taken)}
    if not model.config.block_size:
        report["model_ms"] = round(float(model_alone(model, run.num_samples, run.length)), 3)
    if "--torch" in flags:
        taken = in_pytorch(run.checkpoint, run.num_samples, run.length)
        report["torch_tokens_per_s"] = round(tokens / taken)
    print(" ".join(flags), report, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
