"""The `explain` command."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click

from search.measure.compiler import compile_plan
from search.measure.gpu import gpu_present
from space.device import Device, find_device, query_device
from space.errors import InputError, summary
from space.knobs import Config, show
from space.operator import Operator
from space.registry import find_operator, operator_names
from space.select.database import File, open_database
from space.select.decision import Decision
from space.select.resolver import Resolver, to_torch
from space.task import Tunable, parse_workload
from space.terminal import Terminal, json_option
from space.workload import Workload
from tiletune.commands.diff import show_diff
from tiletune.commands.stored_kernel import find_kernel
from tiletune.decorator.tunable import is_generated
from tiletune.generated.tunable import account, authors_config


@click.command()
@click.option("--op", "op_name", metavar="NAME", help="An operator, or a Triton kernel as module.function.")
@click.option("--shape", default="", metavar="SHAPE", help="As bags=4096,dim=64, or a workload's name.")
@click.option("--gpu", metavar="NAME", help="Any GPU, such as 'RTX 4090'. The default is this machine's.")
@click.option("--schedules", type=Path, multiple=True, metavar="FILE", help="As if given to tiletune.load.")
@click.option("--import", "modules", multiple=True, metavar="MODULE", help="Where a kernel is, to use its live code.")
@click.option("--graph", is_flag=True, help="For a call in a CUDA graph, where the host's time does not count.")
@click.option("--diff", type=Path, nargs=2, metavar="OLD NEW", help="Compare two files, and retime them on a GPU.")
@json_option
def explain(
    op_name: str | None,
    shape: str,
    gpu: str | None,
    schedules: tuple[Path, ...],
    modules: tuple[str, ...],
    graph: bool,
    diff: tuple[Path, Path] | None,
    as_json: bool,
) -> None:
    """Say what the dispatcher runs for a shape on a GPU, and why."""
    terminal = Terminal(as_json)
    if diff:
        return show_diff(terminal, *diff)
    if not op_name:
        raise InputError(f"name what to explain, with --op ({', '.join(operator_names())}) or --diff OLD NEW.")
    files = [*map(File.read, reversed(schedules))]
    if kernel := find_kernel(op_name, shape, files, modules):
        database, workload = kernel
    else:
        workload = parse_workload(op := find_operator(op_name), shape)
        database = open_database(op, files)
    device = find_device(gpu, database.devices) if gpu else _local_device()
    device = device or (database.devices[-1] if kernel and database.devices else None)
    tunable, seen = database.op, database.op.visible(workload.shape)
    if device is None:
        why = "this machine has no usable GPU. Name one with --gpu to see what runs there"
        decision = to_torch(tunable.name, seen, why)
    else:
        decision = Resolver(database, tunable.seen(workload.shape), device, eager=not graph).resolve(
            partial(_obstacle, tunable, workload, device)
        )
    if decision.schedule and decision.config and is_generated(decision.schedule):
        decision = decision.noting("generated", account(decision.config, authors_config(decision.schedule)))
    unused = [str(each) for each in database.overrides if not (device and each.matches(tunable, seen, device))]
    terminal.table(("", ""), [*_lines(tunable, decision), *(("not matched", each) for each in unused)], left=2)
    terminal.result(decision.to_json() | {"unmatched_overrides": unused})


def _obstacle(op: Tunable, workload: Workload, device: Device, config: Config) -> str | None:
    """Why `config` cannot run on `device`. Without Triton, only the space's constraints have been checked."""
    if not isinstance(op, Operator) or importlib.util.find_spec("triton") is None or not device.vendor:
        return None
    import triton

    try:
        if not triton.knobs.runtime.interpret:
            compile_plan(op.plan_for(workload, config, device), device)
    except Exception as error:
        return summary(error)
    return None


def _local_device() -> Device | None:
    if not gpu_present():
        return None
    import torch

    return query_device(torch.cuda.current_device()) if torch.cuda.is_available() else None


def _lines(op: Tunable, decision: Decision) -> Iterator[tuple[str, str]]:
    yield "workload", f"{op.name} {op.label(decision.shape)}"
    yield "GPU", decision.gpu or "none"
    yield "runs", "PyTorch" if decision.config is None else show(decision.config)
    yield "source", decision.source
    yield "why", decision.why.rstrip(".")
    if (schedule := decision.schedule) and decision.file:
        yield "stored in", f"{decision.file}, entry {decision.entry}"
    if schedule and decision.time_us:
        there = " for the shape and GPU that it was tuned on" * (decision.distance is not None)
        yield "time", f"{decision.time_us:.2f} µs, {schedule.source}{there}"
    elif decision.time_us:
        yield "time", f"{decision.time_us:.2f} µs, predicted" + " for our kernel" * (decision.config is None)
    if other := decision.runner_up:
        label = "its winner" if schedule and other.config == schedule.config else "runner-up"
        yield label, f"{other.time_us:.2f} µs with {show(other.config)}"
    if rival := decision.rival:
        yield "rival", f"{rival.time_us:.2f} µs with {'PyTorch' if rival.name == 'torch' else rival.name}"
    yield from decision.notes
