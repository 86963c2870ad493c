"""Trains a masked diffusion language model, on a CPU, on a GPU, or on eight.

    python launch.py --data input.txt --nproc 8

Read the lesson at the top of mdlm.py first. The core of this file is a whole trainer:

    The recipe      the defaults of a run
    A step          mask, find the gradients, sum them over the ranks, clip, update
    --plain         the same step, on the lesson's own functions
    The loop        take rows, step, and now and then validate, log and save
    Ranks           how several processes share a step, and how they are started
    `plain_main`    the command line, which hands the loop its data, its trainer and its ranks

Begin at `PlainTrainer.step`, where "plain" means with no extension. These are a step's calls:

    Run.train -> PlainTrainer.step -> _mask             -> mdlm.text_noise, mdlm.hide
                                      _add_gradients    -> mdlm.loss_and_grads
                                      _sum_over_ranks   -> Ranks.sum
                                      _update, _move    -> optim.clipping, muon_step, adamw_step

The core needs numpy, safetensors, ml_dtypes and threadpoolctl. On GPUs it also needs CuPy 14.2,
Triton 3.6 or later, and NCCL.

Below the core's line, unless this copy was cut there, are the library and the full command,
which runs the same loop.
"""

from __future__ import annotations

import os
import signal
import sys
import time

_STARTED = time.perf_counter()


def _interrupted(*_: object) -> NoReturn:
    os.write(2, b"mdlm: interrupted\n")
    os._exit(130)


# The imports below take a second, in which the command should not answer Ctrl-C with a traceback.
if __name__ == "__main__" or os.path.basename(sys.argv[0]) == "mdlm":
    signal.signal(signal.SIGINT, _interrupted)

import argparse
import contextlib
import functools
import math
import multiprocessing
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

if TYPE_CHECKING or not __package__:
    sys.path.insert(0, str(Path(__file__).parent))  # however this file was loaded
    import data, kernels, mdlm, optim  # noqa: E401, I001
else:  # installed, or copied into a package
    from . import data, kernels, mdlm, optim
if find_spec("cupy"):
    import cupy as cp

_Array: TypeAlias = kernels.Array
_Values: TypeAlias = dict[str, Any]  # settings by name, or what goes into JSON
_T = TypeVar("_T")


def _require(holds: object, message: str) -> None:
    if not holds:
        raise data.InputError(message)


# ---- The recipe ----------------------------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class Settings(mdlm.Checked):
    """How to train. `recipe` has the defaults."""

    total_steps: int = mdlm.setting("optimizer steps")
    batch_size: int = mdlm.setting("rows in a step, or samples at a time", most=2**20)
    micro_batch_size: int = mdlm.setting("rows at a time (default: 131,072 tokens; CPU 8,192)")
    seed: int = mdlm.setting("of the weights, the rows and the noise", 0, least=0)
    muon_lr: float = mdlm.setting("for the layers' matrices; 0 gives them to AdamW", least=0)
    adamw_lr: float = mdlm.setting("for all other weights", least=0)
    weight_decay: float = mdlm.setting("for matrices only", least=0)
    warmup_steps: int = mdlm.setting("over which the rates rise", least=0)
    cooldown: float = mdlm.setting("last part, in which rates fall; 0: a cosine", least=0, most=1)
    bell: float = mdlm.setting("masked fractions follow Beta(X, X); 1: flat", least=1e-3, most=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.warmup_steps <= self.total_steps, "`warmup_steps` must fit in `total_steps`")


RUNS = {  # of each preset
    "tiny": {"total_steps": 400, "batch_size": 32},
    "small": {"total_steps": 3_180, "batch_size": 64},
    "base": {"total_steps": 85_000, "batch_size": 512},
}


def recipe(config: mdlm.Config, device: str, total_steps: int, batch_size: int) -> _Values:
    """The `Settings` of a run from fresh weights. The rates suit any width: a step of Muon has the
    same effect at each, and `mdlm.adamw_factors` scales AdamW's."""
    return {
        "total_steps": total_steps,
        "batch_size": batch_size,
        "micro_batch_size": _rows_that_fit(config, device, config.seq_len),
        "muon_lr": 0.03,
        "adamw_lr": 0.003,
        # Weight decay forgets old steps, and a long run should remember more of them.
        "weight_decay": 0.07 * math.sqrt(3_180 / max(total_steps, 3_180)),
        "warmup_steps": min(total_steps // 20, 2_000),
        "cooldown": 0.8,
        # Each of several bands has a narrow range of noise already, and so wants a flatter bell.
        "bell": 16 if config.diff_blocks_num == 1 else 2,
    }


def _rows_that_fit(config: mdlm.Config, device: str, length: int) -> int:
    """A micro-batch is 131,072 tokens on a GPU and 8,192 on a CPU, and fewer in a large model."""
    cost = max(length, length * config.layers_per_block * config.dim // 6144)  # 6 layers of 1024
    rows = (131_072 if device == "cuda" else 8_192) // cost
    return max(1, rows - rows % 2)  # rows are masked in couples


def _default_preset(is_text: bool, device: str) -> str:
    """Whoever has made shards has a large corpus."""
    if not is_text:
        return "base"
    return "tiny" if device == "cpu" else "small"


def _sizes(preset: str, said: _Values) -> _Values:
    """The preset's sizes. A `depth` overrides those, and sizes that are named override both."""
    sizes = mdlm.PRESETS[preset] | (mdlm.sizes_at_depth(said["depth"]) if said.get("depth") else {})
    sizes["kv_heads"] = said.get("heads", sizes["heads"])
    return sizes | _fields_of(mdlm.Config, said)


def _fields_of(kind: type, values: Mapping[str, object]) -> _Values:
    """Those of the values that this dataclass has a field for."""
    return {x.name: values[x.name] for x in fields(kind) if x.name in values}


# ---- A step --------------------------------------------------------------------------------------
#
# A *rank* is one of the processes of a job, with a GPU of its own. Each takes a slice of a step's
# rows. Until their section, one call is all there is to know: `ranks.sum(x)` adds an array up over
# the ranks, and with one rank it does nothing.


class PlainTrainer:
    """Trains `weights` in place. They have all bands, as NumPy's arrays or as CuPy's."""

    def __init__(
        self,
        config: mdlm.Config,
        weights: mdlm.Weights,
        settings: Settings,
        ranks: Ranks,
        mix: mdlm.Mix | None = None,
    ) -> None:
        self.config = config
        self.weights = weights
        self.settings = settings
        self.ranks = ranks
        self.steps_taken = 0
        self.state = _fresh_state(config, weights, settings)  # the optimizers'
        self._xp = kernels.array_module(weights["embedding"])
        self._graphs = None if self._xp is np else kernels.Graphs()

        # How it runs the model: for a step, for a validation, and for a sample.
        self._mix = mix or mdlm.full_mix(config, weights)
        self._hide: Callable[..., Any] = functools.partial(mdlm.hide, config)
        self._narrow = mdlm.for_products
        self.score: Callable[..., np.ndarray] = functools.partial(mdlm.score_text, weights, config)
        self.scored_at_once = min(settings.micro_batch_size, settings.batch_size // ranks.size or 1)
        # Between steps the graphs' memory is idle. In this context, new arrays borrow it.
        self.scratch: Any = self._graphs.scratch if self._graphs else contextlib.nullcontext
        self.sample: Callable[..., np.ndarray] = functools.partial(mdlm.sample, weights, config)

        # What a step finds. Python waits for the GPU only when it reads one of these.
        self._sums = _Sums(config, weights)
        self.grads = self._sums.grads  # named as `mdlm.select_band` names
        self.grad_norm = self._xp.zeros((), np.float32)  # before clipping
        self._real = 1.0  # this rank's tokens that are no padding / all ranks' places

    def step(self, rows: np.ndarray) -> _Array:
        """One step, on this rank's slice (B, L) of its rows. Returns their nats for each token."""
        self._sums.clear()
        for batch in self._mask(rows):
            self._call(self._add_gradients, self._sums, self.band, self._mix, *batch)
        self._sum_over_ranks()

        # The rates go in as an array, so that they can change while a graph stays the same.
        full_rates = np.array([self.settings.muon_lr, self.settings.adamw_lr], np.float32)
        self._call(self._update, self.band, full_rates * self.rate_factor(self.steps_taken))
        self.steps_taken += 1
        return self._sums.loss / np.float32(self._real or 1)

    @property
    def band(self) -> int:
        """A step trains one band, and they follow each other."""
        return self.steps_taken % self.config.diff_blocks_num

    def _mask(self, rows: np.ndarray) -> Iterator[Any]:
        """The noisy rows, as *micro-batches*: as many rows at a time as fit in memory. The CPU
        masks each while the GPU works on the one before."""
        settings = self.settings
        self._real = (rows != self.config.mask_id).mean() / self.ranks.size
        step = mdlm.Step(
            settings.seed, self.steps_taken, self.band, settings.batch_size, settings.bell
        )
        numbers = self.ranks.rank * len(rows) + np.arange(len(rows))  # among all ranks' rows
        for start in range(0, len(rows), settings.micro_batch_size):
            part = slice(start, start + settings.micro_batch_size)
            noise = mdlm.text_noise(self.config, step, numbers[part])
            yield self._hide(rows[part], noise)

    def _add_gradients(
        self, sums: _Sums, band: int, mix: mdlm.Mix, *arrays: _Array, **options: Any
    ) -> None:
        weights = self._narrow(mdlm.select_band(self.weights, band))
        batch = mdlm.Batch(*arrays)
        sums.loss += mdlm.loss_and_grads(weights, sums.grads, self.config, batch, mix, **options)

    def _sum_over_ranks(self) -> None:
        """`mdlm.plain_noise` has divided by all ranks' rows, so this sum is the step's mean."""
        self.ranks.sum(self._sums.flat)

    def _update(self, band: int, rates: _Array) -> None:
        norm, scale = optim.clipping(self._sums.flat, squared_norm=kernels.squared_norm)
        self.grad_norm[...] = norm[0]
        prefix = f"band{band}."
        used = {name: w for name, w in self.weights.items() if prefix in name or "." not in name}
        self._move(_by_optimizer(self.config, used, self.settings), rates, scale)

    def _move(self, groups: _Groups, rates: _Array, scale: _Array) -> None:
        hidden, matrices, vectors = groups
        muon_lr, adamw_lr = rates
        grads = self._sums.for_optimizers
        decay = self.settings.weight_decay
        factors = mdlm.adamw_factors(self.config)
        optim.muon_step(hidden, grads, self.state, muon_lr, decay, scale, _newton_schulz)
        optim.adamw_step(matrices, grads, self.state, adamw_lr, decay, scale, factors)
        optim.adamw_step(vectors, grads, self.state, adamw_lr, 0.0, scale)

    def rate_factor(self, step: int) -> float:
        """The factor on the full rates at this step."""
        settings = self.settings
        return optim.schedule(step, settings.total_steps, settings.warmup_steps, settings.cooldown)

    def _call(self, function: Callable[..., Any], *args: object) -> Any:
        """function(*args), with NumPy's arrays copied to the device. A GPU runs a small kernel
        faster than Python can launch it. So it records the launches once, as a *CUDA graph*, and
        from then on replays them."""
        if self._graphs:
            return self._graphs.replay(function, *args)
        return function(*(self._xp.asarray(x) if isinstance(x, np.ndarray) else x for x in args))

    def whole_loss(self) -> float:
        """The last step's nats for each real token, over all ranks. This waits for the GPU."""
        loss, real = self.ranks.sum(np.array([float(self._sums.loss), self._real])).tolist()
        return loss / (real or 1)

    def write_checkpoint(self, file: str | Path, info: _Values) -> None:
        arrays = {name: kernels.to_host(x) for name, x in (self.weights | self.state).items()}
        _stop_unless_finite(*arrays.values())
        own = {"config": vars(self.config), "step": self.steps_taken}
        data.save_checkpoint(file, arrays, info | own)

    def go_on_from(self, file: str | Path, arrays: mdlm.Weights, step: int) -> None:
        """Takes over the arrays that `write_checkpoint` has stored in this file."""
        own = self.weights | self.state
        _check_tensors(file, arrays, {name: x.shape for name, x in own.items()})
        for name, x in own.items():
            x[...] = self._xp.asarray(arrays[name])
        self.steps_taken = step


def _stop_unless_finite(*values: _Array) -> None:
    if not all(np.isfinite(x).all() for x in values):
        raise FloatingPointError("the numbers are not finite: lower the rates")


def _check_tensors(
    file: str | Path, arrays: mdlm.Weights, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    for name, shape in shapes.items():
        whole = name in arrays and arrays[name].shape == shape and np.isfinite(arrays[name]).all()
        _require(whole, f"{file} has no finite {name} of shape {shape}: take another")
    for name in arrays:
        _require(name in shapes, f"{file} has {name}, which this model lacks: use its own code")


_Groups: TypeAlias = tuple[mdlm.Weights, mdlm.Weights, mdlm.Weights]


def _newton_schulz(stack: _Array) -> _Array:
    return optim.newton_schulz(stack, kernels.matmul, kernels.gram, kernels.normalise)


def _by_optimizer(config: mdlm.Config, weights: mdlm.Weights, settings: Settings) -> _Groups:
    """Muon's matrices, AdamW's matrices and AdamW's vectors."""
    hidden, matrices, vectors = mdlm.optimizer_groups(config, weights)
    if settings.muon_lr == 0:
        return {}, hidden | matrices, vectors
    return hidden, matrices, vectors


def _fresh_state(config: mdlm.Config, weights: mdlm.Weights, settings: Settings) -> mdlm.Weights:
    hidden, matrices, vectors = _by_optimizer(config, weights, settings)
    return optim.muon_state(hidden) | optim.adamw_state(matrices | vectors)


class _Sums:
    """What the micro-batches add up: the loss, and the gradients. One flat array takes any band's
    gradients, so that one call zeroes them, finds their norm or sums them over the ranks.

    flat:   [ shared: embedding, time1, ... | layers[0]: ada, qkv, ... | layers[1] | ... ]
    """

    def __init__(self, config: mdlm.Config, weights: mdlm.Weights) -> None:
        band = mdlm.select_band(weights, 0)
        shared = {name: w.shape for name, w in band.items() if name in weights}
        layer = {name: w.shape[1:] for name, w in band.items() if name not in shared}
        xp = kernels.array_module(band["embedding"])
        self.flat = xp.zeros(sum(w.size for w in band.values()), band["embedding"].dtype)
        self.loss = xp.zeros((), self.flat.dtype)
        edge = sum(map(math.prod, shared.values()))
        self.shared = self.flat[:edge]
        self.layers = self.flat[edge:].reshape(config.layers_per_block, -1)
        self.grads = _carve(self.shared, shared) | _carve(self.layers, layer)

        # The optimizers' names have a band, and every band's "qkv" is the same view.
        in_full = {name: self.grads[name.rpartition(".")[2]] for name in weights}
        hidden, matrices, vectors = mdlm.optimizer_groups(config, in_full)
        self.for_optimizers = hidden | matrices | vectors

    def clear(self) -> None:
        self.flat.fill(0)
        self.loss.fill(0)


def _carve(flat: _Array, shapes: dict[str, tuple[int, ...]]) -> mdlm.Weights:
    """Views of these shapes, one after another along the last axis."""
    views = {}
    start = 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        views[name] = flat[..., start:stop].reshape(*flat.shape[:-1], *shape)
        start = stop
    return views


# ---- --plain: the same step, on the lesson's own functions ---------------------------------------
#
# The rows, the masks, the optimizers and the ranks stay. So whatever you change in the lesson is
# trained, validated and sampled as it stands: in float32, op by op, and with every logit kept.


class LessonTrainer(PlainTrainer):
    def __init__(
        self, config: mdlm.Config, weights: mdlm.Weights, settings: Settings, ranks: Ranks
    ) -> None:
        for name in mdlm.options(config):
            raise data.InputError(f"`plain` has no `{name}`: leave one out")
        _require(config.diff_blocks_num == 1, "`plain` has one band, so `diff_blocks_num` is 1")
        super().__init__(config, weights, settings, ranks)
        self._graphs = None  # the lesson may do what no graph can record
        self.scratch = contextlib.nullcontext
        self._own = mdlm.select_band(weights, 0)
        self._hide = lambda rows, noise: (rows, noise.masked, noise.loss_shares.sum(1))
        self.score = functools.partial(self.score, plain=True)
        self.sample = functools.partial(mdlm.plain_sample, self._own, config)

    def _add_gradients(self, sums: _Sums, *args: Any, **options: Any) -> None:
        *_, rows, masked, loss_shares = args
        losses = mdlm.plain_losses(self._own, self.config, rows, masked)[0]
        sums.loss += (losses * loss_shares).sum()  # the bound, whatever the next line descends
        grads = mdlm.plain_loss_and_grads(self._own, self.config, rows, masked)[1]
        for name, total in sums.grads.items():  # from the mean over these rows to that over all
            total += grads[name] * (len(rows) / self.settings.batch_size)

    def write_checkpoint(self, file: str | Path, info: _Values) -> None:
        """With the lesson's loss on one row. Code that finds another would not run this model."""
        weights = {name: kernels.to_host(w) for name, w in self._own.items()}
        losses = mdlm.plain_losses(weights, self.config, *_probe(self.config))[0]
        super().write_checkpoint(file, info | {"lesson_loss": losses.item()})


def _probe(config: mdlm.Config) -> tuple[np.ndarray, np.ndarray]:
    """A short row, and its one mask."""
    places = np.arange(min(config.seq_len, 16))[None]
    return places % config.mask_id, places == 0


# ---- The loop ------------------------------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class Flags(mdlm.Checked):
    """Those of a command's flags that are neither `Settings` nor sizes."""

    said: _Values  # every flag that was given, of whichever class

    preset: str = mdlm.setting("model and schedule (default: by data, device)", None, choices=RUNS)
    depth: int = mdlm.setting("N layers, 64 N wide (default: the preset's)", None, most=1024)
    plain: bool = mdlm.setting("train the lesson of mdlm.py itself, with your edits", False)
    device: str = mdlm.setting("default: a GPU if there is one", None, choices=["cpu", "cuda"])
    log_interval: int = mdlm.setting("steps between lines of metrics.jsonl", 10)
    eval_interval: int = mdlm.setting("between validations (default: a fifth, 100 to 2,500)", None)
    data: str = mdlm.setting("default: the built-in corpus, which is Python's own library", None)
    checkpoint_dir: str = mdlm.setting("default: a new folder in runs/", None)
    checkpoint_interval: int = mdlm.setting("steps between checkpoints", 2_500)
    resume: bool = mdlm.setting("continue the run in --checkpoint_dir, or start it", False)
    nproc: int = mdlm.setting("processes to start, one for each GPU", 1, most=256)
    share_gpu: bool = mdlm.setting("put all ranks on one GPU, as a test", False)
    prompt: str = mdlm.setting("how the samples begin (default: with nothing)", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.checkpoint_dir or not self.resume, "`resume` needs a `checkpoint_dir`")
        if self.plain:
            self.said.setdefault("diff_blocks_num", 1)  # whatever the preset has

    def settled(self, preset: str, settings: Settings, ranks: int) -> Self:
        """With the defaults that follow from the settings. The data's path becomes absolute, so
        that run.json holds anywhere."""
        uneven = f"{ranks} ranks cannot share {settings.batch_size} rows: change `batch_size`"
        _require(settings.batch_size % ranks == 0, uneven)
        interval = self.eval_interval or min(max(settings.total_steps // 5, 100), 2_500)
        path = self.data and os.path.abspath(self.data)
        return replace(self, preset=preset, eval_interval=interval, data=path)


@dataclass
class Run:
    """What every rank does, once it has a trainer and data. Only rank 0 writes in the folder."""

    flags: Flags
    trainer: PlainTrainer
    take: Callable[[int], Any]  # from a step's number to this rank's rows
    held_out: Any  # the rows to validate on
    canvas: list[int]  # the ids that a sample starts from, and
    spell: Callable[[np.ndarray], str]  # how they become text
    info: _Values  # what its checkpoints say, beside their sizes and their step

    def train(self) -> Iterator[_Values]:
        """The loop. It yields each line of metrics."""
        flags = self.flags
        intervals = flags.log_interval, flags.eval_interval, flags.checkpoint_interval
        since = self.step, time.perf_counter()
        while self.step < self.trainer.settings.total_steps:
            rows = self.ranks.together(self.take, self.step)
            self.trainer.step(rows)
            if not any(map(self.is_due, intervals)):
                continue

            line = self.metrics(np.shape(rows)[-1], *since)
            if self.is_due(flags.eval_interval):
                line = self.validate(line)
            self.log(line)
            if self.is_due(flags.checkpoint_interval):
                self.save()
            yield line
            since = self.step, time.perf_counter()

    @property
    def step(self) -> int:
        return self.trainer.steps_taken

    def is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.trainer.settings.total_steps

    def metrics(self, length: int, step_before: int, time_before: float) -> _Values:
        """Of the last step, whose rows had this length. This waits for the GPU."""
        trainer = self.trainer
        loss = trainer.whole_loss()  # in this step's band, if there are several
        grad_norm = float(trainer.grad_norm)
        _stop_unless_finite(loss, grad_norm)
        tokens = trainer.settings.batch_size * trainer.config.seq_len  # in each step
        now = time.perf_counter()
        return {
            "step": self.step,
            "seq_len": length,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": trainer.rate_factor(self.step - 1),
            "tokens": self.step * tokens,
            "seconds": round(now - self.began, 3),
            "tokens_per_s": round((self.step - step_before) * tokens / (now - time_before)),
        }

    def validate(self, line: _Values) -> _Values:
        """The line, with the loss of 64 batches of held-out rows, and a sample of the `prompt`."""
        trainer = self.trainer
        if self.held_out:
            sizes = 64 * trainer.settings.batch_size, trainer.scored_at_once, trainer.settings.seed
            with trainer.scratch():
                scores = _evaluate(trainer.score, self.held_out, *sizes, self.ranks)
            nelbo, stderr = mdlm.nelbo(scores)
            _stop_unless_finite(nelbo)
            self.ranks.say(f"step {self.step}: validation NELBO {nelbo:.4f} +- {stderr:.4f}")
            line = line | {"val_nelbo": nelbo, "val_stderr": stderr}
        if self.flags.prompt is not None:
            line = line | {"sample": self.ranks.together(self.sample)}
            self.ranks.say(line["sample"])
        return line

    def sample(self) -> str:
        if self.ranks.rank > 0:
            return ""
        return self.spell(self.trainer.sample(self.canvas, self.trainer.settings.seed))

    def log(self, line: _Values) -> None:
        if self.ranks.rank == 0:
            data.log_metrics(self.folder, line)

    def save(self) -> None:
        if self.ranks.rank == 0:
            self.trainer.write_checkpoint(self.folder / f"step_{self.step}.safetensors", self.info)

    def open(self, last_line: int) -> contextlib.ExitStack:
        """Makes sure of the folder before the first step: that it has room, can be written, and is
        no other run's. A resume keeps the metrics up to the step `last_line`. Other runs are kept
        out until the result is closed."""
        flags = self.flags
        trainer = self.trainer
        self.ranks = trainer.ranks
        self.folder = Path(flags.checkpoint_dir or "runs")
        self.began = time.perf_counter()
        lock = contextlib.ExitStack()
        if self.ranks.rank > 0:
            return lock
        if self.step < trainer.settings.total_steps:
            size = sum(x.nbytes for x in (trainer.weights | trainer.state).values())
            data.check_room(self.folder, size)
        self.folder = data.open_run(flags.checkpoint_dir, last_line if flags.resume else None, lock)

        values = vars(flags) | vars(trainer.settings) | vars(trainer.config)
        said = {name: values[name] for name in ["preset", *values.pop("said")]}
        data.write_run(self.folder, {"flags": values, "said": said})
        earlier = re.findall(r'"seconds": ([\d.]+)', (self.folder / "metrics.jsonl").read_text())
        self.began -= float(earlier[-1]) if earlier else 0
        return lock


def _evaluate(
    score: Callable[..., np.ndarray], rows: Any, count: int, size: int, seed: int, ranks: Ranks
) -> np.ndarray:
    """The scores of the first `count` rows, which the ranks deal out, `size` at a time."""

    def score_these(numbers: np.ndarray) -> np.ndarray:
        return score(rows.take(numbers), numbers, count, seed)

    mine = slice(ranks.rank, None, ranks.size)
    scores = ranks.sum(ranks.together(mdlm.score_part, score_these, count, size, mine))
    _require(scores[1].any(), "the data holds nothing but the mask id: check `vocab_size`")
    return scores


def _check_same(file: str | Path, now: _Values, then: _Values) -> None:
    for key, old in then.items():
        _require(now.get(key, old) == old, f"{file} has `{key}` {old}, not {now.get(key)}: keep it")


# ---- Ranks: data parallelism ---------------------------------------------------------------------
#
# Every rank draws the same weights from the same seed, and finds the gradient of its own rows. An
# *all-reduce* then leaves each with the sum of all ranks' gradients, in the same bits. So all make
# the same update, and their weights stay equal, though no weight is ever sent. That takes GPUs of
# one kind, which round alike.
#
#                        parent                 forks the ranks, and ends them all if one fails
#
#        rank 0  ------  rank 1   rank 2  ...   rank 0 has a link to each of the others,
#          |______________________|             for NumPy's arrays
#
#        GPU 0  ======  GPU 1  ====  GPU 2 ...  NVIDIA's library NCCL joins the GPUs directly

_Links: TypeAlias = dict[int, Connection]  # by the rank at the other end


@dataclass
class Ranks:
    """This process's place in the job. By default it is alone."""

    rank: int = 0
    size: int = 1
    links: _Links = field(default_factory=dict)
    parent: Connection | None = None  # for a last word
    _nccl: cp.cuda.nccl.NcclCommunicator | None = None

    def sum(self, x: _Array) -> _Array:
        """Replaces a contiguous array by its sum over the ranks. A GPU's must be float32, and its
        sum is queued like a kernel: Python does not wait for it."""
        if isinstance(x, np.ndarray):
            self._sum_through_rank_0(x)
        elif self._nccl:
            nccl = cp.cuda.nccl
            stream = cp.cuda.get_current_stream().ptr
            address = x.data.ptr
            self._nccl.allReduce(address, address, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
        return x

    def together(self, work: Callable[..., _T], *args: object) -> _T:
        """Just work(*args). The full command overrides this, to let all ranks stop at one step."""
        return work(*args)

    def _sum_through_rank_0(self, x: np.ndarray) -> None:
        if self.rank > 0:
            self._send(0, x)
            x[...] = self._receive(0, like=x)
            return
        for rank in range(1, self.size):
            x += self._receive(rank, like=x)
        for rank in range(1, self.size):
            self._send(rank, x)

    # Only bytes cross a link. Its `send` and `recv` would pickle, and a pickle can run code.
    def _send(self, rank: int, x: np.ndarray) -> None:
        self.links[rank].send_bytes(x.tobytes())

    def _receive(self, rank: int, like: np.ndarray) -> np.ndarray:
        content = self.links[rank].recv_bytes(like.nbytes)
        return np.frombuffer(content, like.dtype).reshape(like.shape)

    def broadcast(self, content: bytes, size: int, sender: int) -> bytes:
        """The sender's bytes, cut or padded to `size`. The others add zeros to them."""
        mine = content[:size].ljust(size) if self.rank == sender else bytes(size)
        return self.sum(np.frombuffer(bytearray(mine), np.uint8)).tobytes()

    def start_nccl(self, share_gpu: bool) -> None:
        """Rank 0 makes an id of 128 bytes, and shares it over the links. All who bring NCCL that id
        become one group."""
        nccl = import_module("cupy.cuda.nccl")
        _require(nccl.available, 'CuPy cannot load NCCL: pip install ".[cuda]" brings it')
        if share_gpu:  # NCCL allows one rank a GPU on each host, so each poses as a host
            os.environ["NCCL_HOSTID"] = f"rank{self.rank}"
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        unique = self.broadcast(nccl.get_unique_id() if self.rank == 0 else b"", 128, sender=0)
        try:
            self._nccl = nccl.NcclCommunicator(self.size, unique, self.rank)
            self._first_sum()
        except nccl.NcclError as error:
            raise data.InputError(f"NCCL cannot start ({error}): see NCCL_DEBUG=WARN") from None

    def _first_sum(self) -> None:
        """Only now does NCCL connect the GPUs, so this is where most of its failures show."""
        kernels.to_host(self.sum(cp.zeros(1, np.float32)))

    def say(self, line: str) -> None:
        if self.rank == 0:
            with contextlib.suppress(OSError):  # a run goes on if its reader is gone
                os.write(2, _printable(line + "\n").encode(errors="backslashreplace"))

    def leave(self, status: int, message: str) -> NoReturn:
        """Ends this process at once, with one line. Of several ranks', the parent prints one."""
        line = " ".join(message.splitlines())
        if self.parent:  # so short a message is written in one piece
            self.parent.send_bytes(line.encode(errors="backslashreplace")[:4000])
        else:
            Ranks().say(f"mdlm: {line}")
        os._exit(status)


def _printable(text: str) -> str:
    """Control characters as escapes, so that a model's output cannot steer a terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def _linked(size: int) -> list[_Links]:
    """Each rank's links."""
    links: list[_Links] = [{} for _ in range(size)]
    for rank in range(1, size):
        links[0][rank], links[rank][0] = multiprocessing.Pipe()
    return links


def fork_ranks(size: int, work: Callable[[Ranks], None]) -> None:
    """Runs `work` in `size` copies of this process. CUDA does not survive a fork, so nothing may
    have touched a GPU yet. If one rank fails, the others would wait for it for ever: all end."""
    _require(os.name == "posix", "`nproc` needs Linux or macOS")
    last_words, to_parent = multiprocessing.Pipe(duplex=False)
    processes = []
    for rank, links in enumerate(_linked(size)):
        args = work, Ranks(rank, size, links, to_parent), os.getpid()
        processes.append(multiprocessing.get_context("fork").Process(target=_be_a_rank, args=args))
        processes[-1].start()

    statuses: list[int | None] = [None]  # None for a rank that still runs
    while None in statuses and not any(statuses):
        time.sleep(0.05)
        statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    for rank, status in enumerate(statuses):
        if status and status < 0:
            Ranks().leave(1, f"rank {rank} was killed by {signal.Signals(-status).name}")
        if status:
            said = last_words.recv_bytes().decode(errors="replace") if last_words.poll() else ""
            Ranks().leave(status, said or f"rank {rank} failed")


def _be_a_rank(work: Callable[[Ranks], None], ranks: Ranks, parent_id: int) -> None:
    def end_with_the_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.1)
        os._exit(1)

    os.setsid()  # a terminal's Ctrl-C then reaches the parent alone
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    with _one_line_if_it_fails(ranks):
        work(ranks)


_GET_CUPY = 'run pip install ".[cuda]" in a clone of flat-mdlm, or ".[cuda13]" for CUDA 13'


def _machine_has_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0")[:1] in ("", "-")
    return shutil.which("nvidia-smi") is not None and not is_hidden


def _choose_device(device: str | None) -> str:
    """By default the GPU, if CuPy and Triton are installed. One that then fails is an error."""
    _require(device in (None, "cpu", "cuda"), f"`device` is {device!r}: give one of cpu, cuda")
    if device == "cpu":
        return "cpu"
    installed = find_spec("cupy") and find_spec("triton")
    if device is None and not (installed and (_machine_has_gpu() or cp.cuda.is_available())):
        return "cpu"
    _require(installed, f"`device` cuda needs CuPy and Triton: {_GET_CUPY}")
    _require(cp.cuda.is_available(), "CuPy finds no GPU: check the driver, or pass `device` cpu")
    return "cuda"


def _take_device(flags: Flags, ranks: Ranks, gpu: int) -> str:
    """From here on, this process's arrays and kernels are on the CPU, or on that GPU."""
    if _choose_device(flags.device) == "cpu":
        if flags.device is None and _machine_has_gpu():
            ranks.say(f"This machine has an NVIDIA GPU. To use it, {_GET_CUPY}.")
        return "cpu"
    gpu = 0 if flags.share_gpu else gpu
    gpus = cp.cuda.runtime.getDeviceCount()
    _require(gpu < gpus, f"more ranks than the {gpus} GPU(s) here: lower `nproc`")
    cp.cuda.Device(gpu).use()  # first, or the next call would take memory on GPU 0
    # A *stream* is a queue of kernels. Ours is entered for good: CuPy can forget a `Stream.use`.
    cp.cuda.Stream(non_blocking=True).__enter__()
    if ranks.size > 1:
        ranks.start_nccl(flags.share_gpu)
    return "cuda"


def _check_config(config: mdlm.Config, device: str) -> None:
    """Whether such a model can run here."""
    size = sum(map(math.prod, mdlm.weight_shapes(config).values()))
    _require(size <= 2**34, f"{size:,} weights are over {2**34:,}: use fewer")
    if device == "cuda":
        remedy = "use an A100, an RTX 30 or later, or `device` cpu"
        _require(int(cp.cuda.Device().compute_capability) >= 80, f"no bfloat16 here: {remedy}")
        _require(config.dim % 8 == config.mlp_dim % 8 == 0, "8 must divide `dim` and `mlp_dim`")
        _require(config.head_dim in (16, 32, 64, 128), "`head_dim` must be 16, 32, 64 or 128")


# ---- `plain_main`: the command line --------------------------------------------------------------


def _plain_run(flags: Flags, corpus: data.PlainCorpus, ranks: Ranks) -> None:
    """What every rank does."""
    device = _take_device(flags, ranks, gpu=ranks.rank)
    preset = flags.preset or _default_preset(corpus.tokenizer is not None, device)
    config = mdlm.Config(**_sizes(preset, {"vocab_size": corpus.vocab_size} | flags.said))
    _check_config(config, device)
    said = RUNS[preset] | _fields_of(Settings, flags.said)
    sized_for = "cpu" if flags.plain else device  # the lesson keeps too much for large batches
    settings = Settings(**recipe(config, sized_for, said["total_steps"], said["batch_size"]) | said)
    flags = flags.settled(preset, settings, ranks.size)

    xp = cp if device == "cuda" else np
    weights = {name: xp.asarray(w) for name, w in mdlm.init_weights(config, settings.seed).items()}
    trainer = (LessonTrainer if flags.plain else PlainTrainer)(config, weights, settings, ranks)

    rows = data.Rows(corpus.train, config.seq_len, config.vocab_size, settings.seed)
    held_out = data.Rows(corpus.val, config.seq_len, config.vocab_size, settings.seed)
    _require(rows and held_out, "the data is too short to train on and to validate on: add more")
    take = functools.partial(data.rows_of_step, rows, settings.batch_size, ranks.rank, ranks.size)

    tokenizer = corpus.tokenizer
    prompt = tokenizer.encode(flags.prompt or "").tolist() if tokenizer else []
    holes = min(config.seq_len - len(prompt), 256)
    _require(holes > 0 and (prompt or not flags.prompt), "`prompt` needs text, and room in a row")
    canvas = prompt + [config.mask_id] * holes

    # The core has no `tilt` and no long stage. It stores that, for the full command to resume.
    kept = vars(settings) | {
        "preset": preset,
        "plain": flags.plain,
        "tilt": 0,
        "long_context_from": 1,
    }
    del kept["micro_batch_size"]  # which suits a machine, and not a run
    info = corpus.stored() | (tokenizer.stored() if tokenizer else {}) | {"flags": kept}
    file = data.newest_checkpoint(flags.checkpoint_dir) if flags.resume else None
    if file:
        arrays, then = data.read_checkpoint(file)
        _require("flags" in then, f"{file} is no run's")
        _check_same(file, vars(config) | kept, then["config"] | then["flags"])
        _require(then.get("data") == corpus.fingerprint(), f"{file} has learnt other `data`")
        trainer.go_on_from(file, arrays, then["step"])

    run = Run(flags, trainer, take, held_out, canvas, tokenizer.decode if tokenizer else str, info)
    with run.open(run.step):
        ranks.say(f"{preset} on {ranks.size} x {device}, in {run.folder}: {settings}")
        if run.step == settings.total_steps:
            run.validate({})
        for line in run.train():
            ranks.say("step {step}: loss {loss:.3f}, {tokens_per_s:,} tokens/s".format(**line))
        ranks.say(f"A sample:\n{run.sample()}")


@contextlib.contextmanager
def _one_line_if_it_fails(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (data.InputError, mdlm.SettingError, OSError, UnicodeError) as error:
        ranks.leave(2, str(error))
    except MemoryError:
        ranks.leave(2, "out of memory: lower `micro_batch_size`, or the model's size")
    except FloatingPointError as error:
        ranks.leave(1, str(error))


def _add_flag(add: Callable[..., object], declared: Field, about: str) -> None:
    """From a `mdlm.setting` to a flag. `add` is a parser's `add_argument`."""
    kind = str(declared.type).removesuffix(" | None")
    add = functools.partial(add, f"--{declared.name}", help=about, default=argparse.SUPPRESS)
    if kind == "bool":
        add(action="store_true")
    elif kind == "str":
        add(choices=declared.metadata.get("choices"))
    else:
        add(type=int if kind == "int" else float, metavar="N" if kind == "int" else "X")


def plain_main(argv: list[str] | None = None) -> None:
    """The core's command. To resume a run, repeat its command with --resume."""
    parser = argparse.ArgumentParser(description="Trains a masked diffusion language model.")
    sizes = [declared for declared in fields(mdlm.Config) if declared.default is MISSING]
    for declared in *fields(Flags)[1:], *fields(Settings), *sizes:
        _add_flag(parser.add_argument, declared, declared.metadata["about"])
    said = vars(parser.parse_args(argv))
    for name in said.keys() & {"data", "checkpoint_dir"}:
        said[name] = os.path.expanduser(said[name])  # a shell leaves the ~ of --data=~/a

    threadpool_limits(1)  # the ranks are what uses a CPU's cores, and not NumPy's products
    with _one_line_if_it_fails(Ranks()):
        flags = Flags(said=said, **_fields_of(Flags, said))
        corpus = data.open_plain(flags.data)
        if flags.nproc == 1:
            _plain_run(flags, corpus, Ranks())
        else:
            fork_ranks(flags.nproc, functools.partial(_plain_run, flags, corpus))


# ==== The core ends here. Below are the library and the full command, which build on it. ==========
#
#     `Model`          weights on a device, and what can be done without changing them
#     Overlapping      a `PlainTrainer` whose gradients travel during the backward
#     Side by side     the same, with threads or streams for a small model
#     `Trainer`        the same, with any noise, FP8, and `save` and `restore`
#     The command      its flags; `_Job`, which is a `Run` on any data; the other modes
#     Long jobs        `Ranks` that stop together, with a watchdog, and on several machines
#     The bench        a `Trainer` that times its calls

import ctypes
import hashlib
import io
import itertools
import json
import platform
import shlex
import socket
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from types import FrameType
from typing import NamedTuple

from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

_Prompt: TypeAlias = str | list[dict[str, str]]  # a text, or the turns of a chat


# ---- `Model`: weights on a device, and what can be done without changing them --------------------


class Sample(NamedTuple):
    text: str  # the prompt with its holes filled, up to the end of the document
    answer: str  # the part of that after the last given token
    ids: list[int]  # the whole canvas


class Model:
    """`load` and `new_model` make one. `weights` has all bands, and may be changed in place.

    model = launch.load("examples/shakespeare.safetensors")
    print(model.write("To be, or [MASK*9], that")[0].text)
    """

    def __init__(
        self,
        config: mdlm.Config,
        weights: mdlm.Weights,
        tokenizer: data.Tokenizer | None = None,
        *,
        device: str | None = None,
    ) -> None:
        self.device = _choose_device(device)
        _check_config(config, self.device)
        xp = cp if self.device == "cuda" else np
        self.config = config
        self.weights = {name: xp.asarray(w) for name, w in weights.items()}
        self.tokenizer = _tokenizer(tokenizer)
        self.pairs = False  # whether it has learnt rows of a prompt, a response and ends
        self.chat = False  # whether a prompt is the user's turn in a chat
        self.marks_prompts = False  # whether the end token follows each prompt, as its mark
        self.unprompted = False  # whether it has learnt responses alone, which that mark opens
        self._is_trained = False  # which makes the default rates gentle
        self._history: _Values = {}  # what else its file said of it
        self._kept_sampler = mdlm.Sampler(self.weights, config)
        self._graphs: kernels.Graphs | None = None  # its newest trainer's

    @property
    def _sampler(self) -> mdlm.Sampler:
        self._kept_sampler.weights = self.weights  # which may be other arrays by now
        return self._kept_sampler

    def __getstate__(self) -> _Values:
        """A copy does without the graphs, which are bound to these arrays."""
        sampler = mdlm.Sampler(self.weights, self.config)
        return vars(self) | {"_kept_sampler": sampler, "_graphs": None}

    def prompt_ids(self, prompt: _Prompt) -> list[int]:
        """The ids that stand before the answer to this prompt, as training had them. All that
        writes or scores an answer starts its row with these. [MASK] is plain text here."""
        tokenizer = _needed_tokenizer(self)
        if self.chat or not isinstance(prompt, str):
            ids = data.chat_canvas(prompt, tokenizer, self.config.mask_id)
        else:
            ids = tokenizer.encode(prompt).tolist()
        mark = [tokenizer.end] if self.marks_prompts else []
        return mark + ids if self.unprompted else ids + mark

    def write(
        self,
        prompts: _Prompt | Iterable[_Prompt],
        *,
        length: int | None = None,
        num_samples: int = 1,
        batch_size: int = 64,
        **sampling: object,
    ) -> list[Sample]:
        """Fills each prompt's [MASK] and [MASK*n], and `length` more holes after it. The samples
        come prompt by prompt, each with noise of its own. `sampling` is any of the fields of
        `mdlm.Sampling`, and `allowed` may also be a string of characters."""
        _check_values({"num_samples": num_samples, "batch_size": batch_size})
        canvases = [_canvas(self, prompt, length) for prompt in _prompts(prompts)]
        return _samples(self, canvases, _sampling(self, sampling), num_samples, batch_size)

    def fill(
        self, canvases: Iterable[ArrayLike], *, batch_size: int = 64, **sampling: object
    ) -> list[np.ndarray]:
        """The same on ids, with `config.mask_id` for a hole. Each canvas has noise of its own."""
        _check_values({"batch_size": batch_size})
        rows = [_ids("canvases", ids, self.config, axes=1) for ids in _list("canvases", canvases)]
        how = _sampling(self, sampling)
        return self._sampler.complete(rows, how, batch_size=batch_size)

    def logits(self, tokens: ArrayLike) -> np.ndarray:
        """From ids (B, L), some of them masks, to the guesses at every place: (B, L, V - 1)."""
        return mdlm.logits(self.weights, self.config, _ids("tokens", tokens, self.config, axes=2))

    def log_likelihood(
        self,
        prompts: _Prompt | Iterable[_Prompt],
        responses: str | Iterable[str],
        *,
        samples: int = 128,
        seed: int = 0,
        order: str | None = None,
        steps: int | None = None,
    ) -> np.ndarray:
        """The bound on log p(response | prompt) in nats, for each pair. Each is estimated from
        `samples` ways of masking the response. With an `order` or `steps` it is no bound, but the
        exact figure of the sampler that has those: see `mdlm.Sampler.log_likelihood`."""
        is_count = isinstance(samples, int | np.integer) and samples > 0
        _require(is_count, f"`samples` is {samples!r}: give 1 or more")
        _check_values({"seed": seed})
        rows, given = _rows_to_score(self, prompts, responses)
        if order is None and steps is None:
            return mdlm.log_likelihood(
                self.weights, self.config, rows, given, samples=samples, seed=seed
            )
        sampling = _sampling(self, {"seed": seed, "order": order, "steps": steps})
        canvases = [np.where(y, x, self.config.mask_id) for x, y in zip(rows, given, strict=True)]
        return self._sampler.log_likelihood(canvases, rows, sampling, range(len(rows)))

    def save(self, file: str | Path, *, dtype: str = "float32") -> None:
        """The weights, the config and the tokenizer, in one safetensors file that `load` opens.
        It replaces such a file, and no other."""
        _check_values({"dtype": dtype})
        file = _free_to_write(file, is_checkpoint=False)
        weights = {name: kernels.to_host(w) for name, w in self.weights.items()}
        _check_tensors("`weights`", weights, mdlm.weight_shapes(self.config))
        stored = import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else np.float32
        weights = {name: w.astype(stored, copy=False) for name, w in weights.items()}
        data.save_checkpoint(file, weights, _info(self))


def _free_to_write(file: str | Path, is_checkpoint: bool) -> Path:
    """An exported model may replace an exported model, and a checkpoint a checkpoint."""
    _require(isinstance(file, (str, os.PathLike)), f"`file` is {file!r}: give a path")
    file = Path(file).expanduser()
    if file.exists():
        info: _Values = {}
        with contextlib.suppress(data.InputError, OSError):  # then it is none of ours
            info = data.read_info(file)
        is_alike = "config" in info and ("flags" in info) == is_checkpoint
        kind = "checkpoint" if is_checkpoint else "exported model"
        _require(is_alike, f"{file} exists, and is no {kind}: give another `file`")
    return file


def new_model(
    preset: str = "tiny",
    *,
    device: str | None = None,
    tokenizer: str | data.Tokenizer | None = "bytes",
    seed: int = 0,
    **config: object,
) -> Model:
    """Fresh weights. `config` changes any field of the preset's `mdlm.Config`, or its `depth`."""
    _check_values({"preset": preset, "seed": seed})
    device = _choose_device(device)
    tokenizer = _tokenizer(tokenizer)
    _require(tokenizer or "vocab_size" in config, "with no `tokenizer`, give a `vocab_size`")
    vocabulary = {"vocab_size": tokenizer.vocab_size} if tokenizer else {}
    sizes = _preset_config(preset, vocabulary | config, device)
    return Model(sizes, _draw_weights(sizes, seed, device), tokenizer, device=device)


def load(
    name: str | Path,
    *,
    device: str | None = None,
    tokenizer: str | data.Tokenizer | None = None,
    **config: object,
) -> Model:
    """From a file, a run's folder or a Hub repository: ours, cupydiff's, or a Llama's. `tokenizer`
    is for one that has none. `config` may change what no weight depends on, such as `seq_len`."""
    device = _choose_device(device)
    _require(isinstance(name, (str, os.PathLike)), f"`name` is {name!r}: give a path or owner/name")
    try:
        saved = _read(name, _tokenizer(tokenizer))
    except data.InputError as error:
        raise data.InputError(str(error).replace("`checkpoint`", "`name`")) from None
    return _restore(saved, config, device)


# ---- Overlapping: a layer's gradients travel while the backward goes on --------------------------
#
# The core sums all gradients after the backward, while the GPU's arithmetic stands idle. But in a
# step's last micro-batch, each layer's gradients are complete as soon as the backward has passed
# it. So their sums can go on a second stream, which the GPU runs beside the first:
#
#     the core      our stream     forward | layer 2 | layer 1 | layer 0 | sum of all     | update
#
#     overlapping   our stream     forward | layer 2 | layer 1 | layer 0 |         | update
#                   the sums'                        | sum 2   | sum 1   | 0, rest |
#
# A graph of ours holds no sum, so that micro-batch is launched from Python. It must be large, or
# Python would not keep up.


class _Overlapping(PlainTrainer):
    _large: float = 32_768  # tokens
    _held_back: mdlm.Batch | None = None

    def _all_but_a_large_last(self, batches: Iterator[mdlm.Batch]) -> Iterator[mdlm.Batch]:
        last = next(batches)
        for batch in batches:
            yield last
            last = batch
        if last.tokens.size >= self._large:
            self._held_back = last
        else:
            yield last

    def _sum_over_ranks(self) -> None:
        batch = self._held_back
        self._held_back = None
        if batch is None:
            super()._sum_over_ranks()
            return
        sums = self._sums
        with self._graphs.scratch() if self._graphs else contextlib.nullcontext():
            arrays = map(self._xp.asarray, batch)
            self._add_gradients(sums, self.band, self._mix, *arrays, layer_done=self._send_layer)
        self._send(sums.shared)
        if self._xp is not np:  # the update comes after all sums
            cp.cuda.get_current_stream().wait_event(self._stream.record())

    @functools.cached_property
    def _stream(self) -> cp.cuda.Stream:
        return cp.cuda.Stream(non_blocking=True, priority=-1)

    def _send_layer(self, index: int) -> None:
        self._send(self._sums.layers[index])

    def _send(self, x: _Array) -> None:
        if self._xp is np:
            self.ranks.sum(x)
            return
        self._stream.wait_event(cp.cuda.get_current_stream().record())  # until x is written
        with self._stream:
            self.ranks.sum(x)


# ---- Side by side: a small model's ops leave most of a machine idle ------------------------------
#
# Its update is some hundred ops. So each of Muon's stacks, and each of AdamW's groups, gets a
# *lane* of its own: a stream on a GPU, and a thread on a CPU.
#
# On a CPU the micro-batches go to lanes too. NumPy gives a product all cores, and everything else
# one, and in a small model everything else is most of a step. But NumPy lets other threads run
# while it works. So each thread takes some rows, with one core for its products and with sums of
# its own. Those are added up in a fixed order, so that a run still repeats bit for bit.


class _Threads:
    """`kernels.Streams` for a CPU: the tasks of one lane run in order."""

    def __init__(self, count: int) -> None:
        self._lanes = [ThreadPoolExecutor(1) for _ in range(count)]
        self._started: list[Future] = []

    def start(self, task: Callable[[], object], lane: int) -> None:
        """NumPy's error settings go along into the thread."""
        self._started.append(self._lanes[lane % len(self._lanes)].submit(copy_context().run, task))

    def wait(self) -> None:
        while self._started:
            self._started.pop().result()


class _SideBySide(_Overlapping):
    _lanes: kernels.Streams | _Threads | None = None

    @functools.cached_property
    def _spare_sums(self) -> Callable[[int], _Sums]:
        """For each lane."""
        return functools.cache(lambda lane: _Sums(self.config, self.weights))

    def _deal_out(self, batches: Iterator[mdlm.Batch], threads: _Threads, count: int) -> None:
        sums = [self._sums, *map(self._spare_sums, range(1, count))]
        for spare in sums[1:]:
            spare.clear()
        for number, batch in enumerate(batches):
            args = sums[number % count], self.band, self._mix, *batch
            threads.start(functools.partial(self._add_gradients, *args), number)
        threads.wait()
        for spare in sums[1:]:
            self._sums.flat += spare.flat
            self._sums.loss += spare.loss

    def _move(self, groups: _Groups, rates: _Array, scale: _Array) -> None:
        if self._lanes is None:
            super()._move(groups, rates, scale)
            return
        hidden, matrices, vectors = groups
        stacks: dict[tuple[int, int], mdlm.Weights] = {}
        for name, w in hidden.items():
            stacks.setdefault(w.shape[-2:], {})[name] = w
        parts: list[_Groups] = [(stack, {}, {}) for stack in stacks.values()]
        for lane, part in enumerate([*parts, ({}, matrices, {}), ({}, {}, vectors)]):
            self._lanes.start(functools.partial(super()._move, part, rates, scale), lane)
        self._lanes.wait()


# ---- `Trainer`: the core's step, with all options ------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class _AllSettings(Settings):
    tilt: float = mdlm.setting(
        "weigh rows by (2 * masked fraction)^X (default: 0.5 with no bell, else 0)", least=0, most=9
    )
    fp8: bool = mdlm.setting("8-bit operands in the large products", False)
    threads: int = mdlm.setting("of a lone CPU process; 0: its cores, to 8", 0, least=0, most=256)
    cce_chunk_size: int = mdlm.setting("rows of logits held at a time", mdlm.CHUNK)


def _settings(
    model: Model, said: _Values, is_trained: bool, is_pairs: bool, length: int, ring: int = 1
) -> _AllSettings:
    """What is `said` is kept, and the recipe gives the rest. Rows have `length` tokens."""
    _check_names(said, _AllSettings)
    said = _check_values(said)
    config = model.config
    values = recipe(config, model.device, said["total_steps"], said["batch_size"])
    held = config.seq_len // ring * (2 if config.block_size else 1)  # tokens of a row, on a rank
    values["micro_batch_size"] = _rows_that_fit(config, model.device, held)

    # Full rates would undo trained weights. These are for steps of 8,192 tokens. A smaller step has
    # a noisier gradient, so they follow the root of its tokens, up to twice these. A short pair
    # teaches a new task in few tokens, and counts as 512.
    if is_trained:
        tokens = said["batch_size"] * (max(length, 512) if is_pairs else length)
        root = min(math.sqrt(tokens / 8_192), 2)
        values.update(muon_lr=0.004 * root, adamw_lr=0.0006 * root, weight_decay=0)

    # The bell and the tilt are two ways to one end, so by default only one is in use. On pairs the
    # bell gives no more right answers.
    if is_pairs or "tilt" in said:
        values["bell"] = 1
    values["tilt"] = 0.5 if (values | said)["bell"] == 1 else 0
    settings = _AllSettings(**values | said)

    _require(
        not (settings.fp8 and config.experts), "`fp8` has no form for `experts`: leave one out"
    )
    if settings.fp8 and model.device == "cuda":
        has_fp8 = int(cp.cuda.Device().compute_capability) >= 89
        _require(has_fp8, "this GPU has no FP8: use an H100, an RTX 40 or later, or no `fp8`")
        _require(config.dim % 16 == config.mlp_dim % 16 == 0, "`fp8` needs 16 to divide the widths")
    return settings


def _to_store(settings: _Values) -> _Values:
    """Without those that suit a machine, and not a run."""
    return {x: settings[x] for x in settings if x not in ("micro_batch_size", "cce_chunk_size")}


def _over(stored: _Values, said: _Values) -> _Values:
    """What is said now, over what a run has stored. A new bell or tilt displaces both old ones."""
    noise = "bell", "tilt"
    if any(name in said and said[name] != stored.get(name) for name in noise):
        stored = {name: x for name, x in stored.items() if name not in noise}
    return stored | said


class Trainer(_SideBySide):
    """Trains a model in place. `settings` are the fields of `_AllSettings`. The first step's rows
    settle some of their defaults, and also whether these are `pairs`. `loss` takes the place of the
    cross-entropy: from logits and targets to each row's loss, and its gradient by the logits.

    trainer = launch.Trainer(model, total_steps=50)
    loss = trainer.step([model.tokenizer.encode("To be, or not to be.")] * 8)
    """

    settings: _AllSettings
    ranks: _Ranks

    def __init__(
        self,
        model: Model,
        *,
        total_steps: int,
        loss: kernels.Loss = kernels.cross_entropy,
        ranks: Ranks | None = None,
        pairs: bool | None = None,
        **settings: object,
    ) -> None:
        _require(isinstance(model, Model), "`model` must be from `load` or `new_model`")
        _require(callable(loss), "`loss` must be a function, such as `kernels.cross_entropy`")
        self.model = model
        self._said = settings | {"total_steps": total_steps}
        self._pairs = pairs
        self._own_loss = None if loss is kernels.cross_entropy else loss  # the head has that fused
        self._is_trained = model._is_trained
        self._is_settled = False
        self._is_rehearsed = False

        config = model.config
        ranks = ranks if isinstance(ranks, _Ranks) else _Ranks(ranks)
        mix_for = functools.partial(mdlm.make_mix, weights=model.weights, ring=ranks.ring)
        self._mix_for = functools.lru_cache(16)(mix_for)
        for_now = self._settings_for(self._said, (64, config.seq_len), is_pairs=False)
        super().__init__(config, dict(model.weights), for_now, ranks, self._mix_for(config))
        self.expert_load = self._xp.zeros((config.layers_per_block, config.experts), "f")

        if self._own_loss or ranks.ring:
            self._graphs = None  # a user's loss may need its Python to run, and a ring talks
        if model._graphs:
            model._graphs.clear()  # so that an earlier trainer's memory is free
        model._graphs = self._graphs
        size = self.scored_at_once
        scorer = mdlm.Scorer(self.weights, config, size, for_now.cce_chunk_size, self._graphs)
        self.score = functools.partial(_score, model, scorer)
        self.scored_at_once = 8 * size
        self.scratch = contextlib.nullcontext  # its validation is a graph too
        self.sample = functools.partial(_one_sample, model)
        self._is_small = self._sums.flat.size <= 1 << 25
        if self._graphs and self._is_small:  # at width 2048, streams save 0.4% and cost 2.4 GiB
            self._lanes = kernels.Streams(6)

    def _settings_for(self, said: _Values, shape: tuple[int, ...], is_pairs: bool) -> _AllSettings:
        said = {"batch_size": shape[0]} | said
        return _settings(self.model, said, self._is_trained, is_pairs, length=shape[1])

    def step(
        self,
        rows: ArrayLike,
        given: ArrayLike | None = None,
        row_weights: ArrayLike | None = None,
        masked: ArrayLike | None = None,
    ) -> _Array:
        """One step on rows of ids (B, L). Tokens that are `given` (B, L) are neither masked nor
        scored. Row i's gradient is multiplied by `row_weights[i]`, of any sign. With `masked`
        (B, L), those tokens are hidden, and a row's loss is its mean over them.

        Returns the loss with no `row_weights`: an estimate of the bound in nats for each scored
        token, unless you chose the masks. Only `float()` of it waits for the GPU, and so does the
        check of a gradient that comes from your `row_weights` or `loss`."""
        if self._pairs and isinstance(rows, tuple) and given is None:  # from `data.Pairs.take`
            rows, given = rows
        self._clean = clean = _checked_rows(self, rows, given, row_weights, masked)
        if not self._is_settled:
            self.settings = self._settings_for(self._said, clean.ids.shape, given is not None)
        if self._pairs is None:
            self._pairs = _are_pairs(self.model, clean)
        if self._graphs and self._graphs.recordings > 128 * self.config.diff_blocks_num:
            self._graphs.clear()  # the shapes keep changing: bound the memory
        self._mix = self._mix_for(clean.config)
        self._narrow = mdlm.for_fp8 if self.settings.fp8 else mdlm.for_products

        self._threads = self._threads_worth_having()
        if self._xp is np:
            self._lanes = _Threads(self._threads) if self._threads > 1 else None
        with _blas().limit(limits=1 if self._threads > 1 or self.settings.threads else None):
            loss = super().step(clean.ids)

        self._is_settled = True
        self.model._is_trained = True
        self.model.pairs |= self._pairs
        self.model._history["step"] = self.steps_taken
        return loss

    def _rows_at_a_time(self) -> int:
        """Longer rows go fewer at a time, and so take the same memory."""
        B, L = self._clean.ids.shape
        return min(B, max(1, self.settings.micro_batch_size * self.config.seq_len // L))

    def _threads_worth_having(self) -> int:
        is_lone_cpu = self._xp is np and self.ranks.size == 1
        if not is_lone_cpu or self._own_loss:
            return 1  # a user's loss may not expect threads
        rows = self._rows_at_a_time()
        parts = self._clean.ids[:rows].size * self.config.dim // 32_768  # or Python would hold up
        enough = max(1, min(_cores(), 8, parts)) if self._is_small else 1
        return min(self.settings.threads or enough, rows)

    def _mask(self, rows: np.ndarray) -> Iterator[mdlm.Batch]:
        config, _, given, masked, row_weights = self._clean
        free = np.ones(rows.shape, bool)  # the places over which a row's loss is a mean
        real = rows.size
        if masked is None:
            free = free if given is None else ~given
            real = _real_tokens(self.model, rows, free, self._pairs and given is not None).sum()
        self._real = real / (rows.size * self.ranks.size)

        batches = mdlm.micro_batches(
            config,
            rows,
            self.band,
            self.settings.seed,
            self.steps_taken,
            micro_batch_size=math.ceil(self._rows_at_a_time() / self._threads),
            first=len(rows) * self.ranks.group,
            batch_size=len(rows) * self.ranks.groups,
            ring=self.ranks.ring,
            given=given,
            tilt=self.settings.tilt if masked is None else 0,
            bell=self.settings.bell,
            row_weights=row_weights,
            masked=masked,
            loss_weights=free.mean(1),
        )
        if self._graphs and not self._is_rehearsed:
            first = next(batches)
            self._rehearse(self._graphs, first)
            batches = itertools.chain([first], batches)
        if isinstance(self._lanes, _Threads):
            self._deal_out(batches, self._lanes, self._threads)  # which leaves none
        return self._all_but_a_large_last(batches) if self.ranks.size > 1 else batches

    def _rehearse(self, graphs: kernels.Graphs, batch: mdlm.Batch) -> None:
        """Compiles a step's kernels side by side, and deals that work out over the ranks."""

        def step(rates: _Array, *batch: _Array) -> None:
            self._add_gradients(self._sums, self.band, self._mix, *batch)
            self._update(self.band, rates)

        rates = np.zeros(2, np.float32)
        kernels.rehearse(graphs, step, rates, *batch, rank=self.ranks.rank, size=self.ranks.size)
        self.ranks.sum(np.zeros(1))  # a barrier: all ranks' kernels are in the cache
        self._is_rehearsed = True

    def _add_gradients(self, *args: Any, **options: Any) -> None:
        chunk = self.settings.cce_chunk_size
        super()._add_gradients(*args, chunk=chunk, loss=self._own_loss, **options)

    def _sum_over_ranks(self) -> None:
        super()._sum_over_ranks()
        if self._own_loss or self._clean.row_weights is not None:
            squares = kernels.squared_norm(self._sums.flat)
            is_finite = math.isfinite(float(squares[0] + self._sums.loss))
            _require(is_finite, "the gradient is not finite: check `row_weights` and `loss`")

    def _update(self, band: int, rates: _Array) -> None:
        if self.config.experts:
            weights = mdlm.select_band(self.weights, band)
            self.expert_load[...] = mdlm.balance_experts(weights, self.grads)
        super()._update(band, rates)

    def save(self, file: str | Path) -> None:
        """A checkpoint: the weights, the optimizers' state, the settings and the step."""
        file = _free_to_write(file, is_checkpoint=True)
        flags = vars(self.settings) if self._is_settled else _check_values(self._said)
        self.write_checkpoint(file, _info(self.model) | {"flags": _to_store(flags)})

    def restore(self, file: str | Path) -> None:
        """Goes on from a checkpoint of this model. It keeps its settings, but for those given."""
        saved = _read(file, self.model.tokenizer)
        _require("flags" in saved.info, f"{file} has no optimizer's state: `load` takes it")
        _check_same(file, vars(self.config), vars(saved.config))
        said = _over(_fields_of(_AllSettings, saved.info["flags"]), self._said)
        settings = self._settings_for(said, (64, self.config.seq_len), self.model.pairs)
        state = _fresh_state(self.config, self.weights, settings)
        _check_tensors(file, saved.state, {name: x.shape for name, x in state.items()})

        self.state = state
        self.settings = settings
        self._said = said
        self.go_on_from(file, saved.weights | saved.state, saved.info["step"])
        self._is_settled = self.steps_taken > 0
        _recall(self.model, saved.info)
        if self._graphs:
            self._graphs.clear()  # they hold the old state's addresses


def _real_tokens(model: Model, rows: np.ndarray, free: np.ndarray, is_pairs: object) -> np.ndarray:
    """What each row's nats are divided by. A response counts with one end, however many follow."""
    if is_pairs:
        return 1 + (free & (rows != _needed_tokenizer(model).end)).sum(1)
    return (free & (rows != model.config.mask_id)).sum(1)


def _one_sample(model: Model, canvas: list[int], seed: int) -> np.ndarray:
    """The core's sampler needs hardly a kernel that a step has not, so it starts sooner."""
    config = model.config
    has_spare_ids = model.tokenizer and model.tokenizer.vocab_size < config.vocab_size
    if mdlm.options(config) or model.pairs or has_spare_ids or len(canvas) > config.seq_len:
        return model.fill([canvas], seed=seed)[0]
    return mdlm.sample(model.weights, config, canvas, seed)


def _score(model: Model, scorer: mdlm.Scorer, taken: Any, *which: Any) -> np.ndarray:
    """Of what `data.Rows` or `data.Pairs` gives."""
    scores = scorer(taken, *which)
    if isinstance(taken, tuple):
        rows, given = taken
        scores[1] = _real_tokens(model, rows, ~given, is_pairs=True)
    return scores


def _cores() -> int:
    """That this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def _blas() -> ThreadpoolController:
    """Finding NumPy's library for products takes a millisecond, so it is done once."""
    return ThreadpoolController()


def _keep_freed_memory() -> None:
    """glibc hands each large array that is freed back to the kernel, and the next one then costs a
    page fault for every 4 KiB: a quarter of a step. Only the command may change that."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # their numbers in malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
        mallopt(arena_max, 1)  # a thread's own arena would not keep to those


class _CleanRows(NamedTuple):
    """The arguments of a step, once they are checked."""

    config: mdlm.Config  # the model's, with L as its `seq_len`
    ids: np.ndarray  # (B, L)
    given: np.ndarray | None  # (B, L)
    masked: np.ndarray | None  # (B, L)
    row_weights: np.ndarray | None  # (B,)


def _checked_rows(
    trainer: Trainer,
    rows: ArrayLike,
    given: ArrayLike | None,
    row_weights: ArrayLike | None,
    masked: ArrayLike | None,
) -> _CleanRows:
    """Whatever can be refused is refused here, before a weight moves."""
    model = trainer.model
    total = trainer.settings.total_steps
    _require(trainer.steps_taken < total, f"all {total} steps are taken: raise `total_steps`")
    for name, w in trainer.weights.items():
        replaced = f"`weights` has a new array as {name}: change it in place, or make a new Trainer"
        _require(model.weights.get(name) is w, replaced)

    ids = _ids("rows", rows, model.config, axes=2)
    B, L = ids.shape
    try:
        config = _at_length(model.config, L)
    except mdlm.SettingError as error:
        raise data.InputError(f"`rows` cannot be {L} tokens long: {error}") from None
    given = _truths("given", given, (B, L))
    masked = _truths("masked", masked, (B, L))
    if masked is not None:
        is_plain = config.diff_blocks_num == 1 and not config.block_size
        _require(is_plain, "`masked` is for a model with one band and no blocks: leave it out")
        _require(given is None or not (given & masked).any(), "`masked` hides a `given` token")
    if row_weights is not None:
        row_weights = _array("row_weights", row_weights, "biuf").astype(float)
        fits = row_weights.shape == (B,) and np.isfinite(row_weights).all()
        _require(fits, f"`row_weights` must be a finite number for each of the {B} rows")
    return _CleanRows(config, ids, given, masked, row_weights)


def _truths(name: str, values: ArrayLike | None, shape: tuple[int, int]) -> np.ndarray | None:
    if values is None:
        return None
    array = _array(name, values, "biu")
    fits = array.shape == shape and array.min() >= 0 and array.max() <= 1
    _require(fits, f"`{name}` must be true or false for each token, in the shape {shape}")
    return array.astype(bool, copy=False)


@functools.lru_cache(16)
def _at_length(config: mdlm.Config, length: int) -> mdlm.Config:
    """A new `Config` checks all its fields, which need not be done in every step."""
    return replace(config, seq_len=length)


def _are_pairs(model: Model, clean: _CleanRows) -> bool:
    """Whether each row is a given start, a response, and then nothing but end tokens."""
    if clean.given is None or model.tokenizer is None:
        return False
    after_prompt = (~clean.given).cumsum(1) > 0
    is_end = after_prompt & (clean.ids == model.tokenizer.end)
    has_ended = is_end.cumsum(1) > 0
    in_response = after_prompt & ~has_ended
    only_ends_follow = has_ended[:, -1].all() and np.array_equal(is_end, has_ended)
    return bool(only_ends_follow and not clean.given[in_response].any())


# ---- Checking arguments --------------------------------------------------------------------------
#
# A message names an argument as `seq_len`. The command line prints that as --seq_len.


def _check_values(values: Mapping[str, object]) -> _Values:
    """Holds each value to the limits that its name is declared with, if it is a flag's."""
    flags = _all_flags()
    return {
        name: mdlm.checked(flags[name].declared, x) if name in flags else x
        for name, x in values.items()
    }


def _check_names(values: Iterable[str], kind: type) -> None:
    """Each must be a field of this dataclass."""
    names = [x.name for x in fields(kind)]
    for name in values:
        _require(name in names, f"there is no `{name}` here, only {', '.join(names)}")


def _list(name: str, values: Iterable[_T]) -> list[_T]:
    _require(isinstance(values, Iterable), f"`{name}` is {values!r}: give a list")
    return list(values)


def _array(name: str, values: ArrayLike, kinds: str) -> np.ndarray:
    """`kinds` are NumPy's letters for the types that are taken."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise data.InputError(f"`{name}` must be NumPy's array, or lists of one length") from None
    _require(array.size, f"`{name}` is empty")
    _require(array.dtype.kind in kinds, f"`{name}` cannot hold {array.dtype}")
    return array


def _ids(name: str, values: ArrayLike, config: mdlm.Config, axes: int) -> np.ndarray:
    ids = _array(name, values, "iu")
    _require(ids.ndim == axes, f"`{name}` must be rows of ids, with one row in a list too")
    known = ids.min() >= 0 and ids.max() <= config.mask_id
    _require(known, f"`{name}` must hold ids from 0 to {config.mask_id}")
    return ids.astype(np.int32, copy=False)


# ---- From a preset or a file to a model ----------------------------------------------------------


def _make_config(sizes: _Values, changes: _Values) -> mdlm.Config:
    """`changes` are those of the sizes that someone has asked for."""
    _check_names([name for name in changes if name != "depth"], mdlm.Config)
    config = mdlm.Config(**sizes)
    idle = "experts_per_token" in changes and not config.experts
    _require(not idle, "`experts_per_token` needs `experts`")
    return config


def _preset_config(preset: str, changes: _Values, device: str) -> mdlm.Config:
    one_band = {"diff_blocks_num": 1} if changes.get("block_size") else {}
    config = _make_config(_sizes(preset, one_band | _check_values(changes)), changes)
    _check_config(config, device)  # before gigabytes of weights are drawn
    return config


def _draw_weights(
    config: mdlm.Config, seed: int, device: str, randomise: bool = False
) -> mdlm.Weights:
    if device == "cpu":
        return mdlm.init_weights(config, seed, randomise)
    # Drawing is slow, and so are the first calls of Triton and of cuBLAS: do all three at once.
    x = cp.zeros((16, 1024), np.float32)
    with ThreadPoolExecutor(initializer=cp.cuda.Device().use) as threads:
        drawing = threads.submit(mdlm.init_weights, config, seed, randomise)
        loading = threads.submit(kernels.matmul, x, x.T)
        kernels.for_products(x)
    loading.result()
    return drawing.result()


def _tokenizer(tokenizer: str | data.Tokenizer | None) -> data.Tokenizer | None:
    if tokenizer is None or isinstance(tokenizer, data.Tokenizer):
        return tokenizer
    is_name = isinstance(tokenizer, (str, os.PathLike))
    _require(is_name, f"`tokenizer` is {tokenizer!r}: give a name, a path or a data.Tokenizer")
    return data.load_tokenizer(str(tokenizer))


class _Saved(NamedTuple):
    """A checkpoint, read and checked."""

    name: str
    config: mdlm.Config
    weights: mdlm.Weights
    state: mdlm.Weights  # the optimizer's, if a run wrote it
    info: _Values
    tokenizer: data.Tokenizer | None


def _read(name: str | Path, named: data.Tokenizer | None, for_lesson: bool = False) -> _Saved:
    """`named` is used if the checkpoint has no tokenizer, and must otherwise be the same."""
    arrays, info = data.load_checkpoint(name, check=mdlm.check_llama)
    arrays = {key: x.astype(np.float32, copy=False) for key, x in arrays.items()}
    try:
        if "settings" in info:
            config, arrays = mdlm.from_llama(arrays, info.pop("settings"))
            info["pretrained"] = True
        elif info:
            config = mdlm.Config(**info["config"])
        else:
            config, arrays = mdlm.from_cupydiff(arrays)
            info["trained"] = True
        if "flags" in info:
            _check_values(info["flags"] | {"start_step": info["step"]})
            _require(info["flags"]["total_steps"] and type(info.get("data", 0)) is int, "data")
        tokenizer = data.stored_tokenizer(info)
    except data.MissingExtra:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # JSON of another shape
        raise data.InputError(f"{name} is no whole model of ours ({error}): take another") from None
    endings = ".momentum", ".mean", ".square", ".steps"
    state = {key: arrays.pop(key) for key in list(arrays) if key.endswith(endings)}
    shapes = mdlm.weight_shapes(config)
    _check_tensors(name, arrays, shapes)
    weights = {key: arrays[key] for key in shapes}  # their order is that of the gradients' norm
    if "lesson_loss" in info and not for_lesson:
        row, masked = _probe(config)
        loss = -mdlm.log_likelihood(weights, config, row, ~masked).item()
        edited = f"{name} was trained on an edited lesson, which the fast path does not follow"
        is_alike = math.isclose(loss, info["lesson_loss"], abs_tol=1e-4)
        _require(is_alike, f"{edited}: resume its run with its own code")
    if tokenizer and named:
        _require(tokenizer.spec == named.spec, f"{name} has another `tokenizer`: leave it out")
    return _Saved(str(name), config, weights, state, info, tokenizer or named)


def _restore(saved: _Saved, changes: _Values, device: str, to_train: bool = False) -> Model:
    """No weight depends on the `free` sizes. But a model must learn to work in other blocks."""
    free = {"seq_len", "block_size"} if to_train else {"seq_len"}
    if saved.info.get("pretrained") and "step" not in saved.info:  # it has yet to learn how to look
        free |= {"block_size", "window"}
    sizes = vars(saved.config)
    changes = _check_values(changes)
    asked = (mdlm.sizes_at_depth(changes["depth"]) if changes.get("depth") else {}) | changes
    _check_same(saved.name, asked, {key: x for key, x in sizes.items() if key not in free})
    config = _make_config(sizes | _fields_of(mdlm.Config, asked), changes)
    model = Model(config, saved.weights, saved.tokenizer, device=device)
    _recall(model, saved.info)
    return model


_HABITS = "pairs", "chat", "marks_prompts", "unprompted"  # how a model takes a prompt


def _recall(model: Model, info: _Values) -> None:
    """From a checkpoint's metadata to the model: the reverse of `_info`."""
    for name in _HABITS:
        setattr(model, name, bool(info.get(name)))
    model._is_trained = bool(info.get("trained", "step" in info or info.get("pretrained")))
    carried = "step", "pretrained", *data.CORPUS_KEYS
    model._history = {key: x for key, x in info.items() if key in carried}


def _info(model: Model) -> _Values:
    """A model's part of a checkpoint's metadata."""
    info = {"config": vars(model.config), "tokenizer": None, "end": None}
    info |= model.tokenizer.stored() if model.tokenizer else {}
    info |= {name: getattr(model, name) for name in _HABITS}
    return info | {"trained": model._is_trained} | model._history


# ---- From text to canvases, and back -------------------------------------------------------------


def _prompts(prompts: _Prompt | Iterable[_Prompt]) -> list[_Prompt]:
    """A lone text, or a lone list of turns, is one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    _require(not isinstance(prompts, Mapping), "`prompts` is a dictionary: give a list of turns")
    listed: list[Any] = _list("prompts", prompts)
    if listed and all(isinstance(turn, dict) for turn in listed):
        return [listed]
    for prompt in listed:
        is_prompt = isinstance(prompt, (str, list))
        _require(is_prompt, f"`prompts` holds {type(prompt).__name__}: give texts, or chats")
    return listed


def _needed_tokenizer(model: Model) -> data.Tokenizer:
    if model.tokenizer is None:
        raise data.InputError("the checkpoint has no tokenizer: pass `tokenizer`")
    return model.tokenizer


class _Canvas(NamedTuple):
    ids: list[int]
    stop: int  # where the text that is made of it is cut


def _canvas(model: Model, prompt: _Prompt, length: int | None) -> _Canvas:
    """The prompt's ids, and then `length` holes. But a model of pairs has only seen whole rows: it
    always gets one, and `length` says how much of that is read. Blocks may go on past the row."""
    _check_values({"length": length})
    L = model.config.seq_len
    mask = model.config.mask_id
    if model.chat or not isinstance(prompt, str):
        ids = model.prompt_ids(prompt)
    elif model.pairs:  # the answer begins at the first hole
        asked = data.HOLES.split(prompt)[0]
        ids = model.prompt_ids(asked) + data.to_canvas(prompt[len(asked) :], model.tokenizer, mask)
    else:
        ids = data.to_canvas(prompt, model.tokenizer, mask)
        gets_holes = mask not in ids if length is None else length > 0
        if gets_holes:  # a last space then belongs to the word after it
            ids = data.to_canvas(prompt + "[MASK]", model.tokenizer, mask)[:-1]

    usual = 0 if mask in ids else max(min(L, 256) - len(ids), 32)
    usual = L - len(ids) if model.pairs else usual
    stop = size = len(ids) + (usual if length is None else length)
    if model.pairs:
        size = max(L, stop) if model.config.block_size else L
        fits = len(ids) < size or (len(ids) == size and mask in ids)
        _require(fits, f"the prompt {str(prompt)[:20]!r}... leaves no room in {L} tokens: cut it")
    ids += [mask] * (size - len(ids))
    _require(mask in ids[:stop], "nothing to fill: raise `length`, or add [MASK]")
    return _Canvas(ids, stop)


def _sampling(model: Model, given: _Values) -> mdlm.Sampling:
    """The tokenizer says which id ends a text, and which ids spell anything."""
    _check_names(given, mdlm.Sampling)
    defaults: _Values = {"order": "confidence"} if given.get("threshold") else {}
    if model.tokenizer and model.tokenizer.vocab_size <= model.config.vocab_size:
        defaults |= {"end": model.tokenizer.end, "candidates": model.tokenizer.vocab_size - 1}
    if isinstance(given.get("allowed"), str):
        given = given | {"allowed": _tokens_made_of(given["allowed"], _needed_tokenizer(model))}
    how = mdlm.Sampling(**defaults | given)
    if model.pairs and not how.order:  # fronts are for running text
        how = replace(how, order="random")
    _require(model.config.block_size or not how.no_cache, "`no_cache` needs a `block_size`")
    return how


@functools.lru_cache(4)
def _tokens_made_of(characters: str, tokenizer: data.Tokenizer) -> tuple[int, ...]:
    """The end, and each token whose text has no other character."""
    _require(characters, "`allowed` is empty: give the characters that may be written")
    lead = tokenizer.encode("a").tolist()  # a text's first token may lose the space before it
    start = len(tokenizer.decode(lead))
    wanted = set(characters)
    spelt: set[str] = set()
    ids = [tokenizer.end]
    for token in range(tokenizer.vocab_size - 1):
        text = tokenizer.decode([*lead, token])[start:]
        is_whole = text and "\N{REPLACEMENT CHARACTER}" not in text  # and no piece of a character
        if is_whole and wanted.issuperset(text):
            ids.append(token)
            spelt.update(text)
    lacking = "".join(sorted(wanted - spelt))
    _require(not lacking, f"`allowed` has {lacking!r}, which no such token spells: leave it out")
    return tuple(ids)


def _answer_start(canvas: ArrayLike, mask_id: int) -> int:
    """The place after the last given token."""
    return int(np.flatnonzero(np.not_equal(canvas, mask_id)).max(initial=-1)) + 1


def _samples(
    model: Model,
    canvases: Sequence[_Canvas],
    how: mdlm.Sampling,
    num_samples: int,
    batch_size: int,
    numbers: Iterable[int] | None = None,
    **watchers: Any,
) -> list[Sample]:
    """Fills each canvas `num_samples` times. Its noise follows from its one of `numbers`, which are
    by default 0, 1, 2... `watchers` are those of `mdlm.complete`."""
    longest = max((len(canvas.ids) for canvas in canvases), default=0)
    _require(longest * num_samples <= 1 << 28, "over 2^28 tokens: lower `num_samples`")
    copies = [canvas for canvas in canvases for _ in range(num_samples)]
    numbers = numbers or range(len(canvases))
    noise = [number * num_samples + copy for number in numbers for copy in range(num_samples)]
    rows = [canvas.ids for canvas in copies]
    filled = model._sampler.complete(rows, how, numbers=noise, batch_size=batch_size, **watchers)

    return [_spelt(model, canvas, ids) for canvas, ids in zip(copies, filled, strict=True)]


def _spelt(model: Model, canvas: _Canvas, ids: np.ndarray) -> Sample:
    """From the ids with which this canvas was filled."""
    mask = model.config.mask_id
    start = _answer_start(canvas.ids, mask)
    text = data.to_text(ids[: canvas.stop], model.tokenizer, mask, start)
    # Decoded by itself, an answer might lose its first space.
    answer = text.removeprefix(data.to_text(ids[:start], model.tokenizer, mask, start))
    if model.tokenizer is None:  # then a text is ids with spaces between
        answer = answer.lstrip()
    return Sample(text, answer, ids.tolist())


def _readable(model: Model, sample: Sample) -> str:
    """Of a pair, an arrow shows where the answer begins."""
    if not model.pairs or model.unprompted or not sample.answer:
        return sample.text
    return f"{sample.text.removesuffix(sample.answer)} -> {sample.answer}"


def _rows_to_score(
    model: Model, prompts: _Prompt | Iterable[_Prompt], responses: str | Iterable[str]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each pair's row, and which tokens of that are given."""
    prompts = _prompts(prompts)
    responses = [responses] if isinstance(responses, str) else _list("responses", responses)
    _require(all(isinstance(text, str) for text in responses), "`responses` must be texts")
    counts = f"{len(prompts)} `prompts` and {len(responses)} `responses`"
    _require(len(prompts) == len(responses), f"there are {counts}: give one for each")
    L = model.config.seq_len
    rows = []
    given = []
    for number, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
        asked, answer = _both_sides(model, prompt, response)
        size = f"{len(asked) + len(answer)} tokens, and `seq_len` is {L}"
        _require(len(asked) + len(answer) <= L, f"`prompts` and `responses` {number} make {size}")
        rows.append(_ids("prompts", asked + answer, model.config, axes=1))
        given.append(np.arange(len(rows[-1])) < len(asked))
    return rows, given


def _both_sides(model: Model, prompt: _Prompt, response: str) -> tuple[list[int], list[int]]:
    """The ids of a prompt and of its response, as training would have had them."""
    tokenizer = _needed_tokenizer(model)
    answer = tokenizer.encode(response).tolist()
    asked = model.prompt_ids(prompt)
    if isinstance(prompt, str) and not (model.chat or model.pairs):
        # In running text one token can span the join. It then counts as the response's.
        whole = tokenizer.encode(prompt + response).tolist()
        while asked != whole[: len(asked)]:
            asked.pop()
        answer = whole[len(asked) :]
    if model.pairs:  # ends fill the row, or in a block model the block
        answer.append(tokenizer.end)
        spare = -(len(asked) + len(answer)) % (model.config.block_size or model.config.seq_len)
        answer += [tokenizer.end] * spare
    return asked, answer


# ==== The command line ============================================================================

_ABOUT = """Trains, evaluates and samples a masked diffusion language model.
Defaults such as 64 | 256 | 2048 are those of the presets tiny | small | base, on text. Text gets
tiny on a CPU and small on a GPU. Token shards get base, and so does the bench on a GPU."""

_EXAMPLES = """examples:
    python launch.py                                   # train on the built-in corpus
    python launch.py --data input.txt --depth 12       # one dial for the model's size
    python launch.py --nproc 8                         # eight GPUs, or eight CPU processes
    python launch.py --resume --checkpoint_dir runs/a
    python launch.py --mode eval --checkpoint runs/a --data input.txt
    python launch.py --mode sample --checkpoint runs/a --prompt "def [MASK*8](self):" --trace
    python launch.py --mode prepare --data corpus/ --tokenizer openai-community/gpt2 --out shards
    python launch.py --mode bench --profile"""

# ---- Flags ---------------------------------------------------------------------------------------

_MODES = "train bench eval sample prepare export"
_MODELS = "train bench eval sample"  # the modes that run a model,
_BATCHES = "train bench eval"  # that run it on batches of rows,
_STEPS = "train bench"  # that train it,
_WRITES = "eval sample"  # that fill holes with it,
_READS = "train eval prepare"  # that read data,
_SPELLS = "train eval sample prepare export"  # and that have a tokenizer


def _flag(modes: str, about: str, default: object = None, **more: object) -> Any:
    """A `mdlm.setting` that these modes take. A `group` starts a heading in the help."""
    return mdlm.setting(about, default, modes=modes, **more)


@dataclass(frozen=True, kw_only=True)
class _Flags(Flags):
    """The command's own flags. The others are the fields of `_AllSettings`, `mdlm.Config` and
    `mdlm.Sampling`, and stay in `said` until there is a model for their defaults to follow from.
    In a resume, `said` also has what was said at the run's earlier starts."""

    mode: str = _flag(_MODES, "what to do", "train", choices=_MODES.split(), group="Run")
    json: bool = _flag(_MODES, "print the result as one JSON object", False)
    tensorboard: bool = _flag("train", "log the metrics and samples for TensorBoard too", False)

    hf_dataset: str = _flag("train eval", "shards on the Hub, to be kept in --data", group="Data")
    tokenizer: str = _flag(_SPELLS, "Hub name or file (default: bytes)")
    special_tokens: bool = _flag(_SPELLS, "a special token's spelling is that token", False)
    token_dtype: str = _flag(
        "train eval",
        "of bare shards (default: uint16)",
        choices=["uint16", "uint32", "int32", "int64"],
    )
    text_field: str = _flag(_READS, "the field of a record that is its text (default: text)")
    prompt_field: str = _flag("train eval sample", "of a pair, or a list a,b (default: prompt)")
    response_field: str = _flag("train eval", "likewise (default: response, or completion)")
    separator: str = _flag(_READS, "text that ends a document, and is dropped")
    split: str = _flag("eval", "what to score", "val", choices=["val", "all", "test"])
    sft_share: float = _flag("train", "final fraction of instruction rows", 0.08, least=0, most=1)
    long_context_from: float = _flag(
        "train", "when rows double (default: 1; base .88)", least=0, most=1
    )
    out: str = _flag("prepare export", "a new folder for shards, or a file to export to", "shards")

    new_data: bool = _flag(
        "train", "let a resumed run go on with other data", False, group="Saving"
    )
    checkpoint: str = _flag("train eval sample export", "a file, a folder or a Hub repository")
    start_step: int = _flag("train", "the step that --checkpoint is at", 0, least=0)
    repo_id: str = _flag("train export", "upload checkpoints to this Hub repository")
    dtype: str = _flag("export", "of the weights", "float32", choices=["float32", "bfloat16"])

    timeout: float = _flag(
        _BATCHES, "seconds that a rank may keep others waiting", 1_800, group="Ranks"
    )
    context_parallel: int = _flag(_STEPS, "split each row over this many ranks", 1)

    prompts: str = _flag("sample", "a file of prompts: lines, or records", group="Sampling")
    prompt: str = mdlm.setting("text, with [MASK] or [MASK*n] for holes (default: none)", None)
    chat: bool = _flag("sample", "a prompt is the user's turn, as in a model of chats", False)
    length: int = _flag(
        "sample", "holes to append (default: a row's worth, up to 256)", least=0, most=1 << 24
    )
    num_samples: int = _flag(_WRITES, "samples to draw", 1, most=1 << 20)
    allow: str = _flag(_WRITES, "write no other characters than these (default: any)")
    trace: bool = _flag("sample", "show the first sample after each step", False)

    bench_steps: int = _flag("bench", "timed steps (default: 21 for base, else 100)", group="Bench")
    bench_warmup: int = _flag("bench", "steps before those", 6, least=0)
    profile: bool = _flag("bench", "time each op", False)

    def of(self, kind: type) -> _Values:
        """What is said of this dataclass's fields."""
        return _fields_of(kind, self.said)

    def sizes(self) -> _Values:
        return self.of(mdlm.Config) | ({"depth": self.depth} if self.depth else {})


class _Flag(NamedTuple):
    declared: Field
    modes: list[str]
    group: str


_NO_FLAGS = "said rope_theta norm_eps qk_norm scale_embedding candidates end allowed".split()
_GROUPS = {  # the headings in the help, each before the first of its flags that the core declares
    "preset": "Run",
    "data": "Data",
    "checkpoint_dir": "Saving",
    "nproc": "Ranks",
    "prompt": "Sampling",
}
_OWN_MODES = {  # for the flags that have other modes than the rest of their dataclass
    _STEPS: "preset depth",
    _MODELS: "device seed batch_size seq_len",
    _BATCHES: "nproc share_gpu micro_batch_size cce_chunk_size",
    _READS: "data",
    "train": "total_steps warmup_steps cooldown",
    "train sample": "prompt",
}
_ALIASES = {"data": ["--data_dir"], "nproc": ["--nproc_per_node"]}


@functools.cache
def _all_flags() -> dict[str, _Flag]:
    flags: dict[str, _Flag] = {}
    modes_of = {name: modes for modes, names in _OWN_MODES.items() for name in names.split()}
    for kind, modes, group in [
        (_Flags, "train", ""),
        (_AllSettings, _STEPS, "Training"),
        (mdlm.Config, _STEPS, "Model"),
        (mdlm.Sampling, _WRITES, "Sampling"),
    ]:
        for declared in fields(kind):
            name = declared.name
            group = declared.metadata.get("group") or _GROUPS.get(name, group)
            own_modes = declared.metadata.get("modes") or modes_of.get(name, modes)
            if name not in _NO_FLAGS:
                flags.setdefault(name, _Flag(declared, own_modes.split(), group))
    return flags


def _run_settings(flags: _Flags, model: Model, defaults: _Values) -> _AllSettings:
    """What is said overrides the mode's `defaults`, and those the recipe. With `start_step`,
    trained weights are a run that goes on, and get a fresh run's rates."""
    return _settings(
        model,
        _over(defaults, flags.of(_AllSettings)),
        is_trained=model._is_trained and not flags.start_step,
        is_pairs=model.pairs,
        length=model.config.seq_len,
        ring=flags.context_parallel,
    )


# ---- --mode train: the core's loop, on any data --------------------------------------------------
#
# Here `ranks.together(f)` calls f in such a way that a failure or a signal stops all ranks at the
# same step. Without a ring, `ranks.group` is this rank's number, and `ranks.groups` is their count.


def _train(flags: _Flags, ranks: _Ranks) -> _Values:
    job = _Job(flags, ranks)
    _on_signals(ranks.on_signal)
    line: _Values = {}
    speeds = []
    stop = None
    try:
        with ranks.bar(total=job.trainer.settings.total_steps, initial=job.step) as bar:
            for line in job.train():
                speeds.append(line["tokens_per_s"])
                bar.set_postfix_str(f"loss {line['loss']:.3f}, {speeds[-1]:,} tokens/s", False)
                bar.update(job.step - bar.n)
        line = line or job.validate({})  # a finished run that was resumed has taken no step
        job.sign_off()
    except (_Stop, data.InputError, OSError) as error:  # these come between steps: save first
        job.save()
        status = error.status if isinstance(error, _Stop) else _BAD_INPUT
        stop = _Stop(status, f"{error}. To go on from step {job.step}: {job.resume_command}")
    except FloatingPointError as error:
        kept = f"The last good checkpoint is {job.file}" if job.file else "Nothing is saved"
        raise FloatingPointError(f"by step {job.step}, {error}. {kept}") from None

    if job.uploader:
        _on_signals(_interrupted)  # all is saved, so this wait may end
        failed = ", ".join(map(str, job.uploader.finish()))
        if failed and not stop:
            stop = _Stop(_NOT_UPLOADED, f"not uploaded, and kept here: {failed}")
    result = {
        "step": job.step,
        "val_nelbo": line.get("val_nelbo"),
        "val_stderr": line.get("val_stderr"),
        "tokens_per_s": int(np.median(speeds or [0])),
        "checkpoint": job.file and str(job.file),
    }
    if stop:
        stop.result = result
        raise stop
    return result


# A resume takes the flags that were said at earlier starts from run.json, and the run's other
# settings from its checkpoint, which also has these flags:
_KEPT = "preset plain sft_share long_context_from log_interval eval_interval checkpoint_interval"
_FIXED = "preset plain seed batch_size sft_share long_context_from"  # which it may not change
_OF_ONE_START = "nproc share_gpu device repo_id new_data".split()
_DATA_FLAGS = "data hf_dataset token_dtype text_field prompt_field response_field separator".split()


def _said_before(typed: _Values) -> _Values:
    """What a resumed run was told at its earlier starts."""
    folder = typed["checkpoint_dir"]
    record = data.read_run(folder)
    dropped = [*_OF_ONE_START, "json"]
    if data.newest_checkpoint(folder):  # which has the weights and their tokenizer
        dropped += ["tokenizer", "special_tokens"]
        start = _absolute(typed.get("checkpoint"))
        is_inside = Path(start or "/").is_relative_to(os.path.abspath(folder))
        is_first = record["flags"].get("checkpoint") == start if record else not is_inside
        back = "To go back to an older one, move away all after it"
        _require(is_first or not start, f"--resume takes the newest checkpoint in {folder}. {back}")
    if typed.get("new_data") and typed.keys() & {"data", "hf_dataset"}:
        dropped += _DATA_FLAGS
    try:
        return _check_values({x: v for x, v in record.get("said", {}).items() if x not in dropped})
    except (TypeError, ValueError, AttributeError) as error:
        raise data.InputError(f"{folder} has a damaged run.json ({error})") from None


def _absolute(name: Any) -> Any:
    """A name that is a path here, as one that holds in any folder."""
    return os.path.abspath(name) if name and name != "bytes" and Path(name).exists() else name


_PLAN = (
    "run     steps {step} to {total_steps} of {batch_size} rows on {preset}'s schedule, "
    "saved in {folder} and {places}\n"
    "rates   Muon {muon_lr:.3g}, AdamW {adamw_lr:.3g}, decay {weight_decay:.3g}, "
    "bell {bell:g}, tilt {tilt:g}"
)


class _Job(Run):
    """A run, new or resumed, on any data. It can also save between steps, and upload."""

    flags: _Flags
    ranks: _Ranks

    def __init__(self, flags: _Flags, ranks: _Ranks) -> None:
        # `file` is always the newest checkpoint.
        self.file = data.newest_checkpoint(flags.checkpoint_dir) if flags.resume else None
        resumed = _read_newest(self.file, flags) if self.file else None
        saved = resumed or (_read_checkpoint(flags) if flags.checkpoint else None)
        self.saved_step = step = resumed.info["step"] if resumed else flags.start_step
        agreed = ranks.sum(np.array([step])) == step * ranks.size
        _require(agreed, "the ranks find different checkpoints: give them one shared folder")

        # The model and the settings.
        corpus = _open_corpus(flags, saved)
        stored = resumed.info["flags"] if resumed else {}
        preset = (
            flags.preset or stored.get("preset") or _default_preset(corpus.is_text, flags.device)
        )
        self.model = model = _starting_model(flags, preset, corpus, saved, resumed)
        settings = _run_settings(flags, model, RUNS[preset] | _fields_of(_AllSettings, stored))
        has_long_stage = preset == "base" and not (model.pairs or flags.plain)
        long_from: _Values = {"long_context_from": 75 / 85 if has_long_stage else 1}
        paths = {"tokenizer": _absolute(flags.tokenizer), "checkpoint": _absolute(flags.checkpoint)}
        flags = replace(flags, **long_from | _fields_of(_Flags, stored) | flags.of(_Flags) | paths)
        flags = flags.settled(preset, settings, ranks.groups)
        if resumed:
            _check_unchanged(flags, settings, model, corpus, resumed)
        is_done = resumed and step == settings.total_steps
        _require(step < settings.total_steps or is_done, "no step is left: raise --total_steps")

        # What the loop is handed.
        train = _Part(model, corpus, corpus.train + corpus.instruct, settings.seed)
        val = _Part(model, corpus, corpus.val, settings.seed)
        take, amounts = _rows_by_step(flags, settings, ranks, model.config, corpus, train, val)
        pairs = val.rows or train.rows
        if flags.prompt is None and isinstance(pairs, data.Pairs):
            canvas = _question(model, pairs, 0)
        else:
            canvas = _canvas(model, flags.prompt or "", None)
        trainer = _trainer(flags, model, settings, ranks)
        trainer.steps_taken = step
        if resumed:
            trainer.go_on_from(resumed.name, resumed.weights | resumed.state, step)
        kept = _to_store(vars(trainer.settings)) | {
            name: vars(flags)[name] for name in _KEPT.split()
        }
        info = _info(model) | {"trained": True, "flags": kept}

        def spell(ids: np.ndarray) -> str:
            return _readable(model, _spelt(model, canvas, ids))

        super().__init__(flags, trainer, take, val.rows, canvas.ids, spell, info)

        # The folder comes last, so that a run which is refused leaves nothing behind.
        has_board = not flags.tensorboard or find_spec("tensorboardX")
        _require(has_board, 'this needs tensorboardX: pip install ".[tensorboard]"')
        self.unfinished = resumed.info.get("line") if resumed else None  # see `validate`
        last_line = step - 1 if self.unfinished else step
        ranks.held.enter_context(self.open(last_line))
        self.uploader = None
        self.board = None
        if flags.repo_id and ranks.rank == 0:
            self.uploader = data.Uploader(flags.repo_id, self.folder, ranks.note)
            if self.file:  # the run may have ended before this one got through
                self.uploader.send(self.file)
        if flags.tensorboard and ranks.rank == 0:
            self.board = ranks.held.enter_context(_TensorBoard(self.folder, last_line))

        values = vars(flags) | vars(trainer.settings) | {"step": step, "folder": self.folder}
        ranks.say(_describe(model, ranks))
        ranks.note(f"data    {corpus.source}: {amounts}")
        if model.marks_prompts:
            ranks.say("the prompts have no mark of their own, so the end token follows each")
        ranks.say(_PLAN.format(**values, places=flags.repo_id or "not uploaded"))
        if settings.fp8:
            ranks.say("numbers FP8 in the large products, which a CPU imitates, slowly")

    @property
    def resume_command(self) -> str:
        words = [sys.executable, __file__, "--resume", "--checkpoint_dir", str(self.folder)]
        for name in filter(self.flags.said.get, _OF_ONE_START):
            value = self.flags.said[name]
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        return shlex.join(words)

    def train(self) -> Iterator[_Values]:
        if self.unfinished:
            line = self.validate(self.unfinished)
            self.log(line)
            yield line
        yield from super().train()

    def validate(self, line: _Values) -> _Values:
        """A run that stops in here saves the line in its checkpoint, for the resume to finish."""
        self.info["line"] = line
        line = super().validate(line)
        del self.info["line"]
        return line

    def metrics(self, *args: Any) -> _Values:
        line = super().metrics(*args)
        if isinstance(self.trainer, Trainer) and self.model.config.experts:
            load = kernels.to_host(self.trainer.expert_load).astype(float).round(3)
            line |= {"max_load": load.max(), "expert_load": load.tolist()}
        return line

    def log(self, line: _Values) -> None:
        if self.board:
            self.board.log(line)
        super().log(line)

    def save(self) -> None:
        if self.saved_step < self.step:
            super().save()
            self.saved_step = self.step
            self.file = self.folder / f"step_{self.step}.safetensors"
            if self.uploader:
                self.uploader.send(self.file)

    def sign_off(self) -> None:
        more = f"{_PROGRAM} --mode sample --checkpoint {shlex.quote(str(self.folder))}"
        more += " --prompt '...'" if self.model.pairs and not self.model.unprompted else ""
        self.ranks.say(f"A sample:\n{self.sample()}\nFor more: {more}")
        if self.flags.preset == "tiny" and not (self.flags.data or self.flags.hf_dataset):
            self.ranks.say("Minutes on a CPU teach indentation and some short words, but no sense.")
            self.ranks.say("For a task that is mastered in that time, run examples/sudoku.py.")


def _trainer(flags: _Flags, model: Model, settings: _AllSettings, ranks: _Ranks) -> PlainTrainer:
    if not flags.plain:
        return Trainer(model, ranks=ranks, pairs=model.pairs, **vars(settings))
    _require(not model.pairs, "--plain takes text or shards, and no pairs: leave it out")
    unused = {"tilt": 0, "fp8": False, "context_parallel": 1, "long_context_from": 1}
    _check_same("--plain", flags.said, unused)
    rows = flags.said.get(
        "micro_batch_size", _rows_that_fit(model.config, "cpu", model.config.seq_len)
    )
    settings = replace(settings, tilt=0, micro_batch_size=rows)
    return LessonTrainer(model.config, model.weights, settings, ranks)


def _check_unchanged(
    flags: _Flags, settings: _AllSettings, model: Model, corpus: data.Corpus, resumed: _Saved
) -> None:
    then = resumed.info["flags"]
    fixed = _FIXED.split()
    if flags.long_context_from < 1 or corpus.instruct:  # the stages are fractions of the steps
        fixed.append("total_steps")
    if 0 in (settings.muon_lr, then.get("muon_lr")):  # that picks the optimizer
        fixed.append("muon_lr")
    now = vars(flags) | vars(settings)
    _check_same(resumed.name, {name: now[name] for name in fixed}, then)
    _check_same(resumed.name, vars(model.config), vars(resumed.config))
    if corpus.is_same:
        return
    knows_its_data = flags.data or flags.hf_dataset or data.read_run(flags.checkpoint_dir)
    _require(knows_its_data, f"{resumed.name} did not learn the built-in corpus: pass its --data")
    _require(
        flags.new_data,
        f"{resumed.name} saw other tokens than --data or --hf_dataset now gives. To go on with "
        f"these, add --new_data. Or take the weights alone to a new folder, with --checkpoint "
        f"{resumed.name} --start_step {resumed.info['step']}",
    )


def _rows_by_step(
    flags: _Flags,
    settings: _AllSettings,
    ranks: _Ranks,
    config: mdlm.Config,
    corpus: data.Corpus,
    train: _Part,
    val: _Part,
) -> tuple[Callable[[int], Any], str]:
    """The loop's `take`, and in words how much data there is."""
    _require(corpus.train, f"{corpus.source} is all for validation: rename it, or add data")
    _require(corpus.instruct or not flags.said.get("sft_share"), "--sft_share finds no shards")
    has_val = corpus.val or corpus.stored()["trained_before"]  # which may have left none
    _require(has_val, f"{corpus.source} is too little to hold some out: add data")
    amounts = f"{train.size:,} {train.unit} to train on, and {val.size:,} to validate on"
    B = settings.batch_size

    if isinstance(train.rows, data.Pairs):
        _require(flags.long_context_from == 1, "--long_context_from has no effect on pairs")
        too_long = _too_long(config, train, val)
        most_fit = train.size and train.left_out + val.left_out <= train.size + val.size
        _require(most_fit, f"{too_long}: raise --seq_len, up to {train.longest}")
        amounts += f". {too_long}, and are left out" if too_long else ""
        idle = train.rows.prompts.min() * config.diff_blocks_num // config.seq_len
        amounts += (
            f". The prompts are so long that the first {idle} band(s) get no rows" if idle else ""
        )
        take = functools.partial(data.rows_of_step, train.rows, B, ranks.group, ranks.groups)
        return take, amounts

    short = f"{corpus.source} has less than one row of {config.seq_len} tokens to train on"
    _require(train.size >= config.seq_len, f"{short}: add data, or lower --seq_len")
    steps = settings.total_steps
    long_from = round(flags.long_context_from * steps)
    half = f"{ranks.groups} rank(s) cannot share half of {B} rows in the long stage"
    is_even = long_from == steps or B % (2 * ranks.groups) == 0
    _require(is_even, f"{half}: change --batch_size, or pass --long_context_from 1")
    plan = data.Curriculum(
        corpus,
        config.seq_len,
        config.vocab_size,
        settings.seed,
        B,
        steps,
        flags.sft_share,
        long_from,
    )
    return functools.partial(plan.take, rank=ranks.group, ranks=ranks.groups), amounts


def _question(model: Model, pairs: data.Pairs, number: int) -> _Canvas:
    (ids,) = pairs.questions([number], model.config.mask_id).tolist()
    return _Canvas(ids, len(ids))


def _with_special_tokens(flags: _Flags, tokenizer: data.Tokenizer | None) -> data.Tokenizer | None:
    if not flags.special_tokens:
        return tokenizer
    return (tokenizer or data.Tokenizer()).with_special_tokens()  # which bytes refuse


def _named_tokenizer(flags: _Flags) -> data.Tokenizer | None:
    return _with_special_tokens(flags, _tokenizer(flags.tokenizer or None))


def _read_checkpoint(flags: _Flags, name: str | Path | None = None) -> _Saved:
    """`name` is a run's own checkpoint. If that is the lesson's, so is the resumed run."""
    named = _tokenizer(flags.tokenizer or None)
    saved = _read(name or flags.checkpoint, named, for_lesson=flags.plain or bool(name))
    return saved._replace(tokenizer=_with_special_tokens(flags, saved.tokenizer))


def _read_newest(file: Path, flags: _Flags) -> _Saved:
    """If a run's newest checkpoint is damaged, the message names the last whole one."""
    try:
        saved = _read_checkpoint(flags, file)
    except data.InputError as error:
        for older in data.checkpoints(flags.checkpoint_dir)[1:]:
            try:
                _read_checkpoint(flags, older)
            except data.InputError:
                continue
            remedy = f"Move away all after {older}, and --resume goes on there"
            raise data.InputError(f"{error}. {remedy}") from None
        raise
    _require("flags" in saved.info, f"{file} is no run's: use --checkpoint")
    return saved


def _open_corpus(flags: _Flags, saved: _Saved | None) -> data.Corpus:
    """`saved` brings the tokenizer, and says what it has trained on."""
    usual = saved.config.seq_len if saved else mdlm.PRESETS["base"]["seq_len"]
    tokenizer = saved.tokenizer if saved else _named_tokenizer(flags)
    corpus = data.open_corpus(
        flags.data,
        tokenizer,
        flags.token_dtype,
        flags.hf_dataset,
        _reading(flags),
        held_out="test" if flags.split == "test" else "val",
        scoring=flags.mode == "eval",
        learnt=saved.info if saved else None,
        longest=flags.said.get("seq_len", usual),
    )
    _require(tokenizer or not (saved and corpus.is_text), "the checkpoint needs a --tokenizer")
    return corpus


def _reading(flags: _Flags) -> data.Reading:
    return data.Reading(flags.text_field, flags.separator, flags.prompt_field, flags.response_field)


def _starting_model(
    flags: _Flags, preset: str, corpus: data.Corpus, saved: _Saved | None, resumed: _Saved | None
) -> Model:
    changes = flags.sizes()
    if corpus.longest_pair and not resumed:  # rows need only hold the longest pair
        sizes = vars(saved.config) if saved else mdlm.PRESETS[preset]
        grain = math.lcm(8, (sizes | changes).get("block_size") or 1)
        longest = corpus.longest_pair + (1 if corpus.needs_mark else 0)
        changes.setdefault("seq_len", min(sizes["seq_len"], math.ceil(longest / grain) * grain))
    if saved:
        model = _restore(saved, changes, flags.device, to_train=True)
    else:
        changes.setdefault("vocab_size", corpus.vocab_size)
        model = new_model(preset, device=flags.device, seed=flags.said.get("seed", 0), **changes)

    # It says what it is trained on. A run keeps its marks while it keeps its data.
    model.tokenizer = corpus.tokenizer
    model.pairs = corpus.longest_pair > 0
    model.chat = corpus.is_chat
    if not (resumed and resumed.info.get("data") == corpus.fingerprint()):
        model.marks_prompts = corpus.needs_mark
        model.unprompted = corpus.is_unprompted
    model._history.pop("fields", None)
    model._history |= corpus.stored()
    return model


def _describe(model: Model, ranks: _Ranks) -> str:
    where = "CPU, on the NumPy twins"
    if model.device == "cuda":
        chip = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
        where = f"{chip}, on the Triton kernels"
    size = sum(w.size for w in model.weights.values())
    return (
        "model   {size:.1f}M weights, width {dim}, {diff_blocks_num} x {layers_per_block} layers "
        "(a step runs {layers_per_block}), {heads} heads of {head_dim}, MLP {mlp_dim}, "
        "{vocab_size:,} ids, length {seq_len}\n"
        "device  {ranks} x {where}"
    ).format(**vars(model.config), size=size / 1e6, ranks=ranks.size, where=where)


class _Part:
    """Some shards of a corpus, as a model's rows, and how many tokens or pairs those hold."""

    def __init__(
        self, model: Model, corpus: data.Corpus, shards: list[data.Shard], seed: int
    ) -> None:
        config = model.config
        self.rows: data.Rows | data.Pairs
        self.unit = "pairs" if corpus.longest_pair else "tokens"
        self.longest = corpus.longest_pair + (1 if model.marks_prompts else 0)
        if not (corpus.longest_pair and shards):
            self.rows = data.Rows(shards, config.seq_len, config.vocab_size, seed)
            self.size = sum(shard.size for shard in shards)
            self.left_out = 0
            return
        _require(
            corpus.vocab_size <= config.vocab_size, "--vocab_size is too small for the tokenizer"
        )
        tokenizer = _needed_tokenizer(model)
        self.rows = data.Pairs(
            shards, tokenizer, config.seq_len, config.block_size, seed, model.marks_prompts
        )
        self.size = len(self.rows)
        self.left_out = self.rows.left_out


def _too_long(config: mdlm.Config, *parts: _Part) -> str:
    """Says how many pairs are left out, if any are."""
    lost = sum(part.left_out for part in parts)
    total = lost + sum(part.size for part in parts)
    return f"{lost:,} of {total:,} pairs do not fit in {config.seq_len} tokens" if lost else ""


class _TensorBoard(contextlib.AbstractContextManager):
    """tensorboardX's usual writer queues events for minutes, which a killed run would lose. This
    writes each one at once."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._file = EventsWriter(str(folder / "events"))
        # A new start has TensorBoard hide the later steps, which a resumed run takes again.
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def _write(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._file.write_event(Event(wall_time=time.time(), step=step, **content))
        self._file.flush()

    def log(self, line: _Values) -> None:
        from tensorboardX import summary

        for name, value in line.items():
            if name == "sample":
                indented = re.sub("(?m)^", "    ", _printable(value))  # or it would be Markdown
                self._write(line["step"], summary=summary.text(name, indented))
            elif np.isscalar(value) and name != "step":
                self._write(line["step"], summary=summary.scalar(name, value))

    def __exit__(self, *_: object) -> None:
        self._file.close()


# ---- --mode eval ---------------------------------------------------------------------------------


def _load(flags: _Flags, ranks: _Ranks) -> tuple[Model, _Saved]:
    """`load`, for the modes that use a model as it is."""
    saved = _read_checkpoint(flags)
    model = _restore(saved, flags.sizes(), flags.device)
    learnt = saved.config.seq_len
    if model.pairs and model.config.seq_len != learnt:
        ranks.say(f"warning: it learnt pairs at --seq_len {learnt}, and may fail at any other")
    return model, saved


def _eval(flags: _Flags, ranks: _Ranks) -> _Values:
    """Every row of the split, and a small split several times over with new noise."""
    model, saved = _load(flags, ranks)
    config = model.config
    settings = _run_settings(flags, model, {"total_steps": 1, "batch_size": 2**20})
    corpus = _open_corpus(flags, saved)
    model.tokenizer = corpus.tokenizer
    known = flags.data or flags.hf_dataset or corpus.is_same
    _require(known, "--mode eval needs --data: this model did not learn the built-in corpus")
    everything = corpus.train + corpus.instruct + corpus.val
    shards = everything if flags.split == "all" else corpus.val
    _require(shards, f"{corpus.source}: nothing is held out, so pass --split all")

    part = _Part(model, corpus, shards, settings.seed)
    whole = _Part(model, corpus, everything, settings.seed)
    too_long = _too_long(config, part)
    _require(part.rows, f"{too_long}: raise --seq_len, up to {part.longest}")
    for name in flags.said.keys() - {"order", "steps"}:
        is_for_pairs = _all_flags()[name].modes == _WRITES.split()
        _require(corpus.longest_pair or not is_for_pairs, f"--{name} is for pairs, not for text")
    draws = flags.said.keys() & {"top_k", "top_p"} or flags.said.get("best_of", 1) > 1
    greedy = {"order": "confidence", "temperature": 1 if draws else 0}
    how = _sampling_flags(model, flags, greedy if corpus.longest_pair else {})
    size = min(settings.micro_batch_size, settings.batch_size)
    replays = not corpus.longest_pair and (how.order or how.steps)
    exact = _exact_nll(model, part.rows, how, size, ranks) if replays else {}
    amount = f"{part.size + part.left_out:,} of {whole.size + whole.left_out:,} {part.unit}"
    about = f"data    {corpus.source}: scoring --split {flags.split}, {amount}"
    about += "" if flags.split == "all" else ". --split all takes everything"
    ranks.say(_describe(model, ranks))
    ranks.note(f"{about}. {too_long}, and count as wrong" if too_long else about)

    rows = part.rows
    passes = math.ceil(max(2**18 // config.seq_len, 64) / len(rows))
    count = passes * len(rows)
    scorer = mdlm.Scorer(model.weights, config, size, settings.cce_chunk_size)

    def score(taken: Any, numbers: np.ndarray, *rest: int) -> np.ndarray:
        bar.update(len(numbers))
        return _score(model, scorer, taken, numbers, *rest)

    with ranks.bar(total=count // ranks.size, unit="row", leave=False, delay=1) as bar:
        scores = _evaluate(score, rows, count, 8 * size, settings.seed, ranks)
    nelbo, stderr = mdlm.nelbo(scores)
    tokens = int(scores[1].sum()) // passes
    result: _Values = {
        "val_nelbo": nelbo,
        "val_stderr": stderr,
        "perplexity": math.exp(min(nelbo, 700)),
        "bits_per_byte": None,
        "tokens": tokens,
    }
    if isinstance(rows, data.Pairs):
        exact_match = _exact_match(model, flags, ranks, rows, how, size)
        return result | {"pairs": len(rows), "left_out": rows.left_out, "exact_match": exact_match}
    text_bytes = corpus.count_bytes(shards)
    if text_bytes:
        result["bits_per_byte"] = nelbo * tokens / text_bytes / math.log(2)
    return result | exact


def _exact_nll(model: Model, rows: Any, how: mdlm.Sampling, size: int, ranks: Ranks) -> _Values:
    """What this sampler pays to write the first 256 rows from masks alone."""

    def score(texts: np.ndarray, numbers: Any, *_: int) -> np.ndarray:
        blanks = np.full_like(texts, model.config.mask_id)
        log_p = model._sampler.log_likelihood(list(blanks), list(texts), how, numbers, len(texts))
        return np.stack([-log_p, (texts != blanks).sum(1)])

    nll, stderr = mdlm.nelbo(_evaluate(score, rows, min(len(rows), 256), size, how.seed, ranks))
    return {"exact_nll": nll, "exact_stderr": stderr}


def _exact_match(
    model: Model,
    flags: _Flags,
    ranks: _Ranks,
    pairs: data.Pairs,
    how: mdlm.Sampling,
    batch_size: int,
) -> float:
    """The fraction of answers that are their response. A pair that does not fit has none."""
    mine = range(ranks.rank, len(pairs), ranks.size)
    canvases = [_question(model, pairs, number) for number in mine]
    samples, _ = _write(model, flags, ranks, canvases, how, batch_size, mine)
    right = np.zeros(1)
    for place, sample in enumerate(samples):
        (row,), (given,) = pairs.take([mine[place // flags.num_samples]])
        right += sample.answer.strip() == _needed_tokenizer(model).decode(row[~given]).strip()
    return ranks.sum(right).item() / ((len(pairs) + pairs.left_out) * flags.num_samples)


# ---- --mode sample, prepare and export -----------------------------------------------------------


def _sampling_flags(model: Model, flags: _Flags, defaults: _Values) -> mdlm.Sampling:
    return _sampling(model, defaults | flags.of(mdlm.Sampling) | {"allowed": flags.allow})


def _write(
    model: Model,
    flags: _Flags,
    ranks: _Ranks,
    canvases: Sequence[_Canvas],
    how: mdlm.Sampling,
    batch_size: int,
    numbers: range | None = None,
) -> tuple[list[Sample], Counter[str]]:
    """`Model.write`'s samples, with a progress bar, a trace, and a tally of the work."""
    tally = Counter[str]()
    trace = _Trace(model, canvases[0].ids).show if flags.trace else None
    total = len(canvases) * flags.num_samples
    with ranks.bar(total=total, unit="sample", leave=False, delay=1) as bar:
        watchers = {"tally": tally, "progress": bar.update, "trace": trace}
        samples = _samples(model, canvases, how, flags.num_samples, batch_size, numbers, **watchers)
    if how.speculate:
        ranks.say(f"{tally['accepted']} of {tally['drafts']} drafts were accepted")
    return samples, tally


class _Trace:
    """Shows a canvas after each step: a line each in a pipe, and redrawn in place on a terminal."""

    def __init__(self, model: Model, canvas: Sequence[int]) -> None:
        self._model = model
        self._start = _answer_start(canvas, model.config.mask_id)
        self._lines_drawn = 0

    def show(self, ids: np.ndarray) -> None:
        model = self._model
        text = _printable(data.to_text(ids, model.tokenizer, model.config.mask_id, self._start))
        text = text.replace("\n", "↵").replace("\t", " ")
        if not sys.stderr.isatty():
            print(text, file=sys.stderr)
            return
        width, height = (size or 80 for size in os.get_terminal_size(sys.stderr.fileno()))
        lines = [text[start : start + width] + "\n" for start in range(0, len(text), width)]
        lines = lines[: height - 1]
        erase = "\x1b[A" * self._lines_drawn + "\x1b[J"  # go up, and clear all below
        unwrapped = "\x1b[?7l" + "".join(lines) + "\x1b[?7h"  # wide letters would add lines
        print(erase + unwrapped, end="", file=sys.stderr, flush=True)
        self._lines_drawn = len(lines)


def _sample(flags: _Flags, ranks: _Ranks) -> _Values:
    model, _ = _load(flags, ranks)
    model.chat = model.chat or flags.chat
    prompts: Sequence[_Prompt] = [flags.prompt or ""]
    if flags.prompts:
        prompts = data.read_prompts(flags.prompts, flags.prompt_field)
    canvases = [_canvas(model, prompt, flags.length) for prompt in prompts]
    start = time.perf_counter()
    batch_size = flags.said.get("batch_size", max(64, flags.num_samples))
    how = _sampling_flags(model, flags, {})
    try:
        samples, tally = _write(model, flags, ranks, canvases, how, batch_size)
    except MemoryError:
        raise data.InputError("out of memory: lower --num_samples or --batch_size") from None
    return {
        "texts": [x.text if flags.json else _readable(model, x) for x in samples],
        "answers": [sample.answer for sample in samples],
        "ids": [sample.ids for sample in samples],
        **tally,
        "seconds": round(time.perf_counter() - start, 3),
    }


def _prepare(flags: _Flags, ranks: _Ranks) -> _Values:
    tokenizer = _named_tokenizer(flags) or data.Tokenizer()
    how = _reading(flags)
    with ranks.bar(unit=" tokens", unit_scale=True, delay=1) as bar:
        tokens, source = data.prepare(
            flags.data, tokenizer, flags.out, progress=bar.update, how=how
        )
    return {
        "source": _with_flags(source),
        "out": flags.out,
        "tokens": tokens,
        "vocab_size": tokenizer.vocab_size,
    }


def _export(flags: _Flags, ranks: _Ranks) -> _Values:
    _require(flags.said.get("out"), "export needs --out, a new file")
    _require(not Path(flags.out).exists(), f"{flags.out} exists: choose another --out")
    model, _ = _load(flags, ranks)
    model.save(flags.out, dtype=flags.dtype)
    result = {"out": flags.out, "weights": sum(w.size for w in model.weights.values())}
    if flags.repo_id:
        try:
            data.upload(flags.repo_id, Path(flags.out))
        except data.InputError as error:
            message = f"{flags.out} is not uploaded, and kept here: {error}"
            raise _Stop(_NOT_UPLOADED, message, result) from None
    return result


# ---- Long jobs: ranks that stop together, and a watchdog -----------------------------------------


class _Ranks(Ranks):
    """The core's ranks, which now also pass shards round a ring, and notice one that is stuck."""

    def __init__(self, plain: Ranks | None = None, ring_size: int = 1) -> None:
        super().__init__(**vars(plain or Ranks()))
        # The ranks of a ring share their rows, and count as one group. Otherwise each rank is one.
        _require(self.size % ring_size == 0, f"--context_parallel must divide {self.size} rank(s)")
        self.group = self.rank // ring_size
        self.groups = self.size // ring_size
        self.ring = (
            mdlm.Ring(self.rank % ring_size, ring_size, self._shift) if ring_size > 1 else None
        )
        self.held = contextlib.ExitStack()  # what stays open until `close`
        self.watchdog = _Watchdog(self)
        self._signal = 0  # the number of one that has come
        self._interruptible = False

    def say(self, line: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            super().say(line)

    def leave(self, status: int, message: str) -> NoReturn:
        super().leave(status, _with_flags(message))

    def note(self, line: str) -> None:
        """`say`, for words of the library's."""
        self.say(_with_flags(line))

    def bar(self, **options: Any) -> tqdm:
        pause = 0.1 if sys.stderr.isatty() else 10
        return tqdm(disable=self.rank > 0, mininterval=pause, **options)

    def _send(self, rank: int, x: np.ndarray) -> None:
        with self._waiting_for(rank):
            super()._send(rank, x)

    def _receive(self, rank: int, like: np.ndarray) -> np.ndarray:
        with self._waiting_for(rank):
            return super()._receive(rank, like)

    @contextlib.contextmanager
    def _waiting_for(self, rank: int) -> Iterator[None]:
        """All others wait for rank 0, which alone sees who is late. So it complains first."""
        seconds = self.watchdog.timeout * (0.9 if self.rank == 0 else 1)
        with self.watchdog.within(seconds, _KEPT_WAITING.format(rank)):
            try:
                yield
            except (OSError, EOFError):
                self.leave(_LOST, f"rank {rank} is gone")

    def start_nccl(self, share_gpu: bool) -> None:
        with self.watchdog.within(self.watchdog.timeout, _NCCL_HANGS):
            super().start_nccl(share_gpu)

    def _first_sum(self) -> None:
        """On some machines it hangs, so it gets only a minute."""
        with self.watchdog.within(min(self.watchdog.timeout, 60), _NCCL_HANGS):
            super()._first_sum()

    def sum(self, x: _Array) -> _Array:
        super().sum(x)
        if self._nccl and not isinstance(x, np.ndarray):
            self._expect_the_gpu()
        return x

    def _expect_the_gpu(self) -> None:
        """To get through all that is queued, within the timeout."""
        event = cp.cuda.get_current_stream().record()
        gpu = cp.cuda.Device()

        def is_done() -> bool:
            gpu.use()  # the watchdog's thread would be on GPU 0, as any new thread is
            return event.done

        self.watchdog.expect(is_done, self.watchdog.timeout, _NCCL_HANGS)

    def _shift(self, x: _Array) -> _Array:
        """Sends x to the next rank of this ring, and returns what the one before has sent."""
        width = self.size // self.groups
        after = self.group * width + (self.rank + 1) % width
        before = self.group * width + (self.rank - 1) % width
        if isinstance(x, np.ndarray):  # slow, and only there to be tested without a GPU
            letters = np.zeros((self.size, *x.shape), x.dtype)
            letters[after] = x
            return self.sum(letters)[self.rank].copy()
        nccl = cp.cuda.nccl
        assert self._nccl
        received = cp.empty_like(x)
        stream = cp.cuda.get_current_stream()
        nccl.groupStart()
        self._nccl.send(x.data.ptr, x.nbytes, nccl.NCCL_UINT8, after, stream.ptr)
        self._nccl.recv(received.data.ptr, x.nbytes, nccl.NCCL_UINT8, before, stream.ptr)
        nccl.groupEnd()
        self._expect_the_gpu()
        return received

    def on_signal(self, number: int, _: FrameType | None) -> None:
        """A step must not stop half done. So the job stops in the next `together`, or in the one
        that is running."""
        self._signal = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        if self._interruptible:
            self._interruptible = False
            _stop(number)

    def together(self, work: Callable[..., _T], *args: object) -> _T:
        """If a signal or bad data stops the work on one rank, all ranks raise `_Stop` here: at the
        same step, which can then be saved."""
        statuses = np.zeros(self.size, int)
        message = ""
        try:
            result = self._unless_signalled(work, *args)
        except (data.InputError, OSError, MemoryError) as error:
            statuses[self.rank] = _BAD_INPUT
            message = str(error) or "out of memory"
        except _Stop as stop:
            statuses[self.rank] = stop.status
            message = str(stop)
        if self.sum(statuses).any():
            speaker = int(statuses.argmax())
            heard = self.broadcast(message.encode(errors="replace"), 4096, speaker)
            raise _Stop(int(statuses[speaker]), heard.decode(errors="replace").strip())
        return result

    def _unless_signalled(self, work: Callable[..., _T], *args: object) -> _T:
        self._interruptible = True
        try:
            if self._signal:
                _stop(self._signal)
            return super().together(work, *args)
        finally:
            self._interruptible = False

    def close(self) -> None:
        """Rank 0 may have uploads to finish, so the others wait for as long as it lives."""
        self.watchdog.is_closing = True
        self.sum(np.zeros(1))  # a barrier: nobody leaves before all know that leaving is no failure
        self.held.close()


_KEPT_WAITING = "rank {} kept the others waiting for all of --timeout"
_NCCL_HANGS = "a sum over the GPUs never ended: a rank hangs, or NCCL does. Try NCCL_P2P_DISABLE=1"


class _Watchdog:
    """A link, or NCCL, would wait for ever for a rank that is stuck. So each wait is noted, with a
    deadline, and a thread ends the process if one passes. The threads also keep a *pulse* going to
    and fro on links of their own, which shows which rank has stopped, or is gone."""

    def __init__(self, ranks: Ranks) -> None:
        self.timeout = math.inf
        self.is_closing = False
        self._ranks = ranks
        self._clock = 0.0  # it counts ticks, so that a job which was paused as a whole goes on
        self._waits: deque[tuple[Callable[[], bool], float, str]] = deque()

    def start(self, pulses: _Links, timeout: float) -> None:
        self.timeout = timeout
        for pulse in pulses.values():
            pulse.send_bytes(b".")
        threading.Thread(target=self._watch, args=[pulses], daemon=True).start()

    def expect(self, is_done: Callable[[], bool], seconds: float, complaint: str) -> None:
        while self._waits and self._waits[0][0]():
            self._waits.popleft()
        self._waits.append((is_done, self._clock + seconds, complaint))

    @contextlib.contextmanager
    def within(self, seconds: float, complaint: str) -> Iterator[None]:
        done = threading.Event()
        self.expect(done.is_set, math.inf if self.is_closing else seconds, complaint)
        yield
        done.set()

    def _watch(self, pulses: _Links) -> None:
        tick = min(self.timeout / 50, 1)
        last_heard = dict.fromkeys(pulses, 0.0)
        while True:
            time.sleep(tick)
            self._clock += tick
            for rank, pulse in pulses.items():
                try:
                    if pulse.poll():
                        pulse.send_bytes(pulse.recv_bytes(1))
                        last_heard[rank] = self._clock
                except (OSError, EOFError):
                    if self.is_closing:
                        return
                    self._ranks.leave(_LOST, f"rank {rank} is gone")
                if self._clock - last_heard[rank] > 0.85 * self.timeout:
                    self._ranks.leave(_STALLED, _KEPT_WAITING.format(rank))
            for is_done, deadline, complaint in self._waits.copy():
                if self._clock > deadline and not is_done():
                    self._ranks.leave(_STALLED, complaint)


# ---- Starting a long job's ranks: by --nproc, or by srun or torchrun -----------------------------


def _fork(flags: _Flags) -> None:
    """`fork_ranks`, with a second set of links for the pulse, and with signals passed on. They go
    through pipes, where one waits even for a rank that is not yet there."""
    pulses = _linked(flags.nproc)
    pipes = [os.pipe() for _ in pulses]

    def pass_on(number: int, _: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends even ranks that hang
        for pipe in pipes:
            os.write(pipe[1], bytes([number]))

    def listen(outlet: int, thread: int) -> None:
        while True:
            signal.pthread_kill(thread, os.read(outlet, 1)[0])

    def work(plain: Ranks) -> None:
        with _stopping_in_one_line(_Ranks(plain)):
            args = pipes[plain.rank][0], threading.get_ident()
            threading.Thread(target=listen, args=args, daemon=True).start()
            _run(flags, plain, pulses[plain.rank])

    threadpool_limits(1)
    _on_signals(pass_on)
    fork_ranks(flags.nproc, work)


def _from_environment(name: str, slurm_name: str, default: int) -> int:
    value = str(default)
    if "SLURM_STEP_NUM_TASKS" in os.environ:  # under srun, and not merely inside a Slurm job
        value = os.environ.get(slurm_name, value)
    value = os.environ.get(name, value)
    _require(value.isdecimal(), f"{name} is {value!r}: set it to a number, or unset it")
    return int(value)


def _meet(flags: _Flags, rank: int, size: int) -> tuple[_Links, _Links]:
    """For ranks that another program has started: their links and their pulses, over TCP.

    Each opens with a digest of the job's flags, which keeps out strangers and other jobs, and with
    a number: r for rank r's link, and size + r for its pulse. Rank 0 answers with the number 0."""
    named = {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ)
    _require(named, "several ranks need MASTER_ADDR and MASTER_PORT: export them")
    port = _from_environment("MASTER_PORT", "", 0) + 1  # torchrun holds that port itself
    address = os.environ["MASTER_ADDR"], port
    digest = hashlib.sha256(repr([size, sorted(flags.said.items())]).encode()).digest()
    greetings = [digest + number.to_bytes(4) for number in range(2 * size)]
    deadline = time.monotonic() + flags.timeout
    try:
        family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        host = str(resolved[0])
        if host == "127.0.1.1" and address[0] != host:
            host = ""  # Debian's address for its own name is out of others' reach: take all
        server = socket.create_server((host, port), family=family) if rank == 0 else None
    except (OSError, OverflowError) as error:
        remedy = "check MASTER_ADDR, and that the port after MASTER_PORT is free"
        raise data.InputError(f"cannot meet at {address} ({error}): {remedy}") from None

    def connect(number: int) -> Connection:
        while time.monotonic() < deadline:
            time.sleep(0.03)
            with contextlib.suppress(TimeoutError, ConnectionError):  # rank 0 is not there yet
                link = socket.create_connection(address, timeout=flags.timeout)
                link.sendall(greetings[number])
                if link.recv(len(greetings[0])) == greetings[0]:
                    return _as_connection(link)
        raise data.InputError(f"rank 0 never came to {address}")

    if server is None:
        return {0: connect(rank)}, {0: connect(size + rank)}

    print(f"ranks   waiting at {address} for all with the same flags", file=sys.stderr)
    absent = {greetings[number]: number for number in range(2 * size) if number % size}
    met = {}
    with server:
        server.settimeout(1)
        while absent:
            late = min(absent.values()) % size
            _require(time.monotonic() < deadline, f"rank {late} never came to {address}")
            with contextlib.suppress(TimeoutError, ConnectionError):  # nobody yet, or a stranger
                link, _ = server.accept()
                link.settimeout(1)
                greeting = link.recv(len(greetings[0]))
                if greeting in absent:
                    link.sendall(greetings[0])
                    met[absent.pop(greeting)] = _as_connection(link)
    others = range(1, size)
    return {rank: met[rank] for rank in others}, {rank: met[size + rank] for rank in others}


def _as_connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())


# ---- --mode bench --------------------------------------------------------------------------------


def _bench(flags: _Flags, ranks: _Ranks) -> _Values:
    """Whole steps, from masking to the update, on random tokens. The weights are randomised, since
    the branches' gates start at zero, and a GPU multiplies zeros faster."""
    preset = flags.preset or ("tiny" if flags.device == "cpu" else "base")
    vocabulary = {"vocab_size": 49_152 if preset == "base" else 258}
    config = _preset_config(preset, vocabulary | flags.sizes(), flags.device)
    weights = _draw_weights(config, flags.said.get("seed", 0), flags.device, randomise=True)
    model = Model(config, weights, device=flags.device)
    rows = 64 * ranks.groups if preset == "base" else RUNS[preset]["batch_size"]
    endless = {"total_steps": 2**31, "warmup_steps": 2_000}  # the bench ends when it has its times
    settings = _run_settings(flags, model, endless | {"batch_size": rows})
    flags = flags.settled(preset, settings, ranks.groups)
    trainer = _TimedTrainer(model, settings, ranks)
    ranks.say(f"{_describe(model, ranks)}\nbatch   {settings.batch_size} rows of random tokens")

    trainer.seconds_per_step(3)
    startup = time.perf_counter() - _STARTED
    trainer.seconds_per_step(flags.bench_warmup)
    bands = config.diff_blocks_num
    steps = flags.bench_steps or (21 if preset == "base" else 100)
    seconds = trainer.seconds_per_step(math.ceil(steps / bands) * bands)  # each as often
    tokens = settings.batch_size * config.seq_len
    result: _Values = {
        "step_ms": round(seconds * 1e3, 2),
        "tokens_per_s": round(tokens / seconds),
        "peak_gib": None,
        "startup_s": round(startup, 1),
    }
    if flags.device == "cuda":
        held = cp.get_default_memory_pool().total_bytes()
        held += trainer._graphs.nbytes if trainer._graphs else 0
        result["peak_gib"] = round(held / 2**30, 2)
    if flags.profile:
        result["profile"] = trainer.profile()
        for name, ms in result["profile"].items():
            ranks.say(f"{name:40}{ms:8.2f} ms")
    return result


# For --profile the step's graphs are recorded anew, while Python reports each call and return. An
# event goes in at both ends of each op, and the times are those between the events as the graphs
# are replayed. dev/floors.py sets them beside the least that each op could take.

_OPS = "embed adaln_norm qk_norm_rope matmul swiglu attention causal_conv route experts matmul_fp8"
_OPS += " swiglu_fp8 chunked_linear_loss head_fp8 for_products to_fp8 clipping muon_step adamw_step"


class _OpWatcher:
    """For `sys.setprofile`: leaves a mark where each op begins, and one where it ends."""

    def __init__(self) -> None:
        self._running: FrameType | None = None  # an op that this one calls counts as part of it
        self.marks: list[tuple[str, cp.cuda.Event]] = []

    def __call__(self, frame: FrameType, what: str, result: object) -> None:
        name = frame.f_code.co_name
        is_op = name.removesuffix("_backward") in _OPS.split() and frame.f_globals is not vars(mdlm)
        if what == "call" and is_op and self._running is None:
            self._running = frame
            self._mark(name)
        elif what == "return" and frame is self._running:
            self._running = None
            self._mark("between the ops")

    def _mark(self, name: str) -> None:
        """CuPy cannot make an event a node of a graph, so the driver is asked directly."""
        event = cp.cuda.Event()
        stream = cp.cuda.get_current_stream()
        record = ctypes.CDLL("libcuda.so.1").cuEventRecordWithFlags
        record(ctypes.c_void_p(event.ptr), ctypes.c_void_p(stream.ptr), stream.is_capturing())
        self.marks.append((name, event))


def _watched(function: Callable[..., None], *args: object) -> _OpWatcher:
    """Each replay of this returns the recording's watcher, whose events it has stamped anew."""
    watcher = _OpWatcher()
    sys.setprofile(watcher)
    function(*args)
    sys.setprofile(None)
    return watcher


class _TimedTrainer(Trainer):
    def __init__(self, model: Model, settings: _AllSettings, ranks: _Ranks) -> None:
        super().__init__(model, ranks=ranks, **vars(settings))
        self._rng = np.random.default_rng([settings.seed, ranks.group])
        self._shape = settings.batch_size // ranks.groups, model.config.seq_len
        self._called: list[_OpWatcher] | None = None  # in a profile, the watcher of each replay

    def seconds_per_step(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self.step(self._rng.integers(self.model.config.mask_id, size=self._shape, dtype="i"))
        _stop_unless_finite(self.whole_loss(), float(self.grad_norm))
        return (time.perf_counter() - start) / max(count, 1)

    def _call(self, function: Callable[..., Any], *args: object) -> None:
        if self._called is None:
            super()._call(function, *args)
        else:
            self._called.append(super()._call(_watched, function, *args))

    def profile(self) -> dict[str, float]:
        """Each op's milliseconds in a step, with the longest first."""
        self._lanes = None  # ops that overlap have no times of their own,
        self._large = math.inf  # and a micro-batch that is held back would not be watched
        rounds = 8  # a hot chip's clock wanders, so take a mean
        steps = 4 * self.config.diff_blocks_num
        table: Any = Counter()
        for _ in range(rounds):
            self._called = []
            self.seconds_per_step(steps)
            for watcher in self._called:
                for (name, start), (_, stop) in itertools.pairwise(watcher.marks):
                    table[name] += cp.cuda.get_elapsed_time(start, stop) / (steps * rounds)
        return dict(table.most_common())


# ---- Signals, and ending with one line -----------------------------------------------------------

# Exit statuses, beside 1 for a failure and 128 + the number of a signal that stopped the run.
_BAD_INPUT = 2
_NOT_UPLOADED = 3
_LOST = 4  # another rank has ended
_STALLED = 5


class _Stop(BaseException):
    """A signal has come, or all ranks have agreed to stop. A `result` is still to be printed."""

    def __init__(self, status: int, message: str, result: _Values | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.result = result


def _stop(number: int, _: FrameType | None = None) -> NoReturn:
    raise _Stop(128 + number, f"stopped by {signal.Signals(number).name}")


def _on_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    """Ctrl-C, SIGTERM, and a closed terminal unless nohup has said to ignore that."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def _with_flags(message: str) -> str:
    """The library names an argument as `top_k`. On the command line, that is --top_k."""

    def spell(name: re.Match[str]) -> str:
        flag = "allow" if name[1] == "allowed" else name[1]
        return f"--{flag}" if flag in [*_all_flags(), "data_dir"] else name[0]

    return re.sub(r"`(\w+)`", spell, message)


@contextlib.contextmanager
def _stopping_in_one_line(ranks: _Ranks) -> Iterator[None]:
    """`_one_line_if_it_fails`, for signals too."""
    with _one_line_if_it_fails(ranks):
        try:
            _on_signals(_stop)
            yield
        except _Stop as stop:
            ranks.leave(stop.status, str(stop))


class _Stderr(io.FileIO):
    """A message that cannot be written, as when `tee` has died, must not end a run."""

    def write(self, content: Any) -> int:
        with contextlib.suppress(OSError):
            super().write(content)
        return len(content)


def _guard_streams() -> None:
    # If a standard stream is closed, the next file would take its number, and get its messages.
    spare = os.open(os.devnull, os.O_RDWR)
    while spare <= 2:
        os.set_inheritable(spare, True)
        spare = os.open(os.devnull, os.O_RDWR)
    os.close(spare)
    raw = _Stderr(2, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a sample's characters
        sys.stdout.reconfigure(errors="backslashreplace")


# ---- From the words of a command to its result ---------------------------------------------------

_PROGRAM = "mdlm" if Path(sys.argv[0]).stem == "mdlm" else f"python {sys.argv[0]}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise data.InputError(f"{message} (see --help)")


def _help(declared: Field) -> str:
    """A flag's help, with its default."""
    about = declared.metadata["about"]
    if "default" in about or declared.type == "bool":
        return about
    defaults = []
    for preset, sizes in mdlm.PRESETS.items():
        values = sizes | recipe(mdlm.Config(vocab_size=258, **sizes), "cuda", **RUNS[preset])
        default = values.get(declared.name, declared.default)
        defaults.append(f"{default:.3g}" if isinstance(default, float) else str(default))
    if declared.name == "vocab_size":
        defaults = ["the data's"]
    return f"{about} (default: {' | '.join(defaults) if len(set(defaults)) > 1 else defaults[0]})"


def _parser() -> _Parser:
    parser = _Parser(
        usage=f"{_PROGRAM.replace('%', '%%')} [--mode MODE] [flags]",
        description=_ABOUT,
        epilog=_EXAMPLES.replace("python launch.py", _PROGRAM),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # so that we learn which flags were given
        allow_abbrev=False,
    )
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # its own takes -1e9 for a flag
    group_named = functools.cache(parser.add_argument_group)
    for name, flag in _all_flags().items():
        add = functools.partial(
            group_named(flag.group).add_argument, *_ALIASES.get(name, []), dest=name
        )
        _add_flag(add, flag.declared, _help(flag.declared))
    group_named("Training").add_argument(
        "--no-fp8", "--no_fp8", dest="fp8", action="store_false", help="on a resume, do without"
    )
    return parser


def _parse(argv: list[str]) -> _Flags:
    typed = _check_values(vars(_parser().parse_args(argv)))
    for name in typed.keys() & {"data", "tokenizer", "out", "checkpoint", "checkpoint_dir"}:
        typed[name] = os.path.expanduser(typed[name])  # a shell leaves the ~ of --out=~/a
    flags = _Flags(said=typed, **_fields_of(_Flags, typed))
    for name, value in typed.items():
        word = f"--no-{name}" if value is False else f"--{name}"
        applies = flags.mode in _all_flags()[name].modes
        _require(applies, f"{word} has no effect with --mode {flags.mode}: leave it out")
    if flags.mode in ("eval", "sample", "export"):
        _require(flags.checkpoint, f"{flags.mode} needs --checkpoint")
    if flags.mode == "sample":
        _require(
            not (flags.prompts and flags.prompt), "--prompts takes the place of --prompt: give one"
        )
        _require(flags.prompts or not flags.prompt_field, "a field needs --prompts")
    if typed.keys() & {"top_k", "top_p"}:
        _require(typed.get("temperature") != 0, "--temperature 0 takes no --top_k or --top_p")
    _require(flags.separator != "", "--separator is empty: give the text that ends a document")
    _require(flags.resume or not flags.new_data, "--new_data needs --resume")
    _require(flags.checkpoint or not flags.start_step, "--start_step needs a --checkpoint")
    if flags.resume:
        said = _over(_said_before(typed), typed)
        flags = _Flags(said=said, **_fields_of(_Flags, said))
    return flags


def _own_gpu(flags: _Flags, rank: int) -> int:
    if flags.nproc > 1 or _choose_device(flags.device) == "cpu":
        return rank
    if "SLURM_STEP_NUM_TASKS" in os.environ and cp.cuda.runtime.getDeviceCount() == 1:
        return 0  # srun can show each task its own GPU alone
    return _from_environment("LOCAL_RANK", "SLURM_LOCALID", rank)


def _report(flags: _Flags, ranks: _Ranks, result: _Values) -> None:
    if ranks.rank > 0:
        return
    backend = "triton" if flags.device == "cuda" else "numpy"
    result = result | {"world_size": ranks.size, "backend": backend}
    if flags.json:
        text = json.dumps(result)
    elif "texts" in result:
        text = _printable("\n\n----\n\n".join(result["texts"]))
    else:
        text = _printable("\n".join(f"{k:14}{x}" for k, x in result.items() if k != "profile"))
    print(text, flush=True)


def _run(flags: _Flags, plain: Ranks, pulses: _Links) -> None:
    """What every rank does."""
    ranks = _Ranks(plain, flags.context_parallel)
    if pulses:
        ranks.watchdog.start(pulses, flags.timeout)
    if flags.mode in _MODELS.split():
        flags = replace(flags, device=_take_device(flags, ranks, _own_gpu(flags, ranks.rank)))
    for name in {"share_gpu", "profile"} & set(flags.said):
        _require(flags.device == "cuda", f"--{name} has no effect on a CPU: leave it out")
    is_lone_cpu = flags.device == "cpu" and ranks.size == 1
    is_apt = is_lone_cpu or flags.resume or "threads" not in flags.said  # a resume may have moved
    _require(is_apt, "--threads is for a lone CPU process")
    if flags.device == "cpu":
        _keep_freed_memory()
        threadpool_limits(flags.said.get("threads") or None)
    # The Hub's library would draw over our bar, and its log can quote a token.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_VERBOSITY="critical")
    modes = {
        "train": _train,
        "bench": _bench,
        "eval": _eval,
        "sample": _sample,
        "prepare": _prepare,
        "export": _export,
    }
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # the results are checked instead
            result = modes[flags.mode](flags, ranks)
    except _Stop as stop:
        if stop.result:
            with contextlib.suppress(OSError):  # the signal may have stopped our reader too
                _report(flags, ranks, stop.result)
            ranks.close()
        raise
    ranks.close()
    _report(flags, ranks, result)


def main(argv: list[str] | None = None) -> int:
    """The command. It owns its process: it takes the signals, and ends the process on a failure."""
    _guard_streams()
    with _stopping_in_one_line(_Ranks()):
        flags = _parse(sys.argv[1:] if argv is None else argv)
        rank = _from_environment("RANK", "SLURM_PROCID", 0)
        size = _from_environment("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)
        _require(rank < size <= 1 << 16, f"RANK {rank} needs a larger WORLD_SIZE, up to 65,536")
        _require(size == 1 or flags.mode in _BATCHES, f"--mode {flags.mode} takes one process")
        if flags.nproc > 1:
            _require(size == 1, "srun or torchrun starts the ranks: leave out --nproc")
            _fork(flags)
        else:
            links, pulses = _meet(flags, rank, size) if size > 1 else ({}, {})
            _run(flags, Ranks(rank, size, links), pulses)
    return 0


if __name__ == "__main__":
    sys.exit(main())
