"""What the contract test needs of this operator."""

import pytest
import torch
from hypothesis import strategies as st

from tests.support import ON_GPU, WHERE
from tiletune.kernels.fused_linear.layout import ACTIVATIONS, NORMS, FusedCall

TYPICAL = {
    "m": 40, "n": 48, "k": 40, "weights": 2, "norm": "layer", "activation": "silu", "gated": True, "bias": True,
    "residual": True, "dtype": "f16",
}  # fmt: skip
COMPILED = {"A100": "1b-qkv", "RTX 4090": "1b-down-16", "H100": ["1b-up", "1b-qkv-16"], "MI300X": "gpt2-up"}


@st.composite
def shapes(draw):
    unit, most = draw(st.sampled_from([1, 16, 16])), 3000 if ON_GPU else 150
    weights = draw(st.integers(1, 3))
    gated = weights == 2 and draw(st.booleans())
    shape = {
        "m": draw(st.sampled_from([1, 1, 2, 16, 19, 70, *([300, 1111] if ON_GPU else [])])),
        "n": weights * unit * draw(st.integers(1, most // unit // weights)),
        "k": unit * draw(st.integers(2, most // unit)),
        "weights": weights,
        "norm": draw(st.sampled_from(NORMS)),
        "activation": draw(st.sampled_from(ACTIVATIONS)),
        "gated": gated,
        "bias": draw(st.booleans()),
        "residual": weights == 1 + gated and draw(st.booleans()),
        "layout": draw(st.sampled_from(["nt", "nt", "nn"])),
        "dtype": draw(st.sampled_from(["f16", "f32", *(["bf16"] if ON_GPU else [])])),
    }
    if weights == 1 and draw(st.booleans()):
        shape |= {"bias": True, "scale": True}
        shape |= {"activation": "relu", "residual_first": True} if shape["residual"] else {}
    return shape


def empty_calls(call):
    yield call._replace(input=call.input[:0], residual=call.residual[:0])


def huge_cases():
    """A weight, and then an input and a result, of over 2^31 elements."""
    if not ON_GPU:
        pytest.skip("every element is read, which takes the interpreter hours")
    large = torch.zeros(2**25 + 40, 64, dtype=torch.float16, device=WHERE)
    large[-1, -1], ones = 2, torch.ones(64, 64, dtype=torch.float16, device=WHERE)

    def check_ends_in(count):
        def check(result):
            assert (result.flatten()[-count:].tolist(), result.count_nonzero()) == ([2] * count, count)

        return check

    yield FusedCall(ones[:1], [large], []), check_ends_in(1)
    yield FusedCall(large, [ones], []), check_ends_in(64)
