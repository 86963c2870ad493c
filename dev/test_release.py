"""What users rely on: the names and flags that the docs show, and the files that they have stored.

test_copying.py runs the docs' programs. A v1 file here was written by a release, and never changes.
"""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT, ok, refused, run, tensors

import data
import kernels
import launch
import mdlm
import optim
import test_gradcheck

DEV = ROOT / "dev"
MODULES = {x.__name__: x for x in (kernels, mdlm, optim, data, launch, test_gradcheck)}
PAGES = {
    file.name: file.read_text("utf-8") for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
del PAGES["changelog.md"]  # which names what is gone


def test_every_name_in_the_references_table_exists():
    rows = re.findall(r"^\| `(\w+)\.py`([^|]*)\|(.*)\|$", PAGES["reference.md"], re.M)
    names = []
    for module, about, cell in rows:
        backward = re.search(r"each with a `(_backward\w*)`", about)
        for name in re.findall(r"`([a-zA-Z]\w*)`", cell) if module in MODULES else []:
            names.append((module, name))
            if backward and "_backward" not in name:
                names.append((module, name.removesuffix("_numpy") + backward[1]))
    assert len(names) > 100
    assert [(module, name) for module, name in names if not hasattr(MODULES[module], name)] == []


def test_every_dotted_name_in_the_docs_exists():
    model = launch.new_model(device="cpu")
    owners = MODULES | {"Model": model, "Trainer": launch.Trainer(model, total_steps=1)}
    found = re.findall(rf"(?<![\w/.])({'|'.join(owners)})\.(?!py\b)(\w+)", "".join(PAGES.values()))
    assert len(found) > 30
    assert [(owner, name) for owner, name in found if not hasattr(owners[owner], name)] == []


def test_every_flag_in_the_docs_exists():
    """Those of other programs are passed over, by the program that their command names."""
    help_text = run("--help", env={"COLUMNS": "300"}).stdout
    sources = "".join(file.read_text("utf-8") for file in ROOT.glob("[ed]*/*.py"))
    known = set(re.findall(r"--\w[\w-]*", help_text + " ".join(re.findall(r'"--\w+"', sources))))
    text = re.sub(
        r"(?m)^(srun|torchrun|hf jobs|/usr/games).*|--shm-size|--dry-run",
        "",
        "".join(PAGES.values()),
    )
    named = set(re.findall(r"(?<![\w-])--\w[\w-]*", text))
    assert len(named) > 50 and named - known == set()


def test_help_is_grouped_with_defaults_and_ends_with_examples():
    text = run("--help", env={"COLUMNS": "300"}).stdout
    flags, examples = text.split("\nexamples:\n")
    assert re.findall(r"^(\w+):$", flags, re.M) == (
        "options Run Data Saving Ranks Sampling Bench Training Model".split()
    )
    with_a_value = re.findall(r"^  --\w+ [A-Z{].*(?:\n {9}.*)?", flags, re.M)
    assert len(with_a_value) > 50 and all("default" in entry for entry in with_a_value)
    assert "400 | 3180 | 85000" in flags and "MISSING" not in flags
    assert all(line.startswith("    python ") for line in examples.splitlines())


def test_a_shard_of_version_1():
    corpus = data.open_corpus(str(DEV / "v1_shard.bin"))
    ids = np.concatenate([part.tokens() for part in corpus.train + corpus.val]).tolist()
    documents = [list(f"Document {n}: naïve 日本語.\n".encode()) + [256] for n in range(30)]
    assert ids == sum(documents, [])[:-1]
    assert (corpus.vocab_size, corpus.tokenizer.spec) == (258, "bytes")


@pytest.mark.parametrize(
    "name, log_p",  # of one token, which no noise enters, as the releases compute it
    [
        ("plain", -2.518167),
        ("extended", -2.288071),
        ("6645ddb", -1.629218),
        ("94ef4bf", -2.698100),
        ("8ed038e", -3.103394),
    ],
)
def test_a_releases_checkpoint_opens_scores_and_resumes(name, log_p):
    file = DEV / f"v1_{name}.safetensors"
    model = launch.load(file, device="cpu")
    assert model.log_likelihood("Document", " ")[0] == pytest.approx(log_p, abs=1e-5)
    stored = safetensors.numpy.load_file(file)
    trainer = launch.Trainer(model, total_steps=230)
    trainer.restore(file)
    restored = trainer.weights | trainer.state
    assert restored.keys() == stored.keys()
    assert all((restored[key] == x).all() for key, x in stored.items())

    flags = ["--device", "cpu", "--data", DEV / "v1_shard.bin"]
    before = ok(flags, "--mode eval --checkpoint", file)["val_nelbo"]
    assert ok("--mode sample --prompt Doc --checkpoint", file)["texts"][0].startswith("Doc")
    Path("a").mkdir()
    shutil.copy(file, "a/step_200.safetensors")
    result = ok(flags, "--checkpoint_dir a --resume --total_steps 230")
    assert result["val_nelbo"] < before + 3 * result["val_stderr"] < 4
    assert tensors(result)["embedding.steps"] == 230


def test_a_releases_pairs_get_no_mark_and_are_not_scored_on_what_they_may_have_learnt():
    words = ["".join(letters) for letters in itertools.product("abcdef", repeat=3)]
    words = words[::2] + words[1::2]
    lines = [json.dumps({"prompt": word, "response": word.upper()}) + "\n" for word in words]
    Path("pairs.jsonl").write_text("".join(lines))
    Path("a").mkdir()
    shutil.copy(DEV / "v1_94ef4bf_pairs.safetensors", "a/step_200.safetensors")
    sample = ok("--mode sample --checkpoint a --prompt fad --temperature 0 --order confidence")
    assert sample["ids"] == [[*b"fadFAD", 256, 256]]
    evaluate = "--mode eval --checkpoint a --data pairs.jsonl"
    assert ok(evaluate, "--split all")["exact_match"] == 1

    resume = "--device cpu --data pairs.jsonl --checkpoint_dir a --resume --total_steps"
    refused(evaluate, naming="--split all")
    refused(resume, "210", naming="--new_data")
    for more in "210 --new_data", "220":
        result = ok(resume, more)
        assert result["val_nelbo"] is None and not launch.load("a").marks_prompts
        refused(evaluate, naming="--split all")
    assert tensors(result)["embedding.steps"] == 220
