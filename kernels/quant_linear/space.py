"""quant_linear without torch or Triton: its workloads, and the operator. configs.py has their configs."""

from __future__ import annotations

import random
from collections.abc import Mapping
from pathlib import Path

from space.device import Device
from space.formats.bench_results import Contender
from space.kernel_hash import source_hash
from space.knobs import Config
from space.operator import Collected, Operator, beside
from space.plan import Spec
from space.schedule import Schedule
from space.workload import TORCH_DTYPES, Field, Shape, Workload
from tiletune.kernels.quant_linear.configs import (
    OWN_VARIANTS,
    default,
    features,
    kernels_by_rule,
    promising,
    space,
    takes_teams,
    work,
)
from tiletune.kernels.quant_linear.layout import BLOCKS, CODED, QuantCall, packed_bytes
from tiletune.kernels.quant_linear.llama_cpp import BATCHES, LAYERS, recorded
from tiletune.kernels.real_models import draw_count, draw_transformer

FIELDS: tuple[Field, ...] = (
    Field("batch", 1, "the product of the input's sizes before its last", weight=1.5),
    Field("n", 14336, "the weight's rows"),
    Field("k", 4096, "the weight's columns"),
    Field("format", "q4_k", "the weight's GGUF type", tuple(name.lower() for name in BLOCKS), weight=2.0),
    Field("dtype", "f16", "the type of the input and the result", ("f16", "bf16", "f32"), weight=0.7),
)


WORKLOADS: Mapping[str, Shape] = {
    **{
        f"{format}-{layer}-{batch}": {"batch": batch, **sizes, "format": format}
        for format in map(str.lower, CODED)
        for layer, sizes in LAYERS.items()
        for batch in BATCHES
    },
    "q4_k-up-32": {"batch": 32},
    "q6_k-down-128": {"batch": 128, **LAYERS["down"], "format": "q6_k", "dtype": "bf16"},
    "q4_k-up-512": {"batch": 512},
    "q8_0-square-16": {"batch": 16, **LAYERS["square"], "format": "q8_0", "dtype": "f32"},
}

# Up to a batch of 8, `warps` runs the same binaries on the same grid. So `search.collect` searches only at 1.
FOLLOWERS = {
    f"{format}-{layer}-{batch}": f"{format}-{layer}-1"
    for format in map(str.lower, CODED)
    for layer in LAYERS
    for batch in BATCHES[1:]
}


_KERNELS = Path(__file__).parents[1]
_JOINED = [f"fused_quant_linear/{name}.py" for name in ("kernel", "sums", "dense", "teams", "gluon_decoding", "layout")]
_JOINED_USES = (  # hashed apart, since these define some of the same names
    [f"quant_linear/{name}.py" for name in ("kernel", "layout", "formats", "decoding")],
    ["fused_linear/kernel.py", "fused_linear/joined.py", "folding.py", "tile_order.py"],
    ["fused_linear/fitted.py", "fused_linear/wgmma.py", "fused_linear/layout.py", "hopper.py"],
)
_JOINED_FILES = [tuple(_KERNELS / name for name in (*used, *_JOINED)) for used in _JOINED_USES]
_OTHER_KERNELS = 200.0  # a distance


class QuantProduct(Operator):
    """What quant_linear and fused_quant_linear share."""

    hashed = "kernel.py", "layout.py"
    borrows_within = _OTHER_KERNELS / 2
    surveyed = 500

    space = staticmethod(space)
    default = staticmethod(default)
    promising = staticmethod(promising)
    features = staticmethod(features)
    work = staticmethod(work)

    def distance(self, stored: Shape, shape: Shape) -> float:
        """A schedule says little of a shape for which the rule takes other kernels."""
        first, second = (kernels_by_rule(self.workload(each)) for each in (stored, shape))
        return super().distance(stored, shape) + _OTHER_KERNELS * (first != second)

    def planner(self, config: Config) -> str:
        variant = config.get("variant", "warps")
        return "plan_" + {"vector": "warps", "direct": "joined", "staged": "joined"}.get(str(variant), str(variant))

    def kernel_hash(self, config: Config) -> str:
        if config.get("variant", "warps") in OWN_VARIANTS:
            return source_hash(beside(__file__, self.hashed), self.planner(config))
        return "".join(source_hash(files, self.planner(config))[:4] for files in _JOINED_FILES)


class QuantLinear(QuantProduct):
    name = "quant_linear"
    fields = FIELDS
    workloads = WORKLOADS
    vendors_in = ".vendor"
    planned_in = ".planning"
    followers = FOLLOWERS
    exported = (("weight", "QuantWeight"),)
    collected = Collected(
        first=120, shared=120, alone=120, guided=4
    )  # whole spaces. Smaller samples take longer, since they compile on only four cores

    def draw(self, rng: random.Random) -> Shape:
        n, k = rng.choice(list(draw_transformer(rng).products.values()))
        batch = rng.choice((1, draw_count(rng, 1, 32), draw_count(rng, 1, 2048)))
        return {"batch": batch, "n": n, "k": k, "format": rng.choice((*CODED, *BLOCKS)).lower()}

    def outdated(self, schedule: Schedule, file: str | None) -> str | None:
        """A shipped schedule gives way to `teams` where the rule takes that, unless it has been timed against it."""
        timed = [schedule.config or {}, *(other.config for other in schedule.others)]
        if file and Path(file).resolve() == Path(__file__).resolve().with_name("schedules.json"):
            raced = any(config.get("variant") == "teams" for config in timed)
            if not raced and takes_teams(schedule.workload, schedule.device):
                return "the variant teams has been added"
        return None

    def recorded(self, workload: Workload, device: Device) -> tuple[Contender, ...]:
        return recorded(workload, device)

    def c_additions(self, name: str, call: QuantCall) -> tuple[str, str, str]:
        return self.module(".c_packing").c_additions(name, call)

    def describe(self, workload: Workload) -> QuantCall:
        format, n, k = str(workload.shape["format"]).upper(), workload.size("n"), workload.size("k")
        source = Spec("input", (workload.size("batch"), k), TORCH_DTYPES[str(workload.shape["dtype"])])
        return QuantCall(source, Spec("packed", (packed_bytes(format, n, k),), "uint8"), format, n)


OPERATOR = QuantLinear()
