"""The examples that measure: quality.py and compare.py."""

import json
import math
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import MICRO, ROOT, metrics, ok, run

import data


def example(name, *args):
    return run(*args, program=[sys.executable, str(ROOT / "examples" / name)])


def test_compare_labels_runs_by_what_differs_and_draws_them():
    image = pytest.importorskip("matplotlib.image")
    flags = MICRO, "--data text.txt --total_steps 40 --eval_interval 10 --checkpoint_dir"
    ok(*flags, "a", "--adamw_lr 0.02")
    ok(*flags, "b$_$", "--muon_lr 0 --log_interval 5")
    done = example("compare.py", "a b$_$ --out both.png")
    _, first, second = done.stdout.splitlines()
    assert first.endswith("a: --adamw_lr 0.02") and second.endswith("b$_$: --muon_lr 0.0")
    last, tokens, reached = (float(x.replace(",", "")) for x in first.split()[:3])
    assert (last, tokens) == (round(metrics("a")[-1]["val_nelbo"], 3), 40 * 8 * 16)
    assert reached < tokens == float(second.split()[2].replace(",", ""))
    assert image.imread("both.png").std() > 0.05

    Path("old").mkdir()
    Path("old/metrics.jsonl").write_text(
        '{"step": 5, "val_nelbo": 9}\n{"step": 9, "val_nelbo": 1}\n'
    )
    done = example("compare.py", "a old")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "--x step" in done.stderr
    reached = float(example("compare.py", "a old --x step").stdout.splitlines()[2].split()[2])
    assert reached == pytest.approx(5 + (9 - last) / 2, abs=0.06)


def test_quality_weighs_tokens_alike_and_reads_each_document_alone():
    quality = runpy.run_path(str(ROOT / "examples/quality.py"))["quality"]
    judge = SimpleNamespace(nats=lambda text: [float(len(text))] * len(text))
    found = quality([np.array([*b"aa", 256, *b"b"]), np.array([*b"ccc"])], data.Tokenizer(), judge)
    assert found.perplexity == pytest.approx(math.exp((2 * 2 + 1 + 3 * 3) / 6))
    assert found.entropy == pytest.approx(1.5 * math.log(2) / 2)


JUDGED = """
import runpy, sys, torch, transformers
config = transformers.GPT2Config(vocab_size=261, n_positions=24, n_embd=16, n_layer=1, n_head=2)
transformers.GPT2LMHeadModel(config).save_pretrained("judge")
transformers.PreTrainedTokenizerFast(tokenizer_file="tok.json").save_pretrained("judge")
judge = runpy.run_path(sys.argv[1])["Judge"]("judge", "cpu")
ids = judge.tokenizer("the quick brown fox", return_tensors="pt").input_ids
theirs = judge.model(ids, labels=ids).loss.item()
assert abs(torch.tensor(judge.nats("the quick brown fox")).mean() - theirs) < 1e-5
assert len(judge.nats("a" * 100)) == 99
"""


def test_quality_is_the_judges_own_loss(trained, tokenizer_file):
    pytest.importorskip("torch")
    done = run([JUDGED, ROOT / "examples/quality.py"], program=[sys.executable, "-c"])
    assert done.returncode == 0, done.stderr
    flags = "--data text.txt --judge judge --steps 2 16 --num_samples 3 --json --out q.png"
    result = json.loads(example("quality.py", trained, flags).stdout)
    assert [x["steps"] for x in result["samples"]] == [2, 16] and Path("q.png").exists()
    assert result["real"]["perplexity"] > 100 and result["real"]["entropy"] > 2
