"""Compiles `teams` for a gate of two formats, checks where its stages lie, and prints what ptxas says of it.

A script, because a process that interprets kernels cannot compile them.
"""

import re

import triton

from search.measure.compiler import compile_plan
from space.device import find_device
from space.task import parse_workload
from tiletune.kernels.fused_quant_linear.space import OPERATOR

triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
device = find_device("H100")
workload = parse_workload(OPERATOR, "batch=72,n=200,n2=200,format=q6_k,format2=q4_0,gated=true")
config = OPERATOR.space(workload, device).closest(OPERATOR.default(workload, device), {"variant": "teams", "LINES": 40})
binary = compile_plan(OPERATOR.plan(OPERATOR.describe(workload), config, device), device)[-1]
offsets = re.findall(r"getelementptr [a-z ]*\(i8, ptr addrspace\(3\) @global_smem, i\d+ (\d+)\)", binary.asm["llir"])
assert min(map(int, offsets)) == 8 * 8192  # everything else lies after the eight stages
assert "wgmma.mma_async.sync.aligned.m64n40" in binary.asm["ptx"]
