"""The exports that need no tiletune at run time."""

import json
import subprocess
from pathlib import Path

import pytest
import triton

from space.device import find_device
from tests.support import DEVICE, ON_GPU, ROOT, command, made_up, python, saved, with_kernels

GPU = DEVICE if ON_GPU else find_device("H100")
CHUNKS = {"variant": "chunks", "STEPS": 2, "UNROLL": 4, "BLOCK_D": 128}

USE_PYTHON_EXPORT = """
import sys
for name in ("tiletune", "space", "search", "costmodel", "xgboost", "optuna"):
    sys.modules[name] = None
import torch, tuned
device = "cuda" if torch.cuda.is_available() else "cpu"
launched = []
for kernel in (tuned.embedding_bag_whole, tuned.embedding_bag_partial):
    kernel.add_pre_run_hook(lambda *args, name=kernel.fn.__name__, **kwargs: launched.append(name))
for bags, length, dim in ((6, 5, 16), (3, 90, 100)):
    indices, weight = torch.randint(50, (bags, length), device=device), torch.randn(50, dim, device=device)
    torch.testing.assert_close(tuned.embedding_bag(indices, weight), torch.nn.functional.embedding_bag(indices, weight))
tuned.embedding_bag(indices, weight.requires_grad_()).sum().backward()
print(*dict.fromkeys(launched), *(each["source"] for each in tuned.SCHEDULES), weight.grad is not None)
"""


def test_the_python_file_runs_without_tiletune(tmp_path):
    schedules = made_up(device=GPU), made_up(CHUNKS, device=GPU, source="replayed", bags=3, length=99, dim=128)
    command("export", "--from", saved(tmp_path / "s.json", *schedules), "--out", tmp_path / "tuned.py")
    done = with_kernels("-c", USE_PYTHON_EXPORT, cwd=tmp_path)
    assert done.stdout.split() == ["embedding_bag_whole", "embedding_bag_partial", "measured", "replayed", "True"]


def build_example(tmp_path, config, source="measured"):
    schedule = made_up(config, device=GPU, source=source, bags=16384, length=32, dim=128, rows=4_000_000)
    command("export", "--from", saved(tmp_path / "s.json", schedule), "--out", tmp_path / "tuned.h")
    cuda_headers = Path(triton.__file__).parent / "backends/nvidia/include"
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-I.", "-isystem", cuda_headers]
    subprocess.run(["cc", *flags, "-c", "tuned.c", ROOT / "examples/embedding_bag.c"], cwd=tmp_path, check=True)


def test_the_c_export_compiles_and_its_interface_does_not_depend_on_the_config(tmp_path):
    def declarations():
        return subprocess.check_output(["cc", "-E", "-P", "tuned.h"], cwd=tmp_path)

    build_example(tmp_path, {"BLOCK_D": 128})
    before = declarations()
    build_example(tmp_path, CHUNKS, "replayed")
    assert declarations() == before
    assert "replayed)" in (tmp_path / "tuned.h").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("config", [{"BLOCK_D": 128}, CHUNKS], ids=["bags", "chunks"])
def test_a_c_program_gets_the_right_result(tmp_path, config):
    from triton.backends.nvidia.driver import libcuda_dirs

    build_example(tmp_path, config)
    driver = Path(libcuda_dirs()[0]) / "libcuda.so.1"
    subprocess.run(["cc", "tuned.o", "embedding_bag.o", driver, "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main"], text=True).strip() == "0 of 128000 elements differ"


def test_c_needs_one_nvidia_gpu(tmp_path):
    file = saved(tmp_path / "s.json", made_up(device=GPU), made_up(device=find_device("MI300X")))
    arguments = "export", "--from", file, "--out", tmp_path / "k.h"
    assert "Choose with --gpu" in command(*arguments, check=2).stderr
    assert "needs an NVIDIA GPU" in command(*arguments, "--gpu", "mi300x", check=2).stderr


@pytest.mark.parametrize("name", ["model.py", "notes.json"])
def test_a_file_that_is_not_an_export_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    done = command("export", "--from", saved(tmp_path / "s.json", made_up()), "--out", tmp_path / name, check=2)
    assert name in done.stderr
    assert (tmp_path / name).read_text() == "mine"


def test_json_is_filtered_and_keeps_what_it_could_not_write_again(tmp_path):
    h100, h200, out = find_device("H100"), find_device("H200"), tmp_path / "out.json"
    source = saved(tmp_path / "s.json", made_up(device=h100), made_up(device=h200))
    override = {"op": "embedding_bag", "config": "torch"}
    elsewhere = made_up(device=h200, bags=99).to_json()
    out.write_text(json.dumps({"format": 1, "overrides": [override], "schedules": [elsewhere]}))
    python("-m", "search.export", "--from", source, "--gpu", "h100", "--op", "embedding_bag", "--out", out)
    written = json.loads(out.read_text())
    assert written["overrides"] == [override]
    assert [(s["gpu"], s["shape"]["bags"]) for s in written["schedules"]] == [(h200.name, 99), (h100.name, 6)]
    assert "There are: embedding_bag on" in command("export", "--from", source, "--gpu", "A100", check=2).stderr
