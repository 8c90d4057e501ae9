"""One Python file that needs only torch and Triton."""

from __future__ import annotations

import pprint
from collections.abc import Sequence
from dataclasses import asdict

from search.exports.bundler import bundle
from space.protocol import Operator
from space.schedule import Schedule

# What an operator's folder must define to be exported, by module.
_PARTS = {
    "shapes": ("FIELDS",),
    "knobs": ("space",),
    "kernel": ("plan",),
    "frontend": ("TORCH", "bind", "signature", "refusal", "shape", "check", "fallback"),
}
_HEADER = '''"""Tuned kernels, exported by tiletune (Python export, format 1). They need only torch and triton.

Import {names} from here in place of PyTorch's. SCHEDULES, at the end, lists what was tuned: an entry whose
source is "replayed" was found in recorded times, and not measured by that search.
"""

'''


def python_source(schedules: dict[Operator, Sequence[Schedule]]) -> str:
    roots = [("search.exports.standalone", "stand_in")]
    functions = []
    for op in schedules:
        roots += [(f"tiletune.kernels.{op.name}.{part}", name) for part, names in _PARTS.items() for name in names]
        parts = "".join(f"        {name}={name},\n" for names in _PARTS.values() for name in names)
        functions.append(
            f"{op.name} = stand_in(\n    SimpleNamespace(\n        free={op.free!r},\n{parts}    ),\n"
            f"    [each for each in SCHEDULES if each['op'] == {op.name!r}],\n)\n"
        )
    table = pprint.pformat([_entry(each) for own in schedules.values() for each in own], width=200, sort_dicts=False)
    names = [op.name for op in schedules]
    ending = f"\n\n\nSCHEDULES = {table}\n\n" + "\n".join(functions) + f"\n__all__ = {[*names, 'SCHEDULES']!r}\n"
    return _HEADER.format(names=", ".join(names)) + bundle(roots) + ending


def _entry(schedule: Schedule) -> dict[str, object]:
    whole, device = schedule.to_json(), schedule.device
    entry = {name: whole.get(name) for name in ("op", "gpu", "shape", "config", "time_us", "source", "triton")}
    return entry | {"device": asdict(device) | {"vendor": device.vendor, "capability": device.capability}}
