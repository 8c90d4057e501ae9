"""What the warp-specialized kernels for Hopper share. They are written in Gluon, Triton's lower-level language."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from space.plan import Descriptor

# Triton renamed these after 3.6.
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
wait_for_team = getattr(gl, "barrier", None) or gl.thread_barrier
wait_for_stores = tma.store_wait


@gluon.jit
def advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@dataclass(frozen=True)
class Swizzled(Descriptor):
    """Gluon's descriptors also say how a block lies in shared memory."""

    def over(self, tensor: Any) -> Any:
        layout = gl.NVMMASharedLayout.get_default_for(list(self.block), gl.float16)  # only its width counts
        return TensorDescriptor(tensor, list(self.shape), list(self.strides), list(self.block), layout)
