"""Streams a GGUF model's answer, and prints its speed.

python examples/gguf_chat.py model.gguf "Why is the sky blue?"
"""

import argparse
import time
from pathlib import Path

from transformers import PreTrainedTokenizerFast, TextStreamer

import tiletune

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", type=Path, help="a GGUF file, or the first part of one")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=256, help="the most that the answer has")
arguments = parser.parse_args()
if arguments.tokens < 1 or not arguments.prompt:
    parser.error("give a prompt, and at least 1 for --tokens.")

start = time.perf_counter()
try:
    model = tiletune.load_gguf(arguments.file)
except tiletune.TiletuneError as error:
    parser.error(str(error))
try:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(arguments.file.parent, gguf_file=arguments.file.name)
except (KeyError, ValueError) as error:
    parser.error(f"transformers cannot read the tokenizer: {error}. Upgrade it, or give a split file's first part.")
if tokenizer.chat_template:
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
else:
    inputs = tokenizer(arguments.prompt, return_tensors="pt")

tokens = inputs.input_ids[0]
streamer = TextStreamer(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
decoder = tiletune.Decoder(model, len(tokens) + arguments.tokens, compiled=[1] if model.device.type == "cuda" else [])
end = model.generation_config.eos_token_id
ends, times = end if isinstance(end, list) else [end], []
for _ in range(arguments.tokens):
    tokens = decoder(tokens).argmax().view(1).cpu()
    times.append(time.perf_counter())
    streamer.put(tokens)
    if tokens.item() in ends:
        break
streamer.end()

print(f"\n{len(times)} tokens on {model.device}. The first came {times[0] - start:.1f} s after loading began.")
if len(times) > 1:
    print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second after the first.")
