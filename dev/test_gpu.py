"""The whole program on a GPU. The kernels themselves are test_gradcheck.py's subject."""

import copy
import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    ROOT,
    assert_same_tensors,
    finish,
    metrics,
    ok,
    random_ids,
    run,
    shard,
    shared_file,
    start,
    wait_for,
    write_pairs,
)

import kernels
import launch
import mdlm
import optim
from test_gradcheck import BFLOAT16_BOUND, has_gpu, sized, squared_error, within

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
TINY = "--device cuda --preset tiny --data text.txt"


def content(result):
    return Path(result["checkpoint"]).read_bytes()


def test_two_runs_give_the_same_bits():
    flags = "--device cuda --preset small --total_steps 30 --data"
    first, second = (ok(flags, shared_file("tinyshakespeare.txt")) for _ in range(2))
    assert content(first) == content(second) and first["backend"] == "triton"


def test_a_killed_run_resumes_to_the_same_bits():
    for number in range(3):
        shard(f"s/{number}.bin", random_ids(50_000, seed=number))
    flags = TINY, "--data s --vocab_size 51 --diff_blocks_num 3 --long_context_from 0.7 --resume"
    flags = *flags, "--micro_batch_size 13 --checkpoint_interval 50 --checkpoint_dir"
    job = start(*flags, "killed")
    wait_for(Path("killed/step_100.safetensors").exists, 120)
    job.kill()
    assert finish(job).returncode == -signal.SIGKILL
    assert content(ok(*flags, "killed")) == content(ok(*flags, "whole"))


def test_eight_nccl_ranks_take_one_ranks_steps():
    one, eight = ok(TINY, "--total_steps 10"), ok(TINY, "--total_steps 10 --nproc 8 --share_gpu")
    assert eight["val_nelbo"] == pytest.approx(one["val_nelbo"], abs=1e-3)
    assert_same_tensors(eight, one, 0.1)


@pytest.mark.parametrize("ranks", [2, 8])
def test_layers_sent_during_the_backward(ranks):
    flags = TINY, "--total_steps 3 --seq_len 512 --batch_size 512 --micro_batch_size 64"
    assert_same_tensors(ok(*flags, f"--nproc {ranks} --share_gpu"), ok(*flags), 0.01)


@pytest.mark.parametrize("fate, naming", [("SIGKILL", "was killed"), ("SIGSTOP", "kept")])
def test_a_dead_or_stopped_nccl_rank_ends_the_job(fate, naming):
    flags = "--total_steps 99999 --log_interval 1 --nproc 2 --share_gpu --timeout 20"
    job = start(TINY, flags, "--checkpoint_dir a")
    log = Path("a/metrics.jsonl")
    wait_for(lambda: log.exists() and log.stat().st_size, 200)
    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(ranks[1]), signal.Signals[fate])
    assert f"rank 1 {naming}" in finish(job, timeout=10 if fate == "SIGKILL" else 20).stderr


def test_too_many_ranks_and_too_little_memory():
    done = run(TINY, "--nproc 16", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert done.returncode == 2 and "--nproc" in done.stderr.splitlines()[-1]
    done = run(
        "--mode bench --preset tiny --vocab_size 1000000 --batch_size 8192",
        "--micro_batch_size 8192 --cce_chunk_size 999999",  # 500 GB at once, which no card has
    )
    assert done.returncode == 2 and "--micro_batch_size" in done.stderr.splitlines()[-1]


def test_evaluation_and_sampling_match_the_cpu():
    checkpoint = "--checkpoint", ok(TINY, "--diff_blocks_num 3 --kv_heads 1")["checkpoint"]
    evaluate = "--mode eval --data text.txt", *checkpoint
    first = ok(*evaluate)["val_nelbo"]
    assert ok(*evaluate, "--batch_size 37")["val_nelbo"] == pytest.approx(first, abs=1e-4)
    assert ok(*evaluate, "--device cpu")["val_nelbo"] == pytest.approx(first, abs=2e-3)
    hows = "|--top_k 5 --top_p 0.9|--threshold 0.9|--temperature 0 --steps 5|--speculate 2"
    # Rows of one prompt share their first pass, so one close confidence would tip them all.
    line = "Line 295: the quick brown fox jumps"
    Path("prompts.txt").write_text("".join(f"{line[n : n + 4]}\n" for n in range(32)))
    for how in f"{hows}|--order margin --span 4|--order entropy --guidance 1".split("|"):
        sample = "--mode sample --prompts prompts.txt --length 20 --num_samples 2", *checkpoint, how
        gpu, cpu = (np.array(ok(*sample, "--device", where)["ids"]) for where in ("cuda", "cpu"))
        assert (gpu == cpu).all(1).mean() >= 0.7, how  # bfloat16 can tip a close draw


@pytest.mark.parametrize("ring, more", [(2, "--window 9 --global_tokens 2"), (4, "")])
def test_a_ring_of_nccl_ranks(ring, more):
    flags = TINY, "--total_steps 3", more
    shared = f"--nproc {ring} --context_parallel {ring} --share_gpu"
    assert_same_tensors(ok(*flags, shared), ok(*flags), 0.1)


def test_experts_and_the_convolution():
    flags = TINY, "--experts 5 --conv_width 4 --total_steps 3"
    whole = ok(*flags)
    assert content(ok(*flags)) == content(whole)
    assert_same_tensors(ok(*flags, "--nproc 2 --share_gpu --micro_batch_size 6"), whole, 0.1)
    checkpoint = ok(*flags, "--total_steps 400")["checkpoint"]
    sample = "--mode sample --prompt Line --length 20 --num_samples 16 --checkpoint", checkpoint
    gpu, cpu = (np.array(ok(*sample, "--device", where)["ids"]) for where in ("cuda", "cpu"))
    assert (gpu == cpu).all(1).mean() >= 0.7


def test_the_cache_and_speculation():
    checkpoint = ok(TINY, "--block_size 8 --window 20 --kv_heads 1")["checkpoint"]
    sample = "--mode sample --prompt Line --length 90 --num_samples 16 --checkpoint", checkpoint
    cached = np.array(ok(*sample)["ids"])
    for other in ("--no_cache", "--speculate 3", "--device cpu"):
        assert (np.array(ok(*sample, other)["ids"]) == cached).all(1).mean() >= 0.7, other


@pytest.mark.parametrize("kind", ["", "--block_size 4", "--diff_blocks_num 2"])
def test_pairs_are_learnt_and_prompts_of_any_length_are_answered(kind):
    write_pairs("pairs.jsonl", 3000)
    flags = "--preset tiny --data pairs.jsonl --total_steps 600 --checkpoint_dir a"
    first = ok(flags, kind)
    gpu, cpu = (
        ok("--mode eval --data pairs.jsonl --checkpoint a --device", x) for x in ("cuda", "cpu")
    )
    assert gpu["exact_match"] > 0.8 and abs(gpu["exact_match"] - cpu["exact_match"]) < 0.03
    assert gpu["val_nelbo"] == pytest.approx(cpu["val_nelbo"], abs=3e-3)
    assert kind or content(ok(flags, "--checkpoint_dir b")) == content(first)


def test_fp8_repeats_and_resumes_and_eight_ranks_agree():
    flags = TINY, "--fp8 --total_steps 10 --checkpoint_interval 5 --checkpoint_dir"
    whole = ok(*flags, "a")
    Path("b").mkdir()
    shutil.copy("a/step_5.safetensors", "b")
    assert content(ok(TINY, "--resume --checkpoint_dir b")) == content(whole)
    assert content(ok(*flags, "c")) == content(whole)
    one_more = TINY, "--fp8 --checkpoint a --total_steps 1"  # whose momenta are its gradients
    one, eight = ok(*one_more), ok(*one_more, "--nproc 8 --share_gpu")
    assert eight["val_nelbo"] == pytest.approx(one["val_nelbo"], abs=0.01)
    assert_same_tensors(eight, one, 0.25)


def test_a_validation_takes_no_more_memory_than_a_few_of_its_batches():
    model = launch.new_model("tiny", tokenizer=None, vocab_size=50_000, seq_len=512)
    rows = random_ids((1024, 512))
    graphs = kernels.Graphs()
    with graphs.scratch():
        mdlm.score_rows(model.weights, model.config, rows.__getitem__, len(rows))
    logits_of_a_batch = 8 * 512 * 50_000 * 4
    assert graphs.nbytes < 2 * logits_of_a_batch


def test_the_profile_adds_up_to_the_step():
    result = ok("--mode bench --profile --batch_size 16")
    total = sum(result["profile"].values())
    assert total == pytest.approx(result["step_ms"], rel=0.05)


@pytest.mark.parametrize("more", ["", "--context_parallel 2"])
def test_the_profile_of_several_ranks_has_the_backward(more):
    flags = "--mode bench --profile --preset tiny --seq_len 512 --batch_size 128 --bench_steps 3"
    assert ok(flags, "--nproc 2 --share_gpu", more)["profile"]["attention_backward"] > 0


def test_the_library_on_cupy_arrays():
    """With no launch.py: no graphs, the default stream, and CuPy's own matmul for Muon."""
    config, cp = sized(vocab_size=50, seq_len=32, dim=64, head_dim=16, mlp_dim=64), kernels.cp
    host, rows = mdlm.init_weights(config, 0, randomise=True), random_ids((8, 32), 9)
    weights = {name: cp.asarray(w) for name, w in host.items()}
    canvas = [1, *[49] * 9]
    gpu, cpu = ([mdlm.sample(w, config, canvas, s) for s in range(10)] for w in (weights, host))
    same = np.equal(gpu, cpu).all(1)
    assert np.mean(same) >= 0.7  # bfloat16 can tip a close draw
    assert 49 not in list(mdlm.generate(weights, config, np.array([canvas])))[-1]
    gpu, cpu = (mdlm.score_rows(w, config, rows.__getitem__, 8) for w in (weights, host))
    assert gpu == pytest.approx(cpu, rel=4e-3)
    w, mix, losses = mdlm.select_band(weights, 0), mdlm.make_mix(config, weights), []
    batch = mdlm.Batch(*map(cp.asarray, next(mdlm.micro_batches(config, rows, 0, 0, 0))))
    hidden = mdlm.optimizer_groups(config, w)[0]
    state = optim.muon_state(hidden)
    for _ in range(9):
        grads = {name: cp.zeros_like(x) for name, x in w.items()}
        losses.append(mdlm.loss_and_grads(mdlm.for_products(w), grads, config, batch, mix).item())
        optim.muon_step(hidden, mdlm.optimizer_groups(config, grads)[0], state, 0.02)
    assert losses[-1] < losses[0] - 0.05


BESIDE_TORCH = """
import cupy as cp, torch, triton, kernels
x, side = torch.randn(99, 300, device="cuda"), torch.cuda.Stream()
theirs = torch.compile(lambda x: x.logsumexp(1) - x[:, 0], dynamic=False)
for rows in (99, 98):  # each side compiles and runs after the other has
    ours = kernels.cross_entropy(cp.from_dlpack(x[:rows]), cp.zeros(rows, "i"))[0]
    torch.testing.assert_close(torch.from_dlpack(ours), theirs(x[:rows]))
    with torch.cuda.stream(side):
        assert triton.runtime.driver.active.get_current_stream(0) == side.cuda_stream
"""


def test_our_kernels_beside_torchs():
    pytest.importorskip("torch")
    done = run([BESIDE_TORCH], program=[sys.executable, "-c"], cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_our_ops_as_pytorch_functions():
    pytest.importorskip("torch")
    done = run(program=[sys.executable, str(ROOT / "examples/torch_ops.py")])
    assert done.returncode == 0 and done.stdout.count("both passes") == 2, done.stderr


def test_an_op_of_ones_own():
    done = run(program=[sys.executable, str(ROOT / "examples/own_op.py")])
    assert done.returncode == 0 and "kernel agrees" in done.stdout, done.stderr


def test_the_norm_of_more_than_2_to_the_32_gradients():
    flat = kernels.cp.ones(2**32 + 2**20, "f")
    norm, _ = optim.clipping(flat, squared_norm=kernels.squared_norm)
    assert norm.item() == pytest.approx(flat.size**0.5, rel=1e-5)
    with pytest.raises(ValueError, match="below 2"):
        kernels.matmul(flat[None], flat[:, None])
    del flat
    kernels.cp.get_default_memory_pool().free_all_blocks()


def open_model(device, **changes):
    model = launch.new_model("tiny", device=device, **changes)
    for name, w in mdlm.init_weights(model.config, 0, randomise=True).items():
        model.weights[name][...] = kernels.array_module(model.weights[name]).asarray(w)
    return model


@pytest.mark.parametrize("loss", [kernels.cross_entropy, squared_error])
def test_row_weights_and_a_loss_of_ones_own_give_the_cpus_gradient(loss):
    rows = random_ids((8, 64))
    gpu, cpu = (launch.Trainer(open_model(x), total_steps=2, loss=loss) for x in ("cuda", "cpu"))
    losses = [float(x.step(rows, rows < 9, np.linspace(-1, 2, 8))) for x in (gpu, cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=BFLOAT16_BOUND)
    for name, want in cpu.grads.items():
        within(4 * BFLOAT16_BOUND, name, gpu.grads[name].get(), want)


def test_masks_of_ones_own_give_the_lessons_gradient_and_a_loop_goes_on():
    model = open_model("cuda")
    w = {name: x.get().astype(float) for name, x in mdlm.select_band(model.weights, 0).items()}
    rows = random_ids((8, 64))
    masked = mdlm.plain_mask(rows, np.random.default_rng(0))
    loss, grads = mdlm.plain_loss_and_grads(w, model.config, rows, masked)
    first = launch.Trainer(model, total_steps=4)
    assert float(first.step(rows, masked=masked)) == pytest.approx(loss, rel=BFLOAT16_BOUND)
    for name, want in grads.items():
        within(4 * BFLOAT16_BOUND, name, first.grads[name].get(), want)
    first.save("half.safetensors")
    second = launch.Trainer(launch.load("half.safetensors"), total_steps=4)
    second.restore("half.safetensors")
    for trainer in [first, second] * 3:
        trainer.step(rows)
    assert all((w == second.weights[name]).all() for name, w in first.weights.items())


@pytest.mark.parametrize("ranks", ["", "--nproc 2 --share_gpu"])
def test_the_copied_core_takes_the_commands_steps(ranks):
    run("core", program=[sys.executable, str(ROOT / "examples/copy_core.py")])
    flags = TINY, "--total_steps 20", ranks
    done = run(*flags, "--checkpoint_dir a", program=[sys.executable, "core/launch.py"])
    assert done.returncode == 0, done.stderr
    assert_same_tensors({"checkpoint": "a/step_20.safetensors"}, ok(*flags), 0)


def bytes_held():
    """In this process alone, since other tests may share the card."""
    pools = [x for x in gc.get_objects() if isinstance(x, kernels._Pool)]
    own = sum(block.size for pool in pools for block in pool.blocks)
    return own + kernels.cp.get_default_memory_pool().total_bytes()


def test_writing_between_steps_is_fresh_and_its_memory_is_flat():
    model = open_model("cuda")
    trainer = launch.Trainer(model, total_steps=200)
    rng = np.random.default_rng(0)
    held = []
    written = []
    for number in range(200):
        prompts = ["x" * n for n in rng.integers(1, 50, size=16)]
        written.append(model.write(prompts, length=8, seed=number))
        if number in (1, 199):
            copied = {name: w.copy() for name, w in model.weights.items()}
            fresh = launch.Model(model.config, copied, model.tokenizer)
            assert fresh.write(prompts, length=8, seed=number) == written[-1]
            del fresh, copied
        trainer.step(random_ids((16, 64), seed=number))
        if number in (50, 199):
            held.append(bytes_held())
    assert held[1] <= 1.05 * held[0], held
    assert max(written[-1][0].ids[-8:]) < 50 < max(written[0][0].ids[-8:])


@pytest.mark.parametrize("kind", [{}, {"window": 9, "conv_width": 2}, {"block_size": 8}])
def test_padded_rows_allowed_tokens_and_the_best_of_several_match_the_cpu(kind):
    canvases = [[*random_ids(n, seed=n), *[257] * 6] for n in range(1, 33)]
    for how in {"end_bias": -2}, {"allowed": "abc", "order": "entropy", "best_of": 3}:
        gpu, cpu = (open_model(x, **kind).fill(canvases, **how) for x in ("cuda", "cpu"))
        alike = [np.array_equal(a, b) for a, b in zip(gpu, cpu, strict=True)]
        assert np.mean(alike) >= 0.7, how  # bfloat16 can tip a close draw
    assert {token for ids in gpu for token in ids[-6:]} <= {*b"abc", 256}


SAMPLING_ENDS = {
    "steps": [1, 10_000],
    "order": list(mdlm.ORDERS),
    "threshold": [1e-9, 1],
    "temperature": [0, 1e-6, 1e6],
    "top_k": [1, 10_000],
    "top_p": [1e-9, 1],
    "speculate": [1, 8, 9, 100],
    "guidance": [1e-6, 1e3],
    "span": [1, 10_000],
    "end_bias": [-1e9, 1e9],
    "best_of": [2, 70],
    "allowed": ["a", "".join(map(chr, range(1, 128)))],
    "seed": [2**64 - 1],
    "length": [1, 300],
    "num_samples": [130],
    "batch_size": [1],
}
MODEL_ENDS = [
    *({"window": w, "global_tokens": g} for w, g in [(1, 0), (1, 64), (10_000, 1)]),
    *({"block_size": n} for n in (1, 64)),
    *({"conv_width": n} for n in (2, 4)),
    *({"experts": x, "experts_per_token": k} for x, k in [(1, 1), (9, 9), (64, 17), (256, 1)]),
    *({"head_dim": e, "heads": 4, "kv_heads": g} for e, g in [(16, 1), (128, 4)]),
    {"dim": 8, "mlp_dim": 8, "seq_len": 1, "layers_per_block": 1},
    {"diff_blocks_num": 64, "layers_per_block": 1},
    {"layers_per_block": 12, "qk_norm": False, "scale_embedding": False, "rope_theta": 1},
]


@pytest.mark.parametrize("ends", [SAMPLING_ENDS, *MODEL_ENDS], ids=lambda x: str(x)[:50])
def test_each_flag_and_option_near_both_ends_of_its_range(ends):
    assert set(SAMPLING_ENDS) >= set(vars(mdlm.Sampling())) - {"no_cache", "candidates", "end"}
    if ends is SAMPLING_ENDS:
        model = open_model("cuda")
        calls = [{name: x} for name, values in ends.items() for x in values]
    else:
        model = open_model("cuda", **ends)
        rows = random_ids((4, model.config.seq_len))
        assert 0 < float(launch.Trainer(model, total_steps=1).step(rows)) < 20
        calls = [{}, {"speculate": 9}] + [{"no_cache": True}] * ("block_size" in ends)
    for how in calls:
        for sample in model.write(["Line", "L"], **{"length": 20} | how):
            assert max(sample.ids) < model.config.mask_id, how


def test_eight_nccl_ranks_learn_real_text():
    flags = "--device cuda --preset tiny --nproc 8 --share_gpu --total_steps 100"
    assert ok(flags)["val_nelbo"] < 3.2  # on the built-in corpus


def test_a_copy_of_a_model_that_has_written():
    model = open_model("cuda")
    written = model.write("Line", length=8)
    assert copy.deepcopy(model).write("Line", length=8) == written


def test_the_lessons_gradients_on_cupys_arrays():
    config = sized(vocab_size=50, seq_len=32, dim=64, head_dim=16, mlp_dim=64)
    w = mdlm.select_band(mdlm.init_weights(config, 0, randomise=True), 0)
    rows = random_ids((8, 32))
    batch = rows, mdlm.plain_mask(rows, np.random.default_rng(0))
    _, want = mdlm.plain_loss_and_grads(w, config, *batch)
    on_gpu = {name: kernels.cp.asarray(x) for name, x in w.items()}
    _, got = mdlm.plain_loss_and_grads(on_gpu, config, *map(kernels.cp.asarray, batch))
    for name, grad in got.items():
        assert grad.dtype == np.float32
        within(BFLOAT16_BOUND / 4, name, grad.get(), want[name])  # TF32 has three more bits


@pytest.mark.parametrize("ranks", ["", "--nproc 8 --share_gpu"])
def test_the_lesson_trains_on_cupys_arrays_as_on_numpys(ranks):
    flags = TINY, "--plain --kv_heads 1 --total_steps 20 --batch_size 8 --prompt Line"
    gpu, cpu = ok(*flags, ranks), ok(*flags, "--device cpu")
    assert gpu["val_nelbo"] == pytest.approx(cpu["val_nelbo"], abs=0.01)
    assert ranks or content(ok(*flags)) == content(gpu)
    assert launch.load(gpu["checkpoint"]).write("Line", length=4)[0].answer


@pytest.mark.parametrize("kind", [{}, {"diff_blocks_num": 3}, {"window": 9}, {"block_size": 8}])
def test_bounds_and_exact_likelihoods_match_the_cpu(kind):
    pairs = (
        [f"Line {n}" * (n % 4) for n in range(20)],
        [": the fox"[: 1 + n % 9] for n in range(20)],
    )
    gpu, cpu = (open_model(x, **kind) for x in ("cuda", "cpu"))
    for how in {"samples": 16}, {"steps": 3}, {"order": "random"}:
        got, want = (model.log_likelihood(*pairs, **how) for model in (gpu, cpu))
        assert got == pytest.approx(want, rel=4e-3), how


@pytest.mark.parametrize("kind", ["", "--diff_blocks_num 3", "--block_size 8 --experts 3"])
def test_a_validation_in_graphs_is_the_plain_one_and_leaves_the_steps_alone(kind):
    flags = TINY, "--total_steps 30", kind
    often, once = ok(*flags, "--eval_interval 10 --checkpoint_dir a"), ok(*flags)
    assert_same_tensors(often, once, 0)
    model = launch.load("a")
    rows = launch.data.Rows(launch.data.open_corpus("text.txt").val, 64, 258, seed=0)
    want = mdlm.nelbo(mdlm.score_rows(model.weights, model.config, rows.take, 64 * 32))
    assert [metrics("a")[-1][x] for x in ("val_nelbo", "val_stderr")] == pytest.approx(want, 1e-3)
