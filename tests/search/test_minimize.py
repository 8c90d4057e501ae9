import random
import time

import numpy as np
import pytest

import tiletune
from costmodel.runlog import Run, Setup, Trial, write_packed
from space.device import find_device
from space.workload import Workload
from tests.search.synthetic import KNOBS, product, time_of, write_table


def counting(measure):
    def counted(config):
        counted.seen.append(config)
        return measure(config)

    counted.seen = []
    return counted


@pytest.mark.parametrize("as_list", [False, True])
def test_twelve_configs_and_fifty_trials_are_twelve_measurements(as_list):
    knobs = {"a": [1, 2, 3], "b": ["x", "y"], "c": [True, False]}
    measure = counting(lambda config: config["a"] + (config["b"] == "x") + config["c"])
    result = tiletune.minimize(measure, product(knobs) * 2 if as_list else knobs, trials=50)
    assert (result.config, result.time, result.trials) == ({"a": 1, "b": "y", "c": False}, 1, 12)
    assert sorted(map(str, measure.seen)) == sorted(map(str, product(knobs)))


def test_any_values_come_back_as_given_and_configs_may_differ_in_knobs():
    configs = [{"tile": (8, 8), "hook": None}, {"tile": [16, 4]}, {"tile": np.int64(3), "extra": 0.5}]
    measure = counting(lambda config: 0.0 if config["tile"] is configs[1]["tile"] else np.float32(2))
    result = tiletune.minimize(measure, configs)
    assert (result.config, result.time, len(measure.seen)) == (configs[1], 0, 3)


def test_a_seed_repeats_a_search():
    first, again, other = (counting(time_of) for _ in range(3))
    for measure, seed in ((first, 1), (again, 1), (other, 2)):
        tiletune.minimize(measure, KNOBS, trials=30, seed=seed)
    assert first.seen == again.seen != other.seen


def test_history_finds_the_best_in_a_few_trials_and_the_better_source_weighs_more(tmp_path):
    like, unlike = write_table(tmp_path / "MI250X.csv", 64), write_table(tmp_path / "A100.csv", 4)
    options = {"learn_from": [like, unlike], "gpu": "RTX A6000"}
    before = tiletune.minimize(lambda c: time_of(c, 128), KNOBS, trials=1, **options).learned_from
    result = tiletune.minimize(lambda c: time_of(c, 128), KNOBS, trials=15, **options)
    amd, nvidia = find_device("MI250X").name, find_device("A100").name
    assert before[nvidia] > before[amd]  # by specification
    assert result.learned_from[amd] > result.learned_from[nvidia]
    assert result.time == 1


@pytest.mark.parametrize(
    "knobs",
    [
        KNOBS | {"tile": [6, 12, 24, 48, 96, 192], "unroll": [1, 3, 5, 7]},
        KNOBS | {"stages": [1, 2]},
        {name: values for name, values in KNOBS.items() if name != "cached"},
    ],
    ids=["other values", "a knob more", "a knob fewer"],
)
def test_history_of_another_space_still_helps(tmp_path, knobs):
    history = write_table(tmp_path / "A100.csv", knobs=knobs, time=lambda c, _: time_of({"cached": False} | c))
    assert tiletune.minimize(time_of, KNOBS, trials=3, learn_from=[history]).time <= 1.15


def test_history_in_another_letter_case_helps(tmp_path):
    history = write_table(tmp_path / "A100.csv")
    history.write_text(history.read_text().replace("tile,unroll,warps", "TILE,Unroll,WARPS"))
    assert tiletune.minimize(time_of, KNOBS, trials=1, learn_from=[history]).time == 1


def test_a_new_shape_is_learned_from_ratios_to_it(tmp_path):
    rows = [(n, *config.values(), time_of(config, n // 8)) for n in (64, 128, 512, 1024) for config in product()]
    lines = [",".join(map(str, row)) for row in [("shape.n", *KNOBS, "time_us"), *rows]]
    (tmp_path / "A100.csv").write_text("\n".join(lines))
    result = tiletune.minimize(time_of, KNOBS, trials=2, learn_from=tmp_path, shape={"n": 256})
    assert result.config["tile"] == 32


def test_at_a_new_shape_it_explores_once_historys_favourites_are_all_alike(tmp_path):
    trials = tuple(Trial(config, time_us=1 + 2 * (config["tile"] != 256)) for config in product())
    write_packed(tmp_path, Run(Workload("", {"n": 4096}), Setup(find_device("A100")), trials=trials))
    measure = counting(lambda config: 1 + abs(config["tile"].bit_length() - 5) / 10)
    result = tiletune.minimize(measure, KNOBS, trials=6, learn_from=tmp_path, shape={"n": 64})
    assert [config["tile"] for config in measure.seen[:3]] == [256] * 3 and result.time <= 1.2


def test_misleading_history_fades(tmp_path):
    history = write_table(tmp_path / "A100.csv", time=lambda config, _: 1 / time_of(config))
    result = tiletune.minimize(time_of, KNOBS, trials=80, learn_from=[history])
    assert (result.time, *result.learned_from.values()) == (1, 0)


def test_failures_are_learned_from_history_and_during_a_run(tmp_path):
    def flaky(config, _=None):
        return None if config["tile"] * config["warps"] > 64 else time_of(config)

    def measure(config):
        return flaky(config) or 1 / 0

    share = np.mean([flaky(config) is None for config in product()])
    history = write_table(tmp_path / "A100.csv", time=flaky)
    assert tiletune.minimize(measure, KNOBS, trials=30, learn_from=[history]).failed <= 3
    assert np.mean([tiletune.minimize(measure, KNOBS, 60, seed=seed).failed for seed in range(3)]) < 60 * share / 2


def test_slow_compiles_are_avoided(tmp_path):
    def tried_with_large_unroll(seconds):
        trials = [Trial(c, time_us=time_of(c), compile_s=seconds if c["unroll"] > 4 else 0.3) for c in product()]
        log = write_packed(tmp_path, Run(Workload("k", {}), Setup(find_device("A100")), trials=tuple(trials)))
        measure = counting(time_of)
        tiletune.minimize(measure, KNOBS, trials=60, learn_from=[log])
        return sum(config["unroll"] > 4 for config in measure.seen)

    assert tried_with_large_unroll(20.0) < tried_with_large_unroll(0.3) / 2


def test_stops_early_only_if_asked():
    assert tiletune.minimize(time_of, KNOBS, trials=150).trials == 150
    result = tiletune.minimize(time_of, KNOBS, trials=150, stop_early=True)
    assert result.trials < 100
    assert result.time == 1


@pytest.mark.parametrize("history", [False, True])
def test_own_work_is_under_25_ms_a_trial_in_a_space_of_10_to_the_8(tmp_path, history):
    knobs, rng = {f"k{n}": list(range(10)) for n in range(8)}, random.Random(0)

    def measure(config, _=None):
        return 1 + rng.random() + sum((value - 3) ** 2 for value in config.values())

    files = [write_table(tmp_path / "A100.csv", knobs=dict.fromkeys(knobs, (1, 4, 8)), time=measure)] if history else []
    start = time.process_time()
    result = tiletune.minimize(measure, knobs, trials=450, learn_from=files)
    per_trial = (time.process_time() - start) / 450
    print(f"{per_trial * 1e3:.1f} ms a trial")
    assert per_trial < 0.025
    assert result.time < 5


def test_if_all_fail_the_causes_are_given():
    with pytest.raises(tiletune.TiletuneError, match=r"4 x error \(ZeroDivisionError") as caught:
        tiletune.minimize(lambda config: 1 / 0, {"a": [1, 2, 3, 4]})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    "arguments",
    [
        {"configs": []},
        {"configs": {"a": []}},
        {"configs": {"a": 4}},
        {"configs": [1, 2]},
        {"trials": 0},
        {"measure": lambda config: None},
        {"measure": lambda config: -1},
        {"learn_from": ["absent.csv"]},
    ],
)
def test_bad_input(arguments):
    with pytest.raises(ValueError, match=r"must|no configs|cannot read"):
        tiletune.minimize(**{"measure": time_of, "configs": KNOBS} | arguments)
