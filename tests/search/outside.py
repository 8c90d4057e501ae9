"""A command file with made-up times, and `tune` on it as a process that a test can watch and end."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILE = """
format = 1
run = ["sh", "measure.sh", "{A}", "{B}", "{n}"]
device = ["sh", "-c", "echo ${CARD:-Card One}"]

[knobs]
A = [1, 2, 3, 4, 5, 6, 7, 8]
B = [1, 2, 3, 4, 5, 6, 7, 8]

[shape]
n = 1
"""
SCRIPT = """
sleep ${PAUSE:-0}
echo "$1 $2 $3 ${NODE:-here}" >> ledger
echo "$(( (10 + ($1 - 3) * ($1 - 3) + ($2 - 6) * ($2 - 6)) * $3 * ${SLOWER:-1} )) us"
"""
BEST = {"A": 3, "B": 6}


def write_bowl(folder, script=SCRIPT, file=FILE):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "measure.sh").write_text(script)
    (folder / "bowl.toml").write_text(file)
    return folder / "bowl.toml"


def ledger(folder):
    """Every run of the command that came to its end."""
    path = folder / "ledger"
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def start(*arguments, cwd=ROOT, env=(), **options):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {name: str(value) for name, value in dict(env).items()}
    line = [sys.executable, "-m", "tiletune", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(line, cwd=cwd, env=environment, **pipes, **options)


def results(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(out)["results"]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
