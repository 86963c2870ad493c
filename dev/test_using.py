"""The library's refusals, evaluation, and cupydiff's checkpoints."""

import dataclasses
import math
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import PROSE, ok, random_ids, refused, shard, shared_file, tensors

import data
import kernels
import mdlm
import test_gradcheck as checks


def test_the_library_refuses_what_it_would_get_wrong():
    config, windowed = checks.SMALLEST, checks.sized(window=1)
    weights = mdlm.init_weights(config, 0)
    for naming, attempt in {
        "make_mix": lambda: mdlm.sample(weights, windowed, [6, 6], 0),
        "rows, length": lambda: next(mdlm.generate(weights, config, np.array([6, 0]))),
        "split": lambda: mdlm.make_mix(checks.sized(conv_width=2), weights, mdlm.Ring(0, 2, None)),
        "divide": lambda: mdlm.make_mix(config, weights, mdlm.Ring(0, 4, None)),
        "order": lambda: mdlm.Sampling(order="surest"),
        "temperature": lambda: mdlm.Sampling(temperature=-1),
        "top_p": lambda: mdlm.Sampling(top_p=90),
        "long": lambda: next(mdlm.micro_batches(config, np.zeros((2, 9), int), 0, 0, 0)),
        "pad": lambda: mdlm.score_rows(weights, config, lambda n: np.zeros((len(n), 3), int), 9),
        "band 3": lambda: mdlm.select_band(weights, 3),
        "shapes": lambda: kernels.matmul_backward(*np.ones((3, 4, 4, 4))),
        "int64": lambda: kernels.radix_select(np.array([[-1, -5, -3]]), 2),
        "heads": lambda: checks.sized(heads=0),
        "window": lambda: checks.sized(window=-1),
    }.items():
        with pytest.raises(ValueError, match=naming):
            attempt()
    with pytest.raises(FloatingPointError):
        mdlm.sample(weights | {"time1": weights["time1"] * np.nan}, config, [6], 0)


def test_the_library_takes_lists_bytes_and_integer_weights():
    config = checks.sized(vocab_size=258, diff_blocks_num=1)
    weights, rows = mdlm.init_weights(config, 0), data.Tokenizer().encode("Hello!")[None]
    assert [ids.tolist() for ids in mdlm.generate(weights, config, [[1, 2]])] == [[[1, 2]]]
    batch = mdlm.hide(config, rows, mdlm.plain_noise(rows > 0, 1))
    assert (batch.tokens == 257).all() and sorted(batch.targets[:6]) == sorted(b"Hello!")
    loss, _ = checks.model_grads(config, mdlm.select_band(weights, 0), batch)
    assert kernels.to_host(loss) == pytest.approx(math.log(257), abs=0.2)
    x, both = np.zeros((2, 3)), np.array([1, 1])
    losses = kernels.chunked_linear_loss_backward(both, x, x, both, 2)[0]
    assert losses == pytest.approx([math.log(2)] * 2)


SAMPLE = "--mode sample --device cpu --checkpoint"

# ---- --mode eval ---------------------------------------------------------------------------------

EVAL = "--mode eval --device cpu --data text.txt --checkpoint"


def test_evaluation_repeats_for_any_batch_size_and_ranks(trained):
    first = ok(EVAL, trained)
    assert first["tokens"] == len(PROSE.encode()) // 10 and 0 < first["val_stderr"] < 0.02
    assert first["perplexity"] == pytest.approx(math.exp(first["val_nelbo"]))
    for flags in ("--batch_size 37", "--nproc 3 --batch_size 100"):
        again = ok(EVAL, trained, flags)
        for key in ("val_nelbo", "val_stderr", "bits_per_byte", "tokens"):
            assert again[key] == pytest.approx(first[key], rel=1e-6)
    refused("--mode eval --checkpoint", trained, naming="--data")
    other = ok(EVAL, trained, "--seed 1")["val_nelbo"]
    assert 0 < abs(other - first["val_nelbo"]) < 5 * first["val_stderr"]


def test_a_model_that_knows_nothing_pays_its_entropy_for_each_byte(trained, tokenizer_file):
    arrays, info = data.load_checkpoint(trained)
    tokenizer = data.load_tokenizer(tokenizer_file)
    arrays["embedding"], info["config"]["vocab_size"] = np.zeros((262, 16), np.float32), 262
    data.save_checkpoint(Path("flat.safetensors"), arrays, info | {"tokenizer": tokenizer.spec})
    result, tokens = ok(EVAL, "flat.safetensors --split all"), len(tokenizer.encode(PROSE))
    assert result["tokens"] == tokens  # the short last row of each part too
    assert result["val_nelbo"] == pytest.approx(math.log(261), abs=2e-3)
    bits = tokens * result["val_nelbo"] / math.log(2)
    assert result["bits_per_byte"] == pytest.approx(bits / len(PROSE.encode()), rel=1e-9)


# ---- cupydiff ------------------------------------------------------------------------------------


def test_our_logits_on_cupydiffs_checkpoint_are_its_own():
    arrays, _ = data.load_checkpoint(shared_file("cupydiff/model_step_2500.safetensors"))
    expected = safetensors.numpy.load_file(shared_file("cupydiff/expected.safetensors"))
    config, weights = mdlm.from_cupydiff(arrays)
    assert dataclasses.astuple(config)[:15] == (97, 2048, 32, 4, 2, 16, 48, 2, 3, 0, 0, 0, 0, 0, 2)
    for band in range(3):
        tokens, t, logits = (expected[f"block{band}.{key}"] for key in ("tokens", "t", "logits"))
        w = mdlm.select_band(weights, band)
        states = mdlm.forward(w, config, tokens, t, mdlm.full_mix(config, w))
        assert np.abs(kernels.matmul(states, w["embedding"].T) - logits).max() < 1e-4


def test_cupydiffs_checkpoint_in_every_mode():
    file = shared_file("cupydiff/model_step_2500.safetensors")
    Path("repo/checkpoints").mkdir(parents=True)
    Path("repo/checkpoints/step_2500.safetensors").write_bytes(file.read_bytes())
    shard("ids.bin", random_ids(3000, vocab=97))  # the mask id occurs in real shards
    flags = "--device cpu --seq_len 24 --checkpoint repo"
    assert re.fullmatch(r"(\d+ ){4}\d+", ok(flags, "--mode sample --length 5")["texts"][0])
    assert ok(flags, "--mode sample --tokenizer bytes --prompt ABC")["texts"][0][:3] == "ABC"
    refused(flags, "--mode sample --prompt ABC", naming="--tokenizer")
    refused(flags, "--mode sample --tokenizer bytes --prompt abc", naming="--prompt")
    refused(flags, "--mode eval --data text.txt", naming="--tokenizer")
    assert ok(flags, "--mode eval --data ids.bin")["bits_per_byte"] is None
    more = ok(flags, "--data ids.bin --batch_size 4 --start_step 2500 --total_steps 2503")
    assert more["step"] == 2503 and tensors(more)["embedding"].shape == (97, 32)
    arrays = safetensors.numpy.load_file(file)
    del arrays["blocks.2.layer_1.mlp.w_up"]
    safetensors.numpy.save_file(arrays, "part.safetensors")
    refused(SAMPLE, "part.safetensors", naming="blocks.2.layer_1.mlp.w_up")
