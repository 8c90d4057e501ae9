"""Times llama.cpp through llama-cpp-python, and prints JSON: `null` if that cannot use the device.

python -m benchmarks.gguf_models.theirs FILE DEVICE PROMPT_TOKENS DECODED_TOKENS
"""

import importlib
import json
import sys
from functools import partial
from typing import Any

from benchmarks.gguf_models.method import WARM_UPS, tokens_a_second


def measured(file: str, device: str, prompt: int, decoded: int) -> dict[str, Any] | None:
    llama_cpp = importlib.import_module("llama_cpp")
    if device == "cuda" and not llama_cpp.llama_supports_gpu_offload():
        return None
    model = llama_cpp.Llama(file, n_gpu_layers=-1, flash_attn=True, n_ctx=prompt + decoded, verbose=False)

    def step(tokens: list[int]) -> None:
        model.eval(tokens)
        llama_cpp.llama_synchronize(model.ctx)

    results = {"version": llama_cpp.__version__}
    for name, length, steps in (("decode", 1, decoded), ("prompt", prompt, 1)):
        run = partial(step, [at % model.n_vocab() for at in range(length)])
        for _ in range(WARM_UPS):
            model.reset()
            run()
        results[name] = tokens_a_second(run, model.reset, steps, length * steps)
    return results


if __name__ == "__main__":
    print(json.dumps(measured(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))))
