"""`load_gguf`, against the models that its files were written from."""

import itertools
import re
import runpy
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from torch._inductor import compile_fx

import tiletune
from benchmarks import raw
from benchmarks.figures import quantized
from benchmarks.gguf_models.__main__ import summary
from benchmarks.gguf_models.files import write_file
from search.command.file import read_command
from space.errors import InputError
from space.task import parse_workload
from tests.kernels.quant_linear.samples import random_blocks
from tests.support import ON_GPU, ROOT, WHERE, command_json, compiled
from tests.tiletune.backend.support import Compiled
from tests.tiletune.loader.files import CASES, TOKENS, tiny
from tiletune.kernels.quant_linear.layout import BLOCKS
from tiletune.loader import load
from tiletune.loader.layers import QuantEmbedding, QuantMatrix

PROMPT = torch.randint(len(TOKENS), (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The interpreter takes seconds for a model, so off a GPU only one test runs the kernel."""
    if not ON_GPU:
        monkeypatch.setenv("TILETUNE_MODE", "off")
    return tmp_path / "model.gguf"


def loaded(path):
    return tiletune.load_gguf(path, device=WHERE, dtype=torch.float32)


def error(ours, expected):
    return float((ours.float().cpu() - expected).norm() / expected.norm())


def assert_same_logits(model, original, tokens=PROMPT, limit=1e-2 if ON_GPU else 1e-3):
    positions = torch.arange(tokens.shape[1]).expand_as(tokens) + 3000
    positions[:, 0] = 0  # a rotation shows only in the distance between two tokens
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
    assert error(model(**{k: v.to(WHERE) for k, v in inputs.items()}).logits, original(**inputs).logits) < limit


@pytest.mark.parametrize("case", CASES)
def test_a_family_has_the_logits_of_its_original(path, case):
    original = tiny(path, case, kinds=["F32" if "27b" in case else "Q8_0"])
    assert_same_logits(loaded(path), original)


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")
@pytest.mark.parametrize("case", CASES)
def test_a_family_has_the_logits_of_llama_cpp(path, case):
    """In f32, so that llama.cpp's own rounding hides nothing."""
    tiny(path, case, kinds=["F32"])
    prompt = "".join(np.random.default_rng(0).choice(list("abcdefg hijklmn"), 100 if "27b" in case else 1000))
    options = ["--save-logits", "--logits-output-dir", path.parent, "-t", "1", "-fa", "off"]
    options += ["-ctk", "f32", "-ctv", "f32"]
    subprocess.run(["llama-debug", "-m", path, "-p", prompt, *options], check=True, capture_output=True)
    tokens = torch.tensor(np.fromfile(path.with_name("llamacpp-model-tokens.bin"), np.int32), device=WHERE)
    expected = torch.tensor(np.fromfile(path.with_name("llamacpp-model.bin"), np.float32))
    assert error(loaded(path)(tokens[None]).logits[0, -1], expected) < 2e-3


def test_every_format_stays_as_small_as_in_the_file(path):
    for first in range(0, len(formats := list(BLOCKS)), 4):  # a file has eight matrices
        sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
        original = tiny(path, sizes=sizes, kinds=formats[first:] + formats[:first])
        with warnings.catch_warnings(action="error", category=UserWarning):
            model = loaded(path).to(WHERE)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.get_memory_footprint() < 1.02 * path.stat().st_size
        assert torch.equal(model.model.embed_tokens(PROMPT.to(WHERE)).cpu(), original.model.embed_tokens(PROMPT))
        assert_same_logits(model, original)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_by_argument_or_by_conversion(path, dtype):
    original = tiny(path, "gemma3")
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = tiletune.load_gguf(str(path), WHERE, dtype)
    assert any("overflow f16" in str(each.message) for each in caught) == (dtype == torch.float16)
    assert_same_logits(model, original, limit=0.1)
    assert loaded(path).to(dtype)(PROMPT.to(WHERE)).logits.dtype == model.dtype == dtype


def test_other_types_are_dequantized_and_named_with_their_cost(path):
    original = tiny(path, "gemma", {"hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 256},
                    kinds=["TQ2_0", "F32", "BF16"])  # fmt: skip
    with pytest.warns(UserWarning) as caught:
        model = loaded(path)
    ternary, brain = (str(each.message) for each in caught)
    assert "no TQ2_0" in ternary and "5 of token_embd, attn_v, ffn_up, attn_k, ffn_gate" in ternary
    assert "0.9 MB in place of 0.1 MB" in ternary and "2.0 times" in brain
    assert_same_logits(model, original)


def test_a_split_file_generates_as_its_original_and_stops_at_a_turns_end(path):
    original = tiny(path, "qwen3", split_max_tensors=10, small_first_shard=True)
    model, options = loaded(path.with_name("model-00003-of-00004.gguf")), {"max_new_tokens": 4}
    assert model.generation_config.eos_token_id == [TOKENS.index("</s>"), TOKENS.index("<|im_end|>")]
    expected = original.generate(PROMPT, **options)
    assert torch.equal(model.generate(PROMPT.to(WHERE), cache_implementation="static", **options).cpu(), expected)
    with pytest.raises(tiletune.TiletuneError, match="Keep the GGUF file"):
        model.save_pretrained(path.parent)
    shutil.copy(path.with_name("model-00003-of-00004.gguf"), path.with_name("model-00002-of-00004.gguf"))
    with pytest.raises(InputError, match="is not part 2 of 4"):
        loaded(path.with_name("model-00001-of-00004.gguf"))


def test_the_backend_makes_four_launches_of_a_layers_products(tmp_path):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    original = tiny(path := tmp_path / "model.gguf", sizes=sizes, kinds=["Q8_0", "Q5_0", "Q4_1"])
    watched = Compiled(None)
    with mock.patch.object(compile_fx, "compile_fx_inner", watched._compile):
        decoder = tiletune.Decoder(tiletune.load_gguf(path, WHERE, torch.float16), 4)
    assert error(decoder(3), original(torch.tensor([[3]])).logits[0, 0]) < 1e-2
    assert watched.folded == ["rms 3", "1 residual", "rms 2 silu gated", "1 residual", "rms 1"]
    assert (len(watched.graphs), watched.counts["cached_attention"], watched.counts["index_put"]) == (1, 1, 0)
    assert {each.config["variant"] for each in tiletune.decisions() if "quant" in each.op} == {"direct"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"rope.scaling.type": "longrope"}}, "llama.rope.scaling.type to 'longrope'"),
        ({"fields": {"rope.dimension_count": 16}}, "llama.rope.dimension_count to 16"),
        ({"fields": {"expert_count": 8}}, "llama.expert_count to 8"),
        ({"fields": {"attention.causal": False}}, "llama.attention.causal to False"),
        ({"fields": {"attention.head_count": 0}}, "llama.attention.head_count to 0"),
        ({"fields": {"attention.head_count_kv": [2, 1]}}, r"head_count_kv to \[2, 1\]"),
        ({"fields": {"a_later_invention": 1.5}}, "a_later_invention to 1.5"),
        ({"fields": {"embedding_length": None}}, "lacks the setting llama.embedding_length"),
        ({"fields": {"block_count": 2**31}}, "most of its 2147483648 layers"),
        ({"fields": {"feed_forward_length": 2**31}}, r"ffn_gate.weight in the shape \(96, 64\)"),
        ({"changed": {"blk.1.ffn_up.weight": None}}, "lacks blk.1.ffn_up.weight"),
        ({"changed": {"rope_factors_long.weight": np.ones(16, np.float32)}}, "has rope_factors_long.weight"),
        ({"changed": {"output.weight": np.ones((len(TOKENS), 64), np.int8)}}, "output.weight in I8"),
        ({"endianess": gguf.GGUFEndian.BIG}, "other byte order"),
    ],
)
def test_what_cannot_be_applied_is_refused_before_any_tensor_is_loaded(path, monkeypatch, options, message):
    monkeypatch.delattr(load, "_fill")
    tiny(path, **options)
    with pytest.raises(InputError, match=message):
        loaded(path)


@pytest.mark.parametrize("format", ["Q5_1", "Q3_K", "IQ4_XS"])  # a high bit, scales and a table
def test_an_embedding_table_compiles(format):
    weight, rows = tiletune.QuantWeight(random_blocks(format, 6, 256), format, (6, 256)), torch.tensor([3, 5, 3])
    table = QuantEmbedding(QuantMatrix(weight), torch.ones(())).to(WHERE)
    torch.testing.assert_close(compiled(table)(rows.to(WHERE)).cpu(), weight.dequantize()[rows])


def test_a_state_dict_fits_only_its_own_formats(path):
    original, other = tiny(path, kinds=["Q4_0"]), path.with_name("other.gguf")
    tiny(other, kinds=["IQ4_NL"])  # as many bytes
    model = loaded(path)
    with pytest.raises(RuntimeError, match="IQ4_NL"):
        model.load_state_dict(loaded(other).state_dict())
    model.load_state_dict(loaded(path).state_dict())
    model.tie_weights()
    assert_same_logits(model, original)
    with pytest.raises(tiletune.TiletuneError, match="cannot be resized"):
        model.resize_token_embeddings(300)


def test_bad_input_gets_a_message(path, monkeypatch):
    tiny(path)
    whole = path.read_bytes()
    for options, message in [({"device": "cuda:99"}, "device 'cuda:99'"), ({"dtype": "f16"}, "dtype must be")]:
        with pytest.raises(InputError, match=message):
            tiletune.load_gguf(path, **options)
    with monkeypatch.context() as patch, pytest.raises(tiletune.TiletuneError, match="needs transformers"):
        patch.setitem(sys.modules, "transformers", None)
        loaded(path)
    for content, message in [(whole[:-40], "truncated"), (whole.replace(b"llama", b"mamba"), "'mamba'.* knows llama")]:
        (damaged := path.with_name(f"{len(content)}.gguf")).write_bytes(content)
        with pytest.raises(InputError, match=message):
            loaded(damaged)


@pytest.mark.parametrize("case", [case for case in CASES if "27b" not in case])
def test_a_decoder_gives_the_logits_of_the_whole_sequence(path, case):
    tiny(path, case)
    model, tokens = loaded(path), PROMPT[0]
    decoder = tiletune.Decoder(model, 20, compiled=[1, 3] if ON_GPU and case == "llama" else [])
    expected = model(tokens[None].to(WHERE)).logits[0].cpu()
    decoder([5, 6])
    decoder.reset()
    logits = {end: decoder(tokens[start:end]) for start, end in itertools.pairwise([0, 14, 15, 18, 19, 20])}
    assert all(error(each, expected[end - 1]) < (1e-2 if ON_GPU else 1e-4) for end, each in logits.items())


def test_a_decoder_refuses_bad_input_and_keeps_its_sequence(path):
    tiny(path)
    model = loaded(path)
    for arguments, message in [((0,), "max_tokens must"), ((4, [5]), "from 1 to max_tokens"), ((4, 1), "a list")]:
        with pytest.raises(InputError, match=message):
            tiletune.Decoder(model, *arguments)
    (decoder := tiletune.Decoder(model, 4, compiled=[]))(1)
    wrong = [[], [1.5], [[1], [2]], [1] * 4, [-1], [len(TOKENS)]]
    for tokens, message in zip(wrong, ["one or", "whole", "sequence", "over", "from 0", "from 0"], strict=True):
        with pytest.raises(InputError, match=message):
            decoder(tokens)
    assert error(decoder([[2, 3]]), model(torch.tensor([[1, 2, 3]], device=WHERE)).logits[0, -1].cpu()) < 1e-2


def test_a_decoder_keeps_its_sequence_when_a_call_is_interrupted(path):
    tiny(path)
    model = loaded(path)
    (decoder := tiletune.Decoder(model, 4, compiled=[]))(1)
    interrupted = mock.patch.object(model.model.layers[1], "forward", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        decoder([5, 6, 7])
    assert error(decoder([2, 3]), model(torch.tensor([[1, 2, 3]], device=WHERE)).logits[0, -1].cpu()) < 1e-2


def test_a_decoder_checks_its_model(path):
    model = tiny(path, "qwen2")
    del model.config.head_dim  # as in Qwen 2's own configurations
    decoder = tiletune.Decoder(model, 4, compiled=[])
    assert error(decoder([1, 2]), model(torch.tensor([[1, 2]])).logits[0, -1]) < 1e-4
    model.half()
    with pytest.raises(InputError, match="Make a new Decoder"):
        decoder(3)
    with pytest.raises(InputError, match="from load_gguf, not a str"):
        tiletune.Decoder(str(path), 4)


def test_the_benchmarks_file_loads_and_a_recorded_rival_is_marked(path):
    write_file("tiny", path)
    logits = loaded(path)(PROMPT.to(WHERE) % 64).logits
    assert 0.01 < logits.std() < 10
    timed = {"tokens_a_second": 30.0, "compile_s": 1, "device_us": None}
    results = {"file": {"mb": 1}, "cold": {"memory": 1.0, "first_token_s": 1}, "decode": timed}
    results["llama.cpp"] = {"decode": 10, "prompt": 20, "recorded_on": "H100"}
    assert summary("tiny", results, "H100")[2].endswith("10.0 (recorded on an H100), so ours is 3.00 times")
    assert summary("tiny", results, "A100")[2].endswith("10.0 (recorded on an H100)")


def test_the_figures_compare_only_with_a_rival_on_the_same_gpu(tmp_path):
    assert not quantized.gguf(tmp_path)
    start = {"memory": 1.0, "memory_while_loading": 1.1}
    recorded = {"file": {"mb": 1, "together": 2}, "decode": {"tokens_a_second": 30.0, "compile_s": 4}}
    recorded["llama.cpp"] = {"decode": 10, "recorded_on": "NVIDIA Card"}
    live = recorded | {"llama.cpp": {"decode": 20, "version": "0.1"}}
    live |= {"cold": start | {"first_token_s": 9}, "warm": start | {"first_token_s": 5}}
    product = {"ours_us": 4, "cublas_us": 3, "speed_over_cublas": 0.75, "config": {"variant": "teams"}}
    raw.write(tmp_path, "gguf", "run", "NVIDIA Card", {"a": recorded, "products": {"q4_k-down-1,batch=256": product}})
    raw.write(tmp_path, "gguf", "run", "NVIDIA Other", {"a": recorded, "b": live})
    text = quantized.gguf(tmp_path)
    assert "| Card | `a` | decode | 30 | 10 (recorded, Card) | 3.00x | 4 |" in text
    assert "| Other | `a` | decode | 30 | 10 (recorded, Card) |  | 4 |" in text
    assert "| Other | `b` | decode | 30 | 20 (0.1) | 1.50x |" in text
    assert "| Other | `b` | 1 | 1.00 | 1.10 | 9 | 5 |" in text
    assert "| Card | Q4_K, 4096 × 14336 | 256 | `teams` | 4.0 | 3.0 | 0.75x |" in text and "`run --together 2`" in text


def test_the_example_streams_an_answer(path, monkeypatch, capsys):
    tiny(path, "qwen3", fields={"tokenizer.chat_template": "<s>{{ messages[0].content }}<|im_end|>"})
    monkeypatch.setattr(sys, "argv", ["gguf_chat.py", str(path), "Hello", "--tokens", "6"])
    runpy.run_path(str(ROOT / "examples/gguf_chat.py"))
    printed = capsys.readouterr().out
    assert re.search(r"\n6 tokens on .*\n[\d.]+ tokens a second", printed)


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama.cpp")
def test_the_command_file_tunes_llama_bench(path):
    tiny(path)
    file = shutil.copy(ROOT / "examples/llama_bench.toml", path.parent)
    shape = "cores=1,prompt=64,answer=2,lossy_cache=true"
    (result,) = command_json("tune", "--op", file, "--shape", shape, "--trials", 12)["results"]
    assert (result["source"], result["trials"], result["failed"]) == ("measured", 12, 0)


def test_the_command_file_tries_a_lossy_cache_only_if_asked():
    command = read_command(ROOT / "examples/llama_bench.toml")
    for shape, caches in [("prompt=16", {"f16"}), ("lossy_cache=true", {"f16", "q8_0"})]:
        configs = list(command.space(parse_workload(command, shape), None))
        assert {config[knob] for config in configs for knob in ("CACHE_K", "CACHE_V")} == caches
