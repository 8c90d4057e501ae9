"""Which rotations and writes to a cache are folded into attention, and that results and caches stay eager's."""

import json
from unittest import mock

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch.nn import functional
from torch.testing import assert_close

import tiletune
from tests.support import WHERE
from tests.tiletune.backend.support import Compiled


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), torch.device(WHERE):
        yield


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def partial(x, cos, sin):
    return torch.cat([halves(x[..., :8], cos[..., :8], sin[..., :8]), x[..., 8:]], -1)


def before_the_transpose(x, cos, sin):
    return halves(x.transpose(1, 2), cos, sin).transpose(1, 2)


def backwards(x, cos, sin):
    return x * cos + torch.cat([x[..., 8:], -x[..., :8]], -1) * sin


def interleaved(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def by_head(x, cos, sin):
    return halves(x, cos * x[..., :1], sin)


def step(rotate=halves):
    def run(query, key, value, keys, values, position, cos, sin):
        keys[:, :, position] = rotate(key, cos, sin)
        values.index_copy_(2, position, value)
        return functional.scaled_dot_product_attention(rotate(query, cos, sin), keys, values, enable_gqa=True)

    return run


def inputs(position=3, keys=12):
    torch.manual_seed(position)
    sizes = (2, 1), (1, 1), (1, 1), (1, keys), (1, keys)
    return [*(torch.randn(1, *each, 16) for each in sizes), torch.tensor([position]), *torch.randn(2, 16).unbind()]


def compared(function, calls=({},), **options):
    """Gives the compiled function."""
    compiled = Compiled(function, **options)
    for changes in calls:
        ours, theirs = inputs(**changes), inputs(**changes)
        assert_close((compiled(*ours), ours), (function(*theirs), theirs), atol=1e-4, rtol=1e-4)
    return compiled


@pytest.mark.parametrize(
    ("rotate", "folded"),
    [(partial, True), (before_the_transpose, True), (backwards, False), (interleaved, False), (by_head, False)],
)
def test_the_write_is_folded_with_any_rotation_and_only_the_usual_rotation_is(rotate, folded):
    counts = compared(step(rotate)).counts
    assert (counts["cached_attention"], counts["index_put"], not counts["neg"]) == (1, 0, folded)
    assert tiletune.decisions()[-1].shape["rotary"] == folded


def test_others_may_read_the_cache_before_and_after():
    def function(query, key, value, keys, values, *others):
        old = keys * 2
        first = step()(query, key, value, keys, values, *others)
        return functional.scaled_dot_product_attention(first, keys, values, enable_gqa=True), old + values

    counts = compared(function).counts
    assert (counts["cached_attention"], counts["attention"]) == (1, 1)


def test_a_query_that_needs_the_new_cache_is_not_folded():
    def function(query, key, value, keys, values, position, cos, sin):
        keys[:, :, position], values[:, :, position] = key, value
        return functional.scaled_dot_product_attention(query + keys[:, :, 3:4], keys, values, enable_gqa=True)

    counts = compared(function).counts
    assert (counts["cached_attention"], counts["attention"]) == (0, 1)


@pytest.mark.parametrize(("name", "config"), [("cached_attention", "torch"), ("attention", {"SPLITS": 1})])
def test_an_override_gives_the_unfolded_attention_back(name, config):
    with tiletune.override(name, config):
        counts = compared(step()).counts
    assert (counts["cached_attention"], counts["attention"], counts["index_put"]) == (0, 1, 2)


def test_inductor_copies_no_cache_and_knows_that_both_change(tmp_path):
    seen, codegen = [], GraphLowering.codegen

    def noting(graph):
        code = codegen(graph)
        seen.append((code[0].value.partition("def call(")[2].partition("return")[0], len(graph.mutated_input_idxs)))
        return code

    with mock.patch.object(GraphLowering, "codegen", noting), torch._inductor.config.patch(fx_graph_cache=False):
        compiled = compared(step(), [{"position": 3}, {"position": 11}], inductor=True)
    ((code, mutated),) = seen
    assert mutated == 2 and "cached_attention_buf" in code and "empty_strided" not in code and "fused" not in code
    with tiletune.record(tmp_path / "tasks.json"):
        compiled(*inputs())
    (listed,) = json.loads((tmp_path / "tasks.json").read_text())["workloads"]
    assert (listed["op"], listed["shape"]["keys"]) == ("cached_attention", 12)
