"""embedding_bag as an operator. Triton and torch are imported only by the methods that need them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from space.device import Device
from space.knobs import Config
from space.plan import Plan, Spec
from space.protocol import Operator
from space.source import source_hash
from space.workload import TORCH_DTYPES, Workload
from tiletune.kernels.embedding_bag import features, knobs, shapes
from tiletune.kernels.embedding_bag.layout import BagCall

if TYPE_CHECKING:
    from torch import Tensor


class EmbeddingBag:
    name = "embedding_bag"
    fields = shapes.FIELDS
    workloads = shapes.WORKLOADS
    free: tuple[str, ...] = ("weight", "indices", "offsets")

    space = staticmethod(knobs.space)
    default = staticmethod(knobs.default)
    features = staticmethod(features.features)
    work = staticmethod(shapes.work)

    def kernel_hash(self, config: Config) -> str:
        root = "plan_bags" if config.get("variant") == "bags" else "plan_pieces"
        return source_hash((Path(__file__).with_name("kernel.py"), Path(__file__).with_name("layout.py")), root)

    def describe(self, workload: Workload) -> BagCall:
        shape, bags, length = workload.shape, workload.size("bags"), workload.size("length")
        dtype, index = TORCH_DTYPES[str(shape["dtype"])], TORCH_DTYPES[str(shape["index"])]
        flat = shape["input"] == "offsets"
        indices = Spec("indices", (bags * length,) if flat else (bags, length), index)
        return BagCall(
            weight=Spec("weight", (shape["rows"], shape["dim"]), dtype),
            indices=indices,
            offsets=Spec("offsets", (bags,), index) if flat else None,
            per_sample_weights=Spec("per_sample_weights", indices.shape, dtype) if shape["weighted"] else None,
            mode=str(shape["mode"]),
            include_last_offset=False,
            padding_idx=0 if shape["padding"] else None,
        )

    def plan(self, call: BagCall, config: Config, device: Device) -> Plan:
        from tiletune.kernels.embedding_bag.kernel import plan

        return plan(call, config, device)

    def inputs(self, workload: Workload, device: Any) -> Iterator[BagCall]:
        from tiletune.kernels.embedding_bag.reference import inputs

        return inputs(workload, self.describe(workload), device)

    def reference(self, call: BagCall) -> tuple[Tensor, Tensor]:
        from tiletune.kernels.embedding_bag.reference import reference

        return reference(call)

    def rivals(self) -> Mapping[str, Callable[[BagCall], Tensor]]:
        from tiletune.kernels.embedding_bag.frontend import fallback

        return {"torch": fallback}


OPERATOR: Operator = EmbeddingBag()
