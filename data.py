"""What lives on disk or on the Hugging Face Hub: text, token shards, batches, and checkpoints.

    import data
    corpus = data.open_corpus(None)  # the built-in corpus; or a file, or a folder
    rows = data.Rows(corpus.train, length=64, vocab_size=corpus.vocab_size, seed=0)
    print(corpus.tokenizer.decode(rows.take(range(8))[0]))

The order of rows is a function of the seed and a row's number alone. So there is no loader state
to save, and any rank can read any part of any batch. Only a Hub name causes network traffic.

The first reading is all that training rests on: text becomes tokens, and tokens become rows.
After it come other people's tokenizers, chats, files of text and of records, shards, the corpus,
checkpoints, and last the Hub. Much of that tells a user what is wrong with a file.
"""

import contextlib
import copy
import csv
import functools
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import sysconfig
import tempfile
import threading
import time
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, chain, count, groupby, zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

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
    """Text to ids and back. `spec` is "bytes", or the content of a tokenizer.json.

    The other arguments are for a tokenizer.json, and a first reading can pass over them. `end` is
    by default the first of `_ENDS` that is a token. With `special_tokens`, a text that spells a
    special token gets that token. `chat_template` is the Jinja source of a model's chat format,
    and `token_names` has the spellings that it knows by name, such as "bos_token".
    """

    def __init__(
        self,
        spec: str = "bytes",
        end: int | None = None,
        *,
        chat_template: str | None = None,
        special_tokens: bool = False,
        token_names: dict[str, str] | None = None,
    ) -> None:
        self.spec = spec
        self.chat_template = chat_template
        self.special_tokens = special_tokens
        self._token_names = token_names or {}
        self._subwords = None if spec == "bytes" else _Subwords(spec, end)
        self.end: int = self._subwords.end if self._subwords else 256
        self.vocab_size: int = self._subwords.vocab_size if self._subwords else 258
        if special_tokens:
            _require_special_tokens(self)

    def encode(self, text: str) -> np.ndarray:
        """The ids, in a type that can hold the end and the mask too."""
        if self._subwords:
            return np.array(self._subwords.encode(text, self.special_tokens), np.uint32)
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16)

    def decode(self, ids: ArrayLike) -> str:
        """Ends of documents, and ids that the tokenizer lacks, leave no text."""
        ids = np.asarray(ids)
        ids = ids[(ids != self.end) & (0 <= ids) & (ids < self.vocab_size - 1)]
        if self._subwords:
            return self._subwords.decode(ids.tolist())
        return ids.astype(np.uint8).tobytes().decode(errors="replace")

    def count_bytes(self, ids: np.ndarray) -> int:
        """The UTF-8 length of the text that these ids spell."""
        if self._subwords:
            return sum(len(text.encode()) for text in _decode_in_pieces(ids, self))
        return int(np.count_nonzero(ids < 256))

    def with_special_tokens(self) -> "Tokenizer":
        """A copy, to which a special token's spelling is that token."""
        _require_special_tokens(self)
        other = copy.copy(self)
        other.special_tokens = True
        return other

    def stored(self) -> _Json:
        """The keys of a checkpoint's `info` from which `stored_tokenizer` makes this again."""
        options = {
            "chat_template": self.chat_template,
            "special_tokens": self.special_tokens,
            "token_names": self._token_names,
        }
        chosen = {name: value for name, value in options.items() if value}
        return {"tokenizer": self.spec, "end": self.end, **chosen}


class _Shard(NamedTuple):
    """A stretch of ids, start..stop, of a file or of an array. A corpus is a few lists of these."""

    name: str
    read: Callable[[int, int], np.ndarray]  # read(i, j) gives the ids i..j of the whole
    start: int
    stop: int
    stamp: int  # a checksum, which changes when the content does
    smallest: int = 0  # of the ids that were looked at on opening it
    largest: int = 0
    whole_size: int = 0  # the ids of the whole,
    whole_bytes: int = 0  # and the bytes of their text, where that is known
    fetch: Callable[[], threading.Thread] | None = None  # starts its download, if it needs one
    longest_pair: int = 0  # in its corpus, if that is of pairs
    is_chat: bool = False

    @property
    def size(self) -> int:
        return self.stop - self.start

    def tokens(self) -> np.ndarray:
        return self.read(self.start, self.stop)


# ---- Rows of text --------------------------------------------------------------------------------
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
            index = (index * (key | 1) + (key >> 32)) % (1 << bits)
            index ^= index >> (bits // 2)
        if index < size:
            return index


class _Epoch(NamedTuple):
    shards: list[_Shard]  # in this epoch's order
    edges: list[int]  # shard i has the rows edges[i]..edges[i + 1]
    keys: list[int]  # for `_shuffled`
    shift: int  # how many tokens into each shard its first row starts


class Rows:
    """An endless shuffled sequence of rows. Each epoch, `len(self)` rows, holds every token once.

    An epoch takes the shards in a random order, a window of them at a time, and shuffles the rows
    within the window. It is 256 shards wide, or up to 4 if they have to be downloaded. A shard's
    last row is padded with the mask, the last id. Later epochs cut the rows at other places, so
    that a small corpus is not seen in the same pieces again and again.

    `shards` is one of the lists of a `Corpus`. Evaluation turns `windows` off, so that any stretch
    of its rows is a fair sample of all shards.
    """

    def __init__(
        self, shards: list[_Shard], length: int, vocab_size: int, seed: int, windows: bool = True
    ) -> None:
        self._shards = shards
        self._length = length
        self._vocab_size = vocab_size
        self._seed = seed
        self._size = sum(_ceil_div(shard.size, length) for shard in shards)
        self._streams = windows and any(shard.fetch for shard in shards)
        if self._streams:
            self._window = min(4, _ceil_div(len(shards), 4))
        else:
            self._window = 256 if windows else len(shards)
        # A batch may straddle two epochs, or two windows.
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        self._enter_window = functools.lru_cache(2)(self._download_window)
        for shard in shards:
            _check_ids(shard, shard.smallest, shard.largest, vocab_size)

    def __len__(self) -> int:
        return self._size

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """These rows of the sequence, as (rows, length) int32."""
        return np.array([self._row(int(number)) for number in numbers], np.int32)

    def _plan_epoch(self, number: int) -> _Epoch:
        rng = np.random.default_rng([self._seed, 2, number])
        keys = rng.integers(2**63, size=4).tolist()
        shift = int(rng.integers(self._length))
        others = 1 + rng.permutation(len(self._shards) - 1)
        shards = [self._shards[index] for index in [0, *others]]  # shard 0 needs no download
        edges = [0, *accumulate(_ceil_div(shard.size, self._length) for shard in shards)]
        return _Epoch(shards, edges, keys, shift if number > 0 else 0)

    def _row(self, number: int) -> np.ndarray:
        epoch_number, place = divmod(number, self._size)
        shards, edges, keys, shift = self._epoch(epoch_number)

        # The window that holds this place has the shards first..last, and the rows low..high.
        first = (bisect_right(edges, place) - 1) // self._window * self._window
        last = min(first + self._window, len(shards))
        low, high = edges[first], edges[last]
        if self._streams:
            self._enter_window(epoch_number, first)

        place = low + _shuffled(place - low, high - low, keys)
        which = bisect_right(edges, place) - 1
        return self._cut(shards[which], (place - edges[which]) * self._length, shift)

    def _cut(self, shard: _Shard, offset: int, shift: int) -> np.ndarray:
        """The row that is `offset` tokens into a shard, after the shard is rotated by `shift`."""
        size = min(self._length, shard.size - offset)
        start = shard.start + (offset + shift) % shard.size
        ids = shard.read(start, min(start + size, shard.stop))
        if len(ids) < size:  # the rest has wrapped around
            ids = np.concatenate([ids, shard.read(shard.start, shard.start + size - len(ids))])
        smallest = int(ids.min()) if ids.dtype.kind == "i" else 0
        _check_ids(shard, smallest, int(ids.max()), self._vocab_size)
        if size < self._length:
            ids = np.append(ids, np.full(self._length - size, self._vocab_size - 1))
        return ids

    def _download_window(self, epoch_number: int, first: int) -> None:
        """Waits for the window that begins at shard `first`, and starts on the next one."""
        ahead = self._epoch(epoch_number).shards[first:]
        downloads = [shard.fetch() for shard in ahead[: self._window] if shard.fetch]
        for download in downloads:
            download.join()
        for shard in ahead[self._window : 2 * self._window]:
            if shard.fetch:
                shard.fetch()


def _ceil_div(total: int, part: int) -> int:
    return (total + part - 1) // part


# ---- Rows of pairs -------------------------------------------------------------------------------
#
# A task is taught by *pairs* of a prompt and a response, each in a row of its own. No text has the
# mask's id, so in a shard that id can serve as the *turn*, the place where the prompt stops:
#
#     in the shard    2 + 3 = turn 5 end 9 + 8 = turn 1 7 end ...
#     as rows         2 + 3 = 5 end end end
#                     9 + 8 = 1 7   end end
#
# The prompt is *given*: never masked, and never scored. The ends are scored like the response, and
# that is how a model that fills a whole row learns how long an answer is.


def _find_pairs(ids: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of each pair's first token, of its turn, and of its end."""
    turns = np.flatnonzero(ids == tokenizer.vocab_size - 1)
    ends = np.flatnonzero(ids == tokenizer.end)
    ends = ends[np.searchsorted(ends, turns)]  # the first after the turn: a chat's prompt has more
    starts = np.append(0, ends + 1)[:-1]
    return starts, turns, ends


class Pairs:
    """`Rows` for pairs. An epoch has each pair that fits in `length` once, and `left_out` counts
    the others. By default all fit, and rows are as long as the longest needs.

    `prompts` and `answers` are the pairs' sizes in tokens, an answer's with one end.
    """

    def __init__(
        self,
        shards: list[_Shard],
        tokenizer: Tokenizer,
        length: int = 1 << 62,
        block_size: int = 0,
        seed: int = 0,
    ) -> None:
        # An end stands between two pairs, so a shard's last pair has yet to get one.
        closed = [np.insert(shard.tokens(), shard.size, tokenizer.end) for shard in shards]
        self._ids = np.concatenate(closed)
        starts, turns, ends = _find_pairs(self._ids, tokenizer)
        sizes = ends - starts  # with the end, and without the turn
        fits = sizes <= length
        self._starts = starts[fits]
        self.prompts = (turns - starts)[fits]
        self.answers = (ends - turns)[fits]
        self.left_out = int(np.count_nonzero(~fits))

        if length == 1 << 62:
            length = int(sizes.max(initial=1))
            if block_size:
                length = _ceil_div(length, block_size) * block_size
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

        source = self._starts[pairs] + np.minimum(places, end_place)  # the end repeats
        source = np.where(in_prompt, source, source + 1)  # step over the turn
        in_later_block = places // self._block_size > end_place // self._block_size
        return self._ids[source].astype(np.int32), in_prompt | in_later_block

    def questions(self, numbers: Iterable[int], mask_id: int) -> np.ndarray:
        """The rows, with all but their prompts masked."""
        numbers = list(numbers)
        rows, _ = self.take(numbers)
        in_prompt = np.arange(self._length) < self.prompts[self.which(numbers)][:, None]
        return np.where(in_prompt, rows, mask_id)


# ==== The first reading ends here. The rest is where the tokens come from, and checkpoints ========

_PIECE = 1 << 18  # characters of a file, or ids, that are handled at a time


def _crc(text: str) -> int:
    return zlib.crc32(text.encode())


def _extra(module: str, extra: str = "text") -> ModuleType:
    """Imports a module that a base install lacks."""
    _require(find_spec(module.split(".")[0]), f'this needs {module}: run pip install ".[{extra}]"')
    return import_module(module)


def _parse(text: str, where: str | Path, decode: Callable[[str], Any] = json.loads) -> Any:
    try:
        return decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON that can be read ({error}): mend it") from None


def _read_json(file: Path) -> Any:
    return _parse(file.read_text("utf-8-sig"), file)


def _refuse_stand_ins(file: Path) -> bytes:
    """Returns the file's first kilobyte, unless that shows it not to be the data itself."""
    regular = file.is_file() or not file.exists()
    _require(regular, f"{file} is not a regular file: save its content in one")
    with file.open("rb") as stream:
        head = stream.read(1024)
    pointer = head.startswith(b"version https://git-lfs")
    _require(not pointer, f"{file} is a Git LFS pointer: run git lfs pull")
    return head


def _check_ids(shard: _Shard, smallest: int, largest: int, vocab_size: int) -> None:
    if smallest < 0:
        found = f"{shard.name} holds the id {smallest}, outside a vocabulary of {vocab_size}"
        raise InputError(f"{found}: check `token_dtype`")
    if largest >= vocab_size:
        found = f"{shard.name} holds the id {largest}, outside a vocabulary of {vocab_size}"
        fits = 50_258 if 49_152 <= largest < 50_257 else largest + 2  # GPT-2's, and a mask
        raise InputError(f"{found}: check `token_dtype`, or pass `vocab_size` {fits}")


# ---- Other people's tokenizers -------------------------------------------------------------------

_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", "[EOS]"
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "config.json", "chat_template.jinja"]


class _Subwords:
    """A tokenizer.json, run by the tokenizers library, in either of its two interfaces."""

    def __init__(self, spec: str, end: int | None) -> None:
        tokenizers = _extra("tokenizers")
        try:
            settings = json.loads(spec) | {"padding": None, "truncation": None}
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
        if end is None:
            end = next((ids[name] for name in _ENDS if name in ids), -1)
        has_end = end in ids.values()
        _require(has_end, f"it has no token to end a document: add one of {' '.join(_ENDS)}")
        self.end = end

        self.special = _special_ids(settings)
        longest_first = sorted(self.special, key=len, reverse=True)
        never = "(?!)"
        self.spelling = re.compile("|".join(map(re.escape, longest_first)) or never)

    def _ids(self, text: str, special_tokens: bool) -> list[int]:
        as_text = not special_tokens  # which the library calls "encoding" a special token
        if self._is_compiled:
            encoding = self._library.encode(
                text, add_special_tokens=False, encode_special_tokens=as_text
            )
        else:
            self._library.encode_special_tokens = as_text
            encoding = self._library.encode(text, add_special_tokens=False)
        return encoding.ids

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        text.encode()  # refuses half of a surrogate pair
        ids = self._ids(text, special_tokens)
        if special_tokens or self.end not in ids:
            return ids
        # A Unigram model finds the end's spelling all the same. So spell it letter by letter.
        letters = [self._ids(letter, False) for letter in self._library.id_to_token(self.end)]
        spelt = [token for token in chain(*letters) if token != self.end]
        return list(chain.from_iterable(spelt if token == self.end else [token] for token in ids))

    def decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)


def _special_ids(settings: _Json) -> dict[str, int]:
    """The special tokens of a tokenizer.json, by their spellings."""
    added = settings.get("added_tokens", [])
    return {token["content"]: token["id"] for token in added if token["special"]}


def _require_special_tokens(tokenizer: Tokenizer) -> None:
    has_some = tokenizer._subwords and tokenizer._subwords.special
    _require(has_some, "`special_tokens` needs a `tokenizer` that has some: leave it out")


def _decode_in_pieces(ids: np.ndarray, tokenizer: Tokenizer) -> Iterator[str]:
    start = 0
    while start < len(ids):
        for stop in range(start + _PIECE, start + _PIECE + 4):  # do not cut through a character
            text = tokenizer.decode(ids[start:stop])
            if not text.endswith("\ufffd"):
                break
        yield text
        start = stop


def _encode_inside(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """The ids of a text that follows other tokens. To some tokenizers a text's start is a word's,
    and gets a space. So lead in with a token, and drop it."""
    for lead in "qz0.\n":
        head = encode(lead)
        whole = encode(lead + text)
        if whole[: len(head)] == head:
            return whole[len(head) :]
    return encode(text)


def stored_tokenizer(info: _Json) -> Tokenizer | None:
    """The tokenizer in a checkpoint's `info`, if it has one."""
    if not info.get("tokenizer"):
        return None
    return Tokenizer(
        info["tokenizer"],
        info.get("end"),
        chat_template=info.get("chat_template"),
        special_tokens=info.get("special_tokens", False),
        token_names=info.get("token_names"),
    )


def load_tokenizer(name: str, special_tokens: bool = False) -> Tokenizer:
    """`name` is "bytes", a tokenizer.json, a folder that has one, or a repository on the Hub."""
    if name == "bytes":
        return Tokenizer(special_tokens=special_tokens)
    path = _download(name, _TOKENIZER_FILES) if _is_hub_name(name) else Path(name)
    file = path / "tokenizer.json" if path.is_dir() else path
    _require(file.exists(), f"there is no {file}: `tokenizer` takes a file, owner/name, or bytes")
    _refuse_stand_ins(file)
    _require(file.stat().st_size <= 64 << 20, f"{file} is over a checkpoint's 64 MiB: take another")
    try:
        spec = file.read_text("utf-8-sig")
        about = _settings_beside(file)
        names = _token_names(about)
        template = _default_template(about.get("chat_template"))
        tokenizer = Tokenizer(
            spec,
            _own_end(spec, about.get("eos_token_id"), names.get("eos_token")),
            chat_template=template,
            token_names=names if template else None,
        )
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # JSON of another shape
        raise InputError(f"cannot use {file} as a tokenizer: {error}") from None
    return tokenizer.with_special_tokens() if special_tokens else tokenizer


def _settings_beside(file: Path) -> _Json:
    """What transformers saves beside a tokenizer.json, as one dictionary."""
    about: _Json = {}
    if file.name != "tokenizer.json":
        return about
    for other in map(file.with_name, ["tokenizer_config.json", "config.json"]):
        if other.exists():
            about |= _read_json(other)
    template = file.with_name("chat_template.jinja")
    if template.exists():
        about["chat_template"] = template.read_text("utf-8-sig")
    return about


def _token_names(about: _Json) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}. Older files have {"content": "</s>"} for the spelling."""
    names = {}
    for name, token in about.items():
        spelling = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(spelling, str):
            names[name] = spelling
    return names


def _default_template(templates: str | list[_Json] | None) -> str | None:
    """Some models have a list of chat templates, with one for each use."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}.get("default")
    return templates


def _own_end(spec: str, eos_token_id: int | list[int] | None, eos_token: str | None) -> int | None:
    """The end that the model's settings give, or else a special token that is spelt like one."""
    stated = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
    special = _special_ids(_parse(spec, "it"))
    likely = [name for name in special if re.search("end|eos", name, re.IGNORECASE)]
    named = [special[name] for name in [eos_token, *_ENDS, *likely] if name in special]
    return next((end for end in stated + named if end is not None), None)


# ---- Prompts: a canvas is a list of ids, with masks where the model is to write ------------------

_HOLES = re.compile(r"\[MASK(?: ?\* ?([-+.,\d]+))?\]")
_MOST_HOLES = 1 << 24


def to_canvas(prompt: str, tokenizer: Tokenizer | None, mask_id: int) -> list[int]:
    """A prompt's ids, with one mask for each [MASK], and n for [MASK*n]. Where a tokenizer joins
    spaces to words, a space before a hole is left to the hole."""
    ids: list[int] = []
    pieces = _HOLES.split(prompt)  # text, n, text, ..., n, text
    for text, number in zip_longest(pieces[::2], pieces[1::2], fillvalue="0"):
        number = number or "1"
        fits = re.fullmatch(r"\d{1,9}", number) and len(ids) + int(number) <= _MOST_HOLES
        _require(fits, f"[MASK*{number}] cannot be: a prompt has 0 to {_MOST_HOLES:,} holes")
        holes = int(number)
        if text:
            given = _encode_between(text, tokenizer, is_first=not ids, before_hole=holes > 0)
            _require(max(given, default=0) < mask_id, "the model lacks a token of `prompt`")
            ids += given
        ids += [mask_id] * holes
    return ids


def _encode_between(
    text: str, tokenizer: Tokenizer | None, is_first: bool, before_hole: bool
) -> list[int]:
    if tokenizer is None:
        raise InputError("the checkpoint has no tokenizer: pass `tokenizer`")
    if before_hole and tokenizer._subwords and tokenizer._subwords.joins_spaces:
        text = text.removesuffix(" ")
    if is_first:
        return tokenizer.encode(text).tolist()
    return _encode_inside(text, lambda text: tokenizer.encode(text).tolist())


def to_text(ids: np.ndarray, tokenizer: Tokenizer | None, mask_id: int, given: int = 0) -> str:
    """A canvas as text, up to the first end of a document after its `given` first places."""
    if tokenizer is None:
        return " ".join("░" if token == mask_id else str(token) for token in ids)
    ends = given + np.flatnonzero(ids[given:] == tokenizer.end)
    if len(ends) and mask_id not in ids:
        ids = ids[: ends[0]]
    text = ""
    for is_hole, group in groupby(ids, lambda token: token == mask_id):
        run = list(group)
        text += "░" * len(run) if is_hole else tokenizer.decode(run)
    return text


# ---- Chats ---------------------------------------------------------------------------------------
#
# A chat is a list of turns. A model's *chat template*, a program in the language Jinja, writes them
# as one text with special tokens between them, and ends it where the assistant is to go on:
#
#     <|im_start|>user\n1+2=<|im_end|>\n<|im_start|>assistant\n
#
# A user who types <|im_end|> must not be able to end their turn. So such a spelling in a message
# goes through the template behind an escape, and only the spellings without one become tokens.

_Turn: TypeAlias = dict[str, str]  # a "role" and a "content"

_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, or what stands for a byte that is not UTF-8
_ESCAPE = "\ud800"  # half of a surrogate pair, which no text holds
_TODAY = datetime(2024, 7, 26)  # for a template that asks. A run's tokens must not change overnight


def _check_text(text: str, where: str) -> str:
    bad = _NOT_TEXT.search(text)
    if bad:
        what = "a NUL" if bad[0] == "\0" else "half of a surrogate pair"
        raise InputError(f"{where} holds {ascii(bad[0])}, {what}, which is no text: remove it")
    return text


def _turns(listed: object, where: str) -> list[_Turn]:
    """Turns that have a "role" and a "content", or a "from" and a "value", in the first form."""
    if not isinstance(listed, list | tuple) or not all(isinstance(x, dict) for x in listed):
        raise InputError(f"{where} has no list of turns, each with a role and a content: mend it")
    turns = []
    for number, turn in enumerate(listed, 1):
        role = turn.get("role", turn.get("from"))
        content = turn.get("content", turn.get("value"))
        if not isinstance(role, str) or role not in _ROLES:
            known = ", ".join(_ROLES)
            raise InputError(f"{where}, turn {number} has the unknown role {role!r}: use {known}")
        if not isinstance(content, str) or turn.get("tool_calls"):
            raise InputError(f"{where}, turn {number} has content that is not text: make it text")
        turns.append({"role": _ROLES[role], "content": _check_text(content, where)})
    return turns


@functools.lru_cache(8)
def _compile_template(source: str) -> Callable[..., str]:
    """A template is someone else's code, so it runs in a sandbox. It gets the settings and the
    functions that transformers gives it."""

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = _extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": _TODAY.strftime}
    # A {% generation %} block only marks the assistant's words, so it is one that always runs.
    source = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", source)
    source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source)
    return sandbox.from_string(source).render


def _render(turns: list[_Turn], template: str, names: dict[str, str], where: str) -> str:
    try:
        render = _compile_template(template)
        return render(names, messages=turns, add_generation_prompt=True, tools=None, documents=None)
    except InputError:  # jinja2 is not installed
        raise
    except Exception as error:  # someone else's code may raise anything
        why = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{where} fails in the tokenizer's chat template ({why})") from None


def _encode_chat(turns: list[_Turn], tokenizer: Tokenizer, where: str) -> ArrayLike:
    """The ids of the turns, and of the words that call on the assistant."""
    template = tokenizer.chat_template
    subwords = tokenizer._subwords
    if not template:
        lines = [f"{turn['role']}:\n{turn['content']}\n" for turn in turns]
        return tokenizer.encode("".join(lines) + "assistant:\n")
    if not subwords:
        return tokenizer.encode(_render(turns, template, tokenizer._token_names, where))

    if not tokenizer.special_tokens:
        turns = [turn | {"content": _escape(turn["content"], subwords)} for turn in turns]
    text = _render(turns, template, tokenizer._token_names, where)
    if _ESCAPE in text:
        return _encode_escaped(text, subwords)
    return subwords.encode(text, special_tokens=True)


def _escape(text: str, subwords: _Subwords) -> str:
    """Puts an escape wherever a special token's spelling begins."""
    if not subwords.spelling.search(text):
        return text
    return re.sub(f"(?={subwords.spelling.pattern})", _ESCAPE, text)


def _encode_escaped(text: str, subwords: _Subwords) -> list[int]:
    """Cuts the text at the spellings that have no escape. All between those is plain text."""
    as_text = functools.partial(subwords.encode, special_tokens=False)
    pieces = re.split(f"(?<!{_ESCAPE})({subwords.spelling.pattern})", text)  # text, token, text...
    first, *others = (piece.replace(_ESCAPE, "") for piece in pieces[::2])
    ids = as_text(first)
    for spelling, after in zip(pieces[1::2], others, strict=True):
        ids += [subwords.special[spelling], *_encode_inside(after, as_text)]
    return ids


def chat_canvas(
    turns: str | Sequence[Mapping[str, str]], tokenizer: Tokenizer | None, mask_id: int
) -> list[int]:
    """A prompt's ids in the chat format, up to where the assistant's answer begins. `turns` is a
    list of turns, or the text of the user's. It has no holes: [MASK] stays text."""
    if tokenizer is None:
        raise InputError("the checkpoint has no tokenizer: pass `tokenizer`")
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    _require(turns, "the prompt has no turns: give it one")
    ids = np.asarray(_encode_chat(_turns(turns, "the prompt"), tokenizer, "the prompt")).tolist()
    _require(max(ids, default=0) < mask_id, "the model lacks a token of `prompt`")
    return ids


# ---- Text, and records that hold text ------------------------------------------------------------

_SOURCE = ".py .c .h .cc .cpp .hpp .cu .cuh .rs .go .java .kt .scala .cs .js .jsx .ts .tsx".split()
_SOURCE += ".rb .php .swift .lua .jl .r .hs .ml .sh .sql .html .css".split()
_RECORDS = [".jsonl", ".ndjson", ".parquet", ".json", ".csv", ".tsv"]
_TEXT = [".txt", ".md", ".rst", ".tex", *_SOURCE, *_RECORDS]
_TURN = "\0"  # stands between a prompt and its response, and has the mask's id


class Reading(NamedTuple):
    """Which field of a record is its text, what parts one document from the next, and which fields
    make a pair instead. For those, several names may stand between commas."""

    text_field: str = "text"
    separator: str | None = None
    prompt_field: str | None = None  # by default, "prompt"
    response_field: str | None = None  # by default, "response" or "completion"

    def _pair_fields(self, record: Any) -> list[str]:
        """Empty, if the record is no pair."""
        has = record if isinstance(record, dict) else {}
        response = "completion" if "completion" in has and "response" not in has else "response"
        usual = self.text_field not in has and ("prompt" in has or response in has)
        is_pair = usual or self.prompt_field or self.response_field
        return [self.prompt_field or "prompt", self.response_field or response] if is_pair else []


def _kind(file: Path) -> str:
    return Path(re.sub(r"\.(gz|zst)$", "", file.name.lower())).suffix


def _unpacked(file: Path) -> Any:
    if file.suffix.lower() == ".zst":
        return _extra("pyarrow").input_stream(file, "zstd")
    return gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")


def _lines(file: Path, ahead: int = 0) -> Iterator[str]:
    """Line by line, or in pieces of `ahead` characters and the rest of the line."""
    with io.TextIOWrapper(_unpacked(file), "utf-8-sig", "surrogateescape") as text:
        line = 1
        while piece := text.read(ahead) + text.readline(ahead or -1):
            if bad := _NOT_TEXT.search(piece):
                line += piece.count("\n", 0, bad.start())
                byte = f"the byte {ord(bad[0]) & 255:#04x} is not UTF-8 text"
                raise InputError(f"{file}, line {line}: {byte}: save the file as UTF-8")
            line += piece.count("\n")
            yield piece


def _records(file: Path) -> Iterator[tuple[str, Any]]:
    """Each record of a file of any format, after the words for where it stands."""
    if (kind := _kind(file)) == ".parquet":
        with tempfile.TemporaryFile() as copy:  # its index is at its end, so it is unpacked first
            if packed := file.suffix.lower() != kind:
                shutil.copyfileobj(_unpacked(file), copy)
            options = {"pre_buffer": False, "buffer_size": 1 << 20}  # a little of it at a time
            table = _extra("pyarrow.parquet").ParquetFile(copy if packed else file, **options)
            rows = chain.from_iterable(batch.to_pylist() for batch in table.iter_batches(1024))
            yield from ((f"{file}, record {n}", row) for n, row in enumerate(rows, 1))
    elif kind in (".csv", ".tsv"):
        csv.field_size_limit(2**31 - 1)
        table = csv.DictReader(_lines(file), delimiter="\t,"[kind == ".csv"], strict=True)
        for row in table:
            where, fix = f"{file}, line {table.line_num}", "check its quotes and its separator"
            _require(None not in row, f"{where} has more fields than {table.fieldnames}: {fix}")
            yield where, row
    elif kind == ".json" and not re.match(r"\s*{.*}[ \t]*(\n|$)", next(_lines(file, _PIECE), "")):
        whole = _parse("".join(_lines(file)), file)  # not a record a line, but one value
        listed = whole if isinstance(whole, list) else [whole]
        yield from ((f"{file}, record {n}", row) for n, row in enumerate(listed, 1))
    else:
        lines = ((f"{file}, line {n}", x) for n, x in enumerate(_lines(file), 1) if not x.isspace())
        yield from ((where, _parse(line, where)) for where, line in lines)


def _field(where: str, record: Any, *names: str) -> str:
    """The text in a field, or in several with blank lines between."""
    for name in names:
        if not isinstance(record, dict) or not isinstance(record.get(name), str):
            has = f"it has {list(record)}" if isinstance(record, dict) else "it is no record"
            raise InputError(f"{where} has no text in a field {name!r}, and {has}: name the field")
    text = "\n\n".join(filter(None, map(record.get, names)))
    if bad := _NOT_TEXT.search(text):
        what = "a NUL" if bad[0] == "\0" else "half of a surrogate pair"
        raise InputError(f"{where} holds {ascii(bad[0])}, {what}, which is no text: remove it")
    return text


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    """The libraries' complaints about a file become one line that names it."""
    _refuse_stand_ins(file)
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zlib.error, csv.Error) as error:
        raise InputError(f"{file} is cut short or damaged ({error}): replace it") from None


def read_prompts(name: str, field: str | None = None) -> list[str]:
    """One for each record of a file, or else for each line."""
    with _reading(file := Path(name)):
        if _kind(file) in _RECORDS:
            prompts = [_field(*x, *(field or "prompt").split(",")) for x in _records(file)]
        else:
            _require(not field, f"{name} has lines, and no fields: leave out --prompt_field")
            prompts = [line.removesuffix("\n") for line in _lines(file)]
    _require(prompts, f"{name} is empty: give it a prompt")
    return prompts


def _is_data(file: Path, how: Reading) -> bool:
    """In a folder, a .json, .csv or .tsv may as well be some program's settings."""
    if _kind(file) not in _RECORDS[3:]:
        return _kind(file) in _TEXT
    try:
        with _reading(file):
            _, first = next(_records(file), ("", None))
    except InputError:  # damaged data is reported when it is read
        return file.is_file() and f'"{how.text_field}"'.encode() in _refuse_stand_ins(file)
    fields = [name for x in how._pair_fields(first) for name in x.split(",")] or [how.text_field]
    return isinstance(first, dict) and all(name in first for name in fields)


def _files(path: str | None, wanted: Callable[[Path], bool]) -> tuple[list[Path], str]:
    """The wanted files below a folder that are not hidden, and a few words on what that leaves
    out. A file stands for itself, and None for Python's own standard library."""
    if path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), "the built-in corpus"
    _require(Path(path).exists(), f"{path} does not exist: check --data")
    if not Path(path).is_dir():
        return [Path(path)], path
    found, entered, closed = set(), set(), list[OSError]()
    for folder, folders, names in os.walk(path, onerror=closed.append, followlinks=True):
        if (real := os.path.realpath(folder)) in entered:  # a link has led back
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found |= {Path(folder, name) for name in names if not name.startswith(".")}
    _require(not closed, f"cannot read a folder ({closed and closed[0]}): allow it, or move it")
    found.discard(Path(path, "tokenizer.json"))
    taken = sorted(filter(wanted, found))
    left = sorted(found - set(taken))
    skipped = f", skipping {len(left):,} such as {left[0].name}" if left else ""
    return taken, f"{path} ({len(taken):,} files{skipped})"


def _separated(pieces: Iterable[str], separator: str) -> Iterator[str | None]:
    """The pieces again, with None in the place of each separator and the line ends around it."""
    rest, fresh = "", False
    for piece in pieces:
        *ended, rest = (rest + piece).split(separator)
        for text in ended:
            yield from ((text.lstrip("\n") if fresh else text).rstrip("\n"), None)
            fresh = True
        if len(rest) > _PIECE:  # hand on all but the last lines, where a separator may begin
            head = rest[: -len(separator)]
            head = (head.rpartition("\n")[0] or head).rstrip("\n")
            yield head.lstrip("\n") if fresh else head
            rest, fresh = rest[len(head) :], fresh and not head
    yield rest.lstrip("\n") if fresh else rest


def _texts(files: list[Path], how: Reading) -> Iterator[str | None]:
    """All text, a piece at a time, with None after each document or pair."""
    kinds = set()
    for file in files:
        with _reading(file):
            for where, record in _records(file) if _kind(file) in _RECORDS else [("", None)]:
                kinds.add(bool(fields := where and how._pair_fields(record)))
                _require(len(kinds) == 1, f"{where or file} mixes pairs with text: give one kind")
                if fields:
                    _require(not how.separator, "--separator has no effect on pairs: leave it out")
                    prompt, response = (_field(where, record, *x.split(",")) for x in fields)
                    yield from (prompt, _TURN, response, None)
                    continue
                pieces = [_field(where, record, how.text_field)] if where else _lines(file, _PIECE)
                yield from _separated(pieces, how.separator) if how.separator else pieces
                yield None


def _tokenize(
    files: list[Path], tokenizer: Tokenizer, how: Reading, notes: set[str]
) -> Iterator[tuple[np.ndarray, int]]:
    """Each piece's ids and its size in bytes. What a user should know is added to `notes`."""
    dtype, seen, ended = _id_type(tokenizer.vocab_size), 0, False
    end, turn = np.array([[tokenizer.end], [tokenizer.vocab_size - 1]], dtype)
    for piece in _texts(files, how):
        if piece:
            ids = turn if piece == _TURN else tokenizer.encode(piece).astype(dtype, copy=False)
            if seen < _PIECE and tokenizer.decode(ids) != piece.strip(_TURN):
                notes.add("the text does not survive this tokenizer unchanged")
            if _ENDS[0] in piece and _ENDS[0] in piece.split("\n"):
                notes.add(f"{_ENDS[0]} stays text, unless you pass it as --separator")
            if ended and seen:
                yield end, 0
            yield ids, len(piece.encode())
            seen, ended = seen + len(piece), False
        ended |= piece is None
    _require(seen, f"{files[0]} is empty: --data takes text, records, or .bin and .npy shards")


def _has_word(name: Any, words: str) -> bool:
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", str(name), re.IGNORECASE))


def _splits(files: list[Path], root: Any) -> tuple[dict[str, list[Path]], set[str]]:
    """Files by the split that their paths name, and a few words on that. In text the names count
    only beside one that says `train`. Source files, such as test_x.py, have no say."""
    names = {x: x.relative_to(root) for x in files if _kind(x) not in _SOURCE}
    named = any(_has_word(name, "train") for name in names.values())
    parts: dict[str, list[Path]] = {}
    for file in files:
        val = _has_word(names.get(file), _VALIDATION) and (named or _kind(file) in _SHARDS)
        test = _has_word(names.get(file), "test") and named
        parts.setdefault("val" if val else "test" if test else "train", []).append(file)
    told = {"val": "held out", "test": "kept for --split test"}
    notes = {f"{len(parts[x])} such as {names[parts[x][0]]} {told[x]}" for x in told if x in parts}
    return parts, notes


def _text_splits(path: str | None, how: Reading) -> tuple[dict[str, list[Path]], str, set[str]]:
    files, source = _files(path, lambda file: _is_data(file, how))
    _require(files, f"{source} is empty of text, and of records with the field {how.text_field!r}")
    parts, notes = _splits(files, path if path and Path(path).is_dir() else files[0].parent)
    return parts, source, notes


def _id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


# ---- Shards: files of token ids ------------------------------------------------------------------
#
# A header, where there is one, is 256 int32: a magic number, a version, and the count of ids.
# `prepare` goes on with the vocabulary's size, the CRC-32 of the tokenizer's spec, its end token
# plus one, and the bytes of the text. In older shards the last two are zero, for unknown.

_SHARDS = ".bin", ".npy"
_PREPARED = 0x4D4C444D, 1  # "MDLM"
_LLM_C = {(20240520, 1): 50_258, (20240801, 7): 128_257}  # GPT-2's and Llama 3's ids, and a mask


class _Layout(NamedTuple):
    dtype: np.dtype
    offset: int = 0
    vocab_size: int | None = None
    tokenizer_crc: int | None = None
    end: int | None = None


def _read_layout(file: Path, token_dtype: str | None) -> _Layout:
    head, size = _refuse_stand_ins(file), file.stat().st_size
    magic, version, stated, vocab, crc, end = np.frombuffer(head.ljust(24)[:24], "<u4").tolist()
    if head.startswith(b"\x93NUMPY"):
        with _reading(file):
            array = np.load(file, mmap_mode="r", allow_pickle=False)
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise InputError(f"{file} holds {array.dtype} {array.shape}: save one row of integers")
        layout, stated = _Layout(array.dtype, array.offset), len(array)
    elif (magic, version) == _PREPARED:
        layout = _Layout(_id_type(vocab), 1024, vocab, crc, end - 1 if end else None)
    elif vocab := _LLM_C.get((magic, version)):
        layout = _Layout(_id_type(vocab), 1024, vocab)
    else:
        other, later = magic in (20240522, 20240527), magic in dict([_PREPARED, *_LLM_C])
        _require(not other, f"{file} is llm.c's evaluation data or optimizer state: move it away")
        _require(not later, f"{file} has the unknown format version {version}: update flat-mdlm")
        layout, stated = _Layout(np.dtype(token_dtype or "uint16").newbyteorder("<")), None
        ids = np.fromfile(file, "<u2", 1 << 16)  # the upper halves of real uint32 ids are tiny
        if not token_dtype and len(ids) >= 16 and ids[1::2].max() < 4 <= ids[::2].max():
            guess = "uint32" if ids[2::4].any() else "int64"
            raise InputError(f"{file} looks like wider ids: if so, pass --token_dtype {guess}")
    found, spare = divmod(size - layout.offset, layout.dtype.itemsize)
    if found <= 0 or spare or stated not in (None, found):
        raise InputError(f"{file} is empty or cut short, at {size:,} bytes: replace it")
    if token_dtype and np.dtype(token_dtype).itemsize != layout.dtype.itemsize:
        raise InputError(f"the header of {file} says {layout.dtype}: leave out --token_dtype")
    return layout


def _read_ids(file: Path, layout: _Layout, start: int, stop: int) -> np.ndarray:
    """Only what is longer than any row is mapped: a map crashes the process if its file shrinks."""
    at, size = layout.offset + start * layout.dtype.itemsize, (stop - start) * layout.dtype.itemsize
    with io.FileIO(file) as stream:
        stream.seek(at)
        raw: Any = stream.read(size) if size <= 1 << 24 else np.memmap(stream, mode="r")[at:][:size]
    if len(raw) < size:
        raise InputError(f"{file} has shrunk since it was opened: put it back as it was")
    return np.frombuffer(raw, layout.dtype)


def _shard(name: Any, read: Any, size: int, seen: np.ndarray, text_bytes: int) -> _Shard:
    glimpse = int(seen.min()), int(seen.max())
    return _Shard(str(name), read, 0, size, zlib.crc32(seen.data), *glimpse, size, text_bytes)


def _open_shard(file: Path, layout: _Layout) -> _Shard:
    """The stamp and the glimpse come from four stretches of it."""
    size, look = (file.stat().st_size - layout.offset) // layout.dtype.itemsize, 1 << 14
    read = functools.partial(_read_ids, file, layout)
    starts = np.linspace(0, max(0, size - look), 4 if look < size else 1).astype(int).tolist()
    seen = np.concatenate([read(start, min(start + look, size)) for start in starts])
    text_bytes = 0 if layout.end is None else int(np.fromfile(file, "<u4", 7)[6])
    return _shard(file, read, size, seen, text_bytes)


def _write_shard(file: Path, pieces: Iterator[Any], most: int, tokenizer: Tokenizer) -> int:
    size = text_bytes = 0
    with file.open("wb") as shard:
        shard.seek(1024)
        for ids, length in pieces:
            _require(ids[:1].tolist() != [tokenizer.vocab_size - 1], "pairs need no --mode prepare")
            shard.write(ids.data)
            size, text_bytes = size + len(ids), text_bytes + length
            if size >= most:
                break
        about = tokenizer.vocab_size, _crc(tokenizer.spec), tokenizer.end + 1
        shard.seek(0)
        np.array([*_PREPARED, size, *about, text_bytes * (text_bytes < 2**32)], "<u4").tofile(shard)
    return size


def prepare(
    path: str | None, tokenizer: Tokenizer, out: str, shard_size: int = 100_000_000,
    progress: Callable[[int], Any] = lambda tokens: None, how: Reading | None = None,
) -> tuple[int, str]:  # fmt: skip
    """Stream text into an empty folder of shards, named by split. They appear when all are whole.
    Returns the token count, and what was read."""
    how, folder, total = how or Reading(), Path(out).resolve(), 0
    parts, source, notes = _text_splits(path, how)
    empty = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    _require(empty, f"{out} is not an empty folder: choose another --out")
    (home := folder if folder.exists() else folder.parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=home) as work:
        for split, files in parts.items():
            pieces = _tokenize(files, tokenizer, how, notes)
            pieces = ((progress(len(piece[0])), piece)[1] for piece in pieces)
            for number, first in enumerate(pieces):  # each shard takes from `pieces` too
                file = Path(work, f"{split if len(parts) > 1 else 'tokens'}_{number:06}.bin")
                total += _write_shard(file, chain([first], pieces), shard_size, tokenizer)
        if tokenizer.spec != "bytes":
            Path(work, "tokenizer.json").write_text(tokenizer.spec, "utf-8")
        folder.mkdir(exist_ok=True)  # and never replaced, since a shell may stand in it
        for file in Path(work).iterdir():
            file.rename(folder / file.name)
    return total, "; ".join([source, *sorted(notes)])


# ---- The corpus ----------------------------------------------------------------------------------

_VALIDATION, _INSTRUCTION = "val|valid|validation", "(sft|instruct|smoltalk)[a-z]*"


class Corpus(NamedTuple):
    """A shard has a `size` and `tokens()`. Text, too, is held as shards, of one array."""

    train: list[_Shard]
    instruct: list[_Shard]  # shards that the curriculum mixes in
    val: list[_Shard]
    vocab_size: int
    tokenizer: Tokenizer | None
    is_text: bool
    source: str  # where it comes from, in words

    @property
    def longest_pair(self) -> int:
        """In tokens, with its end. For text it is 0."""
        return (self.train + self.val)[0].longest_pair

    @property
    def is_chat(self) -> bool:
        """Whether its pairs came from chats."""
        return (self.train + self.val)[0].is_chat

    def fingerprint(self) -> int:
        """A checksum, by which a resumed run notices other data."""
        return _crc(repr([[(s.stamp, s.start, s.stop) for s in part] for part in self[:3]]))

    def count_bytes(self, shards: list[_Shard]) -> float:
        """The size of these shards' text. What a tokenizer loses is spread evenly over a shard."""
        if (tokenizer := self.tokenizer) is None:
            return 0
        spelt = functools.cache(lambda read, *span: tokenizer.count_bytes(read(*span)))
        scales = [
            x.whole_bytes / spelt(x.read, 0, x.whole_size) if x.whole_bytes else 1 for x in shards
        ]
        return float(np.dot(scales, [spelt(x.read, x.start, x.stop) for x in shards]))


def _hold_out(shards: list[_Shard]) -> tuple[list[_Shard], list[_Shard]]:
    """Cut off the last tenth of the tokens, or 16 million if that is less."""
    edges = [0, *accumulate(shard.size for shard in shards)]
    cut = edges[-1] - min(edges[-1] // 10, 16_000_000)
    ahead = [(shard, cut - edge) for shard, edge in zip(shards, edges, strict=False)]
    train = [shard._replace(stop=min(left, shard.size)) for shard, left in ahead if left > 0]
    return train, [shard._replace(start=max(left, 0)) for shard, left in ahead if left < shard.size]


def _text_shard(files: list[Path], tokenizer: Tokenizer, how: Reading, notes: set[str]) -> _Shard:
    content, text_bytes = bytearray(), 0
    try:
        for ids, length in _tokenize(files, tokenizer, how, notes):
            content += ids.data
            text_bytes += length
    except MemoryError:
        raise InputError(f"the text fills the memory at {files[0]}: run --mode prepare") from None
    ids = np.frombuffer(content, _id_type(tokenizer.vocab_size))
    _require(len(ids), f"the tokenizer leaves nothing of {files[0]}: take another")
    return _shard(files[0], lambda start, stop: ids[start:stop], len(ids), ids, text_bytes)


def _pair_splits(parts: dict[str, _Shard], tokenizer: Tokenizer) -> dict[str, list[_Shard]]:
    """Notes the longest pair, and cuts between two pairs if a tenth must be held out."""
    for shard in parts.values():
        _require(shard.largest == tokenizer.vocab_size - 1, f"{shard.name} is text, among pairs")
    pairs = {split: Pairs([shard], tokenizer) for split, shard in parts.items()}
    longest = max(int((x.prompts + x.answers).max()) for x in pairs.values())
    splits = {split: [shard._replace(longest_pair=longest)] for split, shard in parts.items()}
    if "val" not in splits and (train := pairs.get("train")):
        cut = int((train.prompts + train.answers + 1)[: len(train) - len(train) // 10].sum())
        (shard,) = splits["train"]
        val = [shard._replace(start=cut)] * (cut < shard.stop)
        splits |= {"train": [shard._replace(stop=cut - 1)], "val": val}
    return splits


def _tokenizer_of(layouts: dict[Path, _Layout], tokenizer: Any) -> tuple[Any, int]:
    """The tokenizer and the vocabulary that the shards' headers say, if they agree."""
    size = next((layout.vocab_size for layout in layouts.values() if layout.vocab_size), None)
    for (_, _, own_size, crc, end), file in {y: x for x, y in layouts.items()}.items():
        _require(own_size in (None, size), f"{file} has another vocabulary than the rest: move it")
        if crc is not None:
            beside = "bytes" if crc == _crc("bytes") else str(file.absolute().parent)
            tokenizer = Tokenizer((tokenizer or load_tokenizer(beside)).spec, end)
            _require(
                crc == _crc(tokenizer.spec), f"{file} is from another tokenizer: prepare it again"
            )
    if size and tokenizer and size != tokenizer.vocab_size:
        whose = {50_258: "GPT-2's", 128_257: "Llama 3's"}.get(size, "a")
        found = f"the header of {file} says {whose} vocabulary of {size:,} ids"
        raise InputError(f"{found}, and --tokenizer has {tokenizer.vocab_size:,}: pass that one")
    return tokenizer, size or (tokenizer.vocab_size if tokenizer else 49_152)


def open_corpus(
    path: str | None, tokenizer: Tokenizer | None = None, token_dtype: str | None = None,
    hf_dataset: str | None = None, how: Reading | None = None, held_out: str = "val",
) -> Corpus:  # fmt: skip
    """The shards at `path` or, if there are none, its text. A dataset downloads to `path`. With
    `held_out` "test", the corpus has the test files as its `val`."""
    how, path = how or Reading(), path or hf_dataset and f"shards/{hf_dataset}"
    root = Path(path or ".").parent if Path(path or ".").is_file() else Path(path or ".")
    if hub := hf_dataset and _hub_dataset(hf_dataset, root, token_dtype):
        (shards, layouts), source = hub.shards(), f"{hf_dataset}"
    else:
        files, source = _files(path, lambda file: file.suffix.lower() in _SHARDS)
        layouts = {x: _read_layout(x, token_dtype) for x in files if x.suffix.lower() in _SHARDS}
        shards = {file: _open_shard(file, layout) for file, layout in layouts.items()}
    if shards:
        _require(how == Reading(), "shards have no fields and no separator: leave those flags out")
        tokenizer, vocab_size = _tokenizer_of(layouts, tokenizer)
        names, notes = _splits(list(shards), root)
        notes |= {f"{hf_dataset} is out of reach"} if hf_dataset and not hub else set()
        parts = {split: [shards[file] for file in files] for split, files in names.items()}
    else:
        _require(not token_dtype, "--token_dtype has no effect on text: leave it out")
        tokenizer = tokenizer or Tokenizer()
        names, source, notes = _text_splits(path, how)
        read = {"train", held_out} & set(names)
        parts = {split: [_text_shard(names[split], tokenizer, how, notes)] for split in read}
        vocab_size = tokenizer.vocab_size
        if any(shard.largest == vocab_size - 1 for (shard,) in parts.values()):
            parts |= {x: [_text_shard(names[x], tokenizer, how, notes)] for x in {*names} - read}
            parts = _pair_splits({split: shard for split, (shard,) in parts.items()}, tokenizer)
    train, val = parts.get("train", []), parts.get(held_out, [])
    _require(val or held_out == "val", f"{source} has no files named test, beside any named train")
    marked = {str(file) for file in shards if _has_word(file.relative_to(root), _INSTRUCTION)}
    instruct = [shard for shard in train if shard.name in marked]
    train = [shard for shard in train if shard.name not in marked]
    if not train:  # instruction shards alone are the data
        train, instruct = instruct, []
    if held_out not in parts:
        train, val = _hold_out(train)
    source = "; ".join([source, *sorted(notes)])
    return Corpus(train, instruct, val, vocab_size, tokenizer, not shards, source)


class Curriculum:
    """The rows of every step of a run.

    Instruction shards give none of them until 25/85 of the run, and a share that rises to
    `sft_share` at 65/85. From `long_from_step`, a step has half as many rows of twice the length.
    """

    def __init__(
        self, corpus: Corpus, length: int, vocab_size: int, seed: int,
        batch_size: int, total_steps: int, sft_share: float, long_from_step: int,
    ) -> None:  # fmt: skip
        self._batch_size, self._total_steps = batch_size, total_steps
        self._long_from = long_from_step
        self._share = sft_share if corpus.instruct else 0.0
        cut = functools.partial(Rows, vocab_size=vocab_size, seed=seed)
        self._rows = {n: [cut(shards, n * length) for shards in corpus[:2]] for n in (1, 2)}

    def _instruction_rows(self, step: int) -> float:
        """How many came before this step, at the usual length: the area under the ramp."""
        start, end = self._total_steps * 25 / 85, self._total_steps * 65 / 85
        rising = min(max(step, start), end) - start
        area = rising**2 / (2 * (end - start)) + max(step - end, 0)
        return self._share * self._batch_size * area

    def take(self, step: int, rank: int = 0, ranks: int = 1) -> np.ndarray:
        """One rank's slice of a step's rows."""
        stretch = 1 + (step >= self._long_from)
        size, (plain, instruct) = self._batch_size // stretch, self._rows[stretch]
        before, after = (int(self._instruction_rows(s) / stretch) for s in (step, step + 1))
        rows = [(plain, n) for n in range(step * size - before, (step + 1) * size - after)]
        rows += [(instruct, n) for n in range(before, after)]
        if after > before:  # a row's place in the batch goes with its noise, so theirs must vary
            turn = np.random.default_rng([plain._seed, 6, step]).integers(size)
            rows = rows[turn:] + rows[:turn]
        mine = rows[rank * size // ranks : (rank + 1) * size // ranks]
        return np.array([source._row(number) for source, number in mine], np.int32)


# ---- Checkpoints: one safetensors file, with one JSON entry of metadata --------------------------

_Arrays: TypeAlias = dict[str, np.ndarray]
_Check: TypeAlias = Callable[[_Json], object]

_FORMAT = 1
_INDEX = "model.safetensors.index.json"  # in which transformers lists the files of a large model


def save_checkpoint(file: str | Path, arrays: _Arrays, info: _Json) -> None:
    """`info` is anything that JSON can hold. Its key "format" is set to the format's version. The
    file appears whole or not at all, whenever the process or the disk gives out."""
    dense = {name: np.asarray(x, order="C") for name, x in arrays.items()}  # or it is saved wrong
    metadata = json.dumps(info | {"format": _FORMAT}, ensure_ascii=False)
    work = Path(file).with_name(f".{Path(file).name}.new.partial")  # the library adds files too
    new = work / "new"
    try:
        work.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(dense, new, {"flat-mdlm": metadata})
        with contextlib.suppress(OSError):  # some file systems have no modes
            new.chmod(work.stat().st_mode & 0o666)  # it would be private
        with new.open("r+b") as out:
            os.fsync(out.fileno())
        new.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot write {file} ({error}). Earlier files stand") from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _newest_first(names: Iterable[str]) -> list[str]:
    """Those of the names that are a run's checkpoints."""
    matches = (re.search(r"step_(\d+)\.safetensors$", name) for name in names)
    by_step = sorted((int(match[1]), match.string) for match in matches if match)
    return [name for _, name in reversed(by_step)]


def _newest(names: Iterable[Any]) -> Any:
    return next(map(Path, _newest_first(map(str, names))), None)


def checkpoints(folder: str | Path) -> list[Path]:
    """Those in a run's folder, or in a copy of its repository, with the newest first."""
    files = [*Path(folder).glob("*"), *Path(folder).glob("checkpoints/*")]
    return [Path(name) for name in _newest_first(map(str, files))]


def newest_checkpoint(folder: str | Path) -> Path | None:
    return next(iter(checkpoints(folder)), None)


def load_checkpoint(name: str | Path, check: _Check | None = None) -> tuple[_Arrays, _Json]:
    """From a file, a folder or a Hub repository. Another program's file has an empty `info`.

    For a model that transformers saved, `info` has the tokenizer, and config.json as "settings".
    `check(settings)` may refuse such a model, by raising, before any weight is fetched or read.
    """
    path = _download_model(str(name), check) if _is_hub_name(str(name)) else Path(name)
    file = _single_file(path, name) if path.is_dir() else path
    if file is None and (path / "config.json").exists():
        return _load_transformers(path, name, check)
    if file is None or not file.exists():
        raise InputError(f"there is no checkpoint at {name}: check `checkpoint`")
    return _read_arrays(file), _read_info(file)


@contextlib.contextmanager
def _open_safetensors(file: Path) -> Iterator[Any]:
    _refuse_stand_ins(file)
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            yield stored
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # or of odd types
        raise InputError(f"{file} is cut short or no checkpoint ({error}): take another") from None


def _read_info(file: Path) -> _Json:
    with _open_safetensors(file) as stored:
        metadata = stored.metadata() or {}
    info = _parse(metadata.get("flat-mdlm", "{}"), f"{file}'s metadata")
    _require(isinstance(info, dict), f"{file} has metadata that is not ours: take another")
    later = f"{file} has the unknown format version {info.get('format')}: update flat-mdlm"
    _require(not info or info.get("format") == _FORMAT, later)
    return info


def _read_arrays(file: Path) -> _Arrays:
    with _open_safetensors(file) as stored:
        if any(stored.get_slice(key).get_dtype() == "BF16" for key in stored.keys()):
            import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which can take a second)
        return {key: stored.get_tensor(key) for key in stored.keys()}


def _export_among(names: Iterable[str], source: str | Path) -> str | None:
    """Of the files in a folder or a repository: model.safetensors, or the only one of its kind."""
    files = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    if "model.safetensors" in files:
        return "model.safetensors"
    _require(len(files) < 2, f"{source} has several models ({', '.join(files)}): give one file")
    return files[0] if files else None


def _single_file(folder: Path, source: str | Path) -> Path | None:
    """The file that a folder stands for: a run's newest checkpoint, or else an exported model."""
    newest = newest_checkpoint(folder)
    if newest:
        return newest
    if (folder / "config.json").exists():  # transformers' folder, unless the weights are ours
        file = folder / "model.safetensors"
        with contextlib.suppress(InputError, OSError):  # reported after the settings are checked
            if _read_info(file):
                return file
        return None
    export = _export_among(os.listdir(folder), source)
    return folder / export if export else None


def _weight_files(folder: Path, names: Iterable[str], source: str | Path) -> list[str]:
    """Which of the `names` hold a transformers model. Others may be left from an earlier one."""
    names = set(names)
    if _INDEX in names:
        index = _read_json(folder / _INDEX)
        file_of = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(file_of, dict):
            raise InputError(f"{source} has no weight_map in its {_INDEX}: replace it")
        files = sorted(set(map(str, file_of.values())))
        for file in files:
            _require(file in names, f"{source} lacks {file}, which its index lists: fetch it")
    elif "model.safetensors" in names:
        files = ["model.safetensors"]
    else:
        files = sorted(name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name))
    _require(files, f"{source} has no model.safetensors, and pickles are never read: convert it")
    return files


def _checked_settings(folder: Path, check: _Check | None) -> _Json:
    file = folder / "config.json"
    settings = _read_json(file)
    _require(isinstance(settings, dict), f"{file} holds no model's settings: replace it")
    if check:
        check(settings)
    return settings


def _load_transformers(
    folder: Path, source: str | Path, check: _Check | None
) -> tuple[_Arrays, _Json]:
    info = {"settings": _checked_settings(folder, check)}
    files = _weight_files(folder, os.listdir(folder), source)
    if (folder / "tokenizer.json").exists():
        info |= load_tokenizer(str(folder.absolute())).stored()
    arrays: _Arrays = {}
    for file in files:
        arrays |= _read_arrays(folder / file)
    return arrays, info


# ---- A run's folder ------------------------------------------------------------------------------


def open_run(
    name: str | None, resume_at: int | None = None, lock: contextlib.ExitStack | None = None
) -> Path:
    """A run's folder, by default a new one in runs/. Only a resume may enter one that holds a run,
    and it forgets the metrics of the steps that it will take again.

    Until `lock` closes, or the process dies, other runs are kept out."""
    folder = Path(name) if name else _new_run_folder()
    folder.mkdir(parents=True, exist_ok=True)
    if lock and os.name == "posix":
        _lock_folder(folder, lock)

    file = folder / "metrics.jsonl"
    file.open("a").close()
    lines = file.read_bytes().splitlines(keepends=True)
    saved = newest_checkpoint(folder)
    if resume_at is None and (lines or saved):
        raise InputError(f"{folder} holds a run: pass `resume`, or another `checkpoint_dir`")
    # Only the command line locks, and the second key of its lines is known.
    start = rb'{"step": \d+, "seq_len"' if lock else rb'{"step": \d+'
    ours = saved or all(re.match(start, line) for line in lines)
    _require(ours, f"{file} is another program's: move it, or take another `checkpoint_dir`")

    steps = (re.match(rb'{"step": (\d+).*\n', line) for line in lines)
    kept = [step.string for step in steps if step and int(step[1]) <= (resume_at or 0)]
    with file.open("r+b") as log:  # what is kept is the file's beginning, so a kill loses nothing
        log.write(b"".join(kept))
        log.truncate()
    return folder


def _new_run_folder() -> Path:
    minute = time.strftime("%Y-%m-%d_%H%M")
    folders = (Path("runs", f"{minute}_{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _lock_folder(folder: Path, held: contextlib.ExitStack) -> None:
    """The lock has a file of its own, since on an SMB share it would block our own writes."""
    import fcntl

    file = held.enter_context((folder / ".lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{folder} is in use by a run: take another `checkpoint_dir`") from None
    except OSError:  # this file system has no locks
        pass


def log_metrics(folder: str | Path, metrics: _Json) -> None:
    """Appends a line to the run's metrics.jsonl. It needs a "step", which goes first."""
    others = {name: value for name, value in metrics.items() if name != "step"}
    line = json.dumps({"step": int(metrics["step"]), **others}, default=float)
    try:
        with Path(folder, "metrics.jsonl").open("a") as log:
            print(line, file=log)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Checkpoints stand") from None


# ---- The Hub: calls, and downloads ---------------------------------------------------------------

_Result = TypeVar("_Result")

_PAUSES = 1, 2, 4, 8  # seconds between the tries of one call


class _OutOfReach(InputError):
    pass


def _is_hub_name(name: str) -> bool:
    """Only `owner/name`, and not if that could be a mistyped path."""
    is_file = name.endswith((".json", ".safetensors")) or Path(name.split("/")[0]).exists()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_file


def _hub(repo: str, call: Callable[[Any], _Result]) -> _Result:
    """call(api), tried again after a passing failure. The library's own messages can quote the
    request's headers, and so the token: they are never passed on."""
    from huggingface_hub import HfApi, constants, errors, utils

    pauses = [] if constants.HF_HUB_OFFLINE else list(_PAUSES)
    while True:
        try:
            return call(HfApi())
        except errors.HFValidationError:
            raise InputError(f"{repo} is no name of a repository: write it as owner/name") from None
        except (utils.httpx.HTTPError, OSError, RuntimeError) as error:  # the last is hf_xet's
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            status = response.status_code if response else 0
            if 400 <= status < 500 and status not in (408, 429):  # a time-out, a rate limit
                remedy = "check the name, and that HF_TOKEN or `hf auth login` gives access"
                raise InputError(f"{repo} gets {status} from the Hub: {remedy}") from None
            if not pauses:
                why = status or getattr(error, "strerror", None) or type(error).__name__
                raise _OutOfReach(f"{repo} is out of reach on the Hub ({why}): try later") from None
            asked = _seconds_asked(status, response.headers) if response else 0
            time.sleep(max(pauses.pop(0), asked))


def _seconds_asked(status: int, headers: Mapping[str, str]) -> int:
    """How long the server wants us to wait. It has two headers to say so."""
    asked = re.findall(r"^\d{1,5}\b", headers.get("Retry-After", ""))
    if status == 429:
        asked += re.findall(r"\bt=(\d{1,5})\b", headers.get("RateLimit", ""))
    return max(map(int, asked), default=0)


class _HubFile(NamedTuple):
    size: int
    git_hash: str
    lfs_hash: str | None  # if Git LFS keeps the content

    def is_same_as(self, file: Path) -> bool:
        digest = hashlib.sha256() if self.lfs_hash else hashlib.sha1(b"blob %d\0" % self.size)
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, lambda: digest).hexdigest()
        return found == (self.lfs_hash or self.git_hash)


def _listing(repo: str, **where: str) -> dict[str, _HubFile]:
    """A repository's files, by their paths."""
    tree = _hub(repo, lambda api: list(api.list_repo_tree(repo, recursive=True, **where)))
    files = (entry for entry in tree if hasattr(entry, "size"))  # the others are folders
    return {x.path: _HubFile(x.size, x.blob_id, x.lfs.sha256 if x.lfs else None) for x in files}


def _download(repo: str, names: list[str]) -> Path:
    """The folder of the library's cache that now has those of these files that the model has."""
    return Path(_hub(repo, lambda api: api.snapshot_download(repo, allow_patterns=names)))


def _download_model(repo: str, check: _Check | None) -> Path:
    """The file or the folder that holds a repository's model. Offline, the cache serves."""
    try:
        names = _hub(f"{repo}, which is no folder here,", lambda api: api.list_repo_files(repo))
    except _OutOfReach:
        folder = _cached_folder(repo)
        if folder and any(folder.rglob("*.safetensors")):
            return folder
        raise
    saved = _newest_first(names)
    if "config.json" in names and not saved:
        folder = _download(repo, [*_TOKENIZER_FILES, _INDEX])
        _checked_settings(folder, check)
        return _download(repo, [*_TOKENIZER_FILES, _INDEX, *_weight_files(folder, names, repo)])
    file = saved[0] if saved else _export_among(names, repo)
    _require(file, f"there is no checkpoint at {repo}: check `checkpoint`")
    return Path(_hub(repo, lambda api: api.hf_hub_download(repo, file)))


def _cached_folder(repo: str) -> Path | None:
    """What earlier downloads have left of the repository's last known state."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    commit = cache / "refs" / "main"
    return cache / "snapshots" / commit.read_text() if commit.exists() else None


class _HubDataset:
    """A dataset's files as of one commit, so that the data cannot move in mid-run. Each is
    downloaded into `root` when it is first needed."""

    def __init__(
        self,
        repo: str,
        commit: str,
        files: dict[str, _HubFile],
        root: Path,
        token_dtype: str | None,
    ) -> None:
        self._repo = repo
        self._commit = commit
        self._files = files
        self._root = root
        self._token_dtype = token_dtype
        self._open = functools.cache(self._download_shard)
        self._fetch = functools.cache(self._start_download)

        self._names = sorted(name for name in files if name.endswith(_SHARDS))
        table = next((name for name in files if name.endswith((".parquet", ".jsonl"))), "its text")
        _require(self._names, f"{repo} has no .bin or .npy shards: run prepare on {table}")

    def shards(self) -> tuple[dict[Path, _Shard], dict[Path, _Layout]]:
        """The shards by file, and the layout of the first. Only that one is downloaded here, and
        its layout gives the others' sizes."""
        later = f"{_VALIDATION}|{_INSTRUCTION}"  # a run does not start on these
        first = next((name for name in self._names if not _has_word(name, later)), self._names[0])
        layout = self._open(first)
        for name in "tokenizer.json", "tokenizer_config.json":
            beside = Path(first).with_name(name).as_posix()
            if beside in self._files:
                self._download(beside)
        shards = {self._root / name: self._shard(name, first) for name in self._names}
        return shards, {self._root / first: layout}

    def _shard(self, name: str, first: str) -> _Shard:
        file = self._root / name
        layout = self._open(first)
        size = (self._files[name].size - layout.offset) // layout.dtype.itemsize
        _require(size > 0, f"{name} in {self._repo} is empty: remove it")

        def read(start: int, stop: int) -> np.ndarray:
            unlike = f"{name} is laid out unlike {first}: download the dataset, and open the copy"
            _require(self._open(name) == layout, unlike)
            return _read_ids(file, layout, start, stop)

        stamp = _crc(self._files[name].git_hash)
        return _Shard(str(file), read, 0, size, stamp, fetch=lambda: self._fetch(name))

    def _download(self, name: str) -> Path:
        from huggingface_hub.utils import WeakFileLock

        repo = self._repo
        file = self._root / name
        where = {"repo_type": "dataset", "revision": self._commit, "local_dir": self._root}
        with WeakFileLock(self._root / ".cache" / f"{_crc(name)}.lock"):  # one rank does it for all
            if not file.exists():
                _hub(repo, lambda api: api.hf_hub_download(repo, name, **where))
        is_same = self._files[name].is_same_as(file)
        _require(is_same, f"{file} is not {repo}'s: move it, or download into another folder")
        return file

    def _download_shard(self, name: str) -> _Layout:
        return _read_layout(self._download(name), self._token_dtype)

    def _start_download(self, name: str) -> threading.Thread:
        def try_now() -> None:
            with contextlib.suppress(InputError, OSError):  # reading tries again, and reports
                self._open(name)

        thread = threading.Thread(target=try_now, daemon=True)
        thread.start()
        return thread


def _hub_dataset(repo: str, root: Path, token_dtype: str | None) -> _HubDataset | None:
    """Offline, the listing that an earlier run noted serves. If there are shards on disk but no
    such note, the result is None."""
    note = root / ".cache" / f"{_crc(repo)}.json"
    try:
        commit = _hub(repo, lambda api: api.dataset_info(repo).sha)
        files = _listing(repo, repo_type="dataset", revision=commit)
    except _OutOfReach:
        if not any(file.suffix in _SHARDS for file in root.rglob("*")):
            raise
        if not note.exists():
            return None
        commit, noted = _read_json(note)
        files = {name: _HubFile(*entry) for name, entry in noted.items()}
    dataset = _HubDataset(repo, commit, files, root, token_dtype)

    note.parent.mkdir(parents=True, exist_ok=True)
    draft = note.with_name(os.urandom(8).hex())  # so that it is whole, though all ranks write it
    draft.write_text(json.dumps([commit, files]))
    draft.replace(note)
    return dataset


# ---- The Hub: uploads ----------------------------------------------------------------------------

_CARD = """---
tags: [masked-diffusion, flat-mdlm]
---
A masked diffusion language model, trained with flat-mdlm. Each `.safetensors` file holds the
weights, the configuration and the tokenizer, and those in `checkpoints/` the optimizer's state too.
To sample from it:

    python launch.py --mode sample --checkpoint {repo}
"""


def _open_repo(name: str) -> tuple[str, dict[str, _HubFile]]:
    """A model repository's full name, and its files. A new one is made private."""
    repo = _hub(name, lambda api: api.create_repo(name, private=True, exist_ok=True)).repo_id
    return repo, _listing(repo)


def _send(name: str, file: Path, target: str) -> None:
    """Adds the file, and a model card if there is none. Nothing is overwritten."""
    from huggingface_hub import CommitOperationAdd

    repo, present = _open_repo(name)
    if target in present:
        is_same = present[target].is_same_as(file)
        _require(is_same, f"{repo} has another run's {target}: choose another `repo_id`")
        return
    contents: dict[str, Path | bytes] = {target: file}
    if "README.md" not in present:
        contents["README.md"] = _CARD.format(repo=repo).encode()

    def commit(api: Any) -> None:
        additions = [CommitOperationAdd(path, content) for path, content in contents.items()]
        api.create_commit(repo, additions, commit_message=f"Add {file.name}")

    _hub(repo, commit)


def upload(repo: str, file: str | Path) -> None:
    """Sends an exported model to a repository, under the file's own name, and waits for it."""
    file = Path(file)
    _require(file.is_file(), f"there is no file {file} to upload: export it first")
    _require(file.suffix == ".safetensors", f"{file} must end in .safetensors: rename it")
    _send(repo, file, file.name)


class Uploader:
    """Sends a run's checkpoints to a model repository, in the background."""

    def __init__(self, repo: str, folder: Path, warn: Callable[[str], object]) -> None:
        self._repo = repo
        self._warn = warn
        self._failed: list[Path] = []
        self._worker = ThreadPoolExecutor(1)
        own = {file.name for file in folder.rglob("*.safetensors")}
        self._worker.submit(self._look_ahead, own).add_done_callback(self._report)

    def _look_ahead(self, own: set[str]) -> None:
        """Shows a bad token early, and a repository whose newest checkpoint is another run's."""
        repo, present = _open_repo(self._repo)
        saved = _newest_first(present)
        if saved and Path(saved[0]).name not in own:
            self._warn(f"warning: {repo} has {saved[0]}, which is not of this run")

    def _upload(self, file: Path) -> None:
        self._failed.append(file)  # until it has arrived
        _send(self._repo, file, f"checkpoints/{file.name}")
        self._failed.remove(file)

    def _report(self, task: Future[None]) -> None:
        error = task.exception()
        if error:
            why = error if isinstance(error, InputError) else type(error).__name__
            self._warn(f"warning: cannot upload, and training goes on: {why}")

    def send(self, file: Path) -> None:
        """Returns at once. A failure goes to `warn`."""
        self._worker.submit(self._upload, file).add_done_callback(self._report)

    def finish(self) -> list[Path]:
        """Waits for the uploads, and returns the files that did not arrive."""
        self._worker.shutdown()
        return self._failed
