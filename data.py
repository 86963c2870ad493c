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
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, chain, count, groupby, islice, zip_longest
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


class Shard(NamedTuple):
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
    shards: list[Shard]  # in this epoch's order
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
        self, shards: list[Shard], length: int, vocab_size: int, seed: int, windows: bool = True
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

    def _cut(self, shard: Shard, offset: int, shift: int) -> np.ndarray:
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
# mask's id, so in a shard that id can serve as the *turn*, where the prompt hands over:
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
        shards: list[Shard],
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


def _check_ids(shard: Shard, smallest: int, largest: int, vocab_size: int) -> None:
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
        if not isinstance(role, str) or _fold(role) not in _ROLES:
            known = ", ".join(_ROLES)
            raise InputError(f"{where}, turn {number} has the unknown role {role!r}: use {known}")
        if not isinstance(content, str) or turn.get("tool_calls"):
            raise InputError(f"{where}, turn {number} has content that is not text: make it text")
        turns.append({"role": _ROLES[_fold(role)], "content": _check_text(content, where)})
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


# ---- Records: which fields are wanted, and what they hold ----------------------------------------

_Names: TypeAlias = tuple[str, ...]


class Reading(NamedTuple):
    """Which field of a record is its text, what parts one document from the next, and which fields
    make a pair instead. For those, several names may stand between commas."""

    text_field: str = "text"
    separator: str | None = None
    prompt_field: str | None = None  # by default, "prompt"
    response_field: str | None = None  # by default, "response" or "completion"


class _Form(NamedTuple):
    """One way to read a record: for each part that it uses, the fields that hold that part."""

    text: _Names = ()
    prompt: _Names = ()
    response: _Names = ()
    chat: _Names = ()

    @property
    def names(self) -> _Names:
        return self.text + self.prompt + self.response + self.chat

    @property
    def lacks_prompt(self) -> bool:
        return bool(self.response) and not self.prompt


_Forms: TypeAlias = tuple[_Form, ...]  # of which a record takes the first that it fits

_CHAT_FORMS = _Form(chat=("messages",)), _Form(chat=("conversations",))


def _forms(how: Reading) -> _Forms:
    prompt = tuple((how.prompt_field or "prompt").split(","))
    if how.response_field:
        pair = _Form(prompt=prompt, response=tuple(how.response_field.split(",")))
        return (pair,) if how.prompt_field else (pair, pair._replace(prompt=()))
    pairs = tuple(_Form(prompt=prompt, response=(name,)) for name in ("response", "completion"))
    return pairs if how.prompt_field else (_Form(text=(how.text_field,)), *pairs, *_CHAT_FORMS)


def _fold(name: str) -> str:
    return name.strip().casefold()


def _spellings(name: str, fields: _Names) -> list[str]:
    """The fields of that name: exactly, or else in any letter case and with any spaces around."""
    exact = [field for field in fields if field == name]
    return exact or [field for field in fields if _fold(field) == _fold(name)]


@functools.lru_cache(256)  # a file's records mostly have the same fields
def _fit(forms: _Forms, fields: _Names) -> _Form | None:
    """The form that these fields fit, in their own spelling. Of a list of names, one is enough.
    If several fit, one with a prompt goes first, then one that is spelt exactly, then the first."""
    fitting: list[tuple[bool, bool, int, _Form]] = []
    for form in forms:
        parts = [tuple(chain(*(_spellings(name, fields) for name in part))) for part in form]
        if list(map(bool, parts)) == list(map(bool, form)):
            found = _Form(*parts)
            is_respelt = not set(found.names) <= set(form.names)
            fitting.append((found.lacks_prompt, is_respelt, len(fitting), found))
    return min(fitting)[-1] if fitting else None


def _form_of(record: object, forms: _Forms) -> _Form | None:
    """A table of several kinds of record has null in each field that a record does not use."""
    if not isinstance(record, dict):
        return None
    filled = tuple(name for name, value in record.items() if value is not None)
    return _fit(forms, filled) or _fit(forms, tuple(record))


@functools.lru_cache(256)
def _doubled(forms: _Forms, fields: _Names) -> list[str]:
    """Fields that are wanted, and have one name between them."""
    found = _fit(forms, fields)
    for name in dict.fromkeys(chain(*(form.names for form in forms))):
        spellings = _spellings(name, fields)
        if found and len(spellings) > 1 and spellings[0] in found.names:
            return spellings
    return []


def _refuse_doubles(forms: _Forms, fields: _Names, where: str) -> None:
    doubled = _doubled(forms, fields)
    if doubled:
        raise InputError(f"{where} has the fields {doubled}, and one is wanted: rename the others")


def _needed_form(record: object, forms: _Forms, where: str) -> _Form:
    if not isinstance(record, dict):
        raise InputError(f"{where} is no record, with named fields: mend it")
    fields = tuple(record)
    form = _form_of(record, forms)
    if form is None:
        begun = (x for x in forms if any(_spellings(name, fields) for name in x.names))
        lacking = [name for name in next(begun, forms[0]).names if not _spellings(name, fields)]
        raise InputError(f"{where} has no field {lacking[0]!r}, only {[*fields]}: name the field")
    _refuse_doubles(forms, fields, where)
    return form


def _text_in(record: _Json, names: _Names, is_list: bool, where: str) -> str:
    """The text in a field, or in several with blank lines between. In a list, null is empty."""
    texts = []
    for name in names:
        value = record[name]
        if not isinstance(value, str) and not (is_list and value is None):
            raise InputError(f"{where} has no text in its field {name!r}: mend it, or name another")
        if value:
            texts.append(value)
    return _check_text("\n\n".join(texts), where)


def _side(record: _Json, names: _Names, asked: str | None, where: str) -> str | list[_Turn]:
    """A prompt or a response: text, or the turns of a chat. `asked` is how the user named it."""
    if len(names) == 1 and isinstance(record[names[0]], list):
        return _turns(record[names[0]], where)
    return _text_in(record, names, "," in (asked or ""), where)


class _Pair(NamedTuple):
    prompt: str | list[_Turn]
    response: str
    where: str


def _pair_in(record: _Json, form: _Form, how: Reading, where: str) -> _Pair:
    """In a chat, the last turn of the assistant's is the response."""
    if form.chat:
        prompt: str | list[_Turn] = []
        response: str | list[_Turn] = _turns(record[form.chat[0]], where)
    else:
        prompt = _side(record, form.prompt, how.prompt_field, where)
        response = _side(record, form.response, how.response_field, where)
    if isinstance(response, str):
        return _Pair(prompt, response, where)

    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt else []
    answers = [place for place, turn in enumerate(response) if turn["role"] == "assistant"]
    _require(answers, f"{where} has no assistant turn to learn from: add one, or remove the record")
    return _Pair(prompt + response[: answers[-1]], response[answers[-1]]["content"], where)


# ---- Files: lines, tables, JSON and Parquet ------------------------------------------------------

_SOURCE = ".py .c .h .cc .cpp .hpp .cu .cuh .rs .go .java .kt .scala .cs .js .jsx .ts .tsx".split()
_SOURCE += ".rb .php .swift .lua .jl .r .hs .ml .sh .sql .html .css".split()
_DOCUMENTS = [".md", ".rst", ".tex"]
_MAYBE_RECORDS = [".json", ".csv", ".tsv"]  # in a folder, they may as well be a program's settings
_RECORDS = [".jsonl", ".ndjson", ".parquet", *_MAYBE_RECORDS]
_TEXT = [".txt", *_DOCUMENTS, *_SOURCE, *_RECORDS]

_Records: TypeAlias = Iterator[tuple[str, Any]]  # each record, after the words for where it stands

# A number is its text, just as the file spells it. NaN is how pandas writes an empty cell.
_RECORD_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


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
    _refuse_stand_ins(file)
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


def _is_blank(values: Iterable[object]) -> bool:
    return all(x is None or (isinstance(x, str) and not x.strip()) for x in values)


def _table_rows(
    file: Path, delimiter: str, strict: bool, line: int = 1
) -> Iterator[tuple[int, list[str], str]]:
    """From that line on, each row that has anything in it: its first line, cells and source."""
    source: list[str] = []

    def noted(line: str) -> str:
        source.append(line)
        return line

    csv.field_size_limit(2**31 - 1)
    lines = islice(_lines(file), line - 1, None)
    try:
        for cells in csv.reader(map(noted, lines), delimiter=delimiter, strict=strict):
            if not _is_blank(cells):
                yield line, cells, "".join(source)
            line += len(source)
            source.clear()
    except csv.Error as error:
        found = f"{file} is cut short, or line {line} has a stray quote ({error})"
        raise InputError(f"{found}: quote that field, and double the quotes inside it") from None


def _find_header(file: Path, forms: _Forms) -> tuple[int, str]:
    """The header is the first of the first ten rows that has the wanted fields, when it is cut at
    commas, semicolons or tabs. Returns the number of its line, and what cuts them."""
    delimiters = "\t,;" if _kind(file) == ".tsv" else ",;\t"
    tables = [islice(_table_rows(file, cut, strict=False), 10) for cut in delimiters]
    for rows in zip_longest(*tables):
        for delimiter, row in zip(delimiters, rows, strict=True):
            if row and _fit(forms, tuple(row[1])):
                return row[0], delimiter
    return 1, delimiters[0]  # and the first record is refused, with the names that it has


def _swallows_rows(source: str, columns: int) -> bool:
    """Many programs write tabs and know nothing of quotes. There, a field that happens to start
    with one would run on over whole rows. A tab that starts a line is more likely an indent."""
    first, *others = filter(None, source.split("\n"))
    are_rows = all(line.count("\t") == columns - 1 for line in [first, *others])
    return columns > 1 and are_rows and any(not line.startswith("\t") for line in others)


def _table_records(file: Path, forms: _Forms) -> _Records:
    first_line, delimiter = _find_header(file, forms)
    rows = _table_rows(file, delimiter, strict=True, line=first_line)
    _, header, _ = next(rows, (0, [], ""))
    _refuse_doubles(forms, tuple(header), str(file))
    for line, cells, source in rows:
        where = f"{file}, line {line}"
        if len(cells) > len(header):
            raise InputError(f"{where} has more fields than {header}: check its quotes")
        if delimiter == "\t" and _swallows_rows(source, len(cells)):
            found = f"{where} opens a quote that runs on over whole rows"
            raise InputError(f"{found}: double it inside quotes, or save the table as .csv")
        yield where, dict(zip_longest(header, cells))


def _json_records(file: Path, forms: _Forms) -> _Records:
    """A record on each line, or else one value that holds them all."""
    lines = ((n, line) for n, line in enumerate(_lines(file), 1) if not line.isspace())
    start = list(islice(lines, 2))
    if not start:
        return
    if len(start) == 2 and _is_json(start[0][1]):
        for number, line in chain(start, lines):
            where = f"{file}, line {number}"
            yield where, _parse(line, where, _RECORD_JSON.decode)
        return

    whole = _parse("".join(_lines(file)), file, _RECORD_JSON.decode)
    if isinstance(whole, dict) and not _form_of(whole, forms):  # such as {"data": [...]}
        arrays = [x for x in whole.values() if isinstance(x, list) and x and type(x[0]) is dict]
        whole = arrays[0] if len(arrays) == 1 else whole
    if not isinstance(whole, list):
        yield f"{file}, line {start[0][0]}", whole
        return
    for number, record in enumerate(whole, 1):
        yield f"{file}, record {number}", record


def _is_json(text: str) -> bool:
    try:
        _RECORD_JSON.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parquet_records(file: Path, forms: _Forms) -> _Records:
    with tempfile.TemporaryFile() as unpacked:
        is_packed = file.suffix.lower() != ".parquet"
        if is_packed:  # the index is at the end, so it cannot be read as a stream
            shutil.copyfileobj(_unpacked(file), unpacked)
        table = _extra("pyarrow.parquet").ParquetFile(
            unpacked if is_packed else file, pre_buffer=False, buffer_size=1 << 20
        )
        # Other columns are never read: they may hold images.
        fields = tuple(table.schema_arrow.names)
        _needed_form(dict.fromkeys(fields), forms, str(file))
        fitting = filter(None, (_fit((form,), fields) for form in forms))
        wanted = dict.fromkeys(name for form in fitting for name in form.names)
        batches = table.iter_batches(1024, columns=list(wanted))
        for number, row in enumerate(chain.from_iterable(x.to_pylist() for x in batches), 1):
            yield f"{file}, record {number}", {name: _spelt(x) for name, x in row.items()}


def _spelt(value: object) -> object:
    """A number as its text, and NaN as an empty cell."""
    if type(value) not in (int, float, Decimal):
        return value
    return None if str(value).lower() == "nan" else str(value)


def _records(file: Path, forms: _Forms) -> _Records:
    """Of a file in any format, without those that have nothing in them."""
    readers = {".parquet": _parquet_records, ".csv": _table_records, ".tsv": _table_records}
    for where, record in readers.get(_kind(file), _json_records)(file, forms):
        if not (isinstance(record, dict) and _is_blank(record.values())):
            yield where, record


def read_prompts(name: str, field: str | None = None) -> list[str | list[_Turn]]:
    """One for each record of a file, or else for each line that is not blank. Of a chat, the
    prompt is the list of its turns, without a last one of the assistant's."""
    file = Path(name)
    prompts: list[str | list[_Turn]] = []
    with _reading(file):
        if _kind(file) in _RECORDS:
            prompts += _prompts_of_records(file, field)
        else:
            _require(not field, f"{name} has lines, and no fields: leave out `prompt_field`")
            prompts += (line.removesuffix("\n") for line in _lines(file) if not line.isspace())
    _require(prompts, f"{name} is empty: give it a prompt")
    return prompts


def _prompts_of_records(file: Path, field: str | None) -> Iterator[str | list[_Turn]]:
    plain = _Form(prompt=tuple((field or "prompt").split(",")))
    forms = (plain,) if field else (plain, *_CHAT_FORMS)
    for where, record in _records(file, forms):
        form = _needed_form(record, forms, where)
        if form.chat:
            prompt: str | list[_Turn] = _turns(record[form.chat[0]], where)
        else:
            prompt = _side(record, form.prompt, field, where)
        is_answered = isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant"
        if not _is_blank([prompt]):
            yield prompt[:-1] if is_answered else prompt


# ---- Folders: which files are data, and of which split -------------------------------------------

_VALIDATION = "val|valid|validation"
_INSTRUCTION = "(sft|instruct|smoltalk)[a-z]*"


class _Found(NamedTuple):
    """The data's files by split, which is "train", "val" or "test", and what to tell a user."""

    splits: dict[str, list[Path]]
    source: str
    notes: set[str]


def _walk(path: str | None) -> list[Path]:
    """The files below a folder that are not hidden. A file stands for itself, and None for
    Python's own standard library."""
    if path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    _require(Path(path).exists(), f"{path} does not exist: check `data`")
    if not Path(path).is_dir():
        return [Path(path)]

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read a folder ({error}): allow it, or move it")

    found = set()
    entered = set()
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        if os.path.realpath(folder) in entered:  # a link has led back
            folders.clear()
            continue
        entered.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found |= {Path(folder, name) for name in names if not name.startswith(".")}
    return sorted(found - {Path(path, "tokenizer.json"), Path(path, "tokenizer_config.json")})


def _is_data(file: Path, forms: _Forms) -> bool:
    if _kind(file) not in _MAYBE_RECORDS:
        return _kind(file) in _TEXT
    try:
        with _reading(file):
            _, first = next(_records(file, forms), ("", _Json()))
    except InputError:  # if it is data, the fault is reported when it is read
        return file.is_file() and _start_names_a_field(file, forms)
    form = _form_of(first, forms)
    if form and form.chat:  # a program's translations are called messages too
        turns = first[form.chat[0]]
        return isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
    return form is not None


def _start_names_a_field(file: Path, forms: _Forms) -> bool:
    start = _refuse_stand_ins(file)
    with contextlib.suppress(OSError, EOFError, zlib.error), _unpacked(file) as stream:
        start = stream.read(1024)
    letters = start.decode("utf-8-sig", "ignore").replace("\0", "")  # ASCII survives, even UTF-16's
    cells = tuple(re.split(r'[,;"\t\r\n]', letters))
    return any(_spellings(name, cells) for form in forms for name in form.names)


def _data_among(files: list[Path], forms: _Forms) -> list[Path]:
    """A README or a LICENSE beside records is about the data, and no part of it."""
    taken = [file for file in files if _is_data(file, forms)]
    others = [
        x for x in taken if _kind(x) in _RECORDS or not _has_word(x.stem, "readme|licen[sc]e")
    ]
    if not others:  # it may be about records that lack the fields, which reading them will say
        return [file for file in files if _kind(file) in _MAYBE_RECORDS] or taken
    are_records = all(_kind(file) in _RECORDS for file in others)
    return others if are_records else taken


def _has_word(name: str | Path, words: str) -> bool:
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", str(name), re.IGNORECASE))


def _names_split(name: Path, split: str) -> bool:
    """Whether a path below the data's folder names this split. The second word of each is common
    in a program's folders and manuals, so it counts only in the own name of a file of data."""
    words, common_word = {
        "train": ("train", "training"),
        "val": (_VALIDATION, "dev"),
        "test": ("test", "testing"),
    }[split]
    if _kind(name) in _SOURCE:  # such as test_x.py
        return False
    in_own_name = _kind(name) not in _DOCUMENTS and _has_word(name.name, common_word)
    return in_own_name or _has_word(name, words)


def _by_split(files: list[Path], root: Path, source: str, scoring: bool = False) -> _Found:
    """Names count only beside one that says `train`. But shards for validation always count, and
    so does a lone file that is to be scored."""
    names = {file: file.relative_to(root) for file in files}
    names_count = any(_names_split(name, "train") for name in names.values())
    is_lone = scoring and len(files) == 1
    splits: dict[str, list[Path]] = {}
    for file, name in names.items():
        split = "train"
        if names_count or is_lone:
            split = next((x for x in ("val", "test") if _names_split(name, x)), "train")
        elif _kind(file) in _SHARDS and _has_word(name, _VALIDATION):
            split = "val"
        splits.setdefault(split, []).append(file)
    if is_lone and "train" not in splits:
        return _Found({"val": files, "test": files}, source, {"held out whole, by its name"})

    notes = set()
    for split, fate in ("val", "held out"), ("test", "kept for `split` test"):
        if split in splits:
            notes.add(f"{len(splits[split])} such as {names[splits[split][0]]} {fate}")
    return _Found(splits, source, notes)


def _found(path: str | None, files: list[Path], taken: list[Path], scoring: bool) -> _Found:
    """Of the `files` at a path, those that are `taken` are its data."""
    if path is None or not Path(path).is_dir():
        return _by_split(taken, taken[0].parent, path or "the built-in corpus", scoring)
    left = sorted(set(files) - set(taken))
    skipped = f", skipping {len(left):,} such as {left[0].name}" if left else ""
    return _by_split(taken, Path(path), f"{path} ({len(taken):,} files{skipped})")


def _find_text(path: str | None, how: Reading, scoring: bool = False) -> _Found:
    files = _walk(path)
    forms = _forms(how)
    taken = _data_among(files, forms) if path and Path(path).is_dir() else files
    wanted = forms[0].names[0]
    _require(taken, f"{path} is empty of text, and of records with the field {wanted!r}")
    return _found(path, files, taken, scoring)


# ---- From files to ids ---------------------------------------------------------------------------


class _Piece(NamedTuple):
    ids: np.ndarray
    text_bytes: int


def _id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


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
    """Turns the files of one corpus into ids, and takes notes of what a user should know."""

    def __init__(self, tokenizer: Tokenizer, how: Reading) -> None:
        self.tokenizer = tokenizer
        self.dtype = _id_type(tokenizer.vocab_size)
        self.kind = ""  # "text", "pairs", "chats" or "lone responses", once that is known
        self._how = how
        self._forms = _forms(how)
        self._forms_met: set[_Form] = set()
        self._separator_met = False
        self._characters_checked = 0
        self._notes: dict[str, str] = {}  # by subject, so that each is said once

    def pieces(self, files: list[Path]) -> Iterator[_Piece]:
        """The ids of all documents or pairs, with an end between each two."""
        end = _Piece(np.array([self.tokenizer.end], self.dtype), 0)
        has_begun = False
        owes_end = False
        for content in chain.from_iterable(map(self._contents, files)):
            if content is None:
                owes_end = has_begun
            elif content:
                if owes_end:
                    yield end
                yield self._encode(content) if isinstance(content, str) else self._join(content)
                has_begun = True
                owes_end = False
        takes = "`data` takes text, records, or .bin and .npy shards"
        _require(has_begun, f"{files[0]} is empty: {takes}")

    def _contents(self, file: Path) -> Iterator[str | _Pair | None]:
        """Pairs, or text a piece at a time. None follows each pair or document."""
        with _reading(file):
            if _kind(file) not in _RECORDS:
                self._is_of_kind("text", file)
                most = -1 if self.tokenizer.special_tokens else _PIECE  # cut through no spelling
                yield from self._documents(_lines(file, _PIECE, most))
                return
            for where, record in _records(file, self._forms):
                form = _needed_form(record, self._forms, where)
                self._forms_met.add(form)
                if _is_blank(record[name] for name in form.names) and not form.text:
                    continue  # a sheet's row that has only its number
                if form.text:
                    self._is_of_kind("text", where)
                    yield from self._documents([_text_in(record, form.text, False, where)])
                    continue
                _require(
                    not self._how.separator, "`separator` has no effect on pairs: leave it out"
                )
                pair = _pair_in(record, form, self._how, where)
                plain = "lone responses" if form.lacks_prompt else "pairs"
                self._is_of_kind(plain if isinstance(pair.prompt, str) else "chats", where)
                yield pair
                yield None

    def _is_of_kind(self, kind: str, where: str | Path) -> None:
        if self.kind and kind != self.kind:
            raise InputError(f"{where} mixes {' with '.join(sorted([kind, self.kind]))}: give one")
        self.kind = kind

    def _documents(self, pieces: Iterable[str]) -> Iterator[str | None]:
        for piece in _separated(pieces, self._how.separator) if self._how.separator else pieces:
            self._separator_met |= piece is None
            yield piece
        yield None

    def _encode(self, text: str) -> _Piece:
        ids = self.tokenizer.encode(text).astype(self.dtype, copy=False)
        if self._characters_checked < _PIECE and self.tokenizer.decode(ids) != self._decoded(text):
            self._notes["loss"] = "the text does not survive this tokenizer unchanged"
        self._characters_checked += len(text)
        self._look_for_spellings(text)
        return _Piece(ids, len(text.encode()))

    def _decoded(self, text: str) -> str:
        """What `decode` should give back, which has no text for an end."""
        subwords = self.tokenizer._subwords
        if subwords and self.tokenizer.special_tokens:
            return text.replace(subwords.decode([self.tokenizer.end]), "")
        return text

    def _look_for_spellings(self, text: str) -> None:
        subwords = self.tokenizer._subwords
        if self.tokenizer.special_tokens:
            return
        if _ENDS[0] in text and _ENDS[0] in text.split("\n"):
            self._notes["end"] = f"{_ENDS[0]} stays text, unless you pass it as `separator`"
        spelling = subwords.spelling.search(text) if subwords else None
        if spelling and "special" not in self._notes:
            self._notes["special"] = f"{spelling[0]} is a token only with `special_tokens`"

    def _join(self, pair: _Pair) -> _Piece:
        """The prompt, the turn and the response."""
        if isinstance(pair.prompt, str):
            prompt = self._encode(pair.prompt)
        else:
            contents = "".join(turn["content"] for turn in pair.prompt)
            self._look_for_spellings(contents)
            ids = np.asarray(_encode_chat(pair.prompt, self.tokenizer, pair.where), self.dtype)
            prompt = _Piece(ids, len(contents.encode()))
        response = self._encode(pair.response)
        answer = response.ids
        if self.tokenizer.special_tokens and self.tokenizer.end in answer:  # rows add their own
            place = answer.tolist().index(self.tokenizer.end)
            goes_on = self.tokenizer.decode(answer[place:]).strip()
            _require(not goes_on, f"{pair.where} has a response that goes on after its end token")
            answer = answer[:place]
        turn = np.array([self.tokenizer.vocab_size - 1], self.dtype)
        ids = np.concatenate([prompt.ids, turn, answer])
        return _Piece(ids, prompt.text_bytes + response.text_bytes)

    def notes(self) -> set[str]:
        """Once all is read. An argument that did nothing was probably mistyped."""
        how = self._how
        notes = set(self._notes.values())
        if how.separator and not self._separator_met:
            notes.add(f"`separator` {how.separator!r} never occurs")
        if how.text_field != "text" and not any(form.text for form in self._forms_met):
            notes.add("`text_field` has no effect on this data")
        fields = tuple(chain(*(form.names for form in self._forms_met)))
        for name in filter(None, f"{how.prompt_field or ''},{how.response_field or ''}".split(",")):
            if not _spellings(name, fields):
                notes.add(f"no record has the field {name!r}")
        return notes


# ---- Shards: files of token ids ------------------------------------------------------------------

_SHARDS = ".bin", ".npy"
_HEADER_BYTES = 1024
_PREPARED = 0x4D4C444D, 1  # "MDLM", and the format's version
_LLM_C = {(20240520, 1): 50_258, (20240801, 7): 128_257}  # GPT-2's and Llama 3's ids, and a mask


class _Header(NamedTuple):
    """The first of a header's 256 int32. llm.c writes three, and `prepare` all. An older `prepare`
    left the last three zero."""

    magic: int
    version: int
    size: int  # in ids
    vocab_size: int
    tokenizer_crc: int  # the CRC-32 of the tokenizer's spec
    end_plus_one: int
    text_bytes: int  # or zero, if they are too many
    special_tokens: int  # 1, if a special token's spelling became that token


def _read_header(file: Path) -> _Header:
    size = 4 * len(_Header._fields)
    return _Header(*np.frombuffer(_refuse_stand_ins(file).ljust(size)[:size], "<u4").tolist())


class _Layout(NamedTuple):
    """What a shard shares with the others of its corpus."""

    dtype: np.dtype
    offset: int = 0  # of the first id, in bytes
    vocab_size: int | None = None
    tokenizer_crc: int | None = None
    end: int | None = None
    special_tokens: bool = False


def _read_layout(file: Path, token_dtype: str | None) -> _Layout:
    layout, stated_size = _stated_layout(file)
    if layout is None:
        layout = _Layout(np.dtype(token_dtype or "uint16").newbyteorder("<"))
        if not token_dtype:
            _refuse_wider_ids(file)
    size = file.stat().st_size
    found, spare = divmod(size - layout.offset, layout.dtype.itemsize)
    if found <= 0 or spare or stated_size not in (None, found):
        raise InputError(f"{file} is empty or cut short, at {size:,} bytes: replace it")
    if token_dtype and np.dtype(token_dtype).itemsize != layout.dtype.itemsize:
        raise InputError(f"the header of {file} says {layout.dtype}: leave out `token_dtype`")
    return layout


def _stated_layout(file: Path) -> tuple[_Layout | None, int | None]:
    """What a file's header says, if it has one: the layout, and the number of ids."""
    if _refuse_stand_ins(file).startswith(b"\x93NUMPY"):
        with _reading(file):
            array = np.load(file, mmap_mode="r", allow_pickle=False)
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise InputError(f"{file} holds {array.dtype} {array.shape}: save one row of integers")
        return _Layout(array.dtype, array.offset), len(array)

    header = _read_header(file)
    signature = header.magic, header.version
    if signature == _PREPARED:
        layout = _Layout(
            _id_type(header.vocab_size),
            _HEADER_BYTES,
            header.vocab_size,
            header.tokenizer_crc,
            end=header.end_plus_one - 1 if header.end_plus_one else None,
            special_tokens=header.special_tokens == 1,
        )
        return layout, header.size
    if signature in _LLM_C:
        return _Layout(_id_type(_LLM_C[signature]), _HEADER_BYTES, _LLM_C[signature]), header.size
    if header.magic in (20240522, 20240527):
        raise InputError(f"{file} is llm.c's evaluation data or optimizer state: move it away")
    if header.magic in [magic for magic, _ in (_PREPARED, *_LLM_C)]:
        found = f"{file} has the unknown format version {header.version}"
        raise InputError(f"{found}: update flat-mdlm")
    return None, None


def _refuse_wider_ids(file: Path) -> None:
    """Read as uint16, every other half of a real uint32 id is tiny."""
    halves = np.fromfile(file, "<u2", 1 << 16)
    if len(halves) >= 16 and halves[1::2].max() < 4 <= halves[::2].max():
        guess = "uint32" if halves[2::4].any() else "int64"
        raise InputError(f"{file} looks like wider ids: if so, pass `token_dtype` {guess}")


def _read_ids(file: Path, layout: _Layout, start: int, stop: int) -> np.ndarray:
    offset = layout.offset + start * layout.dtype.itemsize
    size = (stop - start) * layout.dtype.itemsize
    raw: bytes | np.ndarray
    with io.FileIO(file) as stream:
        if size <= 1 << 24:  # any row. A map would crash the process if its file shrank
            stream.seek(offset)
            raw = stream.read(size)
        else:
            raw = np.memmap(stream, mode="r")[offset : offset + size]
    if len(raw) < size:
        raise InputError(f"{file} has shrunk since it was opened: put it back as it was")
    return np.frombuffer(raw, layout.dtype)


def _whole_shard(
    file: Path, read: Callable[[int, int], np.ndarray], size: int, seen: np.ndarray, text_bytes: int
) -> Shard:
    """`seen` are those of its ids that have been looked at."""
    return Shard(
        str(file),
        read,
        start=0,
        stop=size,
        stamp=zlib.crc32(seen.data),
        smallest=int(seen.min()),
        largest=int(seen.max()),
        whole_size=size,
        whole_bytes=text_bytes,
    )


def _open_shard(file: Path, layout: _Layout) -> Shard:
    """Looks at four stretches of it, so that opening a terabyte takes no longer."""
    read = functools.partial(_read_ids, file, layout)
    size = (file.stat().st_size - layout.offset) // layout.dtype.itemsize
    stretch = min(size, 1 << 14)
    starts = np.linspace(0, size - stretch, 4 if stretch < size else 1).astype(int).tolist()
    seen = np.concatenate([read(start, start + stretch) for start in starts])
    text_bytes = 0 if layout.end is None else _read_header(file).text_bytes
    return _whole_shard(file, read, size, seen, text_bytes)


def _write_shard(file: Path, pieces: Iterator[_Piece], enough: int, tokenizer: Tokenizer) -> int:
    """Takes pieces until it has `enough` ids, and returns how many it has."""
    size = 0
    text_bytes = 0
    with file.open("wb") as shard:
        shard.seek(_HEADER_BYTES)
        for piece in pieces:
            shard.write(piece.ids.data)
            size += len(piece.ids)
            text_bytes += piece.text_bytes
            if size >= enough:
                break
        header = _Header(
            *_PREPARED,
            size=size,
            vocab_size=tokenizer.vocab_size,
            tokenizer_crc=_crc(tokenizer.spec),
            end_plus_one=tokenizer.end + 1,
            text_bytes=text_bytes if text_bytes < 2**32 else 0,
            special_tokens=1 if tokenizer.special_tokens else 0,
        )
        shard.seek(0)
        np.array(header, "<u4").tofile(shard)
    return size


@contextlib.contextmanager
def _filling(out: str) -> Iterator[Path]:
    """A hidden folder, whose files move into the empty folder `out` if all goes well. That one is
    never replaced, since a shell may stand in it."""
    folder = Path(out).resolve()
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    _require(is_empty, f"{out} is not an empty folder: choose another `out`")
    home = folder if folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=home) as work:
        yield Path(work)
        folder.mkdir(exist_ok=True)
        for file in Path(work).iterdir():
            file.rename(folder / file.name)


def _save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """So that `load_tokenizer` finds it there, with its chat format."""
    if tokenizer.spec != "bytes":
        (folder / "tokenizer.json").write_text(tokenizer.spec, "utf-8")
    if tokenizer.chat_template:
        settings = {"chat_template": tokenizer.chat_template, **tokenizer._token_names}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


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
    found = _find_text(path, how)
    reader = _Reader(tokenizer, how)

    def watched(piece: _Piece) -> _Piece:
        _require(reader.kind == "text", "pairs need no `mode` prepare: train on them as they are")
        progress(len(piece.ids))
        return piece

    total = 0
    with _filling(out) as folder:
        for split, files in found.splits.items():
            name = split if len(found.splits) > 1 else "tokens"
            pieces = map(watched, reader.pieces(files))
            for number, first in enumerate(pieces):  # a shard takes its other pieces itself
                file = folder / f"{name}_{number:06}.bin"
                total += _write_shard(file, chain([first], pieces), shard_size, tokenizer)
        _save_tokenizer(tokenizer, folder)
    return total, "; ".join([found.source, *sorted(found.notes | reader.notes())])


# ---- The corpus ----------------------------------------------------------------------------------


class Corpus(NamedTuple):
    """A shard has a `size` and `tokens()`. Text, too, is held as shards, of one array."""

    train: list[Shard]
    instruct: list[Shard]  # shards that the curriculum mixes in
    val: list[Shard]
    vocab_size: int
    tokenizer: Tokenizer | None
    is_text: bool
    source: str  # where it comes from, in words

    @property
    def longest_pair(self) -> int:
        """In tokens, with its end. For text it is 0."""
        return max((shard.longest_pair for shard in self.train + self.val), default=0)

    @property
    def is_chat(self) -> bool:
        """Whether its pairs came from chats."""
        return any(shard.is_chat for shard in self.train + self.val)

    def fingerprint(self) -> int:
        """A checksum, by which a resumed run notices other data."""
        parts = self.train, self.instruct, self.val
        return _crc(repr([[(x.stamp, x.start, x.stop) for x in shards] for shards in parts]))

    def count_bytes(self, shards: list[Shard]) -> float:
        """The size of these shards' text. What a tokenizer loses is spread evenly over a shard."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            return 0

        @functools.cache
        def spelt(read: Callable[[int, int], np.ndarray], start: int, stop: int) -> int:
            return tokenizer.count_bytes(read(start, stop))

        total = 0.0
        for x in shards:
            scale = x.whole_bytes / spelt(x.read, 0, x.whole_size) if x.whole_bytes else 1
            total += scale * spelt(x.read, x.start, x.stop)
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
) -> Corpus:
    """The shards at `path` or, if there are none, its text. A dataset downloads to `path`.

    With `held_out` "test", the corpus has the test files as its `val`. With `scoring`, so it has a
    lone file whose name is a held-out split's."""
    how = how or Reading()
    if hf_dataset:
        path = path or f"shards/{hf_dataset}"
    stored = _find_shards(path or None, token_dtype, hf_dataset, scoring)
    if stored:
        _require(how == Reading(), "shards have no fields and no separator: leave those flags out")
        return _corpus_of_shards(stored, tokenizer, held_out)
    _require(not token_dtype, "`token_dtype` has no effect on text: leave it out")
    found = _find_text(path or None, how, scoring)
    return _corpus_of_text(found, _Reader(tokenizer or Tokenizer(), how), held_out)


def _train_and_val(
    splits: dict[str, list[Shard]], held_out: str, source: str
) -> tuple[list[Shard], list[Shard]]:
    if held_out in splits:
        return splits.get("train", []), splits[held_out]
    _require(held_out == "val", f"{source} has no files named test, beside any named train")
    return _hold_out(splits.get("train", []))


def _hold_out(shards: list[Shard]) -> tuple[list[Shard], list[Shard]]:
    """Cuts off the last tenth of the tokens, or 16 million if that is less."""
    total = sum(shard.size for shard in shards)
    left = total - min(total // 10, 16_000_000)  # to train on, from this shard's start
    train = []
    val = []
    for shard in shards:
        if left > 0:
            train.append(shard._replace(stop=min(left, shard.size)))
        if left < shard.size:
            val.append(shard._replace(start=max(left, 0)))
        left -= shard.size
    return train, val


def _corpus_of_text(found: _Found, reader: _Reader, held_out: str) -> Corpus:
    read = functools.cache(lambda *files: _text_shard(list(files), reader))
    splits = {x: [read(*found.splits[x])] for x in ("train", held_out) if x in found.splits}
    if reader.kind not in ("text", ""):  # a row must hold the longest pair of any split
        splits = _pair_splits({x: read(*files) for x, files in found.splits.items()}, reader)
    train, val = _train_and_val(splits, held_out, found.source)
    source = "; ".join([found.source, *sorted(found.notes | reader.notes())])
    return Corpus(train, [], val, reader.tokenizer.vocab_size, reader.tokenizer, True, source)


def _text_shard(files: list[Path], reader: _Reader) -> Shard:
    content = bytearray()
    text_bytes = 0
    try:
        for piece in reader.pieces(files):
            content += piece.ids.data
            text_bytes += piece.text_bytes
    except MemoryError:
        raise InputError(f"the text fills the memory at {files[0]}: run `mode` prepare") from None
    ids = np.frombuffer(content, reader.dtype)
    _require(len(ids), f"the tokenizer leaves nothing of {files[0]}: take another")
    return _whole_shard(files[0], lambda start, stop: ids[start:stop], len(ids), ids, text_bytes)


def _pair_splits(shards: dict[str, Shard], reader: _Reader) -> dict[str, list[Shard]]:
    """Notes the longest pair, and cuts between two pairs if a tenth must be held out."""
    sizes = {}
    for split, shard in shards.items():
        pairs = Pairs([shard], reader.tokenizer)
        sizes[split] = pairs.prompts + pairs.answers
    longest = max(int(x.max()) for x in sizes.values())
    splits = {
        split: [shard._replace(longest_pair=longest, is_chat=reader.kind == "chats")]
        for split, shard in shards.items()
    }
    if "train" in splits and "val" not in splits:
        (shard,) = splits["train"]
        kept = len(sizes["train"]) - len(sizes["train"]) // 10
        cut = int(sizes["train"][:kept].sum()) + kept  # each has a turn too
        splits["train"] = [shard._replace(stop=cut - 1)]  # the end between them goes to neither
        splits["val"] = [shard._replace(start=cut)] if cut < shard.stop else []
    return splits


class _Stored(NamedTuple):
    """A corpus of shards, on disk or on the Hub."""

    found: _Found
    root: Path
    shards: dict[Path, Shard]
    layouts: dict[Path, _Layout]  # of those that are on disk


def _find_shards(
    path: str | None, token_dtype: str | None, hf_dataset: str | None, scoring: bool
) -> _Stored | None:
    if path is None:
        return None
    root = Path(path).parent if Path(path).is_file() else Path(path)
    dataset = _hub_dataset(hf_dataset, root, token_dtype) if hf_dataset else None
    if dataset:
        shards, layouts = dataset.shards()
        return _Stored(_by_split(list(shards), root, str(hf_dataset)), root, shards, layouts)

    files = _walk(path)
    layouts = {x: _read_layout(x, token_dtype) for x in files if x.suffix.lower() in _SHARDS}
    if not layouts:
        return None
    found = _found(path, files, list(layouts), scoring)
    if hf_dataset:
        found.notes.add(f"{hf_dataset} is out of reach")
    shards = {file: _open_shard(file, layout) for file, layout in layouts.items()}
    return _Stored(found, root, shards, layouts)


def _corpus_of_shards(stored: _Stored, tokenizer: Tokenizer | None, held_out: str) -> Corpus:
    found = stored.found
    tokenizer, vocab_size = _tokenizer_of(stored.layouts, tokenizer)
    splits = {split: [stored.shards[x] for x in files] for split, files in found.splits.items()}
    plain: list[Shard] = []
    instruct: list[Shard] = []
    for file in found.splits.get("train", []):
        is_instruction = _has_word(file.relative_to(stored.root), _INSTRUCTION)
        (instruct if is_instruction else plain).append(stored.shards[file])
    if plain:
        splits["train"] = plain
    else:  # instruction shards alone are the data
        instruct = []
    train, val = _train_and_val(splits, held_out, found.source)
    source = "; ".join([found.source, *sorted(found.notes)])
    return Corpus(train, instruct, val, vocab_size, tokenizer, False, source)


def _tokenizer_of(
    layouts: dict[Path, _Layout], tokenizer: Tokenizer | None
) -> tuple[Tokenizer | None, int]:
    """The tokenizer and the vocabulary that the shards' headers say, if they agree."""
    size = next((layout.vocab_size for layout in layouts.values() if layout.vocab_size), None)
    one_of_each = {layout: file for file, layout in layouts.items()}
    for layout, file in one_of_each.items():
        agrees = layout.vocab_size in (None, size)
        _require(agrees, f"{file} has another vocabulary than the rest: move it")
        if layout.tokenizer_crc is not None:
            tokenizer = _prepared_with(file, layout, tokenizer)
    if size and tokenizer and size != tokenizer.vocab_size:
        whose = {50_258: "GPT-2's", 128_257: "Llama 3's"}.get(size, "a")
        found = f"the header of {file} says {whose} vocabulary of {size:,} ids"
        raise InputError(f"{found}, and `tokenizer` has {tokenizer.vocab_size:,}: pass that one")
    return tokenizer, size or (tokenizer.vocab_size if tokenizer else 49_152)


def _prepared_with(file: Path, layout: _Layout, named: Tokenizer | None) -> Tokenizer:
    """The tokenizer that is named, or else the one beside the shard, as `prepare` had it."""
    beside = "bytes" if layout.tokenizer_crc == _crc("bytes") else str(file.absolute().parent)
    tokenizer = named or load_tokenizer(beside)
    is_same = layout.tokenizer_crc == _crc(tokenizer.spec)
    _require(is_same, f"{file} is from another tokenizer: prepare it again")
    return Tokenizer(
        tokenizer.spec,
        layout.end,
        chat_template=tokenizer.chat_template,
        special_tokens=tokenizer.special_tokens or layout.special_tokens,
        token_names=tokenizer._token_names,
    )


class Curriculum:
    """The rows of every step of a run.

    Instruction shards give none of them until 25/85 of the run, and a share that rises to
    `sft_share` at 65/85. From `long_from_step`, a step has half as many rows of twice the length.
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
        self._batch_size = batch_size
        self._total_steps = total_steps
        self._long_from = long_from_step
        self._share = sft_share if corpus.instruct else 0.0
        # By stretch: the usual length, or twice that.
        self._plain = {n: Rows(corpus.train, n * length, vocab_size, seed) for n in (1, 2)}
        self._instruct = {n: Rows(corpus.instruct, n * length, vocab_size, seed) for n in (1, 2)}

    def _instruction_rows(self, step: int) -> float:
        """How many came before this step, at the usual length: the area under the ramp."""
        start = self._total_steps * 25 / 85
        end = self._total_steps * 65 / 85
        rising = min(max(step, start), end) - start
        area = rising**2 / (2 * (end - start)) + max(step - end, 0)
        return self._share * self._batch_size * area

    def take(self, step: int, rank: int = 0, ranks: int = 1) -> np.ndarray:
        """One rank's slice of a step's rows."""
        stretch = 2 if step >= self._long_from else 1
        size = self._batch_size // stretch
        before = int(self._instruction_rows(step) / stretch)
        after = int(self._instruction_rows(step + 1) / stretch)
        plain = range(step * size - before, (step + 1) * size - after)
        rows = [(self._plain[stretch], number) for number in plain]
        rows += [(self._instruct[stretch], number) for number in range(before, after)]
        if after > before:  # a row's place in the batch goes with its noise, so theirs must vary
            turn = np.random.default_rng([self._seed, 6, step]).integers(size)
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
        self._layout_of = functools.cache(self._download_shard)
        self._fetch = functools.cache(self._start_download)

        self._names = sorted(name for name in files if name.endswith(_SHARDS))
        table = next((name for name in files if name.endswith((".parquet", ".jsonl"))), "its text")
        _require(self._names, f"{repo} has no .bin or .npy shards: run prepare on {table}")

    def shards(self) -> tuple[dict[Path, Shard], dict[Path, _Layout]]:
        """The shards by file, and the layout of the first. Only that one is downloaded here, and
        its layout gives the others' sizes."""
        later = f"{_VALIDATION}|{_INSTRUCTION}"  # a run does not start on these
        first = next((name for name in self._names if not _has_word(name, later)), self._names[0])
        layout = self._layout_of(first)
        for name in "tokenizer.json", "tokenizer_config.json":
            beside = Path(first).with_name(name).as_posix()
            if beside in self._files:
                self._download(beside)
        shards = {self._root / name: self._shard(name, first) for name in self._names}
        return shards, {self._root / first: layout}

    def _shard(self, name: str, first: str) -> Shard:
        file = self._root / name
        layout = self._layout_of(first)
        size = (self._files[name].size - layout.offset) // layout.dtype.itemsize
        _require(size > 0, f"{name} in {self._repo} is empty: remove it")

        def read(start: int, stop: int) -> np.ndarray:
            unlike = f"{name} is laid out unlike {first}: download the dataset, and open the copy"
            _require(self._layout_of(name) == layout, unlike)
            return _read_ids(file, layout, start, stop)

        stamp = _crc(self._files[name].git_hash)
        return Shard(str(file), read, 0, size, stamp, fetch=lambda: self._fetch(name))

    def _download(self, name: str) -> Path:
        from huggingface_hub.utils import WeakFileLock

        repo = self._repo
        file = self._root / name
        where = {"repo_type": "dataset", "revision": self._commit, "local_dir": self._root}
        with WeakFileLock(self._root / ".cache" / f"{_crc(name)}.lock"):  # one rank does it for all
            if not file.exists():
                _hub(repo, lambda api: api.hf_hub_download(repo, name, **where))
        is_same = self._files[name].is_same_as(file)
        _require(is_same, f"{file} is not {repo}'s: move it, or take another `data_dir`")
        return file

    def _download_shard(self, name: str) -> _Layout:
        return _read_layout(self._download(name), self._token_dtype)

    def _start_download(self, name: str) -> threading.Thread:
        def try_now() -> None:
            with contextlib.suppress(InputError, OSError):  # reading tries again, and reports
                self._layout_of(name)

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
