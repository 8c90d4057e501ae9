import random
import time
from collections import Counter

import pytest

from space.configs import Constraint, ListedSpace, Space, Variants
from space.errors import InputError
from space.knobs import Knob, Ordered, config_key

SPACE = Space(
    [
        Knob("variant", ("plain", "split")),
        Ordered("SPLITS", (2, 4, 8), when=("variant", ("split",))),
        Ordered("BLOCK", (16, 32, 64, 128)),
    ],
    [Constraint("SPLITS x BLOCK must be 256 at most", lambda c: c.get("SPLITS", 1) * c["BLOCK"] <= 256)],
)


def test_a_conditional_knob_exists_only_where_it_applies():
    configs = list(SPACE)
    assert len(configs) == 4 + 9
    assert all(("SPLITS" in config) == (config["variant"] == "split") for config in configs)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"variant": "split", "SPLITS": 8, "BLOCK": 64}, "256 at most"),
        ({"variant": "plain", "SPLITS": 2, "BLOCK": 16}, "applies only when variant is split"),
        ({"variant": "plain", "BLOCK": 48}, "must be one of 16, 32, 64, 128"),
        ({"variant": "plain", "BLOK": 16}, "Did you mean 'BLOCK'"),
        ({"variant": "split", "BLOCK": 16}, "SPLITS has no value"),
    ],
)
def test_a_violation_names_its_rule(config, reason):
    assert reason in SPACE.violation(config)


def test_neighbours_are_one_step_away_and_trade_where_that_is_refused():
    assert SPACE.neighbours({"variant": "split", "SPLITS": 4, "BLOCK": 64}) == [
        {"variant": "plain", "BLOCK": 64},
        {"variant": "split", "SPLITS": 2, "BLOCK": 64},
        {"variant": "split", "SPLITS": 8, "BLOCK": 32},
        {"variant": "split", "SPLITS": 4, "BLOCK": 32},
        {"variant": "split", "SPLITS": 2, "BLOCK": 128},
    ]


def test_a_trade_moves_the_other_knob_no_further_than_it_must():
    knobs = Ordered("DEPTH", (64, 128, 4096)), Ordered("stages", tuple(range(2, 9)))
    space = Space(knobs, [Constraint("", lambda c: c["DEPTH"] * c["stages"] <= 512)])
    assert space.neighbours({"DEPTH": 64, "stages": 8}) == [{"DEPTH": 128, "stages": 4}, {"DEPTH": 64, "stages": 7}]
    assert all(near["DEPTH"] < 4096 for near in space.neighbours({"DEPTH": 128, "stages": 4}))
    assert ListedSpace(space).neighbours({"DEPTH": 64, "stages": 8}) == [{"DEPTH": 64, "stages": 7}]


def test_closest_keeps_what_it_is_told_to():
    start = {"variant": "plain", "BLOCK": 100, "GONE": 1}
    assert SPACE.closest(start) == {"variant": "plain", "BLOCK": 128}
    assert SPACE.closest(start, keep={"SPLITS": 8}) == {"variant": "split", "SPLITS": 8, "BLOCK": 32}
    assert SPACE.closest(start, keep={"SPLITS": 8, "BLOCK": 128}) is None


@pytest.mark.parametrize("width", [1, 300])
def test_sampling_is_uniform_and_ends_with_every_config_once(width):
    space = Space([*SPACE.knobs, Ordered("OTHER", tuple(range(width)))], SPACE.constraints)
    assert sorted(map(config_key, space.sample(random.Random(0), 10**6))) == sorted(map(config_key, space))
    firsts = Counter(space.sample(random.Random(seed), 1)[0]["variant"] for seed in range(1300))
    assert firsts["plain"] == pytest.approx(400, abs=60)


def test_a_space_too_large_to_list_is_sampled():
    space = Space(
        [Ordered(f"k{n}", tuple(range(10))) for n in range(12)], [Constraint("", lambda c: c["k0"] < c["k1"])]
    )
    start = time.perf_counter()
    sample = space.sample(random.Random(0), 1000)
    assert time.perf_counter() - start < 2
    assert len(set(map(config_key, sample))) == 1000
    assert all(near in space for near in space.neighbours(sample[0]))


def twelve_digits(*rules):
    return Space([Ordered(f"k{n}", tuple(range(10))) for n in range(12)], [Constraint("", rule) for rule in rules])


def test_configs_too_rare_to_draw_are_all_found():
    space = twelve_digits(lambda c: all(c[f"k{n}"] == c[f"k{n + 1}"] for n in range(11)), lambda c: c.get("k11") > 6)
    assert sorted(tuple(c.values()) for c in space.sample(random.Random(0), 99)) == [(n,) * 12 for n in (7, 8, 9)]


def test_a_large_space_is_called_empty_only_if_it_is(monkeypatch):
    monkeypatch.setattr("space.backtracking._STEPS", 5000)
    monkeypatch.setattr("space.configs._DRAWS_PER_SAMPLE", 1)
    rng = random.Random(0)
    assert (
        twelve_digits(lambda c: c["k0"] + c["k1"] + c["k2"] + c["k3"] > 3, lambda c: c["k11"] > 9).sample(rng, 1) == []
    )
    assert len(twelve_digits(lambda c: sum(c.values()) >= 107).sample(rng, 99)) == 13
    with pytest.raises(InputError, match="gave up, though there may be one"):
        twelve_digits(lambda c: "".join(map(str, c.values())) == "314159265358").sample(rng, 1)


def test_a_listed_space_has_nothing_else():
    space = ListedSpace([{"a": 1, "b": "x"}, {"b": "x", "a": 1}, {"a": 2, "b": "x"}, {"a": 2, "b": "y"}])
    assert space.bound == 3
    assert space.neighbours({"a": 1, "b": "x"}) == [{"a": 2, "b": "x"}]
    assert {"a": 1, "b": "y"} not in space
    assert space.closest({"a": 9, "b": "y"}) == {"a": 2, "b": "y"}


def test_variants_keep_their_own_values_and_constraints():
    small = Space([Knob("variant", ("a", "b")), Ordered("BLOCK", (1, 2)), Knob("X", (0, 1), when=("variant", ("b",)))])
    large = Space(
        [Knob("variant", ("c",)), Ordered("BLOCK", (2, 4, 8))], [Constraint("not 4", lambda c: c["BLOCK"] != 4)]
    )
    both = Variants(small, large)
    assert list(both) == [*small, *large] and len(both.sample(random.Random(0), 99)) == 8
    assert [(knob.values, knob.when) for knob in both.knobs[1:]] == [
        ((1, 2, 4, 8), None),
        ((0, 1), ("variant", ("b",))),
    ]
    assert "one of 1, 2" in both.violation({"variant": "a", "BLOCK": 8})
    assert both.violation({"variant": "c", "BLOCK": 4}) == "not 4"
    assert both.closest({"variant": "a", "BLOCK": 8}) == {"variant": "a", "BLOCK": 2}
    assert both.closest({"variant": "a", "BLOCK": 1}, {"BLOCK": 8}) == {"variant": "c", "BLOCK": 8}
    assert both.why_none({"variant": "a", "BLOCK": 1}, {"BLOCK": 4}) == "not 4"
    assert both.misfit({"BLOCK": 8, "X": 1}).startswith("no variant takes all of")
    assert {"variant": "c", "BLOCK": 2} in both.neighbours({"variant": "a", "BLOCK": 2})
