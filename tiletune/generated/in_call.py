"""The search of a generated space that a call waits for, under `autotune(generate=True)`."""

from __future__ import annotations

import os
from typing import cast

import torch

from search.measure.gpu import Gpu
from search.session import Options, Session
from search.workers.scratch import scratch_folder
from space.device import INTERPRETER
from space.errors import summary
from tiletune.decorator.measure import shared_workers
from tiletune.generated.capture import Capture
from tiletune.generated.launch import Launch
from tiletune.generated.measurer import GeneratedMeasurer, WithCapturedCalls, make_task

_TRIALS = 40


def search(launch: Launch) -> str | None:
    """Stores the winner. Says why no generated config was tried, if none was."""
    settings = launch.kernel.settings
    options = Options(settings.trials or _TRIALS, settings.seconds, logged=settings.persist, in_call=True)
    try:
        capture = Capture(launch)
        with scratch_folder() as folder, shared_workers.with_workers():
            gpu = _shared_gpu(launch)
            task = make_task([capture.write(folder)], 1, launch.kernel.store)
            session = Session([task], options, lambda: [WithCapturedCalls(gpu, gpu)])
            try:
                session.run()
            finally:
                gpu.timer.stop()  # the program may need the memory that it holds
    except Exception as error:  # the author's config can still run
        return summary(error)
    refusal = cast(GeneratedMeasurer, session.runners[0].measurer).refusal
    return refusal or next(map(summary, session.errors), None)


def _shared_gpu(launch: Launch) -> Gpu:
    """Its processes take seconds to start, so the next search finds them waiting."""
    interpret = launch.device == INTERPRETER
    index = 0 if interpret else torch.cuda.current_device()
    name = f"generated on {index}, {hash(frozenset(os.environ.items()))}"
    if name not in shared_workers.residents:
        shared_workers.residents[name] = Gpu(interpret=interpret, index=index)
    return cast(Gpu, shared_workers.residents[name])
