"""An object in a process of its own, with its own environment and so its own caches."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from typing import Any

_own: list[Any] = []
_starting = threading.Lock()


class Remote:
    """`make` makes it there. Each of its methods gives a future."""

    def __init__(self, make: Callable[[], object], settings: Mapping[str, object]) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with _starting:
            before = dict(os.environ)  # libraries read these as they are imported
            os.environ.update({name: str(value) for name, value in settings.items()})
            self.started = self.pool.submit(_start, make)
            os.environ.clear()
            os.environ.update(before)

    def __getattr__(self, method: str) -> Callable[..., Future]:
        return partial(self.pool.submit, _call, method)


def _start(make: Callable[[], object]) -> None:
    _own.append(make())


def _call(method: str, *args: Any) -> Any:
    return getattr(_own[0], method)(*args)
