"""What the contract test needs of this operator."""

import pytest
import torch
from hypothesis import strategies as st

from tests.support import ON_GPU, WHERE
from tiletune.kernels.cached_attention.space import CachedCall

TYPICAL = {
    "batch": 2 if ON_GPU else 1, "heads": 4 if ON_GPU else 2, "key_heads": 2 if ON_GPU else 1,
    "keys": 1000 if ON_GPU else 16, "width": 16, "dtype": "f16", "mask": "additive", "shown": 75,
}  # fmt: skip
COMPILED = {
    "A100": "keys=16,width=8,mask=none",
    "RTX 4090": "keys=16,width=16,mask=none,rotary=false",
    "H100": "keys=16,width=16",
    "MI300X": "keys=16,width=16,mask=none",
}


@st.composite
def shapes(draw):
    key_heads = draw(st.integers(1, 5 if ON_GPU else 2))
    return {
        "batch": draw(st.integers(1, 5 if ON_GPU else 3 - key_heads)),
        "heads": key_heads * draw(st.sampled_from([1, 3, 4, 8, *([20] if ON_GPU else [])])),
        "key_heads": key_heads,
        "keys": draw(st.integers(1, 5000 if ON_GPU else 40)),
        "width": draw(st.sampled_from([5, 32, 64, 80, 128, 256])),
        "dtype": draw(st.sampled_from(["f32", "f16", *(["bf16"] if ON_GPU else [])])),
        "mask": draw(st.sampled_from(["bool", "additive", "none"])),
        "shown": draw(st.integers(1, 100)),
        "rotary": draw(st.booleans()),
    }


def empty_calls(call):
    no_tokens = {name: getattr(call, name)[:, :, :0] for name in ("query", "key", "value")}
    yield call._replace(**no_tokens, position=call.position[:0], mask=None)


def huge_cases():
    """Caches whose last head starts past element 2^31. The mask shows only the new token."""
    if not ON_GPU:
        pytest.skip("the interpreter takes minutes to read the mask")
    caches = [torch.zeros(1, 3, 2**23 + 64, 128, dtype=torch.float16, device=WHERE) for _ in range(2)]
    mask = torch.zeros(1, 1, 1, caches[0].shape[2], dtype=torch.bool, device=WHERE)
    mask[..., -3], new = True, caches[0].new_ones(1, 3, 1, 128)

    def check(results):
        assert results[0].eq(1).all() and all(each[:, :, -3].eq(1).all() for each in results[1:])

    yield CachedCall(new, new, new, *caches, torch.tensor([-3], device=WHERE), mask, None, None, 1.0), check
