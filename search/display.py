"""What `tune` shows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import rich.progress
from rich.console import Console

from costmodel.runlog import Trial
from search.runner import Runner
from search.tuning import Outcome
from space.jobs import Job
from space.knobs import show
from space.protocol import label
from space.registry import built_in, find_operator
from space.store import user_schedules
from space.terminal import Terminal
from space.workload import Workload


class Progress:
    """A bar on a terminal, and a line for every fifth of the trials elsewhere. Both go to standard error."""

    def __init__(self, trials: int | None, replay: bool) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=trials)
        self._every, self._label = max(10, (trials or 500) // 5), " (replayed)" if replay else ""
        self._best: dict[Workload, float] = {}
        self._done = self._failed = 0

    def add(self, workload: Workload, trial: Trial) -> None:
        self._done += 1
        if trial.time_us is None:
            self._failed += 1
        else:
            self._best[workload] = min(trial.time_us, self._best.get(workload, trial.time_us))
        best = f"best {self._best[workload]:.2f} µs{self._label}" if workload in self._best else "no result yet"
        self._bar.update(self._task, advance=1, description=f"{best}, {self._failed} failed")
        if not self._console.is_terminal and self._done % self._every == 0:
            self._console.print(f"trial {self._done}: {best}, {self._failed} failed")

    def __enter__(self) -> None:
        if self._console.is_terminal:
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()


def announce(terminal: Terminal, jobs: Sequence[Job], runners: Sequence[Runner], asked_to_replay: bool) -> None:
    setup = runners[0].setup
    if setup.mode == "replay":
        gpus = " and the ".join(dict.fromkeys(runner.setup.device.name for runner in runners))
        why = "" if asked_to_replay else "no GPU was found, so "
        terminal.say(f"REPLAY: {why}times are looked up in runs recorded on the {gpus}. Nothing is measured now.")
    else:
        ceiling = f", ceiling {setup.ceiling_gbs:,.0f} GB/s" if setup.ceiling_gbs else ""
        terminal.say(f"Measuring on the {setup.device.name} (Triton {setup.triton}{ceiling}).")
    for job, runner in zip(jobs, runners, strict=True):
        recorded = f": {runner.space.bound:,} recorded configs" if setup.mode == "replay" else ""
        terminal.say(f"{job.workload.op} {label(find_operator(job.op), job.workload.shape)}{recorded}")


def summarize(terminal: Terminal, outcomes: Sequence[Outcome], out: Path | None) -> None:
    for outcome in outcomes:
        terminal.say()
        terminal.table(("", ""), _rows(outcome), left=2)
    measured = any(outcome.schedule.source == "measured" for outcome in outcomes)
    if outcomes and (files := [str(path) for path in (measured and user_schedules(), out) if path]):
        terminal.say(f"\nSaved in {' and '.join(files)}, unless a faster schedule was there.")


def _rows(outcome: Outcome) -> list[tuple[str, str]]:
    schedule, op = outcome.schedule, built_in(outcome.schedule.op)
    assert schedule.config is not None and schedule.time_us is not None
    spread = f" ± {schedule.spread / 2:.1%}" if schedule.spread is not None else ""
    rows = [
        ("workload", f"{schedule.op} {label(op, schedule.shape) if op else show(schedule.shape)}"),
        ("config", show(schedule.config)),
        ("time", f"{schedule.time_us:.2f} µs{spread} on the {schedule.device.name} ({schedule.source})"),
    ]
    if rival := schedule.rival:
        rows.append(
            ("rival", f"{rival.name} {rival.time_us:.2f} µs ({rival.time_us / schedule.time_us:.2f} x our time)")
        )
    if schedule.ceiling_share is not None:
        rows.append(("ceiling", f"{schedule.ceiling_share:.0%} of the measured memory bandwidth"))
    causes = ", ".join(f"{count} {status}" for status, count in outcome.failures.items())
    tried = "replayed" if schedule.source == "replayed" else "measured"
    counts = f"{outcome.proposed:,} proposed, {outcome.pruned:,} pruned, {outcome.trials:,} {tried}"
    rows.append(
        ("candidates", f"{counts}, {outcome.failed} failed{causes and f' ({causes})'}, in {outcome.seconds:.1f} s")
    )
    if outcome.learned_from:
        rows.append(("learned from", ", ".join(f"{gpu} (weight {w:.2f})" for gpu, w in outcome.learned_from.items())))
    return [*rows, ("log", str(outcome.log))]
