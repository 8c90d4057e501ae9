"""fused_quant_linear without torch or Triton. Its configs are in quant_linear's configs.py."""

from __future__ import annotations

import random
from collections.abc import Mapping
from types import MappingProxyType

from space.errors import InputError
from space.operator import Collected
from space.plan import Spec
from space.select.nearest import CLOSE
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload
from tiletune.kernels.fused_linear.layout import ACTIVATIONS, NORMS
from tiletune.kernels.fused_quant_linear.layout import FusedQuantCall, weight_rows
from tiletune.kernels.quant_linear.configs import space as space  # for the Python export
from tiletune.kernels.quant_linear.configs import weights_of, work
from tiletune.kernels.quant_linear.layout import BLOCKS, QuantCall, packed_bytes
from tiletune.kernels.quant_linear.space import OPERATOR as PLAIN
from tiletune.kernels.quant_linear.space import QuantProduct
from tiletune.kernels.real_models import draw_count, draw_transformer

_FORMATS = tuple(name.lower() for name in BLOCKS)
_COMMON_FORMATS = "q4_k", "q4_k", "q5_k", "q6_k", "q8_0", "q4_0"

FIELDS: tuple[Field, ...] = (
    Field("batch", 1, "the product of the input's sizes before its last", weight=1.5),
    Field("n", 4096, "the first weight's rows"),
    Field("n2", 0, "the second weight's rows, or 0 without one", weight=0.2, minor=True, least=0),
    Field("n3", 0, "the third weight's", weight=0.2, minor=True, least=0),
    Field("k", 4096, "the weights' columns"),
    Field("format", "q4_k", "the first weight's GGUF type", _FORMATS, weight=2.0),
    Field("format2", "same", "the second weight's", ("same", *_FORMATS), weight=0.4),
    Field("format3", "same", "the third weight's", ("same", *_FORMATS), weight=0.4),
    Field("norm", "none", "applied to the input first", NORMS),
    Field("activation", "none", "applied to each product", ACTIVATIONS, weight=0.1),
    Field("gated", False, "the first product's activation is multiplied by the second product"),
    Field("bias", False, "with biases", weight=0.05),
    Field("residual", False, "with a tensor added last", weight=0.05),
    Field("dtype", "f16", "the type of the input and the results", ("f16", "bf16", "f32"), weight=0.7),
)

# The launches of an 8-billion-parameter Llama in Q4_K_M.
_UP: Shape = {"n": 14336, "n2": 14336, "norm": "rms", "activation": "silu", "gated": True}
WORKLOADS: Mapping[str, Shape] = {
    "8b-qkv": {"n2": 1024, "n3": 1024, "format3": "q6_k", "norm": "rms"},
    "8b-out": {"residual": True},
    "8b-up": _UP,
    "8b-down": {"k": 14336, "format": "q6_k", "residual": True},
    "8b-head": {"n": 128256, "format": "q6_k", "norm": "rms"},
    "8b-up-512": {**_UP, "batch": 512, "norm": "none"},
}


class FusedQuantLinear(QuantProduct):
    name = "fused_quant_linear"
    fields = FIELDS
    workloads = WORKLOADS
    borrows_within = CLOSE
    exported = (("frontend", "QuantWeight"),)
    collected = Collected(first=4, shared=2, alone=2, guided=8)  # `promising` has the configs that are worth timing
    followers = MappingProxyType({"8b-head": "8b-qkv"})

    @staticmethod
    def work(workload: Workload) -> Work:
        (n, n2, n3), shape = map(workload.size, ("n", "n2", "n3")), workload.shape
        if n3 and not n2:
            raise InputError("n3 needs n2.")
        for at, rows in (("2", n2), ("3", n3)):
            if shape[f"format{at}"] != "same" and (not rows or shape[f"format{at}"] == shape["format"]):
                raise InputError(f"format{at} needs n{at}, and another type than format. Leave it out.")
        if shape["gated"] and (n2, n3) != (n, 0):
            raise InputError("gated=true needs n2 equal to n, and no n3.")
        if shape["residual"] and n2 and not shape["gated"]:
            raise InputError("residual=true needs one weight, or gated=true.")
        return work(workload)

    def draw(self, rng: random.Random) -> Shape:
        """One of the launches of a GGUF model. The common mixes keep some weights in Q6_K."""
        model, format = draw_transformer(rng), rng.choice(_COMMON_FORMATS)
        (queries, width), keys = model.products["out"][::-1], model.products["keys"][0]
        finer = rng.choice((format, "q6_k")) if format.endswith("_k") else format
        launches: list[Shape] = [
            {"n": queries, "n2": keys, "n3": keys, "format3": "same" if finer == format else finer, "norm": "rms"},
            {"n": width, "k": queries, "residual": True},
            {**_UP, "n": model.hidden, "n2": model.hidden},
            {"n": width, "k": model.hidden, "format": finer, "residual": True},
            {"n": model.vocabulary, "format": finer, "norm": "rms"},
        ]
        batch = rng.choice((1, draw_count(rng, 1, 32), draw_count(rng, 1, 2048)))
        return {"batch": batch, "k": width, "format": format, **rng.choice(launches)}

    def c_additions(self, name: str, call: FusedQuantCall) -> tuple[str, str, str]:
        weights = zip(call.weights, call.formats.split(), weight_rows(call), strict=True)
        each = [PLAIN.c_additions(f"{name}_weight{at}", QuantCall(call.input, *own)) for at, own in enumerate(weights)]
        declarations, definitions, helpers = zip(*each, strict=True)
        return "".join(declarations), "\n".join(definitions), "".join(dict.fromkeys(helpers))

    def describe(self, workload: Workload) -> FusedQuantCall:
        shape, batch, k, weights = workload.shape, workload.size("batch"), workload.size("k"), weights_of(workload)
        dtype, norm = TORCH_DTYPES[str(shape["dtype"])], str(shape["norm"])
        return FusedQuantCall(
            Spec("input", (batch, k), dtype),
            [Spec(f"weights[{at}]", (packed_bytes(*weight, k),), "uint8") for at, weight in enumerate(weights)],
            " ".join(format for format, _ in weights),
            [Spec(f"biases[{at}]", (n,), dtype) for at, (_, n) in enumerate(weights) if shape["bias"]],
            norm,
            Spec("norm_weight", (k,), dtype) if norm != "none" else None,
            Spec("norm_bias", (k,), dtype) if norm == "layer" else None,
            activation=str(shape["activation"]),
            gated=bool(shape["gated"]),
            residual=Spec("residual", (batch, weights[0][1]), dtype) if shape["residual"] else None,
        )


OPERATOR = FusedQuantLinear()
