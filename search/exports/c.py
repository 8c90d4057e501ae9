"""Compiled kernels behind a C header. The source file holds the binaries and needs only the CUDA driver."""

from __future__ import annotations

import math
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from search.measure.compiler import compile_plan
from space.errors import InputError, summary
from space.knobs import show
from space.operator import Operator
from space.plan import Call, Descriptor, Launch, Plan, Size, Spec, tensors_of, with_free_lengths
from space.schedule import Schedule
from space.task import make_workload
from space.workload import visible

_SCALARS = {"i1": "int8_t", "u1": "uint8_t", "fp32": "float", "fp64": "double"}
_SCALARS |= {f"{sign or 'i'}{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SCRATCH_ALIGNMENT = 256
_RESERVED = re.compile(  # by the generated code, and by C
    r"scratch|stream|status|parameters|kernels|launch|unusable|tensor_map|p\d+|auto|case|char|const|default|do|double"
    r"|enum|extern|float|goto|inline|int|long|register|restrict|short|signed|sizeof|static|struct|switch|typedef|union"
    r"|unsigned|void|volatile"
)


@dataclass(frozen=True)
class _Function:
    declarations: str
    definitions: str
    helper: str  # a definition that several functions may share


def c_sources(schedules: dict[Operator, Sequence[Schedule]], header: Path) -> tuple[str, str]:
    """The header and the source file, for one GPU's schedules."""
    devices = {schedule.device.slug: schedule.device for own in schedules.values() for schedule in own}
    if len(devices) > 1:
        names = ", ".join(device.name for device in devices.values())
        raise InputError(f"compiled kernels are for one GPU. Choose with --gpu from: {names}.")
    (device,) = devices.values()
    if device.vendor != "nvidia":
        raise InputError(f"the C export needs an NVIDIA GPU's schedules, and these are for the {device.name}.")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise InputError("the C export compiles kernels, and TRITON_INTERPRET=1 keeps Triton from that. Unset it.")
    if re.search(r'["\\]|\?\?', header.name) or not header.name.isprintable():
        raise InputError(f"C cannot include a file named {header.name!r}. Choose another name.")
    if not re.fullmatch(r"sm_[0-9]+", device.arch):
        raise InputError(f"{device.arch!r} is not an NVIDIA architecture, such as sm_90.")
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
    helpers = dict.fromkeys(function.helper for function in functions if function.helper)
    values = {
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "header": header.name,
        "gpu": _comment_text(device.name),
        "arch": device.arch,
        "declarations": "\n".join(function.declarations for function in functions),
        "definitions": "\n".join([*helpers, *(function.definitions for function in functions)]),
        "images": images,
        "table": table,
    }
    first, second = (Template(Path(__file__).with_name(f"kernels.{end}.in").read_text()) for end in "hc")
    return first.substitute(values), second.substitute(values)


def _function(op: Operator, schedule: Schedule, prefix: str, binaries: dict[str, Any]) -> _Function:
    assert schedule.config is not None
    shape = visible(op.fields, schedule.shape)
    call = with_free_lengths(op.describe(make_workload(op, shape)), (*op.free, *op.free_in_c))
    numbers = {name: Size(name, n) for name, n in call._asdict().items() if name in op.free and type(n) is int}
    plan = op.plan(call._replace(**numbers), schedule.config, schedule.device)
    results, (pointers, lengths) = plan.results, _parameters(call, op.writes)
    for spec in (*tensors_of(call), *results):
        if _RESERVED.fullmatch(spec.name):
            raise InputError(f"{op.name} cannot be exported to C, where {spec.name!r} is taken. Rename that tensor.")
    parameters = [*pointers, *lengths, *(f"int64_t {name}" for name in numbers), *(f"void *{s.name}" for s in results)]
    name = re.sub(
        r"\W", "_", f"{prefix}_{op.name}_{op.label(shape).replace('=true', '').replace('=', '_')}", flags=re.ASCII
    )
    run = f"int {name}(\n    {', '.join(parameters)},\n    void *scratch, void *stream)"
    scratch = f"size_t {name}_scratch_bytes(\n    {', '.join(lengths) or 'void'})"

    time = f"{schedule.time_us:.2f} us, " if schedule.time_us else ""
    notes = [f"{op.name} {show(shape)}", f"{show(schedule.config)} ({time}{schedule.source})"]
    notes += map(_layout, (*tensors_of(call), *results))
    notes += [f"Changed in place: {', '.join(op.writes)}"] * bool(op.writes)
    if fixed := _unread(call, plan):
        notes += textwrap.wrap("Fixed: " + ", ".join(f"{size}={size.example}" for size in fixed), 116)
    declarations = "/* " + "\n * ".join(map(_comment_text, notes)) + f" */\n{run};\n{scratch};\n"

    body, used = _checks(call, plan, fixed), "(size_t)0"
    for spec in plan.scratch:
        body.append(f"char *{spec.name} = (char *)scratch + {used};")
        size = _text(math.prod(spec.shape) * spec.itemsize)
        used += f" + ((size_t){size} / {_SCRATCH_ALIGNMENT} + 1) * {_SCRATCH_ALIGNMENT}"
    try:
        for launch, binary in zip(plan.launches, compile_plan(plan, schedule.device), strict=True):
            binaries.setdefault(binary.hash, binary)
            body += _launch(launch, binary, list(binaries).index(binary.hash))
    except Exception as error:  # whatever the compiler raises, too
        raise InputError(
            f"{op.name} {op.label(shape)} cannot be exported to C: {summary(error).rstrip('.')}."
            " Export it to a .py file, or leave it out with --op or --from."
        ) from error
    lines = textwrap.indent("\n".join([*body, "return 0;"]), "    ")
    definitions = f"{scratch} {{\n    return {used};\n}}\n\n{run} {{\n{lines}\n}}\n"
    declared, defined, helper = op.c_additions(name, call)
    return _Function(declarations + declared, definitions + defined, helper)


def _comment_text(text: str) -> str:
    """One line of ASCII that neither ends nor opens a comment, and has no trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text.encode("unicode_escape").decode())


def _parameters(call: Call, writes: Sequence[str]) -> tuple[list[str], list[str]]:
    """For the tensors, and for their free lengths. A list of tensors is an array in the host's memory."""
    pointers, lengths = [], []
    for name, value in call._asdict().items():
        listed = isinstance(value, list) and bool(value)
        if isinstance(first := value[0] if listed else value, Spec):
            pointer = "void *" if name in writes else "const void *"
            pointers.append(f"{pointer}const {name}[{len(value)}]" if listed else f"{pointer}{name}")
            if first.shape and isinstance(first.shape[0], Size):
                lengths.append(f"const int64_t {name}_len[{len(value)}]" if listed else f"int64_t {name}_len")
    return pointers, lengths


def _layout(spec: Spec) -> str:
    strides = f", with strides {', '.join(map(_text, spec.strides))}" if spec.strides else ""
    return f"{spec.name}: {spec.dtype}{''.join(f'[{_text(size)}]' for size in spec.shape)}{strides}"


def _unread(call: Call, plan: Plan) -> list[Size]:
    """The free lengths that no launch is given. The plan holds only for the values that it was made with."""
    given = (value for launch in plan.launches for value in _flat((*launch.grid, *launch.values)))
    read = {word for value in given if isinstance(value, Size) for word in re.findall(r"\w+(?:\[\d+\])?", value.text)}
    lengths = (spec.shape[0] for spec in tensors_of(call) if spec.shape)
    return [size for size in lengths if isinstance(size, Size) and size.text not in read]


def _checks(call: Call, plan: Plan, fixed: Sequence[Size]) -> list[str]:
    tensors = (*tensors_of(call), *plan.results)
    names = [spec.name for spec in tensors] + [str(spec.shape[0]) for spec in tensors_of(call) if spec.shape]
    refusals = [f"!{array}" for array in dict.fromkeys(name.partition("[")[0] for name in names if "[" in name)]
    refusals += [f"unusable({spec.name})" for spec in tensors] + ["unusable(scratch)"] * bool(plan.scratch)
    refusals += [f"{size} != {size.example}" for size in fixed]
    refusals += [f"{_text(n)} < 1 || {_text(n)} > {limit}LL" for n, limit in plan.limits if isinstance(n, Size)]
    return [f"if ({refusal}) return CUDA_ERROR_INVALID_VALUE;" for refusal in refusals]


def _launch(launch: Launch, binary: Any, number: int) -> list[str]:
    about = binary.metadata
    if about.global_scratch_size or about.num_ctas > 1 or about.launch_cooperative_grid:
        raise InputError(f"{about.name} needs Triton's allocator, clusters or a cooperative launch")
    values: list[tuple[str, str]] = []
    layouts = iter(getattr(about, "tensordesc_meta", None) or ())
    for kind, value in zip(binary.src.signature.values(), launch.values, strict=True):
        values += _described(value, next(layouts)) if isinstance(value, Descriptor) else _arguments(kind, value)
    # After a kernel's own parameters come Triton's pointers to scratch memory, of which these kernels have none.
    expected = len(set(re.findall(rf"\b{about.name}_param_(\d+)", binary.asm["ptx"])))
    values += [("const void *", "NULL")] * (expected - len(values))
    grid = ", ".join(map(_text, (*launch.grid, 1, 1)[:3]))
    return [
        "{",
        "    CUresult status = CUDA_SUCCESS;",
        *(f"    {kind}p{at} = {value};" for at, (kind, value) in enumerate(values)),
        f"    void *parameters[] = {{{', '.join(f'&p{at}' for at in range(len(values)))}}};",
        f"    if (status == CUDA_SUCCESS) status = launch(&kernels[{number}], {grid}, parameters, stream);",
        "    if (status != CUDA_SUCCESS) return status;",
        "}",
    ]


def _described(descriptor: Descriptor, layout: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The binary takes a tensor map, whose block and swizzle the compiler chose, and then the sizes and strides."""
    base, shape, strides = descriptor.base, descriptor.shape, descriptor.strides
    arrays = (64, shape), (64, [stride * base.itemsize for stride in strides]), (32, layout["block_size"])
    listed = ", ".join(f"(const cuuint{bits}_t[]){{{', '.join(map(_text, each[::-1]))}}}" for bits, each in arrays)
    kind = "CU_TENSOR_MAP_DATA_TYPE_" + ("TFLOAT32" if descriptor.tf32 else f"UINT{8 * base.itemsize}")
    yield (
        "CUtensorMap ",
        f"tensor_map(&status, {base.name}, {kind}, {len(shape)}, {listed}, {layout['swizzle']})",
    )
    yield from [("int32_t ", _text(size)) for size in shape] + [("int64_t ", _text(stride)) for stride in strides]


def _arguments(kind: Any, value: Any) -> Iterator[tuple[str, str]]:
    """The C type and value of what the binary takes for one of the kernel's arguments. A tuple is spread out."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _arguments(*pair)
    elif kind == "constexpr":
        if any(isinstance(each, Size) for each in _flat((value,))):
            raise InputError(f"Triton compiled {value} in, though it may change between calls")
    elif kind.startswith("*"):
        yield "const void *", value.name
    elif kind in _SCALARS:
        yield _SCALARS[kind] + " ", f"({_SCALARS[kind]}){_text(value)}"
    else:
        raise InputError(f"C has no type for a kernel's argument of type {kind}")


def _flat(values: tuple) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, tuple) else [value]


def _text(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).replace("inf", "INFINITY").replace("nan", "NAN")
    if isinstance(value, int):
        return f"{value % 2**64}ULL" if abs(value) >= 2**63 else str(int(value))
    return str(value).replace("//", "/")


def _bytes(image: bytes) -> str:
    return "\n".join(",".join(map(str, image[at : at + 32])) + "," for at in range(0, len(image), 32))
