"""What every frontend asks of a tensor."""

from __future__ import annotations

from typing import Any

import torch

FLOAT_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
INDEX_TYPES = {torch.int64: "i64", torch.int32: "i32"}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
NOT_PLAIN = "an argument is not a plain, dense tensor"


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, as its strides say."""
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def lone_signature(call: Any) -> tuple:
    """Of a call whose only tensor is its first field, and is dense in a layout that the other fields state."""
    x = call[0]
    return x.shape, x.dtype, x.device, x.data_ptr() & 15, call[1:]
