"""Compiled kernels behind a C header. The source file holds the binaries and needs only the CUDA driver."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from search.compiler import compile_plan
from space.errors import InputError
from space.knobs import show
from space.plan import Launch, Plan, Size, Spec, with_free_lengths
from space.protocol import Operator, label, make_workload
from space.schedule import Schedule
from space.workload import visible

_SCALARS = {"i1": "int8_t", "i32": "int32_t", "i64": "int64_t", "u64": "uint64_t", "fp32": "float"}
_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class _Function:
    declarations: str
    definitions: str


def c_sources(schedules: dict[Operator, Sequence[Schedule]], header: Path) -> tuple[str, str]:
    """The header and the source file, for one GPU's schedules."""
    devices = {schedule.device.slug: schedule.device for own in schedules.values() for schedule in own}
    if len(devices) > 1:
        names = ", ".join(device.name for device in devices.values())
        raise InputError(f"compiled kernels are for one GPU. Choose with --gpu from: {names}.")
    (device,) = devices.values()
    if device.vendor != "nvidia":
        raise InputError(f"the C export needs an NVIDIA GPU's schedules, and these are for the {device.name}.")
    prefix = re.sub(r"^(?=\d)|\W", "_", header.stem, flags=re.ASCII)
    binaries: dict[str, Any] = {}
    functions = [_function(op, each, prefix, binaries) for op, own in schedules.items() for each in own]
    images = "".join(
        f"static const _Alignas(16) unsigned char image_{at}[] = {{\n{_bytes(binary.asm['cubin'])}\n}};\n"
        for at, binary in enumerate(binaries.values())
    )
    table = "".join(
        f'    {{image_{at}, "{b.metadata.name}", {b.metadata.num_warps * 32}, {b.metadata.shared}, '
        f"{int(b.metadata.launch_pdl)}, NULL, NULL}},\n"
        for at, b in enumerate(binaries.values())
    )
    values = {
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "header": header.name,
        "gpu": json.dumps(device.name),
        "arch": device.arch,
        "declarations": "\n".join(function.declarations for function in functions),
        "definitions": "\n".join(function.definitions for function in functions),
        "images": images,
        "table": table,
    }
    first, second = (Template(Path(__file__).with_name(f"kernels.{end}.in").read_text()) for end in "hc")
    return first.substitute(values), second.substitute(values)


def _function(op: Operator, schedule: Schedule, prefix: str, binaries: dict[str, Any]) -> _Function:
    assert schedule.config is not None
    shape = visible(op.fields, schedule.shape)
    call = with_free_lengths(op.describe(make_workload(op, shape)), op.free)
    numbers = {name: Size(name, value) for name, value in call._asdict().items() if type(value) is int}
    plan = op.plan(call._replace(**numbers), schedule.config, schedule.device)
    tensors = [spec for spec in call if isinstance(spec, Spec)]
    lengths = [f"int64_t {spec.shape[0]}" for spec in tensors if isinstance(spec.shape[0], Size)]
    pointers = [f"const void *{spec.name}" for spec in tensors]
    parameters = [*pointers, *lengths, *(f"int64_t {name}" for name in numbers), f"void *{plan.output.name}"]
    name = re.sub(r"\W", "_", f"{prefix}_{op.name}_{label(op, shape).replace('=true', '').replace('=', '_')}")
    run = f"int {name}(\n    {', '.join(parameters)},\n    void *scratch, void *stream)"
    scratch = f"size_t {name}_scratch_bytes(\n    {', '.join(lengths) or 'void'})"

    time = f"{schedule.time_us:.2f} us, " if schedule.time_us else ""
    notes = [f"{op.name} {show(shape)}", f"{show(schedule.config)} ({time}{schedule.source})"]
    notes += [f"{s.name}: {s.dtype}[{']['.join(map(_text, s.shape))}]" for s in (*tensors, plan.output)]
    declarations = "/* " + "\n * ".join(notes) + f" */\n{run};\n{scratch};\n"

    body, used = _checks(plan, tensors), "0"
    for spec in plan.scratch:
        body.append(f"char *{spec.name} = (char *)scratch + {used};")
        used += f" + ({_text(math.prod(spec.shape) * spec.itemsize)} / {_SCRATCH_ALIGNMENT} + 1) * {_SCRATCH_ALIGNMENT}"
    for launch, binary in zip(plan.launches, compile_plan(plan, schedule.device), strict=True):
        binaries.setdefault(binary.hash, binary)
        body += _launch(launch, binary, list(binaries).index(binary.hash))
    lines = textwrap.indent("\n".join([*body, "return 0;"]), "    ")
    return _Function(declarations, f"{scratch} {{\n    return (size_t)({used});\n}}\n\n{run} {{\n{lines}\n}}\n")


def _checks(plan: Plan, tensors: list[Spec]) -> list[str]:
    pointers = [spec.name for spec in (*tensors, plan.output)] + ["scratch"] * bool(plan.scratch)
    refusals = [f"unusable({pointer})" for pointer in pointers]
    refusals += [f"{_text(size)} < 1 || {_text(size)} > {limit}LL" for size, limit in plan.limits]
    return [f"if ({refusal}) return CUDA_ERROR_INVALID_VALUE;" for refusal in refusals]


def _launch(launch: Launch, binary: Any, number: int) -> list[str]:
    if binary.metadata.global_scratch_size:
        raise InputError(f"{binary.metadata.name} needs Triton's allocator, which the C export does not provide.")
    typed = zip(binary.src.signature.values(), launch.values, strict=True)
    values = [
        ("const void *", value.name) if isinstance(value, Spec) else (_SCALARS[kind] + " ", _text(value))
        for kind, value in typed
        if kind != "constexpr"
    ]
    # After a kernel's own parameters come Triton's pointers to scratch memory, of which these kernels have none.
    expected = len(set(re.findall(rf"\b{binary.metadata.name}_param_(\d+)", binary.asm["ptx"])))
    values += [("const void *", "NULL")] * (expected - len(values))
    grid = ", ".join(map(_text, (*launch.grid, 1, 1)[:3]))
    return [
        "{",
        *(f"    {kind}p{at} = {value};" for at, (kind, value) in enumerate(values)),
        f"    void *parameters[] = {{{', '.join(f'&p{at}' for at in range(len(values)))}}};",
        f"    CUresult status = launch(&kernels[{number}], {grid}, parameters, stream);",
        "    if (status != CUDA_SUCCESS) return status;",
        "}",
    ]


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, bool) else value).replace("//", "/")


def _bytes(image: bytes) -> str:
    return "\n".join(",".join(map(str, image[at : at + 32])) + "," for at in range(0, len(image), 32))
