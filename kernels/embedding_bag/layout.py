"""An embedding_bag call, and how a config lays its threads over it. The space and the kernel both need this."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from space.knobs import Config


class BagCall(NamedTuple):
    weight: Any  # [rows, dim], any strides
    indices: Any  # [count], or [bags, length] if there are no offsets
    offsets: Any
    per_sample_weights: Any
    mode: str
    include_last_offset: bool
    padding_idx: int | None
    scale_grad_by_freq: bool = False
    sparse: bool = False


def vector_width(itemsize: int, *sizes: int) -> int:
    """How many elements a thread can load at once, if rows start at multiples of all `sizes`."""
    return math.gcd(16 // itemsize, *sizes)


def lanes_per_bag(config: Config, vector: int, warp_size: int) -> int:
    """How many rows of one bag lie side by side over a program's threads, so that no thread idles."""
    covered = int(config["num_warps"]) * warp_size * vector
    return max(1, covered // (int(config["BLOCK_D"]) * int(config.get("BAGS", 1))))
