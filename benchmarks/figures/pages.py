"""Fills what lies between `<!-- figures: NAME -->` and `<!-- end -->` in the pages that have figures."""

import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import raw
from benchmarks.figures import kernels, libraries, models, quantized, replays, training, tuners

PAGES = [raw.ROOT / name for name in ("README.md", "docs/benchmarks.md", "docs/results.md")]
_BLOCK = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def generated(folder: Path = raw.FOLDER) -> dict[Path, str]:
    """Each page's text, with the benchmarks' results in `folder`."""
    blocks: dict[str, Callable[[], str]] = {
        "results": _recorded_tables,
        "headline": kernels.headline,
        "ceilings": kernels.ceilings,
        "operators": kernels.operators,
        "matmul": kernels.matmul,
        "quant_linear": kernels.quant_linear,
        "other-gpu": kernels.other_gpu,
        "sustained": partial(kernels.sustained, folder),
        "tuning-headline": partial(tuners.headline, folder),
        "tuning": partial(tuners.main_job, folder),
        "autotune": partial(tuners.autotune, folder),
        "dispatch": partial(tuners.dispatch, folder),
        "choosing": partial(tuners.choosing, folder),
        "eager": partial(tuners.eager, folder),
        "whole": partial(models.whole, folder),
        "gguf": partial(quantized.gguf, folder),
        "ragged": partial(models.ragged, folder),
        "compiled-products": partial(models.compiled_products, folder),
        "whole-tuned": partial(models.whole_tuned, folder),
        "whole-headline": partial(models.whole_headline, folder),
        "training": partial(training.steps, folder),
        "trained-weights": partial(training.weights, folder),
        "adopt": partial(libraries.layers, folder),
        "shared-model": partial(libraries.shared_model, folder),
        "judge": partial(models.judge, folder),
        "held-out": replays.held_out,
        "predicted": partial(kernels.predicted, folder),
        "calibrated": partial(kernels.calibrated, folder),
        "calibration": partial(replays.calibration, folder),
        "later-keys": partial(replays.later_keys, folder),
        "own-spaces": partial(replays.own_spaces, folder),
        "public-spaces": partial(replays.public_spaces, folder),
    }

    def fill(block: re.Match[str]) -> str:
        text = blocks[block[2]]()
        return block[1] + (f"\n{text}\n\n" if text else "") + block[3]

    return {page: _BLOCK.sub(fill, page.read_text(encoding="utf-8")) for page in PAGES}


def _recorded_tables() -> str:
    command = [sys.executable, "-m", "tiletune", "bench", "--recorded", "--markdown"]
    return subprocess.check_output(command, cwd=raw.ROOT, encoding="utf-8").strip()
