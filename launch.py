"""Runs a masked diffusion language model: from Python, and from the command line.

    import launch
    model = launch.new_model("tiny")  # or launch.load("runs/a")
    rows = [model.tokenizer.encode("To be, or not to be.")] * 8
    trainer = launch.Trainer(model, total_steps=50)
    for _ in range(50):
        loss = trainer.step(rows)
    print(float(loss), model.write("To be, or [MASK*3] to be.")[0].text)

The first reading is `Model`, which holds weights on a device, and `Trainer`, which takes a training
step. After the marked line come their helpers, and then the command line, which is one more user of
the two: its flags, the training loop with a run's files, the other modes, ranks, and the bench.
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
import ctypes
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import math
import numbers
import platform
import re
import shlex
import shutil
import socket
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias, TypeVar, get_type_hints

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    sys.path.insert(0, str(Path(__file__).parent))  # however this file was loaded
    import data, kernels, mdlm, optim  # noqa: E401, I001
else:  # installed, or copied into a package
    from . import data, kernels, mdlm, optim
if find_spec("cupy"):
    import cupy as cp

_Array: TypeAlias = kernels.Array
_Values: TypeAlias = dict[str, Any]  # settings by name, or what goes into JSON
_Prompt: TypeAlias = str | list[dict[str, str]]  # a text, or the turns of a chat
_Loss: TypeAlias = Callable[[_Array, _Array], tuple[_Array, _Array]]  # like `kernels.cross_entropy`
_Task: TypeAlias = Callable[[], None]
_T = TypeVar("_T")


def _require(holds: object, message: str) -> None:
    if not holds:
        raise data.InputError(message)  # which is a ValueError


# ---- A model: weights on a device, and what can be done without changing them --------------------


class Sample(NamedTuple):
    text: str  # the prompt with its holes filled, up to the end of the document
    answer: str  # the part of that after the last given token
    ids: list[int]  # the whole canvas


class Model:
    """`load` and `new_model` make one. `weights` has all bands, and may be changed in place."""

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
        self._xp = cp if self.device == "cuda" else np
        self.config = config
        self.weights = {name: self._xp.asarray(w) for name, w in weights.items()}
        self.tokenizer = _tokenizer(tokenizer)
        self.pairs = False  # whether it has learnt rows of a prompt, a response and ends
        self.chat = False  # whether a prompt is the user's turn in a chat
        self._history: _Values = {}  # what else its file said of it
        self._sampler = mdlm.Sampler(self.weights, config)
        self._graphs = kernels.Graphs() if self.device == "cuda" else None  # for its trainer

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
        come prompt by prompt. `sampling` is any of the fields of `mdlm.Sampling`, and `allowed` may
        also be a string of characters."""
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
        return self._sampler.complete(rows, how, numbers=range(len(rows)), batch_size=batch_size)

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
    ) -> np.ndarray:
        """The bound on log p(response | prompt) in nats, for each pair. Each is estimated from
        `samples` ways of masking the response."""
        _require(_is_a(int, samples) and samples > 0, f"`samples` is {samples!r}: give 1 or more")
        _check_values({"seed": seed})
        bounds = [
            mdlm.log_likelihood(self.weights, self.config, row, given, samples=samples, seed=seed)
            for row, given in _rows_to_score(self, prompts, responses)
        ]
        return np.ravel(bounds)

    def save(self, file: str | Path, *, dtype: str = "float32") -> None:
        """The weights, the config and the tokenizer, in one safetensors file that `load` opens."""
        _check_values({"dtype": dtype})
        _require(isinstance(file, (str, os.PathLike)), f"`file` is {file!r}: give a path")
        weights = {name: kernels.to_host(w) for name, w in self.weights.items()}
        _check_tensors("`weights`", weights, mdlm.weight_shapes(self.config))
        stored = import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else np.float32
        weights = {name: w.astype(stored, copy=False) for name, w in weights.items()}
        data.save_checkpoint(file, weights, _info(self))


def new_model(
    preset: str = "tiny",
    *,
    device: str | None = None,
    tokenizer: str | data.Tokenizer | None = "bytes",
    seed: int = 0,
    **config: object,
) -> Model:
    """Fresh weights. `config` changes any field of the preset's `mdlm.Config`."""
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


# ---- A training step -----------------------------------------------------------------------------


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings:
    """What a `Trainer` can be told. Some defaults depend on the model: see `_settings`."""

    total_steps: int
    warmup_steps: int  # over which the rates rise
    micro_batch_size: int  # rows at a time
    seed: int = 0  # of the masks
    muon_lr: float = 0.01  # for the layers' matrices. With 0, AdamW takes those too
    adamw_lr: float = 0.003  # for all other weights
    weight_decay: float = 0.1  # for matrices only
    cooldown: float = 0.0  # see `optim.schedule`
    bell: float = 1.0  # see `mdlm.micro_batches`
    tilt: float = 0.5  # see `mdlm.corrupt`
    fp8: bool = False  # see `mdlm.for_fp8`
    threads: int = 0  # on a CPU. 0 is one for each core, up to 8
    cce_chunk_size: int = 16_384  # rows of logits at a time


class Trainer:
    """Trains a model in place. `settings` are the fields above. `loss` takes the place of the
    cross-entropy: from logits and targets to each row's loss, and its gradient by the logits."""

    def __init__(
        self,
        model: Model,
        *,
        total_steps: int,
        seed: int = 0,
        loss: _Loss = kernels.cross_entropy,
        **settings: object,
    ) -> None:
        _require(isinstance(model, Model), "`model` must be from `load` or `new_model`")
        _require(callable(loss), "`loss` must be a function, such as `kernels.cross_entropy`")
        self.model = model
        settings |= {"total_steps": total_steps, "seed": seed}
        self._settings = _settings(model, settings, is_pairs=False)
        self._for_pairs = _settings(model, settings, is_pairs=True)  # rows with `given` tokens
        self._loss_function = loss
        self._weights = dict(model.weights)
        self._bands = [
            mdlm.select_band(model.weights, band) for band in range(model.config.diff_blocks_num)
        ]
        self._mix = functools.lru_cache(16)(self._make_mix)
        if model._graphs:
            model._graphs.clear()  # of an earlier trainer

        self.steps_taken = 0
        self._buffer = _GradientBuffer(model)
        self._threads = _Threads(self)
        self._streams = kernels.Streams(6) if model._graphs and self._buffer.is_small else None
        self.grads = self._buffer.by_name  # of the last step, named as `mdlm.select_band` names
        self.grad_norm = model._xp.zeros((), np.float32)  # before clipping
        self._loss = model._xp.zeros((), np.float32)
        self._expert_load = model._xp.zeros(
            (model.config.layers_per_block, model.config.experts), "f"
        )
        self._state: mdlm.Weights = {}
        for band, weights in enumerate(self._bands):
            on_muon, matrices, vectors = self._by_optimizer(band, weights)
            self._state |= optim.muon_state(on_muon) | optim.adamw_state(matrices | vectors)

    def step(
        self, rows: ArrayLike, given: ArrayLike | None = None, row_weights: ArrayLike | None = None
    ) -> _Array:
        """One step on rows of ids (B, L). Tokens that are `given` (B, L) are neither masked nor
        scored. Row i's gradient is multiplied by `row_weights[i]`, of any sign.

        Returns the loss with no `row_weights`: an estimate of the bound. Nothing waits for the
        GPU until `float()` is called on it."""
        clean = _checked_rows(self, rows, given, row_weights)
        band = self.steps_taken % len(self._bands)  # the bands take turns
        self._buffer.flat.fill(0)
        self._loss.fill(0)
        with self._threads.at_work(clean):
            self._find_gradients(band, clean)
            self._call(self._update, band, self._rates())
        self.steps_taken += 1
        self.model._history["step"] = self.steps_taken
        return self._loss.copy()

    def _find_gradients(self, band: int, clean: _CleanRows) -> None:
        """Mask the rows, and add up their gradients a micro-batch at a time."""
        mix = self._mix(clean.config)
        if self._threads.count > 1:
            self._threads.share_gradients(band, mix, clean)
            return
        for batch in _micro_batches(clean, band, self.steps_taken):
            self._call(self._add_gradients, band, mix, *batch)

    def _add_gradients(self, band: int, mix: mdlm.Mix, *batch: _Array) -> None:
        self._loss += self._loss_and_grads(band, mix, mdlm.Batch(*batch), self.grads)

    def _loss_and_grads(
        self, band: int, mix: mdlm.Mix, batch: mdlm.Batch, grads: mdlm.Weights
    ) -> _Array:
        narrow = mdlm.for_fp8 if self._settings.fp8 else mdlm.for_products
        return mdlm.loss_and_grads(
            narrow(self._bands[band]),
            grads,
            self.model.config,
            batch,
            mix,
            self._settings.cce_chunk_size,
            layer_done=self._layer_done,
            loss=self._loss_function,
            streams=self._streams,
        )

    def _rates(self) -> np.ndarray:
        """Muon's and AdamW's, for this step."""
        settings = self._settings
        share = optim.schedule(
            self.steps_taken, settings.total_steps, settings.warmup_steps, settings.cooldown
        )
        return np.array([settings.muon_lr, settings.adamw_lr], np.float32) * share

    def _update(self, band: int, rates: _Array) -> None:
        """Clip the gradient, and move each weight by its optimizer."""
        if self.model.config.experts:
            self._expert_load[...] = mdlm.balance_experts(self._bands[band], self.grads)
        norm, scale = optim.clipping(self._buffer.flat, squared_norm=kernels.squared_norm)
        self.grad_norm[...] = norm[0]

        on_muon, matrices, vectors = self._by_optimizer(band, self._bands[band])
        for_muon, for_matrices, for_vectors = self._by_optimizer(band, self.grads)
        muon_lr, adamw_lr = rates
        decay = self._settings.weight_decay
        state = self._state
        muon = functools.partial(optim.muon_step, orthogonalise=self._orthogonalise)
        tasks = [
            functools.partial(muon, alike, for_muon, state, muon_lr, decay, scale)
            for alike in _by_shape(on_muon)
        ]
        for weights, grads, shrink in (matrices, for_matrices, decay), (vectors, for_vectors, 0.0):
            tasks += [
                functools.partial(optim.adamw_step, weights, grads, state, adamw_lr, shrink, scale)
            ]
        self._side_by_side(tasks)  # no two touch one weight

    def _by_optimizer(self, band: int, arrays: mdlm.Weights) -> list[mdlm.Weights]:
        """Muon's matrices, AdamW's matrices and AdamW's vectors, under names with their band."""
        hidden, matrices, vectors = (
            {name if name in self._weights else f"band{band}.{name}": x for name, x in part.items()}
            for part in mdlm.optimizer_groups(self.model.config, arrays)
        )
        if self._settings.muon_lr == 0:
            return [{}, hidden | matrices, vectors]
        return [hidden, matrices, vectors]

    def _call(self, function: Callable[..., None], *args: object) -> None:
        """function(*args), with NumPy arrays copied to the device. A GPU records the function's
        launches once, as a CUDA graph, and from then on replays them with no Python in between."""
        graphs = self.model._graphs
        if graphs is None or not self._may_replay():
            _call_directly(self.model, function, *args)
            return
        if graphs.recordings > 128 * len(self._bands):  # the shapes keep changing: bound the memory
            graphs.clear()
        graphs.replay(function, *args)

    def _side_by_side(self, tasks: Sequence[_Task]) -> None:
        """A small model's update is some hundred ops, each too small to keep a machine busy."""
        if self._streams is None:
            self._threads.run(tasks)
            return
        for lane, task in enumerate(tasks):
            self._streams.start(task, lane)
        self._streams.wait()

    # Several ranks do these four differently: see `_RankTrainer`.

    def _may_replay(self) -> bool:
        return self._loss_function is kernels.cross_entropy  # another may need its Python to run

    def _make_mix(self, config: mdlm.Config) -> mdlm.Mix:
        return mdlm.make_mix(config, self._weights)

    def _orthogonalise(self, stack: _Array) -> _Array:
        return optim.newton_schulz(stack, kernels.matmul, kernels.gram)

    def _layer_done(self, index: int) -> None:
        """The backward has just finished this layer's gradients."""


# ==== The first reading ends here. Next are its helpers, and then the command line. ===============

# ---- The trainer's helpers -----------------------------------------------------------------------

_GENTLE = {"muon_lr": 1e-3, "adamw_lr": 1e-4, "weight_decay": 0.0}  # for pretrained weights

# These reach a loss sooner with one band, and later with several: see docs/performance.md. On pairs
# the bell does not give more right answers, so they do without it.
_FOR_ONE_BAND: dict[str, _Values] = {
    "tiny": {"cooldown": 0.8, "bell": 4.0},
    "small": {"cooldown": 0.8, "bell": 16.0, "muon_lr": 0.03, "weight_decay": 0.07},
    "base": {},
}


def _recipe(model: Model, preset: str) -> _Values:
    if model._history.get("pretrained"):
        return _GENTLE
    return _FOR_ONE_BAND[preset] if model.config.diff_blocks_num == 1 else {}


def _default_settings(model: Model, total_steps: int, ring_size: int = 1) -> _Values:
    """A micro-batch is 131,072 tokens on a GPU and 8,192 on a CPU, and fewer in a large model."""
    config = model.config
    tokens = config.seq_len // ring_size  # that a rank holds of each row
    if config.block_size:
        tokens *= 2  # a noisy copy and a clean one
    cost = max(tokens, tokens * config.layers_per_block * config.dim // 6144)
    rows = (131_072 if model.device == "cuda" else 8_192) // cost
    return {
        "micro_batch_size": max(1, rows - rows % 2),  # rows are masked in pairs
        "warmup_steps": min(total_steps // 20, 2_000),
    }


def _noise(recipe: _Values, said: _Values, is_pairs: bool) -> _Values:
    """The bell and the tilt are two ways to one end, so by default only one is in use."""
    wants_bell = not is_pairs and "tilt" not in said
    bell = said.get("bell", recipe.get("bell", 1.0) if wants_bell else 1.0)
    return {"bell": bell, "tilt": said.get("tilt", _Settings.tilt if bell == 1 else 0.0)}


def _settings(model: Model, said: _Values, is_pairs: bool) -> _Settings:
    _check_names(said, _Settings)
    said = _check_values(said)
    recipe = _recipe(model, "small")
    defaults = _default_settings(model, said["total_steps"]) | recipe
    settings = _Settings(**defaults | said | _noise(recipe, said, is_pairs))
    fits = settings.warmup_steps <= settings.total_steps
    _require(fits, "`warmup_steps` must fit in `total_steps`")
    _require(isinstance(settings.fp8, (bool, np.bool_)), "`fp8` must be True or False")
    if settings.fp8:
        _check_fp8(model)
    return settings


def _check_fp8(model: Model) -> None:
    config = model.config
    _require(not config.experts, "`fp8` has no form for `experts`: leave one out")
    if model.device == "cuda":
        has_fp8 = int(cp.cuda.Device().compute_capability) >= 89
        _require(has_fp8, "this GPU has no FP8: use an H100, an RTX 40 or later, or no `fp8`")
        _require(config.dim % 16 == config.mlp_dim % 16 == 0, "`fp8` needs 16 to divide the widths")


class _GradientBuffer:
    """One flat array takes any band's gradients, so that one call zeroes them, finds their norm or
    sums them over ranks. The shared weights' come first, and then each layer's in turn."""

    def __init__(self, model: Model) -> None:
        band = mdlm.select_band(model.weights, 0)
        shared = {name: w.shape for name, w in band.items() if name in model.weights}
        layer = {name: w.shape[1:] for name, w in band.items() if name not in shared}
        self.flat = model._xp.zeros(sum(w.size for w in band.values()), band["embedding"].dtype)
        self.is_small = self.flat.size <= 1 << 25  # then its products leave most of a machine idle
        edge = sum(map(math.prod, shared.values()))
        self.shared = self.flat[:edge]
        self.layers = self.flat[edge:].reshape(model.config.layers_per_block, -1)
        self.by_name = _carve(self.shared, shared) | _carve(self.layers, layer)


def _by_shape(matrices: mdlm.Weights) -> list[mdlm.Weights]:
    """The stacks that Muon takes one at a time."""
    shapes = dict.fromkeys(w.shape[-2:] for w in matrices.values())
    return [{name: w for name, w in matrices.items() if w.shape[-2:] == x} for x in shapes]


def _carve(flat: _Array, shapes: dict[str, tuple[int, ...]]) -> mdlm.Weights:
    """Views of these shapes, one after another along the last axis."""
    views = {}
    start = 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        views[name] = flat[..., start:stop].reshape(*flat.shape[:-1], *shape)
        start = stop
    return views


class _CleanRows(NamedTuple):
    """The arguments of a step, once they are checked."""

    ids: np.ndarray  # (B, L)
    given: np.ndarray | None  # (B, L)
    settings: _Settings  # for such rows
    row_weights: np.ndarray | None  # (B,)
    config: mdlm.Config  # the model's, with L as its `seq_len`
    stretch: float  # L over the model's own `seq_len`


def _checked_rows(
    trainer: Trainer, rows: ArrayLike, given: ArrayLike | None, row_weights: ArrayLike | None
) -> _CleanRows:
    """Whatever can be refused is refused here, before a weight moves."""
    model = trainer.model
    total = trainer._settings.total_steps
    _require(trainer.steps_taken < total, f"all {total} steps are taken: raise `total_steps`")
    for name, w in trainer._weights.items():
        replaced = f"`weights` has a new array as {name}: change it in place, or make a new Trainer"
        _require(model.weights.get(name) is w, replaced)

    ids = _ids("rows", rows, model.config, axes=2)
    B, L = ids.shape
    try:
        config = _at_length(model.config, L)
    except mdlm.SettingError as error:
        raise data.InputError(f"`rows` cannot be {L} tokens long: {error}") from None
    if given is not None:
        given = _array("given", given, "biu")
        fits = given.shape == (B, L) and given.min() >= 0 and given.max() <= 1
        _require(fits, f"`given` must be true or false for each token, in the shape {(B, L)}")
        given = given.astype(bool, copy=False)
    if row_weights is not None:
        row_weights = _array("row_weights", row_weights, "biuf").astype(float)
        fits = row_weights.shape == (B,) and np.isfinite(row_weights).all()
        _require(fits, f"`row_weights` must be a finite number for each of the {B} rows")
    settings = trainer._settings if given is None else trainer._for_pairs
    return _CleanRows(ids, given, settings, row_weights, config, L / model.config.seq_len)


@functools.lru_cache(16)
def _at_length(config: mdlm.Config, length: int) -> mdlm.Config:
    return dataclasses.replace(config, seq_len=length)


def _rows_at_a_time(clean: _CleanRows) -> int:
    """Longer rows go fewer at a time, and so take the same memory."""
    return max(1, int(clean.settings.micro_batch_size / clean.stretch))


def _micro_batches(
    clean: _CleanRows, band: int, step: int, ranks: _Ranks | None = None
) -> Iterator[mdlm.Batch]:
    """With `ranks`, the rows are this rank's slice of the step's."""
    B = len(clean.ids)
    settings = clean.settings
    return mdlm.micro_batches(
        clean.config,
        clean.ids,
        band,
        settings.seed,
        step,
        micro_batch_size=_rows_at_a_time(clean),
        first=B * ranks.group if ranks else 0,
        batch_size=B * ranks.groups if ranks else B,
        ring=ranks.ring if ranks else None,
        given=clean.given,
        tilt=settings.tilt,
        bell=settings.bell,
        row_weights=clean.row_weights,
    )


def _call_directly(model: Model, function: Callable[..., _T], *args: object) -> _T:
    """`Trainer._call` with no recording. It borrows the recordings' memory, which is idle."""
    with model._graphs.scratch() if model._graphs else contextlib.nullcontext():
        return function(*(model._xp.asarray(x) if isinstance(x, np.ndarray) else x for x in args))


# ---- A CPU's cores -------------------------------------------------------------------------------
#
# NumPy gives a product all cores, and everything else one. In a small model, everything else is
# most of a step. But NumPy lets other threads run while it works. So each thread takes a part of
# every micro-batch, with one core for its products, and with gradients of its own. Those are added
# up in a fixed order, so that a run still repeats bit for bit.


class _Threads:
    def __init__(self, trainer: Trainer) -> None:
        self.count = 1  # in this step
        self._trainer = trainer
        self._buffers: list[_GradientBuffer] = []  # of all threads but the first

    def _worth_having(self, clean: _CleanRows) -> int:
        trainer = self._trainer
        if trainer.model.device == "cuda" or trainer._loss_function is not kernels.cross_entropy:
            return 1  # a user's loss may not expect threads
        rows = min(len(clean.ids), _rows_at_a_time(clean))
        if trainer._settings.threads:
            return min(trainer._settings.threads, rows)
        if not trainer._buffer.is_small:
            return 1
        parts = clean.ids[:rows].size * clean.config.dim // 32_768  # in smaller ones, Python rules
        return max(1, min(_cores(), 8, rows, parts))

    @contextlib.contextmanager
    def at_work(self, clean: _CleanRows) -> Iterator[None]:
        self.count = self._worth_having(clean)
        with _products_on_one_core() if self.count > 1 else contextlib.nullcontext():
            yield

    def run(self, tasks: Sequence[Callable[[], _T]]) -> list[_T]:
        """Their results, in order. NumPy's error settings go along into the threads."""
        if self.count == 1:
            return [task() for task in tasks]
        with ThreadPoolExecutor(self.count) as pool:
            futures = [pool.submit(copy_context().run, task) for task in tasks]
            return [future.result() for future in futures]

    def share_gradients(self, band: int, mix: mdlm.Mix, clean: _CleanRows) -> None:
        trainer = self._trainer
        rows = min(len(clean.ids), _rows_at_a_time(clean))
        size = math.ceil(rows / self.count * clean.stretch)
        settings = dataclasses.replace(clean.settings, micro_batch_size=size)
        batches = list(_micro_batches(clean._replace(settings=settings), band, trainer.steps_taken))
        while len(self._buffers) < self.count - 1:
            self._buffers.append(_GradientBuffer(trainer.model))
        buffers = [trainer._buffer, *self._buffers[: self.count - 1]]

        def work(thread: int) -> _Array:
            buffers[thread].flat.fill(0)
            grads = buffers[thread].by_name
            mine = batches[thread :: self.count]
            return sum(trainer._loss_and_grads(band, mix, batch, grads) for batch in mine)

        trainer._loss += sum(self.run([functools.partial(work, n) for n in range(self.count)]))
        for buffer in buffers[1:]:
            trainer._buffer.flat += buffer.flat


def _cores() -> int:
    """That this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def _products_on_one_core() -> Iterator[None]:
    """NumPy has no setting for this, so its OpenBLAS is asked. Any other library is left alone."""
    blas = ctypes.CDLL(import_module("numpy._core._multiarray_umath").__file__)
    for name in "scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads":  # pip's, or another
        if hasattr(blas, name.format("set")):
            before = blas[name.format("get")]()
            blas[name.format("set")](1)
            try:
                yield
            finally:
                blas[name.format("set")](before)
            return
    yield


def _keep_freed_memory() -> None:
    """glibc hands each large array that is freed back to the kernel, and the next one then costs a
    page fault for every 4 KiB: a quarter of a step. Only the command may change that."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # their numbers in malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
        mallopt(arena_max, 1)  # a thread's own arena would not keep to those


# ---- Checking arguments --------------------------------------------------------------------------
#
# A message names an argument as `seq_len`. The command line prints that as --seq_len.


def _is_a(kind: type, value: object) -> bool:
    """Whether a value serves as an int, or as a float. NumPy's do, and True does not."""
    family = numbers.Integral if kind is int else numbers.Real
    return isinstance(value, family) and not isinstance(value, bool)


def _check_values(values: Mapping[str, Any]) -> _Values:
    """Holds values to the limits in the table of flags, and returns them in Python's own types."""
    checked = dict(values)
    for name, value in values.items():
        flag = _flags().get(name)
        if flag and flag.kind in (int, float):
            fits = _is_a(flag.kind, value) and flag.least <= value <= flag.most
            limits = f"{flag.least} to {flag.most:,}"
            _require(fits, f"`{name}` is {value!r}: give a number from {limits}")
            checked[name] = flag.kind(value)
        elif flag and flag.choices:
            choices = ", ".join(flag.choices)
            _require(value in flag.choices, f"`{name}` cannot be {value!r}: give one of {choices}")
    return checked


def _check_names(values: Mapping[str, object], kind: type) -> None:
    """Each must be a field of this dataclass."""
    names = list(kind.__annotations__)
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

_MOST_WEIGHTS = 1 << 34
_GET_CUPY = 'run pip install ".[cuda]" in the project, or ".[cuda13]" for CUDA 13'


def _machine_has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _choose_device(device: str | None) -> str:
    """By default, the GPU. One that is there and does not work is an error, and no slow run."""
    if device is not None:
        _check_values({"device": device})
    if device == "cpu":
        return "cpu"
    installed = find_spec("cupy") and find_spec("triton")
    if device is None and not (installed and (_machine_has_gpu() or cp.cuda.is_available())):
        return "cpu"
    _require(installed, f"`device` cuda needs CuPy and Triton: {_GET_CUPY}")
    _require(cp.cuda.is_available(), "CuPy finds no GPU: check the driver, or pass `device` cpu")
    return "cuda"


def _check_chip(number: int | None = None) -> None:
    has_bfloat16 = int(cp.cuda.Device(number).compute_capability) >= 80
    remedy = "use an A100, an RTX 30 or later, or `device` cpu"
    _require(has_bfloat16, f"this GPU has no bfloat16: {remedy}")


def _check_config(config: mdlm.Config, device: str) -> None:
    """Whether such a model can run here."""
    size = sum(map(math.prod, mdlm.weight_shapes(config).values()))
    _require(size <= _MOST_WEIGHTS, f"{size:,} weights are over {_MOST_WEIGHTS:,}: use fewer")
    if device == "cuda":
        _check_chip()
        _require(config.dim % 8 == config.mlp_dim % 8 == 0, "8 must divide `dim` and `mlp_dim`")
        _require(config.head_dim in (16, 32, 64, 128), "`head_dim` must be 16, 32, 64 or 128")


def _make_config(sizes: _Values, changes: _Values) -> mdlm.Config:
    _check_names(changes, mdlm.Config)
    sizes = sizes | {name: _config_value(name, value) for name, value in changes.items()}
    if changes.get("block_size") and "diff_blocks_num" not in changes:
        sizes["diff_blocks_num"] = 1  # a block model has no bands
    sizes.setdefault("kv_heads", sizes["heads"])
    in_use = {name: x for name, x in sizes.items() if not (_is_a(int, x) and x == 0)}
    config = mdlm.Config(**sizes | _check_values(in_use))
    idle = "experts_per_token" in changes and not config.experts
    _require(not idle, "`experts_per_token` needs `experts`")
    return config


def _config_value(name: str, value: object) -> object:
    """In Python's own type, so that a checkpoint's JSON can hold it."""
    kind = mdlm.Config.__annotations__[name]
    fits = isinstance(value, (bool, np.bool_)) if kind is bool else _is_a(kind, value)
    _require(fits, f"`{name}` is {value!r}, and must be of type {kind.__name__}")
    return kind(value)


def _preset_config(preset: str, changes: _Values, device: str) -> mdlm.Config:
    sizes = dict(mdlm.PRESETS[preset])
    del sizes["kv_heads"]  # which follows `heads`, if that is changed
    config = _make_config(sizes, changes)
    _check_config(config, device)  # before gigabytes of weights are drawn
    return config


def _draw_weights(
    config: mdlm.Config, seed: int, device: str, randomise: bool = False
) -> mdlm.Weights:
    drawing = ThreadPoolExecutor().submit(mdlm.init_weights, config, seed, randomise)
    if device == "cuda":  # drawing takes seconds, in which one product loads Triton and cuBLAS
        x = kernels.for_products(cp.ones((16, 1024), np.float32))
        kernels.matmul(x, x.T)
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


def _read(name: str | Path, named: data.Tokenizer | None) -> _Saved:
    """`named` serves if the checkpoint has no tokenizer, and must otherwise be the same."""
    arrays, info = data.load_checkpoint(name, check=mdlm.check_llama)
    arrays = {key: x.astype(np.float32, copy=False) for key, x in arrays.items()}
    try:
        if "settings" in info:
            config, arrays = mdlm.from_llama(arrays, info.pop("settings"))
            info["pretrained"] = True
        elif info:
            config = _make_config(info["config"], {})
        else:
            config, arrays = mdlm.from_cupydiff(arrays)
        if "flags" in info:
            info["flags"] = _BEFORE_THE_FLAG | info["flags"]
            _check_values({key: info["flags"][key] for key in _KEPT} | {"start_step": info["step"]})
            _require(type(info["data"]) is int, "data")
        tokenizer = data.stored_tokenizer(info)
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # JSON of another shape
        raise data.InputError(f"{name} is no whole model of ours ({error}): take another") from None
    shapes = mdlm.weight_shapes(config)
    _check_tensors(name, arrays, shapes)
    if tokenizer and named:
        _require(tokenizer.spec == named.spec, f"{name} has another `tokenizer`: leave it out")
    weights = {key: arrays.pop(key) for key in shapes}
    return _Saved(str(name), config, weights, arrays, info, tokenizer or named)


def _restore(saved: _Saved, changes: _Values, device: str) -> Model:
    free = {"seq_len"}
    if saved.info.get("pretrained") and "step" not in saved.info:  # it has yet to learn how to look
        free |= {"block_size", "window"}
    sizes = vars(saved.config)
    _check_same(saved.name, changes, {key: x for key, x in sizes.items() if key not in free})
    model = Model(_make_config(sizes, changes), saved.weights, saved.tokenizer, device=device)
    model.pairs = bool(saved.info.get("pairs"))
    model.chat = bool(saved.info.get("chat"))
    model._history = {key: x for key, x in saved.info.items() if key in _HISTORY}
    return model


_HISTORY = "step", "data", "pretrained"  # the keys of a checkpoint that a model carries along


def _info(model: Model) -> _Values:
    """A model's part of a checkpoint's metadata."""
    info = {"config": vars(model.config), "tokenizer": None, "end": None}
    info |= model.tokenizer.stored() if model.tokenizer else {}
    return info | {"pairs": model.pairs, "chat": model.chat} | model._history


def _check_tensors(
    name: str | Path, arrays: mdlm.Weights, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    for key, shape in shapes.items():
        whole = key in arrays and arrays[key].shape == shape and np.isfinite(arrays[key]).all()
        _require(whole, f"{name} has no finite {key} of shape {shape}: take another")


def _check_same(name: str, now: _Values, then: _Values) -> None:
    for key, old in then.items():
        _require(now.get(key, old) == old, f"{name} has `{key}` {old}, not {now.get(key)}: keep it")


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


def _canvas(model: Model, prompt: _Prompt, length: int | None) -> list[int]:
    """The prompt's ids, and then `length` holes."""
    if length is not None:
        _check_values({"length": length})
    L = model.config.seq_len
    mask = model.config.mask_id
    if model.chat or not isinstance(prompt, str):
        ids = data.chat_canvas(prompt, _needed_tokenizer(model), mask)
    else:
        ids = data.to_canvas(prompt, model.tokenizer, mask)
        gets_holes = mask not in ids if length is None else length > 0
        if gets_holes and not model.pairs:  # a last space then belongs to the word after it
            ids = data.to_canvas(prompt + "[MASK]", model.tokenizer, mask)[:-1]

    if length is None and model.pairs:  # it must see a whole row, as it did in training
        length = L - len(ids)
        fits = length > 0 or (length == 0 and mask in ids)
        _require(fits, f"the prompt {str(prompt)[:20]!r}... leaves no room in a row: pass `length`")
    elif length is None:
        length = 0 if mask in ids else max(min(L, 256) - len(ids), 32)
    ids += [mask] * length
    _require(mask in ids, "nothing to fill: raise `length`, or add [MASK]")
    return ids


def _sampling(model: Model, given: _Values) -> mdlm.Sampling:
    """The tokenizer says which id ends a text, and which ids spell anything."""
    _check_names(given, mdlm.Sampling)
    defaults: _Values = {"order": "confidence"} if given.get("threshold") else {}
    if model.tokenizer and model.tokenizer.vocab_size <= model.config.vocab_size:
        defaults |= {"end": model.tokenizer.end, "candidates": model.tokenizer.vocab_size - 1}
    if isinstance(given.get("allowed"), str):
        given = given | {"allowed": _tokens_made_of(given["allowed"], _needed_tokenizer(model))}
    how = mdlm.Sampling(**defaults | given)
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
    canvases: Sequence[Sequence[int]],
    how: mdlm.Sampling,
    num_samples: int,
    batch_size: int,
    **watchers: Any,
) -> list[Sample]:
    """Fills each canvas `num_samples` times. `watchers` are those of `mdlm.complete`."""
    longest = max(map(len, canvases), default=0)
    _require(longest * num_samples <= 1 << 28, "over 2^28 tokens: lower `num_samples`")
    copies = [canvas for canvas in canvases for _ in range(num_samples)]
    noise = list(range(num_samples)) * len(canvases)
    filled = model._sampler.complete(copies, how, numbers=noise, batch_size=batch_size, **watchers)

    mask = model.config.mask_id
    samples = []
    for canvas, ids in zip(copies, filled, strict=True):
        start = _answer_start(canvas, mask)
        text = data.to_text(ids, model.tokenizer, mask, start)
        answer = data.to_text(ids[start:], model.tokenizer, mask)
        samples.append(Sample(text, answer, ids.tolist()))
    return samples


def _rows_to_score(
    model: Model, prompts: _Prompt | Iterable[_Prompt], responses: str | Iterable[str]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each pair, its row and which tokens of that are given: (1, L) each."""
    prompts = _prompts(prompts)
    responses = [responses] if isinstance(responses, str) else _list("responses", responses)
    _require(all(isinstance(text, str) for text in responses), "`responses` must be texts")
    counts = f"{len(prompts)} `prompts` and {len(responses)} `responses`"
    _require(len(prompts) == len(responses), f"there are {counts}: give one for each")
    L = model.config.seq_len
    rows = []
    for number, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
        asked, answer = _both_sides(model, prompt, response)
        size = f"{len(asked) + len(answer)} tokens, and `seq_len` is {L}"
        _require(len(asked) + len(answer) <= L, f"`prompts` and `responses` {number} make {size}")
        row = _ids("prompts", [asked + answer], model.config, axes=2)
        rows.append((row, np.arange(row.size)[None] < len(asked)))
    return rows


def _both_sides(model: Model, prompt: _Prompt, response: str) -> tuple[list[int], list[int]]:
    """The ids of a prompt and of its response, as training would have had them."""
    tokenizer = _needed_tokenizer(model)
    answer = tokenizer.encode(response).tolist()
    if model.chat or not isinstance(prompt, str):
        asked = data.chat_canvas(prompt, tokenizer, model.config.mask_id)
    elif model.pairs:
        asked = tokenizer.encode(prompt).tolist()
    else:  # in running text one token can span the join. It then counts as the response's
        asked = tokenizer.encode(prompt).tolist()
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
    python launch.py --data input.txt --preset small
    python launch.py --nproc 8                         # eight GPUs, or eight CPU processes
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

_SCHEDULES: dict[str, _Values] = {  # rows in a step, steps, and Muon's rate and decay
    "tiny": {"batch_size": 32, "total_steps": 400, "muon_lr": 0.02, "weight_decay": 0.01},
    "small": {
        "batch_size": 64,
        "total_steps": 5_000,
        "muon_lr": _Settings.muon_lr,
        "weight_decay": _Settings.weight_decay,
    },
    "base": {"batch_size": 512, "total_steps": 85_000, "muon_lr": 0.01, "weight_decay": 0.1},
}
_STEPS_WITH_A_BELL = 3_180  # in which `small` gets about as far as in its 5,000 without


class _Flag(NamedTuple):
    modes: str  # that take it
    help: str
    default: object = None
    least: float = 1  # the limits of a number, whether a flag, an argument or a file gives it
    most: float = 1 << 31
    choices: Sequence[str] = ()
    alias: str = ""
    opposite: str = ""  # turns a switch off again
    group: str = ""  # starts a heading in the help
    kind: type = int


def _flag(modes: str, text: str, default: object = None, **more: Any) -> Any:
    """A field of `_Run`. `more` are other fields of `_Flag`."""
    return dataclasses.field(default=default, metadata={"": _Flag(modes, text, default, **more)})


@dataclasses.dataclass(frozen=True)
class _Run:
    """The flags, apart from the model's. Those that are None here get their values in `_settle`."""

    given: _Values  # what the command line said, the model's flags too

    mode: str = _flag(_MODES, "what to do", "train", choices=_MODES.split(), group="Run")
    preset: str = _flag(_STEPS, "model and schedule (default: above)", choices=[*_SCHEDULES])
    seed: int = _flag(_MODELS, "seeds the weights, the rows and the noise", 0, least=0)
    device: str = _flag(_MODELS, "default: a GPU if there is one", choices=["cpu", "cuda"])
    json: bool = _flag(_MODES, "print the result as one JSON object", False)
    total_steps: int = _flag("train", "optimizer steps")
    batch_size: int = _flag(_MODELS, "rows in a step, or samples at a time", most=1 << 20)
    micro_batch_size: int = _flag(_BATCHES, "rows at a time (default: 131,072 tokens; CPU 8,192)")
    cce_chunk_size: int = _flag(_BATCHES, "rows of logits held at a time", _Settings.cce_chunk_size)
    fp8: bool = _flag(
        _STEPS, "8-bit operands in the large products", False, opposite="--no-fp8 --no_fp8"
    )
    threads: int = _flag(
        _STEPS, "of a lone CPU process (default: its cores, to 8)", 0, least=0, most=256
    )
    log_interval: int = _flag("train", "steps between lines of metrics.jsonl", 10)
    eval_interval: int = _flag("train", "between validations (default: a fifth, 100 to 2,500)")
    tensorboard: bool = _flag("train", "log the metrics and samples for TensorBoard too", False)

    muon_lr: float = _flag(_STEPS, "Muon's rate; 0 for AdamW alone", least=0, group="Optimizer")
    adamw_lr: float = _flag(_STEPS, "AdamW's peak rate", _Settings.adamw_lr, least=0)
    weight_decay: float = _flag(_STEPS, "for matrices only", least=0)
    tilt: float = _flag(
        _STEPS, "with no bell, weigh rows by (2 * masked share)^X", 0.5, least=0, most=9
    )
    bell: float = _flag(
        _STEPS, "draw masked shares by Beta(X, X); 1 is even", least=1e-3, most=1_000
    )
    cooldown: float = _flag(
        "train", "last share, in which rates fall; 0: a cosine", least=0, most=1
    )
    warmup_steps: int = _flag("train", "default: a twentieth, to 2,000", least=0)

    data: str = _flag(_READS, "default: the built-in corpus", alias="--data_dir", group="Data")
    hf_dataset: str = _flag("train eval", "shards on the Hub, to be kept in --data")
    tokenizer: str = _flag(_SPELLS, "Hub name or file (default: bytes)")
    special_tokens: bool = _flag(_SPELLS, "a special token's spelling is that token", False)
    token_dtype: str = _flag(
        "train eval",
        "of bare shards (default: uint16)",
        choices=["uint16", "uint32", "int32", "int64"],
    )
    text_field: str = _flag(_READS, "the field of a record that is its text", "text")
    prompt_field: str = _flag("train eval sample", "of a pair, or a list a,b (default: prompt)")
    response_field: str = _flag("train eval", "likewise (default: response, or completion)")
    separator: str = _flag(_READS, "text that ends a document, and is dropped")
    split: str = _flag("eval", "what to score", "val", choices=["val", "all", "test"])
    sft_share: float = _flag("train", "final share of instruction rows", 0.08, least=0, most=1)
    long_context_from: float = _flag(
        "train", "when rows double (default: 1; base .88)", least=0, most=1
    )
    out: str = _flag("prepare export", "a new folder for shards, or a file to export to", "shards")

    checkpoint_dir: str = _flag("train", "default: a new folder in runs/", group="Saving")
    checkpoint_interval: int = _flag("train", "steps between checkpoints", 2_500)
    resume: bool = _flag("train", "continue the run in --checkpoint_dir, or start", False)
    new_data: bool = _flag("train", "let a resumed run go on with other data", False)
    checkpoint: str = _flag("train eval sample export", "a file, a folder or a Hub repository")
    start_step: int = _flag("train", "the step that --checkpoint is at", 0, least=0)
    repo_id: str = _flag("train export", "upload checkpoints to this Hub repository")
    dtype: str = _flag("export", "of the weights", "float32", choices=["float32", "bfloat16"])

    nproc: int = _flag(
        _BATCHES, "processes to start", 1, most=256, alias="--nproc_per_node", group="Ranks"
    )
    share_gpu: bool = _flag(_BATCHES, "put all ranks on one GPU, as a test", False)
    timeout: float = _flag(_BATCHES, "seconds that a rank may keep the others waiting", 1_800)
    context_parallel: int = _flag(_STEPS, "split each row over this many ranks", 1)

    prompt: str = _flag("train sample", "text, with [MASK] or [MASK*n] for holes", group="Sampling")
    prompts: str = _flag("sample", "a file of prompts: lines, or records")
    chat: bool = _flag("sample", "a prompt is the user's turn, as in a model of chats", False)
    length: int = _flag(
        "sample", "holes to append (default: a row's worth, up to 256)", least=0, most=1 << 24
    )
    num_samples: int = _flag(_WRITES, "samples to draw", 1, most=1 << 20)
    steps: int = _flag(_WRITES, "passes through the model (default: one a hole)")
    order: str = _flag(_WRITES, "default: random; eval confidence", choices=mdlm.ORDERS)
    threshold: float = _flag(_WRITES, "fill all holes this sure at once", least=1e-9, most=1)
    temperature: float = _flag(_WRITES, "0 is greedy (default: 1; eval 0)", 1.0, least=0)
    top_k: int = _flag(_WRITES, "draw from the k likeliest tokens (default: all)")
    top_p: float = _flag(_WRITES, "draw from this much probability", 1.0, least=1e-9, most=1)
    guidance: float = _flag(_WRITES, "how far to push towards the prompt", 0.0, least=0)
    span: int = _flag(_WRITES, "fill this many holes from the left at a time (default: all)")
    allow: str = _flag(_WRITES, "write no other characters than these (default: any)")
    end_bias: float = _flag(_WRITES, "added to the end token's logit", 0.0, least=-(1 << 31))
    best_of: int = _flag(_WRITES, "write N, and keep the least doubted", 1, most=1 << 20)
    trace: bool = _flag("sample", "show the first sample after each step", False)
    speculate: int = _flag(_WRITES, "steps to draft ahead of each pass", 0, least=0, most=1 << 10)
    no_cache: bool = _flag(_WRITES, "recompute a block model's past", False)

    bench_steps: int = _flag("bench", "timed steps (default: 21 for base, else 100)", group="Bench")
    bench_warmup: int = _flag("bench", "steps before those", 6, least=0)
    profile: bool = _flag("bench", "time each op beside its floor", False)

    def fields_of(self, kind: type) -> _Values:
        """Those of the flags that this class has a field for."""
        return {name: x for name, x in vars(self).items() if name in kind.__annotations__}

    def model_flags(self) -> _Values:
        return {name: x for name, x in self.given.items() if name in _MODEL_FLAGS}


_MODEL_FLAGS = {  # fields of mdlm.Config
    "vocab_size": _Flag(_STEPS, "ids and a mask (default: as found)", most=1 << 20, group="Model"),
    "seq_len": _Flag(_MODELS, "tokens in a row", most=1 << 20),
    "dim": _Flag(_STEPS, "the model's width", most=1 << 16),
    "heads": _Flag(_STEPS, "query heads", most=1 << 10),
    "kv_heads": _Flag(_STEPS, "key/value heads (default: as many)", most=1 << 10),
    "head_dim": _Flag(_STEPS, "elements in a head", most=1 << 10),
    "mlp_dim": _Flag(_STEPS, "the MLP's width", most=1 << 20),
    "diff_blocks_num": _Flag(_STEPS, "noise bands, each with its own layers", most=1 << 10),
    "layers_per_block": _Flag(_STEPS, "layers in a band", most=1 << 10),
    "window": _Flag(_STEPS, "tokens in sight to each side (default: all)", group="Extensions"),
    "global_tokens": _Flag(_STEPS, "first tokens that see and are seen by all"),
    "block_size": _Flag(_STEPS, "write from the left in such blocks, with a cache"),
    "conv_width": _Flag(_STEPS, "taps of a convolution before attention, 2 to 4"),
    "experts": _Flag(_STEPS, "experts in the place of each MLP", most=1 << 10),
    "experts_per_token": _Flag(_STEPS, "experts for a token (default: 2)"),
}


@functools.cache
def _flags() -> dict[str, _Flag]:
    """All flags in order, each with the type of its field."""
    kinds = get_type_hints(_Run, globals())
    fields = [field for field in dataclasses.fields(_Run) if field.metadata]
    flags = {field.name: field.metadata[""]._replace(kind=kinds[field.name]) for field in fields}
    return flags | _MODEL_FLAGS


def _settle(run: _Run, ranks: _Ranks, model: Model, kept: _Values | None = None) -> _Run:
    """Every flag gets its value here. The command line stands. Next come the flags that a resumed
    run has `kept`, and then the defaults, which follow from the preset, the mode and the model."""
    said = {name: x for name, x in run.given.items() if name not in _MODEL_FLAGS}
    kept = kept or {}
    if any(said.get(name, kept.get(name)) != kept.get(name) for name in ("bell", "tilt")):
        kept = {name: x for name, x in kept.items() if name not in ("bell", "tilt")}  # see `_noise`
    said = kept | said
    is_base = run.preset == "base"
    preset = run.preset or "small"
    recipe = _recipe(model, preset)
    noise = _noise(recipe, said, model.pairs)
    defaults = _SCHEDULES[preset] | recipe | noise
    defaults.setdefault("cooldown", 0.0)
    has_own_steps = run.start_step or said.get("warmup_steps", 0) > _STEPS_WITH_A_BELL
    if preset == "small" and noise["bell"] > 1 and not has_own_steps:
        defaults["total_steps"] = _STEPS_WITH_A_BELL
    total_steps = (defaults | said)["total_steps"]
    defaults |= _default_settings(model, total_steps, run.context_parallel)
    defaults["eval_interval"] = min(max(total_steps // 5, 100), 2_500)
    defaults["long_context_from"] = 75 / 85 if is_base and not model.pairs else 1.0
    defaults["bench_steps"] = 21 if is_base else 100
    defaults["order"] = "confidence" if run.threshold or run.mode == "eval" else "random"
    if run.mode == "eval":
        rows = (defaults | said)["micro_batch_size"]
        defaults["batch_size"] = rows * ranks.size
        draws = said.keys() & {"top_k", "top_p"} or run.best_of > 1
        defaults["temperature"] = 1.0 if draws else 0.0
    elif run.mode == "sample":
        defaults["batch_size"] = max(64, run.num_samples)
    elif run.mode == "bench" and is_base:
        defaults["batch_size"] = 64 * ranks.groups
    return dataclasses.replace(run, **defaults | said)


def _check_ring(size: int, config: mdlm.Config) -> None:
    L = config.seq_len
    _require(L % size == 0, f"--context_parallel {size} must divide --seq_len {L}")
    _require(size == 1 or not config.block_size, "--context_parallel cannot split --block_size")
    _require(size == 1 or not config.conv_width, "--context_parallel cannot split --conv_width")


# ---- --mode train: the loop ----------------------------------------------------------------------
#
# A *rank* is one of the processes of a job. Each takes a slice of every batch, and they add up
# their gradients. Until their section, three calls are all there is to know: `ranks.sum(x)` adds an
# array up over the ranks, `ranks.wait()` waits for such sums, and `ranks.together(f)` calls f in
# such a way that a failure or a signal stops all ranks at the same step. Without a ring,
# `ranks.group` is this rank's number, and `ranks.groups` is how many there are.


def _steps(job: _Job, bar: tqdm) -> Iterator[_Values]:
    """Take rows, step, and now and then validate and save. It yields each line of metrics."""
    run = job.run

    def due(interval: int) -> bool:
        return job.step % interval == 0 or job.step == run.total_steps

    tokens = 0
    clock = time.perf_counter()
    while job.step < run.total_steps:
        rows, given = job.ranks.together(job.next_rows)
        job.trainer.step(rows, given)
        tokens += rows.size * job.ranks.groups
        bar.update()
        if not (due(run.log_interval) or due(run.eval_interval) or due(run.checkpoint_interval)):
            continue

        line = {"step": job.step, "seq_len": rows.shape[1]} | job.trainer.metrics()
        speed = round(tokens / (time.perf_counter() - clock))
        line["tokens_per_s"] = speed
        bar.set_postfix_str(f"loss {line['loss']:.3f}, {speed:,} tokens/s", refresh=False)
        job.check_finite(line["loss"], line["grad_norm"])
        if due(run.eval_interval):
            line |= job.validate()
        yield line
        if due(run.checkpoint_interval):
            job.save()
        tokens = 0
        clock = time.perf_counter()


def _train(run: _Run, ranks: _Ranks) -> _Values:
    job = _Job(run, ranks)
    _on_signals(ranks.on_signal)
    job.announce()
    line: _Values = {}
    speeds = []
    stop = None
    try:
        with ranks.bar(total=job.run.total_steps, initial=job.step, unit="step") as bar:
            for line in _steps(job, bar):
                speeds.append(line["tokens_per_s"])
                job.log(line)
        line = line or job.validate()  # a finished run that was resumed has taken no step
        job.sign_off()
    except (_Stop, data.InputError, OSError) as error:  # these come between steps: save first
        job.save()
        status = error.status if isinstance(error, _Stop) else _BAD_INPUT
        way_on = f"At step {job.step}, --resume --checkpoint_dir {job.folder} goes on"
        stop = _Stop(status, f"{error}. {way_on}")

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
        "checkpoint": str(job.file) if job.file else None,
    }
    if stop:
        stop.result = result
        raise stop
    return result


# ---- A run's data and files ----------------------------------------------------------------------

# A checkpoint keeps these flags, so a resume need not repeat them. The first ones fix which rows
# each step sees, and cannot change.
_FIXED = "preset seed batch_size sft_share long_context_from".split()
_KEPT = _FIXED + "total_steps muon_lr adamw_lr weight_decay warmup_steps".split()
_KEPT += "tilt bell cooldown threads fp8 log_interval eval_interval checkpoint_interval".split()
# A checkpoint that lacks one of these settings is older than its flag, and ran with this value.
_BEFORE_THE_FLAG = {"tilt": 0.0, "bell": 1.0, "cooldown": 0.0, "threads": 1, "fp8": False}


class _Job:
    """A training run, new or resumed: its data, its trainer and its folder."""

    def __init__(self, run: _Run, ranks: _Ranks) -> None:
        self.ranks = ranks
        self.folder = Path(run.checkpoint_dir or "runs")
        self.file = data.newest_checkpoint(self.folder) if run.resume else None  # the last saved
        resumed = _read_newest(self.file, run) if self.file else None
        saved = resumed or (_read_checkpoint(run) if run.checkpoint else None)
        step = resumed.info["step"] if resumed else run.start_step
        agreed = ranks.sum(np.array([step])) == step * ranks.size
        _require(agreed, "the ranks find different checkpoints: give them one shared folder")

        self.corpus = _open_corpus(run, saved)
        kept = {name: resumed.info["flags"][name] for name in _KEPT} if resumed else {}
        preset = run.preset or kept.get("preset") or _default_preset(run, self.corpus)
        run = dataclasses.replace(run, preset=preset)
        self.model = _starting_model(run, self.corpus, saved, is_resumed=resumed is not None)
        self.run = _settle(run, ranks, self.model, kept)
        if resumed:
            self._check_unchanged(resumed)
        is_done = resumed and step == self.run.total_steps
        _require(step < self.run.total_steps or is_done, "no step is left: raise --total_steps")

        cut = _cut_pairs if self.model.pairs else _cut_text
        self.rows = cut(self.run, self.model.config, self.corpus, ranks)
        self.shown = self._canvas_to_show()
        self.trainer = _RankTrainer(self.model, self.run, ranks)
        self.trainer.steps_taken = step
        self.saved_step = step
        if resumed:
            self.trainer.restore(resumed)

        self.board: _TensorBoard | None = None
        self.uploader: data.Uploader | None = None
        if run.tensorboard:
            _require(
                find_spec("tensorboardX"), 'this needs tensorboardX: pip install ".[tensorboard]"'
            )
        if ranks.rank == 0:  # last, so that a run which is refused leaves nothing behind
            self._open_files()

    @property
    def step(self) -> int:
        return self.trainer.steps_taken

    def _check_unchanged(self, resumed: _Saved) -> None:
        run = self.run
        then = resumed.info["flags"]
        fixed = list(_FIXED)
        if run.long_context_from < 1 or self.corpus.instruct:  # stages are shares of the steps
            fixed.append("total_steps")
        if run.muon_lr == 0 or then["muon_lr"] == 0:  # that picks the optimizer
            fixed.append("muon_lr")
        _check_same(resumed.name, vars(run), {name: then[name] for name in fixed})
        _check_same(resumed.name, vars(self.model.config), vars(resumed.config))
        if not run.new_data and resumed.info["data"] != self.corpus.fingerprint():
            raise data.InputError(
                f"{resumed.name} saw other tokens than --data or --hf_dataset now gives. To go on "
                f"with these, add --new_data. Or take the weights alone to a new folder, with "
                f"--checkpoint {resumed.name} --start_step {resumed.info['step']}"
            )

    def _canvas_to_show(self) -> Sequence[int]:
        if self.run.prompt is None and isinstance(self.rows.train, data.Pairs):
            pairs = self.rows.val or self.rows.train
            assert isinstance(pairs, data.Pairs)
            return pairs.questions([0], self.model.config.mask_id)[0].tolist()
        return _canvas(self.model, self.run.prompt or "", None)

    def _open_files(self) -> None:
        run = self.run
        resume_at = self.step if run.resume else None
        self.folder = data.open_run(run.checkpoint_dir, resume_at, lock=self.ranks.held)
        if run.tensorboard:
            self.board = _TensorBoard(self.folder, self.step)
            self.ranks.held.callback(self.board.close)
        if run.repo_id:
            self.uploader = data.Uploader(run.repo_id, self.folder, self.ranks.note)
            if self.file:  # the run may have ended before this one got through
                self.uploader.send(self.file)

    def announce(self) -> None:
        run = self.run
        steps = f"steps {self.step} to {run.total_steps} of {run.batch_size} rows"
        places = f"saved in {self.folder} and {run.repo_id or 'not uploaded'}"
        self.ranks.say(_describe(self.model, self.ranks))
        self.ranks.note(f"data    {self.corpus.source}: {self.rows.amounts}")
        self.ranks.say(f"run     {steps} on {run.preset}'s schedule, {places}")
        if run.fp8:
            cost = ", which a CPU imitates, slowly" if run.device == "cpu" else ""
            self.ranks.say(f"numbers FP8 in the large products{cost}")
        if self.model._history["pretrained"]:
            rates = f"Muon {run.muon_lr:g}, AdamW {run.adamw_lr:g}"
            self.ranks.say(f"rates   {rates}, for pretrained weights")

    def sign_off(self) -> None:
        if self.ranks.rank > 0:
            return
        more = f"{_PROGRAM} --mode sample --checkpoint {shlex.quote(str(self.folder))}"
        self.ranks.say(f"A sample:\n{self.sample()}\nFor more: {more}")
        if self.run.preset == "tiny" and not (self.run.data or self.run.hf_dataset):
            self.ranks.say("Minutes on a CPU teach indentation and some short words, but no sense.")
            self.ranks.say("For a task that is mastered in that time, run examples/sudoku.py.")

    def next_rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        """This rank's rows of the step, and their given tokens if they are pairs."""
        ranks = self.ranks
        if isinstance(self.rows.train, data.Curriculum):
            return self.rows.train.take(self.step, ranks.group, ranks.groups), None
        size = self.run.batch_size // ranks.groups
        first = (self.step * ranks.groups + ranks.group) * size
        return self.rows.train.take(range(first, first + size))

    def sample(self) -> str:
        how = _sampling(self.model, {"seed": self.run.seed})
        return _samples(self.model, [self.shown], how, num_samples=1, batch_size=1)[0].text

    def validate(self) -> _Values:
        line: _Values = {}
        if self.rows.val:
            count = 64 * self.run.batch_size
            score = _evaluate(self.model, self.run, self.ranks, self.rows.val, count)
            self.check_finite(score.nelbo)
            figure = f"{score.nelbo:.4f} +- {score.stderr:.4f}"
            self.ranks.say(f"step {self.step}: validation NELBO {figure}")
            line = {"val_nelbo": score.nelbo, "val_stderr": score.stderr}
        if self.run.prompt is not None:
            line["sample"] = self.ranks.together(self.sample)
            self.ranks.say(line["sample"])
        return line

    def check_finite(self, *values: ArrayLike) -> None:
        if not all(np.isfinite(value).all() for value in values):
            kept = f"the last good checkpoint is {self.file}" if self.file else "nothing is saved"
            raise FloatingPointError(f"not finite by step {self.step}; {kept}: lower the rates")

    def log(self, line: _Values) -> None:
        if self.board:
            self.board.log(line)
        if self.ranks.rank == 0:
            data.log_metrics(self.folder, line)

    def save(self) -> None:
        if self.ranks.rank > 0 or self.saved_step == self.step:
            return
        state = self.model.weights | self.trainer._state
        arrays = {name: kernels.to_host(x) for name, x in state.items()}
        self.check_finite(*arrays.values())
        flags = {name: getattr(self.run, name) for name in _KEPT}
        file = self.folder / f"step_{self.step}.safetensors"
        data.save_checkpoint(file, arrays, _info(self.model) | {"flags": flags})
        self.file = file
        self.saved_step = self.step
        if self.uploader:
            self.uploader.send(file)


def _named_tokenizer(run: _Run) -> data.Tokenizer | None:
    return _with_special_tokens(run, _tokenizer(run.tokenizer or None))


def _with_special_tokens(run: _Run, tokenizer: data.Tokenizer | None) -> data.Tokenizer | None:
    return tokenizer.with_special_tokens() if tokenizer and run.special_tokens else tokenizer


def _read_checkpoint(run: _Run, name: str | Path | None = None) -> _Saved:
    saved = _read(name or run.checkpoint, _named_tokenizer(run))
    has_some = saved.tokenizer and saved.tokenizer.spec != "bytes"
    _require(has_some or not run.special_tokens, f"{saved.name} has no --special_tokens")
    return saved._replace(tokenizer=_with_special_tokens(run, saved.tokenizer))


def _read_newest(file: Path, run: _Run) -> _Saved:
    """If a run's newest checkpoint is damaged, the message names the last whole one."""
    try:
        saved = _read_checkpoint(run, file)
    except data.InputError as error:
        for older in data.checkpoints(run.checkpoint_dir)[1:]:
            try:
                _read_checkpoint(run, older)
            except data.InputError:
                continue
            remedy = f"Move away all after {older}, and --resume goes on there"
            raise data.InputError(f"{error}. {remedy}") from None
        raise
    _require("flags" in saved.info, f"{file} is no run's: use --checkpoint")
    return saved


def _open_corpus(run: _Run, saved: _Saved | None) -> data.Corpus:
    tokenizer = saved.tokenizer if saved else _named_tokenizer(run)
    how = data.Reading(**run.fields_of(data.Reading))
    held_out = "test" if run.split == "test" else "val"
    scoring = run.mode == "eval"
    corpus = data.open_corpus(
        run.data, tokenizer, run.token_dtype, run.hf_dataset, how, held_out, scoring=scoring
    )
    _require(tokenizer or not (saved and corpus.is_text), "the checkpoint needs a --tokenizer")
    return corpus


def _default_preset(run: _Run, corpus: data.Corpus) -> str:
    if not corpus.is_text:
        return "base"
    return "tiny" if run.device == "cpu" else "small"


def _starting_model(
    run: _Run, corpus: data.Corpus, saved: _Saved | None, is_resumed: bool
) -> Model:
    changes = run.model_flags()
    if corpus.longest_pair and not is_resumed:  # rows need only hold the longest pair
        sizes = vars(saved.config) if saved else mdlm.PRESETS[run.preset]
        grain = math.lcm(8, (sizes | changes).get("block_size") or 1)
        enough = math.ceil(corpus.longest_pair / grain) * grain
        changes.setdefault("seq_len", min(sizes["seq_len"], enough))
    if saved:
        model = _restore(saved, changes, run.device)
    else:
        changes.setdefault("vocab_size", corpus.vocab_size)
        model = new_model(run.preset, device=run.device, seed=run.seed, **changes)
    _check_ring(run.context_parallel, model.config)
    model.tokenizer = corpus.tokenizer
    model.pairs = corpus.longest_pair > 0
    model.chat = corpus.is_chat
    pretrained = bool(model._history.get("pretrained"))
    model._history = {"data": corpus.fingerprint(), "pretrained": pretrained}
    return model


def _describe(model: Model, ranks: _Ranks) -> str:
    config = model.config
    where = "CPU, on the NumPy twins"
    if model.device == "cuda":
        chip = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
        where = f"{chip}, on the Triton kernels"
    size = sum(w.size for w in model.weights.values())
    layers = config.layers_per_block
    return (
        f"model   {size / 1e6:.1f}M weights, width {config.dim}, {config.diff_blocks_num} x "
        f"{layers} layers (a step runs {layers}), {config.vocab_size:,} ids, "
        f"length {config.seq_len}\ndevice  {ranks.size} x {where}"
    )


class _RunRows(NamedTuple):
    """A corpus, cut into rows."""

    train: data.Curriculum | data.Pairs
    val: data.Rows | data.Pairs
    amounts: str  # in words


def _cut_text(run: _Run, config: mdlm.Config, corpus: data.Corpus, ranks: _Ranks) -> _RunRows:
    L = config.seq_len
    tokens = sum(shard.size for shard in corpus.train + corpus.instruct)
    held_out = sum(shard.size for shard in corpus.val)
    _require(corpus.train, f"{corpus.source} is all for validation: rename it, or add data")
    short = f"{corpus.source} has less than one row of {L} tokens to train on"
    _require(tokens >= L and corpus.val, f"{short}: add data, or lower --seq_len")
    _require(corpus.instruct or not run.given.get("sft_share"), "--sft_share finds no shards")

    long_from = round(run.long_context_from * run.total_steps)
    if long_from < run.total_steps and run.batch_size % (2 * ranks.groups) == ranks.groups:
        half = f"{ranks.groups} rank(s) cannot share half of {run.batch_size} rows"
        remedy = "change --batch_size, or pass --long_context_from 1"
        raise data.InputError(f"{half} in the long stage: {remedy}")
    train = data.Curriculum(
        corpus,
        L,
        config.vocab_size,
        run.seed,
        run.batch_size,
        run.total_steps,
        run.sft_share,
        long_from,
    )
    val = data.Rows(corpus.val, L, config.vocab_size, run.seed, windows=False)
    return _RunRows(train, val, f"{tokens:,} tokens to train on, and {held_out:,} to validate on")


def _cut_pairs(run: _Run, config: mdlm.Config, corpus: data.Corpus, ranks: _Ranks) -> _RunRows:
    _require(run.long_context_from == 1, "--long_context_from has no effect on pairs")
    _require(not run.given.get("sft_share"), "--sft_share finds no shards")
    few = f"{corpus.source} has too few pairs to hold some out: give ten or more"
    _require(corpus.train and corpus.val, few)
    train = _pairs(run, config, corpus, corpus.train)
    val = _pairs(run, config, corpus, corpus.val)
    kept = len(train) + len(val)
    lost = train.left_out + val.left_out
    amounts = f"{len(train):,} pairs, and {len(val):,} to validate on"
    if lost:
        too_long = _too_long(kept, lost, config)
        remedy = f"raise --seq_len, up to {corpus.longest_pair}"
        _require(train and lost <= kept, f"{too_long}: {remedy}")
        amounts += f". {too_long}, and are left out"
    idle_bands = train.prompts.min() * config.diff_blocks_num // config.seq_len
    if idle_bands:
        amounts += f". The prompts are so long that the first {idle_bands} band(s) get no rows"
    return _RunRows(train, val, amounts)


def _pairs(
    run: _Run, config: mdlm.Config, corpus: data.Corpus, shards: list[data.Shard]
) -> data.Pairs:
    assert corpus.tokenizer  # pairs are text
    _require(corpus.vocab_size <= config.vocab_size, "--vocab_size is too small for the tokenizer")
    return data.Pairs(shards, corpus.tokenizer, config.seq_len, config.block_size, run.seed)


def _too_long(kept: int, lost: int, config: mdlm.Config) -> str:
    return f"{lost:,} of {kept + lost:,} pairs do not fit in {config.seq_len} tokens"


class _TensorBoard:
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

    def close(self) -> None:
        self._file.close()


# ---- --mode eval ---------------------------------------------------------------------------------


class _Score(NamedTuple):
    nelbo: float  # in nats for each token
    stderr: float
    tokens: int


def _evaluate(
    model: Model, run: _Run, ranks: _Ranks, rows: data.Rows | data.Pairs, count: int
) -> _Score:
    """Scores the first `count` rows. The ranks take them in turn."""

    def take(numbers: np.ndarray) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        bar.update(len(numbers))
        return rows.take(numbers)

    def score_mine() -> np.ndarray:
        return mdlm.score_rows(
            model.weights,
            model.config,
            take,
            count,
            seed=run.seed,
            micro_batch_size=min(run.micro_batch_size, math.ceil(run.batch_size / ranks.size)),
            chunk=run.cce_chunk_size,
            part=slice(ranks.rank, None, ranks.size),
            call=functools.partial(_call_directly, model),  # no two batches have one shape
        )

    with ranks.bar(total=count // ranks.size, unit="row", leave=False, delay=1) as bar:
        scores = ranks.sum(ranks.together(score_mine))
    if isinstance(rows, data.Pairs):  # an answer counts with one end, however many follow it
        scores[1] = rows.answers[rows.which(range(count))]
    tokens = int(scores[1].sum())
    _require(tokens, "the data holds nothing but the mask id: check --vocab_size")
    return _Score(*mdlm.nelbo(scores), tokens)


def _load(run: _Run, ranks: _Ranks) -> tuple[Model, _Saved]:
    """`load`, for the modes that use a model as it is."""
    saved = _read_checkpoint(run)
    model = _restore(saved, run.model_flags(), run.device)
    learnt = saved.config.seq_len
    if model.pairs and model.config.seq_len != learnt:
        ranks.say(f"warning: it learnt pairs at --seq_len {learnt}, and may fail at any other")
    return model, saved


def _eval(run: _Run, ranks: _Ranks) -> _Values:
    """Every row of the split, and a small split several times over with new noise."""
    model, saved = _load(run, ranks)
    config = model.config
    run = _settle(run, ranks, model)
    corpus = _open_corpus(run, saved)
    model.tokenizer = corpus.tokenizer
    known = run.data or run.hf_dataset or saved.info.get("data") == corpus.fingerprint()
    _require(known, "--mode eval needs --data: this model did not learn the built-in corpus")
    shards = corpus.train + corpus.instruct + corpus.val if run.split == "all" else corpus.val
    _require(shards, f"{run.data} is too short to hold anything out: pass --split all")

    rows: data.Rows | data.Pairs
    about = f"data    {corpus.source}: scoring --split {run.split}"
    if corpus.longest_pair:
        rows = _pairs(run, config, corpus, shards)
        too_long = _too_long(len(rows), rows.left_out, config)
        _require(rows, f"{too_long}: raise --seq_len, up to {corpus.longest_pair}")
        about += f". {too_long}, and count as wrong" if rows.left_out else ""
    else:
        rows = data.Rows(shards, config.seq_len, config.vocab_size, run.seed, windows=False)
        for name in run.given:
            _require(_flags()[name].modes != _WRITES, f"--{name} is for pairs, and this is text")
    how = _sampling_flags(model, run)
    ranks.say(_describe(model, ranks))
    ranks.note(about)

    passes = math.ceil(max(2**18 // config.seq_len, 64) / len(rows))
    score = _evaluate(model, run, ranks, rows, passes * len(rows))
    tokens = score.tokens // passes
    result: _Values = {
        "val_nelbo": score.nelbo,
        "val_stderr": score.stderr,
        "perplexity": math.exp(min(score.nelbo, 700)),
        "bits_per_byte": None,
        "tokens": tokens,
    }
    if isinstance(rows, data.Pairs):
        exact_match = _exact_match(model, run, ranks, rows, how)
        return result | {"pairs": len(rows), "left_out": rows.left_out, "exact_match": exact_match}
    size = corpus.count_bytes(shards)
    if size:
        result["bits_per_byte"] = score.nelbo * tokens / size / math.log(2)
    return result


def _exact_match(
    model: Model, run: _Run, ranks: _Ranks, pairs: data.Pairs, how: mdlm.Sampling
) -> float:
    """The share of answers that are their response. A pair that does not fit has no right one."""
    mine = range(ranks.rank, len(pairs), ranks.size)
    right = np.zeros(1)
    if mine:
        mask = model.config.mask_id
        questions = pairs.questions(mine, mask)
        hidden = np.where(questions == mask, pairs.take(mine)[0], -1)  # -1 spells nothing
        responses = [_needed_tokenizer(model).decode(ids).strip() for ids in hidden]
        samples, _ = _write(model, run, ranks, list(questions), how)
        for number, sample in enumerate(samples):
            if sample.answer.strip() == responses[number // run.num_samples]:
                right += 1
    return ranks.sum(right).item() / ((len(pairs) + pairs.left_out) * run.num_samples)


# ---- --mode sample, prepare and export -----------------------------------------------------------


def _sampling_flags(model: Model, run: _Run) -> mdlm.Sampling:
    return _sampling(model, run.fields_of(mdlm.Sampling) | {"allowed": run.allow})


def _write(
    model: Model, run: _Run, ranks: _Ranks, canvases: Sequence[Sequence[int]], how: mdlm.Sampling
) -> tuple[list[Sample], Counter[str]]:
    """`Model.write`'s samples, with a progress bar, a trace, and a tally of the work."""
    tally = Counter[str]()
    trace = _Trace(model, canvases[0]).show if run.trace else None
    total = len(canvases) * run.num_samples
    with ranks.bar(total=total, unit="sample", leave=False, delay=1) as bar:
        watchers = {"tally": tally, "progress": bar.update, "trace": trace}
        samples = _samples(model, canvases, how, run.num_samples, run.batch_size, **watchers)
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


def _printable(text: str) -> str:
    """Control characters as escapes, so that a model's output cannot steer a terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def _sample(run: _Run, ranks: _Ranks) -> _Values:
    model, _ = _load(run, ranks)
    model.chat = model.chat or run.chat
    run = _settle(run, ranks, model)
    prompts: Sequence[_Prompt] = [run.prompt or ""]
    if run.prompts:
        prompts = data.read_prompts(run.prompts, run.prompt_field)
    canvases = [_canvas(model, prompt, run.length) for prompt in prompts]
    start = time.perf_counter()
    samples, tally = _write(model, run, ranks, canvases, _sampling_flags(model, run))
    return {
        "texts": [sample.text for sample in samples],
        "answers": [sample.answer for sample in samples],
        "ids": [sample.ids for sample in samples],
        **tally,
        "seconds": round(time.perf_counter() - start, 3),
    }


def _prepare(run: _Run, ranks: _Ranks) -> _Values:
    tokenizer = _named_tokenizer(run) or data.Tokenizer()
    how = data.Reading(**run.fields_of(data.Reading))
    with ranks.bar(unit=" tokens", unit_scale=True, delay=1) as bar:
        tokens, source = data.prepare(run.data, tokenizer, run.out, progress=bar.update, how=how)
    return {
        "source": _with_flags(source),
        "out": run.out,
        "tokens": tokens,
        "vocab_size": tokenizer.vocab_size,
    }


def _export(run: _Run, ranks: _Ranks) -> _Values:
    _require(run.given.get("out"), "export needs --out, a new file")
    _require(not Path(run.out).exists(), f"{run.out} exists: choose another --out")
    model, _ = _load(run, ranks)
    model.save(run.out, dtype=run.dtype)
    result = {"out": run.out, "weights": sum(w.size for w in model.weights.values())}
    if run.repo_id:
        try:
            data.upload(run.repo_id, Path(run.out))
        except data.InputError as error:
            message = f"{run.out} is not uploaded, and kept here: {error}"
            raise _Stop(_NOT_UPLOADED, message, result) from None
    return result


# ---- Ranks: what the processes of a job do together ----------------------------------------------


class _RankTrainer(Trainer):
    """A trainer whose rows are one rank's slice of each step's. All ranks add up their gradients,
    so they all make the same update, and their weights stay equal."""

    def __init__(self, model: Model, run: _Run, ranks: _Ranks) -> None:
        uneven = f"{ranks.size} ranks cannot share {run.batch_size} rows"
        remedy = f"make --batch_size a multiple of {ranks.groups}"
        _require(run.batch_size % ranks.groups == 0, f"{uneven}: {remedy}")
        self._ranks = ranks
        self._overlap = False  # whether this step talks to other ranks while it computes,
        self._sending = False  # and whether the function that is running does so
        settings = run.fields_of(_Settings)
        if ranks.size > 1:  # then the ranks are what uses a CPU's cores
            settings["threads"] = 1
        super().__init__(model, **settings)
        if ranks.size > 1:  # and all ranks must send their arrays in one order
            self._streams = None

    def _find_gradients(self, band: int, clean: _CleanRows) -> None:
        """A layer's gradients can travel while earlier layers are still at work. But our graphs
        hold no communication, so that only pays where kernels are long enough to need no graph."""
        ranks = self._ranks
        if ranks.size == 1:
            super()._find_gradients(band, clean)
            return
        size = _rows_at_a_time(clean)
        is_long = clean.ids[:size].size >= 32_768
        self._overlap = is_long and not ranks.ring
        mix = self._mix(clean.config)
        batches = _micro_batches(clean, band, self.steps_taken, ranks)
        for number, batch in enumerate(batches, 1):
            is_last = number * size >= len(clean.ids)
            self._sending = self._overlap and is_last
            self._call(self._add_gradients, band, mix, *batch)
        ranks.sum(self._buffer.shared if self._overlap else self._buffer.flat)
        ranks.wait()

    def _layer_done(self, index: int) -> None:
        if self._sending:
            self._ranks.sum(self._buffer.layers[index])

    def _may_replay(self) -> bool:
        return not (self._sending or self._ranks.ring)

    def _make_mix(self, config: mdlm.Config) -> mdlm.Mix:
        return mdlm.make_mix(config, self._weights, self._ranks.ring)

    def _orthogonalise(self, stack: _Array) -> _Array:
        """Ranks can take Muon's matrices in turn. Adding the others' zeros changes no bit."""
        if not self._overlap:
            return super()._orthogonalise(stack)
        ranks = self._ranks
        whole = np.zeros_like(stack, np.float16 if self.model.device == "cuda" else np.float32)
        mine = slice(ranks.rank, None, ranks.size)
        if ranks.rank < len(stack):
            whole[mine] = super()._orthogonalise(stack[mine])
        ranks.sum(whole)
        ranks.wait()
        return whole

    def restore(self, saved: _Saved) -> None:
        _check_tensors(saved.name, saved.state, {name: x.shape for name, x in self._state.items()})
        self._state = {name: self.model._xp.asarray(saved.state[name]) for name in self._state}

    def metrics(self) -> _Values:
        """Of the last step. This waits for the GPU."""
        loss = self._ranks.sum(np.array([float(self._loss)], np.float32))
        metrics = {"loss": loss.item(), "grad_norm": float(self.grad_norm)}
        if self.model.config.experts:
            load = kernels.to_host(self._expert_load).astype(float).round(3)
            metrics |= {"max_load": load.max(), "expert_load": load.tolist()}
        return metrics


class _Ranks:
    """This process's place in the job, and what all ranks do together."""

    def __init__(self, run: _Run, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        # The ranks of a ring share their rows, and count as one group. Otherwise each rank is one.
        width = run.context_parallel
        _require(size % width == 0, f"--context_parallel must divide {size} rank(s)")
        self.group = rank // width
        self.groups = size // width
        self.ring = mdlm.Ring(rank % width, width, self._shift) if width > 1 else None
        self.held = contextlib.ExitStack()  # what stays open until `close`
        self._signal = 0  # the number of one that has come
        self._interruptible = False
        self._links = _Links(rank, size, run)
        self._nccl: Any = None
        if size > 1 and run.device == "cuda":
            self._start_nccl(run.share_gpu)

    def say(self, line: str) -> None:
        if self.rank == 0:
            tqdm.write(_printable(line), file=sys.stderr)

    def note(self, line: str) -> None:
        """`say`, for words of the library's."""
        self.say(_with_flags(line))

    def bar(self, **options: Any) -> tqdm:
        pause = 0.1 if sys.stderr.isatty() else 10
        return tqdm(disable=self.rank > 0, mininterval=pause, **options)

    def sum(self, x: _Array) -> _Array:
        """Replaces a contiguous array by its sum over the ranks: an all-reduce. On a GPU this only
        starts the sum, beside whatever is launched next: `wait` comes before its first use."""
        if isinstance(x, np.ndarray):
            self._sum_through_rank_0(x)
        elif self._nccl:
            nccl = cp.cuda.nccl
            kind = getattr(nccl, f"NCCL_{x.dtype}".upper())
            self._stream.wait_event(cp.cuda.get_current_stream().record())
            address = x.data.ptr
            self._nccl.allReduce(address, address, x.size, kind, nccl.NCCL_SUM, self._stream.ptr)
            self._note_wait_for(self._stream)
        return x

    def _sum_through_rank_0(self, x: np.ndarray) -> None:
        if self.rank > 0:
            self._links.send(0, x)
            self._links.receive(0, x)
            return
        for rank in range(1, self.size):
            theirs = np.empty_like(x)
            self._links.receive(rank, theirs)
            x += theirs
        for rank in range(1, self.size):
            self._links.send(rank, x)

    def wait(self) -> None:
        if self._nccl:
            cp.cuda.get_current_stream().wait_event(self._stream.record())

    def _broadcast(self, content: bytes, size: int, sender: int) -> bytes:
        """The sender's bytes, cut or padded to `size`. The others add zeros to them."""
        mine = content[:size].ljust(size) if self.rank == sender else bytes(size)
        return self.sum(np.frombuffer(bytearray(mine), np.uint8)).tobytes()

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
        stream = cp.cuda.get_current_stream()
        received = cp.empty_like(x)
        nccl.groupStart()
        self._nccl.send(x.data.ptr, x.nbytes, nccl.NCCL_UINT8, after, stream.ptr)
        self._nccl.recv(received.data.ptr, x.nbytes, nccl.NCCL_UINT8, before, stream.ptr)
        nccl.groupEnd()
        self._note_wait_for(stream)
        return received

    def _start_nccl(self, share_gpu: bool) -> None:
        nccl = import_module("cupy.cuda.nccl")
        _require(nccl.available, 'CuPy cannot load NCCL: pip install ".[cuda]" brings it')
        if share_gpu:  # NCCL allows one rank a GPU on each host, so each poses as a host
            os.environ["NCCL_HOSTID"] = f"rank{self.rank}"
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        unique = self._broadcast(nccl.get_unique_id() if self.rank == 0 else b"", 128, sender=0)
        self._stream = cp.cuda.Stream(non_blocking=True, priority=-1)
        self._links.begin_wait(lambda: self._nccl is None)
        try:
            self._nccl = nccl.NcclCommunicator(self.size, unique, self.rank)
        except nccl.NcclError as error:
            raise data.InputError(f"NCCL cannot start ({error}): see NCCL_DEBUG=WARN") from None

    def _note_wait_for(self, stream: cp.cuda.Stream) -> None:
        """Until NCCL is done with what is on this stream, this rank counts as waiting."""
        event = stream.record()
        self._links.begin_wait(lambda: not event.done)

    def on_signal(self, number: int, _: FrameType | None) -> None:
        """A step must not stop half done. So the job stops in the next `together`, or in the one
        that is running."""
        self._signal = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        if self._interruptible:
            self._interruptible = False
            _stop(number)

    def together(self, work: Callable[[], _T]) -> _T:
        """work(), which must change no weight. If a signal or bad data stops it on one rank, all
        ranks raise `_Stop` here: at the same step, which can then be saved."""
        statuses = np.zeros(self.size, int)
        message = ""
        try:
            result = self._unless_signalled(work)
        except (data.InputError, OSError, MemoryError) as error:
            statuses[self.rank] = _BAD_INPUT
            message = str(error) or "out of memory"
        except _Stop as stop:
            statuses[self.rank] = stop.status
            message = str(stop)
        if self.sum(statuses).any():
            speaker = int(statuses.argmax())
            heard = self._broadcast(message.encode(errors="replace"), 4096, speaker)
            raise _Stop(int(statuses[speaker]), heard.decode(errors="replace").strip())
        return result

    def _unless_signalled(self, work: Callable[[], _T]) -> _T:
        self._interruptible = True
        try:
            if self._signal:
                _stop(self._signal)
            return work()
        finally:
            self._interruptible = False

    def close(self) -> None:
        self._links.closing = True
        self.sum(np.zeros(1))  # a barrier: nobody leaves before all know that leaving is no failure
        self.held.close()


# ---- How ranks find each other, and notice that one is gone or stuck -----------------------------
#
# Rank 0 has two TCP links to each of the others. The data link carries raw bytes: small agreements,
# NCCL's id, and on a CPU the gradients. The other carries a heartbeat, since NCCL or a link would
# wait for ever for a rank that is stuck. A beat is one byte, which says how its sender is doing:

_AT_WORK = 0
_WAITING = 1  # for half of --timeout
_OUT_OF_PATIENCE = 2  # after all of it


class _Links:
    def __init__(self, rank: int, size: int, run: _Run) -> None:
        self._rank = rank
        self._size = size
        self._timeout = run.timeout
        self._data: dict[int, socket.socket] = {}  # by the rank at the other end
        self._beats: dict[int, socket.socket] = {}
        self.closing = False
        self.begin_wait(lambda: False)
        if size == 1:
            return
        # A link opens with a digest of the job's flags, which keeps out strangers and other jobs.
        job = os.environ.get("MDLM_JOB"), size, sorted(run.given.items())
        self._digest = hashlib.sha256(repr(job).encode()).digest()
        self._deadline = time.monotonic() + self._timeout
        self._meet()
        threading.Thread(target=self._watch, daemon=True).start()

    def _greeting(self, number: int) -> bytes:
        """Rank r's data link has the number r, and its heartbeat size + r. Rank 0 answers 0."""
        return self._digest + number.to_bytes(4)

    def _meet(self) -> None:
        named = {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ)
        _require(named, "several ranks need MASTER_ADDR and MASTER_PORT: export them")
        port = _from_environment("MASTER_PORT", "", 0) + 1  # torchrun holds that port itself
        address = os.environ["MASTER_ADDR"], port
        try:
            family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            host = str(resolved[0])
            if host == "127.0.1.1" and address[0] != host:
                host = ""  # Debian's address for its own name is out of others' reach: take all
            server = socket.create_server((host, port), family=family) if self._rank == 0 else None
        except (OSError, OverflowError) as error:
            remedy = "check MASTER_ADDR, and that the port after MASTER_PORT is free"
            raise data.InputError(f"cannot meet at {address} ({error}): {remedy}") from None

        if server:
            with server:
                self._accept_all(server, address)
        else:
            self._data[0] = self._connect(address, self._rank)
            self._beats[0] = self._connect(address, self._size + self._rank)
        for links, blocking in (self._data, True), (self._beats, False):
            for link in links.values():
                link.setblocking(blocking)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _accept_all(self, server: socket.socket, address: tuple[str, int]) -> None:
        if "MDLM_JOB" not in os.environ:
            print(f"ranks   waiting at {address} for all with the same flags", file=sys.stderr)
        others = range(1, self._size)
        expected = {self._greeting(rank): (self._data, rank) for rank in others}
        expected |= {self._greeting(self._size + rank): (self._beats, rank) for rank in others}
        server.settimeout(1)
        while True:
            absent = [rank for links, rank in expected.values() if rank not in links]
            if not absent:
                return
            in_time = time.monotonic() < self._deadline
            _require(in_time, f"rank {absent[0]} never came to {address}")
            with contextlib.suppress(TimeoutError, ConnectionError):  # nobody yet, or a stranger
                link, _ = server.accept()
                link.settimeout(1)
                greeting = link.recv(len(self._greeting(0)))
                if greeting in expected:
                    link.sendall(self._greeting(0))
                    links, rank = expected[greeting]
                    links[rank] = link

    def _connect(self, address: tuple[str, int], number: int) -> socket.socket:
        answer = self._greeting(0)
        while time.monotonic() < self._deadline:
            time.sleep(0.03)
            with contextlib.suppress(TimeoutError, ConnectionError):  # rank 0 is not there yet
                link = socket.create_connection(address, timeout=self._timeout)
                link.sendall(self._greeting(number))
                if link.recv(len(answer)) == answer:
                    return link
        raise data.InputError(f"rank 0 never came to {address}")

    def send(self, rank: int, x: np.ndarray) -> None:
        self._transfer(rank, x, self._data[rank].send)

    def receive(self, rank: int, x: np.ndarray) -> None:
        self._transfer(rank, x, self._data[rank].recv_into)

    def _transfer(self, rank: int, x: np.ndarray, move: Callable[[memoryview], int]) -> None:
        """`move` takes some of the bytes, and returns how many: none, if the link has closed."""
        left = x.data.cast("B")
        self.begin_wait(lambda: len(left) > 0)
        while left:
            try:
                moved = move(left)
            except ConnectionError:
                moved = 0
            if not moved:
                _leave(_LOST, f"rank {rank} is gone")
            left = left[moved:]

    def begin_wait(self, still_waiting: Callable[[], bool]) -> None:
        self._ticks_waited = 0
        self._still_waiting = still_waiting

    def _own_state(self, patience: int) -> int:
        if self.closing or 2 * self._ticks_waited < patience or not self._still_waiting():
            return _AT_WORK
        return _WAITING if self._ticks_waited < patience else _OUT_OF_PATIENCE

    def _watch(self) -> None:
        """A thread that beats and listens, once a tick. Ticks are counted and not timed, so that a
        job which was paused as a whole goes on."""
        patience = max(50, int(self._timeout))  # in ticks
        states = dict.fromkeys(range(self._size), _AT_WORK)
        silent_ticks = dict.fromkeys(self._beats, 0)
        while True:
            self._ticks_waited += 1
            states[self._rank] = self._own_state(patience)
            for rank, link in self._beats.items():
                try:
                    link.send(bytes([states[self._rank]]))
                    states[rank] = link.recv(1 << 16)[-1]  # the newest beat
                    silent_ticks[rank] = 0
                except BlockingIOError:
                    silent_ticks[rank] += 1
                except (OSError, IndexError):  # the link has closed
                    if self.closing:
                        return
                    _leave(_LOST, f"rank {rank} is gone")

            stuck = [rank for rank, ticks in silent_ticks.items() if ticks >= 0.9 * patience]
            if not stuck and self._rank == 0 and _OUT_OF_PATIENCE in states.values():
                stuck = [rank for rank, state in states.items() if state == _AT_WORK]
                if not stuck:
                    _leave(_STALLED, "all ranks wait for NCCL: try NCCL_P2P_DISABLE=1")
            if stuck:
                _leave(_STALLED, f"rank {stuck[0]} kept the others waiting for all of --timeout")
            time.sleep(self._timeout / patience)


# ---- --nproc: starting the ranks, and ending them all if one fails -------------------------------
#
# Each rank's standard input is a socket to the parent. A rank that fails writes its last line
# there, and if the parent dies the socket closes, which ends the rank.


def _spawn(count: int, argv: list[str]) -> int:
    """Runs this command as `count` ranks, and returns the job's exit status."""
    _require(os.name == "posix", "--nproc needs Linux or macOS: leave it out")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | dict(os.environ)
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port - 1)}
    env |= {"WORLD_SIZE": str(count), "MDLM_JOB": os.urandom(32).hex()}
    processes = []
    last_lines = []
    for rank in range(count):
        ours, theirs = socket.socketpair()
        with open(theirs.detach()) as link:
            process = subprocess.Popen(
                [sys.executable, __file__, *argv],
                env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=link,
                start_new_session=True,  # so that Ctrl-C reaches it once, through `pass_on`
            )
        processes.append(process)
        last_lines.append(ours.makefile())

    def pass_on(number: int, _: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends even ranks that hang
        for process in processes:
            process.send_signal(number)

    _on_signals(pass_on)
    failures = _wait_for(processes)
    if not failures:
        return 0
    at_fault = [rank for rank, status in failures.items() if status != _LOST]
    culprit = min(at_fault or failures)
    status = failures[culprit]
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "failed"
    print(last_lines[culprit].read().strip() or f"mdlm: rank {culprit} {how}", file=sys.stderr)
    return status if status > 0 else _FAILED


def _wait_for(processes: list[subprocess.Popen[bytes]]) -> dict[int, int]:
    """Until all have ended, or one has failed. Returns the status of each rank that failed."""
    deadline = math.inf
    while True:
        statuses = [process.poll() for process in processes]
        if None not in statuses or time.monotonic() >= deadline:
            break
        if _STALLED in statuses:  # the culprit is named already
            deadline = 0
        elif any(statuses):  # a moment more, for the rank that is at fault to say so
            deadline = min(deadline, time.monotonic() + 2)
        time.sleep(0.05)
    for process in processes:
        process.kill()
        process.wait()
    return {rank: status for rank, status in enumerate(statuses) if status}


def _end_with_the_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(_LOST)


def _from_environment(name: str, slurm_name: str, default: int) -> int:
    value = str(default)
    if "SLURM_STEP_NUM_TASKS" in os.environ:  # under srun, and not merely inside a Slurm job
        value = os.environ.get(slurm_name, value)
    value = os.environ.get(name, value)
    _require(value.isdecimal(), f"{name} is {value!r}: set it to a number, or unset it")
    return int(value)


# ---- --mode bench --------------------------------------------------------------------------------


def _bench(run: _Run, ranks: _Ranks) -> _Values:
    """Whole steps, from masking to the update, on random tokens. The weights are randomised, since
    zero gates give zero gradients, and a GPU multiplies zeros faster."""
    preset = run.preset or ("tiny" if run.device == "cpu" else "base")
    vocabulary = {"vocab_size": 49_152 if preset == "base" else 258}
    config = _preset_config(preset, vocabulary | run.model_flags(), run.device)
    _check_ring(run.context_parallel, config)
    weights = _draw_weights(config, run.seed, run.device, randomise=True)
    model = Model(config, weights, device=run.device)
    run = _settle(dataclasses.replace(run, preset=preset), ranks, model)
    run = dataclasses.replace(run, total_steps=1 << 31)  # the bench ends when it has its times
    trainer = _TimedTrainer(model, run, ranks)
    ranks.say(f"{_describe(model, ranks)}\nbatch   {run.batch_size} rows of random tokens")

    trainer.seconds_per_step(3)
    startup = time.perf_counter() - _STARTED
    trainer.seconds_per_step(run.bench_warmup)
    bands = config.diff_blocks_num
    seconds = trainer.seconds_per_step(math.ceil(run.bench_steps / bands) * bands)  # each as often
    tokens = run.batch_size * config.seq_len
    result: _Values = {
        "step_ms": round(seconds * 1e3, 2),
        "tokens_per_s": round(tokens / seconds),
        "tflops": None,
        "peak_gib": None,
        "startup_s": round(startup, 1),
    }
    if not (config.window or config.block_size):
        result["tflops"] = round(tokens * _flops_per_token(model) / seconds / 1e12, 3)
    if model._graphs:
        held = model._graphs.nbytes + cp.get_default_memory_pool().total_bytes()
        result["peak_gib"] = round(held / 2**30, 2)
    if run.profile:
        result["profile"] = trainer.profile()
        ranks.say(f"{'op':30}{'ms':>8}{'floor':>8}")
        for name, (ms, floor) in sorted(result["profile"].items(), key=lambda row: -row[1][0]):
            ranks.say(f"{name:30}{ms:8.2f}{floor:8.2f}")
    return result


def _flops_per_token(model: Model) -> float:
    """A multiply-add is two operations, and the backward has two for each one in the forward."""
    config = model.config
    matrices, _, _ = mdlm.optimizer_groups(config, mdlm.select_band(model.weights, 0))
    layers = 0.0
    for w in matrices.values():
        is_experts = w.ndim == 4  # of which a token uses a few
        layers += w.size * config.experts_per_token / config.experts if is_experts else w.size
    attention = 2 * config.seq_len * config.heads * config.head_dim * config.layers_per_block
    head = config.dim * config.mask_id / 2  # half of the tokens are masked
    return 6 * (layers + attention + head)


# --profile gives each op's time beside its *floor*: the longer of its bytes at the speed of a large
# copy, and its arithmetic at the speed of a large product (the roofline model). The step's graphs
# are recorded anew, while Python reports each call and return. An event goes in at both ends of
# each op, and the times are those between the events as the graphs are replayed.

_OPS_BOTH_WAYS = "embed adaln_norm qk_norm_rope matmul swiglu attention causal_conv route experts"
_OPS_BOTH_WAYS += " matmul_fp8 swiglu_fp8"


@dataclasses.dataclass
class _Mark:
    """Where an op begins in a recording."""

    name: str
    event: cp.cuda.Event
    multiply_adds: float = 0
    bytes_moved: float | None = 0  # None, if it passes once over its arguments and its results


def _cost(op: str, args: argparse.Namespace) -> tuple[float, float | None]:
    """From an op's arguments to its multiply-adds and its bytes, as in `_Mark`."""
    passes = 2 if op.endswith("backward") else 1
    match op.removesuffix("_backward"):
        case "matmul_fp8":
            return passes * math.prod(args.x.shape) * args.w.shape[-1], None
        case "swiglu_fp8":
            rows = args.x if passes == 1 else args.dy
            return passes * 1.5 * rows.size * args.w_gate_up.shape[1], None
        case "matmul":
            return passes * args.x.size * args.w.shape[-1], None
        case "swiglu":
            return passes * 1.5 * args.x.size * args.w_gate_up.shape[1], None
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
            return work, 5 * _nbytes(tuple(args.weights.values()))
        case "adamw_step":
            return 0, 7 * _nbytes(tuple(args.weights.values()))
    return 0, None


def _nbytes(x: object) -> int:
    if isinstance(x, kernels.Fp8):
        return _nbytes((x.by_rows, x.by_columns))
    return sum(map(_nbytes, x)) if isinstance(x, tuple) else getattr(x, "nbytes", 0)


class _OpWatcher:
    """For `sys.setprofile`: leaves a mark where each op begins, and one where it ends."""

    def __init__(self) -> None:
        names = _OPS_BOTH_WAYS.split()
        names += [f"{name}_backward" for name in names]
        names += ["chunked_linear_loss_backward", "head_fp8_backward", "for_products", "to_fp8"]
        ops = [getattr(kernels, name) for name in names]
        ops += [optim.clipping, optim.muon_step, optim.adamw_step]
        self._codes = {op.__code__ for op in ops}
        self._running: FrameType | None = None  # an op that this one calls counts as part of it
        self._bytes_in = 0
        self.marks: list[_Mark] = []

    def __call__(self, frame: FrameType, what: str, result: object) -> None:
        if what == "call" and self._running is None and frame.f_code in self._codes:
            self._running = frame
            self._bytes_in = _nbytes(tuple(frame.f_locals.values()))
            name = frame.f_code.co_name
            self._mark(name, *_cost(name, argparse.Namespace(**frame.f_locals)))
        elif what == "return" and frame is self._running:
            self._running = None
            if self.marks[-1].bytes_moved is None:
                self.marks[-1].bytes_moved = self._bytes_in + _nbytes(result)
            self._mark("between the ops", 0, 0)

    def _mark(self, name: str, multiply_adds: float, bytes_moved: float | None) -> None:
        """CuPy cannot make an event a node of a graph, so the driver is asked directly."""
        event = cp.cuda.Event()
        stream = cp.cuda.get_current_stream()
        record = ctypes.CDLL("libcuda.so.1").cuEventRecordWithFlags
        record(ctypes.c_void_p(event.ptr), ctypes.c_void_p(stream.ptr), stream.is_capturing())
        self.marks.append(_Mark(name, event, multiply_adds, bytes_moved))


def _milliseconds(op: Callable[[], object]) -> float:
    """The mean of a hundred calls, after as many to warm the chip."""
    stream = cp.cuda.get_current_stream()
    events = []
    for _ in range(201):
        op()
        events.append(stream.record(cp.cuda.Event()))
    stream.synchronize()
    return cp.cuda.get_elapsed_time(events[100], events[200]) / 100


class _TimedTrainer(_RankTrainer):
    def __init__(self, model: Model, run: _Run, ranks: _Ranks) -> None:
        super().__init__(model, run, ranks)
        self._rng = np.random.default_rng([run.seed, ranks.group])
        self._shape = run.batch_size // ranks.groups, model.config.seq_len
        self._watching = False
        self._marks: dict[tuple[object, ...], list[_Mark]] = {}  # for each recording,
        self._replays = Counter[tuple[object, ...]]()  # and how often it has run

    def seconds_per_step(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self.step(self._rng.integers(self.model.config.mask_id, size=self._shape, dtype="i"))
        last = self.metrics()
        if not math.isfinite(last["loss"] + last["grad_norm"]):
            raise FloatingPointError("the loss is not finite: lower the rates")
        return (time.perf_counter() - start) / max(count, 1)

    def _call(self, function: Callable[..., None], *args: object) -> None:
        if not self._watching:
            super()._call(function, *args)
            return
        watcher = _OpWatcher()
        sys.setprofile(watcher)
        super()._call(function, *args)
        sys.setprofile(None)
        key = function, *(x.shape if isinstance(x, np.ndarray) else x for x in args)
        self._replays[key] += 1
        if watcher.marks:  # in a replay no Python runs, and the recording's marks stand
            self._marks[key] = watcher.marks

    def profile(self) -> dict[str, list[float]]:
        """For each op, its milliseconds in a step, and its floor."""
        side = 8192
        x, y = kernels.for_products(cp.random.default_rng(0).standard_normal((2, side, side), "f"))
        per_multiply_add = _milliseconds(lambda: kernels.matmul(x, y)) / side**3
        per_fp8_multiply_add = 0.0
        if self._settings.fp8:
            product = functools.partial(kernels.fp8_product, kernels.to_fp8(x), kernels.to_fp8(y))
            per_fp8_multiply_add = _milliseconds(product) / side**3
        copy = _milliseconds(lambda: x.data.copy_from_device_async(y.data, x.nbytes))
        per_byte = copy / (2 * x.nbytes)

        self.model._graphs = kernels.Graphs()
        self._streams = None  # ops that overlap have no times of their own
        self._watching = True
        rounds = 8  # a hot chip's clock wanders, so take a mean
        steps = 4 * len(self._bands)
        table: dict[str, np.ndarray] = {}
        for _ in range(rounds):
            self._replays.clear()
            self.seconds_per_step(steps)
            for key, marks in self._marks.items():
                share = self._replays[key] / (steps * rounds)
                for mark, after in itertools.pairwise(marks):
                    taken = cp.cuda.get_elapsed_time(mark.event, after.event)
                    moving = (mark.bytes_moved or 0) * per_byte
                    rate = per_fp8_multiply_add if "fp8" in mark.name else per_multiply_add
                    floor = max(moving, mark.multiply_adds * rate)
                    table.setdefault(mark.name, np.zeros(2))
                    table[mark.name] += share * np.array([taken, floor])
        return {name: times.round(4).tolist() for name, times in table.items()}


# ---- Signals, and ending with one line -----------------------------------------------------------

# Exit statuses, beside 128 + the number of a signal that stopped the run.
_FAILED = 1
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
        is_alias = any(f"--{flag}" in other.alias.split() for other in _flags().values())
        return f"--{flag}" if flag in _flags() or is_alias else name[0]

    return re.sub(r"`(\w+)`", spell, message)


def _leave(status: int, message: str) -> NoReturn:
    """Ends at once, with one line. Under `_spawn` the line goes to the parent, which picks one."""
    line = " ".join(f"mdlm: {_with_flags(message)}".splitlines())
    descriptor = 0 if "MDLM_JOB" in os.environ else 2
    with contextlib.suppress(OSError):  # nobody is listening
        os.write(descriptor, f"{_printable(line)}\n".encode(errors="backslashreplace"))
    os._exit(status)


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


def _help(name: str, flag: _Flag) -> str:
    """A flag's help, with its default."""
    if "default" in flag.help:
        return flag.help
    default = "none" if flag.default is None else flag.default
    even = {"bell": 1.0, "cooldown": 0.0}
    presets = [mdlm.PRESETS[x] | _SCHEDULES[x] | even | _FOR_ONE_BAND[x] for x in _SCHEDULES]
    presets[1]["total_steps"] = _STEPS_WITH_A_BELL
    if name in presets[0]:
        default = " | ".join(str(preset[name]) for preset in presets)
    return f"{flag.help} (default: {default})"


def _parser() -> _Parser:
    parser = _Parser(
        usage=f"{_PROGRAM.replace('%', '%%')} [--mode MODE] [flags]",
        description=_ABOUT,
        epilog=_EXAMPLES.replace("python launch.py", _PROGRAM),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # so that we learn which flags were given
        allow_abbrev=False,
    )
    for name, flag in _flags().items():
        if flag.group:
            group = parser.add_argument_group(flag.group)
        spellings = [f"--{name}", *flag.alias.split()]
        if flag.kind is bool:
            group.add_argument(*spellings, action="store_true", help=flag.help)
            if flag.opposite:
                group.add_argument(
                    *flag.opposite.split(),
                    dest=name,
                    action="store_false",
                    help="on a resume, do without",
                )
        elif flag.choices:
            group.add_argument(*spellings, choices=flag.choices, help=_help(name, flag))
        else:
            metavar = {int: "N", float: "X"}.get(flag.kind)
            group.add_argument(*spellings, type=flag.kind, metavar=metavar, help=_help(name, flag))
    return parser


def _parse(argv: list[str]) -> _Run:
    given = _check_values(vars(_parser().parse_args(argv)))
    run = _Run(given, **{name: x for name, x in given.items() if name not in _MODEL_FLAGS})
    for name in given:
        applies = run.mode in _flags()[name].modes.split()
        typed = _flags()[name].opposite.split()[0] if given[name] is False else f"--{name}"
        _require(applies, f"{typed} has no effect with --mode {run.mode}: leave it out")
    if run.mode in ("eval", "sample", "export"):
        _require(run.checkpoint, f"{run.mode} needs --checkpoint")
    if run.mode == "sample":
        _require(
            not (run.prompts and run.prompt), "--prompts takes the place of --prompt: give one"
        )
        _require(run.prompts or not run.prompt_field, "a field needs --prompts")
    if run.special_tokens and not (run.checkpoint or run.resume):
        _require(run.tokenizer not in (None, "bytes"), "--special_tokens needs a --tokenizer")
    if given.keys() & {"top_k", "top_p"}:
        _require(run.temperature, "--temperature 0 takes no --top_k or --top_p")
    _require(run.separator != "", "--separator is empty: give the text that ends a document")
    _require(run.checkpoint_dir or not run.resume, "--resume needs the run's --checkpoint_dir")
    _require(run.resume or not run.new_data, "--new_data needs --resume")
    _require(run.checkpoint or not run.start_step, "--start_step needs a --checkpoint")
    return run


def _take_device(run: _Run, rank: int) -> str:
    """Chooses between CPU and GPU, and makes this rank's GPU the current one."""
    if run.mode not in _MODELS.split():
        return "cpu"
    if _choose_device(run.device) == "cpu":
        if run.device is None and _machine_has_gpu() and rank == 0:
            print(f"This machine has an NVIDIA GPU. To use it, {_GET_CUPY}.", file=sys.stderr)
        return "cpu"
    gpus = cp.cuda.runtime.getDeviceCount()
    from_srun = "SLURM_STEP_NUM_TASKS" in os.environ and "MDLM_JOB" not in os.environ
    if run.share_gpu or (from_srun and gpus == 1):  # srun can show each task its own GPU alone
        gpu = 0
    else:
        gpu = _from_environment("LOCAL_RANK", "SLURM_LOCALID", rank)
    _require(gpu < gpus, f"more ranks than the {gpus} GPU(s) here: lower --nproc")
    _check_chip(gpu)
    cp.cuda.Device(gpu).use()
    cp.cuda.Stream(non_blocking=True).__enter__()  # CuPy forgets `use()` after some copies
    return "cuda"


def _report(run: _Run, ranks: _Ranks, result: _Values) -> None:
    if ranks.rank > 0:
        return
    backend = "triton" if run.device == "cuda" else "numpy"
    result = result | {"world_size": ranks.size, "backend": backend}
    if run.json:
        text = json.dumps(result)
    elif "texts" in result:
        text = _printable("\n\n----\n\n".join(result["texts"]))
    else:
        text = _printable("\n".join(f"{k:14}{x}" for k, x in result.items() if k != "profile"))
    print(text, flush=True)


def _run(run: _Run, rank: int, size: int) -> None:
    run = dataclasses.replace(run, device=_take_device(run, rank))
    for name in {"share_gpu", "profile"} & set(run.given):
        _require(run.device == "cuda", f"--{name} has no effect on a CPU: leave it out")
    is_lone_cpu = run.device == "cpu" and size == 1
    _require(is_lone_cpu or "threads" not in run.given, "--threads is for a lone CPU process")
    if run.device == "cpu" and run.mode in _MODELS.split():
        _keep_freed_memory()
    ranks = _Ranks(run, rank, size)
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
            result = modes[run.mode](run, ranks)
    except _Stop as stop:
        if stop.result:
            ranks.close()
            with contextlib.suppress(OSError):  # the signal may have stopped our reader too
                _report(run, ranks, stop.result)
        raise
    ranks.close()
    _report(run, ranks, result)


def main(argv: list[str] | None = None) -> int:
    """The command. It owns its process: it takes the signals, and ends the process on a failure."""
    argv = sys.argv[1:] if argv is None else argv
    _guard_streams()
    try:
        _on_signals(_stop)
        run = _parse(argv)
        rank = _from_environment("RANK", "SLURM_PROCID", 0)
        size = _from_environment("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)
        _require(rank < size <= 1 << 16, f"RANK {rank} needs a larger WORLD_SIZE, up to 65,536")
        _require(size == 1 or run.mode in _BATCHES, f"--mode {run.mode} takes one process")
        if "MDLM_JOB" in os.environ:  # `_spawn` has started this process
            threading.Thread(target=_end_with_the_parent, daemon=True).start()
        elif run.nproc > 1:
            _require(size == 1, "srun or torchrun starts the ranks: leave out --nproc")
            return _spawn(run.nproc, argv)
        _run(run, rank, size)
    except _Stop as stop:
        _leave(stop.status, str(stop))
    except (data.InputError, mdlm.SettingError, OSError, UnicodeError) as error:
        _leave(_BAD_INPUT, str(error))
    except MemoryError:
        flag = "--num_samples" if run.mode == "sample" else "--micro_batch_size"
        _leave(_BAD_INPUT, f"out of memory: lower {flag}, or the model's size")
    except FloatingPointError as error:
        _leave(_FAILED, str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
