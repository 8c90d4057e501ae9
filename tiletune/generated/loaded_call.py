"""A captured call in a worker, where generated configs are compiled, and compared with the author's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from space.knobs import Config, ConfigKey, config_key
from tiletune.decorator.arguments import Arguments, View
from tiletune.decorator.check.buffers import Buffers, Roles, bits, kept, poison_of
from tiletune.decorator.check.output_check import Launching, Tolerance, agree
from tiletune.generated.outliers import OUTLIERS, Outlier, without_nans
from tiletune.generated.pipelining import pipelined
from tiletune.generated.portable import ArgumentDecoder
from tiletune.generated.saved_call import SavedCall, storage_file
from tiletune.generated.tunable import OPTIONS, tiles_of

_SPACING = 1 << 40  # of the addresses that stand for storages, which are as aligned as real ones
_LEAST_MARGIN, _MOST_MARGIN = 1 << 12, 1 << 20  # bytes on either side of a storage
_AROUND_INPUTS, _AROUND_OUTPUTS = 0xFF, 0x3C  # a NaN spreads if it is read, and a modest number shows any addition
_OWN_LAUNCHES = 2
_COARSE = 0.02  # the least tolerance on made-up data, which may magnify rounding errors


class Uncheckable(Exception):
    """The author's own config gives nothing to compare with."""


class WrongResult(Exception):
    pass


class OutOfBounds(Exception):
    """Other memory of this process may have been written too."""


class CallCode:
    """Enough to compile. Its tensors are Views, unless `tensor` makes something else of those."""

    def __init__(self, saved: SavedCall, tensor: Callable[[View], Any] = lambda view: view) -> None:
        self.saved = saved
        self.decode = ArgumentDecoder(saved.functions, saved.folder, lambda *parts: tensor(self.view(*parts))).decode
        self._jit = self.decode(saved.kernel)

    def margin(self, number: int) -> int:
        return min(max(_LEAST_MARGIN, 1 << self.saved.storages[number]["bytes"].bit_length()), _MOST_MARGIN)

    def view(self, number: int, offset: int, shape: tuple, strides: tuple, dtype: torch.dtype) -> View:
        margin, size = self.margin(number), self.saved.storages[number]["bytes"]
        return View((number + 1) * _SPACING, size, offset + margin // dtype.itemsize, shape, strides, dtype)

    def bound(self, config: Config, other_floats: bool = False) -> partial[Any]:
        """It takes `warmup`. With `other_floats`, each float that is data gets a value of its own below 1."""
        variant, names = self.saved.variant(config), self.saved.parameters
        args = [*map(self.decode, variant["args"])]
        kwargs = {name: self.decode(value) for name, value in variant["kwargs"].items()}
        for at, name in enumerate(names if other_floats else ()):
            is_data, value = name not in self.saved.shape, (at + 1) / (2 * at + 3)
            if is_data and at < len(args) and isinstance(args[at], float):
                args[at] = value
            elif is_data and isinstance(kwargs.get(name), float):
                kwargs[name] = value
        kwargs |= {name: config[name] for name in OPTIONS if name in config and (config[name] or name != "maxnreg")}
        return partial(pipelined(self._jit, config).run, *args, **kwargs, grid=tuple(variant["grid"]))


class LoadedCall:
    """Each storage lies between margins, so that a config which reaches past it is found out."""

    def __init__(self, saved: SavedCall, where: torch.device) -> None:
        self._code = code = CallCode(saved, lambda view: self.buffers.tensor(view))
        self._memory = {(n + 1) * _SPACING: self._loaded(n, where) for n in range(len(saved.storages))}
        self._margins = {at: code.margin(number) for number, at in enumerate(self._memory)}
        views = ArgumentDecoder((), saved.folder, code.view).decode
        self._outputs = {label: views(output["view"]) for label, output in saved.outputs.items()}
        self._tolerances = {label: Tolerance(each["share"], each["steps"]) for label, each in saved.outputs.items()}
        written, read = (
            frozenset(at for at, storage in zip(self._memory, saved.storages, strict=True) if storage[role])
            for role in ("written", "read")
        )
        self.buffers = Buffers(self._memory, Roles(self._outputs, written, read))
        self._fills = {at: _AROUND_OUTPUTS if at in written else _AROUND_INPUTS for at in self._memory}
        self._sound_tiles = {_tiles(saved.own)}
        try:
            self._launch(self.launcher(saved.own))
            self._expected = {at: self._memory[at].clone() for at in written}
            self.check(saved.own, _OWN_LAUNCHES)
        except OutOfBounds:
            raise Uncheckable("the author's own config writes outside its tensors") from None
        except WrongResult as error:
            raise Uncheckable(f"from one launch of the author's own config to the next, {error}") from None

    @cached_property
    def blank_output(self) -> str | None:
        """One in which a wrong config might go unseen, as when the program runs on zeros or ones."""
        results = {label: view.on(self._expected[view.storage]) for label, view in self._outputs.items()}
        written = {label: bits(result) != poison_of(result.dtype) for label, result in results.items()}
        touched = [label for label in results if written[label].any()]
        blank = (label for label in touched if not _is_telling(results[label], written[label]))
        return next(blank, None) if touched else next(iter(results))

    def launcher(self, config: Config, other_floats: bool = False) -> Launching:
        start = self._code.bound(config, other_floats)
        fills = [*map(self._code.decode, self._code.saved.variant(config)["fills"])]

        def launch(observe: Callable[[], Any]) -> None:
            for tensor, value in fills:
                tensor.fill_(value)
            start(warmup=False)
            observe()

        return launch

    def check(self, config: Config, launches: int) -> None:
        """Raises unless each launch gives the author's result."""
        launcher = self.launcher(config)
        for _ in range(launches):
            self._launch(launcher)
            for label, result, expected in self._results(self._expected):
                if not agree(result, expected, self._tolerances[label]):
                    raise WrongResult(f"its {label} differs")

    def check_tiles(self, config: Config) -> None:
        """Raises unless its tiles give the author's result on other data too.

        A kernel may clip, scale or flag each tile as a whole, which shows only once a value passes some limit.
        """
        if _tiles(config) in self._sound_tiles:
            return
        self._compare(config, "when its floats have other values", other_floats=True)
        start = self._code.bound(config)
        inputs = Arguments(["all"], [*start.args, *start.keywords.values()], {}, rest=0).tensors.values()
        read = {self._memory[at].data_ptr(): self._memory[at] for at in self.buffers.roles.read}
        for tensor in (each for each in inputs if each.is_floating_point() and each.numel()):
            if (memory := read.get(View.of(tensor).storage)) is not None:
                self._try_outliers(config, tensor, memory)
        self._sound_tiles.add(_tiles(config))

    def difference(self, config: Config) -> float:
        """The largest from the author's result, over that result's largest value."""
        self._launch(self.launcher(config))
        shares = [0.0]
        for view in self._outputs.values():
            result, expected = (view.on(each[view.storage]).float() for each in (self._memory, self._expected))
            apart, size = (each.abs().nan_to_num_(0, 0, 0).max() for each in (result - expected, expected))
            shares.append(float(apart / size) if size else 0.0)
        return max(shares)

    def _try_outliers(self, config: Config, tensor: Tensor, memory: Tensor) -> None:
        """`memory` is the tensor's storage, which ends as it was captured."""

        def change(outlier: Outlier) -> None:
            memory.copy_(captured)
            outlier.put_into(tensor)

        self.buffers.restore()
        captured = kept(memory, memory.device)
        try:
            for outlier in OUTLIERS:
                self._compare(config, f"when an input holds {outlier.name}", partial(change, outlier))
        finally:
            memory.copy_(captured)

    def _compare(self, config: Config, when: str, change: Callable[[], Any] = int, other_floats: bool = False) -> None:
        """`change` alters the inputs before each launch."""
        self._launch(self.launcher(self._code.saved.own, other_floats), change)
        authors = {at: self._memory[at].clone() for at in self.buffers.roles.written}
        self._launch(self.launcher(config, other_floats), change)
        for label, result, expected in self._results(authors):
            own = self._tolerances[label]
            if not agree(*without_nans(result, expected), replace(own, share=own.share and max(own.share, _COARSE))):
                raise WrongResult(f"its {label} differs {when}")

    def _launch(self, launcher: Launching, change: Callable[[], Any] = int) -> None:
        self.buffers.poison()
        change()
        launcher(lambda: None)
        ends = ((at, end) for at, size in self._margins.items() for end in (slice(size), slice(-size, None)))
        if torch.stack([(self._memory[at][end] != self._fills[at]).any() for at, end in ends]).any():
            raise OutOfBounds("it writes outside its tensors")

    def _results(self, authors: Mapping[int, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each output, and then all of its storage, since a kernel may reach past the view that it is given."""
        for label, view in self._outputs.items():
            memory, expected, size = self._memory[view.storage], authors[view.storage], self._margins[view.storage]
            if not torch.equal(memory, expected):
                yield label, view.on(memory), view.on(expected)
                inside = slice(size, size + view.storage_bytes // view.dtype.itemsize * view.dtype.itemsize)
                yield label, memory[inside].view(view.dtype), expected[inside].view(view.dtype)

    def _loaded(self, number: int, where: torch.device) -> Tensor:
        saved, margin = self._code.saved, self._code.margin(number)
        size, fill = (
            saved.storages[number]["bytes"],
            _AROUND_OUTPUTS if saved.storages[number]["written"] else _AROUND_INPUTS,
        )
        memory = torch.full([size + 2 * margin], fill, dtype=torch.uint8, device=where)
        if saved.storages[number]["read"] and size:
            contents = torch.from_file(str(storage_file(saved.folder, number)), False, size, dtype=torch.uint8)
            memory[margin:-margin] = contents
        return memory


def _tiles(config: Config) -> ConfigKey:
    return config_key(tiles_of(config))


def _is_telling(result: Tensor, written: Tensor) -> bool:
    """Whether it has two different numbers, or just one element that is not zero."""
    values = result.float() if result.element_size() == 1 else result if result.is_floating_point() else bits(result)
    numbers = written & values.isfinite()
    some = values.flatten()[numbers.flatten().to(torch.uint8).argmax()]
    return bool((numbers & (values != (0 if written.sum() == 1 else some))).any())
