"""Run by test_adopted_binaries.py where kernels are not interpreted. Prints what it saw, as JSON."""

import json
import sys
from pathlib import Path

import torch
import torch.utils._triton
import triton

import tiletune
from space.compat.triton_internals import targeting
from space.device import find_device
from tests.tiletune.adoption import library
from tests.tiletune.decorator.compiling import configs_in_graph
from tiletune.generated import pipelining, worker_tasks
from tiletune.generated.capture import Capture
from tiletune.generated.launch import Launch

tiletune.adopt(library)


def captured(folder):
    """The worker's copy of the kernel compiles to what the program's does."""
    device, kernel, x = find_device("H100"), library.plain.run.__self__, torch.ones(4096)
    launch = Launch(kernel, kernel.arguments([x.clone(), x, 4096, 1], {"BLOCK": 1024, "grid": library.grid}), None)
    capture, launch.device = Capture(Launch(kernel, launch.arguments, None)), device
    capture._launch, config = launch, {"BLOCK": 4096, "num_warps": 1, "num_stages": 3, "maxnreg": 32}
    with targeting(device):
        saved, programs = capture.write(folder), launch.rehearsed(config).compile()
        workers = worker_tasks._code(folder).bound(config)(warmup=True)
    resources, _ = worker_tasks.compile_config(worker_tasks.Target((folder,), (0, False), device), config)
    codes = [[line for line in each.asm["ptx"].splitlines() if line.endswith(";")] for each in (programs, workers)]
    return {"own": saved.binary, "capped": resources, "same": codes[0] == codes[1] and len(codes[0]) > 100}


def pipelined():
    """Whether each binary copies ahead: the author's, one with stages, and the author's once more."""
    kernel, x = triton.heuristics({"WIDTH": lambda _: 1024})(library.row_sums), torch.ones(8, 1024)
    with targeting(find_device("H100")):
        kernels = [pipelining.pipelined(kernel, {"loop_stages": stages}) for stages in (0, 3, 0)]
        return ["cp.async" in each.warmup(x[0], x, 8, grid=(1,)).asm["ptx"] for each in kernels]


def traced():
    def model(x):
        library.counted[1,](x, len(x))
        return x + 0

    def with_warps(x):
        library.plain[1,](x, x, len(x), 0, BLOCK=8, num_warps=2)
        return x + 0

    torch.utils._triton.has_triton = lambda: True  # with no GPU, Dynamo would not look for kernels
    with tiletune.override(library.counted, {"BLOCK": 16}):
        blocks = torch.compile(model, fullgraph=True, dynamic=False, backend=configs_in_graph)(torch.zeros(4))
    torch.compile(with_warps, fullgraph=True, dynamic=False, backend=lambda *_: lambda x: (x,))(torch.zeros(4))
    return blocks.tolist(), "run" in vars(library.plain)


if __name__ == "__main__":
    print(json.dumps({"captured": captured(Path(sys.argv[1])), "pipelined": pipelined(), "traced": traced()}))
