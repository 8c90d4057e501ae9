"""attention against PyTorch's, where masks and layouts are unusual."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import tiletune
from space.device import find_device
from space.errors import InputError
from space.plan import Size, Spec, example_of
from space.registry import find_operator
from space.task import parse_workload
from tests.support import WHERE, compiled, overridden

OP, KEYS = find_operator("attention"), 70
ONE, SPLIT = {"BLOCK": 32, "SPLITS": 1}, {"BLOCK": 32, "SPLITS": 2}


def tensors(queries=3, keys=KEYS, batch=2, dtype=torch.float32):
    """Laid out as a model's projections leave them, with the heads side by side."""
    rng = torch.Generator().manual_seed(0)
    sizes = (queries, 4), (keys, 2), (keys, 2)
    return [torch.randn(batch, *each, 16, generator=rng).to(WHERE, dtype).transpose(1, 2) for each in sizes]


def expected(query, key, value, mask=None, **options):
    """By the back end that defines the results."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)


def ours(config, *args, **options):
    return overridden("attention", config)(*args, enable_gqa=True, **options)


def seen(pattern):
    at, query = torch.arange(KEYS, device=WHERE), torch.arange(3, device=WHERE)[:, None]
    if pattern == "window":
        return (at < 2) | ((at > 63 + query) & (at <= 66 + query))
    if pattern == "left padding":
        return torch.stack([at >= 0, at >= 66])[:, None, None].expand(2, 4, 3, KEYS)
    if pattern == "hidden row":
        return at < 5 * query
    return (at // 18 == torch.arange(4, device=WHERE)[:, None])[:, None]


@pytest.mark.parametrize("config", [ONE, SPLIT], ids=["one", "split"])
@pytest.mark.parametrize("hiding", [None, -math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("pattern", ["window", "left padding", "hidden row", "by head"])
def test_masks(pattern, hiding, config):
    mask = seen(pattern) if hiding is None else torch.where(seen(pattern), 0.0, hiding)
    args = *tensors(batch=len(mask) if mask.ndim == 4 else 1), mask
    assert_close(ours(config, *args), expected(*args))


@pytest.mark.parametrize("hiding", [None, -math.inf, torch.finfo(torch.float16).min])
def test_hidden_blocks_are_not_read_however_far_the_first_shown_key_is(hiding):
    query, key, value = tensors(queries=1, keys=1100, batch=1, dtype=torch.float16)
    shown = torch.zeros(1, 1100, dtype=torch.bool, device=WHERE)
    shown[0, 1030] = shown[0, 1099] = True
    mask = shown if hiding is None else torch.where(shown, 0.0, hiding).half()
    right = expected(query, key, value, mask)
    key[:, :, :1024] = value[:, :, :1024] = math.nan
    assert_close(ours({"BLOCK": 64, "SPLITS": 1}, query, key, value, mask), right, atol=2e-3, rtol=2e-3)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("config", [ONE, SPLIT], ids=["one", "split"])
def test_a_nan_reaches_the_rows_that_it_does_in_pytorch(config):
    query, key, value = tensors()
    mask = torch.zeros(2, 4, 3, KEYS, device=WHERE)
    mask[1, 2, 0, 32:] = -math.inf
    query[0, 0, 1, 2] = key[0, 1, 40, 0] = value[1, 0, 69, 3] = mask[1, 2, 0, 50] = math.nan
    assert_close(ours(config, query, key, value, mask), expected(query, key, value, mask), equal_nan=True)


def test_causal_with_a_scale():
    options = {"is_causal": True, "scale": 2.0}
    assert_close(ours(SPLIT, *tensors(), **options), expected(*tensors(), **options), atol=1e-4, rtol=1e-4)


def test_autocast_and_compile():
    args = *tensors(batch=1), torch.where(seen("window"), 0.0, -math.inf)
    with torch.autocast(WHERE.type, torch.float16):
        assert_close(ours(ONE, *args), expected(*args), atol=4e-3, rtol=4e-3)
    function = compiled(lambda *args: tiletune.attention(*args, enable_gqa=True))
    for keys in (40, KEYS):
        assert_close(overridden("attention", ONE, function)(*tensors(keys=keys)), expected(*tensors(keys=keys)))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda q, k, v: (q.repeat(1, 1, 6, 1), k, v), "over 16 queries"),
        (lambda q, k, v: (q, k, v, None, 1.0), "dropout"),
        (lambda q, k, v: (q.requires_grad_(), k, v), "gradients"),
        (lambda q, k, v: (q, k, v[..., :8]), "same sizes"),
        (lambda q, k, v: (q[0], k[0], v[0]), "4 dimensions"),
        (lambda q, k, v: (q.double(), k.double(), v.double()), "not all f32"),
        (lambda q, k, v: (q, k, v, q.new_zeros(3, 1)), "an entry for each key"),
    ],
)
def test_what_is_not_covered_goes_to_pytorch_with_the_reason(change, why):
    args = change(*tensors())
    theirs = functional.scaled_dot_product_attention(*args, enable_gqa=True)
    assert_close(tiletune.attention(*args, enable_gqa=True), theirs, equal_nan=True)
    assert why in tiletune.decisions()[-1].reason


def test_bad_input_is_an_error():
    with pytest.raises(RuntimeError):
        tiletune.attention(*tensors())
    with pytest.raises(RuntimeError):
        tiletune.attention(*tensors(), seen("window")[:2], enable_gqa=True)
    with pytest.raises(InputError, match="multiple of key_heads"):
        parse_workload(OP, "heads=9")


@pytest.mark.parametrize("gpu", ["H200", "RTX 4090", "MI300X"])
def test_every_shape_has_a_default(gpu):
    for queries, keys, width, dtype in itertools.product((1, 16), (1, 9000), (1, 32, 128, 256), ("f16", "f32")):
        workload = OP.workload({"queries": queries, "keys": keys, "width": width, "dtype": dtype})
        assert OP.default(workload, find_device(gpu)) in OP.space(workload, find_device(gpu))


def test_one_plan_serves_any_number_of_keys_with_the_widest_loads():
    workload, device = parse_workload(OP, "keys=1001"), find_device("H100")
    call, keys, config = OP.describe(workload), Size("keys", 1001), OP.default(workload, device)
    free = call._replace(
        key=Spec("key", (1, 8, keys, 64), "bfloat16", (keys * 512, keys * 64, 64, 1)),
        value=replace(call.value, shape=(1, 8, keys, 64)),
        mask=replace(call.mask, shape=(1, 1, 1, keys)),
    )
    launch, fixed = (OP.plan(each, config, device).launches[0] for each in (free, call))
    for name, value in launch.args.items():
        assert isinstance(value, Spec) or example_of(value) == fixed.args[name]
        assert not (name.isupper() and isinstance(value, Size))
    assert launch.args["VECTOR"] == 8 and launch.args["keys"] is keys


@pytest.mark.parametrize(
    ("batch", "gpu", "resident"), [(1, "H200", [1, 1]), (8, "H200", [2, 2]), (9, "H200", [0, 0]), (1, "A100", [0, 0])]
)
def test_only_a_small_dependent_launch_limits_its_shared_memory(batch, gpu, resident):
    workload, device = parse_workload(OP, f"batch={batch},heads=32,key_heads=8,keys=1024"), find_device(gpu)
    config = OP.space(workload, device).nearest_valid({"BLOCK": 64, "SPLITS": 4})
    assert [launch.resident for launch in OP.plan_for(workload, config, device).launches] == resident
