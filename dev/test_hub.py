"""The Hub, against a small server of our own on loopback."""

import base64
import contextlib
import hashlib
import json
import os
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from conftest import (
    ENV,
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
    wait_for,
)

TOKEN, COMMIT = "hf_" + "s3cret" * 6, "c0ffee" + "0" * 34
STREAM = f"{MICRO} --hf_dataset me/corpus --data_dir shards --vocab_size 51 --checkpoint_dir a"
UPLOAD = f"{MICRO} --data text.txt --repo_id me/model --checkpoint_interval 2 --checkpoint_dir a"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        size, body = int(self.headers.get("Content-Length", 0)), b""
        while len(body) < size and (more := self.rfile.read(min(size - len(body), 2**20))):
            body += more
            time.sleep(hub.seconds_per_mib * len(more) / 2**20)
        hub.requests.append(request := f"{self.command} {path}")
        fault = hub.fault(request)
        if fault == "drop":
            return
        if isinstance(fault, dict):
            return self.reply(429, {}, **fault)
        if isinstance(fault, tuple):
            return self.reply(fault[0], {"error": fault[1]})
        if fault or self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(fault or 401, {"error": f"no: {self.headers.get('Authorization')}"})
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if path == "/api/repos/create":
            hub.created.append(wish := json.loads(body))
            hub.repos.setdefault(repo := f"{wish['organization']}/{wish['name']}", {})
            return self.reply(200, {"url": f"{hub.url}/{repo}"})
        parts = [part for part in path.split("/") if part not in ("", "api", "datasets", "models")]
        repo, (verb, *rest) = "/".join(parts[:2]), parts[2:] or ["info"]
        if repo not in hub.repos:
            return self.reply(404, {}, X_Error_Code="RepoNotFound")
        self.in_repository(hub.repos[repo], verb, "/".join(rest[1:]), body, repo)

    def in_repository(self, files, verb, name, body, repo):
        def digest(name):
            return hashlib.sha1(b"blob %d\0" % len(files[name]) + files[name]).hexdigest()

        if verb in ("info", "revision"):
            self.reply(
                200, {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            )
        elif verb == "auth-check":
            self.reply(200, {})
        elif verb == "tree":
            entries = [{"path": n, "size": len(files[n]), "oid": digest(n)} for n in files]
            self.reply(200, [entry | {"type": "file"} for entry in entries])
        elif verb == "resolve" and name in files:
            self.reply(200, files[name], ETag=f'"{digest(name)}"', X_Repo_Commit=COMMIT)
        elif verb == "preupload":
            mode = {"uploadMode": self.server.upload_mode, "shouldIgnore": False}
            self.reply(200, {"files": [file | mode for file in json.loads(body)["files"]]})
        elif verb == "commit":
            added = [x["value"] for x in map(json.loads, body.splitlines()) if x["key"] == "file"]
            files |= {file["path"]: base64.b64decode(file["content"]) for file in added}
            self.reply(
                200, {"commitUrl": f"{self.server.url}/{repo}/commit/0", "commitOid": COMMIT}
            )
        else:
            self.reply(404, {}, X_Error_Code="EntryNotFound")

    do_GET = do_HEAD = do_POST = answer

    def handle(self):
        with contextlib.suppress(ConnectionError):  # some tests stop a run that is waiting for us
            super().handle()


@pytest.fixture
def hub(tmp_path):
    """`hub.fault(request)` may wait, or return a status, one with its message, or "drop".
    `hub.client` has the options for a run against this server, with short pauses between tries."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.requests, server.created, server.fault = [], [], lambda request: None
    server.seconds_per_mib, server.upload_mode = 0, "regular"
    ids = {f"x/{n}.bin": random_ids(1280, seed=n).astype("<u2").tobytes() for n in range(8)}
    val = random_ids(1280, seed=8).astype("<u2").tobytes()
    server.repos = {"me/corpus": ids | {"val.bin": val, "README.md": b"Noise."}}
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": TOKEN}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), ENV.get("PYTHONPATH")]))
    code = "import sys, launch, data; data._PAUSES = 0.01, 0.01; sys.exit(launch.main())"
    server.client = {"env": env, "program": [sys.executable, "-c", code]}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def once_each(fault, *parts):
    """Fails the first request that has each of these parts."""
    pending = list(parts)

    def decide(request):
        for part in [part for part in pending if part in request][:1]:
            pending.remove(part)
            return fault

    return decide, pending


def downloads(hub):
    return [r for r in hub.requests if r.startswith("GET") and "/resolve/" in r]


def test_no_network_unless_asked(hub):
    ok(MICRO, "--data text.txt --checkpoint_dir a", **hub.client)
    ok("--mode sample --checkpoint a --length 2", **hub.client)
    refused("--mode sample --checkpoint a/typo", naming="a/typo", **hub.client)
    assert not hub.requests


def test_training_starts_while_later_shards_are_held_back(hub):
    gate = threading.Event()

    def hold(request):
        if request.startswith("GET") and "/resolve/" in request and len(downloads(hub)) > 2:
            gate.wait(60)

    hub.fault = hold
    job = start(STREAM, "--total_steps 80 --nproc 2 --log_interval 1", **hub.client)
    wait_for(lambda: Path("a/metrics.jsonl").exists() and len(metrics("a")) == 20)
    wait_for(lambda: len(downloads(hub)) == 4)  # it has asked for the next two already
    assert len(list(Path("shards").rglob("*.bin"))) == 2
    gate.set()
    assert finish(job).returncode == 0
    assert len(downloads(hub)) == len(set(downloads(hub))) == 9, "two ranks fetched one shard"


@pytest.mark.parametrize("fault", [503, "drop"])
def test_passing_failures_are_tried_again(hub, fault):
    calls = "GET /api/datasets", "/tree/", "HEAD /datasets", "GET /datasets"
    hub.fault, pending = once_each(fault, *calls, "/repos/create", "/preupload/", "/commit/")
    result = ok(STREAM, "--repo_id me/model", **hub.client)
    sent = hub.repos["me/model"]["checkpoints/step_3.safetensors"]
    assert sent == Path(result["checkpoint"]).read_bytes() and not pending


def test_a_missing_repository_a_refused_token_and_a_dead_hub(hub):
    refused(STREAM, "--hf_dataset me/absent", naming="me/absent 404", **hub.client)
    hub.repos["me/tables"] = {"train.parquet": b"PAR1"}
    refused(STREAM, "--hf_dataset me/tables", naming="me/tables shards prepare", **hub.client)
    for fault, naming in {401: "HF_TOKEN", 503: "503 later", "drop": "reach"}.items():
        hub.fault = lambda request, fault=fault: fault
        refused(STREAM, naming=f"me/corpus {naming}", **hub.client)


def test_a_shard_that_never_comes_saves_the_run(hub):
    hub.fault = lambda request: 403 if "/resolve/" in request and len(downloads(hub)) > 3 else None
    done = run(STREAM, "--total_steps 80", **hub.client)
    assert done.returncode == 2 and "403" in done.stderr and list(Path("a").glob("step_*"))
    hub.fault = lambda request: None
    resumed = ok(STREAM, "--total_steps 80 --resume", **hub.client)["checkpoint"]
    whole = ok(STREAM, "--total_steps 80 --checkpoint_dir b", **hub.client)["checkpoint"]
    assert Path(resumed).read_bytes() == Path(whole).read_bytes()


def test_uploads_do_not_stall_training_and_can_be_sampled(hub, tokenizer_file):
    gate = threading.Event()
    hub.repos["me/words"] = {"tokenizer.json": Path(tokenizer_file).read_bytes()}
    hub.fault = lambda request: "/commit/" in request and not gate.wait(60)
    job = start(UPLOAD, "--total_steps 10 --tokenizer me/words", **hub.client)
    wait_for(Path("a/step_10.safetensors").exists)
    assert not hub.repos.get("me/model")
    gate.set()
    done, files = finish(job), hub.repos["me/model"]
    assert done.returncode == 0 and len(files) == 6 and b"me/model" in files["README.md"]
    assert all(wish.get("private") or wish["visibility"] == "private" for wish in hub.created)
    assert not any(TOKEN.encode() in content for content in files.values())
    sample = "--mode sample --length 5 --checkpoint"
    assert ok(sample, "me/model", **hub.client)["ids"] == ok(sample, "a")["ids"]


@pytest.mark.parametrize("fault", [401, 503, "drop"])
def test_a_failed_upload_loses_nothing_and_shows_in_the_status(hub, fault):
    hub.fault = lambda request: fault if fault != 401 or "/commit/" in request else None
    done = run(UPLOAD, "--json", **hub.client)
    assert done.returncode == 3 and json.loads(done.stdout)["step"] == 3
    assert "step_2.safetensors" in done.stderr.splitlines()[-1] and TOKEN not in done.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path("a").iterdir())
    hub.fault = lambda request: None
    ok(UPLOAD, "--resume", **hub.client)
    assert "checkpoints/step_3.safetensors" in hub.repos["me/model"]


def test_nothing_in_a_repository_is_overwritten(hub):
    hub.repos["me/model"] = {"README.md": b"Mine.", "checkpoints/step_2.safetensors": b"Old."}
    done = run(UPLOAD, **hub.client)
    assert done.returncode == 3 and "has checkpoints/step_2" in done.stderr
    hub.repos["me/model"]["checkpoints/step_3.safetensors"] = b"Another run's."
    assert run(UPLOAD, "--resume", **hub.client).returncode == 3
    assert [*hub.repos["me/model"].values()][:2] == [b"Mine.", b"Old."]


def test_a_users_file_is_not_overwritten_by_a_download(hub):
    mine = shard("shards/x/0.bin", random_ids(1280, seed=99))
    before = mine.read_bytes()
    refused(STREAM, naming="shards/x/0.bin --data_dir", **hub.client)
    assert mine.read_bytes() == before


def test_a_signal_during_a_stalled_download_saves(hub):
    gate = threading.Event()
    hub.fault = lambda request: "val.bin" in request and not gate.wait(60)
    job = start(STREAM, **hub.client)
    wait_for(lambda: any("val.bin" in request for request in hub.requests))
    job.terminate()
    assert finish(job, timeout=10).returncode == 143 and Path("a/step_3.safetensors").exists()
    gate.set()


def test_a_signal_ends_the_wait_for_a_stalled_upload(hub):
    gate = threading.Event()
    hub.fault = lambda request: "/commit/" in request and not gate.wait(60)
    job = start(UPLOAD, **hub.client)
    assert any(line.startswith("For more") for line in job.stderr)
    wait_for(lambda: job.terminate() or time.sleep(0.2) or job.poll() is not None, seconds=10)
    assert finish(job).returncode == 130 and Path("a/step_3.safetensors").exists()
    gate.set()


def test_the_hubs_shards_score_as_local_ones_do(hub, trained):
    ids = {"val0.bin": list(PROSE.encode()), "val1.bin": random_ids(15_000)}
    hub.repos["me/two"] = {name: shard(name, x).read_bytes() for name, x in ids.items()}
    flags = "--mode eval --device cpu --data two --checkpoint", trained
    assert ok(*flags, "--hf_dataset me/two", **hub.client) == ok(*flags)


@pytest.mark.parametrize("header", [{"Retry_After": 2}, {"RateLimit": '"api";r=0;t=2'}])
def test_a_429_waits_as_long_as_it_asks(hub, header):
    times = []

    def limited(request):
        times.append(time.monotonic())
        return header if times[-1] < times[0] + 1.9 else None

    hub.fault = limited
    ok(STREAM, **hub.client)
    assert times[1] - times[0] >= 2


def test_a_failure_of_hf_xet_is_tried_again_and_then_saves(hub):
    code = """
import launch, data, huggingface_hub as hf
data._PAUSES, real = (0.01, 0.01), hf.HfApi.hf_hub_download
def download(api, repo, name, **options):
    if name == "val.bin":
        print("tried")
        raise RuntimeError("Data processing error: CAS service error")
    return real(api, repo, name, **options)
hf.HfApi.hf_hub_download = download
launch.main()"""
    done = run(STREAM, env=hub.client["env"], program=[sys.executable, "-uc", code])
    assert done.returncode == 2 and done.stdout.count("tried") == 3, done.stderr
    assert Path("a/step_3.safetensors").exists() and "Traceback" not in done.stderr


def test_offline_the_shards_on_disk_serve_and_a_changed_dataset_is_noticed(hub):
    flags = STREAM, "--total_steps 80"
    online = Path(ok(*flags, **hub.client)["checkpoint"]).read_bytes()
    assert Path(ok(*flags, "--checkpoint_dir b")["checkpoint"]).read_bytes() == online
    hub.repos["me/corpus"]["x/7.bin"] = hub.repos["me/corpus"]["x/6.bin"]
    refused(*flags, "--resume", naming="--hf_dataset --start_step 80", **hub.client)
    shutil.rmtree("shards/.cache")
    assert "out of reach" in run(STREAM, "--checkpoint_dir c").stderr
    assert Path("c/step_3.safetensors").exists()


def test_an_export_is_uploaded_and_loads_from_the_cache_offline(hub, trained):
    export = "--mode export --out m.safetensors --dtype bfloat16 --repo_id me/model --checkpoint"
    ok(export, trained, **hub.client)
    assert hub.repos["me/model"]["m.safetensors"] == Path("m.safetensors").read_bytes()
    sample = "--mode sample --length 5 --checkpoint me/model"
    online = ok(sample, **hub.client)
    hub.client["env"]["HF_HUB_OFFLINE"] = "1"
    assert ok(sample, **hub.client)["ids"] == online["ids"]


def test_a_config_is_refused_before_any_weight_is_fetched(hub):
    hub.repos["me/gemma"] = {"config.json": b'{"model_type": "gemma"}', "model.safetensors": b"0"}
    refused("--mode sample --checkpoint me/gemma", naming="model_type", **hub.client)
    assert not [request for request in hub.requests if "model.safetensors" in request]


def with_data(hub, code):
    """Runs code that uses data.py against the server, and gives up on a request after a second."""
    start = "import data; from pathlib import Path; data._PAUSES = 0.01, 0.01; data._PATIENCE = 1\n"
    done = run([start + code], env=hub.client["env"], program=[sys.executable, "-c"])
    assert done.returncode == 0, done.stderr
    return done.stdout


SEND = """
uploader = data.Uploader("me/model", Path("."), print)
for file in sorted(Path().glob("step_*")):
    uploader.send(file)
print("failed:", *uploader.finish())"""


def test_a_token_that_cannot_write_is_refused_before_the_first_step(hub):
    hub.repos["me/model"] = {}
    hub.fault = lambda request: 403 if "POST" in request or "/write" in request else None
    refused(UPLOAD, naming="me/model 403 HF_TOKEN write", **hub.client)
    assert not list(Path("a").glob("step_*")) and not metrics("a")
    hub.fault = lambda request: None
    ok(UPLOAD, **hub.client)


@pytest.mark.parametrize(
    "fault, cause",
    [
        ((402, "Payment required"), "allowance is spent"),
        ((403, "Private repository storage limit reached"), "storage is full"),
        ((403, "Forbidden"), "the token lacks the right"),
    ],
)
def test_a_refusal_gets_its_true_cause(hub, fault, cause):
    Path("step_1.safetensors").write_bytes(b"1")
    hub.fault = lambda request: fault if "/commit/" in request else None
    said = with_data(hub, SEND)
    assert cause in said and "check the name" not in said and "failed: step_1" in said


@pytest.mark.parametrize("status, cause", [(402, "allowance is spent"), (403, "storage is full")])
def test_so_does_a_refusal_of_a_large_file_which_hf_xet_sends(hub, status, cause):
    pytest.importorskip("hf_xet")
    Path("step_1.safetensors").write_bytes(b"1")
    hub.client["env"]["HF_HUB_DISABLE_XET"], hub.upload_mode = "0", "lfs"
    hub.fault = lambda request: status if "/xet-write-token/" in request else None
    assert cause in with_data(hub, SEND)


@pytest.mark.parametrize("call", ["/commit/", "/repos/create"])
def test_a_stalled_call_is_given_up_and_blocks_nothing(hub, call):
    for step in 1, 2:
        Path(f"step_{step}.safetensors").write_bytes(b"%d" % step)
    gate = threading.Event()
    stalls = 2 if call == "/commit/" else 4  # two tries of the first file, and of the first look

    def stall(request):
        if call in request and sum(call in x for x in hub.requests) <= stalls:
            gate.wait(60)
            return "drop"

    hub.fault = stall
    began = time.monotonic()
    said = with_data(hub, SEND)
    assert time.monotonic() - began < 40
    gate.set()
    assert "cannot upload step_1" in said and "Timeout" in said
    assert said.endswith("failed: step_1.safetensors\n")
    assert set(hub.repos["me/model"]) == {"README.md", "checkpoints/step_2.safetensors"}


def test_a_stalled_listing_is_given_up(hub):
    """The library asks by itself for no time-out on this call."""
    gate = threading.Event()
    hub.fault = lambda request: not gate.wait(60)
    code = "try: data.open_corpus(None, hf_dataset='me/corpus')\nexcept ValueError as e: print(e)"
    assert "out of reach on the Hub (ReadTimeout)" in with_data(hub, code)
    gate.set()


def test_a_slow_upload_is_not_cut_off(hub):
    Path("step_1.safetensors").write_bytes(bytes(30 * 2**20))
    hub.seconds_per_mib = 0.1  # four seconds in base64, and each wait is far below one
    assert with_data(hub, SEND.replace("\n", "\ndata._PATIENCE = 2\n", 1)) == "failed:\n"
    assert sum("/commit/" in request for request in hub.requests) == 1


def test_an_empty_shard_an_odd_byte_and_an_index_change_nothing(hub):
    flags = STREAM, "--total_steps 80"
    clean = ok(*flags, **hub.client)
    files = hub.repos["me/corpus"]
    files |= {"x/3.bin": files["x/3.bin"] + b"\1", "x/00.bin": b"", "x/4.npy": b"\x93NUMPY index"}
    odd = ok(*flags, "--data_dir other --checkpoint_dir b", **hub.client)
    assert odd["val_nelbo"] == clean["val_nelbo"]
