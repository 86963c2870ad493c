"""A checkpoint's checksum, and what else stands in a run's folder."""

import contextlib
import errno
import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import data

ARRAYS = {
    "weights": np.arange(1, 13, dtype="f").reshape(3, 4).T,
    "narrow": np.ones(3, ml_dtypes.bfloat16),
    "steps": np.array(7),
    "flags": np.array([True, False, True]),
    "nothing": np.zeros((0, 2)),
}


def test_any_changed_byte_of_a_tensor_is_refused():
    data.save_checkpoint("a", ARRAYS, {"note": 1})
    assert data.load_checkpoint("a")[1] == data.read_info("a") == {"note": 1, "format": 1}
    whole = Path("a").read_bytes()
    for place in range(len(whole) - sum(x.nbytes for x in ARRAYS.values()), len(whole)):
        for bit in 1, 128:
            Path("a").write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            with pytest.raises(data.InputError, match="^a is damaged"):
                data.load_checkpoint("a")


def test_a_file_without_a_checksum_opens_and_a_loaded_one_can_be_changed():
    safetensors.numpy.save_file({"x": np.ones(3)}, "a", {"flat-mdlm": '{"format": 1, "step": 2}'})
    for _ in range(2):
        arrays, info = data.load_checkpoint("a")
        assert info == {"format": 1, "step": 2}
        data.save_checkpoint("a", {"x": 2 * arrays["x"]}, info)
    assert data.load_checkpoint("a")[0]["x"].tolist() == [4, 4, 4]


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    data.check_room("~/run", 1)
    assert data.open_run("~/run") == Path("home/run").resolve()
    data.write_run("~/run", {"flags": {}})
    data.log_metrics("~/run", {"step": 1})
    data.save_checkpoint("~/run/step_1.safetensors", ARRAYS, {})
    assert data.load_checkpoint("~/run")[1] == data.read_info("~/run/step_1.safetensors")
    assert data.read_run("~/run") and data.newest_checkpoint("~/run")
    data.prepare("text.txt", data.Tokenizer(), "~/shards")
    assert data.open_corpus("~/shards").train
    assert sorted(os.listdir()) == ["home", "text.txt"]


def test_a_runs_record_is_written_whole_or_not_at_all(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert data.read_run("a") == {}
    record = {"flags": {"data": "naïve\udcff"}, "sizes": [1]}
    data.write_run("a", record)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(data.InputError, match="cannot write a/run.json"):
        data.write_run("a", {"flags": {}})
    assert data.read_run("a") == record and os.listdir("a") == ["run.json"]


@pytest.mark.parametrize("content", [b"", b'{"flags": {', b"\0\xff", b"[]", b'{"flags": 1}', b"{}"])
def test_a_record_that_is_not_ours_is_refused_and_kept(content):
    Path("a").mkdir()
    Path("a/run.json").write_bytes(content)
    for call in data.read_run, data.open_run:
        with pytest.raises(data.InputError, match="^a/run.json [^\n]*$"):
            call("a")
    assert os.listdir("a") == ["run.json"]


def test_a_folder_is_entered_anew_until_it_has_a_line_of_metrics():
    for _ in range(2):
        data.write_run(data.open_run("a"), {"flags": {}})
    data.log_metrics("a", {"seq_len": 8, "step": 1})
    with pytest.raises(data.InputError, match="holds a run"):
        data.open_run("a")
    assert (data.open_run("a", resume_at=0) / "metrics.jsonl").read_text() == ""


def test_another_programs_metrics_are_kept():
    Path("a").mkdir()
    Path("a/metrics.jsonl").write_text(json.dumps({"step": 1, "reward": 2}) + "\n")
    with pytest.raises(data.InputError, match="another program's"):
        data.open_run("a", resume_at=0)
    assert "reward" in Path("a/metrics.jsonl").read_text()


def test_a_folder_is_locked_until_its_run_lets_go():
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        data.open_run("a", lock=first)
        with pytest.raises(data.InputError, match="in use"):
            data.open_run("a", lock=second)
        first.close()
        data.open_run("a", lock=second)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_takes_a_run(number, monkeypatch):
    def flock(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    Path("a").mkdir()
    Path("a/.lock").touch()  # as a run that was killed leaves it
    with contextlib.ExitStack() as lock:
        assert data.open_run("a", lock=lock) == Path("a")


def test_a_disk_that_is_too_small_is_refused():
    data.check_room("not/yet/there", 1000)
    with pytest.raises(data.InputError, match="^not/yet/there has .* MB free[^\n]*$"):
        data.check_room("not/yet/there", shutil.disk_usage(".").total)
    assert not Path("not").exists()
