"""cached_attention against the separate steps, where positions, masks and angles are unusual."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import tiletune
from space.device import find_device
from space.plan import describe
from space.registry import find_operator
from tests.support import ON_GPU, WHERE, overridden

OP, KEYS = find_operator("cached_attention"), 40
ONE, SPLIT = {"BLOCK": 32, "SPLITS": 1}, {"BLOCK": 16, "SPLITS": 2}


def arguments(position=17, batch=1, heads=2, rotated=16, **changes):
    """The new token's tensors are parts of one product's result."""
    rng = torch.Generator().manual_seed(0)

    def random(*sizes):
        return torch.randn(*sizes, generator=rng).to(WHERE)

    query, key, value = random(batch, 1, heads + 2, 16).transpose(1, 2).split([heads, 1, 1], 1)
    given = {"query": query, "key": key, "value": value, "position": torch.tensor([position], device=WHERE)}
    given |= {"key_cache": random(batch, 1, KEYS, 16), "value_cache": random(batch, 1, KEYS, 16), "attn_mask": None}
    return given | {"cos": random(batch, 1, 1, rotated), "sin": random(batch, 1, 1, rotated)} | changes


def in_steps(query, key, value, key_cache, value_cache, position, attn_mask, cos, sin):
    def rotated(x):
        first, second, rest = x.tensor_split([cos.shape[3] // 2, cos.shape[3]], 3)
        return torch.cat([torch.cat([first, second], 3) * cos + torch.cat([-second, first], 3) * sin, rest], 3)

    key_cache[:, :, position], value_cache[:, :, position] = rotated(key), value
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(
            rotated(query), key_cache, value_cache, attn_mask, enable_gqa=True
        )


def assert_as_in_steps(config, **options):
    ours, theirs = arguments(**options), arguments(**options)
    for cache in ("key_cache", "value_cache"):  # the row that is replaced must not be read
        ours[cache][:, :, ours["position"]] = math.nan
    assert_close(overridden("cached_attention", config)(**ours), in_steps(**theirs), atol=1e-4, rtol=1e-4)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "options", [{"position": 0}, {"position": -1}, {"rotated": 6, "batch": 2}, {"heads": 71}], ids=str
)
def test_positions_partial_rotation_and_several_tiles(options):
    assert_as_in_steps(SPLIT, **options)


@pytest.mark.parametrize("config", [ONE, SPLIT], ids=["one", "split"])
@pytest.mark.parametrize("hiding", [None, torch.finfo(torch.float32).min])
def test_the_mask_applies_to_the_new_token(hiding, config):
    """One head sees only that token, one only older ones, and one nothing."""
    at = torch.arange(KEYS, device=WHERE)
    shown = torch.stack([at == 17, at < 17, at < 0])[None, :, None]
    assert_as_in_steps(config, heads=3, attn_mask=shown if hiding is None else torch.where(shown, 0.0, hiding))


@pytest.mark.skipif(ON_GPU, reason="a device assertion ends the process's use of the GPU")
@pytest.mark.parametrize("position", [KEYS, -KEYS - 1, 2**32 + 1])
def test_a_position_outside_the_cache_is_an_error_and_writes_nothing(position):
    from space.launcher import make_launcher
    from tests.support import DEVICE

    memory = torch.zeros(2, 1, 1, 3 * KEYS, 16)
    given = arguments(position, key_cache=memory[0, ..., KEYS:-KEYS, :], value_cache=memory[1, ..., KEYS:-KEYS, :])
    with pytest.raises(IndexError, match="outside a cache of 40"):
        overridden("cached_attention", ONE)(**given)
    described = describe(call := OP.frontend.entries["cached_attention"].bind(**given))
    plan = OP.plan(described, SPLIT | {"LOOK": 4, "num_warps": 4}, DEVICE)
    make_launcher(plan, described, WHERE)(call)  # the interpreter skips the assertion
    assert not memory.any()


def test_several_tokens_go_to_pytorch_and_half_of_the_angles_is_an_error():
    def two_tokens():
        given = arguments()
        given |= {name: given[name].repeat(1, 1, 2, 1) for name in ("query", "key", "value")}
        return given | {"position": torch.tensor([3, 4], device=WHERE)}

    assert_close(tiletune.cached_attention(**two_tokens()), in_steps(**two_tokens()))
    assert "one token" in tiletune.decisions()[-1].reason
    with pytest.raises(ValueError, match="both cos and sin"):
        tiletune.cached_attention(**arguments(sin=None))


@pytest.mark.parametrize(("gpu", "dependent"), [("H200", True), ("A100", False), ("MI300X", False)])
def test_launches_are_dependent_just_where_the_kernels_wait(gpu, dependent):
    workload, device = OP.workload({}), find_device(gpu)
    launches = OP.plan(OP.describe(workload), OP.default(workload, device), device).launches
    assert [(each.options.get("launch_pdl", False), each.args["OVERLAP"]) for each in launches] == [
        (dependent,) * 2
    ] * 2
