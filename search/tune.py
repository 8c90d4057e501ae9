"""The `tune` command."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import click

from search.gpu import Gpu, gpu_present
from search.strategies import STRATEGIES
from space.errors import InputError, TiletuneError
from space.files import check_writable
from space.jobs import Job, read_jobs
from space.protocol import parse_workload
from space.registry import find_operator, operator_names
from space.schedule import read_existing, update_schedules
from space.store import user_schedules
from space.terminal import Terminal, json_option, run

_DEFAULT_TRIALS = 200
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


@click.command()
@click.option("--op", metavar="NAME|FILE.py:ATTR", help="The operator. `tiletune ops` lists them.")
@click.option("--shape", default="", metavar="SHAPE", help="As bags=4096,dim=64, or a workload's name.")
@click.option("--workloads", type=Path, metavar="FILE", help="A list from tiletune.record. They share the budget.")
@click.option("--trials", type=int, help=f"Candidates to measure: {_DEFAULT_TRIALS}, unless --time is given.")
@click.option("--time", "duration", metavar="90s", help="Start no trial after this long (s, m or h).")
@click.option("--seed", type=click.IntRange(min=0), default=0)
@click.option("--strategy", type=click.Choice(STRATEGIES), default="guided")
@click.option("--no-transfer", is_flag=True, help="Learn nothing from earlier runs.")
@click.option("--stop-early", is_flag=True, help="Stop once a better config has become unlikely.")
@click.option("--replay", is_flag=False, flag_value="", default=None, metavar="[GPU]", help="Search recorded times.")
@click.option("--out", type=Path, metavar="FILE", help="Also add the schedules to this file.")
@json_option
def tune(
    op: str | None,
    shape: str,
    workloads: Path | None,
    trials: int | None,
    duration: str | None,
    seed: int,
    strategy: str,
    no_transfer: bool,
    stop_early: bool,
    replay: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Search for the fastest schedule. With no GPU, replay recorded runs."""
    jobs, seconds = _jobs(op, shape, workloads), None if duration is None else _parse_duration(duration)
    if trials is not None and trials < 1:
        raise InputError(f"--trials must be 1 or more, not {trials}.")
    live = replay is None and gpu_present()
    for path in filter(None, (out, user_schedules() if live else None)):
        check_writable(path)
        read_existing(path)
    with Gpu() if live else contextlib.nullcontext() as gpu:
        # Imported once the GPU's processes are starting: each side takes seconds.
        from search.display import Progress, announce, summarize
        from search.session import Options, Session

        trials = trials or (None if seconds else _DEFAULT_TRIALS)
        options = Options(trials, seconds, seed, strategy, not no_transfer, stop_early, replay)
        terminal, progress = Terminal(as_json), Progress(trials, replay=not live)
        session = Session(jobs, options, gpu, progress.add)
        announce(terminal, jobs, session.runners, asked_to_replay=replay is not None)
        with progress:
            outcomes = list(session.outcomes())
    if out and outcomes:
        update_schedules(out, [outcome.schedule for outcome in outcomes])
    summarize(terminal, outcomes, out)
    if outcomes:
        terminal.result({"mode": "gpu" if live else "replay", "results": [outcome.to_json() for outcome in outcomes]})
    if session.errors:
        raise TiletuneError("\n".join(map(str, session.errors)))


def _jobs(op: str | None, shape: str, workloads: Path | None) -> Sequence[Job]:
    if workloads and (op or shape):
        raise InputError("--workloads names its own operators and shapes. Leave out --op and --shape.")
    if workloads:
        return read_jobs(workloads)
    if not op:
        raise InputError(f"name what to tune, with --op ({', '.join(operator_names())}) or --workloads FILE.")
    return [Job(op, parse_workload(find_operator(op), shape))]


def _parse_duration(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _SECONDS or not float(match[1]):
        raise InputError(f"--time must be a positive duration such as 90s, 5m or 1h, not {text!r}.")
    return float(match[1]) * _SECONDS[match[2]]


if __name__ == "__main__":
    run(tune, "python -m search.tune")
