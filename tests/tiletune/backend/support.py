"""Compiles with the backend. Off a GPU, Inductor's C++ takes long, so the rewritten graph runs as it is."""

from collections import Counter
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx

from space.compat.inductor import ON_COPIES
from tests.support import ON_GPU
from tiletune.backend.compiler import compile_graph


class Compiled:
    """A compiled function, which keeps each graph as it was after the rewrites."""

    def __init__(self, function, inductor=ON_GPU, **options):
        torch.compiler.reset()
        self.graphs, self._inductor = [], compile_fx.compile_fx_inner if inductor else None
        self._function = torch.compile(function, backend=compile_graph, **{"fullgraph": True, **options})

    def __call__(self, *args, **kwargs):
        with mock.patch.object(compile_fx, "compile_fx_inner", self._compile):
            return self._function(*args, **kwargs)

    def _compile(self, module, inputs, **kwargs):
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        self.graphs.append(
            [(str(node.args[0] if node.target is ON_COPIES else node.target), node.args) for node in calls]
        )
        if self._inductor:
            return self._inductor(module, inputs, **kwargs)
        torch._inductor.fx_passes.post_grad.view_to_reshape(module)
        module.recompile()
        return make_boxed_func(module)

    @property
    def counts(self):
        """Of the last graph's operations, by names such as `mm` and `fused_linear`."""
        return Counter(target.split(".")[1] for target, _ in self.graphs[-1] if target.count(".") == 2)

    @property
    def folded(self):
        """Each fused_linear of the last graph, and then each fused_quant_linear, in words."""
        found, calls = [], [args[:-2] for _, args in self._calls("fused_linear")]
        calls += [args for _, args in self._calls("fused_quant_linear")]
        for _, weights, *_, biases, norm, _, _, _, _, activation, gated, residual in calls:
            steps = norm, len(weights), biases and "bias", activation, gated and "gated", residual and "residual"
            found.append(" ".join(str(step) for step in steps if step and step != "none"))
        return found

    def _calls(self, name):
        return [call for call in self.graphs[-1] if call[0] == f"tiletune.{name}.default"]
