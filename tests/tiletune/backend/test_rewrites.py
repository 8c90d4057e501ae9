"""Each pattern that the backend takes, and the near misses that it must leave as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tiletune
from tests.support import WHERE
from tests.tiletune.backend.support import Compiled


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, device=WHERE)


def checked(function, *args, tolerance=1e-4, **options):
    model = Compiled(function, **options)
    assert_close(model(*args), function(*args), atol=tolerance, rtol=tolerance, check_stride=True)
    return model


def reasons():
    return " ".join(each.reason for each in tiletune.decisions())


def rms(x, dim=-1):
    return x * torch.rsqrt((x * x).mean(dim, keepdim=True) + 0.5)


def each_on_its_own_input(cases, tolerance=1e-4):
    """One graph for all cases, as compiling is what takes the time."""
    inputs = [randn(16, 16) for _ in cases]
    weights = [randn(16, 16) / 4 for _ in "ab"]
    return checked(
        lambda xs, *rest: [case(x, *rest) for case, x in zip(cases, xs, strict=True)],
        inputs,
        *weights,
        randn(16),
        tolerance=tolerance,
    )


def test_activations_are_known_by_their_values():
    spellings = [
        (lambda y: y * torch.sigmoid(y), "silu"),
        (lambda y: y / (1 + torch.exp(-y)), "silu"),
        (lambda y: 0.5 * y * (1 + torch.tanh(y * 0.7978845608 * (1 + 0.044715 * y * y))), "gelu_tanh"),
        (lambda y: F.gelu(y.double()).float(), "gelu"),
        (lambda y: F.relu(y) ** 2, "relu2"),
        (lambda y: F.relu(y) * 2, "relu"),
        (lambda y: y * torch.sigmoid(1.702 * y), ""),
        (lambda y: F.relu(y) - F.relu(y - 1e5), ""),
        (lambda y: F.relu6(y), ""),
        (lambda y: F.relu(y.half()).float(), ""),
    ]
    # Inductor may skip the last one's rounding.
    model = each_on_its_own_input([lambda x, w, *_, f=f: f(x @ w.T) for f, _ in spellings], tolerance=1e-3)
    assert model.folded == [f"1 {name}".strip() for _, name in spellings]


def test_norms_and_their_near_misses():
    cases = [
        (lambda x, g: rms(x) * g, "rms"),
        (lambda x, g: (1 + g) * rms(x), "rms"),
        (lambda x, g: F.rms_norm(x, [16]), "rms"),
        (lambda x, g: F.layer_norm(x, [16], None, g), "layer"),
        (lambda x, g: rms(x, 0) * g, ""),
        (lambda x, g: rms(x) * g[:, None], ""),
        (lambda x, g: rms(x) + g, ""),
        (lambda x, g: x * torch.rsqrt((x * x).mean(-1) + 0.5), ""),
        (lambda x, g: x * torch.rsqrt((x * x.abs()).mean(-1, keepdim=True) + 9), ""),
        (lambda x, g: F.layer_norm(x, [16, 16]), ""),
        (lambda x, g: (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + 0.5), ""),
    ]
    model = each_on_its_own_input([lambda x, w, _, g, f=f: f(x, g) @ w.T for f, _ in cases])
    assert model.folded == [f"{name} 1".strip() for _, name in cases]


def test_a_value_that_is_used_elsewhere_is_still_computed():
    def gate_is_returned(x, w, u, g):
        return (gate := F.silu(x @ w.T)) * (x @ u.T), gate

    def norm_is_returned(x, w, u, g):
        return (normalised := rms(x)) @ w.T, normalised

    def product_is_returned(x, w, u, g):
        return (y := x @ w.T) + x, F.relu(y)

    model = each_on_its_own_input([gate_is_returned, norm_is_returned, product_is_returned])
    assert model.folded == ["1 silu", "1", "1", "1"]


def test_products_that_need_each_other_or_broadcast():
    cases = [
        lambda x, w, u, g: x @ w.T + (x @ u.T) @ w.T * 0.5,  # as a LoRA adapter
        lambda x, w, u, g: x @ (x @ w.T).T,
        lambda x, w, u, g: F.silu(y := x @ w.T) * (x @ y.T),
        lambda x, w, u, g: x @ w.T + g[:, None],
        lambda x, w, u, g: torch.add(x @ w.T, x, alpha=2),
        lambda x, w, u, g: torch.addmm(g, x, w, beta=2),
        lambda x, w, u, g: (x @ w.T).view(16, 1, 16) * (x @ u.T),
        lambda x, w, u, g: (x @ w.T).T + x,
        lambda x, w, u, g: (x @ w).chunk(2, -1),
    ]
    assert each_on_its_own_input(cases).folded[:2] == ["2", "1"]


def test_autocast_and_hooks():
    model = torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.Linear(16, 16), torch.nn.GELU()).to(WHERE)
    model[1].register_forward_hook(lambda module, args, result: result * 3)
    with torch.no_grad(), torch.autocast(WHERE.type, torch.float16):
        assert checked(lambda x: model(x) + x, randn(2, 16), tolerance=1e-2).folded == ["1 bias"]


def test_training_is_left_to_inductor_with_the_reason():
    def loss(x, w):
        frozen = F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
        return (F.silu(frozen @ w.T) @ w).sum()

    x, w = randn(2, 16), (randn(16, 16) / 4).requires_grad_()
    model = Compiled(loss)
    assert_close(torch.autograd.grad(model(x, w), w), torch.autograd.grad(loss(x, w), w), atol=1e-3, rtol=1e-3)
    assert "the graph computes gradients" in reasons() and not any(each.config for each in tiletune.decisions())


def test_overrides_and_the_mode(monkeypatch):
    args = randn(1, 32), randn(16, 32)
    with tiletune.override("fused_linear", "torch"):
        assert not checked(F.linear, *args).folded
    model = checked(F.linear, *args, inductor=True)
    for config in ({"BLOCK_N": 1}, "torch"):  # once compiled, an override still reaches the call
        with tiletune.override("fused_linear", config):
            assert_close(model(*args), F.linear(*args))
        assert tiletune.decisions()[-1].source == "override"
    model(*args)
    assert tiletune.decisions()[-1].source != "override"
    monkeypatch.setenv("TILETUNE_MODE", "off")
    assert not checked(F.linear, *args).folded


def test_attention_with_masks_and_repeated_heads():
    def attend(q, k, v, mask):
        repeated = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        tiled = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)  # another order of heads
        window = torch.ones(2, 8, dtype=torch.bool, device=q.device).triu(3)
        return [
            F.scaled_dot_product_attention(q, *repeated, mask),
            F.scaled_dot_product_attention(q, *tiled, mask[0, 0], scale=0.1).transpose(1, 2),
            F.scaled_dot_product_attention(q, k, v, window, enable_gqa=True),
            F.scaled_dot_product_attention(q, *repeated, is_causal=True),
        ]

    mask = randn(2, 1, 2, 8) > 0
    mask[0, 0, 0] = False
    model = checked(attend, randn(2, 2, 4, 16).transpose(1, 2), randn(2, 2, 8, 16), randn(2, 2, 8, 16), mask)
    assert model.counts["attention"] == 4
    assert {each.shape["key_heads"] for each in tiletune.decisions()} == {2, 4}


def test_a_mask_in_a_wider_type_is_not_rounded():
    q, k, mask = randn(1, 1, 1, 16).half(), randn(1, 1, 8, 16).half(), 4096 + randn(1, 1, 1, 8)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not checked(F.scaled_dot_product_attention, q, k, k, mask, tolerance=1e-2).counts["attention"]


def test_a_loop_over_tables_is_one_launch():
    def pool(tables, indices, offsets):
        results = [
            F.embedding_bag(each, table, offsets, mode="sum") for each, table in zip(indices, tables, strict=True)
        ]
        square = [F.embedding_bag(indices[0].view(3, -1), table) for table in tables[:2]]
        padded = F.embedding_bag(indices[0], tables[0], offsets, mode="sum", padding_idx=1)
        return torch.cat([padded, *results], 1), results[1], square[0] + square[1]

    tables, offsets = [randn(9, width) for width in (8, 8, 4)], torch.tensor([0, 2, 2], device=WHERE)
    indices = [torch.randint(9, (count,), device=WHERE) for count in (6, 3, 7)]
    counts = checked(pool, tables, indices, offsets).counts
    assert (counts["embedding_bags"], counts["embedding_bag"], counts["iota"]) == (2, 1, 0)


def test_single_operations_are_ours_only_where_that_pays():
    def several(x, image):
        return x.cumsum(1), x.cummax(0)[0], x.cummin(0), F.max_pool2d(image, 3, 2, 1), x @ x.T

    args = randn(40, 24), randn(1, 4, 8, 8).to(memory_format=torch.channels_last)
    names = "scan", "max_pool2d", "matmul"
    assert [checked(several, *args).counts[name] for name in names] == [0, 0, 0]
    assert "Inductor can fuse it" in reasons() and "tiletune tune --op matmul" in reasons()
    with (
        tiletune.override("scan", {"num_warps": 1}),
        tiletune.override("max_pool2d", {"num_warps": 4}),
        tiletune.override("matmul", {"variant": "plain"}),
    ):
        counts = checked(several, *args).counts
    assert [counts[name] for name in names] == [2, 1, 1]


def test_sizes_that_change_compile_once():
    def layer(x, w, u):
        return F.silu(rms(x) @ w.T) * (rms(x) @ u.T) + x

    weights = randn(16, 16), randn(16, 16)
    for weight in weights:
        torch._dynamo.mark_static(weight)
    model = Compiled(layer, dynamic=True)
    for x in (randn(2, 3, 16), randn(4, 5, 16), randn(7, 9, 16)):
        assert_close(model(x, *weights), layer(x, *weights), atol=1e-4, rtol=1e-4)
    assert len(model.graphs) == 1 and model.folded


def test_with_dynamic_sizes_a_norm_is_folded_and_guards_its_eps():
    def layer(x, eps):
        return (x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()) @ weight.T

    weight, model = torch.nn.Parameter(randn(16, 16), requires_grad=False), Compiled(layer, dynamic=True)
    for rows, eps, graphs in ((3, 0.5, 1), (5, 0.5, 1), (5, 3.0, 2)):
        assert_close(model(x := randn(rows, 16), eps), layer(x, eps), atol=1e-4, rtol=1e-4)
        assert (len(model.graphs), model.folded) == (graphs, ["rms 1"])


def test_a_convolution_of_one_pixel_takes_its_batch_norm_and_residual():
    def images(channels):
        return randn(2, channels, 5, 4).half().contiguous(memory_format=torch.channels_last)

    norm, weight = torch.nn.BatchNorm2d(8).to(WHERE).half().eval().requires_grad_(False), randn(8, 16, 1, 1).half() / 4
    for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        each.uniform_(0.5, 2)
    factors, wide = randn(8, 1, 1).half(), randn(8, 16, 3, 3).half() / 12

    def model(inputs, skip):
        a, b, c, d, e, f, g, h, i = inputs
        taken = F.relu(norm(F.conv2d(a, weight)) + skip), F.silu(norm(F.conv2d(b, weight, norm.bias)))
        taken += F.conv2d(c, weight) * factors, (F.conv2d(d, weight) - factors).relu().contiguous()
        shared = F.conv2d(g, weight)
        left = factors - F.conv2d(e, weight), norm(F.conv2d(f, weight, stride=2)), shared * shared.mean((0, 2, 3), True)
        left += (F.hardswish(norm(F.conv2d(i, weight))), F.relu6(norm(F.conv2d(i, weight * 2))))
        return *taken, *left, F.adaptive_avg_pool2d(norm(F.conv2d(h, wide)), 1)

    with tiletune.override("fused_linear", {"variant": "tiles"}):
        compiled = checked(model, [images(16) for _ in range(9)], images(8), tolerance=2e-2)
    assert compiled.folded == ["1 bias relu residual", "1 bias silu", "1 bias", "1 bias relu"]
    assert compiled.counts["convolution"] == 6


def test_a_transposed_residual_keeps_the_layout_of_what_follows():
    model = checked(lambda x, w, skip: (skip.t() + F.linear(x, w)).sin(), randn(4, 16), randn(8, 16), randn(8, 4))
    assert model.folded == ["1 residual"]
