"""Whether a model with real weights, in f32, generates the same tokens under the backend as it does eagerly.

python -m benchmarks.whole.greedy [MODEL]       With no GPU, set TRITON_INTERPRET=1. That takes minutes.
"""

import sys

import torch
import transformers

import tiletune
from tiletune.backend.compiler import compile_graph

PROMPT, NEW_TOKENS = "The three largest planets are", 16


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map=None).eval()
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(name), []
    torch.nn.Module.to(model, device)
    for step in (model, torch.compile(model, backend=compile_graph, fullgraph=True)):
        tokens = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)
        cache = transformers.StaticCache(model.config, max_cache_len=tokens.shape[1] + NEW_TOKENS)
        model(tokens[:, :-1], past_key_values=cache)
        for _ in range(NEW_TOKENS):
            logits = step(tokens[:, -1:].clone(memory_format=torch.contiguous_format), past_key_values=cache).logits
            tokens = torch.cat([tokens, logits.argmax(-1)], 1)
        answers.append(tokens[0].tolist())
        print(repr(tokenizer.decode(answers[-1])), flush=True)
    ours = sorted({each.op for each in tiletune.decisions() if each.config})
    print(
        f"Ours ran: {', '.join(ours) or 'nothing'}. The tokens are",
        "equal." if answers[0] == answers[1] else "NOT equal.",
    )
    sys.exit(answers[0] != answers[1] or not ours)


if __name__ == "__main__":
    main(*sys.argv[1:])
