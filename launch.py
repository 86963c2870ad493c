"""The command line that trains, evaluates and samples a masked diffusion language model.
Defaults such as 64 | 256 | 2048 are those of the presets tiny | small | base. Text gets tiny on a
CPU and small on a GPU. Token shards get base, and so does the bench on a GPU.

    python launch.py                                   # train on the built-in corpus
    python launch.py --data input.txt --preset small
    python launch.py --nproc 8                         # eight GPUs, or eight CPU processes
    python launch.py --mode eval --checkpoint runs/a --data input.txt
    python launch.py --mode sample --checkpoint runs/a --prompt "def [MASK*8](self):" --trace
    python launch.py --mode prepare --data corpus/ --tokenizer openai-community/gpt2 --out shards
    python launch.py --mode bench --profile

It reads from the top: the table of flags, one training step, the loop around it, and the data and
files of that loop. That is the trainer. Then come the other modes, and last the ranks and `main`.

A *rank* is one of the processes of a job. Each takes a slice of every batch, and they add up their
gradients. Until their section, three calls are all there is to know: `ranks.sum(x)` adds an array
up over the ranks, `ranks.wait()` waits for such sums, and `ranks.together(f)` calls f in such a way
that a failure or a signal stops all ranks at the same step. Without --context_parallel,
`ranks.group` is this rank's number, `ranks.groups` is how many there are, and `ranks.ring` is None.
"""

from __future__ import annotations

import os
import signal
import sys
import time

_STARTED = time.perf_counter()
if __name__ == "__main__" or os.path.basename(sys.argv[0]) == "mdlm":  # Ctrl-C during the imports
    signal.signal(signal.SIGINT, lambda *_: os._exit(os.write(2, b"mdlm: interrupted\n") and 130))

import argparse
import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import math
import re
import shlex
import shutil
import socket
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias, get_type_hints

import numpy as np
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    sys.path.insert(0, str(Path(__file__).parent))  # however this file was loaded
    import data, kernels, mdlm, optim  # noqa: E401, I001
else:  # installed, or copied into a package
    from . import data, kernels, mdlm, optim
if find_spec("cupy"):
    import cupy as cp

_Array: TypeAlias = Any
_require, _to_host = data._require, kernels.to_host

# ---- Flags ---------------------------------------------------------------------------------------

_MODES = "train bench eval sample prepare export"
_MODELS = "train bench eval sample"  # the modes that run a model,
_BATCHES = "train bench eval"  # that run it on batches of rows,
_STEPS = "train bench"  # and that train it
_READS, _WRITES = "train eval prepare", "eval sample"  # that read data, and that fill holes
_SCHEDULES: dict[str, dict[str, Any]] = {  # rows in a step, steps, and Muon's rate and decay
    "tiny": {"batch_size": 32, "total_steps": 400, "muon_lr": 0.02, "weight_decay": 0.01},
    "small": {"batch_size": 64, "total_steps": 5_000, "muon_lr": 0.01, "weight_decay": 0.1},
    "base": {"batch_size": 512, "total_steps": 85_000, "muon_lr": 0.01, "weight_decay": 0.1},
}
_GENTLE = {"muon_lr": 1e-3, "adamw_lr": 1e-4, "weight_decay": 0.0}  # for pretrained weights
_ID_TYPES = "uint16", "uint32", "int32", "int64"
_FROM_0, _SHARE, _ABOVE_0 = ({"within": x} for x in [(0, 1 << 31), (0, 1), (1e-9, 1)])
_MOST = {  # the limits of sizes, whether a flag or a checkpoint gives them
    **dict.fromkeys(["seq_len", "vocab_size", "batch_size", "num_samples", "mlp_dim"], 1 << 20),
    **dict.fromkeys(["heads", "kv_heads", "head_dim", "experts", "speculate"], 1 << 10),
    **dict.fromkeys(["diff_blocks_num", "layers_per_block"], 1 << 10),
    **{"dim": 1 << 16, "length": 1 << 24, "nproc": 256, "weights": 1 << 34},
}


def _flag(modes: str, text: str, default: Any = None, **more: Any) -> Any:
    """A flag that these modes take. A number lies `within` limits. A `group` starts a heading."""
    about = {"modes": modes, "help": text, "within": (1, 1 << 31)}
    return dataclasses.field(default=default, metadata=about | more)


@dataclasses.dataclass(frozen=True)
class _Run:
    """The flags, apart from the model's. Those that are None here get their values in `_settle`."""

    given: dict[str, Any]  # what the command line said, the model's flags too

    mode: str = _flag(_MODES, "what to do", "train", choices=_MODES.split(), group="Run")
    preset: str = _flag(_STEPS, "model and schedule (default: above)", choices=[*_SCHEDULES])
    seed: int = _flag(_MODELS, "seeds the weights, the rows and the noise", 0, **_FROM_0)
    device: str = _flag(_MODELS, "default: a GPU if there is one", choices=["cpu", "cuda"])
    json: bool = _flag(_MODES, "print the result as one JSON object", False)
    total_steps: int = _flag("train", "optimizer steps")
    batch_size: int = _flag(_MODELS, "rows in a step, over all ranks, or samples at a time")
    micro_batch_size: int = _flag(_BATCHES, "rows at a time (default: 131,072 tokens; CPU 8,192)")
    cce_chunk_size: int = _flag(_BATCHES, "rows of logits held at a time", 16_384)
    log_interval: int = _flag("train", "steps between lines of metrics.jsonl", 10)
    eval_interval: int = _flag("train", "between validations (default: a fifth, 100 to 2,500)")
    tensorboard: bool = _flag("train", "log the metrics and samples for TensorBoard too", False)

    muon_lr: float = _flag(_STEPS, "Muon's rate; 0 for AdamW alone", **_FROM_0, group="Optimizer")
    adamw_lr: float = _flag(_STEPS, "AdamW's peak rate", 3e-3, **_FROM_0)
    weight_decay: float = _flag(_STEPS, "for matrices only", **_FROM_0)
    tilt: float = _flag(_STEPS, "weigh rows by (2 * masked share)^X", 0.5, within=(0, 9))
    warmup_steps: int = _flag("train", "default: a twentieth, to 2,000", **_FROM_0)

    data: str = _flag(_READS, "default: the built-in corpus", alias="--data_dir", group="Data")
    hf_dataset: str = _flag("train eval", "shards on the Hub, to be kept in --data")
    tokenizer: str = _flag("train eval sample prepare export", "Hub name or file (default: bytes)")
    token_dtype: str = _flag("train eval", "of bare shards (default: uint16)", choices=_ID_TYPES)
    text_field: str = _flag(_READS, "the field of a record that is its text", "text")
    prompt_field: str = _flag("train eval sample", "of a pair, or a list a,b (default: prompt)")
    response_field: str = _flag("train eval", "likewise (default: response, or completion)")
    separator: str = _flag(_READS, "text that ends a document, and is dropped")
    split: str = _flag("eval", "what to score", "val", choices=["val", "all", "test"])
    sft_share: float = _flag("train", "final share of instruction rows", 0.08, **_SHARE)
    long_context_from: float = _flag("train", "when rows double (default: 1; base .88)", **_SHARE)
    out: str = _flag("prepare export", "a new folder for shards, or a file to export to", "shards")

    checkpoint_dir: str = _flag("train", "default: a new folder in runs/", group="Saving")
    checkpoint_interval: int = _flag("train", "steps between checkpoints", 2_500)
    resume: bool = _flag("train", "continue the run in --checkpoint_dir, or start", False)
    checkpoint: str = _flag("train eval sample export", "a file, a folder or a Hub repository")
    start_step: int = _flag("train", "the step that --checkpoint is at", 0, **_FROM_0)
    repo_id: str = _flag("train", "upload checkpoints to this Hub repository")

    nproc: int = _flag(_BATCHES, "processes to start", 1, alias="--nproc_per_node", group="Ranks")
    share_gpu: bool = _flag(_BATCHES, "put all ranks on one GPU, as a test", False)
    timeout: float = _flag(_BATCHES, "seconds that a rank may keep the others waiting", 1_800)
    context_parallel: int = _flag(_STEPS, "split each row over this many ranks", 1)

    prompt: str = _flag("train sample", "text, with [MASK] or [MASK*n] for holes", group="Sampling")
    prompts: str = _flag("sample", "a file of prompts: lines, or records")
    length: int = _flag("sample", "holes to append (default: a row's worth, up to 256)", **_FROM_0)
    num_samples: int = _flag(_WRITES, "samples to draw", 1)
    steps: int = _flag(_WRITES, "passes through the model (default: one a hole)")
    order: str = _flag(_WRITES, "default: random; eval confidence", choices=mdlm.ORDERS)
    threshold: float = _flag(_WRITES, "fill all holes this sure at once", **_ABOVE_0)
    temperature: float = _flag(_WRITES, "0 is greedy (default: 1; eval 0)", 1.0, **_FROM_0)
    top_k: int = _flag(_WRITES, "draw from the k likeliest tokens (default: all)")
    top_p: float = _flag(_WRITES, "draw from this much probability", 1.0, **_ABOVE_0)
    guidance: float = _flag(_WRITES, "how far to push towards the prompt", 0.0, **_FROM_0)
    span: int = _flag(_WRITES, "fill this many holes from the left at a time (default: all)")
    trace: bool = _flag("sample", "show the first sample after each step", False)
    speculate: int = _flag(_WRITES, "steps to draft ahead of each pass", 0, **_FROM_0)
    no_cache: bool = _flag(_WRITES, "recompute a block model's past", False)

    bench_steps: int = _flag("bench", "timed steps (default: 21 for base, else 100)", group="Bench")
    bench_warmup: int = _flag("bench", "steps before those", 6, **_FROM_0)
    profile: bool = _flag("bench", "time each op beside its floor", False)


_MODEL_FLAGS = {  # fields of mdlm.Config
    "vocab_size": _flag(_STEPS, "ids, the mask last (default: the data's)", group="Model"),
    "seq_len": _flag(_MODELS, "tokens in a row"),
    "dim": _flag(_STEPS, "the model's width"),
    "heads": _flag(_STEPS, "query heads"),
    "kv_heads": _flag(_STEPS, "key/value heads (default: as many)"),
    "head_dim": _flag(_STEPS, "elements in a head"),
    "mlp_dim": _flag(_STEPS, "the MLP's width"),
    "diff_blocks_num": _flag(_STEPS, "noise bands, each with its own layers"),
    "layers_per_block": _flag(_STEPS, "layers in a band"),
    "window": _flag(_STEPS, "tokens in sight to each side (default: all)", group="Extensions"),
    "global_tokens": _flag(_STEPS, "first tokens that see and are seen by all"),
    "block_size": _flag(_STEPS, "write from the left in such blocks, with a cache"),
    "conv_width": _flag(_STEPS, "taps of a convolution before attention, 2 to 4"),
    "experts": _flag(_STEPS, "experts in the place of each MLP"),
    "experts_per_token": _flag(_STEPS, "experts for a token (default: 2)"),
}


# ---- A model on a device, and a training step ----------------------------------------------------


class _Model:
    """The weights on this rank's device, and what can be done without changing them."""

    def __init__(self, run: _Run, config: mdlm.Config, ranks: _Ranks, weights: mdlm.Weights):
        self.run, self.config, self.ranks = run, config, ranks
        self.xp = cp if run.device == "cuda" else np
        self.graphs = kernels.Graphs() if run.device == "cuda" else None
        self.weights = {name: self.xp.asarray(w) for name, w in weights.items()}
        self.bands = [mdlm.select_band(self.weights, b) for b in range(config.diff_blocks_num)]

    def call(self, function: Callable[..., Any], *args: Any, replay: bool = True) -> Any:
        """function(*args) on the device, with NumPy arrays copied there. A GPU records the
        function's launches once, and from then on replays them with no Python in between."""
        if self.graphs and replay:
            return self.graphs.replay(function, *args)
        with self.graphs.scratch() if self.graphs else contextlib.nullcontext():
            return function(*(self.xp.asarray(x) if isinstance(x, np.ndarray) else x for x in args))

    def describe(self) -> str:
        config, where = self.config, "CPU, on the NumPy twins"
        if self.run.device == "cuda":
            name = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
            where = f"{name}, on the Triton kernels"
        size, layers = sum(w.size for w in self.weights.values()), config.layers_per_block
        return (
            f"model   {size / 1e6:.1f}M weights, width {config.dim}, {len(self.bands)} x {layers} "
            f"layers (a step runs {layers}), {config.vocab_size:,} ids, length {config.seq_len}\n"
            f"device  {self.ranks.size} x {where}"
        )

    def evaluate(self, rows: data.Rows | data.Pairs, count: int) -> tuple[float, float, int]:
        """The NELBO over the first `count` rows, its standard error, and the tokens scored."""
        run, ranks = self.run, self.ranks
        size = min(run.micro_batch_size, -(-run.batch_size // ranks.size))
        mine = slice(ranks.rank, None, ranks.size)

        def take(numbers: np.ndarray) -> Any:
            bar.update(len(numbers))
            return rows.take(numbers)

        score = functools.partial(
            mdlm.score_rows, self.weights, self.config, take, count, seed=run.seed,
            micro_batch_size=size, chunk=run.cce_chunk_size, part=mine,
            call=functools.partial(self.call, replay=False),  # no two batches have one shape
        )  # fmt: skip
        with ranks.bar(total=count // ranks.size, unit="row", leave=False, delay=1) as bar:
            scores = ranks.sum(ranks.together(score))
        if isinstance(rows, data.Pairs):  # an answer counts with one end, however many follow it
            scores[1] = rows.answers[rows.which(range(count))]
        _require(scores[1].any(), "the data holds nothing but the mask id: check --vocab_size")
        return *mdlm.nelbo(scores), int(scores[1].sum())


def _carve(flat: _Array, shapes: dict[str, tuple[int, ...]]) -> mdlm.Weights:
    """Views of these shapes, one after another along the last axis."""
    edges = list(itertools.accumulate(map(math.prod, shapes.values())))
    pieces = zip(shapes.items(), np.split(flat, edges[:-1], axis=-1), strict=True)
    return {name: piece.reshape(*flat.shape[:-1], *shape) for (name, shape), piece in pieces}


class _Trainer(_Model):
    """A model with its gradients and its optimizer's state."""

    def __init__(self, run: _Run, config: mdlm.Config, ranks: _Ranks, weights: mdlm.Weights):
        uneven = f"{ranks.size} ranks cannot share {run.batch_size} rows: make --batch_size"
        _require(run.batch_size % ranks.groups == 0, f"{uneven} a multiple of {ranks.groups}")
        super().__init__(run, config, ranks, weights)
        self.loss, self.grad_norm = self.xp.zeros((2, 1), np.float32)
        self.load = self.xp.zeros((config.layers_per_block, config.experts), np.float32)
        self.mix = functools.cache(lambda config: mdlm.make_mix(config, self.weights, ranks.ring))

        # One flat buffer takes any band's gradients: the shared weights', then layer by layer.
        shared = {name: w.shape for name, w in self.bands[0].items() if name in weights}
        layer = {name: w.shape[1:] for name, w in self.bands[0].items() if name not in shared}
        self.flat = self.xp.zeros(sum(w.size for w in self.bands[0].values()), np.float32)
        self.flat_shared, rest = np.split(self.flat, [sum(map(math.prod, shared.values()))])
        self.flat_layers = rest.reshape(config.layers_per_block, -1)
        self.grads = _carve(self.flat_shared, shared) | _carve(self.flat_layers, layer)

        self.state: mdlm.Weights = {}
        for band, w in enumerate(self.bands):
            on_muon, matrices, vectors = self._by_optimizer(band, w)
            self.state |= optim.muon_state(on_muon) | optim.adamw_state(matrices | vectors)

    def _by_optimizer(self, band: int, arrays: mdlm.Weights) -> list[mdlm.Weights]:
        """Muon's matrices, AdamW's matrices and AdamW's vectors, under their full names."""
        hidden, matrices, vectors = (
            {name if name in self.weights else f"band{band}.{name}": x for name, x in group.items()}
            for group in mdlm.optimizer_groups(self.config, arrays)
        )
        return [hidden, matrices, vectors] if self.run.muon_lr else [{}, hidden | matrices, vectors]

    def step(self, step: int, rows: np.ndarray, given: np.ndarray | None = None) -> None:
        """One step, on this rank's rows: mask them, add up their gradients a micro-batch at a time,
        add up the ranks' gradients, and update. Nothing in it waits for the GPU."""
        run, ranks, (mine, L) = self.run, self.ranks, rows.shape
        band = step % len(self.bands)  # the bands take turns
        config = dataclasses.replace(self.config, seq_len=L)  # rows can double late in a run
        size = max(1, run.micro_batch_size * self.config.seq_len // L)
        batches = mdlm.micro_batches(
            config, rows, band, run.seed, step, micro_batch_size=size, given=given, tilt=run.tilt,
            first=mine * ranks.group, batch_size=mine * ranks.groups, ring=ranks.ring,
        )  # fmt: skip
        # A layer's gradients can travel while earlier layers are still at work. Our graphs hold no
        # communication, so that only pays where the kernels are long enough not to need a graph.
        overlap = ranks.size > 1 and not ranks.ring and rows[:size].size >= 32_768
        self.flat.fill(0)
        self.loss.fill(0)
        for number, batch in enumerate(batches, 1):
            send = overlap and number * size >= mine  # in the last micro-batch
            replay = not (send or ranks.ring)
            self.call(self._accumulate, self.mix(config), band, send, *batch, replay=replay)
        ranks.sum(self.flat_shared if overlap else self.flat)
        ranks.wait()
        rate = optim.schedule(step, run.total_steps, run.warmup_steps)
        rates = np.array([run.muon_lr, run.adamw_lr], np.float32) * rate
        self.call(self._update, band, rates, overlap, replay=not overlap)

    def _accumulate(self, mix: mdlm.Mix, band: int, send: bool, *arrays: _Array) -> None:
        weights, batch = mdlm.for_products(self.bands[band]), mdlm.Batch(*arrays)
        layer_done = (lambda index: self.ranks.sum(self.flat_layers[index])) if send else None
        self.loss += mdlm.loss_and_grads(
            weights, self.grads, self.config, batch, mix, self.run.cce_chunk_size, layer_done
        )

    def _update(self, band: int, rates: _Array, share: bool) -> None:
        if self.config.experts:
            self.load[...] = mdlm.balance_experts(self.bands[band], self.grads)
        self.grad_norm[...], scale = optim.clipping(self.flat, matmul=kernels.matmul)
        on_muon, matrices, vectors = self._by_optimizer(band, self.bands[band])
        grads = {n: g for group in self._by_optimizer(band, self.grads) for n, g in group.items()}
        decay, flatten = self.run.weight_decay, functools.partial(self._orthogonalise, share)
        optim.muon_step(on_muon, grads, self.state, rates[0], decay, scale, orthogonalise=flatten)
        optim.adamw_step(matrices, grads, self.state, rates[1], decay, scale)
        optim.adamw_step(vectors, grads, self.state, rates[1], 0.0, scale)

    def _orthogonalise(self, share: bool, stack: _Array) -> _Array:
        """Ranks can `share` the matrices. Adding each other's zeros leaves all with equal bits."""
        ranks, narrow = self.ranks, np.float16 if self.graphs else np.float32
        if not share:
            return optim.newton_schulz(stack, kernels.matmul, kernels.gram)
        whole, mine = np.zeros_like(stack, narrow), slice(ranks.rank, None, ranks.size)
        if ranks.rank < len(stack):
            whole[mine] = self._orthogonalise(False, stack[mine])
        ranks.sum(whole)
        ranks.wait()
        return whole

    def metrics(self) -> dict[str, Any]:
        """Of the last step. This waits for the GPU."""
        loss, load = self.ranks.sum(_to_host(self.loss).copy()), _to_host(self.load).astype(float)
        metrics = {"loss": loss.item(), "grad_norm": self.grad_norm.item()}
        if load.size:
            metrics |= {"max_load": load.max().round(3), "expert_load": load.round(3).tolist()}
        return metrics


# ---- --mode train: the loop ----------------------------------------------------------------------


def _steps(job: _Job, bar: tqdm) -> Iterator[dict[str, Any]]:
    """Take rows, step, and now and then validate and save. It yields each line of metrics."""
    run, ranks, tokens, clock = job.run, job.ranks, 0, time.perf_counter()

    def due(interval: int) -> bool:
        return job.step % interval == 0 or job.step == run.total_steps

    while job.step < run.total_steps:
        rows, given = ranks.together(job.next_rows)
        job.trainer.step(job.step, rows, given)
        job.step, tokens = job.step + 1, tokens + rows.size * ranks.groups
        bar.update()
        if due(run.log_interval) or due(run.eval_interval) or due(run.checkpoint_interval):
            line = {"step": job.step, "seq_len": rows.shape[1]} | job.trainer.metrics()
            line["tokens_per_s"] = speed = round(tokens / (time.perf_counter() - clock))
            bar.set_postfix_str(f"loss {line['loss']:.3f}, {speed:,} tokens/s", refresh=False)
            job.check(line["loss"], line["grad_norm"])
            yield line | job.validate() if due(run.eval_interval) else line
            if due(run.checkpoint_interval):
                job.save()
            tokens, clock = 0, time.perf_counter()


def _train(run: _Run, ranks: _Ranks) -> dict[str, Any]:
    job = _Job(run, ranks)
    run, line, speeds, ending = job.run, {}, [], None
    _on_signals(ranks.on_signal)
    ranks.say(
        f"{job.trainer.describe()}\ndata    {job.corpus.source}: {job.amounts}\n"
        f"run     steps {job.step} to {run.total_steps} of {run.batch_size} rows on {run.preset}'s "
        f"schedule, saved in {job.folder} and {run.repo_id or 'not uploaded'}"
    )
    if job.info["pretrained"]:
        ranks.say(f"rates   Muon {run.muon_lr:g}, AdamW {run.adamw_lr:g}, for pretrained weights")
    try:
        with ranks.bar(total=run.total_steps, initial=job.step, unit="step") as bar:
            for line in _steps(job, bar):
                speeds.append(line["tokens_per_s"])
                if ranks.rank == 0:
                    job.log(line)
        line = line or job.validate()  # a finished run that was resumed has taken no step
        if ranks.rank == 0:
            more = f"{_PROGRAM} --mode sample --checkpoint {shlex.quote(str(job.folder))}"
            ranks.say(f"A sample:\n{job.sample()}\nFor more: {more}")
        if run.preset == "tiny" and not (run.data or run.hf_dataset):
            ranks.say("Minutes on a CPU teach indentation and some short words, but no sense.")
            ranks.say("For a task that is mastered in that time, run examples/sudoku.py.")
    except (_Stop, data.InputError, OSError) as stop:  # these come between steps: save first
        job.save()
        code, why = stop.args if isinstance(stop, _Stop) else (_BAD_INPUT, stop)
        ending = code, f"{why}. At step {job.step}, --resume --checkpoint_dir {job.folder} goes on"
    if job.uploader:
        _on_signals(lambda *_: _leave(130, "interrupted"))  # all is saved, so this wait may end
        if (failed := job.uploader.finish()) and not ending:
            ending = _NOT_UPLOADED, f"not uploaded, and kept here: {', '.join(map(str, failed))}"
    return {
        "step": job.step,
        **{key: line.get(key) for key in ("val_nelbo", "val_stderr")},
        "tokens_per_s": int(np.median(speeds or [0])),
        "checkpoint": job.file and str(job.file),
        "ending": ending,
    }


# ---- A run's data and files ----------------------------------------------------------------------

# A checkpoint keeps these flags, so a resume need not repeat them. The first ones fix which rows
# each step sees, and cannot change.
_FIXED = "preset seed batch_size sft_share long_context_from".split()
_KEPT = _FIXED + "total_steps muon_lr adamw_lr weight_decay warmup_steps".split()
_KEPT += "tilt log_interval eval_interval checkpoint_interval".split()


class _Job:
    """A training run, new or resumed: its data, its trainer and its folder."""

    def __init__(self, run: _Run, ranks: _Ranks) -> None:
        self.ranks, self.folder = ranks, Path(run.checkpoint_dir or "runs")
        # Where to start: this run's newest checkpoint, another's weights, or nothing.
        self.file = data.newest_checkpoint(self.folder) if run.resume else None
        saved = _load(run.checkpoint, run) if run.checkpoint and not self.file else None
        saved = _load_newest(self.file, run) if self.file else saved
        resumed = saved.info if saved and self.file else {}
        _require("flags" in resumed or not self.file, f"{self.file} is no run's: use --checkpoint")
        self.step = self.saved_step = resumed.get("step", run.start_step)
        agreed = ranks.sum(np.array([self.step])) == self.step * ranks.size
        _require(agreed, "the ranks find different checkpoints: give them one shared folder")

        self.corpus = corpus = _open_corpus(run, saved)
        kept = {name: resumed["flags"][name] for name in _KEPT if resumed}
        run, config = _settle(run, ranks, saved, corpus, kept)
        self.run = run
        self.info: dict[str, Any] = {  # for each checkpoint
            "config": vars(config),
            "flags": {name: getattr(run, name) for name in _KEPT},
            "data": corpus.fingerprint(),
            "tokenizer": corpus.tokenizer and corpus.tokenizer.spec,
            "end": corpus.tokenizer and corpus.tokenizer.end,
            "pairs": corpus.longest_pair > 0,
            "pretrained": bool(saved and saved.info.get("pretrained")),
        }
        if resumed:
            self._check_unchanged(resumed)
        left = run.total_steps - self.step
        _require(left > 0 or (resumed and not left), "no step is left: raise --total_steps")
        _require(corpus.instruct or not run.given.get("sft_share"), "--sft_share finds no shards")
        self.shown = _canvas(run.prompt or "", run, config, corpus.tokenizer, self.info["pairs"])
        (self._cut_pairs if corpus.longest_pair else self._cut_rows)(config)

        weights = saved.weights if saved else _new_weights(run, config)
        self.trainer = trainer = _Trainer(run, config, ranks, weights)
        if saved and resumed:
            _check_tensors(self.file, saved.state, {n: x.shape for n, x in trainer.state.items()})
            trainer.state = {name: trainer.xp.asarray(saved.state[name]) for name in trainer.state}
        writer: Any = run.tensorboard and data._extra("tensorboardX", "tensorboard").SummaryWriter
        self.uploader: data.Uploader | None = None
        if ranks.rank == 0:
            at = self.step if run.resume else None
            self.folder = data.open_run(run.checkpoint_dir, at, lock=ranks.held)
        if ranks.rank == 0 and writer:
            self.board = ranks.held.enter_context(writer(self.folder, purge_step=self.step + 1))
        if ranks.rank == 0 and run.repo_id:
            self.uploader = data.Uploader(run.repo_id, self.folder, ranks.say)
            if self.file:  # the run may have ended before this one got through
                self.uploader.send(self.file)

    def _check_unchanged(self, then: dict[str, Any]) -> None:
        has_stages = self.run.long_context_from < 1 or self.corpus.instruct
        fixed = [*_FIXED, "total_steps"] if has_stages else [*_FIXED]  # stages are shares of it
        fixed += [] if self.run.muon_lr and then["flags"]["muon_lr"] else ["muon_lr"]
        _check_same(self.file, vars(self.run), {name: then["flags"][name] for name in fixed})
        _check_same(self.file, self.info["config"], then["config"])
        other = f"{self.file} saw other --data or --hf_dataset. To go on with this, in a new folder"
        way_on = f"--checkpoint {self.file} --start_step {self.step}"
        _require(then["data"] == self.info["data"], f"{other}: {way_on}")

    def _cut_rows(self, config: mdlm.Config) -> None:
        run, corpus, L = self.run, self.corpus, config.seq_len
        tokens, held = (sum(x.size for x in xs) for xs in (corpus[0] + corpus[1], corpus.val))
        self.amounts = f"{tokens:,} tokens to train on, and {held:,} to validate on"
        _require(corpus.train, f"{corpus.source} is all for validation: rename it, or add data")
        short = f"{corpus.source} has less than one row of {L} tokens to train on"
        _require(tokens >= L and corpus.val, f"{short}: add data, or lower --seq_len")
        long_from, ranks = round(run.long_context_from * run.total_steps), self.ranks.groups
        uneven = long_from < run.total_steps and run.batch_size % (2 * ranks) == ranks
        half = f"{ranks} rank(s) cannot share half of {run.batch_size} rows in the long stage"
        _require(not uneven, f"{half}: change --batch_size, or pass --long_context_from 1")
        schedule = run.batch_size, run.total_steps, run.sft_share, long_from
        self.batches: Any = data.Curriculum(corpus, L, config.vocab_size, run.seed, *schedule)
        self.val: Any = data.Rows(corpus.val, L, config.vocab_size, run.seed, windows=False)

    def _cut_pairs(self, config: mdlm.Config) -> None:
        run, corpus = self.run, self.corpus
        _require(run.long_context_from == 1, "--long_context_from has no effect on pairs")
        self.batches, self.val, lost = _pairs(run, config, corpus, corpus.train, corpus.val)
        self.amounts = f"{len(self.batches):,} pairs, and {len(self.val):,} to validate on{lost}"
        if idle := self.batches.prompts.min() * config.diff_blocks_num // config.seq_len:
            self.amounts += f". The prompts are so long that the first {idle} band(s) get no rows"
        if run.prompt is None:
            self.shown = self.val.questions([0], config.mask_id)[0]

    def next_rows(self) -> Any:
        """This rank's rows of the step, and their given tokens if they are pairs."""
        group, groups = self.ranks.group, self.ranks.groups
        if not self.corpus.longest_pair:
            return self.batches.take(self.step, group, groups), None
        size = self.run.batch_size // groups
        return self.batches.take((self.step * groups + group) * size + np.arange(size))

    def sample(self) -> str:
        return _write(self.trainer, self.corpus.tokenizer, [self.shown])["texts"][0]

    def log(self, line: dict[str, Any]) -> None:
        data.log_metrics(self.folder, line)
        for name, value in line.items() if self.run.tensorboard else ():
            if name == "sample":  # indented, or it would be read as Markdown
                self.board.add_text(name, re.sub("(?m)^", "    ", _printable(value)), self.step)
            elif np.isscalar(value) and name != "step":
                self.board.add_scalar(name, value, self.step)

    def check(self, *values: Any) -> None:
        if not all(np.isfinite(value).all() for value in values):
            kept = f"the last good checkpoint is {self.file}" if self.file else "nothing is saved"
            raise FloatingPointError(f"not finite by step {self.step}; {kept}: lower the rates")

    def validate(self) -> dict[str, Any]:
        nelbo, error, _ = self.trainer.evaluate(self.val, 64 * self.run.batch_size)
        self.check(nelbo)
        self.ranks.say(f"step {self.step}: validation NELBO {nelbo:.4f} +- {error:.4f}")
        line: dict[str, Any] = {"val_nelbo": nelbo, "val_stderr": error}
        if self.run.prompt is not None:
            line["sample"] = self.ranks.together(self.sample)
            self.ranks.say(line["sample"])
        return line

    def save(self) -> None:
        if self.ranks.rank == 0 and self.saved_step != self.step:
            state = self.trainer.weights | self.trainer.state
            arrays = {name: _to_host(x) for name, x in state.items()}
            self.check(*arrays.values())
            file = self.folder / f"step_{self.step}.safetensors"
            data.save_checkpoint(file, arrays, self.info | {"step": self.step})
            self.file, self.saved_step = file, self.step
            if self.uploader:
                self.uploader.send(file)


# ---- From flags and checkpoints to a model -------------------------------------------------------


def _settle(
    run: _Run, ranks: _Ranks, saved: _Saved | None = None, corpus: data.Corpus | None = None,
    resumed: dict[str, Any] | None = None,
) -> tuple[_Run, mdlm.Config]:  # fmt: skip
    """Every flag gets its value here. The command line stands. Next come a resumed run's flags,
    and then the defaults, which follow from the preset, the data and the machine."""
    flags, cpu = (resumed or {}) | run.given, run.device == "cpu"
    large = "small" if corpus and corpus.is_text else "base"  # for a GPU, or for shards
    preset = flags.get("preset", "tiny" if cpu and (not corpus or corpus.is_text) else large)
    base, schedule = preset == "base", _SCHEDULES[preset]
    model = {name: size for name, size in mdlm.PRESETS[preset].items() if name != "kv_heads"}
    model["vocab_size"] = corpus.vocab_size if corpus else 49_152 if base else 258
    model, pairs = dict(saved.config if saved else model), corpus.longest_pair if corpus else 0
    if pairs and run.mode == "train" and not resumed:  # rows need only hold the longest pair
        grain = math.lcm(8, flags.get("block_size", model.get("block_size")) or 1)
        model["seq_len"] = min(model["seq_len"], -(-pairs // grain) * grain)
    config = _configure(run, model)
    held = config.seq_len // run.context_parallel * (2 if config.block_size else 1)  # of each row
    held = max(held, held * config.layers_per_block * config.dim // 6144)  # more, in a large model
    micro = flags.get("micro_batch_size", max(1, (8_192 if cpu else 131_072) // held // 2 * 2))
    by_mode = {"eval": micro * ranks.size, "bench": base and 64 * ranks.groups}
    by_mode["sample"] = max(64, run.num_samples)
    steps = flags.get("total_steps", schedule["total_steps"])
    defaults = schedule | {
        "preset": preset,
        "batch_size": by_mode.get(run.mode) or schedule["batch_size"],
        "micro_batch_size": micro,
        "warmup_steps": min(steps // 20, 2_000),
        "eval_interval": min(max(steps // 5, 100), 2_500),
        "long_context_from": 75 / 85 if base and not pairs else 1.0,
        "order": "confidence" if run.threshold or run.mode == "eval" else "random",
        "temperature": float(run.mode != "eval" or "top_k" in flags or "top_p" in flags),
        "bench_steps": 21 if base else 100,
    }
    defaults |= _GENTLE if saved and saved.info.get("pretrained") else {}
    run = _checked(_Run, vars(run) | defaults | flags)
    _require(run.warmup_steps <= run.total_steps, "--warmup_steps must fit in --total_steps")
    return run, config


def _checked(kind: Any, flags: dict[str, Any]) -> Any:
    """A class of settings, made from the flags that it has a field for."""
    try:
        return kind(**{name: x for name, x in flags.items() if name in kind.__annotations__})
    except ValueError as error:
        raise data.InputError(str(error)) from None


def _configure(run: _Run, model: dict[str, Any]) -> mdlm.Config:
    """`model` with the given flags on top, if that can run here."""
    sizes = model | ({"diff_blocks_num": 1} if "block_size" in run.given else {}) | run.given
    config = _checked(mdlm.Config, {"kv_heads": sizes["heads"]} | sizes)
    cpu, L, ring = run.device == "cpu", config.seq_len, run.context_parallel
    _check_flags({"vocab_size": config.vocab_size})
    size = sum(map(math.prod, mdlm.weight_shapes(config).values()))
    _require(size <= _MOST["weights"], f"{size:,} weights are over {_MOST['weights']:,}: use fewer")
    _require(cpu or config.dim % 8 == config.mlp_dim % 8 == 0, "8 must divide --dim and --mlp_dim")
    _require(cpu or config.head_dim in (16, 32, 64, 128), "--head_dim must be 16, 32, 64 or 128")
    idle = "experts_per_token" in run.given and not config.experts
    _require(not idle, "--experts_per_token needs --experts")
    _require(L % ring == 0, f"--context_parallel {ring} must divide --seq_len {L}")
    for name in ("block_size", "conv_width"):
        _require(ring == 1 or not vars(config)[name], f"--context_parallel cannot split --{name}")
    return config


def _new_weights(run: _Run, config: mdlm.Config) -> mdlm.Weights:
    drawn = ThreadPoolExecutor().submit(mdlm.init_weights, config, run.seed, run.mode == "bench")
    if run.device == "cuda":  # drawing takes seconds, in which a product can load Triton and cuBLAS
        kernels.matmul(x := kernels.for_products(cp.ones((16, 1024), np.float32)), x.T)
    return drawn.result()


class _Saved(NamedTuple):
    config: dict[str, int]
    weights: mdlm.Weights
    state: mdlm.Weights
    info: dict[str, Any]
    tokenizer: data.Tokenizer | None


def _load(name: Any, run: _Run) -> _Saved:
    """Ours, cupydiff's or a Llama. The flags may give a tokenizer, if it has none."""
    arrays, info = data.load_checkpoint(name)
    arrays = {key: x.astype(np.float32, copy=False) for key, x in arrays.items()}
    free = {"seq_len"}  # what the flags may change
    try:
        if "settings" in info:
            config, arrays = mdlm.from_llama(arrays, info.pop("settings"))
            info["pretrained"], free = True, {"seq_len", "block_size", "window"}
        elif info:  # its settings must pass the checks of the command line
            _check_flags({key: x for key, x in info["config"].items() if x != 0})
            config = mdlm.Config(**info["config"])
        else:
            config, arrays = mdlm.from_cupydiff(arrays)
        if "flags" in info:
            info["flags"].setdefault("tilt", 0.0)  # as runs were before there was the flag
            _check_flags({key: info["flags"][key] for key in _KEPT} | {"start_step": info["step"]})
            _require(type(info["data"]) is int, "data")
        spec = info.get("tokenizer")
        tokenizer = data.Tokenizer(spec, info.get("end")) if spec else None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise data.InputError(f"{name} is no whole model of ours ({error}): take another") from None
    _check_tensors(name, arrays, shapes := mdlm.weight_shapes(config))
    _check_same(name, run.given, {k: v for k, v in vars(config).items() if k not in free})
    if run.tokenizer:
        named = data.load_tokenizer(run.tokenizer)
        _require(spec in (None, named.spec), f"{name} has another --tokenizer: leave the flag out")
        tokenizer = tokenizer or named
    return _Saved(vars(config), {key: arrays.pop(key) for key in shapes}, arrays, info, tokenizer)


def _load_newest(file: Path, run: _Run) -> _Saved:
    """If a run's newest checkpoint is damaged, the message names the last whole one."""
    try:
        return _load(file, run)
    except data.InputError as error:
        older = set(file.parent.glob("*"))
        while file := data._newest(older := older - {file}):
            with contextlib.suppress(data.InputError):
                _load(file, run)
                error.args = (f"{error}. Move away all after {file}, and --resume goes on there",)
                break
        raise


def _check_tensors(name: Any, arrays: mdlm.Weights, shapes: dict[str, Any]) -> None:
    for key, shape in shapes.items():
        whole = key in arrays and arrays[key].shape == shape and np.isfinite(arrays[key]).all()
        _require(whole, f"{name} has no finite {key} of shape {shape}: take another")


def _check_same(name: Any, now: dict[str, Any], then: dict[str, Any]) -> None:
    for key, old in then.items():
        _require(now.get(key, old) == old, f"{name} has --{key} {old}, not {now.get(key)}: keep it")


def _pairs(run: _Run, config: mdlm.Config, corpus: Any, *splits: Any) -> list[Any]:
    """The pairs of each split, and last a few words on those that are left out."""
    _require(all(splits), f"{corpus.source} has too few pairs to hold some out: give ten or more")
    _require(corpus.vocab_size <= config.vocab_size, "--vocab_size is too small for the tokenizer")
    L = config.seq_len
    cut = [data.Pairs(part, corpus.tokenizer, L, config.block_size, run.seed) for part in splits]
    kept, lost = sum(map(len, cut)), sum(pairs.left_out for pairs in cut)
    long = f"{lost:,} of {kept + lost:,} pairs do not fit in {L} tokens"
    _require(lost <= kept and all(cut), f"{long}: raise --seq_len, up to {corpus.longest_pair}")
    return [*cut, f". {long}, and are left out" if lost else ""]


def _open_corpus(run: _Run, saved: _Saved | None) -> data.Corpus:
    tokenizer = saved.tokenizer if saved else run.tokenizer and data.load_tokenizer(run.tokenizer)
    how = _checked(data.Reading, vars(run)), "test" if run.split == "test" else "val"
    corpus = data.open_corpus(run.data, tokenizer or None, run.token_dtype, run.hf_dataset, *how)
    _require(tokenizer or not (saved and corpus.is_text), "the checkpoint needs a --tokenizer")
    return corpus


# ---- --mode eval, sample, prepare and export -----------------------------------------------------


def _eval(run: _Run, ranks: _Ranks) -> dict[str, Any]:
    """Every row of the split, and a small split several times over with new noise."""
    saved = _load(run.checkpoint, run)
    corpus = _open_corpus(run, saved)
    run, config = _settle(run, ranks, saved, corpus)
    known = run.data or run.hf_dataset or saved.info.get("data") == corpus.fingerprint()
    _require(known, "--mode eval needs --data: this model did not learn the built-in corpus")
    shards = corpus.train + corpus.instruct + corpus.val if run.split == "all" else corpus.val
    _require(shards, f"{run.data} is too short to hold anything out: pass --split all")
    model, more, lost = _Model(run, config, ranks, saved.weights), {}, ""
    if corpus.longest_pair:
        rows, lost = _pairs(run, config, corpus, shards)
    else:
        rows = data.Rows(shards, config.seq_len, config.vocab_size, run.seed, windows=False)
        for name in run.given:
            _require(_flags()[name]["modes"] != _WRITES, f"--{name} is for pairs, and this is text")
    ranks.say(f"{model.describe()}\ndata    {corpus.source}: scoring --split {run.split}{lost}")
    if corpus.longest_pair:
        more = {"pairs": len(rows), "exact_match": _exact_match(model, corpus.tokenizer, rows)}
    passes = -(-max(2**18 // config.seq_len, 64) // len(rows))
    nelbo, error, tokens = model.evaluate(rows, passes * len(rows))
    tokens, size = tokens // passes, 0 if more else corpus.count_bytes(shards)
    return {
        "val_nelbo": nelbo,
        "val_stderr": error,
        "perplexity": math.exp(min(nelbo, 700)),
        "bits_per_byte": nelbo * tokens / size / math.log(2) if size else None,
        "tokens": tokens,
    } | more


def _exact_match(model: _Model, tokenizer: Any, pairs: data.Pairs) -> float:
    ranks, samples, right = model.ranks, model.run.num_samples, np.zeros(1)
    if mine := range(ranks.rank, len(pairs), ranks.size):
        asked, rows = pairs.questions(mine, mask := model.config.mask_id), pairs.take(mine)[0]
        responses = [tokenizer.decode(row).strip() for row in np.where(asked == mask, rows, -1)]
        for n, answer in enumerate(_write(model, tokenizer, list(asked))["answers"]):
            right += answer.strip() == responses[n // samples]
    return ranks.sum(right).item() / (len(pairs) * samples)


def _printable(text: str) -> str:
    """Control characters as escapes, so that a model's output cannot steer a terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def _canvas(prompt: str, run: _Run, config: mdlm.Config, tokenizer: Any, pairs: Any) -> Any:
    """The prompt, and then `--length` holes. A model of pairs sees rows as it did in training."""
    ids = data.to_canvas(prompt, tokenizer, config.mask_id)
    if pairs:
        fits = len(ids) + (config.mask_id not in ids) <= config.seq_len or "length" in run.given
        _require(fits, f"the prompt {prompt[:20]!r}... leaves no room in a row: pass --length")
        ids += [config.mask_id] * run.given.get("length", config.seq_len - len(ids))
    elif run.given.get("length", config.mask_id not in ids):
        ids = data.to_canvas(prompt + "[MASK]", tokenizer, config.mask_id)[:-1]
        ids += [config.mask_id] * (run.length or max(min(config.seq_len, 256) - len(ids), 32))
    _require(len(ids) * run.num_samples <= 1 << 28, "over 2^28 tokens: lower --num_samples")
    _require(config.mask_id in ids, "nothing to fill: raise --length, or add [MASK]")
    return ids


def _trace(tokenizer: Any, mask_id: int, given: int, drawn: list[str], ids: np.ndarray) -> None:
    """Show one step. On a terminal it replaces the `drawn` lines of the step before."""
    text = _printable(data.to_text(ids, tokenizer, mask_id, given))
    text = text.replace("\n", "↵").replace("\t", " ")
    if not sys.stderr.isatty():
        return print(text, file=sys.stderr)
    width, height = (size or 80 for size in os.get_terminal_size(sys.stderr.fileno()))
    up, clear, no_wrap, wrap = "\x1b[A" * len(drawn), "\x1b[J", "\x1b[?7l", "\x1b[?7h"
    drawn[:] = [text[i : i + width] + "\n" for i in range(0, len(text), width)][: height - 1]
    print(up, clear, no_wrap, *drawn, wrap, sep="", end="", file=sys.stderr, flush=True)


def _write(model: _Model, tokenizer: Any, canvases: list[Any]) -> dict[str, Any]:
    """Fills each canvas `--num_samples` times, as the flags say."""
    run, mask, tally = model.run, model.config.mask_id, Counter[str]()
    spelt = tokenizer and {"candidates": tokenizer.vocab_size - 1, "end": tokenizer.end}
    how = _checked(mdlm.Sampling, vars(run) | (spelt or {}))
    _require(model.config.block_size or not run.no_cache, "--no_cache needs a --block_size")
    canvases = [np.asarray(canvas) for canvas in canvases for _ in range(run.num_samples)]
    kept = [np.flatnonzero(canvas != mask).max(initial=-1) + 1 for canvas in canvases]
    unguided = model.config.block_size or not all(kept)
    _require(not (run.guidance and unguided), "--guidance needs a prompt, and no --block_size")
    trace = functools.partial(_trace, tokenizer, mask, kept[0], []) if run.trace else None
    start, numbers = time.perf_counter(), [n % run.num_samples for n in range(len(canvases))]
    with model.ranks.bar(total=len(canvases), unit="sample", leave=False, delay=1) as bar:
        filled = mdlm.complete(
            model.weights, model.config, canvases, how, numbers=numbers, batch_size=run.batch_size,
            tally=tally, progress=bar.update, trace=trace,
        )  # fmt: skip
    seconds, both = round(time.perf_counter() - start, 3), list(zip(filled, kept, strict=True))
    if how.speculate:
        model.ranks.say(f"{tally['accepted']} of {tally['drafts']} drafts were accepted")
    return {
        "texts": [data.to_text(ids, tokenizer, mask, given) for ids, given in both],
        "answers": [data.to_text(ids[given:], tokenizer, mask) for ids, given in both],
        "ids": [ids.tolist() for ids in filled],
        **tally,
        "seconds": seconds,
    }


def _sample(run: _Run, ranks: _Ranks) -> dict[str, Any]:
    _, weights, _, info, tokenizer = saved = _load(run.checkpoint, run)
    run, config = _settle(run, ranks, saved)
    prompts = data.read_prompts(run.prompts, run.prompt_field) if run.prompts else [run.prompt]
    canvases = [_canvas(x or "", run, config, tokenizer, info.get("pairs")) for x in prompts]
    return _write(_Model(run, config, ranks, weights), tokenizer, canvases)


def _prepare(run: _Run, ranks: _Ranks) -> dict[str, Any]:
    tokenizer = data.load_tokenizer(run.tokenizer or "bytes")
    how = _checked(data.Reading, vars(run))
    with ranks.bar(unit=" tokens", unit_scale=True, delay=1) as bar:
        tokens, source = data.prepare(run.data, tokenizer, run.out, progress=bar.update, how=how)
    return {"source": source, "out": run.out, "tokens": tokens, "vocab_size": tokenizer.vocab_size}


def _export(run: _Run, ranks: _Ranks) -> dict[str, Any]:
    _require(run.given.get("out"), "export needs --out, a new file")
    _require(not Path(run.out).exists(), f"{run.out} exists: choose another --out")
    config, weights, _, info, tokenizer = _load(run.checkpoint, run)
    info = {name: x for name, x in info.items() if name != "flags"} | {"config": config}
    info |= {"tokenizer": tokenizer.spec, "end": tokenizer.end} if tokenizer else {}
    data.save_checkpoint(run.out, weights, info)
    return {"out": run.out, "weights": sum(w.size for w in weights.values())}


# ---- --mode bench --------------------------------------------------------------------------------


def _bench(run: _Run, ranks: _Ranks) -> dict[str, Any]:
    """Whole steps, from masking to the update, on random tokens. The weights are randomised, since
    zero gates give zero gradients, and a GPU multiplies zeros faster."""
    run, config = _settle(run, ranks)
    trainer = _Trainer(run, config, ranks, _new_weights(run, config))
    ranks.say(f"{trainer.describe()}\nbatch   {run.batch_size} rows of random tokens")
    rng, steps = np.random.default_rng([run.seed, ranks.group]), itertools.count()
    shape, bands = (run.batch_size // ranks.groups, config.seq_len), config.diff_blocks_num

    def seconds_per_step(count: int) -> float:
        start = time.perf_counter()
        for step in itertools.islice(steps, count):
            trainer.step(step, rng.integers(config.mask_id, size=shape, dtype=np.int32))
        if not math.isfinite((last := trainer.metrics())["loss"] + last["grad_norm"]):
            raise FloatingPointError("the loss is not finite: lower the rates")
        return (time.perf_counter() - start) / max(count, 1)

    seconds_per_step(3)
    startup = time.perf_counter() - _STARTED
    seconds_per_step(run.bench_warmup)
    seconds = seconds_per_step(-(-run.bench_steps // bands) * bands)  # each band equally often
    D, width, tokens = config.dim, config.heads * config.head_dim, run.batch_size * config.seq_len
    hidden = mdlm.optimizer_groups(config, trainer.bands[0])[0].values()
    used = config.experts_per_token / (config.experts or 1)  # of each stack of experts
    products = sum(w.size * (used if w.ndim == 4 else 1) for w in hidden)
    attention = 2 * config.seq_len * width * config.layers_per_block
    flops = 6 * tokens * (products + attention + D * config.mask_id / 2)  # half are masked
    pool = trainer.graphs and trainer.graphs.nbytes + cp.get_default_memory_pool().total_bytes()
    result = {
        "step_ms": round(seconds * 1e3, 2),
        "tokens_per_s": round(tokens / seconds),
        "tflops": None if config.window or config.block_size else round(flops / seconds / 1e12, 3),
        "peak_gib": pool and round(pool / 2**30, 2),
        "startup_s": round(startup, 1),
    }
    if run.profile:
        result["profile"] = table = _profile(trainer, seconds_per_step, 4 * bands)
        ranks.say(f"{'op':30}{'ms':>8}{'floor':>8}")
        for name, (ms, floor) in sorted(table.items(), key=lambda item: -item[1][0]):
            ranks.say(f"{name:30}{ms:8.2f}{floor:8.2f}")
    return result


# ---- --profile: each op's time, beside the least that the chip could take ------------------------


def _cost(op: str, a: Any) -> tuple[float, float | None]:
    """From an op's arguments to its multiply-adds, and its bytes unless it passes once over all."""
    passes = 2 if op.endswith("backward") else 1
    match op.removesuffix("_backward"):
        case "matmul":
            return passes * a.x.size * a.w.shape[-1], None
        case "swiglu":
            return passes * 1.5 * a.x.size * a.w_gate_up.shape[1], None
        case "experts":
            return passes * 2 * a.scores.size * a.w_up[0].size, None
        case "attention":
            seen = a.mask and np.diff(a.mask.ranges).clip(0).sum() / a.mask.shape[0]
            return passes * 2 * a.q.size * (seen or a.k.shape[1]), None
        case "chunked_linear_loss":
            return 3 * a.x.size * len(a.table), None
        case "embed" if passes == 1:
            return 0, 2 * a.ids.size * a.table[0].nbytes
        case "qk_norm_rope":
            return 0, (1 + passes) * (a.qkv.nbytes - kernels.split_heads(a.qkv, a.heads)[2].nbytes)
        case "muon_step":
            shapes = [(w.size, *sorted(w.shape[-2:])) for w in a.weights.values()]
            work = sum(size * short * (3 + 7 * short / long) for size, short, long in shapes)
            return work, 5 * sum(w.nbytes for w in a.weights.values())
        case "adamw_step":
            return 0, 7 * sum(w.nbytes for w in a.weights.values())
    return 0, None


def _profile(trainer: _Trainer, take_steps: Callable[[int], Any], steps: int) -> dict[str, Any]:
    """{op: [milliseconds a step, floor]}. The floor is the longer of an op's bytes at the speed of
    a large copy, and its arithmetic at the speed of a large product.

    The step's graphs are recorded anew, while Python reports each call and return. An event goes in
    at both ends of each op. The times are those between the events, as the graphs are replayed."""
    stream, driver = cp.cuda.get_current_stream(), ctypes.CDLL("libcuda.so.1")
    names = "embed adaln_norm qk_norm_rope matmul swiglu attention causal_conv experts".split()
    names += [f"{name}_backward" for name in [*names, "route", "chunked_linear_loss"]]
    ops = [getattr(kernels, name) for name in [*names, "route", "for_products"]]
    codes = {op.__code__ for op in [*ops, optim.clipping, optim.muon_step, optim.adamw_step]}
    marks: dict[Any, list[Any]] = {}  # for each recording: what begins, when, its work and bytes
    inside, counts, table = list[Any](), Counter[Any](), dict[str, Any]()

    def nbytes(x: Any) -> int:
        return sum(map(nbytes, x)) if isinstance(x, tuple) else getattr(x, "nbytes", 0)

    def watch(new: list[Any], frame: Any, what: str, result: Any) -> None:
        if what == "call" and frame.f_code in codes and not inside:  # an inner op is the outer's
            name, arguments = frame.f_code.co_name, argparse.Namespace(**frame.f_locals)
            inside[:] = frame, nbytes(tuple(frame.f_locals.values()))
            new.append([name, cp.cuda.Event(), *_cost(name, arguments)])
        elif what == "return" and inside and frame is inside[0]:
            new[-1][3] = new[-1][3] or inside[1] + nbytes(result)
            new.append(["between the ops", cp.cuda.Event(), 0, 0])
            inside.clear()
        else:
            return
        handles = map(ctypes.c_void_p, (new[-1][1].ptr, stream.ptr))
        driver.cuEventRecordWithFlags(*handles, stream.is_capturing())  # as a node of the graph

    def call(*args: Any, **options: Any) -> None:
        key, new = tuple(x.shape if isinstance(x, np.ndarray) else x for x in args), list[Any]()
        sys.setprofile(functools.partial(watch, new))
        _Trainer.call(trainer, *args, **options)
        sys.setprofile(None)
        marks[key], counts[key] = new or marks[key], counts[key] + 1

    def ceiling(op: Callable[[], Any]) -> float:
        events = [(op(), stream.record(cp.cuda.Event()))[1] for _ in range(201)]
        stream.synchronize()
        return cp.cuda.get_elapsed_time(events[100], events[200]) / 100

    x, y = kernels.for_products(cp.random.default_rng(0).standard_normal((2, 8192, 8192), "f"))
    product = ceiling(lambda: kernels.matmul(x, y)) / len(x) ** 3
    copy = ceiling(lambda: x.data.copy_from_device_async(y.data, x.nbytes)) / (2 * x.nbytes)
    vars(trainer).update(graphs=kernels.Graphs(), call=call)
    for done in range(steps, 9 * steps, steps):  # a hot chip's clock wanders, so take a mean
        take_steps(steps)
        for key, marked in marks.items():
            for (name, start, work, size), (_, stop, *_) in itertools.pairwise(marked):
                times = [cp.cuda.get_elapsed_time(start, stop), max(size * copy, work * product)]
                table[name] = np.multiply(times, counts[key] / done / 8) + table.get(name, 0)
    return {name: times.round(4).tolist() for name, times in table.items()}


# ---- Ranks ---------------------------------------------------------------------------------------

# Exit statuses, beside 128 + the number of a signal that stopped the run.
_FAILED, _BAD_INPUT, _NOT_UPLOADED, _LOST, _STALLED = 1, 2, 3, 4, 5  # lost: another rank ended


def _with_flags(message: str) -> str:
    """The library names an argument as `top_k`. On the command line, that is --top_k."""
    flags = _flags()
    return re.sub(r"`(\w+)`", lambda name: f"--{name[1]}" if name[1] in flags else name[0], message)


def _leave(status: int, message: str) -> NoReturn:
    """End at once, with one line. Under `_spawn`, the line goes to the parent, which picks one."""
    message = _with_flags(message)
    line = _printable(" ".join(f"mdlm: {message}".splitlines())) + "\n"
    descriptor = 0 if "MDLM_JOB" in os.environ else 2  # a rank's standard input is a socket to it
    with contextlib.suppress(OSError):  # nobody is listening
        os.write(descriptor, line.encode(errors="backslashreplace"))
    os._exit(status)


class _Stop(BaseException):
    """A signal has come, or all ranks have agreed to stop. The arguments are `_leave`'s."""


class _Stderr(io.FileIO):
    """A message that cannot be written, as when `tee` has died, must not end a run."""

    def write(self, content: Any) -> int:
        with contextlib.suppress(OSError):
            super().write(content)
        return len(content)


def _stop(number: int, _: Any = None) -> NoReturn:
    raise _Stop(128 + number, f"stopped by {signal.Signals(number).name}")


def _on_signals(handler: Callable[[int, Any], None]) -> None:
    """Ctrl-C, SIGTERM, and a closed terminal unless nohup has said to ignore that."""
    for number in signal.Signals:
        hangup = number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN
        if hangup or number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)


def _spawn(count: int, argv: list[str]) -> int:
    """Run this command as `count` ranks, and end them all if one fails."""
    _require(os.name == "posix", "--nproc needs Linux or macOS: leave it out")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | dict(os.environ)
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port - 1), "WORLD_SIZE": str(count)}
    env |= {"MDLM_JOB": os.urandom(32).hex()}
    ranks, lines = [], []
    for rank in map(str, range(count)):
        ours, theirs = socket.socketpair()  # it closes if we die, and the rank then ends itself
        command, own = [sys.executable, __file__, *argv], env | {"RANK": rank, "LOCAL_RANK": rank}
        with open(theirs.detach()) as line:
            ranks.append(subprocess.Popen(command, env=own, stdin=line, start_new_session=True))
        lines.append(ours.makefile())

    def pass_on(number: int, _: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends even ranks that hang
        for process in ranks:
            process.send_signal(number)

    _on_signals(pass_on)
    deadline = math.inf
    while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(statuses):  # a moment more, for the rank that is at fault to say so
            deadline = min(deadline, time.monotonic() + 2 * (_STALLED not in statuses))
        time.sleep(0.05)
    for process in ranks:
        process.kill()
        process.wait()
    if not any(statuses):
        return 0
    _, culprit, status = min((code == _LOST, n, code) for n, code in enumerate(statuses) if code)
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "failed"
    print(lines[culprit].read().strip() or f"mdlm: rank {culprit} {how}", file=sys.stderr)
    return status if status > 0 else _FAILED


def _from_environment(name: str, slurm: str, default: int) -> int:
    under_srun = "SLURM_STEP_NUM_TASKS" in os.environ  # and not merely inside a Slurm job
    value = os.environ.get(name, os.environ.get(slurm, default) if under_srun else default)
    _require(str(value).isdecimal(), f"{name} is {value!r}: set it to a number, or unset it")
    return int(value)


class _Links:
    """How ranks find each other, and notice that one is gone or stuck. Rank 0 has two TCP links to
    each of the others. One is for a heartbeat. The other carries raw bytes: small agreements,
    NCCL's id, and on a CPU the gradients."""

    def __init__(self, rank: int, size: int, run: _Run) -> None:
        self._rank, self._size, self._timeout = rank, size, run.timeout
        self._links: dict[int, socket.socket] = {}  # by rank, and the heartbeats by size + rank
        self.closing = False
        self.idle = 0  # ticks of the watch since this rank last began to wait for another
        self.waiting: Callable[[], bool] = bool
        if size > 1:
            job = repr((os.environ.get("MDLM_JOB"), size, sorted(run.given.items()))).encode()
            self._meet([hashlib.sha256(job).digest() + n.to_bytes(4) for n in range(2 * size)])
            threading.Thread(target=self._watch, daemon=True).start()

    def _meet(self, greetings: list[bytes]) -> None:
        named = {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ)
        _require(named, "several ranks need MASTER_ADDR and MASTER_PORT: export them")
        port = _from_environment("MASTER_PORT", "", 0) + 1  # torchrun holds that port itself
        address, deadline = (os.environ["MASTER_ADDR"], port), time.monotonic() + self._timeout
        try:
            family, *_, (ours, *_) = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            if ours == "127.0.1.1" != address[0]:  # Debian's address for its own name, which only
                ours = ""  # it can reach: so listen on all
            server = None if self._rank else socket.create_server((ours, port), family=family)
        except (OSError, OverflowError) as error:
            remedy = "check MASTER_ADDR, and that the port after MASTER_PORT is free"
            raise data.InputError(f"cannot meet at {address} ({error}): {remedy}") from None
        if server and "MDLM_JOB" not in os.environ:
            print(f"ranks   waiting at {address} for all with the same flags", file=sys.stderr)
        with server or contextlib.nullcontext():
            while len(self._links) < 2 * (self._size - 1 if server else 1):
                absent = min(set(range(bool(server), self._size)) - set(self._links), default=0)
                _require(time.monotonic() < deadline, f"rank {absent} never came to {address}")
                with contextlib.suppress(TimeoutError, ConnectionError):  # early, or a stranger
                    if server:
                        server.settimeout(1)
                        link = server.accept()[0]
                        link.settimeout(1)
                        if (greeting := link.recv(len(greetings[0]))) in greetings[1:]:
                            link.sendall(greetings[0])
                            self._links[greetings.index(greeting)] = link
                    else:
                        time.sleep(0.03)
                        link = socket.create_connection(address, timeout=self._timeout)
                        kind = len(self._links) * self._size
                        link.sendall(greetings[kind + self._rank])
                        if link.recv(len(greetings[0])) == greetings[0]:
                            self._links[kind] = link
        for number, link in self._links.items():
            link.setblocking(number < self._size)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _watch(self) -> None:
        """NCCL, or a link, would wait for ever. So each tick, ranks send one byte: 0 while at work,
        1 after half the timeout of waiting, and 2 after all of it. Ticks are counted and not timed,
        so that a job which was paused as a whole goes on."""
        beats = {n - self._size: link for n, link in self._links.items() if n >= self._size}
        ticks = max(50, int(self._timeout))
        silent, states = dict.fromkeys(beats, 0), dict.fromkeys(range(self._size), 0)
        while True:
            self.idle += 1
            late = 0 if self.closing else min(2, 2 * self.idle // ticks)
            states[self._rank] = late and late * self.waiting()
            for rank, link in beats.items():
                try:
                    link.send(bytes([states[self._rank]]))
                    states[rank], silent[rank] = link.recv(1 << 16)[-1], 0
                except BlockingIOError:
                    silent[rank] += 1
                except (OSError, IndexError):  # the link has closed
                    return None if self.closing else _leave(_LOST, f"rank {rank} is gone")
            stuck = [rank for rank in beats if silent[rank] >= 0.9 * ticks]
            if not stuck and self._rank == 0 and 2 in states.values():
                stuck = [rank for rank in states if not states[rank]]
                if not stuck:
                    _leave(_STALLED, "all ranks wait for NCCL: try NCCL_P2P_DISABLE=1")
            if stuck:
                _leave(_STALLED, f"rank {stuck[0]} kept the others waiting for all of --timeout")
            time.sleep(self._timeout / ticks)

    def talk(self, rank: int, x: np.ndarray, send: bool) -> np.ndarray:
        link, left = self._links[rank], x.data.cast("B")
        self.idle, self.waiting = 0, lambda: bool(left)
        with contextlib.suppress(ConnectionError):
            while left and (done := link.send(left) if send else link.recv_into(left)):
                left = left[done:]
        if left:
            _leave(_LOST, f"rank {rank} is gone")
        return x


class _Ranks:
    """This process's place in the job, and what all ranks do together."""

    def __init__(self, run: _Run, rank: int, size: int) -> None:
        self.rank, self.size, width = rank, size, run.context_parallel
        _require(size % width == 0, f"--context_parallel must divide {size} rank(s)")
        # The ranks of a ring share their rows, and count as one group. Otherwise each rank is one.
        self.ring = mdlm.Ring(rank % width, width, self._shift) if width > 1 else None
        self.group, self.groups = rank // width, size // width
        self._signal, self._interruptible = 0, False
        self.held = contextlib.ExitStack()  # until `close`
        self._links = _Links(rank, size, run)
        self._nccl: Any = size > 1 and run.device == "cuda" and self._start_nccl(run.share_gpu)

    def say(self, line: str) -> None:
        if self.rank == 0:
            tqdm.write(_printable(line), file=sys.stderr)

    def bar(self, **options: Any) -> tqdm:
        pause = 0.1 if sys.stderr.isatty() else 10
        return tqdm(disable=self.rank > 0, mininterval=pause, **options)

    def _start_nccl(self, share_gpu: bool) -> Any:
        nccl = import_module("cupy.cuda.nccl")
        _require(nccl.available, 'CuPy cannot load NCCL: pip install ".[cuda]" brings it')
        if share_gpu:  # NCCL allows one rank a GPU on each host, so each poses as a host
            os.environ.update(NCCL_HOSTID=f"rank{self.rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ.update(NCCL_IB_DISABLE="1")
        unique = self._broadcast(nccl.get_unique_id() if self.rank == 0 else b"", 128, sender=0)
        self._stream = cp.cuda.Stream(non_blocking=True, priority=-1)
        self._links.waiting = lambda: not hasattr(self, "_nccl")
        try:
            return nccl.NcclCommunicator(self.size, unique, self.rank)
        except nccl.NcclError as error:
            raise data.InputError(f"NCCL cannot start ({error}): see NCCL_DEBUG=WARN") from None

    def _sent(self, stream: Any) -> None:
        """Until NCCL is done with what is on this stream, this rank counts as waiting."""
        event = stream.record()
        self._links.idle, self._links.waiting = 0, lambda: not event.done

    def sum(self, x: _Array) -> _Array:
        """Replace a contiguous array by its sum over the ranks. On a GPU this only starts the sum,
        beside whatever is launched next: `wait` comes before the first use of it."""
        if not isinstance(x, np.ndarray):
            if self._nccl:
                self._stream.wait_event(cp.cuda.get_current_stream().record())
                kind, add = getattr(cp.cuda.nccl, f"NCCL_{x.dtype}".upper()), cp.cuda.nccl.NCCL_SUM
                self._nccl.allReduce(x.data.ptr, x.data.ptr, x.size, kind, add, self._stream.ptr)
                self._sent(self._stream)
        elif self.rank == 0:
            for rank in range(1, self.size):
                x += self._links.talk(rank, np.empty_like(x), send=False)
            for rank in range(1, self.size):
                self._links.talk(rank, x, send=True)
        else:
            self._links.talk(0, self._links.talk(0, x, send=True), send=False)
        return x

    def _shift(self, x: _Array) -> _Array:
        """Send x to the next rank of this ring, and return what the one before has sent."""
        width = self.size // self.groups
        after, before = (self.group * width + (self.rank + n) % width for n in (1, -1))
        if isinstance(x, np.ndarray):  # slow, and only there to be tested without a GPU
            letters = np.zeros((self.size, *x.shape), x.dtype)
            letters[after] = x
            return self.sum(letters)[self.rank].copy()
        received, nccl, stream = cp.empty_like(x), cp.cuda.nccl, cp.cuda.get_current_stream().ptr
        nccl.groupStart()
        self._nccl.send(x.data.ptr, x.nbytes, nccl.NCCL_UINT8, after, stream)
        self._nccl.recv(received.data.ptr, x.nbytes, nccl.NCCL_UINT8, before, stream)
        nccl.groupEnd()
        self._sent(cp.cuda.get_current_stream())
        return received

    def wait(self) -> None:
        if self._nccl:
            cp.cuda.get_current_stream().wait_event(self._stream.record())

    def on_signal(self, number: int, _: Any) -> None:
        """The job stops in the next `together`, or in the one that is running."""
        self._signal, interrupt, self._interruptible = number, self._interruptible, False
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        if interrupt:
            _stop(number)

    def together(self, work: Callable[[], Any]) -> Any:
        """work(), which must change no weight. If a signal or bad data stops it on one rank, all
        ranks raise `_Stop` here: at the same step, which can then be saved."""
        result, status, message = None, 0, ""
        try:
            self._interruptible = True
            result = _stop(self._signal) if self._signal else work()
            self._interruptible = False
        except (data.InputError, OSError, MemoryError) as error:
            status, message, self._interruptible = _BAD_INPUT, str(error) or "out of memory", False
        except _Stop as stop:
            (status, message), self._interruptible = stop.args, False
        statuses = self.sum(status * (np.arange(self.size) == self.rank))
        if statuses.any():
            speaker = statuses.argmax()
            heard = self._broadcast(message.encode(errors="replace"), 4096, speaker)
            raise _Stop(int(statuses[speaker]), heard.decode(errors="replace").strip())
        return result

    def _broadcast(self, content: bytes, size: int, sender: Any) -> bytes:
        mine = content[:size].ljust(size) if self.rank == sender else bytes(size)
        return self.sum(np.frombuffer(bytearray(mine), np.uint8)).tobytes()

    def close(self) -> None:
        self._links.closing = True
        self.sum(np.zeros(1))
        self.held.close()


# ---- The command line ----------------------------------------------------------------------------

_PROGRAM = "mdlm" if Path(sys.argv[0]).stem == "mdlm" else f"python {sys.argv[0]}"


def _flags() -> dict[str, dict[str, Any]]:
    """All that is known of each flag, with its default written into its help."""
    types, flags, group = get_type_hints(_Run, globals()), {}, None
    for name, field in [*(_Run.__dataclass_fields__ | _MODEL_FLAGS).items()][1:]:
        group = field.metadata.get("group", group)
        flag = flags[name] = {"type": types.get(name, int), "group": group, **field.metadata}
        by_preset = [(mdlm.PRESETS[p] | _SCHEDULES[p]).get(name) for p in _SCHEDULES]
        default = " | ".join(map(str, by_preset)) if by_preset[0] else field.default
        if flag["type"] is not bool and "default" not in flag["help"]:
            flag["help"] += f" (default: {'none' if default is None else default})"
    return flags


def _check_flags(values: dict[str, Any]) -> None:
    for name, flag in _flags().items():
        value: Any = values.get(name)
        if name in values and flag["type"] in (int, float):
            least, most = flag["within"][0], _MOST.get(name, flag["within"][1])
            fits = type(value) in (int, flag["type"]) and least <= value <= most
            _require(fits, f"--{name} is {value!r}: give a number from {least} to {most:,}")
        elif name in values:
            _require(value in flag.get("choices", [value]), f"--{name} cannot be {value!r}")


def _parse(argv: list[str]) -> _Run:
    parser = argparse.ArgumentParser(
        usage=f"{_PROGRAM.replace('%', '%%')} [--mode MODE] [flags]",
        description=__doc__.split("\n\n")[0],
        epilog="examples:\n" + __doc__.split("\n\n")[1].replace("python launch.py", _PROGRAM),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    vars(parser)["error"] = lambda message: _require(False, f"{message} (see --help)")
    flags, group = _flags(), functools.cache(parser.add_argument_group)
    for name, flag in flags.items():
        kind: Any = {"type": flag["type"], "choices": flag.get("choices")}
        kind["metavar"] = None if kind["choices"] else {int: "N", float: "X"}.get(flag["type"])
        kind = {"action": "store_true"} if flag["type"] is bool else kind
        names = f"--{name}", *flag.get("alias", "").split()
        group(flag["group"]).add_argument(*names, help=flag["help"], **kind)
    given = vars(parser.parse_args(argv))
    run = _checked(_Run, given | {"given": given})
    _check_flags(given)
    for name in given:
        applies = run.mode in flags[name]["modes"].split()
        _require(applies, f"--{name} has no effect with --mode {run.mode}: leave it out")
    _require(not (run.prompts and run.prompt), "--prompts takes the place of --prompt: give one")
    _require(run.prompts or run.mode != "sample" or not run.prompt_field, "a field needs --prompts")
    _require(run.separator != "", "--separator is empty: give the text that ends a document")
    _require(run.checkpoint or run.mode in f"{_STEPS} prepare", f"{run.mode} needs --checkpoint")
    _require(run.checkpoint_dir or not run.resume, "--resume needs the run's --checkpoint_dir")
    _require(run.checkpoint or not run.start_step, "--start_step needs a --checkpoint")
    truncated = {"top_k", "top_p"} & set(given)
    _require(run.temperature or not truncated, "--temperature 0 takes no --top_k or --top_p")
    return run


def _take_device(run: _Run, rank: int) -> str:
    if run.device == "cpu" or run.mode not in _MODELS:
        return "cpu"
    present = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    installed = find_spec("cupy") and find_spec("triton")
    remedy = 'run pip install ".[cuda]" in the project, or ".[cuda13]" for CUDA 13'
    if run.device is None and present and not installed and rank == 0:
        print(f"This machine has an NVIDIA GPU. To use it, {remedy}.", file=sys.stderr)
    if run.device is None and not (installed and (present or cp.cuda.is_available())):
        return "cpu"
    _require(installed, f"--device cuda needs CuPy and Triton: {remedy}")
    _require(cp.cuda.is_available(), "CuPy finds no GPU: check the driver, or pass --device cpu")
    gpus = cp.cuda.runtime.getDeviceCount()
    own = gpus == 1 and "SLURM_STEP_NUM_TASKS" in os.environ and "MDLM_JOB" not in os.environ
    gpu = 0 if run.share_gpu or own else _from_environment("LOCAL_RANK", "SLURM_LOCALID", rank)
    _require(gpu < gpus, f"more ranks than the {gpus} GPU(s) here: lower --nproc")
    new = int(cp.cuda.Device(gpu).compute_capability) >= 80
    _require(new, "this GPU has no bfloat16: use an A100, an RTX 30 or later, or --device cpu")
    cp.cuda.Device(gpu).use()
    cp.cuda.Stream(non_blocking=True).__enter__()  # CuPy forgets `use()` after some copies
    return "cuda"


def _run(run: _Run, rank: int, size: int) -> None:
    run = dataclasses.replace(run, device=_take_device(run, rank))
    for name in {"share_gpu", "profile"} & set(run.given):
        _require(run.device == "cuda", f"--{name} has no effect on a CPU: leave it out")
    ranks = _Ranks(run, rank, size)
    # The Hub's library would draw over our bar, and its log can quote a token.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_VERBOSITY="critical")
    modes = {f.__name__[1:]: f for f in (_train, _bench, _eval, _sample, _prepare, _export)}
    with np.errstate(over="ignore", invalid="ignore"):  # the results are checked instead
        result = modes[run.mode](run, ranks)
    ranks.close()
    ending = result.pop("ending", None)
    result |= {"world_size": ranks.size, "backend": "triton" if run.device == "cuda" else "numpy"}
    if ranks.rank == 0:
        lines = [f"{key:14}{value}" for key, value in result.items() if key != "profile"]
        plain = "\n\n----\n\n".join(result["texts"]) if "texts" in result else "\n".join(lines)
        with contextlib.suppress(*[OSError] if ending else []):  # its reader may be stopped too
            print(json.dumps(result) if run.json else _printable(plain), flush=True)
    if ending:
        raise _Stop(*ending)


def main(argv: list[str] | None = None) -> int:
    """The command. It owns its process: it takes the signals, and ends the process on a failure."""
    argv = sys.argv[1:] if argv is None else argv
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a file would take a closed stream's
        os.set_inheritable(spare, True)  # number, and get its messages
    os.close(spare)
    raw = _Stderr(2, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a sample's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _on_signals(_stop)
        run = _parse(argv)
        rank = _from_environment("RANK", "SLURM_PROCID", 0)
        size = _from_environment("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)
        _require(rank < size <= 1 << 16, f"RANK {rank} needs a larger WORLD_SIZE, up to 65,536")
        _require(size == 1 or run.mode in _BATCHES, f"--mode {run.mode} takes one process")
        if "MDLM_JOB" in os.environ:  # end when the parent does
            threading.Thread(target=lambda: os.read(0, 1) or os._exit(_LOST), daemon=True).start()
        elif run.nproc > 1:
            _require(size == 1, "srun or torchrun starts the ranks: leave out --nproc")
            return _spawn(run.nproc, argv)
        _run(run, rank, size)
    except _Stop as stop:
        _leave(*stop.args)
    except (data.InputError, OSError, UnicodeError) as error:
        _leave(_BAD_INPUT, str(error))
    except MemoryError:
        flag = "--num_samples" if run.mode == "sample" else "--micro_batch_size"
        _leave(_BAD_INPUT, f"out of memory: lower {flag}, or the model's size")
    except FloatingPointError as error:
        _leave(_FAILED, str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
