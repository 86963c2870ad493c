"""Shapes that nobody thought of: the twins against differences, the kernels against the twins."""

import os
import subprocess
import sys

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import test_gradcheck as checks

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=12)


def cases(name, on_kernels):
    """The kernels take widths in eights and four sizes of head. The twins take anything."""

    def upto(small, large, least=1):
        return st.integers(least, large if on_kernels else small)

    width = st.integers(1, 20).map(lambda n: 8 * n) if on_kernels else st.integers(2, 5)
    head = st.sampled_from([16, 32, 64, 128] if on_kernels else [2, 4])
    heads = {"H": st.sampled_from([2, 4]), "G": st.sampled_from([1, 2]), "E": head}
    sizes = {
        "matmul": {"N": upto(5, 99), "D": upto(5, 99), "F": upto(5, 99)},
        "embed": {"N": upto(9, 700), "V": upto(5, 20), "D": upto(4, 99), "masks": upto(99, 99)},
        "adaln_norm": {"B": upto(3, 3), "L": upto(4, 70), "D": upto(5, 300, least=2)},
        "swiglu": {"N": upto(4, 300), "D": width, "F": width},
        "qk_norm_rope": {"B": upto(2, 3), "L": upto(3, 70), **heads},
        "attention": {"B": upto(2, 2), "L": upto(4, 150), "keys": upto(4, 150, 2), **heads}
        | {"groups": st.integers(0, 3)},
        "chunked_linear_loss": {"N": upto(6, 150), "V": upto(6, 400, 2), "D": width}
        | {"chunk": upto(7, 200, least=40 if on_kernels else 1)},
        "masked attention": {"B": upto(1, 2), "L": upto(5, 150, 2), **heads}
        | {"window": upto(3, 99), "global_tokens": st.integers(0, 2)},
        "merge_attention": {"P": upto(4, 4), "B": upto(2, 2), "L": upto(9, 40), "H": upto(3, 3)}
        | {"E": head},
        "decode_attention": {"B": upto(2, 2), "L": upto(4, 20), "page": upto(4, 70), **heads}
        | {"keys": upto(9, 400)},
        "cross_entropy": {"N": upto(4, 4), "V": upto(9, 9000, 2)},
        "causal_conv": {"B": upto(2, 2), "L": upto(6, 150), "D": upto(3, 150), "W": upto(4, 4)}
        | {"plain": st.integers(0, 1)},
        "grouped_matmul": {"N": upto(6, 300), "X": upto(4, 9), "D": width, "F": width},
        "route": {"N": upto(4, 300), "X": upto(5, 70, 3), "K": upto(3, 3)},
        "experts": {"N": upto(5, 90, 3), "X": upto(4, 5), "K": upto(2, 3), "D": width, "F": width}
        | dict.fromkeys(["out_in", "wide", "decode"], st.integers(0, 1)),
        "squared_norm": {"N": upto(9, 30_000), "X": st.integers(0, 3)},
        "scale_rows": {"N": upto(3, 3), "D": upto(9, 9000)},
        "gram": {"X": upto(2, 2), "N": width, "D": width},
        "draw": {"N": upto(3, 3), "V": upto(9, 3000, 9), "p": upto(100, 100), "k": upto(9, 99, 0)},
        "radix_select": {"N": upto(3, 3), "V": upto(9, 3000, 9), "ties": st.integers(0, 1)},
    }
    sixteens = st.integers(1, 10).map(lambda n: 16 * n) if on_kernels else width
    sizes["matmul_fp8"] = sizes["swiglu_fp8"] = {"N": upto(4, 300), "D": sixteens, "F": sixteens}
    sizes["head_fp8"] = sizes["chunked_linear_loss"] | {"D": sixteens}
    sizes["to_fp4"] = {"N": upto(4, 70), "D": st.sampled_from([32, 96, 256])}
    sizes["matmul_fp4"] = sizes["to_fp4"] | {"F": upto(4, 150)}
    sizes["textbook_matmul"] = sizes["matmul"]
    sizes["textbook_attention"] = {"B": upto(2, 2), "L": upto(4, 150), "H": upto(2, 2), "E": head}
    sizes["selective_log_softmax"] = sizes["cross_entropy"]
    sizes["padded attention"] = sizes["attention"]
    sizes["head with its own loss"] = sizes["chunked_linear_loss"]
    return st.fixed_dictionaries(sizes[name]).map(lambda d: " ".join(f"{k}={d[k]}" for k in d))


@pytest.mark.parametrize("name", [op.name for op in checks.OPS if op.backward])
@SEEDED
@given(st.data())
def test_twins(name, data):
    op = checks.op_named(name)
    fine = {"swiglu_fp8": checks.swiglu_inputs, "head_fp8": checks.head_inputs}
    if name in fine:  # a few coarse numbers may well give a gradient of zero
        op = op._replace(inputs=fine[name], coarse=False)
    assert list(checks.check_op(op, data.draw(cases(name, on_kernels=False))))


@SEEDED
@given(st.data())
def kernels_agree(op, data):
    device, case = checks.Device(), data.draw(cases(op.name, on_kernels=True))
    agrees(device, op, case, device.case(op, case))


# A wrong index can be right for as long as there is one program along an axis, or one iteration of
# a loop. These cases go just past what those in `OPS` reach, in all of a kernel's loops at once.
PAST_THE_TILES = {
    "embed": ["N=2400 V=2 D=100 masks=100"],  # a run of more pieces than a tile has rows
    "adaln_norm": ["B=3 L=65 D=700"],  # more parts than the wide tile of their sum
    "squared_norm": [f"N={257 * 8192 + 1}"],  # and than the tall one
    "swiglu": ["N=257 D=8192 F=520"],  # the large tiles, and a second patch of them
    "attention": ["B=2 L=129 H=2 G=1 E=128 groups=3"],
    "chunked_linear_loss": [
        "N=129 V=257 D=72 chunk=129",
        "N=257 V=2049 D=1024 chunk=257",  # a second patch of tiles
    ],
    "gram": ["X=2 N=264 D=72"],
    "decode_attention": ["B=1 L=17 H=1 G=1 E=16 page=16 keys=2100"],  # past the most splits
    "causal_conv": ["B=2 L=65 D=520 W=2"],
    "grouped_matmul": ["N=4300 X=1 D=8 F=8", "N=150 X=2 D=136 F=136"],  # dw: two parts, four tiles
    "matmul_fp8": ["N=2200 D=144 F=16 late=9"],  # the third run has two programs each way
    "swiglu_fp8": ["N=2200 D=16 F=16 late=14"],
    "head_fp8": ["N=129 V=2049 D=16 chunk=129"],  # more tiles than splits
}
# An array's size is not its maximum. Here all numbers are far below zero,
FAR_BELOW_ZERO = {
    "chunked_linear_loss": ["N=9 V=300 D=64 chunk=9 offset=-100"],
    "cross_entropy": ["N=3 V=4100 offset=-200"],
}
# and these ops take a scale from the number that is largest in size, which may be negative.
SCALED = ["matmul_fp8", "head_fp8", "to_fp4", "matmul_fp4"]


def agrees(device, op, name, args):
    checks.agree(
        device.bound, f"{op.name}, {name}", device.run(op, args), checks.both_ways(op, args)
    )


def chosen_cases_agree():
    device = checks.Device()
    for name, chosen in [*PAST_THE_TILES.items(), *FAR_BELOW_ZERO.items()]:
        op = checks.op_named(name)
        for case in chosen:
            agrees(device, op, case, device.case(op, case))


def a_lone_negative_number_agrees(op):
    """In the last place of the first input, and of the first output's gradient."""
    device = checks.Device()
    args = device.case(op, op.each_case()[-1])
    first_input = next(name for name in checks.floats(args) if not name.startswith("dout"))
    for name in args.keys() & {first_input, "dout0"}:
        args[name].flat[-1] = -512
    agrees(device, op, "a lone negative number", args)


def test_kernels():
    """In another process, since Triton's interpreter takes it over."""
    pytest.importorskip("triton")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    assert subprocess.run([sys.executable, __file__], env=env).returncode == 0


@pytest.mark.parametrize("op", [op for op in checks.OPS if op.kernels], ids=lambda op: op.name)
def test_a_kernel_that_fails_is_never_replaced_by_its_twin(op):
    pytest.importorskip("triton")

    def broken(*args, **options):
        raise RuntimeError("no kernel")

    inputs = op.make(op.each_case()[-1]).values()
    inputs = [x.astype("f") if checks.is_float(x) else x for x in inputs]
    with checks.without_a_gpu(90, "f", launch=broken), pytest.raises(RuntimeError, match="kernel"):
        op.forward(*inputs)


if __name__ == "__main__":
    chosen_cases_agree()
    for name in SCALED:
        a_lone_negative_number_agrees(checks.op_named(name))
    for op in checks.OPS:
        kernels_agree(op)
