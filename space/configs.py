"""Spaces: all valid configs of a workload, given by rules or by a list."""

from __future__ import annotations

import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from space.backtracking import Backtracking, GaveUp
from space.errors import InputError, unknown
from space.knobs import Config, ConfigKey, Knob, Ordered, Value, config_key, show

_LISTABLE = 2_000  # up to this many combinations, listing them is cheaper than drawing and rejecting
_DRAWS_PER_SAMPLE = 200
_REPAIR_STEPS = 2_000
_TRADE_STEPS = 8
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Constraint:
    """A rule that valid configs keep. `rule` is what a user reads when a config is refused."""

    rule: str
    holds: Callable[[Config], bool]


def per_config(function: Callable[[Config], _Result]) -> Callable[[Config], _Result]:
    """With its last result kept, since one constraint after another asks for the same config's."""
    of_items = lru_cache(maxsize=1)(lambda *items: function(dict(items)))
    return lambda config: of_items(*config.items())


class Space:
    """The combinations of knob values that keep every constraint. Only iterating lists them."""

    def __init__(self, knobs: Iterable[Knob], constraints: Iterable[Constraint] = ()) -> None:
        self.knobs = tuple(knobs)
        self.constraints = tuple(constraints)

    def violation(self, config: Config) -> str | None:
        """Why `config` is not in this space, or None if it is."""
        if problem := self.misfit(config):
            return problem
        for knob in self.knobs:
            if knob.name not in config and knob.applies(config):
                return f"{knob.name} has no value"
        return next((c.rule for c in self.constraints if not c.holds(config)), None)

    def misfit(self, partial: Config) -> str | None:
        """Why the knobs that `partial` sets cannot be set so, whatever the others are."""
        knobs = {knob.name: knob for knob in self.knobs}
        for name, value in partial.items():
            if name not in knobs:
                return str(unknown("knob", name, knobs)).rstrip(".")
            knob = knobs[name]
            if value not in knob.values:
                return f"{name} must be one of {', '.join(map(str, knob.values))}, not {value!r}"
            if knob.when and knob.when[0] in partial and not knob.applies(partial):
                return f"{name} applies only when {knob.when[0]} is {' or '.join(map(str, knob.when[1]))}"
        return None

    def __contains__(self, config: Config) -> bool:
        return self.violation(config) is None

    def __iter__(self) -> Iterator[Config]:
        for branch in self._branches:
            for values in itertools.product(*branch.values()):
                config = dict(zip(branch, values, strict=True))
                if self._allows(config):
                    yield config

    @property
    def bound(self) -> int:
        """The number of combinations before constraints."""
        return sum(self._branch_sizes)

    def sample(self, rng: random.Random, count: int) -> list[Config]:
        """Up to `count` distinct configs, uniformly. Asking for more only extends the list."""
        return list(itertools.islice(self.shuffled(rng), count))

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Every config once, in random order. It is uniform unless valid configs are too rare to be drawn.

        A search for those may give up. If it has found none by then, it raises, as the space need not be empty.
        """
        seen: set[ConfigKey] = set()
        misses = 0
        while self.bound > _LISTABLE and misses < _DRAWS_PER_SAMPLE * 500:
            (branch,) = rng.choices(self._branches, self._branch_sizes)
            config = {name: rng.choice(values) for name, values in branch.items()}
            misses += 1
            if self._allows(config) and (key := config_key(config)) not in seen:
                seen.add(key)
                misses = 0
                yield config
            elif misses > _DRAWS_PER_SAMPLE and self.bound <= 500 * _LISTABLE:
                break
        if self.bound <= 500 * _LISTABLE:
            rest = [config for config in self if config_key(config) not in seen]
            rng.shuffle(rest)
            yield from rest
            return
        for found in self._searched(rng, seen):
            if (key := config_key(found)) not in seen:
                seen.add(key)
                yield found

    def _searched(self, rng: random.Random, seen: set[ConfigKey]) -> Iterator[Config]:
        """Valid configs, with repeats. The caller adds each to `seen`."""
        search = Backtracking([constraint.holds for constraint in self.constraints], rng)
        try:
            for branch in rng.sample(self._branches, len(self._branches)):
                # Starting again gives unlike configs. A repeat shows that there are few, and then all are listed.
                while (config := next(search.configs(branch), None)) and config_key(config) not in seen:
                    yield config
                if config:
                    yield from search.configs(branch)
        except GaveUp:
            yield from self._reachable([dict(key) for key in sorted(seen, key=repr)])

    def _reachable(self, known: list[Config]) -> Iterator[Config]:
        """The valid configs that steps lead to: from those known, and from the knobs' middle, first and last values."""
        for share in (0.5, 0.0, 0.999999):
            wish = {k.name: k.values[int(share * len(k.values)) if isinstance(k, Ordered) else 0] for k in self.knobs}
            known += filter(None, [self.closest(wish)])
        if not known:
            raise InputError(
                f"the search for a valid config among {self.bound:,} combinations gave up, though there may be one."
                " Remove values that the constraints rule out, or split a constraint into ones with fewer knobs."
            )
        queue, queued = deque(known), set(map(config_key, known))
        while queue:
            yield (config := queue.popleft())
            fresh = [other for other in self.neighbours(config) if config_key(other) not in queued]
            queued.update(map(config_key, fresh))
            queue += fresh

    def neighbours(self, config: Config) -> list[Config]:
        """The valid configs that are one step of one knob away, with another knob giving way where it must."""
        found: list[Config] = []
        for step in self._steps(config, ()):
            found += [step] if self._allows(step) else self._trades(config, step)
        return list({config_key(other): other for other in found}.values())

    def closest(self, config: Config, keep: Config | None = None) -> Config | None:
        """The valid config that is fewest steps from `config` and has the values in `keep`."""
        keep = keep or {}
        start = self.complete({**config, **keep})
        queue, seen = deque([start]), {config_key(start)}
        while queue and len(seen) < _REPAIR_STEPS:
            candidate = queue.popleft()
            if keep.items() <= candidate.items() and self._allows(candidate):
                return candidate
            for other in self._steps(candidate, keep):
                other = self.complete({**other, **keep})
                if (key := config_key(other)) not in seen:
                    seen.add(key)
                    queue.append(other)
        return None

    def adapted(self, config: Config) -> Config | None:
        """With each knob at its nearest allowed value, if that is valid. Far cheaper than `closest`."""
        completed = self.complete(config)
        return completed if self._allows(completed) else None

    def why_none(self, config: Config, keep: Config) -> str | None:
        """Why `closest` found none: what is wrong with `keep`, or with `config` once it has those values."""
        return self.misfit(keep) or self.violation(self.complete({**config, **keep}))

    def nearest_valid(self, wish: Config) -> Config:
        """As `closest`, for an operator's default, which must exist."""
        if config := self.closest(wish):
            return config
        configs = iter(self) if self.bound <= 500 * _LISTABLE else self.shuffled(random.Random(0))
        if (config := next(configs, None)) is None:
            raise InputError("this shape is too large for any config. Choose a smaller one.")
        return config

    def _allows(self, config: Config) -> bool:
        return all(constraint.holds(config) for constraint in self.constraints)

    def complete(self, partial: Config) -> Config:
        """An allowed value for every knob that applies, near those given. Constraints are not looked at."""
        config: dict[str, Value] = {}
        for knob, closest in self._closest_values:
            if knob.when is None or knob.applies(config):
                if (given := partial.get(knob.name)) not in closest:
                    closest[given] = knob.closest(given)
                config[knob.name] = closest[given]
        return config

    def _steps(self, config: Config, frozen: Iterable[str]) -> Iterator[Config]:
        for knob in self.knobs:
            if knob.name in config and knob.name not in frozen:
                for value in knob.neighbours(config[knob.name]):
                    stepped = {**config, knob.name: value}
                    yield self.complete(stepped) if knob.name in self._switches else stepped

    def _trades(self, config: Config, step: Config) -> Iterator[Config]:
        """For each other ordered knob, the least move that makes a refused step valid.

        The best configs often lie along a constraint, where single steps lead only to worse or invalid ones.
        """
        for knob in self.knobs:
            name = knob.name
            if isinstance(knob, Ordered) and name in step and step[name] == config.get(name):
                at = knob.values.index(step[name])
                places = (at + sign * far for far in range(1, _TRADE_STEPS + 1) for sign in (-1, 1))
                moves = ({**step, name: knob.values[to]} for to in places if 0 <= to < len(knob.values))
                yield from itertools.islice(filter(self._allows, map(self.complete, moves)), 1)

    @cached_property
    def _closest_values(self) -> list[tuple[Knob, dict[Value | None, Value]]]:
        """What each knob has answered so far. A dispatch completes dozens of configs with the same few values."""
        return [(knob, {}) for knob in self.knobs]

    @cached_property
    def _switches(self) -> frozenset[str]:
        return frozenset(knob.when[0] for knob in self.knobs if knob.when)

    @cached_property
    def _branches(self) -> list[dict[str, tuple[Value, ...]]]:
        """Plain products, one for each setting of the knobs that others depend on."""
        branches: list[dict[str, tuple[Value, ...]]] = [{}]
        for knob in self.knobs:
            options = [(value,) for value in knob.values] if knob.name in self._switches else [knob.values]
            grown = []
            for branch in branches:
                if knob.applies({name: values[0] for name, values in branch.items()}):
                    grown += [{**branch, knob.name: values} for values in options]
                else:
                    grown.append(branch)
            branches = grown
        return branches

    @cached_property
    def _branch_sizes(self) -> list[int]:
        return [math.prod(map(len, branch.values())) for branch in self._branches]


class Variants(Space):
    """The configs of several spaces, each with values of its own for a first knob `variant`.

    They may have a knob of one name with different values. A config that names no variant is taken to be the first's.
    """

    def __init__(self, *spaces: Space) -> None:
        self._spaces = {variant: space for space in spaces for variant in space.knobs[0].values}
        alike: dict[str, list[Knob]] = {}
        for space in spaces:
            for knob in space.knobs:
                alike.setdefault(knob.name, []).append(
                    replace(knob, when=knob.when or ("variant", space.knobs[0].values))
                )
        super().__init__(map(self._joined, alike.values()), (each for space in spaces for each in space.constraints))

    def _joined(self, knobs: Sequence[Knob]) -> Knob:
        values = tuple(dict.fromkeys(value for knob in knobs for value in knob.values))
        variants = tuple(variant for knob in knobs if knob.when for variant in knob.when[1])
        when = None if len(variants) == len(self._spaces) else ("variant", variants)
        return replace(knobs[0], values=tuple(sorted(values)) if isinstance(knobs[0], Ordered) else values, when=when)

    def _of(self, config: Config) -> Space:
        return self._spaces.get(config.get("variant", "")) or next(iter(self._spaces.values()))

    def violation(self, config: Config) -> str | None:
        return super().misfit(config) or self._of(config).violation(config)

    def misfit(self, partial: Config) -> str | None:
        if (problem := super().misfit(partial)) or "variant" in partial:
            return problem or self._of(partial).misfit(partial)
        return None if self._taking(partial, partial) else f"no variant takes all of {show(partial)}"

    def _taking(self, config: Config, keep: Config) -> list[Space]:
        """The spaces whose knobs have the values in `keep`. The config's own is first."""
        spaces = dict.fromkeys([self._of({**config, **keep}), *self._spaces.values()])
        return [space for space in spaces if not space.misfit(keep)]

    def complete(self, partial: Config) -> Config:
        return self._of(partial).complete(partial)

    def closest(self, config: Config, keep: Config | None = None) -> Config | None:
        """Within the config's own space, if that has one."""
        return next(filter(None, (space.closest(config, keep) for space in self._taking(config, keep or {}))), None)

    def why_none(self, config: Config, keep: Config) -> str | None:
        return self.misfit(keep) or self._taking(config, keep)[0].why_none(config, keep)

    def neighbours(self, config: Config) -> list[Config]:
        own = self._of(config)
        others = (space.complete(config) for space in dict.fromkeys(self._spaces.values()) if space is not own)
        return [*own.neighbours(config), *filter(self._allows, others)]

    def _allows(self, config: Config) -> bool:
        return self._of(config)._allows(config)

    @cached_property
    def _branches(self) -> list[dict[str, tuple[Value, ...]]]:
        return [branch for space in dict.fromkeys(self._spaces.values()) for branch in space._branches]


class ListedSpace(Space):
    """Exactly the given configs: a recorded space, or a user's own list."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._configs = {config_key(config): config for config in configs}
        values: dict[str, dict[Value, None]] = {}
        for config in self._configs.values():
            for name, value in config.items():
                values.setdefault(name, {})[value] = None
        super().__init__(infer_knob(name, list(seen)) for name, seen in values.items())

    def violation(self, config: Config) -> str | None:
        return None if self._allows(config) else f"{show(config)} is not one of the listed configs"

    def __iter__(self) -> Iterator[Config]:
        return iter(self._configs.values())

    @property
    def bound(self) -> int:
        return len(self._configs)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        return iter(rng.sample(list(self), self.bound))

    def closest(self, config: Config, keep: Config | None = None) -> Config | None:
        """A list can be so sparse that comparing with all of it beats stepping outward."""
        if keep:
            keeping = (each for each in self if keep.items() <= each.items())
            return min(keeping, key=lambda each: len(each.items() ^ config.items()), default=None)
        if not self._configs or self._allows(config):
            return self._configs.get(config_key(config))
        import numpy as np  # only here, since looking up a schedule needs just torch and triton

        apart = np.abs(self._places - self._place(self.complete(config)))
        steps = np.where([isinstance(knob, Ordered) for knob in self.knobs], apart, apart > 0).sum(1)
        return next(itertools.islice(self, int(steps.argmin()), None))

    def _allows(self, config: Config) -> bool:
        return config_key(config) in self._configs

    def _trades(self, config: Config, step: Config) -> Iterator[Config]:
        """A gap in a list marks no constraint."""
        return iter(())

    def _place(self, config: Config) -> list[int]:
        return [knob.values.index(config[knob.name]) if knob.name in config else -1 for knob in self.knobs]

    @cached_property
    def _places(self) -> Any:
        import numpy as np

        return np.array([self._place(config) for config in self], np.int32)


def value_lists(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A user's dict of each knob's values, checked."""
    lists = {}
    for name, values in given.items():
        if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
            raise InputError(f"configs[{name!r}] must be a list of one or more values, not {values!r}.")
        lists[name] = values
    return lists


def infer_knob(name: str, values: Sequence[Value]) -> Knob:
    """An ordered knob if the values are numbers, else an unordered one."""
    distinct = list(dict.fromkeys(values))
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in distinct):
        return Ordered(name, tuple(sorted(distinct)))
    return Knob(name, tuple(distinct))
