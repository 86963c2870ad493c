"""Checkpoints: a run survives anything, and is never continued as something else."""

import functools
import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from conftest import (
    MICRO,
    ROOT,
    assert_same_tensors,
    finish,
    metrics,
    ok,
    random_ids,
    refused,
    run,
    shard,
    start,
    tensors,
    wait_for,
)

import data

TEXT = f"{MICRO} --data text.txt --checkpoint_dir a"


def test_twenty_kills_change_no_bit():
    """The run crosses shard edges, epochs, the instruction ramp and the change of length."""
    for number, name in enumerate(["a", "b", "c", "sft"]):
        shard(f"shards/{name}.bin", random_ids(700, seed=number))
    flags = MICRO, "--data shards --vocab_size 51 --diff_blocks_num 3 --total_steps 30 --resume"
    flags = *flags, "--long_context_from 0.6 --sft_share 0.4 --checkpoint_interval 2"
    unbroken = Path(ok(*flags, "--checkpoint_dir whole")["checkpoint"]).read_bytes()
    assert {line["seq_len"] for line in metrics("whole")} == {16, 32}
    rng, torn = np.random.default_rng(0), 0
    for attempt in range(20):
        folder, step = Path(f"killed{attempt}"), 2 * rng.integers(1, 15)
        job, file = start(*flags, "--checkpoint_dir", folder), folder / f"step_{step}.safetensors"
        partial = folder / f".{file.name}.new.partial"
        while not (partial.exists() or file.exists()):  # a save is too quick to sleep through
            assert job.poll() is None
            if not folder.exists():
                time.sleep(0.002)
        time.sleep(rng.random() * 0.01 * (attempt % 2))
        job.kill()
        assert finish(job).returncode == -signal.SIGKILL
        torn += any(folder.glob(".*.partial"))
        assert Path(ok(*flags, "--checkpoint_dir", folder)["checkpoint"]).read_bytes() == unbroken
        assert [x["loss"] for x in metrics(folder)] == [x["loss"] for x in metrics("whole")]
    assert torn, "no kill came during a save"


def test_a_checkpoint_is_not_private_and_needs_no_modes_or_folder(monkeypatch):
    data.save_checkpoint("new/a", {"x": np.ones(3)}, {})
    assert Path("new/a").stat().st_mode == Path("text.txt").stat().st_mode
    monkeypatch.setattr(Path, "chmod", lambda *args: os.close(-1))
    data.save_checkpoint("new/b", {"x": np.ones(3)}, {})
    assert sorted(os.listdir("new")) == ["a", "b"] and data.load_checkpoint("new/b")[0]["x"].all()


def test_a_resume_needs_no_flags_and_takes_any_number_of_ranks():
    whole = ok(TEXT, "--total_steps 6 --seed 3 --muon_lr 0.005 --checkpoint_interval 3")
    Path(whole["checkpoint"]).rename("whole.safetensors")
    again = "--device cpu --data text.txt --checkpoint_dir a --resume"
    assert_same_tensors(ok(again, "--nproc 2"), {"checkpoint": "whole.safetensors"}, 1e-4)
    assert ok(again)["val_nelbo"] == pytest.approx(whole["val_nelbo"], abs=1e-5)  # nothing is left
    assert ok(again, "--total_steps 8")["step"] == 8


@pytest.mark.parametrize(
    "change",
    ["--dim 32", "--seq_len 8", "--batch_size 4", "--seed 1", "--muon_lr 0", "--data b.txt"],
)
def test_a_changed_run_is_refused_by_name(change):
    ok(TEXT)
    Path("b.txt").write_bytes(Path("text.txt").read_bytes().replace(b"Line 77", b"Lime 77"))
    before = {file: file.read_bytes() for file in Path("a").iterdir()}
    refused(TEXT, "--resume --total_steps 5", change, naming=change.split()[0])
    refused(TEXT, naming="--resume")
    assert before == {file: file.read_bytes() for file in Path("a").iterdir()}


def test_a_resume_does_not_pass_over_a_checkpoint_that_it_is_told_to_start_from(trained):
    first = "--device cpu --data text.txt --batch_size 8 --checkpoint_interval 1 --resume"
    first = first, "--checkpoint_dir a --checkpoint"
    ok(*first, trained, "--total_steps 2")
    ok("--device cpu --resume --checkpoint_dir a --total_steps 3")
    assert ok(*first, trained, "--total_steps 4")["step"] == 4
    shutil.copy("a/step_1.safetensors", "other.safetensors")
    for name in "a/step_1.safetensors", "other.safetensors":
        refused(*first, name, "--total_steps 5", naming="newest move")
    Path("a/run.json").unlink()
    refused(*first, "a/step_1.safetensors --total_steps 5", naming="newest move")
    assert ok(*first, trained, "--total_steps 5")["step"] == 5


def test_a_warm_start_takes_the_weights_alone(trained):
    flags = "--device cpu --data text.txt --batch_size 8 --muon_lr 1e-9 --adamw_lr 1e-9"
    result = ok(flags, "--checkpoint", trained, "--seq_len 24 --start_step 7 --total_steps 9")
    new, old = tensors(result), safetensors.numpy.load_file(trained / "step_600.safetensors")
    np.testing.assert_allclose(new["band1.qkv"], old["band1.qkv"], atol=1e-6)
    assert (result["step"], new["embedding.steps"]) == (9, 2)
    refused(flags, "--checkpoint", trained, "--heads 4", naming="--heads")


def test_a_non_finite_loss_keeps_the_good_checkpoint():
    good = Path(ok(TEXT)["checkpoint"]).read_bytes()
    done = run(TEXT, "--resume --total_steps 40 --checkpoint_interval 20 --adamw_lr 1e9")
    assert done.returncode == 1 and "step_3.safetensors" in done.stderr.splitlines()[-1]
    assert [file.read_bytes() for file in Path("a").glob("step*")] == [good]


def test_a_full_disk_keeps_the_last_checkpoint():
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    ok(TEXT)
    done = run(TEXT, "--resume --total_steps 5", preexec_fn=small_files_only)
    assert done.returncode == 2 and "cannot write a/step_5" in done.stderr.splitlines()[-1]
    assert set(os.listdir("a")) - {".lock"} == {"metrics.jsonl", "run.json", "step_3.safetensors"}
    assert ok(TEXT, "--resume --total_steps 5")["step"] == 5


def patched(code):
    """The options by which the command runs after this code."""
    program = [sys.executable, "-c", f"import launch, os, shutil\n{code}\nlaunch.main()"]
    return {"program": program, "env": {"PYTHONPATH": str(ROOT)}}


def test_a_disk_too_small_for_a_checkpoint_is_refused_before_the_first_step():
    small = "shutil.disk_usage = lambda _, real=shutil.disk_usage('.'): real._replace(free=50_000)"
    refused(TEXT, naming="a", **patched(small))
    assert not Path("a").exists()


@pytest.mark.parametrize("ranks", ["--threads 2", "--nproc 2"])
def test_the_stop_messages_command_ends_as_an_unbroken_run(ranks):
    records = (json.dumps({"body": f"Record {n}."}) + "\n" for n in range(99))
    Path("my data.jsonl").write_text("".join(records))
    flags = MICRO, ["--data", "my data.jsonl"], "--text_field body --micro_batch_size 2 --seed 7"
    flags = *flags, ranks, "--total_steps 200 --checkpoint_dir"
    job = start(*flags, ["my run"])
    wait_for(lambda: Path("my run/metrics.jsonl").exists() and metrics("my run"))
    job.terminate()
    command = finish(job).stderr.splitlines()[-1].partition(": ")[2].partition(": ")[2]
    assert finish(start(program=shlex.split(command))).returncode == 0
    unbroken = Path(ok(*flags, "b")["checkpoint"])
    assert Path("my run", unbroken.name).read_bytes() == unbroken.read_bytes()
    seconds = [line["seconds"] for line in metrics("my run")]
    assert seconds == sorted(seconds)


def test_a_run_killed_before_its_first_checkpoint_resumes_as_itself_from_anywhere(tmp_path):
    flags = TEXT, "--total_steps 300 --bell 3 --experts 2"
    job = start(*flags)
    wait_for(Path("a/run.json").exists)
    job.kill()
    assert finish(job).returncode == -signal.SIGKILL and not list(Path("a").glob("step*"))
    Path("elsewhere").mkdir()
    resumed = ok("--device cpu --resume --checkpoint_dir", tmp_path / "a", cwd="elsewhere")
    unbroken = ok(*flags, "--checkpoint_dir b")
    assert Path(resumed["checkpoint"]).read_bytes() == Path(unbroken["checkpoint"]).read_bytes()


def test_no_run_resumes_on_the_built_in_corpus_unless_it_began_there():
    ok(TEXT)
    Path("a/run.json").unlink()
    for more in "", "--new_data":
        refused("--resume --checkpoint_dir a --total_steps 4", more, naming="--data built-in")
    ok(MICRO, "--checkpoint_dir b")
    Path("b/run.json").unlink()
    assert ok("--device cpu --resume --checkpoint_dir b --total_steps 4")["step"] == 4


def test_new_data_is_the_runs_data_from_then_on():
    Path("b.jsonl").write_text('{"body": "Some other words, and enough of them."}\n' * 99)
    ok(TEXT, "--data b.jsonl --text_field body")
    again = "--device cpu --resume --checkpoint_dir a --total_steps"
    refused(again, "4 --data text.txt", naming="--new_data")
    assert "text.txt" in run(again, "4 --data text.txt --new_data").stderr
    assert "text.txt" in run(again, "5").stderr and metrics("a")[-1]["step"] == 5


@pytest.mark.parametrize("step", [2, 4])
def test_a_signal_during_a_validation_loses_no_line(step):
    signalled = f"""
def evaluate(*args, real=launch._evaluate, calls=[]):
    calls.append(1)
    if 2 * len(calls) == {step}:
        os.kill(os.getpid(), 15)
    return real(*args)
launch._evaluate = evaluate"""
    flags = TEXT, "--total_steps 4 --eval_interval 2"
    assert run(*flags, **patched(signalled)).returncode == 143
    for _ in range(2):
        result = ok("--device cpu --resume --checkpoint_dir a")
    unbroken = ok(*flags, "--checkpoint_dir b")
    assert result["val_nelbo"] == unbroken["val_nelbo"]
    figures = [[(x["step"], x["loss"], x["val_nelbo"]) for x in metrics(name)] for name in "ab"]
    assert figures[0] == figures[1]


def test_ctrl_c_saves():
    job = start(TEXT, "--total_steps 100000 --json")
    wait_for(lambda: Path("a/metrics.jsonl").exists() and metrics("a"))
    job.send_signal(signal.SIGINT)
    done = finish(job)
    result = json.loads(done.stdout)
    assert done.returncode == 130 and tensors(result)["embedding.steps"] == result["step"]


def test_a_bad_id_deep_in_a_shard_saves_first():
    ids = random_ids(200_000)
    ids[30_000:50_000:500] = 99  # where the first glimpse does not look
    shard("deep.bin", ids)
    done = run(MICRO, "--data deep.bin --vocab_size 51 --total_steps 999 --nproc 2 --json")
    assert done.returncode == 2 and "deep.bin holds the id 99" in done.stderr.splitlines()[-1]
    assert tensors(json.loads(done.stdout))["embedding.steps"] > 0


def test_views_integers_and_scalars_come_back_as_they_were():
    saved = {"view": np.arange(12, dtype="f").reshape(3, 4).T, "count": np.array(2**24 + 1)}
    data.save_checkpoint("x.safetensors", saved, {"note": "naïve", "format": "mine"})
    arrays, info = data.load_checkpoint("x.safetensors")
    for name, x in saved.items():
        np.testing.assert_array_equal(arrays[name], x, strict=True)
    assert info == {"format": 1, "note": "naïve"}


def test_a_checkpoint_in_bfloat16_loads(trained):
    arrays, info = data.load_checkpoint(trained)
    narrow = {name: x.astype(ml_dtypes.bfloat16) for name, x in arrays.items()}
    data.save_checkpoint("narrow.safetensors", narrow, info)
    data.save_checkpoint("wide.safetensors", {n: x.astype("f") for n, x in narrow.items()}, info)
    flags = "--mode sample --device cpu --length 16 --checkpoint"
    assert ok(flags, "narrow.safetensors")["ids"] == ok(flags, "wide.safetensors")["ids"]


def test_a_resume_keeps_metrics_in_any_order_of_keys():
    data.open_run("a")
    data.log_metrics("a", {"seq_len": np.float32(2), "step": np.int64(1)})
    assert metrics(data.open_run("a", resume_at=1)) == [{"step": 1, "seq_len": 2}]


def test_broken_checkpoints_are_named(trained):
    whole = trained / "step_600.safetensors"
    arrays, info = data.load_checkpoint(whole)
    Path("cut.safetensors").write_bytes(whole.read_bytes()[:-9])
    Path("lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    safetensors.numpy.save_file(arrays, "new.safetensors", {"flat-mdlm": '{"format": 2}'})
    data.save_checkpoint(Path("part.safetensors"), arrays | {"band1.out": np.zeros(1)}, info)
    safetensors.numpy.save_file({"x": np.zeros(1)}, "other.safetensors")
    causes = {
        "cut": "short",
        "lfs": "LFS",
        "new": "version 2",
        "part": "band1.out",
        "other": "whole",
    }
    for name, cause in (causes | {"absent": "no checkpoint"}).items():
        refused(f"--mode sample --checkpoint {name}.safetensors", naming=f"{name}.saf {cause}")


def test_a_failed_validation_saves_first():
    ids = random_ids(100_000)
    ids[20_000:25_000] = 99
    shard("s/val.bin", ids), shard("s/train.bin", random_ids(999))
    done = run(MICRO, "--data s --vocab_size 51 --checkpoint_dir a --nproc 2")
    assert done.returncode == 2 and "val.bin holds the id 99" in done.stderr.splitlines()[-1]
    assert Path("a/step_3.safetensors").exists()


def test_a_copy_of_a_repository_resumes_with_its_intervals():
    ok(TEXT, "--checkpoint_interval 2")
    Path("b").mkdir()
    Path("a").rename("b/checkpoints")
    Path("b/metrics.jsonl").write_text('\n{"step": 2}\n{"step": 9}\n{"st')
    ok("--device cpu --data text.txt --checkpoint_dir b --resume --total_steps 7")
    assert [line["step"] for line in metrics("b")] == [2, 4, 6, 7]


@functools.cache
def unbroken_run(*flags):
    return Path(ok(*flags, "--checkpoint_dir b")["checkpoint"]).read_bytes()


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("stderr", ["closed", "full", "a dead reader"])
def test_a_signal_saves_whatever_became_of_standard_error(ranks, stderr):
    """One run is stopped by each signal in turn, and ends as an unbroken one does."""
    flags = TEXT, f"--batch_size 6 --total_steps 150 --log_interval 1 --resume --nproc {ranks}"
    step = 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        with open("/dev/full", "w") as full:
            options = {
                "closed": {"preexec_fn": lambda: os.close(2)},
                "full": {"stderr": full},
                "a dead reader": {"stderr": subprocess.STDOUT},
            }
            job = start(*flags, **options[stderr])
        log = Path("a/metrics.jsonl")
        wait_for(lambda: log.exists() and log.read_text().count("\n") > step)  # noqa: B023
        job.stdout.close()
        job.send_signal(number)
        assert job.wait(20) == 128 + number
        step = metrics("a")[-1]["step"]
        assert Path(f"a/step_{step}.safetensors").exists()
    assert Path(ok(*flags)["checkpoint"]).read_bytes() == unbroken_run(*flags)


def test_a_folder_in_use_is_refused_until_its_run_dies():
    job = start(TEXT, "--total_steps 100000 --resume")
    wait_for(lambda: Path("a/metrics.jsonl").exists() and metrics("a"))
    job.send_signal(signal.SIGSTOP)
    time.sleep(0.1)
    before = {file: file.read_bytes() for file in Path("a").iterdir()}
    for flags in ("", "--resume"):
        refused(TEXT, flags, naming="in use")
    assert before == {file: file.read_bytes() for file in Path("a").iterdir()}
    job.kill()
    finish(job)
    assert ok(TEXT, "--resume")["step"] == 3 and len(metrics("a")) == 1


@pytest.mark.parametrize("content", ['{"step": 5, "loss": 2}\n', "notes"])
def test_another_programs_metrics_are_not_erased(content):
    Path("a").mkdir()
    Path("a/metrics.jsonl").write_text(content)
    refused(TEXT, "--resume", naming="a/metrics.jsonl")
    assert Path("a/metrics.jsonl").read_text() == content


def test_a_damaged_newest_checkpoint_names_the_last_whole_one():
    ok(TEXT, "--checkpoint_interval 1")
    os.truncate("a/step_2.safetensors", 9999)
    content = Path("a/step_3.safetensors").read_bytes()
    Path("a/step_3.safetensors").write_bytes(
        content[: len(content) // 2].ljust(len(content), b"\0")
    )
    refused(TEXT, "--resume", naming="a/step_3.safetensors a/step_1.safetensors Move")


def test_a_shard_that_shrinks_is_named_and_the_run_saves():
    shard("s/train.bin", random_ids(500_000)), shard("s/val.bin", random_ids(99))
    job = start(MICRO, "--data s --vocab_size 51 --total_steps 100000 --checkpoint_dir a")
    wait_for(lambda: Path("a/metrics.jsonl").exists() and metrics("a"))
    os.truncate("s/train.bin", 100)
    done = finish(job)
    assert done.returncode == 2 and "train.bin has shrunk" in done.stderr.splitlines()[-1]
    assert list(Path("a").glob("step_*"))


EDITS = {
    "step": ["7", -1, None],
    "flags": [[], {}, {"seed": "x"}],
    "config": [7, {"dim": "16"}, {"dim": 16.0}, {"diff_blocks_num": 10**9}, {"novel": 1}],
    "data": [[]],
    "tokenizer": [5, "{}"],
}


def test_edited_metadata_gets_one_line():
    arrays, info = data.load_checkpoint(file := ok(TEXT)["checkpoint"])
    for key, values in EDITS.items():
        for x in values:
            edited = info[key] | x if x and type(x) is dict else x
            data.save_checkpoint(file, arrays, info | {key: edited})
            refused(TEXT, "--resume", naming="step_3.safetensors")
    for metadata in ("[1]", "[" * 99_999):
        safetensors.numpy.save_file(arrays, file, {"flat-mdlm": metadata})
        refused(TEXT, "--resume", naming="step_3.safetensors")


def test_ctrl_c_during_the_imports_gets_one_line():
    Path("slow").mkdir()
    Path("slow/tqdm.py").write_text("import os, time; os.kill(os.getpid(), 2); time.sleep(9)")
    done = run(TEXT, env={"PYTHONPATH": "slow"})
    assert (done.returncode, done.stderr) == (130, "mdlm: interrupted\n")
