"""Training learns, flags matter, and bad input is refused in one line."""

import math
import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    LAUNCH,
    MICRO,
    metrics,
    ok,
    random_ids,
    refused,
    run,
    shard,
    tensors,
)

TEXT = f"{MICRO} --data text.txt"


def test_uniform_noise_is_learnt_to_its_entropy_and_no_further():
    shard("noise.bin", random_ids(400_000, vocab=16))
    flags = "--vocab_size 40 --total_steps 300 --batch_size 32 --diff_blocks_num 3 --adamw_lr 0.01"
    result = ok(MICRO, "--data noise.bin", flags)
    assert -3 * result["val_stderr"] < result["val_nelbo"] - math.log(16) < 0.01


def test_a_run_says_what_it_does_and_leaves_a_folder():
    done = run(MICRO, "--total_steps 25")
    for phrase in ("NumPy twins", "built-in corpus", "tokens/s", "A sample", "--mode sample"):
        assert phrase in done.stderr
    (folder,) = Path("runs").iterdir()
    files = {file.name for file in folder.iterdir()} - {".lock"}
    assert files == {"metrics.jsonl", "run.json", "step_25.safetensors"}
    lines = metrics(folder)
    assert [line["step"] for line in lines] == [10, 20, 25] and "val_nelbo" in lines[-1]
    assert all(line["loss"] > 0 and line["grad_norm"] > 0 for line in lines)
    assert [line["tokens"] for line in lines] == [1280, 2560, 3200]
    assert [line["lr"] for line in lines] == pytest.approx([0.8, 0.3, 0.05])
    assert 0 < lines[0]["seconds"] < lines[1]["seconds"] < lines[2]["seconds"]
    run(MICRO)
    assert len(list(Path("runs").iterdir())) == 2


def test_each_flag_changes_the_result():
    def outcome(flags=""):
        return b"".join(x.tobytes() for _, x in sorted(tensors(ok(TEXT, flags)).items()))

    flags = (
        "--seed 1|--muon_lr 0.001|--muon_lr 0|--adamw_lr 0.1|--weight_decay 0|--warmup_steps 2|"
        "--total_steps 4|--batch_size 6|--seq_len 12|--dim 8|--heads 4|--kv_heads 1|--head_dim 4|"
        "--mlp_dim 8|--diff_blocks_num 2|--layers_per_block 1|--vocab_size 300|"
        "--long_context_from 0.5|--cooldown 0.5|--conv_width 2|--conv_width 3|--experts 3|"
        "--experts 3 --experts_per_token 1|--bell 2|--tilt 1"
    ).split("|")
    plain = outcome()
    assert outcome() == plain
    assert len({plain, *map(outcome, flags)}) == len(flags) + 1


def test_intervals():
    flags = "--total_steps 7 --log_interval 3 --eval_interval 4 --checkpoint_interval 5"
    ok(TEXT, flags, "--checkpoint_dir a")
    assert [line["step"] for line in metrics("a")] == [3, 4, 5, 6, 7]
    assert [line["step"] for line in metrics("a") if "val_nelbo" in line] == [4, 7]
    assert {file.stem for file in Path("a").glob("step*")} == {"step_5", "step_7"}


def test_the_embedding_is_on_adamw_and_each_band_counts_its_steps():
    state = tensors(ok(TEXT, "--diff_blocks_num 3 --total_steps 7"))
    assert "embedding.square" in state and "embedding.momentum" not in state
    assert [state[f"band{band}.ada.steps"].item() for band in range(3)] == [3, 2, 2]
    assert state["embedding.steps"] == 7
    on_muon = {name.split(".")[1] for name in state if name.endswith("momentum")}
    assert on_muon == {"q", "k", "v", "out", "gate", "up", "down"}


def test_vectors_do_not_decay():
    state = tensors(ok(TEXT, "--total_steps 1 --weight_decay 100"))  # zero gates: no gradient yet
    assert (state["band0.mix_gain"] == 1).all() and np.abs(state["time1"]).std() < 0.12


def test_bench_reports():
    result = ok("--mode bench --device cpu --nproc 2 --bench_steps 2 --bench_warmup 1 --dim 32")
    assert result["tokens_per_s"] == pytest.approx(32 * 64 / result["step_ms"] * 1e3, rel=0.01)
    assert (result["backend"], result["world_size"]) == ("numpy", 2) and result["startup_s"] > 0


@pytest.mark.parametrize(
    "flags, naming",
    [
        ("--data absent.txt", "absent.txt exist"),
        ("--data empty.txt", "empty.txt empty"),
        ("--data short.txt", "short.txt --seq_len"),
        ("--data wide.bin", "wide.bin 60000 --vocab_size"),
        ("--nproc 3", "--batch_size 3"),
        ("--nproc 8 --long_context_from 0.5", "--long_context_from"),
        ("--nproc 2 --data absent.txt", "absent.txt"),
        ("--seq_len 2 --diff_blocks_num 3", "--seq_len bands"),
        ("--seq_len 2000000", "--seq_len 1,048,576"),
        ("--vocab_size 2000000", "--vocab_size 1,048,576"),
        ("--heads 3 --kv_heads 2", "--kv_heads"),
        ("--dim 15", "--dim even"),
        ("--batch_size 0", "--batch_size"),
        ("--muon_lr nan", "--muon_lr"),
        ("--total_steps many", "--total_steps many"),
        ("--unheard_of", "--unheard_of"),
        ("--top_k 5", "--top_k train"),
        ("--share_gpu", "--share_gpu"),
        ("--sft_share 0.5", "--sft_share"),
        ("--token_dtype uint32", "--token_dtype"),
        ("--warmup_steps 9", "--warmup_steps"),
        ("--resume", "--checkpoint_dir"),
        ("--start_step 2", "--checkpoint"),
        ("--checkpoint_dir text.txt", "text.txt"),
    ],
)
def test_bad_input(flags, naming):
    Path("empty.txt").touch()
    Path("short.txt").write_text("Too short.")
    shard("wide.bin", [60_000] * 999)
    refused(TEXT, flags, naming=naming)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "flags, naming",
    [
        ("--nproc 100000", "--nproc 256"),
        ("--heads 1000000", "--heads 1,024"),
        ("--layers_per_block 999999999", "--layers_per_block 1,024"),
        ("--experts 99999999", "--experts 1,024"),
        ("--dim 65536", "weights"),
        ("--mode sample --speculate 99999999", "--speculate 1,024"),
        ("--mode sample --num_samples 1000000 --length 1000000", "--num_samples"),
        ("--mode sample --prompt [MASK*99999999999]", "16,777,216"),
        ("--mode sample --prompt [MASK*-1]", "[MASK*-1]"),
    ],
)
def test_a_limit_is_checked_before_anything_is_built(flags, naming, trained):
    def two_gigabytes():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))

    start = ["--device", "cpu", "--checkpoint", trained] if "sample" in flags else TEXT
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    refused(start, flags, naming=naming, preexec_fn=two_gigabytes)
    assert sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]) < 2  # seconds


def test_escapes_in_a_files_name_never_reach_the_terminal():
    Path("text.txt").rename(name := "\x1b[2Jx.txt")
    for done in (run(MICRO, "--data", name), run(MICRO, "--data", name + "x")):
        assert "\\x1b[2Jx.txt" in done.stderr and "\x1b[2J" not in done.stderr + done.stdout


def test_running_out_of_memory_names_the_micro_batch():
    code = "import launch, mdlm; mdlm.forward = lambda *a: bytes(1 << 60); launch.main()"
    program = [sys.executable, "-c", code]
    done = run(TEXT, program=program, env={"PYTHONPATH": str(Path(LAUNCH[1]).parent)})
    assert done.returncode == 2 and "--micro_batch_size" in done.stderr.splitlines()[-1]


def test_with_no_cupy_triton_or_torch_a_gpu_gets_a_hint():
    Path("nvidia-smi").touch(0o755)
    code = (
        "import sys; sys.modules.update(cupy=None, triton=None, torch=None); "
        "import launch; launch.main()"
    )
    env = {"PATH": os.getcwd(), "PYTHONPATH": str(Path(LAUNCH[1]).parent)}
    options = {"program": [sys.executable, "-c", code], "env": env}
    done = run(TEXT.replace("--device cpu", ""), **options)
    assert done.returncode == 0 and ".[cuda]" in done.stderr and "NumPy" in done.stderr
    refused(TEXT, "--device cuda", naming=".[cuda]", **options)
    env["CUDA_VISIBLE_DEVICES"] = "-1"  # the usual way to hide all GPUs
    done = run(TEXT.replace("--device cpu", ""), **options)
    assert done.returncode == 0 and ".[cuda]" not in done.stderr
