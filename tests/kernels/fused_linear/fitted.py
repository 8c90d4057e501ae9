"""Compiles `fitted` for two shapes, checks where its stages lie, and prints the width of each one's products.

A script, because a process that interprets kernels cannot compile them.
"""

import re

from search.measure.compiler import compile_plan
from space.device import find_device
from space.task import parse_workload
from tiletune.kernels.fused_linear.space import OPERATOR

device = find_device("H200")
for shape, tile in (("m=777,n=8192", {"BLOCK_M": 200}), ("bert-up", {"BLOCK_N": 256, "SWAP": False})):
    workload = parse_workload(OPERATOR, shape)
    config = next(each for each in OPERATOR.promising(workload, device) if tile.items() <= each.items())
    plan = OPERATOR.plan(OPERATOR.describe(workload), config, device)
    (binary,), sizes = compile_plan(plan, device), plan.launches[0].args["T"]
    stage_bytes = sizes.stages.value * sizes.stage_squares.value * 8192
    # Everything else lies after the stages: the buffers of the results, and the barriers.
    offsets = re.findall(
        r"getelementptr [a-z ]*\(i8, ptr addrspace\(3\) @global_smem, i\d+ (\d+)\)", binary.asm["llir"]
    )
    assert min(map(int, offsets)) == stage_bytes
    print(*set(re.findall(r"wgmma.mma_async.sync.aligned.m64n(\d+)", binary.asm["ptx"])))
