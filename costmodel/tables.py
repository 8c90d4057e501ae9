"""Tables of measurements, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from costmodel.runlog import STATUSES, Run, Setup, Trial
from space.device import device_named
from space.errors import InputError
from space.files import located
from space.knobs import ConfigKey, Value, config_key
from space.workload import Workload

_MICROSECONDS = {"time_ms": 1e3, "time_us": 1.0}
_SUCCESSES = ("", "ok", "correct", "success", "passed", "valid", "true")
_FAILURES = r"fail|err|invalid|wrong|incorrect|correctness|crash|timeout|compil|runtime|resource|constraint|false"
_BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_TITLE_LINES = 20


def read_table(text: str, path: Path, name: str) -> list[Run]:
    """A run for each GPU and shape. `name` is the GPU's, where no column gives it."""
    delimiter, header_line, header = _find_header(text, path)
    trials: dict[tuple[str, ConfigKey], list[Trial]] = defaultdict(list)
    for line, cells in _rows(text, delimiter, path):
        if line <= header_line or not any(cells) or list(map(_column, cells)) == header:
            continue
        with located(f"{path}, line {line}"):
            if (
                any(cells[len(header) :])
                or len(cells) < max(at for at, c in enumerate(header) if c and c != "status") + 1
            ):
                raise InputError(f"it has {len(cells)} cells, and the header has {len(header)}.")
            row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
            gpu, shape, trial = _parse_row(row, decimal_comma=delimiter != ",")
        trials[gpu or name, config_key(shape)].append(trial)
    return [
        Run(Workload("", dict(shape)), Setup(device_named(gpu), "imported", f"table {path.name}"), trials=tuple(own))
        for (gpu, shape), own in trials.items()
    ]


def failure_status(text: str) -> str:
    """Our status for another tuner's word for a failure."""
    text = text.strip().lower()
    if text in STATUSES[1:]:
        return text
    causes = {"compil": "compile_error", "timeout": "timeout", "runtime": "crash", "correctness": "wrong"}
    return next((status for word, status in causes.items() if word in text), "error")


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    for number, line in enumerate(text.splitlines()[:_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            header = [
                _column(cell)
                for cell in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if len(header) > 1 and not _MICROSECONDS.keys().isdisjoint(header):
                named = [column for column in header if column]
                if twice := [column for column in named if named.count(column) > 1]:
                    raise InputError(f"{path}, line {number}: there are two columns named {twice[0]}.")
                if _MICROSECONDS.keys() <= set(header):
                    raise InputError(f"{path}, line {number}: keep one of time_ms and time_us.")
                return delimiter, number, header
    raise InputError(
        f"{path} is not a run log, a Kernel Tuner cache, a T4 file, or a table with a time_ms or time_us column."
    )


def _rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from None


def _column(cell: str) -> str:
    """Our own columns in any case and spelling. Knobs keep theirs. A column with no name is a row number."""
    cell = cell.strip()
    plain = re.sub(r"[\s(\[-]+", "_", cell.lower()).rstrip(")]").replace("µ", "u")
    if plain in (*_MICROSECONDS, "status", "gpu"):
        return plain
    return "shape." + cell[6:].strip() if plain.startswith("shape.") else "" if plain.startswith("unnamed:") else cell


def _parse_row(row: dict[str, str], decimal_comma: bool) -> tuple[str, dict[str, Value], Trial]:
    gpu, status = row.pop("gpu", ""), row.pop("status", "")
    column = next(name for name in _MICROSECONDS if name in row)
    cell = row.pop(column)
    values = {name: _value(text, decimal_comma) for name, text in row.items() if text}
    shape = {name[6:]: values.pop(name) for name in list(values) if name.startswith("shape.")}
    if not values:
        raise InputError("no knob has a value.")
    time = _value(cell, decimal_comma or not re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell))
    if status.lower() not in _SUCCESSES and not isinstance(time, str) and not re.search(_FAILURES, status.lower()):
        raise InputError(f"the status {status!r} comes with a time. Write 'ok' or 'failed'.")
    if status.lower() not in _SUCCESSES or cell.lower() in (*_BLANKS, "inf", "infinity") or cell.endswith("Config"):
        return gpu, shape, Trial(values, failure_status(status or cell))
    if isinstance(time, str | bool) or time <= 0:
        raise InputError(f"{column} is {cell!r}. Give a plain number above zero, or leave it empty for a failure.")
    return gpu, shape, Trial(values, time_us=time * _MICROSECONDS[column])


def _value(text: str, decimal_comma: bool) -> Value:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[+-]?\d{1,18}", text):
        return int(text)
    try:
        number = float(text.replace(",", ".") if decimal_comma else text)
    except ValueError:
        return text
    return text if not math.isfinite(number) else int(number) if number.is_integer() else number
