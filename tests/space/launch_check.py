"""Launches each variant of each operator through our launcher and through `kernel[grid](...)`, on libcuda.c.

It prints what the driver saw. A script, because a process that interprets kernels cannot compile them.
"""

import contextlib
import ctypes
import importlib
import json
import os
import random
import re
import sys
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from space.device import find_device
from space.launcher import make_launcher
from space.plan import Descriptor, Spec, describe, example_of, map_tensors, tensors_of, with_free_lengths
from space.registry import find_operator, operator_names
from space.task import make_workload

DEVICE, STREAM = find_device("H100"), 0x5700
parameter_bytes, hashes, seen, carveouts = {}, {}, [], []


def note_parameters(module, function, name, files, hash):
    hashes[function] = hash
    ptx = Path(files[f"{name}.ptx"]).read_text()
    declared = re.findall(rf"\.param (?:\.align \d+ )?\.[a-z](\d+) .*{name}_param_\d+(?:\[(\d+)\])?", ptx)
    parameter_bytes[function] = [int(bits) // 8 * int(length or 1) for bits, length in declared]


@ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.POINTER(ctypes.c_long), ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
def show(function, settings, count, parameters):
    values = [ctypes.string_at(parameters[at], size).hex() for at, size in enumerate(parameter_bytes[function])]
    seen.append({"binary": hashes[function], "settings": settings[:count], "parameters": values})
    carveouts.append(ctypes.CDLL("libcuda.so.1").carveout_of(function))


def install_driver():
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in lacks the functions that a launch does not call
    ctypes.CDLL("libcuda.so.1").show_launches(show)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda index: STREAM
    driver.get_device_capability = lambda index: divmod(DEVICE.capability, 10)
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(note_parameters)
    torch.cuda.device = contextlib.nullcontext


def recorded(function, *args):
    seen.clear()
    function(*args)
    return list(seen)


def launch_as_triton_does(plan, tensors):
    def value(argument):
        if isinstance(argument, Spec):
            return tensors[argument.name]
        if isinstance(argument, Descriptor):
            return argument.over(tensors[argument.base.name])
        return tuple(map(value, argument)) if isinstance(argument, tuple) else example_of(argument)

    for launch in plan.launches:
        launch.kernel[example_of(launch.grid)](*map(value, launch.values), enable_fp_fusion=True, **launch.options)


def aligned_as_planned(call, plan):
    """A plan may declare a tensor unaligned, to need fewer binaries. Triton picks that binary only for one that is."""
    values = [each for launch in plan.launches for v in launch.values for each in (v if isinstance(v, tuple) else [v])]
    unaligned = {value.name for value in values if isinstance(value, Spec) and not value.aligned}

    def placed(name, tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor) if name in unaligned else tensor

    return map_tensors(call, placed)


def compare(op, workload, config):
    """The launcher is made for one call, and runs another."""
    inputs = op.inputs(workload, torch.device("cpu"))
    first = with_free_lengths(describe(next(inputs)), op.free)
    first_plan = op.plan(first, config, DEVICE)
    call = aligned_as_planned(next(inputs), first_plan)
    second = with_free_lengths(describe(call), op.free)
    plan = op.plan(second, config, DEVICE)
    allocated = *plan.results, *plan.scratch
    made = [torch.empty(example_of(spec.shape), dtype=getattr(torch, spec.dtype)) for spec in allocated]
    handed_out = iter(made * 2)
    carveouts.clear()
    launch = make_launcher(first_plan, first, torch.device("cuda", 0), lambda *_, **__: next(handed_out))
    named = zip([*tensors_of(second), *allocated], [*tensors_of(call), *made], strict=True)
    theirs = recorded(launch_as_triton_does, plan, {spec.name: tensor for spec, tensor in named})
    ours, hooked = recorded(launch, call), []
    triton.knobs.runtime.launch_enter_hook.add(hook := hooked.append)
    profiled = recorded(launch, call)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    found = {"triton": theirs, "ours": ours, "profiled": profiled, "hooked": len(hooked), "carveouts": carveouts}
    return {"op": op.name, "config": config, "launches": len(plan.launches), **found}


def each_variant(op, workload):
    """Of each, the config with the smallest knobs, which compiles soonest."""
    configs = op.space(workload, DEVICE).sample(random.Random(0), 200)
    configs.sort(key=lambda config: -sum(value.bit_length() for value in config.values() if type(value) is int))
    return {(config.get("variant"), config.get("TMA_STORE")): config for config in configs}.values()


install_driver()
for op in map(find_operator, operator_names()):
    workload = make_workload(op, importlib.import_module(f"tests.kernels.{op.name}.samples").TYPICAL)
    for config in each_variant(op, workload):
        print(json.dumps(compare(op, workload, config)))
