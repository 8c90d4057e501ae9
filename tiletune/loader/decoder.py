"""Runs a language model step by step, with one launch of a CUDA graph for each step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from space.errors import InputError
from tiletune.backend.compiler import compile_graph


class Decoder:
    """One sequence of up to `max_tokens` tokens in a model from `load_gguf`, with its cache.

    A call appends tokens, and gives the logits of the one that follows. Calls whose lengths are in `compiled` are
    compiled here, and on a GPU they replay a CUDA graph, without torch.compile's checks. So make a new Decoder after
    moving or changing the model, or after tuning. Calls of other lengths run eagerly.
    """

    def __init__(self, model: Any, max_tokens: int, compiled: Iterable[int] = (1,)) -> None:
        from transformers.cache_utils import Cache, StaticLayer

        if not hasattr(config := getattr(model, "config", model), "num_key_value_heads"):
            raise InputError(f"a Decoder needs a model from load_gguf, not a {type(model).__name__}.")
        if not isinstance(compiled, Iterable):
            raise InputError(f"compiled must be a list of lengths, such as [1], or [] for none. It is {compiled!r}.")
        compiled = list(compiled)
        if not isinstance(max_tokens, int) or max_tokens < 1:
            raise InputError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}.")
        if not all(isinstance(length, int) and 1 <= length <= max_tokens for length in compiled):
            raise InputError(f"the lengths in compiled must be from 1 to max_tokens, not {compiled}.")
        self.max_tokens, self.length, self._model, self._device = max_tokens, 0, model, model.device
        self._vocabulary, self._dtype = config.vocab_size, model.dtype
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        # A sliding layer would count its tokens on the host, where a graph cannot. The mask still applies the window.
        self._cache = Cache(layers=[StaticLayer(max_tokens) for _ in range(config.num_hidden_layers)])
        self._cache.early_initialization(1, config.num_key_value_heads, head, self._dtype, self._device)
        renamed = "cache" in inspect.signature(model.forward).parameters  # by newer versions of transformers
        self._options = {"cache" if renamed else "past_key_values": self._cache, "use_cache": True, "logits_to_keep": 1}
        self._steps = {length: self._compile(length) for length in dict.fromkeys(compiled)}
        # A graph reads these by their addresses, which moving or converting the model would otherwise free.
        self._weights = [each.detach() for each in (*model.parameters(), *model.buffers())] if compiled else []

    @torch.no_grad()
    def __call__(self, tokens: Tensor | Sequence[int] | int) -> Tensor:
        """With `tokens` on the model's GPU, it does not wait for that."""
        tokens = torch.as_tensor(tokens)
        if not (count := tokens.numel()) or tokens.dtype not in (torch.int32, torch.int64):
            raise InputError("give one or more tokens, as whole numbers.")
        if tokens.ndim > 1 and tokens.shape[-1] != count:
            raise InputError(f"a Decoder has one sequence, but the tokens have the shape {tuple(tokens.shape)}.")
        if self.length + count > self.max_tokens:
            raise InputError(
                f"{self.length} tokens and {count} more are over max_tokens={self.max_tokens}. Raise that, or reset()."
            )
        if tokens.is_cpu and not all(0 <= each < self._vocabulary for each in tokens.flatten().tolist()):
            raise InputError(f"the tokens must be from 0 to {self._vocabulary - 1}.")
        if count in self._steps:
            held, step = self._steps[count]
            held.copy_(tokens.reshape(1, count))
            logits = step()
        else:
            logits = self._run_eagerly(tokens.reshape(1, count))
        self.length += count
        return logits

    def reset(self) -> None:
        """Empties the sequence."""
        self._cache.reset()
        self.length = 0

    def _run_eagerly(self, tokens: Tensor) -> Tensor:
        if (self._model.device, self._model.dtype) != (self._device, self._dtype):
            raise InputError("the model was moved or converted after this Decoder was made. Make a new Decoder.")
        try:
            return _next_logits(self._model, tokens.to(self._device), self._options)
        except BaseException:  # such as a lack of memory, or Ctrl-C. Only the earlier layers have counted the tokens
            layer: Any
            for layer in self._cache.layers:
                layer.cumulative_length.fill_(self.length)
            raise

    @torch.no_grad()
    def _compile(self, length: int) -> tuple[Tensor, Callable[[], Tensor]]:
        """The tensor from which a step reads its tokens, and the step."""
        # torch.compile allows a code object only a few graphs.
        own = FunctionType(_next_logits.__code__.replace(), globals())
        compiled = torch.compile(own, backend=compile_graph, fullgraph=True, dynamic=False)
        held = torch.zeros(1, length, dtype=torch.int64, device=self._device)
        step = partial(compiled, self._model, held, self._options)
        step()
        self.reset()
        return held, _Replayed(step, self._device) if self._device.type == "cuda" else step


class _Replayed:
    """A function that has run before, as a CUDA graph."""

    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        self._function, self._graph = function, torch.cuda.CUDAGraph()  # the former keeps the graph's kernels loaded
        with torch.cuda.device(device), torch.cuda.graph(self._graph, stream=torch.cuda.Stream()):
            self._result = function()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result.clone()


def _next_logits(model: Any, tokens: Tensor, options: dict[str, Any]) -> Tensor:
    return model(input_ids=tokens, **options).logits[0, -1]
