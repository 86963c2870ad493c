"""What lives on disk or on the Hugging Face Hub: text, token shards, batches, and checkpoints.

    import data
    corpus = data.open_corpus(None)  # the built-in corpus; or a file, or a folder
    rows = data.Rows(corpus.train, length=64, vocab_size=corpus.vocab_size, seed=0)
    print(corpus.tokenizer.decode(rows.take(range(8))[0]))

The order of rows is a function of the seed and a row's number alone. So there is no loader state
to save, and any rank can read any part of any batch. Only a Hub name causes network traffic.

Reading order: tokenizers, text, shards, the corpus, rows, checkpoints, and last the Hub.
Training itself rests on `Rows` alone. Much of the rest tells a user what is wrong with a file.
Until its section, `_hub(name, call)` is a call to the Hub that is tried again if it fails.
"""

import contextlib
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
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, chain, count, groupby, repeat, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise InputError(message)


def _crc(text: str) -> int:
    return zlib.crc32(text.encode())


def _refuse_stand_ins(file: Path) -> bytes:
    """Returns the file's first kilobyte, unless that shows it not to be the data itself."""
    regular = file.is_file() or not file.exists()
    _require(regular, f"{file} is not a regular file: save its content in one")
    with file.open("rb") as stream:
        head = stream.read(1024)
    pointer = head.startswith(b"version https://git-lfs")
    _require(not pointer, f"{file} is a Git LFS pointer: run git lfs pull")
    return head


def _extra(module: str, extra: str = "text") -> Any:
    _require(find_spec(module.split(".")[0]), f'this needs {module}: run pip install ".[{extra}]"')
    return import_module(module)


def _parse(text: str, where: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON that can be read ({error}): mend it") from None


# ---- Tokenizers ----------------------------------------------------------------------------------

_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", "[EOS]"
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "config.json"]
_PIECE = 1 << 18  # characters of a file that are read at a time


class Tokenizer:
    """Text to ids and back. `spec` is "bytes", or the content of a tokenizer.json.

    `end` is the id between documents: by default, the first of `_ENDS` that is a token.
    `vocab_size` counts one more id, the last, for the mask.
    """

    def __init__(self, spec: str = "bytes", end: int | None = None) -> None:
        self.spec, self._crc, self.end, self.vocab_size = spec, _crc(spec), 256, 258
        self._library: Any = None
        self._options: dict[str, Any] = {"add_special_tokens": False}
        self._joins_spaces = False  # to the words after them
        if spec == "bytes":
            return
        tokenizers = _extra("tokenizers")
        try:
            settings = json.loads(spec) | {"padding": None, "truncation": None}
            if "dropout" in settings["model"]:  # which would cut a text anew each time
                settings["model"]["dropout"] = None
            self._library = tokenizers.Tokenizer.from_str(json.dumps(settings))
        except Exception as error:  # version 0.23 raises nothing narrower
            raise InputError(f"it is no tokenizer.json ({error})") from None
        # A text that merely spells a special token stays text.
        if hasattr(self._library, "compile"):  # version 1
            self._library, self._options["encode_special_tokens"] = self._library.compile(), True
        else:
            self._library.encode_special_tokens = True
        ids = self._library.get_vocab()
        self.end = next((ids[name] for name in _ENDS if name in ids), -1) if end is None else end
        self.vocab_size = max(ids.values(), default=0) + 2
        self._joins_spaces = any(re.match(r"[Ġ▁ ][a-z]", token) for token in ids)
        has_end = self.end in ids.values()
        _require(has_end, f"it has no token to end a document: add one of {' '.join(_ENDS)}")

    def encode(self, text: str) -> np.ndarray:
        raw = text.encode()  # refuses half of a surrogate pair
        if self._library is None:
            return np.frombuffer(raw, np.uint8)
        ids = self._library.encode(text, **self._options).ids
        if self.end in ids:  # a Unigram model finds it all the same, so spell it letter by letter
            letters = self._library.id_to_token(self.end)
            spelt = [x for c in letters for x in self._library.encode(c, **self._options).ids]
            ids = [x for one in ids for x in (spelt if one == self.end else [one]) if x != self.end]
        return np.array(ids, np.uint32)

    def _encode_inside(self, text: str) -> list[int]:
        """To some tokenizers a text's start is a word's. So lead in with a token, and drop it."""
        for lead in "qz0.\n":
            head, whole = self.encode(lead).tolist(), self.encode(lead + text).tolist()
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode(text).tolist()

    def decode(self, ids: Any) -> str:
        """Ends of documents, and ids that the tokenizer lacks, leave no text."""
        ids = np.asarray(ids)
        ids = ids[(ids != self.end) & (0 <= ids) & (ids < self.vocab_size - 1)]
        if self._library is None:
            return ids.astype(np.uint8).tobytes().decode(errors="replace")
        return self._library.decode(ids.tolist(), skip_special_tokens=False)

    def count_bytes(self, ids: np.ndarray) -> int:
        """The UTF-8 length of the text that these ids spell."""
        total, start = 0, 0
        while self._library and start < len(ids):
            for stop in range(start + _PIECE, start + _PIECE + 4):  # do not cut through a character
                if not (text := self.decode(ids[start:stop])).endswith("\ufffd"):
                    break
            total, start = total + len(text.encode()), stop
        return total if self._library else int(np.count_nonzero(ids < 256))


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", a tokenizer.json, a folder that has one, or a repository on the Hub."""
    if name == "bytes":
        return Tokenizer()
    if _is_hub_name(repo := name):
        name = _hub(repo, lambda api: api.snapshot_download(repo, allow_patterns=_TOKENIZER_FILES))
    file = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
    _require(file.exists(), f"there is no {file}: --tokenizer takes a file, owner/name, or bytes")
    _refuse_stand_ins(file)
    _require(file.stat().st_size <= 64 << 20, f"{file} is over a checkpoint's 64 MiB: take another")
    try:
        spec, about = file.read_text("utf-8-sig"), dict[str, Any]()
        for other in map(file.with_name, _TOKENIZER_FILES[1:]):
            if file.name == "tokenizer.json" and other.exists():
                about |= _parse(other.read_text("utf-8-sig"), other)
        # The end is the model's own, if the files beside this say, or else a special token.
        own, named = about.get("eos_token_id", []), about.get("eos_token")
        added = _parse(spec, "it").get("added_tokens", [])
        special = {token["content"]: token["id"] for token in added if token["special"]}
        names = [named["content"] if isinstance(named, dict) else named, *_ENDS]
        names += [name for name in special if re.search("end|eos", name, re.I)]
        ends = [*np.ravel(own).tolist(), *map(special.get, names)]
        return Tokenizer(spec, next((end for end in ends if end is not None), None))
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # JSON of another shape
        raise InputError(f"cannot use {file} as a tokenizer: {error}") from None


def to_canvas(prompt: str, tokenizer: Tokenizer | None, mask_id: int) -> list[int]:
    """A prompt's ids, with one mask for each [MASK], and n for [MASK*n]. Where a tokenizer joins
    spaces to words, a space before a hole is left to the hole."""
    ids: list[int] = []
    pieces = re.split(r"\[MASK(?: ?\* ?([-+.,\d]+))?\]", prompt)  # text, holes, ..., text
    for text, holes in zip_longest(pieces[::2], pieces[1::2], fillvalue="0"):
        fits = re.fullmatch(r"\d{1,9}", holes or "1") and len(ids) + int(holes or 1) <= 1 << 24
        _require(fits, f"[MASK*{holes}] cannot be: a prompt has 0 to {1 << 24:,} holes")
        _require(tokenizer or not text, "the checkpoint has no tokenizer: pass --tokenizer")
        if tokenizer:
            text = text.removesuffix(" " if int(holes or 1) and tokenizer._joins_spaces else "")
            given = tokenizer._encode_inside(text) if ids else tokenizer.encode(text).tolist()
            _require(max(given, default=0) < mask_id, "the model lacks a token of --prompt")
            ids += given
        ids += [mask_id] * int(holes or 1)
    return ids


def to_text(ids: np.ndarray, tokenizer: Tokenizer | None, mask_id: int, given: int = 0) -> str:
    """A canvas as text, up to the first end of a document after its `given` first places."""
    if tokenizer is None:
        return " ".join("░" if token == mask_id else str(token) for token in ids)
    ends = given + np.flatnonzero(ids[given:] == tokenizer.end)
    ids = ids[: ends[0]] if len(ends) and mask_id not in ids else ids
    runs = ((hole, list(run)) for hole, run in groupby(ids, lambda x: x == mask_id))
    return "".join("░" * len(run) if hole else tokenizer.decode(run) for hole, run in runs)


# ---- Text, and records that hold text ------------------------------------------------------------

_SOURCE = ".py .c .h .cc .cpp .hpp .cu .cuh .rs .go .java .kt .scala .cs .js .jsx .ts .tsx".split()
_SOURCE += ".rb .php .swift .lua .jl .r .hs .ml .sh .sql .html .css".split()
_RECORDS = [".jsonl", ".ndjson", ".parquet", ".json", ".csv", ".tsv"]
_TEXT = [".txt", ".md", ".rst", ".tex", *_SOURCE, *_RECORDS]
_TURN = "\0"  # stands between a prompt and its response, and has the mask's id
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, or what stands for a byte that is not UTF-8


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
            ids = turn if piece == _TURN else tokenizer.encode(piece).astype(dtype)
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


class _Shard(NamedTuple):
    """Tokens start..stop of a file or a text. `read(i, j)` gives its tokens i..j."""

    name: str
    read: Callable[[int, int], np.ndarray]
    start: int
    stop: int
    stamp: int  # changes when the content does
    glimpse: tuple[int, int] = (0, 0)  # the smallest and the largest id seen so far
    whole: tuple[int, int] = (0, 0)  # all its tokens, and their text's bytes where that is known
    fetch: Callable[[], Any] | None = None  # starts a download, if the shard needs one
    longest_pair: int = 0  # of its corpus

    @property
    def size(self) -> int:
        return self.stop - self.start

    def tokens(self) -> np.ndarray:
        return self.read(self.start, self.stop)


def _shard(name: Any, read: Any, size: int, seen: np.ndarray, text_bytes: int) -> _Shard:
    glimpse = int(seen.min()), int(seen.max())
    return _Shard(str(name), read, 0, size, zlib.crc32(seen.data), glimpse, (size, text_bytes))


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
        about = tokenizer.vocab_size, tokenizer._crc, tokenizer.end + 1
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

    def fingerprint(self) -> int:
        """A checksum, by which a resumed run notices other data."""
        return _crc(repr([[(s.stamp, s.start, s.stop) for s in part] for part in self[:3]]))

    def count_bytes(self, shards: list[_Shard]) -> float:
        """The size of these shards' text. What a tokenizer loses is spread evenly over a shard."""
        if (tokenizer := self.tokenizer) is None:
            return 0
        spelt = functools.cache(lambda read, *span: tokenizer.count_bytes(read(*span)))
        scales = [x.whole[1] / spelt(x.read, 0, x.whole[0]) if x.whole[1] else 1 for x in shards]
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
        _require(shard.glimpse[1] == tokenizer.vocab_size - 1, f"{shard.name} is text, among pairs")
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
            _require(crc == tokenizer._crc, f"{file} is from another tokenizer: prepare it again")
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
    if hub := hf_dataset and _hub_shards(hf_dataset, root, token_dtype):
        (shards, layouts), source = hub, f"{hf_dataset}"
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
        if any(shard.glimpse[1] == vocab_size - 1 for (shard,) in parts.values()):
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


# ---- Rows, and the curriculum --------------------------------------------------------------------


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
        self._shards, self._length, self._vocab_size, self._seed = shards, length, vocab_size, seed
        self._streams = windows and any(shard.fetch for shard in shards)
        narrow = min(4, -(-len(shards) // 4))
        self._window = narrow if self._streams else 256 if windows else len(shards)
        self._size = sum(-(-shard.size // length) for shard in shards)
        self._epoch = functools.lru_cache(2)(self._plan)
        self._enter = functools.lru_cache(2)(self._fetch)
        for shard in shards:
            self._check(shard, *shard.glimpse)

    def __len__(self) -> int:
        return self._size

    def _check(self, shard: _Shard, smallest: int, largest: int) -> None:
        if smallest < 0 or largest >= self._vocab_size:
            fits = 50_258 if 49_152 <= largest < 50_257 else largest + 2  # GPT-2's, and a mask
            found = f"{shard.name} holds the id {smallest if smallest < 0 else largest}"
            remedy = "check --token_dtype" + f", or pass --vocab_size {fits}" * (smallest >= 0)
            raise InputError(f"{found}, outside a vocabulary of {self._vocab_size}: {remedy}")

    def _plan(self, epoch: int) -> tuple[list[_Shard], list[int], list[int], int]:
        """The shards in order, the number of each one's first row, shuffle keys, and the shift."""
        rng = np.random.default_rng([self._seed, 2, epoch])
        keys, shift = rng.integers(2**63, size=4).tolist(), int(rng.integers(self._length))
        order = [0, *1 + rng.permutation(len(self._shards) - 1)]  # shard 0 is here already
        shards = [self._shards[index] for index in order]
        edges = [0, *accumulate(-(-shard.size // self._length) for shard in shards)]
        return shards, edges, keys, shift if epoch else 0

    def _fetch(self, epoch: int, first: int) -> None:
        """Wait for the window that begins at shard `first`, and start on the next one."""
        shards, width = self._epoch(epoch)[0][first:], self._window
        for download in [shard.fetch() for shard in shards[:width] if shard.fetch]:
            download.join()
        for fetch in filter(None, (shard.fetch for shard in shards[width : 2 * width])):
            fetch()

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """These rows of the sequence, as (rows, length) int32."""
        return np.array([self._row(int(number)) for number in numbers], np.int32)

    def _row(self, number: int) -> np.ndarray:
        epoch, index = divmod(number, self._size)
        shards, edges, keys, shift = self._epoch(epoch)
        first = (bisect_right(edges, index) - 1) // self._window * self._window
        low, high = edges[first], edges[min(first + self._window, len(shards))]
        if self._streams:
            self._enter(epoch, first)
        index = low + _shuffled(index - low, high - low, keys)
        which = bisect_right(edges, index) - 1
        shard, start = shards[which], (index - edges[which]) * self._length
        size, start = min(self._length, shard.size - start), (start + shift) % shard.size
        ids = shard.read(shard.start + start, min(shard.start + start + size, shard.stop))
        if len(ids) < size:  # a shifted shard wraps around
            ids = np.concatenate([ids, shard.read(shard.start, shard.start + size - len(ids))])
        self._check(shard, int(ids.min()) if ids.dtype.kind == "i" else 0, int(ids.max()))
        spare = self._length - size
        return np.append(ids, np.full(spare, self._vocab_size - 1)) if spare else ids


class Pairs:
    """`Rows` for pairs: a row is a prompt, its response, and then ends. An epoch has each pair that
    fits once. `prompts` and `answers` are their sizes, the answer's with one end."""

    def __init__(
        self, shards: list[_Shard], tokenizer: Tokenizer, length: int = 1 << 62,
        block_size: int = 0, seed: int = 0,
    ) -> None:  # fmt: skip
        end, turn = tokenizer.end, tokenizer.vocab_size - 1
        self._ids = np.concatenate([np.insert(x.tokens(), x.size, end) for x in shards])
        turns, stops = np.flatnonzero(self._ids == turn), np.flatnonzero(self._ids == end)
        starts = np.append(0, stops[:-1] + 1)
        fits = stops - starts <= length
        self._starts, self.left_out = starts[fits], int(np.count_nonzero(~fits))
        self.prompts, self.answers = (turns - starts)[fits], (stops - turns)[fits]
        self._length, self._block = length, block_size or length
        remember, generator = functools.lru_cache(2), np.random.default_rng
        self._order = remember(lambda epoch: generator([seed, 2, epoch]).permutation(len(self)))

    def __len__(self) -> int:
        return len(self._starts)

    def which(self, numbers: Iterable[int]) -> list[int]:
        """The pairs that stand at these places of the sequence."""
        return [self._order(x)[n] for x, n in map(divmod, map(int, numbers), repeat(len(self)))]

    def take(self, numbers: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and which of their tokens are given: the prompt, and blocks after the end."""
        pairs, places = np.array(self.which(numbers))[:, None], np.arange(self._length)
        prompt, last = self.prompts[pairs], self.prompts[pairs] + self.answers[pairs] - 1
        rows = self._ids[self._starts[pairs] + np.minimum(places, last) + (places >= prompt)]
        later = places // self._block > last // self._block
        return rows.astype(np.int32), (places < prompt) | later

    def questions(self, numbers: Iterable[int], mask_id: int) -> np.ndarray:
        """The rows, with all but their prompts masked."""
        prompts = self.prompts[self.which(numbers)][:, None]
        return np.where(np.arange(self._length) < prompts, self.take(numbers)[0], mask_id)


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

_FORMAT = 1


def save_checkpoint(file: str | Path, arrays: dict[str, np.ndarray], info: dict[str, Any]) -> None:
    """`info` is anything that JSON can hold. Its key "format" is set to the format's version. The
    file appears whole or not at all, whenever the process or the disk gives out."""
    dense = {name: np.asarray(x, order="C") for name, x in arrays.items()}  # or it is saved wrong
    metadata = json.dumps(info | {"format": _FORMAT}, ensure_ascii=False)
    work = Path(file).with_name(f".{Path(file).name}.new.partial")  # the library adds files too
    try:
        work.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(dense, new := work / "new", {"flat-mdlm": metadata})
        with contextlib.suppress(OSError):  # some file systems have no modes
            new.chmod(work.stat().st_mode & 0o666)  # it would be private
        with new.open("r+b") as out:
            os.fsync(out.fileno())
        new.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot write {file} ({error}). Earlier files stand") from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _newest(names: Iterable[Any]) -> Any:
    """The name or path with the highest step, or None."""
    found = ((re.search(r"step_(\d+)\.safetensors$", str(name)), name) for name in names)
    return max(((int(match[1]), name) for match, name in found if match), default=(0, None))[1]


def newest_checkpoint(folder: str | Path) -> Path | None:
    """In a run's folder, or in a copy of its repository."""
    return _newest([*Path(folder).glob("*"), *Path(folder).glob("checkpoints/*")])


def load_checkpoint(name: str | Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """From a file, a folder or a Hub repository. Another program's file has an empty `info`. For a
    model that transformers saved, it has the tokenizer, and config.json as "settings"."""
    if _is_hub_name(repo := str(name)):
        names = _hub(f"{repo}, which is no folder here,", lambda api: api.list_repo_files(repo))
        if newest := _newest(names):
            name = _hub(repo, lambda api: api.hf_hub_download(repo, newest))
        elif "config.json" in names:
            wanted = [*_TOKENIZER_FILES, "model*.safetensors"]
            name = _hub(repo, lambda api: api.snapshot_download(repo, allow_patterns=wanted))
    file = newest_checkpoint(name) if Path(name).is_dir() else Path(name)
    if file is None and (settings := Path(name, "config.json")).exists():
        files = sorted(Path(name).glob("model*.safetensors"))
        _require(files, f"{repo} has no model.safetensors, and pickles are never read: convert it")
        info = {"settings": _parse(settings.read_text("utf-8-sig"), settings)}
        if Path(name, "tokenizer.json").exists():
            tokenizer = load_tokenizer(str(Path(name).absolute()))
            info |= {"tokenizer": tokenizer.spec, "end": tokenizer.end}
        return {key: x for file in files for key, x in load_checkpoint(file)[0].items()}, info
    if file is None or not file.exists():
        raise InputError(f"there is no checkpoint at {name}: check --checkpoint")
    _refuse_stand_ins(file)
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            info = _parse((stored.metadata() or {}).get("flat-mdlm", "{}"), f"{file}'s metadata")
            _require(isinstance(info, dict), f"{file} has metadata that is not ours: take another")
            later = f"{file} has the unknown format version {info.get('format')}: update flat-mdlm"
            _require(not info or info.get("format") == _FORMAT, later)
            if any(stored.get_slice(key).get_dtype() == "BF16" for key in stored.keys()):
                import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which can take a second)
            return {key: stored.get_tensor(key) for key in stored.keys()}, info
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # or of odd types
        raise InputError(f"{file} is cut short or no checkpoint ({error}): take another") from None


def open_run(name: str | None, resume_at: int | None = None, lock: Any = None) -> Path:
    """A run's folder, by default a new one in runs/. Only a resume may enter one that holds a run,
    and it forgets the metrics of the steps that it will take again.

    `lock` is an ExitStack. Until that closes, or the process dies, other runs are kept out."""
    stamp = time.strftime("runs/%Y-%m-%d_%H%M")
    fresh = (path for n in count(1) if not (path := Path(f"{stamp}_{n}")).exists())
    folder = Path(name) if name else next(fresh)
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / "metrics.jsonl").open("a").close()
    with contextlib.ExitStack() as briefly:
        log = (lock or briefly).enter_context(file.open("r+b", buffering=0))
        if lock and os.name == "posix":
            try:
                (fcntl := import_module("fcntl")).flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # other errors are of a file system that has no locks
                in_use = isinstance(error, BlockingIOError)
                _require(not in_use, f"{folder} is in use by a run: take another --checkpoint_dir")
        lines, saved = log.read().splitlines(keepends=True), newest_checkpoint(folder)
        if resume_at is None and (lines or saved):
            raise InputError(f"{folder} holds a run: pass --resume, or another --checkpoint_dir")
        start = rb'{"step": \d+' + b', "seq_len"' * bool(lock)
        ours = saved or all(re.match(start, line) for line in lines)
        _require(ours, f"{file} is another program's: move it, or take another --checkpoint_dir")
        steps = ((re.match(rb'{"step": (\d+).*\n', line), line) for line in lines)
        log.seek(0)  # what is kept is the file's beginning, so a kill here loses nothing
        log.write(b"".join(line for at, line in steps if at and int(at[1]) <= (resume_at or 0)))
        log.truncate()
    return folder


def log_metrics(folder: str | Path, metrics: dict[str, Any]) -> None:
    """Appends a line to the run's metrics.jsonl. It needs a "step", which goes first."""
    step = {"step": int(metrics["step"])}
    try:
        with Path(folder, "metrics.jsonl").open("a") as log:
            print(json.dumps(step | metrics | step, default=float), file=log)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Checkpoints stand") from None


# ---- The Hub -------------------------------------------------------------------------------------

_PAUSES = 1, 2, 4, 8  # seconds between the tries of one call
_CARD = """---
tags: [masked-diffusion, flat-mdlm]
---
A masked diffusion language model, trained with flat-mdlm. Each file in `checkpoints/` holds the
weights, the optimizer's state, the configuration and the tokenizer. To sample from the newest:

    python launch.py --mode sample --checkpoint {repo}
"""


class _OutOfReach(InputError):
    pass


def _is_hub_name(name: str) -> bool:
    """Only `owner/name`, and not if that could be a mistyped path."""
    is_file = name.endswith((".json", ".safetensors")) or Path(name.split("/")[0]).exists()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_file


def _hub(repo: str, call: Callable[[Any], Any]) -> Any:
    """call(api), tried again after a passing failure. The library's own messages can quote the
    request's headers, and so the token: they are never passed on."""
    from huggingface_hub import HfApi, constants, errors, utils

    for pause in (*_PAUSES, None):
        try:
            return call(HfApi())
        except errors.HFValidationError:
            raise InputError(f"{repo} is no name of a repository: write it as owner/name") from None
        except (utils.httpx.HTTPError, OSError, RuntimeError) as error:  # the last is hf_xet's
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            status, headers = (response.status_code, response.headers) if response else (0, {})
            if 400 <= status < 500 and status not in (408, 429):
                remedy = "check the name, and that HF_TOKEN or `hf auth login` gives access"
                raise InputError(f"{repo} gets {status} from the Hub: {remedy}") from None
            if pause is None or constants.HF_HUB_OFFLINE:
                why = status or getattr(error, "strerror", None) or type(error).__name__
                raise _OutOfReach(f"{repo} is out of reach on the Hub ({why}): try later") from None
            asked = f"t={headers.get('Retry-After')} "  # in seconds, by either header
            asked += headers.get("RateLimit", "") if status == 429 else ""
            time.sleep(max([pause, *map(int, re.findall(r"\bt=(\d{1,5})\b", asked))]))


def _listing(repo: str, **where: Any) -> dict[str, Any]:
    """A repository's files by path: each one's size, Git's hash, and Git LFS's if it has one."""
    tree = _hub(repo, lambda api: list(api.list_repo_tree(repo, recursive=True, **where)))
    return {x.path: (x.size, x.blob_id, x.lfs and x.lfs.sha256) for x in tree if hasattr(x, "size")}


def _is_copy(file: Path, entry: Any) -> bool:
    """Whether a file has the content of an entry of a listing."""
    size, git, lfs = entry
    digest = hashlib.sha256() if lfs else hashlib.sha1(b"blob %d\0" % size)
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() == (lfs or git)


def _hub_shards(repo: str, root: Path, token_dtype: str | None) -> Any:
    """The shards by file, and the first one's layout, which gives the others' sizes. Only that one
    is downloaded here. Offline, the last listing serves. With none, the result is None."""
    from huggingface_hub.utils import WeakFileLock

    noted = root / ".cache" / f"{_crc(repo)}.json"
    try:
        sha = _hub(repo, lambda api: api.dataset_info(repo).sha)  # the data must not move mid-run
        files = _listing(repo, repo_type="dataset", revision=sha)
    except _OutOfReach:
        if not any(file.suffix in _SHARDS for file in root.rglob("*")):
            raise
        if not noted.exists():
            return None
        sha, files = _parse(noted.read_text(), noted)
    where = {"repo_type": "dataset", "revision": sha}
    names = sorted(name for name in files if name.endswith(_SHARDS))
    example = next((name for name in files if name.endswith((".parquet", ".jsonl"))), "text")
    _require(names, f"{repo} has no .bin or .npy shards: give {example} to --mode prepare")
    noted.parent.mkdir(parents=True, exist_ok=True)
    (own := noted.with_name(os.urandom(8).hex())).write_text(json.dumps([sha, files]))
    own.replace(noted)  # whole, though other ranks do the same

    def download(name: str) -> Path:
        with WeakFileLock(root / ".cache" / f"{_crc(name)}.lock"):  # one rank does it for all
            if not (root / name).exists():
                _hub(repo, lambda api: api.hf_hub_download(repo, name, local_dir=root, **where))
        if not _is_copy(root / name, files[name]):
            raise InputError(f"{root / name} is not {repo}'s: move it, or use another --data_dir")
        return root / name

    first = min(names, key=lambda name: _has_word(name, f"{_VALIDATION}|{_INSTRUCTION}"))
    opened = functools.cache(lambda name: _read_layout(download(name), token_dtype))
    layout = opened(first)
    if (beside := Path(first).with_name("tokenizer.json").as_posix()) in files:
        download(beside)

    def read(name: str, start: int, stop: int) -> np.ndarray:
        _require(opened(name) == layout, f"{name} is laid out unlike {first}: use --data on a copy")
        return _read_ids(root / name, layout, start, stop)

    def try_now(name: str) -> None:
        with contextlib.suppress(InputError, OSError):  # `read` tries again, and reports
            opened(name)

    @functools.cache
    def fetch(name: str) -> threading.Thread:
        (thread := threading.Thread(target=try_now, args=[name], daemon=True)).start()
        return thread

    def shard(name: str) -> _Shard:
        size = (files[name][0] - layout.offset) // layout.dtype.itemsize
        _require(size > 0, f"{name} in {repo} is empty: remove it")
        reader, fetcher = functools.partial(read, name), functools.partial(fetch, name)
        return _Shard(str(root / name), reader, 0, size, _crc(files[name][1]), fetch=fetcher)

    return {root / name: shard(name) for name in names}, {root / first: layout}


class Uploader:
    """Sends checkpoints to a model repository, in the background. A new one is made private."""

    def __init__(self, repo: str, folder: Path, warn: Callable[[str], Any]) -> None:
        self._repo, self._warn, self._worker = repo, warn, ThreadPoolExecutor(1)
        self._failed: list[Path] = []
        own = {file.name for file in folder.rglob("*.safetensors")}
        self._worker.submit(self._open, own).add_done_callback(self._report)

    def _open(self, own: set[str] | None = None) -> tuple[str, dict[str, Any]]:
        """The repository's full name, and its files. A first call shows a bad token early, and a
        repository whose newest checkpoint is not the run's `own`."""
        name = self._repo
        name = _hub(name, lambda api: api.create_repo(name, private=True, exist_ok=True)).repo_id
        newest = _newest(present := _listing(name))
        if own is not None and newest and Path(newest).name not in own:
            self._warn(f"warning: {name} has {newest}, which is not of this run")
        return name, present

    def _send(self, file: Path) -> None:
        from huggingface_hub import CommitOperationAdd as Add

        self._failed.append(file)
        (repo, present), target = self._open(), f"checkpoints/{file.name}"
        contents: dict[str, Any] = {target: file, "README.md": _CARD.format(repo=repo).encode()}
        new = [item for item in contents.items() if item[0] not in present]
        if target not in present:
            title = {"commit_message": f"Add {file.name}"}
            _hub(repo, lambda api: api.create_commit(repo, [Add(*item) for item in new], **title))
        elif not _is_copy(file, present[target]):
            raise InputError(f"{repo} has another run's {target}: choose another --repo_id")
        self._failed.remove(file)

    def _report(self, upload: Future) -> None:
        if error := upload.exception():
            why = error if isinstance(error, InputError) else type(error).__name__
            self._warn(f"warning: cannot upload, and training goes on: {why}")

    def send(self, file: Path) -> None:
        """Returns at once. A failure goes to `warn`."""
        self._worker.submit(self._send, file).add_done_callback(self._report)

    def finish(self) -> list[Path]:
        """Waits for the uploads, and returns the files that did not arrive."""
        self._worker.shutdown()
        return self._failed
