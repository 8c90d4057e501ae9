"""Small real architectures: what the backend folds in each, and that the results are eager PyTorch's."""

import json
import threading

import pytest
import torch
import transformers
from torch.testing import assert_close

import tiletune
from benchmarks.whole.architectures import decode
from space import launcher
from tests.support import DEVICE, ON_GPU, WHERE, with_kernels
from tests.tiletune.backend.support import Compiled

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SMALL = {
    "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 1000,
    "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "initializer_range": 0.2,
}  # fmt: skip
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad(), torch.device(WHERE):
        yield


def small(family, kind=transformers.AutoModelForCausalLM, **sizes):
    config = transformers.AutoConfig.for_model(family, **SMALL | sizes)
    return disturbed(kind.from_config(config, attn_implementation="sdpa").eval())


def disturbed(model):
    """Norms and biases start as ones and zeros, which would hide a lost one."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter) / 4)
    return model


@pytest.mark.parametrize(
    ("family", "batch", "folded"),
    [
        ("llama", 3, ["rms 3", "1 residual", "rms 2 silu gated", "1 residual", "rms 1"]),
        ("gemma", 1, ["rms 3", "1 residual", "rms 2 gelu_tanh gated", "1 residual", "rms 1"]),
        ("phi3", 1, ["rms 1", "1 residual", "rms 2 silu gated", "1 residual", "rms 1"]),
        ("gpt2", 1, ["layer 1 bias", "1 bias residual", "layer 1 bias gelu_tanh", "1 bias residual", "layer 1"]),
    ],
)
def test_a_decoding_step(family, batch, folded):
    case = decode(family, SMALL, torch.float32, batch, at=5, of=32)
    disturbed(case.model)
    expected, model = case.step()(), Compiled(case.model)
    case.reset()
    (layer,) = case.inputs["past_key_values"].layers
    written = layer.keys.clone(), layer.values.clone()
    layer.keys[:, :, 5] = layer.values[:, :, 5] = 0
    assert_close((model(**case.inputs).logits, layer.keys, layer.values), (expected, *written), **CLOSE)
    assert [d.shape["rotary"] for d in tiletune.decisions() if d.op == "cached_attention"][-1] == (family != "gpt2")
    assert model.folded == folded
    assert [model.counts[name] for name in ("cached_attention", "addmm", "rsqrt")] == [1, 0, 0]
    assert model.counts["mm"] <= (family != "gpt2")  # some versions compute the rotation's angles by a product


def test_a_prompt_loses_its_fixed_mask_and_is_joined_only_on_sm_90():
    eager, tokens = small("llama"), torch.randint(1000, (1, 40))
    eager.to(torch.float16 if ON_GPU else torch.float32)  # a GPU has no fused attention for grouped heads in f32
    model = Compiled(eager)
    close = {"atol": 0.05, "rtol": 0.05} if ON_GPU else CLOSE
    assert_close(model(tokens, use_cache=False).logits, eager(tokens, use_cache=False).logits, **close)
    assert bool(model.folded) == (DEVICE.capability == 90) and not model.counts["where"]
    assert any("without the repeated heads and a fixed mask" in each.reason for each in tiletune.decisions())


def test_an_encoder_with_padding_and_many_rows():
    eager, tokens = small("bert", transformers.AutoModel), torch.randint(1000, (2, 20))
    mask, model = (torch.arange(20) < torch.tensor([[20], [7]])).long(), Compiled(eager)
    with tiletune.override("fused_linear", {"variant": "tiles"}, when={"m": 40}):
        assert_close(model(tokens, mask)[0], eager(tokens, mask)[0], **CLOSE)
    assert model.folded[:2] == ["3 bias", "1 bias gelu"]


def test_a_growing_cache_compiles_no_more_often_than_inductor_and_is_recorded_by_its_real_lengths(tmp_path):
    eager, tokens = small("llama"), torch.randint(1000, (1, 9))
    model, cache = Compiled(eager), transformers.DynamicCache()
    expected = eager(tokens).logits
    eager(tokens[:, :4], past_key_values=cache)
    for at in range(4, 8):
        assert_close(
            model(tokens[:, at : at + 1].clone(), past_key_values=cache).logits[:, 0], expected[:, at], **CLOSE
        )
    assert len(model.graphs) == 2 and model.counts["attention"] == 1
    with tiletune.record(tmp_path / "tasks.json"):
        model(tokens[:, 8:].clone(), past_key_values=cache)
    listed = json.loads((tmp_path / "tasks.json").read_text())["workloads"]
    assert [each["shape"]["keys"] for each in listed if each["op"] == "attention"] == [9]


def test_dynamic_shapes_from_the_first_call():
    eager, tokens = small("llama"), torch.randint(1000, (2, 9))
    model = Compiled(eager, dynamic=True)
    for length in (5, 9):
        part = tokens[:, :length].clone()
        assert_close(model(part, use_cache=False).logits, eager(part, use_cache=False).logits, **CLOSE)
    assert len(model.graphs) == 1 and "rms 2 silu gated" in model.folded


def test_inductor_calls_our_launchers_and_its_cache_serves_another_process(tmp_path):
    """By the installed name, and with all of Inductor."""
    program = """
import torch, tiletune
from torch._dynamo.utils import counters
from importlib import metadata
from tiletune.backend.compiler import compile_graph

where = "cuda" if torch.cuda.is_available() else "cpu"
installed = "tiletune" in metadata.entry_points(group="torch_dynamo_backends").names
model = torch.nn.Sequential(torch.nn.RMSNorm(32), torch.nn.Linear(32, 16), torch.nn.SiLU()).to(where)
fast = torch.compile(model, backend="tiletune" if installed else compile_graph, mode="reduce-overhead")
with torch.no_grad():
    for rows in (2, 2, 2, 3, 5, 40):
        x = torch.randn(rows, 32, device=where)
        torch.testing.assert_close(fast(x), model(x))
        model[1].weight.mul_(1.5)
print(counters["inductor"]["fxgraph_cache_hit"], sorted({each.shape["m"] for each in tiletune.decisions()}))
"""
    runs = [with_kernels("-c", program, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout.strip() for _ in range(2)]
    assert runs == ["0 [2, 3, 5, 40]", "2 [2, 3, 5, 40]"]


@pytest.mark.gpu
def test_generate_with_cuda_graphs():
    from tiletune.backend.compiler import compile_graph

    model, tokens = small("llama", num_hidden_layers=2), torch.randint(1, 1000, (2, 7))
    mask = (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 12, "do_sample": False}
    config = transformers.CompileConfig(backend=compile_graph)
    ours = model.generate(tokens, **options, cache_implementation="static", compile_config=config)
    assert torch.equal(ours, model.generate(tokens, **options))
    assert {each.op for each in tiletune.decisions() if each.config} == {"fused_linear", "cached_attention"}


def test_the_kernels_that_will_run_are_compiled_beside_inductor(monkeypatch):
    made, make_launcher = {True: [], False: []}, launcher.make_launcher

    def noting(plan, described, *rest, **options):
        made[threading.current_thread() is threading.main_thread()].append((described, plan.launches[0].options))
        return make_launcher(plan, described, *rest, **options)

    monkeypatch.setattr(launcher, "make_launcher", noting)
    layer, x = torch.nn.Sequential(torch.nn.RMSNorm(40), torch.nn.Linear(40, 24)), torch.randn(2, 40)
    assert_close(Compiled(layer)(x), layer(x), **CLOSE)
    assert made[True] == made[False] != []
