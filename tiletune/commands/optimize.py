"""The `optimize` command."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shlex
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import click

from search.measure.gpu import Gpu, gpu_present
from search.tune import parse_budget
from search.workers.scratch import scratch_folder
from space.errors import InputError, TiletuneError
from space.formats.files import check_writable
from space.formats.schedule_file import read_existing, update_schedules
from space.formats.workload_list import write_tasks
from space.select.store import kernel_schedules, user_schedules
from space.terminal import Terminal, json_option
from tiletune.decorator.tunable import is_generated
from tiletune.generated.inputs import prepare, read_launches
from tiletune.generated.measurer import WithCapturedCalls
from tiletune.optimize import stored, wording
from tiletune.optimize.coverage import find_coverage
from tiletune.optimize.groups import make_groups
from tiletune.optimize.observation import Observation, write_observation
from tiletune.optimize.own_kernels.summary import refusals, with_kernels
from tiletune.optimize.own_kernels.tasks import costliest, find_kernels
from tiletune.optimize.program import observed, run_program, watching_problem
from tiletune.optimize.result import Summary
from tiletune.optimize.stored import Request
from tiletune.optimize.summary import choices, summarize
from tiletune.optimize.task_files import write_task_files

_DEFAULT_SECONDS = 60.0
_SECONDS_A_TASK, _TRIALS_A_TASK, _FEWEST_TASKS = 4, 12, 3  # a task that gets less finds nothing
_GO_ON = "`tiletune optimize --resume` goes on, without running the program again."
_NOT_KEPT = (
    "The inputs of the program's own kernels are not kept without --inputs DIR."
    " Run it under `tiletune optimize` again, and their searches go on where they stopped."
)
_log = logging.getLogger("tiletune")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--time", "duration", metavar="60s", help="Start no trial after this long (s, m or h). The default is 60s."
)
@click.option("--trials", type=int, help="Candidates to measure, for all tasks together.")
@click.option("--out", type=Path, metavar="FILE", help="Also add the schedules to this file.")
@click.option("--tasks", type=Path, metavar="DIR", help="Write task files there, for the costliest uncovered modules.")
@click.option("--inputs", type=Path, metavar="DIR", help="Keep its kernels' inputs there. With no program, tune those.")
@click.option("--resume", is_flag=True, help="Go on tuning the last program, or the one named, and do not run it.")
@json_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- PROGRAM [ARGS]...")
def optimize(
    duration: str | None,
    trials: int | None,
    out: Path | None,
    tasks: Path | None,
    inputs: Path | None,
    resume: bool,
    as_json: bool,
    command: Sequence[str],
) -> None:
    """Run a program once, and tune what it ran."""
    seconds, trials = parse_budget(duration, trials)
    if not (command or resume or inputs):
        raise InputError("name the program to run, as in `tiletune optimize -- python serve.py`.")
    if tasks:
        if resume or not command:
            raise InputError(f"--tasks needs a run of the program, and {'--resume' if resume else 'this'} makes none.")
        check_writable(tasks / "task.py")
    runs = bool(command) and not resume
    if inputs and not runs and not read_launches(inputs):
        raise InputError(f"{inputs} holds no captured inputs. Name the program to run after `--`.")
    named = command if resume else command or [str(inputs)]
    folder = stored.last_folder(named) if resume else stored.new_folder(named)
    request = (
        stored.read_request(folder) if resume else Request(stored.program_name(named), _DEFAULT_SECONDS, None, None)
    )
    request = replace(request, inputs=str(inputs.absolute())) if inputs else request
    request = replace(request, seconds=seconds, trials=trials) if seconds or trials else request
    request = replace(request, out=str(out.absolute())) if out else request
    live = gpu_present()
    for path in map(Path, _files(request, live)):
        check_writable(path)
        read_existing(path)
    if inputs and runs:
        prepare(inputs)
    stored.write_request(folder, request)
    with contextlib.nullcontext(Path(request.inputs)) if request.inputs else scratch_folder() as captured:
        if runs:
            _watch(command, request, folder, captured, live, as_json, tasks)
        elif not resume:
            write_observation(folder / "process-none.json", Observation(has_kernels=True))
        try:
            _tune(request, folder, captured, live, resume, Terminal(as_json))
        except KeyboardInterrupt:
            _log.info("\n%s", _how_to_go_on(request, observed(folder)))
            raise


def _watch(
    command: Sequence[str],
    request: Request,
    folder: Path,
    captured: Path,
    live: bool,
    as_json: bool,
    tasks: Path | None,
) -> None:
    name = request.program
    with contextlib.ExitStack() as unless_seen:
        unless_seen.callback(shutil.rmtree, folder, ignore_errors=True)
        failure = run_program(
            command, folder, gpu_only=live, keep_stdout=not as_json, parts=bool(tasks), inputs=captured
        )
        if tasks:
            listed = "".join(f"\n  {path}" for path in write_task_files(folder, tasks))
            _log.info("Task files for `tiletune evolve`, the costliest first:%s", listed or " none was found.")
        seen, problem = observed(folder), watching_problem(folder)
        if not (seen.calls or seen.has_kernels):
            if failure:
                raise TiletuneError(f"`{name}` {failure}. Nothing was tuned.")
            if problem:
                raise TiletuneError(f"`{name}` could not be watched: {problem}.")
            refused = (f" {calls:,} could not be taken: {why}." for why, calls in seen.refusals.most_common(2))
            raise TiletuneError(
                f"`{name}` made no call that tiletune covers.{''.join(refused)} `tiletune ops` lists the operators."
            )
        unless_seen.pop_all()
    if failure:
        resuming = " To tune what it ran until then, run `tiletune optimize --resume`."
        lost = seen.has_kernels and not request.inputs
        rest = resuming * bool(seen.calls or not lost) + " The inputs of its own kernels were not kept." * lost
        raise TiletuneError(f"`{name}` {failure}.{rest}")
    if problem:
        _log.warning("a part of `%s` could not be watched: %s.", name, problem)


def _tune(request: Request, folder: Path, captured: Path, live: bool, resume: bool, terminal: Terminal) -> None:
    seen, launches, most = observed(folder), read_launches(captured), _most_tasks(request)
    if seen.has_kernels and not launches:
        if not seen.calls:
            raise InputError(f"there is nothing to resume. {_NOT_KEPT}")
        _log.warning("%s", _NOT_KEPT)
    if not (seen.calls or launches):
        raise InputError(f"`{request.program}` made no call that tiletune covers, so there is nothing to resume.")
    kernels, coverage = find_kernels(launches, find_coverage(seen))
    groups = make_groups(seen, coverage, most)
    if launches:
        kernels, groups = costliest(kernels, captured, groups, seen, coverage, most)
    write_tasks(listed := folder / "workloads.json", (group.task for group in groups))
    if not (tasks := [*(group.task for group in groups), *kernels.tasks]):
        raise TiletuneError(" ".join([f"nothing that `{request.program}` ran can be tuned.", *refusals(kernels)]))
    if kernels.tasks and not live:
        os.environ["TRITON_INTERPRET"] = "1"  # for the workers. The program may have set it only for itself.
    with Gpu() if live else Gpu(interpret=True) if kernels.tasks else contextlib.nullcontext() as gpu:
        # Imported once the GPU's processes are starting: each side takes seconds.
        from search.display import Progress, announce
        from search.session import Options, Session

        options = Options(request.trials, request.seconds, resume=resume, baselines=True, differences=True)
        progress = Progress()
        try:
            session = Session(tasks, options, partial(_devices, gpu, live, len(tasks)) if gpu else None, progress.add)
        except InputError:
            if live or kernels.tasks:
                raise
            found = "".join(f"\n  {task.op.name} {task.op.label(task.workload.shape)}" for task in tasks)
            raise InputError(
                f"no GPU was found, and none of the program's tasks was recorded, so none can be replayed:{found}\n"
                f"To tune them on a GPU, run `tiletune tune --workloads {shlex.quote(str(listed))}` there."
            ) from None
        for _, runners in itertools.groupby(session.runners, lambda runner: runner.setup.mode):
            announce(terminal, list(runners), False, len(session.assignments))
        before = choices(groups, list({runner.setup.device for runner in session.runners}))
        with progress.following(session):
            outcomes = session.run()
    if schedules := [outcome.schedule for outcome in outcomes]:
        if request.out:
            update_schedules(Path(request.out), schedules)
        of_operators = [schedule for schedule in schedules if not is_generated(schedule)]
        summary = summarize(request.program, seen, coverage, groups, session, of_operators or schedules, before)
        summary = with_kernels(summary, kernels, session, schedules) if launches else summary
        stored.write_summary(folder, summary)
        files = _files(request, live and bool(of_operators))
        _say(terminal, summary, [str(kernel_schedules("any").parent)] * (len(of_operators) < len(schedules)) + files)
        results = {"workloads": str(listed), "results": [outcome.to_json() for outcome in outcomes]}
        terminal.result({"mode": session.runners[0].setup.mode, **asdict(summary), **results})
    own = tuple(f"{task.workload}: " for task in kernels.tasks)  # the summary says why such a task has no result
    if errors := [str(error) for error in session.errors if not (schedules and str(error).startswith(own))]:
        raise TiletuneError("\n".join([*errors, *[_how_to_go_on(request, seen)] * session.cut_short]))


def _devices(gpu: Gpu, live: bool, tasks: int) -> list[WithCapturedCalls]:
    """With no GPU, a program's own kernels have run under the interpreter, and our operators are replayed."""
    from search.measure.recordings import Recordings

    pairs = [(each, each) for each in gpu.with_others(tasks)] if live else []
    return [WithCapturedCalls(*pair) for pair in pairs] or [WithCapturedCalls(gpu, Recordings(None))]


def _how_to_go_on(request: Request, seen: Observation) -> str:
    if request.inputs or not seen.has_kernels:
        return _GO_ON
    return f"{_GO_ON} {_NOT_KEPT}" if seen.calls else _NOT_KEPT


def _files(request: Request, live: bool) -> list[str]:
    """Those that get the schedules."""
    return [str(path) for path in (live and user_schedules(), request.out) if path]


def _most_tasks(request: Request) -> int:
    budgets = (request.seconds, _SECONDS_A_TASK), (request.trials, _TRIALS_A_TASK)
    most = max(_FEWEST_TASKS, min((int(budget / each) for budget, each in budgets if budget), default=0))
    return min(most, request.trials or most)


def _say(terminal: Terminal, summary: Summary, files: Sequence[str]) -> None:
    terminal.say()
    terminal.table(wording.HEADER, wording.rows(summary))
    for paragraph in (wording.findings(summary), wording.explanations(summary)):
        terminal.say("\n" + "\n".join(paragraph))
    sentence, line = wording.advice(summary)
    saved = f"Saved in {' and '.join(files)}. " * bool(files)
    terminal.say(f"\n{saved}{sentence}" + ("\n\n" + textwrap.indent(line, "    ") if line else ""))
