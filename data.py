"""What lives on disk: text, token shards, the rows that are cut from them, and checkpoints.

    import data
    corpus = data.open_corpus(None)  # the built-in corpus; or a file, or a folder
    rows = data.Rows(corpus.train, length=64, vocab_size=corpus.vocab_size, seed=0)
    print(rows.take(range(8)).shape)

The order of rows is a function of the seed and a row's number alone. So there is no loader state
to save, and any rank can read any part of any batch.
"""

import functools
import json
import os
import sysconfig
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


# ---- Text ----------------------------------------------------------------------------------------

_END_OF_DOCUMENT, _BYTE_VOCABULARY = 256, 258


def _tokenize(files: list[Path]) -> Iterator[np.ndarray]:
    for number, file in enumerate(files):
        if number:
            yield np.array([_END_OF_DOCUMENT], np.uint16)
        try:
            yield np.frombuffer(file.read_text("utf-8-sig").encode(), np.uint8)
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8 text: save it as UTF-8") from None


# ---- Shards and the corpus -----------------------------------------------------------------------


class Shard(NamedTuple):
    """Tokens start..stop of the array that `load` returns."""

    name: str
    load: Callable[[], np.ndarray]
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Corpus(NamedTuple):
    train: list[Shard]
    val: list[Shard]
    vocab_size: int
    is_text: bool


def _open_shard(file: Path) -> Shard:
    size = file.stat().st_size
    if size == 0 or size % 2:
        raise InputError(f"{file} has {size} bytes, which is no list of uint16 ids: replace it")
    return Shard(str(file), functools.cache(lambda: np.memmap(file, "<u2", "r")), 0, size // 2)


def _hold_out(shards: list[Shard]) -> tuple[list[Shard], list[Shard]]:
    """Cut off the last tenth of the tokens, or 16 million if that is less."""
    total = sum(shard.size for shard in shards)
    train, val, left = [], [], total - min(total // 10, 16_000_000)
    for shard in shards:
        cut = min(max(left, 0), shard.size)
        train.append(shard._replace(stop=cut))
        val.append(shard._replace(start=cut))
        left -= shard.size
    return [shard for shard in train if shard.size], [shard for shard in val if shard.size]


def open_corpus(path: str | None) -> Corpus:
    """A text file, or uint16 shards. With no path, the source of Python's standard library."""
    if path is None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    elif not Path(path).exists():
        raise InputError(f"{path} does not exist: check --data")
    else:
        files = sorted(Path(path).rglob("*.bin")) if Path(path).is_dir() else [Path(path)]
    if not files:
        raise InputError(f"{path} holds no .bin shards: check --data")
    if files[0].suffix == ".bin":
        return Corpus(*_hold_out([_open_shard(file) for file in files]), 49_152, False)
    tokens = np.concatenate(list(_tokenize(files)))
    if not len(tokens):
        raise InputError(f"{path} is empty: give --data some text")
    shard = Shard(path or "the built-in corpus", lambda: tokens, 0, len(tokens))
    return Corpus(*_hold_out([shard]), _BYTE_VOCABULARY, True)


# ---- Rows ----------------------------------------------------------------------------------------


def _shuffled(index: int, size: int, keys: list[int]) -> int:
    """Where a shuffle of range(size) sends `index`, without a table that grows with the corpus.

    Multiplying by an odd number, adding, and folding the high bits into the low ones are each
    one-to-one on numbers of a fixed width. Repeat them until the result is below `size`.
    """
    bits = max(size.bit_length(), 4)
    while True:
        for key in keys:
            index = (index * (key | 1) + (key >> 32)) % (1 << bits)
            index ^= index >> (bits // 2)
        if index < size:
            return index


class Rows:
    """An endless shuffled sequence of rows. Each epoch, `len(self)` rows, holds every token once.

    A shard's last row is padded with the mask, the last id. Later epochs cut the rows at other
    places, so that a small corpus is not seen through the same windows again and again.
    """

    def __init__(self, shards: list[Shard], length: int, vocab_size: int, seed: int) -> None:
        self.shards, self.length, self.vocab_size, self.seed = shards, length, vocab_size, seed
        self._edges = [0, *accumulate(-(-shard.size // length) for shard in shards)]
        self._epoch = functools.lru_cache(2)(self._plan)

    def __len__(self) -> int:
        return self._edges[-1]

    def _plan(self, epoch: int) -> tuple[list[int], int]:
        rng = np.random.default_rng([self.seed, 2, epoch])
        return rng.integers(2**63, size=4).tolist(), int(rng.integers(self.length)) * (epoch > 0)

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """These rows of the sequence, as (rows, length) int32."""
        return np.stack([self._row(int(number)) for number in numbers])

    def _row(self, number: int) -> np.ndarray:
        epoch, index = divmod(number, len(self))
        keys, shift = self._epoch(epoch)
        index = _shuffled(index, len(self), keys)
        which = bisect_right(self._edges, index) - 1
        shard, start = self.shards[which], (index - self._edges[which]) * self.length
        tokens, size = shard.load()[shard.start : shard.stop], min(self.length, shard.size - start)
        ids = tokens[(start + shift) % shard.size :][:size]
        ids = np.concatenate([ids, tokens[: size - len(ids)]])  # a shifted shard wraps around
        if ids.max() >= self.vocab_size:
            raise InputError(
                f"{shard.name} holds the id {ids.max()}, past a vocabulary of {self.vocab_size}: "
                "set --vocab_size"
            )
        row = np.full(self.length, self.vocab_size - 1, np.int32)
        row[:size] = ids
        return row


# ---- Checkpoints ---------------------------------------------------------------------------------

_FORMAT = 1


def save_checkpoint(file: Path, arrays: dict[str, np.ndarray], info: dict[str, Any]) -> None:
    """The file appears whole or not at all."""
    dense = {name: np.ascontiguousarray(x) for name, x in arrays.items()}  # or it is saved wrong
    content = safetensors.numpy.save(dense, {"flat-mdlm": json.dumps({"format": _FORMAT} | info)})
    partial = file.with_suffix(".partial")
    with partial.open("wb") as out:
        out.write(content)
        out.flush()
        os.fsync(out.fileno())
    partial.replace(file)
