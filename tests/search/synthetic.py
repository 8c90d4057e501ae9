"""A made-up kernel with 1,344 configs, whose best tile differs from GPU to GPU."""

import itertools
import math

KNOBS = {"tile": [4, 8, 16, 32, 64, 128, 256], "unroll": [1, 2, 3, 4, 6, 8], "warps": [1, 2, 4, 8]}
KNOBS |= {"order": ["rows", "columns", "blocks", "spiral"], "cached": [False, True]}


def time_of(config, best=32):
    off = math.log2(config["tile"] / best) ** 2 + (config["unroll"] - 4) ** 2 / 4 + math.log2(config["warps"] / 2) ** 2
    return 1 + 0.1 * off + 0.2 * (config["order"] != "blocks") + 0.1 * config["cached"]


def product(knobs=KNOBS):
    return [dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values())]


def write_table(path, best=32, knobs=KNOBS, time=time_of):
    """`time` returns None for a failure."""
    rows = [[*config.values(), time(config, best) or ""] for config in product(knobs)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [[*knobs, "time_ms"], *rows]))
    return path
