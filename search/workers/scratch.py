"""A private folder for tensors' contents, which is removed however this process ends."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_REMOVER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """If we are killed, a small process sees its pipe close, and removes the folder."""
    folder = tempfile.mkdtemp(prefix="tiletune-inputs-")
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-I", "-S", "-c", _REMOVER, folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as remover:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            remover.kill()
