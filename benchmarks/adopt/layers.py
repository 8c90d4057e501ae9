"""Layers of flash-linear-attention and Liger, forward and backward. As a program, it runs the one that is named."""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

ON_GPU = torch.cuda.is_available()
WHERE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
HEADS = (4, 2048, 16, 128) if ON_GPU else (1, 64, 2, 16)  # batch, length, heads, width
ROWS, WIDTH, VOCABULARY = (8192, 4096, 32000) if ON_GPU else (16, 64, 128)
STEPS = 3

Layer = tuple[Callable[..., Any], list[torch.Tensor]]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=WHERE, dtype=DTYPE)


def heads(address: str, *more: torch.Tensor, **options: Any) -> Layer:
    function = partial(pkgutil.resolve_name(address), **options)
    return function, [random(*HEADS), F.normalize(random(*HEADS), dim=-1), random(*HEADS), *more]


def liger(name: str, *inputs: torch.Tensor, **options: Any) -> Layer:
    function = pkgutil.resolve_name(f"liger_kernel.transformers.functional:liger_{name}")
    return lambda *tensors: function(*(each.clone() for each in tensors), **options), [*inputs]  # some work in place


def fla_norm() -> Layer:
    function = pkgutil.resolve_name("fla.modules.norm.layernorm:rms_norm")
    return lambda x, weight: function(x, weight, None), [random(ROWS, WIDTH), random(WIDTH)]


def targets() -> torch.Tensor:
    return torch.randint(VOCABULARY, (ROWS,), device=WHERE)


LAYERS: dict[str, Callable[[], Layer]] = {
    "delta_rule": lambda: heads("fla.ops.delta_rule:chunk_delta_rule", random(*HEADS[:3]).sigmoid()),
    "linear_attention": lambda: heads("fla.ops.linear_attn:chunk_linear_attn", normalize=False),
    "fla_rms_norm": fla_norm,
    "liger_rms_norm": lambda: liger("rms_norm", random(ROWS, WIDTH), random(WIDTH), eps=1e-6, in_place=False),
    "swiglu": lambda: liger("swiglu", random(ROWS, WIDTH), random(ROWS, WIDTH)),
    "cross_entropy": lambda: liger("cross_entropy", random(ROWS, VOCABULARY), targets()),
    "hgrn": lambda: (
        pkgutil.resolve_name("fla.ops.hgrn:fused_recurrent_hgrn"),
        [random(*HEADS).flatten(2), F.logsigmoid(random(*HEADS)).flatten(2)],
    ),
    "layer_norm": lambda: liger("layer_norm", random(ROWS, WIDTH), random(WIDTH), random(WIDTH), eps=1e-6),
}


def step(function: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The output and the gradients."""
    out = result[0] if isinstance(result := function(*inputs), tuple) else result
    upstream = torch.randn(out.shape, generator=torch.Generator(WHERE).manual_seed(1), device=WHERE, dtype=out.dtype)
    gradients = torch.autograd.grad(out, [each for each in inputs if each.requires_grad], upstream, allow_unused=True)
    return [out.detach(), *(each for each in gradients if each is not None)]


def build(make: Callable[[], Layer]) -> Callable[[], list[torch.Tensor]]:
    """Its step, with the same inputs in every process."""
    torch.manual_seed(0)
    function, inputs = make()
    return partial(step, function, [each.requires_grad_(each.is_floating_point()) for each in inputs])


if __name__ == "__main__":
    one_step = build(LAYERS[sys.argv[1]])
    for _ in range(STEPS):
        one_step()
