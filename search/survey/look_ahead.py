"""A builder that compiles for the shapes to come, while the present one is timed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from costmodel.runlog import Trial
from search.measure import gpu_tasks
from search.measure.builder import Builder, Candidate
from search.measure.gpu import Gpu
from search.workers.worker import Worker
from space.knobs import Config, ConfigKey, config_key
from space.operator import Operator
from space.workload import Workload

_SPARED_CORES = 8  # one in so many is left to the processes that time
_OPTIONAL_SHARE = 0.7  # of the workers, so that some are always free for what a shape must have


@dataclass
class _Order(Candidate):
    workload: Workload = field(kw_only=True)
    is_optional: bool = False
    has_ended: bool = False


class LookAhead(Builder):
    def __init__(self, op: Operator, gpu: Gpu) -> None:
        super().__init__(gpu.compilers[len(gpu.compilers) // _SPARED_CORES :])
        self._address, self._gpu = op.address, gpu
        self._orders: dict[tuple[Workload, ConfigKey], _Order] = {}
        self._wanted: list[tuple[Candidate, _Order]] = []
        self._offered: deque[_Order] = deque()

    def serving(self, workload: Workload) -> LookAhead:
        """From now on, a runner's candidates are for this workload."""
        self._workload, self._wanted = workload, []
        return self

    def order(self, workload: Workload, configs: Iterable[Config]) -> None:
        for config in configs:
            if (key := (workload, config_key(config))) not in self._orders:
                self._orders[key] = _Order(0, Trial(config), workload=workload)
                self.waiting.append(self._orders[key])

    def offer(self, workload: Workload, configs: Iterable[Config]) -> None:
        """They are compiled in this order while workers are idle, until the next offer."""
        self._offered = deque(_Order(0, Trial(config), workload=workload, is_optional=True) for config in configs)

    def compiled_offers(self, workload: Workload) -> list[Config]:
        ready = (each for each in self._orders.values() if each.is_optional and each.has_ended)
        return [each.trial.config for each in ready if each.workload == workload and each.trial.status == "ok"]

    def submit(self, candidate: Candidate) -> None:
        before = len(self.waiting)
        self.order(self._workload, [candidate.trial.config])
        self.waiting.rotate(len(self.waiting) - before)  # one that nobody foresaw goes first
        self._wanted.append((candidate, self._orders[self._workload, config_key(candidate.trial.config)]))

    def advance(self) -> list[Candidate]:
        for order in super().advance():
            assert isinstance(order, _Order)
            order.has_ended = True
        while self._offered and not self.waiting and len(self.running) < _OPTIONAL_SHARE * len(self.workers):
            offered = self._offered.popleft()
            if self._orders.setdefault((offered.workload, config_key(offered.trial.config)), offered) is offered:
                self.waiting.append(offered)
                self.give_out()
        ended = [(candidate, order) for candidate, order in self._wanted if order.has_ended]
        self._wanted = [(candidate, order) for candidate, order in self._wanted if not order.has_ended]
        for candidate, order in ended:
            candidate.trial = replace(order.trial, kernel_hash=candidate.trial.kernel_hash)
        return [candidate for candidate, _ in ended]

    def start(self, worker: Worker, candidate: Candidate) -> None:
        assert isinstance(candidate, _Order)
        target = self._address, candidate.workload, self._gpu.device(), candidate.trial.config
        worker.start(gpu_tasks.compile_config, *target, True, limit_s=self._gpu.compile_limit_s)

    def close(self) -> None:
        """Frees the workers for others."""
        for worker in self.running:
            worker.stop()
        self.running.clear()
        self.waiting.clear()
        self._orders.clear()
        self._offered.clear()
