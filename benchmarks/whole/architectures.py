"""The models that are timed, with random weights, and the step that each one runs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from examples.dlrm import LENGTHS, ROWS

Step = Callable[[], Tensor]
NEW_TOKENS = 128

_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 16384}
_1B = _LLAMA | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
_8B = _LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
_QWEN3 = _1B | {"num_hidden_layers": 28, "intermediate_size": 6144, "num_attention_heads": 16, "vocab_size": 151936}
_STARCODER2 = {"num_hidden_layers": 30, "hidden_size": 3072, "intermediate_size": 12288, "num_attention_heads": 24}


@dataclass
class Case:
    """Made on the current default device."""

    model: nn.Module
    inputs: dict[str, Any]
    reset: Callable[[], None] = lambda: None  # makes the next step the same as the last

    def step(self, **compiling: Any) -> Step:
        """With torch.compile's arguments, or eager with none."""
        model = torch.compile(self.model, **compiling) if compiling else self.model

        def run() -> Tensor:
            self.reset()
            result = model(**self.inputs)
            return result if isinstance(result, Tensor) else result[0]

        return run


class Generation(Case):
    """transformers' `generate`, with a static cache and CUDA graphs."""

    def step(self, **compiling: Any) -> Step:
        mode = "max-autotune" if compiling.get("mode") else "reduce-overhead"
        config = transformers.CompileConfig(backend=compiling.get("backend", "inductor"), mode=mode)
        options = {"compile_config": config} if compiling else {"disable_compile": True}
        lengths = {"max_new_tokens": NEW_TOKENS}
        return partial(
            self.model.generate, **self.inputs, **lengths, **options, do_sample=False, cache_implementation="static"
        )


class Dlrm(nn.Module):
    """MLPerf's tables, between the dense layers and pairwise products of the original DLRM."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for rows in ROWS)
        self.register_buffer("pairs", torch.tril_indices(len(ROWS) + 1, len(ROWS) + 1, -1))
        self.bottom, self.top = _layers(13, 512, 256, width), _layers(width + self.pairs.shape[1], 1024, 1024, 512, 256)
        self.last = nn.Linear(256, 1)

    def forward(self, dense: Tensor, indices: list[Tensor], offsets: list[Tensor]) -> Tensor:
        x = self.bottom(dense)
        features = torch.stack(
            [x, *(table(*own) for table, *own in zip(self.tables, indices, offsets, strict=True))], 1
        )
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.last(self.top(torch.cat([x, products], 1)))


def _layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())))


def _transformer(kind: Any, family: str, sizes: dict[str, Any], dtype: torch.dtype) -> Any:
    """The same weights in every type."""
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = kind.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    return model if dtype is torch.bfloat16 else model.to(dtype)  # `to` would round the rotation's frequencies


_decoder = partial(_transformer, transformers.AutoModelForCausalLM)


def decode(
    family: str, sizes: dict[str, Any], dtype: torch.dtype, batch: int = 1, at: int = 256, of: int = 1024
) -> Case:
    """One token `at` a position of a static cache."""
    model = _decoder(family, sizes, dtype)
    tokens, cache = torch.randint(1000, (batch, at + 1)), transformers.StaticCache(model.config, max_cache_len=of)
    for part in tokens[:, :at].split(1024, 1):
        model(part, past_key_values=cache, logits_to_keep=1)
    lengths = [layer.cumulative_length for layer in cache.layers]
    before = [length.clone() for length in lengths]
    inputs = {"input_ids": tokens[:, at:].clone(), "past_key_values": cache}
    return Case(model, inputs, partial(torch._foreach_copy_, lengths, before))


def prefill(dtype: torch.dtype) -> Case:
    inputs = {"input_ids": torch.randint(1000, (1, 1024)), "logits_to_keep": 1, "use_cache": False}
    return Case(_decoder("llama", _1B, dtype), inputs)


def generation(dtype: torch.dtype, **options: int) -> Case:
    tokens = torch.randint(1000, (1, 256))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "pad_token_id": 0, **options}
    return Generation(_decoder("llama", _1B, dtype), inputs)


def bert(dtype: torch.dtype) -> Case:
    mask = (torch.arange(128) < torch.randint(64, 129, (32, 1))).long()
    inputs = {"input_ids": torch.randint(1000, (32, 128)), "attention_mask": mask}
    return Case(_transformer(transformers.AutoModel, "bert", {}, dtype), inputs)


def vit(dtype: torch.dtype) -> Case:
    images = torch.randn(32, 3, 224, 224).bfloat16().to(dtype)
    return Case(_transformer(transformers.AutoModel, "vit", {}, dtype), {"pixel_values": images})


def resnet(dtype: torch.dtype) -> Case:
    from torchvision.models import resnet50

    images, model = torch.randn(64, 3, 224, 224).bfloat16(), resnet50().bfloat16().eval()
    layout = {"dtype": dtype, "memory_format": torch.channels_last}
    return Case(model.to(**layout), {"x": images.to(**layout)})


def dlrm(dtype: torch.dtype, bags: int = 2048) -> Case:
    indices = [torch.randint(rows, (bags * length,)) for rows, length in zip(ROWS, LENGTHS, strict=True)]
    offsets = [torch.arange(bags) * length for length in LENGTHS]
    inputs = {"dense": torch.randn(bags, 13).bfloat16().to(dtype), "indices": indices, "offsets": offsets}
    return Case(Dlrm().bfloat16().to(dtype).eval(), inputs)


CASES: dict[str, Callable[[torch.dtype], Case]] = {
    "llama-1b-decode": partial(decode, "llama", _1B),
    "llama-1b-generate": generation,
    "llama-1b-generate-min-tokens": partial(generation, min_new_tokens=NEW_TOKENS),
    "llama-8b-decode": partial(decode, "llama", _8B),
    "llama-1b-prefill": prefill,
    "bert": bert,
    "dlrm": dlrm,
    "llama-1b-decode-batch-16": partial(decode, "llama", _1B, batch=16),
    "llama-1b-decode-context-8192": partial(decode, "llama", _1B, at=8188, of=8192),
    "gpt2-decode": partial(decode, "gpt2", {}),
    "vit": vit,
    "resnet-50": resnet,
    "qwen3-1.7b-decode": partial(decode, "qwen3", _QWEN3),
    "starcoder2-3b-decode": partial(decode, "starcoder2", _STARCODER2),
}


def build(name: str, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Case:
    """With the same weights and inputs in every process."""
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        return CASES[name](dtype)
