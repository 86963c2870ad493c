"""Scale each result of each backward by 1.001 in turn: the gradient check must notice."""

import dataclasses
import functools

import numpy as np
import pytest

import kernels
import mdlm
import test_gradcheck as checks

MODEL = dataclasses.replace(checks.SMALLEST, dim=4, heads=2, kv_heads=1, head_dim=2, mlp_dim=2)
ADDS_TO_ITS_THIRD = {  # argument: an array, or a dictionary of gradients
    *("backward", "embed_backward", "_layer_backward", "_head_backward", "_any_head_backward"),
    *("_mlp_backward", "_any_mlp_backward", "_experts_backward"),
}
MAKE_A_PART = {"_attention", "_whole_rows", "_with_conv"}  # whose backward is inside them
ADDS_TO_ITS_THIRD |= MAKE_A_PART
NAMES = sorted(
    {
        (module.__name__, name)
        for module in (kernels, mdlm)
        for name, _ in checks.defined(module)
        if "backward" in name and not name.endswith("_kernel")
    }
    | {("mdlm", name) for name in MAKE_A_PART}
)


def leaves(x):
    if isinstance(x, np.ndarray):
        return [x] if checks.is_float(x) else []
    if isinstance(x, kernels.Fp8):
        return [x.scale]
    if x is None:
        return []
    return [leaf for item in (x.values() if isinstance(x, dict) else x) for leaf in leaves(item)]


def rebuilt(x, target):
    """x with one of its arrays scaled, and no array changed in place."""
    if isinstance(x, np.ndarray):
        return x * 1.001 if x is target else x
    if isinstance(x, kernels.Fp8):
        return dataclasses.replace(x, scale=rebuilt(x.scale, target))
    if x is None:
        return x
    if isinstance(x, dict):
        return {key: rebuilt(item, target) for key, item in x.items()}
    return getattr(x, "_make", type(x))(rebuilt(item, target) for item in x)


@pytest.fixture(scope="module")
def verdict():
    """Whether the checks pass. The slopes do not depend on any backward, so they are found once."""
    cases, slopes = [], {}
    for op in checks.OPS:
        cases += [functools.partial(checks.check_op, op)] * bool(op.backward)
    cases.append(functools.partial(checks.check_text_model, 0, MODEL))
    cases.append(functools.partial(checks.check_model, 0, MODEL, narrow=mdlm.for_fp8))
    extended = dataclasses.replace(MODEL, experts=3, conv_width=2)
    cases.append(functools.partial(checks.check_model, 0, extended))
    cases.append(functools.partial(checks.check_load, extended))
    cases.append(functools.partial(checks.check_ring, MODEL, 2))
    cases.append(functools.partial(checks.check_lesson, MODEL, mdlm))

    def remembered(loss, x, differences=checks.differences):
        key = case_number[0], x.tobytes(), len(asked)
        asked.append(key)
        return slopes[key] if key in slopes else slopes.setdefault(key, differences(loss, x))

    def passes():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checks, "differences", remembered)
            for case_number[0], case in enumerate(cases):
                asked.clear()
                try:
                    list(case())
                except AssertionError:
                    return False
        return True

    case_number, asked = [0], []
    assert passes()
    return passes


@pytest.mark.parametrize("module, name", NAMES)
def test_every_mutant_is_caught(module, name, verdict, monkeypatch):
    real, widths = getattr(globals()[module], name), []

    def mutant(function, index, *args, **options):
        sums = leaves(args[2]) if name in ADDS_TO_ITS_THIRD else leaves(options.get("add_to"))
        before = [x.copy() for x in sums]
        result = function(*args, **options)
        changed = [x for x, old in zip(sums, before, strict=True) if (x != old).any()]
        written = changed + leaves(options.get("into")) + leaves(options.get("out"))
        new = [x for x in leaves(result) if not any(np.shares_memory(x, y) for y in written)]
        arrays = written + new
        widths.append(len(arrays))
        if index >= len(arrays):  # some calls return fewer
            return result
        if index < len(written):
            arrays[index] *= 1.001
            return result
        return rebuilt(result, arrays[index])

    def with_a_mutant_inside(index, *args, **options):
        plain = real(*args, **options)
        return plain._replace(backward=functools.partial(mutant, plain.backward, index))

    parts = {holder: x for holder, x in vars(mdlm).items() if isinstance(x, mdlm.Part)}
    holders = [holder for holder, part in parts.items() if part.backward is real]
    index = 0
    while index < max(widths, default=1):
        if name in MAKE_A_PART:
            changed = functools.partial(with_a_mutant_inside, index)
        else:
            changed = functools.partial(mutant, real, index)
        monkeypatch.setattr(globals()[module], name, changed)
        for holder in holders:
            monkeypatch.setattr(mdlm, holder, getattr(mdlm, holder)._replace(backward=changed))
        assert not verdict(), f"result {index} of {name} can be wrong unnoticed"
        index += 1
    print(f"{index} mutants of {name} caught")
