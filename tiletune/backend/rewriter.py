"""Decides whether an operator takes a part of a graph, and puts its call there."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from space.compat import inductor
from space.compat.inductor import aten
from space.knobs import Config
from space.operator import Operator
from space.plan import Call, describe, map_tensors, tensors_of, with_free_lengths
from space.registry import find_operator, operator_names
from space.select import database
from space.select.decision import Decision
from space.select.environment import current_mode
from space.select.nearest import kind_of
from space.select.resolver import Resolver
from space.workload import Shape
from tiletune.backend.nodes import ancestors, example, is_call, is_returned, is_static, same
from tiletune.dispatch import journal, scope
from tiletune.dispatch.function import tuned_functions
from tiletune.dispatch.routes import device_for, launcher_for


def custom_op(name: str) -> Any:
    tuned_functions(name)  # registers it
    return getattr(torch.ops.tiletune, name).default


@dataclass(frozen=True)
class Use:
    """A call that an operator could take, with example tensors."""

    op: Operator
    call: Call

    def at(self, known: Mapping[Any, int]) -> Call:
        """With tensors of plain sizes, where the graph's symbols have the `known` values."""

        def sized(_: str, tensor: Tensor) -> Tensor:
            layout = ([inductor.size_at(each, known) for each in sizes] for sizes in (tensor.shape, tensor.stride()))
            return torch.empty_strided(*layout, dtype=tensor.dtype, device="meta")

        with inductor.real_tensors():
            return self.op.frontend.laid_out(map_tensors(self.call, sized))

    def shape_at(self, known: Mapping[Any, int]) -> Shape | None:
        front, call = self.op.frontend, self.at(known)
        return None if front.refusal(call) else front.shape(call)

    @property
    def sizes(self) -> list[Any]:
        return [size for tensor in tensors_of(self.call) for size in (*tensor.shape, *tensor.stride())]

    def changing_fields(self) -> list[str]:
        """Those of its shape's sizes that may differ between calls."""
        doubled = {inductor.symbol_of(s): 2 * inductor.size_at(s, {}) for s in self.sizes if not is_static(s)}
        first, other = (self.op.frontend.shape(self.at(known)) for known in ({}, doubled))
        return [each.name for each in self.op.fields if each.is_size and first.get(each.name) != other.get(each.name)]


class Rewriter:
    """One graph while it is rewritten. A call here has nodes in place of tensors."""

    def __init__(self, module: fx.GraphModule, inference: bool) -> None:
        self._module, self.graph = module, module.graph
        self._before = set(self.graph.nodes)
        self._anchor: Node | None = None
        self._decided: dict[tuple, Decision] = {}
        self._given = {node: _use(name, node.args) for name in operator_names() for node in self.find(custom_op(name))}
        self._uses: list[Use] = []
        self.offered: set[Node] = set()  # the nodes that have had their decision
        self.launchers: list[Callable[[], object]] = []  # each compiles the kernels that one decision chose
        self.leaves_small_kernels = False
        self._closed = None if inference else "the graph computes gradients"
        if any(map(_reads_by_strides, self.graph.nodes)):
            self._closed = "the graph reads a tensor by its strides, which a rewrite may change"

    def find(self, *targets: Any) -> list[Node]:
        return [node for node in self.graph.nodes if node.target in targets and node.users]

    def work_at(self, node: Node) -> None:
        """New nodes go before it. `finish` moves those that need later ones."""
        self._anchor = node

    def add(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(self._anchor):
            node = self.graph.call_function(target, args, kwargs)
        with inductor.fake_tensors(examples := fx.map_arg((args, kwargs), example)):
            node.meta["val"] = target(*examples[0], **examples[1])
        return node

    def with_dims(self, node: Node, ndim: int) -> Node:
        """With sizes of 1 in front, as broadcasting adds them."""
        while example(node).ndim < ndim:
            node = self.add(aten.unsqueeze.default, node, 0)
        return node

    def inline(self, other: fx.GraphModule, *inputs: Node) -> Any:
        placeholders = other.graph.find_nodes(op="placeholder")
        with self.graph.inserting_before(self._anchor):
            return self.graph.graph_copy(other.graph, dict(zip(placeholders, inputs, strict=True)))

    def offer(self, name: str, call: Call, replaced: Sequence[Node], unless_tuned: str | None = None) -> list[Node]:
        """The results of the operator's call, or none if Inductor should keep the `replaced` nodes.

        The new contents of what it writes count as further results.
        `unless_tuned` says why Inductor should keep them as long as no schedule shows that the operator is faster.
        """
        use = _use(name, call)
        if not all(map(inductor.is_known, use.sizes)):
            why: str | None = "a size depends on a tensor's contents"
        elif not ancestors(_nodes_in(call)).isdisjoint(replaced):
            why = "one of its results is needed for one of its arguments"
        else:
            why = use.op.frontend.refusal(use.at({}))
        decision = self._decide(use, unless_tuned) if why is None else Decision(name, {}, None, "torch", f"{why}.")
        if why is None and self._closed is None:
            self._uses.append(use)
        if decision.config is None:
            note(decision.noting("note", "Inductor compiles it."))
            return []
        note(decision)
        if use.op.writes:
            node = self.add(inductor.ON_COPIES, custom_op(name), **inductor.copying_arguments(call, use.op.writes))
        else:
            node = self.add(custom_op(name), *call)
        if use.op.opt_in:  # so at other sizes, its guess may be slower than PyTorch
            node.meta[inductor.CALL_OPTIONS] = {"unless_tuned": unless_tuned}
        return [self.add(operator.getitem, node, at) for at in range(len(example(node)))]

    def may_simplify(self, name: str, call: Call) -> Decision | None:
        """The decision to note, if PyTorch may run this call in another form than the graph has it."""
        use = _use(name, call)
        if self._closed or current_mode() == "off" or not all(map(inductor.is_known, use.sizes)):
            return None
        resolver = self._resolver(use)
        return None if isinstance(resolver, str) or resolver.override else resolver.decision(None, "torch", "")

    def replace(self, old: Node, new: Node, keep_strides: bool = False) -> None:
        """`new` has the same elements in the same order. With `keep_strides`, later steps keep their layouts too."""
        self.work_at(old)
        if not same(shape := example(old).shape, example(new).shape):
            new = self.add(aten.reshape.default, new, self._sizes(shape))
        if (keep_strides or is_returned(old)) and _strides(old) != _strides(new):  # the caller may rely on them
            order = sorted(range(len(shape)), key=lambda dim: -inductor.size_at(example(old).stride(dim), {}))
            dense = self.add(aten.permute.default, new, order)
            dense = self.add(aten.clone.default, dense, memory_format=torch.contiguous_format)
            new = self.add(aten.permute.default, dense, [order.index(dim) for dim in range(len(shape))])
        old.replace_all_uses_with(new)
        self._erase_unused(old)

    def finish(self) -> list[Use]:
        inductor.sort_graph(self.graph)
        optional = set(self.graph.nodes) - self._before  # the new nodes, and what an erased one needed
        for node in reversed(list(self.graph.nodes)):
            if node in optional and not node.users and not inductor.writes_in_place(node):
                optional.update(each for each in node.all_input_nodes if each.op == "call_function")
                self.graph.erase_node(node)
        self.graph.lint()
        self._module.recompile()
        return [self._given[node] for node in self.graph.nodes if node in self._given] + self._uses

    def _decide(self, use: Use, unless_tuned: str | None) -> Decision:
        shape, static = use.op.frontend.shape(use.at({})), tuple(map(is_static, use.sizes))
        key = use.op.name, *shape.values(), static, unless_tuned, *(each.device for each in tensors_of(use.call))
        if key not in self._decided:
            resolver = self._closed or self._resolver(use, unless_tuned)
            if isinstance(resolver, str):
                self._decided[key] = Decision(use.op.name, shape, None, "torch", f"{resolver}.")
            else:
                self._decided[key] = _resolved(resolver, use, unless_tuned)
                if config := self._decided[key].config:
                    call, where = with_free_lengths(describe(use.at({})), use.op.free), tensors_of(use.call)[0].device
                    self.launchers.append(partial(launcher_for, use.op, call, config, resolver.device, where))
        return self._decided[key]

    def _resolver(self, use: Use, unless_tuned: str | None = None) -> Resolver | str:
        places = {tensor.device for tensor in tensors_of(use.call)}
        device = device_for(places.pop()) if len(places) == 1 else "the tensors are on different devices"
        if isinstance(device, str):
            return device
        files = database.Database(use.op, ()) if current_mode() == "off" else database.current_database(use.op)
        shape = use.op.frontend.shape(use.at({}))
        resolver = Resolver(files, shape, device, scope.now().overrides, False, unless_tuned, is_static(*use.sizes))
        for matched in scope.now().matched:
            matched.add(resolver.override)
        if resolver.override and resolver.override.file:
            database.matched.add(resolver.override)
        return resolver

    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        """As arguments of a node. A symbolic size is one of the graph's inputs, or the one that is left over."""
        symbols = [node for node in self.graph.nodes if isinstance(example(node), torch.SymInt)]
        return [
            int(size) if is_static(size) else next((node for node in symbols if same([example(node)], [size])), -1)
            for size in shape
        ]

    def _erase_unused(self, first: Node) -> None:
        """And what only it needed. PyTorch's own pass would keep an attention, for its random numbers."""
        todo = {first}
        while todo:
            node = todo.pop()
            for user in [user for user in node.users if user.target is operator.getitem and not user.users]:
                todo.discard(user)
                self.graph.erase_node(user)
            if node.op == "call_function" and not node.users and not inductor.writes_in_place(node):
                todo.update(node.all_input_nodes)
                self.graph.erase_node(node)


def note(decision: Decision) -> None:
    journal.tally_for(decision).last = next(journal.clock)


def _resolved(resolver: Resolver, use: Use, unless_tuned: str | None) -> Decision:
    """Nothing is compiled here. If a config then cannot run, the call takes the next choice, as an eager one does."""
    if not resolver.unless_tuned or resolver.override or current_mode() == "off":
        return resolver.resolve(_runs)
    settled = resolver.settled(_runs)
    if is_static(*use.sizes):
        return settled or resolver.leading(_runs, over_inductor=True)
    # The first call may have any size, so any size at which ours runs counts.
    files, device, changing = resolver.database, resolver.device, use.changing_fields()
    for entry in files.entries:
        shape = {**resolver.shape, **{name: entry.shape[name] for name in changing}}
        if not files.is_users(entry.schedule) or kind_of(use.op, entry.shape) != kind_of(use.op, shape):
            continue
        other = Resolver(files, shape, device, eager=False, unless_tuned=unless_tuned)
        is_pinned = any(each.schedule.source == "pinned" for group in files.serving(shape, device) for each in group)
        decision = other.resolve(_runs) if is_pinned else other.leading(_runs, over_inductor=True)
        if other.unless_tuned and decision.config:
            return decision.noting("note", "The graph's sizes change between calls, and each gets its own decision.")
    decision = resolver.decision(None, "torch", f"{resolver.unless_tuned}.")
    return decision.noting("note", "Its sizes change between calls, and no schedule of yours has a clear lead at any.")


def _runs(config: Config) -> None:
    """No obstacle."""


def _reads_by_strides(node: Node) -> bool:
    """Global average pooling ends in such a view of a mean, which no rewrite replaces."""
    is_of_a_mean = node.target is aten.as_strided.default and is_call(node.args[0], aten.mean.dim)
    return "as_strided" in str(node.target) and not is_of_a_mean


def _strides(node: Node) -> list[int]:
    """Those that matter, at the first call."""
    pairs = zip(example(node).shape, example(node).stride(), strict=True)
    return [inductor.size_at(stride, {}) for size, stride in pairs if not same([size], [1])]


def _use(name: str, values: Sequence[Any]) -> Use:
    op = find_operator(name)
    examples = ([*map(example, value)] if isinstance(value, list) else example(value) for value in values)
    return Use(op, op.frontend.call(*examples))


def _nodes_in(call: Call) -> list[Node]:
    nodes: list[Node] = []
    fx.map_arg(tuple(call), nodes.append)
    return nodes
