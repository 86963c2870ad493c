"""What users rely on: the public names, the flags, and the files that they have stored.

`python dev/test_release.py` prints the surface. Lines may be added to surface.txt, and a function
may gain optional arguments at its end. Nothing else there may change, and no v1 file ever does.
"""

import ast
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT, ok, run, tensors

sys.path.insert(0, str(ROOT))

import data  # noqa: E402
import launch  # noqa: E402

DEV = ROOT / "dev"


def public(prefix, body):
    """A line for each name that these statements define, without annotations."""
    for node in body:
        if isinstance(node, ast.Assign):
            targets = (x for x in node.targets if not isinstance(x, ast.Attribute))
            names = [name for target in targets for name in ast.walk(target)]
            names = [name.id for name in names if isinstance(name, ast.Name)]
            yield from (prefix + name for name in names if not name.startswith("_"))
        elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            is_field = node.value and prefix.count(".") > 1
            yield prefix + node.target.id + (f" = {ast.unparse(node.value)}" if is_field else "")
        elif isinstance(node, ast.FunctionDef) and re.match("[a-z]|__init__", node.name):
            for arg in ast.walk(node.args):
                arg.annotation = None
            yield f"{prefix}{node.name}({ast.unparse(node.args)})"
            if node.name == "__init__":
                stored = (x for x in ast.walk(node) if type(getattr(x, "ctx", 0)) is ast.Store)
                names = re.findall(r"^self\.([a-z]\w*)$", "\n".join(map(ast.unparse, stored)), re.M)
                yield from sorted({prefix + name for name in names})
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield prefix + node.name
            yield from public(f"{prefix}{node.name}.", node.body)


def surface():
    for module in ("kernels", "mdlm", "optim", "data", "launch"):
        yield from public(f"{module}.", ast.parse((ROOT / f"{module}.py").read_text("utf-8")).body)
    for name, flag in launch._flags().items():
        kind = "|".join(flag.choices or [flag.kind.__name__])
        names = " ".join([f"--{name}", *flag.alias.split(), *flag.opposite.split()])
        default = "" if flag.default is None else f" = {flag.default}"
        yield f"{names} {kind}{default} in {flag.modes}"


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == (DEV / "surface.txt").read_text().splitlines()


def test_the_docs_name_every_flag_and_function():
    page = "".join(file.read_text("utf-8") for file in ROOT.glob("docs/*.md"))
    names = [line.split()[0] for line in surface() if line.startswith("--")]
    names += re.findall(r"^(?:kernels|mdlm|optim|data|launch)\.(\w+)\(", "\n".join(surface()), re.M)
    names = [
        re.sub("(?<!plain)_backward(_numpy)?$", "", x) for x in names if x not in page.split("`")
    ]
    assert [name for name in names if not re.search(rf"{name}(_numpy)?\b", page)] == []


def test_help_is_grouped_with_defaults_and_ends_with_examples():
    text = run("--help", env={"COLUMNS": "300"}).stdout
    flags, examples = text.split("\nexamples:\n")
    assert re.findall(r"^(\w+):$", flags, re.M) == (
        "options Run Optimizer Data Saving Ranks Sampling Bench Model Extensions".split()
    )
    with_a_value = re.findall(r"^  --\w+ [A-Z{].*(?:\n {9}.*)?", flags, re.M)
    assert len(with_a_value) > 50 and all("default" in entry for entry in with_a_value)
    assert all(line.startswith("    python ") for line in examples.splitlines())


def test_a_shard_of_version_1():
    corpus = data.open_corpus(str(DEV / "v1_shard.bin"))
    ids = np.concatenate([part.tokens() for part in corpus.train + corpus.val]).tolist()
    documents = [list(f"Document {n}: naïve 日本語.\n".encode()) + [256] for n in range(30)]
    assert ids == sum(documents, [])[:-1]
    assert (corpus.vocab_size, corpus.tokenizer.spec) == (258, "bytes")


@pytest.mark.parametrize(
    "name, nelbo, later", [("v1_plain", 3.331839, 3.319443), ("v1_extended", 2.872034, 2.842211)]
)
def test_a_checkpoint_of_version_1(name, nelbo, later):
    """It scores what it scored when it was written, samples, and goes on as it did in a release."""
    file, flags = DEV / f"{name}.safetensors", ["--device", "cpu", "--data", DEV / "v1_shard.bin"]
    assert ok(flags, "--mode eval --checkpoint", file)["val_nelbo"] == pytest.approx(nelbo, 1e-5)
    assert ok("--mode sample --prompt Doc --checkpoint", file)["texts"][0].startswith("Doc")
    Path("a").mkdir()
    shutil.copy(file, "a/step_200.safetensors")
    result = ok(flags, "--checkpoint_dir a --resume --total_steps 230")
    assert result["val_nelbo"] == pytest.approx(later, 1e-4)
    resumed = tensors(result)
    assert resumed.keys() == safetensors.numpy.load_file(file).keys()
    assert resumed["embedding.steps"] == 230
    assert data.load_checkpoint("a")[1]["flags"]["tilt"] == 0


if __name__ == "__main__":
    print(*surface(), sep="\n")
