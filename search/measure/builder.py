"""Builders compile candidates side by side, in workers whose crash or hang costs one trial."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from costmodel.runlog import Trial
from search.workers.worker import Reply, Worker, wait_for_any

_OF_BUILDING = {"timeout": "compile_timeout", "OutOfResources": "resources"}


@dataclass
class Candidate:
    """A trial on its way through a runner."""

    number: int
    trial: Trial
    built: Any = None  # whatever its builder hands to its measurer

    def fail(self, status: str, error: str) -> Trial:
        self.trial = replace(self.trial, status=status, time_us=None, error=error)
        return self.trial


class Builder:
    """This one has nothing to build. A subclass has workers, and says in `start` what they run."""

    overlaps = True  # with measuring. If not, candidates are built in batches.

    def __init__(self, workers: Sequence[Worker] = ()) -> None:
        self.workers = workers
        self.waiting: deque[Candidate] = deque()
        self.running: dict[Worker, Candidate] = {}
        self._ended: list[Candidate] = []

    def submit(self, candidate: Candidate) -> None:
        (self.waiting if self.needs_worker(candidate) else self._ended).append(candidate)

    def advance(self) -> list[Candidate]:
        """Give out what waits, and return what has ended, built or failed. Never blocks."""
        for worker in list(self.running):
            if (reply := self.poll(worker)) is not None:
                self.end(self.running.pop(worker), reply)
        self.give_out()
        ended, self._ended = self._ended, []
        return ended

    def give_out(self) -> None:
        for worker in sorted(self.workers, key=lambda each: each.channel is None):  # those with a process first
            if self.waiting and worker not in self.running and self.may_use(worker):
                self.running[worker] = self.waiting.popleft()
                self.start(worker, self.running[worker])

    def finish(self) -> list[Candidate]:
        """Build all that was submitted."""
        ended = self.advance()
        while self.running:
            wait_for_any(self.running)
            ended += self.advance()
        return sorted(ended, key=lambda candidate: candidate.number)

    def needs_worker(self, candidate: Candidate) -> bool:
        return bool(self.workers)

    def may_use(self, worker: Worker) -> bool:
        return True

    def start(self, worker: Worker, candidate: Candidate) -> None:
        """Start a task that returns what was built and the seconds that it took."""
        raise NotImplementedError

    def poll(self, worker: Worker) -> Reply | None:
        return worker.poll()

    def end(self, candidate: Candidate, reply: Reply) -> None:
        if reply.failure:
            candidate.fail(_OF_BUILDING.get(reply.failure, "compile_error"), reply.message)
        else:
            candidate.built, seconds = reply.value
            candidate.trial = replace(candidate.trial, compile_s=seconds)
        self._ended.append(candidate)
