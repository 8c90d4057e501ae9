"""The cost model that all kernels share, on made-up runs."""

import math
import random

import numpy as np
import pytest

from benchmarks.adopt import prior
from costmodel import shared_model
from costmodel.history import find_gpu_logs
from costmodel.runlog import Run, Setup, Trial, user_runs, write_packed
from space.device import find_device
from space.workload import Workload
from tests.support import DEVICE
from tests.tiletune.decorator.samples import Doubler, runs
from tiletune.generated.features import launch_features


def made_up(number, device=DEVICE):
    """Every kernel is fastest at 32 bytes for each thread and four warps, whatever it calls its tile."""
    rng, trials = random.Random(number), []
    elements, size = 1 << rng.randint(6, 22), rng.choice([2, 4, 8])
    work = {"bytes_read": elements * size, "bytes_written": elements * size, "element_bytes": size, "dots": 0}
    for tile, warps in rng.sample([(1 << a, 1 << b) for a in range(2, 14) for b in range(5)], 60):
        config = {f"TILE{number}": tile, "num_warps": warps}
        features = launch_features(work, config, [elements / tile], device, {"registers": 32, "shared_bytes": 0})
        time_us = 10 + abs(math.log2(features["bytes_per_thread"] / 32)) + abs(math.log2(warps / 4))
        trials.append(Trial(config, time_us=time_us, features=features))
    return Run(Workload(f"lib.kernel{number}", {"n": elements}), Setup(device), trials=tuple(trials))


def test_it_guides_a_kernel_that_it_never_saw():
    device = find_device("H100")
    ((model, kernels),) = shared_model.fit_models(made_up(number, device) for number in range(8))
    unseen = [made_up(number, device) for number in range(8, 12)]
    guided, blind = (sum(prior.reached(run, models, 4, 0) for run in unseen) / 4 for models in ([model], []))
    assert kernels == 8 and guided < 1.03 < blind
    assert not list(shared_model.fit_models(made_up(number, device) for number in range(3)))


def test_a_new_kernel_takes_it_once_it_has_been_trained(home, monkeypatch):
    def first_search(size):
        decision = Doubler({"BLOCK": [16, 32, 64], "SPARE": range(4)}, trials=size, cache_results=False)()
        return decision.schedule.learned_from

    monkeypatch.setattr(shared_model, "SHIPPED_MODELS", home)
    assert first_search(4) is None
    for number in range(5):
        write_packed(user_runs() / "made-up", made_up(number))
    assert len(list(shared_model.train(find_gpu_logs([user_runs()]), home / "models"))) == 1
    assert list(first_search(5)) == [DEVICE.name]


def test_the_shipped_model_has_todays_features_and_would_pipeline_a_norms_backward_pass():
    (model,) = shared_model.load_models(device := find_device("H100"))
    work = {"bytes_read": 1 << 27, "bytes_written": 1 << 26, "element_bytes": 2, "dots": 0}
    configs = [{"num_warps": 8, "loop_stages": stages} for stages in (0, 4)]
    binary = {"registers": 100, "spills": 0, "shared_bytes": 0}
    launches = [launch_features(work, config, [device.units], device, binary) for config in configs]
    rows = [shared_model.row(each, launches[0]) for each in launches]
    table = {f"work.{name}": np.array([row[name] for row in rows]) for name in rows[0]}
    assert set(model.columns) == set(table)
    assert model.predict(table)[0].argmax() == 1


def test_every_trial_of_a_list_is_logged_with_its_launch():
    Doubler()(64)
    features = runs()[-1].trials[0].features
    assert features["bytes_read"] == features["bytes_written"] == 256 and features["programs"] == 4
    assert features["bytes_per_thread"] == pytest.approx(512 / 4 / 4 / DEVICE.warp_size) and features["waves"] > 0
