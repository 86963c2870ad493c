"""The command line: flags, ranks, and one loop for each mode.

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

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import re
import secrets
import select
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_type_hints

_STARTED = time.perf_counter()
sys.path.insert(0, str(Path(__file__).parent))  # installed, the other files are still beside this

import numpy as np
from tqdm import tqdm

import data
import kernels
import mdlm
import optim
from data import InputError
from kernels import Array, to_host

if find_spec("cupy"):
    import cupy as cp

# ---- Flags ---------------------------------------------------------------------------------------

_MODES = "train bench eval sample prepare"
_MODELS = "train bench eval sample"  # the modes that run a model,
_BATCHES = "train bench eval"  # that run it on batches of rows,
_STEPS = "train bench"  # and that train it
_SCHEDULES = {  # rows in a step, steps, and Muon's rate and decay
    "tiny": {"batch_size": 32, "total_steps": 400, "muon_lr": 0.02, "weight_decay": 0.01},
    "small": {"batch_size": 64, "total_steps": 5_000, "muon_lr": 0.01, "weight_decay": 0.1},
    "base": {"batch_size": 512, "total_steps": 85_000, "muon_lr": 0.01, "weight_decay": 0.1},
}
_ID_TYPES = "uint16", "uint32", "int32"
_MOST = {"seq_len": 1 << 20, "vocab_size": 1 << 20, "batch_size": 1 << 20, "length": 1 << 24}


def _flag(group: str, modes: str, text: str, default: Any = None, **more: Any) -> Any:
    """A flag that these modes take. A number lies `within` these limits."""
    about = {"group": group, "modes": modes, "help": text, "within": (1, 1 << 31)}
    return dataclasses.field(default=default, metadata=about | more)


_FROM_0, _SHARE, _ABOVE_0 = ({"within": x} for x in [(0, 1 << 31), (0, 1), (1e-9, 1)])


@dataclasses.dataclass
class _Run:
    """The flags, apart from the model's: those are the fields of `mdlm.Config`. A value on the
    command line stands. Next comes a resumed checkpoint's, and then the default here. What is still
    None after that, `_fill` sets from the preset, the data or the machine."""

    mode: str = _flag("Run", _MODES, "what to do", "train", choices=_MODES.split())
    preset: str = _flag("Run", _STEPS, "model and schedule (default: above)", choices=[*_SCHEDULES])
    seed: int = _flag("Run", _MODELS, "seeds the weights, the rows and the noise", 0, **_FROM_0)
    device: str = _flag("Run", _MODELS, "default: a GPU if there is one", choices=["cpu", "cuda"])
    json: bool = _flag("Run", _MODES, "print the result as one JSON object", False)
    total_steps: int = _flag("Run", "train", "optimizer steps")
    batch_size: int = _flag("Run", _BATCHES, "rows in a step, over all ranks")
    micro_batch_size: int = _flag(
        "Run", _BATCHES, "rows a rank holds at a time (default: 131,072 tokens; 8,192 on a CPU)"
    )
    cce_chunk_size: int = _flag("Run", _BATCHES, "rows of logits held at a time", 16_384)
    log_interval: int = _flag("Run", "train", "steps between lines of metrics.jsonl", 10)
    eval_interval: int = _flag(
        "Run", "train", "steps between validations (default: a fifth of all, from 100 to 2,500)"
    )

    muon_lr: float = _flag("Optimizer", _STEPS, "Muon's peak rate; 0 for AdamW alone", **_FROM_0)
    adamw_lr: float = _flag("Optimizer", _STEPS, "AdamW's peak rate", 3e-3, **_FROM_0)
    weight_decay: float = _flag("Optimizer", _STEPS, "for matrices only", **_FROM_0)
    warmup_steps: int = _flag("Optimizer", "train", "default: a twentieth, to 2,000", **_FROM_0)

    data: str = _flag(
        "Data", "train eval prepare", "text or shards (default: built in)", alias="--data_dir"
    )
    hf_dataset: str = _flag("Data", "train eval", "shards on the Hub, to be kept in --data")
    tokenizer: str = _flag(
        "Data", "train eval sample prepare", "Hub name or file (default: the model's, or bytes)"
    )
    token_dtype: str = _flag(
        "Data", "train eval", "of bare shards (default: uint16)", choices=_ID_TYPES
    )
    split: str = _flag("Data", "eval", "what to score", "val", choices=["val", "all"])
    sft_share: float = _flag("Data", "train", "final share of instruction rows", 0.08, **_SHARE)
    long_context_from: float = _flag(
        "Data", "train", "share of the run before rows double (default: 1; base 0.88)", **_SHARE
    )
    out: str = _flag("Data", "prepare", "a new folder for the shards", "shards")

    checkpoint_dir: str = _flag("Saving", "train", "default: a new folder in runs/")
    checkpoint_interval: int = _flag("Saving", "train", "steps between checkpoints", 2_500)
    resume: bool = _flag("Saving", "train", "continue the run in --checkpoint_dir, or start", False)
    checkpoint: str = _flag("Saving", "train eval sample", "a file, a folder or a Hub repository")
    start_step: int = _flag("Saving", "train", "the step that --checkpoint is at", 0, **_FROM_0)
    repo_id: str = _flag("Saving", "train", "upload checkpoints to this Hub repository")

    nproc: int = _flag("Ranks", _BATCHES, "processes to start here", 1, alias="--nproc_per_node")
    share_gpu: bool = _flag("Ranks", _BATCHES, "put all ranks on one GPU, as a test", False)
    context_parallel: int = _flag("Ranks", _STEPS, "split each row over this many ranks", 1)

    prompt: str = _flag("Sampling", "sample", "text, with [MASK] or [MASK*n] for holes")
    length: int = _flag(
        "Sampling", "sample", "holes to append (default: a row's worth, up to 256)", **_FROM_0
    )
    num_samples: int = _flag("Sampling", "sample", "samples to draw", 1)
    steps: int = _flag("Sampling", "sample", "passes through the model (default: one a hole)")
    order: str = _flag("Sampling", "sample", "default: random", choices=["random", "confidence"])
    threshold: float = _flag("Sampling", "sample", "fill all holes this sure at once", **_ABOVE_0)
    temperature: float = _flag("Sampling", "sample", "0 is greedy", 1.0, **_FROM_0)
    top_k: int = _flag("Sampling", "sample", "draw from the k likeliest tokens (default: all)")
    top_p: float = _flag("Sampling", "sample", "draw from this much probability", 1.0, **_ABOVE_0)
    trace: bool = _flag("Sampling", "sample", "show the first sample after each step", False)
    speculate: int = _flag("Sampling", "sample", "steps to draft ahead of each pass", 0, **_FROM_0)
    no_cache: bool = _flag("Sampling", "sample", "recompute a block model's past", False)

    bench_steps: int = _flag("Bench", "bench", "timed steps (default: 21 for base, else 100)")
    bench_warmup: int = _flag("Bench", "bench", "steps before those", 6, **_FROM_0)
    profile: bool = _flag("Bench", "bench", "time each op beside its floor", False)


_MODEL_FLAGS = {
    "vocab_size": _flag("Model", _STEPS, "ids, with the mask as the last (default: the data's)"),
    "seq_len": _flag("Model", _MODELS, "tokens in a row"),
    "dim": _flag("Model", _STEPS, "the model's width"),
    "heads": _flag("Model", _STEPS, "query heads"),
    "kv_heads": _flag("Model", _STEPS, "key/value heads (default: as many)"),
    "head_dim": _flag("Model", _STEPS, "elements in a head"),
    "mlp_dim": _flag("Model", _STEPS, "the MLP's width"),
    "diff_blocks_num": _flag("Model", _STEPS, "noise bands, each with its own layers"),
    "layers_per_block": _flag("Model", _STEPS, "layers in a band"),
    "window": _flag("Extensions", _STEPS, "a token sees this many to each side (default: all)"),
    "global_tokens": _flag("Extensions", _STEPS, "first tokens that see and are seen by all"),
    "block_size": _flag("Extensions", _STEPS, "write from the left in such blocks, with a cache"),
    "conv_width": _flag("Extensions", _STEPS, "taps of a convolution before attention, 2 to 4"),
    "experts": _flag("Extensions", _STEPS, "experts in the place of each MLP"),
    "experts_per_token": _flag("Extensions", _STEPS, "experts for a token (default: 2)"),
}


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise InputError(message)


def _fill(run: _Run, **defaults: Any) -> None:
    """Sets those of these flags that have no value yet."""
    for name, value in defaults.items():
        if getattr(run, name) is None:
            setattr(run, name, value)


# ---- A model on a device, and a training step ----------------------------------------------------


class _Model:
    """The weights on this rank's device, and what can be done without changing them."""

    def __init__(self, run: _Run, config: mdlm.Config, ranks: _Ranks, weights: mdlm.Weights):
        self.run, self.config, self.ranks = run, config, ranks
        self.xp = cp if run.device == "cuda" else np
        self.graphs = kernels.Graphs() if run.device == "cuda" else None
        self.replay = self.graphs is not None
        self.weights = {name: self.xp.asarray(w) for name, w in weights.items()}
        self.bands = [mdlm.select_band(self.weights, b) for b in range(config.diff_blocks_num)]

    def call(self, function: Callable[..., Any], *args: Any, replay: bool = True) -> Any:
        """function(*args) on the device, with NumPy arrays copied there. A GPU records the
        function's launches once, and from then on replays them with no Python in between."""
        if self.graphs and self.replay and replay:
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

    def evaluate(self, rows: data.Rows, count: int) -> tuple[float, float, int]:
        """The NELBO over the first `count` rows, its standard error, and the tokens scored."""
        run, ranks = self.run, self.ranks
        size = min(run.micro_batch_size, -(-run.batch_size // ranks.size))

        def take(numbers: np.ndarray) -> np.ndarray:
            bar.update(len(numbers))
            return rows.take(numbers)

        def score() -> np.ndarray:
            return mdlm.score_rows(
                self.weights, self.config, take, count, seed=run.seed, micro_batch_size=size,
                chunk=run.cce_chunk_size, part=slice(ranks.rank, None, ranks.size),
                call=functools.partial(self.call, replay=False),  # no two batches have one shape
            )  # fmt: skip

        with ranks.bar(total=count // ranks.size, unit="row", leave=False, delay=1) as bar:
            scores = ranks.sum(ranks.together(score))
        _require(scores[1].any(), "the data holds nothing but the mask id: check --vocab_size")
        return *mdlm.nelbo(scores), int(scores[1].sum())


def _carve(flat: Array, shapes: dict[str, tuple[int, ...]]) -> mdlm.Weights:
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

    def step(self, step: int, rows: np.ndarray) -> None:
        """One step, on this rank's rows: mask them, add up their gradients a micro-batch at a time,
        add up the ranks' gradients, and update. Nothing in it waits for the GPU."""
        run, ranks, (mine, L) = self.run, self.ranks, rows.shape
        band = step % len(self.bands)  # the bands take turns
        config = dataclasses.replace(self.config, seq_len=L)  # rows can double late in a run
        size = max(1, run.micro_batch_size * self.config.seq_len // L)
        batches = mdlm.micro_batches(
            config, rows, band, run.seed, step, micro_batch_size=size,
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
        self.call(self._update, band, np.array([run.muon_lr, run.adamw_lr], np.float32) * rate)

    def _accumulate(self, mix: mdlm.Mix, band: int, send: bool, *arrays: Array) -> None:
        weights, batch = mdlm.for_products(self.bands[band]), mdlm.Batch(*arrays)
        layer_done = (lambda index: self.ranks.sum(self.flat_layers[index])) if send else None
        self.loss += mdlm.loss_and_grads(
            weights, self.grads, self.config, batch, mix, self.run.cce_chunk_size, layer_done
        )

    def _update(self, band: int, rates: Array) -> None:
        if self.config.experts:
            self.load[...] = mdlm.balance_experts(self.bands[band], self.grads)
        self.grad_norm[...], scale = optim.clipping(self.flat, matmul=kernels.matmul)
        on_muon, matrices, vectors = self._by_optimizer(band, self.bands[band])
        grads = {n: g for group in self._by_optimizer(band, self.grads) for n, g in group.items()}
        decay = self.run.weight_decay
        optim.muon_step(on_muon, grads, self.state, rates[0], decay, scale, kernels.matmul)
        optim.adamw_step(matrices, grads, self.state, rates[1], decay, scale)
        optim.adamw_step(vectors, grads, self.state, rates[1], 0.0, scale)

    def metrics(self) -> dict[str, Any]:
        """Of the last step. This waits for the GPU."""
        loss, load = self.ranks.sum(to_host(self.loss).copy()), to_host(self.load).astype(float)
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
        rows = ranks.together(job.next_rows)
        job.trainer.step(job.step, rows)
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


def _train(run: _Run, given: dict[str, Any], ranks: _Ranks) -> dict[str, Any]:
    job, line, speeds, ending = _Job(run, given, ranks), {}, [], None
    _on_signals(ranks.on_signal)
    ranks.say(
        f"{job.trainer.describe()}\ndata    {job.corpus.source}: {job.tokens:,} tokens of "
        f"{'text' if job.corpus.is_text else 'shards'}, {run.batch_size} rows a step\n"
        f"run     steps {job.step} to {run.total_steps} on {run.preset}'s schedule, saved in "
        f"{job.folder} and {run.repo_id or 'not uploaded'}"
    )
    try:
        with ranks.bar(total=run.total_steps, initial=job.step, unit="step") as bar:
            for line in _steps(job, bar):
                speeds.append(line["tokens_per_s"])
                if ranks.rank == 0:
                    data.log_metrics(job.folder, line)
        line = line or job.validate()  # a finished run that was resumed has taken no step
        if ranks.rank == 0:
            _show_off(job.trainer, job.corpus.tokenizer, job.folder)
    except _Stop as stop:
        job.save()
        status, why = stop.args
        hint = f"At step {job.step}, --resume --checkpoint_dir {job.folder} goes on"
        ending = status, f"{why}. {hint}"
    if job.uploader:
        _on_signals(signal.default_int_handler)  # all is saved, so a signal may end this wait
        if (failed := job.uploader.finish()) and not ending:
            ending = _NOT_UPLOADED, f"not uploaded, and kept here: {', '.join(map(str, failed))}"
    return {
        "step": job.step,
        "val_nelbo": line.get("val_nelbo"),
        "val_stderr": line.get("val_stderr"),
        "tokens_per_s": round(statistics.median(speeds or [0])),
        "checkpoint": job.file and str(job.file),
        "ending": ending,
    }


def _show_off(model: _Model, tokenizer: data.Tokenizer | None, folder: Path) -> None:
    canvas = np.full((1, min(model.config.seq_len, 128)), model.config.mask_id, np.int32)
    how = mdlm.Sampling(seed=model.run.seed, candidates=_spelt(tokenizer))
    *_, ids = mdlm.generate(model.weights, model.config, canvas, how, model.call)
    model.ranks.say(
        f"A sample:\n{_printable(_text(ids[0], tokenizer, model.config.mask_id, 0))}\n"
        f"For more: {_program()} --mode sample --checkpoint {shlex.quote(str(folder))}"
    )


# ---- A run's data and files ----------------------------------------------------------------------

# A checkpoint keeps these flags, so a resume need not repeat them. The first ones fix which rows
# each step sees, and cannot change.
_FIXED = "preset seed batch_size sft_share long_context_from".split()
_KEPT = _FIXED + "total_steps muon_lr adamw_lr weight_decay warmup_steps".split()
_KEPT += "log_interval eval_interval checkpoint_interval".split()


class _Job:
    """A training run, new or resumed: its data, its trainer and its folder."""

    def __init__(self, run: _Run, given: dict[str, Any], ranks: _Ranks) -> None:
        self.run, self.ranks, self.folder = run, ranks, Path(run.checkpoint_dir or "runs")
        # Where to start: this run's newest checkpoint, another's weights, or nothing.
        self.file = data.newest_checkpoint(self.folder) if run.resume else None
        saved = _load(source, run, given) if (source := self.file or run.checkpoint) else None
        resumed = saved.info if saved and self.file else {}
        _require(resumed or not self.file, f"{self.file} is cupydiff's: pass it as --checkpoint")
        vars(run).update({name: resumed["flags"][name] for name in _KEPT if resumed} | given)
        self.step = self.saved_step = resumed.get("step", run.start_step)
        agreed = ranks.sum(np.array([self.step])) == self.step * ranks.size
        _require(agreed, "the ranks find different checkpoints: give them one shared folder")

        # The data picks the preset and the vocabulary. `info` goes into each checkpoint.
        self.corpus = corpus = _open_corpus(run, saved)
        for_text = "tiny" if run.device == "cpu" else "small"
        _fill(run, preset=for_text if corpus.is_text else "base")
        preset = _preset(run, corpus.vocab_size)
        config = _configure(run, given, saved.config if saved else preset)
        self.info: dict[str, Any] = {
            "config": vars(config),
            "flags": {name: getattr(run, name) for name in _KEPT},
            "data": corpus.fingerprint(),
            "tokenizer": corpus.tokenizer and corpus.tokenizer.spec,
        }
        if resumed:
            self._check_unchanged(resumed)
        left = run.total_steps - self.step
        _require(left > 0 or (resumed and not left), "no step is left: raise --total_steps")
        _require(corpus.instruct or not given.get("sft_share"), "--sft_share finds no such shards")
        self._cut_rows(config)

        weights = saved.weights if saved else mdlm.init_weights(config, run.seed)
        self.trainer = trainer = _Trainer(run, config, ranks, weights)
        if saved and resumed:
            _check_tensors(self.file, saved.state, {n: x.shape for n, x in trainer.state.items()})
            trainer.state = {name: trainer.xp.asarray(saved.state[name]) for name in trainer.state}
        self.uploader: data.Uploader | None = None
        if ranks.rank == 0:
            self._open_folder()

    def _check_unchanged(self, then: dict[str, Any]) -> None:
        has_stages = self.run.long_context_from < 1 or self.corpus.instruct
        fixed = [*_FIXED, "total_steps"] if has_stages else [*_FIXED]  # stages are shares of it
        fixed += [] if self.run.muon_lr and then["flags"]["muon_lr"] else ["muon_lr"]
        _check_same(self.file, vars(self.run), {name: then["flags"][name] for name in fixed})
        _check_same(self.file, self.info["config"], then["config"])
        _require(then["data"] == self.info["data"], f"{self.file} saw other --data or --hf_dataset")

    def _cut_rows(self, config: mdlm.Config) -> None:
        run, corpus, L = self.run, self.corpus, config.seq_len
        self.tokens = sum(shard.size for shard in corpus.train + corpus.instruct)
        _require(corpus.train, f"{corpus.source} is all for validation: rename it, or add data")
        short = f"{corpus.source} has less than one row of {L} tokens to train on"
        _require(self.tokens >= L and corpus.val, f"{short}: add data, or lower --seq_len")
        long_from, ranks = round(run.long_context_from * run.total_steps), self.ranks.groups
        if long_from < run.total_steps and run.batch_size % (2 * ranks) == ranks:
            raise InputError(
                f"{ranks} rank(s) cannot share half of {run.batch_size} rows in the long stage: "
                "change --batch_size, or pass --long_context_from 1"
            )
        schedule = run.batch_size, run.total_steps, run.sft_share, long_from
        self.batches = data.Curriculum(corpus, L, config.vocab_size, run.seed, *schedule)
        self.val = data.Rows(corpus.val, L, config.vocab_size, run.seed, windows=False)

    def _open_folder(self) -> None:
        self.folder = data.open_run(self.run.checkpoint_dir, self.step if self.run.resume else None)
        if self.run.repo_id:
            self.uploader = data.Uploader(self.run.repo_id, self.folder, self.ranks.say)
            if self.file:  # the run may have ended before this one got through
                self.uploader.send(self.file)

    def next_rows(self) -> np.ndarray:
        return self.batches.take(self.step, self.ranks.group, self.ranks.groups)

    def check(self, *values: Any) -> None:
        if not all(np.isfinite(value).all() for value in values):
            kept = f"the last good checkpoint is {self.file}" if self.file else "nothing is saved"
            raise FloatingPointError(f"not finite by step {self.step}; {kept}: lower the rates")

    def validate(self) -> dict[str, Any]:
        nelbo, error, _ = self.trainer.evaluate(self.val, 64 * self.run.batch_size)
        self.check(nelbo)
        self.ranks.say(f"step {self.step}: validation NELBO {nelbo:.4f} +- {error:.4f}")
        return {"val_nelbo": nelbo, "val_stderr": error}

    def save(self) -> None:
        if self.ranks.rank == 0 and self.saved_step != self.step:
            arrays = {n: to_host(x) for n, x in (self.trainer.weights | self.trainer.state).items()}
            self.check(*arrays.values())
            file = self.folder / f"step_{self.step}.safetensors"
            data.save_checkpoint(file, arrays, self.info | {"step": self.step})
            self.file, self.saved_step = file, self.step
            if self.uploader:
                self.uploader.send(file)


# ---- From flags and checkpoints to a model -------------------------------------------------------


def _preset(run: _Run, vocab_size: int) -> dict[str, int]:
    """Fills in the preset's schedule, and returns its model."""
    _fill(run, **_SCHEDULES[run.preset])
    _fill(run, warmup_steps=min(run.total_steps // 20, 2_000))
    _require(run.warmup_steps <= run.total_steps, "--warmup_steps must fit in --total_steps")
    _fill(run, long_context_from=75 / 85 if run.preset == "base" else 1.0)
    _fill(run, eval_interval=min(max(run.total_steps // 5, 100), 2_500))
    sizes = {name: size for name, size in mdlm.PRESETS[run.preset].items() if name != "kv_heads"}
    return sizes | {"vocab_size": vocab_size}


def _checked(kind: Any, **fields: Any) -> Any:
    """kind(**fields). Its complaints about `fields` become complaints about --flags."""
    try:
        return kind(**fields)
    except ValueError as error:
        raise InputError(re.sub(r"`(\w+)`", r"--\1", str(error))) from None


def _configure(run: _Run, given: dict[str, Any], base: dict[str, int]) -> mdlm.Config:
    """`base` with the given flags on top, if that is a model that can run here."""
    flags = {name: value for name, value in given.items() if name in _MODEL_FLAGS}
    base = base | {"diff_blocks_num": 1} if "block_size" in flags else base
    config = _checked(mdlm.Config, **{"kv_heads": (base | flags)["heads"]} | base | flags)
    cpu, L, ring = run.device == "cpu", config.seq_len, run.context_parallel
    _require(config.vocab_size <= _MOST["vocab_size"], "--vocab_size must be 1,048,576 at most")
    _require(cpu or config.dim % 8 == config.mlp_dim % 8 == 0, "8 must divide --dim and --mlp_dim")
    _require(cpu or config.head_dim in (16, 32, 64, 128), "--head_dim must be 16, 32, 64 or 128")
    idle = "experts_per_token" in flags and not config.experts
    _require(not idle, "--experts_per_token needs --experts")
    _require(L % ring == 0, f"--context_parallel {ring} must divide --seq_len {L}")
    for name in ("block_size", "conv_width"):
        _require(ring == 1 or not vars(config)[name], f"--context_parallel cannot split --{name}")
    held = L // ring * (2 if config.block_size else 1)  # tokens of a row that go through this rank
    _fill(run, micro_batch_size=max(1, (8_192 if cpu else 131_072) // held // 2 * 2))
    return config


class _Saved(NamedTuple):
    config: dict[str, int]
    weights: mdlm.Weights
    state: mdlm.Weights
    info: dict[str, Any]
    tokenizer: data.Tokenizer | None


def _load(name: Any, run: _Run, given: dict[str, Any]) -> _Saved:
    """Ours or cupydiff's. The flags may give another length, and a tokenizer if it has none."""
    arrays, info = data.load_checkpoint(name)
    arrays = {key: x.astype(np.float32, copy=False) for key, x in arrays.items()}
    try:
        if info:
            config = mdlm.Config(**info["config"])
        else:
            config, arrays = mdlm.from_cupydiff(arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{name} is no whole checkpoint (at {error}): take another") from None
    _check_tensors(name, arrays, shapes := mdlm.weight_shapes(config))
    _check_same(name, given, {k: v for k, v in vars(config).items() if k != "seq_len"})
    tokenizer = data.load_tokenizer(run.tokenizer) if run.tokenizer else None
    if spec := info.get("tokenizer"):
        same = not tokenizer or tokenizer.spec == spec
        _require(same, f"{name} was trained with another --tokenizer: leave the flag out")
        tokenizer = tokenizer or data.Tokenizer(spec)
    return _Saved(vars(config), {key: arrays.pop(key) for key in shapes}, arrays, info, tokenizer)


def _check_tensors(name: Any, arrays: mdlm.Weights, shapes: dict[str, Any]) -> None:
    for key, shape in shapes.items():
        if key not in arrays or arrays[key].shape != shape or not np.isfinite(arrays[key]).all():
            raise InputError(f"{name} has no finite {key} of shape {shape}: take another")


def _check_same(name: Any, now: dict[str, Any], then: dict[str, Any]) -> None:
    for key in then:
        if now.get(key, then[key]) != then[key]:
            raise InputError(f"{name} has --{key} {then[key]}, not {now[key]}: keep that value")


def _open_corpus(run: _Run, saved: _Saved | None) -> data.Corpus:
    tokenizer = saved.tokenizer if saved else run.tokenizer and data.load_tokenizer(run.tokenizer)
    corpus = data.open_corpus(run.data, tokenizer or None, run.token_dtype, run.hf_dataset)
    if saved and not tokenizer and corpus.is_text:
        raise InputError("the checkpoint has no tokenizer to read text with: pass --tokenizer")
    return corpus


# ---- --mode eval, --mode sample and --mode prepare -----------------------------------------------


def _eval(run: _Run, given: dict[str, Any], ranks: _Ranks) -> dict[str, Any]:
    """Every row of the split, and a small split several times over with new noise."""
    saved = _load(run.checkpoint, run, given)
    corpus, config = _open_corpus(run, saved), _configure(run, given, saved.config)
    known = run.data or run.hf_dataset or saved.info.get("data") == corpus.fingerprint()
    _require(known, "--mode eval needs --data: this model did not learn the built-in corpus")
    shards = corpus.val if run.split == "val" else corpus.train + corpus.instruct + corpus.val
    _require(shards, f"{run.data} is too short to hold anything out: pass --split all")
    _fill(run, batch_size=run.micro_batch_size * ranks.size)
    rows = data.Rows(shards, config.seq_len, config.vocab_size, run.seed, windows=False)
    model = _Model(run, config, ranks, saved.weights)
    passes = -(-max(2**18 // config.seq_len, 64) // len(rows))
    part = "all of it" if run.split == "all" else "the held-out part (--split all scores all)"
    ranks.say(f"{model.describe()}\ndata    {corpus.source}: {part}")
    nelbo, error, tokens = model.evaluate(rows, passes * len(rows))
    tokenizer, tokens = corpus.tokenizer, tokens // passes
    size = tokenizer and sum(tokenizer.count_bytes(shard.tokens()) for shard in shards)
    return {
        "val_nelbo": nelbo,
        "val_stderr": error,
        "perplexity": math.exp(min(nelbo, 700)),
        "bits_per_byte": nelbo * tokens / size / math.log(2) if size else None,
        "tokens": tokens,
    }


def _printable(text: str) -> str:
    """Control characters as escapes, so that a model's output cannot steer a terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def _spelt(tokenizer: data.Tokenizer | None) -> int | None:
    """How many ids have a text. A model's vocabulary can be larger."""
    return tokenizer.vocab_size - 1 if tokenizer else None


def _text(ids: np.ndarray, tokenizer: data.Tokenizer | None, mask_id: int, given: int) -> str:
    """A canvas as text, up to the first end of a document after its `given` first places."""
    if tokenizer is None:
        return " ".join("░" if token == mask_id else str(token) for token in ids)
    ends = given + np.flatnonzero(ids[given:] == tokenizer.end)
    ids = ids[: ends[0]] if len(ends) and mask_id not in ids else ids
    runs = ((hole, list(run)) for hole, run in itertools.groupby(ids, lambda x: x == mask_id))
    return "".join("░" * len(run) if hole else tokenizer.decode(run) for hole, run in runs)


def _canvas(run: _Run, config: mdlm.Config, tokenizer: data.Tokenizer | None) -> list[int]:
    """The prompt's ids, with the mask for each hole."""
    ids: list[int] = []
    pieces = re.split(r"\[MASK(?: ?\* ?(\d{1,9}))?\]", run.prompt or "")  # text, count, ..., text
    for text, count in itertools.zip_longest(pieces[::2], pieces[1::2], fillvalue="0"):
        _require(tokenizer or not text, "the checkpoint has no tokenizer: pass --tokenizer")
        given = tokenizer.encode(text).tolist() if tokenizer else []
        _require(max(given, default=0) < config.mask_id, "the model lacks a token of --prompt")
        _require(len(ids) + int(count or 1) <= _MOST["length"], "--prompt has too many holes")
        ids += given + [config.mask_id] * int(count or 1)
    _fill(run, length=0 if config.mask_id in ids else max(min(config.seq_len, 256) - len(ids), 32))
    _require(run.length or config.mask_id in ids, "nothing to fill: raise --length, or add [MASK]")
    return ids + [config.mask_id] * run.length


def _trace(text: str, drawn: int) -> int:
    """Show one step. On a terminal it replaces the `drawn` lines of the step before."""
    text = _printable(text).replace("\n", "↵").replace("\t", " ")
    if not sys.stderr.isatty():
        print(text, file=sys.stderr)
        return 0
    width, height = (size or 80 for size in os.get_terminal_size(sys.stderr.fileno()))
    lines = [text[i : i + width] + "\n" for i in range(0, len(text), width)][: height - 1]
    up, clear, no_wrap, wrap = "\x1b[A" * drawn, "\x1b[J", "\x1b[?7l", "\x1b[?7h"
    print(up, clear, no_wrap, *lines, wrap, sep="", end="", file=sys.stderr, flush=True)
    return len(lines)


def _sample(run: _Run, given: dict[str, Any], ranks: _Ranks) -> dict[str, Any]:
    saved = _load(run.checkpoint, run, given)
    config, tokenizer = _configure(run, given, saved.config), saved.tokenizer
    canvas = np.array([_canvas(run, config, tokenizer)], np.int32).repeat(run.num_samples, 0)
    kept = max(np.flatnonzero(canvas[0] != config.mask_id).tolist(), default=-1) + 1
    _fill(run, order="confidence" if run.threshold else "random")
    fields = {name: x for name, x in vars(run).items() if hasattr(mdlm.Sampling, name)}
    how = _checked(mdlm.Sampling, **fields, candidates=_spelt(tokenizer))
    _require(config.block_size or not run.no_cache, "--no_cache needs a model with --block_size")
    model = _Model(run, config, ranks, saved.weights)
    drawn, tally, start = 0, Counter[str](), time.perf_counter()
    for ids in mdlm.generate(model.weights, config, canvas, how, model.call, tally):
        if run.trace:
            drawn = _trace(_text(ids[0], tokenizer, config.mask_id, kept), drawn)
    if how.speculate:
        ranks.say(f"{tally['accepted']} of {tally['drafts']} drafts were accepted")
    return {
        "texts": [_text(row, tokenizer, config.mask_id, kept) for row in ids],
        "ids": ids.tolist(),
        **tally,
        "seconds": round(time.perf_counter() - start, 3),
    }


def _prepare(run: _Run, given: dict[str, Any], ranks: _Ranks) -> dict[str, Any]:
    tokenizer = data.load_tokenizer(run.tokenizer or "bytes")
    with ranks.bar(unit=" tokens", unit_scale=True, delay=1) as bar:
        tokens, source = data.prepare(run.data, tokenizer, run.out, progress=bar.update)
    return {"source": source, "out": run.out, "tokens": tokens, "vocab_size": tokenizer.vocab_size}


# ---- --mode bench --------------------------------------------------------------------------------


def _bench(run: _Run, given: dict[str, Any], ranks: _Ranks) -> dict[str, Any]:
    """Whole steps, from masking to the update, on random tokens. The weights are randomised, since
    zero gates give zero gradients, and a GPU multiplies zeros faster."""
    if run.profile and run.device == "cpu":
        raise InputError("--profile times GPU kernels: leave it out on a CPU")
    _fill(run, preset="base" if run.device == "cuda" else "tiny")
    if run.preset == "base":
        _fill(run, batch_size=64 * ranks.groups, bench_steps=21)
    _fill(run, bench_steps=100)
    config = _configure(run, given, _preset(run, 49_152 if run.preset == "base" else 258))
    trainer = _Trainer(run, config, ranks, mdlm.init_weights(config, run.seed, randomise=True))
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
        trainer.replay = False
        with _profiled(bands) as table:
            seconds_per_step(bands)
        ranks.say(f"{'op':30}{'ms':>8}{'floor':>8}")
        for name, (ms, floor) in sorted(table.items(), key=lambda item: -item[1][0]):
            ranks.say(f"{name:30}{ms:8.2f}{floor:8.2f}")
        result["profile"] = table
    return result


# ---- --profile: each op's time, beside the least that the chip could take ------------------------

_PRODUCTS: dict[str, Callable[..., float]] = {  # multiply-adds, from an op's arguments
    "matmul": lambda x, w, *_, **__: x.size * w.shape[-1] * (len(w) if x.ndim < w.ndim else 1),
    "matmul_backward": lambda dy, x, w: 2 * dy.size * len(w),
    "swiglu": lambda x, w, *_: 1.5 * x.size * w.shape[1],
    "swiglu_backward": lambda dy, x, w, *_: 3 * x.size * w.shape[1],
    "experts": lambda x, scores, chosen, up, *_: 2 * scores.size * up[0].size,
    "experts_backward": lambda dy, scores, up, *_: 4 * scores.size * up[0].size,
    "attention": lambda q, k, *_, mask=None: 2 * q.size * _keys_seen(k, mask),
    "attention_backward": lambda dout, q, k, *_, mask=None, **__: 4 * q.size * _keys_seen(k, mask),
    "chunked_linear_loss_backward": lambda dloss, x, table, *_: 3 * x.size * len(table),
    "muon_step": lambda ws, *_: sum(
        5 * w.size * (side := min(w.shape[-2:])) * (2 + side / max(w.shape[-2:]))
        for w in ws.values()
    ),
}
_BYTES: dict[str, Callable[..., float]] = {  # for ops that do not just read and write all once
    "embed": lambda table, ids, *_: 2 * ids.size * table[0].nbytes,
    "qk_norm_rope": lambda qkv, *args: 2 * _qk_bytes(qkv, args[-1]),
    "qk_norm_rope_backward": lambda dqkv, *args: 3 * _qk_bytes(dqkv, args[-1]),
    "muon_step": lambda ws, *_: 5 * sum(w.nbytes for w in ws.values()),
    "adamw_step": lambda ws, *_: 7 * sum(w.nbytes for w in ws.values()),
}


def _keys_seen(k: Array, mask: Any) -> float:
    return np.diff(mask.ranges).clip(0).sum() / mask.shape[0] if mask else k.shape[1]


def _qk_bytes(qkv: Array, heads: int) -> int:
    return sum(x.nbytes for x in kernels.split_heads(qkv, heads)[:2])


@contextlib.contextmanager
def _profiled(steps: int) -> Iterator[dict[str, list[float]]]:
    """Time each op, and yield {op: [milliseconds a step, floor]}. The floor is the longer of its
    bytes at the speed of a large copy, and its arithmetic at the speed of a large product."""
    stream, calls, depth = cp.cuda.get_current_stream(), [], [0]

    def nbytes(x: Any) -> int:
        return sum(map(nbytes, x)) if isinstance(x, tuple) else getattr(x, "nbytes", 0)

    def timed(name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start, depth[0] = stream.record(cp.cuda.Event()), depth[0] + 1
        result, depth[0] = op(*args, **kwargs), depth[0] - 1
        if not depth[0]:  # an op inside another belongs to the outer one
            size = _BYTES[name](*args) if name in _BYTES else nbytes((args, result))
            work = _PRODUCTS[name](*args, **kwargs) if name in _PRODUCTS else 0
            calls.append((name, start, stream.record(cp.cuda.Event()), size, work))
        return result

    def ceiling(op: Callable[[], Any]) -> float:
        events = [(op(), stream.record(cp.cuda.Event()))[1] for _ in range(201)]
        stream.synchronize()
        return cp.cuda.get_elapsed_time(events[100], events[200]) / 100

    x, y = kernels.for_products(cp.random.default_rng(0).standard_normal((2, 8192, 8192), "f"))
    product = ceiling(lambda: kernels.matmul(x, y)) / len(x) ** 3
    copy = ceiling(lambda: x.data.copy_from_device_async(y.data, x.nbytes)) / (2 * x.nbytes)
    names = "embed adaln_norm qk_norm_rope matmul swiglu attention chunked_linear_loss".split()
    names += ["causal_conv", "route", "experts"]
    names += [f"{name}_backward" for name in names] + ["clipping", "muon_step", "adamw_step"]
    ops = [(m, n, getattr(m, n)) for m in (kernels, mdlm, optim) for n in names if hasattr(m, n)]
    for module, name, op in ops:
        setattr(module, name, functools.partial(timed, name, op))
    table: dict[str, list[float]] = {}
    yield table
    for module, name, op in ops:
        setattr(module, name, op)
    for name, start, stop, size, work in calls:
        times = np.array([cp.cuda.get_elapsed_time(start, stop), max(size * copy, work * product)])
        table[name] = (times / steps + table.get(name, 0.0)).round(4).tolist()


# ---- Ranks ---------------------------------------------------------------------------------------

# Exit statuses, beside 128 + the number of a signal that stopped the run.
_FAILED, _BAD_INPUT, _NOT_UPLOADED, _LOST = 1, 2, 3, 4  # lost: only because another rank ended


def _leave(status: int, message: str) -> NoReturn:
    """End at once, with one line. Under `_spawn`, the line goes to the parent, which picks one."""
    line = _printable(" ".join(f"mdlm: {message}".splitlines())) + "\n"
    descriptor = 0 if "MDLM_JOB" in os.environ else 2  # a rank's standard input is a socket to it
    with contextlib.suppress(OSError):  # nobody is listening
        os.write(descriptor, line.encode(errors="backslashreplace"))
    os._exit(status)


class _Stop(Exception):
    """All ranks have agreed to stop. The arguments are `_leave`'s."""


def _on_signals(handler: Callable[[int, Any], None]) -> None:
    """Ctrl-C, SIGTERM, and a closed terminal unless nohup has said to ignore that."""
    for number in signal.Signals:
        hangup = number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN
        if hangup or number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)


def _spawn(count: int, argv: list[str]) -> int:
    """Run this command as `count` ranks, and end them all if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | dict(os.environ)
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port - 1), "WORLD_SIZE": str(count)}
    env |= {"MDLM_JOB": secrets.token_hex()}
    ranks, lines = [], []
    for rank in map(str, range(count)):
        ours, theirs = socket.socketpair()  # it closes if we die, and the rank then ends itself
        command, own = [sys.executable, __file__, *argv], env | {"RANK": rank, "LOCAL_RANK": rank}
        with theirs:
            line = theirs.fileno()
            ranks.append(subprocess.Popen(command, env=own, stdin=line, start_new_session=True))
        lines.append(ours.makefile())

    def pass_on(number: int, _: Any) -> None:
        for process in ranks:
            process.send_signal(number)

    _on_signals(pass_on)
    deadline = math.inf
    while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(statuses):  # a moment more, for the rank that is at fault to say so
            deadline = min(deadline, time.monotonic() + 2)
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


class _Ranks:
    """This process's place in the job. Rank 0 has a TCP link to each of the others, which carries
    raw bytes only: small agreements, NCCL's id, and on a CPU the gradients too."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.rank = _from_environment("RANK", "SLURM_PROCID", 0)
        self.size = _from_environment("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)
        self.local_rank = _from_environment("LOCAL_RANK", "SLURM_LOCALID", self.rank)
        _require(self.rank < self.size, f"RANK {self.rank} needs a larger WORLD_SIZE")
        self._flags, self._share_gpu = sorted(given.items()), given.get("share_gpu")
        # The ranks of a ring share their rows, and count as one group. Otherwise each rank is one.
        self.width = width = given.get("context_parallel", 1)
        self.ring = mdlm.Ring(self.rank % width, width, self._shift) if width > 1 else None
        self.group, self.groups = self.rank // width, self.size // width
        self._links: dict[int, socket.socket] = {}
        self._nccl: Any = None
        self._signal, self._interruptible, self._closing = 0, False, False

    def say(self, line: str) -> None:
        if self.rank == 0:
            tqdm.write(line, file=sys.stderr)

    def bar(self, **options: Any) -> tqdm:
        pause = 0.1 if sys.stderr.isatty() else 10
        return tqdm(disable=self.rank > 0, mininterval=pause, **options)

    def connect(self, device: str) -> None:
        if device == "cuda":
            gpus, gpu = cp.cuda.runtime.getDeviceCount(), 0 if self._share_gpu else self.local_rank
            if gpu >= gpus:
                raise InputError(f"more ranks than the {gpus} GPU(s) here: lower --nproc")
            cp.cuda.Device(gpu).use()
            # The default stream cannot record a graph. CuPy forgets `use()` after some copies.
            cp.cuda.Stream(non_blocking=True).__enter__()
        if self.size > 1:
            self._link_up()
        if self.size > 1 and device == "cuda":
            self._start_nccl()

    def _link_up(self) -> None:
        if not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise InputError("several ranks need MASTER_ADDR and MASTER_PORT: export them")
        port = _from_environment("MASTER_PORT", "", 0) + 1  # torchrun holds that port itself
        address, deadline = (os.environ["MASTER_ADDR"], port), time.monotonic() + 600
        job = hashlib.sha256(repr((os.environ.get("MDLM_JOB"), self.size, self._flags)).encode())
        greetings = [job.digest() + rank.to_bytes(4) for rank in range(self.size)]
        if "MDLM_JOB" not in os.environ:
            self.say(f"ranks   waiting at {address[0]}:{port} for {self.size} with the same flags")
        server = socket.create_server(address) if self.rank == 0 else None
        with server or contextlib.nullcontext():
            while len(self._links) < (self.size - 1 if server else 1):
                if time.monotonic() > deadline:
                    raise InputError(f"not all ranks met at {address}: give each the same flags")
                with contextlib.suppress(TimeoutError, ConnectionError):  # early, or a stranger
                    if server:
                        server.settimeout(1)
                        link = server.accept()[0]
                        link.settimeout(1)
                        if (greeting := link.recv(len(greetings[0]))) in greetings[1:]:
                            link.sendall(greetings[0])
                            self._links[greetings.index(greeting)] = link
                    else:
                        time.sleep(0.05)
                        link = socket.create_connection(address, timeout=600)
                        link.sendall(greetings[self.rank])
                        if link.recv(len(greetings[0])) == greetings[0]:
                            self._links[0] = link
        for link in self._links.values():
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _start_nccl(self) -> None:
        from cupy.cuda import nccl

        if not nccl.available:
            raise InputError('CuPy cannot load NCCL: pip install ".[cuda]" brings it')
        if self._share_gpu:  # NCCL allows one rank a GPU on each host, so each poses as a host
            os.environ.update(NCCL_HOSTID=f"rank{self.rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ.update(NCCL_IB_DISABLE="1")
        threading.Thread(target=self._watch, daemon=True).start()
        unique = self._broadcast(nccl.get_unique_id() if self.rank == 0 else b"", 128, sender=0)
        self._nccl = nccl.NcclCommunicator(self.size, unique, self.rank)
        self._stream = cp.cuda.Stream(non_blocking=True, priority=-1)

    def _watch(self) -> None:
        """NCCL would wait for a dead rank for ever."""
        poll, rank_of = select.poll(), {link.fileno(): rank for rank, link in self._links.items()}
        for descriptor in rank_of:
            poll.register(descriptor, select.POLLRDHUP)
        rank = rank_of[poll.poll()[0][0]]
        if not self._closing:
            _leave(_LOST, f"rank {rank} is gone")

    def _talk(self, rank: int, x: np.ndarray, send: bool) -> np.ndarray:
        link, left = self._links[rank], x.data.cast("B")
        with contextlib.suppress(ConnectionError):
            while left and (done := link.send(left) if send else link.recv_into(left)):
                left = left[done:]
        if left:
            _leave(_LOST, f"rank {rank} is gone")
        return x

    def sum(self, x: Array) -> Array:
        """Replace a contiguous array by its sum over the ranks. On a GPU this only starts the sum,
        beside whatever is launched next: `wait` comes before the first use of it."""
        if not isinstance(x, np.ndarray):
            if self._nccl:
                self._stream.wait_event(cp.cuda.get_current_stream().record())
                float32, add = cp.cuda.nccl.NCCL_FLOAT32, cp.cuda.nccl.NCCL_SUM
                self._nccl.allReduce(x.data.ptr, x.data.ptr, x.size, float32, add, self._stream.ptr)
        elif self.rank == 0:
            for rank in sorted(self._links):
                x += self._talk(rank, np.empty_like(x), send=False)
            for rank in self._links:
                self._talk(rank, x, send=True)
        else:
            self._talk(0, self._talk(0, x, send=True), send=False)
        return x

    def _shift(self, x: Array) -> Array:
        """Send x to the next rank of this ring, and return what the one before has sent."""
        after, before = (self.group * self.width + (self.rank + n) % self.width for n in (1, -1))
        if isinstance(x, np.ndarray):  # slow, and only there to be tested without a GPU
            letters = np.zeros((self.size, *x.shape), x.dtype)
            letters[after] = x
            return self.sum(letters)[self.rank].copy()
        received, nccl, stream = cp.empty_like(x), cp.cuda.nccl, cp.cuda.get_current_stream().ptr
        nccl.groupStart()
        self._nccl.send(x.data.ptr, x.nbytes, nccl.NCCL_UINT8, after, stream)
        self._nccl.recv(received.data.ptr, x.nbytes, nccl.NCCL_UINT8, before, stream)
        nccl.groupEnd()
        return received

    def wait(self) -> None:
        if self._nccl:
            cp.cuda.get_current_stream().wait_event(self._stream.record())

    def on_signal(self, number: int, _: Any) -> None:
        """The job stops in the next `together`, or in the one that is running."""
        self._signal, interrupt, self._interruptible = number, self._interruptible, False
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        if interrupt:
            raise KeyboardInterrupt

    def together(self, work: Callable[[], Any]) -> Any:
        """work(), which must change no weight. If a signal or bad data stops it on one rank, all
        ranks raise `_Stop` here: at the same step, which can then be saved."""
        result, status, message = None, 0, ""
        try:
            self._interruptible = True
            result = None if self._signal else work()
            self._interruptible = False
        except (InputError, OSError) as error:
            status, message, self._interruptible = _BAD_INPUT, str(error), False
        except KeyboardInterrupt:
            self._signal = self._signal or signal.SIGINT
        if self._signal:
            status, message = 128 + self._signal, f"stopped by {signal.Signals(self._signal).name}"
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
        self._closing = True
        self.sum(np.zeros(1))


# ---- The command line ----------------------------------------------------------------------------


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def _program() -> str:
    return "mdlm" if Path(sys.argv[0]).stem == "mdlm" else f"python {sys.argv[0]}"


def _flags() -> dict[str, dict[str, Any]]:
    """All that is known of each flag, with its default written into its help."""
    types, flags = get_type_hints(_Run), {}
    for name, field in (_Run.__dataclass_fields__ | _MODEL_FLAGS).items():
        flag = flags[name] = {"type": types.get(name, int), **field.metadata}
        by_preset = [(mdlm.PRESETS[p] | _SCHEDULES[p]).get(name) for p in _SCHEDULES]
        default = " | ".join(map(str, by_preset)) if by_preset[0] else field.default
        if flag["type"] is not bool and "default" not in flag["help"]:
            flag["help"] += f" (default: {'none' if default is None else default})"
    return flags


_ABOUT = """Train, evaluate and sample a masked diffusion language model.

Defaults such as 64 | 256 | 2048 are those of the presets tiny | small | base. Text gets tiny on a
CPU and small on a GPU. Token shards get base, and so does the bench on a GPU."""


def _parse(argv: list[str]) -> tuple[_Run, dict[str, Any]]:
    """The run, and the flags that were given."""
    parser = _Parser(
        usage=f"{_program().replace('%', '%%')} [--mode MODE] [flags]",
        description=_ABOUT,
        epilog="examples:\n" + __doc__.split("\n\n")[1].replace("python launch.py", _program()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    flags, group = _flags(), functools.cache(parser.add_argument_group)
    for name, flag in flags.items():
        kind: Any = {"type": flag["type"], "choices": flag.get("choices")}
        kind["metavar"] = None if kind["choices"] else {int: "N", float: "X"}.get(flag["type"])
        kind = {"action": "store_true"} if flag["type"] is bool else kind
        names = f"--{name}", *flag.get("alias", "").split()
        group(flag["group"]).add_argument(*names, help=flag["help"], **kind)
    given = vars(parser.parse_args(argv))
    run = _Run(**{name: value for name, value in given.items() if name not in _MODEL_FLAGS})
    for name, value in given.items():
        least, most = flags[name]["within"][0], _MOST.get(name, flags[name]["within"][1])
        if run.mode not in flags[name]["modes"].split():
            raise InputError(f"--{name} has no effect with --mode {run.mode}: leave it out")
        if type(value) in (int, float) and not least <= value <= most:
            raise InputError(f"--{name} is {value}: give a number from {least} to {most:,}")
    _require(run.checkpoint or run.mode not in ("eval", "sample"), f"{run.mode} needs --checkpoint")
    _require(run.checkpoint_dir or not run.resume, "--resume needs the run's --checkpoint_dir")
    _require(run.checkpoint or not run.start_step, "--start_step needs a --checkpoint")
    truncated = {"top_k", "top_p"} & set(given)
    _require(run.temperature or not truncated, "--temperature 0 takes no --top_k or --top_p")
    return run, given


def _pick_device(run: _Run, loud: bool) -> None:
    present = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    installed = find_spec("cupy") and find_spec("triton")
    remedy = 'run pip install ".[cuda]" in the project, or ".[cuda13]" for CUDA 13'
    if run.device == "cuda" and not installed:
        raise InputError(f"--device cuda needs CuPy and Triton: {remedy}")
    if run.device is None and present and not installed and loud:
        print(f"This machine has an NVIDIA GPU. To use it, {remedy}.", file=sys.stderr)
    _fill(run, device="cuda" if installed and (present or cp.cuda.is_available()) else "cpu")
    if run.device == "cuda" and not cp.cuda.is_available():
        raise InputError("CuPy finds no usable GPU: check the driver, or pass --device cpu")
    if run.share_gpu and run.device == "cpu":
        raise InputError("--share_gpu has no effect on a CPU: leave it out")


def _run(run: _Run, given: dict[str, Any], ranks: _Ranks) -> None:
    _require(ranks.size % ranks.width == 0, f"--context_parallel must divide {ranks.size} rank(s)")
    if run.mode != "prepare":
        _pick_device(run, loud=ranks.rank == 0)
        ranks.connect(run.device)
    # The Hub's library would draw over our bar, and its log can quote a token.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_VERBOSITY="critical")
    modes = dict(train=_train, bench=_bench, eval=_eval, sample=_sample, prepare=_prepare)
    with np.errstate(over="ignore", invalid="ignore"):  # the results are checked instead
        result = modes[run.mode](run, given, ranks)
    ranks.close()
    ending = result.pop("ending", None)
    result |= {"world_size": ranks.size, "backend": "triton" if run.device == "cuda" else "numpy"}
    if ranks.rank == 0:
        lines = [f"{key:14}{value}" for key, value in result.items() if key != "profile"]
        plain = "\n\n----\n\n".join(result["texts"]) if "texts" in result else "\n".join(lines)
        print(json.dumps(result) if run.json else _printable(plain), flush=True)
    if ending:
        raise _Stop(*ending)


def main(argv: list[str] | None = None) -> int:
    """The command. It owns its process: it takes the signals, and ends the process on a failure."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        run, given = _parse(argv)
        ranks = _Ranks(given)
        _require(ranks.size == 1 or run.mode in _BATCHES, f"--mode {run.mode} takes one process")
        if "MDLM_JOB" in os.environ:  # end when the parent does
            threading.Thread(target=lambda: os.read(0, 1) or os._exit(_LOST), daemon=True).start()
        elif run.nproc > 1:
            _require(ranks.size == 1, "srun or torchrun starts the ranks: leave out --nproc")
            return _spawn(run.nproc, argv)
        _run(run, given, ranks)
    except _Stop as stop:
        _leave(*stop.args)
    except (InputError, OSError, UnicodeError) as error:
        _leave(_BAD_INPUT, str(error))
    except MemoryError:
        flag = "--num_samples" if run.mode == "sample" else "--micro_batch_size"
        _leave(_BAD_INPUT, f"out of memory: lower {flag}, or the model's size")
    except FloatingPointError as error:
        _leave(_FAILED, str(error))
    except KeyboardInterrupt:
        _leave(128 + signal.SIGINT, "interrupted")
    return 0


if __name__ == "__main__":
    sys.exit(main())
