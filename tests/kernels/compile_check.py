"""Compiles for GPUs that need not be here: the dispatcher's choice for each workload named, and random configs.

A script, because a process that interprets kernels cannot compile them.
"""

import json
import random
import sys

from search.measure.compiler import compile_plan
from space.device import find_device
from space.registry import find_operator
from space.select.database import open_database
from space.select.resolver import Resolver
from space.task import parse_workload
from space.workload import visible

op = find_operator(sys.argv[1])
library, compiled = open_database(op), {}
for gpu, names in json.loads(sys.argv[2]).items():
    device, rng, compiled[gpu] = find_device(gpu), random.Random(gpu), 0
    drawn_for = rng.choice(names)
    for name in names:
        workload = parse_workload(op, name)
        first_choice = Resolver(library, visible(op.fields, workload.shape), device).best_kernel()
        drawn = op.space(workload, device).sample(rng, min(2, len(names)) * (name == drawn_for))
        for config in [first_choice.config, *drawn]:
            plan = op.plan_for(workload, config, device)
            compiled[gpu] += len(compile_plan(plan, device))  # checks shared memory
print(json.dumps(compiled))
