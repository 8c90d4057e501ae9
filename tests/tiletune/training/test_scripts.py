"""The manual's example, examples/dlrm.py and the benchmark. Without a GPU they run on PyTorch's operators."""

import re

import pytest
import torch

from benchmarks import training
from examples import dlrm
from tests.support import ON_GPU, ROOT


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("TILETUNE_MODE", "off")


def test_the_manuals_example_moves_only_the_rows_that_it_looks_up():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code, names := {})
    sums = [each.any(1).nonzero().flatten().tolist() for each in names["bags"].buffers() if each.ndim]
    assert (names["out"].shape, sums) == ((2, 12), [[7, 31], [0, 4, 49]])


def test_the_example_trains_as_pytorch_does(capsys):
    dlrm.main()
    assert "embedding_backward" in capsys.readouterr().out


@pytest.mark.skipif(ON_GPU, reason="there it is a benchmark")
def test_the_benchmarks_cases_run():
    torch.sparse.check_sparse_tensor_invariants.disable()
    found = {name: case() for name, case in training.cases().items() if "sgd" in name and "uniform" not in name}
    weights = found.pop("weights-sgd-zipf")
    assert weights["same_bits_twice"] and weights["largest_difference_from_torch"] < weights["largest_change"] / 1e3
    assert len(found) == 3 and all(each["wall"]["tiletune_us"] > 0 for each in found.values())


def test_the_benchmark_saves_each_case_and_goes_on_after_one_that_fails(capsys, monkeypatch):
    monkeypatch.setattr(training.gc, "collect", int)  # slow after many tests
    saved, cases = [], {"first": lambda: {"us": 1}, "broken": lambda: 1 / 0, "last": lambda: {"us": 2}}
    assert training.run(cases, lambda results: saved.append(list(results))) == ["broken"]
    assert saved == [["first"], ["first", "last"]] and "ZeroDivisionError" in capsys.readouterr().err


def test_the_benchmark_joins_bags_as_torchrec_does():
    indices, offsets = [torch.tensor([4, 5, 6]), torch.tensor([7, 8])], [torch.tensor([0, 1]), torch.tensor([0, 2])]
    assert [each.tolist() for each in training.joined(indices, offsets)] == [[4, 5, 6, 7, 8], [0, 1, 3, 5, 5]]
