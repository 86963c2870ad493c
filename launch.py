"""The command line: flags, ranks, and one loop for each mode.

    python launch.py                                   # train on the built-in corpus
    python launch.py --data input.txt --preset small
    python launch.py --nproc 8                         # eight GPUs, or eight CPU processes
    python launch.py --mode bench --profile

Read `_Trainer` and `_train` first. Above them are the flags, and the ranks: the processes that each
take a slice of every batch and add up their gradients.
"""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import secrets
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

_STARTED = time.perf_counter()
sys.path.insert(0, str(Path(__file__).parent))  # installed, the other files are still beside this

import numpy as np
from tqdm import tqdm

import data
import kernels
import mdlm
import optim
from data import InputError
from kernels import Array

if find_spec("cupy"):
    import cupy as cp

# ---- Flags ---------------------------------------------------------------------------------------

_MODES = "train bench"
_STEPS = "train bench"  # the modes that take training steps
_SCHEDULES = {  # rows in a step, steps, and Muon's rate and decay
    "tiny": {"batch_size": 32, "total_steps": 400, "muon_lr": 0.02, "weight_decay": 0.01},
    "small": {"batch_size": 64, "total_steps": 5_000, "muon_lr": 0.01, "weight_decay": 0.1},
    "base": {"batch_size": 512, "total_steps": 85_000, "muon_lr": 0.01, "weight_decay": 0.1},
}


def _flag(group: str, modes: str, text: str, default: Any = None, **more: Any) -> Any:
    """A flag that these modes take. A number is at least 1, unless `least` says otherwise."""
    about = {"group": group, "modes": modes, "help": text, "least": 1}
    return dataclasses.field(default=default, metadata=about | more)


@dataclasses.dataclass
class _Run:
    """The flags, apart from the model's: those are the fields of `mdlm.Config`. A flag that is
    None here gets its value from the preset, the data or the machine."""

    mode: str = _flag("Run", _MODES, "what to do", "train", choices=_MODES.split())
    preset: str = _flag("Run", _STEPS, "model and schedule", choices=list(_SCHEDULES))
    seed: int = _flag("Run", _MODES, "seeds the weights, the rows and the noise", 0, least=0)
    device: str = _flag("Run", _MODES, "default: a GPU if there is one", choices=["cpu", "cuda"])
    json: bool = _flag("Run", _MODES, "print the result as one JSON object", False)
    total_steps: int = _flag("Run", "train", "optimizer steps (default: the preset's)")
    batch_size: int = _flag("Run", _STEPS, "rows in a step, over all ranks")
    micro_batch_size: int = _flag("Run", _STEPS, "rows that a rank holds at a time")
    cce_chunk_size: int = _flag("Run", _STEPS, "rows of logits held at a time", 16_384)
    log_interval: int = _flag("Run", "train", "steps between lines of metrics.jsonl", 10)
    eval_interval: int = _flag("Run", "train", "steps between validations (default: a fifth)")
    muon_lr: float = _flag("Optimizer", _STEPS, "0 leaves everything to AdamW", least=0)
    adamw_lr: float = _flag("Optimizer", _STEPS, "AdamW's peak rate", 3e-3, least=0)
    weight_decay: float = _flag("Optimizer", _STEPS, "for matrices only", least=0)
    warmup_steps: int = _flag("Optimizer", "train", "default: a twentieth, up to 2,000", least=0)
    data: str = _flag("Data", "train", "a text file, or uint16 shards", alias="--data_dir")
    checkpoint_dir: str = _flag("Saving", "train", "default: a new folder in runs/")
    nproc: int = _flag("Ranks", _STEPS, "processes to start here", 1, alias="--nproc_per_node")
    share_gpu: bool = _flag("Ranks", _STEPS, "put all ranks on one GPU, as a test", False)
    bench_steps: int = _flag("Bench", "bench", "timed steps (default: 21 for base, else 100)")
    bench_warmup: int = _flag("Bench", "bench", "steps before those", 6, least=0)
    profile: bool = _flag("Bench", "bench", "time each op beside its floor", False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def _parse(argv: list[str]) -> tuple[_Run, dict[str, Any]]:
    """The run's flags, and those of the model's that were given."""
    parser = _Parser(
        description="Train a masked diffusion language model.",
        epilog="examples:\n" + __doc__.split("\n\n")[1],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    group, about = functools.cache(parser.add_argument_group), {}
    for field in dataclasses.fields(_Run) + dataclasses.fields(mdlm.Config):
        about[field.name] = flag = field.metadata or _flag("Model", _STEPS, "").metadata
        names = [f"--{field.name}", *flag.get("alias", "").split()]
        default = f" (default: {field.default})" if type(field.default) in (int, float, str) else ""
        kind: Any = {"type": field.type, "choices": flag.get("choices")}
        kind = {"action": "store_true"} if field.type is bool else kind
        group(flag["group"]).add_argument(*names, help=flag["help"] + default, **kind)
    given = vars(parser.parse_args(argv))
    mode = given.get("mode", "train")
    for name, value in given.items():
        if mode not in about[name]["modes"].split():
            raise InputError(f"--{name} has no effect with --mode {mode}: leave it out")
        if type(value) in (int, float) and not about[name]["least"] <= value < math.inf:
            raise InputError(f"--{name} is {value}: it must be at least {about[name]['least']}")
    model = {f.name: given.pop(f.name) for f in dataclasses.fields(mdlm.Config) if f.name in given}
    return _Run(**given), model


def _fill(run: _Run, **defaults: Any) -> None:
    for name, value in defaults.items():
        if getattr(run, name) is None:
            setattr(run, name, value)


def _configure(run: _Run, model: dict[str, Any], vocab_size: int) -> mdlm.Config:
    """The preset's model with the given flags on top, if that is a model that can run."""
    sizes = mdlm.PRESETS[run.preset] | {"vocab_size": vocab_size}
    config = mdlm.Config(**sizes | {"kv_heads": model.get("heads", sizes["heads"])} | model)
    gpu, L, bands = run.device == "cuda", config.seq_len, config.diff_blocks_num
    for wrong, message in [
        (L < bands, f"--seq_len {L} leaves one of {bands} noise bands empty: raise it"),
        (config.vocab_size < 3, "--vocab_size must count two tokens and the mask: raise it"),
        (config.heads % config.kv_heads, f"--kv_heads must divide the {config.heads} heads"),
        (config.dim % 2 or config.head_dim % 2, "--dim and --head_dim must be even"),
        (gpu and (config.dim % 8 or config.mlp_dim % 8), "a GPU needs --dim and --mlp_dim in 8s"),
        (gpu and config.head_dim not in (16, 32, 64, 128), "--head_dim must be 16, 32, 64 or 128"),
    ]:
        if wrong:
            raise InputError(message)
    _fill(run, **_SCHEDULES[run.preset])
    _fill(run, micro_batch_size=max(1, (131_072 if gpu else 8_192) // L // 2 * 2))
    _fill(run, warmup_steps=min(run.total_steps // 20, 2_000))
    return config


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


def _to_host(x: Array) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.get()


# ---- Ranks ---------------------------------------------------------------------------------------

_LOST = 4  # the exit status of a rank that ends only because another one did


def _leave(status: int, message: str) -> NoReturn:
    """End at once, with one line. Under `_spawn`, the line goes to the parent, which picks one."""
    os.write(0 if "MDLM_JOB" in os.environ else 2, f"error: {message}\n".encode(errors="replace"))
    os._exit(status)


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
            ranks.append(subprocess.Popen(command, env=own, stdin=theirs, start_new_session=True))
        lines.append(ours.makefile())
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: [rank.send_signal(number) for rank in ranks])
    deadline = math.inf
    while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(statuses):  # a moment more, for the rank that is at fault to say so
            deadline = min(deadline, time.monotonic() + 2)
        time.sleep(0.05)
    for process in ranks:
        process.kill()
        process.wait()
    failed = sorted((status == _LOST, rank, status) for rank, status in enumerate(statuses) if status)
    for _, culprit, status in failed[:1]:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "failed"
        print(lines[culprit].read().strip() or f"error: rank {culprit} {how}", file=sys.stderr)
        return status if status > 0 else 1
    return 0


class _Ranks:
    """This process's place in the job. Rank 0 has a TCP link to each of the others, which carries
    raw numbers only: small agreements, NCCL's id, and on a CPU the gradients too."""

    def __init__(self, run: _Run, argv: list[str]) -> None:
        def read(name: str, slurm: str, default: int) -> int:
            in_step = "SLURM_STEP_NUM_TASKS" in os.environ  # under srun, not merely in a Slurm job
            return int(os.environ.get(name, os.environ.get(slurm, default) if in_step else default))

        self.rank = read("RANK", "SLURM_PROCID", 0)
        self.size = read("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)
        self.local_rank = read("LOCAL_RANK", "SLURM_LOCALID", self.rank)
        self._links: dict[int, socket.socket] = {}
        self._nccl: Any = None
        self._closing = False
        self._argv, self._share_gpu = argv, run.share_gpu

    def say(self, line: str) -> None:
        if self.rank == 0:
            tqdm.write(line, file=sys.stderr)

    def connect(self, device: str) -> None:
        if device == "cuda":
            gpus, gpu = cp.cuda.runtime.getDeviceCount(), 0 if self._share_gpu else self.local_rank
            if gpu >= gpus:
                raise InputError(f"more ranks than the {gpus} GPU(s) here: lower --nproc")
            cp.cuda.Device(gpu).use()
            cp.cuda.Stream(non_blocking=True).use()  # the default stream cannot record a graph
        if self.size > 1:
            self._link_up()
        if self.size > 1 and device == "cuda":
            self._start_nccl()

    def _link_up(self) -> None:
        if not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise InputError("several ranks need MASTER_ADDR and MASTER_PORT: export them")
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) + 1  # torchrun has one
        job = hashlib.sha256(repr((os.environ.get("MDLM_JOB"), self.size, self._argv)).encode())
        greetings = [job.digest() + rank.to_bytes(4) for rank in range(self.size)]
        deadline = time.monotonic() + 600
        with socket.create_server(address) if self.rank == 0 else contextlib.nullcontext() as server:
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
        unique = np.frombuffer(bytearray(nccl.get_unique_id() if self.rank == 0 else 128), np.uint8)
        self._nccl = nccl.NcclCommunicator(self.size, self.sum(unique).tobytes(), self.rank)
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

    def wait(self) -> None:
        if self._nccl:
            cp.cuda.get_current_stream().wait_event(self._stream.record())

    def close(self) -> None:
        self._closing = True
        self.sum(np.zeros(1))


# ---- A training step -----------------------------------------------------------------------------


class _Trainer:
    """The weights and the optimizer's state on this rank's device, and a step that changes them."""

    def __init__(self, run: _Run, config: mdlm.Config, ranks: _Ranks, weights: mdlm.Weights):
        if run.batch_size % ranks.size:
            raise InputError(
                f"{ranks.size} ranks cannot share {run.batch_size} rows: "
                f"make --batch_size a multiple of {ranks.size}"
            )
        self.run, self.config, self.ranks = run, config, ranks
        self.xp = xp = cp if run.device == "cuda" else np
        self.graphs = kernels.Graphs() if run.device == "cuda" else None
        self.replay = self.graphs is not None
        self.weights = {name: xp.asarray(w) for name, w in weights.items()}
        self.bands = [mdlm.select_band(self.weights, b) for b in range(config.diff_blocks_num)]
        self.mix = mdlm.full_mix(config, self.weights)
        self.loss, self.grad_norm = xp.zeros((2, 1), np.float32)

        # One flat buffer takes any band's gradients: the shared weights', then layer by layer.
        shapes, layers = mdlm.layer_shapes(config), config.layers_per_block
        shared = {name: w.shape for name, w in self.bands[0].items() if name not in shapes}
        self.flat = xp.zeros(sum(w.size for w in self.bands[0].values()), np.float32)
        self.flat_shared, rest = np.split(self.flat, [sum(map(math.prod, shared.values()))])
        self.flat_layers = rest.reshape(layers, -1)
        self.grads = _carve(self.flat_shared, shared) | _carve(self.flat_layers, shapes)

        self.state: mdlm.Weights = {}
        for band, w in enumerate(self.bands):
            on_muon, matrices, vectors = self._by_optimizer(band, w)
            self.state |= optim.muon_state(on_muon) | optim.adamw_state(matrices | vectors)

    def _by_optimizer(self, band: int, arrays: mdlm.Weights) -> list[mdlm.Weights]:
        """Muon's matrices, AdamW's matrices and AdamW's vectors, under their full names."""
        hidden, rest = mdlm.hidden_matrices(self.config, arrays)
        groups: list[mdlm.Weights] = [{}, {}, {}]
        for name, x in (hidden | rest).items():
            group = 0 if name in hidden and self.run.muon_lr else 1 + name.endswith(("gain", "bias"))
            groups[group][name if name in self.weights else f"band{band}.{name}"] = x
        return groups

    def call(self, function: Callable[..., Any], *args: Any, replay: bool = True) -> Any:
        """function(*args) on the device, with NumPy arrays copied there."""
        if self.graphs and self.replay and replay:
            return self.graphs.replay(function, *args)
        with self.graphs.scratch() if self.graphs else contextlib.nullcontext():
            return function(*(self.xp.asarray(x) if isinstance(x, np.ndarray) else x for x in args))

    def step(self, step: int, rows: np.ndarray) -> None:
        """One step, on this rank's rows. Nothing in it waits for the GPU."""
        run, ranks, band = self.run, self.ranks, step % len(self.bands)
        total, first = len(rows) * ranks.size, len(rows) * ranks.rank
        counts = mdlm.mask_counts(self.config, band, total, run.seed, step)[first:][: len(rows)]
        seeds = [(run.seed, 3, step, first + row) for row in range(len(rows))]
        self.flat.fill(0)
        self.loss.fill(0)
        # A layer's gradients can travel while earlier layers are still at work. That cannot be
        # part of a graph, and it only pays where the kernels are long enough not to need one.
        overlap = ranks.size > 1 and rows[: run.micro_batch_size].size >= 32_768
        for start in range(0, len(rows), run.micro_batch_size):
            part = slice(start, start + run.micro_batch_size)
            batch = mdlm.corrupt(self.config, rows[part], counts[part], seeds[part], total)
            send = overlap and part.stop >= len(rows)
            self.call(self._accumulate, band, send, *batch, replay=not send)
        ranks.sum(self.flat_shared if overlap else self.flat)
        ranks.wait()
        rate = optim.schedule(step, run.total_steps, run.warmup_steps)
        self.call(self._update, band, np.array([run.muon_lr, run.adamw_lr], np.float32) * rate)

    def _accumulate(self, band: int, send: bool, *arrays: Array) -> None:
        weights, batch = mdlm.for_products(self.bands[band]), mdlm.Batch(*arrays)
        layer_done = (lambda index: self.ranks.sum(self.flat_layers[index])) if send else None
        self.loss += mdlm.loss_and_grads(
            weights, self.grads, self.config, batch, self.mix, self.run.cce_chunk_size, layer_done
        )

    def _update(self, band: int, rates: Array) -> None:
        self.grad_norm[...], scale = optim.clipping(self.flat, matmul=kernels.matmul)
        on_muon, matrices, vectors = self._by_optimizer(band, self.bands[band])
        grads = {n: g for group in self._by_optimizer(band, self.grads) for n, g in group.items()}
        decay = self.run.weight_decay
        optim.muon_step(on_muon, grads, self.state, rates[0], decay, scale, kernels.matmul)
        optim.adamw_step(matrices, grads, self.state, rates[1], decay, scale)
        optim.adamw_step(vectors, grads, self.state, rates[1], 0.0, scale)

    def metrics(self) -> dict[str, float]:
        """The last step's loss and gradient norm. This waits for the GPU."""
        loss = self.ranks.sum(_to_host(self.loss).copy())
        return {"loss": loss.item(), "grad_norm": self.grad_norm.item()}

    def evaluate(self, rows: data.Rows, draws: int) -> tuple[float, float]:
        """The NELBO over the first `draws` rows, and its standard error. k climbs evenly from 1 to
        L through them, so the error shows in how much neighbours differ."""
        config, ranks, L = self.config, self.ranks, rows.length
        offset = np.random.default_rng([self.run.seed, 4]).integers(L)
        counts = 1 + (np.arange(draws) * L + offset) // draws
        nats, real = totals = np.zeros((2, draws))
        for band in range(len(self.bands)):
            mine = np.flatnonzero(mdlm.band_of(config, counts, L) == band)[ranks.rank :: ranks.size]
            size = min(self.run.micro_batch_size, self.run.batch_size // ranks.size)
            for part in (mine[start : start + size] for start in range(0, len(mine), size)):
                tokens, seeds = rows.take(part), [(self.run.seed, 5, row) for row in part]
                batch = mdlm.corrupt(config, tokens, counts[part], seeds, batch_size=1)
                terms = _to_host(self.call(self._losses, band, *batch, replay=False))
                nats[part] = L * np.add.reduceat(terms, counts[part].cumsum() - counts[part], dtype=float)
                real[part] = (tokens != config.mask_id).sum(1)
        ranks.sum(totals)
        nelbo = nats.sum() / real.sum()
        return nelbo, math.sqrt((np.diff(nats - nelbo * real) ** 2).sum() / 2) / real.sum()

    def _losses(self, band: int, *arrays: Array) -> Array:
        weights, chunk = mdlm.for_products(self.bands[band]), self.run.cce_chunk_size
        return mdlm.masked_losses(weights, self.config, mdlm.Batch(*arrays), self.mix, chunk)

    def describe(self) -> str:
        config, gpu = self.config, self.run.device == "cuda"
        name = gpu and cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
        layers, bands = config.layers_per_block, config.diff_blocks_num
        return (
            f"model   {self.run.preset}: {sum(w.size for w in self.weights.values()) / 1e6:.1f}M "
            f"weights, {layers * bands} layers of which a step runs {layers}, "
            f"vocabulary {config.vocab_size:,}\n"
            f"device  {self.ranks.size} x {f'{name}, Triton kernels' if gpu else 'CPU, NumPy twins'}"
            f"; {self.run.batch_size} rows of {config.seq_len} tokens a step"
        )


def _carve(flat: Array, shapes: dict[str, tuple[int, ...]]) -> mdlm.Weights:
    """Views of these shapes, one after another along the last axis."""
    edges = list(itertools.accumulate(map(math.prod, shapes.values())))
    pieces = zip(shapes.items(), np.split(flat, edges[:-1], axis=-1), strict=True)
    return {name: piece.reshape(*flat.shape[:-1], *shape) for (name, shape), piece in pieces}


# ---- --mode train --------------------------------------------------------------------------------


def _train(run: _Run, model: dict[str, Any], ranks: _Ranks) -> dict[str, Any]:
    corpus = data.open_corpus(run.data)
    _fill(run, preset="base" if not corpus.is_text else "tiny" if run.device == "cpu" else "small")
    config = _configure(run, model, corpus.vocab_size)
    _fill(run, eval_interval=max(run.total_steps // 5, min(run.total_steps, 100)))
    tokens, L = sum(shard.size for shard in corpus.train), config.seq_len
    if tokens < L or not corpus.val:
        raise InputError(f"{run.data} holds less than one row of {L} tokens: lower --seq_len")
    train, val = (data.Rows(s, L, config.vocab_size, run.seed) for s in (corpus.train, corpus.val))
    trainer = _Trainer(run, config, ranks, mdlm.init_weights(config, run.seed))
    folder = Path(run.checkpoint_dir or time.strftime("runs/%Y-%m-%d_%H%M%S"))
    folder.mkdir(parents=True, exist_ok=True)
    ranks.say(f"{trainer.describe()}\ndata    {tokens:,} tokens\nfolder  {folder}")
    share, speeds, clock = run.batch_size // ranks.size, [], (time.perf_counter(), 0)
    for step in (bar := tqdm(range(run.total_steps), disable=ranks.rank > 0, unit="step")):
        first, done = step * run.batch_size + ranks.rank * share, step + 1
        trainer.step(step, train.take(range(first, first + share)))
        validate = done % run.eval_interval == 0 or done == run.total_steps
        if done % run.log_interval == 0 or validate:
            line = {"step": done} | trainer.metrics()
            speeds.append((done - clock[1]) * run.batch_size * L / (time.perf_counter() - clock[0]))
            line["tokens_per_s"] = round(speeds[-1])
            bar.set_postfix_str(f"loss {line['loss']:.3f}, {speeds[-1]:,.0f} tokens/s", False)
            if validate:
                line["val_nelbo"], line["val_stderr"] = trainer.evaluate(val, 64 * run.batch_size)
                ranks.say(f"step {done}: validation NELBO {line['val_nelbo']:.4f}")
            if ranks.rank == 0:
                with (folder / "metrics.jsonl").open("a") as log:
                    print(json.dumps(line), file=log)
            clock = time.perf_counter(), done
    file = folder / f"step_{run.total_steps}.safetensors"
    if ranks.rank == 0:
        arrays = {name: _to_host(x) for name, x in (trainer.weights | trainer.state).items()}
        data.save_checkpoint(file, arrays, {"config": dataclasses.asdict(config)})
    return line | {"tokens_per_s": round(statistics.median(speeds)), "checkpoint": str(file)}


# ---- --mode bench --------------------------------------------------------------------------------


def _bench(run: _Run, model: dict[str, Any], ranks: _Ranks) -> dict[str, Any]:
    """Whole steps, from masking to the update, on random tokens. The weights are randomised, since
    zero gates give zero gradients, and a GPU multiplies zeros faster."""
    if run.profile and run.device == "cpu":
        raise InputError("--profile times GPU kernels: leave it out on a CPU")
    _fill(run, preset="base" if run.device == "cuda" else "tiny")
    _fill(run, **{"batch_size": 64 * ranks.size, "bench_steps": 21} if run.preset == "base" else {})
    _fill(run, bench_steps=100)
    config = _configure(run, model, 49_152 if run.preset == "base" else 258)
    trainer = _Trainer(run, config, ranks, mdlm.init_weights(config, run.seed, randomise=True))
    ranks.say(trainer.describe())
    rng, steps = np.random.default_rng([run.seed, ranks.rank]), itertools.count()
    shape, bands = (run.batch_size // ranks.size, config.seq_len), config.diff_blocks_num

    def seconds_per_step(count: int) -> float:
        start = time.perf_counter()
        for step in itertools.islice(steps, count):
            trainer.step(step, rng.integers(config.mask_id, size=shape, dtype=np.int32))
        if not math.isfinite(sum(trainer.metrics().values())):
            raise InputError("the loss is not finite: lower --muon_lr and --adamw_lr")
        return (time.perf_counter() - start) / max(count, 1)

    seconds_per_step(3)
    startup = time.perf_counter() - _STARTED
    seconds_per_step(run.bench_warmup)
    seconds = seconds_per_step(-(-run.bench_steps // bands) * bands)  # each band equally often
    D, width, tokens = config.dim, config.heads * config.head_dim, run.batch_size * config.seq_len
    products = sum(w.size for w in mdlm.hidden_matrices(config, trainer.bands[0])[0].values())
    attention = 2 * config.seq_len * width * config.layers_per_block
    flops = 6 * tokens * (products + attention + D * config.mask_id / 2)  # half are masked
    pool = trainer.graphs and trainer.graphs.nbytes + cp.get_default_memory_pool().total_bytes()
    result = {
        "step_ms": round(seconds * 1e3, 2),
        "tokens_per_s": round(tokens / seconds),
        "tflops": round(flops / seconds / 1e12, 3),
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


_PRODUCTS: dict[str, Callable[..., float]] = {  # multiply-adds, from an op's arguments
    "matmul": lambda x, w, *_, **__: x.size * w.shape[-1] * (len(w) if x.ndim < w.ndim else 1),
    "matmul_backward": lambda dy, x, w: 2 * dy.size * len(w),
    "swiglu": lambda x, w, *_: 1.5 * x.size * w.shape[1],
    "swiglu_backward": lambda dy, x, w, *_: 3 * x.size * w.shape[1],
    "attention": lambda q, k, *_: 2 * q.size * k.shape[1],
    "attention_backward": lambda dout, q, k, *_: 4 * q.size * k.shape[1],
    "chunked_linear_loss_backward": lambda dloss, x, table, *_: 3 * x.size * len(table),
}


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
            passes = {"muon_step": 5, "adamw_step": 7}.get(name)  # over weights, grads and state
            size = passes * nbytes(tuple(args[0].values())) if passes else nbytes((args, result))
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


# ---- Main ----------------------------------------------------------------------------------------


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        run, model = _parse(argv)
        ranks = _Ranks(run, argv)
        if "MDLM_JOB" in os.environ:
            threading.Thread(target=lambda: os.read(0, 1) or os._exit(_LOST), daemon=True).start()
        elif run.nproc > 1:
            return _spawn(run.nproc, argv)
        _pick_device(run, loud=ranks.rank == 0)
        ranks.connect(run.device)
        result = {"train": _train, "bench": _bench}[run.mode](run, model, ranks)
        ranks.close()
    except (InputError, OSError) as error:
        _leave(2, str(error))
    except MemoryError:
        _leave(2, "out of memory: lower --micro_batch_size, or --cce_chunk_size")
    result |= {"world_size": ranks.size, "backend": "triton" if run.device == "cuda" else "numpy"}
    if ranks.rank == 0:
        plain = "\n".join(f"{key:14}{value}" for key, value in result.items() if key != "profile")
        print(json.dumps(result) if run.json else plain)
    return 0


if __name__ == "__main__":
    sys.exit(main())
