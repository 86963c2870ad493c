"""The six files, cut at their lines, are a whole trainer, on which the command builds."""

import ast
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from conftest import ROOT, finish, ok, random_ids, refused, run, shard, start, tensors, wait_for

LINE = "# ==== The core ends here"
CUT = "kernels.py mdlm.py data.py launch.py test_gradcheck.py".split()
SHORT = "--device cpu --preset tiny --batch_size 2 --total_steps 20"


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
    assert (
        ok("--device cpu --data text.txt --checkpoint_dir a --resume --total_steps 21")["step"]
        == 21
    )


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
        "--data text.txt --checkpoint_dir taken": "taken",
    }.items():
        refused(SHORT, flags, naming=naming, **alone(core))
    assert Path("taken/step_20.safetensors").read_text() == "Mine." and not Path("runs").exists()
    code = "from mdlm import *; weight_shapes(Config(vocab_size=9, experts=4, **PRESETS['tiny']))"
    done = run([code], program=[sys.executable, "-E", "-c"], cwd=core)
    assert "`experts` needs the whole of mdlm.py" in done.stderr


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
    loss, mask_id = (
        run([program], program=[sys.executable, "-E", "-c"], cwd="core").stdout
        for program in re.findall(r"```python\n(.*?)```", page, re.S)
    )
    assert float(loss) > 0 and int(mask_id) == 257
