"""The files work when they are copied into another project, and when they are installed."""

import ast
import json
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, ROOT, assert_same_tensors, ok, run

SIX = "kernels.py mdlm.py optim.py data.py launch.py test_gradcheck.py".split()
WITHOUT = "import sys; sys.modules.update(triton=None, cupy=None, torch=None, tokenizers=None)\n"


def python(code):
    """In the current folder, which alone is on the path."""
    done = run([code], program=[sys.executable, "-E", "-W", "error", "-c"])
    assert done.returncode == 0, done.stderr
    return done.stdout


def copy(module, name):
    shutil.copy(ROOT / f"{module}.py", f"{name}.py")
    if module == "mdlm":
        shutil.copy(ROOT / "kernels.py", ".")


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(
    "module, output",
    [
        ("kernels", r"\(2, 100, 4, 64\) \(2, 100, 4, 64\)\n"),
        ("mdlm", r"\d\.\d+\n\[ 72 105( +\d+){6}\]\n"),
        ("optim", r"\[\[ ?1\. .*1\. [-0. ]*\]\]\n"),
        ("data", r".{30,}"),
    ],
)
def test_the_header_example_runs_in_an_empty_folder(module, output, renamed):
    name = f"my_{module}" if renamed else module
    copy(module, name)
    header = ast.get_docstring(ast.parse(Path(f"{name}.py").read_text("utf-8")))
    example = textwrap.dedent(re.search(r"^    import .*\n(    .*\n)+", header, re.M)[0])
    example = re.sub(rf"\b{module}\b", name, example)
    assert re.fullmatch(output, python(WITHOUT * renamed + example), re.S)


def test_the_reference_examples_run():
    for module in ("mdlm", "optim", "data", "launch"):
        copy(module, module)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.S)
    assert len(examples) == 3
    # Each Python has another standard library, so a fixed text stands in for the built-in corpus.
    Path("library").mkdir()
    Path("text.txt").rename("library/text.py")
    fixed = "import sysconfig; sysconfig.get_path = lambda name: 'library'\n"
    for example in examples:
        first, *_, last = map(float, python(fixed + example).split())
        assert last < 0.8 * first


def test_the_readmes_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    Path("flat_mdlm").symlink_to(ROOT)
    Path("examples").symlink_to(ROOT / "examples")
    assert re.fullmatch(r"To be, or .{9}, that\n\d\.\d+\n", python(example), re.S)


STATE = """
import logging, os, random, signal, sys, threading, warnings, importlib.util
import numpy as np
for name in "safetensors.numpy", "triton", "cupy":  # what these do is their affair
    if importlib.util.find_spec(name.split(".")[0]):
        __import__(name)

def state():
    triton = sys.modules.get("triton")
    return repr([
        os.environ, os.getcwd(), os.listdir(), sys.path, sys.meta_path, sys.excepthook,
        warnings.filters, logging.root.level, logging.root.handlers, threading.enumerate(),
        [signal.getsignal(number) for number in signal.Signals], random.getstate(),
        np.geterr(), np.get_printoptions(), np.random.get_state(), np.sctypeDict,
        triton and triton.runtime.driver._active, {"torch", "huggingface_hub"} & set(sys.modules),
    ])

sys.dont_write_bytecode, before = True, state()
"""


@pytest.mark.parametrize("module", ["kernels", "mdlm", "optim", "data"])
def test_an_import_changes_no_global_state(module):
    copy(module, module)
    check = f"{STATE}import {module}\nprint(state() == before)\n"
    assert python(check + "np.seterr('raise'); print(state() == before)") == "True\nFalse\n"


AS_A_LIBRARY = """
import sys
path = sys.path.copy()
from flat_mdlm import mdlm, kernels, optim, data, launch
import data
print(data.MINE, sys.path == path, mdlm.kernels.__name__)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_on_several_ranks(source):
    """From a copy with no docs/ and no dev/, and with no network."""
    pytest.importorskip("pip")
    (project := Path("project").resolve()).mkdir()
    for name in [*SIX, "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, project)

    def pip(verb, *args):
        offline = "--quiet --no-deps --no-index --no-build-isolation".split()
        subprocess.run([sys.executable, "-m", "pip", verb, *offline, *args], check=True)

    if source == "wheel":
        pip("wheel", project)
        (package,) = Path().glob("*.whl")
    else:
        git = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
        for step in ("init -q", "add .", "commit -qm all"):
            subprocess.run(f"{git} {step}".split(), cwd=project, check=True)
        package = f"git+{project.as_uri()}"
    pip("install", "--target", "site", package)
    shutil.rmtree(project)
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "flat_mdlm"}
    for name in ("kernels", "data", "optim"):  # other people's, under the same names
        Path(f"site/{name}.py").write_text("raise ImportError('not ours')")
    installed = {"program": ["site/bin/mdlm"], "env": {"PYTHONPATH": str(Path("site").resolve())}}
    result = ok(MICRO, "--data text.txt --nproc 2", **installed)
    assert result["world_size"] == 2 and "\n    mdlm --nproc 8" in run("-h", **installed).stdout
    assert_same_tensors(result, ok(MICRO, "--data text.txt"), 1e-4)

    assert not list(Path("site").rglob("__init__.py"))
    Path("data.py").write_text("MINE = True")
    library = run([AS_A_LIBRARY], program=[sys.executable, "-c"], env=installed["env"])
    assert library.stdout == "True True flat_mdlm.kernels\n", library.stderr
    Path("scripts").mkdir()
    example = shutil.copy(ROOT / "examples/lesson.py", "scripts")
    beside = run("2", program=[sys.executable, example], env=installed["env"])
    assert beside.returncode == 0, beside.stderr


def drawn(kind, *inputs, suffix="png"):
    image = pytest.importorskip("PIL.Image")
    plot = [sys.executable, str(ROOT / "dev/plot.py")]
    done = run(kind, *inputs, f"--out {kind}.{suffix}", program=plot)
    assert done.returncode == 0, done.stderr
    return image.open(f"{kind}.{suffix}")


def pixels_of(picture, colour):
    return (np.array(picture.convert("RGB")) == colour).all(2)


def test_the_pictures_show_their_numbers(trained):
    pytest.importorskip("matplotlib")
    blue, grey = (31, 119, 180), (179, 179, 179)
    bars = drawn("speed", "a=9", "b=3")
    lengths = [pixels_of(bars, colour).sum(1).max() for colour in (blue, grey)]
    assert lengths[0] / lengths[1] == pytest.approx(3, rel=0.02)

    losses = {"random": {1: 2, 8: 3}, "fronts": {1: 1, 8: 1}, "margin": {1: 4, 8: 5}}
    Path("orders.json").write_text(json.dumps({"a": losses}))
    curves = drawn("orders", "orders.json")
    colours = (214, 39, 40), (102, 102, 102), blue
    tops = [np.median(np.nonzero(pixels_of(curves, colour))[0]) for colour in colours]
    assert tops == sorted(tops)

    Path("grids.json").write_text(json.dumps({"stages": [[0] * 36, [1] * 36]}))
    grids = drawn("sudoku", "grids.json")
    blanks = np.nonzero(pixels_of(grids, (222, 222, 222)))[1]
    assert 0.4 < np.percentile(blanks, 95) / grids.width < 0.6  # three grids of five are blank

    film, holes = drawn("writing", trained, suffix="gif"), []
    for frame in range(film.n_frames):
        film.seek(frame)
        holes.append(pixels_of(film, (220, 220, 220)).sum() // (9 * 17))
    assert holes[0] > 190 and holes[-1] < 5 and len(holes) > 30
