"""Our direct launches, beside the installed Triton's own."""

import json
import math
import subprocess
from pathlib import Path

import triton

from space.registry import operator_names
from tests.support import command, python

HERE = Path(__file__).parent
TENSOR_MAP_BYTES = 128


def test_the_driver_sees_what_tritons_own_launch_would_send(tmp_path):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", *library, "-I", headers, HERE / "libcuda.c"], check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    done = python(HERE / "launch_check.py", LD_LIBRARY_PATH=tmp_path, TRITON_LIBCUDA_PATH=tmp_path)
    plans = list(map(json.loads, done.stdout.splitlines()))
    assert {plan["op"] for plan in plans} == set(operator_names())
    for plan in plans:
        assert plan["ours"] == plan["profiled"] == plan["triton"], (plan["op"], plan["config"])
        assert len(plan["triton"]) == plan["hooked"] == plan["launches"]
        assert all(launch["parameters"] for launch in plan["triton"])
        # Attention's grids are small here. Its copy keeps one program's shared memory, and Triton's own is untouched.
        shared = [launch["settings"][6] for launch in plan["ours"]]
        percents = [math.ceil((each + 1024) / (228 << 10) * 100) * ("attention" in plan["op"]) for each in shared]
        assert plan["carveouts"] == [0] * len(shared) + percents * 2
    with_maps = {
        plan["config"]["variant"]
        for plan in plans
        if any(len(value) == 2 * TENSOR_MAP_BYTES for value in plan["ours"][0]["parameters"])
    }
    assert with_maps >= {"tma", "teams"}


def test_a_command_that_compiles_prints_nothing_of_tritons(tmp_path):
    """This shape's schedule is a Gluon kernel, which is what Triton reports as leaked."""
    done = command("explain", "--op", "matmul", "--shape", "narrow", "--gpu", "H100", TRITON_CACHE_DIR=tmp_path)
    assert "teams" in done.stdout
    assert done.stderr == ""
    (metadata,) = (json.loads(path.read_text()) for path in tmp_path.glob("*/matmul*.json"))
    assert metadata["enable_fp_fusion"] is True
