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
        "squared_norm": {"N": upto(9, 30_000)},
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
    args = device.case(op, case)
    checks.agree(device.bound, case, device.run(op, args), checks.both_ways(op, args))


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
    for op in checks.OPS:
        kernels_agree(op)
