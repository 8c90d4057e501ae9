"""Saves a launch before it runs: its kernel, its inputs, and what each generated config would make of it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import triton

from space.compat.triton_internals import compile_variables, resources_of
from space.device import INTERPRETER
from space.knobs import Config, ConfigKey, config_key
from tiletune.decorator.arguments import parameter
from tiletune.decorator.check.buffers import bits
from tiletune.decorator.check.captured_call import CapturedCall
from tiletune.decorator.check.output_check import Tolerance
from tiletune.decorator.config_list import ConfigList
from tiletune.decorator.launches import Rehearsal
from tiletune.decorator.measure.packing import Unportable
from tiletune.generated.features import work_of
from tiletune.generated.launch import Launch
from tiletune.generated.portable import ArgumentEncoder, write_sources
from tiletune.generated.saved_call import SavedCall, storage_file
from tiletune.generated.tunable import LOOP_STAGES, OPTIONS

_STRICTER = 0.25  # than among listed configs, since a generated one has only its results to speak for it
_PIECE_BYTES = 1 << 26


class Capture:
    """Raises Unportable if generated configs could not be checked on this launch."""

    def __init__(self, launch: Launch) -> None:
        self._launch, kernel = launch, launch.kernel
        self._call = call = CapturedCall(kernel, launch.arguments, ConfigList([launch.hook_only]), with_reference=False)
        outputs, where = call.roles.outputs, "cpu" if launch.device == INTERPRETER else "cuda"
        types = {(view.storage, view.dtype) for view in outputs.values()}
        obstacles = {
            call.tie_to_process: True,
            "it writes no tensor": not outputs,
            "`check` leaves out one of its outputs": outputs.keys() - call.rules.keys(),
            "the order of its results depends on atomics": call.unordered,
            "it writes one storage as two types": len(types) > len(dict(types)),
            "its tensors are not where it runs": any(each.device.type != where for each in call.memory.values()),
            "its programs must all run at once": launch.arguments.kwargs.get("launch_cooperative_grid"),
            "it has `cache_results=False`": not kernel.settings.persist and not kernel.settings.generate,
            "nothing about its launch can be changed": launch.tunable.configs.bound == 1,
        }
        if why := next((why for why, holds in obstacles.items() if why and holds), None):
            raise Unportable(why)
        self.bytes = sum(each.nbytes for each in call.memory.values())

    def write(self, folder: Path) -> SavedCall:
        launch, call, roles = self._launch, self._call, self._call.roles
        encoder = ArgumentEncoder({at: number for number, at in enumerate(call.memory)})
        read = roles.read | roles.filled.keys()
        own = launch.rehearsed(launch.own)
        kernel, (variants, configs) = encoder.encode(own.jit), self._variants(encoder)
        saved = SavedCall(
            folder=folder,
            op=launch.kernel.name,
            shape=launch.workload.shape,
            parameters=launch.kernel.arg_names,
            kernel_hash=str(launch.tunable.hash),
            device=launch.device,
            triton=triton.__version__,
            environment=compile_variables(),
            functions=encoder.functions,
            kernel=kernel,
            storages=[
                {"bytes": memory.nbytes, "read": at in read, "written": at in roles.written}
                for at, memory in call.memory.items()
            ],
            outputs={
                label: {"view": encoder.encode(view), **self._tolerance(label)} for label, view in roles.outputs.items()
            },
            variants=variants,
            configs=configs,
            has_flat_input=self._has_flat_input(),
            work=work_of(launch.kernel.access, launch.arguments),
            binary=resources_of(own.compile()) if launch.kernel.is_compiled else {},
        )
        write_sources(encoder.functions, folder)
        for number, (at, memory) in enumerate(call.memory.items()):
            if at in read:
                with storage_file(folder, number).open("wb") as file:
                    for piece in memory.split(_PIECE_BYTES):
                        file.write(piece.cpu().numpy().data)
        saved.write()
        return saved

    def _tolerance(self, label: str) -> dict[str, float]:
        rule, is_default = self._call.rules[label], self._launch.kernel.settings.check_of(parameter(label)) is True
        assert isinstance(rule, Tolerance)
        return {"share": rule.share * (_STRICTER if is_default else 1), "steps": rule.steps}

    def _variants(self, encoder: ArgumentEncoder) -> tuple[list[Any], list[tuple[Config, int]]]:
        """A grid sees only the tiles. A hook or a heuristic sees the compiler's options too."""
        launch, numbers, configs = self._launch, dict[str, int](), list[tuple[Config, int]]()
        sees_all, known = launch.hook_only.pre_hook or launch.kernel.heuristics, dict[ConfigKey, int | None]()
        unseen = [LOOP_STAGES, *(() if sees_all else OPTIONS)]
        for config in launch.tunable.configs:
            key = config_key({name: value for name, value in config.items() if name not in unseen})
            if key not in known:
                try:
                    known[key] = numbers.setdefault(json.dumps(self._variant(config, encoder)), len(numbers))
                except Exception:  # the program's own code refuses this config
                    if not configs:
                        raise
                    known[key] = None
            if (number := known[key]) is not None:
                configs.append((config, number))
        return [*map(json.loads, numbers)], configs

    def _has_flat_input(self) -> bool:
        tensors, views, roles = self._launch.arguments.tensors, self._launch.arguments.views, self._call.roles
        inputs = (bits(each) for label, each in tensors.items() if views[label].storage in roles.read - roles.written)
        return any(each.numel() > 1 and each.amin() == each.amax() for each in inputs)

    def _variant(self, config: Config, encoder: ArgumentEncoder) -> dict[str, Any]:
        launch = self._launch
        made = launch.rehearsed(config, rehearsal := Rehearsal(launch.arguments))
        if not rehearsal.only_fills or not rehearsal.written <= self._call.roles.written:
            raise Unportable("its grid or a hook changes its tensors")
        options = config.keys() & set(OPTIONS)
        return {
            "args": [*map(encoder.encode, made.call.args)],
            "kwargs": {name: encoder.encode(value) for name, value in made.call.kwargs.items() if name not in options},
            "grid": made.grid,
            "fills": [encoder.encode(fill) for fill in made.fills],
        }
