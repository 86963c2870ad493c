"""Trains a masked diffusion language model, on a CPU, on a GPU, or on eight.

    python launch.py --data input.txt --nproc 8

Read the lesson at the top of mdlm.py first. The core of this file is a whole trainer:

    The recipe      the defaults of a run
    A step          mask, find the gradients, sum them over the ranks, clip, update
    Ranks           how several processes share a step, and how they are started
    `plain_main`    the training loop, and its command line

A run goes through them from the bottom: `plain_main`, `fork_ranks`, `_plain_run`, and then
`PlainTrainer.step`. It needs numpy, safetensors, ml_dtypes and threadpoolctl. On GPUs it also needs
CuPy 14.2, Triton 3.6 or later, and NCCL.

Below the core's line, unless this copy was cut there, are the library and the full command.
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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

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


_require = data._require  # or it raises an InputError, which is a ValueError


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
    cooldown: float = mdlm.setting("last share, in which rates fall; 0: a cosine", least=0, most=1)
    bell: float = mdlm.setting("masked shares follow Beta(X, X); 1: uniform", least=1e-3, most=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.warmup_steps <= self.total_steps, "`warmup_steps` must fit in `total_steps`")


RUNS = {  # of each preset
    "tiny": {"total_steps": 400, "batch_size": 32},
    "small": {"total_steps": 3_180, "batch_size": 64},
    "base": {"total_steps": 85_000, "batch_size": 512},
}

# These suit any width: a step of Muon has the same effect at all, and `mdlm.adamw_factors` scales
# AdamW's. Each of several bands has a narrow range of noise already, and so wants a flatter bell.
_RECIPES: dict[str, dict[str, float]] = {
    "one band": dict(muon_lr=0.03, adamw_lr=0.003, weight_decay=0.07, cooldown=0.8, bell=16),
    "bands":    dict(muon_lr=0.03, adamw_lr=0.003, weight_decay=0.07, cooldown=0.8, bell=2),
}  # fmt: skip


def recipe(config: mdlm.Config, device: str, total_steps: int, batch_size: int) -> _Values:
    """The `Settings` of a run from fresh weights."""
    values: _Values = dict(_RECIPES["one band" if config.diff_blocks_num == 1 else "bands"])
    # Weight decay forgets old steps, and a long run should remember more of them.
    values["weight_decay"] *= math.sqrt(3_180 / max(total_steps, 3_180))
    return values | {
        "total_steps": total_steps,
        "batch_size": batch_size,
        "warmup_steps": min(total_steps // 20, 2_000),
        "micro_batch_size": _rows_that_fit(config, device, config.seq_len),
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


# ---- A step --------------------------------------------------------------------------------------
#
# A *rank* is one of the processes of a job, with a GPU of its own. Each takes a slice of a step's
# rows. Until their section, two calls are all there is to know: `ranks.sum(x)` starts to add an
# array up over the ranks, and `ranks.wait()` waits for such sums. With one rank both do nothing.
#
# A GPU runs a small kernel faster than Python can launch it. So it records a function's launches
# once, as a *CUDA graph*, and replays them. But a graph of ours holds no sum over ranks. That
# leaves two ways to take a step, and `_overlaps` says which:
#
#     The usual way    Replay the graphs, and sum all gradients at once, between them.
#     Overlapping      With several ranks and large micro-batches, as in `base`, kernels are long
#                      enough to need no graph. Then a layer's gradients travel while the backward
#                      goes on, and the ranks share out Muon's work.


class PlainTrainer:
    """Trains `weights` in place. They have all bands, as NumPy's arrays or as CuPy's."""

    def __init__(
        self, config: mdlm.Config, weights: mdlm.Weights, settings: Settings, ranks: Ranks
    ) -> None:
        self.config = config
        self.weights = weights
        self.settings = settings
        self.ranks = ranks
        self.steps_taken = 0
        self.state = _fresh_state(config, weights, settings)  # the optimizers'
        self._xp = xp = kernels.array_module(weights["embedding"])
        self._graphs = None if xp is np else kernels.Graphs()
        self._overlaps = False

        # What a step finds. Python waits for the GPU only when it reads one of these.
        self._buffer = _GradientBuffer(config, weights)
        self.grads = self._buffer.by_name  # named as `mdlm.select_band` names
        self.loss = xp.zeros((), np.float32)  # this rank's part of the mean over all places
        self._real = 1.0  # and its real tokens, as a fraction of those places. The rest is padding
        self.grad_norm = xp.zeros((), np.float32)  # before clipping

    def step(self, rows: np.ndarray) -> _Array:
        """One step, on this rank's slice (B, L) of its rows."""
        batches = self._mask(rows)
        self._find_gradients(batches, self._full_mix)
        self._sum_gradients()
        self._update()
        self._real = (rows != self.config.mask_id).mean() / self.ranks.size
        return self.loss / np.float32(self._real or 1)

    @property
    def band(self) -> int:
        """A step trains one band, and they follow each other."""
        return self.steps_taken % self.config.diff_blocks_num

    @functools.cached_property
    def _full_mix(self) -> mdlm.Mix:
        """The model's attention, MLP and head."""
        return mdlm.full_mix(self.config, self.weights)

    def _mask(self, rows: np.ndarray) -> list[mdlm.Batch]:
        """The noisy rows, as *micro-batches*: as many rows at a time as fit in memory."""
        settings = self.settings
        step = mdlm.Step(
            settings.seed, self.steps_taken, self.band, settings.batch_size, settings.bell
        )
        numbers = self.ranks.rank * len(rows) + np.arange(len(rows))  # among all ranks' rows
        batches = []
        for start in range(0, len(rows), settings.micro_batch_size):
            part = slice(start, start + settings.micro_batch_size)
            noise = mdlm.text_noise(self.config, step, numbers[part])
            batches.append(mdlm.hide(self.config, rows[part], noise))
        return batches

    def _find_gradients(self, batches: list[mdlm.Batch], mix: mdlm.Mix) -> None:
        """The micro-batches' gradients add up in the buffer. They are complete in the last one's
        backward, layer by layer, so only that one may send any."""
        self._buffer.flat.fill(0)
        self.loss.fill(0)
        self._overlaps = self.ranks.size > 1 and batches[0].tokens.size >= 32_768
        for batch in batches:
            sends_layers = self._overlaps and batch is batches[-1]
            self._call(self._add_gradients, self.band, mix, sends_layers, *batch)

    def _add_gradients(self, band: int, mix: mdlm.Mix, sends_layers: bool, *batch: _Array) -> None:
        weights = mdlm.select_band(self.weights, band)
        layer_done = self._send_layer if sends_layers else None
        self.loss += self._loss_and_grads(weights, self.grads, mdlm.Batch(*batch), mix, layer_done)

    def _loss_and_grads(
        self,
        weights: mdlm.Weights,
        grads: mdlm.Weights,
        batch: mdlm.Batch,
        mix: mdlm.Mix,
        layer_done: Callable[[int], None] | None = None,
    ) -> _Array:
        narrow = mdlm.for_products(weights)
        return mdlm.loss_and_grads(narrow, grads, self.config, batch, mix, layer_done=layer_done)

    def _send_layer(self, index: int) -> None:
        self.ranks.sum(self._buffer.layers[index])

    def _sum_gradients(self) -> None:
        """`mdlm.plain_noise` has divided by all ranks' rows, so this sum is the step's mean."""
        unsent = self._buffer.shared if self._overlaps else self._buffer.flat
        self.ranks.sum(unsent)
        self.ranks.wait()

    def rate_share(self, step: int) -> float:
        """The share of the full rates that this step gets."""
        settings = self.settings
        return optim.schedule(step, settings.total_steps, settings.warmup_steps, settings.cooldown)

    def _update(self) -> None:
        """The rates go in as an array, so that they can change while the graph stays the same."""
        full_rates = np.array([self.settings.muon_lr, self.settings.adamw_lr], np.float32)
        self._call(self._clip_and_move, self.band, full_rates * self.rate_share(self.steps_taken))
        self.steps_taken += 1

    def _clip_and_move(self, band: int, rates: _Array) -> None:
        norm, scale = optim.clipping(self._buffer.flat, squared_norm=kernels.squared_norm)
        self.grad_norm[...] = norm[0]
        prefix = f"band{band}."
        used = {name: w for name, w in self.weights.items() if prefix in name or "." not in name}
        self._move(_by_optimizer(self.config, used, self.settings), rates, scale)

    def _move(self, groups: _Groups, rates: _Array, scale: _Array) -> None:
        hidden, matrices, vectors = groups
        muon_lr, adamw_lr = rates
        grads = self._buffer.for_optimizers
        decay = self.settings.weight_decay
        factors = mdlm.adamw_factors(self.config)
        optim.muon_step(hidden, grads, self.state, muon_lr, decay, scale, self._orthogonalise)
        optim.adamw_step(matrices, grads, self.state, adamw_lr, decay, scale, factors)
        optim.adamw_step(vectors, grads, self.state, adamw_lr, 0.0, scale)

    def _orthogonalise(self, stack: _Array) -> _Array:
        """All ranks have the same matrices for Muon. In an overlapping step each does only
        its share and leaves the rest zero, and a sum over the ranks gives them all the whole."""
        if not self._overlaps:
            return _newton_schulz(stack)
        whole = np.zeros_like(stack, stack.dtype if self._xp is np else np.float16)
        mine = slice(self.ranks.rank, None, self.ranks.size)
        if self.ranks.rank < len(stack):
            whole[mine] = _newton_schulz(stack[mine])
        self.ranks.sum(whole)
        self.ranks.wait()
        return whole

    def _call(self, function: Callable[..., None], *args: object) -> None:
        """function(*args), with NumPy arrays copied to the device: as a graph, if it can be."""
        if self._graphs and not self._overlaps:
            self._graphs.replay(function, *args)
            return
        with self.scratch():
            function(*(self._xp.asarray(x) if isinstance(x, np.ndarray) else x for x in args))

    def scratch(self) -> contextlib.AbstractContextManager[None]:
        """A context in which new arrays borrow the graphs' memory, which is idle between steps."""
        return self._graphs.scratch() if self._graphs else contextlib.nullcontext()

    def whole_loss(self) -> float:
        """The last step's nats for each real token, over all ranks. This waits for the GPU."""
        loss, real = self.ranks.sum(np.array([float(self.loss), self._real])).tolist()
        return loss / (real or 1)

    def write_checkpoint(self, file: str | Path, info: _Values) -> None:
        arrays = {name: kernels.to_host(x) for name, x in (self.weights | self.state).items()}
        if not all(np.isfinite(x).all() for x in arrays.values()):
            raise FloatingPointError("the weights are not finite")
        own = {"config": vars(self.config), "step": self.steps_taken, "flags": vars(self.settings)}
        data.save_checkpoint(file, arrays, own | info)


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


class _GradientBuffer:
    """One flat array takes any band's gradients, so that one call zeroes them, finds their norm or
    sums them over ranks. All else here is a view of it.

    flat:   [ shared: embedding, time1, ... | layers[0]: ada, qkv, ... | layers[1] | ... ]
    """

    def __init__(self, config: mdlm.Config, weights: mdlm.Weights) -> None:
        band = mdlm.select_band(weights, 0)
        shared = {name: w.shape for name, w in band.items() if name in weights}
        layer = {name: w.shape[1:] for name, w in band.items() if name not in shared}
        self.flat = np.zeros_like(band["embedding"], shape=sum(w.size for w in band.values()))
        edge = sum(map(math.prod, shared.values()))
        self.shared = self.flat[:edge]
        self.layers = self.flat[edge:].reshape(config.layers_per_block, -1)
        self.by_name = _carve(self.shared, shared) | _carve(self.layers, layer)

        # The optimizers' names have a band, and every band's "qkv" is the same view.
        in_full = {name: self.by_name[name.rpartition(".")[2]] for name in weights}
        hidden, matrices, vectors = mdlm.optimizer_groups(config, in_full)
        self.for_optimizers = hidden | matrices | vectors


def _carve(flat: _Array, shapes: dict[str, tuple[int, ...]]) -> mdlm.Weights:
    """Views of these shapes, one after another along the last axis."""
    views = {}
    start = 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        views[name] = flat[..., start:stop].reshape(*flat.shape[:-1], *shape)
        start = stop
    return views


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
        """Replaces a contiguous array by its sum over the ranks. On a GPU this only starts the
        sum, beside whatever is launched next: `wait` comes before its first use."""
        if isinstance(x, np.ndarray):
            self._sum_through_rank_0(x)
        elif self._nccl:
            nccl = cp.cuda.nccl
            kind = getattr(nccl, f"NCCL_{x.dtype}".upper())
            self._stream.wait_event(cp.cuda.get_current_stream().record())  # until x is written
            address = x.data.ptr
            self._nccl.allReduce(address, address, x.size, kind, nccl.NCCL_SUM, self._stream.ptr)
        return x

    def wait(self) -> None:
        """Kernels that are launched from now on come after the sums. Python does not wait."""
        if self._nccl:
            cp.cuda.get_current_stream().wait_event(self._stream.record())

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
        become one group. Its sums get a *stream*: a queue that the GPU runs beside our kernels."""
        nccl = import_module("cupy.cuda.nccl")
        _require(nccl.available, 'CuPy cannot load NCCL: pip install ".[cuda]" brings it')
        if share_gpu:  # NCCL allows one rank a GPU on each host, so each poses as a host
            os.environ["NCCL_HOSTID"] = f"rank{self.rank}"
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        unique = self.broadcast(nccl.get_unique_id() if self.rank == 0 else b"", 128, sender=0)
        self._stream = cp.cuda.Stream(non_blocking=True, priority=-1)
        try:
            self._nccl = nccl.NcclCommunicator(self.size, unique, self.rank)
            self._first_sum()
        except nccl.NcclError as error:
            raise data.InputError(f"NCCL cannot start ({error}): see NCCL_DEBUG=WARN") from None

    def _first_sum(self) -> None:
        """Only now does NCCL connect the GPUs, so this is where most of its failures show."""
        tiny = self.sum(cp.zeros(1, np.float32))
        self.wait()
        kernels.to_host(tiny)

    def say(self, line: str) -> None:
        if self.rank == 0:
            print(_printable(line), file=sys.stderr, flush=True)

    def leave(self, status: int, message: str) -> NoReturn:
        """Ends this process at once, with one line. Of several ranks', the parent prints one."""
        line = _printable(" ".join(message.splitlines())).encode(errors="backslashreplace")
        with contextlib.suppress(OSError):  # nobody is listening
            if self.parent:
                self.parent.send_bytes(line[:4000])  # so short a message is written in one piece
            else:
                os.write(2, b"mdlm: " + line + b"\n")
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
    _require(size > 1 and os.name == "posix", "--nproc must be 1, or more on Linux or macOS")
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

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    with threadpool_limits(1):  # the ranks are what uses a CPU's cores, and not NumPy's products
        work(ranks)


_GET_CUPY = 'run pip install ".[cuda]" in a clone of flat-mdlm, or ".[cuda13]" for CUDA 13'
_IDLE_GPU = f"This machine has an NVIDIA GPU. To use it, {_GET_CUPY}."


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


def _check_chip() -> None:
    has_bfloat16 = int(cp.cuda.Device().compute_capability) >= 80
    remedy = "use an A100, an RTX 30 or later, or `device` cpu"
    _require(has_bfloat16, f"this GPU has no bfloat16: {remedy}")


def _take_gpu(number: int) -> None:
    """From here on, this process's arrays and kernels are on that GPU."""
    gpus = cp.cuda.runtime.getDeviceCount()
    _require(number < gpus, f"more ranks than the {gpus} GPU(s) here: lower --nproc")
    cp.cuda.Device(number).use()  # first, or the next call would take memory on GPU 0
    _check_chip()
    # Our kernels' stream. It is entered for good, since CuPy forgets `Stream.use` in some copies.
    cp.cuda.Stream(non_blocking=True).__enter__()


# ---- `plain_main`: the loop ----------------------------------------------------------------------


def _plain_run(flags: argparse.Namespace, corpus: data.PlainCorpus, ranks: Ranks) -> None:
    """What every rank does."""
    device = _choose_device(flags.device)
    if device == "cuda":
        _take_gpu(0 if flags.share_gpu else ranks.rank)
    if device == "cuda" and ranks.size > 1:
        ranks.start_nccl(flags.share_gpu)
    if device == "cpu" and flags.device is None and _machine_has_gpu():
        ranks.say(_IDLE_GPU)
    xp = cp if device == "cuda" else np

    preset = flags.preset or _default_preset(corpus.tokenizer is not None, device)
    config = mdlm.Config(vocab_size=corpus.vocab_size, **mdlm.PRESETS[preset])
    total_steps = getattr(flags, "total_steps", RUNS[preset]["total_steps"])
    batch_size = getattr(flags, "batch_size", RUNS[preset]["batch_size"])
    _require(batch_size % ranks.size == 0, f"{ranks.size} ranks cannot share {batch_size} rows")
    settings = Settings(seed=flags.seed, **recipe(config, device, total_steps, batch_size))
    weights = {name: xp.asarray(w) for name, w in mdlm.init_weights(config, flags.seed).items()}
    trainer = PlainTrainer(config, weights, settings, ranks)
    rows = data.Rows(corpus.train, config.seq_len, config.vocab_size, flags.seed)
    held_out = data.Rows(corpus.val, config.seq_len, config.vocab_size, flags.seed)
    _require(rows and held_out, "the data is too short to train on and to validate on: add more")
    Path(flags.checkpoint_dir).mkdir(parents=True, exist_ok=True)
    ranks.say(f"{preset} on {ranks.size} x {device}: {settings}")

    mine = np.arange(batch_size).reshape(ranks.size, -1)[ranks.rank]  # of 64, rank 3 has 24..31
    for step in range(total_steps):
        trainer.step(rows.take(step * batch_size + mine))
        if (step + 1) % 10 == 0:
            loss = trainer.whole_loss()  # in this step's band, if there are several
            if not math.isfinite(loss):
                raise FloatingPointError("the loss is not finite: lower the rates in `_RECIPES`")
            ranks.say(f"step {step + 1}: loss {loss:.3f}, {time.perf_counter() - _STARTED:.1f} s")

    if ranks.rank == 0:
        file = Path(flags.checkpoint_dir, f"step_{total_steps}.safetensors")
        tokenizer = corpus.tokenizer.stored() if corpus.tokenizer else {}
        trainer.write_checkpoint(file, tokenizer | {"data": corpus.fingerprint()})
        ranks.say(f"saved {file}")
    nelbo, stderr = _plain_validation(trainer, held_out)
    ranks.say(f"validation NELBO {nelbo:.4f} +- {stderr:.4f}")
    if ranks.rank == 0:
        ids = mdlm.sample(weights, config, [config.mask_id] * min(config.seq_len, 256), flags.seed)
        ranks.say(f"A sample:\n{corpus.tokenizer.decode(ids) if corpus.tokenizer else ids}")


def _plain_validation(trainer: PlainTrainer, rows: data.Rows) -> tuple[float, float]:
    """Scores 64 batches. Each rank fills in its own rows' scores, and leaves the others' zero."""
    settings = trainer.settings
    ranks = trainer.ranks
    count = 64 * settings.batch_size
    scores = np.zeros((2, count))
    mine = np.arange(ranks.rank, count, ranks.size)
    size = min(settings.micro_batch_size, settings.batch_size // ranks.size)
    # The last rows have the most masks. They go first, and the rest then fit in the same memory.
    for start in reversed(range(0, len(mine), size)):
        numbers = mine[start : start + size]
        with trainer.scratch():
            scores[:, numbers] = mdlm.score_text(
                trainer.weights, trainer.config, rows.take(numbers), numbers, count, settings.seed
            )
    return mdlm.nelbo(ranks.sum(scores))


@contextlib.contextmanager
def _one_line_if_it_fails(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (data.InputError, mdlm.SettingError, OSError) as error:
        ranks.leave(2, str(error))
    except FloatingPointError as error:
        ranks.leave(1, str(error))


def plain_main(argv: list[str] | None = None) -> None:
    """The core's command. It has no resume: it trains, saves, validates, and writes a sample."""
    parser = argparse.ArgumentParser(description="Trains a masked diffusion language model.")
    parser.add_argument("--data", help="a UTF-8 file, or uint16 shards (default: Python's library)")
    parser.add_argument("--preset", choices=RUNS, help="default: by the data and the device")
    parser.add_argument("--total_steps", type=int, default=argparse.SUPPRESS)  # the preset's
    parser.add_argument("--batch_size", type=int, default=argparse.SUPPRESS, help="over all ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nproc", type=int, default=1, help="ranks, one for each GPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--share_gpu", action="store_true", help="all ranks on one GPU, as a test")
    parser.add_argument(
        "--checkpoint_dir", default=f"runs/{time.strftime('%F_%H%M')}_{os.getpid()}"
    )
    flags = parser.parse_args(argv)

    def work(ranks: Ranks) -> None:
        with _one_line_if_it_fails(ranks):
            _plain_run(flags, corpus, ranks)

    with _one_line_if_it_fails(Ranks()):
        is_taken = any(Path(flags.checkpoint_dir).glob("*.safetensors"))
        _require(
            not is_taken, f"{flags.checkpoint_dir} holds a model: pass another --checkpoint_dir"
        )
        corpus = data.open_plain(flags.data)
        if flags.nproc == 1:
            work(Ranks())
        else:
            fork_ranks(flags.nproc, work)


# ==== The core ends here. Below are the library and the full command, which build on it. ==========
#
#     `Model`      weights on a device, and what can be done without changing them
#     `Trainer`    a `PlainTrainer` with any noise, FP8, a CPU's threads, and `save` and `restore`
#     The command  its flags; training, with a run's folder; the other modes
#     Long jobs    `Ranks` that stop together, with a watchdog, and on several machines
#     The bench    a `Trainer` that times its calls

import ctypes
import dataclasses
import hashlib
import io
import itertools
import json
import platform
import shlex
import socket
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import FrameType
from typing import NamedTuple, TypeVar

from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

_Prompt: TypeAlias = str | list[dict[str, str]]  # a text, or the turns of a chat
_Loss: TypeAlias = Callable[[_Array, _Array], tuple[_Array, _Array]]  # like `kernels.cross_entropy`
_T = TypeVar("_T")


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
        is_count = isinstance(samples, int | np.integer) and samples > 0
        _require(is_count, f"`samples` is {samples!r}: give 1 or more")
        _check_values({"seed": seed})
        bounds = [
            mdlm.log_likelihood(self.weights, self.config, row, given, samples=samples, seed=seed)
            for row, given in _rows_to_score(self, prompts, responses)
        ]
        return np.ravel(bounds)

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


# ---- `Trainer`: the core's step, with all options ------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class _AllSettings(Settings):
    tilt: float = mdlm.setting(
        "weigh rows by (2 * masked share)^X (default: 0.5 with no bell, else 0)", least=0, most=9
    )
    fp8: bool = mdlm.setting("8-bit operands in the large products", False)
    threads: int = mdlm.setting("of a lone CPU process; 0: its cores, to 8", 0, least=0, most=256)
    cce_chunk_size: int = mdlm.setting("rows of logits held at a time", mdlm.CHUNK)


# Full rates would undo trained weights. These are for steps of 8,192 tokens. A smaller step has a
# noisier gradient, so they follow the root of its tokens, up to twice these. A short pair teaches a
# new task in few tokens, and counts as 512.
_RECIPES["trained"] = dict(muon_lr=0.004, adamw_lr=0.0006, weight_decay=0)


def _settings(
    model: Model, said: _Values, *, is_trained: bool, is_pairs: bool, length: int, ring: int = 1
) -> _AllSettings:
    """What is `said` is kept, and the recipe gives the rest. Rows have `length` tokens."""
    _check_names(said, _AllSettings)
    said = _check_values(said)
    config = model.config
    values = recipe(config, model.device, said["total_steps"], said["batch_size"])
    held = config.seq_len // ring * (2 if config.block_size else 1)  # tokens of a row, on a rank
    values["micro_batch_size"] = _rows_that_fit(config, model.device, held)
    if is_trained:
        tokens = said["batch_size"] * (max(length, 512) if is_pairs else length)
        root = min(math.sqrt(tokens / 8_192), 2)
        values |= {name: root * x for name, x in _RECIPES["trained"].items()}

    # The bell and the tilt are two ways to one end, so by default only one is in use. On pairs the
    # bell gives no more right answers.
    if is_pairs or "tilt" in said:
        values["bell"] = 1
    values["tilt"] = 0.5 if (values | said)["bell"] == 1 else 0
    settings = _AllSettings(**values | said)
    if settings.fp8:
        _check_fp8(model)
    return settings


def _over(stored: _Values, said: _Values) -> _Values:
    """What is said now, over what a run has stored. A new bell or tilt displaces both old ones."""
    noise = "bell", "tilt"
    if any(name in said and said[name] != stored.get(name) for name in noise):
        stored = {name: x for name, x in stored.items() if name not in noise}
    return stored | said


def _check_fp8(model: Model) -> None:
    config = model.config
    _require(not config.experts, "`fp8` has no form for `experts`: leave one out")
    if model.device == "cuda":
        has_fp8 = int(cp.cuda.Device().compute_capability) >= 89
        _require(has_fp8, "this GPU has no FP8: use an H100, an RTX 40 or later, or no `fp8`")
        _require(config.dim % 16 == config.mlp_dim % 16 == 0, "`fp8` needs 16 to divide the widths")


class Trainer(PlainTrainer):
    """Trains a model in place. `settings` are the fields of `_AllSettings`. Some defaults follow
    from the first step's rows. `loss` takes the place of the cross-entropy: from logits and targets
    to each row's loss, and its gradient by the logits.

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
        loss: _Loss = kernels.cross_entropy,
        ranks: _Ranks | None = None,
        **settings: object,
    ) -> None:
        _require(isinstance(model, Model), "`model` must be from `load` or `new_model`")
        _require(callable(loss), "`loss` must be a function, such as `kernels.cross_entropy`")
        self.model = model
        self._said = settings | {"total_steps": total_steps}
        self._is_trained = model._is_trained
        self._is_settled = False
        self._is_rehearsed = False
        small = RUNS["small"]["batch_size"], model.config.seq_len
        for_now = self._settings_for(self._said, small, is_pairs=False)
        super().__init__(model.config, dict(model.weights), for_now, ranks or _Ranks())

        self._own_loss = None if loss is kernels.cross_entropy else loss  # the head has that fused
        self._mix = functools.lru_cache(16)(self._make_mix)
        self._run_info: _Values = {"flags": {}}  # what the command adds to a checkpoint
        self._expert_load = self._xp.zeros((self.config.layers_per_block, self.config.experts), "f")
        if self._own_loss or self.ranks.ring:
            self._graphs = None  # a user's loss may need its Python to run, and a ring talks
        if model._graphs:
            model._graphs.clear()  # so that an earlier trainer's memory is free
        model._graphs = self._graphs

        # A small model's ops leave most of a machine idle. Ranks must keep theirs in one order.
        self._is_small = self._buffer.flat.size <= 1 << 25 and self.ranks.size == 1
        self._streams = kernels.Streams(6) if self._graphs and self._is_small else None
        self._threads = 1  # in this step
        self._spare_buffers: list[_GradientBuffer] = []  # of all threads but the first

    def _settings_for(self, said: _Values, shape: tuple[int, ...], is_pairs: bool) -> _AllSettings:
        said = {"batch_size": shape[0]} | said
        return _settings(
            self.model, said, is_trained=self._is_trained, is_pairs=is_pairs, length=shape[1]
        )

    def _make_mix(self, config: mdlm.Config) -> mdlm.Mix:
        return mdlm.make_mix(config, self.weights, self.ranks.ring)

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
        clean = _checked_rows(self, rows, given, row_weights, masked)
        if not self._is_settled:
            self.settings = self._settings_for(self._said, clean.ids.shape, given is not None)
        if self._graphs and self._graphs.recordings > 128 * self.config.diff_blocks_num:
            self._graphs.clear()  # the shapes keep changing: bound the memory
        is_pairs = _are_pairs(self.model, clean)
        self._threads = self._threads_worth_having(clean.ids)

        with _blas().limit(limits=1 if self._threads > 1 else None):
            batches = self._mask_any(clean, is_pairs)
            mix = self._mix(clean.config)
            if self._graphs and not self._is_rehearsed:
                self._rehearse(self._graphs, batches[0], mix)
            self._find_gradients(batches, mix)
            self._sum_gradients()
            if row_weights is not None or self._own_loss:
                norm, _ = optim.clipping(self._buffer.flat, squared_norm=kernels.squared_norm)
                is_finite = math.isfinite(float(norm[0]) + float(self.loss))
                _require(is_finite, "the gradient is not finite: check `row_weights` and `loss`")
            self._update()

        self._is_settled = True
        self.model._is_trained = True
        self.model.pairs |= is_pairs
        self.model._history["step"] = self.steps_taken
        return self.loss / np.float32(self._real or 1)

    def _rehearse(self, graphs: kernels.Graphs, batch: mdlm.Batch, mix: mdlm.Mix) -> None:
        """Compiles a step's kernels side by side, and shares that work out over the ranks."""

        def step(rates: _Array, *batch: _Array) -> None:
            self._add_gradients(self.band, mix, False, *batch)
            self._clip_and_move(self.band, rates)

        rates = np.zeros(2, np.float32)
        kernels.rehearse(graphs, step, rates, *batch, rank=self.ranks.rank, size=self.ranks.size)
        self.ranks.sum(np.zeros(1))  # a barrier: all shares are in the cache
        self._is_rehearsed = True

    def _rows_at_a_time(self, ids: np.ndarray) -> int:
        """Longer rows go fewer at a time, and so take the same memory."""
        B, L = ids.shape
        return min(B, max(1, self.settings.micro_batch_size * self.config.seq_len // L))

    def _mask_any(self, clean: _CleanRows, is_pairs: bool) -> list[mdlm.Batch]:
        B = len(clean.ids)
        scored = np.ones(clean.ids.shape, bool)  # the places over which a row's loss is a mean
        real = scored
        if clean.masked is None:
            scored = scored if clean.given is None else ~clean.given
            real = scored & (clean.ids != self.config.mask_id)
        if is_pairs and clean.masked is None:  # as in a validation, a response counts with one end
            real &= (scored & (clean.ids == _needed_tokenizer(self.model).end)).cumsum(1) <= 1
        self._real = real.mean() / self.ranks.size
        batches = mdlm.micro_batches(
            clean.config,
            clean.ids,
            self.band,
            self.settings.seed,
            self.steps_taken,
            micro_batch_size=math.ceil(self._rows_at_a_time(clean.ids) / self._threads),
            first=B * self.ranks.group,
            batch_size=B * self.ranks.groups,
            ring=self.ranks.ring,
            given=clean.given,
            tilt=self.settings.tilt if clean.masked is None else 0,
            bell=self.settings.bell,
            row_weights=clean.row_weights,
            masked=clean.masked,
            loss_weights=scored.mean(1),
        )
        return list(batches)

    def _loss_and_grads(
        self,
        weights: mdlm.Weights,
        grads: mdlm.Weights,
        batch: mdlm.Batch,
        mix: mdlm.Mix,
        layer_done: Callable[[int], None] | None = None,
    ) -> _Array:
        narrow = mdlm.for_fp8(weights) if self.settings.fp8 else mdlm.for_products(weights)
        chunk = self.settings.cce_chunk_size
        return mdlm.loss_and_grads(
            narrow, grads, self.config, batch, mix, chunk, layer_done, self._own_loss
        )

    def _clip_and_move(self, band: int, rates: _Array) -> None:
        if self.config.experts:
            weights = mdlm.select_band(self.weights, band)
            self._expert_load[...] = mdlm.balance_experts(weights, self.grads)
        super()._clip_and_move(band, rates)

    def _move(self, groups: _Groups, rates: _Array, scale: _Array) -> None:
        """A small model's update is some hundred ops, each too small to keep a machine busy. So
        each of Muon's stacks, and each of AdamW's groups, gets a stream or a thread of its own."""
        hidden, matrices, vectors = groups
        stacks: dict[tuple[int, int], mdlm.Weights] = {}
        for name, w in hidden.items():
            stacks.setdefault(w.shape[-2:], {})[name] = w
        parts: list[_Groups] = [(stack, {}, {}) for stack in stacks.values()]
        parts += [({}, matrices, {}), ({}, {}, vectors)]
        move = functools.partial(super()._move, rates=rates, scale=scale)
        if self._streams is None:
            self._on_threads(move, parts)
            return
        for lane, part in enumerate(parts):
            self._streams.start(functools.partial(move, part), lane)
        self._streams.wait()

    # NumPy gives a product all cores, and everything else one. In a small model, everything else is
    # most of a step. But NumPy lets other threads run while it works. So each thread takes a part
    # of every micro-batch, with one core for its products, and with gradients of its own. Those are
    # added up in a fixed order, so that a run still repeats bit for bit.

    def _threads_worth_having(self, ids: np.ndarray) -> int:
        is_lone_cpu = self._xp is np and self.ranks.size == 1
        if not is_lone_cpu or self._own_loss:
            return 1  # a user's loss may not expect threads
        rows = self._rows_at_a_time(ids)
        if self.settings.threads:
            return min(self.settings.threads, rows)
        parts = ids[:rows].size * self.config.dim // 32_768  # smaller ones would wait for Python
        return max(1, min(_cores(), 8, rows, parts)) if self._is_small else 1

    def _on_threads(self, function: Callable[[_T], _Array], items: Iterable[_T]) -> list[_Array]:
        """The results, in order. NumPy's error settings go along into the threads."""
        if self._threads == 1:
            return [function(item) for item in items]
        with ThreadPoolExecutor(self._threads) as pool:
            futures = [pool.submit(copy_context().run, function, item) for item in items]
            return [future.result() for future in futures]

    def _find_gradients(self, batches: list[mdlm.Batch], mix: mdlm.Mix) -> None:
        if self._threads == 1:
            super()._find_gradients(batches, mix)
            return
        while len(self._spare_buffers) < self._threads - 1:
            self._spare_buffers.append(_GradientBuffer(self.config, self.weights))
        buffers = [self._buffer, *self._spare_buffers][: self._threads]
        weights = mdlm.select_band(self.weights, self.band)

        def work(thread: int) -> _Array:
            buffers[thread].flat.fill(0)
            grads = buffers[thread].by_name
            mine = batches[thread :: self._threads]
            return sum(self._loss_and_grads(weights, grads, batch, mix) for batch in mine)

        self.loss[...] = sum(self._on_threads(work, range(self._threads)))
        for buffer in buffers[1:]:
            self._buffer.flat += buffer.flat

    def save(self, file: str | Path) -> None:
        """A checkpoint: the weights, the optimizers' state, the settings and the step."""
        file = _free_to_write(file, is_checkpoint=True)
        flags = vars(self.settings) if self._is_settled else _check_values(self._said)
        flags = {name: x for name, x in flags.items() if name not in _FOR_THIS_MACHINE}
        info = _info(self.model) | self._run_info | {"flags": flags | self._run_info["flags"]}
        self.write_checkpoint(file, info | {"step": self.steps_taken})

    def restore(self, file: str | Path | _Saved) -> None:
        """Goes on from a checkpoint of this model. It keeps its settings, but for those given."""
        saved = file if isinstance(file, _Saved) else _read(file, self.model.tokenizer)
        _require("flags" in saved.info, f"{saved.name} has no optimizer's state: `load` takes it")
        _check_same(saved.name, vars(self.config), vars(saved.config))
        said = _over(_fields_of(_AllSettings, saved.info["flags"]), self._said)
        shape = self.settings.batch_size, self.config.seq_len
        settings = self._settings_for(said, shape, self.model.pairs)
        needed = _fresh_state(self.config, saved.weights, settings)
        _check_tensors(saved.name, saved.state, {name: x.shape for name, x in needed.items()})

        for name, w in self.weights.items():
            w[...] = self._xp.asarray(saved.weights[name])
        self.state = {name: self._xp.asarray(saved.state[name]) for name in needed}
        self.settings = settings
        self._said = said
        self.steps_taken = saved.info["step"]
        self._is_settled = self.steps_taken > 0
        _recall(self.model, saved.info)
        if self._graphs:
            self._graphs.clear()  # they hold the old state's addresses


_FOR_THIS_MACHINE = "micro_batch_size", "cce_chunk_size"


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
    return dataclasses.replace(config, seq_len=length)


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
    flags = _flags()
    return {
        name: mdlm.checked(flags[name].declared, x) if name in flags else x
        for name, x in values.items()
    }


def _fields_of(kind: type, values: Mapping[str, object]) -> _Values:
    """Those of the values that this dataclass has a field for."""
    return {x.name: values[x.name] for x in dataclasses.fields(kind) if x.name in values}


def _check_names(values: Mapping[str, object], kind: type) -> None:
    """Each must be a field of this dataclass."""
    names = [x.name for x in dataclasses.fields(kind)]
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


def _check_config(config: mdlm.Config, device: str) -> None:
    """Whether such a model can run here."""
    size = sum(map(math.prod, mdlm.weight_shapes(config).values()))
    _require(size <= _MOST_WEIGHTS, f"{size:,} weights are over {_MOST_WEIGHTS:,}: use fewer")
    if device == "cuda":
        _check_chip()
        _require(config.dim % 8 == config.mlp_dim % 8 == 0, "8 must divide `dim` and `mlp_dim`")
        _require(config.head_dim in (16, 32, 64, 128), "`head_dim` must be 16, 32, 64 or 128")


def _with_depth(changes: _Values) -> _Values:
    """`depth` stands for several sizes, and those that are named override it."""
    changes = dict(changes)
    depth = _check_values({"depth": changes.pop("depth", None)})["depth"]
    if depth:
        changes = mdlm.sizes_at_depth(depth) | {"kv_heads": changes.get("heads", depth)} | changes
    return changes


def _make_config(sizes: _Values, changes: _Values) -> mdlm.Config:
    _check_names(changes, mdlm.Config)
    sizes = sizes | changes
    if changes.get("block_size") and "diff_blocks_num" not in changes:
        sizes["diff_blocks_num"] = 1  # a block model has no bands
    config = mdlm.Config(**sizes)
    idle = "experts_per_token" in changes and not config.experts
    _require(not idle, "`experts_per_token` needs `experts`")
    return config


def _preset_config(preset: str, changes: _Values, device: str) -> mdlm.Config:
    sizes = mdlm.PRESETS[preset]
    shared_by_none = {"kv_heads": changes.get("heads", sizes["heads"])}
    config = _make_config(sizes | shared_by_none, _with_depth(changes))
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


def _read(name: str | Path, named: data.Tokenizer | None) -> _Saved:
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
    shapes = mdlm.weight_shapes(config)
    _check_tensors(name, arrays, shapes)
    if tokenizer and named:
        _require(tokenizer.spec == named.spec, f"{name} has another `tokenizer`: leave it out")
    weights = {key: arrays.pop(key) for key in shapes}
    for key in arrays:
        is_state = key.endswith((".momentum", ".mean", ".square", ".steps"))
        _require(is_state, f"{name} has {key}, which this model lacks: use the code that made it")
    return _Saved(str(name), config, weights, arrays, info, tokenizer or named)


def _restore(saved: _Saved, changes: _Values, device: str) -> Model:
    free = {"seq_len"}
    if saved.info.get("pretrained") and "step" not in saved.info:  # it has yet to learn how to look
        free |= {"block_size", "window"}
    sizes = vars(saved.config)
    changes = _with_depth(changes)
    _check_same(saved.name, changes, {key: x for key, x in sizes.items() if key not in free})
    model = Model(_make_config(sizes, changes), saved.weights, saved.tokenizer, device=device)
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
    return data._needed(model.tokenizer)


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

    mask = model.config.mask_id
    samples = []
    for canvas, ids in zip(copies, filled, strict=True):
        start = _answer_start(canvas.ids, mask)
        text = data.to_text(ids[: canvas.stop], model.tokenizer, mask, start)
        # Decoded by itself, an answer might lose its first space.
        answer = text.removeprefix(data.to_text(ids[:start], model.tokenizer, mask, start))
        if model.tokenizer is None:  # then a text is ids with spaces between
            answer = answer.lstrip()
        samples.append(Sample(text, answer, ids.tolist()))
    return samples


def _readable(model: Model, sample: Sample) -> str:
    """Of a pair, an arrow shows where the answer begins."""
    if not model.pairs or model.unprompted or not sample.answer:
        return sample.text
    return f"{sample.text.removesuffix(sample.answer)} -> {sample.answer}"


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


@dataclass(frozen=True)
class _Run:
    """The command's own flags. The others are the fields of `_AllSettings`, `mdlm.Config` and
    `mdlm.Sampling`, and stay in `said` until there is a model for their defaults to follow from."""

    typed: _Values  # all flags of this command line,
    said: _Values  # over those of the run that it resumes

    mode: str = _flag(_MODES, "what to do", "train", choices=_MODES.split(), group="Run")
    preset: str = _flag(_STEPS, "model and schedule (default: above)", choices=RUNS)
    depth: int = _flag(_STEPS, "one band of N layers, 64 N wide (default: the preset's)", most=1024)
    device: str = _flag(_MODELS, "default: a GPU if there is one", choices=["cpu", "cuda"])
    json: bool = _flag(_MODES, "print the result as one JSON object", False)
    log_interval: int = _flag("train", "steps between lines of metrics.jsonl", 10)
    eval_interval: int = _flag("train", "between validations (default: a fifth, 100 to 2,500)")
    tensorboard: bool = _flag("train", "log the metrics and samples for TensorBoard too", False)

    data: str = _flag(_READS, "default: the built-in corpus", alias="--data_dir", group="Data")
    hf_dataset: str = _flag("train eval", "shards on the Hub, to be kept in --data")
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
    sft_share: float = _flag("train", "final share of instruction rows", 0.08, least=0, most=1)
    long_context_from: float = _flag(
        "train", "when rows double (default: 1; base .88)", least=0, most=1
    )
    out: str = _flag("prepare export", "a new folder for shards, or a file to export to", "shards")

    checkpoint_dir: str = _flag("train", "default: a new folder in runs/", group="Saving")
    checkpoint_interval: int = _flag("train", "steps between checkpoints", 2_500)
    resume: bool = _flag("train", "continue the run in --checkpoint_dir, or start it", False)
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
    allow: str = _flag(_WRITES, "write no other characters than these (default: any)")
    trace: bool = _flag("sample", "show the first sample after each step", False)

    bench_steps: int = _flag("bench", "timed steps (default: 21 for base, else 100)", group="Bench")
    bench_warmup: int = _flag("bench", "steps before those", 6, least=0)
    profile: bool = _flag("bench", "time each op beside its floor", False)

    def of(self, kind: type) -> _Values:
        """What is said of this dataclass's fields."""
        return _fields_of(kind, self.said)

    def sizes(self) -> _Values:
        return self.of(mdlm.Config) | ({"depth": self.depth} if self.depth else {})


class _Flag(NamedTuple):
    declared: dataclasses.Field
    modes: list[str]
    group: str


_NO_FLAGS = "typed said rope_theta norm_eps qk_norm scale_embedding candidates end allowed".split()
_OTHER_MODES = {  # than those of the rest of their class
    **dict.fromkeys(["seed", "batch_size", "seq_len"], _MODELS),
    **dict.fromkeys(["micro_batch_size", "cce_chunk_size"], _BATCHES),
    **dict.fromkeys(["total_steps", "warmup_steps", "cooldown"], "train"),
}


@functools.cache
def _flags() -> dict[str, _Flag]:
    flags: dict[str, _Flag] = {}
    for kind, modes, group in [
        (_Run, "", ""),
        (_AllSettings, _STEPS, "Training"),
        (mdlm.Config, _STEPS, "Model"),
        (mdlm.Sampling, _WRITES, "Sampling"),
    ]:
        for declared in dataclasses.fields(kind):
            group = declared.metadata.get("group", group)
            own_modes = declared.metadata.get("modes") or _OTHER_MODES.get(declared.name, modes)
            if declared.name not in _NO_FLAGS:
                flags.setdefault(declared.name, _Flag(declared, own_modes.split(), group))
    return flags


def _run_settings(run: _Run, ranks: _Ranks, model: Model, defaults: _Values) -> _AllSettings:
    """The recipe, under the mode's `defaults`, under what is said. With `start_step`, trained
    weights are a run that goes on, and get a fresh run's rates."""
    config = model.config
    ring = run.context_parallel
    _require(
        config.seq_len % ring == 0, f"--context_parallel must divide --seq_len {config.seq_len}"
    )
    _require(ring == 1 or not config.block_size, "--context_parallel cannot split --block_size")
    _require(ring == 1 or not config.conv_width, "--context_parallel cannot split --conv_width")
    settings = _settings(
        model,
        _over(defaults, run.of(_AllSettings)),
        is_trained=model._is_trained and not run.start_step,
        is_pairs=model.pairs,
        length=config.seq_len,
        ring=ring,
    )
    if run.mode in _STEPS:
        uneven = f"{ranks.size} ranks cannot share {settings.batch_size} rows"
        remedy = f"make --batch_size a multiple of {ranks.groups}"
        _require(settings.batch_size % ranks.groups == 0, f"{uneven}: {remedy}")
    return settings


# ---- --mode train: the loop ----------------------------------------------------------------------
#
# `ranks.together(f)` calls f in such a way that a failure or a signal stops all ranks at the same
# step. Without a ring, `ranks.group` is this rank's number, and `ranks.groups` is their count.


def _steps(job: _Job, bar: tqdm) -> Iterator[_Values]:
    """Take rows, step, and now and then validate and save. It yields each line of metrics."""
    run = job.run
    total_steps = job.settings.total_steps

    def due(interval: int) -> bool:
        return job.step % interval == 0 or job.step == total_steps

    if job.unfinished_line:
        yield job.validated(job.unfinished_line)
    tokens = 0
    clock = time.perf_counter()
    while job.step < total_steps:
        rows, given = job.ranks.together(job.next_rows)
        job.trainer.step(rows, given)
        tokens += rows.size * job.ranks.groups
        bar.update()
        if not (due(run.log_interval) or due(run.eval_interval) or due(run.checkpoint_interval)):
            continue

        line = {"step": job.step, "seq_len": rows.shape[1]} | job.metrics()
        speed = round(tokens / (time.perf_counter() - clock))
        line["tokens_per_s"] = speed
        bar.set_postfix_str(f"loss {line['loss']:.3f}, {speed:,} tokens/s", refresh=False)
        job.check_finite(line["loss"], line["grad_norm"])
        yield job.validated(line) if due(run.eval_interval) else line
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
        with ranks.bar(total=job.settings.total_steps, initial=job.step, unit="step") as bar:
            for line in _steps(job, bar):
                speeds.append(line["tokens_per_s"])
                job.log(line)
        line = line or job.validated({})  # a finished run that was resumed has taken no step
        job.sign_off()
    except (_Stop, data.InputError, OSError) as error:  # these come between steps: save first
        job.save()
        status = error.status if isinstance(error, _Stop) else _BAD_INPUT
        stop = _Stop(status, f"{error}. To go on from step {job.step}: {job.resume_command()}")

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

# Beside the trainer's settings, a checkpoint keeps these flags.
_KEPT = "preset sft_share long_context_from log_interval eval_interval checkpoint_interval".split()
_FIXED = "preset seed batch_size sft_share long_context_from".split()  # they pick each step's rows
_NOT_RESTORED = "nproc share_gpu device repo_id new_data".split()  # they are of one start alone
_DATA_FLAGS = "data hf_dataset token_dtype text_field prompt_field response_field separator".split()


def _with_stored_flags(run: _Run) -> _Run:
    """A resumed run is told all that was said at its earlier starts, as run.json has it."""
    stored = data.read_run(run.checkpoint_dir).get("said", {})
    dropped = list(_NOT_RESTORED)
    if data.newest_checkpoint(run.checkpoint_dir):  # which has the weights and their tokenizer
        dropped += ["checkpoint", "start_step", "tokenizer", "special_tokens"]
    if run.new_data and (run.data or run.hf_dataset):
        dropped += _DATA_FLAGS
    try:
        said = _over(_check_values({x: stored[x] for x in stored if x not in dropped}), run.typed)
    except (TypeError, ValueError) as error:
        raise data.InputError(f"{run.checkpoint_dir} has a damaged run.json ({error})") from None
    return _Run(run.typed, said, **_fields_of(_Run, said))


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

        self.corpus = corpus = _open_corpus(run, saved)
        stored = resumed.info["flags"] if resumed else {}
        preset = run.preset or stored.get("preset") or _default_preset(corpus.is_text, run.device)
        self.model = model = _starting_model(run, preset, corpus, saved, resumed)
        defaults = RUNS[preset] | _fields_of(_AllSettings, stored)
        self.settings = settings = _run_settings(run, ranks, model, defaults)
        own: _Values = {
            "preset": preset,
            "eval_interval": min(max(settings.total_steps // 5, 100), 2_500),
            "long_context_from": 75 / 85 if preset == "base" and not model.pairs else 1.0,
        }
        self.run = run = dataclasses.replace(run, **own | _fields_of(_Run, stored | run.said))
        if resumed:
            self._check_unchanged(resumed)
        is_done = resumed and step == settings.total_steps
        _require(step < settings.total_steps or is_done, "no step is left: raise --total_steps")
        self._cut_rows()
        self.shown = self._prompt_to_show()

        self.trainer = Trainer(model, ranks=ranks, **vars(settings))
        self.trainer.steps_taken = self.saved_step = step
        if resumed:
            self.trainer.restore(resumed)
        _learns(model, corpus, resumed)
        self.unfinished_line = resumed.info.get("line") if resumed else None  # see `validated`

        self.tensorboard: _TensorBoard | None = None
        self.uploader: data.Uploader | None = None
        has_board = not run.tensorboard or find_spec("tensorboardX")
        _require(has_board, 'this needs tensorboardX: pip install ".[tensorboard]"')
        self.began = time.perf_counter()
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
        if 0 in (self.settings.muon_lr, then.get("muon_lr")):  # that picks the optimizer
            fixed.append("muon_lr")
        now = vars(run) | vars(self.settings)
        _check_same(resumed.name, now, {name: then[name] for name in fixed if name in then})
        _check_same(resumed.name, vars(self.model.config), vars(resumed.config))
        if self.corpus.is_same:
            return
        knows_its_data = run.data or run.hf_dataset or data.read_run(self.folder)
        _require(
            knows_its_data, f"{resumed.name} did not learn the built-in corpus: pass its --data"
        )
        if not run.new_data:
            raise data.InputError(
                f"{resumed.name} saw other tokens than --data or --hf_dataset now gives. To go on "
                f"with these, add --new_data. Or take the weights alone to a new folder, with "
                f"--checkpoint {resumed.name} --start_step {resumed.info['step']}"
            )

    def _cut_rows(self) -> None:
        run, settings, corpus = self.run, self.settings, self.corpus
        config = self.model.config
        _require(corpus.train, f"{corpus.source} is all for validation: rename it, or add data")
        _require(corpus.instruct or not run.typed.get("sft_share"), "--sft_share finds no shards")
        has_val = corpus.val or corpus.stored()["trained_before"]  # which may have left none
        _require(has_val, f"{corpus.source} is too little to hold some out: add data")
        train = _Part(self.model, corpus, corpus.train + corpus.instruct, settings.seed)
        self.val = _Part(self.model, corpus, corpus.val, settings.seed)
        self.amounts = (
            f"{train.size:,} {train.unit} to train on, and {self.val.size:,} to validate on"
        )

        self.train: data.Curriculum | data.Pairs
        if isinstance(train.rows, data.Pairs):
            self.train = train.rows
            _require(run.long_context_from == 1, "--long_context_from has no effect on pairs")
            too_long = _too_long(config, train, self.val)
            most_fit = (
                train.size and train.left_out + self.val.left_out <= train.size + self.val.size
            )
            _require(most_fit, f"{too_long}: raise --seq_len, up to {train.longest}")
            self.amounts += f". {too_long}, and are left out" if too_long else ""
            idle = train.rows.prompts.min() * config.diff_blocks_num // config.seq_len
            if idle:
                self.amounts += (
                    f". The prompts are so long that the first {idle} band(s) get no rows"
                )
            return

        short = f"{corpus.source} has less than one row of {config.seq_len} tokens to train on"
        _require(train.size >= config.seq_len, f"{short}: add data, or lower --seq_len")
        long_from = round(run.long_context_from * settings.total_steps)
        groups = self.ranks.groups
        if long_from < settings.total_steps and settings.batch_size % (2 * groups):
            half = f"{groups} rank(s) cannot share half of {settings.batch_size} rows"
            remedy = "change --batch_size, or pass --long_context_from 1"
            raise data.InputError(f"{half} in the long stage: {remedy}")
        self.train = data.Curriculum(
            corpus,
            config.seq_len,
            config.vocab_size,
            settings.seed,
            settings.batch_size,
            settings.total_steps,
            run.sft_share,
            long_from,
        )

    def _prompt_to_show(self) -> _Canvas:
        pairs = self.val.rows or self.train
        if self.run.prompt is None and isinstance(pairs, data.Pairs):
            ids = pairs.questions([0], self.model.config.mask_id)[0].tolist()
            return _Canvas(ids, len(ids))
        return _canvas(self.model, self.run.prompt or "", None)

    def _open_files(self) -> None:
        run = self.run
        if self.step < self.settings.total_steps:
            arrays = self.trainer.weights | self.trainer.state
            data.check_room(self.folder, sum(x.nbytes for x in arrays.values()))
        last_whole_line = self.step - 1 if self.unfinished_line else self.step
        resume_at = last_whole_line if run.resume else None
        self.folder = data.open_run(run.checkpoint_dir, resume_at, lock=self.ranks.held)
        if run.repo_id:
            self.uploader = data.Uploader(run.repo_id, self.folder, self.ranks.note)
            if self.file:  # the run may have ended before this one got through
                self.uploader.send(self.file)
        data.write_run(self.folder, self._record())
        if run.tensorboard:
            self.tensorboard = _TensorBoard(self.folder, last_whole_line)
            self.ranks.held.callback(self.tensorboard.close)
        earlier = re.findall(r'"seconds": ([\d.]+)', (self.folder / "metrics.jsonl").read_text())
        self.began = time.perf_counter() - (float(earlier[-1]) if earlier else 0)

    def _record(self) -> _Values:
        """For run.json: every flag's value, the model's sizes, and which flags were said."""
        names = [name for name, flag in _flags().items() if "train" in flag.modes]
        flags: _Values = {name: vars(self.run).get(name) for name in names}
        flags |= vars(self.settings) | vars(self.model.config)
        for name in "data", "tokenizer", "checkpoint":
            if flags[name] and flags[name] != "bytes" and Path(flags[name]).exists():
                flags[name] = os.path.abspath(flags[name])
        unsaid = "json", "resume", "checkpoint_dir"
        said = {name: flags[name] for name in ["preset", *self.run.said] if name not in unsaid}
        return {"flags": flags, "said": said}

    def resume_command(self) -> str:
        words = [sys.executable, __file__, "--resume", "--checkpoint_dir", str(self.folder)]
        for name in _NOT_RESTORED:
            value = self.run.typed.get(name)
            if value:
                words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        return shlex.join(words)

    def announce(self) -> None:
        run = self.run
        settings = self.settings
        steps = f"steps {self.step} to {settings.total_steps} of {settings.batch_size} rows"
        places = f"saved in {self.folder} and {run.repo_id or 'not uploaded'}"
        rates = f"Muon {settings.muon_lr:.3g}, AdamW {settings.adamw_lr:.3g}"
        noise = f"bell {settings.bell:g}, tilt {settings.tilt:g}"
        self.ranks.say(_describe(self.model, self.ranks))
        self.ranks.note(f"data    {self.corpus.source}: {self.amounts}")
        if self.model.marks_prompts:
            self.ranks.say("prompts do not all end alike, so the end token marks where each stops")
        self.ranks.say(f"run     {steps} on {run.preset}'s schedule, {places}")
        self.ranks.say(f"rates   {rates}, decay {settings.weight_decay:.3g}, {noise}")
        if settings.fp8:
            cost = ", which a CPU imitates, slowly" if run.device == "cpu" else ""
            self.ranks.say(f"numbers FP8 in the large products{cost}")

    def sign_off(self) -> None:
        if self.ranks.rank > 0:
            return
        more = f"{_PROGRAM} --mode sample --checkpoint {shlex.quote(str(self.folder))}"
        more += " --prompt '...'" if self.model.pairs and not self.model.unprompted else ""
        self.ranks.say(f"A sample:\n{self.sample()}\nFor more: {more}")
        if self.run.preset == "tiny" and not (self.run.data or self.run.hf_dataset):
            self.ranks.say("Minutes on a CPU teach indentation and some short words, but no sense.")
            self.ranks.say("For a task that is mastered in that time, run examples/sudoku.py.")

    def next_rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        """This rank's rows of the step, and their given tokens if they are pairs."""
        ranks = self.ranks
        if isinstance(self.train, data.Curriculum):
            return self.train.take(self.step, ranks.group, ranks.groups), None
        size = self.settings.batch_size // ranks.groups
        first = (self.step * ranks.groups + ranks.group) * size
        return self.train.take(range(first, first + size))

    def sample(self) -> str:
        how = _sampling(self.model, {"seed": self.settings.seed})
        (sample,) = _samples(self.model, [self.shown], how, num_samples=1, batch_size=1)
        return _readable(self.model, sample)

    def metrics(self) -> _Values:
        """Of the last step. This waits for the GPU."""
        trainer = self.trainer
        line: _Values = {"loss": trainer.whole_loss(), "grad_norm": float(trainer.grad_norm)}
        if self.model.config.experts:
            load = kernels.to_host(trainer._expert_load).astype(float).round(3)
            line |= {"max_load": load.max(), "expert_load": load.tolist()}
        return line | {
            "lr": trainer.rate_share(self.step - 1),
            "tokens": self.step * self.settings.batch_size * self.model.config.seq_len,
            "seconds": round(time.perf_counter() - self.began, 3),
        }

    def validated(self, line: _Values) -> _Values:
        """A run that stops in here saves the line in its checkpoint, for the resume to finish."""
        self.unfinished_line = line
        found: _Values = {}
        if self.val.rows:
            count = 64 * self.settings.batch_size
            with self.trainer.scratch():
                score = _evaluate(self.model, self.settings, self.ranks, self.val.rows, count)
            self.check_finite(score.nelbo)
            figure = f"{score.nelbo:.4f} +- {score.stderr:.4f}"
            self.ranks.say(f"step {self.step}: validation NELBO {figure}")
            found = {"val_nelbo": score.nelbo, "val_stderr": score.stderr}
        if self.run.prompt is not None:
            found["sample"] = self.ranks.together(self.sample)
            self.ranks.say(found["sample"])
        self.unfinished_line = None
        return line | found

    def check_finite(self, *values: float) -> None:
        if not np.isfinite(values).all():
            self._diverged()

    def _diverged(self) -> NoReturn:
        kept = f"the last good checkpoint is {self.file}" if self.file else "nothing is saved"
        raise FloatingPointError(f"not finite by step {self.step}; {kept}: lower the rates")

    def log(self, line: _Values) -> None:
        if self.tensorboard:
            self.tensorboard.log(line)
        if self.ranks.rank == 0:
            data.log_metrics(self.folder, line)

    def save(self) -> None:
        if self.ranks.rank > 0 or self.saved_step == self.step:
            return
        self.trainer._run_info = {"flags": {name: getattr(self.run, name) for name in _KEPT}}
        if self.unfinished_line:
            self.trainer._run_info["line"] = self.unfinished_line
        file = self.folder / f"step_{self.step}.safetensors"
        try:
            self.trainer.save(file)
        except FloatingPointError:
            self._diverged()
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
    """`saved` brings the tokenizer, and says what it has trained on."""
    usual = saved.config.seq_len if saved else mdlm.PRESETS["base"]["seq_len"]
    tokenizer = saved.tokenizer if saved else _named_tokenizer(run)
    corpus = data.open_corpus(
        run.data,
        tokenizer,
        run.token_dtype,
        run.hf_dataset,
        _reading(run),
        held_out="test" if run.split == "test" else "val",
        scoring=run.mode == "eval",
        learnt=saved.info if saved else None,
        longest=run.said.get("seq_len", usual),
    )
    _require(tokenizer or not (saved and corpus.is_text), "the checkpoint needs a --tokenizer")
    return corpus


def _reading(run: _Run) -> data.Reading:
    return data.Reading(run.text_field, run.separator, run.prompt_field, run.response_field)


def _starting_model(
    run: _Run, preset: str, corpus: data.Corpus, saved: _Saved | None, resumed: _Saved | None
) -> Model:
    changes = run.sizes()
    if corpus.longest_pair and not resumed:  # rows need only hold the longest pair
        sizes = vars(saved.config) if saved else mdlm.PRESETS[preset]
        grain = math.lcm(8, (sizes | changes).get("block_size") or 1)
        longest = corpus.longest_pair + (1 if corpus.needs_mark else 0)
        changes.setdefault("seq_len", min(sizes["seq_len"], math.ceil(longest / grain) * grain))
    if saved:
        model = _restore(saved, changes, run.device)
    else:
        changes.setdefault("vocab_size", corpus.vocab_size)
        model = new_model(preset, device=run.device, seed=run.said.get("seed", 0), **changes)
    _learns(model, corpus, resumed)
    return model


def _learns(model: Model, corpus: data.Corpus, resumed: _Saved | None) -> None:
    """Has the model say what it is trained on. A run keeps its marks while it keeps its data."""
    model.tokenizer = corpus.tokenizer
    model.pairs = corpus.longest_pair > 0
    model.chat = corpus.is_chat
    if not (resumed and resumed.info.get("data") == corpus.fingerprint()):
        model.marks_prompts = corpus.needs_mark
        model.unprompted = corpus.is_unprompted
    model._history.pop("fields", None)
    model._history |= corpus.stored()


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
        f"{layers} layers (a step runs {layers}), {config.heads} heads of {config.head_dim}, "
        f"MLP {config.mlp_dim}, {config.vocab_size:,} ids, length {config.seq_len}\n"
        f"device  {ranks.size} x {where}"
    )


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
    model: Model, settings: _AllSettings, ranks: _Ranks, rows: data.Rows | data.Pairs, count: int
) -> _Score:
    """Scores the first `count` rows. The ranks share them out."""

    def take(numbers: np.ndarray) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        bar.update(len(numbers))
        return rows.take(numbers)

    def score_mine() -> np.ndarray:
        return mdlm.score_rows(
            model.weights,
            model.config,
            take,
            count,
            seed=settings.seed,
            micro_batch_size=_rows_to_score_at_once(settings, ranks),
            chunk=settings.cce_chunk_size,
            part=slice(ranks.rank, None, ranks.size),
        )

    with ranks.bar(total=count // ranks.size, unit="row", leave=False, delay=1) as bar:
        scores = ranks.sum(ranks.together(score_mine))
    if isinstance(rows, data.Pairs):  # an answer counts with one end, however many follow it
        scores[1] = rows.answers[rows.which(range(count))]
    tokens = int(scores[1].sum())
    _require(tokens, "the data holds nothing but the mask id: check --vocab_size")
    return _Score(*mdlm.nelbo(scores), tokens)


def _rows_to_score_at_once(settings: _AllSettings, ranks: _Ranks) -> int:
    return min(settings.micro_batch_size, math.ceil(settings.batch_size / ranks.size))


def _load(run: _Run, ranks: _Ranks) -> tuple[Model, _Saved]:
    """`load`, for the modes that use a model as it is."""
    saved = _read_checkpoint(run)
    model = _restore(saved, run.sizes(), run.device)
    learnt = saved.config.seq_len
    if model.pairs and model.config.seq_len != learnt:
        ranks.say(f"warning: it learnt pairs at --seq_len {learnt}, and may fail at any other")
    return model, saved


def _eval(run: _Run, ranks: _Ranks) -> _Values:
    """Every row of the split, and a small split several times over with new noise."""
    model, saved = _load(run, ranks)
    config = model.config
    settings = _run_settings(run, ranks, model, {"total_steps": 1, "batch_size": 2**20})
    corpus = _open_corpus(run, saved)
    model.tokenizer = corpus.tokenizer
    known = run.data or run.hf_dataset or corpus.is_same
    _require(known, "--mode eval needs --data: this model did not learn the built-in corpus")
    everything = corpus.train + corpus.instruct + corpus.val
    shards = everything if run.split == "all" else corpus.val
    _require(shards, f"{corpus.source}: nothing is held out, so pass --split all")

    part = _Part(model, corpus, shards, settings.seed)
    whole = _Part(model, corpus, everything, settings.seed)
    too_long = _too_long(config, part)
    _require(part.rows, f"{too_long}: raise --seq_len, up to {part.longest}")
    for name in run.typed:
        is_for_pairs = _flags()[name].modes == _WRITES.split()
        _require(
            corpus.longest_pair or not is_for_pairs, f"--{name} is for pairs, and this is text"
        )
    draws = run.typed.keys() & {"top_k", "top_p"} or run.typed.get("best_of", 1) > 1
    how = _sampling_flags(model, run, {"order": "confidence", "temperature": 1 if draws else 0})
    amount = f"{part.size + part.left_out:,} of {whole.size + whole.left_out:,} {part.unit}"
    about = f"data    {corpus.source}: scoring --split {run.split}, {amount}"
    about += "" if run.split == "all" else ". --split all takes everything"
    ranks.say(_describe(model, ranks))
    ranks.note(f"{about}. {too_long}, and count as wrong" if too_long else about)

    rows = part.rows
    passes = math.ceil(max(2**18 // config.seq_len, 64) / len(rows))
    score = _evaluate(model, settings, ranks, rows, passes * len(rows))
    tokens = score.tokens // passes
    result: _Values = {
        "val_nelbo": score.nelbo,
        "val_stderr": score.stderr,
        "perplexity": math.exp(min(score.nelbo, 700)),
        "bits_per_byte": None,
        "tokens": tokens,
    }
    if isinstance(rows, data.Pairs):
        exact_match = _exact_match(
            model, run, ranks, rows, how, _rows_to_score_at_once(settings, ranks)
        )
        return result | {"pairs": len(rows), "left_out": rows.left_out, "exact_match": exact_match}
    size = corpus.count_bytes(shards)
    if size:
        result["bits_per_byte"] = score.nelbo * tokens / size / math.log(2)
    return result


def _exact_match(
    model: Model, run: _Run, ranks: _Ranks, pairs: data.Pairs, how: mdlm.Sampling, batch_size: int
) -> float:
    """The share of answers that are their response. A pair that does not fit has no right one."""
    mine = range(ranks.rank, len(pairs), ranks.size)
    right = np.zeros(1)
    if mine:
        mask = model.config.mask_id
        questions = pairs.questions(mine, mask)
        hidden = np.where(questions == mask, pairs.take(mine)[0], -1)  # -1 spells nothing
        responses = [_needed_tokenizer(model).decode(ids).strip() for ids in hidden]
        canvases = [_Canvas(ids, len(ids)) for ids in questions.tolist()]
        samples, _ = _write(model, run, ranks, canvases, how, batch_size, mine)
        for number, sample in enumerate(samples):
            if sample.answer.strip() == responses[number // run.num_samples]:
                right += 1
    return ranks.sum(right).item() / ((len(pairs) + pairs.left_out) * run.num_samples)


# ---- --mode sample, prepare and export -----------------------------------------------------------


def _sampling_flags(model: Model, run: _Run, defaults: _Values) -> mdlm.Sampling:
    return _sampling(model, defaults | run.of(mdlm.Sampling) | {"allowed": run.allow})


def _write(
    model: Model,
    run: _Run,
    ranks: _Ranks,
    canvases: Sequence[_Canvas],
    how: mdlm.Sampling,
    batch_size: int,
    numbers: range | None = None,
) -> tuple[list[Sample], Counter[str]]:
    """`Model.write`'s samples, with a progress bar, a trace, and a tally of the work."""
    tally = Counter[str]()
    trace = _Trace(model, canvases[0].ids).show if run.trace else None
    total = len(canvases) * run.num_samples
    with ranks.bar(total=total, unit="sample", leave=False, delay=1) as bar:
        watchers = {"tally": tally, "progress": bar.update, "trace": trace}
        samples = _samples(model, canvases, how, run.num_samples, batch_size, numbers, **watchers)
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


def _sample(run: _Run, ranks: _Ranks) -> _Values:
    model, _ = _load(run, ranks)
    model.chat = model.chat or run.chat
    prompts: Sequence[_Prompt] = [run.prompt or ""]
    if run.prompts:
        prompts = data.read_prompts(run.prompts, run.prompt_field)
    canvases = [_canvas(model, prompt, run.length) for prompt in prompts]
    start = time.perf_counter()
    batch_size = run.said.get("batch_size", max(64, run.num_samples))
    samples, tally = _write(
        model, run, ranks, canvases, _sampling_flags(model, run, {}), batch_size
    )
    return {
        "texts": [x.text if run.json else _readable(model, x) for x in samples],
        "answers": [sample.answer for sample in samples],
        "ids": [sample.ids for sample in samples],
        **tally,
        "seconds": round(time.perf_counter() - start, 3),
    }


def _prepare(run: _Run, ranks: _Ranks) -> _Values:
    tokenizer = _named_tokenizer(run) or data.Tokenizer()
    how = _reading(run)
    with ranks.bar(unit=" tokens", unit_scale=True, delay=1) as bar:
        tokens, source = data.prepare(run.data, tokenizer, run.out, progress=bar.update, how=how)
    return {
        "source": _with_flags(source),
        "out": run.out,
        "tokens": tokens,
        "vocab_size": tokenizer.vocab_size,
    }


def _export(run: _Run, ranks: _Ranks) -> _Values:
    _require(run.typed.get("out"), "export needs --out, a new file")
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
        if self.rank == 0:
            tqdm.write(_printable(line), file=sys.stderr)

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

    def wait(self) -> None:
        super().wait()
        if self._nccl:
            event = self._stream.record()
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
        stream = self._stream
        stream.wait_event(cp.cuda.get_current_stream().record())
        nccl.groupStart()
        self._nccl.send(x.data.ptr, x.nbytes, nccl.NCCL_UINT8, after, stream.ptr)
        self._nccl.recv(received.data.ptr, x.nbytes, nccl.NCCL_UINT8, before, stream.ptr)
        nccl.groupEnd()
        self.wait()
        return received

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
            heard = self.broadcast(message.encode(errors="replace"), 4096, speaker)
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


def _fork(run: _Run) -> None:
    """`fork_ranks`, with a second set of links for the pulse, and with signals passed on."""
    pulses = _linked(run.nproc)

    def pass_on(number: int, _: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends even ranks that hang
        for process in multiprocessing.active_children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid or 0, number)

    def work(plain: Ranks) -> None:
        os.setsid()  # so that Ctrl-C reaches a rank once, through `pass_on`
        with _ending_in_one_line(plain, run.mode):
            _run(run, plain, pulses[plain.rank])

    _on_signals(pass_on)
    fork_ranks(run.nproc, work)


def _from_environment(name: str, slurm_name: str, default: int) -> int:
    value = str(default)
    if "SLURM_STEP_NUM_TASKS" in os.environ:  # under srun, and not merely inside a Slurm job
        value = os.environ.get(slurm_name, value)
    value = os.environ.get(name, value)
    _require(value.isdecimal(), f"{name} is {value!r}: set it to a number, or unset it")
    return int(value)


def _meet(run: _Run, rank: int, size: int) -> tuple[_Links, _Links]:
    """For ranks that another program has started: their links and their pulses, over TCP.

    Each opens with a digest of the job's flags, which keeps out strangers and other jobs, and with
    a number: r for rank r's link, and size + r for its pulse. Rank 0 answers with the number 0."""
    named = {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ)
    _require(named, "several ranks need MASTER_ADDR and MASTER_PORT: export them")
    port = _from_environment("MASTER_PORT", "", 0) + 1  # torchrun holds that port itself
    address = os.environ["MASTER_ADDR"], port
    digest = hashlib.sha256(repr([size, sorted(run.typed.items())]).encode()).digest()
    greetings = [digest + number.to_bytes(4) for number in range(2 * size)]
    deadline = time.monotonic() + run.timeout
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
                link = socket.create_connection(address, timeout=run.timeout)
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


def _bench(run: _Run, ranks: _Ranks) -> _Values:
    """Whole steps, from masking to the update, on random tokens. The weights are randomised, since
    zero gates give zero gradients, and a GPU multiplies zeros faster."""
    preset = run.preset or ("tiny" if run.device == "cpu" else "base")
    vocabulary = {"vocab_size": 49_152 if preset == "base" else 258}
    config = _preset_config(preset, vocabulary | run.sizes(), run.device)
    weights = _draw_weights(config, run.said.get("seed", 0), run.device, randomise=True)
    model = Model(config, weights, device=run.device)
    rows = 64 * ranks.groups if preset == "base" else RUNS[preset]["batch_size"]
    endless = {"total_steps": 2**31, "warmup_steps": 2_000}  # the bench ends when it has its times
    settings = _run_settings(run, ranks, model, endless | {"batch_size": rows})
    trainer = _TimedTrainer(model, settings, ranks)
    ranks.say(f"{_describe(model, ranks)}\nbatch   {settings.batch_size} rows of random tokens")

    trainer.seconds_per_step(3)
    startup = time.perf_counter() - _STARTED
    trainer.seconds_per_step(run.bench_warmup)
    bands = config.diff_blocks_num
    steps = run.bench_steps or (21 if preset == "base" else 100)
    seconds = trainer.seconds_per_step(math.ceil(steps / bands) * bands)  # each as often
    tokens = settings.batch_size * config.seq_len
    result: _Values = {
        "step_ms": round(seconds * 1e3, 2),
        "tokens_per_s": round(tokens / seconds),
        "tflops": None,
        "peak_gib": None,
        "startup_s": round(startup, 1),
    }
    if not (config.window or config.block_size):
        result["tflops"] = round(tokens * _flops_per_token(model) / seconds / 1e12, 3)
    if run.device == "cuda":
        held = cp.get_default_memory_pool().total_bytes()
        held += trainer._graphs.nbytes if trainer._graphs else 0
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


class _TimedTrainer(Trainer):
    def __init__(self, model: Model, settings: _AllSettings, ranks: _Ranks) -> None:
        super().__init__(model, ranks=ranks, **vars(settings))
        self._rng = np.random.default_rng([settings.seed, ranks.group])
        self._shape = settings.batch_size // ranks.groups, model.config.seq_len
        self._watching = False
        self._marks: dict[tuple[object, ...], list[_Mark]] = {}  # for each recording,
        self._replays = Counter[tuple[object, ...]]()  # and how often it has run

    def seconds_per_step(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self.step(self._rng.integers(self.model.config.mask_id, size=self._shape, dtype="i"))
        if not math.isfinite(self.whole_loss() + float(self.grad_norm)):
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
        if self.settings.fp8:
            product = functools.partial(kernels.fp8_product, kernels.to_fp8(x), kernels.to_fp8(y))
            per_fp8_multiply_add = _milliseconds(product) / side**3
        copy = _milliseconds(lambda: x.data.copy_from_device_async(y.data, x.nbytes))
        per_byte = copy / (2 * x.nbytes)

        if self._graphs:
            self._graphs.clear()
        self._streams = None  # ops that overlap have no times of their own
        self._watching = True
        rounds = 8  # a hot chip's clock wanders, so take a mean
        steps = 4 * self.config.diff_blocks_num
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
        is_flag = any(f"--{flag}" in _spellings(other) for other in _flags().values())
        return f"--{flag}" if is_flag else name[0]

    return re.sub(r"`(\w+)`", spell, message)


@contextlib.contextmanager
def _ending_in_one_line(ranks: Ranks, mode: str = "") -> Iterator[None]:
    """`_one_line_if_it_fails`, with signals, with the flags' names, and for lack of memory."""
    with _one_line_if_it_fails(ranks):
        try:
            _on_signals(_stop)
            yield
        except _Stop as stop:
            ranks.leave(stop.status, _with_flags(str(stop)))
        except (data.InputError, mdlm.SettingError, UnicodeError) as error:
            ranks.leave(_BAD_INPUT, _with_flags(str(error)))
        except MemoryError:
            flag = "--num_samples" if mode == "sample" else "--micro_batch_size"
            ranks.leave(_BAD_INPUT, f"out of memory: lower {flag}, or the model's size")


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


def _spellings(flag: _Flag) -> list[str]:
    return [f"--{flag.declared.name}", *flag.declared.metadata.get("alias", "").split()]


def _help(declared: dataclasses.Field) -> str:
    """A flag's help, with its default."""
    about = declared.metadata["about"]
    if "default" in about:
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
    for flag in _flags().values():
        add = functools.partial(group_named(flag.group).add_argument, *_spellings(flag))
        kind = str(flag.declared.type).removesuffix(" | None")
        if kind == "bool":
            add(action="store_true", help=flag.declared.metadata["about"])
        elif kind == "str":
            add(choices=flag.declared.metadata.get("choices"), help=_help(flag.declared))
        else:
            number, metavar = (int, "N") if kind == "int" else (float, "X")
            add(type=number, metavar=metavar, help=_help(flag.declared))
    group_named("Training").add_argument(
        "--no-fp8", "--no_fp8", dest="fp8", action="store_false", help="on a resume, do without"
    )
    return parser


def _parse(argv: list[str]) -> _Run:
    typed = _check_values(vars(_parser().parse_args(argv)))
    for name in typed.keys() & {"data", "tokenizer", "out", "checkpoint", "checkpoint_dir"}:
        typed[name] = os.path.expanduser(typed[name])  # a shell leaves the ~ of --out=~/a
    run = _Run(typed, typed, **_fields_of(_Run, typed))
    for name, value in typed.items():
        word = f"--no-{name}" if value is False else f"--{name}"
        applies = run.mode in _flags()[name].modes
        _require(applies, f"{word} has no effect with --mode {run.mode}: leave it out")
    if run.mode in ("eval", "sample", "export"):
        _require(run.checkpoint, f"{run.mode} needs --checkpoint")
    if run.mode == "sample":
        _require(
            not (run.prompts and run.prompt), "--prompts takes the place of --prompt: give one"
        )
        _require(run.prompts or not run.prompt_field, "a field needs --prompts")
    if run.special_tokens and not (run.checkpoint or run.resume):
        _require(run.tokenizer not in (None, "bytes"), "--special_tokens needs a --tokenizer")
    if typed.keys() & {"top_k", "top_p"}:
        _require(typed.get("temperature") != 0, "--temperature 0 takes no --top_k or --top_p")
    _require(run.separator != "", "--separator is empty: give the text that ends a document")
    _require(run.checkpoint_dir or not run.resume, "--resume needs the run's --checkpoint_dir")
    _require(run.resume or not run.new_data, "--new_data needs --resume")
    _require(run.checkpoint or not run.start_step, "--start_step needs a --checkpoint")
    return _with_stored_flags(run) if run.resume else run


def _take_device(run: _Run, rank: int) -> str:
    """Chooses between CPU and GPU, and makes this rank's GPU the current one."""
    if run.mode not in _MODELS.split():
        return "cpu"
    if _choose_device(run.device) == "cpu":
        if run.device is None and _machine_has_gpu() and rank == 0:
            print(_IDLE_GPU, file=sys.stderr)
        return "cpu"
    if run.share_gpu:
        _take_gpu(0)
    elif run.nproc > 1:
        _take_gpu(rank)
    elif "SLURM_STEP_NUM_TASKS" in os.environ and cp.cuda.runtime.getDeviceCount() == 1:
        _take_gpu(0)  # srun can show each task its own GPU alone
    else:
        _take_gpu(_from_environment("LOCAL_RANK", "SLURM_LOCALID", rank))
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


def _run(run: _Run, plain: Ranks, pulses: _Links) -> None:
    """What every rank does."""
    ranks = _Ranks(plain, run.context_parallel)
    if pulses:
        ranks.watchdog.start(pulses, run.timeout)
    run = dataclasses.replace(run, device=_take_device(run, ranks.rank))
    for name in {"share_gpu", "profile"} & set(run.typed):
        _require(run.device == "cuda", f"--{name} has no effect on a CPU: leave it out")
    is_lone_cpu = run.device == "cpu" and ranks.size == 1
    _require(is_lone_cpu or "threads" not in run.typed, "--threads is for a lone CPU process")
    if run.device == "cpu" and run.mode in _MODELS.split():
        _keep_freed_memory()
    if run.device == "cuda" and ranks.size > 1:
        ranks.start_nccl(run.share_gpu)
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
            with contextlib.suppress(OSError):  # the signal may have stopped our reader too
                _report(run, ranks, stop.result)
            ranks.close()
        raise
    ranks.close()
    _report(run, ranks, result)


def main(argv: list[str] | None = None) -> int:
    """The command. It owns its process: it takes the signals, and ends the process on a failure."""
    _guard_streams()
    with _ending_in_one_line(Ranks()):
        run = _parse(sys.argv[1:] if argv is None else argv)
    with _ending_in_one_line(Ranks(), run.mode):
        rank = _from_environment("RANK", "SLURM_PROCID", 0)
        size = _from_environment("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)
        _require(rank < size <= 1 << 16, f"RANK {rank} needs a larger WORLD_SIZE, up to 65,536")
        _require(size == 1 or run.mode in _BATCHES, f"--mode {run.mode} takes one process")
        if run.nproc > 1:
            _require(size == 1, "srun or torchrun starts the ranks: leave out --nproc")
            _fork(run)
        else:
            links, pulses = _meet(run, rank, size) if size > 1 else ({}, {})
            _run(run, Ranks(rank, size, links), pulses)
    return 0


if __name__ == "__main__":
    sys.exit(main())
