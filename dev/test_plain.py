"""--plain: an idea is tried in the lesson alone, checked, and trained."""

# ruff: noqa: E501

import sys
from pathlib import Path

import pytest
from conftest import MICRO, ROOT, assert_same_tensors, metrics, ok, refused, run, shard, write_pairs

import data
import launch

SHORT = MICRO, "--total_steps 20 --data text.txt"


@pytest.mark.parametrize("more", ["", "--nproc 2", "--bell 1 --tilt 0 --micro_batch_size 3"])
def test_the_lesson_takes_the_fast_paths_steps(more):
    plain = ok(*SHORT, more, "--plain --checkpoint_dir plain")
    fast = ok(*SHORT, more, "--checkpoint_dir fast")
    assert_same_tensors(plain, fast, 1e-3)
    for got, want in zip(metrics("plain"), metrics("fast"), strict=True):
        for key in want.keys() - {"seconds", "tokens_per_s"}:
            assert got[key] == pytest.approx(want[key], rel=1e-4), key
    texts = [launch.load(x).write("Line", length=9)[0].text for x in ("plain", "fast")]
    assert texts[0] == texts[1]


def test_a_resume_keeps_to_the_lesson_even_with_no_run_json():
    flags = "--device cpu --data text.txt --checkpoint_dir a"
    whole = ok(*SHORT, flags, "--plain --bell 1 --checkpoint_interval 10")["checkpoint"]
    want = Path(whole).read_bytes()
    Path(whole).unlink(), Path("a/run.json").unlink()
    assert Path(ok(flags, "--resume")["checkpoint"]).read_bytes() == want
    assert data.read_info(Path(whole))["flags"].items() >= {("plain", True), ("tilt", 0)}
    ok(*SHORT, "--checkpoint_dir b")
    refused("--resume --plain --checkpoint_dir b", naming="--plain")


def test_on_shards_it_has_one_band_and_no_long_stage():
    shard("s.bin", list(range(50)) * 40)
    flags = MICRO.replace("--preset tiny", ""), "--data s.bin --vocab_size 51 --total_steps 20"
    assert (
        launch.load(ok(*flags, "--plain --checkpoint_dir a")["checkpoint"]).config.diff_blocks_num
        == 1
    )
    assert {line["seq_len"] for line in metrics("a")} == {16}


@pytest.mark.parametrize(
    "flags",
    "--diff_blocks_num 2|--window 3|--block_size 4|--experts 2|--conv_width 2|--tilt 1|--fp8"
    "|--long_context_from 0.5|--context_parallel 2 --nproc 2".split("|"),
)
def test_what_the_lesson_lacks_is_refused(flags):
    refused(*SHORT, "--plain", flags, naming=["--plain", flags.split()[0]])
    assert not Path("runs").exists()


def test_pairs_are_refused():
    write_pairs("pairs.jsonl", 99)
    refused(MICRO, "--plain --data pairs.jsonl", naming="--plain pairs")


# An idea is some edits of the lesson, as (old, new), and some slips that could be made in those.

LAST_SHARED = '        "final_gain": _Weight('
RETURNED = 'return grads | {"embedding": dtable, '
FIRST_VALUES = [
    ('        "qk_gain":  _', '        "first": _Weight((1,), 0.5, 0, "adamw, no decay"),\n        "qk_gain":  _'),
    ("    layers = []\n", "    layers = []\n    v0 = None\n"),
    ("x, saved = _plain_layer(w, sizes, x, c)", "x, v0, saved = _plain_layer(w, sizes, x, c, v0)"),
    ("    dc = 0\n", "    dc = 0\n    dv0 = 0\n"),
    ("dx, dc_here, dw = _plain_layer_backward(dx, w, layer)", "dx, dv0, dc_here, dw = _plain_layer_backward(dx, dv0, w, layer)"),
    ("x0: Array, c: Array)", "x0: Array, c: Array, v0)"),
    ("y1, attended = _attend(w, sizes, h1)", "y1, v0, attended = _attend(w, sizes, h1, v0)"),
    ("return x2, (c,", "return x2, v0, (c,"),
    ("(dx2: Array, w", "(dx2: Array, dv0, w"),
    ("dh1, dw = _attend_backward(dy1, w,", "dh1, dv0, dw = _attend_backward(dy1, dv0, w,"),
    ("return dx0, dc,", "return dx0, dv0, dc,"),
    ("sizes: Sizes, h: Array)", "sizes: Sizes, h: Array, v0)"),
    ("    heads, p = kernels.attention_numpy(", '    v = v if v0 is None else v + w["first"] * v0\n    heads, p = kernels.attention_numpy('),
    ('@ w["out"], (h, rope,', '@ w["out"], (v if v0 is None else v0), (v0, h, rope,'),
    ("_attend_backward(dy: Array, w", "_attend_backward(dy: Array, dv0, w"),
    ("    h, rope, qkv, q, k, v, heads, p = saved", "    v0, h, rope, qkv, q, k, v, heads, p = saved"),
    ("    dqkv = np.concatenate([dq, dk, dv], axis=2)", """\
    if v0 is None:
        dv, dfirst = dv + dv0, 0 * w["first"]
    else:
        dv0, dfirst = dv0 + w["first"] * dv, (dv * v0).sum()[None]
    dqkv = np.concatenate([dq, dk, dv], axis=2)"""),
    ('return dh, {"out": dout,', 'return dh, dv0, {"first": dfirst, "out": dout,'),
]  # fmt: skip
UNTIED = [
    (LAST_SHARED, f'        "head": _Weight((V - 1, D), 0, 0.02, "adamw"),\n{LAST_SHARED}'),
    ('return weights["embedding"][:-1]  #', 'return weights["head"]  #'),
    ('grads["embedding"][:-1] += dtable', 'grads["head"] = dtable'),
]
SELF_CONDITIONING = [
    (LAST_SHARED, f'        "recall": _Weight((D, D), 0, 0, "adamw"),\n{LAST_SHARED}'),
    ("tokens: Array, t: Array) -> tuple[Array, _Saved]:", "tokens: Array, t: Array, guess=None):"),
    ("    c, timed = _time_embedding(weights, t.astype", """\
    if guess is None:
        guess = kernels.stop_gradient(plain_forward(weights, sizes, tokens, t, 0 * x)[0])
    x = x + guess @ weights["recall"]
    c, timed = _time_embedding(weights, t.astype"""),
    ("(tokens, timed, layers, x)", "(guess, tokens, timed, layers, x)"),
    ("    tokens, timed, layers, x = saved", "    guess, tokens, timed, layers, x = saved"),
    (RETURNED, RETURNED + '"recall": kernels.matmul_backward(dx, guess, weights["recall"])[1], '),
]  # fmt: skip
NO_NEW_WEIGHT = [("t=k / rows.shape[1]", "t=k"), (").mean(keepdims=True)", ").sum(keepdims=True)")]
IDEAS = {
    "first values": (FIRST_VALUES, {"the gradient of": ("dv0 + w[", "w[")}),
    "untied": (
        UNTIED,
        {
            "the gradient of head": ('grads["head"] = dtable', 'grads["head"] = dtable / 2'),
            "the sampler's": ("_head_table(weights) @", 'weights["embedding"][:-1] @'),
        },
    ),
    "self-conditioning": (SELF_CONDITIONING, {"the gradient of": ("kernels.stop_gradient(", "(")}),
    "no new weight": (NO_NEW_WEIGHT, {"the sampler's": (").sum(keepdims", ").mean(keepdims")}),
}


def edit_the_lesson(file, edits):
    lesson, line, rest = Path(file).read_text("utf-8").partition("# ==== The lesson ends")
    for old, new in edits:
        assert lesson.count(old) == 1, old
        lesson = lesson.replace(old, new)
    Path(file).write_text(lesson + line + rest, "utf-8")


def in_the_copy(name, *args):
    return run(*args, program=[sys.executable, "-E", "-B", f"core/{name}"])


@pytest.mark.parametrize("idea", IDEAS)
def test_an_idea_is_checked_and_trained_with_no_other_edit(idea):
    edits, slips = IDEAS[idea]
    run("core", program=[sys.executable, str(ROOT / "examples/copy_core.py")])
    edit_the_lesson("core/mdlm.py", edits)
    done = in_the_copy("test_gradcheck.py", "lesson")
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout

    flags = *SHORT, "--plain --nproc 2 --total_steps 60 --adamw_lr 0.02 --checkpoint_dir a"
    trained = in_the_copy("launch.py", *flags)
    assert trained.returncode == 0 and metrics("a")[-1]["val_nelbo"] < 4, trained.stderr  # from 5.5
    again = in_the_copy("launch.py", *flags, "--resume --prompt Line")
    assert again.returncode == 0 and "A sample:\nLine" in again.stderr
    why = "edited lesson" if edits is NO_NEW_WEIGHT else "lacks"
    refused("--mode sample --checkpoint a", naming=why)

    for complaint, slip in slips.items():
        right = Path("core/mdlm.py").read_bytes()
        edit_the_lesson("core/mdlm.py", [slip])
        done = in_the_copy("test_gradcheck.py", "lesson")
        assert done.returncode == 1 and f"AssertionError: {complaint}" in done.stdout
        Path("core/mdlm.py").write_bytes(right)
