"""The CPU that kernels are compiled for: the host's, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES overrides it."""

import os
from dataclasses import dataclass
from functools import cache

import numpy as np
from llvmlite import binding as llvm

from phifit.engine.forking import defer_fork

CACHE_LINE = 64


@dataclass(frozen=True)
class TargetCpu:
    name: str
    features: str
    triple: str

    @property
    def vector_bytes(self) -> int:
        flags = self.features.split(",")
        return 64 if "+avx512f" in flags else 32 if "+avx" in flags else 16

    @property
    def register_count(self) -> int:
        return 32 if self.vector_bytes == 64 or self.triple.startswith(("aarch64", "arm64")) else 16

    def create_target_machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=3, jit=True)


@cache
@defer_fork()
def get_target_cpu() -> TargetCpu:
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return TargetCpu(name, os.environ.get("NUMBA_CPU_FEATURES", features), llvm.get_process_triple())


def get_lane_count(dtype: str) -> int:
    """Return the number of `dtype` values in one vector register."""
    return get_target_cpu().vector_bytes // np.dtype(dtype).itemsize
