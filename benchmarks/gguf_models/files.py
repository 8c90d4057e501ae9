"""Llama-shaped GGUF files with random weights, in the types that llama.cpp's quantizer would give them."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    tied: bool = False


_8B, _1B = Llama(32, 4096, 14336), Llama(16, 2048, 8192, tied=True)
FILES = {
    "8b-q4_k_m": (_8B, "Q4_K"),
    "8b-q5_k_s": (_8B, "Q5_K"),
    "8b-q8_0": (_8B, "Q8_0"),
    "1b-q4_k_m": (_1B, "Q4_K"),
    "tiny": (Llama(1, 256, 256, heads=4, key_heads=1, vocabulary=64), "Q4_K"),
}
# Where a block's halves are, and their ratio at which the weights have no mean.
_SCALES = {"Q8_0": {0: 1.0}, "Q4_K": {0: 1.0, 2: 7.5}, "Q5_K": {0: 1.0, 2: 15.5}, "Q6_K": {208: 1.0}}
_BLOCKS, _SPREAD = 10007, 0.01


def write_file(name: str, path: Path) -> None:
    """It has no tokenizer. Each format's blocks repeat, so writing costs no more than the disk's time."""
    model, kind = FILES[name]
    writer, tensors = gguf.GGUFWriter(path, "llama"), dict(_tensors(model, kind))
    matrix_data = cache(_matrix)
    writer.add_block_count(model.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("none")
    for stem, matrix in tensors.items():
        data = matrix_data(*matrix) if matrix else np.ones(model.width, np.float32)
        writer.add_tensor(f"{stem}.weight", data, raw_dtype=gguf.GGMLQuantizationType[matrix[0]] if matrix else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: Llama, kind: str) -> Iterator[tuple[str, tuple[str, int, int] | None]]:
    """With a matrix's format, rows and columns. The others are norms."""
    width, keys, eighth = model.width, model.width // model.heads * model.key_heads, model.layers // 8
    head = kind if kind == "Q8_0" else "Q6_K"
    yield "token_embd", (head if model.tied else kind, model.vocabulary, width)
    for layer in range(model.layers):
        has_more_bits = layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2
        finer = "Q6_K" if kind == "Q4_K" and has_more_bits else kind
        own = {
            "attn_norm": None, "attn_q": (kind, width, width), "attn_k": (kind, keys, width),
            "attn_v": (finer, keys, width), "attn_output": (kind, width, width), "ffn_norm": None,
            "ffn_gate": (kind, model.hidden, width), "ffn_up": (kind, model.hidden, width),
            "ffn_down": (finer, width, model.hidden),
        }  # fmt: skip
        yield from ((f"blk.{layer}.{stem}", matrix) for stem, matrix in own.items())
    yield "output_norm", None
    if not model.tied:
        yield "output", (head, model.vocabulary, width)


def _matrix(name: str, n: int, k: int) -> np.ndarray:
    weights, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    blocks = np.random.default_rng(0).integers(0, 256, (_BLOCKS, size), np.uint8)

    def set_scales(d: float) -> None:
        for at, ratio in _SCALES[name].items():
            blocks[:, at : at + 2] = np.array([d * ratio], np.float16).view(np.uint8)

    set_scales(1.0)
    set_scales(_SPREAD / float(gguf.dequantize(blocks, kind).std()))
    return np.resize(blocks, (n, k // weights * size))
