"""fused_linear without torch or Triton: its workloads, their configs, and the features of those."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from space.configs import Constraint, Space, Variants, per_config
from space.device import Device
from space.errors import InputError
from space.kernel_hash import source_hash
from space.knobs import Config, Knob, Ordered, Value, next_power_of_two, powers_of_two
from space.operator import Collected, Operator
from space.plan import Spec, cdiv
from space.select.nearest import CLOSE
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload, dtype_bytes
from tiletune.kernels.fused_linear.fitted_space import (
    Product,
    fitted_features,
    fitted_guesses,
    fitted_space,
    has_fitted,
)
from tiletune.kernels.fused_linear.layout import ACTIVATIONS, FEW_ROWS, MOST_WEIGHTS, NORMS, FusedCall
from tiletune.kernels.occupancy import streaming_features
from tiletune.kernels.real_models import draw_count, draw_transformer

_SHORT_SUM = 1024  # a longer k needs splitting among programs if the tiles are few, which cuBLAS does better

FIELDS: tuple[Field, ...] = (
    Field("m", 1, "the input's rows: the tokens", weight=1.5),
    Field("n", 2048, "the rows of all weights together"),
    Field("k", 2048, "the summed size"),
    Field("weights", 1, f"how many share the input, up to {MOST_WEIGHTS}", weight=0.1, minor=True),
    Field("norm", "none", "applied to the input first", NORMS, weight=0.3),
    Field("activation", "none", "applied to each product", ACTIVATIONS, weight=0.1),
    Field("gated", False, "the first product's activation is multiplied by the second product"),
    Field("bias", False, "with biases", weight=0.05),
    Field("residual", False, "with a tensor added last", weight=0.05),
    Field("scale", False, "with a factor for each column, as a batch norm has", weight=0.05),
    Field("residual_first", False, "the residual is added before the activation", weight=0.05),
    Field("layout", "nt", "nt for nn.Linear's weights, nn for ones that lie as [k, n]", ("nt", "nn"), unlike="nn"),
    Field("dtype", "bf16", "the operands' type", ("bf16", "f16", "f32"), weight=0.05, unlike="f32"),
)


def _layer(width: int, keys: int, hidden: int) -> dict[str, Shape]:
    """The four launches of one layer of a Llama."""
    return {
        "qkv": {"n": width + 2 * keys, "k": width, "weights": 3, "norm": "rms"},
        "out": {"n": width, "k": width, "residual": True},
        "up": {"n": 2 * hidden, "k": width, "weights": 2, "norm": "rms", "activation": "silu", "gated": True},
        "down": {"n": width, "k": hidden, "residual": True},
    }


_1B, _8B = _layer(2048, 512, 8192), _layer(4096, 1024, 14336)
WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    **{f"1b-{name}": shape for name, shape in _1B.items() if name != "out"},
    "1b-head": {"n": 128256, "norm": "rms"},
    **{f"8b-{name}": _8B[name] for name in ("qkv", "up", "down")},
    "small": {"n": 1152, "k": 896, "weights": 3, "norm": "rms", "bias": True},
    **{f"1b-{name}-16": {**_1B[name], "m": 16} for name in ("qkv", "up", "down")},
    "gpt2-up": {"n": 3072, "k": 768, "norm": "layer", "activation": "gelu_tanh", "bias": True, "layout": "nn"},
    "bert-up": {"m": 4096, "n": 3072, "k": 768, "activation": "gelu", "bias": True},
    **{f"8b-{name}-600": {**_8B[name], "m": 600, "norm": "none"} for name in ("qkv", "up")},
}


def sizes(workload: Workload) -> tuple[int, int, int, int]:
    """m, n, k and the bytes of an element."""
    return workload.size("m"), workload.size("n"), workload.size("k"), dtype_bytes(str(workload.shape["dtype"]))


def work(workload: Workload) -> Work:
    (m, n, k, item), count, gated = sizes(workload), workload.size("weights"), bool(workload.shape["gated"])
    if count > min(n, MOST_WEIGHTS):
        raise InputError(f"weights must be at most {MOST_WEIGHTS}, and at most n.")
    if gated and (count != 2 or n % 2):
        raise InputError("gated=true needs weights=2 and an even n.")
    if workload.shape["residual"] and count > 1 + gated:
        raise InputError("residual=true needs weights=1, or gated=true.")
    if workload.shape["scale"] and (count > 1 or not workload.shape["bias"]):
        raise InputError("scale=true needs weights=1 and bias=true.")
    is_relu = workload.shape["activation"] == "relu" and not gated
    if workload.shape["residual_first"] and not (workload.shape["residual"] and is_relu):
        raise InputError("residual_first=true needs residual=true, activation=relu and no gate.")
    read, written = (m + n) * k, m * n // (1 + gated) * (1 + bool(workload.shape["residual"]))
    moved = (read + written) * item
    return Work(bytes=moved, flops=2 * m * n * k, memory=moved + read * 16 + m * n * 96)  # and the reference


class Tiling(NamedTuple):
    """How a config divides a workload, and what a program needs."""

    pieces: int
    steps: int  # along k, in one piece
    threads: int
    columns: int  # that a program multiplies: with a gate, twice BLOCK_N
    held: int  # values in a thread's registers
    stage_bytes: int
    shared: int  # bytes


def tiling(workload: Workload, device: Device, config: Config) -> Tiling:
    (m, n, k, item), threads = sizes(workload), int(config["num_warps"]) * device.warp_size
    block_m, block_k, splits = int(config.get("BLOCK_M", 0)), int(config["BLOCK_K"]), int(config.get("SPLITS", 1))
    columns = int(config["BLOCK_N"]) * (1 + bool(workload.shape["gated"]))
    pieces, stage_bytes = splits * cdiv(m, block_m or 1) * cdiv(n, columns), (block_m + columns) * block_k * item
    # Only Hopper's asynchronous products read one stage while all the others fill.
    buffers = int(config.get("num_stages", 1)) - (0 if device.capability >= 90 and block_m >= 64 else 1)
    staged = min(block_m * int(config["BLOCK_N"]) * item, 32768) * bool(config.get("PERSIST"))
    shared = max(1, buffers) * stage_bytes + staged + 1024 if block_m else 0
    held = columns * (block_m or block_k) // threads
    return Tiling(pieces, cdiv(k, block_k * splits), threads, columns, held, stage_bytes, shared)


def space(workload: Workload, device: Device) -> Space:
    m, n, k, _ = sizes(workload)
    if device.arch == "cpu" and m <= FEW_ROWS and n * k > 1 << 14:
        return _interpreter_space(m, n, k)
    if m == 1:
        return row_space(workload, device)
    tiles, product = _tile_space(workload, device), _product(workload)
    return Variants(tiles, fitted_space(product, device)) if _has_fitted(workload, device) else tiles


def _product(workload: Workload) -> Product:
    (m, n, k, _), gated = sizes(workload), bool(workload.shape["gated"])
    return Product(m, n // (1 + gated), k, gated)


def _has_fitted(workload: Workload, device: Device) -> bool:
    return workload.shape["dtype"] != "f32" and has_fitted(_product(workload), device)


def _interpreter_space(m: int, n: int, k: int) -> Space:
    """The interpreter's time goes by the number of tiles, so only large ones let it run a real model."""
    tile = {"BLOCK_M": FEW_ROWS} if m > 1 else {}
    tile |= {"BLOCK_N": min(next_power_of_two(n), 512), "BLOCK_K": min(next_power_of_two(k), 1024)}
    blocks = [Ordered(name, (max(16, size),)) for name, size in tile.items()]
    return Space([Knob("variant", ("tiles" if m > 1 else "row",)), *blocks, Ordered("num_warps", (4,))])


def _prefetch_knob(workload: Workload, device: Device) -> list[Knob]:
    """In kB for each program."""
    return [Ordered("PREFETCH", (0, 16, 32, 64))] * (device.capability >= 90 and workload.shape["layout"] == "nt")


def row_space(workload: Workload, device: Device) -> Space:
    (_, _, k, item), transposed = sizes(workload), workload.shape["layout"] == "nn"
    deepest = max(16, min(next_power_of_two(k), 1024 if transposed else 8192))
    knobs = [
        Knob("variant", ("row",)),
        Ordered("BLOCK_N", (8, 16, 32, 64) if transposed else (1, 2, 4, 8, 16)),
        Ordered("BLOCK_K", powers_of_two(min(deepest, 64 if transposed else 256), deepest)),
        Ordered("num_warps", (1, 2, 4, 8, 16)),
        *_prefetch_knob(workload, device),
    ]
    if device.vendor == "nvidia":  # at 0 the compiler chooses. It then saves registers by holding loads back
        knobs.append(Ordered("maxnreg", (0, 64, 96, 128, 192)))

    def loads_are_wide(config: Config) -> bool:
        t = tiling(workload, device, config)
        return config["num_warps"] == 1 or (t.held if transposed else int(config["BLOCK_K"]) // t.threads) * item >= 16

    def fits_registers(config: Config) -> bool:
        t = tiling(workload, device, config)
        limit, most = int(config.get("maxnreg", 0)), 65536 // t.threads
        needed = 40 + t.held * (1.5 if transposed else item / 4 + 0.125)
        return t.held <= min(64 if transposed else 128, most // 2) and (not limit or needed <= limit <= most)

    constraints = [
        Constraint("a thread's part of a tile must fit its registers", fits_registers),
        Constraint("several warps need 16 bytes of each load for each thread", loads_are_wide),
    ]
    return Space(knobs, constraints)


def _tile_space(workload: Workload, device: Device) -> Space:
    m, n, k, item = sizes(workload)
    tallest, widest, deepest = (max(16, next_power_of_two(size)) for size in (m, n, k))
    few, cores = m <= FEW_ROWS, item == 2
    depths = (64, 512 if few else 128) if cores else (16, 32)
    knobs = [
        Knob("variant", ("tiles",)),
        Ordered("BLOCK_M", (tallest,) if few else powers_of_two(min(tallest, 64), min(tallest, 256 if cores else 64))),
        Ordered("BLOCK_N", powers_of_two(16 if m <= 256 else min(widest, 32), min(widest, 128 if few else 256))),
        Ordered("BLOCK_K", powers_of_two(*(min(deepest, each) for each in depths))),
        Ordered("num_stages", (1, 2) if device.vendor == "amd" else (2, 3, 4, 5, 6)),
        Ordered("num_warps", (2, 4) if few else (4, 8)),
        Ordered("SPLITS", (1, 2, 4, 8) if m <= 256 else (1,)),
        *(_prefetch_knob(workload, device) if few else [Ordered("PERSIST", (0, 1, 2))]),
    ]

    of = per_config(partial(tiling, workload, device))

    def splits_pay(config: Config) -> bool:
        splits = int(config["SPLITS"])
        return splits == 1 or (of(config).pieces <= 4 * device.units and splits * int(config["BLOCK_K"]) <= k)

    def stays_resident(config: Config) -> bool:
        count = int(config.get("PERSIST", 0))
        return of(config).pieces > count * device.units and count * of(config).shared <= device.shared_kb * 1024

    most = 128 if cores else 64
    constraints = [
        Constraint("a thread's sums must fit its registers", lambda c: of(c).held <= most),
        Constraint("the stages must fit shared memory", lambda c: of(c).shared <= device.shared_kb * 1024),
        Constraint("SPLITS is for tiles that do not fill the GPU, and each must get a part of k", splits_pay),
        Constraint("PERSIST needs more pieces than programs, and room for those programs", stays_resident),
        Constraint("the grid must have fewer than 2^31 programs", lambda c: of(c).pieces < 2**31),
    ]
    return Space(knobs, constraints)


def _wishes(workload: Workload, device: Device) -> Iterator[dict[str, Value]]:
    (m, n, k, item), parts, units = sizes(workload), 1 + bool(workload.shape["gated"]), device.units or 64
    if m == 1 and workload.shape["layout"] == "nn":
        for columns, depth, warps in ((8, 256, 4), (16, 512, 8), (8, 512, 4), (8, 1024, 8)):
            yield {"BLOCK_N": columns, "BLOCK_K": depth, "num_warps": warps, "maxnreg": 128}
    elif m == 1:
        # With very many rows, one warp for each few rows fills the GPU. Else all of a row must be in flight at once.
        tall = (4, 256, 1, 0, 0), (4, 1024, 1, 0, 128), (4, 512, 1, 0, 96), (4, 2048, 4, 0, 96)
        deep = (8, 4096, 8, 16, 128), (8, 8192, 16, 16, 128), (4, 4096, 4, 16, 128), (2, 8192, 4, 0, 128)
        short = (4, 2048, 4, 16, 96), (8, 2048, 4, 16, 128), (4, 2048, 2, 16, 128), (2, 2048, 1, 0, 128)
        for columns, depth, warps, prefetch, registers in tall if n > 64 * units else deep if k > 2048 else short:
            tile: dict[str, Value] = {
                "BLOCK_N": max(1, columns // parts),
                "BLOCK_K": depth * 2 // item,
                "num_warps": warps,
            }
            yield {**tile, "PREFETCH": prefetch, "maxnreg": registers}
    elif m <= FEW_ROWS:
        for columns in (64 * parts, 32 * parts):
            splits = min(next_power_of_two(cdiv(2 * units * columns, 3 * n)), max(1, k // 512))
            tile = {"BLOCK_N": columns // parts, "BLOCK_K": 128, "SPLITS": splits, "num_warps": 4}
            yield from ({**tile, "num_stages": 5, "PREFETCH": prefetch} for prefetch in (16, 64))
    else:
        if item == 2 and not _fills_gpu(m, n, 128, 128, units):
            rows, columns = next((each for each in ((128, 64), (64, 64)) if _fills_gpu(m, n, *each, units)), (64, 32))
            yield {"BLOCK_M": rows, "BLOCK_N": columns // parts, "BLOCK_K": 64, "num_warps": 4, "num_stages": 5}
        tiles = (128, 8, 3, 0), (256, 8, 3, 1), (256, 8, 4, 0), (128, 4, 3, 0), (128, 8, 5, 1)
        for columns, warps, stages, persist in tiles:
            tile = {"BLOCK_M": 128, "BLOCK_N": columns // parts, "BLOCK_K": 128 // item, "num_warps": warps}
            yield {**tile, "num_stages": stages, "PERSIST": persist * (cdiv(m, 128) * cdiv(n, columns) > units)}


def _fills_gpu(m: int, n: int, rows: int, columns: int, units: int) -> bool:
    return cdiv(m, rows) * cdiv(n, columns) >= 0.75 * units


def promising(workload: Workload, device: Device) -> Iterator[Config]:
    if not _has_fitted(workload, device):
        yield from map(space(workload, device).nearest_valid, _wishes(workload, device))
        return
    k = workload.size("k")
    if work(workload).flops < 2**27 and k <= _SHORT_SUM and k % 16 == 0:  # `fitted` takes longer to start
        yield space(workload, device).nearest_valid(next(_wishes(workload, device)))
    yield from fitted_guesses(_product(workload), device)[:8]


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    if config["variant"] == "fitted":
        return fitted_features(_product(workload), device, config) | work_features(work(workload), device)
    t, total, units = tiling(workload, device, config), work(workload), device.units or 64
    in_flight = t.stage_bytes * max(1, int(config.get("num_stages", 1)) - 1)
    registers = 40 + t.held * (1 if t.shared else 0.75)
    _, n, k, item = sizes(workload)
    load_bytes = math.gcd(16, item * (n if workload.shape["layout"] == "nn" else k))
    needed = 40 + t.held * (1 if t.shared else item / 4 + 2 * item / load_bytes)  # narrow loads need more addresses
    busiest = math.ceil(t.pieces / units) * t.steps * t.columns * int(config["BLOCK_K"]) * int(config.get("BLOCK_M", 1))
    return streaming_features(device, total.bytes, t.pieces, t.threads, registers, in_flight, t.steps) | {
        "useful_share": total.flops / (2 * busiest * units),
        "loads_over_need": t.pieces * t.steps * t.stage_bytes / total.bytes,
        "load_bytes": load_bytes,
        "register_pressure": needed / (int(config.get("maxnreg", 0)) or min(255, 65536 // t.threads)),
        "holds_loads_back": not (t.shared or config.get("maxnreg")),
        "prefetched_share": min(1.0, int(config.get("PREFETCH", 0)) * 1024 * t.pieces / total.bytes),
        "shared_share": t.shared / ((device.shared_kb or 64) * 1024),
        "columns": t.columns,
        "flops_per_byte": total.flops / total.bytes,
    }


def work_features(total: Work, device: Device) -> dict[str, float]:
    return {
        "flops_per_byte": total.flops / total.bytes,
        "floor_us": total.bytes / ((device.bandwidth_gbs or 1000) * 1e3),
    }


def draw(rng: random.Random) -> Shape:
    """One of the launches of a transformer's layer, or that of its logits."""
    model = draw_transformer(rng)
    head: Shape = {"n": model.vocabulary, "k": model.width, "norm": "rms"}
    launch = rng.choice([*_layer(model.width, model.key_heads * model.head_width, model.hidden).values(), head])
    return {**launch, "m": rng.choice((1, draw_count(rng, 1, FEW_ROWS), draw_count(rng, 1, 4096)))}


_FITTED = "fitted.py", "wgmma.py", "layout.py", "joined.py", "../folding.py", "../hopper.py", "../tile_order.py"
_FITTED_FILES = tuple(Path(__file__).parent / name for name in _FITTED)


class FusedLinear(Operator):
    name = "fused_linear"
    fields = FIELDS
    workloads = WORKLOADS
    hashed = "kernel.py", "layout.py", "joined.py", "../folding.py", "../tile_order.py"
    planned_in = ".planning"
    borrows_within = CLOSE
    collected = Collected(first=60, shared=8, alone=8, guided=20)

    space = staticmethod(space)
    promising = staticmethod(promising)
    features = staticmethod(features)
    work = staticmethod(work)
    draw = staticmethod(draw)
    surveyed = 500

    def default(self, workload: Workload, device: Device) -> Config:
        return next(promising(workload, device))

    def default_margin(self, workload: Workload, device: Device) -> float:
        """The rule was fitted to whole models with such products, and a predictor to kernels that ran alone.

        In a model, `row` loads its first tile while the kernel before it ends. A smaller tile may gain alone, and lose
        there.
        """
        is_usual = device.capability == 90 and workload.shape["dtype"] != "f32" and workload.size("k") % 128 == 0
        return (0.1 if workload.size("m") == 1 else 0.05) if is_usual else 0.0

    def planner(self, config: Config) -> str:
        return "plan_portable"

    def kernel_hash(self, config: Config) -> str:
        if config.get("variant") != "fitted":
            return super().kernel_hash(config)
        return source_hash(_FITTED_FILES, "plan_fitted")[:8] + super().kernel_hash(config)[:4]  # that has the norm

    def left_to_torch(self, workload: Workload) -> str | None:
        m, _, _, item = sizes(workload)
        if m > FEW_ROWS:
            return f"with over {FEW_ROWS} rows, PyTorch's products run until ours are tuned and measure faster"
        slow = m > 1 and item == 4 and work(workload).flops >= 2**24
        return "f32 products of several rows use no tensor cores, so they run only once tuned" if slow else None

    def ahead_by_rule(self, workload: Workload, device: Device) -> Config | None:
        """Where our kernel multiplies about as fast as cuBLAS, whatever it folds in is gained."""
        (m, _, k, item), total, shape = sizes(workload), work(workload), workload.shape
        joins = workload.size("weights") > 1
        folds = joins or shape["activation"] != "none" or shape["scale"]
        if not (folds and m > FEW_ROWS and item == 2 and device.capability // 10 == 9):
            return None
        config = self.default(workload, device)
        is_fitted = config["variant"] == "fitted"
        if not (is_fitted or k % 16 == 0):  # its loads are narrow
            return config if k <= _SHORT_SUM // 2 else None
        is_large = is_fitted and (total.flops >= 2**32 or total.bytes >= 2**24)
        fills_gpu = is_large and features(workload, device, config)["useful_share"] >= 0.7
        # One weight saves only a pass over the result, which counts for less the longer the sum is.
        return config if joins or k <= _SHORT_SUM * (4 if fills_gpu else 1) else None

    def worth_tuning(self, workload: Workload) -> bool:
        return workload.shape["dtype"] != "f32" or not self.left_to_torch(workload)

    def unfused_bytes(self, workload: Workload) -> int:
        """A gate's activation is written, and read again for the multiplication."""
        m, n, _, item = sizes(workload)
        return m * n * item if workload.shape["gated"] and workload.shape["activation"] != "none" else 0

    def describe(self, workload: Workload) -> FusedCall:
        (m, n, k, _), shape, count = sizes(workload), workload.shape, workload.size("weights")
        dtype, norm, gated = TORCH_DTYPES[str(shape["dtype"])], str(shape["norm"]), bool(shape["gated"])
        step = 1 if gated or n < 128 * count else math.gcd(n, 128)
        part = n // count // step * step
        widths = [n - part * (count - 1), *[part] * (count - 1)]

        def spec(name: str, *size: int, given: object = True) -> Spec | None:
            strides = (1, size[0]) if name.startswith("weights") and shape["layout"] == "nn" else None
            wide = shape["scale"] and name.startswith(("biases", "scale"))
            return Spec(name, size, "float32" if wide else dtype, strides) if given else None

        return FusedCall(
            spec("input", m, k),
            [spec(f"weights[{at}]", width, k) for at, width in enumerate(widths)],
            [spec(f"biases[{at}]", width) for at, width in enumerate(widths) if shape["bias"]],
            norm,
            spec("norm_weight", k, given=norm != "none"),
            spec("norm_bias", k, given=norm == "layer"),
            activation=str(shape["activation"]),
            gated=gated,
            residual=spec("residual", m, widths[0], given=shape["residual"]),
            scale=spec("scale", n, given=shape["scale"]),
            residual_first=bool(shape["residual_first"]),
        )


OPERATOR = FusedLinear()
