"""The files in data/figures: what a benchmark measured, and on which machine, versions and day."""

import argparse
import datetime
import json
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "data/figures"
FORMAT = 1
GPU_PACKAGES = ("torch", "triton")


def parser(description: str | None) -> argparse.ArgumentParser:
    """With the option that every benchmark has."""
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("--out", type=Path, default=FOLDER, metavar="DIR", help="for the results (default: data/figures)")
    return made


def write(
    folder: Path, name: str, command: str, gpu: str | None, results: Any, packages: tuple[str, ...] = GPU_PACKAGES
) -> Path:
    """Replaces this benchmark's earlier results for `gpu`, which is None for a replay."""
    where = re.sub(r"\W+", "-", gpu.lower()) if gpu else "replay"
    header = {
        "format": FORMAT,
        "command": command,
        "date": datetime.date.today().isoformat(),
        "gpu": gpu,
        "cores": len(os.sched_getaffinity(0)),
        "versions": {package: _version(package) for package in packages},
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.{where}.json"
    if gpu and path.exists() and (dates := _kept_dates(json.loads(path.read_text(encoding="utf-8")), results)):
        header["case_dates"] = dates
    path.write_text(json.dumps(header | {"results": results}) + "\n", encoding="utf-8")
    return path


def read(folder: Path, name: str) -> list[dict[str, Any]]:
    """One document for each GPU that has run this benchmark."""
    return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob(f"{name}.*.json"))]


def earlier(folder: Path, name: str, gpu: str | None) -> dict[str, Any]:
    """This GPU's stored results by case, for a run that measures only some cases again."""
    return next((each["results"] for each in read(folder, name) if each["gpu"] == gpu), {})


def _kept_dates(before: dict[str, Any], results: Any) -> dict[str, str]:
    """The day on which each case was measured that this run keeps from `earlier`."""
    cases = before["results"].items() if isinstance(results, dict) else ()
    kept = [case for case, found in cases if isinstance(found, dict) and results.get(case) == found]
    return {case: before.get("case_dates", {}).get(case, before["date"]) for case in kept}


def _version(package: str) -> str:
    """XGBoost may be tiletune's private copy, which is no installed package."""
    if package != "xgboost":
        return metadata.version(package)
    from space.compat.xgboost_loader import xgboost

    return xgboost.__version__
