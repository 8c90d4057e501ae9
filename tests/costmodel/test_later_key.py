"""A kernel's later keys, with made-up times."""

import math
import random

import numpy as np
import pytest

import tiletune
from costmodel.runlog import Run, Setup, Trial, write_packed
from search.strategy.gaussian_process import relevances
from search.strategy.later_key import LaterKeySampler
from search.strategy.sampler import Exhausted
from space.configs import ListedSpace
from space.device import find_device
from space.task import Task, Unnamed
from space.workload import Workload
from tests.search.synthetic import KNOBS, product, time_of

GPU = find_device("A100")
CONFIGS = product({"tile": [2**n for n in range(12)], "spare": range(8)})


class Tiled(Unnamed):
    def features(self, workload, device, config):
        return {"programs": workload.shape["n"] // config["tile"], "warps": 4}


def run_at(n, time, configs=CONFIGS, op=None):
    workload = Workload("", {"n": n})
    trials = (
        Trial(c, "ok" if time(c) else "error", time(c), features=op and op.features(workload, GPU, c)) for c in configs
    )
    return Run(workload, Setup(GPU), trials=tuple(trials))


def tried(n, time, runs, count, configs=CONFIGS, op=None, budget=None):
    task = Task(op or Unnamed(), Workload("", {"n": n}))
    sampler, asked = LaterKeySampler(ListedSpace(configs), 0, task, GPU, runs, budget or count), []
    for _ in range(count):
        asked.append(config := sampler.ask())
        sampler.tell(Trial(config, time_us=time(config)))
    return asked


def test_the_knob_that_matters_gets_the_most_relevance():
    inputs = np.random.default_rng(0).random((3, 60, 1))
    found = relevances(list(inputs), np.sin(4 * inputs[1, :, 0]))
    assert found[1] > 3 * max(found[0], found[2]) and np.mean(found**2) == pytest.approx(1)


def test_the_grid_shows_which_tile_suits_a_new_size():
    def at(n):
        return lambda config: 1 + abs(math.log2(n / config["tile"] / 512))

    def regret(op):
        runs = [run_at(2**power, at(2**power), op=op) for power in (11, 20)]
        return sum(min(map(at(n), tried(n, at(n), runs, 2, op=op))) - 1 for n in (2**13, 2**14, 2**17, 2**18))

    assert regret(Tiled()) < regret(None)


def test_it_starts_from_the_closer_key():
    runs = [run_at(n, lambda c, best=best: 1 + (c["tile"] != best)) for n, best in ((64, 4), (2**20, 512))]
    assert [tried(n, lambda _: 1, runs, 1)[0]["tile"] for n in (128, 2**19)] == [4, 512]


@pytest.mark.parametrize("time", [lambda _: None, lambda _: 1.0], ids=["all fail", "all alike"])
@pytest.mark.filterwarnings("error")
def test_it_goes_on_past_its_budget_whatever_the_history_holds(time):
    odd = [{"tile": "auto"}, {"other": True, "tile": 3}]
    runs = [run_at(0, lambda _: 1.0, odd), run_at(8, lambda _: None), run_at(16, lambda _: 2.0, CONFIGS[:1])]
    assert sorted(map(str, tried(4, time, runs, 20, CONFIGS[:20], budget=8))) == sorted(map(str, CONFIGS[:20]))
    with pytest.raises(Exhausted):
        tried(4, time, runs, 4, CONFIGS[:3], budget=8)


def test_minimize_soon_leaves_the_favourites_of_a_misleading_shape(tmp_path):
    sample = random.Random(0).sample(product(), 300)
    write_packed(tmp_path, run_at(4096, lambda config: time_of(config, 256), sample))
    first, tenth = (
        tiletune.minimize(lambda config: time_of(config, 8), KNOBS, trials, tmp_path, shape={"n": 64})
        for trials in (1, 10)
    )
    assert first.config["tile"] >= 128 and tenth.config["tile"] <= 16 and list(tenth.learned_from) == [GPU.name]


def test_minimize_climbs_in_a_space_far_larger_than_its_candidates(tmp_path):
    knobs, rng = {f"k{n}": range(10) for n in range(7)}, random.Random(0)

    def time(config):
        return 10 + sum((value - 3) ** 2 for value in config.values())

    write_packed(tmp_path, run_at(64, time, [{name: rng.randrange(10) for name in knobs} for _ in range(200)]))
    assert tiletune.minimize(time, knobs, 40, tmp_path, shape={"n": 128}).time <= 11
