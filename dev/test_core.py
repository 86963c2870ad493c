"""The six files, cut at their lines, are a whole trainer, on which the command builds."""

import ast
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    MICRO,
    PROSE,
    ROOT,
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

import kernels
import mdlm

LINE = "# ==== The core ends here"
CUT = "kernels.py mdlm.py data.py launch.py test_gradcheck.py".split()
SHORT = "--device cpu --preset tiny --batch_size 2 --total_steps 20"
SMALL = f"{MICRO} --total_steps 20 --data text.txt"


def copy_core(folder):
    return run([folder], program=[sys.executable, str(ROOT / "examples/copy_core.py")])


@pytest.fixture(scope="session")
def core(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core") / "new"
    assert copy_core(folder).returncode == 0
    return folder


def alone(core, name="launch.py"):
    """-E leaves out PYTHONPATH, so that nothing else of ours is in reach."""
    return {"program": [sys.executable, "-E", str(core / name)]}


def test_the_copy_is_the_top_of_each_file_and_overwrites_nothing(core):
    assert sorted(file.name for file in core.glob("*.py")) == sorted([*CUT, "optim.py"])
    for file in core.glob("*.py"):
        top, _, _ = file.read_text("utf-8").partition('\nif __name__ == "__main__":\n')
        whole = (ROOT / file.name).read_text("utf-8")
        assert whole.partition(LINE)[0].strip() == top.strip()
        assert len(re.findall(f"^{LINE}", whole, re.M)) == (file.name in CUT)
    again = copy_core(core)
    assert again.returncode == 2 and "not empty" in again.stderr


@pytest.mark.parametrize("name", [*CUT, "optim.py"])
def test_the_core_names_no_extension(core, name):
    tree = ast.parse((core / name).read_text("utf-8"))
    tree.body = [x for x in tree.body[1:] if getattr(x, "name", "") != "Config"]  # nor the header
    pattern = r"(?<![a-z])(fp8|experts?|ring|pairs?|chats?|hub)(?![a-z])|(?-i:Streams)"
    assert re.findall(pattern, ast.unparse(tree), re.I) == []


def bound_names(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            stored = (x for x in ast.walk(node) if isinstance(getattr(x, "ctx", 0), ast.Store))
            yield from (
                ast.unparse(x).split(".")[0] for x in stored if type(x) is not ast.Subscript
            )


@pytest.mark.parametrize("name", CUT)
def test_the_lower_part_rebinds_and_patches_nothing(name):
    top, _, rest = (ROOT / name).read_text("utf-8").partition(LINE)
    above, below = (ast.parse(source).body for source in (top, LINE + rest))
    comprehensions = {"name", "x", "op"}  # whose variables are their own
    assert set(bound_names(above)) & set(bound_names(below)) - comprehensions == set()


def test_ruff_and_mypy_find_nothing_in_the_copy(core):
    for tool in "ruff", "mypy":
        pytest.importorskip(tool)
    five = [core / name for name in "kernels.py mdlm.py optim.py data.py launch.py".split()]
    settings = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", "cache"]
    for tool, args in (
        ("ruff", ["check", "--no-cache", "--select", "F", core]),
        ("mypy", five + settings),
    ):
        done = run(args, program=[sys.executable, "-E", "-m", tool])
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_copy_checks_its_own_gradients(core):
    done = run(cwd=core, **alone(core, "test_gradcheck.py"))
    passed, failed = re.search(r"(\d+) passed, (\d+) failed", done.stdout).groups()
    assert done.returncode == 0 and int(passed) > 25 and failed == "0", done.stdout[-3000:]


@pytest.mark.parametrize("ours, theirs", [("", "--threads 1"), ("--nproc 2", "--nproc 2")])
def test_the_core_takes_the_commands_steps_bit_for_bit(core, ours, theirs):
    done = run(SHORT, "--data text.txt --seed 3 --checkpoint_dir a", ours, **alone(core))
    assert done.returncode == 0 and "step 20: loss" in done.stderr and "A sample" in done.stderr
    whole = ok(SHORT, "--data text.txt --seed 3", theirs)
    got, want = tensors({"checkpoint": "a/step_20.safetensors"}), tensors(whole)
    assert got.keys() == want.keys() and all((got[name] == x).all() for name, x in want.items())
    assert f"NELBO {whole['val_nelbo']:.4f}" in done.stderr
    assert ok("--mode sample --checkpoint a --prompt Line --length 4")["texts"][0][:4] == "Line"
    assert ok("--device cpu --checkpoint_dir a --resume --total_steps 21")["step"] == 21


WATCHED = """
import json, runpy, sys, threading
seen = set()
def watch(frame, event, _):
    if frame.f_code.co_filename == sys.argv[0] and "<module>" not in frame.f_code.co_name:
        seen.add(frame.f_code.co_qualname.partition(".<locals>.<")[0])
sys.argv.pop(0)
sys.setprofile(watch), threading.setprofile(watch)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    print(json.dumps(sorted(seen)))"""


def test_the_command_runs_all_but_three_of_the_functions_that_the_core_runs(core):
    ran = []
    for folder in core, ROOT:
        program = [sys.executable, "-E", "-c", WATCHED, str(folder / "launch.py")]
        flags = SMALL, "--prompt L --checkpoint_interval 5 --resume --checkpoint_dir", folder.name
        new = run(*flags, program=program)
        Path(folder.name, "step_20.safetensors").unlink()
        both = new, run(*flags, program=program)
        ran.append({name for done in both for name in json.loads(done.stdout.splitlines()[-1])})
    assert {"Run.train", "PlainTrainer.step", "PlainTrainer.go_on_from"} <= ran[0]
    assert ran[0] - ran[1] == {"plain_main", "_plain_run", "PlainTrainer._mask"}


def test_two_runs_of_the_core_are_compared(core):
    for name, flags in ("a", "--depth 1 --muon_lr 0.01"), ("b", "--depth 2 --muon_lr 0.02"):
        flags += " --data text.txt --seq_len 8 --eval_interval 10 --checkpoint_dir"
        assert run(SHORT, flags, name, **alone(core)).returncode == 0
    done = run("a b --x seconds", program=[sys.executable, str(ROOT / "examples/compare.py")])
    _, first, second = done.stdout.splitlines()
    assert first.endswith("a: --depth 1 --muon_lr 0.01") and "b: --depth 2" in second
    assert float(first.split()[0]) == round(metrics("a")[-1]["val_nelbo"], 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_of_the_core_resumes_bit_for_bit_with_either_command(core, ranks):
    """For this preset and bell, the command's own defaults would be a long stage and a tilt."""
    flags = SMALL, f"--nproc {ranks} --preset base --diff_blocks_num 2 --bell 1 --total_steps 150"
    flags = *flags, "--checkpoint_interval 20 --checkpoint_dir"
    assert run(*flags, "whole", **alone(core)).returncode == 0
    job = start(*flags, "a", **alone(core))
    wait_for(lambda: "step 30:" in job.stderr.readline())
    job.kill()
    assert finish(job).returncode == -signal.SIGKILL
    shutil.copytree("a", "b")
    assert run(*flags, "a --resume", **alone(core)).returncode == 0
    ok(f"--device cpu --resume --checkpoint_dir b --nproc {ranks}", "--threads 1" * (ranks == 1))
    want, *resumed = (
        tensors({"checkpoint": f"{x}/step_150.safetensors"}) for x in ["whole", *"ab"]
    )
    for got, folder in zip(resumed, "ab", strict=True):
        assert all((got[name] == x).all() for name, x in want.items())
        assert [x["loss"] for x in metrics(folder)] == [x["loss"] for x in metrics("whole")]


def test_the_core_resumes_only_the_same_run_and_a_finished_one_validates_and_writes(core):
    first = run(SMALL, "--checkpoint_dir a", **alone(core))
    before = {file: file.read_bytes() for file in Path("a").iterdir()}
    Path("b.txt").write_text(PROSE.upper(), "utf-8")
    for change in "--dim 32", "--muon_lr 0.1", "--total_steps 30", "--seed 1", "--data b.txt":
        naming = change.split()[0].strip("-")
        refused(SMALL, "--checkpoint_dir a --resume", change, naming=naming, **alone(core))
    for name in "--checkpoint_dir=a", "--checkpoint_dir=~/a":
        refused(SMALL, name, naming="holds a run", env={"HOME": os.getcwd()}, **alone(core))
    assert before == {file: file.read_bytes() for file in Path("a").iterdir()}
    again = run(SMALL, "--checkpoint_dir a --resume --prompt Lin", **alone(core)).stderr
    assert (
        re.search("step 20: validation.*", first.stderr)[0] in again and "A sample:\nLin" in again
    )
    Path("in").mkdir()
    Path("b.txt").rename("in/train.txt"), Path("text.txt").rename("in/val.txt")
    refused("--mode eval --checkpoint a --data in", naming="val.txt --split all")


def test_the_core_makes_sure_of_its_folder_before_the_first_step(core):
    small = "shutil.disk_usage = lambda _, real=shutil.disk_usage('.'): real._replace(free=9_000)"
    program = [sys.executable, "-E", "-c", f"import launch, shutil\n{small}\nlaunch.plain_main()"]
    flags = SMALL, "--data", Path("text.txt").resolve(), "--checkpoint_dir", Path("a").resolve()
    refused(*flags, naming="MB free", program=program, cwd=core)
    refused(SMALL, "--checkpoint_dir text.txt/a", naming="text.txt", **alone(core))
    job = start(SMALL, "--total_steps 99999 --checkpoint_dir a", **alone(core))
    wait_for(lambda: "step 10:" in job.stderr.readline())
    for more in "", "--resume":
        refused(SMALL, "--checkpoint_dir a", more, naming="in use", **alone(core))
    job.kill()


def test_the_core_outlives_its_reader(core):
    job = start(SMALL, "--checkpoint_dir a", **alone(core))
    job.stderr.close()
    assert job.wait(60) == 0 and Path("a/step_20.safetensors").exists()


def test_the_core_refuses_what_it_cannot_do_rightly(core):
    shard("header.bin", random_ids(9999), header=(20240520, 1, 9999))
    Path("short.txt").write_text("Hi")
    Path("taken").mkdir()
    Path("taken/step_20.safetensors").write_text("Mine.")
    for flags, naming in {
        "--data header.bin": "header.bin",
        "--data absent.txt": "absent.txt",
        "--data short.txt": "short",
        "--data text.txt --nproc 3": "3 ranks",
        "--data text.txt --seed -1": "seed",
        "--data text.txt --heads 0": "heads",
        "--data text.txt --resume": "checkpoint_dir",
        "--data text.txt --seq_len 4 --prompt long": "prompt",
        "--data text.txt --checkpoint_dir taken": "taken",
    }.items():
        refused(SHORT, flags, naming=naming, **alone(core))
    assert Path("taken/step_20.safetensors").read_text() == "Mine." and not Path("runs").exists()
    code = "from mdlm import *; full_mix(Config(vocab_size=9, experts=4, **PRESETS['tiny']), {})"
    done = run([code], program=[sys.executable, "-E", "-c"], cwd=core)
    assert "has no ['experts']" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dead_rank_ends_the_core(core):
    job = start(SHORT, "--data text.txt --total_steps 99999 --nproc 2", **alone(core))
    wait_for(lambda: "step 10:" in job.stderr.readline())
    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(ranks[1]), signal.SIGKILL)
    done = finish(job, timeout=5)
    assert done.returncode == 1 and "rank 1 was killed by SIGKILL" in done.stderr


def test_the_programs_of_the_exercises_run_in_the_copy():
    copy_core("core")
    Path("examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs/learning.md").read_text("utf-8")
    loss, mask_id, masks = (
        run([program], program=[sys.executable, "-E", "-c"], cwd="core").stdout
        for program in re.findall(r"```python\n(.*?)```", page, re.S)
    )
    config = mdlm.Config(**mdlm.PRESETS["tiny"] | {"vocab_size": 3, "seq_len": 3})
    weights = mdlm.init_weights(config, seed=0, randomise=True)
    weights["embedding"] *= 10
    p = kernels.softmax(mdlm.logits(weights, config, np.array([[2, 1, 2]]))[0])
    assert float(loss) == pytest.approx(-np.log(p[0, 0] * p[2, 1]) / 2, rel=1e-5)
    assert (int(mask_id), int(masks)) == (257, 32 * 257)


def test_launch_uses_no_private_name_of_another_file():
    source = (ROOT / "launch.py").read_text("utf-8")
    assert re.findall(r"\b(?:data|kernels|mdlm|optim)\._\w+", source) == []
