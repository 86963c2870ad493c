"""Any number of ranks takes the same steps, and a job that loses one ends."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    LAUNCH,
    MICRO,
    ROOT,
    assert_same_tensors,
    finish,
    metrics,
    ok,
    random_ids,
    refused,
    shard,
    start,
    wait_for,
)

import launch
import mdlm

THREE_STEPS = f"{MICRO} --data text.txt --batch_size 24"
ENDLESS = f"{MICRO} --data text.txt --total_steps 100000 --log_interval 1 --checkpoint_dir a"


@pytest.mark.parametrize(
    "split",
    ["--nproc 3", "--nproc_per_node 8", "--micro_batch_size 5", "--nproc 3 --micro_batch_size 3"],
)
def test_every_tensor_agrees_for_any_split(split):
    one, many = ok(THREE_STEPS), ok(THREE_STEPS, split, "--cce_chunk_size 50")
    assert_same_tensors(many, one, 1e-4)
    assert many["val_nelbo"] == pytest.approx(one["val_nelbo"], abs=1e-5)


def test_every_tensor_agrees_when_layers_are_sent_early():
    def third_step(ranks):
        """Killed there, since a validation of 64 such batches would take a minute."""
        flags = "--batch_size 4096 --micro_batch_size 2048 --total_steps 19 --checkpoint_interval 3"
        job = start(THREE_STEPS, flags, f"--nproc {ranks} --checkpoint_dir {ranks}")
        wait_for((file := Path(f"{ranks}/step_3.safetensors")).exists)
        job.kill()
        return {"checkpoint": file}

    assert_same_tensors(third_step(2), third_step(1), 1e-4)


def test_three_ranks_draw_different_masks_and_together_one_ranks():
    config, rows = mdlm.Config(vocab_size=9, **mdlm.PRESETS["tiny"]), np.zeros((12, 64), int)

    def masks(rows, first=0):
        (batch,) = mdlm.micro_batches(config, rows, 0, 0, 0, first=first, batch_size=12)
        return [row.tobytes() for row in batch.tokens]

    parts = [mask for rank in range(3) for mask in masks(rows[:4], 4 * rank)]
    assert parts == masks(rows) and len(set(parts)) == 12


@pytest.mark.parametrize("seed", [0, 2**32 - 1, 2**32, 2**64 - 1])
def test_a_rows_noise_comes_from_the_whole_seed_the_step_and_its_number(seed):
    config, rows = mdlm.Config(vocab_size=9, **mdlm.PRESETS["tiny"]), np.zeros((2, 64), int)
    (batch,) = mdlm.micro_batches(config, rows, 0, seed, 7, first=2, batch_size=4)
    keys = mdlm._keys([(seed, 3, 7, 2), (seed, 3, 7, 3)], 64)
    counts = mdlm.text_noise(config, mdlm.Step(seed, 7, 0, 4, 1), np.arange(4)).masked.sum(1)
    assert ((batch.tokens == 8) == (keys.argsort(1).argsort(1) < counts[2:, None])).all()


@pytest.mark.parametrize("rows, overlaps", [(4096, True), (2050, False)])
def test_each_layer_is_sent_once_and_as_soon_as_it_is_complete(rows, overlaps, monkeypatch):
    """Of two micro-batches, the second is large or small. The other rank adds nothing."""
    events = []

    def send(ranks, x):
        events.append((x, x.copy()))
        return x

    def backward(*args, real=mdlm._layer_backward):
        events.append("backward")
        return real(*args)

    sizes = dict(dim=8, heads=1, head_dim=8, mlp_dim=8, layers_per_block=3, seq_len=16)
    model = launch.new_model(device="cpu", **sizes)
    model.weights = mdlm.init_weights(model.config, 0, randomise=True)
    trainer = launch.Trainer(model, total_steps=1, micro_batch_size=2048, ranks=launch.Ranks(0, 2))
    monkeypatch.setattr(launch.Ranks, "sum", send)
    monkeypatch.setattr(mdlm, "_layer_backward", backward)
    trainer.step(random_ids((rows, 16)))

    order = "".join("b" if event == "backward" else "s" for event in events)
    assert order == ("bbb" + "bsbsbss" if overlaps else "bbbbbb" + "s")
    sent = [event for event in events if event != "backward"]
    assert all(then.any() and (now == then).all() for now, then in sent)
    for now, _ in sent:
        now[...] = 0
    assert not trainer._sums.flat.any()
    assert sum(now.size for now, _ in sent) == trainer._sums.flat.size


def test_a_trainer_takes_the_cores_ranks():
    trainer = launch.Trainer(launch.new_model(device="cpu"), total_steps=1, ranks=launch.Ranks())
    assert float(trainer.step(random_ids((2, 8)))) == pytest.approx(np.log(257), abs=0.5)


def test_ranks_agree_that_their_rows_are_pairs_whatever_those_look_like(tokenizer_file):
    """A tenth of these answers have an end token within them."""
    answers = (f"it is {n}" if n % 10 else "a <|endoftext|> b" for n in range(200))
    turns = ([("user", str(n)), ("assistant", x)] for n, x in enumerate(answers))
    chats = ({"messages": [{"role": r, "content": x} for r, x in said]} for said in turns)
    Path("a.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    flags = (
        MICRO,
        "--data a.jsonl --seq_len 32 --total_steps 12 --special_tokens --tokenizer tok.json",
    )
    assert_same_tensors(ok(*flags, "--nproc 2"), ok(*flags), 1e-3)


@pytest.mark.parametrize("fork", [1, 3])
def test_a_signal_at_the_instant_of_a_fork_is_not_lost(fork):
    code = f"""
import launch, os
def signalled(real=os.fork, calls=[]):
    calls.append(1)
    if len(calls) == {fork}:
        os.kill(os.getpid(), 15)
    return real()
os.fork = signalled
launch.main()"""
    job = start(
        ENDLESS, "--nproc 4", program=[sys.executable, "-c", code], env={"PYTHONPATH": str(ROOT)}
    )
    done = finish(job, timeout=20)
    assert done.returncode == 143 and "Traceback" not in done.stderr, done.stderr


def test_a_rank_with_nothing_to_score_keeps_in_step():
    """Each rank has one row, and two shards in three hold only the mask id."""
    for number in range(9):
        shard(f"s/{number}.bin", [50] * 16 if number % 3 else random_ids(16, seed=number))
    shard("s/val.bin", random_ids(99))
    flags = MICRO, "--data s --vocab_size 51 --batch_size 3 --total_steps 9"
    assert_same_tensors(ok(*flags, "--nproc 3"), ok(*flags), 1e-4)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_under_torchrun():
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port() - 1}", LAUNCH[1]]
    result = ok(THREE_STEPS, program=torchrun)
    assert result["world_size"] == 2
    assert_same_tensors(result, ok(THREE_STEPS), 1e-4)


def test_slurm_variables_and_strangers_at_the_port():
    port = free_port()

    def rank(number):
        env = {"SLURM_PROCID": str(number), "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port - 1)}
        return start(THREE_STEPS, "--checkpoint_dir a", env=env)

    def knock():
        strangers.append(socket.socket())
        return strangers[-1].connect_ex(("127.0.0.1", port)) == 0

    first, strangers = rank(0), []
    wait_for(lambda: time.sleep(0.1) or knock())  # this one stays silent
    for junk in (b"GET / HTTP/1.1\r\n\r\n", bytes(32) + (1).to_bytes(4), b""):
        assert knock()
        strangers[-1].sendall(junk)
        strangers[-1].shutdown(socket.SHUT_WR)
    assert [finish(process).returncode for process in (rank(1), first)] == [0, 0]
    assert_same_tensors({"checkpoint": "a/step_3.safetensors"}, ok(THREE_STEPS), 1e-4)


def running_job(*flags):
    """The launcher, and its ranks' process ids in order."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    job = start(ENDLESS, "--nproc 4", *flags)
    wait_for(lambda: Path("a/metrics.jsonl").exists() and Path("a/metrics.jsonl").stat().st_size)
    return job, list(map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()))


def alive(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_named_and_ends_the_job(victim):
    job, ranks = running_job()
    os.kill(ranks[victim], signal.SIGKILL)
    done = finish(job, timeout=5)
    assert done.returncode == 1 and f"rank {victim} was killed by SIGKILL" in done.stderr
    assert not any(map(alive, ranks)) and "Traceback" not in done.stderr


def test_a_killed_launcher_leaves_no_rank():
    job, ranks = running_job()
    job.kill()
    wait_for(lambda: not any(map(alive, ranks)), seconds=5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_ends_all_ranks(number):
    job, ranks = running_job()
    job.send_signal(number)
    done = finish(job, timeout=20)
    assert done.returncode == 128 + number and "--resume" in done.stderr.splitlines()[-1]
    assert Path(f"a/step_{metrics('a')[-1]['step']}.safetensors").exists()
    assert not any(map(alive, ranks))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_stopped_rank_is_named_within_the_timeout(victim):
    job, ranks = running_job("--timeout 4")
    os.kill(ranks[victim], signal.SIGSTOP)
    done = finish(job, timeout=5)
    assert done.returncode == 5 and f"rank {victim} kept" in done.stderr.splitlines()[-1]
    assert not any(map(alive, ranks))


def as_rank(number, port, host="127.0.0.1", code=""):
    env = {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_ADDR": host}
    env |= {"MASTER_PORT": str(port - 1), "PYTHONPATH": str(Path(LAUNCH[1]).parent)}
    code = f"import launch, mdlm, socket, time\n{code}\nlaunch.main()"
    return {"env": env, "program": [sys.executable, "-c", code]}


def test_a_rank_that_lives_but_never_comes_is_named():
    port, hang = free_port(), "mdlm.loss_and_grads = lambda *args, **options: time.sleep(99)"
    jobs = [start(ENDLESS, "--timeout 3", **as_rank(n, port, code=hang * n)) for n in (0, 1)]
    first, second = (finish(job, timeout=15) for job in jobs)
    assert (first.returncode, second.returncode) == (5, 4) and "rank 1 kept" in first.stderr


HUNG_NCCL = """
import mock_cupy
from types import SimpleNamespace
def sum_over_ranks(trainer, real=launch.PlainTrainer._sum_over_ranks):
    # The sums on the GPUs never end, and the steps go on being launched.
    real(trainer)
    trainer.ranks._expect_the_gpu()
cuda = SimpleNamespace(Device=mock_cupy.Device, get_current_stream=mock_cupy.Stream)
launch.cp = SimpleNamespace(cuda=cuda)
launch.PlainTrainer._sum_over_ranks = sum_over_ranks"""


def test_a_collective_that_hangs_ends_the_job_though_later_agreements_succeed():
    flags = ENDLESS, "--timeout 3 --nproc 2"
    code = f"import launch\n{HUNG_NCCL}\nlaunch.main()"
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'dev'}"}
    done = finish(start(*flags, program=[sys.executable, "-c", code], env=env), timeout=15)
    assert done.returncode == 5 and "never ended" in done.stderr.splitlines()[-1]
    assert 1 < metrics("a")[-1]["seconds"] < 4


def test_a_job_that_is_paused_as_a_whole_goes_on():
    job, ranks = running_job("--timeout 2")
    for number in signal.SIGSTOP, signal.SIGCONT:
        for pid in ranks:
            os.kill(pid, number)
        time.sleep(2.2)
    job.terminate()
    assert finish(job, timeout=20).returncode == 128 + signal.SIGTERM


def test_a_second_ctrl_c_ends_a_job_that_hangs():
    job, ranks = running_job()
    os.kill(ranks[1], signal.SIGSTOP)
    wait_for(lambda: job.send_signal(signal.SIGINT) or time.sleep(0.2) or job.poll(), seconds=5)
    wait_for(lambda: not any(map(alive, [ranks[0], *ranks[2:]])), seconds=5)
    os.kill(ranks[1], signal.SIGKILL)


RESOLVER = """
def resolve(host, *args, real=socket.getaddrinfo, **options):
    if host == "nowhere":
        raise socket.gaierror(-2, "Name or service not known")
    return real("127.0.1.1" if host == "debian" else host, *args, **options)
socket.getaddrinfo = resolve"""


@pytest.mark.parametrize("hosts", [("debian", "127.0.0.1"), ("::1", "::1")])
def test_ranks_meet_at_debians_own_name_and_over_ipv6(hosts):
    try:
        socket.create_server((hosts[1], 0), family=socket.getaddrinfo(hosts[1], 0)[0][0]).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    port = free_port()
    jobs = [start(THREE_STEPS, **as_rank(n, port, hosts[n], RESOLVER)) for n in (0, 1)]
    assert [finish(job, timeout=30).returncode for job in jobs] == [0, 0]


def test_a_meeting_that_cannot_happen_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused(THREE_STEPS, naming="MASTER_PORT free", **as_rank(0, taken.getsockname()[1]))
    refused(THREE_STEPS, naming="nowhere MASTER_ADDR", **as_rank(1, 9, "nowhere", RESOLVER))
    refused(THREE_STEPS, "--timeout 1", naming="rank 0 never", **as_rank(1, free_port()))


def on_mock_gpus(*flags, code="", **env):
    """Runs up to the first step's set-up, on the stand-in for CuPy."""
    code = f"import mock_cupy, launch\nmock_cupy.install(launch)\n{code}\nlaunch.main()"
    env["PYTHONPATH"] = f"{ROOT}{os.pathsep}{ROOT / 'dev'}"
    job = start(
        "--data text.txt --timeout 5", *flags, program=[sys.executable, "-c", code], env=env
    )
    done = finish(job, timeout=30)
    return done, [tuple(line.split()) for line in Path("contexts.txt").read_text().splitlines()]


def test_no_call_of_any_thread_names_another_ranks_gpu():
    done, contexts = on_mock_gpus("--nproc 8")
    assert done.returncode == 5 and "never ended" in done.stderr, done.stderr
    gpus = {}
    for process, _, gpu in contexts:
        gpus.setdefault(process, set()).add(int(gpu))
    assert sorted(map(list, gpus.values())) == [[gpu] for gpu in range(8)]
    assert any(thread != "MainThread" and gpu != "0" for _, thread, gpu in contexts)


def test_a_failure_in_nccls_first_sum_is_one_line():
    done, _ = on_mock_gpus("--nproc 8", code="mock_cupy.sums_fail = True")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "NCCL" in done.stderr


@pytest.mark.parametrize("gpus, chip, gpu", [(1, "90", "0"), (8, "90", "5"), (8, "75", "5")])
def test_slurms_one_gpu_a_task_and_a_gpu_that_is_too_old(gpus, chip, gpu):
    code = f"mock_cupy.gpus, mock_cupy.chip = {gpus}, '{chip}'"
    done, contexts = on_mock_gpus(code=code, SLURM_STEP_NUM_TASKS="1", SLURM_LOCALID="5")
    assert {x for _, _, x in contexts} == {gpu}
    assert ("bfloat16" in done.stderr) == (chip == "75")


def test_eight_ranks_learn_real_text():
    flags = MICRO, "--nproc 8 --total_steps 60 --adamw_lr 0.02"  # on the built-in corpus
    assert ok(*flags)["val_nelbo"] < 3.6
