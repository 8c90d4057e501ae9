"""The folder of one captured call: `call.json`, the kernel's source, and a file for each storage that it reads."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from space.device import Device
from space.errors import InputError
from space.formats.files import check_format, parse_json, read_bytes
from space.knobs import Config, ConfigKey, config_key
from space.schedule import device_from_json
from space.workload import Shape, Workload

FORMAT = 1


@dataclass(frozen=True)
class SavedCall:
    """Values are as `portable.ArgumentEncoder` gives them. Reading this needs neither torch nor Triton."""

    folder: Path = field(compare=False)
    op: str
    shape: Shape
    parameters: Sequence[str]
    kernel_hash: str
    device: Device
    triton: str
    environment: Mapping[str, str]  # the variables that Triton compiles by
    functions: Sequence[Mapping[str, Any]]
    kernel: Any
    storages: Sequence[Mapping[str, Any]]  # each one's `bytes`, and whether it is `read` and `written`
    outputs: Mapping[str, Mapping[str, Any]]  # by argument: its `view`, and the `share` and `steps` of its tolerance
    variants: Sequence[Mapping[str, Any]]  # the `args`, `kwargs`, `grid` and `fills` that some configs lead to
    configs: Sequence[tuple[Config, int]]  # each with its variant, the author's first
    has_flat_input: bool  # one that holds the same value throughout
    work: Mapping[str, float]  # what the features of its launches have in common
    binary: Mapping[str, float]  # the resources of the author's config

    @property
    def workload(self) -> Workload:
        return Workload(self.op, self.shape)

    @property
    def own(self) -> Config:
        return self.configs[0][0]

    def variant(self, config: Config) -> Mapping[str, Any]:
        return self.variants[self.variant_numbers[config_key(config)]]

    @cached_property
    def variant_numbers(self) -> dict[ConfigKey, int]:
        return {config_key(config): number for config, number in self.configs}

    def write(self) -> None:
        document = {"format": FORMAT, **vars(self), "device": asdict(self.device)}
        del document["folder"]
        (self.folder / "call.json").write_text(json.dumps(document), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> SavedCall:
        document = parse_json(read_bytes(path := folder / "call.json"), path)
        try:
            check_format(document, FORMAT, path)
            del document["format"]
            return cls(folder, **document | {"device": device_from_json(document["device"])})
        except (AttributeError, LookupError, TypeError):
            raise InputError(f"{path} does not describe a captured call.") from None


def storage_file(folder: Path, number: int) -> Path:
    return folder / f"storage-{number}.bin"
