"""The workers compile, and the process that times must find their binaries in Triton's cache."""

import triton
import triton.language as tl

from space.compat.triton_internals import helpers_hashed_first

STEP = tl.constexpr(3)


def key(helper_is_hashed):
    @triton.JITFunction
    def helper(x):
        return x + STEP

    @triton.JITFunction
    def kernel(x):
        tl.store(x, helper(1))

    if helper_is_hashed:
        assert helper.cache_key
    with helpers_hashed_first():
        return kernel.cache_key


def test_a_kernels_key_does_not_depend_on_what_was_hashed_before():
    assert key(helper_is_hashed=True) == key(helper_is_hashed=False)
