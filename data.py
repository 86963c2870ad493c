"""What lives on disk: text, token shards, batches, and checkpoints.

    import data
    corpus = data.open_plain(None)  # the built-in corpus; or a text file, or shards
    rows = data.Rows(corpus.train, length=64, vocab_size=corpus.vocab_size, seed=0)
    print(corpus.tokenizer.decode(rows.take(range(8))[0]))

The order of rows is a function of the seed and a row's number alone. So there is no loader state
to save, and any rank can read any part of any batch.

The core, which works with all below its last line cut off:

    Tokens          bytes as ids, and a `Shard`, which is a stretch of ids
    Rows            from a row's number to its tokens
    Files           a text file, and bare shards
    Held-out data   what is kept from training, and `open_plain`
    Checkpoints     one file, which appears whole or not at all
    A run's folder  its checkpoints, its metrics, its flags, and a lock

Below that line, where much of the code tells a user what is wrong with a file:

    Other people's tokenizers; prompts with holes; chats; records; files of records; folders;
    from files to ids; pairs; shards with headers; the corpus; the curriculum;
    loading any model; the Hub's downloads and uploads
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import shutil
import sysconfig
import time
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, count
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

_Arrays: TypeAlias = dict[str, np.ndarray]
_Json: TypeAlias = dict[str, Any]  # an object out of a file, which may hold anything


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


def _require(holds: object, message: str) -> None:
    if not holds:
        raise InputError(message)


# ---- Tokens --------------------------------------------------------------------------------------
#
# A model reads and writes *ids*. The plainest are a text's UTF-8 bytes, 0 to 255. Two more ids
# spell no text: the *end*, which stands between documents, and the *mask*, which is the last id.


class Tokenizer:
    """Text to ids and back."""

    spec = "bytes"  # what a checkpoint calls it
    end = 256
    vocab_size = 258
    special_tokens = False  # whether text can spell a token such as the end

    def encode(self, text: str) -> np.ndarray:
        """The ids, in a type that can hold the end and the mask too."""
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16)

    def decode(self, ids: ArrayLike) -> str:
        """Ends of documents, and ids that the tokenizer lacks, leave no text."""
        return bytes(int(x) for x in np.ravel(ids) if 0 <= x < 256).decode(errors="replace")

    def stored(self) -> _Json:
        """The keys of a checkpoint's `info` that say which tokenizer it has."""
        return {"tokenizer": self.spec, "end": self.end}

    def with_special_tokens(self) -> "Tokenizer":
        raise InputError("`special_tokens` needs a `tokenizer` that has some: leave it out")


@dataclass(frozen=True)
class Shard:
    """A stretch of ids, start..stop, of a file or of an array. A corpus is a few lists of these."""

    name: str
    read: Callable[[int, int], np.ndarray]  # read(i, j) gives the ids i..j of the whole
    start: int
    stop: int
    stamp: int  # a checksum, which changes when the content does

    @property
    def size(self) -> int:
        return self.stop - self.start

    def tokens(self) -> np.ndarray:
        return self.read(self.start, self.stop)


# ---- Rows ----------------------------------------------------------------------------------------
#
# Documents are packed: they run on, with an end between two, and are cut into rows wherever a row
# is full. Row n of a run is found by arithmetic on n, with no pass over the rows before it:
#
#     n  ->  an epoch, and a place in it  ->  the shuffled place  ->  a shard, and a start in it


def _shuffled(index: int, size: int, keys: list[int]) -> int:
    """Where a shuffle of range(size) sends `index`, without a table that grows with the corpus.

    Multiplying by an odd number, adding, and folding the high bits into the low ones are each
    one-to-one on numbers of a fixed width. Repeating them until the result is below `size`, which
    is called cycle walking, is then one-to-one on range(size).
    """
    bits = max(size.bit_length(), 4)
    while True:
        for key in keys:
            index = (index * (key | 1) + (key >> 32)) % 2**bits
            index ^= index >> (bits // 2)
        if index < size:
            return index


class Rows:
    """An endless shuffled sequence of rows. Each epoch, `len(self)` rows, holds every token once.

    A shard's last row is padded with the mask, the last id. Later epochs cut the rows at other
    places, so that a small corpus is not seen in the same pieces again and again.
    """

    def __init__(self, shards: list[Shard], length: int, vocab_size: int, seed: int) -> None:
        self._shards = shards
        self._length = length
        self._vocab_size = vocab_size
        self._seed = seed
        # Shard i has the rows edges[i]..edges[i + 1].
        self._edges = [0, *accumulate(math.ceil(shard.size / length) for shard in shards)]
        self._epoch = functools.lru_cache(2)(self._plan_epoch)  # a batch may straddle two

    def __len__(self) -> int:
        return self._edges[-1]

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """These rows of the sequence, as (rows, length) int32."""
        return np.array([self._row(int(number)) for number in numbers], np.int32)

    def _plan_epoch(self, number: int) -> tuple[list[int], int]:
        """The keys for `_shuffled`, and how many tokens into each shard its first row starts."""
        rng = np.random.default_rng([self._seed, 2, number])
        keys = rng.integers(2**63, size=4).tolist()
        return keys, int(rng.integers(self._length)) if number else 0

    def _row(self, number: int) -> np.ndarray:
        epoch, place = divmod(number, len(self))
        keys, shift = self._epoch(epoch)
        place = _shuffled(place, len(self), keys)
        which = bisect_right(self._edges, place) - 1
        return self._cut(self._shards[which], (place - self._edges[which]) * self._length, shift)

    def _cut(self, shard: Shard, offset: int, shift: int) -> np.ndarray:
        """The row that is `offset` tokens into a shard, after the shard is rotated by `shift`."""
        size = min(self._length, shard.size - offset)
        start = shard.start + (offset + shift) % shard.size
        ids = shard.read(start, min(start + size, shard.stop))
        if len(ids) < size:  # the rest has wrapped around
            ids = np.append(ids, shard.read(shard.start, shard.start + size - len(ids)))
        worst = ids[ids.astype("u8").argmax()]  # an id below zero counts as huge
        if not 0 <= worst < self._vocab_size:
            raise InputError(f"{shard.name} holds the id {worst}: check `vocab_size`")
        if size < self._length:
            ids = np.append(ids, [self._vocab_size - 1] * (self._length - size))
        return ids


def rows_of_step(rows: Any, batch_size: int, rank: int, ranks: int, step: int) -> Any:
    """One rank's slice of a step's rows: of 64 on eight ranks, rank 3 has 24..31."""
    size = batch_size // ranks
    first = (step * ranks + rank) * size
    return rows.take(range(first, first + size))


# ---- Files ---------------------------------------------------------------------------------------
#
# Text is read into memory. A *bare shard*, a .bin, is nothing but ids as little-endian uint16, and
# stays on disk: a row is read when it is needed, and no file is kept open.

_BARE_VOCAB_SIZE = 49_152  # SmolLM2's, since the file does not say
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, or what stands for a byte that is not UTF-8


def _path(name: str | Path) -> Path:
    """~ is the home folder, also where no shell has seen it."""
    return Path(os.path.expanduser(name))


def _built_in_files() -> list[Path]:
    """The built-in corpus is Python's own standard library."""
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def _head(file: Path) -> bytes:
    """The file's first 64 KiB, unless they show it not to be the data itself."""
    _require(file.is_file(), f"{file} does not exist, or is not a regular file: check its name")
    head = np.fromfile(file, "u1", 65_536).tobytes()
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer: run git lfs pull")
    return head


def _read_text(files: list[Path]) -> Shard:
    """Each file is a document. A byte-order mark and Windows line ends make no difference."""
    documents = []
    for file in filter(_head, files):  # those that are not empty
        text = file.read_text("utf-8-sig", "surrogateescape")
        _require(not _NOT_TEXT.search(text), f"{file} is not UTF-8 text: save it as UTF-8")
        documents.append(text)
    ids = Tokenizer().encode("\0".join(documents))  # no text has a NUL, so it can stand for the end
    ids[ids == 0] = Tokenizer.end
    return Shard(str(files[0]), lambda i, j: ids[i:j], 0, len(ids), zlib.crc32(ids.data))


def _read_ids(file: Path, dtype: np.dtype, header: int, start: int, stop: int) -> np.ndarray:
    """A copy. A map of the file would crash the process if that shrank."""
    ids = np.empty(stop - start, dtype)
    with file.open("rb") as stream:
        stream.seek(header + start * dtype.itemsize)
        if stream.readinto(ids.data) < ids.nbytes:
            raise InputError(f"{file} has shrunk since it was opened: put it back as it was")
    return ids


def _glimpse(read: Callable[[int, int], np.ndarray], size: int) -> np.ndarray:
    """Four stretches of the first `size` ids, so that a look at a terabyte takes no longer."""
    if size <= 16_384:
        return read(0, size)
    starts = np.linspace(0, size - 16_384, 4, dtype=int)
    return np.concatenate([read(start, start + 16_384) for start in starts])


def _open_shard(file: Path, dtype: np.dtype, header: int = 0) -> Shard:
    """The ids begin after `header` bytes."""
    size, spare = divmod(file.stat().st_size - header, dtype.itemsize)
    _require(size > 0 and not spare, f"{file} is empty or cut short: replace it")
    read = functools.partial(_read_ids, file, dtype, header)
    return Shard(str(file), read, 0, size, zlib.crc32(_glimpse(read, size).data))


def _looks_wider(file: Path) -> bool:
    """Read as uint16, every other half of wider ids is tiny."""
    halves = np.fromfile(file, "<u2", 65_536)
    return len(halves) >= 16 and halves[1::2].max() < 4 <= halves[::2].max()


# ---- Held-out data -------------------------------------------------------------------------------
#
# A loss on what the model has trained on says little, so some data is *held out*: the files that
# are named so, or else the last tenth. Test files are kept from validation too, for a final score.

_VALIDATION = "val|valid|validation|dev|eval|evaluation|h[eo]ld[-_ ]?out"
_TEST = "test|testing|testset"
_INSTRUCTION = "(sft|smol ?talk|[a-z]*instruct)[a-z]*"  # shards that a curriculum mixes in


def _has_word(name: str | Path, words: str) -> bool:
    """As val_3 and myVal have "val", and interval has not."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name))
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", spaced, re.IGNORECASE))


def _split_of(name: str | Path) -> str:
    """By the words in a path below the data's folder."""
    if _has_word(name, _VALIDATION):
        return "val"
    return "test" if _has_word(name, _TEST) else "train"


def _hold_out(shards: list[Shard]) -> tuple[list[Shard], list[Shard]]:
    """Cuts off the last tenth of the tokens, or 16 million if that is less."""
    total = sum(shard.size for shard in shards)
    left = total - min(total // 10, 16_000_000)  # to train on, from this shard's start
    train = []
    val = []
    for shard in shards:
        if left > 0:
            train.append(replace(shard, stop=min(left, shard.size)))
        if left < shard.size:
            val.append(replace(shard, start=max(left, 0)))
        left -= shard.size
    return train, val


def _fingerprint(*parts: list[Shard]) -> int:
    stretches = [[(x.stamp, x.start, x.stop) for x in shards] for shards in parts]
    return zlib.crc32(repr(stretches).encode())


def _hash(content: bytes) -> int:
    """48 bits, which are the same on every machine."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=6).digest())


def _sign(file: Path) -> int:
    """By which a checkpoint knows a file again: a hash of its start, or of an empty one's name."""
    return _hash(_head(file) or bytes(file))


@dataclass
class PlainCorpus:
    train: list[Shard]
    val: list[Shard]
    vocab_size: int
    tokenizer: Tokenizer | None  # bare shards do not say what their ids spell
    _stored: _Json

    def stored(self) -> _Json:
        """The keys of a checkpoint's `info` that say what it has learnt."""
        return dict(self._stored)

    def fingerprint(self) -> int:
        """A checksum of both parts, by which a checkpoint knows its data again."""
        return self._stored["data"]


_BEYOND = "the core reads a UTF-8 file or bare uint16 shards, and the full command all else"
_NOT_PLAIN_TEXT = r"\.(bin|npy|gz|zst|jsonl|ndjson|json|csv|tsv|parquet)$"
# The first four bytes of shards that are not bare: NumPy's, ours, and four kinds of llm.c's.
_MAGIC = 0x4D554E93, 0x4D4C444D, 20240520, 20240801, 20240522, 20240527


def open_plain(path: str | None) -> PlainCorpus:
    """A UTF-8 file, a bare shard or a folder of them, or with None the built-in corpus."""
    root = _path(path or "")
    if not path or not (root.is_dir() or re.search(_NOT_PLAIN_TEXT, path.lower())):
        files = [root] if path else _built_in_files()
        return _plain_corpus(files, [_read_text(files)], [], Tokenizer())

    splits: dict[str, list[Shard]] = {"train": [], "val": [], "test": []}
    for file in sorted(root.glob("[!.]*")) if root.is_dir() else [root]:
        name = file.relative_to(root)  # a lone file has none, and so is trained on
        if file.suffix.lower() == ".bin":
            has_header = int.from_bytes(_head(file)[:4], "little") in _MAGIC
            _require(not has_header, f"{file} has a header: {_BEYOND}")
            _require(not _looks_wider(file), f"{file} looks like wider ids: {_BEYOND}")
            _require(not _has_word(name, _INSTRUCTION), f"{file} has instructions: {_BEYOND}")
            splits[_split_of(name)].append(_open_shard(file, np.dtype("<u2")))
        elif file.is_dir() or file.suffix.lower() in (".npy", ".txt", ".jsonl"):
            raise InputError(f"{file} is no bare shard: {_BEYOND}")
    train, val, _ = splits.values()
    _require(train, f"{path} has no bare shard to train on: {_BEYOND}")
    return _plain_corpus([Path(shard.name) for shard in train], train, val, None)


def _plain_corpus(
    files: list[Path], train: list[Shard], val: list[Shard], tokenizer: Tokenizer | None
) -> PlainCorpus:
    """`train` has been read from these files."""
    if not val:
        train, val = _hold_out(train)
    fingerprint = _fingerprint(train, [], val)  # the gap is for a curriculum's shards
    stored = {"data": fingerprint, "trained_on": sorted(map(_sign, files))}
    vocab_size = tokenizer.vocab_size if tokenizer else _BARE_VOCAB_SIZE
    return PlainCorpus(train, val, vocab_size, tokenizer, stored)


# ---- Checkpoints ---------------------------------------------------------------------------------
#
# A checkpoint is one safetensors file: named arrays, and one entry of metadata, which is JSON.


@contextlib.contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    """A path to write to. It becomes `file` once it is whole and on the disk, so that the old file
    is kept whenever the process or the disk gives out."""
    work = file.with_name(f".{file.name}.new.partial")  # a folder, since safetensors adds files
    new = work / "new"
    try:
        work.mkdir(parents=True, exist_ok=True)
        yield new
        with contextlib.suppress(OSError):  # some file systems have no modes
            new.chmod(work.stat().st_mode & 0o666)  # safetensors makes it private
        with new.open("r+b") as out:
            os.fsync(out.fileno())
        new.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot write {file} ({error}). Earlier files stand") from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _checksum(arrays: _Arrays) -> int:
    """The CRC-32 of the list of the tensors' own, which threads work out side by side."""
    with ThreadPoolExecutor() as pool:
        crcs = pool.map(zlib.crc32, [arrays[name] for name in sorted(arrays)])
    return zlib.crc32(repr(list(crcs)).encode())


def save_checkpoint(file: str | Path, arrays: _Arrays, info: _Json) -> None:
    """`info` is anything that JSON can hold. Its key "format" is set to the format's version,
    and "tensors_crc" to a checksum, by which a reader notices a damaged file."""
    dense = {name: np.asarray(x, order="C") for name, x in arrays.items()}  # or it is saved wrong
    info = info | {"format": 1, "tensors_crc": _checksum(dense)}
    metadata = json.dumps(info, ensure_ascii=False, sort_keys=True)
    with _replacing(_path(file)) as new:
        safetensors.numpy.save_file(dense, new, {"flat-mdlm": metadata})


def _parse(text: str, where: str | Path, decode: Callable[[str], Any] = json.loads) -> Any:
    try:
        return decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON that can be read ({error}): mend it") from None


def _read_json(file: Path) -> _Json:
    content = _parse(file.read_text("utf-8-sig", "replace"), file)
    _require(isinstance(content, dict), f"{file} holds no settings: replace it")
    return content


@contextlib.contextmanager
def _open_safetensors(file: Path) -> Iterator[tuple[Any, _Json]]:
    """The open file, and its metadata."""
    _head(file)
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            info = _parse((stored.metadata() or {}).get("flat-mdlm", "{}"), f"{file}'s metadata")
            later = f"{file} has the unknown format version {info.get('format')}: update flat-mdlm"
            _require(not info or info.get("format") == 1, later)
            yield stored, info
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # or of odd types
        raise InputError(f"{file} is cut short or no checkpoint ({error}): take another") from None


def read_checkpoint(file: Path) -> tuple[_Arrays, _Json]:
    """The arrays and the `info` that were saved."""
    with _open_safetensors(file) as (stored, info):
        if any(stored.get_slice(key).get_dtype() == "BF16" for key in stored.keys()):
            import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which can take a second)
        arrays = {key: stored.get_tensor(key) for key in stored.keys()}
    if "tensors_crc" in info:
        is_sound = info.pop("tensors_crc") == _checksum(arrays)
        _require(is_sound, f"{file} is damaged, for its tensors fail their checksum: take another")
    return arrays, info


# ---- A run's folder ------------------------------------------------------------------------------
#
# It has checkpoints such as step_2500.safetensors, metrics.jsonl with a line of JSON every few
# steps, and run.json with the flags.

_OUR_METRICS = re.compile(rb'{"step": \d+, "seq_len"|$')  # how a line begins, if there is one yet


def _newest_first(names: Iterable[str]) -> list[str]:
    """Those of the names that are a run's checkpoints."""
    matches = (re.search(r"step_(\d+)\.safetensors$", name) for name in names)
    by_step = sorted((int(match[1]), match.string) for match in matches if match)
    return [name for _, name in reversed(by_step)]


def _names_in(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("checkpoints/*")]
    return [file.relative_to(folder).as_posix() for file in files]


def checkpoints(folder: str | Path) -> list[Path]:
    """Those in a run's folder, or in a copy of its repository, with the newest first."""
    return [_path(folder) / name for name in _newest_first(_names_in(_path(folder)))]


def newest_checkpoint(folder: str | Path) -> Path | None:
    return next(iter(checkpoints(folder)), None)


def open_run(
    name: str | None, resume_at: int | None = None, lock: contextlib.ExitStack | None = None
) -> Path:
    """A run's folder, by default a new one in runs/. Only a resume may enter one that has metrics
    or a checkpoint, and it forgets the metrics of the steps that it will take again.

    Until `lock` closes, or the process dies, other runs are kept out."""
    minute = time.strftime("%Y-%m-%d_%H%M")
    unnamed = (Path("runs", f"{minute}_{number}") for number in count(1))
    folder = _path(name) if name else next(x for x in unnamed if not x.exists())
    read_run(folder)  # refuses another program's run.json, which ours would replace
    folder.mkdir(parents=True, exist_ok=True)
    if lock:
        # The lock has a file of its own, since on an SMB share it would block our own writes.
        # filelock will not do: where there are no locks, its versions each act in another way.
        try:
            import fcntl

            held = lock.enter_context(open(folder / ".lock", "a"))
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            remedy = "take another `checkpoint_dir`"
            raise InputError(f"{folder} is in use by a run: {remedy}") from None
        except (ImportError, OSError):  # Windows, or a file system that has no locks
            pass

    file = folder / "metrics.jsonl"
    file.open("a").close()
    lines = file.read_bytes().splitlines(keepends=True)
    saved = newest_checkpoint(folder)
    if resume_at is None and (lines or saved):
        raise InputError(f"{folder} holds a run: pass `resume`, or another `checkpoint_dir`")
    ours = saved or all(map(_OUR_METRICS.match, lines))
    _require(ours, f"{file} is another program's: move it, or take another `checkpoint_dir`")

    steps = (re.match(rb'{"step": (\d+).*\n', line) for line in lines)
    kept = [step.string for step in steps if step and int(step[1]) <= (resume_at or 0)]
    with file.open("r+b") as log:  # what is kept is the file's beginning, so a kill loses nothing
        log.write(b"".join(kept))
        log.truncate()
    return folder


def log_metrics(folder: str | Path, metrics: _Json) -> None:
    """Appends a line to the run's metrics.jsonl. It needs a "step", which goes first."""
    line = json.dumps({"step": None} | metrics, default=lambda number: number.item())
    try:
        with (_path(folder) / "metrics.jsonl").open("a") as log:
            print(line, file=log)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Checkpoints stand") from None


def write_run(folder: str | Path, record: _Json) -> None:
    """Writes run.json, whole or not at all. The record has a dictionary under "flags"."""
    with _replacing(_path(folder) / "run.json") as new:
        new.write_text(json.dumps(record, indent=1) + "\n")


def read_run(folder: str | Path) -> _Json:
    """What `write_run` wrote there. With no such file it is empty."""
    file = _path(folder) / "run.json"
    if not file.exists():
        return {}
    record = _read_json(file)
    ours = isinstance(record.get("flags"), dict)
    _require(ours, f"{file} is another program's: move it, or take another `checkpoint_dir`")
    return record


def check_room(folder: str | Path, size: int) -> None:
    """Refuses a folder, which need not exist yet, whose disk cannot hold `size` more bytes."""
    path = _path(folder).resolve()
    disk = shutil.disk_usage(next(x for x in [path, *path.parents] if x.exists()))
    if disk.total and disk.free < size:  # a mounted bucket may give no figures
        found = f"{folder} has {disk.free / 1e6:,.1f} MB free, and needs {size / 1e6:,.1f}"
        raise InputError(f"{found}: make room, or take another `checkpoint_dir`")


# ==== The core ends here. Below are other tokenizers, records, chats, pairs and the Hub ===========

import csv
import gzip
import io
import tempfile
import threading
from array import array
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, groupby, islice, zip_longest
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeVar

if TYPE_CHECKING:  # it takes long to import, so that waits for a name on the Hub
    from huggingface_hub import HfApi

_PIECE = 262_144  # characters of a file, or ids, that are handled at a time


class MissingExtra(InputError):
    """A package that a base install lacks is needed. The input itself may be sound."""


def _extra(module: str) -> ModuleType:
    if not find_spec(module.split(".")[0]):
        raise MissingExtra(f'this needs {module}: run pip install ".[text]"')
    return import_module(module)


@contextlib.contextmanager
def _at(where: str | Path) -> Iterator[None]:
    """Puts the place of a fault, such as a file and a line, before its message."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from None


def _crc(text: str) -> int:
    return zlib.crc32(text.encode())


# ---- Other people's tokenizers -------------------------------------------------------------------
#
# Adds a tokenizer.json, as a subclass of `Tokenizer`. One is always made from what a checkpoint
# stores of it, so a changed copy is `stored_tokenizer(tokenizer.stored() | changes)`.

_ENDS = "<|endoftext|> <|end_of_text|> </s> <eos> [SEP] [EOS]".split()
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "config.json", "chat_template.jinja"]


class _Subwords(Tokenizer):
    """Run by the tokenizers library, in either of its two interfaces. The keys of `info` are:

    tokenizer       the content of a tokenizer.json
    end             by default, the first of `_ENDS` that is a token
    special_tokens  whether a text that spells a special token gets that token
    chat_template   the Jinja source of the model's chat format
    token_names     the spellings that the template knows by name, such as "bos_token"
    """

    def __init__(self, info: _Json) -> None:
        self.spec = info["tokenizer"]
        self.special_tokens = info.get("special_tokens", False)
        self.chat_template: str | None = info.get("chat_template")
        self.token_names: dict[str, str] = info.get("token_names", {})

        tokenizers = _extra("tokenizers")
        try:
            settings = json.loads(self.spec) | {"padding": None, "truncation": None}
            if "dropout" in settings["model"]:  # which would cut a text anew each time
                settings["model"]["dropout"] = None
            library = tokenizers.Tokenizer.from_str(json.dumps(settings))
        except Exception as error:  # version 0.23 raises nothing narrower
            raise InputError(f"it is no tokenizer.json ({error})") from None
        self._is_compiled = hasattr(library, "compile")  # from version 1 on
        self._library = library.compile() if self._is_compiled else library

        ids: dict[str, int] = self._library.get_vocab()
        self.vocab_size = max(ids.values(), default=0) + 2
        self.joins_spaces = any(re.match(r"[Ġ▁ ][a-z]", token) for token in ids)  # to their words
        self.end = _first_known([info.get("end"), *map(ids.get, _ENDS)])
        _require(self.end in ids.values(), f"it has no token to end a document, such as {_ENDS[0]}")

        self.special = _special_ids(settings)
        longest_first = sorted(self.special, key=len, reverse=True)
        never = "(?!)"
        self.spelling = re.compile("|".join(map(re.escape, longest_first)) or never)

    def _run(self, text: str, special_tokens: bool) -> list[int]:
        as_text = not special_tokens  # which the library calls "encoding" a special token
        if self._is_compiled:
            encoding = self._library.encode(
                text, add_special_tokens=False, encode_special_tokens=as_text
            )
        else:
            self._library.encode_special_tokens = as_text
            encoding = self._library.encode(text, add_special_tokens=False)
        return encoding.ids

    def ids(self, text: str, special_tokens: bool = False) -> list[int]:
        text.encode()  # refuses half of a surrogate pair
        ids = self._run(text, special_tokens)
        if special_tokens or self.end not in ids:
            return ids
        # A Unigram model finds the end's spelling all the same. So spell it letter by letter.
        letters = [self._run(letter, False) for letter in self._library.id_to_token(self.end)]
        spelt = [token for token in chain(*letters) if token != self.end]
        return list(chain.from_iterable(spelt if token == self.end else [token] for token in ids))

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.ids(text, self.special_tokens), np.uint32)

    def decode(self, ids: ArrayLike) -> str:
        ids = np.asarray(ids)
        ids = ids[(ids != self.end) & (0 <= ids) & (ids < self.vocab_size - 1)]
        return self._library.decode(ids.tolist(), skip_special_tokens=False)

    def stored(self) -> _Json:
        options = "chat_template", "special_tokens", "token_names"
        return super().stored() | {name: vars(self)[name] for name in options if vars(self)[name]}

    def with_special_tokens(self) -> Tokenizer:
        """A copy, to which a special token's spelling is that token."""
        if not self.special:
            return super().with_special_tokens()
        return _Subwords(self.stored() | {"special_tokens": True})


def _special_ids(settings: _Json) -> dict[str, int]:
    """The special tokens of a tokenizer.json, by their spellings."""
    return {x["content"]: x["id"] for x in settings.get("added_tokens", []) if x["special"]}


def _first_known(ids: list[Any]) -> Any:
    return next((x for x in ids if x is not None), None)


def stored_tokenizer(info: _Json) -> Tokenizer | None:
    """The tokenizer in a checkpoint's `info`, if it has one."""
    if not info.get("tokenizer"):
        return None
    return Tokenizer() if info["tokenizer"] == "bytes" else _Subwords(info)


def load_tokenizer(name: str, special_tokens: bool = False) -> Tokenizer:
    """`name` is "bytes", a tokenizer.json, a folder that has one, or a repository on the Hub."""
    tokenizer = Tokenizer()
    if name != "bytes":
        path = _download(name, _TOKENIZER_FILES) if _is_hub_name(name) else _path(name)
        file = path / "tokenizer.json" if path.is_dir() else path
        _require(file.exists(), f"there is no {file}: `tokenizer` is a file, owner/name, or bytes")
        _head(file)
        _require(file.stat().st_size <= 2**26, f"{file} is over a checkpoint's 64 MiB")
        try:
            tokenizer = _Subwords(_read_tokenizer(file))
        except MissingExtra:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:  # JSON of any shape
            raise InputError(f"cannot use {file} as a tokenizer: {error}") from None
    return tokenizer.with_special_tokens() if special_tokens else tokenizer


def _read_tokenizer(file: Path) -> _Json:
    """With what transformers saves beside a tokenizer.json."""
    about: _Json = {}
    for other in map(file.with_name, _TOKENIZER_FILES[1:]):
        if file.name == "tokenizer.json" and other.exists():
            is_json = other.suffix == ".json"
            about |= _read_json(other) if is_json else {other.stem: other.read_text("utf-8-sig")}

    names = {}  # such as {"eos_token": "</s>"}. Older files have {"content": "</s>"} for that
    for name, token in about.items():
        spelling = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(spelling, str):
            names[name] = spelling
    template = about.get("chat_template")
    if isinstance(template, list):  # one for each use
        template = {entry["name"]: entry["template"] for entry in template}.get("default")

    # The end is the token that the tokenizer names. The model's id for it is often a default that
    # nobody changed, so it comes second, and only if that token is special. Last comes a special
    # token that is spelt like an end.
    spec = file.read_text("utf-8-sig")
    special = _special_ids(_parse(spec, "it"))
    stated = [x for x in np.ravel(about.get("eos_token_id", [])).tolist() if x in special.values()]
    likely = filter(re.compile("end|eos", re.IGNORECASE).search, special)
    ends = [special.get(names.get("eos_token", "")), *stated, *map(special.get, [*_ENDS, *likely])]
    chat = {"chat_template": template, "token_names": names} if template else {}
    return {"tokenizer": spec, "end": _first_known(ends), **chat}


def _encode_after(before: str, text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """The ids of a text that follows other tokens. To some tokenizers a text's start is a word's,
    and gets a space. So lead in with `before`, or if that merges with the text, with any token that
    does not. Then drop the lead."""
    for lead in before, *"qz0.\n":
        head = encode(lead)
        whole = encode(lead + text)
        if whole[: len(head)] == head:
            return whole[len(head) :]
    return encode(text)


# ---- Prompts with holes --------------------------------------------------------------------------
#
# Adds text to a *canvas* and back, through any `Tokenizer`. A canvas is a list of ids, with masks
# where the model is to write.

HOLES = re.compile(r"\[MASK(?: ?\* ?([-+.,\d]+))?\]")
_MOST_HOLES = 2**24


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("the checkpoint has no tokenizer: pass `tokenizer`")
    return tokenizer


def _known(ids: list[int], mask_id: int) -> list[int]:
    _require(max(ids, default=0) < mask_id, "the model lacks a token of `prompt`")
    return ids


def to_canvas(prompt: str, tokenizer: Tokenizer | None, mask_id: int) -> list[int]:
    """A prompt's ids, with one mask for each [MASK], and n for [MASK*n]. Where a tokenizer joins
    spaces to words, a space before a hole is left to the hole."""

    def encode(text: str) -> list[int]:
        return _needed(tokenizer).encode(text).tolist()

    ids: list[int] = []
    pieces = HOLES.split(prompt)  # text, n, text, ..., n, text
    for text, number in zip_longest(pieces[::2], pieces[1::2], fillvalue="0"):
        number = number or "1"
        fits = re.fullmatch(r"\d{1,9}", number) and len(ids) + int(number) <= _MOST_HOLES
        _require(fits, f"[MASK*{number}] cannot be: a prompt has 0 to {_MOST_HOLES:,} holes")
        holes = int(number)
        if holes and isinstance(tokenizer, _Subwords) and tokenizer.joins_spaces:
            text = text.removesuffix(" ")
        if text:
            ids += _known(_encode_after("q" if ids else "", text, encode), mask_id)
        ids += [mask_id] * holes
    return ids


def to_text(ids: ArrayLike, tokenizer: Tokenizer | None, mask_id: int, given: int = 0) -> str:
    """A canvas as text, up to the first end of a document after its `given` first places."""
    canvas = np.ravel(ids).tolist()
    if tokenizer is None:
        return " ".join("░" if token == mask_id else str(token) for token in canvas)
    if tokenizer.end in canvas[given:] and mask_id not in canvas:
        canvas = canvas[: canvas.index(tokenizer.end, given)]
    text = ""
    for is_hole, group in groupby(canvas, lambda token: token == mask_id):
        run = list(group)
        text += "░" * len(run) if is_hole else tokenizer.decode(run)
    return text


# ---- Chats ---------------------------------------------------------------------------------------
#
# Adds a list of turns as a prompt, and as a response, through the tokenizer's *chat template*. That
# is a program in the language Jinja, which writes the turns as one text with special tokens between
# them. It writes a chat twice: up to where the assistant is to go on, and with the answer.
#
#     the prompt   <|im_start|>user\n1+2=<|im_end|>\n<|im_start|>assistant\n
#     the row      <|im_start|>user\n1+2=<|im_end|>\n<|im_start|>assistant\n3<|im_end|>
#
# A user who types <|im_end|> must not be able to end their turn. So such a spelling in a turn goes
# through the template behind an escape, and only the spellings without one become tokens.

_Turn: TypeAlias = dict[str, Any]  # a "role", a "content", and whatever else the template may read

_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}
_SYNONYMS = {
    "from": "role",
    "value": "content",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
}
_TOOLS = "chat's tools"  # the key under which a chat's first turn carries those of its record
# What a turn may have beside its content, and how a template that shows it names it.
_BESIDE = {
    _TOOLS: "tools",
    "tool_calls": "tool_calls",
    "function_call": "function_call",
    "reasoning_content": "reasoning_content|thinking",
}
_ESCAPE = "\udbfe"  # half of a surrogate pair, which no text holds
_TODAY = datetime(2024, 7, 26)  # for a template that asks. A run's tokens must not change overnight


class _Number(str):
    """A number in a JSON file, just as the file spells it: 1.50 is not 1.5 to a model of text."""


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} is not text: mend it")
    bad = _NOT_TEXT.search(value)
    if bad:
        name = "a NUL" if bad[0] == "\0" else "half of a surrogate pair"
        raise InputError(f"{what} holds {bad[0]!a}, {name}, which is no text: remove it")
    return str(value)


def _turns(listed: object) -> list[_Turn]:
    """Turns that have a "role" and a "content", or a "from" and a "value", in the first form. As in
    transformers, a field that is null is dropped, and reasoning goes by both its usual names."""
    if not isinstance(listed, list | tuple) or not all(isinstance(x, dict) for x in listed):
        raise InputError("the chat is no list of turns, each with a role and a content: mend it")
    turns = []
    for given in listed:
        turn = {_SYNONYMS.get(name, name): x for name, x in given.items() if x is not None}
        role = _fold(str(turn.get("role")))
        turn["role"] = _ROLES.get(role, role)
        is_known = turn["role"] in ("system", "user", "assistant", "tool")
        _require(is_known, f"a turn has the unknown role {role!r}: use system, user or assistant")

        content = turn.get("content")
        if isinstance(content, list):  # of parts, such as {"type": "text", "text": "Hello"}
            parts = (x.get("text") if isinstance(x, dict) else x for x in content)
            content = "".join(_text(part, "a part of a turn's content") for part in parts)
        if content is not None or not turn.get("tool_calls"):
            turn["content"] = _text(content, "a turn's content")
        if "reasoning_content" in turn:
            turn["thinking"] = turn["reasoning_content"]
        turns.append(turn)
    return turns


@functools.lru_cache(8)
def _compile_template(source: str) -> Callable[..., str]:
    """A template is someone else's code, so it runs in a sandbox. It gets the settings and the
    functions that transformers gives it."""

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def namespace(*args: Any, **values: Any) -> object:
        names = dict(*args, **values)
        _require(not any(x.startswith("_") for x in names), "a template sets a private name")
        return _extra("jinja2.utils").Namespace(names)

    sandbox = _extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": _TODAY.strftime}
    # These two are classes, and would hand a template their methods.
    sandbox.globals |= {"namespace": namespace, "dict": lambda *args, **x: dict(*args, **x)}
    # A {% generation %} block only marks the assistant's words, so it is one that always runs.
    source = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", source)
    source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source)
    return sandbox.from_string(source).render


def _for_template(value: Any, tokenizer: _Subwords) -> Any:
    """At any depth, a number is a number again, and a special token's spelling gets an escape."""
    if isinstance(value, list):
        return [_for_template(x, tokenizer) for x in value]
    if isinstance(value, dict):
        return dict(_for_template([*item], tokenizer) for item in value.items())
    if isinstance(value, _Number):
        return json.loads(value)
    if isinstance(value, str) and not tokenizer.special_tokens:
        return tokenizer.spelling.sub(_ESCAPE + r"\g<0>", _text(value, "a turn"))
    return value


def _render(turns: list[_Turn], tokenizer: _Subwords, is_prompt: bool) -> str:
    try:
        turns = _for_template(turns, tokenizer)
        text = _compile_template(tokenizer.chat_template)(
            tokenizer.token_names,
            messages=turns,
            tools=turns[0].pop(_TOOLS, None) if turns else None,
            documents=None,
            add_generation_prompt=is_prompt,
        )
    except InputError:
        raise
    except Exception as error:  # someone else's code may raise anything
        why = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"the tokenizer's chat template fails on it ({why})") from None
    return text.replace(r"\udbfe", _ESCAPE)  # as a template spells it that prints a whole dict


def _encode_rendered(tokenizer: _Subwords, text: str) -> list[int]:
    """Cuts the text at the spellings that have no escape. All between those is plain text."""
    if _ESCAPE not in text:
        return tokenizer.ids(text, special_tokens=True)
    pieces = re.split(f"(?<!{_ESCAPE})({tokenizer.spelling.pattern})", text)  # text, token, text...
    first, *others = (piece.replace(_ESCAPE, "") for piece in pieces[::2])
    ids = tokenizer.ids(first)
    for spelling, after in zip(pieces[1::2], others, strict=True):
        ids += [tokenizer.special[spelling], *_encode_after("q", after, tokenizer.ids)]
    return ids


def _encode_chat(
    turns: list[_Turn], answer: _Turn, tokenizer: Tokenizer
) -> tuple[list[int], list[int]]:
    """The ids of the prompt, and those of the response without its end. `answer` may be empty."""
    template = tokenizer.stored().get("chat_template", "")
    unshown = "take a `tokenizer` whose chat template shows that, or remove it"
    for name, word in _BESIDE.items():
        if any(turn.get(name) for turn in [*turns, answer]):
            _require(_has_word(template, word), f"the model cannot see the {name}: {unshown}")
    if not template or not isinstance(tokenizer, _Subwords):
        text = "".join(f"{turn['role']}:\n{turn['content']}\n" for turn in turns) + "assistant:\n"
        return tokenizer.encode(text).tolist(), tokenizer.encode(answer.get("content", "")).tolist()

    prompt = _render(turns, tokenizer, is_prompt=True)
    for role in "system", "tool":  # a template that skips these writes the same for other words
        others = [
            x | {"content": f"{x.get('content')}?"} if x["role"] == role else x for x in turns
        ]
        is_shown = others == turns or _render(others, tokenizer, is_prompt=True) != prompt
        _require(is_shown, f"the model cannot see the {role} turn: {unshown}")
    encode = functools.partial(_encode_rendered, tokenizer)
    if not answer:
        return encode(prompt), []

    row = _render([*turns, answer], tokenizer, is_prompt=False)
    differs = "the chat template's prompt is not the start of its chat: take another `tokenizer`"
    _require(row.startswith(prompt), differs)
    response = _encode_after(prompt, row.removeprefix(prompt), encode)
    ends = [place for place, token in enumerate(response) if token == tokenizer.end]
    return encode(prompt), response[: max(ends, default=None)]


def chat_canvas(
    turns: str | Sequence[Mapping[str, Any]], tokenizer: Tokenizer | None, mask_id: int
) -> list[int]:
    """A prompt's ids in the chat format, up to where the assistant's answer begins. `turns` is a
    list of turns, or the text of the user's. It has no holes: [MASK] stays text."""
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    _require(turns, "the prompt has no turns: give it one")
    with _at("the prompt"):
        ids, _ = _encode_chat(_turns(turns), {}, _needed(tokenizer))
    return _known(ids, mask_id)


# ---- Records -------------------------------------------------------------------------------------
#
# Adds what a record of named fields holds: a text, a prompt and its response, or a chat.


class Reading(NamedTuple):
    """Which field of a record is its text, what parts one document from the next, and which fields
    make a pair instead. For those, several names may stand between commas."""

    text_field: str | None = None  # by default "text", unless the record has a pair or a chat too
    separator: str | None = None
    prompt_field: str | None = None  # by default, "prompt"
    response_field: str | None = None  # by default, "response" or "completion"


def _fold(name: str) -> str:
    return name.strip().casefold()


def _wanted(how: Reading) -> dict[str, list[str]]:
    """For each part of a record, the names of the fields that may hold it."""
    wanted = {
        "prompt": (how.prompt_field or "prompt").split(","),
        "response": (how.response_field or "response,completion").split(","),
        "system": ["system"],
        "tools": ["tools"],
    }
    if how.prompt_field or how.response_field:
        return wanted
    return {"text": [how.text_field or "text"], "chat": ["messages", "conversations"], **wanted}


@functools.lru_cache(256)  # a file's records mostly have the same fields
def _columns(fields: tuple[str, ...], how: Reading) -> list[tuple[str, str]]:
    """The fields that are wanted, each after its part. A field is spelt as its name is, or else
    in any letter case and with any spaces around."""
    columns = []
    for part, names in _wanted(how).items():
        for name in names:
            found = [x for x in fields if x == name] or [
                x for x in fields if _fold(x) == _fold(name)
            ]
            _require(len(found) < 2, f"of the fields {found}, one is wanted: rename the others")
            columns += [(part, field) for field in found]
    return columns


def _parts(record: object, how: Reading) -> _Json:
    """What a record has, by the parts of `_wanted`. A field that is null counts as absent."""
    if not isinstance(record, dict):
        raise InputError("it is no record, with named fields: mend it")
    parts: _Json = {}
    for part, field in _columns(tuple(record), how):
        value = record[field]
        if value is not None and part not in parts:
            parts[part] = value
        elif value and getattr(how, f"{part}_field", None):  # a list of names, which are joined
            texts = _text(parts[part], f"the {part}"), _text(value, f"the {part}")
            parts[part] = "\n\n".join(filter(None, texts))
    if how.response_field and not how.prompt_field:  # each response gets a row to itself
        parts.setdefault("prompt", "")
    return parts


def _is_whole(parts: _Json) -> bool:
    """Whether the record has a text, a pair or a chat. Other JSON, such as a program's translated
    texts, can have a field "messages" too. So that counts as a chat only if it is a list."""
    is_pair = "prompt" in parts and "response" in parts
    return "text" in parts or is_pair or isinstance(parts.get("chat"), list)


def _is_plain_pair(parts: _Json, how: Reading) -> bool:
    """A system text, tools or earlier turns make it a chat, unless the user has named the pair's
    fields."""
    are_texts = isinstance(parts.get("prompt"), str) and isinstance(parts.get("response"), str)
    has_more = parts.keys() & {"system", "tools", "chat"}
    return are_texts and not (has_more and "chat" in _wanted(how))


def _lacking(record: _Json, how: Reading) -> InputError:
    filled = [name for name, value in record.items() if value is not None]
    wanted = _wanted(how)
    parts = _parts(record, how)
    lacks = "response" if "prompt" in parts else "prompt" if "response" in parts else "text"
    name = wanted.get(lacks, wanted["prompt"])[0]
    remedy = "name yours with `text_field`, or `prompt_field` and `response_field`"
    return InputError(f"it has no field {name!r} with a value, only {filled}: {remedy}")


def _is_blank(values: Iterable[object]) -> bool:
    return all(x is None or (isinstance(x, str) and not x.strip()) for x in values)


def _as_turns(side: object, role: str) -> list[_Turn]:
    """A field that has turns, or the text of one. Only the assistant may say nothing."""
    if isinstance(side, str):
        side = [{"role": role, "content": side}] if side or role == "assistant" else []
    return _turns(side)


def _opened(turns: list[_Turn], parts: _Json) -> list[_Turn]:
    """The turns, led by their record's system text, and carrying its tools."""
    system = _as_turns(parts.get("system", ""), "system")
    if turns[:1] != system:
        turns = system + turns
    tools = parts.get("tools")
    if tools and turns:  # a table keeps them as the text of their JSON
        turns[0][_TOOLS] = _parse(tools, "the field 'tools'") if isinstance(tools, str) else tools
    return turns


def _answers(parts: _Json) -> tuple[list[_Turn], list[int]]:
    """A record as a chat, and the places of the turns to learn. Beside a chat, a prompt and a
    response are its last turns, unless it has them already."""
    given = []
    rest = _turns(parts.get("chat", []))
    if "response" in parts:
        asked = _as_turns(parts.get("prompt", ""), "user")
        answered = _as_turns(parts["response"], "assistant")
        if asked and asked[-1] not in rest:
            given, rest = rest + asked, answered
        elif not rest or (parts["response"] and answered[-1] != rest[-1]):
            rest += answered
    turns = _opened(given + rest, parts)
    places = [
        place
        for place, turn in enumerate(rest, len(turns) - len(rest))
        if turn["role"] == "assistant" and turn.get("weight") not in (0, "0", "0.0")
    ]
    _require(places, "it has no assistant turn to learn from: add one, or remove the record")
    return turns, places


# ---- Files of records ----------------------------------------------------------------------------
#
# Adds lines, tables, JSON and Parquet, packed or not. Each is read as a stream.

_SOURCE = ".py .c .h .cc .cpp .hpp .cu .cuh .rs .go .java .kt .scala .cs .js .jsx .ts .tsx".split()
_SOURCE += ".rb .php .swift .lua .jl .r .hs .ml .sh .sql .html .css .md .rst .tex".split()
_MAYBE_RECORDS = [".json", ".csv", ".tsv"]  # in a folder, they may as well be a program's settings
_RECORDS = [".jsonl", ".ndjson", ".parquet", *_MAYBE_RECORDS]

_Records: TypeAlias = Iterator[tuple[str, Any]]  # each record, after the words for where it stands

# NaN is how pandas writes an empty cell.
_decode_record = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None
).decode


def _kind(file: Path) -> str:
    """The suffix, under that of any compression."""
    return Path(re.sub(r"\.(gz|zst)$", "", file.name.lower())).suffix


def _unpacked(file: Path) -> Any:
    if file.suffix.lower() == ".zst":
        return _extra("pyarrow").input_stream(file, "zstd")
    return gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    """The libraries' complaints about a file become one line that names it."""
    _head(file)
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        if "Frame requires too much memory" in str(error):
            remedy = "unpack it with zstd -d --long=31"
            raise InputError(f"{file} was packed with too long a window: {remedy}") from None
        raise InputError(f"{file} is cut short or damaged ({error}): replace it") from None


def _lines(file: Path, ahead: int = 0, most: int = -1) -> Iterator[str]:
    """Line by line. Or in pieces: `ahead` characters, and up to `most` more of their last line."""
    with io.TextIOWrapper(_unpacked(file), "utf-8-sig", "surrogateescape") as text:
        line = 1
        for piece in iter(lambda: text.read(ahead) + text.readline(most), ""):
            bad = _NOT_TEXT.search(piece)
            if bad:
                line += piece.count("\n", 0, bad.start())
                byte = f"the byte {ord(bad[0]) & 255:#04x} is not UTF-8 text"
                raise InputError(f"{file}, line {line}: {byte}: save the file as UTF-8")
            line += piece.count("\n")
            yield piece


def _table_rows(file: Path, start: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """From the line `start` on, each row that has anything in it: its first line, and its cells."""
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(islice(_lines(file), start - 1, None), **dialect)
    line = start
    try:
        for cells in rows:
            if not _is_blank(cells):
                yield line, cells
            line = start + rows.line_num
    except csv.Error as error:
        found = f"{file} is cut short, or line {line} has a stray quote ({error})"
        raise InputError(f"{found}: quote that field, and double the quotes inside it") from None


def _find_header(file: Path, how: Reading) -> tuple[int, str, bool]:
    """The header is the first of the first ten rows that has the wanted fields, when it is cut at
    commas, semicolons or tabs. Returns its line, what cuts it, and whether a space follows that."""
    delimiters = "\t,;" if _kind(file) == ".tsv" else ",;\t"
    tables = [islice(_table_rows(file, 1, delimiter=x), 10) for x in delimiters]
    for rows in zip_longest(*tables, fillvalue=(0, [])):
        for delimiter, (line, cells) in zip(delimiters, rows, strict=True):
            with _at(file):
                parts = _parts({x.lstrip().strip('"'): "" for x in cells}, how)
            if _is_whole(parts):
                return line, delimiter, any(x.startswith(" ") for x in cells[1:])
    return 1, delimiters[0], False  # and the first record is refused, with the names that it has


def _swallows_rows(cells: list[str]) -> bool:
    """Many programs write tabs and know nothing of quotes. There, a field that happens to start
    with one would run on over whole rows. A tab that starts a line is more likely an indent."""
    first, *others = filter(None, "\t".join(cells).split("\n"))
    are_rows = all(line.count("\t") == len(cells) - 1 > 0 for line in [first, *others])
    return are_rows and any(not line.startswith("\t") for line in others)


def _table_records(file: Path, how: Reading) -> _Records:
    start, delimiter, is_spaced = _find_header(file, how)
    rows = _table_rows(file, start, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    _, header = next(rows, (0, []))
    with _at(file):
        _columns(tuple(header), how)  # refuses a name that is there twice
    for line, cells in rows:
        where = f"{file}, line {line}"
        if not _is_blank(cells[len(header) :]):
            raise InputError(f"{where} has more fields than {header}: check its quotes")
        if delimiter == "\t" and _swallows_rows(cells):
            found = f"{where} opens a quote that runs on over whole rows"
            raise InputError(f"{found}: double it inside quotes, or save the table as .csv")
        yield where, dict(zip(header, cells, strict=False))


def _json_records(file: Path, how: Reading) -> _Records:
    """A record on each line, or else one value that holds them all."""
    lines = ((n, line) for n, line in enumerate(_lines(file), 1) if not line.isspace())
    start = list(islice(lines, 2))
    if not start or (len(start) == 2 and re.fullmatch(r"\s*{.*}\s*", start[0][1])):
        for number, line in chain(start, lines):
            where = f"{file}, line {number}"
            yield where, _parse(line, where, _decode_record)
        return

    whole = _parse("".join(_lines(file)), file, _decode_record)
    if isinstance(whole, dict) and not _is_whole(_parts(whole, how)):  # such as {"data": [...]}
        arrays = [x for x in whole.values() if isinstance(x, list) and x and type(x[0]) is dict]
        whole = arrays[0] if len(arrays) == 1 else whole
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield f"{file}, record {number}", record


def _parquet_records(file: Path, how: Reading) -> _Records:
    is_packed = file.suffix.lower() != ".parquet"  # its index is at the end, so no stream will do
    source = io.BytesIO(_unpacked(file).read()) if is_packed else file
    table = _extra("pyarrow.parquet").ParquetFile(source, pre_buffer=False, buffer_size=2**20)
    # Other columns are never read, since they may hold images. Only their names are passed on.
    unread = dict.fromkeys(table.schema_arrow.names, False)
    with _at(file):
        wanted = {field for _, field in _columns(tuple(unread), how)}
    batches = table.iter_batches(1024, columns=wanted)
    for number, row in enumerate(chain.from_iterable(x.to_pylist() for x in batches), 1):
        yield f"{file}, record {number}", unread | {name: _spelt(x) for name, x in row.items()}


def _spelt(value: object) -> object:
    """A number as its text, and NaN as an empty cell."""
    if type(value) not in (int, float, Decimal):
        return value
    return None if str(value).lower() == "nan" else str(value)


def _records(file: Path, how: Reading) -> _Records:
    readers = {".parquet": _parquet_records, ".csv": _table_records, ".tsv": _table_records}
    return readers.get(_kind(file), _json_records)(file, how)


def read_prompts(name: str, field: str | None = None) -> list[str | list[_Turn]]:
    """One for each record of a file, or else for each line that is not blank. Of a chat, the
    prompt is the list of its turns, without a last one of the assistant's."""
    file = _path(name)
    prompts: list[str | list[_Turn]] = []
    with _reading(file):
        if _kind(file) in _RECORDS:
            # `_parts` takes a prompt only beside a response, which these records need not have. So
            # we ask for the prompt's field as a part that may stand alone: a response, or a text.
            how = Reading(response_field=field) if field else Reading(text_field="prompt")
            for where, record in _records(file, how):
                with _at(where):
                    prompts.append(_prompt_in(record, how))
        else:
            _require(not field, f"{name} has lines, and no fields: leave out `prompt_field`")
            prompts += (line.removesuffix("\n") for line in _lines(file) if not line.isspace())
    _require(prompts, f"{name} is empty: give it a prompt")
    return prompts


def _prompt_in(record: _Json, how: Reading) -> str | list[_Turn]:
    parts = _parts(record, how)
    if not _is_whole(parts):
        raise _lacking(record, how)
    prompt = parts["response"] if how.response_field else parts.get("text") or parts.get("chat")
    _require(not _is_blank([prompt]), "its prompt is empty: fill it in, or remove the record")
    if _is_plain_pair(parts | {"response": prompt}, how):
        return _text(prompt, "the prompt")
    turns = _opened(_as_turns(prompt, "user"), parts)
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns


# ---- Folders -------------------------------------------------------------------------------------
#
# Adds a search for the data among other files, at any depth. `_split_of` sorts what it finds.

_SHARDS = ".bin", ".npy"


class _Found(NamedTuple):
    root: Path
    splits: dict[str, list[Path]]  # the files for "train", "val" and "test", where there are any
    notes: list[str]  # what to tell a user: first, where the data is from
    remote: dict[Path, Shard] = {}  # for each file, if they are the Hub's


def _walk(here: Path, entered: set[Path]) -> Iterator[Path]:
    """The files that are not hidden, nor a tokenizer's, nor the metrics of a run of ours."""
    if not here.is_dir():
        if here.name != "metrics.jsonl" or not _OUR_METRICS.match(_head(here)):
            yield here
    elif here.resolve() not in entered:  # or a link has led back
        entered.add(here.resolve())
        try:
            names = sorted(os.listdir(here))
        except OSError as error:
            raise InputError(f"cannot read a folder ({error}): allow it, or move it") from None
        for name in names:
            if not re.fullmatch(r"\..*|tokenizer(_config)?\.json", name):
                yield from _walk(here / name, entered)


def _has_fields(file: Path, how: Reading) -> bool:
    with _reading(file):
        return any(_is_whole(_parts(x, how)) for _, x in islice(_records(file, how), 10))


def _is_data(file: Path, how: Reading) -> bool:
    if _kind(file) not in _MAYBE_RECORDS:
        return _kind(file) in [".txt", *_SOURCE, *_RECORDS]
    try:
        return _has_fields(file, how)
    except InputError:  # if its start names a field it is data, and reading it reports the fault
        start = _head(file)
        with contextlib.suppress(OSError, EOFError, zlib.error), _unpacked(file) as stream:
            start = stream.read(1024)
        letters = start.decode("utf-8-sig", "ignore").replace("\0", "")  # ASCII survives UTF-16
        cells = re.split(r'[,;"\t\r\n]', letters)
        return bool(_columns(tuple(set(map(_fold, cells))), how))


def _find(path: str | None, how: Reading, shards_too: bool = True) -> _Found:
    """The shards at a path or, if there are none, its text."""
    if not path:
        return _Found(Path(), {"train": _built_in_files()}, ["the built-in corpus"])
    root = _path(path)
    _require(root.exists(), f"{path} does not exist: check `data`")
    if not root.is_dir():
        return _Found(root, {"train": [root]}, [path])

    files = list(_walk(root, set()))
    texts = [file for file in files if _is_data(file, how)]
    # A README or a LICENSE is about records or shards, and no part of them.
    main = [x for x in texts if _kind(x) in _RECORDS or not _has_word(x.stem, "read ?me|licen.e")]
    shards = [file for file in files if shards_too and file.suffix.lower() in _SHARDS]
    if shards:
        _refuse_strays(shards, main)
        taken = shards
    elif not main:  # there may be records that lack the fields, which reading them will say
        taken = [file for file in files if _kind(file) in _MAYBE_RECORDS] or texts
    else:
        taken = main if all(_kind(file) in _RECORDS for file in main) else texts
    _require(taken, f"{path} is empty of text, and of records with the wanted fields")
    return _by_split(root, files, taken, path)


def _refuse_strays(shards: list[Path], texts: list[Path]) -> None:
    """An array beside text may be anything. Shards that have a header, or nanoGPT's name, are known
    for what they are. And many shards may have a few scripts or manuals beside them."""
    rivals = [file for file in texts if _kind(file) not in _SOURCE or len(texts) >= len(shards)]
    if rivals and not any(x.name == "train.bin" or _read_header(x).vocab_size for x in shards):
        raise InputError(f"either {shards[0]} or {rivals[0]} may be the data: move one kind away")


def _by_split(root: Path, files: list[Path], taken: list[Path], source: str) -> _Found:
    """Of the `files` below a folder, those that are `taken` are its data."""
    names = [file.relative_to(root) for file in taken]
    with_a_train = {x.parent for x in chain(*map(_levels, names)) if _has_word(x.name, "train")}
    splits: dict[str, list[Path]] = {}
    for name in names:
        splits.setdefault(_named_split(name, with_a_train), []).append(root / name)
    left = sorted(set(files) - set(taken))
    skipped = f", skipping {len(left):,} such as {left[0].name}" if left else ""
    notes = [f"{source} ({len(taken):,} files{skipped})"]
    for split, fate in ("val", "held out"), ("test", "kept for `split` test"):
        if split in splits:
            notes.append(
                f"{len(splits[split])} such as {splits[split][0].relative_to(root)} {fate}"
            )
    return _Found(root, splits, notes)


def _levels(name: Path) -> list[Path]:
    return [name, *name.parents]


def _named_split(name: Path, with_a_train: Container[Path] = ()) -> str:
    """Source files and manuals have names such as test_x.py, which say nothing of splits. So of
    their paths, only a name in one of the folders that are `with_a_train` counts."""
    if _kind(name) in _SOURCE:
        return _split_of(str([x.name for x in _levels(name) if x.parent in with_a_train]))
    return _split_of(name)


# ---- From files to ids ---------------------------------------------------------------------------
#
# Adds a reader for any tokenizer and any of those files, which holds only a piece at a time. What
# it has read becomes a subclass of `Shard`, with facts about the text or the pairs.


# What is noted of each pair: the sizes of its sides in tokens, the answer's with its end; how many
# ids it takes in its shard; 1 for a record's first pair; two hashes, by one of which it is held out
# or not; and a hash of all its ids.
_PAIR = np.dtype([(x, int) for x in "prompt answer span first by_prompt by_response whole".split()])
_NO_PAIRS = np.empty(0, _PAIR)


@dataclass(frozen=True)
class _Encoded(Shard):
    """A shard that was made from text here, or by `prepare`."""

    whole_size: int  # the ids of all that was read,
    text_bytes: int  # and the bytes of their text, or zero if that is not known
    pairs: np.ndarray  # of `_PAIR`. Text has none


def _id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 65_536 else "<u4")


def _separated(pieces: Iterable[str], separator: str) -> Iterator[str | None]:
    """The pieces again, with None in the place of each separator and the line ends around it."""
    rest = ""
    after_separator = False
    for piece in pieces:
        *ended, rest = (rest + piece).split(separator)
        for text in ended:
            yield text.strip("\n") if after_separator else text.rstrip("\n")
            yield None
            after_separator = True
        if len(rest) > _PIECE:  # hand on all but the last lines, where a separator may begin
            head = rest[: -len(separator)]
            head = (head.rpartition("\n")[0] or head).rstrip("\n")
            yield head.lstrip("\n") if after_separator else head
            rest = rest[len(head) :]
            after_separator = after_separator and not head
    yield rest.lstrip("\n") if after_separator else rest


class _Reader:
    """Turns the files of one corpus into ids, and takes notes of what a user should know.

    Each answer of a chat is a pair that repeats all turns before it, so a long chat would fill the
    memory. Pairs of over `longest` tokens are therefore noted, and their ids dropped."""

    def __init__(
        self, tokenizer: Tokenizer, how: Reading, longest: float = math.inf, as_chats: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self._longest = longest
        self._as_chats = as_chats  # whether a plain prompt is the user's turn
        self.kind = ""  # "text", "pairs", "lone responses" or "chats", once that is known
        self.prompt_ends: set[bytes] = set()  # the last token of each plain prompt
        self.text_bytes = 0  # of the shard that is being read
        self._pairs = array("q")  # what is noted of that shard's pairs
        self._how = how
        self._dtype = _id_type(tokenizer.vocab_size)
        self._end = np.array(tokenizer.end, self._dtype).tobytes()
        self._separator = np.array(tokenizer.vocab_size - 1, self._dtype).tobytes()
        self._characters_checked = 0
        # By subject, so that each is said once. An argument that does nothing is likely mistyped,
        # so each has a note until it is met.
        names = f"{how.prompt_field or ''},{how.response_field or ''}".split(",")
        self.notes = {
            _fold(name): f"the field {name!r} is never read"
            for name in [how.text_field, *names]
            if name and name != "text"
        }
        if how.separator:
            self.notes["a separator"] = f"`separator` {how.separator!r} never occurs"

    def shard(self, files: list[Path]) -> _Encoded:
        self.text_bytes = 0
        self._pairs = array("q")
        content = bytearray()
        stamp = 0  # this and the size count the pairs that are dropped, too
        size = 0
        try:
            for piece in self.pieces(files):
                count = len(piece) // self._dtype.itemsize
                stamp = zlib.crc32(piece, stamp)
                size += count
                if self.kind == "text" or count <= self._longest:
                    content += piece
        except MemoryError:
            raise InputError(f"{files[0]} fills the memory: run `mode` prepare") from None
        _require(size, f"the tokenizer leaves nothing of {files[0]}: take another")
        ids = np.frombuffer(content, self._dtype)
        pairs = np.frombuffer(self._pairs, _PAIR)
        return _Encoded(
            str(files[0]), lambda i, j: ids[i:j], 0, len(ids), stamp, size, self.text_bytes, pairs
        )

    def pieces(self, files: list[Path]) -> Iterator[bytes]:
        """The bytes of all documents' ids, with an end between each two. A pair is a document."""
        pieces = chain.from_iterable(map(self._file, files))
        first_end = next(pieces, None)  # is dropped: the methods below put one before each document
        _require(first_end, f"{files[0]} is empty: `data` takes text, records, or shards")
        return pieces

    def _file(self, file: Path) -> Iterator[bytes]:
        with _reading(file):
            if _kind(file) not in _RECORDS:
                with _at(file):
                    self._is_of_kind("text")
                most = -1 if self.tokenizer.special_tokens else _PIECE  # cut through no spelling
                yield from self._documents(_lines(file, _PIECE, most))
                return
            for where, record in _records(file, self._how):
                try:
                    yield from self._record(record)
                except InputError:  # entering `_at` for each record would be slow
                    with _at(where):
                        raise

    def _documents(self, texts: Iterable[str]) -> Iterator[bytes]:
        """From the pieces of one text, which is one document unless it has separators."""
        has_begun = False
        for text in _separated(texts, self._how.separator) if self._how.separator else texts:
            if text is None:
                self.notes.pop("a separator", None)
                has_begun = False
            elif text:
                if not has_begun:
                    yield self._end
                has_begun = True
                self.text_bytes += len(text.encode())
                yield self._encode(text).tobytes()

    def _record(self, record: _Json) -> Iterator[bytes]:
        """Its text, or its pairs."""
        how = self._how
        parts = _parts(record, how)
        columns = _columns(tuple(record), how)
        if self.notes:
            for _, field in columns:
                self.notes.pop(_fold(field), None)
        # A sheet's row that has only its number is as good as empty.
        if _is_blank(parts.values() if columns and "text" not in parts else record.values()):
            return

        if "text" in parts:
            choose = "pass `text_field` text, or `prompt_field` and `response_field`"
            is_clear = how.text_field or not any(map(parts.get, ["prompt", "response", "chat"]))
            _require(is_clear, f"it has a text, and a pair or a chat too: {choose}")
            self._is_of_kind("text")
            yield from self._documents([_text(parts["text"], "the text")])
        elif _is_plain_pair(parts, how) and not self._as_chats:
            self._is_of_kind("pairs" if "prompt" in dict(columns) else "lone responses")
            sides = _text(parts["prompt"], "the prompt"), _text(parts["response"], "the response")
            prompt, response = map(self._encode, sides)
            self.prompt_ends.add(prompt[-1:].tobytes())
            yield from self._pair(prompt, self._before_end(response), sides, is_first=True)
        elif _is_whole(parts) or "chat" in parts:
            self._is_of_kind("chats")
            turns, places = _answers(parts)
            self._look_for_spellings(str(turns))
            # A chat is held out whole, so all its pairs go by all that it asks, or by all it has.
            said = [(turn["role"], turn.get("content")) for turn in turns]
            sides = str([words for words in said if words[0] != "assistant"]), str(said)
            for place in places:
                ids = _encode_chat(turns[:place], turns[place], self.tokenizer)
                prompt, response = (np.array(side, self._dtype) for side in ids)
                yield from self._pair(prompt, response, sides, is_first=place == places[0])
        else:
            raise _lacking(record, how)

    def _is_of_kind(self, kind: str) -> None:
        if kind != self.kind:
            _require(not self.kind, f"the data mixes {self.kind} with {kind}: give one")
            is_used = kind == "text" or not self._how.separator
            _require(is_used, "`separator` has no effect on pairs: leave it out")
            self.kind = kind

    def _encode(self, text: str) -> np.ndarray:
        tokenizer = self.tokenizer
        ids = tokenizer.encode(text).astype(self._dtype, copy=False)
        if self._characters_checked < _PIECE and isinstance(tokenizer, _Subwords):
            self._characters_checked += len(text)
            if tokenizer.end not in ids and tokenizer.decode(ids) != text:  # an end has no text
                self.notes["a loss"] = "the text does not survive this tokenizer unchanged"
        self._look_for_spellings(text)
        return ids

    def _look_for_spellings(self, text: str) -> None:
        tokenizer = self.tokenizer
        if tokenizer.special_tokens:
            return
        if _ENDS[0] in text and _ENDS[0] in text.split("\n"):
            self.notes["an end"] = f"{_ENDS[0]} stays text, unless you pass it as `separator`"
        spelling = isinstance(tokenizer, _Subwords) and tokenizer.spelling.search(text)
        if spelling:
            self.notes["a spelling"] = f"{spelling[0]} is a token only with `special_tokens`"

    def _before_end(self, response: np.ndarray) -> np.ndarray:
        """A response may spell its end token, and rows add their own."""
        if not self.tokenizer.special_tokens or self.tokenizer.end not in response:
            return response
        place = response.tolist().index(self.tokenizer.end)
        goes_on = self.tokenizer.decode(response[place:]).strip()
        _require(not goes_on, "its response goes on after its end token: mend it")
        return response[:place]

    def _pair(
        self, prompt: np.ndarray, response: np.ndarray, sides: tuple[str, str], is_first: bool
    ) -> tuple[bytes, bytes]:
        """An end, and the pair's ids. The texts in `sides` decide whether it is held out."""
        ids = prompt.tobytes() + self._separator + response.tobytes()
        question, answer = sides
        hashes = _crc(question or answer), _crc(answer), _hash(ids)
        size = len(prompt) + 1 + len(response)
        span = size + 1 if size <= self._longest else 1  # with the end, which is never dropped
        self._pairs.extend([len(prompt), len(response) + 1, span, is_first, *hashes])
        return self._end, ids


# ---- Pairs ---------------------------------------------------------------------------------------
#
# Adds `Pairs`, to be used in the place of `Rows`. A task is taught by *pairs* of a prompt and a
# response, each in a row of its own. In a shard the mask's id, which no text has, separates them:
#
#     in the shard    2 + 3 = | 5 end 9 + 8 = | 1 7 end ...
#     as rows         2 + 3 = 5 end end end
#                     9 + 8 = 1 7   end end
#
# The prompt is *given*: never masked, and never scored. The ends are scored like the response, and
# that is how a model that fills a whole row learns how long an answer is. To find where the answer
# begins, it needs a *mark* such as = above. Prompts that have none get an end token for one,
# and so do empty prompts: RoPE knows only distances, so nothing else shows where a row starts.


def _sizes(pairs: np.ndarray) -> np.ndarray:
    """Of each pair, in ids, with its separator and its end."""
    return pairs["prompt"] + 1 + pairs["answer"]


def _noted(shards: Iterable[Shard]) -> np.ndarray:
    """What is noted of the shards' pairs."""
    return np.concatenate([_NO_PAIRS, *(x.pairs for x in shards if isinstance(x, _Encoded))])


def _joined(shards: list[Shard], end: int) -> np.ndarray:
    """The shards' ids, in which each last pair has its end too."""
    return np.concatenate([np.insert(shard.tokens(), shard.size, end) for shard in shards])


class Pairs:
    """An epoch has each pair that fits in `length` once, and `left_out` counts the others. By
    default all fit, and rows are as long as the longest needs. With `marked`, each prompt ends in
    the end token.

    `prompts` and `answers` are the pairs' sizes in tokens, an answer's with one end.
    """

    def __init__(
        self,
        shards: list[Shard],
        tokenizer: Tokenizer,
        length: int | None = None,
        block_size: int = 0,
        seed: int = 0,
        marked: bool = False,
    ) -> None:
        pairs = _noted(shards)
        _require(len(pairs), "`shards` must be those of a corpus of pairs")
        ids = _joined(shards, tokenizer.end)
        is_separator = ids == tokenizer.vocab_size - 1
        self._ids = np.where(is_separator, tokenizer.end, ids) if marked else ids[~is_separator]
        prompts = pairs["prompt"] + 1 if marked else pairs["prompt"]
        sizes = prompts + pairs["answer"]
        if length is None:
            length = int(sizes.max())
            length += -length % (block_size or 1)
        is_kept = pairs["span"] > 1  # of the others, the shard has only the end
        fits = is_kept & (sizes <= length)
        spans = np.where(is_kept, sizes, 1)
        self._starts = (spans.cumsum() - spans)[fits]
        self.prompts = prompts[fits]
        self.answers = pairs["answer"][fits]
        self.left_out = len(pairs) - len(self)

        self._length = length
        self._block_size = block_size or length
        self._seed = seed
        self._order = functools.lru_cache(2)(self._shuffle)

    def __len__(self) -> int:
        return len(self._starts)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, 2, epoch]).permutation(len(self))

    def which(self, numbers: Iterable[int]) -> list[int]:
        """The pairs that stand at these places of the sequence."""
        places = (divmod(int(number), len(self)) for number in numbers)
        return [self._order(epoch)[place] for epoch, place in places]

    def take(self, numbers: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and which of their tokens are given: the prompt, and blocks after the end."""
        pairs = np.array(self.which(numbers), int)[:, None]  # (B, 1)
        places = np.arange(self._length)  # (L,)
        in_prompt = places < self.prompts[pairs]  # (B, L)
        end_place = self.prompts[pairs] + self.answers[pairs] - 1  # (B, 1)
        rows = self._ids[self._starts[pairs] + np.minimum(places, end_place)]  # the end repeats
        in_later_block = places // self._block_size > end_place // self._block_size
        return rows.astype(np.int32), in_prompt | in_later_block

    def questions(self, numbers: Iterable[int], mask_id: int) -> np.ndarray:
        """The rows, with all but their prompts masked."""
        numbers = list(numbers)
        rows, _ = self.take(numbers)
        in_prompt = np.arange(self._length) < self.prompts[self.which(numbers)][:, None]
        return np.where(in_prompt, rows, mask_id)


def _some(shards: list[Shard], chosen: np.ndarray, end: int) -> list[Shard]:
    """The chosen ones of the shards' pairs."""
    if not chosen.any():
        return []
    pairs = _noted(shards)
    ids = _joined(shards, end)[np.repeat(chosen, pairs["span"])]
    size = len(ids) - 1
    return [_Encoded(shards[0].name, lambda i, j: ids[i:j], 0, size, 0, size, 0, pairs[chosen])]


def _hashed_tenth(pairs: np.ndarray, are_chats: bool) -> np.ndarray:
    """Which pairs to hold out: those of the tenth of the prompts with the lowest hashes. So no
    prompt is on both sides, and the order of the file makes no difference. But a prompt with a
    large part of the responses is a task, which must not go unlearnt: there the responses decide.

    Chats are weighed too, so that it is a tenth of them however often each is asked."""
    prompts, asked, counts = np.unique(pairs["by_prompt"], return_inverse=True, return_counts=True)
    is_task: ArrayLike = len(prompts) < min(10, len(np.unique(pairs["by_response"])))
    if are_chats:
        is_task = counts[asked] > len(pairs) / 25
    hashes = np.where(is_task, pairs["by_response"], pairs["by_prompt"])
    distinct, ranks = np.unique(hashes, return_inverse=True)
    weights = np.bincount(ranks, pairs["first"]) if are_chats else np.ones(len(distinct))
    tenth = bisect_right(weights.cumsum(), weights.sum() / 10)
    most = bisect_right(np.bincount(ranks, _sizes(pairs)).cumsum(), 16_000_000)  # tokens
    at_least = min(1, len(distinct) - 1)
    return ranks < max(min(tenth, most), at_least)


# ---- Shards with headers -------------------------------------------------------------------------
#
# Adds NumPy's and llm.c's shards, wider ids, and `prepare`, which writes ours. `_open_shard` reads
# them all, once it is told their type and the header's size.

_HEADER_BYTES = 1024
_PREPARED = 0x4D4C444D, 1  # "MDLM", and the format's version
_LLM_C = {(20240520, 1): 50_258, (20240801, 7): 128_257}  # GPT-2's and Llama 3's ids, and a mask


class _Header(NamedTuple):
    """The first of a header's 256 int32. llm.c writes three, and `prepare` all. An older `prepare`
    left the last three zero."""

    magic: int
    version: int
    size: int  # in ids
    vocab_size: int  # or zero, if the file has no header that we know
    tokenizer_crc: int = 0  # the CRC-32 of the tokenizer's spec
    end_plus_one: int = 0
    text_bytes: int = 0  # or zero, if they are too many
    special_tokens: int = 0  # 1, if a special token's spelling became that token


def _read_header(file: Path) -> _Header:
    header = _Header(*np.frombuffer(_head(file).ljust(32), "<u4", 8).tolist())
    return header if header[:2] == _PREPARED else _Header(*header[:3], _LLM_C.get(header[:2], 0))


def _read_layout(file: Path, token_dtype: str | None) -> tuple[np.dtype, int]:
    """The type of a shard's ids, and the bytes before the first. `token_dtype` is for bare ones."""
    header = _read_header(file)
    if header.magic not in _MAGIC:
        if not token_dtype and _looks_wider(file):
            guess = "uint32" if np.fromfile(file, "<u4", 32_768)[1::2].any() else "int64"
            raise InputError(f"{file} looks like wider ids: if so, pass `token_dtype` {guess}")
        return np.dtype(token_dtype or "uint16").newbyteorder("<"), 0

    if header.magic == _MAGIC[0]:
        with _reading(file):
            ids = np.load(file, mmap_mode="r", allow_pickle=False)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(f"{file} holds {ids.dtype} {ids.shape}: save one row of integers")
        dtype, offset, size = ids.dtype, ids.offset, len(ids)
    else:
        is_shard = header.magic not in _MAGIC[-2:]
        _require(is_shard, f"{file} is llm.c's evaluation data or optimizer state: move it away")
        later = f"{file} has the unknown format version {header.version}: update flat-mdlm"
        _require(header.vocab_size, later)
        dtype, offset, size = _id_type(header.vocab_size), _HEADER_BYTES, header.size
    is_whole = file.stat().st_size == offset + size * dtype.itemsize
    _require(is_whole, f"{file} is cut short, or longer than its header says: replace it")
    return dtype, offset


def _open_any_shard(file: Path, token_dtype: str | None) -> Shard:
    shard = _open_shard(file, *_read_layout(file, token_dtype))
    text_bytes = _read_header(file).text_bytes
    return _Encoded(**vars(shard), whole_size=shard.size, text_bytes=text_bytes, pairs=_NO_PAIRS)


def _tokenizer_of(
    files: Iterable[Path], tokenizer: Tokenizer | None
) -> tuple[Tokenizer | None, int]:
    """The tokenizer and the vocabulary that the shards' headers say, if they agree."""
    headers = {_read_header(file)._replace(size=0, text_bytes=0): file for file in files}
    size = None
    for header, file in headers.items():
        if not header.vocab_size:
            continue
        size = size or header.vocab_size
        _require(size == header.vocab_size, f"{file} has another vocabulary than the rest")
        if header[:2] == _PREPARED:  # the tokenizer that is named, or else the one beside the shard
            is_bytes = header.tokenizer_crc == _crc("bytes")
            tokenizer = tokenizer or load_tokenizer("bytes" if is_bytes else f"{file.parent}/")
            is_same = header.tokenizer_crc == _crc(tokenizer.spec)
            _require(is_same, f"{file} is from another tokenizer: prepare it again")
            end = header.end_plus_one - 1 if header.end_plus_one else None
            special = tokenizer.special_tokens or header.special_tokens == 1
            changes = {"end": end, "special_tokens": special}
            tokenizer = stored_tokenizer(tokenizer.stored() | changes)
        if tokenizer and size != tokenizer.vocab_size:
            whose = {50_258: "GPT-2's", 128_257: "Llama 3's"}.get(size, "a")
            found = f"the header of {file} says {whose} vocabulary of {size:,} ids"
            raise InputError(
                f"{found}, and `tokenizer` has {tokenizer.vocab_size:,}: pass that one"
            )
    return tokenizer, size or (tokenizer.vocab_size if tokenizer else _BARE_VOCAB_SIZE)


def _write_shard(
    file: Path,
    pieces: Iterator[bytes],
    enough: int,
    reader: _Reader,
    progress: Callable[[int], object],
) -> int:
    """Takes the reader's pieces until it has `enough` ids, and returns how many it has."""
    tokenizer = reader.tokenizer
    id_bytes = _id_type(tokenizer.vocab_size).itemsize
    size = 0
    with file.open("wb") as shard:
        shard.seek(_HEADER_BYTES)
        for piece in pieces:
            added = shard.write(piece) // id_bytes
            progress(added)
            size += added
            if size >= enough:
                break
        header = _Header(
            *_PREPARED,
            size=size,
            vocab_size=tokenizer.vocab_size,
            tokenizer_crc=_crc(tokenizer.spec),
            end_plus_one=tokenizer.end + 1,
            text_bytes=reader.text_bytes if reader.text_bytes < 2**32 else 0,
            special_tokens=int(tokenizer.special_tokens),
        )
        shard.seek(0)
        np.array(header, "<u4").tofile(shard)
    reader.text_bytes = 0
    return size


def prepare(
    path: str | None,
    tokenizer: Tokenizer,
    out: str,
    shard_size: int = 100_000_000,
    progress: Callable[[int], object] = lambda tokens: None,
    how: Reading | None = None,
) -> tuple[int, str]:
    """Streams text into an empty folder of shards, named by split. They appear when all are whole.
    Returns the token count, and what was read."""
    how = how or Reading()
    found = _find(path, how, shards_too=False)
    reader = _Reader(tokenizer, how)

    # The files move in from a hidden folder. `out` is never replaced: a shell may stand in it.
    folder = _path(out).resolve()
    is_empty = not folder.is_file() and not any(folder.glob("[!.]*"))
    _require(is_empty, f"{out} is not an empty folder: choose another `out`")
    home = folder if folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    total = 0
    with tempfile.TemporaryDirectory(prefix=".partial", dir=home) as work:
        for split, files in found.splits.items():
            name = "tokens" if [*found.splits] == ["train"] else split
            pieces = reader.pieces(files)
            _require(
                reader.kind == "text", "pairs need no `mode` prepare: train on them as they are"
            )
            for number, first in enumerate(pieces):  # a shard takes its other pieces itself
                file = Path(work, f"{name}_{number:06}.bin")
                total += _write_shard(file, chain([first], pieces), shard_size, reader, progress)
        if isinstance(tokenizer, _Subwords):  # for `load_tokenizer` to find
            Path(work, "tokenizer.json").write_text(tokenizer.spec, "utf-8")
            settings = {"chat_template": tokenizer.chat_template, **tokenizer.token_names}
            Path(work, "tokenizer_config.json").write_text(json.dumps(settings))
        folder.mkdir(exist_ok=True)
        for file in Path(work).iterdir():
            file.rename(folder / file.name)
    return total, "; ".join([*found.notes, *reader.notes.values()])


# ---- The corpus ----------------------------------------------------------------------------------
#
# Adds `open_corpus`, which is `open_plain` for all of the above, and a subclass of `PlainCorpus`.
# What is named as held out is never trained on, and what was trained on is never scored as held
# out. For the second, a checkpoint keeps these keys:
#
#     data            the corpus's fingerprint, and
#     hashed          the rule that splits its pairs. With the same two, the same part is held out
#     trained_on      *signs* of all that it has trained on: hashes of each file's first 64 KiB, and
#                     of the pairs that a held-out file repeats
#     trained_before  those of them that it had before it came to this corpus
#     fields          the fields of the records, if they were named

CORPUS_KEYS = "data", "hashed", "trained_on", "trained_before", "fields"


@dataclass
class Corpus(PlainCorpus):
    """A shard has a `size` and `tokens()`. Text and pairs, too, are held as shards."""

    instruct: list[Shard]  # shards that the curriculum mixes in
    is_text: bool  # whether it was read from text or records, and not from shards
    source: str  # where it comes from, in words, and what a user should know of it
    longest_pair: int  # in tokens, with its end and without a mark. For text it is 0
    is_chat: bool  # whether its pairs came from chats
    needs_mark: bool  # whether it has plain prompts that are empty, or do not all end in one token
    is_unprompted: bool  # whether all of them are empty
    is_same: bool  # whether it is the checkpoint's own corpus, and split as that was

    def count_bytes(self, shards: list[Shard]) -> float:
        """The size of these shards' text. What a tokenizer loses is spread evenly over a shard."""
        if self.tokenizer is None:
            return 0
        spelt = functools.cache(functools.partial(_count_bytes, self.tokenizer))
        total = 0.0
        for x in shards:
            size: float = spelt(x.read, x.start, x.stop)
            if isinstance(x, _Encoded) and x.text_bytes:
                size *= x.text_bytes / spelt(x.read, 0, x.whole_size)
            total += size
        return total


def _count_bytes(
    tokenizer: Tokenizer, read: Callable[[int, int], np.ndarray], start: int, stop: int
) -> int:
    """The UTF-8 length of the text that these ids spell."""
    if tokenizer.spec == "bytes":
        return int(np.count_nonzero(read(start, stop) < 256))
    total = 0
    while start < stop:
        for cut in range(start + _PIECE, start + _PIECE + 4):  # do not cut through a character
            text = tokenizer.decode(read(start, min(cut, stop)))
            if not text.endswith("\ufffd"):
                break
        total += len(text.encode())
        start = cut
    return total


def open_corpus(
    path: str | None,
    tokenizer: Tokenizer | None = None,
    token_dtype: str | None = None,
    hf_dataset: str | None = None,
    how: Reading | None = None,
    held_out: str = "val",
    *,
    scoring: bool = False,
    learnt: _Json | None = None,
    longest: float = math.inf,
) -> Corpus:
    """The shards at `path` or, if there are none, its text. A dataset downloads to `path`. Pairs
    of over `longest` tokens are only counted.

    With `held_out` "test", the corpus has the test files as its `val`. `learnt` is the `info` of a
    checkpoint that is to train on or, with `scoring`, to be scored: `val` is empty if it would come
    from a file that the checkpoint has trained on. Scoring reads records as the checkpoint's run
    did, and takes a lone file whose name is a held-out split's as all `val`."""
    how = how or Reading()
    learnt = learnt or {}
    if scoring and path and not any(how) and "fields" in learnt:
        its_way = Reading(**learnt["fields"])
        if any(_kind(x) in _RECORDS and _has_fields(x, its_way) for x in _walk(_path(path), set())):
            how = its_way
    found = _find_on_hub(hf_dataset, path, token_dtype) if hf_dataset else _find(path, how)
    is_named = scoring and found.root.is_file() and _named_split(Path(found.root.name)) != "train"
    if is_named:
        held_out = "val"
    has_split = held_out == "val" or held_out in found.splits
    _require(has_split, f"{found.notes[0]} has no files named {held_out}")

    # 1. The shards of each split.
    files = list(chain(*found.splits.values()))
    reader = _Reader(tokenizer or Tokenizer(), how, longest, scoring and learnt.get("chat", False))
    splits: dict[str, list[Shard]] = {"train": []}
    instruct: list[Shard] = []
    if files[0].suffix.lower() in _SHARDS:
        _require(not reader.notes, "shards have no fields and no separator: leave those flags out")
        for split, named in found.splits.items():
            splits[split] = [found.remote.get(x) or _open_any_shard(x, token_dtype) for x in named]
        splits["train"], instruct = _without_instructions(splits["train"], found.root)
        tokenizer, vocab_size = _tokenizer_of(filter(Path.exists, files), tokenizer)
    else:
        _require(not token_dtype, "`token_dtype` has no effect on text: leave it out")
        splits |= {split: [reader.shard(named)] for split, named in found.splits.items()}
        tokenizer = reader.tokenizer
        vocab_size = tokenizer.vocab_size
    pairs = _noted(chain(*splits.values()))
    empty = np.count_nonzero(pairs["answer"] == 1)
    if empty:
        found.notes.append(f"{empty:,} of the answers are empty")

    # 2. The named split, or else a tenth.
    train = splits["train"]
    val = splits.get(held_out, [])
    stored: _Json = {"fields": how._asdict()} if any(how) and not how.separator else {}
    if not len(pairs):
        train, val = (train, val) if val else _hold_out(train)
        stored["data"] = _fingerprint(train, instruct, val)
    else:
        stored["data"] = _fingerprint_of_pairs(train, val)
        stored["hashed"] = "by all that is asked" if reader.kind == "chats" else True

    # 3. What the checkpoint knows already. Of its own corpus, that is what it knew before.
    signs = _signs(found, held_out)
    train_files = found.splits.get("train", [])
    is_own = stored["data"] == learnt.get("data")
    if held_out not in found.splits:
        is_own &= stored.get("hashed") == learnt.get("hashed")
    known = set(learnt.get("trained_before" if is_own else "trained_on", []))
    if is_named and stored["data"] != learnt.get("data"):
        found.notes.append("held out whole, by its name")
        train, val = [], splits["train"]
    if "data" in learnt and "trained_on" not in learnt and not is_own:
        # It kept no list. But it held out other pairs than these, and no source file or manual.
        is_cut = len(pairs) and learnt.get("pairs") and not val
        suspects = (x for x in found.splits.get(held_out, []) if _kind(x) in _SOURCE)
        known.update(map(signs.get, train_files if is_cut else suspects))
    stored["trained_before"] = sorted(known)
    stored["trained_on"] = sorted(known | {signs[file] for file in train_files})

    # 4. None of that is held out.
    if len(pairs):
        in_named = _noted(splits.get("val", []) + splits.get("test", []))["whole"]
        stored["trained_on"] += np.intersect1d(in_named, _noted(train)["whole"]).tolist()
        train, val = _split_pairs(train, val, reader, known)
    seen = [file for file in found.splits.get(held_out, train_files) if signs[file] in known]
    if seen:
        found.notes.append(
            f"the checkpoint may have trained on {seen[0]}, so nothing is held out. To validate, "
            f"put a file that is new to it, with val in its name, in a folder with the data"
        )
        train, val = train + val if scoring or held_out not in found.splits else train, []

    return Corpus(
        train,
        val,
        vocab_size,
        tokenizer,
        stored,
        instruct,
        is_text=bool(reader.kind),
        source="; ".join([*found.notes, *reader.notes.values()]),
        longest_pair=int(_sizes(pairs).max(initial=1)) - 1,
        is_chat=reader.kind == "chats",
        needs_mark=len(reader.prompt_ends) > 1 or b"" in reader.prompt_ends,
        is_unprompted=reader.prompt_ends == {b""},
        is_same=is_own,
    )


def _signs(found: _Found, held_out: str) -> dict[Path, int]:
    """A number for each file, by which a checkpoint knows it again. A held-out file must not have
    the sign of one that is trained on."""
    signs = {}
    for file in chain(*found.splits.values()):
        signs[file] = found.remote[file].stamp if found.remote else _sign(file)
    trained = {signs[file]: file for file in found.splits.get("train", [])}
    for file in found.splits.get(held_out, []):
        original = trained.get(signs[file])
        _require(not original, f"{file} is held out, but begins as {original} does: remove one")
    return signs


def _without_instructions(shards: list[Shard], root: Path) -> tuple[list[Shard], list[Shard]]:
    """The plain shards, and the instruction shards. Those alone are the data itself."""
    plain: list[Shard] = []
    instruct: list[Shard] = []
    for shard in shards:
        is_instruction = _has_word(Path(shard.name).relative_to(root), _INSTRUCTION)
        (instruct if is_instruction else plain).append(shard)
    return (plain, instruct) if plain else (instruct, [])


def _fingerprint_of_pairs(train: list[Any], val: list[Any]) -> int:
    """Checkpoints have it in the form of a text's: with no `val`, as if the last tenth of the
    records were cut off, and the end at the cut went to neither side."""
    train, val = ([replace(x, stop=x.whole_size) for x in shards] for shards in (train, val))
    if not val:
        (shard,) = train
        records = shard.pairs["first"].cumsum()
        cut = int(_sizes(shard.pairs[records <= records[-1] - records[-1] // 10]).sum())
        train = [replace(shard, stop=cut - 1)]
        val = [replace(shard, start=cut)] if cut < shard.stop else []
    return _fingerprint(train, [], val)


def _split_pairs(
    train: list[Shard], val: list[Shard], reader: _Reader, known: set[int]
) -> tuple[list[Shard], list[Shard]]:
    """The pairs to train on, and those to score, which are neither among them nor `known`."""
    end = reader.tokenizer.end
    if not val:
        is_held = _hashed_tenth(_noted(train), are_chats=reader.kind == "chats")
        val = _some(train, is_held, end)
        train = _some(train, ~is_held, end)

    is_repeat = np.isin(_noted(val)["whole"], np.append(_noted(train)["whole"], [*known]))
    if is_repeat.any():
        reader.notes["a repeat"] = f"{is_repeat.sum():,} pairs are trained on, so not held out"
        train = train or _some(val, is_repeat, end)
        val = _some(val, ~is_repeat, end)
    return train, val


# ---- The curriculum ------------------------------------------------------------------------------
#
# Adds instruction shards and a stage of longer rows, by drawing on several `Rows`.


class Curriculum:
    """The rows of every step of a run.

    Instruction shards give none of them until 25/85 of the run, and a fraction that rises to
    `sft_share` at 65/85. From `long_from_step`, a step has half as many rows of twice the length.
    Such a run draws long rows from its start, and cuts them in two until then. So it has one
    shuffle, and an epoch sees each token once.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        vocab_size: int,
        seed: int,
        batch_size: int,
        total_steps: int,
        sft_share: float,
        long_from_step: int,
    ) -> None:
        self._seed = seed
        self._length = length
        stretch = 2 if long_from_step < total_steps else 1
        self._batch_size = batch_size // stretch  # in the rows that are drawn
        self._total_steps = total_steps
        self._long_from = long_from_step
        self._share = sft_share if corpus.instruct else 0.0
        kind: Callable[..., Rows] = Rows
        for shard in corpus.train + corpus.instruct + corpus.val:
            if isinstance(shard, _HubShard):
                kind = _FetchedRows
            else:
                _check_ids(shard, vocab_size)
        self._plain = kind(corpus.train, stretch * length, vocab_size, seed)
        self._instruct = kind(corpus.instruct, stretch * length, vocab_size, seed)

    def _instruction_rows(self, step: int) -> float:
        """How many came before this step: the area under the ramp."""
        start = self._total_steps * 25 / 85
        end = self._total_steps * 65 / 85
        rising = min(max(step, start), end) - start
        area = rising**2 / (2 * (end - start)) + max(step - end, 0)
        return self._share * self._batch_size * area

    def take(self, step: int, rank: int = 0, ranks: int = 1) -> np.ndarray:
        """One rank's slice of a step's rows."""
        size = self._batch_size
        before = int(self._instruction_rows(step))
        after = int(self._instruction_rows(step + 1))
        plain = range(step * size - before, (step + 1) * size - after)
        rows = [(self._plain, number) for number in plain]
        rows += [(self._instruct, number) for number in range(before, after)]
        if after > before:  # a row's place in the batch goes with its noise, so theirs must vary
            shift = np.random.default_rng([self._seed, 6, step]).integers(size)
            rows = rows[shift:] + rows[:shift]
        mine = rows[rank * size // ranks : (rank + 1) * size // ranks]
        drawn = np.array([source._row(number) for source, number in mine], np.int32)
        return drawn if step >= self._long_from else drawn.reshape(-1, self._length)


def _check_ids(shard: Shard, vocab_size: int) -> None:
    """`Rows` checks each row. This look finds most such faults before a run has begun."""
    ids = _glimpse(shard.read, shard.stop)
    _require(ids.min() >= 0, f"{shard.name} holds the id {ids.min()}: check `token_dtype`")
    largest = int(ids.max())
    fits = 50_258 if _BARE_VOCAB_SIZE <= largest < 50_257 else largest + 2  # GPT-2's, and a mask
    found = f"{shard.name} holds the id {largest}, outside a vocabulary of {vocab_size}"
    _require(largest < vocab_size, f"{found}: check `token_dtype`, or pass `vocab_size` {fits}")


# ---- Loading any model ---------------------------------------------------------------------------
#
# Adds `read_checkpoint` for a folder, for the Hub, and for a model that transformers saved.

_INDEX = "model.safetensors.index.json"  # in which transformers lists the files of a large model


def read_info(file: str | Path) -> _Json:
    """A file's `info`, without reading its tensors. Another program's file has an empty one."""
    with _open_safetensors(_path(file)) as (_, info):
        info.pop("tensors_crc", None)
        return info


def load_checkpoint(
    name: str | Path, check: Callable[[_Json], object] | None = None
) -> tuple[_Arrays, _Json]:
    """From a file, a folder or a Hub repository: a run's newest checkpoint, or else a model.

    For a model that transformers saved, `info` has the tokenizer, and config.json as "settings".
    `check(settings)` may refuse such a model, by raising, before any weight is fetched or read.
    """
    source = str(name)
    path = _path(name)
    if path.is_file():
        return read_checkpoint(path)
    names, fetch = _hub_model(source) if _is_hub_name(source) else (_names_in(path), lambda _: path)

    saved = _newest_first(names)
    models = sorted(x for x in names if re.fullmatch(r"[^./][^/]*\.safetensors", x))
    if "model.safetensors" in models:
        models = ["model.safetensors"]
    if not saved and "config.json" in names and not _is_ours(path / "model.safetensors"):
        return _load_transformers(source, names, models, fetch, check)
    _require(saved or models, f"there is no checkpoint at {name}: check `checkpoint`")
    _require(saved or len(models) == 1, f"{name} has several models, {models}: give one file")
    file = (saved or models)[0]
    return read_checkpoint(fetch([file]) / file)


def _is_ours(file: Path) -> bool:
    try:
        return bool(read_info(file))
    except InputError:  # which is reported after the settings are checked
        return False


def _load_transformers(
    source: str,
    names: list[str],
    models: list[str],
    fetch: Callable[[list[str]], Path],
    check: Callable[[_Json], object] | None,
) -> tuple[_Arrays, _Json]:
    folder = fetch([*_TOKENIZER_FILES, _INDEX])
    info = {"settings": _read_json(folder / "config.json")}
    if check:
        check(info["settings"])

    # Other files of weights may be an adapter's, or left from an earlier model.
    files = [name for name in models if name.startswith("model")]
    if _INDEX in names:
        file_of = _read_json(folder / _INDEX).get("weight_map")
        if not isinstance(file_of, dict):
            raise InputError(f"{source} has no weight_map in its {_INDEX}: replace it")
        files = list(map(str, file_of.values()))
    _require(files, f"{source} has no model.safetensors, and pickles are never read: convert it")

    if "tokenizer.json" in names:
        info |= load_tokenizer(f"{folder.absolute()}").stored()
    arrays: _Arrays = {}
    for file in sorted(set(files)):
        _require(file in names, f"{source} lacks {file}, which its index lists: fetch it")
        some, own_info = read_checkpoint(fetch([file]) / file)
        arrays |= some
    return arrays, own_info or info


# ---- The Hub: calls, and downloads ---------------------------------------------------------------
#
# Adds the Hugging Face Hub as a source of files, with subclasses of `Shard` and `Rows` for shards.
# Only a name on the Hub causes network traffic.

_Result = TypeVar("_Result")

_PAUSES = 1, 2, 4, 8  # seconds between the tries of one call
_PATIENCE = 60  # seconds with no byte moving, after which a request has stalled. hf_xet has its own


class _OutOfReach(InputError):
    pass


def _is_hub_name(name: str) -> bool:
    """Only `owner/name`, and not if that could be a mistyped path."""
    is_file = name.endswith((".json", ".safetensors")) or Path(name.split("/")[0]).exists()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_file


def _limit_waits() -> None:
    """The library's own client waits for ever, and some calls ask for that by themselves. A client
    of the user's, with a limit, is kept."""
    from huggingface_hub import utils

    def limit(request: Any) -> None:
        if request.extensions["timeout"]["read"] is None:
            request.extensions["timeout"] = utils.httpx.Timeout(_PATIENCE).as_dict()

    client = utils.get_session()
    if client.timeout.read is None:
        hooks = {"request": [*client.event_hooks["request"], limit]}
        utils.set_client_factory(
            lambda: utils.httpx.Client(event_hooks=hooks, follow_redirects=True, timeout=_PATIENCE)
        )


def _hub(repo: str, call: Callable[["HfApi"], _Result]) -> _Result:
    """call(api), tried again after a passing failure, which the library does only for some calls.
    Its messages can quote the request's headers, and so the token: they are never passed on."""
    from huggingface_hub import HfApi, constants, errors, utils

    _limit_waits()
    pauses = [] if constants.HF_HUB_OFFLINE else list(_PAUSES)
    while True:
        began = time.monotonic()
        try:
            return call(HfApi())
        except errors.HFValidationError:
            raise InputError(f"{repo} is no name of a repository: write it as owner/name") from None
        except (utils.httpx.HTTPError, OSError, RuntimeError) as error:  # the last is hf_xet's
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            in_words = re.findall(r"client error \((\d+)", str(error))  # as hf_xet says it
            status = response.status_code if response else max(map(int, in_words), default=0)
            if 400 <= status < 500 and status not in (408, 429):  # a time-out, a rate limit
                raise InputError(
                    f"{repo} gets {status} from the Hub: {_cause(error, status)}"
                ) from None
            if not pauses:
                why = status or getattr(error, "strerror", None) or type(error).__name__
                raise _OutOfReach(f"{repo} is out of reach on the Hub ({why}): try later") from None
            if time.monotonic() - began >= _PATIENCE:  # a call that has stalled gets one more try
                del pauses[1:]
            pause = pauses.pop(0)
            if response and status == 429:  # one of two headers says how long to wait
                said = response.headers.get("Retry-After") or response.headers.get("RateLimit", "")
                pause = max([pause, *map(int, re.findall(r"(?:^|\bt=)(\d{1,5})\b", said))])
            time.sleep(pause)


def _cause(error: Exception, status: int) -> str:
    said = getattr(error, "server_message", None)
    if status == 402:
        return "the account's allowance is spent: see its billing page"
    if status != 403:
        return "check the name, and that HF_TOKEN or `hf auth login` gives access"
    if not said:  # hf_xet, which moves large files, does not pass the Hub's words on
        return "the account's storage is full, or else HF_TOKEN has lost its access"
    if re.search("storage|quota", said, re.IGNORECASE):
        return "the account's storage is full: free some, or buy more"
    return "the token lacks the right: give HF_TOKEN one that may write, or that has access"


class _HubFile(NamedTuple):
    size: int
    git_hash: str
    lfs_hash: str | None  # if Git LFS keeps the content

    def is_same_as(self, file: Path) -> bool:
        digest = hashlib.sha256() if self.lfs_hash else hashlib.sha1(b"blob %d\0" % self.size)
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, lambda: digest).hexdigest()
        return found == (self.lfs_hash or self.git_hash)


def _listing(api: "HfApi", repo: str, **where: Any) -> dict[str, _HubFile]:
    """A repository's files, by their paths."""
    tree: Iterable[Any] = api.list_repo_tree(repo, recursive=True, **where)
    files = (entry for entry in tree if hasattr(entry, "size"))  # the others are folders
    return {x.path: _HubFile(x.size, x.blob_id, x.lfs and x.lfs.sha256) for x in files}


def _download(repo: str, names: list[str]) -> Path:
    """The folder of the library's cache that now has those of these files that the model has."""
    return Path(_hub(repo, lambda api: api.snapshot_download(repo, allow_patterns=names)))


def _hub_model(repo: str) -> tuple[list[str], Callable[[list[str]], Path]]:
    """The names of a repository's files, and a function that fetches some and returns their folder.
    Offline, the library's cache is used."""
    from huggingface_hub import snapshot_download

    try:
        names = _hub(f"{repo}, which is no folder here,", lambda api: api.list_repo_files(repo))
    except _OutOfReach:
        with contextlib.suppress(FileNotFoundError):
            folder = Path(snapshot_download(repo, allow_patterns=[], local_files_only=True))
            if any(folder.rglob("*.safetensors")):
                return _names_in(folder), lambda _: folder
        raise
    return names, functools.partial(_download, repo)


class _HubShard(Shard):
    """Its first read waits for its download."""

    def fetch(self) -> threading.Thread:
        """Starts that in the background."""

        def try_now() -> None:
            with contextlib.suppress(InputError, OSError):  # reading tries again, and reports
                self.read(0, 0)

        thread = threading.Thread(target=try_now, daemon=True)
        thread.start()
        return thread


class _FetchedRows(Rows):
    """An epoch takes the shards in a random order, and shuffles the rows within each *window* of
    up to four. A row waits for its own window, while the next downloads."""

    def __init__(self, shards: list[Shard], length: int, vocab_size: int, seed: int) -> None:
        super().__init__(shards, length, vocab_size, seed)
        self._windows = functools.lru_cache(2)(self._plan_windows)
        self._fetch = functools.cache(_HubShard.fetch)

    def _plan_windows(self, epoch: int) -> tuple[list[Rows], list[int]]:
        """Window i has the rows edges[i]..edges[i + 1]."""
        first, *others = self._shards  # a run starts on the first
        np.random.default_rng([self._seed, 7, epoch]).shuffle(others)
        shards = [first, *others]
        width = min(4, math.ceil(len(shards) / 4))
        groups = (shards[start : start + width] for start in range(0, len(shards), width))
        windows = [Rows(group, self._length, self._vocab_size, self._seed) for group in groups]
        return windows, [0, *accumulate(map(len, windows))]

    def _row(self, number: int) -> np.ndarray:
        epoch, place = divmod(number, len(self))
        windows, edges = self._windows(epoch)
        which = bisect_right(edges, place) - 1
        window, *later = windows[which : which + 2]
        for download in list(map(self._fetch, window._shards)):
            download.join()
        for shard in later[0]._shards if later else []:
            self._fetch(shard)
        return window._row(epoch * len(window) + place - edges[which])


def _dataset_listing(repo: str, root: Path) -> tuple[str, dict[str, _HubFile]]:
    """The dataset's newest commit, and its files. Offline, those that an earlier run noted."""
    note = root / ".cache" / f"{_crc(repo)}.json"
    try:
        commit = _hub(repo, lambda api: str(api.dataset_info(repo).sha))
        files = _hub(repo, lambda api: _listing(api, repo, repo_type="dataset", revision=commit))
    except _OutOfReach:
        if not note.exists():
            raise
        commit, noted = _parse(note.read_text(), note)
        return commit, {name: _HubFile(*entry) for name, entry in noted.items()}
    note.parent.mkdir(parents=True, exist_ok=True)
    draft = note.with_name(os.urandom(8).hex())  # so that it is whole, though all ranks write it
    draft.write_text(json.dumps([commit, files]))
    draft.replace(note)
    return commit, files


def _find_on_hub(repo: str, path: str | None, token_dtype: str | None) -> _Found:
    """A dataset's shards as of one commit, so that the data cannot move in mid-run. Each is
    downloaded to `path` when it is first needed. Only one is needed at once, and its layout gives
    the others' sizes."""
    from huggingface_hub.utils import WeakFileLock

    root = _path(path or f"shards/{repo}")
    try:
        commit, listing = _dataset_listing(repo, root)
    except _OutOfReach:
        if not any(file.suffix in _SHARDS for file in root.rglob("*")):
            raise
        found = _find(str(root), Reading())
        found.notes.append(f"{repo} is out of reach")
        return found
    files = {root / name: listing[name] for name in sorted(listing)}

    def download(file: Path) -> Path:
        name = file.relative_to(root).as_posix()
        where: _Json = {"repo_type": "dataset", "revision": commit, "local_dir": root}
        # One rank does it for all. Version 1 of the library would delete the file for a second.
        with WeakFileLock(root / ".cache" / f"{_crc(name)}.lock"):
            if not file.exists():
                _hub(repo, lambda api: api.hf_hub_download(repo, name, **where))
        is_same = files[file].is_same_as(file)
        _require(is_same, f"{file} is not {repo}'s: move it, or take another `data_dir`")
        return file

    @functools.cache
    def layout_of(file: Path) -> tuple[np.dtype, int]:
        return _read_layout(download(file), token_dtype)

    def read(file: Path, start: int, stop: int) -> np.ndarray:
        if layout_of(file) != (dtype, header):
            raise InputError(f"{file} is laid out unlike {first}: open a copy with `data`")
        return _read_ids(file, dtype, header, start, stop)

    # Like cupydiff, skip an empty file, an odd last byte, and a .npy beside .bin files: an index.
    filled = [file for file in files if files[file].size > 1]
    taken = [x for x in filled if x.suffix == ".bin"] or [x for x in filled if x.suffix == ".npy"]
    _require(taken, f"{repo} has no .bin or .npy shards: download its text, and run `mode` prepare")

    later = f"{_VALIDATION}|{_TEST}|{_INSTRUCTION}"  # a run does not start on these
    first = min(taken, key=lambda file: _has_word(file.relative_to(root), later))
    dtype, header = layout_of(first)
    for beside in files.keys() & map(first.with_name, _TOKENIZER_FILES[:2]):
        download(beside)
    remote: dict[Path, Shard] = {}
    for file in taken:
        size = (files[file].size - header) // dtype.itemsize
        _require(size > 0, f"{file.name} in {repo} is cut short: remove it")
        stamp = _crc(files[file].git_hash)
        remote[file] = _HubShard(str(file), functools.partial(read, file), 0, size, stamp)
    return _by_split(root, list(files), taken, repo)._replace(remote=remote)


# ---- The Hub: uploads ----------------------------------------------------------------------------
#
# Adds sending the files that `save_checkpoint` wrote.

_CARD = """---
tags: [masked-diffusion, flat-mdlm]
---
A masked diffusion language model, trained with flat-mdlm. Each `.safetensors` file holds the
weights, the configuration and the tokenizer, and those in `checkpoints/` the optimizer's state too.
To sample from it:

    python launch.py --mode sample --checkpoint {repo}
"""


def _open_repo(api: "HfApi", name: str) -> tuple[str, dict[str, _HubFile]]:
    """A model repository's full name, and its files. A new one is made private."""
    repo = api.create_repo(name, private=True, exist_ok=True).repo_id
    api.auth_check(repo, write=True)  # a token that only reads gets this far
    return repo, _listing(api, repo)


def _send(name: str, file: Path, target: str) -> None:
    """Adds the file, and a model card if there is none. Nothing is overwritten. Each try looks at
    the repository anew, since a commit that seemed to stall may have arrived."""
    from huggingface_hub import CommitOperationAdd

    def commit(api: "HfApi") -> None:
        repo, present = _open_repo(api, name)
        if target in present:
            is_same = present[target].is_same_as(file)
            _require(is_same, f"{repo} has another run's {target}: choose another `repo_id`")
            return
        additions = [CommitOperationAdd(target, file)]
        if "README.md" not in present:
            additions.append(CommitOperationAdd("README.md", _CARD.format(repo=repo).encode()))
        api.create_commit(repo, additions, commit_message=f"Add {file.name}")

    _hub(name, commit)


def upload(repo: str, file: str | Path) -> None:
    """Sends an exported model to a repository, under the file's own name, and waits for it."""
    file = _path(file)
    _require(file.is_file(), f"there is no file {file} to upload: export it first")
    _require(file.suffix == ".safetensors", f"{file} must end in .safetensors: rename it")
    _send(repo, file, file.name)


class Uploader:
    """Sends a run's checkpoints to a model repository, in the background. A token that cannot write
    there is refused at once. A Hub that is out of reach may come back, and gets a warning."""

    def __init__(self, repo: str, folder: Path, warn: Callable[[str], object]) -> None:
        self._repo = repo
        self._warn = warn
        self._failed: list[Path] = []
        self._worker = ThreadPoolExecutor(1)
        try:
            _, present = _hub(repo, lambda api: _open_repo(api, repo))
        except _OutOfReach as error:
            warn(f"warning: training goes on, though {error}")
            return
        saved = _newest_first(present)
        if saved and Path(saved[0]).name not in [file.name for file in checkpoints(folder)]:
            warn(f"warning: {repo} has {saved[0]}, which is not of this run")

    def send(self, file: Path) -> None:
        """Returns at once. A failure goes to `warn`."""

        def report(task: Future[None]) -> None:
            error = task.exception()
            if error:
                self._failed.append(file)
                why = error if isinstance(error, InputError) else type(error).__name__
                self._warn(f"warning: cannot upload {file.name}, and training goes on: {why}")

        task = self._worker.submit(_send, self._repo, file, f"checkpoints/{file.name}")
        task.add_done_callback(report)

    def finish(self) -> list[Path]:
        """Waits for the uploads, and returns the files that did not arrive."""
        self._worker.shutdown()
        return self._failed
