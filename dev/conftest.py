"""What the end-to-end tests share: the command line, a very small model, and some data."""

import json
import os
import runpy
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import forked
import numpy as np
import pytest
import safetensors.numpy
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).parent.parent
LAUNCH = [sys.executable, str(ROOT / "launch.py")]
MICRO = (
    "--device cpu --preset tiny --dim 16 --heads 2 --head_dim 8 --mlp_dim 24 --layers_per_block 2 "
    "--seq_len 16 --batch_size 8 --total_steps 3"
)
ENV = {
    "HF_HUB_OFFLINE": "1",  # no test may reach the real Hub
    "OPENBLAS_NUM_THREADS": "1",  # the tests keep all cores busy already
    "PYTHONDONTWRITEBYTECODE": "",  # hundreds of processes import the same modules
}


def words(args):
    """Strings are split at spaces. Paths, numbers and the items of a list are not."""
    parts = (a.split() if isinstance(a, str) else a if isinstance(a, list) else [a] for a in args)
    return [str(word) for part in parts for word in part]


def start(*args, env=None, program=LAUNCH, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = os.environ | ENV | (env or {})
    return subprocess.Popen([*program, *words(args)], env=env, **pipes | options)


def finish(process, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*args, **options):
    """A fork, unless the test sets up the process itself or there is CUDA, which cannot fork."""
    if options.keys() - {"cwd"} or find_spec("cupy"):
        return finish(start(*args, **options))
    return forked.run(words(args), os.environ | ENV, options.get("cwd", "."), timeout=400)


def ok(*args, **options):
    """The result of a run that has to succeed."""
    done = run(*args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refused(*args, naming, **options):
    """Status 2, and one line with all these words."""
    done = run(*args, **options)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1, done.stderr
    assert all(word in done.stderr for word in words([naming])), done.stderr


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def tensors(result):
    return safetensors.numpy.load_file(result["checkpoint"])


def assert_same_tensors(got, want, bound):
    """Each tensor by itself, weights and optimizer state, as a share of its norm."""
    got, want = tensors(got), tensors(want)
    assert got.keys() == want.keys()
    for name, x in want.items():
        assert x.any(), f"{name} never moved"
        assert np.linalg.norm(got[name] - x) <= bound * np.linalg.norm(x), name


def shard(path, ids, dtype="<u2", header=()):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    head = np.pad(np.array(header, "<i4"), (0, 256 - len(header))).tobytes() if header else b""
    Path(path).write_bytes(head + np.asarray(ids).astype(dtype).tobytes())
    return Path(path)


def random_ids(count, vocab=50, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=count)


def write_pairs(path, count, seed=0):
    """Words of two to five letters, and their capitals."""
    rng = np.random.default_rng(seed)
    prompts = ["".join(rng.choice(list("abcdef"), rng.integers(2, 6))) for _ in range(count)]
    lines = (json.dumps({"prompt": x, "response": x.upper()}) + "\n" for x in prompts)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(lines))
    return prompts


def shared_file(name):
    path = Path(os.environ.get("MDLM_TEST_DATA", "unset"), name)
    if not path.exists():
        pytest.skip(f"needs {name} in the folder MDLM_TEST_DATA")
    return path.resolve()


PROSE = "".join(f"Line {n}: the quick brown fox, naïve 日本語 🦊\n" for n in range(300))


@pytest.fixture(scope="session", autouse=True)
def commands_without_triton(tmp_path_factory):
    """With no CuPy, the commands run as in a base install. That also starts each of them sooner."""
    if not find_spec("cupy"):
        folder = tmp_path_factory.mktemp("base")
        (folder / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        ENV["PYTHONPATH"] = os.pathsep.join(paths)
        with mock.patch.dict(os.environ, ENV):
            forked.start_server()


@pytest.fixture(scope="session", autouse=True)
def products_as_in_the_commands():
    """The number of BLAS threads changes a product's bits."""
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(PROSE, "utf-8")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a short run on bytes, with three bands."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text.txt").write_text(PROSE, "utf-8")
    flags = (
        "--total_steps 600 --adamw_lr 0.02 --diff_blocks_num 3 --data text.txt --checkpoint_dir run"
    )
    ok(MICRO, flags, cwd=folder)
    return folder / "run"


@pytest.fixture
def tokenizer_file():
    """Byte-level BPE with a few merges and an end token."""
    pytest.importorskip("tokenizers")
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["o", "x"]]
    pieces = [*map(chr, [*visible, *range(256, 324)]), *map("".join, merges), "<|endoftext|>"]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    end = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec = {
        "version": "1.0",
        "added_tokens": [end | {"id": 260, "content": pieces[-1], "special": True}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": merges},
    }
    Path("tok.json").write_text(json.dumps(spec))
    return "tok.json"


@pytest.fixture(scope="session")
def harness():
    """The example's class, which can be registered only once in a process."""
    pytest.importorskip("lm_eval")
    path = sys.path.copy()
    kind = runpy.run_path(str(ROOT / "examples/harness.py"))["FlatMDLM"]
    assert sys.path == path  # transformers must still find its own `kernels`
    return kind
